/*
 * Another process on this machine, and the Unix socket to it. After a hello each way, the socket
 * carries control messages, with descriptors, for all the workers of both. Its hang-up is how each
 * learns of the other's death. The async thread reads it, and every call here needs the async lock
 * unless it says otherwise.
 */
#ifndef UCT_SHM_PROCESS_H
#define UCT_SHM_PROCESS_H

#include <ucs/async/async.h>
#include <ucs/container/map.h>
#include <ucs/sys/unix_socket.h>
#include <uct/base/base.h>

#include <stdatomic.h>

typedef enum {
    SHM_OPEN,     /* opens a link; carries its area and the sender's worker area */
    SHM_ACCEPT,   /* accepts it; carries the other worker's area */
    SHM_REFUSE,   /* there is no such worker or link */
    SHM_WAKE,     /* ends a worker's sleep */
    SHM_NUDGE,    /* raises its nudged() */
    SHM_ASK_HEAP, /* names a region, to prove that its key was given to the sender */
    SHM_HEAP      /* carries the heap, or nothing if there is no such region */
} shm_control_kind_t;

/* One message on the socket. A later version may make it longer. */
typedef struct {
    uint8_t kind;
    uint8_t may_sleep; /* the worker that opens a link */
    uint8_t side;      /* of the link that is meant: both may be in one process */
    uint8_t unused[5];
    uint64_t subject; /* the id of a link or a region */
    uint64_t to_worker;
    uint64_t from_worker;
    uint64_t secret;
} shm_control_t;

_Static_assert(sizeof(shm_control_t) == 40, "the layout is on the wire");

/* A control message on its way out. */
typedef struct {
    shm_control_t control;
    int fds[UCS_UNIX_MAX_FDS];
    unsigned fd_count;
    bool owns_first_fd;
    struct shm_link *link; /* that this opens or accepts, and that may then send; or NULL */
    ucs_list_t in_outbox;
} shm_outgoing_t;

/* How this process sees another's heap (mapping.c). */
typedef struct {
    _Atomic(const uct_region_t *) table; /* of its regions; NULL until it is first needed */
    uint64_t inode;                      /* of the file that holds that table */
    int fd;            /* -1 unless /proc does not show the file, and the peer has sent it */
    uint64_t asked_ns; /* when SHM_ASK_HEAP was sent; 0 unless its answer is awaited */
    uint64_t refused_region;
    ucs_map_t windows;  /* see uct_heap_map */
    ucs_map_t mappings; /* by region id */
    ucs_list_t idle;    /* mappings that nobody uses, oldest first */
    unsigned idle_count;
} shm_peer_heap_t;

typedef struct shm_process {
    ucs_watch_t watch; /* the descriptor stays open until the last release */
    ucs_timer_t retry;
    ucs_list_t in_service;
    unsigned holders;
    uint64_t id;
    ucs_wire_t wire;   /* version 0 until its hello has come */
    _Atomic pid_t pid; /* as the kernel names it here; 0 if it is outside our PID namespace */
    atomic_bool dead;
    atomic_bool cma_refused;
    bool is_connected;    /* false while its backlog is full */
    ucs_unix_name_t name; /* to try again at */
    ucs_list_t outbox;    /* what the socket had no room for */
    ucs_map_t links;      /* by side and id */
    shm_peer_heap_t heap;
} shm_process_t;

/* Shared memory's part of a worker's address. */
typedef struct UCS_S_PACKED {
    uint64_t process;
    uint8_t has_folder;
} shm_address_t;

/* This process listens while anyone holds the service. `folder` is UCX_SHM_DIR. */
ucs_status_t shm_service_hold(const char *folder, shm_address_t *address);
void shm_service_release(void);

/* Reads all that peers have sent so far. False if some of it has to wait for a descriptor. */
bool shm_service_catch_up(void);

/* Finds a process or connects to it, and holds it. */
ucs_status_t shm_process_get(uint64_t id, const char *folder, shm_process_t **process,
                             char why[UCT_MAX_WHY]);
void shm_process_release(shm_process_t *process);

/*
 * Sends now or, if the socket is full, later. Returns the copy that waits in that case, and else
 * NULL. Hangs up if it can do neither.
 */
shm_outgoing_t *shm_process_post(shm_process_t *process, const shm_outgoing_t *outgoing);

/* Takes back a copy that is still waiting. */
void shm_outgoing_withdraw(shm_outgoing_t *outgoing);

/* Sends SHM_WAKE or SHM_NUDGE for one of its workers. Needs no lock. */
void shm_process_tell(shm_process_t *process, shm_control_kind_t kind, uint64_t worker);

/* ---- What process.c reports. A handler that keeps a descriptor sets it to -1. ---- */

/* link.c */
void shm_link_control_handler(shm_process_t *process, const shm_control_t *control,
                              int fds[UCS_UNIX_MAX_FDS]);

/* The link's SHM_OPEN or SHM_ACCEPT is in the socket. */
void shm_link_introduced(struct shm_link *link);

/* Makes the worker of every link to a process look at it. Any status but UCS_OK ends the links. */
void shm_links_notify(shm_process_t *process, ucs_status_t status);

/* mapping.c */
void shm_heap_control_handler(shm_process_t *process, const shm_control_t *control,
                              int fds[UCS_UNIX_MAX_FDS]);
void shm_peer_heap_cleanup(shm_process_t *process);

#endif

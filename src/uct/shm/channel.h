/*
 * The Unix socket between two processes. It carries descriptors and wake-ups for all their workers,
 * and its hang-up is how each learns of the other's death. The async thread answers it, and every
 * call here needs the async lock unless it says otherwise.
 */
#ifndef UCT_SHM_CHANNEL_H
#define UCT_SHM_CHANNEL_H

#include <ucs/async/async.h>
#include <ucs/container/map.h>
#include <uct/base/base.h>

#include <stdatomic.h>
#include <sys/types.h>

#define SHM_NOTE_MAX_FDS 2

typedef enum {
    SHM_HELLO,      /* opens a link; carries its segment and the sender's worker segment */
    SHM_WELCOME,    /* accepts it; carries the other worker segment */
    SHM_REFUSE,     /* there is no such worker or link */
    SHM_WAKE,       /* ends a worker's sleep */
    SHM_DESCRIPTOR, /* carries one for a link's owner; `secret` is its token */
    SHM_ASK_HEAP,   /* names a region, to prove that its key was given to the sender */
    SHM_HEAP        /* carries the heap, or nothing if there is no such region */
} shm_note_kind_t;

typedef struct {
    uint32_t magic;
    uint16_t version;
    uint8_t kind;
    uint8_t may_sleep : 1;
    uint8_t side : 1; /* of the link that is refused: both may be in one process */
    uint64_t process; /* the sender's */
    uint64_t subject; /* a link or a region */
    uint64_t to_worker;
    uint64_t from_worker;
    uint64_t secret;
} shm_note_t;

_Static_assert(sizeof(shm_note_t) == 48, "the layout is part of the wire format");

/* A note on its way out. */
typedef struct {
    shm_note_t note;
    int fds[SHM_NOTE_MAX_FDS];
    unsigned fd_count;
    bool owns_first_fd;
    struct shm_link *link; /* may send once this has left; or NULL */
    ucs_list_t in_outbox;
} shm_letter_t;

typedef struct shm_channel {
    ucs_watch_t watch; /* the descriptor stays open until the last release */
    ucs_timer_t retry;
    ucs_timer_t patience; /* with a stranger */
    ucs_list_t in_service;
    unsigned holders;
    uint64_t process; /* 0 until the peer has shown a secret or a key */
    pid_t pid;        /* as the kernel names it here; 0 if it is outside our PID namespace */
    atomic_bool dead;
    ucs_list_t outbox;
    ucs_list_t links;

    /* Access to the peer's memory (view.c, attach.c) */
    atomic_bool cma_refused;
    _Atomic(const uct_region_t *) table;
    ucs_map_t views;
    ucs_list_t idle_views;
    unsigned idle_view_count;
    int heap_fd; /* open only while someone waits for it */
    unsigned heap_waiters;
    uint64_t refused_region;
    bool unresponsive;
} shm_channel_t;

/* What a peer needs to reach this process. */
typedef struct UCS_S_PACKED {
    uint64_t process;
    uint8_t has_folder;
} shm_address_t;

/* The listening sockets exist while anyone holds them. `folder` is UCX_SHM_DIR. */
ucs_status_t shm_service_hold(const char *folder, shm_address_t *address);
void shm_service_release(void);

/* Reads all that peers have sent so far. False if some of it has to wait for a descriptor. */
bool shm_service_catch_up(void);

/* Finds or opens the channel to a process, and holds it. */
ucs_status_t shm_channel_get(uint64_t process, const char *folder, shm_channel_t **channel,
                             char why[UCT_MAX_WHY]);
void shm_channel_release(shm_channel_t *channel);

/* Records that the peer has proved to be no stranger. */
void shm_channel_trust(shm_channel_t *channel, uint64_t process);

/* Sends now or, if the socket is full, later. Hangs up if it can do neither. */
void shm_channel_post(shm_channel_t *channel, const shm_letter_t *letter);
void shm_channel_forget_letters(shm_channel_t *channel, const struct shm_link *link);

/* Needs no lock. */
void shm_channel_wake(shm_channel_t *channel, uint64_t worker);

/* The channel reports to these. A handler that keeps a descriptor sets it to -1. */
void shm_hear_link_note(shm_channel_t *channel, const shm_note_t *note, int fds[SHM_NOTE_MAX_FDS]);
void shm_hear_heap_note(shm_channel_t *channel, const shm_note_t *note, int fds[SHM_NOTE_MAX_FDS]);
void shm_link_introduced(struct shm_link *link);
void shm_end_links(shm_channel_t *channel);
void shm_forget_memory(shm_channel_t *channel);

#endif

/*
 * Between an importer's thread and an exporter's, over one connection for each such pair:
 *
 *   importer                 exporter
 *   FETCH(extent) ->
 *                         <- CHUNK(extent, handle, descriptor), for each that makes up the extent
 *                         <- END(status)
 *
 *                         <- WITHDRAW(range, serial), at any time
 *   RELEASED(serial) ->      once all up to that serial has been closed
 */
#ifndef UCT_DEVICE_SHARE_WIRE_H
#define UCT_DEVICE_SHARE_WIRE_H

#include <uct/device/share.h>

#include <pthread.h>

typedef enum {
    UCT_SHARE_FETCH,
    UCT_SHARE_CHUNK,
    UCT_SHARE_END,
    UCT_SHARE_WITHDRAW,
    UCT_SHARE_RELEASED
} uct_share_kind_t;

/* Either end skips a kind that it does not know, and whatever follows these members. */
typedef struct {
    uint32_t kind;
    int32_t value; /* FETCH: the memory type. END: a status */
    uint64_t
        number; /* FETCH: the exporter's uct_process_id, which only peers know. Else a serial */
    uct_md_extent_t extent;
    uct_md_handle_t handle;
} uct_share_message_t;

_Static_assert(sizeof(uct_share_message_t) == 144 && sizeof(uct_share_key_t) == 144,
               "the layouts are the wire format");

/* A thread that waits on an epoll set. Events with a NULL pointer are uct_share_thread_wake's. */
typedef struct {
    pthread_t id;
    int epoll_fd;
    int wake_fd;
} uct_share_thread_t;

/* These record a failure with uct_md_fail. */
ucs_status_t uct_share_thread_start(uct_share_thread_t *thread, void *(*run)(void *unused));
ucs_status_t uct_share_thread_watch(const uct_share_thread_t *thread, int fd, void *owner);

void uct_share_thread_unwatch(const uct_share_thread_t *thread, int *fd);
void uct_share_thread_wake(const uct_share_thread_t *thread);

/* For the thread itself: the owner of a readable descriptor, or NULL. */
void *uct_share_thread_wait(const uct_share_thread_t *thread, bool may_sleep);

/* For one that has been told to end. */
void uct_share_thread_join(uct_share_thread_t *thread);

/* `folder` is UCX_SHM_DIR, where sockets lie in place of the abstract namespace if it is set. */
void uct_share_open(const char *folder);

/* These return a kept descriptor, or -1 and errno. Only processes of the same user connect. */
int uct_share_listen(void);
int uct_share_accept(int listener);
int uct_share_connect(uint64_t process);
void uct_share_remove_socket(void);

/*
 * Both wait two seconds at most, and return false if the connection is of no more use. A receiver
 * that wants no descriptor passes NULL.
 */
bool uct_share_send(int fd, const uct_share_message_t *message, int descriptor);
bool uct_share_receive(int fd, uct_share_message_t *message, int *descriptor);

/* What one chunk adds to the id of an extent that is made of several. */
uint64_t uct_chunk_digest(const uct_md_extent_t *chunk);

/* Calls `visit` for each chunk that a buffer touches, or for its one extent, until that fails. */
ucs_status_t uct_share_visit(const uct_memory_t *memory, uint64_t address, uint64_t length,
                             ucs_status_t (*visit)(const uct_memory_t *memory,
                                                   const uct_md_extent_t *chunk, void *arg),
                             void *arg);

/* exporter.c, for the first and the last user of the domains. */
void uct_exporter_open(void);
void uct_exporter_close(void);

#endif

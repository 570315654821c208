/*
 * The door of a listening stream socket. It accepts connections on the async thread and reads a
 * greeting from each. Strangers cost a bounded amount: a connection is dropped if it starts with
 * other bytes, stays silent, or is the oldest of too many that have not greeted.
 *
 * A greeting is a ucs_greeting_t followed by its body. Calls need the async lock.
 */
#ifndef UCS_ASYNC_GREETER_H
#define UCS_ASYNC_GREETER_H

#include <ucs/async/async.h>

BEGIN_C_DECLS

#define UCS_GREETING_MAX_BODY 1024

typedef struct {
    uint32_t magic;
    uint16_t version;
    uint16_t body_length;
} ucs_greeting_t;

/* Reads one greeting, and no byte beyond it, over as many calls as it takes. Starts zeroed. */
typedef struct {
    size_t received;
    ucs_greeting_t header;
    _Alignas(8) uint8_t body[UCS_GREETING_MAX_BODY];
} ucs_greeting_reader_t;

/*
 * Returns UCS_OK once it is whole, UCS_INPROGRESS, UCS_ERR_INVALID_PARAM for other bytes,
 * UCS_ERR_UNSUPPORTED for another version, or the socket's error.
 */
ucs_status_t ucs_greeting_read(ucs_greeting_reader_t *reader, int fd, uint32_t magic,
                               uint16_t version);

/* For a new connection, whose socket buffer has room for it. */
ucs_status_t ucs_greeting_send(int fd, uint32_t magic, uint16_t version, const void *body,
                               size_t length);

typedef struct ucs_greeter {
    /* Set by the owner. `greeted` returns true to keep the descriptor. */
    uint32_t magic;
    uint16_t version;
    bool (*greeted)(struct ucs_greeter *greeter, int fd, const void *body, size_t length);

    ucs_watch_t watch;
    ucs_timer_t timer;
    ucs_list_t guests; /* oldest first */
    unsigned guest_count;
} ucs_greeter_t;

/* Takes over `listen_fd`, also when it fails. */
ucs_status_t ucs_greeter_start(ucs_greeter_t *greeter, int listen_fd);
void ucs_greeter_stop(ucs_greeter_t *greeter);

END_C_DECLS

#endif

/*
 * The acceptor of a listening socket. On the async thread it accepts connections, reads a hello
 * from each, and hands over those that gave one. Every call here needs the async lock.
 *
 * Strangers cost a bounded amount: only so many connections may be silent at once, and each only
 * for a while. A burst of real peers is never turned away. What cannot be taken yet waits in the
 * kernel's backlog, and a peer that was dropped because it was slow dials again (dialer.h).
 *
 * A TLS handshake is never dropped to make room: in a burst each waits for many others, at both
 * ends, and dropping them would only add to the work.
 */
#ifndef UCS_NET_ACCEPTOR_H
#define UCS_NET_ACCEPTOR_H

#include <ucs/async/async.h>
#include <ucs/net/hello.h>
#include <ucs/sys/system.h>

BEGIN_C_DECLS

/* No connection is dropped for its silence before it is this old, however many others wait. */
#define UCS_ACCEPTOR_GRACE_NS (500 * UCS_NS_PER_MS)

typedef struct ucs_acceptor ucs_acceptor_t;

/*
 * Gets a connection whose hello has a version in common. Returns true to keep the descriptor, and
 * with it received->tls.
 */
typedef bool (*ucs_accept_handler_t)(ucs_acceptor_t *acceptor, int fd,
                                     const ucs_hello_received_t *received);

/* Embed it in its owner. Its fields are private. */
struct ucs_acceptor {
    uint32_t magic;
    ucs_accept_handler_t handler;
    const ucs_key_t *key; /* NULL for clear text */
    uint64_t id;
    ucs_watch_t watch;
    ucs_timer_t timer;
    ucs_list_t silent; /* connections that have yet to give their hello, oldest first */
    unsigned silent_count;
    unsigned max_silent;
    uint64_t resume_ns; /* before then there is no room for another connection */
    bool is_paused;
};

/* Takes over `listen_fd`, also when it fails. Holds the async thread until it is stopped. */
ucs_status_t ucs_acceptor_start(ucs_acceptor_t *acceptor, int listen_fd, uint32_t magic,
                                ucs_accept_handler_t handler);
void ucs_acceptor_stop(ucs_acceptor_t *acceptor);

/*
 * Takes only encrypted connections, from those that ask for `id` and have the key, which has to
 * outlive the acceptor. Call it before the lock of ucs_acceptor_start is released.
 */
void ucs_acceptor_encrypt(ucs_acceptor_t *acceptor, const ucs_key_t *key, uint64_t id);

/* While it is paused, new connections wait in the kernel's backlog. */
void ucs_acceptor_pause(ucs_acceptor_t *acceptor, bool is_paused);

/* Handles every hello that has arrived by now. False if some have to wait in the backlog. */
bool ucs_acceptor_catch_up(ucs_acceptor_t *acceptor);

END_C_DECLS

#endif

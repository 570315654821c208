/*
 * The async thread: one for the process, with signals blocked. It answers connections and watches
 * peers while the application is elsewhere, and never runs the application's code.
 *
 * One lock guards all that the thread touches, and handlers run holding it. So a handler is never
 * running, and never runs again, once its watch or timer has been stopped under the lock.
 */
#ifndef UCS_ASYNC_ASYNC_H
#define UCS_ASYNC_ASYNC_H

#include <ucs/container/list.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

/* The lock is not recursive. Every other call here needs it held. */
void ucs_async_lock(void);
void ucs_async_unlock(void);

/* The thread runs while anyone holds it. After the last release, unlocking waits for its end. */
ucs_status_t ucs_async_hold(void);
void ucs_async_release(void);

/* Releases the lock until a handler has run or the deadline has passed; false in that case. */
bool ucs_async_wait(uint64_t deadline_ns);

/* Calls `ready` when a descriptor is, and now and then when it is not. Zeroed, it is stopped. */
typedef struct ucs_watch {
    void (*ready)(struct ucs_watch *watch);
    int fd;
    uint32_t events; /* epoll's; 0 while stopped */
} ucs_watch_t;

/* Calls `expired` once, at a deadline. Zeroed, it is stopped. */
typedef struct ucs_timer {
    void (*expired)(struct ucs_timer *timer);
    uint64_t deadline_ns; /* 0 while stopped */

    /* Its place in the thread's heap of timers. */
    struct ucs_timer *child;
    struct ucs_timer *sibling;
    struct ucs_timer **referrer; /* the `child` or `sibling` that points to it */
} ucs_timer_t;

/* Starts watching watch->fd, or changes the events. */
ucs_status_t ucs_watch_start(ucs_watch_t *watch, uint32_t events);
void ucs_watch_stop(ucs_watch_t *watch);

/* Stops the watch and closes its descriptor, if it has one. */
void ucs_watch_close(ucs_watch_t *watch);

/* Starting a timer that is running moves it. */
void ucs_timer_start(ucs_timer_t *timer, uint64_t delay_ns);
void ucs_timer_stop(ucs_timer_t *timer);

END_C_DECLS

#endif

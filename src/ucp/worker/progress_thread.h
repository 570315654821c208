/*
 * The progress thread: one for the process, so that puts, gets, atomics and flushes need no call
 * from either application. It starts when the first key is packed or unpacked.
 *
 * While the application calls progress, the thread only looks at the count of those calls. When
 * that stands still, it takes the worker over (base/lock.h), polls it, arms its lanes, and sleeps
 * until they have something or the application is back.
 *
 * Each look interrupts the application, so they grow rarer while they find nothing to do. A local
 * peer that is kept waiting brings the next one forward by a nudge.
 *
 * It runs no callback and ends no request of the application's. All that waits in the worker's
 * queue of events, as it does behind a callback that is due.
 */
#ifndef UCP_WORKER_PROGRESS_THREAD_H
#define UCP_WORKER_PROGRESS_THREAD_H

#include <ucp/base/worker.h>

/* The thread's notes on a worker, under its lock. */
typedef struct {
    ucs_list_t link; /* zeroed if the thread never serves it */
    ucp_worker_t *worker;
    unsigned progress_count; /* at the last look */
    unsigned watched_lanes;  /* a bit for each iface whose descriptor is in the thread's epoll */
    bool is_taken;           /* from the application, which has not been seen since */
    bool is_armed;           /* by the thread, and nothing has happened since */
    atomic_bool is_nudged;
    uint64_t look_ns;   /* the time between looks while the application has the worker */
    uint64_t due_ns;    /* of the next look */
    uint64_t active_ns; /* when a poll last found something */
    uint64_t retry_ns;  /* the pause after the next failure to arm */
} ucp_served_worker_t;

/* Lists a new worker, if it is one that the thread serves. */
void ucp_progress_thread_add(ucp_served_worker_t *served, ucp_worker_t *worker);

/* Before a worker is taken apart; and after, when no transport can raise an event for it. */
void ucp_progress_thread_remove(ucp_served_worker_t *served);
void ucp_progress_thread_release(ucp_served_worker_t *served);

/* Has the thread look at a worker now. A transport's event. */
void ucp_progress_thread_nudge(void *worker);

/* From now on, the thread runs whenever there is a worker to serve. A context's `expect_rma`. */
void ucp_progress_thread_start(void);

#endif

/* What every part of a worker shares. Creating one and making progress are in worker/. */
#ifndef UCP_BASE_WORKER_H
#define UCP_BASE_WORKER_H

#include <ucp/base/context.h>
#include <ucp/base/lock.h>
#include <ucs/async/async.h>

struct ucp_worker {
    uint32_t features;
    bool is_polling;         /* so progress cannot run: the caller is a handler or a transport */
    bool is_armed;           /* a thread may be asleep, and has not been woken */
    bool on_progress_thread; /* which must not call the application */
    atomic_bool has_deferred_work;
    unsigned progress_count;   /* of calls that polled */
    atomic_uint watched_count; /* of the words that progress may glance at in place of a poll */
    ucs_list_t events;         /* for the application, in the order in which they happened */
    ucs_pool_t requests;       /* for the application's calls */
    void *parts[UCP_PART_COUNT];
    uct_region_guard_t guard; /* released after each poll, and before a handler runs in one */
    ucp_lock_t lock;
    ucs_counters_t counters;
    ucs_pool_t internal_requests;

    ucp_context_t *context;
    int wake_fd; /* an eventfd, or -1 without UCP_FEATURE_WAKEUP */
    uint64_t client_id;
    size_t am_alignment;
    ucs_thread_mode_t thread_mode;
    char name[UCP_ENTITY_NAME_MAX];
    size_t kept_for_application; /* bytes of active messages that the progress thread has put by */
    ucs_timer_t alarm; /* see ucp_worker_set_alarm; `expired` is NULL until it is first set */
    uint64_t alarm_ns; /* when it was last set to ring */
};

/* Counts the seconds for which the process has had a worker. Reading it is one load. */
extern __attribute__((visibility("hidden"))) _Atomic uint32_t ucp_coarse_clock;

static inline uint32_t ucp_coarse_seconds(void)
{
    return atomic_load_explicit(&ucp_coarse_clock, memory_order_relaxed);
}

static UCS_F_ALWAYS_INLINE void ucp_worker_enter(ucp_worker_t *worker)
{
    ucp_lock(&worker->lock);
}

static UCS_F_ALWAYS_INLINE void ucp_worker_leave(ucp_worker_t *worker)
{
    ucp_unlock(&worker->lock);
}

/* Has the next progress poll the lanes, since what a glance would look at may have changed. */
static inline void ucp_worker_stop_watching(ucp_worker_t *worker)
{
    atomic_store_explicit(&worker->watched_count, 0, memory_order_relaxed);
}

/* Reads `progress_count` from another thread, for which any value will do. */
unsigned ucp_worker_peek_progress(const ucp_worker_t *worker);

/* The part of ucp_call_is_valid that logs. */
void ucp_log_invalid_call(const ucp_worker_t *worker, const void *param, uint32_t feature)
    __attribute__((cold));

/* Whether a call has its worker and parameters, and the context has `feature`. Logs why not. */
static UCS_F_ALWAYS_INLINE bool ucp_call_is_valid(const ucp_worker_t *worker, const void *param,
                                                  uint32_t feature)
{
    if (ucs_likely(worker != NULL && param != NULL && (worker->features & feature)))
        return true;
    ucp_log_invalid_call(worker, param, feature);
    return false;
}

/* Makes the descriptor readable that the application sleeps on. Safe on any thread. */
void ucp_worker_wake(const ucp_worker_t *worker);

/* Wakes the application, and the progress thread if that has the worker. A transport's event. */
void ucp_worker_wake_all(void *worker);

/* For a call that leaves work to progress, or ends a request: a thread may be asleep already. */
static inline void ucp_worker_note_work(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_armed)) {
        worker->is_armed = false;
        ucp_worker_wake(worker);
    }
}

/*
 * Has the next progress call each part's do_deferred_work, and keeps the worker awake until then.
 */
static inline void ucp_worker_defer_work(ucp_worker_t *worker)
{
    atomic_store_explicit(&worker->has_deferred_work, true, memory_order_relaxed);
    ucp_worker_note_work(worker);
}

/* Does what ucp_worker_defer_work does, from the async thread. */
static inline void ucp_worker_defer_work_async(ucp_worker_t *worker)
{
    worker->has_deferred_work = true;
    ucp_worker_wake_all(worker);
}

/*
 * Has deferred work run at a time, and wakes the worker then. A worker has one alarm, which the
 * earliest time wins, so work that runs before its own sets it again. False if the async thread
 * cannot be started.
 */
bool ucp_worker_set_alarm(ucp_worker_t *worker, uint64_t due_ns);

/* For a worker that is being destroyed. */
void ucp_worker_end_alarm(ucp_worker_t *worker);

static inline bool ucp_events_are_due(const ucp_worker_t *worker)
{
    return !ucs_list_is_empty(&worker->events);
}

/*
 * Has progress call `run` after all that is due already, at a point where it may call the
 * application. The event's link is initialised; if it is queued, it moves to the end.
 */
static inline void ucp_event_queue(ucp_worker_t *worker, ucp_event_t *event,
                                   void (*run)(ucp_event_t *event))
{
    event->run = run;
    ucs_list_move(&worker->events, &event->link);
    ucp_worker_note_work(worker);
}

#endif

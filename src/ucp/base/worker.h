#ifndef UCP_BASE_WORKER_H
#define UCP_BASE_WORKER_H

#include <ucp/base/context.h>
#include <ucp/conn/lanes.h>
#include <ucp/gpu/staging.h>
#include <ucp/tag/match.h>
#include <ucp/worker/inspect.h>
#include <ucs/async/async.h>
#include <ucs/container/slab.h>
#include <ucs/container/slots.h>

#define UCP_MAX_AM_HEADER 8192

/* When an idle worker lets other threads run (progress.c). */
typedef struct {
    unsigned polls;
    uint64_t since_ns;
    uint64_t checked_ns;
    uint64_t patience_ns;
    long switches;
} ucp_idle_t;

#define UCP_MAX_SLEEPERS 32

/* The threads that have armed the worker, and may be asleep (wakeup.c). */
typedef struct {
    unsigned count; /* one more than there is room for, if some are not listed */
    pthread_t threads[UCP_MAX_SLEEPERS];
    uint64_t woken_ns;   /* since when a wake-up has been kept for them; or 0 */
    atomic_uint in_wait; /* those inside ucp_worker_wait, which are certain to come back */
} ucp_sleepers_t;

/* What a worker may buffer, and its watch on the sends that wait for room (tag/backlog.c). */
typedef struct {
    size_t limit;
    size_t greatest; /* that it has grown to, and warned of */
    ucs_timer_t timer;
    bool is_timing;
    bool holds_async;
    atomic_bool is_due;
    bool has_shrunk; /* since the last look */
    unsigned still_looks;
} ucp_budget_t;

struct ucp_worker {
    uint32_t features;
    uint32_t quick_features; /* none if calls need the lock, or a question to a GPU driver */
    bool is_shared;          /* between threads, so that every call takes the lock */
    bool is_polling;
    bool is_armed;                 /* and not woken since */
    atomic_bool has_deferred_work; /* something rare needs the next progress */
    unsigned progress_count;       /* of calls that polled */
    unsigned polls_put_off;
    unsigned iface_count;
    uct_iface_t *ifaces[UCP_MAX_LANES];
    ucs_list_t events;     /* that are due, in the order in which they happened */
    ucs_list_t busy_conns; /* that have something queued, or have failed */
    ucs_pool_t requests;
    ucp_match_t match;
    ucp_idle_t idle;
    ucs_counters_t counters;

    /* Messages that are held here (proto/message.h) */
    size_t buffered_bytes;
    ucp_budget_t budget;
    unsigned throttled_conns;
    unsigned paused_streams;
    unsigned spare_count;
    ucp_message_t *spare_messages;
    ucs_map_t lent;    /* by the data pointer that the user was given */
    ucs_list_t probed; /* taken out of matching by a probe */

    struct ucp_am_handler *am_handlers; /* by id */
    size_t am_handler_count;
    size_t am_alignment;

    ucp_copy_engine_t engine;
    ucs_list_t relays;
    ucs_pool_t internal_requests;
    ucs_slots_t named; /* requests; an id is a slot here, under a serial number */
    uint32_t last_serial;

    ucs_map_t peers; /* by worker id */
    ucs_map_t pairs; /* endpoints, by peer and channel */
    ucs_list_t conns;
    ucs_list_t idle_conns; /* that no endpoint uses, oldest first */
    unsigned idle_conn_count;
    ucs_list_t eps;
    ucs_map_t eps_by_id;
    uint32_t last_ep_id;
    ucs_status_t rma_error; /* of a flush of the worker that nobody looked at, for the next */
    ucs_list_t patient_eps; /* closing, like their peers; by the time that they have waited */
    ucs_list_t dirty_eps;   /* with remote accesses that a flush or fence has to consider */
    ucs_list_t stream_eps;  /* with stream data that was not yet polled for */
    ucs_list_t listeners;
    ucs_list_t cm_requests; /* connections by socket address; under the async lock */
    ucs_list_t cm_events;   /* those that need the worker; likewise */
    atomic_bool has_cm_events;

    int wake_fd;  /* an eventfd, or -1 without UCP_FEATURE_WAKEUP */
    int epoll_fd; /* over that and the transports' descriptors */
    int user_epoll_fd;
    ucp_sleepers_t sleepers;
    ucs_slabs_t backlog_slabs;

    ucp_context_t *context;
    ucp_identity_t identity;
    ucs_thread_mode_t thread_mode;
    uint64_t client_id;
    char name[UCP_ENTITY_NAME_MAX];
    pthread_mutex_t lock; /* recursive, since callbacks call back in */
    ucp_lane_t lanes[UCP_MAX_LANES];
    ucp_inspected_t inspected;
};

static UCS_F_ALWAYS_INLINE void ucp_worker_enter(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_shared))
        pthread_mutex_lock(&worker->lock);
}

static UCS_F_ALWAYS_INLINE void ucp_worker_leave(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_shared))
        pthread_mutex_unlock(&worker->lock);
}

/* Logs that a call needs a feature that the context was not given, or an argument that is NULL. */
ucs_status_t ucp_refuse_call(const ucp_worker_t *worker, const void *param, uint32_t feature);

static UCS_F_ALWAYS_INLINE bool ucp_call_is_valid(const ucp_worker_t *worker, const void *param,
                                                  uint32_t feature)
{
    return ucs_likely(worker != NULL && param != NULL && (worker->features & feature));
}

/* wakeup.c */
ucs_status_t ucp_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params);
void ucp_wakeup_cleanup(ucp_worker_t *worker);

/* Safe on any thread. */
void ucp_worker_wake(void *worker);

/* Runs `progress` for a worker that may have sleepers, so that it costs none of them its wake-up.
 */
unsigned ucp_wakeup_progress(ucp_worker_t *worker, unsigned (*progress)(ucp_worker_t *worker));

/* For a call that leaves work to progress: the worker may have been armed before that call. */
static inline void ucp_worker_note_work(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_armed)) {
        worker->is_armed = false;
        ucp_worker_wake(worker);
    }
}

static inline bool ucp_events_are_due(const ucp_worker_t *worker)
{
    return !ucs_list_is_empty(&worker->events);
}

/* For an event that is in no queue. */
static inline void ucp_event_queue(ucp_worker_t *worker, ucp_event_t *event,
                                   void (*run)(ucp_event_t *event))
{
    event->run = run;
    ucs_list_append(&worker->events, &event->link);
    ucp_worker_note_work(worker);
}

/* Asks for ucp_ep_do_deferred_work and the like at the next progress. */
static inline void ucp_worker_defer_work(ucp_worker_t *worker)
{
    atomic_store_explicit(&worker->has_deferred_work, true, memory_order_relaxed);
    ucp_worker_note_work(worker);
}

#endif

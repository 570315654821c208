/* Progress: receive, send what was waiting, and then call the user back. */
#include <ucp/conn/conn.h>
#include <ucp/worker/worker.h>

#include <sched.h>
#include <sys/resource.h>

/*
 * A worker that spins in vain may be keeping its peer off the processor. It yields after a time in
 * proportion to what yielding last cost it, so a peer on the same core soon runs, while one on
 * another core usually answers first. A caller that computes between polls is never made to yield.
 */
#define POLLS_PER_CHECK 32
#define TIGHT_POLL_NS (2 * UCS_NS_PER_US)
#define TIGHT_LOOP_POLL_NS (100 * UCS_NS_PER_US) /* an event loop, as Dask's, spins more slowly */
#define MIN_PATIENCE_NS (2 * UCS_NS_PER_US)
#define MAX_PATIENCE_NS (100 * UCS_NS_PER_US)
#define YIELD_COST_SHARE 16

#define MAX_PUT_OFF 4

/* Whether to yield now. */
static UCS_F_NOINLINE bool has_spun_enough(ucp_worker_t *worker)
{
    ucp_idle_t *idle = &ucp_worker_top(worker)->idle;
    uint64_t now = ucs_now_ns();
    uint64_t tight = worker->features & UCP_FEATURE_WAKEUP ? TIGHT_LOOP_POLL_NS : TIGHT_POLL_NS;

    if (idle->polls == POLLS_PER_CHECK || now - idle->checked_ns > POLLS_PER_CHECK * tight)
        idle->since_ns = now;
    idle->checked_ns = now;
    return now - idle->since_ns >= ucs_size_max(idle->patience_ns, MIN_PATIENCE_NS) &&
           worker->context->settings.yield;
}

/* The kernel's count tells. Time would not: a yield in vain takes from 0.1 to over 1 us. */
static bool has_shared_its_core(ucp_idle_t *idle)
{
    struct rusage usage = {0};
    long before = idle->switches;

    getrusage(RUSAGE_THREAD, &usage);
    idle->switches = usage.ru_nivcsw;
    return idle->switches != before;
}

static UCS_F_NOINLINE void give_way(ucp_worker_t *worker)
{
    ucp_idle_t *idle = &ucp_worker_top(worker)->idle;
    uint64_t before = idle->checked_ns;

    ucp_worker_leave(worker);
    sched_yield();
    ucp_worker_enter(worker);

    uint64_t now = ucs_now_ns();
    uint64_t cost = now - before;
    idle->patience_ns =
        ucs_size_clamp(has_shared_its_core(idle) ? cost / YIELD_COST_SHARE : idle->patience_ns * 2,
                       MIN_PATIENCE_NS, MAX_PATIENCE_NS);
    idle->since_ns = idle->checked_ns = now;
}

/* These may call the application, which may defer more work or call progress again. */
static UCS_F_NOINLINE unsigned do_deferred_work(ucp_worker_t *worker)
{
    unsigned count = 0;

    atomic_exchange(&worker->has_deferred_work, false);
    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        const ucp_part_t *part = worker->context->parts[id];

        if (part->do_deferred_work != NULL)
            count += part->do_deferred_work(worker);
    }
    return count;
}

static UCS_F_ALWAYS_INLINE unsigned poll_lanes(ucp_worker_t *worker)
{
    const ucp_conns_t *conns = ucp_conns(worker);
    unsigned count = 0;

    worker->progress_count++;
    worker->is_polling = true;
    /* The network first, whose sends may have left meanwhile and been answered on another lane. */
    for (unsigned i = conns->lanes.iface_count; i-- > 0;) {
        uct_iface_t *iface = conns->lanes.ifaces[i];
        if (uct_iface_is_active(iface))
            count += iface->poll(iface);
    }
    if (!ucs_list_is_empty(&conns->busy))
        count += ucp_conns_progress(worker);
    worker->is_polling = false;
    return count;
}

/*
 * Callbacks that are already due are mostly for receives that found their message waiting. Their
 * caller is behind, and would never catch up if each wait brought in as many messages again.
 */
static UCS_F_ALWAYS_INLINE bool is_behind(ucp_worker_t *worker)
{
    return ucp_events_are_due(worker) && ++ucp_worker_top(worker)->polls_put_off % MAX_PUT_OFF != 0;
}

static UCS_F_ALWAYS_INLINE unsigned progress(ucp_worker_t *worker)
{
    unsigned count = ucs_unlikely(is_behind(worker)) ? 0 : poll_lanes(worker);

    /* Bounded, since callbacks may post operations that complete at once. */
    for (unsigned left = 1024; ucp_events_are_due(worker) && left > 0; left--) {
        ucp_event_t *event = ucs_container_of(ucs_list_pop(&worker->events), ucp_event_t, link);

        event->run(event);
        count++;
    }
    if (ucs_unlikely(atomic_load_explicit(&worker->has_deferred_work, memory_order_relaxed)))
        count += do_deferred_work(worker);
    return count;
}

static UCS_F_NOINLINE unsigned progress_apart(ucp_worker_t *worker)
{
    return progress(worker);
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    unsigned count = 0;

    ucp_worker_enter(worker);
    /* An active message's handler runs inside a transport, which cannot be polled again. */
    if (ucs_likely(!worker->is_polling)) {
        count = ucs_unlikely(ucp_worker_top(worker)->sleepers.count > 0)
                    ? ucp_wakeup_progress(worker, progress_apart)
                    : progress(worker);
        if (count > 0)
            ucp_worker_top(worker)->idle.polls = 0;
        else if (++ucp_worker_top(worker)->idle.polls % POLLS_PER_CHECK == 0 &&
                 has_spun_enough(worker))
            give_way(worker);
    }
    ucp_worker_leave(worker);
    return count;
}

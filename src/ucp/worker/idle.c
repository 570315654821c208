#include <ucp/worker/idle.h>

#include <sched.h>
#include <sys/resource.h>

/*
 * A worker that spins in vain may be keeping its peer off the processor. It yields after a time in
 * proportion to what yielding last cost it, so a peer on the same core soon runs, while one on
 * another core usually answers first. A caller that computes between polls is never made to yield.
 */
#define TIGHT_POLL_NS (2 * UCS_NS_PER_US)
#define TIGHT_LOOP_POLL_NS (100 * UCS_NS_PER_US) /* an event loop, as Dask's, spins more slowly */
#define MIN_PATIENCE_NS (2 * UCS_NS_PER_US)
#define MAX_PATIENCE_NS (100 * UCS_NS_PER_US)
#define YIELD_COST_SHARE 16

/* Whether to yield now. */
static bool has_spun_enough(ucp_worker_t *worker, ucp_idle_t *idle)
{
    uint64_t now = ucs_now_ns();
    uint64_t tight = worker->features & UCP_FEATURE_WAKEUP ? TIGHT_LOOP_POLL_NS : TIGHT_POLL_NS;

    if (idle->polls == UCP_POLLS_PER_CHECK || now - idle->checked_ns > UCP_POLLS_PER_CHECK * tight)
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

static void give_way(ucp_worker_t *worker, ucp_idle_t *idle)
{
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

void ucp_idle_check(ucp_worker_t *worker, ucp_idle_t *idle)
{
    if (has_spun_enough(worker, idle))
        give_way(worker, idle);
}

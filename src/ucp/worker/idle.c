#include <ucp/worker/idle.h>

#include <ucp/rma/rma.h>

#include <sched.h>
#include <sys/resource.h>

/*
 * A worker that spins in vain may be keeping its peer off the processor. It yields after a time in
 * proportion to what yielding last cost it, so a peer on the same core soon runs, while one on
 * another core usually answers first. A caller that computes between polls is never made to yield.
 */
#define POLLS_PER_CHECK 32
#define LOOP_POLLS_PER_CHECK 2
#define TIGHT_POLL_NS (2 * UCS_NS_PER_US)
#define TIGHT_LOOP_POLL_NS (100 * UCS_NS_PER_US) /* an event loop, as Dask's, spins more slowly */
#define MIN_PATIENCE_NS (2 * UCS_NS_PER_US)
#define MAX_PATIENCE_NS (100 * UCS_NS_PER_US)
#define YIELD_COST_SHARE 16

/*
 * Under a CPU quota, spinning uses up time for which the whole cgroup is later stopped, and
 * yielding does not help. So for a while after that has happened, a long wait is spent in naps.
 * Each is a share of the wait so far, which bounds what it adds.
 */
#define LOOK_EVERY_NS (100 * UCS_NS_PER_MS)
#define FRUGAL_NS (30 * UCS_NS_PER_S)
#define MIN_NAP_NS (50 * UCS_NS_PER_US)
#define MAX_NAP_NS UCS_NS_PER_MS
#define NAP_SHARE 4

/* Whether to yield now. */
static bool has_spun_enough(ucp_worker_t *worker, ucp_idle_t *idle)
{
    uint64_t now = ucs_now_ns();
    unsigned polls = idle->unchecked + 1;
    uint64_t each_ns = (now - idle->checked_ns) / polls;
    bool may_be_loop = worker->features & UCP_FEATURE_WAKEUP;

    if (idle->polls <= polls) {
        idle->since_ns = idle->waiting_ns = now;
    } else if (each_ns > TIGHT_POLL_NS) {
        idle->waiting_ns = now;
        if (!may_be_loop || each_ns > TIGHT_LOOP_POLL_NS)
            idle->since_ns = now;
    }
    idle->unchecked =
        (may_be_loop && each_ns > TIGHT_POLL_NS ? LOOP_POLLS_PER_CHECK : POLLS_PER_CHECK) - 1;
    idle->checked_ns = now;
    /* One turn of an event loop costs more than a yield, and its peers answer no sooner. */
    return now - idle->since_ns >= (idle->unchecked < LOOP_POLLS_PER_CHECK
                                        ? MIN_PATIENCE_NS
                                        : ucs_size_max(idle->patience_ns, MIN_PATIENCE_NS)) &&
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

static bool is_short_of_quota(ucp_idle_t *idle, uint64_t now)
{
    if (idle->look_ns == 0) {
        idle->throttlings = UINT64_MAX;
        idle->look_ns = now + LOOK_EVERY_NS / 2;
    } else if (now >= idle->look_ns) {
        uint64_t throttlings = ucs_cpu_throttlings();

        if (throttlings > idle->throttlings)
            idle->frugal_until_ns = now + FRUGAL_NS;
        idle->throttlings = throttlings;
        idle->look_ns = now + LOOK_EVERY_NS;
    }
    return now < idle->frugal_until_ns;
}

/* The caller may be busy with another worker, or with puts that need no progress. */
static bool has_moved_anything(ucp_idle_t *idle)
{
    uint64_t before = idle->traffic;

    idle->traffic = ucs_counters_total();
    return idle->traffic != before;
}

/* How long to sleep, or 0. */
static uint64_t nap_length(ucp_idle_t *idle, uint64_t now)
{
    if (!is_short_of_quota(idle, now) || now - idle->waiting_ns < NAP_SHARE * MIN_NAP_NS)
        return 0;
    if (has_moved_anything(idle))
        idle->waiting_ns = now;
    return ucs_size_min((now - idle->waiting_ns) / NAP_SHARE, MAX_NAP_NS);
}

static void give_way(ucp_worker_t *worker, ucp_idle_t *idle)
{
    uint64_t before = idle->checked_ns;
    uint64_t nap_ns = nap_length(idle, before);

    ucp_worker_leave(worker);
    if (nap_ns > 0)
        nanosleep(&(struct timespec){.tv_nsec = (long)nap_ns}, NULL);
    else
        sched_yield();
    ucp_worker_enter(worker);

    uint64_t now = ucs_now_ns();
    uint64_t cost = now - before;
    idle->patience_ns = nap_ns > 0
                            ? 0
                            : ucs_size_clamp(has_shared_its_core(idle) ? cost / YIELD_COST_SHARE
                                                                       : idle->patience_ns * 2,
                                             MIN_PATIENCE_NS, MAX_PATIENCE_NS);
    idle->since_ns = idle->checked_ns = now;
}

void ucp_idle_check(ucp_worker_t *worker, ucp_idle_t *idle)
{
    bool has_just_begun = idle->polls <= idle->unchecked + 1;
    bool yields = has_spun_enough(worker, idle);

    ucp_rma_note_wait(worker, has_just_begun, idle->checked_ns);
    if (yields)
        give_way(worker, idle);
}

/* What the async thread does for an iface's links, whether or not its worker polls. */
#include <uct/verbs/verbs.h>

#include <ucs/sys/system.h>

/* The longest that a gathered message waits for a worker that has stopped polling. */
#define SOON_NS (250 * UCS_NS_PER_US)

/* How often a link with a full queue is looked at, and the least pause between rounds of probes. */
#define RETRY_NS (5 * UCS_NS_PER_MS)
#define PROBES_PER_TICK 256

uint64_t verbs_probe_interval_ns(const verbs_iface_t *iface)
{
    uint64_t interval_ns = iface->transport->base.settings->keepalive_timeout_ns / 12;

    return interval_ns > RETRY_NS ? interval_ns : RETRY_NS;
}

static bool unlock_and_tell_if_due(verbs_iface_t *iface)
{
    bool is_due = iface->needs_tick && !iface->tick_is_soon;

    iface->tick_is_soon |= is_due;
    iface->needs_tick = false;
    pthread_mutex_unlock(&iface->lock);
    return is_due;
}

void verbs_unlock(verbs_iface_t *iface)
{
    if (ucs_unlikely(unlock_and_tell_if_due(iface))) {
        ucs_async_lock();
        ucs_timer_start(&iface->tick, SOON_NS);
        ucs_async_unlock();
    }
}

void verbs_unlock_async(verbs_iface_t *iface)
{
    if (unlock_and_tell_if_due(iface))
        ucs_timer_start(&iface->tick, SOON_NS);
}

static void probe_idle_links(verbs_iface_t *iface, uint64_t now)
{
    for (int i = 0; i < PROBES_PER_TICK; i++) {
        verbs_link_t *link = ucs_list_first(&iface->links, verbs_link_t, links);

        if (link == NULL || link->due_ns > now)
            break;
        link->due_ns = now + verbs_probe_interval_ns(iface);
        ucs_list_remove(&link->links);
        ucs_list_append(&iface->links, &link->links);
        if (!link->was_heard && link->last_signalled <= link->completed &&
            link->quiet_until_ns <= now)
            verbs_link_probe(link);
        link->was_heard = false;
    }
}

static bool hand_over_drained_links(verbs_iface_t *iface, uint64_t now)
{
    verbs_link_t *link;
    bool any = false;

    while ((link = ucs_list_first(&iface->draining, verbs_link_t, draining)) != NULL &&
           link->due_ns <= now) {
        ucs_list_detach(&link->draining);
        link->state = VERBS_LINK_DRAINED;
        verbs_link_call_worker(link);
        any = true;
    }
    return any;
}

/* 0 if there is nothing to wait for. */
static uint64_t next_delay_ns(verbs_iface_t *iface, uint64_t now)
{
    const verbs_link_t *next = ucs_list_first(&iface->links, verbs_link_t, links);

    if (!ucs_list_is_empty(&iface->unposted) || !ucs_list_is_empty(&iface->draining))
        return RETRY_NS;
    if (next == NULL)
        return 0;
    return next->due_ns > now + RETRY_NS ? next->due_ns - now : RETRY_NS;
}

void verbs_tick(ucs_timer_t *timer)
{
    verbs_iface_t *iface = ucs_container_of(timer, verbs_iface_t, tick);
    uint64_t now = ucs_now_ns();

    verbs_lock(iface);
    verbs_sends_reap(iface);
    verbs_links_post(iface);
    probe_idle_links(iface, now);

    /* A completion that was taken here raises no event for a worker that sleeps on it. */
    bool needs_worker = hand_over_drained_links(iface, now);
    if (iface->base.worker.may_sleep && verbs_wait_is_over(iface))
        needs_worker = true;

    uint64_t delay_ns = next_delay_ns(iface, now);
    iface->needs_tick = false;
    iface->tick_is_soon = false;
    pthread_mutex_unlock(&iface->lock);
    if (delay_ns > 0)
        ucs_timer_start(timer, delay_ns);
    if (needs_worker)
        verbs_wake(iface);
}

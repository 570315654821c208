/* What the async thread does for an iface's links, whether or not its worker polls. */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

/* The longest that a gathered message waits for a worker that has stopped polling. */
#define SOON_NS (250 * UCS_NS_PER_US)

/* How often a link with a full queue is looked at, and the least pause between rounds of probes. */
#define RETRY_NS (5 * UCS_NS_PER_MS)
#define PROBES_PER_TICK 256

#define MIN_LINGER_NS (100 * UCS_NS_PER_MS)
#define MAX_LINGER_NS (3 * UCS_NS_PER_S)

/* A worker with very many links probes each less often, and 200 in a second at most. */
uint64_t verbs_probe_interval_ns(const verbs_iface_t *iface)
{
    return ucs_size_max(verbs_settings(iface)->keepalive_timeout_ns / 12,
                        ucs_size_max(iface->by_token.count, 1) * RETRY_NS);
}

uint64_t verbs_linger_ns(const verbs_iface_t *iface)
{
    uint64_t timeout_ns = ucs_size_min(verbs_settings(iface)->rc_timeout_ns, MAX_LINGER_NS);

    return ucs_size_clamp(timeout_ns * 5 / 2, MIN_LINGER_NS, MAX_LINGER_NS);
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

/* A completion that was taken on the async thread raises no event for a worker that sleeps. */
void verbs_unlock_and_wake(verbs_iface_t *iface)
{
    bool needs_worker = iface->base.worker.may_sleep &&
                        (verbs_wait_is_over(iface) || !ucs_list_is_empty(&iface->attention));

    verbs_unlock_async(iface);
    if (needs_worker)
        uct_iface_wake(&iface->base);
}

static void probe(verbs_link_t *link)
{
    if (!link->sends_connected) {
        link->stream.is_probing = true;
        verbs_resend_watch(link);
    } else if (link->connected->last_signalled <= link->connected->completed) {
        verbs_path_probe(link->connected);
    }
}

/* Returns when the next is due. */
static uint64_t probe_idle_links(verbs_iface_t *iface, uint64_t now)
{
    for (int i = 0; i < PROBES_PER_TICK; i++) {
        verbs_entry_t *entry = ucs_list_first(&iface->probed, verbs_entry_t, probed);

        if (entry == NULL || entry->probe_ns > now)
            return entry == NULL ? UINT64_MAX : ucs_size_max(entry->probe_ns, now + RETRY_NS);
        entry->probe_ns = now + verbs_probe_interval_ns(iface);
        ucs_list_append(&iface->probed, ucs_list_pop(&iface->probed));

        verbs_link_t *link = verbs_entry_link(entry);
        if (link == NULL)
            continue;
        if (!entry->was_heard && !link->is_lingering &&
            (link->quiet_until_ns <= now || !link->sends_connected))
            probe(link);
        entry->was_heard = false;
    }
    return now + RETRY_NS;
}

static void hand_over_drained_links(verbs_iface_t *iface, uint64_t now)
{
    verbs_link_t *link;

    while ((link = ucs_list_first(&iface->draining, verbs_link_t, draining)) != NULL &&
           link->drained_ns <= now) {
        ucs_list_detach(&link->draining);
        link->state = VERBS_LINK_DRAINED;
        verbs_link_call_worker(link);
    }
}

void verbs_tick(ucs_timer_t *timer)
{
    verbs_iface_t *iface = ucs_container_of(timer, verbs_iface_t, tick);
    uint64_t now = ucs_now_ns();

    verbs_lock(iface);
    verbs_sends_reap(iface);

    uint64_t next_ns = verbs_seats_review(iface, now);
    verbs_links_post(iface);
    next_ns = ucs_size_min(next_ns, probe_idle_links(iface, now));
    next_ns = ucs_size_min(next_ns, verbs_resend_tick(iface, now));
    next_ns = ucs_size_min(next_ns, verbs_links_fold(iface, now));
    hand_over_drained_links(iface, now);
    if (!ucs_list_is_empty(&iface->unposted) || !ucs_list_is_empty(&iface->draining) ||
        iface->review_ns <= now)
        next_ns = ucs_size_min(next_ns, now + RETRY_NS);

    iface->needs_tick = false;
    iface->tick_is_soon = false;
    verbs_unlock_and_wake(iface);
    if (next_ns != UINT64_MAX)
        ucs_timer_start(timer, next_ns > now ? next_ns - now : 0);
}

/*
 * Shares the receive queue among the links. A window is how many bounce buffers a peer may have
 * here that the worker has not handled. Every peer has a small one, and half of the queue is lent
 * out among those that are sending. So a few busy peers run at full speed, and many cannot swamp
 * the queue.
 *
 * A smaller window takes effect when the peer hears of it. Should the queue run dry meanwhile, or
 * under more senders than it has small windows for, their adapters retry, or they
 * send their datagrams again.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>

/* A link that stays silent while the queue is filled this often gives back what it was lent. */
#define IDLE_LAPS 2

static void grant(verbs_link_t *link, unsigned window)
{
    link->iface->lent += window - link->granted;
    link->granted = (uint8_t)window;
}

void verbs_window_release(verbs_link_t *link)
{
    link->iface->sender_count -= !ucs_list_is_empty(&link->senders);
    ucs_list_detach(&link->senders);
    grant(link, VERBS_MIN_WINDOW);
}

void verbs_window_recall(verbs_link_t *link)
{
    bool may_send = link->quiet_until_ns == 0 && link->owed_control == 0 && !link->is_closed;

    verbs_window_release(link);
    if (link->told > link->granted && may_send) {
        link->owed_control = VERBS_RECORD_CREDITS;
        verbs_link_post_later(link);
    }
}

void verbs_window_renew(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;
    unsigned receive_count = verbs_receive_count(verbs_settings(iface));
    unsigned budget = receive_count / 2;
    unsigned most =
        link->hub->port->adapter->max_srq_length == 0 && (link->terms.modes & VERBS_MODE_CONNECTED)
            ? VERBS_OWN_WINDOW
            : VERBS_MAX_WINDOW;

    iface->sender_count += ucs_list_is_empty(&link->senders);
    ucs_list_move(&iface->senders, &link->senders);
    link->renewed_at = ++iface->renewals;

    verbs_link_t *oldest = ucs_list_first(&iface->senders, verbs_link_t, senders);
    if (iface->renewals - oldest->renewed_at > (uint64_t)IDLE_LAPS * receive_count)
        verbs_window_recall(oldest);

    size_t fair = ucs_size_min(VERBS_MIN_WINDOW + budget / iface->sender_count, most);
    grant(link, (unsigned)ucs_size_min(fair, link->granted + (budget - iface->lent)));
}

/*
 * The life of a link. However it ends, it breaks first, then drains while the adapter hands back
 * its buffers, and then the worker delivers what arrived, destroys it and tells its owner. A RESET
 * tells the peer, which spares it its retries.
 *
 * The peer's last read or write may have been carried out, and its acknowledgement lost. So a link
 * that is closed keeps the paths that it serves, and says LEAVE until the peer has no transfer
 * under way. The peer in turn lets those finish after the goodbye.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>

#define DRAIN_NS (10 * UCS_NS_PER_MS)

bool verbs_link_settle(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                       unsigned mtu)
{
    if (port->by_cm)
        link->terms.modes = VERBS_MODE_CONNECTED;

    bool has_datagrams = verbs_link_has_datagrams(link);
    verbs_hub_t *hub = verbs_hub_prepare(
        link->iface, port, has_datagrams ? VERBS_MODE_DATAGRAMS : VERBS_MODE_CONNECTED);
    if (hub == NULL || (!port->by_cm &&
                        (link->terms.route = verbs_route_get(port->mailbox, &peer->place)) == NULL))
        return false;
    link->peer = *peer;
    link->terms.mtu = (uint8_t)mtu;
    link->terms.took_detour = port->index != link->iface->ranking.ports[0];

    verbs_lock(link->iface);
    link->hub = hub;
    verbs_window_renew(link);
    link->terms.first_window = link->told = link->granted;
    bool is_open = !has_datagrams || verbs_stream_open(link);
    verbs_unlock_async(link->iface);
    errno = ENOMEM;
    return is_open;
}

void verbs_link_start(verbs_link_t *link, const verbs_control_t *from_peer)
{
    verbs_iface_t *iface = link->iface;
    uint64_t timeout_ns = verbs_settings(iface)->ib_connect_timeout_ns;
    uint64_t now = ucs_now_ns();

    if (link->dial != NULL)
        verbs_dial_end(link);
    verbs_lock(iface);
    if (link->state == VERBS_LINK_CONNECTING) {
        link->state = VERBS_LINK_READY;
        link->base.netdev = link->hub->port->name;
        link->base.is_connected = true;
        link->sends_connected = link->receives_connected = !verbs_link_has_datagrams(link);
        link->terms.peer_qp = from_peer->end.qp_number;
        link->terms.peer_number = from_peer->end.link_number;
        link->window =
            (uint8_t)ucs_size_clamp(from_peer->window, VERBS_MIN_WINDOW, VERBS_MAX_WINDOW);
        link->entry->probe_ns = now + verbs_probe_interval_ns(iface);
        iface->needs_tick |= ucs_list_is_empty(&iface->probed);
        ucs_list_append(&iface->probed, &link->entry->probed);
        if (link->entry->is_opener) {
            link->owed_control = VERBS_RECORD_CREDITS;
            verbs_link_post(link);
        } else {
            ucs_list_append(&iface->arriving, &link->arriving);
            link->quiet_until_ns = timeout_ns == UCS_TIME_INF ? UINT64_MAX : now + timeout_ns;
        }
    }
    verbs_unlock_async(iface);
}

void verbs_link_call_worker(verbs_link_t *link)
{
    ucs_list_enlist(&link->iface->attention, &link->attention);
    link->iface->has_work = true;
}

void verbs_link_break(verbs_link_t *link, ucs_status_t status, const char *format, ...)
{
    struct ibv_qp_attr error_state = {.qp_state = IBV_QPS_ERR};
    verbs_iface_t *iface = link->iface;
    va_list arguments;

    if (link->state >= VERBS_LINK_DRAINING)
        return;
    link->failure = status;
    va_start(arguments, format);
    if (vasprintf(&link->why, format, arguments) < 0)
        link->why = NULL;
    va_end(arguments);

    /* This ends a message that is half received. A peer that left still awaits our last ack. */
    if (link->connected != NULL && !link->peer_left)
        ibv_modify_qp(link->connected->qp.qp, &error_state, IBV_QP_STATE);
    link->state = VERBS_LINK_DRAINING;
    link->drained_ns = ucs_now_ns() + DRAIN_NS;
    ucs_list_detach(&link->entry->probed);
    ucs_list_detach(&link->unposted);
    ucs_list_detach(&link->resending);
    ucs_list_append(&iface->draining, &link->draining);
    iface->needs_tick = true;
}

void verbs_link_fail(verbs_link_t *link, ucs_status_t status, const char *why)
{
    verbs_lock(link->iface);
    verbs_link_break(link, status, "%s", why);
    verbs_unlock_async(link->iface);
}

/* Async lock. Leaves only the struct, which the owner may still name. */
static void strip(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;

    verbs_entry_unlist(link->entry);
    if (link->dial != NULL)
        verbs_dial_end(link);
    verbs_witness_dismiss(link);

    verbs_lock(iface);
    link->state = VERBS_LINK_DEAD;
    link->gathering = NULL;
    verbs_window_release(link);
    verbs_seat_leave(link);
    verbs_stream_close(link);
    ucs_list_detach(&link->draining);
    ucs_list_detach(&link->unposted);
    ucs_list_detach(&link->waiting);
    ucs_list_detach(&link->attention);
    ucs_list_detach(&link->arriving);
    ucs_list_detach(&link->resending);
    ucs_list_detach(&link->to_fold);
    verbs_unlock_async(iface);

    ucs_list_for_each_safe (path, &link->served_paths, verbs_path_t, node)
        verbs_path_destroy(path);
    if (link->terms.route != NULL)
        verbs_route_put(link->terms.route);
    link->terms.route = NULL;
}

static void free_link(verbs_link_t *link)
{
    free(link->entry);
    free(link->why);
    free(link);
}

void verbs_link_destroy(verbs_link_t *link)
{
    strip(link);
    free_link(link);
}

static void finish(verbs_link_t *link)
{
    /* A send that found the peer gone may have been noticed before its goodbye. */
    if (link->peer_left)
        link->failure = UCS_ERR_CONNECTION_RESET;
    verbs_bulk_cancel(link, link->failure);
    verbs_discard_backlog(link);
    ucs_async_lock();
    verbs_control_say(link, VERBS_RESET, 0);
    if (link->failure == UCS_ERR_ENDPOINT_TIMEOUT && link->terms.route != NULL)
        verbs_route_forget(link->terms.route);
    strip(link);
    ucs_async_unlock();
    if (link->has_owner)
        uct_link_report_failure(&link->base, link->failure,
                                link->peer_left     ? "the peer closed the connection"
                                : link->why != NULL ? link->why
                                                    : "the link failed");
    else
        free_link(link);
}

/* Takes in all that has arrived. A completion queue holds no more than its length. */
static unsigned receive_all(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;
    verbs_hub_t *hub = link->hub;
    unsigned total = 0;
    unsigned count;

    if (hub == NULL)
        return 0;
    while ((iface->connected_hubs & UCS_BIT(hub->port->index)) && total <= hub->receive_capacity &&
           (count = verbs_receive(hub)) > 0)
        total += count;
    if (verbs_link_has_datagrams(link)) {
        verbs_lock(iface);
        verbs_packets_drain(hub);
        verbs_unlock(iface);
    }
    return total;
}

static bool awaits_transfers(const verbs_link_t *link)
{
    return link->peer_left && link->transfers > 0 &&
           ucs_now_ns() < link->drained_ns + verbs_linger_ns(link->iface);
}

/* The iface's lock, of which it lets go meanwhile. The link may be gone afterwards. */
static unsigned attend(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;
    bool has_drained = link->state == VERBS_LINK_DRAINED;
    bool changes_over = link->wants_switch || link->wants_demotion;
    bool has_failed_path = link->has_failed_path;
    bool has_changed = link->base.is_stalled != link->is_silent;
    bool is_stuck;

    link->has_failed_path = false;
    link->base.is_stalled = link->is_silent;
    iface->attended = link;
    verbs_unlock(iface);
    if (has_changed && link->has_owner && link->base.events != NULL)
        link->base.events->changed(link->base.owner);

    unsigned count = has_drained ? receive_all(link) : 0;
    count += verbs_deliver_backlog(link, &is_stuck);
    if (has_failed_path)
        verbs_bulk_review(link);
    if (changes_over)
        verbs_link_change_over(link);

    is_stuck |= has_drained && awaits_transfers(link);
    if (has_drained && !is_stuck) {
        finish(link);
        count++;
    }
    verbs_lock(iface);
    iface->attended = NULL;
    if (is_stuck)
        verbs_link_call_worker(link);
    return count;
}

unsigned verbs_links_attend(verbs_iface_t *iface)
{
    unsigned count = 0;
    ucs_list_t turn;

    verbs_lock(iface);
    ucs_list_take_all(&turn, &iface->attention);
    ucs_list_drain (link, &turn, verbs_link_t, attention)
        count += attend(link);
    verbs_unlock(iface);
    return count;
}

/* A peer posts nothing before it has our answer, and by then its link is listed. */
bool verbs_is_accepting(uct_iface_t *base, uint64_t peer_id)
{
    verbs_iface_t *iface = (verbs_iface_t *)base;
    bool found = false;

    verbs_lock(iface);
    ucs_list_for_each (link, &iface->arriving, verbs_link_t, arriving)
        found |= link->terms.peer_id == peer_id;
    verbs_unlock(iface);
    return found;
}

void verbs_link_review_close(verbs_link_t *link)
{
    if (link->state != VERBS_LINK_READY || link->owed_control != 0 || link->is_lingering ||
        !verbs_link_is_delivered(link))
        return;
    if (!link->serves_transfers) {
        verbs_link_break(link, UCS_ERR_CANCELED, "closed");
        return;
    }
    link->is_lingering = true;
    link->stream.stuck_since_ns = ucs_now_ns();
    verbs_resend_watch(link);
    link->stream.probe_ns = 0;
    link->iface->needs_tick = true;
}

static bool serves_transfers(const verbs_link_t *link)
{
    ucs_list_for_each (path, &link->served_paths, verbs_path_t, node) {
        if (path->purpose != VERBS_FOR_MESSAGES && !verbs_path_is_ours(path))
            return true;
    }
    return false;
}

void verbs_link_say_goodbye(verbs_link_t *link)
{
    link->discards = true;
    link->is_closed = true;
    link->serves_transfers = serves_transfers(link);
    ucs_list_detach(&link->waiting);
    if (link->state == VERBS_LINK_READY && !link->base.is_abandoned) {
        link->owed_control = VERBS_RECORD_GOODBYE;
        verbs_link_post(link);
        verbs_resend_hurry(link);
    } else {
        verbs_link_break(link, UCS_ERR_CANCELED, "closed");
    }
}

void verbs_close_link(uct_link_t *base)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;
    bool unused;

    verbs_bulk_cancel(link, UCS_ERR_CANCELED);
    link->has_owner = false;
    link->discards = true;
    verbs_deliver_backlog(link, &unused);

    ucs_async_lock();
    verbs_lock(iface);
    bool is_dead = link->state == VERBS_LINK_DEAD;
    verbs_link_say_goodbye(link);
    verbs_unlock_async(iface);
    ucs_async_unlock();
    if (is_dead)
        free_link(link);
}

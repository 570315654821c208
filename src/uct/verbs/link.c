/*
 * The life of a link. However it ends, it breaks first, then drains while the adapter hands back
 * its buffers, and then the worker delivers what arrived, destroys it and tells its owner.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define DRAIN_NS (10 * UCS_NS_PER_MS)

verbs_link_t *verbs_link_create(verbs_iface_t *iface, uint64_t token, bool is_opener)
{
    verbs_link_t *link = malloc(sizeof(*link));

    if (link == NULL || !ucs_map_put(&iface->setup.links, token, is_opener, link)) {
        free(link);
        errno = ENOMEM;
        return NULL;
    }
    *link = (verbs_link_t){.base = {.iface = &iface->base, .netdev = iface->port->name},
                           .iface = iface,
                           .token = token,
                           .is_opener = is_opener,
                           .has_owner = is_opener,
                           .granted = VERBS_MIN_WINDOW};

    ucs_list_t *lists[] = {&link->handshake.node, &link->paths,
                           &link->served_paths,   &link->backlog,
                           &link->links,          &link->unposted,
                           &link->waiting,        &link->draining,
                           &link->attention,      &link->to_post,
                           &link->in_flight,      &link->senders,
                           &link->arriving,       NULL};
    ucs_list_init_all(lists);
    return link;
}

bool verbs_link_create_qp(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;
    struct ibv_qp_init_attr attributes = {.send_cq = iface->send_queue.cq,
                                          .recv_cq = iface->receive_queue.cq,
                                          .srq = iface->srq,
                                          .cap = {.max_send_wr = VERBS_LINK_DEPTH,
                                                  .max_send_sge = 1,
                                                  .max_inline_data = VERBS_MAX_INLINE}};

    /* Probes are writes of no bytes. */
    struct ibv_qp *qp =
        verbs_qp_create(iface->port, &attributes, IBV_ACCESS_REMOTE_WRITE, &link->end);
    if (qp == NULL)
        return false;

    verbs_lock(iface);
    link->qp = qp;
    link->max_inline = attributes.cap.max_inline_data;
    verbs_window_renew(link);
    link->told = link->granted;
    link->end.window = (uint8_t)link->granted;
    bool is_listed = ucs_map_put(&iface->by_qp, 0, qp->qp_num, link);
    verbs_unlock_async(iface);
    errno = ENOMEM;
    return is_listed;
}

void verbs_link_start(verbs_link_t *link, const verbs_end_t *remote)
{
    verbs_iface_t *iface = link->iface;
    uint64_t timeout_ns = iface->transport->base.settings->ib_connect_timeout_ns;
    uint64_t now = ucs_now_ns();

    link->peer_port = remote->port;
    verbs_lock(iface);
    if (link->state == VERBS_LINK_CONNECTING) {
        link->state = VERBS_LINK_READY;
        link->base.is_connected = true;
        link->window = (unsigned)ucs_size_clamp(remote->window, VERBS_MIN_WINDOW, VERBS_MAX_WINDOW);
        link->due_ns = now + verbs_probe_interval_ns(iface);
        iface->needs_tick |= ucs_list_is_empty(&iface->links);
        ucs_list_append(&iface->links, &link->links);
        if (link->is_opener) {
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
    verbs_enlist(&link->iface->attention, &link->attention);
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
    vsnprintf(link->why, sizeof(link->why), format, arguments);
    va_end(arguments);

    /* This ends a message that is half received. A peer that left still awaits our last ack. */
    if (link->state == VERBS_LINK_READY && !link->peer_left)
        ibv_modify_qp(link->qp, &error_state, IBV_QP_STATE);
    link->state = VERBS_LINK_DRAINING;
    link->due_ns = ucs_now_ns() + DRAIN_NS;
    ucs_list_detach(&link->links);
    ucs_list_detach(&link->unposted);
    ucs_list_append(&iface->draining, &link->draining);
    iface->needs_tick = true;
}

/* Async lock. Leaves only the struct, which the owner may still name. */
static void strip(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;

    ucs_list_detach(&link->handshake.node);
    ucs_map_remove(&iface->setup.links, link->token, link->is_opener);
    ucs_list_for_each_safe (path, &link->served_paths, verbs_path_t, node)
        verbs_path_destroy(path);
    verbs_neighbour_forget(link);

    verbs_lock(iface);
    link->state = VERBS_LINK_DEAD;
    verbs_window_release(link);
    ucs_list_detach(&link->links);
    ucs_list_detach(&link->unposted);
    ucs_list_detach(&link->waiting);
    ucs_list_detach(&link->draining);
    ucs_list_detach(&link->attention);
    ucs_list_detach(&link->arriving);
    if (link->qp != NULL) {
        ucs_map_remove(&iface->by_qp, 0, link->qp->qp_num);
        ibv_destroy_qp(link->qp);
        link->qp = NULL;
        /* Its number may be used again, so none of its completions may stay. */
        if (verbs_sends_reap(iface) > 0 && !ucs_list_is_empty(&iface->waiting))
            verbs_wake(iface);
    }
    verbs_link_release_sends(link);
    verbs_unlock_async(iface);
}

void verbs_link_destroy(verbs_link_t *link)
{
    strip(link);
    free(link);
}

static void finish(verbs_link_t *link)
{
    verbs_bulk_cancel(link, link->failure);
    ucs_async_lock();
    strip(link);
    /* A peer that is silent may have no route, and looking for one would hold the lock. */
    if (!link->peer_left && !link->is_closed && link->failure != UCS_ERR_ENDPOINT_TIMEOUT &&
        link->failure != UCS_ERR_UNREACHABLE)
        verbs_setup_reset(link);
    ucs_async_unlock();
    if (link->has_owner)
        uct_link_report_failure(&link->base, link->failure, link->why);
    else
        free(link);
}

/* A completion queue holds no more than one entry for each buffer. */
static unsigned receive_all(verbs_iface_t *iface)
{
    unsigned total = 0;
    unsigned count;

    while (total <= iface->receive_count && (count = verbs_receive(iface)) > 0)
        total += count;
    return total;
}

unsigned verbs_links_attend(verbs_iface_t *iface)
{
    unsigned count = 0;
    ucs_list_t turn;

    ucs_list_init(&turn);
    verbs_lock(iface);
    ucs_list_move_all(&turn, &iface->attention);
    while (!ucs_list_is_empty(&turn)) {
        verbs_link_t *link = ucs_container_of(ucs_list_pop(&turn), verbs_link_t, attention);
        bool has_drained = link->state == VERBS_LINK_DRAINED;

        verbs_unlock(iface);
        if (has_drained)
            count += receive_all(iface);
        count += verbs_deliver_backlog(link);

        bool is_stuck = !ucs_list_is_empty(&link->backlog);
        if (has_drained && !is_stuck) {
            finish(link);
            count++;
        }
        verbs_lock(iface);
        if (is_stuck)
            verbs_link_call_worker(link);
    }
    verbs_unlock(iface);
    return count;
}

ucs_status_t verbs_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                           char why[UCT_MAX_WHY])
{
    verbs_iface_t *iface = (verbs_iface_t *)base;

    if (!base->transport->ops.reaches(base, peer, why))
        return UCS_ERR_UNREACHABLE;

    ucs_async_lock();
    verbs_link_t *link =
        verbs_iface_prepare(iface) ? verbs_link_create(iface, ucs_random_id(), true) : NULL;
    if (link != NULL) {
        link->peer_id = peer->id;
        link->base.wire = peer->wire;
        link->peer_secret = peer->secret;
        memcpy(&link->peer, peer->address, sizeof(link->peer));
        verbs_handshake_start(&link->handshake, link, NULL);
        verbs_neighbour_watch(link);
        *result = &link->base;
    } else {
        snprintf(why, UCT_MAX_WHY, "cannot make its queues on %s: %s", iface->port->name,
                 verbs_error_text(errno));
        ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs is not used: %s", why);
    }
    ucs_async_unlock();
    return link != NULL ? UCS_OK : UCS_ERR_UNREACHABLE;
}

/* A peer posts nothing before it has our answer, and by then its link is listed. */
bool verbs_is_accepting(uct_iface_t *base, uint64_t peer_id)
{
    verbs_iface_t *iface = (verbs_iface_t *)base;
    bool found = false;

    verbs_lock(iface);
    ucs_list_for_each (link, &iface->arriving, verbs_link_t, arriving)
        found |= link->peer_id == peer_id;
    verbs_unlock(iface);
    return found;
}

void verbs_link_say_goodbye(verbs_link_t *link)
{
    link->discards = true;
    link->is_closed = true;
    ucs_list_detach(&link->waiting);
    if (link->state == VERBS_LINK_READY) {
        link->owed_control = VERBS_RECORD_GOODBYE;
        verbs_link_post(link);
    } else {
        verbs_link_break(link, UCS_ERR_CANCELED, "closed");
    }
}

void verbs_close_link(uct_link_t *base)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;

    verbs_bulk_cancel(link, UCS_ERR_CANCELED);
    link->has_owner = false;
    link->discards = true;
    verbs_deliver_backlog(link);

    ucs_async_lock();
    ucs_list_detach(&link->handshake.node);
    verbs_lock(iface);
    bool is_dead = link->state == VERBS_LINK_DEAD;
    verbs_link_say_goodbye(link);
    verbs_unlock_async(iface);
    ucs_async_unlock();
    if (is_dead)
        free(link);
}

/*
 * Connects the queue pairs of links and paths, on the async thread of both ends.
 *
 *   opener                                   peer
 *   REQUEST (its end), until answered  ->    connects a new queue pair; a repeat finds the same one
 *   connects its queue pair            <-    ACCEPT (its end), or REFUSE (why)
 *   a first record on the link         ->    offers the link to its worker
 *
 * An end whose queue pair failed says RESET, once, which spares the other its retries.
 *
 * The peer sends nothing before that record, since the opener would drop it. A request for a link
 * presents the worker's secret, and everything later the link's token. Other datagrams get no
 * answer.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <string.h>

#define FIRST_REPEAT_NS (20 * UCS_NS_PER_MS)
#define LAST_REPEAT_NS UCS_NS_PER_S

/* ---- The end that asks ---- */

void verbs_handshake_start(verbs_handshake_t *handshake, verbs_link_t *link, verbs_path_t *path)
{
    verbs_setup_t *setup = &link->iface->setup;
    uint64_t timeout_ns = link->iface->transport->base.settings->ib_connect_timeout_ns;

    *handshake = (verbs_handshake_t){
        .link = link,
        .path = path,
        .interval_ns = FIRST_REPEAT_NS,
        .deadline_ns = timeout_ns == UCS_TIME_INF ? UINT64_MAX : ucs_now_ns() + timeout_ns};
    ucs_list_append(&setup->handshakes, &handshake->node);
    ucs_timer_start(&setup->timer, 0);
}

static void give_up(verbs_handshake_t *handshake, const char *action, const char *cause)
{
    verbs_link_t *link = handshake->link;
    char why[UCT_MAX_WHY];

    snprintf(why, sizeof(why), "%s: %s", action, cause);
    ucs_list_detach(&handshake->node);
    if (handshake->path != NULL) {
        verbs_path_give_up(handshake->path, why);
        verbs_wake(link->iface);
        return;
    }
    verbs_lock(link->iface);
    verbs_link_break(link, UCS_ERR_UNREACHABLE, "%s", why);
    verbs_unlock_async(link->iface);
}

/* False if no more can be sent for the moment. */
static bool send_request(verbs_handshake_t *handshake, uint64_t now)
{
    verbs_link_t *link = handshake->link;
    verbs_path_t *path = handshake->path;
    verbs_datagram_t request = {.kind = VERBS_REQUEST,
                                .to_opener = !link->is_opener,
                                .hello.to = link->peer_id,
                                .token = link->token};

    if (path != NULL ? path->qp == NULL && !verbs_path_create_qp(path, false)
                     : link->qp == NULL && !verbs_link_create_qp(link)) {
        give_up(handshake, "cannot make a queue pair", verbs_error_text(errno));
        return true;
    }
    if (path != NULL) {
        request.path = path->serial;
        request.to_port = path->peer_port;
        request.end = path->end;
    } else {
        request.hello.secret = link->peer_secret;
        request.end = link->end;
    }

    if (!verbs_datagram_send(link->iface, &link->peer, &request)) {
        if (errno == EAGAIN)
            return false;
        give_up(handshake, "no route to the peer's port", ucs_errno_text(errno));
        return true;
    }
    /* Ranks that all call on one peer must not all come back at once. */
    handshake->next_ns = now + handshake->interval_ns + link->token % handshake->interval_ns;
    if (handshake->interval_ns < LAST_REPEAT_NS)
        handshake->interval_ns *= 2;
    return true;
}

void verbs_handshakes_repeat(ucs_timer_t *timer)
{
    verbs_setup_t *setup = ucs_container_of(timer, verbs_setup_t, timer);
    uint64_t now = ucs_now_ns();
    uint64_t next_ns = UINT64_MAX;

    ucs_list_for_each_safe (handshake, &setup->handshakes, verbs_handshake_t, node) {
        if (handshake->next_ns <= now && handshake->next_ns != 0 && handshake->deadline_ns <= now) {
            give_up(handshake, "no answer within UCX_IB_CONNECT_TIMEOUT",
                    "the peer is gone, or on another RDMA network or partition");
        } else if (handshake->next_ns <= now && !send_request(handshake, now)) {
            next_ns = now + UCS_NS_PER_MS;
            break;
        } else if (handshake->next_ns < next_ns) {
            next_ns = handshake->next_ns;
        }
    }
    if (!ucs_list_is_empty(&setup->handshakes))
        ucs_timer_start(timer, next_ns > now ? next_ns - now : 0);
}

static bool is_plausible(const verbs_end_t *end, const verbs_port_t *port)
{
    return end->mtu >= IBV_MTU_256 && end->mtu <= IBV_MTU_4096 && end->max_reads > 0 &&
           end->max_transfer >= VERBS_BOUNCE_SIZE && end->port < VERBS_MAX_PORTS &&
           verbs_fabric(&end->place) == port->fabric;
}

static verbs_handshake_t *find_handshake(verbs_link_t *link, uint32_t serial)
{
    verbs_handshake_t *handshake = serial == 0 ? &link->handshake : NULL;

    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->serial == serial)
            handshake = &path->handshake;
    }
    /* One that has ended, or has sent nothing yet, expects no answer. */
    if (handshake == NULL || ucs_list_is_empty(&handshake->node) || handshake->next_ns == 0)
        return NULL;
    return handshake;
}

static void take_answer(verbs_link_t *link, const verbs_datagram_t *answer)
{
    verbs_handshake_t *handshake = find_handshake(link, answer->path);
    char cause[sizeof(answer->why) + 1];

    if (handshake == NULL)
        return;

    verbs_path_t *path = handshake->path;
    if (answer->kind == VERBS_REFUSE) {
        snprintf(cause, sizeof(cause), "%.*s", (int)sizeof(answer->why), answer->why);
        give_up(handshake, "the peer cannot connect", cause);
        return;
    }
    if (!is_plausible(&answer->end, path != NULL ? path->port : link->iface->port))
        return;
    if (!verbs_qp_connect(path != NULL ? path->qp : link->qp, link->iface->transport,
                          path != NULL ? &path->end : &link->end, &answer->end)) {
        give_up(handshake, "cannot connect a queue pair", ucs_errno_text(errno));
        return;
    }

    ucs_list_detach(&handshake->node);
    if (path != NULL) {
        path->max_transfer = path->end.max_transfer < answer->end.max_transfer
                                 ? path->end.max_transfer
                                 : answer->end.max_transfer;
        path->state = VERBS_PATH_READY;
    } else {
        verbs_link_start(link, &answer->end);
    }
    verbs_wake(link->iface);
}

/* ---- The end that answers ---- */

/* With the end that was connected, or else the cause. */
static void answer(verbs_iface_t *iface, const verbs_datagram_t *request, const verbs_end_t *end,
                   const char *why)
{
    verbs_datagram_t reply = {.kind = end != NULL ? VERBS_ACCEPT : VERBS_REFUSE,
                              .to_opener = !request->to_opener,
                              .hello.to = request->hello.from,
                              .token = request->token,
                              .path = request->path};

    if (end != NULL)
        reply.end = *end;
    else
        snprintf(reply.why, sizeof(reply.why), "%s", why);
    /* If this is lost, the request comes again. */
    verbs_datagram_send(iface, &request->reply_to, &reply);
}

static void refuse_for_errno(verbs_iface_t *iface, const verbs_datagram_t *request)
{
    const char *why = verbs_error_text(errno);

    ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs: refused a connection on %s: %s", iface->port->name,
                 why);
    answer(iface, request, NULL, why);
}

static void accept_link(verbs_iface_t *iface, const verbs_datagram_t *request)
{
    ucs_wire_range_t theirs = ucs_hello_range(&request->hello);
    ucs_wire_t wire;

    if (!ucs_wire_agree(&theirs, &wire)) {
        ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs: refused a connection: %s",
                     ucs_wire_mismatch(&theirs).text);
        answer(iface, request, NULL, "it has no wire version in common with this process");
        return;
    }
    if (!is_plausible(&request->end, iface->port))
        return;
    if (iface->setup.is_closing) {
        answer(iface, request, NULL, "its worker was destroyed");
        return;
    }

    verbs_link_t *link =
        verbs_iface_prepare(iface) ? verbs_link_create(iface, request->token, false) : NULL;
    if (link == NULL || !verbs_link_create_qp(link) ||
        !verbs_qp_connect(link->qp, iface->transport, &link->end, &request->end)) {
        refuse_for_errno(iface, request);
        if (link != NULL)
            verbs_link_destroy(link);
        return;
    }
    link->peer_id = request->hello.from;
    link->base.wire = wire;
    link->peer = request->reply_to;
    verbs_link_start(link, &request->end);
    verbs_neighbour_watch(link);
    answer(iface, request, &link->end, NULL);
}

static void accept_path(verbs_link_t *link, const verbs_datagram_t *request)
{
    verbs_iface_t *iface = link->iface;
    const verbs_port_t *port = request->to_port < iface->transport->base.netdev_count
                                   ? &iface->transport->ports[request->to_port]
                                   : NULL;

    if (port == NULL || !is_plausible(&request->end, port)) {
        answer(iface, request, NULL, "it has no such port in that network");
        return;
    }

    /* There is one path between two ports: a newer one replaces one that failed. */
    ucs_list_for_each_safe (old, &link->served_paths, verbs_path_t, node) {
        if (old->port != port || old->peer_port != request->end.port)
            continue;
        if (old->serial == request->path)
            answer(iface, request, &old->end, NULL);
        if (old->serial >= request->path)
            return;
        verbs_path_destroy(old);
    }

    verbs_path_t *path =
        verbs_path_create(link, &link->served_paths, port, request->end.port, request->path);
    if (path != NULL && verbs_path_create_qp(path, true) &&
        verbs_qp_connect(path->qp, iface->transport, &path->end, &request->end)) {
        answer(iface, request, &path->end, NULL);
        return;
    }
    refuse_for_errno(iface, request);
    if (path != NULL)
        verbs_path_destroy(path);
}

void verbs_setup_reset(const verbs_link_t *link)
{
    verbs_datagram_t reset = {.kind = VERBS_RESET,
                              .to_opener = !link->is_opener,
                              .hello.to = link->peer_id,
                              .token = link->token};

    verbs_datagram_send(link->iface, &link->peer, &reset);
}

void verbs_setup_receive(verbs_iface_t *iface, const verbs_datagram_t *datagram)
{
    verbs_link_t *link = ucs_map_get(&iface->setup.links, datagram->token, datagram->to_opener);
    bool is_request = datagram->kind == VERBS_REQUEST;

    if (link == NULL) {
        if (is_request && datagram->path == 0 && !datagram->to_opener &&
            uct_iface_is_wanted_by(&iface->base, &datagram->hello))
            accept_link(iface, datagram);
    } else if (link->peer_id != datagram->hello.from || datagram->kind > VERBS_RESET) {
        return;
    } else if (datagram->kind == VERBS_RESET) {
        verbs_lock(iface);
        verbs_link_break(link, UCS_ERR_CONNECTION_RESET, "the peer's end of the link failed");
        verbs_unlock_async(iface);
    } else if (!is_request) {
        take_answer(link, datagram);
    } else if (datagram->path != 0) {
        accept_path(link, datagram);
    } else if (!link->is_opener) {
        answer(iface, datagram, &link->end, NULL);
    }
}

/*
 * Opens links, and connects and releases paths, on the async thread of both ends.
 *
 *   the end that asks                           its peer
 *   OPEN or REQUEST, until answered      ->     makes its end; a repeat finds the same one
 *   connects its queue pair              <-     ACCEPT (its end), REFUSE (why), or BUSY (no seat)
 *   a first record on the link           ->     offers the link to its worker
 *
 *   RELEASE, until answered              ->     destroys its end of the path, once that is unused
 *   destroys its own                     <-     RELEASED, as whenever an end destroys one
 *
 * An OPEN makes a link on datagrams, or else with its path for messages. The peer sends nothing
 * before the first record, since the opener would drop it.
 *
 * A request travels between the two ports that it is for, which shows that they reach each other.
 * Where they have no mailboxes, it is an RDMA CM request, and the answer accepts or rejects that.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>

#include <errno.h>

/* How often the peer must have answered elsewhere before its silence condemns a pair of ports. */
#define CONVINCING_PONGS 2

/* A message that describes this end of a path or, without one, of the link's datagrams. */
static verbs_control_t describe(verbs_link_t *link, const verbs_path_t *path,
                                verbs_control_kind_t kind)
{
    verbs_control_t message = verbs_control_for(link, kind);

    if (path != NULL) {
        message.serial = path->serial;
        message.purpose = path->purpose;
        message.mtu = path->mtu;
        message.from_port = path->port->index;
        message.end = path->end;
    } else {
        message.purpose = VERBS_FOR_DATAGRAMS;
        message.mtu = link->terms.mtu;
        message.end.qp_number = link->hub->ud.qp.qp->qp_num;
        message.end.link_number = link->entry->number;
    }
    if (kind == VERBS_OPEN)
        message.hello.secret = link->peer_secret;
    message.end.epoch = link->epoch;
    message.window = link->terms.first_window;
    return message;
}

static bool is_plausible(const verbs_control_t *message, const verbs_caller_t *caller)
{
    return message->mtu >= IBV_MTU_256 && message->mtu <= IBV_MTU_4096 &&
           (message->purpose == VERBS_FOR_DATAGRAMS || caller->request != NULL ||
            (message->end.max_reads > 0 && message->end.max_transfer >= VERBS_BOUNCE_SIZE));
}

static verbs_path_t *find_path(verbs_link_t *link, uint16_t serial)
{
    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->serial == serial)
            return path;
    }
    ucs_list_for_each (path, &link->served_paths, verbs_path_t, node) {
        if (path->serial == serial)
            return path;
    }
    return NULL;
}

/* ---- The end that asks ---- */

void verbs_setup_open(verbs_link_t *link)
{
    verbs_control_t open = describe(link, NULL, VERBS_OPEN);

    verbs_control_send(link, &open);
}

/* A link that gets no path for its messages stays on datagrams, if it has those. */
static void give_up(verbs_path_t *path, bool is_for_good, const char *action, const char *cause)
{
    verbs_link_t *link = path->link;
    char why[UCT_MAX_WHY];

    snprintf(why, sizeof(why), "%s: %s", action, cause);
    if (path->purpose != VERBS_FOR_MESSAGES) {
        verbs_path_avoid(path, is_for_good, why);
        verbs_path_fail(path, why);
    } else if (link->dial != NULL) {
        verbs_link_fail(link, UCS_ERR_UNREACHABLE, why);
    } else {
        verbs_path_fail(path, why);
    }
}

static bool is_on_links_ports(const verbs_path_t *path)
{
    return path->port == path->link->hub->port && path->peer.port == path->link->peer.port;
}

static verbs_control_t request_for(verbs_path_t *path)
{
    return describe(path->link, path, path->link->dial != NULL ? VERBS_OPEN : VERBS_REQUEST);
}

static void send_request(verbs_path_t *path, unsigned round)
{
    bool is_proven = is_on_links_ports(path);

    verbs_control_try_mtus(path->port, &path->peer, request_for(path), is_proven ? 0 : round);
    if (!is_proven && round > 0)
        verbs_control_say(path->link, VERBS_PING, 0);
}

static void take_acceptance(verbs_path_t *path, const verbs_control_t *answer)
{
    verbs_link_t *link = path->link;

    if (!(path->port->by_cm
              ? verbs_cm_complete(&path->cm, path->port, &path->qp, answer)
              : verbs_qp_connect(&path->qp, path->port, &path->peer.place,
                                 (enum ibv_mtu)answer->mtu, &path->end, &answer->end))) {
        give_up(path, true, "cannot connect a queue pair", ucs_errno_text(errno));
        return;
    }
    ucs_timer_stop(&path->retry.timer);
    path->max_transfer = (uint32_t)ucs_size_min(path->end.max_transfer, answer->end.max_transfer);
    path->epoch = answer->end.epoch;

    /* The worker may have given up on it meanwhile. */
    verbs_path_state_t connecting = VERBS_PATH_CONNECTING;
    atomic_compare_exchange_strong(&path->state, &connecting, VERBS_PATH_READY);
    if (link->dial != NULL) {
        verbs_link_start(link, answer);
    } else if (path->purpose == VERBS_FOR_MESSAGES) {
        verbs_lock(link->iface);
        link->wants_switch = true;
        verbs_link_call_worker(link);
        verbs_unlock_async(link->iface);
    }
    uct_iface_wake(&link->iface->base);
}

/* With a path of NULL, it answers the OPEN of a link on datagrams. */
static void take_answer(verbs_link_t *link, verbs_path_t *path, const verbs_control_t *answer)
{
    bool is_sound = is_plausible(answer, &(verbs_caller_t){0}) &&
                    answer->mtu <= (path != NULL ? path->mtu : link->terms.mtu);
    char cause[sizeof(answer->why) + 1];

    if (answer->kind == VERBS_ACCEPT) {
        if (is_sound && path != NULL) {
            take_acceptance(path, answer);
        } else if (is_sound && answer->mtu == link->terms.mtu) {
            verbs_link_start(link, answer);
            uct_iface_wake(&link->iface->base);
        }
        return;
    }
    snprintf(cause, sizeof(cause), "%.*s", (int)sizeof(answer->why), answer->why);
    if (path != NULL) {
        give_up(path, answer->kind != VERBS_BUSY, "the peer cannot connect", cause);
        return;
    }
    verbs_lock(link->iface);
    verbs_link_break(link, UCS_ERR_UNREACHABLE, "the peer cannot connect: %s", cause);
    verbs_unlock_async(link->iface);
}

static void cm_has_failed(verbs_path_t *path, const char *why)
{
    if (path->link->dial != NULL)
        verbs_dial_try_next(path->link, why);
    else
        give_up(path, true, "RDMA CM cannot connect", why);
}

static void ask_by_cm(verbs_path_t *path)
{
    if (!verbs_path_create_qp(path)) {
        give_up(path, true, "cannot make a queue pair", verbs_error_text(errno));
        return;
    }

    verbs_control_t request = request_for(path);
    if (!verbs_cm_ask(&path->cm, &path->end, path->qp.qp->srq != NULL, &request))
        cm_has_failed(path, ucs_errno_text(errno));
}

static void handle_cm_answer(verbs_path_t *path, const verbs_cm_event_t *event)
{
    verbs_link_t *link = path->link;
    unsigned kind = event->length > 0 ? event->message.kind : VERBS_PING;
    bool was_rejected = event->type == RDMA_CM_EVENT_REJECTED;

    if (was_rejected && kind == VERBS_GONE) {
        verbs_link_fail(link, UCS_ERR_CONNECTION_RESET, "its worker was destroyed");
    } else if (was_rejected ? kind == VERBS_REFUSE || kind == VERBS_BUSY : kind == VERBS_ACCEPT) {
        take_answer(link, path, &event->message);
    } else {
        if (link->dial != NULL && verbs_cm_found_nobody(event))
            verbs_dial_take_verdict(link, false);
        if (link->dial == NULL || link->state == VERBS_LINK_CONNECTING)
            cm_has_failed(path, rdma_event_str(event->type));
    }
}

static void handle_cm(verbs_cm_t *cm, const verbs_cm_event_t *event)
{
    verbs_path_t *path = ucs_container_of(cm, verbs_path_t, cm);

    if (path->state != VERBS_PATH_CONNECTING) {
        if (event->type != RDMA_CM_EVENT_ESTABLISHED && event->type != RDMA_CM_EVENT_TIMEWAIT_EXIT)
            verbs_path_fail(path, rdma_event_str(event->type));
    } else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
        ask_by_cm(path);
    } else {
        handle_cm_answer(path, event);
    }
}

/* The link's own ports are known to work, so silence there means a peer that is slow or stopped. */
static bool is_out_of_reach(const verbs_path_t *path)
{
    return path->retry.round >= VERBS_QUICK_ROUNDS && !is_on_links_ports(path) &&
           (path->port->by_cm ? path->qp.qp == NULL
                              : (uint8_t)(path->link->pongs - path->pongs) >= CONVINCING_PONGS);
}

static void repeat_request(ucs_timer_t *timer)
{
    verbs_path_t *path = ucs_container_of(timer, verbs_path_t, retry.timer);
    unsigned round = path->retry.round;

    if (is_out_of_reach(path)) {
        give_up(path, true, "no answer", "the peer's port is on another network");
    } else if (!verbs_retry_again(&path->retry, path->link)) {
        give_up(path, true, "no answer within UCX_IB_CONNECT_TIMEOUT",
                "the peer is gone, or on another RDMA network or partition");
    } else if (path->port->by_cm) {
        if (round == 0 && !verbs_cm_resolve(&path->cm, path->port, &path->peer.place,
                                            (uint16_t)path->peer.number, RDMA_PS_TCP))
            cm_has_failed(path, ucs_errno_text(errno));
    } else if (round == 0 && !verbs_path_create_qp(path)) {
        give_up(path, true, "cannot make a queue pair", verbs_error_text(errno));
    } else {
        send_request(path, round);
    }
}

void verbs_setup_request(verbs_path_t *path)
{
    const verbs_link_t *link = path->link;

    path->mtu = is_on_links_ports(path)
                    ? link->terms.mtu
                    : (uint8_t)ucs_size_clamp(path->peer.mtu, IBV_MTU_256, path->port->mtu);
    path->pongs = link->pongs;
    path->cm.handle = handle_cm;
    verbs_retry_start(&path->retry, link->iface, repeat_request);
}

static void repeat_release(ucs_timer_t *timer)
{
    verbs_path_t *path = ucs_container_of(timer, verbs_path_t, retry.timer);

    if (!path->port->by_cm && verbs_retry_again(&path->retry, path->link))
        verbs_control_say(path->link, VERBS_RELEASE, path->serial);
    else
        verbs_path_destroy(path);
}

void verbs_setup_release(verbs_path_t *path)
{
    path->state = VERBS_PATH_RELEASING;
    verbs_retry_start(&path->retry, path->link->iface, repeat_release);
}

/* ---- The end that answers ---- */

static void refuse_for_errno(verbs_caller_t *caller, const verbs_control_t *request)
{
    const char *why = verbs_error_text(errno);

    ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs: refused a connection on %s: %s", caller->port->name,
                 why);
    verbs_control_answer(caller, request, VERBS_REFUSE, why);
}

/* If this is lost, the request comes again. */
static void send_acceptance(verbs_link_t *link, const verbs_path_t *path, verbs_caller_t *caller,
                            const verbs_control_t *request)
{
    verbs_control_t answer = describe(link, path, VERBS_ACCEPT);

    if (!caller->port->by_cm)
        verbs_mailbox_send_to(caller->port, &request->reply_to, &answer);
}

static verbs_site_t site_of(const verbs_caller_t *caller, const verbs_control_t *request)
{
    return caller->port->by_cm ? (verbs_site_t){.port = request->from_port, .by_cm = true}
                               : request->reply_to;
}

/* NULL, with errno, if it cannot be made. */
static verbs_path_t *make_path(verbs_link_t *link, const verbs_caller_t *caller,
                               const verbs_control_t *request)
{
    verbs_site_t peer = site_of(caller, request);
    verbs_path_t *path =
        verbs_path_create(link, caller->port, &peer, request->purpose, request->serial);

    if (path == NULL)
        return NULL;
    path->mtu = (uint8_t)ucs_size_min(request->mtu, caller->port->mtu);
    if (!verbs_path_create_qp(path) ||
        (!caller->port->by_cm &&
         !verbs_qp_connect(&path->qp, path->port, &peer.place, (enum ibv_mtu)path->mtu, &path->end,
                           &request->end))) {
        verbs_path_destroy(path);
        return NULL;
    }
    path->state = VERBS_PATH_READY;
    return path;
}

/* False, with errno, if the peer cannot be told. */
static bool accept_first(verbs_link_t *link, verbs_path_t *path, verbs_caller_t *caller,
                         const verbs_control_t *request)
{
    if (path == NULL || caller->request == NULL) {
        send_acceptance(link, path, caller, request);
        return true;
    }

    verbs_control_t answer = describe(link, path, VERBS_ACCEPT);
    path->cm = (verbs_cm_t){caller->request, handle_cm};
    if (!verbs_cm_accept(&path->cm, path->port, &path->qp, &answer)) {
        path->cm.id = NULL;
        return false;
    }
    caller->request->context = &path->cm;
    caller->request = NULL;
    return true;
}

static bool is_sound_open(const verbs_iface_t *iface, const verbs_caller_t *caller,
                          const verbs_control_t *open)
{
    unsigned modes = iface->transport->process.modes;

    if (!is_plausible(open, caller))
        return false;
    return open->purpose == VERBS_FOR_DATAGRAMS
               ? (modes & VERBS_MODE_DATAGRAMS) && !caller->port->by_cm &&
                     open->mtu <= caller->port->mtu
               : (modes & VERBS_MODE_CONNECTED) && open->purpose == VERBS_FOR_MESSAGES &&
                     open->serial % 2 == 1;
}

void verbs_setup_accept_link(verbs_iface_t *iface, verbs_caller_t *caller,
                             const verbs_control_t *open)
{
    ucs_wire_range_t theirs = ucs_hello_range(&open->hello);
    verbs_site_t peer = site_of(caller, open);
    verbs_path_t *path = NULL;
    ucs_wire_t wire;

    theirs.features &= iface->base.worker.features;
    if (!ucs_wire_agree(&theirs, &wire)) {
        ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs: refused a connection: %s",
                     ucs_wire_mismatch(&theirs).text);
        verbs_control_answer(caller, open, VERBS_REFUSE,
                             "it has no wire version in common with this process");
        return;
    }
    if (!is_sound_open(iface, caller, open))
        return;

    verbs_link_t *link = verbs_link_create(iface, open->token, false);
    if (link == NULL) {
        refuse_for_errno(caller, open);
        return;
    }
    link->terms.peer_id = open->hello.from;
    link->terms.peer_process = open->from;
    link->base.wire = wire;
    link->terms.modes =
        open->purpose == VERBS_FOR_DATAGRAMS
            ? VERBS_MODE_DATAGRAMS | (iface->transport->process.modes & open->from.modes)
            : VERBS_MODE_CONNECTED;
    if (verbs_link_settle(link, caller->port, &peer, ucs_size_min(open->mtu, caller->port->mtu)) &&
        (verbs_link_has_datagrams(link) || (path = make_path(link, caller, open)) != NULL)) {
        verbs_link_start(link, open);
        verbs_neighbour_watch(link, &peer.place);
        if (accept_first(link, path, caller, open))
            return;
    }
    refuse_for_errno(caller, open);
    verbs_link_destroy(link);
}

/* There is one path for each purpose between two ports. False if the old one has to stay. */
static bool make_way(verbs_link_t *link, const verbs_caller_t *caller,
                     const verbs_control_t *request)
{
    ucs_list_for_each_safe (old, &link->served_paths, verbs_path_t, node) {
        if (verbs_path_is_ours(old) || old->purpose != request->purpose ||
            old->port != caller->port || old->peer.port != request->from_port)
            continue;
        if ((int16_t)(request->serial - old->serial) < 0 || !verbs_path_retire(old))
            return false;
    }
    return true;
}

static bool may_ask_for(const verbs_link_t *link, const verbs_caller_t *caller,
                        const verbs_control_t *request)
{
    return is_plausible(request, caller) && request->serial != 0 &&
           request->serial % 2 != link->entry->is_opener &&
           (request->purpose < VERBS_MAX_FLOWS ||
            (request->purpose == VERBS_FOR_MESSAGES && verbs_link_has_datagrams(link) &&
             !link->entry->is_opener && caller->port == link->hub->port &&
             request->from_port == link->peer.port));
}

static void accept_path(verbs_link_t *link, verbs_caller_t *caller, const verbs_control_t *request)
{
    verbs_lock(link->iface);
    bool is_ready = link->state == VERBS_LINK_READY && may_ask_for(link, caller, request);
    bool has_seat = is_ready && verbs_seat_take(link);
    verbs_unlock_async(link->iface);

    if (!is_ready)
        return;
    if (!has_seat || !make_way(link, caller, request)) {
        verbs_control_answer(caller, request, VERBS_BUSY, "it is at its limit, UCX_RC_MAX_NUM_EPS");
        return;
    }

    verbs_path_t *path = make_path(link, caller, request);
    if (path != NULL && accept_first(link, path, caller, request))
        return;
    refuse_for_errno(caller, request);
    if (path != NULL)
        verbs_path_destroy(path);
}

void verbs_setup_receive(verbs_link_t *link, verbs_caller_t *caller, const verbs_control_t *message)
{
    verbs_path_t *path = find_path(link, message->serial);

    switch (message->kind) {
    case VERBS_OPEN:
    case VERBS_REQUEST:
        if (path != NULL
                ? !verbs_path_is_ours(path)
                : message->serial == 0 && !link->entry->is_opener && verbs_link_has_datagrams(link))
            send_acceptance(link, path, caller, message);
        else if (path == NULL && message->kind == VERBS_REQUEST)
            accept_path(link, caller, message);
        break;
    case VERBS_ACCEPT:
    case VERBS_REFUSE:
    case VERBS_BUSY:
        if (path != NULL ? path->state == VERBS_PATH_CONNECTING && path->qp.qp != NULL
                         : message->serial == 0 && link->dial != NULL && link->hub != NULL &&
                               verbs_link_has_datagrams(link))
            take_answer(link, path, message);
        else if (path == NULL && message->serial != 0 && message->kind == VERBS_ACCEPT)
            verbs_control_say(link, VERBS_RELEASED, message->serial);
        break;
    case VERBS_RELEASE:
    case VERBS_RELEASED:
        if (path != NULL)
            verbs_path_retire(path);
        else if (message->kind == VERBS_RELEASE)
            verbs_control_say(link, VERBS_RELEASED, message->serial);
        break;
    default:
        break;
    }
}

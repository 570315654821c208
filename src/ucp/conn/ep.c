#include <ucp/conn/ep.h>

#include <ucs/sys/fd.h>

#include <stdlib.h>

static uint64_t pair_scope(const ucp_peer_t *peer, uint64_t pair_id)
{
    return pair_id & UCP_PAIR_SOCKET ? 0 : peer->id;
}

ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, const ucp_peer_t *peer, uint64_t pair_id)
{
    return ucs_map_get(&ucp_conns(worker)->eps_by_pair, pair_scope(peer, pair_id), pair_id);
}

bool ucp_pair_is_ahead(const ucp_peer_t *peer, uint64_t pair_id)
{
    if (pair_id & UCP_PAIR_SOCKET)
        return false;
    return pair_id & UCP_PAIR_LOOP ? pair_id - UCP_PAIR_LOOP >= peer->loop_pairs_made
                                   : pair_id > peer->pairs_made;
}

static bool take_pair(ucp_ep_t *ep, uint64_t pair_id)
{
    if (!ucs_map_put(&ucp_conns(ep->worker)->eps_by_pair, pair_scope(ep->peer, pair_id), pair_id,
                     ep))
        return false;
    ep->pair_id = pair_id;
    return true;
}

static void leave_pair(ucp_ep_t *ep)
{
    ucs_map_t *pairs = &ucp_conns(ep->worker)->eps_by_pair;
    uint64_t scope = pair_scope(ep->peer, ep->pair_id);

    if (ucs_map_get(pairs, scope, ep->pair_id) == ep)
        ucs_map_remove(pairs, scope, ep->pair_id);
}

ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, ucp_peer_t *peer, uint64_t pair_id)
{
    ucp_conns_t *conns = ucp_conns(worker);
    ucp_ep_t *ep =
        ucp_parts_alloc(worker->context, UCP_IN_EP, sizeof(*ep), offsetof(ucp_ep_t, parts));

    if (ep == NULL)
        return NULL;
    ep->conn = &ucp_no_conn;
    ep->worker = worker;
    ep->peer = peer;
    do {
        ep->id = ++conns->last_ep_id & INT32_MAX;
    } while (ep->id == 0 || ucp_ep_by_id(worker, ep->id) != NULL);
    if (!ucs_map_put(&conns->eps_by_id, 0, ep->id, ep) || !take_pair(ep, pair_id)) {
        ucs_map_remove(&conns->eps_by_id, 0, ep->id);
        free(ep);
        return NULL;
    }
    ucs_list_init_all(
        (ucs_list_t *[]){&ep->ops, &ep->event.link, &ep->in_conn, &ep->in_spare, NULL});
    ucs_list_append(&conns->eps, &ep->in_worker);
    if (peer != NULL)
        peer->ep_count++;
    UCP_PARTS_CALL(worker->context, ep_init, ep);
    return ep;
}

void ucp_ep_set_handler(ucp_ep_t *ep, ucp_err_handler_t handler)
{
    if (ep->peer != NULL)
        ep->peer->handled_eps += (size_t)(handler.cb != NULL) - (ep->on_error.cb != NULL);
    ep->on_error = handler;
}

ucs_status_t ucp_ep_open(ucp_ep_t *ep, ucp_peer_t *peer, const void *address)
{
    ep->address = malloc(ucp_packed_length(address));
    if (ep->address == NULL)
        return ucs_report_errno("create an endpoint");
    memcpy(ep->address, address, ucp_packed_length(address));
    if (ep->peer == NULL) {
        peer->ep_count++;
        peer->handled_eps += ep->on_error.cb != NULL;
    }
    ep->peer = peer;
    /* A client may have begun to close before it knew its peer. */
    peer->open_eps += !ucp_ep_is_closing(ep);
    ucp_peer_tell_closed(peer, peer->open_eps == 0);
    return UCS_OK;
}

void ucp_ep_bind(ucp_ep_t *ep, ucp_conn_t *conn)
{
    ep->conn = conn;
    ucs_list_append(&conn->eps, &ep->in_conn);
    conn->user_eps += ep->is_users;
    conn->had_user_eps |= ep->is_users;
}

void ucp_ep_unbind(ucp_ep_t *ep)
{
    ucp_conn_t *conn = ep->conn;

    if (conn == &ucp_no_conn)
        return;
    ep->conn = &ucp_no_conn;
    ucs_list_detach(&ep->in_conn);
    conn->user_eps -= ep->is_users;
    conn->is_pinned |= ep->asked_for_reply && conn->link != NULL;
    if (ep->is_users && conn->user_eps == 0)
        ucp_conn_mark_busy(conn);
}

void ucp_ep_free(ucp_ep_t *ep)
{
    ucp_peer_t *peer = ep->peer;

    UCP_PARTS_CALL(ep->worker->context, ep_cleanup, ep);
    ucp_ep_unbind(ep);
    leave_pair(ep);
    ucs_map_remove(&ucp_conns(ep->worker)->eps_by_id, 0, ep->id);
    ucp_ep_set_handler(ep, (ucp_err_handler_t){0});
    ucs_list_remove(&ep->in_worker);
    ucs_list_remove(&ep->event.link);
    ucs_list_remove(&ep->in_spare);
    if (peer != NULL) {
        peer->ep_count--;
        ucp_peer_free_if_unused(ep->worker, peer);
    }
    free(ep->address);
    free(ep);
}

void ucp_ep_make_spare(ucp_ep_t *ep)
{
    if (!ucs_list_is_empty(&ep->in_spare))
        return;
    leave_pair(ep);
    ucs_list_append(&ep->peer->spare_eps, &ep->in_spare);
}

/* The application may still hold a spare, and it still leads to the same worker. */
ucp_ep_t *ucp_ep_create_for_peer(ucp_conn_t *conn, uint64_t pair_id)
{
    ucp_ep_t *ep = ucs_list_first(&conn->peer->spare_eps, ucp_ep_t, in_spare);

    if (ep == NULL || ucp_ep_is_closing(ep))
        ep = ucp_ep_new(conn->worker, conn->peer, pair_id);
    else if (!take_pair(ep, pair_id))
        return NULL;
    if (ep == NULL)
        return NULL;
    ucs_list_detach(&ep->in_spare);
    if (ep->conn == &ucp_no_conn)
        ucp_ep_bind(ep, conn);
    ucs_list_detach(&ep->event.link);
    ep->status = UCS_OK;
    ep->pair_status = UCS_OK;
    return ep;
}

ucs_status_t ucp_ep_connect(ucp_ep_t *ep)
{
    ep->lost_nothing = false;
    if (ep->status != UCS_OK || ep->conn != &ucp_no_conn)
        return ep->status != UCS_OK ? ep->status : ep->conn->was_used ? ep->conn->status : UCS_OK;

    ucp_conn_t *conn = ucp_conn_find(ep->worker, ep->peer, ep->address);
    if (conn == NULL) {
        conn = ucp_conn_create(ep->worker);
        if (conn == NULL)
            return ucs_report_errno("connect an endpoint");
        ucp_conn_connect(conn, ep->peer, ep->address);
    }
    ucp_ep_bind(ep, conn);
    return UCS_OK;
}

ucp_op_t *ucp_ep_start_op(ucp_ep_t *ep, const ucp_op_class_t *class, const void *address,
                          size_t count, const ucp_request_param_t *param, ucs_status_ptr_t *result)
{
    ucp_request_t *request =
        ucp_request_get(ep->worker, param, UCP_REQUEST_SEND, UCP_REQUEST_POSTING);
    bool for_sending = class->role == UCP_ROLE_SEND;
    ucs_status_t status = UCS_ERR_NO_MEMORY;

    /* The driver was asked a moment ago, and only ucp_buffer_init_any takes that answer. */
    if (request != NULL)
        status = ucp_detects_devices
                     ? ucp_buffer_init_any(&request->buffer, address, count, param, for_sending)
                     : ucp_buffer_init(&request->buffer, address, count, param, for_sending);
    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    if (status != UCS_OK) {
        *result = ucp_request_refuse(request, status);
        return NULL;
    }

    ucp_op_t *op = ucp_op_init(request, class, ep->conn, ep);
    op->must_end_at_once = ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    return op;
}

void ucp_ep_take_params(ucp_ep_t *ep, const ucp_ep_params_t *params)
{
    uint64_t given = params->field_mask;

    if (given & UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
        ep->error_mode = params->err_mode;
    if (given & UCP_EP_PARAM_FIELD_ERR_HANDLER)
        ucp_ep_set_handler(ep, params->err_handler);
    /* In UCX the two are one value, so programs expect either to stand in for the other. */
    if (given & UCP_EP_PARAM_FIELD_USER_DATA)
        ep->user_data = params->user_data;
    else if ((given & UCP_EP_PARAM_FIELD_ERR_HANDLER) && params->err_handler.arg != NULL)
        ep->user_data = params->err_handler.arg;
    if (given & UCP_EP_PARAM_FIELD_NAME)
        ucp_set_name(ep->name, params->name, ep);
}

const ucp_lane_t *ucp_ep_lane(const ucp_ep_t *ep)
{
    uct_peer_t unused;

    if (ep->conn->lane != NULL || ep->address == NULL)
        return ep->conn->lane;
    return ucp_lane_choose(ep->worker, ep->address, 0, &unused, NULL);
}

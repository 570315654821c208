#include <ucp/conn/ep.h>

#include <ucs/sys/fd.h>

#include <stdlib.h>

static uint64_t pair_scope(const ucp_peer_t *peer, uint64_t pair_id)
{
    return pair_id & UCP_PAIR_SOCKET ? 0 : peer->id;
}

static inline ucs_index_key_t pair_of(const void *object)
{
    const ucp_ep_t *ep = object;

    return (ucs_index_key_t){pair_scope(ep->peer, ep->pair_id), ep->pair_id};
}

static inline ucs_index_key_t id_of(const void *ep)
{
    return (ucs_index_key_t){0, ((const ucp_ep_t *)ep)->id};
}

/* One peer may name an endpoint to another. */
static ucp_ep_t *woken(ucp_ep_t *ep)
{
    return ep != NULL && (ep->conn != &ucp_no_conn || ucp_peer_wake(ep->peer)) ? ep : NULL;
}

ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, const ucp_peer_t *peer, uint64_t pair_id)
{
    return woken(ucs_index_get(&ucp_conns(worker)->eps_by_pair, pair_of, pair_scope(peer, pair_id),
                               pair_id));
}

ucp_ep_t *ucp_ep_by_id(const ucp_worker_t *worker, uint32_t id)
{
    return woken(ucs_index_get(&ucp_conns(worker)->eps_by_id, id_of, 0, id));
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
    ep->pair_id = pair_id;
    return ucs_index_put(&ucp_conns(ep->worker)->eps_by_pair, pair_of, ep);
}

static void leave_pair(ucp_ep_t *ep)
{
    ucs_index_remove(&ucp_conns(ep->worker)->eps_by_pair, pair_of, ep);
}

static bool make_parts(ucp_ep_t *ep)
{
    void **parts =
        ucp_parts_alloc(ep->worker->context, UCP_IN_EP, UCP_PART_COUNT * sizeof(*parts), 0);

    if (parts == NULL)
        return false;
    ep->parts = parts;
    UCP_PARTS_CALL(ep->worker->context, ep_init, ep);
    return true;
}

static bool has_own_parts(const ucp_ep_t *ep)
{
    return ep->parts != ucp_conns(ep->worker)->blank_ep_parts;
}

void ucp_ep_shed_parts(ucp_ep_t *ep)
{
    const ucp_part_t *const *parts = ep->worker->context->parts;
    ucp_conns_t *conns = ucp_conns(ep->worker);

    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        if (parts[id]->ep_let_go != NULL && !parts[id]->ep_let_go(ep))
            return;
    }
    if (conns->blank_ep_parts == NULL)
        conns->blank_ep_parts = ep->parts;
    else
        free(ep->parts);
    ep->parts = conns->blank_ep_parts;
}

bool ucp_ep_regain_parts(ucp_ep_t *ep)
{
    return has_own_parts(ep) || make_parts(ep);
}

ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, ucp_peer_t *peer, uint64_t pair_id)
{
    ucp_conns_t *conns = ucp_conns(worker);
    ucp_ep_t *ep = calloc(1, sizeof(*ep));

    if (ep == NULL)
        return NULL;
    ep->conn = &ucp_no_conn;
    ep->worker = worker;
    ep->peer = peer;
    do {
        ep->id = ++conns->last_ep_id & INT32_MAX;
    } while (ep->id == 0 || ucs_index_get(&conns->eps_by_id, id_of, 0, ep->id) != NULL);
    if (!make_parts(ep) || !ucs_index_put(&conns->eps_by_id, id_of, ep) ||
        !take_pair(ep, pair_id)) {
        ucs_index_remove(&conns->eps_by_id, id_of, ep);
        free(ep->parts);
        free(ep);
        return NULL;
    }
    ucs_list_init_all(&ep->ops, &ep->event.link, &ep->in_conn, &ep->in_spare);
    if (peer != NULL)
        peer->ep_count++;
    return ep;
}

void ucp_ep_set_handler(ucp_ep_t *ep, ucp_err_handler_t handler)
{
    if (ep->peer != NULL)
        ep->peer->handled_eps += (uint32_t)(handler.cb != NULL) - (ep->on_error.cb != NULL);
    ep->on_error = handler;
}

ucs_status_t ucp_ep_open(ucp_ep_t *ep, ucp_peer_t *peer, const void *address)
{
    ep->address = ucp_address_keep(peer, address);
    if (ep->address == NULL)
        return ucs_report_errno("create an endpoint");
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
    conn->lasting.had_user_eps |= ep->is_users;
}

void ucp_ep_unbind(ucp_ep_t *ep)
{
    ucp_conn_t *conn = ep->conn;

    if (conn == &ucp_no_conn)
        return;
    ep->conn = &ucp_no_conn;
    ucs_list_detach(&ep->in_conn);
    conn->user_eps -= ep->is_users;
    conn->lasting.is_pinned |= ep->asked_for_reply && conn->link != NULL;
    if (ep->is_users && conn->user_eps == 0)
        ucp_conn_mark_busy(conn);
}

void ucp_ep_free(ucp_ep_t *ep)
{
    ucp_peer_t *peer = ep->peer;

    UCP_PARTS_CALL(ep->worker->context, ep_cleanup, ep);
    ucp_ep_unbind(ep);
    leave_pair(ep);
    ucs_index_remove(&ucp_conns(ep->worker)->eps_by_id, id_of, ep);
    ucp_ep_set_handler(ep, (ucp_err_handler_t){0});
    ucs_list_remove(&ep->event.link);
    ucs_list_remove(&ep->in_spare);
    if (peer != NULL) {
        peer->ep_count--;
        ucp_peer_free_if_unused(ep->worker, peer);
    }
    ucp_address_release(ep->address);
    if (has_own_parts(ep))
        free(ep->parts);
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
    if (ep->conn == &ucp_no_conn && !ucp_peer_wake(ep->peer))
        return ucs_report_errno("connect an endpoint");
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
        ep->error_mode = (uint8_t)params->err_mode;
    if (given & UCP_EP_PARAM_FIELD_ERR_HANDLER)
        ucp_ep_set_handler(ep, params->err_handler);
    /* In UCX the two are one value, so programs expect either to stand in for the other. */
    if (given & UCP_EP_PARAM_FIELD_USER_DATA)
        ep->user_data = params->user_data;
    else if ((given & UCP_EP_PARAM_FIELD_ERR_HANDLER) && params->err_handler.arg != NULL)
        ep->user_data = params->err_handler.arg;
    if (given & UCP_EP_PARAM_FIELD_NAME)
        ucp_set_name(ucp_ep_labels(ep)->name, params->name, ep);
}

const ucp_lane_t *ucp_ep_lane(const ucp_ep_t *ep)
{
    uct_peer_t unused;

    ucp_peer_wake(ep->peer);
    if (ep->conn->lane != NULL || ep->address == NULL)
        return ep->conn->lane;
    return ucp_lane_choose(ep->worker, ep->address, 0, &unused, NULL);
}

/* Creating, connecting and describing endpoints. */
#include <ucp/conn/ep.h>

#include <ucp/stream/stream.h>
#include <ucp/wireup/cm.h>
#include <ucs/sys/fd.h>

#include <inttypes.h>
#include <stdlib.h>

static uint64_t pair_scope(const ucp_peer_t *peer, uint64_t pair_id)
{
    return pair_id & UCP_PAIR_SOCKET ? 0 : peer->id;
}

ucp_ep_t *ucp_ep_find(const ucp_conn_t *conn, uint64_t pair_id)
{
    return ucs_map_get(&conn->worker->pairs, pair_scope(conn->peer, pair_id), pair_id);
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
    if (!ucs_map_put(&ep->worker->pairs, pair_scope(ep->peer, pair_id), pair_id, ep))
        return false;
    ep->pair_id = pair_id;
    return true;
}

void ucp_ep_leave_pair(ucp_ep_t *ep)
{
    ucs_map_t *pairs = &ep->worker->pairs;
    uint64_t scope = pair_scope(ep->peer, ep->pair_id);

    if (ucs_map_get(pairs, scope, ep->pair_id) == ep)
        ucs_map_remove(pairs, scope, ep->pair_id);
}

ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, ucp_peer_t *peer, uint64_t pair_id)
{
    ucp_ep_t *ep = calloc(1, sizeof(*ep));

    if (ep == NULL)
        return NULL;
    ep->conn = &ucp_no_conn;
    ep->worker = worker;
    ep->peer = peer;
    do {
        ep->rma.id = ++worker->last_ep_id & INT32_MAX;
    } while (ep->rma.id == 0 || ucs_map_get(&worker->eps_by_id, 0, ep->rma.id) != NULL);
    if (!ucs_map_put(&worker->eps_by_id, 0, ep->rma.id, ep) || !take_pair(ep, pair_id)) {
        ucs_map_remove(&worker->eps_by_id, 0, ep->rma.id);
        free(ep);
        return NULL;
    }

    ucs_list_t *lists[] = {&ep->rma.operations,
                           &ep->rma.in_dirty,
                           &ep->rma.flushes,
                           &ep->stream.data,
                           &ep->stream.receives,
                           &ep->stream.parked,
                           &ep->in_conn,
                           &ep->stream.in_ready,
                           &ep->in_ending,
                           &ep->in_spare,
                           &ep->requests,
                           &ep->event.link,
                           NULL};
    ucs_list_init_all(lists);
    ucs_list_append(&worker->eps, &ep->in_worker);
    if (peer != NULL)
        peer->ep_count++;
    return ep;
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

/* No request refers to it any more. */
void ucp_ep_free(ucp_ep_t *ep)
{
    ucp_peer_t *peer = ep->peer;

    ucp_cm_abandon(ep);
    ucp_stream_cleanup(ep);
    ucp_ep_unbind(ep);
    ucp_ep_leave_pair(ep);
    ucs_list_remove(&ep->in_worker);
    ucs_list_remove(&ep->in_ending);
    ucs_list_remove(&ep->event.link);
    ucs_map_remove(&ep->worker->eps_by_id, 0, ep->rma.id);
    ucp_ep_set_handler(ep, (ucp_err_handler_t){0});
    ucs_list_remove(&ep->in_spare);
    ucs_list_remove(&ep->rma.in_dirty);
    if (peer != NULL) {
        peer->ep_count--;
        ucp_peer_free_if_unused(ep->worker, peer);
    }
    free(ep->address);
    free(ep);
}

/* The user may still hold a spare, and it still leads to the same worker. */
ucp_ep_t *ucp_ep_create_for_peer(ucp_conn_t *conn, uint64_t pair_id)
{
    ucp_ep_t *ep = ucs_list_first(&conn->peer->spare_eps, ucp_ep_t, in_spare);

    if (ep == NULL || ep->close_request != NULL)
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
    ep->stream.end = UCS_OK;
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

ucp_request_t *ucp_ep_start_request(ucp_ep_t *ep, const void *address, size_t count,
                                    const ucp_request_param_t *param, bool for_sending,
                                    ucs_status_ptr_t *result)
{
    ucp_request_t *request = ucp_request_new(ep->worker, param, UCP_REQUEST_SEND);
    ucs_status_t status = UCS_ERR_NO_MEMORY;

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
    if (ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        request->flags |= UCP_REQUEST_AT_ONCE;
    ucp_conn_tie(ep->conn, ep, request);
    return request;
}

ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const void *address)
{
    ep->address = malloc(ucp_packed_length(address));
    if (ep->address == NULL)
        return ucs_report_errno("create an endpoint");
    memcpy(ep->address, address, ucp_packed_length(address));
    return UCS_OK;
}

ucs_status_t ucp_address_check(ucp_worker_t *worker, const void *address, size_t limit)
{
    ucp_identity_t identity;
    ucp_reasons_t reasons;
    uct_peer_t peer;
    ucs_status_t status =
        ucp_packed_open(address, limit, UCP_PACKED_ADDRESS, &identity, sizeof(identity));

    if (status != UCS_OK || ucp_lane_choose(worker, address, 0, &peer, NULL) != NULL)
        return status;
    reasons.text[0] = '\0';
    ucp_lane_choose(worker, address, 0, &peer, &reasons);
    ucs_log(UCS_LOG_LEVEL_ERROR, "worker %016" PRIx64 " is unreachable; %s", identity.id,
            reasons.text);
    return UCS_ERR_UNREACHABLE;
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

void ucp_ep_open(ucp_ep_t *ep, ucp_peer_t *peer)
{
    if (ep->peer == NULL) {
        peer->ep_count++;
        peer->handled_eps += ep->on_error.cb != NULL;
    }
    ep->peer = peer;
    /* A client may have begun to close before it knew its peer. */
    peer->open_eps += ep->close_request == NULL;
    if (ep->close_request != NULL)
        ucs_list_append(&peer->closing_eps, &ep->in_ending);
    ucp_peer_tell_closed(peer, peer->open_eps == 0);
}

/* Takes over an endpoint that the library made, keeping the stream data that waits in it. */
static void take_over(ucp_ep_t *ep)
{
    ucp_conn_t *conn = ep->conn;

    ucp_ep_unbind(ep);
    ep->is_users = true;
    if (conn != &ucp_no_conn && (ep->was_lent || (!conn->is_retired && !conn->peer_retired)))
        ucp_ep_bind(ep, conn);
    ep->status = UCS_OK;
    ucs_list_detach(&ep->event.link);
    ucp_stream_announce(ep);
}

static ucs_status_t create_by_address(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                      ucp_ep_t **result)
{
    ucs_status_t status = ucp_address_check(worker, params->address, SIZE_MAX);

    if (status != UCS_OK)
        return status;

    ucp_peer_t *peer = ucp_peer_get(worker, ucp_address_identity(params->address)->id);
    if (peer == NULL)
        return ucs_report_errno("create an endpoint");

    bool is_loop = peer->id == worker->identity.id &&
                   (params->field_mask & UCP_EP_PARAM_FIELD_FLAGS) &&
                   (params->flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    uint64_t pair_id = is_loop ? UCP_PAIR_LOOP + peer->loop_pairs_made : peer->pairs_made + 1;
    ucp_ep_t *ep = ucs_map_get(&worker->pairs, peer->id, pair_id);

    if (ep == NULL || ep->close_request != NULL)
        ep = ucp_ep_new(worker, peer, pair_id);
    if (ep == NULL)
        return ucs_report_errno("create an endpoint");
    if ((status = ucp_ep_set_address(ep, params->address)) != UCS_OK)
        return status;
    *(is_loop ? &peer->loop_pairs_made : &peer->pairs_made) += 1;
    take_over(ep);
    ucp_ep_open(ep, peer);
    ucp_ep_take_params(ep, params);
    /* Only a link can tell of the peer's death. */
    if (ep->error_mode != UCP_ERR_HANDLING_MODE_NONE || ep->on_error.cb != NULL)
        ucp_ep_connect(ep);
    *result = ep;
    return UCS_OK;
}

static ucs_status_t check_error_mode(const ucp_ep_params_t *params)
{
    if ((params->field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE) &&
        (unsigned)params->err_mode > UCP_ERR_HANDLING_MODE_FAILOVER)
        return ucp_invalid("%d is no error handling mode", (int)params->err_mode);
    return UCS_OK;
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    if (worker == NULL || params == NULL || ep_p == NULL)
        return ucp_invalid("ucp_ep_create: no argument may be NULL");

    uint64_t given = params->field_mask;
    ucs_status_t status = check_error_mode(params);
    if (status != UCS_OK)
        return status;

    ucp_worker_enter(worker);
    if (given & UCP_EP_PARAM_FIELD_CONN_REQUEST)
        status = ucp_cm_accept(worker, params, ep_p);
    else if ((given & UCP_EP_PARAM_FIELD_SOCK_ADDR) &&
             (!(given & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) ||
              ((given & UCP_EP_PARAM_FIELD_FLAGS) &&
               (params->flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER))))
        status = ucp_cm_connect(worker, params, ep_p);
    else if (given & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
        status = create_by_address(worker, params, ep_p);
    else
        status = ucp_invalid("ucp_ep_create: give a worker address, a socket address or a "
                             "connection request");
    ucp_worker_leave(worker);
    return status;
}

ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR |
                              UCP_EP_PARAM_FIELD_CONN_REQUEST))
        return UCS_STATUS_PTR(ucp_invalid("ucp_ep_modify_nb: an endpoint's peer cannot change"));

    ucs_status_t status = check_error_mode(params);
    ucp_worker_enter(ep->worker);
    if (status == UCS_OK)
        ucp_ep_take_params(ep, params);
    if (ep->on_error.cb != NULL)
        ucp_ep_connect(ep);
    ucp_worker_leave(ep->worker);
    return UCS_STATUS_PTR(status);
}

const ucp_lane_t *ucp_ep_lane(const ucp_ep_t *ep)
{
    uct_peer_t unused;

    if (ep->conn->lane != NULL || ep->address == NULL)
        return ep->conn->lane;
    return ucp_lane_choose(ep->worker, ep->address, 0, &unused, NULL);
}

static void list_transports(const ucp_ep_t *ep, ucp_transports_t *transports)
{
    const ucp_lane_t *lane = ucp_ep_lane(ep);

    transports->num_entries = lane != NULL && transports->num_entries > 0;
    if (transports->num_entries == 0)
        return;

    ucp_transport_entry_t entry = {lane->ops->name, ep->conn->link != NULL
                                                        ? ep->conn->link->netdev
                                                        : lane->iface->transport->netdevs[0].name};
    memcpy(transports->entries, &entry,
           ucs_size_min(ucs_round_down(transports->entry_size, sizeof(char *)), sizeof(entry)));
}

static ucs_status_t give_socket(struct sockaddr_storage *to, const ucs_inet_t *address)
{
    ucs_inet_get(address, to);
    return address->any.sa_family != AF_UNSPEC ? UCS_OK : UCS_ERR_NOT_CONNECTED;
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr)
{
    ucs_status_t status = UCS_OK;

    ucp_worker_enter(ep->worker);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME)
        ucp_set_name(attr->name, ep->name[0] != '\0' ? ep->name : NULL, ep);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA)
        attr->user_data = ep->user_data;
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS)
        list_transports(ep, &attr->transports);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR)
        status = give_socket(&attr->local_sockaddr, &ep->local_socket);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
        status = give_socket(&attr->remote_sockaddr, &ep->remote_socket);
    ucp_worker_leave(ep->worker);
    return status;
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME))
        return ucp_invalid("ucp_ep_evaluate_perf: give a message size, and ask for the time");

    ucp_worker_enter(ep->worker);
    const ucp_lane_t *lane = ucp_ep_lane(ep);
    ucp_worker_leave(ep->worker);
    if (lane == NULL)
        return UCS_ERR_NOT_CONNECTED;

    const uct_sizes_t *sizes = &lane->iface->transport->sizes;
    attr->estimated_time = sizes->latency_s + (double)param->message_size / sizes->bytes_per_s;
    return UCS_OK;
}

static void print_line(const char *line, void *stream)
{
    fprintf(stream, "# %s\n", line);
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    ucp_worker_enter(ep->worker);
    fprintf(stream, "#\n# UCP endpoint %s\n#\n# peer: worker %016" PRIx64 "\n# status: %s\n",
            ep->name, ep->peer != NULL ? ep->peer->id : 0, ucs_status_string(ep->status));
    if (ucp_ep_lane(ep) != NULL)
        ucp_lane_explain(ucp_ep_lane(ep), print_line, stream);
    fputs("#\n", stream);
    ucp_worker_leave(ep->worker);
}

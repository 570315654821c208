/* Creating and describing the application's endpoints. */
#include <ucp/conn/ep.h>
#include <ucp/stream/stream.h>
#include <ucp/wireup/address.h>
#include <ucp/wireup/cm.h>
#include <ucs/sys/fd.h>

#include <inttypes.h>

/* Takes over an endpoint that the library made, keeping the stream data that waits in it. */
static void take_over(ucp_ep_t *ep)
{
    ucp_conn_t *conn = ep->conn;

    ucp_ep_unbind(ep);
    ep->is_users = true;
    if (conn != &ucp_no_conn &&
        (ep->was_lent || (!conn->lasting.is_retired && !conn->lasting.peer_retired)))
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

    bool is_loop = peer->id == ucp_conns(worker)->lanes.identity.id &&
                   (params->field_mask & UCP_EP_PARAM_FIELD_FLAGS) &&
                   (params->flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    uint64_t pair_id = is_loop ? UCP_PAIR_LOOP + peer->loop_pairs_made : peer->pairs_made + 1;
    ucp_ep_t *ep = ucp_ep_find(worker, peer, pair_id);

    if (ep == NULL || ucp_ep_is_closing(ep))
        ep = ucp_ep_new(worker, peer, pair_id);
    if (ep == NULL)
        return ucs_report_errno("create an endpoint");
    if ((status = ucp_ep_open(ep, peer, params->address)) != UCS_OK)
        return status;
    *(is_loop ? &peer->loop_pairs_made : &peer->pairs_made) += 1;
    take_over(ep);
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
    if (status == UCS_OK && !ucp_peer_wake(ep->peer))
        status = UCS_ERR_NO_MEMORY;
    if (status == UCS_OK)
        ucp_ep_take_params(ep, params);
    if (ep->on_error.cb != NULL)
        ucp_ep_connect(ep);
    ucp_worker_leave(ep->worker);
    return UCS_STATUS_PTR(status);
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
        ucp_set_name(attr->name,
                     ucp_ep_labels(ep)->name[0] != '\0' ? ucp_ep_labels(ep)->name : NULL, ep);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA)
        attr->user_data = ep->user_data;
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS)
        list_transports(ep, &attr->transports);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR)
        status = give_socket(&attr->local_sockaddr, &ucp_ep_labels(ep)->local_socket);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
        status = give_socket(&attr->remote_sockaddr, &ucp_ep_labels(ep)->remote_socket);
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
            ucp_ep_labels(ep)->name, ep->peer != NULL ? ep->peer->id : 0,
            ucs_status_string(ep->status));
    if (ucp_ep_lane(ep) != NULL)
        ucp_lane_explain(ucp_ep_lane(ep), &(ucp_printer_t){print_line, stream});
    fputs("#\n", stream);
    ucp_worker_leave(ep->worker);
}

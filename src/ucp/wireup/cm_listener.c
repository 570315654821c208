/* The server's side of the connection manager. See cm.h. */
#include <ucp/wireup/cm_state.h>

#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

/*
 * Requests that wait for a listener's callback hold a descriptor each. Past this many, or half of
 * the process's descriptors, further clients wait in the kernel's backlog.
 */
#define MAX_WAITING 16384

/* On acceptance, `worker` is the one that has the endpoint. */
static void answer(const ucp_cm_request_t *request, const ucp_worker_t *worker, ucs_status_t status)
{
    char address[UCP_PACKED_MAX];

    if (status == UCS_OK)
        ucp_address_pack(worker, false, address);
    ucs_hello_send_on(request->watch.fd, request->tls, ucs_hello_answer(&request->hello, status),
                      address, status == UCS_OK ? ucp_packed_length(address) : 0);
}

static bool accept_client(ucs_acceptor_t *acceptor, int fd, const ucs_hello_received_t *received)
{
    struct ucp_listener *listener = ucs_container_of(acceptor, struct ucp_listener, acceptor);
    const uint8_t *address = received->body + sizeof(ucp_cm_client_info_t);
    ucp_cm_client_info_t client;
    ucp_identity_t identity;

    if (received->body_length < sizeof(client))
        return false;
    memcpy(&client, received->body, sizeof(client));
    if (!(client.pair_id & UCP_PAIR_SOCKET) ||
        ucp_packed_open(address, received->body_length - sizeof(client), UCP_PACKED_ADDRESS,
                        &identity, sizeof(identity)) != UCS_OK)
        return false;

    ucp_cm_request_t *request = ucp_cm_request_create(listener->worker);
    if (request == NULL) {
        ucs_hello_send_on(fd, received->tls, ucs_hello_answer(&received->hello, UCS_ERR_REJECTED),
                          NULL, 0);
        return false;
    }
    request->peer_address_length = ucp_packed_length(address);
    memcpy(request->peer_address, address, request->peer_address_length);
    request->watch.fd = fd;
    request->tls = received->tls;
    request->client = client;
    request->hello = received->hello;
    request->local = ucs_socket_local_address(fd);
    request->remote = ucs_socket_remote_address(fd);
    request->listener = listener;
    ucs_acceptor_pause(acceptor, ++listener->waiting >= listener->max_waiting);
    answer(request, NULL, UCS_INPROGRESS);
    ucp_cm_notify_worker(request);
    return true;
}

void ucp_listener_release_request(ucp_cm_request_t *request)
{
    struct ucp_listener *listener = request->listener;

    ucs_acceptor_pause(&listener->acceptor, --listener->waiting >= listener->max_waiting);
    request->listener = NULL;
}

static ucs_status_t start_listening(struct ucp_listener *listener)
{
    const ucs_key_t *key;

    if (ucp_cm_find_key(listener->worker, &key) != UCS_OK)
        return UCS_ERR_INVALID_PARAM;

    int fd = ucs_tcp_listen(&listener->address);
    if (fd < 0) {
        ucs_log(errno == EADDRINUSE ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
                "cannot listen on %s: %s", ucs_inet_text(&listener->address).text,
                ucs_errno_text(errno));
        return ucs_errno_status(errno);
    }
    listener->address = ucs_socket_local_address(fd);
    listener->max_waiting = ucs_size_clamp(ucs_resource_limit(RLIMIT_NOFILE) / 2, 1, MAX_WAITING);

    ucs_async_lock();
    ucs_status_t status = ucs_acceptor_start(&listener->acceptor, fd, UCP_CM_MAGIC, accept_client);
    if (key != NULL)
        ucs_acceptor_encrypt(&listener->acceptor, key, 0);
    if (status == UCS_OK)
        ucs_list_append(&ucp_cm(listener->worker)->listeners, &listener->link);
    ucs_async_unlock();
    return status;
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p)
{
    struct ucp_listener wanted = {.worker = worker};

    if (worker == NULL || params == NULL || listener_p == NULL ||
        !(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR) ||
        !ucs_inet_set(&wanted.address, params->sockaddr.addr, params->sockaddr.addrlen))
        return ucp_invalid("ucp_listener_create: give an IPv4 or IPv6 socket address");
    if (params->field_mask & UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
        wanted.on_request = params->conn_handler;
    if (params->field_mask & UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER)
        wanted.on_accept = params->accept_handler;
    if ((wanted.on_request.cb == NULL) == (wanted.on_accept.cb == NULL))
        return ucp_invalid("ucp_listener_create: give a connection handler or an accept handler");

    struct ucp_listener *listener = malloc(sizeof(*listener));
    if (listener == NULL)
        return ucs_report_errno("create a listener");
    *listener = wanted;

    ucs_status_t status = start_listening(listener);
    if (status == UCS_OK)
        *listener_p = listener;
    else
        free(listener);
    return status;
}

/* Requests that the user has been given stay valid. */
void ucp_listener_destroy(ucp_listener_h listener)
{
    if (listener == NULL || ucp_context_is_inherited(listener->worker->context))
        return;

    ucp_worker_t *worker = listener->worker;
    ucp_worker_enter(worker);
    ucs_async_lock();
    ucs_list_for_each_safe (request, &ucp_cm(worker)->events, ucp_cm_request_t, in_events) {
        if (request->listener == listener) {
            answer(request, NULL, UCS_ERR_REJECTED);
            ucp_cm_request_destroy(request);
        }
    }
    ucs_list_remove(&listener->link);
    ucs_acceptor_stop(&listener->acceptor);
    ucs_async_unlock();
    ucp_worker_leave(worker);
    free(listener);
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr)
{
    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR)
        ucs_inet_get(&listener->address, &attr->sockaddr);
    return UCS_OK;
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr)
{
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR)
        ucs_inet_get(&conn_request->remote, &attr->client_address);
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
        attr->client_id = conn_request->client.client_id;
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request)
{
    if (conn_request == NULL)
        return ucp_invalid("ucp_listener_reject: give a connection request");
    answer(conn_request, NULL, UCS_ERR_REJECTED);
    ucp_cm_request_end(conn_request);
    return UCS_OK;
}

/* The endpoint may be on another worker than the listener. */
ucs_status_t ucp_cm_accept(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **result)
{
    ucp_cm_request_t *request = params->conn_request;

    if (request == NULL)
        return ucp_invalid("ucp_ep_create: the connection request is NULL");

    uint64_t their_pair_id = request->client.pair_id;
    uint64_t pair_id = ucp_pair_mate(their_pair_id);
    bool is_taken = ucp_ep_find(worker, NULL, pair_id) != NULL;
    ucp_ep_t *ep = is_taken ? NULL : ucp_cm_new_ep(worker, request, pair_id, params);
    ucs_status_t status = is_taken ? UCS_ERR_ALREADY_EXISTS : UCS_ERR_NO_MEMORY;

    /* The answer carries this worker's address, and so its key. */
    if (ep != NULL && worker->context->settings.encrypt && request->tls == NULL)
        status = ucp_invalid("ucp_ep_create: this worker encrypts, and the listener that took the "
                             "request does not; set UCX_ENCRYPT=y for both contexts");
    else if (ep != NULL && (status = ucp_cm_learn_peer(ep, request)) == UCS_OK)
        status = ucp_ep_connect(ep);
    answer(request, worker, status);
    ucp_cm_request_end(request);
    if (status != UCS_OK) {
        if (ep != NULL)
            ucp_ep_free(ep);
        return status;
    }
    /* The client may have closed its endpoint while it waited, with no link to say so on. */
    ucp_conn_send_control(ep->conn, UCP_WIRE_ATTACH, their_pair_id, NULL, 0);
    *result = ep;
    return UCS_OK;
}

void ucp_listener_call_back(ucp_cm_request_t *request, const struct ucp_listener *listener)
{
    const ucp_ep_params_t params = {.conn_request = request};
    ucp_ep_t *ep;

    if (listener->on_request.cb != NULL)
        listener->on_request.cb(request, listener->on_request.arg);
    else if (listener->on_accept.cb != NULL &&
             ucp_cm_accept(request->worker, &params, &ep) == UCS_OK)
        listener->on_accept.cb(ep, listener->on_accept.arg);
}

/* The server's side of meeting.h. */
#include <ucp/core/meeting_state.h>

#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>

/* Requests that wait for one listener's callback. Each holds a descriptor; more are rejected. */
#define MAX_WAITING 4096

static void answer(meeting_t *meeting, ucs_status_t status)
{
    ucp_meeting_introduce(meeting->worker, meeting->watch.fd, (introduction_t){.status = status});
}

static bool hear_client(ucs_greeter_t *greeter, int fd, const void *body, size_t length)
{
    struct ucp_listener *listener = ucs_container_of(greeter, struct ucp_listener, greeter);
    const introduction_t *introduction = body;
    socklen_t address_length = sizeof(ucs_inet_t);
    ucp_identity_t identity;

    if (length < sizeof(*introduction) || !(introduction->channel & UCP_CHANNEL_SOCKET) ||
        ucp_blob_open(introduction + 1, length - sizeof(*introduction), UCP_BLOB_ADDRESS, &identity,
                      sizeof(identity)) != UCS_OK)
        return false;

    meeting_t *meeting =
        listener->waiting < MAX_WAITING ? ucp_meeting_create(listener->worker, fd) : NULL;
    if (meeting == NULL) {
        ucp_meeting_introduce(listener->worker, fd, (introduction_t){.status = UCS_ERR_REJECTED});
        return false;
    }
    meeting->listener = listener;
    listener->waiting++;
    meeting->theirs.header.body_length = (uint16_t)length;
    memcpy(meeting->theirs.body, body, length);
    getpeername(fd, &meeting->remote.any, &address_length);
    ucp_meeting_tell_worker(meeting);
    return true;
}

static ucs_status_t start_listening(struct ucp_listener *listener)
{
    socklen_t length = sizeof(listener->address);
    int fd = ucs_tcp_listen(&listener->address);

    if (fd < 0) {
        ucs_log(errno == EADDRINUSE ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
                "cannot listen on %s: %s", ucs_inet_text(&listener->address).text,
                ucs_errno_text(errno));
        return ucs_errno_status(errno);
    }
    getsockname(fd, &listener->address.any, &length);

    ucs_async_lock();
    ucs_status_t status = ucs_async_hold();
    if (status != UCS_OK)
        ucs_fd_close(&fd);
    else if ((status = ucs_greeter_start(&listener->greeter, fd)) != UCS_OK)
        ucs_async_release();
    else
        ucs_list_append(&listener->worker->listeners, &listener->link);
    ucs_async_unlock();
    return status;
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p)
{
    struct ucp_listener wanted = {
        .greeter = {.magic = MEETING_MAGIC, .version = MEETING_VERSION, .greeted = hear_client},
        .worker = worker};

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
    ucs_greeter_stop(&listener->greeter);
    ucs_list_for_each_safe (meeting, &worker->meeting_news, meeting_t, in_news) {
        if (meeting->listener == listener) {
            answer(meeting, UCS_ERR_REJECTED);
            ucp_meeting_destroy(meeting);
        }
    }
    ucs_list_remove(&listener->link);
    ucs_async_release();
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
        attr->client_id = their_introduction(conn_request)->client_id;
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request)
{
    if (conn_request == NULL)
        return ucp_invalid("ucp_listener_reject: give a connection request");
    answer(conn_request, UCS_ERR_REJECTED);
    ucp_meeting_end(conn_request);
    return UCS_OK;
}

/* The endpoint may be on another worker than the listener. */
ucs_status_t ucp_meeting_accept(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                ucp_ep_t **result)
{
    meeting_t *meeting = params->conn_request;

    if (meeting == NULL)
        return ucp_invalid("ucp_ep_create: the connection request is NULL");

    uint64_t channel = their_introduction(meeting)->channel;
    ucs_status_t status = ucs_map_get(&worker->channels, 0, ucp_channel_mate(channel)) != NULL
                              ? UCS_ERR_ALREADY_EXISTS
                              : ucp_address_check(worker, their_address(meeting), UCP_BLOB_MAX);
    ucp_ep_t *ep = status == UCS_OK
                       ? ucp_meeting_new_ep(worker, meeting, ucp_channel_mate(channel), params)
                       : NULL;

    if (status == UCS_OK)
        status =
            ep == NULL ? UCS_ERR_NO_MEMORY : ucp_meeting_learn_peer(ep, their_address(meeting));
    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    ucp_meeting_introduce(worker, meeting->watch.fd, (introduction_t){.status = status});
    ucp_meeting_end(meeting);
    if (status != UCS_OK) {
        if (ep != NULL)
            ucp_ep_free(ep);
        return status;
    }
    /* The client may have closed its endpoint while it waited, with no link to say so on. */
    ucp_conn_send_control(ep->conn, UCP_WIRE_ATTACH, channel, NULL, 0);
    *result = ep;
    return UCS_OK;
}

/* The callbacks may destroy the listener, so they get a copy. */
void ucp_listener_offer(meeting_t *meeting, const struct ucp_listener *listener)
{
    const ucp_ep_params_t params = {.conn_request = meeting};
    ucp_ep_t *ep;

    if (listener->on_request.cb != NULL)
        listener->on_request.cb(meeting, listener->on_request.arg);
    else if (listener->on_accept.cb != NULL &&
             ucp_meeting_accept(meeting->worker, &params, &ep) == UCS_OK)
        listener->on_accept.cb(ep, listener->on_accept.arg);
}

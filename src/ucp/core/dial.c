/* The client's side of meeting.h. */
#include <ucp/core/meeting_state.h>

#include <ucs/sys/fd.h>

#include <errno.h>
#include <sys/epoll.h>

static ucs_status_t check_their_address(const meeting_t *meeting)
{
    return ucp_address_check(meeting->worker, their_address(meeting),
                             meeting->theirs.header.body_length - sizeof(introduction_t));
}

static void dial_ended(meeting_t *meeting, ucs_status_t status, const char *failure)
{
    meeting->status = status;
    meeting->failure = failure;
    ucp_meeting_tell_worker(meeting);
}

static void dial_timed_out(ucs_timer_t *timer)
{
    dial_ended(ucs_container_of(timer, meeting_t, deadline), UCS_ERR_ENDPOINT_TIMEOUT,
               "no answer within UCX_TCP_CONNECT_TIMEOUT");
}

static void greet_server(meeting_t *meeting)
{
    int fd = meeting->watch.fd;
    int error = ucs_socket_error(fd);
    socklen_t length = sizeof(ucs_inet_t);
    ucs_inet_t peer;

    if (error == 0 && getpeername(fd, &peer.any, &length) != 0)
        return; /* still connecting */

    ucs_status_t status = error != 0 ? ucs_errno_status(error)
                                     : ucp_meeting_introduce(meeting->worker, fd, meeting->ours);
    if (status == UCS_OK)
        status = ucs_watch_start(&meeting->watch, EPOLLIN);
    /* The server's application may take its time; only its host has to stay alive. */
    ucs_timer_stop(&meeting->deadline);
    meeting->has_greeted = true;
    if (status != UCS_OK)
        dial_ended(meeting, status, "cannot connect; check that a listener is there");
}

static void advance_dial(ucs_watch_t *watch)
{
    meeting_t *meeting = ucs_container_of(watch, meeting_t, watch);

    if (!meeting->has_greeted) {
        greet_server(meeting);
        return;
    }

    ucs_status_t status =
        ucs_greeting_read(&meeting->theirs, watch->fd, MEETING_MAGIC, MEETING_VERSION);
    if (status == UCS_INPROGRESS)
        return;
    if (status == UCS_OK && meeting->theirs.header.body_length >= sizeof(introduction_t)) {
        int8_t answer = their_introduction(meeting)->status;
        dial_ended(meeting,
                   answer > 0 || answer <= UCS_ERR_LAST ? UCS_ERR_REJECTED : (ucs_status_t)answer,
                   "the server did not accept");
    } else {
        dial_ended(meeting,
                   status == UCS_OK || status == UCS_ERR_INVALID_PARAM ? UCS_ERR_UNREACHABLE
                                                                       : status,
                   "the server went away, or is not this release of Laneway");
    }
}

static ucs_status_t read_socket_params(const ucp_ep_params_t *params, ucs_inet_t *remote,
                                       ucs_inet_t *local)
{
    local->any.sa_family = AF_UNSPEC;
    if (!ucs_inet_set(remote, params->sockaddr.addr, params->sockaddr.addrlen) ||
        ((params->field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) &&
         !ucs_inet_set(local, params->local_sockaddr.addr, params->local_sockaddr.addrlen)))
        return ucp_invalid("ucp_ep_create: socket addresses must be IPv4 or IPv6");
    return UCS_OK;
}

ucs_status_t ucp_meeting_dial(ucp_worker_t *worker, const ucp_ep_params_t *params,
                              ucp_ep_t **result)
{
    const ucs_settings_t *settings = &worker->context->settings;
    ucs_inet_t remote;
    ucs_inet_t local;
    ucs_status_t status = read_socket_params(params, &remote, &local);

    if (status != UCS_OK)
        return status;

    int fd = ucs_tcp_connect(&remote, local.any.sa_family != AF_UNSPEC ? &local : NULL);
    if (fd < 0) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot connect to %s: %s", ucs_inet_text(&remote).text,
                ucs_errno_text(errno));
        return ucs_errno_status(errno);
    }
    ucs_tcp_keep_alive(fd, settings->keepalive_timeout_ns);

    ucs_async_lock();
    meeting_t *meeting = ucp_meeting_create(worker, fd);
    ucs_async_unlock();
    if (meeting == NULL) {
        ucs_fd_close(&fd);
        return UCS_ERR_NO_MEMORY;
    }
    meeting->remote = remote;
    meeting->watch.ready = advance_dial;
    meeting->deadline.expired = dial_timed_out;
    meeting->ours.channel = (ucs_random_id() | UCP_CHANNEL_SOCKET) & ~UINT64_C(1);
    if ((params->field_mask & UCP_EP_PARAM_FIELD_FLAGS) &&
        (params->flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID))
        meeting->ours.client_id = worker->client_id;

    /* Sends queue on a connection of its own until the server's address is known. */
    ucp_ep_t *ep = ucp_meeting_new_ep(worker, meeting, meeting->ours.channel, params);
    ucp_conn_t *conn = ep == NULL ? NULL : ucp_conn_create(worker);
    if (conn == NULL) {
        if (ep != NULL)
            ucp_ep_free(ep);
        ucp_meeting_end(meeting);
        return UCS_ERR_NO_MEMORY;
    }
    ucp_ep_bind(ep, conn);
    ep->meeting = meeting;
    meeting->ep = ep;

    ucs_async_lock();
    if (settings->tcp_connect_timeout_ns != UCS_TIME_INF)
        ucs_timer_start(&meeting->deadline, settings->tcp_connect_timeout_ns);
    if ((status = ucs_watch_start(&meeting->watch, EPOLLOUT)) != UCS_OK)
        dial_ended(meeting, status, "out of memory");
    ucs_async_unlock();
    *result = ep;
    return UCS_OK;
}

void ucp_meeting_finish_dial(meeting_t *meeting)
{
    ucp_ep_t *ep = meeting->ep;
    ucs_status_t status = meeting->status;
    char why[UCT_MAX_WHY];

    if (status == UCS_OK)
        status = check_their_address(meeting);
    if (status == UCS_OK)
        status = ucp_meeting_learn_peer(ep, their_address(meeting));
    snprintf(why, sizeof(why), "%s: %s", ucs_inet_text(&meeting->remote).text,
             meeting->status != UCS_OK ? meeting->failure : "cannot use the server's address");
    ucp_meeting_end(meeting);

    /* It may have heard already that the server has closed. */
    if (ep->conn == &ucp_no_conn)
        return;
    if (status != UCS_OK) {
        ucp_conn_fail(ep->conn, status, why);
        return;
    }

    ucp_conn_t *shared = ep->pending == 0 ? ucp_conn_find(ep->worker, ep->peer, ep->address) : NULL;
    if (shared == NULL) {
        ucp_conn_connect(ep->conn, ep->peer, ep->address);
    } else {
        ucp_ep_unbind(ep);
        ucp_ep_bind(ep, shared);
    }
}

void ucp_meeting_abandon(ucp_ep_t *ep)
{
    if (ep->meeting != NULL)
        ucp_meeting_end(ep->meeting);
}

#include <ucp/core/meeting.h>

#include <ucp/core/ep.h>
#include <ucs/async/greeter.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define MAGIC 0x43574e4cu /* "LNWC" */
#define VERSION 1

/* Requests that wait for one listener's callback. Each holds a descriptor; more are rejected. */
#define MAX_WAITING 4096

/* The body of either greeting, which a worker address follows unless the status is an error. */
typedef struct {
    uint64_t client_id;
    uint64_t channel; /* the client's end */
    int8_t status;
    uint8_t unused[7];
} introduction_t;

_Static_assert(sizeof(introduction_t) == 24, "the layout is part of the wire format");

struct ucp_listener {
    ucs_greeter_t greeter;
    ucp_worker_t *worker;
    ucs_inet_t address;
    ucp_listener_conn_handler_t on_request;
    ucp_listener_accept_handler_t on_accept;
    unsigned waiting;
    ucs_list_t link;
};

/* One side of an introduction. At the server, it is the user's connection request. */
typedef struct ucp_conn_request {
    ucs_watch_t watch;
    ucs_timer_t deadline;
    ucp_worker_t *worker;
    struct ucp_listener *listener; /* at the server, until its callback has run */
    ucp_ep_t *ep;                  /* at the client */
    introduction_t ours;
    bool has_greeted;
    ucs_status_t status;
    const char *failure;
    ucs_inet_t local;
    ucs_inet_t remote;
    ucs_list_t in_worker;
    ucs_list_t in_news;
    ucs_greeting_reader_t theirs;
} meeting_t;

static const introduction_t *their_introduction(const meeting_t *meeting)
{
    return (const introduction_t *)meeting->theirs.body;
}

static const void *their_address(const meeting_t *meeting)
{
    return their_introduction(meeting) + 1;
}

static ucs_status_t check_their_address(const meeting_t *meeting)
{
    return ucp_address_check(meeting->worker, their_address(meeting),
                             meeting->theirs.header.body_length - sizeof(introduction_t));
}

static ucs_status_t introduce(const ucp_worker_t *worker, int fd, introduction_t introduction)
{
    char body[sizeof(introduction) + UCP_BLOB_MAX];
    char *address = body + sizeof(introduction);

    memcpy(body, &introduction, sizeof(introduction));
    ucp_address_pack(worker, false, address);
    return ucs_greeting_send(fd, MAGIC, VERSION, body,
                             sizeof(introduction) +
                                 (introduction.status == UCS_OK ? ucp_blob_length(address) : 0));
}

/* These three need the async lock. */
static meeting_t *create_meeting(ucp_worker_t *worker, int fd)
{
    meeting_t *meeting = calloc(1, sizeof(*meeting));
    socklen_t length = sizeof(ucs_inet_t);

    if (meeting == NULL || ucs_async_hold() != UCS_OK) {
        free(meeting);
        return NULL;
    }
    meeting->worker = worker;
    meeting->watch.fd = fd;
    getsockname(fd, &meeting->local.any, &length);
    ucs_list_init(&meeting->in_news);
    ucs_list_append(&worker->meetings, &meeting->in_worker);
    return meeting;
}

static void destroy_meeting(meeting_t *meeting)
{
    if (meeting->ep != NULL)
        meeting->ep->meeting = NULL;
    ucs_watch_close(&meeting->watch);
    ucs_timer_stop(&meeting->deadline);
    ucs_list_remove(&meeting->in_worker);
    ucs_list_remove(&meeting->in_news);
    ucs_async_release();
    free(meeting);
}

static void tell_worker(meeting_t *meeting)
{
    ucp_worker_t *worker = meeting->worker;

    ucs_watch_stop(&meeting->watch);
    ucs_timer_stop(&meeting->deadline);
    ucs_list_append(&worker->meeting_news, &meeting->in_news);
    worker->has_meeting_news = true;
    worker->has_chores = true;
    ucp_worker_wake(worker);
}

static void end_meeting(meeting_t *meeting)
{
    ucs_async_lock();
    destroy_meeting(meeting);
    ucs_async_unlock();
}

/* The server's side */

static void answer(meeting_t *meeting, ucs_status_t status)
{
    introduce(meeting->worker, meeting->watch.fd, (introduction_t){.status = status});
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
        listener->waiting < MAX_WAITING ? create_meeting(listener->worker, fd) : NULL;
    if (meeting == NULL) {
        introduce(listener->worker, fd, (introduction_t){.status = UCS_ERR_REJECTED});
        return false;
    }
    meeting->listener = listener;
    listener->waiting++;
    meeting->theirs.header.body_length = (uint16_t)length;
    memcpy(meeting->theirs.body, body, length);
    getpeername(fd, &meeting->remote.any, &address_length);
    tell_worker(meeting);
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
        .greeter = {.magic = MAGIC, .version = VERSION, .greeted = hear_client}, .worker = worker};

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
            destroy_meeting(meeting);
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
    end_meeting(conn_request);
    return UCS_OK;
}

static ucp_ep_t *new_endpoint(ucp_worker_t *worker, const meeting_t *meeting, uint64_t channel,
                              const ucp_ep_params_t *params)
{
    ucp_ep_t *ep = ucp_ep_new(worker, NULL, channel);

    if (ep == NULL)
        return NULL;
    ep->is_users = true;
    ep->uses_channel = true;
    ep->local_socket = meeting->local;
    ep->remote_socket = meeting->remote;
    ucp_ep_take_params(ep, params);
    return ep;
}

static ucs_status_t learn_peer(ucp_ep_t *ep, const void *address)
{
    ucp_peer_t *peer = ucp_peer_get(ep->worker, ucp_address_identity(address)->id);

    if (peer == NULL || ucp_ep_set_address(ep, address) != UCS_OK)
        return UCS_ERR_NO_MEMORY;
    ucp_ep_open(ep, peer);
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
    ucp_ep_t *ep =
        status == UCS_OK ? new_endpoint(worker, meeting, ucp_channel_mate(channel), params) : NULL;

    if (status == UCS_OK)
        status = ep == NULL ? UCS_ERR_NO_MEMORY : learn_peer(ep, their_address(meeting));
    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    introduce(worker, meeting->watch.fd, (introduction_t){.status = status});
    end_meeting(meeting);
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
static void offer(meeting_t *meeting, const struct ucp_listener *listener)
{
    const ucp_ep_params_t params = {.conn_request = meeting};
    ucp_ep_t *ep;

    if (listener->on_request.cb != NULL)
        listener->on_request.cb(meeting, listener->on_request.arg);
    else if (listener->on_accept.cb != NULL &&
             ucp_meeting_accept(meeting->worker, &params, &ep) == UCS_OK)
        listener->on_accept.cb(ep, listener->on_accept.arg);
}

/* The client's side */

static void dial_ended(meeting_t *meeting, ucs_status_t status, const char *failure)
{
    meeting->status = status;
    meeting->failure = failure;
    tell_worker(meeting);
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

    ucs_status_t status =
        error != 0 ? ucs_errno_status(error) : introduce(meeting->worker, fd, meeting->ours);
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

    ucs_status_t status = ucs_greeting_read(&meeting->theirs, watch->fd, MAGIC, VERSION);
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
    meeting_t *meeting = create_meeting(worker, fd);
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
    ucp_ep_t *ep = new_endpoint(worker, meeting, meeting->ours.channel, params);
    ucp_conn_t *conn = ep == NULL ? NULL : ucp_conn_create(worker);
    if (conn == NULL) {
        if (ep != NULL)
            ucp_ep_free(ep);
        end_meeting(meeting);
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

static void finish_dial(meeting_t *meeting)
{
    ucp_ep_t *ep = meeting->ep;
    ucs_status_t status = meeting->status;
    char why[UCT_MAX_WHY];

    if (status == UCS_OK)
        status = check_their_address(meeting);
    if (status == UCS_OK)
        status = learn_peer(ep, their_address(meeting));
    snprintf(why, sizeof(why), "%s: %s", ucs_inet_text(&meeting->remote).text,
             meeting->status != UCS_OK ? meeting->failure : "cannot use the server's address");
    end_meeting(meeting);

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
        end_meeting(ep->meeting);
}

/* For a client's request, *listener gets a copy of its listener. */
static meeting_t *take_news(ucp_worker_t *worker, struct ucp_listener *listener)
{
    meeting_t *meeting = NULL;

    ucs_async_lock();
    worker->has_meeting_news = !ucs_list_is_empty(&worker->meeting_news);
    if (worker->has_meeting_news)
        meeting = ucs_container_of(ucs_list_pop(&worker->meeting_news), meeting_t, in_news);
    if (meeting != NULL && meeting->listener != NULL) {
        meeting->listener->waiting--;
        *listener = *meeting->listener;
        meeting->listener = NULL;
    }
    ucs_async_unlock();
    return meeting;
}

unsigned ucp_meetings_progress(ucp_worker_t *worker)
{
    struct ucp_listener listener = {0};
    unsigned count = 0;

    for (meeting_t *meeting; (meeting = take_news(worker, &listener)) != NULL; count++) {
        if (meeting->ep != NULL)
            finish_dial(meeting);
        else
            offer(meeting, &listener);
    }
    return count;
}

void ucp_meetings_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (listener, &worker->listeners, struct ucp_listener, link)
        ucp_listener_destroy(listener);
    ucs_async_lock();
    ucs_list_for_each_safe (meeting, &worker->meetings, meeting_t, in_worker)
        destroy_meeting(meeting);
    ucs_async_unlock();
}

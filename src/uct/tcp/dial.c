/*
 * Finding the path that works, on the async thread. The peer's addresses are tried in order, the
 * next starting when one fails or is slow, and the first on which the right worker answers wins.
 *
 *   hello(worker, secret) ->
 *                         <- welcome(worker)
 *   CHOSEN, then messages ->
 */
#include <uct/tcp/tcp.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define HEAD_START_NS (150 * UCS_NS_PER_MS)

/* A listener under a flood of silent strangers may drop a peer before it has greeted. */
#define MAX_REDIALS 3

typedef struct {
    ucs_watch_t watch;
    struct tcp_dialer *dialer;
    ucs_inet_t address;
    bool has_greeted;
    unsigned redials;
    ucs_greeting_reader_t reader;
} attempt_t;

typedef struct tcp_dialer {
    tcp_link_t *link;
    tcp_hello_t hello;
    ucs_timer_t next;
    ucs_timer_t deadline;
    size_t count;
    size_t started;
    ucs_status_t status;
    char why[UCT_MAX_WHY];
    attempt_t attempts[];
} dialer_t;

void tcp_stop_dialling(tcp_link_t *link)
{
    dialer_t *dialer = link->dialer;

    if (dialer == NULL)
        return;
    for (size_t i = 0; i < dialer->count; i++)
        ucs_watch_close(&dialer->attempts[i].watch);
    ucs_timer_stop(&dialer->next);
    ucs_timer_stop(&dialer->deadline);
    link->dialer = NULL;
    free(dialer);
}

static void give_up(attempt_t *attempt, const char *cause)
{
    char *why = attempt->dialer->why;
    size_t used = strlen(why);

    snprintf(why + used, UCT_MAX_WHY - used, "%s%s: %s", used > 0 ? ", " : "",
             ucs_inet_text(&attempt->address).text, cause);
    ucs_watch_close(&attempt->watch);
}

static bool start(attempt_t *attempt)
{
    attempt->has_greeted = false;
    attempt->reader.received = 0;
    attempt->watch.fd = ucs_tcp_connect(&attempt->address, NULL);
    if (attempt->watch.fd >= 0 && ucs_watch_start(&attempt->watch, EPOLLOUT) == UCS_OK)
        return true;
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
        attempt->dialer->status = ucs_errno_status(errno);
    give_up(attempt, ucs_errno_text(errno));
    return false;
}

/* Starts the next attempt, or ends the dialling if none is left or running. */
static void go_on(dialer_t *dialer)
{
    while (dialer->started < dialer->count) {
        if (start(&dialer->attempts[dialer->started++])) {
            if (dialer->started < dialer->count)
                ucs_timer_start(&dialer->next, HEAD_START_NS);
            return;
        }
    }
    for (size_t i = 0; i < dialer->count; i++) {
        if (dialer->attempts[i].watch.fd >= 0)
            return;
    }
    tcp_dial_ended(dialer->link, -1, dialer->status, dialer->why);
}

static void start_next(ucs_timer_t *timer)
{
    go_on(ucs_container_of(timer, dialer_t, next));
}

/* A peer whose kernel has accepted the connection is alive, though it may be stopped. */
static void time_out(ucs_timer_t *timer)
{
    dialer_t *dialer = ucs_container_of(timer, dialer_t, deadline);

    for (size_t i = 0; i < dialer->started; i++) {
        if (dialer->attempts[i].watch.fd >= 0 && !dialer->attempts[i].has_greeted)
            give_up(&dialer->attempts[i], "no answer within UCX_TCP_CONNECT_TIMEOUT");
    }
    dialer->started = dialer->count;
    go_on(dialer);
}

/* Returns why the attempt has failed, or NULL. */
static const char *greet(attempt_t *attempt)
{
    int fd = attempt->watch.fd;
    int error = ucs_socket_error(fd);
    ucs_inet_t peer;
    socklen_t length = sizeof(peer);

    if (error != 0)
        return ucs_errno_text(error);
    if (getpeername(fd, &peer.any, &length) != 0)
        return NULL; /* still connecting */

    ucs_status_t status =
        ucs_greeting_send(fd, TCP_MAGIC, TCP_VERSION, &attempt->dialer->hello, sizeof(tcp_hello_t));
    attempt->has_greeted = true;
    /* From here the deadline no longer applies. A link that was closed meanwhile has no iface. */
    if (attempt->dialer->link->base.iface != NULL)
        tcp_keep_alive(tcp_iface_of(attempt->dialer->link), fd);
    if (status == UCS_OK)
        status = ucs_watch_start(&attempt->watch, EPOLLIN);
    return status == UCS_OK ? NULL : ucs_status_string(status);
}

static void advance(ucs_watch_t *watch)
{
    attempt_t *attempt = ucs_container_of(watch, attempt_t, watch);
    dialer_t *dialer = attempt->dialer;
    const ucs_greeting_reader_t *reader = &attempt->reader;
    const char *failure = "another program answers there, or the worker has gone";

    if (!attempt->has_greeted) {
        if ((failure = greet(attempt)) == NULL)
            return;
    } else {
        ucs_status_t status =
            ucs_greeting_read(&attempt->reader, watch->fd, TCP_MAGIC, TCP_VERSION);
        if (status == UCS_INPROGRESS)
            return;
        if (status == UCS_OK && reader->header.body_length == sizeof(uint64_t) &&
            memcmp(reader->body, &dialer->hello.to_worker, sizeof(uint64_t)) == 0) {
            int fd = watch->fd;
            ucs_watch_stop(watch);
            watch->fd = -1;
            tcp_dial_ended(dialer->link, fd, UCS_OK, NULL);
            return;
        }
        ucs_watch_close(watch);
        if (status == UCS_ERR_CONNECTION_RESET && attempt->redials++ < MAX_REDIALS) {
            if (!start(attempt))
                go_on(dialer);
            return;
        }
    }
    give_up(attempt, failure);
    go_on(dialer);
}

ucs_status_t tcp_dial(tcp_link_t *link, const uct_peer_t *peer)
{
    const uct_iface_t *iface = link->base.iface;
    uint64_t timeout_ns = iface->transport->settings->tcp_connect_timeout_ns;
    ucs_inet_t candidates[UCT_MAX_DEVICES];
    size_t count = tcp_candidates(iface, peer, candidates);
    dialer_t *dialer = calloc(1, sizeof(*dialer) + count * sizeof(attempt_t));

    if (dialer == NULL)
        return UCS_ERR_NO_MEMORY;
    dialer->link = link;
    dialer->hello = (tcp_hello_t){peer->id, peer->secret, iface->worker.id};
    dialer->next.expired = start_next;
    dialer->deadline.expired = time_out;
    dialer->count = count;
    dialer->status = UCS_ERR_UNREACHABLE;
    for (size_t i = 0; i < count; i++) {
        dialer->attempts[i].watch = (ucs_watch_t){.ready = advance, .fd = -1};
        dialer->attempts[i].dialer = dialer;
        dialer->attempts[i].address = candidates[i];
    }
    link->dialer = dialer;
    if (timeout_ns != UCS_TIME_INF)
        ucs_timer_start(&dialer->deadline, timeout_ns);
    go_on(dialer);
    return UCS_OK;
}

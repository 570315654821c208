/*
 * The life of a connection: accepting, handing it from the async thread to the worker, and closing.
 *
 * Closing a socket that has unread input resets it, which discards whatever it has not yet
 * delivered. So a closed link lingers on the async thread, reading and discarding, until the peer
 * has acknowledged all of it.
 */
#include <uct/tcp/tcp.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define LINGER_POLL_NS (2 * UCS_NS_PER_MS)
#define LINGER_SLOW_POLL_NS (100 * UCS_NS_PER_MS)

/* Enough for a delayed acknowledgement, so that a worker normally leaves nothing behind. */
#define DESTROY_PATIENCE_NS (100 * UCS_NS_PER_MS)

/* How long exit waits for a peer that takes nothing. The kernel goes on trying afterwards. */
#define EXIT_PATIENCE_NS (5 * UCS_NS_PER_S)

/* Under the async lock */
static ucs_list_t ifaces = {&ifaces, &ifaces};
static ucs_list_t lingering = {&lingering, &lingering};
static unsigned linger_waiters;

static pthread_once_t exit_handler_once = PTHREAD_ONCE_INIT;

static void write_when_ready(ucs_watch_t *watch)
{
    tcp_flush_from_async(ucs_container_of(watch, tcp_link_t, watch));
}

static tcp_link_t *create_link(tcp_iface_t *iface, uint64_t peer_id, bool dialled)
{
    tcp_link_t *link = calloc(1, sizeof(*link));

    if (link == NULL)
        return NULL;
    /* Only the pages that are used come to exist. */
    link->inbox.bytes = malloc(sizeof(tcp_frame_t) + TCP_MAX_BODY);
    if (link->inbox.bytes == NULL || !tcp_outbox_init(&link->outbox, dialled)) {
        free(link->inbox.bytes);
        free(link);
        return NULL;
    }
    link->base.iface = &iface->base;
    link->base.netdev = iface->base.transport->netdevs[0].name;
    link->fd = -1;
    link->peer_id = peer_id;
    link->watch = (ucs_watch_t){.ready = write_when_ready, .fd = -1};
    ucs_list_init_all(&link->in_due, &link->in_pending, &link->in_arriving);
    ucs_list_append(&iface->links, &link->in_iface);
    return link;
}

static void destroy_link(tcp_link_t *link)
{
    ucs_dialer_cancel(link->dialer);
    ucs_timer_stop(&link->linger);
    ucs_tls_close(&link->tls);
    ucs_watch_close(&link->watch);
    ucs_list_remove(&link->in_iface);
    ucs_list_remove(&link->in_pending);
    ucs_list_remove(&link->in_arriving);
    if (link->base.iface == NULL)
        ucs_async_release();
    free(link->dial_failure);
    free(link->inbox.bytes);
    free(link->outbox.bytes);
    free(link);
}

void tcp_tell_worker(tcp_link_t *link)
{
    tcp_iface_t *iface = tcp_iface_of(link);

    ucs_list_enlist(&iface->pending, &link->in_pending);
    iface->has_pending = true;
    uct_iface_activate(&iface->base);
    uct_iface_wake(&iface->base);
}

/* The bytes that the peer has yet to acknowledge. */
static size_t undelivered(const tcp_link_t *link)
{
    if (link->outbox.broken)
        return 0;
    return link->outbox.tail - link->outbox.head +
           (link->watch.fd >= 0 ? ucs_tcp_unacknowledged(link->watch.fd) : 0);
}

size_t tcp_undelivered(uct_link_t *link)
{
    return link->taken - link->departed + ucs_tcp_unacknowledged(((tcp_link_t *)link)->fd);
}

size_t tcp_unsent(uct_link_t *link)
{
    return link->taken - link->departed + ucs_tcp_unsent(((tcp_link_t *)link)->fd);
}

static void linger(tcp_link_t *link)
{
    int fd = link->watch.fd;

    if (link->dialer != NULL)
        return;
    if (fd >= 0) {
        tcp_flush_from_async(link);
        /* A peer that sees the end closes too, which is sooner than its delayed acknowledgement. */
        if (tcp_outbox_is_empty(&link->outbox))
            shutdown(fd, SHUT_WR);
        ssize_t length = recv(fd, link->inbox.bytes, TCP_MAX_BODY, MSG_DONTWAIT);
        /* A peer that has closed its own end will deliver nothing more. */
        if ((length > 0 || (length < 0 && ucs_socket_would_block())) && undelivered(link) > 0) {
            ucs_watch_start(&link->watch,
                            EPOLLIN | (tcp_outbox_is_empty(&link->outbox) ? 0 : EPOLLOUT));
            ucs_timer_start(&link->linger,
                            linger_waiters > 0 ? LINGER_POLL_NS : LINGER_SLOW_POLL_NS);
            return;
        }
    }
    destroy_link(link);
}

static void linger_when_ready(ucs_watch_t *watch)
{
    linger(ucs_container_of(watch, tcp_link_t, watch));
}

static void linger_on_time(ucs_timer_t *timer)
{
    linger(ucs_container_of(timer, tcp_link_t, linger));
}

/* From here on the link belongs to the async thread, which it holds. */
static void start_lingering(tcp_link_t *link)
{
    bool has_messages =
        link->watch.fd >= 0 ? undelivered(link) > 0 : link->outbox.tail > sizeof(tcp_frame_t);

    /* A reset, or the kernel would go on trying, and might deliver it long afterwards. */
    if (link->base.is_abandoned && link->watch.fd >= 0)
        setsockopt(link->watch.fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
    if (!has_messages || link->has_failed || link->base.is_abandoned ||
        ucs_async_hold() != UCS_OK) {
        destroy_link(link);
        return;
    }
    link->base.iface = NULL;
    link->watch.ready = linger_when_ready;
    link->linger.expired = linger_on_time;
    ucs_list_detach(&link->in_pending);
    ucs_list_move(&lingering, &link->in_iface);
    linger(link);
}

/* Whatever went wrong, the worker was not reached. If it was before, a refusal shows its end. */
static ucs_status_t dial_status(ucs_status_t status, bool is_redial)
{
    if (is_redial && (status == UCS_ERR_NOT_CONNECTED || status == UCS_ERR_CONNECTION_RESET))
        return UCS_ERR_CONNECTION_RESET;
    return status == UCS_OK || status == UCS_ERR_EXCEEDS_LIMIT || status == UCS_ERR_NO_MEMORY
               ? status
               : UCS_ERR_UNREACHABLE;
}

static void dial_done(void *arg, const ucs_dial_result_t *result)
{
    tcp_link_t *link = arg;

    link->dialer = NULL;
    link->dial_status = dial_status(result->status, link->is_redial);
    link->dial_failure = result->status == UCS_OK ? NULL : strdup(result->why);
    link->watch.fd = result->fd;
    link->tls = result->tls;
    if (link->base.iface == NULL) {
        linger(link);
        return;
    }
    if (result->fd >= 0) {
        tcp_keep_alive(tcp_iface_of(link));
        tcp_flush_from_async(link);
    } else {
        link->outbox.broken = true;
    }
    tcp_tell_worker(link);
}

/* `params` has the addresses. */
static ucs_status_t dial(uct_iface_t *iface, const uct_peer_t *peer, ucs_dial_params_t params,
                         uct_link_t **result, char why[UCT_MAX_WHY])
{
    ucs_status_t status = UCS_ERR_NO_MEMORY;

    params.settings = iface->transport->settings;
    params.hello = ucs_hello_make(TCP_MAGIC, peer->id, iface->worker.id, peer->secret);
    params.hello.features &= iface->worker.features;
    params.key = peer->key;
    params.is_within_host = peer->same_network;
    params.done = dial_done;

    ucs_async_lock();
    tcp_link_t *link = params.arg = create_link((tcp_iface_t *)iface, peer->id, true);
    if (link == NULL) {
        snprintf(why, UCT_MAX_WHY, "%s", ucs_errno_text(ENOMEM));
    } else if ((status = ucs_dialer_start(&params, &link->dialer, why)) != UCS_OK) {
        destroy_link(link);
    } else {
        link->base.wire = peer->wire;
        link->is_redial = params.is_redial;
        *result = &link->base;
        uct_iface_activate(iface);
    }
    ucs_async_unlock();
    return dial_status(status, params.is_redial);
}

ucs_status_t tcp_connect(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **link,
                         char why[UCT_MAX_WHY])
{
    ucs_inet_t candidates[TCP_MAX_ADDRESSES];
    size_t count = tcp_candidates(iface, peer, candidates);

    return dial(iface, peer, (ucs_dial_params_t){.addresses = candidates, .address_count = count},
                link, why);
}

ucs_status_t tcp_connect_rail(uct_iface_t *iface, const uct_peer_t *peer, unsigned rail,
                              uct_link_t **link, char why[UCT_MAX_WHY])
{
    ucs_inet_t remote;
    const ucs_dial_params_t params = {.addresses = &remote,
                                      .address_count = 1,
                                      .local = tcp_rail_ends(iface, peer, rail, &remote),
                                      .is_redial = true};

    return dial(iface, peer, params, link, why);
}

/* Until it is chosen, a connection may be one of several attempts, and no use to the worker. */
static void await_choice(ucs_watch_t *watch)
{
    tcp_link_t *link = ucs_container_of(watch, tcp_link_t, watch);
    tcp_inbox_t *inbox = &link->inbox;
    const tcp_frame_t chosen = {.type = TCP_FRAME_CHOSEN};
    const struct iovec rest = {inbox->bytes + inbox->tail, sizeof(chosen) - inbox->tail};
    ssize_t length = link->tls != NULL ? ucs_tls_receive(link->tls, &rest, 1)
                                       : recv(watch->fd, rest.iov_base, rest.iov_len, MSG_DONTWAIT);

    if (length < 0 && ucs_socket_would_block())
        return;
    if (length > 0 && (inbox->tail += (size_t)length) < sizeof(chosen))
        return;
    if (length <= 0 || memcmp(inbox->bytes, &chosen, sizeof(chosen)) != 0) {
        uct_iface_wake(link->base.iface);
        destroy_link(link);
        return;
    }
    inbox->tail = 0;
    ucs_watch_stop(watch);
    watch->ready = write_when_ready;
    tcp_tell_worker(link);
}

static bool accept_peer(ucs_acceptor_t *acceptor, int fd, const ucs_hello_received_t *received)
{
    tcp_iface_t *iface = ucs_container_of(acceptor, tcp_iface_t, acceptor);
    const ucs_hello_t *hello = &received->hello;

    /* The socket may be listening on interfaces that UCX_NET_DEVICES leaves out. */
    if (!uct_iface_is_wanted_by(&iface->base, hello) ||
        tcp_local_of(iface->base.transport, fd) == NULL)
        return false;

    tcp_link_t *link = create_link(iface, hello->from, false);
    if (link == NULL)
        return false;
    link->base.wire = received->wire;
    link->tls = received->tls;
    link->watch = (ucs_watch_t){.ready = await_choice, .fd = fd};
    ucs_list_append(&iface->arriving, &link->in_arriving);
    ucs_tcp_restore_pacing(fd, &iface->between_hosts);
    ucs_tcp_keep_alive(fd, iface->base.transport->settings->keepalive_timeout_ns);
    tcp_keep_alive(iface);
    if (ucs_hello_send_on(fd, link->tls, ucs_hello_answer(hello, UCS_OK), NULL, 0) != UCS_OK ||
        ucs_watch_start(&link->watch, EPOLLIN) != UCS_OK)
        destroy_link(link);
    return true;
}

/* A peer sends nothing before it has our answer, and by then its link is listed. */
bool tcp_is_accepting(uct_iface_t *iface, uint64_t peer_id)
{
    bool found = false;

    ucs_async_lock();
    ucs_list_for_each (link, &((tcp_iface_t *)iface)->arriving, tcp_link_t, in_arriving)
        found |= link->peer_id == peer_id;
    ucs_async_unlock();
    return found;
}

static void report_change(const tcp_link_t *link)
{
    if (link->base.events != NULL && !link->has_failed)
        link->base.events->changed(link->base.owner);
}

static void adopt(tcp_iface_t *iface, tcp_link_t *link)
{
    if (link->dial_status != UCS_OK) {
        tcp_fail(link, link->dial_status,
                 link->dial_failure != NULL ? link->dial_failure : "no address answers");
        return;
    }
    link->fd = link->watch.fd;

    const tcp_local_t *local = tcp_local_of(iface->base.transport, link->fd);
    if (local != NULL) {
        link->base.netdev = local->name;
        link->base.speed = local->speed;
    }
    link->base.is_connected = true;
    iface->open_links++;
    tcp_make_due(link);
    if (!tcp_watch_events(link, EPOLLIN))
        tcp_fail(link, ucs_errno_status(errno), ucs_errno_text(errno));
}

unsigned tcp_take_pending(tcp_iface_t *iface)
{
    const uct_worker_t *worker = &iface->base.worker;
    unsigned count = 0;

    ucs_async_lock();
    ucs_list_for_each_safe (link, &iface->pending, tcp_link_t, in_pending) {
        if (link->base.owner == NULL)
            link->base.owner = worker->events->accepted(worker->worker, &link->base, link->peer_id);
        if (link->base.owner == NULL)
            break;
        ucs_list_detach(&link->in_pending);
        ucs_list_detach(&link->in_arriving);
        if (!link->base.is_connected)
            adopt(iface, link);
        link->base.is_stalled = link->is_silent;
        report_change(link);
        count++;
    }
    iface->has_pending = !ucs_list_is_empty(&iface->pending);
    ucs_async_unlock();
    return count;
}

void tcp_close_link(uct_link_t *base)
{
    tcp_link_t *link = (tcp_link_t *)base;
    tcp_iface_t *iface = tcp_iface_of(link);

    if (iface->hot == link)
        iface->hot = NULL;
    iface->open_links -= link->fd >= 0;
    tcp_watch_events(link, 0);
    ucs_list_detach(&link->in_due);
    ucs_async_lock();
    start_lingering(link);
    ucs_async_unlock();
}

static void deliver_at_exit(void);

/* A destructor comes after OpenSSL's exit handler, and a later exit handler before it. */
static void deliver_before_openssl_ends(void)
{
    atexit(deliver_at_exit);
}

ucs_status_t tcp_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                              uct_iface_t **result)
{
    tcp_iface_t *iface = calloc(1, sizeof(*iface));
    ucs_status_t status;
    int listen_fd = -1;

    if (iface == NULL)
        return ucs_report_errno("create a worker");
    uct_iface_init(&iface->base, transport, worker);
    iface->flush_timer.expired = tcp_flush_unattended;
    ucs_list_init_all(&iface->due, &iface->links, &iface->pending, &iface->arriving);
    iface->base.event_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));
    if (iface->base.event_fd < 0 || (listen_fd = tcp_listen(iface)) < 0) {
        status = ucs_report_errno(
            transport->settings->tcp_ports[1] == 0
                ? "listen for TCP connections"
                : "listen on any port of UCX_TCP_PORT_RANGE, which needs one for each worker");
        goto free_iface;
    }
    iface->between_hosts = ucs_tcp_avoid_pacing(listen_fd);

    ucs_async_lock();
    status = ucs_acceptor_start(&iface->acceptor, listen_fd, TCP_MAGIC, accept_peer);
    if (worker->key != NULL) {
        ucs_acceptor_encrypt(&iface->acceptor, worker->key, worker->id);
        pthread_once(&exit_handler_once, deliver_before_openssl_ends);
    }
    if (status == UCS_OK)
        ucs_list_append(&ifaces, &iface->in_process);
    ucs_async_unlock();
    if (status != UCS_OK)
        goto free_iface;
    *result = &iface->base;
    return UCS_OK;

free_iface:
    ucs_fd_close(&iface->base.event_fd);
    free(iface);
    return status;
}

static size_t undelivered_on(const ucs_list_t *links)
{
    size_t total = 0;

    ucs_list_for_each (link, links, tcp_link_t, in_iface)
        total += undelivered(link);
    return total;
}

/* Waits until lingering links, and if asked open ones, have delivered all or make no headway. */
static void await_delivery(uint64_t patience_ns, bool open_links_too)
{
    uint64_t deadline = ucs_now_ns() + patience_ns;
    size_t least = SIZE_MAX;

    linger_waiters++;
    ucs_list_for_each_safe (link, &lingering, tcp_link_t, in_iface)
        linger(link);
    for (;;) {
        size_t left = undelivered_on(&lingering) + !ucs_list_is_empty(&lingering);
        if (open_links_too) {
            ucs_list_for_each (iface, &ifaces, tcp_iface_t, in_process)
                left += undelivered_on(&iface->links);
        }

        uint64_t now = ucs_now_ns();
        if (left < least && open_links_too)
            deadline = now + patience_ns;
        least = ucs_size_min(least, left);
        if (left == 0 || now >= deadline)
            break;
        ucs_async_wait(now + LINGER_POLL_NS);
    }
    linger_waiters--;
}

void tcp_destroy_iface(uct_iface_t *base)
{
    tcp_iface_t *iface = (tcp_iface_t *)base;

    ucs_async_lock();
    ucs_list_remove(&iface->in_process);
    ucs_async_hold(); /* cannot fail while the acceptor holds the thread */
    ucs_acceptor_stop(&iface->acceptor);
    ucs_timer_stop(&iface->flush_timer);
    ucs_timer_stop(&iface->keepalive_timer);
    ucs_list_for_each_safe (link, &iface->links, tcp_link_t, in_iface)
        destroy_link(link);
    await_delivery(DESTROY_PATIENCE_NS, false);
    ucs_async_release();
    ucs_async_unlock();
    ucs_fd_close(&iface->base.event_fd);
    free(iface);
}

/* Sends that were reported complete must leave, also from a program that just returns. */
__attribute__((destructor)) static void deliver_at_exit(void)
{
    ucs_async_lock();
    await_delivery(EXIT_PATIENCE_NS, true);
    ucs_async_unlock();
}

static void start_afresh_in_child(void)
{
    ucs_list_init(&ifaces);
    ucs_list_init(&lingering);
    linger_waiters = 0;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

/*
 * A whole transport, built outside the tree from the installed headers. A link is a Unix socket
 * that keeps the bounds of messages, so the kernel does the queueing, and a hang-up is the failure.
 * It has no optional table, and every UCP call works over it all the same.
 */
#define _GNU_SOURCE
#include <ucs/net/acceptor.h>
#include <ucs/sys/fd.h>
#include <uct/api/transport.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

#define TOY_MAGIC 0x21796f74u
#define MAX_BODY 32768

typedef struct {
    uint64_t type;
    uint64_t word;
    char body[MAX_BODY];
} message_t;

typedef struct {
    uct_link_t base;
    int fd;
    bool awaits_answer; /* to its hello */
    bool wants_room;
    uint64_t peer_id;
    ucs_list_t in_arrivals;
} toy_link_t;

typedef struct {
    uct_iface_t base;
    ucs_acceptor_t acceptor;
    ucs_list_t arrivals; /* links that the worker has yet to be given; under the async lock */
    atomic_bool has_arrivals;
    message_t outgoing;
    message_t incoming;
} toy_iface_t;

/* ---- Links ---- */

/* A worker listens under its id, which is in every address, so the transport adds nothing to it. */
static struct sockaddr_un name_of(uint64_t worker)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};

    snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "toy-%016" PRIx64, worker);
    return name;
}

static int open_socket(void)
{
    return ucs_fd_keep(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static bool watch(toy_link_t *link, int operation, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = link};

    return epoll_ctl(link->base.iface->event_fd, operation, link->fd, &event) == 0;
}

static toy_link_t *create_link(uct_iface_t *iface, int fd, ucs_wire_t wire)
{
    toy_link_t *link = calloc(1, sizeof(*link));

    if (link == NULL)
        return NULL;
    link->base =
        (uct_link_t){.iface = iface, .netdev = iface->transport->netdevs[0].name, .wire = wire};
    link->fd = fd;
    return link;
}

static void toy_close_link(uct_link_t *base)
{
    toy_link_t *link = (toy_link_t *)base;

    watch(link, EPOLL_CTL_DEL, 0);
    ucs_fd_close(&link->fd);
    free(link);
}

static bool toy_reaches(uct_iface_t *iface, const uct_peer_t *peer, char why[UCT_MAX_WHY])
{
    snprintf(why, UCT_MAX_WHY, "it is in another network namespace, or on another host");
    return peer->same_network;
}

static ucs_status_t toy_connect(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **result,
                                char why[UCT_MAX_WHY])
{
    const ucs_hello_t hello = ucs_hello_make(TOY_MAGIC, peer->id, iface->worker.id, peer->secret);
    const struct sockaddr_un name = name_of(peer->id);
    int fd = open_socket();
    toy_link_t *link = NULL;

    if (fd < 0 || connect(fd, (const struct sockaddr *)&name, sizeof(name)) != 0 ||
        ucs_hello_send(fd, hello, NULL, 0) != UCS_OK ||
        (link = create_link(iface, fd, peer->wire)) == NULL ||
        !watch(link, EPOLL_CTL_ADD, EPOLLIN)) {
        snprintf(why, UCT_MAX_WHY, "%s", ucs_errno_text(errno));
        ucs_fd_close(&fd);
        free(link);
        return UCS_ERR_UNREACHABLE;
    }
    link->awaits_answer = true;
    uct_iface_activate(iface);
    *result = &link->base;
    return UCS_OK;
}

/* Runs on the async thread, so that connecting needs nothing from the peer's application. */
static bool accept_link(ucs_acceptor_t *acceptor, int fd, const ucs_hello_received_t *received)
{
    toy_iface_t *iface = ucs_container_of(acceptor, toy_iface_t, acceptor);
    toy_link_t *link = uct_iface_is_wanted_by(&iface->base, &received->hello)
                           ? create_link(&iface->base, fd, received->wire)
                           : NULL;

    if (link == NULL)
        return false;
    ucs_hello_send(fd, ucs_hello_answer(&received->hello, UCS_OK), NULL, 0);
    link->peer_id = received->hello.from;
    ucs_list_append(&iface->arrivals, &link->in_arrivals);
    iface->has_arrivals = true;
    uct_iface_activate(&iface->base);
    uct_iface_wake(&iface->base);
    return true;
}

/* A peer sends right behind its hello, so one that is still in the socket counts too. */
static bool toy_is_accepting(uct_iface_t *base, uint64_t peer_id)
{
    toy_iface_t *iface = (toy_iface_t *)base;
    bool found = false;

    ucs_async_lock();
    ucs_acceptor_catch_up(&iface->acceptor);
    ucs_list_for_each (link, &iface->arrivals, toy_link_t, in_arrivals)
        found |= link->peer_id == peer_id;
    ucs_async_unlock();
    return found;
}

/* ---- Sending ---- */

/* A socket that is writable takes a whole message, so commit() cannot be refused. */
static void *toy_reserve(uct_link_t *base, size_t *length)
{
    toy_link_t *link = (toy_link_t *)base;

    if (poll(&(struct pollfd){link->fd, POLLOUT, 0}, 1, 0) <= 0) {
        link->wants_room = watch(link, EPOLL_CTL_MOD, EPOLLIN | EPOLLOUT);
        return NULL;
    }
    *length = *length < MAX_BODY ? *length : MAX_BODY;
    return ((toy_iface_t *)base->iface)->outgoing.body;
}

/* If the peer has gone, the next poll says so. */
static void toy_commit(uct_link_t *link, unsigned type, uint64_t word, size_t length)
{
    message_t *message = &((toy_iface_t *)link->iface)->outgoing;

    message->type = type;
    message->word = word;
    send(((toy_link_t *)link)->fd, message, offsetof(message_t, body) + length, MSG_NOSIGNAL);
}

static bool toy_send(uct_link_t *link, unsigned type, uint64_t word, const void *body,
                     size_t length)
{
    void *to = toy_reserve(link, &length);

    if (to == NULL)
        return false;
    if (length > 0)
        memcpy(to, body, length);
    toy_commit(link, type, word, length);
    return true;
}

/* ---- Receiving ---- */

static void fail(toy_link_t *link, ucs_status_t status, const char *why)
{
    watch(link, EPOLL_CTL_DEL, 0);
    link->base.iface->worker.events->failed(link->base.owner, status, why);
}

/* Peeks, since the protocols may ask for a message again. False if there is no more for now. */
static bool receive(toy_iface_t *iface, toy_link_t *link)
{
    const uct_events_t *events = iface->base.worker.events;
    message_t *message = &iface->incoming;
    ssize_t length = recv(link->fd, message, sizeof(*message), MSG_PEEK);
    ucs_status_t status = UCS_OK;

    /* A reset is reported ahead of what the peer sent before it went. */
    if (length < 0)
        return errno == ECONNRESET;
    if (length == 0)
        status = link->awaits_answer ? UCS_ERR_UNREACHABLE : UCS_ERR_CONNECTION_RESET;
    else if (link->awaits_answer)
        link->awaits_answer = false;
    else if ((size_t)length < offsetof(message_t, body) || message->type >= UCT_MESSAGE_TYPES)
        status = UCS_ERR_INVALID_PARAM;
    else
        status = events->receive[message->type](link->base.owner, message->word, message->body,
                                                (size_t)length - offsetof(message_t, body));
    if (status != UCS_OK && status != UCS_ERR_NO_MEMORY)
        fail(link, status, length == 0 ? "it hung up" : "it sent a message that is not valid");
    while (status == UCS_OK && recv(link->fd, message, 0, 0) < 0 && errno == ECONNRESET)
        continue;
    return status == UCS_OK;
}

static unsigned hand_over_arrivals(toy_iface_t *iface)
{
    const uct_worker_t *worker = &iface->base.worker;
    unsigned count = 0;

    ucs_async_lock();
    ucs_list_for_each_safe (link, &iface->arrivals, toy_link_t, in_arrivals) {
        link->base.owner = worker->events->accepted(worker->worker, &link->base, link->peer_id);
        if (link->base.owner == NULL)
            break;
        ucs_list_remove(&link->in_arrivals);
        if (!watch(link, EPOLL_CTL_ADD, EPOLLIN))
            fail(link, ucs_errno_status(errno), ucs_errno_text(errno));
        count++;
    }
    iface->has_arrivals = !ucs_list_is_empty(&iface->arrivals);
    ucs_async_unlock();
    return count;
}

static unsigned toy_poll(uct_iface_t *base)
{
    toy_iface_t *iface = (toy_iface_t *)base;
    unsigned count = iface->has_arrivals ? hand_over_arrivals(iface) : 0;
    struct epoll_event events[16];
    int ready = epoll_wait(base->event_fd, events, 16, 0);

    for (int i = 0; i < ready; i++, count++) {
        toy_link_t *link = events[i].data.ptr;

        if (link->wants_room && (events[i].events & EPOLLOUT))
            link->wants_room = !watch(link, EPOLL_CTL_MOD, EPOLLIN);
        for (int turn = 0; turn < 64 && receive(iface, link); turn++)
            continue;
    }
    return count;
}

/* The sockets make event_fd readable by themselves. */
static ucs_status_t toy_arm(uct_iface_t *iface)
{
    return ((toy_iface_t *)iface)->has_arrivals ? UCS_ERR_BUSY : UCS_OK;
}

/* ---- Ifaces, and the transport ---- */

static ucs_status_t toy_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                                     uct_iface_t **result)
{
    const struct sockaddr_un name = name_of(worker->id);
    toy_iface_t *iface = calloc(1, sizeof(*iface));
    ucs_status_t status;

    if (iface == NULL)
        return UCS_ERR_NO_MEMORY;
    uct_iface_init(&iface->base, transport, worker);
    ucs_list_init(&iface->arrivals);
    iface->base.event_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));

    int fd = iface->base.event_fd < 0 ? -1 : open_socket();
    if (fd < 0 || bind(fd, (const struct sockaddr *)&name, sizeof(name)) != 0 ||
        listen(fd, SOMAXCONN) != 0) {
        status = ucs_report_errno("listen for toy links");
        ucs_fd_close(&fd);
    } else {
        ucs_async_lock();
        status = ucs_acceptor_start(&iface->acceptor, fd, TOY_MAGIC, accept_link);
        ucs_async_unlock();
    }
    if (status == UCS_OK) {
        *result = &iface->base;
        return UCS_OK;
    }
    ucs_fd_close(&iface->base.event_fd);
    free(iface);
    return status;
}

static void toy_destroy_iface(uct_iface_t *base)
{
    toy_iface_t *iface = (toy_iface_t *)base;

    ucs_async_lock();
    ucs_acceptor_stop(&iface->acceptor);
    ucs_async_unlock();
    ucs_list_for_each_safe (link, &iface->arrivals, toy_link_t, in_arrivals)
        toy_close_link(&link->base);
    ucs_fd_close(&base->event_fd);
    free(iface);
}

static ucs_status_t toy_open(const ucs_settings_t *settings, uct_transport_t **transport,
                             char why[UCT_MAX_WHY])
{
    *transport = malloc(sizeof(**transport));
    if (*transport == NULL)
        return UCS_ERR_NO_MEMORY;
    **transport = (uct_transport_t){.sizes = {.whole_message = MAX_BODY,
                                              .min_fragment = MAX_BODY,
                                              .max_fragment = MAX_BODY,
                                              .rendezvous = (size_t)8 * MAX_BODY,
                                              .bulk_rma = SIZE_MAX,
                                              .latency_s = 5e-6,
                                              .bytes_per_s = 2e9},
                                    .netdev_count = 1,
                                    .netdevs = {{"unix", "sockets within a network namespace"}}};
    return UCS_OK;
}

static void toy_close(uct_transport_t *transport)
{
    free(transport);
}

const uct_transport_ops_t uct_transport_module = {
    .version = UCT_TRANSPORT_VERSION,
    .name = "toy",
    .wire_id = UCT_FIRST_EXTERNAL_WIRE_ID,
    .open = toy_open,
    .close = toy_close,
    .create_iface = toy_create_iface,
    .destroy_iface = toy_destroy_iface,
    .poll = toy_poll,
    .arm = toy_arm,
    .reaches = toy_reaches,
    .connect = toy_connect,
    .close_link = toy_close_link,
    .send = toy_send,
    .reserve = toy_reserve,
    .commit = toy_commit,
    .is_accepting = toy_is_accepting,
};

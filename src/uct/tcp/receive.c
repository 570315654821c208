/* Polling and reading. Short frames are parsed from the inbox; long data goes to its place. */
#include <uct/tcp/tcp.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>

/* What one read may take beyond the frame in hand, and so may have to copy again. */
#define READ_AHEAD (32 * UCS_KIB)
#define READS_PER_TURN 8

/* While the hot socket answers, the others are asked about at every so many polls. */
#define POLLS_PER_EPOLL 4

/* Sockets that have long been quiet are asked less often, to spare the worker's other lanes. */
#define QUIET_POLLS 4096
#define QUIET_INTERVAL_NS (4 * UCS_NS_PER_US)

bool tcp_watch_events(tcp_link_t *link, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = link};
    int operation = link->events == 0 ? EPOLL_CTL_ADD : events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;

    if (events != link->events &&
        epoll_ctl(link->base.iface->event_fd, operation, link->fd, &event) != 0)
        return false;
    link->events = events;
    return true;
}

void tcp_fail(tcp_link_t *link, ucs_status_t status, const char *why)
{
    tcp_iface_t *iface = tcp_iface_of(link);

    link->has_failed = true;
    link->outbox.broken = true;
    if (iface->hot == link)
        iface->hot = NULL;
    tcp_watch_events(link, 0);
    uct_link_report_failure(&link->base, status, why);
}

static ucs_status_t deliver(tcp_link_t *link, unsigned type, uint64_t word, const void *body,
                            size_t length)
{
    const uct_worker_t *worker = &link->base.iface->worker;
    ucs_status_t status = uct_link_deliver(&link->base, type, word, body, length);

    if (status == UCS_OK)
        ucs_count(worker->counters, UCS_COUNTER_TCP_RX_BYTES, length);
    return status;
}

/* Delivers one frame, or a piece of a data frame. UCS_INPROGRESS if more has to be read first. */
static ucs_status_t parse_one(tcp_link_t *link)
{
    tcp_inbox_t *inbox = &link->inbox;
    const char *next = inbox->bytes + inbox->head;
    size_t available = inbox->tail - inbox->head;
    ucs_status_t status;
    tcp_frame_t frame;

    if (inbox->body_left > 0 && available > 0) {
        size_t length = ucs_size_min(available, inbox->body_left);
        if ((status = deliver(link, UCT_MESSAGE_DATA, inbox->body_word, next, length)) == UCS_OK) {
            inbox->body_left -= length;
            inbox->head += length;
        }
        return status;
    }
    if (available < sizeof(frame))
        return UCS_INPROGRESS;

    memcpy(&frame, next, sizeof(frame));
    if ((link->base.events == NULL && frame.type >= UCT_MESSAGE_TYPES) ||
        frame.length > TCP_MAX_BODY)
        return UCS_ERR_INVALID_PARAM;
    if (available - sizeof(frame) >= frame.length) {
        status = deliver(link, frame.type, frame.word, next + sizeof(frame), frame.length);
        inbox->head += status == UCS_OK ? sizeof(frame) + frame.length : 0;
        return status;
    }
    if (frame.type != UCT_MESSAGE_DATA ||
        uct_link_place(&link->base, frame.word, frame.length, &(struct iovec){0}, 1) == 0)
        return UCS_INPROGRESS;
    inbox->body_left = frame.length;
    inbox->body_word = frame.word;
    inbox->head += sizeof(frame);
    return UCS_OK;
}

/* Returns false if reading has to stop. */
static bool parse(tcp_link_t *link)
{
    tcp_inbox_t *inbox = &link->inbox;
    ucs_status_t status;

    while ((status = parse_one(link)) == UCS_OK)
        continue;
    if (inbox->head > 0) {
        memmove(inbox->bytes, inbox->bytes + inbox->head, inbox->tail - inbox->head);
        inbox->tail -= inbox->head;
        inbox->head = 0;
    }
    link->has_backlog = status == UCS_ERR_NO_MEMORY;
    if (link->has_backlog)
        tcp_make_due(link);
    else if (status != UCS_INPROGRESS)
        tcp_fail(link, status, "it sent a message that is not valid");
    return status == UCS_INPROGRESS;
}

static size_t bytes_to_read(const tcp_inbox_t *inbox)
{
    tcp_frame_t frame = {0};

    if (inbox->tail >= sizeof(frame))
        memcpy(&frame, inbox->bytes, sizeof(frame));
    return ucs_size_min(frame.length + READ_AHEAD, sizeof(frame) + TCP_MAX_BODY) - inbox->tail;
}

static ssize_t read_parts(tcp_link_t *link, struct iovec *parts, size_t count)
{
    if (link->tls == NULL && count == 1)
        return recv(link->fd, parts->iov_base, parts->iov_len, MSG_DONTWAIT);
    if (link->tls == NULL)
        return recvmsg(link->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                       MSG_DONTWAIT);

    ssize_t length = ucs_tls_receive(link->tls, parts, count);
    if (length > 0)
        ucs_count(link->base.iface->worker.counters, UCS_COUNTER_TCP_ENCRYPTED_RX_BYTES,
                  (size_t)length);
    return length;
}

/* TLS reads ahead, and epoll knows nothing of what it holds. Such a link has to stay due. */
static bool has_hidden_input(const tcp_link_t *link)
{
    return link->fd >= 0 && link->tls != NULL && !link->has_failed && ucs_tls_has_input(link->tls);
}

/* Returns the system call's result, and sets *wanted to what it was asked for. */
static ssize_t read_once(tcp_link_t *link, size_t *wanted)
{
    tcp_inbox_t *inbox = &link->inbox;
    struct iovec parts[UCT_MAX_PARTS + 1];
    size_t count = inbox->body_left > 0 ? uct_link_place(&link->base, inbox->body_word,
                                                         inbox->body_left, parts, UCT_MAX_PARTS)
                                        : 0;

    if (count == 0) {
        *wanted = bytes_to_read(inbox);
        ssize_t length = read_parts(link, &(struct iovec){inbox->bytes + inbox->tail, *wanted}, 1);
        inbox->tail += length > 0 ? (size_t)length : 0;
        return length;
    }

    size_t room = 0;
    for (size_t i = 0; i < count; i++)
        room += parts[i].iov_len;
    /* Only the next header comes along, since its body probably has a place too. */
    parts[count] = (struct iovec){inbox->bytes, room == inbox->body_left ? sizeof(tcp_frame_t) : 0};
    *wanted = room + parts[count].iov_len;

    ssize_t length = read_parts(link, parts, count + 1);
    size_t left = length > 0 ? (size_t)length : 0;
    for (size_t i = 0; i < count && left > 0; i++) {
        size_t placed = ucs_size_min(left, parts[i].iov_len);

        inbox->body_left -= placed;
        left -= placed;
        deliver(link, UCT_MESSAGE_DATA, inbox->body_word, parts[i].iov_base, placed);
    }
    inbox->tail = left;
    return length;
}

static unsigned receive(tcp_link_t *link)
{
    unsigned reads = 0;

    while (reads < READS_PER_TURN && !link->has_backlog && !link->has_failed) {
        size_t wanted;
        ssize_t length = read_once(link, &wanted);

        if (length < 0 && ucs_socket_would_block())
            break;
        reads++;
        /* What was just read may answer a message that the async thread has sent. */
        if (ucs_unlikely(tcp_iface_of(link)->async_wrote)) {
            int error = errno;
            tcp_take_pending(tcp_iface_of(link));
            tcp_report_departures(tcp_iface_of(link));
            errno = error;
        }
        link->base.peer_hung_up = length == 0 && !link->outbox.broken; /* a write takes the error */
        if (length <= 0 && link->outbox.had_bad_buffer)
            tcp_fail(link, UCS_ERR_INVALID_PARAM,
                     "a buffer that was sent to it cannot be read; check its address and length");
        else if (length <= 0 && (link->has_timed_out || (length < 0 && errno == ETIMEDOUT)))
            tcp_fail(link, UCS_ERR_ENDPOINT_TIMEOUT,
                     "its host has not answered within UCX_KEEPALIVE_TIMEOUT");
        else if (length == 0)
            tcp_fail(link, UCS_ERR_CONNECTION_RESET, "it closed the connection, or has ended");
        else if (length < 0 && errno == EBADMSG)
            tcp_fail(link, UCS_ERR_IO_ERROR, "encrypted data from it was changed on its way");
        else if (length < 0)
            tcp_fail(link, ucs_errno_status(errno), ucs_errno_text(errno));
        else if (!parse(link) || (size_t)length < wanted)
            break;
    }
    if (has_hidden_input(link))
        tcp_make_due(link);
    if (reads > 0 && !link->has_failed)
        tcp_iface_of(link)->hot = link;
    return reads;
}

static unsigned attend_to_due(tcp_iface_t *iface)
{
    unsigned count = 0;
    ucs_list_t due;

    atomic_store_explicit(&iface->attended, true, memory_order_relaxed);
    ucs_list_take_all(&due, &iface->due);
    while (!ucs_list_is_empty(&due)) {
        tcp_link_t *link = ucs_container_of(ucs_list_pop(&due), tcp_link_t, in_due);

        if (link->fd < 0 || link->has_failed)
            continue; /* the end of its dialling makes it due again */
        tcp_flush(link);
        count += uct_link_report_departures(&link->base);
        tcp_watch_events(link, EPOLLIN);
        if (link->has_backlog)
            count += parse(link);
        if (has_hidden_input(link))
            tcp_make_due(link);
    }
    /* Reading may report departures, for which the links have to be back on the iface's list. */
    ucs_list_for_each (link, &iface->due, tcp_link_t, in_due)
        count += has_hidden_input(link) ? receive(link) : 0;
    return count;
}

static unsigned ask_epoll(tcp_iface_t *iface)
{
    struct epoll_event events[16];
    int ready = epoll_wait(iface->base.event_fd, events, ucs_static_array_size(events), 0);
    unsigned count = 0;

    for (int i = 0; i < ready; i++) {
        if (events[i].events != EPOLLOUT)
            count += receive(events[i].data.ptr);
    }
    return count;
}

static bool may_skip(tcp_iface_t *iface)
{
    uint64_t now = ucs_now_ns();

    if (now - iface->asked_ns < QUIET_INTERVAL_NS)
        return true;
    iface->asked_ns = now;
    return false;
}

unsigned tcp_poll(uct_iface_t *base)
{
    tcp_iface_t *iface = (tcp_iface_t *)base;
    unsigned count = 0;

    iface->polls++;
    if (atomic_load_explicit(&iface->has_pending, memory_order_relaxed))
        count += tcp_take_pending(iface);
    if (!ucs_list_is_empty(&iface->due)) {
        count += attend_to_due(iface);
        iface->quiet_polls = 0;
    }
    if (iface->open_links == 0)
        return count;

    if (iface->quiet_polls >= QUIET_POLLS)
        count += may_skip(iface) ? 0 : ask_epoll(iface);
    else if (iface->hot == NULL || (iface->open_links > 1 && iface->polls % POLLS_PER_EPOLL == 0))
        count += ask_epoll(iface);
    else
        count += receive(iface->hot);
    iface->quiet_polls = count > 0 ? 0 : iface->quiet_polls + (iface->quiet_polls < QUIET_POLLS);
    return count;
}

ucs_status_t tcp_arm(uct_iface_t *base)
{
    tcp_iface_t *iface = (tcp_iface_t *)base;

    if (iface->has_pending)
        return UCS_ERR_BUSY;
    ucs_list_for_each (link, &iface->due, tcp_link_t, in_due) {
        if (link->fd < 0 || link->has_failed)
            continue;
        if (!link->is_full || link->has_backlog || has_hidden_input(link) ||
            !tcp_watch_events(link, EPOLLIN | EPOLLOUT))
            return UCS_ERR_BUSY;
    }
    /* Whichever socket ends the sleep, the next poll has to find it. */
    iface->hot = NULL;
    iface->quiet_polls = 0;
    return UCS_OK;
}

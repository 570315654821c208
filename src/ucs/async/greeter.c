#include <ucs/async/greeter.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/uio.h>

/* A peer that is dropped while it was only slow connects again. */
#define MAX_GUESTS 128
#define PATIENCE_NS (10 * UCS_NS_PER_S)
#define ACCEPT_RETRY_NS (50 * UCS_NS_PER_MS)
#define ACCEPTS_PER_TURN 64

typedef struct {
    ucs_watch_t watch;
    ucs_list_t link;
    ucs_greeter_t *greeter;
    uint64_t arrived_ns;
    ucs_greeting_reader_t reader;
} guest_t;

ucs_status_t ucs_greeting_read(ucs_greeting_reader_t *reader, int fd, uint32_t magic,
                               uint16_t version)
{
    const size_t header_size = sizeof(reader->header);

    for (;;) {
        char *to = (char *)&reader->header + reader->received;
        size_t wanted = header_size - reader->received;

        if (reader->received >= header_size) {
            if (reader->header.magic != magic || reader->header.body_length > sizeof(reader->body))
                return UCS_ERR_INVALID_PARAM;
            if (reader->header.version != version)
                return UCS_ERR_UNSUPPORTED;
            to = (char *)reader->body + (reader->received - header_size);
            wanted = header_size + reader->header.body_length - reader->received;
            if (wanted == 0)
                return UCS_OK;
        }

        ssize_t length = recv(fd, to, wanted, MSG_DONTWAIT);
        if (length == 0)
            return UCS_ERR_CONNECTION_RESET;
        if (length < 0)
            return ucs_socket_would_block() ? UCS_INPROGRESS : ucs_errno_status(errno);
        reader->received += (size_t)length;
    }
}

ucs_status_t ucs_greeting_send(int fd, uint32_t magic, uint16_t version, const void *body,
                               size_t length)
{
    ucs_greeting_t header = {magic, version, (uint16_t)length};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)body, length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t sent = sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);

    if (sent < 0)
        return ucs_errno_status(errno);
    return (size_t)sent == sizeof(header) + length ? UCS_OK : UCS_ERR_IO_ERROR;
}

static void dismiss(guest_t *guest)
{
    ucs_watch_close(&guest->watch);
    ucs_list_remove(&guest->link);
    guest->greeter->guest_count--;
    free(guest);
}

static void hear_guest(ucs_watch_t *watch)
{
    guest_t *guest = ucs_container_of(watch, guest_t, watch);
    ucs_greeter_t *greeter = guest->greeter;
    ucs_greeting_reader_t *reader = &guest->reader;
    ucs_status_t status = ucs_greeting_read(reader, watch->fd, greeter->magic, greeter->version);

    if (status == UCS_INPROGRESS && ucs_watch_start(watch, EPOLLIN) == UCS_OK)
        return;
    ucs_watch_stop(watch);
    if (status == UCS_OK &&
        greeter->greeted(greeter, watch->fd, reader->body, reader->header.body_length))
        watch->fd = -1;
    else if (status == UCS_ERR_UNSUPPORTED)
        ucs_log_once(UCS_LOG_LEVEL_WARN,
                     "refused a peer that speaks wire version %u, not %u; run the same release of "
                     "Laneway on both sides",
                     reader->header.version, greeter->version);
    else
        ucs_log(UCS_LOG_LEVEL_DEBUG, "dropped a connection that gave no valid greeting");
    dismiss(guest);
}

static guest_t *oldest_guest(ucs_greeter_t *greeter)
{
    return ucs_list_first(&greeter->guests, guest_t, link);
}

static void admit(ucs_greeter_t *greeter, int fd)
{
    guest_t *guest = calloc(1, sizeof(*guest));

    if (guest == NULL) {
        ucs_fd_close(&fd);
        return;
    }
    if (greeter->guest_count == MAX_GUESTS)
        dismiss(oldest_guest(greeter));
    guest->watch = (ucs_watch_t){.ready = hear_guest, .fd = fd};
    guest->greeter = greeter;
    guest->arrived_ns = ucs_now_ns();
    ucs_list_append(&greeter->guests, &guest->link);
    greeter->guest_count++;
    hear_guest(&guest->watch);
}

static void accept_guests(ucs_watch_t *watch)
{
    ucs_greeter_t *greeter = ucs_container_of(watch, ucs_greeter_t, watch);

    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = ucs_fd_keep(accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));

        if (fd >= 0) {
            admit(greeter, fd);
        } else if (errno == EAGAIN) {
            break;
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
            ucs_log_once(UCS_LOG_LEVEL_WARN, "cannot accept connections for now: %s",
                         ucs_errno_text(errno));
            /* Connections wait in the backlog, and silent guests give up their descriptors. */
            if (greeter->guest_count > 0)
                dismiss(oldest_guest(greeter));
            ucs_watch_stop(watch);
            ucs_timer_start(&greeter->timer, ACCEPT_RETRY_NS);
            return;
        }
    }
    if (greeter->guest_count > 0 && greeter->timer.deadline_ns == 0)
        ucs_timer_start(&greeter->timer, PATIENCE_NS);
}

static void tidy_up(ucs_timer_t *timer)
{
    ucs_greeter_t *greeter = ucs_container_of(timer, ucs_greeter_t, timer);

    ucs_list_for_each_safe (guest, &greeter->guests, guest_t, link) {
        if (ucs_now_ns() - guest->arrived_ns >= PATIENCE_NS)
            dismiss(guest);
    }
    if (ucs_watch_start(&greeter->watch, EPOLLIN) != UCS_OK)
        ucs_timer_start(timer, ACCEPT_RETRY_NS);
    else if (greeter->guest_count > 0)
        ucs_timer_start(timer, PATIENCE_NS);
}

ucs_status_t ucs_greeter_start(ucs_greeter_t *greeter, int listen_fd)
{
    greeter->watch = (ucs_watch_t){.ready = accept_guests, .fd = listen_fd};
    greeter->timer = (ucs_timer_t){.expired = tidy_up};
    greeter->guest_count = 0;
    ucs_list_init(&greeter->guests);

    ucs_status_t status = ucs_watch_start(&greeter->watch, EPOLLIN);
    if (status != UCS_OK)
        ucs_watch_close(&greeter->watch);
    return status;
}

void ucs_greeter_stop(ucs_greeter_t *greeter)
{
    ucs_list_for_each_safe (guest, &greeter->guests, guest_t, link)
        dismiss(guest);
    ucs_timer_stop(&greeter->timer);
    ucs_watch_close(&greeter->watch);
}

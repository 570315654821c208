#include <uct/shm/channel.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <unistd.h>

#define NOTE_MAGIC 0x53574e4cu /* "LNWS" */
#define NOTE_VERSION 1
#define RETRY_NS (5 * UCS_NS_PER_MS)
#define MAX_STRANGERS 128
#define STRANGER_PATIENCE_NS (10 * UCS_NS_PER_S)
#define NOTES_PER_TURN 64

typedef union {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(SHM_NOTE_MAX_FDS * sizeof(int))];
} control_t;

typedef struct {
    ucs_watch_t watch;
    ucs_timer_t retry;
    struct sockaddr_un address;
} door_t;

static struct {
    unsigned holders;
    uint64_t process;
    door_t abstract;
    door_t in_folder;
    ucs_list_t channels;  /* to known processes; this list and the next hold their channels */
    ucs_list_t strangers; /* oldest first */
    unsigned stranger_count;
} service;

/* Returns 0 if the path is too long. An empty folder means the abstract namespace. */
static socklen_t socket_name(struct sockaddr_un *address, const char *folder, uint64_t process)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = (size_t)snprintf(address->sun_path, sizeof(address->sun_path),
                                     "%s/laneway-%016" PRIx64, folder, process);

    if (folder[0] == '\0')
        address->sun_path[0] = '\0';
    return length < sizeof(address->sun_path)
               ? (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)
               : 0;
}

static int open_socket(void)
{
    return ucs_fd_keep(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static void discard_letter(shm_letter_t *letter)
{
    if (letter->owns_first_fd)
        ucs_fd_close(&letter->fds[0]);
}

static void drop_from_outbox(shm_letter_t *letter)
{
    ucs_list_remove(&letter->in_outbox);
    discard_letter(letter);
    free(letter);
}

void shm_channel_forget_letters(shm_channel_t *channel, const struct shm_link *link)
{
    ucs_list_for_each_safe (letter, &channel->outbox, shm_letter_t, in_outbox) {
        if (link == NULL || letter->link == link)
            drop_from_outbox(letter);
    }
}

void shm_channel_release(shm_channel_t *channel)
{
    if (--channel->holders > 0)
        return;
    shm_forget_memory(channel);
    ucs_fd_close(&channel->watch.fd);
    free(channel);
}

static void hang_up(shm_channel_t *channel)
{
    channel->dead = true;
    shutdown(channel->watch.fd, SHUT_RDWR);
    ucs_watch_stop(&channel->watch);
    ucs_timer_stop(&channel->retry);
    ucs_timer_stop(&channel->patience);
    ucs_list_remove(&channel->in_service);
    service.stranger_count -= channel->process == 0;
    shm_channel_forget_letters(channel, NULL);
    shm_end_links(channel);
    shm_channel_release(channel);
}

/* False if it has to be tried again. A peer that has gone is left for the reading side to see. */
static bool send_letter(const shm_channel_t *channel, const shm_letter_t *letter, uint64_t process)
{
    shm_note_t note = letter->note;
    control_t control = {0};
    struct iovec part = {&note, sizeof(note)};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};

    note.magic = NOTE_MAGIC;
    note.version = NOTE_VERSION;
    note.process = process;
    if (letter->fd_count > 0) {
        size_t size = letter->fd_count * sizeof(int);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(size);
        control.align = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), letter->fds, size);
    }
    if (sendmsg(channel->watch.fd, &message, MSG_NOSIGNAL) >= 0)
        return true;
    /* Descriptors in flight count against the limit, summed over all the user's processes. */
    if (ucs_socket_would_block() || errno == ETOOMANYREFS || errno == ENOMEM || errno == ENOBUFS)
        return false;
    shutdown(channel->watch.fd, SHUT_RDWR);
    return false;
}

static bool deliver_letter(shm_channel_t *channel, const shm_letter_t *letter)
{
    if (!send_letter(channel, letter, service.process))
        return false;
    if (letter->link != NULL)
        shm_link_introduced(letter->link);
    return true;
}

void shm_channel_post(shm_channel_t *channel, const shm_letter_t *letter)
{
    shm_letter_t unsent = *letter;

    if (!channel->dead &&
        !(ucs_list_is_empty(&channel->outbox) && deliver_letter(channel, letter))) {
        /* A stranger that does not read its answers gets no queue. */
        shm_letter_t *queued = channel->process == 0 ? NULL : malloc(sizeof(*queued));
        if (queued != NULL) {
            *queued = *letter;
            ucs_list_append(&channel->outbox, &queued->in_outbox);
            ucs_timer_start(&channel->retry, RETRY_NS);
            return;
        }
        shutdown(channel->watch.fd, SHUT_RDWR);
    }
    discard_letter(&unsent);
}

void shm_channel_wake(shm_channel_t *channel, uint64_t worker)
{
    shm_letter_t letter = {.note = {.kind = SHM_WAKE, .to_worker = worker}};

    if (send_letter(channel, &letter, 0))
        return;
    ucs_async_lock();
    shm_channel_post(channel, &letter);
    ucs_async_unlock();
}

static void retry_channel(ucs_timer_t *timer)
{
    shm_channel_t *channel = ucs_container_of(timer, shm_channel_t, retry);

    ucs_list_for_each_safe (letter, &channel->outbox, shm_letter_t, in_outbox) {
        if (!deliver_letter(channel, letter))
            break;
        drop_from_outbox(letter);
    }
    if (ucs_watch_start(&channel->watch, EPOLLIN) != UCS_OK || !ucs_list_is_empty(&channel->outbox))
        ucs_timer_start(timer, RETRY_NS);
}

/*
 * Peeks first, because receiving loses the descriptors for which there is no room, and with them
 * messages that the peer has reported as sent. Returns the length, or -1 and errno.
 */
static ssize_t receive_note(int fd, shm_note_t *note, int fds[SHM_NOTE_MAX_FDS])
{
    control_t control;
    struct iovec part = {note, sizeof(*note)};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(SHM_NOTE_MAX_FDS * sizeof(int))};
    ssize_t length = recvmsg(fd, &message, MSG_PEEK | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    const struct cmsghdr *rights = length < 0 ? NULL : CMSG_FIRSTHDR(&message);

    if (rights != NULL && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    for (int i = 0; i < SHM_NOTE_MAX_FDS; i++)
        ucs_fd_keep(fds[i]);
    if (length <= 0)
        return length;
    if ((message.msg_flags & MSG_CTRUNC) && fds[SHM_NOTE_MAX_FDS - 1] < 0) {
        errno = EMFILE;
        return -1;
    }
    while (recv(fd, note, 0, 0) < 0 && errno == ECONNRESET)
        continue;
    return length;
}

static bool hear_note(shm_channel_t *channel, const shm_note_t *note, ssize_t length,
                      int fds[SHM_NOTE_MAX_FDS])
{
    if (length != sizeof(*note) || note->magic != NOTE_MAGIC || note->version != NOTE_VERSION ||
        note->kind > SHM_HEAP)
        return false;
    if (channel->process == 0 && note->kind != SHM_HELLO && note->kind != SHM_ASK_HEAP)
        return note->kind == SHM_WAKE;
    if (note->kind == SHM_ASK_HEAP || note->kind == SHM_HEAP)
        shm_hear_heap_note(channel, note, fds);
    else
        shm_hear_link_note(channel, note, fds);
    return true;
}

/* False if it has hung up, and so may have been freed. */
static bool read_notes(shm_channel_t *channel, size_t count)
{
    ucs_watch_t *watch = &channel->watch;

    for (size_t turn = 0; turn < count; turn++) {
        shm_note_t note;
        int fds[SHM_NOTE_MAX_FDS] = {-1, -1};
        ssize_t length = receive_note(watch->fd, &note, fds);
        int error = length < 0 ? errno : 0;
        bool heard = length > 0 && hear_note(channel, &note, length, fds);

        for (int i = 0; i < SHM_NOTE_MAX_FDS; i++)
            ucs_fd_close(&fds[i]);
        /* A reset is reported ahead of the notes that the peer sent before it went. */
        if (heard || error == ECONNRESET || error == EINTR)
            continue;
        if (error == EMFILE || error == ENOMEM) {
            ucs_log_once(UCS_LOG_LEVEL_WARN, "a local peer has to wait: %s", ucs_errno_text(error));
            ucs_watch_stop(watch);
            ucs_timer_start(&channel->retry, RETRY_NS);
        } else if (error != EAGAIN) {
            hang_up(channel);
            return false;
        }
        break;
    }
    return true;
}

static void read_channel(ucs_watch_t *watch)
{
    read_notes(ucs_container_of(watch, shm_channel_t, watch), NOTES_PER_TURN);
}

/* Takes over the descriptor. Memory is shared only with the same user. */
static ucs_status_t add_channel(int fd, uint64_t process, shm_channel_t **result)
{
    struct ucred peer;
    socklen_t length = sizeof(peer);
    bool same_user =
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
    shm_channel_t *channel = same_user ? malloc(sizeof(*channel)) : NULL;

    if (channel != NULL)
        *channel = (shm_channel_t){.watch = {.ready = read_channel, .fd = fd},
                                   .retry = {.expired = retry_channel},
                                   .holders = 1,
                                   .process = process,
                                   .pid = peer.pid,
                                   .heap_fd = -1};
    if (channel == NULL || ucs_watch_start(&channel->watch, EPOLLIN) != UCS_OK) {
        free(channel);
        ucs_fd_close(&fd);
        return same_user ? UCS_ERR_NO_MEMORY : UCS_ERR_REJECTED;
    }
    ucs_list_init(&channel->outbox);
    ucs_list_init(&channel->links);
    ucs_list_init(&channel->idle_views);
    ucs_list_append(process != 0 ? &service.channels : &service.strangers, &channel->in_service);
    service.stranger_count += process == 0;
    *result = channel;
    return UCS_OK;
}

void shm_channel_trust(shm_channel_t *channel, uint64_t process)
{
    if (channel->process != 0)
        return;
    channel->process = process != 0 ? process : ucs_random_id();
    ucs_timer_stop(&channel->patience);
    ucs_list_remove(&channel->in_service);
    ucs_list_append(&service.channels, &channel->in_service);
    service.stranger_count--;
}

/*
 * A greeting that is already in its socket still counts. So does one that waits for room for its
 * descriptors, since sends behind it may have been reported complete. False if it is that.
 */
static bool settle_stranger(shm_channel_t *channel)
{
    if (!read_notes(channel, NOTES_PER_TURN))
        return true;

    bool is_stranger = channel->process == 0;
    bool is_waiting = is_stranger && channel->watch.events == 0;
    if (is_waiting)
        ucs_timer_start(&channel->patience, STRANGER_PATIENCE_NS);
    else if (is_stranger)
        hang_up(channel);
    return !is_waiting;
}

static void lose_patience(ucs_timer_t *timer)
{
    settle_stranger(ucs_container_of(timer, shm_channel_t, patience));
}

static void drop_oldest_stranger(void)
{
    ucs_list_for_each_safe (channel, &service.strangers, shm_channel_t, in_service) {
        if (settle_stranger(channel))
            return;
    }
}

/* False if nobody was there, or could be let in. */
static bool admit_one(ucs_watch_t *watch)
{
    int fd = ucs_fd_keep(accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    shm_channel_t *channel;

    if (fd >= 0) {
        if (service.stranger_count >= MAX_STRANGERS)
            drop_oldest_stranger();
        if (add_channel(fd, 0, &channel) == UCS_OK) {
            channel->patience.expired = lose_patience;
            ucs_timer_start(&channel->patience, STRANGER_PATIENCE_NS);
            read_channel(&channel->watch);
        }
    } else if (!ucs_socket_would_block() && errno != ECONNABORTED) {
        ucs_log_once(UCS_LOG_LEVEL_WARN, "a local peer has to wait: %s", ucs_errno_text(errno));
        ucs_watch_stop(watch);
        ucs_timer_start(&ucs_container_of(watch, door_t, watch)->retry, RETRY_NS);
    }
    return fd >= 0;
}

static void answer_door(ucs_watch_t *watch)
{
    admit_one(watch);
}

/* False if somebody waits there for a descriptor. */
static bool catch_up_with_door(door_t *door)
{
    struct pollfd backlog = {door->watch.fd, POLLIN, 0};

    for (int i = 0; door->watch.ready != NULL && i <= SOMAXCONN && poll(&backlog, 1, 0) > 0; i++) {
        if (!admit_one(&door->watch))
            return false;
    }
    return true;
}

static bool catch_up_with_channels(ucs_list_t *channels)
{
    bool has_caught_up = true;

    ucs_list_for_each_safe (channel, channels, shm_channel_t, in_service) {
        int bytes = 0;

        ioctl(channel->watch.fd, FIONREAD, &bytes);
        if (bytes > 0 && read_notes(channel, (size_t)bytes / sizeof(shm_note_t) + 1))
            has_caught_up &= channel->watch.events != 0;
    }
    return has_caught_up;
}

bool shm_service_catch_up(void)
{
    bool has_caught_up = catch_up_with_door(&service.abstract);

    has_caught_up &= catch_up_with_door(&service.in_folder);
    has_caught_up &= catch_up_with_channels(&service.strangers);
    return catch_up_with_channels(&service.channels) && has_caught_up;
}

static void reopen_door(ucs_timer_t *timer)
{
    if (ucs_watch_start(&ucs_container_of(timer, door_t, retry)->watch, EPOLLIN) != UCS_OK)
        ucs_timer_start(timer, RETRY_NS);
}

static void close_door(door_t *door)
{
    if (door->watch.ready == NULL)
        return;
    ucs_timer_stop(&door->retry);
    ucs_watch_close(&door->watch);
    if (door->address.sun_path[0] != '\0')
        unlink(door->address.sun_path);
    *door = (door_t){0};
}

static ucs_status_t open_door(door_t *door, const char *folder)
{
    socklen_t length = socket_name(&door->address, folder, service.process);
    ucs_status_t status;

    door->watch = (ucs_watch_t){.ready = answer_door, .fd = -1};
    door->retry = (ucs_timer_t){.expired = reopen_door};
    errno = ENAMETOOLONG;
    if (length == 0 || (door->watch.fd = open_socket()) < 0 ||
        bind(door->watch.fd, (const struct sockaddr *)&door->address, length) != 0 ||
        listen(door->watch.fd, SOMAXCONN) != 0) {
        status = ucs_report_errno(folder[0] == '\0' ? "listen for local peers"
                                                    : "listen in the folder named by UCX_SHM_DIR");
        door->address.sun_path[0] = '\0';
    } else {
        status = ucs_watch_start(&door->watch, EPOLLIN);
    }
    if (status != UCS_OK)
        close_door(door);
    return status;
}

ucs_status_t shm_service_hold(const char *folder, shm_address_t *address)
{
    ucs_status_t status = ucs_async_hold();

    if (status != UCS_OK)
        return status;
    if (service.holders++ == 0) {
        service.process = ucs_random_id();
        ucs_list_init(&service.channels);
        ucs_list_init(&service.strangers);
        status = open_door(&service.abstract, "");
    }
    if (status == UCS_OK && folder[0] != '\0' && service.in_folder.watch.ready == NULL)
        status = open_door(&service.in_folder, folder);
    *address = (shm_address_t){service.process, folder[0] != '\0'};
    if (status != UCS_OK)
        shm_service_release();
    return status;
}

void shm_service_release(void)
{
    if (--service.holders == 0) {
        close_door(&service.abstract);
        close_door(&service.in_folder);
        ucs_list_move_all(&service.channels, &service.strangers);
        ucs_list_for_each_safe (channel, &service.channels, shm_channel_t, in_service)
            hang_up(channel);
    }
    ucs_async_release();
}

static int dial(const char *folder, uint64_t process)
{
    struct sockaddr_un address;
    socklen_t length = socket_name(&address, folder, process);
    int fd = open_socket();

    if (fd >= 0 && connect(fd, (const struct sockaddr *)&address, length) != 0)
        ucs_fd_close(&fd);
    return fd;
}

ucs_status_t shm_channel_get(uint64_t process, const char *folder, shm_channel_t **channel,
                             char why[UCT_MAX_WHY])
{
    ucs_list_for_each (known, &service.channels, shm_channel_t, in_service) {
        if (known->process == process) {
            known->holders++;
            *channel = known;
            return UCS_OK;
        }
    }

    int fd = dial("", process);
    if (fd < 0 && errno == ECONNREFUSED && folder[0] != '\0')
        fd = dial(folder, process);
    if (fd < 0) {
        bool gone = errno == ECONNREFUSED || errno == ENOENT;
        snprintf(why, UCT_MAX_WHY, "%s",
                 gone ? "its process has ended, or does not see the same UCX_SHM_DIR"
                      : ucs_errno_text(errno));
        return gone ? UCS_ERR_UNREACHABLE : ucs_errno_status(errno);
    }

    ucs_status_t status = add_channel(fd, process, channel);
    if (status == UCS_OK)
        (*channel)->holders++;
    else
        snprintf(why, UCT_MAX_WHY, "%s",
                 status == UCS_ERR_REJECTED ? "it belongs to another user" : "out of memory");
    return status == UCS_ERR_REJECTED ? UCS_ERR_UNREACHABLE : status;
}

/* The socket in a folder is the one thing here that the kernel would not clean up. */
__attribute__((destructor)) static void remove_socket_at_exit(void)
{
    if (service.in_folder.address.sun_path[0] != '\0')
        unlink(service.in_folder.address.sun_path);
}

static void start_afresh_in_child(void)
{
    memset(&service, 0, sizeof(service));
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

/* The sockets and threads of share_wire.h. */
#include <uct/device/share_wire.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/thread.h>
#include <ucs/sys/unix_socket.h>

#include <errno.h>
#include <inttypes.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define PATIENCE_SECONDS 2

/* Descriptors in flight count against ulimit -n, summed over a user's processes. This holds 40. */
#define SEND_BUFFER_SIZE (16 << 10)

static char socket_folder[UCS_SETTING_MAX];
static ucs_unix_name_t own_name;

void uct_share_open(const char *folder)
{
    snprintf(socket_folder, sizeof(socket_folder), "%s", folder);
}

/* Anyone can list the names, so they must not give a process's id away. */
static ucs_unix_name_t name_socket(const char *folder, uint64_t process)
{
    return ucs_unix_name(folder, "laneway-gpu-%09" PRIx64, process >> 28);
}

static int keep_if(bool is_usable, int fd)
{
    if (!is_usable)
        ucs_fd_close(&fd);
    return fd;
}

static bool set_limits(int fd)
{
    const struct timeval patience = {.tv_sec = PATIENCE_SECONDS};

    return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_SIZE}, sizeof(int)) == 0;
}

static bool is_same_user(int fd)
{
    errno = EACCES;
    return ucs_unix_peer(fd).uid == geteuid();
}

int uct_share_listen(void)
{
    own_name = name_socket(socket_folder, uct_process_id());
    return ucs_unix_listen(&own_name, SOCK_SEQPACKET, SOMAXCONN);
}

int uct_share_accept(int listener)
{
    int fd = ucs_fd_keep(accept4(listener, NULL, NULL, SOCK_CLOEXEC));

    return keep_if(fd >= 0 && is_same_user(fd) && set_limits(fd), fd);
}

static bool connect_in(int fd, const char *folder, uint64_t process)
{
    const ucs_unix_name_t name = name_socket(folder, process);

    return ucs_unix_connect(fd, &name);
}

int uct_share_connect(uint64_t process)
{
    int fd = ucs_unix_open(SOCK_SEQPACKET);

    return keep_if(fd >= 0 && set_limits(fd) &&
                       (connect_in(fd, "", process) ||
                        (socket_folder[0] != '\0' && connect_in(fd, socket_folder, process))) &&
                       is_same_user(fd),
                   fd);
}

__attribute__((destructor)) void uct_share_remove_socket(void)
{
    ucs_unix_remove(&own_name);
}

bool uct_share_send(int fd, const uct_share_message_t *message, int descriptor)
{
    return ucs_unix_send(fd, message, sizeof(*message), &descriptor, descriptor >= 0);
}

bool uct_share_receive(int fd, uct_share_message_t *message, int *descriptor)
{
    ssize_t length =
        ucs_unix_receive(fd, message, sizeof(*message), descriptor, descriptor != NULL, 0);

    if (length != sizeof(*message) && descriptor != NULL)
        ucs_fd_close(descriptor);
    return length == sizeof(*message);
}

static ucs_status_t fail_for_errno(void)
{
    return uct_md_fail(UCS_ERR_NO_RESOURCE, "cannot run a thread to share GPU memory: %s",
                       ucs_errno_text(errno));
}

ucs_status_t uct_share_thread_watch(const uct_share_thread_t *thread, int fd, void *owner)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = owner};

    return fd >= 0 && epoll_ctl(thread->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0
               ? UCS_OK
               : fail_for_errno();
}

void uct_share_thread_unwatch(const uct_share_thread_t *thread, int *fd)
{
    /* Closing is not enough while a child that was just forked has a copy. */
    if (*fd >= 0)
        epoll_ctl(thread->epoll_fd, EPOLL_CTL_DEL, *fd, NULL);
    ucs_fd_close(fd);
}

ucs_status_t uct_share_thread_start(uct_share_thread_t *thread, void *(*run)(void *unused))
{
    thread->epoll_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));
    thread->wake_fd = ucs_fd_keep(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));

    ucs_status_t status = uct_share_thread_watch(thread, thread->wake_fd, NULL);
    if (status == UCS_OK &&
        (errno = ucs_thread_create(&thread->id, "lw-gpu-share", run, NULL)) != 0)
        status = fail_for_errno();
    if (status != UCS_OK) {
        ucs_fd_close(&thread->wake_fd);
        ucs_fd_close(&thread->epoll_fd);
    }
    return status;
}

void uct_share_thread_wake(const uct_share_thread_t *thread)
{
    eventfd_write(thread->wake_fd, 1);
}

void *uct_share_thread_wait(const uct_share_thread_t *thread, bool may_sleep)
{
    struct epoll_event event;

    if (epoll_wait(thread->epoll_fd, &event, 1, may_sleep ? -1 : 0) < 1)
        return NULL;
    if (event.data.ptr == NULL)
        eventfd_read(thread->wake_fd, &(eventfd_t){0});
    return event.data.ptr;
}

void uct_share_thread_join(uct_share_thread_t *thread)
{
    uct_share_thread_wake(thread);
    pthread_join(thread->id, NULL);
    ucs_fd_close(&thread->wake_fd);
    ucs_fd_close(&thread->epoll_fd);
}

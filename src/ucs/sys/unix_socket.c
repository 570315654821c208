#include <ucs/sys/unix_socket.h>

#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(UCS_UNIX_MAX_FDS * sizeof(int))];
} rights_t;

ucs_unix_name_t ucs_unix_name(const char *folder, const char *format, ...)
{
    ucs_unix_name_t name = {.address.sun_family = AF_UNIX,
                            .fork_generation = ucs_fork_generation()};
    char *path = name.address.sun_path;
    const size_t room = sizeof(name.address.sun_path);
    size_t length = (size_t)snprintf(path, room, "%s%c", folder, folder[0] != '\0' ? '/' : '\0');
    va_list arguments;

    va_start(arguments, format);
    if (length < room)
        length += (size_t)vsnprintf(path + length, room - length, format, arguments);
    va_end(arguments);
    name.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    return length < room ? name : (ucs_unix_name_t){0};
}

int ucs_unix_open(int type)
{
    return ucs_fd_keep(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
}

int ucs_unix_listen(ucs_unix_name_t *name, int type, int backlog)
{
    int fd = -1;

    errno = ENAMETOOLONG;
    if (name->length == 0 || (fd = ucs_unix_open(type | SOCK_NONBLOCK)) < 0 ||
        bind(fd, (const struct sockaddr *)&name->address, name->length) != 0 ||
        listen(fd, backlog) != 0) {
        ucs_fd_close(&fd);
        *name = (ucs_unix_name_t){0};
    }
    return fd;
}

void ucs_unix_remove(ucs_unix_name_t *name)
{
    if (name->address.sun_path[0] != '\0' && name->fork_generation == ucs_fork_generation())
        unlink(name->address.sun_path);
    *name = (ucs_unix_name_t){0};
}

bool ucs_unix_connect(int fd, const ucs_unix_name_t *name)
{
    return connect(fd, (const struct sockaddr *)&name->address, name->length) == 0;
}

struct ucred ucs_unix_peer(int fd)
{
    struct ucred peer = {.uid = (uid_t)-1};

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer;
}

bool ucs_unix_send(int fd, const void *message, size_t length, const int *fds, size_t count)
{
    size_t size = count * sizeof(*fds);
    rights_t rights = {.bytes = {0}};
    const struct msghdr header = {.msg_iov = &(struct iovec){(void *)message, length},
                                  .msg_iovlen = 1,
                                  .msg_control = &rights,
                                  .msg_controllen = count > 0 ? CMSG_SPACE(size) : 0};

    rights.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(rights.bytes + CMSG_LEN(0), fds, size);
    return TEMP_FAILURE_RETRY(sendmsg(fd, &header, MSG_NOSIGNAL)) >= 0;
}

ssize_t ucs_unix_receive(int fd, void *message, size_t length, int *fds, size_t count, int flags)
{
    rights_t rights;
    struct msghdr header = {.msg_iov = &(struct iovec){message, length},
                            .msg_iovlen = 1,
                            .msg_control = &rights,
                            .msg_controllen = CMSG_LEN(count * sizeof(*fds))};
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(fd, &header, flags | MSG_CMSG_CLOEXEC));
    const struct cmsghdr *first = received < 0 ? NULL : CMSG_FIRSTHDR(&header);
    size_t arrived = 0;

    if (first != NULL && first->cmsg_level == SOL_SOCKET && first->cmsg_type == SCM_RIGHTS)
        arrived = (first->cmsg_len - CMSG_LEN(0)) / sizeof(*fds);
    for (size_t i = 0; i < count; i++)
        fds[i] = i < arrived ? ucs_fd_keep(((const int *)CMSG_DATA(first))[i]) : -1;
    if (received > 0 && (flags & MSG_PEEK) && (header.msg_flags & MSG_CTRUNC) && arrived < count) {
        errno = EMFILE;
        return -1;
    }
    return received;
}

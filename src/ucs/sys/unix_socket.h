/* Unix sockets, and passing descriptors over them. A call that fails leaves the cause in errno. */
#ifndef UCS_SYS_UNIX_SOCKET_H
#define UCS_SYS_UNIX_SOCKET_H

#include <ucs/sys/compiler_def.h>

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

BEGIN_C_DECLS

/* The most descriptors in one message. */
#define UCS_UNIX_MAX_FDS 2

/* Zeroed, it names nothing. */
typedef struct {
    struct sockaddr_un address;
    socklen_t length;
    unsigned fork_generation; /* of the process that made it, which alone may remove its file */
} ucs_unix_name_t;

/* A name in a folder or, if that is empty, in the abstract namespace. Zeroed if it is too long. */
ucs_unix_name_t ucs_unix_name(const char *folder, const char *format, ...) UCS_F_PRINTF(2, 3);

/* These two return a kept descriptor (ucs/sys/fd.h), or -1. `type` is as for socket(). */
int ucs_unix_open(int type);

/* The socket does not block. A failure zeroes the name, whose file may be another process's. */
int ucs_unix_listen(ucs_unix_name_t *name, int type, int backlog);

/* Removes the file of a name that was listened at, if it has one, and zeroes the name. */
void ucs_unix_remove(ucs_unix_name_t *name);

bool ucs_unix_connect(int fd, const ucs_unix_name_t *name);

/* Who is at the other end. If the kernel does not say, it is no process and no user. */
struct ucred ucs_unix_peer(int fd);

/* Sends one message with `count` descriptors. False if it has not left. */
bool ucs_unix_send(int fd, const void *message, size_t length, const int *fds, size_t count);

/*
 * As recv, and fills in `count` descriptors: kept ones, and -1 for each that did not come. Those
 * for which the process has no room are lost, except that with MSG_PEEK the call fails with EMFILE.
 */
ssize_t ucs_unix_receive(int fd, void *message, size_t length, int *fds, size_t count, int flags);

END_C_DECLS

#endif

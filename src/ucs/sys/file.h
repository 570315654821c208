/* Reading and sending files. Calls that return -1 or false leave the cause in errno. */
#ifndef UCS_SYS_FILE_H
#define UCS_SYS_FILE_H

#include <ucs/sys/compiler_def.h>

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

BEGIN_C_DECLS

/* Reads all of the range. A file that ends sooner gives ENODATA. */
bool ucs_file_read(int fd, uint64_t offset, void *to, size_t length);

/* The number that starts a file, such as one in /sys; or `otherwise`. The path is a format. */
long ucs_file_number(long otherwise, const char *path, ...) UCS_F_PRINTF(2, 3);

/* Gives a socket what it takes of the range now, without a copy and without SIGPIPE. */
ssize_t ucs_file_send(int fd, uint64_t offset, int socket, size_t length);

END_C_DECLS

#endif

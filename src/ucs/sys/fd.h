/*
 * Descriptors that the library keeps open. A forked child closes its copies at once: otherwise it
 * would keep a dead parent's sockets open, and peers would never see that death.
 */
#ifndef UCS_SYS_FD_H
#define UCS_SYS_FD_H

#include <ucs/type/status.h>

#include <pthread.h>

BEGIN_C_DECLS

/* Marks a new descriptor as kept, and returns it. A negative one, from a failed call, passes. */
int ucs_fd_keep(int fd);

/* Unmarks a kept descriptor that another library is about to close. */
void ucs_fd_forget(int fd);

/* Closes *fd unless it is negative, and sets it to -1. */
void ucs_fd_close(int *fd);

/* Changes in a forked child, so that it can tell inherited objects from its own. */
unsigned ucs_fork_generation(void);

/* At file scope, once in a file: has each forked child call `reset` before it goes on. */
#define UCS_RUN_IN_FORKED_CHILD(reset)                         \
    __attribute__((constructor)) static void watch_forks(void) \
    {                                                          \
        pthread_atfork(NULL, NULL, reset);                     \
    }

/* The status for errno, and a description that names the limit and its remedy where one was hit. */
ucs_status_t ucs_errno_status(int error);
const char *ucs_errno_text(int error);

/* Logs "cannot ACTION: cause" for errno as an error, and returns its status. */
ucs_status_t ucs_report_errno(const char *action);

END_C_DECLS

#endif

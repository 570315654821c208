#include <ucs/sys/file.h>

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <unistd.h>

bool ucs_file_read(int fd, uint64_t offset, void *to, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = pread(fd, (char *)to + done, length - done, (off_t)(offset + done));

        if (got == 0)
            errno = ENODATA;
        if (got > 0)
            done += (size_t)got;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

long ucs_file_number(long otherwise, const char *path, ...)
{
    char text[PATH_MAX];
    va_list arguments;

    va_start(arguments, path);
    vsnprintf(text, sizeof(text), path, arguments);
    va_end(arguments);

    FILE *file = fopen(text, "re");
    long number = file != NULL && fgets(text, sizeof(text), file) != NULL ? strtol(text, NULL, 10)
                                                                          : otherwise;
    if (file != NULL)
        fclose(file);
    return number;
}

static bool is_pending(int signal)
{
    sigset_t pending;

    return sigpending(&pending) == 0 && sigismember(&pending, signal);
}

/* sendfile has no MSG_NOSIGNAL, so the signal is held back, and taken if this call raised it. */
ssize_t ucs_file_send(int fd, uint64_t offset, int socket, size_t length)
{
    sigset_t broken_pipe, before;

    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);

    bool was_pending = sigismember(&before, SIGPIPE) && is_pending(SIGPIPE);
    ssize_t sent = sendfile(socket, fd, &(off_t){(off_t)offset}, length);
    int error = errno;

    if (sent != (ssize_t)length && !was_pending)
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return sent;
}

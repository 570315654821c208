#include <ucs/log/log.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LINE_SIZE 2048

const char *const ucs_log_levels[] = {"fatal", "error", "warn",  "diag", "info", "debug", "trace",
                                      "req",   "data",  "async", "func", "poll", NULL};

static _Atomic int threshold = UCS_LOG_LEVEL_WARN;
static _Atomic int log_fd = STDERR_FILENO;

int ucs_output_open(const char *pattern, bool append)
{
    char path[PATH_MAX];
    size_t used = 0;

    if (strcmp(pattern, "stdout") == 0 || strcmp(pattern, "stderr") == 0)
        return fcntl(pattern[3] == 'o' ? STDOUT_FILENO : STDERR_FILENO, F_DUPFD_CLOEXEC, 3);

    for (const char *at = pattern; *at != '\0' && used < sizeof(path); at++) {
        size_t room = sizeof(path) - used;
        if (at[0] != '%' || (at[1] != 'p' && at[1] != 'h'))
            path[used++] = *at;
        else if (*++at == 'p')
            used += (size_t)snprintf(path + used, room, "%d", (int)getpid());
        else
            used += (size_t)snprintf(path + used, room, "%s", ucs_host_name());
    }
    if (used >= sizeof(path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    path[used] = '\0';
    return open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (append ? O_APPEND : O_TRUNC), 0666);
}

void ucs_log_configure(ucs_log_level_t level, const char *file)
{
    threshold = (int)level;
    /* The first file stays, since another thread may be writing to it. */
    if (file[0] == '\0' || log_fd != STDERR_FILENO)
        return;

    /* Not a copy of the descriptor, so that a test which captures standard output gets the log. */
    int fd = strcmp(file, "stdout") == 0 ? STDOUT_FILENO : ucs_output_open(file, true);
    if (fd < 0)
        ucs_log(UCS_LOG_LEVEL_WARN, "cannot open UCX_LOG_FILE=%s: %s; logging to standard error",
                file, ucs_errno_text(errno));
    else
        log_fd = fd;
}

void ucs_log_write(const char *source, ucs_log_level_t level, const char *message)
{
    char line[LINE_SIZE];
    int error = errno;

    snprintf(line, sizeof(line), "[%s:%d] %.16s %s: %s", ucs_host_name(), (int)getpid(), source,
             ucs_log_levels[level < UCS_LOG_LEVEL_LAST ? level : UCS_LOG_LEVEL_INFO], message);

    size_t length = 0;
    for (; line[length] != '\0'; length++) {
        if (iscntrl((unsigned char)line[length]))
            line[length] = '?';
    }
    line[length++] = '\n';
    /* One write, so that the lines of several processes do not mix. */
    while (write(log_fd, line, length) < 0 && errno == EINTR)
        continue;
    errno = error;
}

void ucs_log(ucs_log_level_t level, const char *format, ...)
{
    char message[LINE_SIZE];
    va_list arguments;

    if (level != UCS_LOG_LEVEL_PRINT && (int)level > threshold)
        return;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    ucs_log_write("Laneway", level, message);
}

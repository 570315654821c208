#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <ucs/log/log.h>

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The kernel's default ceiling. A child keeps descriptors above it until it calls exec. */
#define MAX_KEPT_FD (1 << 20)

static _Atomic uint64_t kept[MAX_KEPT_FD / 64];
static unsigned fork_generation;

static void close_kept_in_child(void)
{
    fork_generation++;
    for (int word = 0; word < MAX_KEPT_FD / 64; word++) {
        if (atomic_load(&kept[word]) == 0)
            continue;
        for (uint64_t bits = atomic_exchange(&kept[word], 0); bits != 0; bits &= bits - 1)
            close(word * 64 + __builtin_ctzll(bits));
    }
}

UCS_RUN_IN_FORKED_CHILD(close_kept_in_child)

unsigned ucs_fork_generation(void)
{
    return fork_generation;
}

int ucs_fd_keep(int fd)
{
    if (fd >= 0 && fd < MAX_KEPT_FD)
        atomic_fetch_or(&kept[fd / 64], UCS_BIT(fd % 64));
    return fd;
}

void ucs_fd_forget(int fd)
{
    if (fd >= 0 && fd < MAX_KEPT_FD)
        atomic_fetch_and(&kept[fd / 64], ~UCS_BIT(fd % 64));
}

void ucs_fd_close(int *fd)
{
    int error = errno;

    if (*fd < 0)
        return;
    ucs_fd_forget(*fd);
    close(*fd);
    *fd = -1;
    errno = error;
}

ucs_status_t ucs_errno_status(int error)
{
    switch (error) {
    case ENOMEM:
    case ENOBUFS:
        return UCS_ERR_NO_MEMORY;
    case EMFILE:
    case ENFILE:
    case EFBIG:
    case ETOOMANYREFS:
        return UCS_ERR_EXCEEDS_LIMIT;
    case EADDRINUSE:
        return UCS_ERR_BUSY;
    case EADDRNOTAVAIL:
    case EAFNOSUPPORT:
        return UCS_ERR_INVALID_ADDR;
    case ECONNREFUSED:
        return UCS_ERR_NOT_CONNECTED;
    case EHOSTUNREACH:
    case ENETUNREACH:
        return UCS_ERR_UNREACHABLE;
    case ECONNABORTED:
    case ECONNRESET:
    case EPIPE:
        return UCS_ERR_CONNECTION_RESET;
    case ETIMEDOUT:
        return UCS_ERR_ENDPOINT_TIMEOUT;
    default:
        return UCS_ERR_IO_ERROR;
    }
}

const char *ucs_errno_text(int error)
{
    static _Thread_local char text[160];

    switch (error) {
    case EMFILE:
    case ETOOMANYREFS:
        snprintf(text, sizeof(text),
                 "the limit of %zu open files (RLIMIT_NOFILE) is reached; raise it with ulimit -n",
                 ucs_resource_limit(RLIMIT_NOFILE));
        return text;
    case ENFILE:
        return "the system's limit of open files is reached; raise fs.file-max";
    case ENOMEM:
        return "out of memory; check the address space limit (RLIMIT_AS, ulimit -v), the memory "
               "cgroup and vm.max_map_count";
    case EFBIG:
        return "the file size limit (RLIMIT_FSIZE) also bounds shared memory; raise it with "
               "ulimit -f";
    default:
        return strerror_r(error, text, sizeof(text));
    }
}

ucs_status_t ucs_report_errno(const char *action)
{
    int error = errno;

    ucs_log(UCS_LOG_LEVEL_ERROR, "cannot %s: %s", action, ucs_errno_text(error));
    return ucs_errno_status(error);
}

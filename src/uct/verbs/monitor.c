/*
 * munmap and its kin wait until the monitor's thread has read their event, perhaps holding the
 * allocator's locks. So that thread takes no lock, allocates nothing, and never ends.
 *
 * Ranges are watched in write-protect mode with nothing protected, so no access ever faults.
 */
#include <uct/verbs/monitor.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/thread.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REMEMBERED 1024
#define SETTLE_TRIES 100

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static bool was_started;
static atomic_int descriptor = -1;

/* Written by the monitor's thread alone. */
static atomic_bool is_recording;
static _Atomic uint64_t change_count;
static struct {
    atomic_uintptr_t start;
    atomic_uintptr_t end;
} changes[REMEMBERED];

static void record(uint64_t start, uint64_t end)
{
    uint64_t number = change_count;

    changes[number % REMEMBERED].start = start;
    changes[number % REMEMBERED].end = end;
    change_count = number + 1;
}

static void *follow_events(void *arg)
{
    struct pollfd ready = {.fd = descriptor, .events = POLLIN};
    struct uffd_msg event;

    while (poll(&ready, 1, -1) < 0 || !(ready.revents & POLLNVAL)) {
        /* The caller goes on as soon as its event is read, before it is recorded. */
        is_recording = true;
        while (read(ready.fd, &event, sizeof(event)) == sizeof(event)) {
            if (event.event == UFFD_EVENT_REMAP)
                record(event.arg.remap.from, event.arg.remap.from + event.arg.remap.len);
            else if (event.event == UFFD_EVENT_UNMAP || event.event == UFFD_EVENT_REMOVE)
                record(event.arg.remove.start, event.arg.remove.end);
        }
        is_recording = false;
    }
    /* The application closed a descriptor that was not its own. */
    descriptor = -1;
    return NULL;
}

static void start(void)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP};
    int fd =
        ucs_fd_keep((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    pthread_t thread;

    if (fd >= 0 && ioctl(fd, UFFDIO_API, &api) == 0) {
        descriptor = fd;
        if ((errno = ucs_thread_create(&thread, "lw-rcache", follow_events, NULL)) == 0) {
            pthread_detach(thread);
            return;
        }
        descriptor = -1;
    }
    ucs_log(UCS_LOG_LEVEL_DIAG,
            "rc_verbs: large buffers are registered for each transfer, since userfaultfd is not "
            "available: %s; it needs Linux 5.11, and a container's permission",
            ucs_errno_text(errno));
    ucs_fd_close(&fd);
}

/*
 * Widens a range to the whole mappings that hold it: watching a part would split a mapping, and
 * make the application's mremap fail. False if a file or shared memory is behind any of them,
 * since truncation takes those pages away without an event.
 */
static bool widen_to_anonymous_mappings(verbs_range_t *range)
{
    FILE *map = fopen("/proc/self/maps", "re");
    uintptr_t covered = range->start;
    verbs_range_t mapping;
    unsigned long inode;

    if (map == NULL)
        return false;
    /* A line of the map: START-END PERMISSIONS OFFSET DEVICE INODE NAME. */
    while (covered < range->end && fscanf(map, "%" SCNxPTR "-%" SCNxPTR " %*s %*s %*s %lu%*[^\n]",
                                          &mapping.start, &mapping.end, &inode) == 3) {
        if (mapping.end <= covered)
            continue;
        if (mapping.start > covered || inode != 0)
            break;
        if (mapping.start < range->start)
            range->start = mapping.start;
        covered = mapping.end;
    }
    fclose(map);
    if (covered < range->end)
        return false;
    range->end = covered;
    return true;
}

bool verbs_monitor_watch(const void *address, size_t length)
{
    verbs_range_t range = {(uintptr_t)address, (uintptr_t)address + length};

    pthread_mutex_lock(&start_lock);
    if (!was_started)
        start();
    was_started = true;
    pthread_mutex_unlock(&start_lock);
    if (descriptor < 0 || !widen_to_anonymous_mappings(&range))
        return false;

    struct uffdio_register watch = {.range = {range.start, range.end - range.start},
                                    .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(descriptor, UFFDIO_REGISTER, &watch) == 0;
}

bool verbs_monitor_settle(void)
{
    /*
     * An address can be unmapped by one thread and reused by another before the event is queued.
     * From the unmapping until its event is read, the kernel answers this call with EAGAIN; at
     * other times it objects to the empty range.
     */
    struct uffdio_writeprotect nothing = {0};

    for (int i = 0; i < SETTLE_TRIES && descriptor >= 0; i++) {
        if (ioctl(descriptor, UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EINVAL &&
            !is_recording)
            return true;
        sched_yield();
    }
    return false;
}

uint64_t verbs_monitor_change_count(void)
{
    return change_count;
}

bool verbs_monitor_change(uint64_t number, verbs_range_t *range)
{
    range->start = changes[number % REMEMBERED].start;
    range->end = changes[number % REMEMBERED].end;
    return change_count - number < REMEMBERED;
}

/* A child has neither the thread nor the watches. */
static void start_afresh_in_child(void)
{
    pthread_mutex_init(&start_lock, NULL);
    was_started = false;
    descriptor = -1;
    is_recording = false;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

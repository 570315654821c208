#include <ucs/async/async.h>

#include <ucs/container/map.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/thread.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

typedef struct {
    pthread_t id;
    int epoll_fd;
    int timer_fd;
    bool stopping;
    bool detached;
} async_thread_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t handlers_ran = PTHREAD_COND_INITIALIZER;
static async_thread_t *running;
static unsigned holders;
static ucs_map_t watches; /* by descriptor */
static ucs_timer_t
    *soonest; /* the root of a pairing heap, since each connection may have a timer */
static _Thread_local async_thread_t *to_join;

static void destroy_thread(async_thread_t *thread)
{
    ucs_fd_close(&thread->timer_fd);
    ucs_fd_close(&thread->epoll_fd);
    free(thread);
}

void ucs_async_lock(void)
{
    pthread_mutex_lock(&lock);
}

void ucs_async_unlock(void)
{
    async_thread_t *ending = to_join;

    to_join = NULL;
    pthread_mutex_unlock(&lock);
    if (ending != NULL) {
        pthread_join(ending->id, NULL);
        destroy_thread(ending);
    }
}

static struct timespec to_timespec(uint64_t ns)
{
    return (struct timespec){(time_t)(ns / UCS_NS_PER_S), (long)(ns % UCS_NS_PER_S)};
}

bool ucs_async_wait(uint64_t deadline_ns)
{
    struct timespec deadline = to_timespec(deadline_ns);

    return pthread_cond_clockwait(&handlers_ran, &lock, CLOCK_MONOTONIC, &deadline) != ETIMEDOUT;
}

/* A deadline of 0 means never. Setting the timer also clears its past expiry. */
static void wake_thread_at(const async_thread_t *thread, uint64_t deadline_ns)
{
    struct itimerspec when = {.it_value = to_timespec(deadline_ns)};

    timerfd_settime(thread->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
}

static void run_timers(const async_thread_t *thread)
{
    uint64_t now = ucs_now_ns();

    while (soonest != NULL && soonest->deadline_ns <= now) {
        ucs_timer_t *timer = soonest;

        ucs_timer_stop(timer);
        timer->expired(timer);
    }
    wake_thread_at(thread, soonest != NULL ? soonest->deadline_ns : 0);
}

static void *run(void *arg)
{
    async_thread_t *thread = arg;
    struct epoll_event events[32];
    bool stopping = false;

    while (!stopping) {
        int count = epoll_wait(thread->epoll_fd, events, ucs_static_array_size(events), -1);

        pthread_mutex_lock(&lock);
        for (int i = 0; i < count && !thread->stopping; i++) {
            /* Looked up now, since the watch may have ended while this thread awaited the lock. */
            ucs_watch_t *watch = ucs_map_get(&watches, 0, (uint64_t)events[i].data.fd);
            if (watch != NULL)
                watch->ready(watch);
            else if (events[i].data.fd == thread->timer_fd)
                run_timers(thread);
        }
        stopping = thread->stopping;
        pthread_cond_broadcast(&handlers_ran);
        pthread_mutex_unlock(&lock);
    }
    if (thread->detached)
        destroy_thread(thread);
    return NULL;
}

static ucs_status_t start_thread(void)
{
    async_thread_t *thread = calloc(1, sizeof(*thread));

    if (thread == NULL)
        return ucs_report_errno("start the async thread");
    thread->epoll_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));
    thread->timer_fd = ucs_fd_keep(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));

    struct epoll_event event = {.events = EPOLLIN, .data.fd = thread->timer_fd};
    if (thread->epoll_fd < 0 || thread->timer_fd < 0 ||
        epoll_ctl(thread->epoll_fd, EPOLL_CTL_ADD, thread->timer_fd, &event) != 0 ||
        (errno = ucs_thread_create(&thread->id, "lw-async", run, thread)) != 0) {
        ucs_status_t status = ucs_report_errno("start the async thread");
        destroy_thread(thread);
        return status;
    }
    running = thread;
    return UCS_OK;
}

ucs_status_t ucs_async_hold(void)
{
    ucs_status_t status = running == NULL ? start_thread() : UCS_OK;

    holders += status == UCS_OK;
    return status;
}

void ucs_async_release(void)
{
    if (--holders > 0)
        return;

    running->stopping = true;
    running->detached = pthread_equal(running->id, pthread_self());
    if (running->detached) {
        pthread_detach(running->id);
    } else {
        wake_thread_at(running, 1);
        to_join = running;
    }
    running = NULL;
    ucs_map_clear(&watches);
}

ucs_status_t ucs_watch_start(ucs_watch_t *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.fd = watch->fd};
    int operation = watch->events == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;

    if (events == watch->events)
        return UCS_OK;
    if (!ucs_map_put(&watches, 0, (uint64_t)watch->fd, watch))
        return ucs_report_errno("watch a descriptor");
    watch->events = events;
    if (epoll_ctl(running->epoll_fd, operation, watch->fd, &event) != 0) {
        ucs_status_t status = ucs_report_errno("watch a descriptor");
        ucs_watch_stop(watch);
        return status;
    }
    return UCS_OK;
}

void ucs_watch_stop(ucs_watch_t *watch)
{
    if (watch->events == 0)
        return;
    epoll_ctl(running->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    ucs_map_remove(&watches, 0, (uint64_t)watch->fd);
    watch->events = 0;
}

void ucs_watch_close(ucs_watch_t *watch)
{
    ucs_watch_stop(watch);
    ucs_fd_close(&watch->fd);
}

/* Joins two heaps, either of which may be empty. */
static ucs_timer_t *meld(ucs_timer_t *a, ucs_timer_t *b)
{
    if (a == NULL || b == NULL)
        return a != NULL ? a : b;

    ucs_timer_t *root = a->deadline_ns <= b->deadline_ns ? a : b;
    ucs_timer_t *later = root == a ? b : a;
    later->sibling = root->child;
    if (later->sibling != NULL)
        later->sibling->referrer = &later->sibling;
    later->referrer = &root->child;
    root->child = later;
    return root;
}

/* Joins the children of a timer in pairs, and then the pairs: that keeps the heap shallow. */
static ucs_timer_t *meld_children(ucs_timer_t *next)
{
    ucs_timer_t *pairs = NULL;
    ucs_timer_t *root = NULL;

    while (next != NULL) {
        ucs_timer_t *first = next;
        ucs_timer_t *second = first->sibling;

        next = second != NULL ? second->sibling : NULL;
        first = meld(first, second);
        first->sibling = pairs;
        pairs = first;
    }
    for (; pairs != NULL; pairs = next) {
        next = pairs->sibling;
        root = meld(root, pairs);
    }
    return root;
}

void ucs_timer_start(ucs_timer_t *timer, uint64_t delay_ns)
{
    ucs_timer_stop(timer);
    timer->deadline_ns = ucs_now_ns() + delay_ns;
    timer->child = NULL;
    soonest = meld(soonest, timer);
    if (soonest == timer)
        wake_thread_at(running, timer->deadline_ns);
}

void ucs_timer_stop(ucs_timer_t *timer)
{
    if (timer->deadline_ns == 0)
        return;
    if (timer == soonest) {
        soonest = NULL;
    } else {
        *timer->referrer = timer->sibling;
        if (timer->sibling != NULL)
            timer->sibling->referrer = timer->referrer;
    }
    soonest = meld(soonest, meld_children(timer->child));
    timer->deadline_ns = 0;
}

/* The thread does not exist in a forked child, and all that it watched is the parent's. */
static void start_afresh_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&handlers_ran, NULL);
    running = NULL;
    holders = 0;
    watches = (ucs_map_t){0};
    soonest = NULL;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

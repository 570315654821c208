#include <ucp/worker/progress_thread.h>

#include <ucp/conn/conn.h>
#include <ucp/proto/budget.h>
#include <ucp/worker/worker.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* An application is found to be away within two of these. */
#define MIN_LOOK_NS (250 * UCS_NS_PER_US)
#define MAX_LOOK_NS (16 * UCS_NS_PER_MS)

/* Before it looks again at a worker that it has, where no event would tell it to. */
#define RECHECK_NS UCS_NS_PER_MS

/* How long it polls on after the last message. The core may be the application's. */
#define SPIN_NS (30 * UCS_NS_PER_US)

#define MIN_RETRY_NS (10 * UCS_NS_PER_US)
#define NEVER UINT64_MAX

static struct {
    pthread_mutex_t life_lock; /* for starting and stopping; taken before `lock` */
    pthread_mutex_t lock;      /* the thread holds it except while it sleeps */
    atomic_uint waiters;       /* for `lock`, to whom the thread gives way */
    atomic_bool is_wanted;
    bool is_running;
    bool is_stopping;
    unsigned holders; /* workers that were listed, and still exist */
    ucs_list_t workers;
    pthread_t id;
    int epoll_fd;
    atomic_int wake_fd; /* an eventfd, whose every write is an edge, so that it need not be read */
} thread = {.life_lock = PTHREAD_MUTEX_INITIALIZER,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .workers = {&thread.workers, &thread.workers},
            .epoll_fd = -1,
            .wake_fd = -1};

/* Serving a worker */

/* Each descriptor reports once, so that the application's own traffic does not wake the thread. */
static bool watch_lanes(ucp_served_worker_t *served)
{
    const ucp_lanes_t *lanes = &ucp_conns(served->worker)->lanes;

    for (unsigned i = 0; i < lanes->iface_count; i++) {
        struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.ptr = served};
        int operation = served->watched_lanes & 1u << i ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

        if (lanes->ifaces[i]->event_fd < 0 || !uct_iface_is_active(lanes->ifaces[i]))
            continue;
        if (epoll_ctl(thread.epoll_fd, operation, lanes->ifaces[i]->event_fd, &event) != 0)
            return false;
        served->watched_lanes |= 1u << i;
    }
    return true;
}

/* Returns how many things happened. Sets *is_busy if more is to come, with no event for it. */
static unsigned do_deferred_work(ucp_worker_t *worker, bool *is_busy)
{
    unsigned count = 0;

    if (!atomic_exchange(&worker->has_deferred_work, false))
        return 0;
    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        if (worker->context->parts[id]->defers_to_any_thread)
            count += worker->context->parts[id]->do_deferred_work(worker);
    }
    *is_busy = atomic_exchange(&worker->has_deferred_work, true); /* for the other parts */
    return count;
}

/* Polls, and arms the lanes if that has been in vain for a while. Returns when to look again. */
static uint64_t serve(ucp_served_worker_t *served, uint64_t now)
{
    ucp_worker_t *worker = served->worker;
    bool was_armed = served->is_armed;
    bool is_busy = false;

    served->is_armed = false;
    if (worker->kept_for_application > ucp_budget_at_rest(worker))
        return NEVER;

    unsigned count = ucp_worker_poll(worker) + do_deferred_work(worker, &is_busy);
    if (count > 0) {
        /* A message that awaits a probe is no event, yet the application must not sleep on it. */
        ucp_worker_top(worker)->has_news = true;
        atomic_store_explicit(&worker->has_deferred_work, true, memory_order_relaxed);
        ucs_count(&worker->counters, UCS_COUNTER_PROGRESS_THREAD_EVENTS, count);
        now = served->active_ns = ucs_now_ns();
        served->retry_ns = 0;
        served->look_ns = MIN_LOOK_NS;
    }
    if (now - served->active_ns < SPIN_NS)
        return now;
    if (is_busy || !ucp_conns_are_waiting(worker) || ucp_arm_lanes(worker) != UCS_OK ||
        !watch_lanes(served)) {
        now += served->retry_ns;
        served->retry_ns = ucs_size_clamp(2 * served->retry_ns, MIN_RETRY_NS, RECHECK_NS);
        return now;
    }
    served->is_armed = true;
    served->retry_ns = 0;
    /* Peers pay no fence for this sleep (uct_worker_t), so one may have missed the arming. */
    return was_armed ? NEVER : now + RECHECK_NS;
}

static void take_turn(ucp_served_worker_t *served, uint64_t now)
{
    ucp_worker_t *worker = served->worker;
    unsigned progress_count = worker->progress_count;
    ucp_event_t first; /* that is never run, so that all else waits behind it */

    if (!ucp_events_are_due(worker))
        worker->kept_for_application = 0;
    ucs_list_append(worker->events.next, &first.link);
    worker->on_progress_thread = true;
    served->due_ns = serve(served, now);
    worker->on_progress_thread = false;
    ucs_list_remove(&first.link);
    worker->progress_count = progress_count;
    /* A thread of the application's may be asleep on lanes that are no longer armed. */
    if (!served->is_armed || ucp_events_are_due(worker))
        ucp_worker_note_work(worker);
}

static bool take_over_if_away(ucp_served_worker_t *served, uint64_t now)
{
    unsigned before = served->progress_count;

    served->progress_count = ucp_worker_peek_progress(served->worker);
    served->is_taken = served->progress_count == before &&
                       ucp_lock_take_over(&served->worker->lock, thread.wake_fd);
    served->is_armed = false;
    served->due_ns = now + served->look_ns;
    served->look_ns = ucs_size_min(2 * served->look_ns, MAX_LOOK_NS);
    return served->is_taken;
}

static void look_at(ucp_served_worker_t *served, uint64_t now)
{
    ucp_lock_t *lock = &served->worker->lock;

    if (served->is_taken && !lock->is_parked) {
        served->is_taken = false;
        served->progress_count = ucp_worker_peek_progress(served->worker);
        served->due_ns = now + served->look_ns;
    }
    if (served->is_nudged && atomic_exchange(&served->is_nudged, false) && !served->is_taken) {
        served->look_ns = MIN_LOOK_NS;
        served->due_ns = now;
    }
    if (now < served->due_ns && !(served->is_taken && lock->has_event))
        return;

    bool was_asleep = served->due_ns == NEVER || (served->is_armed && now < served->due_ns);
    served->due_ns = now + RECHECK_NS;
    if (!(served->is_taken ? ucp_lock_resume(lock) : take_over_if_away(served, now)))
        return;
    if (atomic_exchange(&lock->has_event, false))
        served->is_armed = false;
    /* If the event has also woken a thread of the application's, that gets the first chance. */
    if (!was_asleep || !served->worker->is_armed)
        take_turn(served, now);
    ucp_lock_park(lock);
}

/* The thread */

static void take_events(void)
{
    struct epoll_event events[32];
    int count = epoll_wait(thread.epoll_fd, events, ucs_static_array_size(events), 0);

    for (int i = 0; i < count; i++) {
        const ucp_served_worker_t *served = events[i].data.ptr;

        if (served != NULL)
            served->worker->lock.has_event = true;
    }
}

static void sleep_until(uint64_t due_ns)
{
    uint64_t now = ucs_now_ns();
    struct timespec left = {(time_t)((due_ns - now) / UCS_NS_PER_S),
                            (long)((due_ns - now) % UCS_NS_PER_S)};

    if (due_ns > now)
        ppoll(&(struct pollfd){.fd = thread.epoll_fd, .events = POLLIN}, 1,
              due_ns == NEVER ? NULL : &left, NULL);
    for (unsigned round = 0; thread.waiters > 0; round++)
        ucs_back_off(round);
}

static void *run(void *unused)
{
    pthread_mutex_lock(&thread.lock);
    while (!thread.is_stopping) {
        uint64_t due_ns = NEVER;

        take_events();
        uint64_t now = ucs_now_ns();
        ucs_list_for_each (served, &thread.workers, ucp_served_worker_t, link) {
            look_at(served, now);
            due_ns = ucs_size_min(due_ns, served->due_ns);
        }
        pthread_mutex_unlock(&thread.lock);
        sleep_until(due_ns);
        pthread_mutex_lock(&thread.lock);
    }
    pthread_mutex_unlock(&thread.lock);
    return NULL;
}

/* Its life */

static void lock_thread(void)
{
    pthread_mutex_lock(&thread.life_lock);
    thread.waiters++;
    pthread_mutex_lock(&thread.lock);
    thread.waiters--;
}

static void unlock_thread(void)
{
    pthread_mutex_unlock(&thread.lock);
    pthread_mutex_unlock(&thread.life_lock);
}

static void close_descriptors(void)
{
    ucs_fd_close(&thread.epoll_fd);
    ucs_fd_close(&(int){atomic_exchange(&thread.wake_fd, -1)});
}

static void start_if_needed(void)
{
    if (thread.is_running || !thread.is_wanted || thread.holders == 0)
        return;
    thread.is_stopping = false;
    thread.epoll_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));
    thread.wake_fd = ucs_fd_keep(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    thread.is_running = thread.epoll_fd >= 0 && thread.wake_fd >= 0 &&
                        epoll_ctl(thread.epoll_fd, EPOLL_CTL_ADD, thread.wake_fd,
                                  &(struct epoll_event){.events = EPOLLIN | EPOLLET}) == 0 &&
                        (errno = ucs_thread_create(&thread.id, "lw-progress", run, NULL)) == 0;
    if (thread.is_running)
        return;
    ucs_log(UCS_LOG_LEVEL_WARN,
            "cannot start the progress thread (%s), so remote accesses may wait for this process "
            "to call ucp_worker_progress",
            ucs_errno_text(errno));
    close_descriptors();
}

void ucp_progress_thread_start(void)
{
    if (thread.is_wanted)
        return;
    lock_thread();
    thread.is_wanted = true;
    start_if_needed();
    unlock_thread();
}

void ucp_progress_thread_nudge(void *arg)
{
    ucp_worker_t *worker = arg;

    if (ucp_context_has_progress_thread(worker->context) && !worker->lock.is_parked &&
        !atomic_exchange(&ucp_worker_top(worker)->served.is_nudged, true) && thread.wake_fd >= 0)
        eventfd_write(thread.wake_fd, 1);
}

void ucp_progress_thread_add(ucp_served_worker_t *served, ucp_worker_t *worker)
{
    if (!ucp_context_has_progress_thread(worker->context))
        return;
    lock_thread();
    served->worker = worker;
    served->progress_count = worker->progress_count - 1;
    served->look_ns = MAX_LOOK_NS / 4;
    ucs_list_append(&thread.workers, &served->link);
    thread.holders++;
    if (thread.is_running)
        eventfd_write(thread.wake_fd, 1);
    start_if_needed();
    unlock_thread();
}

void ucp_progress_thread_remove(ucp_served_worker_t *served)
{
    if (served->worker == NULL)
        return;

    const ucp_lanes_t *lanes = &ucp_conns(served->worker)->lanes;
    lock_thread();
    ucs_list_remove(&served->link);
    for (unsigned i = 0; i < lanes->iface_count; i++) {
        if (served->watched_lanes & 1u << i)
            epoll_ctl(thread.epoll_fd, EPOLL_CTL_DEL, lanes->ifaces[i]->event_fd, NULL);
    }
    unlock_thread();
}

void ucp_progress_thread_release(ucp_served_worker_t *served)
{
    if (served->worker == NULL)
        return;
    lock_thread();
    bool stops = --thread.holders == 0 && thread.is_running;
    thread.is_stopping |= stops;
    pthread_mutex_unlock(&thread.lock);
    if (stops) {
        eventfd_write(thread.wake_fd, 1);
        pthread_join(thread.id, NULL);
        thread.is_running = false;
        close_descriptors();
    }
    pthread_mutex_unlock(&thread.life_lock);
}

/* A child must not inherit a worker in the middle of a turn. It has no thread, and no workers. */
static void start_afresh_in_child(void)
{
    ucs_list_for_each (served, &thread.workers, ucp_served_worker_t, link)
        served->worker->lock.is_parked = false;
    ucs_list_init(&thread.workers);
    thread.holders = 0;
    thread.is_running = false;
    thread.is_wanted = false;
    thread.epoll_fd = -1;
    thread.wake_fd = -1;
    unlock_thread();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_thread, unlock_thread, start_afresh_in_child);
}

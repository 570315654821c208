/*
 * Sleeping until there is something to do.
 *
 * Progress on any thread takes events, and undoes what the transports were armed for. So while a
 * thread may be asleep, progress either arms them again or wakes it. The wake-up stays in the
 * descriptor until every sleeper has called again, or a thread that arms could take it from them.
 */
#include <ucp/conn/conn.h>
#include <ucp/gpu/gpu.h>
#include <ucp/worker/worker.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* How long a wake-up is kept for a thread that armed, and may have given up and gone away. */
#define KEEP_WAKE_UP_NS (100 * UCS_NS_PER_MS)

static bool add_to_epoll(int epoll_fd, int fd, uint32_t events, void *user_data)
{
    struct epoll_event event = {.events = events, .data.ptr = user_data};

    return fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* Every kind of event wakes the worker, since each may need an answer. */
ucs_status_t ucp_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params)
{
    ucp_worker_top_t *top = ucp_worker_top(worker);
    const ucp_lanes_t *lanes = &ucp_conns(worker)->lanes;
    uint64_t given = params->field_mask;
    bool edge = (given & UCP_WORKER_PARAM_FIELD_EVENTS) && (params->events & UCP_WAKEUP_EDGE);

    if (!(worker->features & UCP_FEATURE_WAKEUP))
        return UCS_OK;
    worker->wake_fd = ucs_fd_keep(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    top->epoll_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC));

    bool ready = worker->wake_fd >= 0 && top->epoll_fd >= 0 &&
                 add_to_epoll(top->epoll_fd, worker->wake_fd, EPOLLIN, NULL);
    for (unsigned i = 0; ready && i < lanes->iface_count; i++)
        ready = add_to_epoll(top->epoll_fd, lanes->ifaces[i]->event_fd, EPOLLIN, NULL);
    if (!ready)
        return ucs_report_errno("create a worker's event descriptor");
    if (!(given & UCP_WORKER_PARAM_FIELD_EVENT_FD))
        return UCS_OK;

    if (!add_to_epoll(params->event_fd, top->epoll_fd, EPOLLIN | (edge ? EPOLLET : 0),
                      given & UCP_WORKER_PARAM_FIELD_USER_DATA ? params->user_data : NULL))
        return ucp_invalid("ucp_worker_create: event_fd must be an epoll descriptor: %s",
                           ucs_errno_text(errno));
    top->user_epoll_fd = params->event_fd;
    return UCS_OK;
}

/* Closing also takes the descriptor out of the user's epoll set. */
void ucp_wakeup_cleanup(ucp_worker_t *worker)
{
    ucs_fd_close(&ucp_worker_top(worker)->epoll_fd);
    ucs_fd_close(&worker->wake_fd);
}

ucs_status_t ucp_worker_signal(ucp_worker_h worker)
{
    if (!ucp_call_is_valid(worker, worker, UCP_FEATURE_WAKEUP))
        return UCS_ERR_INVALID_PARAM;
    ucp_worker_wake(worker);
    return UCS_OK;
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd)
{
    if (!ucp_call_is_valid(worker, fd, UCP_FEATURE_WAKEUP))
        return UCS_ERR_INVALID_PARAM;
    if (ucp_worker_top(worker)->user_epoll_fd >= 0)
        return UCS_ERR_UNSUPPORTED;
    *fd = ucp_worker_top(worker)->epoll_fd;
    return UCS_OK;
}

static void add_sleeper(ucp_sleepers_t *sleepers)
{
    if (sleepers->count < UCP_MAX_SLEEPERS)
        sleepers->threads[sleepers->count] = pthread_self();
    sleepers->count += sleepers->count <= UCP_MAX_SLEEPERS;
}

/* Returns whether the calling thread was one. */
static bool remove_sleeper(ucp_worker_t *worker)
{
    ucp_sleepers_t *sleepers = &ucp_worker_top(worker)->sleepers;

    for (unsigned i = 0; i < sleepers->count && sleepers->count <= UCP_MAX_SLEEPERS; i++) {
        if (pthread_equal(sleepers->threads[i], pthread_self())) {
            sleepers->threads[i] = sleepers->threads[--sleepers->count];
            return true;
        }
    }
    return false;
}

ucs_status_t ucp_arm_lanes(ucp_worker_t *worker)
{
    for (unsigned i = 0; i < ucp_conns(worker)->lanes.iface_count; i++) {
        ucs_status_t status = ucp_conns(worker)->lanes.ifaces[i]->transport->ops.arm(
            ucp_conns(worker)->lanes.ifaces[i]);
        if (status != UCS_OK)
            return status;
    }
    return UCS_OK;
}

static ucs_status_t arm_if_idle(ucp_worker_t *worker)
{
    if (!ucp_conns_are_waiting(worker) || ucp_events_are_due(worker) ||
        ucp_worker_top(worker)->has_news ||
        (worker->has_deferred_work && !ucp_gpu_set_alarm(worker)))
        return UCS_ERR_BUSY;
    return ucp_arm_lanes(worker);
}

unsigned ucp_wakeup_progress(ucp_worker_t *worker, unsigned (*progress)(ucp_worker_t *worker))
{
    bool was_armed = worker->is_armed;
    bool was_sleeper = remove_sleeper(worker);

    worker->is_armed = false;
    unsigned count = progress(worker);
    if (!was_armed)
        return count; /* they have been woken already */

    /* After a poll in vain, the caller may still sleep on what it armed before. */
    if (count == 0 && arm_if_idle(worker) == UCS_OK) {
        worker->is_armed = true;
        if (was_sleeper)
            add_sleeper(&ucp_worker_top(worker)->sleepers);
    } else if (count == 0 || ucp_worker_top(worker)->sleepers.count > 0) {
        ucp_worker_wake(worker);
    }
    return count;
}

/* Whether a wake-up is in the descriptor for another thread, which has yet to come back. */
static bool is_kept_for_others(ucp_worker_t *worker)
{
    ucp_sleepers_t *sleepers = &ucp_worker_top(worker)->sleepers;

    if (sleepers->count > 0 &&
        poll(&(struct pollfd){.fd = worker->wake_fd, .events = POLLIN}, 1, 0) > 0) {
        if (sleepers->woken_ns == 0)
            sleepers->woken_ns = ucs_now_ns();
        if (ucs_now_ns() - sleepers->woken_ns < KEEP_WAKE_UP_NS || sleepers->in_wait > 0)
            return true;
        sleepers->count = 0;
    }
    sleepers->woken_ns = 0;
    return false;
}

static ucs_status_t arm(ucp_worker_t *worker)
{
    eventfd_t signals;

    remove_sleeper(worker);
    if (is_kept_for_others(worker))
        return UCS_ERR_BUSY;
    if (ucp_worker_top(worker)->sleepers.count == 0) {
        worker->is_armed = false;
        if (eventfd_read(worker->wake_fd, &signals) == 0)
            return UCS_ERR_BUSY;
    }

    ucs_status_t status = worker->is_polling ? UCS_ERR_BUSY : arm_if_idle(worker);
    if (status == UCS_OK) {
        worker->is_armed = true;
        add_sleeper(&ucp_worker_top(worker)->sleepers);
    } else {
        ucp_worker_note_work(worker);
    }
    return status;
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker)
{
    if (!ucp_call_is_valid(worker, worker, UCP_FEATURE_WAKEUP))
        return UCS_ERR_INVALID_PARAM;

    ucp_worker_enter(worker);
    ucs_status_t status = arm(worker);
    ucp_worker_leave(worker);
    return status;
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker)
{
    ucs_status_t status = ucp_worker_arm(worker);

    if (status == UCS_ERR_BUSY && worker->lock.is_shared)
        sched_yield(); /* to a sleeper whose wake-up is being kept */
    if (status != UCS_OK)
        return status == UCS_ERR_BUSY ? UCS_OK : status;
    ucp_worker_top(worker)->sleepers.in_wait++;
    while (status == UCS_OK &&
           poll(&(struct pollfd){.fd = ucp_worker_top(worker)->epoll_fd, .events = POLLIN}, 1, -1) <
               0) {
        if (errno != EINTR)
            status = ucs_report_errno("wait for an event");
    }
    ucp_worker_top(worker)->sleepers.in_wait--;
    if (worker->lock.is_shared) {
        ucp_worker_enter(worker);
        remove_sleeper(worker);
        ucp_worker_leave(worker);
    }
    return status;
}

/*
 * A peer's plain store raises no event, so this can only pause. The caller looks and calls again.
 */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address)
{
    uint8_t before = __atomic_load_n((const uint8_t *)address, __ATOMIC_RELAXED);

    for (int spins = 0; spins < 64; spins++) {
        if (__atomic_load_n((const uint8_t *)address, __ATOMIC_ACQUIRE) != before)
            return;
    }
}

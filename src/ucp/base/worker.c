#include <ucp/base/worker.h>

#include <sys/eventfd.h>

_Atomic uint32_t ucp_coarse_clock;

void ucp_log_invalid_call(const ucp_worker_t *worker, const void *param, uint32_t feature)
{
    static const char *const names[] = {"TAG", "RMA", "AMO32", "AMO64", "WAKEUP", "STREAM", "AM"};

    if (worker == NULL || param == NULL)
        ucp_invalid("a worker, endpoint or parameter argument is NULL");
    else
        ucp_invalid("this call needs UCP_FEATURE_%s; add it to the features given to ucp_init",
                    names[__builtin_ctz(feature)]);
}

__attribute__((no_sanitize("thread"))) unsigned ucp_worker_peek_progress(const ucp_worker_t *worker)
{
    return *(const volatile unsigned *)&worker->progress_count;
}

void ucp_worker_wake(const ucp_worker_t *worker)
{
    if (worker->wake_fd >= 0)
        eventfd_write(worker->wake_fd, 1);
}

void ucp_worker_wake_all(void *worker)
{
    ucp_worker_wake(worker);
    ucp_lock_note_event(&((ucp_worker_t *)worker)->lock);
}

static void ring(ucs_timer_t *alarm)
{
    ucp_worker_defer_work_async(ucs_container_of(alarm, ucp_worker_t, alarm));
}

bool ucp_worker_set_alarm(ucp_worker_t *worker, uint64_t due_ns)
{
    uint64_t now = ucs_now_ns();

    if (now < worker->alarm_ns && worker->alarm_ns <= due_ns)
        return true;
    ucs_async_lock();
    if (worker->alarm.expired == NULL && ucs_async_hold() == UCS_OK)
        worker->alarm.expired = ring;
    /* An earlier one may be overdue, and has still to ring. */
    if (worker->alarm.expired != NULL &&
        (worker->alarm.deadline_ns == 0 || due_ns < worker->alarm_ns)) {
        worker->alarm_ns = due_ns;
        ucs_timer_start(&worker->alarm, due_ns > now ? due_ns - now : 0);
    }
    ucs_async_unlock();
    return worker->alarm.expired != NULL;
}

void ucp_worker_end_alarm(ucp_worker_t *worker)
{
    ucs_async_lock();
    ucs_timer_stop(&worker->alarm);
    if (worker->alarm.expired != NULL)
        ucs_async_release();
    ucs_async_unlock();
}

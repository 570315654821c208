#include <ucp/base/worker.h>

#include <sys/eventfd.h>

_Atomic uint32_t ucp_coarse_clock;

ucs_status_t ucp_refuse_call(const ucp_worker_t *worker, const void *param, uint32_t feature)
{
    static const char *const names[] = {"TAG", "RMA", "AMO32", "AMO64", "WAKEUP", "STREAM", "AM"};

    if (worker == NULL || param == NULL)
        return ucp_invalid("a worker, endpoint or parameter argument is NULL");
    return ucp_invalid("this call needs UCP_FEATURE_%s; add it to the features given to ucp_init",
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

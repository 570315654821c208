/* What the timed loops share, inline. */
#ifndef PERFTEST_LOOP_H
#define PERFTEST_LOOP_H

#include "fail.h"
#include "thread.h"

/* About once a second: shows the progress, and sets the time to do so again. */
void perf_report_progress(perf_thread_t *thread);

static inline void perf_count_iteration(perf_thread_t *thread)
{
    perf_stats_t *stats = &thread->stats;
    uint64_t now;

    if (!thread->timing) {
        return;
    }
    now = perf_tick();
    stats->buckets[perf_bucket(now - stats->last_tick)]++;
    stats->iterations++;
    stats->last_tick = now;
    if (now >= stats->next_report_tick) {
        perf_report_progress(thread);
    }
}

static inline void perf_check_deadline(const perf_thread_t *thread)
{
    if (thread->deadline != 0 && perf_seconds() > thread->deadline) {
        perf_fail("this operation does not complete unless the responder progresses: drop -o, or "
                  "leave UCX_PROGRESS_THREAD on");
    }
}

static inline void perf_progress(perf_thread_t *thread)
{
    if (ucp_worker_progress(thread->worker) != 0) {
        return;
    }
    perf_check_deadline(thread);
    if (perf_has(thread, PERF_SLEEP) && thread->deadline == 0) {
        perf_require(ucp_worker_wait(thread->worker), "ucp_worker_wait");
    }
}

static inline void perf_wait(perf_thread_t *thread, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (request == NULL) {
        return;
    }
    if (UCS_PTR_IS_ERR(request)) {
        perf_require(UCS_PTR_STATUS(request), thread->run->test->name);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        perf_progress(thread);
    }
    ucp_request_free(request);
    if (status != UCS_OK) {
        perf_require(status, thread->run->test->name);
    }
}

#endif

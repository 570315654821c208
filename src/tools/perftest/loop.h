/* What the timed loops share, inline. */
#ifndef PERFTEST_LOOP_H
#define PERFTEST_LOOP_H

#include "perftest.h"

/* Read once an iteration, so it must cost much less than a message. */
static inline uint64_t perf_tick(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t tick;

    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(tick));
    return tick;
#else
    return (uint64_t)(perf_seconds() * 1e9);
#endif
}

static inline unsigned perf_bucket(uint64_t ticks)
{
    unsigned shift = 63 - __builtin_clzll(ticks | 1 << PERF_BUCKET_BITS) - PERF_BUCKET_BITS;

    return (shift << PERF_BUCKET_BITS) + (unsigned)(ticks >> shift);
}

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
        perf_stats_report(thread);
    }
}

static inline void perf_check_deadline(const perf_thread_t *thread)
{
    if (thread->deadline != 0 && perf_seconds() > thread->deadline) {
        perf_fail("this operation does not complete unless the responder progresses: drop -o, or "
                  "use a transport with direct access to memory");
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

/* Without --verify all messages share one buffer, and the division is spared. */
static inline size_t perf_slot(const perf_memory_t *memory, uint64_t message)
{
    return memory->slots == 1 ? 0 : message % memory->slots;
}

/* The buffer and count arguments of a UCP call. */
static inline void *perf_buffer(const perf_memory_t *memory, uint64_t message)
{
    size_t slot = perf_slot(memory, message);

    if (memory->is_iov) {
        return &memory->entries[slot * memory->entry_count];
    }
    return memory->base + slot * memory->slot_size;
}

static inline size_t perf_count(const perf_memory_t *memory)
{
    return memory->is_iov ? memory->entry_count : memory->entries[0].length;
}

#endif

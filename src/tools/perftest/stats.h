/* The times of iterations. */
#ifndef PERFTEST_STATS_H
#define PERFTEST_STATS_H

#include <stdint.h>

/* Iteration times in clock ticks: 128 buckets for each doubling, so within 1%. */
enum {
    PERF_BUCKET_BITS = 7,
    PERF_BUCKETS = (65 - PERF_BUCKET_BITS) << PERF_BUCKET_BITS
};

typedef struct {
    uint64_t buckets[PERF_BUCKETS];
    uint64_t iterations, reported_iterations;
    uint64_t start_tick, last_tick, reported_tick, next_report_tick;
    double start_seconds, tick_seconds;
    unsigned messages_each; /* 2 in a round trip */
} perf_stats_t;

double perf_seconds(void);
void perf_stats_start(perf_stats_t *stats, unsigned messages_each);
void perf_stats_stop(perf_stats_t *stats);
double perf_stats_percentile(const perf_stats_t *stats, double rank);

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

#endif

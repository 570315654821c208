/* Times of iterations. Ticks become seconds by the wall clock over the same stretch. */
#include "stats.h"

#include <time.h>

double perf_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void perf_stats_start(perf_stats_t *stats, unsigned messages_each)
{
    /* The first look at the wall clock tells how fast the ticks are. */
    enum {
        FIRST_LOOK_TICKS = 1 << 20
    };

    stats->messages_each = messages_each;
    stats->start_seconds = perf_seconds();
    stats->start_tick = stats->last_tick = stats->reported_tick = perf_tick();
    stats->next_report_tick = stats->start_tick + FIRST_LOOK_TICKS;
}

void perf_stats_stop(perf_stats_t *stats)
{
    uint64_t now = perf_tick();

    stats->last_tick = now > stats->start_tick ? now : stats->start_tick + 1;
    stats->tick_seconds =
        (perf_seconds() - stats->start_seconds) / (double)(stats->last_tick - stats->start_tick);
}

/* The seconds for one message that rank percent of the iterations did not exceed. */
double perf_stats_percentile(const perf_stats_t *stats, double rank)
{
    double wanted = rank / 100 * (double)stats->iterations;
    unsigned bucket = 0, shift;
    uint64_t seen = stats->buckets[0], ticks;

    while (bucket + 1 < PERF_BUCKETS && (seen == 0 || (double)seen < wanted)) {
        seen += stats->buckets[++bucket];
    }
    shift = bucket >> PERF_BUCKET_BITS == 0 ? 0 : (bucket >> PERF_BUCKET_BITS) - 1;
    ticks = ((uint64_t)(bucket - (shift << PERF_BUCKET_BITS)) << shift) + (1ULL << shift) / 2;
    return (double)ticks * stats->tick_seconds / stats->messages_each;
}

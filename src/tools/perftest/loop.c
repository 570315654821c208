#include "loop.h"

#include "output.h"

void perf_report_progress(perf_thread_t *thread)
{
    perf_stats_t *stats = &thread->stats;
    bool is_first_look = stats->tick_seconds == 0;

    perf_stats_stop(stats);
    if (!is_first_look && stats->iterations < thread->run->params->iterations) {
        perf_output_progress(thread);
        stats->reported_iterations = stats->iterations;
        stats->reported_tick = stats->last_tick = perf_tick();
    }
    stats->next_report_tick = stats->reported_tick + (uint64_t)(1 / stats->tick_seconds);
}

/* What the command line and the batch files ask for. */
#ifndef PERFTEST_OPTIONS_H
#define PERFTEST_OPTIONS_H

#include "batch.h"
#include "params.h"

#include <sched.h>

enum {
    PERF_MAX_BATCH_FILES = 8
};

typedef enum {
    PERF_TABLE,
    PERF_CSV,
    PERF_JSON
} perf_format_t;

typedef struct {
    perf_params_t params;
    const char *server;
    const char *batch_files[PERF_MAX_BATCH_FILES];
    unsigned batch_count;
    uint64_t sweep_min, sweep_max, sweep_factor; /* a factor of 0: no sweep */
    unsigned port;
    unsigned cpus[CPU_SETSIZE];
    unsigned cpu_count;
    double percentile;
    perf_format_t format;
    bool ipv6, loopback, spawn;
    bool final_only, separators, extra_info, percentiles;
} perf_options_t;

/* A test with the names of the batch lines that made it. */
typedef struct {
    perf_params_t params;
    const char *names[PERF_MAX_BATCH_FILES];
} perf_case_t;

void perf_parse_command_line(int argc, char **argv, perf_options_t *options);
void perf_parse_batch_line(const perf_batch_line_t *line, perf_params_t *params);

#endif

/* Results and progress on standard output, as a table, CSV or JSON. */
#ifndef PERFTEST_OUTPUT_H
#define PERFTEST_OUTPUT_H

#include "options.h"
#include "thread.h"

void perf_output_open(const perf_options_t *chosen);
void perf_output_close(void);
void perf_output_describe(const perf_params_t *params, bool table_follows);
void perf_output_begin(const perf_case_t *test_case);
void perf_output_progress(const perf_thread_t *thread);
void perf_output_result(const perf_run_t *run);

#endif

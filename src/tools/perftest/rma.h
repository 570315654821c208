/* The one-sided tests: put, get and atomics. */
#ifndef PERFTEST_RMA_H
#define PERFTEST_RMA_H

#include "thread.h"

void perf_prepare_rma(perf_thread_t *thread);

/* Runs `count` iterations. */
void perf_loop_rma(perf_thread_t *thread, uint64_t count);

#endif

/* One test from start to end. */
#ifndef PERFTEST_RUN_H
#define PERFTEST_RUN_H

#include "params.h"

/* A process in loopback is both the initiator and the responder. */
void perf_run(const perf_params_t *params, bool initiator, bool responder);

#endif

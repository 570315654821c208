/* The two-sided tests: tags, streams and active messages. */
#ifndef PERFTEST_MESSAGES_H
#define PERFTEST_MESSAGES_H

#include "thread.h"

/* Of the empty messages by which the two sides keep in step. */
enum {
    PERF_MEET_TAG = 0x1338
};

void perf_prepare_messages(perf_thread_t *thread);

/* Runs `count` iterations. */
void perf_loop_messages(perf_thread_t *thread, uint64_t count);

/* Returns once the peer's thread has called it too. Does nothing in loopback, or with -o. */
void perf_meet_peer(perf_thread_t *thread);

#endif

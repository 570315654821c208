/* The tests, and the parameters of one run of one of them. */
#ifndef PERFTEST_PARAMS_H
#define PERFTEST_PARAMS_H

#include <stdbool.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

enum {
    PERF_MAX_ENTRIES = 1024,
    PERF_MAX_WINDOW = 65536,
    PERF_MAX_THREADS = 256,
    PERF_MAX_HEADER = 65536
};
#define PERF_MAX_SIZE (1ULL << 40)
#define PERF_MAX_ITERATIONS (1ULL << 48)

enum {
    PERF_SEND,
    PERF_RECV
};

typedef enum {
    PERF_TAG,
    PERF_TAG_SYNC,
    PERF_STREAM,
    PERF_AM,
    PERF_PUT,
    PERF_GET,
    PERF_ADD,
    PERF_FADD,
    PERF_SWAP,
    PERF_CSWAP
} perf_operation_t;

typedef struct {
    const char *name;
    const char *description;
    const char *time_heading;
    perf_operation_t operation;
    bool ping_pong;
    unsigned window;
} perf_test_t;

enum {
    PERF_WILDCARD = 1 << 0,
    PERF_UNEXPECTED = 1 << 1,
    PERF_ONE_SIDED = 1 << 2,
    PERF_MAP_NONBLOCK = 1 << 3,
    PERF_WAKEUP = 1 << 4,
    PERF_SLEEP = 1 << 5,
    PERF_PEER_ERRORS = 1 << 6,
    PERF_AM_COPY = 1 << 7,
    PERF_PASS_HANDLE = 1 << 8,
    PERF_RECV_DATA = 1 << 9,
    PERF_SEND_IOV = 1 << 10,
    PERF_RECV_IOV = 1 << 11,
    PERF_VERIFY = 1 << 12,
    PERF_LAST_FLAG = PERF_VERIFY
};

#define PERF_UNSET UINT64_MAX

/* One test. Every field is a 64-bit word, because the client sends it to the server as such. */
typedef struct {
    uint64_t test; /* an index for perf_test */
    uint64_t flags;
    uint64_t iterations;
    uint64_t warmup;
    uint64_t window;
    uint64_t threads;
    uint64_t thread_mode;
    uint64_t memory_type[2];
    uint64_t header_size;
    uint64_t stride;
    uint64_t entry_count;
    uint64_t entries[PERF_MAX_ENTRIES];
} perf_params_t;

/* Returns NULL past the last. */
const perf_test_t *perf_test(uint64_t index);

uint64_t perf_message_size(const perf_params_t *params);

/* Gives defaults to what is unset, and then checks. */
void perf_params_complete(perf_params_t *params, bool in_sweep);
void perf_params_check(const perf_params_t *params);

static inline bool perf_is_atomic(const perf_test_t *test)
{
    return test->operation >= PERF_ADD;
}

static inline bool perf_is_rma(const perf_test_t *test)
{
    return test->operation >= PERF_PUT;
}

#endif

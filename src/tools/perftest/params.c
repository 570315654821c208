/* The tests, their defaults, and what combinations of parameters make sense. */
#include "params.h"

#include "fail.h"

#include <inttypes.h>

static const perf_test_t tests[] = {
    {"tag_lat", "tag match latency", "latency", PERF_TAG, true, 1},
    {"tag_bw", "tag match bandwidth", "overhead", PERF_TAG, false, 32},
    {"tag_sync_lat", "tag sync match latency", "latency", PERF_TAG_SYNC, true, 1},
    {"tag_sync_bw", "tag sync match bandwidth", "overhead", PERF_TAG_SYNC, false, 32},
    {"ucp_put_lat", "put latency", "latency", PERF_PUT, true, 1},
    {"ucp_put_bw", "put bandwidth", "overhead", PERF_PUT, false, 32},
    {"ucp_get", "get latency / bandwidth / message rate", "latency", PERF_GET, false, 1},
    {"ucp_add", "atomic add bandwidth / message rate", "overhead", PERF_ADD, false, 1},
    {"ucp_fadd", "atomic fetch-and-add latency / bandwidth / rate", "latency", PERF_FADD, false, 1},
    {"ucp_swap", "atomic swap latency / bandwidth / rate", "latency", PERF_SWAP, false, 1},
    {"ucp_cswap", "atomic compare-and-swap latency / bandwidth / rate", "latency", PERF_CSWAP,
     false, 1},
    {"stream_bw", "stream bandwidth", "overhead", PERF_STREAM, false, 1},
    {"stream_lat", "stream latency", "latency", PERF_STREAM, true, 1},
    {"ucp_am_lat", "am latency", "latency", PERF_AM, true, 1},
    {"ucp_am_bw", "am bandwidth / message rate", "overhead", PERF_AM, false, 32},
};

const perf_test_t *perf_test(uint64_t index)
{
    return index < sizeof(tests) / sizeof(tests[0]) ? &tests[index] : NULL;
}

uint64_t perf_message_size(const perf_params_t *params)
{
    uint64_t size = 0;

    for (uint64_t i = 0; i < params->entry_count; i++) {
        size += params->entries[i];
    }
    return size;
}

static uint64_t clamp(uint64_t value, uint64_t min, uint64_t max)
{
    return value < min ? min : value > max ? max : value;
}

void perf_params_complete(perf_params_t *params, bool in_sweep)
{
    const perf_test_t *test = perf_test(params->test);

    if (test == NULL) {
        perf_fail("no test is chosen: give one with -t, such as -t tag_lat");
    }
    if (params->entry_count == 0) {
        params->entries[params->entry_count++] = 8;
    }
    if (params->iterations == PERF_UNSET) {
        /* A sweep moves about 512 MiB at each size, so that large sizes take no longer. */
        uint64_t fitting = (512 << 20) / (perf_message_size(params) + 1);

        params->iterations = in_sweep ? clamp(fitting, 10, 50000) : 1000000;
    }
    if (params->warmup == PERF_UNSET) {
        params->warmup = clamp(params->iterations / 10, 1, 10000);
    }
    if (params->window == 0 || test->ping_pong) {
        params->window = test->window;
    }
    if (!perf_is_rma(test)) {
        params->flags &= ~(uint64_t)PERF_ONE_SIDED;
    }
    perf_params_check(params);
}

static bool in_range(const perf_params_t *params)
{
    for (uint64_t i = 0; i < params->entry_count && i < PERF_MAX_ENTRIES; i++) {
        if (params->entries[i] > PERF_MAX_SIZE) {
            return false;
        }
    }
    return perf_test(params->test) != NULL && params->flags < 2 * (uint64_t)PERF_LAST_FLAG &&
           params->iterations - 1 < PERF_MAX_ITERATIONS && params->warmup <= PERF_MAX_ITERATIONS &&
           params->window - 1 < PERF_MAX_WINDOW && params->threads - 1 < PERF_MAX_THREADS &&
           params->thread_mode <= UCS_THREAD_MODE_MULTI &&
           params->memory_type[PERF_SEND] < UCS_MEMORY_TYPE_LAST &&
           params->memory_type[PERF_RECV] < UCS_MEMORY_TYPE_LAST &&
           params->header_size <= PERF_MAX_HEADER && params->stride <= PERF_MAX_SIZE &&
           params->entry_count - 1 < PERF_MAX_ENTRIES;
}

/* The server runs this on what the client sent. */
void perf_params_check(const perf_params_t *params)
{
    const perf_test_t *test = perf_test(params->test);
    uint64_t size;

    if (!in_range(params)) {
        perf_fail("the test's parameters are out of range: use the same release on both sides");
    }
    size = perf_message_size(params);
    if (size > PERF_MAX_SIZE || params->stride * params->entry_count > PERF_MAX_SIZE) {
        perf_fail("the message spans more than 1 TiB: lower -s or -i");
    }
    for (uint64_t i = 0; i < params->entry_count; i++) {
        if (params->stride != 0 && params->stride < params->entries[i]) {
            perf_fail("-i %" PRIu64 " would overlap an entry of %" PRIu64 " bytes: raise it",
                      params->stride, params->entries[i]);
        }
    }
    if (perf_is_atomic(test) && size != 4 && size != 8) {
        perf_fail("%s cannot use %" PRIu64 " bytes: give -s 4 or -s 8", test->name, size);
    }
    if (perf_is_atomic(test) && (params->flags & (PERF_SEND_IOV | PERF_RECV_IOV))) {
        perf_fail("%s cannot use scatter-gather lists: drop -D iov", test->name);
    }
    if (size == 0 && (test->operation == PERF_STREAM || test->operation == PERF_PUT)) {
        perf_fail("%s cannot see an empty message arrive: give -s 1 or more", test->name);
    }
    if (test->operation == PERF_PUT && (params->flags & PERF_ONE_SIDED) &&
        (params->flags & PERF_VERIFY)) {
        perf_fail("the responder must progress to verify puts: drop -o or --verify");
    }
}

/* Put, get and fetch-and-add from rank 0 to rank 1, which polls its worker unless it is "away". */
#include "bench.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    SCATTERED_BLOCKS = 256,
    AWAY_ROUNDS = 31,
    AWAY_PAUSE_US = 3000 /* for a library's thread to fall asleep in */
};

typedef struct {
    bench_buffers_t remote; /* the layout at the target, with the target's address */
    ucp_rkey_h key;
    ucp_mem_h local;  /* of the receive buffers, where they are mapped */
    uint64_t counter; /* what the target's word must hold */
} region_t;

static void *map_region(bench_t *bench, size_t length)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH, .length = length};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    size_t key_length;
    ucp_mem_h memh;
    void *key;

    if (bench->options.allocated) {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_FLAGS;
        params.flags = UCP_MEM_MAP_ALLOCATE;
    } else {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
        params.address = bench_allocate(length);
    }
    bench_require(ucp_mem_map(bench->context, &params, &memh), "ucp_mem_map");
    bench_require(ucp_mem_query(memh, &attr), "ucp_mem_query");
    bench_require(ucp_rkey_pack(bench->context, memh, &key, &key_length), "ucp_rkey_pack");
    if (key_length > BENCH_BLOB_SIZE) {
        bench_fail("the packed key has %zu bytes, and %d fit", key_length, BENCH_BLOB_SIZE);
    }
    memcpy(bench->control->region_key, key, key_length);
    ucp_rkey_buffer_release(key);
    memset(attr.address, 0, length);
    return attr.address;
}

static region_t *share_region(bench_t *bench, unsigned window, size_t offset)
{
    static region_t region;
    bench_control_t *control = bench->control;
    size_t length = bench_buffers_plan(&region.remote, bench->options.size, window, offset,
                                       bench->options.content);

    if (bench->rank == 1) {
        control->region_address = (uintptr_t)map_region(bench, length);
    }
    bench_pair_barrier(bench);
    bench_buffers_place(&region.remote, (void *)(uintptr_t)control->region_address, offset);
    if (bench->rank == 0) {
        bench_require(ucp_ep_rkey_unpack(bench->peer, control->region_key, &region.key),
                      "ucp_ep_rkey_unpack");
    }
    bench->state = &region;
    return &region;
}

static void flush(bench_t *bench)
{
    ucp_request_param_t param;

    param.op_attr_mask = 0;
    bench_wait(bench, ucp_ep_flush_nbx(bench->peer, &param));
}

static inline ucs_status_ptr_t put(bench_t *bench, uint64_t message)
{
    const region_t *region = bench->state;
    ucp_request_param_t param;

    param.op_attr_mask = 0;
    return ucp_put_nbx(bench->peer, bench_prepare(&bench->send, message), bench->send.size,
                       (uintptr_t)bench_buffer(&region->remote, message), region->key, &param);
}

static void put_and_flush(bench_t *bench, uint64_t count)
{
    for (uint64_t message = 0; bench->rank == 0 && message < count; message++) {
        ucs_status_ptr_t request = put(bench, message);

        flush(bench);
        bench_wait(bench, request);
    }
}

static void put_stream(bench_t *bench, uint64_t count)
{
    ucs_status_ptr_t requests[BENCH_MAX_WINDOW];
    unsigned window = bench->send.window;

    if (bench->rank != 0) {
        return;
    }
    for (uint64_t message = 0; message < count + window; message++) {
        unsigned slot = bench_slot(&bench->send, message);

        if (message >= window) {
            bench_wait(bench, requests[slot]);
        }
        if (message < count) {
            requests[slot] = put(bench, message);
        }
    }
    flush(bench);
}

static void measure_puts(bench_t *bench, bench_loop_t loop, unsigned window)
{
    const region_t *region = share_region(bench, window, bench->options.recv_offset);

    bench_make_buffers(bench, window, bench->rank == 0, false);
    if (bench->rank == 1) {
        bench->recv = region->remote;
    }
    bench_measure(bench, loop, window, 1);
}

void bench_put_latency(bench_t *bench)
{
    measure_puts(bench, put_and_flush, 1);
}

void bench_put_stream(bench_t *bench)
{
    measure_puts(bench, put_stream, bench_stream_window(bench->options.size));
}

static void get_stream(bench_t *bench, uint64_t count)
{
    ucs_status_ptr_t requests[BENCH_MAX_WINDOW];
    const bench_buffers_t *recv = &bench->recv;
    const region_t *region = bench->state;
    ucp_request_param_t param;

    param.op_attr_mask = 0;
    for (uint64_t message = 0; bench->rank == 0 && message < count + recv->window; message++) {
        unsigned slot = bench_slot(recv, message);

        if (message >= recv->window) {
            bench_wait(bench, requests[slot]);
            bench_check(recv, message - recv->window);
        }
        if (message < count) {
            requests[slot] =
                ucp_get_nbx(bench->peer, bench_buffer(recv, message), recv->size,
                            (uintptr_t)bench_buffer(&region->remote, message), region->key, &param);
        }
    }
}

static void measure_gets(bench_t *bench, unsigned window)
{
    const region_t *region;

    /* The target is passive, so it cannot stamp each message. */
    bench->options.content = BENCH_UNCHANGED;
    region = share_region(bench, window, bench->options.send_offset);
    bench_make_buffers(bench, window, false, bench->rank == 0);
    if (bench->rank == 1) {
        bench_fill(&region->remote);
    }
    bench_measure(bench, get_stream, window, 1);
}

void bench_get_latency(bench_t *bench)
{
    measure_gets(bench, 1);
}

void bench_get_stream(bench_t *bench)
{
    measure_gets(bench, bench_stream_window(bench->options.size));
}

/* As NIXL posts a batch: it lets each request go, and waits for one flush. */
static void get_scattered(bench_t *bench, uint64_t count)
{
    const bench_buffers_t *recv = &bench->recv;
    const region_t *region = bench->state;
    const ucp_request_param_t param = {.op_attr_mask =
                                           UCP_OP_ATTR_FLAG_MULTI_SEND | UCP_OP_ATTR_FIELD_MEMH,
                                       .memh = region->local};

    for (uint64_t first = 0; bench->rank == 0 && first < count; first += recv->window) {
        uint64_t end = first + recv->window < count ? first + recv->window : count;

        for (uint64_t block = first; block < end; block++) {
            ucs_status_ptr_t request =
                ucp_get_nbx(bench->peer, bench_buffer(recv, block), recv->size,
                            (uintptr_t)bench_buffer(&region->remote, block), region->key, &param);

            if (!bench_test_request(request)) {
                ucp_request_free(request);
            }
        }
        flush(bench);
        for (uint64_t block = first; block < end; block++) {
            bench_check(recv, block);
        }
    }
}

void bench_get_scattered(bench_t *bench)
{
    region_t *region;

    /* A gap as long as a block follows each, so that none can be merged. */
    bench->options.recv_offset = bench->options.size;
    bench->options.content = BENCH_UNCHANGED;
    region = share_region(bench, SCATTERED_BLOCKS, bench->options.size);
    bench_make_buffers(bench, SCATTERED_BLOCKS, false, bench->rank == 0);
    if (bench->rank == 1) {
        bench_fill(&region->remote);
    } else {
        const ucp_mem_map_params_t params = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            .address = bench->recv.base,
            .length = bench->recv.stride * (SCATTERED_BLOCKS - 1) + bench->recv.size};

        bench_require(ucp_mem_map(bench->context, &params, &region->local), "ucp_mem_map");
    }
    bench_measure(bench, get_scattered, 2 * (uint64_t)SCATTERED_BLOCKS, 1);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* In each round the target polls and then sleeps. The first get comes just as it has stopped. */
static void measure_away(bench_t *bench, unsigned timed_get, uint64_t pause_us)
{
    uint64_t times[AWAY_ROUNDS] = {0};
    const region_t *region;

    bench->options.content = BENCH_UNCHANGED;
    region = share_region(bench, 1, 0);
    bench_make_buffers(bench, 1, false, bench->rank == 0);
    if (bench->rank == 1) {
        bench_fill(&region->remote);
    }
    for (uint64_t round = 0; round < AWAY_ROUNDS; round++) {
        bench_pair_barrier(bench);
        if (bench->rank == 1) {
            for (uint64_t end = bench_now_ns() + 2000000 + round * 50000; bench_now_ns() < end;) {
                ucp_worker_progress(bench->worker);
            }
            atomic_store(&bench->control->pong, round + 1);
            while (atomic_load(&bench->control->ping) <= round) {
                usleep(AWAY_PAUSE_US);
            }
            continue;
        }
        while (atomic_load(&bench->control->pong) <= round) {
            ucp_worker_progress(bench->worker);
        }
        for (unsigned get = 0; get <= timed_get; get++) {
            for (uint64_t end = bench_now_ns() + get * pause_us * 1000; bench_now_ns() < end;) {
                ucp_worker_progress(bench->worker);
            }
            times[round] = bench_now_ns();
            get_stream(bench, 1);
            times[round] = bench_now_ns() - times[round];
        }
        atomic_store(&bench->control->ping, round + 1);
    }
    if (bench->rank == 0) {
        qsort(times, AWAY_ROUNDS, sizeof(*times), compare_times);
        bench_report(bench, (double)times[AWAY_ROUNDS / 2], "ns", AWAY_ROUNDS);
    }
}

void bench_get_away_first(bench_t *bench)
{
    measure_away(bench, 0, 0);
}

void bench_get_away(bench_t *bench)
{
    measure_away(bench, 1, 0);
}

void bench_get_away_paused(bench_t *bench)
{
    measure_away(bench, 1, AWAY_PAUSE_US);
}

/* UCP does not order atomics, so the check is on the sum of the fetched values. */
static inline void fetch_and_add(bench_t *bench, uint64_t count, unsigned window)
{
    static const uint64_t one = 1;
    ucs_status_ptr_t requests[BENCH_MAX_WINDOW];
    uint64_t fetched[BENCH_MAX_WINDOW];
    region_t *region = bench->state;
    uint64_t difference = 0;
    ucp_request_param_t param = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(sizeof(one))};

    for (uint64_t step = 0; bench->rank == 0 && step < count + window; step++) {
        unsigned slot = step & (window - 1);

        if (step >= window) {
            bench_wait(bench, requests[slot]);
            difference += fetched[slot] - region->counter++;
        }
        if (step < count) {
            param.reply_buffer = &fetched[slot];
            requests[slot] = ucp_atomic_op_nbx(bench->peer, UCP_ATOMIC_OP_ADD, &one, 1,
                                               (uintptr_t)region->remote.base, region->key, &param);
        }
    }
    if (difference != 0) {
        bench_fail("fetch-and-add returned wrong values");
    }
}

static void fadd_one_at_a_time(bench_t *bench, uint64_t count)
{
    fetch_and_add(bench, count, 1);
}

static void fadd_stream(bench_t *bench, uint64_t count)
{
    fetch_and_add(bench, count, BENCH_MAX_WINDOW);
}

void bench_fadd_latency(bench_t *bench)
{
    share_region(bench, 1, 0);
    bench_measure(bench, fadd_one_at_a_time, 1, 1);
}

void bench_fadd_stream(bench_t *bench)
{
    share_region(bench, 1, 0);
    bench_measure(bench, fadd_stream, BENCH_MAX_WINDOW, 1);
}

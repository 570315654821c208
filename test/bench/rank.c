/* The life of one rank: set-up, barriers, timing and the report. */
#include "bench.h"

#include <glob.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef enum {
    WAIT_SPIN,
    WAIT_YIELD,
    WAIT_NAP,
    WAIT_SLEEP
} wait_mode_t;

enum {
    NAP_US_PER_RANK = 50,
    GREETING_TAG = 0x7fffffff
};

void bench_require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        bench_fail("%s failed: %s", what, ucs_status_string(status));
    }
}

/* Longer with more ranks, or their waking alone would fill the cores. */
static void nap(const bench_t *bench)
{
    usleep(NAP_US_PER_RANK * bench->ranks);
}

static void barrier(bench_t *bench, bench_barrier_t *shared, unsigned ranks, wait_mode_t mode)
{
    unsigned generation = atomic_load(&shared->generation);

    if (atomic_fetch_add(&shared->arrived, 1) == ranks - 1) {
        atomic_store(&shared->arrived, 0);
        atomic_fetch_add(&shared->generation, 1);
        if (mode == WAIT_SLEEP) {
            syscall(SYS_futex, &shared->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        }
        return;
    }
    while (atomic_load(&shared->generation) == generation) {
        if (mode == WAIT_SLEEP) {
            syscall(SYS_futex, &shared->generation, FUTEX_WAIT, generation, NULL, NULL, 0);
        } else if (bench->worker != NULL && ucp_worker_progress(bench->worker) != 0) {
            continue;
        } else if (mode == WAIT_YIELD) {
            sched_yield();
        } else if (mode == WAIT_NAP) {
            nap(bench);
        }
    }
}

/* Progresses while it waits, which is all that the target of an RMA test does. */
void bench_pair_barrier(bench_t *bench)
{
    bool one_core = bench->options.cpus[0] == bench->options.cpus[1];

    barrier(bench, &bench->control->pair, 2, one_core ? WAIT_YIELD : WAIT_SPIN);
}

void bench_all_barrier(bench_t *bench)
{
    barrier(bench, &bench->control->all, bench->ranks, bench->ranks > 2 ? WAIT_NAP : WAIT_YIELD);
}

/* For set-up among many more ranks than cores. */
void bench_wait_asleep(bench_t *bench, ucs_status_ptr_t request)
{
    while (!bench_test_request(request)) {
        if (ucp_worker_progress(bench->worker) == 0) {
            nap(bench);
        }
    }
}

static void on_peer_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    /* A peer that has finished may leave first. Any other failure fails a request. */
}

ucp_ep_h bench_connect(bench_t *bench, unsigned rank)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)bench->control->addresses[rank]};
    ucp_ep_h ep;

    if (bench->options.peer_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler.cb = on_peer_error;
    }
    bench_require(ucp_ep_create(bench->worker, &params, &ep), "ucp_ep_create");
    return ep;
}

static void open_worker(bench_t *bench)
{
    ucs_thread_mode_t mode =
        bench->options.multi_threaded ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = bench->test->features};
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = mode};
    ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_address_t *address;
    size_t length;

    bench_require(ucp_init(&params, NULL, &bench->context), "ucp_init");
    bench_require(ucp_worker_create(bench->context, &worker_params, &bench->worker),
                  "ucp_worker_create");
    bench_require(ucp_worker_query(bench->worker, &granted), "ucp_worker_query");
    if (granted.thread_mode != mode) {
        bench_fail("the library gave the worker another thread mode");
    }
    bench_require(ucp_worker_get_address(bench->worker, &address, &length),
                  "ucp_worker_get_address");
    if (length > BENCH_BLOB_SIZE) {
        bench_fail("the worker address has %zu bytes, and %d fit", length, BENCH_BLOB_SIZE);
    }
    memcpy(bench->control->addresses[bench->rank], address, length);
    ucp_worker_release_address(bench->worker, address);
}

/* Each idle peer exchanges a message with both timed ranks, so that it is really connected. */
static void greet_idle_peers(bench_t *bench)
{
    unsigned first = bench->rank < 2 ? 2 : 0;
    unsigned end = bench->rank < 2 ? bench->ranks : 2;
    uint64_t word = bench->rank;

    for (unsigned rank = first; rank < end; rank++) {
        bench_wait_asleep(
            bench, bench_send(bench_connect(bench, rank), &word, sizeof(word), GREETING_TAG));
    }
    for (unsigned rank = first; rank < end; rank++) {
        bench_wait_asleep(bench, bench_recv(bench, &word, sizeof(word), GREETING_TAG, UINT64_MAX));
    }
    bench_all_barrier(bench);
    /* Everyone has left the napping barrier by the end of this one. */
    barrier(bench, &bench->control->all, bench->ranks, WAIT_SLEEP);
}

void bench_run_rank(bench_t *bench)
{
    if (bench->test->features != 0) {
        open_worker(bench);
    }
    bench_all_barrier(bench);
    if (bench->test->count_is_ranks) {
        bench->test->run(bench);
    } else {
        if (bench->options.idle_peers > 0) {
            greet_idle_peers(bench);
        }
        if (bench->rank < 2) {
            bench->peer = bench->worker != NULL ? bench_connect(bench, 1 - bench->rank) : NULL;
            bench->test->run(bench);
            bench_pair_barrier(bench);
        }
    }
    barrier(bench, &bench->control->all, bench->ranks, WAIT_SLEEP);
    /* Shutdown is not measured, so it is left to the kernel. */
    fflush(stdout);
    _exit(0);
}

void bench_make_buffers(bench_t *bench, unsigned window, bool sends, bool receives)
{
    const bench_options_t *options = &bench->options;
    size_t length;

    if (sends) {
        length = bench_buffers_plan(&bench->send, options->size, window, options->send_offset,
                                    options->content);
        bench_buffers_place(&bench->send, bench_allocate(length), options->send_offset);
        bench_fill(&bench->send);
    }
    if (receives) {
        length = bench_buffers_plan(&bench->recv, options->size, window, options->recv_offset,
                                    options->content);
        bench_buffers_place(&bench->recv, bench_allocate(length), options->recv_offset);
        bench_wipe(&bench->recv);
    }
}

void bench_report(const bench_t *bench, double value, const char *unit, uint64_t count)
{
    printf("%s %.3f %s (%llu operations on %s)\n", bench->test->name, value, unit,
           (unsigned long long)count, bench_library(NULL));
}

static uint64_t run_batch(bench_t *bench, bench_loop_t loop, uint64_t count)
{
    uint64_t start;

    bench_pair_barrier(bench);
    start = bench_now_ns();
    loop(bench, count);
    bench_pair_barrier(bench);
    return bench_now_ns() - start;
}

/* Doubles the batch until one takes half of the duration, then sizes the timed one from it. */
static void plan_next_batch(bench_t *bench, uint64_t count, uint64_t elapsed, uint64_t min_count)
{
    const bench_options_t *options = &bench->options;
    bench_control_t *control = bench->control;

    /* The batches so far come to twice this one. */
    control->batch_is_timed = elapsed >= options->duration_ns / 2 && 2 * count >= BENCH_MIN_WARM_UP;
    if (!control->batch_is_timed) {
        control->batch = 2 * count;
        return;
    }
    count = (uint64_t)((double)count * (double)options->duration_ns / (double)elapsed);
    count = options->iterations != 0 ? options->iterations : count;
    control->batch = count > min_count ? count : min_count;
}

/* By all Soft-RoCE devices, acknowledgements included. */
static uint64_t packets_sent(void)
{
    /* The kernel repeats a reading for up to 12 ms. */
    const struct timespec pause = {.tv_nsec = 30000000};
    uint64_t total = 0;
    glob_t found;
    char text[32];

    nanosleep(&pause, NULL);
    if (glob("/sys/class/infiniband/*/ports/1/hw_counters/sent_pkts", 0, NULL, &found) != 0) {
        bench_fail("--packets needs Soft-RoCE: run under contrib/with-soft-roce");
    }
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "re");

        if (file == NULL || fgets(text, sizeof(text), file) == NULL) {
            bench_fail("cannot read %s: %m", found.gl_pathv[i]);
        }
        total += strtoull(text, NULL, 10);
        fclose(file);
    }
    globfree(&found);
    return total;
}

void bench_measure(bench_t *bench, bench_loop_t loop, uint64_t min_count, unsigned steps_each)
{
    uint64_t count = min_count;
    uint64_t elapsed;

    /* The first batch pays for connecting, so it says nothing about speed. */
    run_batch(bench, loop, count);
    do {
        elapsed = run_batch(bench, loop, count);
        if (bench->rank == 0) {
            plan_next_batch(bench, count, elapsed, min_count);
        }
        bench_pair_barrier(bench);
        count = bench->control->batch;
    } while (!bench->control->batch_is_timed);

    bench_wipe(&bench->recv);
    bool counts_packets = bench->options.packets && bench->rank == 0;
    uint64_t packets = counts_packets ? packets_sent() : 0;
    elapsed = run_batch(bench, loop, count);
    packets = counts_packets ? packets_sent() - packets : 0;
    bench_check_all(&bench->recv, count);
    /* No figure is printed unless both ranks passed their checks. */
    bench_pair_barrier(bench);
    if (bench->rank == 0) {
        bench_report(bench,
                     (double)(counts_packets ? packets : elapsed) / (double)(count * steps_each),
                     counts_packets ? "packets" : "ns", count * steps_each);
    }
}

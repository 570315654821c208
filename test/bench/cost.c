/*
 * Eager messages for callgrind, which collects inside the functions named counted_*.
 * The ranks take turns, so no count includes waiting and every run gives the same figure.
 */
#include "bench.h"

#include <sched.h>

enum {
    TAG = 1,
    BURST = 16,
    WARM_UP_BURSTS = 256,
    COUNTED_BURSTS = 256
};

static inline void send_burst(bench_t *bench, ucs_status_ptr_t *requests)
{
    for (unsigned i = 0; i < BURST; i++) {
        requests[i] = bench_send(bench->peer, bench_buffer(&bench->send, i), bench->send.size, TAG);
    }
}

static inline void post_burst(bench_t *bench, ucs_status_ptr_t *requests)
{
    for (unsigned i = 0; i < BURST; i++) {
        requests[i] =
            bench_recv(bench, bench_buffer(&bench->recv, i), bench->recv.size, TAG, UINT64_MAX);
    }
}

static inline void finish_burst(bench_t *bench, ucs_status_ptr_t *requests)
{
    for (unsigned i = 0; i < BURST; i++) {
        bench_wait(bench, requests[i]);
    }
}

__attribute__((noinline)) void counted_send(bench_t *bench, ucs_status_ptr_t *requests)
{
    send_burst(bench, requests);
    finish_burst(bench, requests);
}

__attribute__((noinline)) void counted_post(bench_t *bench, ucs_status_ptr_t *requests)
{
    post_burst(bench, requests);
}

__attribute__((noinline)) void counted_receive(bench_t *bench, ucs_status_ptr_t *requests)
{
    finish_burst(bench, requests);
}

/* Waits without progress, which would do the receiver's work outside the count. */
static void await_turn(atomic_ullong *turn, uint64_t burst)
{
    while (atomic_load(turn) < burst) {
        sched_yield();
    }
}

void bench_eager_cost(bench_t *bench)
{
    bench_control_t *control = bench->control;
    ucs_status_ptr_t requests[BURST];

    bench_make_buffers(bench, BURST, bench->rank == 0, bench->rank == 1);
    for (unsigned burst = 0; burst < WARM_UP_BURSTS; burst++) {
        (bench->rank == 0 ? send_burst : post_burst)(bench, requests);
        finish_burst(bench, requests);
        bench_pair_barrier(bench);
    }
    for (unsigned burst = 1; burst <= COUNTED_BURSTS; burst++) {
        if (bench->rank == 0) {
            await_turn(&control->pong, burst);
            counted_send(bench, requests);
            atomic_store(&control->ping, burst);
        } else {
            bench_wipe(&bench->recv);
            counted_post(bench, requests);
            atomic_store(&control->pong, burst);
            await_turn(&control->ping, burst);
            counted_receive(bench, requests);
            bench_check_all(&bench->recv, BURST);
        }
    }
    if (bench->rank == 1) {
        bench_report(bench, BURST * COUNTED_BURSTS, "messages", (uint64_t)BURST * COUNTED_BURSTS);
    }
}

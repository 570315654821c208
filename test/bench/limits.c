/* The machine's limits, with no library in the way. */
#include "bench.h"

static void bounce_line(bench_t *bench, uint64_t count)
{
    atomic_ullong *mine = bench->rank == 0 ? &bench->control->ping : &bench->control->pong;
    atomic_ullong *theirs = bench->rank == 0 ? &bench->control->pong : &bench->control->ping;
    uint64_t first = atomic_load(mine) + 1;

    for (uint64_t turn = first; turn < first + count; turn++) {
        if (bench->rank == 0) {
            atomic_store_explicit(mine, turn, memory_order_release);
        }
        while (atomic_load_explicit(theirs, memory_order_acquire) != turn) {
        }
        if (bench->rank == 1) {
            atomic_store_explicit(mine, turn, memory_order_release);
        }
    }
}

void bench_cache_line(bench_t *bench)
{
    bench_measure(bench, bounce_line, 1, 2);
}

static void copy_buffers(bench_t *bench, uint64_t count)
{
    for (uint64_t message = 0; bench->rank == 0 && message < count; message++) {
        memcpy(bench_buffer(&bench->recv, message), bench_prepare(&bench->send, message),
               bench->send.size);
        bench_check(&bench->recv, message);
    }
}

void bench_memcpy(bench_t *bench)
{
    unsigned window = bench_stream_window(bench->options.size);

    bench_make_buffers(bench, window, bench->rank == 0, bench->rank == 0);
    bench_measure(bench, copy_buffers, window, 1);
}

/* laneway-bench-mpi [--time MS] [--library DIR] TEST:BYTES...: the same method, through MPI. */
#include "measure.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define SETTLING_NS 200000000

typedef struct {
    int rank;
    int ranks;
    bench_buffers_t send;
    bench_buffers_t recv;
} job_t;

typedef void (*loop_t)(const job_t *job, uint64_t count);

static void ping_pong(const job_t *job, uint64_t count)
{
    int size = (int)job->send.size;

    for (uint64_t message = 0; message < count; message++) {
        if (job->rank == 0) {
            MPI_Send(bench_prepare(&job->send, message), size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        }
        MPI_Recv(job->recv.base, size, MPI_BYTE, 1 - job->rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
        bench_check(&job->recv, message);
        if (job->rank == 1) {
            MPI_Send(bench_prepare(&job->send, message), size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        }
    }
}

static void stream(const job_t *job, uint64_t count)
{
    const bench_buffers_t *buffers = job->rank == 0 ? &job->send : &job->recv;
    MPI_Request requests[BENCH_MAX_WINDOW];
    int size = (int)buffers->size;

    for (uint64_t message = 0; message < count + buffers->window; message++) {
        MPI_Request *request = &requests[bench_slot(buffers, message)];

        if (message >= buffers->window) {
            MPI_Wait(request, MPI_STATUS_IGNORE);
            if (job->rank == 1) {
                bench_check(buffers, message - buffers->window);
            }
        }
        if (message < count && job->rank == 0) {
            MPI_Isend(bench_prepare(buffers, message), size, MPI_BYTE, 1, 0, MPI_COMM_WORLD,
                      request);
        } else if (message < count) {
            MPI_Irecv(bench_buffer(buffers, message), size, MPI_BYTE, 0, 0, MPI_COMM_WORLD,
                      request);
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

/* One buffer holds a block for every rank, stamped with the round, its source and its target. */
static void all_to_all(const job_t *job, uint64_t count)
{
    uint64_t ranks = job->ranks;
    size_t size = job->send.size / ranks;

    for (uint64_t round = 1; round <= count; round++) {
        for (uint64_t to = 0; to < ranks; to++) {
            bench_write_stamps(job->send.base + to * size, size,
                               (round * ranks + job->rank) * ranks + to);
        }
        MPI_Alltoall(job->send.base, (int)size, MPI_BYTE, job->recv.base, (int)size, MPI_BYTE,
                     MPI_COMM_WORLD);
        for (uint64_t from = 0; from < ranks; from++) {
            if (!bench_has_stamps(job->recv.base + from * size, size,
                                  (round * ranks + from) * ranks + job->rank)) {
                bench_fail("all-to-all delivered wrong data from rank %d", (int)from);
            }
        }
    }
}

/* Sums 64-bit words. The first and the last change with each round, and are checked. */
static void all_reduce(const job_t *job, uint64_t count)
{
    uint64_t *own = (uint64_t *)job->send.base, *sums = (uint64_t *)job->recv.base;
    uint64_t ranks = job->ranks;
    size_t words = job->send.size / sizeof(*own);

    for (uint64_t round = 1; round <= count; round++) {
        own[0] = own[words - 1] = round + job->rank;
        MPI_Allreduce(own, sums, (int)words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        if (sums[0] != round * ranks + ranks * (ranks - 1) / 2 || sums[words - 1] != sums[0]) {
            bench_fail("allreduce delivered wrong data");
        }
    }
}

/* Every rank returns the time of the slowest, so that all size the next batch alike. */
static uint64_t run_batch(const job_t *job, loop_t loop, uint64_t count)
{
    uint64_t start, elapsed;

    MPI_Barrier(MPI_COMM_WORLD);
    start = bench_now_ns();
    loop(job, count);
    elapsed = bench_now_ns() - start;
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    return elapsed;
}

static void measure(const job_t *job, const char *name, loop_t loop, uint64_t min_count,
                    uint64_t duration_ns)
{
    uint64_t count = min_count;
    uint64_t elapsed;

    loop(job, count);
    while ((elapsed = run_batch(job, loop, count)) < duration_ns / 2 ||
           2 * count < BENCH_MIN_WARM_UP) {
        count *= 2;
    }
    count = (uint64_t)((double)count * (double)duration_ns / (double)elapsed);
    count = count > min_count ? count : min_count;
    bench_wipe(&job->recv);
    elapsed = run_batch(job, loop, count);
    if (loop == ping_pong || loop == stream) {
        bench_check_all(&job->recv, count);
    }
    count *= loop == ping_pong ? 2 : 1;
    if (job->rank == 0) {
        printf("%s %.3f ns (%llu operations)\n", name, (double)elapsed / (double)count,
               (unsigned long long)count);
    }
}

static void make_buffers(bench_buffers_t *buffers, size_t size, unsigned window)
{
    size_t length = bench_buffers_plan(buffers, size, window, 0, BENCH_STAMPED);

    bench_buffers_place(buffers, bench_allocate(length), 0);
    bench_fill(buffers);
}

static void run_test(job_t job, const char *name, uint64_t duration_ns)
{
    const char *colon = strchr(name, ':');
    size_t size = bench_parse_number("the size", colon != NULL ? colon + 1 : name, 1, 1 << 30);
    unsigned window = 1;
    loop_t loop;

    if (strncmp(name, "latency:", strlen("latency:")) == 0 && job.ranks == 2) {
        loop = ping_pong;
    } else if (strncmp(name, "stream:", strlen("stream:")) == 0 && job.ranks == 2) {
        loop = stream;
        window = bench_stream_window(size);
    } else if (strncmp(name, "alltoall:", strlen("alltoall:")) == 0) {
        loop = all_to_all;
        size *= job.ranks;
    } else if (strncmp(name, "allreduce:", strlen("allreduce:")) == 0 && size % 8 == 0) {
        loop = all_reduce;
    } else {
        bench_fail("cannot run '%s': give alltoall:BYTES, allreduce:BYTES with a multiple of 8, or "
                   "on 2 ranks latency:BYTES or stream:BYTES",
                   name);
    }
    if (loop != stream || job.rank == 0) {
        make_buffers(&job.send, size, window);
    }
    if (loop != stream || job.rank == 1) {
        make_buffers(&job.recv, size, window);
    }
    measure(&job, name, loop, window, duration_ns);
    free(job.send.base);
    free(job.recv.base);
}

/* UCC's first collectives take milliseconds on either library, which would spoil the first test. */
static void settle(void)
{
    uint64_t start = bench_now_ns(), elapsed = 0;

    while (elapsed < SETTLING_NS) {
        elapsed = bench_now_ns() - start;
        MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_UINT64_T, MPI_MIN, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv)
{
    uint64_t duration_ns = 1000000000;
    job_t job = {0};

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);
    settle();
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--time") == 0 && i + 1 < argc) {
            duration_ns = bench_parse_number("--time", argv[++i], 1, 3600000) * 1000000;
        } else if (strcmp(argv[i], "--library") == 0 && i + 1 < argc) {
            bench_library(argv[++i]);
        } else {
            run_test(job, argv[i], duration_ns);
        }
    }
    MPI_Finalize();
    return 0;
}

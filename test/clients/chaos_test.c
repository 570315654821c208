/* An MPI job that checks all its data, and goes on until chaos.py has no fault left. */
#include "harness.h"

#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BURST = 16,
    LONGEST = 2 << 20
};

/* All ranks draw the same numbers. */
static unsigned script;

static int draw_size(int longest)
{
    int limit = longest >> rand_r(&script) % 18;

    return 1 + rand_r(&script) % (limit + 1);
}

/* The receives take any tag, so a message that is lost, repeated or out of turn shows. */
static void pass_burst(unsigned round)
{
    int distance = 1 + rand_r(&script) % (ranks - 1);
    int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
    MPI_Request sends[BURST], receives[BURST];
    void *out[BURST], *in[BURST];
    int sizes[BURST];

    for (int i = 0; i < BURST; i++) {
        sizes[i] = draw_size(LONGEST);
        out[i] = new_payload(sizes[i], (round * BURST + i) * ranks + rank);
        in[i] = allocate(sizes[i]);
        MPI_Isend(out[i], sizes[i], MPI_BYTE, to, i, MPI_COMM_WORLD, &sends[i]);
        MPI_Irecv(in[i], sizes[i], MPI_BYTE, from, MPI_ANY_TAG, MPI_COMM_WORLD, &receives[i]);
    }
    for (int i = 0; i < BURST; i++) {
        MPI_Status status;

        MPI_Wait(&receives[i], &status);
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
        CHECK_EQ(status.MPI_TAG, i);
        CHECK(is_payload(in[i], sizes[i], (round * BURST + i) * ranks + from));
        free(out[i]);
        free(in[i]);
    }
}

static void exchange_with_all(unsigned round)
{
    size_t size = draw_size(LONGEST / 8);
    char *out = allocate(size * ranks), *in = allocate(size * ranks);

    for (int to = 0; to < ranks; to++)
        fill_payload(out + to * size, size, (round * ranks + rank) * ranks + to);
    MPI_Alltoall(out, (int)size, MPI_BYTE, in, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        CHECK(is_payload(in + from * size, size, (round * ranks + from) * ranks + rank));
    free(out);
    free(in);
}

static void sum_up(unsigned round)
{
    long long mine = (long long)round + rank, sum = 0;

    MPI_Allreduce(&mine, &sum, 1, MPI_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK_EQ(sum, (long long)round * ranks + ranks * (ranks - 1) / 2);
}

int main(int argc, char **argv)
{
    int own_rank, size, is_done = 0, folder = -1, has_more;
    unsigned round = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    join_job(own_rank, size);
    /* Only the first rank is sure to have the launcher's environment. */
    if (rank == 0) {
        const char *path = getenv("CHAOS_FOLDER"), *seed = getenv("CHAOS_SEED");

        folder = path != NULL ? open(path, O_DIRECTORY) : -1;
        script = seed != NULL ? (unsigned)strtoul(seed, NULL, 10) : 0;
        CHECK(folder >= 0);
    }
    MPI_Bcast(&script, 1, MPI_UNSIGNED, 0, MPI_COMM_WORLD);

    for (; !is_done; round++) {
        exchange_with_all(round);
        pass_burst(round);
        sum_up(round);
        if (rank == 0 && round == 0)
            close(openat(folder, "ready", O_CREAT | O_WRONLY, 0600));
        is_done = rank == 0 && faccessat(folder, "done", F_OK, 0) == 0;
        MPI_Bcast(&is_done, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &has_more, MPI_STATUS_IGNORE);
    CHECK(!has_more);
    MPI_Finalize();
    printf("rank %d finalized after %u rounds\n", rank, round);
    return 0;
}

/* The demo's MPI job: latency and bandwidth between two ranks, over a range of sizes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_SIZE = 1 << 21,
    WINDOW = 32,
};

static const double seconds_per_figure = 0.15;
static char outgoing[MAX_SIZE], incoming[MAX_SIZE];
static int rank;

static void ping_pong(int size)
{
    if (rank == 0)
        MPI_Send(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(incoming, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(outgoing, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void stream(int size)
{
    MPI_Request requests[WINDOW];

    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0)
            MPI_Isend(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(incoming, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    ping_pong(0);
}

/* Doubles the count until a batch is long enough to time. The shorter ones are the warm-up. */
static double seconds_per_round(void (*round)(int size), int size)
{
    for (long count = 1;; count *= 2) {
        double start = MPI_Wtime(), elapsed;

        for (long i = 0; i < count; i++)
            round(size);
        elapsed = MPI_Wtime() - start;
        MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (count > 1 && elapsed > seconds_per_figure / 2)
            return elapsed / count;
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0)
        printf("%10s %14s %16s %14s\n", "bytes", "latency (us)", "bandwidth (MB/s)", "messages/s");
    for (int size = 8; size <= MAX_SIZE; size *= 4) {
        double latency, rate;

        memset(outgoing, size % 251, size);
        latency = seconds_per_round(ping_pong, size) / 2;
        rate = WINDOW / seconds_per_round(stream, size);
        if (memcmp(incoming, outgoing, size) != 0) {
            fprintf(stderr, "a message of %d bytes arrived changed\n", size);
            MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
        }
        if (rank == 0)
            printf("%10d %14.2f %16.0f %14.0f\n", size, latency * 1e6, rate * size / 1e6, rate);
    }
    MPI_Finalize();
    return 0;
}

/* Contiguous device buffers through an MPI that knows nothing of GPUs. */
#include "app/app.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LARGEST = 4 << 20
};

static unsigned char expected_byte(int sender, int size, int index)
{
    return (unsigned char)(sender * 37 + size + index * 7 + index / 251);
}

static int exchange(const gpu_app_t *app, int rank, int ranks, int size, void *out, void *in)
{
    static unsigned char bytes[LARGEST];
    int previous = (rank + ranks - 1) % ranks;
    int wrong = 0;

    for (int i = 0; i < size; i++)
        bytes[i] = expected_byte(rank, size, i);
    app->copy(out, bytes, (size_t)size);
    MPI_Sendrecv(out, size, MPI_BYTE, (rank + 1) % ranks, 1, in, size, MPI_BYTE, previous, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    app->copy(bytes, in, (size_t)size);
    for (int i = 0; i < size; i++)
        wrong += bytes[i] != expected_byte(previous, size, i);
    if (wrong > 0)
        fprintf(stderr, "rank %d: %d of %d bytes are wrong\n", rank, wrong, size);
    return wrong > 0;
}

int main(int argc, char **argv)
{
    const gpu_app_t *app = argc == 2 ? gpu_app_find(argv[1]) : NULL;
    int rank;
    int ranks;
    int failures = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int devices = app == NULL ? 0 : app->start();
    if (devices == 0) {
        fprintf(stderr, "usage: mpi_device cuda|rocm|ze, on a machine with such a GPU\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
        return 2;
    }

    app->select(rank % devices);
    void *out = app->allocate(GPU_DEVICE, LARGEST);
    void *in = app->allocate(GPU_DEVICE, LARGEST);
    for (int size = 1; size <= LARGEST; size *= 4)
        failures += exchange(app, rank, ranks, size, out, in);
    app->release(GPU_DEVICE, out, LARGEST);
    app->release(GPU_DEVICE, in, LARGEST);

    MPI_Finalize();
    app->stop();
    if (failures == 0)
        printf("rank %d received every device buffer\n", rank);
    return failures > 0;
}

/* Two ranks exchange a large message, and each prints the libucp that it has loaded. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

enum {
    COUNT = 100000
};

int main(int argc, char **argv)
{
    static int sent[COUNT], received[COUNT];
    int rank, wrong = 0;
    Dl_info library;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int peer = 1 - rank;

    for (int i = 0; i < COUNT; i++)
        sent[i] = 2 * i + rank;
    MPI_Sendrecv(sent, COUNT, MPI_INT, peer, 0, received, COUNT, MPI_INT, peer, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++)
        wrong += received[i] != 2 * i + peer;

    if (dladdr(dlsym(RTLD_DEFAULT, "ucp_worker_progress"), &library))
        puts(library.dli_fname);
    MPI_Finalize();
    return wrong != 0;
}

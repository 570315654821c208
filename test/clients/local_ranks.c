/* Prints how many ranks MPI places on rank 0's host. Programs pick their GPU by that group. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    int rank, local_size;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &local_size);
    if (rank == 0)
        printf("%d\n", local_size);
    MPI_Comm_free(&node);
    return MPI_Finalize();
}

#include "mpi_test.h"

static void broadcast(int size, int root)
{
    char *data = new_payload(size, rank);

    MPI_Bcast(data, size, MPI_BYTE, root, WORLD);
    CHECK(is_payload(data, size, root));
    free(data);
}

static void gather_and_scatter(int size, int root)
{
    char *own = new_payload(size, rank), *all = allocate((size_t)size * ranks);

    MPI_Allgather(own, size, MPI_BYTE, all, size, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        CHECK(is_payload(all + peer * size, size, peer));
        fill_payload(all + peer * size, size, rank * ranks + peer);
    }
    MPI_Scatter(all, size, MPI_BYTE, own, size, MPI_BYTE, root, WORLD);
    CHECK(is_payload(own, size, root * ranks + rank));
    free(all);
    free(own);
}

static void all_to_all(int size)
{
    char *out = allocate((size_t)size * ranks), *in = allocate((size_t)size * ranks);

    for (int peer = 0; peer < ranks; peer++)
        fill_payload(out + peer * size, size, rank * ranks + peer);
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++)
        CHECK(is_payload(in + peer * size, size, peer * ranks + rank));
    free(in);
    free(out);
}

static void reduce(int count)
{
    int *own = allocate(count * sizeof(int)), *sums = allocate(count * sizeof(int));
    int *prefixes = allocate(count * sizeof(int));
    MPI_Request request;

    for (int i = 0; i < count; i++)
        own[i] = i + rank;
    /* Two collectives in flight at once must not take each other's messages. */
    MPI_Iallreduce(own, sums, count, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Scan(own, prefixes, count, MPI_INT, MPI_SUM, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) {
        CHECK_EQ(sums[i], i * ranks + ranks * (ranks - 1) / 2);
        CHECK_EQ(prefixes[i], i * (rank + 1) + rank * (rank + 1) / 2);
    }
    free(prefixes);
    free(sums);
    free(own);
}

void test_collectives(void)
{
    static const int sizes[] = {SMALL, MEDIUM, LARGE / 4};

    for (int i = 0; i < COUNT_OF(sizes); i++) {
        broadcast(sizes[i], i % ranks);
        gather_and_scatter(sizes[i], (i + 1) % ranks);
        all_to_all(sizes[i]);
        reduce(sizes[i] / 4);
    }
}

/* Even a receive with both wildcards takes only its own communicator's messages. */
void test_communicators(void)
{
    int on_world = 1, on_copy = 2, value, sum, expected = 0;
    MPI_Request sends[2];
    MPI_Comm copy, half;

    MPI_Comm_dup(WORLD, &copy);
    MPI_Isend(&on_world, 1, MPI_INT, right, 0, WORLD, &sends[0]);
    MPI_Isend(&on_copy, 1, MPI_INT, right, 0, copy, &sends[1]);
    MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copy, MPI_STATUS_IGNORE);
    CHECK_EQ(value, on_copy);
    MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    CHECK_EQ(value, on_world);
    MPI_Wait(&sends[0], MPI_STATUS_IGNORE);
    MPI_Wait(&sends[1], MPI_STATUS_IGNORE);
    MPI_Comm_free(&copy);

    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
    for (int peer = rank % 2; peer < ranks; peer += 2)
        expected += peer;
    CHECK_EQ(sum, expected);
    MPI_Comm_free(&half);
}

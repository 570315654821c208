/*
 * The collectives that Open MPI hands to UCC, on all ranks and on split communicators.
 * Usage: ucc_test [--threads] [CASE... | -CASE...]
 */
#include "mpi_test.h"

#include <stdio.h>

/* A communicator, and one count of ints for each of its members to bring. */
typedef struct {
    MPI_Comm comm;
    int me, size, root, count;
    int *own, *all, *result; /* the last two have room for every member's */
    int *counts, *places;    /* uneven, for the collectives that take vectors */
} round_t;

static int value(int member, int index)
{
    return member * 1000003 + index;
}

static int sum_over(const round_t *r, int index)
{
    return value(r->size * (r->size - 1) / 2, index * r->size);
}

static void fill(int *data, int count, int member, int first)
{
    for (int i = 0; i < count; i++)
        data[i] = value(member, first + i);
}

/* Also wipes the data, so that it cannot pass the next check too. */
static void expect(int *data, int count, int member, int first)
{
    for (int i = 0; i < count; i++)
        CHECK_EQ(data[i], value(member, first + i));
    memset(data, 0xff, count * sizeof(int));
}

static void expect_sums(const round_t *r, int count, int first)
{
    for (int i = 0; i < count; i++)
        CHECK_EQ(r->result[i], sum_over(r, first + i));
    memset(r->result, 0xff, count * sizeof(int));
}

static void expect_from_each(const round_t *r, bool is_uneven, int first)
{
    for (int member = 0; member < r->size; member++)
        expect(r->result + r->places[member], is_uneven ? r->counts[member] : r->count, member,
               first);
}

static void broadcasts(const round_t *r)
{
    fill(r->result, r->count, r->me, 0);
    MPI_Bcast(r->result, r->count, MPI_INT, r->root, r->comm);
    expect(r->result, r->count, r->root, 0);
    MPI_Barrier(r->comm);
}

static void reductions(const round_t *r)
{
    MPI_Request request;

    MPI_Allreduce(r->own, r->result, r->count, MPI_INT, MPI_SUM, r->comm);
    expect_sums(r, r->count, 0);
    fill(r->result, r->count, r->me, 0);
    MPI_Iallreduce(MPI_IN_PLACE, r->result, r->count, MPI_INT, MPI_MAX, r->comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(r->result, r->count, r->size - 1, 0);
    MPI_Reduce(r->own, r->result, r->count, MPI_INT, MPI_SUM, r->root, r->comm);
    expect_sums(r, r->me == r->root ? r->count : 0, 0);
    MPI_Reduce_scatter_block(r->all, r->result, r->count, MPI_INT, MPI_SUM, r->comm);
    expect_sums(r, r->count, r->places[r->me]);
}

static void gathers(const round_t *r)
{
    MPI_Allgather(r->own, r->count, MPI_INT, r->result, r->count, MPI_INT, r->comm);
    expect_from_each(r, false, 0);
    MPI_Allgatherv(r->own, r->counts[r->me], MPI_INT, r->result, r->counts, r->places, MPI_INT,
                   r->comm);
    expect_from_each(r, true, 0);
    MPI_Gather(r->own, r->count, MPI_INT, r->result, r->count, MPI_INT, r->root, r->comm);
    if (r->me == r->root)
        expect_from_each(r, false, 0);
    MPI_Gatherv(r->own, r->counts[r->me], MPI_INT, r->result, r->counts, r->places, MPI_INT,
                r->root, r->comm);
    if (r->me == r->root)
        expect_from_each(r, true, 0);
}

static void scatters(const round_t *r)
{
    MPI_Scatter(r->all, r->count, MPI_INT, r->result, r->count, MPI_INT, r->root, r->comm);
    expect(r->result, r->count, r->root, r->places[r->me]);
    MPI_Scatterv(r->all, r->counts, r->places, MPI_INT, r->result, r->counts[r->me], MPI_INT,
                 r->root, r->comm);
    expect(r->result, r->counts[r->me], r->root, r->places[r->me]);
}

static void exchanges(const round_t *r)
{
    int *sent_counts = allocate(r->size * sizeof(int));

    MPI_Alltoall(r->all, r->count, MPI_INT, r->result, r->count, MPI_INT, r->comm);
    expect_from_each(r, false, r->places[r->me]);
    for (int member = 0; member < r->size; member++)
        sent_counts[member] = r->counts[r->me];
    MPI_Alltoallv(r->all, sent_counts, r->places, MPI_INT, r->result, r->counts, r->places, MPI_INT,
                  r->comm);
    expect_from_each(r, true, r->places[r->me]);
    free(sent_counts);
}

static void run_round(MPI_Comm comm, int count, int turn)
{
    round_t r = {.comm = comm, .count = count};

    MPI_Comm_rank(comm, &r.me);
    MPI_Comm_size(comm, &r.size);
    r.root = turn % r.size;
    r.own = r.all = allocate((size_t)r.size * count * sizeof(int));
    r.result = allocate((size_t)r.size * count * sizeof(int));
    r.counts = allocate(r.size * sizeof(int));
    r.places = allocate(r.size * sizeof(int));
    fill(r.all, r.size * count, r.me, 0);
    for (int member = 0; member < r.size; member++) {
        r.counts[member] = count - member % 3;
        r.places[member] = member * count;
    }
    broadcasts(&r);
    reductions(&r);
    gathers(&r);
    scatters(&r);
    exchanges(&r);
    free(r.places);
    free(r.counts);
    free(r.result);
    free(r.all);
}

static void run_rounds(MPI_Comm comm)
{
    static const int counts[] = {SMALL / 4, MEDIUM / 4, LARGE / 4};

    for (int i = 0; i < COUNT_OF(counts); i++)
        run_round(comm, counts[i], i);
}

static void test_world(void)
{
    run_rounds(WORLD);
}

/* With three ranks each split is a pair, in reversed order, and a rank alone. */
static void test_split(void)
{
    for (int turn = 0; turn < ranks; turn++) {
        MPI_Comm part;

        MPI_Comm_split(WORLD, (rank + turn) % ranks % 2, -rank, &part);
        run_rounds(part);
        MPI_Comm_free(&part);
    }
}

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {{"world", test_world}, {"split", test_split}, {0}};
    bool threaded = argc > 1 && strcmp(argv[1], "--threads") == 0;
    int provided, own_rank, job_size;

    MPI_Init_thread(NULL, NULL, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &own_rank);
    MPI_Comm_size(WORLD, &job_size);
    join_job(own_rank, job_size);
    run_cases(cases, argc - threaded, argv + threaded, barrier);
    CHECK_EQ(MPI_Finalize(), MPI_SUCCESS);
    printf("rank %d finalized\n", rank);
    return 0;
}

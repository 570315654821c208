/*
 * Checks what OpenSHMEM 1.4 promises. Each case runs on the symmetric heap, which UCP allocates,
 * and on static data, which it only maps.
 * Usage: shmem_test [CASE... | -CASE...]
 */
#include "harness.h"

#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DATA_SIZE = (1 << 20) + 16,
    MAX_RANKS = 32,
    BLOCK = 300,
    ROUNDS = 10,
};

struct symmetric {
    char data[DATA_SIZE];
    long flag, answer, lock, counter, wide[4];
    int narrow[4];
    long source[MAX_RANKS * BLOCK], target[MAX_RANKS * BLOCK];
    long sync[SHMEM_SYNC_SIZE], work[BLOCK + SHMEM_REDUCE_MIN_WRKDATA_SIZE];
};

static const size_t sizes[] = {1, 24, 4095, 20000, (1 << 20) + 5};
static struct symmetric static_data, *heap_data;

/* The one that the running case uses. It starts zeroed. */
static struct symmetric *shared;

static void test_put_get(void)
{
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *data = new_payload(sizes[i], rank + i);

        shmem_putmem(shared->data + i, data, sizes[i], right);
        /* A blocking put frees its source, though it may not have landed. */
        memset(data, 0, sizes[i]);
        shmem_barrier_all();
        CHECK(is_payload(shared->data + i, sizes[i], left + i));
        shmem_getmem(data, shared->data + i, sizes[i], right);
        CHECK(is_payload(data, sizes[i], rank + i));
        shmem_getmem(data, shared->data + i, sizes[i], rank);
        CHECK(is_payload(data, sizes[i], left + i));
        shmem_barrier_all();
        free(data);
    }
}

static void test_strided(void)
{
    long values[BLOCK], fetched[BLOCK];

    for (int i = 0; i < BLOCK; i++)
        values[i] = i + rank + 1;
    shmem_long_iput(shared->target, values, 3, 1, BLOCK, right);
    shmem_barrier_all();
    for (int i = 0; i < 3 * BLOCK; i++)
        CHECK_EQ(shared->target[i], i % 3 ? 0 : i / 3 + left + 1);
    shmem_long_iget(fetched, shared->target, 1, 3, 20, right);
    CHECK(memcmp(fetched, values, 20 * sizeof(long)) == 0);
}

/* The flag, set by a put or an atomic in turn, must not overtake the data. */
static void test_fence(void)
{
    for (long round = 1; round <= ROUNDS; round++) {
        size_t size = sizes[round % COUNT_OF(sizes)];
        char *data = new_payload(size, rank + round);

        shmem_putmem(shared->data, data, size, right);
        shmem_fence();
        if (round % 2)
            shmem_long_p(&shared->flag, round, right);
        else
            shmem_long_atomic_inc(&shared->flag, right);
        shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, round);
        CHECK(is_payload(shared->data, size, left + round));
        shmem_barrier_all();
        free(data);
    }
}

/* After quiet the data is there for everyone, so the news may take another way than the data. */
static void test_quiet(void)
{
    for (long round = 1; round <= COUNT_OF(sizes); round++) {
        size_t size = sizes[round - 1];
        char *data = new_payload(size, rank + round);

        shmem_putmem_nbi(shared->data, data, size, right);
        shmem_quiet();
        shmem_long_p(&shared->flag, round, left);
        shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, round);
        shmem_getmem_nbi(data, shared->data, size, (right + 1) % ranks);
        shmem_quiet();
        CHECK(is_payload(data, size, right + round));
        shmem_barrier_all();
        free(data);
    }
}

static void test_atomic_results(void)
{
    long big = 1L << 40, *wide = &shared->wide[1];
    int *narrow = &shared->narrow[1];

    CHECK_EQ(shmem_long_atomic_swap(wide, big, right), 0);
    CHECK_EQ(shmem_long_atomic_fetch_add(wide, -1, right), big);
    CHECK_EQ(shmem_long_atomic_compare_swap(wide, 0, 9, right), big - 1);
    CHECK_EQ(shmem_long_atomic_compare_swap(wide, big - 1, big | 12, right), big - 1);
    CHECK_EQ(shmem_ulong_atomic_fetch_and((unsigned long *)wide, big | 10, right), big | 12);
    CHECK_EQ(shmem_ulong_atomic_fetch_or((unsigned long *)wide, 3, right), big | 8);
    CHECK_EQ(shmem_ulong_atomic_fetch_xor((unsigned long *)wide, big | 6, right), big | 11);
    CHECK_EQ(shmem_long_atomic_fetch(wide, right), 13);

    CHECK_EQ(shmem_int_atomic_swap(narrow, -1, right), 0);
    CHECK_EQ(shmem_int_atomic_fetch_add(narrow, 2, right), -1);
    CHECK_EQ(shmem_int_atomic_swap(narrow, 12, right), 1);
    CHECK_EQ(shmem_uint_atomic_fetch_and((unsigned *)narrow, 10, right), 12);
    CHECK_EQ(shmem_uint_atomic_fetch_or((unsigned *)narrow, 3, right), 8);
    CHECK_EQ(shmem_uint_atomic_fetch_xor((unsigned *)narrow, 6, right), 11);
    CHECK_EQ(shmem_int_atomic_fetch(narrow, right), 13);

    /* No carry or wide store reached a neighbour. */
    shmem_barrier_all();
    CHECK_EQ(wide[-1] | wide[1] | narrow[-1] | narrow[1], 0);
}

static void test_compare_swap32(void)
{
    int *narrow = &shared->narrow[1];

    CHECK_EQ(shmem_int_atomic_compare_swap(narrow, 1, 9, right), 0);
    CHECK_EQ(shmem_int_atomic_compare_swap(narrow, 0, -1, right), 0);
    shmem_barrier_all();
    CHECK_EQ(*narrow, -1);
    CHECK_EQ(narrow[-1] | narrow[1], 0);
}

static void test_atomic_contention(void)
{
    long tickets = (long)ROUNDS * ranks, sum = 0;

    for (int round = 0; round < ROUNDS; round++) {
        sum += shmem_long_atomic_fetch_inc(&shared->counter, 0);
        for (int i = 0; i < 50; i++)
            shmem_int_atomic_add(&shared->narrow[0], i, 0);
    }
    shmem_long_atomic_add(&shared->answer, sum, 0);
    shmem_uint_atomic_or((unsigned *)&shared->narrow[1], 1u << rank, 0);
    shmem_barrier_all();
    CHECK_EQ(shmem_long_g(&shared->answer, 0), tickets * (tickets - 1) / 2);
    CHECK_EQ(shmem_int_g(&shared->narrow[0], 0), tickets * (50 * 49 / 2));
    CHECK_EQ((unsigned)shmem_int_g(&shared->narrow[1], 0), (1LL << ranks) - 1);
}

static void test_locks(void)
{
    for (int round = 0; round < 3; round++) {
        shmem_set_lock(&shared->lock);
        shmem_long_p(&shared->counter, shmem_long_g(&shared->counter, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&shared->lock);
    }
    shmem_barrier_all();
    CHECK_EQ(shmem_long_g(&shared->counter, 0), 3 * ranks);
}

/* A token goes round the ring. Its holder makes no call after the put but the next wait. */
static void test_waits(void)
{
    CHECK(!shmem_long_test(&shared->flag, SHMEM_CMP_NE, 0));
    shmem_barrier_all();
    for (long lap = 0; lap < ROUNDS; lap++) {
        long token = lap * ranks + rank;

        shmem_long_wait_until(&shared->flag, SHMEM_CMP_GE, token);
        CHECK(shmem_long_test(&shared->flag, SHMEM_CMP_EQ, token));
        shmem_long_p(&shared->flag, token + 1, right);
    }
    shmem_barrier_all();
}

/* None of the calls that the last rank polls with makes progress. */
static void test_polling(void)
{
    if (rank == ranks - 1) {
        shmem_long_p(&shared->answer, 1, 0);
        while (!shmem_long_test(&shared->flag, SHMEM_CMP_EQ, 1))
            continue;
        while (shmem_long_atomic_fetch(&shared->counter, rank) == 0)
            continue;
    } else if (rank == 0) {
        shmem_long_wait_until(&shared->answer, SHMEM_CMP_EQ, 1);
        shmem_long_p(&shared->flag, 1, ranks - 1);
        shmem_quiet();
        CHECK_EQ(shmem_long_atomic_fetch_inc(&shared->counter, ranks - 1), 0);
    }
    shmem_barrier_all();
}

static void test_contexts(void)
{
    enum {
        PART = 20000
    };
    const long options[] = {0, SHMEM_CTX_PRIVATE};
    shmem_ctx_t contexts[COUNT_OF(options)];
    char *data = new_payload(PART, rank), *fetched = allocate(PART);

    for (int i = 0; i < COUNT_OF(options); i++) {
        CHECK_EQ(shmem_ctx_create(options[i], &contexts[i]), 0);
        shmem_ctx_putmem_nbi(contexts[i], shared->data + i * PART, data, PART, right);
        shmem_ctx_long_atomic_add(contexts[i], &shared->counter, i + 1, right);
    }
    for (int i = 0; i < COUNT_OF(options); i++) {
        shmem_ctx_quiet(contexts[i]);
        shmem_ctx_getmem(contexts[i], fetched, shared->data + i * PART, PART, right);
        CHECK(is_payload(fetched, PART, rank));
    }
    shmem_barrier_all();
    CHECK_EQ(shared->counter, 3);
    for (int i = 0; i < COUNT_OF(options); i++) {
        CHECK(is_payload(shared->data + i * PART, PART, left));
        shmem_ctx_destroy(contexts[i]);
    }
    free(fetched);
    free(data);
}

/* Readies the source, in which word i of rank r is r * 100000 + i, and the synchronisation area. */
static void start_collective(void)
{
    shmem_barrier_all();
    for (int i = 0; i < ranks * BLOCK; i++) {
        shared->source[i] = rank * 100000L + i;
        shared->target[i] = -1;
    }
    for (int i = 0; i < COUNT_OF(shared->sync); i++)
        shared->sync[i] = SHMEM_SYNC_VALUE;
    shmem_barrier_all();
}

static void test_collectives(void)
{
    long *source = shared->source, *target = shared->target;

    start_collective();
    shmem_broadcast64(target, source, BLOCK, 1, 0, 0, ranks, shared->sync);
    for (int i = 0; rank != 1 && i < BLOCK; i++)
        CHECK_EQ(target[i], 100000 + i);

    start_collective();
    shmem_fcollect64(target, source, BLOCK, 0, 0, ranks, shared->sync);
    for (int i = 0; i < ranks * BLOCK; i++)
        CHECK_EQ(target[i], i / BLOCK * 100000L + i % BLOCK);

    start_collective();
    shmem_alltoall64(target, source, BLOCK, 0, 0, ranks, shared->sync);
    for (int i = 0; i < ranks * BLOCK; i++)
        CHECK_EQ(target[i], i / BLOCK * 100000L + rank * BLOCK + i % BLOCK);

    start_collective();
    shmem_long_sum_to_all(target, source, BLOCK, 0, 0, ranks, shared->work, shared->sync);
    for (int i = 0; i < BLOCK; i++)
        CHECK_EQ(target[i], 100000L * ranks * (ranks - 1) / 2 + i * ranks);
}

/* A pointer to a peer's memory is optional, but one that is given must reach it. */
static void test_pointer(void)
{
    long *remote = shmem_ptr(&shared->answer, right);

    if (remote)
        *remote = rank + 1;
    else
        shmem_long_p(&shared->answer, rank + 1, right);
    shmem_barrier_all();
    CHECK_EQ(shared->answer, left + 1);
}

static const struct test_case cases[] = {
    {"put_get", test_put_get},
    {"strided", test_strided},
    {"fence", test_fence},
    {"quiet", test_quiet},
    {"atomic_results", test_atomic_results},
    {"compare_swap32", test_compare_swap32},
    {"atomic_contention", test_atomic_contention},
    {"locks", test_locks},
    {"waits", test_waits},
    {"polling", test_polling},
    {"contexts", test_contexts},
    {"collectives", test_collectives},
    {"pointer", test_pointer},
    {0},
};

static void clear_shared(void)
{
    shmem_barrier_all();
    memset(shared, 0, sizeof(*shared));
    shmem_barrier_all();
}

int main(int argc, char **argv)
{
    shmem_init();
    join_job(shmem_my_pe(), shmem_n_pes());
    CHECK(ranks <= MAX_RANKS);
    heap_data = shmem_malloc(sizeof(*heap_data));
    CHECK(heap_data != NULL);

    shared = heap_data;
    run_cases(cases, argc, argv, clear_shared);
    shared = &static_data;
    run_cases(cases, argc, argv, clear_shared);

    shmem_free(heap_data);
    shmem_finalize();
    printf("rank %d finalized\n", rank);
    return 0;
}

/* One-sided cases. Most run on memory of the program's own, then on memory that MPI allocated. */
#include "mpi_test.h"

#include <stdint.h>

struct window {
    MPI_Win handle;
    void *base;
};

static const int sizes[] = {1, SMALL, MEDIUM, LARGE};

static void on_both_kinds(void (*test)(struct window *), MPI_Aint size)
{
    struct window window = {.base = allocate(size)};

    MPI_Win_create(window.base, size, 1, MPI_INFO_NULL, WORLD, &window.handle);
    test(&window);
    MPI_Win_free(&window.handle);
    free(window.base);

    MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &window.base, &window.handle);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window.handle);
    memset(window.base, 0, size);
    MPI_Win_unlock(rank, window.handle);
    MPI_Barrier(WORLD);
    test(&window);
    MPI_Win_free(&window.handle);
}

static void put_and_get_between_fences(struct window *window)
{
    char *data = allocate(LARGE);

    for (int i = 0; i < COUNT_OF(sizes); i++) {
        fill_payload(data, sizes[i], rank + i);
        MPI_Win_fence(0, window->handle);
        MPI_Put(data, sizes[i], MPI_BYTE, right, i, sizes[i], MPI_BYTE, window->handle);
        MPI_Win_fence(0, window->handle);
        CHECK(is_payload((char *)window->base + i, sizes[i], left + i));
        memset(data, 0, sizes[i]);
        MPI_Get(data, sizes[i], MPI_BYTE, right, i, sizes[i], MPI_BYTE, window->handle);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
        CHECK(is_payload(data, sizes[i], rank + i));
    }
    free(data);
}

void test_window_fence(void)
{
    on_both_kinds(put_and_get_between_fences, LARGE + COUNT_OF(sizes));
}

static MPI_Group group_of(int member)
{
    MPI_Group world, group;

    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

static void put_between_post_and_wait(struct window *window)
{
    MPI_Group origin = group_of(left), target = group_of(right);
    char *data = new_payload(MEDIUM, rank);

    MPI_Win_post(origin, 0, window->handle);
    MPI_Win_start(target, 0, window->handle);
    MPI_Put(data, MEDIUM, MPI_BYTE, right, 0, MEDIUM, MPI_BYTE, window->handle);
    MPI_Win_complete(window->handle);
    MPI_Win_wait(window->handle);
    CHECK(is_payload(window->base, MEDIUM, left));
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
    free(data);
}

static int64_t read_word(struct window *window, int target, int index)
{
    int64_t value;

    MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window->handle);
    MPI_Get(&value, 1, MPI_INT64_T, target, index * 8, 1, MPI_INT64_T, window->handle);
    MPI_Win_unlock(target, window->handle);
    return value;
}

/* A read, then a write: only the lock keeps an increment from being lost. */
static void count_under_lock(struct window *window)
{
    for (int round = 0; round < 5; round++) {
        int64_t value;

        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window->handle);
        MPI_Get(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window->handle);
        MPI_Win_flush(0, window->handle);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window->handle);
        MPI_Win_unlock(0, window->handle);
    }
    MPI_Barrier(WORLD);
    CHECK_EQ(read_word(window, 0, 0), 5 * ranks);
}

void test_window_epochs(void)
{
    on_both_kinds(put_between_post_and_wait, MEDIUM);
    on_both_kinds(count_under_lock, 8);
}

enum {
    TICKET_WORD,
    WINNER_WORD,
    SUM_WORDS,
    SUM_COUNT = 3000,
};

static void update_atomically(struct window *window)
{
    int64_t one = 1, zero = 0, name = rank + 1, ticket, holder, totals[2] = {0, 0};
    int64_t *addends = allocate(SUM_COUNT * sizeof(int64_t)), tickets = 5 * ranks;

    for (int i = 0; i < SUM_COUNT; i++)
        addends[i] = i;
    MPI_Win_lock_all(0, window->handle);
    for (int round = 0; round < 5; round++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, TICKET_WORD * 8, MPI_SUM, window->handle);
        MPI_Win_flush(0, window->handle);
        totals[0] += ticket;
    }
    MPI_Compare_and_swap(&name, &zero, &holder, MPI_INT64_T, 0, WINNER_WORD * 8, window->handle);
    MPI_Accumulate(addends, SUM_COUNT, MPI_INT64_T, 0, SUM_WORDS * 8, SUM_COUNT, MPI_INT64_T,
                   MPI_SUM, window->handle);
    MPI_Win_unlock_all(window->handle);

    /* Each ticket was drawn once, and one rank won. */
    totals[1] = holder == 0;
    MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK_EQ(totals[0], tickets * (tickets - 1) / 2);
    CHECK_EQ(totals[1], 1);
    CHECK_EQ(read_word(window, 0, WINNER_WORD), holder ? holder : name);

    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window->handle);
    MPI_Get_accumulate(NULL, 0, MPI_INT64_T, addends, SUM_COUNT, MPI_INT64_T, 0, SUM_WORDS * 8,
                       SUM_COUNT, MPI_INT64_T, MPI_NO_OP, window->handle);
    MPI_Win_unlock(0, window->handle);
    for (int i = 0; i < SUM_COUNT; i++)
        CHECK_EQ(addends[i], i * ranks);
    free(addends);
}

void test_window_atomics(void)
{
    on_both_kinds(update_atomically, (SUM_WORDS + SUM_COUNT) * 8);
}

static void put_and_get_with_requests(struct window *window)
{
    char *data = allocate(LARGE);
    MPI_Request request;

    MPI_Win_lock_all(0, window->handle);
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        fill_payload(data, sizes[i], rank + i);
        MPI_Rput(data, sizes[i], MPI_BYTE, right, 0, sizes[i], MPI_BYTE, window->handle, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        /* The buffer is free again, though the put may not have landed. */
        memset(data, 0, sizes[i]);
        MPI_Win_flush(right, window->handle);
        MPI_Rget(data, sizes[i], MPI_BYTE, right, 0, sizes[i], MPI_BYTE, window->handle, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(is_payload(data, sizes[i], rank + i));
    }
    MPI_Win_unlock_all(window->handle);
    free(data);
}

void test_window_requests(void)
{
    on_both_kinds(put_and_get_with_requests, LARGE);
}

enum {
    STRIDED_COUNT = 500
};

static void put_strided(struct window *window)
{
    int values[STRIDED_COUNT], *own = window->base;
    MPI_Datatype every_other;

    for (int i = 0; i < STRIDED_COUNT; i++)
        values[i] = i + rank + 1;
    MPI_Type_vector(STRIDED_COUNT, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Win_fence(0, window->handle);
    MPI_Put(values, STRIDED_COUNT, MPI_INT, right, 0, 1, every_other, window->handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
    for (int i = 0; i < 2 * STRIDED_COUNT; i++)
        CHECK_EQ(own[i], i % 2 ? 0 : i / 2 + left + 1);
    MPI_Type_free(&every_other);
}

void test_window_strided(void)
{
    on_both_kinds(put_strided, 2 * sizeof(int) * STRIDED_COUNT);
}

void test_window_dynamic(void)
{
    char *exposed = allocate(MEDIUM), *data = new_payload(MEDIUM, rank);
    MPI_Aint own_address, right_address;
    MPI_Win window;

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, exposed, MEDIUM);
    MPI_Get_address(exposed, &own_address);
    MPI_Sendrecv(&own_address, 1, MPI_AINT, left, 0, &right_address, 1, MPI_AINT, right, 0, WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    MPI_Put(data, MEDIUM, MPI_BYTE, right, right_address, MEDIUM, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(is_payload(exposed, MEDIUM, left));
    MPI_Win_detach(window, exposed);
    MPI_Win_free(&window);
    free(data);
    free(exposed);
}

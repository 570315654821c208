/* Point-to-point cases. Unless one says otherwise, each rank sends right and receives from left. */
#include "mpi_test.h"

#include <pthread.h>

static const int sizes[] = {0, SMALL, MEDIUM, LARGE};

static int byte_count(const MPI_Status *status)
{
    int count;

    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static void wait_for(MPI_Request *request)
{
    MPI_Wait(request, MPI_STATUS_IGNORE);
}

static bool is_done(MPI_Request *request)
{
    int done;

    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    return done;
}

/* Large and small sizes alternate, and lie on and beside each power of two up to 2 MiB. */
enum {
    ORDER_COUNT = 22 * 3
};

static int order_size(int index)
{
    int step = index % 2 ? index / 2 : ORDER_COUNT - 1 - index / 2;

    return (1 << step / 3) + step % 3 - 1;
}

static void exchange_in_order(int peer_right, int peer_left, bool receives_first)
{
    MPI_Request sends[ORDER_COUNT], receives[ORDER_COUNT];
    char *out[ORDER_COUNT], *in[ORDER_COUNT];

    for (int i = 0; i < ORDER_COUNT; i++) {
        out[i] = new_payload(order_size(i), rank + i);
        in[i] = allocate(order_size(i) + 8);
        if (receives_first)
            MPI_Irecv(in[i] + i % 8, order_size(i), MPI_BYTE, peer_left, 7, WORLD, &receives[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < ORDER_COUNT; i++)
        MPI_Isend(out[i], order_size(i), MPI_BYTE, peer_right, 7, WORLD, &sends[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < ORDER_COUNT; i++) {
        MPI_Status status;

        if (!receives_first)
            MPI_Irecv(in[i] + i % 8, order_size(i), MPI_BYTE, peer_left, 7, WORLD, &receives[i]);
        MPI_Wait(&receives[i], &status);
        CHECK_EQ(byte_count(&status), order_size(i));
        CHECK(is_payload(in[i] + i % 8, order_size(i), peer_left + i));
        free(in[i]);
    }
    for (int i = 0; i < ORDER_COUNT; i++) {
        wait_for(&sends[i]);
        free(out[i]);
    }
}

void test_order(void)
{
    exchange_in_order(right, left, true);
    exchange_in_order(right, left, false);
    exchange_in_order(rank, rank, false);
}

/* Every rank sends to rank 0, which must see each sender's messages in order. */
static void receive_from_anyone(void)
{
    char *data = allocate(LARGE);
    int *next = allocate(ranks * sizeof(int));

    for (int i = 0; rank != 0 && i < COUNT_OF(sizes); i++) {
        fill_payload(data, sizes[i], rank);
        MPI_Send(data, sizes[i], MPI_BYTE, 0, i, WORLD);
    }
    for (int i = 0; rank == 0 && i < (ranks - 1) * COUNT_OF(sizes); i++) {
        MPI_Status status;

        MPI_Recv(data, LARGE, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQ(status.MPI_TAG, next[status.MPI_SOURCE]++);
        CHECK_EQ(byte_count(&status), sizes[status.MPI_TAG]);
        CHECK(is_payload(data, byte_count(&status), status.MPI_SOURCE));
    }
    free(next);
    free(data);
}

/* Receives that all fit a message must match in the order posted, whatever their masks. */
static void match_in_posted_order(void)
{
    enum {
        COUNT = 12
    };
    MPI_Request requests[COUNT];
    int values[COUNT];

    for (int i = 0; i < COUNT; i++) {
        MPI_Irecv(&values[i], 1, MPI_INT, i % 2 ? left : MPI_ANY_SOURCE, i % 3 ? 5 : MPI_ANY_TAG,
                  WORLD, &requests[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT; i++)
        MPI_Send(&i, 1, MPI_INT, right, 5, WORLD);
    for (int i = 0; i < COUNT; i++) {
        wait_for(&requests[i]);
        CHECK_EQ(values[i], i);
    }
}

void test_wildcards(void)
{
    receive_from_anyone();
    MPI_Barrier(WORLD);
    match_in_posted_order();
}

void test_matched_probe(void)
{
    MPI_Request sends[COUNT_OF(sizes)];
    MPI_Message messages[COUNT_OF(sizes)];
    char *out = new_payload(LARGE, rank), *in = allocate(LARGE);
    MPI_Status status;
    int found;

    for (int i = 0; i < COUNT_OF(sizes); i++)
        MPI_Isend(out, sizes[i], MPI_BYTE, right, i, WORLD, &sends[i]);
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQ(status.MPI_TAG, i);
        CHECK_EQ(byte_count(&status), sizes[i]);
        MPI_Mprobe(MPI_ANY_SOURCE, i, WORLD, &messages[i], &status);
        CHECK_EQ(status.MPI_SOURCE, left);
        CHECK_EQ(byte_count(&status), sizes[i]);
    }
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(!found);
    for (int i = COUNT_OF(sizes) - 1; i >= 0; i--) {
        memset(in, 0, LARGE);
        MPI_Mrecv(in, LARGE, MPI_BYTE, &messages[i], &status);
        CHECK_EQ(byte_count(&status), sizes[i]);
        CHECK(is_payload(in, sizes[i], left));
    }
    for (int i = 0; i < COUNT_OF(sizes); i++)
        wait_for(&sends[i]);
    free(in);
    free(out);
}

static bool cancel(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;

    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

void test_cancel(void)
{
    MPI_Request exact, wildcard, kept;
    int untouched = -1, value = -1;

    MPI_Irecv(&untouched, 1, MPI_INT, left, 3, WORLD, &exact);
    MPI_Irecv(&untouched, 1, MPI_INT, MPI_ANY_SOURCE, 3, WORLD, &wildcard);
    MPI_Irecv(&value, 1, MPI_INT, left, 3, WORLD, &kept);
    CHECK(cancel(&wildcard));
    CHECK(cancel(&exact));
    MPI_Barrier(WORLD);

    /* Once a later message has come, the first has matched, and it is too late to cancel. */
    MPI_Send(&rank, 1, MPI_INT, right, 3, WORLD);
    MPI_Sendrecv(NULL, 0, MPI_INT, right, 4, NULL, 0, MPI_INT, left, 4, WORLD, MPI_STATUS_IGNORE);
    CHECK(!cancel(&kept));
    CHECK_EQ(value, left);
    CHECK_EQ(untouched, -1);
}

static void truncate_message(int size, bool receive_first)
{
    char *out = new_payload(size, rank), *in = new_payload(size, 99),
         *before = new_payload(size, 99);
    int room = size / 2, error, class;
    MPI_Request send, receive;

    if (receive_first)
        MPI_Irecv(in, room, MPI_BYTE, left, 1, WORLD, &receive);
    MPI_Barrier(WORLD);
    MPI_Isend(out, size, MPI_BYTE, right, 1, WORLD, &send);
    if (receive_first) {
        error = MPI_Wait(&receive, MPI_STATUS_IGNORE);
    } else {
        MPI_Probe(left, 1, WORLD, MPI_STATUS_IGNORE);
        error = MPI_Recv(in, room, MPI_BYTE, left, 1, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Error_class(error, &class);
    CHECK_EQ(class, MPI_ERR_TRUNCATE);
    CHECK(memcmp(in + room, before + room, size - room) == 0);
    CHECK_EQ(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);

    /* What was cut off must not leak into the next message. */
    CHECK_EQ(MPI_Sendrecv(out, size, MPI_BYTE, right, 1, in, size, MPI_BYTE, left, 1, WORLD,
                          MPI_STATUS_IGNORE),
             MPI_SUCCESS);
    CHECK(is_payload(in, size, left));
    free(before);
    free(in);
    free(out);
}

void test_truncation(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 1; i < COUNT_OF(sizes); i++) {
        truncate_message(sizes[i], true);
        truncate_message(sizes[i], false);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void send_synchronously(int size, int to, int from)
{
    char *out = new_payload(size, rank), *in = allocate(size);
    MPI_Request send;

    MPI_Issend(out, size, MPI_BYTE, to, 2, WORLD, &send);
    MPI_Probe(from, 2, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    CHECK(!is_done(&send));
    MPI_Barrier(WORLD);
    MPI_Recv(in, size, MPI_BYTE, from, 2, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_payload(in, size, from));
    wait_for(&send);
    free(in);
    free(out);
}

void test_synchronous(void)
{
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        send_synchronously(sizes[i], right, left);
        send_synchronously(sizes[i], rank, rank);
    }
}

static void send_buffered(int size)
{
    int room = size + MPI_BSEND_OVERHEAD;
    char *attached = allocate(room), *data = new_payload(size, rank);

    MPI_Buffer_attach(attached, room);
    MPI_Bsend(data, size, MPI_BYTE, right, 1, WORLD);
    MPI_Recv(data, size, MPI_BYTE, left, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_payload(data, size, left));
    MPI_Buffer_detach(&attached, &room);
    free(attached);
    free(data);
}

static void send_persistently(int size)
{
    char *out = allocate(size), *in = allocate(size);
    MPI_Request requests[2];

    MPI_Recv_init(in, size, MPI_BYTE, left, 2, WORLD, &requests[0]);
    MPI_Send_init(out, size, MPI_BYTE, right, 2, WORLD, &requests[1]);
    for (int round = 0; round < 3; round++) {
        fill_payload(out, size, rank + round);
        MPI_Startall(2, requests);
        wait_for(&requests[0]);
        wait_for(&requests[1]);
        CHECK(is_payload(in, size, left + round));
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    free(in);
    free(out);
}

static void send_and_free_request(int size)
{
    char *out = new_payload(size, rank), *in = allocate(size);
    MPI_Request send;

    MPI_Isend(out, size, MPI_BYTE, right, 3, WORLD, &send);
    MPI_Request_free(&send);
    MPI_Recv(in, size, MPI_BYTE, left, 3, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_payload(in, size, left));
    MPI_Barrier(WORLD);
    free(in);
    free(out);
}

void test_send_modes(void)
{
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        send_buffered(sizes[i]);
        send_persistently(sizes[i]);
        send_and_free_request(sizes[i]);
    }
}

/* More than a ring or a socket holds, sent to a rank that is not reading. */
void test_flood(void)
{
    enum {
        COUNT = 4000,
        SIZE = 2000
    };
    char *out = allocate((size_t)COUNT * SIZE), in[SIZE];
    MPI_Request *sends = allocate(COUNT * sizeof(MPI_Request));

    if (rank == 0)
        pause_ms(50);
    for (int i = 0; i < COUNT; i++) {
        fill_payload(out + i * SIZE, SIZE, rank + i);
        MPI_Isend(out + i * SIZE, i % 2 ? SIZE : 8, MPI_BYTE, right, i % 5, WORLD, &sends[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        MPI_Status status;

        MPI_Recv(in, SIZE, MPI_BYTE, left, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQ(status.MPI_TAG, i % 5);
        CHECK(is_payload(in, i % 2 ? SIZE : 8, left + i));
    }
    for (int i = 0; i < COUNT; i++)
        wait_for(&sends[i]);
    free(sends);
    free(out);
}

/* Moves blocks of three ints, which divide no power of two. A stride of 3 is contiguous. */
static void exchange_strided(int blocks, int send_stride, int receive_stride)
{
    int *out = allocate(sizeof(int) * blocks * send_stride);
    int *in = allocate(sizeof(int) * blocks * receive_stride);
    MPI_Datatype send_type, receive_type;
    MPI_Request send, receive;

    for (int i = 0; i < blocks * 3; i++)
        out[i / 3 * send_stride + i % 3] = i + rank + 1;
    MPI_Type_vector(blocks, 3, send_stride, MPI_INT, &send_type);
    MPI_Type_vector(blocks, 3, receive_stride, MPI_INT, &receive_type);
    MPI_Type_commit(&send_type);
    MPI_Type_commit(&receive_type);
    MPI_Isend(out, 1, send_type, right, 0, WORLD, &send);
    MPI_Irecv(in, 1, receive_type, left, 0, WORLD, &receive);
    /* A type must outlive its handle while an operation uses it. */
    MPI_Type_free(&send_type);
    MPI_Type_free(&receive_type);
    wait_for(&receive);
    wait_for(&send);
    for (int i = 0; i < blocks * receive_stride; i++) {
        int block = i / receive_stride, offset = i % receive_stride;

        CHECK_EQ(in[i], offset < 3 ? block * 3 + offset + left + 1 : 0);
    }
    free(in);
    free(out);
}

void test_strided(void)
{
    static const int blocks[] = {2, 1500, 100000};

    for (int i = 0; i < COUNT_OF(blocks); i++) {
        exchange_strided(blocks[i], 5, 3);
        exchange_strided(blocks[i], 3, 5);
        exchange_strided(blocks[i], 4, 7);
    }
}

static void *exchange_on_own_tag(void *argument)
{
    int tag = *(int *)argument;
    char *out = allocate(LARGE), *in = allocate(LARGE);

    for (int round = 0; round < 3 * COUNT_OF(sizes); round++) {
        int size = sizes[round % COUNT_OF(sizes)], seed = tag * 100 + round;

        fill_payload(out, size, seed + rank);
        MPI_Sendrecv(out, size, MPI_BYTE, right, tag, in, size, MPI_BYTE, left, tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(is_payload(in, size, seed + left));
    }
    free(in);
    free(out);
    return NULL;
}

void test_threads(void)
{
    int tags[] = {0, 1, 2};
    pthread_t threads[COUNT_OF(tags)];

    for (int i = 0; i < COUNT_OF(tags); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, exchange_on_own_tag, &tags[i]), 0);
    for (int i = 0; i < COUNT_OF(tags); i++)
        pthread_join(threads[i], NULL);
}

/*
 * Checks what MPI promises, on each MPI that sits on UCP.
 * Usage: mpi_test [--threads] [CASE... | -CASE...]
 */
#include "mpi_test.h"

#include <stdio.h>

/* Comes last: ranks reach MPI_Finalize at different times, some with their data still unread. */
static void test_farewell(void)
{
    static const int sizes[] = {SMALL, MEDIUM};
    char *data = new_payload(MEDIUM, rank);

    MPI_Sendrecv_replace(data, MEDIUM, MPI_BYTE, right, 0, left, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_payload(data, MEDIUM, left));
    fill_payload(data, MEDIUM, rank);
    if (rank == 0)
        pause_ms(5);
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        if (rank != 0) {
            MPI_Send(data, sizes[i], MPI_BYTE, 0, 1, WORLD);
            continue;
        }
        for (int peer = 1; peer < ranks; peer++) {
            MPI_Recv(data, sizes[i], MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
            CHECK(is_payload(data, sizes[i], peer));
        }
    }
    free(data);
}

static const struct test_case cases[] = {
    {"order", test_order},
    {"wildcards", test_wildcards},
    {"matched_probe", test_matched_probe},
    {"cancel", test_cancel},
    {"truncation", test_truncation},
    {"synchronous", test_synchronous},
    {"send_modes", test_send_modes},
    {"flood", test_flood},
    {"strided", test_strided},
    {"collectives", test_collectives},
    {"communicators", test_communicators},
    {"window_fence", test_window_fence},
    {"window_epochs", test_window_epochs},
    {"window_atomics", test_window_atomics},
    {"window_requests", test_window_requests},
    {"window_strided", test_window_strided},
    {"window_dynamic", test_window_dynamic},
    {"farewell", test_farewell},
    {0},
};

static const struct test_case threaded_cases[] = {
    {"threads", test_threads},
    {"window_atomics", test_window_atomics},
    {"farewell", test_farewell},
    {0},
};

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    /* Threads are a run of their own, so that the other tests the path without locks. */
    bool threaded = argc > 1 && strcmp(argv[1], "--threads") == 0;
    int wanted = threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided, own_rank, job_size;

    MPI_Init_thread(NULL, NULL, wanted, &provided);
    MPI_Comm_rank(WORLD, &own_rank);
    MPI_Comm_size(WORLD, &job_size);
    join_job(own_rank, job_size);
    CHECK(provided >= wanted);
    run_cases(threaded ? threaded_cases : cases, argc - threaded, argv + threaded, barrier);
    CHECK_EQ(MPI_Finalize(), MPI_SUCCESS);
    printf("rank %d finalized\n", rank);
    return 0;
}

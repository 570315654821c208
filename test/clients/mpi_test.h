/* The cases of the MPI test. Every rank runs each, for any job of two ranks or more. */
#ifndef LANEWAY_TEST_CLIENTS_MPI_TEST_H
#define LANEWAY_TEST_CLIENTS_MPI_TEST_H

#include "harness.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

/* Sizes that travel in one piece, in fragments, and by rendezvous. */
enum {
    SMALL = 24,
    MEDIUM = 20000,
    LARGE = (1 << 20) + 5,
};

/* mpi_messages.c */
void test_order(void);
void test_wildcards(void);
void test_matched_probe(void);
void test_cancel(void);
void test_truncation(void);
void test_synchronous(void);
void test_send_modes(void);
void test_flood(void);
void test_strided(void);
void test_threads(void);

/* mpi_collectives.c */
void test_collectives(void);
void test_communicators(void);

/* mpi_windows.c */
void test_window_fence(void);
void test_window_epochs(void);
void test_window_atomics(void);
void test_window_requests(void);
void test_window_strided(void);
void test_window_dynamic(void);

#endif

/* What the MPI and OpenSHMEM tests share: checks, payloads and choosing cases. */
#ifndef LANEWAY_TEST_CLIENTS_HARNESS_H
#define LANEWAY_TEST_CLIENTS_HARNESS_H

#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CHECK(condition) check_equal(!!(condition), 1, #condition, __FILE__, __LINE__)
#define CHECK_EQ(actual, expected) check_equal(actual, expected, #actual, __FILE__, __LINE__)

struct test_case {
    const char *name;
    void (*run)(void);
};

/* This process's place in the job, and its neighbours in a ring. */
extern int rank, ranks, left, right;

void join_job(int own_rank, int job_size);

/* Ends the process on a mismatch, upon which the launcher ends the job. */
void check_equal(long long actual, long long expected, const char *what, const char *file,
                 int line);

void *allocate(size_t size);

/* A payload depends on its seed and on each byte's offset, so a shifted or swapped part shows. */
void fill_payload(void *buffer, size_t size, unsigned seed);
void *new_payload(size_t size, unsigned seed);
bool is_payload(const void *buffer, size_t size, unsigned seed);

/* Sleeps without calling the library, so that peers get ahead. */
void pause_ms(int milliseconds);

/* Runs the cases named in argv, or else all but those named as -NAME. The list ends with {0}. */
void run_cases(const struct test_case *cases, int argc, char **argv, void (*barrier)(void));

#endif

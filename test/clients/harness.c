#include "harness.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int rank, ranks, left, right;
static const char *current_case = "start-up";

void join_job(int own_rank, int job_size)
{
    rank = own_rank;
    ranks = job_size;
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    CHECK(ranks >= 2);
}

void check_equal(long long actual, long long expected, const char *what, const char *file, int line)
{
    if (actual == expected)
        return;
    fprintf(stderr, "rank %d, %s, %s:%d: %s is %lld, not %lld\n", rank, current_case, file, line,
            what, actual, expected);
    /* OpenSHMEM's exit handler would wait for the other ranks. */
    _exit(1);
}

void *allocate(size_t size)
{
    void *buffer = calloc(size + 1, 1);

    CHECK(buffer != NULL);
    return buffer;
}

static uint8_t payload_byte(size_t offset, unsigned seed)
{
    return (uint8_t)(((uint32_t)offset + seed * 40503u + 1) * 2654435761u >> 24);
}

void fill_payload(void *buffer, size_t size, unsigned seed)
{
    uint8_t *bytes = buffer;

    for (size_t i = 0; i < size; i++)
        bytes[i] = payload_byte(i, seed);
}

void *new_payload(size_t size, unsigned seed)
{
    void *buffer = allocate(size);

    fill_payload(buffer, size, seed);
    return buffer;
}

bool is_payload(const void *buffer, size_t size, unsigned seed)
{
    const uint8_t *bytes = buffer;

    for (size_t i = 0; i < size; i++) {
        if (bytes[i] != payload_byte(i, seed)) {
            fprintf(stderr, "rank %d: byte %zu of %zu is wrong\n", rank, i, size);
            return false;
        }
    }
    return true;
}

void pause_ms(int milliseconds)
{
    struct timespec time = {milliseconds / 1000, milliseconds % 1000 * 1000000L};

    nanosleep(&time, NULL);
}

static bool is_chosen(const char *name, int argc, char **argv)
{
    bool by_default = true;

    for (int i = 1; i < argc; i++) {
        bool excludes = argv[i][0] == '-';

        if (strcmp(argv[i] + excludes, name) == 0)
            return !excludes;
        by_default &= excludes;
    }
    return by_default;
}

static void refuse_unknown_names(const struct test_case *cases, int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        const struct test_case *test = cases;

        while (test->name && strcmp(argv[i] + (argv[i][0] == '-'), test->name) != 0)
            test++;
        if (test->name)
            continue;
        fprintf(stderr, "no case '%s'; the cases are:", argv[i]);
        for (test = cases; test->name; test++)
            fprintf(stderr, " %s", test->name);
        fprintf(stderr, "\n");
        _exit(2);
    }
}

void run_cases(const struct test_case *cases, int argc, char **argv, void (*barrier)(void))
{
    refuse_unknown_names(cases, argc, argv);
    for (const struct test_case *test = cases; test->name; test++) {
        if (!is_chosen(test->name, argc, argv))
            continue;
        current_case = test->name;
        barrier();
        if (rank == 0) {
            printf("%s\n", test->name);
            fflush(stdout);
        }
        test->run();
    }
    current_case = "shutdown";
}

/* Every error ends the program with a message and status 1. */
#ifndef PERFTEST_FAIL_H
#define PERFTEST_FAIL_H

#include <stddef.h>
#include <ucs/type/status.h>

/* Prints the message, after the location if one is set, and exits. Any thread may call it. */
_Noreturn void perf_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets what runs before perf_fail prints and exits. Call it before any thread starts. */
void perf_set_failure_hook(void (*hook)(const char *message));

void perf_set_quiet(void);

/* The line of a batch file that is being read, or NULL and 0. */
void perf_set_location(const char *file, unsigned line);

/* Fails, naming `what`, unless the status is UCS_OK. */
void perf_require(ucs_status_t status, const char *what);

/* calloc that fails the program instead of returning NULL. */
void *perf_allocate(size_t count, size_t size);

#endif

#include "fail.h"

#include <ctype.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void (*failure_hook)(const char *message);
static bool quiet;
static const char *location_file;
static unsigned location_line;

void perf_set_failure_hook(void (*hook)(const char *message))
{
    failure_hook = hook;
}

void perf_set_quiet(void)
{
    quiet = true;
}

void perf_set_location(const char *file, unsigned line)
{
    location_file = file;
    location_line = line;
}

void perf_fail(const char *format, ...)
{
    /* Never released: a second thread that fails waits here for the exit. */
    static pthread_mutex_t failing = PTHREAD_MUTEX_INITIALIZER;
    char message[1024];
    va_list args;

    pthread_mutex_lock(&failing);
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    /* The text may come from a file or from the peer. */
    for (char *c = message; *c != '\0'; c++) {
        *c = iscntrl((unsigned char)*c) ? '?' : *c;
    }
    if (failure_hook != NULL) {
        failure_hook(message);
    }
    if (!quiet && location_file != NULL) {
        fprintf(stderr, "ucx_perftest: %s:%u: %s\n", location_file, location_line, message);
    } else if (!quiet) {
        fprintf(stderr, "ucx_perftest: %s\n", message);
    }
    _exit(1);
}

void perf_require(ucs_status_t status, const char *what)
{
    if (status == UCS_ERR_CONNECTION_RESET || status == UCS_ERR_ENDPOINT_TIMEOUT) {
        perf_fail("the peer went away: %s failed: %s", what, ucs_status_string(status));
    }
    if (status != UCS_OK) {
        perf_fail("%s failed: %s", what, ucs_status_string(status));
    }
}

void *perf_allocate(size_t count, size_t size)
{
    void *memory = calloc(count != 0 ? count : 1, size != 0 ? size : 1);

    if (memory == NULL) {
        perf_fail("cannot allocate %zu items of %zu bytes: lower -s, -O or -T", count, size);
    }
    return memory;
}

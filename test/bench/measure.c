#include "measure.h"

#include <ctype.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    LINE = 64,
    PAGE = 4096,
    STAMP = sizeof(uint64_t),
    /* A prime, so that a fragment delivered to the wrong offset never matches. */
    PATTERN_PERIOD = 4093
};

void bench_fail(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    _exit(1);
}

uint64_t bench_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

uint64_t bench_parse_number(const char *what, const char *text, uint64_t min, uint64_t max)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    int shift = tolower(*end) == 'k' ? 10 : tolower(*end) == 'm' ? 20 : 0;

    if (!isdigit((unsigned char)*text) || end[shift != 0] != '\0' || value > max >> shift ||
        value << shift < min) {
        bench_fail("%s is '%s': give a number from %llu to %llu, with k or m for 1024 or 1048576",
                   what, text, (unsigned long long)min, (unsigned long long)max);
    }
    return value << shift;
}

const char *bench_library(const char *directory)
{
    void *symbol = dlsym(RTLD_DEFAULT, "ucp_init_version");
    struct stat loaded, wanted;
    char path[PATH_MAX];
    Dl_info info;

    if (symbol == NULL || dladdr(symbol, &info) == 0) {
        bench_fail("no libucp is loaded");
    }
    if (directory != NULL) {
        snprintf(path, sizeof(path), "%s/libucp.so.0", directory);
        if (stat(info.dli_fname, &loaded) != 0 || stat(path, &wanted) != 0 ||
            loaded.st_dev != wanted.st_dev || loaded.st_ino != wanted.st_ino) {
            bench_fail("loaded %s instead of %s: check LD_LIBRARY_PATH and LD_PRELOAD",
                       info.dli_fname, path);
        }
    }
    return info.dli_fname;
}

unsigned bench_stream_window(size_t size)
{
    return size > 65536 ? 8 : BENCH_MAX_WINDOW;
}

size_t bench_buffers_plan(bench_buffers_t *buffers, size_t size, unsigned window, size_t offset,
                          bench_content_t content)
{
    size_t unit = size < PAGE ? LINE : PAGE;

    *buffers = (bench_buffers_t){.size = size,
                                 .stride = (size + offset + unit - 1) / unit * unit,
                                 .window = window,
                                 .content = content};
    return buffers->stride * window;
}

void bench_buffers_place(bench_buffers_t *buffers, void *memory, size_t offset)
{
    buffers->base = (char *)memory + offset;
}

void *bench_allocate(size_t length)
{
    void *memory;

    if (posix_memalign(&memory, PAGE, length) != 0) {
        bench_fail("cannot allocate %zu bytes", length);
    }
    return memory;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static void make_pattern(char *pattern, unsigned slot)
{
    uint32_t state = slot + 1;

    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        state = state * 1664525 + 1013904223;
        pattern[i] = (char)(state >> 24 | 1);
    }
}

void bench_fill(const bench_buffers_t *buffers)
{
    char pattern[PATTERN_PERIOD];

    for (unsigned slot = 0; slot < buffers->window; slot++) {
        char *buffer = bench_buffer(buffers, slot);

        make_pattern(pattern, slot);
        for (size_t at = 0; at < buffers->size; at += PATTERN_PERIOD) {
            memcpy(buffer + at, pattern, smaller(PATTERN_PERIOD, buffers->size - at));
        }
        bench_write_stamps(buffer, buffers->size, bench_stamp(buffers, slot));
    }
}

void bench_wipe(const bench_buffers_t *buffers)
{
    for (unsigned slot = 0; slot < buffers->window; slot++) {
        memset(bench_buffer(buffers, slot), 0, buffers->size);
    }
}

static void check_body(const bench_buffers_t *buffers, uint64_t message)
{
    const char *buffer = bench_buffer(buffers, message);
    size_t end = buffers->size >= 2 * (size_t)STAMP ? buffers->size - STAMP : buffers->size;
    char pattern[PATTERN_PERIOD];
    size_t length;

    if (buffers->content == BENCH_FRESH) {
        memset(pattern, (int)(bench_stamp(buffers, message) & 0xff), sizeof(pattern));
    } else {
        make_pattern(pattern, bench_slot(buffers, message));
    }
    for (size_t at = STAMP; at < end; at += length) {
        length = smaller(PATTERN_PERIOD - at % PATTERN_PERIOD, end - at);
        if (memcmp(buffer + at, pattern + at % PATTERN_PERIOD, length) != 0) {
            bench_fail("message %llu of %zu bytes has wrong data between bytes %zu and %zu",
                       (unsigned long long)message, buffers->size, at, at + length);
        }
    }
}

void bench_check_all(const bench_buffers_t *buffers, uint64_t count)
{
    for (uint64_t message = count - smaller(count, buffers->window); message < count; message++) {
        if (buffers->content != BENCH_UNCHANGED) {
            bench_check(buffers, message);
        }
        check_body(buffers, message);
    }
}

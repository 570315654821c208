/* What the UCP and MPI benchmarks share: the clock, checked buffers and the library check. */
#ifndef BENCH_MEASURE_H
#define BENCH_MEASURE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    BENCH_MAX_WINDOW = 64,
    BENCH_MIN_WARM_UP = 16 /* operations before the timed batch, however long each takes */
};

/* What the sender writes before each message. */
typedef enum {
    BENCH_STAMPED,  /* the first and last word */
    BENCH_FRESH,    /* every byte, which the receiver then reads */
    BENCH_UNCHANGED /* nothing */
} bench_content_t;

/* One buffer for each message in flight. Message n uses buffer n modulo window. */
typedef struct {
    char *base;
    size_t size;
    size_t stride;
    unsigned window; /* a power of two */
    bench_content_t content;
} bench_buffers_t;

_Noreturn void bench_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

uint64_t bench_now_ns(void);

/* Reads a number such as 8, 4k or 16m, and fails unless it is from min to max. */
uint64_t bench_parse_number(const char *what, const char *text, uint64_t min, uint64_t max);

/* Returns the path of the loaded libucp. Fails if directory is given and does not hold it. */
const char *bench_library(const char *directory);

unsigned bench_stream_window(size_t size);

/* Sets the layout, and returns the bytes of memory that bench_buffers_place needs. */
size_t bench_buffers_plan(bench_buffers_t *buffers, size_t size, unsigned window, size_t offset,
                          bench_content_t content);
void bench_buffers_place(bench_buffers_t *buffers, void *memory, size_t offset);

/* Page-aligned heap memory. */
void *bench_allocate(size_t length);

void bench_fill(const bench_buffers_t *buffers);
void bench_wipe(const bench_buffers_t *buffers);

/* Compares every byte of the last messages, when count of them have arrived. */
void bench_check_all(const bench_buffers_t *buffers, uint64_t count);

static inline unsigned bench_slot(const bench_buffers_t *buffers, uint64_t message)
{
    return message & (buffers->window - 1);
}

static inline char *bench_buffer(const bench_buffers_t *buffers, uint64_t message)
{
    return buffers->base + bench_slot(buffers, message) * buffers->stride;
}

static inline uint64_t bench_stamp(const bench_buffers_t *buffers, uint64_t message)
{
    return 1 + (buffers->content == BENCH_UNCHANGED ? bench_slot(buffers, message) : message);
}

static inline void bench_write_stamps(char *buffer, size_t size, uint64_t stamp)
{
    if (size < sizeof(stamp)) {
        for (size_t i = 0; i < size; i++) {
            buffer[i] = (char)stamp;
        }
        return;
    }
    memcpy(buffer, &stamp, sizeof(stamp));
    if (size >= 2 * sizeof(stamp)) {
        memcpy(buffer + size - sizeof(stamp), &stamp, sizeof(stamp));
    }
}

static inline bool bench_has_stamps(const char *buffer, size_t size, uint64_t stamp)
{
    if (size < sizeof(stamp)) {
        return buffer[0] == (char)stamp && buffer[size - 1] == (char)stamp;
    }
    return memcmp(buffer, &stamp, sizeof(stamp)) == 0 &&
           (size < 2 * sizeof(stamp) ||
            memcmp(buffer + size - sizeof(stamp), &stamp, sizeof(stamp)) == 0);
}

/* Makes a message ready to send, and returns its buffer. */
static inline char *bench_prepare(const bench_buffers_t *buffers, uint64_t message)
{
    char *buffer = bench_buffer(buffers, message);

    if (buffers->content == BENCH_FRESH) {
        memset(buffer, (int)(bench_stamp(buffers, message) & 0xff), buffers->size);
    }
    if (buffers->content != BENCH_UNCHANGED) {
        bench_write_stamps(buffer, buffers->size, bench_stamp(buffers, message));
    }
    return buffer;
}

/* Reads all that lies between the stamps, and says whether its words are equal. */
static inline bool bench_is_uniform(const char *buffer, size_t size)
{
    const size_t stamp = sizeof(uint64_t);

    return size <= 3 * stamp || memcmp(buffer + stamp, buffer + 2 * stamp, size - 3 * stamp) == 0;
}

/* The check inside the timed loop: both ends of the message carry its number. */
static inline void bench_check(const bench_buffers_t *buffers, uint64_t message)
{
    char *buffer = bench_buffer(buffers, message);

    if (!bench_has_stamps(buffer, buffers->size, bench_stamp(buffers, message)) ||
        (buffers->content == BENCH_FRESH && !bench_is_uniform(buffer, buffers->size))) {
        bench_fail("message %llu of %zu bytes arrived with wrong data", (unsigned long long)message,
                   buffers->size);
    }
    if (buffers->content == BENCH_UNCHANGED) {
        /* The next message here has the same stamp, so it must not find this one. */
        bench_write_stamps(buffer, buffers->size, 0);
    }
}

#endif

/* Arithmetic on sizes. */
#ifndef UCS_SYS_ARITH_H
#define UCS_SYS_ARITH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UCS_KIB ((size_t)1 << 10)
#define UCS_MIB ((size_t)1 << 20)
#define UCS_CACHE_LINE 64

static inline size_t ucs_size_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t ucs_size_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t ucs_size_clamp(size_t value, size_t low, size_t high)
{
    return ucs_size_min(ucs_size_max(value, low), high);
}

/* Rounded down. The value is not 0. */
static inline unsigned ucs_log2(uint64_t value)
{
    return 63 - (unsigned)__builtin_clzll(value);
}

/* The alignment is a power of two. */
static inline size_t ucs_round_up(size_t value, size_t alignment)
{
    return (value + alignment - 1) & ~(alignment - 1);
}

static inline size_t ucs_round_down(size_t value, size_t alignment)
{
    return value & ~(alignment - 1);
}

/* Whether [start, start + length) lies within [base, base + size), whatever would overflow. */
static inline bool ucs_range_contains(uint64_t base, uint64_t size, uint64_t start, uint64_t length)
{
    return length <= size && start - base <= size - length;
}

#endif

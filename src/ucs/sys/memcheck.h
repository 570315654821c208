/* Tells valgrind's memcheck what it cannot see. Without its header at build time, does nothing. */
#ifndef UCS_SYS_MEMCHECK_H
#define UCS_SYS_MEMCHECK_H

#include <stddef.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length) 0
#endif

/* For host memory that another process or an adapter has written, or may write unannounced. */
static inline void ucs_memcheck_mark_written(const void *address, size_t length)
{
    (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length);
}

#endif

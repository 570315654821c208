/* Small macros that the public headers, and programs written for UCX, rely on. */
#ifndef UCS_SYS_COMPILER_DEF_H
#define UCS_SYS_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

/* Bit n alone, and the n lowest bits (n up to 64), as unsigned long. */
#define UCS_BIT(n) (1ul << (n))
#define UCS_MASK(n) ((n) < 64 ? UCS_BIT((n) % 64) - 1 : ~0ul)

/* Bit n of a value, as 0 or 1. */
#define UCS_BIT_GET(value, n) (((value)&UCS_BIT(n)) != 0)

#define UCS_S_PACKED __attribute__((packed))
#define UCS_V_ALIGNED(bytes) __attribute__((aligned(bytes)))
#define UCS_V_UNUSED __attribute__((unused))
#define UCS_F_MAYBE_UNUSED __attribute__((unused))
#define UCS_F_NORETURN __attribute__((noreturn))
#define UCS_F_NOINLINE __attribute__((noinline))
#define UCS_F_ALWAYS_INLINE inline __attribute__((always_inline))
#define UCS_F_PRINTF(format_index, first_index) \
    __attribute__((format(printf, format_index, first_index)))

/* A statement that does not compile if the constant condition is false. */
#define UCS_STATIC_ASSERT(condition)              \
    {                                             \
        (void)sizeof(char[(condition) ? 1 : -1]); \
    }

#define ucs_likely(condition) __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)

#define ucs_static_array_size(array) (sizeof(array) / sizeof(*(array)))
#define ucs_offsetof(type, member) offsetof(type, member)
#define ucs_container_of(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((uintptr_t)(pointer) + (uintptr_t)(bytes)))
#define UCS_PTR_BYTE_DIFF(from, to) ((ptrdiff_t)((uintptr_t)(to) - (uintptr_t)(from)))

#endif

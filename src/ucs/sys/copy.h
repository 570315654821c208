/* The copy routine of the data path. The ranges must not overlap. */
#ifndef UCS_SYS_COPY_H
#define UCS_SYS_COPY_H

#include <ucs/sys/compiler_def.h>

#include <string.h>

BEGIN_C_DECLS

/* Copies more than 64 bytes. Chosen for the processor when the library loads. */
extern void (*ucs_copy_long)(void *to, const void *from, size_t length);

#ifdef __x86_64__
#define UCS_HAS_STREAMING_COPY 1
#else
#define UCS_HAS_STREAMING_COPY 0
#endif

/* Writes past the caches, where that can be done, and is ordered before later stores. */
void ucs_copy_streaming(void *to, const void *from, size_t length);

/* Copies the first and the last `width` bytes, which cover any length up to twice that. */
static UCS_F_ALWAYS_INLINE void ucs_copy_ends(void *to, const void *from, size_t length,
                                              size_t width)
{
    memcpy(to, from, width);
    memcpy((char *)to + length - width, (const char *)from + length - width, width);
}

static UCS_F_ALWAYS_INLINE void ucs_copy(void *to, const void *from, size_t length)
{
    if (ucs_likely(length - 8 <= 8)) {
        ucs_copy_ends(to, from, length, 8);
    } else if (length < 8) {
        if (length >= 4)
            ucs_copy_ends(to, from, length, 4);
        else if (length >= 2)
            ucs_copy_ends(to, from, length, 2);
        else if (length == 1)
            memcpy(to, from, 1);
    } else if (length <= 32) {
        ucs_copy_ends(to, from, length, 16);
    } else if (length <= 64) {
        ucs_copy_ends(to, from, length, 32);
    } else {
        ucs_copy_long(to, from, length);
    }
}

/* Claims a cache line. The builtin would only read it, unless the build assumed a recent CPU. */
static inline void ucs_prefetch_for_writing(const void *address)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

END_C_DECLS

#endif

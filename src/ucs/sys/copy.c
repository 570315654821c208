/*
 * Most copies here write lines that another core has just read. A vector loop has to fetch each of
 * them first, while `rep movsb` overwrites whole lines unseen: four times faster between the dies
 * of a Zen 5. But on Zen 3 it is never the faster, and 25 times slower when the destination lies 1
 * to 31 bytes past the source within a page, as a malloc block does to a ring. The C library's
 * memcpy gets one case or the other wrong.
 */
#include <ucs/sys/copy.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/topology.h>

static void copy_with_libc(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
}

void (*ucs_copy_long)(void *to, const void *from, size_t length) = copy_with_libc;

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>
#include <stdbool.h>

/* Sanitizers cannot see into assembly. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define STRING_FROM SIZE_MAX
#else
#define STRING_FROM 512
#endif
#define AMD_ZEN_5 0x1a

/* Past a quarter of the last cache, the C library's streaming stores win. */
static size_t vector_limit;
static size_t string_from;

__attribute__((target("avx2"))) static inline void copy_line_avx2(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));

    _mm256_storeu_si256((void *)to, low);
    _mm256_storeu_si256((void *)(to + 32), high);
}

__attribute__((target("avx512f"))) static inline void copy_line_avx512(char *to, const char *from)
{
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
}

/* The first and last lines overlap their neighbours, so that all stores between are aligned. */
static UCS_F_ALWAYS_INLINE void copy_lines(char *to, const char *from, size_t length,
                                           void (*copy_line)(char *, const char *))
{
    size_t done = 64 - ((uintptr_t)to & 63);

    if (length > vector_limit) {
        memcpy(to, from, length);
        return;
    }
    if (length >= string_from) {
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
        return;
    }
    copy_line(to, from);
    for (; done + 256 <= length; done += 256) {
        copy_line(to + done, from + done);
        copy_line(to + done + 64, from + done + 64);
        copy_line(to + done + 128, from + done + 128);
        copy_line(to + done + 192, from + done + 192);
    }
    for (; done + 64 < length; done += 64)
        copy_line(to + done, from + done);
    copy_line(to + length - 64, from + length - 64);
}

__attribute__((target("avx2"))) static void copy_avx2(void *to, const void *from, size_t length)
{
    copy_lines(to, from, length, copy_line_avx2);
}

__attribute__((target("avx512f"))) static void copy_avx512(void *to, const void *from,
                                                           size_t length)
{
    copy_lines(to, from, length, copy_line_avx512);
}

static bool has_fast_strings(void)
{
    const unsigned erms = 1u << 9;
    unsigned a;
    unsigned b;
    unsigned c;
    unsigned d;

    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & erms))
        return false;
    return __builtin_cpu_is("intel") ||
           (__get_cpuid(1, &a, &b, &c, &d) && (a >> 8 & 0xf) + (a >> 20 & 0xff) >= AMD_ZEN_5);
}

__attribute__((constructor)) static void choose_copy(void)
{
    __builtin_cpu_init();
    vector_limit = ucs_topology_cache_size(3) / 4;
    string_from = has_fast_strings() ? STRING_FROM : SIZE_MAX;
    /* VBMI2 marks the processors that keep their clock speed on 512-bit moves. */
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vbmi2"))
        ucs_copy_long = copy_avx512;
    else if (__builtin_cpu_supports("avx2"))
        ucs_copy_long = copy_avx2;
}

void ucs_copy_streaming(void *to, const void *from, size_t length)
{
    size_t done = ucs_size_min(-(uintptr_t)to & 63, length);

    memcpy(to, from, done);
    for (; done + 64 <= length; done += 64) {
        const __m128i *source = (const void *)((const char *)from + done);
        __m128i *target = (void *)((char *)to + done);

#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    memcpy((char *)to + done, (const char *)from + done, length - done);
    _mm_sfence();
}

#else

void ucs_copy_streaming(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
}

#endif

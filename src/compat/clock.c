/* The rate of the clock that stock binaries read inline. */
#include <compat/compat.h>

#include <pthread.h>
#include <time.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <x86intrin.h>
#elif defined(__powerpc64__)
#include <sys/platform/ppc.h>
#endif

volatile ucs_ternary_auto_value_t ucs_arch_x86_enable_rdtsc = UCS_TRY;

/* Without a counter, callers count the microseconds of gettimeofday. */
static double ticks_per_second = 1e6;

#if defined(__x86_64__)

typedef struct {
    double seconds;
    uint64_t ticks;
} reading_t;

/* Keeps the tightest of several tries, since the thread can be preempted between the two clocks. */
static reading_t read_both_clocks(void)
{
    uint64_t tightest = UINT64_MAX;
    reading_t best = {0};

    for (int attempt = 0; attempt < 16; attempt++) {
        struct timespec now;
        uint64_t before = __rdtsc();
        clock_gettime(CLOCK_MONOTONIC, &now);
        uint64_t spread = __rdtsc() - before;

        if (spread < tightest) {
            tightest = spread;
            best.seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
            best.ticks = before + spread / 2;
        }
    }
    return best;
}

static int counter_rate_is_constant(void)
{
    const unsigned power_management_leaf = 0x80000007, invariant_tsc = 1u << 8;
    unsigned eax, ebx, ecx, edx;

    return __get_cpuid(power_management_leaf, &eax, &ebx, &ecx, &edx) && (edx & invariant_tsc);
}

static void choose_clock(void)
{
    if (!counter_rate_is_constant()) {
        ucs_arch_x86_enable_rdtsc = UCS_NO;
        return;
    }

    reading_t start = read_both_clocks(), end;
    do {
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
        end = read_both_clocks();
    } while (end.seconds - start.seconds < 0.005);

    ticks_per_second = (double)(end.ticks - start.ticks) / (end.seconds - start.seconds);
    ucs_arch_x86_enable_rdtsc = UCS_YES;
}

#else

static void choose_clock(void)
{
#if defined(__aarch64__)
    uint64_t rate;
    __asm__("mrs %0, cntfrq_el0" : "=r"(rate));
    ticks_per_second = (double)rate;
#elif defined(__powerpc64__)
    ticks_per_second = (double)__ppc_get_timebase_freq();
#endif
}

#endif

void ucs_x86_init_tsc_freq(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, choose_clock);
}

double ucs_get_cpu_clocks_per_sec(void)
{
    ucs_x86_init_tsc_freq();
    return ticks_per_second;
}

#include <ucs/sys/thread.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <linux/membarrier.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#define STACK_SIZE (512u << 10)

/* Far longer than any processor keeps a store to itself. */
#define STORE_DELAY_NS (200 * UCS_NS_PER_US)

/* The pauses of a round double, so that a busy thread gets to make several calls in a row. */
#define DOUBLINGS 4
#define SPIN_ROUNDS 48
#define MAX_NAP_US 500

int ucs_thread_create(pthread_t *id, const char *name, void *(*run)(void *arg), void *arg)
{
    pthread_attr_t attributes;
    sigset_t all;
    sigset_t former;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    int error = pthread_create(id, &attributes, run, arg);
    /* The stack also holds thread-local data, of which the application may have a lot. */
    if (error == EINVAL)
        error = pthread_create(id, NULL, run, arg);
    if (error == 0)
        pthread_setname_np(*id, name);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    return error;
}

void ucs_fences_init(void)
{
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
}

void ucs_heavy_fence(void)
{
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0)
        return;
    /* A sandbox may refuse the call. Other threads' stores are then given time to arrive. */
    atomic_thread_fence(memory_order_seq_cst);
    for (uint64_t start = ucs_now_ns(); ucs_now_ns() - start < STORE_DELAY_NS;)
        usleep(STORE_DELAY_NS / UCS_NS_PER_US);
}

void ucs_back_off(unsigned round)
{
    if (round >= SPIN_ROUNDS)
        usleep((useconds_t)ucs_size_min(round - SPIN_ROUNDS + 1, MAX_NAP_US));
    for (size_t i = round < SPIN_ROUNDS ? 1U << ucs_size_min(round, DOUBLINGS) : 0; i > 0; i--)
        ucs_cpu_relax();
}

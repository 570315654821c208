/* The library's own threads, and fences that cost nothing on the side that runs often. */
#ifndef UCS_SYS_THREAD_H
#define UCS_SYS_THREAD_H

#include <ucs/sys/compiler_def.h>

#include <pthread.h>

BEGIN_C_DECLS

/* Starts a thread with all signals blocked, and a name of up to 15 bytes. Returns 0, or an errno.
 */
int ucs_thread_create(pthread_t *id, const char *name, void *(*run)(void *arg), void *arg);

/* Tells the calling thread from all others that live, and is never 0. */
static inline uintptr_t ucs_thread_id(void)
{
#if defined(__x86_64__)
    uintptr_t id;

    __asm__("mov %%fs:0, %0" : "=r"(id));
    return id;
#elif defined(__aarch64__)
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

/*
 * Two threads that each store, fence, and then load what the other stores cannot both miss it, if
 * one uses the light fence and the other the heavy one. The heavy one takes microseconds.
 */
static inline void ucs_light_fence(void)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

void ucs_heavy_fence(void);

/* Prepares the heavy fence. That takes milliseconds once the process has a second thread. */
void ucs_fences_init(void);

/* One round of waiting for another thread, which may need this core. `round` counts from 0. */
void ucs_back_off(unsigned round);

END_C_DECLS

#endif

#include <ucp/base/lock.h>

#include <sys/eventfd.h>

/*
 * A revocation costs as much as some hundred uses of the mutex. So a bias that has lasted less than
 * LASTING_NS makes the next one harder to earn.
 */
#define MIN_RUN 64
#define MAX_RUN (1u << 24)
#define LASTING_NS (10 * UCS_NS_PER_MS)

/* How long the progress thread waits for a call to end. It may share the caller's core. */
#define TAKE_OVER_PATIENCE_NS (200 * UCS_NS_PER_US)

void ucp_lock_init(ucp_lock_t *lock, bool is_shared, uint32_t quick_features)
{
    pthread_mutexattr_t spinning;

    lock->is_shared = lock->sole.is_revoked = is_shared;
    lock->quick_features = lock->unrevoked_features = is_shared ? 0 : quick_features;
    lock->bias = &lock->sole;
    lock->needed_run = MIN_RUN;
    pthread_mutexattr_init(&spinning);
    pthread_mutexattr_settype(&spinning, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&lock->mutex, &spinning);
    pthread_mutexattr_destroy(&spinning);
}

void ucp_lock_cleanup(ucp_lock_t *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

/* With the mutex held */

static void restore_bias(ucp_lock_t *lock)
{
    atomic_store_explicit(&lock->bias->is_revoked, false, memory_order_release);
    atomic_store_explicit(&lock->quick_features, lock->unrevoked_features, memory_order_release);
}

/* False, with nothing changed, if the bias's thread is still inside a call at the deadline. */
static bool revoke_bias(ucp_lock_t *lock, uint64_t deadline_ns)
{
    ucp_bias_t *bias = lock->bias;

    bias->is_revoked = true;
    lock->quick_features = 0;
    ucs_heavy_fence();
    for (unsigned round = 0; bias->depth > 0 || (!lock->is_shared && lock->in_quick_call);
         round++) {
        if (ucs_now_ns() >= deadline_ns) {
            restore_bias(lock);
            return false;
        }
        ucs_back_off(round);
    }
    return true;
}

/* Only a thread that can have a bias of its own, for good, gets one. */
static void grant_bias(ucp_lock_t *lock, pthread_t thread)
{
    lock->run = 0;
    for (ucp_bias_t *bias = lock->biases; bias < lock->biases + UCP_MAX_BIASES; bias++) {
        if (bias->thread == 0 || pthread_equal(bias->thread, thread)) {
            bias->thread = thread;
            lock->bias = bias;
            lock->granted_ns = ucs_now_ns();
            restore_bias(lock);
            return;
        }
    }
}

/* The application's threads */

static void lock_mutex(ucp_lock_t *lock)
{
    if (pthread_mutex_trylock(&lock->mutex) != 0) {
        lock->waiters++;
        pthread_mutex_lock(&lock->mutex);
        lock->waiters--;
    }
    if (atomic_load_explicit(&lock->is_parked, memory_order_relaxed)) {
        lock->is_parked = false;
        eventfd_write(lock->thread_fd, 1);
    }
}

void ucp_lock_reclaim(ucp_lock_t *lock)
{
    /* Inside a callback, the progress thread is still waiting for the outer call. */
    if (lock->sole.depth > 1)
        return;
    lock->sole.depth = 0;
    lock_mutex(lock);
    lock->sole.depth = 1;
    restore_bias(lock);
    pthread_mutex_unlock(&lock->mutex);
}

static UCS_F_NOINLINE void lock_unbiased(ucp_lock_t *lock, pthread_t self)
{
    if (!pthread_equal(atomic_load_explicit(&lock->holder, memory_order_relaxed), self)) {
        lock_mutex(lock);
        if (!lock->bias->is_revoked) {
            bool has_lasted = ucs_now_ns() - lock->granted_ns >= LASTING_NS;

            lock->needed_run = (unsigned)ucs_size_clamp(
                has_lasted ? lock->needed_run / 2 : lock->needed_run * 4, MIN_RUN, MAX_RUN);
            revoke_bias(lock, UINT64_MAX);
        }
        atomic_store_explicit(&lock->holder, self, memory_order_relaxed);
    }
    lock->holds++;
}

static UCS_F_NOINLINE void unlock_unbiased(ucp_lock_t *lock)
{
    pthread_t self = atomic_load_explicit(&lock->holder, memory_order_relaxed);

    if (--lock->holds > 0)
        return;
    lock->run = pthread_equal(lock->last_holder, self) ? lock->run + 1 : 1;
    lock->last_holder = self;
    if (lock->run >= lock->needed_run && lock->waiters == 0)
        grant_bias(lock, self);
    atomic_store_explicit(&lock->holder, 0, memory_order_relaxed);
    pthread_mutex_unlock(&lock->mutex);
}

void ucp_lock_shared(ucp_lock_t *lock)
{
    pthread_t self = pthread_self();
    ucp_bias_t *bias = atomic_load_explicit(&lock->bias, memory_order_acquire);

    if (ucs_likely(
            pthread_equal(atomic_load_explicit(&bias->thread, memory_order_relaxed), self))) {
        if (ucs_likely(ucp_bias_enter(bias)) || bias->depth > 1)
            return;
        ucp_bias_leave(bias);
    }
    lock_unbiased(lock, self);
}

void ucp_unlock_shared(ucp_lock_t *lock)
{
    if (ucs_likely(lock->holds == 0))
        ucp_bias_leave(atomic_load_explicit(&lock->bias, memory_order_relaxed));
    else
        unlock_unbiased(lock);
}

/* The progress thread */

static bool try_mutex(ucp_lock_t *lock)
{
    return lock->waiters == 0 && pthread_mutex_trylock(&lock->mutex) == 0;
}

bool ucp_lock_take_over(ucp_lock_t *lock, int thread_fd)
{
    if (!try_mutex(lock))
        return false;
    if (!lock->bias->is_revoked && !revoke_bias(lock, ucs_now_ns() + TAKE_OVER_PATIENCE_NS)) {
        pthread_mutex_unlock(&lock->mutex);
        return false;
    }
    lock->thread_fd = thread_fd;
    lock->is_parked = true;
    return true;
}

bool ucp_lock_resume(ucp_lock_t *lock)
{
    if (!try_mutex(lock))
        return false;
    if (lock->is_parked)
        return true;
    pthread_mutex_unlock(&lock->mutex);
    return false;
}

void ucp_lock_park(ucp_lock_t *lock)
{
    pthread_mutex_unlock(&lock->mutex);
}

void ucp_lock_note_event(ucp_lock_t *lock)
{
    if (lock->is_parked && !atomic_exchange(&lock->has_event, true))
        eventfd_write(lock->thread_fd, 1);
}

/*
 * A worker's doorbell, which keeps the cost of polling independent of the number of peers.
 *
 * The reader polls a few busy rings itself, and marks them hot. The writer of any other ring sets
 * that ring's bit here after it publishes. A reader about to sleep clears its hot marks, arms the
 * bell and looks once more; the writer that disarms the bell must wake it.
 *
 * Each side stores and then loads what the other stores. Both need a full fence between the two,
 * or each could miss the other. Writers pay for theirs only toward readers that may sleep. Other
 * readers keep polling a ring for a while after unmarking it, and sweep all rings slowly.
 */
#ifndef UCT_SHM_BELL_H
#define UCT_SHM_BELL_H

#include <ucs/sys/compiler_def.h>

#include <stdatomic.h>
#include <stdbool.h>

#define BELL_WORDS 7
#define BELL_BITS (BELL_WORDS * 64)

typedef struct {
    _Atomic uint64_t bits[BELL_WORDS]; /* writers set, the reader clears */
    _Atomic uint64_t armed;            /* the reader sets, anyone clears */
} bell_t;

_Static_assert(sizeof(bell_t) == 64, "the bell is one cache line");

/* For a writer that has just published: whether it has to ring. */
static inline bool bell_is_needed(const _Atomic uint32_t *hot, bool reader_may_sleep)
{
    if (ucs_unlikely(reader_may_sleep))
        atomic_thread_fence(memory_order_seq_cst);
    return !atomic_load_explicit(hot, memory_order_relaxed);
}

/* Returns true if the caller must wake the reader. */
static inline bool bell_ring(bell_t *bell, uint32_t bit)
{
    atomic_fetch_or(&bell->bits[bit % BELL_BITS / 64], UCS_BIT(bit % 64));
    return atomic_load(&bell->armed) != 0 && atomic_exchange(&bell->armed, 0) != 0;
}

static inline bool bell_has_rung(const bell_t *bell, unsigned word)
{
    return atomic_load_explicit(&bell->bits[word], memory_order_relaxed) != 0;
}

/* Acquire: the records that were published before these bits were set are visible. */
static inline uint64_t bell_take(bell_t *bell, unsigned word)
{
    return atomic_exchange_explicit(&bell->bits[word], 0, memory_order_acquire);
}

/* After this the reader checks the bell, and the rings that were hot, before it sleeps. */
static inline void bell_arm(bell_t *bell)
{
    atomic_store_explicit(&bell->armed, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline void bell_disarm(bell_t *bell)
{
    atomic_store_explicit(&bell->armed, 0, memory_order_relaxed);
}

#endif

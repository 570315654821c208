/*
 * A worker's doorbell, which keeps the cost of polling independent of the number of peers.
 *
 * The reader polls a few busy rings itself, and marks them hot. The writer of any other ring sets
 * that ring's bit here after it publishes. A reader about to sleep clears its hot marks, arms the
 * doorbell and looks once more; the writer that disarms the doorbell must wake it.
 *
 * Each side stores and then loads what the other stores. Both need a full fence between the two,
 * or each could miss the other. Writers pay for theirs only toward readers that may sleep without
 * looking again. Other readers keep polling a ring for a while after unmarking it, or arm twice.
 */
#ifndef UCT_SHM_DOORBELL_H
#define UCT_SHM_DOORBELL_H

#include <ucs/sys/compiler_def.h>

#include <stdatomic.h>
#include <stdbool.h>

#define DOORBELL_WORDS 7
#define DOORBELL_BITS (DOORBELL_WORDS * 64)

typedef struct {
    _Atomic uint64_t bits[DOORBELL_WORDS]; /* writers set, the reader clears */
    _Atomic uint64_t armed;                /* the reader sets, anyone clears */
} doorbell_t;

_Static_assert(sizeof(doorbell_t) == 64, "the doorbell is one cache line");

/* For a writer that has just published: whether it has to ring. */
static inline bool doorbell_is_needed(const _Atomic uint32_t *hot, bool reader_may_sleep)
{
    if (ucs_unlikely(reader_may_sleep))
        atomic_thread_fence(memory_order_seq_cst);
    return !atomic_load_explicit(hot, memory_order_relaxed);
}

/* Sets a ring's bit, for a reader that is awake. */
static inline void doorbell_mark(doorbell_t *doorbell, uint32_t bit)
{
    atomic_fetch_or(&doorbell->bits[bit % DOORBELL_BITS / 64], UCS_BIT(bit % 64));
}

/* Sets a ring's bit. Returns true if the reader sleeps, and the caller must wake it. */
static inline bool doorbell_ring(doorbell_t *doorbell, uint32_t bit)
{
    doorbell_mark(doorbell, bit);
    return atomic_load(&doorbell->armed) != 0 && atomic_exchange(&doorbell->armed, 0) != 0;
}

static inline bool doorbell_has_rung(const doorbell_t *doorbell, unsigned word)
{
    return atomic_load_explicit(&doorbell->bits[word], memory_order_relaxed) != 0;
}

/* Takes and clears the bits of a word. The records published before they were set are visible. */
static inline uint64_t doorbell_take(doorbell_t *doorbell, unsigned word)
{
    return atomic_exchange_explicit(&doorbell->bits[word], 0, memory_order_acquire);
}

/* Before a sleep. The reader then checks the doorbell, and the rings that were hot once more. */
static inline void doorbell_arm(doorbell_t *doorbell)
{
    atomic_store_explicit(&doorbell->armed, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline void doorbell_disarm(doorbell_t *doorbell)
{
    atomic_store_explicit(&doorbell->armed, 0, memory_order_relaxed);
}

#endif

/* The buffers of a thread, in any type of memory, and the patterns of --verify. */
#ifndef PERFTEST_MEMORY_H
#define PERFTEST_MEMORY_H

#include "thread.h"

void perf_memory_create(perf_thread_t *thread, int direction);
void perf_memory_destroy(perf_thread_t *thread, int direction);
void perf_memory_write(perf_thread_t *thread, int direction, uint64_t message, size_t offset,
                       const void *data, size_t length);
uint8_t perf_memory_last_byte(perf_thread_t *thread, int direction);
void perf_fill(perf_thread_t *thread, int direction, uint64_t message);
void perf_wipe(perf_thread_t *thread, int direction, uint64_t message);
void perf_verify(perf_thread_t *thread, int direction, uint64_t message, uint64_t pattern);

/* Waits for a request of the thread's copy worker, which reaches device memory. */
void perf_wait_for_copy(perf_thread_t *thread, ucs_status_ptr_t request, const char *what);

/* Without --verify all messages share one buffer, and the division is spared. */
static inline size_t perf_slot(const perf_memory_t *memory, uint64_t message)
{
    return memory->slots == 1 ? 0 : message % memory->slots;
}

/* The buffer and count arguments of a UCP call. */
static inline void *perf_buffer(const perf_memory_t *memory, uint64_t message)
{
    size_t slot = perf_slot(memory, message);

    if (memory->is_iov) {
        return &memory->entries[slot * memory->entry_count];
    }
    return memory->base + slot * memory->slot_size;
}

static inline size_t perf_count(const perf_memory_t *memory)
{
    return memory->is_iov ? memory->entry_count : memory->entries[0].length;
}

#endif

/* What lets ucx_info --pid see into a live process. The async thread answers it. */
#ifndef UCP_WORKER_INSPECT_H
#define UCP_WORKER_INSPECT_H

#include <ucp/base/types.h>
#include <ucs/container/list.h>

/* The async thread's notes on a worker, under its lock. */
typedef struct {
    ucs_list_t link; /* zeroed while the worker is not listed */
    unsigned progress_count;
    uint32_t progress_seconds;
} ucp_inspected_t;

/* Counts the seconds for which the process has had a worker. Reading it is one load. */
extern __attribute__((visibility("hidden"))) _Atomic uint32_t ucp_coarse_clock;

static inline uint32_t ucp_coarse_seconds(void)
{
    return atomic_load_explicit(&ucp_coarse_clock, memory_order_relaxed);
}

/* A failure only leaves the worker unseen. */
void ucp_inspect_add(ucp_worker_t *worker);
void ucp_inspect_remove(ucp_worker_t *worker);

/* Notes whether progress was called since the last look. */
void ucp_inspect_look(ucp_worker_t *worker);

/* snapshot.c: describes a list of workers, and returns the length; 0 if it cannot. */
size_t ucp_snapshot_take(ucs_list_t *workers, char *text, size_t size);

#endif

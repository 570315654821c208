/* What lets ucx_info --pid see into a live process. The async thread answers it. */
#ifndef UCP_WORKER_INSPECT_H
#define UCP_WORKER_INSPECT_H

#include <ucp/worker/worker.h>

/* A failure only leaves the worker unseen. */
void ucp_inspect_add(ucp_worker_t *worker);
void ucp_inspect_remove(ucp_worker_t *worker);

/* Notes whether progress was called since the last look. */
void ucp_inspect_look(ucp_worker_t *worker);

/* snapshot.c: describes a list of workers, and returns the length; 0 if it cannot. */
size_t ucp_snapshot_take(ucs_list_t *workers, char *text, size_t size);

#endif

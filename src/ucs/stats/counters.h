/* Counters of what the process has moved, and by which lane. UCX_STATS_DEST writes them at exit. */
#ifndef UCS_STATS_COUNTERS_H
#define UCS_STATS_COUNTERS_H

#include <ucs/container/list.h>

BEGIN_C_DECLS

/* As X(constant, name). Modules are compiled against the values: add new ones at the end. */
#define UCS_COUNTERS(X)                                                       \
    X(UCS_COUNTER_SELF_TX_BYTES, "self.tx_bytes")                             \
    X(UCS_COUNTER_SHM_TX_BYTES, "shm.tx_bytes")                               \
    X(UCS_COUNTER_SHM_RX_BYTES, "shm.rx_bytes")                               \
    X(UCS_COUNTER_TCP_TX_BYTES, "tcp.tx_bytes")                               \
    X(UCS_COUNTER_TCP_RX_BYTES, "tcp.rx_bytes")                               \
    X(UCS_COUNTER_TCP_TX_CALLS, "tcp.tx_calls")                               \
    X(UCS_COUNTER_CMA_BYTES, "cma.bytes")                                     \
    X(UCS_COUNTER_MAPPED_BYTES, "mapped.bytes")                               \
    X(UCS_COUNTER_BULK_REFUSALS, "bulk.refusals")                             \
    X(UCS_COUNTER_RENDEZVOUS_SENDS, "rendezvous.sends")                       \
    X(UCS_COUNTER_UNEXPECTED_MESSAGES, "unexpected.messages")                 \
    X(UCS_COUNTER_LINKS_OPENED, "links.opened")                               \
    X(UCS_COUNTER_LINKS_FAILED, "links.failed")                               \
    X(UCS_COUNTER_GPU_TO_HOST_BYTES, "gpu.to_host_bytes")                     \
    X(UCS_COUNTER_GPU_TO_DEVICE_BYTES, "gpu.to_device_bytes")                 \
    X(UCS_COUNTER_GPU_RELAY_BYTES, "gpu.relay_bytes")                         \
    X(UCS_COUNTER_GPU_CPU_BYTES, "gpu.cpu_bytes")                             \
    X(UCS_COUNTER_GPU_IPC_BYTES, "gpu.ipc_bytes")                             \
    X(UCS_COUNTER_GPU_DIRECT_BYTES, "gpu.direct_bytes")                       \
    X(UCS_COUNTER_GPU_COPY_FAILURES, "gpu.copy_failures")                     \
    X(UCS_COUNTER_GPU_IPC_REFUSALS, "gpu.ipc_refusals")                       \
    X(UCS_COUNTER_GPU_IPC_CACHE_HITS, "gpu.ipc_cache_hits")                   \
    X(UCS_COUNTER_GPU_IPC_CACHE_MISSES, "gpu.ipc_cache_misses")               \
    X(UCS_COUNTER_GPU_IPC_CACHE_EVICTIONS, "gpu.ipc_cache_evictions")         \
    X(UCS_COUNTER_GPU_IPC_CACHE_COLLISIONS, "gpu.ipc_cache_collisions")       \
    X(UCS_COUNTER_GPU_IPC_CACHE_CLEARS, "gpu.ipc_cache_clears")               \
    X(UCS_COUNTER_VERBS_TX_BYTES, "rc_verbs.tx_bytes")                        \
    X(UCS_COUNTER_VERBS_RX_BYTES, "rc_verbs.rx_bytes")                        \
    X(UCS_COUNTER_VERBS_RDMA_BYTES, "rdma.bytes")                             \
    X(UCS_COUNTER_VERBS_REGISTRATIONS, "rdma.registrations")                  \
    X(UCS_COUNTER_VERBS_CACHE_HITS, "rdma.cache_hits")                        \
    X(UCS_COUNTER_SHM_FILE_BYTES, "shm.file_bytes")                           \
    X(UCS_COUNTER_TCP_FILE_BYTES, "tcp.file_bytes")                           \
    X(UCS_COUNTER_PROGRESS_THREAD_EVENTS, "progress_thread.events")           \
    /* The next four are in the order of ucs_scheme_t. */                     \
    X(UCS_COUNTER_SCHEME_PIPELINE, "shm.pipeline_messages")                   \
    X(UCS_COUNTER_SCHEME_READ, "shm.read_messages")                           \
    X(UCS_COUNTER_SCHEME_SPLIT, "shm.split_messages")                         \
    X(UCS_COUNTER_SCHEME_STREAMING, "shm.streaming_messages")                 \
    X(UCS_COUNTER_SCHEME_CHANGES, "shm.scheme_changes")                       \
    X(UCS_COUNTER_BATCH_OPERATIONS, "batch.operations")                       \
    X(UCS_COUNTER_BATCH_RUNS, "batch.runs")                                   \
    X(UCS_COUNTER_PEERS_FELL_DORMANT, "peers.fell_dormant")                   \
    X(UCS_COUNTER_PEERS_WOKEN, "peers.woken")                                 \
    X(UCS_COUNTER_FAILOVERS, "failovers")                                     \
    X(UCS_COUNTER_RESENT_BYTES, "resent.bytes")                               \
    X(UCS_COUNTER_STRIPED_BYTES, "striped.bytes")                             \
    X(UCS_COUNTER_TCP_ENCRYPTED_TX_BYTES, "tcp.encrypted_tx_bytes")           \
    X(UCS_COUNTER_TCP_ENCRYPTED_RX_BYTES, "tcp.encrypted_rx_bytes")           \
    X(UCS_COUNTER_TCP_AUTHENTICATION_FAILURES, "tcp.authentication_failures") \
    X(UCS_COUNTER_VERBS_WORK_REQUESTS, "rc_verbs.work_requests")              \
    X(UCS_COUNTER_VERBS_DOORBELLS, "rc_verbs.doorbells")                      \
    X(UCS_COUNTER_VERBS_COMPLETIONS, "rc_verbs.completions")                  \
    X(UCS_COUNTER_VERBS_DATAGRAMS, "rc_verbs.datagrams")                      \
    X(UCS_COUNTER_VERBS_RESENT, "rc_verbs.datagrams_resent")                  \
    X(UCS_COUNTER_VERBS_PROMOTIONS, "rc_verbs.promotions")                    \
    X(UCS_COUNTER_VERBS_DEMOTIONS, "rc_verbs.demotions")                      \
    X(UCS_COUNTER_RDMA_WORK_REQUESTS, "rdma.work_requests")                   \
    X(UCS_COUNTER_RDMA_DOORBELLS, "rdma.doorbells")                           \
    X(UCS_COUNTER_RDMA_COMPLETIONS, "rdma.completions")

#define UCS_COUNTER_CONSTANT(constant, name) constant,

typedef enum {
    UCS_COUNTERS(UCS_COUNTER_CONSTANT) UCS_COUNTER_LAST
} ucs_counter_t;

extern const char *const ucs_counter_names[UCS_COUNTER_LAST];

/* A set with one writer at a time, usually a worker. The process's value is the sum of all sets. */
typedef struct {
    ucs_list_t link;
    uint64_t values[UCS_COUNTER_LAST];
} ucs_counters_t;

void ucs_counters_open(ucs_counters_t *counters);

/* Ends a set. Its values stay in the process's sum. */
void ucs_counters_close(ucs_counters_t *counters);

/* Adds to a counter. With one writer a store is enough; a builtin, since C++ includes this. */
static inline void ucs_count(ucs_counters_t *counters, ucs_counter_t counter, uint64_t amount)
{
    __atomic_store_n(&counters->values[counter],
                     __atomic_load_n(&counters->values[counter], __ATOMIC_RELAXED) + amount,
                     __ATOMIC_RELAXED);
}

/* Adds to a counter without a set: slower, and safe on any thread. */
void ucs_count_shared(ucs_counter_t counter, uint64_t amount);

/* The process's value so far; 0 for an unknown name. */
uint64_t ucs_counter_read(const char *name);

/* The sum of all the process's counters, which stands still while it moves nothing. */
uint64_t ucs_counters_total(void);

END_C_DECLS

#endif

#include <ucs/stats/counters.h>

#include <ucs/config/settings.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

const char *const ucs_counter_names[UCS_COUNTER_LAST] = {
    [UCS_COUNTER_SELF_TX_BYTES] = "self.tx_bytes",
    [UCS_COUNTER_SHM_TX_BYTES] = "shm.tx_bytes",
    [UCS_COUNTER_SHM_RX_BYTES] = "shm.rx_bytes",
    [UCS_COUNTER_SHM_FILE_BYTES] = "shm.file_bytes",
    [UCS_COUNTER_SCHEME_PIPELINE] = "shm.pipeline_messages",
    [UCS_COUNTER_SCHEME_READ] = "shm.read_messages",
    [UCS_COUNTER_SCHEME_SPLIT] = "shm.split_messages",
    [UCS_COUNTER_SCHEME_STREAMING] = "shm.streaming_messages",
    [UCS_COUNTER_SCHEME_CHANGES] = "shm.scheme_changes",
    [UCS_COUNTER_TCP_TX_BYTES] = "tcp.tx_bytes",
    [UCS_COUNTER_TCP_RX_BYTES] = "tcp.rx_bytes",
    [UCS_COUNTER_TCP_TX_CALLS] = "tcp.tx_calls",
    [UCS_COUNTER_TCP_FILE_BYTES] = "tcp.file_bytes",
    [UCS_COUNTER_TCP_ENCRYPTED_TX_BYTES] = "tcp.encrypted_tx_bytes",
    [UCS_COUNTER_TCP_ENCRYPTED_RX_BYTES] = "tcp.encrypted_rx_bytes",
    [UCS_COUNTER_TCP_AUTHENTICATION_FAILURES] = "tcp.authentication_failures",
    [UCS_COUNTER_CMA_BYTES] = "cma.bytes",
    [UCS_COUNTER_MAPPED_BYTES] = "mapped.bytes",
    [UCS_COUNTER_BULK_REFUSALS] = "bulk.refusals",
    [UCS_COUNTER_RENDEZVOUS_SENDS] = "rendezvous.sends",
    [UCS_COUNTER_UNEXPECTED_MESSAGES] = "unexpected.messages",
    [UCS_COUNTER_PROGRESS_THREAD_EVENTS] = "progress_thread.events",
    [UCS_COUNTER_BATCH_OPERATIONS] = "batch.operations",
    [UCS_COUNTER_BATCH_RUNS] = "batch.runs",
    [UCS_COUNTER_LINKS_OPENED] = "links.opened",
    [UCS_COUNTER_LINKS_FAILED] = "links.failed",
    [UCS_COUNTER_PEERS_FELL_DORMANT] = "peers.fell_dormant",
    [UCS_COUNTER_PEERS_WOKEN] = "peers.woken",
    [UCS_COUNTER_FAILOVERS] = "failovers",
    [UCS_COUNTER_RESENT_BYTES] = "resent.bytes",
    [UCS_COUNTER_STRIPED_BYTES] = "striped.bytes",
    [UCS_COUNTER_GPU_TO_HOST_BYTES] = "gpu.to_host_bytes",
    [UCS_COUNTER_GPU_TO_DEVICE_BYTES] = "gpu.to_device_bytes",
    [UCS_COUNTER_GPU_RELAY_BYTES] = "gpu.relay_bytes",
    [UCS_COUNTER_GPU_CPU_BYTES] = "gpu.cpu_bytes",
    [UCS_COUNTER_GPU_IPC_BYTES] = "gpu.ipc_bytes",
    [UCS_COUNTER_GPU_DIRECT_BYTES] = "gpu.direct_bytes",
    [UCS_COUNTER_GPU_COPY_FAILURES] = "gpu.copy_failures",
    [UCS_COUNTER_GPU_IPC_REFUSALS] = "gpu.ipc_refusals",
    [UCS_COUNTER_GPU_IPC_CACHE_HITS] = "gpu.ipc_cache_hits",
    [UCS_COUNTER_GPU_IPC_CACHE_MISSES] = "gpu.ipc_cache_misses",
    [UCS_COUNTER_GPU_IPC_CACHE_EVICTIONS] = "gpu.ipc_cache_evictions",
    [UCS_COUNTER_GPU_IPC_CACHE_COLLISIONS] = "gpu.ipc_cache_collisions",
    [UCS_COUNTER_GPU_IPC_CACHE_CLEARS] = "gpu.ipc_cache_clears",
    [UCS_COUNTER_VERBS_TX_BYTES] = "rc_verbs.tx_bytes",
    [UCS_COUNTER_VERBS_RX_BYTES] = "rc_verbs.rx_bytes",
    [UCS_COUNTER_VERBS_WORK_REQUESTS] = "rc_verbs.work_requests",
    [UCS_COUNTER_VERBS_DOORBELLS] = "rc_verbs.doorbells",
    [UCS_COUNTER_VERBS_COMPLETIONS] = "rc_verbs.completions",
    [UCS_COUNTER_VERBS_DATAGRAMS] = "rc_verbs.datagrams",
    [UCS_COUNTER_VERBS_RESENT] = "rc_verbs.datagrams_resent",
    [UCS_COUNTER_VERBS_PROMOTIONS] = "rc_verbs.promotions",
    [UCS_COUNTER_VERBS_DEMOTIONS] = "rc_verbs.demotions",
    [UCS_COUNTER_RDMA_WORK_REQUESTS] = "rdma.work_requests",
    [UCS_COUNTER_RDMA_DOORBELLS] = "rdma.doorbells",
    [UCS_COUNTER_RDMA_COMPLETIONS] = "rdma.completions",
    [UCS_COUNTER_VERBS_RDMA_BYTES] = "rdma.bytes",
    [UCS_COUNTER_VERBS_REGISTRATIONS] = "rdma.registrations",
    [UCS_COUNTER_VERBS_CACHE_HITS] = "rdma.cache_hits",
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t open_sets = {&open_sets, &open_sets};
static _Atomic uint64_t shared[UCS_COUNTER_LAST];

/* A process that never had a worker, such as a launcher or a forked helper, writes no report. */
static atomic_bool has_report;

void ucs_counters_open(ucs_counters_t *counters)
{
    memset(counters->values, 0, sizeof(counters->values));
    pthread_mutex_lock(&lock);
    ucs_list_append(&open_sets, &counters->link);
    pthread_mutex_unlock(&lock);
    has_report = true;
}

void ucs_counters_close(ucs_counters_t *counters)
{
    pthread_mutex_lock(&lock);
    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        shared[i] += counters->values[i];
    ucs_list_remove(&counters->link);
    pthread_mutex_unlock(&lock);
}

void ucs_count_shared(ucs_counter_t counter, uint64_t amount)
{
    atomic_fetch_add_explicit(&shared[counter], amount, memory_order_relaxed);
}

static uint64_t total(int counter)
{
    pthread_mutex_lock(&lock);
    uint64_t sum = shared[counter];
    ucs_list_for_each (set, &open_sets, ucs_counters_t, link)
        sum += __atomic_load_n(&set->values[counter], __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
    return sum;
}

uint64_t ucs_counter_read(const char *name)
{
    for (int i = 0; i < UCS_COUNTER_LAST; i++) {
        if (strcmp(name, ucs_counter_names[i]) == 0)
            return total(i);
    }
    return 0;
}

uint64_t ucs_counters_total(void)
{
    uint64_t sum = 0;

    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        sum += total(i);
    return sum;
}

static void write_report(FILE *file, bool json)
{
    if (json)
        fprintf(file, "{\"pid\": %d, \"counters\": {", (int)getpid());
    for (int i = 0; i < UCS_COUNTER_LAST; i++) {
        if (json)
            fprintf(file, "%s\"%s\": %" PRIu64, i > 0 ? ", " : "", ucs_counter_names[i], total(i));
        else
            fprintf(file, "%s %" PRIu64 "\n", ucs_counter_names[i], total(i));
    }
    if (json)
        fputs("}}\n", file);
}

__attribute__((destructor)) static void report_at_exit(void)
{
    if (!has_report || ucs_process_settings()->stats_dest.path[0] == '\0')
        return;

    const ucs_destination_t *destination = &ucs_process_settings()->stats_dest;
    int fd = ucs_output_open(destination->path, false);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (file != NULL)
        write_report(file, destination->json);
    if (file == NULL || fclose(file) != 0)
        ucs_log(UCS_LOG_LEVEL_WARN, "cannot write the counters to %s: %s; check UCX_STATS_DEST",
                destination->path, ucs_errno_text(errno));
}

static void start_afresh_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    ucs_list_init(&open_sets);
    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        shared[i] = 0;
    has_report = false;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

/* The memory domains as a context and its workers see them. */
#include <ucp/gpu/gpu.h>

uint32_t ucp_detects_devices;

ucs_status_t ucp_devices_open(ucp_context_t *context)
{
    ucs_status_t status = uct_queue_check_settings(&context->settings);

    if (status == UCS_OK)
        status = uct_domains_open(&context->settings);
    context->has_domains = status == UCS_OK;

    /* It changes only for a process's one context, so no call that reads it is running. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (status == UCS_OK && ucp_detects_devices != uct_domains_any_active())
        ucp_detects_devices = uct_domains_any_active();
    pthread_mutex_unlock(&lock);
    return status;
}

void ucp_devices_close(ucp_context_t *context)
{
    if (context->has_domains)
        uct_domains_close();
}

void ucp_devices_print(const ucp_context_t *context, unsigned first_number, FILE *stream)
{
    static const char *const lanes[] = {"copy", "ipc"};
    const uct_domain_t *domain;

    for (unsigned i = 0, number = first_number; (domain = uct_domain_at(i)) != NULL; i++) {
        unsigned count = 1U + uct_domain_has_ipc(domain, context->settings.transports);

        for (unsigned lane = 0; domain->is_active && lane < count; lane++, number++)
            fprintf(stream, "#      resource %-2u :  md %-2u dev %-2u flags -- %s_%s/%s\n", number,
                    UCP_MAX_LANES + i, number, domain->name, lanes[lane], domain->name);
    }
}

/* One end of a transfer. Memory that the CPU can use counts as host memory. */
typedef struct {
    const uct_domain_t *domain;
    ucs_memory_type_t type;
} end_t;

typedef struct {
    const ucp_lane_t *lane;
    void (*print)(const char *line, void *arg);
    void *arg;
    end_t from;
    end_t to;
} pair_t;

static void explain_range(const pair_t *pair, const char *operations, size_t from, size_t end,
                          const char *protocol, const char *way)
{
    char last[24] = "inf";
    char line[256];

    if (from >= end)
        return;
    if (end != SIZE_MAX)
        snprintf(last, sizeof(last), "%zu", end - 1);
    snprintf(line, sizeof(line), "%-8s | %-8s | %s to %s | %7zu..%-7s | %s, %s",
             pair->lane->ops->name, operations, ucs_memory_type_names[pair->from.type],
             ucs_memory_type_names[pair->to.type], from, last, protocol, way);
    pair->print(line, pair->arg);
}

static void explain_pair(const pair_t *pair)
{
    const ucp_lane_t *lane = pair->lane;
    const uct_domain_t *from = pair->from.domain;
    const uct_domain_t *to = pair->to.domain;
    size_t rendezvous =
        from != NULL ? lane->thresholds.device_rendezvous : lane->thresholds.rendezvous;
    char staged[80];
    char large[160];

    if (from != NULL && to != NULL && from != to)
        snprintf(staged, sizeof(staged), "staged by %s_copy and %s_copy", from->name, to->name);
    else
        snprintf(staged, sizeof(staged), "staged by %s_copy", (from != NULL ? from : to)->name);

    bool is_direct = from != NULL && from == to && (lane->ops->caps & UCT_CAP_LOCAL);
    if (is_direct && lane->ops->descriptors == NULL)
        snprintf(large, sizeof(large), "one %s_copy on the device", from->name);
    else if (is_direct && uct_domain_has_ipc(from, lane->iface->transport->settings->transports))
        snprintf(large, sizeof(large), "by %s_ipc if it can be shared, else %s", from->name,
                 staged);
    else if ((lane->ops->caps & UCT_CAP_DEVICE_MEMORY) && lane->iface->transport->bulk_name != NULL)
        snprintf(large, sizeof(large), "by %s if it can be registered, else %s",
                 lane->iface->transport->bulk_name, staged);
    else
        snprintf(large, sizeof(large), "%s", staged);

    size_t large_rma = strcmp(large, staged) == 0 ? SIZE_MAX
                       : is_direct                ? rendezvous
                                                  : lane->thresholds.bulk_rma;
    explain_range(pair, "tag, am", 0, rendezvous, "eager", staged);
    explain_range(pair, "tag, am", rendezvous, SIZE_MAX, "rendezvous", large);
    explain_range(pair, "stream", 0, SIZE_MAX, "eager", staged);
    explain_range(pair, "put, get", 0, large_rma, "by message", staged);
    explain_range(pair, "put, get", large_rma, SIZE_MAX, "in bulk", large);
}

void ucp_devices_explain(const ucp_lane_t *lane, void (*print)(const char *line, void *arg),
                         void *arg)
{
    end_t ends[UCS_MEMORY_TYPE_LAST] = {{NULL, UCS_MEMORY_TYPE_HOST}};
    const uct_domain_t *domain;
    unsigned count = 1;

    for (unsigned i = 0; (domain = uct_domain_at(i)) != NULL; i++) {
        uint64_t copied = domain->ops.memory_types & ~domain->ops.cpu_memory_types;

        for (; domain->is_active && copied != 0; copied &= copied - 1)
            ends[count++] = (end_t){domain, (ucs_memory_type_t)__builtin_ctzll(copied)};
    }
    for (unsigned i = 1; i < count * count; i++)
        explain_pair(&(pair_t){lane, print, arg, ends[i / count], ends[i % count]});
}

unsigned ucp_devices_progress(ucp_worker_t *worker)
{
    unsigned count = ucp_copy_engine_progress(&worker->engine);

    count += ucp_relays_progress(worker);
    if (ucp_copy_engine_is_busy(&worker->engine))
        ucp_worker_defer_work(worker);
    return count;
}

void ucp_devices_drain(ucp_worker_t *worker)
{
    while (ucp_copy_engine_is_busy(&worker->engine))
        ucp_copy_engine_progress(&worker->engine);
    ucp_relays_progress(worker);
}

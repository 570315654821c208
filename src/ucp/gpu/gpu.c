/* The memory domains as a context and its workers see them. */
#include <ucp/gpu/state.h>

/*
 * Level Zero cannot announce a copy's end, nor can CUDA after a fault. So a worker sleeps for
 * a share of what it has waited already. Most copies end before sleeping and waking would.
 */
#define SPIN_NS (100 * UCS_NS_PER_US)
#define NAP_SHARE 4
#define MAX_NAP_NS UCS_NS_PER_MS

ucs_status_t ucp_gpu_open(ucp_context_t *context)
{
    ucs_status_t status = uct_queue_check_settings(&context->settings);

    if (status == UCS_OK)
        status = uct_domains_open(&context->settings);
    context->has_domains = status == UCS_OK;
    bool has_devices = context->has_domains && uct_memory_types() != UCS_BIT(UCS_MEMORY_TYPE_HOST);

    /* It changes only for a process's one context, so no call that reads it is running. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (ucp_device_ops == NULL)
        ucp_device_ops = &ucp_gpu_buffer_ops;
    if (status == UCS_OK && ucp_detects_devices != has_devices)
        ucp_detects_devices = has_devices;
    pthread_mutex_unlock(&lock);
    return status;
}

void ucp_gpu_close(ucp_context_t *context)
{
    if (context->has_domains)
        uct_domains_close();
}

void ucp_gpu_print(const ucp_context_t *context, unsigned first_number, FILE *stream)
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

static void explain_pair(const ucp_lane_t *lane, const ucp_printer_t *printer, end_t source,
                         end_t target)
{
    const uct_domain_t *from = source.domain;
    const uct_domain_t *to = target.domain;
    size_t rendezvous =
        from != NULL ? lane->thresholds.device_rendezvous : lane->thresholds.rendezvous;
    char staged[80];
    char large[160];

    if (from != NULL && to != NULL && from != to)
        snprintf(staged, sizeof(staged), "staged by %s_copy and %s_copy", from->name, to->name);
    else
        snprintf(staged, sizeof(staged), "staged by %s_copy", (from != NULL ? from : to)->name);

    bool is_direct = from != NULL && from == to && (lane->ops->caps & UCT_CAP_LOCAL);
    if (is_direct && !(lane->ops->caps & UCT_CAP_DEVICE_IPC))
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
                       : is_direct                ? 0
                                                  : lane->thresholds.bulk_rma;
    const ucp_lane_row_t rows[] = {{"tag, am", 0, rendezvous, "eager", ", ", staged},
                                   {"tag, am", rendezvous, SIZE_MAX, "rendezvous", ", ", large},
                                   {"stream", 0, SIZE_MAX, "eager", ", ", staged},
                                   {"put, get", 0, large_rma, "by message", ", ", staged},
                                   {"put, get", large_rma, SIZE_MAX, "in bulk", ", ", large}};

    for (size_t i = 0; i < ucs_static_array_size(rows); i++)
        ucp_lane_print_row(lane, printer, source.type, target.type, rows[i]);
}

static void explain(const ucp_lane_t *lane, const ucp_printer_t *to)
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
        explain_pair(lane, to, ends[i / count], ends[i % count]);
}

ucp_copy_engine_t *ucp_gpu_engine(const ucp_worker_t *worker)
{
    return &ucp_gpu_worker(worker)->engine;
}

void ucp_gpu_keep_polling(ucp_worker_t *worker)
{
    ucp_gpu_worker(worker)->is_polled = true;
    ucp_worker_defer_work(worker);
}

bool ucp_gpu_set_alarm(ucp_worker_t *worker)
{
    ucp_gpu_worker_t *gpu = ucp_gpu_worker(worker);

    if ((!gpu->is_polled && gpu->engine.running == 0) || !ucs_list_is_empty(&gpu->engine.finished))
        return false;

    uint64_t now = ucs_now_ns();
    gpu->quiet_since_ns = gpu->quiet_since_ns ?: now;
    uint64_t waited = now - gpu->quiet_since_ns;
    return waited >= SPIN_NS &&
           ucp_worker_set_alarm(worker, now + ucs_size_min(waited / NAP_SHARE, MAX_NAP_NS));
}

void ucp_gpu_drain(ucp_worker_t *worker)
{
    while (ucp_copy_engine_is_busy(ucp_gpu_engine(worker)))
        ucp_copy_engine_progress(ucp_gpu_engine(worker));
    ucp_relays_progress(worker);
}

/* It asks for itself again while copies run. */
static unsigned do_deferred_work(ucp_worker_t *worker)
{
    ucp_gpu_worker_t *gpu = ucp_gpu_worker(worker);
    bool was_polled = gpu->is_polled;

    gpu->is_polled = false;

    unsigned count = ucp_copy_engine_progress(&gpu->engine);
    count += ucp_relays_progress(worker);

    /* Whoever asked may be a step that waits for an import, and asks again only when it runs. */
    bool goes_on = was_polled || ucp_copy_engine_is_busy(&gpu->engine);
    if (count > 0 || !goes_on)
        gpu->quiet_since_ns = 0;
    if (goes_on)
        ucp_worker_defer_work(worker);
    return count;
}

static void init_worker(ucp_worker_t *worker)
{
    ucp_copy_engine_init(ucp_gpu_engine(worker), &worker->context->settings, &worker->counters);
    ucs_list_init(&ucp_gpu_worker(worker)->relays);
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucp_copy_engine_cleanup(ucp_gpu_engine(worker));
}

static void end_conn(ucp_conn_t *conn)
{
    ucp_relays_close(conn);
    if (ucp_gpu_conn(conn)->imports_from != 0)
        uct_import_peer_release(ucp_gpu_conn(conn)->imports_from);
}

static bool is_at_rest(const ucp_conn_t *conn)
{
    const ucp_gpu_conn_t *gpu = ucp_gpu_conn(conn);

    return gpu->imports_from == 0 && gpu->relay_in == NULL && gpu->relay_out == NULL;
}

const ucp_part_t ucp_gpu_part = {
    .state_size =
        {[UCP_IN_WORKER] = sizeof(ucp_gpu_worker_t), [UCP_IN_CONN] = sizeof(ucp_gpu_conn_t)},
    .handlers = {[UCP_WIRE_IPC_ASK] = ucp_ipc_ask_handler,
                 [UCP_WIRE_IPC_OFFER] = ucp_ipc_offer_handler,
                 [UCP_WIRE_RELAY_FILL] = ucp_relay_fill_handler,
                 [UCP_WIRE_RELAY_FILLED] = ucp_relay_filled_handler},
    .worker_init = init_worker,
    .worker_cleanup = clean_up_worker,
    .do_deferred_work = do_deferred_work,
    .defers_to_any_thread = true,
    .conn_is_at_rest = is_at_rest,
    .conn_ended = end_conn,
    .explain = explain,
};

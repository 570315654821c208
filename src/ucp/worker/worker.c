/* Creating, describing and destroying workers. */
#include <ucp/base/worker.h>

#include <ucp/am/am.h>
#include <ucp/conn/ep.h>
#include <ucp/gpu/gpu.h>
#include <ucp/proto/message.h>
#include <ucp/tag/tag.h>
#include <ucp/wireup/cm.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/topology.h>

#include <inttypes.h>
#include <stdlib.h>

/* MPICH 5 reads this much from an address, whatever its length. */
#define ADDRESS_BLOCK 4096

#define MAX_AM_ALIGNMENT (2 * UCS_MIB)
#define MAX_DEBUG_STRING 128

ucs_status_t ucp_refuse_call(const ucp_worker_t *worker, const void *param, uint32_t feature)
{
    static const char *const names[] = {"TAG", "RMA", "AMO32", "AMO64", "WAKEUP", "STREAM", "AM"};

    if (worker == NULL || param == NULL)
        return ucp_invalid("a worker, endpoint or parameter argument is NULL");
    return ucp_invalid("this call needs UCP_FEATURE_%s; add it to the features given to ucp_init",
                       names[__builtin_ctz(feature)]);
}

static ucs_status_t take_params(ucp_worker_t *worker, const ucp_worker_params_t *params)
{
    uint64_t given = params->field_mask;

    if (given & UCP_WORKER_PARAM_FIELD_THREAD_MODE)
        worker->thread_mode = params->thread_mode;
    if ((unsigned)worker->thread_mode > UCS_THREAD_MODE_MULTI)
        return ucp_invalid("ucp_worker_create: %d is no thread mode", (int)worker->thread_mode);
    worker->is_shared = worker->thread_mode == UCS_THREAD_MODE_MULTI;
    worker->quick_features = worker->is_shared || ucp_detects_devices ? 0 : worker->features;

    worker->am_alignment =
        given & UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT ? ucs_size_max(params->am_alignment, 1) : 1;
    if ((worker->am_alignment & (worker->am_alignment - 1)) ||
        worker->am_alignment > MAX_AM_ALIGNMENT)
        return ucp_invalid("ucp_worker_create: am_alignment must be a power of two, up to %zu",
                           MAX_AM_ALIGNMENT);
    if (given & UCP_WORKER_PARAM_FIELD_CLIENT_ID)
        worker->client_id = params->client_id;
    ucp_set_name(worker->name, given & UCP_WORKER_PARAM_FIELD_NAME ? params->name : NULL, worker);
    return UCS_OK;
}

static void init_parts(ucp_worker_t *worker, ucp_context_t *context)
{
    ucs_list_t *lists[] = {&worker->busy_conns,
                           &worker->probed,
                           &worker->conns,
                           &worker->idle_conns,
                           &worker->eps,
                           &worker->patient_eps,
                           &worker->dirty_eps,
                           &worker->stream_eps,
                           &worker->listeners,
                           &worker->relays,
                           &worker->cm_events,
                           &worker->cm_requests,
                           NULL};
    pthread_mutexattr_t recursive;

    worker->context = context;
    worker->features = (uint32_t)context->features;
    worker->wake_fd = worker->epoll_fd = worker->user_epoll_fd = -1;
    worker->identity = (ucp_identity_t){.id = ucs_random_id(),
                                        .secret = ucs_random_id(),
                                        .host = ucs_host_id(),
                                        .network = (uint32_t)ucs_network_namespace_id(),
                                        .features = ucs_wire_supported.features,
                                        .may_sleep = (context->features & UCP_FEATURE_WAKEUP) != 0};
    ucs_list_init_all(lists);
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&worker->lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    ucs_counters_open(&worker->counters);
    ucp_copy_engine_init(&worker->engine, &context->settings, &worker->counters);
    ucp_requests_init(worker);
    ucp_match_init(&worker->match);
    worker->budget.limit = ucp_budget_at_rest(worker);
}

static ucs_status_t open_lanes(ucp_worker_t *worker)
{
    const uct_worker_t self = {.worker = worker,
                               .events = &ucp_events,
                               .counters = &worker->counters,
                               .id = worker->identity.id,
                               .secret = worker->identity.secret,
                               .may_sleep = worker->identity.may_sleep,
                               .numa_node = ucs_topology_current_node()};

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        uct_transport_t *transport = worker->context->resources[i].transport;
        uct_iface_t *iface;

        if (transport == NULL)
            continue;

        /* UCS_ERR_NO_DEVICE is a transport that has said why it bows out. */
        ucs_status_t status = transport->ops.create_iface(transport, &self, &iface);
        if (status == UCS_OK) {
            ucp_lane_init(&worker->lanes[i], iface);
            worker->ifaces[worker->iface_count++] = iface;
        } else if (status != UCS_ERR_NO_DEVICE) {
            return status;
        }
    }
    return worker->iface_count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE;
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p)
{
    if (context == NULL || params == NULL || worker_p == NULL)
        return ucp_invalid("ucp_worker_create: no argument may be NULL");
    if (ucp_context_is_inherited(context))
        return ucp_invalid("a forked child cannot use its parent's context; call ucp_init");

    /* Whole lines, so that workers on different threads share none. */
    size_t size = ucs_round_up(sizeof(ucp_worker_t), 2 * UCS_CACHE_LINE);
    ucp_worker_t *worker = aligned_alloc(2 * UCS_CACHE_LINE, size);
    if (worker == NULL)
        return ucs_report_errno("create a worker");
    memset(worker, 0, size);
    init_parts(worker, context);

    ucs_status_t status = take_params(worker, params);
    if (status == UCS_OK)
        status = open_lanes(worker);
    if (status == UCS_OK)
        status = ucp_wakeup_init(worker, params);
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    ucp_inspect_add(worker);
    *worker_p = worker;
    return UCS_OK;
}

/* Whatever is still open or pending ends quietly, and no callback runs. */
void ucp_worker_destroy(ucp_worker_h worker)
{
    if (worker == NULL || ucp_context_is_inherited(worker->context))
        return;

    ucp_inspect_remove(worker);
    ucp_worker_enter(worker);
    ucp_cm_cleanup(worker);
    ucp_conns_end_all(worker);
    ucp_devices_drain(worker);
    ucp_eps_cleanup(worker);
    ucp_tag_cleanup(worker);
    ucp_am_cleanup(worker);
    ucp_copy_engine_cleanup(&worker->engine);
    ucp_messages_cleanup(worker);
    ucp_conns_cleanup(worker);
    for (unsigned i = 0; i < worker->iface_count; i++)
        worker->ifaces[i]->transport->ops.destroy_iface(worker->ifaces[i]);
    ucp_wakeup_cleanup(worker);
    ucp_requests_cleanup(worker);
    ucs_counters_close(&worker->counters);
    ucp_worker_leave(worker);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = worker->thread_mode;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
        attr->max_am_header = worker->features & UCP_FEATURE_AM ? UCP_MAX_AM_HEADER : 0;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME)
        memcpy(attr->name, worker->name, sizeof(attr->name));
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING)
        attr->max_debug_string = MAX_DEBUG_STRING;
    if (!(attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS))
        return UCS_OK;

    attr->address = calloc(1, ADDRESS_BLOCK);
    if (attr->address == NULL)
        return ucs_report_errno("pack an address");
    ucp_address_pack(worker,
                     (attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS) &&
                         (attr->address_flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY),
                     attr->address);
    attr->address_length = ucp_packed_length(attr->address);
    return UCS_OK;
}

void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address)
{
    free(address);
}

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr)
{
    ucp_identity_t identity;
    ucs_status_t status =
        ucp_packed_open(address, SIZE_MAX, UCP_PACKED_ADDRESS, &identity, sizeof(identity));

    if (status == UCS_OK && (attr->field_mask & UCP_WORKER_ADDRESS_ATTR_FIELD_UID))
        attr->worker_uid = identity.id;
    return status;
}

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream)
{
    char address[UCP_PACKED_MAX];

    ucp_address_pack(worker, false, address);
    fprintf(stream, "#\n# UCP worker '%s'\n#\n", worker->name);
    fprintf(stream, "#                      id: %016" PRIx64 "\n", worker->identity.id);
    fprintf(stream, "#                 address: %zu bytes\n", ucp_packed_length(address));
    fputs("#              transports:", stream);
    for (unsigned i = 0; i < worker->iface_count; i++)
        fprintf(stream, " %s", worker->ifaces[i]->transport->ops.name);
    fputs("\n#\n", stream);
}

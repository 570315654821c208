#include <ucp/conn/lanes.h>

#include <ucp/conn/conn.h>
#include <ucs/sys/topology.h>
#include <uct/device/queue.h>

static void init_lane(ucp_lane_t *lane, unsigned index, uct_iface_t *iface)
{
    const uct_sizes_t *sizes = &iface->transport->sizes;
    const ucs_settings_t *settings = iface->transport->settings;
    size_t wanted = (iface->transport->ops.caps & UCT_CAP_NETWORK) ? settings->rndv_thresh_network
                                                                   : settings->rndv_thresh;
    size_t rendezvous = wanted == UCS_SIZE_AUTO ? sizes->rendezvous : ucs_size_max(wanted, 1);

    /* Past one small staging buffer, a copy between devices is better than two through the host. */
    bool is_local = (iface->transport->ops.caps & UCT_CAP_LOCAL);
    size_t device_rendezvous =
        is_local && wanted == UCS_SIZE_AUTO ? UCT_SMALL_STAGE_SIZE : rendezvous;
    bool has_schemes = iface->transport->ops.split != NULL && iface->transport->bulk_name != NULL;
    size_t chosen = has_schemes ? UCP_MIN_CHOSEN : SIZE_MAX;

    *lane = (ucp_lane_t){.iface = iface,
                         .ops = &iface->transport->ops,
                         .index = (uint8_t)index,
                         .thresholds = {.whole = ucs_size_min(sizes->whole_message + 1, rendezvous),
                                        .rendezvous = rendezvous,
                                        .device_rendezvous = device_rendezvous,
                                        .chosen = chosen,
                                        .loan = wanted == UCS_SIZE_AUTO ? chosen : SIZE_MAX,
                                        .bulk_rma = sizes->bulk_rma,
                                        .min_fragment = sizes->min_fragment,
                                        .max_fragment = sizes->max_fragment}};
}

ucs_status_t ucp_lanes_open(ucp_lanes_t *lanes, ucp_worker_t *worker, const uct_events_t *events)
{
    uint32_t unwanted = worker->context->settings.failover ? 0 : UCS_WIRE_MULTILINK;
    bool encrypts = worker->context->settings.encrypt;

    if (encrypts && ucs_key_generate(&lanes->key) != UCS_OK)
        return UCS_ERR_IO_ERROR;
    lanes->identity = (ucp_identity_t){.id = ucs_random_id(),
                                       .secret = ucs_random_id(),
                                       .host = ucs_host_id(),
                                       .network = (uint32_t)ucs_network_namespace_id(),
                                       .features = ucs_wire_supported.features & ~unwanted,
                                       .may_sleep = (worker->features & UCP_FEATURE_WAKEUP) != 0};

    const uct_worker_t self = {.worker = worker,
                               .events = events,
                               .counters = &worker->counters,
                               .id = lanes->identity.id,
                               .secret = lanes->identity.secret,
                               .features = lanes->identity.features,
                               .may_sleep = lanes->identity.may_sleep ||
                                            ucp_context_has_progress_thread(worker->context),
                               .rechecks = !lanes->identity.may_sleep,
                               .guard = &worker->guard,
                               .key = encrypts ? &lanes->key : NULL,
                               .numa_node = ucs_topology_current_node()};

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        uct_transport_t *transport = worker->context->resources[i].transport;
        uct_iface_t *iface;

        if (transport == NULL)
            continue;

        /* UCS_ERR_NO_DEVICE is a transport that has said why it bows out. */
        ucs_status_t status = transport->ops.create_iface(transport, &self, &iface);
        if (status == UCS_OK) {
            init_lane(&lanes->lanes[i], i, iface);
            lanes->ifaces[lanes->iface_count++] = iface;
        } else if (status != UCS_ERR_NO_DEVICE) {
            return status;
        }
    }
    return lanes->iface_count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE;
}

void ucp_lanes_close(ucp_lanes_t *lanes)
{
    for (unsigned i = 0; i < lanes->iface_count; i++)
        lanes->ifaces[i]->transport->ops.destroy_iface(lanes->ifaces[i]);
}

void ucp_reasons_add(ucp_reasons_t *reasons, const char *lane, const char *why)
{
    size_t used = reasons == NULL ? 0 : strlen(reasons->text);

    if (reasons != NULL)
        snprintf(reasons->text + used, sizeof(reasons->text) - used, "%s%s: %s",
                 used > 0 ? "; " : "", lane, why);
}

/* Whether both workers have a transport that comes after the one at this index. */
static bool has_later_lane(const ucp_worker_t *worker, const void *address, size_t index)
{
    const ucp_lane_t *lanes = ucp_conns(worker)->lanes.lanes;
    size_t length;

    while (++index < worker->context->resource_count) {
        if (lanes[index].iface != NULL &&
            ucp_packed_section(address, lanes[index].ops->wire_id, &length) != NULL)
            return true;
    }
    return false;
}

ucp_lane_t *ucp_lane_choose(ucp_worker_t *worker, const void *address, size_t first,
                            uct_peer_t *peer, ucp_reasons_t *reasons)
{
    const ucp_identity_t *theirs = ucp_address_identity(address);
    const ucp_identity_t *ours = &ucp_conns(worker)->lanes.identity;
    ucs_wire_range_t range = ucp_packed_range(address);
    size_t key_length = 0;
    const ucs_key_t *key = ucp_packed_section(address, UCP_SECTION_KEY, &key_length);

    range.features = theirs->features & ours->features;
    ucs_wire_agree(&range, &peer->wire);
    peer->id = theirs->id;
    peer->secret = theirs->secret;
    peer->key = key_length >= sizeof(*key) ? key : NULL;
    peer->may_sleep = theirs->may_sleep;
    peer->same_host = theirs->host == ours->host;
    /* Without /proc the namespace is unknown, and connecting will tell. */
    peer->same_network = peer->same_host && (theirs->network == ours->network ||
                                             theirs->network == 0 || ours->network == 0);

    for (size_t i = first; i < worker->context->resource_count; i++) {
        const ucp_resource_t *resource = &worker->context->resources[i];
        ucp_lane_t *lane = &ucp_conns(worker)->lanes.lanes[i];
        char why[UCT_MAX_WHY];

        if (lane->iface == NULL) {
            ucp_reasons_add(reasons, resource->name, resource->absence);
            continue;
        }
        if (!(lane->ops->caps & UCT_CAP_LOCAL) &&
            (peer->key != NULL) != worker->context->settings.encrypt) {
            ucp_reasons_add(reasons, resource->name,
                            peer->key != NULL
                                ? "it encrypts, and this process does not; set UCX_ENCRYPT=y here"
                                : "it does not encrypt; set UCX_ENCRYPT=y there too");
            continue;
        }
        peer->address = ucp_packed_section(address, lane->ops->wire_id, &peer->address_length);
        peer->has_fallback = has_later_lane(worker, address, i);
        if (peer->address != NULL && lane->ops->reaches(lane->iface, peer, why))
            return lane;
        ucp_reasons_add(reasons, resource->name,
                        peer->address != NULL
                            ? why
                            : "not in its address; check its UCX_TLS and UCX_NET_DEVICES");
    }
    return NULL;
}

void ucp_lane_print_row(const ucp_lane_t *lane, const ucp_printer_t *to, ucs_memory_type_t source,
                        ucs_memory_type_t target, ucp_lane_row_t row)
{
    char last[24] = "inf";
    char line[256];

    if (row.from >= row.end)
        return;
    if (row.end != SIZE_MAX)
        snprintf(last, sizeof(last), "%zu", row.end - 1);
    snprintf(line, sizeof(line), "%-8s | %-8s | %s to %s | %7zu..%-7s | %s%s%s", lane->ops->name,
             row.operations, ucs_memory_type_names[source], ucs_memory_type_names[target], row.from,
             last, row.protocol, row.detail != NULL ? row.joiner : "",
             row.detail != NULL ? row.detail : "");
    to->print(line, to->arg);
}

void ucp_lane_explain(const ucp_lane_t *lane, const ucp_printer_t *to)
{
    const ucp_worker_t *worker = lane->iface->worker.worker;

    UCP_PARTS_CALL(worker->context, explain, lane, to);
}

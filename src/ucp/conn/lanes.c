#include <ucp/conn/lanes.h>

#include <ucp/base/worker.h>
#include <ucp/gpu/gpu.h>

void ucp_address_pack(const ucp_worker_t *worker, bool network_only, void *packed)
{
    ucp_packed_start(packed, UCP_PACKED_ADDRESS, &worker->identity, sizeof(worker->identity));
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        const ucp_lane_t *lane = &worker->lanes[i];

        if (lane->iface != NULL && ((lane->ops->caps & UCT_CAP_NETWORK) || !network_only))
            ucp_packed_add_section(packed, lane->ops->wire_id, lane->iface->address,
                                   lane->iface->address_length);
    }
}

void ucp_lane_init(ucp_lane_t *lane, uct_iface_t *iface)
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

    *lane = (ucp_lane_t){.iface = iface,
                         .ops = &iface->transport->ops,
                         .thresholds = {.whole = ucs_size_min(sizes->whole_message + 1, rendezvous),
                                        .rendezvous = rendezvous,
                                        .device_rendezvous = device_rendezvous,
                                        .bulk_rma = sizes->bulk_rma,
                                        .min_fragment = sizes->min_fragment,
                                        .max_fragment = sizes->max_fragment}};
}

void ucp_reasons_add(ucp_reasons_t *reasons, const char *lane, const char *why)
{
    size_t used = reasons == NULL ? 0 : strlen(reasons->text);

    if (reasons != NULL)
        snprintf(reasons->text + used, sizeof(reasons->text) - used, "%s%s: %s",
                 used > 0 ? "; " : "", lane, why);
}

ucp_lane_t *ucp_lane_choose(ucp_worker_t *worker, const void *address, size_t first,
                            uct_peer_t *peer, ucp_reasons_t *reasons)
{
    const ucp_identity_t *theirs = ucp_address_identity(address);
    const ucp_identity_t *ours = &worker->identity;
    ucs_wire_range_t range = ucp_packed_range(address);

    range.features = theirs->features;
    ucs_wire_agree(&range, &peer->wire);
    peer->id = theirs->id;
    peer->secret = theirs->secret;
    peer->may_sleep = theirs->may_sleep;
    peer->same_host = theirs->host == ours->host;
    /* Without /proc the namespace is unknown, and connecting will tell. */
    peer->same_network = peer->same_host && (theirs->network == ours->network ||
                                             theirs->network == 0 || ours->network == 0);

    for (size_t i = first; i < worker->context->resource_count; i++) {
        const ucp_resource_t *resource = &worker->context->resources[i];
        ucp_lane_t *lane = &worker->lanes[i];
        char why[UCT_MAX_WHY];

        if (lane->iface == NULL) {
            ucp_reasons_add(reasons, resource->name, resource->absence);
            continue;
        }
        peer->address = ucp_packed_section(address, lane->ops->wire_id, &peer->address_length);
        if (peer->address != NULL && lane->ops->reaches(lane->iface, peer, why))
            return lane;
        ucp_reasons_add(reasons, resource->name,
                        peer->address != NULL
                            ? why
                            : "not in its address; check its UCX_TLS and UCX_NET_DEVICES");
    }
    return NULL;
}

typedef struct {
    const ucp_lane_t *lane;
    void (*print)(const char *line, void *arg);
    void *arg;
} explainer_t;

static void explain_range(const explainer_t *to, const char *operations, size_t from, size_t end,
                          const char *protocol, const char *bulk_lane)
{
    char last[24] = "inf";
    char line[200];

    if (from >= end)
        return;
    if (end != SIZE_MAX)
        snprintf(last, sizeof(last), "%zu", end - 1);
    snprintf(line, sizeof(line), "%-8s | %-8s | host to host | %7zu..%-7s | %s%s%s",
             to->lane->ops->name, operations, from, last, protocol,
             bulk_lane != NULL ? ", or by " : "", bulk_lane != NULL ? bulk_lane : "");
    to->print(line, to->arg);
}

void ucp_lane_explain(const ucp_lane_t *lane, void (*print)(const char *line, void *arg), void *arg)
{
    const ucp_thresholds_t *at = &lane->thresholds;
    const explainer_t to = {lane, print, arg};
    const char *bulk = lane->iface->transport->bulk_name;
    size_t bulk_rma = bulk != NULL ? at->bulk_rma : SIZE_MAX;

    explain_range(&to, "tag, am", 0, at->whole, "eager, one message", NULL);
    explain_range(&to, "tag, am", at->whole, at->rendezvous, "eager, in fragments", NULL);
    explain_range(&to, "tag, am", at->rendezvous, SIZE_MAX, "rendezvous, in fragments", bulk);
    explain_range(&to, "stream", 0, SIZE_MAX, "eager, in fragments", NULL);
    explain_range(&to, "put, get", 0, bulk_rma, "by message", NULL);
    explain_range(&to, "put, get", bulk_rma, SIZE_MAX, bulk, "message");
    if (lane->ops->mappings != NULL)
        explain_range(&to, "put, get", 0, SIZE_MAX, "direct, to memory from ucp_mem_map", NULL);
    ucp_devices_explain(lane, print, arg);
}

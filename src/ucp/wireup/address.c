#include <ucp/wireup/address.h>

#include <ucp/conn/conn.h>

#include <inttypes.h>

void ucp_address_pack(const ucp_worker_t *worker, bool network_only, void *packed)
{
    ucp_packed_start(packed, UCP_PACKED_ADDRESS, &ucp_conns(worker)->lanes.identity,
                     sizeof(ucp_identity_t));
    if (worker->context->settings.encrypt)
        ucp_packed_add_section(packed, UCP_SECTION_KEY, &ucp_conns(worker)->lanes.key,
                               sizeof(ucs_key_t));
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        const ucp_lane_t *lane = &ucp_conns(worker)->lanes.lanes[i];

        if (lane->iface != NULL && ((lane->ops->caps & UCT_CAP_NETWORK) || !network_only))
            ucp_packed_add_section(packed, lane->ops->wire_id, lane->iface->address,
                                   lane->iface->address_length);
    }
}

ucs_status_t ucp_address_check(ucp_worker_t *worker, const void *address, size_t limit)
{
    ucp_identity_t identity;
    ucp_reasons_t reasons;
    uct_peer_t peer;
    ucs_status_t status =
        ucp_packed_open(address, limit, UCP_PACKED_ADDRESS, &identity, sizeof(identity));

    if (status != UCS_OK || ucp_lane_choose(worker, address, 0, &peer, NULL) != NULL)
        return status;
    reasons.text[0] = '\0';
    ucp_lane_choose(worker, address, 0, &peer, &reasons);
    ucs_log(UCS_LOG_LEVEL_ERROR, "worker %016" PRIx64 " is unreachable; %s", identity.id,
            reasons.text);
    return UCS_ERR_UNREACHABLE;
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

#include <ucp/rma/rkey.h>

#include <ucp/conn/ep.h>
#include <ucs/sys/fd.h>

#include <inttypes.h>
#include <stdlib.h>

/* The region of a key, as the endpoint's transport sees it from here; or NULL. */
static uct_mapping_t *attach(ucp_ep_t *ep, const struct ucp_rkey *rkey)
{
    const ucp_lane_t *lane = ucp_ep_lane(ep);
    uct_mapping_t *mapping;
    uct_key_t key;

    if (lane == NULL || lane->ops->mappings == NULL || ucp_ep_connect(ep) != UCS_OK ||
        ep->conn->link == NULL || ep->conn->lane->ops->mappings == NULL)
        return NULL;

    const uct_transport_ops_t *ops = ep->conn->lane->ops;
    bool is_host = rkey->memory_type == UCS_MEMORY_TYPE_HOST;
    if (!ucp_key_section(rkey->packed, is_host ? ops->wire_id : ucp_watch_section(ops), &key) ||
        ops->mappings->attach(ep->conn->link, &key, &mapping) != UCS_OK)
        return NULL;

    const uct_region_t *region = &mapping->region;
    if ((mapping->base != NULL) == is_host && region->id == rkey->id &&
        region->address == rkey->address && region->length == rkey->length &&
        region->access == rkey->access)
        return mapping;
    mapping->release(mapping);
    return NULL;
}

/* Where the memory can be mapped here, accesses need no message. */
static void try_to_attach(ucp_ep_t *ep, struct ucp_rkey *rkey, bool is_allocated)
{
    size_t length;

    if (ep->peer == NULL)
        return;
    if (rkey->memory_type != UCS_MEMORY_TYPE_HOST) {
        if (ucp_packed_section(rkey->packed, UCP_SECTION_DEVICE, &length) != NULL &&
            length >= sizeof(uct_share_key_t))
            rkey->watched = attach(ep, rkey);
    } else if (is_allocated || ep->peer->id == ucp_conns(ep->worker)->lanes.identity.id) {
        rkey->mapping = attach(ep, rkey);
    }
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p)
{
    ucp_key_header_t header;

    if (ep == NULL || rkey_p == NULL)
        return ucp_invalid("ucp_ep_rkey_unpack: no argument may be NULL");

    ucs_status_t status =
        ucp_packed_open(rkey_buffer, SIZE_MAX, UCP_PACKED_RKEY, &header, sizeof(header));
    if (status != UCS_OK)
        return status;

    struct ucp_rkey *rkey = malloc(sizeof(*rkey) + ucp_packed_length(rkey_buffer));
    if (rkey == NULL)
        return ucs_report_errno("unpack a key");
    *rkey = (struct ucp_rkey){.id = header.id,
                              .address = header.address,
                              .length = header.length,
                              .access = header.access,
                              .memory_type = (ucs_memory_type_t)header.memory_type,
                              .holders = 1};
    memcpy(rkey->packed, rkey_buffer, ucp_packed_length(rkey_buffer));

    ep->worker->context->expect_rma();
    ucp_worker_enter(ep->worker);
    try_to_attach(ep, rkey, header.is_allocated);
    ucp_worker_leave(ep->worker);
    *rkey_p = rkey;
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    if (rkey == NULL || --rkey->holders > 0)
        return;
    if (rkey->mapping != NULL)
        rkey->mapping->release(rkey->mapping);
    if (rkey->watched != NULL)
        rkey->watched->release(rkey->watched);
    free(rkey);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p)
{
    if (rkey->mapping == NULL)
        return UCS_ERR_UNREACHABLE;
    if (!ucs_range_contains(rkey->address, rkey->length, raddr, 1) ||
        !uct_mapping_is_live(rkey->mapping))
        return UCS_ERR_INVALID_ADDR;
    *addr_p = ucp_rkey_local(rkey, raddr);
    return UCS_OK;
}

ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result)
{
    if (rkey1 == NULL || rkey2 == NULL || params == NULL || params->field_mask != 0 ||
        result == NULL)
        return ucp_invalid("ucp_rkey_compare: give two keys, a result, and an empty field mask");
    *result = (rkey1->id > rkey2->id) - (rkey1->id < rkey2->id);
    return UCS_OK;
}

ucs_status_t ucp_rkey_refuse(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                             unsigned access)
{
    if (rkey == NULL)
        return ucp_invalid("a remote access needs a key");
    if (!ucs_range_contains(rkey->address, rkey->length, address, length))
        ucp_invalid("%zu bytes at 0x%" PRIx64 " lie outside the key's %" PRIu64
                    " bytes at 0x%" PRIx64,
                    length, address, rkey->length, rkey->address);
    else if ((rkey->access & access) != access)
        ucp_invalid("the memory was mapped without UCP_MEM_MAP_PROT_REMOTE_%s",
                    access & ~rkey->access & UCT_ACCESS_WRITE ? "WRITE" : "READ");
    else
        ucp_invalid("the memory of this key has been unmapped");
    return UCS_ERR_INVALID_ADDR;
}

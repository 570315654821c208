/* Unpacked keys. */
#ifndef UCP_RMA_RKEY_H
#define UCP_RMA_RKEY_H

#include <ucp/base/memory.h>

struct ucp_rkey {
    uint64_t id; /* of the peer's region */
    uint64_t address;
    uint64_t length;
    unsigned access;
    ucs_memory_type_t memory_type;
    uct_mapping_t *mapping; /* if it is mapped here */
    uct_mapping_t *watched; /* for device memory that can be imported: whether it still exists */
    atomic_uint holders;    /* the application, and its batches (device.c) */
    uint8_t packed[];
};

static UCS_F_ALWAYS_INLINE bool ucp_rkey_allows(const struct ucp_rkey *rkey, uint64_t address,
                                                size_t length, unsigned access)
{
    return rkey != NULL && ucs_range_contains(rkey->address, rkey->length, address, length) &&
           (rkey->access & access) == access &&
           (rkey->mapping == NULL || uct_mapping_is_live(rkey->mapping));
}

/* Logs why ucp_rkey_allows was false, and returns the status. */
ucs_status_t ucp_rkey_refuse(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                             unsigned access) __attribute__((cold));

static UCS_F_ALWAYS_INLINE ucs_status_t ucp_rkey_check(const struct ucp_rkey *rkey,
                                                       uint64_t address, size_t length,
                                                       unsigned access)
{
    return ucs_likely(ucp_rkey_allows(rkey, address, length, access))
               ? UCS_OK
               : ucp_rkey_refuse(rkey, address, length, access);
}

/* Where a checked remote address lies here, for a key with a mapping. */
static inline void *ucp_rkey_local(const struct ucp_rkey *rkey, uint64_t address)
{
    return (char *)rkey->mapping->base + (address - rkey->address);
}

#endif

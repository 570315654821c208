/* Mapped memory, and the keys by which peers name it. */
#ifndef UCP_BASE_MEMORY_H
#define UCP_BASE_MEMORY_H

#include <ucp/base/context.h>
#include <ucp/base/packed.h>
#include <uct/device/domain.h>

struct ucp_mem {
    uct_region_t region; /* its id is 0 if it is empty */
    ucp_context_t *context;
    uct_mapping_t *imported; /* another process's memory, which `region` then describes; or NULL */
    uct_memory_t memory; /* its true type; the region calls all that the CPU can use host memory */
    uct_allocation_t allocation; /* of device memory */
    ucs_list_t link;
    struct {
        bool exists;
        void *handle;
        uct_key_t key;
    } registrations[]; /* one for each of the context's resources */
};

/* The fixed part of a packed key. */
typedef struct UCS_S_PACKED {
    uint64_t id;
    uint64_t address;
    uint64_t length;
    uint8_t access;
    uint8_t memory_type;
    uint8_t is_allocated;
} ucp_key_header_t;

struct ucp_rkey {
    uint64_t id;
    uint64_t address;
    uint64_t length;
    unsigned access;
    ucs_memory_type_t memory_type;
    uct_mapping_t *mapping; /* if it is mapped here */
    uint8_t packed[];
};

void ucp_mem_unmap_all(ucp_context_t *context);

/* The part of a key that a transport packed. False if there is none. */
bool ucp_key_section(const void *packed, uint8_t wire_id, uct_key_t *key);

/* Logs why an access is refused, and returns the status. */
ucs_status_t ucp_rkey_refuse(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                             unsigned access) __attribute__((cold));

static UCS_F_ALWAYS_INLINE bool ucp_rkey_allows(const struct ucp_rkey *rkey, uint64_t address,
                                                size_t length, unsigned access)
{
    return rkey != NULL && ucs_range_contains(rkey->address, rkey->length, address, length) &&
           (rkey->access & access) == access &&
           (rkey->mapping == NULL || uct_mapping_is_live(rkey->mapping));
}

static UCS_F_ALWAYS_INLINE ucs_status_t ucp_rkey_check(const struct ucp_rkey *rkey,
                                                       uint64_t address, size_t length,
                                                       unsigned access)
{
    return ucs_likely(ucp_rkey_allows(rkey, address, length, access))
               ? UCS_OK
               : ucp_rkey_refuse(rkey, address, length, access);
}

/* For a key with a mapping, and an address that was checked. */
static inline void *ucp_rkey_local(const struct ucp_rkey *rkey, uint64_t address)
{
    return (char *)rkey->mapping->base + (address - rkey->address);
}

#endif

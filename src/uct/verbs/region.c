/*
 * Registers what ucp_mem_map maps, and lends those keys to transfers from or to any slice of it.
 * The slice is found by its address, so it makes no difference whether the call had the handle.
 */
#include <uct/verbs/memory.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/topology.h>

#include <stdlib.h>
#include <string.h>

/* Regions may overlap, so the one that holds a slice need not be the last to start before it. */
#define MAX_SEARCHED 8

/* How many regions start at or before an address. */
static size_t count_up_to(const verbs_regions_t *regions, const void *address)
{
    size_t low = 0;

    for (size_t high = regions->count; low < high;) {
        size_t middle = low + (high - low) / 2;

        if ((uintptr_t)regions->by_address[middle]->address <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* For want of memory it stays out, and its slices are registered as any memory is. */
static void add(verbs_regions_t *regions, verbs_registration_t *region)
{
    pthread_rwlock_wrlock(&regions->lock);
    void *larger = realloc((void *)regions->by_address, (regions->count + 1) * sizeof(void *));
    if (larger != NULL) {
        regions->by_address = larger;

        size_t at = count_up_to(regions, region->address);

        memmove((void *)&regions->by_address[at + 1], (void *)&regions->by_address[at],
                (regions->count++ - at) * sizeof(void *));
        regions->by_address[at] = region;
    }
    pthread_rwlock_unlock(&regions->lock);
}

static void take_out(verbs_regions_t *regions, const verbs_registration_t *region)
{
    pthread_rwlock_wrlock(&regions->lock);
    for (size_t at = count_up_to(regions, region->address);
         at-- > 0 && regions->by_address[at]->address == region->address;) {
        if (regions->by_address[at] == region) {
            memmove((void *)&regions->by_address[at], (void *)&regions->by_address[at + 1],
                    (--regions->count - at) * sizeof(void *));
            break;
        }
    }
    pthread_rwlock_unlock(&regions->lock);
}

/* 0 for host memory, and where the GPU's driver has no ids. */
static uint64_t identity_of(const uct_memory_t *memory, const void *address, size_t length)
{
    uint64_t id;

    return memory->domain != NULL && verbs_allocation_id(memory, address, length, &id) ? id : 0;
}

static verbs_registration_t *slice_of(const verbs_registration_t *region, const void *address,
                                      size_t length, unsigned access)
{
    verbs_registration_t *slice = malloc(sizeof(*slice));

    if (slice == NULL)
        return NULL;
    *slice = (verbs_registration_t){.address = (void *)address,
                                    .length = length,
                                    .access = access,
                                    .memory = region->memory,
                                    .ranking = region->ranking,
                                    .keyed_by = region->keyed_by,
                                    .is_borrowed = true,
                                    .users = 1};
    memcpy(slice->keys, region->keys, sizeof(slice->keys));
    ucs_list_init(&slice->link);
    return slice;
}

verbs_registration_t *verbs_region_lend(verbs_transport_t *transport, const void *address,
                                        size_t length, unsigned access, const uct_memory_t *memory)
{
    verbs_regions_t *regions = &transport->regions;
    verbs_registration_t *slice = NULL;

    if (regions->count == 0)
        return NULL;

    uint64_t identity = identity_of(memory, address, length);
    pthread_rwlock_rdlock(&regions->lock);
    size_t end = count_up_to(regions, address);
    for (size_t at = end; slice == NULL && at-- > 0 && end - at <= MAX_SEARCHED;) {
        const verbs_registration_t *region = regions->by_address[at];

        if (ucs_range_contains((uintptr_t)region->address, region->length, (uintptr_t)address,
                               length) &&
            (region->access & access) == access && region->identity == identity)
            slice = slice_of(region, address, length, access);
    }
    pthread_rwlock_unlock(&regions->lock);
    return slice;
}

ucs_status_t verbs_register_region(uct_transport_t *base, const uct_region_t *region,
                                   uct_key_t *key, void **handle)
{
    verbs_transport_t *transport = (verbs_transport_t *)base;
    const void *address = (const void *)(uintptr_t)region->address;
    unsigned access = 0;
    uct_memory_t memory;

    if (region->access & UCT_ACCESS_READ)
        access |= IBV_ACCESS_REMOTE_READ;
    if (region->access & UCT_ACCESS_WRITE)
        access |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
    /* Nothing is pinned that no RDMA would ever reach. */
    if (access == 0 || region->length < base->sizes.bulk_rma || base->bulk_name == NULL ||
        uct_memory_detect(address, (ucs_memory_type_t)region->memory_type, &memory) != UCS_OK ||
        !verbs_may_register(base->settings, &memory))
        return UCS_ERR_UNSUPPORTED;

    verbs_registration_t *registration = verbs_registration_create(
        transport, address, region->length, access, &memory, ucs_topology_current_node());
    if (registration == NULL)
        return UCS_ERR_NO_MEMORY;

    ucs_status_t status = verbs_key_make(transport, registration, region->length,
                                         &registration->ranking, NULL, 0, key);
    if (status != UCS_OK) {
        verbs_registration_put(registration);
        return status;
    }
    registration->identity = identity_of(&memory, address, region->length);
    add(&transport->regions, registration);
    *handle = registration;
    return UCS_OK;
}

void verbs_deregister_region(uct_transport_t *base, void *handle)
{
    verbs_regions_t *regions = &((verbs_transport_t *)base)->regions;

    take_out(regions, handle);
    verbs_registration_put(handle);
    regions->ended++;
}

/*
 * Reaching a local peer's memory without its help: through a mapping where the library allocated
 * it, and else by cross-memory attach, where the kernel allows that.
 */
#include <uct/shm/shm.h>

#include <ucs/sys/copy.h>

/* The kernel pins each range by itself. Below this, two copies on two cores are quicker. */
#define MIN_MEAN_RUN (2 * UCS_KIB)

/* Checks an access to a region against the peer's own table. *mapped is NULL outside the heap. */
static ucs_status_t locate(shm_link_t *link, const shm_key_t *where, size_t length, bool write,
                           char **mapped)
{
    const shm_peer_heap_t *heap = &link->process->heap;
    const uct_mapping_t *mapping = NULL;
    uint64_t address = where->address;
    ucs_status_t status;
    uct_region_t region;

    if (!uct_link_has_feature(&link->base, UCS_WIRE_ATTACH))
        return UCS_ERR_UNSUPPORTED;
    if (heap->table == NULL && (status = shm_cached_mapping(link, where, &mapping)) != UCS_OK)
        return status;
    if (!uct_region_table_find(heap->table, where->region, &region) ||
        !(region.access & (write ? UCT_ACCESS_WRITE : UCT_ACCESS_READ)) ||
        region.memory_type != UCS_MEMORY_TYPE_HOST)
        return UCS_ERR_INVALID_ADDR;
    if (region.heap_offset != 0 && shm_cached_mapping(link, where, &mapping) == UCS_OK)
        region = mapping->region;
    if (!ucs_range_contains(region.address, region.length, address, length))
        return UCS_ERR_INVALID_ADDR;
    *mapped = mapping != NULL && mapping->base != NULL
                  ? (char *)mapping->base + (address - region.address)
                  : NULL;
    return UCS_OK;
}

ucs_status_t shm_copy(shm_link_t *link, const shm_key_t *where, void *local, size_t length,
                      bool write, uct_completion_t *completion)
{
    ucs_status_t status = UCS_OK;
    char *mapped = NULL;

    if (where->region != 0)
        status = locate(link, where, length, write, &mapped);
    if (status != UCS_OK)
        return status;

    if (mapped != NULL)
        ucs_copy(write ? mapped : local, write ? local : mapped, length);
    else if (!shm_cma_is_allowed(link->base.iface->transport))
        status = UCS_ERR_UNSUPPORTED;
    else if (where->epoch == 0 && where->region != 0)
        status = shm_cma_share_copy(
            link, where,
            &(uct_batch_t){NULL, &(uct_run_t){local, 0, length}, 1, length, .writes = write},
            completion);
    else
        status = shm_cma_copy(link->process, where->address, local, length, write);
    if (status != UCS_OK && status != UCS_INPROGRESS)
        return status;
    if (shm_is_withdrawn(link, where))
        return UCS_ERR_CANCELED;
    ucs_count(link->base.iface->worker.counters,
              mapped != NULL ? UCS_COUNTER_MAPPED_BYTES : UCS_COUNTER_CMA_BYTES, length);
    return status;
}

static ucs_status_t transfer(shm_link_t *link, const uct_key_t *key, size_t offset, void *local,
                             size_t length, ucs_memory_type_t type, bool write,
                             uct_completion_t *completion)
{
    shm_key_t where;

    if (!uct_key_unpack(key, &where, sizeof(where)) || type != UCS_MEMORY_TYPE_HOST)
        return UCS_ERR_UNSUPPORTED;
    where.address += offset;
    return shm_copy(link, &where, local, length, write, completion);
}

ucs_status_t shm_read(uct_link_t *link, const uct_key_t *key, size_t offset, void *to,
                      size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    shm_segments_key_t list;

    if (uct_key_unpack(key, &list, sizeof(list)) && offset == 0 && type == UCS_MEMORY_TYPE_HOST)
        return shm_read_segments((shm_link_t *)link, &list, to, length);
    return transfer((shm_link_t *)link, key, offset, to, length, type, false, completion);
}

ucs_status_t shm_write(uct_link_t *link, const uct_key_t *key, size_t offset, const void *from,
                       size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    return transfer((shm_link_t *)link, key, offset, (void *)from, length, type, true, completion);
}

ucs_status_t shm_transfer_batch(uct_link_t *base, const uct_batch_t *batch,
                                uct_completion_t *completion)
{
    shm_link_t *link = (shm_link_t *)base;
    size_t end = 0;
    shm_key_t where;
    char *mapped;

    if (batch->length / batch->count < MIN_MEAN_RUN)
        return UCS_ERR_BUSY;
    if (!uct_key_unpack(batch->key, &where, sizeof(where)) || where.region == 0 ||
        !shm_cma_is_allowed(base->iface->transport))
        return UCS_ERR_UNSUPPORTED;
    for (const uct_run_t *run = batch->runs; run < batch->runs + batch->count; run++)
        end = ucs_size_max(end, run->offset + run->length);

    ucs_status_t status = locate(link, &where, end, batch->writes, &mapped);
    if (status == UCS_OK)
        status = shm_cma_share_copy(link, &where, batch, completion);
    if (status == UCS_OK || status == UCS_INPROGRESS)
        ucs_count(base->iface->worker.counters, UCS_COUNTER_CMA_BYTES, batch->length);
    return status;
}

uct_read_rank_t shm_rank_read(uct_link_t *link, const uct_key_t *key)
{
    shm_key_t where;

    if (key->length == sizeof(shm_segments_key_t))
        return shm_cma_is_allowed(link->iface->transport) && ((shm_link_t *)link)->process->pid != 0
                   ? UCT_READ_FASTER
                   : UCT_READ_IMPOSSIBLE;
    if (!uct_key_unpack(key, &where, sizeof(where)) || where.epoch == 0)
        return UCT_READ_IMPOSSIBLE;
    if (where.region != 0)
        return UCT_READ_FASTER;
    return shm_cma_is_allowed(link->iface->transport) &&
                   shm_cma_is_possible(((shm_link_t *)link)->process)
               ? UCT_READ_MEASURED
               : UCT_READ_IMPOSSIBLE;
}

shm_key_t shm_buffer_key(const shm_link_t *link, const void *address, uint64_t region)
{
    int heap_fd =
        region != 0 && uct_link_has_feature(&link->base, UCS_WIRE_ATTACH) ? uct_heap_fd() : -1;

    return (shm_key_t){(uintptr_t)address, heap_fd >= 0 ? region : 0, shm_epoch(link->out),
                       heap_fd};
}

ucs_status_t shm_register_buffer(uct_link_t *link, const void *address, size_t length,
                                 ucs_memory_type_t type, uct_key_t *key, void **handle)
{
    shm_key_t where =
        shm_buffer_key((shm_link_t *)link, address, uct_region_holding(address, length));

    *handle = NULL;
    if (type != UCS_MEMORY_TYPE_HOST ||
        (where.region == 0 && !shm_cma_is_allowed(link->iface->transport)))
        return UCS_ERR_UNSUPPORTED;
    return uct_key_pack(&where, sizeof(where), key);
}

void shm_lend(uct_link_t *link, const void *address, size_t length, uct_key_t *key)
{
    shm_key_t where =
        shm_buffer_key((shm_link_t *)link, address, uct_region_holding(address, length));

    where.epoch = shm_loan_epoch(((shm_link_t *)link)->out);
    uct_key_pack(&where, sizeof(where), key);
}

void shm_recall(uct_link_t *link)
{
    ((shm_link_t *)link)->out->recalls++;
    atomic_thread_fence(memory_order_seq_cst);
}

void shm_revoke(uct_link_t *link)
{
    ((shm_link_t *)link)->out->revocations++;
    atomic_thread_fence(memory_order_seq_cst);
}

uint64_t shm_revocations(uct_link_t *link, bool of_peer)
{
    return (of_peer ? ((shm_link_t *)link)->in : ((shm_link_t *)link)->out)->revocations;
}

ucs_status_t shm_register_region(uct_transport_t *transport, const uct_region_t *region,
                                 uct_key_t *key, void **handle)
{
    return uct_key_pack(&(shm_key_t){region->address, region->id, 0, uct_heap_fd()},
                        sizeof(shm_key_t), key);
}

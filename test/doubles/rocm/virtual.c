/* Virtual memory. As in the real runtime, a handle is an address that a later one may have too. */
#include "virtual.h"

#include "rocm_double.h"

static double_block_t *block_of(hsa_amd_vmem_alloc_handle_t handle)
{
    return (double_block_t *)handle.handle;
}

static hsa_status_t give_handle(double_block_t *block, hsa_amd_vmem_alloc_handle_t *handle)
{
    if (block == NULL)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    handle->handle = (uintptr_t)block;
    double_add("live.chunk_handles", 1);
    return HSA_STATUS_SUCCESS;
}

static double_region_t *chunk_at(const void *address)
{
    double_region_t *region = double_find((uintptr_t)address);

    return region != NULL && region->kind == DOUBLE_MAPPED && region->base == (uintptr_t)address
               ? region
               : NULL;
}

hsa_status_t hsa_amd_vmem_address_reserve(void **address, size_t size, uint64_t hint,
                                          uint64_t flags)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    *address = (void *)double_reserve(size, false);
    double_add("live.reservations", *address != NULL);
    return *address != NULL ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

hsa_status_t hsa_amd_vmem_address_free(void *address, size_t size)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS)
        double_free_reservation((uintptr_t)address, size);
    return status;
}

hsa_status_t hsa_amd_vmem_handle_create(hsa_amd_memory_pool_t pool, size_t size,
                                        hsa_amd_memory_type_t type, uint64_t flags,
                                        hsa_amd_vmem_alloc_handle_t *handle)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    return status != HSA_STATUS_SUCCESS
               ? status
               : give_handle(double_block_create(size, rocm_device((hsa_agent_t){pool.handle}), 0),
                             handle);
}

hsa_status_t hsa_amd_vmem_handle_release(hsa_amd_vmem_alloc_handle_t handle)
{
    DOUBLE_CALL;
    double_block_release(block_of(handle));
    double_add("live.chunk_handles", -1);
    return rocm_begin(false);
}

hsa_status_t hsa_amd_vmem_retain_alloc_handle(hsa_amd_vmem_alloc_handle_t *handle, void *address)
{
    DOUBLE_CALL;
    const double_region_t *chunk = chunk_at(address);
    if (rocm_begin(must_fail) != HSA_STATUS_SUCCESS || chunk == NULL)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    chunk->block->references++;
    return give_handle(chunk->block, handle);
}

hsa_status_t hsa_amd_vmem_map(void *address, size_t size, size_t offset,
                              hsa_amd_vmem_alloc_handle_t handle, uint64_t flags)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS &&
        (offset != 0 || double_map_chunk((uintptr_t)address, size, block_of(handle)) == NULL))
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    return status;
}

hsa_status_t hsa_amd_vmem_unmap(void *address, size_t size)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    for (size_t done = 0; status == HSA_STATUS_SUCCESS && done < size;) {
        double_region_t *chunk = chunk_at((char *)address + done);
        if (chunk == NULL)
            return HSA_STATUS_ERROR_INVALID_ALLOCATION;
        done += chunk->size;
        double_free(chunk);
    }
    return status;
}

hsa_status_t hsa_amd_vmem_set_access(void *address, size_t size,
                                     const hsa_amd_memory_access_desc_t *access, size_t count)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    int device = rocm_device(access->agent_handle);
    double_require(count == 1 && device >= 0 && access->permissions == HSA_ACCESS_PERMISSION_RW,
                   "such access is not modelled");
    for (size_t done = 0; status == HSA_STATUS_SUCCESS && done < size;) {
        double_region_t *chunk = chunk_at((char *)address + done);
        if (chunk == NULL || !double_are_peers(device, chunk->device))
            return HSA_STATUS_ERROR_INVALID_ALLOCATION;
        chunk->access |= 1U << device;
        done += chunk->size;
    }
    return status;
}

hsa_status_t hsa_amd_vmem_get_access(void *address, hsa_access_permission_t *permission,
                                     hsa_agent_t agent)
{
    DOUBLE_CALL;
    const double_region_t *chunk = double_find((uintptr_t)address);
    if (chunk == NULL || chunk->kind != DOUBLE_MAPPED)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    *permission = rocm_device(agent) >= 0 && (chunk->access & (1U << rocm_device(agent)))
                      ? HSA_ACCESS_PERMISSION_RW
                      : 0;
    return rocm_begin(must_fail);
}

hsa_status_t hsa_amd_vmem_export_shareable_handle(int *descriptor,
                                                  hsa_amd_vmem_alloc_handle_t handle,
                                                  uint64_t flags)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS &&
        (*descriptor = double_block_export(block_of(handle), 0)) < 0)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    return status;
}

hsa_status_t hsa_amd_vmem_import_shareable_handle(int descriptor,
                                                  hsa_amd_vmem_alloc_handle_t *handle)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    return status != HSA_STATUS_SUCCESS
               ? status
               : give_handle(double_block_from_descriptor(descriptor), handle);
}

/* Sharing virtual memory (hipMemMap), a chunk at a time. */
#include "rocm_md.h"

#include <sys/stat.h>
#include <unistd.h>

#define LARGE_PAGE ((uint64_t)2 << 20)

bool uct_rocm_has_access(int device, const void *address)
{
    hsa_access_permission_t permission = 0;

    return uct_rocm.hsa_amd_vmem_get_access != NULL &&
           uct_rocm.hsa_amd_vmem_get_access((void *)address, &permission,
                                            uct_rocm_gpus[device].agent) == HSA_STATUS_SUCCESS &&
           permission == HSA_ACCESS_PERMISSION_RW;
}

/* The handle of the chunk that starts at an address, or 0. */
static uint64_t handle_at(uint64_t address)
{
    uct_rocm_chunk_t chunk = {0};

    if (uct_rocm.hsa_amd_vmem_retain_alloc_handle(&chunk, (void *)address) != HSA_STATUS_SUCCESS)
        return 0;
    uct_rocm.hsa_amd_vmem_handle_release(chunk);
    return chunk.handle;
}

/*
 * The runtime tells a chunk's length but not its start, and gives a handle only for that. Should a
 * later one give it for any address, the start is still the place before which it changes.
 */
static bool find_start(uint64_t address, uint64_t length, uint64_t *start)
{
    uint64_t step = length & -length;

    step = step < LARGE_PAGE ? step : LARGE_PAGE;
    for (*start = address & -step; address - *start < length; *start -= step) {
        uint64_t handle = handle_at(*start);

        if (handle != 0 && handle != handle_at(*start - 1))
            return true;
    }
    return false;
}

ucs_status_t uct_rocm_export_chunk(uint64_t base, int *descriptor)
{
    uct_rocm_chunk_t chunk;
    int exported = -1;
    ucs_status_t status = UCT_ROCM_CALL(hsa_amd_vmem_retain_alloc_handle, &chunk, (void *)base);
    if (status != UCS_OK)
        return status;

    status = UCT_ROCM_CALL(hsa_amd_vmem_export_shareable_handle, &exported, chunk, 0);
    uct_rocm.hsa_amd_vmem_handle_release(chunk);
    *descriptor = status == UCS_OK ? exported : -1;
    return status;
}

ucs_status_t uct_rocm_find_chunk(const void *address, uct_md_extent_t *extent)
{
    hsa_amd_pointer_info_t info = {.size = sizeof(info)};
    struct stat file;
    int descriptor = -1;

    if (uct_rocm.hsa_amd_vmem_retain_alloc_handle == NULL ||
        uct_rocm.hsa_amd_pointer_info(address, &info, NULL, NULL, NULL) != HSA_STATUS_SUCCESS ||
        (int)info.type != UCT_ROCM_TYPE_VIRTUAL ||
        !find_start((uintptr_t)address, info.sizeInBytes, &extent->base))
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "sharing virtual memory needs a runtime that describes its chunks, as "
                           "ROCm 6 does not, and chunks aligned to 2 MiB; allocate with hipMalloc");

    /* Handles repeat after a free, but the kernel numbers each dma-buf anew. */
    ucs_status_t status = uct_rocm_export_chunk(extent->base, &descriptor);
    if (status != UCS_OK)
        return status;
    if (fstat(descriptor, &file) == 0)
        extent->id = file.st_ino;
    else
        status = uct_md_fail(UCS_ERR_IO_ERROR, "the runtime gave no descriptor for a chunk");
    close(descriptor);
    extent->length = info.sizeInBytes;
    extent->route = UCT_ROCM_ROUTE_VIRTUAL;
    return status;
}

ucs_status_t uct_rocm_reserve_addresses(const uct_md_memory_t *memory, size_t length,
                                        void **address)
{
    if (uct_rocm.hsa_amd_vmem_address_reserve == NULL)
        return uct_md_fail(UCS_ERR_UNREACHABLE, "importing virtual memory needs ROCm 6");
    return UCT_ROCM_CALL(hsa_amd_vmem_address_reserve, address, length, 0, 0);
}

void uct_rocm_free_addresses(void *address, size_t length)
{
    uct_rocm.hsa_amd_vmem_address_free(address, length);
}

ucs_status_t uct_rocm_import_chunk(int device, int descriptor, void *address, size_t length)
{
    const uct_rocm_access_t access = {HSA_ACCESS_PERMISSION_RW, uct_rocm_gpus[device].agent};
    uct_rocm_chunk_t chunk;
    ucs_status_t status = UCT_ROCM_CALL(hsa_amd_vmem_import_shareable_handle, descriptor, &chunk);
    if (status != UCS_OK)
        return status;

    /* The mapping holds its own reference. */
    status = UCT_ROCM_CALL(hsa_amd_vmem_map, address, length, 0, chunk, 0);
    if (status == UCS_OK) {
        status = UCT_ROCM_CALL(hsa_amd_vmem_set_access, address, length, &access, 1);
        if (status != UCS_OK)
            uct_rocm.hsa_amd_vmem_unmap(address, length);
    }
    uct_rocm.hsa_amd_vmem_handle_release(chunk);
    return status;
}

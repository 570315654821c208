/* Sharing device memory: classic handles, descriptors for VMM segments, and dma-bufs. */
#include "cuda_md.h"

#include <string.h>
#include <unistd.h>

enum {
    ROUTE_CLASSIC,
    ROUTE_VMM
};

_Static_assert(sizeof(CUipcMemHandle) <= UCT_MD_HANDLE_SIZE, "the handle must fit");

static CUcontext handle_of(const uct_md_memory_t *memory)
{
    return uct_cuda_context(memory->context)->handle;
}

bool uct_cuda_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                        const void *other_address)
{
    /* The driver copies between any two contexts, but VMM and pool memory have access lists. */
    return memory->device == other->device ||
           (memory->own[UCT_CUDA_CONTEXT] != 0 && other->own[UCT_CUDA_CONTEXT] != 0);
}

/* For VMM memory the pointer query gives the whole reservation, but a handle covers a segment. */
static ucs_status_t find_segment(const uct_md_memory_t *memory, const void *address,
                                 uct_md_extent_t *extent)
{
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(handle_of(memory), &mode);
    if (status != UCS_OK)
        return status;

    CUdeviceptr base = 0;
    size_t length = 0;
    status = uct_cuda_check(uct_cuda.cuMemGetAddressRange(&base, &length, (CUdeviceptr)address),
                            "cuMemGetAddressRange");
    uct_cuda_leave(mode);
    if (status != UCS_OK)
        return status;

    extent->base = base;
    extent->length = length;
    extent->id = uct_cuda_buffer_id(base);
    extent->route = ROUTE_VMM;
    return extent->id != 0 ? UCS_OK
                           : uct_md_fail(UCS_ERR_UNSUPPORTED, "the VMM segment has no buffer id");
}

ucs_status_t uct_cuda_find_extent(const uct_md_memory_t *memory, const void *address,
                                  uct_md_extent_t *extent)
{
    if (memory->type == UCS_MEMORY_TYPE_CUDA_MANAGED) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "managed memory cannot be shared; allocate with cudaMalloc");
    }

    extent->device = (uint32_t)memory->device;
    if (memory->own[UCT_CUDA_CONTEXT] == 0)
        return find_segment(memory, address, extent);
    extent->base = memory->own[UCT_CUDA_BASE];
    extent->length = memory->own[UCT_CUDA_LENGTH];
    extent->id = memory->own[UCT_CUDA_BUFFER_ID];
    extent->route = ROUTE_CLASSIC;
    return UCS_OK;
}

static ucs_status_t export_segment(const uct_md_extent_t *extent, int *descriptor)
{
    CUmemGenericAllocationHandle segment;
    if (uct_cuda.cuMemRetainAllocationHandle == NULL ||
        uct_cuda.cuMemRetainAllocationHandle(&segment, (void *)extent->base) != CUDA_SUCCESS) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "stream-ordered pool memory cannot be shared, nor VMM memory before "
                           "CUDA 11; allocate with cudaMalloc");
    }

    int exported = -1;
    CUresult result = uct_cuda.cuMemExportToShareableHandle(
        &exported, segment, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    uct_cuda.cuMemRelease(segment);
    if (result != CUDA_SUCCESS) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "cuMemExportToShareableHandle gave error %d; create VMM memory with "
                           "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
                           (int)result);
    }
    *descriptor = exported;
    return UCS_OK;
}

ucs_status_t uct_cuda_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    uct_md_handle_t *handle, int *descriptor)
{
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(handle_of(memory), &mode);
    if (status != UCS_OK)
        return status;

    if (extent->route == ROUTE_VMM) {
        status = export_segment(extent, descriptor);
    } else {
        CUipcMemHandle classic = {{0}};
        status =
            uct_cuda_check(uct_cuda.cuIpcGetMemHandle(&classic, extent->base), "cuIpcGetMemHandle");
        memcpy(handle->bytes, &classic, sizeof(classic));
    }
    uct_cuda_leave(mode);
    return status;
}

static ucs_status_t map_segment(CUmemGenericAllocationHandle segment, size_t length, int device,
                                CUdeviceptr *address)
{
    ucs_status_t status = uct_cuda_check(uct_cuda.cuMemAddressReserve(address, length, 0, 0, 0),
                                         "cuMemAddressReserve");
    if (status != UCS_OK)
        return status;

    status = uct_cuda_check(uct_cuda.cuMemMap(*address, length, 0, segment, 0), "cuMemMap");
    if (status != UCS_OK)
        goto free_address;

    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status =
        uct_cuda_check(uct_cuda.cuMemSetAccess(*address, length, &access, 1), "cuMemSetAccess");
    if (status == UCS_OK)
        return UCS_OK;

    uct_cuda.cuMemUnmap(*address, length);
free_address:
    uct_cuda.cuMemAddressFree(*address, length);
    return status;
}

static ucs_status_t import_segment(int descriptor, size_t length, int device, CUdeviceptr *address)
{
    if (uct_cuda.cuMemRetainAllocationHandle == NULL || descriptor < 0) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "VMM memory needs CUDA 11 and a descriptor from the peer");
    }

    CUmemGenericAllocationHandle segment;
    ucs_status_t status = uct_cuda_check(
        uct_cuda.cuMemImportFromShareableHandle(&segment, (void *)(uintptr_t)descriptor,
                                                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "cuMemImportFromShareableHandle");
    if (status != UCS_OK)
        return status;

    /* The mapping holds its own reference. */
    status = map_segment(segment, length, device, address);
    uct_cuda.cuMemRelease(segment);
    return status;
}

ucs_status_t uct_cuda_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    const uct_md_handle_t *handle, int descriptor,
                                    uct_md_import_t *import)
{
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(handle_of(memory), &mode);
    if (status != UCS_OK)
        return status;

    CUdeviceptr address = 0;
    if (extent->route == ROUTE_VMM) {
        status = import_segment(descriptor, extent->length, memory->device, &address);
    } else {
        CUipcMemHandle classic;
        memcpy(&classic, handle->bytes, sizeof(classic));
        status = uct_cuda_check(
            uct_cuda.cuIpcOpenMemHandle(&address, classic, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
            "cuIpcOpenMemHandle");
    }
    uct_cuda_leave(mode);
    import->address = (void *)address;
    import->own[0] = extent->route;
    return status;
}

void uct_cuda_close_import(uint64_t context, const uct_md_import_t *import, size_t length)
{
    CUdeviceptr address = (CUdeviceptr)import->address;
    CUstreamCaptureMode mode;
    bool is_entered = uct_cuda_context_is_alive(context) &&
                      uct_cuda_enter(uct_cuda_context(context)->handle, &mode) == UCS_OK;

    if (import->own[0] == ROUTE_VMM) {
        /* Unlike a classic import, this one survives a reset. */
        uct_cuda.cuMemUnmap(address, length);
        uct_cuda.cuMemAddressFree(address, length);
    } else if (is_entered) {
        uct_cuda.cuIpcCloseMemHandle(address);
    }
    if (is_entered)
        uct_cuda_leave(mode);
}

ucs_status_t uct_cuda_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                    size_t length, int *descriptor, uint64_t *offset)
{
    if (uct_cuda.cuMemGetHandleForAddressRange == NULL ||
        memory->type == UCS_MEMORY_TYPE_CUDA_MANAGED)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "dma-buf needs CUDA 11.7 and unmanaged memory");

    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(handle_of(memory), &mode);
    if (status != UCS_OK)
        return status;

    uintptr_t page_mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    uintptr_t start = (uintptr_t)address & ~page_mask;
    uintptr_t end = ((uintptr_t)address + length + page_mask) & ~page_mask;
    status =
        uct_cuda_check(uct_cuda.cuMemGetHandleForAddressRange(
                           descriptor, start, end - start, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                       "cuMemGetHandleForAddressRange");
    uct_cuda_leave(mode);
    *offset = (uintptr_t)address - start;
    return status;
}

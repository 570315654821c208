/* Classic IPC, virtual memory management and dma-bufs. */
#include "cuda_double.h"

#include <string.h>
#include <unistd.h>

typedef struct {
    uint64_t pid;
    uint64_t block_address;
    uint64_t block_serial;
    uint64_t offset;
    uint64_t size;
    uint64_t id;
} ipc_handle_t;

/* An import's notes. Its `descriptor` is the exporter's pid. */
enum {
    REMOTE_BASE,
    REMOTE_ID
};

typedef struct {
    double_block_t *block;
    unsigned flags;
} segment_t;

/* Newer than some headers. */
#define HANDLE_TYPE_FABRIC ((CUmemAllocationHandleType)8)

typedef struct {
    int64_t pid;
    uint64_t name;
    uint64_t unused[6];
} fabric_handle_t;

static const char segments[] = "live.segment_handles";

CUresult cuIpcGetMemHandle(CUipcMemHandle *output, CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    const double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS)
        return result;
    if (region == NULL || region->kind != DOUBLE_DEVICE || (region->flags & FROM_POOL))
        return CUDA_ERROR_INVALID_VALUE;

    ipc_handle_t handle = {(uint64_t)getpid(),    region->base - region->offset,
                           region->block->serial, region->offset,
                           region->size,          region->id};
    memcpy(output->reserved, &handle, sizeof(handle));
    return CUDA_SUCCESS;
}

static bool is_in_the_way(const double_region_t *import, const ipc_handle_t *handle)
{
    uint64_t base = handle->block_address + handle->offset;

    if (double_mode("neighbours_collide") &&
        import->notes[REMOTE_BASE] - import->offset == handle->block_address)
        return true;
    return base < import->notes[REMOTE_BASE] + import->size &&
           import->notes[REMOTE_BASE] < base + handle->size;
}

/* Reopens, refuses, or gives NOT_FOUND if the handle is new here. */
static CUresult check_imports(const ipc_handle_t *handle, CUdeviceptr *address)
{
    CUresult result = CUDA_ERROR_NOT_FOUND;

    for (double_region_t *import = double_regions(); import != NULL; import = import->next) {
        const CUcontext owner = import->owner;
        if (import->kind != DOUBLE_IMPORT || import->descriptor != (int)handle->pid ||
            owner->ordinal != cuda_current()->ordinal)
            continue;
        if (owner != cuda_current())
            return CUDA_ERROR_INVALID_CONTEXT;
        if (import->notes[REMOTE_ID] == handle->id) {
            import->references++;
            *address = import->base;
            return CUDA_SUCCESS;
        }
        if (is_in_the_way(import, handle))
            result = CUDA_ERROR_ALREADY_MAPPED;
    }
    return result;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle input, unsigned flags)
{
    DOUBLE_CALL;
    ipc_handle_t handle;
    memcpy(&handle, input.reserved, sizeof(handle));
    CUresult result = cuda_begin_in_context(must_fail);
    if (result != CUDA_SUCCESS || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    cuda_unsafe_call(__func__);
    result = handle.pid == (uint64_t)getpid() ? CUDA_ERROR_INVALID_CONTEXT
                                              : check_imports(&handle, address);
    if (result != CUDA_ERROR_NOT_FOUND)
        return result;

    double_block_t *block = double_block_from_process((pid_t)handle.pid, handle.block_address);
    if (block == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    double_region_t *import = NULL;
    if (block->serial != handle.block_serial) {
        result = CUDA_ERROR_INVALID_VALUE;
    } else if (!double_are_peers(block->device, cuda_current_device())) {
        result = CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    } else {
        import = double_import(block, handle.offset, handle.size);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    double_block_release(block);
    if (import == NULL)
        return result;

    import->owner = cuda_current();
    import->descriptor = (int)handle.pid;
    import->notes[REMOTE_BASE] = handle.block_address + handle.offset;
    import->notes[REMOTE_ID] = handle.id;
    *address = import->base;
    double_add("imports", 1);
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    double_region_t *import = double_find(address);
    if (result != CUDA_SUCCESS)
        return result;
    double_require(import != NULL && import->kind == DOUBLE_IMPORT && import->base == address &&
                       import->owner == cuda_current(),
                   "0x%llx is not an import of the current context", address);
    if (--import->references == 0)
        double_free(import);
    return CUDA_SUCCESS;
}

unsigned cuda_sharing_flags(unsigned handle_types)
{
    return (handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? SHAREABLE : 0) |
           (handle_types & HANDLE_TYPE_FABRIC ? FABRIC : 0);
}

uintptr_t cuda_block_name(void)
{
    static uintptr_t last;

    return ++last;
}

CUresult cuda_export_block(void *output, const double_block_t *block, unsigned flags,
                           CUmemAllocationHandleType type)
{
    if (!(flags & cuda_sharing_flags(type)))
        return CUDA_ERROR_INVALID_VALUE;
    if (type == HANDLE_TYPE_FABRIC) {
        memcpy(output, &(fabric_handle_t){.pid = getpid(), .name = block->name},
               sizeof(fabric_handle_t));
        return CUDA_SUCCESS;
    }
    *(int *)output = double_block_export(block, 0);
    return *(int *)output >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

double_block_t *cuda_import_block(void *shareable, CUmemAllocationHandleType type)
{
    fabric_handle_t handle;

    if (type != HANDLE_TYPE_FABRIC)
        return double_block_from_descriptor((int)(uintptr_t)shareable);
    memcpy(&handle, shareable, sizeof(handle));
    return double_block_from_process((pid_t)handle.pid, handle.name);
}

static CUmemGenericAllocationHandle add_segment(double_block_t *block, unsigned flags)
{
    segment_t *segment = double_object_create(segments, sizeof(*segment));

    segment->block = block;
    segment->flags = flags;
    return (uintptr_t)segment;
}

static segment_t *find_segment(CUmemGenericAllocationHandle handle)
{
    double_require(double_object_is((void *)handle, segments), "a released VMM handle was used");
    return (segment_t *)handle;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    DOUBLE_CALL;
    *granularity = DOUBLE_BLOCK_SIZE;
    return cuda_begin(must_fail);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS || size == 0 || size % DOUBLE_BLOCK_SIZE != 0)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;

    double_block_t *block = double_block_create(
        size, double_physical_device(properties->location.id), cuda_block_name());
    if (block == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = add_segment(block, cuda_sharing_flags(properties->requestedHandleTypes) |
                                     (double_mode("vmm_reports_host") ? HOST_LOCATION : 0));
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        double_block_release(find_segment(handle)->block);
        double_object_destroy(find_segment(handle));
    }
    return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    const double_region_t *region = double_find((uintptr_t)address);
    if (result != CUDA_SUCCESS || region == NULL || region->kind != DOUBLE_MAPPED)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    region->block->references++;
    *handle = add_segment(region->block, region->flags);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *output, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    return result != CUDA_SUCCESS ? result
                                  : cuda_export_block(output, find_segment(handle)->block,
                                                      find_segment(handle)->flags, type);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;
    double_block_t *block = cuda_import_block(descriptor, type);
    if (block == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = add_segment(block, 0);
    double_add("imports", 1);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS || size == 0 || size % DOUBLE_BLOCK_SIZE != 0)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *address = double_reserve(size, false);
    double_add("live.reservations", *address != 0);
    return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS)
        double_free_reservation(address, size);
    return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    const segment_t *segment = find_segment(handle);
    double_region_t *region = offset == 0 ? double_map_chunk(address, size, segment->block) : NULL;
    if (region == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    region->flags = segment->flags;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    for (CUdeviceptr end = address + size; result == CUDA_SUCCESS && address < end;) {
        double_region_t *region = double_find(address);
        if (region == NULL || region->kind != DOUBLE_MAPPED || region->base != address)
            return CUDA_ERROR_INVALID_VALUE;
        address += region->size;
        cuda_finish_synchronous(region);
        double_free(region);
    }
    return result;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    for (CUdeviceptr end = address + size; result == CUDA_SUCCESS && address < end;) {
        double_region_t *region = double_find(address);
        if (region == NULL || region->kind != DOUBLE_MAPPED)
            return CUDA_ERROR_INVALID_VALUE;
        for (size_t index = 0; index < count; index++) {
            int device = double_physical_device(access[index].location.id);
            if (!double_are_peers(device, region->device))
                return CUDA_ERROR_INVALID_DEVICE;
            region->access |= 1U << device;
        }
        address = region->base + region->size;
    }
    return result;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    const double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS || region == NULL || region->kind != DOUBLE_MAPPED)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *flags = region->access & (1U << double_physical_device(location->id))
                 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                 : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *output, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    /* A small allocation may start inside the page. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (const double_region_t *region = double_regions(); region != NULL; region = region->next) {
        uintptr_t start = region->base - region->offset;
        if (region->block != NULL && !region->block->is_imported && !(region->flags & FROM_POOL) &&
            address >= start && address + size <= start + region->block->size &&
            address % page == 0 && size % page == 0 && flags == 0) {
            double_require(address == start || !double_mode("dmabuf_mmap"),
                           "mapping a dma-buf from within a block is not modelled");
            *(int *)output = double_block_export(region->block, address - start);
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_INVALID_VALUE;
}

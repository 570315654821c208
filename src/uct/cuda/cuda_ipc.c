/* Sharing device memory: classic handles, chunks of VMM memory, pools, and dma-bufs. */
#include "cuda_md.h"

#include <ucs/sys/arith.h>

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Newer than some headers. */
#define HANDLE_TYPE_FABRIC ((CUmemAllocationHandleType)8)
#define FABRIC_HANDLE_SIZE 64
#define ATTRIBUTE_MEMORY_BLOCK_ID ((CUpointer_attribute)20)

enum {
    ROUTE_CLASSIC,
    ROUTE_VMM,
    ROUTE_POOL
};

/* What a uct_md_handle_t holds. */
typedef struct {
    union {
        CUipcMemHandle classic;
        CUmemPoolPtrExportData in_pool;
    };
    uint32_t is_fabric; /* the descriptor is a file that holds a fabric handle */
} exported_t;

_Static_assert(sizeof(exported_t) <= UCT_MD_HANDLE_SIZE, "the handle must fit");

/* What the driver exports a chunk or a pool as. */
typedef union {
    int descriptor;
    unsigned char fabric[FABRIC_HANDLE_SIZE];
} shareable_t;

unsigned uct_cuda_route_flags(uint32_t route)
{
    return UCT_MD_ROUTE_WRITABLE | (route == ROUTE_VMM ? UCT_MD_ROUTE_CHUNKS : 0) |
           (route == ROUTE_POOL ? UCT_MD_ROUTE_CLOSES_FIRST : 0);
}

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

/* 0 where the driver does not know the attribute. */
static uint64_t attribute_of(CUdeviceptr address, CUpointer_attribute attribute)
{
    uint64_t value = 0;

    return uct_cuda.cuPointerGetAttribute(&value, attribute, address) == CUDA_SUCCESS ? value : 0;
}

static CUmemoryPool pool_of(CUdeviceptr address)
{
    return (CUmemoryPool)attribute_of(address, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE);
}

/* For VMM memory the pointer query gives the whole reservation, but a handle covers a chunk. */
static ucs_status_t find_chunk(const uct_md_memory_t *memory, const void *address,
                               uct_md_extent_t *extent)
{
    CUdeviceptr base = 0;
    size_t length = 0;
    ucs_status_t status = UCT_CUDA_CALL_IN(handle_of(memory), cuMemGetAddressRange, &base, &length,
                                           (CUdeviceptr)address);
    if (status != UCS_OK)
        return status;

    /* Only the block's id is documented to name the physical memory, but old drivers lack it. */
    extent->base = base;
    extent->length = length;
    extent->id = uct_cuda_buffer_id(base) ^ (attribute_of(base, ATTRIBUTE_MEMORY_BLOCK_ID) << 32);
    extent->route = ROUTE_VMM;
    return extent->id != 0 ? UCS_OK
                           : uct_md_fail(UCS_ERR_UNSUPPORTED, "the VMM chunk has no buffer id");
}

ucs_status_t uct_cuda_find_extent(const uct_md_memory_t *memory, const void *address,
                                  uct_md_extent_t *extent)
{
    if (memory->type == UCS_MEMORY_TYPE_CUDA_MANAGED) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "managed memory cannot be shared; allocate with cudaMalloc");
    }

    bool has_owner = memory->own[UCT_CUDA_CONTEXT] != 0;
    extent->device = (uint32_t)memory->device;
    if (!has_owner && pool_of((CUdeviceptr)address) == NULL)
        return find_chunk(memory, address, extent);
    extent->base = memory->own[UCT_CUDA_BASE];
    extent->length = memory->own[UCT_CUDA_LENGTH];
    extent->id = memory->own[UCT_CUDA_BUFFER_ID];
    extent->route = has_owner ? ROUTE_CLASSIC : ROUTE_POOL;
    return UCS_OK;
}

static CUresult export_as(const uct_md_extent_t *extent, CUmemAllocationHandleType type,
                          shareable_t *shareable)
{
    CUmemGenericAllocationHandle chunk;

    if (extent->route == ROUTE_POOL)
        return uct_cuda.cuMemPoolExportToShareableHandle(shareable, pool_of(extent->base), type, 0);

    CUresult result = uct_cuda.cuMemRetainAllocationHandle(&chunk, (void *)extent->base);
    if (result == CUDA_SUCCESS) {
        result = uct_cuda.cuMemExportToShareableHandle(shareable, chunk, type, 0);
        uct_cuda.cuMemRelease(chunk);
    }
    return result;
}

/* A pool's fabric handle and its pointer's data do not both fit a handle, so it goes as a file. */
static ucs_status_t put_in_file(const shareable_t *shareable, int *descriptor)
{
    int file = memfd_create("laneway-fabric", MFD_CLOEXEC);

    if (file >= 0 && write(file, shareable, sizeof(*shareable)) == sizeof(*shareable)) {
        *descriptor = file;
        return UCS_OK;
    }
    uct_md_fail(UCS_ERR_IO_ERROR, "cannot pass a fabric handle on: %s", strerror(errno));
    if (file >= 0)
        close(file);
    return UCS_ERR_IO_ERROR;
}

static ucs_status_t export_shareable(const uct_md_extent_t *extent, exported_t *exported,
                                     int *descriptor)
{
    bool is_pool = extent->route == ROUTE_POOL;
    shareable_t shareable = {.fabric = {0}};

    if (uct_cuda.cuMemRetainAllocationHandle == NULL)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "sharing VMM memory needs CUDA 11");

    CUresult result = export_as(extent, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, &shareable);
    exported->is_fabric =
        result != CUDA_SUCCESS && export_as(extent, HANDLE_TYPE_FABRIC, &shareable) == CUDA_SUCCESS;
    if (result != CUDA_SUCCESS && !exported->is_fabric) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "exporting %s memory gave error %d; create %s with "
                           "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or allocate with cudaMalloc",
                           is_pool ? "stream-ordered pool" : "VMM", (int)result,
                           is_pool ? "the pool (enable_ipc in RMM)" : "it");
    }

    ucs_status_t status =
        is_pool ? UCT_CUDA_CALL(cuMemPoolExportPointer, &exported->in_pool, extent->base) : UCS_OK;
    if (exported->is_fabric)
        return status == UCS_OK ? put_in_file(&shareable, descriptor) : status;
    if (status == UCS_OK)
        *descriptor = shareable.descriptor;
    else
        close(shareable.descriptor);
    return status;
}

ucs_status_t uct_cuda_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    uct_md_handle_t *handle, int *descriptor)
{
    exported_t exported = {.is_fabric = false};
    ucs_status_t status = uct_cuda_enter(handle_of(memory));
    if (status != UCS_OK)
        return status;

    status = extent->route == ROUTE_CLASSIC
                 ? UCT_CUDA_CALL(cuIpcGetMemHandle, &exported.classic, extent->base)
                 : export_shareable(extent, &exported, descriptor);
    uct_cuda_leave();
    memcpy(handle->bytes, &exported, sizeof(exported));
    return status;
}

ucs_status_t uct_cuda_reserve_addresses(const uct_md_memory_t *memory, size_t length,
                                        void **address)
{
    CUdeviceptr base = 0;

    if (uct_cuda.cuMemRetainAllocationHandle == NULL)
        return uct_md_fail(UCS_ERR_UNREACHABLE, "sharing VMM memory needs CUDA 11");

    ucs_status_t status = UCT_CUDA_CALL(cuMemAddressReserve, &base, length, 0, 0, 0);
    *address = (void *)base;
    return status;
}

void uct_cuda_free_addresses(void *address, size_t length)
{
    uct_cuda.cuMemAddressFree((CUdeviceptr)address, length);
}

static ucs_status_t import_chunk(void *shareable, CUmemAllocationHandleType type,
                                 const CUmemAccessDesc *access, CUdeviceptr address, size_t length)
{
    CUmemGenericAllocationHandle chunk;
    ucs_status_t status = UCT_CUDA_CALL(cuMemImportFromShareableHandle, &chunk, shareable, type);
    if (status != UCS_OK)
        return status;

    /* The mapping holds its own reference. */
    status = UCT_CUDA_CALL(cuMemMap, address, length, 0, chunk, 0);
    uct_cuda.cuMemRelease(chunk);
    if (status != UCS_OK)
        return status;
    status = UCT_CUDA_CALL(cuMemSetAccess, address, length, access, 1);
    if (status != UCS_OK)
        uct_cuda.cuMemUnmap(address, length);
    return status;
}

static ucs_status_t import_from_pool(void *shareable, CUmemAllocationHandleType type,
                                     const CUmemAccessDesc *access, exported_t *exported,
                                     uct_md_import_t *import)
{
    CUdeviceptr address = 0;
    CUmemoryPool pool;
    ucs_status_t status =
        UCT_CUDA_CALL(cuMemPoolImportFromShareableHandle, &pool, shareable, type, 0);
    if (status != UCS_OK)
        return status;

    status = UCT_CUDA_CALL(cuMemPoolSetAccess, pool, access, 1);
    if (status == UCS_OK)
        status = UCT_CUDA_CALL(cuMemPoolImportPointer, &address, pool, &exported->in_pool);
    if (status != UCS_OK)
        uct_cuda.cuMemPoolDestroy(pool);
    import->address = (void *)address;
    import->own[1] = (uintptr_t)pool;
    return status;
}

static ucs_status_t import_shareable(int device, const uct_md_extent_t *extent,
                                     exported_t *exported, int descriptor, uct_md_import_t *import)
{
    const CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                    .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    shareable_t fabric;

    if (descriptor < 0 ||
        (exported->is_fabric && pread(descriptor, &fabric, sizeof(fabric), 0) != sizeof(fabric)))
        return uct_md_fail(UCS_ERR_NO_RESOURCE,
                           "no descriptor came from the peer; raise ulimit -n");

    void *shareable = exported->is_fabric ? &fabric : (void *)(uintptr_t)descriptor;
    CUmemAllocationHandleType type =
        exported->is_fabric ? HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (extent->route == ROUTE_VMM)
        return import_chunk(shareable, type, &access, (CUdeviceptr)import->address, extent->length);
    if (extent->route == ROUTE_POOL && uct_cuda.cuMemPoolImportPointer != NULL)
        return import_from_pool(shareable, type, &access, exported, import);
    return uct_md_fail(UCS_ERR_UNREACHABLE, "this driver or release lacks that kind of handle");
}

ucs_status_t uct_cuda_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    const uct_md_handle_t *handle, int descriptor,
                                    uct_md_import_t *import)
{
    exported_t exported;
    ucs_status_t status = uct_cuda_enter(handle_of(memory));
    if (status != UCS_OK)
        return status;

    memcpy(&exported, handle->bytes, sizeof(exported));
    if (extent->route == ROUTE_CLASSIC) {
        CUdeviceptr address = 0;
        status = UCT_CUDA_CALL(cuIpcOpenMemHandle, &address, exported.classic,
                               CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        import->address = (void *)address;
    } else {
        status = import_shareable(memory->device, extent, &exported, descriptor, import);
    }
    uct_cuda_leave();
    import->own[0] = extent->route;
    return status;
}

/* A reset closes a classic import, but the others belong to no context. */
void uct_cuda_close_import(uint64_t context, const uct_md_import_t *import, size_t length)
{
    CUdeviceptr address = (CUdeviceptr)import->address;

    pthread_mutex_lock(&uct_cuda_closing);
    bool is_entered = uct_cuda_enter_if_alive(uct_cuda_context(context));

    if (import->own[0] == ROUTE_VMM) {
        uct_cuda.cuMemUnmap(address, length);
    } else if (import->own[0] == ROUTE_POOL) {
        uct_cuda.cuMemFree(address);
        uct_cuda.cuMemPoolDestroy((CUmemoryPool)import->own[1]);
    } else if (is_entered) {
        uct_cuda.cuIpcCloseMemHandle(address);
    }
    if (is_entered)
        uct_cuda_leave();
    pthread_mutex_unlock(&uct_cuda_closing);
}

ucs_status_t uct_cuda_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                    size_t length, int *descriptor, uint64_t *offset)
{
    if (uct_cuda.cuMemGetHandleForAddressRange == NULL ||
        memory->type == UCS_MEMORY_TYPE_CUDA_MANAGED)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "dma-buf needs CUDA 11.7 and unmanaged memory");

    uintptr_t start = ucs_round_down((uintptr_t)address, (size_t)getpagesize());
    uintptr_t end = ucs_round_up((uintptr_t)address + length, (size_t)getpagesize());
    *offset = (uintptr_t)address - start;
    return UCT_CUDA_CALL_IN(handle_of(memory), cuMemGetHandleForAddressRange, descriptor, start,
                            end - start, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
}

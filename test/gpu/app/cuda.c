#include "app.h"

#include <cuda.h>
#include <stdatomic.h>

#define MAX_DEVICES 64

/* Newer than some headers. */
#define HANDLE_TYPE_FABRIC ((CUmemAllocationHandleType)8)

static atomic_int references[MAX_DEVICES];

static void cuda_select(int device)
{
    CUcontext context;

    GPU_MUST(CUDA(cuDevicePrimaryCtxRetain)(&context, device));
    GPU_MUST(CUDA(cuCtxSetCurrent)(context));
    references[device]++;
}

static int cuda_start(void)
{
    int count = 0;

    if (gpu_app_load(gpu_app_cuda.library) && CUDA(cuInit)(0) == CUDA_SUCCESS)
        GPU_MUST(CUDA(cuDeviceGetCount)(&count));
    return count;
}

static void cuda_stop(void)
{
    GPU_MUST(CUDA(cuCtxSetCurrent)(NULL));
    for (int device = 0; device < MAX_DEVICES; device++)
        for (; references[device] > 0; references[device]--)
            GPU_MUST(CUDA(cuDevicePrimaryCtxRelease)(device));
}

static CUmemAllocationHandleType handle_type(gpu_kind_t kind)
{
    return kind == GPU_VMM_UNSHAREABLE ? CU_MEM_HANDLE_TYPE_NONE
           : kind == GPU_VMM_FABRIC || kind == GPU_POOL_FABRIC
               ? HANDLE_TYPE_FABRIC
               : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

static CUmemLocation selected_location(void)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE};

    GPU_MUST(CUDA(cuCtxGetDevice)(&location.id));
    return location;
}

static void map_chunks(gpu_kind_t kind, CUdeviceptr base, size_t size)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = handle_type(kind),
                                      .location = selected_location()};

    for (size_t offset = 0; offset < size; offset += GPU_CHUNK_SIZE) {
        CUmemGenericAllocationHandle chunk;
        GPU_MUST(CUDA(cuMemCreate)(&chunk, GPU_CHUNK_SIZE, &properties, 0));
        GPU_MUST(CUDA(cuMemMap)(base + offset, GPU_CHUNK_SIZE, 0, chunk, 0));
        GPU_MUST(CUDA(cuMemRelease)(chunk));
    }

    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    GPU_MUST(CUDA(cuMemSetAccess)(base, size, &access, 1));
}

static void cuda_replace_chunk(void *address)
{
    GPU_MUST(CUDA(cuCtxSynchronize)());
    GPU_MUST(CUDA(cuMemUnmap)((CUdeviceptr)address, GPU_CHUNK_SIZE));
    map_chunks(GPU_VMM, (CUdeviceptr)address, GPU_CHUNK_SIZE);
}

/* Each has a pool of its own. */
static CUdeviceptr allocate_in_pool(gpu_kind_t kind, size_t size)
{
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .handleTypes = handle_type(kind),
                                 .location = selected_location()};
    CUmemoryPool pool;
    CUdeviceptr address;

    GPU_MUST(CUDA(cuMemPoolCreate)(&pool, &properties));
    GPU_MUST(CUDA(cuMemAllocFromPoolAsync)(&address, size, pool, NULL));
    GPU_MUST(CUDA(cuStreamSynchronize)(NULL));
    return address;
}

static void *cuda_allocate(gpu_kind_t kind, size_t size)
{
    CUdeviceptr address = 0;
    void *host = NULL;

    switch (kind) {
    case GPU_DEVICE:
        GPU_MUST(CUDA(cuMemAlloc)(&address, size));
        break;
    case GPU_MANAGED:
        GPU_MUST(CUDA(cuMemAllocManaged)(&address, size, CU_MEM_ATTACH_GLOBAL));
        break;
    case GPU_PINNED:
        GPU_MUST(CUDA(cuMemHostAlloc)(&host, size, 0));
        return host;
    case GPU_POOL:
        GPU_MUST(CUDA(cuMemAllocAsync)(&address, size, NULL));
        GPU_MUST(CUDA(cuStreamSynchronize)(NULL));
        break;
    case GPU_POOL_SHAREABLE:
    case GPU_POOL_FABRIC:
        address = allocate_in_pool(kind, size);
        break;
    default:
        /* As PyTorch's expandable segments: a reservation that is only partly mapped. */
        GPU_MUST(CUDA(cuMemAddressReserve)(&address, 2 * gpu_whole_chunks(size), 0, 0, 0));
        map_chunks(kind, address, gpu_whole_chunks(size));
    }
    return (void *)address;
}

static void cuda_release(gpu_kind_t kind, void *address, size_t size)
{
    if (kind == GPU_PINNED) {
        GPU_MUST(CUDA(cuMemFreeHost)(address));
    } else if (kind == GPU_POOL_SHAREABLE || kind == GPU_POOL_FABRIC) {
        CUmemoryPool pool;
        GPU_MUST(CUDA(cuPointerGetAttribute)(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                                             (CUdeviceptr)address));
        GPU_MUST(CUDA(cuMemFree)((CUdeviceptr)address));
        GPU_MUST(CUDA(cuMemPoolDestroy)(pool));
    } else if (kind == GPU_VMM || kind == GPU_VMM_UNSHAREABLE || kind == GPU_VMM_FABRIC) {
        GPU_MUST(CUDA(cuCtxSynchronize)());
        GPU_MUST(CUDA(cuMemUnmap)((CUdeviceptr)address, gpu_whole_chunks(size)));
        GPU_MUST(CUDA(cuMemAddressFree)((CUdeviceptr)address, 2 * gpu_whole_chunks(size)));
    } else {
        GPU_MUST(CUDA(cuMemFree)((CUdeviceptr)address));
    }
}

static void cuda_copy(void *to, const void *from, size_t size)
{
    GPU_MUST(CUDA(cuMemcpy)((CUdeviceptr)to, (CUdeviceptr)from, size));
}

static void cuda_synchronize(void)
{
    GPU_MUST(CUDA(cuCtxSynchronize)());
}

static void cuda_reset(void)
{
    CUdevice device;

    GPU_MUST(CUDA(cuCtxGetDevice)(&device));
    GPU_MUST(CUDA(cuDevicePrimaryCtxReset)(device));
}

const gpu_app_t gpu_app_cuda = {.name = "cuda",
                                .library = "libcuda.so.1",
                                .device_type = UCS_MEMORY_TYPE_CUDA,
                                .managed_type = UCS_MEMORY_TYPE_CUDA_MANAGED,
                                .start = cuda_start,
                                .stop = cuda_stop,
                                .select = cuda_select,
                                .allocate = cuda_allocate,
                                .release = cuda_release,
                                .copy = cuda_copy,
                                .synchronize = cuda_synchronize,
                                .replace_chunk = cuda_replace_chunk,
                                .reset = cuda_reset};

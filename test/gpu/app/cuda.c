#include "app.h"

#include <cuda.h>
#include <stdatomic.h>

#define MAX_DEVICES 64
#define SEGMENT ((size_t)2 << 20)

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

static size_t whole_segments(size_t size)
{
    return (size + SEGMENT - 1) / SEGMENT * SEGMENT;
}

/* As PyTorch's expandable segments: a reservation that is only partly mapped. */
static CUdeviceptr allocate_segments(size_t size, bool is_shareable)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          is_shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                       : CU_MEM_HANDLE_TYPE_NONE,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUdeviceptr base;

    GPU_MUST(CUDA(cuCtxGetDevice)(&properties.location.id));
    GPU_MUST(CUDA(cuMemAddressReserve)(&base, 2 * size, 0, 0, 0));
    for (size_t offset = 0; offset < size; offset += SEGMENT) {
        CUmemGenericAllocationHandle segment;
        GPU_MUST(CUDA(cuMemCreate)(&segment, SEGMENT, &properties, 0));
        GPU_MUST(CUDA(cuMemMap)(base + offset, SEGMENT, 0, segment, 0));
        GPU_MUST(CUDA(cuMemRelease)(segment));
    }

    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    GPU_MUST(CUDA(cuMemSetAccess)(base, size, &access, 1));
    return base;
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
    default:
        address = allocate_segments(whole_segments(size), kind == GPU_VMM);
    }
    return (void *)address;
}

static void cuda_release(gpu_kind_t kind, void *address, size_t size)
{
    if (kind == GPU_PINNED) {
        GPU_MUST(CUDA(cuMemFreeHost)(address));
    } else if (kind == GPU_VMM || kind == GPU_VMM_UNSHAREABLE) {
        GPU_MUST(CUDA(cuCtxSynchronize)());
        GPU_MUST(CUDA(cuMemUnmap)((CUdeviceptr)address, whole_segments(size)));
        GPU_MUST(CUDA(cuMemAddressFree)((CUdeviceptr)address, 2 * whole_segments(size)));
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
                                .reset = cuda_reset};

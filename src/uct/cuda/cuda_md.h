/* The CUDA memory domain, on the driver API. */
#ifndef UCT_CUDA_MD_H_
#define UCT_CUDA_MD_H_

#include <uct/api/memory_domain.h>

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>

/* CUmemcpyAttributes, which headers before 12.8 lack. */
typedef struct {
    int source_order;
    CUmemLocation hints[2];
    unsigned flags;
} uct_cuda_copy_attributes_t;

/* cuda.h renames many of these by macro. The plain names in the library have an obsolete ABI. */
typedef struct {
    UCT_MD_FUNCTION(cuCtxGetCurrent);
    UCT_MD_FUNCTION(cuCtxGetDevice);
    UCT_MD_FUNCTION(cuCtxGetFlags);
    UCT_MD_FUNCTION(cuCtxPopCurrent);
    UCT_MD_FUNCTION(cuCtxPushCurrent);
    UCT_MD_FUNCTION(cuDeviceGet);
    UCT_MD_FUNCTION(cuDeviceGetAttribute);
    UCT_MD_FUNCTION(cuDeviceGetCount);
    UCT_MD_FUNCTION(cuDeviceGetName);
    UCT_MD_FUNCTION(cuDeviceGetPCIBusId);
    UCT_MD_FUNCTION(cuDevicePrimaryCtxGetState);
    UCT_MD_FUNCTION(cuDevicePrimaryCtxRelease);
    UCT_MD_FUNCTION(cuDevicePrimaryCtxRetain);
    UCT_MD_FUNCTION(cuEventCreate);
    UCT_MD_FUNCTION(cuEventDestroy);
    UCT_MD_FUNCTION(cuEventQuery);
    UCT_MD_FUNCTION(cuEventRecord);
    UCT_MD_FUNCTION(cuGetErrorName);
    UCT_MD_FUNCTION(cuInit);
    UCT_MD_FUNCTION(cuIpcCloseMemHandle);
    UCT_MD_FUNCTION(cuIpcGetMemHandle);
    UCT_MD_FUNCTION(cuIpcOpenMemHandle);
    UCT_MD_FUNCTION(cuMemAlloc);
    UCT_MD_FUNCTION(cuMemAllocManaged);
    UCT_MD_FUNCTION(cuMemcpyAsync);
    UCT_MD_FUNCTION(cuMemFree);
    UCT_MD_FUNCTION(cuMemFreeHost);
    UCT_MD_FUNCTION(cuMemGetAddressRange);
    UCT_MD_FUNCTION(cuMemHostAlloc);
    UCT_MD_FUNCTION(cuMemHostRegister);
    UCT_MD_FUNCTION(cuMemHostUnregister);
    UCT_MD_FUNCTION(cuPointerGetAttribute);
    UCT_MD_FUNCTION(cuPointerGetAttributes);
    UCT_MD_FUNCTION(cuPointerSetAttribute);
    UCT_MD_FUNCTION(cuStreamCreate);
    UCT_MD_FUNCTION(cuStreamDestroy);
    UCT_MD_FUNCTION(cuStreamQuery);
    UCT_MD_FUNCTION(cuStreamSynchronize);
    UCT_MD_FUNCTION(cuThreadExchangeStreamCaptureMode);

    /* NULL on older drivers. The last of the VMM calls to appear stands for them all. */
    UCT_MD_FUNCTION(cuStreamWriteValue32);
    UCT_MD_FUNCTION(cuCtxGetId);
    UCT_MD_FUNCTION(cuCtxSetFlags);
    UCT_MD_FUNCTION(cuMemAddressFree);
    UCT_MD_FUNCTION(cuMemAddressReserve);
    UCT_MD_FUNCTION(cuMemExportToShareableHandle);
    UCT_MD_FUNCTION(cuMemGetHandleForAddressRange);
    UCT_MD_FUNCTION(cuMemImportFromShareableHandle);
    UCT_MD_FUNCTION(cuMemMap);
    UCT_MD_FUNCTION(cuMemRelease);
    UCT_MD_FUNCTION(cuMemSetAccess);
    UCT_MD_FUNCTION(cuMemUnmap);
    UCT_MD_FUNCTION(cuMemPoolDestroy);
    UCT_MD_FUNCTION(cuMemPoolExportPointer);
    UCT_MD_FUNCTION(cuMemPoolExportToShareableHandle);
    UCT_MD_FUNCTION(cuMemPoolImportFromShareableHandle);
    UCT_MD_FUNCTION(cuMemPoolImportPointer);
    UCT_MD_FUNCTION(cuMemPoolSetAccess);
    UCT_MD_FUNCTION(cuMemGetAccess);
    UCT_MD_FUNCTION(cuMemRetainAllocationHandle);

    /* cuMemcpyBatchAsync of CUDA 12.8 and of 13, whichever header this is built with. */
    CUresult (*copy_batch_12)(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                              uct_cuda_copy_attributes_t *attributes, size_t *firsts,
                              size_t attribute_count, size_t *failed, CUstream stream);
    CUresult (*copy_batch_13)(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                              uct_cuda_copy_attributes_t *attributes, size_t *firsts,
                              size_t attribute_count, CUstream stream);
} uct_cuda_driver_t;

extern uct_cuda_driver_t uct_cuda;

/* Held to release a primary context, and to close an import, which a peer may cause at any time. */
extern pthread_mutex_t uct_cuda_closing;

/* What `detect` keeps in uct_md_memory_t.own. */
enum {
    UCT_CUDA_CONTEXT, /* NULL for VMM and pool memory */
    UCT_CUDA_BASE,
    UCT_CUDA_LENGTH,
    UCT_CUDA_BUFFER_ID,
    UCT_CUDA_SYNC_MEMOPS
};

/* What `detect` gives as the device of memory in the host's RAM, for which `bind` finds one. */
#define UCT_CUDA_ON_HOST (-1)

/* One life of one of the application's contexts. Its address is uct_md_memory_t.context. */
typedef struct uct_cuda_context {
    struct uct_cuda_context *next;
    CUcontext handle;
    CUdevice device;
    unsigned long long id; /* 0 without cuCtxGetId */
    /* A reset frees this allocation, which shows without touching a handle that may be stale. */
    void *witness;
    unsigned long long witness_id;
    bool maps_dmabufs;
    atomic_bool is_dead;
    atomic_bool syncs_memops;
    _Atomic(CUresult) fault; /* which lasts as long as the context; or CUDA_SUCCESS */
} uct_cuda_context_t;

static inline uct_cuda_context_t *uct_cuda_context(uint64_t context)
{
    return (uct_cuda_context_t *)(uintptr_t)context;
}

ucs_status_t uct_cuda_load(void);

/* UCS_OK, or a status with the call and its error recorded. */
ucs_status_t uct_cuda_check(CUresult result, const char *call);

/* Whether an error is a fault of the GPU's, after which its context does no more work. */
bool uct_cuda_is_fault(CUresult result);

/* Makes a context current, and permits calls while another thread captures a graph. */
ucs_status_t uct_cuda_enter(CUcontext handle, CUstreamCaptureMode *saved_mode);
void uct_cuda_leave(CUstreamCaptureMode saved_mode);

/* The driver's id of the allocation at an address; 0 for one that it does not know. */
unsigned long long uct_cuda_buffer_id(CUdeviceptr address);

ucs_status_t uct_cuda_bind(const void *address, uct_md_memory_t *memory);
bool uct_cuda_context_is_alive(uint64_t context);
void uct_cuda_forget_contexts(void);
void uct_cuda_release_contexts(void);

void uct_cuda_configure(unsigned preferences);
ucs_status_t uct_cuda_queue_create(const uct_md_memory_t *memory, void **queue_p);
void uct_cuda_queue_destroy(void *opaque);
ucs_status_t uct_cuda_staging_allocate(void *opaque, uct_md_staging_t *staging);
void uct_cuda_staging_release(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_cuda_pin(void *opaque, uct_md_staging_t *staging);
void uct_cuda_unpin(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_cuda_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                           size_t length, void **ticket);
ucs_status_t uct_cuda_copy_batch(void *opaque, const uct_md_copy_t *copies, size_t count,
                                 void **ticket);
ucs_status_t uct_cuda_copy_test(void *opaque, void *ticket);

bool uct_cuda_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                        const void *other_address);
ucs_status_t uct_cuda_find_extent(const uct_md_memory_t *memory, const void *address,
                                  uct_md_extent_t *extent);
ucs_status_t uct_cuda_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    uct_md_handle_t *handle, int *descriptor);
ucs_status_t uct_cuda_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    const uct_md_handle_t *handle, int descriptor,
                                    uct_md_import_t *import);
void uct_cuda_close_import(uint64_t context, const uct_md_import_t *import, size_t length);
unsigned uct_cuda_route_flags(uint32_t route);
ucs_status_t uct_cuda_reserve_addresses(const uct_md_memory_t *memory, size_t length,
                                        void **address);
void uct_cuda_free_addresses(void *address, size_t length);
ucs_status_t uct_cuda_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                    size_t length, int *descriptor, uint64_t *offset);

void uct_cuda_forget_gdrcopy(void);
void uct_cuda_close_gdrcopy(void);
bool uct_cuda_maps_dmabufs(CUdevice device);
bool uct_cuda_may_map_for_cpu(const uct_md_memory_t *memory, bool is_registered);
ucs_status_t uct_cuda_map_for_cpu(const uct_md_memory_t *memory, void *address, size_t length,
                                  bool is_registered, uct_md_cpu_mapping_t *mapping);
void uct_cuda_unmap_for_cpu(const uct_md_cpu_mapping_t *mapping);
bool uct_cuda_copy_by_cpu(const uct_md_cpu_mapping_t *mapping, uct_md_direction_t direction,
                          void *to, const void *from, size_t length);

#endif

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

/*
 * The driver's functions, as X(function, is_optional). Older drivers lack the optional ones, and
 * cuMemRetainAllocationHandle, the last of the VMM calls to appear, stands for all of those. cuda.h
 * renames many by macro, since the plain names in the library have an obsolete ABI.
 */
#define UCT_CUDA_FUNCTIONS(X)                   \
    X(cuCtxGetCurrent, false)                   \
    X(cuCtxGetDevice, false)                    \
    X(cuCtxGetFlags, false)                     \
    X(cuCtxPopCurrent, false)                   \
    X(cuCtxPushCurrent, false)                  \
    X(cuDeviceGet, false)                       \
    X(cuDeviceGetAttribute, false)              \
    X(cuDeviceGetCount, false)                  \
    X(cuDeviceGetName, false)                   \
    X(cuDeviceGetPCIBusId, false)               \
    X(cuDevicePrimaryCtxGetState, false)        \
    X(cuDevicePrimaryCtxRelease, false)         \
    X(cuDevicePrimaryCtxRetain, false)          \
    X(cuEventCreate, false)                     \
    X(cuEventDestroy, false)                    \
    X(cuEventQuery, false)                      \
    X(cuEventRecord, false)                     \
    X(cuGetErrorName, false)                    \
    X(cuInit, false)                            \
    X(cuIpcCloseMemHandle, false)               \
    X(cuIpcGetMemHandle, false)                 \
    X(cuIpcOpenMemHandle, false)                \
    X(cuMemAlloc, false)                        \
    X(cuMemAllocManaged, false)                 \
    X(cuMemcpyAsync, false)                     \
    X(cuMemFree, false)                         \
    X(cuMemFreeHost, false)                     \
    X(cuMemGetAddressRange, false)              \
    X(cuMemHostAlloc, false)                    \
    X(cuMemHostRegister, false)                 \
    X(cuMemHostUnregister, false)               \
    X(cuPointerGetAttribute, false)             \
    X(cuPointerGetAttributes, false)            \
    X(cuPointerSetAttribute, false)             \
    X(cuStreamCreate, false)                    \
    X(cuStreamDestroy, false)                   \
    X(cuStreamQuery, false)                     \
    X(cuStreamSynchronize, false)               \
    X(cuThreadExchangeStreamCaptureMode, false) \
    X(cuStreamWriteValue32, true)               \
    X(cuCtxGetId, true)                         \
    X(cuCtxSetFlags, true)                      \
    X(cuMemAddressFree, true)                   \
    X(cuMemAddressReserve, true)                \
    X(cuMemExportToShareableHandle, true)       \
    X(cuMemGetHandleForAddressRange, true)      \
    X(cuMemImportFromShareableHandle, true)     \
    X(cuMemMap, true)                           \
    X(cuMemRelease, true)                       \
    X(cuMemSetAccess, true)                     \
    X(cuMemUnmap, true)                         \
    X(cuMemPoolDestroy, true)                   \
    X(cuMemPoolExportPointer, true)             \
    X(cuMemPoolExportToShareableHandle, true)   \
    X(cuMemPoolImportFromShareableHandle, true) \
    X(cuMemPoolImportPointer, true)             \
    X(cuMemPoolSetAccess, true)                 \
    X(cuMemGetAccess, true)                     \
    X(cuMemRetainAllocationHandle, true)

#define UCT_CUDA_MEMBER(function, is_optional) UCT_MD_FUNCTION(function);

typedef struct {
    UCT_CUDA_FUNCTIONS(UCT_CUDA_MEMBER)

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

/* Calls one of the driver's functions, and checks its result. */
#define UCT_CUDA_CALL(function, ...) uct_cuda_check(uct_cuda.function(__VA_ARGS__), #function)

/* Whether an error is a fault of the GPU's, after which its context does no more work. */
bool uct_cuda_is_fault(CUresult result);

/*
 * Makes a context current until uct_cuda_leave, and permits calls while another thread captures a
 * graph. These do not nest.
 */
ucs_status_t uct_cuda_enter(CUcontext handle);
void uct_cuda_leave(void);

static inline CUresult uct_cuda_leave_with(CUresult result)
{
    uct_cuda_leave();
    return result;
}

/* UCT_CUDA_CALL in a context, which is current only for that call. */
#define UCT_CUDA_CALL_IN(handle, function, ...) \
    (uct_cuda_enter(handle)                     \
         ?: uct_cuda_check(uct_cuda_leave_with(uct_cuda.function(__VA_ARGS__)), #function))

/* Enters a context to free what it holds. False after a reset, which has freed all that. */
bool uct_cuda_enter_if_alive(uct_cuda_context_t *context);

/* Whether the application has started a device's primary context. */
bool uct_cuda_primary_is_active(CUdevice device);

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

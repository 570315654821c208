/* The CUDA domain's table, with detection and allocation. */
#include "cuda_md.h"

#include <stdlib.h>

typedef struct {
    CUcontext context;
    unsigned long long buffer_id;
    CUdevice device;
    bool holds_primary;
} allocation_t;

static ucs_status_t cuda_open(void)
{
    uct_cuda_forget_contexts();
    uct_cuda_forget_gdrcopy();
    ucs_status_t status = uct_cuda_load();
    if (status != UCS_OK)
        return status;

    /* The stub says what it is without being started, and will never own memory. */
    int count;
    CUresult result = uct_cuda.cuDeviceGetCount(&count);
    return result == CUDA_ERROR_STUB_LIBRARY ? uct_cuda_check(result, "cuDeviceGetCount") : UCS_OK;
}

static void cuda_close(void)
{
    uct_cuda_close_gdrcopy();
    uct_cuda_release_contexts();
}

static ucs_status_t cuda_query_device(int ordinal, uct_md_device_info_t *info)
{
    ucs_status_t status = UCT_CUDA_CALL(cuInit, 0);
    if (status != UCS_OK)
        return status;

    CUdevice device;
    if (uct_cuda.cuDeviceGet(&device, ordinal) != CUDA_SUCCESS)
        return UCS_ERR_NO_ELEM;
    uct_cuda.cuDeviceGetPCIBusId(info->pci_address, sizeof(info->pci_address), device);
    return UCT_CUDA_CALL(cuDeviceGetName, info->name, sizeof(info->name), device);
}

static bool cuda_detect(const void *address, uct_md_memory_t *memory)
{
    static CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS};

    /* Booleans have no documented width, so every output is wide and starts as zero. */
    uint64_t type = 0;
    uint64_t is_managed = 0;
    void *outputs[] = {&type,
                       &is_managed,
                       &memory->device,
                       &memory->own[UCT_CUDA_CONTEXT],
                       &memory->own[UCT_CUDA_BASE],
                       &memory->own[UCT_CUDA_LENGTH],
                       &memory->own[UCT_CUDA_BUFFER_ID],
                       &memory->own[UCT_CUDA_SYNC_MEMOPS]};

    if (uct_cuda.cuPointerGetAttributes(sizeof(outputs) / sizeof(outputs[0]), attributes, outputs,
                                        (CUdeviceptr)address) != CUDA_SUCCESS ||
        type == 0)
        return false;
    /* VMM and pool memory in the host's RAM has no context, and may be closed to the CPU. */
    if (!is_managed && type != CU_MEMORYTYPE_DEVICE &&
        (memory->own[UCT_CUDA_CONTEXT] != 0 || memory->own[UCT_CUDA_BUFFER_ID] == 0))
        return false;

    memory->type = is_managed ? UCS_MEMORY_TYPE_CUDA_MANAGED : UCS_MEMORY_TYPE_CUDA;
    if (!is_managed && type != CU_MEMORYTYPE_DEVICE)
        memory->device = UCT_CUDA_ON_HOST;
    else if (memory->device < 0)
        memory->device = 0;
    return true;
}

/* The thread's context; else the primary one of a device in use; else that of the first device. */
static ucs_status_t find_allocation_context(allocation_t *allocation)
{
    if (uct_cuda.cuCtxGetCurrent(&allocation->context) == CUDA_SUCCESS &&
        allocation->context != NULL)
        return UCS_OK;

    ucs_status_t status = UCT_CUDA_CALL(cuInit, 0);
    if (status == UCS_OK)
        status = UCT_CUDA_CALL(cuDeviceGet, &allocation->device, 0);
    if (status != UCS_OK)
        return status;

    CUdevice device;
    for (int ordinal = 0; uct_cuda.cuDeviceGet(&device, ordinal) == CUDA_SUCCESS; ordinal++) {
        if (uct_cuda_primary_is_active(device)) {
            allocation->device = device;
            break;
        }
    }
    status = UCT_CUDA_CALL(cuDevicePrimaryCtxRetain, &allocation->context, allocation->device);
    allocation->holds_primary = status == UCS_OK;
    return status;
}

static void drop_allocation(allocation_t *allocation)
{
    if (allocation->holds_primary) {
        pthread_mutex_lock(&uct_cuda_closing);
        uct_cuda.cuDevicePrimaryCtxRelease(allocation->device);
        pthread_mutex_unlock(&uct_cuda_closing);
    }
    free(allocation);
}

static ucs_status_t cuda_allocate(ucs_memory_type_t type, size_t length, void **address,
                                  void **cookie)
{
    allocation_t *allocation = calloc(1, sizeof(*allocation));
    if (allocation == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    CUdeviceptr pointer = 0;
    ucs_status_t status = find_allocation_context(allocation);
    if (status == UCS_OK)
        status = type == UCS_MEMORY_TYPE_CUDA
                     ? UCT_CUDA_CALL_IN(allocation->context, cuMemAlloc, &pointer, length)
                     : UCT_CUDA_CALL_IN(allocation->context, cuMemAllocManaged, &pointer, length,
                                        CU_MEM_ATTACH_GLOBAL);
    if (status != UCS_OK) {
        drop_allocation(allocation);
        return status;
    }

    allocation->buffer_id = uct_cuda_buffer_id(pointer);
    *address = (void *)pointer;
    *cookie = allocation;
    return UCS_OK;
}

static void cuda_release(void *address, void *cookie)
{
    allocation_t *allocation = cookie;

    /* After a reset the address may be someone else's. */
    if (uct_cuda_buffer_id((CUdeviceptr)address) == allocation->buffer_id &&
        uct_cuda_enter(allocation->context) == UCS_OK) {
        uct_cuda.cuMemFree((CUdeviceptr)address);
        uct_cuda_leave();
    }
    drop_allocation(allocation);
}

/* No `is_installed`: libcuda comes with the driver, whose device files may appear only later. */
const uct_memory_domain_t uct_memory_domain = {
    .version = UCT_MD_VERSION,
    .size = sizeof(uct_memory_domain_t),
    .name = "cuda",
    .memory_types = (1U << UCS_MEMORY_TYPE_CUDA) | (1U << UCS_MEMORY_TYPE_CUDA_MANAGED),
    .open = cuda_open,
    .close = cuda_close,
    .query_device = cuda_query_device,
    .detect = cuda_detect,
    .bind = uct_cuda_bind,
    .context_is_alive = uct_cuda_context_is_alive,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .queue_create = uct_cuda_queue_create,
    .queue_destroy = uct_cuda_queue_destroy,
    .staging_allocate = uct_cuda_staging_allocate,
    .staging_release = uct_cuda_staging_release,
    .pin = uct_cuda_pin,
    .unpin = uct_cuda_unpin,
    .copy = uct_cuda_copy,
    .copy_test = uct_cuda_copy_test,
    .can_reach = uct_cuda_can_reach,
    .find_extent = uct_cuda_find_extent,
    .export_extent = uct_cuda_export_extent,
    .import_extent = uct_cuda_import_extent,
    .close_import = uct_cuda_close_import,
    .export_dmabuf = uct_cuda_export_dmabuf,
    .route_flags = uct_cuda_route_flags,
    .reserve_addresses = uct_cuda_reserve_addresses,
    .free_addresses = uct_cuda_free_addresses,
    .copy_batch = uct_cuda_copy_batch,
    .configure = uct_cuda_configure,
    .may_map_for_cpu = uct_cuda_may_map_for_cpu,
    .map_for_cpu = uct_cuda_map_for_cpu,
    .unmap_for_cpu = uct_cuda_unmap_for_cpu,
    .copy_by_cpu = uct_cuda_copy_by_cpu,
};

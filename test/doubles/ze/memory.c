/* Allocation, pointer queries and IPC, as Intel's driver of 2026 does them, or that of 2022. */
#include "ze_double.h"

#include <string.h>
#include <unistd.h>

#define GRANULE 4096

/* Newer than Debian's headers. */
#define ADDRESS_NOT_FOUND ((ze_result_t)0x78000021)
#define MEMORY_TYPE_HOST_IMPORTED ((ze_memory_type_t)4)

/* double_region_t.flags */
enum {
    EXTERNAL = 1
};

/* The old driver writes only the first 8 bytes. */
typedef struct {
    int64_t descriptor;
    uint64_t pool_offset;
    uint64_t size;
    int32_t pid;
    int32_t exporter_descriptor;
} ipc_handle_t;

static bool is_old(void)
{
    return double_mode("old_driver");
}

static ze_result_t adopt(double_region_t *region, ze_device_handle_t device, void **address)
{
    if (region == NULL)
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    region->owner = device;
    *address = (void *)region->base;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t begin_allocation(bool must_fail, ze_context_handle_t context, size_t size)
{
    ze_result_t result = ze_begin_in(false, context);

    return result != ZE_RESULT_SUCCESS ? result
           : must_fail                 ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
           : size == 0                 ? ZE_RESULT_ERROR_UNSUPPORTED_SIZE
                                       : ZE_RESULT_SUCCESS;
}

/* Such an import is freed, not closed. The descriptor stays the caller's. */
static ze_result_t import_external(const ze_external_memory_import_fd_t *external, size_t size,
                                   ze_device_handle_t device, void **address)
{
    static const char name[] = "zeMemAllocDevice of a descriptor";

    double_add(name, 1);
    double_block_t *block =
        external->flags != ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF || double_fails(name)
            ? NULL
            : double_block_from_descriptor(external->fd);
    if (block == NULL)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;

    double_region_t *import =
        double_are_peers(block->device, device->physical) ? double_import(block, 0, size) : NULL;
    double_block_release(block);
    if (import == NULL)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    import->flags = EXTERNAL;
    double_add("imports", 1);
    return adopt(import, device, address);
}

static ze_result_t double_zeMemAllocDevice(ze_context_handle_t context,
                                           const ze_device_mem_alloc_desc_t *description,
                                           size_t size, size_t alignment, ze_device_handle_t device,
                                           void **address)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
    ze_result_t result = begin_allocation(must_fail, context, size);
    if (result != ZE_RESULT_SUCCESS)
        return result;

    const ze_external_memory_import_fd_t *external = description->pNext;
    if (external != NULL && external->stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD)
        return import_external(external, size, device, address);

    /* Pieces of a pool have the pool's id. */
    size_t granule = is_old() || description->pNext != NULL ? 0 : GRANULE;
    double_region_t *region = double_allocate_device(size, device->physical, granule);
    if (region != NULL)
        region->id = region->block->serial;
    return adopt(region, device, address);
}

static ze_result_t double_zeMemAllocShared(ze_context_handle_t context,
                                           const ze_device_mem_alloc_desc_t *on_device,
                                           const ze_host_mem_alloc_desc_t *on_host, size_t size,
                                           size_t alignment, ze_device_handle_t device,
                                           void **address)
{
    DOUBLE_CALL;
    ze_require_type(on_device, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
    ze_require_type(on_host, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
    ze_result_t result = begin_allocation(must_fail, context, size);
    return result != ZE_RESULT_SUCCESS
               ? result
               : adopt(double_allocate_host(DOUBLE_MANAGED, size), device, address);
}

static ze_result_t double_zeMemAllocHost(ze_context_handle_t context,
                                         const ze_host_mem_alloc_desc_t *description, size_t size,
                                         size_t alignment, void **address)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
    ze_result_t result = begin_allocation(must_fail, context, size);
    return result != ZE_RESULT_SUCCESS
               ? result
               : adopt(double_allocate_host(DOUBLE_PINNED, size), NULL, address);
}

static ze_result_t double_zeMemFree(ze_context_handle_t context, void *address)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin_in(must_fail, context);
    double_region_t *region = double_find((uintptr_t)address);
    if (result != ZE_RESULT_SUCCESS || region == NULL)
        return result != ZE_RESULT_SUCCESS ? result : ZE_RESULT_ERROR_INVALID_ARGUMENT;

    double_require(region->kind != DOUBLE_IMPORT || (region->flags & EXTERNAL),
                   "an import was freed instead of closed");
    if (region->descriptor >= 0) {
        double_block_t *block = double_block_from_descriptor(region->descriptor);
        double_require(block != NULL && block->serial == region->block->serial,
                       "the driver's own descriptor was closed");
        double_block_release(block);
        close(region->descriptor);
    }
    double_free(region);
    return ZE_RESULT_SUCCESS;
}

/* The old driver gives away a new descriptor each time; the new one keeps one and lends it. */
static int export_descriptor(double_region_t *region)
{
    if (is_old())
        return double_block_export(region->block, 0);
    if (region->descriptor < 0)
        region->descriptor = double_block_export(region->block, 0);
    return region->descriptor;
}

static ze_result_t double_zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
                                                  ze_memory_allocation_properties_t *properties,
                                                  ze_device_handle_t *device)
{
    DOUBLE_CALL;
    ze_require_type(properties, ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
    ze_result_t result = ze_begin_in(must_fail, context);
    double_region_t *region = double_find((uintptr_t)address);
    if (result != ZE_RESULT_SUCCESS)
        return result;

    double_add("queries", 1);
    if (region == NULL || region->kind == DOUBLE_REGISTERED) {
        properties->type = ZE_MEMORY_TYPE_UNKNOWN;
        return ZE_RESULT_SUCCESS;
    }
    properties->type = region->kind == DOUBLE_PINNED    ? ZE_MEMORY_TYPE_HOST
                       : region->kind == DOUBLE_MANAGED ? ZE_MEMORY_TYPE_SHARED
                                                        : ZE_MEMORY_TYPE_DEVICE;
    if (region->kind == DOUBLE_PINNED && double_mode("host_imported"))
        properties->type = MEMORY_TYPE_HOST_IMPORTED;
    properties->id = region->id;
    if (device != NULL)
        *device = region->owner;

    ze_external_memory_export_fd_t *request = properties->pNext;
    if (request != NULL) {
        ze_require_type(request, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD);
        if (region->kind != DOUBLE_DEVICE)
            return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
        request->fd = export_descriptor(region);
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zeMemGetAddressRange(ze_context_handle_t context, const void *address,
                                               void **base, size_t *size)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin_in(must_fail, context);
    const double_region_t *region = double_find((uintptr_t)address);
    if (result != ZE_RESULT_SUCCESS)
        return result;
    if (region == NULL)
        return is_old() ? ZE_RESULT_ERROR_UNKNOWN : ADDRESS_NOT_FOUND;
    *base = (void *)region->base;
    *size = region->size;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zeMemGetIpcHandle(ze_context_handle_t context, const void *address,
                                            ze_ipc_mem_handle_t *output)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin_in(must_fail, context);
    double_region_t *region = double_find((uintptr_t)address);
    if (result != ZE_RESULT_SUCCESS)
        return result;
    if (region == NULL || region->kind != DOUBLE_DEVICE || region->base != (uintptr_t)address)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;

    int descriptor = export_descriptor(region);
    ipc_handle_t handle = {descriptor, region->offset, region->size, getpid(), descriptor};
    memcpy(output->data, &handle, is_old() ? sizeof(handle.descriptor) : sizeof(handle));
    return descriptor >= 0 ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
}

static ze_result_t double_zeMemOpenIpcHandle(ze_context_handle_t context, ze_device_handle_t device,
                                             ze_ipc_mem_handle_t input, ze_ipc_memory_flags_t flags,
                                             void **address)
{
    DOUBLE_CALL;
    ipc_handle_t handle;
    memcpy(&handle, input.data, sizeof(handle));
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result != ZE_RESULT_SUCCESS)
        return result;

    /*
     * Given an untouched handle, the new driver tries pidfd_getfd, which is always denied here.
     * Releases with opaque handles take any for untouched.
     */
    bool is_untouched = double_mode("opaque_handles") ||
                        (!is_old() && handle.descriptor == handle.exporter_descriptor);
    double_block_t *block =
        is_untouched ? NULL : double_block_from_descriptor((int)handle.descriptor);
    if (block == NULL)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;

    double_region_t *import = NULL;
    if (double_are_peers(block->device, device->physical)) {
        import = is_old()
                     ? double_import(block, 0, block->size)
                     : double_import(block, handle.pool_offset, block->size - handle.pool_offset);
    }
    double_block_release(block);
    double_add("imports", import != NULL);
    return import == NULL ? ZE_RESULT_ERROR_INVALID_ARGUMENT : adopt(import, device, address);
}

static ze_result_t double_zeMemCloseIpcHandle(ze_context_handle_t context, const void *address)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin_in(must_fail, context);
    double_region_t *import = double_find((uintptr_t)address);
    if (result == ZE_RESULT_SUCCESS) {
        double_require(import != NULL && import->kind == DOUBLE_IMPORT &&
                           !(import->flags & EXTERNAL) && import->base == (uintptr_t)address,
                       "%p is not an import", address);
        double_free(import);
    }
    return result;
}

ze_result_t zeGetMemProcAddrTable(ze_api_version_t version, ze_mem_dditable_t *table)
{
    table->pfnAllocDevice = double_zeMemAllocDevice;
    table->pfnAllocShared = double_zeMemAllocShared;
    table->pfnAllocHost = double_zeMemAllocHost;
    table->pfnFree = double_zeMemFree;
    table->pfnGetAllocProperties = double_zeMemGetAllocProperties;
    table->pfnGetAddressRange = double_zeMemGetAddressRange;
    table->pfnGetIpcHandle = double_zeMemGetIpcHandle;
    table->pfnOpenIpcHandle = double_zeMemOpenIpcHandle;
    table->pfnCloseIpcHandle = double_zeMemCloseIpcHandle;
    return ZE_RESULT_SUCCESS;
}

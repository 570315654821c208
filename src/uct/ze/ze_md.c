/* The Level Zero domain's table, with detection and allocation. */
#include "ze_md.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ALIGNMENT 4096

static bool ze_is_installed(void)
{
    /* The second is the GPU of Linux under Windows; the third names drivers that need neither. */
    return access("/dev/dri", F_OK) == 0 || access("/dev/dxg", F_OK) == 0 ||
           getenv("ZE_ENABLE_ALT_DRIVERS") != NULL;
}

static ucs_status_t ze_query_device(int index, uct_md_device_info_t *info)
{
    ucs_status_t status = uct_ze_start();
    if (status != UCS_OK || index >= uct_ze_state.device_count)
        return status == UCS_OK ? UCS_ERR_NO_ELEM : status;

    ze_device_handle_t device = uct_ze_state.devices[index].handle;
    ze_pci_ext_properties_t pci = {.stype = ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES};
    if (uct_ze.zeDevicePciGetPropertiesExt != NULL &&
        uct_ze.zeDevicePciGetPropertiesExt(device, &pci) == ZE_RESULT_SUCCESS) {
        snprintf(info->pci_address, sizeof(info->pci_address), "%04x:%02x:%02x.%x",
                 pci.address.domain & 0xffff, pci.address.bus & 0xff, pci.address.device & 0x1f,
                 pci.address.function & 7);
    }

    ze_device_properties_t properties = {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    status = UCT_ZE_CALL(zeDeviceGetProperties, device, &properties);
    snprintf(info->name, sizeof(info->name), "%.100s%s", properties.name,
             properties.flags & ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE ? " (tile)" : "");
    return status;
}

/* Host and shared memory may have no device; the driver's first then copies it. */
static int find_device(ze_context_handle_t context, ze_device_handle_t handle)
{
    int found = 0;

    for (int index = uct_ze_state.device_count - 1; index >= 0; index--) {
        if (uct_ze_state.devices[index].handle == handle)
            return index;
        if (uct_ze_state.devices[index].context == context)
            found = index;
    }
    return found;
}

static bool ze_detect(const void *address, uct_md_memory_t *memory)
{
    if (!uct_ze_join())
        return false;

    for (int index = 0; index < uct_ze_state.context_count; index++) {
        ze_context_handle_t context = uct_ze_state.contexts[index];
        ze_memory_allocation_properties_t properties = {
            .stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES};
        ze_device_handle_t device = NULL;
        if (uct_ze.zeMemGetAllocProperties(context, address, &properties, &device) !=
                ZE_RESULT_SUCCESS ||
            properties.type == ZE_MEMORY_TYPE_UNKNOWN)
            continue;

        /* Later specifications add types, such as imported host memory, which has no device. */
        bool is_on_host = properties.type == ZE_MEMORY_TYPE_HOST ||
                          (properties.type != ZE_MEMORY_TYPE_DEVICE && device == NULL);
        memory->type = properties.type == ZE_MEMORY_TYPE_SHARED ? UCS_MEMORY_TYPE_ZE_MANAGED
                       : is_on_host                             ? UCS_MEMORY_TYPE_ZE_HOST
                                                                : UCS_MEMORY_TYPE_ZE_DEVICE;
        memory->device = find_device(context, device);
        memory->own[UCT_ZE_ID] = properties.id;
        return true;
    }
    return false;
}

/* Level Zero has no current device, so this is the first visible GPU. */
static ucs_status_t ze_allocate(ucs_memory_type_t type, size_t length, void **address,
                                void **cookie)
{
    ucs_status_t status = uct_ze_start();
    if (status != UCS_OK)
        return status;

    const uct_ze_device_t *device = &uct_ze_state.devices[0];
    ze_host_mem_alloc_desc_t on_host = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ze_device_mem_alloc_desc_t on_device = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    switch (type) {
    case UCS_MEMORY_TYPE_ZE_HOST:
        return UCT_ZE_CALL(zeMemAllocHost, device->context, &on_host, length, ALIGNMENT, address);
    case UCS_MEMORY_TYPE_ZE_MANAGED:
        return UCT_ZE_CALL(zeMemAllocShared, device->context, &on_device, &on_host, length,
                           ALIGNMENT, device->handle, address);
    default:
        return UCT_ZE_CALL(zeMemAllocDevice, device->context, &on_device, length, ALIGNMENT,
                           device->handle, address);
    }
}

static void ze_release(void *address, void *cookie)
{
    uct_ze.zeMemFree(uct_ze_state.devices[0].context, address);
}

static unsigned ze_route_flags(uint32_t route)
{
    return UCT_MD_ROUTE_WRITABLE;
}

/* Managed memory migrates by page faults, which system calls do not take: it is copied. */
const uct_memory_domain_t uct_memory_domain = {
    .version = UCT_MD_VERSION,
    .size = sizeof(uct_memory_domain_t),
    .name = "ze",
    .memory_types = (1U << UCS_MEMORY_TYPE_ZE_HOST) | (1U << UCS_MEMORY_TYPE_ZE_DEVICE) |
                    (1U << UCS_MEMORY_TYPE_ZE_MANAGED),
    .cpu_memory_types = 1U << UCS_MEMORY_TYPE_ZE_HOST,
    .is_installed = ze_is_installed,
    .open = uct_ze_load,
    .close = uct_ze_stop,
    .query_device = ze_query_device,
    .detect = ze_detect,
    .allocate = ze_allocate,
    .release = ze_release,
    .queue_create = uct_ze_queue_create,
    .queue_destroy = uct_ze_queue_destroy,
    .staging_allocate = uct_ze_staging_allocate,
    .staging_release = uct_ze_staging_release,
    .copy = uct_ze_copy,
    .copy_test = uct_ze_copy_test,
    .can_reach = uct_ze_can_reach,
    .find_extent = uct_ze_find_extent,
    .export_extent = uct_ze_export_extent,
    .import_extent = uct_ze_import_extent,
    .close_import = uct_ze_close_import,
    .export_dmabuf = uct_ze_export_dmabuf,
    .pin = uct_ze_pin,
    .unpin = uct_ze_unpin,
    .route_flags = ze_route_flags,
    .copy_batch = uct_ze_copy_batch,
};

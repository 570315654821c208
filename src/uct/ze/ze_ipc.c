/*
 * Sharing device memory. A driver's IPC handle starts with a dma-buf descriptor. The rest of it may
 * tie it to its process, so only the descriptor travels, and is imported as external memory.
 */
#include "ze_md.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Newer drivers carve small allocations out of a pool, and put the offset here in the handle. */
#define POOL_OFFSET_AT 8

typedef struct {
    uint64_t offset; /* of the extent, in the dma-buf */
    ze_device_uuid_t device;
} exported_t;

_Static_assert(sizeof(exported_t) <= UCT_MD_HANDLE_SIZE, "the handle must fit");

static bool can_access(const uct_ze_device_t *device, const uct_ze_device_t *peer)
{
    ze_bool_t answer = 0;

    return device == peer || (device->context == peer->context &&
                              uct_ze.zeDeviceCanAccessPeer(device->handle, peer->handle, &answer) ==
                                  ZE_RESULT_SUCCESS &&
                              answer);
}

bool uct_ze_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                      const void *other_address)
{
    return can_access(&uct_ze_state.devices[memory->device], &uct_ze_state.devices[other->device]);
}

ucs_status_t uct_ze_find_extent(const uct_md_memory_t *memory, const void *address,
                                uct_md_extent_t *extent)
{
    const uct_ze_device_t *device = &uct_ze_state.devices[memory->device];
    if (memory->type != UCS_MEMORY_TYPE_ZE_DEVICE) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "managed memory cannot be shared; allocate with zeMemAllocDevice");
    }
    if (device->tiles > 1) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "memory that is spread over tiles cannot be shared; allocate on one "
                           "tile, or set ZE_FLAT_DEVICE_HIERARCHY=FLAT");
    }

    void *base = NULL;
    size_t length = 0;
    ucs_status_t status =
        UCT_ZE_CALL(zeMemGetAddressRange, device->context, address, &base, &length);
    extent->base = (uintptr_t)base;
    extent->length = length;
    extent->id = memory->own[UCT_ZE_ID];
    extent->device = (uint32_t)memory->device;
    return status;
}

static ucs_status_t get_handle(const uct_ze_device_t *device, uint64_t base,
                               ze_ipc_mem_handle_t *handle, int *descriptor)
{
    memset(handle, 0, sizeof(*handle));
    ucs_status_t status = UCT_ZE_CALL(zeMemGetIpcHandle, device->context, (void *)base, handle);
    memcpy(descriptor, handle->data, sizeof(*descriptor));
    return status;
}

/*
 * Old drivers give away a new descriptor on each call. New ones lend the same one, and close it
 * when the memory is freed. Asking twice tells which.
 */
static ucs_status_t export_descriptor(const uct_ze_device_t *device, uint64_t base, int *descriptor,
                                      uint64_t *offset)
{
    static atomic_bool gives_descriptors;

    ze_ipc_mem_handle_t handle;
    int first;
    ucs_status_t status = get_handle(device, base, &handle, &first);
    if (status != UCS_OK)
        return status;
    memcpy(offset, handle.data + POOL_OFFSET_AT, sizeof(*offset));

    int second;
    if (!gives_descriptors && get_handle(device, base, &handle, &second) == UCS_OK &&
        second != first) {
        close(second);
        gives_descriptors = true;
    }

    *descriptor = gives_descriptors ? first : fcntl(first, F_DUPFD_CLOEXEC, 0);
    if (*descriptor < 0) {
        return uct_md_fail(UCS_ERR_IO_ERROR, "cannot duplicate a descriptor (%s); raise ulimit -n",
                           strerror(errno));
    }
    return UCS_OK;
}

ucs_status_t uct_ze_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  uct_md_handle_t *handle, int *descriptor)
{
    const uct_ze_device_t *device = &uct_ze_state.devices[memory->device];
    exported_t exported = {.device = device->uuid};
    ucs_status_t status = export_descriptor(device, extent->base, descriptor, &exported.offset);

    memcpy(handle->bytes, &exported, sizeof(exported));
    return status;
}

ucs_status_t uct_ze_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  const uct_md_handle_t *handle, int descriptor,
                                  uct_md_import_t *import)
{
    const uct_ze_device_t *device = &uct_ze_state.devices[memory->device];
    exported_t exported;
    memcpy(&exported, handle->bytes, sizeof(exported));
    if (descriptor < 0)
        return uct_md_fail(UCS_ERR_NO_RESOURCE,
                           "no descriptor came from the peer; raise ulimit -n");

    for (int index = 0; index < uct_ze_state.device_count; index++) {
        const uct_ze_device_t *owner = &uct_ze_state.devices[index];
        if (memcmp(&owner->uuid, &exported.device, sizeof(owner->uuid)) == 0 &&
            !can_access(device, owner)) {
            return uct_md_fail(UCS_ERR_UNREACHABLE,
                               "GPUs %d and %d have no peer access; use GPUs that are linked",
                               memory->device, index);
        }
    }

    const ze_external_memory_import_fd_t external = {
        .stype = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD,
        .flags = ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
        .fd = descriptor};
    const ze_device_mem_alloc_desc_t description = {
        .stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, .pNext = &external};
    void *base = NULL;
    ucs_status_t status = uct_ze_check(uct_ze.zeMemAllocDevice(device->context, &description,
                                                               exported.offset + extent->length, 0,
                                                               device->handle, &base),
                                       "zeMemAllocDevice of a descriptor");
    import->address = (void *)((uintptr_t)base + exported.offset);
    import->own[0] = (uintptr_t)base;
    return status;
}

void uct_ze_close_import(uint64_t context, const uct_md_import_t *import, size_t length)
{
    uct_ze.zeMemFree(uct_ze_state.devices[context].context, (void *)import->own[0]);
}

ucs_status_t uct_ze_export_dmabuf(const uct_md_memory_t *memory, const void *address, size_t length,
                                  int *descriptor, uint64_t *offset)
{
    uct_md_extent_t extent = {0};
    ucs_status_t status = uct_ze_find_extent(memory, address, &extent);

    if (status == UCS_OK)
        status = export_descriptor(&uct_ze_state.devices[memory->device], extent.base, descriptor,
                                   offset);
    if (status == UCS_OK)
        *offset += (uintptr_t)address - extent.base;
    return status;
}

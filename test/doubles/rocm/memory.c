/* Allocation, locking, pointer queries, IPC and dma-bufs. */
#include "rocm_double.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GRANULE 4096
#define STALL_MICROSECONDS 20000

/* Newer than Debian's headers. */
#define POINTER_TYPE_RESERVED 5
#define POINTER_TYPE_VIRTUAL 6

/* A region's owner is a list of these. */
typedef struct callback {
    struct callback *next;
    hsa_amd_deallocation_callback_t function;
    void *data;
} callback_t;

typedef struct {
    uint32_t pid;
    uint32_t offset;
    uint64_t block_address;
    uint64_t size;
    uint64_t block_serial; /* 0 where handles repeat */
} ipc_handle_t;

static double_region_t *find_exactly(const void *address)
{
    double_region_t *region = double_find((uintptr_t)address);

    return region != NULL && region->base == (uintptr_t)address ? region : NULL;
}

static size_t reported_size(const double_region_t *region)
{
    return double_mode("rounded_sizes") ? (region->size + GRANULE - 1) / GRANULE * GRANULE
                                        : region->size;
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
                                          void **address)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(false);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    if (size == 0 || pool.handle % AGENT_STEP < FINE_POOL)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;

    int device = rocm_device((hsa_agent_t){pool.handle});
    double_region_t *region = NULL;
    if (!must_fail && device >= 0) {
        region = double_allocate_device(size, device, GRANULE);
    } else if (!must_fail) {
        region = double_allocate_host(
            double_mode("allocate_managed") ? DOUBLE_MANAGED : DOUBLE_PINNED, size);
    }
    if (region == NULL)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    region->access = device >= 0 ? 1U << device : 0;
    *address = (void *)region->base;
    return HSA_STATUS_SUCCESS;
}

static callback_t *take_callbacks(void *address)
{
    DOUBLE_CALL;
    double_region_t *region = find_exactly(address);
    callback_t *callbacks = region == NULL ? NULL : region->owner;
    for (const callback_t *callback = callbacks; callback != NULL; callback = callback->next) {
        double_add("live.callbacks", -1);
        region->owner = NULL;
    }
    return callbacks;
}

hsa_status_t hsa_amd_memory_pool_free(void *address)
{
    /* Callbacks run before the release, with no lock held. */
    for (callback_t *callback = take_callbacks(address); callback != NULL;) {
        callback_t *next = callback->next;
        callback->function(address, callback->data);
        free(callback);
        callback = next;
    }

    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *region = find_exactly(address);
    if (status == HSA_STATUS_SUCCESS) {
        double_require(region != NULL && region->kind != DOUBLE_IMPORT &&
                           region->kind != DOUBLE_REGISTERED,
                       "%p is not an allocation", address);
        double_free(region);
    }
    return status;
}

hsa_status_t hsa_amd_register_deallocation_callback(void *address,
                                                    hsa_amd_deallocation_callback_t function,
                                                    void *data)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *region = double_find((uintptr_t)address);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    if (region == NULL || region->kind == DOUBLE_IMPORT || region->kind == DOUBLE_MAPPED)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;

    callback_t *callback = malloc(sizeof(*callback));
    if (callback == NULL)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    *callback = (callback_t){region->owner, function, data};
    region->owner = callback;
    double_add("live.callbacks", 1);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_deregister_deallocation_callback(void *address,
                                                      hsa_amd_deallocation_callback_t function)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *region = double_find((uintptr_t)address);
    if (status != HSA_STATUS_SUCCESS)
        return status;

    callback_t *previous = NULL;
    for (callback_t *callback = region == NULL ? NULL : region->owner; callback != NULL;
         previous = callback, callback = callback->next) {
        if (callback->function != function)
            continue;
        if (previous == NULL)
            region->owner = callback->next;
        else
            previous->next = callback->next;
        free(callback);
        double_add("live.callbacks", -1);
        return HSA_STATUS_SUCCESS;
    }
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
}

/* The bits of the listed GPUs, or of all for an empty list. 0 if one cannot reach the owner. */
static unsigned access_of(uint32_t count, const hsa_agent_t *agents, int owner)
{
    unsigned access = count == 0 ? ~0U : 0;

    for (uint32_t index = 0; index < count; index++) {
        int device = rocm_device(agents[index]);
        if (device >= 0 && owner >= 0 && !double_are_peers(device, owner))
            return 0;
        access |= 1U << (device >= 0 ? device : DOUBLE_MAX_DEVICES);
    }
    return access;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents,
                                         const uint32_t *flags, const void *address)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *region = find_exactly(address);
    if (status != HSA_STATUS_SUCCESS || region == NULL || count == 0 || flags != NULL)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_ARGUMENT;

    int owner = region->block != NULL ? region->device : -1;
    unsigned access = access_of(count, agents, owner);
    if (access == 0)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    region->access = access | (owner >= 0 ? 1U << owner : 0);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock(void *host, size_t size, hsa_agent_t *agents, int count,
                                 void **agent_address)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status != HSA_STATUS_SUCCESS || host == NULL || size == 0)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_ARGUMENT;

    uintptr_t alias = double_reserve(size, true);
    double_add_region(DOUBLE_REGISTERED, alias, size, host)->access =
        access_of((uint32_t)count, agents, -1);
    *agent_address = (void *)alias;
    return HSA_STATUS_SUCCESS;
}

static double_region_t *find_locked(const void *host)
{
    double_region_t *region = double_regions();

    while (region != NULL && (region->kind != DOUBLE_REGISTERED ||
                              (uintptr_t)host - (uintptr_t)region->bytes >= region->size))
        region = region->next;
    return region;
}

hsa_status_t hsa_amd_memory_unlock(void *host)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *region = find_locked(host);
    if (status != HSA_STATUS_SUCCESS || region == NULL)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_ARGUMENT;
    double_unreserve(region->base);
    double_free(region);
    return HSA_STATUS_SUCCESS;
}

static void describe(const double_region_t *region, const void *address,
                     hsa_amd_pointer_info_t *info)
{
    int type = region->kind == DOUBLE_MAPPED       ? POINTER_TYPE_VIRTUAL
               : region->kind == DOUBLE_MANAGED    ? POINTER_TYPE_RESERVED
               : region->kind == DOUBLE_IMPORT     ? HSA_EXT_POINTER_TYPE_IPC
               : region->kind == DOUBLE_REGISTERED ? HSA_EXT_POINTER_TYPE_LOCKED
                                                   : HSA_EXT_POINTER_TYPE_HSA;

    info->type = (hsa_amd_pointer_type_t)type;
    info->agentBaseAddress = (void *)region->base;
    info->hostBaseAddress = region->block == NULL ? region->bytes : NULL;
    info->sizeInBytes = reported_size(region);
    info->agentOwner =
        region->block != NULL ? rocm_agent(region->device) : (hsa_agent_t){CPU_AGENT};

    uintptr_t reserved;
    if (region->kind == DOUBLE_MANAGED) {
        info->agentBaseAddress = NULL;
        info->agentOwner.handle = 0;
    } else if (region->kind == DOUBLE_MAPPED && double_mode("rocm_6")) {
        /* Its kernel library knows only of the reservation, which has no device. */
        double_find_reservation(region->base, &reserved, &info->sizeInBytes);
        info->type = (hsa_amd_pointer_type_t)POINTER_TYPE_RESERVED;
        info->agentBaseAddress = (void *)reserved;
        info->agentOwner.handle = CPU_AGENT;
    } else if (region->kind == DOUBLE_MAPPED) {
        info->agentBaseAddress = info->hostBaseAddress = (void *)address;
    }
}

hsa_status_t hsa_amd_pointer_info(const void *address, hsa_amd_pointer_info_t *output,
                                  void *(*allocate)(size_t), uint32_t *agent_count,
                                  hsa_agent_t **agents)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status != HSA_STATUS_SUCCESS || address == NULL || output == NULL || output->size == 0)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_ARGUMENT;

    const double_region_t *region = double_find((uintptr_t)address);
    region = rocm_is_forked() ? NULL : region != NULL ? region : find_locked(address);
    hsa_amd_pointer_info_t info = {.size = sizeof(info)};
    info.size = output->size < info.size ? output->size : info.size;
    if (region != NULL)
        describe(region, address, &info);
    memcpy(output, &info, info.size);

    if (allocate == NULL || agent_count == NULL || agents == NULL) {
        double_add("queries", 1);
    } else if (region != NULL) {
        *agents = allocate(DOUBLE_MAX_DEVICES * sizeof(**agents));
        *agent_count = 0;
        for (int device = 0; device < DOUBLE_MAX_DEVICES; device++)
            if ((region->access & (1U << device)) && rocm_agent(device).handle != 0)
                (*agents)[(*agent_count)++] = rocm_agent(device);
    }
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_create(void *address, size_t size, hsa_amd_ipc_memory_t *output)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(false);
    const double_region_t *region = find_exactly(address);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    if (must_fail || double_mode("legacy_ipc_missing") || region == NULL ||
        region->kind != DOUBLE_DEVICE || size != reported_size(region))
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;

    ipc_handle_t handle = {(uint32_t)getpid(), (uint32_t)region->offset,
                           region->base - region->offset, size,
                           double_mode("repeating_handles") ? 0 : region->block->serial};
    memcpy(output, &handle, sizeof(handle));
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *input, size_t size,
                                       uint32_t count, const hsa_agent_t *agents, void **address)
{
    DOUBLE_CALL;
    ipc_handle_t handle;
    memcpy(&handle, input, sizeof(handle));
    hsa_status_t status = rocm_begin(false);
    if (status != HSA_STATUS_SUCCESS || must_fail || size != handle.size)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_ARGUMENT;
    double_require(handle.pid != (uint32_t)getpid(), "a process attached its own memory");
    if (double_mode("attach_stalls")) {
        /* Other threads' calls go on meanwhile. */
        do {
            double_leave(NULL);
            usleep(STALL_MICROSECONDS);
            double_lock();
        } while (double_mode("hold_attach"));
        return HSA_STATUS_ERROR;
    }

    double_block_t *block = double_block_from_process((pid_t)handle.pid, handle.block_address);
    if (block == NULL)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    unsigned access = access_of(count, agents, block->device);
    bool is_valid =
        access != 0 && (handle.block_serial == 0 || handle.block_serial == block->serial);
    double_region_t *import = is_valid ? double_import(block, handle.offset, size) : NULL;
    double_block_release(block);
    if (import == NULL)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    import->access = access;
    *address = (void *)import->base;
    double_add("imports", 1);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_detach(void *address)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    double_region_t *import = find_exactly(address);
    if (status == HSA_STATUS_SUCCESS) {
        double_require(import != NULL && import->kind == DOUBLE_IMPORT, "%p is not an import",
                       address);
        double_free(import);
    }
    return status;
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *descriptor,
                                            uint64_t *offset)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    const double_region_t *region = double_find((uintptr_t)address);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    if (region == NULL || (uintptr_t)address + size > region->base + region->size)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    if (region->kind != DOUBLE_DEVICE)
        return HSA_STATUS_ERROR_INVALID_AGENT;
    *descriptor = double_block_export(region->block, 0);
    *offset = region->offset + ((uintptr_t)address - region->base);
    return HSA_STATUS_SUCCESS;
}

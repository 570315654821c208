/* The ROCm domain's table, with detection and allocation. */
#include "rocm_md.h"

#include <stdio.h>
#include <unistd.h>

static bool rocm_is_installed(void)
{
    /* The second is the GPU of Linux under Windows. */
    return access("/dev/kfd", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

static ucs_status_t rocm_query_device(int device, uct_md_device_info_t *info)
{
    ucs_status_t status = uct_rocm_start();
    if (status != UCS_OK || device >= uct_rocm_gpu_count)
        return status == UCS_OK ? UCS_ERR_NO_ELEM : status;

    hsa_agent_t agent = uct_rocm_gpus[device].agent;
    uint32_t domain = 0;
    uint32_t location = 0;
    uct_rocm.hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_DOMAIN, &domain);
    uct_rocm.hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_BDFID, &location);
    snprintf(info->pci_address, sizeof(info->pci_address), "%04x:%02x:%02x.%x", domain & 0xffff,
             (location >> 8) & 0xff, (location >> 3) & 0x1f, location & 7);
    return UCT_ROCM_CALL(hsa_agent_get_info, agent, HSA_AGENT_INFO_NAME, info->name);
}

static bool rocm_detect(const void *address, uct_md_memory_t *memory)
{
    hsa_amd_pointer_info_t info = {.size = sizeof(info)};

    if (uct_rocm.hsa_amd_pointer_info(address, &info, NULL, NULL, NULL) != HSA_STATUS_SUCCESS ||
        info.type == HSA_EXT_POINTER_TYPE_UNKNOWN || info.type == HSA_EXT_POINTER_TYPE_LOCKED)
        return false;

    /* ROCm 7 reserves addresses for managed memory. ROCm 6 says the same of virtual device memory.
     */
    bool is_reserved = (int)info.type == UCT_ROCM_TYPE_RESERVED;
    if (is_reserved && info.agentBaseAddress == NULL) {
        memory->type = UCS_MEMORY_TYPE_ROCM_MANAGED;
        return true;
    }

    /*
     * Pinned host memory has the same type as device memory. No owner means a hidden GPU. Virtual
     * memory may be closed to the CPU wherever it lies.
     */
    hsa_device_type_t kind = HSA_DEVICE_TYPE_GPU;
    if (info.agentOwner.handle != 0 && !uct_rocm_is_virtual(info.type))
        uct_rocm.hsa_agent_get_info(info.agentOwner, HSA_AGENT_INFO_DEVICE, &kind);
    if (kind != HSA_DEVICE_TYPE_GPU)
        return false;

    memory->type = UCS_MEMORY_TYPE_ROCM;
    memory->own[UCT_ROCM_OWNER] = is_reserved ? 0 : info.agentOwner.handle;
    memory->own[UCT_ROCM_BASE] =
        uct_rocm_is_virtual(info.type) ? 0 : (uintptr_t)info.agentBaseAddress;
    memory->own[UCT_ROCM_LENGTH] = info.sizeInBytes;
    memory->own[UCT_ROCM_POINTER_TYPE] = info.type;
    return true;
}

static ucs_status_t rocm_bind(const void *address, uct_md_memory_t *memory)
{
    ucs_status_t status = uct_rocm_start();
    if (status != UCS_OK)
        return status;

    int device = 0;
    while (device < uct_rocm_gpu_count &&
           uct_rocm_gpus[device].agent.handle != memory->own[UCT_ROCM_OWNER])
        device++;
    if (device == uct_rocm_gpu_count && uct_rocm_is_virtual(memory->own[UCT_ROCM_POINTER_TYPE])) {
        for (device = 0; device < uct_rocm_gpu_count && !uct_rocm_has_access(device, address);)
            device++;
        if (device == uct_rocm_gpu_count)
            return uct_md_fail(UCS_ERR_INVALID_ADDR,
                               "no GPU may read and write it; call hipMemSetAccess");
    }
    memory->device = device < uct_rocm_gpu_count ? device : 0;
    memory->context = (uint64_t)memory->device;
    return UCS_OK;
}

/* HSA has no current device, so this is the first visible GPU. */
static ucs_status_t rocm_allocate(ucs_memory_type_t type, size_t length, void **address,
                                  void **cookie)
{
    ucs_status_t status = uct_rocm_start();
    if (status != UCS_OK)
        return status;

    bool is_managed = type == UCS_MEMORY_TYPE_ROCM_MANAGED;
    hsa_amd_memory_pool_t pool =
        is_managed ? uct_rocm_gpus[0].host_pool : uct_rocm_gpus[0].device_pool;
    status = UCT_ROCM_CALL(hsa_amd_memory_pool_allocate, pool, length, 0, address);
    if (status != UCS_OK || !is_managed)
        return status;

    hsa_agent_t agents[UCT_ROCM_MAX_GPUS];
    for (int device = 0; device < uct_rocm_gpu_count; device++)
        agents[device] = uct_rocm_gpus[device].agent;
    status = UCT_ROCM_CALL(hsa_amd_agents_allow_access, (uint32_t)uct_rocm_gpu_count, agents, NULL,
                           *address);
    if (status != UCS_OK)
        uct_rocm.hsa_amd_memory_pool_free(*address);
    return status;
}

static void rocm_release(void *address, void *cookie)
{
    uct_rocm.hsa_amd_memory_pool_free(address);
}

static bool rocm_may_map_for_cpu(const uct_md_memory_t *memory, bool is_registered)
{
    return uct_rocm_gpus[memory->device].has_large_bar &&
           memory->own[UCT_ROCM_POINTER_TYPE] == HSA_EXT_POINTER_TYPE_HSA;
}

/* Behind a large BAR, the CPU has the memory at the GPU's own address. */
static ucs_status_t rocm_map_for_cpu(const uct_md_memory_t *memory, void *address, size_t length,
                                     bool is_registered, uct_md_cpu_mapping_t *mapping)
{
    mapping->address = address;
    return uct_rocm_allow(uct_rocm_gpus[memory->device].nearest_cpu, address)
               ? UCS_OK
               : uct_md_fail(UCS_ERR_UNSUPPORTED, "hsa_amd_agents_allow_access refused the CPU");
}

static void rocm_unmap_for_cpu(const uct_md_cpu_mapping_t *mapping)
{
}

const uct_memory_domain_t uct_memory_domain = {
    .version = UCT_MD_VERSION,
    .size = sizeof(uct_memory_domain_t),
    .name = "rocm",
    .memory_types = (1U << UCS_MEMORY_TYPE_ROCM) | (1U << UCS_MEMORY_TYPE_ROCM_MANAGED),
    .cpu_memory_types = 1U << UCS_MEMORY_TYPE_ROCM_MANAGED,
    .is_installed = rocm_is_installed,
    .open = uct_rocm_load,
    .close = uct_rocm_stop,
    .query_device = rocm_query_device,
    .detect = rocm_detect,
    .bind = rocm_bind,
    .allocate = rocm_allocate,
    .release = rocm_release,
    .queue_create = uct_rocm_queue_create,
    .queue_destroy = uct_rocm_queue_destroy,
    .staging_allocate = uct_rocm_staging_allocate,
    .staging_release = uct_rocm_staging_release,
    .pin = uct_rocm_pin,
    .unpin = uct_rocm_unpin,
    .copy = uct_rocm_copy,
    .copy_test = uct_rocm_copy_test,
    .can_reach = uct_rocm_can_reach,
    .find_extent = uct_rocm_find_extent,
    .export_extent = uct_rocm_export_extent,
    .import_extent = uct_rocm_import_extent,
    .close_import = uct_rocm_close_import,
    .export_dmabuf = uct_rocm_export_dmabuf,
    .route_flags = uct_rocm_route_flags,
    .reserve_addresses = uct_rocm_reserve_addresses,
    .free_addresses = uct_rocm_free_addresses,
    .may_map_for_cpu = rocm_may_map_for_cpu,
    .map_for_cpu = rocm_map_for_cpu,
    .unmap_for_cpu = rocm_unmap_for_cpu,
};

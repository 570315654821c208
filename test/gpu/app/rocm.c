#include "../../doubles/rocm/virtual.h"
#include "app.h"

#define MAX_DEVICES 64

static hsa_agent_t gpus[MAX_DEVICES];
static hsa_amd_memory_pool_t device_pools[MAX_DEVICES];
static hsa_amd_memory_pool_t host_pool;
static int gpu_count;
static _Thread_local int selected;

static hsa_status_t visit_pool(hsa_amd_memory_pool_t pool, void *chosen)
{
    hsa_amd_segment_t segment;
    uint32_t flags = 0;
    bool can_allocate = false;

    GPU_MUST(HSA(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT, &segment));
    HSA(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    GPU_MUST(HSA(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED,
                                               &can_allocate));
    uint32_t wanted = chosen == &host_pool ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED
                                           : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
    if (segment != HSA_AMD_SEGMENT_GLOBAL || !can_allocate || !(flags & wanted))
        return HSA_STATUS_SUCCESS;
    *(hsa_amd_memory_pool_t *)chosen = pool;
    return HSA_STATUS_INFO_BREAK;
}

static hsa_status_t visit_agent(hsa_agent_t agent, void *unused)
{
    hsa_device_type_t kind;

    GPU_MUST(HSA(hsa_agent_get_info)(agent, HSA_AGENT_INFO_DEVICE, &kind));
    if (kind == HSA_DEVICE_TYPE_CPU && host_pool.handle == 0)
        HSA(hsa_amd_agent_iterate_memory_pools)(agent, visit_pool, &host_pool);
    if (kind == HSA_DEVICE_TYPE_GPU && gpu_count < MAX_DEVICES) {
        HSA(hsa_amd_agent_iterate_memory_pools)(agent, visit_pool, &device_pools[gpu_count]);
        gpus[gpu_count++] = agent;
    }
    return HSA_STATUS_SUCCESS;
}

static int rocm_start(void)
{
    gpu_count = 0;
    if (gpu_app_load(gpu_app_rocm.library) && HSA(hsa_init)() == HSA_STATUS_SUCCESS)
        GPU_MUST(HSA(hsa_iterate_agents)(visit_agent, NULL));
    return gpu_count;
}

static void rocm_stop(void)
{
    GPU_MUST(HSA(hsa_shut_down)());
}

static void rocm_select(int device)
{
    selected = device;
}

static void map_chunks(char *base, size_t size)
{
    const hsa_amd_memory_access_desc_t access = {HSA_ACCESS_PERMISSION_RW, gpus[selected]};

    for (size_t offset = 0; offset < size; offset += GPU_CHUNK_SIZE) {
        hsa_amd_vmem_alloc_handle_t chunk;
        GPU_MUST(
            HSA(hsa_amd_vmem_handle_create)(device_pools[selected], GPU_CHUNK_SIZE, 0, 0, &chunk));
        GPU_MUST(HSA(hsa_amd_vmem_map)(base + offset, GPU_CHUNK_SIZE, 0, chunk, 0));
        GPU_MUST(HSA(hsa_amd_vmem_handle_release)(chunk));
    }
    GPU_MUST(HSA(hsa_amd_vmem_set_access)(base, size, &access, 1));
}

static void rocm_replace_chunk(void *address)
{
    GPU_MUST(HSA(hsa_amd_vmem_unmap)(address, GPU_CHUNK_SIZE));
    map_chunks(address, GPU_CHUNK_SIZE);
}

/* Without HMM, hipMallocManaged gives fine-grained host memory, as here. */
static void *rocm_allocate(gpu_kind_t kind, size_t size)
{
    void *address;

    if (kind == GPU_VMM) {
        GPU_MUST(HSA(hsa_amd_vmem_address_reserve)(&address, gpu_whole_chunks(size), 0, 0));
        map_chunks(address, gpu_whole_chunks(size));
        return address;
    }
    GPU_MUST(HSA(hsa_amd_memory_pool_allocate)(
        kind == GPU_DEVICE ? device_pools[selected] : host_pool, size, 0, &address));
    if (kind != GPU_DEVICE)
        GPU_MUST(HSA(hsa_amd_agents_allow_access)((uint32_t)gpu_count, gpus, NULL, address));
    return address;
}

static void rocm_release(gpu_kind_t kind, void *address, size_t size)
{
    if (kind == GPU_VMM) {
        GPU_MUST(HSA(hsa_amd_vmem_unmap)(address, gpu_whole_chunks(size)));
        GPU_MUST(HSA(hsa_amd_vmem_address_free)(address, gpu_whole_chunks(size)));
    } else {
        GPU_MUST(HSA(hsa_amd_memory_pool_free)(address));
    }
}

static void rocm_copy(void *to, const void *from, size_t size)
{
    GPU_MUST(HSA(hsa_memory_copy)(to, from, size));
}

/* Every copy above has already ended. */
static void rocm_synchronize(void)
{
}

const gpu_app_t gpu_app_rocm = {.name = "rocm",
                                .library = "libhsa-runtime64.so.1",
                                .device_type = UCS_MEMORY_TYPE_ROCM,
                                .managed_type = UCS_MEMORY_TYPE_ROCM_MANAGED,
                                .start = rocm_start,
                                .stop = rocm_stop,
                                .select = rocm_select,
                                .allocate = rocm_allocate,
                                .release = rocm_release,
                                .copy = rocm_copy,
                                .synchronize = rocm_synchronize,
                                .replace_chunk = rocm_replace_chunk};

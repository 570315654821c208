/* Loading the HSA runtime, and listing its GPUs and memory pools. */
#include "rocm_md.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    uint32_t wanted_flags;
    hsa_amd_memory_pool_t pool;
} pool_search_t;

typedef struct {
    uct_rocm_gpu_t *gpu;
    uint32_t distance;
} cpu_search_t;

uct_rocm_runtime_t uct_rocm;
uct_rocm_gpu_t uct_rocm_gpus[UCT_ROCM_MAX_GPUS];
int uct_rocm_gpu_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_started;

#define SYMBOL(function, is_optional) UCT_MD_SYMBOL(uct_rocm, function, is_optional),
#define LATER_SYMBOL(function, ...) SYMBOL(function, true)

ucs_status_t uct_rocm_load(void)
{
    static const uct_md_symbol_t symbols[] = {UCT_ROCM_FUNCTIONS(SYMBOL)
                                                  UCT_ROCM_LATER_FUNCTIONS(LATER_SYMBOL)};

    uct_rocm_forget_allocations();
    pthread_mutex_init(&lock, NULL);
    is_started = false;
    return uct_md_load_library("libhsa-runtime64.so.1", symbols, ucs_static_array_size(symbols));
}

ucs_status_t uct_rocm_check(hsa_status_t result, const char *call)
{
    if (result == HSA_STATUS_SUCCESS)
        return UCS_OK;

    const char *text = NULL;
    if (uct_rocm.hsa_status_string(result, &text) != HSA_STATUS_SUCCESS || text == NULL)
        text = "unknown";
    return uct_md_fail(result == HSA_STATUS_ERROR_OUT_OF_RESOURCES ? UCS_ERR_NO_MEMORY
                                                                   : UCS_ERR_IO_ERROR,
                       "%s gave error 0x%x (%.80s)", call, (unsigned)result, text);
}

static bool is_kind(hsa_agent_t agent, hsa_device_type_t wanted)
{
    hsa_device_type_t kind;

    return uct_rocm.hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &kind) == HSA_STATUS_SUCCESS &&
           kind == wanted;
}

static hsa_status_t visit_pool(hsa_amd_memory_pool_t pool, void *argument)
{
    pool_search_t *search = argument;
    hsa_amd_segment_t segment = HSA_AMD_SEGMENT_PRIVATE;
    uint32_t flags = 0;
    bool can_allocate = false;

    uct_rocm.hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT, &segment);
    if (segment != HSA_AMD_SEGMENT_GLOBAL)
        return HSA_STATUS_SUCCESS;
    uct_rocm.hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    uct_rocm.hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED,
                                          &can_allocate);
    if (!can_allocate || !(flags & search->wanted_flags))
        return HSA_STATUS_SUCCESS;
    search->pool = pool;
    return HSA_STATUS_INFO_BREAK;
}

static hsa_amd_memory_pool_t find_pool(hsa_agent_t agent, uint32_t wanted_flags)
{
    pool_search_t search = {.wanted_flags = wanted_flags};

    uct_rocm.hsa_amd_agent_iterate_memory_pools(agent, visit_pool, &search);
    return search.pool;
}

static uint32_t distance(hsa_agent_t gpu, hsa_amd_memory_pool_t pool)
{
    hsa_amd_memory_pool_link_info_t links[4] = {{0}};
    uint32_t hops = 0;
    uint32_t total = 0;

    uct_rocm.hsa_amd_agent_memory_pool_get_info(
        gpu, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS, &hops);
    if (hops == 0 || hops > sizeof(links) / sizeof(links[0]))
        return UINT32_MAX - 1;
    uct_rocm.hsa_amd_agent_memory_pool_get_info(gpu, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO,
                                                links);
    for (uint32_t hop = 0; hop < hops; hop++)
        total += links[hop].numa_distance;
    return total;
}

static hsa_status_t visit_cpu(hsa_agent_t agent, void *argument)
{
    cpu_search_t *search = argument;
    if (!is_kind(agent, HSA_DEVICE_TYPE_CPU))
        return HSA_STATUS_SUCCESS;

    /* A NUMA node may have no memory. */
    hsa_amd_memory_pool_t pool = find_pool(agent, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED);
    uint32_t to_pool = pool.handle == 0 ? UINT32_MAX : distance(search->gpu->agent, pool);
    if (to_pool < search->distance) {
        search->distance = to_pool;
        search->gpu->nearest_cpu = agent;
        search->gpu->host_pool = pool;
    }
    return HSA_STATUS_SUCCESS;
}

static hsa_status_t visit_gpu(hsa_agent_t agent, void *argument)
{
    if (is_kind(agent, HSA_DEVICE_TYPE_GPU) && uct_rocm_gpu_count < UCT_ROCM_MAX_GPUS) {
        uct_rocm_gpus[uct_rocm_gpu_count++] = (uct_rocm_gpu_t){
            .agent = agent,
            .device_pool = find_pool(agent, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED)};
    }
    return HSA_STATUS_SUCCESS;
}

static ucs_status_t start(void)
{
    hsa_status_t result = uct_rocm.hsa_init();
    if (result != HSA_STATUS_SUCCESS) {
        return uct_md_fail(UCS_ERR_NO_DEVICE,
                           "hsa_init gave error 0x%x; check that the amdgpu driver is loaded and "
                           "that /dev/kfd can be opened",
                           (unsigned)result);
    }

    uct_rocm_gpu_count = 0;
    uct_rocm.hsa_iterate_agents(visit_gpu, NULL);
    if (uct_rocm_gpu_count == 0) {
        uct_rocm.hsa_shut_down();
        return uct_md_fail(UCS_ERR_NO_DEVICE,
                           "no GPU is visible; check rocminfo and ROCR_VISIBLE_DEVICES");
    }
    for (int index = 0; index < uct_rocm_gpu_count; index++) {
        cpu_search_t search = {.gpu = &uct_rocm_gpus[index], .distance = UINT32_MAX};
        uct_rocm.hsa_iterate_agents(visit_cpu, &search);
        search.gpu->has_large_bar = uct_rocm_can_allow(search.gpu->nearest_cpu, index);
    }
    is_started = true;
    return UCS_OK;
}

ucs_status_t uct_rocm_start(void)
{
    if (is_started)
        return UCS_OK;

    pthread_mutex_lock(&lock);
    ucs_status_t status = is_started ? UCS_OK : start();
    pthread_mutex_unlock(&lock);
    return status;
}

void uct_rocm_stop(void)
{
    if (atomic_exchange(&is_started, false)) {
        uct_rocm_unwatch_allocations();
        uct_rocm.hsa_shut_down();
    }
}

/* Starting the runtime, agents, pools, signals and copies. */
#include "rocm_double.h"

#include <stdio.h>

typedef struct {
    hsa_signal_value_t value;
    uint64_t copy; /* That will lower it */
} signal_t;

const char double_vendor[] = "rocm";

static const char signals[] = "live.signals";
static int references;
static bool is_forked;

void double_after_fork(void)
{
    is_forked = references > 0;
}

bool rocm_is_forked(void)
{
    return is_forked;
}

hsa_status_t rocm_begin(bool must_fail)
{
    return references == 0 ? HSA_STATUS_ERROR_NOT_INITIALIZED
           : must_fail     ? HSA_STATUS_ERROR
                           : HSA_STATUS_SUCCESS;
}

int rocm_device(hsa_agent_t agent)
{
    return agent.handle < FIRST_GPU_AGENT ? -1
                                          : (int)((agent.handle - FIRST_GPU_AGENT) / AGENT_STEP);
}

hsa_agent_t rocm_agent(int physical)
{
    return (hsa_agent_t){
        double_ordinal(physical) < 0 ? 0 : FIRST_GPU_AGENT + (uint64_t)physical * AGENT_STEP};
}

hsa_status_t hsa_init(void)
{
    DOUBLE_CALL;
    double_add("inits", 1);
    if (must_fail || double_mode("no_device"))
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    references++;
    double_add("live.runtime_references", 1);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_shut_down(void)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS) {
        references--;
        double_add("live.runtime_references", -1);
    }
    return status;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text)
{
    *text = status == HSA_STATUS_SUCCESS ? "success" : "refused by the double";
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void *), void *data)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    for (int index = -2; status == HSA_STATUS_SUCCESS && index < double_device_count(); index++) {
        status = callback(index == -2   ? (hsa_agent_t){CPU_AGENT}
                          : index == -1 ? (hsa_agent_t){OTHER_AGENT}
                                        : rocm_agent(double_physical_device(index)),
                          data);
    }
    return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status != HSA_STATUS_SUCCESS || agent.handle == 0)
        return status != HSA_STATUS_SUCCESS ? status : HSA_STATUS_ERROR_INVALID_AGENT;

    switch ((int)attribute) {
    case HSA_AGENT_INFO_DEVICE:
        *(hsa_device_type_t *)value = agent.handle == CPU_AGENT     ? HSA_DEVICE_TYPE_CPU
                                      : agent.handle == OTHER_AGENT ? HSA_DEVICE_TYPE_DSP
                                                                    : HSA_DEVICE_TYPE_GPU;
        return HSA_STATUS_SUCCESS;
    case HSA_AGENT_INFO_NAME:
        snprintf(value, 64, "ROCm double %d", rocm_device(agent));
        return HSA_STATUS_SUCCESS;
    case HSA_AMD_AGENT_INFO_DOMAIN:
        *(uint32_t *)value = 0;
        return HSA_STATUS_SUCCESS;
    case HSA_AMD_AGENT_INFO_BDFID:
        *(uint32_t *)value = (uint32_t)(0xB0 + rocm_device(agent)) << 8;
        return HSA_STATUS_SUCCESS;
    default:
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*callback)(hsa_amd_memory_pool_t, void *), void *data)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    for (uint64_t kind = GROUP_POOL; status == HSA_STATUS_SUCCESS && kind <= COARSE_POOL; kind++)
        status = callback((hsa_amd_memory_pool_t){agent.handle + kind}, data);
    return status;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
                                          hsa_amd_memory_pool_info_t attribute, void *value)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    uint64_t kind = pool.handle % AGENT_STEP;
    if (status != HSA_STATUS_SUCCESS)
        return status;

    switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
        *(hsa_amd_segment_t *)value =
            kind == GROUP_POOL ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL;
        return HSA_STATUS_SUCCESS;
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
        *(uint32_t *)value = kind == FINE_POOL ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED
                                               : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
        return HSA_STATUS_SUCCESS;
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED:
        *(bool *)value = kind >= FINE_POOL;
        return HSA_STATUS_SUCCESS;
    default:
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute,
                                                void *value)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    int owner = rocm_device((hsa_agent_t){pool.handle});
    if (status != HSA_STATUS_SUCCESS)
        return status;

    if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS) {
        *(hsa_amd_memory_pool_access_t *)value =
            owner == rocm_device(agent) ? HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT
            : owner < 0 || (rocm_device(agent) < 0 ? double_mode("large_bar")
                                                   : double_are_peers(owner, rocm_device(agent)))
                ? HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT
                : HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED;
    } else if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS) {
        *(uint32_t *)value = 1;
    } else {
        *(hsa_amd_memory_pool_link_info_t *)value =
            (hsa_amd_memory_pool_link_info_t){.numa_distance = 20};
    }
    return HSA_STATUS_SUCCESS;
}

static signal_t *find_signal(hsa_signal_t handle)
{
    double_require(references > 0 && double_object_is((void *)handle.handle, signals),
                   "a signal was used after it or the runtime had gone");
    return (signal_t *)handle.handle;
}

static signal_t *find_idle_signal(hsa_signal_t handle)
{
    signal_t *signal = find_signal(handle);

    double_require(!double_copy_is_pending(signal->copy), "a signal was reused during its copy");
    signal->copy = 0;
    return signal;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t consumer_count,
                               const hsa_agent_t *consumers, hsa_signal_t *handle)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS) {
        signal_t *signal = double_object_create(signals, sizeof(*signal));
        signal->value = value;
        handle->handle = (uintptr_t)signal;
    }
    return status;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t handle)
{
    DOUBLE_CALL;
    if (!must_fail)
        double_object_destroy(find_idle_signal(handle));
    return rocm_begin(must_fail);
}

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value)
{
    DOUBLE_CALL;
    find_idle_signal(handle)->value = value;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t handle)
{
    DOUBLE_CALL;
    signal_t *signal = find_signal(handle);
    double_outcome_t outcome = signal->copy == 0 ? DOUBLE_PENDING : double_copy_poll(signal->copy);
    if (outcome != DOUBLE_PENDING) {
        signal->value = outcome == DOUBLE_DONE ? signal->value - 1 : -1;
        signal->copy = 0;
    }
    return signal->value;
}

static void require_reachable(const void *address, hsa_agent_t agent)
{
    const double_region_t *region = double_find((uintptr_t)address);
    int device = rocm_device(agent);

    double_require(region != NULL, "a GPU fault: %p is pageable host memory", address);
    double_require(device < 0 || (region->access & (1U << device)),
                   "a GPU fault: GPU %d has no access to %p", device, address);
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from,
                                       hsa_agent_t from_agent, size_t size, uint32_t wait_count,
                                       const hsa_signal_t *waits, hsa_signal_t completion)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status != HSA_STATUS_SUCCESS)
        return status;
    if (to == NULL || from == NULL || wait_count != 0 || waits != NULL)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (to_agent.handle == 0 || from_agent.handle == 0)
        return HSA_STATUS_ERROR_INVALID_AGENT;
    if (size == 0)
        return HSA_STATUS_SUCCESS;

    double_require(rocm_device(to_agent) >= 0 || rocm_device(from_agent) >= 0,
                   "a copy names no GPU");
    require_reachable(to, to_agent);
    require_reachable(to, from_agent);
    require_reachable(from, to_agent);
    require_reachable(from, from_agent);
    find_idle_signal(completion)->copy =
        double_copy_submit((uintptr_t)to, (uintptr_t)from, size, NULL);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_memory_copy(void *to, const void *from, size_t size)
{
    DOUBLE_CALL;
    hsa_status_t status = rocm_begin(must_fail);
    if (status == HSA_STATUS_SUCCESS)
        double_copy_now((uintptr_t)to, (uintptr_t)from, size);
    return status;
}

/*
 * Sharing device memory. HSA has no buffer id, and its handles may repeat after a free, so each
 * allocation is numbered here and forgotten by the runtime's deallocation callback.
 */
#include "rocm_md.h"

#include <ucs/container/index.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    void *base;
    uint64_t id;
} watch_t;

_Static_assert(sizeof(hsa_amd_ipc_memory_t) <= UCT_MD_HANDLE_SIZE, "the handle must fit");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_index_t watches; /* by base */
static uint64_t last_id;

static ucs_index_key_t key_of(const void *watch)
{
    return (ucs_index_key_t){0, (uintptr_t)((const watch_t *)watch)->base};
}

static void on_free(void *base, void *argument)
{
    pthread_mutex_lock(&lock);
    watch_t *watch = ucs_index_get(&watches, key_of, 0, (uintptr_t)base);
    if (watch != NULL)
        ucs_index_remove(&watches, key_of, watch);
    pthread_mutex_unlock(&lock);
    free(watch);
}

static ucs_status_t add_watch(void *base, uint64_t *id)
{
    watch_t *watch = malloc(sizeof(*watch));

    *id = ++last_id;
    if (watch != NULL)
        *watch = (watch_t){base, *id};
    if (watch == NULL || !ucs_index_put(&watches, key_of, watch)) {
        free(watch);
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    }

    ucs_status_t status =
        UCT_ROCM_CALL(hsa_amd_register_deallocation_callback, base, on_free, NULL);
    if (status != UCS_OK) {
        ucs_index_remove(&watches, key_of, watch);
        free(watch);
    }
    return status;
}

void uct_rocm_forget_allocations(void)
{
    pthread_mutex_init(&lock, NULL);
    watches = (ucs_index_t){0};
}

void uct_rocm_unwatch_allocations(void)
{
    watch_t *watch;

    pthread_mutex_lock(&lock);
    for (size_t slot = 0; (watch = ucs_index_next(&watches, &slot)) != NULL;) {
        uct_rocm.hsa_amd_deregister_deallocation_callback(watch->base, on_free);
        free(watch);
    }
    ucs_index_clear(&watches);
    pthread_mutex_unlock(&lock);
}

bool uct_rocm_can_allow(hsa_agent_t agent, int device)
{
    hsa_amd_memory_pool_access_t access = HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED;

    uct_rocm.hsa_amd_agent_memory_pool_get_info(agent, uct_rocm_gpus[device].device_pool,
                                                HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, &access);
    return access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED;
}

bool uct_rocm_allow(hsa_agent_t agent, const void *address)
{
    hsa_amd_pointer_info_t info = {.size = sizeof(info)};
    hsa_agent_t *allowed = NULL;
    uint32_t count = 0;
    if (uct_rocm.hsa_amd_pointer_info(address, &info, malloc, &count, &allowed) !=
        HSA_STATUS_SUCCESS)
        return false;

    bool is_allowed = false;
    for (uint32_t index = 0; index < count; index++)
        is_allowed |= allowed[index].handle == agent.handle;
    if (!is_allowed && info.type == HSA_EXT_POINTER_TYPE_HSA) {
        /* The call replaces the list, so the application's peers must stay on it. */
        hsa_agent_t *longer = realloc(allowed, (count + 1) * sizeof(*allowed));
        if (longer != NULL) {
            allowed = longer;
            allowed[count] = agent;
            is_allowed = uct_rocm.hsa_amd_agents_allow_access(
                             count + 1, allowed, NULL, info.agentBaseAddress) == HSA_STATUS_SUCCESS;
        }
    }
    free(allowed);
    return is_allowed;
}

bool uct_rocm_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                        const void *other_address)
{
    hsa_agent_t agent = uct_rocm_gpus[memory->device].agent;

    return memory->device == other->device ||
           (uct_rocm_can_allow(agent, other->device) && uct_rocm_allow(agent, other_address));
}

unsigned uct_rocm_route_flags(uint32_t route)
{
    return UCT_MD_ROUTE_WRITABLE | (route == UCT_ROCM_ROUTE_VIRTUAL ? UCT_MD_ROUTE_CHUNKS : 0);
}

ucs_status_t uct_rocm_find_extent(const uct_md_memory_t *memory, const void *address,
                                  uct_md_extent_t *extent)
{
    extent->device = (uint32_t)memory->device;
    if (uct_rocm_is_virtual(memory->own[UCT_ROCM_POINTER_TYPE]))
        return uct_rocm_find_chunk(address, extent);
    if (memory->own[UCT_ROCM_POINTER_TYPE] != HSA_EXT_POINTER_TYPE_HSA) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "imported memory cannot be shared again; allocate with hipMalloc");
    }

    extent->base = memory->own[UCT_ROCM_BASE];
    extent->length = memory->own[UCT_ROCM_LENGTH];
    extent->route = UCT_ROCM_ROUTE_POOL;

    pthread_mutex_lock(&lock);
    const watch_t *watch = ucs_index_get(&watches, key_of, 0, extent->base);
    ucs_status_t status = watch == NULL ? add_watch((void *)extent->base, &extent->id) : UCS_OK;
    if (watch != NULL)
        extent->id = watch->id;
    pthread_mutex_unlock(&lock);
    return status;
}

ucs_status_t uct_rocm_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    uct_md_handle_t *handle, int *descriptor)
{
    if (extent->route == UCT_ROCM_ROUTE_VIRTUAL)
        return uct_rocm_export_chunk(extent->base, descriptor);

    hsa_amd_ipc_memory_t exported = {{0}};
    hsa_status_t result =
        uct_rocm.hsa_amd_ipc_memory_create((void *)extent->base, extent->length, &exported);
    if (result != HSA_STATUS_SUCCESS) {
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "hsa_amd_ipc_memory_create gave error 0x%x; on a distribution's kernel, "
                           "use ROCm 6.3 or later with HSA_ENABLE_IPC_MODE_LEGACY=0, or else "
                           "install AMD's own amdgpu driver",
                           (unsigned)result);
    }
    memcpy(handle->bytes, &exported, sizeof(exported));
    return UCS_OK;
}

ucs_status_t uct_rocm_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    const uct_md_handle_t *handle, int descriptor,
                                    uct_md_import_t *import)
{
    import->own[0] = extent->route;
    if (extent->route == UCT_ROCM_ROUTE_VIRTUAL)
        return uct_rocm_import_chunk(memory->device, descriptor, import->address, extent->length);

    hsa_amd_ipc_memory_t exported;
    memcpy(&exported, handle->bytes, sizeof(exported));

    hsa_status_t result = uct_rocm.hsa_amd_ipc_memory_attach(
        &exported, extent->length, 1, &uct_rocm_gpus[memory->device].agent, &import->address);
    if (result != HSA_STATUS_SUCCESS) {
        /* The plain error comes after 10 s without the exporter's answer, which is not risked
         * twice. */
        return uct_md_fail(
            result == HSA_STATUS_ERROR_OUT_OF_RESOURCES ? UCS_ERR_NO_MEMORY
            : result == HSA_STATUS_ERROR                ? UCS_ERR_UNREACHABLE
                                                        : UCS_ERR_IO_ERROR,
            "hsa_amd_ipc_memory_attach gave error 0x%x; the two processes need the same "
            "HSA_ENABLE_IPC_MODE_LEGACY, one network namespace, and GPUs with peer access",
            (unsigned)result);
    }
    return UCS_OK;
}

void uct_rocm_close_import(uint64_t context, const uct_md_import_t *import, size_t length)
{
    if (import->own[0] == UCT_ROCM_ROUTE_VIRTUAL)
        uct_rocm.hsa_amd_vmem_unmap(import->address, length);
    else
        uct_rocm.hsa_amd_ipc_memory_detach(import->address);
}

ucs_status_t uct_rocm_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                    size_t length, int *descriptor, uint64_t *offset)
{
    if (uct_rocm.hsa_amd_portable_export_dmabuf == NULL)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "dma-buf needs ROCm 5.6");
    return UCT_ROCM_CALL(hsa_amd_portable_export_dmabuf, address, length, descriptor, offset);
}

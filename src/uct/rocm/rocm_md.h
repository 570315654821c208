/* The ROCm memory domain, on the HSA runtime. */
#ifndef UCT_ROCM_MD_H_
#define UCT_ROCM_MD_H_

#include <uct/api/memory_domain.h>

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#define UCT_ROCM_MAX_GPUS 128

/* Newer than some headers: pointer types, and hsa_amd_vmem_alloc_handle_t and its access list. */
#define UCT_ROCM_TYPE_RESERVED 5
#define UCT_ROCM_TYPE_VIRTUAL 6

static inline bool uct_rocm_is_virtual(uint64_t type)
{
    return type == UCT_ROCM_TYPE_RESERVED || type == UCT_ROCM_TYPE_VIRTUAL;
}

typedef struct {
    uint64_t handle;
} uct_rocm_chunk_t;

typedef struct {
    hsa_access_permission_t permission;
    hsa_agent_t agent;
} uct_rocm_access_t;

enum {
    UCT_ROCM_ROUTE_POOL,
    UCT_ROCM_ROUTE_VIRTUAL
};

/* The runtime's functions that every release's headers declare, as X(function, is_optional). */
#define UCT_ROCM_FUNCTIONS(X)                          \
    X(hsa_agent_get_info, false)                       \
    X(hsa_amd_agent_iterate_memory_pools, false)       \
    X(hsa_amd_agent_memory_pool_get_info, false)       \
    X(hsa_amd_agents_allow_access, false)              \
    X(hsa_amd_deregister_deallocation_callback, false) \
    X(hsa_amd_ipc_memory_attach, false)                \
    X(hsa_amd_ipc_memory_create, false)                \
    X(hsa_amd_ipc_memory_detach, false)                \
    X(hsa_amd_memory_async_copy, false)                \
    X(hsa_amd_memory_lock, false)                      \
    X(hsa_amd_memory_pool_allocate, false)             \
    X(hsa_amd_memory_pool_free, false)                 \
    X(hsa_amd_memory_pool_get_info, false)             \
    X(hsa_amd_memory_unlock, false)                    \
    X(hsa_amd_pointer_info, false)                     \
    X(hsa_amd_register_deallocation_callback, false)   \
    X(hsa_init, false)                                 \
    X(hsa_iterate_agents, false)                       \
    X(hsa_shut_down, false)                            \
    X(hsa_signal_create, false)                        \
    X(hsa_signal_destroy, false)                       \
    X(hsa_signal_load_scacquire, false)                \
    X(hsa_signal_store_screlease, false)               \
    X(hsa_status_string, false)

/*
 * Those of later releases, as X(function, parameters...). The first is NULL before ROCm 5.6, and
 * all the others before ROCm 6.
 */
#define UCT_ROCM_LATER_FUNCTIONS(X)                                               \
    X(hsa_amd_portable_export_dmabuf, const void *, size_t, int *, uint64_t *)    \
    X(hsa_amd_vmem_address_free, void *, size_t)                                  \
    X(hsa_amd_vmem_address_reserve, void **, size_t, uint64_t, uint64_t)          \
    X(hsa_amd_vmem_export_shareable_handle, int *, uct_rocm_chunk_t, uint64_t)    \
    X(hsa_amd_vmem_get_access, void *, hsa_access_permission_t *, hsa_agent_t)    \
    X(hsa_amd_vmem_handle_release, uct_rocm_chunk_t)                              \
    X(hsa_amd_vmem_import_shareable_handle, int, uct_rocm_chunk_t *)              \
    X(hsa_amd_vmem_map, void *, size_t, size_t, uct_rocm_chunk_t, uint64_t)       \
    X(hsa_amd_vmem_retain_alloc_handle, uct_rocm_chunk_t *, void *)               \
    X(hsa_amd_vmem_set_access, void *, size_t, const uct_rocm_access_t *, size_t) \
    X(hsa_amd_vmem_unmap, void *, size_t)

#define UCT_ROCM_MEMBER(function, is_optional) UCT_MD_FUNCTION(function);
#define UCT_ROCM_LATER_MEMBER(function, ...) hsa_status_t (*function)(__VA_ARGS__);

typedef struct {
    UCT_ROCM_FUNCTIONS(UCT_ROCM_MEMBER)
    UCT_ROCM_LATER_FUNCTIONS(UCT_ROCM_LATER_MEMBER)
} uct_rocm_runtime_t;

typedef struct {
    hsa_agent_t agent;
    hsa_agent_t nearest_cpu;
    hsa_amd_memory_pool_t device_pool;
    hsa_amd_memory_pool_t host_pool; /* Of the nearest CPU */
    bool has_large_bar;              /* So the CPU can use its memory */
} uct_rocm_gpu_t;

extern uct_rocm_runtime_t uct_rocm;

/* Valid after uct_rocm_start. uct_md_memory_t.device and .context index them. */
extern uct_rocm_gpu_t uct_rocm_gpus[UCT_ROCM_MAX_GPUS];
extern int uct_rocm_gpu_count;

/* What `detect` keeps in uct_md_memory_t.own. */
enum {
    UCT_ROCM_OWNER,
    UCT_ROCM_BASE,
    UCT_ROCM_LENGTH,
    UCT_ROCM_POINTER_TYPE
};

ucs_status_t uct_rocm_load(void);

/* Takes the domain's one reference on the runtime, and lists the GPUs. */
ucs_status_t uct_rocm_start(void);
void uct_rocm_stop(void);

/* UCS_OK, or a status with the call and its error recorded. */
ucs_status_t uct_rocm_check(hsa_status_t result, const char *call);

/* Calls one of the runtime's functions, and checks its result. */
#define UCT_ROCM_CALL(function, ...) uct_rocm_check(uct_rocm.function(__VA_ARGS__), #function)

ucs_status_t uct_rocm_queue_create(const uct_md_memory_t *memory, void **queue_p);
void uct_rocm_queue_destroy(void *opaque);
ucs_status_t uct_rocm_staging_allocate(void *opaque, uct_md_staging_t *staging);
void uct_rocm_staging_release(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_rocm_pin(void *opaque, uct_md_staging_t *staging);
void uct_rocm_unpin(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_rocm_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                           size_t length, void **ticket);
ucs_status_t uct_rocm_copy_test(void *opaque, void *ticket);

void uct_rocm_forget_allocations(void);
void uct_rocm_unwatch_allocations(void);
bool uct_rocm_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                        const void *other_address);
ucs_status_t uct_rocm_find_extent(const uct_md_memory_t *memory, const void *address,
                                  uct_md_extent_t *extent);
ucs_status_t uct_rocm_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    uct_md_handle_t *handle, int *descriptor);
ucs_status_t uct_rocm_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                    const uct_md_handle_t *handle, int descriptor,
                                    uct_md_import_t *import);
void uct_rocm_close_import(uint64_t context, const uct_md_import_t *import, size_t length);

/* Whether an agent can be given access to a GPU's memory. */
bool uct_rocm_can_allow(hsa_agent_t agent, int device);

/* Gives an agent access to the allocation at an address. */
bool uct_rocm_allow(hsa_agent_t agent, const void *address);

unsigned uct_rocm_route_flags(uint32_t route);
ucs_status_t uct_rocm_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                    size_t length, int *descriptor, uint64_t *offset);

/* rocm_virtual.c: for UCT_ROCM_ROUTE_VIRTUAL. */
bool uct_rocm_has_access(int device, const void *address);
ucs_status_t uct_rocm_find_chunk(const void *address, uct_md_extent_t *extent);
ucs_status_t uct_rocm_export_chunk(uint64_t base, int *descriptor);
ucs_status_t uct_rocm_import_chunk(int device, int descriptor, void *address, size_t length);
ucs_status_t uct_rocm_reserve_addresses(const uct_md_memory_t *memory, size_t length,
                                        void **address);
void uct_rocm_free_addresses(void *address, size_t length);

#endif

/* ROCm 6's virtual memory, for headers that are older, such as Debian's. */
#ifndef ROCM_VIRTUAL_H_
#define ROCM_VIRTUAL_H_

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#if HSA_AMD_INTERFACE_VERSION_MAJOR == 1 && HSA_AMD_INTERFACE_VERSION_MINOR < 4
typedef struct {
    uint64_t handle;
} hsa_amd_vmem_alloc_handle_t;

typedef struct {
    hsa_access_permission_t permissions;
    hsa_agent_t agent_handle;
} hsa_amd_memory_access_desc_t;

typedef int hsa_amd_memory_type_t;

hsa_status_t hsa_amd_vmem_address_reserve(void **address, size_t size, uint64_t hint,
                                          uint64_t flags);
hsa_status_t hsa_amd_vmem_address_free(void *address, size_t size);
hsa_status_t hsa_amd_vmem_handle_create(hsa_amd_memory_pool_t pool, size_t size,
                                        hsa_amd_memory_type_t type, uint64_t flags,
                                        hsa_amd_vmem_alloc_handle_t *handle);
hsa_status_t hsa_amd_vmem_handle_release(hsa_amd_vmem_alloc_handle_t handle);
hsa_status_t hsa_amd_vmem_retain_alloc_handle(hsa_amd_vmem_alloc_handle_t *handle, void *address);
hsa_status_t hsa_amd_vmem_map(void *address, size_t size, size_t offset,
                              hsa_amd_vmem_alloc_handle_t handle, uint64_t flags);
hsa_status_t hsa_amd_vmem_unmap(void *address, size_t size);
hsa_status_t hsa_amd_vmem_set_access(void *address, size_t size,
                                     const hsa_amd_memory_access_desc_t *access, size_t count);
hsa_status_t hsa_amd_vmem_get_access(void *address, hsa_access_permission_t *permission,
                                     hsa_agent_t agent);
hsa_status_t hsa_amd_vmem_export_shareable_handle(int *descriptor,
                                                  hsa_amd_vmem_alloc_handle_t handle,
                                                  uint64_t flags);
hsa_status_t hsa_amd_vmem_import_shareable_handle(int descriptor,
                                                  hsa_amd_vmem_alloc_handle_t *handle);
#endif

#endif

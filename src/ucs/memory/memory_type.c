#include <ucs/memory/memory_type.h>

/* Programs built on UCX copy these arrays when they load, so their sizes are part of the ABI. */
const char *ucs_memory_type_names[UCS_MEMORY_TYPE_LAST + 2] = {
    [UCS_MEMORY_TYPE_HOST] = "host",
    [UCS_MEMORY_TYPE_CUDA] = "cuda",
    [UCS_MEMORY_TYPE_CUDA_MANAGED] = "cuda-managed",
    [UCS_MEMORY_TYPE_ROCM] = "rocm",
    [UCS_MEMORY_TYPE_ROCM_MANAGED] = "rocm-managed",
    [UCS_MEMORY_TYPE_RDMA] = "rdma",
    [UCS_MEMORY_TYPE_ZE_HOST] = "ze-host",
    [UCS_MEMORY_TYPE_ZE_DEVICE] = "ze-device",
    [UCS_MEMORY_TYPE_ZE_MANAGED] = "ze-managed",
    [UCS_MEMORY_TYPE_GAUDI] = "gaudi",
    [UCS_MEMORY_TYPE_UNKNOWN] = "unknown",
};

const char *ucs_memory_type_descs[UCS_MEMORY_TYPE_LAST + 1] = {
    [UCS_MEMORY_TYPE_HOST] = "ordinary host memory",
    [UCS_MEMORY_TYPE_CUDA] = "CUDA device memory",
    [UCS_MEMORY_TYPE_CUDA_MANAGED] = "CUDA managed memory",
    [UCS_MEMORY_TYPE_ROCM] = "ROCm device memory",
    [UCS_MEMORY_TYPE_ROCM_MANAGED] = "ROCm managed memory",
    [UCS_MEMORY_TYPE_RDMA] = "memory on an RDMA adapter",
    [UCS_MEMORY_TYPE_ZE_HOST] = "Level Zero host memory",
    [UCS_MEMORY_TYPE_ZE_DEVICE] = "Level Zero device memory",
    [UCS_MEMORY_TYPE_ZE_MANAGED] = "Level Zero shared memory",
    [UCS_MEMORY_TYPE_GAUDI] = "Gaudi device memory",
    [UCS_MEMORY_TYPE_UNKNOWN] = "memory of an unknown type",
};

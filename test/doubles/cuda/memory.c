/* Allocation, pinning and pointer queries. */
#include "cuda_double.h"

#include <string.h>

#define GRANULE 512

static CUresult begin_allocation(bool must_fail, size_t size, const char *name)
{
    CUresult result = cuda_begin_in_context(false);

    cuda_unsafe_call(name);
    return result != CUDA_SUCCESS ? result
           : must_fail            ? CUDA_ERROR_OUT_OF_MEMORY
           : size == 0            ? CUDA_ERROR_INVALID_VALUE
                                  : CUDA_SUCCESS;
}

static CUresult adopt(double_region_t *region, void *owner, CUdeviceptr *address)
{
    if (region == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region->owner = owner;
    region->device = cuda_current_device();
    *address = region->base;
    return CUDA_SUCCESS;
}

static CUresult release(bool must_fail, uintptr_t address, unsigned kinds, CUresult if_unknown)
{
    CUresult result = cuda_begin_in_context(must_fail);
    double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS)
        return result;
    if (region == NULL || region->base != address || !(kinds & (1U << region->kind)))
        return if_unknown;
    cuda_finish_synchronous(region);
    cuda_leave_pool(region);
    double_free(region);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    DOUBLE_CALL;
    CUresult result = begin_allocation(must_fail, size, __func__);
    return result != CUDA_SUCCESS
               ? result
               : adopt(double_allocate_device(size, cuda_current_device(), GRANULE), cuda_current(),
                       address);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    DOUBLE_CALL;
    CUresult result = begin_allocation(must_fail, size, __func__);
    return result != CUDA_SUCCESS
               ? result
               : adopt(double_allocate_host(DOUBLE_MANAGED, size), cuda_current(), address);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = begin_allocation(must_fail, size, __func__);
    if (result == CUDA_SUCCESS)
        result = adopt(double_allocate_device(size, cuda_current_device(), 0), NULL, address);
    if (result == CUDA_SUCCESS)
        double_find(*address)->flags |= FROM_POOL;
    return result;
}

CUresult cuMemFree(CUdeviceptr address)
{
    DOUBLE_CALL;
    const double_region_t *region = double_find(address);
    unsigned from_pool = region != NULL && (region->flags & FROM_POOL) ? 1U << DOUBLE_IMPORT : 0;
    return release(must_fail, address, (1U << DOUBLE_DEVICE) | (1U << DOUBLE_MANAGED) | from_pool,
                   CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    return cuMemFree(address);
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned flags)
{
    DOUBLE_CALL;
    CUdeviceptr address = 0;
    CUresult result = begin_allocation(must_fail, size, __func__);
    if (result == CUDA_SUCCESS) {
        result = adopt(double_allocate_host(DOUBLE_PINNED, size), cuda_current(), &address);
        *host = (void *)address;
    }
    return result;
}

CUresult cuMemFreeHost(void *host)
{
    DOUBLE_CALL;
    CUresult result =
        release(must_fail, (uintptr_t)host, 1U << DOUBLE_PINNED, CUDA_ERROR_INVALID_VALUE);
    double_require(result != CUDA_ERROR_INVALID_VALUE, "%p is not pinned memory", host);
    return result;
}

CUresult cuMemHostRegister(void *host, size_t size, unsigned flags)
{
    DOUBLE_CALL;
    CUdeviceptr address = (uintptr_t)host;
    CUresult result = begin_allocation(must_fail, size, __func__);
    if (result != CUDA_SUCCESS)
        return result;
    for (const double_region_t *other = double_regions(); other != NULL; other = other->next)
        if (address < other->base + other->size && other->base < address + size)
            return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    return adopt(double_add_region(DOUBLE_REGISTERED, address, size, host), cuda_current(),
                 &address);
}

CUresult cuMemHostUnregister(void *host)
{
    DOUBLE_CALL;
    return release(must_fail, (uintptr_t)host, 1U << DOUBLE_REGISTERED,
                   CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    const double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS || region == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_FOUND;
    *base = region->base;
    *size = region->size;
    return CUDA_SUCCESS;
}

/* Writes exactly as many bytes as the attribute has. Booleans get one. */
static CUresult read_attribute(const double_region_t *found, CUpointer_attribute attribute,
                               void *output)
{
    static const double_region_t unknown;
    const double_region_t *region = found != NULL ? found : &unknown;
    uintptr_t base = region->base;
    size_t size = region->size;
    if (region->kind == DOUBLE_MAPPED)
        double_find_reservation(region->base, &base, &size);

    bool is_host = region->kind == DOUBLE_PINNED || region->kind == DOUBLE_REGISTERED ||
                   (region->flags & HOST_LOCATION);
    const CUcontext context = region->owner;
    uint64_t value;
    size_t width = sizeof(uint64_t);
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        value = found == NULL ? 0 : is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        width = sizeof(unsigned);
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        value = (uint64_t)(found == NULL                   ? -2
                           : region->flags & HOST_LOCATION ? -1
                           : context != NULL               ? context->ordinal
                                                           : double_ordinal(region->device));
        width = sizeof(int);
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        value = region->kind == DOUBLE_MANAGED;
        width = 1;
        break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        value = (region->flags & SYNC_MEMOPS) != 0;
        width = 1;
        break;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        value = (uintptr_t)context;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        value = region->id;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        value = base;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        value = size;
        break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        value = region->flags & SHAREABLE ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        value = (uintptr_t)cuda_pool_of(region);
        break;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    memcpy(output, &value, width);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **outputs,
                                CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    const double_region_t *region = double_find(address);
    for (unsigned index = 0; result == CUDA_SUCCESS && index < count; index++) {
        double_add("queries", attributes[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        result = read_attribute(region, attributes[index], outputs[index]);
    }
    return result;
}

CUresult cuPointerGetAttribute(void *output, CUpointer_attribute attribute, CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    const double_region_t *region = double_find(address);
    return result != CUDA_SUCCESS ? result
           : region == NULL       ? CUDA_ERROR_INVALID_VALUE
                                  : read_attribute(region, attribute, output);
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS)
        return result;
    if (region == NULL || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_INVALID_VALUE;
    if (region->kind == DOUBLE_MAPPED)
        return CUDA_ERROR_NOT_SUPPORTED;

    cuda_finish_synchronous(region);
    region->flags = *(const unsigned *)value ? region->flags | SYNC_MEMOPS
                                             : region->flags & ~(unsigned)SYNC_MEMOPS;
    return CUDA_SUCCESS;
}

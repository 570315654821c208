/* Stream-ordered pools that can be shared. */
#include "cuda_double.h"

#include <string.h>
#include <unistd.h>

#define MAX_ALLOCATIONS 1024

/* Its block is what is exported, and counts the importers of each allocation. */
struct CUmemPoolHandle_st {
    double_block_t *block;
    unsigned flags;
    unsigned access; /* A bit for each physical device */
    unsigned allocations;
    int live_allocations;
};

typedef struct {
    int64_t pid;
    uint64_t pool_serial;
    uint64_t address;
    uint64_t size;
    uint64_t number;
} pointer_data_t;

static const char pools[] = "live.pools";
static struct CUmemPoolHandle_st default_pool;

static _Atomic int *importers_of(const double_region_t *region)
{
    return (_Atomic int *)((CUmemoryPool)region->pool)->block->bytes + region->notes[0];
}

static void require_live(CUmemoryPool pool)
{
    double_require(double_object_is(pool, pools), "a destroyed pool was used");
}

static CUmemoryPool add_pool(double_block_t *block, unsigned flags)
{
    CUmemoryPool pool = double_object_create(pools, sizeof(*pool));

    pool->block = block;
    pool->flags = flags;
    return pool;
}

static CUresult join_pool(double_region_t *region, CUmemoryPool pool, uint64_t number,
                          CUdeviceptr *address)
{
    if (region == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region->flags |= FROM_POOL;
    region->pool = pool;
    region->access = pool->access;
    region->notes[0] = number;
    pool->live_allocations++;
    *address = region->base;
    return CUDA_SUCCESS;
}

CUmemoryPool cuda_pool_of(const double_region_t *region)
{
    return region->pool != NULL ? region->pool : region->flags & FROM_POOL ? &default_pool : NULL;
}

void cuda_leave_pool(const double_region_t *region)
{
    if (region->pool == NULL)
        return;
    if (region->kind == DOUBLE_IMPORT)
        (*importers_of(region))--;
    else
        double_require(*importers_of(region) == 0, "pool memory was freed before its imports");
    ((CUmemoryPool)region->pool)->live_allocations--;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    double_block_t *block =
        double_block_create(MAX_ALLOCATIONS * sizeof(int),
                            double_physical_device(properties->location.id), cuda_block_name());
    if (block == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *pool = add_pool(block, cuda_sharing_flags(properties->handleTypes));
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        require_live(pool);
        double_require(pool->live_allocations == 0, "destroying a pool in use is not modelled");
        double_block_release(pool->block);
        double_object_destroy(pool);
    }
    return result;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                 CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    require_live(pool);
    if (result != CUDA_SUCCESS || pool->block->is_imported || pool->allocations == MAX_ALLOCATIONS)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    return join_pool(double_allocate_device(size, pool->block->device, 0), pool,
                     pool->allocations++, address);
}

CUresult cuMemPoolExportToShareableHandle(void *output, CUmemoryPool pool,
                                          CUmemAllocationHandleType type, unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    return result != CUDA_SUCCESS ? result
                                  : cuda_export_block(output, pool->block, pool->flags, type);
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool *pool, void *shareable,
                                            CUmemAllocationHandleType type,
                                            unsigned long long flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    double_block_t *block = result == CUDA_SUCCESS ? cuda_import_block(shareable, type) : NULL;
    if (block == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *pool = add_pool(block, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *access, size_t count)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    require_live(pool);
    for (size_t index = 0; result == CUDA_SUCCESS && index < count; index++) {
        int device = double_physical_device(access[index].location.id);
        if (!double_are_peers(device, pool->block->device))
            return CUDA_ERROR_INVALID_DEVICE;
        pool->access |= 1U << device;
    }
    return result;
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData *output, CUdeviceptr address)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    const double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS || region == NULL || region->pool == NULL || region->base != address)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;

    pointer_data_t data = {getpid(), ((CUmemoryPool)region->pool)->block->serial, address,
                           region->size, region->notes[0]};
    memcpy(output, &data, sizeof(data));
    return CUDA_SUCCESS;
}

CUresult cuMemPoolImportPointer(CUdeviceptr *address, CUmemoryPool pool,
                                CUmemPoolPtrExportData *input)
{
    DOUBLE_CALL;
    pointer_data_t data;
    memcpy(&data, input, sizeof(data));
    CUresult result = cuda_begin(must_fail);
    require_live(pool);
    double_block_t *block = result == CUDA_SUCCESS && data.pool_serial == pool->block->serial
                                ? double_block_from_process((pid_t)data.pid, data.address)
                                : NULL;
    if (block == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;

    double_region_t *import = double_import(block, 0, data.size);
    double_block_release(block);
    result = join_pool(import, pool, data.number, address);
    if (result == CUDA_SUCCESS) {
        (*importers_of(import))++;
        double_add("imports", 1);
    }
    return result;
}

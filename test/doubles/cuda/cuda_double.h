/* A strict stand-in for libcuda.so.1. */
#ifndef CUDA_DOUBLE_H_
#define CUDA_DOUBLE_H_

#include "../common/double.h"

#include <cuda.h>

/* double_region_t.flags. Its owner is the context, except for VMM and pool memory. */
enum {
    SYNC_MEMOPS = 1,
    FROM_POOL = 2,
    SHAREABLE = 4,
    HOST_LOCATION = 8,
    FABRIC = 16
};

struct CUctx_st {
    bool is_active;
    bool has_faulted;
    int ordinal;
    unsigned flags;
    unsigned long long id;
};

/* What a call returns before it starts: the driver's state, then any injected failure. */
CUresult cuda_begin(bool must_fail);

/* The same, and 201 without a current context. */
CUresult cuda_begin_in_context(bool must_fail);

CUcontext cuda_current(void);
int cuda_current_device(void); /* Physical */

/* Marks a call that would spoil another thread's graph capture. */
void cuda_unsafe_call(const char *name);

/* Lands the "synchronous" copies that are still on their way to a region, or to any. */
void cuda_finish_synchronous(const double_region_t *region);
void cuda_destroy_streams(CUcontext context);

/* The flags for CUmemAllocationHandleType's bits. */
unsigned cuda_sharing_flags(unsigned handle_types);

/* Exports a block as a descriptor or a fabric handle, if `flags` allow that; and imports one. */
CUresult cuda_export_block(void *output, const double_block_t *block, unsigned flags,
                           CUmemAllocationHandleType type);
double_block_t *cuda_import_block(void *shareable, CUmemAllocationHandleType type);

/* A name for double_block_create by which a fabric handle can find the block. */
uintptr_t cuda_block_name(void);

/* For memory of a pool that is being freed, in its exporter or in an importer. */
void cuda_leave_pool(const double_region_t *region);
CUmemoryPool cuda_pool_of(const double_region_t *region);

#endif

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
    HOST_LOCATION = 8
};

struct CUctx_st {
    bool is_active;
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

#endif

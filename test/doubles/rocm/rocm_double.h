/* A strict stand-in for libhsa-runtime64.so.1. */
#ifndef ROCM_DOUBLE_H_
#define ROCM_DOUBLE_H_

#include "../common/double.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

/* A pool's handle is its agent's, plus its kind. */
#define CPU_AGENT 0x1000
#define OTHER_AGENT 0x2000
#define FIRST_GPU_AGENT 0x10000
#define AGENT_STEP 0x100

enum {
    GROUP_POOL = 1,
    CLOSED_POOL,
    FINE_POOL,
    COARSE_POOL
};

hsa_status_t rocm_begin(bool must_fail);
bool rocm_is_forked(void);

/* The physical device, or -1 for an agent that is not a GPU. */
int rocm_device(hsa_agent_t agent);

/* 0 for a hidden GPU. */
hsa_agent_t rocm_agent(int physical);

/* Newer than Debian's headers. */
hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *descriptor,
                                            uint64_t *offset);

#endif

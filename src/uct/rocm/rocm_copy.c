/* Asynchronous copies, each with a signal that falls from 1 to 0, or below on failure. */
#include "rocm_md.h"

#include <stdlib.h>

typedef struct signal {
    struct signal *next;
    hsa_signal_t handle;
} signal_t;

typedef struct {
    const uct_rocm_gpu_t *gpu;
    signal_t *spare_signals;
} queue_t;

ucs_status_t uct_rocm_queue_create(const uct_md_memory_t *memory, void **queue_p)
{
    queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    queue->gpu = &uct_rocm_gpus[memory->device];
    *queue_p = queue;
    return UCS_OK;
}

void uct_rocm_queue_destroy(void *opaque)
{
    queue_t *queue = opaque;

    while (queue->spare_signals != NULL) {
        signal_t *signal = queue->spare_signals;
        queue->spare_signals = signal->next;
        uct_rocm.hsa_signal_destroy(signal->handle);
        free(signal);
    }
    free(queue);
}

ucs_status_t uct_rocm_staging_allocate(void *opaque, uct_md_staging_t *staging)
{
    const uct_rocm_gpu_t *gpu = ((const queue_t *)opaque)->gpu;
    ucs_status_t status = UCT_ROCM_CALL(hsa_amd_memory_pool_allocate, gpu->host_pool,
                                        staging->length, 0, &staging->host);
    if (status != UCS_OK)
        return status;

    status = UCT_ROCM_CALL(hsa_amd_agents_allow_access, 1, &gpu->agent, NULL, staging->host);
    if (status != UCS_OK)
        uct_rocm.hsa_amd_memory_pool_free(staging->host);
    staging->device = staging->host;
    return status;
}

void uct_rocm_staging_release(void *opaque, const uct_md_staging_t *staging)
{
    uct_rocm.hsa_amd_memory_pool_free(staging->host);
}

ucs_status_t uct_rocm_pin(void *opaque, uct_md_staging_t *staging)
{
    hsa_agent_t agent = ((const queue_t *)opaque)->gpu->agent;

    return UCT_ROCM_CALL(hsa_amd_memory_lock, staging->host, staging->length, &agent, 1,
                         &staging->device);
}

void uct_rocm_unpin(void *opaque, const uct_md_staging_t *staging)
{
    uct_rocm.hsa_amd_memory_unlock(staging->host);
}

static ucs_status_t add_signal(queue_t *queue)
{
    signal_t *signal = calloc(1, sizeof(*signal));
    if (signal == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    ucs_status_t status = UCT_ROCM_CALL(hsa_signal_create, 1, 0, NULL, &signal->handle);
    if (status != UCS_OK) {
        free(signal);
        return status;
    }
    queue->spare_signals = signal;
    return UCS_OK;
}

ucs_status_t uct_rocm_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                           size_t length, void **ticket)
{
    queue_t *queue = opaque;
    ucs_status_t status = queue->spare_signals == NULL ? add_signal(queue) : UCS_OK;
    if (queue->spare_signals == NULL)
        return status;

    /* An import's owner may be hidden from this process, so the local GPU stands for it. */
    const uct_rocm_gpu_t *gpu = queue->gpu;
    hsa_agent_t to_agent = direction == UCT_MD_TO_HOST ? gpu->nearest_cpu : gpu->agent;
    hsa_agent_t from_agent = direction == UCT_MD_TO_DEVICE ? gpu->nearest_cpu : gpu->agent;

    signal_t *signal = queue->spare_signals;
    uct_rocm.hsa_signal_store_screlease(signal->handle, 1);
    status = UCT_ROCM_CALL(hsa_amd_memory_async_copy, to, to_agent, from, from_agent, length, 0,
                           NULL, signal->handle);
    if (status == UCS_OK) {
        queue->spare_signals = signal->next;
        *ticket = signal;
    }
    return status;
}

ucs_status_t uct_rocm_copy_test(void *opaque, void *ticket)
{
    queue_t *queue = opaque;
    signal_t *signal = ticket;
    hsa_signal_value_t value = uct_rocm.hsa_signal_load_scacquire(signal->handle);
    if (value > 0)
        return UCS_INPROGRESS;

    signal->next = queue->spare_signals;
    queue->spare_signals = signal;
    return value == 0 ? UCS_OK
                      : uct_md_fail(UCS_ERR_IO_ERROR, "the copy's signal fell to %ld", (long)value);
}

/* Asynchronous copies: a non-blocking stream for each direction, and an event after each copy. */
#include "cuda_md.h"

#include <stdlib.h>

#define DIRECTIONS (UCT_MD_INSIDE_DEVICE + 1)

/* Newer than some headers. */
#define SOURCE_IN_STREAM_ORDER 1

typedef struct event {
    struct event *next;
    CUevent handle;
} event_t;

typedef struct {
    uct_cuda_context_t *context;
    CUstream streams[DIRECTIONS];
    event_t *spare_events;
} queue_t;

/* A reset has already destroyed whatever the queue made. */
static bool enter_if_alive(const queue_t *queue, CUstreamCaptureMode *mode)
{
    return uct_cuda_context_is_alive((uintptr_t)queue->context) &&
           uct_cuda_enter(queue->context->handle, mode) == UCS_OK;
}

ucs_status_t uct_cuda_queue_create(const uct_md_memory_t *memory, void **queue_p)
{
    queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    queue->context = uct_cuda_context(memory->context);
    *queue_p = queue;
    return UCS_OK;
}

void uct_cuda_queue_destroy(void *opaque)
{
    queue_t *queue = opaque;
    CUstreamCaptureMode mode;
    bool is_alive = enter_if_alive(queue, &mode);

    while (queue->spare_events != NULL) {
        event_t *event = queue->spare_events;
        queue->spare_events = event->next;
        if (is_alive)
            uct_cuda.cuEventDestroy(event->handle);
        free(event);
    }
    if (is_alive) {
        for (int direction = 0; direction < DIRECTIONS; direction++)
            if (queue->streams[direction] != NULL)
                uct_cuda.cuStreamDestroy(queue->streams[direction]);
        uct_cuda_leave(mode);
    }
    free(queue);
}

ucs_status_t uct_cuda_staging_allocate(void *opaque, uct_md_staging_t *staging)
{
    const queue_t *queue = opaque;
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(queue->context->handle, &mode);
    if (status != UCS_OK)
        return status;

    status = uct_cuda_check(uct_cuda.cuMemHostAlloc(&staging->host, staging->length, 0),
                            "cuMemHostAlloc");
    staging->device = staging->host;
    uct_cuda_leave(mode);
    return status;
}

void uct_cuda_staging_release(void *opaque, const uct_md_staging_t *staging)
{
    CUstreamCaptureMode mode;

    if (enter_if_alive(opaque, &mode)) {
        uct_cuda.cuMemFreeHost(staging->host);
        uct_cuda_leave(mode);
    }
}

ucs_status_t uct_cuda_pin(void *opaque, uct_md_staging_t *staging)
{
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_enter(((const queue_t *)opaque)->context->handle, &mode);

    if (status == UCS_OK) {
        status = uct_cuda_check(uct_cuda.cuMemHostRegister(staging->host, staging->length, 0),
                                "cuMemHostRegister");
        uct_cuda_leave(mode);
    }
    staging->device = staging->host;
    return status;
}

void uct_cuda_unpin(void *opaque, const uct_md_staging_t *staging)
{
    CUstreamCaptureMode mode;

    if (enter_if_alive(opaque, &mode)) {
        uct_cuda.cuMemHostUnregister(staging->host);
        uct_cuda_leave(mode);
    }
}

static ucs_status_t prepare(queue_t *queue, uct_md_direction_t direction)
{
    if (queue->streams[direction] == NULL) {
        CUstream stream;
        ucs_status_t status = uct_cuda_check(
            uct_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
        if (status != UCS_OK)
            return status;
        queue->streams[direction] = stream;
    }
    if (queue->spare_events != NULL)
        return UCS_OK;

    event_t *event = calloc(1, sizeof(*event));
    if (event == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    ucs_status_t status = uct_cuda_check(
        uct_cuda.cuEventCreate(&event->handle, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    if (status != UCS_OK) {
        free(event);
        return status;
    }
    queue->spare_events = event;
    return UCS_OK;
}

/* UCS_ERR_UNSUPPORTED if the driver has no such call. */
static ucs_status_t start_together(CUstream stream, const uct_md_copy_t *copies, size_t count)
{
    uct_cuda_copy_attributes_t attributes = {.source_order = SOURCE_IN_STREAM_ORDER};

    if (uct_cuda.copy_batch_12 == NULL && uct_cuda.copy_batch_13 == NULL)
        return UCS_ERR_UNSUPPORTED;

    CUdeviceptr *to = malloc(count * (2 * sizeof(CUdeviceptr) + sizeof(size_t)));
    if (to == NULL)
        return UCS_ERR_UNSUPPORTED;

    CUdeviceptr *from = to + count;
    size_t *lengths = (size_t *)(from + count);
    for (size_t i = 0; i < count; i++) {
        to[i] = (CUdeviceptr)copies[i].to;
        from[i] = (CUdeviceptr)copies[i].from;
        lengths[i] = copies[i].length;
    }
    CUresult result =
        uct_cuda.copy_batch_13 != NULL
            ? uct_cuda.copy_batch_13(to, from, lengths, count, &attributes, &(size_t){0}, 1, stream)
            : uct_cuda.copy_batch_12(to, from, lengths, count, &attributes, &(size_t){0}, 1,
                                     &(size_t){0}, stream);
    free(to);
    return result == CUDA_ERROR_NOT_SUPPORTED ? UCS_ERR_UNSUPPORTED
                                              : uct_cuda_check(result, "cuMemcpyBatchAsync");
}

static ucs_status_t start_copies(CUstream stream, const uct_md_copy_t *copies, size_t count)
{
    ucs_status_t status = count > 1 ? start_together(stream, copies, count) : UCS_ERR_UNSUPPORTED;
    if (status != UCS_ERR_UNSUPPORTED)
        return status;

    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = uct_cuda.cuMemcpyAsync((CUdeviceptr)copies[i].to, (CUdeviceptr)copies[i].from,
                                        copies[i].length, stream);
    return uct_cuda_check(result, "cuMemcpyAsync");
}

static ucs_status_t mark_end(queue_t *queue, CUstream stream, void **ticket)
{
    event_t *event = queue->spare_events;
    ucs_status_t status =
        uct_cuda_check(uct_cuda.cuEventRecord(event->handle, stream), "cuEventRecord");

    if (status == UCS_OK) {
        queue->spare_events = event->next;
        *ticket = event;
    }
    return status;
}

static ucs_status_t submit(queue_t *queue, uct_md_direction_t direction,
                           const uct_md_copy_t *copies, size_t count, void **ticket)
{
    CUstreamCaptureMode mode;
    ucs_status_t status = uct_cuda_check(queue->context->fault, "an earlier copy");
    if (status == UCS_OK)
        status = uct_cuda_enter(queue->context->handle, &mode);
    if (status != UCS_OK)
        return status;

    status = prepare(queue, direction);
    if (status == UCS_OK) {
        CUstream stream = queue->streams[direction];

        status = start_copies(stream, copies, count);
        if (status == UCS_OK)
            status = mark_end(queue, stream, ticket);
        /* Some may be running, and nothing else would tell when their buffers are free. */
        if (status != UCS_OK)
            uct_cuda.cuStreamSynchronize(stream);
    }
    uct_cuda_leave(mode);
    return status;
}

ucs_status_t uct_cuda_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                           size_t length, void **ticket)
{
    return submit(opaque, direction, &(uct_md_copy_t){to, from, length}, 1, ticket);
}

ucs_status_t uct_cuda_copy_batch(void *opaque, const uct_md_copy_t *copies, size_t count,
                                 void **ticket)
{
    return submit(opaque, UCT_MD_INSIDE_DEVICE, copies, count, ticket);
}

ucs_status_t uct_cuda_copy_test(void *opaque, void *ticket)
{
    queue_t *queue = opaque;
    event_t *event = ticket;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    /* The query needs no context, but would spoil another thread's graph capture. */
    uct_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = uct_cuda.cuEventQuery(event->handle);
    uct_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    if (result == CUDA_ERROR_NOT_READY)
        return UCS_INPROGRESS;

    event->next = queue->spare_events;
    queue->spare_events = event;
    if (uct_cuda_is_fault(result))
        queue->context->fault = result;
    return uct_cuda_check(result, "cuEventQuery");
}

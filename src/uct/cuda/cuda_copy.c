/*
 * Asynchronous copies, on a non-blocking stream for each direction. After each, the stream writes
 * its number to host memory, so waiting for it calls no driver. Where it cannot, it records an
 * event.
 */
#include "cuda_md.h"

#include <ucs/sys/system.h>

#include <stdlib.h>
#include <string.h>

#define DIRECTIONS (UCT_MD_INSIDE_DEVICE + 1)

/* Newer than some headers. */
#define SOURCE_IN_STREAM_ORDER 1
#define OVERLAP_WITH_COMPUTE 1

/* A stream that has failed writes nothing, so one that has been silent this long is asked. */
#define SILENCE_NS 2000000

typedef struct {
    CUstream handle;
    uint32_t last_number;
    uint32_t failed_after; /* the copies past this number, and up to the next, gave `failure` */
    uint32_t failed_through;
    CUresult failure;
    uint64_t quiet_since_ns;
} stream_t;

typedef struct ticket {
    struct ticket *next;
    uct_md_direction_t direction;
    uint32_t number;
    bool uses_event;
    CUevent event; /* NULL until it first does */
} ticket_t;

typedef struct {
    uct_cuda_context_t *context;
    stream_t streams[DIRECTIONS];
    _Atomic uint32_t *ended; /* pinned: the number of each stream's last copy that has */
    bool uses_events;
    ticket_t *spare_tickets;
} queue_t;

static unsigned preferred;

void uct_cuda_configure(unsigned preferences)
{
    preferred = preferences;
}

ucs_status_t uct_cuda_queue_create(const uct_md_memory_t *memory, void **queue_p)
{
    queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    queue->context = uct_cuda_context(memory->context);
    queue->uses_events =
        (preferred & UCT_MD_PREFER_EVENTS) || uct_cuda.cuStreamWriteValue32 == NULL;
    *queue_p = queue;
    return UCS_OK;
}

void uct_cuda_queue_destroy(void *opaque)
{
    queue_t *queue = opaque;
    bool is_alive = uct_cuda_enter_if_alive(queue->context);

    while (queue->spare_tickets != NULL) {
        ticket_t *ticket = queue->spare_tickets;
        queue->spare_tickets = ticket->next;
        if (is_alive && ticket->event != NULL)
            uct_cuda.cuEventDestroy(ticket->event);
        free(ticket);
    }
    if (is_alive) {
        for (int direction = 0; direction < DIRECTIONS; direction++)
            if (queue->streams[direction].handle != NULL)
                uct_cuda.cuStreamDestroy(queue->streams[direction].handle);
        if (queue->ended != NULL)
            uct_cuda.cuMemFreeHost((void *)queue->ended);
        uct_cuda_leave();
    }
    free(queue);
}

ucs_status_t uct_cuda_staging_allocate(void *opaque, uct_md_staging_t *staging)
{
    const queue_t *queue = opaque;
    ucs_status_t status = UCT_CUDA_CALL_IN(queue->context->handle, cuMemHostAlloc, &staging->host,
                                           staging->length, 0);

    staging->device = staging->host;
    return status;
}

void uct_cuda_staging_release(void *opaque, const uct_md_staging_t *staging)
{
    if (uct_cuda_enter_if_alive(((queue_t *)opaque)->context)) {
        uct_cuda.cuMemFreeHost(staging->host);
        uct_cuda_leave();
    }
}

ucs_status_t uct_cuda_pin(void *opaque, uct_md_staging_t *staging)
{
    const queue_t *queue = opaque;

    staging->device = staging->host;
    return UCT_CUDA_CALL_IN(queue->context->handle, cuMemHostRegister, staging->host,
                            staging->length, 0);
}

void uct_cuda_unpin(void *opaque, const uct_md_staging_t *staging)
{
    if (uct_cuda_enter_if_alive(((queue_t *)opaque)->context)) {
        uct_cuda.cuMemHostUnregister(staging->host);
        uct_cuda_leave();
    }
}

static ucs_status_t prepare(queue_t *queue, stream_t *stream)
{
    if (stream->handle == NULL) {
        CUstream handle;
        ucs_status_t status = UCT_CUDA_CALL(cuStreamCreate, &handle, CU_STREAM_NON_BLOCKING);
        if (status != UCS_OK)
            return status;
        stream->handle = handle;
    }

    void *words;
    if (queue->ended == NULL && !queue->uses_events &&
        uct_cuda.cuMemHostAlloc(&words, DIRECTIONS * sizeof(*queue->ended), 0) == CUDA_SUCCESS)
        queue->ended = memset(words, 0, DIRECTIONS * sizeof(*queue->ended));
    if (queue->spare_tickets == NULL &&
        (queue->spare_tickets = calloc(1, sizeof(ticket_t))) == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    return UCS_OK;
}

/* UCS_ERR_UNSUPPORTED if the driver has no such call. */
static ucs_status_t start_together(CUstream stream, const uct_md_copy_t *copies, size_t count)
{
    uct_cuda_copy_attributes_t attributes = {
        .source_order = SOURCE_IN_STREAM_ORDER,
        .flags = preferred & UCT_MD_PREFER_COPY_ENGINE ? OVERLAP_WITH_COMPUTE : 0};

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
    ucs_status_t status = count > 1 || (preferred & UCT_MD_PREFER_COPY_ENGINE)
                              ? start_together(stream, copies, count)
                              : UCS_ERR_UNSUPPORTED;
    if (status != UCS_ERR_UNSUPPORTED)
        return status;

    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = uct_cuda.cuMemcpyAsync((CUdeviceptr)copies[i].to, (CUdeviceptr)copies[i].from,
                                        copies[i].length, stream);
    return uct_cuda_check(result, "cuMemcpyAsync");
}

static ucs_status_t record_event(ticket_t *ticket, CUstream stream)
{
    CUevent event = ticket->event;
    ucs_status_t status =
        event != NULL ? UCS_OK : UCT_CUDA_CALL(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);

    if (status != UCS_OK)
        return status;
    ticket->event = event;
    return UCT_CUDA_CALL(cuEventRecord, event, stream);
}

static ucs_status_t mark_end(queue_t *queue, uct_md_direction_t direction, void **ticket_p)
{
    stream_t *stream = &queue->streams[direction];
    ticket_t *ticket = queue->spare_tickets;

    ticket->direction = direction;
    ticket->number = ++stream->last_number;
    if (!queue->uses_events && queue->ended != NULL)
        queue->uses_events =
            uct_cuda.cuStreamWriteValue32(stream->handle, (CUdeviceptr)&queue->ended[direction],
                                          ticket->number, 0) != CUDA_SUCCESS;
    ticket->uses_event = queue->uses_events || queue->ended == NULL;

    ucs_status_t status = ticket->uses_event ? record_event(ticket, stream->handle) : UCS_OK;
    if (status == UCS_OK) {
        queue->spare_tickets = ticket->next;
        *ticket_p = ticket;
    }
    return status;
}

static ucs_status_t submit(queue_t *queue, uct_md_direction_t direction,
                           const uct_md_copy_t *copies, size_t count, void **ticket)
{
    ucs_status_t status = uct_cuda_check(queue->context->fault, "an earlier copy");
    if (status == UCS_OK)
        status = uct_cuda_enter(queue->context->handle);
    if (status != UCS_OK)
        return status;

    status = prepare(queue, &queue->streams[direction]);
    if (status == UCS_OK) {
        CUstream stream = queue->streams[direction].handle;

        status = start_copies(stream, copies, count);
        if (status == UCS_OK)
            status = mark_end(queue, direction, ticket);
        /* Some may be running, and nothing else would tell when their buffers are free. */
        if (status != UCS_OK)
            uct_cuda.cuStreamSynchronize(stream);
    }
    uct_cuda_leave();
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

static CUresult query_event(CUevent event)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    /* The query needs no context, but would spoil another thread's graph capture. */
    uct_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = uct_cuda.cuEventQuery(event);
    uct_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

static bool has_been_silent(stream_t *stream)
{
    uint64_t now = ucs_now_ns();
    bool is_due = stream->quiet_since_ns != 0 && now - stream->quiet_since_ns >= SILENCE_NS;

    if (is_due || stream->quiet_since_ns == 0)
        stream->quiet_since_ns = now;
    return is_due;
}

static void ask_stream(const queue_t *queue, uct_md_direction_t direction, stream_t *stream)
{
    CUresult result = CUDA_ERROR_INVALID_CONTEXT;

    if (uct_cuda_enter(queue->context->handle) == UCS_OK) {
        result = uct_cuda.cuStreamQuery(stream->handle);
        uct_cuda_leave();
    }
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) {
        stream->failure = result;
        stream->failed_after = queue->ended[direction];
        stream->failed_through = stream->last_number;
    }
}

/* Numbers wrap around. Tickets are tested in their order, so one range of failures is enough. */
static CUresult query_word(queue_t *queue, const ticket_t *ticket)
{
    stream_t *stream = &queue->streams[ticket->direction];
    uint32_t number = ticket->number;

    if (number - stream->failed_after - 1 < stream->failed_through - stream->failed_after) {
        stream->failed_after = number;
        return stream->failure;
    }
    if ((int32_t)(atomic_load_explicit(&queue->ended[ticket->direction], memory_order_acquire) -
                  number) >= 0) {
        stream->quiet_since_ns = 0;
        return CUDA_SUCCESS;
    }
    if (has_been_silent(stream))
        ask_stream(queue, ticket->direction, stream);
    return CUDA_ERROR_NOT_READY;
}

ucs_status_t uct_cuda_copy_test(void *opaque, void *opaque_ticket)
{
    queue_t *queue = opaque;
    ticket_t *ticket = opaque_ticket;
    CUresult result = ticket->uses_event ? query_event(ticket->event) : query_word(queue, ticket);

    if (result == CUDA_ERROR_NOT_READY)
        return UCS_INPROGRESS;
    ticket->next = queue->spare_tickets;
    queue->spare_tickets = ticket;
    if (uct_cuda_is_fault(result))
        queue->context->fault = result;
    return uct_cuda_check(result, ticket->uses_event ? "cuEventQuery" : "cuStreamQuery");
}

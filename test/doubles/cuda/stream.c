/* Streams, events and copies. */
#include "cuda_double.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#define TICK_US 20
#define POLLS_PER_TICK 4
#define IDLE_TICKS 100

struct CUstream_st {
    CUcontext context;
    uint64_t first_copy; /* Of its last call */
    uint64_t last_copy;
    bool has_failed; /* So it writes nothing, until a query has reported that */
};

struct CUevent_st {
    CUcontext context;
    uint64_t first_copy;
    uint64_t copy;
};

/* A "synchronous" copy that has returned, but whose bytes have not reached the device. */
typedef struct late_copy {
    struct late_copy *next;
    uintptr_t to;
    size_t length;
    char bytes[];
} late_copy_t;

/* A word that a stream writes once the copies before it have landed. */
typedef struct write {
    struct write *next;
    CUstream stream;
    uint64_t first_copy;
    uint64_t last_copy;
    _Atomic uint32_t *word;
    uint32_t value;
} write_t;

static write_t *writes; /* Oldest first */
static bool has_clock;

static const char streams[] = "live.streams";
static const char events[] = "live.events";
static late_copy_t *late_copies; /* Oldest first */

void cuda_finish_synchronous(const double_region_t *region)
{
    for (late_copy_t **link = &late_copies; *link != NULL;) {
        late_copy_t *copy = *link;
        if (region != NULL &&
            (copy->to >= region->base + region->size || region->base >= copy->to + copy->length)) {
            link = &copy->next;
            continue;
        }
        double_copy_now(copy->to, (uintptr_t)copy->bytes, copy->length);
        *link = copy->next;
        free(copy);
    }
}

void cuda_destroy_streams(CUcontext context)
{
    for (CUstream stream = NULL; (stream = double_object_next(stream, streams)) != NULL;)
        if (stream->context == context)
            double_object_destroy(stream);
    for (CUevent event = NULL; (event = double_object_next(event, events)) != NULL;)
        if (event->context == context)
            double_object_destroy(event);
}

static bool is_default(CUstream stream)
{
    return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

static void require_live(const void *handle, const char *kind)
{
    double_require(double_object_is(handle, kind), "a destroyed stream or event was used");
}

static bool has_writes(CUstream stream)
{
    const write_t *write = writes;

    while (write != NULL && write->stream != stream)
        write = write->next;
    return write != NULL;
}

static void deliver_writes(void)
{
    for (write_t **link = &writes; *link != NULL;) {
        write_t *write = *link;
        if (double_copy_is_pending(write->last_copy)) {
            link = &write->next;
            continue;
        }
        write->stream->has_failed |=
            double_copies_poll(write->first_copy, write->last_copy) == DOUBLE_FAILED;
        if (!write->stream->has_failed)
            *write->word = write->value;
        *link = write->next;
        free(write);
    }
}

/* Whoever waits for a word makes no call, so here time passes by itself. */
static void *run_clock(void *unused)
{
    for (int idle = 0;; usleep(TICK_US)) {
        double_lock();
        idle = writes == NULL ? idle + 1 : 0;
        for (int poll = 0; poll < POLLS_PER_TICK && writes != NULL; poll++) {
            double_copy_poll(writes->last_copy);
            deliver_writes();
        }
        bool goes_on = has_clock = idle < IDLE_TICKS;
        double_leave(NULL);
        if (!goes_on)
            return NULL;
    }
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(false);
    const double_region_t *region = double_find(address);
    if (result != CUDA_SUCCESS || must_fail)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_SUPPORTED;

    require_live(stream, streams);
    double_require(region != NULL && region->kind == DOUBLE_PINNED && flags == 0,
                   "a stream may write only to pinned memory, behind its fence");
    write_t **link = &writes;
    while (*link != NULL)
        link = &(*link)->next;
    if ((*link = malloc(sizeof(**link))) == NULL)
        abort();
    **link = (write_t){
        NULL, stream, stream->first_copy, stream->last_copy, (_Atomic uint32_t *)address, value};

    pthread_t clock;
    if (!has_clock) {
        double_require(pthread_create(&clock, NULL, run_clock, NULL) == 0, "cannot start a thread");
        pthread_detach(clock);
    }
    has_clock = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS) {
        *stream = double_object_create(streams, sizeof(**stream));
        (*stream)->context = cuda_current();
    }
    return result;
}

CUresult cuStreamDestroy(CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        require_live(stream, streams);
        double_require(!has_writes(stream), "destroying a stream that writes is not modelled");
        double_object_destroy(stream);
    }
    return result;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = is_default(stream) ? cuda_begin_in_context(must_fail) : cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    cuda_unsafe_call(__func__);
    if (is_default(stream)) {
        double_require(!double_mode("kernel_waits"),
                       "a deadlock: the kernel waits for this thread");
        cuda_finish_synchronous(NULL);
    } else {
        require_live(stream, streams);
        double_copy_wait(stream->last_copy);
        deliver_writes();
    }
    return CUDA_SUCCESS;
}

/* What a stream says of a copy that failed. */
static CUresult report_failure(CUcontext context)
{
    context->has_faulted = double_mode("faults_stick");
    return context->has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_UNKNOWN;
}

CUresult cuStreamQuery(CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    cuda_unsafe_call(__func__);
    if (is_default(stream)) {
        bool was_copying = late_copies != NULL;
        if (double_random(4) == 0)
            cuda_finish_synchronous(NULL);
        return was_copying || double_mode("kernel_waits") ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
    }

    require_live(stream, streams);
    double_outcome_t outcome = double_copy_poll(stream->last_copy);
    deliver_writes();
    if (outcome == DOUBLE_PENDING)
        return CUDA_ERROR_NOT_READY;
    result = stream->has_failed ? report_failure(stream->context) : CUDA_SUCCESS;
    stream->has_failed = false;
    return result;
}

CUresult cuCtxSynchronize(void)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS) {
        cuda_finish_synchronous(NULL);
        double_copy_wait_all();
    }
    return result;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS) {
        *event = double_object_create(events, sizeof(**event));
        (*event)->context = cuda_current();
    }
    return result;
}

CUresult cuEventDestroy(CUevent event)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        require_live(event, events);
        double_object_destroy(event);
    }
    return result;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS || is_default(stream))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_SUPPORTED;

    require_live(event, events);
    require_live(stream, streams);
    if (event->context != stream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    event->first_copy = stream->first_copy;
    event->copy = stream->last_copy;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(false);
    if (result != CUDA_SUCCESS)
        return result;

    cuda_unsafe_call(__func__);
    require_live(event, events);
    double_outcome_t outcome = double_copies_poll(event->first_copy, event->copy);
    return outcome == DOUBLE_PENDING               ? CUDA_ERROR_NOT_READY
           : outcome == DOUBLE_FAILED || must_fail ? report_failure(event->context)
                                                   : CUDA_SUCCESS;
}

static bool can_use(CUdeviceptr address, int device)
{
    const double_region_t *region = double_find(address);

    return region == NULL || (region->access & (1U << device)) ||
           (region->kind != DOUBLE_MAPPED &&
            (region->kind != DOUBLE_IMPORT || !(region->flags & FROM_POOL)));
}

static CUresult start_copies(bool must_fail, const CUdeviceptr *to, const CUdeviceptr *from,
                             const size_t *lengths, size_t count, CUstream stream)
{
    CUresult result = cuda_begin_in_context(must_fail);
    if (result != CUDA_SUCCESS || is_default(stream))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_SUPPORTED;

    require_live(stream, streams);
    if (stream->context != cuda_current())
        return CUDA_ERROR_INVALID_HANDLE;
    if (stream->context->has_faulted)
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (size_t i = 0; i < count; i++)
        if (!can_use(to[i], cuda_current_device()) || !can_use(from[i], cuda_current_device()))
            return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; i++)
        stream->last_copy = double_copy_submit(to[i], from[i], lengths[i], stream);
    stream->first_copy = stream->last_copy + 1 - count;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream)
{
    DOUBLE_CALL;
    return start_copies(must_fail, &to, &from, &length, 1, stream);
}

#if CUDA_VERSION >= 13000
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
                            CUstream stream)
{
    DOUBLE_CALL;
    if (count == 0 || attribute_count != 1 || firsts[0] != 0 ||
        attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM ||
        attributes->flags > CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
        return CUDA_ERROR_INVALID_VALUE;
    double_add("copies.beside_kernels", attributes->flags != 0);
    return start_copies(must_fail, to, from, lengths, count, stream);
}

/* As CUDA 12.8 has it. */
CUresult cuda_copy_batch_12(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
                            size_t *failed, CUstream stream) __asm__("cuMemcpyBatchAsync");

CUresult cuda_copy_batch_12(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
                            size_t *failed, CUstream stream)
{
    *failed = SIZE_MAX;
    return cuMemcpyBatchAsync(to, from, lengths, count, attributes, firsts, attribute_count,
                              stream);
}
#endif

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t length)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result != CUDA_SUCCESS)
        return result;

    const double_region_t *target = double_find(to);
    const double_region_t *source = double_find(from);
    bool is_late = target != NULL && target->block != NULL && !(target->flags & SYNC_MEMOPS) &&
                   !(cuda_current()->flags & CU_CTX_SYNC_MEMOPS);
    if (!is_late || source != NULL)
        cuda_finish_synchronous(NULL);

    late_copy_t *copy = is_late ? malloc(sizeof(*copy) + length) : NULL;
    if (copy == NULL) {
        double_copy_now(to, from, length);
        return CUDA_SUCCESS;
    }

    *copy = (late_copy_t){.to = to, .length = length};
    double_copy_now((uintptr_t)copy->bytes, from, length);
    late_copy_t **link = &late_copies;
    while (*link != NULL)
        link = &(*link)->next;
    *link = copy;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t length)
{
    return cuMemcpy(to, (CUdeviceptr)from, length);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t length)
{
    return cuMemcpy((CUdeviceptr)to, from, length);
}

/*
 * Atomics that touch device memory. The target reads the word, changes it and writes it back under
 * one lock for the process. That is atomic against other such atomics, but not against kernels.
 */
#include <ucp/gpu/gpu.h>

#include <ucp/rma/rma.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static ucs_status_t read_word(ucp_worker_t *worker, const ucp_span_t *span, void *word)
{
    ucp_staging_t staging;

    ucp_staging_start(&staging, &worker->engine, span, 1, span->length);
    return ucp_staging_read_now(&staging, word);
}

static ucs_status_t write_word(ucp_worker_t *worker, const ucp_span_t *span, const void *word)
{
    ucp_staging_t staging;

    ucp_staging_start(&staging, &worker->engine, span, 1, span->length);
    ucp_staging_write(&staging, 0, word, span->length);
    return ucp_staging_finish_now(&staging);
}

static ucs_status_t load(ucp_worker_t *worker, const ucp_span_t *span, uint64_t *value)
{
    uint32_t narrow = 0;

    if (span->length == sizeof(*value))
        return read_word(worker, span, value);

    ucs_status_t status = read_word(worker, span, &narrow);
    *value = narrow;
    return status;
}

ucs_status_t ucp_device_load_operands(ucp_worker_t *worker, ucp_wire_atomic_t *atomic,
                                      const void *operand, const void *reply,
                                      const ucp_request_param_t *param, uct_memory_t *reply_memory)
{
    ucp_span_t span = {.address = (char *)operand, .length = atomic->size};
    ucs_status_t status = ucp_device_classify(operand, param, &span.memory);

    if (status == UCS_OK)
        status = load(worker, &span, &atomic->operand);
    if (status == UCS_OK && reply != NULL)
        status = ucp_device_classify(reply, param, reply_memory);
    if (status == UCS_OK && atomic->operation == UCP_ATOMIC_OP_CSWAP)
        status = load(worker, &(ucp_span_t){(char *)reply, 0, atomic->size, *reply_memory},
                      &atomic->swap);
    /* Waiting may have seen the end of other copies. */
    if (ucp_copy_engine_is_busy(&worker->engine))
        ucp_worker_defer_work(worker);
    return status;
}

ucs_status_t ucp_device_atomic(ucp_worker_t *worker, const ucp_wire_atomic_t *atomic,
                               ucs_memory_type_t type, void *former)
{
    ucp_span_t span = {.address = (char *)(uintptr_t)atomic->address, .length = atomic->size};
    ucs_status_t status = uct_memory_detect(span.address, type, &span.memory);
    union {
        uint32_t narrow;
        uint64_t wide;
    } word;

    if (status != UCS_OK || span.memory.domain == NULL)
        return status != UCS_OK ? status : UCS_ERR_INVALID_ADDR;

    pthread_mutex_lock(&lock);
    status = read_word(worker, &span, &word);
    if (status == UCS_OK) {
        ucp_atomic_apply(atomic, &word, former);
        if (memcmp(&word, former, atomic->size) != 0)
            status = write_word(worker, &span, &word);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

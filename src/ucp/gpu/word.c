/* Single words of device memory, for atomics. These wait for the device. */
#include <ucp/gpu/state.h>

ucs_status_t ucp_gpu_read(ucp_worker_t *worker, const void *address, size_t length,
                          const uct_memory_t *memory, void *to)
{
    const ucp_span_t span = {(char *)address, 0, length, *memory};
    ucp_copy_engine_t *engine = ucp_gpu_engine(worker);
    ucp_staging_t staging;

    ucp_staging_start(&staging, engine, &span, 1, length);

    ucs_status_t status = ucp_staging_read_now(&staging, to);
    /* Waiting may have seen the end of other copies. */
    if (ucp_copy_engine_is_busy(engine))
        ucp_worker_defer_work(worker);
    return status;
}

static ucs_status_t write_word(ucp_worker_t *worker, const ucp_span_t *span, const void *word)
{
    ucp_staging_t staging;

    ucp_staging_start(&staging, ucp_gpu_engine(worker), span, 1, span->length);
    ucp_staging_write(&staging, 0, word, span->length);
    return ucp_staging_finish_now(&staging);
}

ucs_status_t ucp_gpu_update_word(ucp_worker_t *worker, uint64_t address, size_t size,
                                 ucs_memory_type_t type,
                                 void (*change)(const void *arg, void *word), const void *arg,
                                 void *former)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    ucp_span_t span = {.address = (char *)(uintptr_t)address, .length = size};
    ucs_status_t status = uct_memory_detect(span.address, type, &span.memory);
    union {
        uint32_t narrow;
        uint64_t wide;
    } word;

    if (status != UCS_OK || span.memory.domain == NULL)
        return status != UCS_OK ? status : UCS_ERR_INVALID_ADDR;

    pthread_mutex_lock(&lock);
    status = ucp_gpu_read(worker, span.address, size, &span.memory, &word);
    if (status == UCS_OK) {
        memcpy(former, &word, size);
        change(arg, &word);
        if (memcmp(&word, former, size) != 0)
            status = write_word(worker, &span, &word);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

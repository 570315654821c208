#include <uct/device/mover.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>

/* Enough to keep the device busy while one fragment is read and the next is being noticed. */
#define FETCH_DEPTH 4

/* How long a reader goes without a stage before it takes one from a reader whose peer is slow. */
#define STARVATION_NS UCS_NS_PER_MS

typedef struct {
    ucs_list_t link;
    void *ticket;
    uct_mover_t *mover;
    uct_stage_t *stage;
    uct_import_t *import;
} copy_t;

static const char *const direction_names[] = {"from", "to", "within"};

void uct_copier_init(uct_copier_t *copier, const ucs_settings_t *settings, ucs_counters_t *counters)
{
    *copier = (uct_copier_t){.fragment_size = settings->gpu_fragment_size,
                             .staging_size = settings->gpu_staging_size,
                             .relay_size = settings->gpu_relay_size,
                             .counters = counters};
    ucs_list_init(&copier->queues);
    ucs_list_init(&copier->active);
    ucs_list_init(&copier->finished);
    ucs_pool_init(&copier->copies, sizeof(copy_t), NULL, NULL);
}

static void fail(uct_mover_t *mover, ucs_status_t status, const uct_domain_t *domain,
                 uct_md_direction_t direction)
{
    if (mover->status != UCS_OK)
        return;
    mover->status = status;
    ucs_count(mover->copier->counters, UCS_COUNTER_GPU_COPY_FAILURES, 1);
    ucs_log(UCS_LOG_LEVEL_ERROR, "a copy %s %s memory failed, and so does its request: %s",
            direction_names[direction], domain->name, uct_md_failure());
}

static ucs_status_t find_queue(uct_copier_t *copier, const uct_memory_t *memory,
                               uct_queue_t **result)
{
    ucs_list_for_each (queue, &copier->queues, uct_queue_t, link) {
        if (uct_queue_serves(queue, memory)) {
            *result = queue;
            return UCS_OK;
        }
    }

    /* A new context often replaces one that was reset. */
    ucs_list_for_each_safe (queue, &copier->queues, uct_queue_t, link) {
        if (uct_queue_is_idle(queue) && !queue->domain->ops.context_is_alive(queue->context)) {
            ucs_list_remove(&queue->link);
            uct_queue_destroy(queue);
        }
    }

    ucs_status_t status =
        uct_queue_create(memory, copier->fragment_size, copier->staging_size, result);
    if (status == UCS_OK)
        ucs_list_append(&copier->queues, &(*result)->link);
    return status;
}

static uct_queue_t *queue_for(uct_mover_t *mover, const uct_memory_t *memory,
                              uct_md_direction_t direction)
{
    uct_queue_t *queue = NULL;
    ucs_status_t status = find_queue(mover->copier, memory, &queue);

    if (status != UCS_OK)
        fail(mover, status, memory->domain, direction);
    return queue;
}

ucs_status_t uct_copier_pin(uct_copier_t *copier, const uct_memory_t *memory, void *address,
                            size_t length, uct_pin_t *pin)
{
    uct_queue_t *queue = NULL;
    ucs_status_t status = find_queue(copier, memory, &queue);

    if (status != UCS_OK)
        return status;
    if (memory->domain->ops.pin == NULL)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "%s cannot pin shared memory",
                           memory->domain->name);
    if (length > copier->relay_size - queue->pinned_bytes)
        return uct_md_fail(UCS_ERR_EXCEEDS_LIMIT, "UCX_GPU_RELAY_SIZE is used up; raise it");

    pin->staging = (uct_md_staging_t){.host = address, .length = length};
    status = memory->domain->ops.pin(queue->handle, &pin->staging);
    if (status == UCS_OK) {
        pin->queue = queue;
        queue->pinned_bytes += length;
    }
    return status;
}

static copy_t *submit(uct_mover_t *mover, uct_queue_t *queue, uct_md_direction_t direction,
                      void *to, const void *from, size_t length)
{
    uct_copier_t *copier = mover->copier;
    copy_t *copy = ucs_pool_get(&copier->copies);
    if (copy == NULL) {
        fail(mover, uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory"), queue->domain, direction);
        return NULL;
    }

    *copy = (copy_t){.mover = mover};
    ucs_status_t status =
        queue->domain->ops.copy(queue->handle, direction, to, from, length, &copy->ticket);
    if (status != UCS_OK) {
        ucs_pool_put(&copier->copies, copy);
        fail(mover, status, queue->domain, direction);
        return NULL;
    }
    ucs_list_append(&queue->running[direction], &copy->link);
    copier->running++;
    mover->copies++;
    return copy;
}

static void drop_last_fetched(uct_mover_t *mover)
{
    uct_stage_t *stage = ucs_container_of(mover->fetched.previous, uct_stage_t, link);

    mover->fetch_offset = ucs_size_max(stage->offset, mover->read_offset);
    mover->fetched_count--;
    ucs_list_remove(&stage->link);
    uct_stage_put(stage, UCT_MD_TO_HOST);
}

static void leave(uct_mover_t *mover)
{
    while (mover->fetched_count > 0)
        drop_last_fetched(mover);
    ucs_list_remove(&mover->link);
}

static void check_finished(uct_mover_t *mover)
{
    if (mover->report != NULL && mover->copies == 0) {
        leave(mover);
        ucs_list_append(&mover->copier->finished, &mover->link);
    }
}

/* Calls nobody back, so it is safe anywhere. */
static unsigned retire(uct_copier_t *copier, uct_queue_t *queue, uct_md_direction_t direction)
{
    unsigned count = 0;

    for (copy_t *copy; (copy = ucs_list_first(&queue->running[direction], copy_t, link)) != NULL;
         count++) {
        ucs_status_t status = queue->domain->ops.copy_test(queue->handle, copy->ticket);
        if (status == UCS_INPROGRESS)
            break;

        uct_mover_t *mover = copy->mover;
        if (status != UCS_OK)
            fail(mover, status, queue->domain, direction);
        if (copy->stage != NULL && --copy->stage->copies == 0 && direction == UCT_MD_TO_DEVICE &&
            copy->stage->home != NULL)
            uct_stage_put(copy->stage, direction);
        if (copy->import != NULL)
            uct_import_release(copy->import);
        ucs_list_remove(&copy->link);
        ucs_pool_put(&copier->copies, copy);
        copier->running--;
        mover->copies--;
        check_finished(mover);
    }
    return count;
}

static unsigned retire_all(uct_copier_t *copier)
{
    unsigned count = 0;

    ucs_list_for_each (queue, &copier->queues, uct_queue_t, link)
        for (int direction = 0; direction < UCT_DIRECTIONS; direction++)
            count += retire(copier, queue, (uct_md_direction_t)direction);
    return count;
}

unsigned uct_copier_progress(uct_copier_t *copier)
{
    unsigned count = copier->running > 0 ? retire_all(copier) : 0;

    for (; !ucs_list_is_empty(&copier->finished); count++) {
        uct_mover_t *mover = ucs_container_of(ucs_list_pop(&copier->finished), uct_mover_t, link);
        mover->report(mover);
    }
    return count;
}

void uct_copier_cleanup(uct_copier_t *copier)
{
    while (uct_copier_is_busy(copier))
        uct_copier_progress(copier);
    ucs_list_for_each_safe (queue, &copier->queues, uct_queue_t, link)
        uct_queue_destroy(queue);
    ucs_pool_destroy(&copier->copies);
}

void uct_mover_start(uct_mover_t *mover, uct_copier_t *copier, const uct_span_t *spans,
                     size_t span_count, size_t length)
{
    *mover =
        (uct_mover_t){.copier = copier, .spans = spans, .span_count = span_count, .length = length};
    ucs_list_init(&mover->fetched);
    ucs_list_append(&copier->active, &mover->link);
}

const uct_span_t *uct_span_at(const uct_span_t *spans, size_t span_count, size_t offset)
{
    while (span_count > 1) {
        size_t half = span_count / 2;
        spans += spans[half].offset <= offset ? half : 0;
        span_count -= half;
    }
    return spans;
}

static const uct_span_t *span_at(const uct_mover_t *mover, size_t offset)
{
    return uct_span_at(mover->spans, mover->span_count, offset);
}

static size_t span_end(const uct_mover_t *mover, const uct_span_t *span)
{
    return ucs_size_min(span->offset + span->length, mover->length);
}

/* How many bytes from `offset` on can share a stage of `queue`. */
static size_t run_length(const uct_mover_t *mover, const uct_queue_t *queue, size_t offset)
{
    size_t end = offset;

    for (const uct_span_t *span = span_at(mover, offset);
         end < mover->length && end - offset < queue->fragment_size &&
         uct_queue_serves(queue, &span->memory);
         span++)
        end = span_end(mover, span);
    return end - offset;
}

/* One copy for each span that the stage covers. */
void uct_mover_copy(uct_mover_t *mover, uct_stage_t *stage, uct_md_direction_t direction)
{
    const uct_span_t *span = span_at(mover, stage->offset);

    for (size_t done = 0; done < stage->length && mover->status == UCS_OK; span++) {
        size_t offset = stage->offset + done;
        size_t length = ucs_size_min(span_end(mover, span) - offset, stage->length - done);
        char *staged = stage->device + done;
        char *user = span->address + (offset - span->offset);
        copy_t *copy = direction == UCT_MD_TO_HOST
                           ? submit(mover, stage->queue, direction, staged, user, length)
                           : submit(mover, stage->queue, direction, user, staged, length);
        if (copy != NULL) {
            copy->stage = stage;
            stage->copies++;
        }
        done += length;
    }
    ucs_count(mover->copier->counters,
              direction == UCT_MD_TO_HOST ? UCS_COUNTER_GPU_TO_HOST_BYTES
                                          : UCS_COUNTER_GPU_TO_DEVICE_BYTES,
              stage->length);
}

/* The device still has the bytes, so a stage that waits for a slow peer can be fetched again. */
static void take_from_others(uct_mover_t *mover, const uct_queue_t *queue)
{
    uint64_t now = ucs_now_ns();

    if (mover->starved_since_ns == 0)
        mover->starved_since_ns = now;
    if (now - mover->starved_since_ns < STARVATION_NS)
        return;

    ucs_list_for_each (other, &mover->copier->active, uct_mover_t, link) {
        const uct_stage_t *first = ucs_list_first(&other->fetched, uct_stage_t, link);
        bool is_waiting = other->copies == 0 && now - other->starved_since_ns >= STARVATION_NS;
        if (first != NULL && first->queue == queue && is_waiting) {
            while (other->fetched_count > 0)
                drop_last_fetched(other);
            if (queue->pools[UCT_MD_TO_HOST].large_in_use + 1 < queue->max_fragments)
                return;
        }
    }
}

static bool fetch_one(uct_mover_t *mover)
{
    const uct_span_t *span = span_at(mover, mover->fetch_offset);
    if (span->memory.domain == NULL) {
        mover->fetch_offset = span_end(mover, span);
        return true;
    }

    /* Fetching ahead leaves half of the pool for other readers' first stages. */
    uct_queue_t *queue = queue_for(mover, &span->memory, UCT_MD_TO_HOST);
    if (queue == NULL || (mover->fetched_count > 0 &&
                          2 * queue->pools[UCT_MD_TO_HOST].large_in_use >= queue->max_fragments))
        return false;

    uct_stage_t *stage;
    size_t wanted = run_length(mover, queue, mover->fetch_offset);
    ucs_status_t status = uct_stage_get(queue, UCT_MD_TO_HOST, wanted, &stage);
    if (status == UCS_ERR_NO_RESOURCE && mover->fetched_count == 0) {
        take_from_others(mover, queue);
        status = uct_stage_get(queue, UCT_MD_TO_HOST, wanted, &stage);
    }
    if (status != UCS_OK) {
        if (status != UCS_ERR_NO_RESOURCE)
            fail(mover, status, queue->domain, UCT_MD_TO_HOST);
        return false;
    }

    /* A reader that starved gets the same time again to use what it has won. */
    if (mover->starved_since_ns != 0)
        mover->starved_since_ns = ucs_now_ns();
    stage->offset = mover->fetch_offset;
    stage->length = ucs_size_min(wanted, stage->capacity);
    ucs_list_append(&mover->fetched, &stage->link);
    mover->fetched_count++;
    mover->fetch_offset += stage->length;
    uct_mover_copy(mover, stage, UCT_MD_TO_HOST);
    return true;
}

static void fetch(uct_mover_t *mover)
{
    while (mover->status == UCS_OK && mover->fetch_offset < mover->length &&
           mover->fetched_count < FETCH_DEPTH && fetch_one(mover)) {
    }
}

size_t uct_mover_peek(uct_mover_t *mover, const void **data)
{
    size_t offset = mover->read_offset;

    fetch(mover);
    if (mover->status != UCS_OK || offset == mover->length)
        return 0;

    const uct_span_t *span = span_at(mover, offset);
    if (span->memory.domain == NULL) {
        *data = span->address + (offset - span->offset);
        return span_end(mover, span) - offset;
    }

    const uct_stage_t *stage = ucs_list_first(&mover->fetched, uct_stage_t, link);
    if (stage == NULL || stage->copies > 0)
        return 0;
    mover->starved_since_ns = 0;
    *data = stage->host + (offset - stage->offset);
    return stage->offset + stage->length - offset;
}

void uct_mover_consume(uct_mover_t *mover, size_t length)
{
    uct_stage_t *stage = ucs_list_first(&mover->fetched, uct_stage_t, link);

    mover->read_offset += length;
    mover->fetch_offset = ucs_size_max(mover->fetch_offset, mover->read_offset);
    if (stage != NULL && mover->read_offset == stage->offset + stage->length) {
        ucs_list_remove(&stage->link);
        mover->fetched_count--;
        uct_stage_put(stage, UCT_MD_TO_HOST);
        fetch(mover);
    }
}

static void send_off(uct_mover_t *mover)
{
    uct_stage_t *stage = mover->filling;

    if (stage == NULL)
        return;
    mover->filling = NULL;
    uct_mover_copy(mover, stage, UCT_MD_TO_DEVICE);
    if (stage->copies == 0)
        uct_stage_put(stage, UCT_MD_TO_DEVICE);
}

static void send_off_all(uct_copier_t *copier)
{
    ucs_list_for_each (mover, &copier->active, uct_mover_t, link)
        send_off(mover);
}

static void start_filling(uct_mover_t *mover, const uct_span_t *span, size_t offset)
{
    uct_queue_t *queue = queue_for(mover, &span->memory, UCT_MD_TO_DEVICE);
    if (queue == NULL)
        return;

    /* This waits for the device alone, never for a peer. */
    size_t wanted = run_length(mover, queue, offset);
    ucs_status_t status;
    while ((status = uct_stage_get(queue, UCT_MD_TO_DEVICE, wanted, &mover->filling)) ==
           UCS_ERR_NO_RESOURCE) {
        if (ucs_list_is_empty(&queue->running[UCT_MD_TO_DEVICE]))
            send_off_all(mover->copier);
        retire(mover->copier, queue, UCT_MD_TO_DEVICE);
    }
    if (status != UCS_OK) {
        fail(mover, status, queue->domain, UCT_MD_TO_DEVICE);
        return;
    }
    mover->filling->offset = offset;
    mover->filling->length = 0;
}

/* Returns how much of it was taken. */
static size_t write_span(uct_mover_t *mover, size_t offset, const char *data, size_t length)
{
    const uct_span_t *span = span_at(mover, offset);

    length = ucs_size_min(length, span_end(mover, span) - offset);
    if (span->memory.domain == NULL) {
        ucs_copy(span->address + (offset - span->offset), data, length);
        return length;
    }

    uct_stage_t *stage = mover->filling;
    if (stage == NULL || stage->offset + stage->length != offset ||
        !uct_queue_serves(stage->queue, &span->memory)) {
        send_off(mover);
        start_filling(mover, span, offset);
        if ((stage = mover->filling) == NULL)
            return length;
    }

    length = ucs_size_min(length, stage->capacity - stage->length);
    ucs_copy(stage->host + stage->length, data, length);
    stage->length += length;
    if (stage->length == stage->capacity)
        send_off(mover);
    return length;
}

void uct_mover_write(uct_mover_t *mover, size_t offset, const void *data, size_t length)
{
    for (size_t done = 0; done < length && mover->status == UCS_OK;)
        done += write_span(mover, offset + done, (const char *)data + done, length - done);
}

void uct_mover_pull(uct_mover_t *mover, size_t offset, const void *from, size_t length,
                    uct_import_t *import)
{
    const uct_span_t *span = span_at(mover, offset);
    uct_queue_t *queue =
        mover->status == UCS_OK ? queue_for(mover, &span->memory, UCT_MD_INSIDE_DEVICE) : NULL;
    copy_t *copy = queue == NULL ? NULL
                                 : submit(mover, queue, UCT_MD_INSIDE_DEVICE,
                                          span->address + (offset - span->offset), from, length);
    if (copy == NULL)
        return;

    copy->import = import;
    if (import != NULL)
        uct_import_hold(import);
    ucs_count(mover->copier->counters,
              import != NULL ? UCS_COUNTER_GPU_IPC_BYTES : UCS_COUNTER_GPU_DIRECT_BYTES, length);
}

void uct_mover_finish(uct_mover_t *mover, void (*report)(uct_mover_t *mover))
{
    send_off(mover);
    mover->report = report;
    check_finished(mover);
}

ucs_status_t uct_mover_finish_now(uct_mover_t *mover)
{
    send_off(mover);
    while (mover->copies > 0)
        retire_all(mover->copier);
    leave(mover);
    return mover->status;
}

ucs_status_t uct_mover_read_now(uct_mover_t *mover, void *to)
{
    while (mover->status == UCS_OK && mover->read_offset < mover->length) {
        const void *data;
        size_t length = uct_mover_peek(mover, &data);
        if (length == 0) {
            retire_all(mover->copier);
            continue;
        }
        ucs_copy((char *)to + mover->read_offset, data, length);
        uct_mover_consume(mover, length);
    }
    return uct_mover_finish_now(mover);
}

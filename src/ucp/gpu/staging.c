#include <ucp/gpu/staging.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>
#include <uct/device/cpu_copy.h>

/* Enough to keep the device busy while one fragment is read and the next is being noticed. */
#define FETCH_DEPTH 4

/* How long a reader goes without a stage before it takes one from a reader whose peer is slow. */
#define STARVATION_NS UCS_NS_PER_MS

/* Where each copy has an event or a signal of its own, a batch takes no more of them at a time. */
#define MAX_SEPARATE_COPIES 256

typedef struct {
    ucs_list_t link;
    void *ticket;
    bool has_landed; /* and waits for its import to be closed */
    ucp_staging_t *staging;
    uct_stage_t *stage;
    uct_import_t *import;
} copy_t;

static const char *const direction_names[] = {"from", "to", "within"};

void ucp_copy_engine_init(ucp_copy_engine_t *engine, const ucs_settings_t *settings,
                          ucs_counters_t *counters)
{
    *engine = (ucp_copy_engine_t){.settings = settings, .counters = counters};
    ucs_list_init_all(&engine->queues, &engine->active, &engine->finished);
    ucs_pool_init(&engine->copies, sizeof(copy_t), NULL, NULL);
}

static void fail(ucp_staging_t *staging, ucs_status_t status, const uct_domain_t *domain,
                 uct_md_direction_t direction)
{
    if (staging->status != UCS_OK)
        return;
    staging->status = status;
    ucs_count(staging->engine->counters, UCS_COUNTER_GPU_COPY_FAILURES, 1);
    ucs_log(UCS_LOG_LEVEL_ERROR, "a copy %s %s memory failed, and so does its request: %s",
            direction_names[direction], domain->name, uct_md_failure());
}

static ucs_status_t find_queue(ucp_copy_engine_t *engine, const uct_memory_t *memory,
                               uct_queue_t **result)
{
    ucs_list_for_each (queue, &engine->queues, uct_queue_t, link) {
        if (uct_queue_serves(queue, memory)) {
            *result = queue;
            return UCS_OK;
        }
    }

    /* A new context often replaces one that was reset. */
    ucs_list_for_each_safe (queue, &engine->queues, uct_queue_t, link) {
        if (uct_queue_is_idle(queue) && !queue->domain->ops.context_is_alive(queue->context)) {
            ucs_list_remove(&queue->link);
            uct_queue_destroy(queue);
        }
    }

    ucs_status_t status = uct_queue_create(memory, engine->settings, result);
    if (status == UCS_OK)
        ucs_list_append(&engine->queues, &(*result)->link);
    return status;
}

static uct_queue_t *queue_for(ucp_staging_t *staging, const uct_memory_t *memory,
                              uct_md_direction_t direction)
{
    uct_queue_t *queue = NULL;
    ucs_status_t status = find_queue(staging->engine, memory, &queue);

    if (status != UCS_OK)
        fail(staging, status, memory->domain, direction);
    return queue;
}

ucs_status_t ucp_copy_engine_pin(ucp_copy_engine_t *engine, const uct_memory_t *memory,
                                 void *address, size_t length, uct_pin_t *pin)
{
    uct_queue_t *queue = NULL;
    ucs_status_t status = find_queue(engine, memory, &queue);

    if (status != UCS_OK)
        return status;
    if (memory->domain->ops.pin == NULL)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "%s cannot pin shared memory",
                           memory->domain->name);
    if (length > engine->settings->gpu_relay_size - queue->pinned_bytes)
        return uct_md_fail(UCS_ERR_EXCEEDS_LIMIT, "UCX_GPU_RELAY_SIZE is used up; raise it");

    pin->staging = (uct_md_staging_t){.host = address, .length = length};
    status = memory->domain->ops.pin(queue->handle, &pin->staging);
    if (status == UCS_OK) {
        pin->queue = queue;
        queue->pinned_bytes += length;
    }
    return status;
}

static bool hold_region(ucp_staging_t *staging)
{
    if (staging->region == 0 || uct_region_copy_begin(staging->region))
        return true;
    staging->status = UCS_ERR_INVALID_ADDR;
    return false;
}

static void release_region(const ucp_staging_t *staging)
{
    if (staging->region != 0)
        uct_region_copy_end(staging->region);
}

/* One ticket's worth. NULL after a failure, or if the domain does not take several at once. */
static copy_t *submit(ucp_staging_t *staging, uct_queue_t *queue, uct_md_direction_t direction,
                      const uct_md_copy_t *copies, size_t count)
{
    const uct_memory_domain_t *ops = &queue->domain->ops;
    ucp_copy_engine_t *engine = staging->engine;
    copy_t *copy = ucs_pool_get(&engine->copies);
    if (copy == NULL) {
        fail(staging, uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory"), queue->domain,
             direction);
        return NULL;
    }

    if (!hold_region(staging)) {
        ucs_pool_put(&engine->copies, copy);
        return NULL;
    }

    *copy = (copy_t){.staging = staging};
    ucs_status_t status = count > 1 ? ops->copy_batch(queue->handle, copies, count, &copy->ticket)
                                    : ops->copy(queue->handle, direction, copies->to, copies->from,
                                                copies->length, &copy->ticket);
    if (status != UCS_OK) {
        release_region(staging);
        ucs_pool_put(&engine->copies, copy);
        if (count == 1 || status != UCS_ERR_UNSUPPORTED)
            fail(staging, status, queue->domain, direction);
        return NULL;
    }
    ucs_list_append(&queue->running[direction], &copy->link);
    engine->running++;
    staging->copies++;
    return copy;
}

static void drop_last_fetched(ucp_staging_t *staging)
{
    uct_stage_t *stage = ucs_container_of(staging->fetched.previous, uct_stage_t, link);

    staging->fetch_offset = ucs_size_max(stage->offset, staging->read_offset);
    staging->fetched_count--;
    ucs_list_remove(&stage->link);
    uct_stage_put(stage, UCT_MD_TO_HOST);
}

static void leave(ucp_staging_t *staging)
{
    while (staging->fetched_count > 0)
        drop_last_fetched(staging);
    ucs_list_remove(&staging->link);
}

static void check_finished(ucp_staging_t *staging)
{
    if (staging->report != NULL && staging->copies == 0) {
        leave(staging);
        ucs_list_append(&staging->engine->finished, &staging->link);
    }
}

/* Calls nobody back, so it is safe anywhere. */
static unsigned retire(ucp_copy_engine_t *engine, uct_queue_t *queue, uct_md_direction_t direction)
{
    unsigned count = 0;

    for (copy_t *copy; (copy = ucs_list_first(&queue->running[direction], copy_t, link)) != NULL;
         count++) {
        ucs_status_t status =
            copy->has_landed ? UCS_OK : queue->domain->ops.copy_test(queue->handle, copy->ticket);
        if (status == UCS_INPROGRESS)
            break;

        ucp_staging_t *staging = copy->staging;
        if (status != UCS_OK)
            fail(staging, status, queue->domain, direction);
        copy->has_landed = true;
        if (copy->import != NULL && !uct_import_try_release(copy->import))
            break;
        if (copy->stage != NULL && --copy->stage->copies == 0 && direction == UCT_MD_TO_DEVICE &&
            copy->stage->home != NULL)
            uct_stage_put(copy->stage, direction);
        ucs_list_remove(&copy->link);
        ucs_pool_put(&engine->copies, copy);
        release_region(staging);
        engine->running--;
        staging->copies--;
        check_finished(staging);
    }
    return count;
}

static unsigned retire_all(ucp_copy_engine_t *engine)
{
    unsigned count = 0;

    ucs_list_for_each (queue, &engine->queues, uct_queue_t, link)
        for (int direction = 0; direction < UCT_DIRECTIONS; direction++)
            count += retire(engine, queue, (uct_md_direction_t)direction);
    return count;
}

unsigned ucp_copy_engine_progress(ucp_copy_engine_t *engine)
{
    unsigned count = engine->running > 0 ? retire_all(engine) : 0;

    ucs_list_drain (staging, &engine->finished, ucp_staging_t, link) {
        staging->report(staging);
        count++;
    }
    return count;
}

void ucp_copy_engine_cleanup(ucp_copy_engine_t *engine)
{
    while (ucp_copy_engine_is_busy(engine))
        ucp_copy_engine_progress(engine);
    ucs_list_for_each_safe (queue, &engine->queues, uct_queue_t, link)
        uct_queue_destroy(queue);
    ucs_pool_destroy(&engine->copies);
}

void ucp_staging_start(ucp_staging_t *staging, ucp_copy_engine_t *engine, const ucp_span_t *spans,
                       size_t span_count, size_t length)
{
    *staging = (ucp_staging_t){
        .engine = engine, .spans = spans, .span_count = span_count, .length = length};
    ucs_list_init(&staging->fetched);
    ucs_list_append(&engine->active, &staging->link);
}

const ucp_span_t *ucp_span_at(const ucp_span_t *spans, size_t span_count, size_t offset)
{
    while (span_count > 1) {
        size_t half = span_count / 2;
        spans += spans[half].offset <= offset ? half : 0;
        span_count -= half;
    }
    return spans;
}

static const ucp_span_t *span_at(const ucp_staging_t *staging, size_t offset)
{
    return ucp_span_at(staging->spans, staging->span_count, offset);
}

static size_t span_end(const ucp_staging_t *staging, const ucp_span_t *span)
{
    return ucs_size_min(span->offset + span->length, staging->length);
}

/* How many bytes from `offset` on can share a stage of `queue`. */
static size_t run_length(const ucp_staging_t *staging, const uct_queue_t *queue, size_t offset)
{
    size_t end = offset;

    for (const ucp_span_t *span = span_at(staging, offset);
         end < staging->length && end - offset < queue->fragment_size &&
         uct_queue_serves(queue, &span->memory);
         span++)
        end = span_end(staging, span);
    return end - offset;
}

static void copy_piece(ucp_staging_t *staging, uct_stage_t *stage, uct_md_direction_t direction,
                       const ucp_span_t *span, size_t offset, size_t length)
{
    char *user = span->address + (offset - span->offset);
    size_t in_stage = offset - stage->offset;
    const ucs_settings_t *settings = staging->engine->settings;
    size_t cpu_max =
        direction == UCT_MD_TO_HOST ? settings->gpu_cpu_read_max : settings->gpu_cpu_write_max;

    if (staging->length <= cpu_max && hold_region(staging)) {
        bool is_done = uct_cpu_copy(&span->memory, direction, user, stage->host + in_stage, length);

        release_region(staging);
        ucs_count(staging->engine->counters, UCS_COUNTER_GPU_CPU_BYTES, is_done ? length : 0);
        if (is_done)
            return;
    }

    char *staged = stage->device + in_stage;
    const uct_md_copy_t piece = direction == UCT_MD_TO_HOST ? (uct_md_copy_t){staged, user, length}
                                                            : (uct_md_copy_t){user, staged, length};
    copy_t *copy = submit(staging, stage->queue, direction, &piece, 1);
    if (copy != NULL) {
        copy->stage = stage;
        stage->copies++;
    }
}

/* One copy for each span that the stage covers. */
void ucp_staging_copy(ucp_staging_t *staging, uct_stage_t *stage, uct_md_direction_t direction)
{
    const ucp_span_t *span = span_at(staging, stage->offset);

    for (size_t done = 0; done < stage->length && staging->status == UCS_OK; span++) {
        size_t offset = stage->offset + done;
        size_t length = ucs_size_min(span_end(staging, span) - offset, stage->length - done);

        copy_piece(staging, stage, direction, span, offset, length);
        done += length;
    }
    ucs_count(staging->engine->counters,
              direction == UCT_MD_TO_HOST ? UCS_COUNTER_GPU_TO_HOST_BYTES
                                          : UCS_COUNTER_GPU_TO_DEVICE_BYTES,
              stage->length);
}

/* The device still has the bytes, so a stage that waits for a slow peer can be fetched again. */
static void take_from_others(ucp_staging_t *staging, const uct_queue_t *queue)
{
    uint64_t now = ucs_now_ns();

    if (staging->starved_since_ns == 0)
        staging->starved_since_ns = now;
    if (now - staging->starved_since_ns < STARVATION_NS)
        return;

    ucs_list_for_each (other, &staging->engine->active, ucp_staging_t, link) {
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

static bool fetch_one(ucp_staging_t *staging, bool is_due)
{
    const ucp_span_t *span = span_at(staging, staging->fetch_offset);
    if (span->memory.domain == NULL) {
        staging->fetch_offset = span_end(staging, span);
        return true;
    }

    /* Fetching ahead leaves half of the pool for other readers' first stages. */
    uct_queue_t *queue = queue_for(staging, &span->memory, UCT_MD_TO_HOST);
    bool is_urgent = is_due && staging->fetched_count == 0;
    if (queue == NULL ||
        (!is_urgent && 2 * queue->pools[UCT_MD_TO_HOST].large_in_use >= queue->max_fragments))
        return false;

    uct_stage_t *stage;
    size_t wanted = run_length(staging, queue, staging->fetch_offset);
    ucs_status_t status = uct_stage_get(queue, UCT_MD_TO_HOST, wanted, &stage);
    if (status == UCS_ERR_NO_RESOURCE && is_urgent) {
        take_from_others(staging, queue);
        status = uct_stage_get(queue, UCT_MD_TO_HOST, wanted, &stage);
    }
    if (status != UCS_OK) {
        if (status != UCS_ERR_NO_RESOURCE)
            fail(staging, status, queue->domain, UCT_MD_TO_HOST);
        return false;
    }

    /* A reader that starved gets the same time again to use what it has won. */
    if (staging->starved_since_ns != 0)
        staging->starved_since_ns = ucs_now_ns();
    stage->offset = staging->fetch_offset;
    stage->length = ucs_size_min(wanted, stage->capacity);
    ucs_list_append(&staging->fetched, &stage->link);
    staging->fetched_count++;
    staging->fetch_offset += stage->length;
    ucp_staging_copy(staging, stage, UCT_MD_TO_HOST);
    return true;
}

static void fetch(ucp_staging_t *staging, bool is_due)
{
    while (staging->status == UCS_OK && staging->fetch_offset < staging->length &&
           staging->fetched_count < FETCH_DEPTH && fetch_one(staging, is_due)) {
    }
}

void ucp_staging_fetch_ahead(ucp_staging_t *staging)
{
    fetch(staging, false);
}

size_t ucp_staging_peek(ucp_staging_t *staging, const void **data)
{
    size_t offset = staging->read_offset;

    fetch(staging, true);
    if (staging->status != UCS_OK || offset == staging->length)
        return 0;

    const ucp_span_t *span = span_at(staging, offset);
    if (span->memory.domain == NULL) {
        *data = span->address + (offset - span->offset);
        return span_end(staging, span) - offset;
    }

    const uct_stage_t *stage = ucs_list_first(&staging->fetched, uct_stage_t, link);
    if (stage == NULL || stage->copies > 0)
        return 0;
    staging->starved_since_ns = 0;
    *data = stage->host + (offset - stage->offset);
    return stage->offset + stage->length - offset;
}

void ucp_staging_consume(ucp_staging_t *staging, size_t length)
{
    uct_stage_t *stage = ucs_list_first(&staging->fetched, uct_stage_t, link);

    staging->read_offset += length;
    staging->fetch_offset = ucs_size_max(staging->fetch_offset, staging->read_offset);
    if (stage != NULL && staging->read_offset == stage->offset + stage->length) {
        ucs_list_remove(&stage->link);
        staging->fetched_count--;
        uct_stage_put(stage, UCT_MD_TO_HOST);
        fetch(staging, true);
    }
}

static void send_off(ucp_staging_t *staging)
{
    uct_stage_t *stage = staging->filling;

    if (stage == NULL)
        return;
    staging->filling = NULL;
    ucp_staging_copy(staging, stage, UCT_MD_TO_DEVICE);
    if (stage->copies == 0)
        uct_stage_put(stage, UCT_MD_TO_DEVICE);
}

static void send_off_all(ucp_copy_engine_t *engine)
{
    ucs_list_for_each (staging, &engine->active, ucp_staging_t, link)
        send_off(staging);
}

static void start_filling(ucp_staging_t *staging, const ucp_span_t *span, size_t offset)
{
    uct_queue_t *queue = queue_for(staging, &span->memory, UCT_MD_TO_DEVICE);
    if (queue == NULL)
        return;

    /* This waits for the device alone, never for a peer. */
    size_t wanted = run_length(staging, queue, offset);
    ucs_status_t status;
    while ((status = uct_stage_get(queue, UCT_MD_TO_DEVICE, wanted, &staging->filling)) ==
           UCS_ERR_NO_RESOURCE) {
        if (ucs_list_is_empty(&queue->running[UCT_MD_TO_DEVICE]))
            send_off_all(staging->engine);
        retire(staging->engine, queue, UCT_MD_TO_DEVICE);
    }
    if (status != UCS_OK) {
        fail(staging, status, queue->domain, UCT_MD_TO_DEVICE);
        return;
    }
    staging->filling->offset = offset;
    staging->filling->length = 0;
}

/* Returns how much of it was taken. */
static size_t write_span(ucp_staging_t *staging, size_t offset, const char *data, size_t length)
{
    const ucp_span_t *span = span_at(staging, offset);

    length = ucs_size_min(length, span_end(staging, span) - offset);
    if (span->memory.domain == NULL) {
        ucs_copy(span->address + (offset - span->offset), data, length);
        return length;
    }

    uct_stage_t *stage = staging->filling;
    if (stage == NULL || stage->offset + stage->length != offset ||
        !uct_queue_serves(stage->queue, &span->memory)) {
        send_off(staging);
        start_filling(staging, span, offset);
        if ((stage = staging->filling) == NULL)
            return length;
    }

    length = ucs_size_min(length, stage->capacity - stage->length);
    ucs_copy(stage->host + stage->length, data, length);
    stage->length += length;
    if (stage->length == stage->capacity)
        send_off(staging);
    return length;
}

void ucp_staging_write(ucp_staging_t *staging, size_t offset, const void *data, size_t length)
{
    for (size_t done = 0; done < length && staging->status == UCS_OK;)
        done += write_span(staging, offset + done, (const char *)data + done, length - done);
}

static bool submit_inside(ucp_staging_t *staging, uct_queue_t *queue, const uct_md_copy_t *copies,
                          size_t count, uct_import_t *import)
{
    copy_t *copy = submit(staging, queue, UCT_MD_INSIDE_DEVICE, copies, count);
    if (copy == NULL)
        return false;

    copy->import = import;
    if (import != NULL)
        uct_import_hold(import);
    for (size_t i = 0; i < count; i++)
        ucs_count(staging->engine->counters,
                  import != NULL ? UCS_COUNTER_GPU_IPC_BYTES : UCS_COUNTER_GPU_DIRECT_BYTES,
                  copies[i].length);
    return true;
}

size_t ucp_staging_copy_inside(ucp_staging_t *staging, const uct_memory_t *local,
                               const uct_md_copy_t *copies, size_t count, uct_import_t *import)
{
    uct_queue_t *queue =
        staging->status == UCS_OK ? queue_for(staging, local, UCT_MD_INSIDE_DEVICE) : NULL;
    size_t done = 0;

    if (queue == NULL || (count > 1 && queue->domain->ops.copy_batch != NULL &&
                          submit_inside(staging, queue, copies, count, import)))
        return count;
    while (done < count && staging->status == UCS_OK &&
           (count == 1 || staging->engine->running < MAX_SEPARATE_COPIES))
        submit_inside(staging, queue, &copies[done++], 1, import);
    return staging->status == UCS_OK ? done : count;
}

void ucp_staging_finish(ucp_staging_t *staging, void (*report)(ucp_staging_t *staging))
{
    send_off(staging);
    staging->report = report;
    check_finished(staging);
}

ucs_status_t ucp_staging_finish_now(ucp_staging_t *staging)
{
    send_off(staging);
    while (staging->copies > 0)
        retire_all(staging->engine);
    leave(staging);
    return staging->status;
}

ucs_status_t ucp_staging_read_now(ucp_staging_t *staging, void *to)
{
    while (staging->status == UCS_OK && staging->read_offset < staging->length) {
        const void *data;
        size_t length = ucp_staging_peek(staging, &data);
        if (length == 0) {
            retire_all(staging->engine);
            continue;
        }
        ucs_copy((char *)to + staging->read_offset, data, length);
        ucp_staging_consume(staging, length);
    }
    return ucp_staging_finish_now(staging);
}

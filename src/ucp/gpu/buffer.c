/* Recognising device buffers, and staging their bytes. */
#include <ucp/gpu/state.h>

#include <ucp/base/memory.h>
#include <ucs/sys/fd.h>

#include <stdlib.h>

/* How many queued sends have their copies started while the first waits for its own. */
#define LOOK_AHEAD 16

/* What is_host last found, so that the long way of the same call need not ask again. */
static _Thread_local struct {
    const void *address;
    ucs_status_t status;
    uct_memory_t memory;
} last;

ucs_status_t ucp_gpu_classify(const void *address, const ucp_request_param_t *param,
                              uct_memory_t *memory)
{
    const struct ucp_mem *memh = ucp_param_memh_of(param, address, 1);

    if (memh != NULL) {
        *memory = memh->memory;
        return UCS_OK;
    }
    return uct_memory_detect(address,
                             ucp_param_has(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE)
                                 ? param->memory_type
                                 : UCS_MEMORY_TYPE_UNKNOWN,
                             memory);
}

static bool is_host(const void *address, const ucp_request_param_t *param)
{
    /* Without a driver, the application has named a device. adopt() reports that error. */
    last.address = ucp_detects_devices ? address : NULL;
    if (last.address == NULL)
        return false;
    last.status = ucp_gpu_classify(address, param, &last.memory);
    return last.status == UCS_OK && last.memory.domain == NULL;
}

static ucs_status_t attach(ucp_buffer_t *buffer, size_t max_spans)
{
    ucp_device_buffer_t *device = malloc(sizeof(*device) + max_spans * sizeof(ucp_span_t));

    if (device == NULL)
        return ucs_report_errno("describe a device buffer");
    *device = (ucp_device_buffer_t){0};
    buffer->kind = UCP_BUFFER_DEVICE;
    buffer->device = device;
    return UCS_OK;
}

ucs_status_t ucp_gpu_adopt(ucp_buffer_t *buffer, const uct_memory_t *memory)
{
    if (memory->domain == NULL)
        return UCS_OK;

    ucs_status_t status = attach(buffer, 1);
    if (status == UCS_OK) {
        buffer->memory_type = (uint8_t)memory->md.type;
        buffer->device->spans[0] = (ucp_span_t){buffer->base, 0, buffer->length, *memory};
        buffer->device->span_count = 1;
    }
    return status;
}

/* A device copy never ends within the call. */
static bool is_in_a_hurry(const ucp_request_param_t *param)
{
    return ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
}

static ucs_status_t adopt_iov(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count,
                              const ucp_request_param_t *param)
{
    uct_memory_t memory = {0};
    ucs_status_t status = UCS_OK;
    size_t first = 0;

    for (; first < count; first++) {
        if (entries[first].length > 0)
            status = ucp_gpu_classify(entries[first].buffer, param, &memory);
        if (status != UCS_OK || memory.domain != NULL)
            break;
    }
    if (status != UCS_OK || memory.domain == NULL)
        return status;
    status = is_in_a_hurry(param) ? UCS_ERR_NO_RESOURCE : attach(buffer, count);
    if (status != UCS_OK)
        return status;

    ucp_device_buffer_t *device = buffer->device;
    buffer->memory_type = (uint8_t)memory.md.type;
    for (size_t i = 0, offset = 0; i < count && status == UCS_OK; offset += entries[i++].length) {
        if (entries[i].length == 0)
            continue;
        if (i > first)
            status = ucp_gpu_classify(entries[i].buffer, param, &memory);
        device->spans[device->span_count++] = (ucp_span_t){
            entries[i].buffer, offset, entries[i].length, i >= first ? memory : (uct_memory_t){0}};
    }
    if (status != UCS_OK)
        ucp_buffer_finish(buffer);
    return status;
}

static ucs_status_t adopt(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count,
                          const ucp_request_param_t *param)
{
    if (entries != NULL)
        return adopt_iov(buffer, entries, count, param);
    if (last.address != buffer->base)
        last.status = ucp_gpu_classify(buffer->base, param, &last.memory);
    last.address = NULL;
    if (last.status != UCS_OK)
        return last.status;
    return last.memory.domain != NULL && is_in_a_hurry(param) ? UCS_ERR_NO_RESOURCE
                                                              : ucp_gpu_adopt(buffer, &last.memory);
}

ucs_status_t ucp_gpu_init_in_region(ucp_buffer_t *buffer, uint64_t address, size_t length,
                                    ucs_memory_type_t type)
{
    ucs_status_t status = type == UCS_MEMORY_TYPE_UNKNOWN ? UCS_ERR_INVALID_ADDR : UCS_OK;
    uct_memory_t memory;

    ucp_buffer_init_host(buffer, (const void *)(uintptr_t)address, length);
    /* The application may have freed or reset what it mapped. */
    if (status == UCS_OK && type != UCS_MEMORY_TYPE_HOST && length > 0 &&
        (status = uct_memory_detect(buffer->base, type, &memory)) == UCS_OK)
        status = memory.domain != NULL ? ucp_gpu_adopt(buffer, &memory) : UCS_ERR_INVALID_ADDR;
    if (status != UCS_OK)
        buffer->length = 0;
    return status;
}

uint64_t ucp_gpu_region_of(const ucp_request_t *request)
{
    ucp_role_t role =
        ucp_request_is_op(request) ? ((const ucp_op_t *)request)->class->role : UCP_ROLE_OTHER;

    return role == UCP_ROLE_SEND      ? ((const ucp_send_t *)request)->region
           : role == UCP_ROLE_RECEIVE ? ((const ucp_recv_t *)request)->region
                                      : 0;
}

ucp_staging_t *ucp_gpu_staging(ucp_request_t *request)
{
    const ucp_buffer_t *buffer = &request->buffer;
    ucp_device_buffer_t *device = buffer->device;

    if (!device->is_staging) {
        ucp_staging_start(&device->staging, ucp_gpu_engine(request->worker), device->spans,
                          device->span_count, buffer->length);
        device->staging.region = ucp_gpu_region_of(request);
        ucp_staging_consume(&device->staging, buffer->offset);
        device->request = request;
        device->is_staging = true;
    }
    /* Whoever asks is about to start a copy, or to wait for one. */
    ucp_gpu_keep_polling(request->worker);
    return &device->staging;
}

/* Whether all of a queued send's data will go as fragments. */
static bool will_be_staged(const ucp_op_t *op)
{
    const ucp_send_t *send = (const ucp_send_t *)op;

    return send->state == UCP_SEND_PUSHING || send->protocol == UCP_PROTOCOL_EAGER ||
           (send->protocol == UCP_PROTOCOL_ANY && !op->conn->is_throttled &&
            op->request.buffer.length <
                ucs_size_min(UCT_SMALL_STAGE_SIZE, op->conn->lane->thresholds.device_rendezvous));
}

static bool has_fetched_all(const ucp_staging_t *staging)
{
    return staging->fetch_offset == staging->length;
}

/*
 * Starts the copies of the sends that are queued behind one, each once all before it have theirs.
 * Not past a fence, which is a different step.
 */
static void look_ahead(ucp_op_t *first)
{
    bool is_pushing = ((ucp_send_t *)first)->state == UCP_SEND_PUSHING;
    const ucs_list_t *queue = is_pushing ? &first->conn->pushes : &first->conn->ordered;
    ucp_op_t *next = ucs_list_first(queue, ucp_op_t, request.link);

    if (next != first || !has_fetched_all(&ucp_device_of(first)->staging))
        return;
    for (int i = 0; i < LOOK_AHEAD; i++) {
        next = ucs_list_after(queue, next, ucp_op_t, request.link);
        if (next == NULL || (!is_pushing && next->step != ucp_send_step))
            return;
        if (ucp_device_of(next) == NULL || !will_be_staged(next))
            continue;

        ucp_staging_t *staging = ucp_gpu_staging(&next->request);
        ucp_staging_fetch_ahead(staging);
        if (!has_fetched_all(staging))
            return;
    }
}

static ucs_status_t pack(ucp_buffer_t *buffer, void *to, size_t *length)
{
    if (*length == 0)
        return UCS_OK;

    ucp_staging_t *staging = ucp_gpu_staging(ucs_container_of(buffer, ucp_request_t, buffer));
    const void *data;
    size_t done = 0;

    for (size_t ready; done < *length && (ready = ucp_staging_peek(staging, &data)) > 0;
         done += ready) {
        ready = ucs_size_min(ready, *length - done);
        ucs_copy((char *)to + done, data, ready);
        ucp_staging_consume(staging, ready);
    }
    look_ahead(ucp_op_of(buffer->device->request));
    /* After a failure nothing is sent, and the peer must see that data is missing. */
    *length = staging->status == UCS_OK ? done : 0;
    buffer->offset += *length;
    return staging->status;
}

static ucs_status_t unpack(ucp_buffer_t *buffer, const void *from, size_t length)
{
    if (length == 0)
        return UCS_OK;

    ucp_staging_t *staging = ucp_gpu_staging(ucs_container_of(buffer, ucp_request_t, buffer));
    ucp_staging_write(staging, buffer->offset, from, length);
    buffer->offset += length;
    return staging->status;
}

static void finish(ucp_buffer_t *buffer)
{
    if (buffer->device->is_staging)
        ucp_staging_finish_now(&buffer->device->staging);
    if (buffer->device->ipc.import != NULL)
        uct_import_release(buffer->device->ipc.import);
    free(buffer->device);
}

static bool is_fetching(ucp_request_t *send)
{
    ucp_staging_t *staging = ucp_gpu_staging(send);
    const void *data;

    if (ucp_staging_peek(staging, &data) > 0 || staging->status != UCS_OK)
        return false;
    look_ahead(ucp_op_of(send));
    return true;
}

static void report(ucp_staging_t *staging)
{
    ucp_device_buffer_t *device = ucs_container_of(staging, ucp_device_buffer_t, staging);
    ucp_request_t *request = device->request;

    device->is_staging = false;
    ucp_request_note(request, staging->status);
    if (device->when_idle != NULL && !ucp_op_of(request)->is_stopped)
        device->when_idle(request);
    ucp_request_end_part(request, UCS_OK);
}

static bool wait_for_copies(ucp_request_t *request, void (*resume)(ucp_request_t *request))
{
    ucp_device_buffer_t *device = request->buffer.device;

    if (!device->is_staging)
        return false;
    if (device->staging.copies == 0 && device->staging.filling == NULL) {
        device->is_staging = false;
        ucp_request_note(request, ucp_staging_finish_now(&device->staging));
        return false;
    }
    request->parts++;
    device->when_idle = resume;
    ucp_staging_finish(ucp_gpu_staging(request), report);
    return true;
}

const ucp_device_ops_t ucp_gpu_buffer_ops = {is_host, adopt,       pack,           unpack,
                                             finish,  is_fetching, wait_for_copies};

/* Puts and gets, at the side that starts them. See rma.h. */
#include <ucp/rma/rma.h>

#include <ucp/rma/batch.h>
#include <ucp/rma/device.h>

#include <stdlib.h>

/* What a put or get needs while it may go by the transport's write or read. */
typedef struct {
    uct_key_t key;
    size_t offset;  /* in the key's range */
    uint64_t after; /* it may go once the operation with this number is acknowledged */
    uct_completion_t completion;
    struct transfer *transfer;
} bulk_t;

typedef struct transfer {
    ucp_access_t access;
    uint64_t region;
    uint64_t address;
    bulk_t *bulk; /* or NULL */
} transfer_t;

_Static_assert(sizeof(transfer_t) <= UCP_REQUEST_SIZE, "it is a type of request");

static void end_transfer(ucp_op_t *op, ucp_ep_t *ep)
{
    if (((transfer_t *)op)->bulk != NULL) /* a short get is spared the call */
        free(((transfer_t *)op)->bulk);
    ucp_access_end(op, ep);
}

static const ucp_op_class_t put_class = {
    .name = "rma", UCP_SEND_CLASS, .leave_ep = ucp_access_leave_ep, .end = end_transfer};

static const ucp_op_class_t get_class = {
    .name = "rma", UCP_RECV_CLASS, .leave_ep = ucp_access_leave_ep, .end = end_transfer};

static bool is_put(const ucp_op_t *op)
{
    return op->class == &put_class;
}

bool ucp_rma_send_get(ucp_recv_t *get, uint64_t region, uint64_t address)
{
    ucp_op_t *op = &get->op;

    if (!ucp_op_assign_id(op)) {
        ucp_op_complete(op, UCS_ERR_NO_MEMORY);
        return true;
    }

    const ucp_wire_get_t wire = {address, op->request.buffer.length, op->id};
    if (op->must_end_at_once ||
        !ucp_conn_send_words(op->conn, UCP_WIRE_GET, region, &wire, sizeof(wire)))
        return false;
    get->state = UCP_RECV_AWAITING_DATA;
    get->expected = wire.length;
    ucp_op_dequeue(op);
    return true;
}

static bool send_get(ucp_op_t *op)
{
    transfer_t *transfer = (transfer_t *)op;

    return ucp_rma_send_get(&transfer->access.get, transfer->region, transfer->address);
}

/* Flushes and fences since it was posted have counted on its ending only at the target. */
static bool step_after_refusal(ucp_op_t *op)
{
    if (!is_put(op))
        return send_get(op);
    ((ucp_send_t *)op)->awaits_ats = true;
    return ucp_send_step(op);
}

static void note_bulk(ucp_op_t *op, ucs_status_t status)
{
    op->is_in_transport = status == UCS_INPROGRESS;
    if (status < UCS_OK && status != UCS_ERR_NO_RESOURCE && status != UCS_ERR_BUSY)
        ucp_note_refusal(op->conn, status);
}

bool ucp_rma_bulk_started(ucp_op_t *op, ucs_status_t status, ucp_step_t by_message)
{
    note_bulk(op, status);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    if (status == UCS_OK) {
        ucp_op_complete(op, UCS_OK);
    } else if (status == UCS_INPROGRESS) {
        ucp_op_dequeue(op);
    } else {
        op->step = by_message;
        return by_message(op);
    }
    return true;
}

void ucp_rma_bulk_done(ucp_op_t *op, ucs_status_t status, ucp_step_t by_message)
{
    ucs_list_t alone;

    note_bulk(op, status);
    if (status == UCS_OK) {
        ucp_op_complete(op, UCS_OK);
        return;
    }
    /* Ahead of the queue, where a fence may be waiting for it. */
    op->step = by_message;
    ucs_list_init(&alone);
    ucs_list_append(&alone, &op->request.link);
    ucp_ops_queue_first(op->conn, &alone);
}

static void bulk_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_rma_bulk_done(&ucs_container_of(completion, bulk_t, completion)->transfer->access.op,
                      status, step_after_refusal);
}

static ucs_status_t start_bulk(transfer_t *transfer)
{
    ucp_op_t *op = &transfer->access.op;
    const uct_bulk_ops_t *ops = op->conn->lane->ops->bulk;
    const ucp_buffer_t *buffer = &op->request.buffer;
    bulk_t *bulk = transfer->bulk;

    /* The connection may have fallen back to another lane since the operation was queued. */
    if (ops == NULL)
        return UCS_ERR_UNSUPPORTED;

    return is_put(op) ? ops->write(op->conn->link, &bulk->key, bulk->offset, buffer->base,
                                   buffer->length, buffer->memory_type, &bulk->completion)
                      : ops->read(op->conn->link, &bulk->key, bulk->offset, buffer->base,
                                  buffer->length, buffer->memory_type, &bulk->completion);
}

static bool bulk_step(ucp_op_t *op)
{
    transfer_t *transfer = (transfer_t *)op;
    bool may_overtake = op->ep != NULL && ucp_rma_ep(op->ep)->acknowledged >= transfer->bulk->after;

    return ucp_rma_bulk_started(op, may_overtake ? start_bulk(transfer) : UCS_ERR_BUSY,
                                step_after_refusal);
}

/* False if it has to go by message. */
static bool try_bulk(transfer_t *transfer, const struct ucp_rkey *rkey)
{
    ucp_op_t *op = &transfer->access.op;
    const ucp_rma_ep_t *rma = ucp_rma_ep(op->ep);
    const ucp_lane_t *lane = op->conn->lane;
    uct_key_t key;

    if (op->conn->link == NULL || lane->iface->transport->bulk_name == NULL ||
        op->request.buffer.length < lane->thresholds.bulk_rma || !ucp_suits_bulk_lane(op) ||
        op->must_end_at_once || !ucp_key_section(rkey->packed, lane->ops->wire_id, &key) ||
        (transfer->bulk = malloc(sizeof(bulk_t))) == NULL)
        return false;
    *transfer->bulk =
        (bulk_t){key, transfer->address - rkey->address, rma->fenced, {bulk_done}, transfer};

    ucs_status_t status = ucp_rma_may_overtake(rma) ? start_bulk(transfer) : UCS_ERR_NO_RESOURCE;
    note_bulk(op, status);
    if (status == UCS_OK) {
        ucp_op_complete(op, UCS_OK);
        return true;
    }
    if (status != UCS_INPROGRESS && status != UCS_ERR_NO_RESOURCE)
        return false;
    transfer->access.is_unordered = true;
    ucp_access_track(&transfer->access, rma->fenced);
    if (status == UCS_ERR_NO_RESOURCE)
        ucp_op_post(op, bulk_step);
    return true;
}

static ucs_status_t copy_directly(ucp_op_t *op, char *remote)
{
    ucp_buffer_t *buffer = &op->request.buffer;

    ucs_count(&op->request.worker->counters, UCS_COUNTER_MAPPED_BYTES, buffer->length);
    if (!is_put(op))
        return ucp_buffer_unpack(buffer, remote, buffer->length);
    while (ucp_buffer_left(buffer) > 0) {
        size_t length = ucp_buffer_left(buffer);
        ucs_status_t status = ucp_buffer_pack(buffer, remote + buffer->offset, &length);

        if (status != UCS_OK || length == 0)
            return status != UCS_OK ? status : ucp_invalid("a generic datatype packed nothing");
    }
    return UCS_OK;
}

static void go_by_message(transfer_t *transfer, const struct ucp_rkey *rkey)
{
    ucp_op_t *op = &transfer->access.op;

    if (is_put(op) && rkey->memory_type == UCS_MEMORY_TYPE_HOST) {
        ucp_rma_issue(op->ep, false);
    } else {
        transfer->access.is_unordered = true;
        ucp_access_track(&transfer->access, ucp_rma_ep(op->ep)->issued);
    }
    /* It lands on a device some time after it arrives, so the target says when. */
    if (is_put(op) && rkey->memory_type != UCS_MEMORY_TYPE_HOST) {
        transfer->access.put.awaits_ats = true;
        if (ucp_send_has_quicker_way(&transfer->access.put))
            transfer->access.put.protocol = UCP_PROTOCOL_RENDEZVOUS;
    }
    ucp_op_post(op, is_put(op) ? ucp_send_step : send_get);
}

/* For a new operation with its buffer. It may have ended when this returns. */
static void start(ucp_op_t *op, uint64_t address, const struct ucp_rkey *rkey)
{
    transfer_t *transfer = (transfer_t *)op;
    ucp_ep_t *ep = op->ep;
    size_t length = op->request.buffer.length;
    ucs_status_t status = length == 0
                              ? UCS_OK
                              : ucp_rkey_check(rkey, address, length,
                                               is_put(op) ? UCT_ACCESS_WRITE : UCT_ACCESS_READ);

    ucp_access_init(op);
    transfer->bulk = NULL;
    if (is_put(op))
        ucp_send_init(op, UCP_WIRE_PUT, 0)->protocol = UCP_PROTOCOL_EAGER;
    else
        ucp_recv_init(op);
    if (length == 0 || status != UCS_OK) {
        ucp_op_complete(op, status);
        return;
    }
    if (rkey->mapping != NULL && ucp_rma_may_overtake(ucp_rma_ep(ep)) &&
        !(is_put(op) && ucp_buffer_is_on_device(&op->request.buffer))) {
        ucp_op_complete(op, copy_directly(op, ucp_rkey_local(rkey, address)));
        return;
    }

    transfer->region = rkey->id;
    transfer->address = address;
    if (is_put(op)) {
        ucp_wire_put_t header = {address, transfer->access.source};

        _Static_assert(sizeof(header) <= UCP_SHORT_HEADER, "so setting it cannot fail");
        transfer->access.put.word = rkey->id;
        ucp_send_set_header(&transfer->access.put, &(ucp_dt_iov_t){&header, sizeof(header)}, 1);
    }
    if (try_bulk(transfer, rkey))
        return;
    go_by_message(transfer, rkey);
    if (rkey->mapping != NULL)
        ucp_rma_ask_acknowledgement(ep);
}

void ucp_rma_start_part(ucp_request_t *part, ucp_ep_t *ep, bool writes, uint64_t address,
                        const struct ucp_rkey *rkey)
{
    start(ucp_op_init(part, writes ? &put_class : &get_class, ep->conn, ep), address, rkey);
}

static UCS_F_NOINLINE ucs_status_ptr_t post(ucp_ep_t *ep, const ucp_op_class_t *class,
                                            const void *buffer, size_t count, uint64_t address,
                                            const struct ucp_rkey *rkey,
                                            const ucp_request_param_t *param)
{
    ucs_status_ptr_t result;
    ucp_op_t *op = ucp_ep_start_op(ep, class, buffer, count, param, &result);

    if (op == NULL)
        return result;
    start(op, address, rkey);
    return ucp_op_return(op, param);
}

static size_t block_count(const ucp_dt_local_sgl_t *local, size_t i)
{
    return local->field_mask & UCP_DT_LOCAL_SGL_FIELD_COUNTS ? local->counts[i] : 1;
}

/* Nothing is sent unless every element is valid. */
static ucs_status_t check_lists(const ucp_dt_local_sgl_t *local, size_t count,
                                const ucp_request_param_t *param)
{
    const uint32_t remote_fields = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE;
    const uint64_t local_needs = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const uint64_t remote_needs =
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    const ucp_dt_remote_sgl_t *remote = param->remote;

    if ((param->op_attr_mask & remote_fields) != remote_fields ||
        param->remote_datatype != ucp_dt_make_sgl() || local == NULL || remote == NULL ||
        (local->field_mask & local_needs) != local_needs ||
        (remote->field_mask & remote_needs) != remote_needs ||
        (ucp_param_has(param, UCP_OP_ATTR_FIELD_REMOTE_COUNT) && param->remote_count != count))
        return ucp_invalid("a scatter-gather put needs local buffers and lengths, and as many "
                           "remote addresses and keys");

    for (size_t i = 0; i < count; i++) {
        size_t length = local->lengths[i];
        size_t total;

        if (__builtin_mul_overflow(length, block_count(local, i), &total) ||
            (total > 0 && local->buffers[i] == NULL) ||
            ((remote->field_mask & UCP_DT_REMOTE_SGL_FIELD_LENGTHS) &&
             remote->lengths[i] != length && remote->lengths[i] != total))
            return ucp_invalid("element %zu of a scatter-gather put is NULL, or has different "
                               "lengths at the two sides",
                               i);

        ucs_status_t status = total == 0 ? UCS_OK
                                         : ucp_rkey_check(remote->rkeys[i], remote->remote_addrs[i],
                                                          total, UCT_ACCESS_WRITE);
        if (status != UCS_OK)
            return status;
    }
    return UCS_OK;
}

/* An element's blocks land one after the other. */
static ucs_status_t put_element(ucp_ep_t *ep, ucp_request_t *whole, const ucp_dt_local_sgl_t *local,
                                size_t i, const ucp_request_param_t *param)
{
    const ucp_dt_remote_sgl_t *remote = param->remote;
    size_t length = local->lengths[i];
    size_t stride = local->field_mask & UCP_DT_LOCAL_SGL_FIELD_STRIDES ? local->strides[i] : 0;
    ucp_request_param_t block = {.op_attr_mask =
                                     param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .memory_type = param->memory_type};

    if (local->field_mask & UCP_DT_LOCAL_SGL_FIELD_MEMHS) {
        block.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        block.memh = local->memhs[i];
    }
    for (size_t n = 0; n < block_count(local, i) && length > 0; n++) {
        ucp_request_t *part = ucp_request_new_internal(ep->worker, whole);
        if (part == NULL)
            return UCS_ERR_NO_MEMORY;

        ucs_status_t status = ucp_buffer_init(
            &part->buffer, (const char *)local->buffers[i] + n * stride, length, &block, true);
        if (status != UCS_OK) {
            ucp_request_end_part(part, status);
            return status;
        }
        ucp_rma_start_part(part, ep, true, remote->remote_addrs[i] + n * length, remote->rkeys[i]);
    }
    return UCS_OK;
}

/* A scatter-gather put is one access, whose parts are its blocks. */
static ucs_status_ptr_t put_list(ucp_ep_t *ep, const ucp_dt_local_sgl_t *local, size_t count,
                                 const ucp_request_param_t *param)
{
    static const ucp_op_class_t class = {.name = "rma", UCP_ACCESS_CLASS};
    ucp_request_t *whole = ucp_request_new_bare(ep->worker, param, 0);
    ucs_status_t status = whole != NULL ? check_lists(local, count, param) : UCS_ERR_NO_MEMORY;

    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    if (status != UCS_OK)
        return ucp_request_refuse(whole, status);

    ucp_access_t *list = ucp_access_init(ucp_op_init(whole, &class, ep->conn, ep));
    ucp_access_track(list, 0);
    for (size_t i = 0; i < count && status == UCS_OK; i++)
        status = put_element(ep, whole, local, i, param);
    ucp_op_complete(&list->op, status);
    return ucp_request_return(whole, param, UCP_RETURN_ANY);
}

/* For a checked call on plain memory, whose key has a mapping. */
static UCS_F_ALWAYS_INLINE void access_directly(ucp_ep_t *ep, void *buffer, size_t length,
                                                uint64_t address, const struct ucp_rkey *rkey,
                                                unsigned access)
{
    void *remote = ucp_rkey_local(rkey, address);

    ucs_count(&ep->worker->counters, UCS_COUNTER_MAPPED_BYTES, length);
    ucs_copy(access == UCT_ACCESS_WRITE ? remote : buffer,
             access == UCT_ACCESS_WRITE ? buffer : remote, length);
}

/* Whether a checked call on plain memory can give its one message straight to the link. */
static UCS_F_ALWAYS_INLINE bool is_short(const ucp_conn_t *conn, size_t length,
                                         const struct ucp_rkey *rkey)
{
    return length > 0 && length + sizeof(ucp_wire_put_t) < conn->direct_limit &&
           length < conn->lane->thresholds.bulk_rma && rkey->mapping == NULL &&
           rkey->memory_type == UCS_MEMORY_TYPE_HOST;
}

static UCS_F_ALWAYS_INLINE bool send_short_put(ucp_ep_t *ep, const void *buffer, size_t length,
                                               uint64_t address, const struct ucp_rkey *rkey)
{
    const ucp_conn_t *conn = ep->conn;
    size_t room = sizeof(ucp_wire_put_t) + length;
    char *to = conn->reserve(conn->link, &room);

    if (to == NULL || room < sizeof(ucp_wire_put_t) + length)
        return false;
    memcpy(to, &(ucp_wire_put_t){address, ucp_rma_source(ep)}, sizeof(ucp_wire_put_t));
    ucs_copy(to + sizeof(ucp_wire_put_t), buffer, length);
    conn->commit(conn->link, UCP_WIRE_PUT, rkey->id, room);
    ucp_rma_issue(ep, false);
    return true;
}

/* Its message leaves first, and the books are kept while that travels. */
static ucs_status_ptr_t send_short_get(ucp_ep_t *ep, void *buffer, size_t length, uint64_t address,
                                       const struct ucp_rkey *rkey,
                                       const ucp_request_param_t *param)
{
    ucp_request_t *request =
        ucp_request_get(ep->worker, param, UCP_REQUEST_SEND, UCP_REQUEST_POSTING);

    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_buffer_init_host(&request->buffer, buffer, length);

    transfer_t *transfer =
        (transfer_t *)ucp_access_init(ucp_op_init(request, &get_class, ep->conn, ep));
    transfer->bulk = NULL;
    transfer->region = rkey->id;
    transfer->address = address;
    ucp_recv_init(&transfer->access.op);
    if (!send_get(&transfer->access.op))
        ucp_op_queue(&transfer->access.op, &ep->conn->ordered, send_get);
    transfer->access.is_unordered = true;
    if (!transfer->access.op.is_stopped)
        ucp_access_track(&transfer->access, ucp_rma_ep(ep)->issued);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t access_any(ucp_ep_t *ep, void *buffer, size_t count,
                                                       uint64_t address,
                                                       const struct ucp_rkey *rkey,
                                                       const ucp_request_param_t *param,
                                                       unsigned access)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    bool writes = access == UCT_ACCESS_WRITE;
    ucs_status_ptr_t result;
    size_t length;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_RMA))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    bool is_on_device =
        ucp_device_batch_takes(buffer, count, address, rkey, param, access, &length);
    bool is_plain = !is_on_device && ucp_buffer_is_plain(buffer, count, param, &length) &&
                    ep->status == UCS_OK && ucp_rkey_allows(rkey, address, length, access);
    bool is_simple = is_plain && !ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    if (is_simple && rkey->mapping != NULL && ucp_rma_may_overtake(ucp_rma_ep(ep))) {
        access_directly(ep, buffer, length, address, rkey, access);
        ucp_rma_note_direct(ep);
        result = NULL;
    } else if (is_on_device) {
        result = ucp_device_batch_add(ep, buffer, length, address, rkey, param, writes);
    } else if (ucs_unlikely(ucp_param_has(param, UCP_OP_ATTR_FLAG_MULTI_SEND)) && is_plain &&
               ucp_batch_suits(ep, length, rkey, param, writes)) {
        result = ucp_batch_add(ep, buffer, length, address, rkey, param, writes);
    } else if (writes && is_simple && is_short(ep->conn, length, rkey) &&
               send_short_put(ep, buffer, length, address, rkey)) {
        result = NULL;
    } else if (!writes && is_plain && is_short(ep->conn, length, rkey) &&
               !ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) {
        result = send_short_get(ep, buffer, length, address, rkey, param);
    } else if (writes && ucp_param_has(param, UCP_OP_ATTR_FIELD_DATATYPE) &&
               param->datatype == ucp_dt_make_sgl()) {
        result = put_list(ep, buffer, count, param);
    } else {
        result = post(ep, writes ? &put_class : &get_class, buffer, count, address, rkey, param);
    }
    ucp_worker_leave(worker);
    return result;
}

static UCS_F_NOINLINE ucs_status_ptr_t put_any(ucp_ep_t *ep, const void *buffer, size_t count,
                                               uint64_t address, const struct ucp_rkey *rkey,
                                               const ucp_request_param_t *param)
{
    return access_any(ep, (void *)buffer, count, address, rkey, param, UCT_ACCESS_WRITE);
}

static UCS_F_NOINLINE ucs_status_ptr_t get_any(ucp_ep_t *ep, void *buffer, size_t count,
                                               uint64_t address, const struct ucp_rkey *rkey,
                                               const ucp_request_param_t *param)
{
    return access_any(ep, buffer, count, address, rkey, param, UCT_ACCESS_READ);
}

static UCS_F_ALWAYS_INLINE bool access_quickly(ucp_ep_t *ep, void *buffer, size_t count,
                                               uint64_t address, const struct ucp_rkey *rkey,
                                               const ucp_request_param_t *param, unsigned access)
{
    size_t length;

    /* Errors are left for the long way to report. */
    if (!ucs_likely(
            rkey != NULL && rkey->mapping != NULL && ucp_rma_is_direct(ep, UCP_FEATURE_RMA) &&
            param != NULL &&
            ucp_call_is_plain(buffer, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, &length) &&
            length <= UCS_CACHE_LINE && ucp_rkey_allows(rkey, address, length, access)))
        return false;
    access_directly(ep, buffer, length, address, rkey, access);
    return true;
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    if (access_quickly(ep, (void *)buffer, count, remote_addr, rkey, param, UCT_ACCESS_WRITE))
        return NULL;
    return put_any(ep, buffer, count, remote_addr, rkey, param);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    if (access_quickly(ep, buffer, count, remote_addr, rkey, param, UCT_ACCESS_READ))
        return NULL;
    return get_any(ep, buffer, count, remote_addr, rkey, param);
}

/* Puts and gets, at the side that starts them. See rma.h. */
#include <ucp/rma/rma.h>

#include <ucp/gpu/gpu.h>
#include <ucp/proto/transfer.h>

#include <stdlib.h>

static bool is_put(const ucp_request_t *request)
{
    return request->type == UCP_WIRE_PUT;
}

static bool send_get(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (!ucp_conn_name_request(request)) {
        ucp_request_complete(request, UCS_ERR_NO_MEMORY);
        return true;
    }

    const ucp_wire_get_t get = {request->short_header[0], request->buffer.length, request->id};
    if ((request->flags & UCP_REQUEST_AT_ONCE) ||
        !ucp_conn_send_words(conn, UCP_WIRE_GET, request->word, &get, sizeof(get)))
        return false;
    request->flags |= UCP_REQUEST_EXPECTS_DATA;
    request->expected = get.length;
    ucs_list_detach(&request->link);
    return true;
}

/* Flushes and fences since it was posted have counted on its ending only at the target. */
static ucp_step_t step_after_refusal(ucp_request_t *request)
{
    if (!is_put(request))
        return send_get;
    request->flags |= UCP_REQUEST_SYNC;
    return ucp_send_step;
}

static void bulk_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_request_t *request = ucs_container_of(completion, ucp_request_t, completion);
    ucs_list_t alone;

    request->flags &= ~(uint32_t)UCP_REQUEST_IN_TRANSPORT;
    if (status == UCS_OK) {
        ucp_request_complete(request, UCS_OK);
        return;
    }
    /* Ahead of the queue, where a fence may be waiting for it. */
    ucp_note_refusal(request->conn, status);
    request->step = step_after_refusal(request);
    ucs_list_init(&alone);
    ucs_list_append(&alone, &request->link);
    ucp_conn_queue_first(request->conn, &alone);
}

/* The key is in scratch, and the offset into it in rma.operand. */
static ucs_status_t start_bulk(ucp_request_t *request)
{
    const ucp_conn_t *conn = request->conn;
    const ucp_buffer_t *buffer = &request->buffer;

    /* The connection may have fallen back to another lane since the request was queued. */
    if (conn->lane->ops->bulk == NULL)
        return UCS_ERR_UNSUPPORTED;
    request->completion.done = bulk_done;

    ucs_status_t status =
        is_put(request)
            ? conn->lane->ops->bulk->write(conn->link, request->scratch, request->rma.operand,
                                           buffer->base, buffer->length, buffer->memory_type,
                                           &request->completion)
            : conn->lane->ops->bulk->read(conn->link, request->scratch, request->rma.operand,
                                          buffer->base, buffer->length, buffer->memory_type,
                                          &request->completion);
    if (status == UCS_INPROGRESS)
        request->flags |= UCP_REQUEST_IN_TRANSPORT;
    else if (status != UCS_OK && status != UCS_ERR_NO_RESOURCE)
        ucp_note_refusal(request->conn, status);
    return status;
}

static bool bulk_step(ucp_request_t *request)
{
    bool may_overtake = request->ep != NULL && request->ep->rma.acknowledged >= request->rma.after;
    ucs_status_t status = may_overtake ? start_bulk(request) : UCS_ERR_BUSY;

    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    if (status == UCS_OK) {
        ucp_request_complete(request, UCS_OK);
    } else if (status == UCS_INPROGRESS) {
        ucs_list_detach(&request->link);
    } else {
        request->step = step_after_refusal(request);
        return request->step(request);
    }
    return true;
}

static bool prepare_bulk(ucp_request_t *request, const struct ucp_rkey *rkey)
{
    const ucp_conn_t *conn = request->conn;
    uct_key_t key;

    if (conn->link == NULL || conn->lane->iface->transport->bulk_name == NULL ||
        request->buffer.length < conn->lane->thresholds.bulk_rma || !ucp_suits_bulk_lane(request) ||
        (request->flags & UCP_REQUEST_AT_ONCE) ||
        !ucp_key_section(rkey->packed, conn->lane->ops->wire_id, &key) ||
        (request->scratch = malloc(sizeof(key))) == NULL)
        return false;
    *(uct_key_t *)request->scratch = key;
    request->rma.operand = request->short_header[0] - rkey->address;
    return true;
}

/* False if it has to go by message. */
static bool try_bulk(ucp_request_t *request, const struct ucp_rkey *rkey)
{
    if (!prepare_bulk(request, rkey))
        return false;

    ucs_status_t status =
        ucp_rma_may_overtake(request->ep) ? start_bulk(request) : UCS_ERR_NO_RESOURCE;
    if (status == UCS_OK) {
        ucp_request_complete(request, UCS_OK);
        return true;
    }
    if (status != UCS_INPROGRESS && status != UCS_ERR_NO_RESOURCE)
        return false;
    request->flags |= UCP_REQUEST_UNORDERED;
    ucp_rma_track(request, request->ep->rma.fenced);
    if (status == UCS_ERR_NO_RESOURCE)
        ucp_conn_post(request, bulk_step);
    return true;
}

static ucs_status_t copy_directly(ucp_request_t *request, char *remote)
{
    ucp_buffer_t *buffer = &request->buffer;

    ucs_count(&request->worker->counters, UCS_COUNTER_MAPPED_BYTES, buffer->length);
    if (!is_put(request))
        return ucp_buffer_unpack(buffer, remote, buffer->length);
    while (ucp_buffer_left(buffer) > 0) {
        size_t length = ucp_buffer_left(buffer);
        ucs_status_t status = ucp_buffer_pack(buffer, remote + buffer->offset, &length);

        if (status != UCS_OK || length == 0)
            return status != UCS_OK ? status : ucp_invalid("a generic datatype packed nothing");
    }
    return UCS_OK;
}

/* For a tied request with its buffer. It may have ended when this returns. */
static void start(ucp_request_t *request, ucp_wire_type_t type, uint64_t address,
                  const struct ucp_rkey *rkey)
{
    ucp_ep_t *ep = request->ep;
    size_t length = request->buffer.length;
    ucs_status_t status =
        length == 0 ? UCS_OK
                    : ucp_rkey_check(rkey, address, length,
                                     type == UCP_WIRE_PUT ? UCT_ACCESS_WRITE : UCT_ACCESS_READ);

    request->type = type;
    if (length == 0 || status != UCS_OK) {
        ucp_request_complete(request, status);
        return;
    }
    if (rkey->mapping != NULL && ucp_rma_may_overtake(ep) &&
        !(is_put(request) && ucp_is_on_device(request))) {
        ucp_request_complete(request, copy_directly(request, ucp_rkey_local(rkey, address)));
        return;
    }

    request->word = rkey->id;
    request->short_header[0] = address;
    request->short_header[1] = ucp_rma_source(ep);
    request->header_length = is_put(request) ? sizeof(ucp_wire_put_t) : 0;
    request->flags |= UCP_REQUEST_EAGER;
    if (try_bulk(request, rkey))
        return;
    if (is_put(request) && rkey->memory_type != UCS_MEMORY_TYPE_HOST) {
        /* It lands some time after it arrives, so the target says when. */
        request->flags |= UCP_REQUEST_SYNC | UCP_REQUEST_UNORDERED;
        if (ucp_is_on_device(request) && ucp_device_may_offer(request->conn, length))
            request->flags ^= UCP_REQUEST_EAGER | UCP_REQUEST_RENDEZVOUS;
        ucp_rma_track(request, ep->rma.in_order);
        ucp_conn_post(request, ucp_send_step);
    } else if (is_put(request)) {
        ucp_rma_issue_in_order(ep, false);
        ucp_conn_post(request, ucp_send_step);
    } else {
        request->flags |= UCP_REQUEST_UNORDERED;
        ucp_rma_track(request, ep->rma.in_order);
        ucp_conn_post(request, send_get);
    }
    if (rkey->mapping != NULL)
        ucp_rma_ask_acknowledgement(ep);
}

static UCS_F_NOINLINE ucs_status_ptr_t post(ucp_ep_t *ep, ucp_wire_type_t type, const void *buffer,
                                            size_t count, uint64_t address,
                                            const struct ucp_rkey *rkey,
                                            const ucp_request_param_t *param)
{
    ucs_status_ptr_t result;
    ucp_request_t *request =
        ucp_ep_start_request(ep, buffer, count, param, type == UCP_WIRE_PUT, &result);

    if (request == NULL)
        return result;
    ucp_rma_cover(ep, request);
    start(request, type, address, rkey);
    return ucp_send_return(request, param);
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
            ucp_request_complete(part, status);
            return status;
        }
        ucp_conn_tie(ep->conn, ep, part);
        start(part, UCP_WIRE_PUT, remote->remote_addrs[i] + n * length, remote->rkeys[i]);
    }
    return UCS_OK;
}

static ucs_status_ptr_t put_list(ucp_ep_t *ep, const ucp_dt_local_sgl_t *local, size_t count,
                                 const ucp_request_param_t *param)
{
    ucp_request_t *whole = ucp_request_new_bare(ep->worker, param);
    ucs_status_t status = whole != NULL ? check_lists(local, count, param) : UCS_ERR_NO_MEMORY;

    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    if (status != UCS_OK)
        return ucp_request_refuse(whole, status);
    ucp_conn_tie(ep->conn, ep, whole);
    ucp_rma_cover(ep, whole);
    ucp_rma_track(whole, 0);
    for (size_t i = 0; i < count && status == UCS_OK; i++)
        status = put_element(ep, whole, local, i, param);
    ucp_request_complete(whole, status);
    return ucp_request_return(whole, param, UCP_RETURN_ANY);
}

/* Whether a call on plain memory needs no request. Errors are left for the long way to report. */
static UCS_F_ALWAYS_INLINE bool is_simple(const ucp_ep_t *ep, size_t length, uint64_t address,
                                          const struct ucp_rkey *rkey, unsigned access,
                                          const ucp_request_param_t *param)
{
    return ep->status == UCS_OK && ucp_rkey_allows(rkey, address, length, access) &&
           !ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
}

/* For a simple call. False if it has to go another way. */
static UCS_F_ALWAYS_INLINE bool access_directly(ucp_ep_t *ep, void *buffer, size_t length,
                                                uint64_t address, const struct ucp_rkey *rkey,
                                                unsigned access)
{
    if (rkey->mapping == NULL || !ucp_rma_may_overtake(ep))
        return false;

    void *remote = ucp_rkey_local(rkey, address);
    ucs_count(&ep->worker->counters, UCS_COUNTER_MAPPED_BYTES, length);
    ucs_copy(access == UCT_ACCESS_WRITE ? remote : buffer,
             access == UCT_ACCESS_WRITE ? buffer : remote, length);
    return true;
}

static bool send_short_put(ucp_ep_t *ep, const void *buffer, size_t length, uint64_t address,
                           const struct ucp_rkey *rkey)
{
    ucp_wire_put_t put = {address, ucp_rma_source(ep)};
    const ucp_dt_iov_t parts[] = {{&put, sizeof(put)}, {(void *)buffer, length}};

    if (ep->conn->direct_limit == 0 || length >= ep->conn->lane->thresholds.bulk_rma ||
        rkey->memory_type != UCS_MEMORY_TYPE_HOST ||
        !ucp_conn_send_direct_parts(ep->conn, UCP_WIRE_PUT, rkey->id, parts, 2))
        return false;
    ucp_rma_issue_in_order(ep, false);
    return true;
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
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_RMA));

    ucp_worker_enter(worker);
    if (ucp_buffer_is_plain(buffer, count, param, &length) &&
        is_simple(ep, length, address, rkey, access, param) &&
        (access_directly(ep, buffer, length, address, rkey, access) ||
         (writes && rkey->mapping == NULL && length > 0 &&
          send_short_put(ep, buffer, length, address, rkey))))
        result = NULL;
    else if (writes && ucp_param_has(param, UCP_OP_ATTR_FIELD_DATATYPE) &&
             param->datatype == ucp_dt_make_sgl())
        result = put_list(ep, buffer, count, param);
    else
        result =
            post(ep, writes ? UCP_WIRE_PUT : UCP_WIRE_GET, buffer, count, address, rkey, param);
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

    return ucs_likely(
        ucp_call_is_quick(ucp_ep_worker(ep), UCP_FEATURE_RMA, buffer, count, param, 0, &length) &&
        length <= UCS_CACHE_LINE && is_simple(ep, length, address, rkey, access, param) &&
        access_directly(ep, buffer, length, address, rkey, access));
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

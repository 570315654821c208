/* The calls of ucp_compat.h, as wrappers over the current ones. */
#include <ucp/conn/ep.h>

/* An old callback travels as the user_data of a new one. */
static void call_send(void *request, ucs_status_t status, void *callback)
{
    ((ucp_send_callback_t)callback)(request, status);
}

static void call_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                     void *callback)
{
    ((ucp_tag_recv_callback_t)callback)(request, status, (ucp_tag_recv_info_t *)info);
}

static void call_stream(void *request, ucs_status_t status, size_t length, void *callback)
{
    ((ucp_stream_recv_callback_t)callback)(request, status, length);
}

/* Sets only what its mask names, since clearing the rest would show in every MPI call. */
static inline const ucp_request_param_t *
describe(ucp_request_param_t *param, ucp_datatype_t datatype, uint32_t flags, void *callback)
{
    param->op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS |
                          UCP_OP_ATTR_FIELD_USER_DATA |
                          (callback != NULL ? UCP_OP_ATTR_FIELD_CALLBACK : 0);
    param->datatype = datatype;
    param->flags = flags;
    param->user_data = callback;
    param->cb.send = call_send;
    return param;
}

static inline const ucp_request_param_t *describe_bytes(ucp_request_param_t *param, void *callback)
{
    return describe(param, ucp_dt_make_contig(1), 0, callback);
}

static inline const ucp_request_param_t *
describe_receive(ucp_request_param_t *param, ucp_datatype_t datatype, ucp_tag_recv_callback_t cb)
{
    describe(param, datatype, 0, cb);
    param->op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_CALL_BACK_AT_ONCE;
    param->cb.recv = call_tag;
    return param;
}

static inline const ucp_request_param_t *describe_own(ucp_request_param_t *param,
                                                      ucp_datatype_t datatype, void *request)
{
    describe(param, datatype, 0, NULL);
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_REQUEST;
    param->request = request;
    return param;
}

/* For the calls that return a status and leave the operation to a flush. */
static ucs_status_t let_run(ucs_status_ptr_t request)
{
    ucp_request_free(request);
    return UCS_PTR_STATUS(request);
}

/* Inside an active message's handler progress cannot run, so a blocking call must not need it. */
static const ucp_request_param_t *describe_blocking(ucp_request_param_t *param,
                                                    ucp_worker_t *worker, ucp_datatype_t datatype)
{
    describe(param, datatype, 0, NULL);
    if (worker == NULL)
        return param;
    ucp_worker_enter(worker);
    if (worker->is_polling)
        param->op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    ucp_worker_leave(worker);
    return param;
}

static ucs_status_t wait_for(ucp_worker_t *worker, ucs_status_ptr_t request,
                             const ucp_request_param_t *param)
{
    if (!UCS_PTR_IS_PTR(request) || ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return let_run(request);

    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

int ucp_request_is_completed(void *request)
{
    return atomic_load_explicit(&ucp_request_of(request)->status, memory_order_acquire) !=
           UCS_INPROGRESS;
}

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info)
{
    return ucp_tag_recv_request_test(request, info);
}

/* The interface documents that it returns NULL: callers provide the memory themselves. */
void *ucp_request_alloc(ucp_worker_h worker)
{
    return NULL;
}

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *address_length_p)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucs_status_t status = ucp_worker_query(worker, &attr);

    *address_p = attr.address;
    *address_length_p = attr.address_length;
    return status;
}

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode)
{
    ucp_request_param_t param;

    return ucp_ep_close_nbx(
        ep,
        describe(&param, 0, mode == UCP_EP_CLOSE_MODE_FORCE ? UCP_EP_CLOSE_FLAG_FORCE : 0, NULL));
}

ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep)
{
    return ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH);
}

void ucp_ep_destroy(ucp_ep_h ep)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_request_param_t param;

    wait_for(worker, ucp_ep_close_nbx(ep, describe_blocking(&param, worker, 0)), &param);
}

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_ep_flush_nbx(ep, describe_bytes(&param, cb));
}

ucs_status_t ucp_ep_flush(ucp_ep_h ep)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_request_param_t param;

    return wait_for(worker, ucp_ep_flush_nbx(ep, describe_blocking(&param, worker, 0)), &param);
}

ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_worker_flush_nbx(worker, describe_bytes(&param, cb));
}

ucs_status_t ucp_worker_flush(ucp_worker_h worker)
{
    ucp_request_param_t param;

    return wait_for(worker, ucp_worker_flush_nbx(worker, describe_blocking(&param, worker, 0)),
                    &param);
}

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_tag_send_nbx(ep, buffer, count, tag, describe(&param, datatype, 0, cb));
}

ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, void *req)
{
    ucp_request_param_t param;
    ucs_status_ptr_t result =
        ucp_tag_send_nbx(ep, buffer, count, tag, describe_own(&param, datatype, req));

    return UCS_PTR_STATUS(result);
}

ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_tag_send_sync_nbx(ep, buffer, count, tag, describe(&param, datatype, 0, cb));
}

ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask,
                            describe_receive(&param, datatype, cb));
}

ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask, void *req)
{
    ucp_request_param_t param;
    ucs_status_ptr_t result =
        ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, describe_own(&param, datatype, req));

    return UCS_PTR_IS_ERR(result) ? UCS_PTR_RAW_STATUS(result) : UCS_OK;
}

ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_tag_msg_recv_nbx(worker, buffer, count, message,
                                describe_receive(&param, datatype, cb));
}

/* Handlers of its time know no rendezvous. */
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags)
{
    ucp_request_param_t param;

    return ucp_am_send_nbx(
        ep, id, NULL, 0, buffer, count,
        describe(&param, datatype, (flags & UCP_AM_SEND_FLAG_REPLY) | UCP_AM_SEND_FLAG_EAGER, cb));
}

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags)
{
    ucp_request_param_t param;

    return ucp_stream_send_nbx(ep, buffer, count, describe(&param, datatype, flags, cb));
}

ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t cb,
                                    size_t *length, unsigned flags)
{
    ucp_request_param_t param;

    describe(&param, datatype, flags, cb);
    param.cb.recv_stream = call_stream;
    return ucp_stream_recv_nbx(ep, buffer, count, length, &param);
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **rkey_buffer_p,
                           size_t *size_p)
{
    return ucp_memh_pack(memh, &(ucp_memh_pack_params_t){0}, rkey_buffer_p, size_p);
}

void ucp_rkey_buffer_release(void *rkey_buffer)
{
    ucp_memh_buffer_release(rkey_buffer, NULL);
}

ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_put_nbx(ep, buffer, length, remote_addr, rkey, describe_bytes(&param, cb));
}

ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return let_run(ucp_put_nb(ep, buffer, length, remote_addr, rkey, NULL));
}

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_request_param_t param;

    describe_blocking(&param, worker, ucp_dt_make_contig(1));
    return wait_for(worker, ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &param), &param);
}

ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    return ucp_get_nbx(ep, buffer, length, remote_addr, rkey, describe_bytes(&param, cb));
}

ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return let_run(ucp_get_nb(ep, buffer, length, remote_addr, rkey, NULL));
}

ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_request_param_t param;

    describe_blocking(&param, worker, ucp_dt_make_contig(1));
    return wait_for(worker, ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &param), &param);
}

/* The parameters give the size. A `result` that is not NULL makes it fetch. */
static ucs_status_ptr_t start_atomic(ucp_ep_h ep, ucp_atomic_op_t operation, uint64_t value,
                                     void *result, uint64_t remote_addr, ucp_rkey_h rkey,
                                     ucp_request_param_t *param)
{
    uint32_t narrow = (uint32_t)value;

    param->op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param->reply_buffer = result;
    return ucp_atomic_op_nbx(ep, operation,
                             param->datatype == ucp_dt_make_contig(4) ? (void *)&narrow : &value, 1,
                             remote_addr, rkey, param);
}

ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value,
                             size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey)
{
    static const ucp_atomic_op_t operations[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND,
                                                 UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR};
    ucp_request_param_t param;

    describe(&param, ucp_dt_make_contig(op_size), 0, NULL);
    return let_run(start_atomic(
        ep, (unsigned)opcode < UCP_ATOMIC_POST_OP_LAST ? operations[opcode] : UCP_ATOMIC_OP_LAST,
        value, NULL, remote_addr, rkey, &param));
}

ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t op_size, uint64_t remote_addr,
                                     ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    _Static_assert((int)UCP_ATOMIC_FETCH_OP_FXOR == (int)UCP_ATOMIC_OP_XOR, "in the same order");
    describe(&param, ucp_dt_make_contig(op_size), 0, cb);
    return start_atomic(ep, (ucp_atomic_op_t)opcode, value, result, remote_addr, rkey, &param);
}

static ucs_status_t blocking_atomic(ucp_ep_h ep, ucp_atomic_op_t operation, uint64_t value,
                                    void *result, size_t size, uint64_t remote_addr,
                                    ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_request_param_t param;

    describe_blocking(&param, worker, ucp_dt_make_contig(size));
    return wait_for(worker, start_atomic(ep, operation, value, result, remote_addr, rkey, &param),
                    &param);
}

ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey)
{
    return ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey)
{
    return ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result)
{
    return blocking_atomic(ep, UCP_ATOMIC_OP_ADD, add, result, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result)
{
    return blocking_atomic(ep, UCP_ATOMIC_OP_ADD, add, result, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result)
{
    return blocking_atomic(ep, UCP_ATOMIC_OP_SWAP, swap, result, sizeof(swap), remote_addr, rkey);
}

ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result)
{
    return blocking_atomic(ep, UCP_ATOMIC_OP_SWAP, swap, result, sizeof(swap), remote_addr, rkey);
}

ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t compare, uint32_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint32_t *result)
{
    *result = swap;
    return blocking_atomic(ep, UCP_ATOMIC_OP_CSWAP, compare, result, sizeof(swap), remote_addr,
                           rkey);
}

ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t compare, uint64_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint64_t *result)
{
    *result = swap;
    return blocking_atomic(ep, UCP_ATOMIC_OP_CSWAP, compare, result, sizeof(swap), remote_addr,
                           rkey);
}

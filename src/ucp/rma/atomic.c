/* Atomics. Direct or by message, they are the same CPU instructions, and so atomic together. */
#include <ucp/rma/rma.h>

#include <ucp/gpu/gpu.h>
#include <ucp/proto/transfer.h>

/* A macro, since the builtins take their width from the pointer's type. */
#define APPLY(atomic, word, result)                                                          \
    do {                                                                                     \
        __typeof__(result) operand = (__typeof__(result))(atomic)->operand;                  \
        if ((atomic)->operation == UCP_ATOMIC_OP_ADD) {                                      \
            (result) = __atomic_fetch_add(word, operand, __ATOMIC_SEQ_CST);                  \
        } else if ((atomic)->operation == UCP_ATOMIC_OP_SWAP) {                              \
            (result) = __atomic_exchange_n(word, operand, __ATOMIC_SEQ_CST);                 \
        } else if ((atomic)->operation == UCP_ATOMIC_OP_CSWAP) {                             \
            (result) = operand;                                                              \
            __atomic_compare_exchange_n(word, &(result), (__typeof__(result))(atomic)->swap, \
                                        false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);          \
        } else if ((atomic)->operation == UCP_ATOMIC_OP_AND) {                               \
            (result) = __atomic_fetch_and(word, operand, __ATOMIC_SEQ_CST);                  \
        } else if ((atomic)->operation == UCP_ATOMIC_OP_OR) {                                \
            (result) = __atomic_fetch_or(word, operand, __ATOMIC_SEQ_CST);                   \
        } else {                                                                             \
            (result) = __atomic_fetch_xor(word, operand, __ATOMIC_SEQ_CST);                  \
        }                                                                                    \
    } while (0)

static UCS_F_ALWAYS_INLINE void apply(const ucp_wire_atomic_t *atomic, void *target, void *former)
{
    uint32_t narrow;
    uint64_t wide;

    if (atomic->size == sizeof(wide)) {
        APPLY(atomic, (uint64_t *)target, wide);
        if (former != NULL)
            memcpy(former, &wide, sizeof(wide));
    } else {
        APPLY(atomic, (uint32_t *)target, narrow);
        if (former != NULL)
            memcpy(former, &narrow, sizeof(narrow));
    }
}

void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *target, void *former)
{
    apply(atomic, target, former);
}

static inline uint64_t load(const void *from, size_t size)
{
    uint32_t narrow;
    uint64_t wide;

    if (size == sizeof(wide)) {
        memcpy(&wide, from, sizeof(wide));
        return wide;
    }
    memcpy(&narrow, from, sizeof(narrow));
    return narrow;
}

/* The operation is in `type`, the size in `expected`, and the address in `short_header`. */
static bool send_atomic(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    const ucp_wire_atomic_t atomic = {request->short_header[0],
                                      request->rma.operand,
                                      request->rma.swap,
                                      request->id != 0 ? request->id : request->rma.source,
                                      request->type,
                                      request->expected};

    if (!ucp_conn_send_words(conn, UCP_WIRE_ATOMIC, request->word, &atomic, sizeof(atomic)))
        return false;
    if (request->id == 0) {
        ucp_request_complete(request, UCS_OK);
    } else {
        request->flags |= UCP_REQUEST_EXPECTS_DATA;
        ucs_list_detach(&request->link);
    }
    return true;
}

ucs_status_t ucp_fetched_handler(void *conn, uint64_t word, const void *body, size_t length)
{
    ucp_wire_fetched_t fetched;

    if (length % sizeof(fetched) != 0)
        return UCS_ERR_INVALID_PARAM;
    for (size_t at = 0; at < length; at += sizeof(fetched)) {
        memcpy(&fetched, (const char *)body + at, sizeof(fetched));

        ucp_request_t *request = ucp_conn_find_request(conn, fetched.id);
        if (request == NULL)
            continue; /* it was aborted */
        if (!(request->flags & UCP_REQUEST_EXPECTS_DATA) ||
            request->expected > sizeof(fetched.former))
            return UCS_ERR_INVALID_PARAM;
        if (request->buffer.kind != UCP_BUFFER_CONTIGUOUS || !(request->flags & UCP_REQUEST_RMA) ||
            request->expected != request->buffer.length) {
            ucp_receive_data(request, fetched.former, request->expected);
            continue;
        }
        ucs_copy(request->buffer.base, fetched.former, request->expected);
        ucp_rma_acknowledge(request);
        ucp_request_complete(request, UCS_OK);
    }
    return UCS_OK;
}

static void post(ucp_request_t *request, const ucp_wire_atomic_t *atomic, uint64_t region)
{
    /* Field by field: see ucp_conn_send_words. */
    const ucp_wire_atomic_t named = {atomic->address, atomic->operand,   atomic->swap,
                                     request->id,     atomic->operation, atomic->size};

    request->expected = atomic->size;
    if (named.id != 0 && request->conn->direct_limit > 0 &&
        ucp_conn_send_words(request->conn, UCP_WIRE_ATOMIC, region, &named, sizeof(named))) {
        request->flags |= UCP_REQUEST_EXPECTS_DATA;
        return;
    }
    request->word = region;
    request->short_header[0] = atomic->address;
    request->rma.operand = atomic->operand;
    request->rma.swap = atomic->swap;
    request->type = (uint8_t)atomic->operation;
    ucp_conn_post(request, send_atomic);
}

/* One that fetches nothing is complete once its operand is copied, even if it has to queue. */
static ucs_status_ptr_t send_unanswered(ucp_ep_t *ep, const ucp_wire_atomic_t *atomic,
                                        uint64_t region, const ucp_request_param_t *param)
{
    ucp_conn_t *conn = ep->conn;

    const ucp_wire_atomic_t named = {atomic->address,    atomic->operand,   atomic->swap,
                                     ucp_rma_source(ep), atomic->operation, atomic->size};

    if (conn->direct_limit == 0 ||
        !ucp_conn_send_words(conn, UCP_WIRE_ATOMIC, region, &named, sizeof(named))) {
        ucp_request_t *request = ucp_request_new_internal(ep->worker, NULL);
        if (request == NULL)
            return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
        ucp_conn_tie(conn, ep, request);
        request->rma.source = named.id;
        post(request, atomic, region);
    }
    ep->rma.last_atomic = ucp_rma_issue_in_order(ep, false);
    return ucp_request_return_done(ep->worker, param);
}

static ucs_status_ptr_t send_fetching(ucp_ep_t *ep, const ucp_wire_atomic_t *atomic,
                                      uint64_t region, const ucp_request_param_t *param,
                                      const uct_memory_t *reply_memory)
{
    if (ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);

    ucp_request_t *request = ucp_request_new(ep->worker, param, UCP_REQUEST_SEND);
    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_buffer_init_host(&request->buffer, param->reply_buffer, atomic->size);
    ucp_conn_tie(ep->conn, ep, request);
    ucp_rma_cover(ep, request);
    if ((reply_memory == NULL || ucp_device_adopt(&request->buffer, reply_memory) == UCS_OK) &&
        ucp_conn_name_request(request)) {
        ep->rma.last_atomic = ucp_rma_issue_in_order(ep, true);
        ucp_rma_track(request, ep->rma.last_atomic);
        post(request, atomic, region);
    } else {
        ucp_request_complete(request, UCS_ERR_NO_MEMORY);
    }
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

static UCS_F_NOINLINE ucs_status_ptr_t by_message(ucp_ep_t *ep, const ucp_wire_atomic_t *atomic,
                                                  const struct ucp_rkey *rkey, bool fetches,
                                                  const ucp_request_param_t *param,
                                                  const uct_memory_t *reply_memory)
{
    ucs_status_t status = ep->conn->direct_limit > 0 ? UCS_OK : ucp_ep_connect(ep);

    if (status != UCS_OK)
        return UCS_STATUS_PTR(status);
    if (fetches)
        return send_fetching(ep, atomic, rkey->id, param, reply_memory);

    ucs_status_ptr_t result = send_unanswered(ep, atomic, rkey->id, param);
    if (rkey->mapping != NULL)
        ucp_rma_ask_acknowledgement(ep);
    return result;
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t carry_out(ucp_ep_t *ep, const ucp_wire_atomic_t *atomic,
                                                      const struct ucp_rkey *rkey, void *reply,
                                                      const ucp_request_param_t *param)
{
    if (rkey->mapping == NULL || ep->status != UCS_OK || !ucp_rma_may_overtake(ep) ||
        ep->rma.acknowledged < ep->rma.last_atomic)
        return by_message(ep, atomic, rkey, reply != NULL, param, NULL);
    ucs_count(&ep->worker->counters, UCS_COUNTER_MAPPED_BYTES, atomic->size);
    apply(atomic, ucp_rkey_local(rkey, atomic->address), reply);
    return ucs_unlikely(ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
               ? ucp_request_return_done(ep->worker, param)
               : NULL;
}

/* For a process in which the operand and the reply may lie on a device. */
static UCS_F_NOINLINE ucs_status_ptr_t carry_out_anywhere(ucp_ep_t *ep, ucp_wire_atomic_t atomic,
                                                          const struct ucp_rkey *rkey,
                                                          const void *operand, void *reply,
                                                          const ucp_request_param_t *param)
{
    uct_memory_t reply_memory = {0};
    ucs_status_t status =
        ucp_device_load_operands(ep->worker, &atomic, operand, reply, param, &reply_memory);

    if (status != UCS_OK)
        return UCS_STATUS_PTR(status);
    return reply_memory.domain != NULL ? by_message(ep, &atomic, rkey, true, param, &reply_memory)
                                       : carry_out(ep, &atomic, rkey, reply, param);
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucp_datatype_t type =
        param != NULL && ucp_param_has(param, UCP_OP_ATTR_FIELD_DATATYPE) ? param->datatype : 0;
    uint32_t size = type == ucp_dt_make_contig(4) ? 4 : 8;
    uint32_t feature = size == 4 ? UCP_FEATURE_AMO32 : UCP_FEATURE_AMO64;

    if (!ucp_call_is_valid(worker, param, feature))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, feature));

    void *reply = ucp_param_has(param, UCP_OP_ATTR_FIELD_REPLY_BUFFER) ? param->reply_buffer : NULL;
    if (ucs_unlikely(
            type != ucp_dt_make_contig(size) || count != 1 || buffer == NULL ||
            (unsigned)opcode >= UCP_ATOMIC_OP_LAST || (remote_addr & (size - 1)) != 0 ||
            (reply == NULL && (opcode == UCP_ATOMIC_OP_SWAP || opcode == UCP_ATOMIC_OP_CSWAP))))
        return UCS_STATUS_PTR(ucp_invalid(
            "an atomic needs a known operation, one contiguous element of 4 or 8 bytes, a remote "
            "address that is a multiple of that size, and for a swap a reply buffer"));

    ucs_status_t status =
        ucp_rkey_check(rkey, remote_addr, size, UCT_ACCESS_WRITE | (reply ? UCT_ACCESS_READ : 0));
    if (ucs_unlikely(status != UCS_OK))
        return UCS_STATUS_PTR(status);

    ucp_wire_atomic_t atomic = {.address = remote_addr, .operation = opcode, .size = size};
    ucs_status_ptr_t result;

    ucp_worker_enter(worker);
    if (ucs_unlikely(ucp_detects_devices)) {
        result = carry_out_anywhere(ep, atomic, rkey, buffer, reply, param);
    } else {
        atomic.operand = load(buffer, size);
        atomic.swap = opcode == UCP_ATOMIC_OP_CSWAP ? load(reply, size) : 0;
        result = carry_out(ep, &atomic, rkey, reply, param);
    }
    ucp_worker_leave(worker);
    return result;
}

#include <ucp/rma/batch.h>

#include <stdlib.h>

/* A batch of this length starts, so that it moves while the rest is posted. */
#define FULL_LENGTH (4 * UCS_MIB)

/* A shorter put that the link takes at once needs no request, which is cheaper still. */
#define MIN_GATHERED_PUT UCS_KIB

typedef struct {
    ucp_request_t request;
    uint64_t source; /* see ucp_rma_source */
} piece_t;

/* The part of a batch that does not fit in a request. */
typedef struct {
    struct batch *batch;
    uint64_t region;
    uint64_t base;  /* the remote address from which the runs' offsets count */
    uint64_t after; /* it may go in bulk once the operation with this number is acknowledged */
    const struct ucp_mem *memh; /* that holds all of the local bytes, or NULL */
    const ucp_lane_t *lane;     /* that `key` and `local_handle` are for; NULL if there is no key */
    uct_key_t key;
    void *local_handle;
    uct_completion_t completion;
    ucp_dt_iov_t *entries; /* the local side of the runs, once they go by message */
    size_t length;
    size_t count;
    size_t capacity;
    size_t told; /* how many of the runs the target has been sent */
    uct_run_t runs[];
} plan_t;

typedef struct batch {
    ucp_access_t access;
    ucs_list_t pieces;
    plan_t *plan;
} batch_t;

_Static_assert(sizeof(batch_t) <= UCP_REQUEST_SIZE, "it is a type of request");

/* Pieces */

void ucp_piece_add(ucs_list_t *pieces, ucp_request_t *piece, const ucp_ep_t *ep)
{
    ((piece_t *)piece)->source = ucp_rma_source(ep);
    ucs_list_append(pieces, &piece->link);
}

static void blame_flush(ucp_request_t *request)
{
    ucp_rma_blame(request->worker, ((piece_t *)request)->source, (ucs_status_t)request->result);
}

void ucp_pieces_end(ucs_list_t *pieces, ucs_status_t status)
{
    ucs_list_drain (piece, pieces, ucp_request_t, link) {
        if (ucs_unlikely(status != UCS_OK)) {
            ucp_request_note(piece, status);
            ucp_request_watch_error(piece, blame_flush);
        }
        ucp_request_end_part(piece, UCS_OK);
    }
}

static void end_batch(ucp_op_t *op, ucp_ep_t *ep)
{
    batch_t *batch = (batch_t *)op;

    ucp_pieces_end(&batch->pieces, (ucs_status_t)op->request.result);
    ucs_count(&op->request.worker->counters, UCS_COUNTER_BATCH_OPERATIONS, 1);
    ucs_count(&op->request.worker->counters, UCS_COUNTER_BATCH_RUNS, batch->plan->count);
    free(batch->plan->entries);
    free(batch->plan);
    ucp_access_end(op, ep);
}

static const ucp_op_class_t put_class = {
    .name = "rma", UCP_SEND_CLASS, .leave_ep = ucp_access_leave_ep, .end = end_batch};

static const ucp_op_class_t get_class = {
    .name = "rma", UCP_RECV_CLASS, .leave_ep = ucp_access_leave_ep, .end = end_batch};

/* By message */

/* What the put or get names in place of an address. */
static uint64_t address_of(const plan_t *plan)
{
    return plan->count > 1 ? UCP_AT_RANGES : plan->base + plan->runs[0].offset;
}

static bool send_get(ucp_op_t *op)
{
    batch_t *batch = (batch_t *)op;

    return ucp_rma_send_get(&batch->access.get, batch->plan->region, address_of(batch->plan));
}

/* False if the link takes nothing now. */
static bool send_some_ranges(ucp_conn_t *conn, plan_t *plan)
{
    size_t room = (plan->count - plan->told) * sizeof(ucp_wire_range_t);
    char *to = conn->reserve(conn->link, &room);
    size_t count = room / sizeof(ucp_wire_range_t);

    if (to == NULL)
        return false;
    for (size_t i = 0; i < count; i++) {
        const uct_run_t *run = &plan->runs[plan->told + i];

        memcpy(to + i * sizeof(ucp_wire_range_t),
               &(ucp_wire_range_t){plan->base + run->offset, run->length},
               sizeof(ucp_wire_range_t));
    }
    conn->commit(conn->link, UCP_WIRE_RANGES, plan->told, count * sizeof(ucp_wire_range_t));
    conn->activity++;
    plan->told += count;
    return true;
}

static bool send_ranges(ucp_op_t *op)
{
    plan_t *plan = ((batch_t *)op)->plan;

    while (plan->count > 1 && plan->told < plan->count) {
        if (!send_some_ranges(op->conn, plan))
            return false;
        op->has_begun = true;
    }
    op->step = op->class == &put_class ? ucp_send_step : send_get;
    return op->step(op);
}

/* The step that makes it one put or get, whose buffer is the runs. */
static bool start_by_message(ucp_op_t *op)
{
    batch_t *batch = (batch_t *)op;
    plan_t *plan = batch->plan;

    if ((plan->entries = malloc(plan->count * sizeof(*plan->entries))) == NULL) {
        ucp_op_complete(op, UCS_ERR_NO_MEMORY);
        return true;
    }
    for (size_t i = 0; i < plan->count; i++)
        plan->entries[i] = (ucp_dt_iov_t){plan->runs[i].local, plan->runs[i].length};
    ucp_buffer_init_iov(&op->request.buffer, plan->entries, plan->count);
    if (op->class == &put_class) {
        ucp_wire_put_t header = {address_of(plan), batch->access.source};

        /* Flushes and fences since it was posted have counted on its ending only at the target. */
        batch->access.put.awaits_ats = true;
        batch->access.put.protocol = UCP_PROTOCOL_EAGER;
        ucp_send_set_header(&batch->access.put, &(ucp_dt_iov_t){&header, sizeof(header)}, 1);
    }
    op->step = send_ranges;
    return send_ranges(op);
}

/* In bulk */

static void bulk_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_rma_bulk_done(&ucs_container_of(completion, plan_t, completion)->batch->access.op, status,
                      start_by_message);
}

static bool start(ucp_op_t *op)
{
    plan_t *plan = ((batch_t *)op)->plan;
    const ucp_lane_t *lane = op->conn->lane;
    const uct_batch_t work = {&plan->key,   plan->runs,         plan->count,
                              plan->length, plan->local_handle, op->class == &put_class};
    ucs_status_t status = UCS_ERR_BUSY;

    if (plan->lane == lane && plan->length >= lane->thresholds.bulk_rma && op->ep != NULL &&
        ucp_rma_ep(op->ep)->acknowledged >= plan->after)
        status = lane->ops->bulk->transfer_batch(op->conn->link, &work, &plan->completion);
    return ucp_rma_bulk_started(op, status, start_by_message);
}

/* Gathering */

/* The transport's own registration of a handle's memory, or NULL. */
static void *handle_on(const ucp_conn_t *conn, const struct ucp_mem *memh)
{
    unsigned index = conn->lane->index;

    return memh != NULL && memh->context == conn->worker->context &&
                   memh->registrations[index].exists
               ? memh->registrations[index].handle
               : NULL;
}

static bool has_bulk_lane(const ucp_conn_t *conn)
{
    return ucp_conn_has_feature(conn, UCS_WIRE_BULK) &&
           conn->lane->iface->transport->bulk_name != NULL;
}

bool ucp_batch_suits(const ucp_ep_t *ep, size_t length, const struct ucp_rkey *rkey,
                     const ucp_request_param_t *param, bool writes)
{
    const ucp_conn_t *conn = ep->conn;

    if (length == 0 || rkey->mapping != NULL || rkey->memory_type != UCS_MEMORY_TYPE_HOST ||
        ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) ||
        !ucp_conn_has_feature(conn, UCS_WIRE_BATCH) ||
        (writes && length < MIN_GATHERED_PUT && conn->direct_limit > 0))
        return false;
    /* One that would go in bulk by itself joins a batch only if that could go in bulk too. */
    return length < conn->lane->thresholds.bulk_rma || !has_bulk_lane(conn) ||
           (conn->lane->ops->bulk->transfer_batch != NULL &&
            ((conn->lane->ops->caps & UCT_CAP_LOCAL) ||
             handle_on(conn, ucp_param_memh(param)) != NULL));
}

static batch_t *new_batch(ucp_ep_t *ep, const ucp_op_class_t *class, const struct ucp_rkey *rkey,
                          const struct ucp_mem *memh)
{
    ucp_conn_t *conn = ep->conn;
    plan_t *plan = malloc(sizeof(*plan) + sizeof(*plan->runs));
    batch_t *batch = plan == NULL ? NULL : (batch_t *)ucp_op_new_internal(class, conn, ep, NULL);

    if (batch == NULL) {
        free(plan);
        return NULL;
    }
    *plan = (plan_t){.batch = batch,
                     .region = rkey->id,
                     .base = rkey->address,
                     .after = ucp_rma_ep(ep)->fenced,
                     .memh = memh,
                     .local_handle = handle_on(conn, memh),
                     .completion = {bulk_done},
                     .capacity = 1};
    if (has_bulk_lane(conn) && conn->lane->ops->bulk->transfer_batch != NULL &&
        ucp_key_section(rkey->packed, conn->lane->ops->wire_id, &plan->key))
        plan->lane = conn->lane;
    if (class == &put_class)
        ucp_send_init(&batch->access.op, UCP_WIRE_PUT, rkey->id);
    else
        ucp_recv_init(&batch->access.op);
    batch->plan = plan;
    ucs_list_init(&batch->pieces);
    ucp_access_init(&batch->access.op);
    batch->access.is_unordered = true;
    ucp_access_track(&batch->access, ucp_rma_ep(ep)->issued);
    ucp_op_gather(&batch->access.op, start);
    return batch;
}

static bool add_run(batch_t *batch, uct_run_t run)
{
    plan_t *plan = batch->plan;
    uct_run_t *last = &plan->runs[plan->count > 0 ? plan->count - 1 : 0];

    if (plan->count > 0 && last->offset + last->length == run.offset &&
        (char *)last->local + last->length == run.local) {
        last->length += run.length;
    } else {
        if (plan->count == plan->capacity) {
            if ((plan = realloc(plan, sizeof(*plan) + 16 * plan->count * sizeof(run))) == NULL)
                return false;
            plan->capacity *= 16;
            batch->plan = plan;
        }
        plan->runs[plan->count++] = run;
    }
    plan->length += run.length;
    return true;
}

ucs_status_ptr_t ucp_batch_add(ucp_ep_t *ep, void *buffer, size_t length, uint64_t address,
                               const struct ucp_rkey *rkey, const ucp_request_param_t *param,
                               bool writes)
{
    const ucp_op_class_t *class = writes ? &put_class : &get_class;
    const struct ucp_mem *memh = ucp_param_memh_of(param, buffer, length);
    ucp_request_t *piece = ucp_request_new_bare(ep->worker, param, 0);
    batch_t *batch = (batch_t *)ucp_conn_gathering(ep->conn);

    if (piece == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    if (batch == NULL || batch->access.op.class != class || batch->access.op.ep != ep ||
        batch->plan->region != rkey->id || batch->plan->memh != memh ||
        batch->plan->count == UCP_MAX_RANGES || batch->plan->length >= FULL_LENGTH)
        batch = new_batch(ep, class, rkey, memh);
    if (batch == NULL || !add_run(batch, (uct_run_t){buffer, address - rkey->address, length}))
        return ucp_request_refuse(piece, UCS_ERR_NO_MEMORY);
    ucp_buffer_init_host(&piece->buffer, buffer, length);
    ucp_piece_add(&batch->pieces, piece, ep);
    return ucp_request_return(piece, param, UCP_RETURN_ANY);
}

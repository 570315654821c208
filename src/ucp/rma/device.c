/*
 * Puts and gets on a peer's device memory. Within a machine the key says how to map that, so the
 * initiator copies, and the target's application is not needed.
 *
 * A batch is one operation for pieces that share a key, a direction and a local allocation. It
 * gathers those with UCP_OP_ATTR_FLAG_MULTI_SEND while it is the last in its connection's queue,
 * and neighbours become one run. A piece is a bare request, which ends when its batch does. If the
 * memory cannot be mapped, each run goes by message instead.
 */
#include <ucp/rma/device.h>

#include <ucp/gpu/gpu.h>
#include <ucp/rma/batch.h>

#include <stdlib.h>

/* A batch of this many runs starts, so that the device works while the rest is posted. */
#define MAX_RUNS 4096

/* Posting a long batch looks like absence to the progress thread, which waits this long. */
#define GATHER_PATIENCE_NS (250 * UCS_NS_PER_MS)

/* The part of a batch that does not fit in a request. */
typedef struct {
    struct batch *batch;
    uct_memory_t local;
    const struct ucp_mem *memh; /* that holds all of the local bytes, or NULL */
    uint64_t after;  /* it may copy once the operation with this number is acknowledged */
    uint64_t issued; /* the endpoint's count when it was posted */
    uct_share_key_t share;
    uct_import_t *import;
    ucp_staging_t staging;
    size_t count;
    size_t capacity;
    size_t started;
    bool expects_more;
    uint64_t noticed_ns;  /* by the progress thread, since the last piece; or 0 */
    uct_md_copy_t runs[]; /* with the peer's own addresses, until copying begins */
} plan_t;

typedef enum {
    GATHERING,
    IMPORTING,
    COPYING, /* its staging holds a part of its request */
    BY_MESSAGE
} state_t;

typedef struct batch {
    ucp_access_t access;
    ucs_list_t pieces;
    struct ucp_rkey *rkey; /* held */
    plan_t *plan;
    uint8_t state;
    bool writes;
} batch_t;

_Static_assert(sizeof(batch_t) <= UCP_REQUEST_SIZE, "it is a type of request");

/* The end */

static void end_batch(ucp_op_t *op, ucp_ep_t *ep)
{
    batch_t *batch = (batch_t *)op;

    ucp_pieces_end(&batch->pieces, (ucs_status_t)op->request.result);
    if (batch->plan->import != NULL)
        uct_import_release(batch->plan->import);
    ucp_rkey_destroy(batch->rkey);
    free(batch->plan);
    ucp_access_end(op, ep);
}

static void end_copying(ucp_staging_t *staging)
{
    batch_t *batch = ucs_container_of(staging, plan_t, staging)->batch;
    ucs_status_t status = staging->status;

    /* The target waits for our copies when it unmaps, but not for ever. */
    if (status == UCS_OK && !batch->writes && !uct_mapping_is_live(batch->rkey->watched))
        status = UCS_ERR_INVALID_ADDR;
    if (!batch->access.op.is_stopped)
        ucp_op_complete(&batch->access.op, status);
    ucp_request_end_part(&batch->access.op.request, status);
}

static void stop_batch(ucp_op_t *op, ucs_status_t status)
{
    const batch_t *batch = (batch_t *)op;

    if (batch->state == COPYING && batch->plan->staging.report == NULL) {
        ucp_staging_finish(&batch->plan->staging, end_copying);
        ucp_gpu_keep_polling(op->request.worker);
    }
}

static const ucp_op_class_t batch_class = {
    .name = "rma", .stop = stop_batch, .leave_ep = ucp_access_leave_ep, .end = end_batch};

/* Carrying a batch out */

static ucs_status_t send_run(batch_t *batch, const uct_md_copy_t *run)
{
    ucp_request_t *part =
        ucp_request_new_internal(batch->access.op.request.worker, &batch->access.op.request);
    if (part == NULL)
        return UCS_ERR_NO_MEMORY;

    ucp_buffer_init_host(&part->buffer, batch->writes ? run->from : run->to, run->length);
    ucs_status_t status = ucp_gpu_adopt(&part->buffer, &batch->plan->local);
    if (status == UCS_OK)
        ucp_rma_start_part(part, batch->access.op.ep, batch->writes,
                           (uintptr_t)(batch->writes ? run->to : run->from), batch->rkey);
    else
        ucp_request_end_part(part, status);
    return status;
}

/* The runs take the batch's place, in its queue and in the endpoint's count. */
static void go_by_message(batch_t *batch)
{
    ucp_conn_t *conn = batch->access.op.conn;
    ucp_rma_ep_t *rma = ucp_rma_ep(batch->access.op.ep);
    uint64_t issued = rma->issued;
    uint64_t fenced = rma->fenced;
    ucs_status_t status = UCS_OK;
    ucs_list_t later;

    batch->state = BY_MESSAGE;
    ucp_op_dequeue(&batch->access.op);
    ucs_list_take_all(&later, &conn->ordered);
    rma->issued = batch->plan->issued;
    rma->fenced = batch->plan->after;
    for (size_t i = 0; i < batch->plan->count && status == UCS_OK; i++)
        status = send_run(batch, &batch->plan->runs[i]);
    rma->issued = issued;
    rma->fenced = fenced;
    ucs_list_move_all(&conn->ordered, &later);
    ucp_conn_mark_busy(conn);
    if (batch->rkey->watched != NULL && rma->acknowledged < batch->plan->after)
        ucp_rma_ask_acknowledgement(rma->ep);
    ucp_op_complete(&batch->access.op, status);
}

static ucs_status_t reach(batch_t *batch)
{
    const struct ucp_rkey *rkey = batch->rkey;
    plan_t *plan = batch->plan;
    const uct_share_key_t *share = &plan->share;

    if (rkey->watched == NULL || plan->local.domain == NULL ||
        ucp_rma_ep(batch->access.op.ep)->acknowledged < batch->plan->after)
        return UCS_ERR_UNSUPPORTED;
    if (batch->state == GATHERING)
        memcpy(&plan->share, ucp_packed_section(rkey->packed, UCP_SECTION_DEVICE, &(size_t){0}),
               sizeof(plan->share));
    if (!ucs_range_contains(share->extent.base, share->extent.length, rkey->address,
                            rkey->length) ||
        (batch->writes &&
         !(plan->local.domain->ops.route_flags(share->extent.route) & UCT_MD_ROUTE_WRITABLE)))
        return UCS_ERR_UNSUPPORTED;

    const uct_import_key_t key = {.process = share->process,
                                  .extent = share->extent,
                                  .type = rkey->memory_type,
                                  .handle = share->has_handle ? &share->handle : NULL,
                                  .is_registered = true,
                                  .local = &plan->local};
    batch->state = IMPORTING;
    return ucp_gpu_reach(batch->access.op.conn, &key, rkey->address, &plan->import);
}

static bool is_unmapped(const batch_t *batch)
{
    return batch->rkey->watched != NULL && !uct_mapping_is_live(batch->rkey->watched);
}

static void start_copying(batch_t *batch)
{
    plan_t *plan = batch->plan;

    for (size_t i = 0; i < plan->count && plan->import != NULL; i++) {
        if (batch->writes)
            plan->runs[i].to = uct_import_address(plan->import, (uintptr_t)plan->runs[i].to);
        else
            plan->runs[i].from = uct_import_address(plan->import, (uintptr_t)plan->runs[i].from);
    }
    ucp_staging_start(&plan->staging, ucp_gpu_engine(batch->access.op.request.worker), NULL, 0, 0);
    /* With no import the memory is this process's, and unmapping waits for its region's copies. */
    plan->staging.region = plan->import == NULL ? batch->rkey->id : 0;
    batch->state = COPYING;
    batch->access.op.request.parts++;
}

/*
 * The batch that can still take pieces. Unlike ucp_conn_gathering, this also finds one that has
 * been launched and waits its turn, so that single accesses which pile up are copied together.
 */
static batch_t *gathering_batch(ucp_conn_t *conn)
{
    batch_t *last = ucs_list_last(&conn->ordered, batch_t, access.op.request.link);

    return last != NULL && last->access.op.class == &batch_class && last->state == GATHERING ? last
                                                                                             : NULL;
}

static bool is_being_posted(batch_t *batch)
{
    plan_t *plan = batch->plan;

    if (!batch->access.op.request.worker->on_progress_thread || !plan->expects_more ||
        gathering_batch(batch->access.op.conn) != batch)
        return false;
    plan->noticed_ns = plan->noticed_ns ?: ucs_now_ns();
    return ucs_now_ns() - plan->noticed_ns < GATHER_PATIENCE_NS;
}

/* It keeps its place in the queue while it may yet have to go by message. */
static bool batch_step(ucp_op_t *op)
{
    batch_t *batch = (batch_t *)op;
    plan_t *plan = batch->plan;

    if (op->ep == NULL) {
        ucp_op_complete(op, UCS_ERR_CANCELED);
        return true;
    }
    if (is_being_posted(batch)) {
        op->is_gathering = true;
        ucp_gpu_keep_polling(op->request.worker);
        return false;
    }
    if (batch->state != COPYING) {
        ucs_status_t status = is_unmapped(batch) ? UCS_ERR_INVALID_ADDR : reach(batch);

        /* Asked again, because only while the import is held does unmapping wait for us. */
        if (is_unmapped(batch)) {
            if (batch->state == IMPORTING)
                uct_import_forget(plan->share.process, &plan->share.extent);
            ucp_op_complete(op, ucp_rkey_refuse(batch->rkey, batch->rkey->address, 0, 0));
            return true;
        }
        if (status == UCS_INPROGRESS)
            return false;
        if (status != UCS_OK) {
            go_by_message(batch);
            return true;
        }
        start_copying(batch);
    } else if (is_unmapped(batch)) {
        plan->staging.status = ucp_rkey_refuse(batch->rkey, batch->rkey->address, 0, 0);
    }

    ucp_gpu_keep_polling(op->request.worker);
    plan->started +=
        ucp_staging_copy_inside(&plan->staging, &plan->local, plan->runs + plan->started,
                                plan->count - plan->started, plan->import);
    if (plan->started < plan->count)
        return false;
    ucp_op_dequeue(op);
    ucp_staging_finish(&plan->staging, end_copying);
    return true;
}

/* Gathering */

/* For the last in the queue. It starts at once if nothing is ahead of it. */
static void launch(batch_t *batch)
{
    ucp_op_dequeue(&batch->access.op);
    ucp_op_post(&batch->access.op, batch_step);
}

static batch_t *new_batch(ucp_ep_t *ep, const struct ucp_rkey *rkey, const uct_memory_t *local,
                          const struct ucp_mem *memh, bool writes)
{
    plan_t *plan = malloc(sizeof(*plan) + sizeof(*plan->runs));
    batch_t *batch =
        plan == NULL ? NULL : (batch_t *)ucp_op_new_internal(&batch_class, ep->conn, ep, NULL);

    if (batch == NULL) {
        free(plan);
        return NULL;
    }
    *plan = (plan_t){.batch = batch, .local = *local, .memh = memh, .capacity = 1};
    ucs_list_init(&batch->pieces);
    batch->rkey = (struct ucp_rkey *)rkey;
    batch->rkey->holders++;
    plan->after = ucp_rma_ep(ep)->fenced;
    plan->issued = ucp_rma_ep(ep)->issued;
    batch->plan = plan;
    batch->state = GATHERING;
    batch->writes = writes;
    ucp_access_init(&batch->access.op);
    batch->access.is_unordered = true;
    ucp_access_track(&batch->access, 0);
    ucp_op_gather(&batch->access.op, batch_step);
    return batch;
}

static bool is_same_memory(const uct_memory_t *a, const uct_memory_t *b)
{
    return a->domain == b->domain &&
           (a->domain == NULL || memcmp(&a->md, &b->md, sizeof(a->md)) == 0);
}

/* One copy must not cross the end of an allocation, and only a handle shows that it would not. */
static bool continues(const plan_t *plan, const uct_md_copy_t *run)
{
    if (plan->count == 0 || (plan->memh == NULL && plan->local.domain != NULL))
        return false;

    const uct_md_copy_t *last = &plan->runs[plan->count - 1];
    return (uintptr_t)last->to + last->length == (uintptr_t)run->to &&
           (uintptr_t)last->from + last->length == (uintptr_t)run->from;
}

static bool add_run(batch_t *batch, const uct_md_copy_t *run)
{
    plan_t *plan = batch->plan;

    if (continues(plan, run)) {
        plan->runs[plan->count - 1].length += run->length;
        return true;
    }
    if (plan->count == plan->capacity) {
        plan = realloc(plan, sizeof(*plan) + 8 * plan->count * sizeof(*run));
        if (plan == NULL)
            return false;
        plan->capacity *= 8;
        batch->plan = plan;
    }
    plan->runs[plan->count++] = *run;
    return true;
}

ucs_status_ptr_t ucp_device_batch_add(ucp_ep_t *ep, void *buffer, size_t length, uint64_t address,
                                      const struct ucp_rkey *rkey, const ucp_request_param_t *param,
                                      bool writes)
{
    ucp_request_t *piece = ucp_request_new_bare(ep->worker, param, 0);
    const struct ucp_mem *memh = ucp_param_memh_of(param, buffer, length);
    uct_memory_t local;
    ucs_status_t status =
        piece != NULL ? ucp_gpu_classify(buffer, param, &local) : UCS_ERR_NO_MEMORY;

    if (status == UCS_OK)
        status = ucp_ep_connect(ep);
    if (status != UCS_OK)
        return ucp_request_refuse(piece, status);

    batch_t *batch = gathering_batch(ep->conn);
    if (batch != NULL &&
        (batch->access.op.ep != ep || batch->rkey != rkey || batch->writes != writes ||
         batch->plan->memh != memh || batch->plan->count == MAX_RUNS ||
         !is_same_memory(&batch->plan->local, &local))) {
        launch(batch);
        batch = NULL;
    }
    if (batch == NULL)
        batch = new_batch(ep, rkey, &local, memh, writes);
    if (batch == NULL ||
        !add_run(batch, writes ? &(uct_md_copy_t){(void *)address, buffer, length}
                               : &(uct_md_copy_t){buffer, (void *)address, length}))
        return ucp_request_refuse(piece, UCS_ERR_NO_MEMORY);

    ucp_buffer_init_host(&piece->buffer, buffer, length);
    piece->buffer.memory_type = (uint8_t)local.md.type;
    ucp_piece_add(&batch->pieces, piece, ep);
    batch->plan->noticed_ns = 0;
    batch->plan->expects_more = ucp_param_has(param, UCP_OP_ATTR_FLAG_MULTI_SEND);
    if (!batch->plan->expects_more)
        launch(batch);
    return ucp_request_return(piece, param, UCP_RETURN_ANY);
}

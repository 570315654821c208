/* Flush and fence. Only operations that go by message, or take time, need either. */
#include <ucp/rma/rma.h>

/* A flush of one endpoint, or the barrier of a fence. */
typedef struct {
    ucp_access_t access;
    ucs_list_t in_flushes; /* detached unless it reports errors */
} flush_t;

static void leave_ep(ucp_op_t *op, ucp_ep_t *ep)
{
    if (ucp_rma_ep(ep)->asking == op)
        ucp_rma_ep(ep)->asking = NULL;
    ucs_list_remove(&((flush_t *)op)->in_flushes);
    ucp_access_leave_ep(op, ep);
}

static const ucp_op_class_t flush_class = {
    .name = "flush", .role = UCP_ROLE_ORDER, .leave_ep = leave_ep, .end = ucp_access_end};

/* Tracking */

static bool is_oldest(const ucp_access_t *access)
{
    return access->op.ep == NULL || ucp_rma_ep(access->op.ep)->tracked.next == &access->in_tracked;
}

/* The target has answered, and so has carried out all that was sent before. */
static void acknowledge(const ucp_access_t *access, const ucp_ep_t *ep)
{
    if (ep != NULL && access->number > ucp_rma_ep(ep)->acknowledged)
        ucp_rma_ep(ep)->acknowledged = access->number;
}

void ucp_access_leave_ep(ucp_op_t *op, ucp_ep_t *ep)
{
    ucp_access_t *access = (ucp_access_t *)op;
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    if (ucs_list_is_empty(&access->in_tracked))
        return;
    if (op->was_answered)
        acknowledge(access, ep);
    /* A refusal concerns one operation. Any other error also fails the flushes that awaited it. */
    rma->loss =
        op->request.result == UCS_ERR_INVALID_ADDR ? UCS_OK : (ucs_status_t)op->request.result;
    rma->unordered -= access->is_unordered;
    rma->barriers -= access->is_barrier;
    ucs_list_detach(&access->in_tracked);
    if (access->awaits_earlier)
        ucp_request_end_part(&op->request, UCS_ERR_CANCELED);
}

void ucp_rma_release_flushes(ucp_ep_t *ep)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);
    ucs_status_t loss = rma->loss;
    ucp_access_t *oldest;

    if (rma->is_releasing)
        return;
    rma->is_releasing = true;
    while ((oldest = ucs_list_first(&rma->tracked, ucp_access_t, in_tracked)) != NULL &&
           oldest->awaits_earlier) {
        oldest->awaits_earlier = false;
        ucp_request_end_part(&oldest->op.request, loss);
    }
    rma->is_releasing = false;
}

/* Errors */

static void keep_for_next_flush(ucp_rma_ep_t *rma, ucs_status_t status)
{
    if (rma->error == UCS_OK)
        rma->error = status;
    ucp_rma_mark_dirty(rma);
}

static ucs_status_t take_error(ucs_status_t *error)
{
    ucs_status_t status = *error;

    *error = UCS_OK;
    return status;
}

void ucp_rma_blame(ucp_worker_t *worker, uint64_t source, ucs_status_t status)
{
    ucp_ep_t *ep = ucp_ep_by_id(worker, (uint32_t)(source >> 32));

    if (ep == NULL)
        return;
    /* A flush's own source is that of what comes after it. */
    ucs_list_for_each (flush, &ucp_rma_ep(ep)->flushes, flush_t, in_flushes) {
        if ((int32_t)(flush->access.source - source) > 0) {
            ucp_request_note(&flush->access.op.request, status);
            return;
        }
    }
    keep_for_next_flush(ucp_rma_ep(ep), status);
}

static void blame_flush(ucp_request_t *request)
{
    ucp_rma_blame(request->worker, ((ucp_access_t *)request)->source,
                  (ucs_status_t)request->result);
}

void ucp_access_end(ucp_op_t *op, ucp_ep_t *ep)
{
    if (ucs_unlikely(op->request.result != UCS_OK))
        ucp_request_watch_error(&op->request, blame_flush);
    ucp_request_announce(&op->request);
    /* Only now, so that a flush is seen to end after what it waited for. */
    const ucp_access_t *oldest =
        ep != NULL ? ucs_list_first(&ucp_rma_ep(ep)->tracked, ucp_access_t, in_tracked) : NULL;
    if (oldest != NULL && oldest->awaits_earlier)
        ucp_rma_release_flushes(ep);
}

/* Whether the target has said, unasked, that it has carried out all that has no answer. */
static bool all_are_served(const ucp_conn_t *conn)
{
    return conn != &ucp_no_conn && ucp_rma_conn(conn)->confirmed == ucp_rma_conn(conn)->sent;
}

bool ucp_rma_lose_unconfirmed(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);
    bool is_lost = rma->acknowledged < rma->last_unanswered && !all_are_served(ep->conn);

    if (is_lost) {
        ucs_list_for_each (flush, &rma->flushes, flush_t, in_flushes)
            ucp_request_note(&flush->access.op.request, status);
        if (rma->has_unconfirmed || ucs_list_is_empty(&rma->flushes))
            keep_for_next_flush(rma, status);
    }
    rma->has_unconfirmed = false;
    rma->last_unanswered = 0;
    return is_lost;
}

/* Flushing an endpoint */

static bool ask_target(ucp_op_t *op)
{
    ucp_conn_t *conn = op->conn;

    if (conn->unsent > 0)
        return false;
    if (all_are_served(conn)) {
        acknowledge((ucp_access_t *)op, op->ep);
        op->step = ucp_op_await_flushed;
        return op->step(op);
    }
    if (!ucp_op_assign_id(op)) {
        ucp_op_complete(op, UCS_ERR_NO_MEMORY);
        return true;
    }
    if (!conn->send(conn->link, UCP_WIRE_FLUSH, op->id, NULL, 0))
        return false;
    ucs_list_move(&ucp_rma_conn(conn)->asking, &op->request.link);
    return true;
}

static void end_asking(ucp_op_t *op)
{
    acknowledge((ucp_access_t *)op, op->ep);
    ucp_op_complete(op, UCS_OK);
}

ucs_status_t ucp_flushed_handler(void *conn, uint64_t id, const void *body, size_t length)
{
    ucp_op_t *op = ucp_op_find(conn, id);

    if (op != NULL && op->class != &flush_class)
        return UCS_ERR_INVALID_PARAM;
    if (op != NULL)
        end_asking(op);
    return UCS_OK;
}

ucs_status_t ucp_served_handler(void *conn, uint64_t count, const void *body, size_t length)
{
    ucp_rma_conn_t *rma = ucp_rma_conn(conn);

    rma->confirmed = count;
    while (all_are_served(conn) && !ucs_list_is_empty(&rma->asking))
        end_asking(ucs_list_first(&rma->asking, ucp_op_t, request.link));
    return UCS_OK;
}

static flush_t *init_flush(ucp_request_t *request, ucp_ep_t *ep)
{
    flush_t *flush = (flush_t *)ucp_access_init(ucp_op_init(request, &flush_class, ep->conn, ep));
    ucs_list_init(&flush->in_flushes);
    return flush;
}

/* The request ends once all that was posted on the endpoint before it has. */
static void start_flush(ucp_ep_t *ep, ucp_request_t *request, bool reports)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);
    bool has_to_ask = rma->has_unconfirmed;

    rma->has_unconfirmed = false;
    rma->flushes_begun += reports;

    flush_t *flush = init_flush(request, ep);
    if (reports) {
        ucp_request_note(request, take_error(&rma->error));
        ucs_list_append(&rma->flushes, &flush->in_flushes);
    } else {
        rma->asking = &flush->access.op;
    }
    ucp_access_track(&flush->access, has_to_ask ? rma->issued : 0);
    flush->access.awaits_earlier = !is_oldest(&flush->access);
    request->parts += flush->access.awaits_earlier;
    ucp_op_post(&flush->access.op, has_to_ask ? ask_target : ucp_op_await_flushed);
}

void ucp_rma_ask_acknowledgement(ucp_ep_t *ep)
{
    ucp_request_t *request;

    if (ucp_rma_ep(ep)->asking == NULL && ucp_rma_ep(ep)->has_unconfirmed &&
        ep->conn != &ucp_no_conn && (request = ucp_request_new_internal(ep->worker, NULL)) != NULL)
        start_flush(ep, request, false);
}

static bool is_clean(const ucp_rma_ep_t *rma)
{
    return !rma->has_unconfirmed && ucs_list_is_empty(&rma->tracked) && rma->error == UCS_OK;
}

static ucs_status_ptr_t flush_ep(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    if (ep->status != UCS_OK) {
        ucs_status_t error = take_error(&ucp_rma_ep(ep)->error);

        if (!ep->lost_nothing || error != UCS_OK)
            return UCS_STATUS_PTR(ep->lost_nothing ? error : ep->status);
        return ucp_request_return_flushed(ep->worker, param);
    }
    /* Clients flush a new endpoint to learn whether its server has accepted. */
    if (is_clean(ucp_rma_ep(ep)) && ep->peer != NULL && ucp_conn_is_flushed(ep->conn))
        return ucp_request_return_flushed(ep->worker, param);
    if (ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);

    ucp_request_t *request = ucp_request_new_bare(ep->worker, param, UCP_REQUEST_ORDERED);
    ucs_status_t status = request == NULL            ? UCS_ERR_NO_MEMORY
                          : ep->conn == &ucp_no_conn ? ucp_ep_connect(ep)
                                                     : UCS_OK;
    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    start_flush(ep, request, true);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

static UCS_F_NOINLINE ucs_status_ptr_t flush_any(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ep->worker;

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = flush_ep(ep, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    if (ep == NULL || param == NULL)
        return UCS_STATUS_PTR(ucp_invalid("ucp_ep_flush_nbx: no argument may be NULL"));

    ucp_worker_t *worker = ep->worker;
    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    if (ucp_lock_try_quick(&worker->lock, UINT32_MAX) &&
        ucp_quick_call_end(worker, ep->status == UCS_OK && is_clean(ucp_rma_ep(ep)) &&
                                       ep->peer != NULL && ucp_conn_holds_nothing(ep->conn) &&
                                       !ucp_events_are_due(worker) &&
                                       !ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)))
        return NULL;
    return flush_any(ep, param);
}

/* Flushing a worker */

static ucp_request_t *new_part(ucp_request_t *whole)
{
    ucp_request_t *part = ucp_request_new_internal(whole->worker, whole);

    if (part == NULL)
        ucp_request_note(whole, UCS_ERR_NO_MEMORY);
    return part;
}

static void flush_dirty_eps(ucp_worker_t *worker, ucp_request_t *whole)
{
    ucs_list_for_each_safe (rma, &ucp_rma_worker(worker)->dirty, ucp_rma_ep_t, in_dirty) {
        ucp_request_t *part;

        if (rma->ep->conn == &ucp_no_conn || is_clean(rma)) {
            /* The error of an endpoint that is closing is for its close to report. */
            if (!ucp_ep_is_closing(rma->ep))
                ucp_request_note(whole, take_error(&rma->error));
            ucs_list_detach(&rma->in_dirty);
        } else if ((part = new_part(whole)) != NULL) {
            start_flush(rma->ep, part, true);
        }
    }
}

/* Messages count too: programs flush a worker before they stop calling progress. */
static void flush_conns(ucp_worker_t *worker, ucp_request_t *whole)
{
    const ucp_conns_t *conns = ucp_conns(worker);
    bool may_hold_data = !ucs_list_is_empty(&conns->busy);

    for (unsigned i = 0; i < conns->lanes.iface_count; i++) {
        const uct_iface_t *iface = conns->lanes.ifaces[i];
        may_hold_data |=
            (iface->transport->ops.caps & UCT_CAP_NETWORK) && uct_iface_is_active(iface);
    }
    if (!may_hold_data)
        return;

    ucs_list_for_each (conn, &conns->all, ucp_conn_t, in_worker) {
        ucp_request_t *part;

        if (conn->status == UCS_OK && conn->user_eps > 0 && !ucp_conn_is_flushed(conn) &&
            (part = new_part(whole)) != NULL)
            ucp_op_post(ucp_op_init(part, &ucp_order_class, conn, NULL), ucp_op_await_flushed);
    }
}

static void blame_next_worker_flush(ucp_request_t *request)
{
    ucp_rma_worker(request->worker)->error = (ucs_status_t)request->result;
}

static void end_worker_flush(ucp_request_t *request)
{
    ucp_request_note(request, take_error(&ucp_rma_worker(request->worker)->error));
    ucp_request_watch_error(request, blame_next_worker_flush);
    ucp_request_announce(request);
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    if (worker == NULL || param == NULL)
        return UCS_STATUS_PTR(ucp_invalid("ucp_worker_flush_nbx: no argument may be NULL"));

    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    ucp_worker_enter(worker);
    ucp_request_t *request =
        ucp_request_new_bare(worker, param, UCP_REQUEST_ORDERED | UCP_REQUEST_HAS_END);
    if (request != NULL) {
        request->end = end_worker_flush;
        flush_conns(worker, request);
        flush_dirty_eps(worker, request);
        ucp_request_end_part(request, UCS_OK);
        result = ucp_request_return(request, param, UCP_RETURN_ANY);
    }
    ucp_worker_leave(worker);
    return result;
}

/* Fences */

/* Holds up the ordered queue until the operations before it have ended. */
static bool await_earlier(ucp_op_t *op)
{
    if (!is_oldest((ucp_access_t *)op))
        return false;
    ucp_op_complete(op, UCS_OK);
    return true;
}

static ucs_status_t fence_ep(ucp_rma_ep_t *rma)
{
    const ucp_access_t *newest = ucs_list_last(&rma->tracked, ucp_access_t, in_tracked);

    rma->fenced = rma->issued;
    ucp_rma_end_direct(rma->ep);
    if (rma->unordered == 0 || newest->is_barrier)
        return UCS_OK;

    ucp_request_t *request = ucp_request_new_internal(rma->ep->worker, NULL);
    if (request == NULL)
        return UCS_ERR_NO_MEMORY;

    flush_t *barrier = init_flush(request, rma->ep);
    barrier->access.is_barrier = true;
    ucp_access_track(&barrier->access, 0);
    ucp_op_post(&barrier->access.op, await_earlier);
    return UCS_OK;
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucs_status_t status = UCS_OK;

    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    ucp_worker_enter(worker);
    ucs_list_for_each_safe (rma, &ucp_rma_worker(worker)->dirty, ucp_rma_ep_t, in_dirty) {
        if (is_clean(rma))
            ucs_list_detach(&rma->in_dirty);
        else if (fence_ep(rma) != UCS_OK)
            status = UCS_ERR_NO_MEMORY;
    }
    ucp_worker_leave(worker);
    return status;
}

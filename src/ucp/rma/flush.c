/* Flush and fence. Only operations that go by message, or take time, need either. */
#include <ucp/rma/rma.h>

#include <ucp/proto/transfer.h>

static void mark_dirty(ucp_ep_t *ep)
{
    if (ucs_list_is_empty(&ep->rma.in_dirty))
        ucs_list_append(&ep->worker->dirty_eps, &ep->rma.in_dirty);
}

static void keep_for_next_flush(ucp_ep_t *ep, ucs_status_t status)
{
    if (ep->rma.error == UCS_OK)
        ep->rma.error = status;
    mark_dirty(ep);
}

void ucp_rma_blame(ucp_worker_t *worker, uint64_t source, ucs_status_t status)
{
    ucp_ep_t *ep = ucs_map_get(&worker->eps_by_id, 0, source >> 32);

    if (source == 0 && worker->rma_error == UCS_OK)
        worker->rma_error = status;
    if (ep == NULL)
        return;
    /* A flush's own source is that of what comes after it. */
    ucs_list_for_each (flush, &ep->rma.flushes, ucp_request_t, rma.in_flushes) {
        if ((int32_t)(flush->rma.source - source) > 0) {
            ucp_request_note(flush, status);
            return;
        }
    }
    keep_for_next_flush(ep, status);
}

ucs_status_t ucp_refused_handler(void *arg, uint64_t source, const void *body, size_t length)
{
    const ucp_conn_t *conn = arg;
    const ucp_ep_t *ep = ucs_map_get(&conn->worker->eps_by_id, 0, source >> 32);
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length) || status == UCS_OK)
        return UCS_ERR_INVALID_PARAM;
    if (ep != NULL && ep->conn == conn)
        ucp_rma_blame(conn->worker, source, status);
    return UCS_OK;
}

ucs_status_t ucp_served_handler(void *arg, uint64_t count, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_request_t *flush;

    conn->accesses_confirmed = count;
    while (count == conn->accesses_sent &&
           (flush = ucs_list_first(&conn->asking_flushes, ucp_request_t, link)) != NULL) {
        ucp_rma_acknowledge(flush);
        ucp_request_complete(flush, UCS_OK);
    }
    return UCS_OK;
}

/* Whether the target has said, unasked, that it has carried out all that has no answer. */
static bool all_are_served(const ucp_conn_t *conn)
{
    return conn->accesses_confirmed == conn->accesses_sent;
}

bool ucp_rma_lose_unconfirmed(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_rma_state_t *rma = &ep->rma;
    bool is_lost = rma->acknowledged < rma->last_unanswered && !all_are_served(ep->conn);

    if (is_lost) {
        ucs_list_for_each (flush, &rma->flushes, ucp_request_t, rma.in_flushes)
            ucp_request_note(flush, status);
        if (rma->has_unconfirmed || ucs_list_is_empty(&rma->flushes))
            keep_for_next_flush(ep, status);
    }
    rma->has_unconfirmed = false;
    return is_lost;
}

void ucp_rma_track(ucp_request_t *request, uint64_t number)
{
    ucp_ep_t *ep = request->ep;

    mark_dirty(ep);
    request->flags |= UCP_REQUEST_RMA;
    request->rma.number = number;
    request->rma.after = ep->rma.fenced;
    ep->rma.unordered += (request->flags & UCP_REQUEST_UNORDERED) != 0;
    ucs_list_append(&ep->rma.operations, &request->rma.in_ep);
}

static bool is_oldest(const ucp_request_t *request)
{
    return request->ep == NULL || request->ep->rma.operations.next == &request->rma.in_ep;
}

void ucp_rma_untrack(ucp_ep_t *ep, ucp_request_t *request)
{
    ucp_rma_state_t *rma = &ep->rma;
    bool holds_part = request->flags & UCP_REQUEST_FLUSH;

    /* A refusal concerns one operation. Any other error also fails the flushes that awaited it. */
    rma->loss = request->result == UCS_ERR_INVALID_ADDR ? UCS_OK : (ucs_status_t)request->result;
    ucs_list_remove(&request->rma.in_ep);
    rma->unordered -= (request->flags & UCP_REQUEST_UNORDERED) != 0;
    rma->barriers -= (request->flags & UCP_REQUEST_BARRIER) != 0;
    if (request == rma->asking)
        rma->asking = NULL;
    if (request->flags & UCP_REQUEST_REPORTS)
        ucs_list_remove(&request->rma.in_flushes);
    request->flags &= ~(uint32_t)(UCP_REQUEST_RMA | UCP_REQUEST_FLUSH);
    if (holds_part)
        ucp_request_end_part(request, UCS_ERR_CANCELED);
}

void ucp_rma_release_flushes(ucp_ep_t *ep)
{
    ucp_rma_state_t *rma = &ep->rma;
    ucs_status_t loss = rma->loss;
    ucp_request_t *oldest;

    if (rma->is_releasing)
        return; /* the loop below is running further up the stack */
    rma->is_releasing = true;
    while ((oldest = ucs_list_first(&rma->operations, ucp_request_t, rma.in_ep)) != NULL &&
           (oldest->flags & UCP_REQUEST_FLUSH)) {
        oldest->flags &= ~(uint32_t)UCP_REQUEST_FLUSH;
        ucp_request_end_part(oldest, loss);
    }
    rma->is_releasing = false;
}

static bool ask_target(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (all_are_served(conn)) {
        ucp_rma_acknowledge(request);
        request->step = ucp_conn_await_flushed;
        return ucp_conn_await_flushed(request);
    }
    if (!ucp_conn_name_request(request)) {
        ucp_request_complete(request, UCS_ERR_NO_MEMORY);
        return true;
    }
    if (!conn->send(conn->link, UCP_WIRE_FLUSH, request->id, NULL, 0))
        return false;
    request->flags |= UCP_REQUEST_SYNC;
    ucs_list_remove(&request->link);
    ucs_list_append(&conn->asking_flushes, &request->link);
    return true;
}

/* The request is not tied yet. It ends once all that was posted on the endpoint before it has. */
static void start_flush(ucp_ep_t *ep, ucp_request_t *request)
{
    ucp_rma_state_t *rma = &ep->rma;
    bool has_to_ask = rma->has_unconfirmed;

    rma->has_unconfirmed = false;
    request->flags |= UCP_REQUEST_NO_DATA;
    if (request != rma->asking) {
        request->flags |= UCP_REQUEST_REPORTS;
        ucp_request_note(request, rma->error);
        rma->error = UCS_OK;
        rma->flushes_begun++;
        ucp_rma_cover(ep, request);
        ucs_list_append(&rma->flushes, &request->rma.in_flushes);
    }
    ucp_conn_tie(ep->conn, ep, request);
    ucp_rma_track(request, has_to_ask ? rma->in_order : 0);
    if (!is_oldest(request)) {
        request->flags |= UCP_REQUEST_FLUSH;
        request->parts++;
    }
    ucp_conn_post(request, has_to_ask ? ask_target : ucp_conn_await_flushed);
}

void ucp_rma_ask_acknowledgement(ucp_ep_t *ep)
{
    if (ep->rma.asking == NULL && ep->rma.has_unconfirmed && ep->conn != &ucp_no_conn &&
        (ep->rma.asking = ucp_request_new_internal(ep->worker, NULL)) != NULL)
        start_flush(ep, ep->rma.asking);
}

static bool conn_is_flushed(ucp_conn_t *conn)
{
    if (conn == &ucp_no_conn)
        return true;
    if (!ucs_list_is_empty(&conn->ordered) ||
        (conn->link != NULL && !conn->lane->ops->is_flushed(conn->link)))
        return false;
    if (conn->link != NULL)
        ucp_conn_settle_departures(conn);
    return true;
}

static bool is_clean(const ucp_ep_t *ep)
{
    return !ep->rma.has_unconfirmed && ucs_list_is_empty(&ep->rma.operations) &&
           ep->rma.error == UCS_OK;
}

static ucs_status_ptr_t flush_ep(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    if (ep->status != UCS_OK) {
        ucs_status_t status = ep->lost_nothing ? ep->rma.error : ep->status;

        ep->rma.error = UCS_OK;
        return status == UCS_OK ? ucp_request_return_flushed(ep->worker, param)
                                : UCS_STATUS_PTR(status);
    }
    /* Clients flush a new endpoint to learn whether its server has accepted. */
    if (is_clean(ep) && conn_is_flushed(ep->conn) && ep->cm_request == NULL)
        return ucp_request_return_flushed(ep->worker, param);
    if (ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        return UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);

    ucp_request_t *request = ucp_request_new_bare(ep->worker, param);
    ucs_status_t status = request == NULL            ? UCS_ERR_NO_MEMORY
                          : ep->conn == &ucp_no_conn ? ucp_ep_connect(ep)
                                                     : UCS_OK;
    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    start_flush(ep, request);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    if (ep == NULL || param == NULL)
        return UCS_STATUS_PTR(ucp_invalid("ucp_ep_flush_nbx: no argument may be NULL"));

    ucp_worker_t *worker = ep->worker;
    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    ucp_worker_enter(worker);
    ucs_status_ptr_t result = flush_ep(ep, param);
    ucp_worker_leave(worker);
    return result;
}

static ucp_request_t *new_part(ucp_request_t *whole)
{
    ucp_request_t *part = ucp_request_new_internal(whole->worker, whole);

    if (part == NULL)
        ucp_request_note(whole, UCS_ERR_NO_MEMORY);
    return part;
}

static void flush_dirty_eps(ucp_worker_t *worker, ucp_request_t *whole)
{
    ucs_list_for_each_safe (ep, &worker->dirty_eps, ucp_ep_t, rma.in_dirty) {
        ucp_request_t *part;

        /* The error of an endpoint that is closing is for its close to report. */
        if (ep->conn == &ucp_no_conn && ep->close_request == NULL) {
            ucp_request_note(whole, ep->rma.error);
            ep->rma.error = UCS_OK;
        }
        if (ep->conn == &ucp_no_conn || is_clean(ep))
            ucs_list_detach(&ep->rma.in_dirty);
        else if ((part = new_part(whole)) != NULL)
            start_flush(ep, part);
    }
}

/* Messages count too: programs flush a worker before they stop calling progress. */
static void flush_conns(ucp_worker_t *worker, ucp_request_t *whole)
{
    bool may_hold_data = !ucs_list_is_empty(&worker->busy_conns);

    for (unsigned i = 0; i < worker->iface_count; i++)
        may_hold_data |= (worker->ifaces[i]->transport->ops.caps & UCT_CAP_NETWORK) &&
                         uct_iface_is_active(worker->ifaces[i]);
    if (!may_hold_data)
        return;

    ucs_list_for_each (conn, &worker->conns, ucp_conn_t, in_worker) {
        ucp_request_t *part;

        if (conn->status == UCS_OK && conn->user_eps > 0 && !conn_is_flushed(conn) &&
            (part = new_part(whole)) != NULL) {
            part->flags |= UCP_REQUEST_NO_DATA;
            ucp_conn_tie(conn, NULL, part);
            ucp_conn_post(part, ucp_conn_await_flushed);
        }
    }
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    if (worker == NULL || param == NULL)
        return UCS_STATUS_PTR(ucp_invalid("ucp_worker_flush_nbx: no argument may be NULL"));

    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    ucp_worker_enter(worker);
    ucp_request_t *request = ucp_request_new_bare(worker, param);
    if (request != NULL) {
        request->flags |= UCP_REQUEST_NO_DATA | UCP_REQUEST_ACCESS;
        request->rma.source = 0;
        ucp_request_note(request, worker->rma_error);
        worker->rma_error = UCS_OK;
        flush_conns(worker, request);
        flush_dirty_eps(worker, request);
        ucp_request_complete(request, UCS_OK);
        result = ucp_request_return(request, param, UCP_RETURN_ANY);
    }
    ucp_worker_leave(worker);
    return result;
}

/* Holds up the ordered queue until the operations before it have ended. */
static bool await_earlier(ucp_request_t *request)
{
    if (!is_oldest(request))
        return false;
    ucp_request_complete(request, UCS_OK);
    return true;
}

static ucs_status_t fence_ep(ucp_ep_t *ep)
{
    const ucp_request_t *newest = ucs_list_item(&ep->rma.operations, ep->rma.operations.previous,
                                                offsetof(ucp_request_t, rma.in_ep));

    ep->rma.fenced = ep->rma.in_order;
    if (ep->rma.unordered == 0 || (newest->flags & UCP_REQUEST_BARRIER))
        return UCS_OK;

    ucp_request_t *barrier = ucp_request_new_internal(ep->worker, NULL);
    if (barrier == NULL)
        return UCS_ERR_NO_MEMORY;
    barrier->flags |= UCP_REQUEST_BARRIER | UCP_REQUEST_NO_DATA;
    ep->rma.barriers++;
    ucp_conn_tie(ep->conn, ep, barrier);
    ucp_rma_track(barrier, 0);
    ucp_conn_post(barrier, await_earlier);
    return UCS_OK;
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucs_status_t status = UCS_OK;

    atomic_thread_fence(memory_order_seq_cst); /* for direct accesses */
    ucp_worker_enter(worker);
    ucs_list_for_each_safe (ep, &worker->dirty_eps, ucp_ep_t, rma.in_dirty) {
        if (is_clean(ep))
            ucs_list_detach(&ep->rma.in_dirty);
        else if (fence_ep(ep) != UCS_OK)
            status = UCS_ERR_NO_MEMORY;
    }
    ucp_worker_leave(worker);
    return status;
}

/* The queues of a connection, and the requests that are tied to it. */
#include <ucp/conn/conn.h>

#include <ucp/conn/ep.h>
#include <ucp/rma/rma.h>

#include <stdlib.h>

/* What a sender may send between two calls to progress, and so past its receiver's budget. */
#define CREDIT UCS_MIB

#define STEPS_PER_TURN 256

ucp_conn_t ucp_no_conn;

static bool may_send(const ucp_conn_t *conn)
{
    return conn->link != NULL && conn->status == UCS_OK;
}

static bool nothing_is_ahead(const ucp_conn_t *conn)
{
    return may_send(conn) && ucs_list_is_empty(&conn->control) && ucs_list_is_empty(&conn->ordered);
}

/*
 * The first message takes the long way, which notes that the link is in use. So does every one on a
 * link that gathers, since its send may have to wait until it has left.
 */
static void update_direct_limit(ucp_conn_t *conn)
{
    conn->direct_limit = nothing_is_ahead(conn) && conn->was_used && conn->lane->ops->gather == NULL
                             ? conn->lane->thresholds.whole
                             : 0;
}

void ucp_conn_mark_busy(ucp_conn_t *conn)
{
    if (ucs_list_is_empty(&conn->in_busy))
        ucs_list_append(&conn->worker->busy_conns, &conn->in_busy);
    update_direct_limit(conn);
    ucp_worker_note_work(conn->worker);
}

bool ucp_conn_send_direct_parts(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                                const ucp_dt_iov_t *parts, size_t count)
{
    size_t length = 0;

    for (size_t i = 0; i < count; i++)
        length += ucs_size_min(parts[i].length, conn->direct_limit);
    if (length >= conn->direct_limit)
        return false;

    size_t granted = length;
    char *to = conn->lane->ops->reserve(conn->link, &granted);
    if (to == NULL || granted < length)
        return false;
    for (size_t i = 0; i < count; to += parts[i++].length)
        ucs_copy(to, parts[i].buffer, parts[i].length);
    conn->lane->ops->commit(conn->link, type, word, length);
    return true;
}

bool ucp_conn_has_credit(ucp_conn_t *conn)
{
    if (conn->credit <= 0 && conn->credit_progress != conn->worker->progress_count) {
        conn->credit_progress = conn->worker->progress_count;
        conn->credit = CREDIT;
    }
    conn->wants_credit = conn->credit <= 0;
    return !conn->wants_credit;
}

void ucp_conn_tie(ucp_conn_t *conn, ucp_ep_t *ep, ucp_request_t *request)
{
    request->flags |= UCP_REQUEST_TIED;
    request->conn = conn;
    request->ep = ep;
    request->id = 0;
    request->remote_id = 0;
    request->region = 0;
    request->scratch = NULL;
    request->header_length = 0;
    request->header_sent = 0;
    request->type = UCP_WIRE_DATA;
    request->since = ucp_coarse_seconds();
    ucs_list_init(&request->link);
    ucs_list_append(&conn->requests, &request->in_conn);
    if (ep != NULL) {
        ep->pending++;
        ucs_list_append(&ep->requests, &request->in_owner);
    } else if (request->kind != UCP_REQUEST_SEND) {
        request->mark = ++conn->receives_begun;
        ucs_list_append(&conn->receives, &request->in_owner);
    }
}

void ucp_conn_take_over(ucp_conn_t *conn, ucp_conn_t *from)
{
    ucs_list_for_each (request, &from->requests, ucp_request_t, in_conn)
        request->conn = conn;
    ucs_list_move_all(&conn->requests, &from->requests);
    ucs_list_move_all(&conn->control, &from->control);
    ucs_list_move_all(&conn->ordered, &from->ordered);
    conn->accesses_sent += from->accesses_sent;
    ucp_conn_mark_busy(conn);
}

static bool holds_anything(const ucp_conn_t *conn)
{
    return conn->link->departed != conn->link->taken;
}

unsigned ucp_conn_settle_departures(void *arg)
{
    ucp_conn_t *conn = arg;
    unsigned count = 0;

    for (ucp_request_t *oldest;
         (oldest = ucs_list_first(&conn->departing, ucp_request_t, link)) != NULL &&
         oldest->mark <= conn->link->departed;
         count++)
        ucp_request_complete(oldest, UCS_OK);
    return count;
}

void ucp_conn_complete_sent(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (holds_anything(conn) && (request->flags & UCP_REQUEST_AT_ONCE))
        conn->lane->ops->is_flushed(conn->link);
    ucp_conn_settle_departures(conn);
    if (!holds_anything(conn) || (request->flags & UCP_REQUEST_AT_ONCE)) {
        ucp_request_complete(request, UCS_OK);
        return;
    }
    request->mark = conn->link->taken;
    ucs_list_remove(&request->link);
    ucs_list_append(&conn->departing, &request->link);
    ucp_worker_note_work(conn->worker);
}

bool ucp_conn_name_request(ucp_request_t *request)
{
    ucp_worker_t *worker = request->worker;
    uint32_t slot;

    if (request->id == 0 && ucs_slots_add(&worker->named, request, &slot))
        request->id = UCP_REQUEST_ID_BIT | (uint64_t)++worker->last_serial << 32 | slot;
    return request->id != 0;
}

void ucp_conn_withdraw(ucp_request_t *request, ucs_status_t status)
{
    ucp_conn_t *conn = request->conn;

    ucs_list_detach(&request->link);
    request->flags |= UCP_REQUEST_WITHDRAWN;
    if (request->id != 0)
        ucs_slots_remove(&request->worker->named, (uint32_t)request->id);
    if (request->flags & UCP_REQUEST_EXPOSED)
        uct_link_invalidate(conn->link, request->exposure, status != UCS_OK);
    request->flags &= ~(uint32_t)UCP_REQUEST_EXPOSED;
    if (conn->filling_request == request)
        conn->filling_request = NULL;
}

void ucp_conn_untie(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    ucs_list_remove(&request->in_conn);
    request->flags &= ~(uint32_t)UCP_REQUEST_TIED;
    if (request->scratch != NULL)
        free(request->scratch);
    if (request->ep != NULL) {
        ucp_ep_disown(request);
    } else if (request->kind != UCP_REQUEST_SEND) {
        ucs_list_remove(&request->in_owner);
        if (!ucs_list_is_empty(&conn->parting_eps))
            ucp_eps_part(conn);
    }
    if (conn->user_eps == 0 && (conn->peer_retired || conn->has_ended))
        ucp_conn_mark_busy(conn);
}

void ucp_conn_queue(ucs_list_t *queue, ucp_request_t *request, ucp_step_t step)
{
    request->step = step;
    ucs_list_append(queue, &request->link);
    ucp_conn_mark_busy(request->conn);
}

void ucp_conn_queue_first(ucp_conn_t *conn, ucs_list_t *requests)
{
    ucp_request_t *first = ucs_list_first(&conn->ordered, ucp_request_t, link);
    bool is_midway = first != NULL && (first->flags & UCP_REQUEST_BEGUN);

    ucs_list_move_all(is_midway ? first->link.next : conn->ordered.next, requests);
    ucp_conn_mark_busy(conn);
}

/* A link that refuses everything can still give way to the next lane. */
static bool run_step(ucp_conn_t *conn, ucp_request_t *request)
{
    uint64_t activity = conn->activity;
    bool has_left = request->step(request);

    conn->was_used |= has_left || conn->activity != activity;
    if (!ucs_list_is_empty(&conn->departing))
        ucp_conn_settle_departures(conn);
    return has_left;
}

void ucp_conn_post(ucp_request_t *request, ucp_step_t step)
{
    ucp_conn_t *conn = request->conn;
    bool is_first = nothing_is_ahead(conn);

    request->step = step;
    ucs_list_append(&conn->ordered, &request->link);
    if (is_first && run_step(conn, request))
        update_direct_limit(conn);
    else
        ucp_conn_mark_busy(conn);
}

static bool send_queued_control(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (!conn->send(conn->link, request->type, request->word, request->scratch,
                    request->header_length))
        return false;
    conn->owes_flush = holds_anything(conn);
    ucp_request_complete(request, UCS_OK);
    return true;
}

/* The peer waits for a control message, and this process may end as soon as the call returns. */
static unsigned flush_control(ucp_conn_t *conn)
{
    conn->owes_flush = false;
    conn->lane->ops->is_flushed(conn->link);
    return ucp_conn_settle_departures(conn);
}

void ucp_conn_queue_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                            size_t length)
{
    void *copy = malloc(length + 1);
    ucp_request_t *request = copy == NULL ? NULL : ucp_request_new_internal(conn->worker, NULL);
    if (request == NULL) {
        free(copy);
        ucp_conn_fail(conn, UCS_ERR_NO_MEMORY, "there is no memory left to answer it");
        return;
    }
    ucs_copy(copy, body, length);
    ucp_conn_tie(conn, NULL, request);
    request->type = type;
    request->word = word;
    request->scratch = copy;
    request->header_length = (uint16_t)length;
    ucp_conn_queue(&conn->control, request, send_queued_control);
}

void ucp_conn_send_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                           size_t length)
{
    if (!may_send(conn) || !ucs_list_is_empty(&conn->control) ||
        !conn->send(conn->link, type, word, body, length)) {
        if (conn->status == UCS_OK)
            ucp_conn_queue_control(conn, type, word, body, length);
        return;
    }
    conn->was_used = true;
    /* The caller may be amid a request, so whatever else this ends is left to progress. */
    if (holds_anything(conn) || !ucs_list_is_empty(&conn->departing)) {
        conn->owes_flush = true;
        ucp_conn_mark_busy(conn);
        if (!conn->worker->is_polling)
            conn->lane->ops->is_flushed(conn->link);
    }
}

void ucp_conn_send_ats(ucp_conn_t *conn, uint64_t send_id, ucs_status_t status)
{
    if (conn->peer == NULL)
        return;
    ucs_list_for_each (other, &conn->peer->conns, ucp_conn_t, in_peer) {
        if (other == conn || other->was_used || !ucs_list_is_empty(&other->eps))
            ucp_conn_send_status(other, UCP_WIRE_ATS, send_id, status);
    }
}

void ucp_conn_send_status(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                          ucs_status_t status)
{
    int8_t value = status;

    ucp_conn_send_control(conn, type, word, &value, sizeof(value));
}

bool ucp_conn_await_flushed(ucp_request_t *request)
{
    if (!request->conn->lane->ops->is_flushed(request->conn->link))
        return false;
    ucp_conn_settle_departures(request->conn);
    ucp_request_complete(request, UCS_OK);
    return true;
}

/* Returns how many requests have left the queue. */
static unsigned run_queue(ucp_conn_t *conn, ucs_list_t *queue)
{
    unsigned count = 0;

    while (count < STEPS_PER_TURN && !ucs_list_is_empty(queue) && may_send(conn) &&
           (queue != &conn->ordered || ucs_list_is_empty(&conn->control)) &&
           run_step(conn, ucs_list_first(queue, ucp_request_t, link)))
        count++;
    return count;
}

static unsigned run_queues(ucp_conn_t *conn)
{
    uint64_t activity = conn->activity;

    if (conn->fetched_count > 0)
        ucp_send_fetched(conn);
    if (conn->peer != NULL && conn->peer->open_eps == 0)
        ucp_send_served(conn);

    unsigned count = run_queue(conn, &conn->control);
    count += run_queue(conn, &conn->ordered);
    count += run_queue(conn, &conn->pushes);
    count += run_queue(conn, &conn->pulls);
    if (conn->owes_flush && may_send(conn))
        count += flush_control(conn);
    update_direct_limit(conn);
    return count + (conn->activity != activity);
}

static bool has_queued(const ucp_conn_t *conn)
{
    return !ucs_list_is_empty(&conn->control) || !ucs_list_is_empty(&conn->ordered) ||
           !ucs_list_is_empty(&conn->pushes) || !ucs_list_is_empty(&conn->pulls);
}

unsigned ucp_conns_progress(ucp_worker_t *worker)
{
    unsigned count = 0;
    ucs_list_t turn;

    ucs_list_init(&turn);
    ucs_list_move_all(&turn, &worker->busy_conns);
    while (!ucs_list_is_empty(&turn)) {
        ucp_conn_t *conn = ucs_container_of(ucs_list_pop(&turn), ucp_conn_t, in_busy);

        count += run_queues(conn);
        if (has_queued(conn) && conn->status == UCS_OK && ucs_list_is_empty(&conn->in_busy))
            ucs_list_append(&worker->busy_conns, &conn->in_busy);
        if (conn->status != UCS_OK || conn->user_eps == 0)
            count += ucp_conn_review(conn);
    }
    return count;
}

bool ucp_conns_are_waiting(ucp_worker_t *worker)
{
    worker->is_polling = true;
    unsigned count = ucp_conns_progress(worker);
    worker->is_polling = false;

    ucs_list_for_each (conn, &worker->busy_conns, ucp_conn_t, in_busy) {
        const ucp_request_t *pull = ucs_list_first(&conn->pulls, ucp_request_t, link);

        count += conn->status != UCS_OK || !has_queued(conn) ||
                 (conn->wants_credit && !ucs_list_is_empty(&conn->ordered)) ||
                 (pull != NULL && (pull->flags & UCP_REQUEST_MAY_READ));
    }
    return count == 0;
}

/* The queues of a connection, and the operations in them. */
#include <ucp/conn/ep.h>
#include <ucp/conn/multilink.h>

#include <stdlib.h>

/* What a sender may send between two calls to progress, and so past its receiver's budget. */
#define CREDIT UCS_MIB

#define STEPS_PER_TURN 256

/* A control message that the link could not take at once. */
typedef struct {
    ucp_op_t op;
    ucp_wire_type_t type;
    uint64_t word;
    void *body;
    size_t length;
} control_t;

ucp_conn_t ucp_no_conn;

const ucp_op_class_t ucp_order_class = {.name = "internal", .role = UCP_ROLE_ORDER};

static bool may_send(const ucp_conn_t *conn)
{
    return conn->link != NULL && conn->status == UCS_OK;
}

static bool nothing_is_ahead(const ucp_conn_t *conn)
{
    return may_send(conn) && ucs_list_is_empty(&conn->control) && ucs_list_is_empty(&conn->ordered);
}

/* The first message takes the long way, which notes that the link is in use. */
static void update_direct_limit(ucp_conn_t *conn)
{
    conn->direct_limit = conn->credit_limit = conn->gather_limit = 0;
    if (!nothing_is_ahead(conn) || !conn->was_used)
        return;

    const ucp_thresholds_t *at = &conn->lane->thresholds;
    if (conn->lane->ops->gather != NULL) {
        conn->gather_limit = ucs_size_min(at->whole, UCP_MIN_BORROWED);
    } else {
        conn->direct_limit = at->whole;
        conn->credit_limit = ucs_size_min(at->whole, at->loan);
    }
}

void ucp_conn_mark_busy(ucp_conn_t *conn)
{
    ucs_list_enlist(&ucp_conns(conn->worker)->busy, &conn->in_busy);
    update_direct_limit(conn);
    ucp_worker_note_work(conn->worker);
}

void ucp_conn_defer(ucp_conn_t *conn, ucp_event_t *task)
{
    if (!ucs_list_is_empty(&task->link))
        return;
    ucs_list_append(&conn->tasks, &task->link);
    ucp_conn_mark_busy(conn);
}

bool ucp_conn_send_iov(ucp_conn_t *conn, size_t limit, ucp_wire_type_t type, uint64_t word,
                       const ucp_dt_iov_t *pieces, size_t count)
{
    size_t length = 0;

    for (size_t i = 0; i < count; i++)
        length += ucs_size_min(pieces[i].length, limit);
    if (length >= limit)
        return false;

    size_t granted = length;
    char *to = conn->reserve(conn->link, &granted);
    if (to == NULL || granted < length)
        return false;
    for (size_t i = 0; i < count; to += pieces[i++].length)
        ucs_copy(to, pieces[i].buffer, pieces[i].length);
    conn->commit(conn->link, type, word, length);
    return true;
}

bool ucp_conn_has_credit(ucp_conn_t *conn)
{
    if (conn->credit <= 0 && (conn->credit_progress != conn->worker->progress_count ||
                              conn->worker->on_progress_thread)) {
        conn->credit_progress = conn->worker->progress_count;
        conn->credit = CREDIT;
    }
    conn->wants_credit = conn->credit <= 0;
    return !conn->wants_credit;
}

/* The start and the end of an operation */

void ucp_op_leave_ep(ucp_op_t *op)
{
    ucp_ep_t *ep = op->ep;

    op->ep = NULL;
    ucs_list_detach(&op->in_owner);
    if (ucs_list_is_empty(&ep->ops) && ep->when_idle != NULL)
        ucp_event_queue(ep->worker, &ep->event, ep->when_idle);
    if (op->class->leave_ep != NULL)
        op->class->leave_ep(op, ep);
}

static void release_those_awaiting_receives(ucp_conn_t *conn)
{
    ucp_op_t *oldest;

    while ((oldest = ucs_list_first(&conn->receives, ucp_op_t, in_owner)) != NULL &&
           oldest->class->role == UCP_ROLE_ORDER)
        ucp_op_complete(oldest, UCS_OK);
}

void ucp_op_end(ucp_request_t *request)
{
    ucp_op_t *op = ucp_op_of(request);
    ucp_conn_t *conn = op->conn;
    ucp_ep_t *ep = op->ep;
    bool is_receive = op->class->role == UCP_ROLE_RECEIVE;

    ucs_list_remove(&op->in_conn);
    if (ep != NULL)
        ucp_op_leave_ep(op);
    else
        ucs_list_remove(&op->in_owner);
    if (conn->user_eps == 0 && (conn->lasting.peer_retired || conn->has_ended))
        ucp_conn_mark_busy(conn);
    if (op->class->end != NULL)
        op->class->end(op, ep);
    else
        ucp_request_announce(request);
    if (is_receive)
        release_those_awaiting_receives(conn);
}

ucp_op_t *ucp_op_new_internal(const ucp_op_class_t *class, ucp_conn_t *conn, ucp_ep_t *ep,
                              ucp_request_t *parent)
{
    ucp_request_t *request = ucp_request_new_internal(conn->worker, parent);

    return request == NULL ? NULL : ucp_op_init(request, class, conn, ep);
}

void ucp_op_complete(ucp_op_t *op, ucs_status_t status)
{
    ucp_op_dequeue(op);
    op->is_stopped = true;
    if (op->id != 0)
        ucs_slots_remove(&ucp_conns(op->request.worker)->ops, (uint32_t)op->id);
    if (op->class->stop != NULL)
        op->class->stop(op, status);
    ucp_request_end_part(&op->request, status);
}

void ucp_op_abort(ucp_op_t *op, ucs_status_t status)
{
    if (op->class->abort != NULL)
        op->class->abort(op, status);
    ucp_op_complete(op, status);
}

ucs_status_ptr_t ucp_op_return(ucp_op_t *op, const ucp_request_param_t *param)
{
    if (op->must_end_at_once && !op->is_stopped)
        ucp_op_complete(op, UCS_ERR_NO_RESOURCE);
    return ucp_request_return(&op->request, param, UCP_RETURN_ANY);
}

void ucp_op_await_receives(ucp_op_t *op)
{
    ucs_list_append(&op->conn->receives, &op->in_owner);
    release_those_awaiting_receives(op->conn);
}

/* Sends that the link holds in this process */

static inline uint64_t taken(const ucp_conn_t *conn)
{
    return conn->multilink != NULL ? conn->multilink->replay.sent : conn->link->taken;
}

static inline uint64_t departed(const ucp_conn_t *conn)
{
    return conn->multilink != NULL ? ucp_multilink_departed(conn->multilink) : conn->link->departed;
}

static inline bool holds_anything(const ucp_conn_t *conn)
{
    return departed(conn) != taken(conn);
}

/* Has the link send what it has gathered. True if nothing is left in this process. */
static bool send_gathered(ucp_conn_t *conn)
{
    return conn->multilink != NULL ? ucp_multilink_flush(conn->multilink)
                                   : conn->lane->ops->is_flushed(conn->link);
}

unsigned ucp_conn_settle_departures(void *arg)
{
    ucp_conn_t *conn = arg;
    unsigned count = 0;

    for (ucp_op_t *oldest;
         (oldest = ucs_list_first(&conn->departing, ucp_op_t, request.link)) != NULL &&
         oldest->departs_at <= departed(conn);
         count++)
        ucp_op_complete(oldest, UCS_OK);
    return count;
}

static bool flush_link(ucp_conn_t *conn)
{
    bool is_flushed = send_gathered(conn);

    if (!ucs_list_is_empty(&conn->departing))
        ucp_conn_settle_departures(conn);
    return is_flushed;
}

bool ucp_conn_is_flushed(ucp_conn_t *conn)
{
    return conn == &ucp_no_conn || (ucs_list_is_empty(&conn->ordered) && conn->unsent == 0 &&
                                    (conn->link == NULL || flush_link(conn)));
}

bool ucp_op_await_flushed(ucp_op_t *op)
{
    if (op->conn->unsent > 0 || !flush_link(op->conn))
        return false;
    ucp_op_complete(op, UCS_OK);
    return true;
}

bool ucp_conn_holds_sent(ucp_conn_t *conn)
{
    const ucp_op_t *oldest = ucs_list_first(&conn->departing, ucp_op_t, request.link);
    uint64_t until = departed(conn);

    if (ucs_likely(oldest == NULL || oldest->departs_at > until))
        return until != taken(conn);
    ucp_conn_settle_departures(conn);
    return holds_anything(conn);
}

void ucp_op_await_departure(ucp_op_t *op)
{
    ucp_conn_t *conn = op->conn;

    op->departs_at = taken(conn);
    ucs_list_move(&conn->departing, &op->request.link);
    if (conn->multilink != NULL && conn->multilink->is_asking)
        ucp_conn_mark_busy(conn);
    ucp_worker_note_work(conn->worker);
}

void ucp_op_complete_sent(ucp_op_t *op)
{
    if (op->must_end_at_once && holds_anything(op->conn))
        flush_link(op->conn);
    if (ucp_conn_holds_sent(op->conn) && !op->must_end_at_once)
        ucp_op_await_departure(op);
    else
        ucp_op_complete(op, UCS_OK);
}

/* Queueing */

void ucp_op_queue(ucp_op_t *op, ucs_list_t *queue, ucp_step_t step)
{
    op->step = step;
    ucs_list_append(queue, &op->request.link);
    ucp_conn_mark_busy(op->conn);
}

void ucp_ops_queue_first(ucp_conn_t *conn, ucs_list_t *ops)
{
    ucp_op_t *first = ucs_list_first(&conn->ordered, ucp_op_t, request.link);

    ucs_list_move_all(
        first != NULL && first->has_begun ? first->request.link.next : conn->ordered.next, ops);
    ucp_conn_mark_busy(conn);
}

void ucp_conn_merge(ucp_conn_t *conn, ucp_conn_t *from)
{
    ucs_list_for_each (op, &from->ops, ucp_op_t, in_conn)
        op->conn = conn;
    ucs_list_move_all(&conn->ops, &from->ops);
    ucs_list_move_all(&conn->control, &from->control);
    ucs_list_move_all(&conn->ordered, &from->ordered);
    UCP_PARTS_CALL(conn->worker->context, conn_merged, conn, from);
    ucp_conn_mark_busy(conn);
}

/* A link that refuses everything can still give way to the next lane. */
static bool run_step(ucp_conn_t *conn, ucp_op_t *op)
{
    uint64_t activity = conn->activity;

    op->is_gathering = false;
    bool has_left = op->step(op);
    conn->was_used |= has_left || conn->activity != activity;
    if (!ucs_list_is_empty(&conn->departing))
        ucp_conn_settle_departures(conn);
    return has_left;
}

static inline void post(ucp_op_t *op, ucp_step_t step)
{
    ucp_conn_t *conn = op->conn;
    bool is_first = nothing_is_ahead(conn);

    op->step = step;
    ucs_list_append(&conn->ordered, &op->request.link);
    if (is_first && run_step(conn, op))
        update_direct_limit(conn);
    else
        ucp_conn_mark_busy(conn);
}

/* Lets the operation that is gathering grow no more, and starts it if nothing is ahead of it. */
static void end_gathering(ucp_conn_t *conn)
{
    ucp_op_t *op = ucp_conn_gathering(conn);

    if (op == NULL)
        return;
    op->is_gathering = false;
    ucp_op_dequeue(op);
    post(op, op->step);
}

void ucp_op_post(ucp_op_t *op, ucp_step_t step)
{
    if (!ucs_list_is_empty(&op->conn->ordered))
        end_gathering(op->conn);
    post(op, step);
}

void ucp_op_gather(ucp_op_t *op, ucp_step_t step)
{
    end_gathering(op->conn);
    op->is_gathering = true;
    ucp_op_queue(op, &op->conn->ordered, step);
}

/* Control messages */

static void free_body(ucp_op_t *op, ucs_status_t status)
{
    free(((control_t *)op)->body);
}

static bool send_queued_control(ucp_op_t *op)
{
    const control_t *control = (control_t *)op;
    ucp_conn_t *conn = op->conn;

    if (!conn->send(conn->link, control->type, control->word, control->body, control->length))
        return false;
    conn->owes_flush = holds_anything(conn);
    ucp_op_complete(op, UCS_OK);
    return true;
}

void ucp_conn_queue_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                            size_t length)
{
    static const ucp_op_class_t class = {.name = "internal", .stop = free_body};
    void *copy = malloc(length + 1);
    control_t *control =
        copy == NULL ? NULL : (control_t *)ucp_op_new_internal(&class, conn, NULL, NULL);

    if (control == NULL) {
        free(copy);
        ucp_conn_fail(conn, UCS_ERR_NO_MEMORY, "there is no memory left to answer it");
        return;
    }
    ucs_copy(copy, body, length);
    control->type = type;
    control->word = word;
    control->body = copy;
    control->length = length;
    ucp_op_queue(&control->op, &conn->control, send_queued_control);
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
    if (!holds_anything(conn) && ucs_list_is_empty(&conn->departing))
        return;
    /*
     * The peer waits for it, and this process may end as soon as the call returns. The caller may
     * be amid an operation, so whatever else has left with it is completed by progress.
     */
    conn->owes_flush = true;
    ucp_conn_mark_busy(conn);
    if (!conn->worker->is_polling)
        send_gathered(conn);
}

void ucp_conn_send_status(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                          ucs_status_t status)
{
    int8_t value = status;

    ucp_conn_send_control(conn, type, word, &value, sizeof(value));
}

/* Progress */

/* The progress thread cannot pack a generic datatype. Only among pushes may it pass over one. */
static ucp_op_t *next_in(ucp_conn_t *conn, ucs_list_t *queue)
{
    ucs_list_for_each (op, queue, ucp_op_t, request.link) {
        if (ucs_likely(op->request.buffer.kind != UCP_BUFFER_GENERIC ||
                       !conn->worker->on_progress_thread))
            return op;
        ucp_worker_note_work(conn->worker);
        if (queue != &conn->pushes)
            break;
    }
    return NULL;
}

/* Returns how many operations have left the queue. */
static unsigned run_queue(ucp_conn_t *conn, ucs_list_t *queue)
{
    unsigned count = 0;
    ucp_op_t *op;

    while (count < STEPS_PER_TURN && (op = next_in(conn, queue)) != NULL && may_send(conn) &&
           (queue != &conn->ordered || ucs_list_is_empty(&conn->control)) && run_step(conn, op))
        count++;
    return count;
}

static bool has_multilink(const ucp_conn_t *conn)
{
    return conn->multilink != NULL && conn->status == UCS_OK;
}

static unsigned run_queues(ucp_conn_t *conn)
{
    uint64_t activity = conn->activity;

    ucs_list_drain (task, &conn->tasks, ucp_event_t, link)
        task->run(task);

    unsigned count = has_multilink(conn) ? ucp_multilink_progress(conn->multilink) : 0;
    count += run_queue(conn, &conn->control);
    count += run_queue(conn, &conn->ordered);
    count += run_queue(conn, &conn->timed);
    count += run_queue(conn, &conn->pushes);
    count += run_queue(conn, &conn->pulls);
    if (conn->owes_flush && may_send(conn)) {
        conn->owes_flush = false;
        send_gathered(conn);
        count += ucp_conn_settle_departures(conn);
    }
    update_direct_limit(conn);
    return count + (conn->activity != activity);
}

static bool has_queued(const ucp_conn_t *conn)
{
    return !ucs_list_is_empty(&conn->control) || !ucs_list_is_empty(&conn->ordered) ||
           !ucs_list_is_empty(&conn->pushes) || !ucs_list_is_empty(&conn->pulls) ||
           !ucs_list_is_empty(&conn->timed) || (has_multilink(conn) && conn->multilink->stays_busy);
}

unsigned ucp_conns_progress(ucp_worker_t *worker)
{
    ucs_list_t *busy = &ucp_conns(worker)->busy;
    unsigned count = 0;
    ucs_list_t turn;

    ucs_list_take_all(&turn, busy);
    ucs_list_drain (conn, &turn, ucp_conn_t, in_busy) {
        count += run_queues(conn);
        if (has_queued(conn) && conn->status == UCS_OK)
            ucs_list_enlist(busy, &conn->in_busy);
        if (conn->status != UCS_OK || conn->user_eps == 0)
            count += ucp_conn_review(conn);
    }
    return count;
}

bool ucp_conns_are_waiting(ucp_worker_t *worker)
{
    worker->is_polling = true;
    unsigned count = ucp_conns_progress(worker);
    uct_region_release(&worker->guard);
    worker->is_polling = false;

    ucs_list_for_each (conn, &ucp_conns(worker)->busy, ucp_conn_t, in_busy) {
        const ucp_op_t *pull = ucs_list_first(&conn->pulls, ucp_op_t, request.link);

        count += conn->status != UCS_OK || !has_queued(conn) ||
                 (conn->wants_credit && !ucs_list_is_empty(&conn->ordered)) ||
                 (pull != NULL && pull->polls) ||
                 (has_multilink(conn) && ucp_multilink_polls(conn->multilink)) ||
                 !ucs_list_is_empty(&conn->timed);
    }
    return count == 0;
}

/*
 * The end of an endpoint: closing, and failing.
 *
 * A graceful close is a flush, and waits for the endpoint's other operations too. Those that only
 * the peer's application can finish are waited for until that has closed as well; then they stay on
 * the connection, and the endpoint goes.
 *
 *   ATTACH   word: the receiver's pair id. A server has accepted it. Answered by BYE if it is gone
 *   BYE      word: the receiver's pair id, whose other end has closed. body: 1 if gracefully
 *   CLOSED   word: 1 when the sender has closed its last endpoint to the receiver; 0 when it has
 *            made another
 */
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/worker/worker.h>

/* A peer that has closed may still be receiving. */
#define CLOSE_PATIENCE_NS UCS_NS_PER_S

/* An endpoint's. */
typedef struct {
    ucp_ep_t *ep;
    ucp_request_t *request; /* of a close that has to wait */
    ucs_list_t link;        /* meanwhile, in closing_on() or patient_in() */
    uint64_t quiet_since_ns;
    uint64_t seen_activity;
    bool has_flushed;
    bool was_reported; /* its error handler has run */
    bool peer_said_bye;
} ending_t;

typedef struct {
    ucp_op_t op;
    uint64_t pair_id;
} bye_to_send_t;

/* A BYE that waits behind what came before it. */
typedef struct {
    ucp_op_t op;
    ucp_event_t turn;
    uint32_t ep_id;
} bye_heard_t;

static ending_t *ending_of(const ucp_ep_t *ep)
{
    return ep->parts[UCP_PART_CLOSE];
}

static ucs_list_t *closing_on(const ucp_conn_t *conn)
{
    return conn->parts[UCP_PART_CLOSE];
}

/* Closing endpoints whose peer has closed too, by when their patience ends. */
static ucs_list_t *patient_in(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_CLOSE];
}

static ucp_ep_t *ep_of(ucp_event_t *event)
{
    return ucs_container_of(event, ucp_ep_t, event);
}

/* With UCS_OK, the operations go on without their endpoint. */
static void let_go_of_ops(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_op_t *op;

    if (ucs_list_is_empty(&ep->ops))
        return;
    if (ep->conn->link != NULL)
        ucp_conn_settle_departures(ep->conn);
    if (status == UCS_OK)
        ucp_stream_unpark(ep);
    while ((op = ucs_list_first(&ep->ops, ucp_op_t, in_owner)) != NULL) {
        if (status == UCS_OK || op->is_stopped || op->is_in_transport) {
            ucp_op_leave_ep(op);
            ucp_rma_release_flushes(ep);
        } else {
            ucp_op_abort(op,
                         ep->lost_nothing && op->class->role == UCP_ROLE_ORDER ? UCS_OK : status);
        }
    }
}

/* Failing */

static void free_if_unwanted(ucp_ep_t *ep)
{
    if (ep->is_users || ucp_stream_has_data(ep) || ucp_ep_is_closing(ep))
        return;
    if (ep->was_lent)
        ucp_ep_make_spare(ep);
    else
        ucp_ep_free(ep);
}

/* The handler may close the endpoint. */
static void report_failure(ucp_event_t *event)
{
    ucp_ep_t *ep = ep_of(event);

    ending_of(ep)->was_reported = ep->on_error.cb != NULL;
    if (ep->on_error.cb != NULL)
        ep->on_error.cb(ep->user_data, ep, ep->status);
    else
        free_if_unwanted(ep);
}

/* For an endpoint that is about to fail. */
static void count_losses(ucp_ep_t *ep, ucs_status_t status, bool in_good_order)
{
    ep->lost_nothing = !ucp_rma_lose_unconfirmed(ep, status) && in_good_order;
    ucs_list_for_each (op, &ep->ops, ucp_op_t, in_owner)
        ep->lost_nothing &= op->class->role == UCP_ROLE_ORDER;
}

static void fail(ucp_ep_t *ep, ucs_status_t status)
{
    ep->status = status;
    ucs_list_detach(&ending_of(ep)->link);
    let_go_of_ops(ep, status);
    ucp_ep_unbind(ep);
    ucp_stream_end(ep, status);
    ucp_event_queue(ep->worker, &ep->event, ucp_ep_is_closing(ep) ? ep->when_idle : report_failure);
}

static void count_losses_on(ucp_conn_t *conn)
{
    ucs_list_for_each (ep, &conn->eps, ucp_ep_t, in_conn)
        count_losses(ep, conn->status, conn->peer != NULL && conn->peer->has_closed);
}

static void fail_all_on(ucp_conn_t *conn)
{
    while (!ucs_list_is_empty(&conn->eps))
        fail(ucs_list_first(&conn->eps, ucp_ep_t, in_conn), conn->status);
}

/* The closing of the other end */

/* Where the client's data goes, so that the answer comes behind it. */
static ucp_conn_t *conn_in_use(ucp_conn_t *arrival)
{
    ucs_list_for_each (conn, &arrival->peer->conns, ucp_conn_t, in_peer) {
        if (conn->was_used && conn->status == UCS_OK && !conn->lasting.is_retired &&
            !conn->lasting.peer_retired)
            return conn;
    }
    return arrival;
}

static ucs_status_t attach_handler(void *arg, uint64_t pair_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    const ucp_ep_t *ep = ucp_ep_find(conn->worker, conn->peer, pair_id);

    if (ep == NULL || !ep->is_users)
        ucp_conn_send_control(conn_in_use(conn), UCP_WIRE_BYE, ucp_pair_mate(pair_id),
                              &(uint8_t){0}, 1);
    return UCS_OK;
}

static void fail_after_bye(ucp_event_t *event)
{
    ucp_ep_t *ep = ep_of(event);

    if (ep->conn->link != NULL)
        ucp_conn_settle_departures(ep->conn);
    count_losses(ep, UCS_ERR_CONNECTION_RESET, ending_of(ep)->peer_said_bye);
    fail(ep, UCS_ERR_CONNECTION_RESET);
}

static void pass_bye_on(ucp_op_t *op, ucs_status_t status)
{
    bye_heard_t *bye = (bye_heard_t *)op;
    ucp_ep_t *ep = ucp_ep_by_id(op->request.worker, bye->ep_id);

    ucs_list_remove(&bye->turn.link);
    if (ep != NULL && ep->status == UCS_OK && !ucp_ep_is_closing(ep))
        ucp_event_queue(ep->worker, &ep->event, fail_after_bye);
}

/* The handlers of earlier active messages have run, and may have begun receives too. */
static void await_receives(ucp_event_t *event)
{
    ucp_op_await_receives(&ucs_container_of(event, bye_heard_t, turn)->op);
}

/* The failure comes after all that the peer sent before, and so after receives that have begun. */
static bool hear_bye_in_turn(const ucp_ep_t *ep, ucp_conn_t *conn)
{
    static const ucp_op_class_t class = {
        .name = "internal", .role = UCP_ROLE_ORDER, .stop = pass_bye_on};
    bye_heard_t *bye = (bye_heard_t *)ucp_op_new_internal(&class, conn, NULL, NULL);

    if (bye == NULL)
        return false;
    bye->ep_id = ep->id;
    ucs_list_init(&bye->turn.link);
    ucp_event_queue(conn->worker, &bye->turn, await_receives);
    return true;
}

static ucs_status_t bye_handler(void *arg, uint64_t pair_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_ep_t *ep = ucp_ep_find(conn->worker, conn->peer, pair_id);
    uint8_t in_good_order;

    if (!ucp_wire_read(&in_good_order, sizeof(in_good_order), body, length))
        return UCS_ERR_INVALID_PARAM;
    if (ep == NULL || ep->pair_status != UCS_OK)
        return UCS_OK;
    /* An endpoint made from a worker's address leads to that worker for as long as it lives. */
    if (ep->is_users && (pair_id & UCP_PAIR_SOCKET) && !hear_bye_in_turn(ep, conn))
        return UCS_ERR_NO_MEMORY; /* with nothing changed, since the message will come again */
    ucp_stream_end(ep, UCS_ERR_CONNECTION_RESET);
    ending_of(ep)->peer_said_bye = in_good_order;
    free_if_unwanted(ep);
    return UCS_OK;
}

/* Closing */

/* Behind the endpoint's data, also where that is parked. */
static bool say_bye(ucp_op_t *op)
{
    ucp_conn_t *conn = op->conn;

    if (ucp_stream_park(op))
        return true;
    if (!conn->send(conn->link, UCP_WIRE_BYE, ((bye_to_send_t *)op)->pair_id,
                    &(uint8_t){op->ep != NULL}, 1))
        return false;
    ucp_op_complete(op, UCS_OK);
    return true;
}

static void post_last_step(ucp_ep_t *ep, ucp_ep_t *owner, ucp_step_t step)
{
    ucp_op_t *op = ucp_op_new_internal(&ucp_order_class, ep->conn, owner, NULL);

    if (op == NULL)
        return;
    ((bye_to_send_t *)op)->pair_id = ucp_pair_mate(ep->pair_id);
    ucp_op_post(op, step);
}

static bool has_sound_conn(const ucp_ep_t *ep)
{
    return ep->conn != &ucp_no_conn && ep->conn->status == UCS_OK;
}

static void stop_using(ucp_ep_t *ep, bool force)
{
    /* A client that still awaits its server says so only behind data; else it answers ATTACH. */
    bool owes_bye = ep->uses_pair && has_sound_conn(ep) &&
                    (ep->peer != NULL || (!force && !ucs_list_is_empty(&ep->ops)));

    ucp_ep_set_handler(ep, (ucp_err_handler_t){0});
    ucs_list_detach(&ep->event.link);
    ucp_stream_end(ep, UCS_ERR_CANCELED);
    ucp_stream_drop_data(ep);
    if (force)
        let_go_of_ops(ep, UCS_ERR_CANCELED);
    else
        ucp_rma_ask_acknowledgement(ep);
    if (owes_bye && ep->peer != NULL)
        ucp_rma_tell_served(ep->peer);
    if (owes_bye)
        post_last_step(ep, force ? NULL : ep, say_bye);
    if (ep->is_users && ep->peer != NULL && --ep->peer->open_eps == 0) {
        ucp_rma_tell_served(ep->peer);
        ucp_peer_tell_closed(ep->peer, true);
    }
}

/* True when the endpoint can be freed. */
static bool has_closed(ucp_ep_t *ep)
{
    ending_t *ending = ending_of(ep);

    ucp_rma_ask_acknowledgement(ep);
    /* What was sent may still be in this process. */
    if (ucs_list_is_empty(&ep->ops) && !ending->has_flushed && has_sound_conn(ep) &&
        ep->conn->was_used) {
        ending->has_flushed = true;
        post_last_step(ep, ep, ucp_op_await_flushed);
    }
    return ucs_list_is_empty(&ep->ops);
}

/*
 * Each operation has reported its own fate, so a peer that went first does not fail the close. But
 * as the last flush, it reports the error of an access that nobody has heard of.
 */
static void finish_closing(ucp_ep_t *ep, ucp_request_t *request, bool force)
{
    ucs_status_t status = force || ending_of(ep)->was_reported ? UCS_OK : ucp_rma_ep(ep)->error;

    ucp_ep_free(ep);
    ucp_request_end_part(request, status);
}

static void go_on_closing(ucp_event_t *event)
{
    ucp_ep_t *ep = ep_of(event);

    if (has_closed(ep))
        finish_closing(ep, ending_of(ep)->request, false);
}

static void be_patient(ending_t *ending, uint64_t now)
{
    ending->quiet_since_ns = now;
    ending->seen_activity = ending->ep->conn->activity;
    ucs_list_move(patient_in(ending->ep->worker), &ending->link);
    ucp_worker_defer_work(ending->ep->worker);
}

static void start_patience_if_peer_closed(ucp_conn_t *conn)
{
    if (conn->peer == NULL || !conn->peer->has_closed)
        return;
    ucs_list_for_each_safe (ending, closing_on(conn), ending_t, link)
        be_patient(ending, ucs_now_ns());
}

static ucs_status_t closed_handler(void *arg, uint64_t word, const void *body, size_t length)
{
    ucp_peer_t *peer = ((ucp_conn_t *)arg)->peer;

    peer->has_closed = word != 0;
    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer)
        start_patience_if_peer_closed(conn);
    return UCS_OK;
}

static unsigned lose_patience(ucp_worker_t *worker)
{
    unsigned count = 0;
    ending_t *ending;

    while ((ending = ucs_list_first(patient_in(worker), ending_t, link)) != NULL) {
        ucp_ep_t *ep = ending->ep;
        uint64_t now = ucs_now_ns();

        if (now - ending->quiet_since_ns < CLOSE_PATIENCE_NS) {
            ucp_worker_defer_work(worker);
            break;
        }
        ucs_list_detach(&ending->link);
        ucp_rma_ask_acknowledgement(ep);
        if (!ep->peer->has_closed) {
            ucs_list_append(closing_on(ep->conn), &ending->link);
        } else if (ep->conn->activity != ending->seen_activity ||
                   !ucs_list_is_empty(&ucp_rma_ep(ep)->tracked)) {
            be_patient(ending, now);
        } else {
            ending->has_flushed = true;
            let_go_of_ops(ep, UCS_OK);
            count++;
        }
    }
    return count;
}

static ucs_status_ptr_t close_ep(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    bool force = ucp_param_flags(param) & UCP_EP_CLOSE_FLAG_FORCE;

    if (ucp_ep_is_closing(ep))
        return UCS_STATUS_PTR(ucp_invalid("the endpoint is being closed already"));

    ucp_request_t *request = ucp_peer_wake(ep->peer)
                                 ? ucp_request_new_bare(ep->worker, param, UCP_REQUEST_ORDERED)
                                 : NULL;
    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    stop_using(ep, force);
    if (force || has_closed(ep)) {
        finish_closing(ep, request, force);
    } else {
        ending_of(ep)->request = request;
        ep->when_idle = go_on_closing;
        ucs_list_append(closing_on(ep->conn), &ending_of(ep)->link);
        start_patience_if_peer_closed(ep->conn);
    }
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    if (ep == NULL || param == NULL)
        return UCS_STATUS_PTR(ucp_invalid("ucp_ep_close_nbx: no argument may be NULL"));

    ucp_worker_t *worker = ep->worker;
    if (ucp_context_is_inherited(worker->context))
        return NULL;
    ucp_worker_enter(worker);
    ucs_status_ptr_t result = close_ep(ep, param);
    ucp_worker_leave(worker);
    return result;
}

static void init_worker(ucp_worker_t *worker)
{
    ucs_list_init(patient_in(worker));
}

static void init_conn(ucp_conn_t *conn)
{
    ucs_list_init(closing_on(conn));
}

static void merge_conn(ucp_conn_t *conn, ucp_conn_t *from)
{
    ucs_list_move_all(closing_on(conn), closing_on(from));
    start_patience_if_peer_closed(conn);
}

static void init_ep(ucp_ep_t *ep)
{
    ending_of(ep)->ep = ep;
    ucs_list_init(&ending_of(ep)->link);
}

static void clean_up_ep(ucp_ep_t *ep)
{
    ucs_list_remove(&ending_of(ep)->link);
}

static bool has_heard_no_bye(ucp_ep_t *ep)
{
    return !ending_of(ep)->peer_said_bye && !ending_of(ep)->was_reported;
}

const ucp_part_t ucp_close_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucs_list_t),
                   [UCP_IN_CONN] = sizeof(ucs_list_t),
                   [UCP_IN_EP] = sizeof(ending_t)},
    .handlers = {[UCP_WIRE_ATTACH] = attach_handler,
                 [UCP_WIRE_BYE] = bye_handler,
                 [UCP_WIRE_CLOSED] = closed_handler},
    .worker_init = init_worker,
    .do_deferred_work = lose_patience,
    .conn_init = init_conn,
    .conn_merged = merge_conn,
    .conn_closed = count_losses_on,
    .conn_ended = fail_all_on,
    .ep_init = init_ep,
    .ep_cleanup = clean_up_ep,
    .ep_let_go = has_heard_no_bye,
};

/*
 * The end of an endpoint: closing, and failing.
 *
 * A graceful close is a flush, and waits for the endpoint's other operations too. Those that only
 * the peer's application can finish are waited for until that has closed as well; then they stay on
 * the connection, and the endpoint goes.
 */
#include <ucp/conn/ep.h>

#include <ucp/proto/transfer.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>

/* A peer that has closed may still be receiving. */
#define CLOSE_PATIENCE_NS UCS_NS_PER_S

static void go_on_closing(ucp_event_t *event);

static void queue_event(ucp_ep_t *ep, void (*run)(ucp_event_t *event))
{
    ucs_list_remove(&ep->event.link);
    ucp_event_queue(ep->worker, &ep->event, run);
}

void ucp_ep_set_handler(ucp_ep_t *ep, ucp_err_handler_t handler)
{
    if (ep->peer != NULL)
        ep->peer->handled_eps += (size_t)(handler.cb != NULL) - (ep->on_error.cb != NULL);
    ep->on_error = handler;
}

void ucp_ep_disown(ucp_request_t *request)
{
    ucp_ep_t *ep = request->ep;

    request->ep = NULL;
    ucs_list_remove(&request->in_owner);
    if (request->flags & UCP_REQUEST_RMA)
        ucp_rma_untrack(ep, request);
    if (--ep->pending == 0 && ep->close_request != NULL)
        queue_event(ep, go_on_closing);
}

static void disown_early(ucp_request_t *request)
{
    ucp_ep_t *ep = request->ep;

    ucp_ep_disown(request);
    ucp_rma_release_flushes(ep);
}

/* With UCS_OK, the requests go on without their endpoint. */
static void let_go_of_requests(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_request_t *request;

    if (ep->pending == 0)
        return;
    if (ep->conn->link != NULL)
        ucp_conn_settle_departures(ep->conn);
    if (status == UCS_OK)
        ucp_conn_queue_first(ep->conn, &ep->stream.parked);
    while ((request = ucs_list_first(&ep->requests, ucp_request_t, in_owner)) != NULL) {
        if (status == UCS_OK ||
            (request->flags & (UCP_REQUEST_WITHDRAWN | UCP_REQUEST_IN_TRANSPORT)))
            disown_early(request);
        else
            ucp_transfer_abort(request, ep->lost_nothing && (request->flags & UCP_REQUEST_NO_DATA)
                                            ? UCS_OK
                                            : status);
    }
}

static void free_if_unwanted(ucp_ep_t *ep)
{
    if (ep->is_users || !ucs_list_is_empty(&ep->stream.data) || ep->close_request != NULL)
        return;
    if (!ep->was_lent) {
        ucp_ep_free(ep);
    } else if (ucs_list_is_empty(&ep->in_spare)) {
        ucp_ep_leave_pair(ep);
        ucs_list_append(&ep->peer->spare_eps, &ep->in_spare);
    }
}

/* The handler may close the endpoint. */
static void report_failure(ucp_event_t *event)
{
    ucp_ep_t *ep = ucs_container_of(event, ucp_ep_t, event);

    ep->was_reported = ep->on_error.cb != NULL;
    if (ep->was_reported)
        ep->on_error.cb(ep->user_data, ep, ep->status);
    else
        free_if_unwanted(ep);
}

void ucp_ep_count_losses(ucp_ep_t *ep, ucs_status_t status, bool in_good_order)
{
    ep->lost_nothing = !ucp_rma_lose_unconfirmed(ep, status) && in_good_order;
    ucs_list_for_each (request, &ep->requests, ucp_request_t, in_owner)
        ep->lost_nothing &= (request->flags & UCP_REQUEST_NO_DATA) != 0;
}

void ucp_ep_fail(ucp_ep_t *ep, ucs_status_t status)
{
    ep->status = status;
    ucs_list_detach(&ep->in_ending);
    let_go_of_requests(ep, status);
    ucp_ep_unbind(ep);
    ucp_stream_end(ep, status);
    queue_event(ep, ep->close_request != NULL ? go_on_closing : report_failure);
}

void ucp_ep_part(ucp_ep_t *ep)
{
    ucs_list_detach(&ep->in_ending);
    if (ep->conn->link != NULL)
        ucp_conn_settle_departures(ep->conn);
    ucp_ep_count_losses(ep, UCS_ERR_CONNECTION_RESET, ep->peer_said_bye);
    ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET);
}

static void part_now(ucp_event_t *event)
{
    ucp_ep_part(ucs_container_of(event, ucp_ep_t, event));
}

void ucp_eps_part(ucp_conn_t *conn)
{
    const ucp_request_t *oldest = ucs_list_first(&conn->receives, ucp_request_t, in_owner);
    ucp_ep_t *ep;

    while ((ep = ucs_list_first(&conn->parting_eps, ucp_ep_t, in_ending)) != NULL &&
           ep->parting_conn == NULL && (oldest == NULL || oldest->mark > ep->last_receive)) {
        ucs_list_detach(&ep->in_ending);
        queue_event(ep, part_now);
    }
}

/* Where the client's data goes, so that the answer comes behind it. */
static ucp_conn_t *conn_in_use(ucp_conn_t *arrival)
{
    ucs_list_for_each (conn, &arrival->peer->conns, ucp_conn_t, in_peer) {
        if (conn->was_used && conn->status == UCS_OK && !conn->is_retired && !conn->peer_retired)
            return conn;
    }
    return arrival;
}

ucs_status_t ucp_attach_handler(void *conn, uint64_t pair_id, const void *body, size_t length)
{
    const ucp_ep_t *ep = ucp_ep_find(conn, pair_id);

    if (ep == NULL || !ep->is_users)
        ucp_conn_send_control(conn_in_use(conn), UCP_WIRE_BYE, ucp_pair_mate(pair_id),
                              &(uint8_t){0}, 1);
    return UCS_OK;
}

/* The handlers of earlier active messages have run, and may have begun receives too. */
static void await_receives(ucp_event_t *event)
{
    ucp_ep_t *ep = ucs_container_of(event, ucp_ep_t, event);
    ucp_conn_t *conn = ep->parting_conn;

    ep->parting_conn = NULL;
    ep->last_receive = conn->receives_begun;
    ucp_eps_part(conn);
}

/* The failure comes after all that the peer sent before, and so after receives that have begun. */
static void hear_bye_in_turn(ucp_ep_t *ep, ucp_conn_t *conn)
{
    ep->parting_conn = conn;
    ucs_list_append(&conn->parting_eps, &ep->in_ending);
    queue_event(ep, await_receives);
}

ucs_status_t ucp_bye_handler(void *conn, uint64_t pair_id, const void *body, size_t length)
{
    ucp_ep_t *ep = ucp_ep_find(conn, pair_id);
    uint8_t in_good_order;

    if (!ucp_wire_read(&in_good_order, sizeof(in_good_order), body, length))
        return UCS_ERR_INVALID_PARAM;
    if (ep == NULL || ep->stream.end != UCS_OK)
        return UCS_OK;
    ucp_stream_end(ep, UCS_ERR_CONNECTION_RESET);
    ep->peer_said_bye = in_good_order;
    /* An endpoint made from a worker's address leads to that worker for as long as it lives. */
    if (ep->is_users && (pair_id & UCP_PAIR_SOCKET))
        hear_bye_in_turn(ep, conn);
    else
        free_if_unwanted(ep);
    return UCS_OK;
}

/* Behind the endpoint's data, also where that is parked. */
static bool say_bye(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (ucp_stream_park(request))
        return true;
    if (!conn->send(conn->link, UCP_WIRE_BYE, request->word, &(uint8_t){request->ep != NULL}, 1))
        return false;
    ucp_request_complete(request, UCS_OK);
    return true;
}

static void post_last_step(ucp_ep_t *ep, ucp_ep_t *owner, ucp_step_t step)
{
    ucp_request_t *request = ucp_request_new_internal(ep->worker, NULL);

    if (request == NULL)
        return;
    ucp_conn_tie(ep->conn, owner, request);
    request->flags |= UCP_REQUEST_NO_DATA;
    request->word = ucp_pair_mate(ep->pair_id);
    ucp_conn_post(request, step);
}

/* Whether anything sent could still be in this process. */
static bool has_carried_anything(const ucp_ep_t *ep)
{
    return ep->conn != &ucp_no_conn && ep->conn->status == UCS_OK &&
           (ep->conn->was_used || ep->pending > 0);
}

static void stop_using(ucp_ep_t *ep, bool force)
{
    bool owes_bye = ep->uses_pair && ep->conn != &ucp_no_conn && ep->conn->status == UCS_OK &&
                    (ep->cm_request == NULL || ep->pending > 0);

    ucp_ep_set_handler(ep, (ucp_err_handler_t){0});
    ucs_list_detach(&ep->in_ending);
    ucs_list_detach(&ep->event.link);
    ucp_stream_end(ep, UCS_ERR_CANCELED);
    ucp_stream_cleanup(ep);
    if (force)
        let_go_of_requests(ep, UCS_ERR_CANCELED);
    else
        ucp_rma_ask_acknowledgement(ep);
    if (owes_bye && ep->peer != NULL) {
        ucs_list_for_each (conn, &ep->peer->conns, ucp_conn_t, in_peer)
            ucp_send_served(conn);
    }
    if (owes_bye && (!force || ep->cm_request == NULL))
        post_last_step(ep, force ? NULL : ep, say_bye);
    if (ep->is_users && ep->peer != NULL && --ep->peer->open_eps == 0)
        ucp_peer_tell_closed(ep->peer, true);
}

/* True when the endpoint can be freed. */
static bool has_closed(ucp_ep_t *ep)
{
    ucp_rma_ask_acknowledgement(ep);
    if (ep->pending == 0 && !ep->has_flushed && has_carried_anything(ep)) {
        ep->has_flushed = true;
        post_last_step(ep, ep, ucp_conn_await_flushed);
    }
    return ep->pending == 0;
}

/*
 * Each operation has reported its own fate, so a peer that went first does not fail the close. But
 * as the last flush, it reports the error of an access that nobody has heard of.
 */
static void finish_closing(ucp_ep_t *ep, ucp_request_t *request, bool force)
{
    ucs_status_t status = force || ep->was_reported ? UCS_OK : ep->rma.error;

    ucp_ep_free(ep);
    ucp_request_complete(request, status);
}

static void go_on_closing(ucp_event_t *event)
{
    ucp_ep_t *ep = ucs_container_of(event, ucp_ep_t, event);

    if (has_closed(ep))
        finish_closing(ep, ep->close_request, false);
}

static void be_patient(ucp_ep_t *ep, uint64_t now)
{
    ep->quiet_since_ns = now;
    ep->seen_activity = ep->conn->activity;
    ucs_list_remove(&ep->in_ending);
    ucs_list_append(&ep->worker->patient_eps, &ep->in_ending);
    ucp_worker_defer_work(ep->worker);
}

void ucp_eps_start_patience(ucp_peer_t *peer)
{
    ucs_list_for_each_safe (ep, &peer->closing_eps, ucp_ep_t, in_ending)
        be_patient(ep, ucs_now_ns());
}

static ucs_status_ptr_t close_ep(ucp_ep_t *ep, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ep->worker;
    bool force = ucp_param_flags(param) & UCP_EP_CLOSE_FLAG_FORCE;

    if (ep->close_request != NULL)
        return UCS_STATUS_PTR(ucp_invalid("the endpoint is being closed already"));

    ucp_request_t *request = ucp_request_new_bare(worker, param);
    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    request->flags |= UCP_REQUEST_NO_DATA;
    stop_using(ep, force);
    if (force || has_closed(ep)) {
        finish_closing(ep, request, force);
    } else {
        ep->close_request = request;
        if (ep->peer != NULL)
            ucs_list_append(&ep->peer->closing_eps, &ep->in_ending);
        if (ep->peer != NULL && ep->peer->has_closed)
            ucp_eps_start_patience(ep->peer);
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

unsigned ucp_eps_progress(ucp_worker_t *worker)
{
    unsigned count = 0;
    ucp_ep_t *ep;

    while ((ep = ucs_list_first(&worker->patient_eps, ucp_ep_t, in_ending)) != NULL) {
        uint64_t now = ucs_now_ns();

        if (now - ep->quiet_since_ns < CLOSE_PATIENCE_NS) {
            ucp_worker_defer_work(worker);
            break;
        }
        ucs_list_detach(&ep->in_ending);
        ucp_rma_ask_acknowledgement(ep);
        if (!ep->peer->has_closed) {
            ucs_list_append(&ep->peer->closing_eps, &ep->in_ending);
        } else if (ep->conn->activity != ep->seen_activity ||
                   !ucs_list_is_empty(&ep->rma.operations)) {
            be_patient(ep, now);
        } else {
            ep->has_flushed = true;
            let_go_of_requests(ep, UCS_OK);
            count++;
        }
    }
    return count;
}

void ucp_eps_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (ep, &worker->eps, ucp_ep_t, in_worker) {
        ucp_stream_end(ep, UCS_ERR_CANCELED);
        ucp_ep_free(ep);
    }
    ucs_map_clear(&worker->pairs);
    ucs_map_clear(&worker->eps_by_id);
}

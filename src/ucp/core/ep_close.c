/*
 * The end of an endpoint: closing, and failing.
 *
 * Closing waits for the endpoint's own operations and for no answer. Those that only the peer's
 * application can finish are waited for until that has closed too; then they stay on the
 * connection, and the endpoint goes.
 */
#include <ucp/core/ep.h>

#include <ucp/proto/transfer.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>

/* A peer that has closed may still be receiving. */
#define CLOSE_PATIENCE_NS UCS_NS_PER_S

/*
 * Both workers may have opened a link, and the end of one can overtake the last data on the other.
 * So a failure is reported only after the endpoint has been quiet for this long.
 */
#define SETTLE_NS (10 * UCS_NS_PER_MS)
#define SETTLE_POLLS 8

void ucp_ep_note_activity(ucp_ep_t *ep)
{
    ep->quiet_since_ns = ucs_now_ns();
    ep->quiet_since_progress = ep->worker->progress_count;
}

static bool has_been_quiet(const ucp_ep_t *ep, uint64_t time_ns)
{
    return ep->worker->progress_count - ep->quiet_since_progress >= SETTLE_POLLS &&
           ucs_now_ns() - ep->quiet_since_ns >= time_ns;
}

static void start_ending(ucp_ep_t *ep)
{
    ucp_ep_note_activity(ep);
    if (ucs_list_is_empty(&ep->in_ending))
        ucs_list_append(&ep->worker->ending_eps, &ep->in_ending);
    ucp_worker_add_chore(ep->worker);
}

void ucp_ep_disown(ucp_request_t *request)
{
    ucp_ep_t *ep = request->ep;

    request->ep = NULL;
    if (request->flags & UCP_REQUEST_RMA)
        ucp_rma_untrack(ep, request);
    if (--ep->pending == 0 && ep->close_request != NULL)
        ucp_worker_add_chore(ep->worker);
}

/* With UCS_OK, the requests go on without their endpoint. */
static void let_go_of_requests(ucp_ep_t *ep, ucs_status_t status)
{
    ucp_conn_t *conn = ep->conn;
    ucs_list_t passed;

    if (ep->pending == 0)
        return;
    if (status == UCS_OK)
        ucp_conn_queue_first(conn, &ep->stream.parked);
    /* Ending one request can end others, so those that stay are set aside and not stepped over. */
    ucs_list_init(&passed);
    while (ep->pending > 0 && !ucs_list_is_empty(&conn->requests)) {
        ucp_request_t *request = ucs_list_first(&conn->requests, ucp_request_t, in_conn);

        if (request->ep != ep)
            ucs_list_append(&passed, ucs_list_pop(&conn->requests));
        else if (status == UCS_OK ||
                 (request->flags & (UCP_REQUEST_WITHDRAWN | UCP_REQUEST_IN_TRANSPORT)))
            ucp_ep_disown(request);
        else
            ucp_transfer_abort(request, status);
    }
    ucs_list_move_all(conn->requests.next, &passed);
}

static void free_if_unwanted(ucp_ep_t *ep)
{
    if (ep->is_users || !ucs_list_is_empty(&ep->stream.data) || ep->close_request != NULL)
        return;
    if (!ep->was_lent) {
        ucp_ep_free(ep);
    } else if (ucs_list_is_empty(&ep->in_spare)) {
        ucp_ep_leave_channel(ep);
        ucs_list_append(&ep->peer->spare_eps, &ep->in_spare);
    }
}

static void schedule_failure(ucp_ep_t *ep, ucs_status_t status)
{
    if (ep->coming_failure == UCS_OK)
        ep->coming_failure = status;
    start_ending(ep);
}

void ucp_ep_lose_conn(ucp_ep_t *ep)
{
    ep->status = ep->conn->status;
    let_go_of_requests(ep, ep->status);
    ucp_ep_unbind(ep);
    schedule_failure(ep, ep->status);
}

ucs_status_t ucp_hear_attach(void *conn, uint64_t channel, const void *body, size_t length)
{
    const ucp_ep_t *ep = ucp_ep_find(conn, channel);

    if (ep == NULL || !ep->is_users)
        ucp_conn_send_control(conn, UCP_WIRE_BYE, ucp_channel_mate(channel), &(uint8_t){0}, 1);
    return UCS_OK;
}

ucs_status_t ucp_hear_bye(void *conn, uint64_t channel, const void *body, size_t length)
{
    ucp_ep_t *ep = ucp_ep_find(conn, channel);
    uint8_t is_in_order;

    if (!ucp_wire_read(&is_in_order, sizeof(is_in_order), body, length))
        return UCS_ERR_INVALID_PARAM;
    if (ep == NULL)
        return UCS_OK;
    if (is_in_order)
        ucp_stream_end(ep, UCS_ERR_CONNECTION_RESET);
    /* An endpoint made from a worker's address leads to that worker for as long as it lives. */
    if (ep->is_users && (channel & UCP_CHANNEL_SOCKET))
        schedule_failure(ep, UCS_ERR_CONNECTION_RESET);
    else
        free_if_unwanted(ep);
    return UCS_OK;
}

/* The handler may close the endpoint, so it comes last. */
static void report_failure(ucp_ep_t *ep)
{
    ucs_status_t status = ep->coming_failure;

    ep->status = status;
    ucs_list_detach(&ep->in_ending);
    let_go_of_requests(ep, status);
    ucp_ep_unbind(ep);
    ucp_stream_end(ep, status);
    if (ep->on_error.cb != NULL)
        ep->on_error.cb(ep->user_data, ep, status);
    else
        free_if_unwanted(ep);
}

/* Behind the endpoint's data, also where that is parked. */
static bool say_bye(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (ucp_stream_park(request))
        return true;
    if (!conn->send(conn->link, UCP_WIRE_BYE, request->word, &(uint8_t){1}, 1))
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
    request->word = ucp_channel_mate(ep->channel);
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
    bool owes_bye = ep->uses_channel && ep->conn != &ucp_no_conn && ep->conn->status == UCS_OK &&
                    (ep->cm_request == NULL || ep->pending > 0);

    ep->on_error.cb = NULL;
    ucp_stream_end(ep, UCS_ERR_CANCELED);
    ucp_stream_cleanup(ep);
    if (force)
        let_go_of_requests(ep, UCS_ERR_CANCELED);
    if (owes_bye && (!force || ep->cm_request == NULL))
        post_last_step(ep, force ? NULL : ep, say_bye);
    if (ep->is_users && ep->peer != NULL && --ep->peer->open_eps == 0)
        ucp_peer_tell_closed(ep->peer, true);
}

/* True when the endpoint can be freed. */
static bool has_closed(ucp_ep_t *ep)
{
    if (ep->pending == 0 && !ep->has_flushed && has_carried_anything(ep)) {
        ep->has_flushed = true;
        post_last_step(ep, ep, ucp_conn_await_flushed);
    }
    if (ep->pending == 0)
        return true;
    if (ep->peer == NULL || !ep->peer->has_closed || ep->conn->activity != ep->seen_activity) {
        ep->seen_activity = ep->conn->activity;
        ucp_ep_note_activity(ep);
    }
    if (ep->peer == NULL || !ep->peer->has_closed)
        return false;
    if (!has_been_quiet(ep, CLOSE_PATIENCE_NS)) {
        ucp_worker_add_chore(ep->worker);
        return false;
    }
    let_go_of_requests(ep, UCS_OK);
    return true;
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
    stop_using(ep, force);
    if (force || has_closed(ep)) {
        ucp_ep_free(ep);
        ucp_request_complete(request, UCS_OK);
    } else {
        ep->close_request = request;
        start_ending(ep);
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

/* Each operation has reported its own fate, so a peer that went first does not fail the close. */
static void finish_closing(ucp_ep_t *ep)
{
    ucp_request_t *request = ep->close_request;

    ucp_ep_free(ep);
    ucp_request_complete(request, UCS_OK);
}

unsigned ucp_eps_progress(ucp_worker_t *worker)
{
    unsigned count = 0;
    ucs_list_t turn;

    ucs_list_init(&turn);
    ucs_list_move_all(&turn, &worker->ending_eps);
    while (!ucs_list_is_empty(&turn)) {
        ucp_ep_t *ep = ucs_container_of(ucs_list_pop(&turn), ucp_ep_t, in_ending);

        ucs_list_append(&worker->ending_eps, &ep->in_ending);
        if (ep->close_request != NULL) {
            if (!has_closed(ep))
                continue;
            finish_closing(ep);
        } else if (ucs_list_is_empty(&worker->completed) && has_been_quiet(ep, SETTLE_NS)) {
            report_failure(ep);
        } else {
            ucp_worker_add_chore(worker);
            continue;
        }
        count++;
    }
    return count;
}

void ucp_eps_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (ep, &worker->eps, ucp_ep_t, in_worker) {
        ucp_stream_end(ep, UCS_ERR_CANCELED);
        ucp_ep_free(ep);
    }
    ucs_map_clear(&worker->channels);
}

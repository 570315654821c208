/*
 * Streams. With no message boundaries to keep, every fragment stands alone, and goes into the
 * oldest receive or waits in its endpoint. A worker that holds too much pauses the other end until
 * its data has been read; the sends then wait, and cost the receiver nothing.
 *
 *   STREAM   word: the receiver's pair id. body: the next bytes
 *   PAUSE    word: the sender's pair id. body: a byte; 1 to hold the stream back, 0 to go on
 */
#include <ucp/stream/stream.h>

#include <ucp/proto/budget.h>
#include <ucp/proto/send.h>

/* An endpoint's. */
typedef struct {
    ucp_ep_t *ep;
    ucs_list_t data;     /* messages that no receive has taken */
    ucs_list_t receives; /* that wait for data */
    ucs_list_t in_ready;
    ucp_conn_t *pausing; /* on which we have paused the other end; held */
    ucp_event_t resume;  /* with the budget, meanwhile */
    bool is_paused;      /* by the other end */
    ucs_list_t parked;   /* our sends, meanwhile */

    /* Once bytes are lost in a direction, no later ones may follow them */
    ucs_status_t send_failure;
    bool has_lost_data;
} stream_t;

typedef struct {
    ucp_request_t request;
    size_t element_size; /* it ends only on a multiple of this */
    bool waits_for_all;
    uint32_t ep_id; /* of a receive into device memory */
} stream_receive_t;

static stream_t *stream_of(const ucp_ep_t *ep)
{
    return ep->parts[UCP_PART_STREAM];
}

/* Those with data that ucp_stream_worker_poll has yet to report. */
static ucs_list_t *ready_streams(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_STREAM];
}

static const stream_receive_t *wish_of(const ucp_request_t *request)
{
    return (const stream_receive_t *)request;
}

bool ucp_stream_park(ucp_op_t *op)
{
    if (op->ep == NULL || !stream_of(op->ep)->is_paused)
        return false;
    ucs_list_move(&stream_of(op->ep)->parked, &op->request.link);
    return true;
}

void ucp_stream_unpark(ucp_ep_t *ep)
{
    if (!ucs_list_is_empty(&stream_of(ep)->parked))
        ucp_ops_queue_first(ep->conn, &stream_of(ep)->parked);
}

/* To the other end it is as if this one had broken off. */
static void break_off(ucp_send_t *send, ucs_status_t status)
{
    if (send->op.ep != NULL)
        stream_of(send->op.ep)->send_failure = status;
    ucp_conn_send_control(send->op.conn, UCP_WIRE_BYE, send->word, &(uint8_t){0}, 1);
}

static bool send_step(ucp_op_t *op)
{
    ucp_send_t *send = (ucp_send_t *)op;
    ucp_conn_t *conn = op->conn;
    ucp_buffer_t *buffer = &op->request.buffer;
    ucs_status_t status = op->ep != NULL ? stream_of(op->ep)->send_failure : UCS_OK;

    if (status != UCS_OK) {
        ucp_op_complete(op, status);
        return true;
    }
    if (ucp_stream_park(op))
        return true;
    if (op->must_end_at_once && buffer->length > 0) {
        if (buffer->kind != UCP_BUFFER_CONTIGUOUS ||
            buffer->length >= conn->lane->thresholds.whole ||
            ucp_conn_would_hold(conn, buffer->length) ||
            !conn->send(conn->link, UCP_WIRE_STREAM, send->word, buffer->base, buffer->length))
            return false;
        buffer->offset = buffer->length;
    }
    while (status == UCS_OK && ucp_buffer_left(buffer) > 0) {
        size_t before = buffer->offset;

        if (!ucp_conn_has_credit(conn) ||
            (status = ucp_send_fragment(send, UCP_WIRE_STREAM, send->word)) == UCS_ERR_NO_RESOURCE)
            return false;
        conn->credit -= (int64_t)(buffer->offset - before + UCP_MESSAGE_OVERHEAD);
    }
    if (status == UCS_OK) {
        ucp_op_complete_sent(op);
    } else {
        break_off(send, status);
        ucp_op_complete(op, status);
    }
    return true;
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    static const ucp_op_class_t class = {.name = "stream", UCP_SEND_CLASS};
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucs_status_ptr_t result;
    ucp_op_t *op;
    size_t length;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_STREAM))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    uint64_t pair_id = ucp_pair_mate(ep->pair_id);
    ep->uses_pair = true;
    if (ucp_buffer_is_plain(buffer, count, param, &length) && !stream_of(ep)->is_paused &&
        stream_of(ep)->send_failure == UCS_OK &&
        ucp_conn_send_on_credit(ep->conn,
                                ucp_send_short_limit(ep->conn, ep->conn->credit_limit, param),
                                UCP_WIRE_STREAM, pair_id, buffer, length)) {
        result = ucp_send_return_short(ep, &class, pair_id, length, param);
    } else if ((op = ucp_ep_start_op(ep, &class, buffer, count, param, &result)) != NULL) {
        ucp_send_init(op, UCP_WIRE_STREAM, pair_id);
        ucp_op_post(op, send_step);
        result = ucp_op_return(op, param);
    }
    ucp_worker_leave(worker);
    return result;
}

static ucs_status_t pause_handler(void *arg, uint64_t pair_id, const void *body, size_t length)
{
    const ucp_conn_t *conn = arg;
    ucp_ep_t *ep = ucp_ep_find(conn->worker, conn->peer, pair_id);
    uint8_t is_paused;

    if (!ucp_wire_read(&is_paused, sizeof(is_paused), body, length))
        return UCS_ERR_INVALID_PARAM;
    if (ep == NULL)
        return UCS_OK;
    stream_of(ep)->is_paused = is_paused;
    if (!is_paused)
        ucp_stream_unpark(ep);
    return UCS_OK;
}

static void send_pause(const stream_t *stream, uint8_t is_paused)
{
    ucp_conn_send_control(stream->pausing, UCP_WIRE_PAUSE, ucp_pair_mate(stream->ep->pair_id),
                          &is_paused, 1);
}

static void resume_sender(ucp_event_t *event)
{
    stream_t *stream = ucs_container_of(event, stream_t, resume);

    send_pause(stream, false);
    ucs_list_remove(&event->link);
    ucp_conn_release(stream->pausing);
    stream->pausing = NULL;
}

static void pause_sender(stream_t *stream, ucp_conn_t *conn)
{
    stream->pausing = conn;
    stream->resume.run = resume_sender;
    ucp_conn_hold(conn);
    ucp_budget_note_pause(conn->worker, &stream->resume);
    send_pause(stream, true);
}

bool ucp_stream_has_data(const ucp_ep_t *ep)
{
    return !ucs_list_is_empty(&stream_of(ep)->data);
}

void ucp_stream_announce(ucp_ep_t *ep)
{
    if (ucp_stream_has_data(ep) && (ep->is_users || ep->was_lent))
        ucs_list_enlist(ready_streams(ep->worker), &stream_of(ep)->in_ready);
}

/* Takes the oldest held data out of the endpoint. */
static ucp_message_t *pop_data(ucp_ep_t *ep)
{
    stream_t *stream = stream_of(ep);
    ucp_message_t *message = ucs_container_of(ucs_list_pop(&stream->data), ucp_message_t, link);

    if (ucs_list_is_empty(&stream->data)) {
        ucs_list_detach(&stream->in_ready);
        if (stream->pausing != NULL)
            resume_sender(&stream->resume);
    }
    return message;
}

/* Returns how much of the data the receive has taken. */
static size_t feed(ucp_request_t *request, const void *data, size_t length)
{
    length = ucs_size_min(length, ucp_buffer_left(&request->buffer));
    ucp_request_note(request, ucp_buffer_unpack(&request->buffer, data, length));
    return length;
}

static bool is_satisfied(const ucp_request_t *request)
{
    const ucp_buffer_t *buffer = &request->buffer;

    if (ucp_buffer_left(buffer) == 0 || request->result != UCS_OK)
        return true;
    return !wish_of(request)->waits_for_all && buffer->offset > 0 &&
           buffer->offset % wish_of(request)->element_size == 0;
}

static void complete(ucp_request_t *request, ucs_status_t status)
{
    if (request->flags & UCP_REQUEST_UNMATCHED)
        ucs_list_remove(&request->link);
    request->flags &= ~(uint32_t)UCP_REQUEST_UNMATCHED;
    request->info.length = request->buffer.offset;
    ucp_request_end_part(request, status);
}

/* How much of some bytes that are at hand a receive should take, so that it ends on an element. */
static size_t whole_elements(const ucp_request_t *request, size_t length)
{
    size_t excess = (request->buffer.offset + length) % wish_of(request)->element_size;

    return !wish_of(request)->waits_for_all && excess < length ? length - excess : length;
}

/* Gives held data to a receive, as far as both go. */
static void feed_from_held(ucp_ep_t *ep, ucp_request_t *request)
{
    ucp_message_t *message;

    while ((message = ucs_list_first(&stream_of(ep)->data, ucp_message_t, link)) != NULL &&
           ucp_buffer_left(&request->buffer) > 0 && request->result == UCS_OK) {
        size_t length = whole_elements(request, message->length);

        if (is_satisfied(request) && length % wish_of(request)->element_size != 0)
            break;
        length = feed(request, message->content, length);
        message->content += length;
        message->length -= length;
        if (message->length == 0)
            ucp_message_free(ep->worker, pop_data(ep));
    }
}

static void serve_receives(ucp_ep_t *ep)
{
    ucp_request_t *request;

    while ((request = ucs_list_first(&stream_of(ep)->receives, ucp_request_t, link)) != NULL) {
        feed_from_held(ep, request);
        if (!is_satisfied(request))
            break;
        complete(request, UCS_OK);
    }
}

static ucs_status_t stream_handler(void *arg, uint64_t pair_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_ep_t *ep = ucp_ep_find(conn->worker, conn->peer, pair_id);

    if (ep == NULL && ucp_pair_is_ahead(conn->peer, pair_id) &&
        (ep = ucp_ep_create_for_peer(conn, pair_id)) == NULL)
        return UCS_ERR_NO_MEMORY;
    if (ep == NULL || ucp_ep_is_closing(ep) || length == 0 || stream_of(ep)->has_lost_data)
        return UCS_OK;

    /* While a receive waits, nothing is held. */
    ucp_request_t *request = ucs_list_first(&stream_of(ep)->receives, ucp_request_t, link);
    if (request != NULL && length <= ucp_buffer_left(&request->buffer) &&
        whole_elements(request, length) == length) {
        feed(request, body, length);
        serve_receives(ep);
        return UCS_OK;
    }

    static const ucp_message_class_t class = {.size = sizeof(ucp_message_t)};
    const ucp_arrival_t arrival = ucp_arrival_whole(pair_id, 0, body, length);
    ucp_message_t *message;
    ucs_status_t status = ucp_message_create(conn, &class, &arrival, 1, &message);
    if (status != UCS_OK)
        return status;
    ucs_list_append(&stream_of(ep)->data, &message->link);
    if (request == NULL && ucp_budget_charge(conn->worker, message) &&
        stream_of(ep)->pausing == NULL)
        pause_sender(stream_of(ep), conn);
    serve_receives(ep);
    ucp_stream_announce(ep);
    return UCS_OK;
}

void ucp_stream_end(ucp_ep_t *ep, ucs_status_t status)
{
    if (ep->pair_status == UCS_OK)
        ep->pair_status = status;
    while (!ucs_list_is_empty(&stream_of(ep)->receives))
        complete(ucs_list_first(&stream_of(ep)->receives, ucp_request_t, link), status);
}

void ucp_stream_drop_data(ucp_ep_t *ep)
{
    while (!ucs_list_is_empty(&stream_of(ep)->data))
        ucp_message_free(ep->worker, pop_data(ep));
}

/* Whether held data alone would complete a receive. */
static bool can_complete(const ucp_ep_t *ep, const ucp_request_t *request)
{
    size_t needed = wish_of(request)->waits_for_all
                        ? request->buffer.length
                        : ucs_size_min(request->buffer.length, wish_of(request)->element_size);

    ucs_list_for_each (message, &stream_of(ep)->data, ucp_message_t, link) {
        if (needed == 0)
            break;
        needed -= ucs_size_min(needed, message->length);
    }
    return needed == 0 && ucs_list_is_empty(&stream_of(ep)->receives);
}

/* The bytes that a receive has taken are lost if their copy to the device fails. */
static void end_device_receive(ucp_request_t *request)
{
    ucp_ep_t *ep = ucp_ep_by_id(request->worker, wish_of(request)->ep_id);
    bool has_lost_data = ep != NULL && request->result != UCS_OK && request->info.length > 0 &&
                         ep->pair_status != request->result;
    ucs_status_t status = (ucs_status_t)request->result;

    ucp_request_announce(request);
    if (has_lost_data) {
        stream_of(ep)->has_lost_data = true;
        ucp_stream_drop_data(ep);
        ucp_stream_end(ep, status);
    }
}

static ucs_status_ptr_t post_receive(ucp_ep_t *ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    ucs_status_t status;
    ucp_request_t *request = ucp_request_new_receive(ep->worker, UCP_REQUEST_DATA_RECEIVE, buffer,
                                                     count, param, &status);
    stream_receive_t *receive = (stream_receive_t *)request;

    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    receive->element_size = ucs_size_max(ucp_element_size(param), 1);
    receive->waits_for_all = ucp_param_flags(param) & UCP_STREAM_RECV_FLAG_WAITALL;
    if ((ep->pair_status != UCS_OK || ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) &&
        !can_complete(ep, request))
        return ucp_request_refuse(request, ep->pair_status != UCS_OK ? ep->pair_status
                                                                     : UCS_ERR_NO_RESOURCE);

    if (ucp_buffer_is_on_device(&request->buffer)) {
        receive->ep_id = ep->id;
        request->end = end_device_receive;
        request->flags |= UCP_REQUEST_HAS_END;
    }
    request->flags |= UCP_REQUEST_UNMATCHED;
    ucs_list_append(&stream_of(ep)->receives, &request->link);
    serve_receives(ep);
    if (request->parts == 0 && length != NULL)
        *length = request->info.length;
    /* Only a link can tell that the peer has died. */
    if (request->parts > 0 && ep->conn == &ucp_no_conn)
        ucp_ep_connect(ep);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_STREAM))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = ep->conn != &ucp_no_conn || ucp_peer_wake(ep->peer)
                                  ? post_receive(ep, buffer, count, length, param)
                                  : UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    if (!ucp_call_is_valid(worker, length, UCP_FEATURE_STREAM))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    ucp_message_t *message = ucs_list_first(&stream_of(ep)->data, ucp_message_t, link);
    if (message == NULL) {
        result = UCS_STATUS_PTR(ep->pair_status);
    } else if (ucp_message_lend(worker, message, message->content)) {
        *length = message->length;
        result = pop_data(ep)->content;
    }
    ucp_worker_leave(worker);
    return result;
}

void ucp_stream_data_release(ucp_ep_h ep, void *data)
{
    ucp_worker_t *worker = ep->worker;

    ucp_worker_enter(worker);
    ucp_message_t *message = ucp_message_take_back(worker, data);
    if (message != NULL)
        ucp_message_free(worker, message);
    else
        ucp_invalid("%p is not stream data that the user holds", data);
    ucp_worker_leave(worker);
}

ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags)
{
    size_t count = 0;

    if (!ucp_call_is_valid(worker, poll_eps, UCP_FEATURE_STREAM))
        return UCS_ERR_INVALID_PARAM;

    ucp_worker_enter(worker);
    for (; count < max_eps && !ucs_list_is_empty(ready_streams(worker)); count++) {
        ucp_ep_t *ep =
            ucs_container_of(ucs_list_pop(ready_streams(worker)), stream_t, in_ready)->ep;
        poll_eps[count] = (ucp_stream_poll_ep_t){.ep = ep, .user_data = ep->user_data};
    }
    ucp_worker_leave(worker);
    return (ssize_t)count;
}

static void init_worker(ucp_worker_t *worker)
{
    ucs_list_init(ready_streams(worker));
}

static void init_ep(ucp_ep_t *ep)
{
    stream_t *stream = stream_of(ep);

    stream->ep = ep;
    ucs_list_init_all(&stream->data, &stream->receives, &stream->in_ready, &stream->parked);
}

static void clean_up_ep(ucp_ep_t *ep)
{
    ucp_stream_end(ep, UCS_ERR_CANCELED);
    ucp_stream_drop_data(ep);
}

static bool is_blank(ucp_ep_t *ep)
{
    const stream_t *stream = stream_of(ep);

    return ucs_list_is_empty(&stream->data) && ucs_list_is_empty(&stream->receives) &&
           stream->pausing == NULL && !stream->is_paused && stream->send_failure == UCS_OK &&
           !stream->has_lost_data;
}

static void explain(const ucp_lane_t *lane, const ucp_printer_t *to)
{
    ucp_lane_print_host_row(
        lane, to, (ucp_lane_row_t){"stream", 0, SIZE_MAX, "eager, in fragments", NULL, NULL});
}

const ucp_part_t ucp_stream_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucs_list_t), [UCP_IN_EP] = sizeof(stream_t)},
    .handlers = {[UCP_WIRE_STREAM] = stream_handler, [UCP_WIRE_PAUSE] = pause_handler},
    .worker_init = init_worker,
    .ep_init = init_ep,
    .ep_cleanup = clean_up_ep,
    .ep_let_go = is_blank,
    .explain = explain,
};

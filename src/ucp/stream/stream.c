/*
 * Streams. With no message boundaries to keep, every fragment stands alone, and goes into the
 * oldest receive or waits in its endpoint. A worker that holds too much pauses the channel until
 * its data has been read; the sends then wait, and cost the receiver nothing.
 */
#include <ucp/stream/stream.h>

#include <ucp/conn/ep.h>
#include <ucp/proto/transfer.h>

bool ucp_stream_park(ucp_request_t *request)
{
    ucp_stream_state_t *stream = request->ep != NULL ? &request->ep->stream : NULL;

    if (stream == NULL || !stream->is_paused)
        return false;
    ucs_list_remove(&request->link);
    ucs_list_append(&stream->parked, &request->link);
    return true;
}

static bool send_step(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    ucp_buffer_t *buffer = &request->buffer;
    ucs_status_t status = UCS_OK;

    if (ucp_stream_park(request))
        return true;
    if ((request->flags & UCP_REQUEST_AT_ONCE) && buffer->length > 0) {
        if (buffer->kind != UCP_BUFFER_CONTIGUOUS ||
            buffer->length >= conn->lane->thresholds.whole ||
            ucp_conn_would_hold(conn, buffer->length) ||
            !conn->send(conn->link, UCP_WIRE_STREAM, request->word, buffer->base, buffer->length))
            return false;
        buffer->offset = buffer->length;
    }
    while (status == UCS_OK && ucp_buffer_left(buffer) > 0) {
        size_t before = buffer->offset;

        if (!ucp_conn_has_credit(conn) ||
            (status = ucp_send_fragment(request, UCP_WIRE_STREAM, request->word)) ==
                UCS_ERR_NO_RESOURCE)
            return false;
        conn->credit -= (int64_t)(buffer->offset - before + UCP_MESSAGE_OVERHEAD);
    }
    if (status == UCS_OK)
        ucp_conn_complete_sent(request);
    else
        ucp_request_complete(request, status);
    return true;
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucs_status_ptr_t result;
    ucp_request_t *request;
    size_t length;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_STREAM))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_STREAM));

    ucp_worker_enter(worker);
    uint64_t pair_id = ucp_pair_mate(ep->pair_id);
    ep->uses_pair = true;
    if (ucp_buffer_is_plain(buffer, count, param, &length) && !ep->stream.is_paused &&
        ucp_conn_send_on_credit(ep->conn, UCP_WIRE_STREAM, pair_id, buffer, length)) {
        result = ucp_request_return_done(worker, param);
    } else if ((request = ucp_ep_start_request(ep, buffer, count, param, true, &result)) != NULL) {
        request->type = UCP_WIRE_STREAM;
        request->word = pair_id;
        result = ucp_send_post(request, send_step, param);
    }
    ucp_worker_leave(worker);
    return result;
}

ucs_status_t ucp_pause_handler(void *conn, uint64_t pair_id, const void *body, size_t length)
{
    ucp_ep_t *ep = ucp_ep_find(conn, pair_id);
    uint8_t is_paused;

    if (!ucp_wire_read(&is_paused, sizeof(is_paused), body, length))
        return UCS_ERR_INVALID_PARAM;
    if (ep == NULL)
        return UCS_OK;
    ep->stream.is_paused = is_paused;
    if (!is_paused && !ucs_list_is_empty(&ep->stream.parked))
        ucp_conn_queue_first(ep->conn, &ep->stream.parked);
    return UCS_OK;
}

static void set_paused(ucp_ep_t *ep, ucp_conn_t *conn, uint8_t is_paused)
{
    ucp_conn_send_control(conn, UCP_WIRE_PAUSE, ucp_pair_mate(ep->pair_id), &is_paused, 1);
    ep->stream.pausing = is_paused ? conn : NULL;
    if (is_paused) {
        conn->holders++;
        ep->worker->paused_streams++;
        ucp_budget_watch(ep->worker);
    } else {
        ep->worker->paused_streams--;
        ucp_conn_release(conn);
    }
}

void ucp_streams_resume(ucp_worker_t *worker)
{
    ucs_list_for_each (ep, &worker->eps, ucp_ep_t, in_worker) {
        if (ep->stream.pausing != NULL)
            set_paused(ep, ep->stream.pausing, false);
    }
}

void ucp_stream_announce(ucp_ep_t *ep)
{
    if (!ucs_list_is_empty(&ep->stream.data) && ucs_list_is_empty(&ep->stream.in_ready) &&
        (ep->is_users || ep->was_lent))
        ucs_list_append(&ep->worker->stream_eps, &ep->stream.in_ready);
}

/* Takes the oldest held data out of the endpoint. */
static ucp_message_t *pop_data(ucp_ep_t *ep)
{
    ucp_stream_state_t *stream = &ep->stream;
    ucp_message_t *message = ucs_container_of(ucs_list_pop(&stream->data), ucp_message_t, link);

    if (ucs_list_is_empty(&stream->data)) {
        ucs_list_detach(&stream->in_ready);
        if (stream->pausing != NULL)
            set_paused(ep, stream->pausing, false);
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
    return !(request->flags & UCP_REQUEST_WAIT_ALL) && buffer->offset > 0 &&
           buffer->offset % request->stream.element_size == 0;
}

static void complete(ucp_request_t *request, ucs_status_t status)
{
    if (request->flags & UCP_REQUEST_UNMATCHED)
        ucs_list_remove(&request->link);
    request->flags &= ~(uint32_t)UCP_REQUEST_UNMATCHED;
    request->info.length = request->buffer.offset;
    ucp_request_complete(request, status);
}

/* How much of some bytes that are at hand a receive should take, so that it ends on an element. */
static size_t whole_elements(const ucp_request_t *request, size_t length)
{
    size_t excess = (request->buffer.offset + length) % request->stream.element_size;

    return !(request->flags & UCP_REQUEST_WAIT_ALL) && excess < length ? length - excess : length;
}

/* Gives held data to a receive, as far as both go. */
static void feed_from_held(ucp_ep_t *ep, ucp_request_t *request)
{
    ucp_message_t *message;

    while ((message = ucs_list_first(&ep->stream.data, ucp_message_t, link)) != NULL &&
           ucp_buffer_left(&request->buffer) > 0 && request->result == UCS_OK) {
        size_t length = whole_elements(request, message->length);

        if (is_satisfied(request) && length % request->stream.element_size != 0)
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

    while ((request = ucs_list_first(&ep->stream.receives, ucp_request_t, link)) != NULL) {
        feed_from_held(ep, request);
        if (!is_satisfied(request))
            break;
        complete(request, UCS_OK);
    }
}

ucs_status_t ucp_stream_handler(void *arg, uint64_t pair_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_ep_t *ep = ucp_ep_find(conn, pair_id);

    if (ep == NULL && ucp_pair_is_ahead(conn->peer, pair_id) &&
        (ep = ucp_ep_create_for_peer(conn, pair_id)) == NULL)
        return UCS_ERR_NO_MEMORY;
    if (ep == NULL || ep->close_request != NULL || length == 0)
        return UCS_OK;

    /* While a receive waits, nothing is held. */
    ucp_request_t *request = ucs_list_first(&ep->stream.receives, ucp_request_t, link);
    if (request != NULL && length <= ucp_buffer_left(&request->buffer) &&
        whole_elements(request, length) == length) {
        feed(request, body, length);
        serve_receives(ep);
        return UCS_OK;
    }

    const ucp_arrival_t arrival = ucp_arrival_whole(pair_id, 0, body, length);
    ucp_message_t *message;
    ucs_status_t status = ucp_message_create(conn, &arrival, 1, &message);
    if (status != UCS_OK)
        return status;
    ucs_list_append(&ep->stream.data, &message->link);
    ucs_count(&conn->worker->counters, UCS_COUNTER_UNEXPECTED_MESSAGES, request == NULL);
    if (request == NULL && ucp_message_charge(conn->worker, message) && ep->stream.pausing == NULL)
        set_paused(ep, conn, true);
    serve_receives(ep);
    ucp_stream_announce(ep);
    return UCS_OK;
}

void ucp_stream_end(ucp_ep_t *ep, ucs_status_t status)
{
    if (ep->stream.end == UCS_OK)
        ep->stream.end = status;
    ucs_list_for_each_safe (request, &ep->stream.receives, ucp_request_t, link)
        complete(request, status);
}

void ucp_stream_cleanup(ucp_ep_t *ep)
{
    while (!ucs_list_is_empty(&ep->stream.data))
        ucp_message_free(ep->worker, pop_data(ep));
}

/* Whether held data alone would complete a receive. */
static bool can_complete(const ucp_ep_t *ep, const ucp_request_t *request)
{
    size_t needed = request->flags & UCP_REQUEST_WAIT_ALL
                        ? request->buffer.length
                        : ucs_size_min(request->buffer.length, request->stream.element_size);

    ucs_list_for_each (message, &ep->stream.data, ucp_message_t, link) {
        if (needed == 0)
            break;
        needed -= ucs_size_min(needed, message->length);
    }
    return needed == 0 && ucs_list_is_empty(&ep->stream.receives);
}

static ucs_status_ptr_t post_receive(ucp_ep_t *ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_new(ep->worker, param, UCP_REQUEST_DATA_RECEIVE);
    ucs_status_t status = request != NULL
                              ? ucp_buffer_init(&request->buffer, buffer, count, param, false)
                              : UCS_ERR_NO_MEMORY;

    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    request->stream.element_size = ucs_size_max(ucp_element_size(param), 1);
    if (ucp_param_flags(param) & UCP_STREAM_RECV_FLAG_WAITALL)
        request->flags |= UCP_REQUEST_WAIT_ALL;
    if ((ep->stream.end != UCS_OK || ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) &&
        !can_complete(ep, request))
        return ucp_request_refuse(request,
                                  ep->stream.end != UCS_OK ? ep->stream.end : UCS_ERR_NO_RESOURCE);

    request->flags |= UCP_REQUEST_UNMATCHED;
    ucs_list_append(&ep->stream.receives, &request->link);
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
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_STREAM));

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = post_receive(ep, buffer, count, length, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    if (!ucp_call_is_valid(worker, length, UCP_FEATURE_STREAM))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, length, UCP_FEATURE_STREAM));

    ucp_worker_enter(worker);
    ucp_message_t *message = ucs_list_first(&ep->stream.data, ucp_message_t, link);
    if (message == NULL) {
        result = UCS_STATUS_PTR(ep->stream.end);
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
        return ucp_refuse_call(worker, poll_eps, UCP_FEATURE_STREAM);

    ucp_worker_enter(worker);
    for (; count < max_eps && !ucs_list_is_empty(&worker->stream_eps); count++) {
        ucp_ep_t *ep =
            ucs_container_of(ucs_list_pop(&worker->stream_eps), ucp_ep_t, stream.in_ready);
        poll_eps[count] = (ucp_stream_poll_ep_t){.ep = ep, .user_data = ep->user_data};
    }
    ucp_worker_leave(worker);
    return (ssize_t)count;
}

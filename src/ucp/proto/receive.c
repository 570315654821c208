#include <ucp/proto/proto.h>

#include <limits.h>
#include <stdlib.h>

/* After an error, or past the end of the buffer, data is dropped. */
static void unpack(ucp_request_t *request, const void *data, size_t length)
{
    ucp_buffer_t *buffer = &request->buffer;
    ucs_status_t status =
        ucp_buffer_unpack(buffer, data, ucs_size_min(length, ucp_buffer_left(buffer)));

    if (status != UCS_OK) {
        ucp_request_note(request, status);
        buffer->length = buffer->offset;
    }
}

/* For a contiguous buffer. */
static void unpack_streaming(ucp_buffer_t *buffer, const void *data, size_t length)
{
    length = ucs_size_min(length, ucp_buffer_left(buffer));
    ucs_copy_streaming(buffer->base + buffer->offset, data, length);
    buffer->offset += length;
}

/* The end */

/*
 * Our answer to the message may take another connection to that peer, and must not overtake this.
 */
void ucp_send_ats(ucp_conn_t *conn, uint64_t send_id, ucs_status_t status)
{
    if (conn->peer == NULL)
        return;
    ucs_list_for_each (other, &conn->peer->conns, ucp_conn_t, in_peer) {
        if (other == conn || other->was_used || !ucs_list_is_empty(&other->eps))
            ucp_conn_send_status(other, UCP_WIRE_ATS, send_id, status);
    }
}

static void expect_no_more(ucp_recv_t *recv)
{
    ucp_proto_conn_t *state = ucp_proto_conn(recv->op.conn);

    recv->state = UCP_RECV_PULLING;
    if (state->filling_recv == recv)
        state->filling_recv = NULL;
}

static void finish_when_landed(ucp_request_t *request)
{
    ucp_recv_finish((ucp_recv_t *)request);
}

/* The sender of a truncated message has done nothing wrong. Only a put hears how it went. */
void ucp_recv_finish(ucp_recv_t *recv)
{
    ucp_request_t *request = &recv->op.request;
    bool is_put = recv->region != 0;

    if (is_put && ucp_buffer_is_on_device(&request->buffer) &&
        ucp_device_ops->wait(request, finish_when_landed)) {
        expect_no_more(recv);
        return;
    }
    if (recv->send_id != 0)
        ucp_send_ats(recv->op.conn, recv->send_id, is_put ? (ucs_status_t)request->result : UCS_OK);
    if (recv->scheme != UCS_SCHEME_AUTO)
        ucp_scheme_observe(recv->op.conn, request->info.length, recv->scheme, recv->began_ns);
    recv->op.was_answered = true;
    ucp_op_complete(&recv->op, UCS_OK);
}

void ucp_recv_abort(ucp_op_t *op, ucs_status_t status)
{
    const ucp_recv_t *recv = (ucp_recv_t *)op;

    if (recv->send_id != 0)
        ucp_conn_send_status(op->conn, UCP_WIRE_ATS, recv->send_id, UCS_OK);
}

void ucp_recv_stop(ucp_op_t *op, ucs_status_t status)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;

    expect_no_more(recv);
    if (recv->key != NULL)
        free(recv->key);
}

/* Asking for fragments */

void ucp_recv_send_rtr(ucp_recv_t *recv)
{
    ucp_conn_t *conn = recv->op.conn;
    uint64_t send_id = recv->send_id;
    /* A put ends when it has landed. So does any send whose tail the kernel might yet discard. */
    bool sends_ats = recv->may_read || recv->region != 0 || conn->lane->ops->gather != NULL;

    recv->state = UCP_RECV_AWAITING_DATA;
    recv->send_id = sends_ats ? send_id : 0;
    ucp_conn_send_control(conn, UCP_WIRE_RTR, send_id,
                          &(ucp_wire_rtr_t){recv->op.id, recv->expected, sends_ats},
                          sizeof(ucp_wire_rtr_t));
}

void ucp_recv_ask_for_data(ucp_recv_t *recv)
{
    ucp_op_dequeue(&recv->op);
    if (ucp_op_assign_id(&recv->op)) {
        ucp_recv_send_rtr(recv);
    } else {
        ucp_request_note(&recv->op.request, UCS_ERR_NO_MEMORY);
        ucp_recv_finish(recv);
    }
}

void ucp_recv_fall_back(ucp_recv_t *recv)
{
    for (const ucp_rndv_way_t *const *way = recv->op.request.worker->context->ways; *way != NULL;
         way++) {
        if ((*way)->take_over != NULL && (*way)->take_over(recv))
            return;
    }
    ucp_recv_ask_for_data(recv);
}

/* The start */

bool ucp_arrival_parse(ucp_arrival_t *arrival, const ucp_conn_t *conn, uint64_t word,
                       size_t header_length, const void *body, size_t length)
{
    const ucp_proto_conn_t *state = ucp_proto_conn(conn);
    ucp_wire_first_t *first = &arrival->first;

    if (length < sizeof(*first) || state->filling_recv != NULL || state->filling_message != NULL)
        return false;
    memcpy(first, body, sizeof(*first));
    length -= sizeof(*first);
    if (first->key_length > ucs_size_min(length, UCT_MAX_KEY) || first->length > SSIZE_MAX ||
        (first->is_rendezvous ? first->send_id == 0 : first->is_held || first->is_loan))
        return false;

    arrival->word = word;
    arrival->key = (const uint8_t *)body + sizeof(*first);
    arrival->header_length = header_length;
    arrival->content = (const char *)arrival->key + first->key_length;
    arrival->available = length - first->key_length;
    return arrival->available <= header_length + (first->is_rendezvous ? 0 : first->length);
}

static void start_rendezvous(ucp_recv_t *recv, const ucp_arrival_t *rts)
{
    const ucp_rndv_way_t *const *way = recv->op.request.worker->context->ways;

    recv->is_rendezvous = true;
    recv->expected = recv->op.request.buffer.length;
    recv->is_loan = recv->may_read = rts->first.is_loan && recv->op.conn->lane->ops->split != NULL;
    while (*way != NULL && (*way)->id != rts->first.way)
        way++;
    if (recv->expected == 0)
        ucp_recv_finish(recv);
    else if (rts->first.key_length == 0 || *way == NULL || (*way)->accept == NULL ||
             !(*way)->accept(recv, rts->key, rts->first.key_length))
        ucp_recv_ask_for_data(recv);
}

/* Takes the data that is at hand. Returns how much more there is. */
static size_t take_first(ucp_request_t *request, const ucp_arrival_t *arrival)
{
    size_t available = arrival->available - arrival->header_length;

    request->info = (ucp_tag_recv_info_t){arrival->word, arrival->first.length};
    if (arrival->first.length > request->buffer.length)
        ucp_request_note(request, UCS_ERR_MESSAGE_TRUNCATED);
    else
        request->buffer.length = arrival->first.length;
    if (!arrival->first.is_rendezvous)
        unpack(request, arrival->content + arrival->header_length, available);
    return arrival->first.length - available;
}

void ucp_recv_start(ucp_recv_t *recv, const ucp_arrival_t *arrival)
{
    ucp_conn_t *conn = recv->op.conn;

    recv->expected = take_first(&recv->op.request, arrival);
    recv->send_id = arrival->first.send_id;
    if (!arrival->first.is_rendezvous && recv->expected == 0) {
        ucp_recv_finish(recv);
    } else if (conn->status != UCS_OK) {
        ucp_op_complete(&recv->op, conn->status);
    } else if (arrival->first.is_rendezvous) {
        start_rendezvous(recv, arrival);
    } else {
        recv->state = UCP_RECV_IN_ORDER;
        ucp_proto_conn(conn)->filling_recv = recv;
    }
}

void ucp_receive_arrival(ucp_request_t *request, const ucp_op_class_t *class, ucp_conn_t *conn,
                         const ucp_arrival_t *arrival)
{
    if (arrival->first.send_id != 0 ||
        arrival->available < arrival->header_length + arrival->first.length) {
        ucp_recv_start(ucp_recv_init(ucp_op_init(request, class, conn, NULL)), arrival);
    } else {
        take_first(request, arrival);
        ucp_request_end_part(request, UCS_OK);
    }
}

void ucp_receive_message(ucp_request_t *request, const ucp_op_class_t *class,
                         const ucp_message_t *message)
{
    const ucp_arrival_t arrival = ucp_arrival_of(message);

    request->info = (ucp_tag_recv_info_t){message->word, message->first.length};
    if (message->status != UCS_OK)
        ucp_request_end_part(request, message->status);
    else
        ucp_receive_arrival(request, class, message->conn, &arrival);
}

/* Fragments */

/* Loans are recalled oldest first, so the search is short. */
static ucp_recv_t *find_borrower(ucp_conn_t *conn, uint64_t send_id)
{
    ucs_list_for_each (op, &conn->receives, ucp_op_t, in_owner) {
        ucp_recv_t *recv = (ucp_recv_t *)op;

        if (op->class->role == UCP_ROLE_RECEIVE && recv->is_loan && recv->send_id == send_id)
            return recv;
    }
    return NULL;
}

static ucp_recv_t *find_receiver(ucp_conn_t *conn, uint64_t id)
{
    ucp_recv_t *recv = id == 0              ? ucp_proto_conn(conn)->filling_recv
                       : id & UCP_OP_ID_BIT ? ucp_recv_find(conn, id)
                                            : find_borrower(conn, id | UCP_OP_ID_BIT);

    if (recv == NULL || (id != 0 && recv->state != UCP_RECV_AWAITING_DATA))
        return NULL;
    if (recv->region != 0 && !uct_region_hold_again(&conn->worker->guard, recv->region)) {
        ucp_request_note(&recv->op.request, UCS_ERR_INVALID_ADDR);
        recv->op.request.buffer.length = recv->op.request.buffer.offset;
    }
    return recv;
}

size_t ucp_place_data(void *conn, uint64_t id, size_t length, struct iovec *parts, size_t room)
{
    ucp_message_t *message = id == 0 ? ucp_proto_conn(conn)->filling_message : NULL;
    ucp_recv_t *recv = find_receiver(conn, id);

    if (message != NULL) {
        parts[0] = (struct iovec){message->content + message->filled, length};
        return length <= message->length - message->filled;
    }
    return recv == NULL ? 0 : ucp_buffer_spans(&recv->op.request.buffer, parts, room, &length);
}

static void end_filling_message(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_message_t *message = ucp_proto_conn(conn)->filling_message;

    ucp_proto_conn(conn)->filling_message = NULL;
    message->status = status;
    if (message->class->filled != NULL)
        message->class->filled(conn, message);
}

static ucs_status_t fill_message(ucp_conn_t *conn, const void *body, size_t length)
{
    ucp_message_t *message = ucp_proto_conn(conn)->filling_message;
    char *to = message->content + message->filled;

    if (length > message->length - message->filled)
        return UCS_ERR_INVALID_PARAM;
    if (to != body)
        ucs_copy(to, body, length);
    message->filled += length;
    if (message->filled == message->length)
        end_filling_message(conn, UCS_OK);
    return UCS_OK;
}

static ucs_status_t take_fragment(ucp_conn_t *conn, uint64_t id, const void *body, size_t length)
{
    if (id == 0 && ucp_proto_conn(conn)->filling_message != NULL)
        return fill_message(conn, body, length);

    /* Its receiver may have been aborted or refused, or have read the data for itself. */
    ucp_recv_t *recv = find_receiver(conn, id);
    if (recv == NULL)
        return UCS_OK;
    if (length > recv->expected && !recv->may_read)
        return UCS_ERR_INVALID_PARAM;

    length = ucs_size_min(length, recv->expected);
    if (recv->scheme == UCS_SCHEME_STREAMING)
        unpack_streaming(&recv->op.request.buffer, body, length);
    else
        unpack(&recv->op.request, body, length);
    recv->expected -= length;
    if (recv->expected == 0)
        ucp_recv_finish(recv);
    return UCS_OK;
}

ucs_status_t ucp_data_handler(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_proto_conn_t *state = ucp_proto_conn(conn);
    ucs_status_t status = take_fragment(conn, id, body, length);

    state->arrivals++;
    conn->activity++;
    if (id == 0 && state->schemes.eager_left > 0)
        ucp_scheme_note_fragment(conn, length);
    return status;
}

/* An unexpected message keeps its place, and fails the receive that matches it. */
void ucp_abort_filling(ucp_conn_t *conn, ucs_status_t status)
{
    const ucp_proto_conn_t *state = ucp_proto_conn(conn);

    if (state->filling_message != NULL)
        end_filling_message(conn, status);
    else if (state->filling_recv != NULL)
        ucp_op_complete(&state->filling_recv->op, status);
}

ucs_status_t ucp_abort_handler(void *conn, uint64_t id, const void *body, size_t length)
{
    ucp_recv_t *recv = find_receiver(conn, id);
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length) || status == UCS_OK)
        return UCS_ERR_INVALID_PARAM;
    /* The receiver has cancelled nothing, and must not be told that it has. */
    if (status == UCS_ERR_CANCELED)
        status = UCS_ERR_CONNECTION_RESET;
    if (id == 0) {
        ucp_abort_filling(conn, status);
    } else if (recv != NULL) {
        recv->op.was_answered = true;
        ucp_op_complete(&recv->op, status);
    }
    return UCS_OK;
}

#include <ucp/proto/proto.h>

#include <stdlib.h>

/* A sender that has sent nothing for this long after being asked is not making progress. */
#define STALL_NS (20 * UCS_NS_PER_US)

/* What is read at a time from a stalled sender, which may yet come back and help. */
#define STALL_READ (512 * UCS_KIB)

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

static void ask_for_data(ucp_recv_t *recv)
{
    ucp_conn_t *conn = recv->op.conn;
    uint64_t send_id = recv->send_id;
    /* A put ends when it has landed. So does any send whose tail the kernel might yet discard. */
    bool sends_ats = recv->may_read || recv->region != 0 || conn->lane->ops->gather != NULL;

    ucp_op_dequeue(&recv->op);
    if (!ucp_op_assign_id(&recv->op)) {
        ucp_request_note(&recv->op.request, UCS_ERR_NO_MEMORY);
        ucp_recv_finish(recv);
        return;
    }
    recv->state = UCP_RECV_AWAITING_DATA;
    recv->send_id = sends_ats ? send_id : 0;
    ucp_conn_send_control(conn, UCP_WIRE_RTR, send_id,
                          &(ucp_wire_rtr_t){recv->op.id, recv->expected, sends_ats},
                          sizeof(ucp_wire_rtr_t));
}

void ucp_recv_fall_back(ucp_recv_t *recv)
{
    for (const ucp_rndv_way_t *const *way = recv->op.request.worker->context->ways; *way != NULL;
         way++) {
        if ((*way)->take_over != NULL && (*way)->take_over(recv))
            return;
    }
    ask_for_data(recv);
}

/* The way of the transport's read */

void ucp_note_refusal(ucp_conn_t *conn, ucs_status_t status)
{
    ucs_count(&conn->worker->counters, UCS_COUNTER_BULK_REFUSALS, 1);
    if (!ucp_proto_conn(conn)->refuses_bulk)
        ucs_log(UCS_LOG_LEVEL_DEBUG, "the bulk lane of %s refused (%s); going on by message",
                conn->lane->ops->name, ucs_status_string(status));
    ucp_proto_conn(conn)->refuses_bulk = true;
}

static ucs_status_t read_range(ucp_recv_t *recv, size_t offset, size_t length)
{
    const ucp_conn_t *conn = recv->op.conn;
    const ucp_buffer_t *buffer = &recv->op.request.buffer;

    return conn->lane->ops->bulk->read(conn->link, recv->key, offset, buffer->base + offset, length,
                                       buffer->memory_type, &recv->read);
}

static void read_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_recv_t *recv = ucs_container_of(completion, ucp_recv_t, read);

    recv->op.is_in_transport = false;
    if (status == UCS_OK) {
        ucp_recv_finish(recv);
    } else {
        ucp_note_refusal(recv->op.conn, status);
        ucp_recv_fall_back(recv);
    }
}

static bool read_all(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;

    recv->read.done = read_done;

    ucs_status_t status = read_range(recv, 0, recv->expected);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    ucp_op_dequeue(op);
    if (status == UCS_INPROGRESS)
        op->is_in_transport = true;
    else
        read_done(&recv->read, status);
    return true;
}

/*
 * Reads from the end backward. Only for lanes that rank reading as slower, whose reads end at
 * once.
 */
static bool read_while_stalled(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;
    ucp_proto_conn_t *state = ucp_proto_conn(op->conn);
    ucp_buffer_t *buffer = &op->request.buffer;

    if (state->watched_arrivals != state->arrivals) {
        state->watched_arrivals = state->arrivals;
        state->watched_ns = 0;
        return false;
    }
    if (state->watched_ns == 0)
        state->watched_ns = ucs_now_ns();
    if (ucs_now_ns() - state->watched_ns < STALL_NS)
        return false;

    size_t length = ucs_size_min(recv->expected, STALL_READ);
    ucs_status_t status = read_range(recv, buffer->length - length, length);
    if (status != UCS_OK) {
        ucp_note_refusal(op->conn, status);
        ucp_op_dequeue(op);
        return true;
    }
    op->conn->activity++;
    buffer->length -= length;
    recv->expected -= length;
    if (recv->expected > 0)
        return false;
    ucp_recv_finish(recv);
    return true;
}

static bool accept_key(ucp_recv_t *recv, const void *key, size_t length)
{
    ucp_op_t *op = &recv->op;
    ucp_conn_t *conn = op->conn;

    if (!ucp_suits_bulk_lane(op) || (recv->key = calloc(1, sizeof(*recv->key))) == NULL)
        return false;
    recv->key->length = length;
    memcpy(recv->key->bytes, key, length);

    uct_read_rank_t rank = conn->lane->ops->bulk->rank_read(conn->link, recv->key);
    if (rank == UCT_READ_FASTER) {
        if (!ucs_list_is_empty(&conn->pulls) || !read_all(op))
            ucp_op_queue(op, &conn->pulls, read_all);
    } else if (rank == UCT_READ_SLOWER && ucp_op_assign_id(op)) {
        if (ucs_list_is_empty(&conn->pulls))
            ucp_proto_conn(conn)->watched_ns = 0;
        recv->may_read = op->polls = true;
        ask_for_data(recv);
        ucp_op_queue(op, &conn->pulls, read_while_stalled);
    } else {
        return false;
    }
    return true;
}

const ucp_rndv_way_t ucp_bulk_way = {
    .id = UCP_WAY_BULK, .offer = ucp_send_register, .accept = accept_key};

/* The start */

static void start_rendezvous(ucp_recv_t *recv, const ucp_arrival_t *rts)
{
    const ucp_rndv_way_t *const *way = recv->op.request.worker->context->ways;

    recv->is_rendezvous = true;
    recv->expected = recv->op.request.buffer.length;
    while (*way != NULL && (*way)->id != rts->first.way)
        way++;
    if (recv->expected == 0)
        ucp_recv_finish(recv);
    else if (rts->first.key_length == 0 || *way == NULL || (*way)->accept == NULL ||
             !(*way)->accept(recv, rts->key, rts->first.key_length))
        ask_for_data(recv);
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

static ucp_recv_t *find_receiver(ucp_conn_t *conn, uint64_t id)
{
    ucp_recv_t *recv = id == 0 ? ucp_proto_conn(conn)->filling_recv : ucp_recv_find(conn, id);
    uct_region_t region;

    if (recv == NULL || (id != 0 && recv->state != UCP_RECV_AWAITING_DATA))
        return NULL;
    if (recv->region != 0 && !uct_region_hold(&conn->worker->guard, recv->region, &region)) {
        ucp_request_note(&recv->op.request, UCS_ERR_INVALID_ADDR);
        recv->op.request.buffer.length = recv->op.request.buffer.offset;
    }
    return recv;
}

void *ucp_place_data(void *conn, uint64_t id, size_t length)
{
    ucp_message_t *message = id == 0 ? ucp_proto_conn(conn)->filling_message : NULL;
    ucp_recv_t *recv = find_receiver(conn, id);
    size_t room = length;

    if (message != NULL)
        return length <= message->length - message->filled ? message->content + message->filled
                                                           : NULL;

    void *span = recv == NULL ? NULL : ucp_buffer_span(&recv->op.request.buffer, &room);
    return room == length ? span : NULL;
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

ucs_status_t ucp_data_handler(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;

    ucp_proto_conn(conn)->arrivals++;
    conn->activity++;
    if (id == 0 && ucp_proto_conn(conn)->filling_message != NULL)
        return fill_message(conn, body, length);

    /* Its receiver may have been aborted or refused, or have read the data for itself. */
    ucp_recv_t *recv = find_receiver(conn, id);
    if (recv == NULL)
        return UCS_OK;
    if (length > recv->expected && !recv->may_read)
        return UCS_ERR_INVALID_PARAM;

    length = ucs_size_min(length, recv->expected);
    unpack(&recv->op.request, body, length);
    recv->expected -= length;
    if (recv->expected == 0)
        ucp_recv_finish(recv);
    return UCS_OK;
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

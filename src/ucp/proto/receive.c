/* The receiving side of transfer.h. */
#include <ucp/proto/transfer.h>

#include <ucp/am/am.h>
#include <ucp/gpu/gpu.h>
#include <ucp/rma/rma.h>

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

/* The sender of a truncated message has done nothing wrong. Only a put reports back. */
static void finish(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    bool is_put = request->region != 0;

    /* A put is answered once it has landed. */
    if (is_put && ucp_is_on_device(request) && ucp_device_wait(request, finish)) {
        request->flags &= ~(uint32_t)UCP_REQUEST_EXPECTS_DATA;
        if (conn->filling_request == request)
            conn->filling_request = NULL;
        return;
    }

    if (request->remote_id != 0)
        ucp_conn_send_ats(conn, request->remote_id,
                          is_put ? (ucs_status_t)request->result : UCS_OK);
    else if (is_put)
        ucp_rma_note_served(conn, request->rma.source, (ucs_status_t)request->result);
    if (request->flags & UCP_REQUEST_RMA)
        ucp_rma_acknowledge(request);
    ucp_request_complete(request, UCS_OK);
}

void ucp_note_refusal(ucp_conn_t *conn, ucs_status_t status)
{
    ucs_count(&conn->worker->counters, UCS_COUNTER_BULK_REFUSALS, 1);
    if (!conn->refuses_bulk)
        ucs_log(UCS_LOG_LEVEL_DEBUG, "the bulk lane of %s refused (%s); going on by message",
                conn->lane->ops->name, ucs_status_string(status));
    conn->refuses_bulk = true;
}

static bool read_while_stalled(ucp_request_t *request);

static void ask_for_data(ucp_request_t *request, bool may_read)
{
    ucp_conn_t *conn = request->conn;
    uint64_t send_id = request->remote_id;
    /* A put ends when it has landed. So does any send whose tail the kernel might yet discard. */
    bool sends_ats = may_read || request->region != 0 || conn->lane->ops->gather != NULL;

    ucs_list_detach(&request->link);
    if (!ucp_conn_name_request(request)) {
        ucp_request_note(request, UCS_ERR_NO_MEMORY);
        finish(request);
        return;
    }
    request->flags |= UCP_REQUEST_EXPECTS_DATA;
    if (may_read) {
        request->flags |= UCP_REQUEST_MAY_READ;
        if (ucs_list_is_empty(&conn->pulls))
            conn->watched_ns = 0;
        ucp_conn_queue(&conn->pulls, request, read_while_stalled);
    } else if (!sends_ats) {
        request->remote_id = 0;
    }
    ucp_conn_send_control(conn, UCP_WIRE_RTR, send_id,
                          &(ucp_wire_rtr_t){request->id, request->expected, sends_ats},
                          sizeof(ucp_wire_rtr_t));
}

void ucp_receive_by_message(ucp_request_t *request)
{
    ask_for_data(request, false);
}

void ucp_receive_finish(ucp_request_t *request)
{
    finish(request);
}

static ucs_status_t read_range(ucp_request_t *request, size_t offset, size_t length)
{
    const ucp_conn_t *conn = request->conn;
    const ucp_buffer_t *buffer = &request->buffer;

    return conn->lane->ops->bulk->read(conn->link, request->scratch, offset, buffer->base + offset,
                                       length, buffer->memory_type, &request->completion);
}

static void read_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_request_t *request = ucs_container_of(completion, ucp_request_t, completion);

    request->flags &= ~(uint32_t)UCP_REQUEST_IN_TRANSPORT;
    if (status == UCS_OK) {
        finish(request);
    } else {
        ucp_note_refusal(request->conn, status);
        ask_for_data(request, false);
    }
}

static bool read_all(ucp_request_t *request)
{
    request->completion.done = read_done;

    ucs_status_t status = read_range(request, 0, request->expected);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    ucs_list_detach(&request->link);
    if (status == UCS_INPROGRESS)
        request->flags |= UCP_REQUEST_IN_TRANSPORT;
    else
        read_done(&request->completion, status);
    return true;
}

/* Only for lanes that rank reading as slower, whose reads end within the call. */
static bool read_while_stalled(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    ucp_buffer_t *buffer = &request->buffer;

    if (conn->watched_arrivals != conn->arrivals) {
        conn->watched_arrivals = conn->arrivals;
        conn->watched_ns = 0;
        return false;
    }
    if (conn->watched_ns == 0)
        conn->watched_ns = ucs_now_ns();
    if (ucs_now_ns() - conn->watched_ns < STALL_NS)
        return false;

    size_t length = ucs_size_min(request->expected, STALL_READ);
    ucs_status_t status = read_range(request, buffer->length - length, length);
    if (status != UCS_OK) {
        ucp_note_refusal(conn, status);
        ucs_list_detach(&request->link);
        return true;
    }
    conn->activity++;
    buffer->length -= length;
    request->expected -= length;
    if (request->expected > 0)
        return false;
    finish(request);
    return true;
}

static uct_read_rank_t rank_reading(ucp_request_t *request, const ucp_arrival_t *arrival)
{
    const ucp_conn_t *conn = request->conn;
    size_t length = arrival->envelope.key_length;
    uct_key_t *key;

    if (length == 0 || !ucp_suits_bulk_lane(request) ||
        (key = request->scratch = calloc(1, sizeof(*key))) == NULL)
        return UCT_READ_IMPOSSIBLE;
    key->length = length;
    memcpy(key->bytes, arrival->key, length);
    return conn->lane->ops->bulk->rank_read(conn->link, key);
}

static void start_rendezvous(ucp_request_t *request, const ucp_arrival_t *arrival)
{
    ucp_conn_t *conn = request->conn;

    request->flags |= UCP_REQUEST_RENDEZVOUS;
    request->expected = request->buffer.length;
    if (request->expected == 0) {
        finish(request);
        return;
    }

    if (ucs_unlikely(arrival->envelope.is_offer)) {
        ucp_device_accept(request, arrival->key, arrival->envelope.key_length);
        return;
    }

    uct_read_rank_t rank = rank_reading(request, arrival);
    if (rank != UCT_READ_FASTER)
        ask_for_data(request, rank == UCT_READ_SLOWER);
    else if (!ucs_list_is_empty(&conn->pulls) || !read_all(request))
        ucp_conn_queue(&conn->pulls, request, read_all);
}

static void receive(ucp_request_t *request, ucp_conn_t *conn, const ucp_arrival_t *arrival)
{
    const ucp_envelope_t *envelope = &arrival->envelope;
    size_t available = arrival->available - arrival->header_length;

    if (envelope->length > request->buffer.length)
        ucp_request_note(request, UCS_ERR_MESSAGE_TRUNCATED);
    else
        request->buffer.length = envelope->length;
    if (!envelope->is_rendezvous)
        unpack(request, arrival->content + arrival->header_length, available);

    bool is_whole = !envelope->is_rendezvous && available == envelope->length;
    if ((is_whole && envelope->send_id == 0 && !(request->flags & UCP_REQUEST_TIED)) ||
        conn->status != UCS_OK) {
        ucp_request_complete(request, is_whole ? UCS_OK : conn->status);
        return;
    }

    if (!(request->flags & UCP_REQUEST_TIED))
        ucp_conn_tie(conn, NULL, request);
    request->remote_id = envelope->send_id;
    request->expected = envelope->length - available;
    if (envelope->is_rendezvous)
        start_rendezvous(request, arrival);
    else if (is_whole)
        finish(request);
    else
        conn->filling_request = request;
}

void ucp_receive_arrival(ucp_request_t *request, ucp_conn_t *conn, const ucp_arrival_t *arrival)
{
    request->info = (ucp_tag_recv_info_t){arrival->word, arrival->envelope.length};
    receive(request, conn, arrival);
}

void ucp_receive_message(ucp_request_t *request, ucp_message_t *message)
{
    const ucp_arrival_t arrival = ucp_arrival_of(message);

    request->info = (ucp_tag_recv_info_t){message->word, message->envelope.length};
    if (message->status != UCS_OK)
        ucp_request_complete(request, message->status);
    else
        receive(request, message->conn, &arrival);
}

static ucp_request_t *find_receiver(ucp_conn_t *conn, uint64_t id)
{
    ucp_request_t *request = id == 0 ? conn->filling_request : ucp_conn_find_request(conn, id);
    uct_region_t region;

    if (request == NULL || (id != 0 && !(request->flags & UCP_REQUEST_EXPECTS_DATA)))
        return NULL;
    if (request->region != 0 && !uct_region_find(request->region, &region)) {
        ucp_request_note(request, UCS_ERR_INVALID_ADDR);
        request->buffer.length = request->buffer.offset;
    }
    return request;
}

void *ucp_place_data(void *arg, uint64_t id, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_message_t *message = id == 0 ? conn->filling_message : NULL;
    ucp_request_t *request = find_receiver(conn, id);
    size_t room = length;

    if (message != NULL)
        return length <= message->length - message->filled ? message->content + message->filled
                                                           : NULL;

    void *span = request == NULL ? NULL : ucp_buffer_span(&request->buffer, &room);
    return room == length ? span : NULL;
}

static ucs_status_t fill_message(ucp_conn_t *conn, const void *body, size_t length)
{
    ucp_message_t *message = conn->filling_message;
    char *to = message->content + message->filled;

    if (length > message->length - message->filled)
        return UCS_ERR_INVALID_PARAM;
    if (to != body)
        ucs_copy(to, body, length);
    message->filled += length;
    if (message->filled == message->length) {
        conn->filling_message = NULL;
        if (message->is_active_message)
            ucp_am_deliver(conn, message);
    }
    return UCS_OK;
}

void ucp_receive_data(ucp_request_t *request, const void *data, size_t length)
{
    unpack(request, data, length);
    request->expected -= length;
    if (request->expected == 0)
        finish(request);
}

ucs_status_t ucp_data_handler(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;

    conn->arrivals++;
    conn->activity++;
    if (id == 0 && conn->filling_message != NULL)
        return fill_message(conn, body, length);

    /* Its receiver may have been aborted or refused, or have read the data for itself. */
    ucp_request_t *request = find_receiver(conn, id);
    if (request == NULL)
        return UCS_OK;
    if (length > request->expected && !(request->flags & UCP_REQUEST_MAY_READ))
        return UCS_ERR_INVALID_PARAM;

    ucp_receive_data(request, body, ucs_size_min(length, request->expected));
    return UCS_OK;
}

/* An unexpected message keeps its place, and fails the receive that matches it. */
void ucp_abort_filling(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_message_t *message = conn->filling_message;

    conn->filling_message = NULL;
    if (message != NULL && message->is_active_message)
        ucp_message_free(conn->worker, message);
    else if (message != NULL)
        message->status = status;
    else if (conn->filling_request != NULL)
        ucp_request_complete(conn->filling_request, status);
}

ucs_status_t ucp_abort_handler(void *conn, uint64_t id, const void *body, size_t length)
{
    ucp_request_t *request = find_receiver(conn, id);
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length) || status == UCS_OK)
        return UCS_ERR_INVALID_PARAM;
    /* The receiver has cancelled nothing, and must not be told that it has. */
    if (status == UCS_ERR_CANCELED)
        status = UCS_ERR_CONNECTION_RESET;
    if (id == 0) {
        ucp_abort_filling(conn, status);
    } else if (request != NULL) {
        if (request->flags & UCP_REQUEST_RMA)
            ucp_rma_acknowledge(request);
        ucp_request_complete(request, status);
    }
    return UCS_OK;
}

/* The sending side of transfer.h. */
#include <ucp/proto/transfer.h>

#include <ucp/gpu/gpu.h>
#include <ucp/rma/rma.h>

#include <stdlib.h>

/* How much one request sends before the worker looks at what has arrived. */
#define BYTES_PER_TURN UCS_MIB

/* A message is cut into about this many fragments, so that the receiver starts copying early. */
#define PIPELINE_DEPTH 4

/* A generic datatype that packs nothing into this much room never will. */
#define AMPLE_ROOM (4 * UCS_KIB)

static char *header_of(ucp_request_t *request)
{
    return request->header_length <= sizeof(request->short_header) ? (char *)request->short_header
                                                                   : request->scratch;
}

ucs_status_t ucp_send_set_header(ucp_request_t *request, const ucp_dt_iov_t *parts, size_t count)
{
    size_t length = 0;

    for (size_t i = 0; i < count; i++)
        length += parts[i].length;
    if (length > sizeof(request->short_header) && (request->scratch = malloc(length)) == NULL)
        return UCS_ERR_NO_MEMORY;
    request->header_length = (uint16_t)length;

    char *to = header_of(request);
    for (size_t i = 0; i < count; to += parts[i++].length) {
        if (parts[i].length > 0)
            memcpy(to, parts[i].buffer, parts[i].length);
    }
    return UCS_OK;
}

static size_t fragment_size(const ucp_request_t *request)
{
    const ucp_thresholds_t *at = &request->conn->lane->thresholds;

    return ucs_size_clamp(ucs_round_up(request->buffer.length / PIPELINE_DEPTH, 4 * UCS_KIB),
                          at->min_fragment, at->max_fragment);
}

static size_t header_left(const ucp_request_t *request)
{
    return (size_t)request->header_length - request->header_sent;
}

/* The data that goes on the message lane, which for a rendezvous is none until it is asked for. */
static size_t data_left(const ucp_request_t *request)
{
    return (request->flags & UCP_REQUEST_RENDEZVOUS) && request->remote_id == 0
               ? 0
               : ucp_buffer_left(&request->buffer);
}

/* Fills at most *length bytes with what comes next, and sets *length to how many. */
static ucs_status_t pack(ucp_request_t *request, char *to, size_t *length)
{
    size_t header = ucs_size_min(*length, header_left(request));
    size_t data = *length - header;

    if (header > 0)
        memcpy(to, header_of(request) + request->header_sent, header);
    request->header_sent += (uint16_t)header;
    /* Whole lines: some datatypes cannot unpack a part of an element. */
    data = data >= data_left(request) ? data_left(request) : ucs_round_down(data, UCS_CACHE_LINE);

    ucs_status_t status = ucp_buffer_pack(&request->buffer, to + header, &data);
    *length = header + data;
    return status;
}

/* Sends from where the next segment lies, on a lane that takes files. */
static ucs_status_t send_segment(ucp_request_t *request, uint64_t word)
{
    ucp_conn_t *conn = request->conn;
    const uct_transport_ops_t *ops = conn->lane->ops;
    uct_segment_t next = ucp_segments_next(
        &request->buffer, ucs_size_min(data_left(request), conn->lane->thresholds.max_fragment));
    size_t length = next.length;

    if (!(next.fd >= 0 ? ops->files->send(conn->link, word, next.fd, next.start, &length)
                       : conn->send(conn->link, UCP_WIRE_DATA, word,
                                    (const void *)(uintptr_t)next.start, length)))
        return UCS_ERR_NO_RESOURCE;
    ucp_buffer_skip(&request->buffer, length);
    conn->activity++;
    return UCS_OK;
}

ucs_status_t ucp_send_fragment(ucp_request_t *request, ucp_wire_type_t type, uint64_t word)
{
    ucp_conn_t *conn = request->conn;

    if (ucs_unlikely(request->buffer.kind == UCP_BUFFER_SEGMENTS) && type == UCP_WIRE_DATA &&
        conn->lane->ops->files != NULL && header_left(request) == 0)
        return send_segment(request, word);

    size_t wanted = ucs_size_min(header_left(request) + data_left(request), fragment_size(request));
    size_t length = wanted;
    const void *span = header_left(request) > 0 ? NULL : ucp_buffer_span(&request->buffer, &length);

    if (span != NULL && (length == wanted || length >= 16 * UCS_KIB) &&
        conn->send(conn->link, type, word, span, length)) {
        ucp_buffer_skip(&request->buffer, length);
        conn->activity++;
        return UCS_OK;
    }

    size_t room = wanted;
    char *to = conn->lane->ops->reserve(conn->link, &room);
    if (to == NULL)
        return UCS_ERR_NO_RESOURCE;

    length = room;
    ucs_status_t status = pack(request, to, &length);
    if (status != UCS_OK)
        return status;
    if (length == 0)
        return room < ucs_size_min(wanted, AMPLE_ROOM) || ucp_is_on_device(request)
                   ? UCS_ERR_NO_RESOURCE
                   : ucp_invalid("a generic datatype packed nothing, though data remains");
    conn->lane->ops->commit(conn->link, type, word, length);
    conn->activity++;
    return UCS_OK;
}

void ucp_transfer_abort(ucp_request_t *request, ucs_status_t status)
{
    bool is_midway =
        (request->flags & UCP_REQUEST_BEGUN) && header_left(request) + data_left(request) > 0;

    if (is_midway)
        ucp_conn_send_status(request->conn, UCP_WIRE_ABORT, request->remote_id, status);
    /* The target of a get that copies for itself waits to hear that it has ended. */
    if (request->type == UCP_WIRE_GET && request->remote_id != 0)
        ucp_conn_send_status(request->conn, UCP_WIRE_ATS, request->remote_id, UCS_OK);
    ucp_request_complete(request, status);
}

/* A request that the peer will answer stays tied, but leaves its queue. */
bool ucp_push_step(ucp_request_t *request)
{
    size_t start = request->buffer.offset;
    uct_region_t region;

    if (request->region != 0 && !uct_region_find(request->region, &region)) {
        ucp_transfer_abort(request, UCS_ERR_INVALID_ADDR);
        return true;
    }
    while (header_left(request) + data_left(request) > 0) {
        if (request->buffer.offset - start >= BYTES_PER_TURN)
            return false;

        ucs_status_t status = ucp_send_fragment(request, UCP_WIRE_DATA, request->remote_id);
        if (status == UCS_ERR_NO_RESOURCE)
            return false;
        if (status != UCS_OK) {
            ucp_transfer_abort(request, status);
            return true;
        }
    }
    if (request->flags & UCP_REQUEST_SYNC)
        ucs_list_detach(&request->link);
    else
        ucp_conn_complete_sent(request);
    return true;
}

/* False if it has to begin a longer message instead. */
static bool send_whole(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    ucp_buffer_t *buffer = &request->buffer;
    size_t length = request->header_length + buffer->length;
    size_t room = length;

    if (length >= conn->lane->thresholds.whole || buffer->kind > UCP_BUFFER_IOV ||
        (request->flags & UCP_REQUEST_SYNC) ||
        ((request->flags & UCP_REQUEST_AT_ONCE) && ucp_conn_would_hold(conn, length)))
        return false;
    if (request->header_length == 0 && buffer->kind == UCP_BUFFER_CONTIGUOUS)
        return conn->send(conn->link, request->type, request->word, buffer->base, length);

    char *to = conn->lane->ops->reserve(conn->link, &room);
    if (to == NULL || room < length)
        return false;
    pack(request, to, &length);
    conn->lane->ops->commit(conn->link, request->type, request->word, length);
    return true;
}

static bool wants_rendezvous(ucp_request_t *request)
{
    const ucp_conn_t *conn = request->conn;
    size_t length = request->buffer.length;

    if (request->flags & (UCP_REQUEST_EAGER | UCP_REQUEST_RENDEZVOUS))
        return request->flags & UCP_REQUEST_RENDEZVOUS;
    if (length >= (ucp_is_on_device(request) ? conn->lane->thresholds.device_rendezvous
                                             : conn->lane->thresholds.rendezvous))
        return true;
    if (request->type != UCP_WIRE_TAG ||
        (!conn->is_throttled && length <= ucp_budget_at_rest(conn->worker)))
        return false;
    if (!(request->flags & UCP_REQUEST_SYNC))
        request->flags |= UCP_REQUEST_HELD;
    return true;
}

static ucs_status_t make_key(ucp_request_t *request, uct_key_t *key)
{
    const ucp_conn_t *conn = request->conn;
    const uct_transport_ops_t *ops = conn->lane->ops;
    const ucp_buffer_t *buffer = &request->buffer;

    if (ucp_suits_bulk_lane(request))
        return ops->bulk->register_buffer(conn->link, buffer->base, buffer->length,
                                          buffer->memory_type, key, &request->exposure);
    if (buffer->kind != UCP_BUFFER_SEGMENTS || ops->segments == NULL ||
        !ucp_conn_has_feature(conn, UCS_WIRE_BULK) ||
        !ucp_conn_has_feature(conn, UCS_WIRE_SEGMENTS))
        return UCS_ERR_UNSUPPORTED;
    request->exposure = NULL;
    return ops->segments->register_segments(conn->link, (const uct_segment_t *)buffer->base,
                                            buffer->segments.count, buffer->segments.region, key);
}

/* Returns the length of the key, which is 0 if the peer cannot read the buffer. */
static size_t expose(ucp_request_t *request, void *to)
{
    uct_key_t key;

    if (request->buffer.length == 0 || make_key(request, &key) != UCS_OK)
        return 0;
    request->flags |= UCP_REQUEST_EXPOSED;
    memcpy(to, key.bytes, key.length);
    return key.length;
}

/* Sends the envelope. UCS_ERR_NO_RESOURCE if the link takes nothing now. */
static ucs_status_t begin(ucp_request_t *request, bool is_rendezvous)
{
    ucp_conn_t *conn = request->conn;
    ucp_envelope_t envelope = {.length = request->buffer.length, .is_rendezvous = is_rendezvous};
    size_t content =
        is_rendezvous ? UCT_MAX_KEY : ucs_size_min(envelope.length, fragment_size(request));
    size_t room = sizeof(envelope) + request->header_length + content;

    if ((is_rendezvous || (request->flags & UCP_REQUEST_SYNC)) && !ucp_conn_name_request(request))
        return UCS_ERR_NO_MEMORY;

    char *to = conn->lane->ops->reserve(conn->link, &room);
    if (to == NULL)
        return UCS_ERR_NO_RESOURCE;
    if (is_rendezvous) {
        request->flags |= UCP_REQUEST_RENDEZVOUS | UCP_REQUEST_SYNC;
        envelope.is_held = (request->flags & UCP_REQUEST_HELD) != 0;
        size_t offered =
            ucp_is_on_device(request) ? ucp_device_offer(request, to + sizeof(envelope)) : 0;
        envelope.is_offer = offered > 0;
        envelope.key_length =
            (uint16_t)(offered > 0 ? offered : expose(request, to + sizeof(envelope)));
        ucs_count(&conn->worker->counters, UCS_COUNTER_RENDEZVOUS_SENDS, 1);
    }

    size_t head = sizeof(envelope) + envelope.key_length;
    size_t length = room - head;
    ucs_status_t status = pack(request, to + head, &length);
    if (status != UCS_OK)
        return status;
    envelope.send_id = request->flags & UCP_REQUEST_SYNC ? request->id : 0;
    memcpy(to, &envelope, sizeof(envelope));
    conn->lane->ops->commit(conn->link, request->type + 1u, request->word, head + length);
    conn->activity++;
    request->flags |= UCP_REQUEST_BEGUN;
    return UCS_OK;
}

bool ucp_send_step(ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_BEGUN)
        return ucp_push_step(request);

    ucp_conn_t *conn = request->conn;
    bool is_rendezvous = wants_rendezvous(request);
    bool on_credit = request->type == UCP_WIRE_TAG && !is_rendezvous;
    if (on_credit && !ucp_conn_has_credit(conn))
        return false;

    /* It keeps its place while its first bytes are copied. */
    if (ucp_is_on_device(request) && !is_rendezvous && ucp_device_fetch(request) == UCS_INPROGRESS)
        return false;

    bool is_whole = !is_rendezvous && send_whole(request);
    if (!is_whole && (request->flags & UCP_REQUEST_AT_ONCE))
        return false;

    ucs_status_t status = is_whole ? UCS_OK : begin(request, is_rendezvous);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    if (on_credit)
        conn->credit -= (int64_t)(request->buffer.length + UCP_MESSAGE_OVERHEAD);
    if (!is_whole && status == UCS_OK)
        return ucp_push_step(request);
    if (status == UCS_OK)
        ucp_conn_complete_sent(request);
    else
        ucp_request_complete(request, status);
    return true;
}

ucs_status_ptr_t ucp_send_return(ucp_request_t *request, const ucp_request_param_t *param)
{
    if ((request->flags & (UCP_REQUEST_AT_ONCE | UCP_REQUEST_WITHDRAWN)) == UCP_REQUEST_AT_ONCE)
        ucp_request_complete(request, UCS_ERR_NO_RESOURCE);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

ucs_status_t ucp_rtr_handler(void *conn, uint64_t send_id, const void *body, size_t length)
{
    ucp_request_t *request = ucp_conn_find_request(conn, send_id);
    ucp_wire_rtr_t ready;

    if (!ucp_wire_read(&ready, sizeof(ready), body, length) || ready.receive_id == 0)
        return UCS_ERR_INVALID_PARAM;
    if (request == NULL) {
        ucp_conn_send_status(conn, UCP_WIRE_ABORT, ready.receive_id, UCS_ERR_CONNECTION_RESET);
        return UCS_OK;
    }
    if ((request->flags & (UCP_REQUEST_RENDEZVOUS | UCP_REQUEST_BEGUN)) !=
            (UCP_REQUEST_RENDEZVOUS | UCP_REQUEST_BEGUN) ||
        request->remote_id != 0 || !ucs_list_is_empty(&request->link) ||
        ready.length > ucp_buffer_left(&request->buffer))
        return UCS_ERR_INVALID_PARAM;

    request->remote_id = ready.receive_id;
    request->buffer.length = request->buffer.offset + ready.length;
    if (!ready.sends_ats)
        request->flags &= ~(uint32_t)UCP_REQUEST_SYNC;
    ucp_conn_queue(&request->conn->pushes, request, ucp_push_step);
    return UCS_OK;
}

ucs_status_t ucp_ats_handler(void *conn, uint64_t id, const void *body, size_t length)
{
    ucp_request_t *request = ucp_peer_find_request(conn, id);
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length))
        return UCS_ERR_INVALID_PARAM;
    if (request == NULL)
        return UCS_OK; /* it was aborted, or this is a copy */
    /* Only the data of a rendezvous can be cut short. */
    if (!(request->flags & UCP_REQUEST_SYNC) ||
        (request->remote_id == 0 && !ucs_list_is_empty(&request->link) &&
         !(request->flags & UCP_REQUEST_NO_DATA)))
        return UCS_ERR_INVALID_PARAM;
    if (request->flags & UCP_REQUEST_RMA)
        ucp_rma_acknowledge(request);
    ucp_request_complete(request, status);
    return UCS_OK;
}

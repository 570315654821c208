#include <ucp/proto/proto.h>

#include <ucp/conn/multilink.h>

#include <stdlib.h>

/* How much one send moves before the worker looks at what has arrived. */
#define BYTES_PER_TURN UCS_MIB

/* A message is cut into about this many fragments, so that the receiver starts copying early. */
#define PIPELINE_DEPTH 4

/* A generic datatype that packs nothing into this much room never will. */
#define AMPLE_ROOM (4 * UCS_KIB)

/* From this length, a link that gathers does better to take data from where it lies. */
#define MIN_UNCOPIED (32 * UCS_KIB)

/* A receiver that has answered no loan for this long is not making progress. */
#define LOAN_NS (200 * UCS_NS_PER_US)

static ucp_buffer_t *buffer_of(ucp_send_t *send)
{
    return &send->op.request.buffer;
}

static char *header_of(ucp_send_t *send)
{
    return send->header_length <= UCP_SHORT_HEADER ? send->short_header : send->long_header;
}

bool ucp_send_set_header(ucp_send_t *send, const ucp_dt_iov_t *pieces, size_t count)
{
    size_t length = 0;

    for (size_t i = 0; i < count; i++)
        length += pieces[i].length;
    if (length > UCP_SHORT_HEADER && (send->long_header = malloc(length)) == NULL)
        return false;
    send->header_length = (uint16_t)length;

    char *to = header_of(send);
    for (size_t i = 0; i < count; to += pieces[i++].length)
        ucs_copy(to, pieces[i].buffer, pieces[i].length);
    return true;
}

ucs_status_ptr_t ucp_send_return_gathered(ucp_ep_t *ep, const ucp_op_class_t *class, uint64_t word,
                                          size_t length, const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_get(ep->worker, param, UCP_REQUEST_SEND, 0);

    /* It cannot be taken back, so it leaves now. */
    if (ucs_unlikely(request == NULL)) {
        ucp_conn_is_flushed(ep->conn);
        return ucp_request_return_done(ep->worker, param);
    }
    ucp_buffer_init_host(&request->buffer, NULL, length);
    ucp_op_await_departure(&ucp_send_init(ucp_op_init(request, class, ep->conn, ep), 0, word)->op);
    return ucp_request_handle(request);
}

/* Fragments */

static size_t fragment_size(ucp_send_t *send)
{
    const ucp_thresholds_t *at = &send->op.conn->lane->thresholds;

    return ucs_size_clamp(ucs_round_up(buffer_of(send)->length / PIPELINE_DEPTH, 4 * UCS_KIB),
                          at->min_fragment, at->max_fragment);
}

static size_t header_left(const ucp_send_t *send)
{
    return (size_t)send->header_length - send->header_sent;
}

/* The data that goes in fragments, which for a rendezvous is none until it is asked for. */
static size_t data_left(ucp_send_t *send)
{
    return send->protocol == UCP_PROTOCOL_RENDEZVOUS && send->receive_id == 0
               ? 0
               : ucp_buffer_left(buffer_of(send));
}

/* Fills at most *length bytes with what comes next, and sets *length to how many. */
static ucs_status_t pack(ucp_send_t *send, char *to, size_t *length)
{
    size_t header = ucs_size_min(*length, header_left(send));
    size_t data = *length - header;

    if (header > 0)
        memcpy(to, header_of(send) + send->header_sent, header);
    send->header_sent += (uint16_t)header;
    /* Whole lines: some datatypes cannot unpack a part of an element. */
    data = data >= data_left(send) ? data_left(send) : ucs_round_down(data, UCS_CACHE_LINE);

    ucs_status_t status = ucp_buffer_pack(buffer_of(send), to + header, &data);
    *length = header + data;
    return status;
}

/* Whether a long body would be borrowed by the connection, which otherwise has to copy it. */
static bool can_lend_body(const ucp_conn_t *conn)
{
    return conn->multilink != NULL && conn->lane->ops->gather != NULL;
}

static UCS_F_NOINLINE bool lend_body(ucp_send_t *send, ucp_wire_type_t type, uint64_t word,
                                     ucp_body_t *body)
{
    body->region = send->region;
    if (send->region == 0) {
        body->owner = send;
        body->is_awaited = !send->awaits_ats;
        send->is_borrowed = true;
    }
    return ucp_multilink_send_body(send->op.conn->multilink, type, word, body,
                                   buffer_of(send)->length);
}

/* Sends bytes of the buffer from where they lie. For DATA it may lower *length. */
static inline bool send_span(ucp_send_t *send, ucp_wire_type_t type, uint64_t word,
                             const void *span, size_t *length)
{
    const ucp_conn_t *conn = send->op.conn;

    if (*length < UCP_MIN_BORROWED || !can_lend_body(conn) || send->op.must_end_at_once)
        return conn->send(conn->link, type, word, span, *length);

    ucp_body_t body = {
        .parts = &(struct iovec){(void *)span, *length}, .count = 1, .length = *length};
    bool is_sent = lend_body(send, type, word, &body);
    *length = body.length;
    return is_sent;
}

/* Sends a file's range or several spans as DATA, and moves past them. */
static ucs_status_t send_body(ucp_send_t *send, uint64_t word, ucp_body_t body)
{
    ucp_conn_t *conn = send->op.conn;

    if (!(can_lend_body(conn) ? lend_body(send, UCP_WIRE_DATA, word, &body)
                              : ucp_body_send(&body, conn->link, UCP_WIRE_DATA, word)))
        return UCS_ERR_NO_RESOURCE;
    ucp_buffer_skip(buffer_of(send), body.length);
    conn->activity++;
    return UCS_OK;
}

/* Sends from where the next segment lies, on a lane that takes files. */
static ucs_status_t send_segment(ucp_send_t *send, uint64_t word)
{
    size_t most = ucs_size_min(data_left(send), send->op.conn->lane->thresholds.max_fragment);
    uct_segment_t next = ucp_segments_next(buffer_of(send), most);
    const struct iovec span = {(void *)(uintptr_t)next.start, next.length};

    return send_body(send, word,
                     next.fd >= 0
                         ? (ucp_body_t){.fd = next.fd, .offset = next.start, .length = next.length}
                         : (ucp_body_t){.parts = &span, .count = 1, .length = next.length});
}

/* Sends many entries of an IOV buffer from where they lie. UCS_ERR_BUSY if they are too short. */
static ucs_status_t send_vector(ucp_send_t *send, uint64_t word, size_t length)
{
    struct iovec parts[UCT_MAX_PARTS];
    size_t count = ucp_buffer_spans(buffer_of(send), parts, UCT_MAX_PARTS, &length);

    if (count == 0 || length < MIN_UNCOPIED)
        return UCS_ERR_BUSY;
    return send_body(send, word, (ucp_body_t){.parts = parts, .count = count, .length = length});
}

static bool takes_vectors(const ucp_conn_t *conn)
{
    return conn->lane->ops->gather != NULL && conn->lane->ops->gather->send_vector != NULL;
}

ucs_status_t ucp_send_fragment(ucp_send_t *send, ucp_wire_type_t type, uint64_t word)
{
    ucp_conn_t *conn = send->op.conn;
    ucp_buffer_t *buffer = buffer_of(send);

    if (ucs_unlikely(buffer->kind == UCP_BUFFER_SEGMENTS) && type == UCP_WIRE_DATA &&
        conn->lane->ops->files != NULL && header_left(send) == 0)
        return send_segment(send, word);

    size_t wanted = ucs_size_min(header_left(send) + data_left(send), fragment_size(send));
    ucs_status_t status;

    if (buffer->kind == UCP_BUFFER_IOV && type == UCP_WIRE_DATA && header_left(send) == 0 &&
        takes_vectors(conn) && (status = send_vector(send, word, wanted)) != UCS_ERR_BUSY)
        return status;

    size_t length = wanted;
    const void *span = header_left(send) > 0 ? NULL : ucp_buffer_span(buffer, &length);

    if (span != NULL && (length == wanted || length >= 16 * UCS_KIB)) {
        if (send_span(send, type, word, span, &length)) {
            ucp_buffer_skip(buffer, length);
            conn->activity++;
            return UCS_OK;
        }
        /* The refusal may be that of another link than the one that would take a copy. */
        if (length >= UCP_MIN_BORROWED && can_lend_body(conn) && conn->link->is_connected)
            return UCS_ERR_NO_RESOURCE;
    }

    size_t room = wanted;
    char *to = can_lend_body(conn)
                   ? ucp_multilink_reserve_piece(conn->multilink, type, &room, buffer->length)
                   : conn->reserve(conn->link, &room);
    if (to == NULL)
        return UCS_ERR_NO_RESOURCE;

    length = room;
    status = pack(send, to, &length);
    if (status != UCS_OK)
        return status;
    if (length == 0)
        return room < ucs_size_min(wanted, AMPLE_ROOM) || ucp_buffer_is_on_device(buffer)
                   ? UCS_ERR_NO_RESOURCE
                   : ucp_invalid("a generic datatype packed nothing, though data remains");
    conn->commit(conn->link, type, word, length);
    conn->activity++;
    return UCS_OK;
}

static bool recall_if_unanswered(ucp_op_t *op);

/* The step that sends the rest as DATA. A send that the peer will answer then leaves its queue. */
static bool push_step(ucp_op_t *op)
{
    ucp_send_t *send = (ucp_send_t *)op;
    size_t start = buffer_of(send)->offset;

    if (send->region != 0 && !uct_region_hold_again(&op->conn->worker->guard, send->region)) {
        ucp_op_abort(op, UCS_ERR_INVALID_ADDR);
        return true;
    }
    while (header_left(send) + data_left(send) > 0) {
        if (buffer_of(send)->offset - start >= BYTES_PER_TURN)
            return false;

        ucs_status_t status = ucp_send_fragment(send, UCP_WIRE_DATA, send->receive_id);
        if (status == UCS_ERR_NO_RESOURCE)
            return false;
        if (status != UCS_OK) {
            ucp_op_abort(op, status);
            return true;
        }
    }
    if (!send->awaits_ats) {
        ucp_op_complete_sent(op);
        return true;
    }
    send->state = send->protocol == UCP_PROTOCOL_RENDEZVOUS && send->receive_id == 0
                      ? UCP_SEND_AWAITING_RTR
                      : UCP_SEND_AWAITING_ATS;
    ucp_op_dequeue(op);
    if (send->is_loan && send->state == UCP_SEND_AWAITING_RTR)
        ucp_op_queue(op, &op->conn->timed, recall_if_unanswered);
    return true;
}

static void start_pushing(ucp_send_t *send, uint64_t receive_id)
{
    send->receive_id = receive_id;
    send->state = UCP_SEND_PUSHING;
    ucp_op_dequeue(&send->op);
    ucp_op_queue(&send->op, &send->op.conn->pushes, push_step);
}

/* Loans */

static bool could_lend(ucp_send_t *send)
{
    const ucp_conn_t *conn = send->op.conn;
    const ucp_buffer_t *buffer = buffer_of(send);

    return buffer->length >= conn->lane->thresholds.loan && send->may_be_buffered &&
           !send->awaits_ats && !send->op.must_end_at_once &&
           buffer->kind == UCP_BUFFER_CONTIGUOUS && ucp_scheme_is_chosen(conn, buffer->length);
}

static size_t lend(ucp_send_t *send, void *to)
{
    const ucp_conn_t *conn = send->op.conn;
    uct_key_t key;

    conn->lane->ops->split->lend(conn->link, buffer_of(send)->base, buffer_of(send)->length, &key);
    send->registration = NULL;
    send->is_registered = send->is_loan = true;
    send->op.conn->unsent++; /* to a flush it is an eager send */
    memcpy(to, key.bytes, key.length);
    return key.length;
}

static bool recall_if_unanswered(ucp_op_t *op)
{
    ucp_send_t *send = (ucp_send_t *)op;
    ucp_proto_conn_t *state = ucp_proto_conn(op->conn);

    if (state->lent_ns == 0)
        state->lent_ns = ucs_now_ns();
    if (ucs_now_ns() - state->lent_ns < LOAN_NS)
        return false;
    state->peer_is_away = true;
    op->conn->lane->ops->split->recall(op->conn->link);
    send->is_registered = send->awaits_ats = false;
    start_pushing(send, op->id & ~UCP_OP_ID_BIT);
    return true;
}

static bool was_recalled(const ucp_send_t *send)
{
    return send->is_loan && !send->is_registered;
}

/* The first message */

/* False if it has to begin a longer message instead. */
static bool send_whole(ucp_send_t *send)
{
    ucp_conn_t *conn = send->op.conn;
    const ucp_buffer_t *buffer = buffer_of(send);
    size_t length = send->header_length + buffer->length;
    size_t room = length;

    if (length >= conn->lane->thresholds.whole || buffer->kind > UCP_BUFFER_IOV ||
        send->awaits_ats || (send->op.must_end_at_once && ucp_conn_would_hold(conn, length)))
        return false;
    if (send->header_length == 0 && buffer->kind == UCP_BUFFER_CONTIGUOUS)
        return send_span(send, send->type, send->word, buffer->base, &length);

    char *to = conn->reserve(conn->link, &room);
    if (to == NULL || room < length)
        return false;
    pack(send, to, &length);
    conn->commit(conn->link, send->type, send->word, length);
    return true;
}

/* The one place that chooses between eager and rendezvous. UCX_PROTO_INFO prints its table. */
static ucp_wire_first_t choose(ucp_send_t *send)
{
    const ucp_conn_t *conn = send->op.conn;
    const ucp_thresholds_t *at = &conn->lane->thresholds;
    ucp_wire_first_t first = {.length = buffer_of(send)->length};

    if (send->protocol != UCP_PROTOCOL_ANY) {
        first.is_rendezvous = send->protocol == UCP_PROTOCOL_RENDEZVOUS;
    } else if (first.length >= (ucp_buffer_is_on_device(buffer_of(send)) ? at->device_rendezvous
                                                                         : at->rendezvous)) {
        first.is_rendezvous = true;
    } else if (send->may_be_buffered &&
               (conn->is_throttled || first.length > ucp_budget_at_rest(conn->worker))) {
        first.is_rendezvous = true;
        first.is_held = !send->awaits_ats;
    } else if (could_lend(send)) {
        first.is_loan = first.is_rendezvous =
            ucp_scheme_wants_loan(conn, first.length) && !ucp_proto_conn(conn)->peer_is_away;
        first.could_lend = !first.is_loan;
    }
    return first;
}

static ucs_status_t register_buffer(ucp_send_t *send, uct_key_t *key)
{
    const ucp_conn_t *conn = send->op.conn;
    const uct_transport_ops_t *ops = conn->lane->ops;
    const ucp_buffer_t *buffer = buffer_of(send);

    if (ucp_suits_bulk_lane(&send->op))
        return ops->bulk->register_buffer(conn->link, buffer->base, buffer->length,
                                          buffer->memory_type, key, &send->registration);
    if (buffer->kind != UCP_BUFFER_SEGMENTS || ops->segments == NULL ||
        !ucp_conn_has_feature(conn, UCS_WIRE_BULK) ||
        !ucp_conn_has_feature(conn, UCS_WIRE_SEGMENTS))
        return UCS_ERR_UNSUPPORTED;
    send->registration = NULL;
    return ops->segments->register_segments(conn->link, (const uct_segment_t *)buffer->base,
                                            buffer->segments.count, buffer->segments.region, key);
}

size_t ucp_send_register(ucp_send_t *send, void *to)
{
    uct_key_t key;

    if (register_buffer(send, &key) != UCS_OK)
        return 0;
    send->is_registered = true;
    memcpy(to, key.bytes, key.length);
    return key.length;
}

/* Lets the best way that suits write its key. A held send has none, to cost its receiver little. */
static void offer(ucp_send_t *send, ucp_wire_first_t *first, void *key)
{
    const ucp_rndv_way_t *const *way = send->op.request.worker->context->ways;

    for (; *way != NULL && first->key_length == 0 && first->length > 0 && !first->is_held; way++) {
        if ((*way)->offer == NULL ||
            ((*way)->is_for_devices && !ucp_buffer_is_on_device(buffer_of(send))))
            continue;
        first->way = (*way)->id;
        first->key_length = (uint16_t)(*way)->offer(send, key);
    }
}

/* How much of an eager message's data is copied into its first fragment. */
static size_t first_data_length(ucp_send_t *send)
{
    const ucp_buffer_t *buffer = buffer_of(send);

    if (send->op.conn->lane->ops->gather != NULL && buffer->kind <= UCP_BUFFER_IOV &&
        buffer->length >= MIN_UNCOPIED)
        return 0;
    return ucs_size_min(buffer->length, fragment_size(send));
}

/* Sends the first fragment, or the RTS. UCS_ERR_NO_RESOURCE if the link takes nothing now. */
static ucs_status_t send_first(ucp_send_t *send, ucp_wire_first_t first)
{
    ucp_conn_t *conn = send->op.conn;
    size_t room = sizeof(first) + send->header_length +
                  (first.is_rendezvous ? UCT_MAX_KEY
                   : first.could_lend  ? 0
                                       : first_data_length(send));

    if ((first.is_rendezvous || send->awaits_ats) && !ucp_op_assign_id(&send->op))
        return UCS_ERR_NO_MEMORY;

    char *to = conn->reserve(conn->link, &room);
    if (to == NULL)
        return UCS_ERR_NO_RESOURCE;
    if (first.is_rendezvous) {
        send->protocol = UCP_PROTOCOL_RENDEZVOUS;
        send->awaits_ats = true;
        if (first.is_loan)
            first.key_length = (uint16_t)lend(send, to + sizeof(first));
        else
            offer(send, &first, to + sizeof(first));
        ucs_count(&conn->worker->counters, UCS_COUNTER_RENDEZVOUS_SENDS, !first.is_loan);
    }
    if (first.could_lend || (first.is_rendezvous && ucp_scheme_is_chosen(conn, first.length)))
        ucp_scheme_note_send(conn, first.length);

    size_t head = sizeof(first) + first.key_length;
    size_t length = room - head;
    ucs_status_t status = pack(send, to + head, &length);
    if (status != UCS_OK)
        return status;
    first.send_id = send->awaits_ats ? send->op.id : 0;
    memcpy(to, &first, sizeof(first));
    conn->commit(conn->link, send->type + 1u, send->word, head + length);
    conn->activity++;
    send->state = UCP_SEND_IN_ORDER;
    send->op.has_begun = true;
    return UCS_OK;
}

bool ucp_send_step(ucp_op_t *op)
{
    ucp_send_t *send = (ucp_send_t *)op;
    ucp_conn_t *conn = op->conn;

    if (send->state != UCP_SEND_UNSENT)
        return push_step(op);

    const ucp_wire_first_t first = choose(send);
    bool on_credit = send->may_be_buffered && (!first.is_rendezvous || first.is_loan);
    if (on_credit && !ucp_conn_has_credit(conn))
        return false;

    /* It keeps its place while its first bytes are copied. */
    if (ucp_buffer_is_on_device(buffer_of(send)) && !first.is_rendezvous &&
        ucp_device_ops->is_fetching(&op->request))
        return false;

    bool is_whole = !first.is_rendezvous && !first.could_lend && send_whole(send);
    if (!is_whole && op->must_end_at_once)
        return false;

    ucs_status_t status = is_whole ? UCS_OK : send_first(send, first);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    if (on_credit)
        conn->credit -= (int64_t)(first.length + UCP_MESSAGE_OVERHEAD);
    if (status != UCS_OK)
        ucp_op_complete(op, status);
    else if (is_whole)
        ucp_op_complete_sent(op);
    else
        return push_step(op);
    return true;
}

bool ucp_send_has_quicker_way(const ucp_send_t *send)
{
    for (const ucp_rndv_way_t *const *way = send->op.request.worker->context->ways; *way != NULL;
         way++) {
        if ((*way)->suits_rma != NULL && (*way)->suits_rma(send))
            return true;
    }
    return false;
}

void ucp_send_answer(ucp_send_t *send, uint64_t receive_id)
{
    for (const ucp_rndv_way_t *const *way = send->op.request.worker->context->ways; *way != NULL;
         way++) {
        if ((*way)->answer_get != NULL && (*way)->answer_get(send, receive_id)) {
            send->protocol = UCP_PROTOCOL_RENDEZVOUS;
            send->awaits_ats = true;
            send->state = UCP_SEND_AWAITING_RTR;
            return;
        }
    }
    start_pushing(send, receive_id);
}

/* The receiver's answers */

/* The receiver reads the range by itself unless this writes it, so it is free to pass. */
static ucs_status_t write_share(ucp_send_t *send, const ucp_wire_share_t *share)
{
    if (send == NULL || send->state != UCP_SEND_AWAITING_RTR || !send->is_registered)
        return UCS_OK;

    const ucp_conn_t *conn = send->op.conn;
    const ucp_buffer_t *buffer = buffer_of(send);
    if (conn->lane->ops->split == NULL || buffer->kind != UCP_BUFFER_CONTIGUOUS ||
        !ucs_range_contains(0, buffer->length, share->offset, share->length))
        return UCS_ERR_INVALID_PARAM;
    /* A loan is no longer recalled: its receiver could not take fragments while it waits for us. */
    ucp_op_dequeue(&send->op);
    conn->lane->ops->split->write(conn->link, share->ticket, buffer->base + share->offset,
                                  share->length);
    return UCS_OK;
}

ucs_status_t ucp_rtr_handler(void *conn, uint64_t send_id, const void *body, size_t length)
{
    ucp_send_t *send = ucp_send_find(conn, send_id);
    ucp_wire_share_t share;
    ucp_wire_rtr_t rtr;

    ucp_proto_conn(conn)->lent_ns = 0;
    if (ucp_wire_read(&share, sizeof(share), body, length))
        return write_share(send, &share);
    if (!ucp_wire_read(&rtr, sizeof(rtr), body, length) || rtr.receive_id == 0)
        return UCS_ERR_INVALID_PARAM;
    if (send == NULL) {
        ucp_conn_send_status(conn, UCP_WIRE_ABORT, rtr.receive_id, UCS_ERR_CONNECTION_RESET);
        return UCS_OK;
    }
    if (was_recalled(send))
        return UCS_OK; /* its data is on the way */
    if (send->state != UCP_SEND_AWAITING_RTR || rtr.length > ucp_buffer_left(buffer_of(send)))
        return UCS_ERR_INVALID_PARAM;

    buffer_of(send)->length = buffer_of(send)->offset + rtr.length;
    send->awaits_ats = rtr.sends_ats;
    start_pushing(send, rtr.receive_id);
    return UCS_OK;
}

ucs_status_t ucp_ats_handler(void *conn, uint64_t send_id, const void *body, size_t length)
{
    ucp_op_t *op = ucp_op_find_for_peer(conn, send_id);
    const ucp_send_t *send = (ucp_send_t *)op;
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length))
        return UCS_ERR_INVALID_PARAM;
    ucp_proto_conn(conn)->lent_ns = 0;
    ucp_proto_conn(conn)->peer_is_away = false;
    if (op == NULL)
        return UCS_OK; /* it was aborted, or this is a copy */
    /* Only the data of a rendezvous can be cut short. */
    if (op->class->role != UCP_ROLE_SEND || !(send->awaits_ats || send->is_loan) ||
        send->state < UCP_SEND_AWAITING_RTR)
        return UCS_ERR_INVALID_PARAM;
    op->was_answered = true;
    ucp_op_complete(op, status);
    return UCS_OK;
}

/* Ending early */

void ucp_send_abort(ucp_op_t *op, ucs_status_t status)
{
    ucp_send_t *send = (ucp_send_t *)op;

    if (send->state != UCP_SEND_UNSENT && header_left(send) + data_left(send) > 0)
        ucp_conn_send_status(op->conn, UCP_WIRE_ABORT, send->receive_id, status);
}

void ucp_send_invalidate(ucp_send_t *send, bool abandoned)
{
    if (send->is_registered)
        uct_link_invalidate(send->op.conn->link, send->registration, abandoned);
    send->is_registered = false;
}

void ucp_send_stop(ucp_op_t *op, ucs_status_t status)
{
    ucp_send_t *send = (ucp_send_t *)op;

    ucp_send_invalidate(send, status != UCS_OK);
    if (send->is_borrowed && op->conn->multilink != NULL)
        ucp_multilink_release(op->conn->multilink, send, op->was_answered);
    op->conn->unsent -= send->is_loan;
    if (send->header_length > UCP_SHORT_HEADER)
        free(send->long_header);
}

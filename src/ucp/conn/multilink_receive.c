/* The events of a flow: putting messages in order, and the notices of multilink.h. */
#include <ucp/conn/multilink_state.h>

/* Twice what the largest window can hold, in blocks that are half empty. */
#define MAX_EARLY_BYTES (4 * UCS_MAX_FAILOVER_WINDOW)

/* A message or a SKIP, at its place in the stream. */
typedef struct {
    uint64_t position;
    unsigned type;
    uint64_t word;
    const char *body;
    size_t length;
} message_t;

static uint64_t span_of(const message_t *message)
{
    return message->type == UCP_WIRE_SKIP ? message->word
                                          : ucp_span_of(message->type, message->length);
}

static message_t message_in(const ucp_block_t *block)
{
    return (message_t){block->position, block->type, block->word, block->bytes, block->length};
}

/* It counts as received while its handler runs, so that an answer comes behind its ACK. */
static UCS_F_ALWAYS_INLINE ucs_status_t hand_on(ucp_multilink_t *multi, unsigned type,
                                                uint64_t word, const void *body, size_t length)
{
    const uct_events_t *events = multi->primary->link->iface->worker.events;
    uint64_t before = multi->received;

    multi->received += ucp_span_of(type, length);

    ucs_status_t status = events->receive[type](multi->conn, word, body, length);
    if (ucs_unlikely(status != UCS_OK))
        multi->received = before;
    return status;
}

/* For a message that starts no later than `received`: hands on what of it is new. */
static ucs_status_t take_in_turn(ucp_multilink_t *multi, const message_t *message)
{
    uint64_t known = multi->received - message->position;

    if (known >= span_of(message))
        return UCS_OK;
    if (message->type == UCP_WIRE_SKIP) {
        multi->received += span_of(message) - known;
        return UCS_OK;
    }
    if (known > 0 && message->type != UCP_WIRE_DATA)
        return UCS_ERR_INVALID_PARAM;
    return hand_on(multi, message->type, message->word, message->body + known,
                   message->length - known);
}

static void note_advance(ucp_multilink_t *multi)
{
    if (multi->received >= multi->wanted) {
        multi->wanted = UINT64_MAX;
        multi->owes_ack = true;
        ucp_multilink_attend(multi);
    }
    if (multi->peer_ended && multi->received >= multi->end_at)
        ucp_multilink_review_soon(multi);
    multi->watch_at = ucs_list_is_empty(&multi->early) && !multi->peer_ended ? multi->wanted : 0;
}

/* Returns the status. A handler that is short of memory has its message again later. */
static ucs_status_t fail_if_invalid(const ucp_multilink_t *multi, ucs_status_t status)
{
    if (status != UCS_OK && status != UCS_ERR_NO_MEMORY)
        ucp_conn_fail(multi->conn, status, "it sent a message that is not valid");
    return status;
}

bool ucp_multilink_take_early(ucp_multilink_t *multi)
{
    ucs_status_t status = UCS_OK;
    ucp_block_t *first;

    while ((first = ucs_list_first(&multi->early, ucp_block_t, link)) != NULL &&
           first->position <= multi->received) {
        const message_t message = message_in(first);

        if ((status = take_in_turn(multi, &message)) != UCS_OK)
            break;
        multi->early_bytes -= (size_t)1 << first->order;
        ucs_list_pop(&multi->early);
        ucp_block_put(ucp_spares_of(multi), first);
    }
    note_advance(multi);
    return fail_if_invalid(multi, status) != UCS_ERR_NO_MEMORY;
}

/* Messages that cannot be handed on as they come */

/* Starts the flow's `landing`, for its next message. */
static ucs_status_t start_landing(ucp_flow_t *flow, unsigned type, uint64_t word, size_t length)
{
    ucp_multilink_t *multi = flow->multi;

    if (length > (size_t)1 << UCP_MAX_BLOCK_ORDER || multi->early_bytes > MAX_EARLY_BYTES)
        return UCS_ERR_INVALID_PARAM;
    if ((flow->landing = ucp_block_get(ucp_spares_of(multi), length)) == NULL)
        return UCS_ERR_NO_MEMORY;
    flow->landing->position = flow->next_in;
    flow->landing->type = (uint8_t)type;
    flow->landing->word = word;
    flow->landing->length = (uint32_t)length;
    flow->landed = 0;
    return UCS_OK;
}

static void keep_early(ucp_multilink_t *multi, ucp_block_t *block)
{
    ucs_list_t *before = &multi->early;

    while (before->previous != &multi->early &&
           ucs_container_of(before->previous, ucp_block_t, link)->position > block->position)
        before = before->previous;
    ucs_list_append(before, &block->link);
    multi->early_bytes += (size_t)1 << block->order;
}

/* Adds bytes to the flow's `landing`. Once that is whole, it waits for its turn. */
static ucs_status_t land(ucp_flow_t *flow, const void *bytes, size_t length)
{
    ucp_block_t *block = flow->landing;
    char *to = block->bytes + flow->landed;

    if (length > block->length - flow->landed)
        return UCS_ERR_INVALID_PARAM;
    if (to != bytes)
        ucs_copy(to, bytes, length);
    flow->landed += (uint32_t)length;
    if (flow->landed < block->length)
        return UCS_OK;

    const message_t message = message_in(block);
    flow->landing = NULL;
    flow->next_in += span_of(&message);
    keep_early(flow->multi, block);
    return UCS_OK;
}

static ucs_status_t take_message(ucp_flow_t *flow, unsigned type, uint64_t word, const void *body,
                                 size_t length)
{
    const message_t message = {flow->next_in, type, word, body, length};
    ucs_status_t status;

    if (flow->landing != NULL)
        return type == UCP_WIRE_DATA && flow->landing->type == type ? land(flow, body, length)
                                                                    : UCS_ERR_INVALID_PARAM;
    if (message.position > flow->multi->received)
        return (status = start_landing(flow, type, word, length)) != UCS_OK
                   ? status
                   : land(flow, body, length);
    if ((status = take_in_turn(flow->multi, &message)) == UCS_OK)
        flow->next_in += span_of(&message);
    return status;
}

static ucs_status_t take_part(ucp_flow_t *flow, uint64_t word, const char *body, size_t length)
{
    ucs_status_t status = UCS_OK;
    ucp_wire_part_t part;

    if (length < sizeof(part))
        return UCS_ERR_INVALID_PARAM;
    memcpy(&part, body, sizeof(part));
    if (part.type >= UCP_WIRE_FIRST_NOTICE)
        return UCS_ERR_INVALID_PARAM;
    if (flow->landing == NULL)
        status = start_landing(flow, part.type, word, part.length);
    return status != UCS_OK ? status : land(flow, body + sizeof(part), length - sizeof(part));
}

/* Notices */

static ucs_status_t seek(ucp_flow_t *flow, uint64_t position)
{
    if (position > flow->multi->received + 2 * UCS_MAX_FAILOVER_WINDOW)
        return UCS_ERR_INVALID_PARAM;
    ucp_block_put(ucp_spares_of(flow->multi), flow->landing);
    flow->landing = NULL;
    flow->skipped_in += position - flow->next_in;
    flow->next_in = position;
    return UCS_OK;
}

static void follow(ucp_flow_t *flow, uint64_t epoch, bool has_failed)
{
    ucp_multilink_t *multi = flow->multi;

    if (epoch < multi->epoch || (epoch == multi->epoch && multi->lasting.is_opener))
        return;
    multi->peer_failed_over = has_failed && epoch > multi->epoch;
    multi->epoch = epoch;
    multi->requested = flow;
    ucp_multilink_review_soon(multi);
}

static ucs_status_t take_ack(const ucp_flow_t *flow, uint64_t position)
{
    ucp_multilink_t *multi = flow->multi;

    multi->lasting.was_answered = true;
    if (multi->failover != NULL && flow == multi->primary)
        ucp_failover_note_answer(multi);
    return ucp_multilink_acknowledge(multi, position);
}

static ucs_status_t take_ack_of_other(const ucp_multilink_t *multi, uint64_t position,
                                      const void *body, size_t length)
{
    uint64_t id;

    if (!ucp_wire_read(&id, sizeof(id), body, length))
        return UCS_ERR_INVALID_PARAM;

    ucp_multilink_t *other = ucp_multilink_find(multi->conn->peer, id);
    if (other == NULL)
        return UCS_OK;
    other->lasting.has_heard = true;
    return ucp_multilink_acknowledge(other, position);
}

static ucs_status_t take_any(ucp_flow_t *flow, unsigned type, uint64_t word, const void *body,
                             size_t length)
{
    ucp_multilink_t *multi = flow->multi;

    switch (type) {
    case UCP_WIRE_ACK:
        if (length > 0)
            return take_ack_of_other(multi, word, body, length);
        flow->acked_in = word;
        return take_ack(flow, word);
    case UCP_WIRE_ASK:
        multi->wanted = word;
        return UCS_OK;
    case UCP_WIRE_SEEK:
        return seek(flow, word);
    case UCP_WIRE_SKIP:
        return word > UCS_MAX_FAILOVER_WINDOW ? UCS_ERR_INVALID_PARAM
                                              : take_message(flow, type, word, NULL, 0);
    case UCP_WIRE_PART:
        return take_part(flow, word, body, length);
    case UCP_WIRE_USE:
        follow(flow, word, length > 0);
        return UCS_OK;
    case UCP_WIRE_END:
        multi->end_at = multi->peer_ended ? ucs_size_min(multi->end_at, word) : word;
        multi->peer_ended = true;
        ucp_multilink_review_soon(multi);
        return UCS_OK;
    default:
        return type >= UCP_WIRE_FIRST_NOTICE ? UCS_ERR_INVALID_PARAM
                                             : take_message(flow, type, word, body, length);
    }
}

static ucs_status_t take_first(ucp_flow_t *flow, unsigned type, uint64_t id, const void *body,
                               size_t length)
{
    ucp_wire_join_t join;

    if (flow->status != UCS_OK)
        return UCS_OK; /* it has been refused */
    /* A later release may say more. */
    if (type != UCP_WIRE_JOIN || length < sizeof(join))
        return UCS_ERR_INVALID_PARAM;
    memcpy(&join, body, sizeof(join));
    return ucp_flow_join(flow, id, &join);
}

/* The events */

static UCS_F_NOINLINE ucs_status_t receive_any(ucp_flow_t *flow, unsigned wide_type, uint64_t word,
                                               const void *body, size_t length)
{
    ucp_multilink_t *multi = flow->multi;
    unsigned type = wide_type % UCT_MESSAGE_TYPES;
    uint32_t ack = wide_type >> UCT_TYPE_BITS;

    if (multi == NULL)
        return take_first(flow, wide_type, word, body, length);
    multi->lasting.has_heard = true;

    ucs_status_t status = ack > 0 ? take_ack(flow, flow->acked_in + ack) : UCS_OK;
    if (status == UCS_OK)
        status = take_any(flow, type, word, body, length);
    /* One that is put off comes again, with its ACK. */
    if (status == UCS_OK)
        flow->acked_in += ack;
    if (status == UCS_OK && !ucp_multilink_take_early(multi))
        ucp_conn_mark_busy(multi->conn);
    return fail_if_invalid(multi, status);
}

/* Takes an ACK of all that was sent, if nothing waits for it. False if it needs take_ack. */
static UCS_F_ALWAYS_INLINE bool take_idle_ack(ucp_multilink_t *multi, uint64_t position)
{
    if (!multi->lasting.was_answered || multi->is_asking || multi->failover != NULL ||
        !ucs_list_is_empty(&multi->conn->departing) ||
        !ucp_replay_start_over(&multi->replay, position))
        return false;
    multi->departed = position;
    return true;
}

static ucs_status_t receive(void *owner, unsigned wide_type, uint64_t word, const void *body,
                            size_t length)
{
    ucp_flow_t *flow = owner;
    ucp_multilink_t *multi = flow->multi;
    unsigned type = wide_type % UCT_MESSAGE_TYPES;
    uint32_t ack = wide_type >> UCT_TYPE_BITS;
    uint64_t end = flow->next_in + ucp_span_of(type, length);

    if (ucs_unlikely(multi == NULL || type >= UCP_WIRE_FIRST_NOTICE || end >= multi->watch_at ||
                     flow->next_in != multi->received || flow->landing != NULL ||
                     (ack > 0 && !take_idle_ack(multi, flow->acked_in + ack))))
        return receive_any(flow, wide_type, word, body, length);

    ucs_status_t status = hand_on(multi, type, word, body, length);
    if (ucs_unlikely(status != UCS_OK))
        return fail_if_invalid(multi, status);
    flow->next_in = multi->received;
    flow->acked_in += ack;
    return UCS_OK;
}

static size_t place(void *owner, uint64_t word, size_t length, struct iovec *parts, size_t room)
{
    ucp_flow_t *flow = owner;
    ucp_multilink_t *multi = flow->multi;

    if (multi == NULL)
        return 0;
    if (flow->landing == NULL && flow->next_in == multi->received)
        return flow->link->iface->worker.events->place(multi->conn, word, length, parts, room);
    if (flow->landing == NULL && (flow->next_in < multi->received ||
                                  start_landing(flow, UCP_WIRE_DATA, word, length) != UCS_OK))
        return 0;
    parts[0] = (struct iovec){flow->landing->bytes + flow->landed, length};
    return flow->landing->type == UCP_WIRE_DATA && length <= flow->landing->length - flow->landed;
}

static unsigned departed(void *owner)
{
    ucp_multilink_t *multi = ((ucp_flow_t *)owner)->multi;

    if (multi == NULL)
        return 0;
    if (owner != multi->primary)
        multi->counted = UINT64_MAX;
    return ucp_conn_settle_departures(multi->conn);
}

static void changed(void *owner)
{
    ucp_multilink_t *multi = ((ucp_flow_t *)owner)->multi;

    if (multi != NULL)
        ucp_multilink_review_soon(multi);
}

static void failed(void *owner, ucs_status_t status, const char *why)
{
    ucp_flow_t *flow = owner;
    ucp_multilink_t *multi = flow->multi;

    flow->status = status;
    if (multi == NULL) {
        ucp_worker_defer_work(flow->link->iface->worker.worker);
        return;
    }
    /* A first link that never connected is the connection's matter, which may try another lane. */
    if (status == UCS_ERR_INVALID_PARAM || (flow == multi->primary && !flow->link->is_connected))
        ucp_conn_fail(multi->conn, status, why);
    else if (flow == multi->primary)
        ucp_failover_note_failure(multi, status, why);
    ucp_multilink_review_soon(multi);
}

const uct_link_events_t ucp_flow_events = {
    .receive = receive, .place = place, .departed = departed, .failed = failed, .changed = changed};

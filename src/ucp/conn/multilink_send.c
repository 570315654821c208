/* Sending by a multilink: new messages, notices, and what has to go again. */
#include <ucp/conn/multilink_state.h>

/* From this length a transfer is spread over several flows. */
#define MIN_STRIPED (256 * UCS_KIB)

/* A link has no more room for what is packed into it. */
#define MAX_PACKED_PIECE (64 * UCS_KIB)

/* An ACK costs the peer a system call, about as much as receiving a fiftieth of this does. */
#define ASK_FOR_AWAITED UCS_MIB

/* A sender that has fallen quiet asks for an ACK, unless it keeps less than this. */
#define KEPT_WHILE_QUIET (8 * UCS_KIB)

/* What an idle worker copies between two polls, so that it notices an answer soon. */
#define COPY_SLICE (64 * UCS_KIB)

/* How soon a sleeping worker looks at sends that no event will complete. */
#define RECHECK_NS (10 * UCS_NS_PER_MS)

static bool gathers(const ucp_flow_t *flow)
{
    return flow->lane->ops->gather != NULL;
}

static uint64_t unacknowledged(const ucp_multilink_t *multi)
{
    return multi->replay.sent - multi->replay.acked;
}

/* Notices */

/* It may wait in the link for the next message, or for ucp_multilink_flush. */
static bool say(ucp_flow_t *flow, unsigned type, uint64_t word, const void *body, size_t length)
{
    flow->link->more_follows = true;

    bool is_taken = flow->lane->ops->send(flow->link, type, word, body, length);
    flow->link->more_follows = false;
    return is_taken;
}

/* Does nothing if it is said already. False if the link takes nothing now. */
static bool say_join(ucp_flow_t *flow)
{
    if (flow->has_joined)
        return true;

    const ucp_multilink_t *multi = flow->multi;
    const ucp_wire_join_t join = {
        multi->received,
        (multi->lasting.is_opener && !multi->lasting.has_heard ? UCP_JOIN_OPENS : 0) |
            (multi->epoch > 0 || flow->is_stripe ? UCP_JOIN_IS_LATE : 0) |
            (flow->is_stripe ? UCP_JOIN_STRIPES : 0)};
    flow->has_joined = say(flow, UCP_WIRE_JOIN, multi->id ^ 1, &join, sizeof(join));
    return flow->has_joined;
}

static bool say_ack(ucp_multilink_t *multi)
{
    uint64_t position = ucs_size_max(multi->told, multi->received);

    if (!say(multi->primary, UCP_WIRE_ACK, position, NULL, 0))
        return false;
    multi->told = position;
    multi->owes_ack = false;
    return true;
}

/* Two workers that dial each other at once have two connections, and may answer by the other. */
static UCS_F_NOINLINE bool say_acks_of_others(ucp_multilink_t *multi)
{
    ucs_list_for_each (conn, &multi->conn->peer->conns, ucp_conn_t, in_peer) {
        ucp_multilink_t *other = conn->multilink;

        if (other == NULL || other == multi || other->received <= other->told_across ||
            (!gathers(multi->primary) && !gathers(other->primary) && other->failover == NULL))
            continue;
        if (!say(multi->primary, UCP_WIRE_ACK, other->received, &(uint64_t){other->id ^ 1},
                 sizeof(other->id)))
            return false;
        other->told_across = other->received;
    }
    return true;
}

/*
 * Whether a send of the peer's may be waiting for an ACK, as only one does that began on a link
 * that gathers. That link is then still there, or the peer has asked when it left it (failover.c).
 */
static bool is_ack_awaited(const ucp_multilink_t *multi)
{
    return gathers(multi->primary) || multi->flows.next != multi->flows.previous ||
           multi->wanted != UINT64_MAX;
}

/*
 * Ahead of a message, so that a send ends before any answer to it is handled. Where a send does not
 * wait for it and it would cost a packet, an ACK waits to be asked for. `spared` positions are left
 * to the message's own type.
 */
static UCS_F_ALWAYS_INLINE bool say_acks(ucp_multilink_t *multi, uint32_t spared)
{
    const ucs_list_t *in_peer = &multi->conn->in_peer;

    if (ucs_unlikely(multi->received > multi->told + spared) && is_ack_awaited(multi) &&
        !say_ack(multi))
        return false;
    return ucs_likely(in_peer->next == in_peer->previous) || say_acks_of_others(multi);
}

/* What the primary's next message acknowledges in its type, once say_acks has left that to it. */
static inline uint32_t inline_ack(const ucp_multilink_t *multi)
{
    return (uint32_t)ucs_size_min(ucs_size_max(multi->received, multi->told) - multi->told,
                                  multi->max_inline_ack);
}

/* Says all that is owed on the primary. False if its link takes nothing now. */
static bool say_owed(ucp_multilink_t *multi)
{
    ucp_flow_t *primary = multi->primary;

    if (primary->status != UCS_OK || !say_join(primary))
        return false;
    if (multi->owes_use &&
        !say(primary, UCP_WIRE_USE, multi->epoch, &(char){0}, ucp_failover_is_under_way(multi)))
        return false;
    multi->owes_use = false;
    if (multi->owes_ack && !say_ack(multi))
        return false;
    if (multi->owes_ask && !say(primary, UCP_WIRE_ASK, multi->asked, NULL, 0))
        return false;
    multi->owes_ask = false;
    return true;
}

static bool seek(ucp_flow_t *flow, uint64_t position)
{
    if (flow->next_out == position)
        return true;
    if (!say(flow, UCP_WIRE_SEEK, position, NULL, 0))
        return false;
    flow->skipped_out += position - flow->next_out;
    flow->next_out = position;
    flow->parted = 0;
    return true;
}

void ucp_multilink_ask(ucp_multilink_t *multi)
{
    if (multi->is_asking)
        return;
    multi->is_asking = multi->owes_ask = true;
    multi->asked = multi->replay.sent;
    multi->limit = 0;
}

ucs_status_t ucp_multilink_acknowledge(ucp_multilink_t *multi, uint64_t position)
{
    if (position > multi->replay.sent)
        return UCS_ERR_INVALID_PARAM;
    ucp_replay_acknowledge(&multi->replay, ucp_spares_of(multi), position);
    multi->departed = ucs_size_max(multi->departed, position);
    multi->counted = UINT64_MAX; /* what lies behind may have waited only for this */
    if (multi->is_asking && position >= multi->asked) {
        multi->is_asking = multi->owes_ask = false;
        ucp_multilink_attend(multi);
    }
    if (!ucs_list_is_empty(&multi->conn->departing))
        ucp_conn_settle_departures(multi->conn);
    return UCS_OK;
}

bool ucp_multilink_is_settled(ucp_multilink_t *multi)
{
    /* An answer also shows that the peer has heard us, and will never open this connection anew. */
    if (unacknowledged(multi) == 0 && (multi->lasting.was_answered || multi->lasting.is_opener))
        return true;
    if (!multi->is_asking) {
        ucp_multilink_ask(multi);
        ucp_multilink_attend(multi);
    }
    return false;
}

/* Sending again */

void ucp_multilink_rewind(ucp_multilink_t *multi)
{
    multi->resend_from = multi->replay.acked;
    multi->resend_until = multi->replay.sent;
    multi->resend_by = multi->primary;
    /* No other flow's loss can now cost anything that has been sent. */
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner)
        flow->carried = 0;
    ucp_multilink_attend(multi);
}

static void note_carried(ucp_flow_t *flow, uint64_t span)
{
    flow->next_out += span;
    flow->carried = ucs_size_max(flow->carried, flow->next_out);
}

/* Whether a record's body is no longer there. If it is, its region is now held. */
static bool is_gone(ucp_multilink_t *multi, const ucp_record_t *record)
{
    const ucp_borrowed_t *borrowed = ucp_record_borrowed(record);

    return borrowed != NULL &&
           (borrowed->is_void ||
            (borrowed->body.region != 0 &&
             !uct_region_hold_again(&multi->conn->worker->guard, borrowed->body.region)));
}

/* The peer's get fails if its memory has been unmapped, as it would have a moment earlier. */
static bool skip(ucp_flow_t *flow, const ucp_record_t *record, size_t offset)
{
    int8_t status = UCS_ERR_INVALID_ADDR;

    if (!say(flow, UCP_WIRE_SKIP, record->length - offset, NULL, 0))
        return false;
    note_carried(flow, record->length - offset);
    if (!ucp_record_borrowed(record)->is_void)
        ucp_conn_queue_control(flow->multi->conn, UCP_WIRE_ABORT, record->word, &status, 1);
    return true;
}

/* Sends a record from `offset` in its body on, or as much of it as the link takes at once. */
static bool send_again(ucp_flow_t *flow, const ucp_record_t *record, size_t offset)
{
    const uct_transport_ops_t *ops = flow->lane->ops;
    const ucp_wire_part_t part = {record->type, record->length};
    size_t left = record->length - offset;
    size_t room = left + (flow->parted > 0 ? sizeof(part) : 0);
    char *to = ops->reserve(flow->link, &room);

    if (to == NULL)
        return false;

    bool is_part = record->type != UCP_WIRE_DATA && (flow->parted > 0 || room < left);
    size_t head = is_part ? sizeof(part) : 0;
    /* Whole lines: some datatypes cannot unpack a part of an element. */
    size_t length = room - head >= left ? left : ucs_round_down(room - head, UCS_CACHE_LINE);

    memcpy(to, &part, head);
    if (!ucp_record_read(record, offset, to + head, length)) {
        ucp_conn_fail(flow->multi->conn, UCS_ERR_IO_ERROR, "a file cannot be read a second time");
        return false;
    }
    flow->link->more_follows = true;
    ops->commit(flow->link, is_part ? UCP_WIRE_PART : record->type, record->word, head + length);
    flow->link->more_follows = false;
    if (flow->multi->epoch > 0 || record->type != UCP_WIRE_ADDRESS)
        ucs_count(&flow->multi->conn->worker->counters, UCS_COUNTER_RESENT_BYTES, length);
    flow->parted = is_part && length < left ? (uint32_t)(offset + length) : 0;
    if (flow->parted == 0)
        note_carried(flow, record->type == UCP_WIRE_DATA
                               ? length
                               : ucp_span_of(record->type, record->length));
    return true;
}

/* True once nothing is left to send again. It may change which region the worker holds. */
static bool resend(ucp_multilink_t *multi)
{
    ucp_flow_t *flow = multi->resend_by;
    ucp_cursor_t cursor = {0};

    if (flow == NULL)
        return true;
    multi->resend_from = ucs_size_max(multi->resend_from, multi->replay.acked);
    for (; multi->resend_from < multi->resend_until; multi->resend_from = flow->next_out) {
        if (flow->status != UCS_OK || !say_join(flow) || !seek(flow, multi->resend_from))
            return false;
        ucp_replay_seek(&multi->replay, &cursor, multi->resend_from);

        const ucp_record_t *record = cursor.record;
        size_t offset = multi->resend_from - cursor.position;
        if (record->type != UCP_WIRE_DATA && offset > 0) {
            ucp_conn_fail(multi->conn, UCS_ERR_INVALID_PARAM, "it acknowledged half a message");
            return false;
        }
        if (!(is_gone(multi, record) ? skip(flow, record, offset)
                                     : send_again(flow, record, offset + flow->parted)))
            return false;
    }
    multi->resend_by = NULL;
    multi->counted = UINT64_MAX;
    return true;
}

/* New messages */

static void look_again_when_quiet(ucp_multilink_t *multi)
{
    if (ucs_list_is_empty(&multi->in_timed))
        ucp_multilink_wake_in(multi, UCP_QUIET_NS);
}

/* All that has to come before a new message whose record holds `size` bytes. False: not now. */
static UCS_F_NOINLINE bool prepare(ucp_multilink_t *multi, size_t size)
{
    ucp_replay_t *replay = &multi->replay;
    size_t window = ucp_settings_of(multi)->failover_window;

    multi->was_refused = true;
    if (unacknowledged(multi) >= window / 4 || replay->awaited_bytes >= ASK_FOR_AWAITED)
        ucp_multilink_ask(multi);
    /* Borrowed bodies go again only from progress, since the caller may be holding a region. */
    if (unacknowledged(multi) >= window || !say_owed(multi) ||
        (multi->resend_by != NULL && (!ucs_list_is_empty(&replay->borrowed) || !resend(multi))))
        return false;
    if (!ucp_replay_make_room(replay, ucp_spares_of(multi), size)) {
        ucp_conn_fail(multi->conn, UCS_ERR_NO_MEMORY, "there is no memory left to keep its data");
        return false;
    }
    if (unacknowledged(multi) + size >= KEPT_WHILE_QUIET / 2)
        look_again_when_quiet(multi);
    multi->was_refused = false;
    return true;
}

static UCS_F_NOINLINE bool prepare_primary(ucp_multilink_t *multi, size_t size)
{
    size_t window = ucp_settings_of(multi)->failover_window;

    if (!prepare(multi, size) || !seek(multi->primary, multi->replay.sent))
        return false;
    multi->limit = multi->replay.acked + (multi->is_asking ? window : window / 4);
    return true;
}

static UCS_F_ALWAYS_INLINE bool is_ready(ucp_multilink_t *multi, size_t size)
{
    if (ucs_unlikely(multi->replay.sent >= multi->limit ||
                     !ucp_replay_has_room(&multi->replay, size)) &&
        !prepare_primary(multi, size))
        return false;
    return say_acks(multi, multi->max_inline_ack);
}

static UCS_F_ALWAYS_INLINE void keep(ucp_flow_t *flow, unsigned type, uint64_t word,
                                     const void *body, size_t length)
{
    ucp_replay_t *replay = &flow->multi->replay;

    if (ucs_likely(ucp_span_of(type, length) > 0))
        ucs_copy(ucp_replay_add(replay, type, word, length), body, length);
    flow->carried = flow->next_out = replay->sent;
    flow->multi->was_refused = false;
}

bool ucp_multilink_send(uct_link_t *link, unsigned type, uint64_t word, const void *body,
                        size_t length)
{
    ucp_flow_t *flow = link->owner;
    ucp_multilink_t *multi = flow->multi;

    if (ucs_unlikely(!is_ready(multi, length)))
        return false;

    uint32_t ack = inline_ack(multi);
    if (ucs_unlikely(!flow->lane->ops->send(link, type | ack << UCT_TYPE_BITS, word, body, length)))
        return false;
    multi->told += ack;
    keep(flow, type, word, body, length);
    return true;
}

void *ucp_multilink_reserve(uct_link_t *link, size_t *length)
{
    const ucp_flow_t *flow = link->owner;
    ucp_multilink_t *multi = flow->multi;

    *length = ucs_size_min(*length, flow->lane->iface->transport->sizes.max_fragment);
    multi->reserved_on = multi->primary;
    multi->reserved = is_ready(multi, *length) ? flow->lane->ops->reserve(link, length) : NULL;
    return multi->reserved;
}

/* The flow for a message, ready to take it; or NULL: not now. It may lower *length. */
static ucp_flow_t *choose_flow(ucp_multilink_t *multi, bool stripes, size_t *length)
{
    ucp_flow_t *flow = stripes ? ucp_stripes_choose(multi, length) : multi->primary;

    multi->limit = 0;
    multi->was_refused = flow == NULL || !say_join(flow) || !seek(flow, multi->replay.sent) ||
                         (flow == multi->primary && !say_acks(multi, 0));
    return multi->was_refused ? NULL : flow;
}

static bool is_striped(const ucp_multilink_t *multi, unsigned type, size_t total)
{
    return type == UCP_WIRE_DATA && total >= MIN_STRIPED && !multi->lasting.is_one_path;
}

static void count_striped(const ucp_flow_t *flow, size_t length)
{
    if (flow != flow->multi->primary)
        ucs_count(&flow->multi->conn->worker->counters, UCS_COUNTER_STRIPED_BYTES, length);
}

void *ucp_multilink_reserve_piece(ucp_multilink_t *multi, unsigned type, size_t *length,
                                  size_t total)
{
    if (!is_striped(multi, type, total))
        return ucp_multilink_reserve(multi->primary->link, length);
    *length = ucs_size_min(*length, MAX_PACKED_PIECE);

    ucp_flow_t *flow = prepare(multi, *length) ? choose_flow(multi, true, length) : NULL;
    multi->reserved_on = flow;
    multi->reserved = flow != NULL ? flow->lane->ops->reserve(flow->link, length) : NULL;
    multi->was_refused = multi->reserved == NULL;
    if (multi->reserved != NULL)
        ucp_conn_mark_busy(multi->conn);
    return multi->reserved;
}

void ucp_multilink_commit(uct_link_t *link, unsigned type, uint64_t word, size_t length)
{
    ucp_multilink_t *multi = ((ucp_flow_t *)link->owner)->multi;
    ucp_flow_t *flow = multi->reserved_on;
    uint32_t ack = flow == multi->primary ? inline_ack(multi) : 0;

    multi->told += ack;
    keep(flow, type, word, multi->reserved, length);
    flow->lane->ops->commit(flow->link, type | ack << UCT_TYPE_BITS, word, length);
    if (ucs_unlikely(flow != multi->primary)) {
        multi->counted = UINT64_MAX;
        count_striped(flow, length);
    }
}

/* Borrowed bodies */

/* Makes `parts` the spans of a body, without what lies beyond its length. */
static void trim(ucp_body_t *body, struct iovec *parts)
{
    size_t count = 0;

    for (size_t left = body->length; left > 0; left -= parts[count++].iov_len) {
        parts[count] = body->parts[count];
        parts[count].iov_len = ucs_size_min(parts[count].iov_len, left);
    }
    body->parts = parts;
    body->count = count;
}

static void fail_unless_copied(ucp_multilink_t *multi, ucs_status_t status)
{
    if (status != UCS_OK)
        ucp_conn_fail(multi->conn, status, "data that it has yet to acknowledge cannot be kept");
}

bool ucp_multilink_send_body(ucp_multilink_t *multi, unsigned type, uint64_t word, ucp_body_t *body,
                             size_t total)
{
    ucp_replay_t *replay = &multi->replay;
    struct iovec parts[UCT_MAX_PARTS];
    ucp_body_t sent = *body;

    if (!prepare(multi, ucp_borrowed_size(body->count)))
        return false;

    bool stripes = is_striped(multi, type, total);
    ucp_flow_t *flow = choose_flow(multi, stripes, &sent.length);

    if (sent.parts != NULL)
        trim(&sent, parts);
    if (flow == NULL || !ucp_body_send(&sent, flow->link, type, word)) {
        multi->was_refused = true;
        return false;
    }

    ucp_borrowed_t *borrowed = ucp_replay_borrow(replay, type, word, &sent);
    flow->carried = flow->next_out = replay->sent;
    body->length = sent.length;
    if (stripes) {
        borrowed->flow = flow;
        borrowed->taken = flow->link->taken;
        count_striped(flow, sent.length);
    }
    multi->counted = UINT64_MAX;
    look_again_when_quiet(multi);
    if (body->is_awaited || stripes)
        ucp_conn_mark_busy(multi->conn);
    return true;
}

void ucp_multilink_release(ucp_multilink_t *multi, const void *owner, bool are_void)
{
    fail_unless_copied(multi,
                       ucp_replay_release(&multi->replay, ucp_spares_of(multi), owner, are_void));
    multi->counted = UINT64_MAX;
}

/* Progress */

/*
 * A send whose body is borrowed ends with its ACK. A worker that has little else to send copies
 * the body instead, so that the send needs nothing from its receiver.
 */
static void copy_while_idle(ucp_multilink_t *multi, bool is_due)
{
    ucp_replay_t *replay = &multi->replay;
    ucp_borrowed_t *first = ucs_list_first(&replay->awaited, ucp_borrowed_t, in_awaited);
    bool is_streaming = replay->sent - multi->visited >= UCP_MIN_BORROWED;

    multi->visited = replay->sent;
    if (first == NULL)
        return;
    if (multi->was_refused && !is_due) {
        ucp_multilink_wake_in(multi, RECHECK_NS);
        return;
    }
    multi->stays_busy = multi->polls = true;
    if (is_streaming)
        return;
    multi->is_due = is_due; /* so that it goes on */
    multi->counted = UINT64_MAX;
    fail_unless_copied(multi, ucp_replay_copy(replay, ucp_spares_of(multi), first, COPY_SLICE));
}

static void ask_if_quiet(ucp_multilink_t *multi)
{
    if (unacknowledged(multi) < KEPT_WHILE_QUIET || multi->is_asking)
        return;
    if (multi->idle_at == multi->replay.sent && ucs_list_is_empty(&multi->conn->departing))
        ucp_multilink_ask(multi);
    else
        look_again_when_quiet(multi);
    multi->idle_at = multi->replay.sent;
}

/* Ever less often, for as long as nothing moves. */
static void look_again_while_held(ucp_multilink_t *multi)
{
    uint64_t now = ucs_now_ns();

    if (multi->held_ns == 0 || multi->held_at != multi->departed) {
        multi->held_at = multi->departed;
        multi->held_ns = now;
    }
    ucp_multilink_wake_in(multi, ucs_size_max(RECHECK_NS, now - multi->held_ns));
}

static bool owes_anything(const ucp_multilink_t *multi)
{
    const ucp_flow_t *primary = multi->primary;

    /* A link that is still being dialled, and was given nothing, can be closed without lingering.
     */
    if (!primary->has_joined && gathers(primary) && !primary->link->is_connected)
        return false;
    return primary->status == UCS_OK &&
           (!primary->has_joined || multi->owes_use || multi->owes_ack || multi->owes_ask ||
            multi->resend_by != NULL);
}

unsigned ucp_multilink_send_owed(ucp_multilink_t *multi, bool is_due)
{
    ucp_conn_t *conn = multi->conn;

    if (is_due)
        ask_if_quiet(multi);
    if (owes_anything(multi)) {
        multi->stays_busy |= !say_owed(multi) || !resend(multi);
        ucp_multilink_flush(multi);
    }
    copy_while_idle(multi, is_due);
    if (multi->departed == multi->replay.sent && ucs_list_is_empty(&conn->departing))
        return 0;
    /* Nothing announces that the kernel has sent what it held back. */
    if (multi->is_asking && ucs_list_is_empty(&multi->replay.awaited) &&
        (!ucs_list_is_empty(&conn->departing) || !ucs_list_is_empty(&conn->ordered))) {
        ucp_multilink_count_departures(multi);
        if (multi->departed < multi->replay.sent) {
            multi->stays_busy = true;
            look_again_while_held(multi);
        }
    }
    return ucp_conn_settle_departures(conn);
}

/* Receiving: a few hot rings, the doorbell for all others, and going to sleep. See doorbell.h. */
#include <uct/shm/shm.h>

#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>

/* What one link may deliver in one poll, so that it starves neither others nor the caller. */
#define RECORDS_PER_TURN 64
#define BYTES_PER_TURN (256 * UCS_KIB)

/*
 * A reader at the heels of a burst takes each line away just before it is written, and so makes the
 * writer wait for every one. Once it has caught up, it leaves the ring alone for this long.
 */
#define REST_NS 1000

/*
 * Looking behind a record is a miss if the writer has claimed that line, and holds up the answer.
 * So in a conversation of single records, only one turn in this many does.
 */
#define TURNS_PER_LOOK 16

#define MAX_REPLY_LINES 9
#define MAX_WATCHED_LINES 5
#define READ_AHEAD_LINES 16
#define READ_AHEAD_RECORDS 3
#define READ_AHEAD_BYTES (2 * UCS_KIB)

/* Every round, one cold ring is swept and the hot ones age. */
#define POLLS_PER_ROUND 64
#define ROUNDS_BEFORE_UNMARKING 64
#define ROUNDS_BEFORE_COOLING (ROUNDS_BEFORE_UNMARKING + 2)

static void mark(shm_link_t *link, bool hot)
{
    atomic_store_explicit(&link->in->hot, hot, memory_order_relaxed);
}

void shm_cool(shm_link_t *link)
{
    shm_iface_t *iface = shm_iface_of(link);

    for (unsigned i = 0; link->is_hot; i++) {
        if (iface->hot[i] == link) {
            iface->hot[i] = iface->hot[--iface->hot_count];
            link->is_hot = false;
        }
    }
}

/* A busy ring is never pushed out: a place comes free only when its ring has fallen quiet. */
static void warm(shm_iface_t *iface, shm_link_t *link)
{
    if (link->is_hot || link->has_failed || iface->hot_count == SHM_MAX_HOT)
        return;
    iface->hot[iface->hot_count++] = link;
    link->is_hot = true;
    link->quiet_rounds = 0;
    mark(link, true);
}

static void fail(shm_link_t *link, ucs_status_t status, const char *why)
{
    link->has_failed = true;
    shm_cool(link);
    shm_finish_awaited(link, true);
    link->base.iface->worker.events->failed(link->base.owner, status, why);
}

static void report_position(shm_link_t *link)
{
    ring_report(&link->reader);
    /* Pairs with the fence in shm_arm. */
    if (link->peer_may_sleep)
        atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&link->in->wants_room, memory_order_relaxed) &&
        atomic_exchange(&link->in->wants_room, 0))
        shm_ring_peer(link);
}

static UCS_F_NOINLINE ucs_status_t change_course(shm_link_t *link, uint64_t header)
{
    ring_reader_t *reader = &link->reader;

    if (ring_kind(header) == RING_WRAP)
        ring_consume(reader, reader->size - reader->index);
    else if (reader->size == SHM_SMALL_LINES)
        ring_follow(reader, link->area->large[!link->side], SHM_LARGE_LINES);
    else
        return UCS_ERR_INVALID_PARAM;
    return UCS_OK;
}

static uint64_t pool_offset(ring_line_t *line)
{
    return __atomic_load_n((const uint64_t *)ring_body(line), __ATOMIC_RELAXED);
}

/* Behind a backlog of short bodies, each would cost a miss that nothing overlaps. */
static void read_ahead(const ring_reader_t *reader, const char *pool)
{
    if (reader->index + READ_AHEAD_RECORDS >= reader->size)
        return;

    ring_line_t *line = &reader->lines[reader->index + READ_AHEAD_RECORDS];
    uint64_t header;
    if (!ring_line_holds(line, ring_stamp(reader->position + READ_AHEAD_RECORDS), &header) ||
        ring_kind(header) != RING_POOLED)
        return;

    /* A wrong offset is harmless here, since a prefetch cannot fault. */
    uintptr_t body = (uintptr_t)pool + pool_offset(line);
    for (size_t at = 0; at < ucs_size_min(ring_length(header), READ_AHEAD_BYTES);
         at += UCS_CACHE_LINE)
        __builtin_prefetch((const void *)(body + at));
}

static UCS_F_ALWAYS_INLINE ucs_status_t deliver(shm_link_t *link, const uct_events_t *events,
                                                uint64_t header)
{
    ring_reader_t *reader = &link->reader;
    ring_line_t *line = &reader->lines[reader->index];
    size_t length = ring_length(header);
    const char *body = ring_body(line);
    uint32_t lines = ring_lines_for(length);

    if (ring_kind(header) == RING_POOLED) {
        const shm_worker_area_t *peer = atomic_load_explicit(&link->peer, memory_order_relaxed);
        uint64_t offset = pool_offset(line);

        if (!ucs_range_contains(0, sizeof(peer->pool), offset, length))
            return UCS_ERR_INVALID_PARAM;
        body = peer->pool + offset;
        lines = 1;
        if (length <= READ_AHEAD_BYTES)
            read_ahead(reader, peer->pool);
        reader->report_due = 0; /* the writer may be waiting for this block */
    } else if (ucs_unlikely(ring_kind(header) != RING_INLINE)) {
        return change_course(link, header);
    }
    if (ucs_unlikely(lines > reader->size - reader->index ||
                     ring_type(header) >= UCT_MESSAGE_TYPES))
        return UCS_ERR_INVALID_PARAM;

    ucs_status_t status =
        events->receive[ring_type(header)](link->base.owner, line->word, body, length);
    if (ucs_likely(status == UCS_OK))
        ring_consume(reader, lines);
    return status;
}

/*
 * A link that has sent since it last received will probably answer this too, at about that length.
 * Claiming the lines for that now lets the two caches settle it while the message is being handled.
 * Returns whether it has sent.
 */
static UCS_F_ALWAYS_INLINE bool prepare_for_reply(shm_link_t *link)
{
    uint64_t lines = link->writer.position - link->sent_when_drained;

    if (lines > 0)
        ucs_prefetch_for_writing(ring_next_line(&link->writer));
    /* An exchange in lock step is no burst, though no poll between its sends is ever in vain. */
    if (lines > 0 && link->burst - link->burst_when_drained < SHM_BURST_RECORDS)
        link->burst = 0;
    link->burst_when_drained = link->burst;
    for (uint64_t line = 1; line < lines && lines <= MAX_REPLY_LINES && line < link->writer.room;
         line++)
        ucs_prefetch_for_writing(ring_next_line(&link->writer) + line);
    link->sent_when_drained = link->writer.position;
    return lines > 0;
}

static bool is_one_line(uint64_t header)
{
    return (header & ring_label(RING_GROW, 0x100 - UCT_MESSAGE_TYPES, 0)) == 0 &&
           (uint32_t)header < ring_label(RING_INLINE, 0, RING_FIRST_BODY + 1);
}

typedef struct {
    unsigned count;
    unsigned limit;
    size_t bytes;
    uint64_t header; /* has the label of the last that was delivered */
} turn_t;

/* As deliver, for as many records of one line, type and length as follow each other in this lap. */
static UCS_F_ALWAYS_INLINE ucs_status_t deliver_run(shm_link_t *link, const uct_events_t *events,
                                                    uint64_t header, turn_t *turn)
{
    ring_reader_t *reader = &link->reader;
    ring_line_t *first = &reader->lines[reader->index];
    ring_line_t *end =
        first + ucs_size_min(turn->limit - turn->count, reader->size - reader->index);
    uct_receive_t receive = events->receive[ring_type(header)];
    size_t length = ring_length(header);
    ring_line_t *line = first;
    ucs_status_t status;

    while (ucs_likely((status = receive(link->base.owner, line->word, line->body, length)) ==
                      UCS_OK)) {
        link->base.may_defer = true;
        if (header & RING_IN_BURST)
            __builtin_prefetch(line + READ_AHEAD_LINES);
        header = ring_header_after(header);
        if (++line == end || atomic_load_explicit(&line->header, memory_order_acquire) != header)
            break;
    }

    uint32_t count = (uint32_t)(line - first);
    *turn = (turn_t){turn->count + count, turn->limit, turn->bytes + count * length, header};
    ring_consume(reader, count);
    return status;
}

/* For a handler's error. Some only ask for the record again. */
static UCS_F_NOINLINE void reject(shm_link_t *link, ucs_status_t status)
{
    if (status != UCS_ERR_NO_MEMORY && status != UCS_ERR_NO_RESOURCE)
        fail(link, status, "it sent a message that is not valid");
}

static UCS_F_NOINLINE unsigned take_turn(shm_link_t *link, uint64_t header, bool is_lone)
{
    const uct_worker_t *worker = &link->base.iface->worker;
    turn_t turn = {.limit = is_lone ? 1 : RECORDS_PER_TURN};

    /* Each header would be a miss of its own, since the next is not loaded until it is seen. */
    for (uint32_t ahead = 1; (header & RING_IN_BURST) && ahead <= READ_AHEAD_LINES; ahead++)
        __builtin_prefetch(&link->reader.lines[link->reader.index] + ahead);
    for (;;) {
        ucs_status_t status;
        if (ucs_likely(is_one_line(header))) {
            status = deliver_run(link, worker->events, header, &turn);
        } else if ((status = deliver(link, worker->events, header)) == UCS_OK) {
            link->base.may_defer = true;
            turn = (turn_t){turn.count + 1, turn.limit, turn.bytes + ring_length(header), header};
        }
        if (link->reader.position >= link->reader.report_due)
            report_position(link);
        if (ucs_unlikely(status != UCS_OK)) {
            reject(link, status);
            break;
        }
        if (turn.count == RECORDS_PER_TURN || turn.bytes >= BYTES_PER_TURN)
            break;
        if (is_lone || !ring_peek(&link->reader, &header)) {
            bool expects_more =
                (turn.header & RING_IN_BURST) && ring_length(turn.header) <= READ_AHEAD_BYTES;
            uint32_t lines = ring_lines_for(ring_length(turn.header));
            link->resting_until_ns = expects_more ? ucs_now_ns() + REST_NS : 0;
            link->further_lines = lines <= MAX_WATCHED_LINES ? lines - 1 : 0;
            break;
        }
    }
    link->lone_turns = turn.count == 1 ? link->lone_turns + 1 : 0;
    ucs_count(worker->counters, UCS_COUNTER_SHM_RX_BYTES, turn.bytes);
    return turn.count;
}

/* Delivers the record whose header was just seen and, unless it is probably alone, those behind. */
static UCS_F_ALWAYS_INLINE unsigned drain(shm_link_t *link, uint64_t header)
{
    const uct_worker_t *worker = &link->base.iface->worker;
    const ring_line_t *line = &link->reader.lines[link->reader.index];
    bool is_lone = prepare_for_reply(link->twin) && link->lone_turns % TURNS_PER_LOOK != 0;

    if (ucs_unlikely(link->quiet_rounds >= ROUNDS_BEFORE_UNMARKING) && link->is_hot)
        mark(link, true);
    link->quiet_rounds = 0;
    link->base.may_defer = false;
    if (!is_lone || !is_one_line(header))
        return take_turn(link, header, is_lone);

    /* Every instruction from here on delays the answer. */
    ucs_status_t status = worker->events->receive[ring_type(header)](
        link->base.owner, line->word, line->body, ring_length(header));
    if (ucs_unlikely(status != UCS_OK)) {
        reject(link, status);
        return 0;
    }
    ring_consume(&link->reader, 1);
    if (link->reader.position >= link->reader.report_due)
        report_position(link);
    link->lone_turns++;
    link->further_lines = 0;
    ucs_count(worker->counters, UCS_COUNTER_SHM_RX_BYTES, ring_length(header));
    return 1;
}

/* Looks at all that a link may have to say, hot or not. */
static unsigned visit(shm_iface_t *iface, shm_link_t *link)
{
    /* Read first: whatever was published before the end is then visible below. */
    ucs_status_t ended = (ucs_status_t)atomic_load_explicit(&link->ended, memory_order_acquire);
    bool closed = atomic_load_explicit(&link->in->closed, memory_order_acquire);
    bool readable = atomic_load_explicit(&link->peer, memory_order_acquire) != NULL;
    unsigned count = 0;
    uint64_t header;

    if (link->has_failed || (!readable && ended == UCS_OK))
        return 0;
    if (ucs_unlikely(link->awaited != NULL))
        count += shm_finish_awaited(link, false);
    if (atomic_load_explicit(&link->in->offer.state, memory_order_relaxed) == SHM_OFFER_OPEN)
        shm_take_offer(link);
    if (readable && ring_peek(&link->reader, &header)) {
        count += drain(link, header);
        warm(iface, link);
        if (link->has_failed)
            return count + 1;
        if (ring_peek(&link->reader, &header)) {
            if (!link->is_hot || closed || ended != UCS_OK)
                doorbell_ring(&iface->area->doorbell, link->doorbell_bit);
            return count;
        }
    }
    if (closed)
        fail(link, UCS_ERR_CONNECTION_RESET, "it closed the connection");
    else if (ended == UCS_ERR_UNREACHABLE)
        fail(link, ended, "its process has no such worker, or could not accept");
    else if (ended != UCS_OK)
        fail(link, ended, "its process has ended");
    return count + link->has_failed;
}

static UCS_F_NOINLINE unsigned answer_doorbell(shm_iface_t *iface, unsigned word)
{
    unsigned count = 0;

    for (uint64_t bits = doorbell_take(&iface->area->doorbell, word); bits != 0; bits &= bits - 1) {
        ucs_list_t *links = &iface->by_bit[word * 64 + (unsigned)__builtin_ctzll(bits)];
        ucs_list_for_each (link, links, shm_link_t, in_doorbell)
            count += visit(iface, link);
    }
    return count;
}

static UCS_F_NOINLINE unsigned end_round(shm_iface_t *iface, bool has_drained)
{
    shm_link_t *swept = ucs_list_first(&iface->links, shm_link_t, in_iface);

    /* The last hot ring stays: polling it costs no more than polling the doorbell. */
    for (unsigned i = iface->hot_count; i-- > 0;) {
        shm_link_t *link = iface->hot[i];
        if (iface->hot_count == 1 && link->quiet_rounds < ROUNDS_BEFORE_UNMARKING)
            break;
        if (++link->quiet_rounds == ROUNDS_BEFORE_UNMARKING) {
            mark(link, false);
            /* Either the writer sees that, or the polls before cooling see its record. */
            atomic_thread_fence(memory_order_seq_cst);
        } else if (link->quiet_rounds == ROUNDS_BEFORE_COOLING) {
            shm_cool(link);
        }
    }
    if (swept == NULL)
        return 0;
    ucs_list_move(&iface->links, &swept->in_iface);
    return swept->is_hot && (has_drained || swept->resting_until_ns != 0) ? 0 : visit(iface, swept);
}

static UCS_F_NOINLINE void wake_up(shm_iface_t *iface)
{
    iface->armed = false;
    for (unsigned i = 0; i < iface->hot_count; i++) {
        iface->hot[i]->quiet_rounds = 0;
        mark(iface->hot[i], true);
    }
}

static UCS_F_NOINLINE bool has_rested(shm_link_t *link)
{
    if (ucs_now_ns() >= link->resting_until_ns)
        link->resting_until_ns = 0;
    else
        ucs_cpu_relax(); /* the writer may be on this core's other thread */
    return link->resting_until_ns == 0;
}

/*
 * The next record is probably as long as the last. Asking for its other lines along with the first
 * lets their misses overlap, where they would else begin only when the header is seen.
 */
static UCS_F_ALWAYS_INLINE bool watch(const shm_link_t *link, uint64_t *header)
{
    for (uint32_t line = 1; line <= link->further_lines; line++)
        __builtin_prefetch(&link->reader.lines[link->reader.index] + line);
    return ring_peek(&link->reader, header);
}

unsigned shm_poll(uct_iface_t *base)
{
    shm_iface_t *iface = (shm_iface_t *)base;
    unsigned count = 0;
    uint64_t header;

    for (unsigned i = 0; i < iface->hot_count; i++) {
        shm_link_t *link = iface->hot[i];
        if (ucs_likely(link->resting_until_ns == 0 || has_rested(link)) && watch(link, &header))
            count += drain(link, header);
    }
    if (ucs_unlikely(atomic_load_explicit(&iface->has_arrivals, memory_order_relaxed)))
        count += shm_adopt_arrivals(iface);
    for (unsigned word = 0; word < iface->doorbell_words; word++) {
        if (ucs_unlikely(doorbell_has_rung(&iface->area->doorbell, word)))
            count += answer_doorbell(iface, word);
    }
    if (ucs_unlikely(++iface->polls % POLLS_PER_ROUND == 0))
        count += end_round(iface, count > 0);
    /* An armed worker may poll in vain and then sleep, so only an event ends the arming. */
    if (ucs_unlikely(iface->armed) && !atomic_load(&iface->area->doorbell.armed))
        wake_up(iface);
    iface->idle_polls += count == 0;
    return count;
}

size_t shm_watch(uct_iface_t *base, uct_watched_t watched[UCT_MAX_WATCHED])
{
    const shm_iface_t *iface = (shm_iface_t *)base;
    size_t count = 0;
    uint64_t header;

    _Static_assert(SHM_MAX_HOT + DOORBELL_WORDS < UCT_MAX_WATCHED, "all words fit");
    for (unsigned i = 0; i < iface->hot_count; i++) {
        const ring_reader_t *reader = &iface->hot[i]->reader;

        if (ring_peek(reader, &header))
            return 0;
        watched[count++] = (uct_watched_t){&reader->lines[reader->index].header, header};
    }
    for (unsigned word = 0; word < iface->doorbell_words; word++)
        watched[count++] = (uct_watched_t){&iface->area->doorbell.bits[word], 0};
    watched[count++] = (uct_watched_t){&iface->has_arrivals, false};
    return iface->armed ? 0 : count;
}

static bool has_work(shm_iface_t *iface)
{
    bool found = iface->has_arrivals;
    uint64_t header;

    for (unsigned word = 0; word < iface->doorbell_words; word++)
        found |= doorbell_has_rung(&iface->area->doorbell, word);
    for (unsigned i = 0; i < iface->hot_count; i++)
        found |= ring_peek(&iface->hot[i]->reader, &header);
    ucs_list_for_each_safe (link, &iface->blocked, shm_link_t, in_blocked) {
        if (ring_refresh(&link->writer) != link->blocked_at) {
            ucs_list_detach(&link->in_blocked);
            found = true;
        }
    }
    return found;
}

ucs_status_t shm_arm(uct_iface_t *base)
{
    shm_iface_t *iface = (shm_iface_t *)base;

    for (unsigned i = 0; i < iface->hot_count; i++)
        mark(iface->hot[i], false);
    ucs_list_for_each (link, &iface->blocked, shm_link_t, in_blocked)
        atomic_store_explicit(&link->out->wants_room, 1, memory_order_relaxed);
    iface->armed = true;
    doorbell_arm(&iface->area->doorbell);
    if (!has_work(iface))
        return UCS_OK;
    doorbell_disarm(&iface->area->doorbell);
    return UCS_ERR_BUSY;
}

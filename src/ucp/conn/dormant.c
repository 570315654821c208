#include <ucp/conn/dormant.h>

#include <ucp/conn/ep.h>
#include <ucp/conn/multilink_state.h>

#include <stdlib.h>

/* Unacknowledged records up to this size are kept. For more, the peer is asked for an ACK first. */
#define MAX_KEPT_RECORDS 96

#define MIN_SWEEP_NS UCS_NS_PER_MS

/* What is left of a connection. It owns the link meanwhile. */
typedef struct ucp_dormant {
    struct ucp_dormant *next; /* of the same peer */
    ucp_peer_t *peer;
    ucp_lane_t *lane;
    void *link; /* the uct_link_t, or what its transport's fold() gave for it */
    const void *address;
    ucs_list_t eps;
    uint64_t id;
    uint64_t epoch;
    uint64_t acked;
    uint64_t acked_in;
    uint64_t received;
    uint64_t told;
    uint32_t rail;
    uint8_t records_size : 7; /* at most MAX_KEPT_RECORDS */
    bool has_lasting : 1;
    ucs_status_t failure; /* of the link, while there was no memory to wake it */
    ucp_conn_lasting_t conn;
    ucp_multilink_lasting_t multi;
    _Alignas(8) char bytes[]; /* the records; then the parts' lasting state, unless all zeros */
} dormant_t;

/* A worker's. */
typedef struct {
    ucs_timer_t timer; /* under the async lock */
    ucp_worker_t *worker;
    uint64_t due_ns; /* of the next sweep; 0 while none is planned */
    bool wants_sweeps;
    bool has_missed_failure;
} dormancy_t;

static const uct_link_events_t dormant_events;

static dormancy_t *dormancy_of(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_DORMANCY];
}

static ucp_worker_t *worker_of(const dormant_t *dormant)
{
    return dormant->lane->iface->worker.worker;
}

/* The parts' state */

static size_t lasting_size_of(const ucp_conn_t *conn)
{
    const ucp_part_t *const *parts = conn->worker->context->parts;
    size_t size = 0;
    char bits = 0;

    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        for (size_t at = 0; at < parts[id]->conn_lasting_size; at++, size++)
            bits |= ((const char *)conn->parts[id])[at];
    }
    return bits != 0 ? size : 0;
}

static void copy_lasting(ucp_conn_t *conn, dormant_t *dormant, bool saves)
{
    char *kept = dormant->bytes + dormant->records_size;

    for (unsigned id = 0; dormant->has_lasting && id < UCP_PART_COUNT; id++) {
        size_t size = conn->worker->context->parts[id]->conn_lasting_size;

        memcpy(saves ? kept : conn->parts[id], saves ? conn->parts[id] : kept, size);
        kept += size;
    }
}

/* The records that are not acknowledged */

/* Whether its first record is the worker's address, which is not kept but packed again. */
static bool owes_address(const ucp_multilink_t *multi)
{
    return multi->lasting.is_opener && multi->replay.acked == 0;
}

/* Returns their size, or SIZE_MAX if they are not to be kept. Copies them unless `to` is NULL. */
static size_t gather_records(const ucp_multilink_t *multi, char *to)
{
    const ucp_replay_t *replay = &multi->replay;
    ucp_cursor_t cursor = {0};
    size_t size = 0;

    for (uint64_t position = replay->acked; position < replay->sent;) {
        ucp_replay_seek(replay, &cursor, position);

        const ucp_record_t *record = cursor.record;
        if (position == 0 && owes_address(multi)) {
            position = ucp_span_of(record->type, record->length);
            continue;
        }
        if (cursor.position != position || ucp_record_borrowed(record) != NULL ||
            size + ucp_record_size(record->length) > MAX_KEPT_RECORDS)
            return SIZE_MAX;
        if (to != NULL)
            memcpy(to + size, record, sizeof(*record) + record->length);
        size += ucp_record_size(record->length);
        position += ucp_span_of(record->type, record->length);
    }
    return size;
}

static bool restore_records(ucp_multilink_t *multi, const dormant_t *dormant)
{
    ucp_replay_t *replay = &multi->replay;

    replay->sent = replay->acked = dormant->acked;
    if (owes_address(multi) && !ucp_multilink_add_address(multi))
        return false;
    for (size_t at = 0; at < dormant->records_size;) {
        const ucp_record_t *record = (const ucp_record_t *)(dormant->bytes + at);

        if (!ucp_replay_make_room(replay, ucp_spares_of(multi), record->length))
            return false;
        memcpy(ucp_replay_add(replay, record->type, record->word, record->length), record + 1,
               record->length);
        at += ucp_record_size(record->length);
    }
    return true;
}

/* Falling dormant */

static bool is_multilink_at_rest(const ucp_multilink_t *multi)
{
    const ucp_flow_t *flow = multi->primary;

    return multi->flows.next == multi->flows.previous && ucp_flow_is_sound(flow) &&
           flow->has_joined && flow->landing == NULL && flow->next_in == multi->received &&
           flow->next_out == multi->replay.sent && multi->resend_by == NULL &&
           multi->requested == NULL && multi->stripes == NULL && ucp_failover_is_over(multi) &&
           ucs_list_is_empty(&multi->early) && ucs_list_is_empty(&multi->in_timed) &&
           ucs_size_max(multi->told, multi->told_across) <= multi->received &&
           multi->wanted == UINT64_MAX && !multi->is_asking && !multi->owes_ack &&
           !multi->owes_use && !multi->needs_review && !multi->peer_ended;
}

static bool is_at_rest(const ucp_conn_t *conn)
{
    const ucp_part_t *const *parts = conn->worker->context->parts;

    if (conn->status != UCS_OK || !conn->was_used || conn->lane != conn->first_lane ||
        conn->holders > 0 || conn->is_throttled || conn->throttles_peer ||
        !ucs_list_is_empty(&conn->ops) || !ucs_list_is_empty(&conn->in_busy) ||
        !ucs_list_is_empty(&conn->in_idle) || !is_multilink_at_rest(conn->multilink))
        return false;
    ucs_list_for_each (ep, &conn->eps, ucp_ep_t, in_conn) {
        if (ucp_ep_is_closing(ep) || !ucs_list_is_empty(&ep->event.link))
            return false;
    }
    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        if (parts[id]->conn_is_at_rest != NULL && !parts[id]->conn_is_at_rest(conn))
            return false;
    }
    return true;
}

/* Whether it has carried nothing since the last sweep. */
static bool was_quiet(ucp_conn_t *conn)
{
    if (conn->multilink == NULL)
        return false;

    uint64_t before = conn->swept_traffic;
    conn->swept_traffic = conn->multilink->replay.sent + conn->multilink->received;
    return conn->swept_traffic == before;
}

/* Describes a connection, and changes nothing. NULL if it has to stay awake for now. */
static dormant_t *describe(ucp_conn_t *conn)
{
    ucp_multilink_t *multi = conn->multilink;

    if (!is_at_rest(conn))
        return NULL;

    size_t records_size = gather_records(multi, NULL);
    if (records_size == SIZE_MAX) {
        ucp_multilink_ask(multi);
        ucp_multilink_attend(multi);
        return NULL;
    }

    size_t lasting_size = lasting_size_of(conn);
    /* A flush of an endpoint that has no connection ends at once. */
    dormant_t *dormant =
        ucp_conn_is_flushed(conn) ? malloc(sizeof(*dormant) + records_size + lasting_size) : NULL;
    if (dormant == NULL)
        return NULL;
    *dormant = (dormant_t){.peer = conn->peer,
                           .lane = conn->lane,
                           .link = conn->link,
                           .address = conn->address,
                           .id = multi->id,
                           .epoch = multi->epoch,
                           .acked = multi->replay.acked,
                           .acked_in = multi->primary->acked_in,
                           .received = multi->received,
                           .told = multi->told,
                           .rail = multi->primary->rail,
                           .records_size = records_size,
                           .has_lasting = lasting_size > 0,
                           .conn = conn->lasting,
                           .multi = multi->lasting};
    ucs_list_init(&dormant->eps);
    gather_records(multi, dormant->bytes);
    copy_lasting(conn, dormant, true);
    return dormant;
}

static void take_link(dormant_t *dormant, uct_link_t *link)
{
    const uct_folding_ops_t *folding = dormant->lane->ops->folding;

    link->owner = dormant;
    link->events = &dormant_events;
    dormant->link = folding != NULL ? folding->fold(link) : link;
}

static uct_link_t *unfolded_link(const dormant_t *dormant)
{
    const uct_folding_ops_t *folding = dormant->lane->ops->folding;

    return folding != NULL ? folding->unfold(dormant->link) : dormant->link;
}

/* Frees a connection, but not its link or its address. */
static void discard(ucp_conn_t *conn)
{
    if (conn->multilink != NULL)
        ucp_multilink_discard(conn->multilink);
    conn->address = NULL;
    ucp_conn_destroy(conn);
}

static void replace(ucp_conn_t *conn, dormant_t *dormant)
{
    take_link(dormant, conn->link);
    ucs_list_move_all(&dormant->eps, &conn->eps);
    ucs_list_for_each (ep, &dormant->eps, ucp_ep_t, in_conn) {
        ep->conn = &ucp_no_conn;
        ucp_ep_shed_parts(ep);
    }
    discard(conn);
}

static void put_to_sleep_if_quiet(ucp_worker_t *worker, ucp_peer_t *peer)
{
    dormant_t *first = NULL;
    dormant_t **last = &first;
    bool sleeps = peer->dormant == NULL;

    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer)
        sleeps &= was_quiet(conn);
    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer) {
        if ((sleeps = sleeps && (*last = describe(conn)) != NULL))
            last = &(*last)->next;
    }
    for (dormant_t *each = first, *next; each != NULL; each = next) {
        next = each->next;
        if (sleeps)
            replace(ucs_list_first(&peer->conns, ucp_conn_t, in_peer), each);
        else
            free(each);
    }
    if (sleeps) {
        peer->dormant = first;
        ucs_count(&worker->counters, UCS_COUNTER_PEERS_FELL_DORMANT, 1);
    }
}

/* Waking */

static bool restore_multilink(ucp_conn_t *conn, const dormant_t *dormant)
{
    if (!ucp_multilink_attach(conn, dormant->id))
        return false;

    ucp_multilink_t *multi = conn->multilink;
    ucp_flow_t *flow = multi->primary;
    multi->lasting = dormant->multi;
    if (!restore_records(multi, dormant))
        return false;
    multi->epoch = dormant->epoch;
    multi->departed = flow->next_out = flow->skipped_out = flow->carried = multi->replay.sent;
    multi->received = flow->next_in = flow->skipped_in = dormant->received;
    multi->told = dormant->told;
    multi->needs_review = !ucp_flow_is_sound(flow);
    flow->acked_in = dormant->acked_in;
    flow->rail = dormant->rail;
    flow->has_joined = true;
    return true;
}

static bool restore(dormant_t *dormant)
{
    ucs_list_for_each (ep, &dormant->eps, ucp_ep_t, in_conn) {
        if (!ucp_ep_regain_parts(ep))
            return false;
    }

    uct_link_t *link = unfolded_link(dormant);
    ucp_conn_t *conn = link != NULL ? ucp_conn_create(worker_of(dormant)) : NULL;
    if (conn != NULL) {
        conn->lane = conn->first_lane = dormant->lane;
        conn->link = link;
        ucp_conn_join_peer(conn, dormant->peer);
    }
    if (conn == NULL || !restore_multilink(conn, dormant)) {
        if (conn != NULL)
            discard(conn);
        if (link != NULL)
            take_link(dormant, link);
        return false;
    }

    ucs_list_drain (ep, &dormant->eps, ucp_ep_t, in_conn)
        ucp_ep_bind(ep, conn);
    copy_lasting(conn, dormant, false);
    conn->address = dormant->address;
    conn->was_used = true;
    conn->lasting = dormant->conn;
    ucp_conn_mark_busy(conn);
    if (dormant->failure != UCS_OK)
        uct_link_report_failure(link, dormant->failure, "its link failed while memory was short");
    return true;
}

static void free_first(ucp_peer_t *peer)
{
    dormant_t *first = peer->dormant;

    peer->dormant = first->next;
    ucs_count(&worker_of(first)->counters, UCS_COUNTER_PEERS_WOKEN, peer->dormant == NULL);
    free(first);
}

bool ucp_peer_wake_conns(ucp_peer_t *peer)
{
    while (peer->dormant != NULL && restore(peer->dormant))
        free_first(peer);
    return peer->dormant == NULL;
}

static void drop_first(ucp_peer_t *peer)
{
    dormant_t *dormant = peer->dormant;
    uct_link_t *link = unfolded_link(dormant);

    while (!ucs_list_is_empty(&dormant->eps))
        ucs_list_pop(&dormant->eps);
    if (link != NULL)
        dormant->lane->ops->close_link(link);
    ucp_address_release(dormant->address);
    free_first(peer);
}

void ucp_peers_wake_all(ucp_worker_t *worker)
{
    ucp_peer_t *peer;

    for (size_t slot = 0; (peer = ucs_index_next(&ucp_conns(worker)->peers, &slot)) != NULL;) {
        while (!ucp_peer_wake(peer))
            drop_first(peer);
    }
}

/* The events of a dormant connection's link: each wakes it, and goes to the link's new owner. */

/* NULL for want of memory. */
static uct_link_t *wake(dormant_t *dormant)
{
    ucp_peer_t *peer = dormant->peer;
    uint64_t id = dormant->id;

    ucp_peer_wake(peer);

    const ucp_multilink_t *multi = ucp_multilink_find(peer, id);
    return multi != NULL ? multi->primary->link : NULL;
}

static ucs_status_t receive(void *owner, unsigned type, uint64_t word, const void *body,
                            size_t length)
{
    const uct_link_t *link = wake(owner);

    return link != NULL ? uct_link_deliver(link, type, word, body, length) : UCS_ERR_NO_MEMORY;
}

/* No receive was under way, so the data is that of one which has been given up. */
static size_t place(void *owner, uint64_t word, size_t length, struct iovec *parts, size_t room)
{
    return 0;
}

static unsigned departed(void *owner)
{
    return 0;
}

static void changed(void *owner)
{
    wake(owner);
}

static void failed(void *owner, ucs_status_t status, const char *why)
{
    dormant_t *dormant = owner;
    ucp_worker_t *worker = worker_of(dormant);
    const uct_link_t *link = wake(dormant);

    if (link != NULL) {
        uct_link_report_failure(link, status, why);
        return;
    }
    dormant->failure = status;
    dormancy_of(worker)->has_missed_failure = true;
    ucp_worker_defer_work(worker);
}

static const uct_link_events_t dormant_events = {
    .receive = receive, .place = place, .departed = departed, .failed = failed, .changed = changed};

/* Sweeps */

/* It wakes no thread: a worker that sleeps sweeps when it has other work. */
static void expire(ucs_timer_t *timer)
{
    ucs_container_of(timer, dormancy_t, timer)->worker->has_deferred_work = true;
}

void ucp_dormancy_note_conn(ucp_worker_t *worker)
{
    const ucs_settings_t *settings = &worker->context->settings;

    if (dormancy_of(worker)->wants_sweeps || settings->dormant_timeout_ns == UCS_TIME_INF ||
        ucp_conns(worker)->peers.count < settings->dormant_min_peers)
        return;
    dormancy_of(worker)->wants_sweeps = true;
    ucp_worker_defer_work(worker);
}

/* Returns whether a later sweep could find more to do. */
static bool sweep(ucp_conns_t *conns)
{
    ucs_list_t turn;

    ucs_list_take_all(&turn, &conns->all);
    ucs_list_drain (conn, &turn, ucp_conn_t, in_worker) {
        ucs_list_append(&conns->all, &conn->in_worker);
        if (conn->multilink != NULL && conn->peer->conns.next == &conn->in_peer)
            put_to_sleep_if_quiet(conn->worker, conn->peer);
    }
    ucs_list_for_each (conn, &conns->all, ucp_conn_t, in_worker) {
        if (conn->multilink != NULL || (conn->link == NULL && conn->status == UCS_OK))
            return true;
    }
    return false;
}

static bool wake_those_that_failed(ucp_worker_t *worker)
{
    bool has_woken_all = true;
    ucp_peer_t *peer;

    for (size_t slot = 0; (peer = ucs_index_next(&ucp_conns(worker)->peers, &slot)) != NULL;) {
        const dormant_t *dormant = peer->dormant;

        while (dormant != NULL && dormant->failure == UCS_OK)
            dormant = dormant->next;
        has_woken_all &= dormant == NULL || ucp_peer_wake(peer);
    }
    return has_woken_all;
}

static unsigned do_deferred_work(ucp_worker_t *worker)
{
    dormancy_t *state = dormancy_of(worker);

    if (state->has_missed_failure && (state->has_missed_failure = !wake_those_that_failed(worker)))
        ucp_worker_defer_work(worker);
    if (!state->wants_sweeps || ucs_now_ns() < state->due_ns)
        return 0;
    if (state->due_ns != 0 && !(state->wants_sweeps = sweep(ucp_conns(worker)))) {
        state->due_ns = 0;
        return 0;
    }

    uint64_t pause_ns = ucs_size_max(worker->context->settings.dormant_timeout_ns, MIN_SWEEP_NS);
    state->due_ns = ucs_now_ns() + pause_ns;
    ucs_async_lock();
    ucs_timer_start(&state->timer, pause_ns);
    ucs_async_unlock();
    return 0;
}

static void init_worker(ucp_worker_t *worker)
{
    *dormancy_of(worker) = (dormancy_t){.timer.expired = expire, .worker = worker};
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucs_async_lock();
    ucs_timer_stop(&dormancy_of(worker)->timer);
    ucs_async_unlock();
}

const ucp_part_t ucp_dormancy_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(dormancy_t)},
    .worker_init = init_worker,
    .worker_cleanup = clean_up_worker,
    .do_deferred_work = do_deferred_work,
};

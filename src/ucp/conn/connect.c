/*
 * Peers, and the life of a connection: opening, falling back to the next lane, failing, and going
 * out of use.
 *
 * A connection outlives its endpoints, since the next one to that peer would need it again. Past a
 * few such, the oldest is retired: we promise to begin nothing more on it, and the peer closes the
 * link when it has no use for it either. One that a reply endpoint may use is never retired.
 *
 * Two workers that open links to each other at once have two connections. The end of one could
 * overtake the peer's last data on the other, so it waits until that has ended too, or has answered
 * a PING that was sent after the failure.
 *
 *   THROTTLE   word: 1 while the sender wants nothing that it would have to buffer, else 0
 *   RETIRE     the sender will begin nothing more on this link
 *   PING       word: an even number. The answer is a PING with the next odd one
 */
#include <ucp/conn/ep.h>
#include <ucp/conn/multilink.h>

#include <inttypes.h>
#include <stdlib.h>

#define MAX_IDLE_CONNS 8

/*
 * The kernel of a peer that has exited answers a PING with a reset, which discards what it had yet
 * to send. So a link that ends by itself behind its data is first given this long to do so.
 */
#define PING_DELAY_NS (250 * UCS_NS_PER_MS)

typedef struct {
    size_t users;
    char bytes[];
} kept_address_t;

static kept_address_t *kept_address_of(const void *bytes)
{
    return (kept_address_t *)((const char *)bytes - offsetof(kept_address_t, bytes));
}

const void *ucp_address_keep(ucp_peer_t *peer, const void *address)
{
    size_t length = ucp_packed_length(address);

    if (peer->address == NULL || ucp_packed_length(peer->address) != length ||
        memcmp(peer->address, address, length) != 0) {
        kept_address_t *kept = malloc(sizeof(*kept) + length);

        if (kept == NULL)
            return NULL;
        kept->users = 1;
        memcpy(kept->bytes, address, length);
        ucp_address_release(peer->address);
        peer->address = kept->bytes;
    }
    kept_address_of(peer->address)->users++;
    return peer->address;
}

void ucp_address_release(const void *kept)
{
    if (kept != NULL && --kept_address_of(kept)->users == 0)
        free(kept_address_of(kept));
}

static ucs_index_key_t id_of(const void *peer)
{
    return (ucs_index_key_t){0, ((const ucp_peer_t *)peer)->id};
}

ucp_peer_t *ucp_peer_find(const ucp_worker_t *worker, uint64_t id)
{
    return ucs_index_get(&ucp_conns(worker)->peers, id_of, 0, id);
}

ucp_peer_t *ucp_peer_get(ucp_worker_t *worker, uint64_t id)
{
    ucp_peer_t *peer = ucp_peer_find(worker, id);

    if (peer != NULL)
        return ucp_peer_wake(peer) ? peer : NULL;
    if ((peer = calloc(1, sizeof(*peer))) == NULL)
        return NULL;
    peer->id = id;
    if (!ucs_index_put(&ucp_conns(worker)->peers, id_of, peer)) {
        free(peer);
        return NULL;
    }
    ucs_list_init(&peer->conns);
    ucs_list_init(&peer->spare_eps);
    return peer;
}

static void free_peer(ucp_peer_t *peer)
{
    ucp_address_release(peer->address);
    free(peer);
}

/* While it lives, its count of pair ids has to stay in step with ours. */
void ucp_peer_free_if_unused(ucp_worker_t *worker, ucp_peer_t *peer)
{
    if (peer == NULL || peer->ep_count > 0 || !ucs_list_is_empty(&peer->conns) ||
        peer->dormant != NULL || (peer->pairs_made + peer->loop_pairs_made > 0 && !peer->is_gone))
        return;
    ucs_index_remove(&ucp_conns(worker)->peers, id_of, peer);
    free_peer(peer);
}

void ucp_peer_tell_closed(ucp_peer_t *peer, bool closed)
{
    if (peer->told_closed == closed)
        return;
    peer->told_closed = closed;
    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer)
        ucp_conn_send_control(conn, UCP_WIRE_CLOSED, closed, NULL, 0);
}

void ucp_conn_throttle(ucp_conn_t *conn)
{
    if (conn->throttles_peer)
        return;
    conn->throttles_peer = true;
    ucp_conns(conn->worker)->throttling_count++;
    ucp_conn_send_control(conn, UCP_WIRE_THROTTLE, true, NULL, 0);
}

void ucp_conns_unthrottle(ucp_worker_t *worker)
{
    ucp_conns(worker)->throttling_count = 0;
    ucs_list_for_each (conn, &ucp_conns(worker)->all, ucp_conn_t, in_worker) {
        if (conn->throttles_peer)
            ucp_conn_send_control(conn, UCP_WIRE_THROTTLE, false, NULL, 0);
        conn->throttles_peer = false;
    }
}

static ucs_status_t throttle_handler(void *conn, uint64_t word, const void *body, size_t length)
{
    ((ucp_conn_t *)conn)->is_throttled = word != 0;
    return UCS_OK;
}

static void review_failed_conns(ucp_peer_t *peer)
{
    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer) {
        if (conn->status != UCS_OK)
            ucp_conn_mark_busy(conn);
    }
}

static ucs_status_t ping_handler(void *arg, uint64_t number, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;

    if (number % 2 == 0) {
        ucp_conn_send_control(conn, UCP_WIRE_PING, number + 1, NULL, 0);
    } else {
        conn->ponged = number / 2;
        review_failed_conns(conn->peer);
    }
    return UCS_OK;
}

static ucs_status_t retire_handler(void *conn, uint64_t word, const void *body, size_t length)
{
    ((ucp_conn_t *)conn)->lasting.peer_retired = true;
    ucp_conn_mark_busy(conn);
    return UCS_OK;
}

ucp_conn_t *ucp_conn_create(ucp_worker_t *worker)
{
    ucp_conn_t *conn =
        ucp_parts_alloc(worker->context, UCP_IN_CONN, sizeof(*conn), offsetof(ucp_conn_t, parts));

    if (conn == NULL)
        return NULL;
    ucs_list_init_all(&conn->control, &conn->ordered, &conn->pushes, &conn->pulls, &conn->departing,
                      &conn->ops, &conn->receives, &conn->tasks, &conn->eps, &conn->in_peer,
                      &conn->in_busy, &conn->in_idle, &conn->timed);
    conn->worker = worker;
    conn->credit_progress = worker->progress_count - 1;
    ucs_list_append(&ucp_conns(worker)->all, &conn->in_worker);
    UCP_PARTS_CALL(worker->context, conn_init, conn);
    return conn;
}

static void log_line(const char *line, void *unused)
{
    ucs_log(UCS_LOG_LEVEL_PRINT, "%s", line);
}

static void take_link(ucp_conn_t *conn, ucp_lane_t *lane, uct_link_t *link)
{
    conn->lane = lane;
    conn->link = link;
    conn->send = lane->ops->send;
    conn->reserve = lane->ops->reserve;
    conn->commit = lane->ops->commit;
    link->owner = conn;
    ucs_count(&conn->worker->counters, UCS_COUNTER_LINKS_OPENED, 1);
    if (conn->worker->context->settings.proto_info && !lane->was_explained)
        ucp_lane_explain(lane, &(ucp_printer_t){.print = log_line});
    lane->was_explained = true;
}

void ucp_conn_join_peer(ucp_conn_t *conn, ucp_peer_t *peer)
{
    ucp_dormancy_note_conn(conn->worker);
    conn->peer = peer;
    ucs_list_append(&peer->conns, &conn->in_peer);
}

ucp_conn_t *ucp_conn_adopt(ucp_worker_t *worker, uct_link_t *link, uint64_t peer_id)
{
    ucp_peer_t *peer = ucp_peer_get(worker, peer_id);
    ucp_conn_t *conn = peer == NULL ? NULL : ucp_conn_create(worker);
    ucp_lane_t *lane = ucp_lane_of(&ucp_conns(worker)->lanes, link);

    if (conn == NULL)
        return NULL;
    ucp_conn_join_peer(conn, peer);
    take_link(conn, lane, link);
    /* Queued, since the transport may hold a lock. */
    if (peer->told_closed)
        ucp_conn_queue_control(conn, UCP_WIRE_CLOSED, true, NULL, 0);
    conn->first_lane = lane;
    conn->was_used = true;
    return conn;
}

void *ucp_conn_accept(void *worker, uct_link_t *link, uint64_t peer_id)
{
    /* The peer has seen in our address which features the settings leave off. */
    link->wire.features &= link->iface->worker.features;
    return ucp_link_is_resumable(link) ? ucp_multilink_accept(worker, link, peer_id)
                                       : ucp_conn_adopt(worker, link, peer_id);
}

ucp_conn_t *ucp_conn_find(ucp_worker_t *worker, ucp_peer_t *peer, const void *address)
{
    uct_peer_t unused;
    const ucp_lane_t *best = ucp_lane_choose(worker, address, 0, &unused, NULL);

    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer) {
        if (conn->first_lane == best && conn->status == UCS_OK && !conn->lasting.is_retired &&
            !conn->lasting.peer_retired)
            return conn;
    }
    return NULL;
}

static void add_reason(ucp_conn_t *conn, const char *why)
{
    if (conn->reasons == NULL)
        conn->reasons = calloc(1, sizeof(*conn->reasons));
    ucp_reasons_add(conn->reasons, conn->lane != NULL ? conn->lane->ops->name : "connecting", why);
}

void ucp_conn_fail(void *arg, ucs_status_t status, const char *why)
{
    ucp_conn_t *conn = arg;

    if (conn->status != UCS_OK)
        return;
    conn->status = status;
    conn->failed_ns = ucs_now_ns();
    add_reason(conn, why);
    ucp_conn_mark_busy(conn);
    if (conn->peer != NULL) {
        conn->peer->failures++;
        review_failed_conns(conn->peer);
    }
}

/* Tries the lanes from index `first` on. If none connects, the status is the last one's. */
static void open_link(ucp_conn_t *conn, size_t first)
{
    ucp_worker_t *worker = conn->worker;
    ucp_lane_t *lane;
    uct_peer_t peer;

    while ((lane = ucp_lane_choose(worker, conn->address, first, &peer, conn->reasons)) != NULL) {
        char why[UCT_MAX_WHY];
        uct_link_t *link;

        if (conn->first_lane == NULL)
            conn->first_lane = lane;
        conn->lane = lane;
        ucp_worker_stop_watching(worker);
        conn->status = lane->ops->connect(lane->iface, &peer, &link, why);
        if (conn->status == UCS_OK) {
            take_link(conn, lane, link);
            if (ucp_link_is_resumable(link) && !ucp_multilink_open(conn))
                ucp_conn_fail(conn, UCS_ERR_NO_MEMORY, "out of memory");
            break;
        }
        add_reason(conn, why);
        first = lane->index + 1u;
    }
    if (conn->status == UCS_OK && conn->reasons != NULL) {
        ucs_log(UCS_LOG_LEVEL_DIAG, "falling back to %s for worker %016" PRIx64 "; %s",
                conn->lane->ops->name, conn->peer->id, conn->reasons->text);
    }
    ucp_conn_mark_busy(conn);
}

void ucp_conn_connect(ucp_conn_t *conn, ucp_peer_t *peer, const void *address)
{
    ucp_conn_join_peer(conn, peer);
    conn->address = ucp_address_keep(peer, address);
    if (conn->address == NULL) {
        ucp_conn_fail(conn, UCS_ERR_NO_MEMORY, "out of memory");
        return;
    }
    conn->status = UCS_ERR_UNREACHABLE;
    open_link(conn, 0);
    peer->failures += conn->status != UCS_OK;
}

/* The transport ends its reads and writes here. */
static void close_link(ucp_conn_t *conn)
{
    ucp_worker_stop_watching(conn->worker);
    if (conn->multilink != NULL)
        ucp_multilink_close(conn->multilink);
    else if (conn->link != NULL)
        conn->lane->ops->close_link(conn->link);
    conn->link = NULL;
    conn->direct_limit = conn->credit_limit = conn->gather_limit = 0;
}

static bool is_users(const ucp_op_t *op)
{
    return !(op->request.flags & UCP_REQUEST_INTERNAL);
}

/* A flush loses nothing by a peer that has left in good order, unless some data does. */
static ucs_status_t status_for_flushes(const ucp_conn_t *conn)
{
    ucs_list_for_each (op, &conn->ops, ucp_op_t, in_conn) {
        if (is_users(op) && op->request.kind == UCP_REQUEST_SEND &&
            op->class->role != UCP_ROLE_ORDER)
            return conn->status;
    }
    return conn->peer != NULL && conn->peer->has_closed ? UCS_OK : conn->status;
}

/* Ending one operation can end others, so those that stay are set aside and not stepped over. */
static void fail_ops(ucp_conn_t *conn)
{
    ucs_status_t for_flushes = status_for_flushes(conn);
    ucs_list_t unfinished;

    ucs_list_take_all(&unfinished, &conn->ops);
    ucs_list_drain (op, &unfinished, ucp_op_t, in_conn) {
        ucs_list_append(&conn->ops, &op->in_conn);
        if (!op->is_stopped)
            ucp_op_complete(op, op->class->role == UCP_ROLE_ORDER ? for_flushes : conn->status);
    }
}

/* A peer that goes while nothing is pending is no news. Nor is a failure that a handler hears. */
static void report_failure(const ucp_conn_t *conn)
{
    bool is_loss = conn->status != UCS_ERR_CONNECTION_RESET && conn->user_eps > 0;
    /* Endpoints to the peer may be on another connection than the one that its messages came by. */
    bool is_handled = conn->peer != NULL && conn->peer->handled_eps > 0;
    bool flushes_fail = status_for_flushes(conn) != UCS_OK;

    ucs_list_for_each (op, &conn->ops, ucp_op_t, in_conn)
        is_loss |= is_users(op) && (flushes_fail || op->class->role != UCP_ROLE_ORDER);
    /* A close that waits for nothing but its own last step needs no word either. */
    ucs_list_for_each (ep, &conn->eps, ucp_ep_t, in_conn)
        is_handled |=
            ep->on_error.cb != NULL || (ucp_ep_is_closing(ep) && ep->ops.next == ep->ops.previous);
    ucs_log(!is_loss                                              ? UCS_LOG_LEVEL_DEBUG
            : is_handled && conn->status != UCS_ERR_INVALID_PARAM ? UCS_LOG_LEVEL_DIAG
                                                                  : UCS_LOG_LEVEL_ERROR,
            "%s worker %016" PRIx64 " (%s); %s",
            conn->status == UCS_ERR_CONNECTION_RESET ? "lost" : "cannot reach",
            conn->peer != NULL ? conn->peer->id : 0, ucs_status_string(conn->status),
            conn->reasons != NULL ? conn->reasons->text : "");
    ucs_count(&conn->worker->counters, UCS_COUNTER_LINKS_FAILED, is_loss);
}

static void leave_idle_list(ucp_conn_t *conn)
{
    ucp_conns(conn->worker)->idle_count -= !ucs_list_is_empty(&conn->in_idle);
    ucs_list_detach(&conn->in_idle);
}

static void end(ucp_conn_t *conn)
{
    ucp_peer_t *peer = conn->peer;

    if (conn->link != NULL)
        ucp_conn_settle_departures(conn);
    UCP_PARTS_CALL(conn->worker->context, conn_ending, conn);
    close_link(conn);
    conn->has_ended = true;
    UCP_PARTS_CALL(conn->worker->context, conn_closed, conn);
    fail_ops(conn);
    UCP_PARTS_CALL(conn->worker->context, conn_ended, conn);

    ucp_conns(conn->worker)->throttling_count -= conn->throttles_peer;
    conn->throttles_peer = false;
    leave_idle_list(conn);
    ucs_list_detach(&conn->in_peer);
    conn->peer = NULL;
    if (peer == NULL)
        return;
    peer->is_gone = !conn->lasting.is_retired && !conn->lasting.peer_retired;
    review_failed_conns(peer);
    ucp_peer_free_if_unused(conn->worker, peer);
}

void ucp_conn_destroy(ucp_conn_t *conn)
{
    UCP_PARTS_CALL(conn->worker->context, conn_cleanup, conn);
    ucs_list_remove(&conn->in_peer);
    ucs_list_remove(&conn->in_worker);
    ucs_list_remove(&conn->in_busy);
    ucp_address_release(conn->address);
    free(conn->reasons);
    free(conn);
}

void ucp_conn_release(ucp_conn_t *conn)
{
    if (--conn->holders == 0 && conn->user_eps == 0 &&
        (conn->has_ended || conn->lasting.peer_retired))
        ucp_conn_mark_busy(conn);
}

static void retire_oldest(ucp_worker_t *worker)
{
    ucp_conn_t *oldest = ucs_list_first(&ucp_conns(worker)->idle, ucp_conn_t, in_idle);

    leave_idle_list(oldest);
    if (oldest->user_eps > 0 || oldest->lasting.is_pinned)
        return;
    oldest->lasting.is_retired = true;
    ucp_conn_send_control(oldest, UCP_WIRE_RETIRE, 0, NULL, 0);
}

/* For a sound connection that none of the user's endpoints is on. */
static void review_unused(ucp_conn_t *conn)
{
    ucp_worker_t *worker = conn->worker;

    if (conn->link == NULL ||
        (conn->lasting.peer_retired && !conn->lasting.is_pinned && conn->holders == 0 &&
         ucs_list_is_empty(&conn->ops) &&
         (conn->multilink == NULL || ucp_multilink_is_settled(conn->multilink)))) {
        conn->status = UCS_ERR_NOT_CONNECTED;
        end(conn);
    } else if (conn->lasting.had_user_eps && !conn->lasting.is_retired &&
               ucs_list_is_empty(&conn->ordered)) {
        conn->lasting.had_user_eps = false;
        leave_idle_list(conn);
        ucs_list_append(&ucp_conns(worker)->idle, &conn->in_idle);
        if (++ucp_conns(worker)->idle_count > MAX_IDLE_CONNS)
            retire_oldest(worker);
    }
}

/* A reset means that the peer was reached and has gone, so no other lane would find it. */
static bool may_fall_back(const ucp_conn_t *conn)
{
    return conn->link != NULL && conn->address != NULL && !conn->was_used && conn->user_eps > 0 &&
           conn->status != UCS_ERR_CONNECTION_RESET;
}

bool ucp_peer_has_arriving_link(const ucp_conn_t *conn)
{
    const ucp_lanes_t *lanes = &ucp_conns(conn->worker)->lanes;

    for (unsigned i = 0; i < lanes->iface_count; i++) {
        if (lanes->ifaces[i]->transport->ops.is_accepting(lanes->ifaces[i], conn->peer->id))
            return true;
    }
    return ucp_multilink_is_accepting(conn->worker, conn->peer->id);
}

/* For a failed connection: whether more from the same peer may still come on another. */
static bool awaits_other_conns(ucp_conn_t *conn)
{
    ucp_peer_t *peer = conn->peer;
    bool has_to_wait = false;

    if (peer == NULL || (ucs_list_is_empty(&conn->eps) && ucs_list_is_empty(&conn->ops)) ||
        conn->status == UCS_ERR_INVALID_PARAM || conn->status == UCS_ERR_NO_MEMORY)
        return false;
    if (ucp_peer_has_arriving_link(conn)) {
        ucp_conn_mark_busy(conn);
        return true;
    }
    ucs_list_for_each (other, &peer->conns, ucp_conn_t, in_peer) {
        if (other->status != UCS_OK || other->ponged == peer->failures)
            continue;
        has_to_wait = true;
        if (other->lane->ops->gather != NULL && ucs_now_ns() - conn->failed_ns < PING_DELAY_NS) {
            ucp_conn_mark_busy(conn);
        } else if (other->pinged != peer->failures) {
            ucp_conn_send_control(other, UCP_WIRE_PING, 2 * peer->failures, NULL, 0);
            other->pinged = peer->failures;
        }
    }
    return has_to_wait;
}

bool ucp_conn_review(ucp_conn_t *conn)
{
    bool had_ended = conn->has_ended;

    if (conn->status == UCS_OK) {
        review_unused(conn);
    } else if (!conn->has_ended) {
        if (may_fall_back(conn)) {
            close_link(conn);
            open_link(conn, conn->lane->index + 1u);
            if (conn->status == UCS_OK)
                return true;
        }
        if (awaits_other_conns(conn))
            return false;
        report_failure(conn);
        end(conn);
    }

    bool has_news = conn->has_ended && !had_ended;
    if (conn->has_ended && conn->holders == 0 && ucs_list_is_empty(&conn->ops))
        ucp_conn_destroy(conn);
    else if (conn->has_ended)
        ucs_list_detach(&conn->in_busy);
    return has_news;
}

void ucp_conns_end_all(ucp_worker_t *worker)
{
    ucs_list_for_each (conn, &ucp_conns(worker)->all, ucp_conn_t, in_worker) {
        if (!conn->has_ended) {
            conn->status = UCS_ERR_CANCELED;
            end(conn);
        }
    }
}

static void init_worker(ucp_worker_t *worker)
{
    ucp_conns_t *conns = ucp_conns(worker);

    ucs_list_init_all(&conns->busy, &conns->all, &conns->idle);
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucp_conns_t *conns = ucp_conns(worker);
    ucp_peer_t *peer;

    ucs_list_for_each_safe (conn, &conns->all, ucp_conn_t, in_worker)
        ucp_conn_destroy(conn);
    for (size_t slot = 0; (peer = ucs_index_next(&conns->peers, &slot)) != NULL;)
        free_peer(peer);
    ucs_index_clear(&conns->peers);
    ucs_index_clear(&conns->eps_by_pair);
    ucs_index_clear(&conns->eps_by_id);
    free(conns->blank_ep_parts);
    ucs_slots_clear(&conns->ops);
    ucp_lanes_close(&conns->lanes);
}

static bool has_no_labels(ucp_ep_t *ep)
{
    return ucp_ep_labels(ep)->name[0] == '\0' && !(ep->pair_id & UCP_PAIR_SOCKET);
}

const ucp_part_t ucp_conn_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucp_conns_t), [UCP_IN_EP] = sizeof(ucp_ep_labels_t)},
    .handlers = {[UCP_WIRE_THROTTLE] = throttle_handler,
                 [UCP_WIRE_RETIRE] = retire_handler,
                 [UCP_WIRE_PING] = ping_handler},
    .worker_init = init_worker,
    .worker_cleanup = clean_up_worker,
    .ep_let_go = has_no_labels,
};

/* The life of a multilink and of its flows, and its turn in progress. */
#include <ucp/conn/dormant.h>
#include <ucp/conn/multilink_state.h>

#include <stdlib.h>

/* The timer */

/* The transports of flows hold the async thread, so the alarm cannot fail. */
static void start_timer(ucp_worker_t *worker, uint64_t due_ns)
{
    ucp_multilinks(worker)->due_ns = due_ns;
    ucp_worker_set_alarm(worker, due_ns);
}

void ucp_multilink_wake_in(ucp_multilink_t *multi, uint64_t delay_ns)
{
    ucp_multilinks_t *all = ucp_multilinks(multi->conn->worker);
    uint64_t now = ucs_now_ns();

    if (ucs_list_is_empty(&multi->in_timed))
        ucs_list_append(&all->timed, &multi->in_timed);
    else if (multi->due_ns <= now + delay_ns)
        return;
    multi->due_ns = now + delay_ns;
    if (all->due_ns == 0 || multi->due_ns < all->due_ns)
        start_timer(multi->conn->worker, multi->due_ns);
}

static void wake_those_due(ucp_worker_t *worker, uint64_t now)
{
    ucp_multilinks_t *all = ucp_multilinks(worker);
    uint64_t next_ns = UINT64_MAX;

    /* An expiry that finds nothing timed comes a moment after the last traffic. */
    if (ucs_list_is_empty(&all->timed)) {
        all->due_ns = 0;
        ucp_spares_free(&all->spares);
        return;
    }
    ucs_list_for_each_safe (multi, &all->timed, ucp_multilink_t, in_timed) {
        if (multi->due_ns > now) {
            next_ns = ucs_size_min(next_ns, multi->due_ns);
            continue;
        }
        ucs_list_detach(&multi->in_timed);
        multi->is_due = true;
        ucp_conn_mark_busy(multi->conn);
    }
    start_timer(worker, next_ns != UINT64_MAX ? next_ns : now + UCS_NS_PER_S);
}

/* Flows */

static ucp_flow_t *create_flow(ucp_lane_t *lane, uint64_t peer_id)
{
    ucp_flow_t *flow = malloc(sizeof(*flow));

    if (flow != NULL)
        *flow = (ucp_flow_t){.lane = lane, .peer_id = peer_id, .began_ns = ucs_now_ns()};
    return flow;
}

static void take_link(ucp_flow_t *flow, uct_link_t *link, ucs_list_t *list)
{
    flow->link = link;
    link->owner = flow;
    link->events = &ucp_flow_events;
    ucs_list_append(list, &flow->in_owner);
}

static void close_flow(ucp_flow_t *flow)
{
    ucs_list_remove(&flow->in_owner);
    flow->lane->ops->close_link(flow->link);
    free(flow->landing);
    free(flow);
}

ucp_flow_t *ucp_flow_dial(ucp_multilink_t *multi, ucp_lane_t *lane, const uct_peer_t *peer,
                          unsigned rail, ucs_status_t *status)
{
    ucp_flow_t *flow = create_flow(lane, multi->peer_id);
    char why[UCT_MAX_WHY];
    uct_link_t *link = NULL;

    *status = flow == NULL ? UCS_ERR_NO_MEMORY
              : lane->ops->rails != NULL
                  ? lane->ops->rails->connect(lane->iface, peer, rail, &link, why)
                  : lane->ops->connect(lane->iface, peer, &link, why);
    if (flow == NULL || *status != UCS_OK) {
        free(flow);
        return NULL;
    }
    flow->multi = multi;
    flow->rail = rail;
    take_link(flow, link, &multi->flows);
    return flow;
}

void ucp_flow_drop(ucp_flow_t *flow)
{
    ucp_multilink_t *multi = flow->multi;

    /* A handler has acknowledged a message and then put it off, and the link still held it. */
    if (multi->received < ucs_size_max(multi->told, multi->told_across))
        ucp_conn_fail(multi->conn, UCS_ERR_NO_MEMORY, "a link failed while memory was short");
    ucs_list_for_each (borrowed, &multi->replay.borrowed, ucp_borrowed_t, in_borrowed) {
        if (borrowed->flow == flow)
            borrowed->flow = NULL;
    }
    if (flow->carried > multi->replay.acked || multi->resend_by == flow)
        ucp_multilink_rewind(multi);
    /* A send that came by it may await that, and a primary that does not gather would not say it.
     */
    if (multi->received > multi->told && multi->primary->lane->ops->gather == NULL) {
        multi->owes_ack = true;
        ucp_multilink_attend(multi);
    }
    if (multi->requested == flow)
        multi->requested = NULL;
    flow->link->is_abandoned = true;
    close_flow(flow);
}

/* Opening */

void ucp_multilink_take_primary(ucp_multilink_t *multi, ucp_flow_t *flow)
{
    ucp_conn_t *conn = multi->conn;

    multi->primary = flow;
    multi->counted = UINT64_MAX;
    multi->max_inline_ack = (flow->lane->ops->caps & UCT_CAP_WIDE_TYPES) &&
                                    uct_link_has_feature(flow->link, UCS_WIRE_INLINE_ACK)
                                ? UINT32_MAX >> UCT_TYPE_BITS
                                : 0;
    flow->is_stripe = flow->is_own_stripe = flow->is_leaving = false;
    conn->link = flow->link;
    conn->lane = flow->lane;
    ucp_multilink_attend(multi);
}

/* It has no connection yet. NULL for want of memory. */
static ucp_multilink_t *create(uint64_t peer_id, uint64_t id)
{
    ucp_multilink_t *multi = malloc(sizeof(*multi));

    if (multi == NULL)
        return NULL;
    *multi = (ucp_multilink_t){.id = id, .peer_id = peer_id, .wanted = UINT64_MAX};
    ucs_list_init_all(&multi->flows, &multi->early, &multi->in_timed);
    ucp_replay_init(&multi->replay);
    return multi;
}

static void attach(ucp_multilink_t *multi, ucp_conn_t *conn, ucp_flow_t *flow)
{
    multi->conn = conn;
    flow->multi = multi;
    take_link(flow, conn->link, &multi->flows);
    conn->multilink = multi;
    conn->send = ucp_multilink_send;
    conn->reserve = ucp_multilink_reserve;
    conn->commit = ucp_multilink_commit;
    ucp_multilink_take_primary(multi, flow);
}

bool ucp_multilink_attach(ucp_conn_t *conn, uint64_t id)
{
    ucp_flow_t *flow = create_flow(conn->lane, conn->peer->id);
    ucp_multilink_t *multi = flow == NULL ? NULL : create(conn->peer->id, id);

    if (multi == NULL) {
        free(flow);
        return false;
    }
    attach(multi, conn, flow);
    return true;
}

ucp_multilink_t *ucp_multilink_find(const ucp_peer_t *peer, uint64_t id)
{
    ucs_list_for_each (conn, &peer->conns, ucp_conn_t, in_peer) {
        if (conn->multilink != NULL && conn->multilink->id == id)
            return conn->multilink;
    }
    return NULL;
}

bool ucp_multilink_add_address(ucp_multilink_t *multi)
{
    ucp_worker_t *worker = multi->conn->worker;
    char address[UCP_PACKED_MAX];

    worker->context->pack_address(worker, true, address);

    size_t length = ucp_packed_length(address);
    if (!ucp_replay_make_room(&multi->replay, ucp_spares_of(multi), length))
        return false;
    memcpy(ucp_replay_add(&multi->replay, UCP_WIRE_ADDRESS, 0, length), address, length);
    return true;
}

bool ucp_multilink_open(ucp_conn_t *conn)
{
    if (!ucp_multilink_attach(conn, ucs_random_id() & ~UINT64_C(1)))
        return false;

    ucp_multilink_t *multi = conn->multilink;
    multi->lasting.is_opener = true;
    if (!ucp_multilink_add_address(multi))
        return false;
    ucp_multilink_rewind(multi);
    /* It has settled for this lane, and should try the better one again. */
    multi->needs_review = conn->first_lane != conn->lane;
    return true;
}

static bool comes_through_nat(const ucp_conn_t *conn)
{
    const uct_rail_ops_t *rails = conn->lane->ops->rails;
    uct_peer_t peer;

    return rails != NULL && (ucp_lane_choose(conn->worker, conn->address, conn->lane->index, &peer,
                                             NULL) != conn->lane ||
                             rails->is_translated(conn->link, &peer));
}

static ucs_status_t address_handler(void *arg, uint64_t word, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_identity_t identity;

    if (conn->multilink == NULL || conn->address != NULL ||
        ucp_packed_open(body, length, UCP_PACKED_ADDRESS, &identity, sizeof(identity)) != UCS_OK ||
        identity.id != conn->multilink->peer_id)
        return UCS_ERR_INVALID_PARAM;
    if ((conn->address = ucp_address_keep(conn->peer, body)) == NULL)
        return UCS_ERR_NO_MEMORY;
    conn->multilink->lasting.is_behind_nat = comes_through_nat(conn);
    return UCS_OK;
}

/* Accepting */

void *ucp_multilink_accept(ucp_worker_t *worker, uct_link_t *link, uint64_t peer_id)
{
    ucp_flow_t *flow = create_flow(ucp_lane_of(&ucp_conns(worker)->lanes, link), peer_id);

    if (flow != NULL)
        take_link(flow, link, &ucp_multilinks(worker)->arriving);
    return flow;
}

bool ucp_multilink_is_accepting(ucp_worker_t *worker, uint64_t peer_id)
{
    ucs_list_for_each (flow, &ucp_multilinks(worker)->arriving, ucp_flow_t, in_owner) {
        if (flow->peer_id == peer_id && flow->status == UCS_OK)
            return true;
    }
    return false;
}

static ucs_status_t open_for_peer(ucp_flow_t *flow, ucp_worker_t *worker, uint64_t id)
{
    ucp_multilink_t *multi = create(flow->peer_id, id);
    ucp_conn_t *conn = multi == NULL ? NULL : ucp_conn_adopt(worker, flow->link, flow->peer_id);

    if (conn == NULL) {
        free(multi);
        return UCS_ERR_NO_MEMORY;
    }
    ucs_list_remove(&flow->in_owner);
    attach(multi, conn, flow);
    return UCS_OK;
}

ucs_status_t ucp_flow_join(ucp_flow_t *flow, uint64_t id, const ucp_wire_join_t *join)
{
    ucp_worker_t *worker = flow->link->iface->worker.worker;
    ucp_multilinks_t *all = ucp_multilinks(worker);
    ucp_peer_t *peer = ucp_peer_find(worker, flow->peer_id);
    bool opens = join->flags & UCP_JOIN_OPENS;

    if (!ucp_peer_wake(peer))
        return UCS_ERR_NO_MEMORY;

    ucp_multilink_t *known = peer != NULL ? ucp_multilink_find(peer, id) : NULL;
    if (known == NULL && (!opens || ucs_map_get(&all->ended, flow->peer_id, id) != NULL)) {
        flow->lane->ops->send(flow->link, UCP_WIRE_END, UINT64_MAX, NULL, 0);
        flow->status = UCS_ERR_NOT_CONNECTED;
        ucp_worker_defer_work(worker);
        return UCS_OK;
    }
    if (known == NULL) {
        if (open_for_peer(flow, worker, id) != UCS_OK)
            return UCS_ERR_NO_MEMORY;
    } else {
        flow->multi = known;
        flow->is_stripe = join->flags & UCP_JOIN_STRIPES;
        ucs_list_move(&flow->multi->flows, &flow->in_owner);
        ucp_multilink_review_soon(flow->multi);
    }
    flow->has_joined = flow->multi->lasting.has_heard = true;
    flow->multi->lasting.may_reopen |= opens && (join->flags & UCP_JOIN_IS_LATE);
    return ucp_multilink_acknowledge(flow->multi, join->received);
}

/* Closing */

void ucp_multilink_close(ucp_multilink_t *multi)
{
    ucp_conn_t *conn = multi->conn;
    ucp_multilinks_t *all = ucp_multilinks(conn->worker);

    /* The links end their reads and writes as they close, and those must find nothing to send by.
     */
    conn->multilink = NULL;
    conn->link = NULL;
    ucs_list_for_each_safe (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow->has_joined && flow->status == UCS_OK && !multi->peer_ended)
            flow->lane->ops->send(flow->link, UCP_WIRE_END, multi->replay.sent, NULL, 0);
        flow->link->is_abandoned = flow->link->is_stalled && flow->carried <= multi->replay.acked;
        close_flow(flow);
    }
    ucs_list_for_each_safe (block, &multi->early, ucp_block_t, link)
        free(block);
    ucp_replay_cleanup(&multi->replay, &all->spares);
    /* The id stays taken, or a late JOIN would have the peer's messages handled a second time. */
    if (multi->lasting.may_reopen && !multi->lasting.is_opener)
        ucs_map_put(&all->ended, multi->peer_id, multi->id, all);
    ucs_list_remove(&multi->in_timed);
    free(multi->failover);
    free(multi->stripes);
    free(multi);
}

void ucp_multilink_discard(ucp_multilink_t *multi)
{
    ucp_spares_t blocks = {0};

    ucp_replay_cleanup(&multi->replay, &blocks);
    ucp_spares_free(&blocks);
    free(multi->primary);
    free(multi->failover);
    free(multi);
}

/* Progress */

unsigned ucp_multilink_progress(ucp_multilink_t *multi)
{
    bool is_due = multi->is_due;

    multi->is_due = multi->stays_busy = multi->polls = false;
    if (!ucs_list_is_empty(&multi->early) && !ucp_multilink_take_early(multi))
        multi->stays_busy = multi->polls = true;
    if (multi->needs_review || (is_due && (multi->failover != NULL || multi->peer_ended)))
        ucp_failover_review(multi);
    if (multi->stripes != NULL && multi->conn->status == UCS_OK)
        ucp_stripes_progress(multi);
    return multi->conn->status == UCS_OK ? ucp_multilink_send_owed(multi, is_due) : 0;
}

static unsigned do_deferred_work(ucp_worker_t *worker)
{
    ucp_multilinks_t *all = ucp_multilinks(worker);

    ucs_list_for_each_safe (flow, &all->arriving, ucp_flow_t, in_owner) {
        if (flow->status != UCS_OK)
            close_flow(flow);
    }
    if (all->due_ns != 0 && all->due_ns <= ucs_now_ns())
        wake_those_due(worker, ucs_now_ns());
    else if (all->due_ns != 0)
        ucp_worker_set_alarm(worker, all->due_ns);
    return 0;
}

static void init_worker(ucp_worker_t *worker)
{
    ucp_multilinks_t *all = ucp_multilinks(worker);

    ucs_list_init_all(&all->arriving, &all->timed);
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucp_multilinks_t *all = ucp_multilinks(worker);

    ucs_list_for_each_safe (flow, &all->arriving, ucp_flow_t, in_owner)
        close_flow(flow);
    ucs_map_clear(&all->ended);
    ucp_spares_free(&all->spares);
}

const ucp_part_t ucp_multilink_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucp_multilinks_t)},
    .handlers = {[UCP_WIRE_ADDRESS] = address_handler},
    .worker_init = init_worker,
    .worker_cleanup = clean_up_worker,
    .do_deferred_work = do_deferred_work,
    .defers_to_any_thread = true,
};

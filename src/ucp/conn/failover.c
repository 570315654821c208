/*
 * Replacing a connection's primary flow, and moving back to the one that it started on.
 *
 * When the primary fails or falls silent, each end that notices dials every rail of every network
 * lane. It takes the first link that connects, says USE on it, and sends again what was not
 * acknowledged. If both ends do so at once, each has a working link, and the epochs then settle on
 * one. Only the end that opened the connection moves back.
 *
 * A rail that refuses shows that the peer has gone. One whose host takes the connection shows that
 * it lives, however long it is stopped. test/model/resume.pml is a model of this.
 */
#include <ucp/conn/multilink_state.h>

#include <inttypes.h>
#include <stdlib.h>

/* Between two rounds of dialling. */
#define ROUND_NS (250 * UCS_NS_PER_MS)

/* How often an attempt is looked at whose lane does not say when it has connected. */
#define LOOK_NS (20 * UCS_NS_PER_MS)

/* Where the rail that was in use refuses, the others have this long to show that the peer lives. */
#define REFUSAL_GRACE_NS (50 * UCS_NS_PER_MS)

/*
 * For another way, when the peer's host has hung up, the link has already had its timeout, or the
 * peer is behind NAT, where only its own dialling can show that it lives.
 */
#define SHORT_PATIENCE_NS (3 * UCS_NS_PER_S)

/* A link that is left over stays until the peer has had time to follow to the new one. */
#define PRUNE_NS (100 * UCS_NS_PER_MS)

/* The other end closes those of whose closing a silent rail has not let it hear. */
#define LATE_PRUNE_NS UCS_NS_PER_S

#define MIN_PROBE_NS UCS_NS_PER_S
#define MAX_PROBE_NS (8 * UCS_NS_PER_S)

typedef struct ucp_failover {
    /* Where the connection belongs */
    ucp_lane_t *home_lane;
    const char *home_netdev; /* NULL if any of that lane will do */
    uint64_t probe_ns;       /* when to dial it next */
    uint64_t probe_interval_ns;
    uint64_t traffic; /* the sum of both directions' positions, at the last probe */
    uint64_t switched_ns;
    bool awaits_peer; /* which has yet to follow, and may still be sending by the former primary */

    /* While the primary is not sound */
    uint64_t since_ns; /* 0 otherwise */
    uint64_t round_ns; /* of the last dialling */
    uint64_t refused_ns;
    bool was_refused;    /* by any rail; `refused_ns` is for the one that was in use */
    bool was_unanswered; /* some rail has failed otherwise, and the peer may live behind it */

    /* From the first failure until the peer answers on a new link */
    uint64_t began_ns; /* 0 otherwise */
    bool has_switched;
    const char *lost_netdev;
    ucs_status_t status;
    char why[UCT_MAX_WHY];
} failover_t;

static const char *netdev_of(const ucp_flow_t *flow)
{
    return flow->link->netdev != NULL ? flow->link->netdev : flow->lane->ops->name;
}

/* Fails the connection if there is no memory for it. */
static failover_t *state_of(ucp_multilink_t *multi)
{
    ucp_conn_t *conn = multi->conn;

    if (multi->failover != NULL)
        return multi->failover;
    if ((multi->failover = calloc(1, sizeof(failover_t))) == NULL) {
        ucp_conn_fail(conn, UCS_ERR_NO_MEMORY, "there is no memory left to replace its link");
        return NULL;
    }
    multi->failover->home_lane =
        conn->first_lane->ops->caps & UCT_CAP_RESUMABLE ? conn->first_lane : conn->lane;
    if (multi->failover->home_lane == conn->lane && conn->lane->ops->rails != NULL)
        multi->failover->home_netdev = netdev_of(multi->primary);
    return multi->failover;
}

void ucp_failover_note_failure(ucp_multilink_t *multi, ucs_status_t status, const char *why)
{
    failover_t *state = state_of(multi);

    if (state == NULL)
        return;
    if (state->began_ns == 0) {
        state->began_ns = ucs_now_ns();
        state->has_switched = false;
        state->lost_netdev = netdev_of(multi->primary);
    }
    state->status = status;
    snprintf(state->why, sizeof(state->why), "%s", why);
    multi->lasting.may_reopen = true;
}

bool ucp_failover_is_under_way(const ucp_multilink_t *multi)
{
    return multi->failover != NULL && multi->failover->began_ns != 0;
}

void ucp_failover_note_answer(ucp_multilink_t *multi)
{
    failover_t *state = multi->failover;

    if (state->awaits_peer)
        ucp_multilink_review_soon(multi);
    state->awaits_peer = false;
    if (state->began_ns == 0 || !state->has_switched)
        return;
    ucs_log(UCS_LOG_LEVEL_WARN,
            "the link to worker %016" PRIx64 " by %s failed (%s); went on by %s after %" PRIu64
            " ms",
            multi->peer_id, state->lost_netdev, state->why, netdev_of(multi->primary),
            (uint64_t)((state->switched_ns - state->began_ns) / UCS_NS_PER_MS));
    ucs_count(&multi->conn->worker->counters, UCS_COUNTER_FAILOVERS, 1);
    state->began_ns = 0;
}

/* Choosing */

static bool is_home(const failover_t *state, const ucp_flow_t *flow)
{
    return flow->lane == state->home_lane &&
           (state->home_netdev == NULL || state->home_netdev == netdev_of(flow));
}

bool ucp_failover_is_over(const ucp_multilink_t *multi)
{
    const failover_t *state = multi->failover;

    return state == NULL || (state->began_ns == 0 && state->since_ns == 0 && !state->awaits_peer &&
                             is_home(state, multi->primary));
}

static bool is_better(const failover_t *state, const ucp_flow_t *flow, const ucp_flow_t *other)
{
    if (flow->lane != other->lane)
        return flow->lane < other->lane;
    if (is_home(state, flow) != is_home(state, other))
        return is_home(state, flow);
    return flow->link->speed > other->link->speed;
}

/* Whether a flow could take the primary's place. An old one on a silent rail is silent too. */
static bool is_candidate(const ucp_multilink_t *multi, const ucp_flow_t *flow)
{
    const ucp_flow_t *primary = multi->primary;

    if (flow == primary || !ucp_flow_is_sound(flow))
        return false;
    if (!ucp_flow_is_troubled(primary))
        return multi->lasting.is_opener && !flow->is_stripe &&
               is_better(multi->failover, flow, primary);
    return !primary->link->is_stalled || netdev_of(flow) != netdev_of(primary) ||
           flow->began_ns >= multi->failover->since_ns;
}

static ucp_flow_t *best_candidate(ucp_multilink_t *multi)
{
    ucp_flow_t *best = NULL;

    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (is_candidate(multi, flow) && (best == NULL || is_better(multi->failover, flow, best)))
            best = flow;
    }
    return best;
}

static void switch_to(ucp_multilink_t *multi, ucp_flow_t *flow)
{
    uint64_t now = ucs_now_ns();
    failover_t *state = multi->failover;
    ucp_conn_t *conn = multi->conn;

    if (state->began_ns == 0)
        ucs_log(UCS_LOG_LEVEL_DIAG, "the connection to worker %016" PRIx64 " moves from %s to %s",
                multi->peer_id, netdev_of(multi->primary), netdev_of(flow));
    UCP_PARTS_CALL(conn->worker->context, conn_leaving_link, conn);
    ucp_multilink_take_primary(multi, flow);
    ucp_multilink_rewind(multi);
    multi->owes_ack = true;
    multi->owes_ask = multi->is_asking;
    /* Sends that await an ACK must have it ahead of any answer, which not every lane gives. */
    if (flow->lane->ops->gather == NULL &&
        (!ucs_list_is_empty(&conn->departing) || !ucs_list_is_empty(&multi->replay.awaited))) {
        multi->is_asking = false;
        ucp_multilink_ask(multi);
    }
    state->switched_ns = now;
    state->has_switched = state->awaits_peer = true;
    state->since_ns = 0;
    state->probe_interval_ns = MIN_PROBE_NS;
    state->probe_ns = now + MIN_PROBE_NS;
}

/* Dialling */

static bool is_dialling(const ucp_multilink_t *multi, const ucp_lane_t *lane, unsigned rail)
{
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow->lane == lane && flow->rail == rail && !flow->has_joined && !flow->is_stripe &&
            flow != multi->primary)
            return true;
    }
    return false;
}

/*
 * Another host may have one of the peer's addresses, or a firewall may refuse for it. So only a
 * refusal where the peer has been is final by itself.
 */
static void note_refusal(ucp_multilink_t *multi, const ucp_lane_t *lane, const char *netdev)
{
    failover_t *state = multi->failover;

    state->was_refused = true;
    if (state->refused_ns == 0 && (lane != multi->primary->lane || lane->ops->rails == NULL ||
                                   netdev == netdev_of(multi->primary)))
        state->refused_ns = ucs_now_ns();
}

/* Dials each rail of a lane that is not being dialled: all of them, or those of one netdev. */
static void dial_lane(ucp_multilink_t *multi, ucp_lane_t *lane, const uct_peer_t *peer,
                      const char *netdev)
{
    uct_rail_t rails[UCT_MAX_RAILS] = {0};
    size_t count = lane->ops->rails != NULL ? lane->ops->rails->list(lane->iface, peer, rails) : 1;

    for (size_t i = 0; i < count; i++) {
        ucs_status_t status;

        if ((netdev != NULL && rails[i].netdev != netdev) || is_dialling(multi, lane, rails[i].id))
            continue;

        ucp_flow_t *flow = ucp_flow_dial(multi, lane, peer, rails[i].id, &status);
        if (flow != NULL)
            flow->rail_netdev = rails[i].netdev;
        else if (status == UCS_ERR_CONNECTION_RESET)
            note_refusal(multi, lane, rails[i].netdev);
        else
            multi->failover->was_unanswered = true;
    }
}

static void dial(ucp_multilink_t *multi, bool only_home)
{
    const ucp_conn_t *conn = multi->conn;
    const failover_t *state = multi->failover;
    ucp_lane_t *lane;
    uct_peer_t peer;

    for (size_t next = 0;
         conn->address != NULL &&
         (lane = ucp_lane_choose(conn->worker, conn->address, next, &peer, NULL)) != NULL;
         next = lane->index + 1u) {
        if ((lane->ops->caps & UCT_CAP_RESUMABLE) && (!only_home || lane == state->home_lane))
            dial_lane(multi, lane, &peer, only_home ? state->home_netdev : NULL);
    }
}

/* Whether an attempt is under way that ends soon, or only if the peer's host stops answering. */
static bool has_hope(const ucp_multilink_t *multi)
{
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow != multi->primary && flow->lane->ops->rails != NULL)
            return true;
    }
    return false;
}

static uint64_t patience_ns(const ucp_multilink_t *multi)
{
    uint64_t timeout_ns = ucp_settings_of(multi)->keepalive_timeout_ns;

    return multi->primary->status == UCS_ERR_ENDPOINT_TIMEOUT ||
                   multi->primary->link->peer_hung_up || multi->lasting.is_behind_nat
               ? ucs_size_min(timeout_ns, SHORT_PATIENCE_NS)
               : timeout_ns;
}

static void give_up(ucp_multilink_t *multi, ucs_status_t status)
{
    /* A peer that has gone sends no late JOIN. */
    multi->lasting.may_reopen &= multi->failover->refused_ns == 0;
    ucp_conn_fail(multi->conn, status, multi->failover->why);
}

static bool seems_gone(const failover_t *state)
{
    return state->refused_ns != 0 || (state->was_refused && !state->was_unanswered);
}

/* For a primary that is not sound, and has no candidate to take its place. */
static void seek_link(ucp_multilink_t *multi, uint64_t now)
{
    failover_t *state = multi->failover;
    bool has_failed = multi->primary->status != UCS_OK;
    /* By the last round and not by the clock, since this process may have been away. */
    bool is_out_of_time = has_failed && state->round_ns >= state->since_ns &&
                          state->round_ns - state->since_ns >= patience_ns(multi);

    if (!is_out_of_time && !(has_failed && seems_gone(state)) &&
        now - state->round_ns >= ROUND_NS) {
        state->round_ns = now;
        state->refused_ns = 0;
        state->was_refused = state->was_unanswered = false;
        dial(multi, false);
    }
    if (has_failed && seems_gone(state) &&
        (!has_hope(multi) ||
         (state->refused_ns != 0 && ucs_now_ns() - state->refused_ns >= REFUSAL_GRACE_NS)))
        give_up(multi, UCS_ERR_CONNECTION_RESET);
    else if (is_out_of_time && !has_hope(multi))
        give_up(multi, state->status);
    else
        ucp_multilink_wake_in(multi, state->was_refused ? REFUSAL_GRACE_NS : ROUND_NS);
}

static void probe_home(ucp_multilink_t *multi, uint64_t now)
{
    failover_t *state = multi->failover;
    uint64_t traffic = multi->replay.sent + multi->received;

    if (now >= state->probe_ns) {
        if (traffic != state->traffic && state->probe_ns != 0)
            dial(multi, true);
        state->traffic = traffic;
        state->probe_interval_ns =
            ucs_size_clamp(state->probe_interval_ns + MIN_PROBE_NS / 2, MIN_PROBE_NS, MAX_PROBE_NS);
        state->probe_ns = now + state->probe_interval_ns;
    }
    ucp_multilink_wake_in(multi, state->probe_ns - now);
}

/* Closing flows */

static void drop_failed(ucp_multilink_t *multi)
{
    failover_t *state = multi->failover;

    ucs_list_for_each_safe (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow == multi->primary || !ucp_flow_is_troubled(flow))
            continue;
        if (state != NULL && state->since_ns != 0) {
            if (flow->link->is_connected)
                state->round_ns = 0;
            else if (flow->status == UCS_ERR_CONNECTION_RESET && flow->began_ns >= state->since_ns)
                note_refusal(multi, flow->lane, flow->rail_netdev);
            else
                state->was_unanswered = true;
        }
        ucp_flow_drop(flow);
    }
}

/* For a sound primary. Attempts that are still under way may yet prove better. */
static void drop_left_over(ucp_multilink_t *multi, uint64_t now)
{
    uint64_t delay_ns = multi->lasting.is_opener ? PRUNE_NS : LATE_PRUNE_NS;

    ucs_list_for_each_safe (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow == multi->primary || flow->is_stripe ||
            (flow->has_joined && multi->failover->awaits_peer))
            continue;
        if (!flow->link->is_connected && multi->lasting.is_opener &&
            !is_home(multi->failover, multi->primary))
            continue;
        if (!flow->has_joined ||
            now >= ucs_size_max(multi->failover->switched_ns, flow->began_ns) + delay_ns)
            ucp_flow_drop(flow);
        else
            ucp_multilink_wake_in(multi, delay_ns);
    }
}

/* The peer closes its links behind its last data, and nothing that they lose can be had again. */
static void end_with_peer(ucp_multilink_t *multi)
{
    if (multi->received < multi->end_at && ucp_peer_has_arriving_link(multi->conn)) {
        ucp_multilink_wake_in(multi, LOOK_NS);
        return;
    }
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (multi->received < multi->end_at && flow->has_joined && ucp_flow_is_sound(flow))
            return;
    }
    ucp_conn_fail(multi->conn, UCS_ERR_CONNECTION_RESET, "it closed the connection, or has ended");
}

static bool has_spare_flows(const ucp_multilink_t *multi)
{
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow != multi->primary && !flow->is_stripe)
            return true;
    }
    return false;
}

static void look_at_attempts_soon(ucp_multilink_t *multi)
{
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow != multi->primary && !flow->link->is_connected && flow->lane->ops->rails == NULL)
            ucp_multilink_wake_in(multi, LOOK_NS);
    }
}

static void note_trouble(ucp_multilink_t *multi, uint64_t now)
{
    failover_t *state = multi->failover;

    if (!ucp_flow_is_troubled(multi->primary)) {
        if (!state->has_switched)
            state->began_ns = 0; /* it was silent for a while, and no more */
        state->since_ns = 0;
    } else if (state->since_ns == 0) {
        if (multi->primary->status == UCS_OK)
            ucp_failover_note_failure(multi, UCS_ERR_ENDPOINT_TIMEOUT, "its host does not answer");
        state->since_ns = now;
        state->round_ns = state->refused_ns = 0;
        state->was_refused = state->was_unanswered = false;
    }
}

void ucp_failover_review(ucp_multilink_t *multi)
{
    const ucp_conn_t *conn = multi->conn;
    uint64_t now = ucs_now_ns();

    multi->needs_review = false;
    if (multi->peer_ended) {
        end_with_peer(multi);
        return;
    }
    drop_failed(multi);
    if (multi->failover == NULL && !ucp_flow_is_troubled(multi->primary) &&
        multi->requested == NULL && !has_spare_flows(multi) && conn->first_lane == conn->lane)
        return;
    if (conn->status != UCS_OK || state_of(multi) == NULL)
        return;

    note_trouble(multi, now);
    if (multi->requested != NULL && multi->requested != multi->primary) {
        if (multi->peer_failed_over && multi->failover->began_ns == 0)
            ucp_failover_note_failure(multi, UCS_ERR_CONNECTION_RESET, "at its other end");
        switch_to(multi, multi->requested);
        multi->owes_use = false;
        ucp_failover_note_answer(multi);
    }
    multi->requested = NULL;

    ucp_flow_t *best = best_candidate(multi);
    if (best != NULL) {
        switch_to(multi, best);
        multi->epoch++;
        multi->owes_use = true;
    }
    if (ucp_flow_is_troubled(multi->primary)) {
        seek_link(multi, now);
    } else {
        drop_failed(multi);
        drop_left_over(multi, now);
        if (multi->lasting.is_opener && !is_home(multi->failover, multi->primary))
            probe_home(multi, now);
    }
    look_at_attempts_soon(multi);
}

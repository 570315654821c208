/*
 * Spreading long transfers over several flows: one on each rail, and more where that proves faster.
 *
 * Each piece goes to the flow that would deliver it first, judged by what that still holds and by
 * its measured rate. So unequal rails need no weights. Where the judgement proves wrong, the piece
 * is sent again by a quicker flow, so a slow rail cannot hold a transfer up.
 *
 * Each end stripes onto flows that it has dialled, and closes them when it has fallen quiet.
 */
#include <ucp/conn/multilink_state.h>

#include <stdlib.h>

#define MAX_FLOWS 16

/* The quickest flow takes the longest pieces, and the others what takes them as long. */
#define MAX_PIECE (256 * UCS_KIB)
#define MIN_PIECE (16 * UCS_KIB)
#define MAX_PIECE_S 0.002

/* A flow that is this many times slower than another adds less than its reordering costs. */
#define MAX_DISPARITY 32

/* Until a flow is measured, it is taken to be slow, and trusted with little. */
#define FIRST_RATE 1e9
#define NEWCOMER_SHARE 0.125
#define MAX_UNMEASURED (256 * UCS_KIB)

/* A sample spans several of the bursts in which acknowledgements come. */
#define MIN_SAMPLE_NS (4 * UCS_NS_PER_MS)
#define MAX_SAMPLE_NS (32 * UCS_NS_PER_MS)
#define SAMPLE_BYTES (128 * UCS_KIB)
#define SAMPLE_WEIGHT 0.3

/* How often pieces in flight are looked at: by a worker that polls, and by one that sleeps. */
#define LOOK_NS (500 * UCS_NS_PER_US)
#define WAKE_NS (4 * UCS_NS_PER_MS)

/*
 * A flow is given what it can send in this time, which outlasts a sleep. If none has moved for
 * longer, the sockets are filled instead: their room then wakes the worker, and no timer has to.
 */
#define AHEAD_NS (2 * WAKE_NS)
#define STALLED_NS (16 * WAKE_NS)

/* A flow that is about to run dry sends a piece again if that would bring it this much sooner. */
#define RESCUE_FACTOR 1.5
#define RESCUE_MARGIN_S 0.004

/* The flows on each rail are doubled on trial, and stay if the total rate rises by this much. */
#define TRIAL_NS (40 * UCS_NS_PER_MS)
#define TRIAL_GAIN 1.15
#define MIN_REST_NS UCS_NS_PER_S
#define MAX_REST_NS (32 * UCS_NS_PER_S)

#define REDIAL_NS (2 * UCS_NS_PER_S)

typedef enum {
    AT_REST,
    SETTLING, /* flows have been added, and are filling up */
    ON_TRIAL
} phase_t;

typedef struct ucp_stripes {
    unsigned per_rail;
    unsigned rail_count;
    uint64_t used_ns;  /* when a flow was last chosen */
    uint64_t moved_ns; /* when one was last seen to deliver, or to have nothing to */
    uint64_t looked_ns;
    uint64_t dial_ns; /* when to dial the flows that are missing */

    /* The present lap, counted only while some flow had work */
    uint64_t measured_ns;
    uint64_t lap_ns;
    uint64_t lap_bytes;
    bool had_work;
    bool was_held_up; /* by the flows, and not by the sender */

    phase_t phase;
    double rate_before; /* the trial */
    uint64_t rest_ns;
    uint64_t rests_until_ns;
} stripes_t;

static bool is_in_use(const ucp_multilink_t *multi, const ucp_flow_t *flow)
{
    return (flow == multi->primary || flow->is_own_stripe) && flow->status == UCS_OK &&
           flow->link->is_connected && flow->lane == multi->primary->lane;
}

static const char *rail_of(const ucp_flow_t *flow)
{
    return flow->rail_netdev != NULL ? flow->rail_netdev : flow->link->netdev;
}

static size_t backlog_of(const ucp_flow_t *flow)
{
    return flow->link->taken - flow->gauge.delivered;
}

/* Measuring */

/* Returns how many more bytes the flow has delivered. */
static uint64_t measure(ucp_flow_t *flow, uint64_t now)
{
    ucp_gauge_t *gauge = &flow->gauge;
    uint64_t taken = flow->link->taken;
    uint64_t before = gauge->delivered;
    bool was_idle = before == taken || gauge->sampled_ns == 0;

    if (before != taken)
        gauge->delivered = ucs_size_max(
            before, taken - ucs_size_min(flow->lane->ops->rails->undelivered(flow->link), taken));
    if (was_idle) {
        *gauge =
            (ucp_gauge_t){gauge->rate, now, gauge->delivered, gauge->delivered, gauge->is_measured};
        return 0;
    }

    uint64_t elapsed = now - gauge->sampled_ns;
    uint64_t bytes = gauge->delivered - gauge->sampled;
    double sample = 1e9 * (double)bytes / (double)(elapsed + 1);

    if (gauge->delivered == taken) {
        /* It has run dry, so it may be quicker still. */
        if (sample > gauge->rate && bytes >= MIN_PIECE)
            gauge->rate = ucs_size_min((size_t)sample, 2 * (size_t)gauge->rate);
    } else if (elapsed >= (bytes >= SAMPLE_BYTES ? MIN_SAMPLE_NS : MAX_SAMPLE_NS)) {
        gauge->rate += (sample + 1 - gauge->rate) * (gauge->is_measured ? SAMPLE_WEIGHT : 1);
        gauge->is_measured = true;
        gauge->sampled_ns = now;
        gauge->sampled = gauge->delivered;
    }
    return gauge->delivered - before;
}

/* Its rate, or less if it has delivered too little since its last sample for that to be true. */
static double rate_of(const ucp_flow_t *flow, uint64_t now)
{
    const ucp_gauge_t *gauge = &flow->gauge;
    double most = 1e9 * (double)(gauge->delivered - gauge->sampled + SAMPLE_BYTES) /
                  (double)(now - gauge->sampled_ns + 1);

    return most < gauge->rate ? most : gauge->rate;
}

/* A flow on a rail that has been measured is like the others there. */
static double first_rate(const ucp_multilink_t *multi, const ucp_flow_t *newcomer, double best)
{
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow->gauge.is_measured && rail_of(flow) == rail_of(newcomer))
            return flow->gauge.rate;
    }
    return best > 0 ? best * NEWCOMER_SHARE : FIRST_RATE;
}

/* Returns the rate of the quickest flow. */
static double measure_all(ucp_multilink_t *multi, uint64_t now)
{
    stripes_t *stripes = multi->stripes;
    uint64_t bytes = stripes->lap_bytes;
    double best = 0;

    if (stripes->had_work)
        stripes->lap_ns += now - stripes->measured_ns;
    stripes->measured_ns = now;
    stripes->had_work = false;
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (!is_in_use(multi, flow))
            continue;
        stripes->lap_bytes += measure(flow, now);
        stripes->had_work |= backlog_of(flow) > 0;
        if (flow->gauge.rate == 0)
            flow->gauge.rate = first_rate(multi, flow, best);
        if (rate_of(flow, now) > best)
            best = rate_of(flow, now);
    }
    if (stripes->lap_bytes != bytes || !stripes->had_work || stripes->moved_ns == 0)
        stripes->moved_ns = now;
    return best;
}

/* Choosing */

static size_t piece_for(const ucp_flow_t *flow, double best, uint64_t now)
{
    double seconds = (double)MAX_PIECE / best;
    size_t length = (size_t)(rate_of(flow, now) * (seconds < MAX_PIECE_S ? seconds : MAX_PIECE_S));

    return ucs_round_down(ucs_size_clamp(length, MIN_PIECE, MAX_PIECE), 4 * UCS_KIB);
}

static bool takes_pieces(const ucp_multilink_t *multi, const ucp_flow_t *flow)
{
    return is_in_use(multi, flow) && !flow->is_leaving &&
           (flow->gauge.is_measured || backlog_of(flow) < MAX_UNMEASURED);
}

/* What a flow is given cannot be taken back, so the choice is put off until it needs more. */
static bool has_enough(const ucp_flow_t *flow, uint64_t now)
{
    double enough = rate_of(flow, now) * AHEAD_NS / UCS_NS_PER_S;

    return (double)backlog_of(flow) > enough &&
           (double)flow->lane->ops->rails->unsent(flow->link) > enough;
}

ucp_flow_t *ucp_stripes_choose(ucp_multilink_t *multi, size_t *length)
{
    uint64_t now = ucs_now_ns();
    ucp_flow_t *chosen = NULL;
    double soonest = 0;

    if (multi->primary->lane->ops->rails == NULL || !multi->primary->link->is_connected ||
        (multi->stripes == NULL && (multi->stripes = calloc(1, sizeof(stripes_t))) == NULL))
        return multi->primary;
    multi->stripes->used_ns = now;

    double best = measure_all(multi, now);
    bool has_choice = multi->flows.next != multi->flows.previous;
    bool may_wait = has_choice && now - multi->stripes->moved_ns < STALLED_NS;

    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (!takes_pieces(multi, flow) || rate_of(flow, now) * MAX_DISPARITY < best ||
            (may_wait && has_enough(flow, now)))
            continue;

        double arrival =
            (double)(backlog_of(flow) + piece_for(flow, best, now)) / rate_of(flow, now);
        if (chosen == NULL || arrival < soonest) {
            chosen = flow;
            soonest = arrival;
        }
    }
    if (chosen != NULL && has_choice)
        *length = ucs_size_min(*length, piece_for(chosen, best, now));
    return chosen;
}

/* Has the first piece sent again that another flow would bring much sooner. */
static void rescue(ucp_multilink_t *multi, uint64_t now)
{
    ucs_list_for_each (piece, &multi->replay.borrowed, ucp_borrowed_t, in_borrowed) {
        const ucp_flow_t *slow = piece->flow;

        if (slow == NULL || !is_in_use(multi, slow) || piece->taken <= slow->gauge.delivered)
            continue;

        double due = (double)(piece->taken - slow->gauge.delivered) / rate_of(slow, now);
        ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
            if (flow == slow || !takes_pieces(multi, flow) ||
                (double)backlog_of(flow) > RESCUE_MARGIN_S * rate_of(flow, now) ||
                due < RESCUE_MARGIN_S + RESCUE_FACTOR *
                                            (double)(backlog_of(flow) + piece->body.length) /
                                            rate_of(flow, now))
                continue;
            piece->flow = NULL;
            multi->resend_from = piece->position;
            multi->resend_until = piece->position + piece->body.length;
            multi->resend_by = flow;
            multi->limit = 0;
            multi->stripes->looked_ns = 0;
            return;
        }
    }
}

/* Having the right flows */

/* Dials what a rail lacks of its flows, or lets go of those that it has too many. */
static void staff_rail(ucp_multilink_t *multi, const uct_peer_t *peer, const uct_rail_t *rail)
{
    unsigned count = rail_of(multi->primary) == rail->netdev;
    ucs_status_t status;

    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow->is_own_stripe && !flow->is_leaving && rail_of(flow) == rail->netdev)
            flow->is_leaving = ++count > multi->stripes->per_rail;
    }
    for (ucp_flow_t *flow;
         count < multi->stripes->per_rail &&
         (flow = ucp_flow_dial(multi, multi->primary->lane, peer, rail->id, &status)) != NULL;
         count++) {
        flow->is_stripe = flow->is_own_stripe = true;
        flow->rail_netdev = rail->netdev;
    }
}

/* Whether rails[index] is the first by its netdev, and not stated to be far slower than the best.
 */
static bool is_worth_a_flow(const uct_rail_t *rails, size_t index)
{
    for (size_t i = 0; i < index; i++) {
        if (rails[i].netdev == rails[index].netdev)
            return false;
    }
    return rails[index].netdev != NULL &&
           rails[index].speed + 4 * ucs_log2(MAX_DISPARITY) >= rails[0].speed;
}

static void staff(ucp_multilink_t *multi, uint64_t now)
{
    ucp_conn_t *conn = multi->conn;
    stripes_t *stripes = multi->stripes;
    size_t others = ucs_size_max(ucp_settings_of(multi)->max_rndv_rails, 1) - 1;
    uct_rail_t rails[UCT_MAX_RAILS];
    uct_peer_t peer;

    stripes->dial_ns = now + REDIAL_NS;
    stripes->per_rail = ucs_size_max(stripes->per_rail, 1);
    stripes->rail_count = 0;
    if (conn->address == NULL ||
        ucp_lane_choose(conn->worker, conn->address, conn->lane->index, &peer, NULL) != conn->lane)
        return;
    multi->lasting.is_one_path = peer.same_network;

    size_t count = conn->lane->ops->rails->list(conn->lane->iface, &peer, rails);
    for (size_t i = 0; i < count; i++) {
        bool is_other = rails[i].netdev != rail_of(multi->primary);

        if (!is_worth_a_flow(rails, i) || (is_other && others == 0))
            continue;
        others -= is_other;
        stripes->rail_count++;
        staff_rail(multi, &peer, &rails[i]);
    }
    /* A flow that was left out as too slow gets another chance. */
    ucs_list_for_each (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (flow->is_own_stripe && flow->gauge.is_measured && backlog_of(flow) == 0 &&
            flow->carried <= multi->replay.acked)
            flow->gauge = (ucp_gauge_t){.delivered = flow->gauge.delivered};
    }
}

static bool may_double(const ucp_multilink_t *multi)
{
    const stripes_t *stripes = multi->stripes;

    return stripes->was_held_up && 2 * stripes->per_rail * stripes->rail_count <= MAX_FLOWS &&
           2 * (size_t)stripes->per_rail <= ucp_settings_of(multi)->tcp_max_flows;
}

static void end_lap(ucp_multilink_t *multi, uint64_t now)
{
    stripes_t *stripes = multi->stripes;
    double rate = (double)stripes->lap_bytes / (double)stripes->lap_ns;

    if (stripes->phase == SETTLING) {
        stripes->phase = ON_TRIAL;
    } else if (stripes->phase == ON_TRIAL && rate < TRIAL_GAIN * stripes->rate_before) {
        stripes->phase = AT_REST;
        stripes->per_rail /= 2;
        stripes->dial_ns = now;
        stripes->rest_ns = ucs_size_clamp(2 * stripes->rest_ns, MIN_REST_NS, MAX_REST_NS);
        stripes->rests_until_ns = now + stripes->rest_ns;
    } else if (now >= stripes->rests_until_ns && stripes->rate_before > 0 && may_double(multi)) {
        stripes->phase = SETTLING;
        stripes->per_rail *= 2;
        stripes->dial_ns = now;
        stripes->rate_before = rate;
    } else {
        stripes->phase = AT_REST;
        stripes->rate_before = rate;
    }
    stripes->lap_ns = stripes->lap_bytes = 0;
    stripes->was_held_up = false;
}

/* Closes the stripes that are leaving and have delivered all. True if no stripe is left. */
static bool drop_leavers(ucp_multilink_t *multi, bool all_leave)
{
    bool is_none_left = true;

    ucs_list_for_each_safe (flow, &multi->flows, ucp_flow_t, in_owner) {
        if (!flow->is_own_stripe)
            continue;
        if ((all_leave || flow->is_leaving) && flow->carried <= multi->replay.acked &&
            multi->resend_by != flow)
            ucp_flow_drop(flow);
        else
            is_none_left = false;
    }
    return is_none_left;
}

static void wind_down(ucp_multilink_t *multi)
{
    if (!drop_leavers(multi, true)) {
        ucp_multilink_ask(multi);
        ucp_multilink_wake_in(multi, UCP_QUIET_NS);
        return;
    }
    multi->primary->gauge = (ucp_gauge_t){0};
    free(multi->stripes);
    multi->stripes = NULL;
}

void ucp_stripes_progress(ucp_multilink_t *multi)
{
    stripes_t *stripes = multi->stripes;
    uint64_t now = ucs_now_ns();
    bool can_stripe = multi->primary->lane->ops->rails != NULL && !multi->lasting.is_one_path;

    stripes->was_held_up |= multi->was_refused;
    if (can_stripe && now - stripes->looked_ns >= LOOK_NS) {
        stripes->looked_ns = now;
        measure_all(multi, now);
        if (stripes->lap_ns >= TRIAL_NS && stripes->lap_bytes >= 4 * SAMPLE_BYTES)
            end_lap(multi, now);
        if (now >= stripes->dial_ns && now - stripes->used_ns < UCP_QUIET_NS)
            staff(multi, now);
        if (multi->resend_by == NULL)
            rescue(multi, now);
        drop_leavers(multi, false);
    }
    if (!can_stripe || now - stripes->used_ns >= UCP_QUIET_NS) {
        wind_down(multi);
    } else if (stripes->had_work || stripes->used_ns >= stripes->looked_ns) {
        multi->stays_busy = true;
        ucp_multilink_wake_in(multi, ucs_size_max(WAKE_NS, (now - stripes->moved_ns) / 2));
    } else {
        ucp_multilink_wake_in(multi, UCP_QUIET_NS);
    }
}

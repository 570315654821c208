/* What the files behind multilink.h share. */
#ifndef UCP_CONN_MULTILINK_STATE_H
#define UCP_CONN_MULTILINK_STATE_H

#include <ucp/conn/multilink.h>

/* A connection that has sent nothing for this long gives back its memory and its further links. */
#define UCP_QUIET_NS UCS_NS_PER_S

/* A worker's. */
typedef struct {
    ucs_map_t ended;     /* the peers and ids of those that a late JOIN must not open again */
    ucs_list_t arriving; /* flows that have yet to say JOIN */
    ucs_list_t timed;    /* multilinks that have a `due_ns` */
    uint64_t due_ns;     /* when the worker's alarm is wanted next; 0 for never */
    ucp_spares_t spares;
} ucp_multilinks_t;

static inline ucp_multilinks_t *ucp_multilinks(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_MULTILINK];
}

static inline ucp_spares_t *ucp_spares_of(const ucp_multilink_t *multi)
{
    return &ucp_multilinks(multi->conn->worker)->spares;
}

static inline const ucs_settings_t *ucp_settings_of(const ucp_multilink_t *multi)
{
    return &multi->conn->worker->context->settings;
}

static inline bool ucp_flow_is_troubled(const ucp_flow_t *flow)
{
    return flow->status != UCS_OK || flow->link->is_stalled;
}

/* Whether a flow can be expected to deliver what it is given now. */
static inline bool ucp_flow_is_sound(const ucp_flow_t *flow)
{
    return flow->link->is_connected && !ucp_flow_is_troubled(flow);
}

/* Has progress look at the flows and at what is owed, and makes sends take the long way. */
static inline void ucp_multilink_attend(ucp_multilink_t *multi)
{
    multi->limit = 0;
    multi->polls = true;
    ucp_conn_mark_busy(multi->conn);
}

static inline void ucp_multilink_review_soon(ucp_multilink_t *multi)
{
    multi->needs_review = true;
    ucp_multilink_attend(multi);
}

/* multilink.c */

/* Has progress run with `is_due` after this long, or sooner. Never call it from a link's event. */
void ucp_multilink_wake_in(ucp_multilink_t *multi, uint64_t delay_ns);

/* Gives a connection a multilink, whose one flow is its link. False for want of memory. */
bool ucp_multilink_attach(ucp_conn_t *conn, uint64_t id);

/* Adds the opener's first message: its worker's address, by which the peer can dial too. */
bool ucp_multilink_add_address(ucp_multilink_t *multi);

/* Frees a multilink that has one flow and nothing under way, and leaves the link open. */
void ucp_multilink_discard(ucp_multilink_t *multi);

/* The one with an id among a peer's connections, or NULL. */
ucp_multilink_t *ucp_multilink_find(const ucp_peer_t *peer, uint64_t id);

/* Dials another flow: on a rail, or as its lane likes if that has none. NULL with *status. */
ucp_flow_t *ucp_flow_dial(ucp_multilink_t *multi, ucp_lane_t *lane, const uct_peer_t *peer,
                          unsigned rail, ucs_status_t *status);

/* Closes a flow that is not the primary. What it may have lost is sent again. */
void ucp_flow_drop(ucp_flow_t *flow);

/* Makes a flow's link the one that the connection sends by. */
void ucp_multilink_take_primary(ucp_multilink_t *multi, ucp_flow_t *flow);

/* Handles the first message of a flow that a peer has dialled. */
ucs_status_t ucp_flow_join(ucp_flow_t *flow, uint64_t id, const ucp_wire_join_t *join);

/* multilink_send.c */

/* Has all that is not acknowledged sent again, by the primary. */
void ucp_multilink_rewind(ucp_multilink_t *multi);

/* Has the peer asked to acknowledge all that is sent, unless an answer is already due. */
void ucp_multilink_ask(ucp_multilink_t *multi);

/* Takes the peer's word that it has handled all before a position. */
ucs_status_t ucp_multilink_acknowledge(ucp_multilink_t *multi, uint64_t position);

/* The sending side's part of progress. */
unsigned ucp_multilink_send_owed(ucp_multilink_t *multi, bool is_due);

/* multilink_receive.c */

extern const uct_link_events_t ucp_flow_events;

/* Hands on the early messages whose turn has come. False if one has to be tried again. */
bool ucp_multilink_take_early(ucp_multilink_t *multi);

/* failover.c */

/* Notes why the primary has failed. Safe in a link's event. */
void ucp_failover_note_failure(ucp_multilink_t *multi, ucs_status_t status, const char *why);

/* Whether the primary has failed, and the peer has yet to answer on another. */
bool ucp_failover_is_under_way(const ucp_multilink_t *multi);

/* The peer has spoken of the connection's state, so any failover before that has worked. */
void ucp_failover_note_answer(ucp_multilink_t *multi);

/* Whether both ends use the link that they should, so that `failover` holds nothing of use. */
bool ucp_failover_is_over(const ucp_multilink_t *multi);

/* Drops flows that have failed, dials, changes the primary, or fails the connection. */
void ucp_failover_review(ucp_multilink_t *multi);

/* stripe.c */

/* The flow for the next piece of a long transfer, whose length it may lower. NULL: not now. */
ucp_flow_t *ucp_stripes_choose(ucp_multilink_t *multi, size_t *length);

void ucp_stripes_progress(ucp_multilink_t *multi);

#endif

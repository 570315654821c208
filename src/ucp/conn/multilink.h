/*
 * A connection over a network has any number of links, and outlives each of them.
 *
 * What it sends is one stream of positions (replay.h), of which any link may carry any part. The
 * receiver hands messages on in the order of their positions, keeps those that come early, and
 * drops those that it has had. So sending something again is always safe, and all else follows from
 * that:
 *
 *   failover.c   finds another link when one fails, and sends again what was not acknowledged
 *   stripe.c     spreads long transfers over further links
 *
 * A flow is a link as part of a connection. Each end sends by one, the primary, unless it stripes.
 * These notices take no position, and concern the flow that they come by:
 *
 *   JOIN   word: the receiver's id for the connection. body: ucp_wire_join_t. The dialler's first
 *   USE    word: an epoch. This is now the sender's primary. The receiver follows if the epoch is
 *          higher than its own, or equal and from the end that opened the connection. body: one
 *          byte if the former primary has failed, or else none
 *   SEEK   word: the position of the next message. Without it, each follows the one before
 *   SKIP   word: a number of positions whose data nobody wants any more
 *   PART   word: that of a message which is too long for this link. body: ucp_wire_part_t, bytes
 *   ACK    word: the position up to which the sender has handled all. body: none; or the
 *          receiver's id for another connection between the two, which it then concerns
 *   ASK    word: a position. The receiver says ACK once it has handled all up to there
 *   END    word: the sender's last position; it has closed. All ones if it knows no such id
 *
 * An ACK goes ahead of other messages, and otherwise only when asked for. A socket that gets one
 * after its process has ended is reset, and loses what it had yet to send.
 *
 * With UCS_WIRE_INLINE_ACK, a message's type may stand in for the ACK ahead of it. Its bits above
 * UCT_TYPE_BITS then say by how much that would exceed the last ACK on its flow.
 */
#ifndef UCP_CONN_MULTILINK_H
#define UCP_CONN_MULTILINK_H

#include <ucp/conn/conn.h>
#include <ucp/conn/replay.h>

/* From here a body is borrowed, since copying it would slow a stream down. */
#define UCP_MIN_BORROWED (16 * UCS_KIB)

enum {
    UCP_JOIN_OPENS = 1 << 0,   /* the sender opened the connection, and has heard nothing on it */
    UCP_JOIN_IS_LATE = 1 << 1, /* this is not the connection's first link */
    UCP_JOIN_STRIPES = 1 << 2  /* the sender stripes onto it, and will close it */
};

typedef struct {
    uint64_t received; /* as in ACK */
    uint64_t flags;
} ucp_wire_join_t;

typedef struct {
    uint32_t type;
    uint32_t length; /* of the whole body */
} ucp_wire_part_t;

/* How quickly a flow delivers, while its connection stripes. */
typedef struct {
    double rate; /* in bytes a second; 0 until it is first used */
    uint64_t sampled_ns;
    uint64_t sampled;   /* `delivered`, then */
    uint64_t delivered; /* of its link's `taken` */
    bool is_measured;
} ucp_gauge_t;

typedef struct ucp_flow {
    uct_link_t *link;
    ucp_multilink_t *multi; /* NULL until the peer's JOIN */
    uint64_t next_out;      /* the positions of the next messages, unless a SEEK comes first */
    uint64_t next_in;
    uint64_t acked_in;    /* by the last ACK that came by it */
    uint64_t skipped_out; /* the sums of its SEEKs, so that these less those are its traffic */
    uint64_t skipped_in;
    uint64_t carried;     /* the position behind the last that it was given */
    ucp_block_t *landing; /* a message that is coming in pieces, and cannot be handed on so */
    uint32_t landed;      /* how much of it has come */
    uint32_t parted;      /* how much of the message at `next_out` has gone in PARTs */
    ucp_lane_t *lane;
    uint64_t peer_id;
    uint64_t began_ns;
    ucs_list_t in_owner; /* among its connection's flows, or its worker's that are arriving */
    ucp_gauge_t gauge;
    const char *rail_netdev; /* this and the next: of the rail that it was dialled on, if any */
    unsigned rail;
    ucs_status_t status;
    bool has_joined; /* JOIN has been said, or heard */
    bool is_stripe;
    bool is_own_stripe; /* this end dialled it, stripes onto it, and will close it */
    bool is_leaving;    /* a stripe that takes no more, and is closed once all is acknowledged */
} ucp_flow_t;

/* The flags of a multilink that outlast dormancy. */
typedef struct {
    bool is_opener : 1;
    bool is_behind_nat : 1; /* the peer, so that dialling it may never show whether it lives */
    bool has_heard : 1;     /* anything from the peer */
    bool was_answered : 1;  /* by an ACK */
    bool may_reopen : 1;    /* a JOIN that would open it again may still be on its way */
    bool is_one_path : 1;   /* so there is nothing to stripe over */
} ucp_multilink_lasting_t;

struct ucp_multilink {
    ucp_flow_t
        *primary;      /* its link is the connection's, and stays so after failing until replaced */
    uint64_t limit;    /* a send that starts below this position needs no preparing */
    uint64_t received; /* all before it has been handed on */
    uint64_t told;     /* the peer, by ACK */
    uint64_t told_across;    /* by an ACK on another connection */
    uint64_t watch_at;       /* from here on, a message needs more than to be handed on */
    uint32_t max_inline_ack; /* that the primary can carry; 0 if none */
    ucp_replay_t replay;
    void *reserved; /* this and the next: until the commit */
    ucp_flow_t *reserved_on;
    uint64_t departed; /* sends up to here are complete */
    uint64_t counted;  /* the `departed` of the primary's link, when that was worked out */
    uint64_t asked;    /* in our last ASK */
    uint64_t held_at;  /* `departed`, when the kernel was last found to hold sends back */
    uint64_t held_ns;  /* since when it has been that */
    uint64_t wanted;   /* by the peer's last ASK, until it is answered; else UINT64_MAX */
    uint64_t visited;  /* `sent`, at the last progress */
    uint64_t idle_at;  /* `sent`, when the timer was last looked at */
    uint64_t end_at;   /* from the peer's END */
    uint64_t resend_from;
    uint64_t resend_until;
    ucp_flow_t *resend_by;
    ucp_flow_t *requested; /* by the peer's USE, until the next review */
    ucp_conn_t *conn;
    uint64_t id; /* the peer's is the same with its lowest bit flipped */
    uint64_t peer_id;
    uint64_t epoch;
    ucs_list_t flows;
    ucs_list_t early; /* blocks with the messages that came ahead of their turn, by position */
    size_t early_bytes;
    struct ucp_failover *failover; /* NULL until it is first needed, like the next */
    struct ucp_stripes *stripes;
    uint64_t due_ns;
    ucs_list_t in_timed;
    ucp_multilink_lasting_t lasting;
    bool peer_failed_over; /* its USE for `requested` says so, and we had not ourselves */
    bool is_asking;
    bool owes_ask;
    bool owes_ack;
    bool owes_use;
    bool was_refused; /* its last send */
    bool needs_review;
    bool is_due; /* its timer has expired */
    bool peer_ended;
    bool stays_busy; /* these two: after progress, whether it wants another, and at once */
    bool polls;
};

/* multilink.c */

extern const ucp_part_t ucp_multilink_part;

/* Whether a link would be a flow. */
static inline bool ucp_link_is_resumable(const uct_link_t *link)
{
    return (link->iface->transport->ops.caps & UCT_CAP_RESUMABLE) &&
           uct_link_has_feature(link, UCS_WIRE_MULTILINK);
}

/* Makes the link that a connection has just dialled its first flow. False for want of memory. */
bool ucp_multilink_open(ucp_conn_t *conn);

/* Keeps a link that a peer has opened until it says JOIN. Returns its owner, or NULL. */
void *ucp_multilink_accept(ucp_worker_t *worker, uct_link_t *link, uint64_t peer_id);

/* Whether such a link from a peer has yet to say it. */
bool ucp_multilink_is_accepting(ucp_worker_t *worker, uint64_t peer_id);

/* Closes all links behind what they have taken, and frees the multilink. */
void ucp_multilink_close(ucp_multilink_t *multi);

/* Does what is due, and sets `stays_busy` and `polls`. Returns how many things happened. */
unsigned ucp_multilink_progress(ucp_multilink_t *multi);

/* Whether it has work that no event will announce, so that its worker must not sleep. */
static inline bool ucp_multilink_polls(const ucp_multilink_t *multi)
{
    return multi->polls || multi->needs_review || multi->is_due;
}

/* multilink_send.c. The first three stand in for the transport's, on the connection's link. */

bool ucp_multilink_send(uct_link_t *link, unsigned type, uint64_t word, const void *body,
                        size_t length);
void *ucp_multilink_reserve(uct_link_t *link, size_t *length);
void ucp_multilink_commit(uct_link_t *link, unsigned type, uint64_t word, size_t length);

/* As reserve(), on a lane that gathers, for a piece of a transfer of `total` bytes. */
void *ucp_multilink_reserve_piece(ucp_multilink_t *multi, unsigned type, size_t *length,
                                  size_t total);

/*
 * Sends a body from where it lies, and borrows it; or returns false: not now. Needs a lane that
 * gathers. It may lower the length of a DATA, of which the transfer has `total` bytes in all.
 */
bool ucp_multilink_send_body(ucp_multilink_t *multi, unsigned type, uint64_t word, ucp_body_t *body,
                             size_t total);

/* Gives an owner its bodies back. `are_void` says that the peer has no more use for them. */
void ucp_multilink_release(ucp_multilink_t *multi, const void *owner, bool are_void);

/* Whether the peer has acknowledged everything, so that closing loses nothing. If not, asks it. */
bool ucp_multilink_is_settled(ucp_multilink_t *multi);

/* multilink_depart.c */

/* Brings `departed` up to date. */
void ucp_multilink_count_departures(ucp_multilink_t *multi);

/* The position up to which sends are complete. */
static inline uint64_t ucp_multilink_departed(ucp_multilink_t *multi)
{
    const uct_link_t *link = multi->primary->link;

    /* A link that does not gather counts nothing. */
    if (link->departed != multi->counted || link->taken == 0)
        ucp_multilink_count_departures(multi);
    return multi->departed;
}

/* As the transport's is_flushed(), for all flows. */
bool ucp_multilink_flush(ucp_multilink_t *multi);

#endif

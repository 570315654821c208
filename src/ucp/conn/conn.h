/*
 * A connection: a link to another worker, and all that waits on it. Every endpoint to that peer
 * shares it. It is opened at first use, or adopted if the peer has opened it already. Over a
 * network its link may change, and its lane with it (multilink.h). Nothing here knows what a
 * message means.
 */
#ifndef UCP_CONN_CONN_H
#define UCP_CONN_CONN_H

#include <ucp/conn/lanes.h>
#include <ucp/conn/wire.h>
#include <ucs/container/index.h>
#include <ucs/container/slots.h>
#include <ucs/sys/copy.h>

/* What a message costs its receiver beyond its data, roughly. */
#define UCP_MESSAGE_OVERHEAD 128

typedef struct ucp_multilink ucp_multilink_t;

/* What a worker has of this folder. */
typedef struct {
    ucs_list_t busy; /* connections that progress has to look at */
    ucp_lanes_t lanes;
    ucs_slots_t ops; /* those that have an id, which is a slot here under a serial number */
    uint32_t last_serial;
    ucs_index_t peers; /* by worker id */
    ucs_list_t all;
    ucs_list_t idle; /* that no endpoint uses, oldest first */
    unsigned idle_count;
    unsigned throttling_count; /* of connections on which we throttle the peer */
    ucs_index_t eps_by_pair;   /* by peer and pair id */
    ucs_index_t eps_by_id;
    void **blank_ep_parts; /* see ucp_ep_shed_parts */
    uint32_t last_ep_id;
} ucp_conns_t;

/* Another worker. */
struct ucp_peer {
    uint64_t id;
    ucs_list_t conns;
    uint64_t failures;    /* of its connections, ever */
    ucs_list_t spare_eps; /* reply endpoints whose other end has closed */
    uint64_t pairs_made;  /* the application's endpoints to it, ever */
    uint64_t loop_pairs_made;
    const void *address;         /* the last that was kept for it, or NULL; see ucp_address_keep */
    struct ucp_dormant *dormant; /* what is left of its connections while they are; else NULL */
    uint32_t ep_count;           /* the library's own too */
    uint32_t open_eps;           /* the application's, that are not closing */
    uint32_t handled_eps;        /* that have an error handler */
    bool told_closed;            /* we have said that our last endpoint to it is closed */
    bool has_closed;             /* it has said the same, so it has left, or will, in good order */
    bool is_gone;
};

/* How near a connection is to going out of use (connect.c). This outlasts dormancy. */
typedef struct {
    bool had_user_eps : 1;
    bool is_pinned : 1; /* a reply endpoint at either end may use it at any time */
    bool is_retired : 1;
    bool peer_retired : 1;
} ucp_conn_lasting_t;

struct ucp_conn {
    size_t direct_limit; /* shorter messages may go straight to the link; 0 while they must queue */
    size_t credit_limit; /* `direct_limit`, for messages that could be a loan */
    int64_t credit;      /* see ucp_conn_has_credit */
    bool (*send)(uct_link_t *link, unsigned type, uint64_t word, const void *body, size_t length);
    uct_link_t *link; /* NULL while the peer's address is awaited, and after a failure */
    ucp_worker_t *worker;
    ucp_lane_t *lane;
    ucp_peer_t *peer; /* NULL while its address is awaited, and once this has ended */
    ucs_status_t status;
    bool is_throttled; /* the peer wants nothing more that it would have to buffer */
    void *parts[UCP_PART_COUNT];

    /* These, and `send` above, are the transport's unless there is a multilink. */
    void *(*reserve)(uct_link_t *link, size_t *length);
    void (*commit)(uct_link_t *link, unsigned type, uint64_t word, size_t length);
    ucp_multilink_t *multilink;

    /* Stands in for both limits on a link that gathers, where a send may still need a request. */
    size_t gather_limit;

    /* Operations that cannot go at once wait in one of these (op.h) */
    ucs_list_t control;   /* answers and notices, which nothing may hold up */
    ucs_list_t ordered;   /* the application's, in the order in which they were posted */
    ucs_list_t pushes;    /* data that was asked for, which has no order to keep */
    ucs_list_t pulls;     /* receives that read the peer's memory */
    ucs_list_t timed;     /* those that wait for an answer, but only for a moment */
    ucs_list_t departing; /* sends that the link has taken, and still holds in this process */

    ucs_list_t ops;      /* all that are under way on it, queued or not */
    ucs_list_t receives; /* those among them that receive for no endpoint, oldest first */
    ucs_list_t tasks;    /* see ucp_conn_defer */
    ucs_list_t eps;
    size_t user_eps;
    size_t unsent;     /* sends that have left `ordered`, and that a flush waits for all the same */
    size_t holders;    /* see ucp_conn_hold */
    uint64_t activity; /* changes whenever a fragment comes or goes */
    unsigned credit_progress;
    bool wants_credit;
    bool throttles_peer;
    bool owes_flush; /* a control message may be waiting in the link, to be gathered */

    /* Its life (connect.c) */
    bool was_used; /* so it can no longer move to another lane */
    ucp_conn_lasting_t lasting;
    bool has_ended;
    uint64_t swept_traffic; /* dormant.c */
    uint64_t failed_ns;
    uint64_t pinged;        /* the peer's count of failures at our last PING */
    uint64_t ponged;        /* that of the last PING that was answered */
    ucp_lane_t *first_lane; /* the one that the address called for */
    const void *address;    /* the peer's, to dial it again; or NULL */
    ucp_reasons_t *reasons;
    ucs_list_t in_worker;
    ucs_list_t in_peer;
    ucs_list_t in_busy;
    ucs_list_t in_idle;
};

extern const ucp_part_t ucp_conn_part;

/* What an endpoint points to while it has none, so that the short path needs no other test. */
extern ucp_conn_t ucp_no_conn;

static inline ucp_conns_t *ucp_conns(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_CONN];
}

/* Whether both ends of the link have an optional feature of the wire (UCS_WIRE_*). */
static inline bool ucp_conn_has_feature(const ucp_conn_t *conn, uint32_t feature)
{
    return conn->link != NULL && uct_link_has_feature(conn->link, feature);
}

/* Sending without a request. Those that return false have sent nothing, and the caller queues. */

static UCS_F_ALWAYS_INLINE bool ucp_conn_send_direct(ucp_conn_t *conn, ucp_wire_type_t type,
                                                     uint64_t word, const void *body, size_t length)
{
    return length < conn->direct_limit && conn->send(conn->link, type, word, body, length);
}

/* Sends a body that is in several pieces, if it is shorter than one of the connection's limits. */
bool ucp_conn_send_iov(ucp_conn_t *conn, size_t limit, ucp_wire_type_t type, uint64_t word,
                       const ucp_dt_iov_t *pieces, size_t count);

/* Sends a message that the peer may have to buffer, if it is within a limit and there is credit. */
static UCS_F_ALWAYS_INLINE bool ucp_conn_send_on_credit(ucp_conn_t *conn, size_t limit,
                                                        ucp_wire_type_t type, uint64_t word,
                                                        const void *body, size_t length)
{
    if (ucs_unlikely(length >= limit || conn->credit <= 0 || conn->is_throttled))
        return false;
    /* Charged even if the link refuses, which only brings the next wait for progress nearer. */
    conn->credit -= (int64_t)(length + UCP_MESSAGE_OVERHEAD);
    return conn->send(conn->link, type, word, body, length);
}

/*
 * Gives the link a short struct that was just filled in, a word at a time. A wider load could not
 * be served from those stores, and would wait for every earlier one, the last message's among them.
 */
static UCS_F_ALWAYS_INLINE bool ucp_conn_send_words(ucp_conn_t *conn, ucp_wire_type_t type,
                                                    uint64_t word, const void *body, size_t length)
{
    char *to = conn->reserve(conn->link, &(size_t){length});

    if (to == NULL)
        return false;
#pragma GCC unroll 6
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t value;
        memcpy(&value, (const char *)body + at, sizeof(value));
        __asm__("" : "+r"(value));
        memcpy(to + at, &value, sizeof(value));
    }
    conn->commit(conn->link, type, word, length);
    return true;
}

/*
 * Sends an answer or a notice, ahead of all that is queued. On a failed connection it does
 * nothing.
 */
void ucp_conn_send_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                           size_t length);

/* Leaves a control message to progress, for a caller that must not enter the transport. */
void ucp_conn_queue_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                            size_t length);

/* Sends a control message whose body is a status, which ucp_wire_read_status reads. */
void ucp_conn_send_status(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                          ucs_status_t status);

/* Whether the link would keep a message in this process, for a call that has to end at once. */
static inline bool ucp_conn_would_hold(const ucp_conn_t *conn, size_t length)
{
    const uct_gather_ops_t *gather = conn->lane->ops->gather;

    return gather != NULL && !gather->departs_at_once(conn->link, length);
}

/* Completes the sends that have left this process. True if the link still holds any data. */
bool ucp_conn_holds_sent(ucp_conn_t *conn);

/* Whether nothing is queued in order, and all that was sent would outlive this process. */
bool ucp_conn_is_flushed(ucp_conn_t *conn);

/* The cases of that which need no call. */
static inline bool ucp_conn_holds_nothing(const ucp_conn_t *conn)
{
    return conn == &ucp_no_conn || (ucs_list_is_empty(&conn->ordered) && conn->unsent == 0 &&
                                    conn->link != NULL && conn->link->is_always_flushed);
}

/* Flow control */

/*
 * A receiver that buffers too much says so, but a sender that never calls progress would not hear.
 * So after a certain amount of data, sending waits for one call. False while it does.
 */
bool ucp_conn_has_credit(ucp_conn_t *conn);

/* Asks the peer to send nothing more that we would have to buffer; and lets every peer go on. */
void ucp_conn_throttle(ucp_conn_t *conn);
void ucp_conns_unthrottle(ucp_worker_t *worker);

/* Progress */

/* Lets progress look at a connection. */
void ucp_conn_mark_busy(ucp_conn_t *conn);

/* Runs a task once the present poll is over, before the queues. Its link is initialised. */
void ucp_conn_defer(ucp_conn_t *conn, ucp_event_t *task);

/* Completes the sends that have left this process, and returns how many. A transport's event. */
unsigned ucp_conn_settle_departures(void *conn);

/* Sends what can be sent, and ends failed connections. Returns the number of events. */
unsigned ucp_conns_progress(ucp_worker_t *worker);

/* Whether all that is queued waits for an event, so that the worker may sleep. */
bool ucp_conns_are_waiting(ucp_worker_t *worker);

/* connect.c: the life of a connection */

/* The peer with a worker id, which may be dormant; or NULL. */
ucp_peer_t *ucp_peer_find(const ucp_worker_t *worker, uint64_t id);

/* Finds and wakes, or makes, the peer with a worker id. NULL for want of memory. */
ucp_peer_t *ucp_peer_get(ucp_worker_t *worker, uint64_t id);
void ucp_peer_free_if_unused(ucp_worker_t *worker, ucp_peer_t *peer);

/* A copy of a peer's checked address, shared with its other users. NULL for want of memory. */
const void *ucp_address_keep(ucp_peer_t *peer, const void *address);
void ucp_address_release(const void *kept); /* which may be NULL */

/* Tells a peer whether all our endpoints to it are closed, if that has changed. */
void ucp_peer_tell_closed(ucp_peer_t *peer, bool closed);

/* An open connection that suits an address, or NULL. */
ucp_conn_t *ucp_conn_find(ucp_worker_t *worker, ucp_peer_t *peer, const void *address);

/* Makes a connection with no link, on which operations can queue. NULL for want of memory. */
ucp_conn_t *ucp_conn_create(ucp_worker_t *worker);

void ucp_conn_join_peer(ucp_conn_t *conn, ucp_peer_t *peer);

/* Frees a connection that has ended, or whose link and endpoints have passed to another owner. */
void ucp_conn_destroy(ucp_conn_t *conn);

/* Gives a connection from ucp_conn_create its link, or fails it. */
void ucp_conn_connect(ucp_conn_t *conn, ucp_peer_t *peer, const void *address);

/* Moves all that is queued on `from`, which never had a link, behind what is on `conn`. */
void ucp_conn_merge(ucp_conn_t *conn, ucp_conn_t *from);

/* Makes the connection for a link that a peer has opened. NULL for want of memory. */
ucp_conn_t *ucp_conn_adopt(ucp_worker_t *worker, uct_link_t *link, uint64_t peer_id);

/* Finds an owner for a link that a peer has opened. A transport's event. */
void *ucp_conn_accept(void *worker, uct_link_t *link, uint64_t peer_id);

/* Whether a connection's peer has opened a link that is yet part of none. Not for an event. */
bool ucp_peer_has_arriving_link(const ucp_conn_t *conn);

/* Ends a connection at the next progress, so it is safe anywhere. Also a transport's event. */
void ucp_conn_fail(void *conn, ucs_status_t status, const char *why);

/* Keeps a connection from being retired or freed, for one who may have to answer on it later. */
static inline void ucp_conn_hold(ucp_conn_t *conn)
{
    conn->holders++;
}

void ucp_conn_release(ucp_conn_t *conn);

/* Ends, retires or frees a connection, as its state calls for. True if it has ended or moved. */
bool ucp_conn_review(ucp_conn_t *conn);

/* Ends every connection of a worker that is being destroyed, and so all their operations. */
void ucp_conns_end_all(ucp_worker_t *worker);

#endif

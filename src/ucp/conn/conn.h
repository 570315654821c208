/*
 * A connection: one link, and all that waits on it. Every endpoint to a peer shares the same one,
 * which is opened at first use, or adopted if the peer has opened it already.
 *
 * Requests that cannot go at once wait in four queues:
 *   control  answers and notices, which nothing may hold up
 *   ordered  the users' operations, in the order in which they were posted
 *   pushes   the data of rendezvous and of gets, which has no order to keep
 *   pulls    receives that read the peer's memory
 */
#ifndef UCP_CONN_CONN_H
#define UCP_CONN_CONN_H

#include <ucp/base/request.h>
#include <ucp/conn/wire.h>

/* What a message costs its receiver beyond its data, roughly. */
#define UCP_MESSAGE_OVERHEAD 128

/* Set in the id of every request, so that a message can hold either that or something else. */
#define UCP_REQUEST_ID_BIT UCS_BIT(63)

/* Another worker. */
struct ucp_peer {
    uint64_t id;
    ucs_list_t conns;
    ucs_list_t spare_eps;   /* reply endpoints whose channel has closed */
    ucs_list_t closing_eps; /* whose operations may be waiting for its application */
    size_t ep_count;        /* the library's own too */
    size_t handled_eps;     /* that have an error handler */
    uint64_t failures;      /* of its connections */
    size_t open_eps;        /* the user's */
    uint64_t pairs_made;
    uint64_t loop_pairs_made;
    bool told_closed; /* that our last endpoint to it was closed */
    bool has_closed;  /* its last endpoint to us */
    bool is_gone;
};

struct ucp_conn {
    size_t direct_limit; /* shorter messages may go straight to the link; 0 while they must queue */
    int64_t credit;      /* see ucp_conn_has_credit */
    bool (*send)(uct_link_t *link, unsigned type, uint64_t word, const void *body, size_t length);
    uct_link_t *link; /* NULL while the peer's address is awaited, and after a failure */
    ucp_worker_t *worker;
    ucp_lane_t *lane;
    ucp_peer_t *peer;
    ucs_status_t status;
    bool is_throttled;

    ucs_list_t control;
    ucs_list_t ordered;
    ucs_list_t pushes;
    ucs_list_t pulls;
    ucs_list_t departing; /* sends that the link has taken, and holds in this process */
    ucs_list_t requests;  /* all that are tied to it, queued or not */
    ucs_list_t receives;  /* the users' among those, numbered in their order */
    uint64_t receives_begun;
    ucs_list_t parting_eps; /* whose other end has closed, until earlier receives have ended */
    uint64_t pinged;        /* the peer's count of failures at our last PING, and its last PONG */
    uint64_t ponged;
    ucs_list_t eps;
    size_t user_eps;
    size_t holders;    /* messages and streams that may have to answer on it */
    uint64_t activity; /* changes whenever a fragment comes or goes */
    unsigned credit_progress;
    bool wants_credit;
    bool was_used; /* so that it can no longer move to another lane */
    bool throttles_peer;
    bool had_user_eps;
    bool is_pinned;  /* a reply endpoint at either end may use it at any time */
    bool owes_flush; /* a control message may have been gathered */
    bool is_retired;
    bool peer_retired;
    bool has_ended;
    bool refuses_bulk;
    uint64_t imports_from; /* the process that it holds in the import cache, or 0 */
    ucp_relay_t *relay_in; /* see device/relay.c */
    ucp_relay_t *relay_out;

    /* The message that was begun last goes on into one of these, or is discarded. */
    ucp_request_t *filling_request;
    ucp_message_t *filling_message;
    ucs_list_t waiting_ams;
    ucp_event_t ams_may_go_on;
    uint64_t accesses_sent; /* our puts and atomics that have no answer */
    uint64_t accesses_confirmed;
    uint64_t accesses_served; /* the peer's */
    uint64_t accesses_told;
    uint64_t last_refused; /* a source, which need not hear of its failure twice */
    ucs_list_t asking_flushes;
    size_t fetched_count; /* answers to its atomics, which leave together after the poll */
    ucp_wire_fetched_t fetched[UCT_MIN_BODY / sizeof(ucp_wire_fetched_t)];
    uint64_t arrivals; /* of data fragments */
    uint64_t watched_arrivals;
    uint64_t watched_ns;

    ucp_lane_t *first_lane; /* the one that the address called for */
    void *address;          /* to try the next lane; NULL if the peer opened it */
    ucp_reasons_t *reasons;
    ucs_list_t in_worker;
    ucs_list_t in_peer;
    ucs_list_t in_busy;
    ucs_list_t in_idle;
};

/* What an endpoint points to while it has none, so that the short path needs no other test. */
extern ucp_conn_t ucp_no_conn;

/* Whether both ends of the link have an optional feature of the wire (UCS_WIRE_*). */
static inline bool ucp_conn_has_feature(const ucp_conn_t *conn, uint32_t feature)
{
    return conn->link != NULL && uct_link_has_feature(conn->link, feature);
}

static UCS_F_ALWAYS_INLINE bool ucp_conn_send_direct(ucp_conn_t *conn, ucp_wire_type_t type,
                                                     uint64_t word, const void *body, size_t length)
{
    return length < conn->direct_limit && conn->send(conn->link, type, word, body, length);
}

/*
 * Sends a short struct that was just filled in, a word at a time. A wider load could not be served
 * from those stores, and would wait for every earlier one, the last message's among them.
 */
static UCS_F_ALWAYS_INLINE bool ucp_conn_send_words(ucp_conn_t *conn, ucp_wire_type_t type,
                                                    uint64_t word, const void *body, size_t length)
{
    char *to = conn->lane->ops->reserve(conn->link, &(size_t){length});

    if (to == NULL)
        return false;
#pragma GCC unroll 6
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t value;
        memcpy(&value, (const char *)body + at, sizeof(value));
        __asm__("" : "+r"(value));
        memcpy(to + at, &value, sizeof(value));
    }
    conn->lane->ops->commit(conn->link, type, word, length);
    return true;
}

/* As ucp_conn_send_direct, for a message in several parts. */
bool ucp_conn_send_direct_parts(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                                const ucp_dt_iov_t *parts, size_t count);

/* The same for a message that the peer may have to buffer. */
static UCS_F_ALWAYS_INLINE bool ucp_conn_send_on_credit(ucp_conn_t *conn, ucp_wire_type_t type,
                                                        uint64_t word, const void *body,
                                                        size_t length)
{
    if (ucs_unlikely(conn->credit <= 0 || conn->is_throttled) ||
        !ucp_conn_send_direct(conn, type, word, body, length))
        return false;
    conn->credit -= (int64_t)(length + UCP_MESSAGE_OVERHEAD);
    return true;
}

/*
 * A receiver that buffers too much says THROTTLE or PAUSE, but a sender that never calls progress
 * would not hear it. So after a certain amount of data, sending waits for one call. False if so.
 */
bool ucp_conn_has_credit(ucp_conn_t *conn);

/* Never refuses. After a failure it does nothing. */
void ucp_conn_send_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                           size_t length);
void ucp_conn_queue_control(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word, const void *body,
                            size_t length);
void ucp_conn_send_status(ucp_conn_t *conn, ucp_wire_type_t type, uint64_t word,
                          ucs_status_t status);

/*
 * Tells a send that it has ended. Our answer to its message may take another connection to that
 * peer, and must not overtake this, so each gets a copy.
 */
void ucp_conn_send_ats(ucp_conn_t *conn, uint64_t send_id, ucs_status_t status);

/* Whether the link would hold a message back, for a call that has to end at once. */
static inline bool ucp_conn_would_hold(const ucp_conn_t *conn, size_t length)
{
    const uct_transport_ops_t *ops = conn->lane->ops;

    return ops->gather != NULL && !ops->gather->departs_at_once(conn->link, length);
}

/* Completes a send whose last byte the link has taken, once that has left this process. */
void ucp_conn_complete_sent(ucp_request_t *request);
unsigned ucp_conn_settle_departures(void *conn);

/* Makes a request end when the connection does, or when `ep`, which may be NULL, is aborted. */
void ucp_conn_tie(ucp_conn_t *conn, ucp_ep_t *ep, ucp_request_t *request);

/* Gives a tied request an id for the peer to name it by. False for want of memory. */
bool ucp_conn_name_request(ucp_request_t *request);

static inline ucp_request_t *ucp_conn_find_request(const ucp_conn_t *conn, uint64_t id)
{
    ucp_request_t *request = ucs_slots_get(&conn->worker->named, (uint32_t)id);

    return request != NULL && request->id == id && request->conn == conn ? request : NULL;
}

/* The same on any connection to that peer. */
static inline ucp_request_t *ucp_peer_find_request(const ucp_conn_t *conn, uint64_t id)
{
    ucp_request_t *request = ucs_slots_get(&conn->worker->named, (uint32_t)id);

    return request != NULL && request->id == id && request->conn->peer == conn->peer ? request
                                                                                     : NULL;
}

/* Moves all that waits on a connection that never had a link to the end of another's queue. */
void ucp_conn_take_over(ucp_conn_t *conn, ucp_conn_t *from);

/* For request.c: no message will concern it any more; and then, it has no parts left. */
void ucp_conn_withdraw(ucp_request_t *request, ucs_status_t status);
void ucp_conn_untie(ucp_request_t *request);

/* Runs the step of a tied request at once if nothing is ahead of it, and else from progress. */
void ucp_conn_post(ucp_request_t *request, ucp_step_t step);

/* Queues a tied request in one of the connection's queues, for progress to run. */
void ucp_conn_queue(ucs_list_t *queue, ucp_request_t *request, ucp_step_t step);

/* Puts a list of requests ahead of all ordered ones that have not begun. */
void ucp_conn_queue_first(ucp_conn_t *conn, ucs_list_t *requests);

/* The step that ends once all that was sent before it would outlive this process. */
bool ucp_conn_await_flushed(ucp_request_t *request);

/* Sends what can be sent, and ends failed connections. Returns the number of events. */
unsigned ucp_conns_progress(ucp_worker_t *worker);

/* Whether all that is queued waits for an event, so that the worker may sleep. */
bool ucp_conns_are_waiting(ucp_worker_t *worker);

/* Lets progress look at a connection. */
void ucp_conn_mark_busy(ucp_conn_t *conn);

/* connect.c: the life of a connection */
ucp_peer_t *ucp_peer_get(ucp_worker_t *worker, uint64_t id);
void ucp_peer_free_if_unused(ucp_worker_t *worker, ucp_peer_t *peer);
void ucp_peer_tell_closed(ucp_peer_t *peer, bool closed);

/* An open connection that suits an address, or NULL. */
ucp_conn_t *ucp_conn_find(ucp_worker_t *worker, ucp_peer_t *peer, const void *address);

/* A connection with no link, on which requests can queue; and then its link. */
ucp_conn_t *ucp_conn_create(ucp_worker_t *worker);
void ucp_conn_connect(ucp_conn_t *conn, ucp_peer_t *peer, const void *address);

/* Takes effect at the next progress, so it is safe anywhere. Shaped to be a transport's event. */
void ucp_conn_fail(void *conn, ucs_status_t status, const char *why);
void *ucp_conn_accept(void *worker, uct_link_t *link, uint64_t peer_id);
void ucp_conn_release(ucp_conn_t *conn);

/* For progress: ends, retires or frees a connection as its state calls for. True if it failed or
 * moved. */
bool ucp_conn_review(ucp_conn_t *conn);

/* Fails every request of a worker that is being destroyed; and then frees what is left. */
void ucp_conns_end_all(ucp_worker_t *worker);
void ucp_conns_cleanup(ucp_worker_t *worker);

ucs_status_t ucp_closed_handler(void *conn, uint64_t word, const void *body, size_t length);
ucs_status_t ucp_retire_handler(void *conn, uint64_t word, const void *body, size_t length);
ucs_status_t ucp_ping_handler(void *conn, uint64_t number, const void *body, size_t length);
ucs_status_t ucp_pong_handler(void *conn, uint64_t number, const void *body, size_t length);

#endif

/*
 * How a context's async thread talks to those of its peers: by the mailbox of a port, or through
 * RDMA CM. All here needs the async lock, and none of it waits for the network.
 */
#ifndef UCT_VERBS_MAILBOX_H
#define UCT_VERBS_MAILBOX_H

#include <uct/verbs/queue.h>

#include <rdma/rdma_cma.h>

#define VERBS_MAILBOX_SEND_SLOTS 16
#define VERBS_RESOLVERS 4

/* The way from a port to one of another host, which all peers there share. */
typedef struct {
    ucs_list_t node; /* on its mailbox's `idle` or `unresolved`, or detached */
    verbs_mailbox_t *mailbox;
    verbs_place_t to;
    struct ibv_ah *_Atomic handle; /* NULL until it is resolved; then it stays */
    ucs_list_t letters;            /* control messages that wait for that */
    unsigned users;
    unsigned heard_mtu; /* of the last full PONG from there */
    uint64_t heard_ns;  /* when anything last came from there */

    /* The processes there, by their mailboxes, that last showed life and were last asked about. */
    uint32_t alive;
    uint32_t asked_about;
    uint64_t alive_ns;
    uint64_t asked_ns;

    bool is_resolving;
} verbs_route_t;

typedef struct {
    verbs_mailbox_t *mailbox;
    pthread_t thread;
    bool was_started;
    bool is_running;
} verbs_resolver_t;

/* A port's datagram queue pair for control messages, which all of a context's workers share. */
struct verbs_mailbox {
    verbs_port_t *port;
    verbs_ud_t ud;
    verbs_queue_t queue;
    ucs_watch_t watch;
    ucs_list_t outbox; /* letters that wait for a slot */
    unsigned letter_count;
    verbs_route_t *sending[VERBS_MAILBOX_SEND_SLOTS];

    /* route.c */
    ucs_map_t routes;
    ucs_list_t idle; /* routes without a user, oldest first */
    unsigned idle_count;
    ucs_list_t unresolved;
    verbs_resolver_t resolvers[VERBS_RESOLVERS];
    bool is_closing;
};

/* Where a control message came from, and so where its answer goes. */
typedef struct {
    verbs_port_t *port;
    struct rdma_cm_id *request; /* if it came as one; NULL once a path has taken that over */
} verbs_caller_t;

/* ---- route.c ---- */

/* The first gives NULL unless the route exists, and the second for want of memory. */
verbs_route_t *verbs_route_find(const verbs_mailbox_t *mailbox, const verbs_place_t *to);
verbs_route_t *verbs_route_get(verbs_mailbox_t *mailbox, const verbs_place_t *to);
void verbs_route_put(verbs_route_t *route);

/* Calls verbs_mailbox_resolved, now or from another thread. */
void verbs_route_resolve(verbs_route_t *route);

/* Later users resolve one route, or all, anew: its next hop may have changed. */
void verbs_route_forget(verbs_route_t *route);
void verbs_routes_forget(verbs_mailbox_t *mailbox);

/* Waits for the resolvers, and lets go of the async lock meanwhile. */
void verbs_resolvers_stop(verbs_mailbox_t *mailbox);

/* ---- mailbox.c ---- */

/* A failure leaves the cause in errno. Closing lets go of the async lock for a while. */
bool verbs_mailbox_open(verbs_port_t *port);
void verbs_mailbox_close(verbs_port_t *port);
void verbs_mailbox_restart(verbs_mailbox_t *mailbox);

/* Fills in what names this end. Like any datagram, the message may be lost. */
void verbs_mailbox_send(verbs_route_t *route, uint32_t to_qp, const verbs_control_t *message);
void verbs_mailbox_send_to(verbs_port_t *port, const verbs_site_t *to,
                           const verbs_control_t *message);

/* Sends or drops what waited for a route. */
void verbs_mailbox_resolved(verbs_route_t *route);

/* ---- cm.c ---- */

typedef struct verbs_cm_event {
    enum rdma_cm_event_type type;
    int status;
    size_t length;           /* of the private data; 0 unless that is a control message */
    verbs_control_t message; /* with zeros beyond it */
} verbs_cm_event_t;

/* An RDMA CM identifier, and who hears of its events. */
typedef struct verbs_cm {
    struct rdma_cm_id *id;
    void (*handle)(struct verbs_cm *cm, const verbs_cm_event_t *event);
} verbs_cm_t;

/* Starts transport->cm and its witness, if it can. Fails, with errno, if a port needs it. */
bool verbs_cm_open(verbs_transport_t *transport, uint16_t *listening_port);
void verbs_cm_close(verbs_cm_service_t *service);

/* Resolves an address and its route. The handler hears ROUTE_RESOLVED, or of the failure. */
bool verbs_cm_resolve(verbs_cm_t *cm, const verbs_port_t *port, const verbs_place_t *to,
                      uint16_t to_port, enum rdma_port_space space);
void verbs_cm_end(verbs_cm_t *cm);

/* The steps of a connection: ask, accept at the other end, and complete after its answer. */
bool verbs_cm_ask(verbs_cm_t *cm, const verbs_end_t *end, bool has_srq,
                  const verbs_control_t *request);
bool verbs_cm_accept(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                     const verbs_control_t *answer);
bool verbs_cm_complete(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                       const verbs_control_t *answer);

/* Whether a rejection says that nobody listens at the port that was called. */
bool verbs_cm_found_nobody(const verbs_cm_event_t *event);

/* ---- control.c ---- */

/* Handles a control message, whichever way it came. */
void verbs_control_receive(verbs_caller_t *caller, const verbs_control_t *message);

#endif

/* The receiving side of rndv.h. */
#ifndef UCP_PROTO_RECEIVE_H
#define UCP_PROTO_RECEIVE_H

#include <ucp/proto/message.h>

typedef enum {
    UCP_RECV_PULLING,      /* no fragment is due: a way moves the data, or a device lands it */
    UCP_RECV_IN_ORDER,     /* the fragments of an eager message are coming */
    UCP_RECV_AWAITING_DATA /* it has asked for fragments, which name it */
} ucp_recv_state_t;

struct ucp_recv {
    ucp_op_t op;
    size_t expected;  /* the bytes that have yet to arrive */
    uint64_t send_id; /* the peer's send, if that awaits an answer; else 0 */
    uint64_t region;  /* of this process, for a peer's put; else 0 */
    uct_key_t *key;   /* for the transport's read, or NULL */
    uct_completion_t read;
    uint64_t began_ns; /* see ucp_scheme_for_receive */
    uint8_t scheme;    /* the ucs_scheme_t that was chosen for it; else UCS_SCHEME_AUTO */
    uint8_t state;     /* ucp_recv_state_t */
    bool is_rendezvous;
    bool is_loan;
    bool reads_again; /* a split was held up, so that range is next read without the sender */
    bool may_read; /* it may read its tail by itself, so more fragments may come than it expects */
};

void ucp_recv_abort(ucp_op_t *op, ucs_status_t status);
void ucp_recv_stop(ucp_op_t *op, ucs_status_t status);

/* What the class of every receive has. */
#define UCP_RECV_CLASS .role = UCP_ROLE_RECEIVE, .abort = ucp_recv_abort, .stop = ucp_recv_stop

/* Makes a new operation a receive. */
static inline ucp_recv_t *ucp_recv_init(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;

    recv->send_id = recv->region = 0;
    recv->key = NULL;
    recv->state = UCP_RECV_PULLING;
    recv->scheme = UCS_SCHEME_AUTO;
    recv->is_rendezvous = recv->is_loan = recv->reads_again = recv->may_read = false;
    return recv;
}

/* The receive with an id that the peer has sent, or NULL. */
static inline ucp_recv_t *ucp_recv_find(const ucp_conn_t *conn, uint64_t id)
{
    ucp_op_t *op = ucp_op_find(conn, id);

    return op != NULL && op->class->role == UCP_ROLE_RECEIVE ? (ucp_recv_t *)op : NULL;
}

/* Checks the body of an X_FIRST message, and describes it. False if it is not valid. */
bool ucp_arrival_parse(ucp_arrival_t *arrival, const ucp_conn_t *conn, uint64_t word,
                       size_t header_length, const void *body, size_t length);

/* Gives a receive what has arrived for it. */
void ucp_recv_start(ucp_recv_t *recv, const ucp_arrival_t *arrival);

/*
 * Gives the application's request, which is in no queue, the message that it has matched. It
 * becomes a receive of `class` unless that is whole and needs no answer.
 */
void ucp_receive_arrival(ucp_request_t *request, const ucp_op_class_t *class, ucp_conn_t *conn,
                         const ucp_arrival_t *arrival);

/* Does what ucp_receive_arrival does for a message that was kept, which the caller then frees. */
void ucp_receive_message(ucp_request_t *request, const ucp_op_class_t *class,
                         const ucp_message_t *message);

/* For a way: all the data has been moved, or the receive has failed. Tells the sender. */
void ucp_recv_finish(ucp_recv_t *recv);

/* For a way that gives up: the `expected` bytes come by the next way, or as fragments. */
void ucp_recv_fall_back(ucp_recv_t *recv);

#endif

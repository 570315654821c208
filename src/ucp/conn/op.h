/*
 * An operation: a request that is under way on a connection, and so ends if that does. A protocol's
 * own type starts with it, and its class says what the protocol does when it is stopped or ends.
 */
#ifndef UCP_CONN_OP_H
#define UCP_CONN_OP_H

#include <ucp/base/request.h>
#include <ucp/conn/conn.h>

/* Set in the id of every operation, so that a message can hold either an id or something else. */
#define UCP_OP_ID_BIT UCS_BIT(63)

typedef struct ucp_op ucp_op_t;

/* Sends what it can. True once the operation has left its queue, false if it has to wait there. */
typedef bool (*ucp_step_t)(ucp_op_t *op);

typedef enum {
    UCP_ROLE_OTHER,
    UCP_ROLE_SEND,    /* a ucp_send_t */
    UCP_ROLE_RECEIVE, /* a ucp_recv_t */
    UCP_ROLE_ORDER /* it only waits for others, so it succeeds if the peer leaves in good order */
} ucp_role_t;

/* The functions are optional. */
typedef struct {
    const char *name; /* for ucx_info --pid */
    ucp_role_t role;

    /* Its endpoint gives it up early, so the peer may have to be told. It is completed next. */
    void (*abort)(ucp_op_t *op, ucs_status_t status);

    /* It is being completed, and no message will find it any more. Other parts may remain. */
    void (*stop)(ucp_op_t *op, ucs_status_t status);

    /* It has left its endpoint, because one of the two ends. */
    void (*leave_ep)(ucp_op_t *op, ucp_ep_t *ep);

    /* It has ended, and left `ep`, which may be NULL. This must call ucp_request_announce. */
    void (*end)(ucp_op_t *op, ucp_ep_t *ep);
} ucp_op_class_t;

struct ucp_op {
    ucp_request_t request;
    const ucp_op_class_t *class;
    ucp_conn_t *conn;
    ucp_ep_t *ep; /* NULL if it has none, or no longer */
    ucs_list_t in_conn;
    ucs_list_t in_owner; /* among its endpoint's operations, or its connection's receives */
    ucp_step_t step;
    uint64_t id;         /* by which the peer names it; 0 until it is given one */
    uint64_t departs_at; /* how much its connection had sent with its last byte, while it departs */
    bool must_end_at_once; /* it goes whole within its call, or not at all */
    bool is_gathering;     /* see ucp_op_gather */
    bool has_begun;        /* some of it is on the link, so no other may cut in */
    bool polls;            /* its step has to run though no event comes */
    bool is_in_transport;  /* in a read or write, which only the transport can end */
    bool was_answered;     /* so the peer has handled all that was sent before it */
    bool is_stopped;       /* it was completed, and waits only for its other parts */
};

/* For operations that do nothing but wait in the ordered queue, or send a notice from it. */
extern const ucp_op_class_t ucp_order_class;

/* Only for a request that is known to be an operation. */
static inline ucp_op_t *ucp_op_of(ucp_request_t *request)
{
    return (ucp_op_t *)request;
}

/* The `end` of every operation's request. */
void ucp_op_end(ucp_request_t *request);

/* Whether a request is an operation that has not ended. */
static inline bool ucp_request_is_op(const ucp_request_t *request)
{
    return (request->flags & UCP_REQUEST_HAS_END) && request->end == ucp_op_end;
}

/* ucp_request_new_internal, and then ucp_op_init (ep.h). NULL for want of memory. */
ucp_op_t *ucp_op_new_internal(const ucp_op_class_t *class, ucp_conn_t *conn, ucp_ep_t *ep,
                              ucp_request_t *parent);

/* Gives an operation an id, unless it has one. False for want of memory. */
static inline bool ucp_op_assign_id(ucp_op_t *op)
{
    ucp_conns_t *conns = ucp_conns(op->request.worker);
    uint32_t slot;

    if (op->id == 0 && ucs_slots_add(&conns->ops, op, &slot))
        op->id = UCP_OP_ID_BIT | (uint64_t)++conns->last_serial << 32 | slot;
    return op->id != 0;
}

/* The operation with an id that a peer has sent, on any connection to that peer; or NULL. */
static inline ucp_op_t *ucp_op_find_for_peer(const ucp_conn_t *conn, uint64_t id)
{
    ucp_op_t *op = ucs_slots_get(&ucp_conns(conn->worker)->ops, (uint32_t)id);

    return op != NULL && op->id == id && op->conn->peer == conn->peer ? op : NULL;
}

/* The operation with an id on this very connection. NULL if it has been stopped, or never was. */
static inline ucp_op_t *ucp_op_find(const ucp_conn_t *conn, uint64_t id)
{
    ucp_op_t *op = ucs_slots_get(&ucp_conns(conn->worker)->ops, (uint32_t)id);

    return op != NULL && op->id == id && op->conn == conn ? op : NULL;
}

/* Puts an operation in the ordered queue, and runs its step at once if nothing is ahead of it. */
void ucp_op_post(ucp_op_t *op, ucp_step_t step);

/*
 * Puts an operation in the ordered queue, where it may still grow. Its step runs when another is
 * posted behind it, or else from progress.
 */
void ucp_op_gather(ucp_op_t *op, ucp_step_t step);

/* The operation that may still grow, or NULL. */
static inline ucp_op_t *ucp_conn_gathering(ucp_conn_t *conn)
{
    ucp_op_t *last = ucs_list_last(&conn->ordered, ucp_op_t, request.link);

    return last != NULL && last->is_gathering ? last : NULL;
}

/* Puts an operation that is in no queue into one of its connection's, for progress to run. */
void ucp_op_queue(ucp_op_t *op, ucs_list_t *queue, ucp_step_t step);

/* Takes an operation out of its queue, if it is in one, to wait for a message. */
static inline void ucp_op_dequeue(ucp_op_t *op)
{
    ucs_list_detach(&op->request.link);
}

/* Puts a list of operations ahead of all in the ordered queue that have not begun. */
void ucp_ops_queue_first(ucp_conn_t *conn, ucs_list_t *ops);

/* The step that completes its operation once all that was sent would outlive this process. */
bool ucp_op_await_flushed(ucp_op_t *op);

/*
 * Completes an operation of UCP_ROLE_ORDER with no endpoint, once the present receives have ended.
 */
void ucp_op_await_receives(ucp_op_t *op);

/* Ends its protocol's part: it leaves its queue and loses its id. It may be freed on return. */
void ucp_op_complete(ucp_op_t *op, ucs_status_t status);

/* Completes an operation whose last byte the link has taken, once that has left this process. */
void ucp_op_complete_sent(ucp_op_t *op);

/* The same, for a caller that has just heard from ucp_conn_holds_sent that it has not left. */
void ucp_op_await_departure(ucp_op_t *op);

/* Completes an operation early, and tells the peer if that waits for more of it. */
void ucp_op_abort(ucp_op_t *op, ucs_status_t status);

/* Lets an operation go on without its endpoint. */
void ucp_op_leave_ep(ucp_op_t *op);

/* What the call that has posted an operation returns. It fails if it had to end at once. */
ucs_status_ptr_t ucp_op_return(ucp_op_t *op, const ucp_request_param_t *param);

#endif

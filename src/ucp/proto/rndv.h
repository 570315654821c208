/*
 * Moving a message's data, for tags, active messages, puts and gets alike. X is the wire type of
 * the protocol that sends it, and the message may start with a header of that protocol's.
 *
 *   whole        X(header, data) ->
 *   eager        X_FIRST(ucp_wire_first_t, header, first bytes) ->, DATA ->, DATA -> ...
 *                                     <- ATS, if the send is synchronous
 *   rendezvous   X_FIRST(ucp_wire_first_t, key, header) ->           which is the RTS
 *                and once a receive has matched, either
 *                    it moves the data by the way that the key is for, <- ATS
 *                or  <- RTR, DATA ->, DATA -> ...
 *   loan         an RTS for a message of eager size, from a local peer (scheme.h). It is read on
 *                arrival, into the library's memory if no receive matches. Unless the ATS comes
 *                soon, the sender recalls the key and sends DATA unasked. So the send ends without
 *                a receive, and without the receiver, as an eager one does.
 *
 *   DATA    word: the receive; or 0 for the message that was begun last; or a recalled loan's send
 *           without UCP_OP_ID_BIT. body: more bytes
 *   RTR     word: the send. body: ucp_wire_rtr_t; or ucp_wire_share_t, for half of a split
 *   ATS     word: the send. body: a status
 *   ABORT   word: as for DATA, of which no more will come. body: a status
 *
 * A way may be refused at any point, and the rest is then asked for by RTR.
 */
#ifndef UCP_PROTO_RNDV_H
#define UCP_PROTO_RNDV_H

#include <ucp/conn/op.h>

typedef struct ucp_send ucp_send_t; /* send.h */
typedef struct ucp_recv ucp_recv_t; /* receive.h */

typedef struct {
    uint64_t length;  /* of the data */
    uint64_t send_id; /* the send, if it awaits RTR or ATS; else 0 */
    uint16_t key_length;
    uint8_t is_rendezvous; /* the data stays with the sender */
    uint8_t way;           /* the id of the way that wrote the key */
    uint8_t is_held; /* it would be eager if the receiver had room, which may fetch it early */
    uint8_t is_loan;
    uint8_t could_lend; /* it is eager, and would be a loan if the receiver advised that */
    uint8_t unused;
} ucp_wire_first_t;

typedef struct {
    uint64_t receive_id;
    uint64_t length;
    uint64_t sends_ats; /* so the send does not end with its last fragment */
} ucp_wire_rtr_t;

/* Invites the sender to write a range of its data into the receiver (uct_split_ops_t). */
typedef struct {
    uint64_t offset;
    uint32_t length;
    uint32_t ticket;
} ucp_wire_share_t;

_Static_assert(sizeof(ucp_wire_first_t) == 24 && sizeof(ucp_wire_rtr_t) == 24 &&
                   sizeof(ucp_wire_share_t) == 16,
               "the layouts are the wire format");

/* The numbers of the ways, which are part of the wire format. */
enum {
    UCP_WAY_BULK,     /* the transport's read: cross-memory attach or RDMA */
    UCP_WAY_GPU_IPC,  /* one copy from device to device */
    UCP_WAY_GPU_RELAY /* two copies, through host memory that both ends pin */
};

/*
 * A way to move the data of a rendezvous other than as fragments. To add one, give it a number here
 * and a line in worker/parts.c, which lists them best first. The functions are optional.
 */
typedef struct ucp_rndv_way {
    uint8_t id;
    bool is_for_devices; /* so a host buffer is never brought to offer() */

    /* Writes a key of at most UCT_MAX_KEY bytes for the RTS. Returns its length, or 0 to pass. */
    size_t (*offer)(ucp_send_t *send, void *key);

    /*
     * Starts a receive whose RTS has this way's key. False to pass. Otherwise it later calls
     * ucp_recv_finish, or ucp_recv_fall_back for what it could not move.
     */
    bool (*accept)(ucp_recv_t *recv, const void *key, size_t length);

    /* Like accept(), for the rest of a receive that an earlier way has given up. */
    bool (*take_over)(ucp_recv_t *recv);

    /* Whether a put, or the answer to a get, would be quicker this way than as fragments. */
    bool (*suits_rma)(const ucp_send_t *send);

    /* Offers the answer to a get, for which there is no RTS. False to pass. */
    bool (*answer_get)(ucp_send_t *send, uint64_t receive_id);
} ucp_rndv_way_t;

extern const ucp_rndv_way_t ucp_bulk_way;

/* Whether the transport's read, write or registration may be given an operation's buffer. */
static inline bool ucp_suits_bulk_lane(const ucp_op_t *op)
{
    const ucp_buffer_t *buffer = &op->request.buffer;

    return ucp_conn_has_feature(op->conn, UCS_WIRE_BULK) && op->conn->lane->ops->bulk != NULL &&
           (buffer->kind == UCP_BUFFER_CONTIGUOUS ||
            (ucp_buffer_is_on_device(buffer) && buffer->base != NULL &&
             (op->conn->lane->ops->caps & UCT_CAP_DEVICE_MEMORY)));
}

/* Counts a refusal by the transport's read or write, and logs a connection's first. */
void ucp_note_refusal(ucp_conn_t *conn, ucs_status_t status);

/* Ends the peer's send with an id, and gives it a status. */
void ucp_send_ats(ucp_conn_t *conn, uint64_t send_id, ucs_status_t status);

#endif

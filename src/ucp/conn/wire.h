/*
 * The numbers of the messages that workers exchange. Each has a type, a 64-bit word and a body (see
 * uct/api/transport.h), in the machine's byte order. What they hold is described by the part that
 * handles them. A number never changes its meaning, and a new message needs a feature bit, since
 * the peer may be an older release (ucs/net/wire.h).
 */
#ifndef UCP_CONN_WIRE_H
#define UCP_CONN_WIRE_H

#include <ucp/base/types.h>

typedef enum {
    /* proto/rndv.h */
    UCP_WIRE_DATA = UCT_MESSAGE_DATA,
    UCP_WIRE_RTR = 1,
    UCP_WIRE_ATS = 2,
    UCP_WIRE_ABORT = 3,

    /* A whole message, and one number above it the first of a longer one: tag/, am/ and rma/ */
    UCP_WIRE_TAG = 4,
    UCP_WIRE_TAG_FIRST = 5,
    UCP_WIRE_AM = 6,
    UCP_WIRE_AM_FIRST = 7,
    UCP_WIRE_PUT = 8,
    UCP_WIRE_PUT_FIRST = 9,

    /* rma/rma.h */
    UCP_WIRE_GET = 10,
    UCP_WIRE_ATOMIC = 11,
    UCP_WIRE_FETCHED = 12,
    UCP_WIRE_REFUSED = 13,
    UCP_WIRE_FLUSH = 14,
    UCP_WIRE_FLUSHED = 15,
    UCP_WIRE_SERVED = 16,
    UCP_WIRE_RANGES = 32,

    /* stream/stream.c */
    UCP_WIRE_STREAM = 17,
    UCP_WIRE_PAUSE = 18,

    /* conn/connect.c */
    UCP_WIRE_THROTTLE = 19,
    UCP_WIRE_RETIRE = 20,
    UCP_WIRE_PING = 21,

    /* worker/ep_close.c */
    UCP_WIRE_ATTACH = 22,
    UCP_WIRE_BYE = 23,
    UCP_WIRE_CLOSED = 24,

    /* gpu/ipc.c and gpu/relay.c */
    UCP_WIRE_IPC_ASK = 25,
    UCP_WIRE_IPC_OFFER = 26,
    UCP_WIRE_RELAY_FILL = 27,
    UCP_WIRE_RELAY_FILLED = 28,

    /* proto/scheme.h */
    UCP_WIRE_ADVICE = 31,

    /* conn/multilink.h. The first is a message like those above, and the others are notices. */
    UCP_WIRE_ADDRESS = 33,
    UCP_WIRE_FIRST_NOTICE = 52,
    UCP_WIRE_JOIN = UCP_WIRE_FIRST_NOTICE,
    UCP_WIRE_USE = 53,
    UCP_WIRE_SEEK = 54,
    UCP_WIRE_SKIP = 55,
    UCP_WIRE_PART = 56,
    UCP_WIRE_ACK = 57,
    UCP_WIRE_ASK = 58,
    UCP_WIRE_END = 59
} ucp_wire_type_t;

/* Copies a body of a fixed size, which a peer could change or misalign. False if it has another. */
static inline bool ucp_wire_read(void *value, size_t size, const void *body, size_t length)
{
    if (length == size)
        memcpy(value, body, size);
    return length == size;
}

/* Reads a body that ucp_conn_send_status sent. False if it is no final status. */
static inline bool ucp_wire_read_status(ucs_status_t *status, const void *body, size_t length)
{
    int8_t value;

    if (!ucp_wire_read(&value, sizeof(value), body, length) || value > 0 || value <= UCS_ERR_LAST)
        return false;
    *status = (ucs_status_t)value;
    return true;
}

#endif

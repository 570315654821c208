/*
 * The messages that workers exchange. Each has a type, a 64-bit word and a body (see
 * uct/api/transport.h), in the machine's byte order. Additions are features (ucs/net/wire.h).
 */
#ifndef UCP_CONN_WIRE_H
#define UCP_CONN_WIRE_H

#include <ucp/base/types.h>

typedef enum {
    /* word: the receiver's request, or 0 for the message that was begun last. body: more bytes */
    UCP_WIRE_DATA = UCT_MESSAGE_DATA,

    /*
     * Whole messages, whose body is a header and the data. Each type is followed by the one that
     * begins a longer message, with an envelope, a key, and as much of the rest as fits.
     */
    UCP_WIRE_TAG, /* word: the tag. No header */
    UCP_WIRE_TAG_FIRST,
    UCP_WIRE_AM, /* word: see am.c. header: the channel to reply on, if asked for, and the header
                  */
    UCP_WIRE_AM_FIRST,
    UCP_WIRE_PUT, /* word: the region. header: ucp_wire_put_t */
    UCP_WIRE_PUT_FIRST,

    UCP_WIRE_RTR,   /* word: the sender's request. body: ucp_wire_rtr_t */
    UCP_WIRE_ATS,   /* word: the request that awaits this. body: a status */
    UCP_WIRE_ABORT, /* word: as for DATA, of which no more will come. body: a status */

    UCP_WIRE_GET,     /* word: the region. body: ucp_wire_get_t. Answered by DATA or ABORT */
    UCP_WIRE_ATOMIC,  /* word: the region. body: ucp_wire_atomic_t. If it fetches, answered by
                         FETCHED or ABORT */
    UCP_WIRE_REFUSED, /* word: the source of a put or atomic that has no answer. body: a status */
    UCP_WIRE_SERVED,  /* word: how many such have come so far, for a peer that cannot ask again */
    UCP_WIRE_FETCHED, /* body: one or more of ucp_wire_fetched_t */
    UCP_WIRE_FLUSH,   /* word: the sender's request. Answered by ATS */

    UCP_WIRE_STREAM, /* word: the channel. body: the next bytes */
    UCP_WIRE_PAUSE,  /* word: the channel. body: a byte; 1 to hold its stream back, 0 to go on */
    UCP_WIRE_ATTACH, /* word: a client's channel. Answered by BYE if that is closed */
    UCP_WIRE_BYE,    /* word: a channel whose other end has closed, behind all of its data. body: a
                        byte; 1 if it closed in good order */

    UCP_WIRE_THROTTLE, /* word: 1 while tagged sends must wait to be matched, else 0 */
    UCP_WIRE_CLOSED,   /* word: 1 while the sender has closed all endpoints to us, else 0 */
    UCP_WIRE_RETIRE,   /* the sender will begin nothing more on this link */
    UCP_WIRE_PING,     /* word: a number, which PONG repeats */
    UCP_WIRE_PONG,

    UCP_WIRE_DEVICE_ASK,   /* word: the sender's request. See device/ipc.c */
    UCP_WIRE_DEVICE_OFFER, /* word: the receiver's */
    UCP_WIRE_RELAY_FILL,   /* word: the sender's request. See device/relay.c */
    UCP_WIRE_RELAY_FILLED, /* word: the slot. body: a status */
    UCP_WIRE_TYPES
} ucp_wire_type_t;

typedef struct {
    uint64_t length;  /* of the data */
    uint64_t send_id; /* the sender's request, if it awaits RTR or ATS; else 0 */
    uint16_t key_length;
    uint8_t is_rendezvous; /* the data stays with the sender */
    uint8_t is_offer;      /* the key is not the transport's, but a ucp_offer_t */
    uint8_t is_held; /* it would be eager if the receiver had room, which may fetch it early */
    uint8_t unused[3];
} ucp_envelope_t;

typedef struct {
    uint64_t address;
    uint64_t source; /* see ucp_rma_source */
} ucp_wire_put_t;

typedef struct {
    uint64_t receive_id;
    uint64_t length;
    uint64_t sends_ats; /* the receiver will, since it may also read for itself, or this is a put */
} ucp_wire_rtr_t;

typedef struct {
    uint64_t address;
    uint64_t length;
    uint64_t id;
} ucp_wire_get_t;

typedef struct {
    uint64_t address;
    uint64_t operand;
    uint64_t swap; /* what compare-and-swap stores */
    uint64_t id; /* with UCP_REQUEST_ID_BIT, of the request that it fetches for; else its source */
    uint64_t operation;
    uint64_t size;
} ucp_wire_atomic_t;

typedef struct {
    uint64_t id;
    uint8_t former[8]; /* as many bytes as the atomic had */
} ucp_wire_fetched_t;

_Static_assert(UCP_WIRE_TYPES <= UCT_MESSAGE_TYPES, "transports carry this many types");
_Static_assert(sizeof(ucp_envelope_t) == 24 && sizeof(ucp_wire_rtr_t) == 24 &&
                   sizeof(ucp_wire_get_t) == 24 && sizeof(ucp_wire_atomic_t) == 48,
               "the layouts are the wire format");
_Static_assert(sizeof(ucp_envelope_t) + UCT_MAX_KEY + sizeof(ucp_wire_put_t) <= UCT_MIN_BODY,
               "an envelope, its key and an address always arrive together");

/* Copies a body of a fixed size, which a peer could change or misalign. False if it has another. */
static inline bool ucp_wire_read(void *value, size_t size, const void *body, size_t length)
{
    if (length == size)
        memcpy(value, body, size);
    return length == size;
}

/* What a worker does for its transports. */
extern const uct_events_t ucp_events;

#endif

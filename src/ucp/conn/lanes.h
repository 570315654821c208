/* A worker's lanes, and which of them reaches the worker at an address. */
#ifndef UCP_CONN_LANES_H
#define UCP_CONN_LANES_H

#include <ucp/base/packed.h>
#include <ucp/base/worker.h>

/* Below this, a system call costs more than a second copy on any processor. Part of the wire. */
#define UCP_MIN_CHOSEN (16 * UCS_KIB)

/* The sizes at which a message changes protocol. */
typedef struct {
    size_t whole;             /* below this, one message */
    size_t rendezvous;        /* below this, eager fragments */
    size_t device_rendezvous; /* `rendezvous`, for sends from device memory */
    size_t chosen;            /* from here, the scheme is measured or set (proto/scheme.h) */
    size_t loan;              /* from here, an eager tagged message may be a loan */
    size_t bulk_rma;          /* puts and gets from here are the transport's read or write */
    size_t min_fragment;
    size_t max_fragment;
} ucp_thresholds_t;

/* A transport as one worker uses it. */
struct ucp_lane {
    uct_iface_t *iface; /* NULL if the context lacks the transport */
    const uct_transport_ops_t *ops;
    ucp_thresholds_t thresholds;
    uint8_t index;      /* among the worker's, and of the context's resource */
    bool was_explained; /* for UCX_PROTO_INFO */
};

/* The section of an address that holds the worker's key. Only a worker that encrypts has it. */
#define UCP_SECTION_KEY 63

/* The fixed part of a packed address. */
typedef struct UCS_S_PACKED {
    uint64_t id;
    uint64_t secret;
    uint64_t host;
    uint32_t network;
    uint32_t features; /* UCS_WIRE_* */
    uint8_t may_sleep;
} ucp_identity_t;

typedef struct {
    unsigned iface_count;
    uct_iface_t *ifaces[UCP_MAX_LANES]; /* those that exist, best first */
    ucp_lane_t lanes[UCP_MAX_LANES];
    ucp_identity_t identity; /* the worker's own */
    ucs_key_t key;           /* with UCX_ENCRYPT; its address carries it */
} ucp_lanes_t;

/* Makes an iface on each of the context's transports. After an error, close them all the same. */
ucs_status_t ucp_lanes_open(ucp_lanes_t *lanes, ucp_worker_t *worker, const uct_events_t *events);
void ucp_lanes_close(ucp_lanes_t *lanes);

static inline ucp_lane_t *ucp_lane_of(ucp_lanes_t *lanes, const uct_link_t *link)
{
    ucp_lane_t *lane = lanes->lanes;

    while (lane->iface != link->iface)
        lane++;
    return lane;
}

static inline const ucp_identity_t *ucp_address_identity(const void *address)
{
    return (const ucp_identity_t *)((const ucp_packed_header_t *)address + 1);
}

/* What each lane had against a peer, for the log. */
typedef struct {
    char text[UCP_MAX_LANES * (UCT_MAX_WHY + 16)];
} ucp_reasons_t;

/* Does nothing if `reasons` is NULL. */
void ucp_reasons_add(ucp_reasons_t *reasons, const char *lane, const char *why);

/*
 * The best lane, from index `first` on, that reaches a checked address; NULL if there is none.
 * Fills in `peer`, which points into the address, and adds to `reasons` unless that is NULL.
 */
ucp_lane_t *ucp_lane_choose(ucp_worker_t *worker, const void *address, size_t first,
                            uct_peer_t *peer, ucp_reasons_t *reasons);

/* Prints the protocol for each range of sizes, by asking each part. */
void ucp_lane_explain(const ucp_lane_t *lane, const ucp_printer_t *to);

/* One row of that table. Nothing is printed if the range, which excludes `end`, is empty. */
typedef struct {
    const char *operations;
    size_t from;
    size_t end;
    const char *protocol;
    const char *joiner; /* between the protocol and `detail`, unless that is NULL */
    const char *detail;
} ucp_lane_row_t;

void ucp_lane_print_row(const ucp_lane_t *lane, const ucp_printer_t *to, ucs_memory_type_t source,
                        ucs_memory_type_t target, ucp_lane_row_t row);

static inline void ucp_lane_print_host_row(const ucp_lane_t *lane, const ucp_printer_t *to,
                                           ucp_lane_row_t row)
{
    ucp_lane_print_row(lane, to, UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_HOST, row);
}

#endif

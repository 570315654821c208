/* A worker's address, and the choice of lane and protocol that follows from it. */
#ifndef UCP_CONN_LANES_H
#define UCP_CONN_LANES_H

#include <ucp/base/packed.h>

/* The sizes at which a message changes protocol. */
typedef struct {
    size_t whole;             /* below this, one message */
    size_t rendezvous;        /* below this, eager fragments */
    size_t device_rendezvous; /* the same, for sends from device memory */
    size_t bulk_rma;          /* from here, the bulk lane */
    size_t min_fragment;
    size_t max_fragment;
} ucp_thresholds_t;

/* A transport as one worker uses it. The index is that of the context's resource. */
struct ucp_lane {
    uct_iface_t *iface; /* NULL if the context lacks the transport */
    const uct_transport_ops_t *ops;
    ucp_thresholds_t thresholds;
    bool was_explained;
};

/* The fixed part of an address. */
typedef struct UCS_S_PACKED {
    uint64_t id;
    uint64_t secret;
    uint64_t host;
    uint32_t network;
    uint32_t features; /* UCS_WIRE_* */
    uint8_t may_sleep;
} ucp_identity_t;

void ucp_address_pack(const ucp_worker_t *worker, bool network_only, void *packed);

static inline const ucp_identity_t *ucp_address_identity(const void *address)
{
    return (const ucp_identity_t *)((const ucp_packed_header_t *)address + 1);
}

void ucp_lane_init(ucp_lane_t *lane, uct_iface_t *iface);

/* What each lane had against a peer. */
typedef struct {
    char text[UCP_MAX_LANES * (UCT_MAX_WHY + 16)];
} ucp_reasons_t;

void ucp_reasons_add(ucp_reasons_t *reasons, const char *lane, const char *why);

/*
 * The best lane, from index `first` on, that reaches a checked address; NULL if there is none.
 * Fills in `peer`, which points into the address, and adds to `reasons` unless that is NULL.
 */
ucp_lane_t *ucp_lane_choose(ucp_worker_t *worker, const void *address, size_t first,
                            uct_peer_t *peer, ucp_reasons_t *reasons);

/* Describes the thresholds, a line at a time. */
void ucp_lane_explain(const ucp_lane_t *lane, void (*print)(const char *line, void *arg),
                      void *arg);

#endif

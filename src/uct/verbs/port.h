/* The adapters of a context, and their ports. */
#ifndef UCT_VERBS_PORT_H
#define UCT_VERBS_PORT_H

#include <ucs/async/async.h>
#include <ucs/container/map.h>
#include <uct/verbs/wire.h>

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>

typedef struct verbs_transport verbs_transport_t;
typedef struct verbs_mailbox verbs_mailbox_t;
typedef struct verbs_registration verbs_registration_t;

/* An RDMA adapter that was opened, with its limits. */
typedef struct {
    verbs_transport_t *transport;
    unsigned index;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    unsigned max_srq_length; /* 0 if it has no shared receive queues, or they are not to be used */
    bool is_iwarp;
    int numa_node;
    char *pci_path;     /* its folder under /sys/devices, or NULL */
    ucs_watch_t events; /* async lock, as is the next */
    bool has_failed;
} verbs_adapter_t;

typedef struct {
    verbs_adapter_t *adapter;
    const char *name;
    uint8_t index;  /* among the transport's ports */
    uint8_t number; /* on its adapter, from 1 */
    bool by_cm;     /* it has no mailbox, and RDMA CM connects its queue pairs */
    unsigned flows; /* how many queue pairs share a transfer on it */
    unsigned megabits;
    enum ibv_mtu max_mtu; /* what it had at first, which sizes its datagram buffers */
    uint32_t max_transfer;
    verbs_mailbox_t *mailbox;

    /* Async lock. Events change these, but never the kind of network. */
    verbs_place_t place;
    uint8_t gid_index;
    uint16_t pkey_index;
    enum ibv_mtu mtu;
    unsigned ifindex; /* of its network interface, or 0 */

    /* Any thread may read these. A change fills the site that is not the current one. */
    atomic_bool is_up;
    atomic_uint prefix_bits; /* of its IP subnet; 0 if it has none */
    atomic_uint current_site;
    verbs_site_t sites[2];
} verbs_port_t;

/* The regions that are registered, in the order of their addresses (region.c). */
typedef struct {
    pthread_rwlock_t lock;
    verbs_registration_t **by_address;
    atomic_size_t count;
    atomic_uint ended; /* counts deregistered ones, so that caches notice */
} verbs_regions_t;

/* What a context has of RDMA CM (cm.c). The watch is stopped where that is not to be had. */
typedef struct {
    struct rdma_event_channel *channel;
    ucs_watch_t watch;
    struct rdma_cm_id *listener; /* for the ports that have no mailbox */

    /* Its events are never read: see witness.c. */
    struct rdma_event_channel *witness_channel;
    struct rdma_cm_id *witness;
} verbs_cm_service_t;

/* ports[i] is base.netdevs[i]. */
struct verbs_transport {
    uct_transport_t base;
    verbs_process_t process;
    unsigned adapter_count;
    verbs_adapter_t adapters[VERBS_MAX_PORTS];
    verbs_port_t ports[VERBS_MAX_PORTS];
    verbs_regions_t regions;

    /* Async lock. */
    ucs_map_t ifaces; /* by their worker's id */
    verbs_cm_service_t cm;
    bool holds_async;
};

/* Indices into the transport's ports, best first. */
typedef struct {
    unsigned count;
    uint8_t ports[VERBS_MAX_PORTS];
} verbs_ranking_t;

static inline unsigned verbs_mtu_bytes(unsigned mtu)
{
    return 128u << mtu;
}

static inline const ucs_settings_t *verbs_port_settings(const verbs_port_t *port)
{
    return port->adapter->transport->base.settings;
}

/* ---- port.c ---- */

/* Opens every port that is active and allowed. Fails with the cause if there is none. */
ucs_status_t verbs_ports_open(verbs_transport_t *transport, char why[UCT_MAX_WHY]);
void verbs_ports_close(verbs_transport_t *transport);

/* Async lock. Reads a port's state and address anew. False, with the cause, if it is unusable. */
bool verbs_port_refresh(verbs_port_t *port, char why[UCT_MAX_WHY]);

/* Async lock. Makes the port's present place, with this `number`, the site that peers are told. */
void verbs_port_publish(verbs_port_t *port, uint32_t number);

/* Has a port that is not yet in use connect through RDMA CM, if its network and UCX_TLS allow. */
void verbs_port_prefer_cm(verbs_port_t *port);

static inline const verbs_site_t *verbs_port_site(const verbs_port_t *port)
{
    return &port->sites[port->current_site];
}

/* ---- site.c ---- */

const char *verbs_network_name(unsigned network);

/* Both return the size of the packed form, or 0 if the bytes hold none. */
size_t verbs_site_pack(const verbs_site_t *site, uint8_t bytes[VERBS_MAX_PACKED_SITE]);
size_t verbs_site_unpack(const uint8_t *bytes, size_t length, verbs_site_t *site);

typedef enum {
    VERBS_OTHER_NETWORK, /* of another kind, or another InfiniBand subnet */
    VERBS_OTHER_SUBNET,  /* only a router could join the two */
    VERBS_SAME_SUBNET
} verbs_kinship_t;

/* What the two addresses say of whether a port reaches a peer's. */
verbs_kinship_t verbs_kinship(const verbs_port_t *port, const verbs_site_t *site);

/* ---- rank.c ---- */

/* The fastest first, and among those the nearest to a PCI device or, without one, to a node. */
verbs_ranking_t verbs_rank_ports(const verbs_transport_t *transport, int numa_node,
                                 const char *pci_address);
verbs_ranking_t verbs_rank_ports_near(const verbs_transport_t *transport, int numa_node,
                                      const char *pci_path);

/* ---- fork.c ---- */

/* From now on, a forked child lets go of the adapters' queues that it inherits. */
void verbs_watch_forks(void);

#endif

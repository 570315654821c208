/* The adapters of a context, and the verbs objects that are made on them. */
#ifndef UCT_VERBS_PORT_H
#define UCT_VERBS_PORT_H

#include <uct/verbs/wire.h>

#include <infiniband/verbs.h>
#include <stdatomic.h>

/* An RDMA adapter that was opened, with its limits. */
typedef struct {
    unsigned index;
    struct ibv_context *context;
    struct ibv_pd *pd;
    uint64_t max_registration;
    unsigned max_reads;
    unsigned max_queue_length;
    int numa_node;
    char *pci_path; /* its folder under /sys/devices, or NULL */
} verbs_adapter_t;

typedef struct {
    verbs_adapter_t *adapter;
    const char *name;
    uint8_t index;  /* among the transport's ports */
    uint8_t number; /* on its adapter, from 1 */
    uint8_t gid_index;
    uint16_t pkey_index;
    uint16_t fabric; /* equal for ports that may reach each other */
    enum ibv_mtu mtu;
    uint32_t max_transfer;
    unsigned megabits;
    verbs_place_t place;
} verbs_port_t;

/* ports[i] is base.netdevs[i]. */
typedef struct {
    uct_transport_t base;
    unsigned adapter_count;
    verbs_adapter_t adapters[VERBS_MAX_PORTS];
    verbs_port_t ports[VERBS_MAX_PORTS];
    atomic_uint regions_ended; /* counts deregistered regions, so that caches notice */
    ucs_list_t destroyed;      /* ifaces that only refuse requests, oldest first; async lock */
    unsigned destroyed_count;
} verbs_transport_t;

/* Indices into the transport's ports, best first. */
typedef struct {
    unsigned count;
    uint8_t ports[VERBS_MAX_PORTS];
} verbs_ranking_t;

/* ---- port.c ---- */

/* Opens every port that is active and allowed. Fails with the cause if there is none. */
ucs_status_t verbs_ports_open(verbs_transport_t *transport, char why[UCT_MAX_WHY]);
void verbs_ports_close(verbs_transport_t *transport);

/* A number that is equal for ports that may reach each other. */
uint16_t verbs_fabric(const verbs_place_t *place);
const char *verbs_network_name(unsigned network);

/* ---- rank.c ---- */

/* The fastest first, and among those the nearest to a PCI device or, without one, to a node. */
verbs_ranking_t verbs_rank_ports(const verbs_transport_t *transport, int numa_node,
                                 const char *pci_address);
verbs_ranking_t verbs_rank_ports_near(const verbs_transport_t *transport, int numa_node,
                                      const char *pci_path);

/* ---- queue.c: calls that fail leave the cause in errno ---- */

/* A completion queue, with a channel if somebody may sleep on it. */
typedef struct {
    struct ibv_cq *cq;
    struct ibv_comp_channel *channel;
} verbs_queue_t;

/* Memory of the library's own that an adapter reads and writes. A forked child does not get it. */
typedef struct {
    char *base;
    size_t size;
    struct ibv_mr *mr;
} verbs_buffer_t;

bool verbs_queue_create(verbs_queue_t *queue, const verbs_adapter_t *adapter, int length,
                        bool with_channel);
void verbs_queue_destroy(verbs_queue_t *queue);

/* Clears the channel, and asks for an event on the next completion, or only the next error. */
void verbs_queue_arm(const verbs_queue_t *queue, bool errors_only);

bool verbs_buffer_create(verbs_buffer_t *buffer, const verbs_adapter_t *adapter, size_t size);
void verbs_buffer_destroy(verbs_buffer_t *buffer);

/* Makes a reliable queue pair and describes it in `end`. Lowers the inline size as it must. */
struct ibv_qp *verbs_qp_create(const verbs_port_t *port, struct ibv_qp_init_attr *attributes,
                               unsigned access, verbs_end_t *end);
bool verbs_qp_connect(struct ibv_qp *qp, const verbs_transport_t *transport,
                      const verbs_end_t *local, const verbs_end_t *remote);

struct ibv_ah_attr verbs_route(const verbs_port_t *port, const ucs_settings_t *settings,
                               const verbs_place_t *to);

/* Describes an errno value, naming the locked-memory limit where that may be the cause. */
const char *verbs_error_text(int error);

#endif

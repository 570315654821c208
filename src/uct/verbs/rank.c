/* Orders the ports by how well they serve memory in a given place. */
#include <uct/verbs/port.h>

#include <ucs/sys/file.h>
#include <ucs/sys/topology.h>

#include <stdlib.h>
#include <string.h>

#define FAR_AWAY 1000

static unsigned count_folders(const char *path)
{
    unsigned count = 0;

    for (; *path != '\0'; path++)
        count += *path == '/';
    return count;
}

/* The bridges between two PCI devices, from their paths; FAR_AWAY under different roots. */
static unsigned pci_distance(const char *a, const char *b)
{
    size_t shared = 0;

    for (size_t i = 0; a[i] != '\0' && a[i] == b[i]; i++) {
        if (a[i] == '/')
            shared = i;
    }
    if (shared <= strlen("/sys/devices"))
        return FAR_AWAY;
    return count_folders(a + shared) + count_folders(b + shared);
}

/* Lower is better. */
static uint64_t cost_of(const verbs_port_t *port, int numa_node, const char *pci_path)
{
    const verbs_adapter_t *adapter = port->adapter;
    unsigned distance = (unsigned)ucs_topology_node_distance(numa_node, adapter->numa_node);

    if (pci_path != NULL && adapter->pci_path != NULL)
        distance += pci_distance(pci_path, adapter->pci_path);
    else
        distance += FAR_AWAY;
    /* The kind of network comes before distance, so that all ranks of a machine agree on it. */
    return (uint64_t)(UINT32_MAX - port->megabits) << 32 |
           (uint64_t)(port->place.network != VERBS_INFINIBAND) << 31 |
           (uint64_t)(VERBS_NETWORK_KINDS - port->place.network) << 24 | distance;
}

verbs_ranking_t verbs_rank_ports_near(const verbs_transport_t *transport, int numa_node,
                                      const char *pci_path)
{
    verbs_ranking_t ranking = {0};
    uint64_t costs[VERBS_MAX_PORTS];

    for (; ranking.count < transport->base.netdev_count; ranking.count++) {
        uint64_t cost = cost_of(&transport->ports[ranking.count], numa_node, pci_path);
        unsigned at = ranking.count;

        for (; at > 0 && costs[at - 1] > cost; at--) {
            costs[at] = costs[at - 1];
            ranking.ports[at] = ranking.ports[at - 1];
        }
        costs[at] = cost;
        ranking.ports[at] = (uint8_t)ranking.count;
    }
    return ranking;
}

verbs_ranking_t verbs_rank_ports(const verbs_transport_t *transport, int numa_node,
                                 const char *pci_address)
{
    char *pci_path = NULL;

    if (pci_address != NULL && pci_address[0] != '\0') {
        char link[64];
        snprintf(link, sizeof(link), "/sys/bus/pci/devices/%s", pci_address);
        pci_path = realpath(link, NULL);
    }

    int node = pci_path != NULL ? (int)ucs_file_number(-1, "%s/numa_node", pci_path) : -1;
    verbs_ranking_t ranking =
        verbs_rank_ports_near(transport, node >= 0 ? node : numa_node, pci_path);
    free(pci_path);
    return ranking;
}

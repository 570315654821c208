#include "rank_ports.h"

#include <ucs/sys/topology.h>
#include <uct/verbs/port.h>

/* For this program's copy of rank.c: the library's own calls stay bound to the real one. */
int ucs_topology_node_distance(int from, int to)
{
    return from == to || from < 0 || to < 0 ? 10 : 21;
}

void rank_made_up_ports(const made_up_port_t *ports, unsigned count, int numa_node,
                        const char *pci_path, char *order)
{
    verbs_transport_t transport = {.base.netdev_count = count};

    for (unsigned i = 0; i < count; i++) {
        transport.adapters[i].numa_node = ports[i].numa_node;
        transport.adapters[i].pci_path = (char *)ports[i].pci_path;
        transport.ports[i].adapter = &transport.adapters[i];
        transport.ports[i].megabits = ports[i].gigabits * 1000;
    }

    verbs_ranking_t ranking = verbs_rank_ports_near(&transport, numa_node, pci_path);
    for (unsigned i = 0; i < ranking.count; i++)
        order[i] = (char)('0' + ranking.ports[i]);
}

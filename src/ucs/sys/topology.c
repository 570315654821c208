#include "config.h"

#include <ucs/sys/topology.h>

#include <ucs/sys/arith.h>

#include <sched.h>
#include <unistd.h>

#ifdef HAVE_NUMA
#include <numa.h>
#include <numaif.h>
#endif

#define LOCAL_DISTANCE 10

int ucs_topology_node_count(void)
{
#ifdef HAVE_NUMA
    if (numa_max_node() > 0 && numa_available() == 0)
        return numa_max_node() + 1;
#endif
    return 1;
}

int ucs_topology_current_node(void)
{
    unsigned cpu;
    unsigned node;

    return getcpu(&cpu, &node) == 0 ? (int)node : 0;
}

int ucs_topology_node_distance(int from, int to)
{
#ifdef HAVE_NUMA
    if (from >= 0 && to >= 0 && ucs_topology_node_count() > 1 && numa_distance(from, to) > 0)
        return numa_distance(from, to);
#endif
    return LOCAL_DISTANCE;
}

size_t ucs_topology_cache_size(unsigned level)
{
    static const struct {
        int name;
        size_t common;
    } caches[] = {{_SC_LEVEL1_DCACHE_SIZE, 32 * UCS_KIB},
                  {_SC_LEVEL2_CACHE_SIZE, 512 * UCS_KIB},
                  {_SC_LEVEL3_CACHE_SIZE, 32 * UCS_MIB}};
    long size = sysconf(caches[level - 1].name);

    return size > 0 ? (size_t)size : caches[level - 1].common;
}

void ucs_topology_prefer_node(void *address, size_t length, int node)
{
#ifdef HAVE_NUMA
    if (node < 0 || ucs_topology_node_count() == 1)
        return;

    struct bitmask *nodes = numa_allocate_nodemask();
    numa_bitmask_setbit(nodes, (unsigned)node);
    /* Only a preference, and containers often forbid the call: failure changes nothing. */
    mbind(address, length, MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_free_nodemask(nodes);
#endif
}

/* Where memory and devices are, through libnuma. Without it the machine counts as one node. */
#ifndef UCS_SYS_TOPOLOGY_H
#define UCS_SYS_TOPOLOGY_H

#include <ucs/sys/compiler_def.h>

BEGIN_C_DECLS

int ucs_topology_node_count(void);

/* The node of the processor that the caller is running on. */
int ucs_topology_current_node(void);

/* The firmware's relative cost: 10 within a node, and 10 for an unknown (negative) node. */
int ucs_topology_node_distance(int from, int to);

/* The data cache of level 1, 2 or 3, in bytes. Where the processor does not tell, a common size. */
size_t ucs_topology_cache_size(unsigned level);

/* Asks for the untouched pages of a range to come from a node, whoever touches them first. */
void ucs_topology_prefer_node(void *address, size_t length, int node);

END_C_DECLS

#endif

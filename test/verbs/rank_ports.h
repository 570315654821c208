/* The ranking of ports on a made-up machine. It is in C, as the transport's structs are. */
#ifndef LANEWAY_TEST_VERBS_RANK_PORTS_H
#define LANEWAY_TEST_VERBS_RANK_PORTS_H

#include <ucs/sys/compiler_def.h>

BEGIN_C_DECLS

typedef struct {
    unsigned gigabits;
    int numa_node;
    const char *pci_path;
} made_up_port_t;

/* Writes the index of each port as a digit, best first. */
void rank_made_up_ports(const made_up_port_t *ports, unsigned count, int numa_node,
                        const char *pci_path, char *order);

END_C_DECLS

#endif

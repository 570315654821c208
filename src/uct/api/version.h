/* Open MPI's configure takes no UCX that lacks this header, and reads from it whether to build
 * btl/uct, which needs the UCT interface that Laneway does not offer. Open MPI 4 leaves btl/uct out
 * for a minor version above 8, and Open MPI 5 for a major version below 1. */
#ifndef UCT_API_VERSION_H
#define UCT_API_VERSION_H

#define UCT_VERNO_MAJOR 0
#define UCT_VERNO_MINOR 22

#endif

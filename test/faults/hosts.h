/* Ranks as hosts: each in a network namespace of its own, joined by wires. */
#ifndef LANEWAY_TEST_HOSTS_H
#define LANEWAY_TEST_HOSTS_H

#include "faults.h"

#include <sched.h>

namespace harness
{

inline void ip(const std::string &arguments)
{
    std::string command = "PATH=$PATH:/usr/sbin:/sbin ip " + arguments;
    if (system(command.c_str()) != 0) {
        GTEST_SKIP() << "cannot build the network: ip " << arguments;
    }
}

/* Joins the networks of two ranks by an interface, with addresses SUBNET.1 and .2. */
inline void add_wire(Rank &rank, const std::string &name, const std::string &subnet)
{
    rank.barrier();
    if (rank.id == 0) {
        ip("link add name " + name + " type veth peer name " + name + " netns " +
           std::to_string(rank.pid_of(1)));
    }
    rank.barrier();
    ip("address add " + subnet + "." + std::to_string(rank.id + 1) + "/24 dev " + name);
    ip("link set dev " + name + " up");
    rank.barrier();
}

/* Packets still leave, but for a host that does not exist. */
inline void cut_wire(Rank &rank, const std::string &name, const std::string &subnet)
{
    ip("neighbour replace " + subnet + "." + std::to_string(2 - rank.id) +
       " lladdr 02:00:00:00:00:99 dev " + name);
}

inline void become_host()
{
    enter_namespaces(CLONE_NEWNET);
    unsetenv("UCX_NET_DEVICES");
    ip("link set lo up");
}

} // namespace harness

#endif

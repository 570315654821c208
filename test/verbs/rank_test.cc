/* Which adapter is preferred, on a made-up machine with two sockets and PCI switches. */
#include "rank_ports.h"

#include <gtest/gtest.h>

namespace
{

const made_up_port_t PORTS[] = {
    {25, 0, "/sys/devices/pci0000:00/0000:00:03.0/0000:09:00.0"},
    {200, 0, "/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0"},
    {200, 0, "/sys/devices/pci0000:00/0000:00:02.0/0000:05:00.0/0000:06:00.0/0000:07:00.0"},
    {200, 1, "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0"}};

std::string order_for(int numa_node, const char *pci_path = nullptr)
{
    std::string order(std::size(PORTS), '?');
    rank_made_up_ports(PORTS, std::size(PORTS), numa_node, pci_path, order.data());
    return order;
}

TEST(Ranking, PrefersFastPortsOnTheNodeOfTheProcess)
{
    EXPECT_EQ(order_for(0), "1230");
    EXPECT_EQ(order_for(1), "3120");
}

TEST(Ranking, PrefersThePortUnderTheSwitchOfTheGpu)
{
    EXPECT_EQ(order_for(0, "/sys/devices/pci0000:00/0000:00:02.0/0000:05:00.0/0000:06:01.0/"
                           "0000:08:00.0"),
              "2130");
    EXPECT_EQ(order_for(1, "/sys/devices/pci0000:80/0000:80:02.0/0000:82:00.0"), "3120");
}

} // namespace

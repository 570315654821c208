/*
 * Network interfaces, and the part of a worker's address that lists them: a port, then for each
 * interface the length of its IP address and that address.
 */
#include <uct/tcp/tcp.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

static uint8_t *host_bytes(const ucs_inet_t *address, size_t *length)
{
    bool v4 = address->any.sa_family == AF_INET;

    *length = v4 ? sizeof(address->v4.sin_addr) : sizeof(address->v6.sin6_addr);
    return v4 ? (uint8_t *)&address->v4.sin_addr : (uint8_t *)&address->v6.sin6_addr;
}

/* With a NULL mask, whether the hosts are equal. */
static bool same_subnet(const ucs_inet_t *a, const ucs_inet_t *b, const ucs_inet_t *mask)
{
    size_t length;
    uint8_t difference = 0;

    if (a->any.sa_family != b->any.sa_family)
        return false;

    const uint8_t *first = host_bytes(a, &length);
    const uint8_t *second = host_bytes(b, &length);
    const uint8_t *bits = mask == NULL ? NULL : host_bytes(mask, &length);
    for (size_t i = 0; i < length; i++)
        difference |= (first[i] ^ second[i]) & (bits == NULL ? 0xff : bits[i]);
    return difference == 0;
}

static bool is_loopback(const ucs_inet_t *address)
{
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static void consider(tcp_transport_t *transport, const struct ifaddrs *entry, int family,
                     const char *allowed)
{
    uct_transport_t *base = &transport->base;
    tcp_device_t device = {0};

    /* A link-local address means nothing without the peer's own name for its interface. */
    if (base->device_count == UCT_MAX_DEVICES || !(entry->ifa_flags & IFF_UP) ||
        !ucs_inet_set(&device.address, entry->ifa_addr, sizeof(device.address)) ||
        device.address.any.sa_family != family ||
        (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&device.address.v6.sin6_addr)) ||
        !ucs_list_setting_allows(allowed, entry->ifa_name))
        return;
    for (unsigned i = 0; i < base->device_count; i++) {
        if (strcmp(base->devices[i].name, entry->ifa_name) == 0)
            return;
    }
    if (!ucs_inet_set(&device.mask, entry->ifa_netmask, sizeof(device.mask)))
        device.mask = device.address;
    device.is_loopback = is_loopback(&device.address);

    uct_device_t *named = &base->devices[base->device_count];
    ucs_inet_text_t text = ucs_inet_text(&device.address);
    snprintf(named->name, sizeof(named->name), "%s", entry->ifa_name);
    snprintf(named->detail, sizeof(named->detail), "%.*s", (int)strlen(text.text) - 2, text.text);
    transport->devices[base->device_count++] = device;
}

static ucs_status_t find_devices(tcp_transport_t *transport, const ucs_settings_t *settings,
                                 const struct ifaddrs *list)
{
    size_t count = 1;

    for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
        count++;
    transport->own = calloc(count, sizeof(*transport->own));
    if (transport->own == NULL)
        return UCS_ERR_NO_MEMORY;
    for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
        transport->own_count += ucs_inet_set(&transport->own[transport->own_count], entry->ifa_addr,
                                             sizeof(ucs_inet_t));

    for (int choice = 0; choice < 2; choice++) {
        for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
            consider(transport, entry, settings->tcp_families[choice], settings->net_devices);
    }
    return transport->base.device_count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE;
}

ucs_status_t tcp_open(const ucs_settings_t *settings, uct_transport_t **result,
                      char why[UCT_MAX_WHY])
{
    struct ifaddrs *list;

    if (getifaddrs(&list) != 0) {
        snprintf(why, UCT_MAX_WHY, "cannot list the interfaces: %s", ucs_errno_text(errno));
        return UCS_ERR_NO_DEVICE;
    }

    tcp_transport_t *transport = calloc(1, sizeof(*transport));
    ucs_status_t status =
        transport == NULL ? UCS_ERR_NO_MEMORY : find_devices(transport, settings, list);
    freeifaddrs(list);
    if (status == UCS_ERR_NO_DEVICE)
        snprintf(why, UCT_MAX_WHY,
                 "no interface that is up matches UCX_NET_DEVICES=%.100s and UCX_TCP_AF_PRIO=%.20s",
                 settings->net_devices, ucs_settings_text(settings, "TCP_AF_PRIO"));
    if (status != UCS_OK) {
        if (transport != NULL)
            tcp_close(&transport->base);
        return status;
    }
    /* Set from the size sweeps of contrib/compare. */
    transport->base.sizes = (uct_sizes_t){.whole_message = TCP_GATHER_SIZE,
                                          .min_fragment = TCP_MAX_BODY,
                                          .max_fragment = TCP_MAX_BODY,
                                          .rendezvous = 512 * UCS_KIB,
                                          .bulk_rma = SIZE_MAX,
                                          .latency_s = 1e-5,
                                          .bytes_per_s = 3e9};
    *result = &transport->base;
    return UCS_OK;
}

void tcp_close(uct_transport_t *transport)
{
    free(((tcp_transport_t *)transport)->own);
    free(transport);
}

static void pack_address(tcp_iface_t *iface, in_port_t port)
{
    const tcp_transport_t *transport = (const tcp_transport_t *)iface->base.transport;
    uint8_t *address = iface->base.address;
    size_t used = sizeof(port);

    memcpy(address, &port, sizeof(port));
    for (unsigned i = 0; i < transport->base.device_count; i++) {
        size_t length;
        const uint8_t *host = host_bytes(&transport->devices[i].address, &length);

        if (used + 1 + length > UCT_MAX_ADDRESS)
            break;
        address[used++] = (uint8_t)length;
        memcpy(address + used, host, length);
        used += length;
    }
    iface->base.address_length = used;
}

/* From a random place, so that the ranks of a host do not all try the same ports in turn. */
static int listen_in_range(ucs_inet_t *local, const unsigned ports[2])
{
    unsigned count = ports[1] - ports[0] + 1;
    unsigned start = (unsigned)(ucs_random_id() % count);

    for (unsigned i = 0; i < count; i++) {
        local->v4.sin_port = htons((uint16_t)(ports[0] + (start + i) % count));

        int fd = ucs_tcp_listen(local);
        if (fd >= 0 || (errno != EADDRINUSE && errno != EACCES))
            return fd;
    }
    return -1;
}

/* One socket serves all interfaces. Where there is only one, no other sees the port. */
int tcp_listen(tcp_iface_t *iface)
{
    const tcp_transport_t *transport = (const tcp_transport_t *)iface->base.transport;
    ucs_inet_t local = transport->devices[0].address;
    socklen_t length = sizeof(local);

    if (transport->base.device_count > 1) {
        memset(&local, 0, sizeof(local));
        local.any.sa_family = AF_INET;
        for (unsigned i = 0; i < transport->base.device_count; i++) {
            if (transport->devices[i].address.any.sa_family == AF_INET6)
                local.any.sa_family = AF_INET6;
        }
    }

    int fd = listen_in_range(&local, transport->base.settings->tcp_ports);
    if (fd >= 0 && getsockname(fd, &local.any, &length) != 0)
        ucs_fd_close(&fd);
    pack_address(iface, local.v4.sin_port);
    return fd;
}

enum {
    ON_LOOPBACK,
    ON_OUR_SUBNET,
    ROUTED,
    USELESS
};

static int rank_address(const tcp_transport_t *transport, const uct_peer_t *peer,
                        const ucs_inet_t *address)
{
    int rank = USELESS;

    if (is_loopback(address))
        return peer->same_network ? ON_LOOPBACK : USELESS;
    /* Such as a container bridge that has one address on every host: it would lead back here. */
    for (size_t i = 0; i < transport->own_count && !peer->same_network; i++) {
        if (same_subnet(&transport->own[i], address, NULL))
            return USELESS;
    }
    for (unsigned i = 0; i < transport->base.device_count; i++) {
        const tcp_device_t *device = &transport->devices[i];
        if (same_subnet(&device->address, address, &device->mask))
            return ON_OUR_SUBNET;
        if (!device->is_loopback || peer->same_network)
            rank = ROUTED;
    }
    return rank;
}

/* The peer's addresses that are worth trying, best first. */
size_t tcp_candidates(const uct_iface_t *iface, const uct_peer_t *peer,
                      ucs_inet_t candidates[UCT_MAX_DEVICES])
{
    const uint8_t *bytes = peer->address;
    size_t count = 0;

    for (int rank = ON_LOOPBACK; rank < USELESS; rank++) {
        for (size_t at = sizeof(in_port_t); at < peer->address_length; at += 1 + bytes[at]) {
            ucs_inet_t address = {.v6.sin6_family = bytes[at] == 4 ? AF_INET : AF_INET6};
            size_t length;
            uint8_t *host = host_bytes(&address, &length);

            if (bytes[at] != length || at + 1 + length > peer->address_length)
                return 0;
            memcpy(host, bytes + at + 1, length);
            memcpy(&address.v4.sin_port, bytes, sizeof(in_port_t));
            if (count < UCT_MAX_DEVICES &&
                rank_address((const tcp_transport_t *)iface->transport, peer, &address) == rank)
                candidates[count++] = address;
        }
    }
    return count;
}

const char *tcp_device_name(const uct_iface_t *iface, int fd)
{
    const tcp_transport_t *transport = (const tcp_transport_t *)iface->transport;
    ucs_inet_t local = {0};
    socklen_t length = sizeof(local);

    getsockname(fd, &local.any, &length);
    if (local.any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&local.v6.sin6_addr)) {
        memmove(&local.v4.sin_addr, &local.v6.sin6_addr.s6_addr[12], sizeof(local.v4.sin_addr));
        local.any.sa_family = AF_INET;
    }
    for (unsigned i = 0; i < transport->base.device_count; i++) {
        if (same_subnet(&transport->devices[i].address, &local, NULL))
            return transport->base.devices[i].name;
    }
    return transport->base.devices[0].name;
}

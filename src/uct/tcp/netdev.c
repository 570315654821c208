/* Opening the transport: which of this host's interfaces and addresses it offers, and how fast. */
#include <uct/tcp/tcp.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/if.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

/* What a virtual machine's interface, which states no speed, is taken to have. */
#define UNKNOWN_MEGABITS 1000

/* Where there are more addresses than a worker's address can hold, the last kinds are left out. */
typedef enum {
    LOOPBACK,
    ORDINARY,
    HOST_ONLY, /* bridges and dummies, of which a container host has many */
    NO_CARRIER
} kind_t;

typedef struct {
    tcp_local_t local;
    const char *name;
    kind_t kind;
    size_t nth;   /* among the addresses of its interface */
    size_t order; /* among all: by family, and then as the kernel lists them */
} found_t;

static bool ask_driver(int fd, const char *name, void *command)
{
    struct ifreq request = {.ifr_data = command};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    return ioctl(fd, SIOCETHTOOL, &request) == 0;
}

/* Four steps for each doubling, which tells apart all the speeds that are sold. */
static uint8_t encode_speed(uint32_t megabits)
{
    unsigned doublings = ucs_log2(megabits | 4);

    return (uint8_t)(4 * doublings + (megabits >> (doublings - 2)) % 4);
}

/* Through ioctl, since /sys may be that of another network namespace. */
static void describe(int fd, const struct ifaddrs *entry, found_t *found)
{
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    struct ethtool_cmd link = {.cmd = ETHTOOL_GSET};
    uint32_t megabits = ask_driver(fd, found->name, &link) ? ethtool_cmd_speed(&link) : 0;

    if (!(entry->ifa_flags & (IFF_RUNNING | IFF_LOWER_UP)))
        found->kind = NO_CARRIER;
    else if (ask_driver(fd, found->name, &driver) &&
             (strcmp(driver.driver, "bridge") == 0 || strcmp(driver.driver, "dummy") == 0))
        found->kind = HOST_ONLY;
    else
        found->kind = ORDINARY;

    /* A tunnel is slower than the interface beneath it, whatever it claims. */
    if (found->kind == NO_CARRIER || (entry->ifa_flags & IFF_POINTOPOINT))
        found->local.speed = 0;
    else
        found->local.speed =
            encode_speed(megabits == 0 || megabits > INT32_MAX ? UNKNOWN_MEGABITS : megabits);
}

/* Fills in found[count] if the address is to be offered. */
static bool consider(int fd, const struct ifaddrs *entry, int family, found_t *found, size_t count)
{
    found_t *next = &found[count];
    tcp_local_t *local = &next->local;
    const found_t *previous = NULL;

    *next = (found_t){.name = entry->ifa_name, .order = count};
    /* A link-local address means nothing without the peer's own name for its interface. */
    if (!(entry->ifa_flags & IFF_UP) ||
        !ucs_inet_set(&local->address, entry->ifa_addr, sizeof(local->address)) ||
        local->address.any.sa_family != family ||
        (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&local->address.v6.sin6_addr)))
        return false;
    if (!ucs_inet_set(&local->mask, entry->ifa_netmask, sizeof(local->mask)))
        local->mask = local->address;

    bool is_loopback = tcp_is_loopback(&local->address);
    for (size_t i = count; i-- > 0 && previous == NULL;) {
        if (is_loopback ? found[i].kind == LOOPBACK
                        : found[i].kind != LOOPBACK && strcmp(found[i].name, next->name) == 0)
            previous = &found[i];
    }
    /* One loopback address is enough, since it always works. */
    if (is_loopback)
        return previous == NULL;
    if (previous == NULL) {
        describe(fd, entry, next);
    } else {
        next->kind = previous->kind;
        next->nth = previous->nth + 1;
        local->speed = previous->local.speed;
    }
    return true;
}

static int compare_found(const void *first, const void *second)
{
    const found_t *a = first;
    const found_t *b = second;

    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    if (a->nth != b->nth)
        return a->nth < b->nth ? -1 : 1;
    if (a->local.speed != b->local.speed)
        return a->local.speed > b->local.speed ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

/* False if a worker's address has no room for it. */
static bool offer(tcp_transport_t *transport, const found_t *found)
{
    uct_transport_t *base = &transport->base;
    unsigned index = 0;

    if (!tcp_address_add(transport, &found->local))
        return false;
    while (index < base->netdev_count && strcmp(base->netdevs[index].name, found->name) != 0)
        index++;
    if (index == base->netdev_count) {
        uct_netdev_t *listed = &base->netdevs[base->netdev_count++];
        ucs_inet_text_t text = ucs_inet_text(&found->local.address);

        snprintf(listed->name, sizeof(listed->name), "%s", found->name);
        snprintf(listed->detail, sizeof(listed->detail), "%.*s", (int)strlen(text.text) - 2,
                 text.text);
    }
    transport->locals[transport->local_count] = found->local;
    transport->locals[transport->local_count++].name = base->netdevs[index].name;
    return true;
}

static void offer_best(tcp_transport_t *transport, found_t *found, size_t count)
{
    size_t offered = 0;

    qsort(found, count, sizeof(*found), compare_found);
    while (offered < count && offer(transport, &found[offered]))
        offered++;
    if (offered < count)
        ucs_log_once(found[offered].kind == ORDINARY && found[offered].nth == 0
                         ? UCS_LOG_LEVEL_WARN
                         : UCS_LOG_LEVEL_DIAG,
                     "tcp offers %zu of this host's %zu addresses, and leaves out %s and others; "
                     "if peers need one of those, name its interface in UCX_NET_DEVICES",
                     offered, count, found[offered].name);
}

static ucs_status_t find_addresses(tcp_transport_t *transport, const ucs_settings_t *settings,
                                   const struct ifaddrs *list)
{
    size_t most = 1;
    size_t count = 0;

    for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
        most++;
    transport->own = calloc(most, sizeof(*transport->own));

    found_t *found = transport->own == NULL ? NULL : calloc(most, sizeof(*found));
    if (found == NULL)
        return UCS_ERR_NO_MEMORY;
    for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
        transport->own_count += ucs_inet_set(&transport->own[transport->own_count], entry->ifa_addr,
                                             sizeof(ucs_inet_t));

    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (int choice = 0; choice < 2; choice++) {
        for (const struct ifaddrs *entry = list; entry != NULL; entry = entry->ifa_next)
            count += ucs_list_setting_allows(settings->net_devices, entry->ifa_name) &&
                     consider(fd, entry, settings->tcp_families[choice], found, count);
    }
    ucs_fd_close(&fd);
    offer_best(transport, found, count);
    free(found);
    return count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE;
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
        transport == NULL ? UCS_ERR_NO_MEMORY : find_addresses(transport, settings, list);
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

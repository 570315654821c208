/* Finds the usable ports, and chooses each one's GID, partition and MTU. */
#include <uct/verbs/queue.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/file.h>

#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#define PKEY_NUMBER 0x7fffu
#define PKEY_FULL_MEMBER 0x8000u
#define EFA_VENDOR 0x1d0fu

static verbs_network_t network_of(const struct ibv_gid_entry *entry, bool is_ethernet)
{
    struct in6_addr address;

    if (!is_ethernet)
        return VERBS_INFINIBAND;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return VERBS_ROCE_V1;
    memcpy(&address, entry->gid.raw, sizeof(address));
    if (IN6_IS_ADDR_V4MAPPED(&address))
        return VERBS_ROCE_V2_IPV4;
    return IN6_IS_ADDR_LINKLOCAL(&address) ? VERBS_ROCE_V2_LINK_LOCAL : VERBS_ROCE_V2_IPV6;
}

/* Left to itself, takes the first GID of the most routable kind. A port in use keeps its kind. */
static bool choose_gid(verbs_port_t *port, const struct ibv_port_attr *attributes, unsigned wanted)
{
    bool found = false;

    for (int index = 0; index < attributes->gid_tbl_len && index <= UINT8_MAX; index++) {
        struct ibv_gid_entry entry;

        if ((wanted != UCS_NUMBER_AUTO && wanted != (unsigned)index) ||
            ibv_query_gid_ex(port->adapter->context, port->number, (uint32_t)index, &entry, 0) != 0)
            continue;

        verbs_network_t network =
            port->adapter->is_iwarp
                ? VERBS_IWARP
                : network_of(&entry, attributes->link_layer == IBV_LINK_LAYER_ETHERNET);
        if ((found && network <= port->place.network) ||
            (port->max_mtu != 0 && network != port->place.network))
            continue;
        found = true;
        port->gid_index = (uint8_t)index;
        port->ifindex = entry.ndev_ifindex;
        /* Other threads read this once the port is in use. */
        if (port->max_mtu == 0)
            port->place.network = (uint8_t)network;
        memcpy(port->place.gid, entry.gid.raw, sizeof(entry.gid.raw));
        if (network == VERBS_INFINIBAND || network == VERBS_ROCE_V2_IPV4)
            break;
    }
    return found;
}

/* Writes an address or a mask in the form of a GID, with `fill` before the marker of IPv4. */
static bool as_gid(const struct sockaddr *address, uint8_t fill, uint8_t gid[16])
{
    if (address != NULL && address->sa_family == AF_INET6) {
        memcpy(gid, &((const struct sockaddr_in6 *)address)->sin6_addr, 16);
    } else if (address != NULL && address->sa_family == AF_INET) {
        memset(gid, fill, 10);
        memset(gid + 10, UINT8_MAX, 2);
        memcpy(gid + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
    } else {
        return false;
    }
    return true;
}

/* Finds the subnet of a GID. An iWARP port's GID is no address, so it takes its interface's. */
static bool find_subnet(verbs_port_t *port)
{
    struct ifaddrs *all;
    unsigned prefix_bits = 0;
    bool found = false;

    if (getifaddrs(&all) != 0)
        return false;
    for (const struct ifaddrs *each = all; each != NULL && !found; each = each->ifa_next) {
        uint8_t address[16];
        uint8_t mask[16];

        if (!as_gid(each->ifa_addr, 0, address) || !as_gid(each->ifa_netmask, UINT8_MAX, mask))
            continue;
        found = port->place.network == VERBS_IWARP
                    ? if_nametoindex(each->ifa_name) == port->ifindex
                    : memcmp(address, port->place.gid, sizeof(address)) == 0;
        for (size_t i = 0; found && i < sizeof(mask); i++) {
            prefix_bits += (unsigned)__builtin_popcount(mask[i]);
            port->place.gid[i] = address[i];
        }
    }
    freeifaddrs(all);
    port->prefix_bits = prefix_bits;
    return found;
}

/* Two limited members of a partition cannot talk to each other, so only a full one will do. */
static bool choose_pkey(verbs_port_t *port, const struct ibv_port_attr *attributes, unsigned wanted)
{
    for (int index = 0; index < attributes->pkey_tbl_len; index++) {
        __be16 raw;

        if (ibv_query_pkey(port->adapter->context, port->number, index, &raw) != 0)
            continue;

        unsigned pkey = be16toh(raw);
        if ((pkey & PKEY_FULL_MEMBER) && (pkey & PKEY_NUMBER) != 0 &&
            (wanted == UCS_NUMBER_AUTO || (wanted & PKEY_NUMBER) == (pkey & PKEY_NUMBER))) {
            port->pkey_index = (uint16_t)index;
            return true;
        }
    }
    return false;
}

/* From sysfs, which knows of speeds that are newer than the headers. */
static unsigned read_megabits(const verbs_port_t *port)
{
    long gigabits = ucs_file_number(0, "%s/ports/%u/rate",
                                    port->adapter->context->device->ibdev_path, port->number);

    return gigabits > 0 ? (unsigned)gigabits * 1000 : 1000;
}

/* A bond spreads queue pairs over its members, so it takes one for each. */
static unsigned count_flows(const verbs_port_t *port)
{
    unsigned flows = verbs_port_settings(port)->ib_num_paths;
    char name[IF_NAMESIZE];
    char path[64];
    FILE *members;

    if (flows == UCS_NUMBER_AUTO) {
        flows = 0;
        snprintf(path, sizeof(path), "/sys/class/net/%s/bonding/slaves",
                 if_indextoname(port->ifindex, name) != NULL ? name : "");
        if ((members = fopen(path, "re")) != NULL) {
            while (fscanf(members, "%15s", name) == 1)
                flows++;
            fclose(members);
        }
    }
    return (unsigned)ucs_size_clamp(flows, 1, VERBS_MAX_FLOWS);
}

/* One that fails may be left half changed, and is not used until a later reading succeeds. */
static bool read_port(verbs_port_t *port, const struct ibv_port_attr *attributes,
                      char why[UCT_MAX_WHY])
{
    const ucs_settings_t *settings = verbs_port_settings(port);
    bool is_iwarp = port->adapter->is_iwarp;

    if (attributes->state != IBV_PORT_ACTIVE)
        snprintf(why, UCT_MAX_WHY,
                 "%s is not active (%s); check its cable, and its subnet manager or interface",
                 port->name, ibv_port_state_str(attributes->state));
    else if (!choose_gid(port, attributes, is_iwarp ? 0 : settings->ib_gid_index))
        snprintf(why, UCT_MAX_WHY, "%s has no GID for UCX_IB_GID_INDEX=%s; see ibv_devinfo -v",
                 port->name, ucs_settings_text(settings, "IB_GID_INDEX"));
    else if (!is_iwarp && !choose_pkey(port, attributes, settings->ib_pkey))
        snprintf(why, UCT_MAX_WHY, "%s is a full member of no partition for UCX_IB_PKEY=%s",
                 port->name, ucs_settings_text(settings, "IB_PKEY"));
    else if (port->place.network != VERBS_INFINIBAND && !find_subnet(port) && is_iwarp)
        snprintf(why, UCT_MAX_WHY, "%s is iWARP, and its interface needs an IP address",
                 port->name);
    else
        return true;
    return false;
}

bool verbs_port_refresh(verbs_port_t *port, char why[UCT_MAX_WHY])
{
    unsigned most = verbs_port_settings(port)->ib_path_mtu;
    struct ibv_port_attr attributes;
    int error = ibv_query_port(port->adapter->context, port->number, &attributes);

    if (error != 0) {
        snprintf(why, UCT_MAX_WHY, "%s cannot be queried: %s", port->name, ucs_errno_text(error));
        return false;
    }
    if (!read_port(port, &attributes, why))
        return false;

    if (port->max_mtu == 0) {
        port->max_mtu = attributes.active_mtu;
        port->max_transfer = attributes.max_msg_sz;
        port->place.needs_grh =
            port->place.network != VERBS_INFINIBAND || (attributes.flags & IBV_QPF_GRH_REQUIRED);
    }
    port->mtu = (enum ibv_mtu)ucs_size_min(attributes.active_mtu, port->max_mtu);
    while (most != 0 && verbs_mtu_bytes(port->mtu) > most)
        port->mtu--;
    port->place.lid = port->place.network == VERBS_INFINIBAND ? attributes.lid : 0;
    return true;
}

void verbs_port_publish(verbs_port_t *port, uint32_t number)
{
    unsigned next = !port->current_site;

    port->sites[next] = (verbs_site_t){.place = port->place,
                                       .number = number,
                                       .port = port->index,
                                       .by_cm = port->by_cm,
                                       .mtu = (uint8_t)port->mtu};
    port->current_site = next;
}

static void close_adapter(verbs_adapter_t *adapter)
{
    if (adapter->pd != NULL)
        ibv_dealloc_pd(adapter->pd);
    ucs_fd_forget(adapter->context->cmd_fd);
    ucs_fd_forget(adapter->context->async_fd);
    ibv_close_device(adapter->context);
    free(adapter->pci_path);
}

static void locate_adapter(verbs_adapter_t *adapter)
{
    const char *folder = adapter->context->device->ibdev_path;
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/device", folder);
    adapter->pci_path = realpath(path, NULL);
    adapter->numa_node = (int)ucs_file_number(-1, "%s/numa_node", path);
}

/* Returns the number of its ports, or 0 with the adapter closed. */
static unsigned open_adapter(verbs_adapter_t *adapter, struct ibv_device *found,
                             char why[UCT_MAX_WHY])
{
    struct ibv_device_attr *limits = &adapter->limits;
    const char *name = ibv_get_device_name(found);

    adapter->context = ibv_open_device(found);
    if (adapter->context == NULL) {
        snprintf(why, UCT_MAX_WHY, "%s cannot be opened: %s; check the access to /dev/infiniband",
                 name, ucs_errno_text(errno));
        return 0;
    }
    /* A forked child that kept these would keep a dead parent's queue pairs answering. */
    ucs_fd_keep(adapter->context->cmd_fd);
    ucs_fd_keep(adapter->context->async_fd);

    if ((adapter->pd = ibv_alloc_pd(adapter->context)) == NULL ||
        (errno = ibv_query_device(adapter->context, limits)) != 0) {
        snprintf(why, UCT_MAX_WHY, "%s cannot be set up: %s", name, verbs_error_text(errno));
    } else if (limits->vendor_id == EFA_VENDOR) {
        snprintf(why, UCT_MAX_WHY, "%s is an EFA, which Laneway does not drive, so TCP is used",
                 name);
    } else if ((found->transport_type != IBV_TRANSPORT_IB &&
                found->transport_type != IBV_TRANSPORT_IWARP) ||
               limits->max_qp_rd_atom == 0 || limits->phys_port_cnt == 0) {
        snprintf(why, UCT_MAX_WHY, "%s is not InfiniBand, RoCE or iWARP, so TCP is used", name);
    } else {
        adapter->is_iwarp = found->transport_type == IBV_TRANSPORT_IWARP;
        /* iWARP ends a connection that finds no buffer, so each needs buffers of its own. */
        if (limits->max_srq > 0 && !adapter->is_iwarp && adapter->transport->base.settings->rc_srq)
            adapter->max_srq_length = (unsigned)limits->max_srq_wr;
        locate_adapter(adapter);
        return limits->phys_port_cnt;
    }
    close_adapter(adapter);
    return 0;
}

/* A port is named as mlx5_0:1, and mlx5_0 names all of that adapter's. */
static bool is_allowed(const char *list, const char *adapter, unsigned number)
{
    char name[IBV_SYSFS_NAME_MAX + 16];

    snprintf(name, sizeof(name), "%s:%u", adapter, number);
    if (list[0] == '^')
        return ucs_list_setting_allows(list, name) && ucs_list_setting_allows(list, adapter);
    return ucs_list_setting_allows(list, name) || ucs_list_setting_allows(list, adapter);
}

/* Before the adapter is opened, the number of its ports is not known. */
static bool may_be_allowed(const char *list, const char *adapter)
{
    return is_allowed(list, adapter, 1) || is_allowed(list, adapter, 2) ||
           (list[0] != '^' && strstr(list, adapter) != NULL);
}

static bool set_up_port(verbs_port_t *port, char why[UCT_MAX_WHY])
{
    bool may_connect = port->adapter->transport->process.modes & VERBS_MODE_CONNECTED;

    if (port->adapter->is_iwarp && !may_connect) {
        snprintf(why, UCT_MAX_WHY, "%s is iWARP, which has no datagrams; add rc to UCX_TLS",
                 port->name);
        return false;
    }
    if (!verbs_port_refresh(port, why))
        return false;
    port->megabits = read_megabits(port);
    port->flows = count_flows(port);
    return true;
}

void verbs_port_prefer_cm(verbs_port_t *port)
{
    verbs_transport_t *transport = port->adapter->transport;
    uct_netdev_t *listed = &transport->base.netdevs[port->index];
    size_t used = strlen(listed->detail);

    port->by_cm = (transport->process.modes & VERBS_MODE_CONNECTED) &&
                  (port->adapter->is_iwarp || port->place.network >= VERBS_ROCE_V2_LINK_LOCAL);
    if (port->by_cm)
        snprintf(listed->detail + used, sizeof(listed->detail) - used, ", RDMA CM");
}

static void add_port(verbs_transport_t *transport, verbs_adapter_t *adapter, unsigned number,
                     char why[UCT_MAX_WHY])
{
    unsigned index = transport->base.netdev_count;
    uct_netdev_t *listed = &transport->base.netdevs[index];
    verbs_port_t *port = &transport->ports[index];

    snprintf(listed->name, sizeof(listed->name), "%.26s:%u",
             ibv_get_device_name(adapter->context->device), number & UINT8_MAX);
    *port = (verbs_port_t){.adapter = adapter,
                           .name = listed->name,
                           .index = (uint8_t)index,
                           .number = (uint8_t)number};
    if (!set_up_port(port, why)) {
        ucs_log(UCS_LOG_LEVEL_INFO, "rc_verbs: %s", why);
        return;
    }
    snprintf(listed->detail, sizeof(listed->detail), "%s, %u Gb/s, GID index %u, MTU %u",
             verbs_network_name(port->place.network), port->megabits / 1000, port->gid_index,
             verbs_mtu_bytes(port->mtu));
    if (adapter->is_iwarp || transport->base.settings->ib_rdma_cm)
        verbs_port_prefer_cm(port);
    transport->base.netdev_count++;
}

static void add_adapter(verbs_transport_t *transport, struct ibv_device *found,
                        char why[UCT_MAX_WHY])
{
    const char *list = transport->base.settings->net_devices;
    const char *name = ibv_get_device_name(found);
    unsigned ports_before = transport->base.netdev_count;

    if (!may_be_allowed(list, name))
        return;

    verbs_adapter_t *adapter = &transport->adapters[transport->adapter_count];
    *adapter = (verbs_adapter_t){.transport = transport, .index = transport->adapter_count};
    unsigned port_count = open_adapter(adapter, found, why);
    for (unsigned number = 1; number <= port_count; number++) {
        if (is_allowed(list, name, number) && transport->base.netdev_count < VERBS_MAX_PORTS)
            add_port(transport, adapter, number, why);
    }
    if (transport->base.netdev_count > ports_before)
        transport->adapter_count++;
    else if (port_count > 0)
        close_adapter(adapter);
}

/* Whether the kernel has an adapter that the settings allow. `why` is for if no port opens. */
static bool kernel_has_adapter(const char *list, char why[UCT_MAX_WHY])
{
    DIR *folder = opendir("/sys/class/infiniband");
    bool found = false;

    snprintf(why, UCT_MAX_WHY, "this machine has no RDMA device");
    if (folder == NULL)
        return false;
    for (struct dirent *entry; !found && (entry = readdir(folder)) != NULL;) {
        if (entry->d_name[0] == '.')
            continue;
        found = may_be_allowed(list, entry->d_name);
        if (found)
            snprintf(why, UCT_MAX_WHY,
                     "libibverbs has no provider for %.64s, or /dev/infiniband is missing; install "
                     "ibverbs-providers, and give a container the device",
                     entry->d_name);
        else
            snprintf(why, UCT_MAX_WHY, "UCX_NET_DEVICES=%.160s names no RDMA device", list);
    }
    closedir(folder);
    return found;
}

static int compare_names(const void *a, const void *b)
{
    return strverscmp(ibv_get_device_name(*(struct ibv_device *const *)a),
                      ibv_get_device_name(*(struct ibv_device *const *)b));
}

ucs_status_t verbs_ports_open(verbs_transport_t *transport, char why[UCT_MAX_WHY])
{
    int count = 0;

    if (!kernel_has_adapter(transport->base.settings->net_devices, why))
        return UCS_ERR_NO_DEVICE;

    /* Before Linux 5.12, a fork could move pinned pages from under the adapter. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init() != 0)
        ucs_log_once(UCS_LOG_LEVEL_DIAG, "rc_verbs: fork is unsafe on this kernel, since verbs "
                                         "were in use already; set RDMAV_FORK_SAFE=1");
    verbs_watch_forks();

    struct ibv_device **list = ibv_get_device_list(&count);
    if (list != NULL) {
        /* Like machines then pair like ports. */
        qsort((void *)list, (size_t)count, sizeof(struct ibv_device *), compare_names);
        for (int i = 0; i < count && transport->base.netdev_count < VERBS_MAX_PORTS; i++)
            add_adapter(transport, list[i], why);
        ibv_free_device_list(list);
    }
    return transport->base.netdev_count > 0 ? UCS_OK : UCS_ERR_IO_ERROR;
}

void verbs_ports_close(verbs_transport_t *transport)
{
    for (unsigned i = 0; i < transport->adapter_count; i++)
        close_adapter(&transport->adapters[i]);
}

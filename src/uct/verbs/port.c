/* Finds the usable ports, and chooses each one's GID, partition and MTU. */
#include <uct/verbs/port.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#define PKEY_NUMBER 0x7fffu
#define PKEY_FULL_MEMBER 0x8000u

const char *verbs_network_name(unsigned network)
{
    static const char *const names[VERBS_NETWORK_KINDS] = {"InfiniBand", "RoCE v1",
                                                           "RoCE v2 on link-local IPv6",
                                                           "RoCE v2 on IPv6", "RoCE v2 on IPv4"};

    return network < VERBS_NETWORK_KINDS ? names[network] : "an unknown network";
}

uint16_t verbs_fabric(const verbs_place_t *place)
{
    /* The first half of an InfiniBand GID is its subnet. RoCE may be routed. */
    uint64_t subnet = place->network == VERBS_INFINIBAND ? ucs_checksum(place->gid, 8) : 0;

    return (uint16_t)(subnet << 3 | place->network);
}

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

/* Left to itself, takes the first GID of the most routable kind. */
static bool choose_gid(verbs_port_t *port, const struct ibv_port_attr *attributes, unsigned wanted)
{
    bool found = false;

    for (int index = 0; index < attributes->gid_tbl_len && index <= UINT8_MAX; index++) {
        struct ibv_gid_entry entry;

        if ((wanted != UCS_NUMBER_AUTO && wanted != (unsigned)index) ||
            ibv_query_gid_ex(port->adapter->context, port->number, (uint32_t)index, &entry, 0) != 0)
            continue;

        verbs_network_t network =
            network_of(&entry, attributes->link_layer == IBV_LINK_LAYER_ETHERNET);
        if (found && network <= port->place.network)
            continue;
        found = true;
        port->gid_index = (uint8_t)index;
        port->place.network = (uint8_t)network;
        memcpy(port->place.gid, entry.gid.raw, sizeof(port->place.gid));
        if (network == VERBS_INFINIBAND || network == VERBS_ROCE_V2_IPV4)
            break;
    }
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

static unsigned mtu_bytes(enum ibv_mtu mtu)
{
    return 128u << mtu;
}

/* From sysfs, which knows of speeds that are newer than the headers. */
static unsigned read_megabits(const verbs_port_t *port)
{
    char text[PATH_MAX];
    unsigned gigabits = 0;

    snprintf(text, sizeof(text), "%s/ports/%u/rate", port->adapter->context->device->ibdev_path,
             port->number);
    FILE *file = fopen(text, "re");
    if (file != NULL) {
        if (fgets(text, sizeof(text), file) != NULL)
            gigabits = (unsigned)strtoul(text, NULL, 10);
        fclose(file);
    }
    return gigabits > 0 ? gigabits * 1000 : 1000;
}

static bool set_up_port(verbs_port_t *port, const ucs_settings_t *settings, char why[UCT_MAX_WHY])
{
    struct ibv_port_attr attributes;
    int error = ibv_query_port(port->adapter->context, port->number, &attributes);

    if (error != 0) {
        snprintf(why, UCT_MAX_WHY, "%s cannot be queried: %s", port->name, ucs_errno_text(error));
        return false;
    }
    if (attributes.state != IBV_PORT_ACTIVE) {
        snprintf(why, UCT_MAX_WHY,
                 "%s is not active (%s); check its cable, and its subnet manager or interface",
                 port->name, ibv_port_state_str(attributes.state));
        return false;
    }
    if (!choose_gid(port, &attributes, settings->ib_gid_index)) {
        snprintf(why, UCT_MAX_WHY, "%s has no GID for UCX_IB_GID_INDEX=%s; see ibv_devinfo -v",
                 port->name, ucs_settings_text(settings, "IB_GID_INDEX"));
        return false;
    }
    if (!choose_pkey(port, &attributes, settings->ib_pkey)) {
        snprintf(why, UCT_MAX_WHY, "%s is a full member of no partition for UCX_IB_PKEY=%s",
                 port->name, ucs_settings_text(settings, "IB_PKEY"));
        return false;
    }

    port->mtu = attributes.active_mtu;
    while (settings->ib_path_mtu != 0 && mtu_bytes(port->mtu) > settings->ib_path_mtu)
        port->mtu--;
    port->place.lid = attributes.lid;
    port->place.needs_grh =
        port->place.network != VERBS_INFINIBAND || (attributes.flags & IBV_QPF_GRH_REQUIRED);
    port->fabric = verbs_fabric(&port->place);
    port->max_transfer = attributes.max_msg_sz;
    port->megabits = read_megabits(port);
    return true;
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
    adapter->numa_node = ucs_topology_device_node(folder);
}

/* Returns the number of its ports, or 0 with the adapter closed. */
static unsigned open_adapter(verbs_adapter_t *adapter, struct ibv_device *found,
                             char why[UCT_MAX_WHY])
{
    struct ibv_device_attr attributes;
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
        (errno = ibv_query_device(adapter->context, &attributes)) != 0) {
        snprintf(why, UCT_MAX_WHY, "%s cannot be set up: %s", name, verbs_error_text(errno));
    } else if (found->transport_type != IBV_TRANSPORT_IB || attributes.max_srq == 0 ||
               attributes.max_qp_rd_atom == 0 || attributes.phys_port_cnt == 0) {
        snprintf(why, UCT_MAX_WHY, "%s is not InfiniBand or RoCE with shared receive queues", name);
    } else {
        adapter->max_registration = attributes.max_mr_size;
        adapter->max_queue_length = (unsigned)attributes.max_srq_wr;
        adapter->max_reads = (unsigned)(attributes.max_qp_rd_atom < attributes.max_qp_init_rd_atom
                                            ? attributes.max_qp_rd_atom
                                            : attributes.max_qp_init_rd_atom);
        locate_adapter(adapter);
        return attributes.phys_port_cnt;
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
    if (!set_up_port(port, transport->base.settings, why)) {
        ucs_log(UCS_LOG_LEVEL_INFO, "rc_verbs: %s", why);
        return;
    }
    snprintf(listed->detail, sizeof(listed->detail), "%s, %u Gb/s, GID index %u, MTU %u",
             verbs_network_name(port->place.network), port->megabits / 1000, port->gid_index,
             mtu_bytes(port->mtu));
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
    *adapter = (verbs_adapter_t){.index = transport->adapter_count};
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

/* Whether the kernel has an adapter that the settings allow, and which. */
static bool find_kernel_adapter(const char *list, char name[NAME_MAX + 1], bool *any)
{
    DIR *folder = opendir("/sys/class/infiniband");
    bool found = false;

    if (folder == NULL)
        return false;
    for (struct dirent *entry; !found && (entry = readdir(folder)) != NULL;) {
        if (entry->d_name[0] == '.')
            continue;
        *any = true;
        found = may_be_allowed(list, entry->d_name);
        snprintf(name, NAME_MAX + 1, "%s", entry->d_name);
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
    const char *allowed = transport->base.settings->net_devices;
    char adapter[NAME_MAX + 1];
    bool any = false;
    int count = 0;

    if (!find_kernel_adapter(allowed, adapter, &any)) {
        if (any)
            snprintf(why, UCT_MAX_WHY, "UCX_NET_DEVICES=%.160s names no RDMA device", allowed);
        else
            snprintf(why, UCT_MAX_WHY, "this machine has no RDMA device");
        return UCS_ERR_NO_DEVICE;
    }

    /* Before Linux 5.12, a fork could move pinned pages from under the adapter. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init() != 0)
        ucs_log_once(UCS_LOG_LEVEL_DIAG, "rc_verbs: fork is unsafe on this kernel, since verbs "
                                         "were in use already; set RDMAV_FORK_SAFE=1");

    snprintf(why, UCT_MAX_WHY,
             "libibverbs has no provider for %.64s, or /dev/infiniband is missing; install "
             "ibverbs-providers, and give a container the device",
             adapter);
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

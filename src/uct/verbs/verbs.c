/* The module's table of operations. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* The limit does not bind every process, so only trying tells. */
static bool can_pin_a_worker(const verbs_transport_t *transport, char why[UCT_MAX_WHY])
{
    size_t size = verbs_iface_pinned_size(transport->base.settings);
    verbs_buffer_t trial = {0};
    struct rlimit limit;

    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur >= size)
        return true;
    if (!verbs_buffer_create(&trial, &transport->adapters[0], size)) {
        snprintf(why, UCT_MAX_WHY, "each worker pins %zu KiB, and %s", size / UCS_KIB,
                 verbs_error_text(errno));
        return false;
    }
    verbs_buffer_destroy(&trial);
    return true;
}

static void verbs_close(uct_transport_t *base)
{
    ucs_async_lock();
    verbs_ifaces_forget((verbs_transport_t *)base, 0);
    ucs_async_unlock();
    verbs_ports_close((verbs_transport_t *)base);
    free(base);
}

static ucs_status_t verbs_open(const ucs_settings_t *settings, uct_transport_t **result,
                               char why[UCT_MAX_WHY])
{
    verbs_transport_t *transport = calloc(1, sizeof(*transport));

    if (transport == NULL)
        return ucs_report_errno("open rc_verbs");
    transport->base.settings = settings;
    ucs_list_init(&transport->destroyed);

    ucs_status_t status = verbs_ports_open(transport, why);
    if (status != UCS_OK || !can_pin_a_worker(transport, why)) {
        /* Hardware that is there but cannot be used is worth a word. */
        if (status != UCS_ERR_NO_DEVICE)
            ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs is not used: %s (UCX_TLS=^ib hides this)",
                         why);
        verbs_close(&transport->base);
        return UCS_ERR_NO_DEVICE;
    }

    /* Not tuned on an adapter: rendezvous starts where it takes fewer packets than fragments. */
    const verbs_port_t *best = &transport->ports[verbs_rank_ports(transport, -1, NULL).ports[0]];
    transport->base.sizes = (uct_sizes_t){.whole_message = VERBS_MAX_BODY,
                                          .min_fragment = VERBS_MAX_BODY,
                                          .max_fragment = VERBS_MAX_BODY,
                                          .rendezvous = 32 * UCS_KIB,
                                          .bulk_rma = 8 * UCS_KIB,
                                          .latency_s = 1.5e-6,
                                          .bytes_per_s = best->megabits * 1e6 / 8};
    transport->base.bulk_name = "rdma";
    *result = &transport->base;
    return UCS_OK;
}

static bool verbs_reaches(uct_iface_t *base, const uct_peer_t *peer, char why[UCT_MAX_WHY])
{
    const verbs_port_t *port = ((verbs_iface_t *)base)->port;
    verbs_address_t address;

    if (peer->address_length < sizeof(address)) {
        snprintf(why, UCT_MAX_WHY, "the peer's address has no usable RDMA port");
        return false;
    }
    memcpy(&address, peer->address, sizeof(address));
    if (address.place.network != port->place.network)
        snprintf(why, UCT_MAX_WHY,
                 "%s is on %s and the peer's port on %s; check UCX_NET_DEVICES and "
                 "UCX_IB_GID_INDEX",
                 port->name, verbs_network_name(port->place.network),
                 verbs_network_name(address.place.network));
    else if (verbs_fabric(&address.place) != port->fabric)
        snprintf(why, UCT_MAX_WHY,
                 "%s and the peer's port are in different InfiniBand subnets; check "
                 "UCX_NET_DEVICES",
                 port->name);
    else
        return true;
    return false;
}

__attribute__((visibility("default"))) const uct_transport_ops_t uct_transport_module = {
    .version = UCT_TRANSPORT_VERSION,
    .name = "rc_verbs",
    .wire_id = 4,
    .caps = UCT_CAP_NETWORK | UCT_CAP_DEVICE_MEMORY | UCT_CAP_RESUMABLE,
    .open = verbs_open,
    .close = verbs_close,
    .create_iface = verbs_iface_create,
    .destroy_iface = verbs_iface_destroy,
    .poll = verbs_iface_poll,
    .arm = verbs_iface_arm,
    .reaches = verbs_reaches,
    .connect = verbs_connect,
    .is_accepting = verbs_is_accepting,
    .close_link = verbs_close_link,
    .send = verbs_send,
    .reserve = verbs_reserve,
    .commit = verbs_commit,
    .is_flushed = verbs_is_flushed,
    .regions = &(const uct_region_ops_t){.register_region = verbs_register_region,
                                         .deregister_region = verbs_deregister_region},
    .bulk = &(const uct_bulk_ops_t){.register_buffer = verbs_register_buffer,
                                    .invalidate_buffer = verbs_invalidate_buffer,
                                    .rank_read = verbs_rank_read,
                                    .read = verbs_read,
                                    .write = verbs_write,
                                    .transfer_batch = verbs_transfer_batch},
};

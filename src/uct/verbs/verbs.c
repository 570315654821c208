/* The module's table of operations. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

/* The limit does not bind every process, so only trying tells. */
static bool can_pin_a_worker(const verbs_transport_t *transport, char why[UCT_MAX_WHY])
{
    size_t size = verbs_hub_pinned_size(&transport->ports[0]);
    verbs_buffer_t trial = {0};

    if (ucs_resource_limit(RLIMIT_MEMLOCK) >= size)
        return true;
    if (!verbs_buffer_create(&trial, &transport->adapters[0], size)) {
        snprintf(why, UCT_MAX_WHY, "each worker pins %zu KiB, and %s", size / UCS_KIB,
                 verbs_error_text(errno));
        return false;
    }
    verbs_buffer_destroy(&trial);
    return true;
}

/* Some adapters, such as Azure's MANA, give programs no datagram queue pairs. */
static void open_mailbox(verbs_port_t *port, char why[UCT_MAX_WHY])
{
    if (port->by_cm || verbs_mailbox_open(port))
        return;

    int error = errno;
    snprintf(why, UCT_MAX_WHY, "cannot make a queue pair on %s: %s", port->name,
             verbs_error_text(error));
    verbs_mailbox_close(port);
    if (error == EOPNOTSUPP)
        verbs_port_prefer_cm(port);
}

/* Async lock. Makes the ports known to peers. A port that can have no mailbox stays down. */
static bool start_answering(verbs_transport_t *transport, char why[UCT_MAX_WHY])
{
    uint16_t cm_port = 0;
    bool any_is_up = false;

    snprintf(why, UCT_MAX_WHY, "the async thread cannot serve it");
    transport->holds_async = ucs_async_hold() == UCS_OK;
    for (unsigned i = 0; i < transport->adapter_count; i++) {
        if (!transport->holds_async || verbs_events_watch(&transport->adapters[i]) != UCS_OK)
            return false;
    }
    for (unsigned i = 0; i < transport->base.netdev_count; i++)
        open_mailbox(&transport->ports[i], why);
    if (!verbs_cm_open(transport, &cm_port)) {
        snprintf(why, UCT_MAX_WHY,
                 "RDMA CM cannot listen: %s; it needs the module rdma_ucm, and "
                 "/dev/infiniband/rdma_cm",
                 ucs_errno_text(errno));
        return false;
    }
    for (unsigned i = 0; i < transport->base.netdev_count; i++) {
        verbs_port_t *port = &transport->ports[i];

        if (port->mailbox == NULL)
            verbs_port_publish(port, cm_port);
        port->is_up = port->by_cm || port->mailbox != NULL;
        any_is_up |= port->is_up;
    }
    return any_is_up;
}

static void verbs_close(uct_transport_t *base)
{
    verbs_transport_t *transport = (verbs_transport_t *)base;

    ucs_async_lock();
    for (unsigned i = 0; i < transport->adapter_count; i++)
        ucs_watch_stop(&transport->adapters[i].events);
    verbs_cm_close(&transport->cm);
    for (unsigned i = 0; i < base->netdev_count; i++)
        verbs_mailbox_close(&transport->ports[i]);
    if (transport->holds_async)
        ucs_async_release();
    ucs_async_unlock();
    verbs_ports_close(transport);
    ucs_map_clear(&transport->ifaces);
    pthread_rwlock_destroy(&transport->regions.lock);
    free((void *)transport->regions.by_address);
    free(base);
}

/* Not tuned on an adapter: rendezvous starts where it takes fewer packets than fragments. */
static void choose_sizes(verbs_transport_t *transport)
{
    const verbs_port_t *best = &transport->ports[verbs_rank_ports(transport, -1, NULL).ports[0]];
    bool has_rdma = transport->process.modes & VERBS_MODE_CONNECTED;

    /* Where all data goes in datagrams, a fragment fills whole ones at each MTU from 1024. */
    size_t body =
        has_rdma ? VERBS_MAX_BODY : 8 * (UCS_KIB - sizeof(verbs_packet_t)) - sizeof(verbs_record_t);
    transport->base.sizes = (uct_sizes_t){.whole_message = body,
                                          .min_fragment = body,
                                          .max_fragment = body,
                                          .rendezvous = 32 * UCS_KIB,
                                          .bulk_rma = 8 * UCS_KIB,
                                          .latency_s = 1.5e-6,
                                          .bytes_per_s = best->megabits * 1e6 / 8};
    transport->base.bulk_name = has_rdma ? "rdma" : NULL;
}

static ucs_status_t verbs_open(const ucs_settings_t *settings, uct_transport_t **result,
                               char why[UCT_MAX_WHY])
{
    verbs_transport_t *transport = calloc(1, sizeof(*transport));

    if (transport == NULL)
        return ucs_report_errno("open rc_verbs");
    transport->base.settings = settings;
    transport->process = (verbs_process_t){
        .pid_space = verbs_pid_space(),
        .pid = (uint32_t)getpid(),
        .modes = (uint8_t)((settings->transports & UCS_TL_RC ? VERBS_MODE_CONNECTED : 0) |
                           (settings->transports & UCS_TL_UD ? VERBS_MODE_DATAGRAMS : 0))};
    pthread_rwlock_init(&transport->regions.lock, NULL);

    ucs_status_t status = verbs_ports_open(transport, why);
    bool is_usable = status == UCS_OK && can_pin_a_worker(transport, why);
    if (is_usable) {
        ucs_async_lock();
        is_usable = start_answering(transport, why);
        ucs_async_unlock();
    }
    if (!is_usable) {
        /* Hardware that is there but cannot be used is worth a word. */
        if (status != UCS_ERR_NO_DEVICE)
            ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs is not used: %s (UCX_TLS=^ib hides this)",
                         why);
        verbs_close(&transport->base);
        return UCS_ERR_NO_DEVICE;
    }
    choose_sizes(transport);
    *result = &transport->base;
    return UCS_OK;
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
    .folding = &(const uct_folding_ops_t){.fold = verbs_fold, .unfold = verbs_unfold},
    .regions = &(const uct_region_ops_t){.register_region = verbs_register_region,
                                         .deregister_region = verbs_deregister_region},
    .bulk = &(const uct_bulk_ops_t){.register_buffer = verbs_register_buffer,
                                    .invalidate_buffer = verbs_invalidate_buffer,
                                    .rank_read = verbs_rank_read,
                                    .read = verbs_read,
                                    .write = verbs_write,
                                    .transfer_batch = verbs_transfer_batch},
};

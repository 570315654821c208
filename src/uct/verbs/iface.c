/* A worker's share of the transport: its start, polling, sleep and end. */
#include <uct/verbs/verbs.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* How often a poll looks for what nothing announces: failed inline sends, and unmapped memory. */
#define SWEEP_EVERY 64

/* How long a worker's end waits for peers to take its messages. */
#define LINGER_NS (10 * UCS_NS_PER_S)
#define LINGER_PAUSE_NS (200 * UCS_NS_PER_US)

static unsigned poll_transfers(verbs_iface_t *iface)
{
    if (iface->bulk_posted > 0 || !ucs_list_is_empty(&iface->busy_paths))
        verbs_bulk_advance(iface);
    return ucs_list_is_empty(&iface->ended_transfers) ? 0 : verbs_bulk_complete(iface, NULL);
}

unsigned verbs_iface_poll(uct_iface_t *base)
{
    verbs_iface_t *iface = (verbs_iface_t *)base;
    bool sweeps = ++iface->polls % SWEEP_EVERY == 0;
    unsigned count = 0;

    for (unsigned hubs = iface->connected_hubs; hubs != 0;)
        count += verbs_receive(verbs_next_hub(iface, &hubs));
    for (unsigned hubs = iface->datagram_hubs; hubs != 0;)
        count += verbs_packets_poll(verbs_next_hub(iface, &hubs));
    count += poll_transfers(iface);
    if (!sweeps && atomic_load_explicit(&iface->signalled, memory_order_relaxed) == 0 &&
        !atomic_load_explicit(&iface->has_work, memory_order_relaxed))
        return count;

    verbs_lock(iface);
    atomic_store_explicit(&iface->has_work, false, memory_order_relaxed);
    /* A completion matters only to somebody who waits for it. */
    count += verbs_sends_reap(iface) > 0 && !ucs_list_is_empty(&iface->waiting);
    verbs_links_post(iface);
    bool needs_attention = !ucs_list_is_empty(&iface->attention);
    verbs_unlock(iface);

    if (needs_attention)
        count += verbs_links_attend(iface);
    if (sweeps)
        verbs_cache_tidy(&iface->cache);
    return count;
}

/* A queue raises an event only for what comes after arming, so each is then looked at. */
static bool arm_receives(verbs_iface_t *iface)
{
    for (unsigned hubs = iface->connected_hubs; hubs != 0;) {
        verbs_hub_t *hub = verbs_next_hub(iface, &hubs);

        verbs_queue_arm(&hub->receive_queue, false);
        if (hub->early_count == 0)
            hub->early_count = verbs_queue_poll(&hub->receive_queue, 1, &hub->early);
        if (hub->early_count > 0)
            return false;
    }
    for (unsigned hubs = iface->datagram_hubs; hubs != 0;) {
        verbs_hub_t *hub = verbs_next_hub(iface, &hubs);

        verbs_queue_arm(&hub->packet_queue, false);
        if (verbs_packets_poll(hub) > 0)
            return false;
    }
    return true;
}

static bool arm_sends(verbs_iface_t *iface)
{
    verbs_lock(iface);
    verbs_links_post(iface);
    for (unsigned hubs = iface->connected_hubs; hubs != 0;)
        verbs_queue_arm(&verbs_next_hub(iface, &hubs)->send_queue,
                        ucs_list_is_empty(&iface->waiting) && ucs_list_is_empty(&iface->unposted));
    verbs_sends_reap(iface);
    bool is_idle = !verbs_wait_is_over(iface) && ucs_list_is_empty(&iface->attention);
    verbs_unlock(iface);
    return is_idle;
}

static bool arm_transfers(verbs_iface_t *iface)
{
    unsigned adapter_count = iface->transport->adapter_count;

    for (unsigned i = 0; i < adapter_count; i++) {
        verbs_rail_t *rail = &iface->rails[i];

        /* One that was armed before may hold an event, which has to be cleared. */
        rail->was_armed |= rail->posted > 0;
        if (rail->was_armed)
            verbs_queue_arm(&rail->queue, false);
    }
    verbs_bulk_advance(iface);
    for (unsigned i = 0; i < adapter_count; i++) {
        if (iface->rails[i].posted > 0 && !iface->rails[i].was_armed)
            return false;
    }
    return ucs_list_is_empty(&iface->ended_transfers) && !verbs_bulk_is_due(iface);
}

ucs_status_t verbs_iface_arm(uct_iface_t *base)
{
    verbs_iface_t *iface = (verbs_iface_t *)base;

    return !uct_iface_is_active(base) ||
                   (arm_receives(iface) && arm_sends(iface) && arm_transfers(iface))
               ? UCS_OK
               : UCS_ERR_BUSY;
}

verbs_link_t *verbs_next_link(verbs_iface_t *iface, size_t *slot)
{
    verbs_link_t *link = NULL;
    verbs_entry_t *entry;

    while (link == NULL && (entry = ucs_index_next(&iface->by_token, slot)) != NULL)
        link = verbs_entry_link_async(entry);
    return link;
}

static void free_iface(verbs_iface_t *iface)
{
    verbs_cache_destroy(&iface->cache);
    for (unsigned i = 0; i < VERBS_MAX_PORTS; i++) {
        if (iface->hubs[i] != NULL)
            verbs_hub_destroy(iface->hubs[i]);
        verbs_queue_destroy(&iface->rails[i].queue);
        verbs_buffer_destroy(&iface->rails[i].sink);
    }
    ucs_index_clear(&iface->by_token);
    ucs_slots_clear(&iface->by_number);
    ucs_fd_close(&iface->base.event_fd);
    pthread_mutex_destroy(&iface->lock);
    free(iface->scratch);
    free(iface);
}

static void write_address(verbs_iface_t *iface)
{
    const verbs_transport_t *transport = iface->transport;
    uct_iface_t *base = &iface->base;

    base->address_length = sizeof(transport->process);
    memcpy(base->address, &transport->process, sizeof(transport->process));
    for (unsigned i = 0; i < iface->ranking.count; i++)
        base->address_length +=
            verbs_site_pack(verbs_port_site(&transport->ports[iface->ranking.ports[i]]),
                            base->address + base->address_length);
}

ucs_status_t verbs_iface_create(uct_transport_t *base, const uct_worker_t *worker,
                                uct_iface_t **result)
{
    verbs_transport_t *transport = (verbs_transport_t *)base;
    verbs_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL)
        return ucs_report_errno("create a worker");
    uct_iface_init(&iface->base, base, worker);
    iface->transport = transport;
    iface->ranking = verbs_rank_ports(transport, worker->numa_node, NULL);
    iface->last_dialled = iface->ranking.ports[0];
    iface->tick.expired = verbs_tick;
    ucs_list_init_all(&iface->busy_paths, &iface->ended_transfers, &iface->probed, &iface->draining,
                      &iface->unposted, &iface->waiting, &iface->attention, &iface->arriving,
                      &iface->resending, &iface->senders, &iface->seated, &iface->to_fold);
    pthread_mutex_init(&iface->lock, NULL);
    verbs_cache_init(&iface->cache, transport, &iface->base.worker);

    ucs_async_lock();
    write_address(iface);
    bool is_listed = (!worker->may_sleep ||
                      (iface->base.event_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC))) >= 0) &&
                     ucs_map_put(&transport->ifaces, 0, worker->id, iface);
    ucs_status_t status = is_listed ? UCS_OK : ucs_report_errno("create a worker");
    ucs_async_unlock();

    if (status == UCS_OK)
        *result = &iface->base;
    else
        free_iface(iface);
    return status;
}

/* Whether more than its goodbye, which is the last of its sends, has yet to arrive. */
static bool has_messages_under_way(const verbs_link_t *link)
{
    const verbs_path_t *path = link->connected;

    return link->unhandled > 0 &&
           (!ucs_list_is_empty(&link->stream.to_post) ||
            link->stream.next_sequence - link->stream.acknowledged > !link->sends_connected ||
            (path != NULL && (!ucs_list_is_empty(&path->to_post) ||
                              path->posted - path->completed > link->sends_connected)));
}

/* How long the links that are still open deserve to be waited for. */
static uint64_t patience_ns(verbs_iface_t *iface)
{
    uint64_t patience = 0;

    verbs_lock(iface);
    ucs_list_for_each (entry, &iface->probed, verbs_entry_t, probed) {
        patience = entry->link != NULL && has_messages_under_way(entry->link)
                       ? LINGER_NS
                       : verbs_linger_ns(iface);
        if (patience == LINGER_NS)
            break;
    }
    verbs_unlock(iface);
    return patience;
}

void verbs_iface_destroy(uct_iface_t *base)
{
    verbs_iface_t *iface = (verbs_iface_t *)base;
    const struct timespec pause = {.tv_nsec = LINGER_PAUSE_NS};
    uint64_t start_ns = ucs_now_ns();
    verbs_entry_t *entry;
    verbs_link_t *link;

    ucs_async_lock();
    iface->is_closing = true;
    /* These are the links that the worker never adopted, or left folded. */
    for (size_t slot = 0; (link = verbs_next_link(iface, &slot)) != NULL;) {
        link->has_owner = false;
        verbs_lock(iface);
        if (!link->is_closed)
            verbs_link_say_goodbye(link);
        verbs_unlock_async(iface);
    }
    ucs_async_unlock();

    while (ucs_now_ns() - start_ns < patience_ns(iface)) {
        if (verbs_iface_poll(base) == 0)
            nanosleep(&pause, NULL);
    }

    ucs_async_lock();
    for (size_t slot = 0; (entry = ucs_index_any(&iface->by_token, &slot)) != NULL;)
        verbs_entry_destroy(entry);
    ucs_timer_stop(&iface->tick);
    ucs_map_remove(&iface->transport->ifaces, 0, base->worker.id);
    ucs_async_unlock();
    free_iface(iface);
}

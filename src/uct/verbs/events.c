/*
 * The adapters' asynchronous events. Whatever one of them concerns fails at once, without waiting
 * for retries, and a port that comes back is used again.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>

#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>

#define EVENTS_PER_TURN 64

static void fail_paths_on(ucs_list_t *paths, const verbs_port_t *port, const char *why)
{
    ucs_list_for_each_safe (path, paths, verbs_path_t, node) {
        if (path->port == port && path->purpose != VERBS_FOR_MESSAGES)
            verbs_path_fail(path, why);
    }
}

/* While the port is up, only the hub has failed, and transfers on the port go on. */
static void fail_links_on(verbs_iface_t *iface, const verbs_port_t *port, const char *why)
{
    verbs_link_t *link;

    for (size_t slot = 0; (link = verbs_next_link(iface, &slot)) != NULL;) {
        if (link->hub != NULL && link->hub->port == port)
            verbs_link_fail(link, UCS_ERR_IO_ERROR, why);
        if (!port->is_up) {
            fail_paths_on(&link->paths, port, why);
            fail_paths_on(&link->served_paths, port, why);
        }
    }
}

static void take_down(verbs_port_t *port, const char *why)
{
    verbs_iface_t *iface;

    if (!port->is_up)
        return;
    ucs_log(UCS_LOG_LEVEL_DIAG, "rc_verbs: %s", why);
    port->is_up = false;
    for (size_t slot = 0; (iface = ucs_map_next(&port->adapter->transport->ifaces, &slot)) != NULL;)
        fail_links_on(iface, port, why);
}

/* Datagram queue pairs that still work are left alone: Intel's irdma cannot restart one. */
static void bring_up(verbs_port_t *port)
{
    verbs_iface_t *iface;

    ucs_log(UCS_LOG_LEVEL_DIAG, "rc_verbs: %s is in use again", port->name);
    verbs_port_publish(port, verbs_port_site(port)->number);
    if (port->mailbox != NULL) {
        verbs_routes_forget(port->mailbox);
        if (verbs_ud_needs_restart(&port->mailbox->ud))
            verbs_mailbox_restart(port->mailbox);
    }
    for (size_t slot = 0;
         (iface = ucs_map_next(&port->adapter->transport->ifaces, &slot)) != NULL;) {
        verbs_hub_t *hub = iface->hubs[port->index];

        verbs_lock(iface);
        if ((iface->datagram_hubs & UCS_BIT(port->index)) && verbs_ud_needs_restart(&hub->ud)) {
            hub->ud.pkey_index = port->pkey_index;
            verbs_ud_restart(&hub->ud);
        }
        verbs_unlock_async(iface);
    }
    port->is_up = true;
}

/* Most changes to a port's tables concern entries that are not in use. */
static void review_port(verbs_port_t *port)
{
    verbs_place_t place = port->place;
    unsigned gid_index = port->gid_index;
    unsigned pkey_index = port->pkey_index;
    enum ibv_mtu mtu = port->mtu;
    char why[UCT_MAX_WHY];

    if (!port->by_cm && port->mailbox == NULL)
        return;
    if (!verbs_port_refresh(port, why)) {
        take_down(port, why);
        return;
    }
    if (memcmp(&place, &port->place, sizeof(place)) != 0 || gid_index != port->gid_index ||
        pkey_index != port->pkey_index || mtu != port->mtu) {
        snprintf(why, sizeof(why), "%s has changed its address, partition or MTU", port->name);
        take_down(port, why);
    }
    if (!port->is_up)
        bring_up(port);
}

/* The channels of a device that has gone stay readable for ever. */
static void stop_sleeping_on(const verbs_iface_t *iface, const verbs_queue_t *queue)
{
    if (queue->channel != NULL)
        epoll_ctl(iface->base.event_fd, EPOLL_CTL_DEL, queue->channel->fd, NULL);
}

static void give_up_port(verbs_port_t *port, const char *why)
{
    verbs_iface_t *iface;

    take_down(port, why);
    if (port->mailbox != NULL)
        ucs_watch_stop(&port->mailbox->watch);
    for (size_t slot = 0;
         (iface = ucs_map_next(&port->adapter->transport->ifaces, &slot)) != NULL;) {
        const verbs_hub_t *hub = iface->hubs[port->index];

        stop_sleeping_on(iface, &iface->rails[port->adapter->index].queue);
        if (hub != NULL) {
            stop_sleeping_on(iface, &hub->receive_queue);
            stop_sleeping_on(iface, &hub->send_queue);
            stop_sleeping_on(iface, &hub->packet_queue);
        }
    }
}

static void give_up_adapter(verbs_adapter_t *adapter, const char *cause)
{
    verbs_transport_t *transport = adapter->transport;
    char why[UCT_MAX_WHY];

    snprintf(why, sizeof(why), "%s has failed (%s), and this process will not use it again",
             ibv_get_device_name(adapter->context->device), cause);
    ucs_log(UCS_LOG_LEVEL_WARN, "rc_verbs: %s", why);
    ucs_watch_stop(&adapter->events);
    adapter->has_failed = true;
    for (unsigned i = 0; i < transport->base.netdev_count; i++) {
        if (transport->ports[i].adapter == adapter)
            give_up_port(&transport->ports[i], why);
    }
}

static bool has_queue(const verbs_hub_t *hub, const void *queue)
{
    return hub != NULL &&
           (queue == hub->receive_queue.cq || queue == hub->send_queue.cq || queue == hub->srq ||
            queue == hub->packet_queue.cq || queue == hub->sent_queue.cq);
}

/* A queue for transfers needs nothing here: each of its queue pairs has an event of its own. */
static void give_up_queue(verbs_port_t *port, const void *queue, const char *cause)
{
    char why[UCT_MAX_WHY];
    verbs_iface_t *iface;

    if (port->mailbox != NULL && queue == port->mailbox->queue.cq)
        give_up_adapter(port->adapter, cause);
    snprintf(why, sizeof(why), "a queue on %s has failed: %s", port->name, cause);
    for (size_t slot = 0;
         (iface = ucs_map_next(&port->adapter->transport->ifaces, &slot)) != NULL;) {
        if (has_queue(iface->hubs[port->index], queue)) {
            iface->failed_hubs |= (unsigned)UCS_BIT(port->index);
            fail_links_on(iface, port, why);
        }
    }
}

static void handle_on_port(verbs_port_t *port, const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        if (event->element.port_num == port->number)
            review_port(port);
        break;
    case IBV_EVENT_CQ_ERR:
        give_up_queue(port, event->element.cq, ibv_event_type_str(event->event_type));
        break;
    case IBV_EVENT_SRQ_ERR:
        give_up_queue(port, event->element.srq, ibv_event_type_str(event->event_type));
        break;
    default:
        break;
    }
}

/* A datagram queue pair has no path. Its errors show in its completions. */
static verbs_path_t *failed_path(const struct ibv_async_event *event)
{
    return event->event_type == IBV_EVENT_QP_FATAL || event->event_type == IBV_EVENT_QP_REQ_ERR ||
                   event->event_type == IBV_EVENT_QP_ACCESS_ERR
               ? event->element.qp->qp_context
               : NULL;
}

static void read_events(ucs_watch_t *watch)
{
    verbs_adapter_t *adapter = ucs_container_of(watch, verbs_adapter_t, events);
    verbs_transport_t *transport = adapter->transport;
    struct ibv_async_event event;

    for (int turn = 0; turn < EVENTS_PER_TURN && !adapter->has_failed &&
                       ibv_get_async_event(adapter->context, &event) == 0;
         turn++) {
        verbs_path_t *path = failed_path(&event);

        /* Until then, what it names could not be destroyed. */
        ibv_ack_async_event(&event);
        if (path != NULL)
            verbs_path_fail(path, ibv_event_type_str(event.event_type));
        else if (event.event_type == IBV_EVENT_DEVICE_FATAL)
            give_up_adapter(adapter, ibv_event_type_str(event.event_type));
        for (unsigned i = 0; i < transport->base.netdev_count && !adapter->has_failed; i++) {
            if (transport->ports[i].adapter == adapter)
                handle_on_port(&transport->ports[i], &event);
        }
    }
}

ucs_status_t verbs_events_watch(verbs_adapter_t *adapter)
{
    fcntl(adapter->context->async_fd, F_SETFL, O_NONBLOCK);
    adapter->events = (ucs_watch_t){.ready = read_events, .fd = adapter->context->async_fd};
    return ucs_watch_start(&adapter->events, EPOLLIN);
}

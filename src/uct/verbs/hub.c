/*
 * A worker's queues and buffers on one port. They are left until a link needs them, so that a job
 * on one machine pins none.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define MIN_RECEIVE_COUNT 32
#define SEND_SLOTS 128

/* Without a shared receive queue, this bounds a hub's paths for messages, to 819. */
#define OWN_RECEIVES_CQ_LENGTH 32768

unsigned verbs_receive_count(const ucs_settings_t *settings)
{
    return (unsigned)ucs_size_clamp(settings->ib_rx_queue_len, MIN_RECEIVE_COUNT, 1 << 20);
}

/* Room for the windows that are lent out (window.c), and for some peers' first words. */
static unsigned packet_slots(const verbs_port_t *port)
{
    size_t payload = verbs_mtu_bytes(port->max_mtu) - sizeof(verbs_packet_t);
    size_t lent = (size_t)verbs_receive_count(verbs_port_settings(port)) / 2 * VERBS_BOUNCE_SIZE;

    return (unsigned)ucs_size_min(lent / payload + SEND_SLOTS, port->adapter->limits.max_qp_wr);
}

static unsigned srq_length(const verbs_port_t *port)
{
    return (unsigned)ucs_size_min(verbs_receive_count(verbs_port_settings(port)),
                                  port->adapter->max_srq_length);
}

size_t verbs_hub_pinned_size(const verbs_port_t *port)
{
    if ((port->adapter->transport->process.modes & VERBS_MODE_DATAGRAMS) && !port->by_cm)
        return (size_t)(packet_slots(port) + SEND_SLOTS) *
               (verbs_mtu_bytes(port->max_mtu) + VERBS_HEADER_ROOM);
    return (size_t)(srq_length(port) + VERBS_CHUNK_BOUNCES) * VERBS_BOUNCE_SIZE;
}

void verbs_chunk_destroy(verbs_chunk_t *chunk)
{
    verbs_buffer_destroy(&chunk->buffer);
    free(chunk->bounces);
    *chunk = (verbs_chunk_t){0};
}

bool verbs_chunk_create(verbs_chunk_t *chunk, const verbs_adapter_t *adapter, unsigned count,
                        ucs_list_t *bounces)
{
    chunk->bounces = calloc(count, sizeof(verbs_bounce_t));
    if (chunk->bounces == NULL ||
        !verbs_buffer_create(&chunk->buffer, adapter, (size_t)count * VERBS_BOUNCE_SIZE)) {
        verbs_chunk_destroy(chunk);
        return false;
    }
    chunk->count = count;
    for (unsigned i = 0; i < count; i++) {
        chunk->bounces[i].data = chunk->buffer.base + (size_t)i * VERBS_BOUNCE_SIZE;
        chunk->bounces[i].lkey = chunk->buffer.mr->lkey;
        if (bounces != NULL)
            ucs_list_append(bounces, &chunk->bounces[i].node);
    }
    return true;
}

/* Its channel joins the descriptor that the worker sleeps on. */
static bool create_queue(verbs_iface_t *iface, verbs_queue_t *queue, const verbs_adapter_t *adapter,
                         unsigned length)
{
    struct epoll_event event = {.events = EPOLLIN};

    if (!verbs_queue_create(queue, adapter, length, iface->base.worker.may_sleep))
        return false;
    if (queue->channel == NULL ||
        epoll_ctl(iface->base.event_fd, EPOLL_CTL_ADD, queue->channel->fd, &event) == 0)
        return true;
    verbs_queue_destroy(queue);
    return false;
}

static void destroy_connected_half(verbs_hub_t *hub)
{
    if (hub->srq != NULL)
        ibv_destroy_srq(hub->srq);
    hub->srq = NULL;
    verbs_queue_destroy(&hub->receive_queue);
    verbs_queue_destroy(&hub->send_queue);
    verbs_chunk_destroy(&hub->receive_chunk);
    while (hub->chunk_count > 0)
        verbs_chunk_destroy(&hub->chunks[--hub->chunk_count]);
}

static bool create_shared_queue(verbs_hub_t *hub, unsigned length)
{
    const verbs_adapter_t *adapter = hub->port->adapter;
    struct ibv_srq_init_attr attributes = {.attr = {.max_wr = length, .max_sge = 1}};

    return (hub->srq = ibv_create_srq(adapter->pd, &attributes)) != NULL &&
           verbs_chunk_create(&hub->receive_chunk, adapter, length, &hub->to_repost);
}

static bool create_connected_half(verbs_hub_t *hub)
{
    const verbs_adapter_t *adapter = hub->port->adapter;
    unsigned shared = srq_length(hub->port);

    ucs_list_init_all(&hub->to_repost, &hub->free_bounces);
    hub->receive_capacity =
        shared > 0 ? shared
                   : (unsigned)ucs_size_min(OWN_RECEIVES_CQ_LENGTH, adapter->limits.max_cqe);
    if (!create_queue(hub->iface, &hub->receive_queue, adapter, hub->receive_capacity) ||
        !create_queue(hub->iface, &hub->send_queue, adapter, VERBS_SEND_CQ_LENGTH) ||
        (shared > 0 && !create_shared_queue(hub, shared)) ||
        !verbs_chunk_create(&hub->chunks[0], adapter, VERBS_CHUNK_BOUNCES, &hub->free_bounces))
        return false;
    hub->chunk_count = 1;
    hub->repost_count = shared;
    verbs_repost(hub);
    return true;
}

static void destroy_datagram_half(verbs_hub_t *hub)
{
    verbs_ud_destroy(&hub->ud);
    verbs_queue_destroy(&hub->packet_queue);
    verbs_queue_destroy(&hub->sent_queue);
}

static bool create_datagram_half(verbs_hub_t *hub)
{
    const verbs_port_t *port = hub->port;

    hub->ud = (verbs_ud_t){.send_slots = SEND_SLOTS,
                           .receive_slots = packet_slots(port),
                           .receive_size = verbs_mtu_bytes(port->max_mtu)};
    return create_queue(hub->iface, &hub->packet_queue, port->adapter, hub->ud.receive_slots) &&
           verbs_queue_create(&hub->sent_queue, port->adapter, SEND_SLOTS, false) &&
           verbs_ud_create(&hub->ud, port, &hub->sent_queue, &hub->packet_queue);
}

verbs_hub_t *verbs_hub_prepare(verbs_iface_t *iface, verbs_port_t *port, unsigned mode)
{
    bool is_connected = mode == VERBS_MODE_CONNECTED;
    atomic_uint *prepared = is_connected ? &iface->connected_hubs : &iface->datagram_hubs;
    verbs_hub_t *hub = iface->hubs[port->index];

    if (hub == NULL) {
        if ((hub = malloc(sizeof(*hub))) == NULL)
            return NULL;
        *hub = (verbs_hub_t){.iface = iface, .port = port, .max_chunks = VERBS_MAX_CHUNKS};
        iface->hubs[port->index] = hub;
    }
    if (iface->failed_hubs & UCS_BIT(port->index)) {
        errno = EIO;
        return NULL;
    }
    if (*prepared & UCS_BIT(port->index))
        return hub;
    if (!(is_connected ? create_connected_half(hub) : create_datagram_half(hub))) {
        int error = errno;

        if (is_connected)
            destroy_connected_half(hub);
        else
            destroy_datagram_half(hub);
        errno = error;
        return NULL;
    }
    *prepared |= (unsigned)UCS_BIT(port->index);

    /* A worker that is asleep armed none of this. */
    uct_iface_activate(&iface->base);
    uct_iface_wake(&iface->base);
    return hub;
}

void verbs_hub_destroy(verbs_hub_t *hub)
{
    destroy_connected_half(hub);
    destroy_datagram_half(hub);
    ucs_map_clear(&hub->by_qp);
    free(hub);
}

bool verbs_rail_prepare(verbs_iface_t *iface, const verbs_adapter_t *adapter)
{
    verbs_rail_t *rail = &iface->rails[adapter->index];

    return (rail->sink.mr != NULL || verbs_buffer_create(&rail->sink, adapter, ucs_page_size())) &&
           (rail->queue.cq != NULL ||
            create_queue(iface, &rail->queue, adapter, VERBS_BULK_CQ_LENGTH));
}

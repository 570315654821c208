/* A worker's share of the transport: its queues and buffers, polling, and sleep. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define MIN_RECEIVE_COUNT 32

/* How often a poll looks for what nothing announces: failed inline sends, and unmapped memory. */
#define SWEEP_EVERY 64

/* How long a worker's end waits for peers to take its messages, or only its goodbye. */
#define LINGER_NS (10 * UCS_NS_PER_S)
#define GOODBYE_LINGER_NS (100 * UCS_NS_PER_MS)
#define LINGER_PAUSE_NS (200 * UCS_NS_PER_US)

/*
 * Nothing tells a peer that a queue pair does not exist. So the latest workers to be destroyed keep
 * their datagram queue pairs, to refuse requests that would else wait for their timeout.
 */
#define MAX_DESTROYED 2

static size_t receive_count(const ucs_settings_t *settings)
{
    return ucs_size_max(settings->ib_rx_queue_len, MIN_RECEIVE_COUNT);
}

size_t verbs_iface_pinned_size(const ucs_settings_t *settings)
{
    return (receive_count(settings) + VERBS_CHUNK_BOUNCES) * VERBS_BOUNCE_SIZE;
}

static void destroy_chunk(verbs_chunk_t *chunk)
{
    verbs_buffer_destroy(&chunk->buffer);
    free(chunk->bounces);
    chunk->bounces = NULL;
}

bool verbs_chunk_create(verbs_chunk_t *chunk, const verbs_adapter_t *adapter, unsigned count,
                        ucs_list_t *bounces)
{
    chunk->bounces = calloc(count, sizeof(verbs_bounce_t));
    if (chunk->bounces == NULL ||
        !verbs_buffer_create(&chunk->buffer, adapter, (size_t)count * VERBS_BOUNCE_SIZE)) {
        destroy_chunk(chunk);
        return false;
    }
    for (unsigned i = 0; i < count; i++) {
        chunk->bounces[i].data = chunk->buffer.base + (size_t)i * VERBS_BOUNCE_SIZE;
        chunk->bounces[i].lkey = chunk->buffer.mr->lkey;
        ucs_list_append(bounces, &chunk->bounces[i].node);
    }
    return true;
}

/* Its channel joins the descriptor that the worker sleeps on. */
static bool create_queue(verbs_iface_t *iface, verbs_queue_t *queue, const verbs_adapter_t *adapter,
                         unsigned length)
{
    struct epoll_event event = {.events = EPOLLIN};

    if (!verbs_queue_create(queue, adapter, (int)length, iface->base.worker.may_sleep))
        return false;
    if (queue->channel == NULL ||
        epoll_ctl(iface->base.event_fd, EPOLL_CTL_ADD, queue->channel->fd, &event) == 0)
        return true;
    verbs_queue_destroy(queue);
    return false;
}

static void destroy_message_queues(verbs_iface_t *iface)
{
    int error = errno;

    if (iface->srq != NULL)
        ibv_destroy_srq(iface->srq);
    iface->srq = NULL;
    verbs_queue_destroy(&iface->receive_queue);
    verbs_queue_destroy(&iface->send_queue);
    destroy_chunk(&iface->receive_chunk);
    while (iface->chunk_count > 0)
        destroy_chunk(&iface->chunks[--iface->chunk_count]);
    ucs_list_init(&iface->to_repost);
    ucs_list_init(&iface->free_bounces);
    errno = error;
}

/* Left until the first link, so that a job on one machine pins nothing for the network. */
bool verbs_iface_prepare(verbs_iface_t *iface)
{
    const verbs_adapter_t *adapter = iface->port->adapter;
    unsigned count = iface->receive_count;
    struct ibv_srq_init_attr attributes = {.attr = {.max_wr = count, .max_sge = 1}};

    if (iface->srq != NULL)
        return true;
    if (!create_queue(iface, &iface->receive_queue, adapter, count) ||
        !create_queue(iface, &iface->send_queue, adapter, VERBS_SEND_CQ_LENGTH) ||
        (iface->srq = ibv_create_srq(adapter->pd, &attributes)) == NULL ||
        !verbs_chunk_create(&iface->receive_chunk, adapter, count, &iface->to_repost) ||
        !verbs_chunk_create(&iface->chunks[0], adapter, VERBS_CHUNK_BOUNCES,
                            &iface->free_bounces)) {
        destroy_message_queues(iface);
        return false;
    }
    iface->chunk_count = 1;
    iface->repost_count = count;
    verbs_repost(iface);

    /* A worker that is asleep armed none of this. */
    uct_iface_activate(&iface->base);
    verbs_wake(iface);
    return true;
}

bool verbs_iface_prepare_rail(verbs_iface_t *iface, const verbs_adapter_t *adapter)
{
    verbs_rail_t *rail = &iface->rails[adapter->index];

    return (rail->sink.mr != NULL || verbs_buffer_create(&rail->sink, adapter, ucs_page_size())) &&
           (rail->queue.cq != NULL ||
            create_queue(iface, &rail->queue, adapter, VERBS_BULK_CQ_LENGTH));
}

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
    unsigned count = verbs_receive(iface);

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
static bool arm_sends(verbs_iface_t *iface)
{
    verbs_lock(iface);
    verbs_links_post(iface);
    verbs_queue_arm(&iface->send_queue,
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

    if (!uct_iface_is_active(base))
        return UCS_OK;
    verbs_queue_arm(&iface->receive_queue, false);
    if (iface->early_count > 0 || ibv_poll_cq(iface->receive_queue.cq, 1, &iface->early) > 0) {
        iface->early_count = 1;
        return UCS_ERR_BUSY;
    }
    return arm_sends(iface) && arm_transfers(iface) ? UCS_OK : UCS_ERR_BUSY;
}

/* Async lock. */
static void destroy_links(verbs_iface_t *iface)
{
    const ucs_map_t *links = &iface->setup.links;

    /* Removing one may move another into a slot that was passed. */
    while (links->count > 0) {
        for (size_t i = 0; i < links->capacity; i++) {
            if (links->slots[i].value != NULL)
                verbs_link_destroy(links->slots[i].value);
        }
    }
}

/* Async lock. Ends all that the async thread does for an iface, but answering datagrams. */
static void stop_links(verbs_iface_t *iface)
{
    destroy_links(iface);
    ucs_timer_stop(&iface->setup.timer);
    ucs_timer_stop(&iface->tick);
}

/* Frees all but the datagram queue pair, and the struct. */
static void free_queues(verbs_iface_t *iface)
{
    verbs_cache_destroy(&iface->cache);
    destroy_message_queues(iface);
    for (unsigned i = 0; i < VERBS_MAX_PORTS; i++) {
        verbs_queue_destroy(&iface->rails[i].queue);
        verbs_buffer_destroy(&iface->rails[i].sink);
    }
    ucs_map_clear(&iface->by_qp);
    ucs_fd_close(&iface->base.event_fd);
    pthread_mutex_destroy(&iface->lock);
}

void verbs_ifaces_forget(verbs_transport_t *transport, unsigned kept)
{
    for (; transport->destroyed_count > kept; transport->destroyed_count--) {
        verbs_iface_t *iface =
            ucs_container_of(ucs_list_pop(&transport->destroyed), verbs_iface_t, in_destroyed);

        verbs_datagrams_close(iface);
        ucs_async_release();
        ucs_map_clear(&iface->setup.links);
        free(iface);
    }
}

static void initialise(verbs_iface_t *iface, verbs_transport_t *transport,
                       const uct_worker_t *worker)
{
    ucs_list_t *lists[] = {&iface->to_repost,
                           &iface->busy_paths,
                           &iface->ended_transfers,
                           &iface->links,
                           &iface->unposted,
                           &iface->waiting,
                           &iface->draining,
                           &iface->free_bounces,
                           &iface->setup.handshakes,
                           &iface->attention,
                           &iface->senders,
                           &iface->arriving,
                           NULL};

    uct_iface_init(&iface->base, &transport->base, worker);
    iface->transport = transport;
    iface->port = &transport->ports[verbs_rank_ports(transport, worker->numa_node, NULL).ports[0]];
    iface->receive_count = (unsigned)ucs_size_min(receive_count(transport->base.settings),
                                                  iface->port->adapter->max_queue_length);
    iface->max_chunks = VERBS_MAX_CHUNKS;
    iface->tick.expired = verbs_tick;
    iface->setup.timer.expired = verbs_handshakes_repeat;
    ucs_list_init_all(lists);
    pthread_mutex_init(&iface->lock, NULL);
    verbs_cache_init(&iface->cache, transport, worker);
}

static bool start_listening(verbs_iface_t *iface)
{
    if (iface->base.worker.may_sleep &&
        (iface->base.event_fd = ucs_fd_keep(epoll_create1(EPOLL_CLOEXEC))) < 0)
        return false;
    if (!verbs_datagrams_open(iface))
        return false;

    iface->base.address_length = sizeof(verbs_address_t);
    memcpy(iface->base.address, &iface->setup.address, sizeof(verbs_address_t));
    return true;
}

ucs_status_t verbs_iface_create(uct_transport_t *base, const uct_worker_t *worker,
                                uct_iface_t **result)
{
    verbs_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL)
        return ucs_report_errno("create a worker");
    initialise(iface, (verbs_transport_t *)base, worker);

    ucs_async_lock();
    ucs_status_t status = ucs_async_hold();
    if (status == UCS_OK && !start_listening(iface)) {
        ucs_log(UCS_LOG_LEVEL_WARN, "rc_verbs is not used: cannot make a queue pair on %s: %s",
                iface->port->name, verbs_error_text(errno));
        verbs_datagrams_close(iface);
        ucs_async_release();
        status = UCS_ERR_NO_DEVICE;
    }
    ucs_async_unlock();

    if (status == UCS_OK) {
        *result = &iface->base;
    } else {
        free_queues(iface);
        free(iface);
    }
    return status;
}

/* Async lock. These are the links that the worker never adopted. */
static void close_remaining_links(verbs_iface_t *iface)
{
    const ucs_map_t *links = &iface->setup.links;

    verbs_lock(iface);
    for (size_t i = 0; i < links->capacity; i++) {
        verbs_link_t *link = links->slots[i].value;

        if (link != NULL && !link->is_closed)
            verbs_link_say_goodbye(link);
    }
    verbs_unlock_async(iface);
}

/* How long the links that are still open deserve to be waited for. */
static uint64_t patience_ns(verbs_iface_t *iface)
{
    uint64_t patience = 0;

    verbs_lock(iface);
    ucs_list_for_each (link, &iface->links, verbs_link_t, links) {
        /* The goodbye is the last request. */
        bool has_messages = link->unhandled > 0 && (link->completed + 1 < link->posted ||
                                                    !ucs_list_is_empty(&link->to_post));

        patience = has_messages ? LINGER_NS : GOODBYE_LINGER_NS;
        if (has_messages)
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

    ucs_async_lock();
    iface->setup.is_closing = true;
    close_remaining_links(iface);
    ucs_async_unlock();

    while (ucs_now_ns() - start_ns < patience_ns(iface)) {
        if (verbs_iface_poll(base) == 0)
            nanosleep(&pause, NULL);
    }

    ucs_async_lock();
    stop_links(iface);
    ucs_async_unlock();
    free_queues(iface);

    ucs_async_lock();
    ucs_list_append(&iface->transport->destroyed, &iface->in_destroyed);
    iface->transport->destroyed_count++;
    verbs_ifaces_forget(iface->transport, MAX_DESTROYED);
    ucs_async_unlock();
}

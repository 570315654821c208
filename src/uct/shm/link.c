/*
 * Opening and closing links.
 *
 *   opener                              the other process's async thread
 *   HELLO(link segment, own segment) -> checks the secret, maps both, queues the link
 *   may send at once                 <- WELCOME(its segment), or REFUSE
 *   may ring its bell, and read
 *
 * A link ends when the other side sets `closed`, or its process hangs up.
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ASK_AGAIN_NS (10 * UCS_NS_PER_MS)

static ucs_list_t ifaces = {&ifaces, &ifaces}; /* under the async lock */

static shm_iface_t *find_iface(uint64_t worker)
{
    ucs_list_for_each (iface, &ifaces, shm_iface_t, in_process) {
        if (iface->base.worker.id == worker)
            return iface;
    }
    return NULL;
}

static void wake_worker(shm_iface_t *iface)
{
    uct_iface_wake(&iface->base);
}

/* Makes the link's own worker look at it. */
static void call_attention(shm_link_t *link)
{
    bell_ring(&shm_iface_of(link)->segment->bell, link->bell_bit);
    wake_worker(shm_iface_of(link));
}

static shm_worker_segment_t *map_worker_segment(int fd)
{
    return uct_memfd_map(fd, 0, sizeof(shm_worker_segment_t), PROT_READ | PROT_WRITE);
}

/* Needs the async lock, and holds the channel. Returns NULL with errno set. */
static shm_link_t *create_link(shm_iface_t *iface, shm_channel_t *channel, int segment_fd,
                               unsigned side)
{
    shm_link_t *link = calloc(1, sizeof(*link));

    if (link != NULL)
        link->segment =
            uct_memfd_map(segment_fd, 0, sizeof(*link->segment), PROT_READ | PROT_WRITE);
    if (link == NULL || link->segment == NULL) {
        free(link);
        return NULL;
    }
    link->base.iface = &iface->base;
    link->base.device = iface->base.transport->devices[0].name;
    link->side = side;
    link->descriptor = -1;
    link->out = &link->segment->ways[side];
    link->in = &link->segment->ways[!side];
    ring_writer_init(&link->writer, link->out->small, SHM_SMALL_LINES, &link->out->consumed);
    ring_reader_init(&link->reader, link->in->small, SHM_SMALL_LINES, &link->in->consumed);
    link->bell_bit = iface->next_bit++ % BELL_BITS;
    link->in->bell_bit = link->bell_bit;
    ucs_list_init(&link->in_iface);
    ucs_list_init(&link->in_bell);
    ucs_list_init(&link->in_blocked);
    ucs_list_init(&link->blocks);
    link->channel = channel;
    channel->holders++;
    ucs_list_append(&channel->links, &link->in_channel);
    return link;
}

/* Needs the async lock. */
static void destroy_link(shm_link_t *link)
{
    ucs_list_remove(&link->in_iface);
    ucs_list_remove(&link->in_channel);
    ucs_fd_close(&link->descriptor);
    shm_channel_forget_letters(link->channel, link);
    shm_channel_release(link->channel);
    if (link->peer != NULL)
        munmap(link->peer, sizeof(shm_worker_segment_t));
    munmap(link->segment, sizeof(*link->segment));
    free(link);
}

static void start_polling(shm_iface_t *iface, shm_link_t *link)
{
    ucs_list_append(&iface->links, &link->in_iface);
    ucs_list_append(&iface->by_bit[link->bell_bit], &link->in_bell);
    iface->bell_words = (unsigned)ucs_size_max(iface->bell_words, link->bell_bit / 64 + 1);
    uct_iface_activate(&iface->base);
}

ucs_status_t shm_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                         char why[UCT_MAX_WHY])
{
    shm_iface_t *iface = (shm_iface_t *)base;
    shm_address_t address;
    shm_channel_t *channel;

    memcpy(&address, peer->address, sizeof(address));
    ucs_async_lock();
    ucs_status_t status =
        shm_channel_get(address.process, base->transport->settings->shm_dir, &channel, why);
    if (status != UCS_OK)
        goto unlock;

    int fd = uct_memfd_create("laneway-link", sizeof(shm_link_segment_t));
    shm_link_t *link = fd < 0 ? NULL : create_link(iface, channel, fd, 0);
    if (link == NULL) {
        snprintf(why, UCT_MAX_WHY, "%s", ucs_errno_text(errno));
        status = ucs_errno_status(errno);
        ucs_fd_close(&fd);
        goto release_channel;
    }
    link->id = ucs_random_id();
    link->peer_id = peer->id;
    link->peer_may_sleep = peer->may_sleep;
    start_polling(iface, link);
    shm_channel_post(channel, &(shm_letter_t){.note = {.kind = SHM_HELLO,
                                                       .may_sleep = base->worker.may_sleep,
                                                       .subject = link->id,
                                                       .to_worker = peer->id,
                                                       .from_worker = base->worker.id,
                                                       .secret = peer->secret},
                                              .fds = {fd, iface->segment_fd},
                                              .fd_count = 2,
                                              .owns_first_fd = true,
                                              .link = link});
    *result = &link->base;

release_channel:
    shm_channel_release(channel);
unlock:
    ucs_async_unlock();
    return status;
}

void shm_link_introduced(shm_link_t *link)
{
    link->introduced = true;
    wake_worker(shm_iface_of(link));
}

static void refuse(shm_channel_t *channel, uint64_t link_id, unsigned side)
{
    shm_channel_post(
        channel, &(shm_letter_t){.note = {.kind = SHM_REFUSE, .subject = link_id, .side = side}});
}

static shm_link_t *find_link(shm_channel_t *channel, uint64_t id, unsigned side)
{
    ucs_list_for_each (link, &channel->links, shm_link_t, in_channel) {
        if (link->id == id && link->side == side)
            return link;
    }
    return NULL;
}

static void hear_hello(shm_channel_t *channel, const shm_note_t *hello, const int *fds)
{
    shm_iface_t *iface = find_iface(hello->to_worker);

    if (iface == NULL || iface->base.worker.secret != hello->secret) {
        refuse(channel, hello->subject, 0);
        return;
    }
    shm_channel_trust(channel, hello->process);

    shm_link_t *link = create_link(iface, channel, fds[0], 1);
    if (link != NULL)
        link->peer = map_worker_segment(fds[1]);
    if (link == NULL || link->peer == NULL) {
        ucs_report_errno("map the shared memory of a peer");
        if (link != NULL)
            destroy_link(link);
        refuse(channel, hello->subject, 0);
        return;
    }
    link->id = hello->subject;
    link->peer_id = hello->from_worker;
    link->peer_may_sleep = hello->may_sleep;
    shm_channel_post(channel, &(shm_letter_t){.note = {.kind = SHM_WELCOME, .subject = link->id},
                                              .fds = {iface->segment_fd},
                                              .fd_count = 1,
                                              .link = link});
    ucs_list_append(&iface->arrivals, &link->in_iface);
    iface->has_arrivals = true;
    uct_iface_activate(&iface->base);
    wake_worker(iface);
}

static void end_link(shm_link_t *link, ucs_status_t status)
{
    if (link->ended == UCS_OK)
        link->ended = status;
    call_attention(link);
}

static void hear_welcome(shm_channel_t *channel, const shm_note_t *welcome, int fd)
{
    shm_link_t *link = find_link(channel, welcome->subject, 0);

    if (link == NULL) {
        /* It was closed before it could ring to say so. */
        refuse(channel, welcome->subject, 1);
        return;
    }
    if (link->peer != NULL)
        return;

    shm_worker_segment_t *peer = map_worker_segment(fd);
    if (peer == NULL) {
        end_link(link, ucs_report_errno("map the shared memory of a peer"));
        refuse(channel, welcome->subject, 1);
        return;
    }
    /* Rings for whatever either side wrote before this. */
    link->peer = peer;
    atomic_thread_fence(memory_order_seq_cst);
    if (bell_ring(&peer->bell, link->out->bell_bit))
        shm_channel_post(channel,
                         &(shm_letter_t){.note = {.kind = SHM_WAKE, .to_worker = link->peer_id}});
    call_attention(link);
}

void shm_send_descriptor(uct_link_t *base, uint64_t token, int fd)
{
    shm_link_t *link = (shm_link_t *)base;
    const shm_note_t note = {
        .kind = SHM_DESCRIPTOR, .side = !link->side, .subject = link->id, .secret = token};

    ucs_async_lock();
    shm_channel_post(
        link->channel,
        &(shm_letter_t){.note = note, .fds = {fd}, .fd_count = 1, .owns_first_fd = true});
    ucs_async_unlock();
}

static void hear_descriptor(shm_channel_t *channel, const shm_note_t *note, int *fd)
{
    shm_link_t *link = find_link(channel, note->subject, note->side);

    if (link == NULL)
        return;
    ucs_fd_close(&link->descriptor);
    link->descriptor = *fd;
    link->descriptor_token = note->secret;
    *fd = -1;
}

int shm_take_descriptor(uct_link_t *base, uint64_t token)
{
    shm_link_t *link = (shm_link_t *)base;
    int fd = -1;

    ucs_async_lock();
    if (link->descriptor_token == token) {
        fd = link->descriptor;
        link->descriptor = -1;
    }
    ucs_async_unlock();
    return fd;
}

void shm_hear_link_note(shm_channel_t *channel, const shm_note_t *note, int fds[SHM_NOTE_MAX_FDS])
{
    if (note->kind == SHM_HELLO) {
        hear_hello(channel, note, fds);
    } else if (note->kind == SHM_WELCOME) {
        hear_welcome(channel, note, fds[0]);
    } else if (note->kind == SHM_DESCRIPTOR) {
        hear_descriptor(channel, note, &fds[0]);
    } else if (note->kind == SHM_REFUSE) {
        shm_link_t *link = find_link(channel, note->subject, note->side);
        if (link != NULL)
            end_link(link, link->side == 0 ? UCS_ERR_UNREACHABLE : UCS_ERR_CONNECTION_RESET);
    } else if (find_iface(note->to_worker) != NULL) {
        wake_worker(find_iface(note->to_worker));
    }
}

void shm_end_links(shm_channel_t *channel)
{
    ucs_list_for_each (link, &channel->links, shm_link_t, in_channel)
        end_link(link, UCS_ERR_CONNECTION_RESET);
}

unsigned shm_adopt_arrivals(shm_iface_t *iface)
{
    const uct_worker_t *worker = &iface->base.worker;
    unsigned count = 0;

    ucs_async_lock();
    ucs_list_for_each_safe (link, &iface->arrivals, shm_link_t, in_iface) {
        link->base.owner = worker->events->accepted(worker->worker, &link->base, link->peer_id);
        if (link->base.owner == NULL)
            break;
        ucs_list_remove(&link->in_iface);
        start_polling(iface, link);
        bell_ring(&iface->segment->bell, link->bell_bit);
        count++;
    }
    iface->has_arrivals = !ucs_list_is_empty(&iface->arrivals);
    ucs_async_unlock();
    return count;
}

static void ask_again(ucs_timer_t *timer)
{
    wake_worker(ucs_container_of(timer, shm_iface_t, ask_again));
}

bool shm_is_accepting(uct_iface_t *base, uint64_t peer_id)
{
    shm_iface_t *iface = (shm_iface_t *)base;

    ucs_async_lock();
    /* What cannot be read for want of a descriptor may be from anyone. */
    bool found = !shm_service_catch_up();
    if (found)
        ucs_timer_start(&iface->ask_again, ASK_AGAIN_NS);
    ucs_list_for_each (link, &iface->arrivals, shm_link_t, in_iface)
        found |= link->peer_id == peer_id;
    ucs_async_unlock();
    return found;
}

/* Once its note is in the socket, the peer gets the link whatever becomes of this process. */
bool shm_is_flushed(uct_link_t *link)
{
    return ((shm_link_t *)link)->introduced;
}

static void say_closed(shm_link_t *link)
{
    link->is_closed = true;
    atomic_store_explicit(&link->out->closed, 1, memory_order_release);
    shm_ring_peer(link);
}

void shm_free_closed_link(shm_link_t *link)
{
    shm_iface_of(link)->large_rings -= link->writer.size == SHM_LARGE_LINES;
    ucs_async_lock();
    destroy_link(link);
    ucs_async_unlock();
}

void shm_close_link(uct_link_t *base)
{
    shm_link_t *link = (shm_link_t *)base;

    say_closed(link);
    shm_cool(link);
    shm_release_views(link);
    ucs_list_detach(&link->in_iface);
    ucs_list_detach(&link->in_bell);
    ucs_list_detach(&link->in_blocked);
    /* If blocks remain, the link is freed when the pool gets the last of them back. */
    shm_return_blocks(link);
    if (link->block_count == 0)
        shm_free_closed_link(link);
}

ucs_status_t shm_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                              uct_iface_t **result)
{
    shm_iface_t *iface = calloc(1, sizeof(*iface));
    shm_address_t address;
    ucs_status_t status;

    if (iface == NULL)
        return ucs_report_errno("create a worker");
    uct_iface_init(&iface->base, transport, worker);
    iface->segment_fd = uct_memfd_create("laneway-worker", sizeof(*iface->segment));
    if (iface->segment_fd < 0 || (iface->segment = map_worker_segment(iface->segment_fd)) == NULL) {
        status = ucs_report_errno("create shared memory");
        goto free_iface;
    }
    ucs_topology_prefer_node(iface->segment, sizeof(*iface->segment), worker->numa_node);

    iface->ask_again.expired = ask_again;
    ucs_list_init(&iface->links);
    ucs_list_init(&iface->blocked);
    ucs_list_init(&iface->arrivals);
    ucs_list_init(&iface->free_blocks);
    for (int bit = 0; bit < BELL_BITS; bit++)
        ucs_list_init(&iface->by_bit[bit]);
    for (uint32_t i = 0; i < SHM_BLOCKS; i++) {
        iface->blocks[i].offset = i * SHM_BLOCK_SIZE;
        ucs_list_append(&iface->free_blocks, &iface->blocks[i].link);
    }

    ucs_async_lock();
    status = shm_service_hold(transport->settings->shm_dir, &address);
    if (status == UCS_OK)
        ucs_list_append(&ifaces, &iface->in_process);
    ucs_async_unlock();
    if (status != UCS_OK)
        goto unmap;

    iface->base.address_length = sizeof(address);
    memcpy(iface->base.address, &address, sizeof(address));
    *result = &iface->base;
    return UCS_OK;

unmap:
    munmap(iface->segment, sizeof(*iface->segment));
free_iface:
    ucs_fd_close(&iface->segment_fd);
    free(iface);
    return status;
}

void shm_destroy_iface(uct_iface_t *base)
{
    shm_iface_t *iface = (shm_iface_t *)base;

    ucs_async_lock();
    ucs_list_remove(&iface->in_process);
    ucs_timer_stop(&iface->ask_again);
    ucs_async_unlock();
    ucs_list_for_each_safe (link, &iface->arrivals, shm_link_t, in_iface)
        shm_close_link(&link->base);

    /* Peers keep their own mappings of the pool, and nothing will overwrite it. */
    ucs_async_lock();
    for (int i = 0; i < SHM_BLOCKS; i++) {
        shm_link_t *owner = iface->blocks[i].owner;
        if (owner != NULL && --owner->block_count == 0)
            destroy_link(owner);
    }
    shm_service_release();
    ucs_async_unlock();
    munmap(iface->segment, sizeof(*iface->segment));
    ucs_fd_close(&iface->segment_fd);
    free(iface);
}

static void start_afresh_in_child(void)
{
    ucs_list_init(&ifaces);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

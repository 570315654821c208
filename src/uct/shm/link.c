/*
 * Opening and closing links.
 *
 *   opener                              the other process's async thread
 *   OPEN(link area, own area)        -> checks the secret, maps both, queues the link
 *   may send at once                 <- ACCEPT(its area), or REFUSE
 *   may ring its doorbell, and read
 *
 * A link ends when the other side sets `closed`, or its process hangs up.
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ASK_AGAIN_NS (10 * UCS_NS_PER_MS)

static ucs_map_t ifaces; /* by worker id; under the async lock */

/* Makes the link's own worker look at it. */
static void call_attention(shm_link_t *link)
{
    doorbell_ring(&shm_iface_of(link)->area->doorbell, link->doorbell_bit);
    uct_iface_wake(link->base.iface);
}

static shm_worker_area_t *map_worker_area(int fd)
{
    return uct_memfd_map(fd, sizeof(shm_worker_area_t), PROT_READ | PROT_WRITE);
}

/* Needs the async lock, and holds the process. Returns NULL with errno set. */
static shm_link_t *create_link(shm_iface_t *iface, shm_process_t *process, int area_fd,
                               unsigned side, uint64_t id)
{
    shm_link_area_t *area = uct_memfd_map(area_fd, sizeof(*area), PROT_READ | PROT_WRITE);
    shm_link_t *link = area == NULL ? NULL : calloc(1, sizeof(*link));

    if (link == NULL || !ucs_map_put(&process->links, side, id, link)) {
        if (area != NULL)
            munmap(area, sizeof(*area));
        free(link);
        return NULL;
    }
    link->area = area;
    link->twin = link;
    link->id = id;
    link->base.iface = &iface->base;
    link->base.netdev = iface->base.transport->netdevs[0].name;
    link->side = side;
    link->out = &link->area->ways[side];
    link->in = &link->area->ways[!side];
    ring_writer_init(&link->writer, link->out->small, SHM_SMALL_LINES, &link->out->consumed);
    ring_reader_init(&link->reader, link->in->small, SHM_SMALL_LINES, &link->in->consumed);
    link->doorbell_bit = iface->next_bit++ % DOORBELL_BITS;
    link->in->doorbell_bit = link->doorbell_bit;
    ucs_list_init_all(&link->in_iface, &link->in_doorbell, &link->in_blocked, &link->blocks);
    uct_peer_guard_add(&link->guard, &link->in->accessed);
    link->process = process;
    process->holders++;
    return link;
}

static void refuse(shm_process_t *process, uint64_t link_id, unsigned side)
{
    const shm_control_t refusal = {.kind = SHM_REFUSE, .subject = link_id, .side = (uint8_t)side};

    shm_process_post(process, &(shm_outgoing_t){.control = refusal});
}

/* Needs the async lock. */
static void destroy_link(shm_link_t *link)
{
    ucs_list_remove(&link->in_iface);
    ucs_map_remove(&link->process->links, link->side, link->id);
    if (link->introduction != NULL) {
        shm_outgoing_withdraw(link->introduction);
        /* An opener reads nothing before it has an answer, not even that the link is closed. */
        if (link->side == 1)
            refuse(link->process, link->id, 0);
    }
    shm_process_release(link->process);
    uct_peer_guard_remove(&link->guard);
    if (link->peer != NULL)
        munmap(link->peer, sizeof(shm_worker_area_t));
    munmap(link->area, sizeof(*link->area));
    free(link);
}

static void start_polling(shm_iface_t *iface, shm_link_t *link)
{
    ucs_list_append(&iface->links, &link->in_iface);
    ucs_list_append(&iface->by_bit[link->doorbell_bit], &link->in_doorbell);
    iface->doorbell_words =
        (unsigned)ucs_size_max(iface->doorbell_words, link->doorbell_bit / 64 + 1);
    uct_iface_activate(&iface->base);
}

ucs_status_t shm_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                         char why[UCT_MAX_WHY])
{
    shm_iface_t *iface = (shm_iface_t *)base;
    shm_address_t address;
    shm_process_t *process;

    memcpy(&address, peer->address, sizeof(address));
    ucs_async_lock();
    ucs_status_t status =
        shm_process_get(address.process, base->transport->settings->shm_dir, &process, why);
    if (status != UCS_OK)
        goto unlock;

    int fd = uct_memfd_create("laneway-link", sizeof(shm_link_area_t));
    shm_link_t *link = fd < 0 ? NULL : create_link(iface, process, fd, 0, ucs_random_id());
    if (link == NULL) {
        snprintf(why, UCT_MAX_WHY, "%s", ucs_errno_text(errno));
        status = ucs_errno_status(errno);
        ucs_fd_close(&fd);
        goto release_process;
    }
    link->base.wire = peer->wire;
    link->peer_id = peer->id;
    link->peer_may_sleep = peer->may_sleep;
    start_polling(iface, link);

    const shm_control_t open = {.kind = SHM_OPEN,
                                .may_sleep = base->worker.may_sleep && !base->worker.rechecks,
                                .subject = link->id,
                                .to_worker = peer->id,
                                .from_worker = base->worker.id,
                                .secret = peer->secret};
    link->introduction = shm_process_post(process, &(shm_outgoing_t){.control = open,
                                                                     .fds = {fd, iface->area_fd},
                                                                     .fd_count = 2,
                                                                     .owns_first_fd = true,
                                                                     .link = link});
    *result = &link->base;

release_process:
    shm_process_release(process);
unlock:
    ucs_async_unlock();
    return status;
}

void shm_link_introduced(shm_link_t *link)
{
    link->introduction = NULL;
    link->introduced = true;
    uct_iface_wake(link->base.iface);
}

static shm_link_t *find_link(const shm_process_t *process, uint64_t id, unsigned side)
{
    return ucs_map_get(&process->links, side, id);
}

static void open_handler(shm_process_t *process, const shm_control_t *open, const int *fds)
{
    shm_iface_t *iface = ucs_map_get(&ifaces, 0, open->to_worker);

    if (iface == NULL || iface->base.worker.secret != open->secret ||
        find_link(process, open->subject, 1) != NULL) {
        refuse(process, open->subject, 0);
        return;
    }

    shm_link_t *link = create_link(iface, process, fds[0], 1, open->subject);
    if (link != NULL)
        link->peer = map_worker_area(fds[1]);
    if (link == NULL || link->peer == NULL) {
        ucs_report_errno("map the shared memory of a peer");
        if (link != NULL)
            destroy_link(link);
        refuse(process, open->subject, 0);
        return;
    }
    link->base.wire = process->wire;
    link->peer_id = open->from_worker;
    link->peer_may_sleep = open->may_sleep;
    link->introduction = shm_process_post(
        process, &(shm_outgoing_t){.control = {.kind = SHM_ACCEPT, .subject = link->id},
                                   .fds = {iface->area_fd},
                                   .fd_count = 1,
                                   .link = link});
    ucs_list_append(&iface->arrivals, &link->in_iface);
    iface->has_arrivals = true;
    uct_iface_activate(&iface->base);
    uct_iface_wake(&iface->base);
}

static void end_link(shm_link_t *link, ucs_status_t status)
{
    if (link->ended == UCS_OK)
        link->ended = status;
    call_attention(link);
}

static void accept_handler(shm_process_t *process, const shm_control_t *accept, int fd)
{
    shm_link_t *link = find_link(process, accept->subject, 0);

    if (link == NULL) {
        /* It was closed before it could ring to say so. */
        refuse(process, accept->subject, 1);
        return;
    }
    if (link->peer != NULL)
        return;

    shm_worker_area_t *peer = map_worker_area(fd);
    if (peer == NULL) {
        end_link(link, ucs_report_errno("map the shared memory of a peer"));
        refuse(process, accept->subject, 1);
        return;
    }
    /* Rings for whatever either side wrote before this. */
    link->peer = peer;
    atomic_thread_fence(memory_order_seq_cst);
    if (doorbell_ring(&peer->doorbell, link->out->doorbell_bit))
        shm_process_post(
            process, &(shm_outgoing_t){.control = {.kind = SHM_WAKE, .to_worker = link->peer_id}});
    call_attention(link);
}

void shm_nudge(uct_link_t *base)
{
    const shm_link_t *link = (shm_link_t *)base;

    if (link->peer != NULL)
        shm_process_tell(link->process, SHM_NUDGE, link->peer_id);
}

void shm_link_control_handler(shm_process_t *process, const shm_control_t *control,
                              int fds[UCS_UNIX_MAX_FDS])
{
    if (control->kind == SHM_OPEN) {
        open_handler(process, control, fds);
    } else if (control->kind == SHM_ACCEPT) {
        accept_handler(process, control, fds[0]);
    } else if (control->kind == SHM_REFUSE) {
        shm_link_t *link = find_link(process, control->subject, control->side);
        if (link != NULL)
            end_link(link, link->side == 0 ? UCS_ERR_UNREACHABLE : UCS_ERR_CONNECTION_RESET);
    } else {
        const uct_iface_t *iface = ucs_map_get(&ifaces, 0, control->to_worker);
        if (iface != NULL && control->kind == SHM_NUDGE)
            iface->worker.events->nudged(iface->worker.worker);
        else if (iface != NULL)
            uct_iface_wake(iface);
    }
}

void shm_links_notify(shm_process_t *process, ucs_status_t status)
{
    shm_link_t *link;

    for (size_t slot = 0; (link = ucs_map_next(&process->links, &slot)) != NULL;) {
        /* What waited for a dead process is dropped. */
        if (process->dead)
            link->introduction = NULL;
        end_link(link, status);
    }
}

/* Each of two workers that dialled at once sends on its own link, and receives on the other. */
static void find_twin(shm_iface_t *iface, shm_link_t *arrival)
{
    ucs_list_for_each (link, &iface->links, shm_link_t, in_iface) {
        if (link->peer_id == arrival->peer_id && link->side == 0 && link->twin == link) {
            link->twin = arrival;
            arrival->twin = link;
            return;
        }
    }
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
        find_twin(iface, link);
        start_polling(iface, link);
        doorbell_ring(&iface->area->doorbell, link->doorbell_bit);
        count++;
    }
    iface->has_arrivals = !ucs_list_is_empty(&iface->arrivals);
    ucs_async_unlock();
    return count;
}

static void ask_again(ucs_timer_t *timer)
{
    uct_iface_wake(&ucs_container_of(timer, shm_iface_t, ask_again)->base);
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

/* Once its introduction is in the socket, the peer gets the link even if this process ends. */
bool shm_is_flushed(uct_link_t *link)
{
    return link->is_always_flushed = ((shm_link_t *)link)->introduced;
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

    shm_finish_awaited(link, true);
    link->twin->twin = link->twin;
    say_closed(link);
    shm_cool(link);
    shm_release_mappings(link);
    ucs_list_detach(&link->in_iface);
    ucs_list_detach(&link->in_doorbell);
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
    iface->area_fd = uct_memfd_create("laneway-worker", sizeof(*iface->area));
    if (iface->area_fd < 0 || (iface->area = map_worker_area(iface->area_fd)) == NULL) {
        /* Other transports do not need a file, and one that is too small will never do. */
        status = errno == EFBIG ? UCS_ERR_NO_DEVICE : ucs_report_errno("create shared memory");
        if (status == UCS_ERR_NO_DEVICE)
            ucs_log_once(UCS_LOG_LEVEL_WARN, "shm is not used: %s", ucs_errno_text(EFBIG));
        goto free_iface;
    }
    ucs_topology_prefer_node(iface->area, sizeof(*iface->area), worker->numa_node);

    iface->ask_again.expired = ask_again;
    ucs_list_init_all(&iface->links, &iface->blocked, &iface->arrivals, &iface->free_blocks);
    for (int bit = 0; bit < DOORBELL_BITS; bit++)
        ucs_list_init(&iface->by_bit[bit]);
    for (uint32_t i = 0; i < SHM_BLOCKS; i++) {
        iface->blocks[i].offset = i * SHM_BLOCK_SIZE;
        ucs_list_append(&iface->free_blocks, &iface->blocks[i].link);
    }

    ucs_async_lock();
    status = shm_service_hold(transport->settings->shm_dir, &address);
    if (status == UCS_OK && !ucs_map_put(&ifaces, 0, worker->id, iface)) {
        status = ucs_report_errno("create a worker");
        shm_service_release();
    }
    ucs_async_unlock();
    if (status != UCS_OK)
        goto unmap;

    iface->base.address_length = sizeof(address);
    memcpy(iface->base.address, &address, sizeof(address));
    *result = &iface->base;
    return UCS_OK;

unmap:
    munmap(iface->area, sizeof(*iface->area));
free_iface:
    ucs_fd_close(&iface->area_fd);
    free(iface);
    return status;
}

void shm_destroy_iface(uct_iface_t *base)
{
    shm_iface_t *iface = (shm_iface_t *)base;

    ucs_async_lock();
    ucs_map_remove(&ifaces, 0, base->worker.id);
    if (ifaces.count == 0)
        ucs_map_clear(&ifaces);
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
    munmap(iface->area, sizeof(*iface->area));
    ucs_fd_close(&iface->area_fd);
    free(iface);
}

static void start_afresh_in_child(void)
{
    ifaces = (ucs_map_t){0};
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

/* Views of a local peer's regions. What the library allocated is mapped here from the peer's heap.
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <stdlib.h>
#include <sys/mman.h>

/* The peer's async thread answers at once, unless its process is stopped. */
#define HEAP_PATIENCE_NS (2 * UCS_NS_PER_S)
#define MAX_IDLE_VIEWS 64

typedef struct {
    uint64_t host;
    uint64_t process;
    uint64_t region;
} export_key_t;

typedef struct {
    uct_view_t base;
    shm_channel_t *channel; /* held while the view has users */
    unsigned users;
    ucs_list_t in_idle;
} shm_view_t;

void shm_hear_heap_note(shm_channel_t *channel, const shm_note_t *note, int fds[SHM_NOTE_MAX_FDS])
{
    uct_region_t region;

    if (note->kind == SHM_ASK_HEAP) {
        bool known = uct_region_find(note->subject, &region);
        if (known)
            shm_channel_trust(channel, note->process);
        shm_channel_post(channel,
                         &(shm_letter_t){.note = {.kind = SHM_HEAP, .subject = note->subject},
                                         .fds = {known ? uct_region_heap_fd() : -1},
                                         .fd_count = known});
        return;
    }
    channel->unresponsive = false;
    if (fds[0] < 0) {
        channel->refused_region = note->subject;
    } else if (channel->heap_waiters > 0 && channel->heap_fd < 0) {
        channel->heap_fd = fds[0];
        fds[0] = -1;
    }
}

/* Borrows the peer's heap, and maps its table. To keep the descriptor would cost one per peer. */
static bool borrow_heap(shm_channel_t *channel, uint64_t region)
{
    uint64_t deadline = ucs_now_ns() + HEAP_PATIENCE_NS;

    channel->heap_waiters++;
    if (channel->heap_fd < 0 && !channel->unresponsive)
        shm_channel_post(channel,
                         &(shm_letter_t){.note = {.kind = SHM_ASK_HEAP, .subject = region}});
    while (channel->heap_fd < 0 && channel->refused_region != region && !channel->dead &&
           !channel->unresponsive)
        channel->unresponsive = !ucs_async_wait(deadline) && channel->heap_fd < 0;
    if (channel->heap_fd >= 0 && channel->table == NULL)
        channel->table = uct_memfd_map(channel->heap_fd, 0, UCT_REGION_TABLE_SIZE, PROT_READ);
    return channel->heap_fd >= 0 && channel->table != NULL;
}

static void return_heap(shm_channel_t *channel)
{
    if (--channel->heap_waiters == 0)
        ucs_fd_close(&channel->heap_fd);
}

static void destroy_view(shm_view_t *view)
{
    ucs_list_remove(&view->in_idle);
    view->channel->idle_view_count--;
    ucs_map_remove(&view->channel->views, 0, view->base.region.id);
    if (view->base.base != NULL)
        munmap(view->base.base, view->base.region.length);
    free(view);
}

void shm_forget_memory(shm_channel_t *channel)
{
    ucs_list_for_each_safe (view, &channel->idle_views, shm_view_t, in_idle)
        destroy_view(view);
    ucs_map_clear(&channel->views);
    if (channel->table != NULL)
        munmap((void *)channel->table, UCT_REGION_TABLE_SIZE);
}

/* Unused views are kept, since some clients unpack a key again for every operation. */
static void release_view(uct_view_t *base)
{
    shm_view_t *view = (shm_view_t *)base;
    shm_channel_t *channel = view->channel;

    ucs_async_lock();
    if (--view->users == 0) {
        ucs_list_append(&channel->idle_views, &view->in_idle);
        channel->idle_view_count++;
        ucs_list_for_each_safe (idle, &channel->idle_views, shm_view_t, in_idle) {
            if (channel->idle_view_count > MAX_IDLE_VIEWS || !uct_view_is_live(&idle->base))
                destroy_view(idle);
        }
        shm_channel_release(channel);
    }
    ucs_async_unlock();
}

static ucs_status_t copy_view(uct_view_t *view, size_t offset, void *local, size_t length,
                              bool write)
{
    ucs_status_t status = shm_copy_by_attach(((shm_view_t *)view)->channel,
                                             view->region.address + offset, local, length, write);

    if (status == UCS_OK)
        ucs_count_shared(UCS_COUNTER_CMA_BYTES, length);
    return status;
}

/* With the heap borrowed. The new view is idle. */
static shm_view_t *create_view(shm_channel_t *channel, const uct_region_t *region)
{
    shm_view_t *view = malloc(sizeof(*view));

    if (view == NULL)
        return NULL;
    *view = (shm_view_t){.base = {.region = *region,
                                  .live = uct_region_table_live(channel->table, region->id),
                                  .copy = copy_view,
                                  .release = release_view},
                         .channel = channel};
    if (region->heap_offset != 0)
        view->base.base = uct_memfd_map(channel->heap_fd, region->heap_offset, region->length,
                                        PROT_READ | PROT_WRITE);
    ucs_list_append(&channel->idle_views, &view->in_idle);
    channel->idle_view_count++;
    if ((region->heap_offset == 0 || view->base.base != NULL) &&
        ucs_map_put(&channel->views, 0, region->id, view))
        return view;
    destroy_view(view);
    return NULL;
}

/* Needs the async lock. */
static ucs_status_t get_view(shm_channel_t *channel, uint64_t id, uct_view_t **result)
{
    shm_view_t *view = ucs_map_get(&channel->views, 0, id);
    uct_region_t region;

    if (channel->table != NULL && !uct_region_table_find(channel->table, id, &region))
        return UCS_ERR_INVALID_ADDR;
    if (view == NULL) {
        if (borrow_heap(channel, id) && uct_region_table_find(channel->table, id, &region) &&
            region.memory_type == UCS_MEMORY_TYPE_HOST) {
            /* Another thread may have made it during the wait. */
            view = ucs_map_get(&channel->views, 0, id);
            view = view != NULL ? view : create_view(channel, &region);
        }
        return_heap(channel);
    }
    if (view == NULL)
        return channel->refused_region == id ? UCS_ERR_INVALID_ADDR : UCS_ERR_UNSUPPORTED;

    if (view->users++ == 0) {
        ucs_list_remove(&view->in_idle);
        channel->idle_view_count--;
        channel->holders++;
    }
    *result = &view->base;
    return UCS_OK;
}

ucs_status_t shm_link_view(shm_link_t *link, uint64_t id, uct_view_t **view)
{
    ucs_async_lock();
    ucs_status_t status = get_view(link->channel, id, view);
    ucs_async_unlock();
    return status;
}

/* The link keeps a few views of its own, so that its transfers take no lock. */
uct_view_t *shm_cached_view(shm_link_t *link, uint64_t id)
{
    uct_view_t **cached = &link->views[id % SHM_CACHED_VIEWS];

    if (*cached != NULL && (*cached)->region.id == id)
        return *cached;
    if (*cached != NULL)
        release_view(*cached);
    *cached = NULL;
    shm_link_view(link, id, cached);
    return *cached;
}

void shm_release_views(shm_link_t *link)
{
    for (int i = 0; i < SHM_CACHED_VIEWS; i++) {
        if (link->views[i] != NULL)
            release_view(link->views[i]);
    }
}

/* Needs the async lock. A context may export or import without having a worker. */
static ucs_status_t hold_service(shm_transport_t *transport)
{
    ucs_status_t status =
        transport->holds_service
            ? UCS_OK
            : shm_service_hold(transport->base.settings->shm_dir, &transport->address);

    transport->holds_service = status == UCS_OK;
    return status;
}

ucs_status_t shm_export_region(uct_transport_t *base, const uct_region_t *region, uct_key_t *key)
{
    shm_transport_t *transport = (shm_transport_t *)base;

    ucs_async_lock();
    ucs_status_t status = hold_service(transport);
    export_key_t exported = {ucs_host_id(), transport->address.process, region->id};
    ucs_async_unlock();
    return status == UCS_OK ? uct_key_pack(&exported, sizeof(exported), key) : status;
}

ucs_status_t shm_import_region(uct_transport_t *base, const uct_key_t *key, uct_view_t **view)
{
    char why[UCT_MAX_WHY] = "it is on another host";
    export_key_t exported;
    shm_channel_t *channel;

    if (!uct_key_unpack(key, &exported, sizeof(exported)))
        return UCS_ERR_INVALID_PARAM;
    if (uct_region_view(exported.region, view) == UCS_OK)
        return UCS_OK;

    ucs_async_lock();
    ucs_status_t status = exported.host == ucs_host_id() ? hold_service((shm_transport_t *)base)
                                                         : UCS_ERR_UNREACHABLE;
    if (status == UCS_OK)
        status = shm_channel_get(exported.process, base->settings->shm_dir, &channel, why);
    if (status == UCS_OK) {
        status = get_view(channel, exported.region, view);
        shm_channel_release(channel);
    } else if (status == UCS_ERR_UNREACHABLE) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot reach the exporter of a memory handle: %s", why);
    }
    ucs_async_unlock();
    return status;
}

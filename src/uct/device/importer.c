/*
 * The thread that opens and closes imports, which can take a driver seconds, and that hears from
 * their exporters. It holds the cache's lock, except while it is in a driver or waits.
 */
#include <uct/device/importer.h>

#include <ucs/stats/counters.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>

static uct_import_cache_t *const cache = &uct_import_cache;

static void close_queued(void)
{
    ucs_list_drain (entry, &cache->to_close, uct_import_t, in_work) {
        pthread_mutex_unlock(&cache->lock);
        uct_mirror_remove(&entry->mirror, &entry->work);
        pthread_mutex_lock(&cache->lock);
        uct_import_end_work(entry);
    }
}

/* Nobody would say when its memory is withdrawn. */
static void disconnect(uct_import_peer_t *peer)
{
    uct_share_thread_unwatch(&cache->thread, &peer->fd);
    peer->withdrawn = 0;
    uct_import_drop_all_of(peer);
}

/* Without the lock. It deals with WITHDRAW, and returns false if the connection has ended. */
static bool receive(uct_import_peer_t *peer, uct_share_message_t *message, int *descriptor)
{
    bool has_message = uct_share_receive(peer->fd, message, descriptor);

    pthread_mutex_lock(&cache->lock);
    if (!has_message) {
        disconnect(peer);
    } else if (message->kind == UCT_SHARE_WITHDRAW) {
        peer->withdrawn = message->number;
        uct_import_drop_range(peer, &message->extent, NULL);
    }
    pthread_mutex_unlock(&cache->lock);
    return has_message;
}

/* Without the lock. `*was_refused` tells an error of the exporter's, which that has logged. */
static ucs_status_t fetch(uct_import_t *entry, bool *was_refused)
{
    uct_import_peer_t *peer = entry->peer;
    uct_share_message_t message = {.kind = UCT_SHARE_FETCH,
                                   .value = (int32_t)entry->type,
                                   .number = peer->process,
                                   .extent = entry->work};
    ucs_status_t status = UCS_OK;
    int descriptor;

    uct_share_send(peer->fd, &message, -1);
    while (message.kind != UCT_SHARE_END) {
        if (!receive(peer, &message, &descriptor)) {
            *was_refused = true;
            return UCS_ERR_TIMED_OUT;
        }
        if (message.kind == UCT_SHARE_CHUNK && status == UCS_OK)
            status = uct_mirror_add(&entry->mirror, &message.extent, &message.handle, descriptor,
                                    entry->may_replace);
        ucs_fd_close(&descriptor);
    }
    *was_refused = status == UCS_OK && !uct_mirror_holds(&entry->mirror, &entry->work);
    return *was_refused ? UCS_ERR_UNSUPPORTED : status;
}

static ucs_status_t connect_to(uct_import_peer_t *peer)
{
    peer->fd = uct_share_connect(peer->process);
    if (peer->fd < 0)
        return uct_md_fail(errno == EMFILE ? UCS_ERR_NO_RESOURCE : UCS_ERR_UNREACHABLE,
                           "the peer's socket does not answer (%s); give both processes one "
                           "network namespace, or the same UCX_SHM_DIR",
                           ucs_errno_text(errno));

    ucs_status_t status = uct_share_thread_watch(&cache->thread, peer->fd, peer);
    if (status != UCS_OK)
        ucs_fd_close(&peer->fd);
    return status;
}

static ucs_status_t try_to_open(uct_import_t *entry, bool *was_refused)
{
    close_queued();
    pthread_mutex_unlock(&cache->lock);
    ucs_status_t status = entry->peer->fd < 0 ? connect_to(entry->peer) : UCS_OK;
    if (status == UCS_OK)
        status = entry->has_handle
                     ? uct_mirror_add(&entry->mirror, &entry->work, &entry->handle, -1, false)
                     : fetch(entry, was_refused);
    /* This frees the addresses of a window that has got no chunk. */
    uct_mirror_remove(&entry->mirror, &(uct_md_extent_t){0});
    pthread_mutex_lock(&cache->lock);
    return status;
}

/* A new context often replaces one that was reset. Contexts are asked in rising order. */
static void drop_dead_contexts(const uct_memory_t *living)
{
    for (uint64_t lowest = 0, context;; lowest = context + 1) {
        context = UINT64_MAX;
        ucs_list_for_each (entry, &cache->by_age, uct_import_t, by_age) {
            const uct_memory_t *local = &entry->mirror.local;

            if (local->domain == living->domain && local->md.context != living->md.context &&
                local->md.context >= lowest && local->md.context < context)
                context = local->md.context;
        }
        if (context == UINT64_MAX)
            return;

        pthread_mutex_unlock(&cache->lock);
        bool is_alive = living->domain->ops.context_is_alive(context);
        pthread_mutex_lock(&cache->lock);
        ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age) {
            if (!is_alive && entry->mirror.local.domain == living->domain &&
                entry->mirror.local.md.context == context)
                uct_import_drop(entry);
        }
    }
}

static void clear(const uct_domain_t *domain)
{
    ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_CLEARS, 1);
    ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age) {
        if (entry->mirror.local.domain == domain && entry->bytes > 0 && !entry->is_busy)
            uct_import_drop(entry);
    }
}

/* Whether the same could succeed later. */
static bool may_pass(ucs_status_t status)
{
    return status == UCS_ERR_ALREADY_EXISTS || status == UCS_ERR_NO_MEMORY ||
           status == UCS_ERR_NO_RESOURCE || status == UCS_ERR_TIMED_OUT;
}

static ucs_status_t open_entry(uct_import_t *entry)
{
    const uct_domain_t *domain = entry->mirror.local.domain;
    bool was_refused = false;

    /* The exporter has freed whatever else lay where this lies. */
    uct_import_drop_range(entry->peer, &entry->work, entry);
    drop_dead_contexts(&entry->mirror.local);
    uct_import_make_room(entry->work.length);

    ucs_status_t status = try_to_open(entry, &was_refused);
    if (status == UCS_ERR_ALREADY_EXISTS || status == UCS_ERR_NO_MEMORY) {
        clear(domain);
        status = try_to_open(entry, &was_refused);
    }
    if (status == UCS_ERR_BUSY) {
        /* A stale chunk is in the way, which a copy may be using. A new window has none. */
        uct_import_drop(entry);
        return UCS_OK;
    }
    if (status != UCS_OK && !was_refused)
        uct_share_warn(domain, false);
    if (status != UCS_OK && !may_pass(status))
        uct_import_refuse(entry, status == UCS_ERR_UNREACHABLE ? UCT_IMPORT_ROUTE_REFUSED
                                                               : UCT_IMPORT_EXTENT_REFUSED);
    return status;
}

/* Answers the peers whose withdrawn memory has been closed, and frees those that nobody needs. */
static void review_peers(void)
{
    ucs_list_for_each_safe (peer, &cache->peers, uct_import_peer_t, link) {
        if (peer->withdrawn != 0 && peer->dropped_entries == 0) {
            const uct_share_message_t answer = {.kind = UCT_SHARE_RELEASED,
                                                .number = peer->withdrawn};

            peer->withdrawn = 0;
            if (!uct_share_send(peer->fd, &answer, -1))
                disconnect(peer);
        }
        if (peer->holders == 0 && peer->entries == 0) {
            uct_share_thread_unwatch(&cache->thread, &peer->fd);
            ucs_list_remove(&peer->link);
            free(peer);
        }
    }
}

void *uct_importer_run(void *unused)
{
    pthread_mutex_lock(&cache->lock);
    for (;;) {
        if (!ucs_list_is_empty(&cache->to_open)) {
            uct_import_t *entry =
                ucs_container_of(ucs_list_pop(&cache->to_open), uct_import_t, in_work);

            entry->status = entry->is_dropped ? UCS_OK : open_entry(entry);
            uct_import_end_work(entry);
        }
        close_queued();
        review_peers();

        bool is_idle = ucs_list_is_empty(&cache->to_open);
        if (is_idle && !cache->is_running)
            break;
        pthread_mutex_unlock(&cache->lock);

        uct_import_peer_t *peer = uct_share_thread_wait(&cache->thread, is_idle);
        if (peer != NULL)
            receive(peer, &(uct_share_message_t){0}, NULL);
        pthread_mutex_lock(&cache->lock);
    }
    pthread_mutex_unlock(&cache->lock);
    return NULL;
}

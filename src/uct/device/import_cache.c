/* The table of imports. It never calls a driver, so its lock is never held for long. */
#include <uct/device/importer.h>

#include <ucs/stats/counters.h>

#include <stdlib.h>
#include <string.h>

uct_import_cache_t uct_import_cache;
static uct_import_cache_t *const cache = &uct_import_cache;

static ucs_list_t *bucket_of(const uct_import_peer_t *peer, uint64_t base)
{
    return &cache->buckets[(peer->process + base) % UCT_IMPORT_BUCKETS];
}

static uct_import_peer_t *find_peer(uint64_t process)
{
    ucs_list_for_each (peer, &cache->peers, uct_import_peer_t, link) {
        if (peer->process == process)
            return peer;
    }
    return NULL;
}

static void queue_work(uct_import_t *entry, ucs_list_t *queue, const uct_md_extent_t *extent)
{
    entry->is_busy = true;
    entry->work = *extent;
    ucs_list_append(queue, &entry->in_work);
    uct_share_thread_wake(&cache->thread);
}

static void close_if_unused(uct_import_t *entry)
{
    if (entry->is_dropped && entry->uses == 0 && !entry->is_busy)
        queue_work(entry, &cache->to_close, &entry->mirror.span);
}

void uct_import_drop(uct_import_t *entry)
{
    if (entry->is_dropped)
        return;
    ucs_list_remove(&entry->by_age);
    ucs_list_remove(&entry->by_hash);
    cache->entries--;
    cache->bytes -= entry->bytes;
    entry->peer->dropped_entries++;
    entry->is_dropped = true;
    close_if_unused(entry);
}

void uct_import_drop_all_of(const uct_import_peer_t *peer)
{
    ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age) {
        if (entry->peer == peer)
            uct_import_drop(entry);
    }
}

/* Of a busy window, `may_look` is for the thread: what is yet to be opened does not count then. */
static bool touches(const uct_import_t *entry, const uct_md_extent_t *range, bool may_look)
{
    return entry->mirror.is_window && (may_look || !entry->is_busy)
               ? uct_mirror_overlaps(&entry->mirror, range)
               : uct_extents_overlap(&entry->mirror.span, range);
}

void uct_import_drop_range(const uct_import_peer_t *peer, const uct_md_extent_t *range,
                           const uct_import_t *spared)
{
    ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age) {
        if (entry->peer != peer || entry == spared || !touches(entry, range, spared != NULL))
            continue;
        /* Other devices may map the same allocation, and other windows the same chunks. */
        if (spared != NULL &&
            (spared->mirror.is_window
                 ? uct_extent_is_chunked(entry->mirror.local.domain, &entry->mirror.span)
                 : uct_extents_are_same(&entry->mirror.span, range)))
            continue;
        ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_COLLISIONS, spared != NULL && entry->bytes > 0);
        if (entry->mirror.is_window && entry->uses == 0 && !entry->is_busy)
            queue_work(entry, &cache->to_close, range);
        else
            uct_import_drop(entry);
    }
}

void uct_import_make_room(size_t bytes)
{
    ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age) {
        if (cache->entries <= cache->max_entries && bytes <= cache->max_bytes &&
            cache->bytes <= cache->max_bytes - bytes)
            return;
        if (entry->uses == 0) {
            ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_EVICTIONS, entry->bytes > 0);
            uct_import_drop(entry);
        }
    }
}

void uct_import_end_work(uct_import_t *entry)
{
    entry->is_busy = false;
    if (!entry->is_dropped)
        cache->bytes += entry->mirror.bytes - entry->bytes;
    entry->bytes = entry->mirror.bytes;
    if (entry->mirror.count > 0 || entry->uses > 0) {
        close_if_unused(entry);
        return;
    }
    entry->is_busy = true; /* so that dropping it queues nothing */
    uct_import_drop(entry);
    entry->peer->entries--;
    entry->peer->dropped_entries--;
    free(entry);
}

static uct_import_t *add(uct_import_peer_t *peer, const uct_memory_t *local,
                         const uct_md_extent_t *span, uct_import_kind_t kind)
{
    uct_import_t *entry = calloc(1, sizeof(*entry));
    if (entry == NULL)
        return NULL;

    entry->kind = kind;
    entry->peer = peer;
    entry->mirror.local = *local;
    entry->mirror.span = *span;
    entry->mirror.is_window =
        kind == UCT_IMPORT_MAPPED && uct_extent_is_chunked(local->domain, span);
    ucs_list_append(&cache->by_age, &entry->by_age);
    ucs_list_append(bucket_of(peer, span->base), &entry->by_hash);
    cache->entries++;
    peer->entries++;
    return entry;
}

static uct_md_extent_t route_of(const uct_md_extent_t *extent)
{
    return (uct_md_extent_t){.device = extent->device, .route = extent->route};
}

void uct_import_refuse(const uct_import_t *entry, uct_import_kind_t kind)
{
    uct_md_extent_t span = kind == UCT_IMPORT_ROUTE_REFUSED ? route_of(&entry->work) : entry->work;

    if (entry->peer->holders > 0)
        add(entry->peer, &entry->mirror.local, &span, kind);
}

static uct_import_t *find(const uct_import_peer_t *peer, const uct_memory_t *local,
                          const uct_md_extent_t *span, uct_import_kind_t kind)
{
    ucs_list_for_each (entry, bucket_of(peer, span->base), uct_import_t, by_hash) {
        const uct_mirror_t *mirror = &entry->mirror;

        if (entry->peer == peer && entry->kind == kind && mirror->local.domain == local->domain &&
            mirror->local.md.context == local->md.context &&
            memcmp(&mirror->span, span, sizeof(*span)) == 0) {
            ucs_list_move(&cache->by_age, &entry->by_age);
            return entry;
        }
    }
    return NULL;
}

static void release(uct_import_t *entry)
{
    if (--entry->uses > 0)
        return;
    if (entry->is_dropped)
        close_if_unused(entry);
    else if (entry->is_transient || (!entry->is_busy && entry->mirror.count == 0))
        uct_import_drop(entry);
    uct_import_make_room(0);
}

static ucs_status_t start_thread(const uct_domain_t *domain)
{
    if (cache->is_running)
        return UCS_OK;

    ucs_status_t status = uct_share_thread_start(&cache->thread, uct_importer_run);
    cache->is_running = status == UCS_OK;
    if (status != UCS_OK)
        uct_share_warn(domain, false);
    return status;
}

static ucs_status_t look_up(const uct_import_key_t *key, uct_import_t **import)
{
    const uct_domain_t *domain = key->local->domain;
    const uct_md_extent_t span = uct_mirror_span(domain, &key->extent);
    const uct_md_extent_t route = route_of(&key->extent);
    uct_import_peer_t *peer = find_peer(key->process);
    uct_import_t *entry = find(peer, key->local, &span, UCT_IMPORT_MAPPED);
    bool is_hit =
        entry != NULL && !entry->is_busy && uct_mirror_holds(&entry->mirror, &key->extent);

    if (entry != NULL && entry->is_busy)
        return UCS_INPROGRESS;
    if (!is_hit && (find(peer, key->local, &key->extent, UCT_IMPORT_EXTENT_REFUSED) != NULL ||
                    find(peer, key->local, &route, UCT_IMPORT_ROUTE_REFUSED) != NULL ||
                    start_thread(domain) != UCS_OK))
        return UCS_ERR_UNSUPPORTED;
    if (entry == NULL) {
        if ((entry = add(peer, key->local, &span, UCT_IMPORT_MAPPED)) == NULL)
            return UCS_ERR_NO_MEMORY;
        entry->is_transient = domain->ops.route_flags(span.route) & UCT_MD_ROUTE_CLOSES_FIRST;
    }

    ucs_count_shared(is_hit ? UCS_COUNTER_GPU_IPC_CACHE_HITS : UCS_COUNTER_GPU_IPC_CACHE_MISSES, 1);
    entry->is_transient &= !key->is_registered;
    entry->uses++;
    *import = entry;
    if (is_hit)
        return UCS_OK;
    entry->type = key->type;
    entry->may_replace = entry->uses == 1;
    entry->has_handle = key->handle != NULL;
    if (key->handle != NULL)
        entry->handle = *key->handle;
    queue_work(entry, &cache->to_open, &key->extent);
    return UCS_INPROGRESS;
}

static ucs_status_t acquire(const uct_import_key_t *key, uct_import_t **import)
{
    uct_import_t *entry = *import;

    if (entry == NULL)
        return look_up(key, import);
    if (entry->is_busy)
        return UCS_INPROGRESS;
    if (uct_mirror_holds(&entry->mirror, &key->extent))
        return UCS_OK;

    /* With no error, the entry was dropped before it had been opened. */
    ucs_status_t status = entry->status;
    release(entry);
    *import = NULL;
    return status != UCS_OK ? status : look_up(key, import);
}

ucs_status_t uct_import_acquire(const uct_import_key_t *key, uct_import_t **import)
{
    pthread_mutex_lock(&cache->lock);
    ucs_status_t status = acquire(key, import);
    pthread_mutex_unlock(&cache->lock);
    return status;
}

void *uct_import_address(const uct_import_t *import, uint64_t remote)
{
    return import->mirror.address + (remote - import->mirror.span.base);
}

void uct_import_hold(uct_import_t *import)
{
    pthread_mutex_lock(&cache->lock);
    import->uses++;
    pthread_mutex_unlock(&cache->lock);
}

void uct_import_release(uct_import_t *import)
{
    pthread_mutex_lock(&cache->lock);
    release(import);
    pthread_mutex_unlock(&cache->lock);
}

/* Any other use is of another message, until whose end the exporter keeps the memory anyway. */
bool uct_import_try_release(uct_import_t *import)
{
    pthread_mutex_lock(&cache->lock);
    bool is_last = import->is_transient && import->uses == 1;
    if (is_last && !import->is_busy && import->mirror.count > 0)
        queue_work(import, &cache->to_close, &import->mirror.span);
    bool is_closing = is_last && import->is_busy;
    if (!is_closing)
        release(import);
    pthread_mutex_unlock(&cache->lock);
    return !is_closing;
}

void uct_import_forget(uint64_t process, const uct_md_extent_t *extent)
{
    pthread_mutex_lock(&cache->lock);
    uct_import_drop_range(find_peer(process), extent, NULL);
    pthread_mutex_unlock(&cache->lock);
}

ucs_status_t uct_import_peer_hold(uint64_t process)
{
    pthread_mutex_lock(&cache->lock);
    uct_import_peer_t *peer = find_peer(process);
    if (peer == NULL && (peer = malloc(sizeof(*peer))) != NULL) {
        *peer = (uct_import_peer_t){.process = process, .fd = -1};
        ucs_list_append(&cache->peers, &peer->link);
    }
    if (peer != NULL)
        peer->holders++;
    pthread_mutex_unlock(&cache->lock);
    return peer != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

/* The thread frees the peer, or else closing the cache does. */
void uct_import_peer_release(uint64_t process)
{
    pthread_mutex_lock(&cache->lock);
    uct_import_peer_t *peer = find_peer(process);
    if (--peer->holders == 0 && cache->is_running) {
        uct_import_drop_all_of(peer);
        uct_share_thread_wake(&cache->thread);
    }
    pthread_mutex_unlock(&cache->lock);
}

void uct_import_cache_open(size_t max_entries, size_t max_bytes)
{
    *cache = (uct_import_cache_t){
        .lock = PTHREAD_MUTEX_INITIALIZER, .max_entries = max_entries, .max_bytes = max_bytes};
    ucs_list_init_all(&cache->by_age, &cache->peers, &cache->to_open, &cache->to_close);
    for (size_t i = 0; i < UCT_IMPORT_BUCKETS; i++)
        ucs_list_init(&cache->buckets[i]);
}

void uct_import_cache_close(void)
{
    pthread_mutex_lock(&cache->lock);
    bool was_running = cache->is_running;
    ucs_list_for_each_safe (entry, &cache->by_age, uct_import_t, by_age)
        uct_import_drop(entry);
    cache->is_running = false;
    pthread_mutex_unlock(&cache->lock);
    if (was_running)
        uct_share_thread_join(&cache->thread);
    ucs_list_for_each_safe (peer, &cache->peers, uct_import_peer_t, link) {
        uct_share_thread_unwatch(&cache->thread, &peer->fd);
        free(peer);
    }
}

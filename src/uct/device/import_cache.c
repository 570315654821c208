#include <uct/device/import_cache.h>

#include <ucs/container/list.h>
#include <ucs/container/map.h>
#include <ucs/stats/counters.h>

#include <pthread.h>
#include <stdlib.h>

#define BUCKETS 251

typedef enum {
    MAPPED,
    EXTENT_REFUSED, /* by the exporter */
    ROUTE_REFUSED   /* here; stands for every extent of the same device and route */
} entry_kind_t;

struct uct_import {
    ucs_list_t by_age;
    ucs_list_t by_hash;
    entry_kind_t kind;
    uint64_t process;
    uct_md_extent_t extent;
    const uct_domain_t *domain;
    uint64_t context;
    uct_md_import_t mapping;
    unsigned uses;
    bool is_dropped; /* no longer findable; closed by its last user */
};

static struct {
    pthread_mutex_t lock;
    ucs_list_t by_age; /* least recently used first */
    ucs_list_t buckets[BUCKETS];
    ucs_map_t peers; /* process to its number of holders */
    size_t entries;
    size_t bytes;
    size_t max_entries;
    size_t max_bytes;
} cache;

static ucs_list_t *bucket_of(uint64_t process, uint64_t base)
{
    return &cache.buckets[(process + base) % BUCKETS];
}

static size_t mapped_bytes(const uct_import_t *entry)
{
    return entry->kind == MAPPED ? entry->extent.length : 0;
}

static void destroy(uct_import_t *entry)
{
    if (entry->kind == MAPPED)
        entry->domain->ops.close_import(entry->context, &entry->mapping, entry->extent.length);
    cache.entries--;
    cache.bytes -= mapped_bytes(entry);
    free(entry);
}

static void drop(uct_import_t *entry)
{
    ucs_list_remove(&entry->by_age);
    ucs_list_remove(&entry->by_hash);
    entry->is_dropped = true;
    if (entry->uses == 0)
        destroy(entry);
}

static bool is_over(size_t entries, size_t bytes)
{
    return cache.entries + entries > cache.max_entries || bytes > cache.max_bytes ||
           cache.bytes > cache.max_bytes - bytes;
}

/* Entries in use stay, so the bounds can be passed while copies run. */
static void make_room(size_t entries, size_t bytes)
{
    ucs_list_for_each_safe (entry, &cache.by_age, uct_import_t, by_age) {
        if (!is_over(entries, bytes))
            return;
        if (entry->uses == 0) {
            ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_EVICTIONS, entry->kind == MAPPED);
            drop(entry);
        }
    }
}

static uct_import_t *add(const uct_import_key_t *key, entry_kind_t kind)
{
    uct_import_t *entry = calloc(1, sizeof(*entry));
    if (entry == NULL)
        return NULL;

    entry->kind = kind;
    entry->process = key->process;
    entry->extent = key->extent;
    entry->domain = key->local->domain;
    entry->context = key->local->md.context;
    if (kind == ROUTE_REFUSED)
        entry->extent.base = entry->extent.length = 0;
    ucs_list_append(&cache.by_age, &entry->by_age);
    ucs_list_append(bucket_of(entry->process, entry->extent.base), &entry->by_hash);
    cache.entries++;
    cache.bytes += mapped_bytes(entry);
    return entry;
}

static bool is_same_extent(const uct_md_extent_t *a, const uct_md_extent_t *b)
{
    return a->base == b->base && a->length == b->length && a->id == b->id;
}

static uct_import_t *find_in(ucs_list_t *bucket, const uct_import_key_t *key)
{
    ucs_list_for_each (entry, bucket, uct_import_t, by_hash)
        if (entry->process == key->process && entry->domain == key->local->domain &&
            entry->context == key->local->md.context &&
            entry->extent.device == key->extent.device &&
            entry->extent.route == key->extent.route &&
            (entry->kind == ROUTE_REFUSED || is_same_extent(&entry->extent, &key->extent)))
            return entry;
    return NULL;
}

static ucs_status_t find(const uct_import_key_t *key, uct_import_t **import)
{
    uct_import_t *entry = find_in(bucket_of(key->process, key->extent.base), key);
    if (entry == NULL)
        entry = find_in(bucket_of(key->process, 0), key);
    if (entry == NULL)
        return UCS_ERR_NO_ELEM;

    ucs_list_remove(&entry->by_age);
    ucs_list_append(&cache.by_age, &entry->by_age);
    if (entry->kind != MAPPED)
        return UCS_ERR_UNSUPPORTED;
    entry->uses++;
    *import = entry;
    return UCS_OK;
}

/* The exporter has freed whatever lay where the new extent lies, on whichever device. */
static void drop_stale(const uct_import_key_t *key)
{
    const uct_md_extent_t *new = &key->extent;
    uint64_t checked_context = key->local->md.context;

    ucs_list_for_each_safe (entry, &cache.by_age, uct_import_t, by_age) {
        const uct_md_extent_t *old = &entry->extent;

        if (entry->domain != key->local->domain)
            continue;
        if (entry->process == key->process &&
            old->base < new->base + new->length &&new->base < old->base + old->length &&
            !is_same_extent(old, new)) {
            ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_COLLISIONS, entry->kind == MAPPED);
            drop(entry);
        } else if (entry->context != checked_context) {
            if (entry->domain->ops.context_is_alive(entry->context))
                checked_context = entry->context;
            else
                drop(entry);
        }
    }
}

static void clear(const uct_domain_t *domain)
{
    ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_CLEARS, 1);
    ucs_list_for_each_safe (entry, &cache.by_age, uct_import_t, by_age)
        if (entry->domain == domain && entry->kind == MAPPED)
            drop(entry);
}

static bool may_pass(ucs_status_t status)
{
    return status == UCS_ERR_ALREADY_EXISTS || status == UCS_ERR_NO_MEMORY;
}

static ucs_status_t open_new(const uct_import_key_t *key, const uct_md_handle_t *handle,
                             int descriptor, uct_import_t **import)
{
    const uct_memory_domain_t *ops = &key->local->domain->ops;
    uct_md_import_t mapping = {0};

    drop_stale(key);
    make_room(1, key->extent.length);
    ucs_status_t status =
        ops->import_extent(&key->local->md, &key->extent, handle, descriptor, &mapping);
    if (may_pass(status)) {
        clear(key->local->domain);
        status = ops->import_extent(&key->local->md, &key->extent, handle, descriptor, &mapping);
    }
    if (status != UCS_OK) {
        if (!may_pass(status))
            add(key, ROUTE_REFUSED);
        return status;
    }

    *import = add(key, MAPPED);
    if (*import == NULL) {
        ops->close_import(key->local->md.context, &mapping, key->extent.length);
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    }
    (*import)->mapping = mapping;
    (*import)->uses = 1;
    return UCS_OK;
}

void uct_import_cache_open(size_t max_entries, size_t max_bytes)
{
    pthread_mutex_init(&cache.lock, NULL);
    ucs_list_init(&cache.by_age);
    for (size_t i = 0; i < BUCKETS; i++)
        ucs_list_init(&cache.buckets[i]);
    ucs_map_clear(&cache.peers);
    cache.entries = 0;
    cache.bytes = 0;
    cache.max_entries = max_entries;
    cache.max_bytes = max_bytes;
}

void uct_import_cache_close(void)
{
    ucs_list_for_each_safe (entry, &cache.by_age, uct_import_t, by_age)
        drop(entry);
    ucs_map_clear(&cache.peers);
}

ucs_status_t uct_import_find(const uct_import_key_t *key, uct_import_t **import)
{
    pthread_mutex_lock(&cache.lock);
    ucs_status_t status = find(key, import);
    pthread_mutex_unlock(&cache.lock);
    if (status == UCS_OK)
        ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_HITS, 1);
    return status;
}

ucs_status_t uct_import_open(const uct_import_key_t *key, const uct_md_handle_t *handle,
                             int descriptor, uct_import_t **import)
{
    pthread_mutex_lock(&cache.lock);
    /* Several transfers may have asked for the same handle. */
    ucs_status_t status = find(key, import);
    if (status == UCS_ERR_NO_ELEM) {
        ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_MISSES, 1);
        status = open_new(key, handle, descriptor, import);
    } else if (status == UCS_OK) {
        ucs_count_shared(UCS_COUNTER_GPU_IPC_CACHE_HITS, 1);
    } else {
        uct_md_fail(status, "it was refused before");
    }
    pthread_mutex_unlock(&cache.lock);
    return status;
}

void uct_import_refuse(const uct_import_key_t *key)
{
    pthread_mutex_lock(&cache.lock);
    if (find_in(bucket_of(key->process, key->extent.base), key) == NULL) {
        drop_stale(key);
        make_room(1, 0);
        add(key, EXTENT_REFUSED);
    }
    pthread_mutex_unlock(&cache.lock);
}

void *uct_import_address(const uct_import_t *import)
{
    return import->mapping.address;
}

void uct_import_hold(uct_import_t *import)
{
    pthread_mutex_lock(&cache.lock);
    import->uses++;
    pthread_mutex_unlock(&cache.lock);
}

void uct_import_release(uct_import_t *import)
{
    pthread_mutex_lock(&cache.lock);
    if (--import->uses == 0) {
        if (import->is_dropped)
            destroy(import);
        make_room(0, 0);
    }
    pthread_mutex_unlock(&cache.lock);
}

ucs_status_t uct_import_peer_hold(uint64_t process)
{
    pthread_mutex_lock(&cache.lock);
    uintptr_t holders = (uintptr_t)ucs_map_get(&cache.peers, 0, process);
    bool is_held = ucs_map_put(&cache.peers, 0, process, (void *)(holders + 1));
    pthread_mutex_unlock(&cache.lock);
    return is_held ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void uct_import_peer_release(uint64_t process)
{
    pthread_mutex_lock(&cache.lock);
    uintptr_t holders = (uintptr_t)ucs_map_get(&cache.peers, 0, process);
    if (holders > 1) {
        ucs_map_put(&cache.peers, 0, process, (void *)(holders - 1));
    } else {
        ucs_map_remove(&cache.peers, 0, process);
        ucs_list_for_each_safe (entry, &cache.by_age, uct_import_t, by_age)
            if (entry->process == process)
                drop(entry);
    }
    pthread_mutex_unlock(&cache.lock);
}

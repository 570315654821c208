/*
 * Keeps registrations between transfers, but only where a guard tells for certain that the memory
 * is still the same. Any other buffer is registered for one transfer.
 *
 * Entries are never merged or rounded to pages, so a key opens no byte that was not sent.
 */
#include <uct/verbs/memory.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>
#include <uct/base/base.h>
#include <uct/verbs/monitor.h>

#include <sys/resource.h>

/* The kernel charges locked memory to the process: whole pages, again for each registration. */
static atomic_size_t charged_by_all;

void verbs_cache_init(verbs_cache_t *cache, verbs_transport_t *transport,
                      const uct_worker_t *worker)
{
    const ucs_settings_t *settings = transport->base.settings;

    /* The other three quarters of the locked memory are left for connections and mapped regions. */
    *cache = (verbs_cache_t){.transport = transport,
                             .worker = worker,
                             .max_bytes = settings->rcache_max_size,
                             .max_charged = ucs_resource_limit(RLIMIT_MEMLOCK) / 4,
                             .changes_seen = verbs_monitor_change_count()};
    ucs_list_init(&cache->by_use);
    if (!settings->rcache_enable || settings->rcache_max_regions == 0)
        cache->max_bytes = 0;
}

void verbs_cache_destroy(verbs_cache_t *cache)
{
    ucs_list_for_each_safe (entry, &cache->by_use, verbs_registration_t, link)
        verbs_cache_drop(cache, entry);
    ucs_map_clear(&cache->by_start);
}

void verbs_cache_drop(verbs_cache_t *cache, verbs_registration_t *registration)
{
    if (ucs_list_is_empty(&registration->link))
        return;
    ucs_list_detach(&registration->link);
    ucs_map_remove(&cache->by_start, (uintptr_t)registration->address, registration->access);
    cache->bytes -= registration->length;
    charged_by_all -= registration->charged;
    verbs_registration_put(registration);
}

bool verbs_cache_shed(verbs_cache_t *cache)
{
    size_t before = cache->by_start.count;

    ucs_list_for_each_safe (entry, &cache->by_use, verbs_registration_t, link) {
        if (entry->users == 1)
            verbs_cache_drop(cache, entry);
    }
    return cache->by_start.count < before;
}

static void drop_overlapping(verbs_cache_t *cache, verbs_guard_t guard, verbs_range_t range)
{
    ucs_list_for_each_safe (entry, &cache->by_use, verbs_registration_t, link) {
        uintptr_t start = (uintptr_t)entry->address;

        if (entry->guard == guard && start < range.end && start + entry->length > range.start)
            verbs_cache_drop(cache, entry);
    }
}

void verbs_cache_tidy(verbs_cache_t *cache)
{
    static const verbs_range_t everything = {0, UINTPTR_MAX};
    uint64_t changes = verbs_monitor_change_count();
    unsigned regions_ended = cache->transport->regions.ended;

    for (; cache->changes_seen < changes && cache->bytes > 0; cache->changes_seen++) {
        verbs_range_t range;

        if (!verbs_monitor_change(cache->changes_seen, &range)) {
            drop_overlapping(cache, VERBS_GUARD_MONITOR, everything);
            break;
        }
        drop_overlapping(cache, VERBS_GUARD_MONITOR, range);
    }
    cache->changes_seen = changes;

    if (regions_ended != cache->regions_ended_seen)
        drop_overlapping(cache, VERBS_GUARD_REGION, everything);
    cache->regions_ended_seen = regions_ended;
}

/* Which guard would cover a buffer, and what it calls the memory there now. False if none. */
static bool identify(const uct_memory_t *memory, const void *address, size_t length,
                     verbs_guard_t *guard, uint64_t *identity)
{
    if (memory->domain == NULL) {
        *identity = uct_region_holding(address, length);
        *guard = *identity != 0 ? VERBS_GUARD_REGION : VERBS_GUARD_MONITOR;
        /* A GPU's driver may give its host memory other pages without unmapping it. */
        return memory->md.type == UCS_MEMORY_TYPE_HOST;
    }
    *guard = VERBS_GUARD_ALLOCATION;
    return verbs_allocation_id(memory, address, length, identity);
}

/* What a buffer locks on the rails that it will be striped over. GPU memory is not counted. */
static size_t charge_for(const verbs_cache_t *cache, const verbs_registration_t *entry)
{
    uintptr_t start = (uintptr_t)entry->address;
    size_t pages = ucs_round_up(start + entry->length, ucs_page_size()) -
                   ucs_round_down(start, ucs_page_size());

    return entry->memory.domain != NULL
               ? 0
               : pages * ucs_size_min(verbs_rails_for(cache->transport, entry->length),
                                      cache->transport->adapter_count);
}

static bool has_room_for(const verbs_cache_t *cache, const verbs_registration_t *entry)
{
    return cache->by_start.count < cache->transport->base.settings->rcache_max_regions &&
           cache->bytes + entry->length <= cache->max_bytes &&
           charged_by_all + entry->charged <= cache->max_charged;
}

/* A worker can evict only its own entries, so it may find no room. */
static void insert(verbs_cache_t *cache, verbs_registration_t *entry)
{
    entry->charged = charge_for(cache, entry);
    if (entry->charged > cache->max_charged)
        return;
    while (!has_room_for(cache, entry) && !ucs_list_is_empty(&cache->by_use))
        verbs_cache_drop(cache, ucs_list_first(&cache->by_use, verbs_registration_t, link));
    if (!has_room_for(cache, entry) ||
        !ucs_map_put(&cache->by_start, (uintptr_t)entry->address, entry->access, entry))
        return;
    ucs_list_append(&cache->by_use, &entry->link);
    cache->bytes += entry->length;
    charged_by_all += entry->charged;
    entry->users++;
}

static verbs_registration_t *look_up(verbs_cache_t *cache, const void *address, size_t length,
                                     unsigned access, verbs_guard_t guard, uint64_t identity)
{
    bool is_certain = guard != VERBS_GUARD_MONITOR || (cache->bytes > 0 && verbs_monitor_settle());

    verbs_cache_tidy(cache);
    verbs_registration_t *entry = ucs_map_get(&cache->by_start, (uintptr_t)address, access);
    if (entry == NULL)
        return NULL;
    if (!is_certain || entry->guard != guard || entry->identity != identity ||
        entry->length < length) {
        verbs_cache_drop(cache, entry);
        return NULL;
    }
    ucs_list_move(&cache->by_use, &entry->link);
    ucs_count(cache->worker->counters, UCS_COUNTER_VERBS_CACHE_HITS, 1);
    entry->users++;
    return entry;
}

verbs_registration_t *verbs_cache_get(verbs_cache_t *cache, const void *address, size_t length,
                                      ucs_memory_type_t type, unsigned access)
{
    verbs_registration_t *entry;
    verbs_guard_t guard = VERBS_GUARD_MONITOR;
    uint64_t identity = 0;
    uct_memory_t memory;

    if (length == 0 || uct_memory_detect(address, type, &memory) != UCS_OK ||
        !verbs_may_register(cache->transport->base.settings, &memory))
        return NULL;
    if ((entry = verbs_region_lend(cache->transport, address, length, access, &memory)) != NULL)
        return entry;

    bool may_cache =
        length <= cache->max_bytes && identify(&memory, address, length, &guard, &identity);
    if (may_cache && (entry = look_up(cache, address, length, access, guard, identity)) != NULL)
        return entry;

    entry = verbs_registration_create(cache->transport, address, length, access, &memory,
                                      cache->worker->numa_node);
    /* Watched before it is pinned, so that no change falls between the two. */
    if (entry != NULL && may_cache &&
        (guard != VERBS_GUARD_MONITOR || verbs_monitor_watch(address, length))) {
        entry->guard = guard;
        entry->identity = identity;
        insert(cache, entry);
    }
    return entry;
}

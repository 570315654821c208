#include <uct/base/base.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/memcheck.h>
#include <ucs/sys/system.h>
#include <ucs/sys/thread.h>

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Sends from this many allocations are read in place; from others they go as from any memory. */
#define SEARCHED_ALLOCATIONS 64

#define PEER_PATIENCE_NS (500 * UCS_NS_PER_MS)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(uct_region_t *) own_table; /* stays once it is made, so lookups need no lock */
static uint32_t slots_used;
static uint32_t first_free = UCT_MAX_REGIONS; /* free slots are chained through their length */
static _Atomic uint64_t searched[SEARCHED_ALLOCATIONS];
static atomic_uint searched_count;

/* Not under `lock`, since a thread that holds a region may create another. */
static pthread_rwlock_t guards_lock = PTHREAD_RWLOCK_INITIALIZER;
static ucs_list_t guards = {&guards, &guards}; /* that have ever held a region */

/* Apart again, since this is taken under the async lock, for which a guard's thread may wait. */
static pthread_mutex_t peer_guards_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t peer_guards = {&peer_guards, &peer_guards};

static void make_searchable(uint64_t id)
{
    for (unsigned i = 0; i < SEARCHED_ALLOCATIONS; i++) {
        if (searched[i] == 0) {
            searched[i] = id;
            searched_count = (unsigned)ucs_size_max(searched_count, i + 1);
            return;
        }
    }
}

/* Readers check the id before and after the other fields, which release stores keep behind it. */
static void publish(uct_region_t *region)
{
    uint32_t slot = first_free < UCT_MAX_REGIONS ? first_free : slots_used++;
    uct_region_t *entry = &own_table[slot];

    if (slot == first_free)
        first_free = (uint32_t)entry->length;
    region->id = ((ucs_random_id() | UCT_MAX_REGIONS) & ~(uint64_t)(UCT_MAX_REGIONS - 1)) | slot;
    __atomic_store_n(&entry->address, region->address, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->length, region->length, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->heap_offset, region->heap_offset, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->access, region->access, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->memory_type, region->memory_type, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->id, region->id, __ATOMIC_RELEASE);
    if (region->heap_offset != 0 && (region->access & UCT_ACCESS_READ))
        make_searchable(region->id);
}

static ucs_status_t create(uct_region_t *region, uct_placement_t placement)
{
    if (own_table == NULL)
        own_table = uct_heap_open();
    if (own_table == NULL)
        return ucs_report_errno("create the table of mapped memory");
    if (first_free == UCT_MAX_REGIONS && slots_used == UCT_MAX_REGIONS) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "a process can map at most %u regions; unmap some first",
                UCT_MAX_REGIONS);
        return UCS_ERR_EXCEEDS_LIMIT;
    }
    region->heap_offset = 0;
    region->disposal = placement == UCT_PLACE_GIVEN ? UCT_DISPOSE_KEEP : UCT_DISPOSE_FREE;
    if (placement != UCT_PLACE_GIVEN && !uct_heap_allocate(region, placement == UCT_PLACE_FIXED)) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot allocate %zu bytes: %s", (size_t)region->length,
                ucs_errno_text(errno));
        return ucs_errno_status(errno);
    }
    publish(region);
    return UCS_OK;
}

ucs_status_t uct_region_create(uct_region_t *region, uct_placement_t placement)
{
    pthread_mutex_lock(&lock);
    ucs_status_t status = create(region, placement);
    pthread_mutex_unlock(&lock);
    if (status == UCS_OK && region->memory_type == UCS_MEMORY_TYPE_HOST &&
        (region->access & UCT_ACCESS_WRITE))
        ucs_memcheck_mark_written((const void *)region->address, region->length);
    return status;
}

static UCS_F_NOINLINE void list_guard(uct_region_guard_t *guard)
{
    pthread_rwlock_wrlock(&guards_lock);
    ucs_list_append(&guards, &guard->link);
    guard->is_listed = true;
    pthread_rwlock_unlock(&guards_lock);
}

/* The region's entry, which does not change while it is held; or NULL. */
static UCS_F_ALWAYS_INLINE const uct_region_t *hold(uct_region_guard_t *guard, uint64_t id)
{
    if (ucs_unlikely(!guard->is_listed))
        list_guard(guard);
    __atomic_store_n(&guard->thread, ucs_thread_id(), __ATOMIC_RELAXED);
    __atomic_store_n(&guard->id, id, __ATOMIC_RELEASE);
    ucs_light_fence();

    const uct_region_t *table = atomic_load_explicit(&own_table, memory_order_acquire);
    return table != NULL && id != 0 &&
                   __atomic_load_n(&table[id % UCT_MAX_REGIONS].id, __ATOMIC_ACQUIRE) == id
               ? &table[id % UCT_MAX_REGIONS]
               : NULL;
}

ucs_memory_type_t uct_region_hold(uct_region_guard_t *guard, uint64_t id, uint64_t address,
                                  uint64_t length, unsigned access)
{
    const uct_region_t *region = hold(guard, id);

    return region != NULL && (region->access & access) == access &&
                   ucs_range_contains(region->address, region->length, address, length)
               ? (ucs_memory_type_t)region->memory_type
               : UCS_MEMORY_TYPE_UNKNOWN;
}

bool uct_region_hold_again(uct_region_guard_t *guard, uint64_t id)
{
    return hold(guard, id) != NULL;
}

void uct_region_guard_cleanup(uct_region_guard_t *guard)
{
    if (!guard->is_listed)
        return;
    pthread_rwlock_wrlock(&guards_lock);
    ucs_list_remove(&guard->link);
    pthread_rwlock_unlock(&guards_lock);
}

/* For a region that has left the table. The caller's own guards are between two accesses. */
static void await_guards(uint64_t id)
{
    pthread_rwlock_rdlock(&guards_lock);
    if (!ucs_list_is_empty(&guards))
        ucs_heavy_fence();
    ucs_list_for_each (guard, &guards, uct_region_guard_t, link) {
        if (__atomic_load_n(&guard->id, __ATOMIC_ACQUIRE) != 0 &&
            __atomic_load_n(&guard->thread, __ATOMIC_RELAXED) == ucs_thread_id())
            uct_region_release(guard);
    }
    ucs_list_for_each (guard, &guards, uct_region_guard_t, link) {
        for (unsigned round = 0; __atomic_load_n(&guard->id, __ATOMIC_ACQUIRE) == id; round++)
            ucs_back_off(round);
    }
    pthread_rwlock_unlock(&guards_lock);
}

void uct_peer_guard_add(uct_peer_guard_t *guard, const _Atomic uint64_t *id)
{
    guard->id = id;
    pthread_mutex_lock(&peer_guards_lock);
    ucs_list_append(&peer_guards, &guard->link);
    pthread_mutex_unlock(&peer_guards_lock);
}

void uct_peer_guard_remove(uct_peer_guard_t *guard)
{
    pthread_mutex_lock(&peer_guards_lock);
    ucs_list_remove(&guard->link);
    pthread_mutex_unlock(&peer_guards_lock);
}

static void await_peer_guards(uint64_t id)
{
    uint64_t deadline_ns = ucs_now_ns() + PEER_PATIENCE_NS;

    shm_add_pending_guards();
    pthread_mutex_lock(&peer_guards_lock);
    ucs_list_for_each (guard, &peer_guards, uct_peer_guard_t, link) {
        for (unsigned round = 0; *guard->id == id && ucs_now_ns() < deadline_ns; round++)
            ucs_back_off(round);
    }
    pthread_mutex_unlock(&peer_guards_lock);
}

void uct_region_destroy(const uct_region_t *region)
{
    uint32_t slot = region->id % UCT_MAX_REGIONS;
    uct_region_t current;

    /* A forked child must leave its parent's regions alone. */
    if (!uct_region_find(region->id, &current))
        return;

    __atomic_store_n(&own_table[slot].id, 0, __ATOMIC_SEQ_CST);
    await_guards(region->id);
    await_peer_guards(region->id);
    pthread_mutex_lock(&lock);
    __atomic_store_n(&own_table[slot].length, first_free, __ATOMIC_RELEASE);
    first_free = slot;
    for (unsigned i = 0; i < searched_count; i++) {
        if (searched[i] == region->id)
            searched[i] = 0;
    }
    while (searched_count > 0 && searched[searched_count - 1] == 0)
        searched_count--;
    if (region->disposal != UCT_DISPOSE_KEEP)
        uct_heap_free(region);
    pthread_mutex_unlock(&lock);
}

bool uct_region_table_find(const uct_region_t *table, uint64_t id, uct_region_t *region)
{
    const uct_region_t *entry = &table[id % UCT_MAX_REGIONS];

    if (id == 0 || __atomic_load_n(&entry->id, __ATOMIC_ACQUIRE) != id)
        return false;
    region->id = id;
    region->disposal = UCT_DISPOSE_KEEP;
    region->address = __atomic_load_n(&entry->address, __ATOMIC_ACQUIRE);
    region->length = __atomic_load_n(&entry->length, __ATOMIC_ACQUIRE);
    region->heap_offset = __atomic_load_n(&entry->heap_offset, __ATOMIC_ACQUIRE);
    region->access = __atomic_load_n(&entry->access, __ATOMIC_ACQUIRE);
    region->memory_type = __atomic_load_n(&entry->memory_type, __ATOMIC_ACQUIRE);
    return __atomic_load_n(&entry->id, __ATOMIC_RELAXED) == id;
}

bool uct_region_find(uint64_t id, uct_region_t *region)
{
    const uct_region_t *table = atomic_load_explicit(&own_table, memory_order_acquire);

    return table != NULL && uct_region_table_find(table, id, region);
}

uint64_t uct_region_holding(const void *address, size_t length)
{
    for (unsigned i = 0; i < searched_count; i++) {
        uct_region_t region;
        if (uct_region_find(searched[i], &region) &&
            ucs_range_contains(region.address, region.length, (uintptr_t)address, length))
            return region.id;
    }
    return 0;
}

static void free_mapping(uct_mapping_t *mapping)
{
    free(mapping);
}

ucs_status_t uct_region_attach(uint64_t id, uct_mapping_t **mapping)
{
    uct_region_t region;

    if (!uct_region_find(id, &region))
        return UCS_ERR_INVALID_ADDR;
    *mapping = malloc(sizeof(**mapping));
    if (*mapping == NULL)
        return UCS_ERR_NO_MEMORY;
    **mapping = (uct_mapping_t){
        .region = region,
        .base = region.memory_type == UCS_MEMORY_TYPE_HOST ? (void *)region.address : NULL,
        .live = uct_region_table_live(own_table, id),
        .release = free_mapping};
    return UCS_OK;
}

static void start_afresh_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_rwlock_init(&guards_lock, NULL);
    ucs_list_init(&guards);
    pthread_mutex_init(&peer_guards_lock, NULL);
    ucs_list_init(&peer_guards);
    uct_heap_forget();
    own_table = NULL;
    slots_used = 0;
    first_free = UCT_MAX_REGIONS;
    for (; searched_count > 0; searched_count--)
        searched[searched_count - 1] = 0;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

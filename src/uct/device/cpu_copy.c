#include <uct/device/cpu_copy.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <uct/device/share.h>

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* Together they take a quarter of the smallest BAR. */
#define WINDOW_SIZE ((uint64_t)2 << 20)
#define WINDOWS 32

/* Mapping costs up to a millisecond, which a buffer that is used once or twice would not repay. */
#define USES_BEFORE_MAPPING 8

typedef struct {
    const uct_domain_t *domain; /* NULL if it is free */
    uint64_t id;                /* of the extent */
    uint64_t base;
    uint64_t length;
    uint64_t last_use;
    uint64_t uses;
    uct_md_cpu_mapping_t mapping; /* its address is NULL unless it is mapped */
} window_t;

static struct {
    pthread_mutex_t lock;
    uint64_t clock;
    window_t windows[WINDOWS];
} cache;

void uct_cpu_mappings_open(void)
{
    memset(&cache, 0, sizeof(cache));
    pthread_mutex_init(&cache.lock, NULL);
}

static void close_window(window_t *window)
{
    if (window->mapping.address != NULL)
        window->domain->ops.unmap_for_cpu(&window->mapping);
    *window = (window_t){0};
}

void uct_cpu_mappings_close(uint64_t address, uint64_t length)
{
    pthread_mutex_lock(&cache.lock);
    for (window_t *window = cache.windows; window < cache.windows + WINDOWS; window++) {
        if (window->base < address + length && address < window->base + window->length)
            close_window(window);
    }
    pthread_mutex_unlock(&cache.lock);
}

/* Takes the place of the least recently used, if it is new. */
static window_t *find_window(const window_t *wanted, bool is_registered)
{
    window_t *oldest = cache.windows;

    for (window_t *window = cache.windows; window < cache.windows + WINDOWS; window++) {
        if (window->base == wanted->base && window->length == wanted->length &&
            window->id == wanted->id && window->domain == wanted->domain)
            return window;
        oldest = window->last_use < oldest->last_use ? window : oldest;
    }

    /* A handle promises more uses, unless so many windows are in use that they displace each other.
     */
    bool maps_at_once = is_registered && oldest->domain == NULL;
    close_window(oldest);
    *oldest = *wanted;
    oldest->uses = maps_at_once ? USES_BEFORE_MAPPING - 1 : 0;
    return oldest;
}

/* Tries only once, so a window that was refused costs nothing more. */
static void map_if_worthwhile(window_t *window, const uct_memory_t *memory, bool is_registered)
{
    if (++window->uses != USES_BEFORE_MAPPING)
        return;
    if (window->domain->ops.map_for_cpu(&memory->md, (void *)window->base, window->length,
                                        is_registered, &window->mapping) != UCS_OK) {
        window->mapping.address = NULL;
        ucs_log_once(UCS_LOG_LEVEL_DIAG, "small messages in %s memory are slower: %s",
                     window->domain->name, uct_md_failure());
    }
}

static void copy(const window_t *window, uct_md_direction_t direction, char *mapped, void *host,
                 size_t length)
{
    __typeof__(window->domain->ops.copy_by_cpu) own_way = window->domain->ops.copy_by_cpu;
    void *to = direction == UCT_MD_TO_HOST ? host : mapped;
    const void *from = direction == UCT_MD_TO_HOST ? mapped : host;

    if (own_way != NULL && own_way(&window->mapping, direction, to, from, length))
        return;
    memcpy(to, from, length);
    if (direction == UCT_MD_TO_DEVICE) {
        /* The stores are combined and posted. A read passes neither them nor the GPU's buffers. */
        atomic_thread_fence(memory_order_seq_cst);
        (void)((volatile char *)mapped)[length - 1];
    }
}

bool uct_cpu_copy(const uct_memory_t *memory, uct_md_direction_t direction, void *device,
                  void *host, size_t length)
{
    const uct_domain_t *domain = memory->domain;
    uint64_t address = (uintptr_t)device;
    uct_md_extent_t extent = memory->extent;
    bool is_registered = ucs_range_contains(extent.base, extent.length, address, length);

    if (domain->ops.may_map_for_cpu == NULL ||
        !domain->ops.may_map_for_cpu(&memory->md, is_registered) ||
        (!is_registered && uct_share_find_extent(memory, device, length, &extent) != UCS_OK))
        return false;

    uint64_t start = ucs_round_down(address, WINDOW_SIZE);
    window_t wanted = {.domain = domain, .id = extent.id, .base = ucs_size_max(start, extent.base)};
    wanted.length = ucs_size_min(start + WINDOW_SIZE, extent.base + extent.length) - wanted.base;
    /* Whoever has the lock may be mapping, and the device's copy is quicker than that. */
    if (!ucs_range_contains(wanted.base, wanted.length, address, length) ||
        pthread_mutex_trylock(&cache.lock) != 0)
        return false;

    window_t *window = find_window(&wanted, is_registered);
    window->last_use = ++cache.clock;
    map_if_worthwhile(window, memory, is_registered);

    char *mapped = window->mapping.address;
    if (mapped != NULL)
        copy(window, direction, mapped + (address - window->base), host, length);
    pthread_mutex_unlock(&cache.lock);
    return mapped != NULL;
}

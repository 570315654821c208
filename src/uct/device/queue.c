#include <uct/device/queue.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>
#include <ucs/sys/thread.h>
#include <uct/api/region.h>

#include <stdatomic.h>
#include <stdlib.h>

#define MAX_FRAGMENTS 65536

/* One small and one large fragment for each direction. */
#define MIN_FRAGMENTS 4

#define REGION_PATIENCE_NS UCS_NS_PER_S

/* By a region's place in its table. Only the pages that are used take memory. */
static atomic_uint copies_of_region[UCT_MAX_REGIONS];

typedef struct {
    ucs_list_t link;
    uct_md_staging_t staging;
    uct_stage_t stages[];
} fragment_t;

ucs_status_t uct_queue_check_settings(const ucs_settings_t *settings)
{
    if (settings->gpu_staging_size < MIN_FRAGMENTS * settings->gpu_fragment_size) {
        ucs_log(UCS_LOG_LEVEL_ERROR,
                "UCX_GPU_STAGING_SIZE='%s' is not valid; allowed: at least %d times "
                "UCX_GPU_FRAGMENT_SIZE",
                ucs_settings_text(settings, "GPU_STAGING_SIZE"), MIN_FRAGMENTS);
        return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}

ucs_status_t uct_queue_create(const uct_memory_t *memory, const ucs_settings_t *settings,
                              uct_queue_t **queue_p)
{
    uct_queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    const uct_memory_domain_t *ops = &memory->domain->ops;
    ucs_status_t status =
        ops->queue_create != NULL ? ops->queue_create(&memory->md, &queue->handle) : UCS_OK;
    if (status != UCS_OK) {
        free(queue);
        return status;
    }

    queue->domain = memory->domain;
    queue->context = memory->md.context;
    queue->fragment_size = settings->gpu_fragment_size;
    queue->max_fragments =
        ucs_size_min(settings->gpu_staging_size / queue->fragment_size / 2, MAX_FRAGMENTS);
    ucs_list_init(&queue->fragments);
    for (size_t i = 0; i < ucs_static_array_size(queue->running); i++)
        ucs_list_init(&queue->running[i]);
    for (size_t i = 0; i < ucs_static_array_size(queue->pools); i++) {
        ucs_list_init(&queue->pools[i].free_small);
        ucs_list_init(&queue->pools[i].free_large);
    }
    *queue_p = queue;
    return UCS_OK;
}

void uct_queue_destroy(uct_queue_t *queue)
{
    ucs_list_for_each_safe (fragment, &queue->fragments, fragment_t, link) {
        queue->domain->ops.staging_release(queue->handle, &fragment->staging);
        free(fragment);
    }
    if (queue->domain->ops.queue_destroy != NULL)
        queue->domain->ops.queue_destroy(queue->handle);
    free(queue);
}

bool uct_queue_is_idle(const uct_queue_t *queue)
{
    return queue->stages_in_use == 0 && queue->pinned_bytes == 0 &&
           ucs_list_is_empty(&queue->running[UCT_MD_INSIDE_DEVICE]);
}

static ucs_status_t add_fragment(uct_queue_t *queue, uct_stage_pool_t *pool, bool is_small)
{
    size_t capacity = is_small ? UCT_SMALL_STAGE_SIZE : queue->fragment_size;
    size_t count = queue->fragment_size / capacity;
    fragment_t *fragment = calloc(1, sizeof(*fragment) + count * sizeof(uct_stage_t));
    if (fragment == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    fragment->staging.length = queue->fragment_size;
    ucs_status_t status = queue->domain->ops.staging_allocate(queue->handle, &fragment->staging);
    if (status != UCS_OK) {
        free(fragment);
        return status;
    }

    for (size_t i = 0; i < count; i++) {
        uct_stage_t *stage = &fragment->stages[i];
        stage->queue = queue;
        stage->home = is_small ? &pool->free_small : &pool->free_large;
        stage->host = (char *)fragment->staging.host + i * capacity;
        stage->device = (char *)fragment->staging.device + i * capacity;
        stage->capacity = capacity;
        ucs_list_append(stage->home, &stage->link);
    }
    ucs_list_append(&queue->fragments, &fragment->link);
    pool->fragments++;
    pool->has_small |= is_small;
    return UCS_OK;
}

/* Makes sure of a free stage of one size. One fragment is kept for the small ones. */
static ucs_status_t provide(uct_queue_t *queue, uct_stage_pool_t *pool, bool is_small)
{
    if (!ucs_list_is_empty(is_small ? &pool->free_small : &pool->free_large))
        return UCS_OK;
    if (is_small ? pool->has_small : pool->fragments + !pool->has_small >= queue->max_fragments)
        return UCS_ERR_NO_RESOURCE;
    return add_fragment(queue, pool, is_small);
}

ucs_status_t uct_stage_get(uct_queue_t *queue, uct_md_direction_t direction, size_t wanted,
                           uct_stage_t **stage)
{
    uct_stage_pool_t *pool = &queue->pools[direction];
    bool is_small = wanted <= UCT_SMALL_STAGE_SIZE && provide(queue, pool, true) == UCS_OK;
    ucs_status_t status = is_small ? UCS_OK : provide(queue, pool, false);

    /* Where no more can be pinned, what there is will do. */
    if (status != UCS_OK && pool->large_in_use == 0 && pool->has_small) {
        is_small = true;
        status = provide(queue, pool, true);
    }
    if (status != UCS_OK)
        return pool->fragments > 0 ? UCS_ERR_NO_RESOURCE : status;

    *stage = ucs_container_of(ucs_list_pop(is_small ? &pool->free_small : &pool->free_large),
                              uct_stage_t, link);
    pool->large_in_use += !is_small;
    queue->stages_in_use++;
    return UCS_OK;
}

void uct_stage_put(uct_stage_t *stage, uct_md_direction_t direction)
{
    uct_stage_pool_t *pool = &stage->queue->pools[direction];

    /* At the front, where it is still in the CPU's cache. */
    ucs_list_append(stage->home->next, &stage->link);
    pool->large_in_use -= stage->home == &pool->free_large;
    stage->queue->stages_in_use--;
}

void uct_pin_release(uct_pin_t *pin)
{
    uct_queue_t *queue = pin->queue;

    if (queue == NULL)
        return;
    queue->domain->ops.unpin(queue->handle, &pin->staging);
    queue->pinned_bytes -= pin->staging.length;
    pin->queue = NULL;
}

bool uct_region_copy_begin(uint64_t region)
{
    copies_of_region[region % UCT_MAX_REGIONS]++;
    atomic_thread_fence(memory_order_seq_cst);
    if (uct_region_find(region, &(uct_region_t){0}))
        return true;
    uct_region_copy_end(region);
    return false;
}

void uct_region_copy_end(uint64_t region)
{
    copies_of_region[region % UCT_MAX_REGIONS]--;
}

void uct_region_await_copies(uint64_t region)
{
    uint64_t deadline_ns = ucs_now_ns() + REGION_PATIENCE_NS;

    for (unsigned round = 0;
         copies_of_region[region % UCT_MAX_REGIONS] > 0 && ucs_now_ns() < deadline_ns; round++)
        ucs_back_off(round);
}

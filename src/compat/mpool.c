/* UCC's pools. ucs/container/pool.h cannot serve: here the caller allocates the chunks, and reads
 * the word before an object. */
#include <compat/objects.h>
#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

/* At the start of each chunk, before its objects. */
typedef struct chunk {
    struct chunk *next;
    char *first_object;
    size_t count;
} chunk_t;

struct ucs_mpool_data {
    size_t stride; /* from one object to the next */
    size_t alignment;
    size_t align_offset;
    size_t per_chunk;
    size_t quota; /* how many more objects it may make */
    chunk_t *chunks;
    char name[24];
    const ucs_mpool_ops_t *ops;
};

_Static_assert(offsetof(struct ucs_mpool_data, ops) == 72, "UCC frees the operations from here");
_Static_assert(sizeof(ucs_mpool_params_t) == 80, "UCC has it on its stack");

void ucs_mpool_params_reset(ucs_mpool_params_t *params)
{
    *params = (ucs_mpool_params_t){.alignment = UCS_CACHE_LINE,
                                   .elems_per_chunk = 128,
                                   .max_chunk_size = SIZE_MAX,
                                   .max_elems = UINT_MAX,
                                   .grow_factor = 1,
                                   .name = ""};
}

ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *pool)
{
    const size_t largest = (size_t)1 << 31;

    if (params->elem_size - 1 >= largest || params->alignment > largest ||
        __builtin_popcountl(params->alignment) != 1 || params->align_offset > params->elem_size ||
        params->align_offset % sizeof(ucs_mpool_header_t) != 0 || params->elems_per_chunk == 0 ||
        params->priv_size != 0 || params->ops == NULL) {
        ucs_log(UCS_LOG_LEVEL_ERROR,
                "the pool '%s' needs objects of 1 byte to 2 GiB, a power of two as alignment at a "
                "multiple of 8 within them, a count for each chunk, hooks, and no private data",
                params->name);
        return UCS_ERR_INVALID_PARAM;
    }

    size_t alignment = ucs_size_max(params->alignment, sizeof(ucs_mpool_header_t));
    size_t stride = ucs_round_up(sizeof(ucs_mpool_header_t) + params->elem_size, alignment);

    *pool = (ucs_mpool_t){.data = malloc(sizeof(*pool->data))};
    if (pool->data == NULL)
        return UCS_ERR_NO_MEMORY;
    *pool->data = (struct ucs_mpool_data){
        .stride = stride,
        .alignment = alignment,
        .align_offset = params->align_offset,
        .per_chunk = ucs_size_clamp(params->max_chunk_size / stride, 1, params->elems_per_chunk),
        .quota = params->max_elems == UINT_MAX ? SIZE_MAX : params->max_elems,
        .ops = params->ops};
    snprintf(pool->data->name, sizeof(pool->data->name), "%s", params->name);
    return UCS_OK;
}

static void make_free(ucs_mpool_t *pool, void *object)
{
    ucs_mpool_header_t *header = (ucs_mpool_header_t *)object - 1;

    header->next_free = pool->first_free;
    pool->first_free = header;
}

static UCS_F_NOINLINE bool grow(ucs_mpool_t *pool)
{
    struct ucs_mpool_data *data = pool->data;
    size_t count = ucs_size_min(data->per_chunk, data->quota);
    size_t size = sizeof(chunk_t) + data->alignment + count * data->stride;
    void *memory;

    if (count == 0 || data->ops->chunk_alloc(pool, &size, &memory) != UCS_OK)
        return false;

    chunk_t *chunk = memory;
    uintptr_t earliest = (uintptr_t)(chunk + 1) + sizeof(ucs_mpool_header_t);
    size_t padding = -(earliest + data->align_offset) & (data->alignment - 1);

    *chunk = (chunk_t){data->chunks, (char *)earliest + padding, count};
    data->chunks = chunk;
    data->quota -= count;
    while (count-- > 0) {
        char *object = chunk->first_object + count * data->stride;

        if (data->ops->obj_init != NULL)
            data->ops->obj_init(pool, object, chunk);
        make_free(pool, object);
    }
    return true;
}

void *ucs_mpool_get(ucs_mpool_t *pool)
{
    if (ucs_unlikely(pool->first_free == NULL) && !grow(pool))
        return NULL;

    ucs_mpool_header_t *header = pool->first_free;
    pool->first_free = header->next_free;
    header->pool = pool;
    return header + 1;
}

void ucs_mpool_put(void *object)
{
    make_free(((ucs_mpool_header_t *)object)[-1].pool, object);
}

void ucs_mpool_cleanup(ucs_mpool_t *pool, int warn_of_leaks)
{
    struct ucs_mpool_data *data = pool->data;
    size_t in_use = 0;

    for (chunk_t *chunk = data->chunks; chunk != NULL; chunk = data->chunks) {
        for (size_t i = 0; i < chunk->count; i++) {
            void *object = chunk->first_object + i * data->stride;

            if (((ucs_mpool_header_t *)object)[-1].pool == pool)
                in_use++;
            else if (data->ops->obj_cleanup != NULL)
                data->ops->obj_cleanup(pool, object);
        }
        data->chunks = chunk->next;
        data->ops->chunk_release(pool, chunk);
    }
    if (warn_of_leaks && in_use > 0)
        ucs_log(UCS_LOG_LEVEL_WARN, "the pool '%s' is destroyed with %zu objects still in use",
                data->name, in_use);
    free(data);
}

ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *pool, size_t *size, void **chunk)
{
    *chunk = malloc(*size);
    return *chunk != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void ucs_mpool_hugetlb_free(ucs_mpool_t *pool, void *chunk)
{
    free(chunk);
}

#include <ucs/container/pool.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>

#include <stdlib.h>

/* Chunks double in size, so that a quiet pool stays small. */
#define FIRST_CHUNK_OBJECTS 16
#define MAX_CHUNK_OBJECTS 1024

struct ucs_pool_chunk {
    struct ucs_pool_chunk *next;
    size_t count;
    _Alignas(UCS_CACHE_LINE) char objects[];
};

void ucs_pool_init(ucs_pool_t *pool, size_t object_size, ucs_pool_visitor_t prepare, void *arg)
{
    *pool = (ucs_pool_t){
        .object_size = ucs_round_up(object_size, UCS_CACHE_LINE), .prepare = prepare, .arg = arg};
}

void ucs_pool_destroy(ucs_pool_t *pool)
{
    while (pool->chunks != NULL) {
        struct ucs_pool_chunk *chunk = pool->chunks;
        pool->chunks = chunk->next;
        free(chunk);
    }
    pool->first_free = NULL;
}

void ucs_pool_visit(const ucs_pool_t *pool, ucs_pool_visitor_t visit, void *arg)
{
    for (struct ucs_pool_chunk *chunk = pool->chunks; chunk != NULL; chunk = chunk->next) {
        for (size_t i = 0; i < chunk->count; i++)
            visit(chunk->objects + i * pool->object_size, arg);
    }
}

void *ucs_pool_grow(ucs_pool_t *pool)
{
    size_t count = pool->chunks == NULL ? FIRST_CHUNK_OBJECTS
                                        : ucs_size_min(pool->chunks->count * 2, MAX_CHUNK_OBJECTS);
    size_t size = sizeof(struct ucs_pool_chunk) + count * pool->object_size;
    struct ucs_pool_chunk *chunk = aligned_alloc(UCS_CACHE_LINE, size);

    if (chunk == NULL) {
        ucs_report_errno("grow a pool");
        return NULL;
    }
    memset(chunk, 0, size);
    chunk->next = pool->chunks;
    chunk->count = count;
    pool->chunks = chunk;

    while (count-- > 0) {
        void *object = chunk->objects + count * pool->object_size;
        if (pool->prepare != NULL)
            pool->prepare(object, pool->arg);
        ucs_pool_put(pool, object);
    }
    return pool->first_free;
}

/*
 * A pool of equal objects for one thread at a time. Objects keep their type and contents until the
 * pool is destroyed, except for the first word of a free one.
 */
#ifndef UCS_CONTAINER_POOL_H
#define UCS_CONTAINER_POOL_H

#include <ucs/sys/compiler_def.h>

#include <string.h>

BEGIN_C_DECLS

typedef void (*ucs_pool_visitor_t)(void *object, void *arg);

typedef struct {
    void *first_free;
    struct ucs_pool_chunk *chunks;
    size_t object_size;
    ucs_pool_visitor_t prepare;
    void *arg;
} ucs_pool_t;

/* `prepare`, if given, runs once on each new, zeroed object. Objects start on a cache line. */
void ucs_pool_init(ucs_pool_t *pool, size_t object_size, ucs_pool_visitor_t prepare, void *arg);
void ucs_pool_destroy(ucs_pool_t *pool);

/* Visits every object, free or not. */
void ucs_pool_visit(const ucs_pool_t *pool, ucs_pool_visitor_t visit, void *arg);

/* Adds objects and returns the first free one, or NULL after logging the cause. */
void *ucs_pool_grow(ucs_pool_t *pool);

static inline void *ucs_pool_get(ucs_pool_t *pool)
{
    void *object = pool->first_free;

    if (ucs_unlikely(object == NULL) && (object = ucs_pool_grow(pool)) == NULL)
        return NULL;
    memcpy(&pool->first_free, object, sizeof(void *));
    return object;
}

static inline void ucs_pool_put(ucs_pool_t *pool, void *object)
{
    memcpy(object, &pool->first_free, sizeof(void *));
    pool->first_free = object;
}

END_C_DECLS

#endif

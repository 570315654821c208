/*
 * A hash table of objects that hold their own keys. Each call is told how to read a key, which must
 * not change while its object is listed. A zeroed struct is an empty table.
 *
 * With a `key_of` of NULL each slot holds its key too, in three times the memory. That is map.h.
 */
#ifndef UCS_CONTAINER_INDEX_H
#define UCS_CONTAINER_INDEX_H

#include <ucs/sys/compiler_def.h>

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    uint64_t high;
    uint64_t low;
} ucs_index_key_t;

typedef ucs_index_key_t (*ucs_index_key_of_t)(const void *object);

/* Open addressing with linear probing. */
typedef struct {
    void **slots; /* each starts with its object, or NULL where free; at most half are taken */
    size_t capacity;
    size_t count;
} ucs_index_t;

static inline size_t ucs_index_home(const ucs_index_t *index, ucs_index_key_t key)
{
    uint64_t hash = key.low ^ (key.high * UINT64_C(0x9e3779b97f4a7c15));

    /* Tags differ in any field, high or low, so every bit has to reach the low ones. */
    hash = (hash ^ (hash >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    hash = (hash ^ (hash >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    return (hash >> 32) & (index->capacity - 1);
}

static inline size_t ucs_index_slot_size(ucs_index_key_of_t key_of)
{
    return sizeof(void *) + (key_of == NULL ? sizeof(ucs_index_key_t) : 0);
}

static inline void **ucs_index_at(const ucs_index_t *index, ucs_index_key_of_t key_of, size_t i)
{
    return (void **)((char *)index->slots + i * ucs_index_slot_size(key_of));
}

/* The key of a slot that is taken. */
static inline ucs_index_key_t ucs_index_key_in(void **slot, ucs_index_key_of_t key_of)
{
    return key_of == NULL ? *(const ucs_index_key_t *)(slot + 1) : key_of(*slot);
}

/* The number of the slot with a key, or of the free one where it belongs. */
static UCS_F_ALWAYS_INLINE size_t ucs_index_find(const ucs_index_t *index,
                                                 ucs_index_key_of_t key_of, ucs_index_key_t key)
{
    for (size_t i = ucs_index_home(index, key);; i = (i + 1) & (index->capacity - 1)) {
        void **slot = ucs_index_at(index, key_of, i);

        if (*slot == NULL || (ucs_index_key_in(slot, key_of).low == key.low &&
                              ucs_index_key_in(slot, key_of).high == key.high))
            return i;
    }
}

static UCS_F_ALWAYS_INLINE void **ucs_index_slot(const ucs_index_t *index,
                                                 ucs_index_key_of_t key_of, ucs_index_key_t key)
{
    return ucs_index_at(index, key_of, ucs_index_find(index, key_of, key));
}

static UCS_F_ALWAYS_INLINE void *ucs_index_get(const ucs_index_t *index, ucs_index_key_of_t key_of,
                                               uint64_t high, uint64_t low)
{
    const ucs_index_key_t key = {high, low};

    return index->count == 0 ? NULL : *ucs_index_slot(index, key_of, key);
}

static inline bool ucs_index_grow(ucs_index_t *index, ucs_index_key_of_t key_of)
{
    ucs_index_t larger = {NULL, index->capacity > 0 ? 2 * index->capacity : 16, index->count};

    if ((larger.slots = (void **)calloc(larger.capacity, ucs_index_slot_size(key_of))) == NULL)
        return false;
    for (size_t i = 0; i < index->capacity; i++) {
        void **slot = ucs_index_at(index, key_of, i);

        if (*slot != NULL)
            memcpy(ucs_index_slot(&larger, key_of, ucs_index_key_in(slot, key_of)), slot,
                   ucs_index_slot_size(key_of));
    }
    free(index->slots);
    *index = larger;
    return true;
}

/* Lists an object under a key, in place of any other. Only adding can fail, for want of memory. */
static inline bool ucs_index_set(ucs_index_t *index, ucs_index_key_of_t key_of, ucs_index_key_t key,
                                 void *object)
{
    if (index->count >= index->capacity / 2 &&
        ucs_index_get(index, key_of, key.high, key.low) == NULL && !ucs_index_grow(index, key_of))
        return false;

    void **slot = ucs_index_slot(index, key_of, key);
    index->count += *slot == NULL;
    *slot = object;
    if (key_of == NULL)
        *(ucs_index_key_t *)(slot + 1) = key;
    return true;
}

/* The same under the object's own key. Never fails right after a removal. */
static inline bool ucs_index_put(ucs_index_t *index, ucs_index_key_of_t key_of, void *object)
{
    return ucs_index_set(index, key_of, key_of(object), object);
}

/* Removes the object with a key, if there is one. It may move others, to any lower slot too. */
static inline void ucs_index_unset(ucs_index_t *index, ucs_index_key_of_t key_of,
                                   ucs_index_key_t key)
{
    size_t mask = index->capacity - 1;
    size_t hole = index->count == 0 ? 0 : ucs_index_find(index, key_of, key);
    void **slot;

    if (index->count == 0 || *ucs_index_at(index, key_of, hole) == NULL)
        return;
    /* Later objects move back into the hole, unless that would put them before their home. */
    for (size_t i = (hole + 1) & mask; *(slot = ucs_index_at(index, key_of, i)) != NULL;
         i = (i + 1) & mask) {
        if (((i - ucs_index_home(index, ucs_index_key_in(slot, key_of))) & mask) >=
            ((i - hole) & mask)) {
            memcpy(ucs_index_at(index, key_of, hole), slot, ucs_index_slot_size(key_of));
            hole = i;
        }
    }
    *ucs_index_at(index, key_of, hole) = NULL;
    index->count--;
}

/* The same, but it does nothing unless this very object is listed. */
static inline void ucs_index_remove(ucs_index_t *index, ucs_index_key_of_t key_of,
                                    const void *object)
{
    if (ucs_index_get(index, key_of, key_of(object).high, key_of(object).low) == object)
        ucs_index_unset(index, key_of, key_of(object));
}

/* Gives each object in turn, and then NULL. *slot starts as 0. None may be added or removed. */
static inline void *ucs_index_next(const ucs_index_t *index, size_t *slot)
{
    void *object = NULL;

    while (object == NULL && *slot < index->capacity)
        object = index->slots[(*slot)++];
    return object;
}

/* For a loop that removes each object that it is given: any one, or NULL. *slot starts as 0. */
static inline void *ucs_index_any(const ucs_index_t *index, size_t *slot)
{
    if (index->count == 0)
        return NULL;
    while (index->slots[*slot] == NULL)
        *slot = (*slot + 1) & (index->capacity - 1);
    return index->slots[*slot];
}

static inline void ucs_index_clear(ucs_index_t *index)
{
    const ucs_index_t empty = {NULL, 0, 0};

    free(index->slots);
    *index = empty;
}

#endif

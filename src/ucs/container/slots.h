/* Small numbers for objects, so that a peer can name them. A zeroed struct is empty. */
#ifndef UCS_CONTAINER_SLOTS_H
#define UCS_CONTAINER_SLOTS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    void *object;       /* NULL in a free slot */
    uint32_t next_free; /* the number of the next free slot, plus one; 0 for none */
} ucs_slot_t;

typedef struct {
    ucs_slot_t *slots;
    uint32_t used;
    uint32_t capacity;
    uint32_t first_free; /* the number of a free slot, plus one; 0 for none */
} ucs_slots_t;

/* Gives an object a number. False for want of memory. */
static inline bool ucs_slots_add(ucs_slots_t *table, void *object, uint32_t *number)
{
    if (table->first_free != 0) {
        *number = table->first_free - 1;
        table->first_free = table->slots[*number].next_free;
    } else {
        if (table->used == table->capacity) {
            size_t capacity = (size_t)table->capacity * 2 + 64;
            ucs_slot_t *slots =
                capacity > UINT32_MAX ? NULL : realloc(table->slots, capacity * sizeof(*slots));
            if (slots == NULL)
                return false;
            table->slots = slots;
            table->capacity = (uint32_t)capacity;
        }
        *number = table->used++;
    }
    table->slots[*number].object = object;
    return true;
}

/* NULL for a number that is not in use, so a peer's may be passed unchecked. */
static inline void *ucs_slots_get(const ucs_slots_t *table, uint32_t number)
{
    return number < table->used ? table->slots[number].object : NULL;
}

static inline void ucs_slots_remove(ucs_slots_t *table, uint32_t number)
{
    table->slots[number] = (ucs_slot_t){NULL, table->first_free};
    table->first_free = number + 1;
}

static inline void ucs_slots_clear(ucs_slots_t *table)
{
    free(table->slots);
    *table = (ucs_slots_t){0};
}

#endif

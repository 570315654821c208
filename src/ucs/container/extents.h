/* Hands out ranges of a space that has no end, such as a file's offsets, and reuses freed ones. */
#ifndef UCS_CONTAINER_EXTENTS_H
#define UCS_CONTAINER_EXTENTS_H

#include <ucs/container/list.h>
#include <ucs/container/map.h>

typedef struct {
    uint64_t top;           /* all from here on is free */
    ucs_map_t by_edge;      /* the free ranges below that, by start and by end */
    ucs_list_t by_size[64]; /* the same, by the logarithm of their length */
} ucs_extents_t;

/* Nothing below `start` is handed out. */
void ucs_extents_init(ucs_extents_t *extents, uint64_t start);

/* Returns the start of a range of this length, which is not 0. */
uint64_t ucs_extents_take(ucs_extents_t *extents, uint64_t length);

/* Frees a range that was taken. For want of memory it may stay taken. */
void ucs_extents_give(ucs_extents_t *extents, uint64_t start, uint64_t length);

#endif

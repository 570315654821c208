/* A hash table from two 64-bit words to a pointer. A zeroed struct is an empty table. */
#ifndef UCS_CONTAINER_MAP_H
#define UCS_CONTAINER_MAP_H

#include <ucs/container/index.h>

BEGIN_C_DECLS

typedef ucs_index_t ucs_map_t;

void *ucs_map_get(const ucs_map_t *map, uint64_t high, uint64_t low);

/* Adds or replaces a value, which is not NULL. Only adding can fail, for want of memory. */
bool ucs_map_put(ucs_map_t *map, uint64_t high, uint64_t low, void *value);
void ucs_map_remove(ucs_map_t *map, uint64_t high, uint64_t low);

/* Gives each value in turn, and then NULL. *slot starts as 0. None may be added or removed. */
void *ucs_map_next(const ucs_map_t *map, size_t *slot);

/* Empties the table and frees its memory. */
void ucs_map_clear(ucs_map_t *map);

END_C_DECLS

#endif

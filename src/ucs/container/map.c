#include <ucs/container/map.h>

void *ucs_map_get(const ucs_map_t *map, uint64_t high, uint64_t low)
{
    return ucs_index_get(map, NULL, high, low);
}

bool ucs_map_put(ucs_map_t *map, uint64_t high, uint64_t low, void *value)
{
    return ucs_index_set(map, NULL, (ucs_index_key_t){high, low}, value);
}

void ucs_map_remove(ucs_map_t *map, uint64_t high, uint64_t low)
{
    ucs_index_unset(map, NULL, (ucs_index_key_t){high, low});
}

void *ucs_map_next(const ucs_map_t *map, size_t *slot)
{
    void *value = NULL;

    while (value == NULL && *slot < map->capacity)
        value = *ucs_index_at(map, NULL, (*slot)++);
    return value;
}

void ucs_map_clear(ucs_map_t *map)
{
    ucs_index_clear(map);
}

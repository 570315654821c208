#include <ucs/container/extents.h>

#include <ucs/sys/arith.h>

#include <stdlib.h>

/* Ranges of about the right length may all be too short, so only this many are looked at. */
#define MAX_TRIES 16

enum {
    START,
    END
};

typedef struct {
    uint64_t start;
    uint64_t end;
    ucs_list_t link;
} extent_t;

void ucs_extents_init(ucs_extents_t *extents, uint64_t start)
{
    *extents = (ucs_extents_t){.top = start};
    for (size_t i = 0; i < ucs_static_array_size(extents->by_size); i++)
        ucs_list_init(&extents->by_size[i]);
}

static extent_t drop(ucs_extents_t *extents, extent_t *extent)
{
    extent_t range = *extent;

    ucs_map_remove(&extents->by_edge, START, extent->start);
    ucs_map_remove(&extents->by_edge, END, extent->end);
    ucs_list_remove(&extent->link);
    free(extent);
    return range;
}

void ucs_extents_give(ucs_extents_t *extents, uint64_t start, uint64_t length)
{
    uint64_t end = start + length;
    extent_t *before = ucs_map_get(&extents->by_edge, END, start);
    extent_t *after = ucs_map_get(&extents->by_edge, START, end);

    if (before != NULL)
        start = drop(extents, before).start;
    if (after != NULL)
        end = drop(extents, after).end;
    if (end == extents->top) {
        extents->top = start;
        return;
    }

    extent_t *extent = malloc(sizeof(*extent));
    if (extent == NULL)
        return;
    *extent = (extent_t){.start = start, .end = end};
    ucs_list_append(&extents->by_size[ucs_log2(end - start)], &extent->link);
    if (!ucs_map_put(&extents->by_edge, START, start, extent) ||
        !ucs_map_put(&extents->by_edge, END, end, extent))
        drop(extents, extent);
}

static extent_t *find(ucs_extents_t *extents, uint64_t length)
{
    for (size_t i = ucs_log2(length); i < ucs_static_array_size(extents->by_size); i++) {
        unsigned tries = 0;

        ucs_list_for_each (extent, &extents->by_size[i], extent_t, link) {
            if (extent->end - extent->start >= length)
                return extent;
            if (++tries == MAX_TRIES)
                break;
        }
    }
    return NULL;
}

uint64_t ucs_extents_take(ucs_extents_t *extents, uint64_t length)
{
    extent_t *found = find(extents, length);

    if (found == NULL) {
        extents->top += length;
        return extents->top - length;
    }

    extent_t range = drop(extents, found);
    if (range.start + length < range.end)
        ucs_extents_give(extents, range.start + length, range.end - range.start - length);
    return range.start;
}

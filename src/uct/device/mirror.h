/*
 * A range of another process's device addresses, as mapped here. It is one allocation, or a window
 * in which chunks of virtual memory lie at the same offsets as there. It has no lock.
 */
#ifndef UCT_DEVICE_MIRROR_H
#define UCT_DEVICE_MIRROR_H

#include <uct/device/share.h>

typedef struct {
    uct_md_extent_t extent;
    uct_md_import_t import;
    uint64_t digests; /* the sum over this chunk and all before it */
} uct_chunk_t;

typedef struct {
    uct_memory_t local;   /* any buffer on the importing device */
    uct_md_extent_t span; /* see uct_mirror_span */
    bool is_window;
    char *address;       /* of the span's first byte */
    uct_chunk_t *chunks; /* by address */
    size_t count;
    size_t bytes;
} uct_mirror_t;

static inline bool uct_extents_overlap(const uct_md_extent_t *a, const uct_md_extent_t *b)
{
    return a->base < b->base + b->length && b->base < a->base + a->length;
}

static inline bool uct_extents_are_same(const uct_md_extent_t *a, const uct_md_extent_t *b)
{
    return a->base == b->base && a->length == b->length && a->id == b->id;
}

/* What the mirror of an extent spans: the extent itself, or the window around its chunks. */
uct_md_extent_t uct_mirror_span(const uct_domain_t *domain, const uct_md_extent_t *extent);

/* Whether all of an extent is mapped, and is the memory that its id names. */
bool uct_mirror_holds(const uct_mirror_t *mirror, const uct_md_extent_t *extent);

/* Whether anything is mapped in a range. */
bool uct_mirror_overlaps(const uct_mirror_t *mirror, const uct_md_extent_t *range);

/*
 * Maps a chunk, unless it is there. What is in its way is closed if `may_replace`, and else gives
 * UCS_ERR_BUSY. Other failures are recorded with uct_md_fail.
 */
ucs_status_t uct_mirror_add(uct_mirror_t *mirror, const uct_md_extent_t *chunk,
                            const uct_md_handle_t *handle, int descriptor, bool may_replace);

/* Closes each chunk that overlaps a range; and with the last, frees all that the mirror has. */
void uct_mirror_remove(uct_mirror_t *mirror, const uct_md_extent_t *range);

#endif

#include <uct/device/mirror.h>

#include <ucs/sys/arith.h>
#include <uct/device/share_wire.h>

#include <stdlib.h>
#include <string.h>

/* Addresses cost nothing, and with this many a framework's whole heap needs only a few windows. */
#define WINDOW_SIZE (UINT64_C(16) << 30)

uct_md_extent_t uct_mirror_span(const uct_domain_t *domain, const uct_md_extent_t *extent)
{
    uct_md_extent_t span = *extent;

    if (uct_extent_is_chunked(domain, extent)) {
        span.base = ucs_round_down(extent->base, WINDOW_SIZE);
        span.length = ucs_round_up(extent->base + extent->length, WINDOW_SIZE) - span.base;
        span.id = 0;
    }
    return span;
}

/* The index of the first chunk that ends past an address. */
static size_t first_past(const uct_mirror_t *mirror, uint64_t address)
{
    size_t low = 0;

    for (size_t high = mirror->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const uct_md_extent_t *chunk = &mirror->chunks[middle].extent;

        if (chunk->base + chunk->length > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static uint64_t digests_before(const uct_mirror_t *mirror, size_t index)
{
    return index > 0 ? mirror->chunks[index - 1].digests : 0;
}

bool uct_mirror_holds(const uct_mirror_t *mirror, const uct_md_extent_t *extent)
{
    size_t first = first_past(mirror, extent->base);
    size_t end = first_past(mirror, extent->base + extent->length);

    if (first == end)
        return false;
    if (!mirror->is_window)
        return uct_extents_are_same(&mirror->chunks[0].extent, extent);

    const uct_md_extent_t *last = &mirror->chunks[end - 1].extent;
    return mirror->chunks[first].extent.base == extent->base &&
           last->base + last->length == extent->base + extent->length &&
           digests_before(mirror, end) - digests_before(mirror, first) == extent->id;
}

bool uct_mirror_overlaps(const uct_mirror_t *mirror, const uct_md_extent_t *range)
{
    size_t first = first_past(mirror, range->base);

    return first < mirror->count && uct_extents_overlap(&mirror->chunks[first].extent, range);
}

/* Makes the chunks from `from` on start at `to` instead. */
static void move_chunks(uct_mirror_t *mirror, size_t from, size_t to)
{
    if (from < mirror->count)
        memmove(&mirror->chunks[to], &mirror->chunks[from],
                (mirror->count - from) * sizeof(*mirror->chunks));
    mirror->count = mirror->count - from + to;
}

static void sum_digests(uct_mirror_t *mirror, size_t from)
{
    for (size_t i = from; i < mirror->count; i++)
        mirror->chunks[i].digests =
            digests_before(mirror, i) + uct_chunk_digest(&mirror->chunks[i].extent);
}

static void close_overlapping(uct_mirror_t *mirror, const uct_md_extent_t *range)
{
    size_t first = first_past(mirror, range->base);
    size_t end = first;

    for (; end < mirror->count && uct_extents_overlap(&mirror->chunks[end].extent, range); end++) {
        const uct_chunk_t *chunk = &mirror->chunks[end];

        mirror->local.domain->ops.close_import(mirror->local.md.context, &chunk->import,
                                               chunk->extent.length);
        mirror->bytes -= chunk->extent.length;
    }
    if (end > first) {
        move_chunks(mirror, end, first);
        sum_digests(mirror, first);
    }
}

void uct_mirror_remove(uct_mirror_t *mirror, const uct_md_extent_t *range)
{
    close_overlapping(mirror, range);
    if (mirror->count > 0)
        return;
    if (mirror->is_window && mirror->address != NULL)
        mirror->local.domain->ops.free_addresses(mirror->address, mirror->span.length);
    free(mirror->chunks);
    mirror->address = NULL;
    mirror->chunks = NULL;
}

static ucs_status_t make_room(uct_mirror_t *mirror)
{
    uct_chunk_t *chunks = realloc(mirror->chunks, (mirror->count + 1) * sizeof(*chunks));

    if (chunks == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    mirror->chunks = chunks;
    if (!mirror->is_window || mirror->address != NULL)
        return UCS_OK;

    void *address = NULL;
    ucs_status_t status = mirror->local.domain->ops.reserve_addresses(
        &mirror->local.md, mirror->span.length, &address);
    mirror->address = status == UCS_OK ? address : NULL;
    return status;
}

ucs_status_t uct_mirror_add(uct_mirror_t *mirror, const uct_md_extent_t *chunk,
                            const uct_md_handle_t *handle, int descriptor, bool may_replace)
{
    const uct_domain_t *domain = mirror->local.domain;
    size_t index = first_past(mirror, chunk->base);

    if (chunk->length == 0 || mirror->is_window != uct_extent_is_chunked(domain, chunk) ||
        !(mirror->is_window ? ucs_range_contains(mirror->span.base, mirror->span.length,
                                                 chunk->base, chunk->length)
                            : uct_extents_are_same(&mirror->span, chunk)))
        return uct_md_fail(UCS_ERR_INVALID_ADDR, "the peer has freed it");
    if (index < mirror->count && uct_extents_are_same(&mirror->chunks[index].extent, chunk))
        return UCS_OK;
    if (!may_replace && uct_mirror_overlaps(mirror, chunk))
        return UCS_ERR_BUSY;
    close_overlapping(mirror, chunk);

    uct_md_import_t import = {0};
    ucs_status_t status = make_room(mirror);
    if (status == UCS_OK && mirror->is_window)
        import.address = mirror->address + (chunk->base - mirror->span.base);
    if (status == UCS_OK)
        status = domain->ops.import_extent(&mirror->local.md, chunk, handle, descriptor, &import);
    /* A module may refuse with any error, and here UCS_ERR_BUSY means to try again. */
    if (status != UCS_OK)
        return status == UCS_ERR_BUSY ? UCS_ERR_NO_RESOURCE : status;

    if (!mirror->is_window)
        mirror->address = import.address;
    move_chunks(mirror, index, index + 1);
    mirror->chunks[index] = (uct_chunk_t){.extent = *chunk, .import = import};
    mirror->bytes += chunk->length;
    sum_digests(mirror, index);
    return UCS_OK;
}

#include <ucp/base/buffer.h>

#include <ucp/base/memory.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/file.h>

#include <errno.h>

ucs_status_t ucp_segments_init(ucp_buffer_t *buffer, const uct_segment_t *segments, size_t count,
                               const struct ucp_mem *memh)
{
    size_t total = 0;

    if (count > UCT_MAX_SEGMENTS || (segments == NULL && count > 0))
        return ucp_invalid("give an array of at most %u segments, not %zu at %p", UCT_MAX_SEGMENTS,
                           count, (const void *)segments);
    for (size_t i = 0; i < count; i++) {
        if ((segments[i].fd < 0 && segments[i].start == 0 && segments[i].length > 0) ||
            __builtin_add_overflow(total, segments[i].length, &total))
            return ucp_invalid("segment %zu of a buffer is NULL or too long", i);
    }
    ucp_buffer_init_host(buffer, segments, total);
    buffer->kind = UCP_BUFFER_SEGMENTS;
    buffer->segments.count = count;
    buffer->segments.region = memh != NULL ? memh->region.id : 0;
    return UCS_OK;
}

uct_segment_t ucp_segments_next(const ucp_buffer_t *buffer, size_t limit)
{
    const uct_segment_t *segment = (const uct_segment_t *)buffer->base;
    size_t offset = buffer->offset;

    while (offset >= segment->length)
        offset -= segment++->length;

    uct_segment_t next = *segment;
    next.start += offset;
    next.length = ucs_size_min(next.length - offset, limit);
    return next;
}

ucs_status_t ucp_segments_pack(ucp_buffer_t *buffer, void *to, size_t *length)
{
    if (*length == 0)
        return UCS_OK;

    uct_segment_t next = ucp_segments_next(buffer, *length);
    if (next.fd < 0) {
        ucs_copy(to, (const void *)(uintptr_t)next.start, next.length);
    } else if (!ucs_file_read(next.fd, next.start, to, next.length)) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot read a file that is being sent: %s",
                ucs_errno_text(errno));
        return UCS_ERR_IO_ERROR;
    }
    buffer->offset += next.length;
    *length = next.length;
    return UCS_OK;
}

#include <ucp/base/buffer.h>

#include <ucp/base/generic.h>
#include <ucp/base/memory.h>

/* The least that spans must average, for the kernel to do well with a vector of them. */
#define MIN_SPAN 512

const ucp_device_ops_t *ucp_device_ops;
uint32_t ucp_detects_devices;

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE |
                                                       UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                       .datatype = datatype,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};
    size_t count = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_COUNT ? attr->count : 1;
    ucp_buffer_t buffer;

    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE))
        return UCS_OK;
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG) {
        attr->packed_size = count * ucp_element_size(&param);
        return UCS_OK;
    }
    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER))
        return ucp_invalid("ucp_dt_query: the size of this datatype depends on a buffer; give one");

    ucs_status_t status = ucp_buffer_init_any(&buffer, attr->buffer, count, &param, true);
    attr->packed_size = buffer.length;
    ucp_buffer_finish(&buffer);
    return status;
}

static ucp_datatype_t datatype_of(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE ? param->datatype
                                                            : ucp_dt_make_contig(1);
}

size_t ucp_element_size(const ucp_request_param_t *param)
{
    ucp_datatype_t datatype = datatype_of(param);

    return (datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG
               ? datatype >> UCP_DATATYPE_SHIFT
               : 1;
}

static uct_mapping_t *imported_by(const ucp_request_param_t *param)
{
    return ucp_param_memh(param) != NULL ? ucp_param_memh(param)->imported : NULL;
}

static bool may_be_on_device(size_t length, const ucp_request_param_t *param)
{
    return length > 0 &&
           (ucp_detects_devices || ((param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) &&
                                    param->memory_type != UCS_MEMORY_TYPE_HOST &&
                                    param->memory_type != UCS_MEMORY_TYPE_UNKNOWN));
}

bool ucp_buffer_is_host(const void *address, size_t length, const ucp_request_param_t *param)
{
    return imported_by(param) == NULL &&
           (!may_be_on_device(length, param) || ucp_device_ops->is_host(address, param));
}

ucs_status_t ucp_buffer_init_iov(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count)
{
    size_t total = 0;

    for (size_t i = 0; i < count; i++) {
        if (entries == NULL || (entries[i].buffer == NULL && entries[i].length > 0) ||
            __builtin_add_overflow(total, entries[i].length, &total))
            return ucp_invalid("entry %zu of an IOV buffer is NULL or too long", i);
    }
    if (count == 1) {
        ucp_buffer_init_host(buffer, entries->buffer, total);
        return UCS_OK;
    }
    buffer->kind = UCP_BUFFER_IOV;
    buffer->length = total;
    buffer->iov.entry = entries;
    buffer->iov.entry_offset = 0;
    return UCS_OK;
}

/* The address is the exporter's. */
static ucs_status_t init_imported(ucp_buffer_t *buffer, uct_mapping_t *mapping, const void *address,
                                  size_t length, bool for_sending)
{
    const uct_region_t *region = &mapping->region;

    if (!ucs_range_contains(region->address, region->length, (uintptr_t)address, length) ||
        !(region->access & (for_sending ? UCT_ACCESS_READ : UCT_ACCESS_WRITE)) ||
        !uct_mapping_is_live(mapping))
        return ucp_invalid("the buffer lies outside its imported handle, or the exporter forbids "
                           "this access or has unmapped the memory");
    if (mapping->base != NULL) {
        ucp_buffer_init_host(buffer, (char *)mapping->base + ((uintptr_t)address - region->address),
                             length);
        return UCS_OK;
    }
    ucp_buffer_init_host(buffer, address, length);
    buffer->kind = UCP_BUFFER_IMPORTED;
    buffer->mapping = mapping;
    return UCS_OK;
}

ucs_status_t ucp_buffer_init_any(ucp_buffer_t *buffer, const void *address, size_t count,
                                 const ucp_request_param_t *param, bool for_sending)
{
    ucp_datatype_t datatype = datatype_of(param);
    uct_mapping_t *imported = imported_by(param);
    size_t length;

    ucp_buffer_init_host(buffer, NULL, 0);
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG) {
        if (__builtin_mul_overflow(count, datatype >> UCP_DATATYPE_SHIFT, &length) ||
            (address == NULL && length > 0))
            return ucp_invalid("the buffer is NULL, or its length does not fit in a size_t");
        if (imported != NULL)
            return init_imported(buffer, imported, address, length, for_sending);
        ucp_buffer_init_host(buffer, address, length);
        return may_be_on_device(length, param) ? ucp_device_ops->adopt(buffer, NULL, 1, param)
                                               : UCS_OK;
    }
    if (imported != NULL)
        return ucp_invalid("an imported memory handle needs a contiguous datatype");
    if (datatype == ucp_dt_make_iov()) {
        ucs_status_t status = ucp_buffer_init_iov(buffer, address, count);
        return status == UCS_OK && may_be_on_device(buffer->length, param)
                   ? ucp_device_ops->adopt(buffer, address, count, param)
                   : status;
    }
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        return ucp_generic_init(buffer, datatype, address, count, for_sending);
    if (datatype == UCP_DATATYPE_SEGMENTS && for_sending)
        return ucp_segments_init(buffer, address, count, ucp_param_memh(param));
    return ucp_invalid("this call takes contiguous, IOV and generic datatypes, not class %u",
                       (unsigned)(datatype & UCP_DATATYPE_CLASS_MASK));
}

void ucp_buffer_finish(ucp_buffer_t *buffer)
{
    if (buffer->kind == UCP_BUFFER_DEVICE)
        ucp_device_ops->finish(buffer);
    if (buffer->kind == UCP_BUFFER_GENERIC)
        ucp_generic_finish(buffer);
    buffer->kind = UCP_BUFFER_CONTIGUOUS;
}

void *ucp_buffer_span(ucp_buffer_t *buffer, size_t *length)
{
    *length = ucs_size_min(*length, ucp_buffer_left(buffer));
    if (*length == 0 || buffer->kind > UCP_BUFFER_IOV)
        return NULL;
    if (buffer->kind == UCP_BUFFER_CONTIGUOUS)
        return buffer->base + buffer->offset;

    while (buffer->iov.entry_offset == buffer->iov.entry->length) {
        buffer->iov.entry++;
        buffer->iov.entry_offset = 0;
    }
    *length = ucs_size_min(*length, buffer->iov.entry->length - buffer->iov.entry_offset);
    return (char *)buffer->iov.entry->buffer + buffer->iov.entry_offset;
}

size_t ucp_buffer_spans(ucp_buffer_t *buffer, struct iovec *spans, size_t room, size_t *length)
{
    ucp_buffer_t ahead = *buffer;
    size_t total = 0;
    size_t count = 0;

    for (; count < room; count++) {
        spans[count].iov_len = *length - total;
        spans[count].iov_base = ucp_buffer_span(&ahead, &spans[count].iov_len);
        if (spans[count].iov_base == NULL)
            break;
        ucp_buffer_skip(&ahead, spans[count].iov_len);
        total += spans[count].iov_len;
    }
    if (total < *length && total < count * MIN_SPAN)
        return 0;
    *length = total;
    return count;
}

void ucp_buffer_skip(ucp_buffer_t *buffer, size_t length)
{
    buffer->offset += length;
    if (buffer->kind != UCP_BUFFER_IOV)
        return;
    buffer->iov.entry_offset += length;
    while (buffer->iov.entry_offset > buffer->iov.entry->length)
        buffer->iov.entry_offset -= buffer->iov.entry++->length;
}

static ucs_status_t copy_spans(ucp_buffer_t *buffer, char *other, size_t length, bool into_buffer)
{
    if (buffer->kind == UCP_BUFFER_IMPORTED) {
        uct_mapping_t *mapping = buffer->mapping;
        size_t offset = (uintptr_t)buffer->base - mapping->region.address + buffer->offset;

        buffer->offset += length;
        return mapping->copy(mapping, offset, other, length, into_buffer);
    }
    while (length > 0) {
        size_t piece = length;
        char *span = ucp_buffer_span(buffer, &piece);

        if (span == NULL)
            return UCS_ERR_BUFFER_TOO_SMALL;
        if (span != other)
            ucs_copy(into_buffer ? span : other, into_buffer ? other : span, piece);
        ucp_buffer_skip(buffer, piece);
        other += piece;
        length -= piece;
    }
    return UCS_OK;
}

ucs_status_t ucp_buffer_pack(ucp_buffer_t *buffer, void *to, size_t *length)
{
    if (ucs_unlikely(buffer->kind == UCP_BUFFER_DEVICE))
        return ucp_device_ops->pack(buffer, to, length);
    if (ucs_unlikely(buffer->kind == UCP_BUFFER_SEGMENTS))
        return ucp_segments_pack(buffer, to, length);
    if (ucs_unlikely(buffer->kind == UCP_BUFFER_GENERIC))
        return ucp_generic_pack(buffer, to, length);
    return copy_spans(buffer, to, *length, false);
}

ucs_status_t ucp_buffer_unpack(ucp_buffer_t *buffer, const void *from, size_t length)
{
    if (ucs_likely(buffer->kind == UCP_BUFFER_CONTIGUOUS && length - 1 < ucp_buffer_left(buffer))) {
        char *to = buffer->base + buffer->offset;

        buffer->offset += length;
        if (to != from)
            ucs_copy(to, from, length);
        return UCS_OK;
    }
    if (ucs_unlikely(buffer->kind == UCP_BUFFER_DEVICE))
        return ucp_device_ops->unpack(buffer, from, length);
    if (ucs_unlikely(buffer->kind == UCP_BUFFER_GENERIC))
        return ucp_generic_unpack(buffer, from, length);
    return copy_spans(buffer, (char *)from, length, true);
}

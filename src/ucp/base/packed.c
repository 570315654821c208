#include <ucp/base/packed.h>

/* The checksum covers everything from here on. */
#define CHECKED_FROM offsetof(ucp_packed_header_t, max_version)

typedef struct UCS_S_PACKED {
    uint8_t id;
    uint16_t length;
} section_t;

static const uint8_t magic[2] = {0xfe, 'L'};

static uint32_t checksum_of(const void *packed, size_t length)
{
    return (uint32_t)ucs_checksum((const char *)packed + CHECKED_FROM, length - CHECKED_FROM);
}

static void append(void *packed, const void *bytes, size_t length)
{
    ucp_packed_header_t *header = packed;

    memcpy((char *)packed + header->length, bytes, length);
    header->length += (uint16_t)length;
    header->length_check = (uint16_t)~header->length;
    header->checksum = checksum_of(packed, header->length);
}

void ucp_packed_start(void *packed, ucp_packed_kind_t kind, const void *fixed, size_t fixed_size)
{
    *(ucp_packed_header_t *)packed =
        (ucp_packed_header_t){.magic = {magic[0], magic[1]},
                              .kind = (uint8_t)kind,
                              .min_version = (uint8_t)ucs_wire_supported.min_version,
                              .length = sizeof(ucp_packed_header_t),
                              .max_version = (uint8_t)ucs_wire_supported.max_version,
                              .fixed_size = (uint8_t)fixed_size};
    append(packed, fixed, fixed_size);
}

static const char *name_of(unsigned kind)
{
    return kind == UCP_PACKED_ADDRESS  ? "worker address"
           : kind == UCP_PACKED_RKEY   ? "remote key"
           : kind == UCP_PACKED_EXPORT ? "exported memory handle"
                                       : "damaged value";
}

void ucp_packed_add_section(void *packed, uint8_t id, const void *bytes, size_t length)
{
    if (ucp_packed_length(packed) + sizeof(section_t) + length > UCP_PACKED_MAX) {
        ucs_log_once(UCS_LOG_LEVEL_WARN,
                     "a %s has no room for every transport within its %d bytes; name fewer in "
                     "UCX_TLS or UCX_NET_DEVICES",
                     name_of(((const ucp_packed_header_t *)packed)->kind), UCP_PACKED_MAX);
        return;
    }
    append(packed, &(section_t){id, (uint16_t)length}, sizeof(section_t));
    append(packed, bytes, length);
}

size_t ucp_packed_length(const void *packed)
{
    return ((const ucp_packed_header_t *)packed)->length;
}

ucs_wire_range_t ucp_packed_range(const void *packed)
{
    const ucp_packed_header_t *header = packed;
    bool has_range = header->min_version >= UCS_WIRE_FIRST_NEGOTIATED;

    return (ucs_wire_range_t){header->min_version,
                              has_range ? header->max_version : header->min_version, 0};
}

static size_t first_section(const ucp_packed_header_t *header)
{
    return sizeof(*header) + header->fixed_size;
}

static const section_t *section_at(const void *packed, size_t at)
{
    return (const section_t *)((const char *)packed + at);
}

static bool sections_add_up(const ucp_packed_header_t *header)
{
    size_t at = first_section(header);

    while (at + sizeof(section_t) <= header->length)
        at += sizeof(section_t) + section_at(header, at)->length;
    return at == header->length;
}

ucs_status_t ucp_packed_open(const void *packed, size_t limit, ucp_packed_kind_t kind, void *fixed,
                             size_t fixed_size)
{
    const ucp_packed_header_t *header = packed;

    if (packed == NULL || limit < sizeof(*header))
        return ucp_invalid("the %s is missing or truncated", name_of(kind));
    if (header->magic[0] != magic[0] || header->magic[1] != magic[1])
        return ucp_invalid("the %s is not Laneway's: it is damaged, or comes from stock UCX; run "
                           "every process of the job on Laneway",
                           name_of(kind));
    if (header->kind != kind)
        return ucp_invalid("a %s was given in place of a %s", name_of(header->kind), name_of(kind));

    size_t length = header->length;
    bool is_whole = (header->length ^ header->length_check) == UINT16_MAX &&
                    length >= sizeof(*header) && length <= ucs_size_min(limit, UCP_PACKED_MAX) &&
                    header->checksum == checksum_of(packed, length);
    ucs_wire_range_t theirs = ucp_packed_range(packed);

    if (is_whole && !ucs_wire_agree(&theirs, &(ucs_wire_t){0})) {
        ucp_invalid("cannot use the %s: %s", name_of(kind), ucs_wire_mismatch(&theirs).text);
        return UCS_ERR_UNSUPPORTED;
    }
    if (!is_whole || header->fixed_size < fixed_size || !sections_add_up(header))
        return ucp_invalid("the %s is damaged or truncated; pass on all of its bytes, unchanged",
                           name_of(kind));
    memcpy(fixed, header + 1, fixed_size);
    return UCS_OK;
}

const void *ucp_packed_section(const void *packed, uint8_t id, size_t *length)
{
    for (size_t at = first_section(packed); at < ucp_packed_length(packed);
         at += sizeof(section_t) + section_at(packed, at)->length) {
        if (section_at(packed, at)->id == id) {
            *length = section_at(packed, at)->length;
            return section_at(packed, at) + 1;
        }
    }
    return NULL;
}

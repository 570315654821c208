#include <ucp/core/blob.h>

#define VERSION 2

static const uint8_t magic[2] = {0xfe, 'L'};

static uint32_t checksum_of(const void *blob, size_t length)
{
    return (uint32_t)ucs_checksum((const char *)blob + sizeof(ucp_blob_header_t),
                                  length - sizeof(ucp_blob_header_t));
}

static void append(void *blob, const void *bytes, size_t length)
{
    ucp_blob_header_t *header = blob;

    memcpy((char *)blob + header->length, bytes, length);
    header->length += (uint16_t)length;
    header->length_check = (uint16_t)~header->length;
    header->checksum = checksum_of(blob, header->length);
}

void ucp_blob_start(void *blob, ucp_blob_kind_t kind, const void *fixed, size_t fixed_size)
{
    *(ucp_blob_header_t *)blob = (ucp_blob_header_t){.magic = {magic[0], magic[1]},
                                                     .kind = (uint8_t)kind,
                                                     .version = VERSION,
                                                     .length = sizeof(ucp_blob_header_t)};
    append(blob, fixed, fixed_size);
}

_Static_assert(UCP_MAX_LANES *(2 + UCT_MAX_ADDRESS) + 128 <= UCP_BLOB_MAX &&
                   UCT_MAX_KEY <= UCT_MAX_ADDRESS && UCT_MAX_ADDRESS <= UINT8_MAX,
               "a section of every transport must fit");

void ucp_blob_add_section(void *blob, uint8_t wire_id, const void *bytes, size_t length)
{
    append(blob, (uint8_t[]){wire_id, (uint8_t)length}, 2);
    append(blob, bytes, length);
}

size_t ucp_blob_length(const void *blob)
{
    return ((const ucp_blob_header_t *)blob)->length;
}

static const char *name_of(unsigned kind)
{
    return kind == UCP_BLOB_ADDRESS  ? "worker address"
           : kind == UCP_BLOB_KEY    ? "remote key"
           : kind == UCP_BLOB_EXPORT ? "exported memory handle"
                                     : "damaged value";
}

static bool sections_add_up(const uint8_t *bytes, size_t at, size_t length)
{
    while (at + 2 <= length)
        at += 2 + (size_t)bytes[at + 1];
    return at == length;
}

ucs_status_t ucp_blob_open(const void *blob, size_t limit, ucp_blob_kind_t kind, void *fixed,
                           size_t fixed_size)
{
    const ucp_blob_header_t *header = blob;
    size_t least = sizeof(*header) + fixed_size;

    if (blob == NULL || limit < least)
        return ucp_invalid("the %s is missing or truncated", name_of(kind));
    if (header->magic[0] != magic[0] || header->magic[1] != magic[1])
        return ucp_invalid("the %s is not Laneway's: it is damaged, or comes from stock UCX; run "
                           "every process of the job on Laneway",
                           name_of(kind));
    if (header->kind != kind)
        return ucp_invalid("a %s was given in place of a %s", name_of(header->kind), name_of(kind));
    if (header->version != VERSION) {
        ucp_invalid("the %s has format version %u, and this release reads version %u; run the "
                    "same release of Laneway on both sides",
                    name_of(kind), header->version, VERSION);
        return UCS_ERR_UNSUPPORTED;
    }

    size_t length = header->length;
    if ((header->length ^ header->length_check) != UINT16_MAX || length < least ||
        length > ucs_size_min(limit, UCP_BLOB_MAX) ||
        header->checksum != checksum_of(blob, length) || !sections_add_up(blob, least, length))
        return ucp_invalid("the %s is damaged or truncated; pass on all of its bytes, unchanged",
                           name_of(kind));
    memcpy(fixed, header + 1, fixed_size);
    return UCS_OK;
}

const void *ucp_blob_section(const void *blob, size_t fixed_size, uint8_t wire_id, size_t *length)
{
    const uint8_t *bytes = blob;

    for (size_t at = sizeof(ucp_blob_header_t) + fixed_size; at < ucp_blob_length(blob);
         at += 2 + (size_t)bytes[at + 1]) {
        if (bytes[at] == wire_id) {
            *length = bytes[at + 1];
            return bytes + at + 2;
        }
    }
    return NULL;
}

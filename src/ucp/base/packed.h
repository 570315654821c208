/*
 * The form of packed addresses and remote keys, which users carry between processes with no length
 * and at any alignment:
 *
 *   header | fixed part | sections: an id, a 16-bit length, and that many bytes
 *
 * The header delimits and checks the whole, so a damaged or foreign one is refused by name. It is
 * the same in every later version. Those may lengthen the fixed part and add sections, and a reader
 * skips what it does not know. A transport's section has its wire id, and keeps its meaning.
 */
#ifndef UCP_BASE_PACKED_H
#define UCP_BASE_PACKED_H

#include <ucp/base/types.h>

/* Open MPI gives a packed key no more room than this. */
#define UCP_PACKED_MAX 1024

typedef enum {
    UCP_PACKED_ADDRESS = 'A',
    UCP_PACKED_RKEY = 'K',
    UCP_PACKED_EXPORT = 'X'
} ucp_packed_kind_t;

typedef struct UCS_S_PACKED {
    uint8_t magic[2];
    uint8_t kind;
    uint8_t min_version; /* of the wire versions that its writer speaks (ucs/net/wire.h) */
    uint16_t length;
    uint16_t length_check; /* so that a damaged length is never followed */
    uint32_t checksum;     /* of all that follows */
    uint8_t max_version;
    uint8_t fixed_size;
} ucp_packed_header_t;

/*
 * Both write into UCP_PACKED_MAX bytes, and leave the result whole. A section for which there is
 * no room is left out, with a warning.
 */
void ucp_packed_start(void *packed, ucp_packed_kind_t kind, const void *fixed, size_t fixed_size);
void ucp_packed_add_section(void *packed, uint8_t id, const void *bytes, size_t length);

/*
 * Checks what a user gave, of which at most `limit` bytes may be read. Copies out its fixed part.
 */
ucs_status_t ucp_packed_open(const void *packed, size_t limit, ucp_packed_kind_t kind, void *fixed,
                             size_t fixed_size);

/* These three take only what was written here, or has passed ucp_packed_open. */
size_t ucp_packed_length(const void *packed);

/* The wire versions that its writer speaks. The features are left 0. */
ucs_wire_range_t ucp_packed_range(const void *packed);

/* NULL if it has no such section. */
const void *ucp_packed_section(const void *packed, uint8_t id, size_t *length);

#endif

/*
 * The form shared by addresses and packed keys, which users carry between processes with no length
 * and at any alignment:
 *
 *   header | fixed part | sections: a transport's wire id, a length, and that many bytes
 *
 * The header delimits and checks the whole, so a damaged or foreign one is refused by name.
 */
#ifndef UCP_CORE_BLOB_H
#define UCP_CORE_BLOB_H

#include <ucp/core/types.h>

/* Open MPI gives a packed key no more room than this. */
#define UCP_BLOB_MAX 1024

typedef enum {
    UCP_BLOB_ADDRESS = 'A',
    UCP_BLOB_KEY = 'K',
    UCP_BLOB_EXPORT = 'X'
} ucp_blob_kind_t;

typedef struct UCS_S_PACKED {
    uint8_t magic[2];
    uint8_t kind;
    uint8_t version;
    uint16_t length;
    uint16_t length_check; /* so that a damaged length is never followed */
    uint32_t checksum;     /* of all that follows */
} ucp_blob_header_t;

/* Writing, into UCP_BLOB_MAX bytes. The blob is whole after each of these. */
void ucp_blob_start(void *blob, ucp_blob_kind_t kind, const void *fixed, size_t fixed_size);
void ucp_blob_add_section(void *blob, uint8_t wire_id, const void *bytes, size_t length);

/* Checks a blob, of which at most `limit` bytes may be read, and copies out its fixed part. */
ucs_status_t ucp_blob_open(const void *blob, size_t limit, ucp_blob_kind_t kind, void *fixed,
                           size_t fixed_size);

/* For blobs that were written or checked. A missing section gives NULL. */
size_t ucp_blob_length(const void *blob);
const void *ucp_blob_section(const void *blob, size_t fixed_size, uint8_t wire_id, size_t *length);

#endif

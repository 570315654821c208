/* Worker addresses: a worker's identity, and a section from each of its transports. */
#ifndef UCP_WIREUP_ADDRESS_H
#define UCP_WIREUP_ADDRESS_H

#include <ucp/base/packed.h>

/* Writes at most UCP_PACKED_MAX bytes. */
void ucp_address_pack(const ucp_worker_t *worker, bool network_only, void *packed);

/* Checks an address, of which at most `limit` bytes may be read, and that some lane reaches it. */
ucs_status_t ucp_address_check(ucp_worker_t *worker, const void *address, size_t limit);

#endif

/*
 * Sharing device memory with the other processes of this machine.
 *
 * A process that has offered some listens on a Unix socket, which a thread of its own serves
 * (exporter.c). So an importer needs nothing from the exporter's application, and can be told when
 * memory is about to be freed. share_wire.h has the messages.
 */
#ifndef UCT_DEVICE_SHARE_H
#define UCT_DEVICE_SHARE_H

#include <uct/device/domain.h>

BEGIN_C_DECLS

/* What a packed key tells a local peer of its device memory. The layout is on the wire. */
typedef struct {
    uint64_t process; /* uct_process_id */
    uct_md_extent_t extent;
    uint64_t has_handle; /* else the exporter's thread is asked, as for a descriptor */
    uct_md_handle_t handle;
} uct_share_key_t;

static inline bool uct_extent_is_chunked(const uct_domain_t *domain, const uct_md_extent_t *extent)
{
    return domain->ops.route_flags(extent->route) & UCT_MD_ROUTE_CHUNKS;
}

/*
 * Names the extent that starts a buffer; it may end before the buffer does. Chunks of virtual
 * memory make one extent, whose id is the sum of their digests. A failure is recorded with
 * uct_md_fail.
 */
ucs_status_t uct_share_find_extent(const uct_memory_t *memory, const void *address, size_t length,
                                   uct_md_extent_t *extent);

/* Makes the key of a buffer, and starts serving. Fails if the whole of it cannot be shared. */
ucs_status_t uct_share_make_key(const uct_memory_t *memory, const void *address, size_t length,
                                uct_share_key_t *key);

/* Counts a refusal, and logs what uct_md_fail recorded: as a warning, once for a domain and side.
 */
void uct_share_warn(const uct_domain_t *domain, bool is_export);

/* Starts answering importers, unless that is under way. A failure is recorded with uct_md_fail. */
ucs_status_t uct_exporter_start(void);

/*
 * Has every importer close what it has mapped of a range, and waits until they have. One that does
 * not answer within a second is not waited for again, until it has caught up.
 */
void uct_exporter_withdraw(uint64_t address, uint64_t length);

END_C_DECLS

#endif

/*
 * Other processes' device memory, as mapped here. Opening costs hundreds of microseconds, so
 * mappings stay until they are stale, least recently used, or their process has gone. There is one
 * cache in a process, because drivers count and collide by process. Any thread may use it.
 */
#ifndef UCT_DEVICE_IMPORT_CACHE_H
#define UCT_DEVICE_IMPORT_CACHE_H

#include <uct/device/domain.h>

BEGIN_C_DECLS

typedef struct uct_import uct_import_t;

typedef struct {
    uint64_t process;          /* the exporter's uct_process_id */
    uct_md_extent_t extent;    /* as the exporter sees it */
    const uct_memory_t *local; /* any buffer on the importing device */
} uct_import_key_t;

void uct_import_cache_open(size_t max_entries, size_t max_bytes);
void uct_import_cache_close(void);

/*
 * Looks an import up. UCS_OK with a use counted, UCS_ERR_NO_ELEM if the handle is needed, or
 * UCS_ERR_UNSUPPORTED if this has been refused before.
 */
ucs_status_t uct_import_find(const uct_import_key_t *key, uct_import_t **import);

/* Imports a handle, and counts a use. A failure goes to uct_md_fail; a lasting one is cached. */
ucs_status_t uct_import_open(const uct_import_key_t *key, const uct_md_handle_t *handle,
                             int descriptor, uct_import_t **import);

/* Remembers that the exporter could not share this extent. */
void uct_import_refuse(const uct_import_key_t *key);

void *uct_import_address(const uct_import_t *import);
void uct_import_hold(uct_import_t *import);
void uct_import_release(uct_import_t *import);

/* Each connection to an exporting process holds it. The last release closes its imports. */
ucs_status_t uct_import_peer_hold(uint64_t process);
void uct_import_peer_release(uint64_t process);

END_C_DECLS

#endif

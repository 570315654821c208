/*
 * Other processes' device memory, as mapped here. Opening costs hundreds of microseconds, so
 * mappings stay until they are stale, withdrawn, least recently used, or their process has gone.
 * There is one cache in a process, because drivers count and collide by process.
 *
 * Any thread may use it. No call here enters a driver or waits: a thread of the cache's own opens
 * and closes the mappings (importer.c).
 */
#ifndef UCT_DEVICE_IMPORT_CACHE_H
#define UCT_DEVICE_IMPORT_CACHE_H

#include <uct/device/share.h>

BEGIN_C_DECLS

typedef struct uct_import uct_import_t;

typedef struct {
    uint64_t process;              /* the exporter's uct_process_id, which the caller holds */
    uct_md_extent_t extent;        /* as the exporter sees it */
    ucs_memory_type_t type;        /* likewise */
    const uct_md_handle_t *handle; /* or NULL, to ask the exporter's thread */
    bool is_registered;            /* the exporter will withdraw it before freeing it */
    const uct_memory_t *local;     /* any buffer on the importing device */
} uct_import_key_t;

void uct_import_cache_open(size_t max_entries, size_t max_bytes);
void uct_import_cache_close(void);

/*
 * Finds an extent's mapping, or has it made. *import starts as NULL. Whenever it is left set, the
 * caller has a use of it to release. After UCS_INPROGRESS, call again with the same *import. Any
 * error means that the memory has to be staged, and the cause has been logged.
 */
ucs_status_t uct_import_acquire(const uct_import_key_t *key, uct_import_t **import);

/* Where an address of the exporter's lies here. */
void *uct_import_address(const uct_import_t *import, uint64_t remote);

void uct_import_hold(uct_import_t *import);
void uct_import_release(uct_import_t *import);

/*
 * Releases, for a user that is about to tell the exporter that it has finished. False while the
 * mapping is being closed, where that has to come before the exporter frees its memory. Try again.
 */
bool uct_import_try_release(uct_import_t *import);

/* Closes what is mapped of an extent that its exporter no longer offers. */
void uct_import_forget(uint64_t process, const uct_md_extent_t *extent);

/* Each connection to an exporting process holds it. The last release closes its imports. */
ucs_status_t uct_import_peer_hold(uint64_t process);
void uct_import_peer_release(uint64_t process);

END_C_DECLS

#endif

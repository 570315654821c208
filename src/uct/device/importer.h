/* What the import cache shares with its thread. All of it needs the cache's lock. */
#ifndef UCT_DEVICE_IMPORTER_H
#define UCT_DEVICE_IMPORTER_H

#include <ucs/container/list.h>
#include <uct/device/import_cache.h>
#include <uct/device/mirror.h>
#include <uct/device/share_wire.h>

#define UCT_IMPORT_BUCKETS 251

/* Another process. */
typedef struct {
    ucs_list_t link;
    uint64_t process;
    unsigned holders;
    unsigned entries;
    unsigned dropped_entries; /* of those, the ones that have yet to be closed */
    int fd;                   /* the thread's connection to its exporter, or -1 */
    uint64_t withdrawn;       /* the serial of a WITHDRAW that has yet to be answered, or 0 */
} uct_import_peer_t;

typedef enum {
    UCT_IMPORT_MAPPED,
    UCT_IMPORT_EXTENT_REFUSED,
    UCT_IMPORT_ROUTE_REFUSED /* stands for every extent of the same device and route */
} uct_import_kind_t;

struct uct_import {
    ucs_list_t by_age;
    ucs_list_t by_hash;
    ucs_list_t in_work;
    uct_import_kind_t kind;
    uct_import_peer_t *peer;
    uct_mirror_t mirror; /* the thread changes it without the lock, and only while `is_busy` */
    size_t bytes;        /* that the cache has counted for it */
    unsigned uses;
    bool is_busy;
    bool is_dropped;   /* no longer findable; closed after its last use */
    bool is_transient; /* dropped after its last use */

    /* What the thread is to open or close, and how opening went */
    uct_md_extent_t work;
    ucs_memory_type_t type;
    uct_md_handle_t handle;
    bool has_handle;
    bool may_replace; /* no copy can be using the mirror */
    ucs_status_t status;
};

typedef struct {
    pthread_mutex_t lock;
    ucs_list_t by_age; /* least recently used first */
    ucs_list_t buckets[UCT_IMPORT_BUCKETS];
    ucs_list_t peers;
    ucs_list_t to_open;
    ucs_list_t to_close;
    size_t entries; /* that are not dropped */
    size_t bytes;
    size_t max_entries;
    size_t max_bytes;
    bool is_running;
    uct_share_thread_t thread;
} uct_import_cache_t;

extern uct_import_cache_t uct_import_cache;

/* import_cache.c */

void uct_import_drop(uct_import_t *entry);
void uct_import_drop_all_of(const uct_import_peer_t *peer);

/* Has all that is mapped of a peer's range closed, but for `spared`, which may be NULL. */
void uct_import_drop_range(const uct_import_peer_t *peer, const uct_md_extent_t *range,
                           const uct_import_t *spared);

/* Evicts until `bytes` more would fit. Entries in use stay, so the bounds can be passed. */
void uct_import_make_room(size_t bytes);

/* Remembers that what an entry was to open has been refused. */
void uct_import_refuse(const uct_import_t *entry, uct_import_kind_t kind);

/* Ends the thread's work on an entry, which may be freed. */
void uct_import_end_work(uct_import_t *entry);

/* importer.c */

void *uct_importer_run(void *unused);

#endif

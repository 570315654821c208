/* What the built-in transports share. */
#ifndef UCT_BASE_BASE_H
#define UCT_BASE_BASE_H

#include <ucs/container/map.h>
#include <uct/api/transport.h>

#include <string.h>

extern const uct_transport_ops_t uct_self_transport;
extern const uct_transport_ops_t uct_shm_transport;
extern const uct_transport_ops_t uct_tcp_transport;

/* Makes a key of a struct. */
static inline ucs_status_t uct_key_pack(const void *value, size_t size, uct_key_t *key)
{
    key->length = size;
    memcpy(key->bytes, value, size);
    return UCS_OK;
}

/* Copies the struct out of a key. False if the key has another size. */
static inline bool uct_key_unpack(const uct_key_t *key, void *value, size_t size)
{
    memcpy(value, key->bytes, size);
    return key->length == size;
}

/* ---- heap.c ---- */

#define UCT_HEAP_NAME "laneway-heap"

/* An anonymous file that cannot shrink under those who map it. Returns a kept descriptor or -1. */
int uct_memfd_create(const char *name, size_t size);

/* Whether a descriptor from a peer is such a file, and holds the range. */
bool uct_memfd_covers(int fd, uint64_t offset, size_t length);

/* Checks that, and maps the start of the file. A forked child does not get a peer's memory. */
void *uct_memfd_map(int fd, size_t length, int protection);

/*
 * Maps a range of a heap, or returns NULL. Once the process has many such ranges they share larger
 * mappings, which are kept in `windows`: one table for each heap, under the caller's lock.
 */
void *uct_heap_map(ucs_map_t *windows, int fd, uint64_t offset, size_t length);
void uct_heap_unmap(ucs_map_t *windows, uint64_t offset, size_t length, void *address);

/* The descriptor of this process's heap. -1 before the first region, or if RLIMIT_FSIZE forbids. */
int uct_heap_fd(void);

/* The rest are for region.c, under its lock. This makes the heap, and returns its table or NULL. */
uct_region_t *uct_heap_open(void);

/*
 * Finds zeroed memory for a region, near or exactly at its address, and fills in its address and
 * offset. What RLIMIT_FSIZE keeps out of the heap is private memory. False, with errno, on failure.
 */
bool uct_heap_allocate(uct_region_t *region, bool is_fixed);
void uct_heap_free(const uct_region_t *region);

/* In a forked child, whose heap is still its parent's. */
void uct_heap_forget(void);

/* ---- region.c ---- */

/* The table of regions is at the start of the heap. Its size suits every page size. */
#define UCT_REGION_TABLE_SIZE (UCT_MAX_REGIONS * sizeof(uct_region_t))

/* Reads one entry of a table that may be changing, or be another process's. */
bool uct_region_table_find(const uct_region_t *table, uint64_t id, uct_region_t *region);

/* The word of a table that holds a region's id for as long as it exists. */
static inline const uint64_t *uct_region_table_live(const uct_region_t *table, uint64_t id)
{
    return &table[id % UCT_MAX_REGIONS].id;
}

/*
 * A word that a local peer sets to a region's id, before it looks that up and while it accesses it.
 * Destroying the region waits for the word to change, but not for long: the peer may be stopped.
 */
typedef struct {
    const _Atomic uint64_t *id;
    ucs_list_t link;
} uct_peer_guard_t;

void uct_peer_guard_add(uct_peer_guard_t *guard, const _Atomic uint64_t *id);
void uct_peer_guard_remove(uct_peer_guard_t *guard);

/* Adds the guards of links that peers have opened, and that the async thread has yet to see. */
void shm_add_pending_guards(void);

/* The id of the allocated region that holds a range, or 0. Takes no lock. */
uint64_t uct_region_holding(const void *address, size_t length);

/* Attaches a host region of this process, which needs no new mapping. */
ucs_status_t uct_region_attach(uint64_t id, uct_mapping_t **mapping);

#endif

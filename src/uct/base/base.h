/* What the built-in transports share. */
#ifndef UCT_BASE_BASE_H
#define UCT_BASE_BASE_H

#include <uct/api/transport.h>

#include <string.h>

extern const uct_transport_ops_t uct_self_transport;
extern const uct_transport_ops_t uct_shm_transport;
extern const uct_transport_ops_t uct_tcp_transport;

/* An anonymous file that cannot shrink under those who map it. Returns a kept descriptor or -1. */
int uct_memfd_create(const char *name, size_t size);

/* Maps part of such a file, after checking its seal and size. A forked child does not get it. */
void *uct_memfd_map(int fd, uint64_t offset, size_t length, int protection);

static inline ucs_status_t uct_key_pack(const void *value, size_t size, uct_key_t *key)
{
    key->length = size;
    memcpy(key->bytes, value, size);
    return UCS_OK;
}

static inline bool uct_key_unpack(const uct_key_t *key, void *value, size_t size)
{
    memcpy(value, key->bytes, size);
    return key->length == size;
}

/* The table of regions is at the start of the heap. Its size suits every page size. */
#define UCT_REGION_TABLE_SIZE (UCT_MAX_REGIONS * sizeof(uct_region_t))

/* Valid while a region exists. */
int uct_region_heap_fd(void);

/* Reads one entry of a table that may be changing, or be another process's. */
bool uct_region_table_find(const uct_region_t *table, uint64_t id, uct_region_t *region);

static inline const uint64_t *uct_region_table_live(const uct_region_t *table, uint64_t id)
{
    return &table[id % UCT_MAX_REGIONS].id;
}

/* The id of the allocated region that holds a range, or 0. Takes no lock. */
uint64_t uct_region_holding(const void *address, size_t length);

/* A view of a host region of this process. */
ucs_status_t uct_region_view(uint64_t id, uct_view_t **view);

#endif

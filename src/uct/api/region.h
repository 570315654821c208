/*
 * Regions: the ranges of this process's memory that peers may access. They are listed in a table
 * that local peers map, so a peer sees for itself whether a region still exists. The table, and
 * all host memory that the library allocates, lie in one anonymous file: the heap.
 */
#ifndef UCT_API_REGION_H
#define UCT_API_REGION_H

#include <ucs/container/list.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stdbool.h>

BEGIN_C_DECLS

#define UCT_MAX_REGIONS (1u << 18)

enum {
    UCT_ACCESS_READ = 1,
    UCT_ACCESS_WRITE = 2
};

/* What destroying a region does with its memory. */
typedef enum {
    UCT_DISPOSE_KEEP,  /* nothing, as for memory that was given */
    UCT_DISPOSE_FREE,  /* frees it */
    UCT_DISPOSE_RETIRE /* frees it, but no later region gets its place: a peer may still write */
} uct_disposal_t;

/* An entry of the table. Local peers read it, so its layout is on the wire. */
typedef struct {
    uint64_t id; /* a slot in the table, and 46 random bits */
    uint64_t address;
    uint64_t length;
    uint64_t heap_offset; /* 0 unless it lies in the heap */
    uint16_t access;      /* UCT_ACCESS_*: what peers may do */
    uint16_t disposal;    /* set when it is created; its owner may change it in its own copy */
    uint32_t memory_type;
} uct_region_t;

/* Where the memory of a new region comes from. */
typedef enum {
    UCT_PLACE_GIVEN, /* the caller has it */
    UCT_PLACE_NEAR,  /* allocated, at the address if that is free */
    UCT_PLACE_FIXED  /* allocated, exactly at the address */
} uct_placement_t;

/*
 * Takes the address, length, access and type, and fills in the rest. Allocated memory is zero and
 * untouched. Safe on any thread, as all here are.
 */
ucs_status_t uct_region_create(uct_region_t *region, uct_placement_t placement);

/* Returns when no guard of another thread holds the region any more. */
void uct_region_destroy(const uct_region_t *region);

/* Looks up a region of this process, with no lock. False if there is none, or no longer. */
bool uct_region_find(uint64_t id, uct_region_t *region);

/* Keeps one region from being destroyed while a worker accesses it for a peer. Starts as zeros. */
typedef struct {
    uint64_t id;      /* of the region that it holds, or 0 */
    uintptr_t thread; /* that holds it */
    bool is_listed;
    ucs_list_t link;
} uct_region_guard_t;

/*
 * The memory type of a region that allows `access` to a range; else UCS_MEMORY_TYPE_UNKNOWN. It
 * holds the region until the guard's next use, which must come soon.
 */
ucs_memory_type_t uct_region_hold(uct_region_guard_t *guard, uint64_t id, uint64_t address,
                                  uint64_t length, unsigned access);

/* Holds a region of which a range has been checked before. False if it exists no longer. */
bool uct_region_hold_again(uct_region_guard_t *guard, uint64_t id);

static inline void uct_region_release(uct_region_guard_t *guard)
{
    __atomic_store_n(&guard->id, 0, __ATOMIC_RELEASE);
}

void uct_region_guard_cleanup(uct_region_guard_t *guard);

/* A region, of this process or another, that was attached here. Of a GPU's, only `live` tells. */
typedef struct uct_mapping {
    uct_region_t region;
    void *base;           /* where it is mapped here; NULL if only copy() reaches it */
    const uint64_t *live; /* holds the region's id for as long as it exists */
    ucs_status_t (*copy)(struct uct_mapping *mapping, size_t offset, void *local, size_t length,
                         bool write);
    void (*release)(struct uct_mapping *mapping);
} uct_mapping_t;

static inline bool uct_mapping_is_live(const uct_mapping_t *mapping)
{
    return __atomic_load_n(mapping->live, __ATOMIC_RELAXED) == mapping->region.id;
}

END_C_DECLS

#endif

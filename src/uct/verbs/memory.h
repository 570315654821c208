/* The application's memory, as adapters see it. */
#ifndef UCT_VERBS_MEMORY_H
#define UCT_VERBS_MEMORY_H

#include <uct/device/domain.h>
#include <uct/verbs/queue.h>

/* A transfer is split between rails in pieces of at least this size. */
#define VERBS_MIN_STRIPE (128 * 1024)

/* What tells that an address still means the memory that was registered. */
typedef enum {
    VERBS_GUARD_MONITOR,
    VERBS_GUARD_REGION,    /* the id of the region that the library allocated */
    VERBS_GUARD_ALLOCATION /* the id that the GPU's driver gave it */
} verbs_guard_t;

typedef struct {
    uint32_t lkey;
    uint32_t rkey;
} verbs_keys_t;

/* A range of memory, registered with each adapter when that first needs it. */
struct verbs_registration {
    void *address;
    size_t length;
    unsigned access; /* IBV_ACCESS_* */
    uct_memory_t memory;
    verbs_ranking_t ranking;
    struct ibv_mr *mrs[VERBS_MAX_PORTS];
    verbs_keys_t keys[VERBS_MAX_PORTS];
    unsigned keyed_by;   /* a bit for each adapter that has `keys` */
    unsigned refused_by; /* and for each that is not worth asking again */
    bool is_borrowed;    /* it is a slice of a region, and has that one's keys */
    unsigned users;

    /* Kept by the registration cache. */
    ucs_list_t link; /* detached unless it is cached */
    size_t charged;  /* to the process's budget of locked memory */
    verbs_guard_t guard;
    uint64_t identity; /* the id that `guard` names */
};

/* The registration cache. Each worker has its own, so that it needs no lock. */
typedef struct {
    verbs_transport_t *transport;
    const uct_worker_t *worker;
    ucs_map_t by_start; /* by address and access */
    ucs_list_t by_use;  /* least recent first */
    size_t bytes;
    size_t max_bytes;
    size_t max_charged;    /* for the caches of all workers together */
    uint64_t changes_seen; /* of those that the monitor has recorded */
    unsigned regions_ended_seen;
} verbs_cache_t;

/* ---- memory.c ---- */

verbs_registration_t *verbs_registration_create(const verbs_transport_t *transport,
                                                const void *address, size_t length, unsigned access,
                                                const uct_memory_t *memory, int numa_node);

/* Gives up one use. The last deregisters and frees it. */
void verbs_registration_put(verbs_registration_t *registration);

/* Deregisters it at once, so that peers which still have its key are refused. */
void verbs_registration_revoke(verbs_registration_t *registration);

/*
 * Its keys on an adapter, where it is registered if need be. NULL, with the cause logged once, if
 * the adapter refuses. Unless `cache` is NULL, that gives up idle registrations to make room.
 */
const verbs_keys_t *verbs_registration_on(verbs_registration_t *registration,
                                          const verbs_adapter_t *adapter, verbs_cache_t *cache);

/* Opens the first `length` bytes to peers, on the best ports of a ranking that are up. */
ucs_status_t verbs_key_make(const verbs_transport_t *transport, verbs_registration_t *registration,
                            size_t length, const verbs_ranking_t *ranking, verbs_cache_t *cache,
                            uint16_t epoch, uct_key_t *packed);
bool verbs_key_unpack(const uct_key_t *packed, verbs_key_t *key);

/* Over how many rails a transfer of this length is striped, at most. */
unsigned verbs_rails_for(const verbs_transport_t *transport, size_t length);

/* Whether two ports may share a transfer. Stripes are equal, so a slower port would hold it up. */
static inline bool verbs_ports_are_equal(const verbs_port_t *a, const verbs_port_t *b)
{
    return a->place.network == b->place.network && a->megabits == b->megabits;
}

/* Whether adapters may pin this memory. Not if it is managed, since its driver moves that about. */
static inline bool verbs_may_register(const ucs_settings_t *settings, const uct_memory_t *memory)
{
    ucs_memory_type_t type = memory->md.type;

    return type != UCS_MEMORY_TYPE_CUDA_MANAGED && type != UCS_MEMORY_TYPE_ROCM_MANAGED &&
           type != UCS_MEMORY_TYPE_ZE_MANAGED &&
           (memory->domain == NULL || settings->ib_gpu_direct_rdma);
}

/* The id that a GPU's driver gives the allocation that holds a range. False if it gives none. */
bool verbs_allocation_id(const uct_memory_t *memory, const void *address, size_t length,
                         uint64_t *id);

/* ---- region.c ---- */

/* A new registration with the keys of a region that holds the range and has the rights, or NULL. */
verbs_registration_t *verbs_region_lend(verbs_transport_t *transport, const void *address,
                                        size_t length, unsigned access, const uct_memory_t *memory);

ucs_status_t verbs_register_region(uct_transport_t *base, const uct_region_t *region,
                                   uct_key_t *key, void **handle);
void verbs_deregister_region(uct_transport_t *base, void *handle);

/* ---- cache.c ---- */

void verbs_cache_init(verbs_cache_t *cache, verbs_transport_t *transport,
                      const uct_worker_t *worker);
void verbs_cache_destroy(verbs_cache_t *cache);

/* A registration that starts at the address: lent, cached or new. NULL if there can be none. */
verbs_registration_t *verbs_cache_get(verbs_cache_t *cache, const void *address, size_t length,
                                      ucs_memory_type_t type, unsigned access);

/* Takes a registration out of the cache, if it is there. Its users keep it. */
void verbs_cache_drop(verbs_cache_t *cache, verbs_registration_t *registration);

/* Drops what nobody is using. Returns whether there was any. */
bool verbs_cache_shed(verbs_cache_t *cache);

/* Unpins memory that is known to be gone. Cheap when there is none. */
void verbs_cache_tidy(verbs_cache_t *cache);

#endif

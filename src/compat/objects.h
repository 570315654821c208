/* UCX's pools, classes and table of ranges, which UCC builds on. Its binaries fix the signatures
 * and layouts. None takes a lock. Laneway itself uses none, and this header is not installed. */
#ifndef COMPAT_OBJECTS_H
#define COMPAT_OBJECTS_H

#include <compat/compat.h>

BEGIN_C_DECLS

/* mpool.c: objects of one size, in chunks that the caller's hooks allocate */

typedef struct ucs_mpool ucs_mpool_t;

typedef struct {
    /* May raise *size. */
    ucs_status_t (*chunk_alloc)(ucs_mpool_t *pool, size_t *size, void **chunk);
    void (*chunk_release)(ucs_mpool_t *pool, void *chunk);
    /* Optional. Each runs once for an object, when its chunk comes and goes. */
    void (*obj_init)(ucs_mpool_t *pool, void *object, void *chunk);
    void (*obj_cleanup)(ucs_mpool_t *pool, void *object);
} ucs_mpool_ops_t;

typedef struct {
    size_t priv_size; /* not offered: it must be 0 */
    size_t elem_size;
    size_t align_offset; /* the place within an object that is aligned */
    size_t alignment;
    int malloc_safe; /* always so */
    unsigned elems_per_chunk;
    size_t max_chunk_size;
    unsigned max_elems;
    double grow_factor; /* ignored: chunks are of one size */
    const ucs_mpool_ops_t *ops;
    const char *name;
} ucs_mpool_params_t;

/* Lies just before each object. UCC finds an object's pool through it. */
typedef union ucs_mpool_header {
    union ucs_mpool_header *next_free;
    ucs_mpool_t *pool;
} ucs_mpool_header_t;

struct ucs_mpool {
    ucs_mpool_header_t *first_free;
    struct ucs_mpool_data *data;
};

void ucs_mpool_params_reset(ucs_mpool_params_t *params);
ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *pool);
void ucs_mpool_cleanup(ucs_mpool_t *pool, int warn_of_leaks);
/* NULL at max_elems, or for want of memory. */
void *ucs_mpool_get(ucs_mpool_t *pool);
void ucs_mpool_put(void *object);
/* Hooks that use the heap. */
ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *pool, size_t *size, void **chunk);
void ucs_mpool_hugetlb_free(ucs_mpool_t *pool, void *chunk);

/* class.c */

typedef struct ucs_class {
    const char *name;
    size_t size;
    const struct ucs_class *superclass;
    void *init; /* callers run it themselves */
    void (*cleanup)(void *object);
} ucs_class_t;

/* The root of every class. */
extern ucs_class_t void_class;

void *ucs_class_malloc(const ucs_class_t *type);
void ucs_class_free(void *object);
/* Runs the destructors of the `limit` classes nearest the root, or all for -1, derived first. */
void ucs_class_call_cleanup_chain(const ucs_class_t *type, void *object, int limit);
void ucs_class_check_new_func_result(ucs_status_t status, void *object);

/* pgtable.c: ranges of addresses that do not overlap, for UCC's cache of CUDA mappings */

typedef struct {
    unsigned long start;
    unsigned long end; /* one past the last address */
} ucs_pgt_region_t;

typedef struct {
    void *tree;
    char unused[20];
    unsigned region_count;
    void *unused_hooks[2];
} ucs_pgtable_t;

typedef void (*ucs_pgt_visit_t)(const ucs_pgtable_t *table, ucs_pgt_region_t *region, void *arg);

ucs_status_t ucs_pgtable_init(ucs_pgtable_t *table, void *allocate_hook, void *release_hook);
void ucs_pgtable_cleanup(ucs_pgtable_t *table);
/* The region stays the caller's, and must not change while it is in the table. */
ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *table, ucs_pgt_region_t *region);
ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *table, ucs_pgt_region_t *region);
ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *table, unsigned long address);
/* Visits in order the regions that touch the addresses from `first` to `last`, both included. */
void ucs_pgtable_search_range(const ucs_pgtable_t *table, unsigned long first, unsigned long last,
                              ucs_pgt_visit_t visit, void *arg);
/* Removes each region, and then visits it. */
void ucs_pgtable_purge(ucs_pgtable_t *table, ucs_pgt_visit_t visit, void *arg);

END_C_DECLS

#endif

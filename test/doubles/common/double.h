/* What the three doubles share. Everything here is called with the double's lock held. */
#ifndef GPU_DOUBLE_H_
#define GPU_DOUBLE_H_

#include "../control.h"

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define DOUBLE_MAX_DEVICES 8
#define DOUBLE_BLOCK_SIZE ((size_t)2 << 20)

/* Each double defines these. */
extern const char double_vendor[];
void double_after_fork(void);

/* Calls, modes and counts. */

bool double_enter(const char *function);
void double_lock(void); /* As double_enter, for what is not a call. Needs no lock */
void double_leave(const bool *unused);

/* Starts an API function: locks until it returns, counts it, and sets `must_fail`. */
#define DOUBLE_CALL \
    const bool must_fail __attribute__((cleanup(double_leave))) = double_enter(__func__)

bool double_mode(const char *mode);
bool double_fails(const char *name);
void double_add(const char *name, long amount);
void double_raise(const char *name, long value);
unsigned double_random(unsigned limit);

/* Undefined behaviour ends the test. */
void double_require(bool condition, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Processes see different GPUs, in different orders. */
int double_device_count(void);
int double_physical_device(int ordinal);
int double_ordinal(int physical); /* -1 for a hidden one */
bool double_are_peers(int physical, int other);

/* Handles: a dead or foreign one is always recognised, since their memory is never reused. */

void *double_object_create(const char *kind, size_t size);
bool double_object_is(const void *object, const char *kind);
void double_object_destroy(void *object);
void *double_object_next(const void *previous, const char *kind);

/* Memory. Device addresses are inaccessible; the bytes are in a memfd that is mapped elsewhere. */

typedef struct double_block {
    int descriptor;
    char *bytes;
    size_t size;
    int device; /* Physical */
    uint64_t serial;
    uintptr_t name; /* In its own process */
    int references;
    bool is_imported;
} double_block_t;

typedef enum {
    DOUBLE_DEVICE,
    DOUBLE_IMPORT,
    DOUBLE_MAPPED, /* A block that is mapped into a reservation */
    DOUBLE_MANAGED,
    DOUBLE_PINNED,
    DOUBLE_REGISTERED
} double_kind_t;

typedef struct double_region {
    struct double_region *next;
    double_kind_t kind;
    uintptr_t base;
    size_t size;
    char *bytes;
    double_block_t *block;
    size_t offset; /* In the block */
    int device;    /* Physical */
    uint64_t id;

    /* For each double's own use. */
    void *owner;
    void *pool;
    unsigned flags;
    unsigned access; /* A bit for each physical device */
    int references;
    int descriptor;
    uint64_t notes[2];
} double_region_t;

double_block_t *double_block_create(size_t size, int device, uintptr_t name);
void double_block_release(double_block_t *block);

/* NULL unless the descriptor is one of this vendor's blocks. It stays the caller's. */
double_block_t *double_block_from_descriptor(int descriptor);

/* The block that a live process has at an address, or NULL. */
double_block_t *double_block_from_process(pid_t pid, uintptr_t address);

/* A new descriptor, whose file position is where a dma-buf would start. */
int double_block_export(const double_block_t *block, size_t position);

uintptr_t double_reserve(size_t size, bool is_for_import);
void double_unreserve(uintptr_t base);
void double_free_reservation(uintptr_t base, size_t size); /* For a whole, empty one */
bool double_find_reservation(uintptr_t address, uintptr_t *base, size_t *size);

/* With a granule, allocations of up to half a block share one. NULL when memory runs out. */
double_region_t *double_allocate_device(size_t size, int device, size_t granule);
double_region_t *double_allocate_host(double_kind_t kind, size_t size);
double_region_t *double_add_region(double_kind_t kind, uintptr_t base, size_t size, char *bytes);
double_region_t *double_map(double_kind_t kind, uintptr_t base, double_block_t *block,
                            size_t offset, size_t size);

/* Maps a whole block into a reservation. NULL unless there is room for it there. */
double_region_t *double_map_chunk(uintptr_t base, size_t size, double_block_t *block);
double_region_t *double_import(double_block_t *block, size_t offset, size_t size);
void double_free(double_region_t *region);
void double_forget_memory(void);

double_region_t *double_regions(void);
double_region_t *double_find(uintptr_t address);

/* Where the CPU finds an address's bytes; `*length` shrinks to what is contiguous there. */
char *double_translate(uintptr_t address, size_t *length);

/* Copies. They move no byte until they have been polled several times. */

typedef enum {
    DOUBLE_PENDING,
    DOUBLE_DONE,
    DOUBLE_FAILED
} double_outcome_t;

void double_copy_now(uintptr_t to, uintptr_t from, size_t length);

/* Copies of one stream finish in order; with a NULL stream, in any order. */
uint64_t double_copy_submit(uintptr_t to, uintptr_t from, size_t length, const void *stream);
double_outcome_t double_copy_poll(uint64_t copy);
double_outcome_t double_copies_poll(uint64_t first, uint64_t last); /* Of those ids, all together */
bool double_copy_is_pending(uint64_t copy);
void double_copy_wait(uint64_t copy);
void double_copy_wait_all(void);
void double_require_idle(const double_region_t *region);
void double_forget_copies(void);

#endif

/* Device memory: addresses that fault, over memfds that other processes can really open. */
#include "double.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* One half for this process's allocations and one for imports, so the two never coincide. */
#define HALF_ARENA ((size_t)128 << 30)
#define PRIVATE_RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* Follows a block's bytes in its file. */
typedef struct {
    char vendor[8];
    uint64_t serial;
    int64_t device;
} trailer_t;

typedef struct span {
    struct span *next;
    uintptr_t base;
    size_t size;
} span_t;

static const char *const live_names[] = {"live.allocations", "live.imports", "live.mappings",
                                         "live.allocations", "live.pins",    "live.pins"};

static uintptr_t arena;
static span_t *spans; /* By address */
static double_region_t *regions;
static uint64_t last_id;

static size_t round_up(size_t size, size_t step)
{
    return (size + step - 1) / step * step;
}

static void *zeroed(size_t size)
{
    void *memory = calloc(1, size);

    double_require(memory != NULL, "out of host memory");
    return memory;
}

static double_block_t *adopt_block(int descriptor, size_t size, const trailer_t *trailer)
{
    double_block_t *block = zeroed(sizeof(*block));

    block->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    double_require(block->bytes != MAP_FAILED, "cannot map a block");
    block->descriptor = descriptor;
    block->size = size;
    block->device = (int)trailer->device;
    block->serial = trailer->serial;
    block->references = 1;
    return block;
}

static void name_block(char *name, size_t size, pid_t pid, uintptr_t address)
{
    snprintf(name, size, "gpu-double-%s-%d-%lx.", double_vendor, (int)pid, (unsigned long)address);
}

double_block_t *double_block_create(size_t size, int device, uintptr_t name)
{
    char text[64];
    name_block(text, sizeof(text), getpid(), name);
    int descriptor = memfd_create(text, MFD_CLOEXEC);
    if (descriptor < 0)
        return NULL;

    trailer_t trailer = {.serial = ++last_id, .device = device};
    snprintf(trailer.vendor, sizeof(trailer.vendor), "%s", double_vendor);
    double_require(pwrite(descriptor, &trailer, sizeof(trailer), (off_t)size) == sizeof(trailer),
                   "cannot size a block");
    double_block_t *block = adopt_block(descriptor, size, &trailer);
    block->name = name;
    return block;
}

void double_block_release(double_block_t *block)
{
    if (--block->references == 0) {
        munmap(block->bytes, block->size);
        if (block->descriptor >= 0)
            close(block->descriptor);
        free(block);
    }
}

double_block_t *double_block_from_descriptor(int descriptor)
{
    struct stat file;
    trailer_t trailer;
    if (fstat(descriptor, &file) != 0 || file.st_size <= (off_t)sizeof(trailer))
        return NULL;

    size_t size = (size_t)file.st_size - sizeof(trailer);
    if (pread(descriptor, &trailer, sizeof(trailer), (off_t)size) != sizeof(trailer) ||
        strncmp(trailer.vendor, double_vendor, sizeof(trailer.vendor)) != 0)
        return NULL;

    /* The mapping alone keeps the memory, also after its owner frees it. */
    double_block_t *block = adopt_block(descriptor, size, &trailer);
    block->descriptor = -1;
    block->is_imported = true;
    return block;
}

double_block_t *double_block_from_process(pid_t pid, uintptr_t address)
{
    char path[64];
    char name[64];
    snprintf(path, sizeof(path), "/proc/%d/fd", (int)pid);
    name_block(name, sizeof(name), pid, address);
    DIR *directory = opendir(path);
    if (directory == NULL)
        return NULL;

    /* A freed block lingers while someone holds its dma-buf, so the newest is the one meant. */
    double_block_t *newest = NULL;
    for (struct dirent *entry = readdir(directory); entry != NULL; entry = readdir(directory)) {
        char target[128] = "";
        if (readlinkat(dirfd(directory), entry->d_name, target, sizeof(target) - 1) < 0 ||
            strstr(target, name) == NULL)
            continue;
        int descriptor = openat(dirfd(directory), entry->d_name, O_RDWR | O_CLOEXEC);
        if (descriptor < 0)
            continue;
        double_block_t *block = double_block_from_descriptor(descriptor);
        close(descriptor);
        if (block != NULL && (newest == NULL || block->serial > newest->serial)) {
            double_block_t *older = newest;
            newest = block;
            block = older;
        }
        if (block != NULL)
            double_block_release(block);
    }
    closedir(directory);
    return newest;
}

int double_block_export(const double_block_t *block, size_t position)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", block->descriptor);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);

    if (descriptor >= 0)
        lseek(descriptor, (off_t)position, SEEK_SET);
    return descriptor;
}

static bool is_in_arena(uintptr_t address)
{
    return arena != 0 && address - arena < 2 * HALF_ARENA;
}

uintptr_t double_reserve(size_t size, bool is_for_import)
{
    if (arena == 0) {
        void *start =
            mmap(NULL, 2 * HALF_ARENA + DOUBLE_BLOCK_SIZE, PROT_NONE, PRIVATE_RESERVED, -1, 0);
        double_require(start != MAP_FAILED, "cannot reserve addresses");
        arena = round_up((uintptr_t)start, DOUBLE_BLOCK_SIZE);
    }
    if (size > HALF_ARENA)
        return 0;

    /* First fit, so that a freed address is the next to be used. */
    size = round_up(size, DOUBLE_BLOCK_SIZE);
    uintptr_t base = arena + (is_for_import ? HALF_ARENA : 0);
    uintptr_t end = base + HALF_ARENA;
    span_t **link = &spans;
    for (; *link != NULL && (*link)->base < base + size; link = &(*link)->next) {
        uintptr_t after = (*link)->base + (*link)->size;
        base = after > base ? after : base;
    }
    if (base + size > end)
        return 0;

    span_t *span = zeroed(sizeof(*span));
    *span = (span_t){*link, base, size};
    *link = span;
    return base;
}

void double_unreserve(uintptr_t base)
{
    span_t **link = &spans;
    while (*link != NULL && (*link)->base != base)
        link = &(*link)->next;

    span_t *span = *link;
    if (span != NULL) {
        void *closed =
            mmap((void *)base, span->size, PROT_NONE, PRIVATE_RESERVED | MAP_FIXED, -1, 0);
        double_require(closed != MAP_FAILED, "cannot close addresses");
        *link = span->next;
        free(span);
    }
}

bool double_find_reservation(uintptr_t address, uintptr_t *base, size_t *size)
{
    for (const span_t *span = spans; span != NULL; span = span->next) {
        if (address - span->base < span->size) {
            *base = span->base;
            *size = span->size;
            return true;
        }
    }
    return false;
}

double_region_t *double_add_region(double_kind_t kind, uintptr_t base, size_t size, char *bytes)
{
    double_region_t *region = zeroed(sizeof(*region));

    region->next = regions;
    region->kind = kind;
    region->base = base;
    region->size = size;
    region->bytes = bytes;
    region->id = ++last_id;
    region->references = 1;
    region->descriptor = -1;
    regions = region;
    double_add(live_names[kind], 1);
    return region;
}

double_region_t *double_map(double_kind_t kind, uintptr_t base, double_block_t *block,
                            size_t offset, size_t size)
{
    double_region_t *region = double_add_region(kind, base, size, block->bytes + offset);

    region->block = block;
    region->offset = offset;
    region->device = block->device;
    block->references++;
    double_add("imported_bytes", block->is_imported ? (long)size : 0);
    return region;
}

void double_free_reservation(uintptr_t base, size_t size)
{
    uintptr_t start;
    size_t reserved;

    double_require(double_find_reservation(base, &start, &reserved) && start == base &&
                       reserved == size,
                   "0x%lx is not a whole reservation", (unsigned long)base);
    for (const double_region_t *region = regions; region != NULL; region = region->next)
        double_require(region->base - base >= size, "a reservation was freed under a mapping");
    double_unreserve(base);
    double_add("live.reservations", -1);
}

double_region_t *double_map_chunk(uintptr_t base, size_t size, double_block_t *block)
{
    uintptr_t start;
    size_t reserved;

    return size == block->size && double_find(base) == NULL &&
                   double_find_reservation(base, &start, &reserved) &&
                   base + size <= start + reserved
               ? double_map(DOUBLE_MAPPED, base, block, 0, size)
               : NULL;
}

double_region_t *double_import(double_block_t *block, size_t offset, size_t size)
{
    uintptr_t base = offset + size <= block->size ? double_reserve(block->size, true) : 0;

    return base == 0 ? NULL : double_map(DOUBLE_IMPORT, base + offset, block, offset, size);
}

static bool is_shared_piece(const double_region_t *region, int device)
{
    return region->kind == DOUBLE_DEVICE && region->device == device && region->notes[1] != 0;
}

/* The lowest offset in the block with room, or its size. */
static size_t find_room(const double_block_t *block, size_t size, size_t granule)
{
    size_t offset = 0;

    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (const double_region_t *piece = regions; piece != NULL; piece = piece->next) {
            if (piece->block == block && piece->offset < offset + size &&
                offset < piece->offset + piece->size) {
                offset = round_up(piece->offset + piece->size, granule);
                has_moved = true;
            }
        }
    }
    return offset + size <= block->size ? offset : block->size;
}

/* For device memory, notes[1] says that the block is shared. */
double_region_t *double_allocate_device(size_t size, int device, size_t granule)
{
    bool is_shared = granule != 0 && size <= DOUBLE_BLOCK_SIZE / 2;
    for (double_region_t *piece = regions; is_shared && piece != NULL; piece = piece->next) {
        size_t offset = is_shared_piece(piece, device) ? find_room(piece->block, size, granule)
                                                       : DOUBLE_BLOCK_SIZE;
        if (offset < DOUBLE_BLOCK_SIZE) {
            double_region_t *region = double_map(
                DOUBLE_DEVICE, piece->base - piece->offset + offset, piece->block, offset, size);
            region->notes[1] = 1;
            return region;
        }
    }

    uintptr_t base = double_reserve(size, false);
    double_block_t *block =
        base == 0 ? NULL : double_block_create(round_up(size, DOUBLE_BLOCK_SIZE), device, base);
    if (block == NULL) {
        double_unreserve(base);
        return NULL;
    }
    if (double_mode("large_bar")) {
        void *window = mmap((void *)base, block->size, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_FIXED, block->descriptor, 0);
        double_require(window != MAP_FAILED, "cannot open device memory to the CPU");
    }

    double_region_t *region = double_map(DOUBLE_DEVICE, base, block, 0, size);
    region->notes[1] = is_shared;
    block->references--;
    return region;
}

double_region_t *double_allocate_host(double_kind_t kind, size_t size)
{
    char *bytes = size > HALF_ARENA
                      ? MAP_FAILED
                      : mmap(NULL, size, PROT_READ | PROT_WRITE, PRIVATE_RESERVED, -1, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    double_add("pinned_bytes", kind == DOUBLE_PINNED ? (long)size : 0);
    return double_add_region(kind, (uintptr_t)bytes, size, bytes);
}

void double_free(double_region_t *region)
{
    double_require_idle(region);

    double_region_t **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;

    if (region->block != NULL) {
        if (region->kind != DOUBLE_MAPPED && region->block->references == 1)
            double_unreserve(region->base - region->offset);
        double_add("imported_bytes", region->block->is_imported ? -(long)region->size : 0);
        double_block_release(region->block);
    } else if (region->kind != DOUBLE_REGISTERED) {
        double_add("pinned_bytes", region->kind == DOUBLE_PINNED ? -(long)region->size : 0);
        munmap(region->bytes, region->size);
    }
    double_add(live_names[region->kind], -1);
    free(region);
}

void double_forget_memory(void)
{
    double_forget_copies();
    while (regions != NULL)
        double_free(regions);
}

double_region_t *double_regions(void)
{
    return regions;
}

double_region_t *double_find(uintptr_t address)
{
    double_region_t *region = regions;

    while (region != NULL && address - region->base >= region->size)
        region = region->next;
    return region;
}

char *double_translate(uintptr_t address, size_t *length)
{
    const double_region_t *region = double_find(address);
    if (region == NULL) {
        double_require(!is_in_arena(address), "a copy touches 0x%lx, which is not allocated",
                       (unsigned long)address);
        return (char *)address;
    }

    size_t left = region->base + region->size - address;
    if (*length > left) {
        /* Only mapped segments join up. */
        double_require(region->kind == DOUBLE_MAPPED, "a copy overruns an allocation by %zu bytes",
                       *length - left);
        *length = left;
    }
    return region->bytes + (address - region->base);
}

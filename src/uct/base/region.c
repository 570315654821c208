#include <uct/base/base.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Sends from this many allocations are read in place; from others they go as from any memory. */
#define SEARCHED_ALLOCATIONS 64

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int heap_fd = -1;
static _Atomic(uct_region_t *) own_table;
static uint64_t heap_size; /* offsets are never reused, so a stale mapping shows no new data */
static uint32_t slots_used;
static uint32_t first_free = UCT_MAX_REGIONS; /* free slots are chained through their length */
static _Atomic uint64_t searched[SEARCHED_ALLOCATIONS];
static atomic_uint searched_count;

/* Growing a file past the limit would kill the process with SIGXFSZ. */
static int grow_file(int fd, uint64_t size)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
        errno = EFBIG;
        return -1;
    }
    return ftruncate(fd, (off_t)size);
}

int uct_memfd_create(const char *name, size_t size)
{
    int fd = ucs_fd_keep(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

    if (fd >= 0 && (grow_file(fd, size) != 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0))
        ucs_fd_close(&fd);
    return fd;
}

void *uct_memfd_map(int fd, uint64_t offset, size_t length, int protection)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat info;

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &info) != 0 ||
        !ucs_range_contains(0, (uint64_t)info.st_size, offset, length)) {
        errno = EINVAL;
        return NULL;
    }

    void *address = mmap(NULL, length, protection, MAP_SHARED, fd, (off_t)offset);
    if (address == MAP_FAILED)
        return NULL;
    madvise(address, length, MADV_DONTFORK);
    return address;
}

/* The heap then stays: views and lookups use its table without a lock. */
static ucs_status_t open_heap(void)
{
    heap_size = UCT_REGION_TABLE_SIZE;
    heap_fd = uct_memfd_create("laneway-heap", heap_size);
    if (heap_fd >= 0)
        own_table = uct_memfd_map(heap_fd, 0, heap_size, PROT_READ | PROT_WRITE);
    if (own_table != NULL)
        return UCS_OK;
    ucs_fd_close(&heap_fd);
    return ucs_report_errno("create the table of mapped memory");
}

int uct_region_heap_fd(void)
{
    return heap_fd;
}

static ucs_status_t allocate(uct_region_t *region, uct_placement_t placement)
{
    size_t length = ucs_round_up(region->length, ucs_page_size());
    int flags = MAP_SHARED | (placement == UCT_PLACE_FIXED ? MAP_FIXED : 0);
    void *address = MAP_FAILED;

    /* A private mapping asks the kernel whether it would promise this much; a file does not. */
    void *trial = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial != MAP_FAILED && munmap(trial, length) == 0 &&
        grow_file(heap_fd, heap_size + length) == 0)
        address = mmap((void *)region->address, length, PROT_READ | PROT_WRITE, flags, heap_fd,
                       (off_t)heap_size);
    if (address == MAP_FAILED) {
        int error = length < region->length ? ENOMEM : errno;
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot allocate %zu bytes: %s", (size_t)region->length,
                ucs_errno_text(error));
        return ucs_errno_status(error);
    }
    madvise(address, length, MADV_HUGEPAGE);
    region->address = (uintptr_t)address;
    region->heap_offset = heap_size;
    heap_size += length;
    return UCS_OK;
}

static void make_searchable(uint64_t id)
{
    for (unsigned i = 0; i < SEARCHED_ALLOCATIONS; i++) {
        if (searched[i] == 0) {
            searched[i] = id;
            searched_count = (unsigned)ucs_size_max(searched_count, i + 1);
            return;
        }
    }
}

/* Readers check the id before and after the other fields, which release stores keep behind it. */
static void publish(uct_region_t *region)
{
    uint32_t slot = first_free < UCT_MAX_REGIONS ? first_free : slots_used++;
    uct_region_t *entry = &own_table[slot];

    if (slot == first_free)
        first_free = (uint32_t)entry->length;
    region->id = ((ucs_random_id() | UCT_MAX_REGIONS) & ~(uint64_t)(UCT_MAX_REGIONS - 1)) | slot;
    __atomic_store_n(&entry->address, region->address, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->length, region->length, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->heap_offset, region->heap_offset, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->access, region->access, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->memory_type, region->memory_type, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->id, region->id, __ATOMIC_RELEASE);
    if (region->heap_offset != 0 && (region->access & UCT_ACCESS_READ))
        make_searchable(region->id);
}

ucs_status_t uct_region_create(uct_region_t *region, uct_placement_t placement)
{
    pthread_mutex_lock(&lock);
    ucs_status_t status = own_table == NULL ? open_heap() : UCS_OK;

    if (first_free == UCT_MAX_REGIONS && slots_used == UCT_MAX_REGIONS) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "a process can map at most %u regions; unmap some first",
                UCT_MAX_REGIONS);
        status = UCS_ERR_EXCEEDS_LIMIT;
    }
    region->heap_offset = 0;
    if (status == UCS_OK && placement != UCT_PLACE_GIVEN)
        status = allocate(region, placement);
    if (status == UCS_OK)
        publish(region);
    pthread_mutex_unlock(&lock);
    return status;
}

void uct_region_destroy(const uct_region_t *region)
{
    uint32_t slot = region->id % UCT_MAX_REGIONS;
    uct_region_t current;

    /* A forked child must leave its parent's regions alone. */
    if (!uct_region_find(region->id, &current))
        return;

    pthread_mutex_lock(&lock);
    __atomic_store_n(&own_table[slot].id, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&own_table[slot].length, first_free, __ATOMIC_RELEASE);
    first_free = slot;
    for (unsigned i = 0; i < searched_count; i++) {
        if (searched[i] == region->id)
            searched[i] = 0;
    }
    while (searched_count > 0 && searched[searched_count - 1] == 0)
        searched_count--;
    pthread_mutex_unlock(&lock);

    if (region->heap_offset != 0) {
        size_t length = ucs_round_up(region->length, ucs_page_size());
        munmap((void *)region->address, length);
        /* Frees the pages even where peers still map them. */
        fallocate(heap_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)region->heap_offset,
                  (off_t)length);
    }
}

bool uct_region_table_find(const uct_region_t *table, uint64_t id, uct_region_t *region)
{
    const uct_region_t *entry = &table[id % UCT_MAX_REGIONS];

    if (id == 0 || __atomic_load_n(&entry->id, __ATOMIC_ACQUIRE) != id)
        return false;
    region->id = id;
    region->address = __atomic_load_n(&entry->address, __ATOMIC_ACQUIRE);
    region->length = __atomic_load_n(&entry->length, __ATOMIC_ACQUIRE);
    region->heap_offset = __atomic_load_n(&entry->heap_offset, __ATOMIC_ACQUIRE);
    region->access = __atomic_load_n(&entry->access, __ATOMIC_ACQUIRE);
    region->memory_type = __atomic_load_n(&entry->memory_type, __ATOMIC_ACQUIRE);
    return __atomic_load_n(&entry->id, __ATOMIC_RELAXED) == id;
}

bool uct_region_find(uint64_t id, uct_region_t *region)
{
    const uct_region_t *table = atomic_load_explicit(&own_table, memory_order_acquire);

    return table != NULL && uct_region_table_find(table, id, region);
}

uint64_t uct_region_holding(const void *address, size_t length)
{
    for (unsigned i = 0; i < searched_count; i++) {
        uct_region_t region;
        if (uct_region_find(searched[i], &region) &&
            ucs_range_contains(region.address, region.length, (uintptr_t)address, length))
            return region.id;
    }
    return 0;
}

static void free_view(uct_view_t *view)
{
    free(view);
}

ucs_status_t uct_region_view(uint64_t id, uct_view_t **view)
{
    uct_region_t region;

    if (!uct_region_find(id, &region))
        return UCS_ERR_INVALID_ADDR;
    if (region.memory_type != UCS_MEMORY_TYPE_HOST)
        return UCS_ERR_UNSUPPORTED;
    *view = malloc(sizeof(**view));
    if (*view == NULL)
        return UCS_ERR_NO_MEMORY;
    **view = (uct_view_t){.region = region,
                          .base = (void *)region.address,
                          .live = uct_region_table_live(own_table, id),
                          .release = free_view};
    return UCS_OK;
}

static void start_afresh_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    heap_fd = -1;
    own_table = NULL;
    slots_used = 0;
    first_free = UCT_MAX_REGIONS;
    for (; searched_count > 0; searched_count--)
        searched[searched_count - 1] = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

/*
 * Attaching a local peer's regions. The peer's heap holds its table of regions, and the memory
 * that the library allocated for it.
 *
 * The heap is opened through /proc, which needs nothing from the peer, so it works at once on one
 * that is stopped. Where /proc does not show the peer, as across PID namespaces, its async thread
 * is asked for the descriptor, once. Reads and writes do not wait for that answer. Attaching does,
 * briefly, since ucp_rkey_ptr has no way to say "later".
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ANSWER_PATIENCE_NS (500 * UCS_NS_PER_MS)
#define IMPORT_PATIENCE_NS (2 * UCS_NS_PER_S) /* longer, since an import has no other way */
#define MAX_IDLE_MAPPINGS 64

/* Names a region to a process that may have no link to its owner. */
typedef struct {
    uint64_t host;
    uint64_t process;
    shm_key_t where;
} export_key_t;

typedef struct {
    uct_mapping_t base;
    shm_process_t *process; /* held while the mapping has users */
    unsigned users;
    ucs_list_t in_idle;
} shm_mapping_t;

/* ---- Getting the heap. All of this needs the async lock. ---- */

void shm_heap_control_handler(shm_process_t *process, const shm_control_t *control,
                              int fds[UCS_UNIX_MAX_FDS])
{
    shm_peer_heap_t *heap = &process->heap;
    uct_region_t region;

    if (control->kind == SHM_ASK_HEAP) {
        int fd = uct_region_find(control->subject, &region) ? uct_heap_fd() : -1;

        shm_process_post(
            process, &(shm_outgoing_t){.control = {.kind = SHM_HEAP, .subject = control->subject},
                                       .fds = {fd},
                                       .fd_count = fd >= 0});
        return;
    }
    if (fds[0] < 0) {
        heap->refused_region = control->subject;
    } else if (heap->fd < 0) {
        heap->fd = fds[0];
        fds[0] = -1;
    }
    heap->asked_ns = 0;
    shm_links_notify(process, UCS_OK);
}

/* The name is checked first, since the path may be anything where /proc is another namespace's. */
static int open_through_proc(const shm_process_t *process, int their_fd)
{
    static const char expected[] = "/memfd:" UCT_HEAP_NAME " ";
    char target[sizeof(expected)] = "";
    char path[48];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", (int)process->pid, their_fd);
    if (readlink(path, target, sizeof(target) - 1) < 0 || strcmp(target, expected) != 0) {
        errno = ENOENT;
        return -1;
    }
    return ucs_fd_keep(open(path, O_RDWR | O_CLOEXEC | O_NOCTTY));
}

/* A heap is the peer's if it holds a region of the peer's, whose id is random. */
static ucs_status_t map_table(shm_peer_heap_t *heap, int fd, uint64_t id)
{
    uct_region_t region;
    struct stat file;

    if (fstat(fd, &file) != 0)
        return UCS_ERR_UNSUPPORTED;
    if (heap->table != NULL)
        return file.st_ino == heap->inode ? UCS_OK : UCS_ERR_UNSUPPORTED;

    uct_region_t *table = uct_memfd_map(fd, UCT_REGION_TABLE_SIZE, PROT_READ);
    if (table == NULL)
        return UCS_ERR_UNSUPPORTED;
    if (!uct_region_table_find(table, id, &region)) {
        munmap(table, UCT_REGION_TABLE_SIZE);
        return UCS_ERR_INVALID_ADDR;
    }
    heap->inode = file.st_ino;
    heap->table = table;
    return UCS_OK;
}

/*
 * Gives a descriptor for return_heap, with the table mapped. To keep it would cost one for each
 * peer. UCS_ERR_NO_RESOURCE while the peer's answer is awaited, which will wake the links' workers.
 */
static ucs_status_t borrow_heap(shm_process_t *process, const shm_key_t *where, int *fd)
{
    shm_peer_heap_t *heap = &process->heap;

    *fd = -1;
    if (where->heap_fd < 0 || process->dead)
        return UCS_ERR_UNSUPPORTED;
    *fd = heap->fd >= 0 ? heap->fd : open_through_proc(process, where->heap_fd);
    if (*fd >= 0)
        return map_table(heap, *fd, where->region);
    if (errno == EMFILE || errno == ENFILE)
        return UCS_ERR_UNSUPPORTED;
    if (heap->refused_region == where->region)
        return UCS_ERR_INVALID_ADDR;
    if (heap->asked_ns == 0) {
        heap->asked_ns = ucs_now_ns();
        shm_process_post(process, &(shm_outgoing_t){
                                      .control = {.kind = SHM_ASK_HEAP, .subject = where->region}});
    }
    return UCS_ERR_NO_RESOURCE;
}

static void return_heap(const shm_process_t *process, int fd)
{
    if (fd != process->heap.fd)
        ucs_fd_close(&fd);
}

/* ---- Mappings ---- */

/* For an idle one. */
static void destroy_mapping(shm_mapping_t *mapping)
{
    shm_peer_heap_t *heap = &mapping->process->heap;
    const uct_region_t *region = &mapping->base.region;

    ucs_list_remove(&mapping->in_idle);
    heap->idle_count--;
    ucs_map_remove(&heap->mappings, 0, region->id);
    if (mapping->base.base != NULL)
        uct_heap_unmap(&heap->windows, region->heap_offset, region->length, mapping->base.base);
    free(mapping);
}

void shm_peer_heap_cleanup(shm_process_t *process)
{
    shm_peer_heap_t *heap = &process->heap;

    ucs_list_for_each_safe (mapping, &heap->idle, shm_mapping_t, in_idle)
        destroy_mapping(mapping);
    ucs_map_clear(&heap->mappings);
    ucs_map_clear(&heap->windows);
    ucs_fd_close(&heap->fd);
    if (heap->table != NULL)
        munmap((void *)heap->table, UCT_REGION_TABLE_SIZE);
}

/* Idle mappings are kept, since some clients unpack a key again for every operation. */
static void release_mapping(uct_mapping_t *base)
{
    shm_mapping_t *mapping = (shm_mapping_t *)base;
    shm_process_t *process = mapping->process;
    shm_peer_heap_t *heap = &process->heap;

    ucs_async_lock();
    if (--mapping->users == 0) {
        ucs_list_append(&heap->idle, &mapping->in_idle);
        heap->idle_count++;
        ucs_list_for_each_safe (idle, &heap->idle, shm_mapping_t, in_idle) {
            if (heap->idle_count > MAX_IDLE_MAPPINGS || !uct_mapping_is_live(&idle->base))
                destroy_mapping(idle);
        }
        shm_process_release(process);
    }
    ucs_async_unlock();
}

static ucs_status_t copy_unmapped(uct_mapping_t *mapping, size_t offset, void *local, size_t length,
                                  bool write)
{
    ucs_status_t status = shm_cma_copy(((shm_mapping_t *)mapping)->process,
                                       mapping->region.address + offset, local, length, write);

    if (status == UCS_OK)
        ucs_count_shared(UCS_COUNTER_CMA_BYTES, length);
    return status;
}

/* The new mapping is idle. */
static shm_mapping_t *create_mapping(shm_process_t *process, int fd, const uct_region_t *region)
{
    shm_peer_heap_t *heap = &process->heap;
    shm_mapping_t *mapping = malloc(sizeof(*mapping));

    if (mapping == NULL)
        return NULL;
    *mapping = (shm_mapping_t){.base = {.region = *region,
                                        .live = uct_region_table_live(heap->table, region->id),
                                        .copy = copy_unmapped,
                                        .release = release_mapping},
                               .process = process};
    if (region->heap_offset != 0 && uct_memfd_covers(fd, region->heap_offset, region->length))
        mapping->base.base = uct_heap_map(&heap->windows, fd, region->heap_offset, region->length);
    ucs_list_append(&heap->idle, &mapping->in_idle);
    heap->idle_count++;
    if ((region->heap_offset == 0 || mapping->base.base != NULL) &&
        ucs_map_put(&heap->mappings, 0, region->id, mapping))
        return mapping;
    destroy_mapping(mapping);
    return NULL;
}

/* Needs the async lock. Does not wait: see borrow_heap. */
static ucs_status_t try_to_attach(shm_process_t *process, const shm_key_t *where,
                                  uct_mapping_t **result)
{
    shm_peer_heap_t *heap = &process->heap;
    shm_mapping_t *mapping = ucs_map_get(&heap->mappings, 0, where->region);
    uct_region_t region;

    if (heap->table != NULL && !uct_region_table_find(heap->table, where->region, &region))
        return UCS_ERR_INVALID_ADDR;
    if (mapping == NULL) {
        int fd;
        ucs_status_t status = borrow_heap(process, where, &fd);

        if (status == UCS_OK && uct_region_table_find(heap->table, where->region, &region))
            mapping = create_mapping(process, fd, &region);
        return_heap(process, fd);
        if (mapping == NULL)
            return status != UCS_OK ? status : UCS_ERR_UNSUPPORTED;
    }
    if (mapping->users++ == 0) {
        ucs_list_remove(&mapping->in_idle);
        heap->idle_count--;
        process->holders++;
    }
    *result = &mapping->base;
    return UCS_OK;
}

/* Needs the async lock. A peer that has let its time pass is not waited for again. */
static ucs_status_t attach(shm_process_t *process, const shm_key_t *where, uint64_t patience_ns,
                           uct_mapping_t **mapping)
{
    ucs_status_t status;

    while ((status = try_to_attach(process, where, mapping)) == UCS_ERR_NO_RESOURCE) {
        uint64_t deadline_ns = process->heap.asked_ns + patience_ns;

        if (ucs_now_ns() >= deadline_ns)
            return UCS_ERR_TIMED_OUT;
        ucs_async_wait(deadline_ns);
    }
    return status;
}

ucs_status_t shm_attach(uct_link_t *link, const uct_key_t *key, uct_mapping_t **mapping)
{
    shm_key_t where;

    if (!uct_link_has_feature(link, UCS_WIRE_ATTACH))
        return UCS_ERR_UNSUPPORTED;
    if (!uct_key_unpack(key, &where, sizeof(where)))
        return UCS_ERR_INVALID_PARAM;
    ucs_async_lock();
    ucs_status_t status =
        attach(((shm_link_t *)link)->process, &where, ANSWER_PATIENCE_NS, mapping);
    ucs_async_unlock();
    return status;
}

ucs_status_t shm_cached_mapping(shm_link_t *link, const shm_key_t *where,
                                const uct_mapping_t **result)
{
    uct_mapping_t **cached = &link->mappings[where->region % SHM_CACHED_MAPPINGS];
    ucs_status_t status = UCS_OK;

    if (*cached == NULL || (*cached)->region.id != where->region) {
        if (*cached != NULL)
            release_mapping(*cached);
        *cached = NULL;
        ucs_async_lock();
        status = try_to_attach(link->process, where, cached);
        ucs_async_unlock();
    }
    *result = *cached;
    return status;
}

void shm_release_mappings(shm_link_t *link)
{
    for (int i = 0; i < SHM_CACHED_MAPPINGS; i++) {
        if (link->mappings[i] != NULL)
            release_mapping(link->mappings[i]);
    }
}

/* ---- Exported memory handles ---- */

/* Needs the async lock. A context may export or import without having a worker. */
static ucs_status_t hold_service(shm_transport_t *transport)
{
    ucs_status_t status =
        transport->holds_service
            ? UCS_OK
            : shm_service_hold(transport->base.settings->shm_dir, &transport->address);

    transport->holds_service = status == UCS_OK;
    return status;
}

ucs_status_t shm_export_region(uct_transport_t *base, const uct_region_t *region, uct_key_t *key)
{
    shm_transport_t *transport = (shm_transport_t *)base;

    ucs_async_lock();
    ucs_status_t status = hold_service(transport);
    export_key_t exported = {
        ucs_host_id(), transport->address.process, {region->address, region->id, 0, uct_heap_fd()}};
    ucs_async_unlock();
    return status == UCS_OK ? uct_key_pack(&exported, sizeof(exported), key) : status;
}

ucs_status_t shm_import_region(uct_transport_t *base, const uct_key_t *key, uct_mapping_t **mapping)
{
    char why[UCT_MAX_WHY] = "it is on another host";
    export_key_t exported;
    shm_process_t *process;

    if (!uct_key_unpack(key, &exported, sizeof(exported)))
        return UCS_ERR_INVALID_PARAM;
    if (uct_region_attach(exported.where.region, mapping) == UCS_OK)
        return UCS_OK;

    ucs_async_lock();
    ucs_status_t status = exported.host == ucs_host_id() ? hold_service((shm_transport_t *)base)
                                                         : UCS_ERR_UNREACHABLE;
    if (status == UCS_OK)
        status = shm_process_get(exported.process, base->settings->shm_dir, &process, why);
    if (status == UCS_OK) {
        status = attach(process, &exported.where, IMPORT_PATIENCE_NS, mapping);
        shm_process_release(process);
    } else if (status == UCS_ERR_UNREACHABLE) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot reach the exporter of a memory handle: %s", why);
    }
    ucs_async_unlock();
    return status;
}

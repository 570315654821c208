/* Asynchronous copies: an immediate command list for each direction, and an event for each copy. */
#include "ze_md.h"

#include <stdlib.h>
#include <string.h>

#define DIRECTIONS (UCT_MD_INSIDE_DEVICE + 1)
#define EVENTS_PER_POOL 32
#define MAX_ENGINE_GROUPS 16

typedef struct event {
    struct event *next;
    ze_event_handle_t handle;
    ze_result_t failure; /* of starting a batch, some of which runs all the same */
} event_t;

typedef struct pool {
    struct pool *next;
    ze_event_pool_handle_t handle;
    uint32_t used;
    event_t events[EVENTS_PER_POOL];
} pool_t;

typedef struct {
    uct_ze_device_t *device;
    ze_command_list_handle_t lists[DIRECTIONS];
    pool_t *pools; /* Only the first has room */
    event_t *spare_events;

    /* Intel's extension for pinning, once it has been found. */
    void *own_driver;
    ze_result_t (*import_pointer)(void *driver, void *address, size_t length);
    ze_result_t (*release_pointer)(void *driver, void *address);
} queue_t;

ucs_status_t uct_ze_queue_create(const uct_md_memory_t *memory, void **queue_p)
{
    queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
    queue->device = &uct_ze_state.devices[memory->device];
    *queue_p = queue;
    return UCS_OK;
}

void uct_ze_queue_destroy(void *opaque)
{
    queue_t *queue = opaque;

    for (int direction = 0; direction < DIRECTIONS; direction++)
        if (queue->lists[direction] != NULL)
            uct_ze.zeCommandListDestroy(queue->lists[direction]);
    while (queue->pools != NULL) {
        pool_t *pool = queue->pools;
        queue->pools = pool->next;
        for (uint32_t index = 0; index < pool->used; index++)
            uct_ze.zeEventDestroy(pool->events[index].handle);
        uct_ze.zeEventPoolDestroy(pool->handle);
        free(pool);
    }
    free(queue);
}

ucs_status_t uct_ze_staging_allocate(void *opaque, uct_md_staging_t *staging)
{
    const queue_t *queue = opaque;
    ze_host_mem_alloc_desc_t description = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ucs_status_t status = UCT_ZE_CALL(zeMemAllocHost, queue->device->context, &description,
                                      staging->length, 4096, &staging->host);

    staging->device = staging->host;
    return status;
}

void uct_ze_staging_release(void *opaque, const uct_md_staging_t *staging)
{
    uct_ze.zeMemFree(((const queue_t *)opaque)->device->context, staging->host);
}

static bool find_extension(const queue_t *queue, const char *name, void *function)
{
    void *address = NULL;

    if (uct_ze.zeDriverGetExtensionFunctionAddress == NULL ||
        uct_ze.zeDriverGetExtensionFunctionAddress(queue->device->driver, name, &address) !=
            ZE_RESULT_SUCCESS ||
        address == NULL)
        return false;
    memcpy(function, &address, sizeof(address));
    return true;
}

ucs_status_t uct_ze_pin(void *opaque, uct_md_staging_t *staging)
{
    queue_t *queue = opaque;

    /* An extension is called past the loader, so it needs the handle that the loader may wrap. */
    if (!find_extension(queue, "zexDriverImportExternalPointer", &queue->import_pointer) ||
        !find_extension(queue, "zexDriverReleaseImportedPointer", &queue->release_pointer) ||
        uct_ze.zelLoaderTranslateHandle == NULL ||
        uct_ze.zelLoaderTranslateHandle(ZEL_HANDLE_DRIVER, queue->device->driver,
                                        &queue->own_driver) != ZE_RESULT_SUCCESS)
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "zexDriverImportExternalPointer is not offered, so shared memory cannot "
                           "be pinned; use a newer Level Zero loader and Intel compute runtime");
    staging->device = staging->host;
    return uct_ze_check(queue->import_pointer(queue->own_driver, staging->host, staging->length),
                        "zexDriverImportExternalPointer");
}

void uct_ze_unpin(void *opaque, const uct_md_staging_t *staging)
{
    const queue_t *queue = opaque;

    queue->release_pointer(queue->own_driver, staging->host);
}

/* A copy engine leaves the application's kernels alone. Without one, any engine that copies. */
static uint32_t choose_engine_group(ze_device_handle_t device)
{
    ze_command_queue_group_properties_t groups[MAX_ENGINE_GROUPS];
    uint32_t count = 0;

    uct_ze.zeDeviceGetCommandQueueGroupProperties(device, &count, NULL);
    count = count < MAX_ENGINE_GROUPS ? count : MAX_ENGINE_GROUPS;
    for (uint32_t group = 0; group < count; group++) {
        groups[group] = (ze_command_queue_group_properties_t){
            .stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES};
    }
    if (count == 0 ||
        uct_ze.zeDeviceGetCommandQueueGroupProperties(device, &count, groups) != ZE_RESULT_SUCCESS)
        return 0;

    uint32_t chosen = 0;
    for (uint32_t group = 0; group < count; group++) {
        if (groups[group].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY) {
            chosen = group;
            if (!(groups[group].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE))
                break;
        }
    }
    return chosen;
}

static ucs_status_t add_list(queue_t *queue, uct_md_direction_t direction)
{
    ze_command_queue_desc_t description = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                           .ordinal = choose_engine_group(queue->device->handle),
                                           .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
                                           .priority = ZE_COMMAND_QUEUE_PRIORITY_NORMAL};
    ze_command_list_handle_t list;
    ucs_status_t status = UCT_ZE_CALL(zeCommandListCreateImmediate, queue->device->context,
                                      queue->device->handle, &description, &list);

    if (status == UCS_OK)
        queue->lists[direction] = list;
    return status;
}

static ucs_status_t add_pool(queue_t *queue)
{
    pool_t *pool = calloc(1, sizeof(*pool));
    if (pool == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    ze_event_pool_desc_t description = {.stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                        .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                                        .count = EVENTS_PER_POOL};
    ucs_status_t status = UCT_ZE_CALL(zeEventPoolCreate, queue->device->context, &description, 1,
                                      &queue->device->handle, &pool->handle);
    if (status != UCS_OK) {
        free(pool);
        return status;
    }
    pool->next = queue->pools;
    queue->pools = pool;
    return UCS_OK;
}

static ucs_status_t add_event(queue_t *queue)
{
    if (queue->pools == NULL || queue->pools->used == EVENTS_PER_POOL) {
        ucs_status_t status = add_pool(queue);
        if (status != UCS_OK || queue->pools == NULL)
            return status;
    }

    pool_t *pool = queue->pools;
    event_t *event = &pool->events[pool->used];
    ze_event_desc_t description = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                                   .index = pool->used,
                                   .signal = ZE_EVENT_SCOPE_FLAG_HOST,
                                   .wait = ZE_EVENT_SCOPE_FLAG_HOST};
    ucs_status_t status = UCT_ZE_CALL(zeEventCreate, pool->handle, &description, &event->handle);
    if (status == UCS_OK) {
        pool->used++;
        queue->spare_events = event;
    }
    return status;
}

/*
 * One copy signals the event itself. A list keeps no order, so the end of several takes a barrier,
 * which only a lost device refuses.
 */
static ucs_status_t submit(queue_t *queue, uct_md_direction_t direction,
                           const uct_md_copy_t *copies, size_t count, void **ticket)
{
    ucs_status_t status = queue->lists[direction] == NULL ? add_list(queue, direction) : UCS_OK;
    if (status == UCS_OK && queue->spare_events == NULL)
        status = add_event(queue);
    if (status != UCS_OK || queue->spare_events == NULL)
        return status;

    ze_command_list_handle_t list = queue->lists[direction];
    event_t *event = queue->spare_events;
    ze_result_t result = ZE_RESULT_SUCCESS;
    for (size_t i = 0; i < count && result == ZE_RESULT_SUCCESS; i++)
        result = uct_ze.zeCommandListAppendMemoryCopy(list, copies[i].to, copies[i].from,
                                                      copies[i].length,
                                                      count == 1 ? event->handle : NULL, 0, NULL);
    status = count == 1 ? uct_ze_check(result, "zeCommandListAppendMemoryCopy")
                        : UCT_ZE_CALL(zeCommandListAppendBarrier, list, event->handle, 0, NULL);
    if (status == UCS_OK) {
        event->failure = result;
        queue->spare_events = event->next;
        *ticket = event;
    }
    return status;
}

ucs_status_t uct_ze_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                         size_t length, void **ticket)
{
    return submit(opaque, direction, &(uct_md_copy_t){to, from, length}, 1, ticket);
}

ucs_status_t uct_ze_copy_batch(void *opaque, const uct_md_copy_t *copies, size_t count,
                               void **ticket)
{
    return submit(opaque, UCT_MD_INSIDE_DEVICE, copies, count, ticket);
}

ucs_status_t uct_ze_copy_test(void *opaque, void *ticket)
{
    queue_t *queue = opaque;
    event_t *event = ticket;
    ze_result_t result = uct_ze.zeEventQueryStatus(event->handle);
    if (result == ZE_RESULT_NOT_READY)
        return UCS_INPROGRESS;

    /* An event that stays signalled would end the next copy early, so it is not used again. */
    if (uct_ze.zeEventHostReset(event->handle) == ZE_RESULT_SUCCESS) {
        event->next = queue->spare_events;
        queue->spare_events = event;
    }

    return event->failure != ZE_RESULT_SUCCESS
               ? uct_ze_check(event->failure, "zeCommandListAppendMemoryCopy")
               : uct_ze_check(result, "zeEventQueryStatus");
}

/* Command lists, queues and events. */
#include "ze_double.h"

#include <stdatomic.h>

#define MAX_COMMANDS 16

struct _ze_event_pool_handle_t {
    uint32_t count;
    int events;
    bool is_host_visible;
};

struct _ze_event_handle_t {
    ze_event_pool_handle_t pool;
    bool is_used; /* Since the last reset */
    uint64_t first_copy;
    uint64_t copy;
};

typedef struct {
    uintptr_t to;
    uintptr_t from;
    size_t size;
    ze_event_handle_t event;
} command_t;

struct _ze_command_list_handle_t {
    atomic_int users;
    int device;
    bool is_immediate;
    bool is_synchronous;
    bool is_closed;
    uint64_t first_unmarked; /* Of the copies that have no event, or 0 */
    uint64_t last_copy;
    int command_count;
    command_t commands[MAX_COMMANDS];
};

static const char lists[] = "live.lists";
static const char queues[] = "live.queues";
static const char pools[] = "live.event_pools";
static const char events[] = "live.events";

static void require_live(const void *handle, const char *kind)
{
    double_require(double_object_is(handle, kind), "a destroyed handle was used as one of %s",
                   kind);
}

static ze_command_list_handle_t create_list(ze_device_handle_t device)
{
    ze_command_list_handle_t list = double_object_create(lists, sizeof(*list));

    list->device = device->physical;
    return list;
}

static ze_result_t double_zeCommandListCreate(ze_context_handle_t context,
                                              ze_device_handle_t device,
                                              const ze_command_list_desc_t *description,
                                              ze_command_list_handle_t *list)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC);
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result == ZE_RESULT_SUCCESS)
        *list = create_list(device);
    return result;
}

static ze_result_t double_zeCommandListCreateImmediate(ze_context_handle_t context,
                                                       ze_device_handle_t device,
                                                       const ze_command_queue_desc_t *description,
                                                       ze_command_list_handle_t *list)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC);
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result != ZE_RESULT_SUCCESS || description->ordinal > 1 || description->index > 0)
        return result != ZE_RESULT_SUCCESS ? result : ZE_RESULT_ERROR_INVALID_ARGUMENT;
    *list = create_list(device);
    (*list)->is_immediate = true;
    (*list)->is_synchronous = description->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zeCommandListDestroy(ze_command_list_handle_t list)
{
    DOUBLE_CALL;
    require_live(list, lists);
    double_require(!double_copy_is_pending(list->last_copy), "a running list was destroyed");
    if (!must_fail)
        double_object_destroy(list);
    return ze_begin(must_fail);
}

static ze_result_t double_zeCommandListClose(ze_command_list_handle_t list)
{
    DOUBLE_CALL;
    require_live(list, lists);
    list->is_closed = !must_fail;
    return ze_begin(must_fail);
}

static ze_result_t double_zeCommandListReset(ze_command_list_handle_t list)
{
    DOUBLE_CALL;
    require_live(list, lists);
    double_require(!double_copy_is_pending(list->last_copy), "a running list was reset");
    list->is_closed = false;
    list->command_count = 0;
    return ze_begin(must_fail);
}

static void require_reachable(uintptr_t address, int device)
{
    const double_region_t *region = double_find(address);

    double_require(region == NULL || region->block == NULL ||
                       double_are_peers(region->device, device),
                   "GPU %d has no access to 0x%lx", device, (unsigned long)address);
}

static void signal_after(ze_event_handle_t event, uint64_t first, uint64_t last)
{
    require_live(event, events);
    double_require(!event->is_used, "an event was reused without a reset");
    event->is_used = true;
    event->first_copy = first;
    event->copy = last;
}

static void run(ze_command_list_handle_t list, const command_t *command)
{
    if (list->is_synchronous) {
        double_copy_now(command->to, command->from, command->size);
    } else {
        require_reachable(command->to, list->device);
        require_reachable(command->from, list->device);
        list->last_copy = double_copy_submit(command->to, command->from, command->size, NULL);
    }
    if (command->event != NULL)
        signal_after(command->event, list->last_copy, list->last_copy);
    else if (list->first_unmarked == 0)
        list->first_unmarked = list->last_copy;
}

static ze_result_t double_zeCommandListAppendBarrier(ze_command_list_handle_t list,
                                                     ze_event_handle_t event, uint32_t wait_count,
                                                     ze_event_handle_t *waits)
{
    DOUBLE_CALL;
    require_live(list, lists);
    double_require(list->is_immediate && wait_count == 0, "such a barrier is not modelled");
    if (!must_fail) {
        signal_after(event, list->first_unmarked ?: list->last_copy + 1, list->last_copy);
        list->first_unmarked = 0;
    }
    return ze_begin(must_fail);
}

static ze_result_t double_zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to,
                                                        const void *from, size_t size,
                                                        ze_event_handle_t event,
                                                        uint32_t wait_count,
                                                        ze_event_handle_t *waits)
{
    /* Counted outside the lock, which would hide a second thread. */
    double_require(list->users++ == 0, "two threads use one command list");
    DOUBLE_CALL;
    require_live(list, lists);
    double_require(wait_count == 0, "waiting for events is not modelled");
    double_require(!list->is_closed && list->command_count < MAX_COMMANDS,
                   "a command was added to a closed or full list");

    command_t command = {(uintptr_t)to, (uintptr_t)from, size, event};
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS && list->is_immediate)
        run(list, &command);
    else if (result == ZE_RESULT_SUCCESS)
        list->commands[list->command_count++] = command;
    list->users--;
    return result;
}

static ze_result_t double_zeCommandQueueCreate(ze_context_handle_t context,
                                               ze_device_handle_t device,
                                               const ze_command_queue_desc_t *description,
                                               ze_command_queue_handle_t *queue)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC);
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result == ZE_RESULT_SUCCESS)
        *queue = double_object_create(queues, 1);
    return result;
}

static ze_result_t double_zeCommandQueueDestroy(ze_command_queue_handle_t queue)
{
    DOUBLE_CALL;
    require_live(queue, queues);
    double_object_destroy(queue);
    return ze_begin(must_fail);
}

static ze_result_t double_zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue,
                                                            uint32_t count,
                                                            ze_command_list_handle_t *handles,
                                                            ze_fence_handle_t fence)
{
    DOUBLE_CALL;
    require_live(queue, queues);
    for (uint32_t index = 0; !must_fail && index < count; index++) {
        ze_command_list_handle_t list = handles[index];
        double_require(list->is_closed && !list->is_immediate, "an unclosed list was executed");
        for (int command = 0; command < list->command_count; command++)
            run(list, &list->commands[command]);
    }
    return ze_begin(must_fail);
}

static ze_result_t double_zeCommandQueueSynchronize(ze_command_queue_handle_t queue,
                                                    uint64_t timeout)
{
    DOUBLE_CALL;
    double_copy_wait_all();
    return ze_begin(must_fail);
}

static ze_result_t double_zeEventPoolCreate(ze_context_handle_t context,
                                            const ze_event_pool_desc_t *description,
                                            uint32_t device_count, ze_device_handle_t *devices,
                                            ze_event_pool_handle_t *pool)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_EVENT_POOL_DESC);
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result == ZE_RESULT_SUCCESS) {
        *pool = double_object_create(pools, sizeof(**pool));
        (*pool)->count = description->count;
        (*pool)->is_host_visible = description->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
    }
    return result;
}

static ze_result_t double_zeEventPoolDestroy(ze_event_pool_handle_t pool)
{
    DOUBLE_CALL;
    require_live(pool, pools);
    double_require(pool->events == 0, "an event pool was destroyed before its events");
    double_object_destroy(pool);
    return ze_begin(must_fail);
}

static ze_result_t double_zeEventCreate(ze_event_pool_handle_t pool,
                                        const ze_event_desc_t *description,
                                        ze_event_handle_t *event)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_EVENT_DESC);
    require_live(pool, pools);
    double_require(description->index < pool->count, "an event lies outside its pool");
    double_require(pool->is_host_visible && (description->signal & ZE_EVENT_SCOPE_FLAG_HOST),
                   "the host cannot see this event, or what its copy wrote");
    if (!must_fail) {
        *event = double_object_create(events, sizeof(**event));
        (*event)->pool = pool;
        pool->events++;
    }
    return ze_begin(must_fail);
}

static void require_idle(ze_event_handle_t event)
{
    require_live(event, events);
    double_require(!double_copy_is_pending(event->copy), "an event was dropped during its copy");
}

static ze_result_t double_zeEventDestroy(ze_event_handle_t event)
{
    DOUBLE_CALL;
    require_idle(event);
    event->pool->events--;
    double_object_destroy(event);
    return ze_begin(must_fail);
}

static ze_result_t double_zeEventHostReset(ze_event_handle_t event)
{
    DOUBLE_CALL;
    require_idle(event);
    event->is_used &= must_fail;
    return ze_begin(must_fail);
}

static ze_result_t double_zeEventQueryStatus(ze_event_handle_t event)
{
    DOUBLE_CALL;
    require_live(event, events);
    double_outcome_t outcome =
        event->is_used ? double_copies_poll(event->first_copy, event->copy) : DOUBLE_PENDING;
    return outcome == DOUBLE_PENDING  ? ZE_RESULT_NOT_READY
           : outcome == DOUBLE_FAILED ? ZE_RESULT_ERROR_DEVICE_LOST
                                      : ze_begin(must_fail);
}

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t version,
                                          ze_command_list_dditable_t *table)
{
    table->pfnCreate = double_zeCommandListCreate;
    table->pfnCreateImmediate = double_zeCommandListCreateImmediate;
    table->pfnDestroy = double_zeCommandListDestroy;
    table->pfnClose = double_zeCommandListClose;
    table->pfnReset = double_zeCommandListReset;
    table->pfnAppendBarrier = double_zeCommandListAppendBarrier;
    table->pfnAppendMemoryCopy = double_zeCommandListAppendMemoryCopy;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetCommandQueueProcAddrTable(ze_api_version_t version,
                                           ze_command_queue_dditable_t *table)
{
    table->pfnCreate = double_zeCommandQueueCreate;
    table->pfnDestroy = double_zeCommandQueueDestroy;
    table->pfnExecuteCommandLists = double_zeCommandQueueExecuteCommandLists;
    table->pfnSynchronize = double_zeCommandQueueSynchronize;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventPoolProcAddrTable(ze_api_version_t version, ze_event_pool_dditable_t *table)
{
    table->pfnCreate = double_zeEventPoolCreate;
    table->pfnDestroy = double_zeEventPoolDestroy;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventProcAddrTable(ze_api_version_t version, ze_event_dditable_t *table)
{
    table->pfnCreate = double_zeEventCreate;
    table->pfnDestroy = double_zeEventDestroy;
    table->pfnHostReset = double_zeEventHostReset;
    table->pfnQueryStatus = double_zeEventQueryStatus;
    return ZE_RESULT_SUCCESS;
}

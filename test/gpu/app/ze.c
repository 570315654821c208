#include "app.h"

#include <dlfcn.h>
#include <level_zero/ze_api.h>
#include <pthread.h>
#include <stdlib.h>

#define MAX_DEVICES 64

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ze_context_handle_t context;
static ze_device_handle_t devices[MAX_DEVICES];
static ze_command_list_handle_t lists[MAX_DEVICES];
static uint32_t device_count;
static _Thread_local int selected;

/* As programs do since specification 1.10, where the loader and the driver have that. */
static bool init_drivers(ze_driver_handle_t *driver)
{
    const struct {
        int stype;
        const void *next;
        uint32_t flags;
    } gpus = {0x00020021, NULL, 1};
    ze_result_t (*init)(uint32_t *, ze_driver_handle_t *, const void *) =
        dlsym(dlopen(gpu_app_ze.library, RTLD_NOW), "zeInitDrivers");
    uint32_t count = 0;

    if (init == NULL || init(&count, NULL, &gpus) != ZE_RESULT_SUCCESS || count == 0)
        return false;
    return init(&(uint32_t){1}, driver, &gpus) == ZE_RESULT_SUCCESS;
}

static int ze_start(void)
{
    ze_context_desc_t description = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ze_command_queue_desc_t queue = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                     .mode = ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS};
    ze_driver_handle_t driver;
    uint32_t count = 1;

    if (!gpu_app_load(gpu_app_ze.library))
        return 0;
    if (!init_drivers(&driver)) {
        if (ZE(zeInit)(ZE_INIT_FLAG_GPU_ONLY) != ZE_RESULT_SUCCESS)
            return 0;
        GPU_MUST(ZE(zeDriverGet)(&count, &driver));
    }
    GPU_MUST(ZE(zeContextCreate)(driver, &description, &context));
    device_count = MAX_DEVICES;
    GPU_MUST(ZE(zeDeviceGet)(driver, &device_count, devices));
    /* Intel's driver crashes at this in its mode without a GPU. */
    for (uint32_t i = 0; i < device_count && getenv("SetCommandStreamReceiver") == NULL; i++)
        GPU_MUST(ZE(zeCommandListCreateImmediate)(context, devices[i], &queue, &lists[i]));
    return (int)device_count;
}

static void ze_stop(void)
{
    for (uint32_t i = 0; i < device_count; i++)
        GPU_MUST(ZE(zeCommandListDestroy)(lists[i]));
    GPU_MUST(ZE(zeContextDestroy)(context));
}

static void ze_select(int device)
{
    selected = device;
}

static void *ze_allocate(gpu_kind_t kind, size_t size)
{
    ze_host_mem_alloc_desc_t host = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ze_device_mem_alloc_desc_t device = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void *address;

    if (kind == GPU_PINNED)
        GPU_MUST(ZE(zeMemAllocHost)(context, &host, size, 64, &address));
    else if (kind == GPU_MANAGED)
        GPU_MUST(
            ZE(zeMemAllocShared)(context, &device, &host, size, 64, devices[selected], &address));
    else
        GPU_MUST(ZE(zeMemAllocDevice)(context, &device, size, 64, devices[selected], &address));
    return address;
}

static void ze_release(gpu_kind_t kind, void *address, size_t size)
{
    GPU_MUST(ZE(zeMemFree)(context, address));
}

static void ze_copy(void *to, const void *from, size_t size)
{
    pthread_mutex_lock(&lock);
    GPU_MUST(ZE(zeCommandListAppendMemoryCopy)(lists[selected], to, from, size, NULL, 0, NULL));
    pthread_mutex_unlock(&lock);
}

/* Every copy above has already ended. */
static void ze_synchronize(void)
{
}

const gpu_app_t gpu_app_ze = {.name = "ze",
                              .library = "libze_loader.so.1",
                              .device_type = UCS_MEMORY_TYPE_ZE_DEVICE,
                              .managed_type = UCS_MEMORY_TYPE_ZE_MANAGED,
                              .start = ze_start,
                              .stop = ze_stop,
                              .select = ze_select,
                              .allocate = ze_allocate,
                              .release = ze_release,
                              .copy = ze_copy,
                              .synchronize = ze_synchronize};

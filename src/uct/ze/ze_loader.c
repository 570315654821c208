/* Loading Level Zero, and listing its GPUs once somebody has started it. */
#include "ze_md.h"

#include <pthread.h>

#define MAX_TILES 8

uct_ze_loader_t uct_ze;
uct_ze_state_t uct_ze_state;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define SYMBOL(function, is_optional) UCT_MD_SYMBOL(uct_ze, function, is_optional),

ucs_status_t uct_ze_load(void)
{
    static const uct_md_symbol_t symbols[] = {UCT_ZE_FUNCTIONS(SYMBOL)};

    pthread_mutex_init(&lock, NULL);
    uct_ze_state.is_started = false;
    uct_ze_state.context_count = 0;
    uct_ze_state.device_count = 0;
    return uct_md_load_library("libze_loader.so.1", symbols, sizeof(symbols) / sizeof(symbols[0]));
}

ucs_status_t uct_ze_check(ze_result_t result, const char *call)
{
    if (result == ZE_RESULT_SUCCESS)
        return UCS_OK;

    bool is_short = result == ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY ||
                    result == ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    return uct_md_fail(is_short ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR, "%s gave error 0x%x%s",
                       call, (unsigned)result, is_short ? " (out of memory)" : "");
}

/*
 * After a failed zeInit, loader 1.8 has unloaded its driver, and zeDriverGet would crash. This
 * getter says whether a driver is loaded before it looks at its arguments.
 */
static bool has_drivers(void)
{
    return uct_ze.zeGetDriverProcAddrTable(ZE_API_VERSION_1_0, NULL) !=
           ZE_RESULT_ERROR_UNINITIALIZED;
}

static void add_device(ze_device_handle_t handle)
{
    ze_device_properties_t properties = {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};

    if (uct_ze_state.device_count < UCT_ZE_MAX_DEVICES &&
        uct_ze.zeDeviceGetProperties(handle, &properties) == ZE_RESULT_SUCCESS &&
        properties.type == ZE_DEVICE_TYPE_GPU)
        uct_ze_state.devices[uct_ze_state.device_count++] =
            (uct_ze_device_t){.handle = handle, .uuid = properties.uuid};
}

static void add_tiles(uct_ze_device_t *device)
{
    ze_device_handle_t tiles[MAX_TILES];
    uint32_t count = 0;

    uct_ze.zeDeviceGetSubDevices(device->handle, &count, NULL);
    count = count < MAX_TILES ? count : MAX_TILES;
    if (count > 0 &&
        uct_ze.zeDeviceGetSubDevices(device->handle, &count, tiles) == ZE_RESULT_SUCCESS) {
        device->tiles = count;
        for (uint32_t index = 0; index < count; index++)
            add_device(tiles[index]);
    }
}

static ucs_status_t add_driver(ze_driver_handle_t driver)
{
    ze_device_handle_t handles[UCT_ZE_MAX_DEVICES];
    uint32_t count = 0;
    uct_ze.zeDeviceGet(driver, &count, NULL);
    count = count < UCT_ZE_MAX_DEVICES ? count : UCT_ZE_MAX_DEVICES;
    if (count == 0 || uct_ze.zeDeviceGet(driver, &count, handles) != ZE_RESULT_SUCCESS)
        return UCS_OK;

    int first = uct_ze_state.device_count;
    for (uint32_t index = 0; index < count; index++)
        add_device(handles[index]);
    int end = uct_ze_state.device_count;
    if (end == first)
        return UCS_OK;
    for (int index = first; index < end; index++)
        add_tiles(&uct_ze_state.devices[index]);

    /* Intel's driver knows a pointer in every context, so one of our own can query and copy. */
    ze_context_desc_t description = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ze_context_handle_t context;
    ucs_status_t status = UCT_ZE_CALL(zeContextCreate, driver, &description, &context);
    if (status == UCS_OK) {
        uct_ze_state.contexts[uct_ze_state.context_count++] = context;
        for (int index = first; index < uct_ze_state.device_count; index++) {
            uct_ze_state.devices[index].driver = driver;
            uct_ze_state.devices[index].context = context;
        }
    }
    return status;
}

static void drop_drivers(void)
{
    for (int index = 0; index < uct_ze_state.context_count; index++)
        uct_ze.zeContextDestroy(uct_ze_state.contexts[index]);
    uct_ze_state.context_count = 0;
    uct_ze_state.device_count = 0;
}

static void add_drivers(void)
{
    ze_driver_handle_t drivers[UCT_ZE_MAX_DRIVERS] = {0};
    bool are_all_started = true;
    uint32_t count = 0;
    if (uct_ze.zeDriverGet(&count, NULL) != ZE_RESULT_SUCCESS || count == 0)
        return;

    count = count < UCT_ZE_MAX_DRIVERS ? count : UCT_ZE_MAX_DRIVERS;
    if (uct_ze.zeDriverGet(&count, drivers) != ZE_RESULT_SUCCESS)
        return;
    for (uint32_t index = 0; index < count; index++) {
        /* After zeInitDrivers, one that is too old for that call is counted, but has no handle. */
        if (drivers[index] == NULL) {
            are_all_started = false;
        } else if (add_driver(drivers[index]) != UCS_OK) {
            drop_drivers();
            return;
        }
    }
    uct_ze_state.is_started = are_all_started || uct_ze_state.device_count > 0;
}

bool uct_ze_join(void)
{
    if (uct_ze_state.is_started)
        return true;
    if (!has_drivers())
        return false;

    pthread_mutex_lock(&lock);
    if (!uct_ze_state.is_started)
        add_drivers();
    pthread_mutex_unlock(&lock);
    return uct_ze_state.is_started;
}

ucs_status_t uct_ze_start(void)
{
    /* Loader 1.8 does not survive a second try either. */
    static _Atomic(ze_result_t) first_failure = ZE_RESULT_SUCCESS;

    if (!uct_ze_join() && first_failure == ZE_RESULT_SUCCESS)
        first_failure = uct_ze.zeInit(ZE_INIT_FLAG_GPU_ONLY);
    if (uct_ze_join() && uct_ze_state.device_count > 0)
        return UCS_OK;
    return uct_md_fail(UCS_ERR_NO_DEVICE,
                       "no GPU was found (zeInit gave 0x%x); check that Intel's compute runtime is "
                       "installed and that /dev/dri/renderD* can be opened",
                       (unsigned)first_failure);
}

void uct_ze_stop(void)
{
    if (atomic_exchange(&uct_ze_state.is_started, false))
        drop_drivers();
}

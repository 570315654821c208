/* Starting the driver, devices and contexts. */
#include "ze_double.h"

#include <stdio.h>
#include <string.h>

#define TILES 2

const char double_vendor[] = "ze";

static bool is_started;
static int the_driver;
static struct _ze_device_handle_t devices[DOUBLE_MAX_DEVICES][1 + TILES];

void double_after_fork(void)
{
    is_started = false;
    double_forget_memory();
}

ze_result_t ze_begin(bool must_fail)
{
    return !is_started ? ZE_RESULT_ERROR_UNINITIALIZED
           : must_fail ? ZE_RESULT_ERROR_UNKNOWN
                       : ZE_RESULT_SUCCESS;
}

ze_result_t ze_begin_in(bool must_fail, ze_context_handle_t context)
{
    double_require(double_object_is(context, ZE_CONTEXTS), "a destroyed context was used");
    return ze_begin(must_fail);
}

void ze_require_type(const void *structure, ze_structure_type_t type)
{
    double_require(structure != NULL && *(const ze_structure_type_t *)structure == type,
                   "a structure's stype is not 0x%x", (unsigned)type);
}

ze_device_handle_t ze_device(int physical)
{
    for (int index = 0; index <= TILES; index++)
        devices[physical][index] = (struct _ze_device_handle_t){physical, index > 0};
    return &devices[physical][0];
}

/* The usual two steps: a count of 0 asks how many there are. Returns how many to write. */
static uint32_t count_entries(uint32_t *count, uint32_t available, const void *entries)
{
    bool is_question = *count == 0;

    *count = is_question || *count > available ? available : *count;
    return is_question || entries == NULL ? 0 : *count;
}

static ze_result_t double_zeInit(ze_init_flags_t flags)
{
    DOUBLE_CALL;
    double_add("inits", 1);
    is_started |= !must_fail && !double_mode("no_device");
    return ze_begin(false);
}

static ze_result_t double_zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS && count_entries(count, 1, drivers) > 0)
        drivers[0] = (ze_driver_handle_t)&the_driver;
    return result;
}

static ze_result_t double_zeInitDrivers(uint32_t *count, ze_driver_handle_t *drivers,
                                        const void *description)
{
    ze_result_t result = double_zeInit(0);

    return result == ZE_RESULT_SUCCESS ? double_zeDriverGet(count, drivers) : result;
}

/* A current loader asks these two of every driver. */
static ze_result_t double_zeDriverGetProperties(ze_driver_handle_t driver,
                                                ze_driver_properties_t *properties)
{
    properties->uuid = (ze_driver_uuid_t){{1}};
    properties->driverVersion = 1;
    return ze_begin(false);
}

static ze_result_t double_zeDriverGetExtensionProperties(ze_driver_handle_t driver, uint32_t *count,
                                                         ze_driver_extension_properties_t *list)
{
    *count = 0;
    return ze_begin(false);
}

/* The loader does not unwrap the handles that an extension is given. */
static ze_result_t begin_extension(bool must_fail, ze_driver_handle_t driver)
{
    double_require(driver == (ze_driver_handle_t)&the_driver, "an extension got a wrapped handle");
    return ze_begin(must_fail);
}

static ze_result_t double_zexDriverImportExternalPointer(ze_driver_handle_t driver, void *host,
                                                         size_t size)
{
    DOUBLE_CALL;
    uintptr_t address = (uintptr_t)host;
    ze_result_t result = begin_extension(must_fail, driver);
    if (result != ZE_RESULT_SUCCESS)
        return result;
    if (host == NULL || size == 0)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    for (const double_region_t *other = double_regions(); other != NULL; other = other->next)
        if (address < other->base + other->size && other->base < address + size)
            return ZE_RESULT_ERROR_OVERLAPPING_REGIONS;
    double_add_region(DOUBLE_REGISTERED, address, size, host);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zexDriverReleaseImportedPointer(ze_driver_handle_t driver, void *host)
{
    DOUBLE_CALL;
    double_region_t *region = double_find((uintptr_t)host);
    ze_result_t result = begin_extension(must_fail, driver);
    if (result != ZE_RESULT_SUCCESS)
        return result;
    if (region == NULL || region->kind != DOUBLE_REGISTERED)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    double_free(region);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zeDriverGetExtensionFunctionAddress(ze_driver_handle_t driver,
                                                              const char *name, void **function)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin(must_fail);
    if (result != ZE_RESULT_SUCCESS)
        return result;
    if (strcmp(name, "zexDriverImportExternalPointer") == 0)
        *function = (void *)double_zexDriverImportExternalPointer;
    else if (strcmp(name, "zexDriverReleaseImportedPointer") == 0)
        *function = (void *)double_zexDriverReleaseImportedPointer;
    else
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t double_zeDeviceGet(ze_driver_handle_t driver, uint32_t *count,
                                      ze_device_handle_t *handles)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS) {
        uint32_t wanted = count_entries(count, (uint32_t)double_device_count(), handles);
        for (uint32_t index = 0; index < wanted; index++)
            handles[index] = ze_device(double_physical_device((int)index));
    }
    return result;
}

static ze_result_t double_zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count,
                                                ze_device_handle_t *handles)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS) {
        uint32_t wanted =
            count_entries(count, double_mode("tiles") && !device->is_tile ? TILES : 0, handles);
        for (uint32_t index = 0; index < wanted; index++)
            handles[index] = device + 1 + index;
    }
    return result;
}

static ze_result_t double_zeDeviceGetProperties(ze_device_handle_t device,
                                                ze_device_properties_t *properties)
{
    DOUBLE_CALL;
    ze_require_type(properties, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS) {
        properties->type = ZE_DEVICE_TYPE_GPU;
        properties->flags = device->is_tile ? ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE : 0;
        memset(&properties->uuid, 1 + device->physical, sizeof(properties->uuid));
        properties->uuid.id[0] = (uint8_t)(device - devices[device->physical]);
        snprintf(properties->name, sizeof(properties->name), "Level Zero double %d",
                 device->physical);
    }
    return result;
}

static ze_result_t
double_zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
                                              ze_command_queue_group_properties_t *groups)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin(must_fail);
    uint32_t wanted = result == ZE_RESULT_SUCCESS ? count_entries(count, 2, groups) : 0;
    for (uint32_t index = 0; index < wanted; index++) {
        ze_require_type(&groups[index], ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        groups[index].numQueues = 1;
        groups[index].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY |
                              (index == 0 ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0);
    }
    return result;
}

static ze_result_t double_zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer,
                                                ze_bool_t *answer)
{
    DOUBLE_CALL;
    *answer = double_are_peers(device->physical, peer->physical);
    return ze_begin(must_fail);
}

static ze_result_t double_zeDevicePciGetPropertiesExt(ze_device_handle_t device,
                                                      ze_pci_ext_properties_t *properties)
{
    DOUBLE_CALL;
    ze_require_type(properties, ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES);
    properties->address = (ze_pci_address_ext_t){.bus = 0xC0 + (uint32_t)device->physical};
    return ze_begin(must_fail);
}

static ze_result_t double_zeContextCreate(ze_driver_handle_t driver,
                                          const ze_context_desc_t *description,
                                          ze_context_handle_t *context)
{
    DOUBLE_CALL;
    ze_require_type(description, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
    ze_result_t result = ze_begin(must_fail);
    if (result == ZE_RESULT_SUCCESS) {
        *context = double_object_create(ZE_CONTEXTS, 1);
        double_add("contexts", 1);
    }
    return result;
}

static ze_result_t double_zeContextDestroy(ze_context_handle_t context)
{
    DOUBLE_CALL;
    ze_result_t result = ze_begin_in(must_fail, context);
    if (result == ZE_RESULT_SUCCESS)
        double_object_destroy(context);
    return result;
}

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t version, ze_global_dditable_t *table)
{
    table->pfnInit = double_zeInit;
    /* Specification 1.10, which is newer than Debian's headers, adds this behind it. */
    if (version >= ZE_MAKE_VERSION(1, 10))
        ((void **)table)[1] = (void *)double_zeInitDrivers;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t version, ze_driver_dditable_t *table)
{
    table->pfnGet = double_zeDriverGet;
    table->pfnGetProperties = double_zeDriverGetProperties;
    table->pfnGetExtensionProperties = double_zeDriverGetExtensionProperties;
    table->pfnGetExtensionFunctionAddress = double_zeDriverGetExtensionFunctionAddress;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t version, ze_device_dditable_t *table)
{
    table->pfnGet = double_zeDeviceGet;
    table->pfnGetSubDevices = double_zeDeviceGetSubDevices;
    table->pfnGetProperties = double_zeDeviceGetProperties;
    table->pfnGetCommandQueueGroupProperties = double_zeDeviceGetCommandQueueGroupProperties;
    table->pfnCanAccessPeer = double_zeDeviceCanAccessPeer;
    table->pfnPciGetPropertiesExt = double_zeDevicePciGetPropertiesExt;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetContextProcAddrTable(ze_api_version_t version, ze_context_dditable_t *table)
{
    table->pfnCreate = double_zeContextCreate;
    table->pfnDestroy = double_zeContextDestroy;
    return ZE_RESULT_SUCCESS;
}

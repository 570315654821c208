/* The Level Zero memory domain. It needs specification 1.4. */
#ifndef UCT_ZE_MD_H_
#define UCT_ZE_MD_H_

#include <uct/api/memory_domain.h>

#include <level_zero/loader/ze_loader.h>
#include <level_zero/ze_api.h>
#include <level_zero/ze_ddi.h>
#include <stdatomic.h>

#define UCT_ZE_MAX_DRIVERS 4
#define UCT_ZE_MAX_DEVICES 128

/* The loader's functions, as X(function, is_optional). */
#define UCT_ZE_FUNCTIONS(X)                          \
    X(zeCommandListAppendBarrier, false)             \
    X(zeCommandListAppendMemoryCopy, false)          \
    X(zeCommandListCreateImmediate, false)           \
    X(zeCommandListDestroy, false)                   \
    X(zeContextCreate, false)                        \
    X(zeContextDestroy, false)                       \
    X(zeDeviceCanAccessPeer, false)                  \
    X(zeDeviceGet, false)                            \
    X(zeDeviceGetCommandQueueGroupProperties, false) \
    X(zeDeviceGetProperties, false)                  \
    X(zeDeviceGetSubDevices, false)                  \
    X(zeDevicePciGetPropertiesExt, true)             \
    X(zeDriverGet, false)                            \
    X(zeDriverGetExtensionFunctionAddress, true)     \
    X(zeEventCreate, false)                          \
    X(zeEventDestroy, false)                         \
    X(zeEventHostReset, false)                       \
    X(zeEventPoolCreate, false)                      \
    X(zeEventPoolDestroy, false)                     \
    X(zeEventQueryStatus, false)                     \
    X(zeGetDriverProcAddrTable, false)               \
    X(zeInit, false)                                 \
    X(zeMemAllocDevice, false)                       \
    X(zeMemAllocHost, false)                         \
    X(zeMemAllocShared, false)                       \
    X(zeMemFree, false)                              \
    X(zeMemGetAddressRange, false)                   \
    X(zeMemGetAllocProperties, false)                \
    X(zeMemGetIpcHandle, false)                      \
    X(zelLoaderTranslateHandle, true)

#define UCT_ZE_MEMBER(function, is_optional) UCT_MD_FUNCTION(function);

typedef struct {
    UCT_ZE_FUNCTIONS(UCT_ZE_MEMBER)
} uct_ze_loader_t;

/* A GPU, or one tile of it. */
typedef struct {
    ze_driver_handle_t driver;
    ze_context_handle_t context; /* The domain's own, one for each driver */
    ze_device_handle_t handle;
    ze_device_uuid_t uuid;
    uint32_t tiles;
} uct_ze_device_t;

typedef struct {
    atomic_bool is_started; /* The rest is valid once this is set */
    int context_count;
    int device_count;
    ze_context_handle_t contexts[UCT_ZE_MAX_DRIVERS];
    uct_ze_device_t devices[UCT_ZE_MAX_DEVICES]; /* By uct_md_memory_t.device and .context */
} uct_ze_state_t;

extern uct_ze_loader_t uct_ze;
extern uct_ze_state_t uct_ze_state;

/* What `detect` keeps in uct_md_memory_t.own. */
enum {
    UCT_ZE_ID
};

ucs_status_t uct_ze_load(void);

/* Joins the drivers if the application has started them. */
bool uct_ze_join(void);
ucs_status_t uct_ze_start(void);
void uct_ze_stop(void);

/* UCS_OK, or a status with the call and its error recorded. */
ucs_status_t uct_ze_check(ze_result_t result, const char *call);

/* Calls one of the loader's functions, and checks its result. */
#define UCT_ZE_CALL(function, ...) uct_ze_check(uct_ze.function(__VA_ARGS__), #function)

ucs_status_t uct_ze_queue_create(const uct_md_memory_t *memory, void **queue_p);
void uct_ze_queue_destroy(void *opaque);
ucs_status_t uct_ze_staging_allocate(void *opaque, uct_md_staging_t *staging);
void uct_ze_staging_release(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_ze_pin(void *opaque, uct_md_staging_t *staging);
void uct_ze_unpin(void *opaque, const uct_md_staging_t *staging);
ucs_status_t uct_ze_copy(void *opaque, uct_md_direction_t direction, void *to, const void *from,
                         size_t length, void **ticket);
ucs_status_t uct_ze_copy_batch(void *opaque, const uct_md_copy_t *copies, size_t count,
                               void **ticket);
ucs_status_t uct_ze_copy_test(void *opaque, void *ticket);

bool uct_ze_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                      const void *other_address);
ucs_status_t uct_ze_find_extent(const uct_md_memory_t *memory, const void *address,
                                uct_md_extent_t *extent);
ucs_status_t uct_ze_export_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  uct_md_handle_t *handle, int *descriptor);
ucs_status_t uct_ze_import_extent(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  const uct_md_handle_t *handle, int descriptor,
                                  uct_md_import_t *import);
void uct_ze_close_import(uint64_t context, const uct_md_import_t *import, size_t length);
ucs_status_t uct_ze_export_dmabuf(const uct_md_memory_t *memory, const void *address, size_t length,
                                  int *descriptor, uint64_t *offset);

#endif

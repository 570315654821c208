/* What a domain's module gets from the library: defaults, and the helpers of its header. */
#include <uct/device/module.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/module.h>

#include <dlfcn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local char failure[UCT_FAILURE_SIZE];

ucs_status_t uct_md_fail(ucs_status_t status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(failure, sizeof(failure), format, arguments);
    va_end(arguments);
    return status;
}

const char *uct_md_failure(void)
{
    return failure;
}

ucs_status_t uct_md_load_library(const char *soname, const uct_md_symbol_t *symbols, size_t count)
{
    /* Never unloaded: vendors' libraries leave threads and exit handlers behind. */
    void *library = dlopen(soname, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    if (library == NULL)
        return uct_md_fail(UCS_ERR_NO_DEVICE, "%s", dlerror());

    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (function == NULL && !symbols[i].optional)
            return uct_md_fail(UCS_ERR_UNSUPPORTED, "%s lacks %s; install a newer one", soname,
                               symbols[i].name);
        memcpy(symbols[i].slot, &function, sizeof(function));
    }
    return UCS_OK;
}

static ucs_status_t default_query_device(int device, uct_md_device_info_t *info)
{
    return UCS_ERR_NO_ELEM;
}

static ucs_status_t default_bind(const void *address, uct_md_memory_t *memory)
{
    memory->context = (uint64_t)memory->device;
    return UCS_OK;
}

static bool default_context_is_alive(uint64_t context)
{
    return true;
}

static ucs_status_t default_allocate(ucs_memory_type_t type, size_t length, void **address,
                                     void **cookie)
{
    return uct_md_fail(UCS_ERR_UNSUPPORTED, "its domain cannot allocate; map memory of your own");
}

static ucs_status_t default_staging_allocate(void *queue, uct_md_staging_t *staging)
{
    staging->host = malloc(staging->length);
    staging->device = staging->host;
    return staging->host != NULL ? UCS_OK : uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");
}

static void default_staging_release(void *queue, const uct_md_staging_t *staging)
{
    free(staging->host);
}

static ucs_status_t default_copy_test(void *queue, void *ticket)
{
    return UCS_OK;
}

static bool default_can_reach(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                              const void *other_address)
{
    return memory->context == other->context;
}

static ucs_status_t default_export_dmabuf(const uct_md_memory_t *memory, const void *address,
                                          size_t length, int *descriptor, uint64_t *offset)
{
    return uct_md_fail(UCS_ERR_UNSUPPORTED, "its domain has no dma-buf export");
}

static unsigned default_route_flags(uint32_t route)
{
    return 0;
}

/* Operations with one caller, and nothing to do by default, stay NULL: that caller checks. */
static void fill_defaults(uct_memory_domain_t *ops)
{
    ops->query_device = ops->query_device ?: default_query_device;
    ops->bind = ops->bind ?: default_bind;
    ops->context_is_alive = ops->context_is_alive ?: default_context_is_alive;
    ops->allocate = ops->allocate ?: default_allocate;
    ops->staging_allocate = ops->staging_allocate ?: default_staging_allocate;
    ops->staging_release = ops->staging_release ?: default_staging_release;
    ops->copy_test = ops->copy_test ?: default_copy_test;
    ops->can_reach = ops->can_reach ?: default_can_reach;
    ops->export_dmabuf = ops->export_dmabuf ?: default_export_dmabuf;
    ops->route_flags = ops->route_flags ?: default_route_flags;
}

static ucs_status_t check_table(const uct_domain_t *domain)
{
    const uct_memory_domain_t *ops = &domain->ops;
    uint64_t device_types = UCS_MASK(UCS_MEMORY_TYPE_LAST) & ~UCS_BIT(UCS_MEMORY_TYPE_HOST);
    int ipc_ops = (ops->find_extent != NULL) + (ops->export_extent != NULL) +
                  (ops->import_extent != NULL) + (ops->close_import != NULL);

    if (ops->name == NULL || strcmp(ops->name, domain->name) != 0)
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table's name differs from its file's");
    if (ops->memory_types == 0 || (ops->memory_types & ~device_types) != 0)
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table must claim device memory types");
    if (ops->detect == NULL || ops->copy == NULL)
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table lacks detect or copy");
    if (ipc_ops != 0 && ipc_ops != 4)
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table has only some of the IPC operations");
    if ((ops->staging_allocate == NULL) != (ops->staging_release == NULL))
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table has only one staging operation");
    if ((ops->pin == NULL) != (ops->unpin == NULL))
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table has only one of pin and unpin");
    if ((ops->reserve_addresses == NULL) != (ops->free_addresses == NULL))
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table has only one address operation");
    if (ops->may_map_for_cpu != NULL &&
        (ops->map_for_cpu == NULL || ops->unmap_for_cpu == NULL || ipc_ops == 0))
        return uct_md_fail(UCS_ERR_INVALID_PARAM, "its table lacks what mapping for the CPU needs");
    return UCS_OK;
}

ucs_status_t uct_domain_load(uct_domain_t *domain)
{
    char module[sizeof(UCT_DOMAIN_MODULE_PREFIX) + UCT_DOMAIN_NAME_SIZE];

    snprintf(module, sizeof(module), UCT_DOMAIN_MODULE_PREFIX "%s", domain->name);
    const uct_memory_domain_t *table =
        ucs_module_load(module, "uct_memory_domain", failure, sizeof(failure));
    if (table == NULL)
        return UCS_ERR_NO_ELEM;
    if (table->version != UCT_MD_VERSION)
        return uct_md_fail(UCS_ERR_UNSUPPORTED,
                           "it was built for interface version %u, not %u; rebuild it",
                           table->version, UCT_MD_VERSION);

    memcpy(&domain->ops, table, ucs_size_min(table->size, sizeof(domain->ops)));
    ucs_status_t status = check_table(domain);
    fill_defaults(&domain->ops);
    return status;
}

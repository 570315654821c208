#include "config.h"

#include <ucp/base/context.h>

#include <ucp/base/memory.h>
#include <ucp/base/request.h>
#include <ucp/gpu/gpu.h>
#include <ucp/worker/worker.h>
#include <ucs/sys/fd.h>

#include <stdlib.h>

#define KNOWN_FEATURES (UCP_FEATURE_DEVICE * 2 - 1)
#define MAX_REQUEST_SIZE UCS_MIB

/* The version of the interface, which clients test. Laneway's own is in ucx_info -v. */
void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number)
{
    *major_version = UCP_API_MAJOR;
    *minor_version = UCP_API_MINOR;
    *release_number = 0;
}

const char *ucp_get_version_string(void)
{
    _Static_assert(UCP_API_MAJOR == 1 && UCP_API_MINOR == 22, "update the text");
    return "1.22.0";
}

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr)
{
    if (attr->field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL)
        attr->max_thread_level = UCS_THREAD_MODE_MULTI;
    return UCS_OK;
}

static ucs_status_t take_params(ucp_context_t *context, const ucp_params_t *params)
{
    uint64_t given = params->field_mask;

    context->features = given & UCP_PARAM_FIELD_FEATURES ? params->features : 0;
    if (context->features == 0 || (context->features & ~(uint64_t)KNOWN_FEATURES))
        return ucp_invalid("ucp_init: give UCP_PARAM_FIELD_FEATURES, with UCP_FEATURE_* bits only");
    if (given & UCP_PARAM_FIELD_REQUEST_SIZE)
        context->request_size = params->request_size;
    if (context->request_size > MAX_REQUEST_SIZE)
        return ucp_invalid("ucp_init: request_size may be at most %zu", MAX_REQUEST_SIZE);
    if (given & UCP_PARAM_FIELD_REQUEST_INIT)
        context->request_init = params->request_init;
    if (given & UCP_PARAM_FIELD_REQUEST_CLEANUP)
        context->request_cleanup = params->request_cleanup;
    context->is_shared = (given & UCP_PARAM_FIELD_MT_WORKERS_SHARED) && params->mt_workers_shared;
    ucp_set_name(context->name, given & UCP_PARAM_FIELD_NAME ? params->name : NULL, context);
    return UCS_OK;
}

static ucs_status_t prepare_encryption(ucp_context_t *context)
{
    const ucs_settings_t *settings = &context->settings;

    if (!settings->encrypt) {
        if (settings->key[0] != '\0' || settings->key_file[0] != '\0')
            ucs_log_once(UCS_LOG_LEVEL_WARN,
                         "%s is set, but nothing is encrypted without UCX_ENCRYPT=y",
                         settings->key[0] != '\0' ? "UCX_KEY" : "UCX_KEY_FILE");
        return UCS_OK;
    }

    ucs_status_t status = ucs_tls_load();
    if (status == UCS_OK)
        status = ucs_key_read(settings, &context->listener_key);
    context->has_listener_key = status == UCS_OK;
    return status == UCS_ERR_NO_ELEM ? UCS_OK : status;
}

static void warn_of_missing_devices(const ucp_context_t *context)
{
    const char *wanted = context->settings.net_devices;

    if (strcasecmp(wanted, "all") == 0 || wanted[0] == '^' || (context->caps & UCT_CAP_NETWORK) ||
        !(context->settings.transports & (UCS_TL_TCP | UCS_TL_VERBS)))
        return;
    ucs_log(UCS_LOG_LEVEL_WARN,
            "UCX_NET_DEVICES=%s names no usable device, so other hosts are unreachable; "
            "ucx_info -d lists the devices",
            wanted);
}

static ucs_status_t open_transports(ucp_context_t *context)
{
    bool any = false;

    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        ucp_resource_t *resource = &context->resources[i];
        const uct_transport_ops_t *ops;

        resource->name = uct_transport_find(i, &context->settings, &ops, resource->absence);
        if (resource->name == NULL)
            break;
        context->resource_count++;
        if (ops != NULL && uct_transport_open(ops, &context->settings, &resource->transport,
                                              resource->absence) == UCS_OK) {
            uint32_t caps = resource->transport->ops.caps;

            any = true;
            context->caps |= caps;
            context->has_rdma |= (caps & UCT_CAP_NETWORK) && resource->transport->bulk_name != NULL;
            continue;
        }
        resource->transport = NULL;
        ucs_log(UCS_LOG_LEVEL_DEBUG, "no %s transport: %s", resource->name, resource->absence);
    }
    if (any) {
        warn_of_missing_devices(context);
        return UCS_OK;
    }
    for (unsigned i = 0; i < context->resource_count; i++)
        ucs_log(UCS_LOG_LEVEL_ERROR, "no transport is usable; %s: %s", context->resources[i].name,
                context->resources[i].absence);
    return UCS_ERR_NO_DEVICE;
}

ucs_status_t ucp_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucp_params_t *params, const ucp_config_t *config,
                              ucp_context_h *context_p)
{
    if (params == NULL || context_p == NULL)
        return ucp_invalid("ucp_init: params and the result must not be NULL");

    ucp_context_t *context = calloc(1, sizeof(*context));
    if (context == NULL)
        return ucs_report_errno("create a context");
    context->fork_generation = ucs_fork_generation();
    pthread_mutex_init(&context->lock, NULL);
    ucs_list_init(&context->mappings);
    ucp_parts_install(context);
    ucs_fences_init();

    ucs_status_t status = UCS_OK;
    if (config != NULL)
        context->settings = config->settings;
    else
        status = ucs_settings_read(&context->settings, NULL, NULL);
    if (status == UCS_OK) {
        ucs_settings_apply(&context->settings);
        status = take_params(context, params);
    }
    if (status == UCS_OK)
        status = prepare_encryption(context);
    if (status == UCS_OK)
        status = ucp_gpu_open(context);
    if (status == UCS_OK)
        status = open_transports(context);
    if (status != UCS_OK) {
        ucp_cleanup(context);
        return status;
    }
    if (api_major_version != UCP_API_MAJOR || api_minor_version > UCP_API_MINOR)
        ucs_log(UCS_LOG_LEVEL_DIAG, "the program was built for UCP %u.%u, and this is UCP %s",
                api_major_version, api_minor_version, ucp_get_version_string());
    *context_p = context;
    return UCS_OK;
}

void ucp_cleanup(ucp_context_h context)
{
    if (context == NULL || ucp_context_is_inherited(context))
        return;
    ucp_mem_unmap_all(context);
    for (unsigned i = 0; i < context->resource_count; i++) {
        uct_transport_t *transport = context->resources[i].transport;
        if (transport != NULL)
            transport->ops.close(transport);
    }
    ucp_gpu_close(context);
    pthread_mutex_destroy(&context->lock);
    explicit_bzero(context, sizeof(*context)); /* it may hold a key */
    free(context);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr)
{
    if (attr->field_mask & UCP_ATTR_FIELD_REQUEST_SIZE)
        attr->request_size = UCP_REQUEST_SIZE;
    if (attr->field_mask & UCP_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = context->is_shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    /* NIXL takes a missing RDMA bit to mean that the adapters go unused, and warns. */
    if (attr->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
        attr->memory_types =
            uct_memory_types() | (context->has_rdma ? UCS_BIT(UCS_MEMORY_TYPE_RDMA) : 0);
    if (attr->field_mask & UCP_ATTR_FIELD_NAME)
        memcpy(attr->name, context->name, sizeof(attr->name));
    if (attr->field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE)
        attr->device_counter_size = sizeof(uint64_t);
    return UCS_OK;
}

/* Open MPI parses the resource lines to decide whether to use UCP, so their form is fixed. */
void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    unsigned number = 0;

    fprintf(stream, "#\n# UCP context %s, Laneway " PACKAGE_VERSION "\n#\n", context->name);
    for (unsigned i = 0; i < context->resource_count; i++) {
        const uct_transport_t *transport = context->resources[i].transport;

        for (unsigned device = 0; transport != NULL && device < transport->netdev_count; device++) {
            fprintf(stream, "#      resource %-2u :  md %-2u dev %-2u flags -- %s/%s\n", number, i,
                    number, transport->ops.name, transport->netdevs[device].name);
            number++;
        }
    }
    ucp_gpu_print(context, number, stream);
    fputs("#\n", stream);
}

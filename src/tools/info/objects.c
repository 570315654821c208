/* Makes a context, a worker, an endpoint or an allocation, and lets the library describe it. */
#include "info.h"

#include <ucp/api/ucp.h>

#include <string.h>

static bool succeeded(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        fprintf(stderr, "ucx_info: cannot %s: %s\n", what, ucs_status_string(status));
    return status == UCS_OK;
}

static uint64_t features_of(const char *letters)
{
    static const uint64_t features[128] = {
        ['a'] = UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
        ['d'] = UCP_FEATURE_DEVICE,
        ['m'] = UCP_FEATURE_AM,
        ['r'] = UCP_FEATURE_RMA,
        ['s'] = UCP_FEATURE_STREAM,
        ['t'] = UCP_FEATURE_TAG,
        ['w'] = UCP_FEATURE_WAKEUP,
        ['x'] = UCP_FEATURE_EXPORTED_MEMH,
    };
    uint64_t all = 0;

    for (; *letters != '\0'; letters++)
        all |= features[(unsigned char)*letters];
    return all;
}

static bool open_context(const info_objects_t *wanted, const char *prefix, ucp_context_h *context)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = features_of(wanted->features)};
    ucp_config_t *config;
    ucs_status_t status = ucp_config_read(prefix, NULL, &config);

    if (status == UCS_OK) {
        if (wanted->transports != NULL)
            status = ucp_config_modify(config, "TLS", wanted->transports);
        if (status == UCS_OK)
            status = ucp_init(&params, config, context);
        ucp_config_release(config);
    }
    return succeeded(status, "create a context");
}

static bool print_endpoint(ucp_worker_h worker, ucp_worker_h peer, const info_objects_t *wanted)
{
    ucp_worker_attr_t attr = {
        .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        .address_flags = wanted->peer == INFO_PEER_INTER ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0};
    ucp_ep_h ep;

    if (!succeeded(ucp_worker_query(peer, &attr), "get an address"))
        return false;

    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .address = attr.address,
        .err_mode = strchr(wanted->features, 'e') != NULL ? UCP_ERR_HANDLING_MODE_PEER
                                                          : UCP_ERR_HANDLING_MODE_NONE};
    bool ok = succeeded(ucp_ep_create(worker, &params, &ep), "create an endpoint");
    if (ok)
        ucp_ep_print_info(ep, stdout);
    ucp_worker_release_address(peer, attr.address);
    return ok;
}

static bool print_workers(ucp_context_h context, const info_objects_t *wanted)
{
    unsigned needed = wanted->endpoint && wanted->peer != INFO_PEER_SELF ? 2 : 1, count = 0;
    ucp_worker_params_t params = {0};
    ucp_worker_h workers[2];

    while (count < needed &&
           succeeded(ucp_worker_create(context, &params, &workers[count]), "create a worker"))
        count++;

    bool ok = count == needed;
    if (ok && wanted->worker)
        ucp_worker_print_info(workers[0], stdout);
    if (ok && wanted->endpoint)
        ok = print_endpoint(workers[0], workers[count - 1], wanted);
    while (count > 0)
        ucp_worker_destroy(workers[--count]);
    return ok;
}

bool info_print_objects(const info_objects_t *wanted, const char *prefix)
{
    ucp_context_h context = NULL;

    if (!open_context(wanted, prefix, &context))
        return false;
    if (wanted->memory != NULL)
        ucp_mem_print_info(wanted->memory, context, stdout);
    if (wanted->context)
        ucp_context_print_info(context, stdout);

    bool ok = !(wanted->worker || wanted->endpoint) || print_workers(context, wanted);
    ucp_cleanup(context);
    return ok;
}

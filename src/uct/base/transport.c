/* The list of transports, and the defaults for their optional operations. */
#include <uct/base/base.h>

#include <ucs/sys/module.h>

#include <stdio.h>

static const struct {
    const char *name;
    unsigned setting_bits;
    const uct_transport_ops_t *built_in; /* NULL for a module */
} known[] = {
    {"self", UCS_TL_SELF, &uct_self_transport},
    {"shm", UCS_TL_SHM, &uct_shm_transport},
    {"verbs", UCS_TL_VERBS, NULL},
    {"tcp", UCS_TL_TCP, &uct_tcp_transport},
};

const char *uct_transport_find(unsigned index, const ucs_settings_t *settings,
                               const uct_transport_ops_t **ops, char why[UCT_MAX_WHY])
{
    if (index >= ucs_static_array_size(known))
        return NULL;

    *ops = NULL;
    if (!(settings->transports & known[index].setting_bits))
        snprintf(why, UCT_MAX_WHY, "left out by UCX_TLS=%s", ucs_settings_text(settings, "TLS"));
    else if (known[index].built_in != NULL)
        *ops = known[index].built_in;
    else
        *ops = ucs_module_load(known[index].name, "uct_transport_module", why, UCT_MAX_WHY);
    return known[index].name;
}

static ucs_status_t refuse_register(uct_transport_t *transport, const uct_region_t *region,
                                    uct_key_t *key, void **handle)
{
    return UCS_ERR_UNSUPPORTED;
}

static void ignore_deregister(uct_transport_t *transport, void *handle)
{
}

static ucs_status_t refuse_export(uct_transport_t *transport, const uct_region_t *region,
                                  uct_key_t *key)
{
    return UCS_ERR_UNSUPPORTED;
}

static ucs_status_t refuse_import(uct_transport_t *transport, const uct_key_t *key,
                                  uct_view_t **view)
{
    return UCS_ERR_UNSUPPORTED;
}

static bool never_accepting(uct_iface_t *iface, uint64_t peer_id)
{
    return false;
}

static bool always_flushed(uct_link_t *link)
{
    return true;
}

static ucs_status_t refuse_expose(uct_link_t *link, const void *address, size_t length,
                                  ucs_memory_type_t type, uct_key_t *key, void **handle)
{
    return UCS_ERR_UNSUPPORTED;
}

static void ignore_conceal(uct_link_t *link, void *handle, bool abandoned)
{
}

static uct_read_rank_t rank_impossible(uct_link_t *link, const uct_key_t *key)
{
    return UCT_READ_IMPOSSIBLE;
}

static ucs_status_t refuse_read(uct_link_t *link, const uct_key_t *key, size_t offset, void *to,
                                size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    return UCS_ERR_UNSUPPORTED;
}

static ucs_status_t refuse_write(uct_link_t *link, const uct_key_t *key, size_t offset,
                                 const void *from, size_t length, ucs_memory_type_t type,
                                 uct_completion_t *completion)
{
    return UCS_ERR_UNSUPPORTED;
}

static ucs_status_t refuse_view(uct_link_t *link, const uct_key_t *key, uct_view_t **view)
{
    return UCS_ERR_UNSUPPORTED;
}

static void fill_defaults(uct_transport_ops_t *ops)
{
    ops->register_region = ops->register_region ? ops->register_region : refuse_register;
    ops->deregister_region = ops->deregister_region ? ops->deregister_region : ignore_deregister;
    ops->export_region = ops->export_region ? ops->export_region : refuse_export;
    ops->import_region = ops->import_region ? ops->import_region : refuse_import;
    ops->is_accepting = ops->is_accepting ? ops->is_accepting : never_accepting;
    ops->is_flushed = ops->is_flushed ? ops->is_flushed : always_flushed;
    ops->expose = ops->expose ? ops->expose : refuse_expose;
    ops->conceal = ops->conceal ? ops->conceal : ignore_conceal;
    ops->rank_read = ops->rank_read ? ops->rank_read : rank_impossible;
    ops->read = ops->read ? ops->read : refuse_read;
    ops->write = ops->write ? ops->write : refuse_write;
    ops->view = ops->view ? ops->view : refuse_view;
}

ucs_status_t uct_transport_open(const uct_transport_ops_t *ops, const ucs_settings_t *settings,
                                uct_transport_t **transport, char why[UCT_MAX_WHY])
{
    if (ops->version != UCT_TRANSPORT_VERSION) {
        snprintf(why, UCT_MAX_WHY, "its module has interface version %u, not %u; rebuild it",
                 ops->version, UCT_TRANSPORT_VERSION);
        return UCS_ERR_NO_DEVICE;
    }

    why[0] = '\0';
    ucs_status_t status = ops->open(settings, transport, why);
    if (status != UCS_OK) {
        if (why[0] == '\0')
            snprintf(why, UCT_MAX_WHY, "%s", ucs_status_string(status));
        return status;
    }
    (*transport)->ops = *ops;
    (*transport)->settings = settings;
    if (settings->bulk_rma_thresh != UCS_SIZE_AUTO && (*transport)->bulk_name != NULL)
        (*transport)->sizes.bulk_rma = settings->bulk_rma_thresh;
    fill_defaults(&(*transport)->ops);
    return UCS_OK;
}

void uct_iface_init(uct_iface_t *iface, uct_transport_t *transport, const uct_worker_t *worker)
{
    *iface = (uct_iface_t){
        .poll = transport->ops.poll, .worker = *worker, .transport = transport, .event_fd = -1};
}

/* The list of transports, built in and loaded, and opening one. */
#include <uct/base/base.h>

#include <ucs/log/log.h>
#include <ucs/sys/module.h>

#include <pthread.h>
#include <stdio.h>

typedef struct {
    ucs_module_name_t name;
    unsigned setting_bits;               /* UCS_TL_*; 0 for one from outside the tree */
    const uct_transport_ops_t *built_in; /* NULL for a module */
} entry_t;

/* Best first. Whoever installs a module wants it used, so those come before the networks. */
static const entry_t before_modules[] = {{"self", UCS_TL_SELF, &uct_self_transport},
                                         {"shm", UCS_TL_SHM, &uct_shm_transport}};
static const entry_t after_modules[] = {{"verbs", UCS_TL_VERBS, NULL},
                                        {"tcp", UCS_TL_TCP, &uct_tcp_transport}};

/* Listed once, so that every context of a process has the same transports at the same indices. */
static pthread_once_t listed = PTHREAD_ONCE_INIT;
static entry_t entries[UCT_MAX_TRANSPORTS];
static size_t entry_count;

static void list_transports(void)
{
    const size_t first = ucs_static_array_size(before_modules);
    ucs_module_name_t names[UCT_MAX_TRANSPORTS];
    size_t count =
        ucs_module_names(UCS_TRANSPORT_MODULE_PREFIX, "transport module", names,
                         UCT_MAX_TRANSPORTS - first - ucs_static_array_size(after_modules));

    memcpy(entries, before_modules, sizeof(before_modules));
    for (size_t i = 0; i < count; i++)
        memcpy(entries[first + i].name, names[i], sizeof(names[i]));
    memcpy(entries + first + count, after_modules, sizeof(after_modules));
    entry_count = first + count + ucs_static_array_size(after_modules);
}

static const uct_transport_ops_t *load(const entry_t *entry, char why[UCT_MAX_WHY])
{
    char module[sizeof(UCS_TRANSPORT_MODULE_PREFIX) + sizeof(entry->name)];

    snprintf(module, sizeof(module), "%s%s",
             entry->setting_bits == 0 ? UCS_TRANSPORT_MODULE_PREFIX : "", entry->name);

    const uct_transport_ops_t *ops =
        ucs_module_load(module, "uct_transport_module", why, UCT_MAX_WHY);
    if (ops == NULL || ops->version == UCT_TRANSPORT_VERSION)
        return ops;
    snprintf(why, UCT_MAX_WHY, "its module has interface version %u, not %u; rebuild it",
             ops->version, UCT_TRANSPORT_VERSION);
    return NULL;
}

/* What is wrong with the table of a transport from outside the tree, or NULL. */
static const char *find_fault(const entry_t *entry, const uct_transport_ops_t *ops)
{
    char unused[UCT_MAX_WHY];

    if (ops->name == NULL || !ops->open || !ops->close || !ops->create_iface ||
        !ops->destroy_iface || !ops->poll || !ops->arm || !ops->reaches || !ops->connect ||
        !ops->close_link || !ops->send || !ops->reserve || !ops->commit)
        return "its table lacks a name or a required operation";
    if ((((ops->caps & UCT_CAP_LOCAL) || ops->segments) && !ops->revocation) ||
        (ops->segments && !ops->bulk) || (ops->files && !ops->gather) ||
        (ops->mappings && !ops->regions))
        return "its table lacks an optional table that another, or a capability, needs";
    if (ops->wire_id < UCT_FIRST_EXTERNAL_WIRE_ID)
        return "its wire id is one of Laneway's own; choose one from 128 to 255";
    for (const entry_t *other = entries; other < entry; other++) {
        const uct_transport_ops_t *theirs = other->setting_bits == 0 ? load(other, unused) : NULL;

        if (theirs != NULL && theirs->wire_id == ops->wire_id)
            return "another module has its wire id; remove one of them";
    }
    return NULL;
}

static const uct_transport_ops_t *load_external(const entry_t *entry, char why[UCT_MAX_WHY])
{
    const uct_transport_ops_t *ops = load(entry, why);
    const char *fault = ops != NULL ? find_fault(entry, ops) : NULL;

    if (fault != NULL)
        snprintf(why, UCT_MAX_WHY, "%s", fault);
    if (ops != NULL && fault == NULL)
        return ops;
    ucs_log(UCS_LOG_LEVEL_WARN, "the transport %s is unusable: %s", entry->name, why);
    return NULL;
}

const char *uct_transport_find(unsigned index, const ucs_settings_t *settings,
                               const uct_transport_ops_t **ops, char why[UCT_MAX_WHY])
{
    pthread_once(&listed, list_transports);
    if (index >= entry_count)
        return NULL;

    const entry_t *entry = &entries[index];
    const char *allowed = ucs_settings_text(settings, "TLS");
    bool is_external = entry->setting_bits == 0;

    *ops = NULL;
    if (is_external ? !ucs_list_setting_allows(allowed, entry->name)
                    : !(settings->transports & entry->setting_bits))
        snprintf(why, UCT_MAX_WHY, "left out by UCX_TLS=%s", allowed);
    else if (entry->built_in != NULL)
        *ops = entry->built_in;
    else
        *ops = is_external ? load_external(entry, why) : load(entry, why);
    if (*ops != NULL && settings->encrypt && !((*ops)->caps & (UCT_CAP_LOCAL | UCT_CAP_ENCRYPTS))) {
        snprintf(why, UCT_MAX_WHY, "left out by UCX_ENCRYPT=y, because it cannot encrypt");
        *ops = NULL;
    }
    return entry->name;
}

static bool always_flushed(uct_link_t *link)
{
    return true;
}

static bool never_accepting(uct_iface_t *iface, uint64_t peer_id)
{
    return false;
}

ucs_status_t uct_transport_open(const uct_transport_ops_t *ops, const ucs_settings_t *settings,
                                uct_transport_t **result, char why[UCT_MAX_WHY])
{
    why[0] = '\0';
    ucs_status_t status = ops->open(settings, result, why);
    if (status != UCS_OK) {
        if (why[0] == '\0')
            snprintf(why, UCT_MAX_WHY, "%s", ucs_status_string(status));
        return status;
    }

    uct_transport_t *transport = *result;
    transport->ops = *ops;
    transport->settings = settings;
    if (ops->is_flushed == NULL)
        transport->ops.is_flushed = always_flushed;
    if (ops->is_accepting == NULL)
        transport->ops.is_accepting = never_accepting;
    /* A file that the kernel sent by itself would not be encrypted. */
    if (settings->encrypt && (ops->caps & UCT_CAP_ENCRYPTS))
        transport->ops.files = NULL;
    if (ops->bulk == NULL)
        transport->bulk_name = NULL;
    if (settings->bulk_rma_thresh != UCS_SIZE_AUTO && transport->bulk_name != NULL)
        transport->sizes.bulk_rma = settings->bulk_rma_thresh;
    return UCS_OK;
}

void uct_iface_init(uct_iface_t *iface, uct_transport_t *transport, const uct_worker_t *worker)
{
    *iface = (uct_iface_t){
        .poll = transport->ops.poll, .worker = *worker, .transport = transport, .event_fd = -1};
}

/* Registration of host and GPU memory, and the keys that open it to peers. */
#include <uct/verbs/memory.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

verbs_registration_t *verbs_registration_create(const verbs_transport_t *transport,
                                                const void *address, size_t length, unsigned access,
                                                const uct_memory_t *memory, int numa_node)
{
    verbs_registration_t *registration = malloc(sizeof(*registration));
    uct_md_device_info_t gpu = {0};

    if (registration == NULL)
        return NULL;
    if (memory->domain != NULL && transport->base.netdev_count > 1 &&
        memory->domain->ops.query_device(memory->md.device, &gpu) != UCS_OK)
        gpu.pci_address[0] = '\0';
    *registration =
        (verbs_registration_t){.address = (void *)address,
                               .length = length,
                               .access = access,
                               .memory = *memory,
                               .ranking = verbs_rank_ports(transport, numa_node, gpu.pci_address),
                               .users = 1};
    ucs_list_init(&registration->link);
    return registration;
}

void verbs_registration_revoke(verbs_registration_t *registration)
{
    for (unsigned i = 0; i < VERBS_MAX_PORTS; i++) {
        if (registration->mrs[i] != NULL)
            ibv_dereg_mr(registration->mrs[i]);
        registration->mrs[i] = NULL;
    }
    registration->keyed_by = 0;
}

void verbs_registration_put(verbs_registration_t *registration)
{
    if (--registration->users > 0)
        return;
    verbs_registration_revoke(registration);
    free(registration);
}

bool verbs_allocation_id(const uct_memory_t *memory, const void *address, size_t length,
                         uint64_t *id)
{
    uct_md_extent_t extent;

    if (memory->domain->ops.find_extent == NULL ||
        memory->domain->ops.find_extent(&memory->md, address, &extent) != UCS_OK)
        return false;
    *id = extent.id;
    return ucs_range_contains(extent.base, extent.length, (uintptr_t)address, length);
}

/*
 * With relaxed ordering the adapter's writes may pass each other, but never its completions or
 * reads. That is safe wherever a completion announces the data. A peer's writes have none here, so
 * each must be read back, which those to a GPU are anyway.
 */
static bool is_relaxed(const ucs_settings_t *settings, const verbs_registration_t *registration)
{
    if (!(registration->access & IBV_ACCESS_REMOTE_WRITE) || settings->ib_relaxed_ordering == 0)
        return settings->ib_relaxed_ordering != 0;
    return (registration->access & IBV_ACCESS_REMOTE_READ) &&
           (settings->ib_relaxed_ordering != UCS_NUMBER_AUTO ||
            registration->memory.domain != NULL);
}

static struct ibv_mr *register_dmabuf(const verbs_registration_t *registration, struct ibv_pd *pd,
                                      unsigned access)
{
    const uct_memory_t *memory = &registration->memory;
    uint64_t address = (uintptr_t)registration->address;
    struct ibv_mr *mr = NULL;
    uint64_t offset;
    int fd;

    if (memory->domain->ops.export_dmabuf(&memory->md, registration->address, registration->length,
                                          &fd, &offset) != UCS_OK)
        return NULL;
    /* The kernel maps whole pages, so the two must lie alike within theirs. */
    if ((offset - address) % ucs_page_size() == 0)
        mr = ibv_reg_dmabuf_mr(pd, offset, registration->length, address, fd, (int)access);
    close(fd);
    return mr;
}

static struct ibv_mr *try_to_register(const verbs_registration_t *registration,
                                      const verbs_adapter_t *adapter)
{
    unsigned access = registration->access;
    struct ibv_mr *mr = NULL;

    if (registration->length > adapter->limits.max_mr_size) {
        errno = EMSGSIZE;
        return NULL;
    }
    /* A kernel or an adapter that lacks it ignores it. */
    if (is_relaxed(adapter->transport->base.settings, registration))
        access |= IBV_ACCESS_RELAXED_ORDERING;
    /* On iWARP, the answer to a read arrives as a write. */
    if (adapter->is_iwarp && (access & IBV_ACCESS_LOCAL_WRITE))
        access |= IBV_ACCESS_REMOTE_WRITE;
    if (registration->memory.domain != NULL)
        mr = register_dmabuf(registration, adapter->pd, access);
    /* With a peer-memory module in the kernel, this takes GPU addresses too. */
    if (mr == NULL)
        mr = ibv_reg_mr(adapter->pd, registration->address, registration->length, access);
    return mr;
}

static void report_refusal(const verbs_registration_t *registration, const verbs_adapter_t *adapter,
                           int error)
{
    const char *name = ibv_get_device_name(adapter->context->device);

    if (registration->memory.domain != NULL)
        ucs_log_once(UCS_LOG_LEVEL_DIAG,
                     "rc_verbs: %s cannot register %s memory, which is staged through the host: "
                     "%s; GPUDirect needs dma-buf support in both drivers, or a peer-memory module",
                     name, registration->memory.domain->name, ucs_errno_text(error));
    else if (error == ENOMEM || error == EPERM)
        ucs_log_once(UCS_LOG_LEVEL_WARN,
                     "rc_verbs: %s cannot register %zu bytes, which are copied instead: %s", name,
                     registration->length, verbs_error_text(error));
    else
        ucs_log_once(UCS_LOG_LEVEL_DIAG,
                     "rc_verbs: %s cannot register %zu bytes, which are copied instead: %s", name,
                     registration->length, ucs_errno_text(error));
}

const verbs_keys_t *verbs_registration_on(verbs_registration_t *registration,
                                          const verbs_adapter_t *adapter, verbs_cache_t *cache)
{
    verbs_keys_t *keys = &registration->keys[adapter->index];
    unsigned bit = (unsigned)UCS_BIT(adapter->index);

    if ((registration->keyed_by | registration->refused_by) & bit)
        return registration->keyed_by & bit ? keys : NULL;

    struct ibv_mr *mr = try_to_register(registration, adapter);
    int error = errno;
    if (mr == NULL && error == ENOMEM && cache != NULL && verbs_cache_shed(cache))
        mr = try_to_register(registration, adapter);
    if (mr == NULL) {
        if (error != ENOMEM && registration->memory.domain != NULL)
            registration->refused_by |= bit;
        report_refusal(registration, adapter, error);
        return NULL;
    }
    if (cache != NULL)
        ucs_count(cache->worker->counters, UCS_COUNTER_VERBS_REGISTRATIONS, 1);
    else
        ucs_count_shared(UCS_COUNTER_VERBS_REGISTRATIONS, 1);
    registration->mrs[adapter->index] = mr;
    registration->keyed_by |= bit;
    *keys = (verbs_keys_t){mr->lkey, mr->rkey};
    return keys;
}

unsigned verbs_rails_for(const verbs_transport_t *transport, size_t length)
{
    size_t wanted = transport->base.settings->max_rndv_rails;
    size_t allowed = wanted == UCS_SIZE_AUTO ? 2 : ucs_size_clamp(wanted, 1, VERBS_MAX_RAILS);

    return (unsigned)ucs_size_clamp(length / VERBS_MIN_STRIPE, 1, allowed);
}

static uint8_t flags_of(const ucs_settings_t *settings, const verbs_registration_t *registration)
{
    bool is_unordered = registration->memory.domain != NULL || is_relaxed(settings, registration);

    return (uint8_t)((registration->access & IBV_ACCESS_REMOTE_READ ? UCT_ACCESS_READ : 0) |
                     (registration->access & IBV_ACCESS_REMOTE_WRITE ? UCT_ACCESS_WRITE : 0) |
                     (is_unordered ? VERBS_KEY_UNORDERED : 0) |
                     (registration->is_borrowed ? VERBS_KEY_BORROWED : 0));
}

static void pack_key(const verbs_key_t *key, uct_key_t *packed)
{
    packed->length = offsetof(verbs_key_t, rails);
    memcpy(packed->bytes, key, packed->length);
    for (const verbs_key_rail_t *rail = key->rails; rail < key->rails + key->rail_count; rail++) {
        memcpy(packed->bytes + packed->length, &rail->rkey, sizeof(rail->rkey));
        packed->length += sizeof(rail->rkey);
        packed->length += verbs_site_pack(&rail->site, packed->bytes + packed->length);
    }
}

ucs_status_t verbs_key_make(const verbs_transport_t *transport, verbs_registration_t *registration,
                            size_t length, const verbs_ranking_t *ranking, verbs_cache_t *cache,
                            uint16_t epoch, uct_key_t *packed)
{
    unsigned wanted = verbs_rails_for(transport, length);
    const verbs_port_t *first = NULL;
    verbs_key_t key = {.address = (uintptr_t)registration->address,
                       .length = length,
                       .epoch = epoch,
                       .flags = flags_of(transport->base.settings, registration)};

    for (unsigned i = 0; i < ranking->count && key.rail_count < wanted; i++) {
        const verbs_port_t *port = &transport->ports[ranking->ports[i]];

        if (!port->is_up || (first != NULL && !verbs_ports_are_equal(port, first)))
            continue;

        const verbs_keys_t *keys = verbs_registration_on(registration, port->adapter, cache);
        if (keys == NULL)
            break;
        first = first != NULL ? first : port;
        key.rails[key.rail_count++] = (verbs_key_rail_t){keys->rkey, *verbs_port_site(port)};
    }
    if (key.rail_count == 0)
        return UCS_ERR_UNSUPPORTED;
    pack_key(&key, packed);
    return UCS_OK;
}

bool verbs_key_unpack(const uct_key_t *packed, verbs_key_t *key)
{
    size_t used = offsetof(verbs_key_t, rails);

    if (packed->length < used || packed->length > UCT_MAX_KEY)
        return false;
    memcpy(key, packed->bytes, used);
    if (key->rail_count == 0 || key->rail_count > VERBS_MAX_RAILS)
        return false;
    for (verbs_key_rail_t *rail = key->rails; rail < key->rails + key->rail_count; rail++) {
        if (packed->length - used < sizeof(rail->rkey))
            return false;
        memcpy(&rail->rkey, packed->bytes + used, sizeof(rail->rkey));
        used += sizeof(rail->rkey);

        size_t size = verbs_site_unpack(packed->bytes + used, packed->length - used, &rail->site);
        if (size == 0)
            return false;
        used += size;
    }
    return used == packed->length;
}

/* Registration of host and GPU memory, and the keys that open it to peers. */
#include <uct/verbs/memory.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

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
}

void verbs_registration_destroy(verbs_registration_t *registration)
{
    verbs_registration_revoke(registration);
    free(registration);
}

static struct ibv_mr *register_dmabuf(const verbs_registration_t *registration, struct ibv_pd *pd)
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
        mr = ibv_reg_dmabuf_mr(pd, offset, registration->length, address, fd,
                               (int)registration->access);
    close(fd);
    return mr;
}

static struct ibv_mr *try_to_register(const verbs_registration_t *registration,
                                      const verbs_adapter_t *adapter)
{
    struct ibv_mr *mr = NULL;

    if (registration->length > adapter->max_registration) {
        errno = EMSGSIZE;
        return NULL;
    }
    if (registration->memory.domain != NULL)
        mr = register_dmabuf(registration, adapter->pd);
    /* With a peer-memory module in the kernel, this takes GPU addresses too. */
    if (mr == NULL)
        mr = ibv_reg_mr(adapter->pd, registration->address, registration->length,
                        registration->access);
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

struct ibv_mr *verbs_registration_on(verbs_registration_t *registration,
                                     const verbs_adapter_t *adapter, verbs_cache_t *cache)
{
    struct ibv_mr **mr = &registration->mrs[adapter->index];

    if (*mr != NULL || (registration->refused_by & UCS_BIT(adapter->index)))
        return *mr;
    *mr = try_to_register(registration, adapter);

    int error = errno;
    if (*mr == NULL && error == ENOMEM && cache != NULL && verbs_cache_shed(cache))
        *mr = try_to_register(registration, adapter);
    if (*mr == NULL && error != ENOMEM && registration->memory.domain != NULL)
        registration->refused_by |= (unsigned)UCS_BIT(adapter->index);
    if (*mr == NULL)
        report_refusal(registration, adapter, error);
    else if (cache != NULL)
        ucs_count(cache->counters, UCS_COUNTER_VERBS_REGISTRATIONS, 1);
    else
        ucs_count_shared(UCS_COUNTER_VERBS_REGISTRATIONS, 1);
    return *mr;
}

unsigned verbs_rails_for(const verbs_transport_t *transport, size_t length)
{
    size_t wanted = transport->base.settings->max_rndv_rails;
    size_t allowed = wanted == UCS_SIZE_AUTO ? 2 : ucs_size_clamp(wanted, 1, VERBS_MAX_RAILS);

    return (unsigned)ucs_size_clamp(length / VERBS_MIN_STRIPE, 1, allowed);
}

static size_t packed_size(unsigned rail_count)
{
    return offsetof(verbs_key_t, rails) + rail_count * sizeof(verbs_key_rail_t);
}

ucs_status_t verbs_key_pack(const verbs_transport_t *transport, verbs_registration_t *registration,
                            size_t length, verbs_cache_t *cache, uct_key_t *key)
{
    const verbs_ranking_t *ranking = &registration->ranking;
    size_t wanted = ucs_size_min(verbs_rails_for(transport, length), ranking->count);
    verbs_key_t open = {.address = (uintptr_t)registration->address,
                        .length = length,
                        .access =
                            (registration->access & IBV_ACCESS_REMOTE_READ ? UCT_ACCESS_READ : 0) |
                            (registration->access & IBV_ACCESS_REMOTE_WRITE ? UCT_ACCESS_WRITE : 0),
                        .on_device = registration->memory.domain != NULL};

    for (; open.rail_count < wanted; open.rail_count++) {
        const verbs_port_t *port = &transport->ports[ranking->ports[open.rail_count]];
        if (!verbs_ports_are_equal(port, &transport->ports[ranking->ports[0]]))
            break;

        struct ibv_mr *mr = verbs_registration_on(registration, port->adapter, cache);
        if (mr == NULL)
            break;
        open.rails[open.rail_count] = (verbs_key_rail_t){mr->rkey, port->fabric, port->index};
    }
    if (open.rail_count == 0)
        return UCS_ERR_UNSUPPORTED;
    key->length = packed_size(open.rail_count);
    memcpy(key->bytes, &open, key->length);
    return UCS_OK;
}

bool verbs_key_unpack(const uct_key_t *packed, verbs_key_t *key)
{
    if (packed->length < packed_size(1) || packed->length > packed_size(VERBS_MAX_RAILS))
        return false;
    memcpy(key, packed->bytes, packed->length);
    return packed->length == packed_size(key->rail_count);
}

ucs_status_t verbs_register_region(uct_transport_t *base, const uct_region_t *region,
                                   uct_key_t *key, void **handle)
{
    const verbs_transport_t *transport = (verbs_transport_t *)base;
    const void *address = (const void *)(uintptr_t)region->address;
    unsigned access = 0;
    uct_memory_t memory;

    if (region->access & UCT_ACCESS_READ)
        access |= IBV_ACCESS_REMOTE_READ;
    if (region->access & UCT_ACCESS_WRITE)
        access |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
    /* Nothing is pinned that no RDMA would ever reach. */
    if (access == 0 || region->length < base->sizes.bulk_rma ||
        uct_memory_detect(address, (ucs_memory_type_t)region->memory_type, &memory) != UCS_OK ||
        !verbs_may_register(base->settings, &memory))
        return UCS_ERR_UNSUPPORTED;

    verbs_registration_t *registration = verbs_registration_create(
        transport, address, region->length, access, &memory, ucs_topology_current_node());
    if (registration == NULL)
        return UCS_ERR_NO_MEMORY;

    ucs_status_t status = verbs_key_pack(transport, registration, region->length, NULL, key);
    if (status == UCS_OK)
        *handle = registration;
    else
        verbs_registration_destroy(registration);
    return status;
}

void verbs_deregister_region(uct_transport_t *base, void *handle)
{
    verbs_registration_destroy(handle);
    ((verbs_transport_t *)base)->regions_ended++;
}

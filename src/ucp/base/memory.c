/* Mapping, allocating, describing, exporting and importing memory. */
#include <ucp/base/memory.h>

#include <ucs/sys/fd.h>
#include <uct/device/cpu_copy.h>
#include <uct/device/queue.h>

#include <stdlib.h>
#include <sys/mman.h>

static ucs_status_t check_map_params(const uct_region_t *region, unsigned flags)
{
    if ((flags & UCP_MEM_MAP_FIXED) && (!(flags & UCP_MEM_MAP_ALLOCATE) || region->address == 0 ||
                                        region->address % ucs_page_size() != 0))
        return ucp_invalid("ucp_mem_map: UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and an "
                           "address at the start of a page");
    if ((flags & UCP_MEM_MAP_LOCK) && (flags & UCP_MEM_MAP_NONBLOCK))
        return ucp_invalid("ucp_mem_map: give UCP_MEM_MAP_LOCK or UCP_MEM_MAP_NONBLOCK, not both");
    if (!(flags & UCP_MEM_MAP_ALLOCATE) && region->length > 0 &&
        (region->address == 0 || region->address + region->length < region->address))
        return ucp_invalid("ucp_mem_map: give the address of %zu bytes, or UCP_MEM_MAP_ALLOCATE",
                           (size_t)region->length);
    if ((flags & UCP_MEM_MAP_FIXED) && region->memory_type != UCS_MEMORY_TYPE_HOST)
        return ucp_invalid("ucp_mem_map: UCP_MEM_MAP_FIXED is for host memory only");
    return UCS_OK;
}

static uct_region_t region_asked_for(const ucp_mem_map_params_t *params)
{
    uint64_t given = params->field_mask;
    uct_region_t region = {.length = params->length,
                           .access = UCT_ACCESS_READ | UCT_ACCESS_WRITE,
                           .memory_type = UCS_MEMORY_TYPE_HOST};

    if (given & UCP_MEM_MAP_PARAM_FIELD_ADDRESS)
        region.address = (uintptr_t)params->address;
    if (given & UCP_MEM_MAP_PARAM_FIELD_PROT)
        region.access = (params->prot & UCP_MEM_MAP_PROT_REMOTE_READ ? UCT_ACCESS_READ : 0) |
                        (params->prot & UCP_MEM_MAP_PROT_REMOTE_WRITE ? UCT_ACCESS_WRITE : 0);
    if ((given & UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE) &&
        params->memory_type != UCS_MEMORY_TYPE_UNKNOWN)
        region.memory_type = (uint32_t)params->memory_type;
    return region;
}

/* A transport that refuses still reaches the memory by message. */
static void register_with_transports(struct ucp_mem *memh)
{
    for (unsigned i = 0; i < memh->context->resource_count; i++) {
        uct_transport_t *transport = memh->context->resources[i].transport;

        memh->registrations[i].exists = transport != NULL && transport->ops.regions != NULL &&
                                        transport->ops.regions->register_region(
                                            transport, &memh->region, &memh->registrations[i].key,
                                            &memh->registrations[i].handle) == UCS_OK;
    }
}

/* Whether a peer on this machine could copy the memory on its own device. */
static bool may_share(const struct ucp_mem *memh)
{
    return (memh->context->caps & UCT_CAP_LOCAL) && memh->memory.domain != NULL &&
           uct_domain_has_ipc(memh->memory.domain, memh->context->settings.transports);
}

/* Allocates device memory, or finds out what given memory is. */
static ucs_status_t place_in_domain(struct ucp_mem *memh, const ucp_mem_map_params_t *params,
                                    uct_region_t *region, unsigned *flags)
{
    ucs_memory_type_t type = params->field_mask & UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE
                                 ? params->memory_type
                                 : UCS_MEMORY_TYPE_UNKNOWN;

    if (*flags & UCP_MEM_MAP_ALLOCATE) {
        /* Registered host memory can do all that an adapter's own memory can. */
        if (type == UCS_MEMORY_TYPE_RDMA && memh->context->has_rdma)
            region->memory_type = UCS_MEMORY_TYPE_HOST;
        if (region->memory_type == UCS_MEMORY_TYPE_HOST)
            return UCS_OK;

        ucs_status_t status = uct_memory_allocate(type, region->length, &memh->allocation);
        if (status != UCS_OK)
            return status;
        region->address = (uintptr_t)memh->allocation.address;
        *flags &= ~(unsigned)UCP_MEM_MAP_ALLOCATE;
    }

    ucs_status_t status = uct_memory_detect((const void *)region->address, type, &memh->memory);
    region->memory_type = memh->memory.domain != NULL ? memh->memory.md.type : UCS_MEMORY_TYPE_HOST;
    if (memh->memory.domain != NULL)
        *flags &= ~(unsigned)UCP_MEM_MAP_LOCK;
    /* So that no transfer with this handle has to ask the driver. */
    if (memh->memory.domain != NULL && memh->memory.domain->ops.find_extent != NULL)
        uct_share_find_extent(&memh->memory, (const void *)region->address, region->length,
                              &memh->memory.extent);
    return status;
}

static ucs_status_t map_own(struct ucp_mem *memh, const ucp_mem_map_params_t *params)
{
    unsigned flags = params->field_mask & UCP_MEM_MAP_PARAM_FIELD_FLAGS ? params->flags : 0;

    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH))
        return ucp_invalid("ucp_mem_map: give a length");

    uct_region_t region = region_asked_for(params);
    ucs_status_t status = check_map_params(&region, flags);
    if (status == UCS_OK && region.length > 0)
        status = place_in_domain(memh, params, &region, &flags);
    if (status != UCS_OK || region.length == 0)
        return status;

    status = uct_region_create(&region, flags & UCP_MEM_MAP_FIXED      ? UCT_PLACE_FIXED
                                        : flags & UCP_MEM_MAP_ALLOCATE ? UCT_PLACE_NEAR
                                                                       : UCT_PLACE_GIVEN);
    if (status != UCS_OK)
        return status;
    memh->region = region;
    if ((flags & UCP_MEM_MAP_LOCK) && mlock((void *)region.address, region.length) != 0)
        return ucs_report_errno("lock memory for UCP_MEM_MAP_LOCK (see ulimit -l)");
    register_with_transports(memh);
    return UCS_OK;
}

bool ucp_key_section(const void *packed, uint8_t wire_id, uct_key_t *key)
{
    const void *bytes = ucp_packed_section(packed, wire_id, &key->length);

    if (bytes == NULL || key->length > sizeof(key->bytes))
        return false;
    memcpy(key->bytes, bytes, key->length);
    return true;
}

static ucs_status_t import(struct ucp_mem *memh, const void *exported)
{
    ucp_key_header_t header;
    ucs_status_t status =
        ucp_packed_open(exported, SIZE_MAX, UCP_PACKED_EXPORT, &header, sizeof(header));

    if (status != UCS_OK || header.length == 0)
        return status;

    status = UCS_ERR_UNREACHABLE;
    for (unsigned i = 0; i < memh->context->resource_count && status != UCS_OK; i++) {
        uct_transport_t *transport = memh->context->resources[i].transport;
        uct_key_t key;

        if (transport != NULL && transport->ops.exports != NULL &&
            ucp_key_section(exported, transport->ops.wire_id, &key))
            status = transport->ops.exports->import_region(transport, &key, &memh->imported);
    }
    if (status == UCS_OK)
        memh->region = memh->imported->region;
    else
        ucs_log(UCS_LOG_LEVEL_ERROR,
                "cannot import a memory handle (%s); it must still be mapped, by a process on this "
                "machine, and UCX_TLS must allow shm on both sides",
                ucs_status_string(status));
    return status;
}

static void destroy(struct ucp_mem *memh)
{
    for (unsigned i = 0; i < memh->context->resource_count; i++) {
        uct_transport_t *transport = memh->context->resources[i].transport;

        if (memh->registrations[i].exists && memh->registrations[i].handle != NULL)
            transport->ops.regions->deregister_region(transport, memh->registrations[i].handle);
    }
    if (memh->imported != NULL)
        memh->imported->release(memh->imported);
    else if (memh->region.id != 0)
        uct_region_destroy(&memh->region);
    /* Only now, so that an importer that has let go sees that it must not map it again. */
    if (memh->memory.domain != NULL) {
        uct_exporter_withdraw(memh->region.address, memh->region.length);
        uct_region_await_copies(memh->region.id);
        uct_cpu_mappings_close(memh->memory.extent.base, memh->memory.extent.length);
    }
    if (memh->allocation.domain != NULL)
        uct_memory_release(&memh->allocation);
    free(memh);
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p)
{
    if (context == NULL || params == NULL || memh_p == NULL)
        return ucp_invalid("ucp_mem_map: no argument may be NULL");

    struct ucp_mem *memh =
        calloc(1, sizeof(*memh) + context->resource_count * sizeof(memh->registrations[0]));
    if (memh == NULL)
        return ucs_report_errno("map memory");
    memh->context = context;

    ucs_status_t status = (params->field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) &&
                                  params->exported_memh_buffer != NULL
                              ? import(memh, params->exported_memh_buffer)
                              : map_own(memh, params);
    if (status != UCS_OK) {
        destroy(memh);
        return status;
    }
    pthread_mutex_lock(&context->lock);
    ucs_list_append(&context->mappings, &memh->link);
    pthread_mutex_unlock(&context->lock);
    *memh_p = memh;
    return UCS_OK;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh)
{
    if (memh == NULL || memh->context != context)
        return ucp_invalid("ucp_mem_unmap: give a handle, and the context that mapped it");
    if (ucp_context_is_inherited(context))
        return UCS_OK;
    pthread_mutex_lock(&context->lock);
    ucs_list_remove(&memh->link);
    pthread_mutex_unlock(&context->lock);
    destroy(memh);
    return UCS_OK;
}

/* A program may go on using what it allocated and never unmapped, so that stays in its place. */
void ucp_mem_unmap_all(ucp_context_t *context)
{
    ucs_list_for_each_safe (memh, &context->mappings, struct ucp_mem, link) {
        memh->region.disposal = UCT_DISPOSE_KEEP;
        destroy(memh);
    }
}

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr)
{
    if (memh == NULL || attr == NULL)
        return ucp_invalid("ucp_mem_query: no argument may be NULL");
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_ADDRESS)
        attr->address = (void *)memh->region.address;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_LENGTH)
        attr->length = memh->region.length;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = memh->memory.md.type;
    return UCS_OK;
}

ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params)
{
    const uint64_t needed = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                            UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;

    if (memh == NULL || params == NULL || (params->field_mask & needed) != needed ||
        (unsigned)params->advice > UCP_MADV_WILLNEED ||
        !ucs_range_contains(memh->region.address, memh->region.length, (uintptr_t)params->address,
                            params->length))
        return ucp_invalid("ucp_mem_advise: give an advice, and a range within the handle's");

    uintptr_t start = ucs_round_down((uintptr_t)params->address, ucs_page_size());
    if (params->advice == UCP_MADV_WILLNEED && memh->imported == NULL &&
        memh->region.memory_type == UCS_MEMORY_TYPE_HOST)
        madvise((void *)start, (uintptr_t)params->address - start + params->length, MADV_WILLNEED);
    return UCS_OK;
}

static ucs_status_t add_exports(const struct ucp_mem *memh, void *packed)
{
    ucs_status_t status = memh->region.id == 0 ? UCS_OK : UCS_ERR_UNSUPPORTED;

    for (unsigned i = 0; i < memh->context->resource_count && status != UCS_OK; i++) {
        uct_transport_t *transport = memh->context->resources[i].transport;
        uct_key_t key;

        if (transport != NULL && transport->ops.exports != NULL && memh->imported == NULL &&
            memh->memory.domain == NULL &&
            (status = transport->ops.exports->export_region(transport, &memh->region, &key)) ==
                UCS_OK)
            ucp_packed_add_section(packed, transport->ops.wire_id, key.bytes, key.length);
    }
    if (status != UCS_OK)
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot export a memory handle: it must be this process's "
                                     "own host memory, and UCX_TLS must allow shm");
    return status;
}

static void add_sections(const struct ucp_mem *memh, void *packed)
{
    uct_share_key_t share;

    for (unsigned i = 0; i < memh->context->resource_count; i++) {
        if (!memh->registrations[i].exists)
            continue;

        const uct_transport_ops_t *ops = &memh->context->resources[i].transport->ops;
        bool only_watches = memh->memory.domain != NULL && (ops->caps & UCT_CAP_LOCAL);
        ucp_packed_add_section(packed, only_watches ? ucp_watch_section(ops) : ops->wire_id,
                               memh->registrations[i].key.bytes, memh->registrations[i].key.length);
    }
    /* Without it, accesses go by message, and the first one logs why. */
    if (may_share(memh) && uct_share_make_key(&memh->memory, (const void *)memh->region.address,
                                              memh->region.length, &share) == UCS_OK)
        ucp_packed_add_section(packed, UCP_SECTION_DEVICE, &share, sizeof(share));
}

ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p)
{
    if (memh == NULL || params == NULL || buffer_p == NULL || buffer_size_p == NULL)
        return ucp_invalid("ucp_memh_pack: no argument may be NULL");

    const uct_region_t *region = &memh->region;
    const ucp_key_header_t header = {region->id,
                                     region->address,
                                     region->length,
                                     (uint8_t)region->access,
                                     (uint8_t)region->memory_type,
                                     region->heap_offset != 0};
    bool is_export = (params->field_mask & UCP_MEMH_PACK_PARAM_FIELD_FLAGS) &&
                     (params->flags & UCP_MEMH_PACK_FLAG_EXPORT);
    char packed[UCP_PACKED_MAX];

    if (!is_export)
        memh->context->expect_rma();
    ucp_packed_start(packed, is_export ? UCP_PACKED_EXPORT : UCP_PACKED_RKEY, &header,
                     sizeof(header));
    if (!is_export)
        add_sections(memh, packed);

    ucs_status_t status = is_export ? add_exports(memh, packed) : UCS_OK;
    if (status != UCS_OK)
        return status;
    *buffer_size_p = ucp_packed_length(packed);
    *buffer_p = malloc(*buffer_size_p);
    if (*buffer_p == NULL)
        return ucs_report_errno("pack a key");
    memcpy(*buffer_p, packed, *buffer_size_p);
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params)
{
    free(buffer);
}

static bool parse_memory_spec(const char *spec, ucp_mem_map_params_t *params)
{
    const char *comma = strchrnul(spec, ',');
    char size[32];

    params->memory_type = UCS_MEMORY_TYPE_HOST;
    while (*comma != '\0' && params->memory_type < UCS_MEMORY_TYPE_LAST &&
           strcasecmp(comma + 1, ucs_memory_type_names[params->memory_type]) != 0)
        params->memory_type++;
    return (size_t)snprintf(size, sizeof(size), "%.*s", (int)(comma - spec), spec) < sizeof(size) &&
           ucs_size_parse(size, &params->length) && params->memory_type < UCS_MEMORY_TYPE_LAST;
}

void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h memh = NULL;

    if (!parse_memory_spec(mem_spec, &params)) {
        fprintf(stream, "# '%s' is not SIZE[,TYPE], such as 32k or 1m,cuda\n", mem_spec);
        return;
    }

    ucs_status_t status = ucp_mem_map(context, &params, &memh);
    if (memh == NULL) {
        fprintf(stream, "# cannot allocate %s: %s\n", mem_spec, ucs_status_string(status));
        return;
    }
    fprintf(stream, "#\n# UCP memory allocation\n#\n#  allocated %zu bytes of %s memory at %p\n",
            params.length, ucs_memory_type_names[params.memory_type], (void *)memh->region.address);
    fputs("#  registered with:", stream);
    for (unsigned i = 0; i < context->resource_count; i++) {
        if (memh->registrations[i].exists)
            fprintf(stream, " %s", context->resources[i].name);
    }
    fputs("\n#\n", stream);
    ucp_mem_unmap(context, memh);
}

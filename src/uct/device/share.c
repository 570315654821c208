/* Naming this process's device memory for others. */
#include <uct/device/share_wire.h>

#include <ucs/log/log.h>
#include <ucs/stats/counters.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>

#include <stdatomic.h>

static uint64_t mix(uint64_t value)
{
    value = (value ^ (value >> 32)) * UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ (value >> 29)) * UINT64_C(0xd6e8feb86659fd93);
    return value ^ (value >> 32);
}

uint64_t uct_chunk_digest(const uct_md_extent_t *chunk)
{
    return mix(mix(mix(chunk->id) + chunk->base) + chunk->length);
}

ucs_status_t uct_share_visit(const uct_memory_t *memory, uint64_t address, uint64_t length,
                             ucs_status_t (*visit)(const uct_memory_t *memory,
                                                   const uct_md_extent_t *chunk, void *arg),
                             void *arg)
{
    const uct_domain_t *domain = memory->domain;

    for (uint64_t next = address;;) {
        uct_md_extent_t chunk = {0};
        ucs_status_t status = domain->ops.find_extent(&memory->md, (const void *)next, &chunk);

        if (status != UCS_OK)
            return status;
        if (!ucs_range_contains(chunk.base, chunk.length, next, 1) ||
            (next != address && (chunk.base != next || !uct_extent_is_chunked(domain, &chunk))))
            return uct_md_fail(UCS_ERR_INVALID_ADDR, "the driver gave a range without the buffer");
        status = visit(memory, &chunk, arg);
        next = chunk.base + chunk.length;
        if (status != UCS_OK || next - address >= length || !uct_extent_is_chunked(domain, &chunk))
            return status;
    }
}

static ucs_status_t add_chunk(const uct_memory_t *memory, const uct_md_extent_t *chunk, void *arg)
{
    uct_md_extent_t *whole = arg;
    uint64_t id =
        uct_extent_is_chunked(memory->domain, chunk) ? uct_chunk_digest(chunk) : chunk->id;

    if (whole->length == 0)
        *whole = (uct_md_extent_t){chunk->base, 0, 0, chunk->device, chunk->route};
    whole->length += chunk->length;
    whole->id += id;
    return UCS_OK;
}

ucs_status_t uct_share_find_extent(const uct_memory_t *memory, const void *address, size_t length,
                                   uct_md_extent_t *extent)
{
    uct_md_extent_t whole = {0};
    ucs_status_t status = uct_share_visit(memory, (uintptr_t)address, length, add_chunk, &whole);

    if (status == UCS_OK)
        *extent = whole;
    return status;
}

ucs_status_t uct_share_make_key(const uct_memory_t *memory, const void *address, size_t length,
                                uct_share_key_t *key)
{
    int descriptor = -1;

    *key = (uct_share_key_t){.process = uct_process_id()};
    ucs_status_t status = uct_share_find_extent(memory, address, length, &key->extent);
    if (status != UCS_OK)
        return status;
    if (!ucs_range_contains(key->extent.base, key->extent.length, (uintptr_t)address, length))
        return uct_md_fail(UCS_ERR_INVALID_ADDR, "the memory is of several allocations");

    key->has_handle = !uct_extent_is_chunked(memory->domain, &key->extent) &&
                      memory->domain->ops.export_extent(&memory->md, &key->extent, &key->handle,
                                                        &descriptor) == UCS_OK &&
                      descriptor < 0;
    if (!key->has_handle)
        key->handle = (uct_md_handle_t){0};
    ucs_fd_close(&descriptor);
    return uct_exporter_start();
}

void uct_share_warn(const uct_domain_t *domain, bool is_export)
{
    static atomic_bool has_warned[2][UCT_MAX_DOMAINS];

    ucs_count_shared(UCS_COUNTER_GPU_IPC_REFUSALS, 1);
    ucs_log(atomic_exchange(&has_warned[is_export][domain - uct_domain_at(0)], true)
                ? UCS_LOG_LEVEL_DEBUG
                : UCS_LOG_LEVEL_WARN,
            "%s_ipc cannot %s, so it is staged through the host, which is slower: %s. To stage "
            "without trying, set UCX_TLS=^%s_ipc",
            domain->name, is_export ? "export a buffer" : "import a peer's buffer",
            uct_md_failure(), domain->name);
}

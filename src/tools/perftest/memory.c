#include "memory.h"

#include "fail.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    SLOT_ALIGNMENT = 64
};

static void lay_out(perf_memory_t *memory, const perf_run_t *run, int direction)
{
    const perf_params_t *params = run->params;
    /* The target of an RMA operation is always one range. */
    bool is_remote = direction == PERF_RECV && perf_is_rma(run->test);
    size_t extent = run->size;

    memory->type = (ucs_memory_type_t)params->memory_type[direction];
    memory->is_iov =
        !is_remote && (params->flags & (direction == PERF_SEND ? PERF_SEND_IOV : PERF_RECV_IOV));
    memory->entry_count = memory->is_iov ? params->entry_count : 1;
    if (memory->is_iov && params->stride != 0) {
        extent = params->stride * params->entry_count;
    }
    memory->slot_size = (extent / SLOT_ALIGNMENT + 1) * SLOT_ALIGNMENT;
    memory->slots = (params->flags & PERF_VERIFY) ? params->window : 1;
    if (run->test->operation == PERF_PUT && run->test->ping_pong && direction == PERF_SEND) {
        memory->slots = 2; /* see put_ping_pong */
    }
}

static void place_entries(perf_memory_t *memory, const perf_run_t *run)
{
    const perf_params_t *params = run->params;

    memory->entries = perf_allocate(memory->slots * memory->entry_count, sizeof(ucp_dt_iov_t));
    for (size_t slot = 0; slot < memory->slots; slot++) {
        char *at = memory->base + slot * memory->slot_size;

        for (size_t i = 0; i < memory->entry_count; i++) {
            size_t length = memory->is_iov ? params->entries[i] : run->size;

            memory->entries[slot * memory->entry_count + i] = (ucp_dt_iov_t){at, length};
            at += memory->is_iov && params->stride != 0 ? params->stride : length;
        }
    }
}

static void allocate(perf_memory_t *memory, const perf_thread_t *thread)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length = memory->slots * memory->slot_size,
        .flags =
            UCP_MEM_MAP_ALLOCATE | (perf_has(thread, PERF_MAP_NONBLOCK) ? UCP_MEM_MAP_NONBLOCK : 0),
        .memory_type = memory->type};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucs_status_t status = ucp_mem_map(thread->run->context, &params, &memory->memh);

    if (status != UCS_OK) {
        perf_fail("cannot allocate %zu bytes of %s memory: %s; %s", params.length,
                  ucs_memory_type_names[memory->type], ucs_status_string(status),
                  memory->type == UCS_MEMORY_TYPE_HOST ? "lower -s or -O"
                                                       : "ucx_info -d lists the devices");
    }
    perf_require(ucp_mem_query(memory->memh, &attr), "ucp_mem_query");
    memory->base = attr.address;
}

void perf_memory_create(perf_thread_t *thread, int direction)
{
    perf_memory_t *memory = &thread->memory[direction];
    size_t length;
    void *key;

    lay_out(memory, thread->run, direction);
    allocate(memory, thread);
    place_entries(memory, thread->run);
    if (direction == PERF_SEND && !thread->run->test->ping_pong) {
        memory->param.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
    }
    if (memory->is_iov) {
        memory->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        memory->param.datatype = ucp_dt_make_iov();
    } else if (perf_has(thread, PERF_PASS_HANDLE)) {
        memory->param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        memory->param.memh = memory->memh;
    }
    if (memory->type != UCS_MEMORY_TYPE_HOST) {
        perf_require(ucp_rkey_pack(thread->run->context, memory->memh, &key, &length),
                     "ucp_rkey_pack");
        perf_require(ucp_ep_rkey_unpack(thread->copy_ep, key, &memory->own_key),
                     "ucp_ep_rkey_unpack");
        ucp_rkey_buffer_release(key);
    }
    for (size_t slot = 0; slot < memory->slots; slot++) {
        perf_wipe(thread, direction, slot);
    }
}

void perf_memory_destroy(perf_thread_t *thread, int direction)
{
    perf_memory_t *memory = &thread->memory[direction];

    if (memory->own_key != NULL) {
        ucp_rkey_destroy(memory->own_key);
    }
    perf_require(ucp_mem_unmap(thread->run->context, memory->memh), "ucp_mem_unmap");
    free(memory->entries);
}

void perf_wait_for_copy(perf_thread_t *thread, ucs_status_ptr_t request, const char *what)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(thread->copy_worker);
        }
        ucp_request_free(request);
    }
    perf_require(status, what);
}

/* Copies between `inside`, which lies in `memory`, and the host. A device's takes a put or get. */
static void copy(perf_thread_t *thread, const perf_memory_t *memory, void *inside, void *host,
                 size_t length, bool writes)
{
    const ucp_request_param_t param = {0};
    ucp_rkey_h key = memory->own_key;
    ucp_ep_h ep = thread->copy_ep;

    if (key == NULL) {
        memcpy(writes ? inside : host, writes ? host : inside, length);
    } else if (writes) {
        perf_wait_for_copy(thread, ucp_put_nbx(ep, host, length, (uintptr_t)inside, key, &param),
                           "writing device memory");
        perf_wait_for_copy(thread, ucp_ep_flush_nbx(ep, &param), "writing device memory");
    } else {
        perf_wait_for_copy(thread, ucp_get_nbx(ep, host, length, (uintptr_t)inside, key, &param),
                           "reading device memory");
    }
}

static const ucp_dt_iov_t *entries_of(const perf_memory_t *memory, uint64_t message)
{
    return &memory->entries[perf_slot(memory, message) * memory->entry_count];
}

void perf_memory_write(perf_thread_t *thread, int direction, uint64_t message, size_t offset,
                       const void *data, size_t length)
{
    const perf_memory_t *memory = &thread->memory[direction];
    const char *from = data;

    for (const ucp_dt_iov_t *entry = entries_of(memory, message); length > 0; entry++) {
        size_t part;

        if (offset >= entry->length) {
            offset -= entry->length;
            continue;
        }
        part = entry->length - offset < length ? entry->length - offset : length;
        copy(thread, memory, (char *)entry->buffer + offset, (void *)from, part, true);
        from += part;
        length -= part;
        offset = 0;
    }
}

uint8_t perf_memory_last_byte(perf_thread_t *thread, int direction)
{
    const perf_memory_t *memory = &thread->memory[direction];
    char *last = memory->base + thread->run->size - 1;
    uint8_t byte;

    if (memory->own_key == NULL) {
        return __atomic_load_n(last, __ATOMIC_ACQUIRE);
    }
    copy(thread, memory, last, &byte, 1, false);
    return byte;
}

/* Every word depends on the thread, the pattern's number and its own place, and no byte is 0. */
static const char *make_pattern(perf_thread_t *thread, uint64_t pattern)
{
    uint64_t state = (pattern * PERF_MAX_THREADS + thread->index + 1) * 0x9e3779b97f4a7c15;
    char *bytes = thread->scratch[PERF_SEND];
    size_t size = thread->run->size;

    for (size_t at = 0; at < size; at += sizeof(state)) {
        uint64_t word;

        state = state * 6364136223846793005 + 1442695040888963407;
        word = htole64((state ^ state >> 32) | 0x0101010101010101);
        if (size - at >= sizeof(word)) {
            memcpy(bytes + at, &word, sizeof(word));
        } else {
            memcpy(bytes + at, &word, size - at);
        }
    }
    return bytes;
}

void perf_fill(perf_thread_t *thread, int direction, uint64_t message)
{
    perf_memory_write(thread, direction, message, 0, make_pattern(thread, message),
                      thread->run->size);
}

void perf_wipe(perf_thread_t *thread, int direction, uint64_t message)
{
    size_t size = thread->run->size;

    perf_memory_write(thread, direction, message, 0, memset(thread->scratch[PERF_SEND], 0, size),
                      size);
}

void perf_verify(perf_thread_t *thread, int direction, uint64_t message, uint64_t pattern)
{
    const perf_memory_t *memory = &thread->memory[direction];
    const ucp_dt_iov_t *entries = entries_of(memory, message);
    const char *expected = make_pattern(thread, pattern);
    char *found = thread->scratch[PERF_RECV];
    size_t at = 0;

    for (size_t i = 0; i < memory->entry_count; at += entries[i++].length) {
        copy(thread, memory, entries[i].buffer, found + at, entries[i].length, false);
    }
    if (memcmp(found, expected, thread->run->size) == 0) {
        return;
    }
    for (at = 0; found[at] == expected[at]; at++) {
    }
    perf_fail("wrong data in message %" PRIu64 ": byte %zu of %zu is 0x%02x instead of 0x%02x",
              message, at, thread->run->size, (uint8_t)found[at], (uint8_t)expected[at]);
}

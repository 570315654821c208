/* Remote memory access: one process offers a counter, and the other puts, adds to and gets it. */
#include "pair.h"

#include <inttypes.h>

static void offer_counter(const pair_t *pair)
{
    /* Peers on this machine reach memory that the library allocated with plain loads and stores. */
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = sizeof(uint64_t),
        .flags = UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t memory = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    size_t key_length;
    void *key;

    check(ucp_mem_map(pair->context, &params, &memh), "ucp_mem_map");
    check(ucp_mem_query(memh, &memory), "ucp_mem_query");
    check(ucp_rkey_pack(pair->context, memh, &key, &key_length), "ucp_rkey_pack");

    uint64_t address = (uintptr_t)memory.address;
    send_note(pair, &address, sizeof(address));
    send_note(pair, key, key_length);
    ucp_rkey_buffer_release(key);

    barrier(pair);
    printf("the counter holds %" PRIu64 "\n", *(uint64_t *)memory.address);
    check(ucp_mem_unmap(pair->context, memh), "ucp_mem_unmap");
}

static void use_counter(const pair_t *pair)
{
    const uint64_t start = 40, step = 2;
    uint64_t address, before, after;
    ucp_request_param_t plain = {0};
    ucp_request_param_t fetch = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof(uint64_t)),
        .reply_buffer = &before,
    };
    char key[NOTE_MAX];
    ucp_rkey_h rkey;

    receive_note(pair, &address, sizeof(address));
    receive_note(pair, key, sizeof(key));
    check(ucp_ep_rkey_unpack(pair->ep, key, &rkey), "ucp_ep_rkey_unpack");

    void *request = ucp_put_nbx(pair->ep, &start, sizeof(start), address, rkey, &plain);
    check(wait_for(pair->worker, request), "put");
    /* The put has only let go of its buffer. The flush waits until it has landed. */
    check(wait_for(pair->worker, ucp_ep_flush_nbx(pair->ep, &plain)), "flush");

    request = ucp_atomic_op_nbx(pair->ep, UCP_ATOMIC_OP_ADD, &step, 1, address, rkey, &fetch);
    check(wait_for(pair->worker, request), "fetch-and-add");
    request = ucp_get_nbx(pair->ep, &after, sizeof(after), address, rkey, &plain);
    check(wait_for(pair->worker, request), "get");

    printf("fetched %" PRIu64 ", then got %" PRIu64 "\n", before, after);
    fflush(stdout);
    ucp_rkey_destroy(rkey);
    barrier(pair);
}

int main(void)
{
    pair_t pair = start_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO64);

    if (pair.is_parent)
        offer_counter(&pair);
    else
        use_counter(&pair);
    return finish_pair(&pair);
}

/* Moves data from the host into the toy's memory, on into another process's, and back out. */
#include "../../../examples/pair.h"

#include <string.h>

enum {
    LARGEST = 3 << 20
};

static void move(const pair_t *pair, int sends, void *buffer, size_t size)
{
    ucp_request_param_t param = {0};

    check(wait_for(pair->worker,
                   sends ? ucp_tag_send_nbx(pair->ep, buffer, size, 1, &param)
                         : ucp_tag_recv_nbx(pair->worker, buffer, size, 1, UINT64_MAX, &param)),
          "moving data");
}

int main(void)
{
    static char sent[LARGEST];
    static char returned[LARGEST];
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .length = LARGEST,
                                   .flags = UCP_MEM_MAP_ALLOCATE,
                                   .memory_type = UCS_MEMORY_TYPE_GAUDI};
    ucp_mem_attr_t toy = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;

    pair_t pair = start_pair(UCP_FEATURE_TAG);
    check(ucp_mem_map(pair.context, &params, &memh), "ucp_mem_map");
    check(ucp_mem_query(memh, &toy), "ucp_mem_query");

    for (size_t size = 3; size <= LARGEST; size *= 32) {
        for (size_t i = 0; i < size; i++)
            sent[i] = (char)(size + i * 7 + i / 251);
        move(&pair, pair.is_parent, pair.is_parent ? sent : toy.address, size);
        move(&pair, !pair.is_parent, toy.address, size);
        move(&pair, pair.is_parent, pair.is_parent ? toy.address : returned, size);
        if (!pair.is_parent)
            check(memcmp(sent, returned, size) == 0 ? UCS_OK : UCS_ERR_IO_ERROR, "comparing");
    }

    check(ucp_mem_unmap(pair.context, memh), "ucp_mem_unmap");
    return finish_pair(&pair);
}

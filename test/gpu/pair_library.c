/* examples/pair.h as a library, for frameworks.py. */
#include "../../examples/pair.h"

int gpu_pair_start(void);
void gpu_pair_move(void *address, size_t length);
int gpu_pair_finish(void);

static pair_t pair;

/* Forks. Returns 1 in the parent, which receives, and 0 in the child, which sends. */
int gpu_pair_start(void)
{
    pair = start_pair(UCP_FEATURE_TAG);
    return pair.is_parent;
}

void gpu_pair_move(void *address, size_t length)
{
    const ucp_request_param_t param = {0};

    check(wait_for(pair.worker,
                   pair.is_parent
                       ? ucp_tag_recv_nbx(pair.worker, address, length, 1, UINT64_MAX, &param)
                       : ucp_tag_send_nbx(pair.ep, address, length, 1, &param)),
          "a message");
}

int gpu_pair_finish(void)
{
    return finish_pair(&pair);
}

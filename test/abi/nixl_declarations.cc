// What NIXL's plug-in takes from the headers beyond UCP's own names, included as it includes them.
extern "C" {
#include <ucp/api/ucp.h>
}

static_assert(UCS_BIT_GET(UCS_BIT(UCS_MEMORY_TYPE_RDMA), UCS_MEMORY_TYPE_RDMA) == 1, "set");
static_assert(UCS_BIT_GET(UCS_BIT(UCS_MEMORY_TYPE_RDMA), UCS_MEMORY_TYPE_CUDA) == 0, "clear");
static_assert(UCP_API_VERSION >= UCP_VERSION(1, 19), "older ones draw a warning");

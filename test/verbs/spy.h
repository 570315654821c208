/*
 * Stands between the transport and libibverbs, by defining some of its functions in the test
 * program. Calls go on to the real library.
 */
#ifndef LANEWAY_TEST_VERBS_SPY_H
#define LANEWAY_TEST_VERBS_SPY_H

#include <infiniband/verbs.h>

#include <functional>
#include <vector>

namespace spy
{

struct Registration {
    ibv_mr *mr;
    const void *address;
    size_t length;
    unsigned access; /* without relaxed ordering */
    bool is_relaxed;
};

/* The application's memory that is registered now, and the reliable queue pairs that exist. */
std::vector<Registration> registrations();
std::vector<ibv_qp *> queue_pairs();

/* How many of the transport's own buffers are registered with relaxed ordering, and without. */
size_t own_buffers(bool relaxed);

/* The attributes with which the last reliable queue pair was made ready to receive. */
ibv_qp_attr last_route();

ibv_mr *really_register(ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access);

/* When set, these answer in the library's place. */
extern std::function<ibv_mr *(ibv_pd *, void *address, size_t length, unsigned access)> on_register;
extern std::function<ibv_mr *(ibv_pd *, uint64_t offset, size_t length, uint64_t iova, int fd,
                              unsigned access)>
    on_register_dmabuf;

/* These may change what the library has said, or delay it. Set them before the context is made. */
extern std::function<void(ibv_device_attr &)> after_query_device;
extern std::function<void(ibv_async_event &)> after_event;
extern std::function<void(const ibv_ah_attr &)> before_create_ah;

/* Makes adapters that are opened from now on lack the extended calls for posting and polling. */
extern bool hides_extended_calls;

/* With that, it also makes them refuse datagram queue pairs. */
extern bool refuses_datagrams;

/* Makes a datagram queue pair fail for good when it is reset, as on Intel's irdma. */
extern bool fails_on_reset;

/* Makes contexts that are made from now on find no RDMA CM. */
extern bool hides_rdma_cm;

} // namespace spy

#endif

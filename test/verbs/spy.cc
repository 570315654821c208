#include "spy.h"

#include <algorithm>
#include <cerrno>
#include <dlfcn.h>
#include <mutex>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

namespace spy
{

decltype(on_register) on_register;
decltype(on_register_dmabuf) on_register_dmabuf;
decltype(after_query_device) after_query_device;
decltype(after_event) after_event;
decltype(before_create_ah) before_create_ah;
bool hides_extended_calls;
bool refuses_datagrams;
bool fails_on_reset;
bool hides_rdma_cm;

namespace
{

std::mutex lock;
std::vector<Registration> live_registrations;
std::vector<ibv_qp *> live_queue_pairs;
ibv_qp_attr route;
size_t own_buffer_counts[2];

/* The transport keeps its own buffers from forked children, just before it registers them. */
thread_local void *own_buffer;

constexpr unsigned RELAXED = IBV_ACCESS_RELAXED_ORDERING;

template <typename Function> Function *real(Function *, const char *name)
{
    static void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    return reinterpret_cast<Function *>(dlsym(library, name));
}

ibv_mr *note(ibv_mr *mr, uint64_t address, size_t length, unsigned access)
{
    if (mr != nullptr) {
        std::lock_guard<std::mutex> guard(lock);
        live_registrations.push_back({mr, reinterpret_cast<void *>(address), length,
                                      access & ~RELAXED, (access & RELAXED) != 0});
    }
    return mr;
}

} // namespace

std::vector<Registration> registrations()
{
    std::lock_guard<std::mutex> guard(lock);
    return live_registrations;
}

std::vector<ibv_qp *> queue_pairs()
{
    std::lock_guard<std::mutex> guard(lock);
    return live_queue_pairs;
}

size_t own_buffers(bool relaxed)
{
    std::lock_guard<std::mutex> guard(lock);
    return own_buffer_counts[relaxed];
}

ibv_qp_attr last_route()
{
    std::lock_guard<std::mutex> guard(lock);
    return route;
}

ibv_mr *really_register(ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
    return real(ibv_reg_mr_iova2, "ibv_reg_mr_iova2")(pd, address, length, iova, access);
}

} // namespace spy

using namespace spy;

int madvise(void *addr, size_t len, int advice) noexcept
{
    own_buffer = advice == MADV_DONTFORK ? addr : nullptr;
    return static_cast<int>(syscall(SYS_madvise, addr, len, advice));
}

ibv_mr *ibv_reg_mr_iova2(ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    if (std::exchange(own_buffer, nullptr) == addr) {
        std::lock_guard<std::mutex> guard(lock);
        own_buffer_counts[(access & RELAXED) != 0]++;
        return really_register(pd, addr, length, iova, access);
    }
    return note(on_register ? on_register(pd, addr, length, access)
                            : really_register(pd, addr, length, iova, access),
                iova, length, access);
}

ibv_mr *ibv_reg_dmabuf_mr(ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access)
{
    return note(on_register_dmabuf
                    ? on_register_dmabuf(pd, offset, length, iova, fd, access)
                    : real(ibv_reg_dmabuf_mr, __func__)(pd, offset, length, iova, fd, access),
                iova, length, access);
}

int ibv_dereg_mr(ibv_mr *mr)
{
    {
        std::lock_guard<std::mutex> guard(lock);
        auto &all = live_registrations;
        all.erase(std::remove_if(all.begin(), all.end(), [&](auto &each) { return each.mr == mr; }),
                  all.end());
    }
    return real(ibv_dereg_mr, __func__)(mr);
}

ibv_qp *ibv_create_qp(ibv_pd *pd, ibv_qp_init_attr *qp_init_attr)
{
    errno = EOPNOTSUPP;
    return refuses_datagrams && qp_init_attr->qp_type == IBV_QPT_UD
               ? nullptr
               : real(ibv_create_qp, __func__)(pd, qp_init_attr);
}

int ibv_destroy_qp(ibv_qp *qp)
{
    {
        std::lock_guard<std::mutex> guard(lock);
        auto &all = live_queue_pairs;
        all.erase(std::remove(all.begin(), all.end(), qp), all.end());
    }
    return real(ibv_destroy_qp, __func__)(qp);
}

int ibv_modify_qp(ibv_qp *qp, ibv_qp_attr *attr, int attr_mask)
{
    {
        std::lock_guard<std::mutex> guard(lock);
        if (attr_mask & IBV_QP_AV) {
            route = *attr;
        }
        /* The extended call that makes one is not a function of the library's. */
        if (qp->qp_type == IBV_QPT_RC && attr->qp_state == IBV_QPS_INIT) {
            live_queue_pairs.push_back(qp);
        }
    }
    if (fails_on_reset && qp->qp_type == IBV_QPT_UD && attr->qp_state == IBV_QPS_RESET) {
        attr->qp_state = IBV_QPS_ERR;
    }
    return real(ibv_modify_qp, __func__)(qp, attr, attr_mask);
}

ibv_context *ibv_open_device(ibv_device *device)
{
    ibv_context *context = real(ibv_open_device, __func__)(device);
    if (context != nullptr && hides_extended_calls) {
        verbs_get_ctx(context)->create_cq_ex = nullptr;
        verbs_get_ctx(context)->create_qp_ex = nullptr;
    }
    return context;
}

int ibv_query_device(ibv_context *context, ibv_device_attr *device_attr)
{
    int error = real(ibv_query_device, __func__)(context, device_attr);
    if (after_query_device) {
        after_query_device(*device_attr);
    }
    return error;
}

int ibv_get_async_event(ibv_context *context, ibv_async_event *event)
{
    int result = real(ibv_get_async_event, __func__)(context, event);
    if (result == 0) {
        real(ibv_ack_async_event, "ibv_ack_async_event")(event);
        if (after_event) {
            after_event(*event);
        }
    }
    return result;
}

/* Done above, before the event could be changed. */
void ibv_ack_async_event(ibv_async_event *)
{
}

rdma_event_channel *rdma_create_event_channel()
{
    static void *library = dlopen("librdmacm.so.1", RTLD_NOW);
    errno = ENODEV;
    return hides_rdma_cm
               ? nullptr
               : reinterpret_cast<decltype(&rdma_create_event_channel)>(dlsym(library, __func__))();
}

ibv_ah *ibv_create_ah(ibv_pd *pd, ibv_ah_attr *attr)
{
    if (before_create_ah) {
        before_create_ah(*attr);
    }
    return real(ibv_create_ah, __func__)(pd, attr);
}

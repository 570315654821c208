#include "spy.h"

#include <algorithm>
#include <dlfcn.h>
#include <mutex>

namespace spy
{

decltype(on_register) on_register;
decltype(on_register_dmabuf) on_register_dmabuf;

namespace
{

std::mutex lock;
std::vector<Registration> live_registrations;
std::vector<ibv_qp *> live_queue_pairs;
ibv_qp_attr route;

template <typename Function> Function *real(Function *, const char *name)
{
    static void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    return reinterpret_cast<Function *>(dlsym(library, name));
}

ibv_mr *note(ibv_mr *mr, uint64_t address, size_t length, unsigned access)
{
    if (mr != nullptr) {
        std::lock_guard<std::mutex> guard(lock);
        live_registrations.push_back({mr, reinterpret_cast<void *>(address), length, access});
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

/* The header's macro calls this for constant flags, which only the transport's own buffers have. */
ibv_mr *(ibv_reg_mr)(ibv_pd *pd, void *addr, size_t length, int access)
{
    return really_register(pd, addr, length, reinterpret_cast<uintptr_t>(addr), access);
}

ibv_mr *ibv_reg_mr_iova2(ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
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
    ibv_qp *qp = real(ibv_create_qp, __func__)(pd, qp_init_attr);
    if (qp != nullptr && qp->qp_type == IBV_QPT_RC) {
        std::lock_guard<std::mutex> guard(lock);
        live_queue_pairs.push_back(qp);
    }
    return qp;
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
    if (attr_mask & IBV_QP_AV) {
        std::lock_guard<std::mutex> guard(lock);
        route = *attr;
    }
    return real(ibv_modify_qp, __func__)(qp, attr, attr_mask);
}

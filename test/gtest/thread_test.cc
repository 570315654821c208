/* The three thread modes. */
#include "harness/harness.h"

#include <atomic>
#include <mutex>
#include <thread>

using namespace harness;

namespace
{

constexpr int THREADS = 3;

class Thread : public TransportTest
{
  protected:
    void use_mode(ucs_thread_mode_t mode)
    {
        job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
        job.worker_params.thread_mode = mode;
    }
};
INSTANTIATE_OVER(Thread, transports());

void in_threads(const std::function<void(int)> &body)
{
    std::vector<std::thread> threads(THREADS);
    for (int i = 0; i < THREADS; i++) {
        threads[i] = std::thread(body, i);
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}

size_t size_in_round(size_t round)
{
    return protocol_sizes()[round % 6];
}

ucs_thread_mode_t mode_of(ucp_worker_h worker)
{
    ucp_worker_attr_t attr = {};
    attr.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
    EXPECT_OK(ucp_worker_query(worker, &attr));
    return attr.thread_mode;
}

TEST_P(Thread, MultiSharesTagsAndProbes)
{
    use_mode(UCS_THREAD_MODE_MULTI);
    run([](Rank &rank) {
        EXPECT_EQ(mode_of(rank.worker), UCS_THREAD_MODE_MULTI);
        in_threads([&](int thread) {
            for (size_t round = 0; round < 60; round++) {
                size_t size = size_in_round(round);
                Buffer out = Buffer::patterned(size, round + thread), in(size), never(8);
                void *send = rank.send(out, thread);
                void *cancelled = rank.receive(never, 100 + thread);
                if (round % 4 == 0) {
                    ucp_tag_recv_info_t info = rank.probe(thread);
                    ucp_tag_message_h message =
                        ucp_tag_probe_nb(rank.worker, thread, ALL_BITS, 1, &info);
                    EXPECT_OK(rank.wait(
                        ucp_tag_msg_recv_nbx(rank.worker, in.data(), size, message, &NO_PARAM)));
                } else {
                    EXPECT_OK(rank.wait(rank.receive(in, thread)));
                }
                EXPECT_TRUE(in.holds(round + thread));
                ucp_request_cancel(rank.worker, cancelled);
                EXPECT_STATUS(rank.wait(cancelled), UCS_ERR_CANCELED);
                EXPECT_OK(rank.wait(send));
            }
        });
    });
}

/* A request is let go while another thread may be completing it. */
TEST_P(Thread, MultiReleasesRequestsWhileOthersProgress)
{
    use_mode(UCS_THREAD_MODE_MULTI);
    run([](Rank &rank) {
        const int count = 2000;
        std::vector<int> in(size_t{THREADS} * count, -1), out(in.size());
        std::atomic<int> calls = 0;
        ucp_request_param_t param = {};
        param.op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.user_data = &calls;
        ucp_request_param_t send_param = param;
        send_param.cb.send = [](void *, ucs_status_t status, void *counter) {
            EXPECT_OK(status);
            ++*static_cast<std::atomic<int> *>(counter);
        };
        param.cb.recv = [](void *, ucs_status_t status, const ucp_tag_recv_info_t *,
                           void *counter) {
            EXPECT_OK(status);
            ++*static_cast<std::atomic<int> *>(counter);
        };
        in_threads([&](int thread) {
            for (int i = thread * count; i < (thread + 1) * count; i++) {
                out[i] = i;
                ucp_request_release(
                    ucp_tag_recv_nbx(rank.worker, &in[i], sizeof(int), thread, ALL_BITS, &param));
                ucp_request_release(
                    ucp_tag_send_sync_nbx(rank.ep(), &out[i], sizeof(int), thread, &send_param));
                ucp_worker_progress(rank.worker);
            }
            rank.progress_until([&] { return calls >= 2 * THREADS * count; });
        });
        EXPECT_EQ(calls, 2 * THREADS * count);
        EXPECT_TRUE(in == out);
    });
}

TEST_P(Thread, MultiSharesRmaAtomicsAndKeys)
{
    use_mode(UCS_THREAD_MODE_MULTI);
    run([](Rank &rank) {
        const size_t slice = 128 * KiB;
        const size_t rounds = 24;
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 8 + THREADS * slice);
            in_threads([&](int thread) {
                uint64_t mine = window.remote + 8 + thread * slice;
                for (size_t round = 0; round < rounds; round++) {
                    size_t size = size_in_round(round);
                    ucp_rkey_h rkey = nullptr;
                    ASSERT_OK(
                        ucp_ep_rkey_unpack(rank.ep(), window.packed_keys[rank.next].data(), &rkey));
                    Buffer out = Buffer::patterned(size, round + thread), in(size);
                    void *put = ucp_put_nbx(rank.ep(), out.data(), size, mine, rkey, &NO_PARAM);
                    EXPECT_OK(ucp_worker_fence(rank.worker));
                    EXPECT_OK(
                        rank.wait(ucp_get_nbx(rank.ep(), in.data(), size, mine, rkey, &NO_PARAM)));
                    EXPECT_TRUE(in.holds(round + thread));
                    EXPECT_OK(ucp_atomic_add64(rank.ep(), 1, window.remote, rkey));
                    EXPECT_OK(rank.wait(put));
                    rank.flush();
                    ucp_rkey_destroy(rkey);
                }
            });
            rank.barrier();
            EXPECT_EQ(__atomic_load_n((uint64_t *)window.local, __ATOMIC_ACQUIRE),
                      THREADS * rounds);
        }
    });
}

TEST_P(Thread, MultiSharesActiveMessagesAndEndpointChurn)
{
    use_mode(UCS_THREAD_MODE_MULTI);
    run([](Rank &rank) {
        static const int rounds = 12;
        /* Not atomic: handlers of one worker never run at the same time. */
        static int handled = 0;
        static std::atomic<int> published = 0;
        auto check = [](void *, const void *, size_t, void *data, size_t length,
                        const ucp_am_recv_param_t *) {
            EXPECT_TRUE(has_pattern(data, length, length));
            published = ++handled;
            return UCS_OK;
        };
        set_am_handler(rank.worker, 0, check, nullptr);
        rank.barrier();
        in_threads([&](int) {
            for (int round = 0; round < rounds; round++) {
                size_t size = size_in_round(round);
                Buffer out = Buffer::patterned(size, size);
                ucp_ep_h ep = rank.create_ep(rank.addresses[rank.next]);
                ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_EAGER);
                EXPECT_OK(rank.wait(ucp_am_send_nbx(ep, 0, nullptr, 0, out.data(), size, &param)));
                EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
            }
            rank.progress_until([] { return published >= THREADS * rounds; });
        });
        EXPECT_EQ(handled, THREADS * rounds);
    });
}

TEST_P(Thread, SerializedPassesBetweenThreads)
{
    use_mode(UCS_THREAD_MODE_SERIALIZED);
    run([](Rank &rank) {
        EXPECT_NE(mode_of(rank.worker), UCS_THREAD_MODE_SINGLE);
        std::mutex turn;
        auto locked = [&](const std::function<void *()> &call) {
            std::lock_guard<std::mutex> lock(turn);
            return call();
        };
        auto finish = [&](void *request) {
            for (;; relax()) {
                std::lock_guard<std::mutex> lock(turn);
                ucp_worker_progress(rank.worker);
                if (!UCS_PTR_IS_PTR(request) || ucp_request_is_completed(request)) {
                    return rank.wait(request);
                }
            }
        };
        in_threads([&](int thread) {
            for (size_t round = 0; round < 24; round++) {
                Buffer out = Buffer::patterned(size_in_round(round), thread), in(out.size());
                void *send = locked([&] { return rank.send(out, thread); });
                EXPECT_OK(finish(locked([&] { return rank.receive(in, thread); })));
                EXPECT_OK(finish(send));
                EXPECT_TRUE(in.holds(thread));
            }
        });
    });
}

/* Open MPI leaves mt_workers_shared at 0 even so. */
TEST_P(Thread, WorkersOfOneContextRunSideBySide)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 8);
        std::vector<ucp_worker_h> workers(THREADS);
        std::vector<std::string> peers;
        in_threads([&](int thread) {
            ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &workers[thread]));
        });
        for (ucp_worker_h worker : workers) {
            ucp_address_t *address = nullptr;
            size_t length = 0;
            ASSERT_OK(ucp_worker_get_address(worker, &address, &length));
            peers.push_back(rank.gather(std::string((char *)address, length))[rank.next]);
            ucp_worker_release_address(worker, address);
        }
        const size_t rounds = 18;
        in_threads([&](int thread) {
            Rank mine = rank;
            mine.worker = workers[thread];
            mine.eps[mine.next] = mine.create_ep(peers[thread]);
            ucp_rkey_h rkey = nullptr;
            ASSERT_OK(ucp_ep_rkey_unpack(mine.ep(), window.packed_keys[mine.next].data(), &rkey));
            for (size_t round = 0; round < rounds; round++) {
                /* The context's table of mappings changes while other workers serve atomics. */
                ucp_mem_map_params_t params = map_params(nullptr, 4 * KiB);
                ucp_mem_h memh = nullptr;
                ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
                uint64_t old = 0;
                EXPECT_OK(mine.wait(ucp_atomic_fetch_nb(mine.ep(), UCP_ATOMIC_FETCH_OP_FADD, 1,
                                                        &old, 8, window.remote, rkey,
                                                        [](void *, ucs_status_t) {})));
                Buffer out = Buffer::patterned(size_in_round(round), thread), in(out.size());
                std::vector<void *> requests = {mine.send(out, 1), mine.receive(in, 1)};
                mine.wait_all(requests);
                EXPECT_TRUE(in.holds(thread));
                EXPECT_OK(ucp_mem_unmap(rank.context, memh));
            }
            ucp_rkey_destroy(rkey);
        });
        rank.barrier();
        in_threads([&](int thread) { ucp_worker_destroy(workers[thread]); });
        EXPECT_EQ(__atomic_load_n((uint64_t *)window.local, __ATOMIC_ACQUIRE), THREADS * rounds);
    });
}

TEST_P(Thread, ContextsComeAndGoInParallel)
{
    job.ranks = 1;
    job.start = Start::process;
    run([](Rank &rank) {
        in_threads([&](int) {
            for (int round = 0; round < 5; round++) {
                Rank mine = rank;
                mine.open();
                ucp_address_t *address = nullptr;
                size_t length = 0;
                ASSERT_OK(ucp_worker_get_address(mine.worker, &address, &length));
                mine.eps[0] = mine.create_ep(std::string((char *)address, length));
                ucp_worker_release_address(mine.worker, address);
                mine.expect_traffic();
                mine.close();
            }
        });
    });
}

} // namespace

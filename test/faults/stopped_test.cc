/* No call waits for a peer that is stopped, whatever that peer was doing. */
#include "faults.h"

#include <ucs/net/wire.h>

#include <csignal>
#include <sys/syscall.h>
#include <utility>

using namespace harness;

namespace
{

class Stopped : public TransportTest
{
};
INSTANTIATE_OVER(Stopped, fault_transports());

constexpr size_t SIZE = MiB;

/* A call that waits for another thread sleeps. One that is merely short of a core does not. */
template <typename Call> auto without_sleeping(Call call)
{
    rusage before = {}, after = {};
    double start = now();

    getrusage(RUSAGE_THREAD, &before);
    auto result = call();
    getrusage(RUSAGE_THREAD, &after);
    EXPECT_TRUE(after.ru_nvcsw == before.ru_nvcsw || now() - start < 0.4) << "the call waited";
    return result;
}

/* Rank 1 maps memory and is stopped. Rank 0, which has never reached it, then gets the key. */
void access_stopped_target(Rank &rank, Memory kind, bool needs_target)
{
    std::vector<uint8_t> heap(SIZE);
    ucp_mem_map_params_t params = map_params(kind == Memory::heap ? heap.data() : nullptr, SIZE);
    ucp_mem_attr_t attr = {};
    ucp_mem_h memh = nullptr;
    void *packed = nullptr;
    size_t length = 0;

    attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
    ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
    ASSERT_OK(ucp_mem_query(memh, &attr));
    ASSERT_OK(ucp_rkey_pack(rank.context, memh, &packed, &length));
    std::string key = rank.gather(std::string((const char *)packed, length))[1];
    uint64_t remote = rank.gather((uintptr_t)attr.address)[1];
    ucp_rkey_buffer_release(packed);

    if (rank.id == 0) {
        Buffer out = Buffer::patterned(SIZE, 1), in(SIZE);
        ucp_rkey_h rkey = nullptr;
        stop(rank.pid_of(1));
        ASSERT_OK(
            without_sleeping([&] { return ucp_ep_rkey_unpack(rank.ep(), key.data(), &rkey); }));
        std::vector<void *> requests = without_sleeping([&] {
            void *put = ucp_put_nbx(rank.ep(), out.data(), SIZE, remote, rkey, &NO_PARAM);
            EXPECT_OK(ucp_worker_fence(rank.worker));
            void *get = ucp_get_nbx(rank.ep(), in.data(), SIZE, remote, rkey, &NO_PARAM);
            void *flush = ucp_ep_flush_nbx(rank.ep(), &NO_PARAM);
            for (int i = 0; i < 100; i++) {
                ucp_worker_progress(rank.worker);
            }
            return std::vector<void *>{put, get, flush};
        });
        if (!needs_target) {
            rank.wait_all(requests);
        }
        kill(rank.pid_of(1), SIGCONT);
        rank.wait_all(requests);
        EXPECT_TRUE(in.holds(1));
        ucp_rkey_destroy(rkey);
    }
    rank.barrier();
    EXPECT_TRUE(rank.id == 0 || has_pattern(attr.address, SIZE, 1));
    EXPECT_OK(ucp_mem_unmap(rank.context, memh));
}

TEST_P(Stopped, HoldsUpNoUnpackPutOrGet)
{
    for (Memory kind : {Memory::heap, Memory::allocated}) {
        run([&](Rank &rank) {
            access_stopped_target(rank, kind, kind == Memory::heap || job.transport.lane != "shm");
        });
    }
}

/* The heap then has to be asked for. */
TEST_P(Stopped, ThatProcDoesNotShowHoldsUpNoPutOrGet)
{
    run([&](Rank &rank) {
#ifdef SYS_readlink
        deny_system_calls({SYS_readlink});
#endif
        deny_system_calls({SYS_readlinkat});
        access_stopped_target(rank, Memory::heap, true);
    });
}

TEST_P(Stopped, HoldsUpNoReceiveFromItsAllocatedMemory)
{
    run([](Rank &rank) {
        ucp_mem_map_params_t params = map_params(nullptr, SIZE);
        ucp_mem_attr_t attr = {};
        ucp_mem_h memh = nullptr;
        attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
        ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
        ASSERT_OK(ucp_mem_query(memh, &attr));

        if (rank.id == 1) {
            fill_pattern(attr.address, SIZE, 1);
            EXPECT_OK(rank.wait(ucp_tag_send_nbx(rank.ep(), attr.address, SIZE, 1, &NO_PARAM)));
        } else {
            Buffer in(SIZE);
            rank.probe(1);
            stop(rank.pid_of(1));
            void *receive = without_sleeping([&] { return rank.receive(in, 1); });
            kill(rank.pid_of(1), SIGCONT);
            EXPECT_OK(rank.wait(receive));
            EXPECT_TRUE(in.holds(1));
        }
        EXPECT_OK(ucp_mem_unmap(rank.context, memh));
    });
}

/* ---- A local target that copies half of a put or get ---- */

/* Runs until rank 1 has taken its half of a transfer and stopped; *request is that transfer. */
void run_with_stopped_helper(bool is_put, const std::function<void(Rank &, Buffer &, void *)> &body)
{
    Job job;
    job.settings["UCX_TLS"] = "shm";
    run(job, [&](Rank &rank) {
        Window window(rank, Memory::heap, SIZE);
        Buffer local = is_put ? Buffer::patterned(SIZE, 1) : Buffer(SIZE);
        rank.expect_traffic();
        if (rank.id == 1) {
            fill_pattern(window.local, SIZE, is_put ? 2 : 1);
            before_attach = [] { raise(SIGSTOP); };
            rank.barrier();
            rank.barrier();
            EXPECT_TRUE(has_pattern(window.local, SIZE, 1));
            return;
        }
        rank.barrier();
        before_attach = [&] { await_stop(rank.pid_of(1)); };
        void *request = (is_put ? ucp_put_nbx(rank.ep(), local.data(), SIZE, window.remote,
                                              window.rkey, &NO_PARAM)
                                : ucp_get_nbx(rank.ep(), local.data(), SIZE, window.remote,
                                              window.rkey, &NO_PARAM));
        before_attach = nullptr;
        if (ucs_counter_read("cma.bytes") < SIZE) {
            kill(rank.pid_of(1), SIGCONT);
            GTEST_SKIP() << "this machine does not allow cross-memory attach";
        }
        for (int i = 0; i < 1000; i++) {
            ucp_worker_progress(rank.worker);
        }
        EXPECT_TRUE(is_pending(request));
        ucp_rkey_destroy(std::exchange(window.rkey, nullptr));
        body(rank, local, request);
    });
}

TEST(StoppedHelper, LeavesAPutOrGetPendingUntilItGoesOn)
{
    for (bool is_put : {true, false}) {
        run_with_stopped_helper(is_put, [](Rank &rank, Buffer &local, void *request) {
            kill(rank.pid_of(1), SIGCONT);
            EXPECT_OK(rank.wait(request));
            EXPECT_TRUE(local.holds(1));
            rank.barrier();
        });
    }
}

TEST(StoppedHelper, WritesNothingOnceTheWorkerIsGone)
{
    run_with_stopped_helper(false, [](Rank &rank, Buffer &local, void *request) {
        ucp_request_free(request);
        ucp_worker_destroy(rank.worker);
        ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
        std::fill(rank.eps.begin(), rank.eps.end(), nullptr);
        fill_pattern(local.data(), SIZE, 3);
        kill(rank.pid_of(1), SIGCONT);
        rank.barrier_without_progress();
        EXPECT_TRUE(local.holds(3));
    });
}

/* ---- A local sender that writes half of its message ---- */

/* Runs until rank 1 has taken its half and stopped; *request is rank 0's receive. */
void run_with_stopped_sender(const std::function<void(Rank &, Buffer &, void *)> &body)
{
    Job job;
    job.settings = {{"UCX_TLS", "shm"}, {"UCX_SHM_SCHEME", "split"}};
    run(job, [&](Rank &rank) {
        Buffer buffer = Buffer::patterned(SIZE, rank.id);
        bool has_stopped = false;

        rank.expect_traffic();
        if (rank.gather(ucs_counter_read("cma.bytes"))[0] == 0) {
            GTEST_SKIP() << "this machine does not allow cross-memory attach";
        }
        if (rank.id == 1) {
            before_attach = [] { raise(SIGSTOP); };
            void *send = rank.send(buffer, 1);
            rank.barrier_without_progress();
            rank.wait(send);
            rank.barrier();
            return;
        }
        before_attach = [&] {
            if (!std::exchange(has_stopped, true)) {
                rank.barrier_without_progress();
                await_stop(rank.pid_of(1));
            }
        };
        void *request = rank.receive(buffer, 1);
        rank.progress_until([&] { return has_stopped; });
        for (int i = 0; i < 1000; i++) {
            ucp_worker_progress(rank.worker);
        }
        EXPECT_TRUE(is_pending(request));
        body(rank, buffer, request);
    });
}

TEST(StoppedSender, LeavesItsReceivePendingUntilItGoesOn)
{
    run_with_stopped_sender([](Rank &rank, Buffer &buffer, void *request) {
        kill(rank.pid_of(1), SIGCONT);
        EXPECT_OK(rank.wait(request));
        EXPECT_TRUE(buffer.holds(1));
        rank.barrier();
    });
}

TEST(StoppedSender, FailsItsReceiveByDying)
{
    run_with_stopped_sender([](Rank &rank, Buffer &buffer, void *request) {
        rank.kill(1);
        EXPECT_STATUS(rank.wait(request), UCS_ERR_CONNECTION_RESET);
        EXPECT_TRUE(buffer.guards_intact());
        EXPECT_TRUE(contains(rank.take_output(), "lost"));
    });
}

TEST(StoppedSender, WritesNothingOnceTheWorkerIsGone)
{
    run_with_stopped_sender([](Rank &rank, Buffer &buffer, void *request) {
        ucp_request_free(request);
        ucp_worker_destroy(rank.worker);
        ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
        std::fill(rank.eps.begin(), rank.eps.end(), nullptr);
        fill_pattern(buffer.data(), SIZE, 3);
        kill(rank.pid_of(1), SIGCONT);
        rank.barrier_without_progress();
        EXPECT_TRUE(buffer.holds(3));
    });
}

TEST(SharedCopy, IsNotOfferedToAPeerThatLacksIt)
{
    Job job;
    job.start = Start::process;
    job.settings["UCX_TLS"] = "shm";
    run(job, [](Rank &rank) {
        ucs_wire_supported.features &= rank.id == 1 ? ~UCS_WIRE_SHARED_COPY : ~0;
        rank.open();
        rank.connect();
        Window window(rank, Memory::heap, SIZE);
        before_attach = [&] {
            EXPECT_EQ(rank.id, 0) << "the target was asked to copy";
            usleep(20'000);
        };
        if (rank.id == 0) {
            Buffer out = Buffer::patterned(SIZE, 1);
            EXPECT_OK(rank.wait(
                ucp_put_nbx(rank.ep(), out.data(), SIZE, window.remote, window.rkey, &NO_PARAM)));
            rank.flush();
        }
        rank.barrier();
        EXPECT_TRUE(rank.id == 0 || has_pattern(window.local, SIZE, 1));
    });
}

} // namespace

/* Puts and gets, and what flush and fence promise about them. */
#include "harness/harness.h"

#include <ucs/stats/counters.h>

#include <algorithm>

using namespace harness;

namespace
{

class Rma : public TransportTest
{
  protected:
    void run_on_each_memory(size_t size, const std::function<void(Rank &, Window &)> &body,
                            Where where = {})
    {
        auto both = [&](Rank &rank) {
            for (Memory kind : {Memory::allocated, Memory::heap}) {
                SCOPED_TRACE(kind == Memory::heap ? "heap memory" : "allocated memory");
                Window window(rank, kind, size);
                body(rank, window);
            }
        };
        run(both, where);
    }
};
INSTANTIATE_OVER(Rma, transports());

class RmaSizes : public Rma
{
};
INSTANTIATE_OVER(RmaSizes, transports_and_thresholds());

void *put(Rank &rank, Window &window, const Buffer &from, size_t offset)
{
    return ucp_put_nbx(rank.ep(), from.data(), from.size(), window.remote + offset, window.rkey,
                       &NO_PARAM);
}

void *get(Rank &rank, Window &window, Buffer &to, size_t offset)
{
    return ucp_get_nbx(rank.ep(), to.data(), to.size(), window.remote + offset, window.rkey,
                       &NO_PARAM);
}

void let_go(void *request)
{
    ASSERT_FALSE(UCS_PTR_IS_ERR(request)) << ucs_status_string(UCS_PTR_STATUS(request));
    if (request != nullptr) {
        ucp_request_free(request);
    }
}

uint64_t load(const uint8_t *word)
{
    return __atomic_load_n((const uint64_t *)word, __ATOMIC_ACQUIRE);
}

/* A zero byte separates the pieces, which also puts them at every alignment. */
TEST_P(RmaSizes, PutThenGet)
{
    run_on_each_memory(6 * MiB, [](Rank &rank, Window &window) {
        std::vector<size_t> sizes = threshold_sizes(512 * KiB);
        std::vector<size_t> offsets = {1};
        std::vector<Buffer> out, in;
        std::vector<void *> requests;
        for (size_t i = 0; i < sizes.size(); i++) {
            out.push_back(Buffer::patterned(sizes[i], i));
            requests.push_back(put(rank, window, out[i], offsets[i]));
            offsets.push_back(offsets[i] + sizes[i] + 1);
        }
        rank.wait_all(requests);
        out.clear();
        rank.flush();
        rank.barrier();
        for (size_t i = 0; i < sizes.size(); i++) {
            EXPECT_TRUE(has_pattern(window.local + offsets[i], sizes[i], i));
            EXPECT_EQ(window.local[offsets[i] - 1], 0);
            requests.push_back(get(rank, window, in.emplace_back(sizes[i]), offsets[i]));
        }
        for (size_t i = 0; i < sizes.size(); i++) {
            EXPECT_OK(rank.wait(requests[i]));
            EXPECT_TRUE(in[i].holds(i));
        }
    });
}

/* The target stops progressing as soon as it hears that the flush has ended, and then looks. */
TEST_P(Rma, FlushCoversOperationsWhoseRequestsWereFreed)
{
    auto done = [](void *, ucs_status_t status) { EXPECT_OK(status); };
    const std::vector<std::function<ucs_status_t(Rank &)>> flushes = {
        [](Rank &rank) { return rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM)); },
        [](Rank &rank) { return rank.wait(ucp_worker_flush_nbx(rank.worker, &NO_PARAM)); },
        [done](Rank &rank) { return rank.wait(ucp_ep_flush_nb(rank.ep(), 0, done)); },
        [done](Rank &rank) { return rank.wait(ucp_worker_flush_nb(rank.worker, 0, done)); },
        [](Rank &rank) { return ucp_ep_flush(rank.ep()); },
        [](Rank &rank) { return ucp_worker_flush(rank.worker); },
    };
    run_on_each_memory(3 * MiB, [&](Rank &rank, Window &window) {
        const size_t readable = 2 * MiB;
        fill_pattern(window.local + readable, MiB, 99);
        for (size_t round = 0; round < flushes.size(); round++) {
            SCOPED_TRACE("flush " + std::to_string(round));
            rank.barrier();
            Buffer large = Buffer::patterned(MiB, round), small = Buffer::patterned(9, round);
            Buffer large_in(MiB), small_in(9);
            let_go(get(rank, window, large_in, readable));
            let_go(put(rank, window, large, 64));
            let_go(get(rank, window, small_in, readable));
            let_go(put(rank, window, small, 9));
            EXPECT_OK(ucp_atomic_add64(rank.ep(), 1, window.remote, window.rkey));
            EXPECT_OK(flushes[round](rank));
            EXPECT_TRUE(large_in.holds(99));
            EXPECT_TRUE(small_in.holds(99));
            large = Buffer();
            rank.barrier();
            EXPECT_TRUE(has_pattern(window.local + 64, MiB, round));
            EXPECT_TRUE(has_pattern(window.local + 9, 9, round));
            EXPECT_EQ(load(window.local), round + 1);
        }
    });
}

TEST_P(Rma, FlushEndsOnlyOnceTheTargetHasTheData)
{
    run_on_each_memory(64, [](Rank &rank, Window &window) {
        rank.flush();
        rank.barrier();
        rank.barrier_without_progress();
        Buffer out = Buffer::patterned(8, 1);
        Completion flush;
        if (rank.id == 0) {
            let_go(put(rank, window, out, 0));
            ucp_request_param_t param = flush.for_send();
            flush.posted(ucp_ep_flush_nbx(rank.ep(), &param));
            double end = now() + 0.005;
            rank.progress_until([&] { return now() > end; });
        }
        rank.barrier_without_progress();
        bool arrived = has_pattern(window.local, 8, 1);
        bool flushed = flush.status != UCS_INPROGRESS;
        rank.barrier_without_progress();
        std::vector<uint64_t> arrivals = rank.gather(arrived);
        if (rank.id == 0) {
            EXPECT_TRUE(!flushed || arrivals[rank.next]);
            EXPECT_OK(flush.wait(rank));
        }
    });
}

TEST_P(Rma, WorkerFlushCoversEveryEndpoint)
{
    job.ranks = 4;
    run_on_each_memory(4 * 100 * KiB, [](Rank &rank, Window &window) {
        Buffer out = Buffer::patterned(100 * KiB, rank.id);
        std::vector<ucp_rkey_h> rkeys;
        for (int other = 0; other < rank.job.ranks; other++) {
            if (ucp_ep_h ep = rank.eps[other]) {
                ASSERT_OK(ucp_ep_rkey_unpack(ep, window.packed_keys[other].data(),
                                             &rkeys.emplace_back()));
                let_go(ucp_put_nbx(ep, out.data(), out.size(),
                                   window.bases[other] + rank.id * out.size(), rkeys.back(),
                                   &NO_PARAM));
            }
        }
        std::vector<void *> flushes = {ucp_worker_flush_nbx(rank.worker, &NO_PARAM),
                                       ucp_ep_flush_nbx(rank.ep(), &NO_PARAM),
                                       ucp_worker_flush_nbx(rank.worker, &NO_PARAM)};
        rank.wait_all(flushes);
        rank.barrier();
        for (int other = 0; other < rank.job.ranks; other++) {
            if (rank.eps[other] != nullptr) {
                EXPECT_TRUE(has_pattern(window.local + other * out.size(), out.size(), other));
            }
        }
        std::for_each(rkeys.begin(), rkeys.end(), ucp_rkey_destroy);
    });
}

/* Each pairing of memory mixes the lanes differently: the flag may go directly, the data not. */
void run_with_data_and_flag(Rank &rank, const std::function<void(Window &, Window &)> &body)
{
    for (Memory data_kind : {Memory::allocated, Memory::heap}) {
        for (Memory flag_kind : {Memory::allocated, Memory::heap}) {
            SCOPED_TRACE(std::string("data ") + (data_kind == Memory::heap ? "heap" : "allocated") +
                         ", flag " + (flag_kind == Memory::heap ? "heap" : "allocated"));
            Window data(rank, data_kind, 2 * MiB), flag(rank, flag_kind, 8);
            body(data, flag);
        }
    }
}

TEST_P(Rma, FenceOrdersPutsBeforeAFlag)
{
    run([](Rank &rank) {
        run_with_data_and_flag(rank, [&](Window &data, Window &flag) {
            uint64_t round = 0;
            for (size_t size : {size_t{8}, size_t{8}, 20 * KiB, 20 * KiB, MiB, MiB}) {
                Buffer out = Buffer::patterned(size, ++round);
                let_go(put(rank, data, out, 0));
                EXPECT_OK(ucp_worker_fence(rank.worker));
                if (round % 2 == 0) {
                    let_go(ucp_put_nbx(rank.ep(), &round, 8, flag.remote, flag.rkey, &NO_PARAM));
                } else {
                    EXPECT_OK(ucp_atomic_post(rank.ep(), UCP_ATOMIC_POST_OP_ADD, 1, 8, flag.remote,
                                              flag.rkey));
                }
                rank.progress_until([&] { return load(flag.local) == round; });
                EXPECT_TRUE(has_pattern(data.local, size, round));
                rank.flush();
                rank.barrier();
            }
        });
    });
}

/* Open MPI's MPI_Rget: a get, a fence, and a fetch-add elsewhere whose end stands for both. */
TEST_P(Rma, FenceOrdersGetsBeforeAnAtomic)
{
    run([](Rank &rank) {
        run_with_data_and_flag(rank, [&](Window &data, Window &flag) {
            fill_pattern(data.local, 2 * MiB, 1);
            rank.barrier();
            for (size_t size : protocol_sizes()) {
                Buffer in(size);
                let_go(get(rank, data, in, 0));
                EXPECT_OK(ucp_worker_fence(rank.worker));
                uint64_t old = 0;
                EXPECT_OK(ucp_atomic_fadd64(rank.ep(), 1, flag.remote, flag.rkey, &old));
                EXPECT_TRUE(in.holds(1));
                rank.flush();
            }
        });
    });
}

/* Nothing waits here, so a small put by message could be overtaken by a large direct one. */
TEST_P(Rma, FenceOrdersAccessesToTheSameBytes)
{
    run_on_each_memory(MiB, [](Rank &rank, Window &window) {
        std::vector<Buffer> out, in;
        for (size_t size : {size_t{8}, MiB, size_t{8}, 30 * KiB, MiB, MiB, size_t{100}}) {
            out.push_back(Buffer::patterned(size, out.size()));
            let_go(put(rank, window, out.back(), 0));
            EXPECT_OK(ucp_worker_fence(rank.worker));
            let_go(get(rank, window, in.emplace_back(in.size() % 2 == 0 ? MiB : 8), 0));
            EXPECT_OK(ucp_worker_fence(rank.worker));
        }
        rank.flush();
        std::vector<uint8_t> model(MiB);
        for (size_t i = 0; i < out.size(); i++) {
            memcpy(model.data(), out[i].data(), out[i].size());
            EXPECT_EQ(memcmp(in[i].data(), model.data(), in[i].size()), 0) << "get " << i;
        }
    });
}

class RmaWithinANode : public Rma
{
};

std::vector<Transport> shared_memory_transports()
{
    std::vector<Transport> list = transports();
    auto other = [](const Transport &transport) { return transport.lane != "shm"; };
    list.erase(std::remove_if(list.begin(), list.end(), other), list.end());
    return list;
}
INSTANTIATE_OVER(RmaWithinANode, shared_memory_transports());

/* Runs `access` in rank 0 while rank 1 makes no UCP call. */
void while_target_computes(Rank &rank, const std::function<void()> &access)
{
    rank.barrier_without_progress();
    if (rank.id == 0) {
        access();
    }
    rank.barrier_without_progress();
}

void put_and_get_back(Rank &rank, Window &window, size_t size)
{
    Buffer out = Buffer::patterned(size, size), in(size);
    EXPECT_OK(rank.wait(put(rank, window, out, 8)));
    rank.flush();
    EXPECT_OK(rank.wait(get(rank, window, in, 8)));
    EXPECT_TRUE(in.holds(size));
}

TEST_P(RmaWithinANode, AllocatedMemoryNeedsNothingOfTheTarget)
{
    run([](Rank &rank) {
        Window window(rank, Memory::allocated, 2 * MiB);
        while_target_computes(rank, [&] {
            for (size_t size : protocol_sizes()) {
                put_and_get_back(rank, window, size);
            }
            uint64_t old = 1;
            EXPECT_OK(ucp_atomic_fadd64(rank.ep(), 5, window.remote, window.rkey, &old));
            EXPECT_EQ(old, 0U);
            EXPECT_GE(ucs_counter_read("mapped.bytes"), 2 * MiB);
            EXPECT_LT(ucs_counter_read("shm.tx_bytes") + ucs_counter_read("cma.bytes"), 4 * KiB);
        });
        EXPECT_EQ(load(window.local), rank.id == 1 ? 5U : 0U);
    });
}

TEST_P(RmaWithinANode, LargeAccessToOtherMemoryUsesCrossMemoryAttachIfAllowed)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 2 * MiB);
        if (!rank.job.transport.cross_memory_attach) {
            put_and_get_back(rank, window, MiB);
            EXPECT_EQ(ucs_counter_read("cma.bytes"), 0U);
            return;
        }
        while_target_computes(rank, [&] {
            put_and_get_back(rank, window, MiB);
            EXPECT_GE(ucs_counter_read("cma.bytes"), 2 * MiB);
        });
    });
}

/* A target that is polling takes over parts of the copy. */
TEST_P(RmaWithinANode, LargeAccessWhileTheTargetPolls)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 5 * MiB + 100);
        for (int round = 0; round < 3 && rank.id == 0; round++) {
            for (size_t size :
                 {64 * KiB - 1, 64 * KiB, 64 * KiB + 127, 2 * MiB + 129, 5 * MiB + 1}) {
                put_and_get_back(rank, window, size + round);
            }
        }
        rank.barrier();
        EXPECT_EQ(window.local[7] | window.local[8 + 5 * MiB + 3], 0);
    });
}

TEST_P(Rma, OlderCalls)
{
    run_on_each_memory(4 * MiB, [](Rank &rank, Window &window) {
        static int calls = 0;
        auto done = [](void *, ucs_status_t status) {
            EXPECT_OK(status);
            calls++;
        };
        for (size_t size : protocol_sizes()) {
            ucp_ep_h ep = rank.ep();
            uint64_t at[] = {window.remote, window.remote + size, window.remote + 2 * size};
            Buffer out[] = {Buffer::patterned(size, 0), Buffer::patterned(size, 1),
                            Buffer::patterned(size, 2)};
            Buffer in[] = {Buffer(size), Buffer(size), Buffer(size)};
            calls = 0;

            EXPECT_OK(ucp_put(ep, out[0].data(), size, at[0], window.rkey));
            fill_pattern(out[0].data(), size, 9);
            ucs_status_t status = ucp_put_nbi(ep, out[1].data(), size, at[1], window.rkey);
            if (status != UCS_INPROGRESS) {
                EXPECT_OK(status);
                fill_pattern(out[1].data(), size, 9);
            }
            void *put = ucp_put_nb(ep, out[2].data(), size, at[2], window.rkey, done);
            EXPECT_OK(rank.wait(put));
            rank.flush();

            EXPECT_OK(ucp_get(ep, in[0].data(), size, at[0], window.rkey));
            EXPECT_TRUE(in[0].holds(0));
            status = ucp_get_nbi(ep, in[1].data(), size, at[1], window.rkey);
            EXPECT_TRUE(status == UCS_INPROGRESS || (status == UCS_OK && in[1].holds(1)));
            void *get = ucp_get_nb(ep, in[2].data(), size, at[2], window.rkey, done);
            EXPECT_OK(rank.wait(get));
            EXPECT_TRUE(in[2].holds(2));
            rank.flush();
            EXPECT_TRUE(in[1].holds(1));
            EXPECT_EQ(calls, (put != nullptr) + (get != nullptr));
        }
    });
}

TEST_P(Rma, PutOfElementsAndOfAnIov)
{
    run_on_each_memory(2 * MiB, [](Rank &rank, Window &window) {
        for (size_t size : {size_t{12}, 300 * KiB}) {
            Buffer out = Buffer::patterned(3 * size, size);
            ucp_dt_iov_t iov[] = {
                {out.data(), size - 1}, {nullptr, 0}, {out.data() + size - 1, size + 1}};
            ucp_request_param_t as_iov = with_datatype(ucp_dt_make_iov());
            ucp_request_param_t as_words = with_datatype(ucp_dt_make_contig(4));
            let_go(ucp_put_nbx(rank.ep(), iov, 3, window.remote, window.rkey, &as_iov));
            let_go(ucp_put_nbx(rank.ep(), out.data() + 2 * size, size / 4, window.remote + 2 * size,
                               window.rkey, &as_words));
            rank.flush();
            rank.barrier();
            EXPECT_TRUE(has_pattern(window.local, 3 * size, size));
            EXPECT_EQ(window.local[3 * size], 0);
            rank.barrier();
        }
    });
}

/* A put of several pieces, each with its own destination and key. */
struct ScatterPut {
    std::vector<void *> buffers;
    std::vector<size_t> lengths, remote_lengths, counts, strides;
    std::vector<uint64_t> addresses;
    std::vector<ucp_rkey_h> rkeys;

    void add(void *buffer, size_t length, const Window &window, size_t offset)
    {
        buffers.push_back(buffer);
        lengths.push_back(length);
        remote_lengths.push_back(length);
        addresses.push_back(window.remote + offset);
        rkeys.push_back(window.rkey);
    }

    void *start(Rank &rank) const
    {
        ucp_dt_local_sgl_t local = {};
        local.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
        local.buffers = buffers.data();
        local.lengths = lengths.data();
        if (!counts.empty()) {
            local.field_mask |= UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES;
            local.counts = counts.data();
            local.strides = strides.data();
        }
        ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                          UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                          UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                      addresses.data(), remote_lengths.data(), rkeys.data()};
        ucp_request_param_t param = with_datatype(ucp_dt_make_sgl());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                              UCP_OP_ATTR_FIELD_REMOTE_COUNT;
        param.remote_datatype = ucp_dt_make_sgl();
        param.remote = &remote;
        param.remote_count = addresses.size();
        void *result = ucp_put_nbx(rank.ep(), &local, buffers.size(), UCP_REMOTE_ADDR_INVALID,
                                   UCP_RKEY_INVALID, &param);
        /* The library keeps the arrays, but not these two descriptors. */
        explicit_bzero(&local, sizeof(local));
        explicit_bzero(&remote, sizeof(remote));
        return result;
    }
};

TEST_P(Rma, ScatterGatherPutReachesSeveralWindows)
{
    run([](Rank &rank) {
        Window allocated(rank, Memory::allocated, 2 * MiB), heap(rank, Memory::heap, 2 * MiB);
        std::vector<Buffer> out;
        ScatterPut scatter;
        size_t offset = 1;
        for (size_t size : protocol_sizes()) {
            for (Window *window : {&heap, &allocated}) {
                out.push_back(Buffer::patterned(size, size + (window == &heap)));
                scatter.add(out.back().data(), size, *window, offset);
            }
            offset += size + 1;
        }
        EXPECT_OK(rank.wait(scatter.start(rank)));
        out.clear();
        rank.flush();
        rank.barrier();
        offset = 1;
        for (size_t size : protocol_sizes()) {
            EXPECT_TRUE(has_pattern(allocated.local + offset, size, size));
            EXPECT_TRUE(has_pattern(heap.local + offset, size, size + 1));
            offset += size + 1;
            EXPECT_EQ(allocated.local[offset - 1] | heap.local[offset - 1], 0);
        }
    });
}

TEST_P(Rma, ScatterGatherPutPacksStridedBlocks)
{
    run_on_each_memory(100, [](Rank &rank, Window &window) {
        Buffer out = Buffer::patterned(100, 1);
        void *start = out.data();
        size_t length = 7, count = 3, stride = 30;
        uint64_t address = window.remote + 1;
        ucp_dt_local_sgl_t local = {
            UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS |
                UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES,
            &start,
            &length,
            nullptr,
            &count,
            &stride};
        ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                          UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                      &address, nullptr, &window.rkey};
        ucp_request_param_t param = with_datatype(ucp_dt_make_sgl());

        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE;
        param.remote_datatype = ucp_dt_make_sgl();
        param.remote = &remote;
        EXPECT_OK(rank.wait(
            ucp_put_nbx(rank.ep(), &local, 1, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        rank.flush();
        rank.barrier();
        for (size_t block = 0; block < count; block++) {
            EXPECT_TRUE(has_pattern(window.local + 1 + block * length, length, 1, block * stride));
        }
        EXPECT_EQ(window.local[0] | window.local[1 + count * length], 0);
    });
}

TEST_P(Rma, ScatterGatherPutWithUnequalSidesWritesNothing)
{
    run_on_each_memory(100, [](Rank &rank, Window &window) {
        Buffer out = Buffer::patterned(10, 1);
        ScatterPut scatter;
        scatter.add(out.data(), 10, window, 0);
        scatter.add(out.data(), 10, window, 20);
        scatter.remote_lengths[1] = 9;
        EXPECT_STATUS(rank.wait(scatter.start(rank)), UCS_ERR_INVALID_PARAM);
        scatter.remote_lengths[1] = 10;
        scatter.addresses.pop_back();
        EXPECT_STATUS(rank.wait(scatter.start(rank)), UCS_ERR_INVALID_PARAM);
        rank.flush();
        rank.barrier();
        EXPECT_EQ(std::count(window.local, window.local + 100, 0), 100);
        rank.take_output();
    });
}

TEST_P(Rma, AccessOutsideTheWindowOrItsProtectionIsRefused)
{
    run([](Rank &rank) {
        Buffer memory = Buffer::patterned(1000, 1), data(8);
        ucp_mem_map_params_t params = map_params(memory.data(), memory.size());
        Window window(rank, params);
        for (size_t offset : {size_t{993}, size_t{1000}, SIZE_MAX, SIZE_MAX - window.remote - 3}) {
            EXPECT_NE(rank.wait(put(rank, window, data, offset)), UCS_OK) << offset;
            EXPECT_NE(rank.wait(get(rank, window, data, offset)), UCS_OK) << offset;
        }
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        Window read_only(rank, params);
        EXPECT_NE(rank.wait(put(rank, read_only, data, 0)), UCS_OK);
        EXPECT_OK(rank.wait(get(rank, read_only, data, 0)));
        EXPECT_TRUE(data.holds(1));
        rank.flush();
        rank.barrier();
        EXPECT_TRUE(memory.holds(1));
        EXPECT_NE(rank.take_output(), "");
    });
}

} // namespace

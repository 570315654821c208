/* Floods, huge messages, and many ranks at once. */
#include "faults.h"

#include <algorithm>
#include <sys/mman.h>

/* Stands in for the C library's, which would take its time over the application's whole heap. */
extern "C" int malloc_trim(size_t)
{
    ADD_FAILURE() << "the library trimmed the application's heap";
    return 0;
}

using namespace harness;

namespace
{

class Load : public TransportTest
{
};
INSTANTIATE_OVER(Load, fault_transports());

/*
 * For both ranks: rank 1 receives what rank 0 has posted, message i being the pattern from offset
 * i. They go in step and in batches, which bounds both the round trips and the requests in use.
 */
void deliver_in_order(Rank &rank, const std::vector<void *> &sends, size_t count,
                      const std::function<size_t(size_t)> &size_of)
{
    for (size_t i = 0; i < count;) {
        std::vector<Buffer> batch;
        std::vector<void *> requests;
        size_t offset = i;
        for (size_t bytes = 0; bytes < 4 * MiB && i < count; bytes += size_of(i++) + KiB) {
            requests.push_back(rank.id == 0 ? sends[i]
                                            : rank.receive(batch.emplace_back(size_of(i)), 1));
        }
        rank.wait_all(requests);
        for (const Buffer &buffer : batch) {
            ASSERT_TRUE(has_pattern(buffer.data(), buffer.size(), 0, offset++));
        }
        rank.barrier();
    }
}

/* Past the budget comes what was already on its way, which over TCP fills socket buffers. */
constexpr size_t BUDGET = 16 * MiB;
constexpr size_t OVERSHOOT = 48 * MiB;

TEST_P(Load, FastSenderIsHeldBackAndLaterSendsGetThrough)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "16m";
    job.settings["UCX_RNDV_THRESH"] = "64k";
    for (size_t size : {2 * KiB, 60 * KiB}) {
        run([&](Rank &rank) {
            const size_t count = 128 * MiB / size;
            auto size_of = [&](size_t) { return size; };
            Buffer data = Buffer::patterned(size + count, 0), in(size), last(8);
            rank.expect_traffic();
            rank.barrier();
            if (rank.id == 0) {
                std::vector<void *> sends;
                for (size_t i = 0; i < count; i++) {
                    sends.push_back(
                        ucp_tag_send_nbx(rank.ep(), data.data() + i, size, 1, &NO_PARAM));
                }
                EXPECT_OK(rank.wait(rank.send(last, 2)));
                rank.flush();
                EXPECT_TRUE(is_pending(sends.back()));
                rank.barrier();
                deliver_in_order(rank, sends, count, size_of);
                rank.expect_traffic();
                rank.barrier();
                EXPECT_OK(rank.wait(rank.send(in, 3))) << "with no receive posted";
                return;
            }
            size_t before = heap_bytes();
            EXPECT_OK(rank.wait(rank.receive(last, 2)));
            EXPECT_GT(heap_bytes(), before + BUDGET / 2);
            EXPECT_LT(heap_bytes(), before + BUDGET + OVERSHOOT + 256 * count);
            [[maybe_unused]] size_t peak = resident_bytes();
            rank.barrier();
            deliver_in_order(rank, {}, count, size_of);
            rank.expect_traffic();
            EXPECT_LT(heap_bytes(), before + 6 * MiB) << "of which a batch's requests stay pooled";
#ifndef __SANITIZE_ADDRESS__ /* whose allocator keeps freed memory in quarantine */
            EXPECT_LT(resident_bytes(), peak - BUDGET / 4);
#endif
            EXPECT_EQ(occurrences(rank.take_output(), "UCX_MAX_UNEXPECTED=16m"), 1u);
            rank.barrier();
        });
    }
}

TEST_P(Load, HeldSendsOfAnySizeCostTheReceiver256BytesEach)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "1k";
    run([&](Rank &rank) {
        const size_t count = 20000;
        Buffer data = Buffer::patterned(2 * count, 0), in(512), mark(2 * KiB);
        auto size_of = [&](size_t i) { return i % 64 == 0 ? count : i % 64; };
        if (rank.id == 0) {
            std::vector<void *> sends;
            /* These use up the budget, and the answer to the mark comes behind that news. */
            for (int i = 0; i < 4; i++) {
                sends.push_back(ucp_tag_send_nbx(rank.ep(), data.data(), 512, 9, &NO_PARAM));
            }
            EXPECT_OK(rank.wait(ucp_tag_send_sync_nbx(rank.ep(), "", 0, 2, &NO_PARAM)));
            rank.barrier();
            std::vector<void *> held;
            for (size_t i = 0; i < count; i++) {
                held.push_back(
                    ucp_tag_send_nbx(rank.ep(), data.data() + i, size_of(i), 1, &NO_PARAM));
            }
            EXPECT_OK(rank.wait(rank.send(mark, 2)));
            EXPECT_TRUE(std::all_of(held.begin(), held.end(), is_pending));
            rank.barrier();
            deliver_in_order(rank, held, count, size_of);
            rank.wait_all(sends);
            return;
        }
        EXPECT_OK(rank.wait(rank.receive(mark, 2)));
        size_t before = heap_bytes();
        rank.barrier();
        EXPECT_OK(rank.wait(rank.receive(mark, 2)));
        /* A search makes the worker index them. */
        ucp_tag_recv_info_t info;
        EXPECT_EQ(ucp_tag_probe_nb(rank.worker, 3, ALL_BITS, 0, &info), nullptr);
        EXPECT_LE(heap_bytes(), before + 256 * count);
        rank.barrier();
        deliver_in_order(rank, {}, count, size_of);
        for (int i = 0; i < 4; i++) {
            EXPECT_OK(rank.wait(rank.receive(in, 9)));
        }
        EXPECT_TRUE(contains(rank.take_output(), "UCX_MAX_UNEXPECTED"));
    });
}

constexpr size_t DEFAULT_BUDGET = 128 * MiB;

/* As programs that rely on buffering do, each rank sends everything before it receives. */
TEST_P(Load, DefaultBudgetGrowsWhereAJobWouldDeadlock)
{
    job.features |= UCP_FEATURE_WAKEUP;
    for (bool by_stream : {false, true}) {
        run([&](Rank &rank) {
            const size_t size = 7 * KiB, count = (DEFAULT_BUDGET + 32 * MiB) / size;
            Buffer data = Buffer::patterned(size + count, 0), in(size);
            ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
            size_t length = 0;
            for (size_t i = 0; i < count; i++) {
                void *send = by_stream
                                 ? ucp_stream_send_nbx(rank.ep(), data.data() + i, size, &NO_PARAM)
                                 : ucp_tag_send_nbx(rank.ep(), data.data() + i, size, 1, &NO_PARAM);
                while (is_pending(send)) {
                    if (ucp_worker_progress(rank.worker) == 0 && is_pending(send)) {
                        ASSERT_OK(ucp_worker_wait(rank.worker));
                    }
                }
                ASSERT_OK(rank.wait(send));
            }
            rank.barrier();
            EXPECT_EQ(occurrences(rank.take_output(), "now buffers up to 256 MiB"), 1u);
            for (size_t i = 0; i < count; i++) {
                ASSERT_OK(rank.wait(
                    by_stream ? ucp_stream_recv_nbx(rank.ep(), in.data(), size, &length, &all)
                              : rank.receive(in, 1)));
                ASSERT_TRUE(has_pattern(in.data(), size, 0, i));
            }
        });
    }
}

/* For rank 0: sends until one has been held for some time, and returns that one. */
void *send_until_held(Rank &rank, const Buffer &message, double seconds, size_t *sent)
{
    for (*sent = 0;; ++*sent) {
        void *send = rank.send(message, 1);
        double end = now() + seconds;
        rank.progress_until([&] { return !is_pending(send) || now() > end; });
        if (is_pending(send)) {
            return send;
        }
        EXPECT_OK(rank.wait(send));
    }
}

TEST_P(Load, BudgetThatWasSetOrHasReachedItsShareStaysFirm)
{
    for (bool was_set : {true, false}) {
        job.settings["UCX_MAX_UNEXPECTED"] = was_set ? "16m" : "auto";
        run([&](Rank &rank) {
            Buffer message(7 * KiB);
            const size_t limit = was_set ? BUDGET : 160 * MiB;
            size_t sent = 0;
#ifdef __SANITIZE_ADDRESS__
            if (!was_set) {
                GTEST_SKIP() << "the sanitizer's own mappings count against RLIMIT_DATA";
            }
#endif
            if (!was_set) {
                set_limit(RLIMIT_DATA, 4 * limit);
            }
            void *held = rank.id == 0 ? send_until_held(rank, message, 3, &sent) : nullptr;
            sent = rank.gather(sent)[0];
            EXPECT_GT(sent * message.size(), limit - 4 * MiB);
            EXPECT_LT(sent * message.size(), limit + OVERSHOOT);
            for (size_t i = 0; i <= sent && rank.id == 1; i++) {
                ASSERT_OK(rank.wait(rank.receive(message, 1)));
            }
            EXPECT_OK(rank.wait(held));
            EXPECT_EQ(contains(rank.take_output(), "UCX_MAX_UNEXPECTED"), rank.id == 1);
        });
    }
}

TEST_P(Load, FloodThatKeepsMovingStaysNearTheDefaultBudget)
{
    run([&](Rank &rank) {
        Buffer message(7 * KiB);
        const size_t count = 3 * DEFAULT_BUDGET / message.size(), before = heap_bytes();
        for (size_t i = 0; i < count; i++) {
            double end = now() + (i < 40 ? 0.05 : 0);
            rank.progress_until([&] { return rank.id == 0 || now() >= end; });
            if (rank.id == 1 && i == 40) {
                EXPECT_LT(heap_bytes(), before + DEFAULT_BUDGET + OVERSHOOT);
            }
            ASSERT_OK(rank.wait(rank.id == 0 ? rank.send(message, 1) : rank.receive(message, 1)));
        }
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* The receiver has taken its backlog, and wants a later message before the one that was held. */
TEST_P(Load, HeldSendEndsOnceThereIsRoomAgain)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "64k";
    run([&](Rank &rank) {
        Buffer filler(KiB), out = Buffer::patterned(3 * KiB, 1), in(out.size());
        size_t sent = 0;
        void *last = rank.id == 0 ? send_until_held(rank, filler, 0.2, &sent) : nullptr;
        void *held = rank.id == 0 ? rank.send(out, 2) : nullptr;
        sent = rank.gather(sent)[0];
        if (rank.id == 0) {
            EXPECT_OK(rank.wait(last));
            EXPECT_OK(rank.wait(held));
            EXPECT_OK(rank.wait(rank.send(filler, 3)));
            return;
        }
        for (size_t i = 0; i <= sent; i++) {
            ASSERT_OK(rank.wait(rank.receive(filler, 1)));
        }
        EXPECT_OK(rank.wait(rank.receive(filler, 3)));
        EXPECT_OK(rank.wait(rank.receive(in, 2)));
        EXPECT_TRUE(in.holds(1));
        rank.take_output();
    });
}

TEST_P(Load, BudgetMayBeInfinite)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "inf";
    run([&](Rank &rank) {
        Buffer data = Buffer::patterned(8 * KiB, 1);
        for (size_t i = 0; rank.id == 0 && i < 160 * MiB / data.size(); i++) {
            ASSERT_OK(rank.wait(rank.send(data, 1)));
        }
        rank.barrier();
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* The source is untouched memory but for some marks, so only the receiver needs the space. */
TEST_P(Load, MessageOver4GiBArrives)
{
    const size_t size = 4096 * MiB + 4 * MiB + 3, stride = 4 * MiB - 64;
    if (short_or_full(1, 0)) {
        GTEST_SKIP() << "only in the full form, since it moves 4 GiB";
    }
    if ((size_t)sysconf(_SC_PHYS_PAGES) * getpagesize() < size + size / 2) {
        GTEST_SKIP() << "it needs 6 GiB of memory";
    }
    job.time_limit = 300;
    run([&](Rank &rank) {
        auto *data = (uint8_t *)mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        ASSERT_NE(data, MAP_FAILED);
        madvise(data, size, rank.id == 0 ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
        std::vector<size_t> marks = {size - 64};
        for (size_t at = 0; at + stride < size; at += stride) {
            marks.push_back(at);
        }
        /* Cross-memory attach carries it only if the sender stays away. */
        bool sender_stays_away = false;
        if (job.transport.cross_memory_attach) {
            Window window(rank, Memory::heap, MiB);
            EXPECT_OK(rank.wait(
                ucp_get_nbx(rank.ep(), data, MiB, window.remote, window.rkey, &NO_PARAM)));
            sender_stays_away = rank.gather(ucs_counter_read("cma.bytes"))[1] > 0;
        }
        if (rank.id == 0) {
            for (size_t at : marks) {
                fill_pattern(data + at, 64, 1, at);
            }
            void *send = ucp_tag_send_nbx(rank.ep(), data, size, 1, &NO_PARAM);
            rank.barrier();
            sender_stays_away ? rank.barrier_without_progress() : rank.barrier();
            EXPECT_OK(rank.wait(send));
            return;
        }
        EXPECT_EQ(rank.probe(1).length, size);
        rank.barrier();
        EXPECT_OK(rank.wait(ucp_tag_recv_nbx(rank.worker, data, size, 1, ALL_BITS, &NO_PARAM)));
        rank.barrier();
        for (size_t at : marks) {
            ASSERT_TRUE(has_pattern(data + at, 64, 1, at));
        }
    });
}

/* Every hundredth run starts new processes, so that connecting is part of it. */
TEST(AllToAll, Of64RanksPassesEveryRun)
{
    const int runs = short_or_full(6, 100);
    Job job;
    job.ranks = 64;
    job.time_limit = 300;
    for (int launch = 0; launch < short_or_full(1, 3) && !HasFailure(); launch++) {
        run(job, [&](Rank &rank) {
            const size_t sizes[] = {8, 300, 2000, 48, 20000};
            for (int round = 0; round < runs; round++) {
                all_to_all(rank, {rank.worker}, rank.eps, sizes[round % std::size(sizes)], round);
            }
            EXPECT_EQ(ucs_counter_read("tcp.tx_bytes"), 0u);
        });
    }
}

} // namespace

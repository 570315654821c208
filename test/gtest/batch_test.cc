/* Puts and gets with UCP_OP_ATTR_FLAG_MULTI_SEND, posted as NIXL does. */
#include "harness/harness.h"

#include <ucs/stats/counters.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <unistd.h>
#include <utility>

using namespace harness;

namespace
{

class Batch : public TransportTest
{
};
INSTANTIATE_OVER(Batch, process_transports());

/* The local side is a window too, so that it has a memory handle. */
struct Side {
    Rank &rank;
    Window local;
    Window remote;
    bool gives_handle = true;

    Side(Rank &rank, size_t size)
        : rank(rank), local(rank, Memory::heap, size), remote(rank, Memory::heap, size)
    {
        rank.expect_traffic();
    }

    void *post(bool writes, size_t here, size_t there, size_t length,
               const Window *to = nullptr) const
    {
        ucp_request_param_t param = {};
        param.op_attr_mask =
            UCP_OP_ATTR_FLAG_MULTI_SEND | (gives_handle ? UCP_OP_ATTR_FIELD_MEMH : 0);
        param.memh = local.memh;
        to = to != nullptr ? to : &remote;
        return writes ? ucp_put_nbx(rank.ep(), local.local + here, length, to->remote + there,
                                    to->rkey, &param)
                      : ucp_get_nbx(rank.ep(), local.local + here, length, to->remote + there,
                                    to->rkey, &param);
    }

    void post_and_let_go(bool writes, size_t here, size_t there, size_t length,
                         const Window *to = nullptr) const
    {
        void *request = post(writes, here, there, length, to);
        ASSERT_FALSE(UCS_PTR_IS_ERR(request));
        ucp_request_free(request);
    }

    ucs_status_t flush() const
    {
        return rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM));
    }
};

/* Each round moves a shuffled choice of blocks one way. A model says what both sides then hold. */
TEST_P(Batch, ScatteredBlocksOfAnySizeLandExactly)
{
    run([](Rank &rank) {
        const size_t size = 6 * MiB;
        std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
        Side side(rank, size);
        std::vector<uint8_t> here(size), there(size);
        fill_pattern(here.data(), size, 1);
        fill_pattern(there.data(), size, 2);
        memcpy(side.local.local, here.data(), size);
        memcpy(side.remote.local, there.data(), size);
        rank.barrier();

        for (size_t round = 0; round < 32; round++) {
            const size_t blocks[] = {1, 77, 1500, 4 * KiB, 20 * KiB, 64 * KiB, 300 * KiB, 3 * MiB};
            size_t block = blocks[round % 8];
            bool writes = round / 8 % 2;
            std::vector<size_t> order(std::min(size / block, size_t{700}));
            std::iota(order.begin(), order.end(), 0);
            std::shuffle(order.begin() + (long)(random() % order.size()), order.end(), random);
            side.gives_handle = round < 16;
            for (size_t i = 0; i < order.size(); i++) {
                size_t length = random() % 2 ? block : random() % (block + 1);
                uint8_t *mine = &here[i * block], *theirs = &there[order[i] * block];
                memcpy(writes ? theirs : mine, writes ? mine : theirs, length);
                if (rank.id == 0) {
                    side.post_and_let_go(writes, i * block, order[i] * block, length);
                }
            }
            EXPECT_OK(side.flush());
            /* The target polls in some rounds, and makes no call in the others. */
            if (round % 3 == 0) {
                rank.barrier_without_progress();
            }
            rank.barrier();
            ASSERT_EQ(rank.id == 0 ? memcmp(side.local.local, here.data(), size)
                                   : memcmp(side.remote.local, there.data(), size),
                      0)
                << "round " << round;
            rank.barrier();
        }
    });
}

TEST_P(Batch, NeighboursAreOneRunAndManyRunsOneOperation)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n"; /* which may start a batch before it is full */
    run([](Rank &rank) {
        const size_t block = 4 * KiB, count = 512;
        Side side(rank, 2 * count * block);
        fill_pattern(side.remote.local, 2 * count * block, 5);
        rank.barrier();
        if (rank.id == 1) {
            return;
        }
        for (bool writes : {false, true}) {
            for (size_t i = 0; i < count; i++) {
                side.post_and_let_go(writes, i * block, (i + i / 8) * block, block);
            }
            EXPECT_OK(side.flush());
        }
        EXPECT_EQ(ucs_counter_read("batch.operations"), 2U);
        EXPECT_EQ(ucs_counter_read("batch.runs"), 2 * count / 8);
        EXPECT_TRUE(has_pattern(side.local.local + 8 * block, 8 * block, 5, 9 * block));
        if (rank.job.transport.lane == "rc_verbs" && rank.job.transport.name.rfind("ud", 0) != 0) {
            EXPECT_GE(ucs_counter_read("rdma.bytes"), 2 * count * block);
        }
    });
}

TEST_P(Batch, HundredAndTwentyThousandPiecesAreOrdinary)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n"; /* which may start a batch before it is full */
    run([](Rank &rank) {
        const size_t count = 120000, piece = 16;
        Side side(rank, 2 * count * piece);
        fill_pattern(side.remote.local, 2 * count * piece, 5);
        rank.barrier();
        for (size_t i = 0; i < count && rank.id == 0; i++) {
            side.post_and_let_go(false, i * piece, 2 * i * piece, piece);
        }
        EXPECT_OK(side.flush());
        for (size_t i = 0; i < count && rank.id == 0; i++) {
            ASSERT_TRUE(has_pattern(side.local.local + i * piece, piece, 5, 2 * i * piece));
        }
        EXPECT_LE(ucs_counter_read("batch.operations"), count / 200);
    });
}

TEST_P(Batch, FenceOrdersPiecesAndEachRequestEndsWithoutAFlush)
{
    run([](Rank &rank) {
        Side side(rank, 2 * MiB);
        for (size_t block : {2 * KiB, 128 * KiB}) {
            std::vector<void *> requests;
            fill_pattern(side.local.local, MiB, block);
            for (size_t step = 0; step < 4 && rank.id == 0; step++) {
                requests.push_back(side.post(true, step * block, 0, block));
                requests.push_back(side.post(true, step * block, 2 * block, block));
                EXPECT_OK(ucp_worker_fence(rank.worker));
                requests.push_back(side.post(false, MiB + 2 * step * block, 0, block));
                requests.push_back(
                    side.post(false, MiB + (2 * step + 1) * block, 2 * block, block));
                EXPECT_OK(ucp_worker_fence(rank.worker));
            }
            rank.wait_all(requests);
            for (size_t i = 0; i < 8 && rank.id == 0; i++) {
                EXPECT_TRUE(
                    has_pattern(side.local.local + MiB + i * block, block, block, i / 2 * block));
            }
        }
    });
}

TEST_P(Batch, LandsThoughNeitherSideCallsAgain)
{
    run([](Rank &rank) {
        Side side(rank, 64 * KiB);
        memset(side.local.local, 7, 64 * KiB);
        rank.barrier();
        if (rank.id == 0) {
            side.post_and_let_go(true, 0, 0, 4 * KiB);
            side.post_and_let_go(true, 0, 60 * KiB, 4 * KiB);
        }
        while (rank.id == 1 &&
               __atomic_load_n(&side.remote.local[64 * KiB - 1], __ATOMIC_ACQUIRE) != 7) {
            usleep(1000);
        }
        rank.barrier_without_progress();
    });
}

TEST_P(Batch, RefusalOfPiecesThatWereLetGoFailsOneFlush)
{
    job.settings["UCX_LOG_LEVEL"] = "fatal";
    run([](Rank &rank) {
        Side side(rank, MiB);
        Window gone(rank, Memory::heap, MiB);
        fill_pattern(side.remote.local, MiB, 4);
        EXPECT_OK(ucp_mem_unmap(rank.context, std::exchange(gone.memh, nullptr)));
        rank.barrier();
        for (size_t round = 0; round < 4 && rank.id == 0; round++) {
            size_t block = round < 2 ? 2 * KiB : 128 * KiB;
            memset(side.local.local, 0, MiB);
            side.post_and_let_go(round % 2, 0, 0, block, &gone);
            side.post_and_let_go(round % 2, block, 2 * block, block, &gone);
            void *last = side.post(false, 4 * block, 0, block);
            EXPECT_STATUS(side.flush(), UCS_ERR_INVALID_ADDR);
            EXPECT_OK(rank.wait(last));
            EXPECT_TRUE(has_pattern(side.local.local + 4 * block, block, 4));
            EXPECT_OK(side.flush());
        }
    });
}

TEST_P(Batch, ForcedCloseCancelsEveryPiece)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n";
    run([](Rank &rank) {
        Side side(rank, MiB);
        ucp_ep_h ep = rank.create_ep(rank.addresses[rank.next]);
        rank.expect_traffic(ep);
        std::swap(ep, rank.eps[rank.next]);
        void *first = side.post(false, 0, 0, 4 * KiB);
        void *second = side.post(false, 8 * KiB, 16 * KiB, 4 * KiB);
        std::swap(ep, rank.eps[rank.next]);

        ucp_request_param_t forced = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &forced)));
        EXPECT_STATUS(rank.wait(first), UCS_ERR_CANCELED);
        EXPECT_STATUS(rank.wait(second), UCS_ERR_CANCELED);
        rank.expect_traffic();
    });
}

} // namespace

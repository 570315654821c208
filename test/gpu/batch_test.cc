/* Puts and gets that the initiator carries out by itself, and batches of them. */
#include "fixture.h"

#include <atomic>
#include <csignal>
#include <thread>

namespace gpu_test
{
namespace
{

constexpr size_t BLOCK = 4 * KiB, BLOCKS = 2048, RUN = 8, CACHE_SIZE = BLOCK * BLOCKS;

class Keys : public GpuTest
{
  protected:
    Keys()
    {
        job.settings["UCX_RNDV_THRESH"] = "inf"; /* as NIXL sets it */
    }
};

class StagedKeys : public Keys
{
};

INSTANTIATE_GPU(Keys, {"shm"});
INSTANTIATE_GPU(StagedKeys, {"shm", "tcp4"});

/* A cache of blocks in device memory, which the next rank has too. */
struct Cache {
    Cache(Rank &rank, const Gpu &gpu, size_t size = CACHE_SIZE, Kind kind = Kind::device)
        : rank(rank), block(gpu, kind, size), window(rank, map_params(block.data(), size))
    {
    }

    void *post(bool writes, size_t offset, size_t length, uint32_t flags = 0) const
    {
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | flags;
        param.memh = window.memh;
        return writes ? ucp_put_nbx(rank.ep(), block.data() + offset, length,
                                    window.remote + offset, window.rkey, &param)
                      : ucp_get_nbx(rank.ep(), block.data() + offset, length,
                                    window.remote + offset, window.rkey, &param);
    }

    /* As NIXL does: every request is freed at once, and the flush tells. Runs lie scattered. */
    ucs_status_t move(bool writes, size_t length = BLOCK, size_t run = RUN) const
    {
        size_t count = block.size() / length;
        for (size_t i = 0; i < count; i++) {
            void *request = post(writes, (i / run * 37 % (count / run) * run + i % run) * length,
                                 length, UCP_OP_ATTR_FLAG_MULTI_SEND);
            EXPECT_FALSE(UCS_PTR_IS_ERR(request));
            ucp_request_free(request);
        }
        return rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM));
    }

    /* Rank 0 reads rank 1's cache, and then writes it, while rank 1 makes no call. */
    void move_both_ways(const std::function<void(bool writes)> &move)
    {
        for (bool writes : {false, true}) {
            block.fill(rank.id == (writes ? 0 : 1) ? 5 + writes : 9);
            rank.barrier();
            if (rank.id == 0) {
                move(writes);
            }
            rank.barrier_without_progress();
            EXPECT_TRUE(block.holds(5 + writes));
        }
    }

    void unmap()
    {
        static char elsewhere;
        ucp_mem_map_params_t params = map_params(&elsewhere, 1);
        ASSERT_OK(ucp_mem_unmap(rank.context, window.memh));
        ASSERT_OK(ucp_mem_map(rank.context, &params, &window.memh));
    }

    Rank &rank;
    Block block;
    Window window;
};

void expect_merged_batches(Rank &rank, Gpu &gpu, long batch_calls)
{
    Cache cache(rank, gpu);
    cache.move_both_ways([&](bool writes) {
        Counters counters;
        for (const char *name : {"queries", "copies.inside_device", "cuMemcpyBatchAsync"}) {
            if (gpu.is_double()) {
                gpu.reset_count(name);
            }
        }
        EXPECT_OK(cache.move(writes));
        EXPECT_EQ(counters["gpu.ipc_bytes"], CACHE_SIZE);
        EXPECT_EQ(counters["gpu.to_host_bytes"] + counters["gpu.to_device_bytes"], 0U);
        EXPECT_EQ(counters["shm.tx_bytes"], 0U);
        if (gpu.is_double()) {
            EXPECT_EQ(gpu.count("copies.inside_device"), static_cast<long>(BLOCKS / RUN));
            EXPECT_EQ(gpu.count("cuMemcpyBatchAsync"), batch_calls);
            EXPECT_EQ(gpu.count("queries"), 0);
            EXPECT_EQ(gpu.count("imports"), 1);
        }
    });
}

TEST_P(Keys, ABatchAgainstASleepingTargetTakesOneCopyForEachRun)
{
    run([](Rank &rank, Gpu &gpu) { expect_merged_batches(rank, gpu, gpu.is("cuda")); });
    if (variant == "cuda" && !on_hardware()) {
        for (const char *driver : {"cuda-12", "cuda-old"}) {
            variant = driver;
            run([&](Rank &rank, Gpu &gpu) {
                expect_merged_batches(rank, gpu, variant == "cuda-12");
            });
        }
    }
}

TEST_P(Keys, AKeyWithAPlainHandleServesThoughItsOwnerIsStopped)
{
    if (variant == "ze") {
        GTEST_SKIP() << "a handle of Level Zero needs a descriptor, which only its owner can send";
    }
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, 64 * KiB);
        cache.move_both_ways([&](bool writes) {
            ::kill(rank.pid_of(1), SIGSTOP);
            EXPECT_OK(rank.wait(cache.post(writes, 0, 64 * KiB)));
            ::kill(rank.pid_of(1), SIGCONT);
        });
    });
}

TEST_P(Keys, AHugeBatchOfSeparatePiecesTakesLinearTime)
{
    run([](Rank &rank, Gpu &gpu) {
        constexpr size_t PIECE = 16;
        double seconds[2] = {};
        for (size_t count : {12000, 120000}) {
            Cache cache(rank, gpu, count * PIECE);
            cache.move_both_ways([&](bool writes) {
                std::clock_t start = std::clock();
                EXPECT_OK(cache.move(writes, PIECE, 1));
                seconds[count > 12000] += 1.0 * (std::clock() - start) / CLOCKS_PER_SEC;
            });
        }
        EXPECT_LE(seconds[1], 40 * seconds[0]) << "ten times the pieces; a square would be 100";
    });
}

TEST_P(Keys, APutLandsThoughNeitherSideCallsAgain)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, BLOCK);
        for (uint32_t flags : {0U, uint32_t{UCP_OP_ATTR_FLAG_MULTI_SEND}}) {
            cache.block.fill(flags + rank.id);
            rank.barrier();
            void *put = rank.id == 0 ? cache.post(true, 0, BLOCK, flags) : nullptr;
            while (!cache.block.holds(flags)) {
                std::this_thread::sleep_for(std::chrono::milliseconds(2));
            }
            rank.barrier_without_progress();
            EXPECT_OK(rank.wait(put));
        }
    });
}

TEST_P(Keys, EachPieceEndsOnceAndBeforeItsFlush)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, 16 * BLOCK);
        cache.move_both_ways([&](bool writes) {
            std::vector<Completion> pieces(16);
            for (size_t i = 0; i < pieces.size(); i++) {
                /* With no handle, so neighbours stay apart. */
                ucp_request_param_t param = pieces[i].for_send(UCP_OP_ATTR_FLAG_MULTI_SEND);
                uint8_t *local = cache.block.data() + i * BLOCK;
                uint64_t remote = cache.window.remote + i * BLOCK;
                pieces[i].posted(
                    writes
                        ? ucp_put_nbx(rank.ep(), local, BLOCK, remote, cache.window.rkey, &param)
                        : ucp_get_nbx(rank.ep(), local, BLOCK, remote, cache.window.rkey, &param));
            }
            rank.flush();
            for (Completion &piece : pieces) {
                EXPECT_EQ(piece.calls, 1);
                EXPECT_OK(piece.wait(rank));
            }
        });
    });
}

TEST_P(Keys, UnmappingClosesTheImportsOfAPeerThatSleeps)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, MiB);
        cache.move_both_ways([&](bool writes) { EXPECT_OK(cache.move(writes)); });
        EXPECT_EQ(gpu.count("live.imports"), 1 - rank.id);
        rank.barrier_without_progress();
        if (rank.id == 1) {
            cache.unmap();
        }
        rank.barrier_without_progress();
        EXPECT_EQ(gpu.count("live.imports"), 0) << "the memory cannot be freed";

        if (rank.id == 0) {
            cache.block.fill(7);
            for (bool writes : {false, true}) {
                EXPECT_STATUS(cache.move(writes), UCS_ERR_INVALID_ADDR);
                EXPECT_TRUE(contains(rank.take_output(), "has been unmapped"));
            }
            EXPECT_EQ(gpu.count("live.imports"), 0);
        }
        rank.barrier_without_progress();
        EXPECT_TRUE(cache.block.holds(rank.id == 0 ? 7 : 6));
    });
}

TEST_P(Keys, UnmappingWaitsForAPutThatIsUnderWay)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, MiB);
        void *put = nullptr;
        cache.block.fill(rank.id);
        gpu.set_mode("hold_copies");
        rank.barrier();
        if (rank.id == 0) {
            put = cache.post(true, 0, MiB);
            rank.progress_until([&] { return gpu.count("copies.inside_device") > 0; });
        }
        rank.barrier();
        if (rank.id == 0) {
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
            gpu.set_mode("hold_copies", false);
            EXPECT_OK(rank.wait(put));
        } else {
            cache.unmap();
            EXPECT_TRUE(cache.block.holds(0)) << "it could land in memory that has a new use";
        }
    });
}

TEST_P(Keys, UnmappingWaitsForAPutOfItsOwnProcess)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache source(rank, gpu, MiB), target(rank, gpu, MiB);
        ucp_ep_h self = rank.create_ep(rank.addresses[rank.id]);
        ucp_rkey_h key = nullptr;
        ASSERT_OK(ucp_ep_rkey_unpack(self, target.window.packed_keys[rank.id].data(), &key));
        source.block.fill(3);
        target.block.fill(4);
        gpu.set_mode("hold_copies");
        void *put = ucp_put_nbx(self, source.block.data(), MiB, (uintptr_t)target.block.data(), key,
                                &NO_PARAM);
        rank.progress_until([&] { return gpu.count("copies.inside_device") > 0; });
        std::atomic<bool> may_land = false;
        std::thread other([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
            may_land = true;
            gpu.set_mode("hold_copies", false);
            EXPECT_OK(rank.wait(put));
        });
        target.unmap();
        EXPECT_TRUE(may_land) << "it could land in memory that has a new use";
        other.join();
        EXPECT_TRUE(target.block.holds(3));
        ucp_rkey_destroy(key);
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(self, &NO_PARAM)));
    });
}

TEST_P(Keys, AFlushStartsABatchAndAPieceWithoutAHandleCostsOneQuery)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n";
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, BLOCK);
        EXPECT_OK(rank.wait(cache.post(false, 0, 1))); /* so that the memory is imported */
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND;
        gpu.reset_count("copies.inside_device");
        gpu.reset_count("queries");
        void *get = ucp_get_nbx(rank.ep(), cache.block.data(), 8, cache.window.remote + 8,
                                cache.window.rkey, &param);
        /* Level Zero asks each context in turn, until one knows the address. */
        EXPECT_LE(gpu.count("queries"), gpu.is("ze") ? 2 : 1);
        EXPECT_EQ(gpu.count("copies.inside_device"), 0);
        void *flush = ucp_ep_flush_nbx(rank.ep(), &NO_PARAM);
        EXPECT_EQ(gpu.count("copies.inside_device"), 1);
        EXPECT_OK(rank.wait(get));
        EXPECT_OK(rank.wait(flush));
        rank.barrier();
    });
}

TEST_P(Keys, AFailedCopyReachesTheFlushOfItsBatch)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, MiB);
        cache.move_both_ways([&](bool writes) {
            for (const char *call :
                 {"copy", gpu.is("cuda") ? "cuMemcpyBatchAsync" : gpu.copy_call()}) {
                gpu.fail(call, 1, gpu.is("cuda") && call[1] == 'u' ? 0 : 3);
                EXPECT_STATUS(cache.move(writes), UCS_ERR_IO_ERROR);
                EXPECT_EQ(occurrences(rank.take_output(), "Laneway error"), 1U);
            }
            EXPECT_OK(cache.move(writes));
        });
    });
}

/* The runs are posted only after the refusal, when the fence and the later put are queued. */
TEST_P(Keys, ABatchWhoseImportIsRefusedKeepsItsPlaceBeforeAFence)
{
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, MiB);
        Buffer later = Buffer::patterned(MiB, 3);
        gpu.fail(gpu.import_call());
        cache.block.fill(rank.id);
        rank.barrier();
        if (rank.id == 0) {
            std::vector<void *> requests;
            for (size_t offset = 0; offset < MiB; offset += 64 * KiB) {
                requests.push_back(
                    cache.post(false, offset, 64 * KiB, UCP_OP_ATTR_FLAG_MULTI_SEND));
            }
            EXPECT_OK(ucp_worker_fence(rank.worker));
            requests.push_back(ucp_put_nbx(rank.ep(), later.data(), MiB, cache.window.remote,
                                           cache.window.rkey, &NO_PARAM));
            rank.wait_all(requests);
            EXPECT_EQ(occurrences(rank.take_output(), "Laneway warn"), 1U);
        }
        rank.barrier();
        EXPECT_TRUE(cache.block.holds(rank.id == 0 ? 1 : 3));
    });
}

TEST_P(StagedKeys, RunsAreMergedAndSeveralAreStagedAtOnceWhileTheTargetSleeps)
{
    job.settings["UCX_TLS"] = job.transport.lane;
    run([](Rank &rank, Gpu &gpu) {
        Cache cache(rank, gpu, 2 * MiB);
        for (bool writes : {false, true}) {
            bool is_source = rank.id == (writes ? 0 : 1);
            cache.block.fill(is_source ? 5 + writes : 9);
            gpu.reset_count("copies.most_in_flight");
            gpu.reset_count("copies.to_host");
            rank.barrier();
            if (rank.id == 0) {
                EXPECT_OK(cache.move(writes));
            }
            rank.barrier_without_progress();
            EXPECT_TRUE(cache.block.holds(5 + writes));
            if (is_source) {
                EXPECT_LE(gpu.count("copies.to_host"), static_cast<long>(MiB / BLOCK));
                EXPECT_GE(gpu.count("copies.most_in_flight"), 4);
            }
        }
    });
}

} // namespace
} // namespace gpu_test

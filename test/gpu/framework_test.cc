/* Memory as PyTorch and RAPIDS allocate it: chunks of virtual memory, and stream-ordered pools. */
#include "fixture.h"

#include <sys/resource.h>

namespace gpu_test
{
namespace
{

constexpr size_t CHUNK = GPU_CHUNK_SIZE;

class Chunks : public GpuTest
{
  protected:
    static const char *chunk_import_call(const Gpu &gpu)
    {
        return gpu.pick("cuMemImportFromShareableHandle", "hsa_amd_vmem_import_shareable_handle",
                        "");
    }
};

class Pools : public GpuTest
{
};

INSTANTIATE_GPU(Chunks, {"shm"}, "cuda rocm");
INSTANTIATE_GPU(Pools, {"shm"}, "cuda");

ucp_request_param_t with_handle(ucp_mem_h memh)
{
    ucp_request_param_t param = {};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
    param.memh = memh;
    return param;
}

TEST_P(Chunks, AMessageIsOneExchangeOneEntryAndOneCopy)
{
    job.settings["UCX_GPU_IPC_CACHE_MAX_REGIONS"] = "1";
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::vmm, 5 * CHUNK + 100);
        Counters counters;
        rank.barrier();
        pass(rank, block, 1);
        pass(rank, block, 2);
        EXPECT_EQ(counters["gpu.ipc_bytes"], 2 * block.size() * rank.id);
        EXPECT_EQ(counters["gpu.ipc_cache_misses"], 1U * rank.id);
        EXPECT_EQ(counters["gpu.ipc_cache_hits"], 1U * rank.id);
        if (gpu.is_double()) {
            EXPECT_EQ(gpu.count(chunk_import_call(gpu)), 6 * rank.id);
            EXPECT_EQ(gpu.count("copies.inside_device"), 2 * rank.id);
        }
    });
}

TEST_P(Chunks, OneThatIsMappedAnewIsFollowedAndNoOtherIsImportedAgain)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::vmm, 3 * CHUNK + 100);
        uint8_t *base = block.data() - reinterpret_cast<uintptr_t>(block.data()) % CHUNK;
        pass(rank, block, 1);
        for (long round = 1; round <= 3; round++) {
            if (rank.id == 0) {
                gpu.app.replace_chunk(base + round % 3 * CHUNK);
                block.clear();
            }
            pass(rank, block, 1 + round);
            if (gpu.is_double()) {
                EXPECT_EQ(gpu.count(chunk_import_call(gpu)), (4 + round) * rank.id);
                EXPECT_EQ(gpu.count("imported_bytes"), static_cast<long>(4 * CHUNK) * rank.id);
            }
        }
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 4 * block.size() * rank.id);
    });
}

/* The double aborts if a chunk is unmapped under a copy. */
TEST_P(Chunks, OneThatIsMappedAnewLeavesACopyFromItsNeighbourAlone)
{
    run([](Rank &rank, Gpu &gpu) {
        auto *base = static_cast<uint8_t *>(gpu.app.allocate(GPU_VMM, 2 * CHUNK));
        Block first(gpu, Kind::device, CHUNK), second(gpu, Kind::device, CHUNK);
        auto post = [&](size_t index, Block &block, uint64_t seed) {
            if (rank.id == 1) {
                return receive(rank, block);
            }
            gpu.app.copy(base + index * CHUNK, block.fill(seed).data(), CHUNK);
            return ucp_tag_send_nbx(rank.ep(), base + index * CHUNK, CHUNK, 1, &NO_PARAM);
        };
        EXPECT_OK(rank.wait(post(1, second, 1)));
        gpu.app.replace_chunk(base + CHUNK);
        gpu.set_mode("hold_copies");
        std::vector<void *> requests = {post(0, first, 2), post(1, second, 3)};
        rank.progress_until([&] { return gpu.count("copies.inside_device") == 3 * rank.id; });
        gpu.set_mode("hold_copies", false);
        rank.wait_all(requests);
        EXPECT_TRUE(first.holds(2));
        EXPECT_TRUE(second.holds(3));
        gpu.app.release(GPU_VMM, base, 2 * CHUNK);
    });
}

TEST_P(Chunks, AKeyOfThousandsIsMappedOnceAndLetGoOfWhenItIsUnmapped)
{
    run([](Rank &rank, Gpu &gpu) {
        constexpr long COUNT = 2000;
        constexpr size_t PIECE = 64 * KiB;
        rlimit files = {};
        getrlimit(RLIMIT_NOFILE, &files);
        if (gpu.is_double() && files.rlim_max < 2 * COUNT) {
            GTEST_SKIP() << "the double needs a descriptor for each chunk; raise ulimit -Hn";
        }
        /* The importer needs no descriptor for each. */
        files.rlim_cur = rank.id == 1 ? files.rlim_max : 256;
        setrlimit(RLIMIT_NOFILE, &files);

        size_t size = rank.id == 1 ? COUNT * CHUNK : CHUNK;
        auto *base = static_cast<uint8_t *>(gpu.app.allocate(GPU_VMM, size));
        Block piece(gpu, Kind::device, PIECE);
        const size_t offsets[] = {CHUNK - 5, COUNT / 2 * CHUNK - PIECE / 2, COUNT * CHUNK - PIECE};
        for (size_t offset : offsets) {
            if (rank.id == 1) {
                gpu.app.copy(base + offset, piece.fill(offset).data(), PIECE);
            }
        }
        {
            Window window(rank, map_params(base, size));
            rank.barrier();
            for (size_t offset : offsets) {
                if (rank.id == 0) {
                    EXPECT_OK(
                        rank.wait(ucp_get_nbx(rank.ep(), piece.data(), PIECE,
                                              window.remote + offset, window.rkey, &NO_PARAM)));
                    EXPECT_TRUE(piece.holds(offset));
                }
            }
            rank.barrier_without_progress();
            EXPECT_EQ(ucs_counter_read("gpu.ipc_cache_misses"), 1U - rank.id);
            EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 3 * PIECE * (1 - rank.id));
            if (gpu.is_double() && rank.id == 0) {
                EXPECT_EQ(gpu.count(chunk_import_call(gpu)), COUNT);
                EXPECT_EQ(
                    gpu.count(gpu.pick("cuMemAddressReserve", "hsa_amd_vmem_address_reserve", "")),
                    2)
                    << "one range for its own chunk, and one for all of its peer's";
            }
        }
        rank.barrier_without_progress();
        EXPECT_TRUE(!gpu.is_double() || gpu.count("imported_bytes") == 0);
        gpu.app.release(GPU_VMM, base, size);
    });
}

TEST_P(Chunks, AMemoryHandleSparesEveryQuestionToTheDriver)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::vmm, 3 * CHUNK);
        Window window(rank, map_params(block.data(), block.size()));
        ucp_request_param_t param = with_handle(window.memh);
        block.fill(rank.id);
        for (int round = 0; round < 2; round++) {
            gpu.reset_count("calls");
            EXPECT_OK(rank.wait(rank.id == 0 ? send(rank, block, 1, param)
                                             : receive(rank, block, 1, param)));
        }
        EXPECT_TRUE(rank.id == 1 || gpu.count("calls") == 0) << gpu.count("calls");
        EXPECT_TRUE(block.holds(0));
    });
}

TEST_P(Chunks, OneThatCannotBeExportedStagesTheMessageWithOneWarning)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::vmm, 2 * CHUNK + 100);
        gpu.fail(
            gpu.pick("cuMemExportToShareableHandle", "hsa_amd_vmem_export_shareable_handle", ""),
            GPU_DOUBLE_FOREVER, 1);
        pass(rank, block, 1);
        pass(rank, block, 2);
        EXPECT_EQ(ucs_counter_read("gpu.to_device_bytes"), 2 * block.size() * rank.id);
        EXPECT_EQ(occurrences(rank.take_output(), "Laneway warn"), 1U - rank.id);
    });
}

TEST_P(Pools, FabricHandlesServeWhereThereIsNoDescriptor)
{
    for (Kind kind : {Kind::vmm_fabric, Kind::pool_fabric}) {
        run([&](Rank &rank, Gpu &gpu) {
            gpu.reset_count("imports"); /* hardware may have no IMEX channel */
            Block block(gpu, kind, CHUNK + 100);
            pass(rank, block, 1);
            EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), block.size() * rank.id);
        });
    }
}

/* The double aborts if the sender frees first. */
TEST_P(Pools, AMessagesImportIsClosedBeforeItsSendEnds)
{
    run([](Rank &rank, Gpu &gpu) {
        for (uint64_t seed = 0; seed < 5; seed++) {
            Block block(gpu, Kind::pool_shareable, MiB);
            EXPECT_OK(
                rank.wait(rank.id == 0 ? send(rank, block.fill(seed)) : receive(rank, block)));
            EXPECT_TRUE(block.holds(seed));
        }
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 5 * MiB * rank.id);
    });
}

TEST_P(Pools, WithAMemoryHandleTheImportLastsUntilThatIsUnmapped)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::pool_shareable, MiB);
        Window window(rank, map_params(block.data(), MiB));
        ucp_request_param_t param = with_handle(window.memh);
        block.fill(rank.id);
        rank.barrier();
        for (int round = 0; round < 3; round++) {
            EXPECT_OK(rank.wait(rank.id == 0 ? send(rank, block, 1, param) : receive(rank, block)));
        }
        if (rank.id == 1) {
            EXPECT_TRUE(block.holds(0));
            EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), block.fill(2).data(), MiB, window.remote,
                                            window.rkey, &NO_PARAM)));
        }
        rank.barrier_without_progress();
        EXPECT_TRUE(block.holds(2));
        EXPECT_EQ(ucs_counter_read("gpu.ipc_cache_misses"), 1U * rank.id);
    });
}

} // namespace
} // namespace gpu_test

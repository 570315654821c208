/* Small messages: how few calls to the driver they take, and the ways that take none. */
#include "fixture.h"

#include <dlfcn.h>

namespace gpu_test
{
namespace
{

constexpr int MESSAGES = 20;

class Small : public GpuTest
{
};

class SmallCuda : public Small
{
};

class Mapped : public Small
{
  protected:
    /* By GDRCopy, or a large BAR. */
    void run_mapped(const GpuBody &body)
    {
        run([&](Rank &rank, Gpu &gpu) {
            gpu.reset_count("calls"); /* hardware may have no such mapping */
            if (gpu.is("cuda")) {
                ASSERT_NE(dlopen(path_of_double("gdrcopy", "libgdrapi.so.2").c_str(), RTLD_NOW),
                          nullptr);
            }
            gpu.set_mode("large_bar", gpu.is("rocm"));
            body(rank, gpu);
        });
    }
};

INSTANTIATE_GPU(Small, {"shm"});
INSTANTIATE_GPU(SmallCuda, {"shm"}, "cuda");
INSTANTIATE_GPU(Mapped, {"shm"}, "cuda rocm");

/* A block with a memory handle. */
struct Registered {
    Registered(Rank &rank, const Gpu &gpu, size_t size)
        : block(gpu, Kind::device, size), window(rank, map_params(block.data(), size))
    {
        param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
        param.memh = window.memh;
    }

    /* Passes it on several times, and returns how far each of some counts has moved. */
    std::map<std::string, long> pass(Rank &rank, const Gpu &gpu, int times,
                                     const std::vector<const char *> &names = {})
    {
        std::map<std::string, long> counts;
        for (int seed = 0; seed < times; seed++) {
            rank.id == 0 ? block.fill(seed) : block.clear();
            for (const char *name : names) {
                counts[name] -= gpu.count(name);
            }
            EXPECT_OK(rank.wait(rank.id == 0 ? send(rank, block, 1, param)
                                             : receive(rank, block, 1, param)));
            for (const char *name : names) {
                counts[name] += gpu.count(name);
            }
            EXPECT_TRUE(block.holds(seed));
            rank.barrier();
        }
        return counts;
    }

    Block block;
    Window window;
    ucp_request_param_t param = {};
};

TEST_P(Small, WithAHandleEachEndMakesOneCopyAndNoQuery)
{
    run([](Rank &rank, Gpu &gpu) {
        Registered buffer(rank, gpu, 8);
        const char *create = gpu.pick("cuEventCreate", "hsa_signal_create", "zeEventCreate");
        buffer.pass(rank, gpu, 1);
        double start = now();
        auto counts = buffer.pass(rank, gpu, MESSAGES,
                                  {gpu.copy_call(), create, "queries", "cuPointerGetAttributes",
                                   "cuEventRecord", "cuEventQuery", "cuStreamQuery"});
        EXPECT_EQ(counts[gpu.copy_call()], MESSAGES);
        EXPECT_EQ(counts[create] + counts["queries"] + counts["cuPointerGetAttributes"], 0);
        EXPECT_EQ(counts["cuEventRecord"] + counts["cuEventQuery"], 0);
        EXPECT_LE(counts["cuStreamQuery"], (now() - start) / 0.002) << "only after a silence";
    });
}

TEST_P(SmallCuda, EventsServeWhereAStreamCannotWriteOrTheUserPrefersThem)
{
    for (bool is_preferred : {false, true}) {
        job.settings["UCX_GPU_EVENTS"] = is_preferred ? "y" : "n";
        run([&](Rank &rank, Gpu &gpu) {
            Registered buffer(rank, gpu, 8);
            gpu.fail("cuStreamWriteValue32", GPU_DOUBLE_FOREVER, 2);
            auto counts = buffer.pass(rank, gpu, 5, {"cuEventRecord", "cuStreamWriteValue32"});
            EXPECT_EQ(counts["cuEventRecord"], is_preferred ? 5 : 3);
            EXPECT_EQ(counts["cuStreamWriteValue32"], is_preferred ? 0 : 3);
        });
    }
}

TEST_P(SmallCuda, TheCopyEngineIsAskedForByTheBatchCall)
{
    job.settings["UCX_GPU_COPY_ENGINE"] = "y";
    run([](Rank &rank, Gpu &gpu) {
        Registered buffer(rank, gpu, 8);
        auto counts = buffer.pass(rank, gpu, 3, {"cuMemcpyAsync", "copies.beside_kernels"});
        EXPECT_EQ(counts["cuMemcpyAsync"], 0);
        EXPECT_EQ(counts["copies.beside_kernels"], 3);
    });
}

TEST_P(SmallCuda, ADmaBufIsMappedOnlyWhileTheMemoryHasAHandle)
{
    job.settings["GPU_DOUBLE_MODES"] = "dmabuf_mmap";
    run([](Rank &rank, Gpu &gpu) {
        {
            Registered buffer(rank, gpu, 100);
            buffer.pass(rank, gpu, 1);
            EXPECT_EQ(buffer.pass(rank, gpu, MESSAGES, {"calls"})["calls"], 0);
        }
        Block block(gpu, Kind::device, 100);
        for (uint64_t seed = 0; seed < MESSAGES; seed++) {
            pass(rank, block, seed);
        }
        EXPECT_EQ(ucs_counter_read("gpu.cpu_bytes"), 100U * (1 + MESSAGES));
        EXPECT_EQ(gpu.count("cuMemGetHandleForAddressRange"), 1);
    });
}

TEST_P(Mapped, WithAHandleAMessageTakesNoCallToTheDriver)
{
    run_mapped([](Rank &rank, Gpu &gpu) {
        Registered buffer(rank, gpu, 1000);
        const char *by_library = rank.id == 0 ? "gdr_copy_from_mapping" : "gdr_copy_to_mapping";
        buffer.pass(rank, gpu, 1);
        auto counts = buffer.pass(rank, gpu, MESSAGES, {"calls", by_library});
        EXPECT_EQ(counts[by_library], gpu.is("cuda") ? MESSAGES : 0);
        EXPECT_EQ(counts["calls"], counts[by_library]);
    });
}

TEST_P(Mapped, WindowsThatDisplaceEachOtherAreNotMappedAgain)
{
    run_mapped([](Rank &rank, Gpu &gpu) {
        constexpr size_t WINDOW = 2 * MiB, WINDOWS = 40;
        Registered buffer(rank, gpu, WINDOWS * WINDOW);
        for (size_t i = 0; i < 2 * WINDOWS; i++) {
            uint8_t *at = buffer.block.data() + i % WINDOWS * WINDOW;
            EXPECT_OK(rank.wait(
                rank.id == 0 ? ucp_tag_send_nbx(rank.ep(), at, 8, 1, &buffer.param)
                             : ucp_tag_recv_nbx(rank.worker, at, 8, 1, ~0ULL, &buffer.param)));
        }
        EXPECT_EQ(ucs_counter_read("gpu.cpu_bytes"), 32U * 8);
    });
}

TEST_P(Mapped, ReadsAndWritesHaveTheirOwnLimits)
{
    run_mapped([](Rank &rank, Gpu &gpu) {
        Registered buffer(rank, gpu, 4 * KiB);
        EXPECT_EQ(buffer.pass(rank, gpu, 2, {gpu.copy_call()})[gpu.copy_call()], 2 * (1 - rank.id));
        EXPECT_EQ(ucs_counter_read("gpu.cpu_bytes"), 8 * KiB * rank.id);
    });
}

/* A stale mapping of the double's shows the old memory. */
TEST_P(Mapped, ABufferThatIsUsedOftenIsMappedAndANewOneAtItsAddressAnew)
{
    run_mapped([](Rank &rank, Gpu &gpu) {
        for (uint64_t life = 0; life < 3; life++) {
            Block block(gpu, Kind::device, 200);
            Counters counters;
            rank.barrier();
            for (uint64_t seed = 0; seed < 10; seed++) {
                pass(rank, block, 10 * life + seed);
            }
            EXPECT_EQ(counters["gpu.cpu_bytes"], 3 * block.size());
        }
    });
}

TEST_P(Mapped, ARefusedMappingIsNotTriedAgain)
{
    run_mapped([](Rank &rank, Gpu &gpu) {
        Registered buffer(rank, gpu, 8);
        const char *call = gpu.pick("gdr_map", "hsa_amd_agents_allow_access", "");
        Block first(gpu, Kind::device, 4 * KiB); /* which makes the staging memory */
        pass(rank, first, 1);
        gpu.fail(call);
        EXPECT_EQ(buffer.pass(rank, gpu, 3, {call})[call], 1);
        EXPECT_EQ(ucs_counter_read("gpu.cpu_bytes"), 0U);
    });
}

} // namespace
} // namespace gpu_test

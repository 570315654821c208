/* Staging through pinned memory, and what happens when a device copy fails. */
#include "fixture.h"

#include <list>
#include <random>

namespace gpu_test
{
namespace
{

class Staging : public GpuTest
{
  protected:
    void forbid_ipc()
    {
        if (over("shm")) {
            job.settings["UCX_TLS"] = "shm";
        }
    }
};

class Failures : public GpuTest
{
};

INSTANTIATE_GPU(Staging, {"shm", "tcp4"});
INSTANTIATE_GPU(Failures, {"shm", "tcp4"});

TEST_P(Staging, ASmallMessageTakesOneCopyAtEachEnd)
{
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : {size_t{1}, 4 * KiB, 16 * KiB - 1}) {
            Block block(gpu, Kind::device, size);
            gpu.reset_count(gpu.copy_call());
            gpu.reset_count("copies.to_host");
            gpu.reset_count("copies.to_device");
            Counters counters;
            rank.barrier();
            pass(rank, block, size);
            EXPECT_EQ(gpu.count("copies.to_host"), 1 - rank.id);
            EXPECT_EQ(gpu.count("copies.to_device"), rank.id);
            EXPECT_EQ(counters["rendezvous.sends"], 0U);
        }
    });
}

TEST_P(Staging, FragmentsOverlapAndArePinned)
{
    forbid_ipc();
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 4 * MiB);

        /* With its own copies held, an end must still go on and start the next ones. */
        gpu.set_mode("hold_copies");
        void *request = rank.id == 0 ? send(rank, block.fill(1)) : receive(rank, block);
        rank.progress_until([&] { return gpu.count("copies.most_in_flight") >= 4; });
        gpu.set_mode("hold_copies", false);
        EXPECT_OK(rank.wait(request));
        EXPECT_TRUE(block.holds(1));
        EXPECT_EQ(gpu.count(rank.id == 0 ? "copies.to_host" : "copies.to_device"), 8);
        EXPECT_EQ(gpu.count("copies.pageable"), 0);
    });
}

TEST_P(Staging, ThePoolStaysWithinItsBound)
{
    forbid_ipc();
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "32k";
    job.settings["UCX_GPU_STAGING_SIZE"] = "128k";
    job.ranks = 3;
    run([](Rank &rank, Gpu &gpu) {
        std::list<Block> out, in;
        std::vector<void *> requests;
        for (uint64_t i = 0; i < 100; i++) {
            size_t size = i % 4 == 0 ? 300 * KiB : 100 * i;
            const Block &block = out.emplace_back(gpu, Kind::device, size).fill(i);
            requests.push_back(ucp_tag_send_nbx(rank.eps[i % 3 == 0 ? rank.next : rank.previous],
                                                block.data(), size, i, &NO_PARAM));
            requests.push_back(receive(rank, in.emplace_back(gpu, Kind::device, size), i));
        }
        rank.wait_all(requests);
        uint64_t seed = 0;
        for (const Block &block : in) {
            EXPECT_TRUE(block.holds(seed++));
        }
        /* CUDA pins a few more bytes, to notice a reset and the ends of copies. */
        EXPECT_LE(gpu.count("pinned_bytes"), 128 * 1024 + 16);
    });
}

TEST_P(Staging, AStalledPeerDoesNotKeepThePoolFromOthers)
{
    forbid_ipc();
    job.settings["UCX_GPU_STAGING_SIZE"] = "2m";
    job.settings["UCX_RNDV_THRESH"] = "inf";
    job.ranks = 3;
    run([](Rank &rank, Gpu &gpu) {
        Block huge(gpu, Kind::device, 40 * MiB), block(gpu, Kind::device, 2 * MiB);
        void *stalled = nullptr;
        rank.settle();
        if (rank.id == 0) {
            stalled = ucp_tag_send_nbx(rank.eps[2], huge.fill(1).data(), huge.size(), 2, &NO_PARAM);
            double end = now() + 0.1;
            rank.progress_until([&] { return now() > end; });
            EXPECT_OK(rank.wait(send(rank, block.fill(3))));
            EXPECT_STATUS(ucp_request_check_status(stalled), UCS_INPROGRESS);
        } else if (rank.id == 1) {
            EXPECT_OK(rank.wait(receive(rank, block)));
            EXPECT_TRUE(block.holds(3));
        }
        if (rank.id == 2) {
            rank.barrier_without_progress();
            stalled = receive(rank, huge, 2);
        } else {
            rank.barrier();
        }
        EXPECT_OK(rank.wait(stalled));
        EXPECT_TRUE(rank.id == 1 || huge.holds(1));
    });
}

class Relay : public GpuTest
{
  protected:
    void SetUp() override
    {
        job.settings["UCX_TLS"] = "shm";
        job.settings["UCX_GPU_FRAGMENT_SIZE"] = "32k";
    }

    /* Passes a block, and returns to both ranks how much of it the CPU was spared. */
    static uint64_t relayed(Rank &rank, Block &block, uint64_t seed)
    {
        Counters counters;
        rank.barrier();
        pass(rank, block, seed);
        uint64_t bytes = rank.gather(counters["gpu.relay_bytes"])[1];
        bool spared_the_ring = rank.gather(counters["shm.tx_bytes"])[0] < block.size() / 8;
        EXPECT_EQ(spared_the_ring, bytes > 0);
        return bytes;
    }

    static const char *pin_call(const Gpu &gpu)
    {
        return gpu.pick("cuMemHostRegister", "hsa_amd_memory_lock",
                        "zexDriverImportExternalPointer");
    }
};

INSTANTIATE_GPU(Relay, {"shm"});

TEST_P(Relay, CarriesLongMessagesAndIsPinnedOnce)
{
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : {32 * KiB - 1, 32 * KiB, 100 * KiB + 1, MiB, 3 * MiB + 5}) {
            Block block(gpu, Kind::device, size);
            EXPECT_EQ(relayed(rank, block, size), size < 32 * KiB ? 0 : size);
        }
        if (gpu.is_double()) {
            EXPECT_EQ(gpu.count(pin_call(gpu)), 1);
            EXPECT_EQ(gpu.count("copies.pageable"), 0);
        }
    });
}

TEST_P(Relay, CarriesManyMessagesBothWaysAtOnce)
{
    run([](Rank &rank, Gpu &gpu) {
        std::list<Block> out, in;
        std::vector<void *> requests;
        uint64_t total = 0;
        for (uint64_t i = 0; i < 12; i++) {
            size_t size = 40 * KiB + i * i * 9001;
            total += size;
            requests.push_back(send(rank, out.emplace_back(gpu, Kind::device, size).fill(i), i));
            requests.push_back(receive(rank, in.emplace_back(gpu, Kind::device, size), i));
        }
        rank.wait_all(requests);
        uint64_t seed = 0;
        for (const Block &block : in) {
            EXPECT_TRUE(block.holds(seed++));
        }
        EXPECT_EQ(ucs_counter_read("gpu.relay_bytes"), total);
    });
}

/* Five pieces each, so the second message has to get three slots while the first has no answer. */
TEST_P(Relay, TheNextMessageStartsBeforeThisOneHasLeftItsDevice)
{
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "64k";
    run([](Rank &rank, Gpu &gpu) {
        std::list<Block> blocks;
        std::vector<void *> requests;
        gpu.set_mode("hold_copies", rank.id == 0);
        for (uint64_t i = 0; i < 3; i++) {
            Block &block = blocks.emplace_back(gpu, Kind::device, 80 * KiB);
            requests.push_back(rank.id == 0 ? send(rank, block.fill(i), i)
                                            : receive(rank, block, i));
        }
        if (rank.id == 0) {
            rank.progress_until([&] { return gpu.count("copies.to_host") >= 8; });
            EXPECT_EQ(ucs_counter_read("gpu.to_host_bytes"), 128 * KiB);
        }
        gpu.set_mode("hold_copies", false);
        rank.wait_all(requests);
        uint64_t seed = 0;
        for (const Block &block : blocks) {
            EXPECT_TRUE(block.holds(seed++));
        }
    });
}

/* A copy that fails must not be charged to the messages that share the relay with it. */
TEST_P(Relay, AFailedCopyLeavesTheMessagesAroundItWhole)
{
    job.settings["UCX_GPU_EVENTS"] = "y"; /* without them CUDA cannot say which copy it was */
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "64k";
    run([](Rank &rank, Gpu &gpu) {
        for (int failing : {0, 1}) {
            std::list<Block> blocks;
            std::vector<void *> requests;
            for (uint64_t i = 0; i < 3; i++) {
                blocks.emplace_back(gpu, Kind::device, 80 * KiB).fill(rank.id == 0 ? i : 9);
            }
            gpu.fail("copy", rank.id == failing, 6);
            for (const Block &block : blocks) {
                requests.push_back(rank.id == 0 ? send(rank, block, requests.size())
                                                : receive(rank, block, requests.size()));
            }
            uint64_t index = 0, failures = 0;
            for (const Block &block : blocks) {
                bool is_ok = rank.wait(requests[index]) == UCS_OK;
                EXPECT_TRUE(!is_ok || block.holds(index)) << "message " << index;
                failures += is_ok ? 0 : 1;
                index++;
            }
            EXPECT_EQ(failures, rank.id >= failing ? 1U : 0U);
            rank.take_output();
        }
    });
}

TEST_P(Relay, ThatEitherEndCannotPinIsNotTriedAgain)
{
    for (int failing : {0, 1}) {
        run([&](Rank &rank, Gpu &gpu) {
            Block block(gpu, Kind::device, MiB);
            gpu.fail(pin_call(gpu), rank.id == failing);
            EXPECT_EQ(relayed(rank, block, 1), 0U);
            EXPECT_EQ(relayed(rank, block, 2), 0U);
            EXPECT_EQ(gpu.count(pin_call(gpu)), rank.id >= failing);
        });
    }
}

TEST_P(Relay, StaysWithinItsBoundAndWithItsDevice)
{
    job.settings["UCX_GPU_RELAY_SIZE"] = "512k";
    run([](Rank &rank, Gpu &gpu) {
        Block out(gpu, Kind::device, MiB), in(gpu, Kind::device, MiB);
        EXPECT_EQ(relayed(rank, out, 1), MiB);
        exchange(rank, out, in, 2);
        EXPECT_EQ(ucs_counter_read("gpu.relay_bytes"), rank.id == 1 ? 2 * MiB : 0);
        for (int mover = 0; mover < 2 && gpu.devices > 1; mover++) {
            gpu.app.select(rank.id == mover);
            Block elsewhere(gpu, Kind::device, MiB);
            EXPECT_EQ(relayed(rank, elsewhere, 3), 0U);
        }
    });
}

TEST_P(Relay, AFailedCopyFailsItsMessageAndNothingElse)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        for (const char *failure : {gpu.copy_call(), "copy"}) {
            for (int failing : {0, 1}) {
                gpu.fail(failure, rank.id == failing, 5);
                EXPECT_STATUS(rank.wait(rank.id == 0 ? send(rank, block) : receive(rank, block)),
                              rank.id >= failing ? UCS_ERR_IO_ERROR : UCS_OK);
                EXPECT_EQ(occurrences(rank.take_output(), "and so does its request"),
                          rank.id == failing ? 1U : 0U);
                EXPECT_EQ(relayed(rank, block, failing), block.size());
            }
        }
    });
}

TEST_P(Relay, ASendAbortedMidwayLeavesItFitForTheNext)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        if (rank.id == 0) {
            ucp_ep_h doomed = rank.create_ep(rank.addresses[1]);
            gpu.set_mode("hold_copies");
            void *request = ucp_tag_send_nbx(doomed, block.data(), block.size(), 1, &NO_PARAM);
            rank.progress_until([&] { return gpu.count("copies.most_in_flight") == 8; });
            ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
            void *closing = ucp_ep_close_nbx(doomed, &force);
            gpu.set_mode("hold_copies", false);
            EXPECT_STATUS(rank.wait(request), UCS_ERR_CANCELED);
            EXPECT_OK(rank.wait(closing));
        } else {
            EXPECT_STATUS(rank.wait(receive(rank, block)), UCS_ERR_CONNECTION_RESET);
        }
        EXPECT_EQ(relayed(rank, block, 2), block.size());
    });
}

TEST_P(Relay, APeerKilledMidwayEndsTheRequestAndFreesIt)
{
    for (int victim : {0, 1}) {
        run([&](Rank &rank, Gpu &gpu) {
            Block block(gpu, Kind::device, 8 * MiB);
            void *request = rank.id == 0 ? send(rank, block) : receive(rank, block);
            if (rank.id == victim) {
                rank.progress_until([&] { return gpu.count(gpu.copy_call()) > 8; });
                rank.kill(victim);
            }
            EXPECT_NE(rank.wait(request), UCS_OK);
            rank.progress_until([&] {
                return gpu.count(gpu.pick("cuMemHostUnregister", "hsa_amd_memory_unlock",
                                          "zexDriverReleaseImportedPointer")) == 1;
            });
            rank.take_output();
        });
    }
}

TEST_P(Failures, AFailedCopyFailsItsRequestAndNothingElse)
{
    run([&](Rank &rank, Gpu &gpu) {
        for (const char *failure : {gpu.copy_call(), "copy"}) {
            for (size_t size : {size_t{100}, 3 * MiB}) {
                for (int failing : {0, 1}) {
                    if (failing == 0 && size > 100 && over("shm")) {
                        continue; /* by IPC the sender makes no copy */
                    }
                    SCOPED_TRACE(std::string(failure) + ", " + std::to_string(size) + ", rank " +
                                 std::to_string(failing));
                    Block block(gpu, Kind::device, size);
                    block.fill(1);
                    gpu.fail(failure, rank.id == failing, size > 100 && !over("shm") ? 2 : 0);
                    void *request = rank.id == 0 ? send(rank, block, 7) : receive(rank, block, 7);
                    if (failing == 0 && size == 100 && rank.id == 1) {
                        /* A small message that could not be read never leaves. */
                        rank.barrier();
                        ucp_request_cancel(rank.worker, request);
                        EXPECT_STATUS(rank.wait(request), UCS_ERR_CANCELED);
                    } else {
                        EXPECT_STATUS(rank.wait(request),
                                      rank.id >= failing ? UCS_ERR_IO_ERROR : UCS_OK);
                        rank.barrier();
                    }
                    EXPECT_EQ(occurrences(rank.take_output(), "failed, and so does its request"),
                              rank.id == failing ? 1U : 0U);
                    pass(rank, block, size);
                }
            }
        }
        EXPECT_EQ(ucs_counter_read("links.failed"), 0U);
    });
}

TEST_P(Failures, AStreamThatHasLostBytesCarriesNoMore)
{
    for (int failing : {0, 1}) {
        run([&](Rank &rank, Gpu &gpu) {
            Block block(gpu, Kind::device, 100);
            Buffer later(100);
            ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
            auto move = [&](void *data) {
                size_t length = 0;
                return rank.wait(rank.id == 0
                                     ? ucp_stream_send_nbx(rank.ep(), data, 100, &NO_PARAM)
                                     : ucp_stream_recv_nbx(rank.ep(), data, 100, &length, &all));
            };
            ucs_status_t expected = rank.id == failing  ? UCS_ERR_IO_ERROR
                                    : rank.id > failing ? UCS_ERR_CONNECTION_RESET
                                                        : UCS_OK;
            gpu.fail("copy", rank.id == failing);
            EXPECT_STATUS(move(block.data()), expected);
            rank.barrier();
            EXPECT_STATUS(move(later.data()), expected);
            rank.take_output();
        });
    }
}

TEST_P(Failures, MemoryThatCannotBePinnedFailsOnlyThatRequest)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 100);
        const char *call =
            gpu.pick("cuMemHostAlloc", "hsa_amd_memory_pool_allocate", "zeMemAllocHost");
        if (rank.id == 0) {
            gpu.fail(call);
            EXPECT_STATUS(rank.wait(send(rank, block)), UCS_ERR_NO_MEMORY);
            EXPECT_TRUE(contains(rank.take_output(), call));
            gpu.fail(call, 0);
        }
        pass(rank, block, 1);

        /* With a little pinned, that little carries everything. */
        Block large(gpu, rank.id == 0 ? Kind::host : Kind::device, 1 * MiB);
        gpu.fail(call);
        pass(rank, large, 2);
    });
}

TEST_P(Failures, APeerKilledInMidTransferEndsTheRequests)
{
    for (int victim : {0, 1}) {
        run([&](Rank &rank, Gpu &gpu) {
            Block block(gpu, rank.id == victim ? Kind::host : Kind::device, 64 * MiB);
            void *request = rank.id == 0 ? send(rank, block) : receive(rank, block);
            if (rank.id == victim) {
                const char *bytes = victim == 0 ? ".tx_bytes" : ".rx_bytes";
                std::string counter = job.transport.lane + bytes;
                rank.progress_until([&] { return ucs_counter_read(counter.c_str()) > 1 * MiB; });
                rank.kill(victim);
            }
            EXPECT_NE(rank.wait(request), UCS_OK);
            rank.take_output();
        });
    }
}

TEST_P(Failures, DestroyingAWorkerWaitsForItsCopies)
{
    run([](Rank &rank, Gpu &gpu) {
        Block small(gpu, Kind::device, 100), large(gpu, Kind::device, 3 * MiB);
        Block in(gpu, Kind::device, 3 * MiB);
        gpu.set_mode("hold_copies");
        receive(rank, in);
        send(rank, large);
        rank.progress_until([&] { return gpu.count(gpu.copy_call()) > 0; });
        rank.settle();
        send(rank, small);
        rank.barrier_without_progress();
        gpu.set_mode("hold_copies", false);
        rank.close();
        EXPECT_EQ(gpu.count("live.pins") + gpu.count("live.imports"), 0);
        rank.take_output();
    });
}

std::vector<const char *> fallible_calls(const Gpu &gpu)
{
    if (gpu.is("cuda")) {
        return {"cuStreamCreate",       "cuEventCreate",       "cuEventRecord",
                "cuMemHostAlloc",       "cuMemHostRegister",   "cuMemMap",
                "cuMemSetAccess",       "cuMemAddressReserve", "cuMemExportToShareableHandle",
                "cuMemGetAddressRange", "cuStreamWriteValue32"};
    }
    if (gpu.is("rocm")) {
        return {"hsa_signal_create", "hsa_amd_memory_lock", "hsa_amd_memory_pool_allocate",
                "hsa_amd_agents_allow_access", "hsa_amd_register_deallocation_callback"};
    }
    return {"zeCommandListCreateImmediate",
            "zeEventCreate",
            "zeEventPoolCreate",
            "zeEventHostReset",
            "zeMemAllocHost",
            "zeMemGetAddressRange"};
}

void arrange_failures(const Gpu &gpu)
{
    for (const char *call : fallible_calls(gpu)) {
        gpu.fail_randomly(call, 20);
    }
    for (const char *call : {gpu.copy_call(), gpu.export_call(), "copy"}) {
        gpu.fail_randomly(call, 15);
    }
    gpu.fail_randomly(gpu.import_call(), 5);
}

/* Both ranks draw the same numbers. A receive either fails, or holds exactly what was sent. */
TEST_P(Failures, SeededStressLeaksNothing)
{
    job.settings["UCX_GPU_IPC_CACHE_MAX_REGIONS"] = "6";
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "64k";
    job.settings["UCX_GPU_STAGING_SIZE"] = "512k";
    for (uint64_t seed : {1, 2, 3}) {
        job.settings["GPU_DOUBLE_SEED"] = std::to_string(seed);
        run([&](Rank &rank, Gpu &gpu) {
            std::mt19937_64 random(seed);
            std::vector<Kind> kinds = {Kind::device, Kind::device, Kind::device, Kind::host,
                                       Kind::managed};
            if (gpu.is("cuda")) {
                kinds.insert(kinds.end(), {Kind::vmm, Kind::pool});
            }
            if (gpu.is_double()) {
                arrange_failures(gpu);
            }
            auto allow_failures = [&](bool are_allowed) {
                if (gpu.is_double()) {
                    gpu.set_mode("no_failures", !are_allowed);
                }
            };

            int arrived = 0, failed = 0;
            std::list<Block> kept;
            for (uint64_t round = 0; round < 25; round++) {
                allow_failures(false);
                std::list<Block> out, in;
                for (uint64_t i = 0; i < 4; i++) {
                    size_t size = 1 + random() % (size_t{16} << (random() % 18));
                    gpu.app.select(static_cast<int>(random() % gpu.devices));
                    out.emplace_back(gpu, kinds[random() % kinds.size()], size).fill(4 * round + i);
                    in.emplace_back(gpu, kinds[random() % kinds.size()], size);
                }

                allow_failures(true);
                std::vector<void *> sends, receives;
                for (const Block &block : in) {
                    void *request = nullptr;
                    do {
                        request = receive(rank, block, 4 * round + receives.size());
                    } while (UCS_PTR_IS_ERR(request));
                    receives.push_back(request);
                }
                for (const Block &block : out) {
                    sends.push_back(send(rank, block, 4 * round + sends.size()));
                }
                for (void *request : sends) {
                    rank.wait(request);
                }
                rank.flush();
                rank.barrier();

                allow_failures(false);
                uint64_t expected = 4 * round;
                for (const Block &block : in) {
                    void *request = receives[expected % 4];
                    /* Its send may have failed. But it may also be here, and not yet be read. */
                    if (gpu.is_double() && UCS_PTR_IS_PTR(request)) {
                        ucp_request_cancel(rank.worker, request);
                    }
                    bool is_ok = rank.wait(request) == UCS_OK;
                    EXPECT_TRUE(!is_ok || block.holds(expected)) << "message " << expected;
                    (is_ok ? arrived : failed)++;
                    expected++;
                }
                if (round % 5 == 0) {
                    kept.swap(out);
                }
                rank.barrier();
            }
            if (gpu.is_double()) {
                EXPECT_GT(gpu.count("failures"), 0);
            } else {
                EXPECT_EQ(failed, 0);
            }
            EXPECT_GT(arrived, failed);
            EXPECT_EQ(ucs_counter_read("links.failed"), 0U);
            rank.take_output();
        });
    }
}

} // namespace
} // namespace gpu_test

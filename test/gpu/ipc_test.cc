/* The IPC lanes and the import cache, between two processes of one machine. */
#include "fixture.h"

#include <ucs/net/wire.h>

#include <list>

namespace gpu_test
{
namespace
{

class Ipc : public GpuTest
{
  protected:
    /* Large messages arrive, by staging, and one rank warns once. */
    static void expect_fallback(Rank &rank, Block &block, int warning_rank, const char *cause)
    {
        Counters counters;
        for (uint64_t seed = 0; seed < 3; seed++) {
            pass(rank, block, seed);
        }
        EXPECT_EQ(counters["gpu.ipc_bytes"], 0U);
        EXPECT_EQ(counters[rank.id == 0 ? "gpu.to_host_bytes" : "gpu.to_device_bytes"],
                  3 * block.size());
        std::string output = rank.take_output();
        EXPECT_EQ(occurrences(output, "Laneway warn"), rank.id == warning_rank ? 1U : 0U) << output;
        if (rank.id == warning_rank) {
            EXPECT_TRUE(contains(output, cause));
            EXPECT_TRUE(contains(output, "staged through the host"));
        }
    }

    /* The sender allocates anew for each message, where the driver reuses the address. */
    static void expect_fresh_data(Rank &rank, Gpu &gpu)
    {
        uint64_t seed = 0;
        std::vector<uint64_t> addresses;
        for (size_t size : {4 * MiB, 4 * MiB, 6 * MiB, 3 * MiB, 64 * KiB, 64 * KiB, 40 * KiB}) {
            Block block(gpu, Kind::device, size);
            Counters counters;
            rank.barrier();
            pass(rank, block, ++seed);
            EXPECT_EQ(counters["gpu.ipc_bytes"], rank.id == 1 ? size : 0);
            addresses.push_back(reinterpret_cast<uintptr_t>(block.data()));
        }
        if (gpu.is_double()) {
            EXPECT_EQ(addresses.front(), addresses.back()) << "the test needs addresses to repeat";
            EXPECT_EQ(gpu.count("live.imports"), rank.id) << "stale imports must be closed";
        }
    }
};

class Cuda : public Ipc
{
};

class Rocm : public Ipc
{
};

class LevelZero : public Ipc
{
};

INSTANTIATE_GPU(Ipc, {"shm"});
INSTANTIATE_GPU(Cuda, {"shm"}, "cuda");
INSTANTIATE_GPU(Rocm, {"shm"}, "rocm");
INSTANTIATE_GPU(LevelZero, {"shm"}, "ze");

TEST_P(Ipc, IsNotOfferedToAPeerThatLacksIt)
{
    before_loading = [](Rank &rank) {
        ucs_wire_supported.features &= rank.id == 1 ? ~UCS_WIRE_DEVICE_OFFER : ~0;
    };
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 4 * MiB);
        pass(rank, block, 1);
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 0U);
    });
}

TEST_P(Ipc, ARepeatedSendImportsOnceAndCopiesOncePerMessage)
{
    run([](Rank &rank, Gpu &gpu) {
        constexpr long MESSAGES = 20;
        Block block(gpu, Kind::device, 4 * MiB);
        Counters counters;
        rank.barrier();
        for (long i = 0; i < MESSAGES; i++) {
            pass(rank, block, i);
        }
        EXPECT_EQ(counters["gpu.ipc_cache_misses"], 1U * rank.id);
        EXPECT_EQ(counters["gpu.ipc_cache_hits"], (MESSAGES - 1U) * rank.id);
        EXPECT_EQ(counters["gpu.ipc_bytes"], MESSAGES * 4 * MiB * rank.id);
        EXPECT_LT(counters["shm.tx_bytes"], 16 * KiB);
        if (gpu.is_double()) {
            EXPECT_EQ(gpu.count("imports"), rank.id);
            EXPECT_EQ(gpu.count("copies.inside_device"), MESSAGES * rank.id);
            EXPECT_EQ(gpu.count("copies.to_host") + gpu.count("copies.to_device"), 0);
        }
    });
}

TEST_P(Ipc, ReallocationAtTheSameAddressNeverDeliversOldData)
{
    run(expect_fresh_data);
}

TEST_P(Ipc, BuffersInsideAnAllocationShareItsImport)
{
    run([](Rank &rank, Gpu &gpu) {
        constexpr size_t PIECE = 100 * KiB;
        Block whole(gpu, Kind::device, 5 * MiB), piece(gpu, Kind::device, PIECE);
        whole.fill(1);
        Counters counters;
        for (size_t offset : {3 * MiB + 1, size_t{0}, size_t{70001}, 5 * MiB - PIECE}) {
            if (rank.id == 0) {
                EXPECT_OK(rank.wait(
                    ucp_tag_send_nbx(rank.ep(), whole.data() + offset, PIECE, 1, &NO_PARAM)));
            } else {
                EXPECT_OK(rank.wait(receive(rank, piece)));
                EXPECT_TRUE(piece.holds(1, PIECE, offset));
            }
        }
        EXPECT_EQ(counters["gpu.ipc_cache_misses"], 1U * rank.id);
    });
}

TEST_P(Ipc, SmallAllocationsThatShareABlockStayApart)
{
    run([](Rank &rank, Gpu &gpu) {
        Block first(gpu, Kind::device, 40 * KiB), second(gpu, Kind::device, 40 * KiB);
        Counters counters;
        rank.barrier();
        for (uint64_t seed = 0; seed < 4; seed++) {
            pass(rank, seed % 2 == 0 ? first : second, seed);
        }
        EXPECT_EQ(counters["gpu.ipc_bytes"], 160 * KiB * rank.id);
    });
}

/* Only a little of each old allocation was ever sent, and the new one starts beyond that. */
TEST_P(Ipc, ANewAllocationClosesEveryImportThatItOverlaps)
{
    run([](Rank &rank, Gpu &gpu) {
        Block in(gpu, Kind::device, 32 * KiB);
        auto send_start_of = [&](Block &block, uint64_t seed) {
            if (rank.id == 0) {
                EXPECT_OK(rank.wait(
                    ucp_tag_send_nbx(rank.ep(), block.fill(seed).data(), in.size(), 1, &NO_PARAM)));
            } else {
                EXPECT_OK(rank.wait(receive(rank, in)));
                EXPECT_TRUE(in.holds(seed));
            }
        };
        {
            Block a(gpu, Kind::device, 3 * MiB), b(gpu, Kind::device, 3 * MiB);
            send_start_of(a, 1);
            send_start_of(b, 2);
            EXPECT_EQ(gpu.count("live.imports"), 2 * rank.id);
        }
        Counters counters;
        Block spacer(gpu, Kind::device, 1 * MiB + 1), across(gpu, Kind::device, 5 * MiB);
        send_start_of(across, 3);
        EXPECT_EQ(counters["gpu.ipc_cache_collisions"], 2U * rank.id);
        EXPECT_EQ(counters["gpu.ipc_cache_clears"], 0U);
        EXPECT_EQ(gpu.count("live.imports"), rank.id);
    });
}

TEST_P(Ipc, TheLeastRecentlyUsedImportIsEvicted)
{
    for (const auto &[bound, value] : {std::pair{"UCX_GPU_IPC_CACHE_MAX_REGIONS", "2"},
                                       std::pair{"UCX_GPU_IPC_CACHE_MAX_SIZE", "7m"}}) {
        job.settings[bound] = value;
        run([](Rank &rank, Gpu &gpu) {
            Block a(gpu, Kind::device, 3 * MiB), b(gpu, Kind::device, 3 * MiB);
            Block c(gpu, Kind::device, 3 * MiB);
            Counters counters;
            rank.barrier();
            uint64_t seed = 0;
            for (Block *block : {&a, &b, &a, &c, &a, &b}) {
                pass(rank, *block, ++seed);
                EXPECT_TRUE(!gpu.is_double() || gpu.count("live.imports") <= 2);
            }
            EXPECT_EQ(counters["gpu.ipc_cache_hits"], 2U * rank.id);
            EXPECT_EQ(counters["gpu.ipc_cache_misses"], 4U * rank.id);
            EXPECT_EQ(counters["gpu.ipc_cache_evictions"], 2U * rank.id);
        });
        job.settings.erase(bound);
    }
}

/* The double aborts if an import is closed under a copy. */
TEST_P(Ipc, AnImportInUseOutlivesEvictionAndItsEndpoint)
{
    job.settings["UCX_GPU_IPC_CACHE_MAX_REGIONS"] = "1";
    run([](Rank &rank, Gpu &gpu) {
        std::list<Block> blocks;
        std::vector<void *> requests;
        gpu.set_mode("hold_copies");
        for (uint64_t seed = 0; seed < 3; seed++) {
            Block &block = blocks.emplace_back(gpu, Kind::device, 2 * MiB);
            requests.push_back(rank.id == 0 ? send(rank, block.fill(seed)) : receive(rank, block));
        }
        rank.progress_until([&] { return gpu.count("copies.inside_device") == 3 * rank.id; });
        rank.barrier();
        EXPECT_EQ(gpu.count("live.imports"), 3 * rank.id);

        if (rank.id == 1) {
            rank.kill(0);
            rank.progress_until([] { return ucs_counter_read("links.failed") > 0; });
            EXPECT_EQ(gpu.count("live.imports"), 3);
            EXPECT_STATUS(ucp_request_check_status(requests[0]), UCS_INPROGRESS)
                << "the device still writes to the buffer";
            gpu.set_mode("hold_copies", false);
            for (void *request : requests) {
                rank.wait(request);
            }
            rank.progress_until([&] { return gpu.count("live.imports") == 0; });
            rank.take_output();
        } else {
            rank.progress_until([] { return false; });
        }
    });
}

TEST_P(Ipc, EndpointsOfOneProcessShareImportsUntilTheLastGoes)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        pass(rank, block, 1);

        ucp_worker_h second = nullptr;
        ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &second));
        if (rank.id == 0) {
            ucp_ep_h ep = rank.create_ep(rank.addresses[1], second);
            void *sent = ucp_tag_send_nbx(ep, block.fill(2).data(), block.size(), 1, &NO_PARAM);
            rank.progress_until([&] {
                ucp_worker_progress(second);
                return ucp_request_check_status(sent) != UCS_INPROGRESS;
            });
            EXPECT_OK(rank.wait(sent));
        } else {
            EXPECT_OK(rank.wait(receive(rank, block)));
            EXPECT_TRUE(block.holds(2));
        }
        ucp_worker_destroy(second);
        rank.settle();
        pass(rank, block, 3);
        EXPECT_EQ(gpu.count("imports"), rank.id);

        if (rank.id == 0) {
            rank.close();
        } else {
            rank.progress_until([&] { return gpu.count("live.imports") == 0; });
        }
    });
}

/* Forked from one parent, the senders have their buffers at one address, with one id. */
TEST_P(Ipc, EqualAddressesInTwoProcessesAreDifferentMemory)
{
    job.ranks = 3;
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        for (int round = 0; round < 4; round++) {
            int sender = 1 + round % 2;
            if (rank.id == sender) {
                EXPECT_OK(rank.wait(ucp_tag_send_nbx(rank.eps[0], block.fill(round).data(),
                                                     block.size(), 1, &NO_PARAM)));
            } else if (rank.id == 0) {
                EXPECT_OK(rank.wait(receive(rank, block)));
                EXPECT_TRUE(block.holds(round));
            }
            rank.barrier();
        }
        EXPECT_EQ(ucs_counter_read("gpu.ipc_cache_misses"), rank.id == 0 ? 2U : 0U);
    });
}

TEST_P(Ipc, EachImportingDeviceHasItsOwnImportWhateverTheOrderOfDevices)
{
    before_loading = [](Rank &rank) {
        setenv("GPU_DOUBLE_DEVICES", rank.id == 0 ? "2" : "1,0", 1);
    };
    run([](Rank &rank, Gpu &gpu) {
        gpu.reset_count("imports");
        Block first(gpu, Kind::device, 2 * MiB);
        gpu.app.select(rank.id);
        Block second(gpu, Kind::device, 2 * MiB);
        for (uint64_t seed = 0; seed < 4; seed++) {
            pass(rank, rank.id == 0 || seed % 2 == 0 ? first : second, seed);
        }
        EXPECT_EQ(gpu.count("imports"), 2 * rank.id);
        EXPECT_EQ(gpu.count("copies.inside_device"), 4 * rank.id);
    });
}

TEST_P(Ipc, TwoWorkersOfOneProcessUseThePointer)
{
    job.ranks = 1;
    run([](Rank &rank, Gpu &gpu) {
        ucp_worker_h second = nullptr;
        ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &second));
        ucp_ep_h ep = rank.create_ep(rank.addresses[0], second);
        Block out(gpu, Kind::device, 2 * MiB);
        out.fill(1);
        gpu.app.select(gpu.is_double() ? 1 : 0);
        Block in(gpu, Kind::device, 2 * MiB);
        Counters counters;
        std::vector<void *> requests = {receive(rank, in),
                                        ucp_tag_send_nbx(ep, out.data(), out.size(), 1, &NO_PARAM)};
        rank.progress_until([&] {
            ucp_worker_progress(second);
            return ucp_request_check_status(requests[1]) != UCS_INPROGRESS;
        });
        rank.wait_all(requests);
        ucp_worker_destroy(second);
        EXPECT_TRUE(in.holds(1));
        EXPECT_EQ(counters["gpu.direct_bytes"], 2 * MiB);
        EXPECT_EQ(counters["gpu.ipc_cache_misses"], 0U);
    });
}

TEST_P(Ipc, AFailedExportIsStagedAndNotTriedAgain)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        gpu.fail(gpu.export_call());
        expect_fallback(rank, block, 0, gpu.export_call());
        EXPECT_EQ(gpu.count(gpu.export_call()), 1 - rank.id);
    });
}

TEST_P(Ipc, AFailedImportIsStagedAndNotTriedAgain)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB), other(gpu, Kind::device, 2 * MiB);
        gpu.fail(gpu.import_call());
        expect_fallback(rank, block, 1, gpu.import_call());
        EXPECT_EQ(gpu.count(gpu.import_call()), rank.id);

        gpu.fail(gpu.import_call(), 0);
        pass(rank, other, 5);
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 2 * MiB * rank.id) << "another may succeed";
    });
}

TEST_P(Ipc, GpusWithoutPeerAccessAreStaged)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("no_peer_access");
        gpu.app.select(rank.id);
        Block block(gpu, Kind::device, 2 * MiB);
        expect_fallback(rank, block, 1, "peer access");
    });
}

TEST_P(Ipc, TlsCanTurnTheLaneOffAtEitherEnd)
{
    for (int without : {0, 1}) {
        before_loading = [&](Rank &rank) {
            if (rank.id == without) {
                setenv("UCX_TLS", ("^" + variant + "_ipc").c_str(), 1);
            }
        };
        run([](Rank &rank, Gpu &gpu) {
            Block block(gpu, Kind::device, 2 * MiB);
            pass(rank, block, 1);
            EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 0U);
        });
    }
}

TEST_P(Ipc, AskingForPeerErrorsKeepsTheLane)
{
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    job.ep_params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB);
        pass(rank, block, 1);
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 2 * MiB * rank.id);
    });
}

TEST_P(Cuda, AlreadyMappedEmptiesTheCacheAndRetries)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("neighbours_collide");
        Block first(gpu, Kind::device, 40 * KiB), second(gpu, Kind::device, 40 * KiB);
        pass(rank, first, 1);
        pass(rank, second, 2);
        EXPECT_EQ(ucs_counter_read("gpu.ipc_cache_clears"), 1U * rank.id);
        EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 80 * KiB * rank.id);
    });
}

TEST_P(Cuda, VmmMemoryOnTheHostIsCopiedByAGpuThatMayUseIt)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("vmm_reports_host");
        gpu.app.select(1);
        Block block(gpu, Kind::vmm, 1000);
        pass(rank, block, 1);
        block.fill(2 + rank.id);
        gpu.app.select(0);
        EXPECT_OK(rank.wait(rank.id == 0 ? send(rank, block) : receive(rank, block)));
        EXPECT_TRUE(block.holds(2));
    });
}

/* Its contents come from a "synchronous" copy, which has yet to land. */
TEST_P(Cuda, TheFirstSendFromVmmMemoryDoesNotWaitForAKernel)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, rank.id == 0 ? Kind::vmm : Kind::host, 1000);
        gpu.set_mode("kernel_waits");
        pass(rank, block, 1);
    });
}

TEST_P(Cuda, AFaultFailsEveryLaterTransferUntilAReset)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("faults_stick");
        if (rank.id == 0) {
            Block block(gpu, Kind::device, 100);
            gpu.fail("copy", 1);
            for (int attempt = 0; attempt < 2; attempt++) {
                EXPECT_STATUS(rank.wait(send(rank, block)), UCS_ERR_IO_ERROR);
                EXPECT_TRUE(contains(rank.take_output(), "no later transfer on this context"));
            }
            EXPECT_EQ(gpu.count(gpu.copy_call()), 1);
        }
        gpu.app.reset();
        gpu.app.select(0);
        Block block(gpu, Kind::device, 100);
        pass(rank, block, 1);
    });
}

TEST_P(Cuda, MemoryThatCannotBeSharedIsStaged)
{
    for (const auto &[kind, cause] :
         {std::pair{Kind::managed, "managed memory"}, std::pair{Kind::pool, "pool memory"},
          std::pair{Kind::vmm_unshareable, "POSIX_FILE_DESCRIPTOR"}}) {
        run([kind = kind, cause = cause](Rank &rank, Gpu &gpu) {
            Block block(gpu, kind, 3 * MiB);
            expect_fallback(rank, block, 0, cause);
        });
    }
}

TEST_P(Cuda, AResetDeviceWorksAgain)
{
    for (const char *driver : {"cuda", "cuda-old"}) {
        variant = driver;
        run([](Rank &rank, Gpu &gpu) {
            for (uint64_t life = 0; life < 3; life++) {
                for (size_t size : {size_t{100}, 2 * MiB}) {
                    Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
                    exchange(rank, out, in, life);
                }
                rank.barrier();
                /* Only the receiver starts afresh in one round, so its cached import is dead. */
                if (life != 1 || rank.id == 1) {
                    gpu.app.reset();
                    gpu.app.select(0);
                }
            }
            EXPECT_EQ(ucs_counter_read("gpu.ipc_bytes"), 6 * MiB);
        });
        if (on_hardware()) {
            break; /* it has only the one driver */
        }
    }
}

TEST_P(Cuda, APeerThatLacksOffersOrTheRelayGetsStagedData)
{
    job.settings["UCX_TLS"] = "shm";
    for (uint32_t lacking : {0, +UCS_WIRE_RELAY, +UCS_WIRE_DEVICE_OFFER}) {
        for (int player : {0, 1}) {
            before_loading = [&](Rank &rank) {
                ucs_wire_supported.features &= rank.id == player ? ~lacking : ~0U;
            };
            run([&](Rank &rank, Gpu &gpu) {
                Block block(gpu, Kind::device, MiB);
                pass(rank, block, 1);
                EXPECT_EQ(ucs_counter_read("gpu.relay_bytes"), lacking == 0 ? MiB * rank.id : 0);
            });
        }
    }
}

TEST_P(Cuda, ARelayIsMadeAgainAfterAReset)
{
    job.settings["UCX_TLS"] = "shm";
    run([](Rank &rank, Gpu &gpu) {
        for (int resetting : {0, 1, -1}) {
            {
                Block block(gpu, Kind::device, MiB);
                pass(rank, block, 2 + resetting);
            }
            if (rank.id == resetting) {
                gpu.app.reset();
                gpu.app.select(0);
            }
        }
        EXPECT_EQ(ucs_counter_read("gpu.relay_bytes"), MiB * 3 * rank.id);
    });
}

TEST_P(Cuda, AnOldDriverSynchronisesVmmMemoryItself)
{
    variant = "cuda-old";
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::vmm, 3 * MiB);
        pass(rank, block, 1);
        pass(rank, block, 2);
    });
}

TEST_P(Cuda, AnotherThreadMayCaptureAGraph)
{
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : {size_t{100}, 2 * MiB}) {
            Block block(gpu, Kind::device, size);
            gpu.set_mode("capturing");
            pass(rank, block, size);
            gpu.set_mode("capturing", false);
        }
    });
}

TEST_P(Rocm, AMissingLegacyIpcNamesTheRemedy)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("legacy_ipc_missing");
        Block block(gpu, Kind::device, 2 * MiB);
        expect_fallback(rank, block, 0, "HSA_ENABLE_IPC_MODE_LEGACY=0");
    });
}

TEST_P(Rocm, HandlesThatRepeatNeverDeliverOldData)
{
    variant = "rocm-old";
    job.settings["GPU_DOUBLE_MODES"] = "repeating_handles,rounded_sizes";
    run(expect_fresh_data);
}

TEST_P(Rocm, ProgressGoesOnWhileAnAttachStalls)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::device, 2 * MiB), known(gpu, Kind::device, 2 * MiB);
        pass(rank, known, 1);
        gpu.set_mode("attach_stalls");
        gpu.set_mode("hold_attach");
        void *stalled = rank.id == 0 ? send(rank, block.fill(2), 2) : receive(rank, block, 2);
        rank.progress_until([&] { return gpu.count(gpu.import_call()) == 2 * rank.id; });
        rank.barrier();

        /* A get through an import that is in the cache. */
        Window window(rank, map_params(known.fill(3 + rank.id).data(), known.size()));
        if (rank.id == 1) {
            EXPECT_OK(rank.wait(ucp_get_nbx(rank.ep(), known.data(), known.size(), window.remote,
                                            window.rkey, &NO_PARAM)));
            EXPECT_TRUE(known.holds(3));
        }
        EXPECT_STATUS(ucp_request_check_status(stalled), UCS_INPROGRESS);
        rank.barrier();
        gpu.set_mode("hold_attach", false);
        EXPECT_OK(rank.wait(stalled));
        EXPECT_TRUE(block.holds(2));
        rank.take_output();
    });
}

TEST_P(Rocm, AnAttachThatStallsIsTriedOnce)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("attach_stalls");
        Block block(gpu, Kind::device, 2 * MiB);
        expect_fallback(rank, block, 1, "network namespace");
        Block other(gpu, Kind::device, 2 * MiB);
        pass(rank, other, 5);
        EXPECT_EQ(gpu.count(gpu.import_call()), rank.id);
    });
}

/* That release gives it the pointer type that ROCm 7 gives managed memory, which the CPU may read.
 */
TEST_P(Rocm, VirtualMemoryOfRocm6IsCopiedByTheGpuThatHasIt)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("rocm_6");
        gpu.app.select(1);
        Block block(gpu, Kind::vmm, 2 * MiB);
        expect_fallback(rank, block, 0, "hipMalloc");
    });
}

TEST_P(Rocm, ManagedMemoryOfRocm7TakesTheHostPath)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("allocate_managed");
        Block block(gpu, Kind::managed, 2 * MiB);
        pass(rank, block, 1);
        EXPECT_EQ(gpu.count(gpu.copy_call()), 0);
    });
}

TEST_P(LevelZero, BothDriversWorkDirectInterceptedAndValidated)
{
    const Settings loaders[] = {
        {},
        {{"ZE_ENABLE_LOADER_INTERCEPT", "1"}},
        {{"ZE_ENABLE_VALIDATION_LAYER", "1"}, {"ZE_ENABLE_PARAMETER_VALIDATION", "1"}}};
    const Settings plain = job.settings;
    for (const char *driver : {"", "old_driver"}) {
        for (const Settings &loader : loaders) {
            job.settings = plain;
            job.settings.insert(loader.begin(), loader.end());
            job.settings["GPU_DOUBLE_MODES"] = driver;
            run([](Rank &rank, Gpu &gpu) {
                expect_fresh_data(rank, gpu);
                gpu.app.select(gpu.devices - 1);
                Block small(gpu, Kind::device, 100);
                pass(rank, small, 1);
            });
        }
    }
}

TEST_P(LevelZero, ARelayWorksUnderAnInterceptingLoaderAndIsOptional)
{
    job.settings["UCX_TLS"] = "shm";
    job.settings["ZE_ENABLE_LOADER_INTERCEPT"] = "1";
    for (bool has_extension : {true, false}) {
        run([&](Rank &rank, Gpu &gpu) {
            Block block(gpu, Kind::device, MiB);
            gpu.fail("zeDriverGetExtensionFunctionAddress", has_extension ? 0 : GPU_DOUBLE_FOREVER);
            pass(rank, block, 1);
            EXPECT_EQ(ucs_counter_read("gpu.relay_bytes"), has_extension ? MiB * rank.id : 0);
        });
    }
}

TEST_P(LevelZero, ADriverWhoseHandlesAreOpaqueSharesMemoryAllTheSame)
{
    job.settings["GPU_DOUBLE_MODES"] = "opaque_handles";
    run(expect_fresh_data);
}

TEST_P(LevelZero, ImportedHostMemoryTakesTheHostPath)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("host_imported");
        Block block(gpu, Kind::pinned, 2 * MiB);
        pass(rank, block, 1);
        EXPECT_EQ(gpu.count(gpu.copy_call()), 0);
    });
}

TEST_P(LevelZero, ManagedMemoryIsStaged)
{
    run([](Rank &rank, Gpu &gpu) {
        Block block(gpu, Kind::managed, 2 * MiB);
        expect_fallback(rank, block, 0, "zeMemAllocDevice");
    });
}

TEST_P(LevelZero, MemorySpreadOverTilesIsStaged)
{
    run([](Rank &rank, Gpu &gpu) {
        gpu.set_mode("tiles");
        Block block(gpu, Kind::device, 2 * MiB);
        expect_fallback(rank, block, 0, "ZE_FLAT_DEVICE_HIERARCHY");
    });
}

} // namespace
} // namespace gpu_test

/* Memory that the library allocates: its reuse, a limit on file sizes, and how much there can be.
 */
#include "faults.h"

#include <algorithm>
#include <array>
#include <random>
#include <sys/stat.h>

using namespace harness;

namespace
{

struct Mapped {
    ucp_mem_h memh = nullptr;
    uint8_t *address = nullptr;
    size_t size;

    /* With a null address it is allocated. */
    Mapped(Rank &rank, size_t size, void *given = nullptr) : size(size)
    {
        ucp_mem_map_params_t params = map_params(given, size);
        ucp_mem_attr_t attr = {};

        attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
        [&] { ASSERT_OK(ucp_mem_map(rank.context, &params, &memh)); }();
        EXPECT_OK(ucp_mem_query(memh, &attr));
        address = (uint8_t *)attr.address;
    }
};

size_t heap_file_size()
{
    for (int fd : open_descriptors()) {
        char target[64] = "";
        struct stat file = {};
        if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target, sizeof(target) - 1) >
                0 &&
            occurrences(target, "laneway-heap") > 0 && fstat(fd, &file) == 0) {
            return file.st_size;
        }
    }
    return 0;
}

class Heap : public TransportTest
{
};
INSTANTIATE_OVER(Heap, fault_transports());

void expect_usable(Rank &rank, Memory kind, size_t size)
{
    Window window(rank, kind, size);
    Buffer out = Buffer::patterned(std::min(size, 256 * KiB), size);
    size_t offset = size - out.size();

    EXPECT_EQ(std::count(window.local + offset, window.local + size, 0), (ptrdiff_t)out.size());
    rank.barrier();
    EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), out.data(), out.size(), window.remote + offset,
                                    window.rkey, &NO_PARAM)));
    rank.flush();
    rank.barrier();
    EXPECT_TRUE(has_pattern(window.local + offset, out.size(), size));
}

TEST_P(Heap, FreedSpaceIsUsedAgainUnderAFileSizeLimit)
{
    run([](Rank &rank) {
        set_limit(RLIMIT_FSIZE, 32 * MiB);
        for (int step = 0; step < 10; step++) {
            expect_usable(rank, Memory::allocated, 16 * MiB);
        }
        if (rank.job.transport.lane == "shm") {
            EXPECT_EQ(ucs_counter_read("mapped.bytes"), 10 * (256 * KiB));
        }
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* Too small for the allocation, and then also for the table of regions. */
TEST_P(Heap, WhatAFileSizeLimitKeepsOutIsPrivateMemory)
{
    job.start = Start::process;
    job.settings["UCX_LOG_LEVEL"] = "diag";
    for (size_t limit : {32 * MiB, 2 * MiB}) {
        run([&](Rank &rank) {
            set_limit(RLIMIT_FSIZE, limit);
            rank.open();
            rank.connect();
            for (size_t size : {40 * MiB, 4 * KiB, 40 * MiB}) {
                expect_usable(rank, Memory::allocated, size);
                expect_usable(rank, Memory::heap, std::min(size, MiB));
            }
            EXPECT_EQ(occurrences(rank.take_output(), "ulimit -f"), 1u);
        });
    }
}

TEST(FileSizeLimit, TooSmallForSharedMemoryLeavesTheOtherTransports)
{
    Job job;
    job.start = Start::process;
    job.settings["UCX_TLS"] = "shm,tcp";
    run(job, [](Rank &rank) {
        set_limit(RLIMIT_FSIZE, 512 * KiB);
        rank.open();
        rank.connect();
        rank.expect_traffic();
        expect_usable(rank, Memory::allocated, MiB);
        EXPECT_EQ(transports_of(rank.ep()), "tcp ");
        EXPECT_TRUE(contains(rank.take_output(), "shm is not used"));
    });
}

/* Past a few thousand, allocations share mappings, so both ways are covered. */
TEST(Allocations, MadeAndFreedAtRandomStartZeroedAndNeverOverlap)
{
    run_alone({}, [](Rank &rank) {
        std::mt19937 random(GTEST_FLAG_GET(random_seed));
        std::vector<Mapped> live;
        size_t held = 0, most_held = 0;
        auto marks = [](const Mapped &mapped) {
            return std::array{mapped.address, mapped.address + mapped.size - 8};
        };
        auto release_one = [&] {
            std::swap(live[random() % live.size()], live.back());
            for (uint8_t *mark : marks(live.back())) {
                ASSERT_TRUE(has_pattern(mark, 8, (uintptr_t)live.back().memh));
            }
            ASSERT_OK(ucp_mem_unmap(rank.context, live.back().memh));
            held -= live.back().size;
            live.pop_back();
        };

        rank.open();
        for (int step = 0; step < 30000; step++) {
            if (live.size() > 5000 || (!live.empty() && random() % 4 == 0)) {
                release_one();
                continue;
            }
            const Mapped &mapped = live.emplace_back(rank, getpagesize() * (1 + random() % 40));
            for (uint8_t *mark : marks(mapped)) {
                ASSERT_EQ(std::count(mark, mark + 8, 0), 8);
                fill_pattern(mark, 8, (uintptr_t)mapped.memh);
            }
            most_held = std::max(most_held, held += mapped.size);
        }
        EXPECT_LT(heap_file_size(), most_held * 3 / 2);
        while (!live.empty()) {
            release_one();
        }

        size_t size = heap_file_size();
        Mapped whole(rank, most_held);
        EXPECT_EQ(heap_file_size(), size) << "free neighbours were not joined";
        EXPECT_OK(ucp_mem_unmap(rank.context, whole.memh));
    });
}

constexpr size_t MAX_REGIONS = 262144;

/* The short form allocates only as many as exceed the kernel's usual limit on mappings. */
TEST(Regions, UpToTheStatedLimitAreMappedAndReached)
{
    Job job;
    job.settings["UCX_TLS"] = "shm";
    job.time_limit = 240;
    run(job, [](Rank &rank) {
        const size_t allocated = short_or_full(70000, MAX_REGIONS);
        static uint64_t given;
        std::vector<Mapped> regions;
        std::vector<ucp_rkey_h> keys;

        while (rank.id == 0 && regions.size() < MAX_REGIONS) {
            regions.emplace_back(rank, sizeof(given),
                                 regions.size() < allocated ? nullptr : &given);
        }
        if (rank.id == 0) {
            ucp_mem_map_params_t params = map_params(&given, sizeof(given));
            ucp_mem_h memh = nullptr;
            EXPECT_STATUS(ucp_mem_map(rank.context, &params, &memh), UCS_ERR_EXCEEDS_LIMIT);
            EXPECT_TRUE(contains(rank.take_output(), "262144 regions"));
        }

        constexpr size_t BATCH = 16, ENTRY = 128;
        for (size_t first = 0; first < allocated; first += BATCH) {
            std::string batch(BATCH * ENTRY, 0);
            for (size_t i = 0; rank.id == 0 && i < BATCH; i++) {
                void *packed = nullptr;
                size_t length = 0;
                ASSERT_OK(ucp_rkey_pack(rank.context, regions[first + i].memh, &packed, &length));
                ASSERT_LE(length, ENTRY - 8);
                memcpy(&batch[i * ENTRY], &regions[first + i].address, 8);
                memcpy(&batch[i * ENTRY + 8], packed, length);
                ucp_rkey_buffer_release(packed);
            }
            batch = rank.gather(batch)[0];
            for (size_t i = 0; rank.id == 1 && i < BATCH; i++) {
                uint64_t remote = 0;
                void *local = nullptr;
                memcpy(&remote, &batch[i * ENTRY], 8);
                ASSERT_OK(
                    ucp_ep_rkey_unpack(rank.ep(), &batch[i * ENTRY + 8], &keys.emplace_back()));
                ASSERT_OK(ucp_rkey_ptr(keys.back(), remote, &local));
                if (i == 0) {
                    *(uint64_t *)local = first + 1;
                }
            }
        }
        rank.barrier();
        for (size_t i = 0; rank.id == 0 && i < allocated; i += BATCH) {
            ASSERT_EQ(*(uint64_t *)regions[i].address, i + 1);
        }
        std::for_each(keys.begin(), keys.end(), ucp_rkey_destroy);
        /* Every other one first, which would split a mapping that several share. */
        for (size_t start : {0, 1}) {
            for (size_t i = start; i < regions.size(); i += 2) {
                ASSERT_OK(ucp_mem_unmap(rank.context, regions[i].memh));
            }
        }
        rank.barrier();
        EXPECT_LT(shared_mappings(), 100u);
    });
}

} // namespace

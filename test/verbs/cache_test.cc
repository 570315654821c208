/* Registration: never stale, bounded, and no wider than what was sent or mapped. */
#include "fixture.h"

#include <atomic>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

using namespace verbs_test;

namespace
{

/* Above the rendezvous threshold, and too small for a second rail. */
constexpr size_t SIZE = 64 * KiB;

void *map_pages(size_t size, void *at = nullptr)
{
    void *pages = mmap(at, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0);
    EXPECT_NE(pages, MAP_FAILED);
    return pages;
}

uint64_t registrations()
{
    return ucs_counter_read("rdma.registrations");
}

/* Each leaves new pages at the same address. */
const std::map<std::string, std::function<void(char *)>> REPLACEMENTS = {
    {"munmap",
     [](char *pages) {
         ASSERT_EQ(munmap(pages, SIZE), 0);
         map_pages(SIZE, pages);
     }},
    {"raw munmap",
     [](char *pages) {
         ASSERT_EQ(syscall(SYS_munmap, pages, SIZE), 0);
         map_pages(SIZE, pages);
     }},
    {"mmap over it", [](char *pages) { map_pages(SIZE, pages); }},
    {"mmap over its last page", [](char *pages) { map_pages(4 * KiB, pages + SIZE - 4 * KiB); }},
    {"madvise", [](char *pages) { ASSERT_EQ(madvise(pages, SIZE, MADV_DONTNEED), 0); }},
    {"mremap away",
     [](char *pages) {
         ASSERT_NE(mremap(pages, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(SIZE)),
                   MAP_FAILED);
         map_pages(SIZE, pages);
     }},
    {"mremap onto it",
     [](char *pages) {
         ASSERT_EQ(mremap(map_pages(SIZE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, pages),
                   pages);
     }},
    {"munmap, then more changes than are remembered", [](char *pages) {
         map_pages(SIZE, pages);
         for (int i = 0; i < 1100; i++) {
             ASSERT_EQ(madvise(pages + SIZE, 4 * KiB, MADV_DONTNEED), 0);
         }
     }}};

class Cache : public VerbsTest
{
  protected:
    void expect_fresh_bytes(bool is_cached, const std::function<void()> &prepare = {})
    {
        run([&](Rank &rank) {
            uint64_t seed = 0;
            if (prepare) {
                prepare();
            }
            for (const auto &[name, replace] : REPLACEMENTS) {
                SCOPED_TRACE(name);
                char *pages = static_cast<char *>(map_pages(2 * SIZE));
                uint64_t before = registrations();
                pass(rank, pages, SIZE, ++seed);
                pass(rank, pages, SIZE, ++seed);
                EXPECT_EQ(registrations() - before, is_cached ? 1U : 2U);
                replace(pages);
                pass(rank, pages, SIZE, ++seed);
                EXPECT_EQ(registrations() - before, is_cached ? 2U : 3U);
            }
            EXPECT_EQ(ucs_counter_read("rdma.bytes"), rank.id == 1 ? seed * SIZE : 0);
            EXPECT_EQ(spy::registrations().empty(), !is_cached);
        });
    }
};

TEST_F(Cache, NewPagesDeliverNewBytes)
{
    expect_fresh_bytes(true);
}

TEST_F(Cache, NewPagesDeliverNewBytesWithTheCacheOff)
{
    job.settings["UCX_RCACHE_ENABLE"] = "n";
    expect_fresh_bytes(false);
}

TEST_F(Cache, NewPagesDeliverNewBytesWithoutUserfaultfd)
{
    expect_fresh_bytes(false, [] { deny_system_calls({SYS_userfaultfd}); });
}

TEST_F(Cache, RepeatedSendRegistersOnce)
{
    run([](Rank &rank) {
        Buffer buffer(SIZE);
        for (uint64_t seed = 0; seed < 20; seed++) {
            pass(rank, buffer.data(), SIZE - seed, seed);
        }
        EXPECT_EQ(registrations(), 1U);
        EXPECT_EQ(ucs_counter_read("rdma.cache_hits"), 19U);
    });
}

TEST_F(Cache, TruncatedSharedMemoryDeliversNewBytes)
{
    run([](Rank &rank) {
        for (int sharing : {MAP_SHARED, MAP_PRIVATE}) {
            int fd = memfd_create("truncated", 0);
            ASSERT_EQ(ftruncate(fd, SIZE), 0);
            void *pages = mmap(nullptr, SIZE, PROT_READ | PROT_WRITE, sharing, fd, 0);
            pass(rank, pages, SIZE, 1);
            ASSERT_EQ(ftruncate(fd, 0), 0);
            ASSERT_EQ(ftruncate(fd, SIZE), 0);
            pass(rank, pages, SIZE, 2);
            close(fd);
        }
    });
}

TEST_F(Cache, SlicesOfAMappedRegionNeedNoRegistration)
{
    run([](Rank &rank) {
        constexpr size_t SLICES = 6;
        auto *pages = static_cast<char *>(mmap(nullptr, SLICES * SIZE, PROT_READ | PROT_WRITE,
                                               MAP_SHARED | MAP_ANONYMOUS, -1, 0));
        Window window(rank, map_params(pages, SLICES * SIZE));
        uint64_t before = registrations();
        for (size_t i = 0; i < SLICES; i++) {
            pass(rank, pages + i * SIZE + i, SIZE - i, i);
        }
        if (rank.id == 0) {
            EXPECT_OK(rank.wait(
                ucp_get_nbx(rank.ep(), pages + SIZE, SIZE, window.remote, window.rkey, &NO_PARAM)));
            EXPECT_TRUE(has_pattern(pages + SIZE, SIZE, 0));
            EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), pages, SIZE, window.remote + 2 * SIZE,
                                            window.rkey, &NO_PARAM)));
            rank.flush();
        }
        rank.barrier();
        EXPECT_TRUE(rank.id == 0 || has_pattern(pages + 2 * SIZE, SIZE, 0));
        EXPECT_EQ(registrations(), before);
        EXPECT_EQ(ucs_counter_read("rdma.bytes"), rank.id == 0 ? 2 * SIZE : SLICES * SIZE - 15);
    });
}

TEST_F(Cache, RegionLendsNoRightThatItLacks)
{
    run([](Rank &rank) {
        void *pages = map_pages(SIZE);
        ucp_mem_map_params_t params = map_params(pages, SIZE);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        Window window(rank, params);
        pass(rank, pages, SIZE, 1);
        EXPECT_EQ(registrations(), rank.id == 0 ? 1U : 2U);
        EXPECT_EQ(ucs_counter_read("rdma.bytes"), rank.id == 1 ? SIZE : 0);
    });
}

TEST_F(Cache, WorkersShareAQuarterOfTheLockedMemoryLimit)
{
    job.settings["UCX_IB_RX_QUEUE_LEN"] = "32";
    job.start = Start::process;
    run([](Rank &rank) {
        constexpr size_t LIMIT = 4 * MiB, TWO_RAILS = 256 * KiB;
        char *pages = static_cast<char *>(map_pages(6 * TWO_RAILS));
        std::vector<ucp_worker_h> earlier;
        limit_locked_memory(LIMIT);
        rank.open();
        for (size_t i = 0; i < 6; i++) {
            if (i == 3) {
                rank.close_endpoints();
                earlier.push_back(rank.worker);
                ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
            }
            if (i % 3 == 0) {
                rank.connect();
            }
            pass(rank, pages + i * TWO_RAILS, TWO_RAILS, i);
        }
        size_t pinned = 0;
        for (const spy::Registration &registration : spy::registrations()) {
            pinned += registration.length;
        }
        EXPECT_EQ(pinned, LIMIT / 4);
        EXPECT_EQ(ucs_counter_read("rdma.bytes"), rank.id == 1 ? 6 * TWO_RAILS : 0);
        ucp_worker_destroy(earlier[0]);
    });
}

TEST_F(Cache, OrderingIsRelaxedWhereThatIsSafe)
{
    for (std::string setting : {"auto", "y", "n"}) {
        job.settings["UCX_IB_PCI_RELAXED_ORDERING"] = setting;
        run([&](Rank &rank) {
            Buffer buffer(SIZE);
            pass(rank, buffer.data(), SIZE, 1);
            Window window(rank, Memory::heap, SIZE);
            ASSERT_EQ(spy::registrations().size(), 2U);
            EXPECT_EQ(spy::registrations()[0].is_relaxed, setting != "n");
            EXPECT_EQ(spy::registrations()[1].is_relaxed, setting == "y") << "peers write to it";
            EXPECT_GT(spy::own_buffers(setting != "n"), 0U);
            EXPECT_EQ(spy::own_buffers(setting == "n"), 0U);

            uint64_t before = ucs_counter_read("rdma.work_requests");
            EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), buffer.data(), SIZE, window.remote,
                                            window.rkey, &NO_PARAM)));
            rank.flush();
            EXPECT_EQ(ucs_counter_read("rdma.work_requests") - before, setting == "y" ? 2U : 1U)
                << "a relaxed write is read back";
            rank.barrier();
        });
    }
}

TEST_F(Cache, AllocatedRegionIsCachedUntilItIsUnmapped)
{
    run([](Rank &rank) {
        for (uint64_t round = 0; round < 2; round++) {
            Window window(rank, Memory::allocated, SIZE);
            pass(rank, window.local, SIZE, 2 * round);
            uint64_t before = registrations();
            pass(rank, window.local, SIZE, 2 * round + 1);
            EXPECT_EQ(registrations(), before);
        }
        rank.progress_until([] { return spy::registrations().empty(); });
    });
}

TEST_F(Cache, AddressUnmappedByAnotherThreadIsNotStale)
{
    run([](Rank &rank) {
        void *pages = map_pages(SIZE);
        for (uint64_t seed = 0; seed < 30; seed++) {
            pass(rank, pages, SIZE, seed);
            /* The new page shows before the other thread's call has returned. */
            auto *first = static_cast<std::atomic<uint64_t> *>(pages);
            *first = 1;
            std::thread other([&] { map_pages(SIZE, pages); });
            while (*first != 0) {
                relax();
            }
            pass(rank, pages, SIZE, 100 + seed);
            other.join();
        }
    });
}

TEST_F(Cache, UnmappedMemoryIsUnpinned)
{
    run([](Rank &rank) {
        void *pages = map_pages(SIZE);
        pass(rank, pages, SIZE, 1);
        EXPECT_EQ(spy::registrations().size(), 1U);
        ASSERT_EQ(munmap(pages, SIZE), 0);
        rank.progress_until([] { return spy::registrations().empty(); });
    });
}

TEST_F(Cache, MappingThatWasPartlySentCanStillGrow)
{
    run([](Rank &rank) {
        char *pages = static_cast<char *>(map_pages(4 * SIZE));
        pass(rank, pages + SIZE, SIZE, 1);
        EXPECT_NE(mremap(pages, 4 * SIZE, 64 * SIZE, MREMAP_MAYMOVE), MAP_FAILED);
    });
}

TEST_F(Cache, IsBoundedInEntriesAndBytes)
{
    const Settings base = job.settings;
    for (auto [name, value] :
         {std::pair("UCX_RCACHE_MAX_REGIONS", "3"), std::pair("UCX_RCACHE_MAX_SIZE", "200k")}) {
        job.settings = base;
        job.settings[name] = value;
        run([](Rank &rank) {
            char *pages = static_cast<char *>(map_pages(6 * SIZE));
            for (size_t i = 0; i < 6; i++) {
                pass(rank, pages + i * SIZE, SIZE, i);
                pass(rank, pages, SIZE, i);
            }
            EXPECT_EQ(spy::registrations().size(), 3U);
            EXPECT_EQ(registrations(), 6U) << "the buffer in steady use was evicted";
        });
    }
}

TEST_F(Cache, BufferPastTheLockedMemoryLimitIsCopied)
{
    job.settings["UCX_IB_RX_QUEUE_LEN"] = "64";
    job.start = Start::process;
    for (int limited : {0, 1}) {
        run([&](Rank &rank) {
            if (rank.id == limited) {
                limit_locked_memory(1536 * KiB);
            }
            rank.open();
            rank.connect();
            pass(rank, MiB);
            EXPECT_EQ(ucs_counter_read("rdma.bytes"), 0U);
            std::string output = rank.take_output();
            EXPECT_TRUE(rank.id != limited || contains(output, "limit of 1536 KiB of locked"));
        });
    }
}

TEST_F(Cache, KeysOpenOnlyWhatWasSentOrMapped)
{
    run([](Rank &rank) {
        char *pages = static_cast<char *>(map_pages(2 * SIZE));
        pass(rank, pages + 5, SIZE + 1, 1);
        ASSERT_EQ(spy::registrations().size(), 1U);
        spy::Registration sent = spy::registrations()[0];
        EXPECT_EQ(sent.address, pages + 5);
        EXPECT_EQ(sent.length, SIZE + 1);
        EXPECT_EQ(sent.access, rank.id == 0 ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE);

        ucp_mem_map_params_t params = map_params(pages + 77, SIZE + 3);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        {
            Window window(rank, params);
            ASSERT_EQ(spy::registrations().size(), 2U);
            spy::Registration mapped = spy::registrations()[1];
            EXPECT_EQ(mapped.address, pages + 77);
            EXPECT_EQ(mapped.length, SIZE + 3);
            EXPECT_EQ(mapped.access, IBV_ACCESS_REMOTE_READ);
        }
        EXPECT_EQ(spy::registrations().size(), 1U);
    });
}

TEST_F(Cache, ForkedChildHarmsNothing)
{
    run([](Rank &rank) {
        void *pages = map_pages(SIZE);
        int gate[2];
        pass(rank, pages, SIZE, 1);
        ASSERT_EQ(pipe(gate), 0);
        pid_t child = fork();
        if (child == 0) {
            char byte;
            bool is_intact = read(gate[0], &byte, 1) == 1 && has_pattern(pages, SIZE, 1);
            _exit(is_intact && munmap(pages, SIZE) == 0 ? 0 : 1);
        }

        /* The parent writes while the child still shares its pages. */
        pass(rank, pages, SIZE, 2);
        int status = -1;
        ASSERT_EQ(write(gate[1], "", 1), 1);
        ASSERT_EQ(waitpid(child, &status, 0), child);
        EXPECT_EQ(status, 0);
        pass(rank, pages, SIZE, 3);
        EXPECT_EQ(registrations(), 1U);
    });
}

} // namespace

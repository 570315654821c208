/* The services of libucs that the data path rests on, each against a plain model. */
#include "harness/harness.h"

#include <ucs/async/async.h>
#include <ucs/container/index.h>
#include <ucs/container/map.h>
#include <ucs/container/pool.h>
#include <ucs/container/slab.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/unix_socket.h>

#include <algorithm>
#include <random>
#include <set>
#include <sys/wait.h>

using namespace harness;

namespace
{

void expect_exact_copies(void (*copy)(void *, const void *, size_t))
{
    alignas(4096) static uint8_t from[48 * KiB];
    alignas(4096) static uint8_t to[48 * KiB];
    std::vector<size_t> lengths = {4095, 4096, 4097, 32 * KiB + 1};

    for (size_t length = 0; length <= 600; length++) {
        lengths.push_back(length);
    }
    fill_pattern(from, sizeof(from), 1);
    for (size_t length : lengths) {
        for (size_t source : {0, 3, 4080}) {
            for (size_t target : {4096, 4097, 4112, 4127, 4160, 4095}) {
                memset(to + target - 64, 0, length + 128);
                copy(to + target, from + source, length);
                ASSERT_EQ(memcmp(to + target, from + source, length), 0) << length;
                for (size_t i = 1; i <= 64; i++) {
                    ASSERT_EQ(to[target - i] | to[target + length + i - 1], 0) << length;
                }
            }
        }
    }
}

TEST(Copy, MovesExactlyItsBytesAtEveryLengthAndDistanceWithinAPage)
{
    expect_exact_copies([](void *to, const void *from, size_t size) { ucs_copy(to, from, size); });
}

TEST(Copy, WithStreamingStoresDoesToo)
{
    expect_exact_copies(ucs_copy_streaming);
}

TEST(Map, AgreesWithAnOrderedMapOverRandomChanges)
{
    std::map<std::pair<uint64_t, uint64_t>, void *> model;
    std::mt19937_64 random(5);
    ucs_map_t map = {};
    static char values[256];

    for (int step = 0; step < 100000; step++) {
        /* Keys that differ only in high bits, as tags do. */
        std::pair<uint64_t, uint64_t> key = {random() % 3, random() % 300 << 44};
        if (random() % 2 == 0) {
            model[key] = &values[step % 256];
            ASSERT_TRUE(ucs_map_put(&map, key.first, key.second, model[key]));
        } else {
            model.erase(key);
            ucs_map_remove(&map, key.first, key.second);
        }
        key = {random() % 3, random() % 300 << 44};
        ASSERT_EQ(ucs_map_get(&map, key.first, key.second),
                  model.count(key) ? model[key] : nullptr);
        ASSERT_EQ(map.count, model.size());
    }
    std::multiset<void *> expected, visited;
    for (const auto &entry : model) {
        expected.insert(entry.second);
    }
    size_t slot = 0;
    for (void *value; (value = ucs_map_next(&map, &slot)) != nullptr;) {
        visited.insert(value);
    }
    EXPECT_EQ(visited, expected);
    ucs_map_clear(&map);
}

TEST(Index, AgreesWithAnOrderedMap)
{
    auto key_of = [](const void *object) {
        return ucs_index_key_t{0, *static_cast<const uint64_t *>(object)};
    };
    std::map<uint64_t, void *> model;
    std::mt19937_64 random(5);
    std::vector<uint64_t> objects(600);
    ucs_index_t index = {};

    /* Two objects have each key. */
    for (size_t i = 0; i < objects.size(); i++) {
        objects[i] = i / 2 << 44;
    }
    for (int step = 0; step < 100000; step++) {
        uint64_t *object = &objects[random() % objects.size()];
        if (random() % 3 == 0) {
            model[*object] = object;
            ASSERT_TRUE(ucs_index_put(&index, key_of, object));
        } else {
            if (model.count(*object) != 0 && model[*object] == object) {
                model.erase(*object);
            }
            ucs_index_remove(&index, key_of, object);
        }
        uint64_t key = objects[random() % objects.size()];
        ASSERT_EQ(ucs_index_get(&index, key_of, 0, key), model.count(key) ? model[key] : nullptr);
        ASSERT_EQ(index.count, model.size());
    }
    size_t slot = 0;
    for (void *object; (object = ucs_index_any(&index, &slot)) != nullptr;) {
        ASSERT_EQ(model.erase(key_of(object).low), 1U);
        ucs_index_remove(&index, key_of, object);
    }
    EXPECT_TRUE(model.empty());
    ucs_index_clear(&index);
}

TEST(Pool, PreparesEachObjectOnceAndHandsOutNoneTwice)
{
    ucs_pool_t pool;
    std::set<void *> prepared;
    std::set<void *> taken;

    ucs_pool_init(
        &pool, 100,
        [](void *object, void *all) {
            EXPECT_TRUE(((std::set<void *> *)all)->insert(object).second);
        },
        &prepared);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 3000; i++) {
            void *object = ucs_pool_get(&pool);
            ASSERT_EQ(prepared.count(object), 1u);
            ASSERT_EQ((uintptr_t)object % UCS_CACHE_LINE, 0u);
            ASSERT_TRUE(taken.insert(object).second);
        }
        for (void *object : taken) {
            ucs_pool_put(&pool, object);
        }
        taken.clear();
    }
    EXPECT_LT(prepared.size(), 4100u);
    ucs_pool_destroy(&pool);
}

TEST(Slabs, KeepBlocksOfEverySizeApartAndEndUpEmpty)
{
    struct Block {
        void *data;
        size_t size;
        uint64_t seed;
    };
    std::minstd_rand random(1);
    std::vector<Block> blocks;
    ucs_slabs_t slabs = {};

    for (uint64_t step = 0; step < 20000 || !blocks.empty(); step++) {
        if (step < 20000 && (blocks.empty() || random() % 5 < 3)) {
            size_t size = random() % (step % 100 == 0 ? 300 * KiB : 4 * KiB >> random() % 6);
            blocks.push_back({ucs_slabs_alloc(&slabs, size), size, step});
            ASSERT_EQ((uintptr_t)blocks.back().data % 8, 0u);
            fill_pattern(blocks.back().data, size, step);
            continue;
        }
        std::swap(blocks[random() % blocks.size()], blocks.back());
        ASSERT_TRUE(has_pattern(blocks.back().data, blocks.back().size, blocks.back().seed));
        ucs_slabs_free(&slabs, blocks.back().data);
        blocks.pop_back();
    }
    EXPECT_TRUE(std::all_of(
        std::begin(slabs.with_room), std::end(slabs.with_room),
        [](const ucs_list_t &list) { return list.next == nullptr || ucs_list_is_empty(&list); }));
}

TEST(Range, ContainsNothingThatWrapsOrStartsBelow)
{
    EXPECT_TRUE(ucs_range_contains(100, 50, 100, 50));
    EXPECT_TRUE(ucs_range_contains(100, 50, 150, 0));
    EXPECT_FALSE(ucs_range_contains(100, 50, 101, 50));
    EXPECT_FALSE(ucs_range_contains(100, 50, 99, 2));
    EXPECT_FALSE(ucs_range_contains(100, 50, 120, UINT64_MAX - 10));
    EXPECT_FALSE(ucs_range_contains(100, 50, UINT64_MAX, 2));
}

TEST(Timers, ThatAreMovedAndStoppedAtRandomFireOnceInOrder)
{
    run_alone({}, [](Rank &) {
        static std::vector<ucs_timer_t *> fired;
        std::vector<ucs_timer_t> timers(3000);
        std::map<ucs_timer_t *, uint64_t> deadlines;
        std::mt19937 random(GTEST_FLAG_GET(random_seed));

        ucs_async_lock();
        ASSERT_OK(ucs_async_hold());
        for (int step = 0; step < 20000; step++) {
            ucs_timer_t *timer = &timers[random() % timers.size()];
            timer->expired = [](ucs_timer_t *self) { fired.push_back(self); };
            if (random() % 3 == 0) {
                ucs_timer_stop(timer);
                deadlines.erase(timer);
            } else {
                ucs_timer_start(timer, random() % (20 * UCS_NS_PER_MS));
                deadlines[timer] = timer->deadline_ns;
            }
        }
        while (fired.size() < deadlines.size()) {
            ucs_async_wait(ucs_now_ns() + UCS_NS_PER_S);
        }
        ucs_async_release();
        ucs_async_unlock();

        uint64_t last = 0;
        for (ucs_timer_t *timer : fired) {
            ASSERT_EQ(deadlines.count(timer), 1U);
            ASSERT_GE(deadlines[timer], last);
            last = deadlines[timer];
            deadlines.erase(timer);
        }
    });
}

TEST(UnixSocket, NameThatIsTooLongIsRefusedAndNotCut)
{
    const size_t longest = sizeof(sockaddr_un::sun_path) - 1;

    for (size_t folder : {size_t(0), size_t(1), longest - 2, longest, 4 * longest}) {
        for (size_t file : {size_t(1), size_t(2), longest - 1, longest}) {
            ucs_unix_name_t name = ucs_unix_name(std::string(folder, 'd').c_str(), "%s",
                                                 std::string(file, 'f').c_str());
            if (folder + 1 + file <= longest) {
                EXPECT_EQ(name.length, offsetof(sockaddr_un, sun_path) + folder + 1 + file);
                continue;
            }
            EXPECT_STREQ(name.address.sun_path, "");
            EXPECT_EQ(ucs_unix_listen(&name, SOCK_SEQPACKET, 1), -1);
            EXPECT_EQ(errno, ENAMETOOLONG);
        }
    }
}

TEST(UnixSocket, FileIsRemovedOnlyByItsListener)
{
    ucs_unix_name_t own = ucs_unix_name(testing::TempDir().c_str(), "laneway-%d", getpid());
    ucs_unix_name_t rival = own;
    const std::string path = own.address.sun_path;
    int fd = ucs_unix_listen(&own, SOCK_SEQPACKET, 1);

    ASSERT_GE(fd, 0);
    EXPECT_EQ(ucs_unix_listen(&rival, SOCK_SEQPACKET, 1), -1);
    ucs_unix_remove(&rival);

    pid_t child = fork();
    if (child == 0) {
        ucs_unix_remove(&own);
        _exit(0);
    }
    EXPECT_EQ(waitpid(child, nullptr, 0), child);
    EXPECT_EQ(access(path.c_str(), F_OK), 0);
    ucs_unix_remove(&own);
    EXPECT_NE(access(path.c_str(), F_OK), 0);
    ucs_fd_close(&fd);
}

TEST(UnixSocket, ReceiverGetsNoMoreDescriptorsThanItAsksFor)
{
    int pair[2];

    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
    for (size_t sent = 0; sent <= UCS_UNIX_MAX_FDS; sent++) {
        for (size_t wanted = 0; wanted <= UCS_UNIX_MAX_FDS; wanted++) {
            int fds[UCS_UNIX_MAX_FDS] = {-2, -2};
            char text[4] = "";

            ASSERT_TRUE(ucs_unix_send(pair[0], "abc", 4, pair, sent));
            EXPECT_EQ(ucs_unix_receive(pair[1], text, sizeof(text), fds, wanted, 0), 4);
            EXPECT_STREQ(text, "abc");
            for (size_t i = 0; i < UCS_UNIX_MAX_FDS; i++) {
                EXPECT_EQ(std::min(fds[i], 0), i >= wanted ? -2 : i >= sent ? -1 : 0);
                ucs_fd_close(&fds[i]);
            }
        }
    }
    close(pair[0]);
    close(pair[1]);
}

} // namespace

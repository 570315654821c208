/* The services of libucs that the data path rests on, each against a plain model. */
#include "harness/harness.h"

#include <ucs/async/async.h>
#include <ucs/container/index.h>
#include <ucs/container/map.h>
#include <ucs/container/pool.h>
#include <ucs/container/slab.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>

#include <algorithm>
#include <random>
#include <set>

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

} // namespace

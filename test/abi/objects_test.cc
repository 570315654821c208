// The pools, classes and table of ranges that UCC builds on.
#include <compat/objects.h>
#include <harness/harness.h>

#include <random>
#include <set>

using namespace harness;

namespace
{

struct Pool : ucs_mpool_t {
    std::set<void *> made;
    int chunks = 0;
    bool has_memory = true;
};

const ucs_mpool_ops_t HOOKS = {[](ucs_mpool_t *pool, size_t *size, void **chunk) {
                                   if (!static_cast<Pool *>(pool)->has_memory)
                                       return UCS_ERR_NO_MEMORY;
                                   static_cast<Pool *>(pool)->chunks++;
                                   return ucs_mpool_hugetlb_malloc(pool, size, chunk);
                               },
                               [](ucs_mpool_t *pool, void *chunk) {
                                   static_cast<Pool *>(pool)->chunks--;
                                   ucs_mpool_hugetlb_free(pool, chunk);
                               },
                               [](ucs_mpool_t *pool, void *object, void *) {
                                   EXPECT_TRUE(
                                       static_cast<Pool *>(pool)->made.insert(object).second);
                               },
                               [](ucs_mpool_t *pool, void *object) {
                                   EXPECT_EQ(static_cast<Pool *>(pool)->made.erase(object), 1U);
                               }};

ucs_mpool_params_t params_for(size_t size)
{
    ucs_mpool_params_t params;

    ucs_mpool_params_reset(&params);
    params.elem_size = size;
    params.ops = &HOOKS;
    params.name = "tasks";
    return params;
}

TEST(CompatPool, ObjectsAreAlignedApartAndLimited)
{
    std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());

    for (int round = 0; round < 200; round++) {
        ucs_mpool_params_t params = params_for(1 + random() % 300);
        params.alignment = 1 << random() % 10;
        params.align_offset = random() % params.elem_size / 8 * 8;
        params.elems_per_chunk = 1 + random() % 8;
        params.max_elems = 1 + random() % 30;
        std::vector<void *> objects;
        Pool pool;

        ASSERT_OK(ucs_mpool_init(&params, &pool));
        for (void *object; (object = ucs_mpool_get(&pool)) != nullptr;) {
            EXPECT_EQ(((uintptr_t)object + params.align_offset) % params.alignment, 0U);
            fill_pattern(object, params.elem_size, objects.size());
            objects.push_back(object);
        }
        ASSERT_EQ(objects.size(), params.max_elems);
        for (size_t i = 0; i < objects.size(); i++) {
            EXPECT_EQ(static_cast<ucs_mpool_t **>(objects[i])[-1], &pool);
            ucs_mpool_put(objects[i]);
            EXPECT_EQ(ucs_mpool_get(&pool), objects[i]);
            EXPECT_TRUE(has_pattern(objects[i], params.elem_size, i));
            ucs_mpool_put(objects[i]);
        }
        ucs_mpool_cleanup(&pool, true);
        EXPECT_TRUE(pool.made.empty());
        EXPECT_EQ(pool.chunks, 0);
    }
}

TEST(CompatPool, ReportsWhatGoesWrong)
{
    ucs_mpool_params_t params = params_for(0);
    Pool pool;

    testing::internal::CaptureStderr();
    EXPECT_STATUS(ucs_mpool_init(&params, &pool), UCS_ERR_INVALID_PARAM);
    params = params_for(8);
    ASSERT_OK(ucs_mpool_init(&params, &pool));
    pool.has_memory = false;
    EXPECT_EQ(ucs_mpool_get(&pool), nullptr);
    pool.has_memory = true;
    EXPECT_NE(ucs_mpool_get(&pool), nullptr);
    ucs_mpool_cleanup(&pool, true);
    std::string log = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(contains(log, "the pool 'tasks' needs objects of 1 byte"));
    EXPECT_TRUE(contains(log, "with 1 objects still in use"));
}

TEST(CompatClass, DestructorsRunFromDerivedToBase)
{
    const ucs_class_t base = {"base", 8, &void_class, nullptr,
                              [](void *order) { strcat((char *)order, "b"); }};
    const ucs_class_t derived = {"derived", 16, &base, nullptr,
                                 [](void *order) { strcat((char *)order, "d"); }};
    char *order = (char *)ucs_class_malloc(&derived);

    for (auto [limit, expected] : std::map<int, const char *>{
             {-1, "db"}, {0, ""}, {1, ""}, {2, "b"}, {3, "db"}, {4, "db"}}) {
        order[0] = '\0';
        ucs_class_call_cleanup_chain(&derived, order, limit);
        EXPECT_STREQ(order, expected) << limit;
    }
    ucs_class_free(order);
}

using Regions = std::vector<ucs_pgt_region_t *>;

void collect(const ucs_pgtable_t *, ucs_pgt_region_t *region, void *found)
{
    static_cast<Regions *>(found)->push_back(region);
}

TEST(CompatRanges, AgreeWithASortedList)
{
    std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
    std::map<unsigned long, ucs_pgt_region_t> model;
    ucs_pgtable_t table;
    auto touching = [&](unsigned long first, unsigned long last) {
        Regions found;
        for (auto &[start, region] : model) {
            if (start <= last && region.end > first)
                found.push_back(&region);
        }
        return found;
    };

    ASSERT_OK(ucs_pgtable_init(&table, nullptr, nullptr));
    for (int round = 0; round < 3000; round++) {
        unsigned long first = random() % 2000, last = first + random() % 60;
        ucs_pgt_region_t asked = {first, last + 1};
        Regions expected = touching(first, last), found;

        ucs_pgtable_search_range(&table, first, last, collect, &found);
        ASSERT_EQ(found, expected);
        EXPECT_EQ(ucs_pgtable_lookup(&table, first) != nullptr, !touching(first, first).empty());
        EXPECT_STATUS(ucs_pgtable_remove(&table, &asked), UCS_ERR_NO_ELEM);
        if (expected.empty()) {
            ASSERT_OK(ucs_pgtable_insert(&table, &(model[first] = asked)));
        } else if (round % 3 != 0) {
            EXPECT_STATUS(ucs_pgtable_insert(&table, &asked), UCS_ERR_ALREADY_EXISTS);
        } else {
            ASSERT_OK(ucs_pgtable_remove(&table, expected[0]));
            model.erase(model.find(expected[0]->start));
        }
        ASSERT_EQ(table.region_count, model.size());
    }

    Regions purged;
    ucs_pgtable_purge(&table, collect, &purged);
    EXPECT_EQ(purged.size(), model.size());
    EXPECT_EQ(table.region_count, 0U);
    ucs_pgtable_cleanup(&table);
}

} // namespace

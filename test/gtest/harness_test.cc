/* A harness that lost a failure would make every other test pass. */
#include "harness/harness.h"

#include <gtest/gtest-spi.h>

#include <csignal>
#include <unistd.h>

using namespace harness;

namespace
{

Job plain_job(int ranks)
{
    Job job;
    job.ranks = ranks;
    job.start = Start::process;
    return job;
}

void fail_in_last_rank(Rank &rank)
{
    EXPECT_NE(rank.id, 2) << "planted";
}

void assert_while_peer_waits(Rank &rank)
{
    [&] { ASSERT_EQ(rank.id, 0) << "planted"; }();
    pause();
}

void die_in_first_rank(Rank &rank)
{
    if (rank.id == 0) {
        raise(SIGKILL);
    }
}

TEST(Harness, ReportsFailuresOfAnyRank)
{
    EXPECT_NONFATAL_FAILURE(run(plain_job(3), fail_in_last_rank), "rank 2");
    EXPECT_NONFATAL_FAILURE(run(plain_job(2), assert_while_peer_waits), "planted");
    EXPECT_NONFATAL_FAILURE(run(plain_job(2), die_in_first_rank), "rank 0 died by signal");
    EXPECT_NONFATAL_FAILURE(run(plain_job(1), [](Rank &) { _exit(3); }), "exited with status 3");
}

TEST(Harness, EndsAJobThatHangs)
{
    Job job = plain_job(2);
    job.time_limit = 0.05;
    EXPECT_NONFATAL_FAILURE(run(job, [](Rank &) { pause(); }), "did not end");
}

TEST(Harness, SideChannelOutlivesAKilledRank)
{
    run(plain_job(3), [](Rank &rank) {
        EXPECT_EQ(rank.gather(10 + rank.id), (std::vector<uint64_t>{10, 11, 12}));
        if (rank.id == 1) {
            pause();
        }
        rank.kill(1);
        EXPECT_EQ(rank.gather("rank " + std::to_string(rank.id))[2], "rank 2");
    });
}

TEST(Harness, BuffersNoticeWrongBytes)
{
    Buffer buffer = Buffer::patterned(100 * KiB, 1);
    EXPECT_TRUE(buffer.holds(1));
    EXPECT_FALSE(buffer.holds(2));
    EXPECT_FALSE(buffer.holds(1, 100));
    for (ptrdiff_t index : {-1, 0, 99999, 102399, 102400}) {
        buffer.data()[index] ^= 1;
        EXPECT_FALSE(buffer.holds(1)) << index;
        buffer.data()[index] ^= 1;
    }
}

/* contrib/suites/gtest runs these in order, to see that each ending is counted as what it is. */
TEST(DISABLED_Ending, Passes)
{
    EXPECT_NE(getenv("LANEWAY_TEST_TAP"), nullptr);
}

TEST(DISABLED_Ending, Skips)
{
    run_alone({}, [](Rank &) { GTEST_SKIP() << "the reason"; });
}

TEST(DISABLED_Ending, Fails)
{
    run_alone({}, [](Rank &) { FAIL() << "the detail"; });
}

TEST(DISABLED_Ending, Crashes)
{
    raise(SIGKILL);
}

} // namespace

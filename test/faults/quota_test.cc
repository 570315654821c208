/* Waiting under a CPU quota. The cgroup's statistics are a file that the test writes. */
#include "faults.h"

#include <fstream>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

using namespace harness;

namespace
{

void set_throttlings(int count)
{
    for (const char *path : {"/sys/fs/cgroup/cpu.stat", "/sys/fs/cgroup/cpu/cpu.stat"}) {
        std::ofstream(path) << "nr_periods 900\nnr_throttled " << count << "\nthrottled_usec 5\n";
    }
}

/* How often this thread sleeps while it calls `step` in a loop. */
long naps_during(double seconds, const std::function<void()> &step)
{
    rusage before = {}, after = {};

    getrusage(RUSAGE_THREAD, &before);
    for (double end = now() + seconds; now() < end;) {
        step();
    }
    getrusage(RUSAGE_THREAD, &after);
    return after.ru_nvcsw - before.ru_nvcsw;
}

TEST(Quota, WaitingSleepsOnlyOnceItRunsOutAndWhileNothingMoves)
{
    run_alone({}, [](Rank &rank) {
        enter_namespaces(CLONE_NEWNS);
        if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
            mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, nullptr) != 0) {
            GTEST_SKIP() << "cannot mount a file system: " << strerror(errno);
        }
        ASSERT_EQ(mkdir("/sys/fs/cgroup/cpu", 0700), 0);
        set_throttlings(7);
        rank.open();
        auto wait = [&] { ucp_worker_progress(rank.worker); };

        EXPECT_LT(naps_during(0.3, wait), 10) << "it was throttled only before it started";
        set_throttlings(8);
        long naps = 0;
        for (int tries = 0; tries < 100 && naps < 50; tries++) {
            naps += naps_during(0.1, wait);
        }
        EXPECT_GE(naps, 50);

        auto move_elsewhere = [&] {
            ucs_count_shared(UCS_COUNTER_MAPPED_BYTES, 8);
            wait();
        };
        EXPECT_LT(naps_during(0.1, move_elsewhere), 10);
    });
}

} // namespace

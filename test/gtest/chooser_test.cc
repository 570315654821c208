/* The policy that chooses a scheme, on a simulated clock that follows recorded timings. */
#include "harness/harness.h"

#include <ucp/proto/chooser.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>

using namespace harness;

namespace
{

using Times =
    std::array<double, UCS_SCHEME_COUNT>; /* us for a message: pipeline, read, split, streaming */

struct Recording {
    const char *name;
    size_t size;
    Times times;
};

const Recording RECORDINGS[] = {
    /* The bare mechanisms, one way, on an Intel Xeon (Ice Lake) guest. Streaming was not recorded.
     */
    {"Ice Lake, unchanged", 64 * KiB, {7.8, 4.6, 3.4}},
    {"Ice Lake, unchanged", 256 * KiB, {21.7, 11.4, 7.0}},
    {"Ice Lake, unchanged", MiB, {100, 94, 49}},
    {"Ice Lake, fresh", 16 * KiB, {2.6, 4.6, 3.8}},
    {"Ice Lake, fresh", 64 * KiB, {10.2, 14.9, 10.8}},
    {"Ice Lake, fresh", 256 * KiB, {28.1, 42.8, 31.6}},
    {"Ice Lake, fresh", MiB, {153, 182, 127}},
    /* laneway-bench with each scheme forced, on an AMD EPYC (Zen 3) guest. */
    {"Zen 3, ping-pong, unchanged", 16 * KiB, {1.44, 4.70, 4.24, 1.53}},
    {"Zen 3, ping-pong, unchanged", 128 * KiB, {8.64, 14.4, 7.57, 9.14}},
    {"Zen 3, ping-pong, unchanged", 2 * MiB, {81.7, 189, 98.9, 114}},
    {"Zen 3, ping-pong, fresh", 512 * KiB, {38.8, 64.9, 43.4, 71.2}},
    {"Zen 3, stream, unchanged", 8 * MiB, {955, 1809, 1133, 814}},
    {"Zen 3, both ways, unchanged", 2 * MiB, {277, 300, 315, 220}},
    {"Zen 3, both ways, fresh", 128 * KiB, {10.9, 13.0, 12.9, 14.7}},
    {"Zen 3 between dies, ping-pong, unchanged", MiB, {78.2, 98.2, 58.9}},
    {"Zen 3 between dies, ping-pong, fresh", 64 * KiB, {9.01, 30.1, 22.3}},
};

struct Traffic {
    size_t size;
    Times times;
    size_t in_flight = 0; /* messages that still come by the scheme of before a change */
    double pause_us = 0;  /* between messages, on average */
    double jitter = 0.1;
    double interruptions = 0; /* of a millisecond, in each second */
};

class Simulation
{
  public:
    ucp_chooser_t chooser = {};
    int changes = 0;

    /*
     * Returns how quickly the messages went, as a share of what the best scheme would give. Where
     * streaming has no time, it is taken to be half as slow again as the pipeline.
     */
    double run(Traffic traffic, int messages)
    {
        double spent = 0;

        if (traffic.times[UCS_SCHEME_STREAMING] == 0) {
            traffic.times[UCS_SCHEME_STREAMING] = 1.5 * traffic.times[UCS_SCHEME_PIPELINE];
        }
        for (int i = 0; i < messages; i++) {
            under_way_.push_back((ucs_scheme_t)chooser.scheme);
            if (under_way_.size() > traffic.in_flight) {
                spent += deliver(traffic, under_way_.front());
                under_way_.pop_front();
            }
        }
        return *std::min_element(traffic.times.begin(), traffic.times.end()) *
               (double)(messages - traffic.in_flight) / spent;
    }

  private:
    double deliver(const Traffic &traffic, ucs_scheme_t scheme)
    {
        double took = traffic.times[scheme] * (1 + traffic.jitter * (2 * chance() - 1));
        double began = now_us_ + 2 * chance() * traffic.pause_us;
        unsigned before = chooser.best;

        now_us_ = began + took + (chance() < took * traffic.interruptions / 1e6 ? 1000 : 0);
        ucp_sample_t sample = {traffic.size, scheme, (uint64_t)(began * 1000),
                               (uint64_t)(now_us_ * 1000)};
        ucp_chooser_observe(&chooser, &sample);
        changes += chooser.best != before;
        return traffic.times[scheme];
    }

    double chance()
    {
        return std::uniform_real_distribution<>()(random_);
    }

    std::mt19937 random_{1};
    std::deque<ucs_scheme_t> under_way_;
    double now_us_ = 1;
};

void expect_near_the_best(const std::function<void(Traffic &)> &vary)
{
    for (const Recording &each : RECORDINGS) {
        Traffic traffic = {each.size, each.times};
        Simulation simulation;

        vary(traffic);
        EXPECT_GT(simulation.run(traffic, 50'000), 0.93) << each.name << ", " << each.size;
    }
}

TEST(Chooser, ComesNearTheBestSchemeOfEachRecording)
{
    expect_near_the_best([](Traffic &) {});
}

TEST(Chooser, DoesSoWithManyMessagesInFlight)
{
    expect_near_the_best([](Traffic &traffic) { traffic.in_flight = traffic.size < MiB ? 64 : 8; });
}

TEST(Chooser, DoesSoWhereTheApplicationComputesBetweenMessages)
{
    expect_near_the_best([](Traffic &traffic) { traffic.pause_us = 200 * traffic.times[0]; });
}

TEST(Chooser, DoesSoThroughInterruptions)
{
    expect_near_the_best([](Traffic &traffic) { traffic.interruptions = 20; });
}

TEST(Chooser, DecidesWithinAFewHundredMessages)
{
    Simulation simulation;

    simulation.run({64 * KiB, {7.8, 4.6, 3.4}}, 410);
    EXPECT_EQ(simulation.chooser.best, UCS_SCHEME_SPLIT);
}

TEST(Chooser, DecidesWithinSixHugeMessages)
{
    Simulation simulation;

    simulation.run({64 * MiB, {15000, 14000, 9000, 13000}}, 6);
    EXPECT_EQ(simulation.chooser.best, UCS_SCHEME_SPLIT);
}

TEST(Chooser, DoesNotFlapBetweenEquals)
{
    Simulation simulation;

    simulation.run({256 * KiB, {20, 20.2, 19.8}}, 1'000'000);
    EXPECT_EQ(simulation.changes, 0);
}

TEST(Chooser, FollowsAChangeOfTrafficAtTheNextCheck)
{
    Simulation simulation;

    simulation.run({256 * KiB, {21.7, 11.4, 7.0}}, 100'000);
    EXPECT_EQ(simulation.chooser.best, UCS_SCHEME_SPLIT);
    simulation.run({256 * KiB, {28.1, 42.8, 31.6}}, 800);
    EXPECT_EQ(simulation.chooser.best, UCS_SCHEME_PIPELINE);
    EXPECT_EQ(simulation.changes, 2);
}

TEST(Chooser, FindsASchemeThatHasImprovedUnseen)
{
    Simulation simulation;

    simulation.run({MiB, {100, 200, 200}}, 100'000);
    simulation.run({MiB, {100, 60, 200}}, 5000);
    EXPECT_EQ(simulation.chooser.best, UCS_SCHEME_READ);
}

/* As where the kernel's copy meets a misaligned buffer. */
TEST(Chooser, SpendsLittleOnSchemesThatAreFarSlower)
{
    EXPECT_GT(Simulation().run({64 * KiB, {5, 55, 30}}, 200'000), 0.97);
}

TEST(Chooser, GetsPastASchemeThatTheSenderNeverUses)
{
    ucp_chooser_t chooser = {};
    int rested = 0;

    for (uint64_t i = 1; i <= 2000; i++) {
        ucp_sample_t sample = {64 * KiB, UCS_SCHEME_PIPELINE, i * 5000, i * 5000 + 4000};
        ucp_chooser_observe(&chooser, &sample);
        rested += !ucp_chooser_is_timing(&chooser, 64 * KiB);
    }
    EXPECT_GT(rested, 1000);
    EXPECT_EQ(chooser.best, UCS_SCHEME_PIPELINE);
}

} // namespace

/* Tests of the verbs transport. They run under contrib/with-soft-roce, and skip elsewhere. */
#ifndef LANEWAY_TEST_VERBS_FIXTURE_H
#define LANEWAY_TEST_VERBS_FIXTURE_H

#include "spy.h"

#include <harness/harness.h>
#include <ucs/stats/counters.h>

namespace verbs_test
{

using namespace harness;

/* The kernel's count of the packets that a device has sent, for all processes together. */
uint64_t packets_of(const std::string &device);

/* A line of /proc/self/status, such as VmPin, in bytes. */
size_t status_bytes(const std::string &name);

/* Also gives up the privilege to exceed it. */
void limit_locked_memory(size_t bytes);

/* Rank 0 sends the pattern from `data`, and rank 1 receives it there and checks it. Both meet. */
void pass(Rank &rank, void *data, size_t size, uint64_t seed, Where where = {});
void pass(Rank &rank, size_t size, Where where = {});

/* Runs a command that has to succeed. */
std::string output_of(const std::string &command);
void shell(const std::string &command);

/* Two ranks send each other numbered messages of many sizes, and check every byte. */
class Conversation
{
  public:
    /* At an MTU of 1024, a turn takes more than this, and half of one fewer. */
    static constexpr uint64_t PACKETS_PER_TURN = 60;

    explicit Conversation(Rank &rank);

    /* Asks after each turn, and ends once the condition has held in both ranks. */
    void go_on_until(const std::function<bool()> &condition, Where where = {});

  private:
    Rank &rank_;
    uint64_t turns_ = 0;
};

class VerbsTest : public testing::Test
{
  protected:
    void SetUp() override;
    void run(const Body &body, Where where = {});

    /* Leaves the choice between verbs and TCP to the library. */
    void allow_tcp();

    Job job;
};

/* The same, once for each value of UCX_TLS that it is instantiated with. */
template <typename Fixture>
class InEachMode : public Fixture, public testing::WithParamInterface<std::string>
{
  protected:
    void SetUp() override
    {
        Fixture::SetUp();
        this->job.settings["UCX_TLS"] = GetParam() + ",self";
    }
};

#define INSTANTIATE_IN_MODES(suite, ...)                            \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__), \
                             [](const auto &info) { return info.param; })

} // namespace verbs_test

#endif

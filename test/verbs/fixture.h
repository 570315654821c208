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

class VerbsTest : public testing::Test
{
  protected:
    void SetUp() override;
    void run(const Body &body, Where where = {});

    /* Leaves the choice between verbs and TCP to the library. */
    void allow_tcp();

    Job job;
};

} // namespace verbs_test

#endif

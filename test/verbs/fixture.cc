#include "fixture.h"

#include <deque>
#include <fstream>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace verbs_test
{

uint64_t packets_of(const std::string &device)
{
    std::string folder = "/sys/class/infiniband/" + device + "/ports/1/hw_counters/";
    uint64_t count = 0;
    /* The kernel would otherwise repeat a reading for some milliseconds. */
    std::ofstream(folder + "lifespan") << 0;
    EXPECT_TRUE(std::ifstream(folder + "sent_pkts") >> count) << device;
    return count;
}

size_t status_bytes(const std::string &name)
{
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word;) {
        size_t kib = 0;
        if (word == name + ":" && status >> kib) {
            return kib * KiB;
        }
    }
    ADD_FAILURE() << "no " << name;
    return 0;
}

void limit_locked_memory(size_t bytes)
{
    rlimit limit = {bytes, bytes};
    __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct sets[2] = {};

    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    ASSERT_EQ(syscall(SYS_capget, &header, sets), 0);
    sets[0].effective &= ~(1U << CAP_IPC_LOCK);
    ASSERT_EQ(syscall(SYS_capset, &header, sets), 0);
}

void pass(Rank &rank, void *data, size_t size, uint64_t seed, Where where)
{
    testing::ScopedTrace trace(where.file, where.line, "pass");
    if (rank.id == 0) {
        fill_pattern(data, size, seed);
        EXPECT_OK(rank.wait(ucp_tag_send_nbx(rank.ep(), data, size, 1, &NO_PARAM), where));
    } else if (rank.id == 1) {
        memset(data, 0, size);
        EXPECT_OK(
            rank.wait(ucp_tag_recv_nbx(rank.worker, data, size, 1, ALL_BITS, &NO_PARAM), where));
        EXPECT_TRUE(has_pattern(data, size, seed));
    }
    rank.barrier(where);
}

void pass(Rank &rank, size_t size, Where where)
{
    Buffer buffer(size);
    pass(rank, buffer.data(), size, size, where);
    EXPECT_TRUE(buffer.guards_intact());
}

std::string output_of(const std::string &command)
{
    std::string output;
    char block[4096];
    FILE *pipe = popen(("PATH=/usr/sbin:/sbin:$PATH; " + command).c_str(), "r");
    for (size_t length; pipe != nullptr && (length = fread(block, 1, sizeof(block), pipe)) > 0;) {
        output.append(block, length);
    }
    EXPECT_TRUE(pipe != nullptr && pclose(pipe) == 0) << command;
    return output;
}

void shell(const std::string &command)
{
    output_of(command);
}

Conversation::Conversation(Rank &rank) : rank_(rank)
{
}

void Conversation::go_on_until(const std::function<bool()> &condition, Where where)
{
    constexpr size_t SIZES[] = {8, 3000, 0, 8000, 992, 100, 993, 20000};
    bool has_held = false;

    for (std::vector<uint64_t> held = {0, 0}; held[0] + held[1] < 2;) {
        uint64_t seed = 2 * turns_++;
        std::deque<Buffer> out, in;
        std::vector<void *> requests;
        for (size_t size : SIZES) {
            requests.push_back(rank_.receive(in.emplace_back(size), 9));
            requests.push_back(
                rank_.send(out.emplace_back(Buffer::patterned(size, seed + rank_.id)), 9));
        }
        rank_.wait_all(requests, where);
        for (const Buffer &buffer : in) {
            ASSERT_TRUE(buffer.holds(seed + rank_.previous));
        }
        rank_.barrier(where);
        has_held |= condition();
        held = rank_.gather(has_held, where);
    }
}

void VerbsTest::SetUp()
{
    if (getenv("LANEWAY_SOFT_ROCE") == nullptr) {
        GTEST_SKIP() << "it needs the devices of contrib/with-soft-roce";
    }
    job.settings = {{"UCX_TLS", "rc,self"}, {"UCX_NET_DEVICES", "all"}};
}

void VerbsTest::run(const Body &body, Where where)
{
    harness::run(job, body, where);
}

void VerbsTest::allow_tcp()
{
    job.settings["UCX_TLS"] = "^sm";
}

} // namespace verbs_test

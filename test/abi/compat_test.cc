// The working functions that stock binaries import from libucs, libuct and libucm.
#include <compat/compat.h>
#include <ucm/api/ucm.h>

#include <gtest/gtest.h>

#include <chrono>
#include <cstring>
#include <fcntl.h>
#include <string>
#include <thread>
#include <unistd.h>
#if defined(__x86_64__)
#include <x86intrin.h>
#endif

namespace
{

std::string parse_and_print(const char *text)
{
    sockaddr_storage address;
    char printed[60];

    if (ucs_sock_ipportstr_to_sockaddr(text, 7, &address) != UCS_OK)
        return "refused";
    return ucs_sockaddr_str(reinterpret_cast<sockaddr *>(&address), printed, sizeof(printed));
}

TEST(Compat, ParsesAddresses)
{
    EXPECT_EQ(parse_and_print("127.0.0.1"), "127.0.0.1:7");
    EXPECT_EQ(parse_and_print("127.0.0.1:65535"), "127.0.0.1:65535");
    EXPECT_EQ(parse_and_print("::1"), "[::1]:7");
    EXPECT_EQ(parse_and_print("[::1]"), "[::1]:7");
    EXPECT_EQ(parse_and_print("[::1]:0"), "[::1]:0");
}

TEST(Compat, RefusesBadAddresses)
{
    for (const char *text : {"", "host", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:-1",
                             "127.0.0.1:1x", "[::1", "[::1]1", "[::1]:"})
        EXPECT_EQ(parse_and_print(text), "refused") << text;
    EXPECT_EQ(parse_and_print(("127.0.0.1:" + std::string(100, '0') + "x").c_str()), "refused");
}

TEST(Compat, ClosesADescriptorOnce)
{
    int fd = open("/dev/null", O_RDONLY), old = fd;

    ASSERT_GE(fd, 0);
    ucs_close_fd(&fd);
    EXPECT_EQ(fd, -1);
    EXPECT_EQ(fcntl(old, F_GETFD), -1);
}

TEST(Compat, BoundsStrings)
{
    char text[6];
    auto whole = [&] { return std::string(text, sizeof(text)); };
    using namespace std::string_literals;

    memset(text, '#', sizeof(text));
    EXPECT_EQ(ucs_strncpy_safe(text, "abcdef", 0), text);
    EXPECT_EQ(whole(), "######");
    ucs_strncpy_safe(text, "abcdef", 4);
    EXPECT_EQ(whole(), "abc\0##"s);
    ucs_strncpy_zero(text, "x", 5);
    EXPECT_EQ(whole(), "x\0\0\0\0#"s);
    ucs_snprintf_safe(text, 5, "%d", 123456);
    EXPECT_EQ(whole(), "1234\0#"s);
    ucs_snprintf_zero(text, 6, "%d", 1);
    EXPECT_EQ(whole(), "1\0\0\0\0\0"s);
}

TEST(Compat, StringBufferGrows)
{
    ucs_string_buffer_t buffer = {};
    std::string expected;

    EXPECT_STREQ(ucs_string_buffer_cstr(&buffer), "");
    for (int i = 0; i < 300; i++) {
        ucs_string_buffer_appendf(&buffer, "%d,", i);
        expected += std::to_string(i) + ",";
    }
    EXPECT_EQ(ucs_string_buffer_cstr(&buffer), expected);
    ucs_string_buffer_cleanup(&buffer);
}

TEST(Compat, FixedStringBufferStopsAtItsEnd)
{
    char storage[8] = "#######";
    // The three words that stock binaries write, with "fixed" in the top bit.
    const uint64_t words[] = {reinterpret_cast<uintptr_t>(storage), 0, 6 | UCS_BIT(63)};
    ucs_string_buffer_t buffer;

    static_assert(sizeof(buffer) == sizeof(words));
    memcpy(&buffer, words, sizeof(buffer));
    for (int i = 0; i < 3; i++)
        ucs_string_buffer_appendf(&buffer, "abc");
    EXPECT_STREQ(ucs_string_buffer_cstr(&buffer), "abcab");
    EXPECT_EQ(storage[6], '#');
    ucs_string_buffer_cleanup(&buffer);
}

#if defined(__x86_64__)
TEST(Compat, ClockRateMatchesTheClockThatCallersRead)
{
    using std::chrono::steady_clock;
    const double rate = ucs_get_cpu_clocks_per_sec();

    if (ucs_arch_x86_enable_rdtsc == UCS_NO) {
        EXPECT_EQ(rate, 1e6);
        return;
    }
    ASSERT_EQ(ucs_arch_x86_enable_rdtsc, UCS_YES);

    // Bracketing each reading keeps the bounds true however long the thread is preempted.
    auto outer_start = steady_clock::now();
    uint64_t start = __rdtsc();
    auto inner_start = steady_clock::now();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::chrono::duration<double> least = steady_clock::now() - inner_start;
    double seconds = static_cast<double>(__rdtsc() - start) / rate;
    std::chrono::duration<double> most = steady_clock::now() - outer_start;

    EXPECT_GT(seconds, least.count() * 0.99);
    EXPECT_LT(seconds, most.count() * 1.01);
}
#endif

TEST(Compat, ReportsNoUctComponent)
{
    void **components;
    unsigned count = 1;

    ASSERT_EQ(uct_query_components(&components, &count), UCS_OK);
    EXPECT_EQ(count, 0u);
    uct_release_component_list(components);
}

TEST(Compat, RefusesDeviceLists)
{
    void *list;

    testing::internal::CaptureStderr();
    EXPECT_EQ(ucp_device_local_mem_list_create(nullptr, &list), UCS_ERR_UNSUPPORTED);
    EXPECT_EQ(ucp_device_remote_mem_list_create(nullptr, &list), UCS_ERR_UNSUPPORTED);
    EXPECT_NE(testing::internal::GetCapturedStderr().find("ucp_device_local_mem_list_create"),
              std::string::npos);
}

// On any other answer Open MPI warns its users of data corruption.
TEST(Compat, MemoryEventsAreSafe)
{
    EXPECT_EQ(ucm_test_events(UCM_EVENT_VM_UNMAPPED), UCS_OK);
    EXPECT_EQ(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED), UCS_OK);
}

TEST(Compat, AClientsLogKeepsItsOwnLevelAndName)
{
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_INFO, "UCXX", nullptr};

    testing::internal::CaptureStderr();
    ucs_log_dispatch("file", 1, "function", UCS_LOG_LEVEL_INFO, &component, "%d shown", 1);
    ucs_log_dispatch("file", 2, "function", UCS_LOG_LEVEL_INFO, &ucs_global_opts.log, "hidden");
    std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(log.substr(log.find(']')), "] UCXX info: 1 shown\n");
}

} // namespace

/* Settings: where they come from, what they do, and how bad ones are refused. */
#include "harness/harness.h"

#include <ucs/stats/counters.h>

#include <fstream>
#include <sstream>
#include <unistd.h>

using namespace harness;

namespace
{

ucp_params_t params_with(uint64_t features)
{
    ucp_params_t params;
    memset(&params, 0xa5, sizeof(params));
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = features;
    return params;
}

std::string printed(const ucp_config_t *config, int flags = UCS_CONFIG_PRINT_CONFIG)
{
    return "\n" + printed_by([&](FILE *stream) {
               ucp_config_print(config, stream, "the title", ucs_config_print_flags_t(flags));
           });
}

std::string read_and_print(const char *prefix, const char *file = nullptr)
{
    ucp_config_t *config = nullptr;
    EXPECT_OK(ucp_config_read(prefix, file, &config));
    std::string text = printed(config);
    ucp_config_release(config);
    return text;
}

/* Reads the settings and makes a context and a worker, stopping at the first refusal. */
ucs_status_t try_to_start()
{
    ucp_config_t *config = nullptr;
    ucs_status_t status = ucp_config_read(nullptr, nullptr, &config);
    if (status != UCS_OK) {
        return status;
    }
    ucp_params_t params = params_with(UCP_FEATURE_TAG);
    ucp_context_h context = nullptr;
    status = ucp_init(&params, config, &context);
    ucp_config_release(config);
    if (status != UCS_OK) {
        return status;
    }
    ucp_worker_params_t worker_params = {};
    ucp_worker_h worker = nullptr;
    status = ucp_worker_create(context, &worker_params, &worker);
    if (status == UCS_OK) {
        ucp_worker_destroy(worker);
    }
    ucp_cleanup(context);
    return status;
}

TEST(Settings, PrefixWinsOverThePlainName)
{
    run_alone({{"UCX_TLS", "tcp"}, {"MPI_UCX_TLS", "self"}, {"UCX_RNDV_THRESH", "inf"}},
              [](Rank &) {
                  EXPECT_TRUE(contains(read_and_print(nullptr), "\nUCX_TLS=tcp\n"));
                  EXPECT_TRUE(contains(read_and_print("OSHMEM"), "UCX_TLS=tcp\n"));
                  EXPECT_TRUE(contains(read_and_print("MPI"), "UCX_TLS=self\n"));
                  EXPECT_TRUE(contains(read_and_print("MPI"), "UCX_RNDV_THRESH=inf\n"));
              });
}

TEST(Settings, FileIsReadIfItExistsAndTheEnvironmentWins)
{
    std::string path = testing::TempDir() + "laneway settings " + std::to_string(getpid());
    std::ofstream(path) << "# a comment\n\nUCX_TLS=tcp\nUCX_RNDV_THRESH=inf\n";
    run_alone({{"UCX_TLS", "self"}}, [&](Rank &) {
        EXPECT_TRUE(contains(read_and_print(nullptr, path.c_str()), "\nUCX_RNDV_THRESH=inf\n"));
        EXPECT_TRUE(contains(read_and_print(nullptr, path.c_str()), "\nUCX_TLS=self\n"));
        EXPECT_EQ(read_and_print(nullptr, (path + ".missing").c_str()), read_and_print(nullptr));
    });
    unlink(path.c_str());
}

/* UCXX parses the plain form, and users feed it back as the environment. */
TEST(Settings, PrintedFormIsPlainAndReadsBack)
{
    run_alone({{"UCX_RNDV_THRESH", "8k"}}, [](Rank &rank) {
        std::string text = read_and_print(nullptr);
        std::istringstream lines(text.substr(1));
        for (std::string line; std::getline(lines, line);) {
            size_t equals = line.find('=');
            ASSERT_TRUE(line.rfind("UCX_", 0) == 0 && equals != std::string::npos) << line;
            setenv(line.substr(0, equals).c_str(), line.c_str() + equals + 1, 1);
        }
        EXPECT_EQ(read_and_print(nullptr), text);
        EXPECT_OK(try_to_start());
        EXPECT_EQ(rank.take_output(), "");

        ucp_config_t *config = nullptr;
        ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
        EXPECT_TRUE(contains(printed(config, UCS_CONFIG_PRINT_HEADER), "the title"));
        EXPECT_TRUE(
            contains(printed(config, UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_DOC), "\n#"));
        ucp_config_release(config);
    });
}

TEST(Settings, ModifyTakesEffectAndABadValueChangesNothing)
{
    Job job;
    job.start = Start::process;
    run(job, [](Rank &rank) {
        ucp_config_t *config = nullptr;
        ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
        EXPECT_OK(ucp_config_modify(config, "TLS", "tcp"));
        /* UCC and UCXX give up if one of these is refused. */
        EXPECT_OK(ucp_config_modify(config, "NET_DEVICES", "lo"));
        EXPECT_OK(ucp_config_modify(config, "MEMTYPE_COPY_ENABLE", "n"));
        EXPECT_OK(ucp_config_modify(config, "RNDV_THRESH", "inf"));
        std::string before = printed(config);
        EXPECT_STATUS(ucp_config_modify(config, "RNDV_THRESH", "soon"), UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), "soon"));
        EXPECT_EQ(printed(config), before);

        ucp_params_t params = params_with(UCP_FEATURE_TAG);
        ASSERT_OK(ucp_init(&params, config, &rank.context));
        ucp_config_release(config);
        ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
        rank.connect();
        rank.expect_traffic();
        EXPECT_GT(ucs_counter_read("tcp.tx_bytes"), MiB);
    });
}

TEST(Settings, BadValueNamesTheSettingTheValueAndWhatIsAllowed)
{
    const std::vector<std::vector<std::string>> cases = {
        {"UCX_RNDV_THRESH", "8 furlongs", "inf"},
        {"UCX_RNDV_THRESH", "1e6", "auto"},
        {"UCX_SEG_SIZE", "invalid-size", "8k"},
        {"UCX_RC_VERBS_RETRY_COUNT", "often", "0 to 7"},
        {"UCX_MAX_RNDV_LANES", "many", "inf"},
        {"UCX_YIELD", "%s%n", "y"},
        {"UCX_TLS", "pigeon", "tcp"},
        {"UCX_TCP_PORT_RANGE", "9-8", "40000-40999"},
    };
    for (const auto &words : cases) {
        run_alone({{words[0], words[1]}}, [&](Rank &rank) {
            EXPECT_NE(try_to_start(), UCS_OK) << words[0] << "=" << words[1];
            std::string message = rank.take_output();
            for (const std::string &word : words) {
                EXPECT_TRUE(contains(message, word));
            }
        });
    }
}

TEST(Settings, ValueWithWhichUcxStartsIsRepairedWithOneWarning)
{
    const std::vector<std::vector<std::string>> cases = {
        {"UCX_RNDV_THRESH", "99999999999999999999", "'inf'"},
        {"UCX_RNDV_THRESH", "20000000t", "'inf'"},
        {"UCX_RC_RETRY_COUNT", "14", "'7'"},
        {"UCX_IB_GID_INDEX", "", "'auto'"},
        {"UCX_PROTO_INFO", "%s%n", "'n'", "y"},
        {"UCX_LOG_LEVEL", "chatty", "'warn'", "debug"},
        {"UCX_TLS", "pigeon,tcp", "'tcp'"},
        {"UCX_TCP_AF_PRIO", "inet5", "'inet,inet6'"},
        {"UCX_NT_BUFFER_TRANSFER_MIN", "big", "'auto'"},
        {"UCX_WARN_UNUSED_ENV_VARS", "never", "'y'"},
        {"UCX_STATS_DEST", "udp:host:37873", "''"},
    };
    for (const auto &words : cases) {
        run_alone({{words[0], words[1]}}, [&](Rank &rank) {
            EXPECT_OK(try_to_start());
            std::string message = rank.take_output();
            EXPECT_TRUE(contains(message, "warn: " + words[0] + "='" + words[1] + "' is taken as " +
                                              words[2]));
            EXPECT_TRUE(contains(message, words.back()));
            EXPECT_OK(try_to_start());
            EXPECT_EQ(rank.take_output(), "");
        });
    }
}

/* UCXX's tests expect this of a setting that means nothing here. */
TEST(Settings, SegmentSizeReadsBack)
{
    run_alone({{"UCX_SEG_SIZE", "2M"}}, [](Rank &rank) {
        ucp_config_t *config = nullptr;
        ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
        EXPECT_TRUE(contains(printed(config), "\nUCX_SEG_SIZE=2M\n"));
        EXPECT_OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
        EXPECT_STATUS(ucp_config_modify(config, "SEG_SIZE", "invalid-size"), UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), "invalid-size"));
        EXPECT_TRUE(contains(printed(config), "\nUCX_SEG_SIZE=3M\n"));
        ucp_config_release(config);
    });
}

TEST(Settings, ModifyNamesAnUnknownSetting)
{
    run_alone({}, [](Rank &rank) {
        ucp_config_t *config = nullptr;
        ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
        for (const char *name : {"CM_REUSEADDR", "MAX_NUM_EPS", "PUT_ENABLE", "RX_SEG_SIZE"}) {
            EXPECT_OK(ucp_config_modify(config, name, "1"));
        }
        EXPECT_EQ(rank.take_output(), "");
        EXPECT_STATUS(ucp_config_modify(config, "RNDV_TRESH", "1"), UCS_ERR_NO_ELEM);
        EXPECT_TRUE(contains(rank.take_output(), "did you mean RNDV_THRESH?"));
        EXPECT_STATUS(ucp_config_modify(config, "LOG_LEVEL", "chatty"), UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), "chatty"));
        ucp_config_release(config);
    });
}

TEST(Settings, UnknownDeviceIsNamed)
{
    run_alone({{"UCX_TLS", "tcp"}, {"UCX_NET_DEVICES", "nosuch0"}}, [](Rank &rank) {
        try_to_start();
        std::string message = rank.take_output();
        EXPECT_TRUE(contains(message, "UCX_NET_DEVICES"));
        EXPECT_TRUE(contains(message, "nosuch0"));
    });
}

TEST(Settings, TransportListChoosesTheLane)
{
    struct Case {
        const char *list;
        const char *lane;
        bool may_attach;
    };
    const Case cases[] = {
        {"all", "shm", true},   {"sm", "shm", true},           {"tcp,shm", "shm", true},
        {"sysv", "shm", false}, {"posix,cma", "shm", true},    {"^cma", "shm", false},
        {"^tcp", "shm", true},  {"^sm", "tcp", false},         {"^shm,self", "tcp", false},
        {"tcp", "tcp", false},  {"rc,tcp,cuda", "tcp", false},
    };
    for (const Case &each : cases) {
        SCOPED_TRACE(each.list);
        Job job;
        job.settings["UCX_TLS"] = each.list;
        run(job, [&](Rank &rank) {
            rank.expect_traffic();
            for (std::string lane : {"shm", "tcp"}) {
                EXPECT_EQ(ucs_counter_read((lane + ".tx_bytes").c_str()) > 3000, lane == each.lane);
            }
            Window window(rank, Memory::heap, MiB);
            Buffer in(MiB);
            EXPECT_OK(ucp_get(rank.ep(), in.data(), MiB, window.remote, window.rkey));
            EXPECT_EQ(ucs_counter_read("cma.bytes") > 0, each.may_attach);
            rank.take_output();
        });
    }
}

TEST(Settings, OwnWorkerIsReachedWithoutSelf)
{
    for (const char *list : {"tcp", "shm", "posix"}) {
        SCOPED_TRACE(list);
        Job job;
        job.ranks = 1;
        job.settings["UCX_TLS"] = list;
        run(job, [](Rank &rank) { rank.expect_traffic(); });
    }
}

TEST(Settings, NoCommonTransportIsUnreachable)
{
    Job job;
    job.start = Start::process;
    run(job, [](Rank &rank) {
        setenv("UCX_TLS", rank.id == 0 ? "shm,self" : "tcp,self", 1);
        rank.open();
        rank.exchange_addresses();
        ucp_ep_params_t params = {};
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = (const ucp_address_t *)rank.addresses[rank.next].data();
        ucp_ep_h ep = nullptr;
        EXPECT_STATUS(ucp_ep_create(rank.worker, &params, &ep), UCS_ERR_UNREACHABLE);
        EXPECT_TRUE(contains(rank.take_output(), "UCX_TLS"));
    });
}

TEST(Settings, WorkersListenWithinThePortRange)
{
    if (getenv("LANEWAY_ISOLATED") == nullptr) {
        GTEST_SKIP() << "outside contrib/lib/isolate, other programs may hold the ports";
    }
    Job job;
    job.settings = {{"UCX_TLS", "tcp"}, {"UCX_TCP_PORT_RANGE", "20000-20001"}};
    run(job, [](Rank &rank) {
        rank.expect_traffic();
        EXPECT_NE(try_to_start(), UCS_OK) << "the two ranks hold both ports";
        EXPECT_TRUE(contains(rank.take_output(), "UCX_TCP_PORT_RANGE"));
        rank.barrier();
    });
}

TEST(Settings, SharedMemoryThresholdsCanBeSet)
{
    for (size_t fragment : {4 * KiB, 12 * KiB}) {
        Job job;
        job.settings = {{"UCX_SHM_FRAGMENT_SIZE", std::to_string(fragment)},
                        {"UCX_BULK_RMA_THRESH", "100"},
                        {"UCX_NT_BUFFER_TRANSFER_MIN", fragment == 4 * KiB ? "0" : "3k"},
                        {"UCX_PROTO_INFO", "y"}};
        run(job, [&](Rank &rank) {
            for (size_t size : threshold_sizes(256 * KiB)) {
                Buffer out = Buffer::patterned(size, size), in(size);
                std::vector<void *> requests = {rank.send(out, 1), rank.receive(in, 1)};
                rank.wait_all(requests);
                ASSERT_TRUE(in.holds(size));
            }
            std::string table = rank.take_output();
            EXPECT_TRUE(contains(table, "0.." + std::to_string(fragment / 2) + " "));
            EXPECT_TRUE(contains(table, "0..99 "));

            Window window(rank, Memory::heap, 100);
            Buffer out = Buffer::patterned(100, 1), in(100);
            EXPECT_OK(ucp_put(rank.ep(), out.data(), 100, window.remote, window.rkey));
            rank.flush();
            EXPECT_OK(ucp_get(rank.ep(), in.data(), 100, window.remote, window.rkey));
            EXPECT_TRUE(in.holds(1));
            rank.take_output();
        });
    }
}

class Explanation : public TransportTest
{
};
INSTANTIATE_OVER(Explanation, transports());

TEST_P(Explanation, SilentUnlessAsked)
{
    run([](Rank &rank) {
        rank.expect_traffic();
        rank.barrier();
        rank.close_endpoints();
        rank.close();
        EXPECT_EQ(rank.take_output(), "");
    });
}

TEST_P(Explanation, ProtoInfoShowsTheLaneAndTheThreshold)
{
    job.settings = {{"UCX_PROTO_INFO", "y"}, {"UCX_RNDV_THRESH", "12345"}};
    run([](Rank &rank) {
        rank.expect_traffic();
        std::string table = rank.take_output();
        EXPECT_TRUE(contains(table, rank.job.transport.lane));
        EXPECT_TRUE(contains(table, "12345"));
        EXPECT_TRUE(contains(table, "rendezvous"));
    });
}

} // namespace

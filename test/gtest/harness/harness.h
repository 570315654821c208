/*
 * Runs a test body between real processes, over each transport:
 *
 *     class Tag : public TransportTest {};
 *     INSTANTIATE_OVER(Tag, transports());
 *
 *     TEST_P(Tag, Arrives)
 *     {
 *         job.settings["UCX_RNDV_THRESH"] = "8k";
 *         run([](Rank &rank) {
 *             Buffer out = Buffer::patterned(100, 7), in(100);
 *             void *send = rank.send(out, 1);
 *             EXPECT_OK(rank.wait(rank.receive(in, 1)));
 *             EXPECT_OK(rank.wait(send));
 *             EXPECT_TRUE(in.holds(7));
 *         });
 *     }
 *
 * Ranks form a ring, and rank.ep() leads to the next one. Over `self` the ring has one rank, so a
 * body in which every rank both sends and receives runs unchanged there.
 *
 * EXPECT, ASSERT, SCOPED_TRACE and GTEST_SKIP work in any thread of any rank. A failed ASSERT or a
 * skip ends the whole job, also from inside a helper. The test's own process must not call UCP: it
 * has to stay free of threads to fork safely.
 *
 * LANEWAY_TEST_TRANSPORTS=shm,tcp4 picks transports. Any other name there is taken as a value of
 * UCX_TLS, as in LANEWAY_TEST_TRANSPORTS=rc. LANEWAY_TEST_TIME_SCALE=10 stretches the time limits.
 */
#ifndef LANEWAY_TEST_HARNESS_H
#define LANEWAY_TEST_HARNESS_H

#include <ucp/api/ucp.h>

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace harness
{

using Settings = std::map<std::string, std::string>;

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;
constexpr ucp_tag_t ALL_BITS = ~ucp_tag_t{0};
constexpr ucp_request_param_t NO_PARAM = {};

/* The caller's place in the source, shown for each rank when a job runs out of time. */
struct Where {
    const char *file;
    int line;

    Where(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line)
    {
    }
};

testing::AssertionResult has_status(ucs_status_t actual, ucs_status_t expected);
testing::AssertionResult contains(const std::string &text, const std::string &part);

#define EXPECT_STATUS(actual, expected) EXPECT_TRUE(harness::has_status(actual, expected))
#define EXPECT_OK(actual) EXPECT_STATUS(actual, UCS_OK)
#define ASSERT_OK(actual) ASSERT_TRUE(harness::has_status(actual, UCS_OK))

/* Seconds on a clock that all ranks share. */
double now();

/* Lets other processes run. For waiting loops, when a round found nothing to do. */
void relax();

/* What a printing function writes to the stream that it is given. */
std::string printed_by(const std::function<void(FILE *)> &print);

/* Makes these system calls fail with EPERM in every thread, as a container's profile does. */
void deny_system_calls(const std::vector<long> &numbers);

/* ---- Buffers ---- */

/* Each seed names an endless sequence of bytes; `offset` is the position in it. */
void fill_pattern(void *data, size_t size, uint64_t seed, size_t offset = 0);
testing::AssertionResult has_pattern(const void *data, size_t size, uint64_t seed,
                                     size_t offset = 0);

/* Host memory between guard bytes. Buffers made one after another differ in alignment. */
class Buffer
{
  public:
    explicit Buffer(size_t size = 0);
    static Buffer patterned(size_t size, uint64_t seed);
    Buffer(Buffer &&) = default;
    Buffer &operator=(Buffer &&) = default;

    uint8_t *data() const;
    size_t size() const;

    /* The first `length` bytes are the pattern, and nothing else was written, guards included. */
    testing::AssertionResult holds(uint64_t seed, size_t length) const;
    testing::AssertionResult holds(uint64_t seed) const;
    testing::AssertionResult guards_intact() const;

  private:
    std::vector<uint8_t> storage_;
    uint8_t *data_;
    size_t size_;
};

/* Zero, each power of two with its neighbours, and the same less room for a header. Ascending. */
std::vector<size_t> threshold_sizes(size_t largest = 2 * MiB);

/* One size for each protocol, for tests whose subject is not size. */
std::vector<size_t> protocol_sizes();

/* ---- Jobs ---- */

struct Transport {
    std::string name;
    Settings settings;
    std::string lane; /* "self", "shm", "tcp", ...: the prefix of its counters */
    bool cross_memory_attach = false;
};

void PrintTo(const Transport &transport, std::ostream *stream);

/* self, shm, posix (shm without cross-memory attach), tcp4 and tcp6. */
std::vector<Transport> transports();

/* tcp4 with UCX_ENCRYPT, and a key for listeners. LANEWAY_TEST_TRANSPORTS calls it `encrypted`. */
Transport encrypted_tcp();

/* transports() without self, for bodies that need a second process. */
std::vector<Transport> process_transports();

/* Each of transports() as it is, and with UCX_RNDV_THRESH at 1, 8k and inf. */
std::vector<Transport> transports_and_thresholds();

/* How far the harness takes a rank before the body runs. */
enum class Start {
    process,
    worker,
    connected
};

struct Job {
    int ranks = 2;
    Transport transport; /* the default leaves the choice to the library */
    Settings settings;   /* environment of each rank; wins over the transport's */
    Start start = Start::connected;
    uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                        UCP_FEATURE_AM | UCP_FEATURE_STREAM;
    ucp_params_t context_params = {};       /* features are added */
    ucp_worker_params_t worker_params = {}; /* passed as they are */
    ucp_ep_params_t ep_params = {};         /* the address is added */
    double time_limit = 60;                 /* seconds */
};

struct Board;

/* One process of a job: its side channel to the others, and its UCP objects. */
class Rank
{
  public:
    Rank(const Job &job, Board &board, int id);

    const Job &job;
    const int id;
    const int next;
    const int previous;
    ucp_context_h context = nullptr;
    ucp_worker_h worker = nullptr;
    std::vector<std::string> addresses; /* by rank */
    std::vector<ucp_ep_h> eps;          /* by rank; clear the entry of one that you close */

    /*
     * The side channel. It uses no UCP and no descriptor. Every living rank makes the same calls
     * in the same order. Waiting progresses the worker, except in barrier_without_progress.
     */
    void barrier(Where where = {});
    void barrier_without_progress(Where where = {});
    std::vector<std::string> gather(const std::string &mine, Where where = {});
    std::vector<uint64_t> gather(uint64_t mine, Where where = {});

    /* Ends a rank, perhaps this one, by SIGKILL, and returns once it is gone. Not a failure. */
    void kill(int victim, Where where = {});
    pid_t pid_of(int rank) const;

    /* What this rank wrote to stdout and stderr since the last call. The rest is shown at exit. */
    std::string take_output();

    /* The steps that job.start leaves out. All ranks call exchange_addresses and connect. */
    void open();
    void exchange_addresses();
    void connect();

    /* Closes what is still open, without waiting for other ranks. It also runs after the body. */
    void close_endpoints();
    void close();

    /* A new endpoint with job.ep_params. It is the caller's to close. */
    ucp_ep_h create_ep(const std::string &address, ucp_worker_h on_worker = nullptr) const;
    ucp_ep_h ep() const;

    void progress_until(const std::function<bool()> &done, Where where = {}) const;

    /* Gives what is in flight time to arrive, before checking that something has not happened. */
    void settle(Where where = {});

    /* Takes what a UCP call returned, waits for it, frees it, and gives the final status. */
    ucs_status_t wait(ucs_status_ptr_t request, Where where = {}) const;

    /* Waits for all of them, expects success, and empties the list. */
    void wait_all(std::vector<void *> &requests, Where where = {}) const;

    /* A tagged send to the next rank, a tagged receive, and a flush of the worker. */
    ucs_status_ptr_t send(const Buffer &buffer, ucp_tag_t tag,
                          const ucp_request_param_t &param = NO_PARAM) const;
    ucs_status_ptr_t receive(Buffer &buffer, ucp_tag_t tag,
                             const ucp_request_param_t &param = NO_PARAM) const;
    void flush(Where where = {}) const;

    /* Waits until a message with this tag has arrived, and leaves it there. */
    ucp_tag_recv_info_t probe(ucp_tag_t tag, Where where = {}) const;

    /* Sends a message of each protocol to the next rank and checks those from the previous. */
    void expect_traffic(ucp_ep_h through = nullptr, Where where = {}) const;

  private:
    void meet(bool with_progress, Where where);
    void note(Where where) const;

    Board &board_;
};

using Body = std::function<void(Rank &)>;

/* Forks the ranks, runs the body in each, and reports what they found in the current test. */
void run(const Job &job, const Body &body, Where where = {});

/* The same for a body that needs one process and makes its own UCP objects. */
void run_alone(const Settings &settings, const Body &body, Where where = {});

class TransportTest : public testing::TestWithParam<Transport>
{
  protected:
    TransportTest();
    void run(const Body &body, Where where = {});

    Job job;
};

std::string transport_name(const testing::TestParamInfo<Transport> &info);

#define INSTANTIATE_OVER(suite, list)                     \
    GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite); \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(list), harness::transport_name)

/* ---- Operations ---- */

/* Records how one operation ended. It must stay in place until then. */
struct Completion {
    int calls = 0; /* of the callback */
    ucs_status_t status = UCS_INPROGRESS;
    ucp_tag_recv_info_t info = {}; /* `length` also serves streams and active messages */
    void *request = nullptr;

    /* Parameters whose callback fills this record, with `flags` added to op_attr_mask. */
    ucp_request_param_t for_send(uint32_t flags = 0);
    ucp_request_param_t for_tag_receive(uint32_t flags = 0);
    ucp_request_param_t for_data_receive(uint32_t flags = 0);

    /* Takes what the call returned. Fails if a callback ran inside a call that forbids it. */
    void posted(ucs_status_ptr_t result);

    /* Waits, checks that the callback ran exactly when it should, and frees the request. */
    ucs_status_t wait(Rank &rank, Where where = {});

  private:
    ucp_request_param_t param(uint32_t flags);

    bool must_return_request_ = false;
};

enum class Memory {
    allocated, /* by ucp_mem_map */
    heap       /* by the test */
};

/* Zeroed memory that every rank maps and the previous rank may reach. All ranks make one. */
class Window
{
  public:
    Window(Rank &rank, Memory kind, size_t size);
    Window(Rank &rank, const ucp_mem_map_params_t &params);
    Window(const Window &) = delete;
    ~Window();

    uint8_t *local = nullptr;
    ucp_mem_h memh = nullptr;
    uint64_t remote = 0;       /* the next rank's memory */
    ucp_rkey_h rkey = nullptr; /* for it, on rank.ep() */
    std::vector<uint64_t> bases;
    std::vector<std::string> packed_keys;

  private:
    void share(const ucp_mem_map_params_t &params);

    Rank &rank_;
    std::vector<uint64_t> heap_;
};

/* Sets the handler of an active-message id, and expects that to succeed. */
void set_am_handler(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler, void *arg,
                    uint32_t flags = UCP_AM_FLAG_WHOLE_MSG);

/* `param` with operation flags, such as UCP_AM_SEND_FLAG_RNDV, or with a datatype. */
ucp_request_param_t with_flags(uint32_t flags, ucp_request_param_t param = NO_PARAM);
ucp_request_param_t with_datatype(ucp_datatype_t datatype, ucp_request_param_t param = NO_PARAM);

/* The transports that ucp_ep_query lists, each followed by a space. */
std::string transports_of(ucp_ep_h ep);

/* Parameters to map the given memory, or with a null address to allocate it. */
ucp_mem_map_params_t map_params(void *address, size_t size, unsigned flags = 0);

} // namespace harness

#endif

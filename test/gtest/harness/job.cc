/* The processes of a job: starting and watching them, their side channel, and their results. */
#include "harness.h"

#include <gtest/gtest-spi.h>

#include <atomic>
#include <csignal>
#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sstream>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

namespace harness
{

constexpr int MAX_RANKS = 256;
constexpr int MAX_RESULTS = 8;
constexpr int EXIT_REPORTED = 99; /* the rank left early, and its results say why */

struct Result {
    std::atomic<bool> written;
    bool skip;
    int line;
    char file[256];
    char message[4096];
};

/* Written by its rank, except where noted. */
struct Seat {
    std::atomic<pid_t> pid;
    std::atomic<bool> doomed; /* by the killer */
    std::atomic<bool> gone;   /* by the parent */
    std::atomic<uint64_t> barriers;
    std::atomic<const char *> file;
    std::atomic<int> line;
    std::atomic<int> result_count;
    std::atomic<bool> is_skipping;
    Result results[MAX_RESULTS];
    off_t output_taken;
    size_t mail_size;
    char mail[64 * KiB];
};

/* Shared by all processes of a job. Pages that nobody touches cost nothing. */
struct Board {
    Seat seats[MAX_RANKS];
};

namespace
{

/* Passes a rank's failures to the parent, which alone owns the test's result. */
class Reporter : public testing::ScopedFakeTestPartResultReporter
{
  public:
    Reporter(InterceptMode mode, Seat &seat)
        : ScopedFakeTestPartResultReporter(mode, nullptr), seat_(seat)
    {
    }

    void ReportTestPartResult(const testing::TestPartResult &part) override
    {
        if (part.passed()) {
            return;
        }
        seat_.is_skipping = part.skipped();
        int index = seat_.result_count++;
        if (index < MAX_RESULTS) {
            Result &result = seat_.results[index];
            result.skip = part.skipped();
            result.line = part.line_number();
            snprintf(result.file, sizeof(result.file), "%s",
                     part.file_name() != nullptr ? part.file_name() : "unknown file");
            snprintf(result.message, sizeof(result.message), "%s", part.message());
            result.written = true;
        }
        if (!part.nonfatally_failed() || index + 1 >= MAX_RESULTS) {
            fflush(nullptr);
            _exit(EXIT_REPORTED);
        }
    }

  private:
    Seat &seat_;
};

std::string read_from(int fd, off_t offset)
{
    std::string text;
    char block[4096];
    ssize_t length = 0;
    while ((length = pread(fd, block, sizeof(block), offset + (off_t)text.size())) > 0) {
        text.append(block, length);
    }
    return text;
}

bool has_ipv6_loopback()
{
    sockaddr_in6 address = {};
    address.sin6_family = AF_INET6;
    address.sin6_addr = in6addr_loopback;
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    bool bound = fd >= 0 && bind(fd, (sockaddr *)&address, sizeof(address)) == 0;
    close(fd);
    return bound;
}

void apply(const Settings &settings)
{
    for (const auto &[name, value] : settings) {
        setenv(name.c_str(), value.c_str(), 1);
    }
}

void play_rank(const Job &job, const Body &body, Board &board, int id)
{
    setenv("UCX_NET_DEVICES", "lo", 1);
    apply(job.transport.settings);
    apply(job.settings);

    /* This thread may have inherited a reporter of its own, which would come first. */
    Reporter for_all_threads(Reporter::INTERCEPT_ALL_THREADS, board.seats[id]);
    Reporter for_this_thread(Reporter::INTERCEPT_ONLY_CURRENT_THREAD, board.seats[id]);
    Rank rank(job, board, id);
    if (job.start != Start::process) {
        rank.open();
    }
    if (job.start == Start::connected) {
        rank.connect();
    }
    body(rank);
    rank.barrier();
    rank.close_endpoints();
    rank.barrier();
    rank.close();
}

/* The parent's view of a running job. */
class Launch
{
  public:
    Launch(const Job &job, Board &board, Where where) : job_(job), board_(board), where_(where)
    {
    }

    void start(const Body &body);
    void watch();
    void report();

  private:
    struct Child {
        pid_t pid;
        int output;
        std::string ending;
    };

    bool reap(int id);
    void kill_all();
    std::string places() const;

    const Job &job_;
    Board &board_;
    Where where_;
    std::vector<Child> children_;
};

void Launch::start(const Body &body)
{
    pid_t parent = getpid();
    fflush(nullptr);
    for (int id = 0; id < job_.ranks; id++) {
        int output = memfd_create("rank output", MFD_CLOEXEC);
        pid_t pid = output < 0 ? -1 : fork();
        if (pid < 0) {
            ADD_FAILURE() << "cannot start rank " << id << ": " << strerror(errno);
            kill_all();
            return;
        }
        if (pid > 0) {
            children_.push_back({pid, output, ""});
            continue;
        }
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent) {
            _exit(EXIT_FAILURE);
        }
        /* Under Yama, siblings may use cross-memory attach only with this consent. */
        prctl(PR_SET_PTRACER, parent);
        board_.seats[id].pid = getpid();
        fcntl(output, F_SETFL, O_APPEND);
        dup2(output, STDOUT_FILENO);
        dup2(output, STDERR_FILENO);
        close(output);
        for (const Child &child : children_) {
            close(child.output);
        }
        play_rank(job_, body, board_, id);
        /* Not _exit: the sanitizers report from exit handlers. */
        exit(EXIT_SUCCESS);
    }
}

/* False if the rank has ended in a way that would leave the others waiting for it. */
bool Launch::reap(int id)
{
    Seat &seat = board_.seats[id];
    Child &child = children_[id];
    int status = 0;
    if (seat.gone || waitpid(child.pid, &status, WNOHANG) != child.pid) {
        return true;
    }
    seat.gone = true;
    if (WIFSIGNALED(status)) {
        if (seat.doomed && WTERMSIG(status) == SIGKILL) {
            return true;
        }
        child.ending = std::string("died by signal: ") + strsignal(WTERMSIG(status));
    } else if (WEXITSTATUS(status) != 0 && seat.result_count == 0) {
        child.ending = "exited with status " + std::to_string(WEXITSTATUS(status));
    }
    return status == 0;
}

void Launch::kill_all()
{
    for (size_t id = 0; id < children_.size(); id++) {
        if (!board_.seats[id].gone) {
            kill(children_[id].pid, SIGKILL);
        }
    }
    for (size_t id = 0; id < children_.size(); id++) {
        if (!board_.seats[id].gone.exchange(true)) {
            waitpid(children_[id].pid, nullptr, 0);
        }
    }
}

std::string Launch::places() const
{
    std::ostringstream text;
    for (size_t id = 0; id < children_.size(); id++) {
        const Seat &seat = board_.seats[id];
        if (!seat.gone && seat.file != nullptr) {
            text << "\n  rank " << id << " last waited at " << seat.file << ":" << seat.line;
        }
    }
    return text.str();
}

void Launch::watch()
{
    const char *scale = getenv("LANEWAY_TEST_TIME_SCALE");
    double limit = job_.time_limit * (scale != nullptr ? strtod(scale, nullptr) : 1);
    double deadline = now() + limit;
    sigset_t child_ended;
    sigset_t old_mask;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_ended, &old_mask);
    for (;;) {
        bool healthy = true;
        bool running = false;
        for (size_t id = 0; id < children_.size(); id++) {
            healthy = reap((int)id) && healthy;
            running = running || !board_.seats[id].gone;
        }
        if (!healthy || !running) {
            break;
        }
        if (now() > deadline) {
            ADD_FAILURE_AT(where_.file, where_.line)
                << "the job did not end within " << std::to_string(limit) << " s" << places();
            break;
        }
        timespec pause = {0, 100'000'000};
        sigtimedwait(&child_ended, nullptr, &pause);
    }
    kill_all();
    sigprocmask(SIG_SETMASK, &old_mask, nullptr);
}

void Launch::report()
{
    std::string skip_reason;
    for (size_t id = 0; id < children_.size(); id++) {
        const Seat &seat = board_.seats[id];
        const Child &child = children_[id];
        std::string output = read_from(child.output, seat.output_taken);
        close(child.output);
        if (!output.empty()) {
            printf("output of rank %zu:\n%s\n", id, output.c_str());
        }
        for (int i = 0; i < std::min<int>(seat.result_count, MAX_RESULTS); i++) {
            const Result &result = seat.results[i];
            if (!result.written) {
                /* Ranks often skip together, and the first to do so ends the others. */
                EXPECT_TRUE(seat.is_skipping)
                    << "rank " << id << " was ended while it reported a failure";
            } else if (result.skip) {
                skip_reason = std::string(result.message) + " (rank " + std::to_string(id) + ")";
            } else {
                ADD_FAILURE_AT(result.file, result.line) << "rank " << id << ": " << result.message;
            }
        }
        if (!child.ending.empty()) {
            ADD_FAILURE_AT(where_.file, where_.line) << "rank " << id << " " << child.ending;
        }
    }
    if (!skip_reason.empty()) {
        GTEST_SKIP() << skip_reason;
    }
}

} // namespace

void run(const Job &job, const Body &body, Where where)
{
    ASSERT_TRUE(job.ranks >= 1 && job.ranks <= MAX_RANKS) << "a job has 1 to " << MAX_RANKS;
    if (job.transport.settings.count("UCX_TCP_AF_PRIO") != 0 &&
        job.transport.settings.at("UCX_TCP_AF_PRIO") == "inet6" && !has_ipv6_loopback()) {
        GTEST_SKIP() << "the loopback interface has no IPv6 address";
    }
    void *memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(memory, MAP_FAILED) << strerror(errno);
    Launch launch(job, *static_cast<Board *>(memory), where);
    launch.start(body);
    launch.watch();
    launch.report();
    munmap(memory, sizeof(Board));
}

void run_alone(const Settings &settings, const Body &body, Where where)
{
    Job job;
    job.ranks = 1;
    job.start = Start::process;
    job.settings = settings;
    run(job, body, where);
}

double now()
{
    timespec time = {};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

void relax()
{
    /* Beside a busy process a yield gives away a whole time slice, and a short sleep does not. */
    static thread_local int sleeps_left = 0;
    if (sleeps_left > 0) {
        sleeps_left--;
        usleep(1);
        return;
    }
    double start = now();
    sched_yield();
    if (now() - start > 1e-3) {
        sleeps_left = 500;
    }
}

Rank::Rank(const Job &job, Board &board, int id)
    : job(job), id(id), next((id + 1) % job.ranks), previous((id + job.ranks - 1) % job.ranks),
      eps(job.ranks), board_(board)
{
}

void Rank::note(Where where) const
{
    /* Relaxed, so that waiting does not order the threads of a rank and hide their races. */
    board_.seats[id].file.store(where.file, std::memory_order_relaxed);
    board_.seats[id].line.store(where.line, std::memory_order_relaxed);
}

void Rank::meet(bool with_progress, Where where)
{
    note(where);
    uint64_t count = ++board_.seats[id].barriers;
    for (int other = 0; other < job.ranks; other++) {
        const Seat &seat = board_.seats[other];
        while (seat.barriers < count && !(seat.gone && seat.doomed)) {
            if (!with_progress || worker == nullptr || ucp_worker_progress(worker) == 0) {
                relax();
            }
        }
    }
}

/*
 * ThreadSanitizer cannot see that a barrier orders this thread's accesses to a window against the
 * progress thread's, through the peer. It can see the worker's lock, which this call takes.
 */
static void show_order_to_sanitizer([[maybe_unused]] ucp_worker_h worker)
{
#ifdef __SANITIZE_THREAD__
    if (worker != nullptr) {
        ucp_worker_fence(worker);
    }
#endif
}

void Rank::barrier(Where where)
{
    show_order_to_sanitizer(worker);
    meet(true, where);
    show_order_to_sanitizer(worker);
}

void Rank::barrier_without_progress(Where where)
{
    meet(false, where);
}

std::vector<std::string> Rank::gather(const std::string &mine, Where where)
{
    Seat &seat = board_.seats[id];
    [&] { ASSERT_LE(mine.size(), sizeof(seat.mail)) << "too much for the side channel"; }();
    seat.mail_size = mine.copy(seat.mail, sizeof(seat.mail));
    barrier(where);
    std::vector<std::string> all(job.ranks);
    for (int other = 0; other < job.ranks; other++) {
        all[other].assign(board_.seats[other].mail, board_.seats[other].mail_size);
    }
    barrier(where);
    return all;
}

std::vector<uint64_t> Rank::gather(uint64_t mine, Where where)
{
    std::vector<uint64_t> all;
    for (const std::string &text : gather(std::to_string(mine), where)) {
        all.push_back(strtoull(text.c_str(), nullptr, 10));
    }
    return all;
}

pid_t Rank::pid_of(int rank) const
{
    while (board_.seats[rank].pid == 0) {
        relax();
    }
    return board_.seats[rank].pid;
}

void Rank::kill(int victim, Where where)
{
    note(where);
    Seat &seat = board_.seats[victim];
    if (!seat.doomed.exchange(true) && !seat.gone) {
        ::kill(pid_of(victim), SIGKILL);
    }
    while (!seat.gone) {
        relax();
    }
}

std::string Rank::take_output()
{
    fflush(nullptr);
    Seat &seat = board_.seats[id];
    std::string text = read_from(STDERR_FILENO, seat.output_taken);
    seat.output_taken += (off_t)text.size();
    return text;
}

} // namespace harness

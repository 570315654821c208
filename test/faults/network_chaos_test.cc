/*
 * The mix of all operations (mix.h), while test/clients/chaos.py resets sockets and breaks rails.
 * Rank 0 is on one host, and the others are on the second. Endpoints connect before the first
 * fault.
 */
#include "mix.h"

#include <app/app.h>
#include <harness/listener.h>

#include <fcntl.h>
#include <fstream>
#include <numeric>
#include <optional>
#include <sched.h>

using namespace harness;
using namespace harness::mix;

namespace
{

constexpr int STEPS_BETWEEN_CHECKS = 40;

/* Two connections to each of two peers, with as many flows as those may have, and some lingering.
 */
constexpr size_t MOST_SOCKETS = 2 * 2 * 16 + 32;

std::string chaos_file(const char *name)
{
    return getenv("CHAOS_FOLDER") + std::string("/") + name;
}

void move_to_far_host()
{
    int network = open(("/proc/" + std::string(getenv("FAR_PID")) + "/ns/net").c_str(), O_RDONLY);
    ASSERT_EQ(setns(network, CLONE_NEWNET), 0) << strerror(errno);
    close(network);
}

/* Every rank listens. Of each two, the higher is the client. */
class Listeners
{
  public:
    explicit Listeners(Rank &rank) : rank_(rank)
    {
        sockaddr_in address = address_of(rank.id);
        ucp_listener_params_t params = {};
        params.field_mask =
            UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        params.sockaddr = {(sockaddr *)&address, sizeof(address)};
        params.conn_handler = {[](ucp_conn_request_h request, void *self) {
                                   static_cast<Listeners *>(self)->requests_.push_back(request);
                               },
                               this};
        EXPECT_OK(ucp_listener_create(rank.worker, &params, &listener_));
        rank.barrier();
        for (int player = 0; player < THREADS; player++) {
            for (int client = 1; client < RANKS; client++) {
                for (int server = 0; server < client; server++) {
                    connect(client, server);
                }
            }
        }
    }

    ~Listeners()
    {
        ucp_listener_destroy(listener_);
    }

    ucp_ep_h take(int peer)
    {
        return peer == rank_.id ? rank_.create_ep(rank_.addresses[peer])
                                : eps_[peer].at(taken_[peer]++);
    }

  private:
    static sockaddr_in address_of(int rank)
    {
        return {
            AF_INET, htons(7000 + rank), {inet_addr(rank == 0 ? "10.78.0.1" : "10.78.0.2")}, {}};
    }

    void connect(int client, int server)
    {
        sockaddr_in address = address_of(server);
        ucp_ep_params_t params = rank_.job.ep_params;

        if (rank_.id == client) {
            params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
            params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
            params.sockaddr = {(sockaddr *)&address, sizeof(address)};
            ASSERT_OK(ucp_ep_create(rank_.worker, &params, &eps_[server].emplace_back()));
        } else if (rank_.id == server) {
            rank_.progress_until([&] { return !requests_.empty(); });
            params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
            params.conn_request = std::exchange(requests_, {}).at(0);
            ASSERT_OK(ucp_ep_create(rank_.worker, &params, &eps_[client].emplace_back()));
        }
        rank_.barrier();
    }

    Rank &rank_;
    ucp_listener_h listener_ = nullptr;
    std::vector<ucp_conn_request_h> requests_;
    std::array<std::vector<ucp_ep_h>, RANKS> eps_;
    std::array<size_t, RANKS> taken_ = {};
};

/* Tagged messages, puts and gets round the ring, between GPU memory at both ends. */
class GpuTraffic
{
  public:
    GpuTraffic(Rank &rank, const gpu_app_t &gpu, unsigned seed)
        : rank_(rank), gpu_(gpu), script_(seed), out_(allocate()), in_(allocate()),
          target_(allocate()), window_(rank, map_params(target_.get(), SIZE))
    {
    }

    void exchange()
    {
        constexpr ucp_tag_t TAG = THREADS << 8;
        size_t size = 1 + script_() % (SIZE >> script_() % 16);
        uint64_t seed = script_();

        fill(size, seed + rank_.id);
        void *send = ucp_tag_send_nbx(rank_.ep(), out_.get(), size, TAG, &NO_PARAM);
        ASSERT_OK(
            rank_.wait(ucp_tag_recv_nbx(rank_.worker, in_.get(), size, TAG, ALL_BITS, &NO_PARAM)));
        ASSERT_OK(rank_.wait(send));
        expect_received(size, seed + rank_.previous);

        ASSERT_OK(rank_.wait(
            ucp_put_nbx(rank_.ep(), out_.get(), size, window_.remote, window_.rkey, &NO_PARAM)));
        ASSERT_OK(rank_.wait(ucp_ep_flush_nbx(rank_.ep(), &NO_PARAM)));
        ASSERT_OK(rank_.wait(
            ucp_get_nbx(rank_.ep(), in_.get(), size, window_.remote, window_.rkey, &NO_PARAM)));
        expect_received(size, seed + rank_.id);
    }

  private:
    static constexpr size_t SIZE = 2 * MiB;

    std::shared_ptr<void> allocate() const
    {
        return {gpu_.allocate(GPU_DEVICE, SIZE),
                [this](void *address) { gpu_.release(GPU_DEVICE, address, SIZE); }};
    }

    void fill(size_t size, uint64_t seed) const
    {
        gpu_.copy(out_.get(), Buffer::patterned(size, seed).data(), size);
        gpu_.synchronize();
    }

    void expect_received(size_t size, uint64_t seed) const
    {
        Buffer copy(size);
        gpu_.copy(copy.data(), in_.get(), size);
        ASSERT_TRUE(copy.holds(seed));
    }

    Rank &rank_;
    const gpu_app_t &gpu_;
    std::minstd_rand script_;
    std::shared_ptr<void> out_, in_, target_;
    Window window_;
};

enum class Endpoints {
    by_address,
    by_listener
};

/* Plays one round, or with `has_faults` until chaos.py has none left. `gpu` may be null. */
void play(Rank &rank, Endpoints endpoints, const gpu_app_t *gpu, bool has_faults)
{
    const unsigned seed = std::stoi(getenv("CHAOS_SEED")) * THREADS + 1;
    const size_t descriptors = open_descriptors().size();
    std::optional<Listeners> listeners;
    std::optional<GpuTraffic> gpu_traffic;
    Connect connect;
    int rounds = 0;

    if (endpoints == Endpoints::by_listener) {
        listeners.emplace(rank);
        connect = [&](int peer) { return listeners->take(peer); };
    }
    if (gpu != nullptr) {
        gpu_traffic.emplace(rank, *gpu, seed);
    }

    Team team(rank, Memory::heap, seed, connect);
    do {
        team.play(STEPS_BETWEEN_CHECKS, [&] {
            for (int i = 0; gpu_traffic && i < 4; i++) {
                gpu_traffic->exchange();
            }
        });
        ASSERT_LE(open_descriptors().size(), descriptors + MOST_SOCKETS);
        if (has_faults && rounds++ == 0) {
            rank.barrier();
            std::ofstream(chaos_file("ready"));
        }
    } while (has_faults && !rank.gather(access(chaos_file("done").c_str(), F_OK) == 0)[0]);
    team.finish();
    if (!has_faults) {
        return;
    }

    std::vector<uint64_t> failovers = rank.gather(ucs_counter_read("failovers"));
    EXPECT_GT(failovers[0], 0u);
    EXPECT_EQ(ucs_counter_read("links.failed"), 0u);
    EXPECT_EQ(ucs_counter_read("tcp.authentication_failures"), 0u);
    if (rank.id == 0) {
        std::ofstream(chaos_file("summary"))
            << rounds * STEPS_BETWEEN_CHECKS * THREADS * RANKS << " steps, "
            << std::accumulate(failovers.begin(), failovers.end(), uint64_t{0}) << " failovers\n";
    }
}

void expect_survival(Endpoints endpoints, const gpu_app_t *gpu = nullptr)
{
    ASSERT_NE(getenv("CHAOS_FOLDER"), nullptr) << "run it by contrib/check chaos";

    Job job;
    Team::prepare(job);
    job.start = Start::process;
    job.time_limit = 120 + std::stoi(getenv("CHAOS_FAULTS")) / 2.0;
    job.settings["UCX_TLS"] = gpu != nullptr ? "tcp,self,cuda_copy" : "tcp,self";
    for (const char *name :
         {"UCX_NET_DEVICES", "UCX_ENCRYPT", "UCX_KEY_FILE", "UCX_MEMORY_DOMAINS"}) {
        if (getenv(name) != nullptr) {
            job.settings[name] = getenv(name);
        }
    }
    run(job, [&](Rank &rank) {
        if (rank.id > 0) {
            move_to_far_host();
        }
        if (gpu != nullptr) {
            ASSERT_GT(gpu->start(), 0);
            gpu->select(0);
        }
        /* A first life of the library sets up what the process keeps for good. */
        size_t descriptors = 0, heap = 0;
        for (bool has_faults : {false, true}) {
            descriptors = open_descriptors().size();
            heap = heap_bytes();
            rank.open();
            rank.connect();
            rank.expect_traffic();
            play(rank, endpoints, gpu, has_faults);
            rank.close_endpoints();
            rank.barrier();
            rank.close();
            rank.barrier_without_progress();
        }
        /* A closed link may linger for a moment. */
        for (double end = now() + 30; open_descriptors().size() > descriptors && now() < end;) {
            usleep(10'000);
        }
        EXPECT_LE(open_descriptors().size(), descriptors);
        EXPECT_LE(heap_bytes(), heap + 64 * KiB);
        if (gpu != nullptr) {
            gpu->stop();
        }

        std::string output = rank.take_output();
        EXPECT_EQ(occurrences(output, "Laneway error") + occurrences(output, "leaked"), 0u)
            << output;
    });
}

TEST(NetworkChaos, ByAddress)
{
    expect_survival(Endpoints::by_address);
}

TEST(NetworkChaos, ByListener)
{
    expect_survival(Endpoints::by_listener);
}

TEST(NetworkChaos, WithGpuMemory)
{
    ASSERT_NE(gpu_app_find("cuda"), nullptr);
    expect_survival(Endpoints::by_address, gpu_app_find("cuda"));
}

} // namespace

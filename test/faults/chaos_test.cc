/*
 * Eight ranks exchange checked traffic of every kind while a launcher kills and replaces them.
 * An operation may fail only if its peer was killed, and after each kill every rank must go on.
 * GTEST_RANDOM_SEED decides the victims and the operations; the scheduler decides the instants.
 */
#include "faults.h"

#include <atomic>
#include <csignal>
#include <list>
#include <numeric>
#include <random>
#include <sys/mman.h>
#include <sys/wait.h>

using namespace harness;

namespace
{

constexpr int RANKS = 8;
constexpr int MAX_LIVES = 2048;
constexpr size_t AREA = 64 * KiB;
/* A dead rank's last puts may still be on their way, so its next lives write elsewhere. */
constexpr int AREAS = 64;

/* One process, from its start to its death. It writes the rest before it sets `ready`. */
struct Life {
    std::atomic<bool> ready;
    std::atomic<bool> doomed; /* by the launcher */
    std::atomic<bool> finished;
    std::atomic<uint64_t> operations;
    int area;
    char address[1024];
    char keys[2][1024];
    uint64_t bases[2];
};

struct Stage {
    std::atomic<int> current[RANKS];
    std::atomic<bool> stop;
    std::atomic<uint64_t> checked;
    std::atomic<uint64_t> failed;
    Life lives[MAX_LIVES];
};

class Actor
{
  public:
    Actor(Rank &rank, Stage &stage, int life, unsigned seed)
        : rank_(rank), stage_(stage), life_(life), random_(seed + life)
    {
    }

    void play();

  private:
    struct Peer {
        int life = -1;
        ucp_ep_h ep = nullptr;
        ucp_rkey_h keys[2] = {};
        uint32_t tags = 0;
        uint32_t ams = 0;
    };

    struct Receive {
        Buffer buffer;
        ucp_tag_t tag;
        void *request;
    };

    void open();
    void connect(Peer &peer, int life);
    void disconnect(Peer &peer);
    bool excused(ucs_status_t status, uint64_t life);
    void serve();
    bool wait(void *request, const Peer &peer);
    void hear_am(const void *header, const void *data, size_t length);
    size_t some_size(int bits);
    void send_messages(Peer &peer);
    void put_and_get(Peer &peer);
    void swap_and_add(Peer &peer);

    Rank &rank_;
    Stage &stage_;
    const uint64_t life_;
    std::mt19937_64 random_;
    std::vector<uint64_t> heap_ = std::vector<uint64_t>(AREAS * AREA / 8);
    ucp_mem_h windows_[2] = {};
    Peer peers_[RANKS];
    std::list<Receive> receives_;
    std::map<uint64_t, uint32_t> next_tag_, next_am_; /* by the sender's life */
};

void Actor::open()
{
    Life &life = stage_.lives[life_];
    rank_.open();
    address_of(rank_.worker).copy(life.address, sizeof(life.address));
    for (int i = 0; i < 2; i++) {
        ucp_mem_map_params_t params = map_params(i == 0 ? heap_.data() : nullptr, AREAS * AREA);
        ucp_mem_attr_t attr = {};
        attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
        void *key = nullptr;
        size_t size = 0;
        ASSERT_OK(ucp_mem_map(rank_.context, &params, &windows_[i]));
        ASSERT_OK(ucp_mem_query(windows_[i], &attr));
        ASSERT_OK(ucp_rkey_pack(rank_.context, windows_[i], &key, &size));
        memcpy(life.keys[i], key, size);
        ucp_rkey_buffer_release(key);
        life.bases[i] = (uintptr_t)attr.address;
    }
    set_am_handler(
        rank_.worker, 1,
        [](void *actor, const void *header, size_t, void *data, size_t length,
           const ucp_am_recv_param_t *) {
            static_cast<Actor *>(actor)->hear_am(header, data, length);
            return UCS_OK;
        },
        this);
    life.ready = true;
}

void Actor::connect(Peer &peer, int life)
{
    disconnect(peer);
    peer = {life, rank_.create_ep({stage_.lives[life].address, sizeof(Life::address)})};
    for (int i = 0; i < 2; i++) {
        ASSERT_OK(ucp_ep_rkey_unpack(peer.ep, stage_.lives[life].keys[i], &peer.keys[i]));
    }
}

void Actor::disconnect(Peer &peer)
{
    if (peer.ep == nullptr) {
        return;
    }
    ucp_rkey_destroy(peer.keys[0]);
    ucp_rkey_destroy(peer.keys[1]);
    ucp_request_param_t param = with_flags(random_() % 2 ? UCP_EP_CLOSE_FLAG_FORCE : 0);
    wait(ucp_ep_close_nbx(peer.ep, &param), peer);
}

bool Actor::excused(ucs_status_t status, uint64_t life)
{
    if (status != UCS_OK) {
        stage_.failed++;
        [&] { ASSERT_TRUE(stage_.lives[life].doomed) << ucs_status_string(status); }();
    }
    return status != UCS_OK;
}

void Actor::hear_am(const void *header, const void *data, size_t length)
{
    uint64_t label = 0;
    memcpy(&label, header, sizeof(label));
    ASSERT_EQ((uint32_t)label, next_am_[label >> 32]++) << "lost or out of order";
    ASSERT_TRUE(has_pattern(data, length, label + length));
    stage_.checked++;
}

void Actor::serve()
{
    if (ucp_worker_progress(rank_.worker) == 0) {
        relax();
    }
    ucp_tag_recv_info_t info;
    while (ucp_tag_message_h message = ucp_tag_probe_nb(rank_.worker, 0, 0, 1, &info)) {
        ASSERT_EQ((uint32_t)info.sender_tag, next_tag_[info.sender_tag >> 32]++)
            << "lost or out of order";
        Receive &receive =
            receives_.emplace_back(Receive{Buffer(info.length), info.sender_tag, {}});
        receive.request = ucp_tag_msg_recv_nbx(rank_.worker, receive.buffer.data(), info.length,
                                               message, &NO_PARAM);
    }
    receives_.remove_if([&](const Receive &receive) {
        if (is_pending(receive.request)) {
            return false;
        }
        if (!excused(rank_.wait(receive.request), receive.tag >> 32)) {
            EXPECT_TRUE(receive.buffer.holds(receive.tag + receive.buffer.size()));
            stage_.checked++;
        }
        return true;
    });
}

bool Actor::wait(void *request, const Peer &peer)
{
    while (is_pending(request)) {
        serve();
    }
    return !excused(rank_.wait(request), peer.life);
}

size_t Actor::some_size(int bits)
{
    size_t limit = size_t{1} << random_() % (bits + 1);
    return 1 + random_() % limit;
}

void Actor::send_messages(Peer &peer)
{
    std::list<Buffer> buffers;
    std::list<uint64_t> labels;
    std::vector<void *> requests;
    ucp_request_param_t eager = with_flags(UCP_AM_SEND_FLAG_EAGER);

    for (size_t left = some_size(4); left > 0; left--) {
        unsigned kind = random_() % 4;
        size_t size = some_size(kind == 0 ? 16 : 20);
        uint64_t &label = labels.emplace_back(life_ << 32 | (kind == 0 ? peer.ams : peer.tags)++);
        const void *data = buffers.emplace_back(Buffer::patterned(size, label + size)).data();
        requests.push_back(
            kind == 0   ? ucp_am_send_nbx(peer.ep, 1, &label, sizeof(label), data, size, &eager)
            : kind == 1 ? ucp_tag_send_sync_nbx(peer.ep, data, size, label, &NO_PARAM)
                        : ucp_tag_send_nbx(peer.ep, data, size, label, &NO_PARAM));
    }
    for (void *request : requests) {
        wait(request, peer);
    }
}

void Actor::put_and_get(Peer &peer)
{
    uint64_t seed = random_();
    ucp_rkey_h key = peer.keys[seed % 2];
    uint64_t at = stage_.lives[peer.life].bases[seed % 2] + stage_.lives[life_].area * AREA;
    Buffer out = Buffer::patterned(some_size(16), seed), in(out.size());

    if (wait(ucp_put_nbx(peer.ep, out.data(), out.size(), at, key, &NO_PARAM), peer) &&
        wait(ucp_ep_flush_nbx(peer.ep, &NO_PARAM), peer) &&
        wait(ucp_get_nbx(peer.ep, in.data(), in.size(), at, key, &NO_PARAM), peer)) {
        ASSERT_TRUE(in.holds(seed));
        stage_.checked++;
    }
}

void Actor::swap_and_add(Peer &peer)
{
    uint64_t value = random_(), former = 0;
    ucp_rkey_h key = peer.keys[value % 2];
    uint64_t at = stage_.lives[peer.life].bases[value % 2] + stage_.lives[life_].area * AREA;
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &former;

    for (uint64_t i = 0; i < 3; i++) {
        ucp_atomic_op_t operation = i == 0 ? UCP_ATOMIC_OP_SWAP : UCP_ATOMIC_OP_ADD;
        if (!wait(ucp_atomic_op_nbx(peer.ep, operation, &value, 1, at, key, &param), peer)) {
            return;
        }
        ASSERT_TRUE(i == 0 || former == i * value);
    }
    stage_.checked++;
}

void Actor::play()
{
    open();
    while (!stage_.stop) {
        serve();
        int other = random_() % RANKS;
        int life = stage_.current[other];
        if ((uint64_t)life == life_ || !stage_.lives[life].ready) {
            continue;
        }
        if (peers_[other].life != life) {
            connect(peers_[other], life);
        }
        unsigned kind = random_() % 4;
        if (kind == 0) {
            put_and_get(peers_[other]);
        } else if (kind == 1) {
            swap_and_add(peers_[other]);
        } else {
            send_messages(peers_[other]);
        }
        stage_.lives[life_].operations++;
    }

    /* A synchronous send proves that all before it has arrived. */
    for (Peer &peer : peers_) {
        if (peer.ep != nullptr) {
            wait(ucp_tag_send_sync_nbx(peer.ep, "", 0, life_ << 32 | peer.tags, &NO_PARAM), peer);
        }
        disconnect(peer);
    }
    stage_.lives[life_].finished = true;
    for (const std::atomic<int> &life : stage_.current) {
        while (!stage_.lives[life].finished || !receives_.empty()) {
            serve();
        }
    }
    for (ucp_mem_h window : windows_) {
        EXPECT_OK(ucp_mem_unmap(rank_.context, window));
    }
    rank_.close();
}

class Chaos : public TransportTest
{
};
INSTANTIATE_OVER(Chaos, fault_transports());

TEST_P(Chaos, EightRanksSurviveKillsAndRestarts)
{
    const int kills = short_or_full(job.transport.lane == "rc_verbs" ? 12 : 40,
                                    job.transport.name == "posix" ? 200 : 1000);
    const unsigned seed = GTEST_FLAG_GET(random_seed);
    job.ranks = 1;
    job.start = Start::process;
    job.time_limit = 120 + kills;
    job.settings["UCX_LOG_LEVEL"] = "fatal";
    run([&](Rank &rank) {
        Stage &stage = *static_cast<Stage *>(mmap(nullptr, sizeof(Stage), PROT_READ | PROT_WRITE,
                                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0));
        std::mt19937 random(seed);
        pid_t pids[RANKS] = {};
        int restarts[RANKS] = {};
        int lives = 0;
        auto start = [&](int slot) {
            int life = lives++;
            stage.lives[life].area = (restarts[slot]++ * RANKS + slot) % AREAS;
            stage.current[slot] = life;
            pids[slot] = start_child([&] {
                Failures failures;
                job.ep_params = life % 2 ? failures.params() : ucp_ep_params_t{};
                Actor(rank, stage, life, seed).play();
            });
        };
        auto await_headway = [&](int except) {
            uint64_t before[RANKS];
            for (int slot = 0; slot < RANKS; slot++) {
                before[slot] = stage.lives[stage.current[slot]].operations;
            }
            for (int slot = 0; slot < RANKS; slot++) {
                while (slot != except &&
                       stage.lives[stage.current[slot]].operations == before[slot]) {
                    int status = 0;
                    ASSERT_EQ(waitpid(-1, &status, WNOHANG), 0) << "wait status " << status;
                    usleep(200);
                }
            }
        };

        /* Or a quick rank would take each slot that is still empty for another way to life 0. */
        std::iota(std::begin(stage.current), std::end(stage.current), 0);
        for (int slot = 0; slot < RANKS; slot++) {
            start(slot);
            usleep(20000); /* so that early ranks work while others are missing */
        }
        for (int round = 0; round < kills; round++) {
            int victim = random() % RANKS, status = 0;
            usleep(random() % 2000);
            stage.lives[stage.current[victim]].doomed = true;
            kill(pids[victim], SIGKILL);
            waitpid(pids[victim], &status, 0);
            ASSERT_EQ(status, SIGKILL);
            start(victim);
            await_headway(victim);
        }
        await_headway(-1);
        stage.stop = true;
        for (pid_t pid : pids) {
            expect_clean_exit(pid);
        }
        EXPECT_GT(stage.checked, (uint64_t)kills);
        EXPECT_GT(stage.failed, 0u);
        printf("%d kills: %lu operations checked, %lu failed with their peer\n", kills,
               stage.checked.load(), stage.failed.load());
    });
}

} // namespace

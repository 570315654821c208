/*
 * A seeded random mix of all operations between three processes, each with several threads on one
 * worker. The threads sleep when they wait, cancel receives, and close and reopen endpoints.
 *
 * No wait has a time limit, and nothing flushes except to be checked. So a lost wake-up or message
 * shows as a job that does not end.
 */
#ifndef LANEWAY_TEST_MIX_H
#define LANEWAY_TEST_MIX_H

#include "faults.h"

#include <array>
#include <atomic>
#include <poll.h>
#include <random>
#include <thread>
#include <utility>

namespace harness::mix
{

constexpr int RANKS = 3, THREADS = 3;
constexpr size_t SLOT = 600 * KiB;

enum Operation {
    TAG,
    SYNCHRONOUS,
    PROBED,
    CANCELLED,
    STREAM,
    BURST,
    ASK,
    PUT_AND_GET,
    FENCED_PUTS,
    ATOMICS,
    REFUSED,
    REOPEN,
    OPERATIONS
};

/* The header of a question, which its answer repeats. */
struct Question {
    struct Player *asker;
    uint64_t seed;
};

using Connect = std::function<ucp_ep_h(int peer)>;

/* One thread. Those of one number play the same steps on every rank, to the same distance. */
struct Player {
    Rank &rank;
    const int number;
    const Window &window, &unmapped;
    std::array<ucp_ep_h, RANKS> eps = {}, streams = {};
    std::array<ucp_rkey_h, RANKS> keys = {}, stale_keys = {};
    std::array<uint64_t, RANKS> added = {};
    const bool reopens;
    std::minstd_rand script;
    std::minstd_rand habits; /* of this rank alone */
    int step = 0;
    int questions = 0;
    std::atomic<int> answers = 0;
    std::atomic<bool> question_has_ended = false;
    std::atomic<uint64_t> answer = 0;

    Player(Rank &of, int number, const Window &window, const Window &unmapped, unsigned seed,
           const Connect &connect)
        : rank(of), number(number), window(window), unmapped(unmapped), reopens(!connect),
          script(seed), habits(seed + of.id)
    {
        for (int peer = 0; peer < RANKS; peer++) {
            streams[peer] = connect ? connect(peer) : rank.create_ep(rank.addresses[peer]);
        }
    }

    void open(int peer)
    {
        eps[peer] = reopens ? rank.create_ep(rank.addresses[peer]) : streams[peer];
        ASSERT_OK(ucp_ep_rkey_unpack(eps[peer], window.packed_keys[peer].data(), &keys[peer]));
        ASSERT_OK(
            ucp_ep_rkey_unpack(eps[peer], unmapped.packed_keys[peer].data(), &stale_keys[peer]));
    }

    void close(int peer)
    {
        ucp_rkey_destroy(keys[peer]);
        ucp_rkey_destroy(stale_keys[peer]);
        ASSERT_OK(finish((reopens ? ucp_ep_close_nbx : ucp_ep_flush_nbx)(eps[peer], &NO_PARAM)));
    }

    void wait_until(const std::function<bool()> &done)
    {
        pollfd event = {-1, POLLIN, 0};
        bool sleeps = habits() % 4 != 0;

        ASSERT_OK(ucp_worker_get_efd(rank.worker, &event.fd));
        while (!done()) {
            if (ucp_worker_progress(rank.worker) != 0) {
                continue;
            }
            if (!sleeps || ucp_worker_arm(rank.worker) != UCS_OK) {
                relax();
            } else if (!done()) {
                poll(&event, 1, -1);
            }
        }
    }

    ucs_status_t finish(void *request)
    {
        wait_until([=] { return !UCS_PTR_IS_PTR(request) || ucp_request_is_completed(request); });
        return rank.wait(request);
    }

    static void forget(void *request)
    {
        ASSERT_FALSE(UCS_PTR_IS_ERR(request)) << ucs_status_string(UCS_PTR_STATUS(request));
        ucp_request_free(request);
    }

    /* Each thread of each rank has a counter, and then a slot, in every window. */
    uint64_t counter_at(int peer) const
    {
        return window.bases[peer] + (rank.id * THREADS + number) * (8 + SLOT);
    }

    void exchange(Operation how, int to, int from, size_t size, uint64_t seed)
    {
        Buffer out = Buffer::patterned(size, seed), in(size);
        ucp_tag_t tag = number << 8 | rank.id, wanted = number << 8 | from;
        ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
        void *send = how == STREAM ? ucp_stream_send_nbx(streams[to], out.data(), size, &NO_PARAM)
                     : how == SYNCHRONOUS
                         ? ucp_tag_send_sync_nbx(eps[to], out.data(), size, tag, &NO_PARAM)
                         : send_on(eps[to], out, tag);
        ucp_tag_message_h message = nullptr;
        ucp_tag_recv_info_t info;
        ucs_status_t status = UCS_ERR_CANCELED;

        if (how == STREAM) {
            status =
                finish(ucp_stream_recv_nbx(streams[from], in.data(), size, &info.length, &all));
        } else if (how == PROBED) {
            wait_until([&] {
                if (message == nullptr) {
                    message = ucp_tag_probe_nb(rank.worker, wanted, ALL_BITS, 1, &info);
                }
                return message != nullptr;
            });
            status = finish(ucp_tag_msg_recv_nbx(rank.worker, in.data(), size, message, &NO_PARAM));
        } else if (how == CANCELLED) {
            void *receive = rank.receive(in, wanted);
            ucp_worker_progress(rank.worker);
            ucp_request_cancel(rank.worker, receive);
            status = finish(receive);
        }
        ASSERT_OK(status == UCS_ERR_CANCELED ? finish(rank.receive(in, wanted)) : status);
        ASSERT_TRUE(in.holds(seed));
        ASSERT_OK(finish(send));
    }

    /* Messages with one tag, all under way at once. Only their order tells them apart. */
    void burst(int to, int from, size_t longest, uint64_t seed)
    {
        std::minstd_rand sizes(seed);
        std::vector<Buffer> out, in;
        std::vector<void *> requests;

        for (uint64_t i = 0; i < 16; i++) {
            size_t size = 1 + sizes() % (1 + (longest >> sizes() % 12));
            out.push_back(Buffer::patterned(size, seed + i));
            requests.push_back(send_on(eps[to], out.back(), number << 8 | rank.id));
            requests.push_back(rank.receive(in.emplace_back(size), number << 8 | from));
        }
        for (void *request : requests) {
            ASSERT_OK(finish(request));
        }
        for (uint64_t i = 0; i < in.size(); i++) {
            ASSERT_TRUE(in[i].holds(seed + i));
        }
    }

    void ask(int to, size_t size, uint64_t seed)
    {
        Buffer out = Buffer::patterned(size, seed);
        const Question question = {this, seed};
        ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_REPLY);

        param.op_attr_mask |=
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.user_data = this;
        param.cb.send = [](void *request, ucs_status_t status, void *player) {
            EXPECT_OK(status);
            static_cast<Player *>(player)->question_has_ended = true;
            ucp_request_free(request);
        };
        question_has_ended = false;
        questions++;
        /* Not on eps[to], whose pair another thread may close while it is held for the answer. */
        ASSERT_TRUE(UCS_PTR_IS_PTR(ucp_am_send_nbx(streams[to], 0, &question, sizeof(question),
                                                   out.data(), size, &param)));
        wait_until([&] { return answer == seed; });
    }

    void put(int to, const Buffer &data)
    {
        forget(ucp_put_nbx(eps[to], data.data(), data.size(), counter_at(to) + 8, keys[to],
                           &NO_PARAM));
    }

    void expect_in_slot(int to, size_t size, uint64_t seed)
    {
        Buffer in(size);
        ASSERT_OK(
            finish(ucp_get_nbx(eps[to], in.data(), size, counter_at(to) + 8, keys[to], &NO_PARAM)));
        ASSERT_TRUE(in.holds(seed));
    }

    void access(Operation how, int to, size_t size, uint64_t seed)
    {
        Buffer first = Buffer::patterned(size, seed + 1), last = Buffer::patterned(size, seed);

        if (how == FENCED_PUTS) {
            put(to, first);
            ASSERT_OK(ucp_worker_fence(rank.worker));
        }
        put(to, last);
        if (how == REOPEN) {
            close(to);
            open(to);
        } else {
            ASSERT_OK(finish(ucp_ep_flush_nbx(eps[to], &NO_PARAM)));
        }
        expect_in_slot(to, size, seed);
    }

    void add(int to, uint64_t amount)
    {
        ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
        uint64_t former = 0;

        for (bool fetches : {false, false, true}) {
            param.op_attr_mask |= fetches ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
            param.reply_buffer = &former;
            ASSERT_OK(finish(ucp_atomic_op_nbx(eps[to], UCP_ATOMIC_OP_ADD, &amount, 1,
                                               counter_at(to), keys[to], &param)));
        }
        ASSERT_EQ(former, added[to] + 2 * amount);
        added[to] += 3 * amount;
    }

    /* The other threads' flushes, on the same connections, expect success. */
    void be_refused(int to, size_t size, bool reads)
    {
        Buffer buffer(size);
        void *request = reads ? ucp_get_nbx(eps[to], buffer.data(), size, unmapped.bases[to],
                                            stale_keys[to], &NO_PARAM)
                              : ucp_put_nbx(eps[to], buffer.data(), size, unmapped.bases[to],
                                            stale_keys[to], &NO_PARAM);

        ucp_request_free(request);
        ASSERT_EQ(finish(ucp_ep_flush_nbx(eps[to], &NO_PARAM)),
                  UCS_PTR_IS_ERR(request) ? UCS_OK : UCS_ERR_INVALID_ADDR);
    }

    /* Its peers may still need this rank's progress, so it stays until they are done. */
    void meet_peers()
    {
        for (int distance = 1; distance < RANKS; distance++) {
            exchange(SYNCHRONOUS, (rank.id + distance) % RANKS,
                     (rank.id + RANKS - distance) % RANKS, 1, 0);
        }
    }

    void play(int steps)
    {
        for (int peer = 0; peer < RANKS && step == 0; peer++) {
            open(peer);
        }
        for (int end = step + steps; step < end; step++) {
            auto how = Operation(script() % OPERATIONS);
            int distance = 1 + int(script() % (RANKS - 1)), to = (rank.id + distance) % RANKS;
            size_t size = 1 + script() % (SLOT >> script() % 18);
            uint64_t pattern = script();

            SCOPED_TRACE(testing::Message() << "thread " << number << ", step " << step
                                            << ": operation " << how << " of " << size << " bytes");
            if (how <= STREAM) {
                exchange(how, to, (rank.id + RANKS - distance) % RANKS, size, pattern);
            } else if (how == BURST) {
                burst(to, (rank.id + RANKS - distance) % RANKS, size, pattern);
            } else if (how == ASK) {
                ask(to, size, pattern);
            } else if (how == ATOMICS) {
                add(to, size);
            } else if (how == REFUSED) {
                be_refused(to, size, pattern % 2 == 0);
            } else {
                access(how, to, size, pattern);
            }
        }
        meet_peers();
    }
};

/* A question whose data is being received, and which is answered when that has been checked. */
struct Asked {
    Question question;
    ucp_ep_h reply_ep;
    Buffer data;

    static void answer(void *request, ucs_status_t status, size_t, void *arg)
    {
        auto *asked = static_cast<Asked *>(arg);
        ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_COPY_HEADER);

        EXPECT_OK(status);
        EXPECT_TRUE(asked->data.holds(asked->question.seed));
        Player::forget(ucp_am_send_nbx(asked->reply_ep, 1, &asked->question, sizeof(Question),
                                       nullptr, 0, &param));
        ucp_request_free(request);
        delete asked;
    }
};

inline ucs_status_t hear_question(void *worker, const void *header, size_t, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    auto *asked = new Asked{{}, param->reply_ep, Buffer(length)};
    ucp_request_param_t receive = {};

    memcpy(&asked->question, header, sizeof(Question));
    receive.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    receive.cb.recv_am = Asked::answer;
    receive.user_data = asked;
    EXPECT_TRUE(UCS_PTR_IS_PTR(
        ucp_am_recv_data_nbx((ucp_worker_h)worker, data, asked->data.data(), length, &receive)));
    return UCS_INPROGRESS;
}

inline ucs_status_t hear_answer(void *, const void *header, size_t, void *, size_t,
                                const ucp_am_recv_param_t *)
{
    Question question;

    memcpy(&question, header, sizeof(question));
    EXPECT_TRUE(question.asker->question_has_ended) << "the answer overtook the end of its send";
    question.asker->answers++;
    question.asker->answer = question.seed;
    return UCS_OK;
}

/* The players of one rank, and their memory. All ranks make the same calls. */
class Team
{
  public:
    static void prepare(Job &job)
    {
        job.ranks = RANKS;
        job.features |= UCP_FEATURE_WAKEUP;
        job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
        job.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    }

    /* With `connect`, each player gets one endpoint to each peer from it, and keeps that. */
    Team(Rank &rank, Memory memory, unsigned seed, const Connect &connect = {})
        : rank_(rank), window_(rank, memory, RANKS * THREADS * (8 + SLOT)),
          unmapped_(rank, Memory::heap, SLOT)
    {
        set_am_handler(rank.worker, 0, hear_question, rank.worker, UCP_AM_FLAG_PERSISTENT_DATA);
        set_am_handler(rank.worker, 1, hear_answer, nullptr);
        EXPECT_OK(ucp_mem_unmap(rank.context, std::exchange(unmapped_.memh, nullptr)));
        for (int number = 0; number < THREADS; number++) {
            players_.push_back(
                std::make_unique<Player>(rank, number, window_, unmapped_, seed + number, connect));
        }
        rank.barrier();
    }

    /* Each player's thread takes that many steps. `meanwhile` runs on the caller's. */
    void play(
        int steps, const std::function<void()> &meanwhile = [] {})
    {
        std::vector<std::thread> threads;

        for (const auto &player : players_) {
            threads.emplace_back([&] { player->play(steps); });
        }
        meanwhile();
        for (std::thread &thread : threads) {
            thread.join();
        }
    }

    /* Checks that nothing came twice, and closes the endpoints that the players opened. */
    void finish()
    {
        ucp_tag_recv_info_t info;
        ucp_stream_poll_ep_t unread;

        rank_.settle();
        EXPECT_EQ(ucp_tag_probe_nb(rank_.worker, 0, 0, 0, &info), nullptr);
        EXPECT_EQ(ucp_stream_worker_poll(rank_.worker, &unread, 1, 0), 0);
        for (const auto &player : players_) {
            EXPECT_EQ(player->answers, player->questions);
            for (int peer = 0; peer < RANKS; peer++) {
                player->close(peer);
            }
        }
        rank_.barrier();
    }

  private:
    Rank &rank_;
    Window window_, unmapped_;
    std::vector<std::unique_ptr<Player>> players_;
};

} // namespace harness::mix

#endif

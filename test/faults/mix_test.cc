/*
 * A seeded random mix of all operations between three processes, each with several threads on one
 * worker. The threads sleep when they wait, cancel receives, and close and reopen endpoints.
 *
 * No wait has a time limit, and nothing flushes except to be checked. So a lost wake-up or message
 * shows as a job that does not end. The last sends are followed by SIGKILL.
 */
#include "faults.h"

#include <array>
#include <atomic>
#include <poll.h>
#include <random>
#include <thread>
#include <utility>

using namespace harness;

namespace
{

class MixOfThreads : public TransportTest
{
};
INSTANTIATE_OVER(MixOfThreads, fault_transports());

constexpr int RANKS = 3, THREADS = 3;
constexpr size_t SLOT = 600 * KiB;

enum Operation {
    TAG,
    SYNCHRONOUS,
    PROBED,
    CANCELLED,
    STREAM,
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

/* One thread. Those of one number play the same steps on every rank, to the same distance. */
struct Player {
    Rank &rank;
    const int number;
    const Window &window, &unmapped;
    std::array<ucp_ep_h, RANKS> eps = {}, streams = {};
    std::array<ucp_rkey_h, RANKS> keys = {}, stale_keys = {};
    std::array<uint64_t, RANKS> added = {};
    std::minstd_rand habits; /* of this rank alone */
    std::atomic<bool> question_has_ended = false;
    std::atomic<uint64_t> answer = 0;

    Player(Rank &of, int number, const Window &window, const Window &unmapped, unsigned seed)
        : rank(of), number(number), window(window), unmapped(unmapped), habits(seed + of.id)
    {
        for (int peer = 0; peer < RANKS; peer++) {
            streams[peer] = rank.create_ep(rank.addresses[peer]);
        }
    }

    void open(int peer)
    {
        eps[peer] = rank.create_ep(rank.addresses[peer]);
        ASSERT_OK(ucp_ep_rkey_unpack(eps[peer], window.packed_keys[peer].data(), &keys[peer]));
        ASSERT_OK(
            ucp_ep_rkey_unpack(eps[peer], unmapped.packed_keys[peer].data(), &stale_keys[peer]));
    }

    void close(int peer)
    {
        ucp_rkey_destroy(keys[peer]);
        ucp_rkey_destroy(stale_keys[peer]);
        ASSERT_OK(finish(ucp_ep_close_nbx(eps[peer], &NO_PARAM)));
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

    void play(unsigned seed, int steps)
    {
        std::minstd_rand script(seed);

        for (int peer = 0; peer < RANKS; peer++) {
            open(peer);
        }
        for (int step = 0; step < steps; step++) {
            auto how = Operation(script() % OPERATIONS);
            int distance = 1 + int(script() % (RANKS - 1)), to = (rank.id + distance) % RANKS;
            size_t size = 1 + script() % (SLOT >> script() % 18);
            uint64_t pattern = script();

            SCOPED_TRACE(testing::Message() << "thread " << number << ", step " << step
                                            << ": operation " << how << " of " << size << " bytes");
            if (how <= STREAM) {
                exchange(how, to, (rank.id + RANKS - distance) % RANKS, size, pattern);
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

ucs_status_t hear_question(void *worker, const void *header, size_t, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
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

ucs_status_t hear_answer(void *, const void *header, size_t, void *, size_t,
                         const ucp_am_recv_param_t *)
{
    Question question;

    memcpy(&question, header, sizeof(question));
    EXPECT_TRUE(question.asker->question_has_ended) << "the answer overtook the end of its send";
    question.asker->answer = question.seed;
    return UCS_OK;
}

/* Rank 2 sends a burst to each of the others, sees it complete, and is killed. */
void end_abruptly(Rank &rank)
{
    Buffer out = Buffer::patterned(100, 1), in(100);
    std::vector<void *> requests;

    for (int i = 0; i < 200; i++) {
        if (rank.id == 2) {
            requests.push_back(send_on(rank.eps[i % 2], out, ALL_BITS));
        } else if (i % 2 == rank.id) {
            ASSERT_OK(rank.wait(rank.receive(in, ALL_BITS)));
            ASSERT_TRUE(in.holds(1));
        }
    }
    rank.wait_all(requests);
    if (rank.id == 2 && rank.job.transport.lane != "verbs") {
        rank.kill(2);
    }
}

TEST_P(MixOfThreads, EveryOperationIsRightAndEnds)
{
    job.ranks = RANKS;
    job.features |= UCP_FEATURE_WAKEUP;
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    job.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    job.time_limit = 120;
    for (int round = 0; round < short_or_full(2, 20) && !HasFailure(); round++) {
        unsigned seed = GTEST_FLAG_GET(random_seed) * 1000 + round * THREADS + 1;
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        run([&](Rank &rank) {
            set_am_handler(rank.worker, 0, hear_question, rank.worker, UCP_AM_FLAG_PERSISTENT_DATA);
            set_am_handler(rank.worker, 1, hear_answer, nullptr);
            {
                Window window(rank, round % 2 == 0 ? Memory::heap : Memory::allocated,
                              RANKS * THREADS * (8 + SLOT));
                Window unmapped(rank, Memory::heap, SLOT);
                std::vector<std::unique_ptr<Player>> players;
                std::vector<std::thread> threads;

                EXPECT_OK(ucp_mem_unmap(rank.context, std::exchange(unmapped.memh, nullptr)));
                for (int number = 0; number < THREADS; number++) {
                    players.push_back(
                        std::make_unique<Player>(rank, number, window, unmapped, seed + number));
                }
                rank.barrier();
                for (int number = 0; number < THREADS; number++) {
                    threads.emplace_back([&, number] {
                        Player &player = *players[number];
                        player.play(seed + number, short_or_full(300, 1000));
                        /* Its peers may still need this rank, so it stays until they are done. */
                        for (int distance = 1; distance < RANKS; distance++) {
                            player.exchange(SYNCHRONOUS, (rank.id + distance) % RANKS,
                                            (rank.id + RANKS - distance) % RANKS, 1, 0);
                        }
                        for (int peer = 0; peer < RANKS; peer++) {
                            player.close(peer);
                        }
                    });
                }
                for (std::thread &thread : threads) {
                    thread.join();
                }
                rank.barrier();
            }
            rank.take_output();
            end_abruptly(rank);
        });
    }
}

} // namespace

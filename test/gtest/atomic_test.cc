/* Atomics: their arithmetic, their order, and their atomicity across routes. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

using namespace harness;

namespace
{

class Atomic : public TransportTest
{
  protected:
    void run_on_each_memory(const std::function<void(Rank &, Window &)> &body, Where where = {})
    {
        auto both = [&](Rank &rank) {
            for (Memory kind : {Memory::allocated, Memory::heap}) {
                SCOPED_TRACE(kind == Memory::heap ? "heap memory" : "allocated memory");
                Window window(rank, kind, 64);
                body(rank, window);
            }
        };
        run(both, where);
    }
};
INSTANTIATE_OVER(Atomic, transports());

/* A word of 4 or 8 bytes, at any address. */
uint64_t read_word(const void *address, size_t width)
{
    uint32_t narrow = 0;
    uint64_t wide = 0;
    memcpy(width == 4 ? (void *)&narrow : &wide, address, width);
    return narrow | wide;
}

void write_word(void *address, size_t width, uint64_t value)
{
    auto narrow = (uint32_t)value;
    memcpy(address, width == 4 ? (void *)&narrow : &value, width);
}

uint64_t apply(ucp_atomic_op_t op, uint64_t word, uint64_t operand, uint64_t swap, size_t width)
{
    const uint64_t results[] = {word + operand, operand,        word == operand ? swap : word,
                                word & operand, word | operand, word ^ operand};
    return width == 4 ? (uint32_t)results[op] : results[op];
}

/* The operand lives only during the call, which OpenSHMEM relies on. */
void *start(ucp_ep_h ep, ucp_atomic_op_t op, uint64_t value, size_t width, uint64_t address,
            ucp_rkey_h rkey, void *reply = nullptr)
{
    uint64_t operand = 0;
    write_word(&operand, width, value);
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(width));
    param.op_attr_mask |= reply != nullptr ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param.reply_buffer = reply;
    void *result = ucp_atomic_op_nbx(ep, op, &operand, 1, address, rkey, &param);
    explicit_bzero(&operand, sizeof(operand));
    return result;
}

/* Nothing waits between the operations, so the replies also show that they kept their order. */
TEST_P(Atomic, RandomSequenceFollowsTheModel)
{
    run_on_each_memory([](Rank &rank, Window &window) {
        std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
        for (size_t width : {4, 8}) {
            /* The 4-byte word is the upper half of an 8-byte one. */
            const size_t offset = width == 4 ? 12 : 32;
            uint64_t model = 0;
            std::vector<Buffer> replies;
            std::vector<uint64_t> expected;
            std::vector<void *> requests;
            for (int i = 0; i < 3000; i++) {
                auto op = ucp_atomic_op_t(random() % UCP_ATOMIC_OP_LAST);
                uint64_t operand = random() >> (64 - 8 * width);
                uint64_t swap = random();
                if (op == UCP_ATOMIC_OP_CSWAP && random() % 2 == 0) {
                    operand = model;
                }
                void *reply = nullptr;
                if (op == UCP_ATOMIC_OP_SWAP || op == UCP_ATOMIC_OP_CSWAP || random() % 2 == 0) {
                    reply = replies.emplace_back(width).data();
                    write_word(reply, width, swap);
                    expected.push_back(model);
                }
                requests.push_back(start(rank.ep(), op, operand, width, window.remote + offset,
                                         window.rkey, reply));
                EXPECT_TRUE(reply != nullptr || requests.back() == nullptr)
                    << "an atomic that fetches nothing completes at once";
                model = apply(op, model, operand, swap, width);
            }
            rank.wait_all(requests);
            for (size_t i = 0; i < replies.size(); i++) {
                ASSERT_EQ(read_word(replies[i].data(), width), expected[i]) << "reply " << i;
                EXPECT_TRUE(replies[i].guards_intact());
            }
            rank.flush();
            rank.barrier();
            EXPECT_EQ(read_word(window.local + offset, width), model);
            EXPECT_EQ(read_word(window.local + offset - width, width), 0U);
            EXPECT_EQ(read_word(window.local + offset + width, width), 0U);
        }
    });
}

TEST_P(Atomic, OlderBlockingCalls)
{
    run_on_each_memory([](Rank &rank, Window &window) {
        ucp_ep_h ep = rank.ep();
        ucp_rkey_h rkey = window.rkey;
        const uint64_t high = uint64_t{1} << 40;
        uint32_t narrow[5] = {};
        uint64_t wide[5] = {};

        EXPECT_OK(ucp_atomic_add32(ep, UINT32_MAX, window.remote, rkey));
        EXPECT_OK(ucp_atomic_fadd32(ep, 3, window.remote, rkey, &narrow[0]));
        EXPECT_OK(ucp_atomic_swap32(ep, 10, window.remote, rkey, &narrow[1]));
        EXPECT_OK(ucp_atomic_cswap32(ep, 11, 20, window.remote, rkey, &narrow[2]));
        EXPECT_OK(ucp_atomic_cswap32(ep, 10, 30, window.remote, rkey, &narrow[3]));
        EXPECT_EQ(std::vector(narrow, narrow + 5),
                  (std::vector<uint32_t>{UINT32_MAX, 2, 10, 10, 0}));

        EXPECT_OK(ucp_atomic_add64(ep, high, window.remote + 8, rkey));
        EXPECT_OK(ucp_atomic_fadd64(ep, high, window.remote + 8, rkey, &wide[0]));
        EXPECT_OK(ucp_atomic_swap64(ep, high + 1, window.remote + 8, rkey, &wide[1]));
        EXPECT_OK(ucp_atomic_cswap64(ep, 1, 20, window.remote + 8, rkey, &wide[2]));
        EXPECT_OK(ucp_atomic_cswap64(ep, high + 1, high + 2, window.remote + 8, rkey, &wide[3]));
        EXPECT_EQ(std::vector(wide, wide + 5),
                  (std::vector<uint64_t>{high, 2 * high, high + 1, high + 1, 0}));

        rank.barrier();
        EXPECT_EQ(read_word(window.local, 4), 30U);
        EXPECT_EQ(read_word(window.local + 4, 4), 0U);
        EXPECT_EQ(read_word(window.local + 8, 8), high + 2);
    });
}

TEST_P(Atomic, OlderPostAndFetch)
{
    run_on_each_memory([](Rank &rank, Window &window) {
        const ucp_atomic_op_t posts[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,
                                         UCP_ATOMIC_OP_XOR};
        auto done = [](void *, ucs_status_t status) { EXPECT_OK(status); };
        std::mt19937_64 random(1);
        for (size_t width : {4, 8}) {
            uint64_t address = window.remote + 2 * width;
            uint64_t model = 0;
            /* The fetching operations are numbered like those of ucp_atomic_op_t. */
            for (int i = 0; i < 12; i++) {
                uint64_t operand = random() >> (64 - 8 * width);
                EXPECT_OK(ucp_atomic_post(rank.ep(), ucp_atomic_post_op_t(i % 4), operand, width,
                                          address, window.rkey));
                model = apply(posts[i % 4], model, operand, 0, width);

                operand = i < 6 ? random() >> (64 - 8 * width) : model;
                uint64_t result = 0;
                write_word(&result, width, 77);
                EXPECT_OK(
                    rank.wait(ucp_atomic_fetch_nb(rank.ep(), ucp_atomic_fetch_op_t(i % 6), operand,
                                                  &result, width, address, window.rkey, done)));
                EXPECT_EQ(read_word(&result, width), model) << i;
                model = apply(ucp_atomic_op_t(i % 6), model, operand, 77, width);
            }
            rank.barrier();
            EXPECT_EQ(read_word(window.local + 2 * width, width), model);
        }
    });
}

/* Open MPI unlocks a window this way, and returns to the application. */
TEST_P(Atomic, PostLeavesWithoutFurtherProgress)
{
    run_on_each_memory([](Rank &rank, Window &window) {
        /* What is posted before an RDMA link is up waits for progress: see docs/verbs.md. */
        if (rank.job.transport.lane == "rc_verbs") {
            uint64_t word = 0;
            EXPECT_OK(
                rank.wait(ucp_get_nbx(rank.ep(), &word, 8, window.remote, window.rkey, &NO_PARAM)));
            rank.barrier();
        }
        rank.barrier_without_progress();
        for (int i = 0; i < 3 && rank.id == 0; i++) {
            EXPECT_OK(ucp_atomic_post(rank.ep(), UCP_ATOMIC_POST_OP_ADD, 1, 8, window.remote,
                                      window.rkey));
        }
        if (rank.previous == 0) {
            rank.progress_until([&] { return read_word(window.local, 8) == 3; });
        }
        rank.barrier_without_progress();
    });
}

/* Open MPI updates a window and unlocks it, with no fence between. The routes may differ. */
TEST_P(Atomic, OrderHoldsAcrossKindsOfMemory)
{
    run([](Rank &rank) {
        Window heap(rank, Memory::heap, 8), allocated(rank, Memory::allocated, 8);
        const uint64_t rounds = 2000;
        for (uint64_t i = 0; i < rounds; i++) {
            for (Window *window : {&heap, &allocated}) {
                EXPECT_OK(ucp_atomic_post(rank.ep(), UCP_ATOMIC_POST_OP_ADD, 1, 8, window->remote,
                                          window->rkey));
            }
        }
        rank.barrier_without_progress();
        rank.progress_until([&] {
            uint64_t second = __atomic_load_n((uint64_t *)allocated.local, __ATOMIC_ACQUIRE);
            uint64_t first = __atomic_load_n((uint64_t *)heap.local, __ATOMIC_ACQUIRE);
            EXPECT_GE(first, second);
            return second == rounds;
        });
    });
}

/* Rank 0 reaches the word by itself and through UCP, the others directly or by message. */
TEST_P(Atomic, EveryRankDrawsDifferentTickets)
{
    job.ranks = 4;
    run_on_each_memory([](Rank &rank, Window &window) {
        const size_t count = 2000;
        ucp_ep_h ep = rank.create_ep(rank.addresses[0]);
        ucp_rkey_h rkey = nullptr;
        ASSERT_OK(ucp_ep_rkey_unpack(ep, window.packed_keys[0].data(), &rkey));
        std::vector<uint64_t> tickets(count);
        std::vector<void *> requests;
        rank.barrier();
        for (size_t i = 0; i < count; i++) {
            if (rank.id == 0 && i % 2 == 0) {
                tickets[i] = __atomic_fetch_add((uint64_t *)window.local, 1, __ATOMIC_RELAXED);
                ucp_worker_progress(rank.worker);
            } else {
                requests.push_back(
                    start(ep, UCP_ATOMIC_OP_ADD, 1, 8, window.bases[0], rkey, &tickets[i]));
            }
        }
        rank.wait_all(requests);
        std::vector<uint64_t> all;
        for (const std::string &drawn :
             rank.gather(std::string((char *)tickets.data(), 8 * count))) {
            all.resize(all.size() + count);
            memcpy(&all[all.size() - count], drawn.data(), drawn.size());
        }
        std::vector<uint64_t> expected(all.size());
        std::iota(expected.begin(), expected.end(), 0);
        std::sort(all.begin(), all.end());
        EXPECT_TRUE(all == expected);
        ucp_rkey_destroy(rkey);
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
    });
}

TEST_P(Atomic, BadParametersChangeNothing)
{
    run_on_each_memory([](Rank &rank, Window &window) {
        ucp_ep_h ep = rank.ep();
        uint64_t words[2] = {1, 1};
        uint64_t reply = 0;
        auto status_of = [&](int op, size_t width, size_t count, uint64_t offset) {
            ucp_request_param_t param = with_datatype(ucp_dt_make_contig(width));
            return rank.wait(ucp_atomic_op_nbx(ep, ucp_atomic_op_t(op), words, count,
                                               window.remote + offset, window.rkey, &param));
        };
        for (size_t width : {0, 1, 2, 3, 16}) {
            EXPECT_STATUS(status_of(UCP_ATOMIC_OP_ADD, width, 1, 0), UCS_ERR_INVALID_PARAM);
            EXPECT_STATUS(
                ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, width, window.remote, window.rkey),
                UCS_ERR_INVALID_PARAM);
            EXPECT_STATUS(
                rank.wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_FADD, 1, &reply, width,
                                              window.remote, window.rkey, nullptr)),
                UCS_ERR_INVALID_PARAM);
        }
        EXPECT_STATUS(status_of(UCP_ATOMIC_OP_ADD, 8, 2, 0), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(UCP_ATOMIC_OP_ADD, 8, 1, 4), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(UCP_ATOMIC_OP_LAST, 8, 1, 0), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(UCP_ATOMIC_OP_CSWAP, 8, 1, 0), UCS_ERR_INVALID_PARAM);
        EXPECT_NE(status_of(UCP_ATOMIC_OP_ADD, 8, 1, MiB), UCS_OK);
        EXPECT_NE(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_LAST, 1, 8, window.remote, window.rkey),
                  UCS_OK);
        EXPECT_NE(rank.wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_LAST, 1, &reply, 8,
                                                window.remote, window.rkey, nullptr)),
                  UCS_OK);
        rank.flush();
        rank.barrier();
        EXPECT_EQ(std::count(window.local, window.local + 64, 0), 64);
        EXPECT_NE(rank.take_output(), "");
    });
}

} // namespace

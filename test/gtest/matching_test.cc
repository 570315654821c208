/* Holds tag matching against two lists that are searched from the front. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>
#include <list>
#include <random>

using namespace harness;

namespace
{

class Matching : public TransportTest
{
};
INSTANTIATE_OVER(Matching, transports());

constexpr size_t SHORT_ROOM = 64;
constexpr size_t LONG_SIZE = 40 * KiB;

struct Message {
    uint64_t id;
    ucp_tag_t tag;
    Buffer data;
};

struct Receive {
    ucp_tag_t tag = 0;
    ucp_tag_t mask = 0;
    Buffer data;
    Completion completion;
    const Message *expected = nullptr;
};

bool matches(const Message &message, ucp_tag_t tag, ucp_tag_t mask)
{
    return ((message.tag ^ tag) & mask) == 0;
}

/* All ranks draw the same numbers, so each receives just what it sends itself. */
class Game
{
  public:
    Game(Rank &rank, uint64_t seed, size_t mask_count, unsigned tag_bits)
        : rank_(rank), random_(seed)
    {
        while ((unsigned)__builtin_popcountll(used_bits_) < tag_bits) {
            used_bits_ |= ucp_tag_t{1} << below(64);
        }
        masks_ = {ALL_BITS, ALL_BITS << 1, 0};
        while (masks_.size() < mask_count) {
            ucp_tag_t mask = random_();
            masks_.push_back(below(4) == 0 ? mask : mask | random_() | random_());
        }
        masks_.resize(mask_count);

        auto count = [](void *seen, const void *, size_t, void *, size_t,
                        const ucp_am_recv_param_t *) {
            ++*static_cast<int *>(seen);
            return UCS_OK;
        };
        set_am_handler(rank.worker, 0, count, &markers_seen_);
    }

    /* Sends and receives take turns to lead, so that each queue grows deep and empties again. */
    void play_round(int round)
    {
        bool sends_lead = round / 4 % 2 == 0;
        rank_.barrier_without_progress();
        for (size_t count = below(sends_lead ? 300 : 40); count > 0; count--) {
            send();
        }
        wait_for_arrivals();
        for (size_t count = below(sends_lead ? 40 : 400); count > 0; count--) {
            size_t choice = below(10);
            if (choice < 7) {
                post();
            } else if (choice < 9) {
                probe(random_tag(), random_mask(), choice == 8);
            } else if (!posted_.empty()) {
                cancel(std::next(posted_.begin(), (long)below(posted_.size())));
            }
        }
    }

    void finish()
    {
        while (!posted_.empty()) {
            cancel(posted_.begin());
        }
        while (!unexpected_.empty()) {
            probe(0, 0, true);
        }
        probe(0, 0, false);
        for (Receive &receive : receives_) {
            check(receive);
        }
        rank_.wait_all(sends_);
        EXPECT_GT(messages_.size(), 500U);
    }

  private:
    size_t below(size_t limit)
    {
        return random_() % limit;
    }

    ucp_tag_t random_tag()
    {
        return random_() & used_bits_;
    }

    /* The mask of zero would empty the queues, so it is drawn rarely. */
    ucp_tag_t random_mask()
    {
        ucp_tag_t mask = masks_[below(masks_.size())];
        return mask == 0 && below(8) != 0 ? ALL_BITS : mask;
    }

    void send()
    {
        size_t size = below(40) == 0 ? LONG_SIZE : below(SHORT_ROOM);
        uint64_t id = messages_.size();
        messages_.push_back({id, random_tag(), Buffer::patterned(size, id)});
        const Message &message = messages_.back();
        auto *call = below(8) == 0 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx;
        sends_.push_back(call(rank_.ep(), message.data.data(), size, message.tag, &NO_PARAM));

        auto match = std::find_if(posted_.begin(), posted_.end(), [&](const Receive *receive) {
            return matches(message, receive->tag, receive->mask);
        });
        if (match == posted_.end()) {
            unexpected_.push_back(&message);
        } else {
            (*match)->expected = &message;
            posted_.erase(match);
        }
    }

    /* The marker follows the messages on the same lane, and takes no part in matching. */
    void wait_for_arrivals()
    {
        sends_.push_back(ucp_am_send_nbx(rank_.ep(), 0, nullptr, 0, nullptr, 0, &NO_PARAM));
        markers_sent_++;
        rank_.progress_until([&] { return markers_seen_ == markers_sent_; });
        rank_.barrier();
    }

    const Message *find_unexpected(ucp_tag_t tag, ucp_tag_t mask, bool remove)
    {
        auto match = std::find_if(unexpected_.begin(), unexpected_.end(),
                                  [&](const Message *each) { return matches(*each, tag, mask); });
        if (match == unexpected_.end()) {
            return nullptr;
        }
        const Message *message = *match;
        if (remove) {
            unexpected_.erase(match);
        }
        return message;
    }

    void post()
    {
        Receive &receive = receives_.emplace_back();
        receive.mask = random_mask();
        receive.tag = random_tag();
        receive.tag |= random_() & ~receive.mask;
        receive.data = Buffer(below(8) == 0 ? LONG_SIZE : SHORT_ROOM);
        receive.expected = find_unexpected(receive.tag, receive.mask, true);
        if (receive.expected == nullptr) {
            posted_.push_back(&receive);
        }
        ucp_request_param_t param = receive.completion.for_tag_receive();
        receive.completion.posted(ucp_tag_recv_nbx(rank_.worker, receive.data.data(),
                                                   receive.data.size(), receive.tag, receive.mask,
                                                   &param));
    }

    void probe(ucp_tag_t tag, ucp_tag_t mask, bool remove)
    {
        const Message *expected = find_unexpected(tag, mask, remove);
        ucp_tag_recv_info_t info = {};
        ucp_tag_message_h handle = ucp_tag_probe_nb(rank_.worker, tag, mask, remove, &info);
        ASSERT_EQ(handle != nullptr, expected != nullptr) << std::hex << tag << " mask " << mask;
        if (expected == nullptr) {
            return;
        }
        ASSERT_EQ(info.sender_tag, expected->tag);
        ASSERT_EQ(info.length, expected->data.size());
        if (remove) {
            Receive &receive = receives_.emplace_back();
            receive.data = Buffer(info.length);
            receive.expected = expected;
            ucp_request_param_t param =
                receive.completion.for_tag_receive(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            receive.completion.posted(ucp_tag_msg_recv_nbx(rank_.worker, receive.data.data(),
                                                           info.length, handle, &param));
        }
    }

    void cancel(std::list<Receive *>::iterator which)
    {
        Completion &completion = (*which)->completion;
        ASSERT_STREQ(ucs_status_string(completion.status), ucs_status_string(UCS_INPROGRESS));
        ucp_request_cancel(rank_.worker, completion.request);
        ASSERT_EQ(completion.calls, 1);
        posted_.erase(which);
    }

    void check(Receive &receive)
    {
        ucs_status_t status = receive.completion.wait(rank_);
        const Message *message = receive.expected;
        if (message == nullptr) {
            EXPECT_STATUS(status, UCS_ERR_CANCELED);
            return;
        }
        EXPECT_EQ(receive.completion.info.sender_tag, message->tag);
        if (message->data.size() > receive.data.size()) {
            EXPECT_STATUS(status, UCS_ERR_MESSAGE_TRUNCATED);
        } else {
            EXPECT_OK(status);
            EXPECT_TRUE(receive.data.holds(message->id, message->data.size()));
        }
    }

    Rank &rank_;
    std::mt19937_64 random_;
    ucp_tag_t used_bits_ = 0;
    std::vector<ucp_tag_t> masks_;
    std::deque<Message> messages_;
    std::deque<Receive> receives_;
    std::vector<void *> sends_;
    std::list<const Message *> unexpected_;
    std::list<Receive *> posted_;
    int markers_sent_ = 0;
    int markers_seen_ = 0;
};

/* --gtest_random_seed=N plays other games. */
Body game(size_t mask_count, unsigned tag_bits)
{
    return [=](Rank &rank) {
        uint64_t seed = GTEST_FLAG_GET(random_seed) + 1000 * mask_count + tag_bits;
        SCOPED_TRACE("seed " + std::to_string(seed));
        Game game(rank, seed, mask_count, tag_bits);
        for (int round = 0; round < 20; round++) {
            game.play_round(round);
        }
        game.finish();
    };
}

TEST_P(Matching, OneMaskAndFewTags)
{
    run(game(1, 3));
}

TEST_P(Matching, FewMasksAndManyTags)
{
    job.settings["UCX_RNDV_THRESH"] = "48";
    run(game(4, 10));
}

TEST_P(Matching, DozensOfMasks)
{
    run(game(40, 7));
}

TEST_P(Matching, ANewMaskAlmostEveryTime)
{
    job.settings["UCX_RNDV_THRESH"] = "inf";
    run(game(5000, 12));
}

} // namespace

/* Tagged messages: every size, order, probe, cancel, truncation and synchronous sends. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>

using namespace harness;

namespace
{

class TagSizes : public TransportTest
{
};
INSTANTIATE_OVER(TagSizes, transports_and_thresholds());

class Tag : public TransportTest
{
};
INSTANTIATE_OVER(Tag, transports());

/* Messages whose tag and pattern are their index. Receive buffers have room to spare. */
struct Batch {
    std::vector<size_t> sizes;
    std::vector<Buffer> out, in;
    std::deque<Completion> sends, receives;

    explicit Batch(std::vector<size_t> list) : sizes(std::move(list))
    {
    }

    void send(Rank &rank, decltype(ucp_tag_send_nbx) *call = ucp_tag_send_nbx)
    {
        for (size_t i = 0; i < sizes.size(); i++) {
            out.push_back(Buffer::patterned(sizes[i], i));
            ucp_request_param_t param = sends.emplace_back().for_send();
            sends[i].posted(call(rank.ep(), out[i].data(), sizes[i], i, &param));
        }
    }

    void receive(Rank &rank, ucp_tag_t mask)
    {
        for (size_t i = 0; i < sizes.size(); i++) {
            in.emplace_back(sizes[i] + i % 2 * 5);
            ucp_request_param_t param = receives.emplace_back().for_tag_receive();
            receives[i].posted(
                ucp_tag_recv_nbx(rank.worker, in[i].data(), in[i].size(), i, mask, &param));
        }
    }

    void finish(Rank &rank)
    {
        for (size_t i = 0; i < sizes.size(); i++) {
            SCOPED_TRACE("size " + std::to_string(sizes[i]));
            EXPECT_OK(receives[i].wait(rank));
            EXPECT_EQ(receives[i].info.sender_tag, i);
            EXPECT_EQ(receives[i].info.length, sizes[i]);
            EXPECT_TRUE(in[i].holds(i, sizes[i]));
        }
        for (size_t i = 0; i < sizes.size(); i++) {
            EXPECT_OK(sends[i].wait(rank));
            EXPECT_TRUE(out[i].holds(i));
        }
    }
};

TEST_P(TagSizes, ReceivePostedFirst)
{
    run([](Rank &rank) {
        Batch batch(threshold_sizes());
        batch.receive(rank, ALL_BITS);
        rank.barrier();
        batch.send(rank);
        batch.finish(rank);
    });
}

} // namespace

/* Streams: bytes in order between two paired endpoints, whatever the pieces. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>
#include <numeric>

using namespace harness;

namespace
{

class StreamSizes : public TransportTest
{
};
INSTANTIATE_OVER(StreamSizes, transports_and_thresholds());

class Stream : public TransportTest
{
};
INSTANTIATE_OVER(Stream, transports());

constexpr uint64_t SEED = 11;

/* One pattern, sent in pieces of the given sizes. */
struct Source {
    Buffer data;
    std::vector<void *> requests;

    Source(ucp_ep_h ep, const std::vector<size_t> &sizes, uint64_t seed = SEED)
        : data(Buffer::patterned(std::accumulate(sizes.begin(), sizes.end(), size_t{0}), seed))
    {
        uint8_t *next = data.data();
        for (size_t size : sizes) {
            requests.push_back(ucp_stream_send_nbx(ep, next, size, &NO_PARAM));
            next += size;
        }
    }
};

void post(Completion &completion, ucp_ep_h ep, void *buffer, size_t count, uint32_t flags,
          size_t element_size = 1)
{
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(element_size),
                                              with_flags(flags, completion.for_data_receive()));
    completion.posted(ucp_stream_recv_nbx(ep, buffer, count, &completion.info.length, &param));
}

void expect_bytes(Rank &rank, ucp_ep_h ep, size_t size, uint64_t seed, Where where = {})
{
    Buffer in(size);
    Completion receive;
    post(receive, ep, in.data(), size, UCP_STREAM_RECV_FLAG_WAITALL);
    EXPECT_OK(receive.wait(rank, where));
    EXPECT_TRUE(in.holds(seed));
}

TEST_P(StreamSizes, WaitAllFillsEachBufferAcrossOtherBoundaries)
{
    run([](Rank &rank) {
        for (bool posted_first : {true, false}) {
            std::vector<size_t> sizes = threshold_sizes(512 * KiB);
            std::vector<size_t> rooms(sizes.rbegin(), sizes.rend() - 1);
            std::vector<Buffer> in;
            std::vector<Completion> receives(rooms.size());
            auto post_all = [&] {
                for (size_t i = 0; i < rooms.size(); i++) {
                    post(receives[i], rank.ep(), in.emplace_back(rooms[i]).data(), rooms[i],
                         UCP_STREAM_RECV_FLAG_WAITALL);
                }
            };
            if (posted_first) {
                post_all();
            }
            rank.barrier();
            Source source(rank.ep(), sizes);
            if (!posted_first) {
                rank.settle();
                post_all();
            }
            for (size_t i = 0, offset = 0; i < rooms.size(); offset += rooms[i++]) {
                EXPECT_OK(receives[i].wait(rank));
                EXPECT_EQ(receives[i].info.length, rooms[i]);
                EXPECT_TRUE(has_pattern(in[i].data(), rooms[i], SEED, offset));
                EXPECT_TRUE(in[i].guards_intact());
            }
            rank.wait_all(source.requests);
        }
    });
}

TEST_P(StreamSizes, PlainReceivesTakeWholeElementsOfWhatHasCome)
{
    run([](Rank &rank) {
        for (size_t element : {1, 12}) {
            Source source(rank.ep(), {5, 0, 1, 20, 3001, 100 * KiB + 1, 7, 300 * KiB + 1, 8});
            ASSERT_EQ(source.data.size() % element, 0U);
            Buffer in(source.data.size());
            size_t offset = 0;
            for (size_t i = 0; offset < in.size(); i++) {
                size_t count = std::min<size_t>(i % 2 ? 3 : 50000, (in.size() - offset) / element);
                Completion receive;
                post(receive, rank.ep(), in.data() + offset, count, 0, element);
                ASSERT_OK(receive.wait(rank));
                size_t length = receive.info.length;
                ASSERT_TRUE(length > 0 && length <= count * element && length % element == 0)
                    << length;
                offset += length;
            }
            EXPECT_TRUE(in.holds(SEED));
            rank.wait_all(source.requests);
        }
    });
}

TEST_P(StreamSizes, DataPointersStayValidUntilReleased)
{
    run([](Rank &rank) {
        size_t length = 0;
        EXPECT_EQ(ucp_stream_recv_data_nb(rank.ep(), &length), nullptr);
        rank.barrier();
        Source source(rank.ep(), protocol_sizes());

        /* A copying receive takes the start, so the first pointer is into the middle of a piece. */
        expect_bytes(rank, rank.ep(), 11, SEED);
        std::vector<ucp_dt_iov_t> pieces;
        size_t total = 11;
        rank.progress_until([&] {
            void *data = nullptr;
            while (UCS_PTR_IS_PTR(data = ucp_stream_recv_data_nb(rank.ep(), &length))) {
                pieces.push_back({data, length});
                total += length;
            }
            return total >= source.data.size() || data != nullptr;
        });
        EXPECT_EQ(total, source.data.size());
        rank.expect_traffic();
        size_t offset = 11;
        for (const ucp_dt_iov_t &piece : pieces) {
            EXPECT_GT(piece.length, 0U);
            EXPECT_TRUE(has_pattern(piece.buffer, piece.length, SEED, offset));
            offset += piece.length;
            ucp_stream_data_release(rank.ep(), piece.buffer);
        }
        rank.wait_all(source.requests);
    });
}

TEST_P(Stream, PlainReceiveDoesNotWaitForAFullBuffer)
{
    run([](Rank &rank) {
        Buffer in(1000);
        Completion receive;
        post(receive, rank.ep(), in.data(), in.size(), 0);
        size_t length = 0;
        EXPECT_STATUS(ucp_stream_recv_request_test(receive.request, &length), UCS_INPROGRESS);
        rank.barrier();
        Source source(rank.ep(), {10});
        rank.progress_until([&] { return receive.calls > 0; });
        EXPECT_OK(ucp_stream_recv_request_test(receive.request, &length));
        EXPECT_EQ(length, 10U);
        EXPECT_OK(receive.wait(rank));
        EXPECT_TRUE(in.holds(SEED, 10));
        rank.wait_all(source.requests);
    });
}

/* Endpoints between two workers pair up in the order of their creation. */
TEST_P(Stream, PollNamesTheEndpointsThatHaveData)
{
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_USER_DATA;
    job.ep_params.user_data = &job;
    run([](Rank &rank) {
        std::vector<ucp_ep_h> eps = {rank.ep()};
        for (int i = 0; i < 3; i++) {
            eps.push_back(rank.create_ep(rank.addresses[rank.next]));
        }
        ucp_stream_poll_ep_t ready[4];
        EXPECT_EQ(ucp_stream_worker_poll(rank.worker, ready, 4, 0), 0);
        rank.barrier();

        Source second(eps[1], {60, 40}, 1), fourth(eps[3], {100}, 3);
        std::vector<ucp_ep_h> found;
        rank.progress_until([&] {
            ssize_t count = ucp_stream_worker_poll(rank.worker, ready, 1, 0);
            EXPECT_TRUE(count == 0 || count == 1) << count;
            if (count == 1) {
                EXPECT_EQ(ready[0].user_data, &rank.job);
                found.push_back(ready[0].ep);
                expect_bytes(rank, ready[0].ep, 100, ready[0].ep == eps[1] ? 1 : 3);
            }
            return found.size() == 2;
        });
        EXPECT_TRUE(found == std::vector({eps[1], eps[3]}) ||
                    found == std::vector({eps[3], eps[1]}));
        EXPECT_EQ(ucp_stream_worker_poll(rank.worker, ready, 4, 0), 0);
        rank.wait_all(second.requests);
        rank.wait_all(fourth.requests);
    });
}

TEST_P(Stream, DataWaitsForAnEndpointCreatedLater)
{
    job.start = Start::worker;
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_FLAGS;
    job.ep_params.flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
    run([](Rank &rank) {
        rank.exchange_addresses();
        bool late = rank.id == rank.job.ranks - 1;
        ucp_ep_h early_ep = rank.id == 0 ? rank.create_ep(rank.addresses[rank.next]) : nullptr;
        std::deque<Source> sources;
        if (rank.id == 0) {
            sources.emplace_back(early_ep, protocol_sizes(), 1);
        }
        rank.settle();
        if (late) {
            ucp_ep_h late_ep = rank.create_ep(rank.addresses[0]);
            std::vector<size_t> sizes = protocol_sizes();
            expect_bytes(rank, late_ep, std::accumulate(sizes.begin(), sizes.end(), size_t{0}), 1);
            sources.emplace_back(late_ep, std::vector<size_t>{500}, 2);
        }
        if (rank.id == 0) {
            expect_bytes(rank, early_ep, 500, 2);
        }
        for (Source &source : sources) {
            rank.wait_all(source.requests);
        }
    });
}

TEST_P(Stream, ClosingEndsPendingReceives)
{
    run([](Rank &rank) {
        Buffer in(100);
        Completion partly_filled, empty;
        post(partly_filled, rank.ep(), in.data(), 50, UCP_STREAM_RECV_FLAG_WAITALL);
        post(empty, rank.ep(), in.data() + 50, 50, 0);
        Source source(rank.ep(), {10});
        rank.wait_all(source.requests);
        rank.settle();
        rank.close_endpoints();
        EXPECT_TRUE(UCS_STATUS_IS_ERR(partly_filled.wait(rank)));
        EXPECT_TRUE(UCS_STATUS_IS_ERR(empty.wait(rank)));
    });
}

TEST_P(Stream, CloseDeliversWhatAFullReceiverHadPaused)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "64k";
    run([](Rank &rank) {
        ucp_ep_h writing = rank.ep();
        ucp_ep_h reading = rank.ep();
        if (rank.job.ranks == 1) {
            ucp_ep_params_t params = {};
            params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS;
            params.address = (const ucp_address_t *)rank.addresses[0].data();
            params.flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
            ASSERT_OK(ucp_ep_create(rank.worker, &params, &writing));
            ASSERT_OK(ucp_ep_create(rank.worker, &params, &reading));
        } else if (rank.id == 0) {
            rank.eps[1] = nullptr;
        }
        const size_t size = 16 * MiB;
        Source source(writing, rank.id == 0 ? std::vector<size_t>{size} : std::vector<size_t>{});
        rank.settle();
        if (rank.id == 0) {
            source.requests.push_back(ucp_ep_close_nbx(writing, &NO_PARAM));
        }
        rank.settle();
        if (rank.previous == 0) {
            expect_bytes(rank, reading, size, SEED);
        }
        rank.wait_all(source.requests);
        rank.take_output();
    });
}

TEST_P(Stream, OlderCalls)
{
    run([](Rank &rank) {
        static size_t reported = 0;
        const ucp_datatype_t words = ucp_dt_make_contig(4);
        for (size_t count : {size_t{1}, 100 * KiB}) {
            Buffer out = Buffer::patterned(4 * count, SEED), in(4 * count);
            size_t length = 0;
            auto received = [](void *, ucs_status_t, size_t bytes) { reported = bytes; };
            void *receive = ucp_stream_recv_nb(rank.ep(), in.data(), count, words, received,
                                               &length, UCP_STREAM_RECV_FLAG_WAITALL);
            rank.barrier();
            auto sent = [](void *, ucs_status_t status) { EXPECT_OK(status); };
            EXPECT_OK(rank.wait(ucp_stream_send_nb(rank.ep(), out.data(), count, words, sent, 0)));
            EXPECT_OK(rank.wait(receive));
            EXPECT_EQ(reported, in.size());
            EXPECT_TRUE(in.holds(SEED));
        }
    });
}

} // namespace

/* Active messages, by the old calls and the new. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>

using namespace harness;

namespace
{

class AmSizes : public TransportTest
{
};
INSTANTIATE_OVER(AmSizes, transports_and_thresholds());

class Am : public TransportTest
{
};
INSTANTIATE_OVER(Am, transports());

struct Arrival {
    std::string header;
    size_t length = 0;
    uint64_t attributes = 0;
    ucp_ep_h reply_ep = nullptr;
    void *kept = nullptr;
    Buffer data;
    Completion fetch;

    bool is_rendezvous() const
    {
        return (attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    }

    void start_fetch(ucp_worker_h worker, void *descriptor)
    {
        ucp_request_param_t param = fetch.for_data_receive();
        fetch.posted(ucp_am_recv_data_nbx(worker, descriptor, data.data(), data.size(), &param));
        if (is_rendezvous()) {
            EXPECT_NE(fetch.request, nullptr) << "MPICH needs a request for rendezvous data";
        }
    }
};

/* Records what a worker's handlers are given. */
struct Inbox {
    enum class Action {
        take,
        keep,
        drop
    };

    Rank &rank;
    Action action = Action::take;
    ucs_status_t rendezvous_result = UCS_OK;
    std::deque<Arrival> arrivals;

    explicit Inbox(Rank &rank, uint32_t flags = UCP_AM_FLAG_WHOLE_MSG, unsigned id = 1) : rank(rank)
    {
        set_am_handler(rank.worker, id, handle, this, flags);
        rank.barrier_without_progress();
    }

    static ucs_status_t handle(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
    {
        auto *self = static_cast<Inbox *>(arg);
        Arrival &arrival = self->arrivals.emplace_back();
        if (header_length > 0) {
            arrival.header.assign(static_cast<const char *>(header), header_length);
        }
        arrival.length = length;
        arrival.attributes = param->recv_attr;
        arrival.data = Buffer(length);
        if ((param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0) {
            arrival.reply_ep = param->reply_ep;
        }
        bool persistent = (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA) != 0;
        EXPECT_FALSE(persistent && arrival.is_rendezvous());

        if (self->action == Action::keep && (persistent || arrival.is_rendezvous())) {
            arrival.kept = data;
            return UCS_INPROGRESS;
        }
        if (!arrival.is_rendezvous()) {
            std::copy_n(static_cast<uint8_t *>(data), length, arrival.data.data());
            return UCS_OK;
        }
        if (self->action == Action::take) {
            arrival.start_fetch(self->rank.worker, data);
        }
        return self->rendezvous_result;
    }

    static ucs_status_t handle_old(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                   unsigned flags)
    {
        ucp_am_recv_param_t param = {UCP_AM_RECV_ATTR_FIELD_REPLY_EP, reply_ep};
        if ((flags & UCP_CB_PARAM_FLAG_DATA) != 0) {
            param.recv_attr |= UCP_AM_RECV_ATTR_FLAG_DATA;
        }
        return handle(arg, nullptr, 0, data, length, &param);
    }

    Arrival &wait(size_t index, Where where = {})
    {
        rank.progress_until([&] { return arrivals.size() > index; }, where);
        return arrivals[index];
    }

    /* Message `index` has the pattern of that seed. */
    void expect(size_t index, size_t length, Where where = {})
    {
        SCOPED_TRACE("message " + std::to_string(index) + " of size " + std::to_string(length));
        Arrival &arrival = wait(index, where);
        ASSERT_EQ(arrival.length, length);
        if (arrival.is_rendezvous() || arrival.fetch.request != nullptr) {
            EXPECT_OK(arrival.fetch.wait(rank, where));
            EXPECT_EQ(arrival.fetch.info.length, length);
        }
        EXPECT_TRUE(arrival.data.holds(index));
    }
};

/* Sends messages whose pattern is their index. */
struct Outbox {
    Rank &rank;
    std::deque<std::string> headers = {};
    std::vector<Buffer> buffers = {};
    std::vector<void *> requests = {};

    void send(size_t size, uint32_t flags = 0, const std::string &header = "", unsigned id = 1)
    {
        const Buffer &buffer = buffers.emplace_back(Buffer::patterned(size, buffers.size()));
        const std::string &kept = headers.emplace_back(header);
        ucp_request_param_t param = with_flags(flags);
        requests.push_back(ucp_am_send_nbx(rank.ep(), id, kept.empty() ? nullptr : kept.data(),
                                           kept.size(), buffer.data(), size, &param));
    }

    void send_old(size_t size, unsigned flags = 0)
    {
        const Buffer &buffer = buffers.emplace_back(Buffer::patterned(size, buffers.size()));
        headers.emplace_back();
        auto done = [](void *, ucs_status_t status) { EXPECT_OK(status); };
        requests.push_back(
            ucp_am_send_nb(rank.ep(), 0, buffer.data(), size, ucp_dt_make_contig(1), done, flags));
    }

    /* The previous rank sent the same. */
    void expect_in(Inbox &inbox, Where where = {})
    {
        for (size_t i = 0; i < buffers.size(); i++) {
            inbox.expect(i, buffers[i].size(), where);
            EXPECT_EQ(inbox.arrivals[i].header, headers[i]);
        }
        rank.wait_all(requests, where);
        EXPECT_EQ(inbox.arrivals.size(), buffers.size());
    }
};

std::string header_of(size_t length)
{
    std::string header(length, '\0');
    fill_pattern(header.data(), length, length);
    return header;
}

size_t max_header(const Rank &rank)
{
    ucp_worker_attr_t attr = {};
    attr.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER;
    EXPECT_OK(ucp_worker_query(rank.worker, &attr));
    return attr.max_am_header;
}

/* Like MPICH 5, this asks for no whole messages, relies on them, and returns UCS_OK. */
TEST_P(AmSizes, ArriveWholeAndInOrder)
{
    run([](Rank &rank) {
        Inbox inbox(rank, 0);
        Outbox outbox = {rank};
        std::vector<size_t> sizes = threshold_sizes(MiB);
        for (size_t i = 0; i < sizes.size(); i++) {
            outbox.send(sizes[i % 2 == 0 ? i : sizes.size() / 2 * 2 - i], 0, header_of(i % 3 * 12));
        }
        outbox.expect_in(inbox);
    });
}

TEST_P(AmSizes, OldAndNewCallsShareOneOrder)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        inbox.rendezvous_result = UCS_INPROGRESS;
        ASSERT_OK(ucp_worker_set_am_handler(rank.worker, 0, Inbox::handle_old, &inbox,
                                            UCP_AM_FLAG_WHOLE_MSG));
        set_am_handler(rank.worker, UINT16_MAX, Inbox::handle, &inbox);
        rank.barrier_without_progress();
        Outbox outbox = {rank};
        for (size_t size : protocol_sizes()) {
            outbox.send_old(size);
            outbox.send(8, 0, "one");
            outbox.send(size, 0, "last", UINT16_MAX);
        }
        outbox.expect_in(inbox);
    });
}

TEST_P(AmSizes, FlagsForceEagerOrRendezvous)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        Outbox outbox = {rank};
        for (size_t size : protocol_sizes()) {
            outbox.send(size + 1, UCP_AM_SEND_FLAG_EAGER);
            outbox.send(size + 1, UCP_AM_SEND_FLAG_RNDV);
        }
        outbox.expect_in(inbox);
        for (size_t i = 0; i < inbox.arrivals.size(); i++) {
            EXPECT_EQ(inbox.arrivals[i].is_rendezvous(), i % 2 == 1) << i;
        }
    });
}

TEST_P(AmSizes, ThresholdDecidesTheProtocol)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        Outbox outbox = {rank};
        for (size_t size : {size_t{100}, 7 * KiB, 9 * KiB, 4 * MiB}) {
            outbox.send(size);
        }
        outbox.expect_in(inbox);
        std::string found;
        for (const Arrival &arrival : inbox.arrivals) {
            found += arrival.is_rendezvous() ? 'r' : 'e';
        }
        const Settings expected = {{"1", "rrrr"}, {"8k", "eerr"}, {"inf", "eeee"}};
        const char *threshold = getenv("UCX_RNDV_THRESH");
        if (threshold != nullptr) {
            EXPECT_EQ(found, expected.at(threshold));
        } else {
            EXPECT_EQ(std::string() + found.front() + found.back(), "er");
        }
    });
}

TEST_P(Am, HeadersUpToTheReportedLimit)
{
    run([](Rank &rank) {
        size_t limit = max_header(rank);
        EXPECT_GE(limit, 8000U);
        Inbox inbox(rank);
        Outbox outbox = {rank};
        for (size_t length : {size_t{1}, size_t{47}, size_t{1001}, limit - 1, limit}) {
            for (size_t size : {size_t{0}, size_t{9}, 9 * KiB, 100 * KiB}) {
                outbox.send(size, UCP_AM_SEND_FLAG_EAGER, header_of(length));
                outbox.send(size + 1, UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY,
                            header_of(length));
            }
        }
        outbox.expect_in(inbox);

        std::string too_long(limit + 1, 'x');
        EXPECT_STATUS(rank.wait(ucp_am_send_nbx(rank.ep(), 1, too_long.data(), too_long.size(),
                                                nullptr, 0, &NO_PARAM)),
                      UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), std::to_string(limit)));
    });
}

TEST_P(Am, CopiedHeaderMayChangeWhileTheSendIsQueued)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        Outbox outbox = {rank};
        std::vector<std::string> overwritten;
        outbox.send(8 * MiB, UCP_AM_SEND_FLAG_EAGER);
        for (size_t size : protocol_sizes()) {
            outbox.send(size, UCP_AM_SEND_FLAG_COPY_HEADER, header_of(300));
            overwritten.push_back(std::move(outbox.headers.back()));
            std::fill_n(overwritten.back().data(), 300, 'x');
            outbox.headers.back() = header_of(300);
        }
        rank.barrier_without_progress();
        outbox.expect_in(inbox);
    });
}

TEST_P(AmSizes, KeptDataOutlivesLaterMessages)
{
    run([](Rank &rank) {
        Inbox inbox(rank, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
        inbox.action = Inbox::Action::keep;
        Outbox outbox = {rank};
        for (int round = 0; round < 2; round++) {
            for (size_t size : protocol_sizes()) {
                outbox.send(size, 0, header_of(5));
            }
        }
        size_t count = outbox.buffers.size();
        inbox.wait(count - 1);
        rank.expect_traffic();

        for (size_t i = count; i-- > 0;) {
            Arrival &arrival = inbox.arrivals[i];
            ASSERT_NE(arrival.kept, nullptr) << i;
            if (arrival.is_rendezvous() || i >= count / 2) {
                arrival.start_fetch(rank.worker, arrival.kept);
            } else {
                std::copy_n((uint8_t *)arrival.kept, arrival.length, arrival.data.data());
                ucp_am_data_release(rank.worker, arrival.kept);
            }
        }
        outbox.expect_in(inbox);
    });
}

TEST_P(Am, KeptDataMayBeReceivedInsideTheHandler)
{
    run([](Rank &rank) {
        static ucs_status_t result = UCS_OK;
        Inbox inbox(rank);
        auto fetch_now = [](void *arg, const void *, size_t, void *data, size_t length,
                            const ucp_am_recv_param_t *) {
            auto *self = static_cast<Inbox *>(arg);
            Arrival &arrival = self->arrivals.emplace_back();
            arrival.length = length;
            arrival.data = Buffer(length);
            arrival.start_fetch(self->rank.worker, data);
            result = result == UCS_OK ? UCS_INPROGRESS : UCS_OK;
            return result;
        };
        set_am_handler(rank.worker, 1, fetch_now, &inbox,
                       UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
        rank.barrier_without_progress();
        Outbox outbox = {rank};
        for (size_t size : protocol_sizes()) {
            outbox.send(size, UCP_AM_SEND_FLAG_EAGER);
            outbox.send(size, UCP_AM_SEND_FLAG_EAGER);
        }
        outbox.expect_in(inbox);
    });
}

TEST_P(Am, OldHandlerKeepsDataAndReplies)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        inbox.action = Inbox::Action::keep;
        ASSERT_OK(ucp_worker_set_am_handler(rank.worker, 0, Inbox::handle_old, &inbox,
                                            UCP_AM_FLAG_WHOLE_MSG));
        rank.barrier_without_progress();
        Outbox outbox = {rank};
        for (size_t size : protocol_sizes()) {
            outbox.send_old(size, size > 300 ? UCP_AM_SEND_REPLY : 0);
        }
        inbox.wait(outbox.buffers.size() - 1);
        for (Arrival &arrival : inbox.arrivals) {
            EXPECT_EQ(arrival.reply_ep != nullptr, arrival.length > 300);
            if (arrival.kept != nullptr) {
                std::copy_n((uint8_t *)arrival.kept, arrival.length, arrival.data.data());
                ucp_am_data_release(rank.worker, arrival.kept);
            }
        }
        outbox.expect_in(inbox);
        rank.expect_traffic(inbox.arrivals.back().reply_ep);
    });
}

TEST_P(Am, UnreceivedRendezvousDataEndsTheSend)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        Outbox outbox = {rank};
        size_t index = 0;
        auto send_one = [&](Inbox::Action action, ucs_status_t result) {
            inbox.action = action;
            inbox.rendezvous_result = result;
            rank.barrier();
            outbox.send(100 * KiB, UCP_AM_SEND_FLAG_RNDV);
            return inbox.wait(index++).kept;
        };
        send_one(Inbox::Action::drop, UCS_OK);
        EXPECT_OK(rank.wait(outbox.requests.back()));

        send_one(Inbox::Action::drop, UCS_ERR_REJECTED);
        EXPECT_STATUS(rank.wait(outbox.requests.back()), UCS_ERR_REJECTED);

        ucp_am_data_release(rank.worker, send_one(Inbox::Action::keep, UCS_OK));
        EXPECT_OK(rank.wait(outbox.requests.back()));
    });
}

TEST_P(Am, TooSmallABufferFailsOnlyTheReceive)
{
    run([](Rank &rank) {
        Inbox inbox(rank, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
        inbox.action = Inbox::Action::keep;
        Outbox outbox = {rank};
        outbox.send(100, UCP_AM_SEND_FLAG_EAGER);
        outbox.send(100 * KiB, UCP_AM_SEND_FLAG_RNDV);
        for (size_t i = 0; i < 2; i++) {
            Arrival &arrival = inbox.wait(i);
            Buffer small(arrival.length - 1);
            EXPECT_STATUS(rank.wait(ucp_am_recv_data_nbx(rank.worker, arrival.kept, small.data(),
                                                         small.size(), &NO_PARAM)),
                          UCS_ERR_MESSAGE_TRUNCATED);
            EXPECT_TRUE(small.guards_intact());
        }
        rank.wait_all(outbox.requests);
    });
}

TEST_P(Am, ReplyEndpointLeadsBackToTheSender)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        Outbox outbox = {rank};
        outbox.send(8);
        outbox.send(8, UCP_AM_SEND_FLAG_REPLY);
        outbox.send(MiB, UCP_AM_SEND_FLAG_REPLY);
        outbox.expect_in(inbox);
        EXPECT_EQ(inbox.arrivals[0].reply_ep, nullptr);
        ASSERT_NE(inbox.arrivals[1].reply_ep, nullptr);
        EXPECT_EQ(inbox.arrivals[1].reply_ep, inbox.arrivals[2].reply_ep);
        rank.expect_traffic(inbox.arrivals[1].reply_ep);
    });
}

TEST_P(Am, HandlerAnswersAPeerItNeverConnectedTo)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        static uint64_t answer = 0;
        auto ask = [](void *, const void *header, size_t length, void *, size_t,
                      const ucp_am_recv_param_t *param) {
            ucp_request_param_t copy = with_flags(UCP_AM_SEND_FLAG_COPY_HEADER);
            void *request = ucp_am_send_nbx(param->reply_ep, 3, header, length, nullptr, 0, &copy);
            EXPECT_FALSE(UCS_PTR_IS_ERR(request));
            if (UCS_PTR_IS_PTR(request)) {
                ucp_request_free(request);
            }
            return UCS_OK;
        };
        auto note = [](void *, const void *header, size_t length, void *, size_t,
                       const ucp_am_recv_param_t *) {
            memcpy(&answer, header, length);
            return UCS_OK;
        };
        set_am_handler(rank.worker, 2, ask, nullptr);
        set_am_handler(rank.worker, 3, note, nullptr);
        rank.exchange_addresses();
        if (rank.id == 0) {
            rank.eps[rank.next] = rank.create_ep(rank.addresses[rank.next]);
            ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_REPLY);
            uint64_t question = 42;
            EXPECT_OK(rank.wait(ucp_am_send_nbx(rank.ep(), 2, &question, 8, nullptr, 0, &param)));
            rank.progress_until([] { return answer != 0; });
            EXPECT_EQ(answer, question);
        }
    });
}

TEST_P(Am, DataHasTheRequestedAlignment)
{
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    job.worker_params.am_alignment = 256;
    run([](Rank &rank) {
        Inbox inbox(rank);
        auto check = [](void *arg, const void *header, size_t header_length, void *data,
                        size_t length, const ucp_am_recv_param_t *param) {
            EXPECT_EQ((uintptr_t)data % 256, 0U) << length;
            return Inbox::handle(arg, header, header_length, data, length, param);
        };
        set_am_handler(rank.worker, 1, check, &inbox);
        set_am_handler(rank.worker, 2, check, &inbox, UCP_AM_FLAG_PERSISTENT_DATA);
        rank.barrier_without_progress();
        Outbox outbox = {rank};
        for (size_t size : protocol_sizes()) {
            outbox.send(size + 1, UCP_AM_SEND_FLAG_EAGER, header_of(size % 13), 1);
            outbox.send(size + 1, UCP_AM_SEND_FLAG_EAGER, header_of(size % 13), 2);
        }
        outbox.expect_in(inbox);
    });
}

TEST_P(Am, UnknownIdIsLoggedAndDropped)
{
    run([](Rank &rank) {
        Inbox inbox(rank);
        set_am_handler(rank.worker, 2, Inbox::handle, &inbox);
        set_am_handler(rank.worker, 2, nullptr, nullptr);
        rank.barrier_without_progress();
        Outbox dropped = {rank};
        for (unsigned id : {4711, 2}) {
            dropped.send(8, 0, "", id);
            dropped.send(100 * KiB, UCP_AM_SEND_FLAG_EAGER, "", id);
            dropped.send(MiB, UCP_AM_SEND_FLAG_RNDV, "", id);
        }
        Outbox outbox = {rank};
        outbox.send(8);
        outbox.expect_in(inbox);
        for (void *request : dropped.requests) {
            rank.wait(request);
        }
        EXPECT_TRUE(contains(rank.take_output(), "4711"));
    });
}

} // namespace

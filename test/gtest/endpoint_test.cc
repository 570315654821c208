/* Addresses, and making, describing and closing endpoints. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>
#include <utility>

using namespace harness;

namespace
{

class Endpoint : public TransportTest
{
};
INSTANTIATE_OVER(Endpoint, transports());

class EndpointPeer : public TransportTest
{
};
INSTANTIATE_OVER(EndpointPeer, process_transports());

using Close = std::function<ucs_status_t(Rank &, ucp_ep_h)>;

std::vector<Close> graceful_closes()
{
    return {
        [](Rank &rank, ucp_ep_h ep) { return rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)); },
        [](Rank &rank, ucp_ep_h ep) {
            return rank.wait(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH));
        },
        [](Rank &rank, ucp_ep_h ep) { return rank.wait(ucp_disconnect_nb(ep)); },
        [](Rank &, ucp_ep_h ep) {
            ucp_ep_destroy(ep);
            return UCS_OK;
        },
    };
}

uint64_t uid_of(std::string address)
{
    ucp_worker_address_attr_t attr = {UCP_WORKER_ADDRESS_ATTR_FIELD_UID, 0};
    EXPECT_OK(ucp_worker_address_query((ucp_address_t *)address.data(), &attr));
    return attr.worker_uid;
}

void expect_messages(Rank &rank, size_t count, size_t size, Where where = {})
{
    for (size_t i = 0; i < count; i++) {
        Buffer in(size);
        EXPECT_OK(rank.wait(rank.receive(in, 1), where));
        EXPECT_TRUE(in.holds(i));
    }
}

void send_messages(Rank &rank, ucp_ep_h ep, size_t count, size_t size, Where where = {})
{
    for (size_t i = 0; i < count; i++) {
        Buffer out = Buffer::patterned(size, i);
        EXPECT_OK(rank.wait(ucp_tag_send_nbx(ep, out.data(), size, 1, &NO_PARAM), where));
    }
}

TEST_P(Endpoint, AddressDelimitsItselfAndIsCopied)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        ucp_address_t *address = nullptr;
        size_t length = 0;
        ASSERT_OK(ucp_worker_get_address(rank.worker, &address, &length));
        EXPECT_LE(length, 115U) << "MPI_Open_port has room for no more";
        /* MPICH 5 reads this much, whatever the length. */
        std::string block((const char *)address, 4096);
        ucp_worker_release_address(rank.worker, address);
        EXPECT_EQ(block.find_first_not_of('\0', length), std::string::npos);

        std::string received =
            "x" + rank.gather(block.substr(0, length))[rank.next] + std::string(64, '\xff');
        ucp_ep_params_t params;
        memset(&params, 0xa5, sizeof(params));
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = (const ucp_address_t *)(received.data() + 1);
        ASSERT_OK(ucp_ep_create(rank.worker, &params, &rank.eps[rank.next]));
        std::fill(received.begin(), received.end(), 'x');
        rank.expect_traffic();
    });
}

TEST_P(Endpoint, NetworkOnlyAddressNamesTheSameWorker)
{
    run([](Rank &rank) {
        ucp_worker_attr_t attr = {};
        attr.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
        attr.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
        ASSERT_OK(ucp_worker_query(rank.worker, &attr));
        std::string address((const char *)attr.address, attr.address_length);
        ucp_worker_release_address(rank.worker, attr.address);
        EXPECT_EQ(uid_of(address), uid_of(rank.addresses[rank.id]));
        EXPECT_EQ(uid_of(address) == uid_of(rank.addresses[rank.next]), rank.next == rank.id);
        if (rank.job.transport.lane == "tcp") {
            rank.expect_traffic(rank.create_ep(rank.gather(address)[rank.next]));
        }
    });
}

TEST_P(Endpoint, QueryAndPrintDescribeIt)
{
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    job.ep_params.name = "a name that is longer than the thirty-one bytes allowed";
    job.ep_params.user_data = &job;
    run([](Rank &rank) {
        rank.expect_traffic();
        ucp_ep_attr_t attr = {};
        attr.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA;
        ASSERT_OK(ucp_ep_query(rank.ep(), &attr));
        EXPECT_EQ(attr.name, std::string(rank.job.ep_params.name, UCP_ENTITY_NAME_MAX - 1));
        EXPECT_EQ(attr.user_data, &rank.job);
        attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        EXPECT_STATUS(ucp_ep_query(rank.ep(), &attr), UCS_ERR_NOT_CONNECTED);

        /* A caller built against a shorter entry gets only that much. */
        std::vector<const char *> short_entries = {nullptr, "guard"};
        attr.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
        attr.transports = {(ucp_transport_entry_t *)short_entries.data(), 1, sizeof(char *)};
        ASSERT_OK(ucp_ep_query(rank.ep(), &attr));
        EXPECT_NE(short_entries[0], nullptr);
        EXPECT_STREQ(short_entries[1], "guard");

        const std::string &lane = rank.job.transport.lane;
        EXPECT_TRUE(contains(transports_of(rank.ep()), lane));
        EXPECT_TRUE(
            contains(printed_by([&](FILE *to) { ucp_ep_print_info(rank.ep(), to); }), lane));

        auto seconds_for = [&](size_t size) {
            ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
            ucp_ep_evaluate_perf_attr_t result = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, -1};
            EXPECT_OK(ucp_ep_evaluate_perf(rank.ep(), &param, &result));
            return result.estimated_time;
        };
        EXPECT_GT(seconds_for(8), 0);
        EXPECT_GT(seconds_for(100 * MiB), 10 * seconds_for(8));
    });
}

TEST_P(Endpoint, ModifyChangesUserData)
{
    run([](Rank &rank) {
        ucp_ep_params_t params = {};
        params.field_mask = UCP_EP_PARAM_FIELD_USER_DATA;
        params.user_data = &rank;
        EXPECT_OK(rank.wait(ucp_ep_modify_nb(rank.ep(), &params)));
        ucp_ep_attr_t attr = {};
        attr.field_mask = UCP_EP_ATTR_FIELD_USER_DATA;
        EXPECT_OK(ucp_ep_query(rank.ep(), &attr));
        EXPECT_EQ(attr.user_data, &rank);

        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = (const ucp_address_t *)rank.addresses[rank.id].data();
        EXPECT_NE(rank.wait(ucp_ep_modify_nb(rank.ep(), &params)), UCS_OK);
        rank.take_output();
        rank.expect_traffic();
    });
}

TEST_P(Endpoint, SeveralJoinTheSameWorkersAndCloseApart)
{
    run([](Rank &rank) {
        for (const Close &close : graceful_closes()) {
            ucp_ep_h extra = rank.create_ep(rank.addresses[rank.next]);
            rank.expect_traffic(extra);
            EXPECT_OK(close(rank, extra));
        }
        rank.expect_traffic();
    });
}

TEST_P(Endpoint, ReconnectsAfterEveryEndpointWasClosed)
{
    run([](Rank &rank) {
        for (int round = 0; round < 10; round++) {
            send_messages(rank, rank.ep(), 3, 100);
            rank.close_endpoints();
            expect_messages(rank, 3, 100);
            rank.eps[rank.next] = rank.create_ep(rank.addresses[rank.next]);
            rank.barrier();
        }
    });
}

TEST_P(Endpoint, CloseDeliversWhatIsQueued)
{
    run([](Rank &rank) {
        std::vector<Buffer> out, in;
        std::vector<void *> requests;
        Window window(rank, Memory::heap, 100);
        for (size_t i = 0; i < 30; i++) {
            size_t size = protocol_sizes()[i % 7];
            out.push_back(Buffer::patterned(size, i));
            requests.push_back(rank.receive(in.emplace_back(size), 1));
            requests.push_back(rank.send(out.back(), 1));
        }
        EXPECT_FALSE(UCS_STATUS_IS_ERR(
            ucp_put_nbi(rank.ep(), out[2].data(), 100, window.remote, window.rkey)));
        Completion close;
        ucp_request_param_t param = close.for_send();
        close.posted(ucp_ep_close_nbx(std::exchange(rank.eps[rank.next], nullptr), &param));
        EXPECT_OK(close.wait(rank));
        rank.wait_all(requests);
        for (size_t i = 0; i < in.size(); i++) {
            EXPECT_TRUE(in[i].holds(i));
        }
        rank.progress_until([&] { return (bool)has_pattern(window.local, 100, 2); });
    });
}

TEST_P(Endpoint, ForcedCloseCancelsWhatIsOutstanding)
{
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    job.ep_params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    job.settings["UCX_RNDV_THRESH"] = "8k";
    run([](Rank &rank) {
        for (bool older_call : {false, true}) {
            ucp_ep_h ep = rank.create_ep(rank.addresses[rank.next]);
            Buffer out = Buffer::patterned(MiB, 1), in(MiB);
            Completion large, synchronous;
            ucp_request_param_t param = large.for_send();
            large.posted(ucp_tag_send_nbx(ep, out.data(), MiB, 1, &param));
            param = synchronous.for_send();
            synchronous.posted(ucp_tag_send_sync_nbx(ep, out.data(), 8, 2 + older_call, &param));
            rank.probe(2 + older_call);
            rank.barrier();

            param = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
            EXPECT_OK(rank.wait(older_call ? ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE)
                                           : ucp_ep_close_nbx(ep, &param)));
            EXPECT_STATUS(large.wait(rank), UCS_ERR_CANCELED);
            EXPECT_STATUS(synchronous.wait(rank), UCS_ERR_CANCELED);

            /* The buffer is the sender's again, so its new bytes must not pass for the message. */
            fill_pattern(out.data(), MiB, 2);
            rank.settle();
            ucp_tag_recv_info_t info;
            if (ucp_tag_probe_nb(rank.worker, 1, ALL_BITS, 0, &info) != nullptr) {
                EXPECT_TRUE(rank.wait(rank.receive(in, 1)) != UCS_OK || in.holds(1));
            }
            rank.barrier();
        }
        rank.take_output();
    });
}

/* Open MPI's one-sided threads: the main worker never connects back to the extra ones. */
TEST_P(EndpointPeer, RepliesFindAWorkerThatWasNeverConnectedTo)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, MiB);
        fill_pattern(window.local + 8, MiB - 8, 1);
        rank.barrier();
        for (int round = 0; round < 3; round++) {
            ucp_worker_h extra = nullptr;
            ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &extra));
            auto finish = [&](void *request) {
                rank.progress_until([&] {
                    ucp_worker_progress(extra);
                    return !UCS_PTR_IS_PTR(request) || ucp_request_is_completed(request);
                });
                EXPECT_OK(rank.wait(request));
            };
            ucp_ep_h ep = rank.create_ep(rank.addresses[rank.next], extra);
            ucp_rkey_h rkey = nullptr;
            ASSERT_OK(ucp_ep_rkey_unpack(ep, window.packed_keys[rank.next].data(), &rkey));
            for (size_t size : {size_t{8}, MiB - 8}) {
                Buffer in(size);
                finish(ucp_get_nbx(ep, in.data(), size, window.remote + 8, rkey, &NO_PARAM));
                EXPECT_TRUE(in.holds(1));
            }
            uint64_t old = 99;
            finish(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_FADD, 1, &old, 8, window.remote,
                                       rkey, [](void *, ucs_status_t) {}));
            EXPECT_EQ(old, (uint64_t)round);
            ucp_rkey_destroy(rkey);
            finish(ucp_ep_close_nbx(ep, &NO_PARAM));
            ucp_worker_destroy(extra);
        }
    });
}

/* Two contexts in one process, as with Open MPI's pml and osc. */
TEST_P(EndpointPeer, WorkersOfOneProcessReachEachOther)
{
    job.ranks = 1;
    run([](Rank &rank) {
        ucp_params_t params = {};
        params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE;
        params.features = rank.job.features;
        params.request_size = 1000;
        ucp_context_h context = nullptr;
        ucp_worker_h worker = nullptr;
        ASSERT_OK(ucp_init(&params, nullptr, &context));
        ASSERT_OK(ucp_worker_create(context, &rank.job.worker_params, &worker));
        ucp_ep_h ep = rank.create_ep(rank.addresses[0], worker);
        for (size_t size : protocol_sizes()) {
            Buffer out = Buffer::patterned(size, 1), in(size);
            void *send = ucp_tag_send_sync_nbx(ep, out.data(), size, 1, &NO_PARAM);
            ASSERT_TRUE(UCS_PTR_IS_PTR(send));
            memset(send, 0x11, params.request_size);
            void *receive = rank.receive(in, 1);
            rank.progress_until([&] {
                ucp_worker_progress(worker);
                return ucp_request_is_completed(send) && ucp_request_is_completed(receive);
            });
            EXPECT_OK(rank.wait(send));
            EXPECT_OK(rank.wait(receive));
            EXPECT_TRUE(in.holds(1));
        }
        ucp_worker_destroy(worker);
        ucp_cleanup(context);
        rank.expect_traffic();
    });
}

/* MPICH disconnects, and then waits in the launcher while other ranks are still at work. */
TEST_P(EndpointPeer, ConnectSendAndCloseNeedNoProgressFromThePeer)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        rank.exchange_addresses();
        for (const Close &close : graceful_closes()) {
            rank.barrier_without_progress();
            if (rank.id == 0) {
                ucp_ep_h ep = rank.create_ep(rank.addresses[1]);
                send_messages(rank, ep, 10, 100);
                EXPECT_OK(close(rank, ep));
            }
            rank.barrier_without_progress();
            if (rank.id == 1) {
                expect_messages(rank, 10, 100);
            }
        }
    });
}

TEST_P(EndpointPeer, CompletedSendLeavesWithoutFurtherProgress)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        rank.exchange_addresses();
        for (size_t count : {1, 1, 50, 3000}) {
            if (rank.id == 0) {
                if (rank.ep() == nullptr) {
                    rank.eps[1] = rank.create_ep(rank.addresses[1]);
                }
                send_messages(rank, rank.ep(), count, 500);
            } else {
                expect_messages(rank, count, 500);
            }
            rank.barrier_without_progress();
        }
    });
}

TEST_P(EndpointPeer, MessagesOutliveTheirSender)
{
    job.start = Start::worker;
    for (bool close_first : {true, false}) {
        run([=](Rank &rank) {
            rank.exchange_addresses();
            rank.barrier_without_progress();
            if (rank.id == 0) {
                rank.eps[1] = rank.create_ep(rank.addresses[1]);
                send_messages(rank, rank.ep(), 20, 1000);
                if (close_first) {
                    rank.close_endpoints();
                }
                rank.close();
            }
            rank.barrier_without_progress();
            if (rank.id == 1) {
                expect_messages(rank, 20, 1000);
            }
            EXPECT_EQ(rank.take_output(), "");
        });
    }
}

/* Each side has unread data from the other when it goes, which makes TCP reset the connection. */
TEST_P(EndpointPeer, MessagesOutliveASenderThatLeftOthersUnread)
{
    run([](Rank &rank) {
        rank.expect_traffic();
        rank.barrier();
        rank.barrier_without_progress();
        if (rank.id == 1) {
            send_messages(rank, rank.ep(), 1, 8);
        }
        rank.barrier_without_progress();
        if (rank.id == 0) {
            Buffer out = Buffer::patterned(8, 0);
            EXPECT_OK(rank.wait(rank.send(out, 1)));
            rank.close();
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            Buffer out(8);
            rank.wait(rank.send(out, 1));
            expect_messages(rank, 1, 8);
        }
        rank.take_output();
    });
}

/* MPICH 5 disconnects after its barrier, and takes an error as fatal. */
TEST_P(EndpointPeer, CloseSucceedsQuietlyAfterThePeerHasGone)
{
    for (bool used : {true, false}) {
        run([=](Rank &rank) {
            std::vector<ucp_ep_h> eps;
            while (eps.size() < graceful_closes().size()) {
                eps.push_back(rank.create_ep(rank.addresses[rank.next]));
            }
            if (used) {
                rank.expect_traffic(eps[0]);
            }
            rank.barrier();
            if (rank.id == 1) {
                rank.close();
            }
            rank.barrier_without_progress();
            for (size_t i = 0; i < eps.size() && rank.id == 0; i++) {
                EXPECT_OK(graceful_closes()[i](rank, eps[i])) << "close " << i;
                double end = now() + 0.002;
                rank.progress_until([&] { return now() > end; });
            }
            EXPECT_EQ(rank.take_output(), "");
        });
    }
}

TEST_P(Endpoint, DestroyQuietlyAcceptsLeftovers)
{
    run([](Rank &rank) {
        std::deque<Buffer> buffers;
        /* The address stays the caller's, so the leak checker has to be able to find it. */
        static ucp_address_t *unreleased = nullptr;
        size_t length = 0;
        ASSERT_OK(ucp_worker_get_address(rank.worker, &unreleased, &length));
        for (size_t size : protocol_sizes()) {
            rank.send(buffers.emplace_back(size), 1);
            rank.receive(buffers.emplace_back(size), 2);
            ucp_stream_send_nbx(rank.ep(), buffers.emplace_back(size).data(), size, &NO_PARAM);
        }
        rank.send(buffers.emplace_back(8), 3);
        ucp_tag_recv_info_t info = rank.probe(3);
        EXPECT_NE(ucp_tag_probe_nb(rank.worker, 3, ALL_BITS, 1, &info), nullptr);
        rank.barrier();
        rank.close();
        EXPECT_EQ(rank.take_output(), "");
    });
}

TEST_P(EndpointPeer, DeadPeerFailsItsRequestsAndCallsTheHandlerOnce)
{
    static std::vector<ucs_status_t> errors;
    job.ep_params.field_mask =
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    job.ep_params.err_handler.cb = [](void *arg, ucp_ep_h, ucs_status_t status) {
        static_cast<std::vector<ucs_status_t> *>(arg)->push_back(status);
    };
    job.ep_params.err_handler.arg = &errors;
    for (auto mode : {UCP_ERR_HANDLING_MODE_PEER, UCP_ERR_HANDLING_MODE_FAILOVER}) {
        job.ep_params.err_mode = mode;
        run([](Rank &rank) {
            rank.expect_traffic();
            Buffer out(4 * MiB);
            void *send = ucp_tag_send_sync_nbx(rank.ep(), out.data(), out.size(), 1, &NO_PARAM);
            rank.barrier();
            rank.kill(1);
            EXPECT_TRUE(UCS_STATUS_IS_ERR(rank.wait(send)));
            rank.progress_until([] { return !errors.empty(); });
            EXPECT_STATUS(rank.wait(rank.send(out, 1)), errors[0]);
            rank.settle();
            EXPECT_EQ(errors.size(), 1U);
            rank.take_output();
        });
    }
}

TEST_P(EndpointPeer, UserDataReplacesTheErrorHandlersArgument)
{
    static void *given = nullptr;
    job.ep_params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                               UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_USER_DATA;
    job.ep_params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    job.ep_params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t) { given = arg; }, &given};
    job.ep_params.user_data = &job;
    run([](Rank &rank) {
        rank.barrier();
        rank.kill(1);
        rank.progress_until([] { return given != nullptr; });
        EXPECT_EQ(given, &rank.job);
    });
}

/* Both sides finalize with a large send that nobody has received. */
TEST(EndpointPair, CloseEndsOnceThePeerHasClosedToo)
{
    run(Job(), [](Rank &rank) {
        Buffer out = Buffer::patterned(MiB, 1), in(MiB);
        void *send = rank.send(out, 1);
        EXPECT_OK(rank.wait(ucp_disconnect_nb(std::exchange(rank.eps[rank.next], nullptr))));
        rank.barrier();
        EXPECT_OK(rank.wait(rank.receive(in, 1)));
        EXPECT_TRUE(in.holds(1));
        EXPECT_OK(rank.wait(send));
    });
}

TEST(EndpointAlone, NeedsADestinationThatMakesSense)
{
    run_alone({}, [](Rank &rank) {
        rank.open();
        rank.exchange_addresses();
        ucp_ep_params_t params = {};
        ucp_ep_h ep = nullptr;
        EXPECT_STATUS(ucp_ep_create(rank.worker, &params, &ep), UCS_ERR_INVALID_PARAM);
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        EXPECT_STATUS(ucp_ep_create(rank.worker, &params, &ep), UCS_ERR_INVALID_PARAM);
        rank.take_output();

        for (size_t i = 0; i < rank.addresses[0].size(); i++) {
            std::string damaged = rank.addresses[0] + std::string(64 * KiB, '\0');
            damaged[i] ^= 0x10;
            params.address = (const ucp_address_t *)damaged.data();
            EXPECT_NE(ucp_ep_create(rank.worker, &params, &ep), UCS_OK) << "byte " << i;
            EXPECT_TRUE(contains(rank.take_output(), "address"));
        }
    });
}

} // namespace

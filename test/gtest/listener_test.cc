/* Connections made by socket address. Rank 0 is the server, and the others are its clients. */
#include "harness/listener.h"

#include <ucs/stats/counters.h>

#include <algorithm>
#include <arpa/inet.h>
#include <unistd.h>

using namespace harness;

namespace
{

class Listener : public TransportTest
{
  protected:
    Listener()
    {
        job.start = Start::worker;
    }
};
INSTANTIATE_OVER(Listener, process_transports());

void *stream_receive(ucp_ep_h ep, Buffer &buffer)
{
    static size_t length = 0;
    ucp_request_param_t param = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    return ucp_stream_recv_nbx(ep, buffer.data(), buffer.size(), &length, &param);
}

TEST_P(Listener, ConnectionCarriesEveryKindOfTraffic)
{
    run([](Rank &rank) {
        Server server(rank);
        End end;
        server.join(end);
        server.stop();
        rank.eps[rank.next] = end.ep;
        rank.expect_traffic();

        Buffer out = Buffer::patterned(100 * KiB, 1), in(out.size());
        std::vector<void *> requests = {
            ucp_stream_send_nbx(end.ep, out.data(), out.size(), &NO_PARAM),
            stream_receive(end.ep, in)};
        rank.wait_all(requests);
        EXPECT_TRUE(in.holds(1));

        static ucp_ep_h reply_ep = nullptr;
        auto note = [](void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *p) {
            reply_ep = p->reply_ep;
            return UCS_OK;
        };
        set_am_handler(rank.worker, 0, note, nullptr);
        rank.barrier();
        ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_REPLY);
        EXPECT_OK(rank.wait(ucp_am_send_nbx(end.ep, 0, nullptr, 0, nullptr, 0, &param)));
        rank.progress_until([] { return reply_ep != nullptr; });
        EXPECT_EQ(reply_ep, end.ep);

        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, out.size());
            EXPECT_OK(ucp_put(end.ep, out.data(), out.size(), window.remote, window.rkey));
            EXPECT_OK(ucp_ep_flush(end.ep));
            rank.barrier();
            EXPECT_TRUE(has_pattern(window.local, out.size(), 1));
        }
        EXPECT_TRUE(end.errors.empty());
        server.finish();
    });
}

TEST_P(Listener, BothEndsReportTheirSocketAddresses)
{
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    job.worker_params.client_id = 0x1122334455667788;
    run([](Rank &rank) {
        Server server(rank);
        End end;
        ucp_conn_request_attr_t request = {};
        if (rank.id == 0) {
            request.field_mask =
                UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID;
            EXPECT_OK(ucp_conn_request_query(server.request(0), &request));
            EXPECT_EQ(request.client_id, rank.job.worker_params.client_id);
            EXPECT_TRUE(is_loopback(rank, request.client_address));
            server.join(end);
        } else {
            end.connect(rank, server.port, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
        }
        rank.expect_traffic(end.ep);
        ucp_ep_attr_t attr = end.socket_addresses();
        EXPECT_TRUE(is_loopback(rank, attr.local_sockaddr));
        EXPECT_TRUE(is_loopback(rank, attr.remote_sockaddr));
        std::vector<uint64_t> ports = rank.gather(port_of(attr.local_sockaddr));
        EXPECT_EQ(ports[0], server.port);
        EXPECT_EQ(port_of(attr.remote_sockaddr), ports[rank.next]);
        EXPECT_TRUE(rank.id != 0 || port_of(request.client_address) == ports[1]);
        server.finish();
    });
}

TEST_P(Listener, ClientBindsTheLocalAddressItIsGiven)
{
    run([](Rank &rank) {
        Server server(rank);
        End end;
        Address remote(rank, server.port), local(rank, 0);
        if (local.storage.ss_family == AF_INET) {
            ((sockaddr_in *)&local.storage)->sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
        }
        if (rank.id == 0) {
            server.join(end);
        } else {
            ucp_ep_params_t params =
                end.params(UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR |
                           UCP_EP_PARAM_FIELD_FLAGS);
            params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
            params.sockaddr = remote.view();
            params.local_sockaddr = local.view();
            ASSERT_OK(ucp_ep_create(rank.worker, &params, &end.ep));
        }
        rank.expect_traffic(end.ep);
        ucp_ep_attr_t attr = end.socket_addresses();
        sockaddr_storage seen = rank.id == 0 ? attr.remote_sockaddr : attr.local_sockaddr;
        ((sockaddr_in *)&seen)->sin_port = 0;
        EXPECT_EQ(memcmp(&seen, &local.storage, local.view().addrlen), 0);
        server.finish();
    });
}

TEST_P(Listener, SendsPostedBeforeTheAcceptArriveInOrder)
{
    job.ranks = 4;
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    job.start = Start::process;
    run([this](Rank &rank) {
        job.worker_params.client_id = rank.id;
        rank.open();
        Server server(rank);
        std::vector<End> ends(rank.job.ranks - 1);
        std::vector<Buffer> buffers;
        std::vector<void *> requests;
        if (rank.id != 0) {
            ends[0].connect(rank, server.port, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
            for (size_t size : protocol_sizes()) {
                Buffer &out = buffers.emplace_back(Buffer::patterned(size + 1, rank.id));
                requests.push_back(
                    ucp_stream_send_nbx(ends[0].ep, out.data(), out.size(), &NO_PARAM));
            }
        }
        rank.settle();
        for (size_t i = 0; i < ends.size() && rank.id == 0; i++) {
            ucp_conn_request_attr_t attr = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, {}, 0};
            EXPECT_OK(ucp_conn_request_query(server.request(i), &attr));
            server.join(ends[i]);
            for (size_t size : protocol_sizes()) {
                Buffer in(size + 1);
                EXPECT_OK(rank.wait(stream_receive(ends[i].ep, in)));
                EXPECT_TRUE(in.holds(attr.client_id));
            }
        }
        rank.wait_all(requests);
        server.finish();
    });
}

TEST_P(Listener, AcceptHandlerGetsAReadyEndpoint)
{
    run([](Rank &rank) {
        Server server(rank, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        End end;
        if (rank.id == 0) {
            rank.progress_until([&] { return !server.accepted.empty(); });
            end.ep = server.accepted[0];
            ucp_ep_params_t params = end.params(0);
            params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER;
            EXPECT_OK(rank.wait(ucp_ep_modify_nb(end.ep, &params)));
        } else {
            end.connect(rank, server.port);
        }
        rank.expect_traffic(end.ep);
        rank.barrier();
        rank.kill(1);
        EXPECT_TRUE(UCS_STATUS_IS_ERR(end.wait_for_error(rank)));
        end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
        rank.take_output();
    });
}

TEST_P(Listener, AnotherWorkerMayAccept)
{
    run([](Rank &rank) {
        Server server(rank);
        End end;
        ucp_worker_h first = rank.worker;
        if (rank.id == 0) {
            ucp_conn_request_h request = server.request(0);
            ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
            end.accept(rank.worker, request);
            server.stop();
            ucp_worker_destroy(first);
        } else {
            server.join(end);
        }
        rank.expect_traffic(end.ep);
        server.finish();
    });
}

TEST_P(Listener, RejectedClientIsToldAndMayTryAgain)
{
    run([](Rank &rank) {
        Server server(rank);
        End refused, end;
        if (rank.id == 0) {
            EXPECT_OK(ucp_listener_reject(server.listener, server.request(server.joined++)));
        } else {
            refused.connect(rank, server.port);
            Buffer out(8);
            void *send = ucp_tag_send_nbx(refused.ep, out.data(), out.size(), 5, &NO_PARAM);
            EXPECT_STATUS(refused.wait_for_error(rank), UCS_ERR_REJECTED);
            rank.wait(send);
            refused.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
        }
        server.join(end);
        rank.expect_traffic(end.ep);
        ucp_tag_recv_info_t info;
        EXPECT_EQ(ucp_tag_probe_nb(rank.worker, 5, ALL_BITS, 0, &info), nullptr);
        server.finish();
    });
}

TEST_P(Listener, DestroyedListenerRefusesAndFreesItsPort)
{
    run([](Rank &rank) {
        Server server(rank);
        ucp_listener_h second = nullptr;
        if (rank.id == 0) {
            EXPECT_STATUS(
                server.listen(server.port, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &second),
                UCS_ERR_BUSY);
            EXPECT_STATUS(server.listen(0, 0, &second), UCS_ERR_INVALID_PARAM);
            ucp_listener_params_t no_address = {};
            EXPECT_STATUS(ucp_listener_create(rank.worker, &no_address, &second),
                          UCS_ERR_INVALID_PARAM);
            server.stop();
        }
        rank.barrier();
        if (rank.id == 1) {
            End end;
            end.connect(rank, server.port);
            EXPECT_TRUE(UCS_STATUS_IS_ERR(end.wait_for_error(rank)));
            end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
        }
        rank.barrier();
        if (rank.id == 0) {
            EXPECT_OK(server.listen(server.port, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    &server.listener));
        }
        rank.take_output();
    });
}

TEST_P(Listener, ClientMayGiveUpBeforeTheAccept)
{
    run([](Rank &rank) {
        Server server(rank);
        End end;
        if (rank.id == 0) {
            server.request(0);
        } else {
            server.join(end);
        }
        rank.barrier();
        if (rank.id == 1) {
            EXPECT_OK(end.close(rank, UCP_EP_CLOSE_FLAG_FORCE));
        }
        rank.settle();
        if (rank.id == 0) {
            ucp_ep_params_t params = end.params(UCP_EP_PARAM_FIELD_CONN_REQUEST);
            params.conn_request = server.request(0);
            if (ucp_ep_create(rank.worker, &params, &end.ep) == UCS_OK) {
                EXPECT_TRUE(UCS_STATUS_IS_ERR(end.wait_for_error(rank)));
                end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
            }
        }
        rank.take_output();
    });
}

/* The client is slow, so the server hears of the close long before the data has all come. */
TEST_P(Listener, ClientMaySendAndCloseBeforeTheAccept)
{
    run([](Rank &rank) {
        Server server(rank);
        End end;
        Buffer out = Buffer::patterned(3 * MiB, 1), in(out.size());
        std::vector<void *> requests;
        if (rank.id == 1) {
            server.join(end);
            requests = {ucp_stream_send_nbx(end.ep, out.data(), out.size(), &NO_PARAM),
                        ucp_ep_close_nbx(end.ep, &NO_PARAM)};
        }
        rank.barrier();
        rank.barrier_without_progress();
        if (rank.id == 0) {
            server.join(end);
            EXPECT_OK(rank.wait(stream_receive(end.ep, in)));
            EXPECT_TRUE(in.holds(1));
            EXPECT_STATUS(end.wait_for_error(rank), UCS_ERR_CONNECTION_RESET);
        }
        for (int polls = 0; polls < 4 && rank.id == 1; polls++) {
            usleep(20000);
            ucp_worker_progress(rank.worker);
        }
        rank.wait_all(requests);
        server.finish();
    });
}

TEST_P(Listener, CloseByEitherEndIsSeenByTheOther)
{
    run([](Rank &rank) {
        Server server(rank);
        for (int variant = 0; variant < 4; variant++) {
            SCOPED_TRACE("variant " + std::to_string(variant));
            uint32_t flags = variant / 2 == 0 ? 0 : UCP_EP_CLOSE_FLAG_FORCE;
            End end;
            server.join(end);
            rank.expect_traffic(end.ep);
            Buffer last = Buffer::patterned(1000, 1), in(1000), never(8);
            rank.barrier();
            if (rank.id == variant % 2) {
                EXPECT_OK(rank.wait(ucp_tag_send_nbx(end.ep, last.data(), 1000, 1, &NO_PARAM)));
                EXPECT_OK(end.close(rank, flags));
            } else {
                void *receive = stream_receive(end.ep, never);
                EXPECT_STATUS(end.wait_for_error(rank), UCS_ERR_CONNECTION_RESET);
                EXPECT_NE(rank.wait(receive), UCS_OK);
                if (flags == 0) {
                    EXPECT_OK(rank.wait(rank.receive(in, 1)));
                    EXPECT_TRUE(in.holds(1));
                }
                EXPECT_NE(rank.wait(ucp_tag_send_nbx(end.ep, last.data(), 8, 2, &NO_PARAM)),
                          UCS_OK);
                end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
            }
            rank.barrier();
            EXPECT_EQ(end.errors.size(), rank.id == variant % 2 ? 0U : 1U);
        }
        rank.take_output();
    });
}

/* A close that began before the client knew its peer still counts as closing its last endpoint. */
TEST(ListenerOnOneMachine, BothEndsCloseWithUnreceivedSends)
{
    Job job;
    job.start = Start::worker;
    job.time_limit = 30;
    run(job, [](Rank &rank) {
        Server server(rank);
        End end;
        Buffer out(MiB);
        server.join(end);
        ucp_request_free(ucp_tag_send_nbx(end.ep, out.data(), out.size(), 1, &NO_PARAM));
        EXPECT_OK(end.close(rank));
        server.finish();
    });
}

TEST(ListenerOnOneMachine, ConnectionTakesSharedMemory)
{
    Job job;
    job.start = Start::worker;
    job.settings["UCX_TLS"] = "shm,tcp,self";
    run(job, [](Rank &rank) {
        Server server(rank);
        End end;
        server.join(end);
        server.stop();
        rank.expect_traffic(end.ep);
        EXPECT_TRUE(contains(transports_of(end.ep), "shm"));
        EXPECT_GT(ucs_counter_read("shm.tx_bytes"), 3000U);
        EXPECT_LT(ucs_counter_read("tcp.tx_bytes"), 1000U);
        server.finish();
    });
}

} // namespace

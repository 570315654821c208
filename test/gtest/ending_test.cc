/* What holds when endpoints close, and when workers and processes end. */
#include "harness/harness.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

using namespace harness;

namespace
{

class Ending : public TransportTest
{
};
INSTANTIATE_OVER(Ending, process_transports());

ucs_status_t close_ep(Rank &rank, ucp_ep_h &ep, uint32_t flags = 0, Where where = {})
{
    ucp_request_param_t param = with_flags(flags);
    return rank.wait(ucp_ep_close_nbx(std::exchange(ep, nullptr), &param), where);
}

ucp_ep_params_t with_handler(ucp_err_handler_cb_t handler, void *arg = nullptr)
{
    ucp_ep_params_t params = {};
    params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {handler, arg};
    return params;
}

void count_failure(void *count, ucp_ep_h, ucs_status_t)
{
    ++*static_cast<int *>(count);
}

ucs_status_t count_message(void *count, const void *, size_t, void *, size_t,
                           const ucp_am_recv_param_t *)
{
    ++*static_cast<size_t *>(count);
    return UCS_OK;
}

enum class Kind {
    tag,
    tag_at_once,
    active_message,
    stream
};

/* SIGKILL stands for _exit: no destructor runs, and the async thread stops where it is. */
TEST_P(Ending, CompletedSendsArriveThoughTheProcessEndsAtOnce)
{
    if (job.transport.lane == "rc_verbs") {
        GTEST_SKIP() << "an adapter sends from the process's memory, so only a flush makes sure";
    }
    job.start = Start::worker;
    struct Case {
        Kind kind;
        size_t count, size;
    };
    for (Case each :
         {Case{Kind::tag, 1, 8}, Case{Kind::tag, 2000, 8}, Case{Kind::tag, 40, 60 * KiB},
          Case{Kind::tag, 3, 4 * MiB}, Case{Kind::tag_at_once, 50, 100},
          Case{Kind::active_message, 50, 100}, Case{Kind::stream, 50, 100}}) {
        run([=](Rank &rank) {
            size_t handled = 0, length = 0;
            set_am_handler(rank.worker, 0, count_message, &handled);
            rank.exchange_addresses();
            ucp_ep_h ep = rank.eps[rank.next] = rank.create_ep(rank.addresses[rank.next]);
            Buffer out = Buffer::patterned(each.size, 1), in(each.size);
            ucp_request_param_t at_once = {}, all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
            at_once.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

            std::vector<void *> sends;
            for (size_t i = 0; i < each.count && rank.id == 0; i++) {
                if (each.kind == Kind::tag_at_once) {
                    rank.progress_until([&] { return rank.send(out, 1, at_once) == nullptr; });
                } else if (each.kind == Kind::active_message) {
                    sends.push_back(
                        ucp_am_send_nbx(ep, 0, "h", 1, out.data(), each.size, &NO_PARAM));
                } else {
                    sends.push_back(
                        each.kind == Kind::tag
                            ? rank.send(out, 1)
                            : ucp_stream_send_nbx(ep, out.data(), each.size, &NO_PARAM));
                }
            }
            if (rank.id == 0) {
                rank.wait_all(sends);
                rank.kill(0);
            }
            for (size_t i = 0; i < each.count && each.kind != Kind::active_message; i++) {
                ASSERT_OK(
                    rank.wait(each.kind == Kind::stream
                                  ? ucp_stream_recv_nbx(ep, in.data(), each.size, &length, &all)
                                  : rank.receive(in, 1)));
                ASSERT_TRUE(in.holds(1));
            }
            rank.progress_until(
                [&] { return each.kind != Kind::active_message || handled == each.count; });
        });
    }
}

TEST_P(Ending, SynchronousSendsSucceedThoughTheirReceiverEndsAtOnce)
{
    if (job.transport.lane == "rc_verbs") {
        GTEST_SKIP() << "an adapter sends from the process's memory, so only a flush makes sure";
    }
    run([](Rank &rank) {
        Buffer buffer(8);
        std::vector<void *> sends;
        for (int i = 0; i < 10 && rank.id == 0; i++) {
            sends.push_back(ucp_tag_send_sync_nbx(rank.ep(), buffer.data(), 8, i, &NO_PARAM));
        }
        if (rank.id == 1) {
            rank.probe(9);
            for (int i = 0; i < 10; i++) {
                EXPECT_OK(rank.wait(rank.receive(buffer, i)));
            }
            rank.kill(1);
        }
        rank.wait_all(sends);
    });
}

TEST_P(Ending, GracefulCloseIsAFlush)
{
    /* Shared, so that the initiator sees the target's memory as it is. */
    auto *word = static_cast<volatile uint64_t *>(
        mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    for (bool is_atomic : {false, true}) {
        *word = 0;
        run([=](Rank &rank) {
            Window window(rank, map_params((void *)word, 8));
            rank.expect_traffic();
            rank.barrier();
            rank.barrier_without_progress();
            if (rank.id == 1) {
                usleep(200000);
                return;
            }
            const uint64_t value = 7;
            ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
            EXPECT_OK(rank.wait(
                is_atomic ? ucp_atomic_op_nbx(rank.ep(), UCP_ATOMIC_OP_ADD, &value, 1,
                                              window.remote, window.rkey, &param)
                          : ucp_put_nbx(rank.ep(), &value, 1, window.remote, window.rkey, &param)));
            EXPECT_OK(close_ep(rank, rank.eps[1]));
            EXPECT_EQ(*word, value);
        });
    }
    munmap((void *)word, 8);
}

/* The target sees a put, closes or has nothing to close, and then waits outside the library. */
TEST_P(Ending, CloseNeedsNoMoreFromATargetThatHasSeenThePutAndClosed)
{
    for (bool closes_first : {false, true}) {
        run([=](Rank &rank) {
            Window window(rank, Memory::heap, 8);
            if (rank.id == 1 && closes_first) {
                EXPECT_OK(close_ep(rank, rank.eps[0]));
            }
            rank.barrier();
            if (rank.id == 0) {
                EXPECT_OK(rank.wait(
                    ucp_put_nbx(rank.ep(), "x", 1, window.remote, window.rkey, &NO_PARAM)));
            } else {
                rank.progress_until([&] { return window.local[0] == 'x'; });
                rank.close_endpoints();
            }
            rank.barrier_without_progress();
            if (rank.id == 0) {
                EXPECT_OK(close_ep(rank, rank.eps[1]));
            }
            rank.barrier_without_progress();
        });
    }
}

enum class Leaving {
    closes,
    destroys_its_worker,
    is_killed
};

TEST_P(Ending, IdleEndpointFlushesCleanlyOnlyAfterAPeerThatLeftInGoodOrder)
{
    static int failures = 0;
    job.ep_params = with_handler(count_failure, &failures);
    for (Leaving how : {Leaving::closes, Leaving::destroys_its_worker, Leaving::is_killed}) {
        run([=](Rank &rank) {
            rank.expect_traffic();
            rank.flush();
            rank.barrier();
            if (how == Leaving::is_killed) {
                rank.kill(1);
            } else if (rank.id == 1) {
                if (how == Leaving::closes) {
                    rank.close_endpoints();
                }
                rank.close();
                return;
            }
            /* At every stage of noticing it. */
            auto flush = [&] { return rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM)); };
            rank.progress_until([&] {
                EXPECT_TRUE(how == Leaving::is_killed || flush() == UCS_OK);
                return failures > 0;
            });
            EXPECT_EQ(flush() == UCS_OK, how != Leaving::is_killed);
            rank.flush();

            EXPECT_TRUE(UCS_STATUS_IS_ERR(rank.wait(rank.send(Buffer(8), 1))));
            EXPECT_TRUE(UCS_STATUS_IS_ERR(flush())) << "it is idle no longer";
            EXPECT_OK(close_ep(rank, rank.eps[1]));
            EXPECT_EQ(failures, 1);
        });
    }
}

TEST_P(Ending, CloseKeepsItsErrorFromALaterFlushOfTheWorker)
{
    static int failures = 0;
    job.settings["UCX_PROGRESS_THREAD"] = "n"; /* so that the put is never seen */
    job.ep_params = with_handler(count_failure, &failures);
    run([](Rank &rank) {
        static ucp_worker_h worker = rank.worker;
        static ucs_status_ptr_t later_flush = nullptr;
        static int calls = 0;
        Window window(rank, Memory::heap, 8);
        rank.expect_traffic();
        rank.barrier();
        rank.barrier_without_progress();
        if (rank.id == 1) {
            usleep(200000);
            rank.kill(1);
        }

        /* Its callback runs between the failure and the end of the close. */
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK;
        param.cb.send = [](void *request, ucs_status_t, void *) {
            later_flush = ucp_worker_flush_nbx(worker, &NO_PARAM);
            calls++;
            ucp_request_free(request);
        };
        ASSERT_TRUE(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(rank.ep(), "x", 1, 1, &param)));
        EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), "x", 1, window.remote, window.rkey, &NO_PARAM)));
        EXPECT_EQ(close_ep(rank, rank.eps[1]), UCS_ERR_CONNECTION_RESET);
        EXPECT_EQ(calls, 1);
        EXPECT_OK(rank.wait(later_flush));
        rank.take_output();
    });
}

TEST_P(Ending, PutThatALeavingPeerNeverSawFailsTheFlush)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n";
    run([](Rank &rank) {
        uint64_t word = 0;
        ucp_mem_map_params_t params = map_params(&word, 8);
        ucp_mem_h memh = nullptr;
        ucp_rkey_h rkey = nullptr;
        void *packed = nullptr;
        size_t length = 0;
        ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
        ASSERT_OK(ucp_rkey_pack(rank.context, memh, &packed, &length));
        std::string key = rank.gather(std::string((char *)packed, length))[1];
        uint64_t remote = rank.gather((uintptr_t)&word)[1];
        ucp_rkey_buffer_release(packed);
        rank.expect_traffic();
        rank.barrier();
        rank.barrier_without_progress();
        if (rank.id == 0) {
            ASSERT_OK(ucp_ep_rkey_unpack(rank.ep(), key.data(), &rkey));
            EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), "x", 1, remote, rkey, &NO_PARAM)));
            ucp_rkey_destroy(rkey);
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            rank.close();
            return;
        }
        EXPECT_TRUE(UCS_STATUS_IS_ERR(rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM))));
        rank.take_output();
    });
}

TEST_P(Ending, ReplyEndpointOutlivesTheAskersEndpointAndItsIdleConnections)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        static ucp_ep_h reply = nullptr;
        size_t answers = 0;
        set_am_handler(
            rank.worker, 0,
            [](void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *param) {
                reply = param->reply_ep;
                return UCS_OK;
            },
            nullptr);
        set_am_handler(rank.worker, 1, count_message, &answers);
        rank.exchange_addresses();
        if (rank.id == 0) {
            rank.progress_until([] { return reply != nullptr; });
            rank.settle();
            EXPECT_OK(rank.wait(ucp_am_send_nbx(reply, 1, nullptr, 0, "", 1, &NO_PARAM)));
            rank.barrier();
            return;
        }
        ucp_request_param_t asking = with_flags(UCP_AM_SEND_FLAG_REPLY);
        ucp_ep_h ep = rank.create_ep(rank.addresses[0]);
        EXPECT_OK(rank.wait(ucp_am_send_nbx(ep, 0, nullptr, 0, "", 1, &asking)));
        EXPECT_OK(close_ep(rank, ep));
        std::vector<ucp_worker_h> others(12);
        for (ucp_worker_h &other : others) {
            ucp_address_t *address = nullptr;
            size_t length = 0;
            ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &other));
            ASSERT_OK(ucp_worker_get_address(other, &address, &length));
            ep = rank.create_ep(std::string((char *)address, length));
            ucp_worker_release_address(other, address);
            EXPECT_OK(rank.wait(ucp_tag_send_nbx(ep, "", 1, 1, &NO_PARAM)));
            EXPECT_OK(close_ep(rank, ep));
        }
        rank.settle();
        rank.progress_until([&] { return answers == 1; });
        rank.barrier();
        for (ucp_worker_h other : others) {
            ucp_worker_destroy(other);
        }
    });
}

/* Handlers that take their time outlast any timer. The data is on the link that the peer opened. */
TEST_P(Ending, LastDataComesBeforeTheFailure)
{
    static size_t handled = 0, at_failure = 0;
    static int failures = 0;
    const size_t count = 400;
    job.start = Start::worker;
    job.ep_params = with_handler([](void *, ucp_ep_h, ucs_status_t) {
        at_failure = handled;
        failures++;
    });
    run([&](Rank &rank) {
        set_am_handler(
            rank.worker, 0,
            [](void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
                usleep(100);
                handled++;
                return UCS_OK;
            },
            nullptr);
        std::vector<std::string> addresses = (rank.exchange_addresses(), rank.addresses);
        rank.barrier_without_progress();
        rank.eps[rank.next] = rank.create_ep(addresses[rank.next]);
        rank.barrier_without_progress();
        rank.expect_traffic();
        rank.barrier();
        if (rank.id == 1) {
            for (size_t i = 0; i < count; i++) {
                EXPECT_OK(rank.wait(ucp_am_send_nbx(rank.ep(), 0, nullptr, 0, "", 1, &NO_PARAM)));
            }
            rank.flush();
            rank.kill(1);
        }
        while (failures == 0) {
            usleep(3000);
            ucp_worker_progress(rank.worker);
        }
        EXPECT_EQ(at_failure, count);
    });
}

TEST_P(Ending, ReceiveThatHasBegunEndsBeforeThePeersCloseIsReported)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        static ucp_ep_h ep = nullptr;
        static ucp_worker_h worker = rank.worker;
        static Completion receive;
        static int failures = 0;
        static ucp_ep_params_t params = with_handler([](void *, ucp_ep_h, ucs_status_t) {
            EXPECT_EQ(receive.calls, 1);
            failures++;
        });
        sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
        ucp_listener_h listener = nullptr;
        ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR, {}};
        Buffer out = Buffer::patterned(16 * MiB, 1), in(out.size());

        if (rank.id == 0) {
            ucp_listener_params_t listen = {};
            listen.field_mask =
                UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
            listen.sockaddr = {(sockaddr *)&address, sizeof(address)};
            listen.conn_handler.cb = [](ucp_conn_request_h request, void *) {
                params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
                params.conn_request = request;
                EXPECT_OK(ucp_ep_create(worker, &params, &ep));
            };
            ASSERT_OK(ucp_listener_create(worker, &listen, &listener));
            ASSERT_OK(ucp_listener_query(listener, &attr));
            receive.posted(rank.receive(in, 1, receive.for_tag_receive()));
        }
        address.sin_port = (in_port_t)rank.gather(((sockaddr_in *)&attr.sockaddr)->sin_port)[0];
        if (rank.id == 0) {
            while (failures == 0) {
                usleep(500);
                ucp_worker_progress(worker);
            }
            EXPECT_OK(receive.wait(rank));
            EXPECT_TRUE(in.holds(1));
            EXPECT_OK(close_ep(rank, ep));
            ucp_listener_destroy(listener);
        } else {
            params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
            params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
            params.sockaddr = {(sockaddr *)&address, sizeof(address)};
            ASSERT_OK(ucp_ep_create(worker, &params, &ep));
            void *send = ucp_tag_send_nbx(ep, out.data(), out.size(), 1, &NO_PARAM);
            EXPECT_OK(close_ep(rank, ep));
            EXPECT_OK(rank.wait(send));
        }
        rank.barrier();
    });
}

double thread_seconds()
{
    timespec time = {};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Against the time that opening them took, which a quadratic close passes a hundredfold. */
TEST_P(Ending, ClosingIsLinearInTheNumberOfEndpoints)
{
    for (uint32_t flags : {uint32_t{UCP_EP_CLOSE_FLAG_FORCE}, 0U}) {
        run([=](Rank &rank) {
            std::vector<ucp_ep_h> eps(rank.id == 0 ? 20000 : 0);
            double start = thread_seconds();
            for (ucp_ep_h &ep : eps) {
                ep = rank.create_ep(rank.addresses[1]);
                ucp_request_free(ucp_tag_send_sync_nbx(ep, "", 1, 1, &NO_PARAM));
            }
            double opening = thread_seconds() - start;
            rank.flush();

            start = thread_seconds();
            ucp_request_param_t param = with_flags(flags);
            for (size_t i = eps.size(); i-- > 0;) {
                void *request = ucp_ep_close_nbx(eps[i], &param);
                ASSERT_FALSE(UCS_PTR_IS_ERR(request));
                if (request != nullptr) {
                    ucp_request_free(request);
                }
                ucp_worker_progress(rank.worker);
            }
            EXPECT_LT(thread_seconds() - start, 10 * opening + 0.2);
            rank.barrier();
            rank.close();
        });
    }
}

} // namespace

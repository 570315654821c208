/* Connecting: in bursts, to what is slow or silent, and to workers that have gone. */
#include "faults.h"

#include <harness/listener.h>
#include <harness/wire.h>

#include <algorithm>
#include <csignal>
#include <sys/un.h>

using namespace harness;

namespace
{

class Connecting : public TransportTest
{
  protected:
    Connecting()
    {
        job.start = Start::worker;
    }
};
INSTANTIATE_OVER(Connecting, one_for_each_lane());

class Burst : public Connecting
{
  protected:
    Burst()
    {
        job.time_limit = 240;
    }
};
INSTANTIATE_OVER(Burst, one_for_each_lane());

void need_descriptors(rlim_t count)
{
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < count) {
        GTEST_SKIP() << "the hard limit of open files is below " << count;
    }
    set_limit(RLIMIT_NOFILE, count);
}

ucp_worker_h new_worker(Rank &rank)
{
    ucp_worker_h worker = nullptr;
    EXPECT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &worker));
    return worker;
}

void receive_from_each(
    Rank &rank, size_t count, const std::function<void()> &meanwhile = [] {})
{
    for (size_t i = 0; i < count; i++) {
        void *receive = ucp_tag_recv_nbx(rank.worker, nullptr, 0, 1, ALL_BITS, &NO_PARAM);
        rank.progress_until([&] { return meanwhile(), !is_pending(receive); });
        ASSERT_OK(rank.wait(receive));
    }
}

/* The server makes no call until all clients have dialled. */
void expect_all_to_connect(Rank &rank, size_t clients)
{
    Server server(rank, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    std::vector<End> ends(rank.id == 1 ? clients : 0);
    std::vector<void *> sends;

    for (End &end : ends) {
        end.connect(rank, server.port);
        sends.push_back(ucp_tag_send_nbx(end.ep, nullptr, 0, 1, &NO_PARAM));
    }
    rank.barrier_without_progress();
    rank.wait_all(sends);
    receive_from_each(rank, rank.id == 0 ? clients : 0);
    EXPECT_EQ(server.accepted.size(), rank.id == 0 ? clients : 0);
    EXPECT_EQ(rank.take_output(), "");
    server.finish();
}

TEST_P(Burst, OfClientsAllReachAListener)
{
    run([](Rank &rank) {
        size_t clients = short_or_full(4500, 10000);
        need_descriptors(clients * 2);
        expect_all_to_connect(rank, clients);
    });
}

TEST_P(Burst, OfMoreClientsThanTheServerHasDescriptorsWaitsItsTurn)
{
    run([](Rank &rank) {
        need_descriptors(rank.id == 0 ? 128 : 2000);
        expect_all_to_connect(rank, 600);
    });
}

/* The server is stopped at first, so that every backlog and socket on the way fills up. */
TEST_P(Burst, OfWorkersAllReachOneAddress)
{
    job.ranks = 5;
    run([](Rank &rank) {
        size_t each = short_or_full(300, 2500);
        need_descriptors(each * 4 + 500);
        rank.exchange_addresses();
        if (rank.id == 0) {
            rank.barrier();
            receive_from_each(rank, 4 * each);
            rank.barrier();
            return;
        }

        std::vector<ucp_worker_h> workers(each);
        std::generate(workers.begin(), workers.end(), [&] { return new_worker(rank); });
        rank.barrier();
        if (rank.id == 1) {
            stop(rank.pid_of(0));
        }
        std::vector<void *> sends;
        for (ucp_worker_h worker : workers) {
            ucp_ep_h ep = rank.create_ep(rank.addresses[0], worker);
            sends.push_back(ucp_tag_send_sync_nbx(ep, nullptr, 0, 1, &NO_PARAM));
        }
        kill(rank.pid_of(0), SIGCONT);
        while (std::any_of(sends.begin(), sends.end(), is_pending)) {
            std::for_each(workers.begin(), workers.end(), ucp_worker_progress);
            relax();
        }
        rank.wait_all(sends);
        rank.barrier();
        std::for_each(workers.begin(), workers.end(), ucp_worker_destroy);
    });
}

TEST(FullBacklog, OfALocalPeerIsWaitedOut)
{
    Job job;
    job.start = Start::worker;
    job.settings = {{"UCX_TLS", "shm"}, {"UCX_INSPECT", "n"}};
    run(job, [](Rank &rank) {
        rank.exchange_addresses();
        std::string address = rank.gather(listening_addresses().at(0))[0];
        Buffer data = rank.id == 1 ? Buffer::patterned(100, 1) : Buffer(100);
        if (rank.id == 0) {
            EXPECT_OK(rank.wait(rank.receive(data, 1)));
            EXPECT_TRUE(data.holds(1));
            return;
        }

        stop(rank.pid_of(0));
        for (int error = 0; error != EAGAIN;) {
            int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0);
            error = connect(fd, (const sockaddr *)address.data(), address.size()) == 0 ? 0 : errno;
            close(fd);
            ASSERT_TRUE(error == 0 || error == EAGAIN) << strerror(error);
        }
        rank.eps[0] = rank.create_ep(rank.addresses[0]);
        void *send = rank.send(data, 1);
        for (int i = 0; i < 20; i++, usleep(1000)) {
            ucp_worker_progress(rank.worker);
        }
        EXPECT_TRUE(is_pending(send));
        kill(rank.pid_of(0), SIGCONT);
        EXPECT_OK(rank.wait(send));
    });
}

/* ---- Time-outs ---- */

/* A program that is not Laneway, on loopback. */
struct Foreign {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address;

    explicit Foreign(uint16_t port = 0)
        : address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}
    {
        socklen_t length = sizeof(address);
        EXPECT_EQ(bind(fd, (sockaddr *)&address, length), 0) << strerror(errno);
        EXPECT_EQ(listen(fd, 8), 0);
        EXPECT_EQ(getsockname(fd, (sockaddr *)&address, &length), 0);
    }

    uint16_t port() const
    {
        return ntohs(address.sin_port);
    }
};

const Settings SHORT_TIMEOUT = {{"UCX_TCP_CONNECT_TIMEOUT", "500ms"},
                                {"UCX_TLS", "tcp"},
                                {"UCX_NET_DEVICES", "lo"},
                                {"UCX_INSPECT", "n"}};

TEST(SilentProgram, InPlaceOfAListenerTimesOut)
{
    run_alone(SHORT_TIMEOUT, [](Rank &rank) {
        Foreign silent;
        End end;
        rank.open();
        end.connect(rank, silent.port());
        EXPECT_STATUS(end.wait_for_error(rank), UCS_ERR_ENDPOINT_TIMEOUT);
        EXPECT_OK(end.close(rank));
    });
}

TEST(SilentProgram, OnTheFormerPortOfAWorkerTimesOut)
{
    run_alone(SHORT_TIMEOUT, [](Rank &rank) {
        rank.open();
        ucp_worker_h gone = new_worker(rank);
        std::string address = address_of(gone);
        std::vector<std::string> before = listening_addresses();
        ucp_worker_destroy(gone);
        before.erase(std::find(before.begin(), before.end(), listening_addresses().at(0)));
        Foreign silent(ntohs(((const sockaddr_in *)before.at(0).data())->sin_port));

        ucp_ep_h ep = rank.create_ep(address);
        EXPECT_STATUS(rank.wait(ucp_tag_send_sync_nbx(ep, "", 0, 1, &NO_PARAM)),
                      UCS_ERR_UNREACHABLE);
        EXPECT_TRUE(contains(rank.take_output(), "no answer within UCX_TCP_CONNECT_TIMEOUT"));
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
    });
}

TEST(SlowServer, MayAcceptAfterTheTimeout)
{
    Job job;
    job.start = Start::worker;
    job.settings = SHORT_TIMEOUT;
    job.settings["UCX_TCP_CONNECT_TIMEOUT"] = "1s";
    run(job, [](Rank &rank) {
        Server server(rank);
        End end;
        if (rank.id == 0) {
            server.request(0);
            usleep(1'200'000);
        }
        server.join(end);
        rank.expect_traffic(end.ep);
        server.finish();
    });
}

/* As when a batch system suspends a job while it connects. The dialling rank is continued first. */
TEST(SuspendedJob, IsNotChargedForTheTimeThatItWasStopped)
{
    Job job;
    job.ranks = 3;
    job.start = Start::worker;
    job.settings = SHORT_TIMEOUT;
    job.settings["UCX_TCP_CONNECT_TIMEOUT"] = "1s";
    run(job, [](Rank &rank) {
        rank.exchange_addresses();
        if (rank.id == 0) {
            stop(rank.pid_of(1));
            rank.eps[1] = rank.create_ep(rank.addresses[1]);
            void *send = ucp_tag_send_sync_nbx(rank.ep(), nullptr, 0, 1, &NO_PARAM);
            raise(SIGSTOP);
            EXPECT_OK(rank.wait(send));
        } else if (rank.id == 1) {
            receive_from_each(rank, 1);
        } else {
            await_stop(rank.pid_of(0));
            usleep(3'100'000);
            kill(rank.pid_of(0), SIGCONT);
            usleep(50'000);
            kill(rank.pid_of(1), SIGCONT);
        }
    });
}

/* A crowded acceptor drops a connection whose hello it has not seen for half a second. */
TEST(SlowClient, ThatWasDroppedDialsAgain)
{
    run_alone({}, [](Rank &rank) {
        Foreign server;
        End end;
        rank.open();
        end.connect(rank, server.port());
        int first = accept(server.fd, nullptr, nullptr);
        usleep(550'000);
        close(first);

        int second = accept(server.fd, nullptr, nullptr);
        ucs_hello_t hello = {};
        ASSERT_EQ(recv(second, &hello, sizeof(hello), MSG_WAITALL), (ssize_t)sizeof(hello));
        ASSERT_OK(ucs_hello_send(second, ucs_hello_answer(&hello, UCS_ERR_REJECTED), nullptr, 0));
        EXPECT_STATUS(end.wait_for_error(rank), UCS_ERR_REJECTED);
        EXPECT_OK(end.close(rank));
    });
}

/* ---- Destroyed workers ---- */

enum class Destroyed {
    before_connecting,
    before_use,
    after_use
};

/* Rank 1's first worker stays, so its process is there all along. */
TEST_P(Connecting, ToADestroyedWorkerFails)
{
    Failures failures;
    job.ep_params = failures.params();
    job.settings["UCX_IB_CONNECT_TIMEOUT"] = "inf";
    run([&](Rank &rank) {
        for (Destroyed when :
             {Destroyed::before_connecting, Destroyed::before_use, Destroyed::after_use}) {
            ucp_worker_h doomed = new_worker(rank);
            std::string address = rank.gather(address_of(doomed))[1];
            ucp_ep_h ep = nullptr;

            failures = {};
            if (rank.id == 0 && when != Destroyed::before_connecting) {
                ep = rank.create_ep(address);
            }
            if (when == Destroyed::after_use) {
                std::swap(rank.worker, rank.id == 1 ? doomed : rank.worker);
                EXPECT_OK(rank.wait(
                    rank.id == 0 ? ucp_tag_send_sync_nbx(ep, nullptr, 0, 1, &NO_PARAM)
                                 : ucp_tag_recv_nbx(rank.worker, nullptr, 0, 1, 1, &NO_PARAM)));
                rank.barrier();
                std::swap(rank.worker, rank.id == 1 ? doomed : rank.worker);
            }
            rank.barrier_without_progress();
            ucp_worker_destroy(doomed);
            rank.barrier_without_progress();
            if (rank.id == 0) {
                ep = ep != nullptr ? ep : rank.create_ep(address);
                EXPECT_NE(rank.wait(ucp_tag_send_sync_nbx(ep, "", 0, 1, &NO_PARAM)), UCS_OK);
                rank.progress_until([&] { return failures.calls == 1; });
                EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
            }
        }
        rank.take_output();
    });
}

/*
 * Rank 0 cannot take descriptors for a while, so what rank 1 sends it about links backs up. The
 * answer to rank 0's own link is then still unsent when the worker goes.
 */
TEST_P(Burst, DoesNotHideThatAWorkerWasDestroyed)
{
    Failures failures;
    run([&](Rank &rank) {
        need_descriptors(4000);
        rank.exchange_addresses();
        ucp_worker_h doomed = new_worker(rank);
        std::string doomed_address = rank.gather(address_of(doomed))[1];
        auto connect = [&](ucp_worker_h worker, const std::string &address) {
            ucp_ep_params_t params = failures.params();
            ucp_ep_h ep = nullptr;
            params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
            params.address = (const ucp_address_t *)address.data();
            EXPECT_OK(ucp_ep_create(worker, &params, &ep));
            return ep;
        };
        std::vector<ucp_worker_h> crowd;

        /* Only one side dials, so that there is one socket between the processes. */
        if (rank.id == 0) {
            rank.eps[1] = rank.create_ep(rank.addresses[1]);
            EXPECT_OK(rank.wait(ucp_tag_send_sync_nbx(rank.ep(), nullptr, 0, 1, &NO_PARAM)));
            int lowest_free = dup(STDERR_FILENO);
            close(lowest_free);
            set_limit(RLIMIT_NOFILE, lowest_free + (job.transport.lane == "shm" ? 1 : 1000));
        }
        receive_from_each(rank, rank.id);
        rank.barrier();
        while (rank.id == 1 && crowd.size() < 400) {
            connect(crowd.emplace_back(new_worker(rank)), rank.addresses[0]);
        }
        rank.barrier_without_progress();
        ucp_ep_h ep = rank.id == 0 ? connect(rank.worker, doomed_address) : nullptr;
        rank.barrier_without_progress();
        usleep(50'000); /* for rank 1's async thread to accept */
        ucp_worker_destroy(doomed);
        rank.barrier_without_progress();
        if (rank.id == 0) {
            set_limit(RLIMIT_NOFILE, 4000);
            rank.progress_until([&] { return failures.calls == 1; });
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
        }
        rank.barrier();
        std::for_each(crowd.begin(), crowd.end(), ucp_worker_destroy);
        rank.take_output();
    });
}

} // namespace

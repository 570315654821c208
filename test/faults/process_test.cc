/* The process's resources: running out of them, giving them back, and leaving them alone. */
#include "faults.h"

#include <csignal>
#include <fcntl.h>
#include <fstream>

using namespace harness;

namespace
{

class Process : public TransportTest
{
};
INSTANTIATE_OVER(Process, fault_transports());

class Resources : public TransportTest
{
};
INSTANTIATE_OVER(Resources, one_for_each_lane());

void await_output(Rank &rank, const std::string &part)
{
    std::string output;
    rank.progress_until([&] { return occurrences(output += rank.take_output(), part) > 0; });
}

TEST_P(Resources, SenderWithoutDescriptorsNamesTheLimitAndResumes)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        rank.exchange_addresses();
        if (rank.id == 0) {
            rlim_t former = set_limit(RLIMIT_NOFILE, 0);
            ucp_worker_h worker = nullptr;
            EXPECT_STATUS(ucp_worker_create(rank.context, &rank.job.worker_params, &worker),
                          UCS_ERR_EXCEEDS_LIMIT);
            EXPECT_TRUE(contains(rank.take_output(), "RLIMIT_NOFILE"));

            ucp_ep_h ep = rank.create_ep(rank.addresses[1]);
            EXPECT_STATUS(rank.wait(ucp_tag_send_sync_nbx(ep, "", 0, 1, &NO_PARAM)),
                          UCS_ERR_EXCEEDS_LIMIT);
            EXPECT_TRUE(contains(rank.take_output(), "RLIMIT_NOFILE"));
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
            set_limit(RLIMIT_NOFILE, former);
        }
        rank.connect();
        rank.expect_traffic();
    });
}

/* With one to spare, the connection is accepted, but what it carries does not fit. */
TEST_P(Resources, ReceiverWithoutDescriptorsLosesNothing)
{
    for (int spare = 0; spare <= (job.transport.lane == "shm" ? 2 : 0); spare++) {
        run([&](Rank &rank) {
            Buffer data = rank.id == 0 ? Buffer::patterned(100, 1) : Buffer(100);
            if (rank.id == 0) {
                rank.barrier();
                EXPECT_OK(rank.wait(rank.send(data, 1)));
                return;
            }
            rlim_t former = set_limit(RLIMIT_NOFILE, 64);
            std::vector<int> hoard;
            for (int fd = 0; (fd = dup(STDERR_FILENO)) >= 0;) {
                hoard.push_back(fd);
            }
            for (int i = 0; i < spare; i++) {
                close(hoard[i]);
            }
            rank.barrier();
            await_output(rank, "RLIMIT_NOFILE");
            set_limit(RLIMIT_NOFILE, former);
            EXPECT_OK(rank.wait(rank.receive(data, 1)));
            EXPECT_TRUE(data.holds(1));
        });
    }
}

TEST_P(Resources, ReceiverWithoutMemoryNamesTheLimitAndResumes)
{
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "AddressSanitizer cannot run under a limit on the address space";
#endif
    job.settings = {{"UCX_RNDV_THRESH", "inf"}};
    run([](Rank &rank) {
        /* Too much for any arena that the allocator already has. */
        Buffer data = rank.id == 0 ? Buffer::patterned(64 * MiB, 1) : Buffer(64 * MiB);
        rank.expect_traffic();
        if (rank.id == 0) {
            rank.barrier();
            EXPECT_OK(rank.wait(rank.send(data, 1)));
            return;
        }
        size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        rlim_t former = set_limit(RLIMIT_AS, pages * getpagesize() + 4 * MiB);
        ucp_mem_map_params_t params = map_params(nullptr, 64 * MiB);
        ucp_mem_h memh = nullptr;
        EXPECT_STATUS(ucp_mem_map(rank.context, &params, &memh), UCS_ERR_NO_MEMORY);
        EXPECT_TRUE(contains(rank.take_output(), "RLIMIT_AS"));
        rank.barrier();
        await_output(rank, "RLIMIT_AS");
        set_limit(RLIMIT_AS, former);
        EXPECT_OK(rank.wait(rank.receive(data, 1)));
        EXPECT_TRUE(data.holds(1));
        ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
        EXPECT_OK(ucp_mem_unmap(rank.context, memh));
    });
}

TEST(Descriptors, TwoRanksWorkWithin32)
{
    Job job;
    job.start = Start::process;
    job.features |= UCP_FEATURE_WAKEUP;
    run(job, [](Rank &rank) {
        set_limit(RLIMIT_NOFILE, 32);
        rank.open();
        rank.connect();
        Window window(rank, Memory::allocated, MiB);
        rank.expect_traffic();
        EXPECT_EQ(transports_of(rank.ep()), "shm ");
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* The full form is 256 ranks within 1,024. */
TEST(Descriptors, ManyRanksOfThreeWorkersNeedTwoForEachPeer)
{
    Job job;
    job.ranks = short_or_full(32, 256);
    job.start = Start::process;
    job.time_limit = 600;
    run(job, [](Rank &rank) {
        set_limit(RLIMIT_NOFILE, 4 * (rlim_t)rank.job.ranks);
        rank.open();
        std::vector<ucp_worker_h> workers = {rank.worker, nullptr, nullptr};
        std::vector<ucp_ep_h> eps(rank.job.ranks);
        for (int i = 0; i < 3; i++) {
            if (i > 0) {
                ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &workers[i]));
            }
            std::vector<std::string> addresses = rank.gather(address_of(workers[i]));
            for (int other = 0; other < rank.job.ranks; other++) {
                if (other != rank.id && (rank.id + other) % 3 == i) {
                    eps[other] = rank.create_ep(addresses[other], workers[i]);
                }
            }
        }
        all_to_all(rank, workers, eps, 64, 0);
        rank.barrier();
        EXPECT_EQ(ucs_counter_read("tcp.tx_bytes"), 0u);
        EXPECT_LE(open_descriptors().size(), 2u * rank.job.ranks + 24);
        EXPECT_EQ(rank.take_output(), "");
        rank.barrier();
        ucp_worker_destroy(workers[1]);
        ucp_worker_destroy(workers[2]);
    });
}

/* Every twentieth endpoint belongs to a new worker, so that it needs a new connection too. */
TEST_P(Resources, ConnectsAndClosesLeakNothing)
{
    job.start = Start::worker;
    job.time_limit = 300;
    run([](Rank &rank) {
        rank.exchange_addresses();
        auto connect_and_close = [&](int count) {
            Buffer data(2 * KiB);
            ucp_worker_h lasting = rank.worker;
            for (int i = 0; i < count; i++) {
                if (rank.id == 1) {
                    EXPECT_OK(rank.wait(rank.receive(data, 1)));
                    continue;
                }
                if (i % 20 == 0) {
                    ASSERT_OK(
                        ucp_worker_create(rank.context, &rank.job.worker_params, &rank.worker));
                }
                rank.eps[1] = rank.create_ep(rank.addresses[1]);
                EXPECT_OK(rank.wait(
                    ucp_tag_send_sync_nbx(rank.ep(), data.data(), data.size(), 1, &NO_PARAM)));
                rank.close_endpoints();
                if (rank.worker != lasting) {
                    ucp_worker_destroy(rank.worker);
                }
                rank.worker = lasting;
            }
            rank.settle();
        };
        connect_and_close(40);
        size_t descriptors = open_descriptors().size(), mappings = shared_mappings();
        size_t heap = heap_bytes();
        connect_and_close(short_or_full(1000, 10000));
        /* A peer's close is heard a little later. A leak ends the job at its time limit. */
        rank.progress_until([&] { return open_descriptors().size() <= descriptors; });
        rank.progress_until([&] { return shared_mappings() <= mappings; });
        rank.progress_until([&] { return heap_bytes() <= heap + 32 * KiB; });
    });
}

TEST_P(Process, KeepsItsSignalsAndLeaksNoDescriptorOverExec)
{
    job.start = Start::process;
    job.features |= UCP_FEATURE_WAKEUP;
    run([](Rank &rank) {
        auto handlers = [] {
            std::vector<sighandler_t> list;
            for (int signal = 1; signal < 32; signal++) {
                struct sigaction action = {};
                sigaction(signal, nullptr, &action);
                list.push_back(action.sa_handler);
            }
            return list;
        };
        signal(SIGPIPE, SIG_DFL);
        std::vector<sighandler_t> before = handlers();
        for (int fd : open_descriptors()) {
            fcntl(fd, F_SETFD, FD_CLOEXEC);
        }
        rank.open();
        rank.connect();
        Window window(rank, Memory::allocated, MiB);
        rank.expect_traffic();
        EXPECT_EQ(handlers(), before);
        for (int fd : open_descriptors()) {
            EXPECT_NE(fcntl(fd, F_GETFD), 0) << "descriptor " << fd;
        }

        /* Writes to a peer that has gone, unnoticed, are what raises SIGPIPE. */
        rank.barrier();
        rank.kill(1);
        Buffer data(32 * KiB);
        std::vector<void *> sends;
        for (int i = 0; i < 8; i++, usleep(1000)) {
            sends.push_back(rank.send(data, 1));
        }
        for (void *send : sends) {
            rank.wait(send);
        }
        EXPECT_NE(rank.wait(ucp_tag_send_sync_nbx(rank.ep(), "", 0, 1, &NO_PARAM)), UCS_OK);
        rank.take_output();
    });
}

TEST_P(Process, ForkedChildMayCleanUpAndExit)
{
    run([](Rank &rank) {
        Window window(rank, Memory::allocated, MiB);
        fill_pattern(window.local, MiB, 1);
        rank.expect_traffic();
        expect_clean_exit(start_child([&] {
            rank.close_endpoints();
            ucp_mem_unmap(rank.context, window.memh);
            rank.close();
#ifndef __SANITIZE_ADDRESS__ /* which would count the parent's objects as leaks */
            exit(EXIT_SUCCESS);
#endif
        }));
        rank.expect_traffic();
        EXPECT_TRUE(has_pattern(window.local, MiB, 1));
    });
}

TEST_P(Process, ForkedChildMayStartAContextOfItsOwn)
{
    run([](Rank &rank) {
        rank.expect_traffic();
        Buffer in(MiB);
        void *receive = rank.receive(in, 1);
        pid_t child = start_child([&] {
            rank.open();
            rank.eps[rank.next] = rank.create_ep(rank.addresses[rank.id]);
            EXPECT_OK(rank.wait(rank.send(Buffer::patterned(MiB, 2), 1)));
            rank.close_endpoints();
            rank.close();
        });
        EXPECT_OK(rank.wait(receive));
        EXPECT_TRUE(in.holds(2));
        expect_clean_exit(child);
        rank.expect_traffic();
    });
}

TEST_P(Process, ForkedChildDoesNotHideItsParentsDeath)
{
    Failures failures;
    job.ep_params = failures.params();
    run([&](Rank &rank) {
        rank.expect_traffic();
        pid_t child = rank.id == 1 ? fork() : -1;
        if (child == 0) {
            alarm(120);
            pause();
        }
        child = (pid_t)rank.gather(child)[1];
        rank.kill(1);
        rank.progress_until([&] { return failures.calls > 0; });
        EXPECT_EQ(kill(child, SIGKILL), 0);
    });
}

} // namespace

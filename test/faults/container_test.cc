/* Sandboxes and namespaces. */
#include "faults.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/uio.h>

using namespace harness;

namespace
{

/* What the next calls of cross-memory attach may move: each, and all of them together. */
size_t attach_piece = SIZE_MAX;
size_t attach_allowance = SIZE_MAX;

ssize_t attach(long call, pid_t pid, iovec local, const iovec *remote)
{
    if (before_attach) {
        before_attach();
    }
    local.iov_len = std::min({local.iov_len, attach_piece, attach_allowance});
    attach_allowance -= local.iov_len;
    return syscall(call, pid, &local, 1, remote, 1, 0);
}

} // namespace

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
extern "C" ssize_t process_vm_readv(pid_t pid, const iovec *local, unsigned long,
                                    const iovec *remote, unsigned long, unsigned long) noexcept
{
    return attach(SYS_process_vm_readv, pid, *local, remote);
}

extern "C" ssize_t process_vm_writev(pid_t pid, const iovec *local, unsigned long,
                                     const iovec *remote, unsigned long, unsigned long) noexcept
{
    return attach(SYS_process_vm_writev, pid, *local, remote);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

namespace
{

void deny_attach()
{
    deny_system_calls({SYS_process_vm_readv, SYS_process_vm_writev});
}

Job job_over(const char *transports)
{
    Job job;
    job.settings["UCX_TLS"] = transports;
    return job;
}

/* Each transfer that may use cross-memory attach, with a sender that is slow to help. */
void expect_large_transfers(Rank &rank, Window &window, uint64_t seed)
{
    Buffer out = Buffer::patterned(2 * MiB, seed), in(out.size()), fetched(out.size());
    if (rank.id == 1) {
        void *send = rank.send(out, 1);
        rank.flush();
        rank.barrier();
        rank.barrier_without_progress();
        EXPECT_OK(rank.wait(send));
    } else {
        rank.barrier();
        rank.probe(1);
        void *receive = rank.receive(in, 1);
        for (int i = 0; i < 10; i++, usleep(100)) {
            ucp_worker_progress(rank.worker);
        }
        rank.barrier();
        EXPECT_OK(rank.wait(receive));
        EXPECT_TRUE(in.holds(seed));
    }
    EXPECT_OK(rank.wait(
        ucp_put_nbx(rank.ep(), out.data(), out.size(), window.remote, window.rkey, &NO_PARAM)));
    rank.flush();
    EXPECT_OK(rank.wait(
        ucp_get_nbx(rank.ep(), fetched.data(), out.size(), window.remote, window.rkey, &NO_PARAM)));
    EXPECT_TRUE(fetched.holds(seed));
    rank.barrier();
    EXPECT_TRUE(has_pattern(window.local, out.size(), seed));
    rank.barrier();
}

void expect_attach_to_work(Rank &rank, Window &window)
{
    expect_large_transfers(rank, window, 1);
    if (ucs_counter_read("cma.bytes") == 0) {
        GTEST_SKIP() << "this machine does not allow cross-memory attach";
    }
}

TEST(Attach, DeniedFromTheStartFallsBack)
{
    run(job_over("shm"), [](Rank &rank) {
        deny_attach();
        Window window(rank, Memory::heap, 2 * MiB);
        expect_large_transfers(rank, window, 1);
        EXPECT_EQ(ucs_counter_read("cma.bytes"), 0u);
        EXPECT_GT(ucs_counter_read("bulk.refusals"), 0u);
    });
}

TEST(Attach, DeniedInMidJobFallsBackAndSaysSoOnce)
{
    Job job = job_over("shm");
    job.settings["UCX_LOG_LEVEL"] = "diag";
    run(job, [](Rank &rank) {
        Window window(rank, Memory::heap, 2 * MiB);
        expect_attach_to_work(rank, window);
        deny_attach();
        expect_large_transfers(rank, window, 2);
        expect_large_transfers(rank, window, 3);
        EXPECT_EQ(occurrences(rank.take_output(), "ptrace_scope"), 1u);
    });
}

TEST(Attach, DeniedToEitherSideEndsLoansAndSplits)
{
    for (int denied : {0, 1}) {
        Job job = job_over("shm");
        job.settings["UCX_SHM_SCHEME"] = "split";
        run(job, [&](Rank &rank) {
            if (rank.id == denied) {
                deny_attach();
            }
            for (int round = 0; round < 20; round++) {
                Buffer out = Buffer::patterned(round % 2 ? MiB : 20 * KiB, round), in(out.size());
                std::vector<void *> requests = {rank.receive(in, 1), rank.send(out, 1)};
                rank.wait_all(requests);
                ASSERT_TRUE(in.holds(round));
            }
            EXPECT_LE(ucs_counter_read("bulk.refusals"), 4u) << "it went on trying";
        });
    }
}

TEST(Attach, ThatReturnsShortLosesNothing)
{
    run(job_over("shm"), [](Rank &rank) {
        Window window(rank, Memory::heap, 2 * MiB);
        expect_attach_to_work(rank, window);
        attach_piece = 12345;
        expect_large_transfers(rank, window, 2);
        for (size_t allowance : {size_t{1}, 700 * KiB, 3 * MiB, 5 * MiB}) {
            attach_allowance = allowance;
            expect_large_transfers(rank, window, allowance + 2);
        }
        EXPECT_GT(ucs_counter_read("bulk.refusals"), 0u);
    });
}

TEST(ErrorHandling, KeepsSharedMemoryAndItsShortcuts)
{
    Failures failures;
    Job job;
    job.ep_params = failures.params();
    run(job, [](Rank &rank) {
        Window window(rank, Memory::allocated, 2 * MiB);
        expect_large_transfers(rank, window, 1);
        EXPECT_EQ(transports_of(rank.ep()), "shm ");
        EXPECT_GE(ucs_counter_read("mapped.bytes"), 4 * MiB);
        EXPECT_EQ(ucs_counter_read("tcp.tx_bytes"), 0u);
    });
}

/* Both ranks become process 1, with the same layout: attaching by pid would read oneself. */
void expect_shared_memory_between_containers(int more_kinds, const Settings &settings)
{
    Job job;
    job.start = Start::process;
    job.settings = settings;
    run(job, [&](Rank &rank) {
        enter_namespaces(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | more_kinds);
        if (mount("none", "/dev/shm", "tmpfs", MS_RDONLY, "size=4k") != 0) {
            GTEST_SKIP() << "cannot cover /dev/shm: " << strerror(errno);
        }
        expect_clean_exit(start_child([&] {
            ASSERT_EQ(getpid(), 1);
            rank.open();
            rank.connect();
            for (Memory kind : {Memory::heap, Memory::allocated}) {
                Window window(rank, kind, 2 * MiB);
                expect_large_transfers(rank, window, 1);
            }
            rank.expect_traffic();
            EXPECT_EQ(transports_of(rank.ep()), "shm ");
            EXPECT_EQ(ucs_counter_read("cma.bytes"), 0u);
            EXPECT_GT(ucs_counter_read("mapped.bytes"), 0u);
            rank.barrier();
            rank.close();
        }));
        /* The leak checker cannot start its thread in a PID namespace that has ended. */
        rank.kill(rank.id);
    });
}

TEST(Containers, ThatShareANetworkUseSharedMemory)
{
    expect_shared_memory_between_containers(0, {});
}

TEST(Containers, ThatShareAFolderUseSharedMemory)
{
    char folder[] = "/tmp/laneway-XXXXXX";
    ASSERT_NE(mkdtemp(folder), nullptr);
    expect_shared_memory_between_containers(CLONE_NEWNET,
                                            {{"UCX_SHM_DIR", folder}, {"UCX_TLS", "shm"}});
    EXPECT_EQ(rmdir(folder), 0) << "a socket was left behind";
}

} // namespace

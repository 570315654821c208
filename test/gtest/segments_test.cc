/* Sends of parts of files among pieces of memory: the datatype of ucp/base/segments.h. */
#include "harness/harness.h"

#include <ucp/base/segments.h>
#include <ucs/net/wire.h>
#include <ucs/stats/counters.h>
#include <ucs/sys/file.h>

#include <csignal>
#include <random>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

using namespace harness;

namespace
{

/* Segments whose bytes together are one pattern, with their table and memory in one mapping. */
class Source
{
  public:
    Source(Rank &rank, uint64_t seed, bool names_handle = true) : rank_(rank), seed_(seed)
    {
        ucp_mem_map_params_t params = map_params(nullptr, 8 * MiB);
        ucp_mem_attr_t attr = {};

        attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
        EXPECT_OK(ucp_mem_map(rank.context, &params, &memh_));
        EXPECT_OK(ucp_mem_query(memh_, &attr));
        table = (uct_segment_t *)attr.address;
        free_ = (char *)(table + UCT_MAX_SEGMENTS);
        param = with_datatype(UCP_DATATYPE_SEGMENTS);
        param.op_attr_mask |= names_handle ? UCP_OP_ATTR_FIELD_MEMH : 0;
        param.memh = memh_;
    }

    Source(const Source &) = delete;

    ~Source()
    {
        for (int fd : files_) {
            close(fd);
        }
        ucp_mem_unmap(rank_.context, memh_);
    }

    Source &memory(size_t size)
    {
        fill_pattern(free_, size, seed_, length);
        table[count++] = {(uintptr_t)free_, size, 0, 0, -1};
        free_ += size;
        length += size;
        return *this;
    }

    Source &file(size_t size, size_t offset = 1001)
    {
        std::vector<char> bytes(size + 100);
        int fd = files_.emplace_back(memfd_create("segment", 0));
        struct stat identity;

        fill_pattern(bytes.data(), size, seed_, length);
        EXPECT_EQ(pwrite(fd, bytes.data(), bytes.size(), (off_t)offset), (ssize_t)bytes.size());
        EXPECT_EQ(fstat(fd, &identity), 0);
        table[count++] = {offset, size, identity.st_dev, identity.st_ino, fd};
        length += size;
        return *this;
    }

    ucs_status_ptr_t send(ucp_tag_t tag = 1) const
    {
        return ucp_tag_send_nbx(rank_.ep(), table, count, tag, &param);
    }

    uct_segment_t *table;
    size_t count = 0;
    size_t length = 0;
    ucp_request_param_t param;

  private:
    Rank &rank_;
    uint64_t seed_;
    ucp_mem_h memh_ = nullptr;
    char *free_;
    std::vector<int> files_;
};

void expect_exchange(Rank &rank, const Source &source, uint64_t seed)
{
    Buffer in(source.length);
    void *send = source.send();

    EXPECT_OK(rank.wait(rank.receive(in, 1)));
    EXPECT_OK(rank.wait(send));
    EXPECT_TRUE(in.holds(seed));
}

class Segments : public TransportTest
{
};
INSTANTIATE_OVER(Segments, transports_and_thresholds());

TEST_P(Segments, AnyListArrivesWhole)
{
    run([](Rank &rank) {
        std::mt19937 random(6);

        for (uint64_t round = 0; round < 30; round++) {
            Source source(rank, round, round % 3 != 0);

            for (size_t left = round == 1 ? UCT_MAX_SEGMENTS : random() % 8; left > 0; left--) {
                bool is_file = random() % 2 == 0;
                size_t bits = random() % (is_file ? 22 : 18);
                size_t size = random() % (size_t{1} << bits);

                is_file ? source.file(size, random() % 10000) : source.memory(size);
            }
            expect_exchange(rank, source, round);
        }
    });
}

TEST_P(Segments, ReachAPeerThatCannotReadThem)
{
    job.start = Start::process;
    run([](Rank &rank) {
        ucs_wire_supported.features &= rank.id == 0 ? ~UCS_WIRE_SEGMENTS : ~0;
        rank.open();
        rank.connect();
        expect_exchange(rank, Source(rank, 1).memory(8).file(2 * MiB), 1);
        EXPECT_EQ(ucs_counter_read("shm.file_bytes"), 0U);
    });
}

TEST_P(Segments, ShortAndScatteredReceivesTakeThem)
{
    run([](Rank &rank) {
        Source source(rank, 2);
        source.memory(8).file(MiB).memory(8).file(MiB);
        Buffer part(MiB / 2), all(source.length);
        ucp_dt_iov_t halves[] = {{all.data(), 777}, {all.data() + 777, all.size() - 777}};
        ucp_request_param_t iov = with_datatype(ucp_dt_make_iov());
        std::vector<void *> sends = {source.send(1), source.send(2)};

        EXPECT_STATUS(rank.wait(rank.receive(part, 1)), UCS_ERR_MESSAGE_TRUNCATED);
        EXPECT_TRUE(part.holds(2));
        EXPECT_OK(rank.wait(ucp_tag_recv_nbx(rank.worker, halves, 2, 2, ALL_BITS, &iov)));
        EXPECT_TRUE(all.holds(2));
        rank.wait_all(sends);
    });
}

TEST_P(Segments, StreamsAndPutsTakeThem)
{
    run([](Rank &rank) {
        Source source(rank, 3);
        source.memory(5).file(300 * KiB).memory(70 * KiB).file(9);
        ucp_request_param_t whole = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
        Buffer in(source.length);
        size_t length;

        void *send = ucp_stream_send_nbx(rank.ep(), source.table, source.count, &source.param);
        EXPECT_OK(rank.wait(
            ucp_stream_recv_nbx(rank.eps[rank.previous], in.data(), in.size(), &length, &whole)));
        EXPECT_OK(rank.wait(send));
        EXPECT_TRUE(in.holds(3));

        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, source.length);

            EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), source.table, source.count, window.remote,
                                            window.rkey, &source.param)));
            rank.flush();
            rank.barrier();
            EXPECT_TRUE(has_pattern(window.local, source.length, 3));
        }
    });
}

class FileLane : public TransportTest
{
};
INSTANTIATE_OVER(FileLane, process_transports());

TEST_P(FileLane, FilesAreNotCopiedAtTheSender)
{
    run([](Rank &rank) {
        const Transport &transport = rank.job.transport;
        Source source(rank, 4);

        expect_exchange(rank, source.memory(8).file(3 * MiB), 4);
        EXPECT_EQ(ucs_counter_read("shm.file_bytes"), transport.cross_memory_attach ? 3 * MiB : 0);
        /* To be encrypted, they have to be read. */
        EXPECT_EQ(ucs_counter_read("tcp.file_bytes") > 2 * MiB,
                  transport.lane == "tcp" && transport.name != "encrypted");
    });
}

TEST_P(FileLane, AReceiverThatMayNotOpenFilesIsSentTheirBytes)
{
    run([](Rank &rank) {
        Source source(rank, 5);

        source.file(MiB).memory(8);
        rank.expect_traffic();
        deny_system_calls({SYS_openat});
        expect_exchange(rank, source, 5);
        EXPECT_EQ(ucs_counter_read("shm.file_bytes"), 0u);
    });
}

/* So it looks when /proc names another process. */
TEST_P(FileLane, AFileOfAnotherIdentityIsNotRead)
{
    run([](Rank &rank) {
        Source source(rank, 6);

        source.file(MiB).table[0].inode++;
        expect_exchange(rank, source, 6);
        EXPECT_EQ(ucs_counter_read("shm.file_bytes"), 0u);
    });
}

/* The socket fills up many times, and the files are closed as soon as the sends have ended. */
TEST_P(FileLane, ASlowReceiverGetsEveryByte)
{
    job.settings["UCX_RNDV_THRESH"] = "inf";
    run([](Rank &rank) {
        const size_t size = 24 * MiB;

        if (rank.id == 0) {
            Source source(rank, 7);
            EXPECT_OK(rank.wait(source.file(size / 2).memory(8).file(size / 2 - 8).send()));
        } else {
            Buffer in(size);
            void *receive = rank.receive(in, 1);
            rank.progress_until([&] {
                usleep(500);
                return !UCS_PTR_IS_PTR(receive) || ucp_request_is_completed(receive);
            });
            EXPECT_OK(rank.wait(receive));
            EXPECT_TRUE(in.holds(7));
        }
        rank.barrier_without_progress();
    });
}

TEST_P(FileLane, AFileThatEndsEarlyFailsBothEnds)
{
    run([](Rank &rank) {
        Source source(rank, 8);
        Buffer in(2 * MiB);

        rank.expect_traffic();
        rank.barrier();
        ASSERT_EQ(ftruncate(source.file(2 * MiB, 0).table[0].fd, 2 * MiB - 1), 0);
        EXPECT_NE(rank.wait(rank.id == 0 ? source.send() : rank.receive(in, 1)), UCS_OK);
        rank.barrier();
        EXPECT_EQ(bool(contains(rank.take_output(), "cannot read a file")), rank.id == 0);
    });
}

TEST_P(FileLane, AListTakenBackByAForcedCloseIsNeverDelivered)
{
    run([](Rank &rank) {
        Source source(rank, 9);
        Buffer in(MiB);

        rank.expect_traffic();
        void *send = rank.id == 0 ? source.file(MiB).send(9) : nullptr;
        if (rank.id == 1) {
            rank.probe(9);
        }
        rank.barrier();
        if (rank.id == 0) {
            ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(rank.ep(), &force)));
            rank.eps[rank.next] = nullptr;
            EXPECT_STATUS(rank.wait(send), UCS_ERR_CANCELED);
        }
        rank.barrier();
        if (rank.id == 1) {
            EXPECT_STATUS(rank.wait(rank.receive(in, 9)), UCS_ERR_CONNECTION_RESET);
        }
        rank.barrier();
    });
}

TEST_P(FileLane, BadListsAndReceivesAreRefused)
{
    run([](Rank &rank) {
        Source source(rank, 1);

        source.memory(8);
        EXPECT_STATUS(
            rank.wait(ucp_tag_recv_nbx(rank.worker, source.table, 1, 1, 0, &source.param)),
            UCS_ERR_INVALID_PARAM);
        source.table[0].start = 0;
        EXPECT_STATUS(rank.wait(source.send()), UCS_ERR_INVALID_PARAM);
        source.count = UCT_MAX_SEGMENTS + 1;
        EXPECT_STATUS(rank.wait(source.send()), UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), "at most 32 segments"));
    });
}

TEST(File, SendingToAClosedSocketRaisesNoSignal)
{
    run_alone({}, [](Rank &) {
        int file = memfd_create("file", 0), ends[2];
        sigset_t mask;

        signal(SIGPIPE, SIG_DFL);
        ASSERT_EQ(ftruncate(file, 100), 0);
        ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
        EXPECT_EQ(ucs_file_send(file, 10, ends[0], 50), 50);
        close(ends[1]);
        EXPECT_EQ(ucs_file_send(file, 10, ends[0], 50), -1);
        EXPECT_EQ(errno, EPIPE);
        pthread_sigmask(SIG_BLOCK, nullptr, &mask);
        EXPECT_FALSE(sigismember(&mask, SIGPIPE));
    });
}

} // namespace

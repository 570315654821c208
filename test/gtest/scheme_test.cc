/* Long messages between local peers, by each scheme: pipeline, read, split and streaming. */
#include "harness/harness.h"

#include <ucs/net/wire.h>
#include <ucs/stats/counters.h>

#include <random>
#include <unistd.h>

using namespace harness;

namespace
{

/* Below the threshold of a rendezvous on any processor, so it is eager or a loan. */
constexpr size_t LENT = 40 * KiB;

std::vector<Transport> schemes(const std::vector<std::string> &names)
{
    std::vector<Transport> list;

    for (const Transport &transport : transports()) {
        for (size_t i = 0; transport.name == "shm" && i < names.size(); i++) {
            list.push_back(transport);
            list.back().name = names[i];
            list.back().settings["UCX_SHM_SCHEME"] = names[i];
        }
    }
    return list;
}

uint64_t messages_by(const std::string &scheme)
{
    return ucs_counter_read(("shm." + scheme + "_messages").c_str());
}

void exchange(Rank &rank, size_t size, uint64_t seed)
{
    Buffer out = Buffer::patterned(size, seed), in(size);
    std::vector<void *> requests = {rank.receive(in, 1), rank.send(out, 1)};

    rank.wait_all(requests);
    ASSERT_TRUE(in.holds(seed)) << size << " bytes";
}

/* The first message of a size is eager, and brings the receiver's advice back. */
void get_advice(Rank &rank)
{
    exchange(rank, LENT, 0);
    exchange(rank, MiB, 0);
    if (ucs_counter_read("bulk.refusals") > 0) {
        GTEST_SKIP() << "this machine does not allow cross-memory attach";
    }
    rank.barrier();
}

class Scheme : public TransportTest
{
};
INSTANTIATE_OVER(Scheme, schemes({"pipeline", "read", "split", "streaming"}));

TEST_P(Scheme, IsForcedByItsSettingAndShown)
{
    job.settings["UCX_PROTO_INFO"] = "y";
    run([](Rank &rank) {
        const std::string &name = rank.job.transport.name;

        get_advice(rank);
        EXPECT_TRUE(contains(rank.take_output(), "eager, by " + name));
        uint64_t before = messages_by(name);
        for (int round = 0; round < 200; round++) {
            exchange(rank, MiB / 4, round);
        }
        EXPECT_EQ(messages_by(name) - before, 200u);
        EXPECT_EQ(ucs_counter_read("shm.scheme_changes"), 0u);
    });
}

/* Receives come early, late or too short, and either side goes away for longer than a loan. */
TEST_P(Scheme, KeepsEveryByteAndTheOrderWhoeverPauses)
{
    run([](Rank &rank) {
        std::mt19937 sizes(GTEST_FLAG_GET(random_seed)), pauses(rank.id);
        auto dawdle = [&] {
            for (unsigned polls = pauses() % 4; polls > 0; polls--) {
                ucp_worker_progress(rank.worker);
            }
            if (pauses() % 8 == 0) {
                usleep(pauses() % 600);
            }
        };

        for (uint64_t round = 0; round < 25; round++) {
            std::vector<Buffer> out, in;
            std::vector<void *> sends, receives;

            for (uint64_t i = 0; i < 12; i++) {
                size_t size = sizes() % 4 == 0 ? sizes() % (i == 0 ? 5 * MiB : 300 * KiB)
                                               : 16 * KiB - 1 + sizes() % (48 * KiB);
                out.push_back(Buffer::patterned(size, round + i));
                in.emplace_back(i == 5 ? size / 3 : size);
            }
            for (size_t i = 0; i < out.size(); i++) {
                sends.push_back(rank.send(out[i], 1));
                dawdle();
                receives.push_back(rank.receive(in[i], 1));
            }
            for (size_t i = 0; i < out.size(); i++) {
                EXPECT_OK(rank.wait(sends[i]));
                memset(out[i].data(), 0, out[i].size());
                dawdle();
            }
            for (size_t i = 0; i < out.size(); i++) {
                bool is_cut = in[i].size() < out[i].size();
                EXPECT_STATUS(rank.wait(receives[i]), is_cut ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
                ASSERT_TRUE(is_cut ? in[i].guards_intact() : in[i].holds(round + i));
            }
        }
    });
}

class Loan : public TransportTest
{
};
INSTANTIATE_OVER(Loan, schemes({"read", "split"}));

TEST_P(Loan, IsReadWhileItsSenderIsAwayAndEndsWithoutAReceive)
{
    run([](Rank &rank) {
        Buffer buffer = rank.id == 0 ? Buffer::patterned(LENT, 1) : Buffer(LENT);

        /* A recall, on a busy machine, makes the next message eager. */
        get_advice(rank);
        rank.settle();
        rank.barrier();
        uint64_t before = ucs_counter_read("cma.bytes");
        rank.barrier_without_progress();
        void *send = rank.id == 0 ? rank.send(buffer, 2) : nullptr;
        if (rank.id == 1) {
            rank.probe(2);
            EXPECT_EQ(ucs_counter_read("cma.bytes") - before, LENT);
        }
        rank.barrier_without_progress();
        if (rank.id == 0) {
            EXPECT_OK(rank.wait(send));
            memset(buffer.data(), 0, LENT);
        }
        rank.barrier();
        if (rank.id == 1) {
            EXPECT_OK(rank.wait(rank.receive(buffer, 2)));
            EXPECT_TRUE(buffer.holds(1));
        }
    });
}

TEST_P(Loan, EndsWithoutItsReceiverAndOutlivesItsSender)
{
    for (bool is_posted : {false, true}) {
        run([&](Rank &rank) {
            std::vector<Buffer> buffers;
            std::vector<void *> requests;

            get_advice(rank);
            for (uint64_t i = 0; i < 4; i++) {
                buffers.push_back(rank.id == 0 ? Buffer::patterned(LENT, i) : Buffer(LENT));
                if (rank.id == 1 && is_posted) {
                    requests.push_back(rank.receive(buffers[i], 2));
                }
            }
            rank.barrier_without_progress();
            for (size_t i = 0; rank.id == 0 && i < buffers.size(); i++) {
                requests.push_back(rank.send(buffers[i], 2));
            }
            if (rank.id == 0) {
                rank.wait_all(requests);
                buffers.clear();
            }
            rank.barrier_without_progress();
            rank.kill(0);
            for (size_t i = 0; i < buffers.size(); i++) {
                EXPECT_OK(rank.wait(is_posted ? requests[i] : rank.receive(buffers[i], 2)));
                EXPECT_TRUE(buffers[i].holds(i));
            }
        });
    }
}

TEST_P(Loan, HasEndedWhenAFlushHas)
{
    for (bool of_worker : {false, true}) {
        run([&](Rank &rank) {
            Buffer buffer = rank.id == 0 ? Buffer::patterned(LENT, 1) : Buffer(LENT);

            get_advice(rank);
            rank.barrier_without_progress();
            if (rank.id == 0) {
                ucp_request_free(rank.send(buffer, 2));
                EXPECT_OK(rank.wait(of_worker ? ucp_worker_flush_nbx(rank.worker, &NO_PARAM)
                                              : ucp_ep_flush_nbx(rank.ep(), &NO_PARAM)));
                memset(buffer.data(), 0, LENT);
            }
            rank.barrier_without_progress();
            if (rank.id == 1) {
                EXPECT_OK(rank.wait(rank.receive(buffer, 2)));
                EXPECT_TRUE(buffer.holds(1));
            }
        });
    }
}

TEST_P(Loan, ThatIsRecalledLeavesARendezvousReadable)
{
    run([](Rank &rank) {
        Buffer large = Buffer::patterned(MiB, rank.id), small = Buffer::patterned(LENT, rank.id);
        void *send = nullptr;

        get_advice(rank);
        rank.barrier_without_progress();
        if (rank.id == 0) {
            send = rank.send(large, 2);
            EXPECT_OK(rank.wait(rank.send(small, 3)));
            memset(small.data(), 0, LENT);
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            EXPECT_OK(rank.wait(rank.receive(large, 2)));
            EXPECT_OK(rank.wait(rank.receive(small, 3)));
            EXPECT_TRUE(large.holds(0));
            EXPECT_TRUE(small.holds(0));
            EXPECT_EQ(ucs_counter_read("bulk.refusals"), 0u);
        }
        rank.barrier_without_progress();
        EXPECT_OK(rank.wait(send));
    });
}

TEST_P(Loan, TakenBackByAForcedCloseIsNeverDelivered)
{
    run([](Rank &rank) {
        Buffer buffer = Buffer::patterned(LENT, 1);

        get_advice(rank);
        rank.settle();
        rank.barrier();
        rank.barrier_without_progress();
        if (rank.id == 0) {
            ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
            void *send = rank.send(buffer, 2);
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(rank.ep(), &force)));
            rank.eps[rank.next] = nullptr;
            EXPECT_STATUS(rank.wait(send), UCS_ERR_CANCELED);
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            EXPECT_STATUS(rank.wait(rank.receive(buffer, 2)), UCS_ERR_CONNECTION_RESET);
        }
        rank.barrier();
    });
}

class Measured : public TransportTest
{
};
INSTANTIATE_OVER(Measured, schemes({"auto"}));

/* Only one end chooses here. Whether it tries a split too depends on what the read costs. */
TEST_P(Measured, BothEndsOfAnExchangeTryReading)
{
    for (size_t size : {LENT, MiB / 2}) {
        run([&](Rank &rank) {
            get_advice(rank);
            for (int round = 0; round < 2000; round++) {
                exchange(rank, size, round);
                if (rank.gather(messages_by("read") > 0) == std::vector<uint64_t>{1, 1}) {
                    return;
                }
            }
            FAIL() << "reading was never tried";
        });
    }
}

TEST_P(Measured, GetsPastReadsForAReceiverThatScatters)
{
    run([](Rank &rank) {
        const ucp_request_param_t scattered = with_datatype(ucp_dt_make_iov());

        get_advice(rank);
        for (int round = 0; round < 600; round++) {
            Buffer buffer = rank.id == 0 ? Buffer::patterned(LENT, round) : Buffer(LENT);
            ucp_dt_iov_t parts[] = {{buffer.data(), 100}, {buffer.data() + 100, LENT - 100}};

            EXPECT_OK(rank.wait(
                rank.id == 0 ? rank.send(buffer, 2)
                             : ucp_tag_recv_nbx(rank.worker, parts, 2, 2, ALL_BITS, &scattered)));
            ASSERT_TRUE(buffer.holds(round));
            rank.barrier();
        }
        uint64_t counted = messages_by("pipeline") + messages_by("read") + messages_by("split");
        EXPECT_GE(counted, rank.id == 1 ? 600u : 0u) << "the chooser no longer hears of them";
    });
}

TEST_P(Scheme, IsThePipelineWithAPeerThatLacksTheOthers)
{
    job.start = Start::process;
    run([](Rank &rank) {
        ucs_wire_supported.features &= rank.id == 1 ? ~UCS_WIRE_SCHEMES : ~0;
        rank.open();
        rank.connect();
        for (size_t size : {LENT, LENT, MiB}) {
            exchange(rank, size, size);
        }
        EXPECT_EQ(messages_by("read") + messages_by("split"), 0u);
    });
}

} // namespace

/* Transfers in which one side stops calling progress, and the other has to do without it. */
#include "harness/harness.h"

#include <ucs/stats/counters.h>

#include <random>
#include <unistd.h>

using namespace harness;

namespace
{

class Unaided : public TransportTest
{
};
INSTANTIATE_OVER(Unaided, process_transports());

/* The stalls fall anywhere in a transfer, so reading from the end meets the pipeline anywhere. */
TEST_P(Unaided, RendezvousIsWholeWhereverItsSenderStalls)
{
    run([](Rank &rank) {
        std::mt19937 random(3);

        for (uint64_t round = 0; round < 40; round++) {
            Buffer buffer(MiB + random() % (2 * MiB));
            unsigned polls = random() % 200;

            if (rank.id == 1) {
                EXPECT_OK(rank.wait(rank.receive(buffer, round)));
                ASSERT_TRUE(buffer.holds(round));
                continue;
            }
            fill_pattern(buffer.data(), buffer.size(), round);
            void *send = rank.send(buffer, round);
            while (polls-- > 0) {
                ucp_worker_progress(rank.worker);
            }
            usleep(round * 5);
            EXPECT_OK(rank.wait(send));
            memset(buffer.data(), 0, buffer.size());
        }
    });
}

TEST_P(Unaided, BufferTakenBackByAForcedCloseIsNeverDelivered)
{
    run([](Rank &rank) {
        Buffer buffer = Buffer::patterned(2 * MiB, 1);

        rank.expect_traffic();
        void *send = rank.id == 0 ? rank.send(buffer, 9) : nullptr;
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

        /* The sender stays away at first, so that the receiver tries to read for itself. */
        void *receive = rank.id == 1 ? rank.receive(buffer, 9) : nullptr;
        for (double end = now() + 0.02; rank.id == 1 && now() < end;) {
            ucp_worker_progress(rank.worker);
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            EXPECT_STATUS(rank.wait(receive), UCS_ERR_CONNECTION_RESET);
        }
        rank.barrier();
    });
}

TEST_P(Unaided, SynchronousSendEndsThoughItsReceiverOpenedTheLinkAndNeverProgressesAgain)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        Buffer buffer = Buffer::patterned(8, 1);

        rank.exchange_addresses();
        if (rank.id == 1) {
            /* Asking for errors opens the link at once, and the sender then adopts it. */
            ucp_ep_params_t params = {};
            params.field_mask =
                UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
            params.address = (const ucp_address_t *)rank.addresses[0].data();
            params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
            ucp_ep_h ep = nullptr;
            ASSERT_OK(ucp_ep_create(rank.worker, &params, &ep));
        }
        rank.barrier();
        if (rank.id == 0) {
            rank.progress_until([] { return ucs_counter_read("links.opened") == 1; });
            ucp_ep_h ep = rank.create_ep(rank.addresses[1]);
            EXPECT_OK(rank.wait(ucp_tag_send_sync_nbx(ep, buffer.data(), 8, 1, &NO_PARAM)));
        } else {
            rank.probe(1);
            EXPECT_EQ(rank.receive(buffer, 1), nullptr);
        }
        rank.barrier_without_progress();
    });
}

/* Whichever halves the target happens to copy, the bytes are the same. */
TEST_P(Unaided, LongPutsAndGetsAreWholeWhileTheTargetComesAndGoes)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 5 * MiB);
        std::mt19937 random(4);
        Buffer done(1);

        if (rank.id == 1) {
            void *receive = rank.receive(done, 1);
            rank.progress_until([&] {
                if (random() % 2000 == 0) {
                    usleep(100);
                }
                return !UCS_PTR_IS_PTR(receive) || ucp_request_is_completed(receive);
            });
            EXPECT_OK(rank.wait(receive));
            return;
        }
        for (uint64_t round = 0; round < 40; round++) {
            size_t size = 60 * KiB + random() % (round % 4 == 0 ? 4 * MiB : 200 * KiB);
            uint64_t address = window.remote + random() % KiB;
            Buffer out = Buffer::patterned(size, round), in(size);

            EXPECT_OK(rank.wait(
                ucp_put_nbx(rank.ep(), out.data(), size, address, window.rkey, &NO_PARAM)));
            rank.flush();
            EXPECT_OK(rank.wait(
                ucp_get_nbx(rank.ep(), in.data(), size, address, window.rkey, &NO_PARAM)));
            ASSERT_TRUE(in.holds(round));
        }
        EXPECT_OK(rank.wait(rank.send(done, 1)));
    });
}

TEST(UnusedLink, EndsQuietlyWhenItsPeerLeaves)
{
    Job job;
    job.settings["UCX_NET_DEVICES"] = "lo";
    job.start = Start::worker;
    run(job, [](Rank &rank) {
        ucp_ep_h ep = nullptr;

        rank.exchange_addresses();
        if (rank.id == 0) {
            ucp_ep_params_t params = {};
            params.field_mask =
                UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
            params.address = (const ucp_address_t *)rank.addresses[1].data();
            params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
            ASSERT_OK(ucp_ep_create(rank.worker, &params, &ep));
        } else {
            rank.progress_until([] { return ucs_counter_read("links.opened") == 1; });
        }
        rank.barrier();
        if (rank.id == 1) {
            rank.close();
            return;
        }

        char byte = 0;
        size_t length = 0;
        EXPECT_STATUS(rank.wait(ucp_stream_recv_nbx(ep, &byte, 1, &length, &NO_PARAM)),
                      UCS_ERR_CONNECTION_RESET);
        EXPECT_OK(rank.wait(ucp_ep_flush_nbx(ep, &NO_PARAM)));
        EXPECT_EQ(ucs_counter_read("links.opened"), 1u);
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* In fragments, through the link's own buffer, it would take over a hundred polls. */
TEST(Self, ALongMessageIsCopiedOnce)
{
    run_alone({}, [](Rank &rank) {
        rank.open();
        Buffer out = Buffer::patterned(16 * MiB, 1), in(16 * MiB);
        rank.exchange_addresses();
        ucp_ep_h ep = rank.create_ep(rank.addresses[0]);
        void *receive = rank.receive(in, 1);
        void *send = ucp_tag_send_nbx(ep, out.data(), out.size(), 1, &NO_PARAM);

        for (int poll = 0; poll < 5; poll++) {
            ucp_worker_progress(rank.worker);
        }
        EXPECT_TRUE(in.holds(1));
        EXPECT_OK(rank.wait(receive));
        EXPECT_OK(rank.wait(send));
    });
}

} // namespace

/* Networks that are not perfect: separate rails, routers, loss, and ports or adapters that fail. */
#include "fixture.h"

#include <atomic>
#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

using namespace verbs_test;

namespace
{

class Network : public VerbsTest
{
  protected:
    void SetUp() override
    {
        VerbsTest::SetUp();
        job.settings["UCX_IB_RX_QUEUE_LEN"] = "64";
    }

    void TearDown() override
    {
        if (!undo.empty()) {
            shell(undo);
        }
    }

    /* Adds far0, whose packets pass through a router. */
    void add_router()
    {
        routed("up");
        undo = ROUTED_NETWORK " down";
    }

    static void routed(const std::string &command)
    {
        shell(ROUTED_NETWORK " " + command);
    }

    /* Each rank gets its own devices. */
    void run_on(const std::string &first, const std::string &second, const Body &body)
    {
        job.start = Start::process;
        run([&](Rank &rank) {
            setenv("UCX_NET_DEVICES", (rank.id == 0 ? first : second).c_str(), 1);
            rank.open();
            rank.connect();
            body(rank);
        });
    }

    std::string undo;
};

using NetworkModes = InEachMode<Network>;
INSTANTIATE_IN_MODES(NetworkModes, "rc", "ud", "ib");

/* An end that follows the other before it has noticed the failure does not count it. */
bool has_failed_over(Rank &rank)
{
    std::vector<uint64_t> counts = rank.gather(ucs_counter_read("failovers"));
    return counts[0] + counts[1] > 0;
}

/* Whether both ranks' messages leave through a device, judged from one turn of a conversation. */
class Tap
{
  public:
    explicit Tap(std::string device) : device_(std::move(device)), packets_(packets_of(device_))
    {
    }

    bool carries_the_traffic()
    {
        uint64_t before = std::exchange(packets_, packets_of(device_));
        return packets_ - before >= Conversation::PACKETS_PER_TURN;
    }

  private:
    std::string device_;
    uint64_t packets_;
};

/* The subnets of rxe0 and rxe1 are not joined. */
TEST_F(Network, RailsThatAreSeparateNetworksNeedNoSetting)
{
    uint64_t before = packets_of("rxe0");
    for (auto [first, second] : {std::pair("all", "rxe1"), std::pair("rxe1", "all")}) {
        run_on(first, second, [](Rank &rank) {
            pass(rank, 64 * KiB);
            EXPECT_EQ(ucs_counter_read("rdma.bytes"), rank.id == 1 ? 64 * KiB : 0);
        });
    }
    EXPECT_LT(packets_of("rxe0") - before, 64U);
}

TEST_F(Network, PortThatDoesNotReachThePeerSoonGivesWayToTcp)
{
    allow_tcp();
    job.settings["UCX_IB_CONNECT_TIMEOUT"] = "inf";
    run_on("rxe0,lo", "rxe1,lo", [](Rank &rank) {
        double start = now();
        pass(rank, KiB);
        if (rank.id == 0) {
            printf("The first message took %.2f s\n", now() - start);
        }
        EXPECT_GE(ucs_counter_read(rank.id == 0 ? "tcp.tx_bytes" : "tcp.rx_bytes"), KiB);
    });
}

/* far0 is the first choice, and in the peer's subnet. */
TEST_F(Network, DeadFirstRailIsPassedOver)
{
    add_router();
    routed("netem loss 100%");
    run_on("far0,rxe1", "far0,rxe1", [](Rank &rank) {
        pass(rank, 64 * KiB);
        pass(rank, 512 * KiB);
        pass(rank, 256 * KiB);
        EXPECT_GE(ucs_counter_read("rdma.bytes"), rank.id == 1 ? 320 * KiB : 0);
    });
}

TEST_F(Network, SlowAddressResolutionHoldsUpNothingElse)
{
    job.start = Start::process;
    run([](Rank &rank) {
        static std::atomic<bool> is_held, may_go_on;
        spy::before_create_ah = [](const ibv_ah_attr &) {
            for (is_held = true; !may_go_on;) {
                usleep(1000);
            }
        };
        may_go_on = rank.id == 1;
        rank.open();
        rank.connect();
        Buffer message = Buffer::patterned(8, 1), in(8);
        void *request = rank.id == 0 ? rank.send(message, 1) : rank.receive(in, 1);
        if (rank.id == 0) {
            /* Making a worker takes the async lock. */
            ucp_worker_h other = nullptr;
            rank.progress_until([] { return is_held.load(); });
            ASSERT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &other));
            ucp_worker_destroy(other);
            may_go_on = true;
        }
        EXPECT_OK(rank.wait(request));
        rank.barrier();
    });
}

TEST_P(NetworkModes, PacketsFitTheRoutersMtu)
{
    add_router();
    routed("mtu 1500");
    job.settings["UCX_NET_DEVICES"] = "far0";
    job.settings["UCX_FAILOVER"] = "n";
    run([](Rank &rank) {
        pass(rank, 8000);
        pass(rank, 64 * KiB);
        EXPECT_TRUE(spy::queue_pairs().empty() || spy::last_route().path_mtu == IBV_MTU_1024);
    });
}

TEST_F(Network, DatagramsSurviveLossDuplicatesAndReordering)
{
    add_router();
    routed("netem delay 1ms 1ms loss 5% duplicate 5% reorder 25%");
    job.settings["UCX_TLS"] = "ud,self";
    job.settings["UCX_NET_DEVICES"] = "far0";
    job.settings["UCX_FAILOVER"] = "n";
    run([](Rank &rank) {
        Conversation conversation(rank);
        conversation.go_on_until(
            [] { return ucs_counter_read("rc_verbs.datagrams_resent") >= 50; });
        pass(rank, 256 * KiB);
        rank.flush();
        rank.barrier();
    });
}

void fall_silent_and_go_on_by_rxe1(Rank &rank)
{
    Conversation conversation(rank);
    conversation.go_on_until([] { return true; });
    if (rank.id == 0) {
        shell(ROUTED_NETWORK " netem loss 100%");
    }
    rank.barrier();
    Tap tap("rxe1");
    conversation.go_on_until([&] { return tap.carries_the_traffic(); });
    rank.take_output();
}

TEST_P(NetworkModes, SilentPortFailsOverToAnother)
{
    add_router();
    job.settings["UCX_NET_DEVICES"] = "far0,rxe1";
    run(fall_silent_and_go_on_by_rxe1);
}

/* Such a link cannot be told from one to a stopped peer, so it is kept until another works. */
TEST_F(Network, SilentPortFailsOverWithoutRdmaCm)
{
    add_router();
    job.settings["UCX_TLS"] = "ud,self";
    job.settings["UCX_NET_DEVICES"] = "far0,rxe1";
    job.settings["UCX_KEEPALIVE_TIMEOUT"] = "inf";
    job.start = Start::process;
    run([](Rank &rank) {
        spy::hides_rdma_cm = true;
        deny_system_calls({SYS_pidfd_open});
        rank.open();
        rank.connect();
        fall_silent_and_go_on_by_rxe1(rank);
    });
}

TEST_P(NetworkModes, PortThatGoesDownFailsOverToAnother)
{
    undo = "ip link set rail0 up && ip link set rail1 up";
    run([](Rank &rank) {
        Conversation conversation(rank);
        Tap first("rxe0"), second("rxe1");
        conversation.go_on_until([] { return true; });
        for (Tap *next : {&second, &first}) {
            if (rank.id == 0) {
                shell(next == &second ? "ip link set rail0 down"
                                      : "ip link set rail0 up && ip link set rail1 down");
            }
            rank.barrier();
            next->carries_the_traffic();
            conversation.go_on_until([&] { return next->carries_the_traffic(); });
            pass(rank, 64 * KiB);
        }
        conversation.go_on_until([&] { return has_failed_over(rank); });
        rank.take_output();
    });
}

TEST_F(Network, ConnectionGoesOnByTcpAndComesBack)
{
    allow_tcp();
    undo = "ip link set rail0 up";
    job.settings["UCX_NET_DEVICES"] = "rxe0,lo";
    run([](Rank &rank) {
        Conversation conversation(rank);
        Tap tap("rxe0");
        conversation.go_on_until([&] { return tap.carries_the_traffic(); });
        uint64_t by_tcp = ucs_counter_read("tcp.tx_bytes");
        if (rank.id == 0) {
            shell("ip link set rail0 down");
        }
        conversation.go_on_until(
            [&] { return has_failed_over(rank) && ucs_counter_read("tcp.tx_bytes") > by_tcp; });
        pass(rank, 64 * KiB);

        if (rank.id == 0) {
            shell("ip link set rail0 up");
        }
        tap.carries_the_traffic();
        conversation.go_on_until([&] { return tap.carries_the_traffic(); });
        uint64_t by_rdma = ucs_counter_read("rdma.bytes");
        /* The two ends move back one after the other, and until then data goes by message. */
        do {
            pass(rank, 64 * KiB);
        } while (rank.gather(ucs_counter_read("rdma.bytes") - by_rdma)[1] == 0);
        std::vector<std::string> outputs = rank.gather(rank.take_output());
        EXPECT_TRUE(contains(outputs[0] + outputs[1], "went on by lo"));
    });
}

TEST_F(Network, ConnectionMadeDuringAnOutageMovesToVerbs)
{
    allow_tcp();
    undo = "ip link set rail0 up";
    job.settings["UCX_NET_DEVICES"] = "rxe0,lo";
    run([](Rank &rank) {
        Conversation conversation(rank);
        if (rank.id == 0) {
            shell("ip link set rail0 down");
        }
        rank.settle();
        conversation.go_on_until([] { return ucs_counter_read("tcp.tx_bytes") > 0; });
        if (rank.id == 0) {
            shell("ip link set rail0 up");
        }
        Tap tap("rxe0");
        conversation.go_on_until([&] { return tap.carries_the_traffic(); });
        rank.take_output();
    });
}

TEST_F(Network, PortComesBackOnAnAdapterThatCannotResetQueuePairs)
{
    allow_tcp();
    undo = "ip link set rail0 up";
    job.settings["UCX_NET_DEVICES"] = "rxe0,lo";
    job.start = Start::process;
    run([](Rank &rank) {
        static std::atomic<bool> is_down;
        spy::fails_on_reset = true;
        spy::after_event = [](ibv_async_event &event) {
            if (event.event_type == IBV_EVENT_PORT_ERR) {
                is_down = true;
            }
        };
        rank.open();
        rank.connect();
        rank.settle();
        if (rank.id == 0) {
            shell("ip link set rail0 down");
        }
        while (!is_down) {
            usleep(1000);
        }
        rank.settle();
        if (rank.id == 0) {
            shell("ip link set rail0 up");
        }
        rank.settle();

        Conversation conversation(rank);
        Tap tap("rxe0");
        conversation.go_on_until([&] { return tap.carries_the_traffic(); });
        EXPECT_GT(ucs_counter_read("rc_verbs.tx_bytes"), 0u);
        rank.take_output();
    });
}

/* Soft-RoCE raises no fatal event, so the spy makes one of the event for a new address. */
TEST_F(Network, FatalEventsLeadToAnotherAdapter)
{
    job.start = Start::process;
    for (ibv_event_type type : {IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR}) {
        undo = "ip address delete 192.0.2.200/32 dev rail0";
        run([&](Rank &rank) {
            static std::atomic<ibv_qp *> victim;
            spy::after_event = [&](ibv_async_event &event) {
                if (ibv_qp *qp = victim.exchange(nullptr)) {
                    event.event_type = type;
                    event.element.cq = qp->send_cq;
                    if (type == IBV_EVENT_SRQ_ERR) {
                        event.element.srq = qp->srq;
                    }
                }
            };
            rank.open();
            rank.connect();
            pass(rank, 8);
            if (rank.id == 1) {
                victim = spy::queue_pairs().at(0);
                shell("ip address add 192.0.2.200/32 dev rail0");
            }
            Tap tap("rxe1");
            Conversation(rank).go_on_until([&] { return tap.carries_the_traffic(); });
            rank.take_output();
        });
        shell(std::exchange(undo, ""));
    }
}

TEST_P(NetworkModes, PortThatGoesDownWithoutFailoverIsAnError)
{
    undo = "ip link set rail0 up";
    job.settings["UCX_NET_DEVICES"] = "rxe0";
    job.settings["UCX_FAILOVER"] = "n";
    job.settings["UCX_RC_TIMEOUT"] = "inf";
    bool has_failed = false;
    job.ep_params.field_mask =
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    job.ep_params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    job.ep_params.err_handler = {
        [](void *flag, ucp_ep_h, ucs_status_t) { *static_cast<bool *>(flag) = true; }, &has_failed};
    run([&](Rank &rank) {
        Conversation(rank).go_on_until([] { return true; });
        if (rank.id == 0) {
            shell("ip link set rail0 down");
        }
        rank.progress_until([&] { return has_failed; });
        rank.take_output();
    });
}

} // namespace

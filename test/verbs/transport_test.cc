/* The transport's own interface, for what the protocols above it cannot be made to do. */
#include "fixture.h"

#include <uct/api/transport.h>
#include <uct/verbs/wire.h>

#include <deque>
#include <malloc.h>
#include <random>
#include <utility>

using namespace verbs_test;

namespace
{

/* A worker that keeps what arrives. */
struct End {
    uct_iface_t *iface = nullptr;
    uct_link_t *link = nullptr;
    ucs_counters_t counters = {};
    std::vector<std::string> received;
    std::function<ucs_status_t()> verdict = [] { return UCS_OK; };
    ucs_status_t failure = UCS_OK;
    std::string why;
};

struct Transfer : uct_completion_t {
    ucs_status_t status = UCS_INPROGRESS;

    Transfer()
    {
        done = [](uct_completion_t *self, ucs_status_t result) {
            EXPECT_STATUS(static_cast<Transfer *>(self)->status, UCS_INPROGRESS);
            static_cast<Transfer *>(self)->status = result;
        };
    }
};

/* Two workers of one process. */
class Pair
{
  public:
    Pair()
    {
        events_.receive[1] = [](void *owner, uint64_t, const void *body, size_t length) {
            End &end = *static_cast<End *>(owner);
            ucs_status_t status = end.verdict();
            if (status == UCS_OK) {
                end.received.emplace_back(static_cast<const char *>(body), length);
            }
            return status;
        };
        events_.accepted = [](void *worker, uct_link_t *link, uint64_t) {
            static_cast<End *>(worker)->link = link;
            return worker;
        };
        events_.failed = [](void *owner, ucs_status_t status, const char *why) {
            static_cast<End *>(owner)->failure = status;
            static_cast<End *>(owner)->why = why;
        };
        open();
    }

    Pair(const Pair &) = delete;

    ~Pair()
    {
        for (End *end : {&a, &b}) {
            close(*end);
        }
        for (End *end : {&a, &b}) {
            ops.destroy_iface(end->iface);
        }
        ops.close(transport);
        EXPECT_TRUE(spy::queue_pairs().empty() && spy::registrations().empty());
    }

    static uct_peer_t describe(const uct_iface_t &iface)
    {
        uct_peer_t peer = {};
        peer.id = iface.worker.id;
        peer.secret = SECRET;
        peer.address = iface.address;
        peer.address_length = iface.address_length;
        peer.wire = {ucs_wire_supported.max_version, ucs_wire_supported.features};
        return peer;
    }

    uct_iface_t *create_iface(End &end, uint64_t id)
    {
        uct_worker_t worker = {};
        uct_iface_t *iface = nullptr;
        worker.worker = &end;
        worker.events = &events_;
        worker.counters = &end.counters;
        worker.id = id;
        worker.secret = SECRET;
        worker.features = UCS_WIRE_FEATURES;
        EXPECT_OK(ops.create_iface(transport, &worker, &iface));
        return iface;
    }

    void connect(uint64_t secret = SECRET)
    {
        char why[UCT_MAX_WHY];
        uct_peer_t peer = describe(*b.iface);
        peer.secret = secret;
        ASSERT_OK(ops.connect(a.iface, &peer, &a.link, why));
        a.link->owner = &a;
    }

    void close(End &end)
    {
        if (end.link != nullptr) {
            ops.close_link(end.link);
        }
        end.link = nullptr;
    }

    void poll_until(const std::function<bool()> &done)
    {
        while (!done()) {
            for (End *end : {&a, &b}) {
                if (!uct_iface_is_active(end->iface) || ops.poll(end->iface) == 0) {
                    relax();
                }
            }
        }
    }

    void send(End &from, const std::string &text)
    {
        poll_until([&] { return ops.send(from.link, 1, 0, text.data(), text.size()); });
    }

    void exchange_one()
    {
        size_t before = b.received.size();
        send(a, "hello");
        poll_until([&] { return b.received.size() > before; });
    }

    /* b reads what a registered. */
    ucs_status_t read(const uct_key_t &key, size_t offset, Buffer &to)
    {
        Transfer transfer;
        ucs_status_t status = ops.bulk->read(b.link, &key, offset, to.data(), to.size(),
                                             UCS_MEMORY_TYPE_HOST, &transfer);
        poll_until([&] { return status != UCS_INPROGRESS || transfer.status != UCS_INPROGRESS; });
        return status == UCS_INPROGRESS ? transfer.status : status;
    }

    uct_key_t register_buffer(const Buffer &buffer, void **handle)
    {
        uct_key_t key = {};
        EXPECT_OK(ops.bulk->register_buffer(a.link, buffer.data(), buffer.size(),
                                            UCS_MEMORY_TYPE_HOST, &key, handle));
        return key;
    }

    static constexpr uint64_t SECRET = 77;
    uct_transport_ops_t ops = {};
    uct_transport_t *transport = nullptr;
    End a, b;

  private:
    void open()
    {
        const uct_transport_ops_t *module = nullptr;
        char why[UCT_MAX_WHY];
        ASSERT_OK(ucs_settings_read(&settings_, nullptr, nullptr));
        for (unsigned i = 0; strcmp(uct_transport_find(i, &settings_, &module, why), "verbs");
             i++) {
        }
        ASSERT_NE(module, nullptr) << why;
        ASSERT_OK(uct_transport_open(module, &settings_, &transport, why)) << why;
        ops = transport->ops;
        a.iface = create_iface(a, 1);
        b.iface = create_iface(b, 2);
    }

    ucs_settings_t settings_ = {};
    uct_events_t events_ = {};
};

class Interface : public VerbsTest
{
  protected:
    void with_pair(const std::function<void(Pair &)> &body)
    {
        run_alone(job.settings, [&](Rank &) {
            Pair pair;
            body(pair);
        });
    }
};

using InterfaceModes = InEachMode<Interface>;
INSTANTIATE_IN_MODES(InterfaceModes, "rc", "ud", "ib");

TEST_P(InterfaceModes, MessagesKeepOrderThroughBurstsAndRefusals)
{
    with_pair([](Pair &pair) {
        std::mt19937 random(5);
        std::vector<std::string> sent;
        pair.b.verdict = [&] { return random() % 8 == 0 ? UCS_ERR_NO_MEMORY : UCS_OK; };
        pair.connect();
        for (uint64_t i = 0; i < 1500; i++) {
            size_t most = random() % 10 == 0 ? VERBS_MAX_BODY : 300;
            std::string &text = sent.emplace_back(i % 100 == 0 ? most : random() % most, '\0');
            fill_pattern(text.data(), text.size(), i);
            if (random() % 2 == 0) {
                pair.send(pair.a, text);
                continue;
            }
            size_t length = text.size() + random() % 9;
            void *room = nullptr;
            pair.poll_until([&] { return (room = pair.ops.reserve(pair.a.link, &length)); });
            memcpy(room, text.data(), text.size());
            pair.ops.commit(pair.a.link, 1, 0, text.size());
        }
        pair.poll_until([&] { return pair.b.received.size() == sent.size(); });
        EXPECT_TRUE(pair.b.received == sent);
    });
}

TEST_P(InterfaceModes, WhatWasSentArrivesBeforeTheCloseDoes)
{
    with_pair([](Pair &pair) {
        pair.connect();
        for (int i = 0; i < 100; i++) {
            pair.send(pair.a, std::to_string(i));
        }
        pair.close(pair.a);
        pair.poll_until([&] { return pair.b.failure != UCS_OK; });
        EXPECT_STATUS(pair.b.failure, UCS_ERR_CONNECTION_RESET);
        ASSERT_EQ(pair.b.received.size(), 100U);
        EXPECT_EQ(pair.b.received.back(), "99");
        pair.poll_until([] { return spy::queue_pairs().empty(); });
    });
}

TEST_P(InterfaceModes, FlushNeedsNoPollOfThePeers)
{
    with_pair([](Pair &pair) {
        pair.connect();
        pair.send(pair.a, "inline, and not signalled");
        while (!pair.ops.is_flushed(pair.a.link)) {
            pair.ops.poll(pair.a.iface);
        }
        EXPECT_TRUE(pair.b.received.empty());
        pair.ops.poll(pair.b.iface);
        EXPECT_EQ(pair.b.received.size(), 1U);
    });
}

TEST_F(Interface, WrongSecretReachesNothing)
{
    job.settings["UCX_IB_CONNECT_TIMEOUT"] = "300ms";
    with_pair([](Pair &pair) {
        pair.connect(Pair::SECRET + 1);
        pair.poll_until([&] { return pair.a.failure != UCS_OK; });
        EXPECT_STATUS(pair.a.failure, UCS_ERR_UNREACHABLE);
        EXPECT_TRUE(contains(pair.a.why, "UCX_IB_CONNECT_TIMEOUT"));
        EXPECT_FALSE(uct_iface_is_active(pair.b.iface));
    });
}

TEST_F(Interface, DamagedRecordFailsTheLink)
{
    const verbs_record_t records[] = {{0, 1, 1, 0, VERBS_MIN_WINDOW},
                                      {0, 0, 999, 0, VERBS_MIN_WINDOW},
                                      {0, 0, 1, 1, VERBS_MIN_WINDOW},
                                      {0, 0, 1, 0, 0},
                                      {0, 0, 1, 0, VERBS_MAX_WINDOW + 1}};
    for (const verbs_record_t &record : records) {
        with_pair([&](Pair &pair) {
            pair.connect();
            pair.exchange_one();
            ibv_sge part = {reinterpret_cast<uintptr_t>(&record), sizeof(record), 0};
            ibv_send_wr request = {}, *bad = nullptr;
            request.sg_list = &part;
            request.num_sge = 1;
            request.opcode = IBV_WR_SEND;
            request.send_flags = IBV_SEND_INLINE;
            ASSERT_EQ(ibv_post_send(spy::queue_pairs().at(0), &request, &bad), 0);
            pair.poll_until([&] { return pair.b.failure != UCS_OK; });
            EXPECT_TRUE(contains(pair.b.why, "damaged"));
            EXPECT_EQ(pair.b.received.size(), 1U);
        });
    }
}

TEST_F(Interface, AbandonedBufferCannotBeReadAndTheLinkGoesOn)
{
    with_pair([](Pair &pair) {
        Buffer out = Buffer::patterned(300 * KiB, 1), in(300 * KiB);
        void *handle = nullptr;
        pair.connect();
        pair.exchange_one();
        uct_key_t key = pair.register_buffer(out, &handle);
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, true);
        EXPECT_NE(pair.read(key, 0, in), UCS_OK);
        EXPECT_TRUE(in.holds(1, 0));

        key = pair.register_buffer(out, &handle);
        EXPECT_OK(pair.read(key, 0, in));
        EXPECT_TRUE(in.holds(1));
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, false);
        pair.exchange_one();
    });
}

TEST_F(Interface, KeyOpensNoByteBeyondItsBuffer)
{
    with_pair([](Pair &pair) {
        Buffer out = Buffer::patterned(1000, 1), in(1000);
        void *handle = nullptr;
        pair.connect();
        pair.exchange_one();
        const uct_key_t key = pair.register_buffer(out, &handle);
        EXPECT_STATUS(pair.read(key, 1, in), UCS_ERR_INVALID_PARAM);
        for (size_t length : {size_t{0}, key.length - 1, key.length + 8, size_t{UCT_MAX_KEY}}) {
            uct_key_t damaged = key;
            damaged.length = length;
            EXPECT_EQ(pair.ops.bulk->rank_read(pair.b.link, &damaged), UCT_READ_IMPOSSIBLE);
        }

        /* With the key's own bounds and rights altered, the adapter is the one to refuse. */
        uct_key_t altered = key;
        altered.bytes[offsetof(verbs_key_t, length)]++;
        altered.bytes[offsetof(verbs_key_t, flags)] |= UCT_ACCESS_WRITE;
        EXPECT_STATUS(pair.read(altered, 1, in), UCS_ERR_IO_ERROR);
        Transfer write;
        ASSERT_EQ(pair.ops.bulk->write(pair.b.link, &altered, 0, in.data(), 8, UCS_MEMORY_TYPE_HOST,
                                       &write),
                  UCS_INPROGRESS);
        pair.poll_until([&] { return write.status != UCS_INPROGRESS; });
        EXPECT_STATUS(write.status, UCS_ERR_IO_ERROR);
        EXPECT_TRUE(out.holds(1));
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, false);
    });
}

TEST_F(Interface, CloseEndsEveryTransferOnce)
{
    with_pair([](Pair &pair) {
        Buffer out = Buffer::patterned(40 * KiB, 1), in(40 * KiB);
        std::deque<Transfer> transfers(100);
        void *handle = nullptr;
        pair.connect();
        pair.exchange_one();
        uct_key_t key = pair.register_buffer(out, &handle);
        ASSERT_OK(pair.read(key, 0, in));
        for (Transfer &transfer : transfers) {
            ASSERT_EQ(pair.ops.bulk->read(pair.b.link, &key, 0, in.data(), in.size(),
                                          UCS_MEMORY_TYPE_HOST, &transfer),
                      UCS_INPROGRESS);
        }
        pair.close(pair.b);
        for (Transfer &transfer : transfers) {
            EXPECT_NE(transfer.status, UCS_INPROGRESS);
        }
        EXPECT_STATUS(transfers.back().status, UCS_ERR_CANCELED);
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, false);
    });
}

TEST_F(Interface, AbandonedSliceOfARegionCannotBeRead)
{
    with_pair([](Pair &pair) {
        Buffer out = Buffer::patterned(40 * KiB, 1), in(40 * KiB), late(40 * KiB);
        uct_region_t region = {};
        region.address = reinterpret_cast<uintptr_t>(out.data());
        region.length = out.size();
        region.access = UCT_ACCESS_READ;
        uct_key_t key;
        void *mapped = nullptr, *handle = nullptr;
        ASSERT_OK(pair.ops.regions->register_region(pair.transport, &region, &key, &mapped));
        pair.connect();
        pair.exchange_one();

        key = pair.register_buffer(out, &handle);
        EXPECT_EQ(spy::registrations().size(), 1U);
        EXPECT_OK(pair.read(key, 0, in));
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, true);
        /* On the old path, and on a new one. */
        EXPECT_NE(pair.read(key, 0, late), UCS_OK);
        EXPECT_NE(pair.read(key, 0, late), UCS_OK);
        EXPECT_TRUE(late.holds(1, 0));

        key = pair.register_buffer(out, &handle);
        EXPECT_OK(pair.read(key, 0, late));
        EXPECT_TRUE(late.holds(1));
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, false);
        pair.ops.regions->deregister_region(pair.transport, mapped);
    });
}

TEST_F(Interface, ClosedLinkAnswersThePeersTransfersToTheirEnd)
{
    job.settings["UCX_RC_TIMEOUT"] = "2s";
    with_pair([](Pair &pair) {
        Buffer out = Buffer::patterned(8 * KiB, 1), in(8 * KiB);
        std::deque<Transfer> transfers(2 * 32 + 1);
        void *handle = nullptr;
        pair.connect();
        pair.exchange_one();
        uct_key_t key = pair.register_buffer(out, &handle);
        ASSERT_OK(pair.read(key, 0, in));
        /* More than a path takes at once, so that some start long after the close. */
        for (Transfer &transfer : transfers) {
            ASSERT_EQ(pair.ops.bulk->read(pair.b.link, &key, 0, in.data(), in.size(),
                                          UCS_MEMORY_TYPE_HOST, &transfer),
                      UCS_INPROGRESS);
        }
        pair.ops.bulk->invalidate_buffer(pair.a.link, handle, false);
        pair.close(pair.a);
        for (double until = now() + 0.1; now() < until; relax()) {
            pair.ops.poll(pair.a.iface);
        }
        pair.poll_until([&] { return pair.b.failure != UCS_OK; });
        EXPECT_STATUS(pair.b.failure, UCS_ERR_CONNECTION_RESET);
        EXPECT_OK(transfers.back().status);
        EXPECT_STATUS(pair.read(key, 0, in), UCS_ERR_NOT_CONNECTED);
        EXPECT_STATUS(pair.ops.bulk->register_buffer(pair.b.link, in.data(), in.size(),
                                                     UCS_MEMORY_TYPE_HOST, &key, &handle),
                      UCS_ERR_NOT_CONNECTED);
    });
}

TEST_F(Interface, EveryDestroyedWorkerRefusesAtOnce)
{
    job.settings["UCX_IB_CONNECT_TIMEOUT"] = "inf";
    for (const char *by_cm : {"n", "y"}) {
        job.settings["UCX_IB_RDMA_CM"] = by_cm;
        with_pair([](Pair &pair) {
            std::deque<uct_iface_t> destroyed;
            End unused;
            char why[UCT_MAX_WHY];
            for (uint64_t id = 10; id < 15; id++) {
                uct_iface_t *iface = pair.create_iface(unused, id);
                destroyed.push_back(*iface);
                pair.ops.destroy_iface(iface);
            }
            for (const uct_iface_t &iface : destroyed) {
                uct_peer_t peer = Pair::describe(iface);
                ASSERT_OK(pair.ops.connect(pair.a.iface, &peer, &pair.a.link, why));
                pair.a.link->owner = &pair.a;
                pair.a.failure = UCS_OK;
                pair.poll_until([&] { return pair.a.failure != UCS_OK; });
                EXPECT_STATUS(pair.a.failure, UCS_ERR_CONNECTION_RESET);
                pair.close(pair.a);
            }
        });
    }
}

TEST_F(Interface, AddressThatIsCutShortNamesNoPort)
{
    with_pair([](Pair &pair) {
        constexpr size_t IPV4_SITE = 9;
        uct_peer_t peer = Pair::describe(*pair.b.iface);
        char why[UCT_MAX_WHY];
        ASSERT_EQ(peer.address_length, sizeof(verbs_process_t) + 2 * IPV4_SITE);
        while (peer.address_length-- > 0) {
            EXPECT_EQ(pair.ops.reaches(pair.a.iface, &peer, why),
                      peer.address_length >= sizeof(verbs_process_t) + IPV4_SITE);
        }
    });
}

TEST_F(Interface, LinkOnDatagramsTakesUnder1KiB)
{
    job.settings["UCX_TLS"] = "ib";
    with_pair([](Pair &pair) {
        constexpr size_t LINKS = 200;
        std::vector<uct_link_t *> links;
        links.reserve(2 * LINKS + 2);
        size_t heap = 0;
        for (size_t i = 0; i <= LINKS; i++) {
            pair.connect();
            pair.b.received.clear();
            pair.exchange_one();
            links.push_back(std::exchange(pair.a.link, nullptr));
            links.push_back(std::exchange(pair.b.link, nullptr));
            heap = i == 0 ? mallinfo2().uordblks : heap;
        }
        for (uct_link_t *link : links) {
            pair.ops.is_flushed(link);
        }
        for (uct_link_t *link : links) {
            pair.poll_until([&] { return pair.ops.is_flushed(link); });
        }
        size_t each = (mallinfo2().uordblks - heap) / (2 * LINKS);
        printf("One end of a link on datagrams takes %zu bytes of heap\n", each);
        EXPECT_LT(each, KiB);
        EXPECT_TRUE(spy::queue_pairs().empty());
        for (uct_link_t *link : links) {
            pair.ops.close_link(link);
        }
    });
}

} // namespace

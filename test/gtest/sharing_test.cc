/* What endpoints and peers share: connections, rings and buffers. None may suffer for another. */
#include "harness/harness.h"

#include <deque>
#include <random>
#include <utility>

using namespace harness;

namespace
{

class Sharing : public TransportTest
{
};
INSTANTIATE_OVER(Sharing, process_transports());

/* Extra workers in every rank, and the addresses of the next rank's. */
struct Crowd {
    Rank &rank;
    std::vector<ucp_worker_h> workers;
    std::vector<std::string> addresses;

    Crowd(Rank &rank, size_t count) : rank(rank), workers(count)
    {
        std::string packed;
        for (ucp_worker_h &worker : workers) {
            ucp_address_t *address = nullptr;
            size_t length = 0;
            EXPECT_OK(ucp_worker_create(rank.context, &rank.job.worker_params, &worker));
            EXPECT_OK(ucp_worker_get_address(worker, &address, &length));
            packed.append((const char *)address, 512);
            ucp_worker_release_address(worker, address);
        }
        packed = rank.gather(packed)[rank.next];
        for (size_t i = 0; i < count; i++) {
            addresses.push_back(packed.substr(i * 512, 512));
        }
    }

    ~Crowd()
    {
        rank.barrier();
        for (ucp_worker_h worker : workers) {
            ucp_worker_destroy(worker);
        }
    }

    /* Progresses all workers, until the other ranks have finished too. */
    void finish(std::vector<void *> &requests, Where where = {})
    {
        char done = 0;
        requests.push_back(ucp_tag_recv_nbx(rank.worker, &done, 1, ALL_BITS, ALL_BITS, &NO_PARAM));
        for (size_t i = 0; i < requests.size(); i++) {
            if (i + 1 == requests.size()) {
                EXPECT_OK(rank.wait(ucp_tag_send_nbx(rank.ep(), "", 1, ALL_BITS, &NO_PARAM)));
            }
            auto has_ended = [&] {
                if (!UCS_PTR_IS_PTR(requests[i]) || ucp_request_is_completed(requests[i])) {
                    return true;
                }
                for (ucp_worker_h worker : workers) {
                    ucp_worker_progress(worker);
                }
                return false;
            };
            rank.progress_until(has_ended, where);
        }
        rank.wait_all(requests, where);
    }
};

void *send_on(ucp_ep_h ep, const Buffer &buffer, ucp_tag_t tag = 1)
{
    return ucp_tag_send_nbx(ep, buffer.data(), buffer.size(), tag, &NO_PARAM);
}

void *receive_on(ucp_worker_h worker, Buffer &buffer, ucp_tag_t tag = 1)
{
    return ucp_tag_recv_nbx(worker, buffer.data(), buffer.size(), tag, ALL_BITS, &NO_PARAM);
}

/* More peers than are polled directly, or get a large ring, or stay connected while unused. */
TEST_P(Sharing, ManyPeersConnectCloseAndConnectAgain)
{
    run([](Rank &rank) {
        Crowd crowd(rank, 34);
        for (int round = 0; round < 3; round++) {
            std::deque<Buffer> out, in;
            std::vector<void *> requests;
            for (size_t peer = 0; peer < crowd.workers.size(); peer++) {
                ucp_ep_h to_crowd = rank.create_ep(crowd.addresses[peer]);
                ucp_ep_h from_crowd =
                    rank.create_ep(rank.addresses[rank.next], crowd.workers[peer]);
                for (size_t i = 0; i < 40; i++) {
                    size_t size = i == 20 ? 150 * KiB : i * i * 5;
                    out.push_back(Buffer::patterned(size, size));
                    requests.push_back(send_on(to_crowd, out.back()));
                    requests.push_back(send_on(from_crowd, out.back(), peer));
                    requests.push_back(receive_on(crowd.workers[peer], in.emplace_back(size)));
                    requests.push_back(receive_on(rank.worker, in.emplace_back(size), peer));
                }
                requests.push_back(ucp_ep_close_nbx(to_crowd, &NO_PARAM));
                requests.push_back(ucp_ep_close_nbx(from_crowd, &NO_PARAM));
            }
            crowd.finish(requests);
            for (const Buffer &buffer : in) {
                EXPECT_TRUE(buffer.holds(buffer.size()));
            }
        }
        EXPECT_EQ(rank.take_output(), "");
    });
}

TEST_P(Sharing, StalledReceiversHoldUpNobodyElse)
{
    job.settings["UCX_RNDV_THRESH"] = "inf";
    run([](Rank &rank) {
        Crowd stalled(rank, 4);
        Buffer out = Buffer::patterned(4 * MiB, 1);
        std::vector<void *> requests;
        for (const std::string &address : stalled.addresses) {
            requests.push_back(send_on(rank.create_ep(address), out));
        }
        rank.settle();
        rank.expect_traffic();

        /* The longest header is more than the smallest ring holds. */
        static int arrived = 0;
        auto check = [](void *, const void *header, size_t header_length, void *data, size_t length,
                        const ucp_am_recv_param_t *) {
            EXPECT_TRUE(has_pattern(header, header_length, 1));
            EXPECT_TRUE(has_pattern(data, length, 1));
            arrived++;
            return UCS_OK;
        };
        set_am_handler(rank.worker, 0, check, nullptr);
        rank.barrier();
        EXPECT_OK(
            rank.wait(ucp_am_send_nbx(rank.ep(), 0, out.data(), 8000, out.data(), 100, &NO_PARAM)));
        rank.progress_until([] { return arrived == 1; });

        std::deque<Buffer> in;
        for (ucp_worker_h worker : stalled.workers) {
            requests.push_back(receive_on(worker, in.emplace_back(out.size())));
        }
        stalled.finish(requests);
        for (const Buffer &buffer : in) {
            EXPECT_TRUE(buffer.holds(1));
        }
    });
}

/* The closed endpoint's message is cut off in its middle, on a connection that goes on. */
TEST_P(Sharing, ForcedCloseSparesOtherEndpointsToThePeer)
{
    for (const char *threshold : {"inf", "auto"}) {
        job.settings["UCX_RNDV_THRESH"] = threshold;
        run([](Rank &rank) {
            for (ucp_tag_t posted_first : {1, 0}) {
                Buffer out = Buffer::patterned(24 * MiB, 1), in(out.size());
                ucp_ep_h ep = rank.create_ep(rank.addresses[rank.next]);
                rank.expect_traffic(ep);
                void *receive = posted_first ? rank.receive(in, posted_first) : nullptr;
                rank.barrier();
                void *send = send_on(ep, out, posted_first);
                rank.barrier_without_progress();
                ucp_worker_progress(rank.worker);
                rank.barrier_without_progress();
                ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
                EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &force)));
                bool was_sent = rank.gather(rank.wait(send) == UCS_OK)[rank.previous] != 0;
                fill_pattern(out.data(), out.size(), 2);
                rank.expect_traffic();

                ucp_tag_recv_info_t info;
                if (!posted_first &&
                    ucp_tag_probe_nb(rank.worker, 0, ALL_BITS, 0, &info) == nullptr) {
                    EXPECT_FALSE(was_sent);
                    continue;
                }
                ucs_status_t status = rank.wait(posted_first ? receive : rank.receive(in, 0));
                EXPECT_TRUE(status == UCS_OK ? in.holds(1) : testing::AssertionResult(!was_sent));
            }
        });
    }
}

TEST_P(Sharing, HandlersAndCallbacksMayCloseEndpoints)
{
    run([](Rank &rank) {
        static int closed = 0;
        static auto close = [](ucp_ep_h ep, uint32_t flags) {
            ucp_request_param_t param = with_flags(flags);
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK;
            param.cb.send = [](void *request, ucs_status_t status, void *) {
                EXPECT_OK(status);
                ucp_request_free(request);
                closed++;
            };
            void *request = ucp_ep_close_nbx(ep, &param);
            EXPECT_FALSE(UCS_PTR_IS_ERR(request));
            closed += request == nullptr;
        };
        auto close_in_handler = [](void *ep, const void *, size_t, void *, size_t length,
                                   const ucp_am_recv_param_t *) {
            close(*static_cast<ucp_ep_h *>(ep), length % 2 ? UCP_EP_CLOSE_FLAG_FORCE : 0);
            return UCS_OK;
        };
        ucp_ep_h doomed = nullptr;
        set_am_handler(rank.worker, 0, close_in_handler, &doomed);
        for (size_t size : protocol_sizes()) {
            Buffer out = Buffer::patterned(size, 1), in(size);
            closed = 0;
            doomed = rank.create_ep(rank.addresses[rank.next]);
            ucp_ep_h other = rank.create_ep(rank.addresses[rank.next]);
            EXPECT_OK(rank.wait(ucp_stream_send_nbx(doomed, out.data(), size / 100, &NO_PARAM)));
            rank.barrier();

            ucp_request_param_t param = {};
            param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
            param.user_data = other;
            param.cb.send = [](void *, ucs_status_t, void *ep) { close((ucp_ep_h)ep, 0); };
            std::vector<void *> requests = {
                ucp_am_send_nbx(rank.ep(), 0, nullptr, 0, out.data(), size, &NO_PARAM),
                ucp_tag_send_sync_nbx(other, out.data(), size, 1, &param), rank.receive(in, 1)};
            rank.wait_all(requests);
            rank.progress_until([] { return closed == 2; });
            EXPECT_TRUE(in.holds(1));
        }
    });
}

/* Every kind of traffic at once, on several endpoints. Both ranks draw the same numbers. */
TEST_P(Sharing, RandomMixOfAllOperations)
{
    const Body mix = [](Rank &rank) {
        struct Arrivals {
            ucp_worker_h worker;
            std::deque<Buffer> data;
            std::vector<void *> fetches;
        } arrivals = {rank.worker, {}, {}};
        auto fetch = [](void *arg, const void *, size_t, void *data, size_t length,
                        const ucp_am_recv_param_t *) {
            auto *self = static_cast<Arrivals *>(arg);
            Buffer &to = self->data.emplace_back(length);
            self->fetches.push_back(
                ucp_am_recv_data_nbx(self->worker, data, to.data(), length, &NO_PARAM));
            return UCS_INPROGRESS;
        };
        set_am_handler(rank.worker, 0, fetch, &arrivals, UCP_AM_FLAG_PERSISTENT_DATA);
        const size_t largest = 256 * KiB;
        Window windows[] = {{rank, Memory::allocated, 2 * largest + 8},
                            {rank, Memory::heap, 2 * largest + 8}};
        for (Window &window : windows) {
            fill_pattern(window.local, largest, 1);
        }
        ucp_ep_h eps[] = {rank.ep(), rank.create_ep(rank.addresses[rank.next])};
        rank.barrier();

        std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
        Buffer out = Buffer::patterned(largest, 1);
        const ucp_request_param_t wait_all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
        std::deque<Buffer> in;
        std::vector<void *> requests;
        std::vector<std::function<void *()>> late_receives;
        size_t active_messages = 0, additions = 0, unused = 0;
        for (ucp_tag_t step = 0; step < 1500; step++) {
            size_t size = 1 + random() % (size_t{1} << random() % 19);
            ucp_ep_h ep = eps[random() % 2];
            Window &window = windows[random() % 2];
            uint64_t choice = random() % 10;
            if (choice < 3) {
                auto *send = choice == 0 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx;
                requests.push_back(send(ep, out.data(), size, step, &NO_PARAM));
                late_receives.emplace_back(
                    [&, size, step] { return rank.receive(in.emplace_back(size), step); });
            } else if (choice == 3) {
                requests.push_back(ucp_stream_send_nbx(ep, out.data(), size, &NO_PARAM));
                late_receives.emplace_back([&, size, ep] {
                    return ucp_stream_recv_nbx(ep, in.emplace_back(size).data(), size, &unused,
                                               &wait_all);
                });
            } else if (choice == 4) {
                requests.push_back(ucp_am_send_nbx(ep, 0, "h", 1, out.data(), size, &NO_PARAM));
                active_messages++;
            } else if (choice == 5) {
                requests.push_back(ucp_get_nbx(rank.ep(), in.emplace_back(size).data(), size,
                                               window.remote, window.rkey, &NO_PARAM));
            } else if (choice == 6) {
                requests.push_back(ucp_put_nbx(rank.ep(), out.data(), size, window.remote + largest,
                                               window.rkey, &NO_PARAM));
            } else if (choice == 7) {
                EXPECT_OK(ucp_atomic_post(rank.ep(), UCP_ATOMIC_POST_OP_ADD, 1, 8,
                                          window.remote + 2 * largest, window.rkey));
                additions++;
            } else if (choice == 8 && size % 2 == 0) {
                EXPECT_OK(ucp_worker_fence(rank.worker));
            } else if (choice == 8) {
                requests.push_back(ucp_worker_flush_nbx(rank.worker, &NO_PARAM));
            } else {
                ucp_worker_progress(rank.worker);
            }
            if (random() % 50 == 0 || step == 1499) {
                for (const auto &receive : std::exchange(late_receives, {})) {
                    requests.push_back(receive());
                }
            }
        }
        rank.wait_all(requests);
        rank.progress_until([&] { return arrivals.data.size() == active_messages; });
        rank.wait_all(arrivals.fetches);
        rank.flush();
        rank.barrier();
        for (const std::deque<Buffer> *buffers : {&in, &arrivals.data}) {
            for (const Buffer &buffer : *buffers) {
                EXPECT_TRUE(buffer.holds(1));
            }
        }
        EXPECT_EQ(*(uint64_t *)(windows[0].local + 2 * largest) +
                      *(uint64_t *)(windows[1].local + 2 * largest),
                  additions);
        rank.take_output();
    };
    job.settings["UCX_RNDV_THRESH"] = "20k";
    run(mix);
    /* Senders are now held back and let go all the time. */
    job.settings = {{"UCX_MAX_UNEXPECTED", "64k"}};
    run(mix);
}

} // namespace

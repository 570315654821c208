/* Requests: who owns them, when callbacks run, and the calls that predate ucp_request_param_t. */
#include "harness/harness.h"

#include <set>

using namespace harness;

namespace
{

class Request : public TransportTest
{
};
INSTANTIATE_OVER(Request, transports());

const ucp_datatype_t BYTES = ucp_dt_make_contig(1);

/* What a client keeps in a request. The older callbacks have nowhere else to write. */
struct ClientArea {
    const ClientArea *self;
    int uses;
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
    char odd_tail[3];
};

std::set<void *> &live_areas()
{
    static std::set<void *> areas;
    return areas;
}

void give_requests_an_area(Job &job)
{
    job.context_params.field_mask = UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                                    UCP_PARAM_FIELD_REQUEST_CLEANUP;
    job.context_params.request_size = sizeof(ClientArea);
    job.context_params.request_init = [](void *request) {
        EXPECT_TRUE(live_areas().insert(request).second) << "initialised twice";
        auto *area = new (request) ClientArea();
        area->self = area;
    };
    job.context_params.request_cleanup = [](void *request) {
        EXPECT_EQ(static_cast<ClientArea *>(request)->self, request);
        EXPECT_EQ(live_areas().erase(request), 1U);
    };
}

void note_send(void *request, ucs_status_t status)
{
    static_cast<ClientArea *>(request)->calls++;
    static_cast<ClientArea *>(request)->status = status;
}

void note_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    note_send(request, status);
    static_cast<ClientArea *>(request)->info = *info;
}

/* Waits for a request whose callback is one of the two above. */
ClientArea finish(Rank &rank, void *request, Where where = {})
{
    if (!UCS_PTR_IS_PTR(request)) {
        return {nullptr, 0, 0, UCS_PTR_STATUS(request), {}, {}};
    }
    rank.progress_until([&] { return ucp_request_is_completed(request) != 0; }, where);
    auto *area = static_cast<ClientArea *>(request);
    ClientArea result = *area;
    EXPECT_EQ(area->calls, 1);
    area->calls = 0;
    ucp_request_release(request);
    return result;
}

/* A request in the caller's own memory: uninitialised, with the handle at its end. */
class OwnRequest
{
  public:
    explicit OwnRequest(const Rank &rank)
    {
        ucp_context_attr_t attr = {};
        attr.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE;
        EXPECT_OK(ucp_context_query(rank.context, &attr));
        memory_.assign(attr.request_size, 0xa5);
    }

    void *handle()
    {
        return memory_.data() + memory_.size();
    }

    ucp_request_param_t param()
    {
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST;
        param.request = handle();
        return param;
    }

    /* Afterwards the memory is the caller's again, and is overwritten. */
    ucs_status_t wait(Rank &rank, ucp_tag_recv_info_t *info = nullptr)
    {
        ucs_status_t status = UCS_INPROGRESS;
        rank.progress_until([&] {
            status = info ? ucp_request_test(handle(), info) : ucp_request_check_status(handle());
            return status != UCS_INPROGRESS;
        });
        memory_.assign(memory_.size(), 0xa5);
        return status;
    }

    ucs_status_t wait_for_result(Rank &rank, ucs_status_ptr_t result)
    {
        if (!UCS_PTR_IS_PTR(result)) {
            return UCS_PTR_STATUS(result);
        }
        EXPECT_EQ(result, handle());
        return wait(rank);
    }

    bool untouched() const
    {
        return memory_ == std::vector<uint8_t>(memory_.size(), 0xa5);
    }

  private:
    std::vector<uint8_t> memory_;
};

/* One operation of each kind that takes a send callback. */
std::vector<std::function<void *(ucp_request_param_t)>> send_like_calls(Rank &rank, Window &window)
{
    static uint64_t word = 1;
    static uint64_t reply = 0;
    auto ignore = [](void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
        return UCS_OK;
    };
    set_am_handler(rank.worker, 0, ignore, nullptr);
    rank.barrier();

    ucp_ep_h ep = rank.ep();
    auto atomic = [ep, &window](ucp_request_param_t p, uint32_t reply_field) {
        p.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | reply_field;
        p.datatype = ucp_dt_make_contig(8);
        p.reply_buffer = &reply;
        return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &word, 1, window.remote, window.rkey, &p);
    };
    using Param = ucp_request_param_t;
    return {
        [ep](Param p) { return ucp_tag_send_nbx(ep, &word, 8, 77, &p); },
        [ep](Param p) { return ucp_am_send_nbx(ep, 0, nullptr, 0, &word, 8, &p); },
        [ep](Param p) { return ucp_stream_send_nbx(ep, &word, 8, &p); },
        [ep, &window](Param p) {
            return ucp_put_nbx(ep, &word, 8, window.remote, window.rkey, &p);
        },
        [ep](Param p) { return ucp_ep_flush_nbx(ep, &p); },
        [ep, &window](Param p) {
            return ucp_get_nbx(ep, &reply, 8, window.remote, window.rkey, &p);
        },
        [atomic](Param p) { return atomic(p, 0); },
        [&rank](Param p) { return ucp_worker_flush_nbx(rank.worker, &p); },
        [atomic](Param p) { return atomic(p, UCP_OP_ATTR_FIELD_REPLY_BUFFER); },
        [&rank](Param p) {
            return ucp_ep_close_nbx(rank.create_ep(rank.addresses[rank.next]), &p);
        },
    };
}

TEST_P(Request, ClientAreaIsInitialisedOnceAndNeverTouched)
{
    give_requests_an_area(job);
    run([](Rank &rank) {
        std::map<void *, int> uses;
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 8);
            for (const auto &call : send_like_calls(rank, window)) {
                Completion completion;
                completion.posted(call(completion.for_send(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)));
                ASSERT_EQ(live_areas().count(completion.request), 1U);
                auto *area = static_cast<ClientArea *>(completion.request);
                EXPECT_EQ((uintptr_t)area % 8, 0U);
                EXPECT_EQ(area->self, area);
                EXPECT_EQ(area->uses++, uses[area]++);
                EXPECT_OK(completion.wait(rank));
            }
        }
        rank.barrier();
        rank.close();
        EXPECT_TRUE(live_areas().empty());
    });
}

TEST_P(Request, NoCallbackRunsInsideTheCallThatPostsIt)
{
    run([](Rank &rank) {
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 8);
            for (const auto &call : send_like_calls(rank, window)) {
                Completion completion;
                completion.posted(call(completion.for_send()));
                EXPECT_OK(completion.wait(rank));
            }
        }
    });
}

TEST_P(Request, EveryKindRunsInTheCallersMemory)
{
    run([](Rank &rank) {
        OwnRequest own(rank);
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 8);
            for (const auto &call : send_like_calls(rank, window)) {
                EXPECT_OK(own.wait_for_result(rank, call(own.param())));
            }
        }
    });
}

/* Open MPI's blocking receive: it ignores the result and polls its own request. */
TEST_P(Request, CallersReceiveRequestIsAlwaysFilledIn)
{
    run([](Rank &rank) {
        std::vector<OwnRequest> requests;
        for (size_t size : protocol_sizes()) {
            for (int variant = 0; variant < 4; variant++) {
                bool arrives_first = (variant & 1) != 0;
                bool truncated = (variant & 2) != 0;
                SCOPED_TRACE(std::to_string(size) + " variant " + std::to_string(variant));
                Buffer out = Buffer::patterned(size + truncated, 3), in(size);
                OwnRequest sending(rank), receiving(rank);
                ucp_tag_t tag = requests.size();
                ucp_request_param_t param = receiving.param();
                if (!arrives_first) {
                    ucp_tag_recv_nbx(rank.worker, in.data(), size, tag, ALL_BITS, &param);
                    rank.barrier();
                }
                void *sent = rank.send(out, tag, sending.param());
                if (arrives_first) {
                    rank.probe(tag);
                    ucp_tag_recv_nbx(rank.worker, in.data(), size, tag, ALL_BITS, &param);
                }
                ucp_tag_recv_info_t info = {};
                EXPECT_STATUS(receiving.wait(rank, &info),
                              truncated ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
                EXPECT_EQ(info.sender_tag, tag);
                EXPECT_EQ(info.length, out.size());
                EXPECT_TRUE(truncated ? in.guards_intact() : in.holds(3));
                EXPECT_OK(sending.wait_for_result(rank, sent));
                requests.push_back(std::move(receiving));
            }
        }
        rank.settle();
        for (const OwnRequest &request : requests) {
            EXPECT_TRUE(request.untouched()) << "written after it read as complete";
        }
    });
}

TEST_P(Request, FreeDropsTheCallbackAndReleaseKeepsIt)
{
    run([](Rank &rank) {
        for (size_t size : {size_t{8}, MiB}) {
            for (auto *let_go : {ucp_request_free, ucp_request_release}) {
                Buffer out = Buffer::patterned(size, 1), in(size);
                Completion send, receive;
                let_go(rank.receive(in, 1, receive.for_tag_receive()));
                rank.barrier();
                ucp_request_param_t param = send.for_send();
                void *request = ucp_tag_send_sync_nbx(rank.ep(), out.data(), size, 1, &param);
                ASSERT_TRUE(UCS_PTR_IS_PTR(request)) << "a synchronous send always has a request";
                let_go(request);

                rank.progress_until([&] { return (bool)has_pattern(in.data(), size, 1); });
                rank.expect_traffic();
                int expected = let_go == ucp_request_release ? 1 : 0;
                rank.progress_until([&] { return send.calls + receive.calls >= 2 * expected; });
                rank.settle();
                EXPECT_EQ(send.calls, expected);
                EXPECT_EQ(receive.calls, expected);
                EXPECT_TRUE(in.holds(1));
            }
        }
    });
}

/* MPICH releases the request in a callback that may run before the call has returned it. */
TEST_P(Request, ReceiveOfAWaitingMessageMayBeReleasedInItsCallback)
{
    run([](Rank &rank) {
        static int calls = 0;
        auto release = [](void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
            EXPECT_OK(status);
            ucp_request_release(request);
            EXPECT_EQ(info->sender_tag, 4U);
            calls++;
        };
        for (size_t size : protocol_sizes()) {
            Buffer out = Buffer::patterned(size, 2), in(size);
            void *send = rank.send(out, 4);
            rank.probe(4);
            calls = 0;
            EXPECT_TRUE(UCS_PTR_IS_PTR(
                ucp_tag_recv_nb(rank.worker, in.data(), size, BYTES, 4, ALL_BITS, release)));
            rank.progress_until([] { return calls > 0; });
            EXPECT_OK(rank.wait(send));
            EXPECT_EQ(calls, 1);
            EXPECT_TRUE(in.holds(2));
        }
    });
}

/* Each receive's callback frees its request, posts the next receive, and sends. */
struct Relay {
    static constexpr size_t LENGTH = 60;

    Rank &rank;
    std::vector<Buffer> out, in;
    size_t received = 0;
    size_t sent = 0;

    void step()
    {
        size_t i = in.size();
        size_t size = protocol_sizes()[i % 6];
        out.push_back(Buffer::patterned(size, i));
        in.emplace_back(size);

        ucp_request_param_t param = {};
        param.op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.user_data = this;
        param.cb.send = [](void *request, ucs_status_t status, void *relay) {
            EXPECT_OK(status);
            ucp_request_free(request);
            static_cast<Relay *>(relay)->sent++;
        };
        EXPECT_TRUE(UCS_PTR_IS_PTR(rank.send(out[i], i, param)));
        param.cb.recv = [](void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           void *user_data) {
            auto *relay = static_cast<Relay *>(user_data);
            size_t index = relay->received++;
            EXPECT_OK(status);
            ucp_request_free(request);
            if (relay->received < LENGTH) {
                relay->step();
            }
            EXPECT_EQ(info->sender_tag, index) << "the request was reused during its callback";
            EXPECT_TRUE(relay->in[index].holds(index));
        };
        EXPECT_TRUE(UCS_PTR_IS_PTR(rank.receive(in[i], i, param)));
    }
};

TEST_P(Request, CallbacksFreeTheirRequestAndPostMore)
{
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    for (ucs_thread_mode_t mode : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_MULTI}) {
        job.worker_params.thread_mode = mode;
        run([](Rank &rank) {
            Relay relay = {rank, {}, {}};
            relay.step();
            rank.progress_until([&] { return relay.received + relay.sent == 2 * Relay::LENGTH; });
            EXPECT_EQ(relay.received, Relay::LENGTH);
        });
    }
}

TEST_P(Request, ProgressReportsNothingWhileSendsAreBlocked)
{
    job.settings["UCX_RNDV_THRESH"] = "inf";
    run([](Rank &rank) {
        rank.expect_traffic();
        rank.barrier();
        Buffer out = Buffer::patterned(64 * KiB, 1), in(out.size());
        std::vector<void *> sends;
        const int count = 300;
        rank.barrier_without_progress();
        if (rank.id == 0) {
            for (int i = 0; i < count; i++) {
                sends.push_back(rank.send(out, 1));
            }
            int rounds = 0;
            while (rounds < 100000 && ucp_worker_progress(rank.worker) != 0) {
                rounds++;
            }
            EXPECT_LT(rounds, 100000);
        }
        rank.barrier_without_progress();
        for (int i = 0; i < count && rank.previous == 0; i++) {
            EXPECT_OK(rank.wait(rank.receive(in, 1)));
        }
        rank.wait_all(sends);
    });
}

TEST_P(Request, ForcedImmediateCompletionSucceedsOrDoesNothing)
{
    run([](Rank &rank) {
        rank.expect_traffic();
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        Buffer small = Buffer::patterned(8, 1), large(4 * MiB), in(8);
        void *result = rank.send(large, 2, param);
        EXPECT_FALSE(UCS_PTR_IS_PTR(result));
        rank.progress_until([&] { return rank.send(small, 1, param) == nullptr; });
        bool large_was_sent = rank.gather(result == nullptr)[rank.previous] != 0;
        rank.probe(1);
        ucp_tag_recv_info_t info;
        EXPECT_EQ(ucp_tag_probe_nb(rank.worker, 2, ALL_BITS, 0, &info) != nullptr, large_was_sent);
        EXPECT_OK(rank.wait(rank.receive(in, 1)));
        EXPECT_TRUE(in.holds(1));
    });
}

TEST_P(Request, OlderTagCalls)
{
    give_requests_an_area(job);
    run([](Rank &rank) {
        const ucp_datatype_t triples = ucp_dt_make_contig(3);
        for (size_t count : protocol_sizes()) {
            Buffer out = Buffer::patterned(3 * count, 1), in(3 * count), probed(3 * count);
            void *receive =
                ucp_tag_recv_nb(rank.worker, in.data(), count, triples, 1, ALL_BITS, note_receive);
            void *send = ucp_tag_send_nb(rank.ep(), out.data(), count, triples, 1, note_send);
            ASSERT_TRUE(UCS_PTR_IS_PTR(receive));
            ClientArea result = finish(rank, receive);
            EXPECT_OK(result.status);
            EXPECT_EQ(result.info.length, in.size());
            EXPECT_TRUE(in.holds(1));
            EXPECT_OK(finish(rank, send).status);

            send = ucp_tag_send_sync_nb(rank.ep(), out.data(), count, triples, 2, note_send);
            ASSERT_TRUE(UCS_PTR_IS_PTR(send));
            ucp_tag_recv_info_t info = rank.probe(2);
            EXPECT_FALSE(ucp_request_is_completed(send) && rank.job.ranks == 1);
            ucp_tag_message_h message = ucp_tag_probe_nb(rank.worker, 2, ALL_BITS, 1, &info);
            receive = ucp_tag_msg_recv_nb(rank.worker, probed.data(), count, triples, message,
                                          note_receive);
            ASSERT_TRUE(UCS_PTR_IS_PTR(receive));
            EXPECT_EQ(finish(rank, receive).info.sender_tag, 2U);
            EXPECT_TRUE(probed.holds(1));
            EXPECT_OK(finish(rank, send).status);
        }
    });
}

TEST_P(Request, OlderTagCallsWithTheCallersRequest)
{
    run([](Rank &rank) {
        for (size_t size : protocol_sizes()) {
            Buffer out = Buffer::patterned(size, 1), in(size);
            OwnRequest sending(rank), receiving(rank);
            ucs_status_t sent =
                ucp_tag_send_nbr(rank.ep(), out.data(), size, BYTES, 9, sending.handle());
            rank.probe(9);
            EXPECT_FALSE(UCS_STATUS_IS_ERR(ucp_tag_recv_nbr(rank.worker, in.data(), size, BYTES, 9,
                                                            ALL_BITS, receiving.handle())));
            ucp_tag_recv_info_t info = {};
            rank.progress_until([&] {
                return ucp_tag_recv_request_test(receiving.handle(), &info) != UCS_INPROGRESS;
            });
            EXPECT_OK(receiving.wait(rank));
            EXPECT_EQ(info.sender_tag, 9U);
            EXPECT_EQ(info.length, size);
            EXPECT_TRUE(in.holds(1));
            EXPECT_OK(sent == UCS_INPROGRESS ? sending.wait(rank) : sent);
        }
        EXPECT_EQ(ucp_request_alloc(rank.worker), nullptr) << "as its documentation promises";
    });
}

TEST_P(Request, QueryDescribesAPendingSend)
{
    run([](Rank &rank) {
        Buffer out = Buffer::patterned(MiB, 1), in(MiB);
        void *send = ucp_tag_send_sync_nbx(rank.ep(), out.data(), MiB, 1, &NO_PARAM);
        ASSERT_TRUE(UCS_PTR_IS_PTR(send));

        ucp_worker_attr_t worker_attr = {};
        worker_attr.field_mask = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING;
        ASSERT_OK(ucp_worker_query(rank.worker, &worker_attr));
        for (size_t room : {worker_attr.max_debug_string, size_t{4}}) {
            Buffer text(room);
            ucp_request_attr_t attr = {};
            attr.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING |
                              UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE |
                              UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE;
            attr.debug_string = (char *)text.data();
            attr.debug_string_size = room;
            attr.mem_type = UCS_MEMORY_TYPE_UNKNOWN;
            EXPECT_OK(ucp_request_query(send, &attr));
            EXPECT_STATUS(attr.status, UCS_INPROGRESS);
            EXPECT_EQ(attr.mem_type, UCS_MEMORY_TYPE_HOST);
            EXPECT_GT(strnlen(attr.debug_string, room), 0U);
            EXPECT_LT(strnlen(attr.debug_string, room), room);
            EXPECT_TRUE(text.guards_intact());
            if (room == worker_attr.max_debug_string) {
                EXPECT_TRUE(contains(attr.debug_string, "length 1048576, host memory"));
            }
        }
        rank.barrier();
        EXPECT_OK(rank.wait(rank.receive(in, 1)));
        EXPECT_OK(rank.wait(send));
    });
}

} // namespace

/* Tags, active messages and streams, between every pair of memory types. */
#include "fixture.h"

#include <list>
#include <thread>

namespace gpu_test
{
namespace
{

const Kind KINDS[] = {Kind::host, Kind::device, Kind::managed};
const size_t SIZES[] = {1, 3000, 16 * KiB, 16 * KiB + 1, 100000, 1 * MiB + 5};

class Messages : public GpuTest
{
  protected:
    void for_pairs(Gpu &gpu, const std::function<void(Block &, Block &, uint64_t)> &step)
    {
        uint64_t seed = 0;
        for (Kind from : KINDS) {
            for (Kind to : KINDS) {
                for (size_t size : SIZES) {
                    SCOPED_TRACE(name_of(from) + " to " + name_of(to) + ", " +
                                 std::to_string(size));
                    Block out(gpu, from, size), in(gpu, to, size);
                    step(out, in, seed += 10);
                }
            }
        }
    }

    /* Memory that cannot be shared draws its one warning. */
    static void take_staging_warning(Rank &rank)
    {
        rank.barrier();
        std::string output = rank.take_output();
        EXPECT_LE(occurrences(output, "\n"), 1U) << output;
        EXPECT_EQ(occurrences(output, "\n"), occurrences(output, "managed memory")) << output;
    }
};

INSTANTIATE_GPU(Messages, {"self", "shm", "tcp4"});

TEST_P(Messages, TagsCrossEveryThreshold)
{
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "128k";
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : threshold_sizes(1 * MiB)) {
            SCOPED_TRACE(size);
            Block device(gpu, Kind::device, size), other(gpu, Kind::device, size);
            Block host(gpu, Kind::host, size);
            exchange(rank, device, other, size);
            exchange(rank, device, host, size + 2);
            exchange(rank, host, device, size + 4);
        }
    });
}

TEST_P(Messages, CountersProveTheLaneOfEachPair)
{
    run([&](Rank &rank, Gpu &gpu) {
        for (Kind from : {Kind::host, Kind::pinned, Kind::device, Kind::managed}) {
            for (Kind to : {Kind::host, Kind::pinned, Kind::device, Kind::managed}) {
                for (size_t size : {size_t{100}, 1 * MiB}) {
                    SCOPED_TRACE(name_of(from) + " to " + name_of(to) + ", " +
                                 std::to_string(size));
                    Block out(gpu, from, size), in(gpu, to, size);
                    rank.barrier();
                    Counters counters;
                    exchange(rank, out, in, size);

                    bool on_devices = size > 100 && is_copied(gpu, from) && is_copied(gpu, to);
                    bool ipc = on_devices && over("shm") && from == Kind::device;
                    bool direct = on_devices && over("self");
                    bool staged = !ipc && !direct;
                    EXPECT_EQ(counters["gpu.ipc_bytes"], ipc ? size : 0);
                    EXPECT_EQ(counters["gpu.direct_bytes"], direct ? size : 0);
                    EXPECT_EQ(counters["gpu.to_host_bytes"],
                              staged && is_copied(gpu, from) ? size : 0);
                    EXPECT_EQ(counters["gpu.to_device_bytes"],
                              staged && is_copied(gpu, to) ? size : 0);
                    if (over("tcp")) {
                        EXPECT_GE(counters["tcp.tx_bytes"], size);
                    }
                }
            }
        }
        take_staging_warning(rank);
    });
}

TEST_P(Messages, UnexpectedTagsAreProbedAndReceived)
{
    run([&](Rank &rank, Gpu &gpu) {
        for_pairs(gpu, [&](Block &out, Block &in, uint64_t seed) {
            void *sent = send(rank, out.fill(seed + rank.id), seed);
            ucp_tag_message_h message = nullptr;
            ucp_tag_recv_info_t info = {};
            rank.progress_until([&] {
                return (message = ucp_tag_probe_nb(rank.worker, seed, ALL_BITS, 1, &info)) !=
                       nullptr;
            });
            EXPECT_EQ(info.length, in.size());

            Completion done;
            ucp_request_param_t param = done.for_tag_receive();
            done.posted(ucp_tag_msg_recv_nbx(rank.worker, in.data(), in.size(), message, &param));
            EXPECT_OK(done.wait(rank));
            EXPECT_EQ(done.info.length, in.size());
            EXPECT_TRUE(in.holds(seed + rank.previous));
            EXPECT_OK(rank.wait(sent));
        });
        take_staging_warning(rank);
    });
}

TEST_P(Messages, TheRendezvousThresholdIsObeyed)
{
    for (const char *threshold : {"1", "inf"}) {
        job.settings["UCX_RNDV_THRESH"] = threshold;
        run([&](Rank &rank, Gpu &gpu) {
            Counters counters;
            uint64_t messages = 0;
            for_pairs(gpu, [&](Block &out, Block &in, uint64_t seed) {
                exchange(rank, out, in, seed);
                messages++;
            });
            EXPECT_EQ(counters["rendezvous.sends"], threshold[0] == '1' ? messages : 0);
            take_staging_warning(rank);
        });
    }
}

TEST_P(Messages, ASynchronousSendWaitsForItsMatch)
{
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : SIZES) {
            Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
            void *sent =
                ucp_tag_send_sync_nbx(rank.ep(), out.fill(size).data(), size, 1, &NO_PARAM);
            rank.settle();
            EXPECT_STATUS(ucp_request_check_status(sent), UCS_INPROGRESS);
            rank.barrier();
            EXPECT_OK(rank.wait(receive(rank, in)));
            EXPECT_OK(rank.wait(sent));
            EXPECT_TRUE(in.holds(size));
        }
    });
}

TEST_P(Messages, ASendKeepsItsPlaceWhileItsCopyIsPending)
{
    run([](Rank &rank, Gpu &gpu) {
        std::list<Block> out, in;
        std::vector<void *> requests;
        for (uint64_t i = 0; i < 60; i++) {
            out.emplace_back(gpu, i % 2 == 0 ? Kind::device : Kind::host, SIZES[i % 5]).fill(i);
            in.emplace_back(gpu, i % 3 == 0 ? Kind::host : Kind::device, SIZES[i % 5]);
        }
        for (const Block &block : out) {
            requests.push_back(send(rank, block));
        }
        for (const Block &block : in) {
            requests.push_back(receive(rank, block));
        }
        rank.wait_all(requests);
        uint64_t seed = 0;
        for (const Block &block : in) {
            EXPECT_TRUE(block.holds(seed++)) << seed;
        }
    });
}

TEST_P(Messages, ShortAndLongReceivesTouchOnlyTheirBytes)
{
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : SIZES) {
            SCOPED_TRACE(size);
            Block out(gpu, Kind::device, size + 1), longer(gpu, Kind::device, 2 * size + 9);
            exchange(rank, out, longer, size);

            Block shorter(gpu, Kind::device, size);
            void *received = receive(rank, shorter);
            EXPECT_OK(rank.wait(send(rank, out.fill(7))));
            EXPECT_STATUS(rank.wait(received), UCS_ERR_MESSAGE_TRUNCATED);
            EXPECT_TRUE(shorter.holds(7) || shorter.holds(7, 0));

            void *unmatched = receive(rank, shorter, 99);
            ucp_request_cancel(rank.worker, unmatched);
            EXPECT_STATUS(rank.wait(unmatched), UCS_ERR_CANCELED);
        }
    });
}

/* Pieces of several kinds that together hold one sequence. */
struct Pieces {
    Pieces(Gpu &gpu, const std::vector<Kind> &kinds, size_t total, size_t count)
    {
        for (size_t i = 0; i < count; i++) {
            size_t size = i == 1 ? 0 : i + 1 == count ? total : total / 3;
            total -= size;
            const Block &block = blocks.emplace_back(gpu, kinds[i % kinds.size()], size);
            iov.push_back({block.data(), size});
        }
        param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = ucp_dt_make_iov();
    }

    std::list<Block> blocks;
    std::vector<ucp_dt_iov_t> iov;
    ucp_request_param_t param = {};
};

TEST_P(Messages, IovEntriesMayMixMemoryTypes)
{
    run([&](Rank &rank, Gpu &gpu) {
        const std::vector<std::vector<Kind>> mixes = {
            {Kind::device}, {Kind::host}, {Kind::host, Kind::device, Kind::device}};
        for (size_t size : {size_t{50}, size_t{30000}, 2 * MiB}) {
            for (const auto &from : mixes) {
                for (const auto &to : mixes) {
                    Pieces out(gpu, from, size, 5), in(gpu, to, size, 7);
                    size_t position = 0;
                    for (Block &block : out.blocks) {
                        position += block.fill(size, position).size();
                    }
                    rank.barrier();
                    Counters counters;
                    std::vector<void *> requests = {
                        ucp_tag_recv_nbx(rank.worker, in.iov.data(), 7, 1, ALL_BITS, &in.param),
                        ucp_tag_send_nbx(rank.ep(), out.iov.data(), 5, 1, &out.param)};
                    rank.wait_all(requests);
                    position = 0;
                    for (const Block &block : in.blocks) {
                        EXPECT_TRUE(block.holds(size, block.size(), position)) << size;
                        position += block.size();
                    }
                    if (size == 2 * MiB && from == mixes[0] && to == mixes[0] && over("shm")) {
                        EXPECT_EQ(counters["gpu.ipc_bytes"], size);
                    }
                }
            }
        }
    });
}

ucp_datatype_t make_generic_bytes()
{
    using Bytes = std::vector<uint8_t>;
    static const ucp_generic_dt_ops_t ops = {
        [](void *, const void *buffer, size_t) { return const_cast<void *>(buffer); },
        [](void *, void *buffer, size_t) { return buffer; },
        [](void *state) { return static_cast<Bytes *>(state)->size(); },
        [](void *state, size_t offset, void *to, size_t most) {
            const Bytes &bytes = *static_cast<Bytes *>(state);
            size_t length = std::min(most, bytes.size() - offset);
            memcpy(to, bytes.data() + offset, length);
            return length;
        },
        [](void *state, size_t offset, const void *from, size_t length) {
            memcpy(static_cast<Bytes *>(state)->data() + offset, from, length);
            return UCS_OK;
        },
        [](void *) {}};
    ucp_datatype_t type = 0;
    EXPECT_OK(ucp_dt_create_generic(&ops, nullptr, &type));
    return type;
}

TEST_P(Messages, TheOtherEndMayBeAGenericDatatype)
{
    run([](Rank &rank, Gpu &gpu) {
        ucp_request_param_t generic = {};
        generic.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        generic.datatype = make_generic_bytes();
        for (size_t size : SIZES) {
            Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
            std::vector<uint8_t> bytes(size);
            std::vector<void *> requests = {
                ucp_tag_recv_nbx(rank.worker, &bytes, 1, 1, ALL_BITS, &generic),
                send(rank, out.fill(size))};
            rank.wait_all(requests);
            requests = {receive(rank, in), ucp_tag_send_nbx(rank.ep(), &bytes, 1, 1, &generic)};
            rank.wait_all(requests);
            EXPECT_TRUE(in.holds(size));
        }
        ucp_dt_destroy(generic.datatype);
    });
}

/* Keeps each message's descriptor past the handler. */
struct Inbox {
    explicit Inbox(Rank &rank)
    {
        ucp_am_handler_param_t param = {};
        param.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                           UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
        param.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
        param.arg = this;
        param.cb = [](void *arg, const void *header, size_t header_length, void *data,
                      size_t length, const ucp_am_recv_param_t *info) {
            static_cast<Inbox *>(arg)->messages.push_back(
                {std::string(static_cast<const char *>(header), header_length), data, length,
                 (info->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0});
            return UCS_INPROGRESS;
        };
        EXPECT_OK(ucp_worker_set_am_recv_handler(rank.worker, &param));
        rank.barrier();
    }

    struct Message {
        std::string header;
        void *descriptor;
        size_t length;
        bool is_rendezvous;
    };
    std::list<Message> messages;
};

TEST_P(Messages, ActiveMessagesAreReceivedLaterIntoAnyMemory)
{
    run([&](Rank &rank, Gpu &gpu) {
        Inbox inbox(rank);
        for (uint32_t flags : {0U, 0U + UCP_AM_SEND_FLAG_EAGER, 0U + UCP_AM_SEND_FLAG_RNDV}) {
            for_pairs(gpu, [&](Block &out, Block &in, uint64_t seed) {
                std::string header = "header " + std::to_string(seed);
                ucp_request_param_t param = {};
                param.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
                param.flags = flags;
                void *sent = ucp_am_send_nbx(rank.ep(), 0, header.data(), header.size(),
                                             out.fill(seed + rank.id).data(), out.size(), &param);
                rank.progress_until([&] { return !inbox.messages.empty(); });
                Inbox::Message message = inbox.messages.front();
                inbox.messages.pop_front();
                EXPECT_EQ(message.header, header);
                ASSERT_EQ(message.length, in.size());
                if (flags != 0) {
                    EXPECT_EQ(message.is_rendezvous, flags == UCP_AM_SEND_FLAG_RNDV);
                }

                Completion done;
                param = done.for_data_receive();
                done.posted(ucp_am_recv_data_nbx(rank.worker, message.descriptor, in.data(),
                                                 in.size(), &param));
                EXPECT_OK(done.wait(rank));
                EXPECT_EQ(done.info.length, in.size());
                EXPECT_TRUE(in.holds(seed + rank.previous));
                EXPECT_OK(rank.wait(sent));
            });
        }
        take_staging_warning(rank);
    });
}

TEST_P(Messages, ALargeActiveMessageStaysOnTheDeviceOrIsDropped)
{
    run([&](Rank &rank, Gpu &gpu) {
        Inbox inbox(rank);
        Block out(gpu, Kind::device, 4 * MiB), in(gpu, Kind::device, 4 * MiB);
        Counters counters;
        std::vector<void *> requests;
        for (int i = 0; i < 2; i++) {
            requests.push_back(
                ucp_am_send_nbx(rank.ep(), 0, "h", 1, out.fill(5).data(), out.size(), &NO_PARAM));
        }
        rank.progress_until([&] { return inbox.messages.size() == 2; });
        ucp_am_data_release(rank.worker, inbox.messages.front().descriptor);
        requests.push_back(ucp_am_recv_data_nbx(rank.worker, inbox.messages.back().descriptor,
                                                in.data(), in.size(), &NO_PARAM));
        rank.wait_all(requests);
        EXPECT_TRUE(in.holds(5));
        EXPECT_EQ(counters[over("shm")    ? "gpu.ipc_bytes"
                           : over("self") ? "gpu.direct_bytes"
                                          : "gpu.to_host_bytes"],
                  4 * MiB);
    });
}

TEST_P(Messages, StreamsJoinAndSplitSends)
{
    run([&](Rank &rank, Gpu &gpu) {
        ucp_request_param_t all = {};
        all.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
        all.flags = UCP_STREAM_RECV_FLAG_WAITALL;
        for_pairs(gpu, [&](Block &out, Block &in, uint64_t seed) {
            size_t cut = out.size() / 3, other_cut = (out.size() + 1) / 2, length = 0;
            out.fill(seed + rank.id);
            std::vector<void *> requests = {
                ucp_stream_send_nbx(rank.ep(), out.data(), cut, &NO_PARAM),
                ucp_stream_send_nbx(rank.ep(), out.data() + cut, out.size() - cut, &NO_PARAM),
                ucp_stream_recv_nbx(rank.ep(), in.data(), other_cut, &length, &all)};
            if (other_cut < in.size()) {
                requests.push_back(ucp_stream_recv_nbx(rank.ep(), in.data() + other_cut,
                                                       in.size() - other_cut, &length, &all));
            }
            rank.wait_all(requests);
            EXPECT_TRUE(in.holds(seed + rank.previous));
        });
        take_staging_warning(rank);
    });
}

TEST_P(Messages, AStreamReceiveTakesWhatHasArrived)
{
    run([](Rank &rank, Gpu &gpu) {
        Block out(gpu, Kind::device, 1000), in(gpu, Kind::device, 5000);
        EXPECT_OK(rank.wait(ucp_stream_send_nbx(rank.ep(), out.fill(3).data(), 1000, &NO_PARAM)));
        rank.settle();

        Completion done;
        ucp_request_param_t param = done.for_data_receive();
        done.posted(
            ucp_stream_recv_nbx(rank.ep(), in.data(), in.size(), &done.info.length, &param));
        EXPECT_OK(done.wait(rank));
        EXPECT_EQ(done.info.length, 1000U);
        EXPECT_TRUE(in.holds(3, 1000));
    });
}

TEST_P(Messages, ASleepingWorkerMissesNoCopy)
{
    job.features |= UCP_FEATURE_WAKEUP;
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : SIZES) {
            Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
            for (void *request : {receive(rank, in), send(rank, out.fill(size))}) {
                while (UCS_PTR_IS_PTR(request) &&
                       ucp_request_check_status(request) == UCS_INPROGRESS) {
                    if (ucp_worker_progress(rank.worker) == 0) {
                        EXPECT_OK(ucp_worker_wait(rank.worker));
                    }
                }
                EXPECT_OK(rank.wait(request));
            }
            EXPECT_TRUE(in.holds(size));
        }
    });
}

TEST_P(Messages, AWorkerSleepsWhileItsCopyIsInFlight)
{
    job.features |= UCP_FEATURE_WAKEUP;
    run([](Rank &rank, Gpu &gpu) {
        for (size_t size : {size_t{100}, MiB}) {
            Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
            gpu.set_mode("hold_copies");
            std::vector<void *> requests = {receive(rank, in), send(rank, out.fill(size))};
            int rounds = 0;
            for (double end = now() + 0.1; now() < end; rounds++) {
                if (ucp_worker_progress(rank.worker) == 0 &&
                    gpu.count("copies.most_in_flight") > 0) {
                    EXPECT_OK(ucp_worker_wait(rank.worker));
                } else {
                    relax();
                    rounds--;
                }
            }
            EXPECT_LT(rounds, 3000) << "a worker that spins comes round a hundred thousand times";
            gpu.set_mode("hold_copies", false);
            rank.wait_all(requests);
            EXPECT_TRUE(in.holds(size));
            gpu.reset_count("copies.most_in_flight");
            rank.barrier();
        }
    });
}

TEST_P(Messages, ThreadsUseSeveralDevicesAndAnyThreadProgresses)
{
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    job.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    run([](Rank &rank, Gpu &gpu) {
        std::vector<std::thread> threads;
        for (int index = 0; index < 4; index++) {
            threads.emplace_back([&, index] {
                gpu.app.select((index + rank.id) % gpu.devices);
                for (size_t size : SIZES) {
                    Block out(gpu, Kind::device, size), in(gpu, Kind::device, size);
                    std::vector<void *> requests = {receive(rank, in, index),
                                                    send(rank, out.fill(size + index), index)};
                    rank.wait_all(requests);
                    EXPECT_TRUE(in.holds(size + index));
                }
            });
        }
        for (std::thread &thread : threads) {
            thread.join();
        }

        /* This thread has chosen no device. */
        Block out(gpu, Kind::device, 1 * MiB), in(gpu, Kind::device, 1 * MiB);
        out.fill(1);
        std::thread([&] {
            std::vector<void *> requests = {receive(rank, in, 9), send(rank, out, 9)};
            rank.wait_all(requests);
        }).join();
        EXPECT_TRUE(in.holds(1));

        /* Real GPUs may lack peer access, which draws a warning. */
        if (!gpu.is_double()) {
            rank.barrier();
            rank.take_output();
        }
    });
}

} // namespace
} // namespace gpu_test

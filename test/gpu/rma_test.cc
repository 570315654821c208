/* Symmetric heaps: mapping, put, get and atomics on each memory type. */
#include "fixture.h"

#include <ucs/net/wire.h>

#include <thread>

namespace gpu_test
{
namespace
{

constexpr size_t HEAP_SIZE = 2 * MiB;

class Heaps : public GpuTest
{
};

INSTANTIATE_GPU(Heaps, {"self", "shm", "tcp4"});

ucp_mem_map_params_t allocation_of(ucs_memory_type_t type, size_t size)
{
    ucp_mem_map_params_t params = map_params(nullptr, size);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    params.memory_type = type;
    return params;
}

ucs_memory_type_t type_of(ucp_mem_h memh)
{
    ucp_mem_attr_t attr = {};
    attr.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE;
    EXPECT_OK(ucp_mem_query(memh, &attr));
    return attr.mem_type;
}

void *put(Rank &rank, const Block &block, const Window &window, size_t offset = 0)
{
    return ucp_put_nbx(rank.ep(), block.data(), block.size(), window.remote + offset, window.rkey,
                       &NO_PARAM);
}

void *get(Rank &rank, const Block &block, const Window &window, size_t offset = 0)
{
    return ucp_get_nbx(rank.ep(), block.data(), block.size(), window.remote + offset, window.rkey,
                       &NO_PARAM);
}

template <typename Word>
void *atomic(Rank &rank, ucp_atomic_op_t op, const Word *operand, Word *reply, const Window &window,
             size_t offset = 0)
{
    ucp_request_param_t param = {};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
    param.op_attr_mask |= reply != nullptr ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param.datatype = ucp_dt_make_contig(sizeof(Word));
    param.reply_buffer = reply;
    return ucp_atomic_op_nbx(rank.ep(), op, operand, 1, window.remote + offset, window.rkey,
                             &param);
}

/* Each rank puts into the next one's window, which checks it, and then gets it back. */
void put_and_get(Rank &rank, Gpu &gpu, const Window &window, bool is_on_device)
{
    uint64_t seed = 0;
    for (Kind kind : {Kind::host, Kind::device, Kind::managed}) {
        for (size_t size : {size_t{1}, size_t{5000}, size_t{70000}, 1 * MiB + 3}) {
            SCOPED_TRACE(name_of(kind) + ", " + std::to_string(size));
            Block out(gpu, kind, size), back(gpu, kind, size);
            seed += 10;
            EXPECT_OK(rank.wait(put(rank, out.fill(seed + rank.id), window, 13)));
            rank.flush();
            rank.barrier();

            std::vector<uint8_t> arrived(size);
            if (is_on_device) {
                gpu.app.copy(arrived.data(), window.local + 13, size);
            } else {
                memcpy(arrived.data(), window.local + 13, size);
            }
            EXPECT_TRUE(has_pattern(arrived.data(), size, seed + rank.previous));
            EXPECT_OK(rank.wait(get(rank, back, window, 13)));
            EXPECT_TRUE(back.holds(seed + rank.id));
            rank.barrier();
        }
    }
    std::string output = rank.take_output();
    EXPECT_EQ(occurrences(output, "\n"), occurrences(output, "managed memory")) << output;
}

TEST_P(Heaps, EachMemoryTypeIsAllocated)
{
    run([](Rank &rank, Gpu &gpu) {
        std::vector<ucs_memory_type_t> types = {UCS_MEMORY_TYPE_HOST, gpu.app.device_type,
                                                gpu.app.managed_type};
        if (gpu.is("ze")) {
            types.push_back(UCS_MEMORY_TYPE_ZE_HOST);
        }
        ucp_context_attr_t attr = {};
        attr.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
        ASSERT_OK(ucp_context_query(rank.context, &attr));
        for (ucs_memory_type_t type : types) {
            SCOPED_TRACE(ucs_memory_type_names[type]);
            EXPECT_NE(attr.memory_types & UCS_BIT(type), 0U);
            Window window(rank, allocation_of(type, HEAP_SIZE));
            EXPECT_EQ(type_of(window.memh), type);
            put_and_get(rank, gpu, window, !(UCS_BIT(type) & UCS_MEMORY_TYPES_CPU_ACCESSIBLE));
        }
    });
}

TEST_P(Heaps, GivenMemoryIsMappedWithItsOwnType)
{
    run([](Rank &rank, Gpu &gpu) {
        for (Kind kind : {Kind::device, Kind::managed}) {
            Block heap(gpu, kind, HEAP_SIZE);
            Window window(rank, map_params(heap.data(), heap.size()));
            if (is_copied(gpu, kind)) {
                EXPECT_EQ(type_of(window.memh),
                          kind == Kind::device ? gpu.app.device_type : gpu.app.managed_type);
                void *pointer = nullptr;
                EXPECT_NE(ucp_rkey_ptr(window.rkey, window.remote, &pointer), UCS_OK)
                    << "the CPU must not be handed device memory";
            }
            put_and_get(rank, gpu, window, is_copied(gpu, kind));
        }
    });
}

TEST_P(Heaps, LargeAccessesStayOnTheDevice)
{
    run([&](Rank &rank, Gpu &gpu) {
        Window window(rank, allocation_of(gpu.app.device_type, HEAP_SIZE));
        Block out(gpu, Kind::device, 1 * MiB), back(gpu, Kind::device, 1 * MiB);
        Counters counters;
        rank.barrier();
        EXPECT_OK(rank.wait(put(rank, out.fill(4), window)));
        rank.flush();
        EXPECT_OK(rank.wait(get(rank, back, window)));
        rank.barrier();
        EXPECT_TRUE(back.holds(4));
        EXPECT_EQ(counters["gpu.ipc_bytes"], over("shm") ? 2 * MiB : 0);
        EXPECT_EQ(counters["gpu.direct_bytes"], over("self") ? 2 * MiB : 0);
        EXPECT_EQ(counters["gpu.to_host_bytes"], over("shm") || over("self") ? 0 : 2 * MiB);
    });
}

TEST_P(Heaps, AFenceOrdersDeviceCopies)
{
    run([](Rank &rank, Gpu &gpu) {
        Window window(rank, allocation_of(gpu.app.device_type, HEAP_SIZE));
        for (size_t first : {size_t{8}, size_t{40000}, 1 * MiB}) {
            for (size_t second : {size_t{8}, 1 * MiB}) {
                Block early(gpu, Kind::device, first), late(gpu, Kind::host, second);
                Block back(gpu, Kind::device, second), overwriter(gpu, Kind::host, second);
                uint64_t zero = 0, fetched = 0, expected = 0;
                std::vector<void *> requests = {put(rank, early.fill(1), window)};
                EXPECT_OK(ucp_worker_fence(rank.worker));
                requests.push_back(put(rank, late.fill(first), window));
                EXPECT_OK(ucp_worker_fence(rank.worker));
                requests.push_back(atomic(rank, UCP_ATOMIC_OP_ADD, &zero, &fetched, window));
                requests.push_back(get(rank, back, window));
                EXPECT_OK(ucp_worker_fence(rank.worker));
                requests.push_back(put(rank, overwriter.fill(2), window));
                rank.wait_all(requests);
                rank.flush();
                fill_pattern(&expected, sizeof(expected), first);
                EXPECT_EQ(fetched, expected);
                EXPECT_TRUE(back.holds(first)) << first << " then " << second;
            }
        }
    });
}

template <typename Word> void check_atomics(Rank &rank, const Window &window)
{
    struct Step {
        ucp_atomic_op_t op;
        Word operand, reply, result;
    };
    const Step steps[] = {{UCP_ATOMIC_OP_SWAP, 12, 0, 12},   {UCP_ATOMIC_OP_ADD, 3, 0, 15},
                          {UCP_ATOMIC_OP_AND, 6, 0, 6},      {UCP_ATOMIC_OP_OR, 9, 0, 15},
                          {UCP_ATOMIC_OP_XOR, 5, 0, 10},     {UCP_ATOMIC_OP_CSWAP, 11, 70, 10},
                          {UCP_ATOMIC_OP_CSWAP, 10, 70, 70}, {UCP_ATOMIC_OP_ADD, 0, 0, 70}};
    const Step *previous = nullptr;
    for (const Step &step : steps) {
        Word reply = step.reply;
        EXPECT_OK(rank.wait(atomic(rank, step.op, &step.operand, &reply, window, 64)));
        if (previous != nullptr) {
            EXPECT_EQ(reply, previous->result) << "before operation " << step.op;
        }
        previous = &step;
    }
}

TEST_P(Heaps, EveryAtomicWorksOnDeviceMemory)
{
    run([](Rank &rank, Gpu &gpu) {
        for (ucs_memory_type_t type : {gpu.app.device_type, gpu.app.managed_type}) {
            Window window(rank, allocation_of(type, 4096));
            check_atomics<uint32_t>(rank, window);
            check_atomics<uint64_t>(rank, window);
        }
    });
}

TEST_P(Heaps, AnAtomicsOperandAndReplyMayBeOnTheDevice)
{
    run([](Rank &rank, Gpu &gpu) {
        for (ucs_memory_type_t type : {UCS_MEMORY_TYPE_HOST, gpu.app.device_type}) {
            Window window(rank, allocation_of(type, 4096));
            auto *words = static_cast<uint64_t *>(gpu.app.allocate(GPU_DEVICE, 16));
            uint64_t values[2] = {41, 42}, zero = 0, result = 0;
            gpu.app.copy(words, values, sizeof(values));
            EXPECT_OK(rank.wait(atomic(rank, UCP_ATOMIC_OP_SWAP, words, &result, window)));
            EXPECT_OK(rank.wait(atomic(rank, UCP_ATOMIC_OP_CSWAP, words, words + 1, window)));
            gpu.app.copy(values, words, sizeof(values));
            EXPECT_EQ(values[1], 41U);
            EXPECT_OK(rank.wait(atomic(rank, UCP_ATOMIC_OP_ADD, &zero, &result, window)));
            EXPECT_EQ(result, 42U);
            gpu.app.release(GPU_DEVICE, words, 16);
        }
    });
}

TEST_P(Heaps, AtomicsOfSeveralRanksLoseNothing)
{
    job.ranks = 3;
    run([](Rank &rank, Gpu &gpu) {
        constexpr uint64_t ROUNDS = 100;
        Window window(rank, allocation_of(gpu.app.device_type, 4096));
        uint64_t total = 0, one = 1;
        gpu.app.copy(window.local, &total, sizeof(total));
        rank.barrier();

        /* Every rank adds to rank 0's word, rank 0 too. */
        ucp_ep_h ep = rank.create_ep(rank.addresses[0]);
        ucp_rkey_h rkey = nullptr;
        ASSERT_OK(ucp_ep_rkey_unpack(ep, window.packed_keys[0].data(), &rkey));
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = ucp_dt_make_contig(sizeof(one));
        for (uint64_t round = 0; round < ROUNDS; round++) {
            EXPECT_OK(rank.wait(
                ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, window.bases[0], rkey, &param)));
        }
        rank.flush();
        ucp_rkey_destroy(rkey);
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
        rank.barrier();
        gpu.app.copy(&total, window.local, sizeof(total));
        EXPECT_EQ(total, rank.id == 0 ? ROUNDS * rank.job.ranks : 0);
    });
}

TEST_P(Heaps, AllocatingStartsTheDriverAndImpossibleSizesAreRefused)
{
    starts_gpu = false;
    run([](Rank &rank, Gpu &gpu) {
        ucp_mem_h memh = nullptr;
        ucp_mem_map_params_t params = allocation_of(gpu.app.device_type, size_t{1} << 46);
        EXPECT_NE(ucp_mem_map(rank.context, &params, &memh), UCS_OK);
        EXPECT_TRUE(contains(rank.take_output(), "cannot allocate 70368744177664 bytes"));

        Window window(rank, allocation_of(gpu.app.device_type, 4096));
        Block out(gpu, Kind::host, 4096), back(gpu, Kind::host, 4096);
        EXPECT_OK(rank.wait(put(rank, out.fill(8), window)));
        rank.flush();
        EXPECT_OK(rank.wait(get(rank, back, window)));
        EXPECT_TRUE(back.holds(8));
    });
}

class LocalHeaps : public GpuTest
{
};

INSTANTIATE_GPU(LocalHeaps, {"shm"});

TEST_P(LocalHeaps, TheTargetHearsOfAGetThatWasAborted)
{
    /* An initiator that cannot watch the target's regions asks by message. */
    before_loading = [](Rank &rank) { ucs_wire_supported.features &= ~UCS_WIRE_ATTACH; };
    run([](Rank &rank, Gpu &gpu) {
        Block heap(gpu, Kind::device, HEAP_SIZE), in(gpu, Kind::device, HEAP_SIZE);
        Window window(rank, map_params(heap.data(), HEAP_SIZE));
        ucp_ep_h doomed = rank.create_ep(rank.addresses[rank.next]);
        ucp_rkey_h key = nullptr;
        void *request = nullptr;
        ASSERT_OK(ucp_ep_rkey_unpack(doomed, window.packed_keys[rank.next].data(), &key));
        gpu.set_mode("hold_copies");
        gpu.reset_count(gpu.copy_call());
        if (rank.id == 0) {
            request = ucp_get_nbx(doomed, in.data(), HEAP_SIZE, window.remote, key, &NO_PARAM);
            rank.progress_until([&] { return gpu.count(gpu.copy_call()) > 0; });
        }
        rank.barrier();
        rank.settle();
        Counters counters;
        rank.barrier();
        ucp_rkey_destroy(key);
        ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
        void *closing = ucp_ep_close_nbx(doomed, &force);
        gpu.set_mode("hold_copies", false);
        EXPECT_STATUS(rank.wait(request), rank.id == 0 ? UCS_ERR_CANCELED : UCS_OK);
        EXPECT_OK(rank.wait(closing));
        rank.progress_until([&] { return rank.id == 0 || counters["shm.rx_bytes"] > 0; });
        EXPECT_OK(rank.wait(get(rank, in, window)));
        rank.barrier();
    });
}

/* The double aborts if memory is freed under a copy. */
TEST_P(LocalHeaps, AStagedAccessFailsIfItsMemoryIsUnmappedAndFreedMidway)
{
    job.settings["UCX_TLS"] = "shm";
    job.settings["UCX_GPU_FRAGMENT_SIZE"] = "16k";
    job.settings["UCX_GPU_STAGING_SIZE"] = "256k";
    run([](Rank &rank, Gpu &gpu) {
        for (auto access : {get, put}) {
            auto heap = std::make_unique<Block>(gpu, Kind::device, HEAP_SIZE);
            Block local(gpu, Kind::device, HEAP_SIZE);
            Window window(rank, map_params(heap->data(), HEAP_SIZE));
            gpu.set_mode("hold_copies", rank.id == 1);
            gpu.reset_count(gpu.copy_call());
            rank.barrier_without_progress();
            if (rank.id == 0) {
                EXPECT_STATUS(rank.wait(access(rank, local, window, 0)), UCS_ERR_INVALID_ADDR);
            } else {
                /* The progress thread serves it. */
                while (gpu.count(gpu.copy_call()) == 0) {
                    relax();
                }
                std::thread device([&] {
                    std::this_thread::sleep_for(std::chrono::milliseconds(50));
                    gpu.set_mode("hold_copies", false);
                });
                ucp_mem_map_params_t elsewhere = map_params(local.data(), 1);
                EXPECT_OK(ucp_mem_unmap(rank.context, window.memh));
                heap.reset();
                device.join();
                ASSERT_OK(ucp_mem_map(rank.context, &elsewhere, &window.memh));
            }
            rank.barrier();
        }
    });
}

} // namespace
} // namespace gpu_test

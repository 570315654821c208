/* Mapping memory, and the keys and handles that describe it. */
#include "harness/harness.h"

#include <algorithm>
#include <fstream>
#include <sys/mman.h>
#include <unistd.h>

using namespace harness;

namespace
{

class Mapping : public TransportTest
{
};
INSTANTIATE_OVER(Mapping, transports());

ucp_mem_attr_t query(ucp_mem_h memh)
{
    ucp_mem_attr_t attr = {};
    attr.field_mask =
        UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE;
    attr.mem_type = UCS_MEMORY_TYPE_UNKNOWN;
    EXPECT_OK(ucp_mem_query(memh, &attr));
    return attr;
}

/* Puts reach the first `size` bytes of the next rank's window, and gets and atomics read them. */
void expect_reachable(Rank &rank, uint8_t *local, uint64_t remote, ucp_rkey_h rkey, size_t size)
{
    Buffer out = Buffer::patterned(size, size + rank.id), back(size);
    EXPECT_OK(rank.wait(ucp_put_nbx(rank.ep(), out.data(), size, remote, rkey, &NO_PARAM)));
    rank.flush();
    EXPECT_OK(rank.wait(ucp_get_nbx(rank.ep(), back.data(), size, remote, rkey, &NO_PARAM)));
    EXPECT_TRUE(back.holds(size + rank.id));

    size_t to_aligned = -remote % 8;
    uint64_t word = 0;
    EXPECT_OK(ucp_atomic_fadd64(rank.ep(), 0, remote + to_aligned, rkey, &word));
    EXPECT_TRUE(has_pattern(&word, 8, size + rank.id, to_aligned));
    rank.barrier();
    EXPECT_TRUE(has_pattern(local, size, size + rank.previous));
    rank.barrier();
}

void expect_maps(Rank &rank, void *address, size_t size, unsigned flags = 0)
{
    Window window(rank, map_params(address, size, flags));
    ucp_mem_attr_t attr = query(window.memh);
    EXPECT_TRUE(address == nullptr || attr.address == address);
    EXPECT_GE(attr.length, size);
    EXPECT_EQ(attr.mem_type, UCS_MEMORY_TYPE_HOST);
    expect_reachable(rank, window.local, window.remote, window.rkey, size);
}

void *reserve(size_t size, int protection, int sharing)
{
    void *address = mmap(nullptr, size, protection, sharing | MAP_ANONYMOUS, -1, 0);
    EXPECT_NE(address, MAP_FAILED);
    return address;
}

/* Such as "rw-s", from the process's memory map. */
std::string permissions_at(const void *address)
{
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        char *rest = nullptr;
        uintptr_t start = strtoull(line.c_str(), &rest, 16);
        uintptr_t end = strtoull(rest + 1, &rest, 16);
        if ((uintptr_t)address >= start && (uintptr_t)address < end) {
            return {rest + 1, 4};
        }
    }
    return "unmapped";
}

TEST_P(Mapping, AnyMemoryOfTheProcess)
{
    run([](Rank &rank) {
        static uint8_t in_data[999] = {1};
        static uint8_t in_bss[70000];
        uint8_t on_stack[333];
        Buffer on_heap(100 * KiB + 1);
        void *shared = reserve(8 * KiB, PROT_READ | PROT_WRITE, MAP_SHARED);
        expect_maps(rank, in_data + 1, sizeof(in_data) - 1);
        expect_maps(rank, in_bss, sizeof(in_bss), UCP_MEM_MAP_NONBLOCK);
        expect_maps(rank, on_stack + 3, sizeof(on_stack) - 3);
        expect_maps(rank, on_heap.data(), on_heap.size());
        expect_maps(rank, shared, 8 * KiB, UCP_MEM_MAP_SYMMETRIC_RKEY);
        EXPECT_TRUE(on_heap.guards_intact());
        EXPECT_TRUE(has_pattern(shared, 8 * KiB, 8 * KiB + rank.previous)) << "after unmapping";
    });
}

TEST_P(Mapping, AllocatedMemoryOfAnySize)
{
    run([](Rank &rank) {
        expect_maps(rank, nullptr, 17);
        expect_maps(rank, nullptr, 4 * KiB + 1, UCP_MEM_MAP_LOCK);
        expect_maps(rank, nullptr, 2 * MiB + 1, UCP_MEM_MAP_NONBLOCK);
    });
}

TEST_P(Mapping, AnAddressWithoutFixedIsOnlyAHint)
{
    run([](Rank &rank) {
        void *occupied = reserve(64 * KiB, PROT_READ | PROT_WRITE, MAP_PRIVATE);
        fill_pattern(occupied, 64 * KiB, 1);
        Window window(rank, map_params(occupied, 64 * KiB, UCP_MEM_MAP_ALLOCATE));
        expect_reachable(rank, window.local, window.remote, window.rkey, 64 * KiB);
        EXPECT_TRUE(has_pattern(occupied, 64 * KiB, 1));
    });
}

/* OpenSHMEM's symmetric heap. */
TEST_P(Mapping, FixedReplacesAReservationAndTouchesNoPage)
{
    run([](Rank &rank) {
        const size_t size = 256 * MiB;
        void *address = reserve(size, PROT_NONE, MAP_PRIVATE);
        {
            Window window(rank,
                          map_params(address, size, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED));
            EXPECT_EQ(window.local, address);
            EXPECT_EQ(permissions_at(address), "rw-s");

            std::vector<uint8_t> resident(size / getpagesize());
            ASSERT_EQ(mincore(address, size, resident.data()), 0);
            /* An adapter needs every page pinned, unless all goes in datagrams. */
            bool has_rdma = rank.job.transport.lane == "rc_verbs" &&
                            rank.job.transport.name.rfind("ud", 0) != 0;
            EXPECT_EQ(std::count(resident.begin(), resident.end(), 1),
                      has_rdma ? std::ptrdiff_t(resident.size()) : 0);
            rank.barrier();

            ucp_mem_advise_params_t advice = {UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                                  UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                                  UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                              window.local + size - 5000, 5000, UCP_MADV_WILLNEED};
            expect_reachable(rank, window.local + size - 5000, window.remote + size - 5000,
                             window.rkey, 5000);
            EXPECT_OK(ucp_mem_advise(rank.context, window.memh, &advice));
            EXPECT_TRUE(has_pattern(advice.address, 5000, 5000 + rank.previous));
            advice.length++;
            EXPECT_STATUS(ucp_mem_advise(rank.context, window.memh, &advice),
                          UCS_ERR_INVALID_PARAM);
            rank.take_output();
        }
        EXPECT_NE(permissions_at(address), "rw-s") << "unmapping gives the memory back";
    });
}

TEST_P(Mapping, LengthZero)
{
    run([](Rank &rank) {
        char byte = 0;
        ucp_mem_map_params_t without_allocate = map_params(nullptr, 0);
        without_allocate.flags = 0;
        for (const auto &params :
             {map_params(nullptr, 0), map_params(&byte, 0), without_allocate}) {
            Window window(rank, params);
            EXPECT_EQ(query(window.memh).length, 0U);
            EXPECT_EQ(ucp_put_nbx(rank.ep(), &byte, 0, window.remote, window.rkey, &NO_PARAM),
                      nullptr);
            EXPECT_EQ(ucp_get_nbx(rank.ep(), &byte, 0, window.remote, window.rkey, &NO_PARAM),
                      nullptr);
            EXPECT_OK(ucp_put_nbi(rank.ep(), nullptr, 0, window.remote, window.rkey));
            EXPECT_OK(ucp_get_nbi(rank.ep(), nullptr, 0, window.remote, window.rkey));
        }
    });
}

TEST_P(Mapping, OverlappingWindowsAreIndependent)
{
    run([](Rank &rank) {
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window whole(rank, kind, 40 * KiB);
            {
                Window part(rank, map_params(whole.local + 4099, 20 * KiB));
                expect_maps(rank, whole.local, 40 * KiB);
                expect_maps(rank, whole.local + 10 * KiB, 30 * KiB);
                expect_reachable(rank, part.local, part.remote, part.rkey, 20 * KiB);
            }
            expect_reachable(rank, whole.local, whole.remote, whole.rkey, 40 * KiB);
        }
    });
}

TEST_P(Mapping, NewMemoryIsNeverMistakenForUnmappedMemory)
{
    run([](Rank &rank) {
        for (size_t round = 0; round < 6; round++) {
            expect_maps(rank, nullptr, 8 * KiB - round);
        }
    });
}

TEST_P(Mapping, PackedKeysAreSmallAndDelimitThemselves)
{
    run([](Rank &rank) {
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 1000);
            void *packed = nullptr;
            size_t size = 0;
            ucp_memh_pack_params_t pack = {};
            ucp_memh_buffer_release_params_t release = {};
            ASSERT_OK(ucp_memh_pack(window.memh, &pack, &packed, &size));
            EXPECT_LE(size, 1024U);
            std::string key = rank.gather(std::string((char *)packed, size))[rank.next];
            ucp_memh_buffer_release(packed, &release);

            std::string misaligned = "abc" + key + std::string(100, '\xff');
            ucp_ep_h other_ep = rank.create_ep(rank.addresses[rank.next]);
            ucp_rkey_h rkey = nullptr;
            ASSERT_OK(ucp_ep_rkey_unpack(other_ep, misaligned.data() + 3, &rkey));
            misaligned.assign(misaligned.size(), 'x');
            std::swap(other_ep, rank.eps[rank.next]);
            expect_reachable(rank, window.local, window.remote, rkey, 1000);
            std::swap(other_ep, rank.eps[rank.next]);
            ucp_rkey_destroy(rkey);
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(other_ep, &NO_PARAM)));
            expect_reachable(rank, window.local, window.remote, window.rkey, 999);
        }
    });
}

TEST_P(Mapping, KeysWorkOnAnEndpointToTheSameWorker)
{
    run([](Rank &rank) {
        for (Memory kind : {Memory::allocated, Memory::heap}) {
            Window window(rank, kind, 100 * KiB);
            ucp_ep_h ep = rank.create_ep(rank.addresses[rank.id]);
            ucp_rkey_h rkey = nullptr;
            ASSERT_OK(ucp_ep_rkey_unpack(ep, window.packed_keys[rank.id].data(), &rkey));
            Buffer out = Buffer::patterned(100 * KiB, 1);
            EXPECT_OK(ucp_put(ep, out.data(), out.size(), (uintptr_t)window.local, rkey));
            EXPECT_OK(ucp_ep_flush(ep));
            EXPECT_TRUE(has_pattern(window.local, out.size(), 1));
            ucp_rkey_destroy(rkey);
            ucp_ep_destroy(ep);
        }
    });
}

TEST_P(Mapping, KeyGivesAPointerToAllocatedMemoryWithinANode)
{
    run([](Rank &rank) {
        const std::string &lane = rank.job.transport.lane;
        Window window(rank, Memory::allocated, 10000), heap(rank, Memory::heap, 8);
        void *pointer = nullptr;
        if (lane != "self") {
            EXPECT_NE(ucp_rkey_ptr(heap.rkey, heap.remote, &pointer), UCS_OK);
        }
        ucs_status_t status = ucp_rkey_ptr(window.rkey, window.remote + 5000, &pointer);
        if (lane != "self" && lane != "shm") {
            EXPECT_NE(status, UCS_OK);
            return;
        }
        ASSERT_OK(status);
        fill_pattern(pointer, 5000, rank.id);
        rank.barrier_without_progress();
        EXPECT_TRUE(has_pattern(window.local + 5000, 5000, rank.previous));
        EXPECT_NE(ucp_rkey_ptr(window.rkey, window.remote - 1, &pointer), UCS_OK);
        EXPECT_NE(ucp_rkey_ptr(window.rkey, window.remote + MiB, &pointer), UCS_OK);
        rank.take_output();
    });
}

TEST_P(Mapping, KeysCompareEqualOnlyIfInterchangeable)
{
    run([](Rank &rank) {
        Window first(rank, Memory::allocated, 100), second(rank, Memory::allocated, 100);
        ucp_rkey_h again = nullptr;
        ASSERT_OK(ucp_ep_rkey_unpack(rank.ep(), first.packed_keys[rank.next].data(), &again));
        auto compare = [&](ucp_rkey_h a, ucp_rkey_h b) {
            ucp_rkey_compare_params_t params = {};
            int result = 77;
            EXPECT_OK(ucp_rkey_compare(rank.worker, a, b, &params, &result));
            return result;
        };
        EXPECT_EQ(compare(first.rkey, again), 0);
        EXPECT_NE(compare(first.rkey, second.rkey), 0);
        EXPECT_NE(compare(first.rkey, second.rkey) < 0, compare(second.rkey, first.rkey) < 0);
        ucp_rkey_destroy(again);
    });
}

TEST_P(Mapping, ImportedHandleGivesAccessToTheExportersMemory)
{
    job.features |= UCP_FEATURE_EXPORTED_MEMH;
    run([](Rank &rank) {
        const size_t size = 300 * KiB;
        Window window(rank, Memory::allocated, size);
        fill_pattern(window.local, size, rank.id);
        void *packed = nullptr;
        size_t packed_size = 0;
        ucp_memh_pack_params_t pack = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
        ucp_memh_buffer_release_params_t release = {};
        ucs_status_t status = ucp_memh_pack(window.memh, &pack, &packed, &packed_size);
        if (rank.job.transport.lane != "shm") {
            EXPECT_STATUS(status, UCS_ERR_UNSUPPORTED);
            EXPECT_TRUE(contains(rank.take_output(), "UCX_TLS"));
            return;
        }
        ASSERT_OK(status);
        std::string handle = rank.gather(std::string((char *)packed, packed_size))[rank.next];
        ucp_memh_buffer_release(packed, &release);

        ucp_mem_map_params_t import = {};
        import.field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
        import.exported_memh_buffer = handle.data();
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
        ASSERT_OK(ucp_mem_map(rank.context, &import, &param.memh));
        ucp_mem_attr_t attr = query(param.memh);
        EXPECT_GE(attr.length, size);

        /* This rank sends the next rank's memory, so that rank receives its own pattern. */
        Buffer in(size);
        std::vector<void *> requests = {rank.receive(in, 1),
                                        ucp_tag_send_nbx(rank.ep(), attr.address, size, 1, &param)};
        rank.wait_all(requests);
        EXPECT_TRUE(in.holds(rank.id));
        EXPECT_OK(ucp_mem_unmap(rank.context, param.memh));
        rank.barrier();
        EXPECT_TRUE(has_pattern(window.local, size, rank.id));
    });
}

TEST(MappingAlone, BadParametersAreRefused)
{
    run_alone({}, [](Rank &rank) {
        rank.open();
        auto status_of = [&](void *address, size_t size, unsigned flags, uint64_t without = 0) {
            ucp_mem_map_params_t params = map_params(address, size);
            params.flags = flags;
            params.field_mask &= ~without;
            ucp_mem_h memh = nullptr;
            return ucp_mem_map(rank.context, &params, &memh);
        };
        auto *page = static_cast<char *>(reserve(8 * KiB, PROT_READ | PROT_WRITE, MAP_PRIVATE));
        const unsigned fixed = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED;
        EXPECT_STATUS(status_of(nullptr, 100, 0), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(nullptr, 100, UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(nullptr, 100, fixed), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(page, 100, UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(page + 1, 100, fixed), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(page, 100, 0, UCP_MEM_MAP_PARAM_FIELD_LENGTH),
                      UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(status_of(page, 100, UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK),
                      UCS_ERR_INVALID_PARAM);
        EXPECT_NE(status_of(page, SIZE_MAX - 10, 0), UCS_OK);
        EXPECT_NE(status_of(nullptr, SIZE_MAX - 10, UCP_MEM_MAP_ALLOCATE), UCS_OK);
        EXPECT_NE(status_of(nullptr, SIZE_MAX / 4, UCP_MEM_MAP_ALLOCATE), UCS_OK);
        EXPECT_NE(rank.take_output(), "") << "a refusal says why";
    });
}

TEST(MappingAlone, PrintInfoDescribesAnAllocation)
{
    run_alone({}, [](Rank &rank) {
        rank.open();
        auto info = [&](const char *spec) {
            return printed_by(
                [&](FILE *stream) { ucp_mem_print_info(spec, rank.context, stream); });
        };
        EXPECT_TRUE(contains(info("32768"), "32"));
        EXPECT_TRUE(contains(info("1m,host"), "host"));
        std::string complaint = info("plenty");
        EXPECT_TRUE(contains(complaint + rank.take_output(), "plenty"));
    });
}

} // namespace

/* Connections that are no peers, and addresses and keys that are not what they should be. */
#include "faults.h"

#include <harness/wire.h>

#include <algorithm>
#include <netinet/in.h>
#include <poll.h>
#include <random>
#include <sys/socket.h>

using namespace harness;

namespace
{

int knock(const std::string &door, const std::string &bytes)
{
    sockaddr_storage address = {};
    door.copy((char *)&address, sizeof(address));
    int fd = socket(address.ss_family, SOCK_STREAM, 0);
    if (connect(fd, (sockaddr *)&address, door.size()) != 0) {
        close(fd);
        fd = socket(address.ss_family, SOCK_SEQPACKET, 0);
        EXPECT_EQ(connect(fd, (sockaddr *)&address, door.size()), 0) << strerror(errno);
    }
    if (!bytes.empty()) {
        send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    return fd;
}

void expect_dropped(int fd)
{
    pollfd waited = {fd, POLLIN, 0};
    char byte = 0;
    ASSERT_EQ(poll(&waited, 1, 40000), 1) << "a stranger was kept";
    EXPECT_LE(recv(fd, &byte, 1, 0), 0) << "a stranger was answered";
    close(fd);
}

/* Rank 0 has every kind of door, and rank 1 is both the stranger and a real peer. */
void run_against_doors(const std::function<void(Rank &, const std::vector<std::string> &)> &body)
{
    for (const char *lane : {"shm", "tcp"}) {
        Job job;
        job.start = Start::process;
        run(job, [&](Rank &rank) {
            setenv("UCX_TLS", rank.id == 0 ? "shm,tcp" : lane, 1);
            rank.open();
            sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
            ucp_listener_params_t params = {};
            params.field_mask =
                UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
            params.sockaddr = {(sockaddr *)&address, sizeof(address)};
            params.conn_handler.cb = [](ucp_conn_request_h, void *) {
                ADD_FAILURE() << "a stranger reached the listener's callback";
            };
            ucp_listener_h listener = nullptr;
            ASSERT_OK(ucp_listener_create(rank.worker, &params, &listener));

            std::vector<std::string> doors = listening_addresses();
            doors.resize(rank.gather(doors.size())[0]);
            ASSERT_GE(doors.size(), 3u);
            for (std::string &door : doors) {
                door = rank.gather(door)[0];
            }
            body(rank, doors);
            rank.connect();
            rank.expect_traffic();
            EXPECT_EQ(rank.take_output(), "");
            ucp_listener_destroy(listener);
        });
    }
}

TEST(Strangers, WhoSendOtherBytesAreDropped)
{
    run_against_doors([](Rank &rank, const std::vector<std::string> &doors) {
        std::mt19937 random(GTEST_FLAG_GET(random_seed));
        std::vector<std::string> openings = {
            "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", hello_bytes("LNWT", 1, std::string(24, 1)),
            hello_bytes("LNWC", 1, std::string(24, 1)), hello_bytes("LNWS", 1, std::string(24, 1)),
            std::string("LNWT\3\0\xff\xff", 8)};
        for (size_t size : {8, 48, 1000, 60000}) {
            std::string &noise = openings.emplace_back(size, '\0');
            std::generate(noise.begin(), noise.end(), std::ref(random));
        }
        for (const std::string &door : rank.id == 1 ? doors : std::vector<std::string>{}) {
            for (const std::string &opening : openings) {
                expect_dropped(knock(door, opening));
            }
        }
    });
}

TEST(Strangers, WhoStaySilentCostABoundedAmount)
{
    run_against_doors([](Rank &rank, const std::vector<std::string> &doors) {
        size_t descriptors = open_descriptors().size(), heap = heap_bytes();
        rank.barrier();
        for (const std::string &door : rank.id == 1 ? doors : std::vector<std::string>{}) {
            std::vector<int> crowd;
            for (int i = 0; i < 300; i++) {
                crowd.push_back(knock(door, ""));
            }
            expect_dropped(crowd[300 - 129]);
            std::for_each(crowd.begin(), crowd.begin() + 300 - 129, close);
        }
        rank.barrier();
        if (rank.id == 0) {
            EXPECT_LE(open_descriptors().size(), descriptors + doors.size() * 129);
            EXPECT_LE(heap_bytes(), heap + doors.size() * 256 * KiB);
        }
    });
}

TEST(Strangers, WhoStaySilentOrStopHalfwayAreDroppedInTime)
{
    run_alone({}, [](Rank &rank) {
        rank.open();
        std::vector<int> waiting;
        for (const std::string &door : listening_addresses()) {
            waiting.push_back(knock(door, ""));
            waiting.push_back(knock(door, hello_bytes("LNWT", 1, "").substr(0, 12)));
        }
        ASSERT_GE(waiting.size(), 4u);
        std::for_each(waiting.begin(), waiting.end(), expect_dropped);
    });
}

class BadInput : public TransportTest
{
};
INSTANTIATE_OVER(BadInput, fault_transports());

TEST_P(BadInput, WrongSecretReachesNothing)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        rank.exchange_addresses();
        const std::string &address = rank.addresses[rank.next];
        ucp_ep_h ep = rank.create_ep(forged(address, SECRET_AT, (char)~address[SECRET_AT]));
        EXPECT_STATUS(rank.wait(ucp_tag_send_sync_nbx(ep, "", 0, 1, &NO_PARAM)),
                      UCS_ERR_UNREACHABLE);
        EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
        EXPECT_TRUE(contains(rank.take_output(), "cannot reach worker"));
        rank.settle();
        ucp_tag_recv_info_t info;
        EXPECT_EQ(ucp_tag_probe_nb(rank.worker, 0, 0, 0, &info), nullptr);
        rank.connect();
        rank.expect_traffic();
    });
}

/* A put, a get and an atomic. What has no answer of its own is reported by the flush. */
void expect_refusals(Rank &rank, uint64_t address, ucp_rkey_h key)
{
    auto outcome = [&](void *request) {
        ucs_status_t status = rank.wait(request);
        ucs_status_t flushed = rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM));
        return status != UCS_OK ? status : flushed;
    };
    for (size_t size : {size_t{8}, 200 * KiB}) {
        Buffer out = Buffer::patterned(size, 1), in(size);
        EXPECT_STATUS(outcome(ucp_put_nbx(rank.ep(), out.data(), size, address, key, &NO_PARAM)),
                      UCS_ERR_INVALID_ADDR);
        EXPECT_STATUS(outcome(ucp_get_nbx(rank.ep(), in.data(), size, address, key, &NO_PARAM)),
                      UCS_ERR_INVALID_ADDR);
        EXPECT_TRUE(in.holds(0, 0));
    }
    uint64_t one = 1;
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
    EXPECT_STATUS(
        outcome(ucp_atomic_op_nbx(rank.ep(), UCP_ATOMIC_OP_ADD, &one, 1, address, key, &param)),
        UCS_ERR_INVALID_ADDR);
    rank.barrier();
    rank.take_output();
}

TEST_P(BadInput, TargetRefusesWhatAForgedKeyAllows)
{
    run([](Rank &rank) {
        std::vector<uint64_t> memory(MiB / 8);
        auto expect_refusals_with = [&](Window &window, size_t at, char value, size_t offset) {
            ucp_rkey_h key = nullptr;
            std::string packed = forged(window.packed_keys[rank.next], at, value);
            ASSERT_OK(ucp_ep_rkey_unpack(rank.ep(), packed.data(), &key));
            expect_refusals(rank, window.remote + offset, key);
            ucp_rkey_destroy(key);
        };
        ucp_mem_map_params_t params = map_params(memory.data(), 256 * KiB);
        Window narrow(rank, params);
        expect_refusals_with(narrow, KEY_LENGTH_AT + 3, 1, 256 * KiB);

        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;
        Window closed(rank, params);
        expect_refusals_with(closed, KEY_ACCESS_AT, narrow.packed_keys[0][KEY_ACCESS_AT], 0);
        EXPECT_EQ(memory, std::vector<uint64_t>(MiB / 8));
        rank.expect_traffic();
    });
}

TEST_P(BadInput, KeyOfUnmappedMemoryIsRefused)
{
    run([](Rank &rank) {
        for (Memory kind : {Memory::heap, Memory::allocated}) {
            Window window(rank, kind, 256 * KiB);
            ASSERT_OK(ucp_mem_unmap(rank.context, window.memh));
            window.memh = nullptr;
            Window successor(rank, kind, 256 * KiB);
            expect_refusals(rank, window.remote, window.rkey);
            EXPECT_EQ(std::count(successor.local, successor.local + 256 * KiB, 0), 256 * 1024);
        }
        rank.expect_traffic();
    });
}

void expect_refusals_by_name(Rank &rank, const std::string &good,
                             const std::function<ucs_status_t(const void *)> &use)
{
    auto expect_refusal = [&](std::string blob, const char *cause) {
        blob.resize(good.size());
        EXPECT_NE(use(blob.data()), UCS_OK);
        EXPECT_TRUE(contains(rank.take_output(), cause));
    };
    for (size_t at = 0; at < good.size(); at++) {
        std::string damaged = good;
        damaged[at] ^= 0x10;
        expect_refusal(damaged, at == VERSION_AT ? "version" : "damaged");
        if (at >= CHECKED_FROM && good[at] != 0) {
            expect_refusal(good.substr(0, at), "truncated");
        }
    }
    expect_refusal(forged(good, VERSION_AT, static_cast<char>(good[VERSION_AT] + 1)),
                   "wire versions");
    /* UCX's begin with a small version number, or with a short map of memory domains. */
    for (char first = 0; first < 64; first++) {
        expect_refusal(std::string(1, first), "stock UCX");
    }
}

TEST(BadAddressesAndKeys, AreRefusedByName)
{
    Job job;
    job.ranks = 1;
    run(job, [](Rank &rank) {
        Window window(rank, Memory::heap, KiB);
        auto connect = [&](const void *address) {
            ucp_ep_params_t params = {};
            params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
            params.address = (const ucp_address_t *)address;
            ucp_ep_h ep = nullptr;
            return ucp_ep_create(rank.worker, &params, &ep);
        };
        expect_refusals_by_name(rank, rank.addresses[0], connect);
        expect_refusals_by_name(rank, window.packed_keys[0], [&](const void *packed) {
            ucp_rkey_h key = nullptr;
            return ucp_ep_rkey_unpack(rank.ep(), packed, &key);
        });
        EXPECT_NE(connect(window.packed_keys[0].data()), UCS_OK);
        EXPECT_TRUE(contains(rank.take_output(), "a remote key was given"));
    });
}

} // namespace

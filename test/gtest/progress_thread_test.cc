/* Remote accesses need no call from either side, and the thread that sees to it is well behaved. */
#include "harness/harness.h"

#include <ucs/stats/counters.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <utility>

using namespace harness;

namespace
{

class ProgressThread : public TransportTest
{
};
INSTANTIATE_OVER(ProgressThread, process_transports());

/* What a peer writes. No sanitizer can see how the two processes agree on the order. */
__attribute__((no_sanitize("thread"))) uint64_t peek(const void *word)
{
    return *static_cast<const volatile uint64_t *>(word);
}

void await_without_calls(const void *word, uint64_t value)
{
    while (peek(word) != value) {
        usleep(500);
    }
}

uint64_t fetch_and_add(Rank &rank, ucp_ep_h ep, uint64_t value, uint64_t address, ucp_rkey_h rkey)
{
    uint64_t former = 0;
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &former;
    EXPECT_OK(
        rank.wait(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &value, 1, address, rkey, &param)));
    return former;
}

ucs_status_t put(Rank &rank, const Window &window, const void *data, size_t size, size_t offset)
{
    return rank.wait(
        ucp_put_nbx(rank.ep(), data, size, window.remote + offset, window.rkey, &NO_PARAM));
}

ucs_status_t get(Rank &rank, const Window &window, void *data, size_t size, size_t offset)
{
    return rank.wait(
        ucp_get_nbx(rank.ep(), data, size, window.remote + offset, window.rkey, &NO_PARAM));
}

/* Leaves the first word of the window alone. */
void access_in_every_way(Rank &rank, const Window &window)
{
    for (size_t size : {size_t{8}, 3 * KiB, 100 * KiB, 2 * MiB}) {
        Buffer out = Buffer::patterned(size, size), in(size);
        EXPECT_OK(put(rank, window, out.data(), size, 16));
        EXPECT_OK(ucp_worker_fence(rank.worker));
        EXPECT_OK(get(rank, window, in.data(), size, 16));
        EXPECT_TRUE(in.holds(size));
        EXPECT_OK(put(rank, window, out.data(), size, 16));
        EXPECT_OK(rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM)));
    }
    uint64_t first = fetch_and_add(rank, rank.ep(), 1, window.remote + 8, window.rkey);
    for (uint64_t i = 1; i < 20; i++) {
        usleep(i % 4 == 0 ? 3000 : 0); /* so that the target's thread has gone to sleep */
        EXPECT_EQ(fetch_and_add(rank, rank.ep(), 1, window.remote + 8, window.rkey), first + i);
    }
}

enum class Target {
    sleeps,
    spins,
    is_armed,
    polls,
    comes_and_goes,
    spins_on_its_own_atomic
};

void wait_as(Target target, Rank &rank, const Window &window)
{
    ucp_ep_h self = rank.create_ep(rank.addresses[rank.id]);
    ucp_rkey_h own_key = nullptr;
    ASSERT_OK(ucp_ep_rkey_unpack(self, window.packed_keys[rank.id].data(), &own_key));

    while (target == Target::is_armed && ucp_worker_arm(rank.worker) != UCS_OK) {
        ucp_worker_progress(rank.worker);
    }
    for (unsigned round = 0; peek(window.local) == 0; round++) {
        if (target == Target::polls || target == Target::comes_and_goes) {
            ucp_worker_progress(rank.worker);
        }
        if (target == Target::spins_on_its_own_atomic) {
            fetch_and_add(rank, self, 0, (uintptr_t)window.local, own_key);
        } else if (target != Target::spins) {
            usleep(target == Target::polls ? 0 : round % 5 * 700);
        }
    }
    ucp_rkey_destroy(own_key);
    EXPECT_OK(rank.wait(ucp_ep_close_nbx(self, &NO_PARAM)));
}

void expect_served(Job job, std::initializer_list<Target> targets)
{
    for (Target target : targets) {
        SCOPED_TRACE(testing::Message() << "target " << (int)target);
        job.features |= target == Target::is_armed ? UCP_FEATURE_WAKEUP : 0;
        run(job, [=](Rank &rank) {
            Window window(rank, Memory::heap, 3 * MiB);
            if (rank.id == 1) {
                wait_as(target, rank, window);
                EXPECT_TRUE(has_pattern(window.local + 16, 2 * MiB, 2 * MiB));
                return;
            }
            access_in_every_way(rank, window);
            EXPECT_EQ(fetch_and_add(rank, rank.ep(), 1, window.remote, window.rkey), 0U);
        });
    }
}

TEST_P(ProgressThread, EveryAccessEndsWhateverTheTargetDoes)
{
    expect_served(job, {Target::sleeps, Target::spins, Target::polls, Target::comes_and_goes,
                        Target::spins_on_its_own_atomic, Target::is_armed});
}

TEST_P(ProgressThread, ServesAWorkerThatThreadsShare)
{
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    job.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    expect_served(job, {Target::sleeps, Target::comes_and_goes, Target::spins_on_its_own_atomic});
}

TEST_P(ProgressThread, ServesInASandboxWithoutMembarrier)
{
    run([](Rank &rank) {
        deny_system_calls({SYS_membarrier});
        Window window(rank, Memory::heap, 3 * MiB);
        if (rank.id == 0) {
            access_in_every_way(rank, window);
        }
        rank.barrier_without_progress();
    });
}

/* The link has yet to be opened, and the puts are more than any ring or socket holds. */
TEST_P(ProgressThread, PutsLandThoughNeitherSideCallsAgain)
{
    job.start = Start::worker;
    run([](Rank &rank) {
        const size_t size = 12 * MiB, piece = 6 * KiB;
        std::vector<uint64_t> memory(size / 8 + 1);
        ucp_mem_map_params_t params = map_params(memory.data(), size + 8);
        ucp_mem_h memh = nullptr;
        void *packed = nullptr;
        size_t length = 0;
        ASSERT_OK(ucp_mem_map(rank.context, &params, &memh));
        ASSERT_OK(ucp_rkey_pack(rank.context, memh, &packed, &length));
        std::string key = rank.gather(std::string((char *)packed, length))[1];
        uint64_t remote = rank.gather((uintptr_t)memory.data())[1];
        ucp_rkey_buffer_release(packed);
        rank.exchange_addresses();
        rank.barrier_without_progress();

        Buffer out = Buffer::patterned(size, 3);
        const uint64_t one = 1;
        std::vector<void *> puts;
        ucp_ep_h ep = nullptr;
        if (rank.id == 0) {
            ucp_rkey_h rkey = nullptr;
            ep = rank.create_ep(rank.addresses[1]);
            ASSERT_OK(ucp_ep_rkey_unpack(ep, key.data(), &rkey));
            for (size_t at = 0; at < size; at += piece) {
                puts.push_back(
                    ucp_put_nbx(ep, out.data() + at, piece, remote + 8 + at, rkey, &NO_PARAM));
            }
            EXPECT_OK(ucp_worker_fence(rank.worker));
            puts.push_back(ucp_put_nbx(ep, &one, 8, remote, rkey, &NO_PARAM));
            ucp_rkey_destroy(rkey);
        } else {
            await_without_calls(memory.data(), 1);
        }
        rank.barrier_without_progress();
        if (rank.id == 0) {
            rank.wait_all(puts);
            EXPECT_OK(rank.wait(ucp_ep_close_nbx(ep, &NO_PARAM)));
        }
        rank.barrier();
        EXPECT_OK(ucp_mem_unmap(rank.context, memh));
        EXPECT_TRUE(rank.id == 0 || has_pattern(&memory[1], size, 3));
    });
}

/* Notes the order of callbacks, and fails if one runs on another thread. */
struct Witness {
    std::thread::id thread = std::this_thread::get_id();
    std::string calls;

    static void note(void *witness, const char *call)
    {
        EXPECT_EQ(std::this_thread::get_id(), static_cast<Witness *>(witness)->thread) << call;
        static_cast<Witness *>(witness)->calls += call;
    }
};

/* A generic datatype over plain bytes, whose count is their number. */
ucp_datatype_t watched_bytes(Witness *witness)
{
    struct State {
        void *witness;
        char *bytes;
        size_t size;
    };
    static const auto start = [](void *context, const void *bytes, size_t size) -> void * {
        return new State{context, (char *)bytes, size};
    };
    static const ucp_generic_dt_ops_t ops = {
        start,
        [](void *context, void *bytes, size_t size) { return start(context, bytes, size); },
        [](void *state) { return static_cast<State *>(state)->size; },
        [](void *arg, size_t offset, void *to, size_t room) {
            auto *state = static_cast<State *>(arg);
            Witness::note(state->witness, "");
            room = std::min(room, state->size - offset);
            memcpy(to, state->bytes + offset, room);
            return room;
        },
        [](void *arg, size_t offset, const void *from, size_t length) {
            Witness::note(static_cast<State *>(arg)->witness, "");
            memcpy(static_cast<State *>(arg)->bytes + offset, from, length);
            return UCS_OK;
        },
        [](void *state) {
            Witness::note(static_cast<State *>(state)->witness, "");
            delete static_cast<State *>(state);
        }};
    ucp_datatype_t datatype = 0;
    EXPECT_OK(ucp_dt_create_generic(&ops, witness, &datatype));
    return datatype;
}

TEST_P(ProgressThread, MessagesAheadOfAnAccessWaitForTheApplicationInOrder)
{
    run([](Rank &rank) {
        static Witness witness;
        Window window(rank, Memory::heap, 3 * MiB);
        const size_t large = 600 * KiB;
        Buffer plain(100), small(100), big(large), back = Buffer::patterned(large, 9);
        ucp_request_param_t generic = with_datatype(watched_bytes(&witness));
        std::vector<void *> requests;
        auto noting = [](const char *name, ucp_request_param_t param) {
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
            param.user_data = (void *)name;
            param.cb.recv = [](void *, ucs_status_t, const ucp_tag_recv_info_t *, void *call) {
                Witness::note(&witness, (const char *)call);
            };
            return param;
        };

        set_am_handler(
            rank.worker, 0,
            [](void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
                Witness::note(&witness, "am ");
                return UCS_OK;
            },
            nullptr);
        rank.expect_traffic();
        rank.barrier();
        if (rank.id == 1) {
            requests = {rank.receive(small, 1, noting("small ", generic)),
                        rank.receive(plain, 2, noting("plain ", NO_PARAM)),
                        rank.receive(big, 3, noting("big ", generic)), rank.send(back, 4, generic)};
        }
        rank.barrier_without_progress();
        if (rank.id == 0) {
            /* The target is asked for data that only its application can pack. */
            requests = {rank.receive(big, 4)};
            EXPECT_OK(rank.wait(rank.send(Buffer::patterned(100, 1), 1)));
            EXPECT_OK(rank.wait(ucp_am_send_nbx(rank.ep(), 0, nullptr, 0, "x", 1, &NO_PARAM)));
            EXPECT_OK(rank.wait(rank.send(Buffer::patterned(100, 2), 2)));
            EXPECT_OK(rank.wait(rank.send(Buffer::patterned(large, 3), 3)));
            access_in_every_way(rank, window);
        }
        rank.barrier_without_progress();
        EXPECT_EQ(witness.calls, "");
        rank.wait_all(requests);
        EXPECT_TRUE(big.holds(rank.id == 0 ? 9 : 3));
        if (rank.id == 1) {
            EXPECT_EQ(witness.calls, "small am plain big ");
            EXPECT_TRUE(small.holds(1));
            EXPECT_TRUE(plain.holds(2));
        }
        ucp_dt_destroy(generic.datatype);
    });
}

TEST_P(ProgressThread, WorkerCannotBeArmedOverAMessageThatTheThreadTook)
{
    job.features |= UCP_FEATURE_WAKEUP;
    run([](Rank &rank) {
        Window window(rank, Memory::heap, KiB);
        Buffer message = Buffer::patterned(100, 1);
        rank.expect_traffic();
        rank.barrier();
        while (rank.id == 1 && ucp_worker_arm(rank.worker) != UCS_OK) {
            ucp_worker_progress(rank.worker);
        }
        if (rank.id == 1) {
            /* Nobody is asleep from here on. */
            EXPECT_OK(ucp_worker_signal(rank.worker));
            EXPECT_EQ(ucp_worker_arm(rank.worker), UCS_ERR_BUSY);
        }
        rank.barrier_without_progress();
        if (rank.id == 0) {
            EXPECT_OK(rank.wait(rank.send(message, 1)));
            fetch_and_add(rank, rank.ep(), 1, window.remote, window.rkey);
        }
        rank.barrier_without_progress();
        if (rank.id == 1) {
            EXPECT_EQ(ucp_worker_arm(rank.worker), UCS_ERR_BUSY);
            EXPECT_GT(ucp_worker_progress(rank.worker), 0U);
            EXPECT_OK(rank.wait(rank.receive(message, 1)));
        }
    });
}

TEST_P(ProgressThread, PutBehindManySendsLandsWithoutACall)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, KiB);
        Buffer message = Buffer::patterned(4 * KiB, 1);
        const uint64_t one = 1;
        std::vector<void *> requests;
        rank.expect_traffic();
        rank.barrier();
        for (int i = 0; i < 1500; i++) {
            requests.push_back(rank.id == 0 ? rank.send(message, 1) : rank.receive(message, 1));
        }
        if (rank.id == 0) {
            requests.push_back(
                ucp_put_nbx(rank.ep(), &one, 8, window.remote, window.rkey, &NO_PARAM));
        } else {
            await_without_calls(window.local, 1);
        }
        rank.barrier_without_progress();
        rank.wait_all(requests);
        EXPECT_TRUE(message.holds(1));
    });
}

TEST_P(ProgressThread, WakesASleeperForDataThatOnlyItCanPack)
{
    job.features |= UCP_FEATURE_WAKEUP;
    job.settings["UCX_RNDV_THRESH"] = "inf";
    run([](Rank &rank) {
        Witness witness;
        Window window(rank, Memory::heap, KiB);
        Buffer message = rank.id == 0 ? Buffer::patterned(24 * MiB, 1) : Buffer(24 * MiB);
        ucp_request_param_t generic = with_datatype(watched_bytes(&witness));
        rank.expect_traffic();
        rank.barrier();
        void *request = rank.id == 0 ? rank.send(message, 1, generic) : rank.receive(message, 1);
        pollfd event = {.fd = -1, .events = POLLIN, .revents = 0};
        ASSERT_OK(ucp_worker_get_efd(rank.worker, &event.fd));
        while (rank.id == 0 && ucp_request_check_status(request) == UCS_INPROGRESS) {
            if (ucp_worker_progress(rank.worker) == 0 && ucp_worker_arm(rank.worker) == UCS_OK) {
                usleep(40000); /* so that the thread is first to see the room */
                ASSERT_EQ(poll(&event, 1, 5000), 1);
            }
        }
        EXPECT_OK(rank.wait(request));
        EXPECT_TRUE(message.holds(1));
        ucp_dt_destroy(generic.datatype);
    });
}

TEST_P(ProgressThread, KeepsNoMoreActiveMessagesThanTheBudget)
{
    job.settings["UCX_MAX_UNEXPECTED"] = "256k";
    run([](Rank &rank) {
        const size_t count = 8000;
        size_t received = 0;
        Window window(rank, Memory::heap, 8);
        Buffer out(4 * KiB);
        std::vector<void *> sends;
        set_am_handler(
            rank.worker, 0,
            [](void *total, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
                ++*static_cast<size_t *>(total);
                return UCS_OK;
            },
            &received);
        rank.expect_traffic();
        rank.barrier();
        const std::string counter = rank.job.transport.lane + ".rx_bytes";
        uint64_t before = ucs_counter_read(counter.c_str());
        rank.barrier_without_progress();
        for (size_t i = 0; rank.id == 0 && i < count; i++) {
            sends.push_back(
                ucp_am_send_nbx(rank.ep(), 0, nullptr, 0, out.data(), out.size(), &NO_PARAM));
        }
        usleep(100000);
        rank.barrier_without_progress();
        EXPECT_LT(ucs_counter_read(counter.c_str()) - before, 2 * MiB);
        rank.wait_all(sends);
        rank.progress_until([&] { return rank.id == 0 || received == count; });
    });
}

/* A late access that got through would fault, since the memory is gone. */
TEST_P(ProgressThread, UnmappingUnderAccessesIsSafe)
{
    job.settings["UCX_LOG_LEVEL"] = "fatal";
    job.settings["UCX_BULK_RMA_THRESH"] = "inf";
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    job.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    run([](Rank &rank) {
        const size_t size = 256 * KiB;
        Buffer buffer(size);
        for (int round = 0; round < 20; round++) {
            void *memory =
                mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            Window window(rank, map_params(memory, size));
            ucs_status_t status = UCS_OK;
            for (uint64_t count = 1; rank.id == 0 && status == UCS_OK; count++) {
                memcpy(buffer.data(), &count, sizeof(count));
                status = round % 4 < 2 || count < 3 ? put(rank, window, buffer.data(), size, 0)
                                                    : get(rank, window, buffer.data(), size, 0);
                status =
                    status != UCS_OK ? status : rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM));
            }
            EXPECT_STATUS(status, rank.id == 0 ? UCS_ERR_INVALID_ADDR : UCS_OK);

            /* In every other round, a thread of the application's is the one that serves. */
            std::atomic<bool> is_done = round % 2 == 0 || rank.id == 0;
            std::thread server([&] {
                while (!is_done) {
                    ucp_worker_progress(rank.worker);
                }
            });
            while (rank.id == 1 && peek(memory) < 2) {
                usleep(100);
            }
            EXPECT_OK(ucp_mem_unmap(rank.context, std::exchange(window.memh, nullptr)));
            munmap(memory, size);
            is_done = true;
            server.join();
            rank.barrier_without_progress();
        }
    });
}

/* The kernel would copy to and from the memory's next use, without a fault. */
TEST_P(ProgressThread, MemoryIsTheApplicationsOwnOnceItIsUnmapped)
{
    job.settings["UCX_LOG_LEVEL"] = "fatal";
    run([](Rank &rank) {
        const size_t size = 4 * MiB;
        for (int round = 0; round < 6; round++) {
            Window window(rank, Memory::heap, size);
            std::vector<uint8_t> ones(size, 1), in(size);
            ucs_status_t status = UCS_OK;
            for (int count = 0; rank.id == 0 && status == UCS_OK; count++) {
                bool reads = round % 2 == 1 && count > 0;
                status = reads ? get(rank, window, in.data(), size, 0)
                               : put(rank, window, ones.data(), size, 0);
                EXPECT_TRUE(!reads || status != UCS_OK || in == ones);
                status =
                    status != UCS_OK ? status : rank.wait(ucp_ep_flush_nbx(rank.ep(), &NO_PARAM));
            }
            if (rank.id == 1) {
                await_without_calls(window.local + size - 8, 0x0101010101010101);
                usleep(2000 + 300 * round);
                EXPECT_OK(ucp_mem_unmap(rank.context, std::exchange(window.memh, nullptr)));
                for (size_t at = size; at > 0; at -= 4 * KiB) {
                    window.local[at - 1] = 2;
                }
            }
            rank.barrier_without_progress();
            for (size_t at = size; at > 0 && rank.id == 1; at -= 4 * KiB) {
                ASSERT_EQ(window.local[at - 1], 2) << "round " << round;
            }
        }
    });
}

long thread_count()
{
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

/* By name, since a transport's threads may come and go meanwhile. */
long progress_thread_count()
{
    long count = 0;
    for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        count += std::ifstream(task.path() / "comm") >> name && name == "lw-progress";
    }
    return count;
}

TEST_P(ProgressThread, SleepsWhileTheProcessIsIdle)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 3 * MiB);
        struct rusage before = {}, after = {};
        access_in_every_way(rank, window);
        rank.barrier();
        usleep(100000);
        getrusage(RUSAGE_SELF, &before);
        usleep(300000);
        getrusage(RUSAGE_SELF, &after);
        /* Looking all the time would be 400. A sanitizer has a thread of its own. */
        EXPECT_LT(after.ru_nvcsw - before.ru_nvcsw, 20);
    });
}

TEST_P(ProgressThread, RunsOnlyFromTheFirstKeyToTheLastWorker)
{
    /* The thread that watches cached registrations lasts as long as the process. */
    job.settings["UCX_RCACHE_ENABLE"] = "n";
    job.start = Start::process;
    run([](Rank &rank) {
        std::thread([] {}).join(); /* a sanitizer starts its own thread with the first */
        long at_start = thread_count();
        rank.open();
        rank.exchange_addresses();
        rank.connect();
        rank.expect_traffic();
        EXPECT_EQ(progress_thread_count(), 0);
        Window(rank, Memory::heap, 8);
        EXPECT_EQ(progress_thread_count(), 1);
        rank.barrier();
        rank.close();
        while (thread_count() > at_start) {
            usleep(1000);
        }
    });
}

TEST_P(ProgressThread, SettingTurnsItOff)
{
    job.settings["UCX_PROGRESS_THREAD"] = "n";
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 8);
        uint64_t word = 1;
        rank.barrier_without_progress();
        void *request =
            rank.id == 1 ? nullptr
                         : ucp_get_nbx(rank.ep(), &word, 8, window.remote, window.rkey, &NO_PARAM);
        for (double end = now() + 0.05; rank.id == 0 && now() < end;) {
            ucp_worker_progress(rank.worker);
        }
        EXPECT_EQ(word, 1U);
        rank.barrier_without_progress();
        EXPECT_OK(rank.wait(request));
        EXPECT_EQ(word, (uint64_t)rank.id);
        EXPECT_EQ(progress_thread_count(), 0);
    });
}

TEST_P(ProgressThread, ForkedChildFindsTheWorkerUnlocked)
{
    run([](Rank &rank) {
        Window window(rank, Memory::heap, 3 * MiB);
        if (rank.id == 0) {
            access_in_every_way(rank, window);
            fetch_and_add(rank, rank.ep(), 1, window.remote, window.rkey);
        }
        while (rank.id == 1 && peek(window.local) == 0) {
            pid_t child = fork();
            if (child == 0) {
                ucp_tag_recv_info_t info;
                _exit(ucp_tag_probe_nb(rank.worker, 0, 0, 0, &info) != nullptr);
            }
            int status = -1;
            EXPECT_EQ(waitpid(child, &status, 0), child);
            EXPECT_EQ(status, 0);
        }
    });
}

} // namespace

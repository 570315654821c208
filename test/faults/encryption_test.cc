/* UCX_ENCRYPT: what an onlooker sees, what one on the path can do, and keys that do not fit. */
#include "faults.h"
#include "relay.h"

#include <harness/listener.h>
#include <harness/wire.h>

#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <sys/stat.h>

using namespace harness;

namespace
{

const std::string KEY = "8d0f3c52a7e14b69d2c80571fe3a96b40c7d25e8913fa6b0d4e72c58a1b93f06";
const std::string MARK = "plain-text-mark.";

constexpr size_t CLEAR_HELLO = sizeof(ucs_hello_t);

uint64_t authentication_failures()
{
    return ucs_counter_read("tcp.authentication_failures");
}

/* A folder that goes with all that is in it. */
struct Folder {
    std::string path = testing::TempDir() + "laneway-XXXXXX";

    Folder()
    {
        EXPECT_NE(mkdtemp(path.data()), nullptr);
    }

    ~Folder()
    {
        std::filesystem::remove_all(path);
    }

    std::string write(const std::string &name, const std::string &content, mode_t mode = 0600) const
    {
        std::string file = path + "/" + name;
        unlink(file.c_str());
        std::ofstream(file) << content;
        chmod(file.c_str(), mode);
        return file;
    }
};

class Encryption : public testing::Test
{
  protected:
    Encryption()
    {
        job.transport = encrypted_tcp();
        job.transport.settings.erase("UCX_KEY");
        job.settings["UCX_KEY_FILE"] = folder.write("key", KEY + "\n");
        job.settings["UCX_LOG_LEVEL"] = "diag";
        job.start = Start::process;
    }

    /* Rank 0 is the server or receiver. Each rank opens its worker after `prepare`. */
    void run(
        const Body &body, const Body &prepare = [](Rank &) {}, Where where = {})
    {
        run_unopened(
            [&](Rank &rank) {
                prepare(rank);
                rank.open();
                rank.exchange_addresses();
                body(rank);
                rank.barrier();
                rank.close();
            },
            where);
    }

    void run_unopened(const Body &body, Where where = {})
    {
        harness::run(
            job,
            [&](Rank &rank) {
                if (ucs_tls_load() != UCS_OK) {
                    GTEST_SKIP() << "this build or machine has no OpenSSL 3";
                }
                body(rank);
                rank.take_output();
            },
            where);
    }

    Folder folder;
    Job job;
};

void stop_encrypting()
{
    setenv("UCX_ENCRYPT", "n", 1);
    unsetenv("UCX_KEY_FILE");
}

ucs_status_t try_init(const ucp_config_t *config = nullptr)
{
    ucp_params_t params = {};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG;
    ucp_context_h context = nullptr;
    ucs_status_t status = ucp_init(&params, config, &context);
    if (status == UCS_OK) {
        ucp_cleanup(context);
    }
    return status;
}

bool has_message(const Rank &rank)
{
    ucp_tag_recv_info_t info;
    return ucp_tag_probe_nb(rank.worker, 0, 0, 0, &info) != nullptr;
}

bool was_overheard(Relay &relay, const std::string &bytes)
{
    for (const auto &both_ways : relay.overheard()) {
        if (occurrences(both_ways[TO_SERVER], bytes) + occurrences(both_ways[TO_CLIENT], bytes)) {
            return true;
        }
    }
    return false;
}

std::string secret_in(const std::string &address)
{
    return address.substr(SECRET_AT, 8);
}

std::string key_in(const std::string &address)
{
    return address.substr(section_at(address, KEY_SECTION), sizeof(ucs_key_t));
}

/* The client of a listener, which must fail. Returns what it logged. */
std::string expect_refusal(Rank &rank, uint16_t port)
{
    End end;
    end.connect(rank, port);
    EXPECT_NE(end.wait_for_error(rank), UCS_OK);
    end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
    return rank.take_output();
}

/* Connects rank 1 to the server through `port`, sends a message, and closes both ends. */
void expect_service(Rank &rank, Server &server, uint16_t port)
{
    Buffer data = rank.id == 0 ? Buffer(100) : Buffer::patterned(100, 1);
    End end;

    if (rank.id == 0) {
        server.join(end);
        EXPECT_OK(rank.wait(rank.receive(data, 1)));
        EXPECT_TRUE(data.holds(1));
    } else {
        end.connect(rank, port);
        EXPECT_OK(rank.wait(ucp_tag_send_sync_nbx(end.ep, data.data(), 100, 1, &NO_PARAM)));
    }
    rank.barrier();
    end.close(rank, UCP_EP_CLOSE_FLAG_FORCE);
    rank.barrier();
}

/* ---- An onlooker ---- */

/* The run in clear text shows that the tap would have seen it. */
TEST_F(Encryption, TapSeesNoDataNoSecretAndNoKey)
{
    for (bool encrypts : {true, false}) {
        run(
            [&](Rank &rank) {
                Relay relay(tcp_port_in(rank.addresses[0]));
                std::string marked, in(2 * MiB, '\0');
                size_t total = 0;

                while (marked.size() < in.size()) {
                    marked += MARK;
                }
                if (rank.id == 1) {
                    rank.eps[0] = rank.create_ep(routed_through(relay, rank.addresses[0]));
                }
                for (size_t size = 64; size <= in.size(); total += size, size *= 8) {
                    ASSERT_OK(rank.wait(
                        rank.id == 1
                            ? ucp_tag_send_sync_nbx(rank.ep(), marked.data(), size, 1, &NO_PARAM)
                            : ucp_tag_recv_nbx(rank.worker, in.data(), size, 1, 1, &NO_PARAM)));
                    EXPECT_TRUE(rank.id == 1 || in.compare(0, size, marked, 0, size) == 0);
                }
                rank.barrier();

                uint64_t counted = ucs_counter_read(rank.id == 1 ? "tcp.encrypted_tx_bytes"
                                                                 : "tcp.encrypted_rx_bytes");
                EXPECT_TRUE(encrypts ? counted >= total : counted == 0) << counted;
                if (rank.id == 1) {
                    size_t seen = 0;
                    for (const auto &both_ways : relay.overheard()) {
                        seen += both_ways[TO_SERVER].size();
                    }
                    EXPECT_GE(seen, total) << "the data took another way";
                    EXPECT_EQ(was_overheard(relay, MARK), !encrypts);
                    EXPECT_EQ(was_overheard(relay, secret_in(rank.addresses[0])), !encrypts);
                    for (const std::string &address : rank.addresses) {
                        EXPECT_FALSE(encrypts && was_overheard(relay, key_in(address)));
                    }
                }
                rank.close_endpoints();
                rank.barrier();
            },
            [&](Rank &) { encrypts ? void() : stop_encrypting(); });
    }
}

TEST_F(Encryption, TapOnAListenerSeesNeitherAddress)
{
    for (bool encrypts : {true, false}) {
        run(
            [&](Rank &rank) {
                Server server(rank);
                Relay relay(server.port);

                expect_service(rank, server, relay.port());
                for (const std::string &address : rank.addresses) {
                    EXPECT_EQ(was_overheard(relay, secret_in(address)), !encrypts && rank.id == 1);
                    EXPECT_FALSE(encrypts && was_overheard(relay, key_in(address)));
                }
            },
            [&](Rank &) { encrypts ? void() : stop_encrypting(); });
    }
}

TEST_F(Encryption, EachWorkerHasItsOwnKey)
{
    run([](Rank &rank) { EXPECT_NE(key_in(rank.addresses[0]), key_in(rank.addresses[1])); });
}

/* ---- Someone on the path ---- */

/* Sends bytes as a client would, and waits until the server hangs up. */
void play_to(uint16_t port, const std::string &bytes)
{
    int fd = connect_on_loopback(port);
    char answer[4096];

    send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    while (recv(fd, answer, sizeof(answer), 0) > 0) {
    }
    close(fd);
}

TEST_F(Encryption, ReplayToAListenerReachesNoCallback)
{
    run([](Rank &rank) {
        Server server(rank);
        Relay relay(server.port);

        expect_service(rank, server, relay.port());
        if (rank.id == 1) {
            play_to(server.port, relay.overheard().back()[TO_SERVER]);
        }
        rank.settle();
        if (rank.id == 0) {
            EXPECT_EQ(server.requests.size(), 1u);
            EXPECT_EQ(authentication_failures(), 1u);
            EXPECT_TRUE(contains(rank.take_output(), "changed or replayed"));
        }
    });
}

TEST_F(Encryption, ReplayToAWorkerDeliversNothing)
{
    run([](Rank &rank) {
        Relay relay(tcp_port_in(rank.addresses[0]));
        Buffer data(100);

        if (rank.id == 1) {
            rank.eps[0] = rank.create_ep(routed_through(relay, rank.addresses[0]));
        }
        EXPECT_OK(rank.wait(rank.id == 1 ? rank.send(data, 1) : rank.receive(data, 1)));
        rank.barrier();
        if (rank.id == 1) {
            play_to(tcp_port_in(rank.addresses[0]), relay.overheard().back()[TO_SERVER]);
        }
        rank.settle();
        EXPECT_FALSE(has_message(rank));
        EXPECT_EQ(authentication_failures(), rank.id == 0 ? 1u : 0u);
        rank.close_endpoints();
        rank.barrier();
    });
}

/* Some places in each TLS record of a stream, past the record's header of 5 bytes. */
std::vector<size_t> places_in_records(const std::string &stream, size_t records,
                                      std::mt19937 &random)
{
    std::vector<size_t> places;

    for (size_t at = CLEAR_HELLO; at < stream.size() && records-- > 0;) {
        size_t length = uint8_t(stream[at + 3]) << 8 | uint8_t(stream[at + 4]);
        /* A changed length of a message only leaves its reader waiting for the rest. */
        for (int i = 0; i < short_or_full(3, 30); i++) {
            places.push_back(at + 5 + 4 + random() % (length - 4));
        }
        at += 5 + length;
        places.push_back(at - 1);
    }
    return places;
}

TEST_F(Encryption, ChangedHandshakeReachesNoCallback)
{
    run([](Rank &rank) {
        std::mt19937 random(GTEST_FLAG_GET(random_seed));
        Server server(rank);
        Relay relay(server.port);

        expect_service(rank, server, relay.port());
        const auto sound = rank.id == 1 ? relay.overheard().back() : std::array<std::string, 2>{};
        for (Direction direction : {TO_SERVER, TO_CLIENT}) {
            /* ClientHello, Finished and our hello; ServerHello, its extensions and Finished. */
            for (size_t place : places_in_records(sound[direction], 3, random)) {
                SCOPED_TRACE(testing::Message() << "byte " << place << ", direction " << direction);
                relay.disturb_every({Disturbance::FLIP, direction, place});
                expect_refusal(rank, relay.port());
            }
        }
        rank.settle();
        EXPECT_EQ(server.requests.size(), rank.id == 0 ? 1u : 0u);
        EXPECT_GT(authentication_failures(), 0u);
    });
}

TEST_F(Encryption, ChangedDataEndsTheLinkAndIsNeverDelivered)
{
    Failures failures;
    job.settings["UCX_FAILOVER"] = "n";
    job.ep_params = failures.params();
    for (size_t size : {100 * KiB, 3 * MiB}) {
        run([&](Rank &rank) {
            Relay relay(tcp_port_in(rank.addresses[0]));
            Buffer out = Buffer::patterned(size, 1), in(size);

            if (rank.id == 1) {
                relay.disturb_next({Disturbance::FLIP, TO_SERVER, size / 2});
                rank.eps[0] = rank.create_ep(routed_through(relay, rank.addresses[0]));
                rank.barrier();
                EXPECT_NE(
                    rank.wait(ucp_tag_send_sync_nbx(rank.ep(), out.data(), size, 1, &NO_PARAM)),
                    UCS_OK);
            } else {
                memset(in.data(), 0, size);
                void *receive = rank.receive(in, 1);
                rank.barrier();
                EXPECT_STATUS(rank.wait(receive), UCS_ERR_IO_ERROR);
                EXPECT_EQ(authentication_failures(), 1u);
                EXPECT_TRUE(contains(rank.take_output(), "was changed on its way"));

                uint8_t *end = in.data() + size;
                uint8_t *rest = std::mismatch(in.data(), end, out.data()).first;
                EXPECT_EQ(std::count(rest, end, 0), end - rest) << "wrong bytes were written";
            }
            rank.close_endpoints();
            rank.barrier();
        });
    }
}

TEST_F(Encryption, ChangedDataIsSentAgainOnAFreshLink)
{
    run([](Rank &rank) {
        Relay relay(tcp_port_in(rank.addresses[0]));
        Buffer data = rank.id == 1 ? Buffer::patterned(100 * KiB, 1) : Buffer(100 * KiB);

        if (rank.id == 1) {
            relay.disturb_next({Disturbance::FLIP, TO_SERVER, 50 * KiB});
            rank.eps[0] = rank.create_ep(routed_through(relay, rank.addresses[0]));
        }
        EXPECT_OK(rank.wait(rank.id == 1 ? rank.send(data, 1) : rank.receive(data, 1)));
        EXPECT_TRUE(data.holds(1));
        EXPECT_EQ(authentication_failures(), rank.id == 0 ? 1u : 0u);
        rank.barrier();
        rank.close_endpoints();
        rank.barrier();
    });
}

/* The receiver makes no call meanwhile, so that it does not mend the connection from its side. */
TEST_F(Encryption, PeerIsNotTakenForDeadHoweverManyHandshakesAreReset)
{
    for (bool encrypts : {true, false}) {
        run(
            [&](Rank &rank) {
                Relay relay(tcp_port_in(rank.addresses[0]));
                Buffer data = rank.id == 1 ? Buffer::patterned(10 * KiB, 1) : Buffer(10 * KiB);
                void *send = nullptr;

                if (rank.id == 1) {
                    relay.disturb_every(
                        {Disturbance::RESET, TO_SERVER, encrypts ? CLEAR_HELLO : 0});
                    relay.disturb_next({Disturbance::RESET, TO_SERVER, 5 * KiB});
                    rank.eps[0] = rank.create_ep(routed_through(relay, rank.addresses[0]));
                    send = ucp_tag_send_sync_nbx(rank.ep(), data.data(), data.size(), 1, &NO_PARAM);
                    rank.progress_until(
                        [&] { return relay.overheard().size() > 15 || !is_pending(send); });
                    ASSERT_TRUE(is_pending(send));
                    relay.disturb_every({});
                }
                rank.barrier_without_progress();
                EXPECT_OK(rank.wait(rank.id == 1 ? send : rank.receive(data, 1)));
                EXPECT_TRUE(data.holds(1));
                rank.barrier();
                rank.close_endpoints();
                rank.barrier();
            },
            [&](Rank &) { encrypts ? void() : stop_encrypting(); });
    }
}

TEST_F(Encryption, HandshakeThatIsCutIsTriedAgainAndBlamesNoKey)
{
    run([](Rank &rank) {
        Server server(rank);
        Relay relay(server.port);

        for (Direction direction : {TO_SERVER, TO_CLIENT}) {
            for (size_t place :
                 {CLEAR_HELLO / 2, CLEAR_HELLO, CLEAR_HELLO + 3, CLEAR_HELLO + 150}) {
                relay.disturb_next({Disturbance::CUT, direction, place});
                expect_service(rank, server, relay.port());
            }
        }
        EXPECT_EQ(authentication_failures(), 0u);
        EXPECT_EQ(occurrences(rank.take_output(), "key"), 0u);
    });
}

TEST_F(Encryption, KnowingTheSecretOpensNoClearLink)
{
    run(
        [](Rank &rank) {
            std::string stripped = rank.addresses[0];

            if (rank.id == 1) {
                /* To a worker that does not encrypt, a key in an unknown section is no key. */
                rank.eps[0] =
                    rank.create_ep(forged(stripped, section_at(stripped, KEY_SECTION) - 3, 100));
                EXPECT_STATUS(rank.wait(ucp_tag_send_sync_nbx(rank.ep(), "", 0, 1, &NO_PARAM)),
                              UCS_ERR_UNREACHABLE);
                EXPECT_TRUE(contains(rank.take_output(), "it encrypts, and this process does not"));
            }
            rank.settle();
            EXPECT_FALSE(has_message(rank));
        },
        [](Rank &rank) { rank.id == 1 ? stop_encrypting() : void(); });
}

/* A server that ignores the key makes an ordinary TLS handshake. Exits with 0 if that fails. */
constexpr char IMPOSTOR[] = R"(
import socket, ssl, sys
client, _ = socket.socket(fileno=int(sys.argv[1])).accept()
hello = client.recv(40, socket.MSG_WAITALL)
client.send(hello[:10] + b"\1" + hello[11:16] + hello[24:32] + hello[16:24] + hello[32:])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[2])
try:
    sys.exit(len(context.wrap_socket(client, server_side=True).recv(1)))
except OSError:
    pass
)";

TEST_F(Encryption, ServerWithATrustedCertificateButNoKeyLearnsNothing)
{
    std::string pem = folder.path + "/impostor.pem";
    if (system(("python3 -c 'import ssl' && openssl req -x509 -newkey ed25519 -nodes -subj /CN=x "
                "-keyout - >" +
                pem + " 2>/dev/null")
                   .c_str()) != 0) {
        GTEST_SKIP() << "it needs python3 and the openssl command";
    }
    job.ranks = 1;
    job.settings["SSL_CERT_FILE"] = pem;
    run([&](Rank &rank) {
        int listener = listen_on_loopback();
        pid_t impostor = start_child([&] {
            execlp("python3", "python3", "-c", IMPOSTOR, std::to_string(dup(listener)).c_str(),
                   pem.c_str(), nullptr);
        });

        EXPECT_TRUE(contains(expect_refusal(rank, port_of_socket(listener)), "another key"));
        expect_clean_exit(impostor);
    });
}

/* ---- Peers that do not fit ---- */

TEST_F(Encryption, WrongKeyInAnAddressReachesNothing)
{
    run([](Rank &rank) {
        const std::string &address = rank.addresses[rank.next];
        size_t last = section_at(address, KEY_SECTION) + sizeof(ucs_key_t) - 1;

        rank.eps[rank.next] = rank.create_ep(forged(address, last, char(address[last] ^ 1)));
        EXPECT_STATUS(rank.wait(ucp_tag_send_sync_nbx(rank.ep(), "", 0, 1, &NO_PARAM)),
                      UCS_ERR_UNREACHABLE);
        rank.settle();
        EXPECT_TRUE(contains(rank.take_output(), "it has another key"));
        EXPECT_FALSE(has_message(rank));
    });
}

TEST_F(Encryption, WrongKeyOfAClientReachesNoCallback)
{
    run(
        [](Rank &rank) {
            Server server(rank);

            if (rank.id == 1) {
                EXPECT_TRUE(contains(expect_refusal(rank, server.port), "the same UCX_KEY_FILE"));
            }
            rank.settle();
            EXPECT_TRUE(server.requests.empty());
            EXPECT_TRUE(rank.id == 1 || contains(rank.take_output(), "it has another key"));
        },
        [](Rank &rank) { rank.id == 1 && setenv("UCX_KEY", (KEY + "0").c_str(), 1); });
}

TEST_F(Encryption, MixedSettingsAreRefusedWithTheReasonOnBothSides)
{
    for (int clear_rank : {0, 1}) {
        run(
            [&](Rank &rank) {
                const char *reason = rank.id == clear_rank ? "encrypts, and this process does not"
                                                           : "it does not encrypt";
                ucp_ep_params_t params = {};
                params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
                params.address = (const ucp_address_t *)rank.addresses[rank.next].data();
                ucp_ep_h ep;
                EXPECT_STATUS(ucp_ep_create(rank.worker, &params, &ep), UCS_ERR_UNREACHABLE);
                EXPECT_TRUE(contains(rank.take_output(), reason));

                Server server(rank);
                if (rank.id == 1) {
                    EXPECT_TRUE(contains(expect_refusal(rank, server.port), reason));
                }
                rank.settle();
                EXPECT_TRUE(server.requests.empty());
                EXPECT_TRUE(rank.id == 1 || contains(rank.take_output(), reason));
            },
            [&](Rank &rank) { rank.id == clear_rank ? stop_encrypting() : void(); });
    }
}

TEST_F(Encryption, ClearListenerCannotHandOutAnEncryptingWorker)
{
    run(
        [](Rank &rank) {
            Server server(rank);

            if (rank.id == 1) {
                expect_refusal(rank, server.port);
                return;
            }
            setenv("UCX_ENCRYPT", "y", 1);
            Rank other = rank;
            other.open();
            ucp_ep_params_t params = {};
            params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
            params.conn_request = server.request(0);
            ucp_ep_h ep;
            EXPECT_STATUS(ucp_ep_create(other.worker, &params, &ep), UCS_ERR_INVALID_PARAM);
            EXPECT_TRUE(contains(rank.take_output(), "for both contexts"));
            other.close();
        },
        [](Rank &) { stop_encrypting(); });
}

TEST_F(Encryption, SharedMemoryStaysWhateverThePeerAsksFor)
{
    job.settings["UCX_TLS"] = "all";
    for (int clear_rank : {-1, 0}) {
        run(
            [](Rank &rank) {
                rank.connect();
                rank.expect_traffic();
                EXPECT_GT(ucs_counter_read("shm.tx_bytes"), 0u);
                EXPECT_EQ(ucs_counter_read("tcp.tx_bytes"), 0u);
            },
            [&](Rank &rank) { rank.id == clear_rank ? stop_encrypting() : void(); });
    }
}

/* ---- The stream ---- */

TEST_F(Encryption, KeysAreRenewedInMidStream)
{
    run(
        [](Rank &rank) {
            Relay relay(tcp_port_in(rank.addresses[rank.next]));

            rank.eps[rank.next] = rank.create_ep(routed_through(relay, rank.addresses[rank.next]));
            rank.expect_traffic();
            rank.barrier();
            /* The header of a record that holds a KeyUpdate, which no frame is as short as. */
            EXPECT_TRUE(was_overheard(relay, std::string("\x17\x03\x03\x00\x16", 5)));
            rank.close_endpoints();
            rank.barrier();
        },
        [](Rank &) { ucs_tls_records_per_key = 3; });
}

/* Python, for one, has started OpenSSL before ucp_init, and so ends it during exit. */
TEST_F(Encryption, SendsLeaveAtExitAlsoIfTheApplicationEndsOpenSsl)
{
    constexpr int COUNT = 100;
    job.ranks = 1;
    for (bool starts_openssl : {false, true}) {
        harness::run(job, [&](Rank &rank) {
            void *library = dlopen("libssl.so.3", RTLD_NOW);
            int to_child[2];
            if (library == nullptr) {
                GTEST_SKIP() << "this machine has no OpenSSL 3";
            }
            ASSERT_EQ(pipe(to_child), 0);
            pid_t child = start_child([&] {
                std::string address(4096, '\0');
                Buffer out = Buffer::patterned(100, 1);

                if (starts_openssl) {
                    ((int (*)(uint64_t, void *))dlsym(library, "OPENSSL_init_ssl"))(0, nullptr);
                }
                rank.open();
                ASSERT_GT(read(to_child[0], address.data(), address.size()), 0);
                ucp_ep_h ep = rank.create_ep(address);
                /* These wait in the outbox, since the connection is not yet up. */
                for (int i = 0; i < COUNT; i++) {
                    ucp_request_free(send_on(ep, out, 1));
                }
                exit(EXIT_SUCCESS);
            });

            rank.open();
            std::string address = address_of(rank.worker);
            ASSERT_GT(write(to_child[1], address.data(), address.size()), 0);
            for (int i = 0; i < COUNT; i++) {
                Buffer in(100);
                ASSERT_OK(rank.wait(rank.receive(in, 1)));
                ASSERT_TRUE(in.holds(1));
            }
            expect_clean_exit(child);
            rank.take_output();
        });
    }
}

/* ---- Keys and settings ---- */

TEST_F(Encryption, KeyIsTheSameHoweverItWasSaved)
{
    const std::string first = KEY.substr(0, 40), rest = KEY.substr(40);

    for (const std::string &saved :
         {KEY, KEY + "\r\n", "\xef\xbb\xbf" + KEY + "\r\n", "\n  " + KEY + " \t\n\n",
          first + "\n" + rest + "\n", '"' + KEY + "\"\n", KEY + "\xc2\xa0\r", KEY + "\r\n\x1a"}) {
        std::string file = folder.write("saved", saved, 0400);
        run(
            [](Rank &rank) {
                Server server(rank);
                expect_service(rank, server, server.port);
            },
            [&](Rank &rank) { rank.id == 1 && setenv("UCX_KEY_FILE", file.c_str(), 1); });
    }
}

TEST_F(Encryption, KeyMayComeThroughTheConfigurationAndIsNeverShown)
{
    job.settings["UCX_LOG_LEVEL"] = "poll";
    run_unopened([](Rank &rank) {
        ucp_params_t params = {};
        params.field_mask = UCP_PARAM_FIELD_FEATURES;
        params.features = UCP_FEATURE_TAG;
        ucp_worker_params_t worker_params = {};
        ucp_config_t *config;

        ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
        if (rank.id == 1) {
            EXPECT_OK(ucp_config_modify(config, "KEY_FILE", "/outranked"));
            EXPECT_NE(ucp_config_modify(config, "KEY", (KEY + std::string(600, 'x')).c_str()),
                      UCS_OK);
            EXPECT_OK(ucp_config_modify(config, "KEY", KEY.substr(0, 31).c_str()));
            EXPECT_STATUS(try_init(config), UCS_ERR_INVALID_PARAM);
            EXPECT_OK(ucp_config_modify(config, "KEY", KEY.c_str()));
        }
        ASSERT_OK(ucp_init(&params, config, &rank.context));
        ASSERT_OK(ucp_worker_create(rank.context, &worker_params, &rank.worker));
        {
            Server server(rank);
            expect_service(rank, server, server.port);
        }

        std::string shown = printed_by([&](FILE *stream) {
            ucp_config_print(config, stream, "all", ucs_config_print_flags_t(0x1f));
            ucp_context_print_info(rank.context, stream);
            ucp_worker_print_info(rank.worker, stream);
        });
        ucp_config_release(config);
        EXPECT_TRUE(contains(shown, rank.id == 1 ? "\nUCX_KEY=(hidden)\n" : "UCX_KEY=\n"));
        EXPECT_EQ(occurrences(shown + rank.take_output(), KEY.substr(0, 12)), 0u);
    });
}

TEST_F(Encryption, BadKeyFileIsRefusedWithItsCause)
{
    std::string utf16 = "\xff\xfe";
    for (char letter : KEY) {
        utf16 += {letter, '\0'};
    }
    std::string fifo = folder.path + "/fifo";
    ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
    const std::pair<std::string, const char *> cases[] = {
        {folder.write("world", KEY, 0604), "chmod 600"},
        {folder.write("group", KEY, 0640), "chmod 600"},
        {folder.write("writable", KEY, 0620), "chmod 600"},
        {folder.write("empty", "\n"), "fewer than 32"},
        {folder.write("short", KEY.substr(0, 31) + " \r\n"), "fewer than 32"},
        {folder.write("long", std::string(4097, 'k')), "limit of 4096"},
        {folder.write("utf16", utf16), "UTF-16"},
        {folder.write("binary", KEY + "\x93\x01"), "binary"},
        {folder.path + "/missing", "No such file"},
        {folder.path, "not a regular file"},
        {fifo, "not a regular file"}};

    job.ranks = 1;
    run_unopened([&](Rank &rank) {
        for (const auto &[file, cause] : cases) {
            setenv("UCX_KEY_FILE", file.c_str(), 1);
            EXPECT_STATUS(try_init(), UCS_ERR_INVALID_PARAM) << file;

            std::string output = rank.take_output();
            EXPECT_TRUE(contains(output, "UCX_KEY_FILE=" + file));
            EXPECT_TRUE(contains(output, cause));
            EXPECT_EQ(occurrences(output, KEY.substr(0, 12)), 0u);
        }
    });
}

TEST_F(Encryption, ListenerAndClientNeedAKeyButAddressesDoNot)
{
    job.settings.erase("UCX_KEY_FILE");
    run([](Rank &rank) {
        Address address(rank, 1);
        ucp_listener_params_t server = {};
        server.field_mask =
            UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        server.sockaddr = address.view();
        server.conn_handler.cb = [](ucp_conn_request_h, void *) {};
        ucp_ep_params_t client = {};
        client.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        client.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        client.sockaddr = address.view();
        ucp_listener_h listener;
        ucp_ep_h ep;

        EXPECT_STATUS(ucp_listener_create(rank.worker, &server, &listener), UCS_ERR_INVALID_PARAM);
        EXPECT_STATUS(ucp_ep_create(rank.worker, &client, &ep), UCS_ERR_INVALID_PARAM);
        EXPECT_EQ(occurrences(rank.take_output(), "UCX_KEY_FILE"), 2u);
        rank.connect();
        rank.expect_traffic();
    });
}

TEST_F(Encryption, KeyAloneIsWarnedOfAndLoadsNoOpenSsl)
{
    job.ranks = 1;
    job.settings["UCX_ENCRYPT"] = "n";
    harness::run(job, [](Rank &rank) {
        std::stringstream maps;

        rank.open();
        maps << std::ifstream("/proc/self/maps").rdbuf();
        EXPECT_EQ(occurrences(maps.str(), "libssl") + occurrences(maps.str(), "libcrypto"), 0u);
        EXPECT_TRUE(contains(rank.take_output(), "nothing is encrypted without UCX_ENCRYPT=y"));
    });
}

TEST_F(Encryption, WithoutOpenSslTheSettingIsRefusedAndAllElseWorks)
{
    folder.write("liblaneway_openssl.so", "a module that does not load");
    job.settings["UCX_MODULE_DIR"] = folder.path;
    harness::run(job, [](Rank &rank) {
        EXPECT_STATUS(try_init(), UCS_ERR_UNSUPPORTED);
        EXPECT_TRUE(contains(rank.take_output(), "UCX_ENCRYPT=y needs OpenSSL 3"));
        stop_encrypting();
        rank.open();
        rank.connect();
        rank.expect_traffic();
    });
}

} // namespace

#include "relay.h"

#include <harness/harness.h>
#include <harness/wire.h>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>
#include <utility>

namespace harness
{

namespace
{

sockaddr_in loopback(uint16_t port)
{
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

int open_socket()
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    return fd;
}

} // namespace

int listen_on_loopback()
{
    sockaddr_in address = loopback(0);
    int fd = open_socket();
    EXPECT_TRUE(bind(fd, (sockaddr *)&address, sizeof(address)) == 0 && listen(fd, 64) == 0);
    return fd;
}

/* A refusal shows as the end of the stream. */
int connect_on_loopback(uint16_t port)
{
    sockaddr_in address = loopback(port);
    int fd = open_socket();
    std::ignore = connect(fd, (sockaddr *)&address, sizeof(address));
    return fd;
}

uint16_t port_of_socket(int fd)
{
    sockaddr_in address = {};
    socklen_t length = sizeof(address);
    getsockname(fd, (sockaddr *)&address, &length);
    return ntohs(address.sin_port);
}

uint16_t tcp_port_in(const std::string &address)
{
    in_port_t port;
    address.copy((char *)&port, sizeof(port), section_at(address, TCP_SECTION));
    return ntohs(port);
}

std::string routed_through(const Relay &relay, std::string address)
{
    in_port_t port = htons(relay.port());
    return resealed(address.replace(section_at(address, TCP_SECTION), sizeof(port),
                                    (const char *)&port, sizeof(port)));
}

Relay::Relay(uint16_t server_port)
    : server_port_(server_port), listener_(listen_on_loopback()),
      acceptor_([this] { accept_all(); })
{
}

Relay::~Relay()
{
    shutdown(listener_, SHUT_RDWR);
    acceptor_.join();
    close(listener_);
    for (Connection &connection : connections_) {
        for (int fd : connection.sources) {
            shutdown(fd, SHUT_RDWR);
        }
        for (std::thread &thread : connection.threads) {
            thread.join();
        }
        for (int fd : connection.sources) {
            close(fd);
        }
    }
}

uint16_t Relay::port() const
{
    return port_of_socket(listener_);
}

void Relay::disturb_next(Disturbance disturbance)
{
    std::lock_guard guard(lock_);
    next_ = disturbance;
}

void Relay::disturb_every(Disturbance disturbance)
{
    std::lock_guard guard(lock_);
    next_ = later_ = disturbance;
}

std::vector<std::array<std::string, 2>> Relay::overheard()
{
    std::lock_guard guard(lock_);
    std::vector<std::array<std::string, 2>> all;
    for (const Connection &connection : connections_) {
        all.push_back(connection.overheard);
    }
    return all;
}

void Relay::accept_all()
{
    for (int client; (client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
        std::lock_guard guard(lock_);
        Connection &connection = connections_.emplace_back();

        connection.sources = {client, connect_on_loopback(server_port_)};
        connection.disturbance = std::exchange(next_, later_);
        for (Direction direction : {TO_SERVER, TO_CLIENT}) {
            connection.threads[direction] =
                std::thread([this, &connection, direction] { forward(connection, direction); });
        }
    }
}

void Relay::forward(Connection &connection, Direction direction)
{
    const Disturbance &disturbance = connection.disturbance;
    int from = connection.sources[direction], to = connection.sources[1 - direction];
    std::string bytes(64 * KiB, '\0');
    size_t offset = 0;

    for (ssize_t length; (length = recv(from, bytes.data(), bytes.size(), 0)) > 0;) {
        size_t at = disturbance.offset - std::exchange(offset, offset + length);
        bool strikes = disturbance.direction == direction && at < size_t(length);
        bool cuts = strikes && disturbance.kind >= Disturbance::CUT;
        {
            std::lock_guard guard(lock_);
            connection.overheard[direction].append(bytes, 0, length);
        }
        if (strikes && disturbance.kind == Disturbance::FLIP) {
            bytes[at] ^= 1;
        }
        send(to, bytes.data(), cuts ? at : length, MSG_NOSIGNAL);
        if (cuts) {
            const sockaddr nowhere = {AF_UNSPEC, {}};
            std::ignore =
                disturbance.kind == Disturbance::RESET && connect(from, &nowhere, sizeof(nowhere));
            shutdown(from, SHUT_RDWR);
            break;
        }
    }
    shutdown(to, SHUT_WR);
}

} // namespace harness

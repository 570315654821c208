/* Stands between two ends of TCP connections on loopback, to overhear and disturb them. */
#ifndef LANEWAY_TEST_RELAY_H
#define LANEWAY_TEST_RELAY_H

#include <array>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace harness
{

enum Direction {
    TO_SERVER,
    TO_CLIENT
};

/* What happens to one byte of a connection. */
struct Disturbance {
    enum {
        NONE,
        FLIP, /* its lowest bit changes */
        CUT,  /* the connection ends before it */
        RESET /* the same, and its sender gets a reset */
    } kind = NONE;
    Direction direction = TO_SERVER;
    size_t offset = 0;
};

class Relay
{
  public:
    explicit Relay(uint16_t server_port);
    ~Relay();

    uint16_t port() const;

    /* For the next connection only, and for all from now on. */
    void disturb_next(Disturbance disturbance);
    void disturb_every(Disturbance disturbance);

    /* What has been sent so far: for each connection in turn, by direction. */
    std::vector<std::array<std::string, 2>> overheard();

  private:
    struct Connection {
        std::array<int, 2> sources; /* by direction */
        std::array<std::string, 2> overheard;
        std::array<std::thread, 2> threads;
        Disturbance disturbance;
    };

    void accept_all();
    void forward(Connection &connection, Direction direction);

    const uint16_t server_port_;
    int listener_;
    std::mutex lock_;
    Disturbance next_, later_;
    std::deque<Connection> connections_;
    std::thread acceptor_;
};

/* Blocking sockets on IPv4 loopback. */
int listen_on_loopback();
int connect_on_loopback(uint16_t port);
uint16_t port_of_socket(int fd);

/* The port in a worker's address, and that address with the relay in the worker's place. */
uint16_t tcp_port_in(const std::string &address);
std::string routed_through(const Relay &relay, std::string address);

} // namespace harness

#endif

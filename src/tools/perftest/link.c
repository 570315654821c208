/*
 * The socket between the two sides: a greeting, then frames of type, length and body.
 * A thread does all the reading, so a peer that fails or vanishes ends even a spinning test.
 */
#include "link.h"

#include "fail.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    MAX_FRAME = 1 << 20,
    GREETING_MS = 3000,
    CONNECT_TRIES = 40,
    CONNECT_PAUSE_US = 50000
};

/* The number changes with the frames or with perf_params_t. */
static const char greeting[] = "laneway-perftest 001\n";
static const size_t greeting_name_length = sizeof("laneway-perftest ") - 1;

typedef struct {
    uint32_t type;
    size_t length;
    void *body;
} frame_t;

static struct {
    int fd;
    pthread_t reader;
    pthread_mutex_t send_lock;
    frame_t mailbox; /* from the reader, one frame at a time */
    sem_t is_empty, is_full;
} peer = {.fd = -1, .send_lock = PTHREAD_MUTEX_INITIALIZER};

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* A machine that disappears without closing the connection is noticed in about 15 s. */
static int tuned(int fd)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 5);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 2);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 15000);
    return fd;
}

int perf_link_accept(const perf_options_t *options)
{
    struct sockaddr_in6 any6 = {.sin6_family = AF_INET6, .sin6_port = htons(options->port)};
    struct sockaddr_in any4 = {.sin_family = AF_INET, .sin_port = htons(options->port)};
    int listener = socket(options->ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char host[NI_MAXHOST] = "?", port[NI_MAXSERV] = "?";
    struct sockaddr_storage from;
    socklen_t length = sizeof(from);
    int fd;

    if (listener < 0) {
        perf_fail("cannot make a socket: %m");
    }
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(listener, options->ipv6 ? (struct sockaddr *)&any6 : (struct sockaddr *)&any4,
             options->ipv6 ? sizeof(any6) : sizeof(any4)) != 0 ||
        listen(listener, 1) != 0) {
        perf_fail("cannot listen on port %u: %m; choose another with -p on both sides",
                  options->port);
    }
    puts("Waiting for connection...");
    fflush(stdout);
    fd =
        (int)TEMP_FAILURE_RETRY(accept4(listener, (struct sockaddr *)&from, &length, SOCK_CLOEXEC));
    if (fd < 0) {
        perf_fail("cannot accept a connection: %m");
    }
    close(listener);
    getnameinfo((struct sockaddr *)&from, length, host, sizeof(host), port, sizeof(port),
                NI_NUMERICHOST | NI_NUMERICSERV);
    printf("Accepted connection from %s:%s\n", host, port);
    return tuned(fd);
}

static int connect_any(const struct addrinfo *addresses)
{
    for (const struct addrinfo *address = addresses; address != NULL; address = address->ai_next) {
        int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

        if (fd < 0) {
            continue;
        }
        if (connect(tuned(fd), address->ai_addr, address->ai_addrlen) == 0) {
            return fd;
        }
        close(fd);
    }
    return -1;
}

/* Scripts start both sides at once, so a refusal is tried again for two seconds. */
int perf_link_connect(const perf_options_t *options)
{
    struct addrinfo hints = {.ai_family = options->ipv6 ? AF_INET6 : AF_UNSPEC,
                             .ai_socktype = SOCK_STREAM};
    struct addrinfo *addresses;
    char port[NI_MAXSERV];
    int error, fd;

    snprintf(port, sizeof(port), "%u", options->port);
    error = getaddrinfo(options->server, port, &hints, &addresses);
    if (error != 0) {
        perf_fail("cannot find the server '%s': %s", options->server, gai_strerror(error));
    }
    for (int tries = 1; (fd = connect_any(addresses)) < 0; tries++) {
        if (errno != ECONNREFUSED || tries == CONNECT_TRIES) {
            perf_fail("cannot connect to %s port %s: %m; start ucx_perftest there first, with the "
                      "same -p and -6",
                      options->server, port);
        }
        usleep(CONNECT_PAUSE_US);
    }
    freeaddrinfo(addresses);
    return fd;
}

static bool read_all(int fd, void *data, size_t length, int timeout_ms)
{
    struct pollfd readable = {.fd = fd, .events = POLLIN};

    for (size_t done = 0; done < length;) {
        ssize_t count = TEMP_FAILURE_RETRY(poll(&readable, 1, timeout_ms));

        if (count > 0) {
            count = TEMP_FAILURE_RETRY(recv(fd, (char *)data + done, length - done, 0));
        }
        if (count <= 0) {
            return false;
        }
        done += count;
    }
    return true;
}

/* A failure is left to the reader, which may have the peer's reason for it. */
static void write_all(int fd, const void *data, size_t length)
{
    ssize_t count = 0;

    for (size_t done = 0; done < length && count >= 0; done += count) {
        count =
            TEMP_FAILURE_RETRY(send(fd, (const char *)data + done, length - done, MSG_NOSIGNAL));
    }
}

static void *read_frames(void *unused)
{
    uint32_t header[2], type;

    do {
        bool has_header = read_all(peer.fd, header, sizeof(header), -1);
        size_t length = has_header ? ntohl(header[1]) : 0;
        char *body;

        type = has_header ? ntohl(header[0]) : PERF_FRAME_DONE;
        if (length > MAX_FRAME || type < PERF_FRAME_PARAMS || type > PERF_FRAME_DONE) {
            perf_fail("the peer sent a malformed frame: use the same release on both sides");
        }
        body = perf_allocate(length + 1, 1);
        if (!has_header || !read_all(peer.fd, body, length, -1)) {
            perf_fail("the peer went away before the test ended: see its output");
        }
        if (type == PERF_FRAME_ERROR) {
            perf_fail("the peer failed: %s", body);
        }
        TEMP_FAILURE_RETRY(sem_wait(&peer.is_empty));
        peer.mailbox = (frame_t){type, length, body};
        sem_post(&peer.is_full);
    } while (type != PERF_FRAME_DONE);
    return NULL;
}

void perf_link_open(int fd)
{
    char theirs[sizeof(greeting)] = "";

    write_all(fd, greeting, strlen(greeting));
    if (!read_all(fd, theirs, strlen(greeting), GREETING_MS) ||
        memcmp(theirs, greeting, greeting_name_length) != 0) {
        perf_fail(
            "the sides do not match: the peer is not Laneway's ucx_perftest (UCX's own cannot "
            "talk to it); run the same program on both");
    }
    if (strcmp(theirs, greeting) != 0) {
        perf_fail("the sides do not match: the peer is another release of ucx_perftest; run the "
                  "same one on both");
    }
    peer.fd = fd;
    sem_init(&peer.is_empty, false, 1);
    sem_init(&peer.is_full, false, 0);
    if (pthread_create(&peer.reader, NULL, read_frames, NULL) != 0) {
        perf_fail("cannot start a thread");
    }
}

void perf_link_send(perf_frame_t type, const void *data, size_t length)
{
    uint32_t header[2] = {htonl(type), htonl(length)};

    if (peer.fd < 0) {
        return;
    }
    pthread_mutex_lock(&peer.send_lock);
    write_all(peer.fd, header, sizeof(header));
    write_all(peer.fd, data, length);
    pthread_mutex_unlock(&peer.send_lock);
}

bool perf_link_ready(void)
{
    int frames;

    return sem_getvalue(&peer.is_full, &frames) == 0 && frames > 0;
}

void *perf_link_receive(perf_frame_t type, size_t *length)
{
    TEMP_FAILURE_RETRY(sem_wait(&peer.is_full));
    frame_t frame = peer.mailbox;

    /* The last frame stays, for perf_link_close. */
    sem_post(frame.type == PERF_FRAME_DONE ? &peer.is_full : &peer.is_empty);
    *length = frame.length;
    if (frame.type == PERF_FRAME_DONE && type != PERF_FRAME_DATA) {
        return NULL;
    }
    if (frame.type != type) {
        perf_fail("the peer is out of step: use the same release on both sides");
    }
    return frame.body;
}

void perf_link_close(void)
{
    size_t length;

    perf_link_send(PERF_FRAME_DONE, NULL, 0);
    free(perf_link_receive(PERF_FRAME_DONE, &length));
    pthread_join(peer.reader, NULL);
    free(peer.mailbox.body);
    close(peer.fd);
    peer.fd = -1;
}

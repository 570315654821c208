/* Key files, and what reaches an encrypted socket: from a stranger, and from one with the key. */
#include "fuzz.h"

#include <ucs/net/hello.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC 0x54574e4c
#define MAX_PARTS 8
#define STREAM_SIZE (MAX_PARTS * (size_t)UINT16_MAX)

static ucs_status_t read_key_from(const char *before, const input_t *input, const char *after,
                                  ucs_key_t *key)
{
    static ucs_settings_t settings;
    int file = memfd_create("key", 0);

    require(fchmod(file, 0600) == 0 && dprintf(file, "%s", before) >= 0 &&
                write(file, input->bytes, input->left) >= 0 && dprintf(file, "%s", after) >= 0,
            "a file");
    snprintf(settings.key_file, sizeof(settings.key_file), "/proc/self/fd/%d", file);

    ucs_status_t status = ucs_key_read(&settings, key);
    close(file);
    return status;
}

void fuzz_key_file(input_t *input)
{
    ucs_key_t bare = {0}, saved = {0};

    require(ucs_tls_load() == UCS_OK, "OpenSSL");

    ucs_status_t status = read_key_from("", input, "", &bare);
    require(status != UCS_OK || input->left >= UCS_KEY_MIN_TEXT, "no key from a short text");
    require(input->left + 5 > UCS_KEY_MAX_FILE ||
                (read_key_from("\ufeff", input, "\r\n", &saved) == status &&
                 memcmp(&bare, &saved, sizeof(bare)) == 0),
            "the same result with a byte-order mark and a line end");
}

typedef struct {
    int fds[2];
    ucs_tls_t *client;
    ucs_tls_t *server;
} pair_t;

static void shake_hands(pair_t *pair)
{
    require(ucs_tls_handshake(pair->client) == UCS_INPROGRESS &&
                ucs_tls_handshake(pair->server) == UCS_INPROGRESS &&
                ucs_tls_handshake(pair->client) == UCS_OK &&
                ucs_tls_handshake(pair->server) == UCS_OK,
            "a handshake");
}

/* Bytes that were not made with the key, before the handshake or after it. */
static void send_unencrypted(pair_t *pair, input_t *input)
{
    ucs_hello_received_t received;

    if (take_byte(input) % 2)
        shake_hands(pair);
    require(write(pair->fds[0], input->bytes, input->left) >= 0 &&
                shutdown(pair->fds[0], SHUT_WR) == 0,
            "a write");

    ucs_status_t status = ucs_hello_receive_on(pair->fds[1], pair->server, MAGIC, &received);
    require(status == UCS_ERR_REJECTED || status == UCS_ERR_CONNECTION_RESET, "a refusal");
}

static void send_as_hello(pair_t *pair, input_t *input)
{
    const struct iovec part = {(void *)input->bytes, input->left};
    ucs_hello_received_t received;

    shake_hands(pair);
    require(ucs_tls_send(pair->client, &part, 1) == (ssize_t)input->left, "a write");
    if (ucs_hello_receive_on(pair->fds[1], pair->server, MAGIC, &received) == UCS_OK)
        require(
            received.hello.magic == MAGIC && received.body_length <= UCS_HELLO_MAX_BODY &&
                sizeof(received.hello) + received.body_length <= input->left &&
                memcmp(&received, input->bytes, sizeof(received.hello) + received.body_length) == 0,
            "the hello that was sent");
}

/* Cuts a range into parts at places that the input names. The last part has the rest. */
static void cut(char *bytes, size_t length, input_t *input, struct iovec parts[MAX_PARTS])
{
    for (size_t i = 0; i < MAX_PARTS; i++) {
        uint16_t wanted;

        take(input, &wanted, sizeof(wanted));
        parts[i] = (struct iovec){bytes, i + 1 < MAX_PARTS ? ucs_size_min(wanted, length) : length};
        bytes += parts[i].iov_len;
        length -= parts[i].iov_len;
    }
}

/* Through a socket that fills up: exactly what was reported as sent can be received. */
static void send_in_pieces(pair_t *pair, input_t *input)
{
    static char out[STREAM_SIZE], in[STREAM_SIZE];
    size_t length = take_byte(input) * (STREAM_SIZE / 256) + take_byte(input), sent = 0, got = 0;
    int room = take_byte(input) * 1024;
    struct iovec parts[MAX_PARTS];

    if (out[1] == 0) {
        for (size_t i = 0; i < STREAM_SIZE; i++)
            out[i] = (char)(i % 251);
    }
    shake_hands(pair);
    ucs_tls_records_per_key = 1 + take_byte(input);
    setsockopt(pair->fds[0], SOL_SOCKET, SO_SNDBUF, &room, sizeof(room));
    while (sent < length) {
        cut(out + sent, length - sent, input, parts);
        ssize_t result = ucs_tls_send(pair->client, parts, MAX_PARTS);
        require(result >= 0, "a write");
        sent += (size_t)result;
        require(ucs_tls_has_output(pair->client) == (sent < length), "output until all has left");
        do {
            cut(in + got, STREAM_SIZE - got, input, parts);
            result = ucs_tls_receive(pair->server, parts, MAX_PARTS);
            got += result > 0 ? (size_t)result : 0;
        } while (result > 0);
        require(errno == EAGAIN && !ucs_tls_has_input(pair->server) && got == sent,
                "as much as was reported sent");
    }
    require(memcmp(in, out, length) == 0, "the bytes that were sent");
}

void fuzz_tls(input_t *input)
{
    static void (*const ways[])(pair_t *, input_t *) = {send_unencrypted, send_as_hello,
                                                        send_in_pieces};
    const ucs_key_t key = {{1}};
    pair_t pair;

    require(ucs_tls_load() == UCS_OK && socketpair(AF_UNIX, SOCK_STREAM, 0, pair.fds) == 0 &&
                (pair.client = ucs_tls_open(pair.fds[0], &key, true)) != NULL &&
                (pair.server = ucs_tls_open(pair.fds[1], &key, false)) != NULL,
            "two streams");
    ways[take_byte(input) % ucs_static_array_size(ways)](&pair, input);
    ucs_tls_close(&pair.client);
    ucs_tls_close(&pair.server);
    close(pair.fds[0]);
    close(pair.fds[1]);
}

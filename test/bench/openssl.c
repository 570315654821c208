/* A stream straight on OpenSSL, with the cipher of UCX_ENCRYPT and the buffers of tag-stream. */
#include "bench.h"

#include <netinet/in.h>
#include <openssl/ssl.h>

static void require(bool condition, const char *what)
{
    if (!condition) {
        bench_fail("cannot %s", what);
    }
}

/* Nagle's algorithm stays on, since it joins records into longer packets. */
static int connect_ranks(bench_t *bench)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t length = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (bench->rank == 1) {
        require(fd >= 0 && bind(fd, any, length) == 0 && listen(fd, 1) == 0 &&
                    getsockname(fd, any, &length) == 0,
                "listen");
        bench->control->port = address.sin_port;
    }
    bench_pair_barrier(bench);
    address.sin_port = bench->control->port;
    require(bench->rank == 1 ? (fd = accept(fd, NULL, NULL)) >= 0
                             : fd >= 0 && connect(fd, any, length) == 0,
            "connect");
    return fd;
}

/* The handshake is not timed, so any certificate will do. */
static void make_certificate(SSL_CTX *context)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();

    require(key != NULL && certificate != NULL && X509_set_pubkey(certificate, key) &&
                X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
                X509_gmtime_adj(X509_getm_notAfter(certificate), 0) &&
                X509_sign(certificate, key, EVP_sha256()) &&
                SSL_CTX_use_cert_and_key(context, certificate, key, NULL, true),
            "make a certificate");
}

static void stream(bench_t *bench, uint64_t count)
{
    SSL *ssl = bench->state;
    size_t size = bench->options.size, length = 0;

    for (uint64_t message = 0; message < count; message++) {
        if (bench->rank == 0) {
            require(SSL_write_ex(ssl, bench_prepare(&bench->send, message), size, &length), "send");
            continue;
        }
        for (size_t at = 0; at < size; at += length) {
            require(SSL_read_ex(ssl, bench_buffer(&bench->recv, message) + at, size - at, &length),
                    "receive");
        }
        bench_check(&bench->recv, message);
    }
}

void bench_openssl_stream(bench_t *bench)
{
    unsigned window = bench_stream_window(bench->options.size);
    SSL_CTX *context = SSL_CTX_new(TLS_method());

    require(context != NULL && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_256_GCM_SHA384"),
            "start OpenSSL");
    /* Otherwise each record takes two reads. */
    SSL_CTX_set_read_ahead(context, true);
    if (bench->rank == 1) {
        make_certificate(context);
    }

    SSL *ssl = bench->state = SSL_new(context);
    require(ssl != NULL && SSL_set_fd(ssl, connect_ranks(bench)) &&
                (bench->rank == 1 ? SSL_accept(ssl) : SSL_connect(ssl)) == 1,
            "make a handshake");
    bench_make_buffers(bench, window, bench->rank == 0, bench->rank == 1);
    bench_measure(bench, stream, window, 1);
}

/*
 * The handshake that opens every connection: TCP links, listeners, the socket between two local
 * processes, verbs links, and ucx_info's questions.
 *
 *   the end that dials                        the end that accepts
 *   hello(to, from, secret), body       ->    checks the versions, `to` and the secret
 *                                       <-    hello(from, to, status), body
 *
 * Each hello states its sender's range (wire.h). Its layout is the same in every later version,
 * which may only add to the end of a body: a reader ignores what it does not know there.
 *
 * On an encrypted connection, that exchange is inside TLS. Before it come two hellos in clear text,
 * with `is_encrypted` and with no secret and no body. They only let a refusal say why.
 */
#ifndef UCS_NET_HELLO_H
#define UCS_NET_HELLO_H

#include <ucs/net/wire.h>
#include <ucs/tls/tls.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCS_HELLO_MAX_BODY 2008

typedef struct {
    uint32_t magic; /* names the kind of connection */
    uint16_t max_version;
    uint16_t length; /* of all that follows this field, the body included */
    uint16_t min_version;
    int8_t status; /* in an answer: UCS_OK, UCS_INPROGRESS if another follows, or the refusal */
    uint8_t is_encrypted; /* its sender goes on with TLS, or not at all */
    uint32_t features;
    uint64_t to;     /* the id of the worker or process that is wanted; 0 for whoever is there */
    uint64_t from;   /* the sender's id */
    uint64_t secret; /* from the address of the worker that is wanted */
} ucs_hello_t;

/* A hello as it arrived. */
typedef struct {
    ucs_hello_t hello;
    uint8_t body[UCS_HELLO_MAX_BODY];
    size_t body_length;
    ucs_wire_t wire; /* what this process shares with its sender */
    ucs_tls_t *tls;  /* the stream that it came on; NULL for clear text */
} ucs_hello_received_t;

/* A hello of this release, with no body. */
ucs_hello_t ucs_hello_make(uint32_t magic, uint64_t to, uint64_t from, uint64_t secret);
ucs_hello_t ucs_hello_answer(const ucs_hello_t *hello, ucs_status_t status);

/* What the sender of a hello speaks. */
ucs_wire_range_t ucs_hello_range(const ucs_hello_t *hello);

/* For a new connection, whose socket has room for the whole of it. Leaves a cause in errno. */
ucs_status_t ucs_hello_send(int fd, ucs_hello_t hello, const void *body, size_t length);

/*
 * Takes a hello from a socket once it is whole, and no byte beyond it. Until then it takes nothing
 * and returns UCS_INPROGRESS, so watch the socket with EPOLLET. Returns UCS_ERR_INVALID_PARAM for
 * other bytes, UCS_ERR_UNSUPPORTED for a hello with no version in common, or the socket's error.
 */
ucs_status_t ucs_hello_receive(int fd, uint32_t magic, ucs_hello_received_t *received);

/*
 * The same two, through `tls` unless that is NULL. Receiving first takes the TLS handshake to its
 * end, and returns UCS_ERR_REJECTED if the peer does not prove that it has the key.
 */
ucs_status_t ucs_hello_send_on(int fd, ucs_tls_t *tls, ucs_hello_t hello, const void *body,
                               size_t length);
ucs_status_t ucs_hello_receive_on(int fd, ucs_tls_t *tls, uint32_t magic,
                                  ucs_hello_received_t *received);

/* The status in an answer, which a peer could make any number. */
static inline ucs_status_t ucs_hello_status(const ucs_hello_t *answer)
{
    return answer->status > UCS_INPROGRESS || answer->status <= UCS_ERR_LAST
               ? UCS_ERR_REJECTED
               : (ucs_status_t)answer->status;
}

END_C_DECLS

#endif

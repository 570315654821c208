#include <ucs/net/hello.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/uio.h>

/* The magic, one version and the length: all that versions before negotiation have in common. */
#define PREFIX_SIZE offsetof(ucs_hello_t, min_version)

#define MAX_SIZE (sizeof(ucs_hello_t) + UCS_HELLO_MAX_BODY)

_Static_assert(sizeof(ucs_hello_t) == 40 && PREFIX_SIZE == 8, "the layout is on the wire");
_Static_assert(offsetof(ucs_hello_received_t, body) == sizeof(ucs_hello_t), "one read fills both");

ucs_hello_t ucs_hello_make(uint32_t magic, uint64_t to, uint64_t from, uint64_t secret)
{
    return (ucs_hello_t){.magic = magic,
                         .max_version = ucs_wire_supported.max_version,
                         .length = sizeof(ucs_hello_t) - PREFIX_SIZE,
                         .min_version = ucs_wire_supported.min_version,
                         .features = ucs_wire_supported.features,
                         .to = to,
                         .from = from,
                         .secret = secret};
}

ucs_hello_t ucs_hello_answer(const ucs_hello_t *hello, ucs_status_t status)
{
    ucs_hello_t answer = ucs_hello_make(hello->magic, hello->from, hello->to, 0);

    answer.status = status;
    return answer;
}

ucs_wire_range_t ucs_hello_range(const ucs_hello_t *hello)
{
    if (hello->max_version < UCS_WIRE_FIRST_NEGOTIATED)
        return (ucs_wire_range_t){hello->max_version, hello->max_version, 0};
    return (ucs_wire_range_t){hello->min_version, hello->max_version, hello->features};
}

ucs_status_t ucs_hello_send_on(int fd, ucs_tls_t *tls, ucs_hello_t hello, const void *body,
                               size_t length)
{
    struct iovec parts[] = {{&hello, sizeof(hello)}, {(void *)body, length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};

    hello.length = (uint16_t)(sizeof(hello) - PREFIX_SIZE + length);

    ssize_t sent = tls != NULL ? ucs_tls_send(tls, parts, 2)
                               : sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0 && (size_t)sent < sizeof(hello) + length)
        errno = ENOBUFS;
    return (size_t)sent == sizeof(hello) + length ? UCS_OK : ucs_errno_status(errno);
}

ucs_status_t ucs_hello_send(int fd, ucs_hello_t hello, const void *body, size_t length)
{
    return ucs_hello_send_on(fd, NULL, hello, body, length);
}

static size_t stated_size(const ucs_hello_t *hello)
{
    return PREFIX_SIZE + hello->length;
}

static bool has_valid_prefix(const ucs_hello_t *hello, uint32_t magic)
{
    return hello->magic == magic && stated_size(hello) <= MAX_SIZE &&
           (hello->max_version < UCS_WIRE_FIRST_NEGOTIATED || stated_size(hello) >= sizeof(*hello));
}

/* For a hello that is whole. */
static ucs_status_t agree(ucs_hello_received_t *received)
{
    ucs_wire_range_t theirs = ucs_hello_range(&received->hello);

    if (!ucs_wire_agree(&theirs, &received->wire))
        return UCS_ERR_UNSUPPORTED;
    received->body_length = stated_size(&received->hello) - sizeof(received->hello);
    return UCS_OK;
}

ucs_status_t ucs_hello_receive(int fd, uint32_t magic, ucs_hello_received_t *received)
{
    const ucs_hello_t *hello = &received->hello;

    /* Asked first: once the peer has closed, what is there is all that will come. */
    bool has_closed = poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) > 0;

    memset(&received->hello, 0, sizeof(*hello));
    received->tls = NULL;
    ssize_t length = recv(fd, received, MAX_SIZE, MSG_PEEK | MSG_DONTWAIT);
    if (length < 0)
        return ucs_socket_would_block() ? UCS_INPROGRESS : ucs_errno_status(errno);

    size_t size = stated_size(hello);
    if ((size_t)length >= PREFIX_SIZE && !has_valid_prefix(hello, magic))
        return UCS_ERR_INVALID_PARAM;
    if ((size_t)length < size)
        return has_closed || length == 0 ? UCS_ERR_CONNECTION_RESET : UCS_INPROGRESS;
    if (recv(fd, received, size, MSG_DONTWAIT) != (ssize_t)size)
        return UCS_ERR_CONNECTION_RESET;
    return agree(received);
}

/* Inside TLS, a hello is exactly one record. */
ucs_status_t ucs_hello_receive_on(int fd, ucs_tls_t *tls, uint32_t magic,
                                  ucs_hello_received_t *received)
{
    if (tls == NULL)
        return ucs_hello_receive(fd, magic, received);
    memset(&received->hello, 0, sizeof(received->hello));
    received->tls = tls;

    ucs_status_t status = ucs_tls_handshake(tls);
    if (status != UCS_OK)
        return status;

    ssize_t length = ucs_tls_receive_record(tls, received, MAX_SIZE);
    if (length < 0 && errno == EBADMSG)
        return UCS_ERR_REJECTED;
    if (length < 0)
        return ucs_socket_would_block() ? UCS_INPROGRESS : ucs_errno_status(errno);
    if (length == 0)
        return UCS_ERR_CONNECTION_RESET;
    if (!has_valid_prefix(&received->hello, magic) ||
        (size_t)length != stated_size(&received->hello))
        return UCS_ERR_INVALID_PARAM;
    return agree(received);
}

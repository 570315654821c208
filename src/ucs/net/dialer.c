#include <ucs/net/dialer.h>

#include <ucs/net/acceptor.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* How long an address has to itself. Those far down a long list follow each other more quickly. */
#define HEAD_START_NS (150 * UCS_NS_PER_MS)
#define SHORT_HEAD_START_NS (20 * UCS_NS_PER_MS)
#define LONG_HEAD_STARTS 4

/* An address that has connected is probably right, and its peer merely slow to be scheduled. */
#define CONNECTED_HEAD_START_NS UCS_NS_PER_S

#define MAX_REDIALS 8

/* A handshake may be hit by a reset, which looks the same as a program that hangs up. */
#define QUICK_REDIALS 2

/* Long enough for the kernel to repeat a SYN that was lost. */
#define REDIAL_TIMEOUT_NS (2 * UCS_NS_PER_S)

/* A timer this late shows that this process was stopped, and perhaps the whole job with it. */
#define SUSPENSION_NS (2 * UCS_NS_PER_S)

typedef struct {
    ucs_watch_t watch; /* its descriptor is -1 unless the attempt is under way or has succeeded */
    ucs_dialer_t *dialer;
    ucs_inet_t address;
    uint64_t started_ns;
    unsigned redials; /* after it was hung up on */
    unsigned cuts;
    bool has_said_hello;
    ucs_tls_t *tls;    /* once the peer has agreed to encrypt */
    bool is_encrypted; /* the TLS handshake has ended, and the real hello has followed it */
} attempt_t;

struct ucs_dialer {
    ucs_dial_params_t params;
    ucs_inet_t local;
    ucs_key_t key;
    uint64_t timeout_ns;
    uint64_t keepalive_ns;
    uint64_t deadline_ns;
    ucs_timer_t deadline;
    ucs_timer_t head_start; /* of the latest attempt, or of those that are better than `best` */
    size_t started;
    attempt_t *best; /* of the attempts that were answered, or NULL */
    ucs_dial_result_t result;
    attempt_t attempts[]; /* followed by the body of the hello */
};

static void close_attempt(attempt_t *attempt)
{
    attempt->is_encrypted = false;
    ucs_tls_close(&attempt->tls);
    ucs_watch_close(&attempt->watch);
}

void ucs_dialer_cancel(ucs_dialer_t *dialer)
{
    if (dialer == NULL)
        return;
    for (size_t i = 0; i < dialer->started; i++)
        close_attempt(&dialer->attempts[i]);
    ucs_timer_stop(&dialer->head_start);
    ucs_timer_stop(&dialer->deadline);
    explicit_bzero(&dialer->key, sizeof(dialer->key));
    free(dialer);
}

static void finish(ucs_dialer_t *dialer)
{
    const ucs_dial_params_t params = dialer->params;
    ucs_dial_result_t result = dialer->result;

    if (dialer->best != NULL) {
        result = (ucs_dial_result_t){
            .status = UCS_OK, .fd = dialer->best->watch.fd, .tls = dialer->best->tls};
        dialer->best->tls = NULL;
        dialer->best->watch.fd = -1;
    }
    ucs_dialer_cancel(dialer);
    params.done(params.arg, &result);
}

static void give_up(attempt_t *attempt, ucs_status_t status, const char *cause)
{
    ucs_dial_result_t *result = &attempt->dialer->result;
    size_t used = strlen(result->why);

    snprintf(result->why + used, sizeof(result->why) - used, "%s%s: %s", used > 0 ? ", " : "",
             ucs_inet_text(&attempt->address).text, cause);
    /* A limit of this process explains more than whatever else happened. */
    if (result->status != UCS_ERR_EXCEEDS_LIMIT && result->status != UCS_ERR_NO_MEMORY)
        result->status = status;
    close_attempt(attempt);
}

static void give_up_for_errno(attempt_t *attempt, int error)
{
    give_up(attempt, ucs_errno_status(error), ucs_errno_text(error));
}

/* If the socket has connected. A failure to send shows when the answer is read. */
static void say_hello(attempt_t *attempt)
{
    const ucs_dial_params_t *params = &attempt->dialer->params;
    ucs_hello_t hello = params->hello;
    int fd = attempt->watch.fd;

    if (ucs_socket_remote_address(fd).any.sa_family == AF_UNSPEC)
        return;
    attempt->has_said_hello = true;
    /* With a key, the secret and the body wait until they can be encrypted. */
    hello.is_encrypted = params->key != NULL;
    hello.secret = hello.is_encrypted ? 0 : hello.secret;
    if (ucs_hello_send(fd, hello, params->body, hello.is_encrypted ? 0 : params->body_length) !=
        UCS_OK)
        shutdown(fd, SHUT_RDWR);
    ucs_tcp_keep_alive(fd, attempt->dialer->keepalive_ns);
}

static void watch_attempt(attempt_t *attempt)
{
    if (ucs_watch_start(&attempt->watch, attempt->has_said_hello ? EPOLLIN | EPOLLET : EPOLLOUT) !=
        UCS_OK)
        give_up_for_errno(attempt, ENOMEM);
}

static void advance(ucs_watch_t *watch);

/* Within a host the socket connects at once, and the hello need not wait for the async thread. */
static void start(ucs_dialer_t *dialer, attempt_t *attempt)
{
    attempt->dialer = dialer;
    attempt->watch.ready = advance;
    attempt->has_said_hello = false;
    attempt->started_ns = ucs_now_ns();
    attempt->watch.fd =
        ucs_tcp_connect(&attempt->address, dialer->params.local, dialer->params.is_within_host);
    if (attempt->watch.fd < 0) {
        give_up_for_errno(attempt, errno);
        return;
    }
    say_hello(attempt);
    watch_attempt(attempt);
}

/* False if no address is left that can be tried. */
static bool start_next(ucs_dialer_t *dialer)
{
    while (dialer->started < dialer->params.address_count) {
        attempt_t *attempt = &dialer->attempts[dialer->started++];

        start(dialer, attempt);
        if (attempt->watch.fd < 0)
            continue;
        if (dialer->started < dialer->params.address_count)
            ucs_timer_start(&dialer->head_start, dialer->started <= LONG_HEAD_STARTS
                                                     ? HEAD_START_NS
                                                     : SHORT_HEAD_START_NS);
        return true;
    }
    return false;
}

/* Whether an attempt that is better than any that was answered is still under way. */
static bool has_hope(const ucs_dialer_t *dialer)
{
    for (size_t i = 0; i < dialer->started && &dialer->attempts[i] != dialer->best; i++) {
        if (dialer->attempts[i].watch.fd >= 0)
            return true;
    }
    return false;
}

static void end_head_start(ucs_timer_t *timer)
{
    ucs_dialer_t *dialer = ucs_container_of(timer, ucs_dialer_t, head_start);
    const attempt_t *latest = &dialer->attempts[dialer->started - 1];

    if (dialer->best == NULL && latest->watch.fd >= 0 && latest->has_said_hello &&
        ucs_now_ns() - latest->started_ns < CONNECTED_HEAD_START_NS)
        ucs_timer_start(timer, HEAD_START_NS);
    else if (dialer->best != NULL || (!start_next(dialer) && !has_hope(dialer)))
        finish(dialer);
}

static void take_as_best(attempt_t *attempt)
{
    ucs_dialer_t *dialer = attempt->dialer;

    ucs_watch_stop(&attempt->watch);
    if (dialer->best == NULL)
        ucs_timer_start(&dialer->head_start, HEAD_START_NS);
    if (dialer->best == NULL || attempt < dialer->best)
        dialer->best = attempt;
}

/*
 * Whether a connection's end says nothing of the peer: it had agreed to encrypt, or it is known and
 * the connection was reset. Another worker in its place closes in good order.
 */
static bool was_cut(const attempt_t *attempt)
{
    struct pollfd socket = {attempt->watch.fd, 0, 0};

    return attempt->tls != NULL || (attempt->dialer->params.is_redial && poll(&socket, 1, 0) > 0);
}

/* An acceptor that hangs up at once means it. One that does so later may have needed the room. */
static void handle_hang_up(attempt_t *attempt)
{
    char cause[UCS_DIAL_MAX_WHY];
    bool was_slow = ucs_now_ns() - attempt->started_ns >= UCS_ACCEPTOR_GRACE_NS / 2;
    unsigned allowed = was_slow || attempt->dialer->params.is_redial ? MAX_REDIALS : QUICK_REDIALS;
    bool is_cut = was_cut(attempt);

    if (is_cut ? attempt->cuts++ < MAX_REDIALS : attempt->redials++ < allowed) {
        close_attempt(attempt);
        start(attempt->dialer, attempt);
        return;
    }
    if (is_cut) {
        give_up(attempt, UCS_ERR_UNREACHABLE, "every connection was cut during its handshake");
        return;
    }
    /* Only a listener is dialled without an address, which would have shown the peer's versions. */
    if (attempt->dialer->params.hello.to != 0)
        snprintf(cause, sizeof(cause), "another program answers there, or the worker has gone");
    else
        snprintf(cause, sizeof(cause), "it hung up: it has gone, is another program, or else %s",
                 ucs_wire_mismatch(&(ucs_wire_range_t){1, 1, 0}).text);
    give_up(attempt, UCS_ERR_CONNECTION_RESET, cause);
}

/* Takes the TLS handshake as far as it goes, and says the real hello at its end. */
static ucs_status_t advance_encryption(attempt_t *attempt)
{
    const ucs_dial_params_t *params = &attempt->dialer->params;
    ucs_status_t status = ucs_tls_handshake(attempt->tls);

    if (status != UCS_OK || attempt->is_encrypted)
        return status;
    attempt->is_encrypted = true;
    return ucs_hello_send_on(attempt->watch.fd, attempt->tls, params->hello, params->body,
                             params->body_length);
}

static bool answers(const ucs_hello_t *answer, const ucs_hello_t *hello)
{
    return answer->from == hello->to && answer->to == hello->from;
}

/* As ucs_hello_receive. If the peer agrees to encrypt, only its answer inside TLS is returned. */
static ucs_status_t receive_answer(attempt_t *attempt, ucs_hello_received_t *answer)
{
    const ucs_dial_params_t *params = &attempt->dialer->params;
    int fd = attempt->watch.fd;
    ucs_status_t status;

    if (attempt->tls == NULL) {
        status = ucs_hello_receive(fd, params->hello.magic, answer);
        if (status != UCS_OK || params->key == NULL || !answer->hello.is_encrypted ||
            !answers(&answer->hello, &params->hello))
            return status;
        if ((attempt->tls = ucs_tls_open(fd, params->key, true)) == NULL)
            return UCS_ERR_NO_MEMORY;
    }
    if ((status = advance_encryption(attempt)) != UCS_OK)
        return status;
    return ucs_hello_receive_on(fd, attempt->tls, params->hello.magic, answer);
}

static void read_answer(attempt_t *attempt)
{
    const ucs_hello_t *hello = &attempt->dialer->params.hello;
    bool encrypts = attempt->dialer->params.key != NULL;
    ucs_hello_received_t answer = {.tls = NULL};
    ucs_status_t status = receive_answer(attempt, &answer);
    ucs_wire_range_t theirs = ucs_hello_range(&answer.hello);

    if (status == UCS_INPROGRESS)
        return;
    if (status == UCS_ERR_CONNECTION_RESET)
        handle_hang_up(attempt);
    else if (status == UCS_ERR_UNSUPPORTED)
        give_up(attempt, status, ucs_wire_mismatch(&theirs).text);
    else if (status == UCS_ERR_INVALID_PARAM ||
             (status == UCS_OK && !answers(&answer.hello, hello)))
        give_up(attempt, UCS_ERR_UNREACHABLE, "another program answers there");
    else if (status == UCS_ERR_REJECTED)
        give_up(attempt, status,
                hello->to == 0 ? "it has another key, or the handshake was changed on its way; "
                                 "give both sides the same UCX_KEY_FILE"
                               : "it has another key, or the handshake was changed on its way");
    else if (status == UCS_OK && attempt->tls == NULL && (encrypts || answer.hello.is_encrypted))
        give_up(attempt, UCS_ERR_REJECTED,
                encrypts ? "it does not encrypt; set UCX_ENCRYPT=y there too"
                         : "it encrypts, and this process does not; set UCX_ENCRYPT=y here");
    else if (status != UCS_OK || (status = ucs_hello_status(&answer.hello)) < UCS_OK)
        give_up(attempt, status, ucs_status_string(status));
    else
        take_as_best(attempt);
}

static void finish_connecting(attempt_t *attempt)
{
    int error = ucs_socket_error(attempt->watch.fd);

    if (ucs_errno_status(error) == UCS_ERR_CONNECTION_RESET) {
        handle_hang_up(attempt);
    } else if (error != 0) {
        give_up_for_errno(attempt, error);
    } else {
        say_hello(attempt);
        watch_attempt(attempt);
    }
}

static void advance(ucs_watch_t *watch)
{
    attempt_t *attempt = ucs_container_of(watch, attempt_t, watch);
    ucs_dialer_t *dialer = attempt->dialer;

    if (attempt->has_said_hello)
        read_answer(attempt);
    else
        finish_connecting(attempt);
    if (watch->fd < 0 && dialer->best == NULL)
        start_next(dialer);
    if (!has_hope(dialer))
        finish(dialer);
}

static void set_deadline(ucs_dialer_t *dialer)
{
    ucs_timer_start(&dialer->deadline, dialer->timeout_ns);
    dialer->deadline_ns = dialer->deadline.deadline_ns;
}

/* Whether a host has taken a hello. The kernel's keepalive then notices if that falls silent. */
static bool awaits_stopped_peer(const ucs_dialer_t *dialer)
{
    for (size_t i = 0; i < dialer->started; i++) {
        const attempt_t *attempt = &dialer->attempts[i];

        if (attempt->watch.fd >= 0 && attempt->has_said_hello &&
            ucs_tcp_unacknowledged(attempt->watch.fd) == 0)
            return true;
    }
    return false;
}

static void time_out(ucs_timer_t *timer)
{
    ucs_dialer_t *dialer = ucs_container_of(timer, ucs_dialer_t, deadline);

    if (ucs_now_ns() - dialer->deadline_ns > SUSPENSION_NS ||
        (dialer->params.is_redial && awaits_stopped_peer(dialer))) {
        set_deadline(dialer);
        return;
    }
    for (size_t i = 0; i < dialer->started; i++) {
        attempt_t *attempt = &dialer->attempts[i];

        if (attempt->watch.events != 0 && attempt->has_said_hello)
            read_answer(attempt);
        if (attempt->watch.events != 0)
            give_up(attempt, UCS_ERR_ENDPOINT_TIMEOUT,
                    dialer->params.is_redial ? "no answer"
                    : attempt->has_said_hello
                        ? "connected, but no answer within UCX_TCP_CONNECT_TIMEOUT; the peer is "
                          "stopped, or another program listens there"
                        : "no answer within UCX_TCP_CONNECT_TIMEOUT");
    }
    finish(dialer);
}

ucs_status_t ucs_dialer_start(const ucs_dial_params_t *params, ucs_dialer_t **result,
                              char why[UCS_DIAL_MAX_WHY])
{
    size_t count = params->address_count;
    ucs_dialer_t *dialer =
        malloc(sizeof(*dialer) + count * sizeof(attempt_t) + params->body_length);

    if (dialer == NULL) {
        snprintf(why, UCS_DIAL_MAX_WHY, "%s", ucs_errno_text(ENOMEM));
        return UCS_ERR_NO_MEMORY;
    }
    *dialer =
        (ucs_dialer_t){.params = *params,
                       .timeout_ns = params->is_redial ? REDIAL_TIMEOUT_NS
                                                       : params->settings->tcp_connect_timeout_ns,
                       .keepalive_ns = params->settings->keepalive_timeout_ns,
                       .deadline = {.expired = time_out},
                       .head_start = {.expired = end_head_start},
                       .result = {.status = UCS_ERR_UNREACHABLE, .fd = -1}};
    if (params->body_length > 0)
        dialer->params.body = memcpy(&dialer->attempts[count], params->body, params->body_length);
    if (params->key != NULL)
        dialer->params.key = memcpy(&dialer->key, params->key, sizeof(dialer->key));
    if (params->local != NULL)
        dialer->params.local = memcpy(&dialer->local, params->local, sizeof(dialer->local));
    for (size_t i = 0; i < count; i++)
        dialer->attempts[i] = (attempt_t){.address = params->addresses[i]};

    if (!start_next(dialer)) {
        ucs_status_t status = dialer->result.status;

        memcpy(why, dialer->result.why, UCS_DIAL_MAX_WHY);
        ucs_dialer_cancel(dialer);
        return status;
    }
    if (dialer->timeout_ns != UCS_TIME_INF)
        set_deadline(dialer);
    *result = dialer;
    return UCS_OK;
}

int ucs_dialer_socket(const ucs_dialer_t *dialer)
{
    return dialer->attempts[dialer->started - 1].watch.fd;
}

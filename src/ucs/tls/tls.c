/*
 * Moves records between a socket and the engine. Several pass in each system call, and none is made
 * under the stream's lock.
 */
#include <ucs/tls/tls.h>

#include <ucs/log/log.h>
#include <ucs/stats/counters.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/module.h>
#include <ucs/sys/socket.h>
#include <ucs/tls/engine.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* The records in one system call: enough to fill the longest packets, and still stay in cache. */
#define BATCH 8
#define BUFFER_SIZE (BATCH * (size_t)(UCS_TLS_RECORD + UCS_TLS_RECORD_OVERHEAD))

/* RFC 8446, section 5.5, allows AES-GCM about 24 million, and OpenSSL 3.0 does not count them. */
uint64_t ucs_tls_records_per_key = 1 << 23;

typedef struct {
    size_t end; /* in the buffer */
    size_t plain_length;
} record_t;

struct ucs_tls {
    int fd;
    bool is_established;
    ucs_list_t in_process;

    /* OpenSSL does not let one thread encrypt while another decrypts. */
    pthread_mutex_t lock;
    ucs_tls_session_t *session; /* NULL once OpenSSL has ended */

    /* The sender's. Of the records in `out`, those before `sent_records` are in the kernel. */
    ucs_tls_buffer_t out;
    record_t records[BATCH];
    size_t sent_records;
    size_t record_count;
    uint64_t records_under_key;

    /* The receiver's */
    ucs_tls_buffer_t in;
    bool has_plain; /* the engine holds the rest of a record */
    bool has_ended;
    int error; /* with `has_ended`: 0 for the end of the stream, or errno */

    /* Only the pages that are used come to exist. */
    char gathered[UCS_TLS_RECORD];
    char buffers[2][BUFFER_SIZE];
};

/* A place in a list of parts. */
typedef struct {
    const struct iovec *part;
    const struct iovec *end;
    size_t offset;
} cursor_t;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static const ucs_tls_engine_t *engine;
static char load_failure[256];

static pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t streams = {&streams, &streams};
static bool is_engine_gone; /* under streams_lock */

/* The library's threads outlive OpenSSL, and must not enter it again. */
static void end_streams(void)
{
    pthread_mutex_lock(&streams_lock);
    is_engine_gone = true;
    ucs_list_for_each (tls, &streams, ucs_tls_t, in_process) {
        pthread_mutex_lock(&tls->lock);
        engine->close(tls->session);
        tls->session = NULL;
        pthread_mutex_unlock(&tls->lock);
    }
    pthread_mutex_unlock(&streams_lock);
}

static void start_afresh_in_child(void)
{
    pthread_mutex_init(&streams_lock, NULL);
    ucs_list_init(&streams);
}

static void load(void)
{
    engine = ucs_module_load("openssl", "ucs_tls_engine", load_failure, sizeof(load_failure));
    if (engine != NULL && !engine->start(end_streams, load_failure, sizeof(load_failure)))
        engine = NULL;
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

ucs_status_t ucs_tls_load(void)
{
    pthread_once(&load_once, load);
    if (engine != NULL)
        return UCS_OK;
    ucs_log(UCS_LOG_LEVEL_ERROR,
            "UCX_ENCRYPT=y needs OpenSSL 3: %s; install it (libssl3), and build Laneway with its "
            "headers (libssl-dev)",
            load_failure);
    return UCS_ERR_UNSUPPORTED;
}

bool ucs_tls_derive_key(const char *text, size_t length, ucs_key_t *key)
{
    return engine->derive_key(text, length, key);
}

ucs_tls_t *ucs_tls_open(int fd, const ucs_key_t *key, bool is_client)
{
    ucs_tls_t *tls = malloc(sizeof(*tls));

    if (tls == NULL)
        return NULL;
    memset(tls, 0, offsetof(ucs_tls_t, gathered));
    tls->fd = fd;
    tls->out = (ucs_tls_buffer_t){.bytes = tls->buffers[0], .capacity = BUFFER_SIZE};
    tls->in = (ucs_tls_buffer_t){.bytes = tls->buffers[1], .capacity = BUFFER_SIZE};
    pthread_mutex_init(&tls->lock, NULL);

    pthread_mutex_lock(&streams_lock);
    bool is_open = !is_engine_gone && (tls->session = engine->open(key, is_client)) != NULL;
    if (is_open)
        ucs_list_append(&streams, &tls->in_process);
    pthread_mutex_unlock(&streams_lock);
    if (is_open)
        return tls;
    free(tls);
    return NULL;
}

void ucs_tls_close(ucs_tls_t **handle)
{
    ucs_tls_t *tls = *handle;

    if (tls == NULL)
        return;
    pthread_mutex_lock(&streams_lock);
    ucs_list_remove(&tls->in_process);
    if (tls->session != NULL)
        engine->close(tls->session);
    pthread_mutex_unlock(&streams_lock);
    pthread_mutex_destroy(&tls->lock);
    free(tls);
    *handle = NULL;
}

/* ---- Sending ---- */

static size_t left_in_part(const cursor_t *at)
{
    return at->part < at->end ? at->part->iov_len - at->offset : 0;
}

static char *address_at(const cursor_t *at)
{
    return (char *)at->part->iov_base + at->offset;
}

/* Leaves the cursor on a byte, or at the end. */
static void skip(cursor_t *at, size_t length)
{
    for (at->offset += length; at->part < at->end && at->offset >= at->part->iov_len; at->part++)
        at->offset -= at->part->iov_len;
}

/* Takes the plain text of the next record. Short parts are joined, so that they share one. */
static struct iovec take_plain(ucs_tls_t *tls, cursor_t *at)
{
    struct iovec plain = {address_at(at), ucs_size_min(left_in_part(at), UCS_TLS_RECORD)};

    skip(at, plain.iov_len);
    if (plain.iov_len < UCS_TLS_RECORD && at->part < at->end)
        plain.iov_base = memcpy(tls->gathered, plain.iov_base, plain.iov_len);
    while (plain.iov_len < UCS_TLS_RECORD && at->part < at->end) {
        size_t length = ucs_size_min(left_in_part(at), UCS_TLS_RECORD - plain.iov_len);

        memcpy(tls->gathered + plain.iov_len, address_at(at), length);
        plain.iov_len += length;
        skip(at, length);
    }
    return plain;
}

static bool encrypt_record(ucs_tls_t *tls, struct iovec plain)
{
    if (tls->records_under_key++ == ucs_tls_records_per_key) {
        tls->records_under_key = 1;
        if (!engine->update_key(tls->session))
            return false;
    }
    if (!engine->encrypt(tls->session, plain.iov_base, plain.iov_len, &tls->out))
        return false;
    tls->records[tls->record_count++] = (record_t){tls->out.tail, plain.iov_len};
    return true;
}

static bool encrypt_batch(ucs_tls_t *tls, cursor_t *at)
{
    tls->out.head = tls->out.tail = tls->sent_records = tls->record_count = 0;
    pthread_mutex_lock(&tls->lock);
    bool is_sound = tls->session != NULL;
    while (is_sound && at->part < at->end && tls->record_count < BATCH)
        is_sound = encrypt_record(tls, take_plain(tls, at));
    pthread_mutex_unlock(&tls->lock);
    return is_sound;
}

bool ucs_tls_has_output(const ucs_tls_t *tls)
{
    return tls->out.head < tls->out.tail;
}

/* False, with errno, if the socket has failed. */
static bool send_output(ucs_tls_t *tls, int flags)
{
    ucs_tls_buffer_t *out = &tls->out;
    ssize_t sent = send(tls->fd, out->bytes + out->head, out->tail - out->head,
                        MSG_NOSIGNAL | MSG_DONTWAIT | flags);

    out->head += sent > 0 ? (size_t)sent : 0;
    return sent >= 0 || ucs_socket_would_block();
}

ssize_t ucs_tls_send(ucs_tls_t *tls, const struct iovec *parts, size_t count)
{
    cursor_t at = {parts, parts + count, 0};
    size_t departed = 0;

    skip(&at, 0);
    for (size_t i = tls->sent_records; i < tls->record_count; i++)
        skip(&at, tls->records[i].plain_length);
    while (ucs_tls_has_output(tls) || at.part < at.end) {
        if (!ucs_tls_has_output(tls) && !encrypt_batch(tls, &at)) {
            errno = EIO;
            return -1;
        }
        if (!send_output(tls, at.part < at.end ? MSG_MORE : 0))
            return departed > 0 ? (ssize_t)departed : -1;
        while (tls->sent_records < tls->record_count &&
               tls->records[tls->sent_records].end <= tls->out.head)
            departed += tls->records[tls->sent_records++].plain_length;
        if (ucs_tls_has_output(tls))
            break;
    }
    return (ssize_t)departed;
}

/* ---- Receiving ---- */

static void end_input(ucs_tls_t *tls, int error)
{
    tls->has_ended = true;
    tls->error = error;
    if (error == EBADMSG)
        ucs_count_shared(UCS_COUNTER_TCP_AUTHENTICATION_FAILURES, 1);
}

/* For an empty `in`. False if the socket has nothing. */
static bool fill_input(ucs_tls_t *tls)
{
    ssize_t length = recv(tls->fd, tls->in.bytes, tls->in.capacity, MSG_DONTWAIT);

    tls->in.head = 0;
    tls->in.tail = length > 0 ? (size_t)length : 0;
    if (length == 0 || (length < 0 && !ucs_socket_would_block()))
        end_input(tls, length == 0 ? 0 : errno);
    return length > 0;
}

bool ucs_tls_has_input(const ucs_tls_t *tls)
{
    return tls->in.head < tls->in.tail || tls->has_plain || tls->has_ended;
}

static size_t decrypt(ucs_tls_t *tls, void *to, size_t room)
{
    pthread_mutex_lock(&tls->lock);
    bool is_open = tls->session != NULL;
    ssize_t length =
        is_open ? engine->decrypt(tls->session, &tls->in, to, room, &tls->has_plain) : 0;
    pthread_mutex_unlock(&tls->lock);
    if (!is_open || length < 0)
        end_input(tls, is_open ? EBADMSG : EIO);
    return length > 0 ? (size_t)length : 0;
}

static ssize_t receive(ucs_tls_t *tls, cursor_t at, bool stops_at_record)
{
    bool is_drained = false;
    size_t total = 0;

    for (skip(&at, 0); at.part < at.end && !tls->has_ended && !(stops_at_record && total > 0);) {
        if (!ucs_tls_has_input(tls)) {
            /* With nothing to return, ask until EAGAIN, which an edge-triggered caller needs. */
            if ((is_drained && total > 0) || !fill_input(tls))
                break;
            is_drained = tls->in.tail < tls->in.capacity;
        }

        size_t length = decrypt(tls, address_at(&at), left_in_part(&at));
        total += length;
        skip(&at, length);
    }
    if (total > 0 || (tls->has_ended && tls->error == 0))
        return (ssize_t)total;
    errno = tls->has_ended ? tls->error : EAGAIN;
    return -1;
}

ssize_t ucs_tls_receive(ucs_tls_t *tls, const struct iovec *parts, size_t count)
{
    return receive(tls, (cursor_t){parts, parts + count, 0}, false);
}

ssize_t ucs_tls_receive_record(ucs_tls_t *tls, void *to, size_t room)
{
    const struct iovec part = {to, room};

    return receive(tls, (cursor_t){&part, &part + 1, 0}, true);
}

/* ---- The handshake ---- */

/* A new socket has room for the whole of a handshake. */
static ucs_status_t advance_handshake(ucs_tls_t *tls)
{
    tls->out.head = tls->out.tail = 0;
    pthread_mutex_lock(&tls->lock);
    ucs_status_t status = tls->session != NULL
                              ? engine->handshake(tls->session, &tls->in, &tls->out)
                              : UCS_ERR_CANCELED;
    pthread_mutex_unlock(&tls->lock);

    bool is_sent = !ucs_tls_has_output(tls) || send_output(tls, 0);
    if (status == UCS_ERR_REJECTED)
        end_input(tls, EBADMSG);
    else if (!is_sent || ucs_tls_has_output(tls))
        return ucs_errno_status(is_sent ? ENOBUFS : errno);
    return status;
}

ucs_status_t ucs_tls_handshake(ucs_tls_t *tls)
{
    ucs_status_t status = tls->is_established ? UCS_OK : advance_handshake(tls);

    while (status == UCS_INPROGRESS && fill_input(tls))
        status = advance_handshake(tls);
    if (status == UCS_INPROGRESS && tls->has_ended)
        return ucs_errno_status(tls->error == 0 ? ECONNRESET : tls->error);
    tls->is_established = status == UCS_OK;
    return status;
}

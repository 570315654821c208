/* The engine of engine.h on OpenSSL 3: TLS 1.3, a pre-shared key and an ephemeral exchange. */
#include <ucs/tls/engine.h>

#include <ucs/sys/arith.h>

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#define CIPHER_SUITE "TLS_AES_256_GCM_SHA384"
static const unsigned char cipher_suite_id[] = {0x13, 0x02};

/* A handshake has to name its key, in clear text. Each socket has only one. */
static const unsigned char key_name[] = "laneway";

struct ucs_tls_session {
    SSL *ssl;
    ucs_key_t key;
    ucs_tls_buffer_t *in; /* these two are those of the call under way, or NULL */
    ucs_tls_buffer_t *out;
    bool is_starved; /* that call has asked for more than `in` had */
};

static SSL_CTX *context;
static BIO_METHOD *buffers;

static int read_buffer(BIO *bio, char *to, size_t room, size_t *length)
{
    ucs_tls_session_t *session = BIO_get_data(bio);
    ucs_tls_buffer_t *in = session->in;

    BIO_clear_retry_flags(bio);
    *length = in == NULL ? 0 : ucs_size_min(room, in->tail - in->head);
    if (*length == 0) {
        session->is_starved = true;
        BIO_set_retry_read(bio);
        return 0;
    }
    memcpy(to, in->bytes + in->head, *length);
    in->head += *length;
    return 1;
}

/* All that decrypting ever writes is a last alert. It is dropped: the peer sees the link end. */
static int write_buffer(BIO *bio, const char *from, size_t length, size_t *written)
{
    ucs_tls_buffer_t *out = ((ucs_tls_session_t *)BIO_get_data(bio))->out;

    if (out != NULL) {
        if (length > out->capacity - out->tail)
            return 0;
        memcpy(out->bytes + out->tail, from, length);
        out->tail += length;
    }
    *written = length;
    return 1;
}

static long control_buffer(BIO *bio, int command, long number, void *pointer)
{
    return command == BIO_CTRL_FLUSH;
}

/* OpenSSL takes a pre-shared key in the form of a session to resume. */
static SSL_SESSION *wrap_key(SSL *ssl)
{
    const ucs_tls_session_t *session = BIO_get_data(SSL_get_rbio(ssl));
    const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, cipher_suite_id);
    SSL_SESSION *wrapped = SSL_SESSION_new();

    if (wrapped != NULL && cipher != NULL &&
        SSL_SESSION_set1_master_key(wrapped, session->key.bytes, sizeof(session->key.bytes)) &&
        SSL_SESSION_set_cipher(wrapped, cipher) &&
        SSL_SESSION_set_protocol_version(wrapped, TLS1_3_VERSION))
        return wrapped;
    SSL_SESSION_free(wrapped);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *length,
                     SSL_SESSION **wrapped)
{
    *name = key_name;
    *length = sizeof(key_name) - 1;
    *wrapped = wrap_key(ssl);
    return *wrapped != NULL;
}

static int find_key(SSL *ssl, const unsigned char *name, size_t length, SSL_SESSION **wrapped)
{
    bool is_ours = length == sizeof(key_name) - 1 && memcmp(name, key_name, length) == 0;

    *wrapped = is_ours ? wrap_key(ssl) : NULL;
    return *wrapped != NULL;
}

/* The system's openssl.cnf has had its say by now, and may not weaken any of this. */
static bool configure(void)
{
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT |
                                       SSL_OP_ENABLE_KTLS);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, CIPHER_SUITE) && SSL_CTX_set_num_tickets(context, 0) &&
           SSL_CTX_set_block_padding(context, 0);
}

/* Links still send during exit, so OpenSSL is asked not to shut down then. The first user decides.
 */
static bool start(void (*ending)(void), char *why, size_t why_size)
{
    if (OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL) && OPENSSL_atexit(ending) &&
        (context = SSL_CTX_new(TLS_method())) != NULL && configure() &&
        (buffers = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "laneway")) != NULL &&
        BIO_meth_set_read_ex(buffers, read_buffer) &&
        BIO_meth_set_write_ex(buffers, write_buffer) && BIO_meth_set_ctrl(buffers, control_buffer))
        return true;
    ERR_error_string_n(ERR_get_error(), why, why_size);
    ERR_clear_error();
    return false;
}

static bool derive_key(const char *text, size_t length, ucs_key_t *key)
{
    return EVP_Digest(text, length, key->bytes, NULL, EVP_sha256(), NULL);
}

static void close_session(ucs_tls_session_t *session)
{
    SSL_free(session->ssl);
    OPENSSL_cleanse(session, sizeof(*session));
    free(session);
}

static ucs_tls_session_t *open_session(const ucs_key_t *key, bool is_client)
{
    ucs_tls_session_t *session = calloc(1, sizeof(*session));
    BIO *bio;

    if (session == NULL)
        return NULL;
    session->key = *key;
    if ((session->ssl = SSL_new(context)) == NULL || (bio = BIO_new(buffers)) == NULL) {
        close_session(session);
        ERR_clear_error();
        return NULL;
    }
    BIO_set_data(bio, session);
    BIO_set_init(bio, true);
    SSL_set_bio(session->ssl, bio, bio);
    if (is_client) {
        /* No certificate is trusted, so a server cannot present one in place of the key. */
        SSL_set_verify(session->ssl, SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(session->ssl);
    } else {
        SSL_set_accept_state(session->ssl);
    }
    return session;
}

static void use_buffers(ucs_tls_session_t *session, ucs_tls_buffer_t *in, ucs_tls_buffer_t *out)
{
    session->in = in;
    session->out = out;
    session->is_starved = false;
}

/*
 * For a call that has failed: whether it only ran out of input. SSL_get_error would be misled by
 * errors that the application has left in this thread's queue.
 */
static bool only_needs_input(const ucs_tls_session_t *session)
{
    if (session->is_starved)
        return true;
    ERR_clear_error();
    return false;
}

static ucs_status_t handshake(ucs_tls_session_t *session, ucs_tls_buffer_t *in,
                              ucs_tls_buffer_t *out)
{
    use_buffers(session, in, out);
    if (SSL_do_handshake(session->ssl) != 1)
        return only_needs_input(session) ? UCS_INPROGRESS : UCS_ERR_REJECTED;
    return SSL_session_reused(session->ssl) ? UCS_OK : UCS_ERR_REJECTED;
}

static bool encrypt_record(ucs_tls_session_t *session, const void *plain, size_t length,
                           ucs_tls_buffer_t *out)
{
    use_buffers(session, NULL, out);
    if (SSL_write(session->ssl, plain, (int)length) == (int)length)
        return true;
    ERR_clear_error();
    return false;
}

static ssize_t decrypt_record(ucs_tls_session_t *session, ucs_tls_buffer_t *in, void *plain,
                              size_t room, bool *has_more)
{
    use_buffers(session, in, NULL);

    int length = SSL_read(session->ssl, plain, (int)ucs_size_min(room, UCS_TLS_RECORD));
    *has_more = length > 0 && (size_t)length == room && SSL_pending(session->ssl) > 0;
    return length > 0 ? length : only_needs_input(session) ? 0 : -1;
}

static bool update_key(ucs_tls_session_t *session)
{
    return SSL_key_update(session->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
}

__attribute__((visibility("default"))) const ucs_tls_engine_t ucs_tls_engine = {
    .start = start,
    .derive_key = derive_key,
    .open = open_session,
    .close = close_session,
    .handshake = handshake,
    .encrypt = encrypt_record,
    .decrypt = decrypt_record,
    .update_key = update_key,
};

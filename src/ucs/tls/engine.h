/*
 * What liblaneway_openssl.so exports: TLS between buffers, with no socket and no lock. It is a
 * module, so that nothing else links OpenSSL.
 */
#ifndef UCS_TLS_ENGINE_H
#define UCS_TLS_ENGINE_H

#include <ucs/tls/key.h>

#include <sys/types.h>

/* The most plain text in one record. */
#define UCS_TLS_RECORD 16384

/* More than a record adds to its plain text, with a key update before it. */
#define UCS_TLS_RECORD_OVERHEAD 128

/* Cipher text. The bytes from `head` to `tail` are waiting. */
typedef struct {
    char *bytes;
    size_t head;
    size_t tail;
    size_t capacity;
} ucs_tls_buffer_t;

typedef struct ucs_tls_session ucs_tls_session_t;

typedef struct {
    /* Once for the process. `ending` runs if the application shuts OpenSSL down, as exit may. */
    bool (*start)(void (*ending)(void), char *why, size_t why_size);

    /* Condenses a text into a key. */
    bool (*derive_key)(const char *text, size_t length, ucs_key_t *key);

    /* NULL for want of memory. */
    ucs_tls_session_t *(*open)(const ucs_key_t *key, bool is_client);
    void (*close)(ucs_tls_session_t *session);

    /* UCS_INPROGRESS once `in` is empty. After UCS_ERR_REJECTED, `out` may hold an alert. */
    ucs_status_t (*handshake)(ucs_tls_session_t *session, ucs_tls_buffer_t *in,
                              ucs_tls_buffer_t *out);

    /* Appends one record. */
    bool (*encrypt)(ucs_tls_session_t *session, const void *plain, size_t length,
                    ucs_tls_buffer_t *out);

    /*
     * Returns the length of what it took from one record, 0 once `in` is empty, or -1 for a record
     * that is not authentic. *has_more says whether that record has more.
     */
    ssize_t (*decrypt)(ucs_tls_session_t *session, ucs_tls_buffer_t *in, void *plain, size_t length,
                       bool *has_more);

    /* Has the next record start a new key. */
    bool (*update_key)(ucs_tls_session_t *session);
} ucs_tls_engine_t;

#endif

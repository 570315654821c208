/*
 * An encrypted stream on a non-blocking socket: TLS 1.3, with a key that both ends hold.
 *
 * After the handshake, one thread at a time may send while another receives. A stream never sends
 * or expects TLS's closing alert, so its end proves nothing: treat it as the loss of the peer.
 */
#ifndef UCS_TLS_TLS_H
#define UCS_TLS_TLS_H

#include <ucs/tls/key.h>

#include <sys/uio.h>

BEGIN_C_DECLS

typedef struct ucs_tls ucs_tls_t;

/* How many records a stream sends under one key. Only tests change it. */
extern uint64_t ucs_tls_records_per_key;

/*
 * Loads OpenSSL, or logs why it cannot. The other calls need this to have succeeded. If the
 * application started OpenSSL first, that ends during exit, and all streams fail from then on.
 */
ucs_status_t ucs_tls_load(void);

/* Condenses a text into a key. */
bool ucs_tls_derive_key(const char *text, size_t length, ucs_key_t *key);

/* The socket stays the caller's to close. NULL for want of memory. */
ucs_tls_t *ucs_tls_open(int fd, const ucs_key_t *key, bool is_client);

/* Frees *tls unless it is NULL, and sets it to NULL. */
void ucs_tls_close(ucs_tls_t **tls);

/*
 * Goes as far as the input allows, and returns UCS_INPROGRESS if that is not to the end. Otherwise
 * returns UCS_OK, from then on; UCS_ERR_REJECTED if the peer has not proved that it has the key;
 * or the socket's error, with UCS_ERR_CONNECTION_RESET for its end.
 */
ucs_status_t ucs_tls_handshake(ucs_tls_t *tls);

/*
 * Returns how many bytes of the parts are in records that the kernel has whole, perhaps 0, or -1
 * with errno. Further bytes may be encrypted already, so while ucs_tls_has_output, the next call
 * must start with all that this one has left.
 */
ssize_t ucs_tls_send(ucs_tls_t *tls, const struct iovec *parts, size_t count);
bool ucs_tls_has_output(const ucs_tls_t *tls);

/* As recvmsg, with EBADMSG for a record that is not authentic. No byte of that is returned. */
ssize_t ucs_tls_receive(ucs_tls_t *tls, const struct iovec *parts, size_t count);

/* The same, but stops at the end of a record. What one call sends, up to 16 KiB, is one record. */
ssize_t ucs_tls_receive_record(ucs_tls_t *tls, void *to, size_t room);

/* Whether receiving may have a result for which the socket will not become readable. */
bool ucs_tls_has_input(const ucs_tls_t *tls);

END_C_DECLS

#endif

/* Pre-shared keys: a worker's, which its address carries, and that of listeners and clients. */
#ifndef UCS_TLS_KEY_H
#define UCS_TLS_KEY_H

#include <ucs/config/settings.h>

BEGIN_C_DECLS

/* Of a key as text, without its spaces. A shorter one could be guessed from an overheard hello. */
#define UCS_KEY_MIN_TEXT 32
#define UCS_KEY_MAX_FILE 4096

/* It has no alignment, so it may be read in place from an address. */
typedef struct {
    uint8_t bytes[32];
} ucs_key_t;

/* Fills in a random key, or logs why it cannot. */
ucs_status_t ucs_key_generate(ucs_key_t *key);

/*
 * The key of UCX_KEY or else UCX_KEY_FILE, after ucs_tls_load. UCS_ERR_NO_ELEM if neither is set.
 * Other errors are logged.
 */
ucs_status_t ucs_key_read(const ucs_settings_t *settings, ucs_key_t *key);

END_C_DECLS

#endif

/* Logging for a client that keeps its own level and name, as UCXX does. */
#ifndef UCS_DEBUG_LOG_DEF_H
#define UCS_DEBUG_LOG_DEF_H

#include <ucs/config/types.h>

BEGIN_C_DECLS

/*
 * Writes one line to Laneway's log, under the component's name. The caller has already compared
 * `level` with the component's, and UCX_LOG_LEVEL does not apply.
 */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
    UCS_F_PRINTF(6, 7);

END_C_DECLS

#endif

/* The log: one line a message, on standard error or in UCX_LOG_FILE. */
#ifndef UCS_LOG_LOG_H
#define UCS_LOG_LOG_H

#include <ucs/config/types.h>

#include <stdbool.h>

BEGIN_C_DECLS

/* UCS_LOG_LEVEL_PRINT is always written. Control characters become '?'. errno is kept. */
void ucs_log(ucs_log_level_t level, const char *format, ...) UCS_F_PRINTF(2, 3);

/* Writes a line under a client's name of at most 16 bytes, whatever UCX_LOG_LEVEL is. */
void ucs_log_write(const char *source, ucs_log_level_t level, const char *message);

/* Writes only the first time that the process passes this place in the source. */
#define ucs_log_once(level, ...)                                        \
    do {                                                                \
        static bool logged_once;                                        \
        if (!__atomic_exchange_n(&logged_once, true, __ATOMIC_RELAXED)) \
            ucs_log(level, __VA_ARGS__);                                \
    } while (0)

/* The names of the levels, in lower case, ending with NULL. */
extern const char *const ucs_log_levels[];

/* `file` is empty for standard error, or as for ucs_output_open. */
void ucs_log_configure(ucs_log_level_t level, const char *file);

/*
 * Opens "stdout", "stderr" or a path, in which %p stands for the process id and %h for the host
 * name. Returns a new descriptor, or -1 with errno set.
 */
int ucs_output_open(const char *pattern, bool append);

END_C_DECLS

#endif

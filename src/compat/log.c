/* Messages that stock binaries write through UCX's log macros. */
#include <compat/compat.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MESSAGE_MAX = 1024
};

ucs_global_opts_t ucs_global_opts = {.log = {.log_level = UCS_LOG_LEVEL_WARN, .name = "UCX"}};

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
{
    char message[MESSAGE_MAX];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s\n", message);
}

void ucs_fatal_error_format(const char *file, unsigned line, const char *function,
                            const char *format, ...)
{
    char message[MESSAGE_MAX];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%u: %s: %s\n", file, line, function, message);
    abort();
}

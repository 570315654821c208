/* Messages that stock binaries write through UCX's log macros. */
#include <compat/compat.h>
#include <ucs/config/settings.h>
#include <ucs/log/log.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MESSAGE_MAX = 1024
};

/* Callers pass on everything up to this level, and ucs_log applies UCX_LOG_LEVEL. */
ucs_global_opts_t ucs_global_opts = {.log = {.log_level = UCS_LOG_LEVEL_DEBUG, .name = "UCX"}};

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
{
    char message[MESSAGE_MAX];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    /* UCX_LOG_FILE holds also before the first context. */
    ucs_process_settings();
    if (component == NULL || component == &ucs_global_opts.log)
        ucs_log(level, "%s", message);
    else
        ucs_log_write(component->name, level, message);
}

void ucs_fatal_error_format(const char *file, unsigned line, const char *function,
                            const char *format, ...)
{
    char message[MESSAGE_MAX];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    ucs_log(UCS_LOG_LEVEL_FATAL, "%s:%u: %s: %s", file, line, function, message);
    abort();
}

/* The user's handle on the settings. */
#include <ucp/base/context.h>

#include <ucs/sys/fd.h>

#include <stdlib.h>

ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p)
{
    ucp_config_t *config = calloc(1, sizeof(*config));

    if (config == NULL)
        return ucs_report_errno("read the settings");

    ucs_status_t status = ucs_settings_read(&config->settings, env_prefix, filename);
    if (status == UCS_OK)
        *config_p = config;
    else
        free(config);
    return status;
}

void ucp_config_release(ucp_config_t *config)
{
    if (config != NULL)
        explicit_bzero(config->settings.key, sizeof(config->settings.key));
    free(config);
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    if (config == NULL || name == NULL || value == NULL)
        return ucp_invalid("ucp_config_modify: no argument may be NULL");

    return ucs_settings_set(&config->settings, name, value);
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags)
{
    ucs_settings_print(&config->settings, stream, title, print_flags);
}

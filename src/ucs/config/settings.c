#include <ucs/config/table.h>

#include <ucs/log/log.h>

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_once_t process_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_settings_t process_settings;

static const ucs_setting_t *find_setting(const char *name)
{
    for (size_t i = 0; i < ucs_setting_count; i++) {
        if (strcmp(ucs_setting_table[i].name, name) == 0)
            return &ucs_setting_table[i];
    }
    return NULL;
}

static size_t trimmed_length(const char *text, size_t length)
{
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    return length;
}

/* `origin` is the setting's name as the user wrote it. */
static ucs_status_t assign(ucs_settings_t *settings, const ucs_setting_t *setting,
                           const char *origin, const char *value)
{
    char text[UCS_SETTING_MAX];

    value += strspn(value, " \t");
    size_t length = trimmed_length(value, strlen(value));
    if (length >= sizeof(text)) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "the value of %s is too long; at most %zu bytes are allowed",
                origin, sizeof(text) - 1);
        return UCS_ERR_INVALID_PARAM;
    }
    memcpy(text, value, length);
    text[length] = '\0';

    if (!setting->kind->parse(text, (char *)settings + setting->offset)) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "%s='%s' is not valid; allowed: %s", origin, text,
                setting->kind->allowed);
        return UCS_ERR_INVALID_PARAM;
    }
    memcpy(settings->text[setting - ucs_setting_table], text, length + 1);
    return UCS_OK;
}

ucs_status_t ucs_settings_set(ucs_settings_t *settings, const char *name, const char *value)
{
    const ucs_setting_t *setting = find_setting(name);
    char origin[128];

    if (setting == NULL)
        return UCS_ERR_NO_ELEM;
    snprintf(origin, sizeof(origin), "UCX_%s", name);
    return assign(settings, setting, origin, value);
}

const char *ucs_settings_text(const ucs_settings_t *settings, const char *name)
{
    const ucs_setting_t *setting = find_setting(name);

    return setting == NULL ? "" : settings->text[setting - ucs_setting_table];
}

static void set_defaults(ucs_settings_t *settings)
{
    for (size_t i = 0; i < ucs_setting_count; i++)
        ucs_settings_set(settings, ucs_setting_table[i].name, ucs_setting_table[i].default_value);
}

static ucs_status_t read_file(ucs_settings_t *settings, const char *path)
{
    FILE *file = fopen(path, "re");
    ucs_status_t status = UCS_OK;
    char *line = NULL;
    size_t capacity = 0;

    if (file == NULL)
        return UCS_OK;
    for (int number = 1; status == UCS_OK && getline(&line, &capacity, file) > 0; number++) {
        char origin[UCS_SETTING_MAX];
        char name[64];
        int value = 0;

        sscanf(line, " UCX_%63[A-Z0-9_] =%n", name, &value);
        if (value == 0 || find_setting(name) == NULL)
            continue;
        snprintf(origin, sizeof(origin), "%s:%d: UCX_%s", path, number, name);
        status = assign(settings, find_setting(name), origin, line + value);
    }
    free(line);
    fclose(file);
    return status;
}

static ucs_status_t read_environment(ucs_settings_t *settings, const char *prefix)
{
    for (size_t i = 0; i < ucs_setting_count; i++) {
        char name[UCS_SETTING_MAX];
        snprintf(name, sizeof(name), "%s%sUCX_%s", prefix, prefix[0] != '\0' ? "_" : "",
                 ucs_setting_table[i].name);

        const char *value = getenv(name);
        if (value != NULL && assign(settings, &ucs_setting_table[i], name, value) != UCS_OK)
            return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}

ucs_status_t ucs_settings_read(ucs_settings_t *settings, const char *prefix, const char *file)
{
    set_defaults(settings);

    ucs_status_t status = file == NULL ? UCS_OK : read_file(settings, file);
    if (status == UCS_OK)
        status = read_environment(settings, "");
    if (status == UCS_OK && prefix != NULL && prefix[0] != '\0')
        status = read_environment(settings, prefix);
    return status;
}

void ucs_settings_print(const ucs_settings_t *settings, FILE *stream, const char *title,
                        unsigned print_flags)
{
    if ((print_flags & UCS_CONFIG_PRINT_HEADER) && title != NULL)
        fprintf(stream, "#\n# %s\n#\n", title);
    if (!(print_flags & UCS_CONFIG_PRINT_CONFIG))
        return;

    for (size_t i = 0; i < ucs_setting_count; i++) {
        const ucs_setting_t *setting = &ucs_setting_table[i];
        bool commented = (print_flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) &&
                         strcmp(settings->text[i], setting->default_value) == 0;

        if (print_flags & UCS_CONFIG_PRINT_DOC)
            fprintf(stream, "\n# %s\n# Allowed: %s\n", setting->purpose, setting->kind->allowed);
        fprintf(stream, "%sUCX_%s=%s\n", commented ? "# " : "", setting->name, settings->text[i]);
    }
}

static void read_process_settings(void)
{
    ucs_settings_read(&process_settings, NULL, NULL);
}

const ucs_settings_t *ucs_process_settings(void)
{
    pthread_once(&process_once, read_process_settings);
    return &process_settings;
}

static void default_process_settings(void)
{
    set_defaults(&process_settings);
}

/* Writes only what changed, since other threads may be reading. */
static void update(void *field, const void *value, size_t size)
{
    if (memcmp(field, value, size) != 0)
        memcpy(field, value, size);
}

void ucs_settings_apply(const ucs_settings_t *settings)
{
    ucs_settings_t *process = &process_settings;

    pthread_once(&process_once, default_process_settings);
    pthread_mutex_lock(&process_lock);
    update(process->module_dir, settings->module_dir, strlen(settings->module_dir) + 1);
    if (settings->stats_dest.path[0] != '\0')
        update(&process->stats_dest, &settings->stats_dest, sizeof(process->stats_dest));
    ucs_log_configure(settings->log_level, settings->log_file);
    pthread_mutex_unlock(&process_lock);
}

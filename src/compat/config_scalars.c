/* The kinds of single value in a client's table of settings. */
#include <compat/config.h>
#include <ucs/config/kinds.h>

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

static bool is_word(const char *text, const char *word)
{
    return strcasecmp(text, word) == 0;
}

int ucs_config_sscanf_string(const char *text, void *value, const void *arg)
{
    return (*(char **)value = strdup(text)) != NULL;
}

int ucs_config_sprintf_string(char *text, size_t size, const void *value, const void *arg)
{
    return (size_t)snprintf(text, size, "%s", *(char *const *)value) < size;
}

ucs_status_t ucs_config_clone_string(const void *from, void *to, const void *arg)
{
    return ucs_config_sscanf_string(*(char *const *)from, to, arg) ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void ucs_config_release_string(void *value, const void *arg)
{
    free(*(char **)value);
}

/* Scripts write -1 for the largest value. */
int ucs_config_sscanf_ulong(const char *text, void *value, const void *arg)
{
    char *end;

    errno = 0;
    unsigned long number = strtoul(text, &end, strcasestr(text, "0x") != NULL ? 16 : 10);
    if (end == text || *end != '\0' || errno != 0 || (strchr(text, '-') && number != ULONG_MAX))
        return 0;
    *(unsigned long *)value = number;
    return 1;
}

int ucs_config_sprintf_ulong(char *text, size_t size, const void *value, const void *arg)
{
    return (size_t)snprintf(text, size, "%lu", *(const unsigned long *)value) < size;
}

int ucs_config_sscanf_uint(const char *text, void *value, const void *arg)
{
    unsigned long number = ULONG_MAX;

    if ((!is_word(text, "inf") && !ucs_config_sscanf_ulong(text, &number, arg)) ||
        (number > UINT_MAX && number != ULONG_MAX))
        return 0;
    *(unsigned *)value = (unsigned)number;
    return 1;
}

int ucs_config_sprintf_uint(char *text, size_t size, const void *value, const void *arg)
{
    size_t number = *(const unsigned *)value == UINT_MAX ? UCS_SIZE_INF : *(const unsigned *)value;

    return ucs_config_sprintf_ulunits(text, size, &number, arg);
}

int ucs_config_sscanf_ulunits(const char *text, void *value, const void *arg)
{
    if (!is_word(text, "inf") && !is_word(text, "auto"))
        return ucs_config_sscanf_ulong(text, value, arg);
    *(size_t *)value = is_word(text, "inf") ? UCS_SIZE_INF : UCS_SIZE_AUTO;
    return 1;
}

int ucs_config_sprintf_ulunits(char *text, size_t size, const void *value, const void *arg)
{
    size_t number = *(const size_t *)value;

    if (number < UCS_SIZE_AUTO)
        return ucs_config_sprintf_ulong(text, size, value, arg);
    return (size_t)snprintf(text, size, "%s", number == UCS_SIZE_INF ? "inf" : "auto") < size;
}

int ucs_config_sscanf_memunits(const char *text, void *value, const void *arg)
{
    return ucs_config_sscanf_ulunits(text, value, arg) || ucs_size_parse(text, value);
}

int ucs_config_sprintf_memunits(char *text, size_t size, const void *value, const void *arg)
{
    size_t number = *(const size_t *)value;
    int scale = 0;

    for (; number != 0 && number % 1024 == 0 && scale < 4; scale++)
        number /= 1024;
    if (scale == 0)
        return ucs_config_sprintf_ulunits(text, size, value, arg);
    return (size_t)snprintf(text, size, "%zu%c", number, " KMGT"[scale]) < size;
}

ucs_status_t ucs_str_to_memunits(const char *text, void *size)
{
    return ucs_config_sscanf_memunits(text, size, NULL) ? UCS_OK : UCS_ERR_INVALID_PARAM;
}

char *ucs_memunits_to_str(size_t value, char *text, size_t size)
{
    ucs_config_sprintf_memunits(text, size, &value, NULL);
    return text;
}

const char *ucs_memunits_range_str(size_t first, size_t last, char *text, size_t size)
{
    char from[24], to[24];

    if (first == last)
        return ucs_memunits_to_str(first, text, size);
    snprintf(text, size, "%s..%s", ucs_memunits_to_str(first, from, sizeof(from)),
             ucs_memunits_to_str(last, to, sizeof(to)));
    return text;
}

/* `arg` is a list of names that ends with NULL. */
int ucs_config_sscanf_enum(const char *text, void *value, const void *arg)
{
    return ucs_parse_choice(&(ucs_setting_kind_t){.choices = arg}, text, value);
}

int ucs_config_sprintf_enum(char *text, size_t size, const void *value, const void *arg)
{
    return ucs_config_sprintf_string(text, size, (char *const *)arg + *(const unsigned *)value,
                                     NULL);
}

void ucs_config_help_enum(char *text, size_t size, const void *arg)
{
    ucs_string_buffer_t help = {text, 0, size, true};
    const char *const *names = arg;

    for (unsigned i = 0; names[i] != NULL; i++)
        ucs_string_buffer_appendf(&help, "%c%s", i == 0 ? '[' : '|', names[i]);
    ucs_string_buffer_appendf(&help, "]");
}

int ucs_config_sscanf_bool(const char *text, void *value, const void *arg)
{
    bool is_true;

    if (!ucs_parse_bool(NULL, text, &is_true))
        return 0;
    *(int *)value = is_true;
    return 1;
}

int ucs_config_sprintf_bool(char *text, size_t size, const void *value, const void *arg)
{
    return (size_t)snprintf(text, size, "%c", *(const int *)value ? 'y' : 'n') < size;
}

int ucs_config_sscanf_ternary(const char *text, void *value, const void *arg)
{
    if (!is_word(text, "try") && !is_word(text, "maybe"))
        return ucs_config_sscanf_bool(text, value, arg);
    *(int *)value = UCS_TRY;
    return 1;
}

int ucs_config_sprintf_ternary_auto(char *text, size_t size, const void *value, const void *arg)
{
    static const char *const names[] = {"n", "y", "try", "auto"};

    return ucs_config_sprintf_enum(text, size, value, names);
}

/* The third value of a ternary is also UCS_CONFIG_AUTO. */
int ucs_config_sscanf_on_off_auto(const char *text, void *value, const void *arg)
{
    return ucs_config_sscanf_ternary(is_word(text, "auto") ? "try" : text, value, arg);
}

int ucs_config_sprintf_on_off_auto(char *text, size_t size, const void *value, const void *arg)
{
    static const char *const names[] = {"off", "on", "auto"};

    return ucs_config_sprintf_enum(text, size, value, names);
}

ucs_status_t ucs_config_clone_uint(const void *from, void *to, const void *arg)
{
    *(unsigned *)to = *(const unsigned *)from;
    return UCS_OK;
}

ucs_status_t ucs_config_clone_int(const void *from, void *to, const void *arg)
{
    return ucs_config_clone_uint(from, to, arg);
}

ucs_status_t ucs_config_clone_ulong(const void *from, void *to, const void *arg)
{
    *(unsigned long *)to = *(const unsigned long *)from;
    return UCS_OK;
}

/* The level and the name, which every client's version of the struct has. */
ucs_status_t ucs_config_clone_log_comp(const void *from, void *to, const void *arg)
{
    const ucs_log_component_config_t *component = from;

    memcpy(to, from, offsetof(ucs_log_component_config_t, name) + sizeof(component->name));
    return UCS_OK;
}

void ucs_config_release_nop(void *value, const void *arg)
{
}

void ucs_config_help_generic(char *text, size_t size, const void *arg)
{
    snprintf(text, size, "%s", (const char *)arg);
}

void ucs_config_doc_nop(ucs_string_buffer_t *text, const void *arg)
{
}

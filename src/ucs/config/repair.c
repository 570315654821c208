#include <ucs/config/repair.h>
#include <ucs/config/sources.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool is_valid(const ucs_setting_kind_t *kind, const char *text)
{
    _Alignas(size_t) char field[UCS_SETTING_MAX];

    return kind->parse(kind, text, field);
}

static void append(char out[UCS_SETTING_MAX], const char *separator, const char *item)
{
    size_t used = strlen(out);

    snprintf(out + used, UCS_SETTING_MAX - used, "%s%s", separator, item);
}

void ucs_repair_number(const ucs_setting_kind_t *kind, const char *text, char out[UCS_SETTING_MAX])
{
    char *end;
    long long number = strtoll(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    bool is_unbounded = number < 0 || strcasecmp(text, "inf") == 0;

    if (end == text && !is_unbounded)
        return;
    if (kind->most == 0 && (is_unbounded || number >= 1LL << 62))
        append(out, "", "inf");
    else if (is_unbounded && kind->automatic != 0)
        append(out, "", "auto");
    else if (kind->most != 0 && (is_unbounded || (size_t)number > kind->most))
        snprintf(out, UCS_SETTING_MAX, "%zu", kind->most);
    else
        snprintf(out, UCS_SETTING_MAX, "%lld", number);
}

void ucs_repair_quantity(const ucs_setting_kind_t *kind, const char *text,
                         char out[UCS_SETTING_MAX])
{
    size_t digits = strspn(text, "+0123456789");
    char smaller[UCS_SETTING_MAX];

    /* If the same unit is valid after zero, only the number was at fault. 00 cannot start 0x1. */
    snprintf(smaller, sizeof(smaller), "00%s", text + digits);
    if (digits > 0 && isdigit((unsigned char)text[digits - 1]) && is_valid(kind, smaller))
        append(out, "", "inf");
}

void ucs_repair_size_by_distance(const ucs_setting_kind_t *kind, const char *text,
                                 char out[UCS_SETTING_MAX])
{
    static const char *const keys[] = {"intra:", "inter:", ""};
    const ucs_setting_kind_t one_size = {ucs_parse_size, .automatic = kind->automatic};
    char sizes[3][UCS_SETTING_MAX] = {"", "", ""};
    char item[UCS_SETTING_MAX];

    /* Spaces would split 8 furlongs into two items. */
    if (strpbrk(text, " \t") != NULL)
        return;
    while (ucs_list_next(&text, item)) {
        size_t key = 0;

        while (key < 2 && strncasecmp(item, keys[key], strlen(keys[key])) != 0)
            key++;

        const char *size = item + strlen(keys[key]);
        sizes[key][0] = '\0';
        if (is_valid(&one_size, size))
            append(sizes[key], "", size);
        else
            ucs_repair_quantity(&one_size, size, sizes[key]);
        if (sizes[key][0] == '\0')
            return;
    }
    for (size_t key = 0; key < 3; key++) {
        if (sizes[key][0] != '\0') {
            append(out, out[0] != '\0' ? "," : "", keys[key]);
            append(out, "", sizes[key]);
        }
    }
}

void ucs_repair_port_range(const ucs_setting_kind_t *kind, const char *text,
                           char out[UCS_SETTING_MAX])
{
    char *end;
    unsigned long first = strtoul(text, &end, 10), last = first;

    if (end == text || text[0] == '-' || (*end == '-' && !isdigit((unsigned char)end[1])))
        return;
    if (*end == '-')
        last = strtoul(end + 1, NULL, 10);
    snprintf(out, UCS_SETTING_MAX, "%zu-%zu", ucs_size_min(first, UINT16_MAX),
             ucs_size_min(last, UINT16_MAX));
}

void ucs_repair_log_level(const ucs_setting_kind_t *kind, const char *text,
                          char out[UCS_SETTING_MAX])
{
    for (const char *const *level = ucs_log_levels; *level != NULL; level++) {
        size_t length = ucs_size_min(strlen(text), strlen(*level));

        if (length >= 3 && strncasecmp(text, *level, length) == 0)
            append(out, "", *level);
    }
}

void ucs_repair_list(const ucs_setting_kind_t *kind, const char *text, char out[UCS_SETTING_MAX])
{
    char item[UCS_SETTING_MAX];
    bool negated = text[0] == '^';
    const char *separator = negated ? "^" : "";

    while (ucs_list_next(&text, item)) {
        /* In ^a,^b both are meant to be excluded. In a,^b only a is allowed anyway. */
        const char *name = item + (negated ? strspn(item, "^") : 0);

        if (name[0] != '^' && name[0] != '\0' && is_valid(kind, name)) {
            append(out, separator, name);
            separator = ",";
        }
    }
}

void ucs_repair_names(const ucs_setting_kind_t *kind, const char *text, char out[UCS_SETTING_MAX])
{
    char copy[UCS_SETTING_MAX];

    snprintf(copy, sizeof(copy), "%s", text);
    for (char *at = copy; (at = strpbrk(at, ";\"'")) != NULL;)
        *at = ',';
    ucs_repair_list(kind, copy, out);
}

void ucs_repair_transports(const ucs_setting_kind_t *kind, const char *text,
                           char out[UCS_SETTING_MAX])
{
    ucs_repair_list(kind, text, out);
    if (text[0] == '^' && text[1] != '\0' && !is_valid(kind, out))
        snprintf(out, UCS_SETTING_MAX, "all");
}

bool ucs_repair_by_default(const char *name, const char *text)
{
    /* UCX starts whatever these hold. */
    if (ucs_list_has("LOG_LEVEL NT_BUFFER_TRANSFER_MIN PROTO_INFO STATS_DEST TCP_AF_PRIO "
                     "WARN_UNUSED_ENV_VARS",
                     name))
        return true;
    /* As from UCX_IB_SL=$UNSET, which UCX reads only on a host that has an adapter. */
    return text[0] == '\0' && (strncmp(name, "IB_", 3) == 0 || strncmp(name, "RC_", 3) == 0);
}

/* How each kind of value is spelled. Letter case never matters, except in names and paths. */
#include <ucs/config/sources.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/module.h>
#include <ucs/sys/system.h>

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *spellings; /* separated by spaces */
    uint64_t value;
} word_t;

/* Tables of words end with NULL spellings. */
static bool look_up(const word_t *words, const char *text, uint64_t *value)
{
    for (; words->spellings != NULL; words++) {
        if (ucs_list_has(words->spellings, text)) {
            *value = words->value;
            return true;
        }
    }
    return false;
}

bool ucs_list_next(const char **list, char item[UCS_SETTING_MAX])
{
    *list += strspn(*list, ", \t");
    size_t length = strcspn(*list, ", \t");

    *(char *)mempcpy(item, *list, ucs_size_min(length, UCS_SETTING_MAX - 1)) = '\0';
    *list += length;
    return length > 0;
}

bool ucs_list_has(const char *list, const char *word)
{
    char item[UCS_SETTING_MAX];

    while (ucs_list_next(&list, item)) {
        if (strcasecmp(item, word) == 0)
            return true;
    }
    return false;
}

/* A number and a unit, by default the first. A negative one is infinite, as -1 is in UCX. */
static bool parse_quantity(const char *text, const word_t *units, uint64_t *result)
{
    /* The application's locale may have another decimal point. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end;
    double number = strtod_l(text, &end, plain);
    const char *unit_name = end + strspn(end, " ");
    uint64_t unit = units[0].value;

    freelocale(plain);
    if (end == text || isnan(number) || (*unit_name != '\0' && !look_up(units, unit_name, &unit)))
        return false;
    if (number < 0 || isinf(number))
        *result = UCS_SIZE_INF;
    else if (number * (double)unit < 0x1p62)
        *result = (uint64_t)(number * (double)unit);
    else
        return false;
    return true;
}

bool ucs_size_parse(const char *text, size_t *size)
{
    static const word_t units[] = {
        {"b", 1},
        {"k kb kib", UCS_BIT(10)},
        {"m mb mib", UCS_BIT(20)},
        {"g gb gib", UCS_BIT(30)},
        {"t tb tib", UCS_BIT(40)},
        {NULL, 0},
    };

    /* Only times may have an exponent, or be hexadecimal. */
    return strpbrk(text, "eExX") == NULL && parse_quantity(text, units, size);
}

static bool is_auto(const char *text)
{
    return strcasecmp(text, "auto") == 0;
}

bool ucs_parse_size(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    size_t size = kind->automatic;

    if (!(is_auto(text) && kind->automatic != 0) &&
        (!ucs_size_parse(text, &size) || size < kind->least ||
         (kind->most != 0 && size > kind->most)))
        return false;
    *(size_t *)field = size;
    return true;
}

/* Fills two sizes: within a host, and between hosts. One without a key stands for both. */
bool ucs_parse_size_by_distance(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const char *const keys[] = {"intra:", "inter:", ""};
    size_t sizes[] = {0, 0, UCS_SIZE_AUTO};
    bool is_given[] = {false, false, false};
    char copy[UCS_SETTING_MAX];
    char *rest = copy;

    snprintf(copy, sizeof(copy), "%s", text);
    for (char *item; (item = strsep(&rest, ",")) != NULL;) {
        size_t key = 0;

        item = ucs_unquote(item);
        while (key < 2 && strncasecmp(item, keys[key], strlen(keys[key])) != 0)
            key++;
        /* A second bare number is rather a separator of thousands. */
        if (is_given[key] ||
            !ucs_parse_size(kind, ucs_unquote(item + strlen(keys[key])), &sizes[key]))
            return false;
        is_given[key] = true;
    }
    for (size_t key = 0; key < 2; key++)
        sizes[key] = is_given[key] ? sizes[key] : sizes[2];
    memcpy(field, sizes, 2 * sizeof(size_t));
    return true;
}

bool ucs_parse_time(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const word_t units[] = {{"s", UCS_NS_PER_S},        {"ns nsec", 1},
                                   {"us usec", UCS_NS_PER_US}, {"ms msec", UCS_NS_PER_MS},
                                   {"m", 60 * UCS_NS_PER_S},   {NULL, 0}};

    return parse_quantity(text, units, field);
}

bool ucs_parse_text(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    snprintf(field, UCS_SETTING_MAX, "%s", text);
    return true;
}

bool ucs_parse_log_file(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    return ucs_parse_text(kind, strncmp(text, "file:", 5) == 0 ? text + 5 : text, field);
}

bool ucs_parse_names(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    return strpbrk(text + (text[0] == '^'), "^;=\"'") == NULL && ucs_parse_text(kind, text, field);
}

/* An item may hold one range of numbers, as in mlx5_[0-3]:1. */
static bool item_names(const char *item, const char *name)
{
    size_t start = strcspn(item, "[");
    char *after_range, *after_number;

    if (item[start] == '\0' || strncmp(item, name, start) != 0 ||
        !isdigit((unsigned char)name[start]))
        return strcmp(item, name) == 0;

    unsigned long number = strtoul(name + start, &after_number, 10);
    unsigned long first = strtoul(item + start + 1, &after_range, 10);
    unsigned long last = *after_range == '-' ? strtoul(after_range + 1, &after_range, 10) : first;
    return *after_range == ']' && first <= number && number <= last &&
           strcmp(after_range + 1, after_number) == 0;
}

bool ucs_list_setting_allows(const char *list, const char *name)
{
    char item[UCS_SETTING_MAX];
    bool negated = list[0] == '^';

    for (list += negated; ucs_list_next(&list, item);) {
        if (item_names(item, name) || strcasecmp(item, "all") == 0)
            return !negated;
    }
    return negated;
}

bool ucs_parse_bool(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const word_t words[] = {{"y yes on true 1", 1}, {"n no off false 0", 0}, {NULL, 0}};
    uint64_t value;

    if (!look_up(words, text, &value))
        return false;
    *(bool *)field = value != 0;
    return true;
}

/* UCX also takes auto, used, or a pattern of operations. Our short table is printed whole. */
bool ucs_parse_proto_info(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    if (strcasecmp(text, "used") == 0 || strchr(text, '*') != NULL)
        text = "y";
    return ucs_parse_bool(kind, is_auto(text) ? "n" : text, field);
}

_Thread_local const char *ucs_parsed_module_dir = "";

static bool is_transport_module(const char *name)
{
    char module[sizeof(UCS_TRANSPORT_MODULE_PREFIX) + UCS_SETTING_MAX];

    snprintf(module, sizeof(module), UCS_TRANSPORT_MODULE_PREFIX "%s", name);
    return ucs_module_is_installed(module, ucs_parsed_module_dir);
}

bool ucs_parse_transports(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const word_t names[] = {
        {"all", UINT32_MAX},
        {"self", UCS_TL_SELF},
        {"sm shm", UCS_TL_SHM | UCS_TL_CMA},
        {"mm", UCS_TL_SHM},
        {"posix", UCS_TL_POSIX},
        {"sysv", UCS_TL_SYSV},
        {"cma", UCS_TL_CMA},
        {"tcp", UCS_TL_TCP},
        {"ib", UCS_TL_VERBS},
        {"rc rc_v rc_verbs rc_x rc_mlx5", UCS_TL_RC},
        {"ud ud_v ud_verbs ud_x ud_mlx5", UCS_TL_UD},
        {"cuda", UCS_TL_CUDA_COPY | UCS_TL_CUDA_IPC},
        {"cuda_copy", UCS_TL_CUDA_COPY},
        {"cuda_ipc", UCS_TL_CUDA_IPC},
        {"rocm", UCS_TL_ROCM_COPY | UCS_TL_ROCM_IPC},
        {"rocm_copy", UCS_TL_ROCM_COPY},
        {"rocm_ipc", UCS_TL_ROCM_IPC},
        {"ze", UCS_TL_ZE_COPY | UCS_TL_ZE_IPC},
        {"ze_copy", UCS_TL_ZE_COPY},
        {"ze_ipc", UCS_TL_ZE_IPC},
        {NULL, 0},
    };
    /* UCX's other transports, with what stands in so that a job which asks for one can connect. */
    static const word_t lacking[] = {
        {"xpmem knem", UCS_TL_SHM},
        {"dc dc_x dc_verbs dc_mlx5", UCS_TL_VERBS},
        {"srd ugni ugni_rdma ugni_smsg ugni_udt gga gga_mlx5", 0},
        {"rc_gda gdr_copy rocm_gdr gaudi gaudi_gdr", 0},
        {"rdmacm sockcm cm", 0},
        {NULL, 0},
    };
    char item[UCS_SETTING_MAX];
    bool negated = text[0] == '^';
    bool any = false;
    uint64_t listed = 0;

    for (text += negated; ucs_list_next(&text, item); any = true) {
        /* UCX's backslash means "exactly this transport", and :aux "only to connect". */
        const char *name = item + (item[0] == '\\');
        char *suffix = strchr(item, ':');
        bool only_connects = suffix != NULL && strcasecmp(suffix, ":aux") == 0;
        uint64_t transports;

        if (only_connects)
            *suffix = '\0';
        if (!look_up(names, name, &transports)) {
            /* A module has no bit: it is looked for in the text, as it was written. */
            if (is_transport_module(name))
                continue;
            if (!look_up(lacking, name, &transports))
                return false;
            if (negated)
                continue;
            ucs_log(UCS_LOG_LEVEL_INFO, "UCX_TLS: Laneway has no transport %s; %s", name,
                    transports == 0 || only_connects ? "ignored"
                    : transports == UCS_TL_VERBS     ? "rc and ud stand in"
                                                     : "shm stands in");
        }
        if (!only_connects)
            listed |= transports;
    }
    if (!any || (negated && listed == UINT32_MAX))
        return false;
    /* Cross-memory attach carries only the bodies of messages that shared memory announces. */
    if (!negated && (listed & UCS_TL_CMA))
        listed |= UCS_TL_SHM;
    *(unsigned *)field = (unsigned)(negated ? ~listed : listed);
    return true;
}

bool ucs_parse_families(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const word_t names[] = {{"inet", AF_INET}, {"inet6", AF_INET6}, {NULL, 0}};
    char item[UCS_SETTING_MAX];
    int families[2] = {0, 0};
    size_t count = 0;

    while (ucs_list_next(&text, item)) {
        uint64_t family;
        if (!look_up(names, item, &family))
            return false;
        if (count == 0 || (count == 1 && families[0] != (int)family))
            families[count++] = (int)family;
    }
    if (count > 0)
        memcpy(field, families, sizeof(families));
    return count > 0;
}

bool ucs_parse_destination(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    ucs_destination_t destination = {.json = false};
    bool is_file = strncasecmp(text, "file:", 5) == 0;

    ucs_parse_text(kind, is_file ? text + 5 : text, destination.path);
    char *format = strrchr(destination.path, ':');
    if (format != NULL && strcasecmp(format, ":json") == 0) {
        destination.json = true;
        *format = '\0';
    }
    for (char *at = destination.path; !is_file && *at != '\0'; at++)
        *at = (char)tolower((unsigned char)*at);

    bool is_stream =
        strcmp(destination.path, "stdout") == 0 || strcmp(destination.path, "stderr") == 0;
    if (text[0] != '\0' && (is_file ? destination.path[0] == '\0' : !is_stream))
        return false;
    *(ucs_destination_t *)field = destination;
    return true;
}

bool ucs_parse_bool_or_try(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    return ucs_parse_bool(kind, ucs_list_has("try maybe auto", text) ? "y" : text, field);
}

bool ucs_parse_bool_or_auto(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    bool value;

    if (!ucs_parse_bool_or_try(kind, text, &value))
        return false;
    *(unsigned *)field = is_auto(text) ? UCS_NUMBER_AUTO : value;
    return true;
}

bool ucs_parse_number(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    char *end;
    unsigned long number = strtoul(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);

    if (is_auto(text) && kind->automatic != 0)
        number = kind->automatic;
    else if (!isdigit((unsigned char)text[0]) || *end != '\0' || number > kind->most)
        return false;
    *(unsigned *)field = (unsigned)number;
    return true;
}

bool ucs_parse_mtu(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    static const word_t words[] = {{"default", 0}, {"256", 256},   {"512", 512}, {"1024", 1024},
                                   {"2048", 2048}, {"4096", 4096}, {NULL, 0}};
    uint64_t value;

    if (!look_up(words, text, &value))
        return false;
    *(unsigned *)field = (unsigned)value;
    return true;
}

const char *const ucs_scheme_names[] = {"pipeline", "read", "split", "streaming", "auto", NULL};

bool ucs_parse_choice(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    for (unsigned choice = 0; kind->choices[choice] != NULL; choice++) {
        if (strcasecmp(text, kind->choices[choice]) == 0) {
            *(unsigned *)field = choice;
            return true;
        }
    }
    return false;
}

bool ucs_parse_count(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    bool is_whole = text[strspn(text, "+-0123456789")] == '\0';

    return (is_whole || ucs_list_has("inf auto", text)) && ucs_parse_size(kind, text, field);
}

bool ucs_parse_port_range(const ucs_setting_kind_t *kind, const char *text, void *field)
{
    char copy[UCS_SETTING_MAX];
    char *last = copy;
    unsigned ports[2];

    ucs_parse_text(kind, text, copy);
    char *first = ucs_unquote(strsep(&last, "-"));
    if (!ucs_parse_number(kind, first, &ports[0]) ||
        !ucs_parse_number(kind, last != NULL ? ucs_unquote(last) : first, &ports[1]) ||
        ports[0] > ports[1])
        return false;
    memcpy(field, ports, sizeof(ports));
    return true;
}

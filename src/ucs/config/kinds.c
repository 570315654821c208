/* How each kind of value is spelled. Letter case never matters, except in names and paths. */
#include <ucs/config/repair.h>
#include <ucs/config/sources.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/module.h>

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SERVICE_LEVEL 15
#define MAX_RETRY_COUNT 7

typedef struct {
    const char *word;
    uint64_t value;
} word_t;

/* Tables of words end with a NULL word. */
static bool look_up(const word_t *words, const char *text, uint64_t *value)
{
    for (; words->word != NULL; words++) {
        if (strcasecmp(words->word, text) == 0) {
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

/* A number and a unit. A negative one is infinite, as -1 is in UCX. */
static bool parse_quantity(const char *text, const word_t *units, uint64_t *result)
{
    /* The application's locale may have another decimal point. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end;
    double number = strtod_l(text, &end, plain);
    uint64_t unit;

    freelocale(plain);
    if (end == text || isnan(number) || !look_up(units, end + strspn(end, " "), &unit))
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
        {"", 1},
        {"b", 1},
        {"k", UCS_BIT(10)},
        {"kb", UCS_BIT(10)},
        {"kib", UCS_BIT(10)},
        {"m", UCS_BIT(20)},
        {"mb", UCS_BIT(20)},
        {"mib", UCS_BIT(20)},
        {"g", UCS_BIT(30)},
        {"gb", UCS_BIT(30)},
        {"gib", UCS_BIT(30)},
        {"t", UCS_BIT(40)},
        {"tb", UCS_BIT(40)},
        {"tib", UCS_BIT(40)},
        {NULL, 0},
    };

    /* Only times may have an exponent, or be hexadecimal. */
    return strpbrk(text, "eExX") == NULL && parse_quantity(text, units, size);
}

static bool parse_size(const char *text, void *field)
{
    return ucs_size_parse(text, field);
}

static bool parse_size_or_auto(const char *text, void *field)
{
    if (strcasecmp(text, "auto") != 0)
        return ucs_size_parse(text, field);
    *(size_t *)field = UCS_SIZE_AUTO;
    return true;
}

/* Fills two sizes: within a host, and between hosts. One without a key stands for both. */
static bool parse_size_by_distance(const char *text, void *field)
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
            !parse_size_or_auto(ucs_unquote(item + strlen(keys[key])), &sizes[key]))
            return false;
        is_given[key] = true;
    }
    for (size_t key = 0; key < 2; key++)
        sizes[key] = is_given[key] ? sizes[key] : sizes[2];
    memcpy(field, sizes, 2 * sizeof(size_t));
    return true;
}

static bool parse_time(const char *text, void *field)
{
    static const word_t units[] = {
        {"ns", 1},         {"nsec", 1},       {"us", 1000},     {"usec", 1000},     {"ms", 1000000},
        {"msec", 1000000}, {"s", 1000000000}, {"", 1000000000}, {"m", 60000000000}, {NULL, 0}};

    return parse_quantity(text, units, field);
}

static bool parse_text(const char *text, void *field)
{
    snprintf(field, UCS_SETTING_MAX, "%s", text);
    return true;
}

static bool parse_log_file(const char *text, void *field)
{
    return parse_text(strncmp(text, "file:", 5) == 0 ? text + 5 : text, field);
}

static bool parse_names(const char *text, void *field)
{
    return strpbrk(text + (text[0] == '^'), "^;=\"'") == NULL && parse_text(text, field);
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

static bool parse_bool(const char *text, void *field)
{
    static const word_t words[] = {{"y", 1}, {"yes", 1},   {"on", 1}, {"true", 1},
                                   {"1", 1}, {"n", 0},     {"no", 0}, {"off", 0},
                                   {"0", 0}, {"false", 0}, {NULL, 0}};
    uint64_t value;

    if (!look_up(words, text, &value))
        return false;
    *(bool *)field = value != 0;
    return true;
}

/* UCX also takes auto, used, or a pattern of operations. Our table is short, and is printed whole.
 */
static bool parse_proto_info(const char *text, void *field)
{
    if (strcasecmp(text, "used") == 0 || strchr(text, '*') != NULL)
        text = "y";
    return parse_bool(strcasecmp(text, "auto") == 0 ? "n" : text, field);
}

static bool parse_log_level(const char *text, void *field)
{
    for (unsigned level = 0; ucs_log_levels[level] != NULL; level++) {
        if (strcasecmp(text, ucs_log_levels[level]) == 0) {
            *(unsigned *)field = level;
            return true;
        }
    }
    return false;
}

_Thread_local const char *ucs_parsed_module_dir = "";

static bool is_transport_module(const char *name)
{
    char module[sizeof(UCS_TRANSPORT_MODULE_PREFIX) + UCS_SETTING_MAX];

    snprintf(module, sizeof(module), UCS_TRANSPORT_MODULE_PREFIX "%s", name);
    return ucs_module_is_installed(module, ucs_parsed_module_dir);
}

static bool parse_transports(const char *text, void *field)
{
    static const word_t names[] = {
        {"all", UINT32_MAX},
        {"self", UCS_TL_SELF},
        {"sm", UCS_TL_SHM | UCS_TL_CMA},
        {"shm", UCS_TL_SHM | UCS_TL_CMA},
        {"mm", UCS_TL_SHM},
        {"posix", UCS_TL_POSIX},
        {"sysv", UCS_TL_SYSV},
        {"cma", UCS_TL_CMA},
        {"tcp", UCS_TL_TCP},
        {"ib", UCS_TL_VERBS},
        {"rc", UCS_TL_RC},
        {"rc_v", UCS_TL_RC},
        {"rc_verbs", UCS_TL_RC},
        {"rc_x", UCS_TL_RC},
        {"rc_mlx5", UCS_TL_RC},
        {"ud", UCS_TL_UD},
        {"ud_v", UCS_TL_UD},
        {"ud_verbs", UCS_TL_UD},
        {"ud_x", UCS_TL_UD},
        {"ud_mlx5", UCS_TL_UD},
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
        {"xpmem", UCS_TL_SHM},
        {"knem", UCS_TL_SHM},
        {"dc", UCS_TL_VERBS},
        {"dc_x", UCS_TL_VERBS},
        {"dc_verbs", UCS_TL_VERBS},
        {"dc_mlx5", UCS_TL_VERBS},
        {"srd", 0},
        {"ugni", 0},
        {"ugni_rdma", 0},
        {"ugni_smsg", 0},
        {"ugni_udt", 0},
        {"gga", 0},
        {"gga_mlx5", 0},
        {"rc_gda", 0},
        {"gdr_copy", 0},
        {"rocm_gdr", 0},
        {"gaudi", 0},
        {"gaudi_gdr", 0},
        {"rdmacm", 0},
        {"sockcm", 0},
        {"cm", 0},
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

static bool parse_families(const char *text, void *field)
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

static bool parse_destination(const char *text, void *field)
{
    ucs_destination_t destination = {.json = false};
    bool is_file = strncasecmp(text, "file:", 5) == 0;

    parse_text(is_file ? text + 5 : text, destination.path);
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

static bool parse_bool_or_try(const char *text, void *field)
{
    bool is_try = strcasecmp(text, "try") == 0 || strcasecmp(text, "maybe") == 0 ||
                  strcasecmp(text, "auto") == 0;

    return parse_bool(is_try ? "y" : text, field);
}

static bool parse_bool_or_auto(const char *text, void *field)
{
    bool value;

    if (!parse_bool_or_try(text, &value))
        return false;
    *(unsigned *)field = strcasecmp(text, "auto") == 0 ? UCS_NUMBER_AUTO : value;
    return true;
}

/* Decimal, or hexadecimal after 0x. */
static bool parse_number(const char *text, unsigned highest, void *field)
{
    char *end;
    unsigned long number = strtoul(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);

    if (!isdigit((unsigned char)text[0]) || *end != '\0' || number > highest)
        return false;
    *(unsigned *)field = (unsigned)number;
    return true;
}

static bool parse_number_or_auto(const char *text, unsigned highest, void *field)
{
    if (strcasecmp(text, "auto") != 0)
        return parse_number(text, highest, field);
    *(unsigned *)field = UCS_NUMBER_AUTO;
    return true;
}

static bool parse_byte_or_auto(const char *text, void *field)
{
    return parse_number_or_auto(text, UINT8_MAX, field);
}

static bool parse_service_level(const char *text, void *field)
{
    return parse_number_or_auto(text, MAX_SERVICE_LEVEL, field);
}

static bool parse_pkey(const char *text, void *field)
{
    return parse_number_or_auto(text, UINT16_MAX, field);
}

static bool parse_retry_count(const char *text, void *field)
{
    return parse_number(text, MAX_RETRY_COUNT, field);
}

static bool parse_mtu(const char *text, void *field)
{
    static const word_t words[] = {{"default", 0}, {"256", 256},   {"512", 512}, {"1024", 1024},
                                   {"2048", 2048}, {"4096", 4096}, {NULL, 0}};
    uint64_t value;

    if (!look_up(words, text, &value))
        return false;
    *(unsigned *)field = (unsigned)value;
    return true;
}

const char *const ucs_scheme_names[] = {"pipeline", "read", "split", "streaming", "auto"};

static bool parse_scheme(const char *text, void *field)
{
    for (ucs_scheme_t scheme = 0; scheme <= UCS_SCHEME_AUTO; scheme++) {
        if (strcasecmp(text, ucs_scheme_names[scheme]) == 0) {
            *(ucs_scheme_t *)field = scheme;
            return true;
        }
    }
    return false;
}

static bool parse_count(const char *text, void *field)
{
    bool is_whole = text[strspn(text, "+-0123456789")] == '\0';

    return (is_whole || strcasecmp(text, "inf") == 0) && parse_size(text, field);
}

static bool parse_count_or_auto(const char *text, void *field)
{
    if (strcasecmp(text, "auto") != 0)
        return parse_count(text, field);
    *(size_t *)field = UCS_SIZE_AUTO;
    return true;
}

/* To UCX, auto sets no limit on a cache. */
static bool parse_cache_count(const char *text, void *field)
{
    return parse_count(strcasecmp(text, "auto") == 0 ? "inf" : text, field);
}

static bool parse_cache_size(const char *text, void *field)
{
    return parse_size(strcasecmp(text, "auto") == 0 ? "inf" : text, field);
}

static bool parse_size_between(const char *text, size_t least, size_t most, void *field)
{
    size_t size;

    if (!parse_size(text, &size) || size < least || size > most)
        return false;
    *(size_t *)field = size;
    return true;
}

static bool parse_window(const char *text, void *field)
{
    return parse_size_between(text, 4 * UCS_MIB, UCS_MAX_FAILOVER_WINDOW, field);
}

static bool parse_gpu_fragment_size(const char *text, void *field)
{
    return parse_size_between(text, 16 * UCS_KIB, 64 * UCS_MIB, field);
}

static bool parse_fragment_size(const char *text, void *field)
{
    return strcasecmp(text, "auto") == 0
               ? parse_size_or_auto(text, field)
               : parse_size_between(text, 4 * UCS_KIB, 32 * UCS_KIB, field);
}

static bool parse_port_range(const char *text, void *field)
{
    char copy[UCS_SETTING_MAX];
    char *last = copy;
    unsigned ports[2];

    parse_text(text, copy);
    char *first = ucs_unquote(strsep(&last, "-"));
    if (!parse_number(first, UINT16_MAX, &ports[0]) ||
        !parse_number(last != NULL ? ucs_unquote(last) : first, UINT16_MAX, &ports[1]) ||
        ports[0] > ports[1])
        return false;
    memcpy(field, ports, sizeof(ports));
    return true;
}

const ucs_setting_kind_t ucs_kind_count = {
    .parse = parse_count, .allowed = "a whole number, or inf", .repair = ucs_repair_number};
const ucs_setting_kind_t ucs_kind_count_or_auto = {.parse = parse_count_or_auto,
                                                   .allowed = "a whole number, inf, or auto",
                                                   .repair = ucs_repair_number};
const ucs_setting_kind_t ucs_kind_window = {.parse = parse_window, .allowed = "4m to 256m"};
const ucs_setting_kind_t ucs_kind_domains = {
    .parse = parse_names,
    .allowed =
        "auto, all, none, or a comma-separated list of names, with ^ in front to exclude them"};
const ucs_setting_kind_t ucs_kind_gpu_fragment_size = {.parse = parse_gpu_fragment_size,
                                                       .allowed = "16k to 64m"};
const ucs_setting_kind_t ucs_kind_fragment_size = {.parse = parse_fragment_size,
                                                   .allowed = "4k to 32k, or auto"};
const ucs_setting_kind_t ucs_kind_port_range = {.parse = parse_port_range,
                                                .allowed =
                                                    "a port, a range such as 40000-40999, or 0",
                                                .repair = ucs_repair_port_range};
const ucs_setting_kind_t ucs_kind_bool_or_try = {.parse = parse_bool_or_try,
                                                 .allowed = "y, n, or try, which is y"};
const ucs_setting_kind_t ucs_kind_bool_or_auto = {.parse = parse_bool_or_auto,
                                                  .allowed = "y, n, auto, or try, which is y"};
const ucs_setting_kind_t ucs_kind_byte_or_auto = {.parse = parse_byte_or_auto,
                                                  .allowed = "0 to 255, or auto",
                                                  .repair = ucs_repair_number,
                                                  .highest = UINT8_MAX};
const ucs_setting_kind_t ucs_kind_service_level = {.parse = parse_service_level,
                                                   .allowed = "0 to 15, or auto",
                                                   .repair = ucs_repair_number,
                                                   .highest = MAX_SERVICE_LEVEL};
const ucs_setting_kind_t ucs_kind_pkey = {.parse = parse_pkey,
                                          .allowed = "a partition key such as 0x8001, or auto",
                                          .repair = ucs_repair_number,
                                          .highest = UINT16_MAX};
const ucs_setting_kind_t ucs_kind_retry_count = {.parse = parse_retry_count,
                                                 .allowed = "0 to 7",
                                                 .repair = ucs_repair_number,
                                                 .highest = MAX_RETRY_COUNT};
const ucs_setting_kind_t ucs_kind_mtu = {.parse = parse_mtu,
                                         .allowed = "default, 256, 512, 1024, 2048 or 4096"};
const ucs_setting_kind_t ucs_kind_scheme = {.parse = parse_scheme,
                                            .allowed = "auto, pipeline, read, split or streaming"};
const ucs_setting_kind_t ucs_kind_text = {.parse = parse_text, .allowed = "any text"};
const ucs_setting_kind_t ucs_kind_secret = {.parse = parse_text,
                                            .allowed = "32 or more ASCII characters, or nothing"};
const ucs_setting_kind_t ucs_kind_names = {
    .parse = parse_names,
    .allowed = "all, or a comma-separated list of names, with ^ in front to exclude them",
    .repair = ucs_repair_names};
const ucs_setting_kind_t ucs_kind_bool = {.parse = parse_bool, .allowed = "y or n"};
const ucs_setting_kind_t ucs_kind_size = {.parse = parse_size,
                                          .allowed = "a size such as 4096, 8k or 1m, or inf",
                                          .repair = ucs_repair_quantity};
const ucs_setting_kind_t ucs_kind_size_or_auto = {.parse = parse_size_or_auto,
                                                  .allowed =
                                                      "a size such as 4096, 8k or 1m, inf, or auto",
                                                  .repair = ucs_repair_quantity};
const ucs_setting_kind_t ucs_kind_size_by_distance = {
    .parse = parse_size_by_distance,
    .allowed = "a size such as 4096, 8k or 1m, inf, or auto; or intra:SIZE,inter:SIZE "
               "for shared memory and for networks",
    .repair = ucs_repair_size_by_distance};
const ucs_setting_kind_t ucs_kind_proto_info = {.parse = parse_proto_info, .allowed = "y or n"};
const ucs_setting_kind_t ucs_kind_time = {.parse = parse_time,
                                          .allowed = "a time such as 500ms, 20s or 2m, or inf",
                                          .repair = ucs_repair_quantity};
const ucs_setting_kind_t ucs_kind_log_level = {
    .parse = parse_log_level,
    .allowed = "fatal, error, warn, diag, info, debug, trace, req, data, async, func or poll",
    .repair = ucs_repair_log_level};
const ucs_setting_kind_t ucs_kind_transports = {
    .parse = parse_transports,
    .allowed = "all, or a comma-separated list, with ^ in front to exclude it, of self, sm, shm, "
               "mm, posix, "
               "sysv, cma, tcp, ib, rc, rc_verbs, rc_x, ud, ud_verbs, ud_x, cuda, cuda_copy, "
               "cuda_ipc, rocm, "
               "rocm_copy, rocm_ipc, "
               "ze, ze_copy and ze_ipc",
    .repair = ucs_repair_transports};
const ucs_setting_kind_t ucs_kind_families = {.parse = parse_families,
                                              .allowed =
                                                  "inet, inet6, or both in order of preference",
                                              .repair = ucs_repair_list};
const ucs_setting_kind_t ucs_kind_destination = {
    .parse = parse_destination,
    .allowed = "stdout, stderr or file:PATH, each with :json after it for JSON; or nothing"};
const ucs_setting_kind_t ucs_kind_cache_count = {
    .parse = parse_cache_count, .allowed = "a whole number, or inf", .repair = ucs_repair_number};
const ucs_setting_kind_t ucs_kind_cache_size = {.parse = parse_cache_size,
                                                .allowed = "a size such as 4096, 8k or 1m, or inf",
                                                .repair = ucs_repair_quantity};
const ucs_setting_kind_t ucs_kind_log_file = {.parse = parse_log_file, .allowed = "any text"};

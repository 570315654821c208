/* Reads flags, from the command line and from lines of batch files. */
#include "options.h"

#include "fail.h"
#include "help.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    OPT_VERIFY = 256,
    OPT_SWEEP,
    OPT_SPAWN,
    OPT_JSON,
    OPT_PERCENTILES,
    OPT_END
};

static const char short_options[] = ":t:s:m:n:w:O:i:oBT:M:D:CUr:IeE:H:yz"
                                    "c:lb:R:p:6hNfvXq"
                                    "d:x:W:A:a:L:F:Y:K:g:G:";

static const struct option long_options[] = {{"verify", no_argument, NULL, OPT_VERIFY},
                                             {"sweep", required_argument, NULL, OPT_SWEEP},
                                             {"spawn", no_argument, NULL, OPT_SPAWN},
                                             {"json", no_argument, NULL, OPT_JSON},
                                             {"csv", no_argument, NULL, 'v'},
                                             {"percentiles", no_argument, NULL, OPT_PERCENTILES},
                                             {"help", no_argument, NULL, 'h'},
                                             {"daemon-local", required_argument, NULL, 'g'},
                                             {"daemon-remote", required_argument, NULL, 'G'},
                                             {NULL, 0, NULL, 0}};

/* A part of an argument, such as the 16 in 8,16,32. */
typedef struct {
    char text[64];
} field_t;

/* Takes the text up to the separator. Leaves *rest NULL after the last field. */
static field_t take_field(const char **rest, char separator)
{
    const char *end = strchrnul(*rest, separator);
    const char *start = *rest + strspn(*rest, " ");
    field_t field;

    *rest = *end != '\0' ? end + 1 : NULL;
    while (end > start && end[-1] == ' ') {
        end--;
    }
    if (end - start >= (long)sizeof(field.text)) {
        perf_fail("the value '%.20s...' is too long", start);
    }
    snprintf(field.text, sizeof(field.text), "%.*s", (int)(end - start), start);
    return field;
}

/* Takes 8k, 8K, 8kb and 8KiB alike where units are allowed, and 0x2000 everywhere. */
static uint64_t parse_number(const char *flag, const char *text, uint64_t min, uint64_t max,
                             bool units)
{
    static const char prefixes[] = "kmgt";
    const char *prefix;
    unsigned shift = 0;
    uint64_t value;
    char *end;

    errno = 0;
    value = strtoull(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (units && *end != '\0' && (prefix = strchr(prefixes, tolower((unsigned char)*end)))) {
        shift = 10 * (unsigned)(prefix - prefixes + 1);
        end += strcasecmp(end + 1, "ib") == 0 ? 2 : 1;
    }
    end += units && tolower((unsigned char)*end) == 'b';
    if (!isdigit((unsigned char)*text) || *end != '\0' || errno != 0 || value > max >> shift ||
        value << shift < min) {
        perf_fail("%s is '%s': give a whole number from %" PRIu64 " to %" PRIu64 "%s", flag, text,
                  min, max, units ? ", or a size such as 8k or 4mb" : "");
    }
    return value << shift;
}

static uint64_t parse_size(const char *flag, const char *text)
{
    return parse_number(flag, text, 0, PERF_MAX_SIZE, true);
}

/* Returns the place of the text among the names, which are separated by ", ". */
static unsigned parse_choice(const char *flag, const char *text, const char *names)
{
    const char *rest = names;

    for (unsigned index = 0; rest != NULL; index++) {
        if (strcasecmp(take_field(&rest, ',').text, text) == 0) {
            return index;
        }
    }
    perf_fail("%s is '%s': give one of %s", flag, text, names);
}

static void append_name(char *names, size_t size, const char *name)
{
    size_t length = strlen(names);

    snprintf(names + length, size - length, "%s%s", length != 0 ? ", " : "", name);
}

static uint64_t parse_test(const char *text)
{
    static const char *const uct_tests[] = {"am_lat", "put_lat", "add_lat", "get",
                                            "fadd",   "swap",    "cswap",   "am_bw",
                                            "put_bw", "get_bw",  "add_mr"};
    char names[256] = "";

    for (uint64_t i = 0; perf_test(i) != NULL; i++) {
        append_name(names, sizeof(names), perf_test(i)->name);
    }
    for (size_t i = 0; i < sizeof(uct_tests) / sizeof(uct_tests[0]); i++) {
        if (strcasecmp(text, uct_tests[i]) == 0) {
            perf_fail("%s tests UCX's UCT layer, which is not offered: give one of %s", text,
                      names);
        }
    }
    return parse_choice("-t", text, names);
}

static void parse_entries(const char *text, perf_params_t *params)
{
    params->entry_count = 0;
    while (text != NULL) {
        field_t entry = take_field(&text, ',');
        const char *repeat = entry.text;
        uint64_t size = parse_size("-s", take_field(&repeat, ':').text);
        uint64_t count = repeat != NULL
                             ? parse_number("the count in -s", repeat, 1, PERF_MAX_ENTRIES, false)
                             : 1;

        if (params->entry_count + count > PERF_MAX_ENTRIES) {
            perf_fail("-s has more than %d entries", PERF_MAX_ENTRIES);
        }
        while (count-- > 0) {
            params->entries[params->entry_count++] = size;
        }
    }
}

/* SEND[,RECV]: one value stands for both. */
static void parse_pair(const char *flag, const char *text, const char *names, uint64_t pair[2])
{
    pair[PERF_SEND] = parse_choice(flag, take_field(&text, ',').text, names);
    pair[PERF_RECV] =
        text != NULL ? parse_choice(flag, take_field(&text, '\0').text, names) : pair[PERF_SEND];
}

static void parse_memory_types(const char *text, perf_params_t *params)
{
    char names[256] = "";

    for (uint64_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        append_name(names, sizeof(names), ucs_memory_type_names[type]);
    }
    parse_pair("-m", text, names, params->memory_type);
}

static void set_flag(perf_params_t *params, uint64_t flag, bool on)
{
    params->flags = on ? params->flags | flag : params->flags & ~flag;
}

static void parse_layouts(const char *text, perf_params_t *params)
{
    uint64_t layouts[2];

    /* The last four are UCT's, and mean contig in a UCP test. */
    parse_pair("-D", text, "iov, contig, short, shortiov, bcopy, zcopy", layouts);
    set_flag(params, PERF_SEND_IOV, layouts[PERF_SEND] == 0);
    set_flag(params, PERF_RECV_IOV, layouts[PERF_RECV] == 0);
}

/* The options that only set a flag of the test. */
static const uint64_t plain_flags[OPT_END] = {
    ['o'] = PERF_ONE_SIDED,   ['B'] = PERF_MAP_NONBLOCK, ['C'] = PERF_WILDCARD,
    ['U'] = PERF_UNEXPECTED,  ['I'] = PERF_WAKEUP,       ['e'] = PERF_PEER_ERRORS,
    ['z'] = PERF_PASS_HANDLE, ['y'] = PERF_AM_COPY,      [OPT_VERIFY] = PERF_VERIFY};

/* Returns false for an option that is not about one test. */
static bool parse_test_option(int option, const char *text, perf_params_t *params)
{
    switch (option) {
    case 't':
        params->test = parse_test(text);
        break;
    case 's':
        parse_entries(text, params);
        break;
    case 'm':
        parse_memory_types(text, params);
        break;
    case 'n':
        params->iterations = parse_number("-n", text, 1, PERF_MAX_ITERATIONS, false);
        break;
    case 'w':
        params->warmup = parse_number("-w", text, 0, PERF_MAX_ITERATIONS, false);
        break;
    case 'O':
        params->window = parse_number("-O", text, 0, PERF_MAX_WINDOW, false);
        break;
    case 'i':
        params->stride = parse_size("-i", text);
        break;
    case 'T':
        params->threads = parse_number("-T", text, 1, PERF_MAX_THREADS, false);
        break;
    case 'M':
        params->thread_mode = parse_choice("-M", text, "single, serialized, multi");
        break;
    case 'D':
        parse_layouts(text, params);
        break;
    case 'r':
        set_flag(params, PERF_RECV_DATA, parse_choice("-r", text, "recv, recv_data") == 1);
        break;
    case 'E':
        set_flag(params, PERF_SLEEP, parse_choice("-E", text, "poll, sleep") == 1);
        break;
    case 'H':
        params->header_size = parse_number("-H", text, 0, PERF_MAX_HEADER, true);
        break;
    case 'd':
    case 'x':
    case 'W':
    case 'A':
        /* UCX accepts these of UCT's with a UCP test, so scripts have them. */
        break;
    case 'a':
    case 'L':
    case 'F':
    case 'Y':
        perf_fail("-%c is for calls from GPU kernels, which are not offered: use -m for GPU memory",
                  option);
    default:
        params->flags |= plain_flags[option];
        return plain_flags[option] != 0;
    }
    return true;
}

static void parse_cpus(const char *text, perf_options_t *options)
{
    options->cpu_count = 0;
    while (text != NULL) {
        if (options->cpu_count == CPU_SETSIZE) {
            perf_fail("-c lists more than %d CPUs", CPU_SETSIZE);
        }
        options->cpus[options->cpu_count++] =
            parse_number("-c", take_field(&text, ',').text, 0, CPU_SETSIZE - 1, false);
    }
}

static void parse_sweep(const char *text, perf_options_t *options)
{
    const char *rest = text;

    options->sweep_min = parse_size("--sweep", take_field(&rest, ':').text);
    if (rest == NULL) {
        perf_fail("--sweep is '%s': give MIN:MAX or MIN:MAX:FACTOR, as in 8:4m", text);
    }
    options->sweep_max = parse_number("the end of --sweep", take_field(&rest, ':').text,
                                      options->sweep_min, PERF_MAX_SIZE, true);
    options->sweep_factor =
        rest != NULL ? parse_number("the factor of --sweep", rest, 2, 1 << 20, false) : 2;
}

static double parse_percentile(const char *text)
{
    char *end;
    double rank = strtod(text, &end);

    if (end == text || *end != '\0' || !(rank >= 0 && rank <= 100)) {
        perf_fail("-R is '%s': give a number from 0 to 100", text);
    }
    return rank;
}

static void parse_program_option(int option, const char *text, perf_options_t *options)
{
    options->loopback |= option == 'l';
    options->ipv6 |= option == '6';
    options->separators |= option == 'N';
    options->final_only |= option == 'f';
    options->extra_info |= option == 'X';
    options->spawn |= option == OPT_SPAWN;
    options->percentiles |= option == OPT_PERCENTILES;
    switch (option) {
    case 'c':
        parse_cpus(text, options);
        break;
    case 'b':
        if (options->batch_count == PERF_MAX_BATCH_FILES) {
            perf_fail("-b is given more than %d times", PERF_MAX_BATCH_FILES);
        }
        options->batch_files[options->batch_count++] = text;
        break;
    case 'R':
        options->percentile = parse_percentile(text);
        break;
    case 'p':
        options->port = parse_number("-p", text, 1, UINT16_MAX, false);
        break;
    case 'v':
        options->format = PERF_CSV;
        break;
    case OPT_JSON:
        options->format = PERF_JSON;
        break;
    case OPT_SWEEP:
        parse_sweep(text, options);
        break;
    case 'q':
        perf_set_quiet();
        break;
    case 'h':
        perf_print_help();
        exit(0);
    case 'K':
        perf_fail("-K (set-up over MAD) is not offered: give the server's name or IP address");
    case 'g':
    case 'G':
        perf_fail("-%c (offload to a daemon) is not offered", option);
    default:
        break;
    }
}

static int next_option(int argc, char **argv)
{
    int option = getopt_long(argc, argv, short_options, long_options, NULL);

    if (option == ':') {
        perf_fail("%s needs a value: see --help", argv[optind - 1]);
    }
    if (option == '?' && optopt > 0 && optopt < OPT_VERIFY && isprint(optopt)) {
        perf_fail("there is no option -%c: see --help", optopt);
    }
    if (option == '?') {
        perf_fail("an option near '%s' is not known: see --help", argv[optind - 1]);
    }
    return option;
}

void perf_parse_command_line(int argc, char **argv, perf_options_t *options)
{
    int option;

    *options = (perf_options_t){.params = {.test = PERF_UNSET,
                                           .iterations = PERF_UNSET,
                                           .warmup = PERF_UNSET,
                                           .threads = 1},
                                .port = 13337,
                                .percentile = 50};
    while ((option = next_option(argc, argv)) != -1) {
        if (option == 'd' || option == 'x') {
            fprintf(stderr, "ucx_perftest: -%c is ignored: set UCX_TLS and UCX_NET_DEVICES\n",
                    option);
        }
        if (!parse_test_option(option, optarg, &options->params)) {
            parse_program_option(option, optarg, options);
        }
    }
    if (argc - optind > 1) {
        perf_fail("both '%s' and '%s' look like a server's address: give one", argv[optind],
                  argv[optind + 1]);
    }
    options->server = argv[optind];
    if ((options->server != NULL) + options->loopback + options->spawn > 1) {
        perf_fail("give only one of a server's address, -l and --spawn");
    }
}

void perf_parse_batch_line(const perf_batch_line_t *line, perf_params_t *params)
{
    int option;

    optind = 0;
    while ((option = next_option(line->word_count, line->words)) != -1) {
        if (parse_test_option(option, optarg, params)) {
            continue;
        }
        if (option < OPT_VERIFY) {
            perf_fail("-%c applies to the whole run: move it to the command line", option);
        }
        perf_fail("of the long options only --verify applies to one test: move the others to the "
                  "command line");
    }
    if (optind < line->word_count) {
        perf_fail("'%s' is not an option: a line is one name, quoted if it has spaces, and options",
                  line->words[optind]);
    }
}

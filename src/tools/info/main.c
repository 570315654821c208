/* The command line of ucx_info, and its reports of the version and the settings. */
#include "config.h"

#include "info.h"

#include "../json.h"

#include <ucp/api/ucp.h>
#include <ucs/config/table.h>

#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    OPT_DOCTOR = 256,
    OPT_JSON,
    OPT_PID,
    OPT_PREFIX
};

typedef struct {
    bool version, devices, settings, doctor, json;
    bool build, system, topology, copy_bandwidth;
    info_objects_t objects;
    pid_t pid;
    unsigned print_flags;
    const char *name_part;
    const char *transport;
    const char *prefix;
} options_t;

static const char help[] =
    "Usage: ucx_info OPTION...\n"
    "Shows what Laneway finds on this machine, and how it is set.\n"
    "\n"
    "Reports:\n"
    "  -v, --version    the version, and which library is loaded\n"
    "  -d               transports and devices, and why any is inactive\n"
    "  -c               the settings in force, in the form of a ucx.conf file\n"
    "  --doctor         check the machine, move data over each lane, and give remedies\n"
    "  --pid PID        what a live process of yours is waiting for\n"
    "  -b               the optional parts that were built\n"
    "  -s               the processor\n"
    "  -T               caches and NUMA distances\n"
    "  -M               the speed of copying memory\n"
    "  -p               a context and its transports\n"
    "  -w               a worker\n"
    "  -e               an endpoint, with the protocol for each size\n"
    "  -m SIZE[,TYPE]   an allocation, such as 1m or 1m,cuda\n"
    "\n"
    "Options:\n"
    "  -t NAME          with -d, only this transport\n"
    "  -f               the settings with their documentation; implies -c\n"
    "  -a               accepted as in UCX; Laneway has no hidden settings\n"
    "  -C               with -c, comment out the values that are defaults\n"
    "  -F TEXT          with -c, only the settings whose name has TEXT\n"
    "  -u LETTERS       features for -p, -w, -e and -m: t tags, r RMA, a atomics, s streams,\n"
    "                   m active messages, x export, d device, w wake-up, e error handling\n"
    "  -D DEVICES       for those too, in place of UCX_TLS: all, shm, net or self\n"
    "  -P PEER          with -e, where the peer is: self, intra (this host) or inter\n"
    "  -n COUNT         accepted as in UCX; no choice depends on the number of peers\n"
    "  -N COUNT         the same, for peers on one host\n"
    "  --prefix PREFIX  also read PREFIX_UCX_NAME, as a client does (Open MPI's is MPI)\n"
    "  --json           print one JSON object\n"
    "  -h, --help       print this text\n";

static _Noreturn void refuse(const char *why)
{
    errx(2, "%s; see --help", why);
}

static pid_t parse_pid(const char *text)
{
    char *end;
    long pid = strtol(text, &end, 10);

    if (*end != '\0' || pid <= 0 || pid > INT_MAX)
        refuse("--pid needs a process id");
    return (pid_t)pid;
}

static unsigned parse_choice(const char *text, const char *const *choices, const char *why)
{
    for (unsigned i = 0; choices[i] != NULL; i++) {
        if (strcasecmp(text, choices[i]) == 0)
            return i;
    }
    refuse(why);
}

static void parse_object_option(int option, info_objects_t *objects)
{
    static const char *const peers[] = {"self", "intra", "inter", NULL};
    static const char *const devices[] = {"all", "shm", "net", "self", NULL};
    static const char *const transports[] = {NULL, "sm,self", "^sm,self", "self"};

    objects->context |= option == 'p';
    objects->worker |= option == 'w';
    objects->endpoint |= option == 'e';
    objects->memory = option == 'm' ? optarg : objects->memory;
    objects->features = option == 'u' ? optarg : objects->features;
    if (option == 'u' && optarg[strspn(optarg, INFO_FEATURE_LETTERS)] != '\0')
        refuse("-u takes letters from " INFO_FEATURE_LETTERS);
    if (option == 'P')
        objects->peer = parse_choice(optarg, peers, "-P takes self, intra or inter");
    if (option == 'D')
        objects->transports =
            transports[parse_choice(optarg, devices, "-D takes all, shm, net or self")];
}

static bool wants_objects(const info_objects_t *objects)
{
    return objects->context || objects->worker || objects->endpoint || objects->memory != NULL;
}

static void check_reports(const options_t *options)
{
    bool has_text_only = options->build || options->system || options->topology ||
                         options->copy_bandwidth || wants_objects(&options->objects);

    if (has_text_only && options->json)
        refuse("--json goes only with -v, -d, -c, --doctor and --pid");
    if (!has_text_only && !options->version && !options->devices && !options->settings &&
        !options->doctor && !options->pid)
        refuse("give a report, such as -v, -d, -c or --doctor");
}

static options_t parse_options(int argc, char **argv)
{
    static const struct option long_options[] = {{"doctor", no_argument, NULL, OPT_DOCTOR},
                                                 {"json", no_argument, NULL, OPT_JSON},
                                                 {"pid", required_argument, NULL, OPT_PID},
                                                 {"prefix", required_argument, NULL, OPT_PREFIX},
                                                 {"version", no_argument, NULL, 'v'},
                                                 {"help", no_argument, NULL, 'h'},
                                                 {NULL, 0, NULL, 0}};
    static const char letters[] = "vdcfCaF:t:hbsTMpwem:u:D:P:n:N:";
    options_t options = {.print_flags = UCS_CONFIG_PRINT_CONFIG, .objects.features = "t"};
    int option;

    while ((option = getopt_long(argc, argv, letters, long_options, NULL)) != -1) {
        if (option == '?')
            refuse("of UCX's options, all but -y, -A and -6 are offered");
        if (option == 'h') {
            fputs(help, stdout);
            exit(0);
        }
        options.version |= option == 'v';
        options.devices |= option == 'd';
        options.settings |= option == 'c' || option == 'f';
        options.build |= option == 'b';
        options.system |= option == 's';
        options.topology |= option == 'T';
        options.copy_bandwidth |= option == 'M';
        options.doctor |= option == OPT_DOCTOR;
        options.json |= option == OPT_JSON;
        options.print_flags |= option == 'f' ? UCS_CONFIG_PRINT_DOC : 0;
        options.print_flags |= option == 'C' ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0;
        options.name_part = option == 'F' ? optarg : options.name_part;
        options.pid = option == OPT_PID ? parse_pid(optarg) : options.pid;
        options.transport = option == 't' ? optarg : options.transport;
        options.prefix = option == OPT_PREFIX ? optarg : options.prefix;
        parse_object_option(option, &options.objects);
    }
    if (optind < argc)
        refuse("it takes only options");
    check_reports(&options);
    return options;
}

static void begin_member(const options_t *options, const char *name, const char *opening)
{
    static bool has_member;

    if (options->json)
        printf("%s\n  \"%s\": %s", has_member ? "," : "{", name, opening);
    has_member = true;
}

static void end_member(const options_t *options, const char *closing)
{
    if (options->json)
        fputs(closing, stdout);
}

/* The first lines are in UCX's form, which build scripts parse. */
static void print_version(bool json)
{
    Dl_info library = {.dli_fname = "unknown"};

    dladdr(ucp_get_version_string(), &library);
    if (json) {
        tools_print_json_member("", "laneway", PACKAGE_VERSION);
        tools_print_json_member(", ", "ucp", ucp_get_version_string());
        tools_print_json_member(", ", "library", library.dli_fname);
        return;
    }
    printf("# Library version: %s\n# Library path: %s\n# API headers version: %d.%d.0\n"
           "# Implementation: Laneway %s\n# Configured with: ",
           ucp_get_version_string(), library.dli_fname, UCP_API_MAJOR, UCP_API_MINOR,
           PACKAGE_VERSION);
    info_print_build_options();
    putchar('\n');
}

static void print_settings(const ucs_settings_t *settings, const options_t *options)
{
    const char *separator = "\n    ";
    char name[64];

    for (size_t i = 0; i < ucs_setting_count; i++) {
        snprintf(name, sizeof(name), "UCX_%s", ucs_setting_table[i].name);
        if (options->name_part != NULL && strcasestr(name, options->name_part) == NULL)
            continue;
        if (options->json)
            tools_print_json_member(separator, name, settings->text[i]);
        else
            ucs_setting_print(settings, i, stdout, options->print_flags);
        separator = ",\n    ";
    }
}

int main(int argc, char **argv)
{
    static info_inventory_t inventory;
    static ucs_settings_t settings;

    /* What err.h puts before a message, whatever name the program was started by. */
    program_invocation_short_name = "ucx_info";

    options_t options = parse_options(argc, argv);
    bool needs_settings = options.settings || options.devices || options.doctor;
    bool ok = !needs_settings || ucs_settings_read(&settings, options.prefix, NULL) == UCS_OK;
    bool has_settings = ok;

    if (!has_settings && !options.doctor)
        return 1;
    if (options.pid != 0) {
        char *answer = info_ask_process(options.pid);

        begin_member(&options, "process", "{");
        info_print_process(answer, options.json);
        end_member(&options, "}");
    }
    if (options.version) {
        begin_member(&options, "version", "{");
        print_version(options.json);
        end_member(&options, "}");
    }
    if (options.system)
        info_print_system();
    if (options.build)
        info_print_build();
    if (options.settings && has_settings) {
        begin_member(&options, "settings", "{");
        print_settings(&settings, &options);
        end_member(&options, "\n  }");
    }
    /* The doctor comes before the devices, because its children cannot inherit a GPU driver. */
    if (options.doctor) {
        begin_member(&options, "doctor", "[");
        ok = info_run_doctor(has_settings ? &settings : NULL, options.json);
        end_member(&options, "\n  ]");
    }
    if (options.devices && has_settings) {
        info_take_inventory(&settings, &inventory);
        begin_member(&options, "transports", "[");
        info_print_devices(&inventory, options.transport, options.json);
        end_member(&options, "\n  ]");
    }
    if (options.topology)
        info_print_topology();
    if (options.copy_bandwidth)
        ok &= info_print_copy_bandwidth();
    if (wants_objects(&options.objects))
        ok &= info_print_objects(&options.objects, options.prefix);
    end_member(&options, "\n}\n");
    if (fflush(stdout) != 0 || ferror(stdout))
        err(1, "cannot write the report");
    return !ok;
}

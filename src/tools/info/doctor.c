/* ucx_info --doctor: what works on this machine, what does not, and the remedy. */
#include "config.h"

#include "info.h"

#include "../json.h"

#include <ucs/sys/file.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

typedef struct {
    const ucs_settings_t *settings;
    info_inventory_t *inventory; /* shared with the child that takes it */
    bool json;
    unsigned counts[INFO_FAILED + 1];
    info_finding_t attach;
} doctor_t;

static const char *const state_names[] = {"ok", "absent", "warning", "failed"};
static const char see_the_log[] =
    "see the messages on standard error; UCX_LOG_LEVEL=info adds more";

static void report(doctor_t *doctor, const char *check, info_finding_t finding)
{
    const char *remedy = finding.state >= INFO_WARNING ? finding.remedy : "";
    unsigned before = 0;

    for (int state = INFO_OK; state <= INFO_FAILED; state++)
        before += doctor->counts[state];
    doctor->counts[finding.state]++;
    if (doctor->json) {
        tools_print_json_member(before == 0 ? "\n    {" : ",\n    {", "check", check);
        tools_print_json_member(", ", "state", state_names[finding.state]);
        tools_print_json_member(", ", "detail", finding.detail);
        tools_print_json_member(", ", "remedy", remedy);
        putchar('}');
        return;
    }
    printf("%-8s %-20s %s\n", state_names[finding.state], check, finding.detail);
    if (remedy[0] != '\0')
        printf("%29s Remedy: %s\n", "", remedy);
    fflush(stdout);
}

UCS_F_PRINTF(3, 4)
static info_finding_t finding_of(info_state_t state, const char *remedy, const char *format, ...)
{
    info_finding_t finding = {.state = state, .remedy = remedy};
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(finding.detail, sizeof(finding.detail), format, arguments);
    va_end(arguments);
    return finding;
}

/* A child reads its parent: Yama treats that like one rank reading another. */
static void read_parent(unsigned rank, void *arg)
{
    static char word[8];
    struct iovec range = {word, sizeof(word)};

    *(int *)arg = process_vm_readv(getppid(), &range, 1, &range, 1, 0) < 0 ? errno : 0;
}

static info_finding_t check_attach(void)
{
    const char *remedy = "allow process_vm_readv and process_vm_writev in the seccomp profile, or "
                         "give the container CAP_SYS_PTRACE";
    int *shared = info_share(sizeof(int));
    char why[INFO_TEXT_SIZE];
    bool ran = info_run_children(1, read_parent, shared, why);
    int error = *shared;

    munmap(shared, sizeof(int));
    if (ran && error == 0)
        return finding_of(INFO_OK, "", "processes of this user may read each other's memory");
    if (ran && error == EPERM && (int)ucs_file_number(0, "/proc/sys/kernel/yama/ptrace_scope") > 0)
        remedy = "as root, run sysctl kernel.yama.ptrace_scope=0, if the site's policy allows";
    return finding_of(INFO_WARNING, remedy,
                      "refused (%s): large messages are copied twice, and large puts and gets wait "
                      "for their target",
                      ran ? strerror(error) : why);
}

static info_finding_t check_descriptors(void)
{
    /* Two for each local peer, and room for the application's own. */
    size_t wanted = 2 * sysconf(_SC_NPROCESSORS_ONLN) + 256;
    size_t limit = ucs_resource_limit(RLIMIT_NOFILE);

    if (limit >= wanted)
        return finding_of(INFO_OK, "", "the limit is %zu", limit);
    return finding_of(INFO_WARNING, "raise it with ulimit -n",
                      "the limit is %zu, and a rank on every CPU may need %zu", limit, wanted);
}

static info_finding_t check_locked_memory(bool has_adapter)
{
    size_t limit = ucs_resource_limit(RLIMIT_MEMLOCK);

    if (limit == SIZE_MAX)
        return finding_of(INFO_OK, "", "no limit");
    return finding_of(has_adapter ? INFO_WARNING : INFO_OK,
                      "run ulimit -l unlimited, or set memlock in /etc/security/limits.conf",
                      "the limit is %zu KiB, which %s", limit / 1024,
                      has_adapter ? "bounds what RDMA can register" : "matters only to RDMA");
}

static info_finding_t check_memory_files(void)
{
    int fd = memfd_create("ucx_info", MFD_CLOEXEC);
    size_t limit = ucs_resource_limit(RLIMIT_FSIZE);

    if (fd < 0)
        return finding_of(INFO_WARNING, "allow memfd_create in the seccomp profile",
                          "memfd_create failed (%s), so there is no shared memory",
                          strerror(errno));
    close(fd);
    if (limit != SIZE_MAX)
        return finding_of(INFO_WARNING, "run ulimit -f unlimited",
                          "the file size limit of %zu KiB also bounds each shared segment",
                          limit / 1024);
    return finding_of(INFO_OK, "", "anonymous shared memory is available");
}

static info_finding_t check_numa(void)
{
    int nodes = ucs_topology_node_count();

#ifndef HAVE_NUMA
    if (access("/sys/devices/system/node/node1", F_OK) == 0)
        return finding_of(INFO_WARNING, "install libnuma-dev and build Laneway again",
                          "the machine has several nodes, and this build cannot place memory");
#endif
    return finding_of(INFO_OK, "", "%d node%s", nodes, nodes == 1 ? "" : "s");
}

static info_finding_t check_interfaces(const info_inventory_t *inventory)
{
    for (unsigned i = 0; i < inventory->count; i++) {
        const info_lane_t *lane = &inventory->lanes[i];

        for (unsigned d = 0; lane->kind == INFO_NETWORK && d < lane->device_count; d++) {
            if (strcmp(lane->devices[d].name, "lo") != 0)
                return finding_of(INFO_OK, "", "other hosts can be tried through %s/%s", lane->name,
                                  lane->devices[d].name);
        }
    }
    return finding_of(INFO_WARNING,
                      "for jobs on several hosts, bring an interface up, and check UCX_TLS and "
                      "UCX_NET_DEVICES",
                      "nothing in use leads to another host");
}

static void try_lane(doctor_t *doctor, const char *name, const info_trial_t *trial,
                     const char *remedy)
{
    info_finding_t finding = info_try_lane(trial);
    char check[80];

    snprintf(check, sizeof(check), "lane %s%s%s", name, trial->device != NULL ? "/" : "",
             trial->device != NULL ? trial->device : "");
    finding.remedy = remedy;
    report(doctor, check, finding);
}

static void try_transport(doctor_t *doctor, const info_lane_t *lane)
{
    bool is_shm = strcmp(lane->name, "shm") == 0, is_verbs = strcmp(lane->name, "verbs") == 0;
    char counter[48];
    /* With one transport allowed, nothing else can have carried the data. */
    info_trial_t trial = {.transports = is_shm     ? "mm"
                                        : is_verbs ? "rc"
                                                   : lane->name,
                          .is_loopback = strcmp(lane->name, "self") == 0};

    for (unsigned i = 0; i < (lane->kind == INFO_NETWORK ? lane->device_count : 1); i++) {
        trial.device = lane->kind == INFO_NETWORK ? lane->devices[i].name : NULL;
        try_lane(doctor, lane->name, &trial,
                 trial.device == NULL ? see_the_log
                                      : "check the device's state, address and firewall, or leave "
                                        "it out with UCX_NET_DEVICES");
    }
    if (is_shm && (doctor->settings->transports & UCS_TL_CMA) && doctor->attach.state == INFO_OK) {
        snprintf(counter, sizeof(counter), "%s.bytes", lane->bulk_name);
        trial.transports = "sm";
        trial.counter = counter;
        try_lane(doctor, lane->bulk_name, &trial, see_the_log);
    }
}

static void try_domain(doctor_t *doctor, const info_lane_t *lane)
{
    info_trial_t trial = {.transports = "all",
                          .counter = "gpu.to_device_bytes",
                          .memory_type = lane->memory_type,
                          .is_loopback = true};

    if (lane->memory_type == UCS_MEMORY_TYPE_HOST)
        return;
    try_lane(doctor, lane->name, &trial, see_the_log);
    if (lane->bulk_name[0] != '\0') {
        trial.counter = "gpu.ipc_bytes";
        trial.is_loopback = false;
        try_lane(doctor, lane->bulk_name, &trial, see_the_log);
    }
}

static void survey_machine(unsigned rank, void *arg)
{
    const doctor_t *doctor = arg;

    info_take_inventory(doctor->settings, doctor->inventory);
}

static void check_machine(doctor_t *doctor)
{
    const info_inventory_t *inventory = doctor->inventory;
    bool has_adapter = false;

    for (unsigned i = 0; i < inventory->count; i++)
        has_adapter |= inventory->lanes[i].is_active && !strcmp(inventory->lanes[i].name, "verbs");
    doctor->attach = check_attach();
    report(doctor, "cross-memory attach", doctor->attach);
    report(doctor, "memory files", check_memory_files());
    report(doctor, "open files", check_descriptors());
    report(doctor, "locked memory", check_locked_memory(has_adapter));
    report(doctor, "NUMA", check_numa());
    report(doctor, "network", check_interfaces(inventory));
}

static void check_lanes(doctor_t *doctor)
{
    const info_inventory_t *inventory = doctor->inventory;
    bool has_transport = false;
    char check[80];

    for (const info_lane_t *lane = inventory->lanes; lane < inventory->lanes + inventory->count;
         lane++) {
        if (!lane->is_active) {
            snprintf(check, sizeof(check), "lane %.32s", lane->name);
            report(doctor, check, finding_of(INFO_ABSENT, "", "%s", lane->why_inactive));
        } else if (lane->kind == INFO_GPU) {
            try_domain(doctor, lane);
        } else {
            has_transport = true;
            try_transport(doctor, lane);
        }
    }
    if (!has_transport) {
        report(doctor, "transports",
               finding_of(INFO_FAILED, "widen UCX_TLS or UCX_NET_DEVICES", "none is usable"));
    }
}

/* `settings` is NULL if they could not be read. */
bool info_run_doctor(const ucs_settings_t *settings, bool json)
{
    info_inventory_t *inventory = info_share(sizeof(*inventory));
    doctor_t doctor = {.settings = settings, .inventory = inventory, .json = json};
    info_finding_t survey = {INFO_FAILED, .remedy = "leave the faulty driver out with UCX_TLS"};

    if (settings == NULL) {
        report(&doctor, "settings",
               finding_of(INFO_FAILED,
                          "correct the setting that the message on standard error names",
                          "one is not valid"));
    } else {
        report(&doctor, "settings", finding_of(INFO_OK, "", "all are valid"));
        if (!info_run_children(1, survey_machine, &doctor, survey.detail))
            report(&doctor, "listing devices", survey);
        check_machine(&doctor);
        check_lanes(&doctor);
    }
    munmap(inventory, sizeof(*inventory));
    if (!json)
        printf("\n%u ok, %u absent, %u with a warning, %u failed\n", doctor.counts[INFO_OK],
               doctor.counts[INFO_ABSENT], doctor.counts[INFO_WARNING], doctor.counts[INFO_FAILED]);
    return doctor.counts[INFO_FAILED] == 0;
}

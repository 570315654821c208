/* The transports and memory domains of this machine, with their devices. */
#include "info.h"

#include "../json.h"

#include <uct/device/domain.h>

#include <string.h>

static void add_transport(const ucs_settings_t *settings, const uct_transport_ops_t *ops,
                          info_lane_t *lane)
{
    uct_transport_t *transport;

    lane->kind = (ops->caps & UCT_CAP_NETWORK) ? INFO_NETWORK : INFO_LOCAL;
    if (uct_transport_open(ops, settings, &transport, lane->why_inactive) != UCS_OK)
        return;
    lane->is_active = true;
    if (transport->bulk_name != NULL)
        snprintf(lane->bulk_name, sizeof(lane->bulk_name), "%s", transport->bulk_name);
    lane->device_count = transport->netdev_count;
    memcpy(lane->devices, transport->netdevs, sizeof(lane->devices));
    transport->ops.close(transport);
}

static void add_domain(const ucs_settings_t *settings, const uct_domain_t *domain,
                       info_lane_t *lane)
{
    uint64_t device_types = domain->ops.memory_types & ~domain->ops.cpu_memory_types;
    ucs_status_t status = UCS_OK;
    uct_md_device_info_t info;

    lane->kind = INFO_GPU;
    snprintf(lane->name, sizeof(lane->name), "%s_copy", domain->name);
    if (!domain->is_active) {
        snprintf(lane->why_inactive, INFO_TEXT_SIZE, "%s", domain->why_inactive);
        return;
    }
    if (uct_domain_has_ipc(domain, settings->transports))
        snprintf(lane->bulk_name, sizeof(lane->bulk_name), "%s_ipc", domain->name);
    lane->memory_type = device_types != 0 ? __builtin_ctzll(device_types) : UCS_MEMORY_TYPE_HOST;
    while (lane->device_count < UCT_MAX_NETDEVS &&
           (status = domain->ops.query_device((int)lane->device_count, &info)) == UCS_OK) {
        uct_netdev_t *device = &lane->devices[lane->device_count];

        snprintf(device->name, sizeof(device->name), "%s%u", domain->name, lane->device_count++);
        snprintf(device->detail, sizeof(device->detail), "%.72s%s%s", info.name,
                 info.pci_address[0] != '\0' ? " at " : "", info.pci_address);
    }
    lane->is_active = lane->device_count > 0;
    if (!lane->is_active)
        snprintf(lane->why_inactive, INFO_TEXT_SIZE, "%s",
                 status == UCS_ERR_NO_ELEM ? "its driver lists no device" : uct_md_failure());
}

void info_take_inventory(const ucs_settings_t *settings, info_inventory_t *inventory)
{
    const uct_transport_ops_t *ops;
    const uct_domain_t *domain;

    for (unsigned i = 0; inventory->count < INFO_MAX_LANES; i++, inventory->count++) {
        info_lane_t *lane = &inventory->lanes[inventory->count];
        const char *name = uct_transport_find(i, settings, &ops, lane->why_inactive);

        if (name == NULL)
            break;
        snprintf(lane->name, sizeof(lane->name), "%s", name);
        if (ops != NULL)
            add_transport(settings, ops, lane);
    }
    if (uct_domains_open(settings) != UCS_OK)
        return;
    for (unsigned i = 0; inventory->count < INFO_MAX_LANES && (domain = uct_domain_at(i)); i++)
        add_domain(settings, domain, &inventory->lanes[inventory->count++]);
    uct_domains_close();
}

/* The further names that a lane has in UCX_TLS and in UCX's list. Ends with NULL. */
static const char *const *aliases_of(const info_lane_t *lane)
{
    static const char *const of_shm[] = {"posix", "sysv", NULL}, *const none[] = {NULL};

    return strcmp(lane->name, "shm") == 0 ? of_shm : none;
}

static bool is_named(const info_lane_t *lane, const char *name)
{
    for (const char *const *alias = aliases_of(lane); *alias != NULL; alias++) {
        if (strcmp(name, *alias) == 0)
            return true;
    }
    return strcmp(name, lane->name) == 0 || strcmp(name, lane->bulk_name) == 0;
}

/* Prints the lane under one of its names, if `only` allows that one. */
static void print_transport(const info_lane_t *lane, const char *name, const char *only)
{
    const char *type = lane->kind == INFO_NETWORK  ? "network"
                       : lane->kind == INFO_GPU    ? "accelerator"
                       : strcmp(name, "self") == 0 ? "loopback"
                                                   : "intra-node";
    bool is_wanted = only == NULL || strcmp(only, name) == 0 ||
                     (lane->kind == INFO_NETWORK && strcmp(only, lane->bulk_name) == 0);

    for (unsigned i = 0; is_wanted && i < lane->device_count; i++) {
        printf("#\n#      Transport: %s\n#         Device: %s\n#           Type: %s\n", name,
               lane->devices[i].name, type);
        if (lane->devices[i].detail[0] != '\0')
            printf("#         Detail: %s\n", lane->devices[i].detail);
        if (lane->bulk_name[0] != '\0' && name == lane->name)
            printf("#     Large data: %s\n", lane->bulk_name);
    }
}

/*
 * Scripts search for UCX's "Transport:" and "Device:", so only usable lanes carry those words. They
 * also take any "cuda" or "verbs" in the output for a device, so missing hardware goes to
 * standard error.
 */
static void print_lane_text(const info_lane_t *lane, const char *only)
{
    if (lane->is_active) {
        print_transport(lane, lane->name, only);
        for (const char *const *alias = aliases_of(lane); *alias != NULL; alias++)
            print_transport(lane, *alias, only);
        if (lane->bulk_name[0] != '\0' && lane->kind != INFO_NETWORK)
            print_transport(lane, lane->bulk_name, only);
    } else if (only == NULL || strcmp(only, lane->name) == 0) {
        bool is_hardware = lane->kind == INFO_GPU || strstr(lane->name, "verbs") != NULL;

        fflush(stdout);
        fprintf(is_hardware ? stderr : stdout, "#\n#       Inactive: %s: %s\n", lane->name,
                lane->why_inactive);
    }
}

static void print_lane_json(const info_lane_t *lane, bool is_first)
{
    printf("%s\n    {", is_first ? "" : ",");
    tools_print_json_member("", "name", lane->name);
    printf(", \"active\": %s", lane->is_active ? "true" : "false");
    tools_print_json_member(", ", "why_inactive", lane->is_active ? "" : lane->why_inactive);
    tools_print_json_member(", ", "bulk_lane", lane->bulk_name);
    printf(", \"devices\": [");
    for (unsigned i = 0; i < lane->device_count; i++) {
        tools_print_json_member(i == 0 ? "{" : ", {", "name", lane->devices[i].name);
        tools_print_json_member(", ", "detail", lane->devices[i].detail);
        putchar('}');
    }
    printf("]}");
}

void info_print_devices(const info_inventory_t *inventory, const char *only, bool json)
{
    unsigned shown = 0;

    for (const info_lane_t *lane = inventory->lanes; lane < inventory->lanes + inventory->count;
         lane++) {
        if (!json)
            print_lane_text(lane, only);
        else if (only == NULL || is_named(lane, only))
            print_lane_json(lane, shown++ == 0);
    }
}

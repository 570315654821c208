#include <uct/device/domain.h>

#include <ucs/config/sources.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/module.h>
#include <ucs/sys/system.h>
#include <uct/device/cpu_copy.h>
#include <uct/device/import_cache.h>
#include <uct/device/module.h>
#include <uct/device/share_wire.h>

#include <pthread.h>
#include <string.h>

/* All of this changes only while nobody has the domains open. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned users;
static unsigned generation;
static uint64_t process_id;
static uct_domain_t domains[UCT_MAX_DOMAINS];
static unsigned domain_count;
static const uct_domain_t *active[UCT_MAX_DOMAINS];
static unsigned active_count;

/* A name that is only excluded need not be installed. */
static ucs_status_t check_names(const char *list)
{
    char installed[UCT_MAX_DOMAINS * UCT_DOMAIN_NAME_SIZE + 1] = "";
    char name[UCS_SETTING_MAX];

    if (list[0] == '^' || strcasecmp(list, "auto") == 0 || strcasecmp(list, "all") == 0 ||
        strcasecmp(list, "none") == 0)
        return UCS_OK;
    for (unsigned i = 0; i < domain_count; i++)
        stpcpy(stpcpy(strchr(installed, '\0'), " "), domains[i].name);
    for (const char *rest = list; ucs_list_next(&rest, name);) {
        if (!ucs_list_setting_allows(installed, name)) {
            ucs_log(UCS_LOG_LEVEL_ERROR,
                    "UCX_MEMORY_DOMAINS='%s' is not valid; allowed: auto, all, none, or a list of "
                    "those installed:%s",
                    list, domain_count > 0 ? installed : " (there are none)");
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return UCS_OK;
}

static ucs_status_t activate(uct_domain_t *domain, const ucs_settings_t *settings)
{
    const char *list = settings->memory_domains;
    bool is_automatic = strcasecmp(list, "auto") == 0 || list[0] == '^';

    if (strcasecmp(list, "auto") != 0 && !ucs_list_setting_allows(list, domain->name))
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "UCX_MEMORY_DOMAINS=%.100s leaves it out", list);

    ucs_status_t status = uct_domain_load(domain);
    if (status != UCS_OK) {
        ucs_log(UCS_LOG_LEVEL_WARN, "the memory domain %s is unusable: %s", domain->name,
                uct_md_failure());
        return status;
    }
    if (is_automatic && domain->ops.is_installed != NULL && !domain->ops.is_installed())
        return uct_md_fail(UCS_ERR_NO_DEVICE,
                           "the kernel shows no such device (UCX_MEMORY_DOMAINS=%s tries anyway)",
                           domain->name);
    if (uct_memory_types() & domain->ops.memory_types)
        return uct_md_fail(UCS_ERR_ALREADY_EXISTS,
                           "another domain has its memory types; choose with UCX_MEMORY_DOMAINS");
    if (domain->ops.configure != NULL)
        domain->ops.configure((settings->gpu_events ? UCT_MD_PREFER_EVENTS : 0) |
                              (settings->gpu_copy_engine ? UCT_MD_PREFER_COPY_ENGINE : 0));
    return domain->ops.open != NULL ? domain->ops.open() : UCS_OK;
}

static ucs_status_t open_all(const ucs_settings_t *settings)
{
    ucs_module_name_t names[UCT_MAX_DOMAINS];

    domain_count =
        ucs_module_names(UCT_DOMAIN_MODULE_PREFIX, "memory domain", names, UCT_MAX_DOMAINS);
    active_count = 0;
    memset(domains, 0, sizeof(domains));
    for (unsigned i = 0; i < domain_count; i++)
        memcpy(domains[i].name, names[i], sizeof(names[i]));

    ucs_status_t status = check_names(settings->memory_domains);
    if (status != UCS_OK)
        return status;

    for (uct_domain_t *domain = domains; domain < domains + domain_count; domain++) {
        domain->is_active = activate(domain, settings) == UCS_OK;
        if (domain->is_active) {
            active[active_count++] = domain;
        } else {
            snprintf(domain->why_inactive, sizeof(domain->why_inactive), "%s", uct_md_failure());
            ucs_log(UCS_LOG_LEVEL_DEBUG, "the memory domain %s is inactive: %s", domain->name,
                    domain->why_inactive);
        }
    }
    uct_share_open(settings->shm_dir);
    uct_cpu_mappings_open();
    uct_exporter_open();
    uct_import_cache_open(settings->gpu_ipc_cache_max_regions, settings->gpu_ipc_cache_max_size);
    return UCS_OK;
}

ucs_status_t uct_domains_open(const ucs_settings_t *settings)
{
    pthread_mutex_lock(&lock);
    if (process_id == 0 || generation != ucs_fork_generation()) {
        /* What a forked child inherits is its parent's to close. */
        generation = ucs_fork_generation();
        process_id = ucs_random_id();
        users = 0;
    }

    ucs_status_t status = users == 0 ? open_all(settings) : UCS_OK;
    users += status == UCS_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

void uct_domains_close(void)
{
    pthread_mutex_lock(&lock);
    if (generation == ucs_fork_generation() && --users == 0) {
        uct_cpu_mappings_close(0, UINT64_MAX);
        uct_exporter_close();
        uct_import_cache_close();
        while (active_count > 0) {
            const uct_domain_t *domain = active[--active_count];

            if (domain->ops.close != NULL)
                domain->ops.close();
        }
    }
    pthread_mutex_unlock(&lock);
}

uint64_t uct_process_id(void)
{
    return process_id;
}

const uct_domain_t *uct_domain_at(unsigned index)
{
    return index < domain_count ? &domains[index] : NULL;
}

uint64_t uct_memory_types(void)
{
    uint64_t types = UCS_BIT(UCS_MEMORY_TYPE_HOST);

    for (unsigned i = 0; i < active_count; i++)
        types |= active[i]->ops.memory_types;
    return types;
}

bool uct_domain_has_ipc(const uct_domain_t *domain, unsigned transports)
{
    /* UCX_TLS has no word for a domain from outside the tree. */
    unsigned lane = strcmp(domain->name, "cuda") == 0   ? UCS_TL_CUDA_IPC
                    : strcmp(domain->name, "rocm") == 0 ? UCS_TL_ROCM_IPC
                    : strcmp(domain->name, "ze") == 0   ? UCS_TL_ZE_IPC
                                                        : ~0U;

    return domain->ops.find_extent != NULL && (transports & lane) != 0;
}

/* Logs why, where there is none. */
static const uct_domain_t *domain_of(ucs_memory_type_t type)
{
    if ((unsigned)type >= UCS_MEMORY_TYPE_LAST) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "%u is not a memory type", (unsigned)type);
        return NULL;
    }
    for (unsigned i = 0; i < active_count; i++)
        if (active[i]->ops.memory_types & UCS_BIT(type))
            return active[i];

    const char *name = ucs_memory_type_names[type];
    const char *why = "no module for it is installed; build Laneway with the vendor's headers";
    for (unsigned i = 0; i < domain_count; i++)
        if (strncmp(name, domains[i].name, strlen(domains[i].name)) == 0 ||
            (domains[i].ops.memory_types & UCS_BIT(type)))
            why = domains[i].why_inactive;
    ucs_log(UCS_LOG_LEVEL_ERROR, "%s memory cannot be used: %s", name, why);
    return NULL;
}

static bool is_owner(const uct_domain_t *domain, const void *address, uct_memory_t *memory)
{
    memory->md = (uct_md_memory_t){.type = UCS_MEMORY_TYPE_HOST};
    return domain->ops.detect(address, &memory->md);
}

static ucs_status_t bind_memory(const uct_domain_t *domain, const void *address,
                                uct_memory_t *memory)
{
    if (domain->ops.cpu_memory_types & UCS_BIT(memory->md.type))
        return UCS_OK;

    ucs_status_t status = domain->ops.bind(address, &memory->md);
    if (status == UCS_OK)
        memory->domain = domain;
    else
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot use the %s memory at %p: %s",
                ucs_memory_type_names[memory->md.type], address, uct_md_failure());
    return status;
}

ucs_status_t uct_memory_detect(const void *address, ucs_memory_type_t type, uct_memory_t *memory)
{
    memory->domain = NULL;
    memory->extent = (uct_md_extent_t){0};
    if (type == UCS_MEMORY_TYPE_UNKNOWN) {
        for (unsigned i = 0; i < active_count; i++)
            if (is_owner(active[i], address, memory))
                return bind_memory(active[i], address, memory);
    } else if (type != UCS_MEMORY_TYPE_HOST) {
        const uct_domain_t *domain = domain_of(type);
        if (domain == NULL)
            return (unsigned)type > UCS_MEMORY_TYPE_LAST ? UCS_ERR_INVALID_PARAM
                                                         : UCS_ERR_UNSUPPORTED;
        if (domain->ops.cpu_memory_types & UCS_BIT(type)) {
            memory->md.type = type;
            return UCS_OK;
        }
        /* The type does not say which device, nor which allocation. */
        if (is_owner(domain, address, memory))
            return bind_memory(domain, address, memory);
    }
    memory->md.type = UCS_MEMORY_TYPE_HOST;
    return UCS_OK;
}

ucs_status_t uct_memory_allocate(ucs_memory_type_t type, size_t length,
                                 uct_allocation_t *allocation)
{
    *allocation = (uct_allocation_t){.domain = domain_of(type)};
    if (allocation->domain == NULL)
        return (unsigned)type >= UCS_MEMORY_TYPE_LAST ? UCS_ERR_INVALID_PARAM : UCS_ERR_UNSUPPORTED;

    ucs_status_t status =
        allocation->domain->ops.allocate(type, length, &allocation->address, &allocation->cookie);
    if (status != UCS_OK) {
        allocation->domain = NULL;
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot allocate %zu bytes of %s memory: %s", length,
                ucs_memory_type_names[type], uct_md_failure());
    }
    return status;
}

void uct_memory_release(const uct_allocation_t *allocation)
{
    if (allocation->domain->ops.release != NULL)
        allocation->domain->ops.release(allocation->address, allocation->cookie);
}

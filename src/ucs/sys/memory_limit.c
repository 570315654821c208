/* How much memory this process may use. */
#include <ucs/sys/system.h>

#include <ucs/sys/arith.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static size_t resource_limit(int resource)
{
    struct rlimit limit;

    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

/* The least limit of a cgroup and of those above it. One without a limit says "max". */
static size_t cgroup_limit(const char *mount, char *group, const char *name)
{
    size_t least = SIZE_MAX;

    for (char *end = strchr(group, '\0'); end != NULL; end = strrchr(group, '/')) {
        char path[PATH_MAX];
        char text[32];

        *end = '\0';
        snprintf(path, sizeof(path), "%s%s/%s", mount, group, name);

        FILE *file = fopen(path, "re");
        if (file == NULL)
            continue;
        size_t limit = fgets(text, sizeof(text), file) != NULL ? strtoull(text, NULL, 10) : 0;
        least = limit > 0 ? ucs_size_min(least, limit) : least;
        fclose(file);
    }
    return least;
}

size_t ucs_memory_limit(void)
{
    size_t least = ucs_size_min(resource_limit(RLIMIT_AS), resource_limit(RLIMIT_DATA));
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX / 2];

    while (groups != NULL && fgets(line, sizeof(line), groups) != NULL) {
        char *group = strchr(line, '/');

        line[strcspn(line, "\n")] = '\0';
        if (group != NULL && strncmp(line, "0::", 3) == 0)
            least = ucs_size_min(least, cgroup_limit("/sys/fs/cgroup", group, "memory.max"));
        else if (group != NULL && strstr(line, ":memory:") != NULL)
            least = ucs_size_min(
                least, cgroup_limit("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
    if (groups != NULL)
        fclose(groups);
    return ucs_size_min(least, (size_t)sysconf(_SC_PHYS_PAGES) * ucs_page_size());
}

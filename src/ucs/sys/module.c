#include <ucs/log/log.h>
#include <ucs/sys/module.h>

#include <ucs/config/settings.h>

#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "liblaneway_"
#define SUFFIX ".so"

enum place {
    FROM_SETTING,
    INSTALLED,
    BUILD_TREE,
    PLACES
};

const char *ucs_beside_library(const char *rest, char path[PATH_MAX])
{
    Dl_info self;
    const char *slash = dladdr(PREFIX, &self) != 0 ? strrchr(self.dli_fname, '/') : NULL;

    if (slash == NULL)
        return NULL;
    snprintf(path, PATH_MAX, "%.*s%s", (int)(slash - self.dli_fname), self.dli_fname, rest);
    return path;
}

/* `setting` is the value of UCX_MODULE_DIR. */
static bool module_folder(enum place place, const char *setting, char path[PATH_MAX])
{
    if (place == FROM_SETTING)
        return snprintf(path, PATH_MAX, "%s", setting) > 0;
    if (place == INSTALLED)
        return ucs_beside_library("/laneway", path) != NULL;
    /* libtool's folder. An installed library's own folder could be as large as /usr/lib. */
    return ucs_beside_library("", path) != NULL && fnmatch("*.libs", path, 0) == 0;
}

/* The first place that holds a module, or PLACES. */
static enum place find_module(const char *name, const char *setting, char path[PATH_MAX])
{
    enum place place = FROM_SETTING;

    for (; place < PLACES; place++) {
        if (!module_folder(place, setting, path))
            continue;
        snprintf(path + strlen(path), PATH_MAX - strlen(path), "/" PREFIX "%s" SUFFIX, name);
        if (access(path, F_OK) == 0)
            break;
    }
    return place;
}

bool ucs_module_is_installed(const char *name, const char *module_dir)
{
    char path[PATH_MAX];

    return strchr(name, '/') == NULL && find_module(name, module_dir, path) != PLACES;
}

const void *ucs_module_load(const char *name, const char *symbol, char *why, size_t why_size)
{
    char path[PATH_MAX];

    if (why == NULL)
        why_size = 0;
    if (find_module(name, ucs_process_settings()->module_dir, path) == PLACES) {
        snprintf(why, why_size, "the module " PREFIX "%s" SUFFIX " is not installed", name);
        return NULL;
    }

    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const void *found = module == NULL ? NULL : dlsym(module, symbol);
    if (found == NULL)
        snprintf(why, why_size, "%s", dlerror());
    return found;
}

/* Whether a file is a module, and its name if so. */
static bool is_module_file(const char *file, char name[NAME_MAX + 1])
{
    int end = 0;

    sscanf(file, PREFIX "%255[^.]" SUFFIX "%n", name, &end);
    return end > 0 && file[end] == '\0';
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

size_t ucs_module_names(const char *prefix, const char *what, ucs_module_name_t *names, size_t most)
{
    const char *setting = ucs_process_settings()->module_dir;
    char path[PATH_MAX];
    char module[NAME_MAX + 1];
    const char *name = module + strlen(prefix);
    size_t count = 0;

    for (enum place place = FROM_SETTING; place < PLACES; place++) {
        DIR *folder = module_folder(place, setting, path) ? opendir(path) : NULL;
        if (folder == NULL)
            continue;

        for (struct dirent *entry; (entry = readdir(folder)) != NULL;) {
            if (!is_module_file(entry->d_name, module) ||
                strncmp(module, prefix, strlen(prefix)) != 0 ||
                find_module(module, setting, path) != place)
                continue;
            if (count < most && strlen(name) < sizeof(*names))
                memcpy(names[count++], name, strlen(name) + 1);
            else
                ucs_log(
                    UCS_LOG_LEVEL_WARN,
                    "the %s %s is ignored: there can be %zu, with names of up to %zu characters",
                    what, name, most, sizeof(*names) - 1);
        }
        closedir(folder);
    }
    qsort(names, count, sizeof(*names), compare_names);
    return count;
}

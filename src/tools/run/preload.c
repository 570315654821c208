/*
 * What laneway-run preloads beside the libraries, so that a wheel's own copy of UCX is never
 * loaded.
 *
 * A wheel opens its copy by path, or needs it under a name of its own, such as
 * libucp-b39b3ed9.so.0.0.0. So dlopen turns such a path into Laneway's library, and before it opens
 * anything else it gives Laneway the names that the file will ask for.
 *
 * An LD_AUDIT module would be shorter. But it slows every call between libraries before glibc 2.35,
 * and leaves no room for ThreadSanitizer's thread-local storage.
 */
#include "elf_files.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* laneway-run puts this in ASAN_OPTIONS too, but job scripts often overwrite that. */
EXPORTED const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

/* Wheels of UCX exist only for these, and elsewhere dlopen could not end with a jump. */
#if defined(__x86_64__) || defined(__aarch64__)

typedef void *(*dlopen_t)(const char *file, int flags);

static const char *const own_libraries[] = {"libucp.so.0", "libuct.so.0", "libucs.so.0",
                                            "libucm.so.0", NULL};

static dlopen_t next_dlopen(void)
{
    static _Atomic(dlopen_t) next;

    if (next == NULL)
        next = (dlopen_t)dlsym(RTLD_NEXT, "dlopen");
    return next;
}

/* Laneway's library for a file of UCX's, or NULL for any other file. */
static const char *replacement_of(const char *file)
{
    const char *name = basename(file);

    if (fnmatch("libucs_signal[.-]*", name, 0) != 0 &&
        (fnmatch("libuc[ptsm][.-]*", name, 0) != 0 || strstr(name, ".so") == NULL))
        return NULL;
    for (const char *const *library = own_libraries;; library++) {
        if (strncmp(*library, name, strlen("libucp")) == 0)
            return *library;
    }
}

/* The loader looks for a name among the loaded libraries first, before any folder. */
static bool load_alias(const char *name)
{
    char folder[PATH_MAX];
    char path[PATH_MAX + 16];
    int fd = memfd_create("laneway-alias", MFD_CLOEXEC);

    /* A debugger would take /proc/self for its own. The descriptor stays open, so that no other
     * file comes to have this path. */
    if (fd >= 0 && elf_write_alias(fd, name, own_libraries) && realpath("/proc/self/fd", folder)) {
        snprintf(path, sizeof(path), "%s/%d", folder, fd);
        if (next_dlopen()(path, RTLD_NOW | RTLD_NODELETE) != NULL)
            return true;
    }
    if (fd >= 0)
        close(fd);
    return false;
}

/*
 * For a copy with a freer name, such as libmy_ucp.so. Only UCX's own libraries have these symbols.
 * The name must still give a hint, or a library that has UCX linked into it would be taken too.
 */
static bool has_ucx_inside(const char *name, const char *strings, size_t size)
{
    static const char *const marks[] = {"ucp_wireup_init_lanes", "uct_tcp_iface_",
                                        "ucs_async_thread_", "ucm_mmap_install"};

    for (size_t i = 0; strings != NULL && i < sizeof(marks) / sizeof(marks[0]); i++) {
        if (memmem(basename(name), strlen(basename(name)), marks[i], strlen("ucp")) != NULL &&
            memmem(strings, size, marks[i], strlen(marks[i])) != NULL)
            return true;
    }
    return false;
}

static bool take_if_ucx(const char *name, const char *strings, size_t size)
{
    if (replacement_of(name) == NULL && !has_ucx_inside(name, strings, size))
        return false;
    if (next_dlopen()(name, RTLD_LAZY | RTLD_NOLOAD) == NULL && !load_alias(name))
        fprintf(stderr,
                "laneway-run: cannot put Laneway in place of %s (%s); that needs memfd_create and "
                "/proc\n",
                name, strerror(errno));
    return true;
}

__attribute__((noinline)) static const char *prepare_to_open(const char *file, int flags)
{
    int error = errno;

    if (file == NULL)
        return NULL;
    if (replacement_of(file) != NULL)
        return replacement_of(file);
    if (!(flags & RTLD_NOLOAD))
        elf_visit_needed(file, take_if_ucx);
    errno = error;
    return file;
}

/* The loader takes the run path and $ORIGIN from the return address. So this must jump to the real
 * function, and not call it, however the file is compiled. */
#if __has_attribute(musttail)
#define WITH_TAIL_CALLS
#define TAIL_CALL __attribute__((musttail))
#else
#define WITH_TAIL_CALLS __attribute__((optimize("O2", "optimize-sibling-calls")))
#define TAIL_CALL
#endif

EXPORTED WITH_TAIL_CALLS void *dlopen(const char *file, int mode)
{
    TAIL_CALL return next_dlopen()(prepare_to_open(file, mode), mode);
}

#endif

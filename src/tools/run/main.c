/*
 * laneway-run: runs a command on the Laneway libraries that are installed beside this program.
 * It is no script, because a shell drops exported functions and variables with unusual names.
 */
#include "config.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <regex.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As env(1) has them. */
enum {
    STATUS_REFUSED = 125,
    STATUS_CANNOT_RUN = 126,
    STATUS_NOT_FOUND = 127
};

static const char help[] =
    "Usage: laneway-run [--] COMMAND [ARGUMENT...]\n"
    "\n"
    "Runs COMMAND, and all that it starts on any host, on Laneway in place of UCX:\n"
    "\n"
    "    laneway-run mpirun -n 2 ./app\n"
    "    laneway-run python app.py\n"
    "\n"
    "It preloads Laneway, puts its ucx_info and ucx_perftest on the path, and makes Open MPI and\n"
    "MPICH choose their UCX components. A setting that is already in the environment is kept.\n"
    "Within a host MPICH uses its own shared memory, unless you set MPIR_CVAR_NOLOCAL=1.\n"
    "To see the result:\n"
    "\n"
    "    laneway-run env\n"
    "\n"
    "  -h, --help     print this text\n"
    "  -V, --version  print Laneway's version\n";

__attribute__((format(printf, 1, 2))) static _Noreturn void refuse(const char *format, ...)
{
    va_list arguments;

    fputs("laneway-run: ", stderr);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(STATUS_REFUSED);
}

/* The result is never freed: this process is about to be replaced. */
__attribute__((format(printf, 1, 2))) static char *text_of(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        refuse("out of memory");
    return text;
}

/* An empty list gets no separator, since an empty entry of a path means the current folder. */
static char *joined(const char *first, char separator, const char *second)
{
    return text_of("%s%.*s%s", first, *first != '\0' && *second != '\0', &separator, second);
}

/* Adds an item at the end, unless the list has it already, alone or as `item=value`. */
static char *with_item(const char *list, char separator, const char *item)
{
    const char *enclosed = text_of("%c%s%c", separator, list, separator);
    bool has_item = strstr(enclosed, text_of("%c%s%c", separator, item, separator)) != NULL ||
                    strstr(enclosed, text_of("%c%s=", separator, item)) != NULL;

    return joined(list, separator, has_item ? "" : item);
}

static void put_first(const char *name, const char *if_unset, const char *item)
{
    const char *list = getenv(name) ?: if_unset;

    if (strcspn(list, ":") != strlen(item) || strncmp(list, item, strlen(item)) != 0)
        setenv(name, joined(item, ':', list), true);
}

static size_t count_files(const char *folder, const char *pattern)
{
    glob_t found = {0};
    size_t count =
        glob(text_of("%s/%s", folder, pattern), GLOB_BRACE, NULL, &found) == 0 ? found.gl_pathc : 0;

    globfree(&found);
    return count;
}

/* Only the way from this program to the folder is built in, so a moved prefix still works. */
static const char *find_folder(const char *from, const char *relative)
{
    const char *path = text_of("%s/%s", from, relative);

    return realpath(path, NULL) ?: path;
}

static void choose_libraries(const char *libdir)
{
    static const char *const libraries[] = {"libucs.so.0", "libucm.so.0", "libuct.so.0",
                                            "laneway/run/preload.so", "libucp.so.0"};

    if (strpbrk(libdir, " :;$") != NULL)
        refuse("the loader cannot take a path with a space, ':', ';' or '$'; move Laneway from %s",
               libdir);

    /* A client's rpath beats the library path, but not a library that is already loaded. Ours go
     * last, because a sanitizer's or a profiler's must stay first. */
    for (size_t i = 0; i < sizeof(libraries) / sizeof(libraries[0]); i++) {
        const char *path = text_of("%s/%s", libdir, libraries[i]);

        if (access(path, R_OK) != 0)
            refuse("%s is missing; run 'make install' and use the installed program", path);
        setenv("LD_PRELOAD", with_item(getenv("LD_PRELOAD") ?: "", ':', path), true);
    }

    /* A shared folder, such as /usr/local/lib, would replace other libraries too. */
    if (count_files(libdir, "*.so*") == count_files(libdir, "lib{uc[mpst],laneway*}.so*"))
        put_first("LD_LIBRARY_PATH", "", libdir);

    /* AddressSanitizer refuses to start behind any preload, though ours replace no allocator. */
    const char *options = getenv("ASAN_OPTIONS") ?: "";
    if (strstr(options, "verify_asan_link_order") == NULL)
        setenv("ASAN_OPTIONS", joined(options, ':', "verify_asan_link_order=0"), true);
}

/* Scripts find UCX's prefix from where its tools are, so the real folder is better, unless it would
 * put other programs first too. */
static void choose_tools(const char *libdir)
{
    const char *bindir = find_folder(libdir, BINDIR_FROM_LIBDIR);
    char usual_path[PATH_MAX] = "";

    if (count_files(bindir, "*") != count_files(bindir, "{laneway-run,ucx_info,ucx_perftest}"))
        bindir = text_of("%s/laneway/run/bin", libdir);
    confstr(_CS_PATH, usual_path, sizeof(usual_path));
    put_first("PATH", usual_path, bindir);
}

static void choose_mpi_components(void)
{
    /* By itself Open MPI takes UCX only on certain adapters. Version 4 needs sm for shared
     * windows. */
    setenv("OMPI_MCA_pml", "ucx", false);
    setenv("OMPI_MCA_osc", "ucx,sm", false);
    setenv("OMPI_MCA_opal_common_ucx_tls", "any", false);
    setenv("OMPI_MCA_opal_common_ucx_devices", "any", false);

    /* MPICH 5 may also hold libfabric. This spelling of the setting outranks the other two. */
    if (getenv("MPICH_CH4_NETMOD") == NULL && getenv("MPIR_PARAM_CH4_NETMOD") == NULL)
        setenv("MPIR_CVAR_CH4_NETMOD", "ucx", false);
}

/* Adds the names of the variables that remote ranks need. */
static char *with_forwarded(const char *list, char separator)
{
    char *result = text_of("%s", list);
    regex_t forwarded;

    regcomp(&forwarded, "^(LD_LIBRARY_PATH|LD_PRELOAD|ASAN_OPTIONS|PATH|([A-Z]+_)?UCX_[A-Z0-9_]+)=",
            REG_EXTENDED | REG_NOSUB);
    for (char **entry = environ; *entry != NULL; entry++) {
        if (regexec(&forwarded, *entry, 0, NULL, 0) == 0)
            result =
                with_item(result, separator, text_of("%.*s", (int)strcspn(*entry, "="), *entry));
    }
    regfree(&forwarded);
    return result;
}

static void forward_in(const char *name, const char *if_unset, char separator)
{
    setenv(name, with_forwarded(getenv(name) ?: if_unset, separator), true);
}

static bool is_mca_option(const char *argument)
{
    const char *name = argument + strspn(argument, "-");

    return name != argument && (strcmp(name, "mca") == 0 || strcmp(name, "gmca") == 0);
}

/* MPICH gives remote ranks the whole environment, and Open MPI only what it is told to. */
static void forward_to_remote_ranks(int count, char **command)
{
    const char *delimiter = getenv("OMPI_MCA_mca_base_env_list_delimiter") ?: "";
    char separator = *(*delimiter != '\0' ? delimiter : ";");
    bool has_list = false;

    /* For Open MPI 5. */
    forward_in("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*", ',');

    /* Open MPI 4 refuses mca_base_env_list beside -x, and beside its internal list too. So extend
     * the user's list if there is one, and else the internal one. */
    for (int i = 2; i < count; i++) {
        if (is_mca_option(command[i - 2]) && strcmp(command[i - 1], "mca_base_env_list") == 0) {
            command[i] = with_forwarded(command[i], separator);
            has_list = true;
        }
    }
    if (getenv("OMPI_MCA_mca_base_env_list") != NULL)
        forward_in("OMPI_MCA_mca_base_env_list", "", separator);
    else if (!has_list)
        forward_in("OMPI_MCA_mca_base_env_list_internal", "", ';');
}

int main(int argc, char **argv)
{
    const char *option = argc > 1 ? argv[1] : "";
    int first = strcmp(option, "--") == 0 ? 2 : 1;

    if (strcmp(option, "-h") == 0 || strcmp(option, "--help") == 0)
        return fputs(help, stdout) < 0;
    if (strcmp(option, "-V") == 0 || strcmp(option, "--version") == 0)
        return puts("laneway-run (Laneway) " PACKAGE_VERSION) < 0;
    if (first == 1 && option[0] == '-')
        refuse("unknown option '%s'; see laneway-run --help", option);
    if (first >= argc)
        refuse("no command given, as in: laneway-run mpirun -n 2 ./app");

    char *self = realpath("/proc/self/exe", NULL);
    if (self == NULL)
        refuse("cannot find its own folder, since /proc is not mounted");
    *strrchr(self, '/') = '\0';

    const char *libdir = find_folder(self, LIBDIR_FROM_BINDIR);
    choose_libraries(libdir);
    choose_tools(libdir);
    choose_mpi_components();
    forward_to_remote_ranks(argc - first, argv + first);

    execvp(argv[first], argv + first);
    int error = errno;
    fprintf(stderr, "laneway-run: %s: %s\n", argv[first], strerror(error));
    _exit(error == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

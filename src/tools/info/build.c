/* How this Laneway was built, and on what machine it runs, in the forms that scripts search. */
#include "config.h"

#include "info.h"

#include <ucp/api/ucp.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>
#include <ucs/sys/topology.h>

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Each part that is built, with the macro, the option and the module by which UCX would show it. */
static const struct {
    const char *macro, *option, *module;
} parts[] = {
#ifdef HAVE_CUDA
    {"HAVE_CUDA", "--with-cuda", "cuda"},
#endif
#ifdef HAVE_ROCM
    {"HAVE_ROCM", "--with-rocm", "rocm"},
#endif
#ifdef HAVE_ZE
    {"HAVE_ZE", "--with-ze", "ze"},
#endif
#ifdef HAVE_VERBS
    {"HAVE_IB", "--with-verbs", "ib"},
#endif
    {"HAVE_CMA", "--enable-cma", "cma"}};

void info_print_build_options(void)
{
    fputs("--enable-mt", stdout);
    for (size_t i = 0; i < ucs_static_array_size(parts); i++)
        printf(" %s", parts[i].option);
}

void info_print_build(void)
{
    printf("#define %-25s 1\n", "ENABLE_MT");
    for (size_t i = 0; i < ucs_static_array_size(parts); i++)
        printf("#define %-25s 1\n", parts[i].macro);
    printf("#define %-25s \"%s\"\n", "LANEWAY_VERSION", PACKAGE_VERSION);
    printf("#define %-25s \"%d.%d\"\n", "PACKAGE_VERSION", UCP_API_MAJOR, UCP_API_MINOR);
    printf("#define %-25s \"", "UCX_CONFIGURE_FLAGS");
    info_print_build_options();
    printf("\"\n#define %-25s \"", "uct_MODULES");
    for (size_t i = 0; i < ucs_static_array_size(parts); i++)
        printf(":%s", parts[i].module);
    puts("\"");
}

void info_print_system(void)
{
    FILE *cpus = fopen("/proc/cpuinfo", "re");
    char line[256], vendor[64] = "unknown", model[128] = "unknown";

    /* The first processor's lines end with an empty one. */
    while (cpus != NULL && fgets(line, sizeof(line), cpus) != NULL && line[0] != '\n') {
        sscanf(line, "vendor_id : %63[^\n]", vendor);
        sscanf(line, "model name : %127[^\n]", model);
    }
    if (cpus != NULL)
        fclose(cpus);
    printf("# CPU vendor: %s\n# CPU model: %s\n# CPUs online: %ld\n# Page size: %zu\n", vendor,
           model, sysconf(_SC_NPROCESSORS_ONLN), ucs_page_size());
}

void info_print_topology(void)
{
    printf("#\n# System topology\n#\n");
    for (unsigned level = 1; level <= 3; level++)
        printf("# Level %u cache: %zu bytes\n", level, ucs_topology_cache_size(level));
    for (int from = 0; from < ucs_topology_node_count(); from++) {
        printf("# Distances from NUMA node %d:", from);
        for (int to = 0; to < ucs_topology_node_count(); to++)
            printf(" %d", ucs_topology_node_distance(from, to));
        putchar('\n');
    }
}

bool info_print_copy_bandwidth(void)
{
    const size_t largest = (size_t)64 << 20;
    char *from = malloc(2 * largest);

    if (from == NULL) {
        perror("ucx_info -M");
        return false;
    }
    memset(from, 1, 2 * largest);
    puts("# Memcpy bandwidth:");
    for (size_t size = 4096; size <= largest; size *= 2) {
        clock_t start = clock();

        for (size_t copied = 0; copied < 2 * largest; copied += size)
            ucs_copy(from + largest, from, size);
        printf("# %14zu bytes: %.3f MB/s\n", size,
               2.0 * (largest >> 20) * CLOCKS_PER_SEC / (double)(clock() - start));
    }
    free(from);
    return true;
}

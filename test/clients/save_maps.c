/* Preloaded into a job, saves each process's memory map at exit beside its counters. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((destructor)) static void save_maps(void)
{
    /* file:FOLDER/stats.%p, which reaches remote ranks like every UCX setting */
    const char *counters = getenv("UCX_STATS_DEST");
    const char *folder = counters ? strchr(counters, '/') : NULL;
    char path[PATH_MAX];
    FILE *maps, *copy;

    if (!folder)
        return;
    snprintf(path, sizeof(path), "%.*s/maps.%d", (int)(strrchr(folder, '/') - folder), folder,
             getpid());
    maps = fopen("/proc/self/maps", "r");
    if (!maps)
        return;
    copy = fopen(path, "w");
    if (copy) {
        for (int byte; (byte = getc(maps)) != EOF;)
            putc(byte, copy);
        fclose(copy);
    }
    fclose(maps);
}

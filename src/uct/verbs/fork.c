/*
 * A queue that a provider maps from its device holds the device's file open, and with it every
 * queue pair. A forked child that kept such a mapping would keep its dead parent's queue pairs
 * answering, and peers would never see that death. No call lists these mappings, so the child reads
 * its own map.
 */
#include <uct/verbs/port.h>

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void unmap_if_adapters(const char *line)
{
    char *rest;

    if (strstr(line, " /dev/infiniband/uverbs") == NULL)
        return;

    uintptr_t start = strtoul(line, &rest, 16);
    munmap((void *)start, strtoul(rest + 1, NULL, 16) - start);
}

/* Without stdio, whose locks another of the parent's threads may have held. */
static void let_go_in_child(void)
{
    int fd = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    char block[4096];
    char line[160];
    size_t used = 0;

    if (fd < 0)
        return;
    for (ssize_t length; (length = read(fd, block, sizeof(block))) > 0;) {
        for (ssize_t i = 0; i < length; i++) {
            if (block[i] == '\n') {
                line[used] = '\0';
                unmap_if_adapters(line);
                used = 0;
            } else if (used + 1 < sizeof(line)) {
                line[used++] = block[i];
            }
        }
    }
    close(fd);
}

static void install_handler(void)
{
    pthread_atfork(NULL, NULL, let_go_in_child);
}

void verbs_watch_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, install_handler);
}

/*
 * Peers on this machine. An adapter does not answer for a process that has ended, so its links
 * would fail only after all their retries. The kernel tells at once, through one descriptor for
 * each such process. Where that cannot be had, the retries still do.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct verbs_neighbour {
    ucs_watch_t watch;
    ucs_list_t node;
    ucs_list_t links;
    uint32_t pid;
};

static ucs_list_t neighbours = {&neighbours, &neighbours};

uint32_t verbs_pid_space(void)
{
    struct stat info;

    return stat("/proc/self/ns/pid", &info) == 0 ? (uint32_t)(ucs_host_id() ^ info.st_ino) : 0;
}

void verbs_neighbour_forget(verbs_entry_t *entry)
{
    verbs_neighbour_t *neighbour = entry->neighbour;

    if (neighbour == NULL)
        return;
    entry->neighbour = NULL;
    ucs_list_remove(&entry->in_neighbour);
    if (ucs_list_is_empty(&neighbour->links)) {
        ucs_watch_close(&neighbour->watch);
        ucs_list_remove(&neighbour->node);
        free(neighbour);
    }
}

static void mourn(verbs_entry_t *entry)
{
    verbs_link_t *link = verbs_entry_link_async(entry);

    if (link != NULL)
        verbs_link_fail(link, UCS_ERR_CONNECTION_RESET, "its process has ended");
}

static bool has_ended(const verbs_neighbour_t *neighbour)
{
    return poll(&(struct pollfd){.fd = neighbour->watch.fd, .events = POLLIN}, 1, 0) > 0;
}

static void check(ucs_watch_t *watch)
{
    verbs_neighbour_t *neighbour = ucs_container_of(watch, verbs_neighbour_t, watch);

    if (!has_ended(neighbour))
        return;
    ucs_watch_stop(watch);
    ucs_list_for_each (entry, &neighbour->links, verbs_entry_t, in_neighbour)
        mourn(entry);
}

/* NULL, with errno, if the process cannot be watched. */
static verbs_neighbour_t *find_neighbour(uint32_t pid)
{
    ucs_list_for_each (known, &neighbours, verbs_neighbour_t, node) {
        if (known->pid == pid && !has_ended(known))
            return known;
    }

    int fd = ucs_fd_keep((int)syscall(SYS_pidfd_open, pid, 0));
    verbs_neighbour_t *neighbour = fd < 0 ? NULL : malloc(sizeof(*neighbour));
    if (neighbour != NULL)
        *neighbour = (verbs_neighbour_t){.watch = {.ready = check, .fd = fd}, .pid = pid};
    if (neighbour == NULL || ucs_watch_start(&neighbour->watch, EPOLLIN) != UCS_OK) {
        free(neighbour);
        ucs_fd_close(&fd);
        return NULL;
    }
    ucs_list_init(&neighbour->links);
    ucs_list_append(&neighbours, &neighbour->node);
    return neighbour;
}

/* Clones of a virtual machine can have equal ids, but not equal ports. */
static bool is_on_our_port(const verbs_transport_t *transport, const verbs_place_t *place)
{
    for (unsigned i = 0; i < transport->base.netdev_count; i++) {
        if (memcmp(&transport->ports[i].place, place, sizeof(*place)) == 0)
            return true;
    }
    return false;
}

void verbs_neighbour_watch(verbs_link_t *link, const verbs_place_t *place)
{
    const verbs_process_t *ours = &link->iface->transport->process;
    const verbs_process_t *theirs = &link->terms.peer_process;
    verbs_entry_t *entry = link->entry;

    if (theirs->pid_space == 0 || theirs->pid_space != ours->pid_space ||
        theirs->pid == ours->pid || !is_on_our_port(link->iface->transport, place))
        return;
    entry->neighbour = find_neighbour(theirs->pid);
    if (entry->neighbour != NULL)
        ucs_list_append(&entry->neighbour->links, &entry->in_neighbour);
    else if (errno == ESRCH)
        mourn(entry);
}

static void start_afresh_in_child(void)
{
    ucs_list_init(&neighbours);
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

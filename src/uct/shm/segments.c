/*
 * Reading a list of segments that a local peer has registered. Its files are opened through /proc,
 * so their bytes are copied once, from the page cache to their place. The kernel allows that to the
 * same user, also where it refuses cross-memory attach.
 */
#include <uct/shm/shm.h>

#include <ucs/sys/file.h>

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

ucs_status_t shm_register_segments(uct_link_t *base, const uct_segment_t *segments, size_t count,
                                   uint64_t region, uct_key_t *key)
{
    const shm_link_t *link = (shm_link_t *)base;
    shm_segments_key_t list = {shm_buffer_key(link, segments, region), count};

    if (!shm_cma_is_allowed(base->iface->transport))
        return UCS_ERR_UNSUPPORTED;
    return uct_key_pack(&list, sizeof(list), key);
}

static bool is_file_of(const struct stat *file, const uct_segment_t *segment)
{
    return S_ISREG(file->st_mode) && file->st_dev == segment->device &&
           file->st_ino == segment->inode;
}

/*
 * The path may mean another file by now, or another process where /proc is another namespace's.
 * So it is looked at before opening, which would disturb a device or a pipe, and again after.
 */
static ucs_status_t read_file(shm_link_t *link, const uct_segment_t *segment, void *to,
                              size_t length)
{
    struct stat file;
    char path[48];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", (int)link->process->pid, segment->fd);
    if (stat(path, &file) != 0 || !is_file_of(&file, segment))
        return UCS_ERR_UNSUPPORTED;

    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return UCS_ERR_UNSUPPORTED;

    bool is_read = fstat(fd, &file) == 0 && is_file_of(&file, segment) &&
                   ucs_file_read(fd, segment->start, to, length);
    close(fd);
    if (is_read)
        ucs_count(link->base.iface->worker.counters, UCS_COUNTER_SHM_FILE_BYTES, length);
    return is_read ? UCS_OK : UCS_ERR_IO_ERROR;
}

ucs_status_t shm_read_segments(shm_link_t *link, const shm_segments_key_t *list, char *to,
                               size_t length)
{
    uct_segment_t segments[UCT_MAX_SEGMENTS];
    shm_key_t memory = list->table;

    if (list->count > UCT_MAX_SEGMENTS || memory.epoch == 0)
        return UCS_ERR_INVALID_PARAM;

    ucs_status_t status =
        shm_copy(link, &memory, segments, list->count * sizeof(*segments), false, NULL);
    for (size_t i = 0; status == UCS_OK && i < list->count && length > 0; i++) {
        size_t piece = ucs_size_min(segments[i].length, length);

        if (piece == 0)
            continue;
        memory.address = segments[i].start;
        status = segments[i].fd < 0 ? shm_copy(link, &memory, to, piece, false, NULL)
                                    : read_file(link, &segments[i], to, piece);
        to += piece;
        length -= piece;
    }
    if (status == UCS_OK && length > 0)
        return UCS_ERR_INVALID_PARAM;
    return status == UCS_OK && shm_is_withdrawn(link, &memory) ? UCS_ERR_CANCELED : status;
}

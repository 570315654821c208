/* Tables of segments, for sends that take parts of files as they lie. */
#include "binding.h"

#include <ucp/base/segments.h>
#include <ucp/conn/ep.h>
#include <ucs/sys/system.h>

#include <fcntl.h>
#include <limits.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(sizeof(uct_segment_t) == 40 && UCT_MAX_SEGMENTS == 32, "repeated in Segments.java");

/* The same on every processor that Laneway runs on. */
#define CACHESTAT_SYSCALL 451

/* By cachestat, which Linux has from 6.5 and glibc does not wrap. */
static bool is_cached(int fd, off_t offset, off_t length)
{
    uint64_t range[] = {(uint64_t)offset, (uint64_t)length};
    uint64_t pages[5]; /* the first counts those in the cache */
    off_t page = (off_t)ucs_page_size();

    return syscall(CACHESTAT_SYSCALL, fd, range, pages, 0) == 0 &&
           pages[0] == (uint64_t)((offset + length - 1) / page - offset / page + 1);
}

/* Waits until the range is in the page cache, without copying it. False if it is not all there. */
static bool load(int fd, off_t offset, off_t length)
{
    if (is_cached(fd, offset, length)) {
        return true;
    }

    int sink = open("/dev/null", O_WRONLY | O_CLOEXEC);
    off_t end = offset + length;

    if (sink < 0) {
        return false;
    }
    while (offset < end) {
        if (sendfile(sink, fd, &offset, (size_t)(end - offset)) <= 0) {
            break;
        }
    }
    close(sink);
    return offset == end;
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_segmentOpen(JNIEnv *env, jclass cls, jlong entry,
                                                               jbyteArray path, jlong offset,
                                                               jint length)
{
    jsize path_length = (*env)->GetArrayLength(env, path);
    char name[PATH_MAX];
    struct stat file;
    int fd;

    if (path_length >= PATH_MAX) {
        return -1;
    }
    (*env)->GetByteArrayRegion(env, path, 0, path_length, (jbyte *)name);
    name[path_length] = '\0';
    fd = open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        return -1;
    }
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || offset < 0 ||
        offset > file.st_size - length || !load(fd, offset, length)) {
        close(fd);
        return -1;
    }
    *(uct_segment_t *)to_pointer(entry) = (uct_segment_t){.start = (uint64_t)offset,
                                                          .length = (uint64_t)length,
                                                          .device = file.st_dev,
                                                          .inode = file.st_ino,
                                                          .fd = fd};
    return fd;
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_segmentOfMemory(JNIEnv *env, jclass cls,
                                                                   jlong entry, jlong address,
                                                                   jint length)
{
    *(uct_segment_t *)to_pointer(entry) =
        (uct_segment_t){.start = (uint64_t)address, .length = (uint64_t)length, .fd = -1};
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_closeDescriptor(JNIEnv *env, jclass cls, jint fd)
{
    close(fd);
}

JNIEXPORT jboolean JNICALL Java_org_laneway_jni_Native_endpointTakesFiles(JNIEnv *env, jclass cls,
                                                                          jlong endpoint,
                                                                          jboolean peer_opens_files)
{
    const ucp_lane_t *lane = ((const ucp_ep_t *)to_pointer(endpoint))->conn->lane;

    /* A local peer reads files only where it may use the bulk lane. */
    return lane != NULL &&
           (lane->ops->files != NULL || (peer_opens_files && lane->ops->segments != NULL &&
                                         lane->iface->transport->bulk_name != NULL));
}

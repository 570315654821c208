#include <ucs/sys/system.h>

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_once_t host_once = PTHREAD_ONCE_INIT;
static char host_name[HOST_NAME_MAX + 1];
static uint64_t host_id;

uint64_t ucs_checksum(const void *data, size_t length)
{
    const uint8_t *bytes = data;
    uint64_t sum = UINT64_C(0xcbf29ce484222325); /* FNV-1a */

    for (size_t i = 0; i < length; i++)
        sum = (sum ^ bytes[i]) * UINT64_C(0x100000001b3);
    return sum ^ (sum >> 32);
}

/* For sandboxes without getrandom: the kernel gives every program 16 random bytes. */
static uint64_t id_from_startup_seed(void)
{
    static _Atomic uint64_t count;
    uint64_t seed[5] = {ucs_now_ns(), (uint64_t)getpid(), atomic_fetch_add(&count, 1)};

    memcpy(&seed[3], (const void *)getauxval(AT_RANDOM), 16);
    return ucs_checksum(seed, sizeof(seed));
}

uint64_t ucs_random_id(void)
{
    uint64_t id = 0;

    while (id == 0) {
        if (getrandom(&id, sizeof(id), GRND_NONBLOCK) != sizeof(id))
            id = id_from_startup_seed();
    }
    return id;
}

static void identify_host(void)
{
    char boot_id[64];
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, boot_id, sizeof(boot_id));

    if (fd >= 0)
        close(fd);
    gethostname(host_name, sizeof(host_name) - 1);
    host_id = length > 0 ? ucs_checksum(boot_id, (size_t)length)
                         : ucs_checksum(host_name, strlen(host_name));
}

uint64_t ucs_host_id(void)
{
    pthread_once(&host_once, identify_host);
    return host_id;
}

const char *ucs_host_name(void)
{
    pthread_once(&host_once, identify_host);
    return host_name;
}

uint64_t ucs_network_namespace_id(void)
{
    struct stat info;

    return stat("/proc/thread-self/ns/net", &info) == 0 ? info.st_ino : 0;
}

size_t ucs_page_size(void)
{
    return (size_t)getpagesize();
}

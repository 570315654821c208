/* Thin covers of the C library for stock binaries. */
#include <compat/compat.h>

#include <stdlib.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

void *ucs_malloc(size_t size, const char *purpose)
{
    return malloc(size);
}

void ucs_free(void *memory)
{
    free(memory);
}

size_t ucs_get_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

long ucs_sys_get_num_cpus(void)
{
    return sysconf(_SC_NPROCESSORS_CONF);
}

int ucs_sys_getaffinity(cpu_set_t *cpus)
{
    return sched_getaffinity(0, sizeof(*cpus), cpus);
}

int ucs_sys_setaffinity(cpu_set_t *cpus)
{
    return sched_setaffinity(0, sizeof(*cpus), cpus);
}

uint64_t ucs_generate_uuid(uint64_t seed)
{
    uint64_t id;

    if (getrandom(&id, sizeof(id), GRND_NONBLOCK) != sizeof(id)) {
        /* It has to be unique, not secret. */
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        id = ((uint64_t)getpid() << 40) ^ ((uint64_t)now.tv_sec << 30) ^ (uint64_t)now.tv_nsec;
    }
    return id ^ seed;
}

void ucs_load_modules(const char *framework, const char *modules, void *once, unsigned flags)
{
}

void ucs_empty_function(void)
{
}

ucs_status_t ucs_empty_function_return_success(void)
{
    return UCS_OK;
}

/* Thin covers of the C library for stock binaries. */
#include <compat/compat.h>
#include <ucs/sys/system.h>

#include <stdlib.h>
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
    return ucs_page_size();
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
    return ucs_random_id() ^ seed;
}

uint64_t ucs_get_system_id(void)
{
    return ucs_host_id();
}

void ucs_spinlock_destroy(pthread_spinlock_t *lock)
{
    pthread_spin_destroy(lock);
}

void ucs_recursive_spinlock_destroy(pthread_spinlock_t *lock)
{
    pthread_spin_destroy(lock);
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

/* All of libucm. ucm.h says why there is nothing to do. */
#include <ucm/api/ucm.h>

void ucm_set_external_event(int events)
{
}

void ucm_unset_external_event(int events)
{
}

void ucm_vm_mmap(void *address, size_t length)
{
}

void ucm_vm_munmap(void *address, size_t length)
{
}

ucs_status_t ucm_test_events(int events)
{
    return UCS_OK;
}

ucs_status_t ucm_test_external_events(int events)
{
    return UCS_OK;
}

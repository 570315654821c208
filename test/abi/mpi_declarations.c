/* What the builds of Open MPI and MPICH need from Laneway's headers, beyond the declarations of
 * ucp.h that are compared with UCX's one by one. It passes by compiling. */
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>
#include <ucs/type/status.h>
#include <uct/api/version.h>

#if UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR) < UCP_VERSION(1, 9)
#error "Both MPIs would refuse this version"
#endif

#if UCT_VERNO_MAJOR <= 1 && UCT_VERNO_MINOR <= 8
#error "Open MPI 4 would try to build btl/uct"
#endif

#if UCT_VERNO_MAJOR > 1 || (UCT_VERNO_MAJOR == 1 && UCT_VERNO_MINOR >= 9)
#error "Open MPI 5 would try to build btl/uct"
#endif

ucs_status_t use_memory_events(void *address, size_t length)
{
    UCS_STATIC_ASSERT(sizeof(ucp_datatype_t) >= sizeof(void *));

    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    ucm_vm_munmap(address, length);
    if (ucm_test_events(UCM_EVENT_VM_UNMAPPED) == UCS_OK)
        return UCS_OK;
    return ucm_test_external_events(UCM_EVENT_VM_UNMAPPED);
}

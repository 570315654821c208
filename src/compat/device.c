/* The host's side of calls from GPU kernels. ucp_init accepts UCP_FEATURE_DEVICE, since NIXL always
 * asks for it. These are the only calls that need it, and they refuse. */
#include <compat/compat.h>

#include <stdio.h>

static ucs_status_t refuse(const char *name)
{
    fprintf(stderr,
            "laneway: %s is not supported. Laneway has no calls from GPU kernels: start transfers "
            "from the host.\n",
            name);
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_device_local_mem_list_create(const void *params, void **list_p)
{
    return refuse(__func__);
}

ucs_status_t ucp_device_remote_mem_list_create(const void *params, void **list_p)
{
    return refuse(__func__);
}

void ucp_device_mem_list_release(void *list)
{
    refuse(__func__);
}

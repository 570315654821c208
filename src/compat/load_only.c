/* The load-only symbols: names that stock binaries must resolve before they start, and never call
 * on Laneway. A call prints the name and fails. This file is compiled once for each library. */
#include <ucs/type/status.h>

#include <stdio.h>

/* Straight to stderr: no log level may hide this. */
static void report_call(const char *name)
{
    fprintf(stderr,
            "laneway: %s is not supported. Laneway offers the UCP interface only: turn off the "
            "component that calls this, or run the program on UCX.\n",
            name);
}

/* The arguments are never read, and on every Linux ABI the caller disposes of them. The suffix is
 * how the real function reports a failure. */
#define LOAD_ONLY(type, name, result) \
    type name(void)                   \
    {                                 \
        report_call(#name);           \
        return result;                \
    }
#define LOAD_ONLY_STATUS(name) LOAD_ONLY(ucs_status_t, name, UCS_ERR_UNSUPPORTED)
#define LOAD_ONLY_ZERO(name) LOAD_ONLY(uint64_t, name, 0)
#define LOAD_ONLY_NULL(name) LOAD_ONLY(void *, name, NULL)
#define LOAD_ONLY_VOID(name) LOAD_ONLY(void, name, )

#ifndef COMPAT_LIBUCT

/* For the UCT paths of Open MPI 5 and of UCX's ucx_perftest. */
LOAD_ONLY_VOID(ucs_async_context_cleanup)
LOAD_ONLY_STATUS(ucs_async_context_create)
LOAD_ONLY_VOID(ucs_async_context_destroy)
LOAD_ONLY_STATUS(ucs_async_context_init)
LOAD_ONLY_STATUS(ucs_empty_function_do_assert)
LOAD_ONLY_NULL(ucs_stats_get_root)
LOAD_ONLY_STATUS(ucs_string_set_add)
LOAD_ONLY_VOID(ucs_string_set_cleanup)
LOAD_ONLY_VOID(ucs_string_set_init)
LOAD_ONLY_STATUS(ucs_string_set_print_sorted)

/* For libucc, which calls them only if it was built for profiling. */
LOAD_ONLY_VOID(ucs_profile_cleanup)
LOAD_ONLY_STATUS(ucs_profile_init)

#else

/* UCX's UCT interface. Each of these needs a component, or has no use without one. */
LOAD_ONLY_STATUS(uct_component_query)
LOAD_ONLY_VOID(uct_config_release)
LOAD_ONLY_STATUS(uct_ep_connect_to_ep)
LOAD_ONLY_STATUS(uct_ep_create)
LOAD_ONLY_VOID(uct_ep_destroy)
LOAD_ONLY_STATUS(uct_ep_get_address)
LOAD_ONLY_VOID(uct_iface_close)
LOAD_ONLY_STATUS(uct_iface_get_address)
LOAD_ONLY_STATUS(uct_iface_get_device_address)
LOAD_ONLY_ZERO(uct_iface_is_reachable)
LOAD_ONLY_STATUS(uct_iface_mem_alloc)
LOAD_ONLY_VOID(uct_iface_mem_free)
LOAD_ONLY_STATUS(uct_iface_open)
LOAD_ONLY_STATUS(uct_iface_query)
LOAD_ONLY_STATUS(uct_iface_set_am_handler)
LOAD_ONLY_VOID(uct_md_close)
LOAD_ONLY_STATUS(uct_md_config_read)
LOAD_ONLY_STATUS(uct_md_iface_config_read)
LOAD_ONLY_STATUS(uct_md_mem_dereg)
LOAD_ONLY_STATUS(uct_md_mem_reg)
LOAD_ONLY_STATUS(uct_md_mkey_pack)
LOAD_ONLY_STATUS(uct_md_mkey_pack_v2)
LOAD_ONLY_STATUS(uct_md_open)
LOAD_ONLY_STATUS(uct_md_query)
LOAD_ONLY_STATUS(uct_md_query_tl_resources)
LOAD_ONLY_VOID(uct_release_tl_resource_list)
LOAD_ONLY_STATUS(uct_rkey_release)
LOAD_ONLY_STATUS(uct_rkey_unpack)
LOAD_ONLY_STATUS(uct_worker_create)
LOAD_ONLY_VOID(uct_worker_destroy)

#endif

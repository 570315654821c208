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
#define LOAD_ONLY_TEXT(name) LOAD_ONLY(const char *, name, "(unsupported)")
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

/* For libucc, which Open MPI 5 always loads and by default does not use. */
LOAD_ONLY_STATUS(ucs_config_clone_allow_list)
LOAD_ONLY_STATUS(ucs_config_clone_array)
LOAD_ONLY_STATUS(ucs_config_clone_int)
LOAD_ONLY_STATUS(ucs_config_clone_log_comp)
LOAD_ONLY_STATUS(ucs_config_clone_string)
LOAD_ONLY_STATUS(ucs_config_clone_table)
LOAD_ONLY_STATUS(ucs_config_clone_uint)
LOAD_ONLY_STATUS(ucs_config_clone_ulong)
LOAD_ONLY_VOID(ucs_config_doc_nop)
LOAD_ONLY_VOID(ucs_config_help_allow_list)
LOAD_ONLY_VOID(ucs_config_help_array)
LOAD_ONLY_VOID(ucs_config_help_bitmap)
LOAD_ONLY_VOID(ucs_config_help_enum)
LOAD_ONLY_VOID(ucs_config_help_generic)
LOAD_ONLY_VOID(ucs_config_help_table)
LOAD_ONLY_STATUS(ucs_config_parser_fill_opts)
LOAD_ONLY_VOID(ucs_config_parser_print_opts)
LOAD_ONLY_VOID(ucs_config_parser_release_opts)
LOAD_ONLY_STATUS(ucs_config_parser_set_value)
LOAD_ONLY_VOID(ucs_config_release_allow_list)
LOAD_ONLY_VOID(ucs_config_release_array)
LOAD_ONLY_VOID(ucs_config_release_nop)
LOAD_ONLY_VOID(ucs_config_release_string)
LOAD_ONLY_VOID(ucs_config_release_table)
LOAD_ONLY_ZERO(ucs_config_sprintf_allow_list)
LOAD_ONLY_ZERO(ucs_config_sprintf_array)
LOAD_ONLY_ZERO(ucs_config_sprintf_bitmap)
LOAD_ONLY_ZERO(ucs_config_sprintf_bool)
LOAD_ONLY_ZERO(ucs_config_sprintf_enum)
LOAD_ONLY_ZERO(ucs_config_sprintf_memunits)
LOAD_ONLY_ZERO(ucs_config_sprintf_string)
LOAD_ONLY_ZERO(ucs_config_sprintf_uint)
LOAD_ONLY_ZERO(ucs_config_sprintf_ulong)
LOAD_ONLY_ZERO(ucs_config_sprintf_ulunits)
LOAD_ONLY_ZERO(ucs_config_sscanf_allow_list)
LOAD_ONLY_ZERO(ucs_config_sscanf_array)
LOAD_ONLY_ZERO(ucs_config_sscanf_bitmap)
LOAD_ONLY_ZERO(ucs_config_sscanf_bool)
LOAD_ONLY_ZERO(ucs_config_sscanf_enum)
LOAD_ONLY_ZERO(ucs_config_sscanf_memunits)
LOAD_ONLY_ZERO(ucs_config_sscanf_string)
LOAD_ONLY_ZERO(ucs_config_sscanf_table)
LOAD_ONLY_ZERO(ucs_config_sscanf_uint)
LOAD_ONLY_ZERO(ucs_config_sscanf_ulong)
LOAD_ONLY_ZERO(ucs_config_sscanf_ulunits)
LOAD_ONLY_ZERO(ucs_get_system_id)
LOAD_ONLY_TEXT(ucs_memunits_range_str)
LOAD_ONLY_TEXT(ucs_memunits_to_str)
LOAD_ONLY_VOID(ucs_mpool_cleanup)
LOAD_ONLY_NULL(ucs_mpool_get)
LOAD_ONLY_VOID(ucs_mpool_hugetlb_free)
LOAD_ONLY_STATUS(ucs_mpool_hugetlb_malloc)
LOAD_ONLY_STATUS(ucs_mpool_init)
LOAD_ONLY_VOID(ucs_mpool_params_reset)
LOAD_ONLY_VOID(ucs_mpool_put)
LOAD_ONLY_VOID(ucs_profile_cleanup)
LOAD_ONLY_STATUS(ucs_profile_init)
LOAD_ONLY_VOID(ucs_recursive_spinlock_destroy)
LOAD_ONLY_VOID(ucs_spinlock_destroy)
LOAD_ONLY_STATUS(ucs_str_to_memunits)

/* UCC's tables of settings point at this, and only the functions above would read it. */
uint64_t ucs_config_array_string[8];

/* UCC's classes name this as their base. */
uint64_t void_class[5];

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

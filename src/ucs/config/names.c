/* Tells UCX's other settings, which job scripts carry, from typing mistakes. */
#include <ucs/config/sources.h>

#include <ucs/sys/arith.h>

#include <string.h>

#define MAX_NAME 64

/* Every name that starts like one of these tunes a part of UCX that Laneway does not have. */
static const char *const ignored_families[] = {
    "ASYNC_", "CMA_",     "CUDA_", "DC_",       "GAUDI_", "GDR_COPY_", "GGA_",     "GVA_",
    "IB_",    "KNEM_",    "MEM_",  "MEMTRACK_", "MM_",    "POSIX_",    "PROFILE_", "RCACHE_",
    "RC_",    "RDMA_CM_", "ROCM_", "SELF_",     "SCOPY_", "SM_",       "SRD_",     "SYSV_",
    "TCP_",   "TM_",      "UD_",   "UGNI_",     "VFS_",   "XPMEM_",    "ZE_"};

static const char *const ignored_names[] = {"ACC_DEVICES",
                                            "ADAPTIVE_PROGRESS",
                                            "ADDRESS_DEBUG_INFO",
                                            "ADDRESS_VERSION",
                                            "ALLOC_PRIO",
                                            "ATOMIC_MODE",
                                            "BCOPY_BW",
                                            "BCOPY_THRESH",
                                            "BUILTIN_MEMCPY_MAX",
                                            "BUILTIN_MEMCPY_MIN",
                                            "CM_USE_ALL_DEVICES",
                                            "CONNECT_ALL_TO_ALL",
                                            "DEBUG_SIGNO",
                                            "DISTANCE_BW",
                                            "DISTANCE_LAT",
                                            "DYNAMIC_TL_PROGRESS_FACTOR",
                                            "DYNAMIC_TL_SWITCH_INTERVAL",
                                            "ERROR_MAIL_FOOTER",
                                            "ERROR_MAIL_TO",
                                            "ERROR_SIGNALS",
                                            "EXTRA_OP_ATTR_FLAGS",
                                            "FENCE_MODE",
                                            "FLUSH_WORKER_EPS",
                                            "GDB_COMMAND",
                                            "HANDLE_ERRORS",
                                            "KEEPALIVE_INTERVAL",
                                            "KEEPALIVE_NUM_EPS",
                                            "LISTENER_BACKLOG",
                                            "LOG_BUFFER",
                                            "LOG_DATA_SIZE",
                                            "LOG_FILE_FILTER",
                                            "LOG_FILE_ROTATE",
                                            "LOG_FILE_SIZE",
                                            "LOG_LEVEL_TRIGGER",
                                            "LOG_PRINT_ENABLE",
                                            "MAX_COMPONENT_MDS",
                                            "MAX_EAGER_LANES",
                                            "MAX_EAGER_RAILS",
                                            "MAX_HCA_PER_GPU",
                                            "MAX_PRIORITY_EPS",
                                            "MAX_RMA_LANES",
                                            "MAX_RMA_RAILS",
                                            "MAX_RNDV_LANES",
                                            "MAX_WORKER_ADDRESS_NAME",
                                            "MAX_WORKER_NAME",
                                            "MEMTYPE_CACHE",
                                            "MEMTYPE_COPY_ENABLE",
                                            "MEMTYPE_REG_WHOLE_ALLOC_TYPES",
                                            "MIN_RMA_CHUNK_SIZE",
                                            "MIN_RNDV_CHUNK_SIZE",
                                            "MODULES",
                                            "MODULE_LOG_LEVEL",
                                            "MPOOL_FIFO",
                                            "MULTI_LANE_MAX_RATIO",
                                            "MULTI_PATH_RATIO",
                                            "NODE_LOCAL_ID",
                                            "NUM_EPS",
                                            "NUM_PPN",
                                            "PLUGIN_PATH",
                                            "PREFER_OFFLOAD",
                                            "PRINT_TRANSPORT_TABLES",
                                            "PROTOS",
                                            "PROTO_EMULATION_ENABLE",
                                            "PROTO_ENABLE",
                                            "PROTO_INDIRECT_ID",
                                            "PROTO_INFO_DIR",
                                            "PROTO_OVERHEAD",
                                            "PROTO_REQUEST_RESET",
                                            "RECOVERY_RETRIES",
                                            "REG_NONBLOCK_FALLBACK",
                                            "REG_NONBLOCK_MEM_TYPES",
                                            "RESOLVE_REMOTE_EP_ID",
                                            "RKEY_MPOOL_MAX_MD",
                                            "RKEY_PTR_SEG_SIZE",
                                            "RMA_PPLN_ENABLE",
                                            "RMA_ZCOPY_MAX_SEG_SIZE",
                                            "RNDV_ALIGN_THRESH",
                                            "RNDV_FRAG_ALLOC_COUNT",
                                            "RNDV_FRAG_MEM_TYPE",
                                            "RNDV_FRAG_MEM_TYPES",
                                            "RNDV_FRAG_SIZE",
                                            "RNDV_MEMTYPE_DIRECT_SIZE",
                                            "RNDV_PERF_DIFF",
                                            "RNDV_PIPELINE_ERROR_HANDLING",
                                            "RNDV_PIPELINE_SEND_THRESH",
                                            "RNDV_PIPELINE_SHM_ENABLE",
                                            "RNDV_PUT_FORCE_FLUSH",
                                            "RNDV_SCHEME",
                                            "RNDV_SEND_NBR_THRESH",
                                            "RNDV_THRESH_FALLBACK",
                                            "RX_MPOOL_SIZES",
                                            "SA_DATA_VERSION",
                                            "SEG_SIZE",
                                            "SELECT_DISTANCE_MD",
                                            "SHM_DEVICES",
                                            "SINGLE_NET_DEVICE",
                                            "SOCKADDR_AUX_TLS",
                                            "SOCKADDR_CM_ENABLE",
                                            "SOCKADDR_TLS_PRIORITY",
                                            "STATS_FILTER",
                                            "STATS_FORMAT",
                                            "STATS_TRIGGER",
                                            "TOPO_PRIO",
                                            "UNIFIED_MODE",
                                            "USE_MT_MUTEX",
                                            "WARN_INVALID_CONFIG",
                                            "WIREUP_VIA_AM_LANE",
                                            "ZCOPY_THRESH"};

/* Edits from one name to the other, where swapping two neighbours is one. */
static size_t distance(const char *a, const char *b)
{
    unsigned char cost[MAX_NAME + 1][MAX_NAME + 1];
    size_t a_length = strlen(a), b_length = strlen(b);

    if (a_length > MAX_NAME || b_length > MAX_NAME)
        return MAX_NAME;
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t best = i + j;

            if (i > 0 && j > 0) {
                best = cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]);
                best = ucs_size_min(best, ucs_size_min(cost[i - 1][j], cost[i][j - 1]) + 1);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = ucs_size_min(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[a_length][b_length];
}

static void consider(const char *name, const char *candidate, const char **nearest, size_t *limit)
{
    size_t edits = distance(name, candidate);

    if (edits < *limit) {
        *nearest = candidate;
        *limit = edits;
    }
}

static bool is_in_ignored_family(const char *name)
{
    for (size_t i = 0; i < ucs_static_array_size(ignored_families); i++) {
        if (strncmp(name, ignored_families[i], strlen(ignored_families[i])) == 0)
            return true;
    }
    return false;
}

const char *ucs_setting_nearest(const char *name)
{
    /* Names within a family differ by little, and so do short ones. */
    size_t limit = strlen(name) < 7 || is_in_ignored_family(name) ? 2 : strlen(name) < 12 ? 3 : 4;
    const char *nearest = NULL;

    for (size_t i = 0; i < ucs_setting_count; i++)
        consider(name, ucs_setting_table[i].name, &nearest, &limit);
    consider(name, "CONFIG_DIR", &nearest, &limit);
    for (size_t i = 0; i < ucs_static_array_size(ignored_names); i++)
        consider(name, ignored_names[i], &nearest, &limit);
    return nearest;
}

bool ucs_setting_is_ignored(const char *name)
{
    for (size_t i = 0; i < ucs_static_array_size(ignored_names); i++) {
        if (strcmp(name, ignored_names[i]) == 0)
            return true;
    }
    return is_in_ignored_family(name) && ucs_setting_nearest(name) == NULL;
}

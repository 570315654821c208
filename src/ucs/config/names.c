/* UCX's names: its other names for our settings, those that we ignore, and typing mistakes. */
#include <ucs/config/sources.h>

#include <ucs/config/text.h>
#include <ucs/sys/arith.h>

#include <fnmatch.h>
#include <string.h>

#define MAX_NAME 64

/*
 * Our one verbs transport does the work of several of UCX's, so it takes the settings of each.
 * Those of RC come first, from the most specific to the most general as in UCX.
 */
#define FOR_RC(name) "RC_VERBS_" name " RC_MLX5_" name " RC_" name " "
#define FOR_DC(name) "DC_MLX5_" name " DC_" name " "
#define FOR_UD(name) "UD_VERBS_" name " UD_MLX5_" name " UD_" name
#define FOR_IB(name) FOR_RC(name) "IB_" name " " FOR_DC(name) FOR_UD(name)

/* A setting, and all the names that it has, in falling order of precedence. */
static const char *const synonyms[][2] = {
    {"MAX_RNDV_RAILS", "MAX_RNDV_RAILS MAX_RNDV_LANES"},
    {"IB_PKEY", FOR_IB("PKEY")},
    {"IB_SL", FOR_IB("SL")},
    {"IB_TRAFFIC_CLASS", FOR_IB("TRAFFIC_CLASS")},
    {"IB_PATH_MTU", FOR_IB("PATH_MTU")},
    {"IB_RX_QUEUE_LEN", FOR_IB("RX_QUEUE_LEN")},
    {"IB_NUM_PATHS", FOR_IB("NUM_PATHS")},
    {"RC_MAX_NUM_EPS", "RC_VERBS_MAX_NUM_EPS RC_MLX5_MAX_NUM_EPS RC_MAX_NUM_EPS"},
    {"RC_TIMEOUT", FOR_RC("TIMEOUT") FOR_DC("TIMEOUT")},
    {"RC_RETRY_COUNT", FOR_RC("RETRY_COUNT") FOR_DC("RETRY_COUNT")},
    {"RCACHE_MAX_REGIONS", "IB_RCACHE_MAX_REGIONS RCACHE_MAX_REGIONS"},
    {"RCACHE_MAX_SIZE", "IB_RCACHE_MAX_SIZE RCACHE_MAX_SIZE"},
    {"GPU_IPC_CACHE_MAX_REGIONS", "GPU_IPC_CACHE_MAX_REGIONS CUDA_IPC_CACHE_MAX_REGIONS"},
    {"GPU_IPC_CACHE_MAX_SIZE", "GPU_IPC_CACHE_MAX_SIZE CUDA_IPC_CACHE_MAX_SIZE"},
};

/* Any other name that starts like one of these tunes a part of UCX that Laneway lacks. */
static const char *const ignored_families[] = {
    "ASYNC_", "CMA_",     "CUDA_", "DC_",       "GAUDI_", "GDR_COPY_", "GGA_",     "GVA_",
    "IB_",    "KNEM_",    "MEM_",  "MEMTRACK_", "MM_",    "POSIX_",    "PROFILE_", "RCACHE_",
    "RC_",    "RDMA_CM_", "ROCM_", "SELF_",     "SCOPY_", "SM_",       "SRD_",     "SYSV_",
    "TCP_",   "TM_",      "UD_",   "UGNI_",     "VFS_",   "XPMEM_",    "ZE_"};

static const char ignored_names[] =
    "ACC_DEVICES ADAPTIVE_PROGRESS ADDRESS_DEBUG_INFO ADDRESS_VERSION ALLOC_PRIO ATOMIC_MODE "
    "BCOPY_BW BCOPY_THRESH BUILTIN_MEMCPY_MAX BUILTIN_MEMCPY_MIN CM_USE_ALL_DEVICES "
    "CONNECT_ALL_TO_ALL DEBUG_SIGNO DISTANCE_BW DISTANCE_LAT DYNAMIC_TL_PROGRESS_FACTOR "
    "DYNAMIC_TL_SWITCH_INTERVAL ERROR_MAIL_FOOTER ERROR_MAIL_TO ERROR_SIGNALS EXTRA_OP_ATTR_FLAGS "
    "FENCE_MODE FLUSH_WORKER_EPS GDB_COMMAND HANDLE_ERRORS KEEPALIVE_INTERVAL KEEPALIVE_NUM_EPS "
    "LISTENER_BACKLOG LOG_BUFFER LOG_DATA_SIZE LOG_FILE_FILTER LOG_FILE_ROTATE LOG_FILE_SIZE "
    "LOG_LEVEL_TRIGGER LOG_PRINT_ENABLE MAX_COMPONENT_MDS MAX_EAGER_LANES MAX_EAGER_RAILS "
    "MAX_HCA_PER_GPU MAX_PRIORITY_EPS MAX_RMA_LANES MAX_RMA_RAILS MAX_WORKER_ADDRESS_NAME "
    "MAX_WORKER_NAME MEMTYPE_CACHE MEMTYPE_COPY_ENABLE MEMTYPE_REG_WHOLE_ALLOC_TYPES "
    "MIN_RMA_CHUNK_SIZE MIN_RNDV_CHUNK_SIZE MODULES MODULE_LOG_LEVEL MPOOL_FIFO "
    "MULTI_LANE_MAX_RATIO MULTI_PATH_RATIO NODE_LOCAL_ID NUM_EPS NUM_PPN PLUGIN_PATH "
    "PREFER_OFFLOAD PRINT_TRANSPORT_TABLES PROTOS PROTO_EMULATION_ENABLE PROTO_ENABLE "
    "PROTO_INDIRECT_ID PROTO_INFO_DIR PROTO_OVERHEAD PROTO_REQUEST_RESET RECOVERY_RETRIES "
    "REG_NONBLOCK_FALLBACK REG_NONBLOCK_MEM_TYPES RESOLVE_REMOTE_EP_ID RKEY_MPOOL_MAX_MD "
    "RKEY_PTR_SEG_SIZE RMA_PPLN_ENABLE RMA_ZCOPY_MAX_SEG_SIZE RNDV_ALIGN_THRESH "
    "RNDV_FRAG_ALLOC_COUNT RNDV_FRAG_MEM_TYPE RNDV_FRAG_MEM_TYPES RNDV_FRAG_SIZE "
    "RNDV_MEMTYPE_DIRECT_SIZE RNDV_PERF_DIFF RNDV_PIPELINE_ERROR_HANDLING "
    "RNDV_PIPELINE_SEND_THRESH RNDV_PIPELINE_SHM_ENABLE RNDV_PUT_FORCE_FLUSH RNDV_SCHEME "
    "RNDV_SEND_NBR_THRESH RNDV_THRESH_FALLBACK RX_MPOOL_SIZES SA_DATA_VERSION SELECT_DISTANCE_MD "
    "SHM_DEVICES SINGLE_NET_DEVICE SOCKADDR_AUX_TLS SOCKADDR_CM_ENABLE SOCKADDR_TLS_PRIORITY "
    "STATS_FILTER STATS_FORMAT STATS_TRIGGER TOPO_PRIO UNIFIED_MODE USE_MT_MUTEX "
    "WARN_INVALID_CONFIG WIREUP_VIA_AM_LANE ZCOPY_THRESH";

/* Ignored settings of transports, without the transport. UCX 1.13 takes all, and 1.22 a few. */
static const char ignored_short_names[] =
    "ADDR_TYPE ALLOC AR_ENABLE BW CM_FAILURE CM_REUSEADDR COMPACT_AV CONN_NB CQE_ZIPPING_ENABLE "
    "DCI_FULL_HANDSHAKE DCI_KA_FULL_HANDSHAKE DCT_FULL_HANDSHAKE DEVICE_SPECS DIR DM_COUNT "
    "DM_SIZE ERROR_HANDLING ETH_DGID_CHECK ETH_PAUSE_ON EXP_BACKOFF FAILURE FC_ENABLE "
    "FC_HARD_REQ_TIMEOUT FC_HARD_THRESH FC_SOFT_THRESH FC_WND_SIZE FENCE FIFO_ELEM_SIZE "
    "FIFO_HUGETLB FIFO_MAX_POLL FIFO_RELEASE_FACTOR FIFO_SIZE FLUSH_MODE FORK_INIT HOP_LIMIT "
    "HUGETLB_MODE INDIRECT_ATOMIC IS_GLOBAL KEEPCNT KEEPIDLE KEEPINTVL LID_PATH_BITS "
    "LINGER_TIMEOUT LOG_ACK_REQ_FREQ MAX_AM_HDR MAX_BCOPY MAX_CONN_RETRIES MAX_GET_ZCOPY "
    "MAX_IDLE_RKEY_COUNT MAX_IOV MAX_NUM_EPS MAX_POLL MAX_RD_ATOMIC MAX_SHORT MAX_WINDOW "
    "MEMORY_INVALIDATE MIN_POKE_TIME MLX5_DEVX MLX5_DEVX_OBJECTS MMIO_MODE NODELAY NUM_DCI "
    "NUM_DEVICES NUM_PATHS ODP_MAX_SIZE ODP_NUMA_POLICY ODP_PREFETCH PCI_BW PCI_RELAXED_ORDERING "
    "PREFER_DEFAULT PREFER_NEAREST_DEVICE PRIV_DATA_LEN PUT_ENABLE QUOTA RAND_DCI_SEED RCVBUF "
    "REG_METHODS REG_MT_BIND REG_MT_CHUNK REG_MT_THRESH RESERVED_QPN REUSEADDR RNR_RETRY_COUNT "
    "RNR_TIMEOUT ROCE_LOCAL_SUBNET ROCE_PATH_FACTOR ROCE_SUBNET_PREFIX_LEN RX_ASYNC_MAX_POLL "
    "RX_BUFS_GROW RX_INLINE RX_MAX_BATCH RX_MAX_BUFS RX_MAX_POLL RX_QUEUE_LEN_INIT RX_SEG_SIZE "
    "SENDV_THRESH SNDBUF SOURCE_ADDRESS SRQ_TOPO SUBNET_PREFIX SYN_CNT TIMER_BACKOFF TIMER_TICK "
    "TX_BUFS_GROW TX_CQ_LEN TX_CQ_MODERATION TX_INLINE_RESP TX_MAX_BATCH TX_MAX_BB TX_MAX_BUFS "
    "TX_MAX_POLL TX_MAX_WR TX_MIN_INLINE TX_MIN_SGE TX_NUM_GET_BYTES TX_NUM_GET_OPS TX_POLICY "
    "TX_POLL_ALWAYS TX_QUEUE_LEN TX_QUOTA TX_SEG_SIZE USE_PROC_LINK";

static const char *names_of(const ucs_setting_t *setting)
{
    for (size_t i = 0; i < ucs_static_array_size(synonyms); i++) {
        if (strcmp(synonyms[i][0], setting->name) == 0)
            return synonyms[i][1];
    }
    return setting->name;
}

/* The position of the first name that a shell pattern matches, or -1. */
static int find_in(const char *names, const char *pattern)
{
    char name[UCS_SETTING_MAX];

    for (int position = 0; ucs_list_next(&names, name); position++) {
        if (fnmatch(pattern, name, 0) == 0)
            return position;
    }
    return -1;
}

int ucs_setting_rank(const ucs_setting_t *setting, const char *pattern)
{
    return find_in(names_of(setting), pattern);
}

bool ucs_setting_has_short_name(const ucs_setting_t *setting, const char *name)
{
    static const char *const prefixes[] = {"TCP_", "IB_", "RC_"};

    for (size_t i = 0; i < ucs_static_array_size(prefixes); i++) {
        if (ucs_starts_with(setting->name, prefixes[i]))
            return strcmp(setting->name + strlen(prefixes[i]), name) == 0;
    }
    return false;
}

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

/* Takes the nearest of `candidates` that is fewer than `limit` edits away, and lowers the limit. */
static void consider(const char *name, const char *candidates, char *nearest, size_t *limit)
{
    char candidate[UCS_SETTING_MAX];

    while (ucs_list_next(&candidates, candidate)) {
        size_t length = strlen(candidate), own_length = strlen(name);

        /* An edit changes the length by one at most, which rules out most names cheaply. */
        if (length >= own_length + *limit || own_length >= length + *limit)
            continue;

        size_t edits = distance(name, candidate);
        if (edits < *limit) {
            memcpy(nearest, candidate, length + 1);
            *limit = edits;
        }
    }
}

static bool is_in_ignored_family(const char *name)
{
    for (size_t i = 0; i < ucs_static_array_size(ignored_families); i++) {
        if (ucs_starts_with(name, ignored_families[i]))
            return true;
    }
    return false;
}

bool ucs_setting_nearest(const char *name, char nearest[UCS_SETTING_MAX])
{
    /* Names within a family differ by little, and so do short ones. */
    size_t limit = strlen(name) < 7 || is_in_ignored_family(name) ? 2 : strlen(name) < 12 ? 3 : 4;

    nearest[0] = '\0';
    for (size_t i = 0; i < ucs_setting_count; i++) {
        if (ucs_setting_has_short_name(&ucs_setting_table[i], name))
            return snprintf(nearest, UCS_SETTING_MAX, "%s", ucs_setting_table[i].name) > 0;
        consider(name, names_of(&ucs_setting_table[i]), nearest, &limit);
    }
    consider(name, "CONFIG_DIR", nearest, &limit);
    consider(name, ignored_names, nearest, &limit);
    return nearest[0] != '\0';
}

/* Tells RC_TX_QUEUE_LEN from a misspelled RC_RX_QUEUE_LEN. */
static bool ends_in_ignored_name(const char *name)
{
    for (const char *at = name; (at = strchr(at, '_')) != NULL;) {
        if (find_in(ignored_short_names, ++at) >= 0)
            return true;
    }
    return false;
}

bool ucs_setting_is_ignored(const char *pattern)
{
    char nearest[UCS_SETTING_MAX];

    if (find_in(ignored_names, pattern) >= 0 || find_in(ignored_short_names, pattern) >= 0)
        return true;
    return is_in_ignored_family(pattern) &&
           (ends_in_ignored_name(pattern) || !ucs_setting_nearest(pattern, nearest));
}

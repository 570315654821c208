/* Every setting, under UCX's names. The table in table.c declares them. */
#ifndef UCS_CONFIG_SETTINGS_H
#define UCS_CONFIG_SETTINGS_H

#include <ucs/config/types.h>
#include <ucs/type/status.h>

#include <stdbool.h>
#include <stdio.h>

BEGIN_C_DECLS

/* The longest value of any setting, with its terminator. */
#define UCS_SETTING_MAX 512
#define UCS_SETTINGS_MAX_COUNT 64

/* Part of the wire: no peer sends further ahead than this. */
#define UCS_MAX_FAILOVER_WINDOW (256 * UCS_MIB)

#define UCS_SIZE_INF SIZE_MAX
#define UCS_SIZE_AUTO (SIZE_MAX - 1)
#define UCS_NUMBER_AUTO UINT32_MAX
#define UCS_TIME_INF UINT64_MAX

/* What UCX_TLS can allow. Either of UCX's two shared-memory transports stands for ours. */
enum {
    UCS_TL_SELF = 1 << 0,
    UCS_TL_POSIX = 1 << 1,
    UCS_TL_SYSV = 1 << 2,
    UCS_TL_CMA = 1 << 3,
    UCS_TL_TCP = 1 << 4,
    UCS_TL_RC = 1 << 5,
    UCS_TL_CUDA_COPY = 1 << 6,
    UCS_TL_CUDA_IPC = 1 << 7,
    UCS_TL_ROCM_COPY = 1 << 8,
    UCS_TL_ROCM_IPC = 1 << 9,
    UCS_TL_ZE_COPY = 1 << 10,
    UCS_TL_ZE_IPC = 1 << 11,
    UCS_TL_UD = 1 << 12,
    UCS_TL_SHM = UCS_TL_POSIX | UCS_TL_SYSV,
    UCS_TL_VERBS = UCS_TL_RC | UCS_TL_UD,
};

/* How a long message crosses shared memory. The numbers are part of the wire format. */
typedef enum {
    UCS_SCHEME_PIPELINE,  /* the sender copies fragments in while the receiver copies them out */
    UCS_SCHEME_READ,      /* the receiver copies it once, by cross-memory attach */
    UCS_SCHEME_SPLIT,     /* the receiver reads one half while the sender writes the other */
    UCS_SCHEME_STREAMING, /* the pipeline, with stores that pass the receiver's caches by */
    UCS_SCHEME_COUNT,
    UCS_SCHEME_AUTO = UCS_SCHEME_COUNT
} ucs_scheme_t;

/* Indexed by scheme, AUTO included, and ending with NULL. */
extern const char *const ucs_scheme_names[];

typedef struct {
    char path[UCS_SETTING_MAX]; /* as for ucs_output_open; empty for none */
    bool json;
} ucs_destination_t;

typedef struct {
    unsigned transports; /* UCS_TL_* */
    char net_devices[UCS_SETTING_MAX];
    size_t rndv_thresh;         /* over shared memory */
    size_t rndv_thresh_network; /* set with the one above, which it must follow */
    size_t bulk_rma_thresh;     /* these three may be UCS_SIZE_AUTO */
    size_t shm_fragment_size;
    size_t streaming_min;
    ucs_scheme_t shm_scheme;
    size_t max_unexpected;
    bool proto_info;
    bool yield;
    bool progress_thread;
    bool inspect;
    uint64_t keepalive_timeout_ns;
    bool failover;
    size_t failover_window;
    uint64_t dormant_timeout_ns;
    size_t dormant_min_peers;
    char shm_dir[UCS_SETTING_MAX];
    int tcp_families[2]; /* in order of preference; 0 where there is no second */
    uint64_t tcp_connect_timeout_ns;
    unsigned tcp_ports[2]; /* the first and the last; 0 for any */
    bool encrypt;
    char key_file[UCS_SETTING_MAX];
    char key[UCS_SETTING_MAX]; /* never to be printed */
    size_t gpu_fragment_size;
    size_t gpu_staging_size;
    size_t gpu_relay_size;
    size_t gpu_cpu_write_max;
    size_t gpu_cpu_read_max;
    bool gpu_events;
    bool gpu_copy_engine;
    size_t tcp_max_flows;
    size_t max_rndv_rails; /* or UCS_SIZE_AUTO */
    unsigned ib_gid_index; /* these four may be UCS_NUMBER_AUTO */
    unsigned ib_pkey;
    unsigned ib_service_level;
    unsigned ib_traffic_class;
    unsigned ib_path_mtu; /* 0 for the port's */
    size_t ib_rx_queue_len;
    unsigned ib_num_paths;        /* or UCS_NUMBER_AUTO */
    unsigned ib_relaxed_ordering; /* 0, 1 or UCS_NUMBER_AUTO */
    bool ib_rdma_cm;
    bool ib_gpu_direct_rdma;
    uint64_t ib_connect_timeout_ns;
    uint64_t rc_timeout_ns;
    unsigned rc_retry_count;
    bool rc_srq;
    size_t rc_max_num_eps;
    uint64_t rc_idle_timeout_ns;
    bool rcache_enable;
    size_t rcache_max_regions;
    size_t rcache_max_size;
    size_t seg_size; /* checked, and not used */

    /* These hold for the whole process. */
    char memory_domains[UCS_SETTING_MAX];
    size_t gpu_ipc_cache_max_regions;
    size_t gpu_ipc_cache_max_size;
    bool warn_unused;
    unsigned log_level;
    char log_file[UCS_SETTING_MAX];
    ucs_destination_t stats_dest;
    char module_dir[UCS_SETTING_MAX];

    /* Each value as it was written or repaired, in the order of the table. */
    char text[UCS_SETTINGS_MAX_COUNT][UCS_SETTING_MAX];
} ucs_settings_t;

/*
 * Fills in the defaults, then UCX's usual ucx.conf files, `file` if it is named and exists, and the
 * environment. PREFIX_UCX_NAME outranks UCX_NAME. A bad value is logged with what is allowed.
 */
ucs_status_t ucs_settings_read(ucs_settings_t *settings, const char *prefix, const char *file);

/*
 * `name` comes without UCX_. It may be any name that UCX has for the setting, lack its transport's
 * prefix, or hold the shell's wildcards. Returns UCS_ERR_NO_ELEM if neither we nor UCX have it.
 */
ucs_status_t ucs_settings_set(ucs_settings_t *settings, const char *name, const char *value);

/* The value in force as text, for messages. */
const char *ucs_settings_text(const ucs_settings_t *settings, const char *name);

void ucs_settings_print(const ucs_settings_t *settings, FILE *stream, const char *title,
                        unsigned print_flags);

/* Makes the process-wide values of `settings` current. */
void ucs_settings_apply(const ucs_settings_t *settings);

/* The values last applied or, before that, the environment's. */
const ucs_settings_t *ucs_process_settings(void);

/* Whether a list such as UCX_NET_DEVICES ("all", "a,b" or "^a,b") allows a name. */
bool ucs_list_setting_allows(const char *list, const char *name);

/* Reads a size as settings spell it: 4096, 8k, 1.5MB, inf. */
bool ucs_size_parse(const char *text, size_t *size);

END_C_DECLS

#endif

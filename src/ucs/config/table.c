#include <ucs/config/repair.h>
#include <ucs/config/table.h>
#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#define FIELD(name) offsetof(ucs_settings_t, name)

#define A_SIZE "a size such as 4096, 8k or 1m"

static const ucs_setting_kind_t kind_bool = {.parse = ucs_parse_bool, .allowed = "y or n"};
static const ucs_setting_kind_t kind_proto_info = {.parse = ucs_parse_proto_info,
                                                   .allowed = "y or n"};
static const ucs_setting_kind_t kind_bool_or_try = {.parse = ucs_parse_bool_or_try,
                                                    .allowed = "y, n, or try, which is y"};
static const ucs_setting_kind_t kind_bool_or_auto = {.parse = ucs_parse_bool_or_auto,
                                                     .allowed = "y, n, auto, or try, which is y"};

static const ucs_setting_kind_t kind_size = {
    .parse = ucs_parse_size, .allowed = A_SIZE ", or inf", .repair = ucs_repair_quantity};
static const ucs_setting_kind_t kind_size_or_auto = {.parse = ucs_parse_size,
                                                     .allowed = A_SIZE ", inf, or auto",
                                                     .repair = ucs_repair_quantity,
                                                     .automatic = UCS_SIZE_AUTO};
static const ucs_setting_kind_t kind_size_by_distance = {
    .parse = ucs_parse_size_by_distance,
    .allowed = A_SIZE ", inf, or auto; or intra:SIZE,inter:SIZE for shared memory and for networks",
    .repair = ucs_repair_size_by_distance,
    .automatic = UCS_SIZE_AUTO};
static const ucs_setting_kind_t kind_window = {.parse = ucs_parse_size,
                                               .allowed = "4m to 256m",
                                               .least = 4 * UCS_MIB,
                                               .most = UCS_MAX_FAILOVER_WINDOW};
static const ucs_setting_kind_t kind_gpu_fragment_size = {
    .parse = ucs_parse_size, .allowed = "16k to 64m", .least = 16 * UCS_KIB, .most = 64 * UCS_MIB};
static const ucs_setting_kind_t kind_fragment_size = {.parse = ucs_parse_size,
                                                      .allowed = "4k to 32k, or auto",
                                                      .least = 4 * UCS_KIB,
                                                      .most = 32 * UCS_KIB,
                                                      .automatic = UCS_SIZE_AUTO};
static const ucs_setting_kind_t kind_count = {
    .parse = ucs_parse_count, .allowed = "a whole number, or inf", .repair = ucs_repair_number};
static const ucs_setting_kind_t kind_count_or_auto = {.parse = ucs_parse_count,
                                                      .allowed = "a whole number, inf, or auto",
                                                      .repair = ucs_repair_number,
                                                      .automatic = UCS_SIZE_AUTO};
static const ucs_setting_kind_t kind_time = {.parse = ucs_parse_time,
                                             .allowed = "a time such as 500ms, 20s or 2m, or inf",
                                             .repair = ucs_repair_quantity};

/* To UCX, auto sets no limit on a cache. */
static const ucs_setting_kind_t kind_cache_size = {.parse = ucs_parse_size,
                                                   .allowed = A_SIZE ", or inf",
                                                   .repair = ucs_repair_quantity,
                                                   .automatic = UCS_SIZE_INF};
static const ucs_setting_kind_t kind_cache_count = {.parse = ucs_parse_count,
                                                    .allowed = "a whole number, or inf",
                                                    .repair = ucs_repair_number,
                                                    .automatic = UCS_SIZE_INF};

static const ucs_setting_kind_t kind_byte_or_auto = {.parse = ucs_parse_number,
                                                     .allowed = "0 to 255, or auto",
                                                     .repair = ucs_repair_number,
                                                     .most = UINT8_MAX,
                                                     .automatic = UCS_NUMBER_AUTO};
static const ucs_setting_kind_t kind_service_level = {.parse = ucs_parse_number,
                                                      .allowed = "0 to 15, or auto",
                                                      .repair = ucs_repair_number,
                                                      .most = 15,
                                                      .automatic = UCS_NUMBER_AUTO};
static const ucs_setting_kind_t kind_pkey = {.parse = ucs_parse_number,
                                             .allowed = "a partition key such as 0x8001, or auto",
                                             .repair = ucs_repair_number,
                                             .most = UINT16_MAX,
                                             .automatic = UCS_NUMBER_AUTO};
static const ucs_setting_kind_t kind_retry_count = {
    .parse = ucs_parse_number, .allowed = "0 to 7", .repair = ucs_repair_number, .most = 7};
static const ucs_setting_kind_t kind_port_range = {.parse = ucs_parse_port_range,
                                                   .allowed =
                                                       "a port, a range such as 40000-40999, or 0",
                                                   .repair = ucs_repair_port_range,
                                                   .most = UINT16_MAX};
static const ucs_setting_kind_t kind_mtu = {.parse = ucs_parse_mtu,
                                            .allowed = "default, 256, 512, 1024, 2048 or 4096"};
static const ucs_setting_kind_t kind_scheme = {.parse = ucs_parse_choice,
                                               .allowed =
                                                   "auto, pipeline, read, split or streaming",
                                               .choices = ucs_scheme_names};
static const ucs_setting_kind_t kind_log_level = {
    .parse = ucs_parse_choice,
    .allowed = "fatal, error, warn, diag, info, debug, trace, req, data, async, func or poll",
    .repair = ucs_repair_log_level,
    .choices = ucs_log_levels};

static const ucs_setting_kind_t kind_text = {.parse = ucs_parse_text, .allowed = "any text"};
static const ucs_setting_kind_t kind_log_file = {.parse = ucs_parse_log_file,
                                                 .allowed = "any text"};
static const ucs_setting_kind_t kind_destination = {
    .parse = ucs_parse_destination,
    .allowed = "stdout, stderr or file:PATH, each with :json after it for JSON; or nothing"};

/* It takes any text, so that no message ever quotes one. */
static const ucs_setting_kind_t kind_secret = {.parse = ucs_parse_text,
                                               .allowed = "32 or more ASCII characters, or nothing",
                                               .is_secret = true};

static const ucs_setting_kind_t kind_names = {
    .parse = ucs_parse_names,
    .allowed = "all, or a comma-separated list of names, with ^ in front to exclude them",
    .repair = ucs_repair_names};
static const ucs_setting_kind_t kind_domains = {
    .parse = ucs_parse_names,
    .allowed =
        "auto, all, none, or a comma-separated list of names, with ^ in front to exclude them"};
static const ucs_setting_kind_t kind_families = {.parse = ucs_parse_families,
                                                 .allowed =
                                                     "inet, inet6, or both in order of preference",
                                                 .repair = ucs_repair_list};
static const ucs_setting_kind_t kind_transports = {
    .parse = ucs_parse_transports,
    .allowed = "all, or a comma-separated list, with ^ in front to exclude it, of self, sm, shm, "
               "mm, posix, sysv, cma, tcp, ib, rc, rc_verbs, rc_x, ud, ud_verbs, ud_x, cuda, "
               "cuda_copy, cuda_ipc, rocm, rocm_copy, rocm_ipc, ze, ze_copy and ze_ipc",
    .repair = ucs_repair_transports};

const ucs_setting_t ucs_setting_table[] = {
    {"TLS", "all", &kind_transports, FIELD(transports),
     "The transports to use. sm and shm mean shared memory with cross-memory attach (cma); posix, "
     "sysv and mm mean shared memory without it. A transport module goes by its own name."},
    {"NET_DEVICES", "all", &kind_names, FIELD(net_devices),
     "The network interfaces and adapter ports to use, such as eth0 or mlx5_0:1."},
    {"RNDV_THRESH", "auto", &kind_size_by_distance, FIELD(rndv_thresh),
     "Messages of this size and more wait for their receive, and then move without being "
     "buffered. With auto, each transport has its own threshold."},
    {"BULK_RMA_THRESH", "auto", &kind_size_or_auto, FIELD(bulk_rma_thresh),
     "Puts and gets of this size and more go by cross-memory attach or RDMA, and smaller ones by "
     "message. With auto, each transport has its own threshold."},
    {"SHM_FRAGMENT_SIZE", "auto", &kind_fragment_size, FIELD(shm_fragment_size),
     "The pieces in which long messages pass through shared memory. Messages of up to half of it "
     "go whole. auto is the size of the processor's first-level data cache."},
    {"SHM_SCHEME", "auto", &kind_scheme, FIELD(shm_scheme),
     "How messages of 16k and more come from a local peer: by a pipeline of two copies; by one "
     "read with cross-memory attach; split, so that each side copies half; or by the pipeline with "
     "streaming stores at the receiver. With auto, each connection takes what it measures as "
     "quickest for each size."},
    {"NT_BUFFER_TRANSFER_MIN", "auto", &kind_size_or_auto, FIELD(streaming_min),
     "Pieces of this size and more, but at least 2k, enter shared memory by streaming stores, on "
     "x86-64. With auto, each connection takes the kind of store that it measures as quicker."},
    {"MAX_UNEXPECTED", "auto", &kind_size_or_auto, FIELD(max_unexpected),
     "The data that a worker buffers for receives that are not yet posted. Past it, sends to that "
     "worker stay incomplete until they are matched. With auto it is 128m, and grows while senders "
     "are held and nothing moves, up to a quarter of the memory that the process may use."},
    {"PROTO_INFO", "n", &kind_proto_info, FIELD(proto_info),
     "Print the lane and the protocol for each range of sizes, when a transport is first used."},
    {"YIELD", "y", &kind_bool, FIELD(yield),
     "Let other threads have the processor when progress is called in a tight loop with nothing "
     "to do. While a CPU quota is running out, also sleep for up to 1 ms at a time."},
    {"PROGRESS_THREAD", "y", &kind_bool, FIELD(progress_thread),
     "Carry out puts, gets, atomics and flushes on a thread of the library's while the application "
     "does not call progress. The thread starts with the first memory key."},
    {"KEEPALIVE_TIMEOUT", "60s", &kind_time, FIELD(keepalive_timeout_ns),
     "How long the host of a peer may be unreachable before its endpoints fail."},
    {"FAILOVER", "y", &kind_bool, FIELD(failover),
     "Go on over another link when one fails, and spread long transfers over TCP across several. "
     "Both peers must allow it."},
    {"FAILOVER_WINDOW", "16m", &kind_window, FIELD(failover_window),
     "The most that a connection sends over a network before the peer acknowledges it, and so the "
     "most that it keeps to send again."},
    {"DORMANT_TIMEOUT", "1s", &kind_time, FIELD(dormant_timeout_ns),
     "After one to two such times without traffic, a worker frees most of the memory that it has "
     "for a peer on a network. The next message brings it back."},
    {"DORMANT_MIN_PEERS", "64", &kind_count, FIELD(dormant_min_peers),
     "How many peers a worker must have for UCX_DORMANT_TIMEOUT to apply."},
    {"SHM_DIR", "", &kind_text, FIELD(shm_dir),
     "A folder for the sockets that set up shared memory. Only processes in different network "
     "namespaces need one, which they must all see."},
    {"TCP_AF_PRIO", "inet,inet6", &kind_families, FIELD(tcp_families),
     "The address families for TCP. Among equally fast paths, the first is preferred."},
    {"TCP_PORT_RANGE", "0", &kind_port_range, FIELD(tcp_ports),
     "The ports on which workers listen, one each. With 0 the kernel chooses."},
    {"TCP_CONNECT_TIMEOUT", "60s", &kind_time, FIELD(tcp_connect_timeout_ns),
     "How long to wait for a peer's first answer over TCP before its endpoints fail."},
    {"ENCRYPT", "n", &kind_bool, FIELD(encrypt),
     "Encrypt and authenticate all that leaves the host, with TLS 1.3 from OpenSSL 3. RDMA is then "
     "not used, and peers that do not encrypt are refused."},
    {"KEY_FILE", "", &kind_text, FIELD(key_file),
     "With UCX_ENCRYPT, a file with the key that a listener and its clients share: 32 or more "
     "ASCII characters. Only its owner may be able to read it."},
    {"KEY", "", &kind_secret, FIELD(key),
     "The same key itself, for ucp_config_modify. It outranks UCX_KEY_FILE, and is never printed."},
    {"TCP_MAX_FLOWS", "8", &kind_count, FIELD(tcp_max_flows),
     "How many sockets a long transfer may use on one interface, where more prove faster. 0 acts "
     "as 1, and all interfaces together have at most 16."},
    {"MAX_RNDV_RAILS", "auto", &kind_count_or_auto, FIELD(max_rndv_rails),
     "Over how many interfaces or adapter ports a long transfer is striped: at most 8 for TCP and "
     "4 for RDMA. auto is 8 and 2, and 0 acts as 1."},
    {"IB_GID_INDEX", "auto", &kind_byte_or_auto, FIELD(ib_gid_index),
     "The GID of each port. On RoCE, auto prefers version 2 with an IPv4 address."},
    {"IB_PKEY", "auto", &kind_pkey, FIELD(ib_pkey),
     "The InfiniBand partition. auto takes the first of which the port is a full member."},
    {"IB_SL", "auto", &kind_service_level, FIELD(ib_service_level),
     "The InfiniBand service level, or the priority on RoCE. auto is 0."},
    {"IB_TRAFFIC_CLASS", "auto", &kind_byte_or_auto, FIELD(ib_traffic_class),
     "The traffic class; on RoCE v2, four times the DSCP plus the ECN bits. auto is 0."},
    {"IB_PATH_MTU", "default", &kind_mtu, FIELD(ib_path_mtu),
     "A bound on the size of RDMA packets, below the smaller MTU of the two ports."},
    {"IB_RX_QUEUE_LEN", "512", &kind_count, FIELD(ib_rx_queue_len),
     "How many 8 KiB receive buffers a worker pins for all its RDMA peers together. Fewer than 32 "
     "act as 32, and the adapter sets the most."},
    {"IB_NUM_PATHS", "auto", &kind_byte_or_auto, FIELD(ib_num_paths),
     "How many queue pairs of each rail share a large transfer, up to 4, for ECMP and bonds. auto "
     "is one for each member of a bond, and else 1."},
    {"IB_PCI_RELAXED_ORDERING", "auto", &kind_bool_or_auto, FIELD(ib_relaxed_ordering),
     "Let adapters reorder their accesses to memory. auto leaves out host memory that peers may "
     "write; with y, each put by RDMA reads a byte back."},
    {"IB_RDMA_CM", "n", &kind_bool, FIELD(ib_rdma_cm),
     "Connect RoCE v2 queue pairs through RDMA CM, and use no datagrams. iWARP always does."},
    {"IB_GPU_DIRECT_RDMA", "try", &kind_bool_or_try, FIELD(ib_gpu_direct_rdma),
     "Let adapters read and write GPU memory. Where they cannot, it is staged through the host."},
    {"IB_CONNECT_TIMEOUT", "30s", &kind_time, FIELD(ib_connect_timeout_ns),
     "How long to wait for a peer to answer over RDMA, before the next transport is tried."},
    {"RC_TIMEOUT", "250ms", &kind_time, FIELD(rc_timeout_ns),
     "How long an adapter waits for an acknowledgement before it sends again."},
    {"RC_RETRY_COUNT", "6", &kind_retry_count, FIELD(rc_retry_count),
     "How often it sends again before the link fails. Soft-RoCE takes 7 as for ever."},
    {"RC_MAX_NUM_EPS", "256", &kind_cache_count, FIELD(rc_max_num_eps),
     "With how many peers at a time a worker has connected queue pairs, where UCX_TLS also allows "
     "ud. The others stay on datagrams."},
    {"RC_IDLE_TIMEOUT", "30s", &kind_time, FIELD(rc_idle_timeout_ns),
     "After how long without traffic such a peer gives its queue pairs back."},
    {"RC_SRQ", "try", &kind_bool_or_try, FIELD(rc_srq),
     "Receive into one shared queue, where the adapter has them. Without it, each connected peer "
     "pins 325 KiB."},
    {"RCACHE_ENABLE", "try", &kind_bool_or_try, FIELD(rcache_enable),
     "Keep buffers registered with the adapters between transfers, where that is safe."},
    {"RCACHE_MAX_REGIONS", "1024", &kind_cache_count, FIELD(rcache_max_regions),
     "How many buffers a worker keeps registered."},
    {"RCACHE_MAX_SIZE", "4g", &kind_cache_size, FIELD(rcache_max_size),
     "Their total size. It is also held to a quarter of the locked-memory limit."},
    {"MEMORY_DOMAINS", "auto", &kind_domains, FIELD(memory_domains),
     "The GPU vendors whose memory is recognised: cuda, rocm, ze, or none. auto takes those whose "
     "driver is installed; one that is named needs only its library."},
    {"GPU_FRAGMENT_SIZE", "512k", &kind_gpu_fragment_size, FIELD(gpu_fragment_size),
     "The size of the pieces in which GPU memory is staged through the host."},
    {"GPU_STAGING_SIZE", "16m", &kind_size, FIELD(gpu_staging_size),
     "The most host memory that a worker pins for each GPU that it uses."},
    {"GPU_RELAY_SIZE", "128m", &kind_size, FIELD(gpu_relay_size),
     "What it may pin besides to stage between the GPUs of local processes with no copy by the "
     "CPU: an eighth of this for each peer and direction, but 16 to 32 fragments."},
    {"GPU_CPU_WRITE_MAX", "16k", &kind_size, FIELD(gpu_cpu_write_max),
     "The longest buffer in GPU memory that the CPU writes itself, where that can be mapped."},
    {"GPU_CPU_READ_MAX", "1k", &kind_size, FIELD(gpu_cpu_read_max),
     "The longest that it reads, which is much slower than writing."},
    {"GPU_EVENTS", "n", &kind_bool, FIELD(gpu_events),
     "Learn that a CUDA copy has ended by querying an event, and not from a word that its stream "
     "writes to host memory."},
    {"GPU_COPY_ENGINE", "n", &kind_bool, FIELD(gpu_copy_engine),
     "Ask CUDA 12.8 or later to make every copy on a copy engine, apart from kernels."},
    {"GPU_IPC_CACHE_MAX_REGIONS", "1024", &kind_cache_count, FIELD(gpu_ipc_cache_max_regions),
     "How many GPU allocations of other processes stay mapped between transfers."},
    {"GPU_IPC_CACHE_MAX_SIZE", "1024g", &kind_cache_size, FIELD(gpu_ipc_cache_max_size),
     "Their total size. Memory that a peer has freed stays allocated while it is mapped here."},
    {"INSPECT", "y", &kind_bool, FIELD(inspect),
     "Answer ucx_info --pid, for the same user. It costs a descriptor, and wakes the library's "
     "thread once a second."},
    {"WARN_UNUSED_ENV_VARS", "y", &kind_bool, FIELD(warn_unused),
     "Warn about a name that looks like a misspelled setting."},
    {"LOG_LEVEL", "warn", &kind_log_level, FIELD(log_level), "The least severe messages to log."},
    {"LOG_FILE", "", &kind_log_file, FIELD(log_file),
     "Where to log instead of standard error: stdout, or a path in which %p stands for the "
     "process id and %h for the host name."},
    {"STATS_DEST", "", &kind_destination, FIELD(stats_dest),
     "Where each process writes its counters at exit. In a path, %p stands for the process id and "
     "%h for the host name."},
    {"MODULE_DIR", "", &kind_text, FIELD(module_dir),
     "A folder to search for modules, before laneway/ beside the libraries."},
    {"SEG_SIZE", "8K", &kind_size_or_auto, FIELD(seg_size),
     "Has no effect. It is checked and printed, because clients such as UCXX read it back."},
};

_Static_assert(FIELD(rndv_thresh_network) == FIELD(rndv_thresh) + sizeof(size_t),
               "kind_size_by_distance fills two fields");

const size_t ucs_setting_count = ucs_static_array_size(ucs_setting_table);

_Static_assert(ucs_static_array_size(ucs_setting_table) <= UCS_SETTINGS_MAX_COUNT,
               "raise UCS_SETTINGS_MAX_COUNT");

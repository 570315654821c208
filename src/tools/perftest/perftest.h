/* ucx_perftest uses only the public UCP interface, so that it also builds against UCX. */
#ifndef PERFTEST_H
#define PERFTEST_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

enum {
    PERF_MAX_ENTRIES = 1024,
    PERF_MAX_WINDOW = 65536,
    PERF_MAX_THREADS = 256,
    PERF_MAX_BATCH_FILES = 8,
    PERF_MAX_HEADER = 65536
};
#define PERF_MAX_SIZE (1ULL << 40)
#define PERF_MAX_ITERATIONS (1ULL << 48)

enum {
    PERF_SEND,
    PERF_RECV
};

typedef enum {
    PERF_TAG,
    PERF_TAG_SYNC,
    PERF_STREAM,
    PERF_AM,
    PERF_PUT,
    PERF_GET,
    PERF_ADD,
    PERF_FADD,
    PERF_SWAP,
    PERF_CSWAP
} perf_operation_t;

typedef struct {
    const char *name;
    const char *description;
    const char *time_heading;
    perf_operation_t operation;
    bool ping_pong;
    unsigned window;
} perf_test_t;

enum {
    PERF_WILDCARD = 1 << 0,
    PERF_UNEXPECTED = 1 << 1,
    PERF_ONE_SIDED = 1 << 2,
    PERF_MAP_NONBLOCK = 1 << 3,
    PERF_WAKEUP = 1 << 4,
    PERF_SLEEP = 1 << 5,
    PERF_PEER_ERRORS = 1 << 6,
    PERF_AM_COPY = 1 << 7,
    PERF_PASS_HANDLE = 1 << 8,
    PERF_RECV_DATA = 1 << 9,
    PERF_SEND_IOV = 1 << 10,
    PERF_RECV_IOV = 1 << 11,
    PERF_VERIFY = 1 << 12,
    PERF_LAST_FLAG = PERF_VERIFY
};

#define PERF_UNSET UINT64_MAX

/* One test. Every field is a 64-bit word, because the client sends it to the server as such. */
typedef struct {
    uint64_t test; /* an index for perf_test */
    uint64_t flags;
    uint64_t iterations;
    uint64_t warmup;
    uint64_t window;
    uint64_t threads;
    uint64_t thread_mode;
    uint64_t memory_type[2];
    uint64_t header_size;
    uint64_t stride;
    uint64_t entry_count;
    uint64_t entries[PERF_MAX_ENTRIES];
} perf_params_t;

typedef enum {
    PERF_TABLE,
    PERF_CSV,
    PERF_JSON
} perf_format_t;

typedef struct {
    perf_params_t params;
    const char *server;
    const char *batch_files[PERF_MAX_BATCH_FILES];
    unsigned batch_count;
    uint64_t sweep_min, sweep_max, sweep_factor; /* a factor of 0: no sweep */
    unsigned port;
    unsigned cpus[CPU_SETSIZE];
    unsigned cpu_count;
    double percentile;
    perf_format_t format;
    bool ipv6, loopback, spawn;
    bool final_only, separators, extra_info, percentiles;
} perf_options_t;

/* A test with the names of the batch lines that made it. */
typedef struct {
    perf_params_t params;
    const char *names[PERF_MAX_BATCH_FILES];
} perf_case_t;

typedef struct {
    char **words; /* the name, the arguments, NULL */
    int word_count;
    unsigned number;
} perf_batch_line_t;

typedef struct {
    perf_batch_line_t *lines;
    size_t count;
} perf_batch_t;

/* Iteration times in clock ticks: 128 buckets for each doubling, so within 1%. */
enum {
    PERF_BUCKET_BITS = 7,
    PERF_BUCKETS = (65 - PERF_BUCKET_BITS) << PERF_BUCKET_BITS
};

typedef struct {
    uint64_t buckets[PERF_BUCKETS];
    uint64_t iterations, reported_iterations;
    uint64_t start_tick, last_tick, reported_tick, next_report_tick;
    double start_seconds, tick_seconds;
    unsigned messages_each; /* 2 in a round trip */
} perf_stats_t;

/* The buffers for one direction: slots, each laid out as the message's entries. */
typedef struct {
    ucp_mem_h memh;
    ucs_memory_type_t type;
    char *base;
    size_t slot_size;
    size_t slots;
    ucp_dt_iov_t *entries; /* entry_count for each slot */
    size_t entry_count;
    bool is_iov;
    ucp_request_param_t param;
    ucp_rkey_h own_key; /* for device memory, on the copy endpoint */
} perf_memory_t;

typedef struct perf_run perf_run_t;

/* One thread's side of a test. */
typedef struct {
    const perf_run_t *run;
    unsigned index;
    ucp_worker_h worker;
    ucp_ep_h ep;
    /* Device memory is filled and read through a worker of its own, so handlers may do it too. */
    ucp_worker_h copy_worker;
    ucp_ep_h copy_ep;
    perf_memory_t memory[2];
    char *scratch[2]; /* a message each on the host: expected, and found */
    char *header;
    uint64_t remote_base;
    ucp_rkey_h remote_key;
    ucs_status_ptr_t *requests[2]; /* window of them for each direction */
    uint64_t *words;               /* operand and reply for each outstanding atomic */
    void **descriptors;            /* active messages that wait for their receive */
    uint64_t announced, eager_messages;
    char *stream_data; /* from ucp_stream_recv_data_nb, partly used */
    size_t stream_used, stream_length;
    uint64_t next; /* the number of the next message */
    double deadline;
    bool timing, closing;
    perf_stats_t stats;
} perf_thread_t;

struct perf_run {
    const perf_params_t *params;
    const perf_test_t *test;
    size_t size;
    bool initiator, responder; /* both, in loopback */
    ucp_context_h context;
    perf_thread_t *threads;
};

/* fail.c */
_Noreturn void perf_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void perf_set_quiet(void);
void perf_set_location(const char *file, unsigned line);
void perf_require(ucs_status_t status, const char *what);
void *perf_allocate(size_t count, size_t size);

/* params.c */
const perf_test_t *perf_test(uint64_t index);
const char *perf_memory_type_name(uint64_t type);
uint64_t perf_message_size(const perf_params_t *params);
void perf_params_complete(perf_params_t *params, bool in_sweep);
void perf_params_check(const perf_params_t *params);

/* options.c and help.c */
void perf_parse_command_line(int argc, char **argv, perf_options_t *options);
void perf_parse_batch_line(const perf_batch_line_t *line, perf_params_t *params);
void perf_print_help(void);

/* batch.c */
perf_batch_t perf_batch_read(const char *path);
void perf_batch_free(perf_batch_t *batch);

/* link.c: the connection for set-up. In loopback there is none. */
typedef enum {
    PERF_FRAME_PARAMS = 1,
    PERF_FRAME_DATA,
    PERF_FRAME_ERROR,
    PERF_FRAME_DONE
} perf_frame_t;

int perf_link_accept(const perf_options_t *options);
int perf_link_connect(const perf_options_t *options);
void perf_link_open(int fd);
void perf_link_close(void);
void perf_link_send(perf_frame_t type, const void *data, size_t length);
void perf_link_send_error(const char *message);
bool perf_link_ready(void);
/* Returns a frame to free, or NULL once the peer is done. */
void *perf_link_receive(perf_frame_t type, size_t *length);

/* run.c */
void perf_run(const perf_params_t *params, bool initiator, bool responder);
void perf_wait_on(ucp_worker_h worker, ucs_status_ptr_t request, const char *what);

/* memory.c */
void perf_memory_create(perf_thread_t *thread, int direction);
void perf_memory_destroy(perf_thread_t *thread, int direction);
void perf_memory_write(perf_thread_t *thread, int direction, uint64_t message, size_t offset,
                       const void *data, size_t length);
uint8_t perf_memory_last_byte(perf_thread_t *thread, int direction);
void perf_fill(perf_thread_t *thread, int direction, uint64_t message);
void perf_wipe(perf_thread_t *thread, int direction, uint64_t message);
void perf_verify(perf_thread_t *thread, int direction, uint64_t message, uint64_t pattern);

/* messages.c and rma.c: each runs count iterations. */
void perf_prepare_messages(perf_thread_t *thread);
void perf_loop_messages(perf_thread_t *thread, uint64_t count);
void perf_meet_peer(perf_thread_t *thread);
void perf_prepare_rma(perf_thread_t *thread);
void perf_loop_rma(perf_thread_t *thread, uint64_t count);

/* stats.c */
double perf_seconds(void);
void perf_stats_start(perf_stats_t *stats, unsigned messages_each);
void perf_stats_stop(perf_stats_t *stats);
void perf_stats_report(perf_thread_t *thread);
double perf_stats_percentile(const perf_stats_t *stats, double rank);

/* output.c */
void perf_output_open(const perf_options_t *chosen);
void perf_output_close(void);
void perf_output_describe(const perf_params_t *params, bool table_follows);
void perf_output_begin(const perf_case_t *test_case);
void perf_output_progress(const perf_thread_t *thread);
void perf_output_result(const perf_run_t *run);

static inline bool perf_is_atomic(const perf_test_t *test)
{
    return test->operation >= PERF_ADD;
}

static inline bool perf_is_rma(const perf_test_t *test)
{
    return test->operation >= PERF_PUT;
}

static inline bool perf_has(const perf_thread_t *thread, uint64_t flags)
{
    return (thread->run->params->flags & flags) != 0;
}

#endif

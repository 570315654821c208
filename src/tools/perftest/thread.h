/* The state of a running test, and of each of its threads. */
#ifndef PERFTEST_THREAD_H
#define PERFTEST_THREAD_H

#include "params.h"
#include "stats.h"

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
    bool connected, timing;
    perf_stats_t stats;
} perf_thread_t;

struct perf_run {
    const perf_params_t *params;
    const perf_test_t *test;
    size_t size;
    bool initiator, responder; /* both, in loopback */
    bool closing;              /* the peer may go away now */
    ucp_context_h context;
    perf_thread_t *threads;
};

static inline bool perf_is_loopback(const perf_run_t *run)
{
    return run->initiator && run->responder;
}

static inline bool perf_has(const perf_thread_t *thread, uint64_t flags)
{
    return (thread->run->params->flags & flags) != 0;
}

#endif

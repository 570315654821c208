/*
 * Moves checked data over one lane, as two ranks of a job would.
 *
 *   rank 0's heap -> rank 1's buffer -> rank 0's buffer -> rank 1's heap
 *
 * The buffers have the memory type on trial. Rank 0 then gets the result back from that heap.
 */
#include "info.h"

#include <ucp/api/ucp.h>

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SMALL = 8,
    LARGE = 4 << 20,
    BLOB_SIZE = 4096
};

typedef struct {
    info_trial_t trial;
    atomic_uint arrivals;
    atomic_flag has_failure;
    char failure[INFO_TEXT_SIZE];
    atomic_ullong counted;
    char addresses[2][BLOB_SIZE];
    char key[BLOB_SIZE];
    uint64_t heap_address;
} shared_t;

typedef struct {
    shared_t *shared;
    unsigned rank;
    unsigned barriers;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    char *heap;
    void *buffer;
} rank_t;

static const ucp_request_param_t no_options;

static void require(const rank_t *rank, ucs_status_t status, const char *what)
{
    if (status == UCS_OK)
        return;
    if (!atomic_flag_test_and_set(&rank->shared->has_failure))
        snprintf(rank->shared->failure, INFO_TEXT_SIZE, "%s: %s", what, ucs_status_string(status));
    _exit(1);
}

static void progress(const rank_t *rank)
{
    if (ucp_worker_progress(rank->worker) == 0)
        sched_yield();
}

static void finish(const rank_t *rank, ucs_status_ptr_t request, const char *what)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            progress(rank);
        ucp_request_free(request);
    }
    require(rank, status, what);
}

static void barrier(rank_t *rank)
{
    unsigned ranks = rank->shared->trial.is_loopback ? 1 : 2;

    rank->barriers++;
    rank->shared->arrivals++;
    while (rank->shared->arrivals < ranks * rank->barriers)
        progress(rank);
}

static void publish(const rank_t *rank, char blob[BLOB_SIZE], const void *bytes, size_t length)
{
    require(rank, length > BLOB_SIZE ? UCS_ERR_EXCEEDS_LIMIT : UCS_OK, "an address or key");
    memcpy(blob, bytes, length);
}

static void connect_ranks(rank_t *rank)
{
    const info_trial_t *trial = &rank->shared->trial;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_worker_params_t worker_params = {.field_mask = 0};
    ucp_ep_params_t ep_params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (void *)rank->shared->addresses[trial->is_loopback ? 0 : 1 - rank->rank]};
    ucp_address_t *address;
    ucp_config_t *config;
    size_t length;

    require(rank, ucp_config_read(NULL, NULL, &config), "reading the settings");
    require(rank, ucp_config_modify(config, "TLS", trial->transports), "UCX_TLS");
    if (trial->device != NULL)
        require(rank, ucp_config_modify(config, "NET_DEVICES", trial->device), "UCX_NET_DEVICES");
    require(rank, ucp_init(&params, config, &rank->context), "ucp_init");
    ucp_config_release(config);
    require(rank, ucp_worker_create(rank->context, &worker_params, &rank->worker),
            "creating a worker");
    require(rank, ucp_worker_get_address(rank->worker, &address, &length), "packing the address");
    publish(rank, rank->shared->addresses[rank->rank], address, length);
    barrier(rank);
    require(rank, ucp_ep_create(rank->worker, &ep_params, &rank->ep), "connecting");
}

static void make_buffers(rank_t *rank)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .length = LARGE,
                                   .flags = UCP_MEM_MAP_ALLOCATE,
                                   .memory_type = rank->shared->trial.memory_type};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    size_t length;
    void *key;

    require(rank, ucp_mem_map(rank->context, &params, &memh), "allocating");
    require(rank, ucp_mem_query(memh, &attr), "allocating");
    rank->buffer = attr.address;
    rank->heap = calloc(1, LARGE);
    require(rank, rank->heap == NULL ? UCS_ERR_NO_MEMORY : UCS_OK, "allocating");
    if (rank->rank == 0 && !rank->shared->trial.is_loopback)
        return;

    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
    params.address = rank->heap;
    require(rank, ucp_mem_map(rank->context, &params, &memh), "mapping the heap");
    require(rank, ucp_rkey_pack(rank->context, memh, &key, &length), "packing a key");
    publish(rank, rank->shared->key, key, length);
    rank->shared->heap_address = (uintptr_t)rank->heap;
}

static char pattern(size_t at, size_t size)
{
    return (char)(1 + (at + size) % 251);
}

static void check(const rank_t *rank, const char *data, size_t size)
{
    for (size_t at = 0; at < size; at++)
        require(rank, data[at] == pattern(at, size) ? UCS_OK : UCS_ERR_IO_ERROR,
                "the data arrived changed");
}

/* In loopback the one rank does both halves. */
static void hop(const rank_t *rank, unsigned sender, const void *from, void *to, size_t size)
{
    bool both = rank->shared->trial.is_loopback;
    ucs_status_ptr_t receive = NULL;

    if (both || rank->rank != sender)
        receive = ucp_tag_recv_nbx(rank->worker, to, size, 0, 0, &no_options);
    if (both || rank->rank == sender)
        finish(rank, ucp_tag_send_nbx(rank->ep, from, size, 0, &no_options), "sending");
    finish(rank, receive, "receiving");
}

static void relay(rank_t *rank, size_t size)
{
    bool is_loopback = rank->shared->trial.is_loopback;

    for (size_t at = 0; rank->rank == 0 && at < size; at++)
        rank->heap[at] = pattern(at, size);
    hop(rank, 0, rank->heap, rank->buffer, size);
    memset(rank->heap, 0, size);
    if (!is_loopback)
        hop(rank, 1, rank->buffer, rank->buffer, size);
    hop(rank, 0, rank->buffer, rank->heap, size);
    if (rank->rank == 1 || is_loopback)
        check(rank, rank->heap, size);
    barrier(rank);
}

static void run_rank(unsigned number, void *arg)
{
    rank_t rank = {.shared = arg, .rank = number};
    ucp_rkey_h key;

    connect_ranks(&rank);
    make_buffers(&rank);
    relay(&rank, SMALL);
    relay(&rank, LARGE);
    if (number == 0 && !rank.shared->trial.is_loopback) {
        require(&rank, ucp_ep_rkey_unpack(rank.ep, rank.shared->key, &key), "unpacking a key");
        finish(&rank,
               ucp_get_nbx(rank.ep, rank.heap, LARGE, rank.shared->heap_address, key, &no_options),
               "getting");
        check(&rank, rank.heap, LARGE);
    }
    barrier(&rank);
    if (rank.shared->trial.counter != NULL)
        rank.shared->counted += ucs_counter_read(rank.shared->trial.counter);
}

info_finding_t info_try_lane(const info_trial_t *trial)
{
    shared_t *shared = info_share(sizeof(*shared));
    info_finding_t finding = {INFO_OK, .detail = "8 B and 4 MiB arrived intact"};

    shared->trial = *trial;
    if (!info_run_children(trial->is_loopback ? 1 : 2, run_rank, shared, finding.detail)) {
        finding.state = INFO_FAILED;
        if (shared->failure[0] != '\0')
            memcpy(finding.detail, shared->failure, INFO_TEXT_SIZE);
    } else if (trial->counter != NULL && shared->counted == 0) {
        finding =
            (info_finding_t){INFO_WARNING, .detail = "the data arrived, but by a slower lane"};
    }
    munmap(shared, sizeof(*shared));
    return finding;
}

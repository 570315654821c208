/* One test from start to end: context, workers, endpoints, threads and shutdown. */
#include "run.h"

#include "fail.h"
#include "link.h"
#include "memory.h"
#include "messages.h"
#include "output.h"
#include "rma.h"

#include <endian.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    IDLE_US = 100,
    ONE_SIDED_PATIENCE_S = 3,
    PEER_REASON_PATIENCE_US = 100000
};

static bool has_device_memory(const perf_params_t *params)
{
    return params->memory_type[PERF_SEND] != UCS_MEMORY_TYPE_HOST ||
           params->memory_type[PERF_RECV] != UCS_MEMORY_TYPE_HOST;
}

static void progress_all(const perf_run_t *run)
{
    unsigned events = 0;

    for (unsigned i = 0; i < run->params->threads; i++) {
        events += ucp_worker_progress(run->threads[i].worker);
    }
    if (events == 0) {
        usleep(IDLE_US);
    }
}

/* Gives the peer some bytes and returns its own, to free. It may progress while it waits. */
static void *exchange(const perf_run_t *run, const void *data, size_t length, size_t min_length,
                      bool progress)
{
    void *theirs;

    if (perf_is_loopback(run)) {
        return memcpy(perf_allocate(length, 1), data, length);
    }
    perf_link_send(PERF_FRAME_DATA, data, length);
    while (progress && !perf_link_ready()) {
        progress_all(run);
    }
    theirs = perf_link_receive(PERF_FRAME_DATA, &length);
    if (length < min_length) {
        perf_fail("the peer sent too little: use the same release on both sides");
    }
    return theirs;
}

static void barrier(const perf_run_t *run, bool progress)
{
    free(exchange(run, "", 0, 0, progress));
}

/* The peer may need any of this side's workers to answer, so all of them progress. */
static ucs_status_t settle(const perf_run_t *run, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        progress_all(run);
    }
    ucp_request_free(request);
    return status;
}

static uint64_t needed_features(const perf_run_t *run)
{
    /* The sides keep in step by tagged messages, and reach device memory by put and get. */
    uint64_t features = UCP_FEATURE_TAG;

    if (perf_is_atomic(run->test)) {
        features |= run->size == 4 ? UCP_FEATURE_AMO32 : UCP_FEATURE_AMO64;
    } else if (perf_is_rma(run->test)) {
        features |= UCP_FEATURE_RMA;
    }
    features |= run->test->operation == PERF_STREAM ? UCP_FEATURE_STREAM : 0;
    features |= run->test->operation == PERF_AM ? UCP_FEATURE_AM : 0;
    features |= has_device_memory(run->params) ? UCP_FEATURE_RMA : 0;
    features |= (run->params->flags & (PERF_WAKEUP | PERF_SLEEP)) ? UCP_FEATURE_WAKEUP : 0;
    return features;
}

static ucp_worker_h create_worker(const perf_run_t *run)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = (ucs_thread_mode_t)run->params->thread_mode};
    ucp_worker_h worker;

    /* This thread sets up the workers that the others then use. */
    if (run->params->threads > 1 && params.thread_mode == UCS_THREAD_MODE_SINGLE) {
        params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    }
    perf_require(ucp_worker_create(run->context, &params, &worker), "ucp_worker_create");
    return worker;
}

/* If the peer has failed, its own reason is on the link, whose thread then ends the program. */
static void await_peer_reason(void)
{
    usleep(PEER_REASON_PATIENCE_US);
}

static void require_connection(ucs_status_t status)
{
    if (status != UCS_OK) {
        await_peer_reason();
        perf_fail("no transport reaches the peer: %s; check UCX_TLS and UCX_NET_DEVICES on both "
                  "sides, and that no firewall closes the ports of UCX_TCP_PORT_RANGE",
                  ucs_status_string(status));
    }
}

static void on_peer_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    const perf_thread_t *thread = arg;

    if (!thread->connected) {
        require_connection(status);
    }
    if (!thread->run->closing) {
        await_peer_reason();
        perf_fail("the peer went away: %s", ucs_status_string(status));
    }
}

static ucp_ep_h connect_worker(perf_thread_t *thread, ucp_worker_h worker, bool to_peer)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *ours, *theirs = NULL;
    ucs_status_t status;
    size_t length;
    ucp_ep_h ep;

    perf_require(ucp_worker_get_address(worker, &ours, &length), "ucp_worker_get_address");
    params.address = ours;
    if (to_peer) {
        params.address = theirs = exchange(thread->run, ours, length, 1, false);
        /* Nothing else tells a side that only waits to receive. */
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_handler = (ucp_err_handler_t){.cb = on_peer_error, .arg = thread};
    }
    if (to_peer && perf_has(thread, PERF_PEER_ERRORS)) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    }
    status = ucp_ep_create(worker, &params, &ep);
    if (status != UCS_OK) {
        perf_fail(
            "cannot create an endpoint: %s; both sides need the same library, and a transport "
            "in common in UCX_TLS",
            ucs_status_string(status));
    }
    ucp_worker_release_address(worker, ours);
    free(theirs);
    return ep;
}

static void exchange_keys(perf_thread_t *thread)
{
    const perf_memory_t *memory = &thread->memory[PERF_RECV];
    const perf_run_t *run = thread->run;
    uint64_t base = htobe64((uintptr_t)memory->base);
    void *key, *theirs;
    size_t length;

    theirs = exchange(run, &base, sizeof(base), sizeof(base), false);
    thread->remote_base = be64toh(*(uint64_t *)theirs);
    free(theirs);
    perf_require(ucp_rkey_pack(run->context, memory->memh, &key, &length), "ucp_rkey_pack");
    theirs = exchange(run, key, length, 1, false);
    perf_require(ucp_ep_rkey_unpack(thread->ep, theirs, &thread->remote_key), "ucp_ep_rkey_unpack");
    ucp_rkey_buffer_release(key);
    free(theirs);
}

static void open_thread(perf_thread_t *thread)
{
    const perf_run_t *run = thread->run;

    thread->worker = create_worker(run);
    thread->ep = connect_worker(thread, thread->worker, true);
    if (has_device_memory(run->params)) {
        thread->copy_worker = create_worker(run);
        thread->copy_ep = connect_worker(thread, thread->copy_worker, false);
    }
    for (int direction = PERF_SEND; direction <= PERF_RECV; direction++) {
        thread->requests[direction] = perf_allocate(run->params->window, sizeof(ucs_status_ptr_t));
        thread->scratch[direction] = perf_allocate(run->size, 1);
        perf_memory_create(thread, direction);
    }
    if (perf_is_rma(run->test)) {
        perf_prepare_rma(thread);
        exchange_keys(thread);
    } else {
        perf_prepare_messages(thread);
    }
}

static void *run_thread(void *arg)
{
    perf_thread_t *thread = arg;
    const perf_run_t *run = thread->run;
    void (*loop)(perf_thread_t *, uint64_t) =
        perf_is_rma(run->test) ? perf_loop_rma : perf_loop_messages;

    if (perf_has(thread, PERF_ONE_SIDED)) {
        thread->deadline = perf_seconds() + ONE_SIDED_PATIENCE_S + (double)run->size / 1e8;
        loop(thread, 1);
        thread->deadline = 0;
    }
    loop(thread, run->params->warmup);
    perf_meet_peer(thread);
    thread->timing = run->initiator;
    perf_stats_start(&thread->stats, run->test->ping_pong && !perf_is_loopback(run) ? 2 : 1);
    loop(thread, run->params->iterations);
    perf_meet_peer(thread);
    perf_stats_stop(&thread->stats);
    return NULL;
}

static void run_threads(const perf_run_t *run)
{
    pthread_t handles[PERF_MAX_THREADS];
    unsigned count = run->params->threads;

    for (unsigned i = 1; i < count; i++) {
        if (pthread_create(&handles[i], NULL, run_thread, &run->threads[i]) != 0) {
            perf_fail("cannot start thread %u: lower -T", i);
        }
    }
    run_thread(&run->threads[0]);
    for (unsigned i = 1; i < count; i++) {
        pthread_join(handles[i], NULL);
    }
}

static void disconnect_thread(perf_thread_t *thread)
{
    const ucp_request_param_t param = {0};

    if (thread->remote_key != NULL) {
        ucp_rkey_destroy(thread->remote_key);
    }
    if (thread->stream_data != NULL) {
        ucp_stream_data_release(thread->ep, thread->stream_data);
    }
    /* The peer closes at the same time, which may reset this end. Its data is all here. */
    settle(thread->run, ucp_ep_close_nbx(thread->ep, &param));
}

static void close_thread(perf_thread_t *thread)
{
    const ucp_request_param_t param = {0};

    for (int direction = PERF_SEND; direction <= PERF_RECV; direction++) {
        perf_memory_destroy(thread, direction);
        free(thread->requests[direction]);
        free(thread->scratch[direction]);
    }
    if (thread->copy_worker != NULL) {
        perf_wait_for_copy(thread, ucp_ep_close_nbx(thread->copy_ep, &param), "ucp_ep_close_nbx");
        ucp_worker_destroy(thread->copy_worker);
    }
    ucp_worker_destroy(thread->worker);
    free(thread->header);
    free(thread->words);
    free(thread->descriptors);
}

static void for_each_thread(const perf_run_t *run, void (*visit)(perf_thread_t *))
{
    for (unsigned i = 0; i < run->params->threads; i++) {
        visit(&run->threads[i]);
    }
}

/* An endpoint may connect only at its first message, which must not be one of the test's. */
static void greet_peer(perf_thread_t *thread)
{
    const ucp_request_param_t param = {0};
    ucs_status_ptr_t send = ucp_tag_send_nbx(thread->ep, NULL, 0, PERF_MEET_TAG, &param);

    require_connection(settle(thread->run, send));
    require_connection(settle(
        thread->run, ucp_tag_recv_nbx(thread->worker, NULL, 0, PERF_MEET_TAG, UINT64_MAX, &param)));
    require_connection(settle(thread->run, ucp_worker_flush_nbx(thread->worker, &param)));
    thread->connected = true;
}

void perf_run(const perf_params_t *params, bool initiator, bool responder)
{
    perf_run_t run = {.params = params,
                      .test = perf_test(params->test),
                      .size = perf_message_size(params),
                      .initiator = initiator,
                      .responder = responder,
                      .threads = perf_allocate(params->threads, sizeof(perf_thread_t))};
    ucp_params_t context = {.field_mask =
                                UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                            .features = needed_features(&run),
                            .mt_workers_shared = params->threads > 1};

    perf_require(ucp_init(&context, NULL, &run.context), "ucp_init");
    for (unsigned i = 0; i < params->threads; i++) {
        run.threads[i].run = &run;
        run.threads[i].index = i;
        open_thread(&run.threads[i]);
    }
    for_each_thread(&run, greet_peer);
    barrier(&run, true);
    /* After this one, the peer has stopped progressing too. */
    barrier(&run, false);

    run_threads(&run);
    run.closing = true;
    barrier(&run, !(params->flags & PERF_ONE_SIDED));
    if (initiator) {
        perf_output_result(&run);
    }
    barrier(&run, true);

    for_each_thread(&run, disconnect_thread);
    barrier(&run, true);
    for_each_thread(&run, close_thread);
    ucp_cleanup(run.context);
    free(run.threads);
}

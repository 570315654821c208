#include "messages.h"

#include "loop.h"
#include "memory.h"

#include <inttypes.h>
#include <string.h>

enum {
    DATA_TAG = 0x1337,
    AM_ID = 1
};

void perf_meet_peer(perf_thread_t *thread)
{
    const ucp_request_param_t param = {0};
    ucs_status_ptr_t request;

    if (perf_is_loopback(thread->run) || perf_has(thread, PERF_ONE_SIDED)) {
        return;
    }
    request = ucp_tag_send_nbx(thread->ep, NULL, 0, PERF_MEET_TAG, &param);
    perf_wait(thread, ucp_tag_recv_nbx(thread->worker, NULL, 0, PERF_MEET_TAG, UINT64_MAX, &param));
    perf_wait(thread, request);
}

static ucs_status_t on_active_message(void *arg, const void *header, size_t header_length,
                                      void *data, size_t length, const ucp_am_recv_param_t *param)
{
    perf_thread_t *thread = arg;
    const perf_run_t *run = thread->run;
    uint64_t message = thread->announced++;

    if (length != run->size || header_length != run->params->header_size ||
        (perf_has(thread, PERF_VERIFY) && header_length != 0 &&
         memcmp(header, thread->header, header_length) != 0)) {
        perf_fail("wrong header or length in active message %" PRIu64, message);
    }
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        /* The sender cannot be more than a window ahead, because these sends wait for an answer. */
        thread->descriptors[message % run->params->window] = data;
        return UCS_INPROGRESS;
    }
    if (thread->eager_messages++ != message) {
        perf_fail("active messages of one size came both eagerly and by rendezvous");
    }
    if (perf_has(thread, PERF_AM_COPY | PERF_VERIFY)) {
        perf_memory_write(thread, PERF_RECV, message, 0, data, length);
    }
    if (perf_has(thread, PERF_VERIFY)) {
        perf_verify(thread, PERF_RECV, message, message);
    }
    return UCS_OK;
}

static void prepare_active_messages(perf_thread_t *thread)
{
    const perf_params_t *params = thread->run->params;
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_active_message,
        .arg = thread};

    perf_require(ucp_worker_query(thread->worker, &attr), "ucp_worker_query");
    if (params->header_size > attr.max_am_header) {
        perf_fail("-H is %" PRIu64 ", and the library allows at most %zu", params->header_size,
                  attr.max_am_header);
    }
    thread->descriptors = perf_allocate(params->window, sizeof(void *));
    thread->header = perf_allocate(params->header_size, 1);
    for (size_t i = 0; i < params->header_size; i++) {
        thread->header[i] = (char)(i % 251 + 1);
    }
    perf_require(ucp_worker_set_am_recv_handler(thread->worker, &handler),
                 "ucp_worker_set_am_recv_handler");
}

void perf_prepare_messages(perf_thread_t *thread)
{
    const perf_test_t *test = thread->run->test;
    ucp_request_param_t *recv = &thread->memory[PERF_RECV].param;

    if (test->operation == PERF_STREAM) {
        recv->op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        recv->flags = UCP_STREAM_RECV_FLAG_WAITALL;
    }
    if (test->operation == PERF_AM) {
        prepare_active_messages(thread);
    }
}

static inline ucs_status_ptr_t start_send(perf_thread_t *thread, uint64_t message)
{
    const perf_memory_t *memory = &thread->memory[PERF_SEND];
    const void *buffer = perf_buffer(memory, message);
    size_t count = perf_count(memory);

    if (perf_has(thread, PERF_VERIFY)) {
        perf_fill(thread, PERF_SEND, message);
    }
    switch (thread->run->test->operation) {
    case PERF_TAG:
        return ucp_tag_send_nbx(thread->ep, buffer, count, DATA_TAG, &memory->param);
    case PERF_TAG_SYNC:
        return ucp_tag_send_sync_nbx(thread->ep, buffer, count, DATA_TAG, &memory->param);
    case PERF_STREAM:
        return ucp_stream_send_nbx(thread->ep, buffer, count, &memory->param);
    default:
        return ucp_am_send_nbx(thread->ep, AM_ID, thread->header, thread->run->params->header_size,
                               buffer, count, &memory->param);
    }
}

/* A piece of the stream may hold parts of several messages. */
static void take_stream_data(perf_thread_t *thread, uint64_t message)
{
    for (size_t offset = 0, part; offset < thread->run->size; offset += part) {
        while (thread->stream_data == NULL) {
            thread->stream_used = 0;
            thread->stream_data = ucp_stream_recv_data_nb(thread->ep, &thread->stream_length);
            if (UCS_PTR_IS_ERR(thread->stream_data)) {
                perf_require(UCS_PTR_STATUS(thread->stream_data), "ucp_stream_recv_data_nb");
            } else if (thread->stream_data == NULL) {
                perf_progress(thread);
            }
        }
        part = thread->stream_length - thread->stream_used;
        part = part < thread->run->size - offset ? part : thread->run->size - offset;
        if (perf_has(thread, PERF_VERIFY)) {
            perf_memory_write(thread, PERF_RECV, message, offset,
                              thread->stream_data + thread->stream_used, part);
        }
        thread->stream_used += part;
        if (thread->stream_used == thread->stream_length) {
            ucp_stream_data_release(thread->ep, thread->stream_data);
            thread->stream_data = NULL;
        }
    }
}

static ucp_tag_message_h probe(perf_thread_t *thread, ucp_tag_t mask)
{
    ucp_tag_recv_info_t info;
    ucp_tag_message_h found;

    while ((found = ucp_tag_probe_nb(thread->worker, DATA_TAG, mask, 1, &info)) == NULL) {
        perf_progress(thread);
    }
    return found;
}

/* Where a receive cannot be posted ahead, this waits for the message to arrive. */
static inline ucs_status_ptr_t start_recv(perf_thread_t *thread, uint64_t message)
{
    const perf_memory_t *memory = &thread->memory[PERF_RECV];
    ucp_tag_t mask = perf_has(thread, PERF_WILDCARD) ? 0 : UINT64_MAX;
    void *buffer = perf_buffer(memory, message);
    size_t count = perf_count(memory), length;

    switch (thread->run->test->operation) {
    case PERF_STREAM:
        if (perf_has(thread, PERF_RECV_DATA)) {
            take_stream_data(thread, message);
            return NULL;
        }
        return ucp_stream_recv_nbx(thread->ep, buffer, count, &length, &memory->param);
    case PERF_AM:
        while (thread->announced <= message) {
            perf_progress(thread);
        }
        if (message < thread->eager_messages) {
            return NULL;
        }
        return ucp_am_recv_data_nbx(thread->worker,
                                    thread->descriptors[message % thread->run->params->window],
                                    buffer, count, &memory->param);
    default:
        if (perf_has(thread, PERF_UNEXPECTED)) {
            return ucp_tag_msg_recv_nbx(thread->worker, buffer, count, probe(thread, mask),
                                        &memory->param);
        }
        return ucp_tag_recv_nbx(thread->worker, buffer, count, DATA_TAG, mask, &memory->param);
    }
}

static inline void finish_recv(perf_thread_t *thread, ucs_status_ptr_t request, uint64_t message)
{
    perf_wait(thread, request);
    /* The handler has checked the eager active messages. */
    if (perf_has(thread, PERF_VERIFY) && message >= thread->eager_messages) {
        perf_verify(thread, PERF_RECV, message, message);
    }
}

static void ping_pong(perf_thread_t *thread, uint64_t end)
{
    for (uint64_t message = thread->next; message < end; message++) {
        if (thread->run->initiator) {
            ucs_status_ptr_t request = start_send(thread, message);

            finish_recv(thread, start_recv(thread, message), message);
            perf_wait(thread, request);
            perf_count_iteration(thread);
        } else {
            finish_recv(thread, start_recv(thread, message), message);
            perf_wait(thread, start_send(thread, message));
        }
    }
}

/* Each step finishes the oldest message of the window, and starts a new one in its place. */
static void one_way(perf_thread_t *thread, uint64_t end)
{
    bool sends = thread->run->initiator, receives = thread->run->responder;
    uint64_t window = thread->run->params->window, first = thread->next;
    size_t place = 0;

    for (uint64_t message = first; message < end + window; message++) {
        ucs_status_ptr_t *send = &thread->requests[PERF_SEND][place];
        ucs_status_ptr_t *recv = &thread->requests[PERF_RECV][place];

        if (sends && message >= first + window) {
            perf_wait(thread, *send);
        }
        if (receives && message >= first + window) {
            finish_recv(thread, *recv, message - window);
        }
        if (sends && message < end) {
            *send = start_send(thread, message);
            perf_count_iteration(thread);
        }
        if (receives && message < end) {
            *recv = start_recv(thread, message);
        }
        place = place + 1 < window ? place + 1 : 0;
    }
}

void perf_loop_messages(perf_thread_t *thread, uint64_t count)
{
    (thread->run->test->ping_pong ? ping_pong : one_way)(thread, thread->next + count);
    thread->next += count;
}

/* Latency and streams of tagged and active messages. */
#include "bench.h"

enum {
    TAG = 1,
    AM_ID = 1
};

static inline ucs_status_ptr_t send_tagged(bench_t *bench, uint64_t message)
{
    return bench_send(bench->peer, bench_prepare(&bench->send, message), bench->send.size, TAG);
}

static inline ucs_status_ptr_t recv_tagged(bench_t *bench, uint64_t message)
{
    return bench_recv(bench, bench_buffer(&bench->recv, message), bench->recv.size, TAG,
                      UINT64_MAX);
}

static void tag_ping_pong(bench_t *bench, uint64_t count)
{
    for (uint64_t message = 0; message < count; message++) {
        if (bench->rank == 0) {
            bench_wait(bench, send_tagged(bench, message));
        }
        bench_wait(bench, recv_tagged(bench, message));
        bench_check(&bench->recv, message);
        if (bench->rank == 1) {
            bench_wait(bench, send_tagged(bench, message));
        }
    }
}

void bench_tag_latency(bench_t *bench)
{
    bench_make_buffers(bench, 1, true, true);
    bench_measure(bench, tag_ping_pong, 1, 2);
}

/* Each step finishes the oldest message of the window, and starts a new one in its buffer. */
static void tag_stream(bench_t *bench, uint64_t count)
{
    ucs_status_ptr_t sends[BENCH_MAX_WINDOW], receives[BENCH_MAX_WINDOW];
    unsigned window = bench_stream_window(bench->options.size);
    bool sending = bench->send.base != NULL;
    bool receiving = bench->recv.base != NULL;

    for (uint64_t message = 0; message < count + window; message++) {
        unsigned slot = message & (window - 1);

        if (receiving && message >= window) {
            bench_wait(bench, receives[slot]);
            bench_check(&bench->recv, message - window);
        }
        if (receiving && message < count) {
            receives[slot] = recv_tagged(bench, message);
        }
        if (sending && message >= window) {
            bench_wait(bench, sends[slot]);
        }
        if (sending && message < count) {
            sends[slot] = send_tagged(bench, message);
        }
    }
}

void bench_tag_stream(bench_t *bench)
{
    unsigned window = bench_stream_window(bench->options.size);
    bool both = bench->options.both_ways;

    bench_make_buffers(bench, window, both || bench->rank == 0, both || bench->rank == 1);
    bench_measure(bench, tag_stream, window, both ? 2 : 1);
}

static void tag_exchange(bench_t *bench, uint64_t count)
{
    for (uint64_t message = 0; message < count; message++) {
        ucs_status_ptr_t receive = recv_tagged(bench, message);

        bench_wait(bench, send_tagged(bench, message));
        bench_wait(bench, receive);
        bench_check(&bench->recv, message);
    }
}

void bench_tag_exchange(bench_t *bench)
{
    bench_make_buffers(bench, 1, true, true);
    bench_measure(bench, tag_exchange, 1, 1);
}

void bench_first_message(bench_t *bench)
{
    bench_make_buffers(bench, 1, bench->rank == 0, bench->rank == 1);
    if (bench->rank == 0) {
        bench_wait(bench, send_tagged(bench, 0));
        return;
    }
    bench_wait(bench, recv_tagged(bench, 0));
    uint64_t elapsed = bench_now_ns() - bench->control->launch_ns;
    bench_check_all(&bench->recv, 1);
    bench_report(bench, (double)elapsed, "ns", 1);
}

/* Active messages end in the receive buffers too: copied by the handler, or by rendezvous. */
typedef struct {
    uint64_t announced;
    uint64_t started;
    uint64_t delivered;
    /* A rendezvous send cannot complete unanswered, so the sender's window bounds these. */
    void *descriptors[BENCH_MAX_WINDOW];
    ucs_status_ptr_t requests[BENCH_MAX_WINDOW];
} am_inbox_t;

static ucs_status_t on_active_message(void *arg, const void *header, size_t header_length,
                                      void *data, size_t length, const ucp_am_recv_param_t *param)
{
    bench_t *bench = arg;
    am_inbox_t *inbox = bench->state;
    uint64_t message = inbox->announced++;

    if (length != bench->recv.size) {
        bench_fail("an active message has %zu bytes instead of %zu", length, bench->recv.size);
    }
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        inbox->descriptors[bench_slot(&bench->recv, message)] = data;
        return UCS_INPROGRESS;
    }
    if (message != inbox->delivered) {
        bench_fail("messages of one size came both eagerly and by rendezvous");
    }
    memcpy(bench_buffer(&bench->recv, message), data, length);
    bench_check(&bench->recv, message);
    inbox->started = inbox->delivered = message + 1;
    return UCS_OK;
}

static void receive_active_messages(bench_t *bench, uint64_t until)
{
    const bench_buffers_t *recv = &bench->recv;
    am_inbox_t *inbox = bench->state;
    ucp_request_param_t param;

    param.op_attr_mask = 0;
    while (inbox->delivered < until) {
        if (inbox->started < inbox->announced && inbox->started < inbox->delivered + recv->window) {
            uint64_t message = inbox->started++;
            unsigned slot = bench_slot(recv, message);

            inbox->requests[slot] =
                ucp_am_recv_data_nbx(bench->worker, inbox->descriptors[slot],
                                     bench_buffer(recv, message), recv->size, &param);
        } else if (inbox->delivered < inbox->started &&
                   bench_test_request(inbox->requests[bench_slot(recv, inbox->delivered)])) {
            bench_check(recv, inbox->delivered++);
        } else {
            ucp_worker_progress(bench->worker);
        }
    }
}

/* The next batch numbers its messages from 0, and may start to arrive inside the barrier. */
static void end_active_batch(bench_t *bench)
{
    am_inbox_t *inbox = bench->state;

    inbox->announced = inbox->started = inbox->delivered = 0;
}

static inline ucs_status_ptr_t send_active(bench_t *bench, uint64_t message)
{
    ucp_request_param_t param;

    param.op_attr_mask = 0;
    return ucp_am_send_nbx(bench->peer, AM_ID, NULL, 0, bench_prepare(&bench->send, message),
                           bench->send.size, &param);
}

static void am_ping_pong(bench_t *bench, uint64_t count)
{
    for (uint64_t message = 0; message < count; message++) {
        if (bench->rank == 0) {
            bench_wait(bench, send_active(bench, message));
        }
        receive_active_messages(bench, message + 1);
        if (bench->rank == 1) {
            bench_wait(bench, send_active(bench, message));
        }
    }
    end_active_batch(bench);
}

static void am_stream(bench_t *bench, uint64_t count)
{
    ucs_status_ptr_t sends[BENCH_MAX_WINDOW];
    unsigned window = bench->send.window;

    if (bench->rank == 1) {
        receive_active_messages(bench, count);
        end_active_batch(bench);
        return;
    }
    for (uint64_t message = 0; message < count + window; message++) {
        unsigned slot = bench_slot(&bench->send, message);

        if (message >= window) {
            bench_wait(bench, sends[slot]);
        }
        if (message < count) {
            sends[slot] = send_active(bench, message);
        }
    }
}

static void listen_for_active_messages(bench_t *bench)
{
    static am_inbox_t inbox;
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_active_message,
        .arg = bench};

    bench->state = &inbox;
    bench_require(ucp_worker_set_am_recv_handler(bench->worker, &param),
                  "ucp_worker_set_am_recv_handler");
}

void bench_am_latency(bench_t *bench)
{
    bench_make_buffers(bench, 1, true, true);
    listen_for_active_messages(bench);
    bench_measure(bench, am_ping_pong, 1, 2);
}

void bench_am_stream(bench_t *bench)
{
    unsigned window = bench_stream_window(bench->options.size);

    bench_make_buffers(bench, window, bench->rank == 0, bench->rank == 1);
    listen_for_active_messages(bench);
    bench_measure(bench, am_stream, window, 1);
}

/*
 * stuck idle|stalled|busy: a process for ucx_info --pid to look at, with two workers that talk to
 * each other. It prints a line once it is ready, and ends well when its input does.
 */
#include <ucp/api/ucp.h>

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MANY = 100,
    LARGE = 1 << 20
};

static const ucp_request_param_t plain;
static ucp_worker_h sender, receiver;
static char out[LARGE], in[LARGE];

static void require(int condition)
{
    if (!condition)
        abort();
}

static ucp_worker_h make_worker(ucp_context_h context, const char *name)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_NAME, .name = name};
    ucp_worker_h worker;

    require(ucp_worker_create(context, &params, &worker) == UCS_OK);
    return worker;
}

static ucp_ep_h connect_workers(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;

    require(ucp_worker_get_address(receiver, &address, &length) == UCS_OK);
    params.address = address;
    require(ucp_ep_create(sender, &params, &ep) == UCS_OK);
    ucp_worker_release_address(receiver, address);
    return ep;
}

static void progress(void)
{
    ucp_worker_progress(sender);
    ucp_worker_progress(receiver);
}

static void finish(ucs_status_ptr_t request)
{
    require(!UCS_PTR_IS_ERR(request));
    while (request != NULL && ucp_request_check_status(request) == UCS_INPROGRESS)
        progress();
    if (request != NULL) {
        require(ucp_request_check_status(request) == UCS_OK);
        ucp_request_free(request);
    }
}

static int input_has_ended(int timeout_ms)
{
    struct pollfd input = {.fd = 0, .events = POLLIN};

    return poll(&input, 1, timeout_ms) > 0;
}

/* The receiver waits for other tags than the sender uses, and then only the sender progresses. */
static void get_stuck(void)
{
    ucp_ep_h ep = connect_workers();
    ucp_tag_recv_info_t info;

    for (int i = 0; i < MANY; i++)
        ucp_tag_recv_nbx(receiver, in, 64, 0xbeef00 + i, 0xffffff, &plain);
    finish(ucp_tag_send_nbx(ep, out, 8, 0xa1, &plain));
    ucp_tag_send_nbx(ep, out, LARGE, 0xa2, &plain);
    while (ucp_tag_probe_nb(receiver, 0xa2, UINT64_MAX, 0, &info) == NULL)
        progress();
    puts("ready");
    fflush(stdout);
    while (!input_has_ended(20))
        ucp_worker_progress(sender);
}

/* Only the receiver progresses, so it tries to read a long message for itself. */
static void stall(void)
{
    ucp_ep_h ep = connect_workers();

    finish(ucp_tag_send_nbx(ep, out, 8, 1, &plain));
    ucp_tag_send_nbx(ep, out, LARGE, 2, &plain);
    ucp_tag_recv_nbx(receiver, in, LARGE, 2, UINT64_MAX, &plain);
    for (int i = 0; i < 200 && !input_has_ended(1); i++)
        ucp_worker_progress(receiver);
    puts("ready");
    fflush(stdout);
    input_has_ended(-1);
}

/* Makes and frees, as fast as it can, all that a snapshot reads. */
static void churn(ucp_context_h context)
{
    ucs_status_ptr_t sends[MANY];

    puts("ready");
    fflush(stdout);
    while (!input_has_ended(0)) {
        ucp_worker_destroy(sender);
        sender = make_worker(context, "sender");

        ucp_ep_h ep = connect_workers();
        for (int i = 0; i < MANY; i++)
            sends[i] = ucp_tag_send_nbx(ep, out, (size_t)i * i * 20, i, &plain);
        for (int i = MANY - 1; i >= 0; i--) {
            finish(ucp_tag_recv_nbx(receiver, in, LARGE, i, UINT64_MAX, &plain));
            finish(sends[i]);
        }
    }
}

int main(int argc, char **argv)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;

    require(argc == 2 && ucp_init(&params, NULL, &context) == UCS_OK);
    sender = make_worker(context, "sender");
    receiver = make_worker(context, "the\t\"receiver\"");
    if (strcmp(argv[1], "idle") == 0)
        get_stuck();
    else if (strcmp(argv[1], "stalled") == 0)
        stall();
    else
        churn(context);
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
    return 0;
}

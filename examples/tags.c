/* Tagged messages: the receiver takes two messages in its own order, one of unknown length. */
#include "pair.h"

enum {
    TAG_GREETING = 1,
    TAG_NUMBER = 2
};

static const ucp_tag_t WHOLE_TAG = UINT64_MAX;

static void send_both(const pair_t *pair)
{
    const char greeting[] = "hello";
    const int number = 42;
    ucp_request_param_t param = {0};

    /* Start both before waiting: a send may not end until it has been received. */
    void *first = ucp_tag_send_nbx(pair->ep, greeting, sizeof(greeting), TAG_GREETING, &param);
    void *second = ucp_tag_send_nbx(pair->ep, &number, sizeof(number), TAG_NUMBER, &param);
    check(wait_for(pair->worker, first), "sending the greeting");
    check(wait_for(pair->worker, second), "sending the number");
}

static void receive_both(ucp_worker_h worker)
{
    ucp_request_param_t param = {0};
    ucp_tag_message_h message;
    ucp_tag_recv_info_t info;
    int number;

    void *request =
        ucp_tag_recv_nbx(worker, &number, sizeof(number), TAG_NUMBER, WHOLE_TAG, &param);
    check(wait_for(worker, request), "receiving the number");

    /* A probe gives the length before there is a buffer. */
    while (!(message = ucp_tag_probe_nb(worker, TAG_GREETING, WHOLE_TAG, 1, &info)))
        progress(worker);
    char *greeting = calloc(1, info.length + 1);
    check(greeting ? UCS_OK : UCS_ERR_NO_MEMORY, "calloc");
    request = ucp_tag_msg_recv_nbx(worker, greeting, info.length, message, &param);
    check(wait_for(worker, request), "receiving the greeting");

    printf("received %d, then %s\n", number, greeting);
    free(greeting);
}

int main(void)
{
    pair_t pair = start_pair(UCP_FEATURE_TAG);

    if (pair.is_parent)
        receive_both(pair.worker);
    else
        send_both(&pair);
    return finish_pair(&pair);
}

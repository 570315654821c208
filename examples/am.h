/* What the active-message client and server share: each sends one text, and receives one. */
#ifndef EXAMPLES_AM_H
#define EXAMPLES_AM_H

#include "common.h"

#include <netdb.h>
#include <string.h>

enum {
    AM_TEXT = 1,
    TEXT_MAX = 1 << 20
};

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucs_status_t ep_status; /* an error once the peer has left */
    char *text;             /* NULL until a message has been announced */
    size_t length;
    ucs_status_ptr_t receive; /* what still has to end before the text is whole */
} side_t;

static inline ucs_status_t on_text(void *arg, const void *header, size_t header_length, void *data,
                                   size_t length, const ucp_am_recv_param_t *param)
{
    ucp_request_param_t receive_param = {0};
    side_t *side = arg;

    (void)header;
    (void)header_length;
    if (side->text || length > TEXT_MAX || !(side->text = calloc(1, length + 1)))
        return UCS_OK; /* drops the message */
    side->length = length;

    /* A large message is still at the sender, and goes straight into the buffer chosen here. */
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        side->receive =
            ucp_am_recv_data_nbx(side->worker, data, side->text, length, &receive_param);
    else
        memcpy(side->text, data, length);
    return UCS_OK;
}

static inline void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    (void)ep;
    ((side_t *)arg)->ep_status = status;
}

static inline void start_side(side_t *side)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = AM_TEXT,
        .cb = on_text,
        .arg = side,
    };

    side->worker = make_worker(UCP_FEATURE_AM, &side->context);
    check(ucp_worker_set_am_recv_handler(side->worker, &handler), "setting the handler");
}

/* `params` names the peer. */
static inline void connect_side(side_t *side, ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_failure, side};
    check(ucp_ep_create(side->worker, &params, &side->ep), "ucp_ep_create");
}

static inline void send_text(side_t *side, const char *text, size_t length)
{
    ucp_request_param_t param = {0};
    void *request = ucp_am_send_nbx(side->ep, AM_TEXT, NULL, 0, text, length, &param);

    check(wait_for(side->worker, request), "sending");
}

static inline void receive_text(side_t *side)
{
    while (!side->text) {
        check(side->ep_status, "waiting for the peer");
        progress(side->worker);
    }
    check(wait_for(side->worker, side->receive), "receiving");
}

static inline void finish_side(side_t *side)
{
    ucp_request_param_t param = {0};

    /* An error here only says that the peer left first. */
    wait_for(side->worker, ucp_ep_close_nbx(side->ep, &param));
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
    free(side->text);
}

/* The result is for freeaddrinfo to free. */
static inline struct addrinfo *resolve(const char *host, const char *port)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(host, port, &hints, &found);

    if (error) {
        fprintf(stderr, "%s port %s: %s\n", host, port, gai_strerror(error));
        exit(EXIT_FAILURE);
    }
    return found;
}

#endif

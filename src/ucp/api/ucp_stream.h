/* Streams (UCP_FEATURE_STREAM): ordered bytes between two paired endpoints, with no message
 * boundaries. */
#ifndef UCP_API_UCP_STREAM_H
#define UCP_API_UCP_STREAM_H

#include <ucp/api/ucp_request.h>

#include <sys/types.h>

BEGIN_C_DECLS

/* Ends when the buffer may be reused. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

/* For ucp_request_param_t.flags. */
typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = UCS_BIT(0) /* do not end until the buffer is full */
} ucp_stream_recv_flags_t;

/* Receives some whole elements, `count` at most. The number of bytes is in *length if the call
 * returns NULL, and otherwise goes to the callback. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);

/* ucp_request_check_status for a stream receive, which also gives the bytes once it has ended. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

/* Takes the next bytes in place. Returns NULL if none wait, an error, or a pointer to *length bytes
 * that stay valid until ucp_stream_data_release. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
void ucp_stream_data_release(ucp_ep_h ep, void *data);

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data; /* from ucp_ep_params_t */
    unsigned flags;  /* none is defined */
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/* Lists up to max_eps endpoints that have bytes waiting, and returns how many, or a negative
 * status. Makes no progress. Pass 0 for flags. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags);

END_C_DECLS

#endif

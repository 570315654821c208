/* Active messages (UCP_FEATURE_AM): a header and data that run a handler in the peer's progress
 * call. The handlers for one endpoint's messages run in the order sent, whatever their ids and
 * sizes. */
#ifndef UCP_API_UCP_AM_H
#define UCP_API_UCP_AM_H

#include <ucp/api/ucp_request.h>

BEGIN_C_DECLS

typedef enum {
    /* reply_ep is set. */
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = UCS_BIT(0),
    /* `data` holds the bytes, and the handler may keep them. */
    UCP_AM_RECV_ATTR_FLAG_DATA = UCS_BIT(16),
    /* The bytes are still at the sender; `data` is a descriptor. Never set together with DATA. */
    UCP_AM_RECV_ATTR_FLAG_RNDV = UCS_BIT(17)
} ucp_am_recv_attr_t;

typedef struct ucp_am_recv_param {
    uint64_t recv_attr; /* ucp_am_recv_attr_t */
    ucp_ep_h reply_ep;  /* leads back to the sender */
} ucp_am_recv_param_t;

/*
 * A handler. `header` and `param` are valid until it returns. Its result decides about `data`:
 *
 *   UCS_OK           Done with it. Rendezvous data that was not asked for is dropped.
 *   UCS_INPROGRESS   Kept, for ucp_am_recv_data_nbx or ucp_am_data_release. This needs the
 *                    DATA or the RNDV attribute.
 *   an error         Rendezvous data is dropped, and the send ends with this error.
 */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = UCS_BIT(0),      /* one call for each message */
    UCP_AM_FLAG_PERSISTENT_DATA = UCS_BIT(1) /* the handler may always keep the data */
};

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = UCS_BIT(0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = UCS_BIT(1),
    UCP_AM_HANDLER_PARAM_FIELD_CB = UCS_BIT(2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG = UCS_BIT(3)
};

typedef struct ucp_am_handler_param {
    uint64_t field_mask;       /* ucp_am_handler_param_field */
    unsigned id;               /* 0 to 65535; required */
    uint32_t flags;            /* ucp_am_cb_flags */
    ucp_am_recv_callback_t cb; /* required; NULL removes the handler */
    void *arg;
} ucp_am_handler_param_t;

/* Replaces any earlier handler of that id. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

/* For ucp_request_param_t.flags. */
enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = UCS_BIT(0),       /* give the handler a reply_ep */
    UCP_AM_SEND_FLAG_EAGER = UCS_BIT(1),       /* send the data with the header, at any size */
    UCP_AM_SEND_FLAG_RNDV = UCS_BIT(2),        /* let the receiver fetch the data, at any size */
    UCP_AM_SEND_FLAG_COPY_HEADER = UCS_BIT(3), /* the header is needed only during the call */
    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY /* older spelling */
};

/* Ends when the header and the buffer may be reused. The header is in host memory, and at most
 * ucp_worker_attr_t.max_am_header bytes long. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param);

/* Brings a message's data into a buffer, from inside the handler or later. data_desc is the
 * handler's `data`, with the DATA or the RNDV attribute; the call consumes it. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param);

/* Gives back data, or drops a rendezvous, that a handler kept. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

END_C_DECLS

#endif

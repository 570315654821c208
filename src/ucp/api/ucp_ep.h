/* Endpoints: connecting to a peer, flushing and closing. */
#ifndef UCP_API_UCP_EP_H
#define UCP_API_UCP_EP_H

#include <ucp/api/ucp_request.h>

#include <stdio.h>

BEGIN_C_DECLS

typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,    /* the application does not expect peers to fail */
    UCP_ERR_HANDLING_MODE_PEER,    /* every request ends, with an error if the peer fails */
    UCP_ERR_HANDLING_MODE_FAILOVER /* Laneway treats it as PEER */
} ucp_err_handling_mode_t;

/* Runs during progress when the endpoint has failed. The application still has to close it. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
} ucp_err_handler_t;

enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = UCS_BIT(0),
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = UCS_BIT(1),
    UCP_EP_PARAM_FIELD_ERR_HANDLER = UCS_BIT(2),
    UCP_EP_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_EP_PARAM_FIELD_SOCK_ADDR = UCS_BIT(4),
    UCP_EP_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_EP_PARAM_FIELD_CONN_REQUEST = UCS_BIT(6),
    UCP_EP_PARAM_FIELD_NAME = UCS_BIT(7),
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = UCS_BIT(8)
};

enum ucp_ep_params_flags_field {
    /* Connect to the listener at `sockaddr`. */
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = UCS_BIT(0),
    /* An endpoint to its own worker pairs with a second such endpoint, not with itself. */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = UCS_BIT(1),
    /* Show the worker's client_id to the listener. */
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = UCS_BIT(2)
};

/* Name the peer by one of address, sockaddr and conn_request. Nothing here is needed after the
 * call. */
typedef struct ucp_ep_params {
    uint64_t field_mask;          /* ucp_ep_params_field */
    const ucp_address_t *address; /* from the peer's ucp_worker_query */
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;                 /* comes back from ucp_ep_query and ucp_stream_worker_poll */
    unsigned flags;                  /* ucp_ep_params_flags_field */
    ucs_sock_addr_t sockaddr;        /* of a listener */
    ucp_conn_request_h conn_request; /* a client to accept; the call consumes it */
    const char *name;                /* for logs and reports */
    ucs_sock_addr_t local_sockaddr;  /* for a client to bind to */
} ucp_ep_params_t;

/* Does not wait for the peer. The endpoint takes operations at once, and a failure to connect may
 * be reported later, through them and the error handler. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/* Ends when the endpoint's earlier puts, gets and atomics have ended at both sides. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* For ucp_request_param_t.flags. */
typedef enum {
    UCP_EP_CLOSE_FLAG_FORCE = UCS_BIT(0) /* end pending operations with UCS_ERR_CANCELED */
} ucp_ep_close_flags_t;

/* Closes the endpoint once its pending operations have ended. The handle is invalid from this call
 * on, whatever it returns. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = UCS_BIT(0),
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = UCS_BIT(1),
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = UCS_BIT(2),
    UCP_EP_ATTR_FIELD_TRANSPORTS = UCS_BIT(3),
    UCP_EP_ATTR_FIELD_USER_DATA = UCS_BIT(4)
};

/* The strings are the library's. */
typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

typedef struct {
    ucp_transport_entry_t *entries; /* in: the caller's array */
    unsigned num_entries;           /* in: its length; out: how many were filled */
    size_t entry_size;              /* in: sizeof(ucp_transport_entry_t) */
} ucp_transports_t;

typedef struct ucp_ep_attr {
    uint64_t field_mask; /* ucp_ep_attr_field */
    char name[UCP_ENTITY_NAME_MAX];
    /* Only an endpoint made through a listener has socket addresses. */
    struct sockaddr_storage local_sockaddr;
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

/* Describes the peer, and which lane and protocol each size takes. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = UCS_BIT(0)
} ucp_ep_perf_param_field_t;

typedef struct {
    uint64_t field_mask; /* ucp_ep_perf_param_field_t */
    size_t message_size; /* bytes */
} ucp_ep_evaluate_perf_param_t;

typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = UCS_BIT(0)
} ucp_ep_perf_attr_field_t;

typedef struct {
    uint64_t field_mask;   /* ucp_ep_perf_attr_field_t */
    double estimated_time; /* seconds */
} ucp_ep_evaluate_perf_attr_t;

/* Estimates how long one message would take. It sends nothing. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

END_C_DECLS

#endif

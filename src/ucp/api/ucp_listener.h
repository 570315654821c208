/* Listeners: the server's side of connecting by socket address. */
#ifndef UCP_API_UCP_LISTENER_H
#define UCP_API_UCP_LISTENER_H

#include <ucp/api/ucp_def.h>

BEGIN_C_DECLS

/* Runs during progress for each client. Answer it, now or later, with ucp_ep_create (on any worker)
 * or ucp_listener_reject. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* The older way: every client is accepted, and the application owns the new endpoint. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = UCS_BIT(0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = UCS_BIT(1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = UCS_BIT(2)
};

/* Give the address and exactly one of the handlers. */
typedef struct ucp_listener_params {
    uint64_t field_mask;      /* ucp_listener_params_field */
    ucs_sock_addr_t sockaddr; /* port 0 takes any free port */
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

/* Returns UCS_ERR_BUSY if the address is in use. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

/* Stops listening. Accepted endpoints stay open. */
void ucp_listener_destroy(ucp_listener_h listener);

/* Consumes the request. The client's endpoint fails with UCS_ERR_REJECTED. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = UCS_BIT(0)
};

typedef struct ucp_listener_attr {
    uint64_t field_mask;              /* ucp_listener_attr_field */
    struct sockaddr_storage sockaddr; /* with the port that was taken */
} ucp_listener_attr_t;

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = UCS_BIT(0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = UCS_BIT(1)
};

typedef struct ucp_conn_request_attr {
    uint64_t field_mask; /* ucp_conn_request_attr_field */
    struct sockaddr_storage client_address;
    uint64_t client_id; /* see UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID */
} ucp_conn_request_attr_t;

/* Only for a request that has not been answered yet. */
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

END_C_DECLS

#endif

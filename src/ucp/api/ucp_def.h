/* Handles and callback types that several topics share. */
#ifndef UCP_API_UCP_DEF_H
#define UCP_API_UCP_DEF_H

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>

BEGIN_C_DECLS

typedef struct ucp_config ucp_config_t;      /* settings, before a context is made from them */
typedef struct ucp_context *ucp_context_h;   /* devices and mapped memory */
typedef struct ucp_worker *ucp_worker_h;     /* a queue of operations and their progress */
typedef struct ucp_address ucp_address_t;    /* bytes that let a peer reach a worker */
typedef struct ucp_ep *ucp_ep_h;             /* a connection from one worker to another */
typedef struct ucp_listener *ucp_listener_h; /* accepts connections at a socket address */
typedef struct ucp_conn_request *ucp_conn_request_h; /* a client that awaits an answer */
typedef struct ucp_mem *ucp_mem_h;                   /* local memory that peers may access */
typedef struct ucp_rkey *ucp_rkey_h;                 /* access to a peer's memory */
typedef struct ucp_recv_desc *ucp_tag_message_h;     /* a probed message */

/* Handles of UCX's interface for GPU kernels, which Laneway does not offer. */
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

typedef uint64_t ucp_tag_t;
typedef uint64_t ucp_datatype_t;

/* Room for the name of a context, worker or endpoint, with its final zero. */
#define UCP_ENTITY_NAME_MAX 32

/* Values that no real remote address or key has. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

/* Describes a matched message. */
typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length; /* bytes sent, even if the buffer held fewer */
} ucp_tag_recv_info_t;

/* Set up and tear down the application's area of a request: once per object, not per use. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* Completion callbacks. They may free their request and start operations, but must not call
 * ucp_worker_progress. Lengths are in bytes; tag_info is valid until the callback returns. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *tag_info, void *user_data);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

/* The same without user data, for the calls in ucp_compat.h. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

END_C_DECLS

#endif

/* Requests: how a non-blocking call takes its options and reports its end. */
#ifndef UCP_API_UCP_REQUEST_H
#define UCP_API_UCP_REQUEST_H

#include <ucp/api/ucp_def.h>

BEGIN_C_DECLS

/*
 * Every call whose name ends in _nbx returns one of three things:
 *
 *   NULL              It is done, and no callback runs.
 *   UCS_PTR_IS_ERR    It failed with UCS_PTR_STATUS, and no callback runs.
 *   anything else     A request. Keep the buffers alive and call ucp_worker_progress until the
 *                     callback runs or ucp_request_check_status stops saying UCS_INPROGRESS.
 *                     Then give it to ucp_request_free, unless its memory is the caller's.
 *
 * A request points at the application's own area, of ucp_params_t.request_size bytes.
 */

typedef enum {
    /* Which members of ucp_request_param_t are set. */
    UCP_OP_ATTR_FIELD_REQUEST = UCS_BIT(0),
    UCP_OP_ATTR_FIELD_CALLBACK = UCS_BIT(1),
    UCP_OP_ATTR_FIELD_USER_DATA = UCS_BIT(2),
    UCP_OP_ATTR_FIELD_DATATYPE = UCS_BIT(3),
    UCP_OP_ATTR_FIELD_FLAGS = UCS_BIT(4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = UCS_BIT(5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = UCS_BIT(6),
    UCP_OP_ATTR_FIELD_RECV_INFO = UCS_BIT(7),
    UCP_OP_ATTR_FIELD_MEMH = UCS_BIT(8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = UCS_BIT(9),
    UCP_OP_ATTR_FIELD_REMOTE = UCS_BIT(10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = UCS_BIT(11),

    /* Never return NULL. The callback may then run before the call returns. */
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = UCS_BIT(16),
    /* Hint: getting the buffer back soon matters more than delivery time. */
    UCP_OP_ATTR_FLAG_FAST_CMPL = UCS_BIT(17),
    /* Finish within the call, or do nothing and return UCS_ERR_NO_RESOURCE. */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = UCS_BIT(18),
    /* Hint: many operations are in flight, so throughput matters more than latency. */
    UCP_OP_ATTR_FLAG_MULTI_SEND = UCS_BIT(19)
} ucp_op_attr_t;

/* The options of one operation. The struct itself is needed only during the call. */
typedef struct {
    uint32_t op_attr_mask; /* ucp_op_attr_t */
    uint32_t flags;        /* particular to the call */
    /* A caller-owned request: ucp_context_attr_t.request_size bytes BEFORE this address belong to
     * the library until the operation ends. It is never given to ucp_request_free. */
    void *request;
    union {
        ucp_send_nbx_callback_t send; /* also RMA, atomics, flush and close */
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype;       /* what `count` counts; default bytes */
    void *user_data;               /* passed to the callback */
    void *reply_buffer;            /* where an atomic puts the old value */
    ucs_memory_type_t memory_type; /* of the buffer; saves detecting it */
    /* Filled in when a receive ends within the call. */
    union {
        size_t *length; /* streams and active messages */
        ucp_tag_recv_info_t *tag_info;
    } recv_info;
    ucp_mem_h memh; /* a mapping that covers the buffer */
    /* The target of a scatter-gather put: ucp_dt_make_sgl(), a ucp_dt_remote_sgl_t, and its number
     * of elements, which equals the local count. */
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

/* UCS_INPROGRESS, or how the operation ended. Makes no progress. */
ucs_status_t ucp_request_check_status(void *request);

/* Ends a receive that has not matched yet with UCS_ERR_CANCELED, through its callback. An operation
 * that is past cancelling ends as it would have. The request still has to be freed. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives a request back. If it is pending the operation goes on, but its callback never runs. */
void ucp_request_free(void *request);

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = UCS_BIT(0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = UCS_BIT(1),
    UCP_REQUEST_ATTR_FIELD_STATUS = UCS_BIT(2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = UCS_BIT(3)
} ucp_req_attr_field;

typedef struct {
    uint64_t field_mask;      /* ucp_req_attr_field */
    char *debug_string;       /* in: the caller's buffer for a description */
    size_t debug_string_size; /* in: its size; required with it */
    ucs_status_t status;
    ucs_memory_type_t mem_type; /* of the operation's buffer */
} ucp_request_attr_t;

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

END_C_DECLS

#endif

/* Status codes, and pointers that can hold one. */
#ifndef UCS_TYPE_STATUS_H
#define UCS_TYPE_STATUS_H

#include <ucs/sys/compiler_def.h>

BEGIN_C_DECLS

/* One byte wide. Every error is negative. */
typedef enum {
    UCS_OK = 0,
    UCS_INPROGRESS = 1, /* started; it ends during a later progress call */

    UCS_ERR_NO_MESSAGE = -1,
    UCS_ERR_NO_RESOURCE = -2, /* cannot be done now; progress and try again */
    UCS_ERR_IO_ERROR = -3,
    UCS_ERR_NO_MEMORY = -4,
    UCS_ERR_INVALID_PARAM = -5,
    UCS_ERR_UNREACHABLE = -6, /* no transport leads to the peer */
    UCS_ERR_INVALID_ADDR = -7,
    UCS_ERR_NOT_IMPLEMENTED = -8,
    UCS_ERR_MESSAGE_TRUNCATED = -9, /* the message is longer than the receive buffer */
    UCS_ERR_NO_PROGRESS = -10,
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    UCS_ERR_NO_ELEM = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE = -14,
    UCS_ERR_BUSY = -15,
    UCS_ERR_CANCELED = -16,
    UCS_ERR_SHMEM_SEGMENT = -17,
    UCS_ERR_ALREADY_EXISTS = -18,
    UCS_ERR_OUT_OF_RANGE = -19,
    UCS_ERR_TIMED_OUT = -20,
    UCS_ERR_EXCEEDS_LIMIT = -21,
    UCS_ERR_UNSUPPORTED = -22,
    UCS_ERR_REJECTED = -23, /* the listener turned the connection down */
    UCS_ERR_NOT_CONNECTED = -24,
    UCS_ERR_CONNECTION_RESET = -25, /* the peer closed or died */

    /* Two ranges, each counting down from its FIRST to its LAST. */
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    UCS_ERR_LAST_LINK_FAILURE = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,

    UCS_ERR_LAST = -100 /* no code is lower */
} UCS_S_PACKED ucs_status_t;

#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_IS_LINK_ERROR(status) \
    (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

/* NULL for UCS_OK, an error code cast to a pointer, or a real pointer such as a request. */
typedef void *ucs_status_ptr_t;

#define UCS_STATUS_PTR(status) ((void *)(intptr_t)(status))
#define UCS_PTR_IS_ERR(pointer) ((uintptr_t)(pointer) >= (uintptr_t)UCS_ERR_LAST)
/* Neither NULL nor an error: subtracting one wraps NULL round into the range of errors. */
#define UCS_PTR_IS_PTR(pointer) ((uintptr_t)(pointer)-1u < (uintptr_t)UCS_ERR_LAST - 1u)
/* The code held by a value known not to be a real pointer. */
#define UCS_PTR_RAW_STATUS(pointer) ((ucs_status_t)(intptr_t)(pointer))
/* The code held by any value; a real pointer counts as UCS_INPROGRESS. */
#define UCS_PTR_STATUS(pointer) \
    (!UCS_PTR_IS_PTR(pointer) ? UCS_PTR_RAW_STATUS(pointer) : UCS_INPROGRESS)

/* A few words for the code. Never NULL; the caller does not free it. */
const char *ucs_status_string(ucs_status_t status);

END_C_DECLS

#endif

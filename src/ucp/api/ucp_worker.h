/* Workers: addresses, progress, ordering and sleep. */
#ifndef UCP_API_UCP_WORKER_H
#define UCP_API_UCP_WORKER_H

#include <ucp/api/ucp_request.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>

BEGIN_C_DECLS

enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_PARAM_FIELD_CPU_MASK = UCS_BIT(1),
    UCP_WORKER_PARAM_FIELD_EVENTS = UCS_BIT(2),
    UCP_WORKER_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_WORKER_PARAM_FIELD_EVENT_FD = UCS_BIT(4),
    UCP_WORKER_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_WORKER_PARAM_FIELD_NAME = UCS_BIT(6),
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = UCS_BIT(7),
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = UCS_BIT(8)
};

typedef enum {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = UCS_BIT(0) /* no warning about unfreed requests */
} ucp_worker_flags_t;

/* What must wake a sleeping worker. Other events may wake it too. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = UCS_BIT(0),
    UCP_WAKEUP_AMO = UCS_BIT(1),
    UCP_WAKEUP_TAG_SEND = UCS_BIT(2),
    UCP_WAKEUP_TAG_RECV = UCS_BIT(3),
    UCP_WAKEUP_TX = UCS_BIT(10),  /* any outgoing operation */
    UCP_WAKEUP_RX = UCS_BIT(11),  /* any arrival */
    UCP_WAKEUP_EDGE = UCS_BIT(16) /* edge-triggered: report only new events */
} ucp_wakeup_event_t;

typedef struct ucp_worker_params {
    uint64_t field_mask;           /* ucp_worker_params_field */
    ucs_thread_mode_t thread_mode; /* default UCS_THREAD_MODE_SINGLE */
    ucs_cpu_set_t cpu_mask;        /* hint: where the worker will run */
    unsigned events;               /* ucp_wakeup_event_t bits; default all kinds */
    void *user_data;               /* the epoll data.ptr of events reported on event_fd */
    int event_fd;                  /* the caller's epoll set, used in place of ucp_worker_get_efd */
    uint64_t flags;                /* ucp_worker_flags_t */
    const char *name;              /* for logs and reports; copied */
    size_t am_alignment; /* of the data given to active-message handlers; a power of two */
    uint64_t client_id;  /* see UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID */
} ucp_worker_params_t;

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

/* Also destroys the endpoints that are still open. */
void ucp_worker_destroy(ucp_worker_h worker);

enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_ATTR_FIELD_ADDRESS = UCS_BIT(1), /* address and address_length */
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = UCS_BIT(2),
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = UCS_BIT(3),
    UCP_WORKER_ATTR_FIELD_NAME = UCS_BIT(4),
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = UCS_BIT(5)
};

typedef enum {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = UCS_BIT(0) /* only peers on other machines will use it */
} ucp_worker_address_flags_t;

typedef struct ucp_worker_attr {
    uint64_t field_mask; /* ucp_worker_attr_field */
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags; /* in: ucp_worker_address_flags_t */
    ucp_address_t *address; /* a new copy, for ucp_worker_release_address to free */
    size_t address_length;  /* the bytes to pass to a peer */
    size_t max_am_header;   /* the longest header that ucp_am_send_nbx takes */
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string; /* enough room for ucp_request_attr_t.debug_string */
} ucp_worker_attr_t;

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = UCS_BIT(0)
};

typedef struct ucp_worker_address_attr {
    uint64_t field_mask; /* ucp_worker_address_attr_field */
    uint64_t worker_uid; /* the same in every address of one worker */
} ucp_worker_address_attr_t;

/* Reads any worker's address without connecting to it. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/* Moves data and runs callbacks, without blocking. Returns 0 if nothing happened. */
unsigned ucp_worker_progress(ucp_worker_h worker);

/* On each endpoint, puts, gets and atomics issued before this call take effect before those issued
 * after it. It does not say when they end; a flush does. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* ucp_ep_flush_nbx for all of the worker's endpoints. */
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

/*
 * Sleeping needs UCP_FEATURE_WAKEUP. Call ucp_worker_progress until it returns 0, and then either
 * ucp_worker_wait, or ucp_worker_arm followed by poll() on the descriptor.
 */

/* The descriptor stays the worker's: do not read or close it. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

/* UCS_OK: the next event makes the descriptor readable. UCS_ERR_BUSY: events wait, so progress and
 * arm again. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

/* Sleeps until there may be something to progress. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* Wakes the worker, or keeps it from its next sleep. Any thread may call it, in any mode. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

/* A pause for a loop that polls a word which a peer will write. It may return at any time. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

END_C_DECLS

#endif

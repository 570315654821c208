/*
 * The head of every request. A protocol's own type starts with it, and fits in UCP_REQUEST_SIZE.
 * The application's handle points just past that, at its own area.
 *
 * Protocols never call the application. They end a request, and its callback runs later from the
 * top of ucp_worker_progress, where it may do anything. While any event is due, later ones queue
 * behind it, so the application sees them in the order in which they happened.
 */
#ifndef UCP_BASE_REQUEST_H
#define UCP_BASE_REQUEST_H

#include <ucp/base/buffer.h>
#include <ucp/base/worker.h>

/* A multiple of 16, since Open MPI puts requests on its stack. */
#define UCP_REQUEST_SIZE 384

/* In op_attr_mask, for the deprecated receives: call back inside the call, as UCX does. */
#define UCP_OP_ATTR_CALL_BACK_AT_ONCE UCS_BIT(31)

/* What the application asked for, which decides its callback's signature. */
typedef enum {
    UCP_REQUEST_SEND, /* and every remote access, flush and close */
    UCP_REQUEST_TAG_RECEIVE,
    UCP_REQUEST_DATA_RECEIVE /* of a stream or an active message */
} ucp_request_kind_t;

enum {
    UCP_REQUEST_POSTING = 1 << 0,    /* the call that made it has not returned */
    UCP_REQUEST_RELEASED = 1 << 1,   /* goes back to its pool when it ends */
    UCP_REQUEST_USER_OWNED = 1 << 2, /* in no pool, and gone once its status is final */
    UCP_REQUEST_INTERNAL = 1 << 3,   /* see ucp_request_new_internal */
    UCP_REQUEST_IN_CALLBACK = 1 << 4,
    UCP_REQUEST_UNMATCHED = 1 << 5, /* a receive that waits for its data, and can be cancelled */
    UCP_REQUEST_HAS_END = 1 << 6,   /* its `end` is set */
    UCP_REQUEST_ORDERED = 1 << 7,   /* a flush or close, which ends after earlier callbacks */
    UCP_REQUEST_UNCLAIMED = 1 << 8, /* see ucp_request_watch_error */
    UCP_REQUEST_OWN_FLAG = 1 << 16  /* from here up, for its protocol to define */
};

struct ucp_request {
    union {
        ucs_list_t link;   /* in the queue where it waits */
        ucp_event_t event; /* once it has ended */
    };
    uint32_t flags;
    _Atomic int8_t status; /* as the application sees it */
    int8_t result;         /* the first error so far */
    uint8_t kind;
    atomic_bool was_seen; /* the application has read its error */
    uint32_t since;       /* when it began to wait, by ucp_coarse_seconds */
    uint32_t parts;       /* it ends when the last of these does; its protocol is the first */
    ucp_worker_t *worker;
    union {
        ucp_send_nbx_callback_t send;
        ucp_tag_recv_nbx_callback_t tag;
        ucp_stream_recv_nbx_callback_t data;
    } callback;
    void *user_data; /* for the callback, if there is one; or an internal request's parent */
    ucp_tag_recv_info_t info; /* what a receive has received */
    ucp_buffer_t buffer;

    /* Runs when its last part has ended, in place of ucp_request_announce, which it must call. */
    void (*end)(ucp_request_t *request);
    void (*report_elsewhere)(ucp_request_t *request); /* see ucp_request_watch_error */
};

static inline ucp_request_t *ucp_request_of(void *handle)
{
    return (ucp_request_t *)((char *)handle - UCP_REQUEST_SIZE);
}

static inline void *ucp_request_handle(ucp_request_t *request)
{
    return (char *)request + UCP_REQUEST_SIZE;
}

static inline bool ucp_param_has(const ucp_request_param_t *param, uint32_t flag)
{
    return param->op_attr_mask & flag;
}

static inline uint32_t ucp_param_flags(const ucp_request_param_t *param)
{
    return ucp_param_has(param, UCP_OP_ATTR_FIELD_FLAGS) ? param->flags : 0;
}

/*
 * Whether a call in a process without GPU drivers names contiguous host memory, and has none of the
 * attributes `unless`. If so, it sets the length.
 */
static UCS_F_ALWAYS_INLINE bool ucp_call_is_plain(const void *address, size_t count,
                                                  const ucp_request_param_t *param, uint32_t unless,
                                                  size_t *length)
{
    /* UCC names the memory type in every call. */
    return ucs_likely((ucs_likely(!ucp_param_has(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                                            UCP_OP_ATTR_FIELD_MEMH | unless)) ||
                       (!ucp_param_has(param, UCP_OP_ATTR_FIELD_MEMH | unless) &&
                        param->memory_type == UCS_MEMORY_TYPE_HOST)) &&
                      ucs_likely(address != NULL) &&
                      ucp_buffer_is_contiguous(address, count, param, length));
}

/* Returns `has_succeeded`. */
static UCS_F_ALWAYS_INLINE bool ucp_quick_call_end(ucp_worker_t *worker, bool has_succeeded)
{
    ucp_unlock_quick(&worker->lock);
    return ucs_likely(has_succeeded);
}

/*
 * Whether a call needs no mutex, and is plain. If so, it locks the worker until ucp_quick_call_end.
 * The commonest calls are then served by code that saves few registers.
 */
static UCS_F_ALWAYS_INLINE bool ucp_quick_call_begin(ucp_worker_t *worker, uint32_t feature,
                                                     const void *address, size_t count,
                                                     const ucp_request_param_t *param,
                                                     uint32_t unless, size_t *length)
{
    if (ucs_unlikely(worker == NULL || param == NULL ||
                     !ucp_lock_try_quick(&worker->lock, feature)))
        return false;
    return ucp_call_is_plain(address, count, param, unless, length) ||
           ucp_quick_call_end(worker, false);
}

void ucp_requests_init(ucp_worker_t *worker);
void ucp_requests_cleanup(ucp_worker_t *worker);

/* Making a request. Each of these returns NULL for want of memory. */

static UCS_F_ALWAYS_INLINE void ucp_request_init(ucp_request_t *request, ucp_worker_t *worker,
                                                 ucp_request_kind_t kind, uint32_t flags)
{
    /* status, result, kind and was_seen, in one store: no other thread knows of the request yet. */
    const int8_t start[] = {UCS_INPROGRESS, UCS_OK, (int8_t)kind, false};

    _Static_assert(offsetof(ucp_request_t, since) - offsetof(ucp_request_t, status) ==
                       sizeof(start),
                   "`start` repeats those members");
    memcpy((char *)request + offsetof(ucp_request_t, status), start, sizeof(start));
    request->parts = 1;
    request->flags = flags;
    request->worker = worker;
}

/* For a call of the application's, in its own memory if it gave some. The buffer is left unset. */
static UCS_F_ALWAYS_INLINE ucp_request_t *ucp_request_get(ucp_worker_t *worker,
                                                          const ucp_request_param_t *param,
                                                          ucp_request_kind_t kind, uint32_t flags)
{
    uint32_t given = param->op_attr_mask;
    bool user_owned = ucs_unlikely(given & UCP_OP_ATTR_FIELD_REQUEST) && param->request != NULL;
    ucp_request_t *request =
        user_owned ? ucp_request_of(param->request) : ucs_pool_get(&worker->requests);

    if (ucs_unlikely(request == NULL))
        return NULL;
    ucp_request_init(request, worker, kind, flags | (user_owned ? UCP_REQUEST_USER_OWNED : 0));
    if (given & UCP_OP_ATTR_FIELD_CALLBACK) {
        request->callback.send = param->cb.send;
        request->user_data = given & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    } else {
        request->callback.send = NULL;
    }
    return request;
}

/* For a receive, with its buffer. Unless *status is UCS_OK, the call ends in ucp_request_refuse. */
static UCS_F_ALWAYS_INLINE ucp_request_t *
ucp_request_new_receive(ucp_worker_t *worker, ucp_request_kind_t kind, void *address, size_t count,
                        const ucp_request_param_t *param, ucs_status_t *status)
{
    ucp_request_t *request = ucp_request_get(worker, param, kind, UCP_REQUEST_POSTING);

    *status = ucs_likely(request != NULL)
                  ? ucp_buffer_init(&request->buffer, address, count, param, false)
                  : UCS_ERR_NO_MEMORY;
    return request;
}

/* For a call that moves no data of its own, such as a flush. `flags` are added to its own. */
ucp_request_t *ucp_request_new_bare(ucp_worker_t *worker, const ucp_request_param_t *param,
                                    uint32_t flags);

/*
 * For the library's own work: it has an empty buffer, and frees itself when it ends. Unless
 * `parent` is NULL, it is a part of that request, which also gets its error.
 */
ucp_request_t *ucp_request_new_internal(ucp_worker_t *worker, ucp_request_t *parent);

/* Ending a request */

/* Keeps `status` as its result, unless it has an error already. */
static inline void ucp_request_note(ucp_request_t *request, ucs_status_t status)
{
    if (request->result == UCS_OK)
        request->result = (int8_t)status;
}

/* Ends one part. With the last, the request ends, once a device has let go of its buffer. */
void ucp_request_end_part(ucp_request_t *request, ucs_status_t status);

/* Hands the result of a request that has ended to its parent, its call or the application. */
void ucp_request_announce(ucp_request_t *request);

/* Makes the status of a request that is on no list final, and runs its callback. */
void ucp_request_call_back(ucp_event_t *event);

/* What ucp_request_announce does for the application, inside progress. `result` is its own. */
static UCS_F_ALWAYS_INLINE void ucp_request_publish(ucp_request_t *request, ucp_worker_t *worker,
                                                    int8_t result)
{
    if (request->callback.send != NULL || ucs_unlikely(ucp_events_are_due(worker))) {
        request->event.run = ucp_request_call_back;
        ucs_list_append(&worker->events, &request->link);
    } else if (ucs_unlikely(request->flags & UCP_REQUEST_RELEASED)) {
        ucs_pool_put(&worker->requests, request);
    } else {
        atomic_store_explicit(&request->status, result, memory_order_release);
    }
}

/*
 * For a request that is about to be announced. If it has failed, and the application frees it
 * without having read its status or had its callback, `report_elsewhere` runs: now, or at that
 * time.
 */
void ucp_request_watch_error(ucp_request_t *request,
                             void (*report_elsewhere)(ucp_request_t *request));

/* What a call of the application's returns */

/* How a request that has ended within its call may be returned. */
typedef enum {
    UCP_RETURN_ANY,
    UCP_RETURN_ERROR_BY_REQUEST, /* an error of the transfer, as against one of the arguments */
    UCP_RETURN_REQUEST           /* always as a request */
} ucp_return_t;

ucs_status_ptr_t ucp_request_return_ended(ucp_request_t *request, const ucp_request_param_t *param,
                                          ucp_return_t how);

/* For a call that has started its request: the handle, or else its outcome. */
static UCS_F_ALWAYS_INLINE ucs_status_ptr_t ucp_request_return(ucp_request_t *request,
                                                               const ucp_request_param_t *param,
                                                               ucp_return_t how)
{
    request->flags &= ~(uint32_t)UCP_REQUEST_POSTING;
    return request->parts > 0 ? ucp_request_handle(request)
                              : ucp_request_return_ended(request, param, how);
}

/* For a call that fails before its request, which may be NULL, has been started. Frees that. */
ucs_status_ptr_t ucp_request_refuse(ucp_request_t *request, ucs_status_t status);

/* For a call that succeeded without a request: NULL, unless the application insists on one. */
ucs_status_ptr_t ucp_request_return_done(ucp_worker_t *worker, const ucp_request_param_t *param);

/*
 * For a flush that had nothing to wait for. It is a request also while earlier callbacks are due.
 */
ucs_status_ptr_t ucp_request_return_flushed(ucp_worker_t *worker, const ucp_request_param_t *param);

#endif

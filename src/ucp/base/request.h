/*
 * Requests. The user's handle points just past one, at the user's own area.
 *
 * Protocols never call the user. They end a request with ucp_request_complete, and its callback
 * runs later from the top of ucp_worker_progress, where it may do anything. While any event is due,
 * later ones queue behind it, so the application sees them in the order in which they happened.
 */
#ifndef UCP_BASE_REQUEST_H
#define UCP_BASE_REQUEST_H

#include <ucp/base/buffer.h>
#include <ucp/base/worker.h>

/* In op_attr_mask, for the deprecated receives: call back inside the call, as UCX does. */
#define UCP_OP_ATTR_CALL_BACK_AT_ONCE UCS_BIT(31)

/* Decides the callback's signature. */
typedef enum {
    UCP_REQUEST_SEND,
    UCP_REQUEST_TAG_RECEIVE,
    UCP_REQUEST_DATA_RECEIVE /* of a stream or an active message */
} ucp_request_kind_t;

enum {
    UCP_REQUEST_POSTING = 1 << 0,    /* the call that made it has not returned */
    UCP_REQUEST_RELEASED = 1 << 1,   /* goes back to its pool when it ends */
    UCP_REQUEST_USER_OWNED = 1 << 2, /* in no pool, and gone once its status is final */
    UCP_REQUEST_INTERNAL = 1 << 3,   /* see ucp_request_new_internal */
    UCP_REQUEST_IN_CALLBACK = 1 << 4,
    UCP_REQUEST_UNMATCHED = 1 << 5, /* waits for a message or stream data, and can be cancelled */
    UCP_REQUEST_INDEXED = 1 << 6,   /* and is in the table of posted receives */
    UCP_REQUEST_TIED = 1 << 7,      /* to a connection, and the fields for that are in use */

    UCP_REQUEST_SYNC = 1 << 8, /* ends when the peer says ATS */
    UCP_REQUEST_EAGER = 1 << 9,
    UCP_REQUEST_RENDEZVOUS = 1 << 10,
    UCP_REQUEST_BEGUN = 1 << 11,   /* the peer has seen it */
    UCP_REQUEST_EXPOSED = 1 << 12, /* the peer may read its buffer */
    UCP_REQUEST_EXPECTS_DATA = 1 << 13,
    UCP_REQUEST_MAY_READ = 1 << 14,     /* asked for the data, and reads it if none comes */
    UCP_REQUEST_IN_TRANSPORT = 1 << 15, /* a read or write that only the transport can end */
    UCP_REQUEST_RMA = 1 << 16,          /* in its endpoint's list of operations */
    UCP_REQUEST_UNORDERED = 1 << 17,    /* later messages could overtake it */
    UCP_REQUEST_FLUSH = 1 << 18,     /* holds a part until all before it in that list have ended */
    UCP_REQUEST_NO_DATA = 1 << 24,   /* loses nothing if the peer leaves in good order */
    UCP_REQUEST_ACCESS = 1 << 25,    /* a flush reports its error, unless the user sees that */
    UCP_REQUEST_UNCLAIMED = 1 << 26, /* such a request that has failed */
    UCP_REQUEST_HELD = 1 << 27,      /* a rendezvous only because the peer lacks room */
    UCP_REQUEST_WAIT_ALL = 1 << 19,
    UCP_REQUEST_BARRIER = 1 << 22,
    UCP_REQUEST_REPORTS = 1 << 23,   /* the errors of its endpoint's earlier puts and atomics */
    UCP_REQUEST_AT_ONCE = 1 << 21,   /* must go whole within its call, or not at all */
    UCP_REQUEST_WITHDRAWN = 1 << 20, /* its protocol has ended, and only other parts remain */
};

/* Sends what it can. True once the request has left its queue, false if it has to wait there. */
typedef bool (*ucp_step_t)(ucp_request_t *request);

struct ucp_request {
    union {
        _Alignas(16) ucs_list_t link; /* in the queue where it waits */
        ucp_event_t event;            /* once it has ended */
    };
    uint32_t flags;
    _Atomic int8_t status; /* as the user sees it */
    int8_t result;         /* the first error so far */
    uint8_t kind;
    atomic_bool was_seen; /* the error of an unclaimed request */
    uint32_t since;       /* by ucp_coarse_seconds, once it is posted or tied */
    uint32_t parts;       /* it ends when the last of these does */
    ucp_worker_t *worker;
    union {
        ucp_send_nbx_callback_t send;
        ucp_tag_recv_nbx_callback_t tag;
        ucp_stream_recv_nbx_callback_t data;
    } callback;
    void *user_data;
    union {
        struct {
            uint64_t tag;
            uint64_t mask;
        } wanted; /* until it is matched */
        ucp_tag_recv_info_t info;
    };
    ucp_buffer_t buffer;

    union {
        struct {
            uint64_t order;
            ucs_list_t same_key;
        } posted;

        struct {
            size_t element_size;
        } stream;

        struct {
            ucp_conn_t *conn;
            ucp_ep_t *ep; /* NULL for receives, and once the endpoint has gone */
            ucs_list_t in_conn;
            ucs_list_t in_owner; /* among its endpoint's requests, or its connection's receives */
            uint64_t mark; /* where it ends on its link; for a receive, its number among them */
            ucp_step_t step;
            uint64_t id;        /* by which the peer names it; 0 if it does not */
            uint64_t remote_id; /* the peer's request */
            uint64_t word;
            uint64_t region; /* of this process, which must outlast the transfer; or 0 */
            size_t expected; /* the bytes that have yet to arrive */
            void *scratch;   /* freed with it: a key, a long header, or a control message */
            uint64_t short_header[2];
            uint16_t header_length;
            uint16_t header_sent;
            uint8_t type;
            union {
                void *exposure;
                uct_completion_t completion;
            };
            struct {
                ucs_list_t in_ep;
                uint64_t number;
                uint64_t after;  /* it may go directly once this operation is acknowledged */
                uint64_t source; /* see ucp_rma_source */
                union {
                    struct {
                        uint64_t operand;
                        uint64_t swap;
                    };
                    ucs_list_t in_flushes;
                };
            } rma;
        };
    };
};

_Static_assert(offsetof(ucp_request_t, buffer.iov) <= 2 * UCS_CACHE_LINE,
               "a short receive touches two lines");
_Static_assert(sizeof(ucp_request_t) % 16 == 0, "Open MPI puts requests on its stack");

static inline ucp_request_t *ucp_request_of(void *handle)
{
    return (ucp_request_t *)handle - 1;
}

static UCS_F_ALWAYS_INLINE void ucp_request_init(ucp_request_t *request, ucp_worker_t *worker,
                                                 ucp_request_kind_t kind, uint32_t flags)
{
    request->flags = flags;
    atomic_store_explicit(&request->status, UCS_INPROGRESS, memory_order_relaxed);
    request->result = UCS_OK;
    request->kind = kind;
    request->parts = 1;
    request->worker = worker;
}

static UCS_F_ALWAYS_INLINE ucp_request_t *ucp_request_new_with(ucp_worker_t *worker,
                                                               const ucp_request_param_t *param,
                                                               ucp_request_kind_t kind,
                                                               uint32_t flags)
{
    uint32_t given = param->op_attr_mask;
    bool user_owned = ucs_unlikely(given & UCP_OP_ATTR_FIELD_REQUEST) && param->request != NULL;
    ucp_request_t *request =
        user_owned ? ucp_request_of(param->request) : ucs_pool_get(&worker->requests);

    if (ucs_unlikely(request == NULL))
        return NULL;
    ucp_request_init(request, worker, kind, flags | (user_owned ? UCP_REQUEST_USER_OWNED : 0));
    request->callback.send = given & UCP_OP_ATTR_FIELD_CALLBACK ? param->cb.send : NULL;
    request->user_data = given & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    return request;
}

/* A request for a user's call, whose buffer the caller sets up; NULL for want of memory. */
static UCS_F_ALWAYS_INLINE ucp_request_t *
ucp_request_new(ucp_worker_t *worker, const ucp_request_param_t *param, ucp_request_kind_t kind)
{
    return ucp_request_new_with(worker, param, kind, UCP_REQUEST_POSTING);
}

/* One with an empty buffer, for a flush or a close. */
ucp_request_t *ucp_request_new_bare(ucp_worker_t *worker, const ucp_request_param_t *param);

/*
 * One that frees itself, with an empty buffer. It is a part of `parent`, unless that is NULL. It
 * may be given a callback and user_data instead, and then calls back the moment that it ends.
 */
ucp_request_t *ucp_request_new_internal(ucp_worker_t *worker, ucp_request_t *parent);

static inline void ucp_request_note(ucp_request_t *request, ucs_status_t status)
{
    if (request->result == UCS_OK)
        request->result = (int8_t)status;
}

/* Makes the status of a request that is on no list final, and runs its callback. */
void ucp_request_call_back(ucp_event_t *event);

/* Makes a finished request visible: now, or as an event. Outside progress, wake the worker too. */
static UCS_F_ALWAYS_INLINE void ucp_request_publish(ucp_request_t *request)
{
    if (request->callback.send != NULL || ucs_unlikely(ucp_events_are_due(request->worker))) {
        request->event.run = ucp_request_call_back;
        ucs_list_append(&request->worker->events, &request->link);
    } else if (ucs_unlikely(request->flags & UCP_REQUEST_RELEASED))
        ucs_pool_put(&request->worker->requests, request);
    else
        atomic_store_explicit(&request->status, request->result, memory_order_release);
}

void ucp_request_end_part(ucp_request_t *request, ucs_status_t status);

/* Ends the protocol's own part. A tied request leaves its queue; any other must be in none. */
void ucp_request_complete(ucp_request_t *request, ucs_status_t status);

typedef enum {
    UCP_RETURN_ANY,
    UCP_RETURN_ERROR_BY_REQUEST, /* an error of the transfer, as against one of the arguments */
    UCP_RETURN_REQUEST
} ucp_return_t;

ucs_status_ptr_t ucp_request_return_ended(ucp_request_t *request, const ucp_request_param_t *param,
                                          ucp_return_t how);

/* What the posting call returns. */
static UCS_F_ALWAYS_INLINE ucs_status_ptr_t ucp_request_return(ucp_request_t *request,
                                                               const ucp_request_param_t *param,
                                                               ucp_return_t how)
{
    request->flags &= ~(uint32_t)UCP_REQUEST_POSTING;
    return request->parts > 0 ? request + 1 : ucp_request_return_ended(request, param, how);
}

/* The same for a call that fails before its request, which may be NULL, is queued or tied. */
ucs_status_ptr_t ucp_request_refuse(ucp_request_t *request, ucs_status_t status);

/* The same for a flush that had nothing to wait for, which must not end before earlier callbacks.
 */
ucs_status_ptr_t ucp_request_return_flushed(ucp_worker_t *worker, const ucp_request_param_t *param);

/* The same for a call that was done without a request, though the user may insist on one. */
ucs_status_ptr_t ucp_request_return_done(ucp_worker_t *worker, const ucp_request_param_t *param);

static inline bool ucp_param_has(const ucp_request_param_t *param, uint32_t flag)
{
    return param->op_attr_mask & flag;
}

/*
 * Whether a call needs no lock and no question to a driver, and if so its length. The commonest
 * cases are then served by code that calls nothing, and so saves no registers. It is not if it has
 * any of the attributes `unless`.
 */
static UCS_F_ALWAYS_INLINE bool ucp_call_is_quick(const ucp_worker_t *worker, uint32_t feature,
                                                  const void *address, size_t count,
                                                  const ucp_request_param_t *param, uint32_t unless,
                                                  size_t *length)
{
    return ucs_likely(
        worker != NULL && param != NULL && (worker->quick_features & feature) &&
        !ucp_param_has(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH | unless) &&
        ucs_likely(address != NULL) && ucp_buffer_is_contiguous(address, count, param, length));
}

static inline uint32_t ucp_param_flags(const ucp_request_param_t *param)
{
    return ucp_param_has(param, UCP_OP_ATTR_FIELD_FLAGS) ? param->flags : 0;
}

void ucp_requests_init(ucp_worker_t *worker);
void ucp_requests_cleanup(ucp_worker_t *worker);

#endif

#include <ucp/base/request.h>

#include <ucp/base/generic.h>

static void prepare_request(void *request, void *context)
{
    ((const ucp_context_t *)context)->request_init(ucp_request_handle(request));
}

static void clean_request(void *request, void *context)
{
    ((const ucp_context_t *)context)->request_cleanup(ucp_request_handle(request));
}

void ucp_requests_init(ucp_worker_t *worker)
{
    ucp_context_t *context = worker->context;

    ucs_pool_init(&worker->requests, UCP_REQUEST_SIZE + context->request_size,
                  context->request_init != NULL ? prepare_request : NULL, context);
    ucs_pool_init(&worker->internal_requests, UCP_REQUEST_SIZE, NULL, NULL);
    ucs_list_init(&worker->events);
}

void ucp_requests_cleanup(ucp_worker_t *worker)
{
    if (worker->context->request_cleanup != NULL)
        ucs_pool_visit(&worker->requests, clean_request, worker->context);
    ucs_pool_destroy(&worker->requests);
    ucs_pool_destroy(&worker->internal_requests);
}

ucp_request_t *ucp_request_new_bare(ucp_worker_t *worker, const ucp_request_param_t *param,
                                    uint32_t flags)
{
    ucp_request_t *request =
        ucp_request_get(worker, param, UCP_REQUEST_SEND, UCP_REQUEST_POSTING | flags);

    if (request != NULL)
        ucp_buffer_init_host(&request->buffer, NULL, 0);
    return request;
}

ucp_request_t *ucp_request_new_internal(ucp_worker_t *worker, ucp_request_t *parent)
{
    ucp_request_t *request = ucs_pool_get(&worker->internal_requests);

    if (request == NULL)
        return NULL;
    ucp_request_init(request, worker, UCP_REQUEST_SEND, UCP_REQUEST_INTERNAL);
    ucp_buffer_init_host(&request->buffer, NULL, 0);
    request->user_data = parent;
    if (parent != NULL)
        parent->parts++;
    return request;
}

void ucp_request_watch_error(ucp_request_t *request,
                             void (*report_elsewhere)(ucp_request_t *request))
{
    if (request->result == UCS_OK ||
        (request->flags & (UCP_REQUEST_USER_OWNED | UCP_REQUEST_INTERNAL | UCP_REQUEST_POSTING)))
        return;
    if (!(request->flags & UCP_REQUEST_RELEASED)) {
        request->flags |= UCP_REQUEST_UNCLAIMED;
        request->report_elsewhere = report_elsewhere;
    } else if (request->callback.send == NULL) {
        report_elsewhere(request);
    }
}

void ucp_request_announce(ucp_request_t *request)
{
    ucp_worker_t *worker = request->worker;

    if (request->flags & UCP_REQUEST_INTERNAL) {
        if (request->user_data != NULL)
            ucp_request_end_part(request->user_data, (ucs_status_t)request->result);
        ucs_pool_put(&worker->internal_requests, request);
    } else if (!(request->flags & UCP_REQUEST_POSTING)) {
        ucp_request_publish(request, worker, request->result);
        ucp_worker_note_work(worker);
    }
}

void ucp_request_end_part(ucp_request_t *request, ucs_status_t status)
{
    ucp_request_note(request, status);
    if (--request->parts > 0)
        return;
    if (request->buffer.kind != UCP_BUFFER_CONTIGUOUS) {
        if (ucp_buffer_is_on_device(&request->buffer) && ucp_device_ops->wait(request, NULL))
            return;
        if (request->buffer.kind == UCP_BUFFER_GENERIC && !ucp_generic_may_end(request))
            return;
        ucp_buffer_finish(&request->buffer);
    }
    if (request->flags & UCP_REQUEST_HAS_END) {
        request->flags &= ~(uint32_t)UCP_REQUEST_HAS_END;
        request->end(request);
    } else {
        ucp_request_announce(request);
    }
}

void ucp_request_call_back(ucp_event_t *event)
{
    ucp_request_t *request = ucs_container_of(event, ucp_request_t, event);
    /* Copied, since the owner of a request may reuse it the moment that its status is final. */
    const ucp_tag_recv_info_t info = request->info;
    ucs_status_t status = (ucs_status_t)request->result;
    __typeof__(request->callback) callback = request->callback;
    void *user_data = request->user_data;
    bool pooled = !(request->flags & UCP_REQUEST_USER_OWNED);
    uint8_t kind = request->kind;

    request->flags |= UCP_REQUEST_IN_CALLBACK;
    if (callback.send != NULL)
        request->flags &= ~(uint32_t)UCP_REQUEST_UNCLAIMED;
    atomic_store_explicit(&request->status, status, memory_order_release);
    if (callback.send != NULL && kind == UCP_REQUEST_TAG_RECEIVE)
        callback.tag(ucp_request_handle(request), status, &info, user_data);
    else if (callback.send != NULL && kind == UCP_REQUEST_SEND)
        callback.send(ucp_request_handle(request), status, user_data);
    else if (callback.send != NULL)
        callback.data(ucp_request_handle(request), status, info.length, user_data);
    if (!pooled)
        return;
    request->flags &= ~(uint32_t)UCP_REQUEST_IN_CALLBACK;
    if (request->flags & UCP_REQUEST_RELEASED)
        ucs_pool_put(&request->worker->requests, request);
}

/* Ends a request that the user never sees, unless it is the user's own. */
static ucs_status_ptr_t discard(ucp_request_t *request, ucs_status_t status)
{
    if (request->flags & UCP_REQUEST_USER_OWNED)
        atomic_store_explicit(&request->status, status, memory_order_release);
    else
        ucs_pool_put(&request->worker->requests, request);
    return UCS_STATUS_PTR(status);
}

/* Whether a call that could end at once has to wait its turn. A handler could not wait for it. */
static bool is_behind_events(const ucp_worker_t *worker, const ucp_request_param_t *param)
{
    return ucs_unlikely(ucp_events_are_due(worker)) && !worker->is_polling &&
           !ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
}

ucs_status_ptr_t ucp_request_return_ended(ucp_request_t *request, const ucp_request_param_t *param,
                                          ucp_return_t how)
{
    ucs_status_t status = (ucs_status_t)request->result;
    bool insists = ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    bool is_behind = is_behind_events(request->worker, param);
    /* Nothing follows from the end of a send, so it may come ahead of its turn. */
    bool has_to_wait =
        is_behind && (request->kind != UCP_REQUEST_SEND || (request->flags & UCP_REQUEST_ORDERED));

    if (status == UCS_OK ? !insists && !has_to_wait && how != UCP_RETURN_REQUEST
                         : how == UCP_RETURN_ANY)
        return discard(request, status);
    /*
     * The interface allows a callback inside any call that insists on a request. Receives wait,
     * because MPICH 5 finishes setting up a wildcard receive only after the call.
     */
    if (insists && !is_behind &&
        (request->kind == UCP_REQUEST_SEND ||
         ucp_param_has(param, UCP_OP_ATTR_CALL_BACK_AT_ONCE))) {
        ucp_request_call_back(&request->event);
    } else {
        ucp_request_publish(request, request->worker, request->result);
        ucp_worker_note_work(request->worker);
    }
    return ucp_request_handle(request);
}

ucs_status_ptr_t ucp_request_refuse(ucp_request_t *request, ucs_status_t status)
{
    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_buffer_finish(&request->buffer);
    request->info = (ucp_tag_recv_info_t){0};
    return discard(request, status);
}

static ucs_status_ptr_t return_new(ucp_worker_t *worker, const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_new_bare(worker, param, UCP_REQUEST_ORDERED);

    if (request == NULL)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_request_end_part(request, UCS_OK);
    return ucp_request_return(request, param, UCP_RETURN_ANY);
}

ucs_status_ptr_t ucp_request_return_done(ucp_worker_t *worker, const ucp_request_param_t *param)
{
    return ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) ? return_new(worker, param) : NULL;
}

ucs_status_ptr_t ucp_request_return_flushed(ucp_worker_t *worker, const ucp_request_param_t *param)
{
    return ucp_events_are_due(worker) ? return_new(worker, param)
                                      : ucp_request_return_done(worker, param);
}

ucs_status_t ucp_request_check_status(void *handle)
{
    ucp_request_t *request = ucp_request_of(handle);
    ucs_status_t status =
        (ucs_status_t)atomic_load_explicit(&request->status, memory_order_acquire);

    if (ucs_unlikely(status < 0))
        atomic_store_explicit(&request->was_seen, true, memory_order_relaxed);
    return status;
}

ucs_status_t ucp_tag_recv_request_test(void *handle, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = ucp_request_check_status(handle);

    if (status != UCS_INPROGRESS && info != NULL &&
        ucp_request_of(handle)->kind == UCP_REQUEST_TAG_RECEIVE)
        *info = ucp_request_of(handle)->info;
    return status;
}

ucs_status_t ucp_stream_recv_request_test(void *handle, size_t *length_p)
{
    ucs_status_t status = ucp_request_check_status(handle);

    if (status != UCS_INPROGRESS && length_p != NULL)
        *length_p = ucp_request_of(handle)->info.length;
    return status;
}

/* The flags of a request that is in progress may be changing, but then they do not matter. */
__attribute__((no_sanitize("thread"))) static inline bool
has_simply_succeeded(const ucp_request_t *request)
{
    return (request->flags |
            (uint8_t)atomic_load_explicit(&request->status, memory_order_relaxed)) == 0;
}

static inline void put_back(ucp_worker_t *worker, ucp_request_t *request)
{
    request->flags = UCP_REQUEST_RELEASED;
    ucs_pool_put(&worker->requests, request);
}

static UCS_F_NOINLINE void let_go(ucp_request_t *request, bool keep_callback)
{
    if (request->flags & (UCP_REQUEST_USER_OWNED | UCP_REQUEST_RELEASED))
        return; /* not the library's to free, or freed already */
    if (request->flags & UCP_REQUEST_UNCLAIMED) {
        request->flags &= ~(uint32_t)UCP_REQUEST_UNCLAIMED;
        if (!request->was_seen && !(keep_callback && request->callback.send != NULL))
            request->report_elsewhere(request);
    }
    if (atomic_load_explicit(&request->status, memory_order_relaxed) != UCS_INPROGRESS &&
        !(request->flags & UCP_REQUEST_IN_CALLBACK)) {
        put_back(request->worker, request);
        return;
    }
    request->flags |= UCP_REQUEST_RELEASED;
    if (!keep_callback)
        request->callback.send = NULL;
}

static UCS_F_NOINLINE void let_go_locked(ucp_request_t *request, bool keep_callback)
{
    ucp_worker_t *worker = request->worker;

    ucp_worker_enter(worker);
    if (ucs_likely(has_simply_succeeded(request)))
        put_back(worker, request);
    else
        let_go(request, keep_callback);
    ucp_worker_leave(worker);
}

/*
 * In the common case this calls nothing. That needs no lock against the progress thread, which
 * touches neither a request that has ended nor their pool.
 */
static UCS_F_ALWAYS_INLINE void release(void *handle, bool keep_callback)
{
    if (ucs_unlikely(!UCS_PTR_IS_PTR(handle)))
        return;

    ucp_request_t *request = ucp_request_of(handle);
    ucp_worker_t *worker = request->worker;
    if (ucs_unlikely(worker->lock.is_shared || !has_simply_succeeded(request)))
        let_go_locked(request, keep_callback);
    else
        put_back(worker, request);
}

void ucp_request_free(void *handle)
{
    release(handle, false);
}

void ucp_request_release(void *handle)
{
    release(handle, true);
}

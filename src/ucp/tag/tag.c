/* Tagged sends and receives. A short message touches only this file and its transport. */
#include <ucp/tag/tag.h>

#include <ucp/conn/ep.h>
#include <ucp/proto/transfer.h>

static UCS_F_NOINLINE ucs_status_ptr_t post_send(ucp_ep_t *ep, const void *buffer, size_t count,
                                                 ucp_tag_t tag, const ucp_request_param_t *param,
                                                 uint32_t flags)
{
    ucs_status_ptr_t result;
    ucp_request_t *request = ucp_ep_start_request(ep, buffer, count, param, true, &result);

    if (request == NULL)
        return result;
    request->flags |= flags;
    request->type = UCP_WIRE_TAG;
    request->word = tag;
    return ucp_send_post(request, ucp_send_step, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t send_any(ucp_ep_t *ep, const void *buffer, size_t count,
                                                ucp_tag_t tag, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    ucs_status_ptr_t result = NULL;
    size_t length;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_TAG));

    ucp_worker_enter(worker);
    if (ucs_unlikely(!ucp_buffer_is_plain(buffer, count, param, &length) ||
                     !ucp_conn_send_on_credit(ep->conn, UCP_WIRE_TAG, tag, buffer, length)))
        result = post_send(ep, buffer, count, tag, param, 0);
    else if (ucs_unlikely(ucp_param_has(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)))
        result = ucp_request_return_done(worker, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    size_t length;

    if (ucs_unlikely(!ucp_call_is_quick(ucp_ep_worker(ep), UCP_FEATURE_TAG, buffer, count, param,
                                        UCP_OP_ATTR_FLAG_NO_IMM_CMPL, &length)))
        return send_any(ep, buffer, count, tag, param);
    return ucs_likely(ucp_conn_send_on_credit(ep->conn, UCP_WIRE_TAG, tag, buffer, length))
               ? NULL
               : post_send(ep, buffer, count, tag, param, 0);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_TAG));

    ucp_worker_enter(worker);
    (void)ucp_buffer_is_plain(buffer, count, param, &(size_t){0}); /* see ucp_ep_start_request */
    ucs_status_ptr_t result = post_send(ep, buffer, count, tag, param, UCP_REQUEST_SYNC);
    ucp_worker_leave(worker);
    return result;
}

static UCS_F_NOINLINE ucs_status_t arrive(ucp_conn_t *conn, const ucp_arrival_t *arrival)
{
    ucp_worker_t *worker = conn->worker;
    ucp_request_t *request = ucp_match_find_posted(&worker->match, arrival->word);
    ucp_message_t *message;

    if (request != NULL) {
        ucp_match_remove_posted(&worker->match, request);
        ucp_receive_arrival(request, conn, arrival);
        return UCS_OK;
    }
    /* The caller has news, and may answer it with the very receive that spares us a copy. */
    if (conn->link->may_defer && ucs_list_is_empty(&worker->match.unexpected))
        return UCS_ERR_NO_RESOURCE;

    ucs_status_t status = ucp_message_create(conn, arrival, 1, &message);
    if (status != UCS_OK)
        return status;
    ucs_list_append(&worker->match.unexpected, &message->link);
    ucs_count(&worker->counters, UCS_COUNTER_UNEXPECTED_MESSAGES, 1);
    if (ucs_unlikely(message->envelope.is_held))
        ucp_budget_watch(worker);
    else if (ucp_message_charge(worker, message))
        ucp_throttle(conn);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t arrive_whole(ucp_conn_t *conn, uint64_t tag, const void *body,
                                                size_t length)
{
    const ucp_arrival_t arrival = ucp_arrival_whole(tag, 0, body, length);

    return arrive(conn, &arrival);
}

static UCS_F_ALWAYS_INLINE ucs_status_t fill(ucp_request_t *request, const void *body,
                                             size_t length)
{
    ucs_copy(request->buffer.base, body, length);
    ucp_request_publish(request);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t fill_long(ucp_request_t *request, const void *body,
                                             size_t length)
{
    return fill(request, body, length);
}

ucs_status_t ucp_tag_handler(void *conn, uint64_t tag, const void *body, size_t length)
{
    ucp_match_t *match = &((ucp_conn_t *)conn)->worker->match;
    ucp_request_t *oldest = ucs_list_first(&match->fresh, ucp_request_t, link);

    if (ucs_unlikely(oldest == NULL || match->mask_count > 0 ||
                     !ucp_tags_match(tag, oldest->wanted.tag, oldest->wanted.mask) ||
                     oldest->buffer.kind != UCP_BUFFER_CONTIGUOUS ||
                     length > oldest->buffer.length))
        return arrive_whole(conn, tag, body, length);

    ucs_list_remove(&oldest->link);
    oldest->flags &= ~(uint32_t)UCP_REQUEST_UNMATCHED;
    oldest->info = (ucp_tag_recv_info_t){tag, length};
    /* Apart, so that the short case calls nothing. */
    return ucs_unlikely(length > UCS_CACHE_LINE) ? fill_long(oldest, body, length)
                                                 : fill(oldest, body, length);
}

ucs_status_t ucp_tag_first_handler(void *conn, uint64_t tag, const void *body, size_t length)
{
    ucp_arrival_t arrival;

    if (!ucp_arrival_parse(&arrival, conn, tag, 0, body, length))
        return UCS_ERR_INVALID_PARAM;
    return arrive(conn, &arrival);
}

/* The message has left its queue. */
static ucs_status_ptr_t receive_held(ucp_request_t *request, ucp_message_t *message,
                                     const ucp_request_param_t *param)
{
    if (ucs_unlikely(message->status == UCS_INPROGRESS)) {
        ucp_backlog_await_fetch(request, message);
        return ucp_request_return(request, param, UCP_RETURN_ERROR_BY_REQUEST);
    }
    /* One that holds no connection is whole, and needs no answer. */
    if (ucs_likely(message->conn == NULL && message->status == UCS_OK &&
                   request->buffer.kind == UCP_BUFFER_CONTIGUOUS &&
                   message->length <= request->buffer.length)) {
        ucs_copy(request->buffer.base, message->content, message->length);
        request->info = (ucp_tag_recv_info_t){message->word, message->length};
        request->parts = 0;
    } else {
        ucp_receive_message(request, message);
    }
    ucp_message_free(request->worker, message);
    if (request->parts == 0 && ucp_param_has(param, UCP_OP_ATTR_FIELD_RECV_INFO) &&
        param->recv_info.tag_info != NULL)
        *param->recv_info.tag_info = request->info;
    return ucp_request_return(request, param, UCP_RETURN_ERROR_BY_REQUEST);
}

static bool is_here(const ucp_message_t *message)
{
    return message != NULL && !message->envelope.is_rendezvous &&
           message->filled == message->length;
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t await_message(ucp_request_t *request,
                                                          ucp_match_t *match, ucp_tag_t tag,
                                                          ucp_tag_t mask)
{
    request->wanted.tag = tag;
    request->wanted.mask = mask;
    request->since = ucp_coarse_seconds();
    ucs_list_append(&match->fresh, &request->link);
    return request + 1;
}

static ucs_status_ptr_t post_receive(ucp_worker_t *worker, void *buffer, size_t count,
                                     ucp_tag_t tag, ucp_tag_t mask,
                                     const ucp_request_param_t *param)
{
    ucp_match_t *match = &worker->match;
    ucp_request_t *request = ucp_request_new(worker, param, UCP_REQUEST_TAG_RECEIVE);
    ucs_status_t status = ucs_likely(request != NULL)
                              ? ucp_buffer_init(&request->buffer, buffer, count, param, false)
                              : UCS_ERR_NO_MEMORY;

    if (ucs_unlikely(status != UCS_OK))
        return ucp_request_refuse(request, status);

    ucp_message_t *message =
        ucs_list_is_empty(&match->unexpected) ? NULL : ucp_match_find_unexpected(match, tag, mask);
    if (ucs_unlikely(ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) && !is_here(message))
        return ucp_request_refuse(request, UCS_ERR_NO_RESOURCE);
    if (message != NULL) {
        ucp_match_remove_unexpected(match, message);
        return receive_held(request, message, param);
    }

    request->flags ^= UCP_REQUEST_UNMATCHED | UCP_REQUEST_POSTING;
    return await_message(request, match, tag, mask);
}

static UCS_F_NOINLINE ucs_status_ptr_t receive_any(ucp_worker_t *worker, void *buffer, size_t count,
                                                   ucp_tag_t tag, ucp_tag_t mask,
                                                   const ucp_request_param_t *param)
{
    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_TAG));

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = post_receive(worker, buffer, count, tag, mask, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param)
{
    size_t length;

    if (ucs_unlikely(!ucp_call_is_quick(worker, UCP_FEATURE_TAG, buffer, count, param,
                                        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, &length) ||
                     !ucs_list_is_empty(&worker->match.unexpected) ||
                     worker->requests.first_free == NULL))
        return receive_any(worker, buffer, count, tag, tag_mask, param);

    ucp_request_t *request =
        ucp_request_new_with(worker, param, UCP_REQUEST_TAG_RECEIVE, UCP_REQUEST_UNMATCHED);
    ucp_buffer_init_host(&request->buffer, buffer, length);
    return await_message(request, &worker->match, tag, tag_mask);
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info)
{
    if (!ucp_call_is_valid(worker, info, UCP_FEATURE_TAG)) {
        ucp_refuse_call(worker, info, UCP_FEATURE_TAG);
        return NULL;
    }

    ucp_worker_enter(worker);
    ucp_message_t *message = ucp_match_find_unexpected(&worker->match, tag, tag_mask);
    if (message != NULL)
        *info = (ucp_tag_recv_info_t){message->word, message->envelope.length};
    if (message != NULL && remove) {
        ucp_match_remove_unexpected(&worker->match, message);
        ucs_list_append(&worker->probed, &message->link);
        message->was_taken = true;
    }
    ucp_worker_leave(worker);
    return message;
}

/* After an error in the arguments, the message can still be received. */
static ucs_status_ptr_t receive_probed(ucp_worker_t *worker, void *buffer, size_t count,
                                       ucp_message_t *message, const ucp_request_param_t *param)
{
    if (message == NULL || !message->was_taken)
        return UCS_STATUS_PTR(
            ucp_invalid("ucp_tag_msg_recv: give a message that a probe has removed"));

    ucp_request_t *request = ucp_request_new(worker, param, UCP_REQUEST_TAG_RECEIVE);
    ucs_status_t status = request != NULL
                              ? ucp_buffer_init(&request->buffer, buffer, count, param, false)
                              : UCS_ERR_NO_MEMORY;
    if (status == UCS_OK && ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        !is_here(message))
        status = UCS_ERR_NO_RESOURCE;
    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    ucs_list_remove(&message->link);
    return receive_held(request, message, param);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(ucp_refuse_call(worker, param, UCP_FEATURE_TAG));

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = receive_probed(worker, buffer, count, message, param);
    ucp_worker_leave(worker);
    return result;
}

void ucp_tag_cleanup(ucp_worker_t *worker)
{
    ucp_match_t *match = &worker->match;

    ucs_list_move_all(&match->fresh, &match->indexed);
    ucs_list_for_each (request, &match->fresh, ucp_request_t, link)
        ucp_buffer_finish(&request->buffer);
    ucs_list_for_each_safe (message, &match->unexpected, ucp_message_t, link) {
        ucp_match_remove_unexpected(match, message);
        ucp_message_free(worker, message);
    }
    ucs_list_for_each_safe (message, &worker->probed, ucp_message_t, link)
        ucp_message_free(worker, message);
    ucp_match_cleanup(match);
}

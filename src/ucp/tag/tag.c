/*
 * Tagged sends and receives. A short message touches only this file and its transport.
 *
 *   TAG, TAG_FIRST   word: the tag. No header
 */
#include <ucp/tag/tag.h>

#include <ucp/proto/budget.h>
#include <ucp/proto/receive.h>
#include <ucp/proto/scheme.h>
#include <ucp/proto/send.h>
#include <ucp/tag/match.h>

static const ucp_op_class_t send_class = {.name = "tag", UCP_SEND_CLASS};
static const ucp_op_class_t receive_class = {.name = "tag", UCP_RECV_CLASS};

static UCS_F_NOINLINE ucs_status_ptr_t post_send(ucp_ep_t *ep, const void *buffer, size_t count,
                                                 ucp_tag_t tag, const ucp_request_param_t *param,
                                                 bool is_synchronous)
{
    ucs_status_ptr_t result;
    ucp_op_t *op = ucp_ep_start_op(ep, &send_class, buffer, count, param, &result);

    if (op == NULL)
        return result;

    ucp_send_t *send = ucp_send_init(op, UCP_WIRE_TAG, tag);
    send->may_be_buffered = true;
    send->awaits_ats = is_synchronous;
    ucp_op_post(op, ucp_send_step);
    return ucp_op_return(op, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t send_any(ucp_ep_t *ep, const void *buffer, size_t count,
                                                ucp_tag_t tag, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    size_t length;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    ucp_conn_t *conn = ep->conn;
    ucs_status_ptr_t result =
        ucp_buffer_is_plain(buffer, count, param, &length) &&
                ucp_conn_send_on_credit(conn, ucp_send_short_limit(conn, conn->credit_limit, param),
                                        UCP_WIRE_TAG, tag, buffer, length)
            ? ucp_send_return_short(ep, &send_class, tag, length, param)
            : post_send(ep, buffer, count, tag, param, false);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    size_t length;

    if (ucp_quick_call_begin(worker, UCP_FEATURE_TAG, buffer, count, param,
                             UCP_OP_ATTR_FLAG_NO_IMM_CMPL, &length) &&
        ucp_quick_call_end(worker, ucp_conn_send_on_credit(ep->conn, ep->conn->credit_limit,
                                                           UCP_WIRE_TAG, tag, buffer, length)))
        return NULL;
    return send_any(ep, buffer, count, tag, param);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    (void)ucp_buffer_is_plain(buffer, count, param, &(size_t){0}); /* see ucp_ep_start_op */
    ucs_status_ptr_t result = post_send(ep, buffer, count, tag, param, true);
    ucp_worker_leave(worker);
    return result;
}

static void hand_over_fetched(ucp_worker_t *worker, ucp_message_t *message)
{
    ucp_request_t *receive = ((ucp_unexpected_t *)message)->receive;

    if (receive != NULL) {
        ucp_receive_message(receive, &receive_class, message);
        ucp_message_free(worker, message);
    }
}

static UCS_F_NOINLINE ucs_status_t arrive(ucp_conn_t *conn, const ucp_arrival_t *arrival)
{
    static const ucp_message_class_t class = {sizeof(ucp_unexpected_t),
                                              .fetched = hand_over_fetched};
    ucp_match_t *match = ucp_match_of(conn->worker);
    ucp_posted_t *posted = ucp_match_find_posted(match, arrival->word);
    ucp_message_t *message;

    if (posted != NULL) {
        ucp_match_remove_posted(match, posted);
        ucp_receive_arrival(&posted->request, &receive_class, conn, arrival);
        return UCS_OK;
    }
    /* The caller has events to see, and may then post the very receive that spares a copy. */
    if (conn->link->may_defer && ucs_list_is_empty(&match->unexpected))
        return UCS_ERR_NO_RESOURCE;

    ucs_status_t status = ucp_message_create(conn, &class, arrival, 1, &message);
    if (status != UCS_OK)
        return status;

    ucp_unexpected_t *unexpected = (ucp_unexpected_t *)message;
    unexpected->nodes = NULL;
    unexpected->receive = NULL;
    unexpected->since = ucp_coarse_seconds();
    unexpected->was_removed = false;
    if (arrival->first.is_loan && !ucp_message_fetch(conn->worker, message, 1)) {
        ucp_message_free(conn->worker, message);
        return ucp_message_no_room(arrival->first.length);
    }
    ucs_list_append(&match->unexpected, &message->link);
    if (ucp_budget_charge(conn->worker, message))
        ucp_conn_throttle(conn);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t arrive_whole(ucp_conn_t *conn, uint64_t tag, const void *body,
                                                size_t length)
{
    const ucp_arrival_t arrival = ucp_arrival_whole(tag, 0, body, length);

    return arrive(conn, &arrival);
}

static UCS_F_ALWAYS_INLINE ucs_status_t fill(ucp_worker_t *worker, ucp_request_t *request,
                                             const void *body, size_t length)
{
    ucs_copy(request->buffer.base, body, length);
    ucp_request_publish(request, worker, UCS_OK);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t fill_long(ucp_worker_t *worker, ucp_request_t *request,
                                             const void *body, size_t length)
{
    return fill(worker, request, body, length);
}

static ucs_status_t tag_handler(void *conn, uint64_t tag, const void *body, size_t length)
{
    ucp_worker_t *worker = ((ucp_conn_t *)conn)->worker;
    ucp_match_t *match = ucp_match_of(worker);
    ucp_posted_t *oldest = ucs_list_first(&match->fresh, ucp_posted_t, request.link);

    if (ucs_unlikely(oldest == NULL || match->mask_count > 0 ||
                     !ucp_tags_match(tag, oldest->tag, oldest->mask) ||
                     oldest->request.buffer.kind != UCP_BUFFER_CONTIGUOUS ||
                     length > oldest->request.buffer.length))
        return arrive_whole(conn, tag, body, length);

    ucp_request_t *request = &oldest->request;
    ucs_list_remove(&request->link);
    request->flags &= ~(uint32_t)UCP_REQUEST_UNMATCHED;
    request->info = (ucp_tag_recv_info_t){tag, length};
    /* Apart, so that the short case calls nothing. */
    return ucs_unlikely(length > UCS_CACHE_LINE) ? fill_long(worker, request, body, length)
                                                 : fill(worker, request, body, length);
}

static ucs_status_t tag_first_handler(void *conn, uint64_t tag, const void *body, size_t length)
{
    ucp_arrival_t arrival;

    if (!ucp_arrival_parse(&arrival, conn, tag, 0, body, length))
        return UCS_ERR_INVALID_PARAM;
    /* Reading a loan takes long, so the caller first sees what has happened before it. */
    if (arrival.first.is_loan && ((ucp_conn_t *)conn)->link->may_defer)
        return UCS_ERR_NO_RESOURCE;
    if (arrival.first.could_lend)
        ucp_scheme_begin_eager(conn, arrival.first.length);
    return arrive(conn, &arrival);
}

/* The message has left its queue. */
static ucs_status_ptr_t receive_unexpected(ucp_request_t *request, ucp_unexpected_t *unexpected,
                                           const ucp_request_param_t *param)
{
    ucp_message_t *message = &unexpected->message;

    /* One that holds no connection is whole, and needs no answer. */
    if (ucs_likely(message->conn == NULL && message->status == UCS_OK &&
                   request->buffer.kind == UCP_BUFFER_CONTIGUOUS &&
                   message->length <= request->buffer.length)) {
        ucs_copy(request->buffer.base, message->content, message->length);
        request->info = (ucp_tag_recv_info_t){message->word, message->length};
        request->parts = 0;
    } else if (message->status != UCS_INPROGRESS) {
        ucp_receive_message(request, &receive_class, message);
    } else {
        unexpected->receive = request;
        return ucp_request_return(request, param, UCP_RETURN_ERROR_BY_REQUEST);
    }
    ucp_message_free(request->worker, message);
    if (request->parts == 0 && ucp_param_has(param, UCP_OP_ATTR_FIELD_RECV_INFO) &&
        param->recv_info.tag_info != NULL)
        *param->recv_info.tag_info = request->info;
    return ucp_request_return(request, param, UCP_RETURN_ERROR_BY_REQUEST);
}

static bool is_here(const ucp_unexpected_t *unexpected)
{
    return unexpected != NULL && !unexpected->message.first.is_rendezvous &&
           unexpected->message.filled == unexpected->message.length;
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t await_message(ucp_request_t *request,
                                                          ucp_match_t *match, ucp_tag_t tag,
                                                          ucp_tag_t mask)
{
    ((ucp_posted_t *)request)->tag = tag;
    ((ucp_posted_t *)request)->mask = mask;
    request->since = ucp_coarse_seconds();
    ucs_list_append(&match->fresh, &request->link);
    return ucp_request_handle(request);
}

static UCS_F_NOINLINE ucs_status_ptr_t post_receive(ucp_worker_t *worker, void *buffer,
                                                    size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                    const ucp_request_param_t *param)
{
    ucp_match_t *match = ucp_match_of(worker);
    ucs_status_t status;
    ucp_request_t *request =
        ucp_request_new_receive(worker, UCP_REQUEST_TAG_RECEIVE, buffer, count, param, &status);

    if (ucs_unlikely(status != UCS_OK))
        return ucp_request_refuse(request, status);

    ucp_unexpected_t *unexpected =
        ucs_list_is_empty(&match->unexpected) ? NULL : ucp_match_find_unexpected(match, tag, mask);
    if (ucs_unlikely(ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) && !is_here(unexpected))
        return ucp_request_refuse(request, UCS_ERR_NO_RESOURCE);
    if (unexpected != NULL) {
        ucp_match_remove_unexpected(match, unexpected);
        return receive_unexpected(request, unexpected, param);
    }

    request->flags ^= UCP_REQUEST_UNMATCHED | UCP_REQUEST_POSTING;
    return await_message(request, match, tag, mask);
}

/* Whether a receive into plain memory has nothing to do but wait, and cannot fail. */
static UCS_F_ALWAYS_INLINE bool may_just_wait(const ucp_worker_t *worker, const ucp_match_t *match)
{
    return ucs_likely(ucs_list_is_empty(&match->unexpected) && worker->requests.first_free != NULL);
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t just_wait(ucp_worker_t *worker, ucp_match_t *match,
                                                      void *buffer, size_t length, ucp_tag_t tag,
                                                      ucp_tag_t mask,
                                                      const ucp_request_param_t *param)
{
    ucp_request_t *request =
        ucp_request_get(worker, param, UCP_REQUEST_TAG_RECEIVE, UCP_REQUEST_UNMATCHED);

    ucp_buffer_init_host(&request->buffer, buffer, length);
    return await_message(request, match, tag, mask);
}

static UCS_F_NOINLINE ucs_status_ptr_t receive_any(ucp_worker_t *worker, void *buffer, size_t count,
                                                   ucp_tag_t tag, ucp_tag_t mask,
                                                   const ucp_request_param_t *param)
{
    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    ucp_match_t *match = ucp_match_of(worker);
    size_t length;
    ucs_status_ptr_t result = !ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
                                      !ucp_memory_is_in_doubt(param) &&
                                      ucp_buffer_is_contiguous(buffer, count, param, &length) &&
                                      may_just_wait(worker, match)
                                  ? just_wait(worker, match, buffer, length, tag, mask, param)
                                  : post_receive(worker, buffer, count, tag, mask, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param)
{
    size_t length;

    if (!ucp_quick_call_begin(worker, UCP_FEATURE_TAG, buffer, count, param,
                              UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, &length))
        return receive_any(worker, buffer, count, tag, tag_mask, param);

    ucp_match_t *match = ucp_match_of(worker);
    if (!may_just_wait(worker, match)) {
        ucp_quick_call_end(worker, false);
        return receive_any(worker, buffer, count, tag, tag_mask, param);
    }

    ucs_status_ptr_t handle = just_wait(worker, match, buffer, length, tag, tag_mask, param);
    ucp_quick_call_end(worker, true);
    return handle;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info)
{
    if (!ucp_call_is_valid(worker, info, UCP_FEATURE_TAG))
        return NULL;

    ucp_worker_enter(worker);
    ucp_unexpected_t *unexpected = ucp_match_find_unexpected(ucp_match_of(worker), tag, tag_mask);
    if (unexpected != NULL)
        *info = (ucp_tag_recv_info_t){unexpected->message.word, unexpected->message.first.length};
    if (unexpected != NULL && remove) {
        ucp_match_remove_unexpected(ucp_match_of(worker), unexpected);
        ucs_list_append(&ucp_match_of(worker)->removed, &unexpected->message.link);
        unexpected->was_removed = true;
    }
    ucp_worker_leave(worker);
    return unexpected;
}

/* After an error in the arguments, the message can still be received. */
static ucs_status_ptr_t receive_probed(ucp_worker_t *worker, void *buffer, size_t count,
                                       ucp_unexpected_t *unexpected,
                                       const ucp_request_param_t *param)
{
    ucs_status_t status;

    if (unexpected == NULL || !unexpected->was_removed)
        return UCS_STATUS_PTR(
            ucp_invalid("ucp_tag_msg_recv: give a message that a probe has removed"));

    ucp_request_t *request =
        ucp_request_new_receive(worker, UCP_REQUEST_TAG_RECEIVE, buffer, count, param, &status);
    if (status == UCS_OK && ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        !is_here(unexpected))
        status = UCS_ERR_NO_RESOURCE;
    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    ucs_list_remove(&unexpected->message.link);
    return receive_unexpected(request, unexpected, param);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_TAG))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    ucs_status_ptr_t result = receive_probed(worker, buffer, count, message, param);
    ucp_worker_leave(worker);
    return result;
}

void ucp_tag_cancel(ucp_request_t *request)
{
    ucp_match_remove_posted(ucp_match_of(request->worker), (ucp_posted_t *)request);
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucp_match_t *match = ucp_match_of(worker);

    ucs_list_move_all(&match->fresh, &match->indexed);
    ucs_list_for_each (request, &match->fresh, ucp_request_t, link)
        ucp_buffer_finish(&request->buffer);
    ucs_list_for_each_safe (unexpected, &match->unexpected, ucp_unexpected_t, message.link) {
        ucp_match_remove_unexpected(match, unexpected);
        ucp_message_free(worker, &unexpected->message);
    }
    ucs_list_for_each_safe (message, &match->removed, ucp_message_t, link)
        ucp_message_free(worker, message);
    ucp_match_cleanup(match);
}

const ucp_part_t ucp_tag_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucp_match_t)},
    .handlers = {[UCP_WIRE_TAG] = tag_handler, [UCP_WIRE_TAG_FIRST] = tag_first_handler},
    .worker_init = ucp_match_init,
    .worker_cleanup = clean_up_worker,
};

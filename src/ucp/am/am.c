/*
 * Active messages. Handlers always get whole messages, in the order of sending. A short one is
 * handed over where it lies in the transport; one that the user may keep is copied first, and so is
 * one that has to wait for the callbacks of what happened before it.
 *
 *   AM, AM_FIRST   word: the id in bits 0 to 15, the length of the user's header in bits 16 to 31,
 *                  and WANTS_REPLY. header: with that bit, the pair id to reply on; then the user's
 */
#include <ucp/am/am.h>

#include <ucp/proto/receive.h>
#include <ucp/proto/send.h>
#include <ucs/sys/fd.h>

#include <stdlib.h>

#define WANTS_REPLY UCS_BIT(32)

typedef struct {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t old_callback; /* knows neither headers nor rendezvous */
    void *arg;
    bool keeps_data;
} handler_t;

typedef struct {
    handler_t *handlers; /* by id */
    size_t handler_count;
} am_worker_t;

/* A message that was copied. */
typedef struct {
    ucp_message_t message;
    ucp_event_t turn; /* while it waits for earlier events */
    ucp_conn_t *conn; /* that it came by; held while it waits */
    bool is_fetching; /* for a handler of the old kind */
    bool in_handler;
    bool was_taken; /* back from the user, during its handler */
} am_t;

static const ucp_op_class_t send_class = {.name = "am", UCP_SEND_CLASS};
static const ucp_op_class_t receive_class = {.name = "am", UCP_RECV_CLASS};

static am_worker_t *am_worker(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_AM];
}

/* A connection's messages whose turn has come, of which the first is being fetched. */
static ucs_list_t *waiting_on(const ucp_conn_t *conn)
{
    return conn->parts[UCP_PART_AM];
}

static size_t user_length_of(uint64_t word)
{
    return (uint16_t)(word >> 16);
}

static size_t header_length_of(uint64_t word)
{
    return user_length_of(word) + (word & WANTS_REPLY ? sizeof(uint64_t) : 0);
}

static ucs_status_t set_handler(ucp_worker_t *worker, unsigned id, handler_t handler)
{
    ucs_status_t status = UCS_OK;

    if (id > UINT16_MAX)
        return ucp_invalid("active message id %u is above the limit, %u", id, UINT16_MAX);

    ucp_worker_enter(worker);
    am_worker_t *state = am_worker(worker);
    size_t count = state->handler_count;
    handler_t *table =
        id < count ? state->handlers : realloc(state->handlers, (id + 1) * sizeof(*table));
    if (table == NULL) {
        status = ucs_report_errno("set an active message handler");
    } else {
        for (; count <= id; count++)
            table[count] = (handler_t){0};
        table[id] = handler;
        *state = (am_worker_t){table, count};
    }
    ucp_worker_leave(worker);
    return status;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param)
{
    const uint64_t needed = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB;

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_AM))
        return UCS_ERR_INVALID_PARAM;
    if ((param->field_mask & needed) != needed)
        return ucp_invalid("ucp_worker_set_am_recv_handler: give an id and a callback");
    return set_handler(
        worker, param->id,
        (handler_t){.callback = param->cb,
                    .arg = param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_ARG ? param->arg : NULL,
                    .keeps_data = (param->field_mask & UCP_AM_HANDLER_PARAM_FIELD_FLAGS) &&
                                  (param->flags & UCP_AM_FLAG_PERSISTENT_DATA)});
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags)
{
    if (!ucp_call_is_valid(worker, worker, UCP_FEATURE_AM))
        return UCS_ERR_INVALID_PARAM;
    return set_handler(worker, id,
                       (handler_t){.old_callback = cb,
                                   .arg = arg,
                                   .keeps_data = flags & UCP_AM_FLAG_PERSISTENT_DATA});
}

static UCS_F_NOINLINE ucs_status_ptr_t post_send(ucp_ep_t *ep, uint64_t word,
                                                 const ucp_dt_iov_t header[2], const void *buffer,
                                                 size_t count, const ucp_request_param_t *param)
{
    uint32_t flags = ucp_param_flags(param);
    ucs_status_ptr_t result;

    if ((flags & UCP_AM_SEND_FLAG_EAGER) && (flags & UCP_AM_SEND_FLAG_RNDV))
        return UCS_STATUS_PTR(ucp_invalid("an active message cannot be both eager and rendezvous"));

    ucp_op_t *op = ucp_ep_start_op(ep, &send_class, buffer, count, param, &result);
    if (op == NULL)
        return result;

    ucp_send_t *send = ucp_send_init(op, UCP_WIRE_AM, word);
    send->protocol = flags & UCP_AM_SEND_FLAG_EAGER  ? UCP_PROTOCOL_EAGER
                     : flags & UCP_AM_SEND_FLAG_RNDV ? UCP_PROTOCOL_RENDEZVOUS
                                                     : UCP_PROTOCOL_ANY;
    if (ucp_send_set_header(send, header, 2))
        ucp_op_post(op, ucp_send_step);
    else
        ucp_op_complete(op, UCS_ERR_NO_MEMORY);
    return ucp_op_return(op, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t send_any(ucp_ep_t *ep, unsigned id, const void *header,
                                                size_t header_length, const void *buffer,
                                                size_t count, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);

    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_AM))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    if (ucs_unlikely(id > UINT16_MAX || header_length > UCP_MAX_AM_HEADER ||
                     (header == NULL && header_length > 0)))
        return UCS_STATUS_PTR(ucp_invalid("an active message needs an id up to %u, and a header of "
                                          "at most %u bytes; got id %u and %zu bytes at %p",
                                          UINT16_MAX, UCP_MAX_AM_HEADER, id, header_length,
                                          header));

    uint32_t flags = ucp_param_flags(param);
    bool wants_reply = flags & UCP_AM_SEND_FLAG_REPLY;
    uint64_t word = id | header_length << 16 | (wants_reply ? WANTS_REPLY : 0);
    size_t length;
    bool is_plain =
        ucp_buffer_is_plain(buffer, count, param, &length) && !(flags & UCP_AM_SEND_FLAG_RNDV);

    ucp_worker_enter(worker);
    uint64_t pair_id = ucp_pair_mate(ep->pair_id);
    const ucp_dt_iov_t pieces[] = {{&pair_id, wants_reply ? sizeof(pair_id) : 0},
                                   {(void *)header, header_length},
                                   {(void *)buffer, length}};
    ucp_conn_t *conn = ep->conn;
    size_t limit = is_plain ? ucp_send_short_limit(conn, conn->direct_limit, param) : 0;

    ep->uses_pair |= wants_reply;
    ep->asked_for_reply |= wants_reply;

    bool is_sent = word == id
                       ? length < limit && conn->send(conn->link, UCP_WIRE_AM, word, buffer, length)
                       : ucp_conn_send_iov(conn, limit, UCP_WIRE_AM, word, pieces, 3);
    ucs_status_ptr_t result = is_sent ? ucp_send_return_short(ep, &send_class, word, length, param)
                                      : post_send(ep, word, pieces, buffer, count, param);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ucp_ep_worker(ep);
    size_t length;

    if (header_length == 0 && id <= UINT16_MAX &&
        ucp_quick_call_begin(worker, UCP_FEATURE_AM, buffer, count, param,
                             UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_FLAGS, &length) &&
        ucp_quick_call_end(worker, ucp_conn_send_direct(ep->conn, UCP_WIRE_AM, id, buffer, length)))
        return NULL;
    return send_any(ep, id, header, header_length, buffer, count, param);
}

static const handler_t *find_handler(const ucp_worker_t *worker, uint64_t word)
{
    if ((uint16_t)word >= am_worker(worker)->handler_count)
        return NULL;

    const handler_t *handler = &am_worker(worker)->handlers[(uint16_t)word];
    return handler->callback != NULL || handler->old_callback != NULL ? handler : NULL;
}

/* Pair id 0 stands in for those that have closed here. NULL if the peer is gone. */
static ucp_ep_t *reply_endpoint(ucp_conn_t *conn, const char *header)
{
    uint64_t pair_id;

    if (conn->peer == NULL)
        return NULL;
    memcpy(&pair_id, header, sizeof(pair_id));

    ucp_ep_t *ep = ucp_ep_find(conn->worker, conn->peer, pair_id);
    if (ep != NULL ? ucp_ep_is_closing(ep) : !ucp_pair_is_ahead(conn->peer, pair_id))
        ep = ucp_ep_find(conn->worker, conn->peer, pair_id = 0);
    if (ep == NULL || ucp_ep_is_closing(ep))
        ep = ucp_ep_create_for_peer(conn, pair_id);
    if (ep == NULL)
        return NULL;
    ep->was_lent = true;
    if (!ep->is_users && ep->conn != &ucp_no_conn)
        ep->conn->lasting.is_pinned = true;
    return ep;
}

/* `data` is what the user sees, and `attributes` say whether it may be kept. */
static UCS_F_ALWAYS_INLINE ucs_status_t call_handler(ucp_conn_t *conn, const handler_t *handler,
                                                     uint64_t word, const char *header, void *data,
                                                     size_t length, uint64_t attributes)
{
    ucp_am_recv_param_t param = {.recv_attr = attributes};

    uct_region_release(&conn->worker->guard); /* the handler may wait for a thread that unmaps */
    if (word & WANTS_REPLY) {
        param.reply_ep = reply_endpoint(conn, header);
        param.recv_attr |= param.reply_ep != NULL ? UCP_AM_RECV_ATTR_FIELD_REPLY_EP : 0;
        header += sizeof(uint64_t);
    }
    if (handler->callback != NULL)
        return handler->callback(handler->arg, header, user_length_of(word), data, length, &param);
    return handler->old_callback(handler->arg, data, length, param.reply_ep,
                                 attributes != 0 ? UCP_CB_PARAM_FLAG_DATA : 0);
}

/* For a message that will not be received: the sender of a rendezvous still completes. */
static void decline(const am_t *am, ucs_status_t status)
{
    if (am->message.first.is_rendezvous)
        ucp_send_ats(am->message.conn, am->message.first.send_id,
                     status < 0 && status > UCS_ERR_LAST ? status : UCS_OK);
}

static void drop(ucp_worker_t *worker, am_t *am, ucs_status_t status)
{
    decline(am, status);
    ucp_message_free(worker, &am->message);
}

static void hand_over(ucp_conn_t *conn, const handler_t *handler, am_t *am)
{
    ucp_worker_t *worker = conn->worker;
    ucp_message_t *message = &am->message;
    char *data = message->content + header_length_of(message->word);
    uint64_t attributes =
        message->first.is_rendezvous ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA;

    if (!ucp_message_lend(worker, message, data)) {
        ucp_conn_fail(conn, ucs_report_errno("deliver an active message"), "out of memory");
        drop(worker, am, UCS_ERR_NO_MEMORY);
        return;
    }
    am->in_handler = true;
    ucs_status_t status = call_handler(conn, handler, message->word, message->content, data,
                                       message->first.length, attributes);
    am->in_handler = false;
    if (am->was_taken) {
        ucp_message_free(worker, message);
    } else if (status != UCS_INPROGRESS) {
        ucp_message_take_back(worker, data);
        drop(worker, am, status);
    }
}

static void deliver_now(ucp_conn_t *conn, am_t *am)
{
    ucp_worker_t *worker = conn->worker;
    const handler_t *handler = find_handler(worker, am->message.word);

    if (handler == NULL)
        ucs_log(UCS_LOG_LEVEL_WARN,
                "dropped an active message with id %u, which has no handler; set one with "
                "ucp_worker_set_am_recv_handler before the peer sends",
                (uint16_t)am->message.word);
    if (handler == NULL || am->message.status != UCS_OK) {
        drop(worker, am, UCS_OK);
    } else if (handler->callback != NULL || !am->message.first.is_rendezvous) {
        hand_over(conn, handler, am);
    } else if (ucp_message_fetch(worker, &am->message, worker->am_alignment)) {
        /* A handler of the old kind needs the data, and later messages wait behind it. */
        am->is_fetching = true;
        ucp_conn_hold(conn);
        ucs_list_append(waiting_on(conn)->next, &am->message.link);
    } else {
        drop(worker, am, UCS_ERR_NO_MEMORY);
    }
}

/* Handlers behave alike wherever they run, so progress does nothing inside them here either. */
static void take_turn(ucp_event_t *event)
{
    am_t *am = ucs_container_of(event, am_t, turn);
    ucp_conn_t *conn = am->conn;

    if (!am->is_fetching)
        ucs_list_append(waiting_on(conn), &am->message.link);
    am->is_fetching = false;
    conn->worker->is_polling = true;
    while ((am = ucs_list_first(waiting_on(conn), am_t, message.link)) != NULL &&
           !am->is_fetching) {
        ucs_list_pop(waiting_on(conn));
        deliver_now(conn, am);
        ucp_conn_release(conn);
    }
    conn->worker->is_polling = false;
}

static void queue_turn(ucp_worker_t *worker, ucp_message_t *message)
{
    ucp_event_queue(worker, &((am_t *)message)->turn, take_turn);
}

static bool has_to_wait(const ucp_conn_t *conn)
{
    return ucp_events_are_due(conn->worker) || !ucs_list_is_empty(waiting_on(conn));
}

static void deliver(ucp_conn_t *conn, ucp_message_t *message)
{
    if (message->status != UCS_OK) {
        ucp_message_free(conn->worker, message);
    } else if (has_to_wait(conn)) {
        ucp_conn_hold(conn);
        queue_turn(conn->worker, message);
    } else {
        deliver_now(conn, (am_t *)message);
    }
}

static const ucp_message_class_t message_class = {sizeof(am_t), deliver, queue_turn};

static UCS_F_NOINLINE ucs_status_t keep(ucp_conn_t *conn, const ucp_arrival_t *arrival)
{
    ucp_message_t *message;
    ucs_status_t status =
        ucp_message_create(conn, &message_class, arrival, conn->worker->am_alignment, &message);

    if (status != UCS_OK)
        return status;

    am_t *am = (am_t *)message;
    ucs_list_init(&am->turn.link);
    am->conn = conn;
    am->is_fetching = am->in_handler = am->was_taken = false;
    if (conn->worker->on_progress_thread)
        conn->worker->kept_for_application += message->length + UCP_MESSAGE_OVERHEAD;
    if (message->filled == message->length)
        deliver(conn, message);
    return UCS_OK;
}

static ucs_status_t am_handler(void *arg, uint64_t word, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    const handler_t *handler = find_handler(conn->worker, word);
    size_t header_length = header_length_of(word);

    if (ucs_unlikely(header_length > length))
        return UCS_ERR_INVALID_PARAM;

    char *data = (char *)body + header_length;
    if (ucs_unlikely(handler == NULL || handler->keeps_data ||
                     ((uintptr_t)data & (conn->worker->am_alignment - 1)) || has_to_wait(conn))) {
        /* Where it can wait in the transport for the callbacks to run, that spares a copy. */
        if (conn->link->may_defer && ucp_events_are_due(conn->worker))
            return UCS_ERR_NO_RESOURCE;

        const ucp_arrival_t arrival = ucp_arrival_whole(word, header_length, body, length);
        return keep(conn, &arrival);
    }
    if (call_handler(conn, handler, word, body, data, length - header_length, 0) == UCS_INPROGRESS)
        ucs_log_once(UCS_LOG_LEVEL_ERROR,
                     "an active message handler kept data that it was not offered; check for "
                     "UCP_AM_RECV_ATTR_FLAG_DATA, or set UCP_AM_FLAG_PERSISTENT_DATA");
    return UCS_OK;
}

static ucs_status_t am_first_handler(void *conn, uint64_t word, const void *body, size_t length)
{
    ucp_arrival_t arrival;

    if (!ucp_arrival_parse(&arrival, conn, word, header_length_of(word), body, length))
        return UCS_ERR_INVALID_PARAM;
    return keep(conn, &arrival);
}

static am_t *take_back(ucp_worker_t *worker, const void *data)
{
    am_t *am = (am_t *)ucp_message_take_back(worker, data);

    if (am != NULL && am->message.class == &message_class)
        return am;
    if (am != NULL)
        ucp_message_free(worker, &am->message);
    ucp_invalid("%p is not active message data that the user holds: it was not offered with "
                "UCP_AM_RECV_ATTR_FLAG_DATA or _RNDV, or has been released",
                data);
    return NULL;
}

/* Its header has to last until its handler returns. */
static void let_go(ucp_worker_t *worker, am_t *am)
{
    am->was_taken = true;
    if (!am->in_handler)
        ucp_message_free(worker, &am->message);
}

void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    ucp_worker_enter(worker);
    am_t *am = take_back(worker, data);
    if (am != NULL) {
        decline(am, UCS_OK);
        let_go(worker, am);
    }
    ucp_worker_leave(worker);
}

static ucs_status_ptr_t receive_data(ucp_worker_t *worker, am_t *am, void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    bool is_rendezvous = am->message.first.is_rendezvous;
    ucs_status_t status;
    ucp_request_t *request =
        ucp_request_new_receive(worker, UCP_REQUEST_DATA_RECEIVE, buffer, count, param, &status);

    if (status == UCS_OK && is_rendezvous && ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
        status = UCS_ERR_NO_RESOURCE;
    if (status == UCS_OK)
        ucp_receive_message(request, &receive_class, &am->message);
    else
        decline(am, status);
    let_go(worker, am);
    if (status != UCS_OK)
        return ucp_request_refuse(request, status);
    if (request->parts == 0 && ucp_param_has(param, UCP_OP_ATTR_FIELD_RECV_INFO) &&
        param->recv_info.length != NULL)
        *param->recv_info.length = request->info.length;
    /* MPICH 5 cannot take an immediate completion of a rendezvous. */
    return ucp_request_return(request, param, is_rendezvous ? UCP_RETURN_REQUEST : UCP_RETURN_ANY);
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param)
{
    if (!ucp_call_is_valid(worker, param, UCP_FEATURE_AM))
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);

    ucp_worker_enter(worker);
    am_t *am = take_back(worker, data_desc);
    ucs_status_ptr_t result = am == NULL ? UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM)
                                         : receive_data(worker, am, buffer, count, param);
    ucp_worker_leave(worker);
    return result;
}

static void init_conn(ucp_conn_t *conn)
{
    ucs_list_init(waiting_on(conn));
}

static void clean_up_worker(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (event, &worker->events, ucp_event_t, link) {
        if (event->run != take_turn)
            continue;

        am_t *am = ucs_container_of(event, am_t, turn);
        ucs_list_remove(&event->link);
        if (!am->is_fetching)
            ucp_message_free(worker, &am->message);
    }
    ucs_list_for_each (conn, &ucp_conns(worker)->all, ucp_conn_t, in_worker) {
        ucs_list_for_each_safe (message, waiting_on(conn), ucp_message_t, link)
            ucp_message_free(worker, message);
    }
    free(am_worker(worker)->handlers);
}

const ucp_part_t ucp_am_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(am_worker_t), [UCP_IN_CONN] = sizeof(ucs_list_t)},
    .handlers = {[UCP_WIRE_AM] = am_handler, [UCP_WIRE_AM_FIRST] = am_first_handler},
    .worker_cleanup = clean_up_worker,
    .conn_init = init_conn,
};

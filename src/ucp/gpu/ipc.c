/*
 * A rendezvous from device to device, between workers of one machine.
 *
 *   sender                                   receiver
 *   RTS(offer), or OFFER for a get ->        finds the extent in its cache, or has it mapped
 *                                            copies. If the buffer goes on in another extent:
 *                                         <- ASK(offer), and so on
 *                                         <- ATS, when its copies have ended
 *
 * Either side may refuse at any point. The receiver then says ASK(stage) with how far it came, and
 * gets the rest through a relay, or says RTR. Handles and descriptors travel apart from all this,
 * between the threads of uct/device/share.h.
 */
#include <ucp/gpu/state.h>

typedef enum {
    ASK_OFFER,
    ASK_STAGE,
    ASK_STAGE_AND_WARN /* it could have used IPC, had the offer named an extent */
} question_t;

typedef struct {
    uint64_t receive_id;
    uint64_t offset;
    uint64_t question;
} wire_ask_t;

typedef struct {
    uint64_t send_id;
    ucp_offer_t offer;
} wire_offer_t;

_Static_assert(sizeof(wire_ask_t) == 24 && sizeof(ucp_offer_t) == 80 && sizeof(wire_offer_t) == 88,
               "the layouts are the wire format");
_Static_assert(sizeof(ucp_offer_t) <= UCT_MAX_KEY && sizeof(wire_offer_t) <= UCT_MIN_BODY,
               "an offer always fits");

static const ucp_span_t *span_at(const ucp_op_t *op, size_t offset)
{
    return ucp_span_at(ucp_device_of(op)->spans, ucp_device_of(op)->span_count, offset);
}

static bool has_ipc(const ucp_conn_t *conn, const uct_domain_t *domain)
{
    return (conn->lane->ops->caps & UCT_CAP_DEVICE_IPC) &&
           uct_domain_has_ipc(domain, conn->worker->context->settings.transports);
}

/* The sender's side. */

/* Returns why the offer names no extent, unless IPC is simply off. */
static ucs_status_t describe(const ucp_send_t *send, size_t offset, ucp_offer_t *offer)
{
    const ucp_conn_t *conn = send->op.conn;
    const ucp_span_t *span = span_at(&send->op, offset);
    const uct_domain_t *domain = span->memory.domain;
    char *address = span->address + (offset - span->offset);

    *offer = (ucp_offer_t){.process = uct_process_id(),
                           .revocations = conn->lane->ops->revocation->count(conn->link, false),
                           .offset = offset};
    if (domain == NULL)
        return UCS_OK;
    offer->length = span->offset + span->length - offset;
    offer->address = (uintptr_t)address;
    offer->memory_type = span->memory.md.type;
    if (!has_ipc(conn, domain))
        return UCS_OK;

    uct_md_extent_t extent = span->memory.extent;
    offer->is_registered =
        ucs_range_contains(extent.base, extent.length, offer->address, offer->length);
    ucs_status_t status = offer->is_registered ? UCS_OK
                                               : uct_share_find_extent(&span->memory, address,
                                                                       offer->length, &extent);
    if (status == UCS_OK)
        status = uct_exporter_start();
    if (status == UCS_OK) {
        offer->extent = extent;
        offer->length = ucs_size_min(offer->length, extent.base + extent.length - offer->address);
    }
    return status;
}

static bool may_offer(const ucp_send_t *send)
{
    return ucp_device_of(&send->op) != NULL &&
           ucp_conn_has_feature(send->op.conn, UCS_WIRE_DEVICE_OFFER) &&
           (send->op.conn->lane->ops->caps & UCT_CAP_LOCAL);
}

static size_t make_offer(ucp_send_t *send, void *key)
{
    ucp_offer_t offer;

    if (!may_offer(send))
        return 0;
    describe(send, 0, &offer);
    if (offer.length == 0)
        return 0;
    /* So that the link counts a revocation if the buffer is taken back. */
    send->is_registered = true;
    send->registration = NULL;
    memcpy(key, &offer, sizeof(offer));
    return sizeof(offer);
}

/* UCX_RNDV_THRESH has no say: it is about messages, which a receiver may have to buffer. */
static bool suits_rma(const ucp_send_t *send)
{
    return may_offer(send) && send->op.request.buffer.length >= UCT_SMALL_STAGE_SIZE;
}

static bool answer_get(ucp_send_t *send, uint64_t receive_id)
{
    wire_offer_t message = {0};

    if (!suits_rma(send) || !ucp_op_assign_id(&send->op) || make_offer(send, &message.offer) == 0)
        return false;
    message.send_id = send->op.id;
    ucp_conn_send_control(send->op.conn, UCP_WIRE_IPC_OFFER, receive_id, &message, sizeof(message));
    return true;
}

bool ucp_ipc_is_on_offer(const ucp_send_t *send, uint64_t offset, uint64_t length)
{
    return may_offer(send) && send->is_registered && send->receive_id == 0 &&
           ucs_range_contains(0, send->op.request.buffer.length, offset, length);
}

ucs_status_t ucp_ipc_ask_handler(void *arg, uint64_t send_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_send_t *send = ucp_send_find(conn, send_id);
    wire_offer_t answer = {.send_id = send_id};
    wire_ask_t ask;

    if (!ucp_wire_read(&ask, sizeof(ask), body, length) || ask.question > ASK_STAGE_AND_WARN)
        return UCS_ERR_INVALID_PARAM;
    if (send != NULL && !ucp_ipc_is_on_offer(send, ask.offset, 1))
        return UCS_ERR_INVALID_PARAM;

    /* A send that was aborted offers nothing, and the RTR that follows learns why. */
    ucs_status_t status = send == NULL || ask.question == ASK_STAGE
                              ? UCS_OK
                              : describe(send, ask.offset, &answer.offer);
    if (send != NULL && ask.question >= ASK_STAGE) {
        if (status != UCS_OK)
            uct_share_warn(span_at(&send->op, ask.offset)->memory.domain, true);
        /* It may have been fetched for an eager send, before the peer ran out of room. */
        if (ucp_device_of(&send->op)->is_staging)
            ucp_staging_finish_now(&ucp_device_of(&send->op)->staging);
        ucp_device_of(&send->op)->is_staging = false;
        send->op.request.buffer.offset = ask.offset;
    }
    if (ask.question == ASK_OFFER)
        ucp_conn_send_control(conn, UCP_WIRE_IPC_OFFER, ask.receive_id, &answer, sizeof(answer));
    return UCS_OK;
}

/* The receiver's side. */

static void send_ask(const ucp_recv_t *recv, question_t question)
{
    const wire_ask_t ask = {recv->op.id, recv->op.request.buffer.offset, question};

    ucp_conn_send_control(recv->op.conn, UCP_WIRE_IPC_ASK, recv->send_id, &ask, sizeof(ask));
}

static ucs_status_t ask_for_offer(ucp_recv_t *recv)
{
    if (!ucp_op_assign_id(&recv->op))
        return UCS_ERR_NO_MEMORY;
    ucp_device_of(&recv->op)->ipc.is_asking = true;
    send_ask(recv, ASK_OFFER);
    return UCS_INPROGRESS;
}

static bool hold_peer(ucp_conn_t *conn, uint64_t process)
{
    if (ucp_gpu_conn(conn)->imports_from == 0 && process != 0 &&
        uct_import_peer_hold(process) == UCS_OK)
        ucp_gpu_conn(conn)->imports_from = process;
    return ucp_gpu_conn(conn)->imports_from == process && process != 0;
}

static bool is_same_vendor(const uct_memory_t *local, uint64_t type)
{
    return local->domain != NULL && type < UCS_MEMORY_TYPE_LAST &&
           (local->domain->ops.memory_types & UCS_BIT(type));
}

static bool can_reach(const uct_import_key_t *key, const void *address)
{
    uct_memory_t theirs;

    return uct_memory_detect(address, key->type, &theirs) == UCS_OK &&
           theirs.domain == key->local->domain &&
           theirs.domain->ops.can_reach(&key->local->md, &theirs.md, address);
}

ucs_status_t ucp_gpu_reach(ucp_conn_t *conn, const uct_import_key_t *key, uint64_t address,
                           uct_import_t **import)
{
    if (!is_same_vendor(key->local, key->type))
        return UCS_ERR_UNSUPPORTED;
    if (key->process == uct_process_id())
        return can_reach(key, (const void *)address) ? UCS_OK : UCS_ERR_UNSUPPORTED;
    if (!has_ipc(conn, key->local->domain))
        return UCS_ERR_UNSUPPORTED;
    if (key->extent.length == 0)
        return UCS_ERR_NO_ELEM;
    /* No device has addresses this high, and with them a window's end could wrap around. */
    if ((key->extent.base | key->extent.length) >> 62 != 0 || !hold_peer(conn, key->process))
        return UCS_ERR_UNSUPPORTED;

    ucs_status_t status = uct_import_acquire(key, import);
    if (status == UCS_INPROGRESS)
        ucp_gpu_keep_polling(conn->worker);
    return status;
}

/* Starts one copy from what is on offer. Any error means that the rest has to be staged. */
static ucs_status_t pull_piece(ucp_recv_t *recv)
{
    ucp_buffer_t *buffer = &recv->op.request.buffer;
    ucp_ipc_recv_t *ipc = &buffer->device->ipc;
    const ucp_offer_t *offer = &ipc->offer;
    const ucp_span_t *span = span_at(&recv->op, buffer->offset);
    const uct_import_key_t key = {.process = offer->process,
                                  .extent = offer->extent,
                                  .type = (ucs_memory_type_t)offer->memory_type,
                                  .is_registered = offer->is_registered != 0,
                                  .local = &span->memory};
    uint64_t from = offer->address + (buffer->offset - offer->offset);

    if (key.extent.length > 0 &&
        !ucs_range_contains(key.extent.base, key.extent.length, offer->address, offer->length))
        return UCS_ERR_UNSUPPORTED;

    ucs_status_t status = ucp_gpu_reach(recv->op.conn, &key, offer->address, &ipc->import);
    ipc->wants_reason = status == UCS_ERR_NO_ELEM;
    if (status != UCS_OK)
        return status;

    size_t end = ucs_size_min(span->offset + span->length, buffer->length);
    const uct_md_copy_t copy = {
        span->address + (buffer->offset - span->offset),
        ipc->import != NULL ? uct_import_address(ipc->import, from) : (const void *)from,
        ucs_size_min(end - buffer->offset, offer->length - (buffer->offset - offer->offset))};
    ucp_staging_t *staging = ucp_gpu_staging(&recv->op.request);
    ucp_staging_copy_inside(staging, &span->memory, &copy, 1, ipc->import);
    if (ipc->import != NULL)
        uct_import_release(ipc->import);
    ipc->import = NULL;
    buffer->offset += copy.length;
    return staging->status;
}

static bool was_abandoned(const ucp_recv_t *recv)
{
    const ucp_conn_t *conn = recv->op.conn;

    return conn->lane->ops->revocation->count(conn->link, true) !=
           ucp_device_of(&recv->op)->ipc.offer.revocations;
}

/* Only now may the sender hear anything that lets it reuse its buffer. */
static void end_pulling(ucp_request_t *request)
{
    ucp_recv_t *recv = (ucp_recv_t *)request;
    ucp_buffer_t *buffer = &recv->op.request.buffer;
    bool has_failed =
        recv->op.request.result != UCS_OK && recv->op.request.result != UCS_ERR_MESSAGE_TRUNCATED;

    /* If the sender took some buffer back meanwhile, what was copied may be anything. */
    if (was_abandoned(recv))
        buffer->offset = 0;
    recv->expected = ucp_buffer_left(buffer);
    if (recv->expected == 0 || has_failed) {
        ucp_recv_finish(recv);
        return;
    }
    send_ask(recv, buffer->device->ipc.wants_reason ? ASK_STAGE_AND_WARN : ASK_STAGE);
    buffer->device->ipc.wants_reason = false;
    ucp_recv_fall_back(recv);
}

void ucp_ipc_stop_pulling(ucp_recv_t *recv)
{
    ucp_op_dequeue(&recv->op);
    if (!ucp_device_ops->wait(&recv->op.request, end_pulling))
        end_pulling(&recv->op.request);
}

static bool pull_step(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;
    ucp_buffer_t *buffer = &recv->op.request.buffer;
    const ucp_offer_t *offer = &buffer->device->ipc.offer;
    ucs_status_t status = buffer->device->ipc.is_asking ? UCS_INPROGRESS : UCS_OK;

    while (status == UCS_OK && ucp_buffer_left(buffer) > 0) {
        if (offer->length == 0 || was_abandoned(recv))
            status = UCS_ERR_UNSUPPORTED;
        else if (buffer->offset - offer->offset >= offer->length)
            status = ask_for_offer(recv);
        else
            status = pull_piece(recv);
    }
    if (status == UCS_INPROGRESS)
        return false;
    ucp_ipc_stop_pulling(recv);
    return true;
}

static bool accept_offer(ucp_recv_t *recv, const void *key, size_t length)
{
    ucp_device_buffer_t *device = ucp_device_of(&recv->op);
    ucp_conn_t *conn = recv->op.conn;

    if (device == NULL || !(conn->lane->ops->caps & UCT_CAP_LOCAL) ||
        !ucp_wire_read(&device->ipc.offer, sizeof(ucp_offer_t), key, length))
        return false;
    if (!ucs_list_is_empty(&conn->pulls) || !pull_step(&recv->op))
        ucp_op_queue(&recv->op, &conn->pulls, pull_step);
    return true;
}

const ucp_rndv_way_t ucp_gpu_ipc_way = {.id = UCP_WAY_GPU_IPC,
                                        .is_for_devices = true,
                                        .offer = make_offer,
                                        .accept = accept_offer,
                                        .suits_rma = suits_rma,
                                        .answer_get = answer_get};

/* Only a get asks for data without having had an RTS. */
static bool is_unanswered_get(const ucp_recv_t *recv)
{
    return recv->state == UCP_RECV_AWAITING_DATA && !recv->is_rendezvous &&
           recv->op.request.buffer.offset == 0;
}

ucs_status_t ucp_ipc_offer_handler(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_recv_t *recv = ucp_recv_find(conn, id);
    wire_offer_t message;

    if (!ucp_wire_read(&message, sizeof(message), body, length) || message.send_id == 0)
        return UCS_ERR_INVALID_PARAM;
    if (recv == NULL) {
        /* It was aborted, and the other end must not wait for it. */
        ucp_conn_send_status(conn, UCP_WIRE_ATS, message.send_id, UCS_OK);
        return UCS_OK;
    }
    if (is_unanswered_get(recv)) {
        recv->state = UCP_RECV_PULLING;
        recv->is_rendezvous = true;
        recv->send_id = message.send_id;
        if (!accept_offer(recv, &message.offer, sizeof(message.offer)))
            ucp_recv_fall_back(recv);
        return UCS_OK;
    }

    ucp_device_buffer_t *device = ucp_device_of(&recv->op);
    if (device == NULL || !device->ipc.is_asking ||
        (message.offer.length > 0 && message.offer.offset != recv->op.request.buffer.offset))
        return UCS_ERR_INVALID_PARAM;

    /* The count of the first offer covers all that has been copied. */
    message.offer.revocations = device->ipc.offer.revocations;
    device->ipc.offer = message.offer;
    device->ipc.is_asking = false;
    return UCS_OK;
}

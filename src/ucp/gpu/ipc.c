/*
 * A rendezvous from device to device, between workers of one machine.
 *
 *   sender                                   receiver
 *   BEGIN(offer), or OFFER for a get ->      has the extent mapped? If not:
 *                                         <- ASK(handle)
 *   OFFER(handle), and its descriptor ->     maps it, for this and later messages
 *                                            copies. If the buffer goes on in another extent:
 *                                         <- ASK(offer), and so on
 *                                         <- ATS, when its copies have ended
 *
 * Either side may refuse at any point. The receiver then says ASK(stage) with how far it came, and
 * gets the rest through a relay, or says RTR. A connection has one question open at a time, which
 * bounds its descriptors.
 */
#include <ucp/gpu/gpu.h>

#include <ucp/proto/transfer.h>
#include <ucs/sys/fd.h>

typedef enum {
    ASK_OFFER,
    ASK_HANDLE,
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
    uint8_t has_handle;
    uint8_t has_descriptor;
    uint8_t unused[6];
    ucp_offer_t offer;
    uct_md_handle_t handle;
} wire_offer_t;

_Static_assert(sizeof(wire_ask_t) == 24 && sizeof(ucp_offer_t) == 80 && sizeof(wire_offer_t) == 192,
               "the layouts are the wire format");
_Static_assert(sizeof(ucp_offer_t) <= UCT_MAX_KEY && sizeof(wire_offer_t) <= UCT_MIN_BODY,
               "an offer always fits");

static const ucp_span_t *span_at(const ucp_request_t *request, size_t offset)
{
    return ucp_span_at(request->buffer.device->spans, request->buffer.device->span_count, offset);
}

static bool has_ipc(const ucp_conn_t *conn, const uct_domain_t *domain)
{
    return conn->lane->ops->descriptors != NULL &&
           uct_domain_has_ipc(domain, conn->worker->context->settings.transports);
}

static void warn_of_staging(ucp_conn_t *conn, const uct_domain_t *domain, bool is_export)
{
    static atomic_bool has_warned[2][UCT_MAX_DOMAINS];

    ucs_count(&conn->worker->counters, UCS_COUNTER_GPU_IPC_REFUSALS, 1);
    ucs_log(atomic_exchange(&has_warned[is_export][domain - uct_domain_at(0)], true)
                ? UCS_LOG_LEVEL_DEBUG
                : UCS_LOG_LEVEL_WARN,
            "%s_ipc cannot %s, so it is staged through the host, which is slower: %s. To stage "
            "without trying, set UCX_TLS=^%s_ipc",
            domain->name, is_export ? "export a buffer" : "import a peer's buffer",
            uct_md_failure(), domain->name);
}

/* The sender's side. */

/* Returns why the offer names no extent, unless IPC is simply off. */
static ucs_status_t describe(const ucp_request_t *request, size_t offset, ucp_offer_t *offer)
{
    const ucp_conn_t *conn = request->conn;
    const ucp_span_t *span = span_at(request, offset);
    const uct_domain_t *domain = span->memory.domain;
    char *address = span->address + (offset - span->offset);

    *offer = (ucp_offer_t){.process = uct_process_id(),
                           .abandoned = conn->lane->ops->revocation->count(conn->link, false),
                           .offset = offset};
    if (domain == NULL)
        return UCS_OK;
    offer->length = span->offset + span->length - offset;
    offer->address = (uintptr_t)address;
    offer->memory_type = span->memory.md.type;
    if (!has_ipc(conn, domain))
        return UCS_OK;

    uct_md_extent_t extent = {0};
    ucs_status_t status = domain->ops.find_extent(&span->memory.md, address, &extent);
    if (status == UCS_OK && !ucs_range_contains(extent.base, extent.length, offer->address, 1))
        status = uct_md_fail(UCS_ERR_INVALID_ADDR, "the driver gave a range without the buffer");
    if (status == UCS_OK) {
        offer->extent = extent;
        offer->length = ucs_size_min(offer->length, extent.base + extent.length - offer->address);
    }
    return status;
}

size_t ucp_device_offer(ucp_request_t *request, void *to)
{
    ucp_offer_t offer;

    if (!(request->conn->lane->ops->caps & UCT_CAP_LOCAL) ||
        !ucp_conn_has_feature(request->conn, UCS_WIRE_DEVICE_OFFER))
        return 0;
    describe(request, 0, &offer);
    if (offer.length == 0)
        return 0;
    /* So that the link counts it if the buffer is taken back. */
    request->flags |= UCP_REQUEST_EXPOSED;
    request->exposure = NULL;
    memcpy(to, &offer, sizeof(offer));
    return sizeof(offer);
}

bool ucp_device_offer_get(ucp_request_t *request, uint64_t get_id)
{
    wire_offer_t message = {0};

    if (!ucp_device_may_offer(request->conn, request->buffer.length) ||
        !ucp_conn_name_request(request) || ucp_device_offer(request, &message.offer) == 0)
        return false;
    request->flags |= UCP_REQUEST_RENDEZVOUS | UCP_REQUEST_SYNC;
    message.send_id = request->id;
    ucp_conn_send_control(request->conn, UCP_WIRE_DEVICE_OFFER, get_id, &message, sizeof(message));
    return true;
}

static void add_handle(const ucp_request_t *request, uint64_t receive_id, wire_offer_t *message)
{
    ucp_conn_t *conn = request->conn;
    const uct_memory_t *memory = &span_at(request, message->offer.offset)->memory;
    int descriptor = -1;

    if (memory->domain->ops.export_extent(&memory->md, &message->offer.extent, &message->handle,
                                          &descriptor) != UCS_OK) {
        warn_of_staging(conn, memory->domain, true);
        return;
    }
    message->has_handle = true;
    message->has_descriptor = descriptor >= 0;
    if (descriptor >= 0)
        conn->lane->ops->descriptors->send(conn->link, receive_id, ucs_fd_keep(descriptor));
}

bool ucp_device_is_on_offer(const ucp_request_t *request, uint64_t offset, uint64_t length)
{
    return ucp_is_on_device(request) && (request->flags & UCP_REQUEST_EXPOSED) &&
           (request->conn->lane->ops->caps & UCT_CAP_LOCAL) && request->remote_id == 0 &&
           ucs_range_contains(0, request->buffer.length, offset, length);
}

ucs_status_t ucp_device_ask_handler(void *arg, uint64_t send_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_request_t *request = ucp_conn_find_request(conn, send_id);
    wire_offer_t answer = {.send_id = send_id};
    wire_ask_t ask;

    if (!ucp_wire_read(&ask, sizeof(ask), body, length) || ask.question > ASK_STAGE_AND_WARN)
        return UCS_ERR_INVALID_PARAM;
    if (request != NULL && !ucp_device_is_on_offer(request, ask.offset, 1))
        return UCS_ERR_INVALID_PARAM;

    /* A send that was aborted offers nothing, and the RTR that follows learns why. */
    ucs_status_t status = request == NULL || ask.question == ASK_STAGE
                              ? UCS_OK
                              : describe(request, ask.offset, &answer.offer);
    if (request != NULL && ask.question >= ASK_STAGE) {
        if (status != UCS_OK)
            warn_of_staging(conn, span_at(request, ask.offset)->memory.domain, true);
        /* It may have been fetched for an eager send, before the peer ran out of room. */
        if (request->buffer.device->is_moving)
            ucp_staging_finish_now(&request->buffer.device->staging);
        request->buffer.device->is_moving = false;
        request->buffer.offset = ask.offset;
    }
    if (ask.question == ASK_HANDLE && answer.offer.extent.length > 0)
        add_handle(request, ask.receive_id, &answer);
    if (ask.question < ASK_STAGE)
        ucp_conn_send_control(conn, UCP_WIRE_DEVICE_OFFER, ask.receive_id, &answer, sizeof(answer));
    return UCS_OK;
}

/* The receiver's side. */

static void send_ask(const ucp_request_t *request, question_t question)
{
    const wire_ask_t ask = {request->id, request->buffer.offset, question};

    ucp_conn_send_control(request->conn, UCP_WIRE_DEVICE_ASK, request->remote_id, &ask,
                          sizeof(ask));
}

static ucs_status_t ask(ucp_request_t *request, question_t question)
{
    if (!ucp_conn_name_request(request))
        return UCS_ERR_NO_MEMORY;
    request->buffer.device->answer = UCS_INPROGRESS;
    request->buffer.device->has_handle = question == ASK_HANDLE;
    send_ask(request, question);
    return UCS_INPROGRESS;
}

static bool hold_peer(ucp_conn_t *conn, uint64_t process)
{
    if (conn->imports_from == 0 && process != 0 && uct_import_peer_hold(process) == UCS_OK)
        conn->imports_from = process;
    return conn->imports_from == process && process != 0;
}

/* UCS_INPROGRESS while the handle or its descriptor is on its way. */
static ucs_status_t get_import(ucp_request_t *request, const uct_memory_t *local,
                               uct_import_t **import)
{
    ucp_conn_t *conn = request->conn;
    ucp_device_buffer_t *device = request->buffer.device;
    const uct_import_key_t key = {device->offer.process, device->offer.extent, local};

    if (!hold_peer(conn, key.process))
        return UCS_ERR_NO_MEMORY;
    if (device->answer != UCS_OK) {
        uct_import_refuse(&key);
        return device->answer;
    }
    if (!device->has_handle) {
        ucs_status_t status = uct_import_find(&key, import);
        return status == UCS_ERR_NO_ELEM ? ask(request, ASK_HANDLE) : status;
    }

    int descriptor = device->awaits_descriptor && conn->lane->ops->descriptors != NULL
                         ? conn->lane->ops->descriptors->take(conn->link, request->id)
                         : -1;
    if (device->awaits_descriptor && descriptor < 0) {
        ucp_worker_defer_work(conn->worker);
        return UCS_INPROGRESS;
    }
    device->has_handle = false;

    ucs_status_t status = uct_import_open(&key, &device->handle, descriptor, import);
    ucs_fd_close(&descriptor);
    if (status != UCS_OK)
        warn_of_staging(conn, local->domain, false);
    return status;
}

static bool can_reach(const ucp_offer_t *offer, const uct_memory_t *local)
{
    const void *address = (const void *)(uintptr_t)offer->address;
    uct_memory_t theirs;

    return uct_memory_detect(address, (ucs_memory_type_t)offer->memory_type, &theirs) == UCS_OK &&
           theirs.domain == local->domain &&
           local->domain->ops.can_reach(&local->md, &theirs.md, address);
}

/* Starts one copy from what is on offer. Any error means that the rest has to be staged. */
static ucs_status_t pull_piece(ucp_request_t *request)
{
    ucp_buffer_t *buffer = &request->buffer;
    const ucp_offer_t *offer = &buffer->device->offer;
    const ucp_span_t *span = span_at(request, buffer->offset);
    const uct_domain_t *domain = span->memory.domain;
    uintptr_t from = offer->address + (buffer->offset - offer->offset);
    uct_import_t *import = NULL;

    if (domain == NULL || offer->memory_type >= UCS_MEMORY_TYPE_LAST ||
        !(domain->ops.memory_types & UCS_BIT(offer->memory_type)))
        return UCS_ERR_UNSUPPORTED;
    if (offer->process == uct_process_id()) {
        if (!can_reach(offer, &span->memory))
            return UCS_ERR_UNSUPPORTED;
    } else {
        if (!has_ipc(request->conn, domain))
            return UCS_ERR_UNSUPPORTED;
        buffer->device->wants_reason = offer->extent.length == 0;
        if (!ucs_range_contains(offer->extent.base, offer->extent.length, offer->address,
                                offer->length))
            return UCS_ERR_UNSUPPORTED;

        ucs_status_t status = get_import(request, &span->memory, &import);
        if (status != UCS_OK)
            return status;
        from = (uintptr_t)uct_import_address(import) + (from - offer->extent.base);
    }

    size_t end = ucs_size_min(span->offset + span->length, buffer->length);
    size_t length =
        ucs_size_min(end - buffer->offset, offer->length - (buffer->offset - offer->offset));
    ucp_staging_t *staging = ucp_gpu_staging(request);
    ucp_staging_pull(staging, buffer->offset, (const void *)from, length, import);
    if (import != NULL)
        uct_import_release(import);
    buffer->offset += length;
    return staging->status;
}

static bool was_abandoned(const ucp_request_t *request)
{
    const ucp_conn_t *conn = request->conn;

    return conn->lane->ops->revocation->count(conn->link, true) !=
           request->buffer.device->offer.abandoned;
}

/* Only now may the sender hear anything that lets it reuse its buffer. */
static void end_pulling(ucp_request_t *request)
{
    ucp_buffer_t *buffer = &request->buffer;
    bool has_failed = request->result != UCS_OK && request->result != UCS_ERR_MESSAGE_TRUNCATED;

    /* If the sender took some buffer back meanwhile, what was copied may be anything. */
    if (was_abandoned(request))
        buffer->offset = 0;
    request->expected = ucp_buffer_left(buffer);
    if (request->expected == 0 || has_failed) {
        ucp_receive_finish(request);
        return;
    }
    send_ask(request, buffer->device->wants_reason ? ASK_STAGE_AND_WARN : ASK_STAGE);
    buffer->device->wants_reason = false;
    if (!ucp_relay_start(request))
        ucp_receive_by_message(request);
}

void ucp_device_stop_pulling(ucp_request_t *request)
{
    ucs_list_detach(&request->link);
    if (!ucp_device_wait(request, end_pulling))
        end_pulling(request);
}

static bool pull_step(ucp_request_t *request)
{
    ucp_buffer_t *buffer = &request->buffer;
    const ucp_offer_t *offer = &buffer->device->offer;
    ucs_status_t status = buffer->device->answer == UCS_INPROGRESS ? UCS_INPROGRESS : UCS_OK;

    while (status == UCS_OK && ucp_buffer_left(buffer) > 0) {
        if (offer->length == 0 || was_abandoned(request))
            status = UCS_ERR_UNSUPPORTED;
        else if (buffer->offset - offer->offset >= offer->length)
            status = ask(request, ASK_OFFER);
        else
            status = pull_piece(request);
    }
    if (status == UCS_INPROGRESS)
        return false;
    ucp_device_stop_pulling(request);
    return true;
}

void ucp_device_accept(ucp_request_t *request, const void *key, size_t length)
{
    ucp_conn_t *conn = request->conn;

    if (!ucp_is_on_device(request) || !(conn->lane->ops->caps & UCT_CAP_LOCAL) ||
        !ucp_wire_read(&request->buffer.device->offer, sizeof(ucp_offer_t), key, length))
        ucp_receive_by_message(request);
    else if (!ucs_list_is_empty(&conn->pulls) || !pull_step(request))
        ucp_conn_queue(&conn->pulls, request, pull_step);
}

static bool is_unanswered_get(const ucp_request_t *request)
{
    return (request->flags &
            (UCP_REQUEST_RMA | UCP_REQUEST_EXPECTS_DATA | UCP_REQUEST_RENDEZVOUS)) ==
               (UCP_REQUEST_RMA | UCP_REQUEST_EXPECTS_DATA) &&
           request->type == UCP_WIRE_GET && request->buffer.offset == 0;
}

ucs_status_t ucp_device_offer_handler(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_request_t *request = ucp_conn_find_request(conn, id);
    wire_offer_t message;

    if (!ucp_wire_read(&message, sizeof(message), body, length) || message.send_id == 0)
        return UCS_ERR_INVALID_PARAM;
    if (request == NULL) {
        /* It was aborted, and the other end must not wait for it. */
        ucp_conn_send_status(conn, UCP_WIRE_ATS, message.send_id, UCS_OK);
        return UCS_OK;
    }
    if (is_unanswered_get(request)) {
        request->flags ^= UCP_REQUEST_EXPECTS_DATA | UCP_REQUEST_RENDEZVOUS;
        request->remote_id = message.send_id;
        ucp_device_accept(request, &message.offer, sizeof(message.offer));
        return UCS_OK;
    }

    ucp_device_buffer_t *device = ucp_is_on_device(request) ? request->buffer.device : NULL;
    if (device == NULL || device->answer != UCS_INPROGRESS ||
        (message.offer.length > 0 && message.offer.offset != request->buffer.offset))
        return UCS_ERR_INVALID_PARAM;

    /* The count of the first offer covers all that has been copied. */
    message.offer.abandoned = device->offer.abandoned;
    device->answer = device->has_handle && !message.has_handle ? UCS_ERR_UNSUPPORTED : UCS_OK;
    device->offer = message.offer;
    device->handle = message.handle;
    device->awaits_descriptor = message.has_descriptor;
    return UCS_OK;
}

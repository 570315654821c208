/*
 * Staging between the devices of two local processes, where IPC is refused, with no copy by the
 * CPU. The receiver makes a relay: host memory that both ends map and pin, cut into slots.
 *
 *   sender                            receiver
 *                                  <- FILL(slot, range), for each slot that is free
 *   copies from its device to it
 *   FILLED(slot, status) ->           copies from it to its device, and then it is free again
 *                                  <- ATS, when its copies have ended
 *
 * Each FILL is answered once, whatever became of the two requests, and a slot is not used again
 * before that. A receive that has asked for its last range lets the next one ask, so the devices do
 * not pause between messages. After a refusal the rest goes as fragments on the message lane.
 */
#include <ucp/gpu/gpu.h>

#include <ucp/proto/transfer.h>

#include <inttypes.h>
#include <stdlib.h>

/*
 * A slot's round is two copies and the delays of starting and noticing them, which came to 163 us
 * between two processes on an H100. At PCIe 5's 55 GB/s, that takes 13 MB in flight.
 */
#define SLOTS 8
#define MIN_FRAGMENTS_PER_SLOT 2
#define MAX_FRAGMENTS_PER_SLOT 4

/* Slots are small unless UCX_GPU_RELAY_SIZE has room for this many relays of large ones. */
#define WANTED_RELAYS 8

/* A message is cut into about this many pieces, so that its two copies overlap. */
#define PIECES 8

typedef struct {
    uint64_t offset; /* in the message */
    uint64_t length;
    uint32_t slot;
    uint32_t key_length;
    uint8_t key[UCT_MAX_KEY];
} wire_fill_t;

_Static_assert(sizeof(wire_fill_t) == 152, "the layout is the wire format");

typedef struct {
    uct_stage_t stage;
    uint64_t request; /* of this end, from FILL until FILLED; else 0 */
} slot_t;

struct ucp_relay {
    ucs_list_t in_worker;
    ucp_conn_t *conn; /* NULL once it is only waiting for its copies */
    uct_pin_t pin;    /* its queue is NULL if pinning failed, which is not tried again */
    uct_key_t key;
    uct_region_t region;    /* the receiver's */
    uct_mapping_t *mapping; /* the sender's */
    slot_t slots[SLOTS];
};

static const uct_memory_t *memory_of(const ucp_request_t *request)
{
    return &request->buffer.device->spans[0].memory;
}

/* If the target of a put or get has unmapped its memory, going on by message reports that. */
static bool suits_relay(const ucp_request_t *request)
{
    uct_region_t region;

    return ucp_is_on_device(request) && request->buffer.device->span_count == 1 &&
           (request->region == 0 || uct_region_find(request->region, &region));
}

static ucp_relay_t *create(ucp_conn_t *conn)
{
    ucp_relay_t *relay = calloc(1, sizeof(*relay));

    if (relay != NULL) {
        relay->conn = conn;
        ucs_list_append(&conn->worker->relays, &relay->in_worker);
    }
    return relay;
}

static void pin(ucp_relay_t *relay, const ucp_request_t *request, void *base, size_t length)
{
    if (ucp_copy_engine_pin(&request->worker->engine, memory_of(request), base, length,
                            &relay->pin) != UCS_OK) {
        ucs_log(UCS_LOG_LEVEL_DIAG, "staging to and from worker %016" PRIx64 " is slower: %s",
                relay->conn->peer->id, uct_md_failure());
        return;
    }
    for (size_t i = 0; i < SLOTS; i++)
        relay->slots[i].stage = uct_pin_stage(&relay->pin, i * (length / SLOTS), length / SLOTS);
}

static void release_memory(ucp_relay_t *relay)
{
    uct_pin_release(&relay->pin);
    if (relay->mapping != NULL)
        relay->mapping->release(relay->mapping);
    relay->mapping = NULL;
    /* The sender may still be filling a slot. */
    relay->region.disposal = UCT_DISPOSE_RETIRE;
    if (relay->region.id != 0)
        uct_region_destroy(&relay->region);
    relay->region.id = 0;
}

static void let_go(ucp_relay_t **relay)
{
    if (*relay == NULL)
        return;
    ucp_worker_defer_work((*relay)->conn->worker);
    (*relay)->conn = NULL;
    *relay = NULL;
}

void ucp_relays_close(ucp_conn_t *conn)
{
    let_go(&conn->relay_in);
    let_go(&conn->relay_out);
}

static bool is_unanswered(const ucp_relay_t *relay)
{
    for (size_t i = 0; i < SLOTS; i++) {
        if (relay->slots[i].request != 0)
            return true;
    }
    return false;
}

/* A relay stays with the device that first used it, unless that was reset. */
static bool is_outdated(const ucp_relay_t *relay, const ucp_request_t *request)
{
    const uct_queue_t *queue = relay->pin.queue;

    return queue != NULL && !uct_pin_serves(&relay->pin, memory_of(request)) &&
           !is_unanswered(relay) && !queue->domain->ops.context_is_alive(queue->context);
}

/* The sender's side. */

static void answer(ucp_conn_t *conn, uint64_t slot, ucs_status_t status)
{
    ucp_conn_send_status(conn, UCP_WIRE_RELAY_FILLED, slot, status);
}

static ucp_relay_t *relay_out(const ucp_request_t *request, const uct_key_t *key)
{
    ucp_conn_t *conn = request->conn;
    ucp_relay_t *relay = conn->relay_out;

    if (relay != NULL && !is_unanswered(relay) &&
        (memcmp(&relay->key, key, sizeof(*key)) != 0 || is_outdated(relay, request)))
        let_go(&conn->relay_out);
    if (conn->relay_out != NULL || (relay = conn->relay_out = create(conn)) == NULL)
        return conn->relay_out;

    relay->key = *key;
    if (conn->lane->ops->mappings != NULL &&
        conn->lane->ops->mappings->attach(conn->link, key, &relay->mapping) == UCS_OK &&
        relay->mapping->base != NULL)
        pin(relay, request, relay->mapping->base, relay->mapping->region.length);
    if (relay->pin.queue == NULL)
        release_memory(relay);
    return relay;
}

ucs_status_t ucp_relay_fill_handler(void *arg, uint64_t send_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_request_t *request = ucp_conn_find_request(conn, send_id);
    wire_fill_t fill;

    if (!ucp_wire_read(&fill, sizeof(fill), body, length) || fill.slot >= SLOTS ||
        fill.key_length > UCT_MAX_KEY || fill.length == 0 ||
        (request != NULL && !ucp_device_is_on_offer(request, fill.offset, fill.length)))
        return UCS_ERR_INVALID_PARAM;

    uct_key_t key = {.length = fill.key_length};
    memcpy(key.bytes, fill.key, key.length);

    ucp_relay_t *relay = request != NULL && suits_relay(request) ? relay_out(request, &key) : NULL;
    if (relay == NULL || memcmp(&relay->key, &key, sizeof(key)) != 0 ||
        !uct_pin_serves(&relay->pin, memory_of(request))) {
        answer(conn, fill.slot, UCS_ERR_UNSUPPORTED);
        return UCS_OK;
    }

    slot_t *slot = &relay->slots[fill.slot];
    if (slot->request != 0 || fill.length > slot->stage.capacity)
        return UCS_ERR_INVALID_PARAM;
    slot->request = send_id;
    conn->activity++;
    slot->stage.offset = fill.offset;
    slot->stage.length = fill.length;
    ucp_staging_copy(ucp_gpu_staging(request), &slot->stage, UCT_MD_TO_HOST);
    return UCS_OK;
}

static unsigned answer_filled(ucp_relay_t *relay)
{
    unsigned count = 0;

    for (size_t i = 0; i < SLOTS; i++) {
        slot_t *slot = &relay->slots[i];
        if (slot->request == 0 || slot->stage.copies > 0)
            continue;

        /* A send that was aborted refuses, and the RTR that follows learns why. */
        ucp_request_t *request = ucp_conn_find_request(relay->conn, slot->request);
        bool has_failed = request != NULL && request->buffer.device->staging.status != UCS_OK;
        answer(relay->conn, i,
               has_failed        ? UCS_ERR_IO_ERROR
               : request != NULL ? UCS_OK
                                 : UCS_ERR_UNSUPPORTED);
        slot->request = 0;
        count++;
    }
    return count;
}

/* The receiver's side. */

static size_t relay_length(const ucs_settings_t *settings)
{
    size_t row = settings->gpu_fragment_size * SLOTS;

    return row * ucs_size_clamp(settings->gpu_relay_size / WANTED_RELAYS / row,
                                MIN_FRAGMENTS_PER_SLOT, MAX_FRAGMENTS_PER_SLOT);
}

static ucp_relay_t *relay_in(const ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    const ucs_settings_t *settings = &conn->worker->context->settings;
    size_t length = relay_length(settings);
    ucp_relay_t *relay;
    void *unused;

    if (conn->relay_in != NULL && is_outdated(conn->relay_in, request))
        let_go(&conn->relay_in);
    if (conn->relay_in != NULL || length > settings->gpu_relay_size ||
        (relay = conn->relay_in = create(conn)) == NULL)
        return conn->relay_in;

    relay->region = (uct_region_t){.length = length, .access = UCT_ACCESS_WRITE};
    if (uct_region_create(&relay->region, UCT_PLACE_NEAR) == UCS_OK &&
        conn->lane->ops->regions->register_region(conn->lane->iface->transport, &relay->region,
                                                  &relay->key, &unused) == UCS_OK)
        pin(relay, request, (void *)relay->region.address, length);
    if (relay->pin.queue == NULL)
        release_memory(relay);
    return relay;
}

static void ask(ucp_request_t *request, ucp_relay_t *relay, size_t index)
{
    ucp_buffer_t *buffer = &request->buffer;
    slot_t *slot = &relay->slots[index];
    size_t piece = ucs_size_clamp(ucs_round_up(buffer->length / PIECES, 4 * UCS_KIB),
                                  slot->stage.capacity / 16, slot->stage.capacity);
    wire_fill_t fill = {.offset = buffer->offset,
                        .length = ucs_size_min(piece, ucp_buffer_left(buffer)),
                        .slot = (uint32_t)index,
                        .key_length = (uint32_t)relay->key.length};

    memcpy(fill.key, relay->key.bytes, relay->key.length);
    slot->request = request->id;
    slot->stage.offset = fill.offset;
    slot->stage.length = fill.length;
    buffer->offset += fill.length;
    buffer->device->unanswered_fills++;
    request->conn->activity++;
    ucp_conn_send_control(request->conn, UCP_WIRE_RELAY_FILL, request->remote_id, &fill,
                          sizeof(fill));
}

/* For a receive that has left the pulls. */
static void stop_if_answered(ucp_request_t *request)
{
    ucp_buffer_t *buffer = &request->buffer;

    if (buffer->device->unanswered_fills > 0)
        return;
    buffer->offset = ucs_size_min(buffer->offset, buffer->device->refused_from);
    ucp_device_stop_pulling(request);
}

/* At the head of the pulls, so receives take the slots in their order. */
static bool relay_step(ucp_request_t *request)
{
    ucp_buffer_t *buffer = &request->buffer;
    ucp_device_buffer_t *device = buffer->device;
    ucp_relay_t *relay = relay_in(request);

    if (relay == NULL || !uct_pin_serves(&relay->pin, memory_of(request)))
        device->refused_from = ucs_size_min(device->refused_from, buffer->offset);
    for (size_t i = 0; i < SLOTS && device->refused_from == SIZE_MAX; i++) {
        const slot_t *slot = &relay->slots[i];
        if (slot->request == 0 && slot->stage.copies == 0 && ucp_buffer_left(buffer) > 0)
            ask(request, relay, i);
    }
    if (device->refused_from == SIZE_MAX && ucp_buffer_left(buffer) > 0)
        return false;
    ucs_list_detach(&request->link);
    stop_if_answered(request);
    return true;
}

bool ucp_relay_start(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    ucp_device_buffer_t *device = request->buffer.device;

    if (device->has_tried_relay || !ucp_conn_has_feature(conn, UCS_WIRE_RELAY) ||
        conn->lane->ops->mappings == NULL || !suits_relay(request) || device->offer.length == 0 ||
        device->offer.process == uct_process_id() || memory_of(request)->domain->ops.pin == NULL ||
        request->expected < conn->worker->context->settings.gpu_fragment_size ||
        !ucp_conn_name_request(request))
        return false;
    device->has_tried_relay = true;
    device->refused_from = SIZE_MAX;
    ucp_conn_queue(&conn->pulls, request, relay_step);
    return true;
}

ucs_status_t ucp_relay_filled_handler(void *arg, uint64_t index, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    slot_t *slot = conn->relay_in != NULL && index < SLOTS ? &conn->relay_in->slots[index] : NULL;
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length) || slot == NULL || slot->request == 0)
        return UCS_ERR_INVALID_PARAM;

    ucp_request_t *request = ucp_conn_find_request(conn, slot->request);
    slot->request = 0;
    if (request == NULL)
        return UCS_OK;

    ucp_device_buffer_t *device = request->buffer.device;
    if (status == UCS_OK && !suits_relay(request))
        status = UCS_ERR_UNSUPPORTED;
    if (status == UCS_OK) {
        ucp_staging_copy(ucp_gpu_staging(request), &slot->stage, UCT_MD_TO_DEVICE);
        ucs_count(&conn->worker->counters, UCS_COUNTER_GPU_RELAY_BYTES, slot->stage.length);
        status = device->staging.status;
    }
    if (status != UCS_OK)
        device->refused_from = ucs_size_min(device->refused_from, slot->stage.offset);
    if (status != UCS_OK && status != UCS_ERR_UNSUPPORTED)
        ucp_request_note(request, UCS_ERR_IO_ERROR);
    device->unanswered_fills--;
    if (ucs_list_is_empty(&request->link))
        stop_if_answered(request);
    return UCS_OK;
}

/* Both sides. */

static bool is_copying(const ucp_relay_t *relay)
{
    for (size_t i = 0; i < SLOTS; i++) {
        if (relay->slots[i].stage.copies > 0)
            return true;
    }
    return false;
}

unsigned ucp_relays_progress(ucp_worker_t *worker)
{
    unsigned count = 0;

    ucs_list_for_each_safe (relay, &worker->relays, ucp_relay_t, in_worker) {
        if (relay->conn != NULL && relay == relay->conn->relay_out) {
            count += answer_filled(relay);
        } else if (relay->conn == NULL && !is_copying(relay)) {
            release_memory(relay);
            ucs_list_remove(&relay->in_worker);
            free(relay);
        }
    }
    return count;
}

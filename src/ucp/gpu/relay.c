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
#include <ucp/gpu/state.h>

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
    uint64_t op_id; /* of this end, from FILL until FILLED; else 0 */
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

static const uct_memory_t *memory_of(const ucp_op_t *op)
{
    return &ucp_device_of(op)->spans[0].memory;
}

/* If the target of a put or get has unmapped its memory, going on by message reports that. */
static bool suits_relay(const ucp_op_t *op)
{
    uint64_t id = ucp_gpu_region_of(&op->request);
    uct_region_t region;

    return ucp_device_of(op) != NULL && ucp_device_of(op)->span_count == 1 &&
           (id == 0 || uct_region_find(id, &region));
}

static ucp_relay_t *create(ucp_conn_t *conn)
{
    ucp_relay_t *relay = calloc(1, sizeof(*relay));

    if (relay != NULL) {
        relay->conn = conn;
        ucs_list_append(&ucp_gpu_worker(conn->worker)->relays, &relay->in_worker);
    }
    return relay;
}

static void pin(ucp_relay_t *relay, const ucp_op_t *op, void *base, size_t length)
{
    if (ucp_copy_engine_pin(ucp_gpu_engine(op->request.worker), memory_of(op), base, length,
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
    let_go(&ucp_gpu_conn(conn)->relay_in);
    let_go(&ucp_gpu_conn(conn)->relay_out);
}

static bool is_unanswered(const ucp_relay_t *relay)
{
    for (size_t i = 0; i < SLOTS; i++) {
        if (relay->slots[i].op_id != 0)
            return true;
    }
    return false;
}

/* A relay stays with the device that first used it, unless that was reset. */
static bool is_outdated(const ucp_relay_t *relay, const ucp_op_t *op)
{
    const uct_queue_t *queue = relay->pin.queue;

    return queue != NULL && !uct_pin_serves(&relay->pin, memory_of(op)) && !is_unanswered(relay) &&
           !queue->domain->ops.context_is_alive(queue->context);
}

/* The sender's side. */

static void answer(ucp_conn_t *conn, uint64_t slot, ucs_status_t status)
{
    ucp_conn_send_status(conn, UCP_WIRE_RELAY_FILLED, slot, status);
}

static ucp_relay_t *relay_out(const ucp_send_t *send, const uct_key_t *key)
{
    ucp_conn_t *conn = send->op.conn;
    ucp_relay_t *relay = ucp_gpu_conn(conn)->relay_out;

    if (relay != NULL && !is_unanswered(relay) &&
        (memcmp(&relay->key, key, sizeof(*key)) != 0 || is_outdated(relay, &send->op)))
        let_go(&ucp_gpu_conn(conn)->relay_out);
    if (ucp_gpu_conn(conn)->relay_out != NULL ||
        (relay = ucp_gpu_conn(conn)->relay_out = create(conn)) == NULL)
        return ucp_gpu_conn(conn)->relay_out;

    relay->key = *key;
    if (conn->lane->ops->mappings != NULL &&
        conn->lane->ops->mappings->attach(conn->link, key, &relay->mapping) == UCS_OK &&
        relay->mapping->base != NULL)
        pin(relay, &send->op, relay->mapping->base, relay->mapping->region.length);
    if (relay->pin.queue == NULL)
        release_memory(relay);
    return relay;
}

ucs_status_t ucp_relay_fill_handler(void *arg, uint64_t send_id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_send_t *send = ucp_send_find(conn, send_id);
    wire_fill_t fill;

    if (!ucp_wire_read(&fill, sizeof(fill), body, length) || fill.slot >= SLOTS ||
        fill.key_length > UCT_MAX_KEY || fill.length == 0 ||
        (send != NULL && !ucp_ipc_is_on_offer(send, fill.offset, fill.length)))
        return UCS_ERR_INVALID_PARAM;

    uct_key_t key = {.length = fill.key_length};
    memcpy(key.bytes, fill.key, key.length);

    ucp_relay_t *relay = send != NULL && suits_relay(&send->op) ? relay_out(send, &key) : NULL;
    if (relay == NULL || memcmp(&relay->key, &key, sizeof(key)) != 0 ||
        !uct_pin_serves(&relay->pin, memory_of(&send->op))) {
        answer(conn, fill.slot, UCS_ERR_UNSUPPORTED);
        return UCS_OK;
    }

    slot_t *slot = &relay->slots[fill.slot];
    if (slot->op_id != 0 || fill.length > slot->stage.capacity)
        return UCS_ERR_INVALID_PARAM;
    slot->op_id = send_id;
    conn->activity++;
    slot->stage.offset = fill.offset;
    slot->stage.length = fill.length;
    ucp_staging_copy(ucp_gpu_staging(&send->op.request), &slot->stage, UCT_MD_TO_HOST);
    return UCS_OK;
}

static unsigned answer_filled(ucp_relay_t *relay)
{
    unsigned count = 0;

    for (size_t i = 0; i < SLOTS; i++) {
        slot_t *slot = &relay->slots[i];
        if (slot->op_id == 0 || slot->stage.copies > 0)
            continue;

        /* A send that was aborted or unmapped refuses, and the RTR that follows learns why. */
        ucp_send_t *send = ucp_send_find(relay->conn, slot->op_id);
        ucs_status_t status =
            send != NULL ? ucp_device_of(&send->op)->staging.status : UCS_ERR_INVALID_ADDR;
        answer(relay->conn, i,
               status == UCS_OK                 ? UCS_OK
               : status == UCS_ERR_INVALID_ADDR ? UCS_ERR_UNSUPPORTED
                                                : UCS_ERR_IO_ERROR);
        slot->op_id = 0;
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

static ucp_relay_t *relay_in(const ucp_recv_t *recv)
{
    ucp_conn_t *conn = recv->op.conn;
    const ucs_settings_t *settings = &conn->worker->context->settings;
    size_t length = relay_length(settings);
    ucp_relay_t *relay;
    void *unused;

    if (ucp_gpu_conn(conn)->relay_in != NULL &&
        is_outdated(ucp_gpu_conn(conn)->relay_in, &recv->op))
        let_go(&ucp_gpu_conn(conn)->relay_in);
    if (ucp_gpu_conn(conn)->relay_in != NULL || length > settings->gpu_relay_size ||
        (relay = ucp_gpu_conn(conn)->relay_in = create(conn)) == NULL)
        return ucp_gpu_conn(conn)->relay_in;

    relay->region = (uct_region_t){.length = length, .access = UCT_ACCESS_WRITE};
    if (uct_region_create(&relay->region, UCT_PLACE_NEAR) == UCS_OK &&
        conn->lane->ops->regions->register_region(conn->lane->iface->transport, &relay->region,
                                                  &relay->key, &unused) == UCS_OK)
        pin(relay, &recv->op, (void *)relay->region.address, length);
    if (relay->pin.queue == NULL)
        release_memory(relay);
    return relay;
}

static void ask(ucp_recv_t *recv, ucp_relay_t *relay, size_t index)
{
    ucp_buffer_t *buffer = &recv->op.request.buffer;
    slot_t *slot = &relay->slots[index];
    size_t piece = ucs_size_clamp(ucs_round_up(buffer->length / PIECES, 4 * UCS_KIB),
                                  slot->stage.capacity / 16, slot->stage.capacity);
    wire_fill_t fill = {.offset = buffer->offset,
                        .length = ucs_size_min(piece, ucp_buffer_left(buffer)),
                        .slot = (uint32_t)index,
                        .key_length = (uint32_t)relay->key.length};

    memcpy(fill.key, relay->key.bytes, relay->key.length);
    slot->op_id = recv->op.id;
    slot->stage.offset = fill.offset;
    slot->stage.length = fill.length;
    buffer->offset += fill.length;
    buffer->device->relay.unanswered_fills++;
    recv->op.conn->activity++;
    ucp_conn_send_control(recv->op.conn, UCP_WIRE_RELAY_FILL, recv->send_id, &fill, sizeof(fill));
}

/* For a receive that has left the pulls. */
static void stop_if_answered(ucp_recv_t *recv)
{
    ucp_buffer_t *buffer = &recv->op.request.buffer;

    if (buffer->device->relay.unanswered_fills > 0)
        return;
    buffer->offset = ucs_size_min(buffer->offset, buffer->device->relay.refused_from);
    ucp_ipc_stop_pulling(recv);
}

/* At the head of the pulls, so receives take the slots in their order. */
static bool relay_step(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;
    ucp_buffer_t *buffer = &recv->op.request.buffer;
    ucp_device_buffer_t *device = buffer->device;
    ucp_relay_t *relay = relay_in(recv);

    if (relay == NULL || !uct_pin_serves(&relay->pin, memory_of(&recv->op)))
        device->relay.refused_from = ucs_size_min(device->relay.refused_from, buffer->offset);
    for (size_t i = 0; i < SLOTS && device->relay.refused_from == SIZE_MAX; i++) {
        const slot_t *slot = &relay->slots[i];
        if (slot->op_id == 0 && slot->stage.copies == 0 && ucp_buffer_left(buffer) > 0)
            ask(recv, relay, i);
    }
    if (device->relay.refused_from == SIZE_MAX && ucp_buffer_left(buffer) > 0)
        return false;
    ucp_op_dequeue(&recv->op);
    stop_if_answered(recv);
    return true;
}

static bool take_over(ucp_recv_t *recv)
{
    ucp_conn_t *conn = recv->op.conn;
    ucp_device_buffer_t *device = ucp_device_of(&recv->op);

    if (device == NULL || device->relay.was_tried || !ucp_conn_has_feature(conn, UCS_WIRE_RELAY) ||
        conn->lane->ops->mappings == NULL || !suits_relay(&recv->op) ||
        device->ipc.offer.length == 0 || device->ipc.offer.process == uct_process_id() ||
        memory_of(&recv->op)->domain->ops.pin == NULL ||
        recv->expected < conn->worker->context->settings.gpu_fragment_size ||
        !ucp_op_assign_id(&recv->op))
        return false;
    device->relay.was_tried = true;
    device->relay.refused_from = SIZE_MAX;
    ucp_op_queue(&recv->op, &conn->pulls, relay_step);
    return true;
}

const ucp_rndv_way_t ucp_gpu_relay_way = {.id = UCP_WAY_GPU_RELAY, .take_over = take_over};

ucs_status_t ucp_relay_filled_handler(void *arg, uint64_t index, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    slot_t *slot = ucp_gpu_conn(conn)->relay_in != NULL && index < SLOTS
                       ? &ucp_gpu_conn(conn)->relay_in->slots[index]
                       : NULL;
    ucs_status_t status;

    if (!ucp_wire_read_status(&status, body, length) || slot == NULL || slot->op_id == 0)
        return UCS_ERR_INVALID_PARAM;

    ucp_recv_t *recv = ucp_recv_find(conn, slot->op_id);
    slot->op_id = 0;
    if (recv == NULL)
        return UCS_OK;

    ucp_device_buffer_t *device = ucp_device_of(&recv->op);
    if (status == UCS_OK && !suits_relay(&recv->op))
        status = UCS_ERR_UNSUPPORTED;
    if (status == UCS_OK) {
        ucp_staging_copy(ucp_gpu_staging(&recv->op.request), &slot->stage, UCT_MD_TO_DEVICE);
        ucs_count(&conn->worker->counters, UCS_COUNTER_GPU_RELAY_BYTES, slot->stage.length);
        status = device->staging.status;
    }
    if (status != UCS_OK)
        device->relay.refused_from = ucs_size_min(device->relay.refused_from, slot->stage.offset);
    if (status != UCS_OK && status != UCS_ERR_UNSUPPORTED)
        ucp_request_note(&recv->op.request, UCS_ERR_IO_ERROR);
    device->relay.unanswered_fills--;
    if (ucs_list_is_empty(&recv->op.request.link))
        stop_if_answered(recv);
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

    ucs_list_for_each_safe (relay, &ucp_gpu_worker(worker)->relays, ucp_relay_t, in_worker) {
        if (relay->conn != NULL && relay == ucp_gpu_conn(relay->conn)->relay_out) {
            count += answer_filled(relay);
        } else if (relay->conn == NULL && !is_copying(relay)) {
            release_memory(relay);
            ucs_list_remove(&relay->in_worker);
            free(relay);
        }
    }
    return count;
}

#include <ucp/proto/message.h>

#include <ucp/stream/stream.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

/* Blocks of this size are kept for reuse, so that short messages need no allocation. */
#define SMALL_BLOCK 232
#define MAX_SPARE_BLOCKS 1024

/* A message up to this size waits for memory. A longer one may never get it, and fails. */
#define MAX_PATIENT_LENGTH (64 * UCS_MIB)

/* Past this much, a backlog lies in slabs, so that the system gets its memory back. */
#define HEAP_BACKLOG (8 * UCS_MIB)

#define LOOK_INTERVAL_NS (250 * UCS_NS_PER_MS)

_Static_assert(sizeof(ucp_message_t) + 64 <= SMALL_BLOCK, "a line of data must fit");

bool ucp_arrival_parse(ucp_arrival_t *arrival, const ucp_conn_t *conn, uint64_t word,
                       size_t header_length, const void *body, size_t length)
{
    ucp_envelope_t *envelope = &arrival->envelope;

    if (length < sizeof(*envelope) || conn->filling_request != NULL ||
        conn->filling_message != NULL)
        return false;
    memcpy(envelope, body, sizeof(*envelope));
    length -= sizeof(*envelope);
    if (envelope->key_length > ucs_size_min(length, UCT_MAX_KEY) || envelope->length > SSIZE_MAX ||
        (envelope->is_rendezvous ? envelope->send_id == 0 : envelope->is_held))
        return false;

    arrival->word = word;
    arrival->key = (const uint8_t *)body + sizeof(*envelope);
    arrival->header_length = header_length;
    arrival->content = (const char *)arrival->key + envelope->key_length;
    arrival->available = length - envelope->key_length;
    return arrival->available <= header_length + (envelope->is_rendezvous ? 0 : envelope->length);
}

static ucp_message_t *allocate(ucp_worker_t *worker, const ucp_arrival_t *arrival, size_t alignment)
{
    const ucp_envelope_t *envelope = &arrival->envelope;
    size_t length = arrival->header_length + (envelope->is_rendezvous ? 0 : envelope->length);
    /* At least a byte to spare, so that even empty data has an address of its own. */
    size_t size = sizeof(ucp_message_t) + envelope->key_length + length + alignment;
    ucp_message_t *message = worker->spare_messages;
    /* A flood of held sends is the one time that their size matters more than their speed. */
    bool is_in_slab = worker->buffered_bytes > HEAP_BACKLOG && !envelope->is_held;
    bool is_small = size <= SMALL_BLOCK && !envelope->is_held && !is_in_slab;

    if (is_small && message != NULL) {
        worker->spare_messages = (ucp_message_t *)message->link.next;
        worker->spare_count--;
    } else if ((message = is_in_slab ? ucs_slabs_alloc(&worker->backlog_slabs, size)
                                     : malloc(is_small ? SMALL_BLOCK : size)) == NULL) {
        ucs_log_once(UCS_LOG_LEVEL_ERROR, "cannot buffer a message of %zu bytes: %s", length,
                     ucs_errno_text(ENOMEM));
        return NULL;
    }

    uintptr_t data = (uintptr_t)message->tail + envelope->key_length + arrival->header_length;
    /* Field by field, since clearing the whole would take a slow string instruction. */
    message->nodes = NULL;
    message->word = arrival->word;
    message->envelope = *envelope;
    message->conn = NULL;
    message->content = (char *)message->tail + envelope->key_length + (-data & (alignment - 1));
    message->length = length;
    message->filled = arrival->available;
    message->charge = 0;
    message->since = ucp_coarse_seconds();
    message->status = UCS_OK;
    message->fetch_block = NULL;
    message->is_small = is_small;
    message->is_in_slab = is_in_slab;
    message->is_watched = false;
    message->is_active_message = message->in_handler = message->was_taken = false;
    ucs_copy(message->tail, arrival->key, envelope->key_length);
    ucs_copy(message->content, arrival->content, arrival->available);
    return message;
}

ucs_status_t ucp_message_create(ucp_conn_t *conn, const ucp_arrival_t *arrival, size_t alignment,
                                ucp_message_t **result)
{
    ucp_message_t *message = *result = allocate(conn->worker, arrival, alignment);

    if (message == NULL)
        return arrival->envelope.is_rendezvous || arrival->envelope.length <= MAX_PATIENT_LENGTH
                   ? UCS_ERR_NO_MEMORY
                   : UCS_ERR_EXCEEDS_LIMIT;
    if (message->filled < message->length)
        conn->filling_message = message;
    if (message->filled < message->length || message->envelope.send_id != 0) {
        message->conn = conn;
        conn->holders++;
    }
    return UCS_OK;
}

ucp_message_t *ucp_message_with_room(ucp_worker_t *worker, const ucp_message_t *announced)
{
    ucp_arrival_t arrival = ucp_arrival_whole(announced->word, announced->length,
                                              announced->content, announced->length);

    arrival.envelope.length = announced->envelope.length;
    return allocate(worker, &arrival, worker->am_alignment);
}

static void ask_for_look(ucs_timer_t *timer)
{
    ucp_worker_t *worker = ucs_container_of(timer, ucp_worker_t, budget.timer);

    worker->budget.is_due = true;
    worker->has_deferred_work = true;
    ucp_worker_wake(worker);
}

void ucp_budget_watch(ucp_worker_t *worker)
{
    ucp_budget_t *budget = &worker->budget;

    if (budget->is_timing)
        return;
    ucs_async_lock();
    budget->holds_async = budget->holds_async || ucs_async_hold() == UCS_OK;
    budget->is_timing = budget->holds_async;
    budget->timer.expired = ask_for_look;
    if (budget->is_timing)
        ucs_timer_start(&budget->timer, LOOK_INTERVAL_NS);
    ucs_async_unlock();
}

bool ucp_message_charge(ucp_worker_t *worker, ucp_message_t *message)
{
    if (message->envelope.is_rendezvous)
        return false;
    message->charge = message->length + UCP_MESSAGE_OVERHEAD;
    worker->buffered_bytes += message->charge;
    if (worker->buffered_bytes <= worker->budget.limit)
        return false;
    if (worker->context->settings.max_unexpected == UCS_SIZE_AUTO)
        return true;
    ucs_log_once(UCS_LOG_LEVEL_WARN,
                 "more than UCX_MAX_UNEXPECTED=%s of messages have arrived before their receives, "
                 "so further sends to this worker wait until they are matched; if the program "
                 "blocks, post receives earlier or raise that setting",
                 ucs_settings_text(&worker->context->settings, "MAX_UNEXPECTED"));
    return true;
}

void ucp_throttle(ucp_conn_t *conn)
{
    if (conn->throttles_peer)
        return;
    conn->throttles_peer = true;
    conn->worker->throttled_conns++;
    ucp_conn_send_control(conn, UCP_WIRE_THROTTLE, true, NULL, 0);
}

ucs_status_t ucp_throttle_handler(void *arg, uint64_t word, const void *body, size_t length)
{
    ((ucp_conn_t *)arg)->is_throttled = word != 0;
    return UCS_OK;
}

static void unthrottle_conns(ucp_worker_t *worker)
{
    worker->throttled_conns = 0;
    ucs_list_for_each (conn, &worker->conns, ucp_conn_t, in_worker) {
        if (conn->throttles_peer)
            ucp_conn_send_control(conn, UCP_WIRE_THROTTLE, false, NULL, 0);
        conn->throttles_peer = false;
    }
}

void ucp_unthrottle(ucp_worker_t *worker)
{
    unthrottle_conns(worker);
    ucp_streams_resume(worker);
}

static void refund(ucp_worker_t *worker, size_t charge)
{
    worker->buffered_bytes -= charge;
    worker->budget.has_shrunk = true;
    if (ucs_unlikely(worker->throttled_conns > 0) &&
        worker->buffered_bytes <= worker->budget.limit / 2)
        unthrottle_conns(worker);
    if (ucs_unlikely(worker->budget.greatest > 0) &&
        worker->buffered_bytes <= ucp_budget_at_rest(worker) / 2)
        worker->budget.limit = ucp_budget_at_rest(worker);
}

static void release_memory(ucp_worker_t *worker, ucp_message_t *message)
{
    if (message->fetch_block != NULL)
        ucs_slabs_free(&worker->backlog_slabs, message->fetch_block);
    if (message->is_in_slab) {
        ucs_slabs_free(&worker->backlog_slabs, message);
    } else if (message->is_small && worker->spare_count < MAX_SPARE_BLOCKS) {
        message->link.next = (ucs_list_t *)worker->spare_messages;
        worker->spare_messages = message;
        worker->spare_count++;
    } else {
        free(message);
    }
}

static void free_spares(ucp_worker_t *worker)
{
    for (; worker->spare_count > 0; worker->spare_count--) {
        ucp_message_t *spare = worker->spare_messages;
        worker->spare_messages = (ucp_message_t *)spare->link.next;
        free(spare);
    }
}

void ucp_message_free(ucp_worker_t *worker, ucp_message_t *message)
{
    if (message->conn != NULL) {
        if (message->conn->filling_message == message)
            message->conn->filling_message = NULL;
        ucp_conn_release(message->conn);
    }
    if (message->charge > 0)
        refund(worker, message->charge);
    release_memory(worker, message);
}

bool ucp_message_lend(ucp_worker_t *worker, ucp_message_t *message, const void *data)
{
    return ucs_map_put(&worker->lent, 0, (uintptr_t)data, message);
}

ucp_message_t *ucp_message_take_back(ucp_worker_t *worker, const void *data)
{
    ucp_message_t *message = ucs_map_get(&worker->lent, 0, (uintptr_t)data);

    if (message != NULL)
        ucs_map_remove(&worker->lent, 0, (uintptr_t)data);
    return message;
}

void ucp_messages_cleanup(ucp_worker_t *worker)
{
    ucs_async_lock();
    ucs_timer_stop(&worker->budget.timer);
    if (worker->budget.holds_async)
        ucs_async_release();
    ucs_async_unlock();
    for (size_t i = 0; i < worker->lent.capacity; i++) {
        if (worker->lent.slots[i].value != NULL)
            release_memory(worker, worker->lent.slots[i].value);
    }
    ucs_map_clear(&worker->lent);
    free_spares(worker);
}

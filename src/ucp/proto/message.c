#include <ucp/proto/proto.h>

#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdlib.h>

/* Blocks of this size are kept for reuse, so that messages of a cache line need no allocation. */
#define SMALL_BLOCK 264
#define MAX_SPARE_BLOCKS 1024

/* Past this much, a backlog lies in slabs, so that the system gets its memory back. */
#define HEAP_BACKLOG (4 * UCS_MIB)

/* The receive of ucp_message_fetch. */
typedef struct {
    ucp_recv_t recv;
    ucp_message_t *message;
} fetch_t;

static bool has_long_backlog(const ucp_proto_worker_t *proto)
{
    return proto->budget.used > HEAP_BACKLOG;
}

static void *allocate(ucp_proto_worker_t *proto, size_t size, bool in_slab)
{
    void *block = in_slab ? ucs_slabs_alloc(&proto->slabs, size) : malloc(size);

    if (block == NULL)
        ucs_log_once(UCS_LOG_LEVEL_ERROR, "cannot buffer a message of %zu bytes: %s", size,
                     ucs_errno_text(ENOMEM));
    return block;
}

static void deallocate(ucp_proto_worker_t *proto, void *block, bool in_slab)
{
    if (in_slab)
        ucs_slabs_free(&proto->slabs, block);
    else
        free(block);
}

/* Where content starts, at or after `from`, so that the data behind its header is aligned. */
static char *align_content(char *from, size_t header_length, size_t alignment)
{
    return from + (-((uintptr_t)from + header_length) & (alignment - 1));
}

ucs_status_t ucp_message_create(ucp_conn_t *conn, const ucp_message_class_t *class,
                                const ucp_arrival_t *arrival, size_t alignment,
                                ucp_message_t **result)
{
    ucp_proto_worker_t *proto = ucp_proto_worker(conn->worker);
    const ucp_wire_first_t *first = &arrival->first;
    size_t length = arrival->header_length + (first->is_rendezvous ? 0 : first->length);
    /* At least a byte to spare, so that even empty data has an address of its own. */
    size_t size = class->size + first->key_length + length + alignment;
    /* A flood of held sends is the one time that their size matters more than their speed. */
    bool is_in_slab = has_long_backlog(proto) && !first->is_held;
    bool is_small = size <= SMALL_BLOCK && !first->is_held && !is_in_slab;
    ucp_message_t *message = proto->spares;

    if (is_small && message != NULL) {
        proto->spares = (ucp_message_t *)message->link.next;
        proto->spare_count--;
    } else {
        message = allocate(proto, is_small ? SMALL_BLOCK : size, is_in_slab);
    }
    if ((*result = message) == NULL)
        return ucp_message_no_room(length);

    char *key = (char *)message + class->size;
    /* Field by field, since clearing the whole would take a slow string instruction. */
    message->class = class;
    message->word = arrival->word;
    message->first = *first;
    message->conn = NULL;
    message->content = align_content(key + first->key_length, arrival->header_length, alignment);
    message->length = length;
    message->filled = arrival->available;
    message->charge = 0;
    ucs_list_init(&message->in_held);
    message->status = UCS_OK;
    message->is_small = is_small;
    message->is_in_slab = is_in_slab;
    message->was_fetched = message->was_fetched_to_slab = message->is_watched = false;
    ucs_copy(key, arrival->key, first->key_length);
    ucs_copy(message->content, arrival->content, arrival->available);

    if (message->filled < length)
        ucp_proto_conn(conn)->filling_message = message;
    if (message->filled < length || first->send_id != 0) {
        message->conn = conn;
        ucp_conn_hold(conn);
    }
    return UCS_OK;
}

static void end_fetch(ucp_op_t *op, ucp_ep_t *ep)
{
    ucp_message_t *message = ((fetch_t *)op)->message;
    ucp_worker_t *worker = op->request.worker;

    message->status = (ucs_status_t)op->request.result;
    message->filled = message->length;
    ucp_request_announce(&op->request);
    ucp_proto_worker(worker)->fetches--;
    if (ucp_proto_worker(worker)->budget.is_releasing)
        ucp_worker_defer_work(worker);
    message->class->fetched(worker, message);
}

bool ucp_message_fetch(ucp_worker_t *worker, ucp_message_t *message, size_t alignment)
{
    static const ucp_op_class_t class = {.name = "internal", UCP_RECV_CLASS, .end = end_fetch};
    ucp_proto_worker_t *proto = ucp_proto_worker(worker);
    const ucp_arrival_t rts = ucp_arrival_of(message);
    ucp_conn_t *conn = message->conn;
    bool in_slab = has_long_backlog(proto);
    char *block = allocate(proto, rts.header_length + rts.first.length + alignment, in_slab);
    ucp_op_t *op = block == NULL ? NULL : ucp_op_new_internal(&class, conn, NULL, NULL);

    if (op == NULL) {
        deallocate(proto, block, in_slab && block != NULL);
        return false;
    }
    ucs_list_remove(&message->in_held);
    message->fetch_block = block;
    message->was_fetched = true;
    message->was_fetched_to_slab = in_slab;
    message->first = (ucp_wire_first_t){.length = rts.first.length};
    message->conn = NULL;
    message->content = align_content(block, rts.header_length, alignment);
    message->length += rts.first.length;
    message->status = UCS_INPROGRESS;
    ucs_copy(message->content, rts.content, rts.header_length);

    proto->fetches++;
    ((fetch_t *)op)->message = message;
    ucp_buffer_init_host(&op->request.buffer, message->content + rts.header_length,
                         rts.first.length);
    ucp_recv_start(ucp_recv_init(op), &rts);
    ucp_conn_release(conn);
    return true;
}

static void release_memory(ucp_proto_worker_t *proto, ucp_message_t *message)
{
    if (message->was_fetched)
        deallocate(proto, message->fetch_block, message->was_fetched_to_slab);
    if (message->is_small && proto->spare_count < MAX_SPARE_BLOCKS) {
        message->link.next = (ucs_list_t *)proto->spares;
        proto->spares = message;
        proto->spare_count++;
    } else {
        deallocate(proto, message, message->is_in_slab);
    }
}

void ucp_message_free(ucp_worker_t *worker, ucp_message_t *message)
{
    if (message->conn != NULL) {
        if (ucp_proto_conn(message->conn)->filling_message == message)
            ucp_proto_conn(message->conn)->filling_message = NULL;
        ucs_list_remove(&message->in_held);
        ucp_conn_release(message->conn);
    }
    if (message->charge > 0)
        ucp_budget_refund(worker, message->charge);
    release_memory(ucp_proto_worker(worker), message);
}

bool ucp_message_lend(ucp_worker_t *worker, ucp_message_t *message, const void *data)
{
    return ucs_map_put(&ucp_proto_worker(worker)->lent, 0, (uintptr_t)data, message);
}

ucp_message_t *ucp_message_take_back(ucp_worker_t *worker, const void *data)
{
    ucs_map_t *lent = &ucp_proto_worker(worker)->lent;
    ucp_message_t *message = ucs_map_get(lent, 0, (uintptr_t)data);

    if (message != NULL)
        ucs_map_remove(lent, 0, (uintptr_t)data);
    return message;
}

void ucp_messages_cleanup(ucp_worker_t *worker)
{
    ucp_proto_worker_t *proto = ucp_proto_worker(worker);
    ucp_message_t *lent;

    for (size_t slot = 0; (lent = ucs_map_next(&proto->lent, &slot)) != NULL;)
        release_memory(proto, lent);
    ucs_map_clear(&proto->lent);
    for (; proto->spare_count > 0; proto->spare_count--) {
        ucp_message_t *spare = proto->spares;
        proto->spares = (ucp_message_t *)spare->link.next;
        free(spare);
    }
}

/* Remote accesses that come by message. Each is checked against the region that it names. */
#include <ucp/rma/rma.h>

#include <ucp/gpu/gpu.h>
#include <ucp/proto/transfer.h>

#include <inttypes.h>

/* Returns the type of the memory, or UCS_MEMORY_TYPE_UNKNOWN to refuse. */
static ucs_memory_type_t check(uint64_t id, uint64_t address, uint64_t length, unsigned access)
{
    uct_region_t region;

    if (ucs_likely(uct_region_find(id, &region) && (region.access & access) == access &&
                   ucs_range_contains(region.address, region.length, address, length)))
        return (ucs_memory_type_t)region.memory_type;
    ucs_log_once(UCS_LOG_LEVEL_WARN,
                 "refused a peer's access to %" PRIu64 " bytes at 0x%" PRIx64
                 ": its key is stale, or does not cover that access",
                 length, address);
    return UCS_MEMORY_TYPE_UNKNOWN;
}

void ucp_rma_note_served(ucp_conn_t *conn, uint64_t source, ucs_status_t status)
{
    if (ucs_unlikely(status != UCS_OK) && source != conn->last_refused) {
        conn->last_refused = source;
        ucp_conn_send_status(conn, UCP_WIRE_REFUSED, source, status);
    }
    conn->accesses_served++;
    /* A worker with no endpoint to the peer has no close by which to tell it. */
    if (ucs_unlikely(conn->peer->open_eps == 0))
        ucp_conn_mark_busy(conn);
}

void ucp_send_served(ucp_conn_t *conn)
{
    if (conn->accesses_told != conn->accesses_served)
        ucp_conn_send_control(conn, UCP_WIRE_SERVED, conn->accesses_told = conn->accesses_served,
                              NULL, 0);
}

/* `id` is that of a request, or else a source. */
static ucs_status_t refuse(ucp_conn_t *conn, uint64_t id, ucs_status_t status)
{
    if (id & UCP_REQUEST_ID_BIT)
        ucp_conn_send_status(conn, UCP_WIRE_ABORT, id, status);
    else
        ucp_rma_note_served(conn, id, status);
    return UCS_OK;
}

ucs_status_t ucp_put_handler(void *conn, uint64_t region, const void *body, size_t length)
{
    ucp_wire_put_t put;

    if (length < sizeof(put))
        return UCS_ERR_INVALID_PARAM;
    memcpy(&put, body, sizeof(put));
    length -= sizeof(put);

    bool is_allowed = check(region, put.address, length, UCT_ACCESS_WRITE) == UCS_MEMORY_TYPE_HOST;
    if (is_allowed)
        ucs_copy((void *)put.address, (const char *)body + sizeof(put), length);
    ucp_rma_note_served(conn, put.source, is_allowed ? UCS_OK : UCS_ERR_INVALID_ADDR);
    return UCS_OK;
}

ucs_status_t ucp_put_first_handler(void *arg, uint64_t region, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_arrival_t arrival;
    ucp_wire_put_t put;

    if (!ucp_arrival_parse(&arrival, conn, region, sizeof(put), body, length) ||
        arrival.available < sizeof(put) || region == 0)
        return UCS_ERR_INVALID_PARAM;
    memcpy(&put, arrival.content, sizeof(put));

    ucp_request_t *request = ucp_request_new_internal(conn->worker, NULL);
    if (request == NULL)
        return UCS_ERR_NO_MEMORY;
    /* A refused put is received into no room, so that it is answered only after its last byte. */
    ucs_memory_type_t type = check(region, put.address, arrival.envelope.length, UCT_ACCESS_WRITE);
    if (type != UCS_MEMORY_TYPE_UNKNOWN) {
        ucp_buffer_init_host(&request->buffer, (void *)put.address, arrival.envelope.length);
        ucp_request_note(request, ucp_device_adopt_region(&request->buffer, type));
    } else {
        ucp_request_note(request, UCS_ERR_INVALID_ADDR);
    }
    ucp_conn_tie(conn, NULL, request);
    request->region = region;
    request->rma.source = put.source;
    ucp_receive_arrival(request, conn, &arrival);
    return UCS_OK;
}

ucs_status_t ucp_get_handler(void *arg, uint64_t region, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_wire_get_t get;

    if (!ucp_wire_read(&get, sizeof(get), body, length) || !(get.id & UCP_REQUEST_ID_BIT))
        return UCS_ERR_INVALID_PARAM;

    ucs_memory_type_t type = check(region, get.address, get.length, UCT_ACCESS_READ);
    if (type == UCS_MEMORY_TYPE_UNKNOWN)
        return refuse(conn, get.id, UCS_ERR_INVALID_ADDR);
    if (type == UCS_MEMORY_TYPE_HOST && conn->status == UCS_OK &&
        get.length < conn->lane->thresholds.whole &&
        conn->send(conn->link, UCP_WIRE_DATA, get.id, (const void *)get.address, get.length))
        return UCS_OK;

    ucp_request_t *request = ucp_request_new_internal(conn->worker, NULL);
    if (request == NULL)
        return UCS_ERR_NO_MEMORY;
    ucp_buffer_init_host(&request->buffer, (const void *)get.address, get.length);
    if (ucp_device_adopt_region(&request->buffer, type) != UCS_OK) {
        ucp_request_complete(request, UCS_ERR_INVALID_ADDR);
        return refuse(conn, get.id, UCS_ERR_INVALID_ADDR);
    }
    ucp_conn_tie(conn, NULL, request);
    request->flags |= UCP_REQUEST_BEGUN;
    request->region = region;
    if (ucp_is_on_device(request) && ucp_device_offer_get(request, get.id))
        return UCS_OK;
    request->remote_id = get.id;
    ucp_conn_queue(&conn->pushes, request, ucp_push_step);
    return UCS_OK;
}

void ucp_send_fetched(ucp_conn_t *conn)
{
    ucp_conn_send_control(conn, UCP_WIRE_FETCHED, 0, conn->fetched,
                          conn->fetched_count * sizeof(*conn->fetched));
    conn->fetched_count = 0;
}

/* An atomic instruction waits for all earlier stores, so answering each at once would be slow. */
static void answer_later(ucp_conn_t *conn, ucp_wire_fetched_t fetched)
{
    conn->fetched[conn->fetched_count++] = fetched;
    if (conn->fetched_count == ucs_static_array_size(conn->fetched))
        ucp_send_fetched(conn);
    else if (conn->fetched_count == 1)
        ucp_conn_mark_busy(conn);
}

ucs_status_t ucp_atomic_handler(void *conn, uint64_t region, const void *body, size_t length)
{
    ucp_wire_atomic_t atomic;
    ucp_wire_fetched_t fetched = {0};

    if (!ucp_wire_read(&atomic, sizeof(atomic), body, length) ||
        (atomic.size != 4 && atomic.size != 8) || (atomic.address & (atomic.size - 1)) != 0 ||
        atomic.operation >= UCP_ATOMIC_OP_LAST)
        return UCS_ERR_INVALID_PARAM;

    bool fetches = atomic.id & UCP_REQUEST_ID_BIT;
    ucs_memory_type_t type = check(region, atomic.address, atomic.size,
                                   UCT_ACCESS_WRITE | (fetches ? UCT_ACCESS_READ : 0));
    if (type == UCS_MEMORY_TYPE_UNKNOWN)
        return refuse(conn, atomic.id, UCS_ERR_INVALID_ADDR);

    ucs_status_t status = UCS_OK;
    if (ucs_likely(type == UCS_MEMORY_TYPE_HOST))
        ucp_atomic_apply(&atomic, (void *)atomic.address, fetched.former);
    else
        status = ucp_device_atomic(((ucp_conn_t *)conn)->worker, &atomic, type, fetched.former);
    if (status != UCS_OK)
        return refuse(conn, atomic.id, status);
    fetched.id = atomic.id;
    if (fetches)
        answer_later(conn, fetched);
    else
        ucp_rma_note_served(conn, atomic.id, UCS_OK);
    return UCS_OK;
}

ucs_status_t ucp_flush_handler(void *conn, uint64_t id, const void *body, size_t length)
{
    ucp_conn_send_status(conn, UCP_WIRE_ATS, id, UCS_OK);
    return UCS_OK;
}

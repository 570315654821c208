/* Remote accesses that come by message. Each is checked against the region that it names. */
#include <ucp/rma/rma.h>

#include <ucp/device/device.h>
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

/* An operation with no id is reported by the next flush. */
static ucs_status_t answer_error(ucp_conn_t *conn, ucp_wire_type_t answer, uint64_t id,
                                 ucs_status_t status)
{
    if (id != 0)
        ucp_conn_send_status(conn, answer, id, status);
    else
        conn->rma_error = status;
    return UCS_OK;
}

static ucs_status_t refuse(ucp_conn_t *conn, ucp_wire_type_t answer, uint64_t id)
{
    return answer_error(conn, answer, id, UCS_ERR_INVALID_ADDR);
}

ucs_status_t ucp_hear_put(void *conn, uint64_t region, const void *body, size_t length)
{
    uint64_t address;

    if (length < sizeof(address))
        return UCS_ERR_INVALID_PARAM;
    memcpy(&address, body, sizeof(address));
    length -= sizeof(address);
    if (check(region, address, length, UCT_ACCESS_WRITE) != UCS_MEMORY_TYPE_HOST)
        return refuse(conn, UCP_WIRE_DONE, 0);
    ucs_copy((void *)address, (const char *)body + sizeof(address), length);
    return UCS_OK;
}

ucs_status_t ucp_hear_put_begin(void *arg, uint64_t region, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_arrival_t arrival;
    uint64_t address;

    if (!ucp_arrival_parse(&arrival, conn, region, sizeof(address), body, length) ||
        arrival.available < sizeof(address) || region == 0)
        return UCS_ERR_INVALID_PARAM;
    memcpy(&address, arrival.content, sizeof(address));

    ucp_request_t *request = ucp_request_new_internal(conn->worker, NULL);
    if (request == NULL)
        return UCS_ERR_NO_MEMORY;
    /* A refused put is received into no room, so that it is answered only after its last byte. */
    ucs_memory_type_t type = check(region, address, arrival.envelope.length, UCT_ACCESS_WRITE);
    if (type != UCS_MEMORY_TYPE_UNKNOWN) {
        ucp_buffer_init_host(&request->buffer, (void *)address, arrival.envelope.length);
        ucp_request_note(request, ucp_device_adopt_region(&request->buffer, type));
    } else {
        ucp_request_note(request, UCS_ERR_INVALID_ADDR);
        if (arrival.envelope.send_id == 0)
            refuse(conn, UCP_WIRE_DONE, 0);
    }
    ucp_conn_tie(conn, NULL, request);
    request->region = region;
    ucp_receive_arrival(request, conn, &arrival);
    return UCS_OK;
}

ucs_status_t ucp_hear_get(void *arg, uint64_t region, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;
    ucp_wire_get_t get;

    if (!ucp_wire_read(&get, sizeof(get), body, length) || get.id == 0)
        return UCS_ERR_INVALID_PARAM;

    ucs_memory_type_t type = check(region, get.address, get.length, UCT_ACCESS_READ);
    if (type == UCS_MEMORY_TYPE_UNKNOWN)
        return refuse(conn, UCP_WIRE_ABORT, get.id);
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
        return refuse(conn, UCP_WIRE_ABORT, get.id);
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

ucs_status_t ucp_hear_atomic(void *conn, uint64_t region, const void *body, size_t length)
{
    ucp_wire_atomic_t atomic;
    ucp_wire_fetched_t fetched = {0};

    if (!ucp_wire_read(&atomic, sizeof(atomic), body, length) ||
        (atomic.size != 4 && atomic.size != 8) || (atomic.address & (atomic.size - 1)) != 0 ||
        atomic.operation >= UCP_ATOMIC_OP_LAST)
        return UCS_ERR_INVALID_PARAM;

    ucs_memory_type_t type = check(region, atomic.address, atomic.size,
                                   UCT_ACCESS_WRITE | (atomic.id != 0 ? UCT_ACCESS_READ : 0));
    if (type == UCS_MEMORY_TYPE_UNKNOWN)
        return refuse(conn, UCP_WIRE_ABORT, atomic.id);

    ucs_status_t status = UCS_OK;
    if (ucs_likely(type == UCS_MEMORY_TYPE_HOST))
        ucp_atomic_apply(&atomic, (void *)atomic.address, fetched.former);
    else
        status = ucp_device_atomic(((ucp_conn_t *)conn)->worker, &atomic, type, fetched.former);
    if (status != UCS_OK)
        return answer_error(conn, UCP_WIRE_ABORT, atomic.id, status);
    fetched.id = atomic.id;
    if (atomic.id != 0)
        answer_later(conn, fetched);
    return UCS_OK;
}

ucs_status_t ucp_hear_flush(void *arg, uint64_t id, const void *body, size_t length)
{
    ucp_conn_t *conn = arg;

    ucp_conn_send_status(conn, UCP_WIRE_DONE, id, conn->rma_error);
    conn->rma_error = UCS_OK;
    return UCS_OK;
}

/* The way of the transport's read: RDMA, a mapping, or cross-memory attach by one side or both. */
#include <ucp/proto/proto.h>

#include <stdlib.h>

/* A sender that has sent nothing for this long after being asked is not making progress. */
#define STALL_NS (20 * UCS_NS_PER_US)

/* What is read at a time from a stalled sender, which may yet come back and help. */
#define STALL_READ (512 * UCS_KIB)

/* What a read or a split moves before the worker looks at what has arrived. */
#define BYTES_PER_TURN (2 * UCT_MAX_SHARE)

/* What is asked for behind the message that is coming: as much as a sender's pool holds for it. */
#define BYTES_AHEAD (512 * UCS_KIB)

void ucp_note_refusal(ucp_conn_t *conn, ucs_status_t status)
{
    ucs_count(&conn->worker->counters, UCS_COUNTER_BULK_REFUSALS, 1);
    if (!ucp_proto_conn(conn)->refuses_bulk)
        ucs_log(UCS_LOG_LEVEL_DEBUG, "the bulk lane of %s refused (%s); going on by message",
                conn->lane->ops->name, ucs_status_string(status));
    ucp_proto_conn(conn)->refuses_bulk = true;
}

static ucs_status_t read_range(ucp_recv_t *recv, size_t offset, size_t length)
{
    const ucp_conn_t *conn = recv->op.conn;
    const ucp_buffer_t *buffer = &recv->op.request.buffer;

    /* The connection may have moved to another lane since the receive was queued. */
    if (conn->lane->ops->bulk == NULL)
        return UCS_ERR_UNSUPPORTED;
    return conn->lane->ops->bulk->read(conn->link, recv->key, offset, buffer->base + offset, length,
                                       buffer->memory_type, &recv->read);
}

/* Where reading is always the quickest */

static void read_done(uct_completion_t *completion, ucs_status_t status)
{
    ucp_recv_t *recv = ucs_container_of(completion, ucp_recv_t, read);

    recv->op.is_in_transport = false;
    if (status == UCS_OK) {
        ucp_recv_finish(recv);
    } else {
        ucp_note_refusal(recv->op.conn, status);
        ucp_recv_fall_back(recv);
    }
}

static bool read_all(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;

    recv->read.done = read_done;

    ucs_status_t status = read_range(recv, 0, recv->expected);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    ucp_op_dequeue(op);
    if (status == UCS_INPROGRESS)
        op->is_in_transport = true;
    else
        read_done(&recv->read, status);
    return true;
}

/*
 * Where it may not be. These reads end in their call, and go from the end of the buffer backward,
 * so that fragments can bring whatever is left.
 */

/* True if that was all, and the receive has finished. */
static bool take_tail(ucp_recv_t *recv, size_t length)
{
    recv->op.conn->activity++;
    recv->op.request.buffer.length -= length;
    recv->expected -= length;
    if (recv->expected > 0)
        return false;
    ucp_recv_finish(recv);
    return true;
}

static bool read_while_stalled(ucp_op_t *op)
{
    ucp_recv_t *recv = (ucp_recv_t *)op;
    ucp_proto_conn_t *state = ucp_proto_conn(op->conn);

    if (state->watched_arrivals != state->arrivals) {
        state->watched_arrivals = state->arrivals;
        state->watched_ns = 0;
        return false;
    }
    if (state->watched_ns == 0)
        state->watched_ns = ucs_now_ns();
    if (ucs_now_ns() - state->watched_ns < STALL_NS)
        return false;

    size_t length = ucs_size_min(recv->expected, STALL_READ);
    ucs_status_t status = read_range(recv, op->request.buffer.length - length, length);
    if (status == UCS_OK)
        return take_tail(recv, length);
    ucp_note_refusal(op->conn, status);
    ucp_op_dequeue(op);
    return true;
}

/* Asks the sender to write the second half of a range, and reads that too if it has not. */
static ucs_status_t read_split(ucp_recv_t *recv, size_t offset, size_t length)
{
    ucp_conn_t *conn = recv->op.conn;
    const uct_split_ops_t *split = conn->lane->ops->split;
    size_t own = length - length / 2;
    ucp_wire_share_t share = {.offset = offset + own, .length = (uint32_t)(length - own)};

    share.ticket =
        split->invite(conn->link, recv->op.request.buffer.base + share.offset, share.length);
    if (share.ticket == 0)
        return read_range(recv, offset, length);
    /* If the link takes nothing now, the invitation simply goes unanswered. */
    conn->send(conn->link, UCP_WIRE_RTR, recv->send_id, &share, sizeof(share));

    ucs_status_t status = read_range(recv, offset, own);
    ucs_status_t shared = split->settle(conn->link, share.ticket, &recv->read);
    if (shared == UCS_INPROGRESS)
        return shared;
    return status != UCS_OK || shared == UCS_OK ? status
                                                : read_range(recv, share.offset, share.length);
}

static bool pull(ucp_op_t *op);

/* The sender was held up amid its half. That may happen again, so the range is reread alone. */
static void resume_after_split(uct_completion_t *completion, ucs_status_t status)
{
    ucp_recv_t *recv = ucs_container_of(completion, ucp_recv_t, read);

    recv->op.is_in_transport = false;
    recv->reads_again = true;
    ucp_op_queue(&recv->op, &recv->op.conn->pulls, pull);
}

/* False if more is left to read. */
static bool read_tail(ucp_recv_t *recv)
{
    uintptr_t end = (uintptr_t)recv->op.request.buffer.base + recv->expected;
    /* Halves are whole huge pages: two cores that fault in the same one would both clear it. */
    size_t length = recv->expected <= BYTES_PER_TURN
                        ? recv->expected
                        : end - ucs_round_up(end - BYTES_PER_TURN, UCT_MAX_SHARE);
    size_t offset = recv->expected - length;
    bool splits = recv->scheme == UCS_SCHEME_SPLIT && !recv->reads_again;

    recv->reads_again = false;
    recv->read.done = resume_after_split;

    ucs_status_t status =
        splits ? read_split(recv, offset, length) : read_range(recv, offset, length);
    if (status == UCS_OK)
        return take_tail(recv, length);
    if (status == UCS_INPROGRESS) {
        ucp_op_dequeue(&recv->op);
        recv->op.is_in_transport = true;
        return true;
    }
    if (!recv->is_loan || status != UCS_ERR_CANCELED)
        ucp_note_refusal(recv->op.conn, status);
    ucp_recv_ask_for_data(recv);
    return true;
}

/* One read for each call of progress, so that the caller finds each message in its cache. */
static bool read_in_turn(ucp_op_t *op)
{
    ucp_proto_conn_t *state = ucp_proto_conn(op->conn);

    if (state->read_in_progress == op->conn->worker->progress_count &&
        !op->conn->worker->on_progress_thread)
        return false;
    state->read_in_progress = op->conn->worker->progress_count;
    return read_tail((ucp_recv_t *)op);
}

/* Chooses the scheme, unless the receive has one or has no choice, and asks for any fragments. */
static void start(ucp_recv_t *recv)
{
    ucp_conn_t *conn = recv->op.conn;
    size_t length = recv->op.request.info.length;

    if (recv->state == UCP_RECV_AWAITING_DATA || recv->scheme != UCS_SCHEME_AUTO)
        return;
    if (recv->region == 0 && ucp_scheme_is_chosen(conn, length))
        recv->scheme = ucp_scheme_for_receive(conn, length, &recv->began_ns);
    if (!ucp_scheme_reads(recv->scheme)) {
        recv->may_read = true;
        ucp_proto_conn(conn)->watched_ns = 0;
        ucp_recv_send_rtr(recv);
    }
}

/*
 * The step of a receive in `pulls`. Only the first few there are started, which keeps the sender
 * busy and yet lets a change of scheme take effect soon.
 */
static bool pull(ucp_op_t *op)
{
    const ucs_list_t *end = &op->conn->pulls;
    size_t ahead = 0;

    for (ucs_list_t *link = &op->request.link; link != end && ahead < BYTES_AHEAD;
         link = link->next) {
        ucp_op_t *each = ucs_container_of(link, ucp_op_t, request.link);

        if (each->step != pull)
            break;
        start((ucp_recv_t *)each);
        ahead += each == op ? 0 : ucs_size_max(((ucp_recv_t *)each)->expected, BYTES_AHEAD / 8);
    }
    return ucp_scheme_reads(((ucp_recv_t *)op)->scheme) ? read_in_turn(op) : read_while_stalled(op);
}

static bool queue_pull(ucp_recv_t *recv)
{
    ucp_op_t *op = &recv->op;
    bool is_first = ucs_list_is_empty(&op->conn->pulls);

    if (!ucp_op_assign_id(op))
        return false;
    op->polls = true;
    ucp_op_queue(op, &op->conn->pulls, pull);
    /* An RTR goes now. A read waits for progress, so that the caller's sends can start first. */
    if (is_first)
        start(recv);
    return true;
}

/* A loan is read at once, or asked for: its sender may already be sending the data behind it. */
static bool borrow(ucp_recv_t *recv, uct_read_rank_t rank)
{
    ucp_proto_conn(recv->op.conn)->schemes.cannot_read |= rank == UCT_READ_IMPOSSIBLE;
    if (rank == UCT_READ_IMPOSSIBLE)
        return false;
    if (!read_tail(recv))
        ucp_recv_ask_for_data(recv);
    return true;
}

static bool accept_key(ucp_recv_t *recv, const void *key, size_t length)
{
    ucp_op_t *op = &recv->op;
    ucp_conn_t *conn = op->conn;

    /* A loan is timed as a read even if its buffer cannot take one, or its trial would not end. */
    if (recv->is_loan) {
        ucs_scheme_t wanted =
            ucp_scheme_for_receive(conn, op->request.info.length, &recv->began_ns);
        recv->scheme = ucp_scheme_reads(wanted) ? wanted : UCS_SCHEME_READ;
    }
    if (!ucp_suits_bulk_lane(op) || (recv->key = malloc(sizeof(*recv->key))) == NULL)
        return false;
    recv->key->length = length;
    memcpy(recv->key->bytes, key, length);

    uct_read_rank_t rank = conn->lane->ops->bulk->rank_read(conn->link, recv->key);
    if (recv->is_loan)
        return borrow(recv, rank);
    if (rank != UCT_READ_FASTER)
        return rank == UCT_READ_MEASURED && queue_pull(recv);
    if (!ucs_list_is_empty(&conn->pulls) || !read_all(op))
        ucp_op_queue(op, &conn->pulls, read_all);
    return true;
}

const ucp_rndv_way_t ucp_bulk_way = {
    .id = UCP_WAY_BULK, .offer = ucp_send_register, .accept = accept_key};

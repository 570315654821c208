#include <ucp/rma/rma.h>

#include <stdlib.h>

/* The wait doubles from one nudge to the next. By the last, the target has looked anyway. */
#define FIRST_NUDGE_NS (200 * UCS_NS_PER_US)
#define LAST_NUDGE_NS (8 * UCS_NS_PER_MS)

void ucp_rma_note_wait(ucp_worker_t *worker, bool has_just_begun, uint64_t now)
{
    ucp_rma_worker_t *state = ucp_rma_worker(worker);

    /* The wait is for an access that was posted in the middle of a run of polls in vain, too. */
    if (has_just_begun || state->seen_ops != ucp_conns(worker)->last_serial) {
        state->seen_ops = ucp_conns(worker)->last_serial;
        state->waiting_ns = now;
        state->nudge_ns = FIRST_NUDGE_NS;
    }
    if (now - state->waiting_ns < state->nudge_ns)
        return;
    ucs_list_for_each (rma, &state->dirty, ucp_rma_ep_t, in_dirty) {
        const ucp_conn_t *conn = rma->ep->conn;

        if (!ucs_list_is_empty(&rma->ep->ops) && conn->link != NULL &&
            conn->lane->ops->nudge != NULL)
            conn->lane->ops->nudge(conn->link);
    }
    state->nudge_ns = state->nudge_ns < LAST_NUDGE_NS ? 2 * state->nudge_ns : UINT64_MAX;
}

static void init_worker(ucp_worker_t *worker)
{
    ucs_list_init(&ucp_rma_worker(worker)->dirty);
}

static void init_conn(ucp_conn_t *conn)
{
    ucp_rma_conn_t *rma = ucp_rma_conn(conn);

    rma->conn = conn;
    rma->answer.run = ucp_rma_answer;
    ucs_list_init(&rma->answer.link);
    ucs_list_init(&rma->asking);
}

static void merge_conn(ucp_conn_t *conn, ucp_conn_t *from)
{
    ucp_rma_conn(conn)->sent += ucp_rma_conn(from)->sent;
}

static void end_conn(ucp_conn_t *conn)
{
    free(ucp_rma_conn(conn)->ranges);
}

/* A flush of the worker passes over endpoints that have no connection. */
static bool is_at_rest(const ucp_conn_t *conn)
{
    ucs_list_for_each (ep, &conn->eps, ucp_ep_t, in_conn) {
        if (ucp_rma_ep(ep)->has_unconfirmed)
            return false;
    }
    return ucp_rma_conn(conn)->ranges == NULL;
}

static void init_ep(ucp_ep_t *ep)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    rma->ep = ep;
    ucs_list_init_all(&rma->tracked, &rma->flushes, &rma->in_dirty);
}

static void clean_up_ep(ucp_ep_t *ep)
{
    ucs_list_remove(&ucp_rma_ep(ep)->in_dirty);
}

/* Once an access has gone by message, the target may know its numbers. */
static bool let_go_of_ep(ucp_ep_t *ep)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    if (rma->issued > 0 || rma->error != UCS_OK)
        return false;
    ucs_list_detach(&rma->in_dirty);
    return true;
}

static void explain(const ucp_lane_t *lane, const ucp_printer_t *to)
{
    const char *bulk = lane->iface->transport->bulk_name;
    size_t in_bulk = bulk != NULL ? lane->thresholds.bulk_rma : SIZE_MAX;
    const ucp_lane_row_t rows[] = {{"put, get", 0, in_bulk, "by message", NULL, NULL},
                                   {"put, get", in_bulk, SIZE_MAX, bulk, ", or by ", "message"},
                                   {"put, get", 0, lane->ops->mappings != NULL ? SIZE_MAX : 0,
                                    "direct, to memory from ucp_mem_map", NULL, NULL}};

    for (size_t i = 0; i < ucs_static_array_size(rows); i++)
        ucp_lane_print_host_row(lane, to, rows[i]);
}

const ucp_part_t ucp_rma_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucp_rma_worker_t),
                   [UCP_IN_CONN] = sizeof(ucp_rma_conn_t),
                   [UCP_IN_EP] = sizeof(ucp_rma_ep_t)},
    .handlers = {[UCP_WIRE_PUT] = ucp_put_handler,
                 [UCP_WIRE_PUT_FIRST] = ucp_put_first_handler,
                 [UCP_WIRE_RANGES] = ucp_ranges_handler,
                 [UCP_WIRE_GET] = ucp_get_handler,
                 [UCP_WIRE_ATOMIC] = ucp_atomic_handler,
                 [UCP_WIRE_FETCHED] = ucp_fetched_handler,
                 [UCP_WIRE_REFUSED] = ucp_refused_handler,
                 [UCP_WIRE_FLUSH] = ucp_flush_handler,
                 [UCP_WIRE_FLUSHED] = ucp_flushed_handler,
                 [UCP_WIRE_SERVED] = ucp_served_handler},
    .worker_init = init_worker,
    .conn_init = init_conn,
    .conn_merged = merge_conn,
    .conn_is_at_rest = is_at_rest,
    .conn_lasting_size = offsetof(ucp_rma_conn_t, conn),
    .conn_ended = end_conn,
    .ep_init = init_ep,
    .ep_cleanup = clean_up_ep,
    .ep_let_go = let_go_of_ep,
    .explain = explain,
};

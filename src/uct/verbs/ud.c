/* An unreliable datagram queue pair and its slots, for a port's mailbox and a worker's packets. */
#include <uct/verbs/queue.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#include <errno.h>

#define MAX_INLINE 188

/* The id of a request: the count of restarts, this bit, and the slot or the count of sends. */
#define IS_RECEIVE UCS_BIT(32)
#define RESTARTS_SHIFT 40

static size_t send_size(const verbs_ud_t *ud)
{
    return verbs_mtu_bytes(ud->port->max_mtu);
}

/* Slots for sending come first. After the last for receiving lies the sink for what is not kept. */
static size_t receive_offset(const verbs_ud_t *ud, uint32_t slot)
{
    return ud->send_slots * send_size(ud) +
           slot * ucs_round_up(VERBS_HEADER_ROOM + ud->receive_size, UCS_CACHE_LINE);
}

static uint64_t this_life(const verbs_ud_t *ud)
{
    return (uint64_t)ud->restarts << RESTARTS_SHIFT;
}

bool verbs_ud_repost(verbs_ud_t *ud, const uint64_t *ids, unsigned count)
{
    struct ibv_recv_wr requests[VERBS_POLL_BATCH];
    struct ibv_sge parts[VERBS_POLL_BATCH][2];
    struct ibv_recv_wr *bad;
    uintptr_t base = (uintptr_t)ud->buffer.base;
    uint32_t discarded = (uint32_t)send_size(ud) - ud->receive_size;

    for (unsigned i = 0; i < count; i++) {
        parts[i][0] = (struct ibv_sge){base + receive_offset(ud, (uint32_t)ids[i]),
                                       VERBS_HEADER_ROOM + ud->receive_size, ud->buffer.mr->lkey};
        parts[i][1] = (struct ibv_sge){base + receive_offset(ud, ud->receive_slots), discarded,
                                       ud->buffer.mr->lkey};
        requests[i] = (struct ibv_recv_wr){.wr_id = ids[i],
                                           .next = i + 1 < count ? &requests[i + 1] : NULL,
                                           .sg_list = parts[i],
                                           .num_sge = discarded > 0 ? 2 : 1};
    }
    return count == 0 || (errno = ibv_post_recv(ud->qp.qp, requests, &bad)) == 0;
}

static bool move_to(verbs_ud_t *ud, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr attributes = {.qp_state = state,
                                     .pkey_index = ud->pkey_index,
                                     .port_num = ud->port->number,
                                     .qkey = VERBS_QKEY};

    return (errno = ibv_modify_qp(ud->qp.qp, &attributes, IBV_QP_STATE | mask)) == 0;
}

static bool start(verbs_ud_t *ud)
{
    if (!move_to(ud, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY))
        return false;
    for (unsigned slot = 0; slot < ud->receive_slots; slot++) {
        uint64_t id = this_life(ud) | IS_RECEIVE | slot;

        if (!verbs_ud_repost(ud, &id, 1))
            return false;
    }
    return move_to(ud, IBV_QPS_RTR, 0) && move_to(ud, IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

bool verbs_ud_create(verbs_ud_t *ud, const verbs_port_t *port, const verbs_queue_t *send_queue,
                     const verbs_queue_t *receive_queue)
{
    ud->port = port;
    ud->pkey_index = port->pkey_index;

    struct ibv_qp_init_attr_ex attributes = {
        .send_cq = send_queue->cq,
        .recv_cq = receive_queue->cq,
        .cap = {.max_send_wr = ud->send_slots,
                .max_recv_wr = ud->receive_slots,
                .max_send_sge = 1,
                .max_recv_sge = ud->receive_size < send_size(ud) ? 2 : 1,
                .max_inline_data = MAX_INLINE},
        .qp_type = IBV_QPT_UD};
    return verbs_buffer_create(&ud->buffer, port->adapter,
                               receive_offset(ud, ud->receive_slots) + send_size(ud)) &&
           verbs_qp_create(&ud->qp, port, attributes) && start(ud);
}

void verbs_ud_destroy(verbs_ud_t *ud)
{
    verbs_qp_destroy(&ud->qp);
    verbs_buffer_destroy(&ud->buffer);
}

void verbs_ud_restart(verbs_ud_t *ud)
{
    bool is_reset = move_to(ud, IBV_QPS_RESET, 0);
    struct ibv_wc stale[VERBS_POLL_BATCH];

    /* A queue that kept the completions of several lives would overflow. */
    while (ibv_poll_cq(ud->qp.qp->recv_cq, VERBS_POLL_BATCH, stale) > 0 ||
           ibv_poll_cq(ud->qp.qp->send_cq, VERBS_POLL_BATCH, stale) > 0) {
    }
    ud->restarts++;
    ud->completed = ud->posted;
    if (!is_reset || !start(ud))
        ucs_log_once(
            UCS_LOG_LEVEL_WARN,
            "rc_verbs: %s cannot restart a datagram queue pair that has failed, so links through "
            "that port will fail or go by TCP; restart the process to use it again",
            ud->port->name);
}

bool verbs_ud_needs_restart(const verbs_ud_t *ud)
{
    struct ibv_qp_init_attr unused;
    struct ibv_qp_attr attributes;

    return ud->pkey_index != ud->port->pkey_index ||
           ibv_query_qp(ud->qp.qp, &attributes, IBV_QP_STATE, &unused) != 0 ||
           attributes.qp_state != IBV_QPS_RTS;
}

void verbs_ud_send(verbs_ud_t *ud, verbs_chain_t *chain, size_t length, struct ibv_ah *route,
                   uint32_t to_qp, bool is_signalled)
{
    struct ibv_sge part = {(uintptr_t)verbs_ud_next_slot(ud), (uint32_t)length,
                           ud->buffer.mr->lkey};

    ud->posted++;
    verbs_chain_add(chain, &(verbs_work_t){.id = this_life(ud) | ud->posted,
                                           .opcode = IBV_WR_SEND,
                                           .is_signalled = is_signalled,
                                           .is_inline = length <= ud->qp.max_inline,
                                           .part = part,
                                           .to_qp = to_qp,
                                           .route = route});
}

verbs_ud_event_t verbs_ud_complete(verbs_ud_t *ud, const struct ibv_wc *completion)
{
    if (completion->wr_id >> RESTARTS_SHIFT != this_life(ud) >> RESTARTS_SHIFT)
        return VERBS_UD_STALE;
    if (completion->status != IBV_WC_SUCCESS)
        return VERBS_UD_FAILED;
    if (completion->wr_id & IS_RECEIVE)
        return VERBS_UD_RECEIVED;
    ud->completed = (uint32_t)completion->wr_id;
    return VERBS_UD_SENT;
}

const void *verbs_ud_received(const verbs_ud_t *ud, const struct ibv_wc *completion)
{
    return ud->buffer.base + receive_offset(ud, (uint32_t)completion->wr_id) + VERBS_HEADER_ROOM;
}

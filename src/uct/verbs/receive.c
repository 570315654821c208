/* Receiving from the shared queue, and handing records to the protocols in their link's order. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#define REPOST_BATCH 16

void verbs_repost(verbs_iface_t *iface)
{
    struct ibv_recv_wr requests[REPOST_BATCH];
    struct ibv_sge parts[REPOST_BATCH];
    struct ibv_recv_wr *bad;

    while (iface->repost_count > 0) {
        unsigned count = (unsigned)ucs_size_min(iface->repost_count, REPOST_BATCH);

        for (unsigned i = 0; i < count; i++) {
            verbs_bounce_t *bounce =
                ucs_container_of(ucs_list_pop(&iface->to_repost), verbs_bounce_t, node);
            parts[i] = (struct ibv_sge){(uintptr_t)bounce->data, VERBS_BOUNCE_SIZE, bounce->lkey};
            requests[i] = (struct ibv_recv_wr){.wr_id = (uintptr_t)bounce,
                                               .next = i + 1 < count ? &requests[i + 1] : NULL,
                                               .sg_list = &parts[i],
                                               .num_sge = 1};
        }
        iface->repost_count -= count;

        int error = ibv_post_srq_recv(iface->srq, requests, &bad);
        if (error != 0)
            ucs_log_once(UCS_LOG_LEVEL_ERROR, "rc_verbs: %s refused receive buffers: %s",
                         iface->port->name, verbs_error_text(error));
    }
}

static void release(verbs_iface_t *iface, verbs_bounce_t *bounce)
{
    ucs_list_append(&iface->to_repost, &bounce->node);
    if (++iface->repost_count >= REPOST_BATCH)
        verbs_repost(iface);
}

/* Nothing more from this peer is delivered. */
static void distrust(verbs_link_t *link, ucs_status_t status, const char *why)
{
    link->discards = true;
    verbs_lock(link->iface);
    verbs_link_break(link, status, "%s", why);
    verbs_unlock(link->iface);
}

static void goodbye_handler(verbs_link_t *link)
{
    verbs_lock(link->iface);
    link->peer_left = true;
    verbs_link_break(link, UCS_ERR_CONNECTION_RESET, "the peer closed the connection");
    /* A send that found the peer gone may have been noticed first. */
    link->failure = UCS_ERR_CONNECTION_RESET;
    verbs_unlock(link->iface);
}

/* The iface's lock. Counted before it is handled, so that a reply carries the credit. */
static void owe_credit(verbs_link_t *link, verbs_bounce_t *bounce)
{
    bounce->is_counted = true;
    if (link->is_closed || ((const verbs_record_t *)bounce->data)->type >= UCT_MESSAGE_TYPES)
        return;
    link->owed_credits++;
    verbs_window_renew(link);
    if (verbs_credits_are_due(link))
        verbs_link_post_later(link);
}

static bool adopt(verbs_link_t *link)
{
    const uct_worker_t *worker = &link->iface->base.worker;
    void *owner = worker->events->accepted(worker->worker, &link->base, link->peer_id);

    if (owner == NULL)
        return false;
    link->base.owner = owner;
    link->has_owner = true;
    verbs_lock(link->iface);
    ucs_list_detach(&link->arriving);
    verbs_unlock(link->iface);
    return true;
}

/* False if the rest of the bounce buffer must wait for a later poll. */
static bool deliver(verbs_link_t *link, verbs_bounce_t *bounce)
{
    const uct_worker_t *worker = &link->iface->base.worker;

    if (ucs_unlikely(!link->has_owner) && !link->discards && !adopt(link))
        return false;

    while (bounce->offset < bounce->length) {
        const verbs_record_t *record = (const verbs_record_t *)(bounce->data + bounce->offset);
        size_t left = bounce->length - bounce->offset;

        if (ucs_unlikely(left < sizeof(*record) || record->length > left - sizeof(*record) ||
                         record->type > VERBS_RECORD_GOODBYE)) {
            distrust(link, UCS_ERR_IO_ERROR, "the peer sent a damaged message");
            break;
        }
        if (ucs_likely(record->type < UCT_MESSAGE_TYPES && !link->discards)) {
            ucs_status_t status = uct_link_deliver(&link->base, record->type, record->word,
                                                   record->body, record->length);
            if (ucs_unlikely(status == UCS_ERR_NO_MEMORY))
                return false;
            if (ucs_unlikely(status != UCS_OK))
                distrust(link, status, "a message could not be delivered");
            ucs_count(worker->counters, UCS_COUNTER_VERBS_RX_BYTES, record->length);
        } else if (record->type == VERBS_RECORD_GOODBYE) {
            goodbye_handler(link);
        }
        bounce->offset += (uint32_t)ucs_round_up(sizeof(*record) + record->length, 8);
    }
    return true;
}

unsigned verbs_deliver_backlog(verbs_link_t *link)
{
    verbs_bounce_t *bounce;
    unsigned count = 0;

    for (; (bounce = ucs_list_first(&link->backlog, verbs_bounce_t, node)) != NULL; count++) {
        if (!bounce->is_counted) {
            verbs_lock(link->iface);
            owe_credit(link, bounce);
            verbs_unlock(link->iface);
        }
        if (!deliver(link, bounce))
            break;
        ucs_list_remove(&bounce->node);
        release(link->iface, bounce);
    }
    return count;
}

/* The iface's lock. Returns whether the bounce buffer is one to deliver. */
static bool admit(verbs_link_t *link, verbs_bounce_t *bounce, const struct ibv_wc *completion)
{
    const verbs_record_t *first = (const verbs_record_t *)bounce->data;

    if (ucs_unlikely(completion->status != IBV_WC_SUCCESS)) {
        verbs_link_break(link, UCS_ERR_CONNECTION_RESET, "the queue pair on %s failed: %s",
                         link->base.netdev, ibv_wc_status_str(completion->status));
        return false;
    }
    if (ucs_unlikely(completion->opcode != IBV_WC_RECV ||
                     completion->byte_len < sizeof(verbs_record_t) ||
                     first->credits > link->unhandled || first->window < VERBS_MIN_WINDOW ||
                     first->window > VERBS_MAX_WINDOW)) {
        link->discards = true;
        verbs_link_break(link, UCS_ERR_IO_ERROR, "the peer sent a damaged message");
        return false;
    }
    bounce->length = completion->byte_len;
    bounce->offset = 0;
    bounce->is_counted = false;
    link->unhandled -= first->credits;
    link->window = first->window;
    link->was_heard = true;
    link->quiet_until_ns = 0;
    if (ucs_list_is_empty(&link->backlog))
        owe_credit(link, bounce);
    return true;
}

static void handle(verbs_iface_t *iface, const struct ibv_wc *completion)
{
    verbs_bounce_t *bounce = (verbs_bounce_t *)(uintptr_t)completion->wr_id;

    verbs_lock(iface);
    verbs_link_t *link = ucs_map_get(&iface->by_qp, 0, completion->qp_num);
    bool is_admitted = link != NULL && admit(link, bounce, completion);
    verbs_unlock(iface);

    if (!is_admitted || (ucs_list_is_empty(&link->backlog) && deliver(link, bounce))) {
        release(iface, bounce);
        return;
    }
    ucs_list_append(&link->backlog, &bounce->node);
    verbs_lock(iface);
    verbs_link_call_worker(link);
    verbs_unlock(iface);
}

unsigned verbs_receive(verbs_iface_t *iface)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count = iface->early_count;

    if (ucs_unlikely(count > 0)) {
        completions[0] = iface->early;
        iface->early_count = 0;
    } else {
        count = ibv_poll_cq(iface->receive_queue.cq, VERBS_POLL_BATCH, completions);
    }
    for (int i = 0; i < count; i++)
        handle(iface, &completions[i]);
    return count > 0 ? (unsigned)count : 0;
}

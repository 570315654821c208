/*
 * Hands records to the protocols in their link's order: from its path, or from what packet.c has
 * put together. The id of a receive is its buffer's index in its chunk.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>

#include <errno.h>
#include <stdlib.h>

#define REPOST_BATCH 16

void verbs_repost(verbs_hub_t *hub)
{
    struct ibv_recv_wr requests[REPOST_BATCH];
    struct ibv_sge parts[REPOST_BATCH];
    struct ibv_recv_wr *bad;

    while (hub->repost_count > 0) {
        unsigned count = (unsigned)ucs_size_min(hub->repost_count, REPOST_BATCH);

        for (unsigned i = 0; i < count; i++) {
            verbs_bounce_t *bounce =
                ucs_container_of(ucs_list_pop(&hub->to_repost), verbs_bounce_t, node);
            parts[i] = (struct ibv_sge){(uintptr_t)bounce->data, VERBS_BOUNCE_SIZE, bounce->lkey};
            requests[i] =
                (struct ibv_recv_wr){.wr_id = (uint64_t)(bounce - hub->receive_chunk.bounces),
                                     .next = i + 1 < count ? &requests[i + 1] : NULL,
                                     .sg_list = &parts[i],
                                     .num_sge = 1};
        }
        hub->repost_count -= count;

        int error = ibv_post_srq_recv(hub->srq, requests, &bad);
        if (error != 0)
            ucs_log_once(UCS_LOG_LEVEL_ERROR, "rc_verbs: %s refused receive buffers: %s",
                         hub->port->name, verbs_error_text(error));
    }
}

bool verbs_path_post_receive(const verbs_path_t *path, const verbs_bounce_t *bounce)
{
    struct ibv_sge part = {(uintptr_t)bounce->data, VERBS_BOUNCE_SIZE, bounce->lkey};
    struct ibv_recv_wr request = {
        .wr_id = (uint64_t)(bounce - path->receive_chunk.bounces), .sg_list = &part, .num_sge = 1};
    struct ibv_recv_wr *bad;

    return (errno = ibv_post_recv(path->qp.qp, &request, &bad)) == 0;
}

static void release_to_hub(verbs_hub_t *hub, verbs_bounce_t *bounce)
{
    ucs_list_append(&hub->to_repost, &bounce->node);
    if (++hub->repost_count >= REPOST_BATCH)
        verbs_repost(hub);
}

/* For a buffer from the link's path, which stays for as long as one is not yet released. */
static void release(verbs_link_t *link, verbs_bounce_t *bounce)
{
    if (ucs_likely(link->hub->srq != NULL))
        release_to_hub(link->hub, bounce);
    else
        verbs_path_post_receive(link->connected, bounce);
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
    verbs_unlock(link->iface);
}

/* The iface's lock. Counted before it is handled, so that a reply carries the credit. */
static void owe_credit(verbs_link_t *link, verbs_bounce_t *bounce)
{
    bounce->is_counted = true;
    if (link->is_closed || ((const verbs_record_t *)bounce->data)->type >= UCT_MESSAGE_TYPES)
        return;
    link->owed_credits++;
    link->was_used = true;
    verbs_window_renew(link);
    if (verbs_credits_are_due(link))
        verbs_link_post_later(link);
}

static bool adopt(verbs_link_t *link)
{
    const uct_worker_t *worker = &link->iface->base.worker;
    void *owner = worker->events->accepted(worker->worker, &link->base, link->terms.peer_id);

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
    if (ucs_unlikely(!link->has_owner) && !link->discards && !adopt(link))
        return false;

    while (bounce->offset < bounce->length) {
        const verbs_record_t *record = (const verbs_record_t *)(bounce->data + bounce->offset);
        size_t left = (size_t)bounce->length - bounce->offset;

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
            verbs_count(link->iface, UCS_COUNTER_VERBS_RX_BYTES, record->length);
        } else if (record->type == VERBS_RECORD_SWITCH) {
            link->switch_arrived = true;
        } else if (record->type == VERBS_RECORD_GOODBYE) {
            goodbye_handler(link);
        }
        bounce->offset += (uint16_t)ucs_round_up(sizeof(*record) + record->length, 8);
    }
    return true;
}

/* The next send to deliver, or NULL. */
static verbs_bounce_t *next_in_order(verbs_link_t *link)
{
    verbs_lock(link->iface);
    verbs_bounce_t *bounce = ucs_list_first(
        link->receives_connected ? &link->backlog : &link->stream.arrived, verbs_bounce_t, node);
    if (bounce != NULL && !bounce->is_counted)
        owe_credit(link, bounce);
    verbs_unlock(link->iface);
    return bounce;
}

static void take_out(verbs_link_t *link, verbs_bounce_t *bounce)
{
    if (link->receives_connected) {
        ucs_list_pop(&link->backlog);
        release(link, bounce);
        return;
    }
    verbs_lock(link->iface);
    ucs_list_pop(&link->stream.arrived);
    link->stream.arrived_count--;
    verbs_unlock(link->iface);
    free(bounce);
}

unsigned verbs_deliver_backlog(verbs_link_t *link, bool *is_stuck)
{
    verbs_bounce_t *bounce;
    unsigned count = 0;

    for (; (bounce = next_in_order(link)) != NULL && deliver(link, bounce); count++) {
        take_out(link, bounce);
        if (ucs_unlikely(link->switch_arrived))
            verbs_link_follow_switch(link);
    }
    *is_stuck = bounce != NULL;
    return count;
}

void verbs_discard_backlog(verbs_link_t *link)
{
    ucs_list_drain (bounce, &link->backlog, verbs_bounce_t, node)
        release(link, bounce);
}

bool verbs_admit(verbs_link_t *link, verbs_bounce_t *bounce)
{
    const verbs_record_t *first = (const verbs_record_t *)bounce->data;

    if (ucs_unlikely(link->is_damaged || bounce->length < sizeof(*first) ||
                     first->credits > link->unhandled || first->window < VERBS_MIN_WINDOW ||
                     first->window > VERBS_MAX_WINDOW)) {
        link->is_damaged = true;
        verbs_link_break(link, UCS_ERR_IO_ERROR, "the peer sent a damaged message");
        return false;
    }
    bounce->offset = 0;
    bounce->is_counted = false;
    link->unhandled -= first->credits;
    link->window = first->window;
    link->entry->was_heard = true;
    link->quiet_until_ns = 0;
    return true;
}

/* The iface's lock. Returns whether the bounce buffer is one to deliver. */
static bool admit_from_path(verbs_path_t *path, verbs_bounce_t *bounce,
                            const struct ibv_wc *completion)
{
    verbs_link_t *link = path->link;

    if (ucs_unlikely(completion->status != IBV_WC_SUCCESS)) {
        if (link->sends_connected || link->receives_connected)
            verbs_path_break_link(path, ibv_wc_status_str(completion->status));
        return false;
    }

    bool was_left = !link->sends_connected && !link->receives_connected && path->posted > 0;
    bounce->length =
        completion->opcode == IBV_WC_RECV && !was_left ? (uint16_t)completion->byte_len : 0;
    if (!verbs_admit(link, bounce))
        return false;
    path->has_carried = true;
    return true;
}

static void handle(verbs_hub_t *hub, const struct ibv_wc *completion)
{
    verbs_iface_t *iface = hub->iface;

    verbs_lock(iface);
    verbs_path_t *path = ucs_map_get(&hub->by_qp, 0, completion->qp_num);
    const verbs_chunk_t *chunk =
        hub->srq != NULL || path == NULL ? &hub->receive_chunk : &path->receive_chunk;
    verbs_bounce_t *bounce =
        completion->wr_id < chunk->count ? &chunk->bounces[completion->wr_id] : NULL;
    verbs_link_t *link = path != NULL && bounce != NULL && admit_from_path(path, bounce, completion)
                             ? path->link
                             : NULL;
    bool is_next = link != NULL && link->receives_connected && ucs_list_is_empty(&link->backlog);
    if (ucs_likely(is_next))
        owe_credit(link, bounce);
    verbs_count(iface, UCS_COUNTER_VERBS_COMPLETIONS, 1);
    verbs_unlock(iface);

    if (ucs_unlikely(link == NULL)) {
        if (hub->srq != NULL && bounce != NULL)
            release_to_hub(hub, bounce);
    } else if (ucs_likely(is_next && deliver(link, bounce))) {
        release(link, bounce);
        if (ucs_unlikely(link->switch_arrived))
            verbs_link_follow_switch(link);
    } else {
        ucs_list_append(&link->backlog, &bounce->node);
        verbs_lock(iface);
        verbs_link_call_worker(link);
        verbs_unlock(iface);
    }
}

unsigned verbs_receive(verbs_hub_t *hub)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count = hub->early_count;

    if (ucs_unlikely(count > 0)) {
        completions[0] = hub->early;
        hub->early_count = 0;
    } else {
        count = verbs_queue_poll(&hub->receive_queue, VERBS_POLL_BATCH, completions);
    }
    for (int i = 0; i < count; i++)
        handle(hub, &completions[i]);
    return (unsigned)count;
}

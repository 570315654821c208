/*
 * Sending on a link. A message is copied into a bounce buffer, which takes a place in the link's
 * window until the peer's worker has handled it. So a slow receiver holds its senders back before
 * they have used up its shared queue (window.c).
 *
 * A bounce buffer is posted at once, except in a burst: then small messages gather in one, until it
 * is full, the worker polls, or the tick comes.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>

#include <string.h>

#define SIGNAL_EVERY 16
#define POST_BATCH 16

/* Past this many messages with no poll between them, those up to this size are gathered. */
#define BURST 16
#define MAX_GATHERED 2048

static verbs_bounce_t *take_bounce(verbs_iface_t *iface)
{
    if (ucs_unlikely(ucs_list_is_empty(&iface->free_bounces))) {
        verbs_sends_reap(iface);
        if (ucs_list_is_empty(&iface->free_bounces)) {
            if (iface->chunk_count == iface->max_chunks)
                return NULL;
            if (!verbs_chunk_create(&iface->chunks[iface->chunk_count], iface->port->adapter,
                                    VERBS_CHUNK_BOUNCES, &iface->free_bounces)) {
                iface->max_chunks = iface->chunk_count;
                return NULL;
            }
            iface->chunk_count++;
        }
    }

    /* The last one freed is still in the cache. */
    verbs_bounce_t *bounce = ucs_container_of(iface->free_bounces.previous, verbs_bounce_t, node);
    ucs_list_remove(&bounce->node);
    bounce->length = 0;
    return bounce;
}

static void free_bounce(verbs_iface_t *iface, verbs_bounce_t *bounce)
{
    ucs_list_remove(&bounce->node);
    ucs_list_append(&iface->free_bounces, &bounce->node);
}

/* Returns where the body goes. */
static void *add_record(verbs_bounce_t *bounce, unsigned type, uint64_t word, size_t length)
{
    size_t start = ucs_round_up(bounce->length, 8);
    verbs_record_t *record = (verbs_record_t *)(bounce->data + start);

    *record = (verbs_record_t){.word = word, .length = (uint32_t)length, .type = (uint16_t)type};
    bounce->length = (uint32_t)(start + sizeof(*record) + length);
    return record->body;
}

/* ---- The adapter's side ---- */

static void set_signalled(verbs_iface_t *iface, int change)
{
    unsigned links = atomic_load_explicit(&iface->signalled, memory_order_relaxed);

    atomic_store_explicit(&iface->signalled, links + (unsigned)change, memory_order_relaxed);
}

static bool has_slot(const verbs_link_t *link)
{
    return link->posted - link->completed < VERBS_LINK_DEPTH &&
           link->iface->posted < VERBS_SEND_CQ_LENGTH;
}

/* Numbers a request. A failure completes even unsignalled ones, so all count against the queue. */
static void account(verbs_link_t *link, struct ibv_send_wr *request, bool must_signal)
{
    verbs_iface_t *iface = link->iface;

    request->wr_id = ++link->posted;
    if (++iface->posted > VERBS_SEND_CQ_LENGTH / 2 || must_signal ||
        link->posted - link->last_signalled >= SIGNAL_EVERY) {
        request->send_flags |= IBV_SEND_SIGNALED;
        set_signalled(iface, link->last_signalled <= link->completed);
        link->last_signalled = link->posted;
    }
}

static void post_requests(verbs_link_t *link, struct ibv_send_wr *first)
{
    struct ibv_send_wr *bad;
    int error = ibv_post_send(link->qp, first, &bad);

    if (ucs_unlikely(error != 0))
        verbs_link_break(link, UCS_ERR_IO_ERROR, "%s refused a send: %s", link->base.netdev,
                         verbs_error_text(error));
}

static void describe(verbs_link_t *link, verbs_bounce_t *bounce, struct ibv_send_wr *request,
                     struct ibv_sge *part)
{
    verbs_record_t *first = (verbs_record_t *)bounce->data;
    bool is_inline = bounce->length <= link->max_inline;

    first->credits = (uint8_t)ucs_size_min(link->owed_credits, UINT8_MAX);
    first->window = (uint8_t)link->granted;
    link->owed_credits -= first->credits;
    link->told = link->granted;
    *part = (struct ibv_sge){(uintptr_t)bounce->data, bounce->length, bounce->lkey};
    request->next = NULL;
    request->sg_list = part;
    request->num_sge = 1;
    request->opcode = IBV_WR_SEND;
    request->send_flags = is_inline ? IBV_SEND_INLINE : 0;
    account(link, request, !is_inline || link->is_closed);

    /* An inline bounce buffer is copied by the post, which comes before the lock is let go. */
    if (is_inline) {
        free_bounce(link->iface, bounce);
    } else {
        bounce->sequence = link->posted;
        ucs_list_remove(&bounce->node);
        ucs_list_append(&link->in_flight, &bounce->node);
    }
}

static void post_batch(verbs_link_t *link)
{
    struct ibv_send_wr requests[POST_BATCH];
    struct ibv_sge parts[POST_BATCH];
    verbs_bounce_t *bounce;
    unsigned count = 0;

    for (; count < POST_BATCH && has_slot(link) &&
           (bounce = ucs_list_first(&link->to_post, verbs_bounce_t, node)) != NULL;
         count++) {
        if (bounce == link->gathering)
            link->gathering = NULL;
        describe(link, bounce, &requests[count], &parts[count]);
        if (count > 0)
            requests[count - 1].next = &requests[count];
    }
    if (count > 0)
        post_requests(link, requests);
}

static bool owes_control(const verbs_link_t *link)
{
    return link->owed_control != 0 ||
           (verbs_credits_are_due(link) && ucs_list_is_empty(&link->to_post));
}

static void queue_control(verbs_link_t *link)
{
    verbs_bounce_t *bounce = take_bounce(link->iface);

    if (bounce == NULL)
        return;
    add_record(bounce, link->owed_control != 0 ? link->owed_control : VERBS_RECORD_CREDITS, 0, 0);
    ucs_list_append(&link->to_post, &bounce->node);
    link->gathering = NULL;
    link->owed_control = 0;
}

void verbs_link_post_later(verbs_link_t *link)
{
    if (link->state != VERBS_LINK_READY)
        return;
    verbs_enlist(&link->iface->unposted, &link->unposted);
    link->iface->has_work = true;
}

void verbs_link_post(verbs_link_t *link)
{
    if (ucs_unlikely(!has_slot(link)))
        verbs_sends_reap(link->iface);
    if (ucs_unlikely(owes_control(link)))
        queue_control(link);
    while (link->state == VERBS_LINK_READY && !ucs_list_is_empty(&link->to_post) && has_slot(link))
        post_batch(link);
    if (ucs_unlikely(!ucs_list_is_empty(&link->to_post) || owes_control(link))) {
        verbs_link_post_later(link);
        link->iface->needs_tick = true;
    }
}

void verbs_links_post(verbs_iface_t *iface)
{
    ucs_list_t turn;

    ucs_list_init(&turn);
    ucs_list_move_all(&turn, &iface->unposted);
    while (!ucs_list_is_empty(&turn))
        verbs_link_post(ucs_container_of(ucs_list_pop(&turn), verbs_link_t, unposted));
}

/* The peer's adapter answers this, even while its process is busy or stopped. */
void verbs_link_probe(verbs_link_t *link)
{
    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE};

    if (link->state != VERBS_LINK_READY || !has_slot(link))
        return;
    account(link, &request, true);
    post_requests(link, &request);
}

static void retire(verbs_link_t *link, uint64_t completed)
{
    verbs_iface_t *iface = link->iface;
    verbs_bounce_t *bounce;

    if (link->last_signalled > link->completed && link->last_signalled <= completed)
        set_signalled(iface, -1);
    iface->posted -= (unsigned)(completed - link->completed);
    link->completed = completed;
    while ((bounce = ucs_list_first(&link->in_flight, verbs_bounce_t, node)) != NULL &&
           bounce->sequence <= completed)
        free_bounce(iface, bounce);
}

void verbs_link_release_sends(verbs_link_t *link)
{
    retire(link, link->posted);
    ucs_list_move_all(&link->iface->free_bounces, &link->to_post);
    link->gathering = NULL;
}

static void handle_completion(verbs_link_t *link, const struct ibv_wc *completion)
{
    if (completion->status == IBV_WC_RETRY_EXC_ERR) {
        verbs_link_break(link, UCS_ERR_ENDPOINT_TIMEOUT,
                         "the peer does not answer on %s: it has ended, or the network is down",
                         link->base.netdev);
    } else if (completion->status != IBV_WC_SUCCESS) {
        verbs_link_break(link, UCS_ERR_CONNECTION_RESET, "the queue pair on %s failed: %s",
                         link->base.netdev, ibv_wc_status_str(completion->status));
    } else {
        retire(link, completion->wr_id);
        if (link->is_closed && link->completed == link->posted && link->owed_control == 0 &&
            ucs_list_is_empty(&link->to_post))
            verbs_link_break(link, UCS_ERR_CANCELED, "closed");
    }
}

unsigned verbs_sends_reap(verbs_iface_t *iface)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    unsigned total = 0;
    int count;

    do {
        count = ibv_poll_cq(iface->send_queue.cq, VERBS_POLL_BATCH, completions);
        for (int i = 0; i < count; i++, total++) {
            verbs_link_t *link = ucs_map_get(&iface->by_qp, 0, completions[i].qp_num);
            if (link != NULL)
                handle_completion(link, &completions[i]);
        }
    } while (count == VERBS_POLL_BATCH);
    return total;
}

/* ---- The worker's side ---- */

static bool can_gather(const verbs_link_t *link, size_t length)
{
    return link->gathering != NULL && length <= MAX_GATHERED &&
           ucs_round_up(link->gathering->length, 8) + length <= VERBS_MAX_BODY;
}

void verbs_link_await_room(verbs_link_t *link)
{
    link->wants_room = true;
    verbs_enlist(&link->iface->waiting, &link->waiting);
}

static void queue_bounce(verbs_link_t *link, verbs_bounce_t *bounce, size_t length)
{
    verbs_iface_t *iface = link->iface;

    if (link->burst_poll != iface->polls)
        link->burst = 0;
    link->burst_poll = iface->polls;

    bool gathers = ++link->burst > BURST && length <= MAX_GATHERED;
    if (gathers && link->gathering != NULL)
        verbs_link_post(link);
    link->unhandled++;
    ucs_list_append(&link->to_post, &bounce->node);
    link->gathering = gathers ? bounce : NULL;
    if (gathers) {
        verbs_link_post_later(link);
        iface->needs_tick = true;
    } else {
        verbs_link_post(link);
    }
}

bool verbs_send(uct_link_t *base, unsigned type, uint64_t word, const void *body, size_t length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;
    verbs_bounce_t *bounce = NULL;

    verbs_lock(iface);
    if (ucs_likely(link->state == VERBS_LINK_READY)) {
        if (can_gather(link, length)) {
            bounce = link->gathering;
            ucs_copy(add_record(bounce, type, word, length), body, length);
        } else if (verbs_window_is_open(link) && (bounce = take_bounce(iface)) != NULL) {
            ucs_copy(add_record(bounce, type, word, length), body, length);
            queue_bounce(link, bounce, length);
        }
    }
    if (ucs_likely(bounce != NULL))
        ucs_count(iface->base.worker.counters, UCS_COUNTER_VERBS_TX_BYTES, length);
    else
        verbs_link_await_room(link);
    verbs_unlock(iface);
    return bounce != NULL;
}

void *verbs_reserve(uct_link_t *base, size_t *length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;

    *length = ucs_size_min(*length, VERBS_MAX_BODY);
    verbs_lock(iface);
    bool has_room = link->state == VERBS_LINK_READY &&
                    (verbs_window_is_open(link) || can_gather(link, *length)) &&
                    (iface->reserved != NULL || (iface->reserved = take_bounce(iface)) != NULL);
    if (!has_room)
        verbs_link_await_room(link);
    verbs_unlock(iface);
    return has_room ? ((verbs_record_t *)iface->reserved->data)->body : NULL;
}

void verbs_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;
    verbs_bounce_t *bounce = iface->reserved;

    verbs_lock(iface);
    if (can_gather(link, length)) {
        ucs_copy(add_record(link->gathering, type, word, length),
                 ((verbs_record_t *)bounce->data)->body, length);
    } else if (link->state == VERBS_LINK_READY) {
        /* If the tick posted what this was to join, the window is exceeded by one. */
        iface->reserved = NULL;
        add_record(bounce, type, word, length);
        queue_bounce(link, bounce, length);
    }
    ucs_count(iface->base.worker.counters, UCS_COUNTER_VERBS_TX_BYTES, length);
    verbs_unlock(iface);
}

/* Credits that came back say as much as a completion. */
static bool has_arrived(const verbs_link_t *link)
{
    return link->unhandled == 0 || link->peer_left || link->state == VERBS_LINK_DEAD ||
           (link->completed == link->posted && ucs_list_is_empty(&link->to_post));
}

bool verbs_is_flushed(uct_link_t *base)
{
    verbs_link_t *link = (verbs_link_t *)base;

    verbs_lock(link->iface);
    bool is_flushed = has_arrived(link);
    if (!is_flushed) {
        verbs_link_post(link);
        if (link->last_signalled < link->posted && ucs_list_is_empty(&link->to_post))
            verbs_link_probe(link);
        link->wants_flush = true;
        verbs_enlist(&link->iface->waiting, &link->waiting);
    }
    verbs_unlock(link->iface);
    return is_flushed;
}

bool verbs_wait_is_over(verbs_iface_t *iface)
{
    bool has_bounce =
        !ucs_list_is_empty(&iface->free_bounces) || iface->chunk_count < iface->max_chunks;
    bool is_over = false;

    ucs_list_for_each_safe (link, &iface->waiting, verbs_link_t, waiting) {
        bool has_room = link->wants_room && verbs_window_is_open(link) && has_bounce;
        /* With nothing more due to complete, a flush has to ask again to get a probe posted. */
        bool may_be_flushed =
            link->wants_flush && (has_arrived(link) || link->last_signalled <= link->completed);

        if (link->state == VERBS_LINK_READY && (has_room || may_be_flushed)) {
            link->wants_room = false;
            link->wants_flush = false;
            ucs_list_detach(&link->waiting);
            is_over = true;
        }
    }
    return is_over;
}

/* Posts a link's sends on its path, and takes their completions. */
#include <uct/verbs/verbs.h>

#define SIGNAL_EVERY 16
#define POST_BATCH 16

static bool add_chunk(verbs_hub_t *hub)
{
    if (hub->chunk_count < hub->max_chunks &&
        verbs_chunk_create(&hub->chunks[hub->chunk_count], hub->port->adapter, VERBS_CHUNK_BOUNCES,
                           &hub->free_bounces)) {
        hub->chunk_count++;
        return true;
    }
    hub->max_chunks = hub->chunk_count;
    return false;
}

verbs_bounce_t *verbs_hub_take_bounce(verbs_hub_t *hub)
{
    if (ucs_unlikely(ucs_list_is_empty(&hub->free_bounces))) {
        verbs_hub_reap(hub);
        if (ucs_list_is_empty(&hub->free_bounces) && !add_chunk(hub))
            return NULL;
    }

    /* The last one freed is still in the cache. */
    verbs_bounce_t *bounce = ucs_container_of(hub->free_bounces.previous, verbs_bounce_t, node);
    ucs_list_remove(&bounce->node);
    bounce->length = 0;
    return bounce;
}

static void set_signalled(verbs_iface_t *iface, int change)
{
    unsigned paths = atomic_load_explicit(&iface->signalled, memory_order_relaxed);

    atomic_store_explicit(&iface->signalled, paths + (unsigned)change, memory_order_relaxed);
}

static bool has_slot(const verbs_path_t *path)
{
    return path->posted - path->completed < VERBS_LINK_DEPTH &&
           path->link->hub->posted < VERBS_SEND_CQ_LENGTH && path->link->state == VERBS_LINK_READY;
}

/* Numbers a request. A failure completes even unsignalled ones, so all count against the queue. */
static UCS_F_ALWAYS_INLINE void add(verbs_path_t *path, verbs_chain_t *chain, verbs_work_t work)
{
    verbs_link_t *link = path->link;

    work.id = ++path->posted;
    if (++link->hub->posted > VERBS_SEND_CQ_LENGTH / 2 || work.is_signalled ||
        path->posted - path->last_signalled >= SIGNAL_EVERY) {
        work.is_signalled = true;
        set_signalled(link->iface, path->last_signalled <= path->completed);
        path->last_signalled = path->posted;
    }
    verbs_chain_add(chain, &work);
}

static void ring(verbs_link_t *link, verbs_chain_t *chain)
{
    int error = verbs_chain_post(chain);

    verbs_count(link->iface, UCS_COUNTER_VERBS_WORK_REQUESTS, chain->count);
    verbs_count(link->iface, UCS_COUNTER_VERBS_DOORBELLS, 1);
    if (ucs_unlikely(error != 0))
        verbs_link_break(link, UCS_ERR_IO_ERROR, "%s refused a send: %s", link->base.netdev,
                         verbs_error_text(error));
}

static void add_send(verbs_path_t *path, verbs_chain_t *chain, verbs_bounce_t *bounce)
{
    verbs_link_t *link = path->link;
    bool is_inline = bounce->length <= path->qp.max_inline;

    verbs_window_tell(link, bounce);
    add(path, chain,
        (verbs_work_t){.opcode = IBV_WR_SEND,
                       .is_signalled = !is_inline || link->is_closed || !link->sends_connected,
                       .is_inline = is_inline,
                       .part = {(uintptr_t)bounce->data, bounce->length, bounce->lkey}});

    /* An inline bounce buffer is copied by the post, which comes before the lock is let go. */
    bounce->sequence = path->posted;
    ucs_list_move(is_inline ? &link->hub->free_bounces : &path->in_flight, &bounce->node);
}

static bool can_post(const verbs_path_t *path)
{
    return !ucs_list_is_empty(&path->to_post) && has_slot(path);
}

void verbs_path_post(verbs_path_t *path)
{
    if (ucs_unlikely(!has_slot(path)))
        verbs_hub_reap(path->link->hub);
    while (can_post(path)) {
        verbs_chain_t chain;

        verbs_chain_start(&chain, &path->qp);
        while (chain.count < POST_BATCH && can_post(path))
            add_send(path, &chain, ucs_container_of(path->to_post.next, verbs_bounce_t, node));
        ring(path->link, &chain);
    }
}

/* A write of no bytes. The peer's adapter answers it, even while its process is busy or stopped. */
void verbs_path_probe(verbs_path_t *path)
{
    verbs_chain_t chain;

    if (!has_slot(path))
        return;
    verbs_chain_start(&chain, &path->qp);
    add(path, &chain, (verbs_work_t){.opcode = IBV_WR_RDMA_WRITE, .is_signalled = true});
    ring(path->link, &chain);
}

static void retire(verbs_path_t *path, uint64_t completed)
{
    verbs_hub_t *hub = path->link->hub;
    verbs_bounce_t *bounce;

    if (path->last_signalled > path->completed && path->last_signalled <= completed)
        set_signalled(hub->iface, -1);
    hub->posted -= (unsigned)(completed - path->completed);
    path->completed = completed;
    while ((bounce = ucs_list_first(&path->in_flight, verbs_bounce_t, node)) != NULL &&
           bounce->sequence <= completed)
        ucs_list_move(&hub->free_bounces, &bounce->node);
}

void verbs_path_release_sends(verbs_path_t *path)
{
    retire(path, path->posted);
    ucs_list_move_all(&path->link->hub->free_bounces, &path->to_post);
}

static void handle_completion(verbs_path_t *path, const struct ibv_wc *completion)
{
    verbs_link_t *link = path->link;

    if (completion->status == IBV_WC_RETRY_EXC_ERR) {
        verbs_link_break(link, UCS_ERR_ENDPOINT_TIMEOUT,
                         "the peer does not answer on %s: it has ended, or the network is down",
                         link->base.netdev);
    } else if (completion->status != IBV_WC_SUCCESS) {
        verbs_path_break_link(path, ibv_wc_status_str(completion->status));
    } else {
        retire(path, completion->wr_id);
        if (ucs_unlikely(link->is_closed))
            verbs_link_review_close(link);
    }
}

unsigned verbs_hub_reap(verbs_hub_t *hub)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    unsigned total = 0;
    int count;

    do {
        count = verbs_queue_poll(&hub->send_queue, VERBS_POLL_BATCH, completions);
        for (int i = 0; i < count; i++, total++) {
            verbs_path_t *path = ucs_map_get(&hub->by_qp, 0, completions[i].qp_num);
            if (path != NULL)
                handle_completion(path, &completions[i]);
        }
    } while (count == VERBS_POLL_BATCH);
    verbs_count(hub->iface, UCS_COUNTER_VERBS_COMPLETIONS, total);
    return total;
}

unsigned verbs_sends_reap(verbs_iface_t *iface)
{
    unsigned total = 0;

    for (unsigned hubs = iface->connected_hubs; hubs != 0;)
        total += verbs_hub_reap(verbs_next_hub(iface, &hubs));
    return total;
}

/*
 * RDMA reads and writes. A transfer is cut into one stripe for each flow of each rail, and a stripe
 * into requests: one for each run of a batch, and none longer than both adapters take. They are
 * posted in chains, with one completion for a stripe's share of a chain. If any fails, the transfer
 * ends with an error once the adapters have let go of its buffer, and the protocols move the data
 * by message.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/memcheck.h>

#include <stdlib.h>

#define POST_BATCH 32
#define STRIPE_ALIGNMENT 4096

/* Above the address of its stripe, the id of a request counts those that its completion ends. */
#define COUNT_SHIFT 56

typedef struct transfer transfer_t;

typedef struct {
    ucs_list_t node; /* on its path, until it ends */
    transfer_t *transfer;
    verbs_path_t *path;
    const uct_run_t *run; /* these three move on as it is posted */
    size_t in_run;
    size_t left;
    uint32_t lkey;
    uint32_t rkey;
    unsigned posted;
    bool needs_read_back;
} stripe_t;

struct transfer {
    ucs_list_t node; /* on ended_transfers */
    verbs_link_t *link;
    uct_completion_t *completion;
    verbs_registration_t *registration; /* from the cache; NULL for a batch */
    uct_run_t only_run;
    uint64_t remote; /* the address of the key's range */
    enum ibv_wr_opcode opcode;
    size_t length;
    ucs_status_t status;
    unsigned open_stripes;
    stripe_t stripes[];
};

static verbs_rail_t *rail_of(const verbs_path_t *path)
{
    return &path->link->iface->rails[path->port->adapter->index];
}

static void count_posted(verbs_path_t *path, int change)
{
    path->posted += (uint64_t)change;
    rail_of(path)->posted += (unsigned)change;
    path->link->iface->bulk_posted += (unsigned)change;
}

static void end_stripe(stripe_t *stripe, ucs_status_t status)
{
    transfer_t *transfer = stripe->transfer;

    ucs_list_remove(&stripe->node);
    if (transfer->status == UCS_OK)
        transfer->status = status;
    if (--transfer->open_stripes > 0)
        return;
    transfer->link->transfers--;
    ucs_list_append(&transfer->link->iface->ended_transfers, &transfer->node);
}

static bool is_all_posted(const stripe_t *stripe)
{
    return stripe->left == 0 && !stripe->needs_read_back;
}

static void fail_path(verbs_path_t *path, bool is_unreachable, const char *why)
{
    ucs_log(UCS_LOG_LEVEL_DEBUG, "rc_verbs: a transfer on %s failed: %s", path->port->name, why);
    if (is_unreachable)
        verbs_path_avoid(path, true, why);
    else
        path->state = VERBS_PATH_FAILED;
    ucs_list_enlist(&path->link->iface->busy_paths, &path->busy);
}

static void reap(const verbs_iface_t *iface, verbs_rail_t *rail)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count;

    do {
        count = verbs_queue_poll(&rail->queue, VERBS_POLL_BATCH, completions);
        verbs_count(iface, UCS_COUNTER_RDMA_COMPLETIONS, (unsigned)count);
        for (int i = 0; i < count; i++) {
            stripe_t *stripe = (stripe_t *)(completions[i].wr_id & (UCS_BIT(COUNT_SHIFT) - 1));
            unsigned ended = (unsigned)(completions[i].wr_id >> COUNT_SHIFT);
            enum ibv_wc_status status = completions[i].status;

            if (stripe->path->state != VERBS_PATH_READY)
                continue;
            if (status != IBV_WC_SUCCESS) {
                fail_path(stripe->path, status == IBV_WC_RETRY_EXC_ERR, ibv_wc_status_str(status));
                continue;
            }
            count_posted(stripe->path, -(int)ended);
            stripe->posted -= ended;
            if (stripe->posted == 0 && is_all_posted(stripe))
                end_stripe(stripe, UCS_OK);
        }
    } while (count == VERBS_POLL_BATCH);
}

/* Stops a path, and ends its stripes. */
static void abort_path(verbs_path_t *path, ucs_status_t status)
{
    ucs_async_lock();
    verbs_path_stop(path);
    if (path->state <= VERBS_PATH_READY)
        path->state = VERBS_PATH_FAILED;
    ucs_async_unlock();

    /* Completions that are still queued point to the stripes. */
    if (path->posted > 0)
        reap(path->link->iface, rail_of(path));
    count_posted(path, -(int)path->posted);
    ucs_list_move_all(&path->in_flight, &path->to_post);
    ucs_list_for_each_safe (stripe, &path->in_flight, stripe_t, node)
        end_stripe(stripe, status);
    ucs_list_detach(&path->busy);
}

static verbs_work_t next_request(stripe_t *stripe)
{
    if (stripe->left > 0 && stripe->in_run == stripe->run->length) {
        stripe->run++;
        stripe->in_run = 0;
    }

    const uct_run_t *run = stripe->run;
    size_t length = ucs_size_min(ucs_size_min(stripe->left, run->length - stripe->in_run),
                                 stripe->path->max_transfer);
    verbs_work_t work = {
        .id = (uintptr_t)stripe,
        .opcode = stripe->transfer->opcode,
        .part = {(uintptr_t)run->local + stripe->in_run, (uint32_t)length, stripe->lkey},
        .remote = stripe->transfer->remote + run->offset + stripe->in_run,
        .rkey = stripe->rkey};
    if (length == 0) {
        const verbs_buffer_t *sink = &rail_of(stripe->path)->sink;

        work.part = (struct ibv_sge){(uintptr_t)sink->base, 1, sink->mr->lkey};
        work.opcode = IBV_WR_RDMA_READ;
        work.remote--;
        stripe->needs_read_back = false;
    }
    stripe->in_run += length;
    stripe->left -= length;
    stripe->posted++;
    return work;
}

static bool can_post(const verbs_path_t *path)
{
    return path->state == VERBS_PATH_READY && !ucs_list_is_empty(&path->to_post) &&
           path->posted < VERBS_PATH_DEPTH && rail_of(path)->posted < VERBS_BULK_CQ_LENGTH;
}

/* For a path that could post a moment ago. The async thread may have failed it since. */
static void post_batch(verbs_path_t *path)
{
    const verbs_iface_t *iface = path->link->iface;
    verbs_chain_t chain;
    bool is_last = false;

    verbs_chain_start(&chain, &path->qp);
    for (unsigned ended = 0; !is_last;) {
        stripe_t *stripe = ucs_container_of(path->to_post.next, stripe_t, node);
        verbs_work_t work = next_request(stripe);

        count_posted(path, 1);
        if (is_all_posted(stripe))
            ucs_list_append(&path->in_flight, ucs_list_pop(&path->to_post));
        is_last = chain.count + 1 == POST_BATCH || !can_post(path);
        if (is_all_posted(stripe) || is_last) {
            work.is_signalled = true;
            work.id |= (uint64_t)(chain.count + 1 - ended) << COUNT_SHIFT;
            ended = chain.count + 1;
        }
        verbs_chain_add(&chain, &work);
    }

    int error = verbs_chain_post(&chain);
    verbs_count(iface, UCS_COUNTER_RDMA_WORK_REQUESTS, chain.count);
    verbs_count(iface, UCS_COUNTER_RDMA_DOORBELLS, 1);
    if (error != 0)
        fail_path(path, false, verbs_error_text(error));
}

static bool may_post_for_epoch(verbs_path_t *path)
{
    if (path->state != VERBS_PATH_READY)
        return false;
    if (path->needed_epoch < 0 || path->needed_epoch == path->epoch)
        return true;
    fail_path(path, false, "the peer has revoked a key");
    return false;
}

static void post(verbs_path_t *path)
{
    while (may_post_for_epoch(path) && can_post(path))
        post_batch(path);
    if (!ucs_list_is_empty(&path->to_post) || path->state > VERBS_PATH_READY)
        ucs_list_enlist(&path->link->iface->busy_paths, &path->busy);
}

void verbs_bulk_advance(verbs_iface_t *iface)
{
    ucs_list_t turn;

    for (unsigned i = 0; i < iface->transport->adapter_count; i++) {
        if (iface->rails[i].posted > 0)
            reap(iface, &iface->rails[i]);
    }

    ucs_list_take_all(&turn, &iface->busy_paths);
    ucs_list_drain (path, &turn, verbs_path_t, busy) {
        post(path);
        if (path->state > VERBS_PATH_READY)
            abort_path(path, UCS_ERR_IO_ERROR);
    }
}

bool verbs_bulk_is_due(const verbs_iface_t *iface)
{
    ucs_list_for_each (path, &iface->busy_paths, verbs_path_t, busy) {
        if (can_post(path) || path->state > VERBS_PATH_READY)
            return true;
    }
    return false;
}

unsigned verbs_bulk_complete(verbs_iface_t *iface, const verbs_link_t *link)
{
    unsigned count = 0;
    ucs_list_t turn;

    ucs_list_take_all(&turn, &iface->ended_transfers);
    ucs_list_drain (transfer, &turn, transfer_t, node) {
        if (link != NULL && transfer->link != link) {
            ucs_list_append(&iface->ended_transfers, &transfer->node);
            continue;
        }
        if (transfer->status == UCS_OK)
            verbs_count(iface, UCS_COUNTER_VERBS_RDMA_BYTES, transfer->length);
        if (transfer->registration != NULL)
            verbs_registration_put(transfer->registration);
        transfer->completion->done(transfer->completion, transfer->status);
        free(transfer);
        count++;
    }
    return count;
}

void verbs_bulk_review(verbs_link_t *link)
{
    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->state > VERBS_PATH_READY)
            abort_path(path, UCS_ERR_IO_ERROR);
    }
}

void verbs_bulk_cancel(verbs_link_t *link, ucs_status_t status)
{
    link->refuses_transfers = true;
    ucs_list_for_each_safe (path, &link->paths, verbs_path_t, node) {
        abort_path(path, status);
        ucs_async_lock();
        verbs_path_destroy(path);
        ucs_async_unlock();
    }
    verbs_bulk_complete(link->iface, link);
}

/* The best local port for a peer's that `used` does not hold yet, or NULL. */
static verbs_port_t *next_port(const verbs_link_t *link, const verbs_ranking_t *ranking,
                               const verbs_site_t *site, unsigned *used)
{
    verbs_kinship_t closest = VERBS_OTHER_NETWORK;
    verbs_port_t *best = NULL;

    /* The link's own pair is known to work, where the addresses suggested another. */
    if (link->terms.took_detour && site->port == link->peer.port &&
        !(*used & UCS_BIT(link->hub->port->index)))
        best = link->hub->port;
    for (unsigned i = 0; (best == NULL || closest != VERBS_OTHER_NETWORK) && i < ranking->count;
         i++) {
        verbs_port_t *port = &link->iface->transport->ports[ranking->ports[i]];
        verbs_kinship_t kinship = verbs_kinship(port, site);

        if (kinship > closest && port->is_up && !(*used & UCS_BIT(port->index))) {
            closest = kinship;
            best = port;
        }
    }
    if (best != NULL)
        *used |= (unsigned)UCS_BIT(best->index);
    return best;
}

/*
 * An adapter acknowledges a write before it is in memory. What follows through the same adapter to
 * the same memory stays behind it; otherwise only reading a byte back shows that it has landed.
 */
static bool needs_read_back(const transfer_t *transfer, const verbs_key_t *key, unsigned port)
{
    return transfer->opcode == IBV_WR_RDMA_WRITE && (key->flags & UCT_ACCESS_READ) &&
           ((key->flags & VERBS_KEY_UNORDERED) || port != transfer->link->peer.port);
}

static unsigned most_stripes(size_t length)
{
    return (unsigned)ucs_size_clamp(length / VERBS_MIN_STRIPE, 1,
                                    (size_t)VERBS_MAX_RAILS * VERBS_MAX_FLOWS);
}

/* A path takes the borrowed keys of one epoch. After any other, it has to be opened anew. */
static bool admit_key(verbs_path_t *path, const verbs_key_t *key)
{
    if (!(key->flags & VERBS_KEY_BORROWED))
        return true;
    if (path->needed_epoch >= 0 && path->needed_epoch != key->epoch) {
        fail_path(path, false, "the peer has revoked a key");
        return false;
    }
    path->needed_epoch = key->epoch;
    return true;
}

/* Returns whether it added any stripe. */
static bool add_rail(transfer_t *transfer, const verbs_key_t *key, const verbs_key_rail_t *rail,
                     verbs_port_t *port, uint32_t lkey, unsigned flows)
{
    unsigned before = transfer->open_stripes;

    for (unsigned flow = 0; flow < flows; flow++) {
        verbs_path_t *path = verbs_path_find(transfer->link, port, &rail->site, flow);

        if (path != NULL && admit_key(path, key))
            transfer->stripes[transfer->open_stripes++] =
                (stripe_t){.transfer = transfer,
                           .path = path,
                           .lkey = lkey,
                           .rkey = rail->rkey,
                           .needs_read_back = needs_read_back(transfer, key, rail->site.port)};
    }
    return transfer->open_stripes > before;
}

/* A region's registration must not be changed. */
static const verbs_keys_t *keys_on(transfer_t *transfer, const verbs_registration_t *local,
                                   const verbs_adapter_t *adapter)
{
    if (transfer->registration != NULL)
        return verbs_registration_on(transfer->registration, adapter,
                                     &transfer->link->iface->cache);
    return local->keyed_by & UCS_BIT(adapter->index) ? &local->keys[adapter->index] : NULL;
}

/* Pairs the ports nearest to each buffer, in order. */
static void choose_rails(transfer_t *transfer, const verbs_key_t *key,
                         const verbs_registration_t *local)
{
    unsigned wanted = (unsigned)ucs_size_min(
        verbs_rails_for(transfer->link->iface->transport, transfer->length), key->rail_count);
    unsigned most_flows = most_stripes(transfer->length) / wanted;
    unsigned used = 0;

    for (unsigned i = 0, rails = 0; i < key->rail_count && rails < wanted; i++) {
        const verbs_key_rail_t *rail = &key->rails[i];
        verbs_port_t *port = next_port(transfer->link, &local->ranking, &rail->site, &used);

        if (port == NULL ||
            (rails > 0 && !verbs_ports_are_equal(port, transfer->stripes[0].path->port)))
            continue;

        const verbs_keys_t *keys = keys_on(transfer, local, port->adapter);
        rails += keys != NULL && add_rail(transfer, key, rail, port, keys->lkey,
                                          (unsigned)ucs_size_min(port->flows, most_flows));
    }
}

static void post_stripes(transfer_t *transfer, const uct_run_t *run)
{
    unsigned count = transfer->open_stripes;
    size_t share = ucs_round_down(transfer->length / count, STRIPE_ALIGNMENT);
    size_t in_run = 0;

    for (unsigned i = 0; i < count; i++, in_run += share) {
        stripe_t *stripe = &transfer->stripes[i];

        while (in_run >= run->length)
            in_run -= run++->length;
        stripe->run = run;
        stripe->in_run = in_run;
        stripe->left = i + 1 < count ? share : transfer->length - i * share;
        ucs_list_append(&stripe->path->to_post, &stripe->node);
        post(stripe->path);
    }
}

static bool key_allows(const verbs_key_t *key, const uct_batch_t *batch)
{
    for (const uct_run_t *run = batch->runs; run < batch->runs + batch->count; run++) {
        if (!ucs_range_contains(0, key->length, run->offset, run->length))
            return false;
    }
    return key->flags & (batch->writes ? UCT_ACCESS_WRITE : UCT_ACCESS_READ);
}

/* Without a local handle, the batch is one run, which need not outlast the call. */
static ucs_status_t launch(verbs_link_t *link, const uct_batch_t *batch, const verbs_key_t *key,
                           ucs_memory_type_t type, uct_completion_t *completion)
{
    const verbs_registration_t *local = batch->local_handle;
    const uct_run_t *runs = batch->runs;
    transfer_t *transfer =
        malloc(sizeof(*transfer) + most_stripes(batch->length) * sizeof(stripe_t));
    if (transfer == NULL)
        return UCS_ERR_NO_MEMORY;
    *transfer = (transfer_t){.link = link,
                             .completion = completion,
                             .only_run = *runs,
                             .remote = key->address,
                             .opcode = batch->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                             .length = batch->length};
    if (local == NULL) {
        runs = &transfer->only_run;
        local = transfer->registration =
            verbs_cache_get(&link->iface->cache, runs->local, runs->length, type,
                            batch->writes ? 0 : IBV_ACCESS_LOCAL_WRITE);
    }
    if (local != NULL)
        choose_rails(transfer, key, local);
    if (transfer->open_stripes == 0) {
        if (transfer->registration != NULL)
            verbs_registration_put(transfer->registration);
        free(transfer);
        return UCS_ERR_UNSUPPORTED;
    }
    for (size_t i = 0; i < batch->count && !batch->writes && type == UCS_MEMORY_TYPE_HOST; i++)
        ucs_memcheck_mark_written(runs[i].local, runs[i].length);
    post_stripes(transfer, runs);
    return UCS_INPROGRESS;
}

static ucs_status_t start(verbs_link_t *link, const uct_batch_t *batch, ucs_memory_type_t type,
                          uct_completion_t *completion)
{
    verbs_key_t key;

    if (!verbs_key_unpack(batch->key, &key) || !key_allows(&key, batch))
        return UCS_ERR_INVALID_PARAM;
    if (batch->length == 0)
        return UCS_OK;

    verbs_lock(link->iface);
    verbs_link_state_t state = link->state;
    if (state == VERBS_LINK_CONNECTING)
        verbs_link_await_room(link);
    bool is_open = state == VERBS_LINK_READY && !link->refuses_transfers;
    bool has_seat = is_open && verbs_seat_take(link);
    /* That keeps the seat while the buffer is being registered. */
    link->transfers += has_seat;
    verbs_unlock(link->iface);
    if (state == VERBS_LINK_CONNECTING)
        return UCS_ERR_NO_RESOURCE;
    if (!is_open)
        return UCS_ERR_NOT_CONNECTED;
    if (!has_seat)
        return UCS_ERR_EXCEEDS_LIMIT;

    ucs_status_t status = launch(link, batch, &key, type, completion);
    link->transfers -= status != UCS_INPROGRESS;
    return status;
}

ucs_status_t verbs_read(uct_link_t *base, const uct_key_t *key, size_t offset, void *to,
                        size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    const uct_batch_t one = {key, &(uct_run_t){to, offset, length}, 1, length, .writes = false};

    return start((verbs_link_t *)base, &one, type, completion);
}

ucs_status_t verbs_write(uct_link_t *base, const uct_key_t *key, size_t offset, const void *from,
                         size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    const uct_batch_t one = {key, &(uct_run_t){(void *)from, offset, length}, 1, length,
                             .writes = true};

    return start((verbs_link_t *)base, &one, type, completion);
}

ucs_status_t verbs_transfer_batch(uct_link_t *base, const uct_batch_t *batch,
                                  uct_completion_t *completion)
{
    const verbs_registration_t *local = batch->local_handle;

    /* Registering each run would cost more than copying it. */
    if (local == NULL ? batch->count > 1
                      : !batch->writes && !(local->access & IBV_ACCESS_LOCAL_WRITE))
        return UCS_ERR_BUSY;
    return start((verbs_link_t *)base, batch, UCS_MEMORY_TYPE_HOST, completion);
}

uct_read_rank_t verbs_rank_read(uct_link_t *base, const uct_key_t *key)
{
    verbs_key_t unpacked;

    return verbs_key_unpack(key, &unpacked) ? UCT_READ_FASTER : UCT_READ_IMPOSSIBLE;
}

/* The ports nearest to the buffer may be the very ones that did not reach the peer. */
static verbs_ranking_t ranking_for(const verbs_link_t *link, verbs_ranking_t ranking)
{
    for (unsigned i = ranking.count; link->terms.took_detour && --i > 0;) {
        if (ranking.ports[i] == link->hub->port->index) {
            ranking.ports[i] = ranking.ports[i - 1];
            ranking.ports[i - 1] = link->hub->port->index;
        }
    }
    return ranking;
}

ucs_status_t verbs_register_buffer(uct_link_t *base, const void *address, size_t length,
                                   ucs_memory_type_t type, uct_key_t *key, void **handle)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;

    verbs_lock(iface);
    bool is_ready = link->state == VERBS_LINK_READY;
    bool has_seat = is_ready && verbs_seat_take(link);
    verbs_unlock(iface);
    if (!has_seat)
        return is_ready ? UCS_ERR_EXCEEDS_LIMIT : UCS_ERR_NOT_CONNECTED;

    verbs_registration_t *registration =
        verbs_cache_get(&iface->cache, address, length, type, IBV_ACCESS_REMOTE_READ);
    if (registration == NULL)
        return UCS_ERR_UNSUPPORTED;

    verbs_ranking_t ranking = ranking_for(link, registration->ranking);
    ucs_status_t status = verbs_key_make(iface->transport, registration, length, &ranking,
                                         &iface->cache, link->epoch, key);
    if (status != UCS_OK) {
        verbs_registration_put(registration);
        return status;
    }
    *handle = registration;
    return UCS_OK;
}

/* Other reads, of the same buffer or with borrowed keys, fail too and get their data by message. */
void verbs_invalidate_buffer(uct_link_t *base, void *handle, bool abandoned)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_registration_t *registration = handle;

    if (abandoned && registration->is_borrowed) {
        ucs_async_lock();
        verbs_paths_revoke(link);
        ucs_async_unlock();
    } else if (abandoned) {
        verbs_cache_drop(&link->iface->cache, registration);
        verbs_registration_revoke(registration);
    }
    verbs_registration_put(registration);
}

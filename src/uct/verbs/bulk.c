/*
 * RDMA reads and writes. A transfer is cut into one stripe for each rail, and a stripe into
 * requests: one for each run of a batch, and none longer than both adapters take. They are posted
 * in chains, with one completion for a stripe's share of a chain. If any fails, the transfer ends
 * with an error once the adapters have let go of its buffer, and the protocols move the data by
 * message.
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
    stripe_t stripes[VERBS_MAX_RAILS];
};

static verbs_rail_t *rail_of(const verbs_path_t *path)
{
    return &path->link->iface->rails[path->port->adapter->index];
}

static void count_posted(verbs_path_t *path, int change)
{
    path->posted += (unsigned)change;
    rail_of(path)->posted += (unsigned)change;
    path->link->iface->bulk_posted += (unsigned)change;
}

static void end_stripe(stripe_t *stripe, ucs_status_t status)
{
    transfer_t *transfer = stripe->transfer;

    ucs_list_remove(&stripe->node);
    if (transfer->status == UCS_OK)
        transfer->status = status;
    if (--transfer->open_stripes == 0)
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
        verbs_path_give_up(path, why);
    else
        path->state = VERBS_PATH_FAILED;
    verbs_enlist(&path->link->iface->busy_paths, &path->busy);
}

static void reap(verbs_rail_t *rail)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count;

    do {
        count = ibv_poll_cq(rail->queue.cq, VERBS_POLL_BATCH, completions);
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
        reap(rail_of(path));
    count_posted(path, -(int)path->posted);
    ucs_list_move_all(&path->in_flight, &path->to_post);
    ucs_list_for_each_safe (stripe, &path->in_flight, stripe_t, node)
        end_stripe(stripe, status);
    ucs_list_detach(&path->busy);
}

static void describe(stripe_t *stripe, struct ibv_send_wr *request, struct ibv_sge *part)
{
    if (stripe->left > 0 && stripe->in_run == stripe->run->length) {
        stripe->run++;
        stripe->in_run = 0;
    }

    const uct_run_t *run = stripe->run;
    size_t length = ucs_size_min(ucs_size_min(stripe->left, run->length - stripe->in_run),
                                 stripe->path->max_transfer);
    *part =
        (struct ibv_sge){(uintptr_t)run->local + stripe->in_run, (uint32_t)length, stripe->lkey};
    *request = (struct ibv_send_wr){
        .wr_id = (uintptr_t)stripe,
        .sg_list = part,
        .num_sge = 1,
        .opcode = stripe->transfer->opcode,
        .wr.rdma = {stripe->transfer->remote + run->offset + stripe->in_run, stripe->rkey}};
    if (length == 0) {
        const verbs_buffer_t *sink = &rail_of(stripe->path)->sink;

        *part = (struct ibv_sge){(uintptr_t)sink->base, 1, sink->mr->lkey};
        request->opcode = IBV_WR_RDMA_READ;
        request->wr.rdma.remote_addr--;
        stripe->needs_read_back = false;
    }
    stripe->in_run += length;
    stripe->left -= length;
    stripe->posted++;
}

static bool can_post(const verbs_path_t *path)
{
    return path->state == VERBS_PATH_READY && !ucs_list_is_empty(&path->to_post) &&
           path->posted < VERBS_PATH_DEPTH && rail_of(path)->posted < VERBS_BULK_CQ_LENGTH;
}

static void post_batch(verbs_path_t *path)
{
    struct ibv_send_wr requests[POST_BATCH];
    struct ibv_sge parts[POST_BATCH];
    struct ibv_send_wr *bad;

    for (unsigned count = 0, ended = 0; count < POST_BATCH && can_post(path); count++) {
        stripe_t *stripe = ucs_list_first(&path->to_post, stripe_t, node);

        describe(stripe, &requests[count], &parts[count]);
        count_posted(path, 1);
        if (count > 0)
            requests[count - 1].next = &requests[count];
        if (is_all_posted(stripe))
            ucs_list_append(&path->in_flight, ucs_list_pop(&path->to_post));
        if (is_all_posted(stripe) || count + 1 == POST_BATCH || !can_post(path)) {
            requests[count].send_flags = IBV_SEND_SIGNALED;
            requests[count].wr_id |= (uint64_t)(count + 1 - ended) << COUNT_SHIFT;
            ended = count + 1;
        }
    }

    int error = ibv_post_send(path->qp, requests, &bad);
    if (error != 0)
        fail_path(path, false, verbs_error_text(error));
}

static void post(verbs_path_t *path)
{
    while (can_post(path))
        post_batch(path);
    if (!ucs_list_is_empty(&path->to_post) || path->state > VERBS_PATH_READY)
        verbs_enlist(&path->link->iface->busy_paths, &path->busy);
}

void verbs_bulk_advance(verbs_iface_t *iface)
{
    ucs_list_t turn;

    for (unsigned i = 0; i < iface->transport->adapter_count; i++) {
        if (iface->rails[i].posted > 0)
            reap(&iface->rails[i]);
    }

    ucs_list_init(&turn);
    ucs_list_move_all(&turn, &iface->busy_paths);
    while (!ucs_list_is_empty(&turn)) {
        verbs_path_t *path = ucs_container_of(ucs_list_pop(&turn), verbs_path_t, busy);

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

    ucs_list_init(&turn);
    ucs_list_move_all(&turn, &iface->ended_transfers);
    while (!ucs_list_is_empty(&turn)) {
        transfer_t *transfer = ucs_container_of(ucs_list_pop(&turn), transfer_t, node);

        if (link != NULL && transfer->link != link) {
            ucs_list_append(&iface->ended_transfers, &transfer->node);
            continue;
        }
        if (transfer->status == UCS_OK)
            ucs_count(iface->base.worker.counters, UCS_COUNTER_VERBS_RDMA_BYTES, transfer->length);
        if (transfer->registration != NULL)
            verbs_cache_put(transfer->registration);
        transfer->completion->done(transfer->completion, transfer->status);
        free(transfer);
        count++;
    }
    return count;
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

/* The best local port in a fabric that `used` does not hold yet, or NULL. */
static const verbs_port_t *next_port(const verbs_transport_t *transport,
                                     const verbs_ranking_t *ranking, uint16_t fabric,
                                     unsigned *used)
{
    for (unsigned i = 0; i < ranking->count; i++) {
        const verbs_port_t *port = &transport->ports[ranking->ports[i]];

        if (port->fabric == fabric && !(*used & UCS_BIT(port->index))) {
            *used |= (unsigned)UCS_BIT(port->index);
            return port;
        }
    }
    return NULL;
}

/*
 * An adapter acknowledges a write before it is in memory. What follows through the same adapter to
 * the same memory stays behind it; otherwise only reading a byte back shows that it has landed.
 */
static bool needs_read_back(const transfer_t *transfer, const verbs_key_t *key, unsigned port)
{
    return transfer->opcode == IBV_WR_RDMA_WRITE && (key->access & UCT_ACCESS_READ) &&
           (key->on_device || port != transfer->link->peer_port);
}

/* Pairs the ports nearest to each buffer, in order. A region's registration must not be changed. */
static void choose_rails(transfer_t *transfer, const verbs_key_t *key,
                         const verbs_registration_t *local)
{
    verbs_iface_t *iface = transfer->link->iface;
    unsigned wanted = verbs_rails_for(iface->transport, transfer->length);
    unsigned used = 0;

    for (unsigned i = 0; i < key->rail_count && transfer->open_stripes < wanted; i++) {
        const verbs_key_rail_t *rail = &key->rails[i];
        const verbs_port_t *port =
            next_port(iface->transport, &local->ranking, rail->fabric, &used);

        if (port == NULL || rail->port >= VERBS_MAX_PORTS ||
            (transfer->open_stripes > 0 &&
             !verbs_ports_are_equal(port, transfer->stripes[0].path->port)))
            continue;

        struct ibv_mr *mr =
            transfer->registration == NULL
                ? local->mrs[port->adapter->index]
                : verbs_registration_on(transfer->registration, port->adapter, &iface->cache);
        verbs_path_t *path =
            mr == NULL ? NULL : verbs_path_find(transfer->link, port, (uint8_t)rail->port);
        if (path != NULL)
            transfer->stripes[transfer->open_stripes++] =
                (stripe_t){.transfer = transfer,
                           .path = path,
                           .lkey = mr->lkey,
                           .rkey = rail->rkey,
                           .needs_read_back = needs_read_back(transfer, key, rail->port)};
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
    return key->access & (batch->writes ? UCT_ACCESS_WRITE : UCT_ACCESS_READ);
}

/* Without a local handle, the batch is one run, which need not outlast the call. */
static ucs_status_t start(verbs_link_t *link, const uct_batch_t *batch, ucs_memory_type_t type,
                          uct_completion_t *completion)
{
    const verbs_registration_t *local = batch->local_handle;
    const uct_run_t *runs = batch->runs;
    verbs_key_t key;

    if (!verbs_key_unpack(batch->key, &key) || !key_allows(&key, batch))
        return UCS_ERR_INVALID_PARAM;
    if (batch->length == 0)
        return UCS_OK;

    verbs_lock(link->iface);
    verbs_link_state_t state = link->state;
    if (state == VERBS_LINK_CONNECTING)
        verbs_link_await_room(link);
    verbs_unlock(link->iface);
    if (state == VERBS_LINK_CONNECTING)
        return UCS_ERR_NO_RESOURCE;
    if (state != VERBS_LINK_READY || link->refuses_transfers)
        return UCS_ERR_NOT_CONNECTED;

    transfer_t *transfer = malloc(sizeof(*transfer));
    if (transfer == NULL)
        return UCS_ERR_NO_MEMORY;
    *transfer = (transfer_t){.link = link,
                             .completion = completion,
                             .only_run = *runs,
                             .remote = key.address,
                             .opcode = batch->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                             .length = batch->length};
    if (local == NULL) {
        runs = &transfer->only_run;
        local = transfer->registration =
            verbs_cache_get(&link->iface->cache, runs->local, runs->length, type,
                            batch->writes ? 0 : IBV_ACCESS_LOCAL_WRITE);
    }
    if (local != NULL)
        choose_rails(transfer, &key, local);
    if (transfer->open_stripes == 0) {
        if (transfer->registration != NULL)
            verbs_cache_put(transfer->registration);
        free(transfer);
        return UCS_ERR_UNSUPPORTED;
    }
    for (size_t i = 0; i < batch->count && !batch->writes && type == UCS_MEMORY_TYPE_HOST; i++)
        ucs_memcheck_mark_written(runs[i].local, runs[i].length);
    post_stripes(transfer, runs);
    return UCS_INPROGRESS;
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

ucs_status_t verbs_register_buffer(uct_link_t *base, const void *address, size_t length,
                                   ucs_memory_type_t type, uct_key_t *key, void **handle)
{
    verbs_iface_t *iface = ((verbs_link_t *)base)->iface;
    verbs_registration_t *registration =
        verbs_cache_get(&iface->cache, address, length, type, IBV_ACCESS_REMOTE_READ);

    if (registration == NULL)
        return UCS_ERR_UNSUPPORTED;

    ucs_status_t status =
        verbs_key_pack(iface->transport, registration, length, &iface->cache, key);
    if (status == UCS_OK)
        *handle = registration;
    else
        verbs_cache_put(registration);
    return status;
}

void verbs_invalidate_buffer(uct_link_t *base, void *handle, bool abandoned)
{
    /* Other readers of the same buffer fail too, and get their data by message. */
    if (abandoned) {
        verbs_cache_drop(&((verbs_link_t *)base)->iface->cache, handle);
        verbs_registration_revoke(handle);
    }
    verbs_cache_put(handle);
}

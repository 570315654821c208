/*
 * Cross-memory attach: one copy between two processes, by the kernel.
 *
 * A put or get must end while its target computes, so it cannot use the two-core pipeline. But it
 * offers half of its bytes to the target, which copies them if it happens to be polling. An offer
 * that nobody has taken is withdrawn. One that was taken is waited for only about as long as a copy
 * takes, since the target may have been stopped; the transfer then completes from a later poll.
 *
 * The receiver of a split message offers half to its sender in the same way. That offer has a
 * ticket, which the protocol passes on, since only the protocol knows the sender's buffer.
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/memcheck.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <sched.h>

/* Below this, a second system call costs more than it saves. */
#define MIN_SHARED (64 * UCS_KIB)

/* Bounds how long a target that unmaps its memory waits for one system call of ours. */
#define MAX_MOVE (16 * UCS_MIB)

/* Bounds how long the target's progress spends on one offer. */
#define MAX_OFFER UCS_MIB

#define SPINS_PER_YIELD 1024
#define TAKER_PATIENCE_NS UCS_NS_PER_MS

/* For a revoked offer, whose taker may have entered the kernel just before. */
#define REVOKED_PATIENCE_NS (500 * UCS_NS_PER_MS)

/* One system call, for `count` ranges. Returns the number of bytes that it moved, or an error. */
static ssize_t move(shm_process_t *process, const struct iovec *here, const struct iovec *there,
                    size_t count, bool write)
{
    /* The pid of a dead process may come to mean another. */
    if (!shm_cma_is_possible(process) || process->dead)
        return UCS_ERR_UNSUPPORTED;

    ssize_t moved = write ? process_vm_writev(process->pid, here, count, there, count, 0)
                          : process_vm_readv(process->pid, here, count, there, count, 0);
    if (moved < 0 && errno != EFAULT && errno != ESRCH && errno != ENOMEM) {
        process->cma_refused = true;
        ucs_log_once(UCS_LOG_LEVEL_DIAG,
                     "cross-memory attach is refused (%s), so large transfers need progress on "
                     "both sides; to allow it, set kernel.yama.ptrace_scope=0 or give the "
                     "container CAP_SYS_PTRACE",
                     ucs_errno_text(errno));
    }
    return moved > 0 ? moved : UCS_ERR_IO_ERROR;
}

ucs_status_t shm_cma_copy(shm_process_t *process, uint64_t address, char *local, size_t length,
                          bool write)
{
    for (size_t done = 0; done < length;) {
        ssize_t moved = move(process, &(struct iovec){local + done, length - done},
                             &(struct iovec){(void *)(address + done), length - done}, 1, write);

        if (moved < 0)
            return (ucs_status_t)moved;
        done += (size_t)moved;
    }
    return UCS_OK;
}

static void end_offer(shm_link_t *link, bool is_done)
{
    if (atomic_exchange(&link->in->offer.state, is_done ? SHM_OFFER_DONE : SHM_OFFER_FAILED) ==
        SHM_OFFER_AWAITED)
        shm_ring_peer(link);
}

/* Copies the ranges of an offer that lie here, and checks them. Returns their length, or 0. */
static size_t check_offer(shm_link_t *link, size_t count, bool is_put, struct iovec *ranges)
{
    uint64_t region = link->in->offer.region;
    size_t length = 0;

    if (count > SHM_LIST_LENGTH || !shm_cma_is_allowed(link->base.iface->transport))
        return 0;
    memcpy(ranges, link->area->lists[!link->side].target, count * sizeof(*ranges));
    for (size_t i = 0; i < count; length += ranges[i++].iov_len) {
        if (ranges[i].iov_len > MAX_OFFER - length ||
            uct_region_hold(link->base.iface->worker.guard, region, (uintptr_t)ranges[i].iov_base,
                            ranges[i].iov_len,
                            is_put ? UCT_ACCESS_WRITE : UCT_ACCESS_READ) != UCS_MEMORY_TYPE_HOST)
            return 0;
    }
    return length;
}

void shm_take_offer(shm_link_t *link)
{
    shm_offer_t *offer = &link->in->offer;
    uint32_t expected = SHM_OFFER_OPEN;
    struct iovec ranges[SHM_LIST_LENGTH];

    if (!atomic_compare_exchange_strong(&offer->state, &expected, SHM_OFFER_TAKEN))
        return;

    size_t count = offer->count;
    bool is_put = offer->is_put;
    size_t length = check_offer(link, count, is_put, ranges);
    end_offer(link, length > 0 && move(link->process, ranges, link->area->lists[!link->side].origin,
                                       count, !is_put) == (ssize_t)length);
}

/* Spins while the link's offer is in one state, its taker lives, and the time has not passed. */
static void await_taker(const shm_link_t *link, uint32_t state, uint64_t patience_ns)
{
    uint64_t deadline_ns = ucs_now_ns() + patience_ns;

    for (unsigned spins = 1; link->out->offer.state == state && !link->process->dead; spins++) {
        if (spins % SPINS_PER_YIELD != 0)
            continue;
        if (ucs_now_ns() >= deadline_ns)
            return;
        sched_yield();
    }
}

/* Withdraws the offer, or waits briefly for its taker. Returns the state that it is left in. */
static uint32_t settle_offer(shm_link_t *link, uint32_t opened_as)
{
    shm_offer_t *offer = &link->out->offer;
    uint32_t state = opened_as;

    if (atomic_compare_exchange_strong(&offer->state, &state, SHM_OFFER_NONE))
        return SHM_OFFER_NONE;
    await_taker(link, SHM_OFFER_TAKEN, TAKER_PATIENCE_NS);
    state = SHM_OFFER_TAKEN;
    if (!link->process->dead &&
        atomic_compare_exchange_strong(&offer->state, &state, SHM_OFFER_AWAITED))
        return SHM_OFFER_AWAITED;
    link->gets_no_help = state != SHM_OFFER_DONE;
    return link->gets_no_help ? SHM_OFFER_FAILED : SHM_OFFER_DONE;
}

bool shm_finish_awaited(shm_link_t *link, bool is_ending)
{
    shm_offer_t *offer = &link->out->offer;
    uct_completion_t *completion = link->awaited;

    if (completion == NULL || (offer->state == SHM_OFFER_AWAITED && !is_ending))
        return false;
    /* The buffer is about to be given back, and a stopped taker must not touch it later. */
    for (size_t i = 0; i < SHM_LIST_LENGTH; i++)
        __atomic_store_n(&link->area->lists[link->side].origin[i].iov_len, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&offer->origin.iov_len, 0, __ATOMIC_SEQ_CST);
    await_taker(link, SHM_OFFER_AWAITED, REVOKED_PATIENCE_NS);
    link->gets_no_help = offer->state != SHM_OFFER_DONE;
    link->awaited = NULL;
    completion->done(completion, link->gets_no_help ? UCS_ERR_IO_ERROR : link->awaited_status);
    return true;
}

static bool may_offer(const shm_link_t *link)
{
    return !link->gets_no_help && link->awaited == NULL && shm_cma_is_possible(link->process) &&
           uct_link_has_feature(&link->base, UCS_WIRE_SHARED_COPY);
}

/* What is left of a batch. */
typedef struct {
    const uct_run_t *run;
    size_t in_run;
    size_t length;
    uint64_t base;
} rest_t;

typedef struct {
    size_t count;
    size_t length;
    shm_list_t list;
} part_t;

/* Takes as much of the next `length` bytes as one list holds. */
static void take_part(rest_t *rest, size_t length, part_t *part)
{
    length = ucs_size_min(length, rest->length);
    for (part->count = part->length = 0; part->count < SHM_LIST_LENGTH && part->length < length;
         part->count++) {
        const uct_run_t *run = rest->run;
        size_t piece = ucs_size_min(run->length - rest->in_run, length - part->length);

        part->list.origin[part->count] = (struct iovec){(char *)run->local + rest->in_run, piece};
        part->list.target[part->count] =
            (struct iovec){(void *)(rest->base + run->offset + rest->in_run), piece};
        part->length += piece;
        rest->in_run = (rest->in_run + piece) % run->length;
        rest->run += rest->in_run == 0;
    }
    rest->length -= part->length;
}

static ucs_status_t copy_part(shm_link_t *link, uint64_t region, const part_t *part, bool write)
{
    const uint64_t *live = uct_region_table_live(link->process->heap.table, region);

    /* A target that unmaps would not find this link, and so not wait for it. */
    if (!link->introduced)
        return UCS_ERR_BUSY;
    link->out->accessed = region;
    ssize_t moved =
        __atomic_load_n(live, __ATOMIC_SEQ_CST) == region
            ? move(link->process, part->list.origin, part->list.target, part->count, write)
            : UCS_ERR_INVALID_ADDR;
    link->out->accessed = 0;
    /* The target does not wait for ever. */
    if (__atomic_load_n(live, __ATOMIC_SEQ_CST) != region)
        return UCS_ERR_INVALID_ADDR;
    return moved == (ssize_t)part->length ? UCS_OK
           : moved < 0                    ? (ucs_status_t)moved
                                          : UCS_ERR_IO_ERROR;
}

static void open_offer(shm_link_t *link, uint64_t region, const part_t *part, bool write)
{
    shm_worker_area_t *peer = atomic_load_explicit(&link->peer, memory_order_acquire);
    shm_list_t *list = &link->area->lists[link->side];
    shm_offer_t *offer = &link->out->offer;

    for (size_t i = 0; i < part->count; i++) {
        list->origin[i] = part->list.origin[i];
        list->target[i] = part->list.target[i];
        if (!write)
            ucs_memcheck_mark_written(part->list.origin[i].iov_base, part->list.origin[i].iov_len);
    }
    offer->region = region;
    offer->count = (uint32_t)part->count;
    offer->is_put = write;
    offer->state = SHM_OFFER_OPEN;
    /* It is not worth waking anybody for. */
    if (peer != NULL)
        doorbell_mark(&peer->doorbell, link->out->doorbell_bit);
}

ucs_status_t shm_cma_share_copy(shm_link_t *link, const shm_key_t *where, const uct_batch_t *batch,
                                uct_completion_t *completion)
{
    rest_t rest = {batch->runs, 0, batch->length, where->address};
    uint32_t state = SHM_OFFER_NONE;
    ucs_status_t status = UCS_OK;
    part_t offered;
    part_t own;

    while (status == UCS_OK && rest.length >= MIN_SHARED && may_offer(link)) {
        take_part(&rest, ucs_size_min(ucs_round_up(rest.length / 2, UCS_CACHE_LINE), MAX_OFFER),
                  &own);
        take_part(&rest, own.length, &offered);
        open_offer(link, where->region, &offered, batch->writes);
        status = copy_part(link, where->region, &own, batch->writes);
        state = settle_offer(link, SHM_OFFER_OPEN);
        if (state == SHM_OFFER_AWAITED)
            link->awaited = completion;
        else if (state != SHM_OFFER_DONE && status == UCS_OK)
            status = copy_part(link, where->region, &offered, batch->writes);
    }
    while (status == UCS_OK && rest.length > 0) {
        take_part(&rest, MAX_MOVE, &own);
        status = copy_part(link, where->region, &own, batch->writes);
    }
    if (state != SHM_OFFER_AWAITED)
        return status;
    link->awaited_status = status;
    return UCS_INPROGRESS;
}

uint32_t shm_invite(uct_link_t *base, void *to, size_t length)
{
    shm_link_t *link = (shm_link_t *)base;
    shm_offer_t *offer = &link->out->offer;

    if (length == 0 || !may_offer(link))
        return 0;

    uint32_t ticket = SHM_OFFER_TICKET | ++link->invitations;
    ucs_memcheck_mark_written(to, length);
    offer->origin = (struct iovec){to, length};
    atomic_store_explicit(&offer->state, ticket, memory_order_release);
    return ticket;
}

void shm_write_share(uct_link_t *base, uint32_t ticket, const void *from, size_t length)
{
    shm_link_t *link = (shm_link_t *)base;
    shm_offer_t *offer = &link->in->offer;

    if (!(ticket & SHM_OFFER_TICKET) || length > UCT_MAX_SHARE ||
        !atomic_compare_exchange_strong(&offer->state, &ticket, SHM_OFFER_TAKEN))
        return;

    bool is_done = shm_cma_is_allowed(base->iface->transport) &&
                   move(link->process, &(struct iovec){(void *)from, length}, &offer->origin, 1,
                        true) == (ssize_t)length;
    end_offer(link, is_done);
    ucs_count(base->iface->worker.counters, UCS_COUNTER_CMA_BYTES, is_done ? length : 0);
}

ucs_status_t shm_settle_share(uct_link_t *base, uint32_t ticket, uct_completion_t *completion)
{
    shm_link_t *link = (shm_link_t *)base;
    uint32_t state = settle_offer(link, ticket);

    if (state != SHM_OFFER_AWAITED)
        return state == SHM_OFFER_DONE ? UCS_OK : UCS_ERR_NO_PROGRESS;
    link->awaited = completion;
    link->awaited_status = UCS_OK;
    return UCS_INPROGRESS;
}

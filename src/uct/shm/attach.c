/*
 * Cross-memory attach: one copy between two processes, by the kernel.
 *
 * A put or get must end while its target computes, so it cannot use the two-core pipeline. But it
 * offers half of its bytes to the target, which copies them if it happens to be polling. An offer
 * that nobody has taken is withdrawn, so the only wait is for a copy that is already under way.
 */
#include <uct/shm/shm.h>

#include <ucs/log/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <sched.h>
#include <sys/uio.h>

/* Below this, a second system call costs more than it saves. */
#define MIN_SHARED (64 * UCS_KIB)

/* Bounds how long the target's progress spends on one offer. */
#define MAX_OFFER UCS_MIB

#define SPINS_PER_YIELD 1024

bool shm_allows_attach(const uct_transport_t *transport)
{
    return transport->settings->transports & UCS_TL_CMA;
}

bool shm_can_attach(const shm_channel_t *channel)
{
    return channel->pid != 0 && !channel->cma_refused;
}

ucs_status_t shm_copy_by_attach(shm_channel_t *channel, uint64_t address, char *local,
                                size_t length, bool write)
{
    for (size_t done = 0; done < length;) {
        struct iovec here = {local + done, length - done};
        struct iovec there = {(void *)(address + done), length - done};

        /* The pid of a dead process may come to mean another. */
        if (!shm_can_attach(channel) || channel->dead)
            return UCS_ERR_UNSUPPORTED;

        ssize_t moved = write ? process_vm_writev(channel->pid, &here, 1, &there, 1, 0)
                              : process_vm_readv(channel->pid, &here, 1, &there, 1, 0);
        if (moved < 0 && errno != EFAULT && errno != ESRCH && errno != ENOMEM) {
            channel->cma_refused = true;
            ucs_log_once(UCS_LOG_LEVEL_DIAG,
                         "cross-memory attach is refused (%s), so large transfers need progress on "
                         "both sides; to allow it, set kernel.yama.ptrace_scope=0 or give the "
                         "container CAP_SYS_PTRACE",
                         ucs_errno_text(errno));
        }
        if (moved <= 0)
            return UCS_ERR_IO_ERROR;
        done += (size_t)moved;
    }
    return UCS_OK;
}

void shm_take_offer(shm_link_t *link)
{
    shm_offer_t *offer = &link->in->offer;
    uint32_t expected = SHM_OFFER_OPEN;
    uct_region_t region;

    if (!atomic_compare_exchange_strong(&offer->state, &expected, SHM_OFFER_TAKEN))
        return;

    uint64_t address = offer->address;
    uint64_t length = offer->length;
    bool is_put = offer->is_put;
    bool is_done = shm_allows_attach(link->base.iface->transport) && length <= MAX_OFFER &&
                   uct_region_find(offer->region, &region) &&
                   region.memory_type == UCS_MEMORY_TYPE_HOST &&
                   (region.access & (is_put ? UCT_ACCESS_WRITE : UCT_ACCESS_READ)) &&
                   ucs_range_contains(region.address, region.length, address, length) &&
                   shm_copy_by_attach(link->channel, offer->origin_address, (char *)address, length,
                                      !is_put) == UCS_OK;
    offer->state = is_done ? SHM_OFFER_DONE : SHM_OFFER_FAILED;
}

/* Withdraws the offer, or waits for its taker. True if the target has copied it. */
static bool settle_offer(shm_link_t *link)
{
    shm_offer_t *offer = &link->out->offer;
    uint32_t state = SHM_OFFER_OPEN;

    if (atomic_compare_exchange_strong(&offer->state, &state, SHM_OFFER_NONE))
        return false;
    for (unsigned spins = 1; (state = offer->state) == SHM_OFFER_TAKEN && !link->channel->dead;
         spins++) {
        if (spins % SPINS_PER_YIELD == 0)
            sched_yield();
    }
    link->gets_no_help = state != SHM_OFFER_DONE;
    return state == SHM_OFFER_DONE;
}

ucs_status_t shm_copy_with_help(shm_link_t *link, uint64_t region, uint64_t address, char *local,
                                size_t length, bool write)
{
    shm_offer_t *offer = &link->out->offer;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && length >= MIN_SHARED && !link->gets_no_help &&
           shm_can_attach(link->channel)) {
        size_t half = ucs_size_min(ucs_round_down(length / 2, UCS_CACHE_LINE), MAX_OFFER);

        offer->region = region;
        offer->address = address + half;
        offer->origin_address = (uintptr_t)local + half;
        offer->length = (uint32_t)half;
        offer->is_put = write;
        offer->state = SHM_OFFER_OPEN;
        /* It is not worth waking anybody for. */
        if (!link->peer_may_sleep)
            shm_ring_peer(link);

        status = shm_copy_by_attach(link->channel, address, local, half, write);
        if (!settle_offer(link) && status == UCS_OK)
            status = shm_copy_by_attach(link->channel, address + half, local + half, half, write);
        address += 2 * half;
        local += 2 * half;
        length -= 2 * half;
    }
    return status == UCS_OK ? shm_copy_by_attach(link->channel, address, local, length, write)
                            : status;
}

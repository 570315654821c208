/*
 * Copying a body into the pool. Ordinary stores are best between cores that share a cache. Between
 * the dies of a Zen 3 they take three times as long, and streaming stores, which go by way of
 * memory, win. Which it is changes whenever a process or a virtual processor moves, so a link times
 * some of its copies, and now and then tries the other kind.
 */
#include <uct/shm/shm.h>

#include <ucs/sys/copy.h>
#include <ucs/sys/system.h>

#define TIME_EVERY 16
#define TRY_ORDINARY_EVERY 64
#define TRY_STREAMING_EVERY 1024

/* The fence after streaming stores weighs more on a short body, so those are judged apart. */
#define LONG_BODY (16 * UCS_KIB)

static void copy(bool streams, void *to, const void *from, size_t length)
{
    if (streams)
        ucs_copy_streaming(to, from, length);
    else
        ucs_copy_long(to, from, length);
}

/* An interrupt or a page fault can make a copy any amount slower, but nothing makes one quicker. */
static uint32_t blend(uint32_t cost, uint64_t sample)
{
    if (cost == 0 || sample < cost)
        return (uint32_t)ucs_size_clamp(sample, 1, UINT32_MAX / 2);
    return (uint32_t)ucs_size_min(cost + ucs_size_min(sample - cost, cost) / 2, UINT32_MAX / 2);
}

static UCS_F_NOINLINE void copy_and_time(shm_stores_t *stores, void *to, const void *from,
                                         size_t length)
{
    uint32_t count = stores->count;
    bool is_trial = stores->streams
                        ? count % TRY_ORDINARY_EVERY == 0
                        : count % TRY_STREAMING_EVERY == 0 || (count & (count - 1)) == 0;
    bool streams = stores->streams != is_trial;
    uint64_t start = ucs_now_ns();

    copy(streams, to, from, length);
    atomic_thread_fence(memory_order_seq_cst);
    stores->cost[streams] = blend(stores->cost[streams], (ucs_now_ns() - start) * UCS_MIB / length);
    /* Only for a clear gain, since the reader then has to fetch from memory. */
    stores->streams = stores->cost[true] != 0 && stores->cost[true] < stores->cost[false] / 5 * 4;
}

void shm_copy_to_pool(shm_link_t *link, void *to, const void *from, size_t length)
{
    size_t from_size = link->base.iface->transport->settings->streaming_min;
    shm_stores_t *stores = &link->stores[length >= LONG_BODY];

    if (!UCS_HAS_STREAMING_COPY || from_size != UCS_SIZE_AUTO)
        copy(length >= from_size, to, from, length);
    else if (++stores->count % TIME_EVERY == 0)
        copy_and_time(stores, to, from, length);
    else
        copy(stores->streams, to, from, length);
}

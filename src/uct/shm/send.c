/*
 * Sending. Short bodies go into the ring; longer ones into the worker's pool, with one line in the
 * ring to say where. The pool only adds speed: if stalled readers hold all of it, the ring alone
 * still carries any message, in small fragments.
 */
#include <uct/shm/shm.h>

#include <ucs/sys/copy.h>
#include <ucs/sys/topology.h>

/* A body in the ring spares its reader one miss. Past this, the pool's lines that were claimed win.
 */
#define MAX_INLINE 511

/* The misses of a longer body overlap well enough, and its reader's copy sets the pace. */
#define MAX_CLAIMED (6 * UCS_KIB)

/* Processors prefetch to the end of such a page, and into the next if a read came near that. */
#define PREFETCHER_PAGE (4 * UCS_KIB)

#define LONG_BURST_RECORDS 16
#define PREFETCH_BYTES (2 * UCS_KIB)
#define PREFETCH_LINES 8

/* One stalled reader leaves half of the pool to the others. */
#define MAX_LINK_BLOCKS (SHM_BLOCKS / 2)

/* With the pool and 255 quiet links, these keep a worker's shared memory under 3 MiB. */
#define MAX_LARGE_RINGS 28
#define MAX_LARGE_RINGS_FOR_SPEED 8
#define LAPS_BEFORE_GROWING 4

void shm_ring_peer(shm_link_t *link)
{
    shm_worker_area_t *peer = atomic_load_explicit(&link->peer, memory_order_acquire);

    /* Until the peer's SHM_ACCEPT has come there is no doorbell. Its handler rings for us. */
    if (peer == NULL) {
        atomic_thread_fence(memory_order_seq_cst);
        if ((peer = link->peer) == NULL)
            return;
    }
    if (doorbell_ring(&peer->doorbell,
                      atomic_load_explicit(&link->out->doorbell_bit, memory_order_relaxed)))
        shm_process_tell(link->process, SHM_WAKE, link->peer_id);
}

static bool is_in_burst(const shm_link_t *link)
{
    return link->burst >= SHM_BURST_RECORDS && link->burst_poll == shm_iface_of(link)->idle_polls;
}

/*
 * The reader's cache still has each line from the last lap, and a store waits until it is taken
 * away. Doing that early speeds up a burst. It would slow a lone message, since its reader would
 * then miss on the empty line behind it.
 */
static UCS_F_ALWAYS_INLINE void prepare_for_more(shm_link_t *link)
{
    unsigned poll = shm_iface_of(link)->idle_polls;

    link->burst = link->burst_poll == poll ? link->burst + 1 : 1;
    link->burst_poll = poll;
    if (link->burst % 4 != SHM_BURST_RECORDS || link->writer.room <= PREFETCH_LINES)
        return;
        /* All of them each time, since the reader's own prefetching takes some back. */
#pragma GCC unroll 8
    for (int ahead = 1; ahead <= PREFETCH_LINES; ahead++)
        ucs_prefetch_for_writing(ring_next_line(&link->writer) + ahead);
}

static UCS_F_ALWAYS_INLINE void publish(shm_link_t *link, uint32_t lines, uint64_t word,
                                        uint32_t label)
{
    ring_next_line(&link->writer)->word = word;
    prepare_for_more(link);
    ring_publish(&link->writer, lines,
                 label | (link->burst >= LONG_BURST_RECORDS ? RING_IN_BURST : 0));
    ucs_count(link->base.iface->worker.counters, UCS_COUNTER_SHM_TX_BYTES, ring_length(label));
    if (ucs_unlikely(doorbell_is_needed(&link->out->hot, link->peer_may_sleep)))
        shm_ring_peer(link);
}

static void note_refusal(shm_link_t *link)
{
    link->blocked_at = link->writer.consumed;
    if (link->base.iface->worker.may_sleep)
        ucs_list_enlist(&shm_iface_of(link)->blocked, &link->in_blocked);
}

static bool grow_ring(shm_link_t *link, unsigned budget)
{
    shm_iface_t *iface = shm_iface_of(link);
    ring_line_t *lines = link->area->large[link->side];

    if (link->writer.size == SHM_LARGE_LINES || iface->large_rings >= budget)
        return false;
    iface->large_rings++;
    ucs_topology_prefer_node(lines, sizeof(link->area->large[0]), iface->base.worker.numa_node);
    ring_grow(&link->writer, lines, SHM_LARGE_LINES);
    return true;
}

/* A ring grows when it is full, or has proved busy. */
static bool make_room(shm_link_t *link, uint32_t lines)
{
    if (link->writer.room >= lines)
        return true;
    if (atomic_load_explicit(&link->introduced, memory_order_acquire) &&
        ((link->writer.laps >= LAPS_BEFORE_GROWING && grow_ring(link, MAX_LARGE_RINGS_FOR_SPEED)) ||
         ring_make_room(&link->writer, lines) || grow_ring(link, MAX_LARGE_RINGS))) {
        /* Waiting for room does not end a burst. */
        if (link->was_full)
            link->burst_poll = shm_iface_of(link)->idle_polls;
        link->was_full = false;
        return true;
    }
    link->was_full = true;
    note_refusal(link);
    return false;
}

static bool has_been_read(const shm_block_t *block)
{
    shm_link_t *owner = block->owner;

    return block->busy_until <= owner->writer.consumed ||
           block->busy_until <= ring_refresh(&owner->writer) ||
           owner->ended == UCS_ERR_CONNECTION_RESET || owner->ended == UCS_ERR_UNREACHABLE ||
           owner->in->closed;
}

static void return_block(shm_block_t *block)
{
    shm_link_t *owner = block->owner;

    ucs_list_move(&shm_iface_of(owner)->free_blocks, &block->link);
    block->owner = NULL;
    owner->block_count--;
}

void shm_return_blocks(shm_link_t *link)
{
    ucs_list_for_each_safe (block, &link->blocks, shm_block_t, link) {
        if (!has_been_read(block))
            break;
        return_block(block);
    }
}

static void reclaim_pool(shm_iface_t *iface)
{
    for (int i = 0; i < SHM_BLOCKS; i++) {
        shm_link_t *owner = iface->blocks[i].owner;
        if (owner == NULL || !has_been_read(&iface->blocks[i]))
            continue;
        return_block(&iface->blocks[i]);
        if (owner->is_closed && owner->block_count == 0)
            shm_free_closed_link(owner);
    }
}

static shm_block_t *take_block(shm_link_t *link)
{
    shm_iface_t *iface = shm_iface_of(link);

    if (link->block_count < MAX_LINK_BLOCKS && ucs_list_is_empty(&iface->free_blocks))
        reclaim_pool(iface);

    shm_block_t *block = ucs_list_first(&link->blocks, shm_block_t, link);
    if (link->block_count < MAX_LINK_BLOCKS && !ucs_list_is_empty(&iface->free_blocks)) {
        block = ucs_list_first(&iface->free_blocks, shm_block_t, link);
        block->owner = link;
        link->block_count++;
    } else if (block == NULL || !has_been_read(block)) {
        return NULL;
    }
    ucs_list_move(&link->blocks, &block->link);
    block->used = 0;
    return block;
}

static void *reserve_in_pool(shm_link_t *link, size_t length)
{
    shm_block_t *block = ucs_list_last(&link->blocks, shm_block_t, link);

    if (block == NULL || block->used + length > SHM_BLOCK_SIZE)
        block = take_block(link);
    link->reserved = block;
    return block == NULL ? NULL : shm_iface_of(link)->area->pool + block->offset + block->used;
}

/* Lowers *length, if that is allowed, where others hold the whole pool. */
static void *reserve(shm_link_t *link, size_t *length, bool may_shorten)
{
    size_t ring_limit = ring_max_body(link->writer.size);

    if (*length > ucs_size_min(MAX_INLINE, ring_limit)) {
        if (!make_room(link, 1))
            return NULL;

        void *body = reserve_in_pool(link, *length);
        if (body != NULL)
            return body;
        /* Its own blocks come back as its own reader catches up. */
        if (link->block_count > 0 || (*length > ring_limit && !may_shorten)) {
            note_refusal(link);
            return NULL;
        }
        *length = ucs_size_min(*length, ring_limit);
    }
    link->reserved = NULL;
    return make_room(link, ring_lines_for(*length)) ? ring_body(ring_next_line(&link->writer))
                                                    : NULL;
}

void *shm_reserve(uct_link_t *base, size_t *length)
{
    shm_link_t *link = (shm_link_t *)base;

    if (*length <= RING_FIRST_BODY && link->writer.room > 0) {
        link->reserved = NULL;
        return ring_next_line(&link->writer)->body;
    }
    *length = ucs_size_min(*length, SHM_BLOCK_SIZE);
    return reserve(link, length, true);
}

/* Claims lines of the pool ahead of a burst of bodies too short to overlap their own misses. */
static void prepare_pool(const char *block, size_t used, size_t length)
{
    size_t end = ucs_size_min(used + PREFETCH_BYTES + length, SHM_BLOCK_SIZE);

    for (size_t at = used + PREFETCH_BYTES; at < end; at += UCS_CACHE_LINE)
        ucs_prefetch_for_writing(block + at);
}

/*
 * The next lone body is probably as long as the last. Its lines are claimed now, while nobody waits
 * for them, and so far on that the reader of the last does not prefetch them away again.
 */
static void claim_next_body(shm_link_t *link, shm_block_t *block, size_t length)
{
    size_t next = ucs_round_up(block->offset + block->used + PREFETCHER_PAGE / 2, PREFETCHER_PAGE);

    block->used = (uint32_t)(next - block->offset);
    if (block->used + length > SHM_BLOCK_SIZE) {
        if ((block = take_block(link)) == NULL)
            return;
        block->busy_until = link->writer.position;
        next = block->offset;
    }
    for (size_t at = 0; at < length; at += UCS_CACHE_LINE)
        ucs_prefetch_for_writing(shm_iface_of(link)->area->pool + next + at);
}

void shm_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length)
{
    shm_link_t *link = (shm_link_t *)base;
    shm_block_t *block = link->reserved;

    if (block == NULL) {
        publish(link, ring_lines_for(length), word, ring_label(RING_INLINE, type, length));
        return;
    }

    uint64_t offset = block->offset + block->used;
    memcpy(ring_next_line(&link->writer)->body, &offset, sizeof(offset));
    block->used += (uint32_t)ucs_round_up(length, UCS_CACHE_LINE);
    block->busy_until = link->writer.position + 1;
    if (length < PREFETCH_BYTES && is_in_burst(link))
        prepare_pool(shm_iface_of(link)->area->pool + block->offset, block->used, length);
    publish(link, 1, word, ring_label(RING_POOLED, type, length));
    if (length <= MAX_CLAIMED && !is_in_burst(link))
        claim_next_body(link, block, length);
}

static UCS_F_NOINLINE bool send_long(shm_link_t *link, unsigned type, uint64_t word,
                                     const char *body, size_t length)
{
    char *to = reserve(link, &length, false);

    if (to == NULL)
        return false;
    if (link->reserved == NULL && length > RING_FIRST_BODY) {
        /* The reader is polling the first line, so that is written last, in one burst. */
        ucs_copy(to + RING_FIRST_BODY, body + RING_FIRST_BODY, length - RING_FIRST_BODY);
        memcpy(to, body, RING_FIRST_BODY);
    } else if (length >= SHM_MIN_STREAMED) {
        shm_copy_to_pool(link, to, body, length);
    } else {
        ucs_copy(to, body, length);
    }
    shm_commit(&link->base, type, word, length);
    return true;
}

/* The commonest size beyond one line is a whole line of data, which this sends with no call. */
static UCS_F_NOINLINE bool send_two_lines(shm_link_t *link, unsigned type, uint64_t word,
                                          const char *body, size_t length)
{
    if (length - (RING_FIRST_BODY + 1) >= UCS_CACHE_LINE || link->writer.room < 2)
        return send_long(link, type, word, body, length);

    char *to = ring_body(ring_next_line(&link->writer));
    ucs_copy(to + RING_FIRST_BODY, body + RING_FIRST_BODY, length - RING_FIRST_BODY);
    memcpy(to, body, RING_FIRST_BODY);
    publish(link, 2, word, ring_label(RING_INLINE, type, length));
    return true;
}

bool shm_send(uct_link_t *base, unsigned type, uint64_t word, const void *body, size_t length)
{
    shm_link_t *link = (shm_link_t *)base;

    if (ucs_unlikely(length > RING_FIRST_BODY || link->writer.room == 0))
        return send_two_lines(link, type, word, body, length);
    ucs_copy(ring_next_line(&link->writer)->body, body, length);
    publish(link, 1, word, ring_label(RING_INLINE, type, length));
    return true;
}

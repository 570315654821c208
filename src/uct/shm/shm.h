/*
 * Shared memory between the workers of one machine.
 *
 * Each worker has a shared area, with its doorbell and a pool for the bodies that it sends. Each
 * link has one too, with a ring for either direction. Both are anonymous files, passed over the
 * socket between the two processes. Pages exist only once touched, so a quiet link costs one.
 */
#ifndef UCT_SHM_SHM_H
#define UCT_SHM_SHM_H

#include <uct/shm/doorbell.h>
#include <uct/shm/process.h>
#include <uct/shm/ring.h>

#include <sys/uio.h>

#define SHM_SMALL_LINES 28
#define SHM_LARGE_LINES RING_MAX_LINES
#define SHM_MAX_FRAGMENT (32 * UCS_KIB)
#define SHM_BLOCK_SIZE (SHM_MAX_FRAGMENT + 256) /* a fragment, and the protocol's header */
#define SHM_BLOCKS 32
#define SHM_MIN_STREAMED (2 * UCS_KIB) /* from here, non-temporal stores are considered */
#define SHM_BURST_RECORDS 3            /* sent in a row */
#define SHM_MAX_HOT 8 /* rings that a worker polls itself; others ring its doorbell */
#define SHM_CACHED_MAPPINGS 8
#define SHM_LIST_LENGTH 64

/* The states of a shm_offer_t. */
enum {
    SHM_OFFER_NONE,
    SHM_OFFER_OPEN,
    SHM_OFFER_TAKEN,
    SHM_OFFER_AWAITED, /* taken, and the writer has gone on: it wants its doorbell rung */
    SHM_OFFER_DONE,
    SHM_OFFER_FAILED,
    SHM_OFFER_TICKET = 1 << 30 /* with a serial number: open, for whoever was sent that number */
};

/* Half of a copy (cma.c). The writer opens and withdraws it; the reader takes and ends it. */
typedef struct {
    _Atomic uint32_t state;
    _Atomic uint32_t count; /* of the entries of its list, for a put or get */
    _Atomic uint64_t region;
    _Atomic uint64_t is_put;
    struct iovec origin; /* of an invitation. The kernel reads it from here; see shm_list_t */
} shm_offer_t;

/*
 * Ranges of puts or gets, for one system call. The taker of an offer has the kernel read `origin`
 * from the link's area, so emptying that revokes the offer.
 */
typedef struct {
    struct iovec origin[SHM_LIST_LENGTH];
    struct iovec target[SHM_LIST_LENGTH];
} shm_list_t;

/*
 * One direction of a link. Processors fetch lines in pairs, so words that change often lie 128
 * bytes from all others.
 */
typedef struct {
    _Alignas(128) _Atomic uint64_t consumed; /* by the reader: the lines that it has read */

    _Alignas(128) _Atomic uint32_t hot; /* by the reader: it polls this ring, so do not ring */
    _Atomic uint32_t doorbell_bit;      /* by the reader, at the start: the bit to ring */
    _Atomic uint32_t wants_room;        /* set by a sleeping writer, cleared by the reader */
    _Atomic uint32_t closed;            /* by the writer, after its last record */
    _Atomic uint64_t revocations;       /* by the writer: see uct_revocation_ops_t */
    _Atomic uint64_t accessed;          /* by the writer: see uct_peer_guard_t */
    shm_offer_t offer;
    _Atomic uint32_t recalls; /* by the writer: see uct_split_ops_t */

    _Alignas(128) ring_line_t small[SHM_SMALL_LINES];
} shm_way_t;

/* What the two ends of a link share. Index 0 is the way from the worker that opened it. */
typedef struct {
    shm_way_t ways[2];
    ring_line_t large[2][SHM_LARGE_LINES];
    shm_list_t lists[2]; /* of each way's offer */
} shm_link_area_t;

/* What a worker shares with all its local peers. */
typedef struct {
    doorbell_t doorbell;
    _Alignas(4096) char pool[SHM_BLOCKS * SHM_BLOCK_SIZE];
} shm_worker_area_t;

_Static_assert(offsetof(shm_link_area_t, large) == 4096, "a quiet link is one page");
_Static_assert((SHM_SMALL_LINES / 4) * UCS_CACHE_LINE - 16 >= UCT_MIN_BODY,
               "the small ring alone must carry any message");
_Static_assert(SHM_BLOCK_SIZE <= RING_MAX_LENGTH, "a header must hold any length");

/* A part of the pool, which one link fills with bodies. */
typedef struct {
    ucs_list_t link; /* in its owner's list, or the iface's free one */
    struct shm_link *owner;
    uint64_t busy_until; /* the ring position after the last record that points here */
    uint32_t offset;
    uint32_t used;
} shm_block_t;

/* Whether ordinary or non-temporal stores reach this peer sooner, as measured (stores.c). */
typedef struct {
    uint32_t count;   /* of copies so far */
    uint32_t cost[2]; /* ns for a MiB, ordinary and streaming; 0 until it is known */
    bool streams;     /* non-temporal stores are in use */
} shm_stores_t;

typedef struct shm_link {
    uct_link_t base;
    shm_way_t *out;
    shm_way_t *in;
    bool peer_may_sleep;
    bool was_full;  /* the ring, at the last try */
    unsigned burst; /* records written since the idle poll numbered `burst_poll` */
    unsigned burst_poll;
    unsigned burst_when_drained;
    ring_reader_t reader;
    uint64_t resting_until_ns;  /* the ring is left to its writer until then; or 0 */
    struct shm_link *twin;      /* the other link, if both ends opened one at once; else this one */
    uint64_t sent_when_drained; /* the writer's position at the last receive */
    uint32_t quiet_rounds;      /* of polls, since the last message */
    uint32_t lone_turns;        /* polls in a row that delivered one record */
    uint32_t further_lines;     /* beyond the first, in the last record */
    bool is_hot;                /* it is in its iface's `hot` */
    bool has_failed;
    bool gets_no_help; /* an offer has failed, so no more are made */
    bool is_closed;    /* but the peer may still be reading from its blocks */

    /* The async thread writes these. */
    _Atomic(shm_worker_area_t *) peer; /* NULL until the link is accepted */
    atomic_bool introduced;            /* its SHM_OPEN or SHM_ACCEPT has left, so it may send */
    _Atomic int ended;                 /* UCS_OK, or why the peer is gone */

    shm_link_area_t *area;
    uct_peer_guard_t guard;
    unsigned side; /* the index of `out` */
    uint32_t doorbell_bit;
    uint64_t id;
    uint64_t peer_id;
    shm_process_t *process;
    shm_outgoing_t *introduction; /* its SHM_OPEN or SHM_ACCEPT, while that waits; async lock */
    ucs_list_t in_iface;          /* in the iface's `links`, or its `arrivals` */
    ucs_list_t in_doorbell;       /* in the iface's `by_bit` */
    ucs_list_t in_blocked;
    uint64_t blocked_at; /* the reader's position when a send was last refused */
    ucs_list_t blocks;   /* oldest first */
    unsigned block_count;
    shm_block_t *reserved;  /* between reserve and commit; NULL for the ring itself */
    shm_stores_t stores[2]; /* for short and long bodies */
    uct_mapping_t *mappings[SHM_CACHED_MAPPINGS];
    uct_completion_t *awaited;   /* of the transfer whose offer is SHM_OFFER_AWAITED, or NULL */
    ucs_status_t awaited_status; /* of the rest of that transfer */
    uint32_t invitations;
    ring_writer_t writer;
} shm_link_t;

typedef struct {
    uct_iface_t base;
    shm_worker_area_t *area;
    unsigned hot_count;
    unsigned doorbell_words; /* that any link uses */
    unsigned polls;
    unsigned idle_polls;           /* that found nothing */
    bool armed;                    /* since arm(), no peer has rung */
    _Atomic uint64_t has_arrivals; /* a whole word, for shm_watch */
    shm_link_t *hot[SHM_MAX_HOT];

    ucs_list_t links;
    ucs_list_t blocked; /* links that refused a send, if the worker may sleep */
    ucs_list_t free_blocks;
    unsigned large_rings; /* that this worker writes */
    int area_fd;
    shm_block_t blocks[SHM_BLOCKS];
    ucs_list_t by_bit[DOORBELL_BITS]; /* the links that each bit stands for */

    /* Under the async lock */
    ucs_list_t arrivals;   /* links that peers opened, until the worker adopts them */
    ucs_timer_t ask_again; /* wakes a worker to which is_accepting() could only say "perhaps" */
    uint32_t next_bit;
} shm_iface_t;

typedef struct {
    uct_transport_t base;
    bool holds_service; /* since it exported or imported memory */
    shm_address_t address;
} shm_transport_t;

/* Names a region, or a buffer that was registered to one link. */
typedef struct {
    uint64_t address;
    uint64_t region; /* 0 for a buffer outside the heap */
    uint32_t epoch;  /* of a registered buffer: shm_epoch at that time. 0 for a region */
    int32_t heap_fd; /* the heap's descriptor in the owner's process, or -1 */
} shm_key_t;

/* Changes whenever the writer of a way takes a buffer back, and is never 0. */
static inline uint32_t shm_epoch(const shm_way_t *way)
{
    return (uint32_t)way->revocations << 1 | 1;
}

/* The epoch of a buffer that was lent, which also changes with each recall. It is even. */
static inline uint32_t shm_loan_epoch(const shm_way_t *way)
{
    return ((uint32_t)way->revocations + way->recalls) << 2 | 2;
}

/* Names an array of uct_segment_t. A key of this length is one of these, and not a shm_key_t. */
typedef struct {
    shm_key_t table;
    uint64_t count;
} shm_segments_key_t;

/* Whether the peer has taken a buffer back, so that what was just read may be anything. */
static inline bool shm_is_withdrawn(const shm_link_t *link, const shm_key_t *where)
{
    atomic_thread_fence(memory_order_acquire);
    return where->epoch != 0 &&
           where->epoch != (where->epoch & 1 ? shm_epoch(link->in) : shm_loan_epoch(link->in));
}

static inline shm_iface_t *shm_iface_of(const shm_link_t *link)
{
    return (shm_iface_t *)link->base.iface;
}

/* link.c: opening and closing */
ucs_status_t shm_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                              uct_iface_t **iface);
void shm_destroy_iface(uct_iface_t *iface);
ucs_status_t shm_connect(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **link,
                         char why[UCT_MAX_WHY]);
bool shm_is_accepting(uct_iface_t *iface, uint64_t peer_id);
bool shm_is_flushed(uct_link_t *link);
void shm_nudge(uct_link_t *link);
void shm_close_link(uct_link_t *link);

/* Raises accepted() for the links that peers have opened. Returns how many. */
unsigned shm_adopt_arrivals(shm_iface_t *iface);

/* For a closed link, once the peer has read the last of its blocks. */
void shm_free_closed_link(shm_link_t *link);

/* send.c */
bool shm_send(uct_link_t *link, unsigned type, uint64_t word, const void *body, size_t length);
void *shm_reserve(uct_link_t *link, size_t *length);
void shm_commit(uct_link_t *link, unsigned type, uint64_t word, size_t length);

/* Rings the peer's doorbell for this link, and wakes the peer if it sleeps. */
void shm_ring_peer(shm_link_t *link);

/* Gives the pool back those of a link's blocks that the peer has read. */
void shm_return_blocks(shm_link_t *link);

/* stores.c: copies a body of SHM_MIN_STREAMED bytes or more, by the quicker kind of store */
void shm_copy_to_pool(shm_link_t *link, void *to, const void *from, size_t length);

/* poll.c */
unsigned shm_poll(uct_iface_t *iface);
size_t shm_watch(uct_iface_t *iface, uct_watched_t watched[UCT_MAX_WATCHED]);
ucs_status_t shm_arm(uct_iface_t *iface);

/* Stops polling the ring of a link, if it is hot. */
void shm_cool(shm_link_t *link);

/* cma.c */

/* Whether UCX_TLS allows cross-memory attach. */
static inline bool shm_cma_is_allowed(const uct_transport_t *transport)
{
    return transport->settings->transports & UCS_TL_CMA;
}

/* Whether the process has a pid here, and the kernel has not refused to attach to it. */
static inline bool shm_cma_is_possible(const shm_process_t *process)
{
    return process->pid != 0 && !process->cma_refused;
}

/* Copies between `local` and an address in another process, through the kernel. */
ucs_status_t shm_cma_copy(shm_process_t *process, uint64_t address, char *local, size_t length,
                          bool write);

/*
 * Puts or gets of which the target may copy half. The runs' offsets count from the key's address.
 * UCS_INPROGRESS if the target is slow to finish.
 */
ucs_status_t shm_cma_share_copy(shm_link_t *link, const shm_key_t *where, const uct_batch_t *batch,
                                uct_completion_t *completion);

/* At the target: copies the half that is on offer, unless it was withdrawn meanwhile. */
void shm_take_offer(shm_link_t *link);

/* Completes the link's awaited transfer if the target has finished, or if the link is ending. */
bool shm_finish_awaited(shm_link_t *link, bool is_ending);

/* Of the `split` table. */
uint32_t shm_invite(uct_link_t *link, void *to, size_t length);
void shm_write_share(uct_link_t *link, uint32_t ticket, const void *from, size_t length);
ucs_status_t shm_settle_share(uct_link_t *link, uint32_t ticket, uct_completion_t *completion);

/* bulk.c */

/* Reads or writes a peer's memory. Only a region's key needs a completion. */
ucs_status_t shm_copy(shm_link_t *link, const shm_key_t *where, void *local, size_t length,
                      bool write, uct_completion_t *completion);

/* A key for a buffer that the peer may read. `region` is the allocation that holds it, or 0. */
shm_key_t shm_buffer_key(const shm_link_t *link, const void *address, uint64_t region);

/* The `regions`, `bulk` and `revocation` tables, and the rest of `split`. */
ucs_status_t shm_register_region(uct_transport_t *transport, const uct_region_t *region,
                                 uct_key_t *key, void **handle);
ucs_status_t shm_register_buffer(uct_link_t *link, const void *address, size_t length,
                                 ucs_memory_type_t type, uct_key_t *key, void **handle);
void shm_lend(uct_link_t *link, const void *address, size_t length, uct_key_t *key);
void shm_recall(uct_link_t *link);
void shm_revoke(uct_link_t *link);
uint64_t shm_revocations(uct_link_t *link, bool of_peer);
uct_read_rank_t shm_rank_read(uct_link_t *link, const uct_key_t *key);
ucs_status_t shm_read(uct_link_t *link, const uct_key_t *key, size_t offset, void *to,
                      size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t shm_write(uct_link_t *link, const uct_key_t *key, size_t offset, const void *from,
                       size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t shm_transfer_batch(uct_link_t *link, const uct_batch_t *batch,
                                uct_completion_t *completion);

/* segments.c */
ucs_status_t shm_register_segments(uct_link_t *link, const uct_segment_t *segments, size_t count,
                                   uint64_t region, uct_key_t *key);
ucs_status_t shm_read_segments(shm_link_t *link, const shm_segments_key_t *list, char *to,
                               size_t length);

/* mapping.c */
ucs_status_t shm_attach(uct_link_t *link, const uct_key_t *key, uct_mapping_t **mapping);

/*
 * The link keeps a few mappings of its own, so that its transfers take no lock. This never waits:
 * UCS_ERR_NO_RESOURCE asks to be tried again after a poll.
 */
ucs_status_t shm_cached_mapping(shm_link_t *link, const shm_key_t *where,
                                const uct_mapping_t **mapping);
void shm_release_mappings(shm_link_t *link);

/* The `exports` table. */
ucs_status_t shm_export_region(uct_transport_t *transport, const uct_region_t *region,
                               uct_key_t *key);
ucs_status_t shm_import_region(uct_transport_t *transport, const uct_key_t *key,
                               uct_mapping_t **mapping);

#endif

/*
 * The verbs transport. docs/verbs.md describes it from outside.
 *
 *   A link is one reliable queue pair for messages. All links of a worker receive into one shared
 *   queue, on one port.
 *
 *   A path is a further queue pair, from one port to one of the peer's, for the reads and writes of
 *   the end that opened it. A bad key or an abandoned transfer destroys a queue pair, so keeping
 *   them apart from the messages turns that into a refusal.
 *
 * The async thread sets both up by datagrams, posts what the worker left unposted, and probes idle
 * links. Fields say whose they are: the worker's, or guarded by the async lock or the iface's. The
 * async lock is taken first.
 */
#ifndef UCT_VERBS_VERBS_H
#define UCT_VERBS_VERBS_H

#include <ucs/async/async.h>
#include <uct/verbs/memory.h>

#include <pthread.h>

#define VERBS_POLL_BATCH 16
#define VERBS_SEND_CQ_LENGTH 4096
#define VERBS_BULK_CQ_LENGTH 1024
#define VERBS_LINK_DEPTH 64
#define VERBS_PATH_DEPTH 32
#define VERBS_MAX_INLINE 220
#define VERBS_DATAGRAM_SLOTS 32

/* Send buffers grow by chunks, so that peers which have stalled cannot hold them all. */
#define VERBS_CHUNK_BOUNCES 32
#define VERBS_MAX_CHUNKS 64

typedef struct verbs_link verbs_link_t;
typedef struct verbs_path verbs_path_t;
typedef struct verbs_neighbour verbs_neighbour_t;

/* A registered buffer that holds one send or receive: one or more records (wire.h). */
typedef struct {
    ucs_list_t node;
    char *data;
    uint32_t lkey;
    uint32_t length;
    uint64_t sequence; /* sent: it is free once this many of the link's requests are complete */
    uint32_t offset;   /* received: where the next record to deliver starts */
    bool is_counted;   /* received: its credit is on the way back */
} verbs_bounce_t;

/* Bounce buffers that share one registration. */
typedef struct {
    verbs_buffer_t buffer;
    verbs_bounce_t *bounces;
} verbs_chunk_t;

/* The request for a link or path, which is repeated until it is answered. Async lock. */
typedef struct {
    ucs_list_t node;
    verbs_link_t *link;
    verbs_path_t *path; /* NULL for the link itself */
    uint64_t next_ns;
    uint64_t interval_ns;
    uint64_t deadline_ns;
} verbs_handshake_t;

/* A worker's datagram queue pair, over which links and paths are set up. Async lock. */
typedef struct {
    struct ibv_qp *qp;
    verbs_queue_t queue;
    verbs_buffer_t buffer;
    struct ibv_ah *routes[VERBS_DATAGRAM_SLOTS]; /* NULL where a slot is not sending */
    ucs_watch_t watch;
    ucs_timer_t timer;
    ucs_list_t handshakes;
    ucs_map_t links; /* by token, and whether this end opened it */
    verbs_address_t address;
    bool is_closing;
} verbs_setup_t;

/* What a worker has on one adapter for its reads and writes. */
typedef struct {
    verbs_queue_t queue; /* async lock, until a path on it is ready */
    verbs_buffer_t sink; /* takes the byte that is read back after a write; guarded as `queue` is */
    unsigned posted;     /* the worker's */
    bool was_armed;      /* the worker's */
} verbs_rail_t;

typedef struct {
    uct_iface_t base;
    verbs_transport_t *transport;
    const verbs_port_t *port; /* for datagrams and messages */

    /* Made with the first link, before the iface is active. */
    verbs_queue_t receive_queue;
    verbs_queue_t send_queue;
    struct ibv_srq *srq;
    verbs_chunk_t receive_chunk;
    unsigned receive_count;

    /* The worker's. */
    uint64_t polls;
    verbs_bounce_t *reserved; /* between reserve and commit */
    ucs_list_t to_repost;
    unsigned repost_count;
    int early_count; /* 1 if `early` holds a completion that arm() found */
    struct ibv_wc early;
    ucs_list_t busy_paths; /* with stripes to post, or a failure to handle */
    ucs_list_t ended_transfers;
    unsigned bulk_posted;
    uint32_t path_serial;
    verbs_cache_t cache;

    /* The iface's lock. The atomics let a poll skip it. */
    pthread_mutex_t lock;
    atomic_bool has_work;  /* unposted or attention may not be empty */
    atomic_uint signalled; /* sends in flight that will give a completion */
    unsigned posted;
    ucs_map_t by_qp;
    ucs_list_t links;     /* in the order that their probes are due */
    ucs_list_t unposted;  /* links with something to post */
    ucs_list_t waiting;   /* links that refused a message, or are being flushed */
    ucs_list_t draining;  /* oldest first */
    ucs_list_t attention; /* links that need the worker */
    ucs_list_t arriving;  /* links that peers opened, until the worker has adopted them */
    ucs_list_t senders;   /* links that share the lent windows, longest silent first */
    unsigned sender_count;
    unsigned lent;     /* the sum of the windows that senders have beyond their least */
    uint64_t renewals; /* counts them, to tell which sender has been silent longest */
    ucs_list_t free_bounces;
    unsigned chunk_count;
    unsigned max_chunks;
    verbs_chunk_t chunks[VERBS_MAX_CHUNKS];
    bool needs_tick; /* the async thread should look soon (tick.c) */
    bool tick_is_soon;

    /* Async lock. */
    ucs_timer_t tick;
    ucs_list_t in_destroyed; /* on its transport's list, once its worker is gone */
    verbs_setup_t setup;
    verbs_rail_t rails[VERBS_MAX_PORTS]; /* by adapter */
} verbs_iface_t;

typedef enum {
    VERBS_LINK_CONNECTING,
    VERBS_LINK_READY,
    VERBS_LINK_DRAINING, /* broken; the adapter is finishing with it */
    VERBS_LINK_DRAINED,
    VERBS_LINK_DEAD /* it has no queue pair, and waits to be closed */
} verbs_link_state_t;

struct verbs_link {
    uct_link_t base;
    verbs_iface_t *iface;
    uint64_t peer_id;
    uint64_t peer_secret;
    uint64_t token;
    verbs_address_t peer;
    bool is_opener;

    /* Async lock, until it is ready. */
    struct ibv_qp *qp;
    verbs_end_t end;
    uint32_t max_inline;
    uint8_t peer_port;
    verbs_handshake_t handshake;

    /* Async lock. The worker alone changes `paths`, and reads it without. */
    ucs_list_t paths;
    ucs_list_t served_paths;
    verbs_neighbour_t *neighbour; /* or NULL */
    ucs_list_t in_neighbour;

    /* The worker's. */
    bool has_owner;
    bool discards; /* it was closed, or its peer sent nonsense */
    bool refuses_transfers;
    ucs_list_t backlog; /* received bounce buffers that wait to be delivered */

    /* The iface's lock. Each node is on the iface's list of that name, or detached. */
    verbs_link_state_t state;
    ucs_list_t links;
    ucs_list_t unposted;
    ucs_list_t waiting;
    ucs_list_t draining;
    ucs_list_t attention;
    ucs_list_t arriving;
    ucs_list_t senders;
    ucs_list_t to_post; /* bounce buffers */
    ucs_list_t in_flight;
    verbs_bounce_t *gathering; /* the last to post, while records may join it */
    uint64_t posted;           /* work requests so far; the next two count likewise */
    uint64_t last_signalled;
    uint64_t completed;
    uint64_t burst_poll;
    unsigned burst;
    unsigned unhandled; /* bounce buffers for which the peer has returned no credit */
    unsigned window;    /* how many of those the peer allows */
    unsigned granted;   /* the window that this end allows the peer */
    unsigned told;      /* the window that the peer was last told */
    uint64_t renewed_at;
    unsigned owed_credits; /* bounce buffers handled here, of which the peer was not yet told */
    unsigned owed_control; /* a record type, or 0 */
    bool wants_room;
    bool wants_flush;
    bool is_closed;
    bool peer_left;
    bool was_heard;          /* something has arrived since its last probe was due */
    uint64_t due_ns;         /* of its next probe, or of the end of its draining */
    uint64_t quiet_until_ns; /* the opener may not be ready for a probe before then */
    ucs_status_t failure;
    char why[UCT_MAX_WHY];
};

typedef enum {
    VERBS_PATH_CONNECTING,
    VERBS_PATH_READY,
    VERBS_PATH_FAILED,     /* the next transfer opens another */
    VERBS_PATH_UNREACHABLE /* transfers avoid it for a while */
} verbs_path_state_t;

struct verbs_path {
    ucs_list_t node;
    verbs_link_t *link;
    const verbs_port_t *port;
    uint8_t peer_port;
    uint32_t serial;
    _Atomic verbs_path_state_t state;

    /* Async lock, until it is ready. */
    struct ibv_qp *qp;
    verbs_end_t end;
    uint32_t max_transfer;
    verbs_handshake_t handshake;

    /* The worker's. */
    ucs_list_t busy;
    ucs_list_t to_post; /* stripes */
    ucs_list_t in_flight;
    unsigned posted;
    uint64_t avoid_until_ns;
};

/* ---- iface.c ---- */

/* The locked memory that a worker needs once it has a link. */
size_t verbs_iface_pinned_size(const ucs_settings_t *settings);

ucs_status_t verbs_iface_create(uct_transport_t *base, const uct_worker_t *worker,
                                uct_iface_t **result);
void verbs_iface_destroy(uct_iface_t *base);
unsigned verbs_iface_poll(uct_iface_t *base);
ucs_status_t verbs_iface_arm(uct_iface_t *base);

/* Async lock. Frees the oldest ifaces of destroyed workers, until no more than `kept` remain. */
void verbs_ifaces_forget(verbs_transport_t *transport, unsigned kept);

/*
 * Async lock. These make the queues for messages, or for one adapter's transfers, unless they
 * exist. A failure leaves the cause in errno.
 */
bool verbs_iface_prepare(verbs_iface_t *iface);
bool verbs_iface_prepare_rail(verbs_iface_t *iface, const verbs_adapter_t *adapter);

bool verbs_chunk_create(verbs_chunk_t *chunk, const verbs_adapter_t *adapter, unsigned count,
                        ucs_list_t *bounces);

/* ---- tick.c ---- */

void verbs_tick(ucs_timer_t *timer);
uint64_t verbs_probe_interval_ns(const verbs_iface_t *iface);

static inline void verbs_lock(verbs_iface_t *iface)
{
    pthread_mutex_lock(&iface->lock);
}

/* Unlock, and start the tick if needs_tick is set. The second: for holders of the async lock. */
void verbs_unlock(verbs_iface_t *iface);
void verbs_unlock_async(verbs_iface_t *iface);

static inline void verbs_wake(const verbs_iface_t *iface)
{
    uct_iface_wake(&iface->base);
}

/* Puts a node on a list, unless it is there. */
static inline void verbs_enlist(ucs_list_t *list, ucs_list_t *node)
{
    if (ucs_list_is_empty(node))
        ucs_list_append(list, node);
}

/* ---- datagram.c: async lock ---- */

bool verbs_datagrams_open(verbs_iface_t *iface);
void verbs_datagrams_close(verbs_iface_t *iface);

/* Fills in the hello and reply_to, and sends. Fails with EAGAIN while all slots are in use. */
bool verbs_datagram_send(verbs_iface_t *iface, const verbs_address_t *to,
                         verbs_datagram_t *datagram);

/* ---- setup.c: async lock ---- */

void verbs_handshake_start(verbs_handshake_t *handshake, verbs_link_t *link, verbs_path_t *path);
void verbs_handshakes_repeat(ucs_timer_t *timer);

/* Tells the peer that this end of a link has failed, which spares it its retries. */
void verbs_setup_reset(const verbs_link_t *link);

/* Handles a datagram that is for this worker. */
void verbs_setup_receive(verbs_iface_t *iface, const verbs_datagram_t *datagram);

/* ---- link.c ---- */

/* Async lock. */
verbs_link_t *verbs_link_create(verbs_iface_t *iface, uint64_t token, bool is_opener);
bool verbs_link_create_qp(verbs_link_t *link);
void verbs_link_start(verbs_link_t *link, const verbs_end_t *remote);
void verbs_link_destroy(verbs_link_t *link);

/* The iface's lock. Fails a link, which then drains. Only the first cause is reported. */
void verbs_link_break(verbs_link_t *link, ucs_status_t status, const char *format, ...)
    UCS_F_PRINTF(3, 4);

/* The iface's lock. Has the worker's next poll attend to a link. */
void verbs_link_call_worker(verbs_link_t *link);

/* The iface's lock. Closes a link behind what it has sent. */
void verbs_link_say_goodbye(verbs_link_t *link);

/* Delivers what had to wait, and ends the links that have drained. */
unsigned verbs_links_attend(verbs_iface_t *iface);

ucs_status_t verbs_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                           char why[UCT_MAX_WHY]);
bool verbs_is_accepting(uct_iface_t *base, uint64_t peer_id);
void verbs_close_link(uct_link_t *base);

/* ---- neighbour.c ---- */

/* Names the host and PID namespace: equal among processes that see the same pids; 0 if unknown. */
uint32_t verbs_pid_space(void);

/* Async lock. If the peer is a process of this machine, its end breaks the link. */
void verbs_neighbour_watch(verbs_link_t *link);
void verbs_neighbour_forget(verbs_link_t *link);

/* ---- window.c: the iface's lock ---- */

/* For a link that is new, or has just sent: sets `granted` to its share. */
void verbs_window_renew(verbs_link_t *link);
void verbs_window_release(verbs_link_t *link);

static inline bool verbs_window_is_open(const verbs_link_t *link)
{
    return link->unhandled < link->window;
}

static inline bool verbs_credits_are_due(const verbs_link_t *link)
{
    return link->owed_credits >= link->told / 2 && !link->is_closed;
}

/* ---- send.c ---- */

bool verbs_send(uct_link_t *base, unsigned type, uint64_t word, const void *body, size_t length);
void *verbs_reserve(uct_link_t *base, size_t *length);
void verbs_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length);
bool verbs_is_flushed(uct_link_t *base);

/* The iface's lock. */
void verbs_link_post(verbs_link_t *link);
void verbs_link_post_later(verbs_link_t *link);
void verbs_links_post(verbs_iface_t *iface);
void verbs_link_await_room(verbs_link_t *link);
void verbs_link_probe(verbs_link_t *link);
void verbs_link_release_sends(verbs_link_t *link);
unsigned verbs_sends_reap(verbs_iface_t *iface);

/* The iface's lock. Whether a link that the worker waits for can go on. */
bool verbs_wait_is_over(verbs_iface_t *iface);

/* ---- receive.c ---- */

/* Handles one batch of receive completions, and returns how many. */
unsigned verbs_receive(verbs_iface_t *iface);
unsigned verbs_deliver_backlog(verbs_link_t *link);
void verbs_repost(verbs_iface_t *iface);

/* ---- path.c ---- */

/* The link's path between two ports, opened if need be. NULL if it is to be avoided. */
verbs_path_t *verbs_path_find(verbs_link_t *link, const verbs_port_t *port, uint8_t peer_port);

/* Async lock. */
verbs_path_t *verbs_path_create(verbs_link_t *link, ucs_list_t *list, const verbs_port_t *port,
                                uint8_t peer_port, uint32_t serial);
bool verbs_path_create_qp(verbs_path_t *path, bool is_served);
void verbs_path_stop(verbs_path_t *path);
void verbs_path_destroy(verbs_path_t *path);
void verbs_path_give_up(verbs_path_t *path, const char *why);

/* ---- bulk.c ---- */

ucs_status_t verbs_register_buffer(uct_link_t *base, const void *address, size_t length,
                                   ucs_memory_type_t type, uct_key_t *key, void **handle);
void verbs_invalidate_buffer(uct_link_t *base, void *handle, bool abandoned);
uct_read_rank_t verbs_rank_read(uct_link_t *base, const uct_key_t *key);
ucs_status_t verbs_read(uct_link_t *base, const uct_key_t *key, size_t offset, void *to,
                        size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t verbs_write(uct_link_t *base, const uct_key_t *key, size_t offset, const void *from,
                         size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t verbs_transfer_batch(uct_link_t *base, const uct_batch_t *batch,
                                  uct_completion_t *completion);

/* Takes the completions of reads and writes, and posts more. Fills ended_transfers. */
void verbs_bulk_advance(verbs_iface_t *iface);
bool verbs_bulk_is_due(const verbs_iface_t *iface);

/* Runs the completions of the transfers that ended: one link's, or with NULL all. */
unsigned verbs_bulk_complete(verbs_iface_t *iface, const verbs_link_t *link);

/* Ends the link's transfers, completions included, and destroys the paths that it opened. */
void verbs_bulk_cancel(verbs_link_t *link, ucs_status_t status);

#endif

/*
 * The state of the verbs transport. docs/verbs.md describes it from outside.
 *
 *   A hub is what a worker has on one port for messages: a datagram queue pair, a shared receive
 *   queue, and their buffers. Each half is made when a link first needs it.
 *
 *   A link carries sends between two hubs. It starts on their datagram queue pairs, and moves to a
 *   path of its own while it is busy.
 *
 *   A path is a reliable queue pair: for a link's messages, or from one port to one of the peer's
 *   for the reads and writes of the end that asked for it. A bad key or an abandoned transfer
 *   destroys a queue pair, so keeping those apart from the messages turns that into a refusal.
 *
 * The async thread sets these up (mailbox.h), posts what the worker left unposted, acknowledges
 * datagrams while the worker is away, and probes idle links. Fields say whose they are: the
 * worker's, or guarded by the async lock or the iface's. The async lock is taken first.
 */
#ifndef UCT_VERBS_STATE_H
#define UCT_VERBS_STATE_H

#include <ucs/container/index.h>
#include <ucs/container/slots.h>
#include <uct/verbs/mailbox.h>
#include <uct/verbs/memory.h>

#define VERBS_SEND_CQ_LENGTH 4096
#define VERBS_BULK_CQ_LENGTH 1024
#define VERBS_LINK_DEPTH 64
#define VERBS_PATH_DEPTH 32
#define VERBS_MAX_INLINE 220

/* Send buffers grow by chunks, so that peers which have stalled cannot hold them all. */
#define VERBS_CHUNK_BOUNCES 32
#define VERBS_MAX_CHUNKS 64

/* Without a shared receive queue, a path has buffers for its window and for records of no credit.
 */
#define VERBS_OWN_WINDOW 24
#define VERBS_OWN_BOUNCES 40

typedef struct verbs_iface verbs_iface_t;
typedef struct verbs_link verbs_link_t;
typedef struct verbs_path verbs_path_t;
typedef struct verbs_neighbour verbs_neighbour_t;
typedef struct verbs_dial verbs_dial_t;
typedef struct verbs_inquiry verbs_inquiry_t;

/* Holds one send or receive: one or more records (wire.h). Those of datagrams are on the heap. */
typedef struct {
    ucs_list_t node;
    char *data;
    uint64_t sequence; /* on a path: it is free once this many requests are complete */
    uint64_t missing;  /* received in datagrams: a bit for each segment that has yet to come */
    uint32_t lkey;
    uint16_t length;
    uint16_t offset; /* received: where the next record to deliver starts */
    bool is_counted; /* received: its credit is on the way back */
    bool was_resent; /* sent in datagrams: since the link's last probe */
} verbs_bounce_t;

/* Bounce buffers that share one registration. */
typedef struct {
    verbs_buffer_t buffer;
    verbs_bounce_t *bounces;
    unsigned count;
} verbs_chunk_t;

typedef struct {
    verbs_iface_t *iface;
    verbs_port_t *port;

    /* For paths. Made before the hub is among the iface's `connected_hubs`. */
    verbs_queue_t receive_queue;
    verbs_queue_t send_queue;
    struct ibv_srq *srq; /* NULL on an adapter that has none */
    verbs_chunk_t receive_chunk;
    unsigned receive_capacity; /* of receive_queue */

    /* The worker's. */
    verbs_bounce_t *reserved; /* between reserve and commit */
    ucs_list_t to_repost;
    unsigned repost_count;
    int early_count; /* 1 if `early` holds a completion that arm() found */
    struct ibv_wc early;

    /* The iface's lock. */
    ucs_map_t by_qp; /* the paths for messages */
    unsigned posted;
    ucs_list_t free_bounces;
    unsigned chunk_count;
    unsigned max_chunks;
    verbs_chunk_t chunks[VERBS_MAX_CHUNKS];

    /* For datagrams. Made before the hub is among `datagram_hubs`; then the iface's lock. */
    verbs_queue_t packet_queue;
    verbs_queue_t sent_queue;
    verbs_ud_t ud;
} verbs_hub_t;

/* What a worker has on one adapter for its reads and writes. */
typedef struct {
    verbs_queue_t queue; /* async lock, until a path on it is ready */
    verbs_buffer_t sink; /* takes the byte that is read back after a write; guarded as `queue` is */
    unsigned posted;     /* the worker's */
    bool was_armed;      /* the worker's */
} verbs_rail_t;

struct verbs_iface {
    uct_iface_t base;
    verbs_transport_t *transport;
    verbs_ranking_t ranking;

    /* A bit for each port whose hub has that half. */
    atomic_uint connected_hubs;
    atomic_uint datagram_hubs;
    atomic_uint failed_hubs; /* or of whose hub the adapter has given up a queue */
    verbs_hub_t *hubs[VERBS_MAX_PORTS];

    /* The worker's. */
    uint64_t polls;
    char *scratch;         /* what reserve() gives on datagrams */
    ucs_list_t busy_paths; /* with stripes to post, or a failure to handle */
    ucs_list_t ended_transfers;
    unsigned bulk_posted;
    verbs_cache_t cache;

    /* The iface's lock. The atomics let a poll skip it. */
    pthread_mutex_t lock;
    atomic_bool has_work;  /* unposted or attention may not be empty */
    atomic_uint signalled; /* paths with a send in flight that will give a completion */
    ucs_slots_t by_number; /* the entries of links on datagrams */
    ucs_list_t probed;   /* those of links that are ready, in the order that their probes are due */
    ucs_list_t draining; /* oldest first */
    ucs_list_t unposted; /* links with something to post */
    ucs_list_t waiting;  /* links that refused a message, or are being flushed */
    ucs_list_t attention; /* links that need the worker */
    ucs_list_t arriving;  /* links that peers opened, until the worker has adopted them */
    ucs_list_t resending; /* links that await a receipt, or did a moment ago */
    ucs_list_t senders;   /* links that share the lent windows, longest silent first */
    unsigned sender_count;
    unsigned lent;     /* the sum of the windows that senders have beyond their least */
    uint64_t renewals; /* counts them, to tell which sender has been silent longest */
    ucs_list_t seated; /* links that may have paths, within the budget (promote.c) */
    size_t seat_count;
    bool wants_seat;              /* one was refused since the last review */
    uint64_t review_ns;           /* when the seats are next looked at */
    ucs_list_t to_fold;           /* links that may be folded once they are at rest (entry.c) */
    uint64_t fold_ns;             /* when those are next looked at */
    const verbs_link_t *attended; /* by the worker, which has let go of the lock meanwhile */
    const uct_link_events_t *folded_events; /* all links have the same while they may be folded */
    bool needs_tick;                        /* the async thread should look soon (tick.c) */
    bool tick_is_soon;

    /* Async lock. */
    ucs_timer_t tick;
    ucs_index_t by_token; /* the links' entries, also by whether this end opened them */
    uint8_t last_dialled; /* the port on which a peer last answered */
    bool is_closing;
    verbs_rail_t rails[VERBS_MAX_PORTS]; /* by adapter */
};

typedef enum {
    VERBS_LINK_CONNECTING,
    VERBS_LINK_READY,
    VERBS_LINK_DRAINING, /* broken; the adapter is finishing with it */
    VERBS_LINK_DRAINED,
    VERBS_LINK_DEAD /* it has no queue pair, and waits to be closed */
} verbs_link_state_t;

/* A link's sends and receives on datagrams. The iface's lock. */
typedef struct {
    ucs_list_t to_post;
    ucs_list_t unacknowledged;
    ucs_list_t assembling; /* by sequence: those that lack a segment, or follow one that does */
    ucs_list_t arrived;    /* whole and in order */
    uint32_t next_sequence;
    uint32_t acknowledged; /* all sends before this one are */
    uint32_t expected;     /* all before this one have arrived */
    uint32_t probed;       /* next_sequence, at the last probe */
    uint16_t arrived_count;
    uint8_t unanswered; /* probes in a row */
    uint8_t fruitless;  /* receipts in a row that acknowledged nothing new */
    bool has_asked;     /* for a receipt of all that was sent */
    bool is_hurried;    /* somebody waits for that */
    bool is_probing;    /* it wants a receipt even if nothing is unacknowledged */
    uint64_t probe_ns;  /* when the next probe is due; 0 until the tick has seen the link */
    uint64_t stuck_since_ns;
} verbs_stream_t;

/* What is settled as a link opens, under the async lock, and then stays as it is. */
typedef struct {
    uint64_t peer_id;
    verbs_route_t *route; /* NULL without a mailbox */
    verbs_process_t peer_process;
    uint32_t peer_number; /* these two address its datagrams */
    uint32_t peer_qp;
    uint8_t modes; /* that both ends allow */
    uint8_t mtu;
    uint8_t first_window; /* that this end granted */
    bool took_detour;     /* its hub is not on the worker's best port */
} verbs_terms_t;

/* What is kept of a link that is folded. Most are its fields of the same names. */
typedef struct {
    verbs_terms_t terms;
    void *owner;
    ucs_wire_t wire;
    uint32_t peer_mailbox;
    uint32_t next_sequence;
    uint32_t expected;
    uint16_t last_serial;
    uint16_t epoch;
    uint16_t owed_credits;
    uint8_t unhandled;
    uint8_t window;
    uint8_t port;
    uint8_t peer_port;
} verbs_folded_t;

/* What the iface's tables hold for a link. It stays in place while the link is folded. */
typedef struct {
    verbs_iface_t *iface;

    /* Async lock. */
    uint64_t token;
    verbs_neighbour_t *neighbour;
    ucs_list_t in_neighbour;

    /* The iface's lock. Only the tick, which has the async lock too, clears `link`. */
    verbs_link_t *link; /* NULL while it is folded */
    ucs_list_t probed;
    uint64_t probe_ns;
    uint32_t number; /* in the iface's by_number */
    bool may_fold;
    bool was_heard; /* something has arrived since its last probe was due */
    bool is_opener; /* never changes */
    verbs_folded_t folded;
} verbs_entry_t;

struct verbs_link {
    uct_link_t base;
    verbs_iface_t *iface;
    verbs_entry_t *entry;
    verbs_terms_t terms;
    uint64_t peer_secret; /* known to the opener, until the link is ready */

    /* Async lock, until it is ready. */
    verbs_site_t peer;
    verbs_hub_t *hub;

    /* Async lock. The worker alone changes `paths` and `epoch`, and reads them without. */
    ucs_list_t paths;        /* for its own transfers */
    ucs_list_t served_paths; /* all others */
    verbs_dial_t *dial;      /* until it is ready, at the end that opened it */
    verbs_inquiry_t *inquiry;
    uint16_t last_serial;
    uint16_t epoch;
    uint8_t pongs; /* counts them, and wraps */

    /* The worker's. */
    bool has_owner;
    bool discards; /* it was closed, or its peer sent nonsense */
    bool refuses_transfers;
    bool switch_arrived;
    atomic_uint transfers; /* under way */
    ucs_list_t backlog;    /* bounce buffers from its path that wait to be delivered */

    /* The iface's lock. Each node is on the iface's list of that name, or detached. */
    _Atomic verbs_link_state_t state;
    ucs_status_t failure;
    char *why;
    ucs_list_t draining;
    ucs_list_t unposted;
    ucs_list_t waiting;
    ucs_list_t attention;
    ucs_list_t arriving;
    ucs_list_t resending;
    ucs_list_t senders;
    ucs_list_t seated;
    ucs_list_t to_fold;
    verbs_stream_t stream;
    verbs_path_t *connected;   /* its path for messages; changed under both locks */
    verbs_bounce_t *gathering; /* the last to post, while records may join it */
    uint64_t burst_poll;
    uint64_t renewed_at;
    uint64_t drained_ns;
    uint64_t quiet_until_ns; /* the opener may not be ready for a probe before then */
    uint64_t traffic_since_ns;
    uint64_t promotable_ns;
    uint64_t idle_since_ns;
    unsigned burst;
    unsigned unhandled;    /* bounce buffers for which the peer has returned no credit */
    unsigned owed_credits; /* bounce buffers handled here, of which the peer was not yet told */
    uint16_t traffic;      /* datagrams, both ways */
    uint8_t window;        /* how many unhandled ones the peer allows */
    uint8_t granted;       /* the window that this end allows the peer */
    uint8_t told;          /* the window that the peer was last told */
    uint8_t owed_control;  /* a record type, or 0 */
    bool sends_connected;  /* the worker alone changes these two, once it is ready */
    bool receives_connected;
    bool wants_promotion;
    bool wants_switch;
    bool wants_demotion;
    bool has_failed_path;
    bool wants_room;
    bool wants_flush;
    bool is_closed;
    bool serves_transfers; /* as it was when it was closed */
    bool is_lingering;
    bool is_damaged; /* a send was dropped, so no later one may be delivered */
    bool peer_left;
    bool is_silent; /* becomes `is_stalled`, which only the worker may change (resend.c) */
    bool was_used;  /* by a message or a transfer, since the seats were last reviewed */
};

typedef enum {
    VERBS_PATH_CONNECTING,
    VERBS_PATH_READY,
    VERBS_PATH_RELEASING,  /* this end is done with it */
    VERBS_PATH_FAILED,     /* the next transfer opens another */
    VERBS_PATH_UNREACHABLE /* transfers avoid it for a while */
} verbs_path_state_t;

/* When to repeat a control message that has had no answer. */
typedef struct {
    ucs_timer_t timer;
    uint64_t deadline_ns;
    unsigned round;
} verbs_retry_t;

struct verbs_path {
    ucs_list_t node;
    verbs_link_t *link;
    verbs_port_t *port;
    verbs_site_t peer;
    uint16_t serial;
    uint8_t purpose; /* a flow, or VERBS_FOR_MESSAGES */
    _Atomic verbs_path_state_t state;

    /* Async lock, until it is ready. */
    verbs_qp_t qp;
    verbs_end_t end;
    uint8_t mtu;
    uint8_t pongs;  /* the link's, when the path was asked for */
    uint16_t epoch; /* of the keys that it takes */
    uint32_t max_transfer;
    verbs_retry_t retry;
    verbs_cm_t cm;
    uint64_t avoid_until_ns;

    /* For messages: bounce buffers, under the iface's lock. For RDMA: stripes, the worker's. */
    ucs_list_t to_post;
    ucs_list_t in_flight;
    uint64_t posted; /* for RDMA, the requests in flight; else all so far, as the next two count */
    uint64_t last_signalled;
    uint64_t completed;
    bool has_carried;            /* something has arrived on it */
    verbs_chunk_t receive_chunk; /* without a shared receive queue */

    /* The worker's. */
    ucs_list_t busy;
    int needed_epoch; /* of the borrowed keys that it was given, or -1 */
};

#endif

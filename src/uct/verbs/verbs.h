/*
 * The verbs transport. docs/verbs.md describes it from outside.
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
#ifndef UCT_VERBS_VERBS_H
#define UCT_VERBS_VERBS_H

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
    uint8_t peer_mtu;
    bool was_heard;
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
    bool is_opener;
    verbs_folded_t folded;
} verbs_entry_t;

struct verbs_link {
    uct_link_t base;
    verbs_iface_t *iface;
    verbs_entry_t *entry;
    verbs_terms_t terms;
    uint64_t peer_secret; /* known to the opener, until the link is ready */
    bool is_opener;

    /* Async lock, until it is ready. */
    verbs_site_t peer;
    uint64_t token;
    verbs_hub_t *hub;

    /* Async lock. The worker alone changes `paths` and `epoch`, and reads them without. */
    ucs_list_t paths;        /* for its own transfers */
    ucs_list_t served_paths; /* all others */
    verbs_dial_t *dial;      /* until it is ready, at the end that opened it */
    verbs_inquiry_t *inquiry;
    uint16_t last_serial;
    uint16_t epoch;
    uint8_t pongs; /* counts them, and wraps */
    bool is_ending;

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
    bool was_heard; /* something has arrived since its last probe was due */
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

static inline const ucs_settings_t *verbs_settings(const verbs_iface_t *iface)
{
    return iface->transport->base.settings;
}

/* Takes the lowest bit out of a set of hubs, and returns its hub. */
static inline verbs_hub_t *verbs_next_hub(const verbs_iface_t *iface, unsigned *hubs)
{
    verbs_hub_t *hub = iface->hubs[__builtin_ctz(*hubs)];

    *hubs &= *hubs - 1;
    return hub;
}

/* The iface's lock, or the worker for a counter that only it changes. */
static inline void verbs_count(const verbs_iface_t *iface, ucs_counter_t counter, uint64_t amount)
{
    ucs_count(iface->base.worker.counters, counter, amount);
}

/* ---- iface.c ---- */

ucs_status_t verbs_iface_create(uct_transport_t *base, const uct_worker_t *worker,
                                uct_iface_t **result);
void verbs_iface_destroy(uct_iface_t *base);
unsigned verbs_iface_poll(uct_iface_t *base);
ucs_status_t verbs_iface_arm(uct_iface_t *base);

/* Async lock. Visits an iface's links, of which the visitor may destroy none. */
void verbs_links_visit(verbs_iface_t *iface, void (*visit)(verbs_link_t *link, const void *arg),
                       const void *arg);

/* ---- hub.c: async lock. A failure leaves the cause in errno ---- */

/* The locked memory that a worker needs for its first link. */
size_t verbs_hub_pinned_size(const verbs_port_t *port);

/* How many bounce buffers a worker's receive queue has. */
unsigned verbs_receive_count(const ucs_settings_t *settings);

/* A port's hub, with the half for one mode made if need be; or NULL. */
verbs_hub_t *verbs_hub_prepare(verbs_iface_t *iface, verbs_port_t *port, unsigned mode);
void verbs_hub_destroy(verbs_hub_t *hub);

/* Makes the queue for one adapter's transfers, unless it exists. */
bool verbs_rail_prepare(verbs_iface_t *iface, const verbs_adapter_t *adapter);

/* Appends the chunk's buffers to a list, unless that is NULL. These two need no lock. */
bool verbs_chunk_create(verbs_chunk_t *chunk, const verbs_adapter_t *adapter, unsigned count,
                        ucs_list_t *bounces);
void verbs_chunk_destroy(verbs_chunk_t *chunk);

/* ---- events.c: async lock ---- */

ucs_status_t verbs_events_watch(verbs_adapter_t *adapter);

/* ---- tick.c ---- */

void verbs_tick(ucs_timer_t *timer);
uint64_t verbs_probe_interval_ns(const verbs_iface_t *iface);

/* Long enough for an adapter to send something again twice. */
uint64_t verbs_linger_ns(const verbs_iface_t *iface);

static inline void verbs_lock(verbs_iface_t *iface)
{
    pthread_mutex_lock(&iface->lock);
}

/* Unlock, and start the tick if needs_tick is set. The second: for holders of the async lock. */
void verbs_unlock(verbs_iface_t *iface);
void verbs_unlock_async(verbs_iface_t *iface);

/* The second again, which also wakes a worker that has something to do now. */
void verbs_unlock_and_wake(verbs_iface_t *iface);

static inline void verbs_wake(const verbs_iface_t *iface)
{
    uct_iface_wake(&iface->base);
}

/* ---- control.c: async lock ---- */

/* A message to the other end of a link, and the answer to a message. */
verbs_control_t verbs_control_for(const verbs_link_t *link, verbs_control_kind_t kind);
verbs_control_t verbs_control_answering(const verbs_control_t *message, verbs_control_kind_t kind);

/* Sends by the link's own route, if it has one. */
void verbs_control_send(const verbs_link_t *link, const verbs_control_t *message);

/* Through RDMA CM, this rejects the request. */
void verbs_control_answer(verbs_caller_t *caller, const verbs_control_t *message,
                          const verbs_control_t *answer);

/* Sends a message at its MTU and, past the first rounds, at each smaller one that is usual. */
void verbs_control_try_mtus(verbs_port_t *port, const verbs_site_t *to, verbs_control_t message,
                            unsigned round);

/* Starts the timer for round 0, and for each next one. False once the deadline has passed. */
void verbs_retry_start(verbs_retry_t *retry, const verbs_iface_t *iface,
                       void (*expired)(ucs_timer_t *timer));
bool verbs_retry_again(verbs_retry_t *retry, uint64_t salt);

/* The rounds that take three quarters of a second. */
#define VERBS_QUICK_ROUNDS 4

/* ---- dial.c ---- */

bool verbs_reaches(uct_iface_t *base, const uct_peer_t *peer, char why[UCT_MAX_WHY]);
ucs_status_t verbs_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                           char why[UCT_MAX_WHY]);

/* Async lock. Each is for a link that has a `dial`. */
void verbs_dial_take_pong(verbs_link_t *link, const verbs_port_t *port,
                          const verbs_control_t *pong);
void verbs_dial_take_verdict(verbs_link_t *link, bool is_alive);
void verbs_dial_try_next(verbs_link_t *link, const char *why);
void verbs_dial_end(verbs_link_t *link);

/* ---- setup.c: async lock ---- */

/* Sends the link's OPEN on datagrams. */
void verbs_setup_open(verbs_link_t *link);

/* Asks the peer for a path until it answers, or tells it that this end is done with one. */
void verbs_setup_request(verbs_path_t *path);
void verbs_setup_release(verbs_path_t *path);

void verbs_setup_accept_link(verbs_iface_t *iface, verbs_caller_t *caller,
                             const verbs_control_t *open);

/* Handles the kinds from VERBS_OPEN to VERBS_RELEASED, for a link that exists. */
void verbs_setup_receive(verbs_link_t *link, verbs_caller_t *caller,
                         const verbs_control_t *message);

/* ---- witness.c: async lock ---- */

#define VERBS_WITNESS_PAUSE_NS (400 * UCS_NS_PER_MS)

bool verbs_has_witness(const verbs_link_t *link, const verbs_port_t *port);

/* Asks the peer's kernel whether its process exists, unless that was asked a moment ago. */
void verbs_witness_ask(verbs_link_t *link, const verbs_port_t *port, const verbs_place_t *to);
void verbs_witness_dismiss(verbs_link_t *link);

/* ---- entry.c ---- */

/* Async lock. An entry that is unlisted is found no more, and is freed with its link. */
verbs_link_t *verbs_link_create(verbs_iface_t *iface, uint64_t token, bool is_opener);
verbs_entry_t *verbs_entry_find(const verbs_iface_t *iface, uint64_t token, bool is_opener);
void verbs_link_take_token(verbs_link_t *link, uint64_t token);
void verbs_entry_unlist(verbs_entry_t *entry);
void verbs_entry_destroy(verbs_entry_t *entry);

verbs_link_t *verbs_entry_unfold(verbs_entry_t *entry);

/* The iface's lock. An entry's link, unfolded if need be. NULL for want of memory. */
static inline verbs_link_t *verbs_entry_link(verbs_entry_t *entry)
{
    return ucs_likely(entry->link != NULL) ? entry->link : verbs_entry_unfold(entry);
}

/* The same for a holder of the async lock alone. */
verbs_link_t *verbs_entry_link_async(verbs_entry_t *entry);

/* The iface's lock. Has the tick fold a link, if its owner allows that. */
void verbs_link_fold_later(verbs_link_t *link);

/* Both locks. Folds the links that are at rest, and returns when to come again. */
uint64_t verbs_links_fold(verbs_iface_t *iface, uint64_t now);

void *verbs_fold(uct_link_t *base);
uct_link_t *verbs_unfold(void *folded);

/* ---- link.c ---- */

/* Async lock. Settling chooses the ports and the mode, and leaves a failure's cause in errno. */
bool verbs_link_settle(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                       unsigned mtu);
void verbs_link_start(verbs_link_t *link, const verbs_control_t *from_peer);
void verbs_link_destroy(verbs_link_t *link);

/* The iface's lock. Fails a link, which then drains. Only the first cause is reported. */
void verbs_link_break(verbs_link_t *link, ucs_status_t status, const char *format, ...)
    UCS_F_PRINTF(3, 4);

/* The same for a holder of the async lock alone. */
void verbs_link_fail(verbs_link_t *link, ucs_status_t status, const char *format, ...)
    UCS_F_PRINTF(3, 4);

/* The iface's lock. Has the worker's next poll attend to a link. */
void verbs_link_call_worker(verbs_link_t *link);

/* Both locks. Closes a link behind what it has sent. */
void verbs_link_say_goodbye(verbs_link_t *link);

/* The iface's lock. Ends a closed link if it has no more to do. */
void verbs_link_review_close(verbs_link_t *link);

/* Delivers what had to wait, and ends the links that have drained. */
unsigned verbs_links_attend(verbs_iface_t *iface);

bool verbs_is_accepting(uct_iface_t *base, uint64_t peer_id);
void verbs_close_link(uct_link_t *base);

static inline bool verbs_link_has_datagrams(const verbs_link_t *link)
{
    return link->terms.modes & VERBS_MODE_DATAGRAMS;
}

/* ---- neighbour.c ---- */

/* Names the host and PID namespace: equal among processes that see the same pids; 0 if unknown. */
uint32_t verbs_pid_space(void);

/* Async lock. If the peer is a process of this machine, its end breaks the link. */
void verbs_neighbour_watch(verbs_link_t *link, const verbs_place_t *place);
void verbs_neighbour_forget(verbs_entry_t *entry);

/* ---- window.c: the iface's lock ---- */

/* For a link that is new, or has just sent: sets `granted` to its share. */
void verbs_window_renew(verbs_link_t *link);
void verbs_window_release(verbs_link_t *link);

/* Releases the window, and has the peer told if it thinks that it has more. */
void verbs_window_recall(verbs_link_t *link);

static inline bool verbs_window_is_open(const verbs_link_t *link)
{
    return link->unhandled < link->window;
}

static inline bool verbs_credits_are_due(const verbs_link_t *link)
{
    return link->owed_credits >= link->told / 2u && !link->is_closed;
}

/* Puts the credits and the window in a send that is about to leave. */
static inline void verbs_window_tell(verbs_link_t *link, verbs_bounce_t *bounce)
{
    verbs_record_t *first = (verbs_record_t *)bounce->data;

    first->credits = (uint8_t)(link->owed_credits < UINT8_MAX ? link->owed_credits : UINT8_MAX);
    first->window = link->granted;
    link->owed_credits -= first->credits;
    link->told = link->granted;
    if (bounce == link->gathering)
        link->gathering = NULL;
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

/* The iface's lock. Queues a record of no credit behind all else. False for want of a buffer. */
bool verbs_link_queue_control(verbs_link_t *link, unsigned type);

/* The iface's lock. Whether the peer's adapter or async thread has all that the link has taken. */
bool verbs_link_is_delivered(const verbs_link_t *link);

/* The iface's lock. Whether a link that the worker waits for can go on. */
bool verbs_wait_is_over(verbs_iface_t *iface);

/* ---- connected.c: the iface's lock ---- */

verbs_bounce_t *verbs_hub_take_bounce(verbs_hub_t *hub);
void verbs_path_post(verbs_path_t *path);
void verbs_path_probe(verbs_path_t *path);
void verbs_path_release_sends(verbs_path_t *path);
unsigned verbs_hub_reap(verbs_hub_t *hub);
unsigned verbs_sends_reap(verbs_iface_t *iface);

static inline bool verbs_path_is_delivered(const verbs_path_t *path)
{
    return path == NULL || (path->completed == path->posted && ucs_list_is_empty(&path->to_post));
}

/* ---- packet.c: the iface's lock ---- */

verbs_bounce_t *verbs_bounce_allocate(size_t capacity);

bool verbs_stream_open(verbs_link_t *link);
void verbs_stream_close(verbs_link_t *link);
void verbs_stream_post(verbs_link_t *link);

/* Sends the link's receipt on its own, and perhaps asks for the peer's. */
void verbs_stream_send_receipt(verbs_link_t *link, bool wants_receipt);
verbs_receipt_t verbs_stream_receipt(const verbs_link_t *link);

/* Frees the sends that a receipt covers, and repeats those before `until` that it lacks. */
void verbs_stream_take_receipt(verbs_link_t *link, const verbs_receipt_t *receipt, uint32_t until);

/* Takes all of a hub's datagrams, for their links to deliver. */
void verbs_packets_drain(verbs_hub_t *hub);

/* The same for one batch, by the worker and without the lock. Returns how many. */
unsigned verbs_packets_poll(verbs_hub_t *hub);

/* ---- resend.c ---- */

/* The iface's lock. Has the tick look after a link until its peer has given a receipt. */
void verbs_resend_watch(verbs_link_t *link);
void verbs_resend_hurry(verbs_link_t *link);

/* Both locks. Probes the links that are due, and returns when to come again. */
uint64_t verbs_resend_tick(verbs_iface_t *iface, uint64_t now);

/* Async lock. Handles a PROBE or a RECEIPT, and what the witness has said. */
void verbs_resend_receive(verbs_link_t *link, const verbs_control_t *message);
void verbs_resend_take_verdict(verbs_link_t *link, bool is_alive);

/* ---- promote.c ---- */

/* The iface's lock. Whether the link may have paths. */
bool verbs_seat_take(verbs_link_t *link);
void verbs_seat_leave(verbs_link_t *link);

/* The iface's lock. Counts datagrams, which may earn the link a path. */
void verbs_link_note_traffic(verbs_link_t *link, unsigned packets);

/* Both locks, of which it lets go of the iface's at times. Returns when to come again. */
uint64_t verbs_seats_review(verbs_iface_t *iface, uint64_t now);

/* The worker. Follows a SWITCH that was delivered; and starts a change that is wanted. */
void verbs_link_follow_switch(verbs_link_t *link);
void verbs_link_change_over(verbs_link_t *link);

/* ---- receive.c ---- */

/* Handles one batch of a hub's receive completions, and returns how many. */
unsigned verbs_receive(verbs_hub_t *hub);

/* Returns how many sends it delivered, and says whether one has to wait for a later poll. */
unsigned verbs_deliver_backlog(verbs_link_t *link, bool *is_stuck);
void verbs_discard_backlog(verbs_link_t *link);

/* The iface's lock. Checks the head of a send that has arrived, and takes its credits. */
bool verbs_admit(verbs_link_t *link, verbs_bounce_t *bounce);

void verbs_repost(verbs_hub_t *hub);
bool verbs_path_post_receive(const verbs_path_t *path, const verbs_bounce_t *bounce);

/* ---- path.c ---- */

/* The link's path for one flow between two ports, asked for if need be. NULL if to be avoided. */
verbs_path_t *verbs_path_find(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                              unsigned flow);

/* Async lock. With a serial of 0, this end is the one to ask. */
verbs_path_t *verbs_path_create(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                                unsigned purpose, uint16_t serial);
bool verbs_path_create_qp(verbs_path_t *path);
void verbs_path_stop(verbs_path_t *path);
void verbs_path_destroy(verbs_path_t *path);

/* Async lock. Ends a path, or has the worker end it. False if messages still need it. */
bool verbs_path_retire(verbs_path_t *path);

/* Async lock. The same for one that has failed: then its link fails too. */
void verbs_path_fail(verbs_path_t *path, const char *why);

/* Makes transfers avoid a path: for long if it is unreachable, and else for a moment. */
void verbs_path_avoid(verbs_path_t *path, bool is_unreachable, const char *why);

/* Async lock. Refuses the peer's reads with borrowed keys, those under way too. */
void verbs_paths_revoke(verbs_link_t *link);

static inline bool verbs_path_is_ours(const verbs_path_t *path)
{
    return path->serial % 2 == path->link->is_opener;
}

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

/* Ends the stripes of the link's paths that have failed. */
void verbs_bulk_review(verbs_link_t *link);

/* Ends the link's transfers, completions included, and destroys the paths that it asked for. */
void verbs_bulk_cancel(verbs_link_t *link, ucs_status_t status);

#endif

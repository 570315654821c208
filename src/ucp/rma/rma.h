/*
 * Remote memory access. An operation takes the first of these that applies:
 *
 *   direct   loads, stores and CPU atomics, on memory that is mapped here
 *   bulk     the transport's read or write, for long puts and gets
 *   message  carried out by the target's progress (target.c)
 *
 * Messages keep their order. So an operation that must follow one that went by message, after a
 * fence or because both are atomics, goes by message too until the target has acknowledged.
 *
 *   PUT, PUT_FIRST   word: the region. header: ucp_wire_put_t
 *   GET       word: the region. body: ucp_wire_get_t. Answered by DATA or ABORT
 *   RANGES    word: the index of its first. body: ucp_wire_range_t, for the next PUT_FIRST or GET
 *             whose address is UCP_AT_RANGES. Its data is that of the ranges, one after another
 *   ATOMIC    word: the region. body: ucp_wire_atomic_t. If it fetches, answered by FETCHED
 *   FETCHED   body: one or more of ucp_wire_fetched_t
 *   REFUSED   word: the `id` of an atomic, or the `source` of a put. body: a status
 *   FLUSH     word: an id, which FLUSHED repeats
 *   SERVED    word: how many puts and atomics without an answer the sender has carried out
 */
#ifndef UCP_RMA_RMA_H
#define UCP_RMA_RMA_H

#include <ucp/proto/receive.h>
#include <ucp/proto/send.h>

/* No range ends at or past this address. */
#define UCP_AT_RANGES UINT64_MAX
#define UCP_MAX_RANGES 256

typedef struct {
    uint64_t address;
    uint64_t length;
} ucp_wire_range_t;

typedef struct {
    uint64_t address;
    uint64_t source; /* see ucp_rma_source */
} ucp_wire_put_t;

typedef struct {
    uint64_t address;
    uint64_t length;
    uint64_t id;
} ucp_wire_get_t;

typedef struct {
    uint64_t address;
    uint64_t operand;
    uint64_t swap; /* what compare-and-swap stores */
    uint64_t id;   /* of the operation that it fetches for, with UCP_OP_ID_BIT; else its source */
    uint64_t operation;
    uint64_t size;
} ucp_wire_atomic_t;

typedef struct {
    uint64_t id;
    uint8_t former[8]; /* as many bytes as the atomic had */
} ucp_wire_fetched_t;

_Static_assert(sizeof(ucp_wire_range_t) == 16 && sizeof(ucp_wire_put_t) == 16 &&
                   sizeof(ucp_wire_get_t) == 24 && sizeof(ucp_wire_atomic_t) == 48 &&
                   sizeof(ucp_wire_fetched_t) == 16,
               "the layouts are the wire format");

typedef struct {
    ucs_list_t dirty;    /* endpoints' states that a flush or fence has to consider */
    ucs_status_t error;  /* of a flush of the worker that nobody looked at, for the next */
    uint64_t waiting_ns; /* since when its polls have found nothing */
    uint64_t nudge_ns;   /* how long after that its targets are nudged next */
    uint32_t seen_ops;   /* the serial number of the last operation with an id, at that time */
} ucp_rma_worker_t;

typedef struct {
    /* As the initiator. Both count puts and atomics that have no answer */
    uint64_t sent;
    uint64_t confirmed;

    /* As the target */
    uint64_t served;
    uint64_t told_served;
    uint64_t last_refused; /* a source, which need not hear of its failure twice */

    /* From here on, nothing outlasts dormancy */
    ucp_conn_t *conn;
    ucs_list_t asking;    /* flushes that await FLUSHED */
    ucp_event_t answer;   /* the task that sends `fetched` after the poll */
    ucp_dt_iov_t *ranges; /* from RANGES, not yet checked; or NULL */
    size_t range_count;
    size_t fetched_count;
    ucp_wire_fetched_t fetched[UCT_MIN_BODY / sizeof(ucp_wire_fetched_t)];
} ucp_rma_conn_t;

/* Operations that the target carries out when their message arrives are numbered, in that order. */
typedef struct {
    uint64_t issued;
    uint64_t acknowledged; /* the last that the target is known to have carried out */
    uint64_t fenced;       /* `issued` at the last fence */
    unsigned barriers;     /* fences that wait in the ordered queue */
    unsigned unordered;    /* tracked operations that later messages could overtake */
    uint64_t last_atomic;
    uint64_t last_unanswered;
    uint32_t flushes_begun;
    bool has_unconfirmed; /* puts or atomics without an answer, which no flush has asked about */
    bool is_releasing;    /* ucp_rma_release_flushes is running */
    ucs_status_t error;   /* for the next flush */
    ucs_status_t loss;    /* of the operation that ended last, for the flushes that awaited it */
    ucp_op_t *asking;     /* a flush of the library's own, which reports nothing */
    ucs_list_t tracked;   /* what a flush waits for, oldest first */
    ucs_list_t flushes;   /* those among them that report errors */
    ucs_list_t in_dirty;
    ucp_ep_t *ep;
} ucp_rma_ep_t;

/* An atomic that goes by message. Its buffer is where the former value goes, if it fetches. */
typedef struct {
    ucp_op_t op;
    uint64_t region;
    ucp_wire_atomic_t wire; /* kept only while it is queued */
} ucp_atomic_t;

/* An operation that flushes and fences know of. Each type of the initiator's starts with one. */
typedef struct {
    union {
        ucp_op_t op;
        ucp_send_t put;
        ucp_recv_t get;
        ucp_atomic_t atomic;
    };
    ucs_list_t in_tracked; /* detached unless flushes wait for it */
    uint64_t number;       /* that an answer to it acknowledges */
    uint64_t source;
    bool is_unordered;
    bool is_barrier;
    bool awaits_earlier; /* it holds a part of its request until it is the oldest that is tracked */
} ucp_access_t;

extern const ucp_part_t ucp_rma_part;

static inline ucp_rma_conn_t *ucp_rma_conn(const ucp_conn_t *conn)
{
    return conn->parts[UCP_PART_RMA];
}

static inline ucp_rma_ep_t *ucp_rma_ep(const ucp_ep_t *ep)
{
    return ep->parts[UCP_PART_RMA];
}

static inline ucp_rma_worker_t *ucp_rma_worker(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_RMA];
}

/* Whether an operation may go directly or in bulk, with no fence that it could overtake. */
static inline bool ucp_rma_may_overtake(const ucp_rma_ep_t *rma)
{
    return rma->acknowledged >= rma->fenced && rma->barriers == 0;
}

/*
 * After a direct access: lets the next ones go without the lock or any test of order, if that is
 * safe. Only a fence or an atomic by message ends that, and the progress thread makes neither.
 */
static inline void ucp_rma_note_direct(ucp_ep_t *ep)
{
    if (ucp_rma_ep(ep)->acknowledged >= ucp_rma_ep(ep)->last_atomic)
        atomic_store_explicit(&ep->direct_features, ep->worker->lock.unrevoked_features,
                              memory_order_relaxed);
}

static inline void ucp_rma_end_direct(ucp_ep_t *ep)
{
    atomic_store_explicit(&ep->direct_features, 0, memory_order_relaxed);
}

/* Whether a call on an endpoint, which may be NULL, may access mapped memory in that way. */
static UCS_F_ALWAYS_INLINE bool ucp_rma_is_direct(const ucp_ep_t *ep, uint32_t feature)
{
    return ucs_likely(
        ep != NULL &&
        (atomic_load_explicit(&ep->direct_features, memory_order_relaxed) & feature) &&
        atomic_load_explicit(&ep->status, memory_order_relaxed) == UCS_OK);
}

static inline void ucp_rma_mark_dirty(ucp_rma_ep_t *rma)
{
    ucs_list_enlist(&ucp_rma_worker(rma->ep->worker)->dirty, &rma->in_dirty);
}

/* Numbers an operation that goes by message, on an endpoint that has its connection. */
static inline uint64_t ucp_rma_issue(ucp_ep_t *ep, bool is_answered)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    ucp_rma_mark_dirty(rma);
    rma->issued++;
    if (!is_answered) {
        rma->has_unconfirmed = true;
        rma->last_unanswered = rma->issued;
        ucp_rma_conn(ep->conn)->sent++;
    }
    return rma->issued;
}

/* Names the flush that covers an operation posted now: its endpoint's id, and its own number. */
static inline uint64_t ucp_rma_source(const ucp_ep_t *ep)
{
    return (uint64_t)ep->id << 32 | ucp_rma_ep(ep)->flushes_begun;
}

/* Makes a new operation an access. Its error reaches a flush, unless the application sees it. */
static inline ucp_access_t *ucp_access_init(ucp_op_t *op)
{
    ucp_access_t *access = (ucp_access_t *)op;

    ucs_list_init(&access->in_tracked);
    access->number = 0;
    access->source = ucp_rma_source(op->ep);
    access->is_unordered = access->is_barrier = access->awaits_earlier = false;
    return access;
}

/* Makes flushes wait for an operation. If it `is_unordered`, fences wait too. */
static inline void ucp_access_track(ucp_access_t *access, uint64_t number)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(access->op.ep);

    ucp_rma_mark_dirty(rma);
    access->number = number;
    rma->unordered += access->is_unordered;
    rma->barriers += access->is_barrier;
    ucs_list_append(&rma->tracked, &access->in_tracked);
}

/* flush.c */

void ucp_access_leave_ep(ucp_op_t *op, ucp_ep_t *ep);
void ucp_access_end(ucp_op_t *op, ucp_ep_t *ep);

/* What the class of every access has. */
#define UCP_ACCESS_CLASS .leave_ep = ucp_access_leave_ep, .end = ucp_access_end

/* Ends the flushes of an endpoint that have nothing before them any more. */
void ucp_rma_release_flushes(ucp_ep_t *ep);

/* Asks the target to acknowledge what is unconfirmed, so that operations may go directly again. */
void ucp_rma_ask_acknowledgement(ucp_ep_t *ep);

/* Has the first flush that covers a source report an error, if its endpoint still exists. */
void ucp_rma_blame(ucp_worker_t *worker, uint64_t source, ucs_status_t status);

/* For an endpoint that fails. True if puts or atomics may be lost, which a flush then reports. */
bool ucp_rma_lose_unconfirmed(ucp_ep_t *ep, ucs_status_t status);

ucs_status_t ucp_flushed_handler(void *conn, uint64_t id, const void *body, size_t length);
ucs_status_t ucp_served_handler(void *conn, uint64_t count, const void *body, size_t length);

/*
 * For a worker whose polls find nothing, now and then. If it has waited long, it nudges the targets
 * of its accesses, whose progress threads look only seldom by themselves.
 */
void ucp_rma_note_wait(ucp_worker_t *worker, bool has_just_begun, uint64_t now);

/* put_get.c */

/* The step of a get that goes by message, given what that names. */
bool ucp_rma_send_get(ucp_recv_t *get, uint64_t region, uint64_t address);

/*
 * For a step that has tried the transport's read or write: acts on the status, and returns what the
 * step does. After an error, the operation goes on with the step `by_message`.
 */
bool ucp_rma_bulk_started(ucp_op_t *op, ucs_status_t status, ucp_step_t by_message);

/* For the completion of that read or write: ends the operation, or queues it with `by_message`. */
void ucp_rma_bulk_done(ucp_op_t *op, ucs_status_t status, ucp_step_t by_message);

/* atomic.c */

/* Stores the former value, of the operation's size, at `former` unless that is NULL. */
void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *target, void *former);

ucs_status_t ucp_fetched_handler(void *conn, uint64_t word, const void *body, size_t length);
ucs_status_t ucp_refused_handler(void *conn, uint64_t id, const void *body, size_t length);

/* target.c */

/*
 * Sends SERVED on each connection to a peer where it has changed, since we may not answer a flush.
 */
void ucp_rma_tell_served(ucp_peer_t *peer);

/* What `answer` runs. */
void ucp_rma_answer(ucp_event_t *task);

ucs_status_t ucp_ranges_handler(void *conn, uint64_t first, const void *body, size_t length);
ucs_status_t ucp_put_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_put_first_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_get_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_atomic_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_flush_handler(void *conn, uint64_t id, const void *body, size_t length);

#endif

/*
 * Completion queues, pinned buffers and queue pairs. Posting and polling use the extended calls
 * where the provider has them. Calls that fail leave the cause in errno.
 */
#ifndef UCT_VERBS_QUEUE_H
#define UCT_VERBS_QUEUE_H

#include <uct/verbs/port.h>

#define VERBS_POLL_BATCH 16

/* Enough for the segments of the largest send at the smallest MTU. */
#define VERBS_MAX_CHAIN 36

/* A completion queue, with a channel if somebody may sleep on it. */
typedef struct {
    struct ibv_cq *cq;
    struct ibv_cq_ex *extended; /* or NULL */
    struct ibv_comp_channel *channel;
} verbs_queue_t;

/* Memory of the library's own that an adapter reads and writes. A forked child does not get it. */
typedef struct {
    char *base;
    size_t size;
    struct ibv_mr *mr;
} verbs_buffer_t;

typedef struct {
    struct ibv_qp *qp;
    struct ibv_qp_ex *extended; /* or NULL */
    uint32_t max_inline;
} verbs_qp_t;

/* ---- queue.c ---- */

bool verbs_queue_create(verbs_queue_t *queue, const verbs_adapter_t *adapter, unsigned length,
                        bool with_channel);
void verbs_queue_destroy(verbs_queue_t *queue);

/* Clears the channel, and asks for an event on the next completion, or only the next error. */
void verbs_queue_arm(const verbs_queue_t *queue, bool errors_only);

bool verbs_buffer_create(verbs_buffer_t *buffer, const verbs_adapter_t *adapter, size_t size);
void verbs_buffer_destroy(verbs_buffer_t *buffer);

/* Lowers the inline size as it must. */
bool verbs_qp_create(verbs_qp_t *qp, const verbs_port_t *port,
                     struct ibv_qp_init_attr_ex attributes);
void verbs_qp_destroy(verbs_qp_t *qp);

/* Async lock. Gives a new reliable queue pair its port and rights, and describes it in `end`. */
bool verbs_qp_prepare(const verbs_qp_t *qp, const verbs_port_t *port, unsigned access,
                      verbs_end_t *end);
bool verbs_qp_connect(const verbs_qp_t *qp, const verbs_port_t *port, const verbs_place_t *to,
                      enum ibv_mtu mtu, const verbs_end_t *local, const verbs_end_t *remote);

/* Applies the settings for routes and retries to the attributes of a connection. */
void verbs_qp_tune(const ucs_settings_t *settings, struct ibv_qp_attr *attributes);

/* Async lock. */
struct ibv_ah_attr verbs_address_vector(const verbs_port_t *port, const verbs_place_t *to);

/* Describes an errno value, naming the locked-memory limit where that may be the cause. */
const char *verbs_error_text(int error);

/* Fills in wr_id, status and qp_num, and after a success opcode and byte_len. Returns how many. */
static inline int verbs_queue_poll(const verbs_queue_t *queue, int most, struct ibv_wc *completions)
{
    struct ibv_cq_ex *cq = queue->extended;
    int count = 0;

    if (cq == NULL) {
        count = ibv_poll_cq(queue->cq, most, completions);
        return count > 0 ? count : 0;
    }
    /* One at a time: Soft-RoCE's provider skips an entry if a batch ends after a failed "next". */
    for (; count < most && ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0; count++) {
        struct ibv_wc *completion = &completions[count];
        bool is_good = cq->status == IBV_WC_SUCCESS;

        completion->wr_id = cq->wr_id;
        completion->status = cq->status;
        completion->qp_num = ibv_wc_read_qp_num(cq);
        completion->opcode = is_good ? ibv_wc_read_opcode(cq) : IBV_WC_SEND;
        completion->byte_len = is_good ? ibv_wc_read_byte_len(cq) : 0;
        ibv_end_poll(cq);
    }
    return count;
}

/* One work request. */
typedef struct {
    uint64_t id;
    enum ibv_wr_opcode opcode; /* a send, a read or a write */
    bool is_signalled;
    bool is_inline;
    struct ibv_sge part;
    uint64_t remote; /* these two are for a read or write */
    uint32_t rkey;
    uint32_t to_qp; /* and these for a datagram */
    struct ibv_ah *route;
} verbs_work_t;

/* Work requests that are posted together, with one doorbell. */
typedef struct {
    const verbs_qp_t *qp;
    unsigned count;
    struct ibv_send_wr requests[VERBS_MAX_CHAIN]; /* unused by the extended calls */
    struct ibv_sge parts[VERBS_MAX_CHAIN];
} verbs_chain_t;

static inline void verbs_chain_start(verbs_chain_t *chain, const verbs_qp_t *qp)
{
    chain->qp = qp;
    chain->count = 0;
    if (qp->extended != NULL)
        ibv_wr_start(qp->extended);
}

static UCS_F_ALWAYS_INLINE void verbs_write_in_place(struct ibv_qp_ex *qp, const verbs_work_t *work)
{
    qp->wr_id = work->id;
    qp->wr_flags = work->is_signalled ? IBV_SEND_SIGNALED : 0;
    if (work->is_inline)
        qp->wr_flags |= IBV_SEND_INLINE;
    if (work->opcode == IBV_WR_SEND)
        ibv_wr_send(qp);
    else if (work->opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(qp, work->rkey, work->remote);
    else
        ibv_wr_rdma_write(qp, work->rkey, work->remote);
    if (work->route != NULL)
        ibv_wr_set_ud_addr(qp, work->route, work->to_qp, VERBS_QKEY);
    if (work->is_inline)
        ibv_wr_set_inline_data(qp, (void *)(uintptr_t)work->part.addr, work->part.length);
    else if (work->part.length > 0)
        ibv_wr_set_sge(qp, work->part.lkey, work->part.addr, work->part.length);
    else
        ibv_wr_set_sge_list(qp, 0, &work->part);
}

/* The data of an inline request has to stay as it is until the chain is posted. */
static UCS_F_ALWAYS_INLINE void verbs_chain_add(verbs_chain_t *chain, const verbs_work_t *work)
{
    unsigned index = chain->count++;
    struct ibv_send_wr *request = &chain->requests[index];

    if (chain->qp->extended != NULL) {
        verbs_write_in_place(chain->qp->extended, work);
        return;
    }
    chain->parts[index] = work->part;
    *request = (struct ibv_send_wr){.wr_id = work->id,
                                    .sg_list = &chain->parts[index],
                                    .num_sge = work->part.length > 0,
                                    .opcode = work->opcode,
                                    .send_flags = (work->is_signalled ? IBV_SEND_SIGNALED : 0) |
                                                  (work->is_inline ? IBV_SEND_INLINE : 0),
                                    .wr.rdma = {work->remote, work->rkey}};
    if (work->route != NULL) {
        request->wr.ud.ah = work->route;
        request->wr.ud.remote_qpn = work->to_qp;
        request->wr.ud.remote_qkey = VERBS_QKEY;
    }
    if (index > 0)
        chain->requests[index - 1].next = request;
}

/* For a chain that is not empty. Returns 0, or an errno value. */
static inline int verbs_chain_post(verbs_chain_t *chain)
{
    struct ibv_send_wr *bad;

    return chain->qp->extended != NULL ? ibv_wr_complete(chain->qp->extended)
                                       : ibv_post_send(chain->qp->qp, chain->requests, &bad);
}

/* ---- ud.c ---- */

/* The adapter leaves room for a routing header in front of a datagram that it receives. */
#define VERBS_HEADER_ROOM 40

/* An unreliable datagram queue pair, with a ring of slots to send from and slots to receive in. */
typedef struct {
    verbs_qp_t qp;
    const verbs_port_t *port;
    verbs_buffer_t buffer;
    unsigned send_slots; /* a power of two; each takes the port's MTU */
    unsigned receive_slots;
    unsigned receive_size; /* what is kept of a datagram; the rest is discarded */
    uint16_t pkey_index;
    uint32_t restarts; /* in the id of each request, to tell the completions of an earlier life */
    uint32_t posted;   /* sends so far; the next counts likewise */
    uint32_t completed;
} verbs_ud_t;

/* Async lock. The caller has set the three sizes. Each queue needs room for its slots. */
bool verbs_ud_create(verbs_ud_t *ud, const verbs_port_t *port, const verbs_queue_t *send_queue,
                     const verbs_queue_t *receive_queue);
void verbs_ud_destroy(verbs_ud_t *ud);

/* Brings the queue pair back after an error, under the same number. What it held is lost. */
void verbs_ud_restart(verbs_ud_t *ud);

/* Async lock. Whether it has failed, or the port's partition has moved. */
bool verbs_ud_needs_restart(const verbs_ud_t *ud);

static inline unsigned verbs_ud_room(const verbs_ud_t *ud)
{
    return ud->send_slots - (ud->posted - ud->completed);
}

/* Where the next datagram is to be written. */
static inline char *verbs_ud_next_slot(const verbs_ud_t *ud)
{
    return ud->buffer.base +
           (size_t)(ud->posted & (ud->send_slots - 1)) * verbs_mtu_bytes(ud->port->max_mtu);
}

/* Adds that datagram to a chain. */
void verbs_ud_send(verbs_ud_t *ud, verbs_chain_t *chain, size_t length, struct ibv_ah *route,
                   uint32_t to_qp, bool is_signalled);

typedef enum {
    VERBS_UD_STALE, /* it is from before a restart */
    VERBS_UD_SENT,
    VERBS_UD_RECEIVED, /* verbs_ud_repost is due */
    VERBS_UD_FAILED    /* verbs_ud_restart is */
} verbs_ud_event_t;

/* Accounts for a completion, and says what it was. */
verbs_ud_event_t verbs_ud_complete(verbs_ud_t *ud, const struct ibv_wc *completion);
const void *verbs_ud_received(const verbs_ud_t *ud, const struct ibv_wc *completion);

/* Posts the slots of up to VERBS_POLL_BATCH receives again, given the ids of their completions. */
bool verbs_ud_repost(verbs_ud_t *ud, const uint64_t *ids, unsigned count);

#endif

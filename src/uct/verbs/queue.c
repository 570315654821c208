/* Makes completion queues, pinned buffers and queue pairs, and connects the reliable ones. */
#include <uct/verbs/queue.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define MAX_READS 16
#define HOP_LIMIT 255
#define PSN_MASK 0xffffffu

/* A receiver without a free buffer is tried again every 1.28 ms, for as long as it takes. */
#define RNR_TIMER_CODE 14
#define RNR_RETRY_FOREVER 7

const char *verbs_error_text(int error)
{
    static _Thread_local char text[128];
    size_t limit;

    if (error == EUSERS)
        return "without a shared receive queue, a worker has room for no more connected peers; add "
               "ud to UCX_TLS";
    if ((error != ENOMEM && error != EPERM && error != EAGAIN) ||
        (limit = ucs_resource_limit(RLIMIT_MEMLOCK)) == SIZE_MAX)
        return ucs_errno_text(error);
    snprintf(text, sizeof(text),
             "the limit of %zu KiB of locked memory (RLIMIT_MEMLOCK) is too low; raise it with "
             "ulimit -l",
             limit / UCS_KIB);
    return text;
}

bool verbs_queue_create(verbs_queue_t *queue, const verbs_adapter_t *adapter, unsigned length,
                        bool with_channel)
{
    if (with_channel) {
        queue->channel = ibv_create_comp_channel(adapter->context);
        if (queue->channel == NULL)
            return false;
        fcntl(ucs_fd_keep(queue->channel->fd), F_SETFL, O_NONBLOCK);
    }

    struct ibv_cq_init_attr_ex attributes = {.cqe = length,
                                             .channel = queue->channel,
                                             .wc_flags =
                                                 IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM};
    queue->extended = ibv_create_cq_ex(adapter->context, &attributes);
    queue->cq = queue->extended != NULL
                    ? ibv_cq_ex_to_cq(queue->extended)
                    : ibv_create_cq(adapter->context, (int)length, NULL, queue->channel, 0);
    if (queue->cq == NULL)
        verbs_queue_destroy(queue);
    return queue->cq != NULL;
}

void verbs_queue_destroy(verbs_queue_t *queue)
{
    int error = errno;

    if (queue->cq != NULL)
        ibv_destroy_cq(queue->cq);
    if (queue->channel != NULL) {
        ucs_fd_forget(queue->channel->fd);
        ibv_destroy_comp_channel(queue->channel);
    }
    *queue = (verbs_queue_t){0};
    errno = error;
}

void verbs_queue_arm(const verbs_queue_t *queue, bool errors_only)
{
    struct ibv_cq *cq;
    void *context;

    if (queue->channel == NULL)
        return;
    while (ibv_get_cq_event(queue->channel, &cq, &context) == 0)
        ibv_ack_cq_events(cq, 1);
    /* Nothing is sent as solicited, which leaves the errors. */
    ibv_req_notify_cq(queue->cq, errors_only);
}

bool verbs_buffer_create(verbs_buffer_t *buffer, const verbs_adapter_t *adapter, size_t size)
{
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned access = IBV_ACCESS_LOCAL_WRITE;

    if (base == MAP_FAILED)
        return false;
    /* Nothing is read here before its completion, which the adapter keeps behind the data. */
    if (adapter->transport->base.settings->ib_relaxed_ordering != 0)
        access |= IBV_ACCESS_RELAXED_ORDERING;
    /* On iWARP, the answer to a read arrives as a write. */
    if (adapter->is_iwarp)
        access |= IBV_ACCESS_REMOTE_WRITE;
    madvise(base, size, MADV_DONTFORK);
    *buffer = (verbs_buffer_t){base, size, ibv_reg_mr(adapter->pd, base, size, access)};
    if (buffer->mr == NULL)
        verbs_buffer_destroy(buffer);
    return buffer->mr != NULL;
}

void verbs_buffer_destroy(verbs_buffer_t *buffer)
{
    int error = errno;

    if (buffer->mr != NULL)
        ibv_dereg_mr(buffer->mr);
    if (buffer->base != NULL)
        munmap(buffer->base, buffer->size);
    *buffer = (verbs_buffer_t){0};
    errno = error;
}

static bool try_to_create(verbs_qp_t *qp, struct ibv_qp_init_attr_ex plain)
{
    uint64_t rdma = IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE;
    struct ibv_qp_init_attr_ex extended = plain;

    extended.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    extended.send_ops_flags = IBV_QP_EX_WITH_SEND | (plain.qp_type == IBV_QPT_RC ? rdma : 0);

    /* A provider may grant more inline room than was asked for; a longer request gains nothing. */
    *qp = (verbs_qp_t){.qp = ibv_create_qp_ex(plain.pd->context, &extended),
                       .max_inline = plain.cap.max_inline_data};
    if (qp->qp != NULL)
        qp->extended = ibv_qp_to_qp_ex(qp->qp);
    else
        qp->qp = ibv_create_qp_ex(plain.pd->context, &plain);
    return qp->qp != NULL;
}

bool verbs_qp_create(verbs_qp_t *qp, const verbs_port_t *port,
                     struct ibv_qp_init_attr_ex attributes)
{
    /* With this mask alone, libibverbs makes the plain call, which every provider has. */
    attributes.comp_mask = IBV_QP_INIT_ATTR_PD;
    attributes.pd = port->adapter->pd;

    /* No call tells how much an adapter can send inline. */
    while (!try_to_create(qp, attributes)) {
        if (attributes.cap.max_inline_data == 0)
            return false;
        attributes.cap.max_inline_data /= 2;
    }
    return true;
}

void verbs_qp_destroy(verbs_qp_t *qp)
{
    if (qp->qp != NULL)
        ibv_destroy_qp(qp->qp);
    *qp = (verbs_qp_t){0};
}

bool verbs_qp_prepare(const verbs_qp_t *qp, const verbs_port_t *port, unsigned access,
                      verbs_end_t *end)
{
    const struct ibv_device_attr *limits = &port->adapter->limits;
    size_t reads = ucs_size_min(limits->max_qp_rd_atom, limits->max_qp_init_rd_atom);
    struct ibv_qp_attr initial = {.qp_state = IBV_QPS_INIT,
                                  .pkey_index = port->pkey_index,
                                  .port_num = port->number,
                                  .qp_access_flags = access};

    *end = (verbs_end_t){.qp_number = qp->qp->qp_num,
                         .first_psn = (uint32_t)ucs_random_id() & PSN_MASK,
                         .max_transfer = port->max_transfer,
                         .max_reads = (uint8_t)ucs_size_min(reads, MAX_READS)};
    errno = ibv_modify_qp(qp->qp, &initial,
                          IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS |
                              (port->adapter->is_iwarp ? 0 : IBV_QP_PKEY_INDEX));
    return errno == 0;
}

static void tune_route(const ucs_settings_t *settings, struct ibv_ah_attr *route)
{
    if (settings->ib_service_level != UCS_NUMBER_AUTO)
        route->sl = (uint8_t)settings->ib_service_level;
    if (settings->ib_traffic_class != UCS_NUMBER_AUTO && route->is_global)
        route->grh.traffic_class = (uint8_t)settings->ib_traffic_class;
}

struct ibv_ah_attr verbs_address_vector(const verbs_port_t *port, const verbs_place_t *to)
{
    struct ibv_ah_attr route = {.dlid = to->lid,
                                .is_global = port->place.needs_grh || to->needs_grh,
                                .port_num = port->number};

    if (route.is_global) {
        memcpy(route.grh.dgid.raw, to->gid, sizeof(to->gid));
        route.grh.sgid_index = port->gid_index;
        route.grh.hop_limit = HOP_LIMIT;
    }
    tune_route(verbs_port_settings(port), &route);
    return route;
}

/* The adapter waits 4.096 us times a power of two; 0 means for ever. */
static uint8_t timeout_code(uint64_t ns)
{
    uint8_t code = 1;

    if (ns == UCS_TIME_INF)
        return 0;
    while (code < 31 && (UINT64_C(4096) << code) < ns)
        code++;
    return code;
}

void verbs_qp_tune(const ucs_settings_t *settings, struct ibv_qp_attr *attributes)
{
    tune_route(settings, &attributes->ah_attr);
    attributes->min_rnr_timer = RNR_TIMER_CODE;
    attributes->rnr_retry = RNR_RETRY_FOREVER;
    attributes->timeout = timeout_code(settings->rc_timeout_ns);
    attributes->retry_cnt = (uint8_t)settings->rc_retry_count;
}

bool verbs_qp_connect(const verbs_qp_t *qp, const verbs_port_t *port, const verbs_place_t *to,
                      enum ibv_mtu mtu, const verbs_end_t *local, const verbs_end_t *remote)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR,
                                     .path_mtu = mtu,
                                     .dest_qp_num = remote->qp_number,
                                     .rq_psn = remote->first_psn & PSN_MASK,
                                     .sq_psn = local->first_psn,
                                     .max_dest_rd_atomic = local->max_reads,
                                     .max_rd_atomic =
                                         (uint8_t)ucs_size_min(local->max_reads, remote->max_reads),
                                     .ah_attr = verbs_address_vector(port, to)};

    verbs_qp_tune(verbs_port_settings(port), &attributes);
    errno = ibv_modify_qp(qp->qp, &attributes,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attributes.qp_state = IBV_QPS_RTS;
    if (errno == 0)
        errno = ibv_modify_qp(qp->qp, &attributes,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    return errno == 0;
}

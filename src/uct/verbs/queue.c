/* Completion queues, pinned buffers and reliable queue pairs. */
#include <uct/verbs/port.h>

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
    struct rlimit limit;

    if ((error != ENOMEM && error != EPERM && error != EAGAIN) ||
        getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return ucs_errno_text(error);
    snprintf(text, sizeof(text),
             "the limit of %llu KiB of locked memory (RLIMIT_MEMLOCK) is too low; raise it with "
             "ulimit -l",
             (unsigned long long)(limit.rlim_cur / UCS_KIB));
    return text;
}

bool verbs_queue_create(verbs_queue_t *queue, const verbs_adapter_t *adapter, int length,
                        bool with_channel)
{
    if (with_channel) {
        queue->channel = ibv_create_comp_channel(adapter->context);
        if (queue->channel == NULL)
            return false;
        fcntl(ucs_fd_keep(queue->channel->fd), F_SETFL, O_NONBLOCK);
    }
    queue->cq = ibv_create_cq(adapter->context, length, NULL, queue->channel, 0);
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

    if (base == MAP_FAILED)
        return false;
    madvise(base, size, MADV_DONTFORK);
    *buffer =
        (verbs_buffer_t){base, size, ibv_reg_mr(adapter->pd, base, size, IBV_ACCESS_LOCAL_WRITE)};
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

struct ibv_qp *verbs_qp_create(const verbs_port_t *port, struct ibv_qp_init_attr *attributes,
                               unsigned access, verbs_end_t *end)
{
    struct ibv_qp_attr initial = {.qp_state = IBV_QPS_INIT,
                                  .pkey_index = port->pkey_index,
                                  .port_num = port->number,
                                  .qp_access_flags = access};
    struct ibv_qp *qp;

    attributes->qp_type = IBV_QPT_RC;
    /* No call tells how much an adapter can send inline. */
    while ((qp = ibv_create_qp(port->adapter->pd, attributes)) == NULL) {
        if (attributes->cap.max_inline_data == 0)
            return NULL;
        attributes->cap.max_inline_data /= 2;
    }

    int error = ibv_modify_qp(qp, &initial,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (error != 0) {
        ibv_destroy_qp(qp);
        errno = error;
        return NULL;
    }
    *end = (verbs_end_t){.place = port->place,
                         .qp_number = qp->qp_num,
                         .first_psn = (uint32_t)ucs_random_id() & PSN_MASK,
                         .max_transfer = port->max_transfer,
                         .mtu = (uint8_t)port->mtu,
                         .max_reads = (uint8_t)ucs_size_min(port->adapter->max_reads, MAX_READS),
                         .port = port->index};
    return qp;
}

static uint8_t or_zero(unsigned setting)
{
    return setting == UCS_NUMBER_AUTO ? 0 : (uint8_t)setting;
}

struct ibv_ah_attr verbs_route(const verbs_port_t *port, const ucs_settings_t *settings,
                               const verbs_place_t *to)
{
    struct ibv_ah_attr route = {.dlid = to->lid,
                                .sl = or_zero(settings->ib_service_level),
                                .is_global = port->place.needs_grh || to->needs_grh,
                                .port_num = port->number};

    if (route.is_global) {
        memcpy(route.grh.dgid.raw, to->gid, sizeof(to->gid));
        route.grh.sgid_index = port->gid_index;
        route.grh.hop_limit = HOP_LIMIT;
        route.grh.traffic_class = or_zero(settings->ib_traffic_class);
    }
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

bool verbs_qp_connect(struct ibv_qp *qp, const verbs_transport_t *transport,
                      const verbs_end_t *local, const verbs_end_t *remote)
{
    const ucs_settings_t *settings = transport->base.settings;
    struct ibv_qp_attr to_receive = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)ucs_size_min(local->mtu, remote->mtu),
        .dest_qp_num = remote->qp_number,
        .rq_psn = remote->first_psn & PSN_MASK,
        .max_dest_rd_atomic = local->max_reads,
        .min_rnr_timer = RNR_TIMER_CODE,
        .ah_attr = verbs_route(&transport->ports[local->port], settings, &remote->place)};
    struct ibv_qp_attr to_send = {.qp_state = IBV_QPS_RTS,
                                  .sq_psn = local->first_psn,
                                  .timeout = timeout_code(settings->rc_timeout_ns),
                                  .retry_cnt = (uint8_t)settings->rc_retry_count,
                                  .rnr_retry = RNR_RETRY_FOREVER,
                                  .max_rd_atomic =
                                      (uint8_t)ucs_size_min(local->max_reads, remote->max_reads)};

    errno = ibv_modify_qp(qp, &to_receive,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (errno == 0)
        errno = ibv_modify_qp(qp, &to_send,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    return errno == 0;
}

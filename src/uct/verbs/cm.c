/*
 * RDMA CM: a context's listeners, its events, and the steps of a connection. The queue pairs are
 * the transport's own, so RDMA CM is told only their numbers.
 */
#include <uct/verbs/mailbox.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>

#define RESOLVE_MS 2000
#define EVENTS_PER_TURN 64
#define RETRY_FOREVER 7

/* InfiniBand's reason for a rejection: "invalid service ID". */
#define NOBODY_LISTENS 8

static ucs_inet_t ip_address_of(const verbs_place_t *place, uint16_t port, unsigned ifindex)
{
    ucs_inet_t address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    memcpy(&address.v6.sin6_addr, place->gid, sizeof(place->gid));
    if (IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr)) {
        address = (ucs_inet_t){.v4 = {.sin_family = AF_INET, .sin_port = htons(port)}};
        memcpy(&address.v4.sin_addr, place->gid + 12, sizeof(address.v4.sin_addr));
    } else if (IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr)) {
        address.v6.sin6_scope_id = ifindex;
    }
    return address;
}

/* RDMA CM opens the adapters for itself, so only their names tell which is which. */
static verbs_port_t *port_of(verbs_transport_t *transport, const struct rdma_cm_id *id)
{
    for (unsigned i = 0; id->verbs != NULL && i < transport->base.netdev_count; i++) {
        verbs_port_t *port = &transport->ports[i];

        if (port->by_cm && port->is_up && port->number == id->port_num &&
            strcmp(ibv_get_device_name(port->adapter->context->device),
                   ibv_get_device_name(id->verbs->device)) == 0)
            return port;
    }
    return NULL;
}

static void take_request(verbs_transport_t *transport, struct rdma_cm_id *id,
                         const verbs_cm_event_t *event)
{
    verbs_caller_t caller = {port_of(transport, id), id};

    if (caller.port != NULL && event->length > 0 && event->message.from_port < VERBS_MAX_PORTS &&
        (event->message.kind == VERBS_OPEN || event->message.kind == VERBS_REQUEST))
        verbs_control_receive(&caller, &event->message);
    /* That rejects a request which has had no answer. */
    if (caller.request != NULL)
        rdma_destroy_id(id);
}

static verbs_cm_event_t copy_event(const struct rdma_cm_event *raw)
{
    verbs_cm_event_t event = {.type = raw->event, .status = raw->status};
    size_t length = ucs_size_min(
        raw->param.conn.private_data_len,
        raw->event == RDMA_CM_EVENT_CONNECT_REQUEST ? VERBS_CM_REQUEST_SIZE : VERBS_CM_ANSWER_SIZE);

    if (raw->param.conn.private_data != NULL && length >= VERBS_CM_REQUEST_SIZE) {
        memcpy(&event.message, raw->param.conn.private_data, length);
        event.length = event.message.hello.magic == VERBS_MAGIC ? length : 0;
    }
    return event;
}

static void serve(ucs_watch_t *watch)
{
    verbs_transport_t *transport = ucs_container_of(watch, verbs_transport_t, cm.watch);
    struct rdma_cm_event *raw;

    for (int i = 0; i < EVENTS_PER_TURN && rdma_get_cm_event(transport->cm.channel, &raw) == 0;
         i++) {
        verbs_cm_event_t event = copy_event(raw);
        struct rdma_cm_id *id = raw->id;
        verbs_cm_t *cm = id->context;

        /* Until then the identifier could not be destroyed. */
        rdma_ack_cm_event(raw);
        if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
            if (rdma_resolve_route(id, RESOLVE_MS) == 0)
                continue;
            event = (verbs_cm_event_t){.type = RDMA_CM_EVENT_ROUTE_ERROR, .status = -errno};
        }
        if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
            take_request(transport, id, &event);
        else if (cm != NULL)
            cm->handle(cm, &event);
    }
}

static struct rdma_event_channel *create_channel(void)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();

    if (channel != NULL)
        fcntl(ucs_fd_keep(channel->fd), F_SETFL, O_NONBLOCK);
    return channel;
}

static void destroy_channel(struct rdma_event_channel *channel, struct rdma_cm_id *listener)
{
    if (listener != NULL)
        rdma_destroy_id(listener);
    if (channel != NULL) {
        ucs_fd_forget(channel->fd);
        rdma_destroy_event_channel(channel);
    }
}

/* Listens on all adapters and addresses. Returns the port, or 0. */
static uint16_t listen_anywhere(struct rdma_event_channel *channel, struct rdma_cm_id **id,
                                enum rdma_port_space space, sa_family_t family, int backlog)
{
    ucs_inet_t any = {.v6.sin6_family = family};
    int is_one_family = 0;

    return rdma_create_id(channel, id, NULL, space) == 0 &&
                   rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &is_one_family,
                                   sizeof(is_one_family)) == 0 &&
                   rdma_bind_addr(*id, &any.any) == 0 && rdma_listen(*id, backlog) == 0
               ? ntohs(rdma_get_src_port(*id))
               : 0;
}

bool verbs_cm_open(verbs_transport_t *transport, uint16_t *listening_port)
{
    verbs_cm_service_t *service = &transport->cm;
    sa_family_t family = AF_INET;
    bool wants_listener = false;
    bool wants_witness = false;

    for (unsigned i = 0; i < transport->base.netdev_count; i++) {
        const verbs_port_t *port = &transport->ports[i];

        wants_listener |= port->by_cm;
        wants_witness |= !port->by_cm && port->place.network >= VERBS_ROCE_V2_LINK_LOCAL;
        if (port->by_cm && ip_address_of(&port->place, 0, 0).any.sa_family == AF_INET6)
            family = AF_INET6;
    }

    if ((!wants_listener && !wants_witness) || (service->channel = create_channel()) == NULL)
        return !wants_listener;
    service->watch = (ucs_watch_t){.ready = serve, .fd = service->channel->fd};
    if (ucs_watch_start(&service->watch, EPOLLIN) != UCS_OK)
        return !wants_listener;

    if (wants_witness && (service->witness_channel = create_channel()) != NULL)
        transport->process.witness =
            listen_anywhere(service->witness_channel, &service->witness, RDMA_PS_UDP, AF_INET, 1);
    if (wants_listener)
        *listening_port =
            listen_anywhere(service->channel, &service->listener, RDMA_PS_TCP, family, 0);
    return !wants_listener || *listening_port != 0;
}

void verbs_cm_close(verbs_cm_service_t *service)
{
    ucs_watch_stop(&service->watch);
    destroy_channel(service->channel, service->listener);
    destroy_channel(service->witness_channel, service->witness);
}

bool verbs_cm_resolve(verbs_cm_t *cm, const verbs_port_t *port, const verbs_place_t *to,
                      uint16_t to_port, enum rdma_port_space space)
{
    ucs_inet_t source = ip_address_of(&port->place, 0, port->ifindex);
    ucs_inet_t target = ip_address_of(to, to_port, port->ifindex);

    if (rdma_create_id(port->adapter->transport->cm.channel, &cm->id, cm, space) != 0)
        return false;
    if (rdma_resolve_addr(cm->id, &source.any, &target.any, RESOLVE_MS) != 0)
        verbs_cm_end(cm);
    return cm->id != NULL;
}

void verbs_cm_end(verbs_cm_t *cm)
{
    int error = errno;

    if (cm->id != NULL)
        rdma_destroy_id(cm->id);
    cm->id = NULL;
    errno = error;
}

bool verbs_cm_ask(verbs_cm_t *cm, const verbs_end_t *end, bool has_srq,
                  const verbs_control_t *request)
{
    struct rdma_conn_param parameters = {.private_data = request,
                                         .private_data_len = VERBS_CM_REQUEST_SIZE,
                                         .responder_resources = end->max_reads,
                                         .initiator_depth = end->max_reads,
                                         .retry_count = RETRY_FOREVER,
                                         .rnr_retry_count = RETRY_FOREVER,
                                         .srq = has_srq,
                                         .qp_num = end->qp_number};

    return rdma_connect(cm->id, &parameters) == 0;
}

/* Takes the attributes that RDMA CM has found, within the limits that the two ends have agreed. */
static bool move_to(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                    const verbs_control_t *answer, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;

    if (rdma_init_qp_attr(cm->id, &attributes, &mask) != 0)
        return false;
    verbs_qp_tune(verbs_port_settings(port), &attributes);
    attributes.path_mtu = (enum ibv_mtu)ucs_size_min(attributes.path_mtu, answer->mtu);
    attributes.max_rd_atomic =
        (uint8_t)ucs_size_min(attributes.max_rd_atomic, answer->end.max_reads);
    attributes.max_dest_rd_atomic =
        (uint8_t)ucs_size_min(attributes.max_dest_rd_atomic, answer->end.max_reads);
    return (errno = ibv_modify_qp(qp->qp, &attributes, mask)) == 0;
}

/* On iWARP the kernel moves the queue pair itself, once its TCP connection is up. */
static bool make_ready(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                       const verbs_control_t *answer)
{
    return port->adapter->is_iwarp || (move_to(cm, port, qp, answer, IBV_QPS_RTR) &&
                                       move_to(cm, port, qp, answer, IBV_QPS_RTS));
}

bool verbs_cm_accept(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                     const verbs_control_t *answer)
{
    struct rdma_conn_param parameters = {.private_data = answer,
                                         .private_data_len = VERBS_CM_ANSWER_SIZE,
                                         .responder_resources = answer->end.max_reads,
                                         .initiator_depth = 1,
                                         .rnr_retry_count = RETRY_FOREVER,
                                         .srq = qp->qp->srq != NULL,
                                         .qp_num = qp->qp->qp_num};

    return make_ready(cm, port, qp, answer) && rdma_accept(cm->id, &parameters) == 0;
}

bool verbs_cm_complete(verbs_cm_t *cm, const verbs_port_t *port, const verbs_qp_t *qp,
                       const verbs_control_t *answer)
{
    return make_ready(cm, port, qp, answer) &&
           (port->adapter->is_iwarp || rdma_establish(cm->id) == 0);
}

bool verbs_cm_found_nobody(const verbs_cm_event_t *event)
{
    /* iWARP has one status for every rejection, and the process may have given this one. */
    return event->type == RDMA_CM_EVENT_REJECTED && event->status == NOBODY_LISTENS;
}

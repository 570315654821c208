/*
 * A worker's unreliable datagram queue pair, served by the async thread. Setting links up this way
 * needs no IP address, and no descriptor for each peer.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* The adapter leaves room for a routing header in front of what it receives. */
#define HEADER_ROOM 40
#define SLOT_SIZE 320
#define RECEIVE_SLOTS 160
#define ALL_SLOTS (VERBS_DATAGRAM_SLOTS + RECEIVE_SLOTS)

/* Slots for sending come first. */
static struct ibv_sge slot_at(const verbs_setup_t *setup, uint64_t slot, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)setup->buffer.base + slot * SLOT_SIZE, length,
                            setup->buffer.mr->lkey};
}

static int post_receive(verbs_setup_t *setup, uint64_t slot)
{
    struct ibv_sge part = slot_at(setup, slot, SLOT_SIZE);
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &part, .num_sge = 1};
    struct ibv_recv_wr *bad;

    return ibv_post_recv(setup->qp, &request, &bad);
}

static int start_sending(verbs_setup_t *setup, int mask)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTS};

    return ibv_modify_qp(setup->qp, &attributes, IBV_QP_STATE | mask);
}

static void handle(verbs_iface_t *iface, const struct ibv_wc *completion)
{
    verbs_setup_t *setup = &iface->setup;
    uint64_t slot = completion->wr_id;
    verbs_datagram_t datagram;

    if (slot < VERBS_DATAGRAM_SLOTS) {
        ibv_destroy_ah(setup->routes[slot]);
        setup->routes[slot] = NULL;
        /* An error stops only the sending half, which can be started again. */
        if (completion->status != IBV_WC_SUCCESS && completion->status != IBV_WC_WR_FLUSH_ERR)
            start_sending(setup, 0);
        return;
    }
    if (completion->status == IBV_WC_WR_FLUSH_ERR)
        return;

    memcpy(&datagram, setup->buffer.base + slot * SLOT_SIZE + HEADER_ROOM, sizeof(datagram));
    post_receive(setup, slot);
    if (completion->status == IBV_WC_SUCCESS &&
        completion->byte_len == HEADER_ROOM + sizeof(datagram) &&
        datagram.hello.magic == VERBS_MAGIC && datagram.hello.to == iface->base.worker.id)
        verbs_setup_receive(iface, &datagram);
}

static void serve(ucs_watch_t *watch)
{
    verbs_iface_t *iface = ucs_container_of(watch, verbs_iface_t, setup.watch);
    struct ibv_wc completion;

    /* What a flood adds past this bound raises the next event. */
    verbs_queue_arm(&iface->setup.queue, false);
    for (int i = 0; i < ALL_SLOTS && ibv_poll_cq(iface->setup.queue.cq, 1, &completion) > 0; i++)
        handle(iface, &completion);
}

bool verbs_datagram_send(verbs_iface_t *iface, const verbs_address_t *to,
                         verbs_datagram_t *datagram)
{
    verbs_setup_t *setup = &iface->setup;
    uint64_t slot = 0;

    while (slot < VERBS_DATAGRAM_SLOTS && setup->routes[slot] != NULL)
        slot++;
    if (slot == VERBS_DATAGRAM_SLOTS) {
        errno = EAGAIN;
        return false;
    }

    struct ibv_ah_attr route =
        verbs_route(iface->port, iface->transport->base.settings, &to->place);
    struct ibv_ah *handle = ibv_create_ah(iface->port->adapter->pd, &route);
    if (handle == NULL)
        return false;

    datagram->hello = ucs_hello_make(VERBS_MAGIC, datagram->hello.to, iface->base.worker.id,
                                     datagram->hello.secret);
    datagram->hello.features &= iface->base.worker.features;
    datagram->reply_to = setup->address;
    memcpy(setup->buffer.base + slot * SLOT_SIZE, datagram, sizeof(*datagram));

    struct ibv_sge part = slot_at(setup, slot, sizeof(*datagram));
    struct ibv_send_wr request = {.wr_id = slot,
                                  .sg_list = &part,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_SEND,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.ud = {handle, to->qp_number, VERBS_QKEY}};
    struct ibv_send_wr *bad;
    int error = ibv_post_send(setup->qp, &request, &bad);
    if (error != 0) {
        ibv_destroy_ah(handle);
        errno = error;
        return false;
    }
    setup->routes[slot] = handle;
    return true;
}

static int start_qp(verbs_setup_t *setup, const verbs_port_t *port)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT,
                                     .pkey_index = port->pkey_index,
                                     .port_num = port->number,
                                     .qkey = VERBS_QKEY};
    int error = ibv_modify_qp(setup->qp, &attributes,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);

    for (uint64_t slot = VERBS_DATAGRAM_SLOTS; error == 0 && slot < ALL_SLOTS; slot++)
        error = post_receive(setup, slot);
    attributes.qp_state = IBV_QPS_RTR;
    if (error == 0)
        error = ibv_modify_qp(setup->qp, &attributes, IBV_QP_STATE);
    return error != 0 ? error : start_sending(setup, IBV_QP_SQ_PSN);
}

bool verbs_datagrams_open(verbs_iface_t *iface)
{
    verbs_setup_t *setup = &iface->setup;
    const verbs_adapter_t *adapter = iface->port->adapter;

    if (!verbs_queue_create(&setup->queue, adapter, ALL_SLOTS, true) ||
        !verbs_buffer_create(&setup->buffer, adapter,
                             ucs_round_up((size_t)ALL_SLOTS * SLOT_SIZE, ucs_page_size())))
        return false;

    struct ibv_qp_init_attr attributes = {.send_cq = setup->queue.cq,
                                          .recv_cq = setup->queue.cq,
                                          .cap = {.max_send_wr = VERBS_DATAGRAM_SLOTS,
                                                  .max_recv_wr = RECEIVE_SLOTS,
                                                  .max_send_sge = 1,
                                                  .max_recv_sge = 1},
                                          .qp_type = IBV_QPT_UD};
    setup->qp = ibv_create_qp(adapter->pd, &attributes);
    if (setup->qp == NULL || (errno = start_qp(setup, iface->port)) != 0)
        return false;

    setup->address = (verbs_address_t){iface->port->place, setup->qp->qp_num, verbs_pid_space(),
                                       (uint32_t)getpid()};
    verbs_queue_arm(&setup->queue, false);
    setup->watch = (ucs_watch_t){.ready = serve, .fd = setup->queue.channel->fd};
    return ucs_watch_start(&setup->watch, EPOLLIN) == UCS_OK;
}

void verbs_datagrams_close(verbs_iface_t *iface)
{
    verbs_setup_t *setup = &iface->setup;

    ucs_watch_stop(&setup->watch);
    if (setup->qp != NULL)
        ibv_destroy_qp(setup->qp);
    setup->qp = NULL;
    for (unsigned slot = 0; slot < VERBS_DATAGRAM_SLOTS; slot++) {
        if (setup->routes[slot] != NULL)
            ibv_destroy_ah(setup->routes[slot]);
        setup->routes[slot] = NULL;
    }
    verbs_buffer_destroy(&setup->buffer);
    verbs_queue_destroy(&setup->queue);
}

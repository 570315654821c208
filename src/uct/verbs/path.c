/* The queue pairs that carry reads and writes. A link opens each when it first needs it. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/system.h>

#include <stdlib.h>

#define AVOID_NS (60 * UCS_NS_PER_S)

verbs_path_t *verbs_path_create(verbs_link_t *link, ucs_list_t *list, const verbs_port_t *port,
                                uint8_t peer_port, uint32_t serial)
{
    verbs_path_t *path = malloc(sizeof(*path));

    if (path == NULL)
        return NULL;
    *path = (verbs_path_t){.link = link, .port = port, .peer_port = peer_port, .serial = serial};
    ucs_list_init(&path->handshake.node);
    ucs_list_init(&path->busy);
    ucs_list_init(&path->to_post);
    ucs_list_init(&path->in_flight);
    ucs_list_append(list, &path->node);
    return path;
}

bool verbs_path_create_qp(verbs_path_t *path, bool is_served)
{
    verbs_iface_t *iface = path->link->iface;

    if (!verbs_iface_prepare_rail(iface, path->port->adapter))
        return false;

    struct ibv_cq *cq = iface->rails[path->port->adapter->index].queue.cq;
    struct ibv_qp_init_attr attributes = {.send_cq = cq,
                                          .recv_cq = cq,
                                          .cap = {.max_send_wr = is_served ? 1 : VERBS_PATH_DEPTH,
                                                  .max_recv_wr = 1,
                                                  .max_send_sge = 1,
                                                  .max_recv_sge = 1}};
    path->qp = verbs_qp_create(path->port, &attributes,
                               is_served ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0,
                               &path->end);
    return path->qp != NULL;
}

/* After this the adapter touches no buffer on its behalf. */
void verbs_path_stop(verbs_path_t *path)
{
    ucs_list_detach(&path->handshake.node);
    if (path->qp != NULL)
        ibv_destroy_qp(path->qp);
    path->qp = NULL;
}

void verbs_path_destroy(verbs_path_t *path)
{
    verbs_path_stop(path);
    ucs_list_remove(&path->node);
    free(path);
}

void verbs_path_give_up(verbs_path_t *path, const char *why)
{
    ucs_log_once(UCS_LOG_LEVEL_DIAG,
                 "rc_verbs: no RDMA from %s to a peer, so its data goes by other rails or by "
                 "message: %s",
                 path->port->name, why);
    path->avoid_until_ns = ucs_now_ns() + AVOID_NS;
    path->state = VERBS_PATH_UNREACHABLE;
}

verbs_path_t *verbs_path_find(verbs_link_t *link, const verbs_port_t *port, uint8_t peer_port)
{
    verbs_path_t *old = NULL;

    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->port == port && path->peer_port == peer_port)
            old = path;
    }
    if (old != NULL) {
        verbs_path_state_t state = old->state;

        if (state <= VERBS_PATH_READY)
            return old;
        /* One that is busy still has stripes to fail. */
        if (!ucs_list_is_empty(&old->busy) ||
            (state == VERBS_PATH_UNREACHABLE && ucs_now_ns() < old->avoid_until_ns))
            return NULL;
    }

    ucs_async_lock();
    if (old != NULL)
        verbs_path_destroy(old);
    verbs_path_t *path =
        verbs_path_create(link, &link->paths, port, peer_port, ++link->iface->path_serial);
    if (path != NULL)
        verbs_handshake_start(&path->handshake, link, path);
    ucs_async_unlock();
    return path;
}

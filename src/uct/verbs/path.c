/* The life of a path: its queue pair, and how it ends. setup.c connects it. */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>

#define AVOID_UNREACHABLE_NS (60 * UCS_NS_PER_S)
#define AVOID_BUSY_NS (250 * UCS_NS_PER_MS)

/* Whether it is on the link's `paths`, so that only the worker may destroy it. */
static bool is_workers(const verbs_path_t *path)
{
    return path->purpose != VERBS_FOR_MESSAGES && verbs_path_is_ours(path) &&
           path->state != VERBS_PATH_RELEASING;
}

verbs_path_t *verbs_path_create(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                                unsigned purpose, uint16_t serial)
{
    verbs_path_t *path = malloc(sizeof(*path));

    if (path == NULL)
        return NULL;
    while (serial == 0)
        serial = link->last_serial += 2;
    *path = (verbs_path_t){.link = link,
                           .port = port,
                           .peer = *peer,
                           .serial = serial,
                           .purpose = (uint8_t)purpose,
                           .needed_epoch = -1};
    ucs_list_init_all(&path->busy, &path->to_post, &path->in_flight);
    ucs_list_append(is_workers(path) ? &link->paths : &link->served_paths, &path->node);
    return path;
}

static bool post_own_receives(verbs_path_t *path)
{
    if (!verbs_chunk_create(&path->receive_chunk, path->port->adapter, VERBS_OWN_BOUNCES, NULL))
        return false;
    for (unsigned i = 0; i < VERBS_OWN_BOUNCES; i++) {
        if (!verbs_path_post_receive(path, &path->receive_chunk.bounces[i]))
            return false;
    }
    return true;
}

static bool create_qp_for_messages(verbs_path_t *path)
{
    verbs_link_t *link = path->link;
    verbs_hub_t *hub = verbs_hub_prepare(link->iface, path->port, VERBS_MODE_CONNECTED);

    if (hub == NULL)
        return false;
    if (hub->srq == NULL && (hub->by_qp.count + 1) * VERBS_OWN_BOUNCES > hub->receive_capacity) {
        errno = EUSERS;
        return false;
    }

    struct ibv_qp_init_attr_ex attributes = {
        .qp_context = path,
        .send_cq = hub->send_queue.cq,
        .recv_cq = hub->receive_queue.cq,
        .srq = hub->srq,
        .cap = {.max_send_wr = VERBS_LINK_DEPTH,
                .max_recv_wr = hub->srq == NULL ? VERBS_OWN_BOUNCES : 0,
                .max_send_sge = 1,
                .max_recv_sge = hub->srq == NULL,
                .max_inline_data = VERBS_MAX_INLINE},
        .qp_type = IBV_QPT_RC};
    /* Probes are writes of no bytes. */
    if (!verbs_qp_create(&path->qp, path->port, attributes) ||
        !verbs_qp_prepare(&path->qp, path->port, IBV_ACCESS_REMOTE_WRITE, &path->end) ||
        (hub->srq == NULL && !post_own_receives(path)))
        return false;

    verbs_lock(link->iface);
    link->connected = path;
    bool is_listed = ucs_map_put(&hub->by_qp, 0, path->qp.qp->qp_num, path);
    verbs_unlock_async(link->iface);
    errno = ENOMEM;
    return is_listed;
}

bool verbs_path_create_qp(verbs_path_t *path)
{
    verbs_iface_t *iface = path->link->iface;
    bool is_ours = verbs_path_is_ours(path);

    if (path->purpose == VERBS_FOR_MESSAGES)
        return create_qp_for_messages(path);
    if (!verbs_rail_prepare(iface, path->port->adapter))
        return false;

    struct ibv_cq *cq = iface->rails[path->port->adapter->index].queue.cq;
    struct ibv_qp_init_attr_ex attributes = {.qp_context = path,
                                             .send_cq = cq,
                                             .recv_cq = cq,
                                             .cap = {.max_send_wr = is_ours ? VERBS_PATH_DEPTH : 1,
                                                     .max_recv_wr = 1,
                                                     .max_send_sge = 1,
                                                     .max_recv_sge = 1},
                                             .qp_type = IBV_QPT_RC};
    /* On iWARP, the answer to a read arrives as a write. */
    unsigned own_rights = path->port->adapter->is_iwarp ? IBV_ACCESS_REMOTE_WRITE : 0;
    return verbs_qp_create(&path->qp, path->port, attributes) &&
           verbs_qp_prepare(&path->qp, path->port,
                            is_ours ? own_rights : IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                            &path->end);
}

static void destroy_qp_for_messages(verbs_path_t *path)
{
    verbs_link_t *link = path->link;

    verbs_lock(link->iface);
    link->connected = NULL;
    ucs_map_remove(&link->hub->by_qp, 0, path->qp.qp->qp_num);
    verbs_qp_destroy(&path->qp);
    /* Its number may be used again, so none of its completions may stay. */
    verbs_hub_reap(link->hub);
    verbs_path_release_sends(path);
    verbs_unlock_and_wake(link->iface);
}

/* After this the adapter touches no buffer on its behalf. */
void verbs_path_stop(verbs_path_t *path)
{
    verbs_link_t *link = path->link;

    if (path->qp.qp != NULL && link->state != VERBS_LINK_DEAD)
        verbs_control_say(link, VERBS_RELEASED, path->serial);
    ucs_timer_stop(&path->retry.timer);
    if (link->connected == path)
        destroy_qp_for_messages(path);
    verbs_qp_destroy(&path->qp);
    verbs_cm_end(&path->cm);
    verbs_chunk_destroy(&path->receive_chunk);
}

void verbs_path_destroy(verbs_path_t *path)
{
    int error = errno;

    verbs_path_stop(path);
    ucs_list_remove(&path->node);
    free(path);
    errno = error;
}

/* For a path for messages: takes it out of use, unless either end may have something on it. */
static bool withdraw(verbs_path_t *path)
{
    verbs_link_t *link = path->link;

    verbs_lock(link->iface);
    bool is_needed = !verbs_link_has_datagrams(link) || link->sends_connected ||
                     link->receives_connected || !verbs_path_is_delivered(path) ||
                     (path->has_carried && path->posted == 0);
    if (!is_needed)
        path->state = VERBS_PATH_FAILED;
    verbs_unlock_async(link->iface);
    return !is_needed;
}

bool verbs_path_retire(verbs_path_t *path)
{
    verbs_link_t *link = path->link;

    if (is_workers(path)) {
        if (path->state != VERBS_PATH_UNREACHABLE)
            path->state = VERBS_PATH_FAILED;
        ucs_timer_stop(&path->retry.timer);
        verbs_lock(link->iface);
        link->has_failed_path = true;
        verbs_link_call_worker(link);
        verbs_unlock_and_wake(link->iface);
    } else if (path->purpose != VERBS_FOR_MESSAGES || withdraw(path)) {
        verbs_path_destroy(path);
    } else {
        return false;
    }
    return true;
}

void verbs_path_break_link(const verbs_path_t *path, const char *why)
{
    verbs_link_break(path->link, UCS_ERR_IO_ERROR, "the queue pair on %s failed: %s",
                     path->port->name, why);
}

void verbs_path_fail(verbs_path_t *path, const char *why)
{
    if (verbs_path_retire(path))
        return;
    verbs_lock(path->link->iface);
    verbs_path_break_link(path, why);
    verbs_unlock_async(path->link->iface);
}

void verbs_path_avoid(verbs_path_t *path, bool is_unreachable, const char *why)
{
    ucs_log_once(UCS_LOG_LEVEL_DIAG,
                 "rc_verbs: no RDMA from %s to a peer, so its data goes by other rails or by "
                 "message: %s",
                 path->port->name, why);
    path->avoid_until_ns = ucs_now_ns() + (is_unreachable ? AVOID_UNREACHABLE_NS : AVOID_BUSY_NS);
    path->state = VERBS_PATH_UNREACHABLE;
}

void verbs_paths_revoke(verbs_link_t *link)
{
    link->epoch++;
    ucs_list_for_each_safe (path, &link->served_paths, verbs_path_t, node) {
        if (path->purpose != VERBS_FOR_MESSAGES && !verbs_path_is_ours(path))
            verbs_path_destroy(path);
    }
}

verbs_path_t *verbs_path_find(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                              unsigned flow)
{
    verbs_path_t *old = NULL;

    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->port == port && path->peer.port == peer->port && path->purpose == flow)
            old = path;
    }
    if (old != NULL) {
        verbs_path_state_t state = old->state;

        if (state <= VERBS_PATH_READY)
            return old;
        /* It may still have stripes to fail. */
        if (!ucs_list_is_empty(&old->busy) || !ucs_list_is_empty(&old->in_flight) ||
            (state == VERBS_PATH_UNREACHABLE && ucs_now_ns() < old->avoid_until_ns))
            return NULL;
    }

    ucs_async_lock();
    if (old != NULL)
        verbs_path_destroy(old);
    verbs_path_t *path = verbs_path_create(link, port, peer, flow, 0);
    if (path != NULL)
        verbs_setup_request(path);
    ucs_async_unlock();
    return path;
}

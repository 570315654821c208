#include <ucp/core/meeting_state.h>

#include <stdlib.h>

ucs_status_t ucp_meeting_introduce(const ucp_worker_t *worker, int fd, introduction_t introduction)
{
    char body[sizeof(introduction) + UCP_BLOB_MAX];
    char *address = body + sizeof(introduction);

    memcpy(body, &introduction, sizeof(introduction));
    ucp_address_pack(worker, false, address);
    return ucs_greeting_send(fd, MEETING_MAGIC, MEETING_VERSION, body,
                             sizeof(introduction) +
                                 (introduction.status == UCS_OK ? ucp_blob_length(address) : 0));
}

meeting_t *ucp_meeting_create(ucp_worker_t *worker, int fd)
{
    meeting_t *meeting = calloc(1, sizeof(*meeting));
    socklen_t length = sizeof(ucs_inet_t);

    if (meeting == NULL || ucs_async_hold() != UCS_OK) {
        free(meeting);
        return NULL;
    }
    meeting->worker = worker;
    meeting->watch.fd = fd;
    getsockname(fd, &meeting->local.any, &length);
    ucs_list_init(&meeting->in_news);
    ucs_list_append(&worker->meetings, &meeting->in_worker);
    return meeting;
}

void ucp_meeting_destroy(meeting_t *meeting)
{
    if (meeting->ep != NULL)
        meeting->ep->meeting = NULL;
    ucs_watch_close(&meeting->watch);
    ucs_timer_stop(&meeting->deadline);
    ucs_list_remove(&meeting->in_worker);
    ucs_list_remove(&meeting->in_news);
    ucs_async_release();
    free(meeting);
}

void ucp_meeting_tell_worker(meeting_t *meeting)
{
    ucp_worker_t *worker = meeting->worker;

    ucs_watch_stop(&meeting->watch);
    ucs_timer_stop(&meeting->deadline);
    ucs_list_append(&worker->meeting_news, &meeting->in_news);
    worker->has_meeting_news = true;
    worker->has_chores = true;
    ucp_worker_wake(worker);
}

void ucp_meeting_end(meeting_t *meeting)
{
    ucs_async_lock();
    ucp_meeting_destroy(meeting);
    ucs_async_unlock();
}

ucp_ep_t *ucp_meeting_new_ep(ucp_worker_t *worker, const meeting_t *meeting, uint64_t channel,
                             const ucp_ep_params_t *params)
{
    ucp_ep_t *ep = ucp_ep_new(worker, NULL, channel);

    if (ep == NULL)
        return NULL;
    ep->is_users = true;
    ep->uses_channel = true;
    ep->local_socket = meeting->local;
    ep->remote_socket = meeting->remote;
    ucp_ep_take_params(ep, params);
    return ep;
}

ucs_status_t ucp_meeting_learn_peer(ucp_ep_t *ep, const void *address)
{
    ucp_peer_t *peer = ucp_peer_get(ep->worker, ucp_address_identity(address)->id);

    if (peer == NULL || ucp_ep_set_address(ep, address) != UCS_OK)
        return UCS_ERR_NO_MEMORY;
    ucp_ep_open(ep, peer);
    return UCS_OK;
}

/* For a client's request, *listener gets a copy of its listener. */
static meeting_t *take_news(ucp_worker_t *worker, struct ucp_listener *listener)
{
    meeting_t *meeting = NULL;

    ucs_async_lock();
    worker->has_meeting_news = !ucs_list_is_empty(&worker->meeting_news);
    if (worker->has_meeting_news)
        meeting = ucs_container_of(ucs_list_pop(&worker->meeting_news), meeting_t, in_news);
    if (meeting != NULL && meeting->listener != NULL) {
        meeting->listener->waiting--;
        *listener = *meeting->listener;
        meeting->listener = NULL;
    }
    ucs_async_unlock();
    return meeting;
}

unsigned ucp_meetings_progress(ucp_worker_t *worker)
{
    struct ucp_listener listener = {0};
    unsigned count = 0;

    for (meeting_t *meeting; (meeting = take_news(worker, &listener)) != NULL; count++) {
        if (meeting->ep != NULL)
            ucp_meeting_finish_dial(meeting);
        else
            ucp_listener_offer(meeting, &listener);
    }
    return count;
}

void ucp_meetings_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (listener, &worker->listeners, struct ucp_listener, link)
        ucp_listener_destroy(listener);
    ucs_async_lock();
    ucs_list_for_each_safe (meeting, &worker->meetings, meeting_t, in_worker)
        ucp_meeting_destroy(meeting);
    ucs_async_unlock();
}

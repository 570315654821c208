#include <ucp/wireup/cm_state.h>

#include <stdlib.h>

ucp_cm_request_t *ucp_cm_request_create(ucp_worker_t *worker)
{
    ucp_cm_request_t *request = calloc(1, sizeof(*request));

    if (request == NULL || ucs_async_hold() != UCS_OK) {
        free(request);
        return NULL;
    }
    request->worker = worker;
    request->watch.fd = -1;
    ucs_list_init(&request->in_events);
    ucs_list_append(&ucp_cm(worker)->requests, &request->in_worker);
    return request;
}

void ucp_cm_request_destroy(ucp_cm_request_t *request)
{
    if (request->ep != NULL)
        *ucp_cm_request_of(request->ep) = NULL;
    ucs_dialer_cancel(request->dialer);
    ucs_tls_close(&request->tls);
    ucs_watch_close(&request->watch);
    ucs_list_remove(&request->in_worker);
    ucs_list_remove(&request->in_events);
    ucs_async_release();
    free(request);
}

void ucp_cm_notify_worker(ucp_cm_request_t *request)
{
    ucp_worker_t *worker = request->worker;

    ucs_watch_stop(&request->watch);
    ucs_list_append(&ucp_cm(worker)->events, &request->in_events);
    ucp_cm(worker)->has_events = true;
    ucp_worker_defer_work_async(worker);
}

void ucp_cm_request_end(ucp_cm_request_t *request)
{
    ucs_async_lock();
    ucp_cm_request_destroy(request);
    ucs_async_unlock();
}

ucs_status_t ucp_cm_find_key(const ucp_worker_t *worker, const ucs_key_t **key)
{
    const ucp_context_t *context = worker->context;

    *key = context->has_listener_key ? &context->listener_key : NULL;
    if (*key == NULL && context->settings.encrypt)
        return ucp_invalid("with UCX_ENCRYPT=y, a listener and its clients need a shared key; name "
                           "a file in UCX_KEY_FILE, made with: umask 077; openssl rand -hex 32");
    return UCS_OK;
}

ucp_ep_t *ucp_cm_new_ep(ucp_worker_t *worker, const ucp_cm_request_t *request, uint64_t pair_id,
                        const ucp_ep_params_t *params)
{
    ucp_ep_t *ep = ucp_ep_new(worker, NULL, pair_id);

    if (ep == NULL)
        return NULL;
    ep->is_users = true;
    ep->uses_pair = true;
    ucp_ep_labels(ep)->local_socket = request->local;
    ucp_ep_labels(ep)->remote_socket = request->remote;
    ucp_ep_take_params(ep, params);
    return ep;
}

ucs_status_t ucp_cm_learn_peer(ucp_ep_t *ep, const ucp_cm_request_t *request)
{
    const void *address = request->peer_address;
    ucs_status_t status = ucp_address_check(ep->worker, address, request->peer_address_length);

    if (status != UCS_OK)
        return status;

    ucp_peer_t *peer = ucp_peer_get(ep->worker, ucp_address_identity(address)->id);
    return peer == NULL ? UCS_ERR_NO_MEMORY : ucp_ep_open(ep, peer, address);
}

/* At the server, *listener gets a copy of the request's listener. */
static ucp_cm_request_t *take_event(ucp_worker_t *worker, struct ucp_listener *listener)
{
    ucp_cm_request_t *request = NULL;

    ucs_async_lock();
    ucp_cm(worker)->has_events = !ucs_list_is_empty(&ucp_cm(worker)->events);
    if (ucp_cm(worker)->has_events)
        request =
            ucs_container_of(ucs_list_pop(&ucp_cm(worker)->events), ucp_cm_request_t, in_events);
    if (request != NULL && request->listener != NULL) {
        *listener = *request->listener;
        ucp_listener_release_request(request);
    }
    ucs_async_unlock();
    return request;
}

/* Calls listeners back, and connects clients that have their answer. */
static unsigned handle_events(ucp_worker_t *worker)
{
    struct ucp_listener listener = {0};
    unsigned count = 0;

    if (!ucp_cm(worker)->has_events)
        return 0;
    for (ucp_cm_request_t *request; (request = take_event(worker, &listener)) != NULL; count++) {
        if (request->ep != NULL)
            ucp_cm_finish_connecting(request);
        else
            ucp_listener_call_back(request, &listener);
    }
    return count;
}

void ucp_cm_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each_safe (listener, &ucp_cm(worker)->listeners, struct ucp_listener, link)
        ucp_listener_destroy(listener);
    ucs_async_lock();
    ucs_list_for_each_safe (request, &ucp_cm(worker)->requests, ucp_cm_request_t, in_worker)
        ucp_cm_request_destroy(request);
    ucs_async_unlock();
}

static void init_worker(ucp_worker_t *worker)
{
    ucp_cm_t *cm = ucp_cm(worker);

    ucs_list_init_all(&cm->listeners, &cm->requests, &cm->events);
}

static void stop_awaiting_server(ucp_ep_t *ep)
{
    if (*ucp_cm_request_of(ep) != NULL)
        ucp_cm_request_end(*ucp_cm_request_of(ep));
}

const ucp_part_t ucp_cm_part = {
    .state_size = {[UCP_IN_WORKER] = sizeof(ucp_cm_t), [UCP_IN_EP] = sizeof(ucp_cm_request_t *)},
    .worker_init = init_worker,
    .do_deferred_work = handle_events,
    .ep_cleanup = stop_awaiting_server,
};

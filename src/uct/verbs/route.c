/*
 * Address handles, one for each port of another host. On Ethernet, making one asks for the next
 * hop's address, and waits a second if nobody answers. So threads of their own make them, which end
 * when none is left to make.
 */
#include <uct/verbs/mailbox.h>

#include <ucs/sys/thread.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_IDLE 256

static ucs_index_key_t key_of(const verbs_place_t *place)
{
    ucs_index_key_t key;

    memcpy(&key, place->gid, sizeof(key));
    key.high ^= (uint64_t)place->lid << 48;
    return key;
}

void verbs_route_forget(verbs_route_t *route)
{
    ucs_index_key_t key = key_of(&route->to);

    if (verbs_route_find(route->mailbox, &route->to) == route)
        ucs_map_remove(&route->mailbox->routes, key.high, key.low);
}

static void destroy(verbs_route_t *route)
{
    verbs_route_forget(route);
    if (route->handle != NULL)
        ibv_destroy_ah(route->handle);
    free(route);
}

static void destroy_idle(verbs_mailbox_t *mailbox, unsigned kept)
{
    for (; mailbox->idle_count > kept; mailbox->idle_count--)
        destroy(ucs_container_of(ucs_list_pop(&mailbox->idle), verbs_route_t, node));
}

verbs_route_t *verbs_route_find(const verbs_mailbox_t *mailbox, const verbs_place_t *to)
{
    ucs_index_key_t key = key_of(to);

    return ucs_map_get(&mailbox->routes, key.high, key.low);
}

verbs_route_t *verbs_route_get(verbs_mailbox_t *mailbox, const verbs_place_t *to)
{
    ucs_index_key_t key = key_of(to);
    verbs_route_t *route = verbs_route_find(mailbox, to);

    if (route != NULL) {
        mailbox->idle_count -= route->users == 0;
        if (route->users++ == 0)
            ucs_list_detach(&route->node);
        return route;
    }
    route = malloc(sizeof(*route));
    if (route == NULL || !ucs_map_put(&mailbox->routes, key.high, key.low, route)) {
        free(route);
        errno = ENOMEM;
        return NULL;
    }
    *route = (verbs_route_t){.mailbox = mailbox, .to = *to, .users = 1};
    ucs_list_init(&route->node);
    ucs_list_init(&route->letters);
    return route;
}

void verbs_route_put(verbs_route_t *route)
{
    verbs_mailbox_t *mailbox = route->mailbox;

    if (--route->users > 0)
        return;
    /* One that was forgotten is not kept. */
    if (verbs_route_find(mailbox, &route->to) != route) {
        destroy(route);
        return;
    }
    ucs_list_append(&mailbox->idle, &route->node);
    mailbox->idle_count++;
    destroy_idle(mailbox, MAX_IDLE);
}

void verbs_routes_forget(verbs_mailbox_t *mailbox)
{
    destroy_idle(mailbox, 0);
    ucs_map_clear(&mailbox->routes);
}

static void resolve_next(verbs_mailbox_t *mailbox, bool unlocks)
{
    verbs_route_t *route =
        ucs_container_of(ucs_list_pop(&mailbox->unresolved), verbs_route_t, node);
    struct ibv_ah_attr vector = verbs_address_vector(mailbox->port, &route->to);
    struct ibv_ah *handle = NULL;

    if (!mailbox->is_closing) {
        if (unlocks)
            ucs_async_unlock();
        handle = ibv_create_ah(mailbox->port->adapter->pd, &vector);
        if (unlocks)
            ucs_async_lock();
    }
    route->handle = handle;
    route->is_resolving = false;
    verbs_mailbox_resolved(route);
    verbs_route_put(route);
}

static void *run_resolver(void *arg)
{
    verbs_resolver_t *resolver = arg;

    ucs_async_lock();
    while (!ucs_list_is_empty(&resolver->mailbox->unresolved))
        resolve_next(resolver->mailbox, true);
    resolver->is_running = false;
    ucs_async_unlock();
    return NULL;
}

/* True if a resolver is running now. One that has ended needs the async lock no more. */
static bool add_resolver(verbs_mailbox_t *mailbox)
{
    bool any_runs = false;

    for (unsigned i = 0; i < VERBS_RESOLVERS; i++) {
        verbs_resolver_t *resolver = &mailbox->resolvers[i];

        any_runs |= resolver->is_running;
        if (resolver->is_running)
            continue;
        if (resolver->was_started)
            pthread_join(resolver->thread, NULL);
        resolver->mailbox = mailbox;
        resolver->was_started =
            ucs_thread_create(&resolver->thread, "lw-resolve", run_resolver, resolver) == 0;
        resolver->is_running = resolver->was_started;
        return any_runs || resolver->is_running;
    }
    return true;
}

void verbs_route_resolve(verbs_route_t *route)
{
    verbs_mailbox_t *mailbox = route->mailbox;

    if (route->is_resolving)
        return;
    route->is_resolving = true;
    route->users++;
    ucs_list_append(&mailbox->unresolved, &route->node);
    if (route->to.network == VERBS_INFINIBAND || !add_resolver(mailbox))
        resolve_next(mailbox, false);
}

void verbs_resolvers_stop(verbs_mailbox_t *mailbox)
{
    mailbox->is_closing = true;
    for (unsigned i = 0; i < VERBS_RESOLVERS; i++) {
        if (!mailbox->resolvers[i].was_started)
            continue;
        ucs_async_unlock();
        pthread_join(mailbox->resolvers[i].thread, NULL);
        ucs_async_lock();
    }
}

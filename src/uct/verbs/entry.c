/*
 * A link's entry in its iface's tables, and folding a link into it.
 *
 * While the owner has no use for a link on datagrams, the tick frees it once nothing is under way,
 * and its entry keeps the few numbers that matter. A packet, a control message, a probe or the
 * owner makes it again.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>

/* Between two looks at the links that wait to be folded. */
#define FOLD_NS (50 * UCS_NS_PER_MS)

static ucs_index_key_t token_of(const void *object)
{
    const verbs_entry_t *entry = object;

    return (ucs_index_key_t){entry->token, entry->is_opener};
}

/* It has nothing but its entry. NULL for want of memory. */
static verbs_link_t *allocate_link(verbs_entry_t *entry)
{
    verbs_link_t *link = malloc(sizeof(*link));

    if (link == NULL)
        return NULL;
    *link = (verbs_link_t){.base = {.iface = &entry->iface->base},
                           .iface = entry->iface,
                           .entry = entry,
                           .has_owner = entry->is_opener,
                           .last_serial = entry->is_opener,
                           .granted = VERBS_MIN_WINDOW};
    ucs_list_init_all(&link->paths, &link->served_paths, &link->backlog, &link->draining,
                      &link->unposted, &link->waiting, &link->attention, &link->arriving,
                      &link->resending, &link->senders, &link->seated, &link->to_fold,
                      &link->stream.to_post, &link->stream.unacknowledged, &link->stream.assembling,
                      &link->stream.arrived);
    return entry->link = link;
}

verbs_link_t *verbs_link_create(verbs_iface_t *iface, uint64_t token, bool is_opener)
{
    verbs_entry_t *entry = malloc(sizeof(*entry));

    if (entry == NULL)
        return NULL;
    *entry = (verbs_entry_t){.iface = iface, .token = token, .is_opener = is_opener};
    ucs_list_init(&entry->probed);
    if (allocate_link(entry) != NULL && ucs_index_put(&iface->by_token, token_of, entry))
        return entry->link;
    free(entry->link);
    free(entry);
    errno = ENOMEM;
    return NULL;
}

verbs_entry_t *verbs_entry_find(const verbs_iface_t *iface, uint64_t token, bool is_opener)
{
    return ucs_index_get(&iface->by_token, token_of, token, is_opener);
}

void verbs_link_take_token(verbs_link_t *link, uint64_t token)
{
    ucs_index_remove(&link->iface->by_token, token_of, link->entry);
    link->entry->token = token;
    ucs_index_put(&link->iface->by_token, token_of, link->entry);
}

void verbs_entry_unlist(verbs_entry_t *entry)
{
    verbs_iface_t *iface = entry->iface;

    ucs_index_remove(&iface->by_token, token_of, entry);
    verbs_neighbour_forget(entry);
    verbs_lock(iface);
    ucs_list_detach(&entry->probed);
    if (ucs_slots_get(&iface->by_number, entry->number) == entry)
        ucs_slots_remove(&iface->by_number, entry->number);
    verbs_unlock_async(iface);
}

void verbs_entry_destroy(verbs_entry_t *entry)
{
    if (entry->link != NULL) {
        verbs_link_destroy(entry->link);
        return;
    }
    verbs_entry_unlist(entry);
    verbs_route_put(entry->folded.terms.route);
    free(entry);
}

/* ---- Folding ---- */

void verbs_link_fold_later(verbs_link_t *link)
{
    if (!link->entry->may_fold || link->state != VERBS_LINK_READY ||
        !verbs_link_has_datagrams(link))
        return;
    link->iface->needs_tick |= ucs_list_is_empty(&link->iface->to_fold);
    ucs_list_enlist(&link->iface->to_fold, &link->to_fold);
}

static bool is_at_rest(const verbs_link_t *link)
{
    const verbs_stream_t *stream = &link->stream;

    /* The worker's fields are stable unless it attends to the link. */
    return link != link->iface->attended && ucs_list_is_empty(&link->attention) &&
           ucs_list_is_empty(&link->unposted) && ucs_list_is_empty(&link->resending) &&
           ucs_list_is_empty(&link->paths) && ucs_list_is_empty(&link->served_paths) &&
           ucs_list_is_empty(&stream->to_post) && ucs_list_is_empty(&stream->assembling) &&
           ucs_list_is_empty(&stream->arrived) && stream->acknowledged == stream->next_sequence &&
           link->inquiry == NULL && link->owed_control == 0 && !link->is_silent;
}

static void fold(verbs_link_t *link)
{
    link->entry->folded = (verbs_folded_t){.terms = link->terms,
                                           .owner = link->base.owner,
                                           .wire = link->base.wire,
                                           .peer_mailbox = link->peer.number,
                                           .next_sequence = link->stream.next_sequence,
                                           .expected = link->stream.expected,
                                           .last_serial = link->last_serial,
                                           .epoch = link->epoch,
                                           .owed_credits = (uint16_t)link->owed_credits,
                                           .unhandled = (uint8_t)link->unhandled,
                                           .window = link->window,
                                           .port = link->hub->port->index,
                                           .peer_port = link->peer.port};
    link->entry->link = NULL;
    ucs_list_remove(&link->waiting);
    ucs_list_remove(&link->to_fold);
    free(link);
}

verbs_link_t *verbs_entry_unfold(verbs_entry_t *entry)
{
    const verbs_folded_t *folded = &entry->folded;
    verbs_iface_t *iface = entry->iface;
    verbs_link_t *link = allocate_link(entry);

    if (link == NULL)
        return NULL;
    link->terms = folded->terms;
    link->state = VERBS_LINK_READY;
    link->has_owner = !iface->is_closing;
    link->discards = iface->is_closing;
    link->hub = iface->hubs[folded->port];
    link->base.owner = folded->owner;
    link->base.events = iface->folded_events;
    link->base.netdev = link->hub->port->name;
    link->base.wire = folded->wire;
    link->base.is_connected = true;
    link->peer = (verbs_site_t){.place = folded->terms.route->to,
                                .number = folded->peer_mailbox,
                                .port = folded->peer_port};
    link->stream.next_sequence = link->stream.acknowledged = folded->next_sequence;
    link->stream.expected = folded->expected;
    link->last_serial = folded->last_serial;
    link->epoch = folded->epoch;
    link->owed_credits = folded->owed_credits;
    link->unhandled = folded->unhandled;
    link->window = folded->window;
    link->told = VERBS_MIN_WINDOW;
    verbs_link_fold_later(link);
    return link;
}

verbs_link_t *verbs_entry_link_async(verbs_entry_t *entry)
{
    verbs_lock(entry->iface);
    verbs_link_t *link = verbs_entry_link(entry);
    verbs_unlock_async(entry->iface);
    return link;
}

uint64_t verbs_links_fold(verbs_iface_t *iface, uint64_t now)
{
    if (now >= iface->fold_ns) {
        iface->fold_ns = now + FOLD_NS;
        ucs_list_for_each_safe (link, &iface->to_fold, verbs_link_t, to_fold) {
            /* One with a seat comes back here when it has left that. */
            if (link->state != VERBS_LINK_READY || link->is_closed ||
                !ucs_list_is_empty(&link->seated)) {
                ucs_list_detach(&link->to_fold);
            } else if (is_at_rest(link)) {
                verbs_window_recall(link);
                if (link->owed_control == 0)
                    fold(link);
            }
        }
    }
    return ucs_list_is_empty(&iface->to_fold) ? UINT64_MAX : iface->fold_ns;
}

void *verbs_fold(uct_link_t *base)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_entry_t *entry = link->entry;

    verbs_lock(entry->iface);
    entry->iface->folded_events = base->events;
    entry->may_fold = true;
    verbs_link_fold_later(link);
    verbs_unlock(entry->iface);
    return entry;
}

uct_link_t *verbs_unfold(void *folded)
{
    verbs_entry_t *entry = folded;

    verbs_lock(entry->iface);
    /* Cleared first, so that unfolding starts no tick. */
    entry->may_fold = false;

    verbs_link_t *link = verbs_entry_link(entry);
    if (link != NULL)
        ucs_list_detach(&link->to_fold);
    else
        entry->may_fold = true;
    verbs_unlock(entry->iface);
    return link != NULL ? &link->base : NULL;
}

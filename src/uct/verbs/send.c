/*
 * Sending on a link. A message is copied into a bounce buffer, which takes a place in the link's
 * window until the peer's worker has handled it. So a slow receiver holds its senders back before
 * they have used up its buffers (window.c). The buffer leaves on the link's path (connected.c), or
 * in datagrams (packet.c).
 *
 * A bounce buffer is posted at once, except in a burst: then small messages gather in one, until it
 * is full, the worker polls, or the tick comes.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>

#include <stdlib.h>

/* Past this many messages with no poll between them, those up to this size are gathered. */
#define BURST 16
#define MAX_GATHERED 2048

static verbs_bounce_t *take_bounce(verbs_link_t *link, size_t body_length)
{
    return ucs_likely(link->sends_connected)
               ? verbs_hub_take_bounce(link->hub)
               : verbs_bounce_allocate(sizeof(verbs_record_t) + body_length);
}

static ucs_list_t *queue_of(verbs_link_t *link)
{
    return link->sends_connected ? &link->connected->to_post : &link->stream.to_post;
}

static bool has_unposted(const verbs_link_t *link)
{
    return !ucs_list_is_empty(&link->stream.to_post) ||
           (link->connected != NULL && !ucs_list_is_empty(&link->connected->to_post));
}

/* Returns where the body goes. */
static void *add_record(verbs_bounce_t *bounce, unsigned type, uint64_t word, size_t length)
{
    size_t start = ucs_round_up(bounce->length, 8);
    verbs_record_t *record = (verbs_record_t *)(bounce->data + start);

    *record = (verbs_record_t){.word = word, .length = (uint32_t)length, .type = (uint16_t)type};
    bounce->length = (uint16_t)(start + sizeof(*record) + length);
    return record->body;
}

/* ---- Posting ---- */

static bool owes_control(const verbs_link_t *link)
{
    return link->owed_control != 0 || (verbs_credits_are_due(link) && !has_unposted(link));
}

bool verbs_link_queue_control(verbs_link_t *link, unsigned type)
{
    verbs_bounce_t *bounce = take_bounce(link, 0);

    if (bounce == NULL)
        return false;
    add_record(bounce, type, 0, 0);
    ucs_list_append(queue_of(link), &bounce->node);
    link->gathering = NULL;
    return true;
}

void verbs_link_post_later(verbs_link_t *link)
{
    if (link->state != VERBS_LINK_READY)
        return;
    ucs_list_enlist(&link->iface->unposted, &link->unposted);
    link->iface->has_work = true;
}

void verbs_link_post(verbs_link_t *link)
{
    if (ucs_unlikely(link->state != VERBS_LINK_READY))
        return;
    if (ucs_unlikely(owes_control(link)) &&
        verbs_link_queue_control(link, link->owed_control != 0 ? link->owed_control
                                                               : VERBS_RECORD_CREDITS))
        link->owed_control = 0;
    if (!ucs_list_is_empty(&link->stream.to_post))
        verbs_stream_post(link);
    if (link->connected != NULL)
        verbs_path_post(link->connected);
    if (ucs_unlikely(has_unposted(link) || owes_control(link))) {
        verbs_link_post_later(link);
        link->iface->needs_tick = true;
    }
}

void verbs_links_post(verbs_iface_t *iface)
{
    ucs_list_t turn;

    ucs_list_take_all(&turn, &iface->unposted);
    ucs_list_drain (link, &turn, verbs_link_t, unposted)
        verbs_link_post(link);
}

/* ---- The worker's side ---- */

static bool can_gather(const verbs_link_t *link, size_t length)
{
    return link->gathering != NULL && length <= MAX_GATHERED &&
           ucs_round_up(link->gathering->length, 8) + length <= VERBS_MAX_BODY;
}

void verbs_link_await_room(verbs_link_t *link)
{
    link->wants_room = true;
    ucs_list_enlist(&link->iface->waiting, &link->waiting);
}

/* Counts a message that takes a bounce buffer, and says whether others may join it there. */
static bool starts_gathering(verbs_link_t *link, size_t length)
{
    if (link->burst_poll != link->iface->polls)
        link->burst = 0;
    link->burst_poll = link->iface->polls;
    return ++link->burst > BURST && length <= MAX_GATHERED;
}

static void queue_bounce(verbs_link_t *link, verbs_bounce_t *bounce, bool gathers)
{
    if (gathers && link->gathering != NULL)
        verbs_link_post(link);
    link->unhandled++;
    link->was_used = true;
    ucs_list_append(queue_of(link), &bounce->node);
    link->gathering = gathers ? bounce : NULL;
    if (gathers) {
        verbs_link_post_later(link);
        link->iface->needs_tick = true;
    } else {
        verbs_link_post(link);
    }
}

/* Copies a message into a bounce buffer of its own. False if there is none. */
static bool copy_and_queue(verbs_link_t *link, unsigned type, uint64_t word, const void *body,
                           size_t length)
{
    bool gathers = starts_gathering(link, length);
    verbs_bounce_t *bounce = take_bounce(link, gathers ? VERBS_MAX_BODY : length);

    if (bounce == NULL)
        return false;
    ucs_copy(add_record(bounce, type, word, length), body, length);
    queue_bounce(link, bounce, gathers);
    return true;
}

bool verbs_send(uct_link_t *base, unsigned type, uint64_t word, const void *body, size_t length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;

    verbs_lock(iface);
    bool is_taken = link->state == VERBS_LINK_READY;
    if (is_taken && can_gather(link, length))
        ucs_copy(add_record(link->gathering, type, word, length), body, length);
    else
        is_taken = is_taken && verbs_window_is_open(link) &&
                   copy_and_queue(link, type, word, body, length);
    if (ucs_likely(is_taken))
        verbs_count(iface, UCS_COUNTER_VERBS_TX_BYTES, length);
    else
        verbs_link_await_room(link);
    verbs_unlock(iface);
    return is_taken;
}

/* Where a reservation's body is written, or NULL. A datagram's is copied to a buffer of its size.
 */
static void *room_of(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;
    verbs_hub_t *hub = link->hub;

    if (!link->sends_connected)
        return iface->scratch != NULL ? iface->scratch : (iface->scratch = malloc(VERBS_MAX_BODY));
    if (hub->reserved == NULL)
        hub->reserved = verbs_hub_take_bounce(hub);
    return hub->reserved != NULL ? ((verbs_record_t *)hub->reserved->data)->body : NULL;
}

void *verbs_reserve(uct_link_t *base, size_t *length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;
    void *room = NULL;

    *length = ucs_size_min(*length, VERBS_MAX_BODY);
    verbs_lock(iface);
    if (link->state == VERBS_LINK_READY &&
        (verbs_window_is_open(link) || can_gather(link, *length)))
        room = room_of(link);
    if (room == NULL)
        verbs_link_await_room(link);
    verbs_unlock(iface);
    return room;
}

/* If the tick posted what this was to join, the window is exceeded by one. */
static void commit_alone(verbs_link_t *link, unsigned type, uint64_t word, size_t length)
{
    verbs_bounce_t *bounce = link->hub->reserved;

    if (link->sends_connected) {
        link->hub->reserved = NULL;
        add_record(bounce, type, word, length);
        queue_bounce(link, bounce, starts_gathering(link, length));
    } else if (!copy_and_queue(link, type, word, link->iface->scratch, length)) {
        verbs_link_break(link, UCS_ERR_NO_MEMORY, "there is no memory left for a message");
    }
}

void verbs_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length)
{
    verbs_link_t *link = (verbs_link_t *)base;
    verbs_iface_t *iface = link->iface;

    verbs_lock(iface);
    if (can_gather(link, length))
        ucs_copy(add_record(link->gathering, type, word, length), room_of(link), length);
    else if (link->state == VERBS_LINK_READY)
        commit_alone(link, type, word, length);
    verbs_count(iface, UCS_COUNTER_VERBS_TX_BYTES, length);
    verbs_unlock(iface);
}

bool verbs_link_is_delivered(const verbs_link_t *link)
{
    return verbs_path_is_delivered(link->connected) && ucs_list_is_empty(&link->stream.to_post) &&
           ucs_list_is_empty(&link->stream.unacknowledged);
}

/* Credits that came back say as much as a completion. */
static bool has_arrived(const verbs_link_t *link)
{
    return link->unhandled == 0 || link->peer_left || link->state == VERBS_LINK_DEAD ||
           verbs_link_is_delivered(link);
}

/* Whether the link's last request on its path will give no completion. */
static bool needs_probe(const verbs_link_t *link)
{
    const verbs_path_t *path = link->connected;

    return path != NULL && path->last_signalled < path->posted && ucs_list_is_empty(&path->to_post);
}

bool verbs_is_flushed(uct_link_t *base)
{
    verbs_link_t *link = (verbs_link_t *)base;

    verbs_lock(link->iface);
    bool is_flushed = has_arrived(link);
    if (!is_flushed) {
        verbs_link_post(link);
        if (needs_probe(link))
            verbs_path_probe(link->connected);
        verbs_resend_hurry(link);
        link->wants_flush = true;
        ucs_list_enlist(&link->iface->waiting, &link->waiting);
    }
    verbs_unlock(link->iface);
    return is_flushed;
}

static bool has_room(const verbs_link_t *link)
{
    const verbs_hub_t *hub = link->hub;

    return verbs_window_is_open(link) &&
           (!link->sends_connected || !ucs_list_is_empty(&hub->free_bounces) ||
            hub->chunk_count < hub->max_chunks);
}

/* With nothing more due to complete, a flush has to ask again to get a probe posted. */
static bool may_be_flushed(const verbs_link_t *link)
{
    return has_arrived(link) ||
           (needs_probe(link) && link->connected->last_signalled <= link->connected->completed);
}

bool verbs_wait_is_over(verbs_iface_t *iface)
{
    bool is_over = false;

    ucs_list_for_each_safe (link, &iface->waiting, verbs_link_t, waiting) {
        if (link->state == VERBS_LINK_READY &&
            ((link->wants_room && has_room(link)) || (link->wants_flush && may_be_flushed(link)))) {
            link->wants_room = false;
            link->wants_flush = false;
            ucs_list_detach(&link->waiting);
            is_over = true;
        }
    }
    return is_over;
}

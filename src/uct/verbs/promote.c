/*
 * Moves a link's messages from datagrams to a path of its own while it is busy, and back when it is
 * idle. A worker has a budget of seats, and only a link with a seat may have paths of either kind.
 *
 * The end that opened the link counts its datagrams, and asks for the path (setup.c). An end that
 * changes over sends a SWITCH as its last record the old way, and goes on the new way at once. Its
 * peer delivers nothing that comes the new way before that record, and then changes over too. When
 * both have left the path, it is released.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

/* A link is busy if it has this many datagrams within this time. Not tuned on an adapter. */
#define BUSY_PACKETS 128
#define BUSY_NS UCS_NS_PER_S

/* While others want a seat, a link has to give its own up after this much idleness. */
#define PRESSED_IDLE_NS (500 * UCS_NS_PER_MS)
#define REVIEW_NS (250 * UCS_NS_PER_MS)

bool verbs_seat_take(verbs_link_t *link)
{
    verbs_iface_t *iface = link->iface;

    link->was_used = true;
    if (!(link->terms.modes & VERBS_MODE_CONNECTED))
        return false;
    if (!verbs_link_has_datagrams(link) || !ucs_list_is_empty(&link->seated))
        return true;
    if (iface->seat_count >= verbs_settings(iface)->rc_max_num_eps) {
        iface->wants_seat = true;
        return false;
    }
    iface->needs_tick |= iface->seat_count++ == 0;
    ucs_list_append(&iface->seated, &link->seated);
    return true;
}

void verbs_seat_leave(verbs_link_t *link)
{
    link->iface->seat_count -= !ucs_list_is_empty(&link->seated);
    ucs_list_detach(&link->seated);
    verbs_link_fold_later(link);
}

void verbs_link_note_traffic(verbs_link_t *link, unsigned packets)
{
    if (!link->entry->is_opener || link->connected != NULL ||
        !(link->terms.modes & VERBS_MODE_CONNECTED))
        return;
    if (link->traffic == 0)
        link->traffic_since_ns = ucs_now_ns();
    link->traffic += (uint16_t)packets;
    if (link->traffic < BUSY_PACKETS)
        return;

    uint64_t now = ucs_now_ns();
    link->traffic = 0;
    if (now - link->traffic_since_ns < BUSY_NS && now >= link->promotable_ns &&
        link->state == VERBS_LINK_READY && verbs_seat_take(link)) {
        /* If the peer refuses, it is not asked again at once. */
        link->promotable_ns = now + BUSY_NS;
        link->wants_promotion = true;
        link->iface->review_ns = 0;
        link->iface->needs_tick = true;
    }
}

/* ---- On the async thread ---- */

static void ask_for_path(verbs_link_t *link)
{
    verbs_unlock_async(link->iface);
    verbs_path_t *path =
        verbs_path_create(link, link->hub->port, &link->peer, VERBS_FOR_MESSAGES, 0);
    if (path != NULL)
        verbs_setup_request(path);
    verbs_lock(link->iface);
}

static bool has_own_paths(const verbs_link_t *link)
{
    ucs_list_for_each (path, &link->paths, verbs_path_t, node) {
        if (path->state <= VERBS_PATH_READY)
            return true;
    }
    return false;
}

static bool is_left_behind(const verbs_link_t *link, const verbs_path_t *path)
{
    return path != NULL && path->state == VERBS_PATH_READY && path->posted > 0 &&
           !link->sends_connected && !link->receives_connected && verbs_path_is_delivered(path);
}

static void review(verbs_link_t *link, uint64_t now, uint64_t idle_ns)
{
    if (link->was_used)
        link->idle_since_ns = now;
    link->was_used = false;

    bool is_idle = now - link->idle_since_ns >= idle_ns && link->transfers == 0;
    if (link->wants_promotion && link->connected == NULL) {
        link->wants_promotion = false;
        ask_for_path(link);
    } else if (is_left_behind(link, link->connected)) {
        verbs_setup_release(link->connected);
    } else if (is_idle && (link->sends_connected || has_own_paths(link))) {
        link->wants_demotion = true;
        verbs_link_call_worker(link);
    } else if (link->transfers == 0 && !has_own_paths(link) &&
               ucs_list_is_empty(&link->served_paths)) {
        verbs_seat_leave(link);
    }
}

uint64_t verbs_seats_review(verbs_iface_t *iface, uint64_t now)
{
    uint64_t idle_ns = verbs_settings(iface)->rc_idle_timeout_ns;

    if (now >= iface->review_ns) {
        if (iface->wants_seat)
            idle_ns = ucs_size_min(idle_ns, PRESSED_IDLE_NS);
        iface->wants_seat = false;
        iface->review_ns = now + ucs_size_clamp(idle_ns / 2, UCS_NS_PER_MS, REVIEW_NS);
        /* Only a holder of the async lock takes a link off this list. */
        ucs_list_for_each_safe (link, &iface->seated, verbs_link_t, seated) {
            if (link->state == VERBS_LINK_READY && !link->is_closed)
                review(link, now, idle_ns);
        }
    }
    return iface->seat_count > 0 ? iface->review_ns : UINT64_MAX;
}

/* ---- On the worker's ---- */

/* The iface's lock. Without a buffer for the record, a later poll tries again. */
static void switch_over(verbs_link_t *link)
{
    link->wants_switch = false;
    if (link->state != VERBS_LINK_READY || link->is_closed || link->connected == NULL ||
        link->connected->state != VERBS_PATH_READY)
        return;
    if (!verbs_link_queue_control(link, VERBS_RECORD_SWITCH)) {
        link->wants_switch = true;
        verbs_link_call_worker(link);
        return;
    }
    link->sends_connected = !link->sends_connected;
    link->promotable_ns = 0;
    verbs_count(link->iface,
                link->sends_connected ? UCS_COUNTER_VERBS_PROMOTIONS : UCS_COUNTER_VERBS_DEMOTIONS,
                1);
    verbs_link_post(link);
}

void verbs_link_follow_switch(verbs_link_t *link)
{
    link->switch_arrived = false;
    verbs_lock(link->iface);
    if (!verbs_link_has_datagrams(link) || link->connected == NULL ||
        link->connected->state != VERBS_PATH_READY) {
        verbs_link_break(link, UCS_ERR_IO_ERROR, "the peer changed to a queue pair that is gone");
    } else {
        link->receives_connected = !link->receives_connected;
        link->wants_switch = false;
        if (link->sends_connected != link->receives_connected)
            switch_over(link);
        verbs_link_call_worker(link);
    }
    verbs_unlock(link->iface);
}

static void release_own_paths(verbs_link_t *link)
{
    ucs_async_lock();
    ucs_list_for_each_safe (path, &link->paths, verbs_path_t, node) {
        if (path->state == VERBS_PATH_READY) {
            ucs_list_detach(&path->busy);
            ucs_list_move(&link->served_paths, &path->node);
            verbs_setup_release(path);
        }
    }
    ucs_async_unlock();
}

void verbs_link_change_over(verbs_link_t *link)
{
    verbs_lock(link->iface);
    bool demotes = link->wants_demotion && !link->was_used && link->transfers == 0;
    link->wants_demotion = false;
    if (link->wants_switch || (demotes && link->sends_connected && link->receives_connected))
        switch_over(link);
    verbs_unlock(link->iface);
    if (demotes)
        release_own_paths(link);
}

/*
 * Looks after links whose datagrams have had no receipt, on the async threads of both ends.
 *
 *   PROBE (its receipt), until answered  ->    takes in what its worker has not polled
 *   sends again what is missing          <-    RECEIPT
 *
 * So a worker that computes holds up no flush, and nothing is sent twice merely because it is slow.
 *
 * A process that is stopped answers nothing. Before a silent link is given up, the peer's kernel is
 * therefore asked whether the process still exists (witness.c). Where it cannot be asked, the link
 * is reported as stalled and kept. Its connection then dials TCP, where the kernel does answer.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

/* The wait before a first probe: for a receipt that traffic may bring, or one that is overdue. */
#define PATIENT_NS (20 * UCS_NS_PER_MS)
#define HURRIED_NS (2 * UCS_NS_PER_MS)

#define LONGEST_PAUSE_NS (250 * UCS_NS_PER_MS)
#define MIN_SILENCE_NS UCS_NS_PER_S
#define PROBES_PER_TICK 64

/* After this many probes without an answer the witness is asked, and the link may be given up. */
#define SUSPICIOUS 3
#define HOPELESS 8

/* Receipts come, and what is sent again never does. */
#define MAX_FRUITLESS 32

void verbs_resend_watch(verbs_link_t *link)
{
    if (!ucs_list_is_empty(&link->resending))
        return;
    link->stream.probe_ns = 0;
    ucs_list_append(&link->iface->resending, &link->resending);
    link->iface->needs_tick = true;
}

void verbs_resend_hurry(verbs_link_t *link)
{
    verbs_stream_t *stream = &link->stream;

    if (ucs_list_is_empty(&stream->unacknowledged) || link->state != VERBS_LINK_READY)
        return;
    if (!stream->has_asked)
        verbs_stream_send_receipt(link, true);
    stream->has_asked = true;
    if (!stream->is_hurried) {
        stream->is_hurried = true;
        stream->probe_ns = 0;
        link->iface->needs_tick = true;
    }
}

/* As long as an adapter would try. */
static uint64_t retrying_ns(const ucs_settings_t *settings)
{
    return settings->rc_timeout_ns == UCS_TIME_INF
               ? UINT64_MAX
               : ucs_size_max(settings->rc_timeout_ns * (settings->rc_retry_count + 1),
                              MIN_SILENCE_NS);
}

static void set_silent(verbs_link_t *link, bool is_silent)
{
    if (link->is_silent != is_silent)
        verbs_link_call_worker(link);
    link->is_silent = is_silent;
}

/* For a link on which many probes have been in vain for this long. */
static bool is_lost(verbs_link_t *link, uint64_t stuck_ns)
{
    const ucs_settings_t *settings = verbs_settings(link->iface);

    if (link->stream.unanswered == 0)
        return stuck_ns > retrying_ns(settings);
    /* While the peer's host is heard, the network works, and a death is for the witness to tell. */
    if (verbs_has_witness(link, link->hub->port))
        return stuck_ns > retrying_ns(settings) &&
               (ucs_now_ns() - link->terms.route->heard_ns > retrying_ns(settings) ||
                stuck_ns > settings->keepalive_timeout_ns);
    /* The end of a process on this machine does not go unnoticed. */
    if (link->entry->neighbour != NULL)
        return false;
    if (stuck_ns > retrying_ns(settings))
        set_silent(link, true);
    return stuck_ns > settings->keepalive_timeout_ns;
}

static uint64_t pause_after(unsigned attempts)
{
    return ucs_size_min(HURRIED_NS << ucs_size_min(attempts, 8), LONGEST_PAUSE_NS);
}

/* A process that is swamped has many silent links, and asking for each would swamp this one too. */
static void ask_witness(verbs_link_t *link, uint64_t now)
{
    verbs_route_t *route = link->terms.route;
    uint32_t peer = link->peer.number;

    if ((route->alive == peer && route->alive_ns + VERBS_WITNESS_PAUSE_NS > now) ||
        (route->asked_about == peer && route->asked_ns + VERBS_WITNESS_PAUSE_NS > now))
        return;
    route->asked_about = peer;
    route->asked_ns = now;
    verbs_witness_ask(link, link->hub->port, &link->peer.place);
}

static void probe(verbs_link_t *link, uint64_t now)
{
    verbs_stream_t *stream = &link->stream;
    verbs_control_t message = verbs_control_for(link, VERBS_PROBE);

    /* The worker may be away, with the receipt in its queue. */
    verbs_packets_drain(link->hub);
    if (link->state != VERBS_LINK_READY || stream->probe_ns == 0)
        return;
    /* The time for which this process was itself stopped is not held against the peer. */
    if ((stream->unanswered == 0 && stream->fruitless == 0) ||
        now - stream->probe_ns > MIN_SILENCE_NS)
        stream->stuck_since_ns = now;
    /* Nor is any before which its process showed life, as on another link. */
    if (stream->fruitless == 0 && link->terms.route->alive == link->peer.number)
        stream->stuck_since_ns =
            ucs_size_clamp(link->terms.route->alive_ns, stream->stuck_since_ns, now);
    if ((stream->unanswered >= HOPELESS || stream->fruitless >= MAX_FRUITLESS) &&
        is_lost(link, now - stream->stuck_since_ns)) {
        verbs_link_break(link, UCS_ERR_ENDPOINT_TIMEOUT,
                         "the peer does not answer on %s: it has ended, or the network is down",
                         link->base.netdev);
        return;
    }
    if (stream->unanswered >= SUSPICIOUS)
        ask_witness(link, now);

    ucs_list_for_each (bounce, &stream->unacknowledged, verbs_bounce_t, node)
        bounce->was_resent = false;
    message.receipt = verbs_stream_receipt(link);
    verbs_control_send(link, &message);
    stream->probed = stream->next_sequence;
    stream->probe_ns = now + pause_after(stream->unanswered + 3u);
    stream->unanswered += stream->unanswered < UINT8_MAX;
}

/* A closed link that served RDMA waits until the peer needs no more acknowledgements (link.c). */
static void linger(verbs_link_t *link, uint64_t now)
{
    verbs_stream_t *stream = &link->stream;

    if (now - stream->stuck_since_ns > verbs_linger_ns(link->iface)) {
        verbs_link_break(link, UCS_ERR_CANCELED, "closed");
        return;
    }
    verbs_control_say(link, VERBS_LEAVE, 0);
    stream->probe_ns = now + PATIENT_NS;
}

static bool awaits_receipt(const verbs_link_t *link)
{
    return !ucs_list_is_empty(&link->stream.unacknowledged) || link->stream.is_probing;
}

static uint64_t first_pause_ns(const verbs_stream_t *stream)
{
    if (stream->fruitless > 0)
        return pause_after(stream->fruitless / 4u);
    return stream->is_hurried ? HURRIED_NS : PATIENT_NS;
}

uint64_t verbs_resend_tick(verbs_iface_t *iface, uint64_t now)
{
    uint64_t next_ns = UINT64_MAX;
    unsigned probes = 0;
    ucs_list_t turn;

    /* Taking in packets can end any link's wait, and take it off its list. */
    iface->needs_tick = false;
    ucs_list_take_all(&turn, &iface->resending);
    ucs_list_drain (link, &turn, verbs_link_t, resending) {
        verbs_stream_t *stream = &link->stream;

        if (!link->is_lingering && !awaits_receipt(link)) {
            stream->unanswered = 0;
            set_silent(link, false);
            verbs_witness_dismiss(link);
            continue;
        }
        ucs_list_append(&iface->resending, &link->resending);
        if (link->is_lingering && stream->probe_ns <= now)
            linger(link, now);
        else if (stream->probe_ns != 0 && stream->probe_ns <= now && probes++ < PROBES_PER_TICK)
            probe(link, now);
        if (stream->probe_ns == 0) {
            stream->unanswered = 0;
            set_silent(link, false);
            stream->probe_ns = now + first_pause_ns(stream);
        }
        next_ns = ucs_size_min(next_ns, stream->probe_ns);
    }
    /* Taking in packets may also have put a link on the list, which has yet to be seen. */
    return iface->needs_tick ? now + HURRIED_NS : ucs_size_max(next_ns, now + HURRIED_NS);
}

static void take_answer(verbs_link_t *link, const verbs_receipt_t *receipt)
{
    verbs_stream_t *stream = &link->stream;
    bool was_asked = stream->unanswered > 0;

    stream->unanswered = 0;
    stream->is_probing = false;
    if (was_asked && stream->fruitless < UINT8_MAX && !ucs_list_is_empty(&stream->unacknowledged))
        stream->fruitless++;
    stream->probe_ns = 0;
    verbs_stream_take_receipt(link, receipt, was_asked ? stream->probed : receipt->next);
    link->iface->needs_tick |= awaits_receipt(link) || link->inquiry != NULL;
}

void verbs_resend_receive(verbs_link_t *link, const verbs_control_t *message)
{
    verbs_control_t answer = verbs_control_for(link, VERBS_RECEIPT);

    verbs_lock(link->iface);
    if (link->state != VERBS_LINK_CONNECTING && verbs_link_has_datagrams(link)) {
        link->entry->was_heard = true;
        if (message->kind == VERBS_RECEIPT) {
            take_answer(link, &message->receipt);
        } else {
            verbs_packets_drain(link->hub);
            verbs_stream_take_receipt(link, &message->receipt, message->receipt.next);
            answer.receipt = verbs_stream_receipt(link);
            verbs_control_send(link, &answer);
        }
    }
    verbs_unlock_and_wake(link->iface);
}

void verbs_resend_take_verdict(verbs_link_t *link, bool is_alive)
{
    verbs_route_t *route = link->terms.route;

    if (is_alive) {
        route->alive = link->peer.number;
        route->alive_ns = ucs_now_ns();
    } else {
        route->asked_ns = 0; /* so that its other links soon hear the same */
    }
    verbs_lock(link->iface);
    if (!is_alive)
        verbs_link_break(link, UCS_ERR_CONNECTION_RESET, "its process has ended");
    else if (!link->is_lingering)
        link->stream.stuck_since_ns = ucs_now_ns();
    verbs_unlock_async(link->iface);
}

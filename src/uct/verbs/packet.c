/*
 * A link's sends in datagrams, made reliable and ordered. A send has a sequence number, and is cut
 * into segments that fit the MTU. Its receiver puts them together on the heap, in whatever order
 * and however often they come, so a peer holds no pinned memory at either end.
 *
 * Every packet says which sends have arrived the other way. A receipt goes on its own only when it
 * is asked for, or when a send has overtaken another. The sender then repeats what is missing. If
 * no word comes, resend.c asks the peer's async thread.
 *
 * Numbers start from the link's token, and a packet whose two are not near the present ones is
 * ignored. So one that was meant for an earlier link with the same number does no harm.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>

#include <stdlib.h>
#include <string.h>

#define SIGNAL_EVERY 32

/* How far a packet's numbers may lag, after it was held up in the network. */
#define MAX_LAG 1024

/* Far more than any window lets wait for the worker. */
#define MAX_ARRIVED 256

/* For one receipt, so that a congested receiver is not flooded again. */
#define MAX_RESENT 8

static bool precedes(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

static size_t payload_of(const verbs_link_t *link)
{
    return verbs_mtu_bytes(link->terms.mtu) - sizeof(verbs_packet_t);
}

static unsigned segments_in(const verbs_link_t *link, size_t length)
{
    return (unsigned)((length + payload_of(link) - 1) / payload_of(link));
}

verbs_bounce_t *verbs_bounce_allocate(size_t capacity)
{
    size_t head = ucs_round_up(sizeof(verbs_bounce_t), 16);
    verbs_bounce_t *bounce = malloc(head + capacity);

    if (bounce != NULL)
        *bounce = (verbs_bounce_t){.data = (char *)bounce + head};
    return bounce;
}

static void free_first(ucs_list_t *bounces)
{
    free(ucs_container_of(ucs_list_pop(bounces), verbs_bounce_t, node));
}

static void free_all(ucs_list_t *bounces)
{
    ucs_list_drain (bounce, bounces, verbs_bounce_t, node)
        free(bounce);
}

bool verbs_stream_open(verbs_link_t *link)
{
    verbs_stream_t *stream = &link->stream;
    uint32_t firsts[2] = {(uint32_t)link->entry->token, (uint32_t)(link->entry->token >> 32)};

    stream->next_sequence = stream->acknowledged = firsts[link->entry->is_opener];
    stream->expected = firsts[!link->entry->is_opener];
    return ucs_slots_add(&link->iface->by_number, link->entry, &link->entry->number);
}

void verbs_stream_close(verbs_link_t *link)
{
    verbs_stream_t *stream = &link->stream;

    free_all(&stream->to_post);
    free_all(&stream->unacknowledged);
    free_all(&stream->assembling);
    free_all(&stream->arrived);
}

/* ---- Sending ---- */

/* One peer's trouble can stop the queue pair. To the others, starting it again is a loss. */
static verbs_ud_event_t complete(verbs_hub_t *hub, const struct ibv_wc *completion)
{
    verbs_ud_event_t event = verbs_ud_complete(&hub->ud, completion);

    verbs_count(hub->iface, UCS_COUNTER_VERBS_COMPLETIONS, 1);
    if (event == VERBS_UD_FAILED)
        verbs_ud_restart(&hub->ud);
    return event;
}

static void reap(verbs_hub_t *hub)
{
    struct ibv_wc completion;

    while (verbs_queue_poll(&hub->sent_queue, 1, &completion) > 0)
        complete(hub, &completion);
}

/* Starts a chain for this many packets. False if they have to wait. */
static bool start_chain(const verbs_link_t *link, verbs_chain_t *chain, unsigned count)
{
    verbs_hub_t *hub = link->hub;

    if (verbs_ud_room(&hub->ud) < count)
        reap(hub);
    if (verbs_ud_room(&hub->ud) < count || link->terms.route->handle == NULL)
        return false;
    verbs_chain_start(chain, &hub->ud.qp);
    return true;
}

static void add_packet(const verbs_link_t *link, verbs_chain_t *chain, verbs_packet_t header,
                       const void *data, size_t length)
{
    verbs_ud_t *ud = &link->hub->ud;
    char *slot = verbs_ud_next_slot(ud);

    header.link_number = link->terms.peer_number;
    header.acknowledged = link->stream.expected;
    memcpy(slot, &header, sizeof(header));
    memcpy(slot + sizeof(header), data, length);
    verbs_ud_send(ud, chain, sizeof(header) + length, link->terms.route->handle,
                  link->terms.peer_qp, ud->posted % SIGNAL_EVERY == SIGNAL_EVERY - 1);
}

static void ring(const verbs_link_t *link, verbs_chain_t *chain)
{
    if (verbs_chain_post(chain) != 0)
        verbs_ud_restart(&link->hub->ud);
    verbs_count(link->iface, UCS_COUNTER_VERBS_DATAGRAMS, chain->count);
    verbs_count(link->iface, UCS_COUNTER_VERBS_WORK_REQUESTS, chain->count);
    verbs_count(link->iface, UCS_COUNTER_VERBS_DOORBELLS, 1);
}

static void transmit(const verbs_link_t *link, verbs_chain_t *chain, const verbs_bounce_t *bounce,
                     bool wants_receipt)
{
    size_t payload = payload_of(link);

    for (size_t at = 0; at < bounce->length; at += payload)
        add_packet(
            link, chain,
            (verbs_packet_t){.sequence = (uint32_t)bounce->sequence,
                             .length = bounce->length,
                             .segment = (uint8_t)chain->count,
                             .wants_receipt = wants_receipt && at + payload >= bounce->length},
            bounce->data + at, ucs_size_min(payload, bounce->length - at));
    ring(link, chain);
}

void verbs_stream_post(verbs_link_t *link)
{
    verbs_stream_t *stream = &link->stream;
    verbs_bounce_t *bounce;
    verbs_chain_t chain;

    while ((bounce = ucs_list_first(&stream->to_post, verbs_bounce_t, node)) != NULL &&
           stream->next_sequence - stream->acknowledged < VERBS_MAX_UNACKNOWLEDGED &&
           start_chain(link, &chain, segments_in(link, bounce->length))) {
        /* No later packet would bring the receipt of the last send. */
        bool is_last = link->is_closed || link->sends_connected;

        verbs_window_tell(link, bounce);
        bounce->sequence = stream->next_sequence++;
        ucs_list_append(&stream->unacknowledged, ucs_list_pop(&stream->to_post));
        transmit(link, &chain, bounce, is_last);
        stream->has_asked = is_last;
        verbs_resend_watch(link);
        verbs_link_note_traffic(link, chain.count);
    }
}

verbs_receipt_t verbs_stream_receipt(const verbs_link_t *link)
{
    verbs_receipt_t receipt = {.next = link->stream.expected};

    ucs_list_for_each (bounce, &link->stream.assembling, verbs_bounce_t, node) {
        if (bounce->missing == 0)
            receipt.held |= UCS_BIT((uint32_t)bounce->sequence - receipt.next);
    }
    return receipt;
}

void verbs_stream_send_receipt(verbs_link_t *link, bool wants_receipt)
{
    verbs_receipt_t receipt = verbs_stream_receipt(link);
    verbs_chain_t chain;

    if (!start_chain(link, &chain, 1))
        return;
    add_packet(
        link, &chain,
        (verbs_packet_t){.sequence = link->stream.acknowledged, .wants_receipt = wants_receipt},
        &receipt.held, sizeof(receipt.held));
    ring(link, &chain);
}

static void acknowledge(verbs_link_t *link, uint32_t next)
{
    verbs_stream_t *stream = &link->stream;

    if (!precedes(stream->acknowledged, next) || precedes(stream->next_sequence, next))
        return;
    for (; stream->acknowledged != next; stream->acknowledged++)
        free_first(&stream->unacknowledged);
    stream->fruitless = 0;
    stream->probe_ns = 0;
    stream->is_hurried &= next != stream->next_sequence;
    if (ucs_unlikely(link->is_closed))
        verbs_link_review_close(link);
}

void verbs_stream_take_receipt(verbs_link_t *link, const verbs_receipt_t *receipt, uint32_t until)
{
    unsigned resent = 0;
    verbs_chain_t chain;

    acknowledge(link, receipt->next);
    if (receipt->next != link->stream.acknowledged || link->state != VERBS_LINK_READY)
        return;
    ucs_list_for_each (bounce, &link->stream.unacknowledged, verbs_bounce_t, node) {
        uint32_t sequence = (uint32_t)bounce->sequence;

        if (!precedes(sequence, until) || resent == MAX_RESENT)
            break;
        if (bounce->was_resent || (receipt->held & UCS_BIT(sequence - receipt->next)))
            continue;
        if (!start_chain(link, &chain, segments_in(link, bounce->length)))
            break;
        transmit(link, &chain, bounce, true);
        bounce->was_resent = true;
        resent++;
        verbs_count(link->iface, UCS_COUNTER_VERBS_RESENT, chain.count);
    }
}

/* ---- Receiving ---- */

/* The send that a segment belongs to, begun if need be; or NULL. */
static verbs_bounce_t *assembly_for(verbs_link_t *link, const verbs_packet_t *packet)
{
    ucs_list_t *assembling = &link->stream.assembling;
    ucs_list_t *next = assembling;

    /* Nearly always it is the last, or comes after that. */
    for (; next->previous != assembling; next = next->previous) {
        verbs_bounce_t *before = ucs_container_of(next->previous, verbs_bounce_t, node);

        if ((uint32_t)before->sequence == packet->sequence)
            return before->length == packet->length ? before : NULL;
        if (precedes((uint32_t)before->sequence, packet->sequence))
            break;
    }

    verbs_bounce_t *bounce =
        link->stream.arrived_count < MAX_ARRIVED ? verbs_bounce_allocate(packet->length) : NULL;
    if (bounce != NULL) {
        bounce->sequence = packet->sequence;
        bounce->length = packet->length;
        bounce->missing = UCS_BIT(segments_in(link, packet->length)) - 1;
        ucs_list_append(next, &bounce->node);
    }
    return bounce;
}

static void pass_on_whole_sends(verbs_link_t *link)
{
    verbs_stream_t *stream = &link->stream;
    verbs_bounce_t *bounce;

    while ((bounce = ucs_list_first(&stream->assembling, verbs_bounce_t, node)) != NULL &&
           (uint32_t)bounce->sequence == stream->expected && bounce->missing == 0) {
        stream->expected++;
        if (!verbs_admit(link, bounce)) {
            free_first(&stream->assembling);
            continue;
        }
        ucs_list_append(&stream->arrived, ucs_list_pop(&stream->assembling));
        stream->arrived_count++;
        verbs_link_call_worker(link);
    }
}

/* Returns whether it completed a send that has overtaken another. */
static bool take_segment(verbs_link_t *link, const verbs_packet_t *packet, size_t length)
{
    size_t at = packet->segment * payload_of(link);

    if (precedes(packet->sequence, link->stream.expected))
        return false;
    if (packet->length > VERBS_BOUNCE_SIZE || at >= packet->length ||
        length != ucs_size_min(payload_of(link), packet->length - at)) {
        verbs_link_break(link, UCS_ERR_IO_ERROR, "the peer sent a damaged packet");
        return false;
    }

    verbs_bounce_t *bounce = assembly_for(link, packet);
    if (bounce == NULL || !(bounce->missing & UCS_BIT(packet->segment)))
        return false;
    memcpy(bounce->data + at, packet + 1, length);
    bounce->missing &= ~UCS_BIT(packet->segment);

    bool has_overtaken = bounce->missing == 0 && packet->sequence != link->stream.expected;
    pass_on_whole_sends(link);
    verbs_link_note_traffic(link, 1);
    return has_overtaken;
}

static bool is_current(const verbs_stream_t *stream, const verbs_packet_t *packet)
{
    return packet->sequence - (stream->expected - MAX_LAG) < MAX_LAG + VERBS_MAX_UNACKNOWLEDGED &&
           stream->next_sequence - packet->acknowledged < MAX_LAG;
}

static void take_packet(verbs_hub_t *hub, const verbs_packet_t *packet, size_t length)
{
    verbs_entry_t *entry = ucs_slots_get(&hub->iface->by_number, packet->link_number);
    verbs_link_t *link = entry != NULL ? verbs_entry_link(entry) : NULL;
    verbs_receipt_t receipt = {.next = packet->acknowledged};
    bool owes_receipt = packet->wants_receipt;

    if (link == NULL || link->state == VERBS_LINK_CONNECTING || link->hub != hub ||
        !is_current(&link->stream, packet))
        return;
    entry->was_heard = true;
    if (packet->length > 0) {
        owes_receipt |= take_segment(link, packet, length);
        acknowledge(link, receipt.next);
    } else if (length == sizeof(receipt.held)) {
        memcpy(&receipt.held, packet + 1, sizeof(receipt.held));
        /* Only what a later send has overtaken is known to be missing. */
        verbs_stream_take_receipt(link, &receipt,
                                  receipt.next + (receipt.held == 0 ? 0 : ucs_log2(receipt.held)));
    }
    if (owes_receipt)
        verbs_stream_send_receipt(link, false);
}

static void take_batch(verbs_hub_t *hub, const struct ibv_wc *completions, int count)
{
    const size_t headers = VERBS_HEADER_ROOM + sizeof(verbs_packet_t);
    uint32_t restarts = hub->ud.restarts;
    uint64_t ids[VERBS_POLL_BATCH];
    unsigned taken = 0;

    for (const struct ibv_wc *completion = completions; completion < completions + count;
         completion++) {
        if (complete(hub, completion) != VERBS_UD_RECEIVED)
            continue;
        ids[taken++] = completion->wr_id;
        if (completion->byte_len >= headers)
            take_packet(hub, verbs_ud_received(&hub->ud, completion),
                        completion->byte_len - headers);
    }
    /* A restart has posted every slot. */
    if (hub->ud.restarts == restarts && !verbs_ud_repost(&hub->ud, ids, taken))
        verbs_ud_restart(&hub->ud);
}

void verbs_packets_drain(verbs_hub_t *hub)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count = VERBS_POLL_BATCH;

    reap(hub);
    for (unsigned total = 0; count == VERBS_POLL_BATCH && total <= hub->ud.receive_slots;
         total += VERBS_POLL_BATCH) {
        count = verbs_queue_poll(&hub->packet_queue, VERBS_POLL_BATCH, completions);
        take_batch(hub, completions, count);
    }
}

unsigned verbs_packets_poll(verbs_hub_t *hub)
{
    struct ibv_wc completions[VERBS_POLL_BATCH];
    int count = verbs_queue_poll(&hub->packet_queue, VERBS_POLL_BATCH, completions);

    if (count > 0) {
        verbs_lock(hub->iface);
        take_batch(hub, completions, count);
        verbs_unlock(hub->iface);
    }
    return (unsigned)count;
}

/*
 * A port's mailbox. Setting links up this way needs no IP address, and no descriptor for each peer.
 * It outlives the context's workers, so it can say that one has gone.
 */
#include <uct/verbs/mailbox.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define RECEIVE_SLOTS 256

/* Past this many, letters are dropped. Whoever needs an answer asks again. */
#define MAX_LETTERS 4096

/* A control message that waits for its route, or for a slot. */
typedef struct {
    ucs_list_t node;
    verbs_route_t *route;
    uint32_t to_qp;
    verbs_control_t message;
} letter_t;

static void drop_letters(verbs_mailbox_t *mailbox, ucs_list_t *letters)
{
    ucs_list_drain (letter, letters, letter_t, node) {
        verbs_route_put(letter->route);
        free(letter);
        mailbox->letter_count--;
    }
}

static void release_slot(verbs_mailbox_t *mailbox, uint32_t number)
{
    verbs_route_t **route = &mailbox->sending[number % VERBS_MAILBOX_SEND_SLOTS];

    if (*route != NULL)
        verbs_route_put(*route);
    *route = NULL;
}

static void release_all_slots(verbs_mailbox_t *mailbox)
{
    for (uint32_t slot = 0; slot < VERBS_MAILBOX_SEND_SLOTS; slot++)
        release_slot(mailbox, slot);
}

void verbs_mailbox_restart(verbs_mailbox_t *mailbox)
{
    mailbox->ud.pkey_index = mailbox->port->pkey_index;
    verbs_ud_restart(&mailbox->ud);
    release_all_slots(mailbox);
}

/* The rest of a slot stays zero, which pads the message. */
static void empty_outbox(verbs_mailbox_t *mailbox)
{
    verbs_ud_t *ud = &mailbox->ud;

    while (!ucs_list_is_empty(&mailbox->outbox) && verbs_ud_room(ud) > 0) {
        letter_t *letter = ucs_container_of(ucs_list_pop(&mailbox->outbox), letter_t, node);
        unsigned mtu = (unsigned)ucs_size_min(letter->message.mtu, mailbox->port->max_mtu);
        verbs_chain_t chain;

        release_slot(mailbox, ud->posted);
        mailbox->sending[ud->posted % VERBS_MAILBOX_SEND_SLOTS] = letter->route;
        memcpy(verbs_ud_next_slot(ud), &letter->message, sizeof(letter->message));
        verbs_chain_start(&chain, &ud->qp);
        verbs_ud_send(ud, &chain, ucs_size_max(verbs_mtu_bytes(mtu), sizeof(letter->message)),
                      letter->route->handle, letter->to_qp, true);
        if (verbs_chain_post(&chain) != 0)
            verbs_mailbox_restart(mailbox);
        free(letter);
        mailbox->letter_count--;
    }
}

void verbs_mailbox_resolved(verbs_route_t *route)
{
    verbs_mailbox_t *mailbox = route->mailbox;

    if (route->handle == NULL)
        drop_letters(mailbox, &route->letters);
    ucs_list_move_all(&mailbox->outbox, &route->letters);
    empty_outbox(mailbox);
}

void verbs_mailbox_send(verbs_route_t *route, uint32_t to_qp, const verbs_control_t *message)
{
    verbs_mailbox_t *mailbox = route->mailbox;
    const verbs_port_t *port = mailbox->port;
    letter_t *letter =
        port->is_up && mailbox->letter_count < MAX_LETTERS ? malloc(sizeof(*letter)) : NULL;

    if (letter == NULL)
        return;
    *letter = (letter_t){.route = route, .to_qp = to_qp, .message = *message};
    letter->message.reply_to = *verbs_port_site(port);
    letter->message.from = port->adapter->transport->process;
    letter->message.from_port = port->index;
    route->users++;
    mailbox->letter_count++;
    ucs_list_append(&route->letters, &letter->node);
    if (route->handle != NULL)
        verbs_mailbox_resolved(route);
    else
        verbs_route_resolve(route);
}

void verbs_mailbox_send_to(verbs_port_t *port, const verbs_site_t *to,
                           const verbs_control_t *message)
{
    verbs_route_t *route = verbs_route_get(port->mailbox, &to->place);

    if (route != NULL) {
        verbs_mailbox_send(route, to->number, message);
        verbs_route_put(route);
    }
}

static void receive(verbs_mailbox_t *mailbox, const struct ibv_wc *completion)
{
    verbs_control_t message;

    memcpy(&message, verbs_ud_received(&mailbox->ud, completion), sizeof(message));
    verbs_ud_repost(&mailbox->ud, &completion->wr_id, 1);
    if (completion->byte_len < VERBS_HEADER_ROOM + sizeof(message) ||
        message.hello.magic != VERBS_MAGIC || message.mtu > IBV_MTU_4096 ||
        message.from_port != message.reply_to.port || message.from_port >= VERBS_MAX_PORTS ||
        verbs_kinship(mailbox->port, &message.reply_to) == VERBS_OTHER_NETWORK)
        return;

    verbs_route_t *route = verbs_route_find(mailbox, &message.reply_to.place);
    if (route != NULL) {
        route->heard_ns = route->alive_ns = ucs_now_ns();
        route->alive = message.reply_to.number;
    }
    verbs_control_receive(&(verbs_caller_t){.port = mailbox->port}, &message);
}

static void serve(ucs_watch_t *watch)
{
    verbs_mailbox_t *mailbox = ucs_container_of(watch, verbs_mailbox_t, watch);
    struct ibv_wc completion;

    /* What a flood adds past this bound raises the next event. */
    verbs_queue_arm(&mailbox->queue, false);
    for (int i = 0; i < RECEIVE_SLOTS + VERBS_MAILBOX_SEND_SLOTS &&
                    verbs_queue_poll(&mailbox->queue, 1, &completion) > 0;
         i++) {
        verbs_ud_event_t event = verbs_ud_complete(&mailbox->ud, &completion);

        if (event == VERBS_UD_RECEIVED)
            receive(mailbox, &completion);
        else if (event == VERBS_UD_SENT)
            release_slot(mailbox, mailbox->ud.completed - 1);
        else if (event == VERBS_UD_FAILED)
            verbs_mailbox_restart(mailbox);
        empty_outbox(mailbox);
    }
}

bool verbs_mailbox_open(verbs_port_t *port)
{
    verbs_mailbox_t *mailbox = calloc(1, sizeof(*mailbox));

    if (mailbox == NULL)
        return false;
    port->mailbox = mailbox;
    mailbox->port = port;
    mailbox->ud = (verbs_ud_t){.send_slots = VERBS_MAILBOX_SEND_SLOTS,
                               .receive_slots = RECEIVE_SLOTS,
                               .receive_size = sizeof(verbs_control_t)};
    ucs_list_init_all(&mailbox->outbox, &mailbox->idle, &mailbox->unresolved);
    if (!verbs_queue_create(&mailbox->queue, port->adapter,
                            RECEIVE_SLOTS + VERBS_MAILBOX_SEND_SLOTS, true) ||
        !verbs_ud_create(&mailbox->ud, port, &mailbox->queue, &mailbox->queue))
        return false;

    verbs_port_publish(port, mailbox->ud.qp.qp->qp_num);
    verbs_queue_arm(&mailbox->queue, false);
    mailbox->watch = (ucs_watch_t){.ready = serve, .fd = mailbox->queue.channel->fd};
    return ucs_watch_start(&mailbox->watch, EPOLLIN) == UCS_OK;
}

void verbs_mailbox_close(verbs_port_t *port)
{
    verbs_mailbox_t *mailbox = port->mailbox;

    if (mailbox == NULL)
        return;
    ucs_watch_stop(&mailbox->watch);
    verbs_resolvers_stop(mailbox);
    verbs_ud_destroy(&mailbox->ud);
    verbs_queue_destroy(&mailbox->queue);
    drop_letters(mailbox, &mailbox->outbox);
    release_all_slots(mailbox);
    verbs_routes_forget(mailbox);
    free(mailbox);
    port->mailbox = NULL;
}

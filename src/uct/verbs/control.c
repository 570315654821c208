/*
 * Control messages: making them, repeating them, and passing each to its handler.
 *
 * A message that would open a link presents the worker's secret, and all later ones the link's
 * token. With a wrong secret there is no answer. For a worker that no longer exists the answer is
 * GONE, and for a link that no longer does, RESET.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#define FIRST_REPEAT_NS (50 * UCS_NS_PER_MS)
#define MAX_DOUBLINGS 4

/* The round from which smaller packets are tried too, down to what any Ethernet carries. */
#define FIRST_SMALLER_ROUND 2
#define SMALLEST_TRIED IBV_MTU_1024

verbs_control_t verbs_control_for(const verbs_link_t *link, verbs_control_kind_t kind)
{
    const uct_worker_t *worker = &link->iface->base.worker;
    verbs_control_t message = {.hello =
                                   ucs_hello_make(VERBS_MAGIC, link->terms.peer_id, worker->id, 0),
                               .token = link->entry->token,
                               .kind = (uint8_t)kind,
                               .to_opener = !link->entry->is_opener,
                               .to_pid_space = link->terms.peer_process.pid_space,
                               .to_pid = link->terms.peer_process.pid};

    message.hello.features &= worker->features;
    return message;
}

void verbs_control_send(const verbs_link_t *link, const verbs_control_t *message)
{
    if (link->terms.route != NULL)
        verbs_mailbox_send(link->terms.route, link->peer.number, message);
}

void verbs_control_say(const verbs_link_t *link, verbs_control_kind_t kind, uint16_t serial)
{
    verbs_control_t message = verbs_control_for(link, kind);

    message.serial = serial;
    verbs_control_send(link, &message);
}

void verbs_control_answer(verbs_caller_t *caller, const verbs_control_t *message,
                          verbs_control_kind_t kind, const char *why)
{
    verbs_control_t answer = {
        .hello = ucs_hello_make(VERBS_MAGIC, message->hello.from, message->hello.to, 0),
        .token = message->token,
        .serial = message->serial,
        .kind = (uint8_t)kind,
        .to_opener = !message->to_opener,
        .purpose = message->purpose};

    if (kind == VERBS_PONG)
        answer.mtu = (uint8_t)ucs_size_min(message->mtu, caller->port->mtu);
    if (why != NULL)
        snprintf(answer.why, sizeof(answer.why), "%s", why);
    if (caller->request != NULL)
        rdma_reject(caller->request, &answer, VERBS_CM_ANSWER_SIZE);
    else if (!caller->port->by_cm)
        verbs_mailbox_send_to(caller->port, &message->reply_to, &answer);
}

void verbs_control_try_mtus(verbs_port_t *port, const verbs_site_t *to, verbs_control_t message,
                            unsigned round)
{
    verbs_mailbox_send_to(port, to, &message);
    while (round >= FIRST_SMALLER_ROUND && message.mtu-- > SMALLEST_TRIED)
        verbs_mailbox_send_to(port, to, &message);
}

void verbs_retry_start(verbs_retry_t *retry, const verbs_iface_t *iface,
                       void (*expired)(ucs_timer_t *timer))
{
    uint64_t timeout_ns = verbs_settings(iface)->ib_connect_timeout_ns;

    retry->timer.expired = expired;
    retry->deadline_ns = timeout_ns == UCS_TIME_INF ? UINT64_MAX : ucs_now_ns() + timeout_ns;
    retry->round = 0;
    ucs_timer_start(&retry->timer, 0);
}

bool verbs_retry_again(verbs_retry_t *retry, const verbs_link_t *link)
{
    uint64_t pause_ns = FIRST_REPEAT_NS << ucs_size_min(retry->round, MAX_DOUBLINGS);

    if (retry->round > 0 && ucs_now_ns() >= retry->deadline_ns)
        return false;
    /* Ranks that all call on one peer must not all come back at once. */
    ucs_timer_start(&retry->timer, pause_ns + link->entry->token % (pause_ns / 16));
    retry->round++;
    return true;
}

static bool expects_answer(const verbs_control_t *message)
{
    unsigned kind = message->kind;

    return kind == VERBS_PING || kind == VERBS_OPEN || kind == VERBS_REQUEST ||
           kind == VERBS_RELEASE || kind == VERBS_PROBE || kind == VERBS_LEAVE;
}

/* A port of another network may have the same address, so only the worker's own process says this.
 */
static void say_gone(verbs_caller_t *caller, const verbs_control_t *message)
{
    const verbs_process_t *ours = &caller->port->adapter->transport->process;

    if (expects_answer(message) &&
        (caller->request != NULL ||
         (message->to_pid_space == ours->pid_space && message->to_pid == ours->pid)))
        verbs_control_answer(caller, message, VERBS_GONE, NULL);
}

static void receive_without_link(verbs_iface_t *iface, verbs_caller_t *caller,
                                 const verbs_control_t *message)
{
    if (message->kind != VERBS_PING && message->kind != VERBS_OPEN) {
        if (expects_answer(message))
            verbs_control_answer(caller, message, VERBS_RESET, NULL);
    } else if (message->to_opener || !uct_iface_is_wanted_by(&iface->base, &message->hello)) {
        return;
    } else if (iface->is_closing) {
        say_gone(caller, message);
    } else if (message->kind == VERBS_OPEN) {
        verbs_setup_accept_link(iface, caller, message);
    } else if (!(iface->failed_hubs & UCS_BIT(caller->port->index))) {
        verbs_control_answer(caller, message, VERBS_PONG, NULL);
    }
}

static void receive_on_link(verbs_link_t *link, verbs_caller_t *caller,
                            const verbs_control_t *message)
{
    switch (message->kind) {
    case VERBS_PING:
        verbs_control_answer(caller, message, VERBS_PONG, NULL);
        break;
    case VERBS_PONG:
        link->pongs++;
        if (link->dial != NULL)
            verbs_dial_take_pong(link, caller->port, message);
        break;
    case VERBS_PROBE:
    case VERBS_RECEIPT:
        verbs_resend_receive(link, message);
        break;
    case VERBS_LEAVE:
        if (link->transfers == 0)
            verbs_control_answer(caller, message, VERBS_RESET, NULL);
        break;
    case VERBS_RESET:
        verbs_link_fail(link, UCS_ERR_IO_ERROR, "the peer's end of the link failed");
        break;
    case VERBS_GONE:
        verbs_link_fail(link, UCS_ERR_CONNECTION_RESET, "its worker was destroyed");
        break;
    default:
        verbs_setup_receive(link, caller, message);
    }
}

void verbs_control_receive(verbs_caller_t *caller, const verbs_control_t *message)
{
    verbs_iface_t *iface =
        ucs_map_get(&caller->port->adapter->transport->ifaces, 0, message->hello.to);
    verbs_entry_t *entry =
        iface == NULL ? NULL : verbs_entry_find(iface, message->token, message->to_opener);
    verbs_link_t *link = entry == NULL ? NULL : verbs_entry_link_async(entry);

    if (iface == NULL)
        say_gone(caller, message);
    else if (entry == NULL)
        receive_without_link(iface, caller, message);
    else if (link != NULL && link->terms.peer_id == message->hello.from)
        receive_on_link(link, caller, message);
}

/*
 * Finds a pair of ports that reach each other, for a link that this end opens. Addresses cannot
 * tell: two RoCE subnets may be routed to each other, or be separate rails.
 *
 * So a PING goes from the likeliest pair at once, and from the others if that is slow to answer. It
 * fills a packet, and later ones are smaller too, so the PONG also shows the MTU of the route. The
 * peer keeps nothing for it. Then setup.c opens the link on the best pair that has answered.
 *
 * Ports without a mailbox are tried one after the other, by opening the link through RDMA CM.
 */
#include <uct/verbs/verbs.h>

#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PAIRS 16

/* The rounds in which the witness is first asked, and ports of unlike subnets are first paired. */
#define WITNESS_ROUND 2
#define CROSSING_ROUND 2

/* How long an answer waits for that of a better pair, or for a larger one. */
#define GRACE_NS (150 * UCS_NS_PER_MS)

/* For how long, and for how many rounds, an answer vouches for a route. */
#define TRUSTED_NS UCS_NS_PER_S
#define TRUSTED_ROUNDS 10

/* For one pair without a mailbox: to find the route, and then for the peer to answer. */
#define CM_ROUTE_NS (750 * UCS_NS_PER_MS)
#define CM_ANSWER_NS (2 * UCS_NS_PER_S)

typedef struct {
    uint8_t port;
    uint8_t site;
    uint8_t round; /* the first in which it is tried */
} pair_t;

typedef struct {
    bool has_ports_that_are_down;
    verbs_process_t process;
    unsigned site_count;
    verbs_site_t sites[VERBS_MAX_PORTS];
    unsigned pair_count;
    pair_t pairs[MAX_PAIRS]; /* best first */
} plan_t;

struct verbs_dial {
    verbs_link_t *link;
    verbs_retry_t retry;
    plan_t plan;
    bool has_fallback;
    bool is_vouched_for; /* the peer's kernel has answered */
    bool awaits_answer;  /* of an RDMA CM request */
    unsigned searches;   /* the rounds in which no pair was proven */
    unsigned chosen;     /* the best pair that has answered, or the one that RDMA CM is trying */
    unsigned mtu;        /* of that answer; 0 before any */
};

/* ---- The plan ---- */

static bool read_address(const uct_peer_t *peer, plan_t *plan)
{
    const uint8_t *bytes = peer->address;
    size_t used = sizeof(plan->process);
    size_t size;

    plan->site_count = plan->pair_count = 0;
    if (peer->address_length < used)
        return false;
    memcpy(&plan->process, bytes, used);
    while (plan->site_count < VERBS_MAX_PORTS &&
           (size = verbs_site_unpack(bytes + used, peer->address_length - used,
                                     &plan->sites[plan->site_count])) > 0) {
        used += size;
        plan->site_count++;
    }
    return plan->site_count > 0;
}

static bool is_usable(const verbs_iface_t *iface, const plan_t *plan, const verbs_port_t *port)
{
    bool may_return = !port->adapter->has_failed && (port->by_cm || port->mailbox != NULL);

    return (port->is_up || (plan->has_ports_that_are_down && may_return)) &&
           !(iface->failed_hubs & UCS_BIT(port->index));
}

static void add_pair(plan_t *plan, const verbs_port_t *port, unsigned site, unsigned round)
{
    for (unsigned i = 0; i < plan->pair_count; i++) {
        if (plan->pairs[i].port == port->index && plan->pairs[i].site == site)
            return;
    }
    /* All pairs of a plan have mailboxes, or none has. */
    if (plan->pair_count < MAX_PAIRS &&
        (plan->pair_count == 0 || plan->sites[plan->pairs[0].site].by_cm == port->by_cm))
        plan->pairs[plan->pair_count++] = (pair_t){port->index, (uint8_t)site, (uint8_t)round};
}

/* Pairs each port with one site of this kinship, and each with another one while there are any. */
static void pair_off(const verbs_iface_t *iface, plan_t *plan, verbs_kinship_t kinship,
                     unsigned *paired_ports)
{
    unsigned paired_sites = 0;

    for (unsigned i = 0; i < iface->ranking.count; i++) {
        const verbs_port_t *port = &iface->transport->ports[iface->ranking.ports[i]];
        unsigned kin = 0;

        for (unsigned site = 0; site < plan->site_count; site++)
            kin |= (unsigned)(verbs_kinship(port, &plan->sites[site]) == kinship) << site;
        if (kin == 0 || !is_usable(iface, plan, port) || (*paired_ports & UCS_BIT(port->index)))
            continue;

        unsigned site = (unsigned)__builtin_ctz(kin & ~paired_sites ? kin & ~paired_sites : kin);
        paired_sites |= 1u << site;
        *paired_ports |= 1u << port->index;
        add_pair(plan, port, site, plan->pair_count > 0);
    }
}

static void find_pairs(const verbs_iface_t *iface, plan_t *plan)
{
    unsigned paired_ports = 0;

    pair_off(iface, plan, VERBS_SAME_SUBNET, &paired_ports);
    pair_off(iface, plan, VERBS_OTHER_SUBNET, &paired_ports);
    for (unsigned i = 0; i < iface->ranking.count; i++) {
        const verbs_port_t *port = &iface->transport->ports[iface->ranking.ports[i]];

        for (unsigned site = 0; is_usable(iface, plan, port) && site < plan->site_count; site++) {
            if (verbs_kinship(port, &plan->sites[site]) != VERBS_OTHER_NETWORK)
                add_pair(plan, port, site, CROSSING_ROUND);
        }
    }
}

static void explain_no_pair(const verbs_iface_t *iface, const plan_t *plan, char why[UCT_MAX_WHY])
{
    const verbs_port_t *port = &iface->transport->ports[iface->ranking.ports[0]];
    const verbs_site_t *site = &plan->sites[0];

    if (site->place.network != port->place.network)
        snprintf(why, UCT_MAX_WHY,
                 "%s is on %s and the peer's port on %s; check UCX_NET_DEVICES and "
                 "UCX_IB_GID_INDEX",
                 port->name, verbs_network_name(port->place.network),
                 verbs_network_name(site->place.network));
    else if (site->by_cm != port->by_cm)
        snprintf(why, UCT_MAX_WHY, "only one end uses RDMA CM; give both the same UCX_IB_RDMA_CM");
    else if (!is_usable(iface, plan, port))
        snprintf(why, UCT_MAX_WHY, "%s is down, or has failed", port->name);
    else
        snprintf(why, UCT_MAX_WHY,
                 "%s and the peer's port are in different InfiniBand subnets; check "
                 "UCX_NET_DEVICES",
                 port->name);
}

static bool make_plan(const verbs_iface_t *iface, const uct_peer_t *peer, plan_t *plan,
                      char why[UCT_MAX_WHY])
{
    if (!read_address(peer, plan)) {
        snprintf(why, UCT_MAX_WHY, "the peer's address has no usable RDMA port");
    } else if (!(plan->process.modes & iface->transport->process.modes)) {
        snprintf(why, UCT_MAX_WHY, "one end allows only rc and the other only ud; check UCX_TLS");
    } else {
        find_pairs(iface, plan);
        if (plan->pair_count == 0)
            explain_no_pair(iface, plan, why);
    }
    return plan->pair_count > 0;
}

/* A connection that is made during an outage must know that it belongs here, to move back. */
bool verbs_reaches(uct_iface_t *base, const uct_peer_t *peer, char why[UCT_MAX_WHY])
{
    plan_t plan;

    plan.has_ports_that_are_down = true;
    return make_plan((verbs_iface_t *)base, peer, &plan, why);
}

/* ---- Trying the pairs ---- */

static verbs_port_t *port_of(const verbs_dial_t *dial, unsigned pair)
{
    return &dial->link->iface->transport->ports[dial->plan.pairs[pair].port];
}

static const verbs_site_t *site_of(const verbs_dial_t *dial, unsigned pair)
{
    return &dial->plan.sites[dial->plan.pairs[pair].site];
}

static unsigned largest_mtu(const verbs_dial_t *dial, unsigned pair)
{
    return (unsigned)ucs_size_clamp(site_of(dial, pair)->mtu, IBV_MTU_256,
                                    port_of(dial, pair)->mtu);
}

/* Peers tend to be alike, so the port that reached the last one is as good as the first. */
static bool is_favourite(const verbs_dial_t *dial, unsigned pair)
{
    const pair_t *each = &dial->plan.pairs[pair];

    return pair == 0 ||
           (each->port == dial->link->iface->last_dialled && each->round < CROSSING_ROUND);
}

/*
 * A favourite pair by which a worker on the peer's host has just answered in full; or -1. Silence
 * there means that the peer is busy, and trying other pairs would only add to that.
 */
static int proven_pair(const verbs_dial_t *dial)
{
    for (unsigned pair = 0; dial->retry.round < TRUSTED_ROUNDS && pair < dial->plan.pair_count;
         pair++) {
        const verbs_route_t *route =
            verbs_route_find(port_of(dial, pair)->mailbox, &site_of(dial, pair)->place);

        if (is_favourite(dial, pair) && route != NULL && port_of(dial, pair)->is_up &&
            route->heard_mtu == largest_mtu(dial, pair) &&
            ucs_now_ns() - route->heard_ns < TRUSTED_NS)
            return (int)pair;
    }
    return -1;
}

static void give_up(verbs_dial_t *dial, const char *why)
{
    ucs_timer_stop(&dial->retry.timer);
    verbs_link_fail(dial->link, UCS_ERR_UNREACHABLE, why);
}

static void give_up_at_deadline(verbs_dial_t *dial)
{
    give_up(dial, "no answer within UCX_IB_CONNECT_TIMEOUT: the peer is gone, or on another RDMA "
                  "network or partition");
}

static void repeat_open(ucs_timer_t *timer)
{
    verbs_dial_t *dial = ucs_container_of(timer, verbs_dial_t, retry.timer);

    if (verbs_retry_again(&dial->retry, dial->link))
        verbs_setup_open(dial->link);
    else
        give_up_at_deadline(dial);
}

/* Opens the link on the chosen pair. False if it has failed for good. */
static bool settle(verbs_dial_t *dial, unsigned mtu)
{
    verbs_link_t *link = dial->link;
    verbs_port_t *port = port_of(dial, dial->chosen);
    verbs_path_t *path = NULL;
    char why[UCT_MAX_WHY];

    ucs_timer_stop(&dial->retry.timer);
    verbs_witness_dismiss(link);
    link->iface->last_dialled = port->index;
    if (!verbs_link_settle(link, port, site_of(dial, dial->chosen), mtu) ||
        (!verbs_link_has_datagrams(link) &&
         (path = verbs_path_create(link, port, &link->peer, VERBS_FOR_MESSAGES, 0)) == NULL)) {
        snprintf(why, sizeof(why), "cannot make its queues on %s: %s", port->name,
                 verbs_error_text(errno));
        ucs_log_once(UCS_LOG_LEVEL_WARN, "rc_verbs is not used: %s", why);
        give_up(dial, why);
        return false;
    }
    if (path != NULL)
        verbs_setup_request(path);
    else
        verbs_retry_start(&dial->retry, link->iface, repeat_open);
    return true;
}

static void send_ping(verbs_dial_t *dial, unsigned pair, unsigned round)
{
    verbs_control_t ping = verbs_control_for(dial->link, VERBS_PING);

    ping.hello.secret = dial->link->peer_secret;
    ping.mtu = (uint8_t)largest_mtu(dial, pair);
    verbs_control_try_mtus(port_of(dial, pair), site_of(dial, pair), ping, round);
}

static void send_pings(verbs_dial_t *dial, unsigned round)
{
    for (unsigned pair = 0; pair < dial->plan.pair_count; pair++) {
        if (round >= dial->plan.pairs[pair].round || is_favourite(dial, pair))
            send_ping(dial, pair, round);
    }
}

static void ping_again(ucs_timer_t *timer)
{
    verbs_dial_t *dial = ucs_container_of(timer, verbs_dial_t, retry.timer);
    unsigned round = dial->retry.round;
    int proven = round > 0 ? proven_pair(dial) : -1;

    if (dial->link->state != VERBS_LINK_CONNECTING)
        return;
    if (proven < 0 && dial->mtu != 0) {
        settle(dial, dial->mtu);
    } else if (proven < 0 && dial->searches == VERBS_QUICK_ROUNDS && dial->has_fallback &&
               !dial->is_vouched_for) {
        give_up(dial, "no port of the peer's answers: it is on another RDMA network or partition");
    } else if (!verbs_retry_again(&dial->retry, dial->link)) {
        give_up_at_deadline(dial);
    } else if (proven >= 0) {
        send_ping(dial, (unsigned)proven, 0);
    } else {
        send_pings(dial, round);
        dial->searches++;
    }
    if (round >= WITNESS_ROUND && dial->link->hub == NULL && proven < 0) {
        unsigned pair = (round - WITNESS_ROUND) % dial->plan.pair_count;
        verbs_witness_ask(dial->link, port_of(dial, pair), &site_of(dial, pair)->place);
    }
}

void verbs_dial_take_pong(verbs_link_t *link, const verbs_port_t *port, const verbs_control_t *pong)
{
    verbs_dial_t *dial = link->dial;
    bool is_first = dial->mtu == 0;
    unsigned pair = 0;

    while (pair < dial->plan.pair_count &&
           (port_of(dial, pair) != port || site_of(dial, pair)->port != pong->from_port))
        pair++;
    if (link->hub != NULL || link->state != VERBS_LINK_CONNECTING ||
        pair == dial->plan.pair_count || pong->mtu < IBV_MTU_256 ||
        pong->mtu > largest_mtu(dial, pair))
        return;

    verbs_route_t *route = verbs_route_find(port->mailbox, &site_of(dial, pair)->place);
    if (route != NULL && pong->mtu == largest_mtu(dial, pair))
        route->heard_mtu = pong->mtu;

    bool is_ideal = is_favourite(dial, pair) && pong->mtu == largest_mtu(dial, pair);
    if (is_first || is_ideal || pair < dial->chosen ||
        (pair == dial->chosen && pong->mtu > dial->mtu)) {
        dial->chosen = pair;
        dial->mtu = pong->mtu;
    }
    if (is_ideal) {
        settle(dial, dial->mtu);
    } else if (is_first) {
        send_pings(dial, 1);
        ucs_timer_start(&dial->retry.timer, GRACE_NS);
    }
}

/* Another network's host may have the peer's address. So a transport that can tell is left to. */
void verbs_dial_take_verdict(verbs_link_t *link, bool is_alive)
{
    link->dial->is_vouched_for |= is_alive;
    if (!is_alive && !link->dial->has_fallback && link->dial->mtu == 0)
        verbs_link_fail(link, UCS_ERR_CONNECTION_RESET, "its process has ended");
}

/* ---- Through RDMA CM ---- */

static void cm_is_overdue(ucs_timer_t *timer)
{
    verbs_dial_t *dial = ucs_container_of(timer, verbs_dial_t, retry.timer);
    const verbs_path_t *path = dial->link->connected;

    if (dial->awaits_answer || path == NULL) {
        verbs_dial_try_next(dial->link, "no answer");
        return;
    }
    /* It has a queue pair once the route is found. A peer that is slow gets longer each time. */
    dial->awaits_answer = true;
    ucs_timer_start(timer, CM_ANSWER_NS << ucs_size_min(dial->retry.round, 4));
}

/* The peer may hold a link under the last attempt's token. */
static void try_by_cm(ucs_timer_t *timer)
{
    verbs_dial_t *dial = ucs_container_of(timer, verbs_dial_t, retry.timer);
    verbs_link_t *link = dial->link;

    if (link->state != VERBS_LINK_CONNECTING)
        return;
    verbs_link_take_token(link, ucs_random_id());
    dial->awaits_answer = false;
    if (settle(dial, largest_mtu(dial, dial->chosen))) {
        timer->expired = cm_is_overdue;
        ucs_timer_start(timer, CM_ROUTE_NS);
    }
}

void verbs_dial_try_next(verbs_link_t *link, const char *why)
{
    verbs_dial_t *dial = link->dial;
    char text[UCT_MAX_WHY];

    ucs_list_for_each_safe (path, &link->served_paths, verbs_path_t, node)
        verbs_path_destroy(path);
    dial->retry.timer.expired = try_by_cm;
    dial->chosen = (dial->chosen + 1) % dial->plan.pair_count;
    if (dial->chosen != 0) {
        ucs_timer_start(&dial->retry.timer, 0);
    } else if (dial->has_fallback || !verbs_retry_again(&dial->retry, dial->link)) {
        snprintf(text, sizeof(text), "RDMA CM has reached no port of the peer's%s: %s",
                 dial->has_fallback ? "" : " within UCX_IB_CONNECT_TIMEOUT", why);
        give_up(dial, text);
    }
}

/* ---- Start and end ---- */

void verbs_dial_end(verbs_link_t *link)
{
    ucs_timer_stop(&link->dial->retry.timer);
    verbs_witness_dismiss(link);
    free(link->dial);
    link->dial = NULL;
}

static void start(verbs_dial_t *dial, verbs_link_t *link, const uct_peer_t *peer)
{
    dial->link = link;
    dial->has_fallback = peer->has_fallback;
    link->dial = dial;
    link->terms.peer_id = peer->id;
    link->peer_secret = peer->secret;
    link->terms.peer_process = dial->plan.process;
    link->terms.modes = dial->plan.process.modes & link->iface->transport->process.modes;
    link->base.wire = peer->wire;
    link->base.netdev = port_of(dial, 0)->name;
    verbs_retry_start(&dial->retry, link->iface, port_of(dial, 0)->by_cm ? try_by_cm : ping_again);
    verbs_neighbour_watch(link, &site_of(dial, 0)->place);

    /* Its failure is an event, and may come before any queue is made. */
    uct_iface_activate(&link->iface->base);
}

ucs_status_t verbs_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                           char why[UCT_MAX_WHY])
{
    verbs_iface_t *iface = (verbs_iface_t *)base;
    verbs_dial_t *dial = calloc(1, sizeof(*dial));
    verbs_link_t *link = NULL;

    snprintf(why, UCT_MAX_WHY, "out of memory");
    ucs_async_lock();
    if (dial != NULL && make_plan(iface, peer, &dial->plan, why) &&
        (link = verbs_link_create(iface, ucs_random_id(), true)) != NULL)
        start(dial, link, peer);
    ucs_async_unlock();
    if (link == NULL) {
        free(dial);
        return UCS_ERR_UNREACHABLE;
    }
    *result = &link->base;
    return UCS_OK;
}

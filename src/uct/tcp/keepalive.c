/*
 * Noticing a silent partition while data is waiting. The kernel's keepalive watches only idle
 * connections, and its TCP_USER_TIMEOUT would also end one whose peer is merely not reading.
 * A stopped peer's kernel still answers whatever is sent to it, so the test here is for an answer.
 */
#include <uct/tcp/tcp.h>

#include <ucs/sys/system.h>

#include <netinet/tcp.h>

#define CHECKS_PER_TIMEOUT 4

static uint64_t check_interval_ns(const tcp_iface_t *iface)
{
    return ucs_size_max(iface->base.transport->settings->keepalive_timeout_ns / CHECKS_PER_TIMEOUT,
                        UCS_NS_PER_S);
}

static void check_link(tcp_link_t *link, uint64_t timeout_ns)
{
    bool was_unanswered = link->is_unanswered;
    struct tcp_info info;
    socklen_t length = sizeof(info);

    if (getsockopt(link->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0)
        return;
    link->is_unanswered =
        info.tcpi_probes > 0 ||
        (info.tcpi_unacked > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv);
    /* Twice, since probes of a closed window are far apart, and one may have only just left. */
    if (was_unanswered && link->is_unanswered &&
        (uint64_t)info.tcpi_last_ack_recv * UCS_NS_PER_MS >= timeout_ns) {
        link->has_timed_out = true;
        shutdown(link->watch.fd, SHUT_RDWR);
    }
}

static void check_links(ucs_timer_t *timer)
{
    tcp_iface_t *iface = ucs_container_of(timer, tcp_iface_t, keepalive_timer);

    ucs_list_for_each (link, &iface->links, tcp_link_t, in_iface) {
        if (link->watch.fd >= 0 && !link->has_timed_out)
            check_link(link, CHECKS_PER_TIMEOUT * check_interval_ns(iface));
    }
    if (!ucs_list_is_empty(&iface->links))
        ucs_timer_start(timer, check_interval_ns(iface));
}

void tcp_keep_alive(tcp_iface_t *iface)
{
    uint64_t timeout_ns = iface->base.transport->settings->keepalive_timeout_ns;

    iface->keepalive_timer.expired = check_links;
    if (timeout_ns != UCS_TIME_INF && iface->keepalive_timer.deadline_ns == 0)
        ucs_timer_start(&iface->keepalive_timer, check_interval_ns(iface));
}

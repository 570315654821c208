/*
 * Noticing a silent partition while data is waiting. The kernel's keepalive watches only idle
 * connections, and its TCP_USER_TIMEOUT would also end one whose peer is merely not reading.
 * A stopped peer's kernel still answers whatever is sent to it, so the test here is for an answer.
 */
#include <uct/tcp/tcp.h>

#include <ucs/sys/system.h>

#include <netinet/tcp.h>

#define CHECKS_PER_TIMEOUT 4

/* How often links that were written to are checked, and so how soon another rail is tried. */
#define CHECK_NS (500 * UCS_NS_PER_MS)

/* Several retransmissions, on a path of any length. */
#define SILENCE_NS (750 * UCS_NS_PER_MS)
#define SILENT_ROUND_TRIPS 6

static void check_link(tcp_link_t *link, uint64_t timeout_ns)
{
    bool was_unanswered = link->is_unanswered;
    struct tcp_info info;
    socklen_t length = sizeof(info);

    link->has_written = false;
    if (getsockopt(link->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0)
        return;
    if (ucs_tcp_unacknowledged(link->watch.fd) > 0)
        link->has_written = true;
    link->is_unanswered =
        info.tcpi_probes > 0 ||
        (info.tcpi_unacked > 0 && info.tcpi_last_data_sent <= info.tcpi_last_ack_recv);

    /* Twice, since probes of a closed window are far apart, and one may have only just left. */
    uint64_t silence_ns =
        was_unanswered && link->is_unanswered ? info.tcpi_last_ack_recv * UCS_NS_PER_MS : 0;
    bool is_silent =
        silence_ns >= ucs_size_max(SILENCE_NS, UCS_NS_PER_US * info.tcpi_rtt * SILENT_ROUND_TRIPS);

    if (is_silent != link->is_silent && ucs_list_is_empty(&link->in_arriving)) {
        link->is_silent = is_silent;
        tcp_tell_worker(link);
    }
    if (silence_ns >= timeout_ns) {
        link->has_timed_out = true;
        shutdown(link->watch.fd, SHUT_RDWR);
    }
}

static void check_links(ucs_timer_t *timer)
{
    tcp_iface_t *iface = ucs_container_of(timer, tcp_iface_t, keepalive_timer);
    uint64_t timeout_ns = ucs_size_max(iface->base.transport->settings->keepalive_timeout_ns,
                                       CHECKS_PER_TIMEOUT * UCS_NS_PER_S);
    bool checks_all = ucs_now_ns() - iface->all_checked_ns >= timeout_ns / CHECKS_PER_TIMEOUT;

    if (checks_all)
        iface->all_checked_ns = ucs_now_ns();
    ucs_list_for_each (link, &iface->links, tcp_link_t, in_iface) {
        if (link->watch.fd >= 0 && !link->has_timed_out &&
            (checks_all || link->has_written || link->is_unanswered))
            check_link(link, timeout_ns);
    }
    if (!ucs_list_is_empty(&iface->links))
        ucs_timer_start(timer, CHECK_NS);
}

void tcp_keep_alive(tcp_iface_t *iface)
{
    iface->keepalive_timer.expired = check_links;
    if (iface->keepalive_timer.deadline_ns == 0)
        ucs_timer_start(&iface->keepalive_timer, CHECK_NS);
}

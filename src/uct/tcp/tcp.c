/* The TCP transport's table of operations. */
#include <uct/tcp/tcp.h>

const uct_transport_ops_t uct_tcp_transport = {
    .version = UCT_TRANSPORT_VERSION,
    .name = "tcp",
    .wire_id = 3,
    .caps = UCT_CAP_NETWORK,
    .open = tcp_open,
    .close = tcp_close,
    .create_iface = tcp_create_iface,
    .destroy_iface = tcp_destroy_iface,
    .poll = tcp_poll,
    .arm = tcp_arm,
    .reaches = tcp_reaches,
    .connect = tcp_connect,
    .is_accepting = tcp_is_accepting,
    .close_link = tcp_close_link,
    .send = tcp_send,
    .reserve = tcp_reserve,
    .commit = tcp_commit,
    .is_flushed = tcp_is_flushed,
    .gather = &(const uct_gather_ops_t){.departs_at_once = tcp_departs_at_once,
                                        .send_vector = tcp_send_vector},
    .files = &(const uct_file_ops_t){.send = tcp_send_file},
};

/*
 * Messages over TCP: each is a frame header and its body, in the machine's byte order.
 *
 * The async thread opens and accepts connections. The worker reads them, and writes them: the first
 * messages after a poll at once, and the rest of a burst gathered into one system call. If the
 * worker then stays away, the async thread sends what was gathered.
 *
 * A link opens with a hello each way (ucs/net/hello.h). The end that dialled may have tried several
 * addresses, so it then says TCP_FRAME_CHOSEN on the one that it keeps.
 *
 * With UCX_ENCRYPT a TLS stream (ucs/tls/tls.h) stands between the link and its socket. The outbox
 * and the inbox hold plain text, and bytes stay in the outbox until their record is in the kernel.
 */
#ifndef UCT_TCP_TCP_H
#define UCT_TCP_TCP_H

#include <ucs/net/acceptor.h>
#include <ucs/net/dialer.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/socket.h>
#include <uct/base/base.h>

#include <stdatomic.h>

#define TCP_MAGIC 0x54574e4cu /* "LNWT" */
#define TCP_MAX_BODY (512 * UCS_KIB)
#define TCP_GATHER_SIZE (64 * UCS_KIB)

/* The first frame from the side that dialled: of its attempts, this is the one that it chose. */
#define TCP_FRAME_CHOSEN UCT_MESSAGE_TYPES

typedef struct {
    uint32_t length;
    uint32_t type;
    uint64_t word;
} tcp_frame_t;

/* As many IPv4 addresses as a worker's address can hold. */
#define TCP_MAX_ADDRESSES ((UCT_MAX_ADDRESS - sizeof(in_port_t)) / 5)

_Static_assert(TCP_MAX_ADDRESSES <= UCT_MAX_NETDEVS, "each may be on an interface of its own");

/* An IP address of this host that peers are given. */
typedef struct {
    ucs_inet_t address;
    ucs_inet_t mask;
    const char *name; /* of its interface */
    uint8_t speed;    /* of its interface, on a logarithmic scale below 128; 0 for a last resort */
} tcp_local_t;

typedef struct {
    uct_transport_t base;
    tcp_local_t locals[TCP_MAX_ADDRESSES];
    size_t local_count;
    uint8_t packed[UCT_MAX_ADDRESS - sizeof(in_port_t)]; /* the same, as in a worker's address */
    size_t packed_length;
    /* Every address of this host, whether allowed or not. A peer elsewhere may have one too. */
    ucs_inet_t *own;
    size_t own_count;
} tcp_transport_t;

/* Frames that a link has taken, and that are not yet in the socket. */
typedef struct {
    char *bytes;
    _Atomic size_t head; /* by whoever is writing */
    _Atomic size_t tail; /* by the worker, which also rewinds both while it is the one writing */
    atomic_flag writing; /* claimed around a system call; nobody ever waits for it */
    atomic_bool broken;  /* a write failed; reading will soon say why */
    atomic_bool had_bad_buffer; /* which another link could not send either */
} tcp_outbox_t;

/* Bytes that were read from the socket, and not yet delivered. */
typedef struct {
    char *bytes;
    size_t head;
    size_t tail;
    size_t body_left; /* of a data frame that is being received in place */
    uint64_t body_word;
} tcp_inbox_t;

typedef struct tcp_link {
    uct_link_t base;
    int fd;          /* the worker's copy: -1 until it has adopted the connection */
    ucs_tls_t *tls;  /* NULL for clear text; the worker may use it once it has `fd` */
    uint32_t events; /* that the iface's epoll waits for */
    bool has_failed;
    bool is_full;     /* the last write left something behind, or was refused */
    bool has_backlog; /* whole frames wait in the inbox */
    unsigned burst;   /* writes since the poll numbered `burst_poll` */
    unsigned burst_poll;
    uint64_t written_ns; /* the time of the last write of a burst */
    size_t reserved_at;  /* in the outbox, between reserve and commit */
    tcp_outbox_t outbox;
    tcp_inbox_t inbox;
    uint64_t peer_id;
    ucs_list_t in_due; /* on the iface's `due`, or detached */

    /* Under the async lock */
    ucs_watch_t watch;   /* fd is -1 while dialling */
    ucs_timer_t linger;  /* looks again at a closed link that still has data to deliver */
    ucs_list_t in_iface; /* on the iface's `links`, or on the list of lingering ones */
    ucs_list_t in_pending;
    ucs_list_t in_arriving;
    ucs_dialer_t *dialer; /* or NULL */
    bool is_redial;
    ucs_status_t dial_status;
    char *dial_failure;        /* why, unless dial_status is UCS_OK */
    bool is_unanswered;        /* the peer's kernel owed an answer at keepalive.c's last check */
    bool is_silent;            /* keepalive.c's verdict, which the worker copies to `is_stalled` */
    atomic_bool has_written;   /* since keepalive.c last found all of it acknowledged */
    atomic_bool has_timed_out; /* keepalive.c has shut its socket down; the worker reads this */
} tcp_link_t;

typedef struct {
    uct_iface_t base;
    tcp_link_t *hot; /* the last to receive; reading it is quicker than asking epoll first */
    unsigned polls;
    unsigned quiet_polls; /* in a row that found nothing */
    unsigned open_links;
    uint64_t asked_ns;         /* when a quiet iface last asked epoll */
    ucs_list_t due;            /* links that need the next poll, whatever their sockets say */
    atomic_bool has_pending;   /* `pending` may not be empty */
    atomic_bool timer_running; /* whether flush_timer is started */
    atomic_bool attended;      /* the worker has seen to its outboxes since the timer last fired */
    atomic_bool async_wrote;   /* so the links' `departed` may be out of date */

    /* Under the async lock */
    ucs_acceptor_t acceptor;
    ucs_congestion_t between_hosts; /* the system's choice, if the listening socket has another */
    ucs_timer_t flush_timer;        /* sends what a worker that has gone away left gathered */
    ucs_timer_t keepalive_timer;
    uint64_t all_checked_ns; /* when keepalive.c last looked at the idle links too */
    ucs_list_t links;
    ucs_list_t pending;    /* links that were accepted, connected or given up, for the next poll */
    ucs_list_t arriving;   /* links that peers opened, until the worker has adopted them */
    ucs_list_t in_process; /* on the list of all ifaces, which exit flushes */
} tcp_iface_t;

static inline tcp_iface_t *tcp_iface_of(const tcp_link_t *link)
{
    return (tcp_iface_t *)link->base.iface;
}

static inline void tcp_make_due(tcp_link_t *link)
{
    ucs_list_enlist(&tcp_iface_of(link)->due, &link->in_due);
}

static inline bool tcp_outbox_is_empty(const tcp_outbox_t *outbox)
{
    return outbox->head == outbox->tail;
}

/* netdev.c */
ucs_status_t tcp_open(const ucs_settings_t *settings, uct_transport_t **transport,
                      char why[UCT_MAX_WHY]);
void tcp_close(uct_transport_t *transport);

/* address.c */
bool tcp_is_loopback(const ucs_inet_t *address);
bool tcp_reaches(uct_iface_t *iface, const uct_peer_t *peer, char why[UCT_MAX_WHY]);

/* Appends to the transport's packed addresses. False if there is no room. */
bool tcp_address_add(tcp_transport_t *transport, const tcp_local_t *local);

/* Returns a listening socket or -1, and fills in the iface's address. */
int tcp_listen(tcp_iface_t *iface);

/* The peer's addresses that are worth trying, best first. Returns how many. */
size_t tcp_candidates(const uct_iface_t *iface, const uct_peer_t *peer,
                      ucs_inet_t candidates[TCP_MAX_ADDRESSES]);

size_t tcp_list_rails(uct_iface_t *iface, const uct_peer_t *peer, uct_rail_t rails[UCT_MAX_RAILS]);
bool tcp_is_translated(uct_link_t *link, const uct_peer_t *peer);

/* A rail's address at the peer. Returns the one to bind here, or NULL to leave it to the kernel. */
const ucs_inet_t *tcp_rail_ends(const uct_iface_t *iface, const uct_peer_t *peer, unsigned rail,
                                ucs_inet_t *remote);

/* Which of the offered addresses a socket is bound to, or NULL. */
const tcp_local_t *tcp_local_of(const uct_transport_t *transport, int fd);

/* keepalive.c: starts checking the links, after one was connected. Needs the async lock. */
void tcp_keep_alive(tcp_iface_t *iface);

/* link.c */
ucs_status_t tcp_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                              uct_iface_t **iface);
void tcp_destroy_iface(uct_iface_t *iface);
ucs_status_t tcp_connect(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **link,
                         char why[UCT_MAX_WHY]);
ucs_status_t tcp_connect_rail(uct_iface_t *iface, const uct_peer_t *peer, unsigned rail,
                              uct_link_t **link, char why[UCT_MAX_WHY]);
size_t tcp_unsent(uct_link_t *link);
size_t tcp_undelivered(uct_link_t *link);
bool tcp_is_accepting(uct_iface_t *iface, uint64_t peer_id);
void tcp_close_link(uct_link_t *link);

/* Has the worker's next poll look at a link. Needs the async lock. */
void tcp_tell_worker(tcp_link_t *link);

/* Hands the worker the links that the async thread has finished with. Returns how many. */
unsigned tcp_take_pending(tcp_iface_t *iface);

/* send.c */
bool tcp_send(uct_link_t *link, unsigned type, uint64_t word, const void *body, size_t length);
bool tcp_send_vector(uct_link_t *link, uint64_t word, const struct iovec *parts, size_t count);
bool tcp_send_file(uct_link_t *link, uint64_t word, int fd, uint64_t offset, size_t *length);
void *tcp_reserve(uct_link_t *link, size_t *length);
void tcp_commit(uct_link_t *link, unsigned type, uint64_t word, size_t length);
bool tcp_is_flushed(uct_link_t *link);
bool tcp_departs_at_once(uct_link_t *link, size_t length);
unsigned tcp_report_departures(tcp_iface_t *iface);

/* The outbox of a link that this end dialled starts with TCP_FRAME_CHOSEN. */
bool tcp_outbox_init(tcp_outbox_t *outbox, bool dialled);

/* Write what is in an outbox: for the worker, from the timer, and for the async thread. */
void tcp_flush(tcp_link_t *link);
void tcp_flush_unattended(ucs_timer_t *timer);
void tcp_flush_from_async(tcp_link_t *link);

/* receive.c */
unsigned tcp_poll(uct_iface_t *iface);
ucs_status_t tcp_arm(uct_iface_t *iface);

/* Sets what the iface's epoll waits for on a link; 0 for nothing. False with errno. */
bool tcp_watch_events(tcp_link_t *link, uint32_t events);

/* Raises failed(), and stops reading and writing the link. */
void tcp_fail(tcp_link_t *link, ucs_status_t status, const char *why);

#endif

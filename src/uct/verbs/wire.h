/* What the verbs transport puts in addresses, keys, control messages, packets and sends. */
#ifndef UCT_VERBS_WIRE_H
#define UCT_VERBS_WIRE_H

#include <uct/api/transport.h>

#include <assert.h>

#define VERBS_MAGIC 0x3276574cu
#define VERBS_QKEY 0x1a4e3a71u

/*
 * The size of a bounce buffer, and so of the largest send. A link's window is how many sends it may
 * have at its peer that are not yet handled there.
 */
#define VERBS_BOUNCE_SIZE 8320
#define VERBS_MIN_WINDOW 4
#define VERBS_MAX_WINDOW 56

#define VERBS_MAX_PORTS 16
#define VERBS_MAX_RAILS 4
#define VERBS_MAX_FLOWS 4 /* the queue pairs of one rail that share a transfer */

typedef enum {
    VERBS_INFINIBAND,
    VERBS_IWARP,
    VERBS_ROCE_V1,
    VERBS_ROCE_V2_LINK_LOCAL,
    VERBS_ROCE_V2_IPV6,
    VERBS_ROCE_V2_IPV4,
    VERBS_NETWORK_KINDS
} verbs_network_t;

/* Where a port is in its network. On RoCE v2 and iWARP the GID is an IP address. */
typedef struct {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t network;
    uint8_t needs_grh;
} verbs_place_t;

/* How to call a context on one of its ports. Addresses and keys hold these packed (site.c). */
typedef struct {
    verbs_place_t place;
    uint32_t number; /* of its mailbox's queue pair or, with `by_cm`, its RDMA CM port */
    uint8_t port;    /* its index in its transport */
    uint8_t by_cm;
    uint8_t mtu;
    uint8_t unused;
} verbs_site_t;

#define VERBS_MAX_PACKED_SITE 23

/* What UCX_TLS lets a link's messages travel on. */
enum {
    VERBS_MODE_CONNECTED = 1,
    VERBS_MODE_DATAGRAMS = 2
};

/* The start of the transport's part of a worker's address. Its sites follow, best first. */
typedef struct {
    uint32_t pid_space; /* see verbs_pid_space */
    uint32_t pid;
    uint16_t witness; /* the RDMA CM port at which its kernel vouches for it, or 0 */
    uint8_t modes;
    uint8_t unused;
} verbs_process_t;

/* Later versions may add kinds of their own. */
typedef enum {
    VERBS_PING, /* dial.c */
    VERBS_PONG,
    VERBS_OPEN, /* setup.c */
    VERBS_REQUEST,
    VERBS_ACCEPT,
    VERBS_REFUSE,
    VERBS_BUSY,
    VERBS_RELEASE,
    VERBS_RELEASED,
    VERBS_PROBE, /* resend.c */
    VERBS_RECEIPT,
    VERBS_LEAVE, /* link.c */
    VERBS_RESET,
    VERBS_GONE
} verbs_control_kind_t;

/* What is being set up. Values below VERBS_MAX_FLOWS name one of a rail's paths for RDMA. */
enum {
    VERBS_FOR_MESSAGES = VERBS_MAX_FLOWS,
    VERBS_FOR_DATAGRAMS
};

/* What a peer needs to send to a queue pair. */
typedef struct {
    uint32_t qp_number;
    uint32_t first_psn;
    uint32_t max_transfer;
    uint32_t link_number; /* for a link on datagrams */
    uint16_t epoch;       /* of the link's borrowed keys (verbs_key_t) */
    uint8_t max_reads;    /* that it serves at once */
    uint8_t unused;
} verbs_end_t;

/* Which of a link's sends on datagrams have arrived whole. */
typedef struct {
    uint64_t held; /* bit i stands for send `next + i` */
    uint32_t next; /* all before this one have */
    uint32_t unused;
} verbs_receipt_t;

/* What two ends say apart from their messages: between mailboxes, or through RDMA CM. */
typedef struct {
    ucs_hello_t hello; /* has the secret only in a PING or an OPEN */
    uint64_t token;    /* names the link, and only its ends know it */
    uint16_t serial;   /* of a path: odd if the link's opener asked for it; else 0 */
    uint8_t kind;
    uint8_t to_opener; /* which end of the link it is for: a worker may have both */
    uint8_t purpose;
    uint8_t window; /* that the sender grants at first */
    uint8_t mtu;    /* a datagram that states one is padded to it, which proves the route */
    uint8_t from_port;

    /* An RDMA CM request has no room for the rest. */
    verbs_site_t reply_to;
    verbs_process_t from;
    uint32_t to_pid_space; /* these two name the process that it is for */
    uint32_t to_pid;
    union {
        verbs_end_t end;
        verbs_receipt_t receipt;
        char why[152]; /* of a refusal */
    };
} verbs_control_t;

#define VERBS_CM_REQUEST_SIZE offsetof(verbs_control_t, reply_to)
#define VERBS_CM_ANSWER_SIZE 144

/* The most sends on datagrams that are not yet acknowledged, so that a receipt covers them. */
#define VERBS_MAX_UNACKNOWLEDGED 64

/* Heads each datagram of a link: a segment of a send or, with no length, a receipt's `held`. */
typedef struct {
    uint32_t link_number;
    uint32_t sequence;     /* of the send */
    uint32_t acknowledged; /* a receipt's `next` */
    uint16_t length;       /* of the whole send */
    uint8_t segment;
    uint8_t wants_receipt;
} verbs_packet_t;

/* Records beyond the protocols' types. Each is alone in its send, and takes no credit. */
enum {
    VERBS_RECORD_CREDITS = UCT_MESSAGE_TYPES, /* also the opener's first word */
    VERBS_RECORD_SWITCH,                      /* promote.c */
    VERBS_RECORD_GOODBYE
};

/* A send is one or more records, each starting on a multiple of 8. */
typedef struct {
    uint64_t word;
    uint32_t length;
    uint16_t type;
    uint8_t credits; /* in a send's first record: how many more the sender has handled, */
    uint8_t window;  /* and how many may wait for it from now on */
    char body[];
} verbs_record_t;

#define VERBS_MAX_BODY (VERBS_BOUNCE_SIZE - sizeof(verbs_record_t))

/* Flags of a key, beside UCT_ACCESS_*. */
enum {
    VERBS_KEY_UNORDERED = 1 << 2, /* a write has landed only when a byte of it has been read back */
    VERBS_KEY_BORROWED = 1 << 3   /* it is a region's, and holds only on paths of its epoch */
};

typedef struct {
    uint32_t rkey;
    verbs_site_t site;
} verbs_key_rail_t;

/* The key of registered memory. The rails in use are sent packed, nearest to the memory first. */
typedef struct {
    uint64_t address;
    uint64_t length;
    uint16_t epoch;
    uint8_t flags;
    uint8_t rail_count;
    verbs_key_rail_t rails[VERBS_MAX_RAILS];
} verbs_key_t;

static_assert(sizeof(verbs_control_t) == 256, "a control message must fit the smallest MTU");
static_assert(VERBS_CM_REQUEST_SIZE == 56, "RDMA CM has room for no more in a request");
static_assert(sizeof(verbs_packet_t) == 16, "the layout is on the wire");
static_assert(sizeof(verbs_record_t) == 16, "the layout is on the wire");
static_assert(offsetof(verbs_key_t, rails) +
                      VERBS_MAX_RAILS * (sizeof(uint32_t) + VERBS_MAX_PACKED_SITE) <=
                  UCT_MAX_KEY,
              "a key must fit");

#endif

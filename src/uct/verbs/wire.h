/* What the verbs transport puts in addresses, keys, datagrams and messages. */
#ifndef UCT_VERBS_WIRE_H
#define UCT_VERBS_WIRE_H

#include <uct/api/transport.h>

#include <assert.h>

#define VERBS_MAGIC 0x6276574cu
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

typedef enum {
    VERBS_INFINIBAND,
    VERBS_ROCE_V1,
    VERBS_ROCE_V2_LINK_LOCAL,
    VERBS_ROCE_V2_IPV6,
    VERBS_ROCE_V2_IPV4,
    VERBS_NETWORK_KINDS
} verbs_network_t;

/* Where a port is in its network. */
typedef struct {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t network;
    uint8_t needs_grh;
} verbs_place_t;

/* The transport's part of a worker's address: its datagram queue pair. */
typedef struct {
    verbs_place_t place;
    uint32_t qp_number;
    uint32_t pid_space; /* see verbs_pid_space */
    uint32_t pid;
} verbs_address_t;

/* What a peer needs to connect its queue pair to this one. */
typedef struct {
    verbs_place_t place;
    uint32_t qp_number;
    uint32_t first_psn;
    uint32_t max_transfer;
    uint8_t mtu;
    uint8_t max_reads; /* that it serves at once */
    uint8_t port;      /* its index in its transport */
    uint8_t window;    /* that it grants at first, on a link */
} verbs_end_t;

typedef enum {
    VERBS_REQUEST,
    VERBS_ACCEPT,
    VERBS_REFUSE,
    VERBS_RESET
} verbs_datagram_kind_t;

/* What the two ends say to set up a link or a path. Later versions may give kinds of their own. */
typedef struct {
    ucs_hello_t hello; /* has the secret only in the request for a link */
    uint8_t kind;
    uint8_t to_opener; /* which end of the link it is for: a worker may have both */
    uint8_t to_port;   /* of a path */
    uint8_t unused;
    uint32_t path;  /* a serial number, or 0 for the link itself */
    uint64_t token; /* names the link, and only its ends know it */
    verbs_address_t reply_to;
    verbs_end_t end;
    char why[132]; /* of a refusal */
} verbs_datagram_t;

/* Records beyond the protocols' types. Each is alone in its send, and takes no credit. */
enum {
    VERBS_RECORD_CREDITS = UCT_MESSAGE_TYPES, /* also the opener's first word */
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

typedef struct {
    uint32_t rkey;
    uint16_t fabric;
    uint16_t port;
} verbs_key_rail_t;

/* The key of registered memory. Only the rails in use are sent, nearest to the memory first. */
typedef struct {
    uint64_t address;
    uint64_t length;
    uint8_t access; /* UCT_ACCESS_* */
    uint8_t on_device;
    uint16_t rail_count;
    verbs_key_rail_t rails[VERBS_MAX_RAILS];
} verbs_key_t;

static_assert(sizeof(verbs_address_t) == 32, "addresses must stay small");
static_assert(sizeof(verbs_datagram_t) == 256, "a datagram must fit the smallest MTU");
static_assert(sizeof(verbs_record_t) == 16, "the layout is on the wire");
static_assert(sizeof(verbs_key_t) <= UCT_MAX_KEY, "a key must fit");

#endif

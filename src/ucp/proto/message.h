/*
 * Messages that a worker holds: those that came before their receive, and those that are being
 * put together or that the user keeps. The first kind counts against UCX_MAX_UNEXPECTED.
 */
#ifndef UCP_PROTO_MESSAGE_H
#define UCP_PROTO_MESSAGE_H

#include <ucp/conn/conn.h>

struct ucp_recv_desc {
    union {
        ucp_match_node_t first_node; /* here, since most messages need no more than one */
        struct {
            ucp_event_t event;
            ucp_conn_t *conn; /* held */
        } deferred;           /* an active message that waits for earlier events */
    };
    ucs_list_t link;
    ucp_match_node_t *nodes; /* its entries in the indexes of unexpected messages */
    uint64_t word;
    ucp_envelope_t envelope;
    ucp_conn_t *conn; /* held, if it has to be answered or is not whole; else NULL */
    char *content;    /* the header, then the data of an eager message */
    size_t length;    /* of the content */
    size_t filled;
    size_t charge;     /* against the budget */
    void *fetch_block; /* of the slabs, if the data was fetched after the message was made */
    uint32_t since;    /* by ucp_coarse_seconds */
    ucs_status_t status;
    bool is_small : 1;
    bool is_in_slab : 1;
    bool is_watched : 1; /* as the oldest that is held */
    bool is_active_message;
    bool in_handler;
    bool was_taken;             /* by a probe, or by the user during its handler */
    _Alignas(8) uint8_t tail[]; /* the key, then the content */
};

/* What arrived: a whole message, or the first part of one. */
typedef struct {
    uint64_t word;
    ucp_envelope_t envelope;
    const uint8_t *key;
    size_t header_length;
    const char *content;
    size_t available; /* of the content */
} ucp_arrival_t;

static inline ucp_arrival_t ucp_arrival_whole(uint64_t word, size_t header_length, const void *body,
                                              size_t length)
{
    return (ucp_arrival_t){.word = word,
                           .envelope = {.length = length - header_length},
                           .key = body,
                           .header_length = header_length,
                           .content = body,
                           .available = length};
}

static inline size_t ucp_message_header_length(const ucp_message_t *message)
{
    return message->length - (message->envelope.is_rendezvous ? 0 : message->envelope.length);
}

static inline ucp_arrival_t ucp_arrival_of(const ucp_message_t *message)
{
    return (ucp_arrival_t){.word = message->word,
                           .envelope = message->envelope,
                           .key = message->tail,
                           .header_length = ucp_message_header_length(message),
                           .content = message->content,
                           .available = message->filled};
}

/* Checks the body of a message that begins a longer one. */
bool ucp_arrival_parse(ucp_arrival_t *arrival, const ucp_conn_t *conn, uint64_t word,
                       size_t header_length, const void *body, size_t length);

/*
 * Copies an arrival, with its data at the given alignment. One that is not whole goes on filling
 * from its connection. After an error, *result is NULL and the transport can be given that error.
 */
ucs_status_t ucp_message_create(ucp_conn_t *conn, const ucp_arrival_t *arrival, size_t alignment,
                                ucp_message_t **result);

/* A copy of a rendezvous that has room for the data too, which a receive can fetch into it. */
ucp_message_t *ucp_message_with_room(ucp_worker_t *worker, const ucp_message_t *announced);

void ucp_message_free(ucp_worker_t *worker, ucp_message_t *message);

static inline size_t ucp_budget_at_rest(const ucp_worker_t *worker)
{
    size_t wanted = worker->context->settings.max_unexpected;

    return wanted == UCS_SIZE_AUTO ? 128 * UCS_MIB : wanted;
}

/* Has progress look at the backlog after a while, since a sender is held. */
void ucp_budget_watch(ucp_worker_t *worker);

/* Counts a message against the budget until it is freed. True if the budget is exceeded. */
bool ucp_message_charge(ucp_worker_t *worker, ucp_message_t *message);

/* Makes the peer's tagged sends wait for their receives, until there is room again. */
void ucp_throttle(ucp_conn_t *conn);

/* Lets every sender go on, those of streams too. */
void ucp_unthrottle(ucp_worker_t *worker);
ucs_status_t ucp_throttle_handler(void *conn, uint64_t word, const void *body, size_t length);

/* A message whose data the user holds is found again by that pointer; NULL if it is not one. */
bool ucp_message_lend(ucp_worker_t *worker, ucp_message_t *message, const void *data);
ucp_message_t *ucp_message_take_back(ucp_worker_t *worker, const void *data);

void ucp_messages_cleanup(ucp_worker_t *worker);

#endif

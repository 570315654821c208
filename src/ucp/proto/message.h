/*
 * Messages that a worker keeps: those that came before their receive, and those that are being put
 * together or that the application holds. The first kind counts against the budget (budget.h).
 */
#ifndef UCP_PROTO_MESSAGE_H
#define UCP_PROTO_MESSAGE_H

#include <ucp/proto/rndv.h>

typedef struct ucp_message ucp_message_t;

/* What arrived: a whole message, or the first part of one. */
typedef struct {
    uint64_t word;
    ucp_wire_first_t first; /* made up, for a whole message */
    const uint8_t *key;
    size_t header_length;
    const char *content; /* the header, and then data */
    size_t available;    /* of the content */
} ucp_arrival_t;

/* A protocol's own type of message starts with a ucp_message_t. The functions are optional. */
typedef struct {
    size_t size; /* of that type; a multiple of 8 */

    /* Its last fragment has come or, if its status says so, never will. */
    void (*filled)(ucp_conn_t *conn, ucp_message_t *message);

    /* ucp_message_fetch has ended, with the message's status. */
    void (*fetched)(ucp_worker_t *worker, ucp_message_t *message);
} ucp_message_class_t;

/* The key, and then the content, follow the protocol's type in the same block. */
struct ucp_message {
    ucs_list_t link; /* for its protocol's queues */
    const ucp_message_class_t *class;
    uint64_t word;
    ucp_wire_first_t first;
    ucp_conn_t *conn; /* held, if it has to be answered or is not whole; else NULL */
    char *content;    /* the header, then the data unless this is a rendezvous */
    size_t length;    /* of the content */
    size_t filled;
    size_t charge; /* against the budget */
    union {
        ucs_list_t in_held; /* while first.is_held */
        void *fetch_block;  /* holds the content, if `was_fetched` */
    };
    ucs_status_t status; /* UCS_INPROGRESS while it is being fetched */
    bool is_small;       /* its block is one of those that are kept for reuse */
    bool is_in_slab : 1;
    bool was_fetched : 1;
    bool was_fetched_to_slab : 1;
    bool is_watched : 1; /* the budget has seen it as the oldest that is held */
};

static inline ucp_arrival_t ucp_arrival_whole(uint64_t word, size_t header_length, const void *body,
                                              size_t length)
{
    return (ucp_arrival_t){.word = word,
                           .first = {.length = length - header_length},
                           .key = body,
                           .header_length = header_length,
                           .content = body,
                           .available = length};
}

/* Describes what a message has so far. */
static inline ucp_arrival_t ucp_arrival_of(const ucp_message_t *message)
{
    size_t data_length = message->first.is_rendezvous ? 0 : message->first.length;

    return (ucp_arrival_t){.word = message->word,
                           .first = message->first,
                           .key = (const uint8_t *)message + message->class->size,
                           .header_length = message->length - data_length,
                           .content = message->content,
                           .available = message->filled};
}

/*
 * Copies an arrival, with its data at the given alignment. One that is not whole goes on filling
 * from its connection. After an error, *result is NULL and the transport can be given that error.
 */
ucs_status_t ucp_message_create(ucp_conn_t *conn, const ucp_message_class_t *class,
                                const ucp_arrival_t *arrival, size_t alignment,
                                ucp_message_t **result);

/* A message of up to 64 MiB waits for memory. A longer one may never get it, and fails. */
static inline ucs_status_t ucp_message_no_room(size_t length)
{
    return length <= 64 * UCS_MIB ? UCS_ERR_NO_MEMORY : UCS_ERR_EXCEEDS_LIMIT;
}

/*
 * Receives the data of a rendezvous into the library's memory, so that the message becomes a whole
 * one where it stands. That may end within the call. False, with no change, for want of memory.
 */
bool ucp_message_fetch(ucp_worker_t *worker, ucp_message_t *message, size_t alignment);

void ucp_message_free(ucp_worker_t *worker, ucp_message_t *message);

/*
 * Records that the application holds a message by a pointer to its data. False for want of memory.
 */
bool ucp_message_lend(ucp_worker_t *worker, ucp_message_t *message, const void *data);

/* The message that was lent by that pointer, and is so no longer; or NULL. */
ucp_message_t *ucp_message_take_back(ucp_worker_t *worker, const void *data);

#endif

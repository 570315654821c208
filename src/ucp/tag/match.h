/*
 * Tag matching. Both queues are plain lists for as long as matches are found near their heads,
 * which is the common case and the quickest. Once a search goes further, entries are hashed by
 * mask and masked tag, so that a match costs one look-up for each distinct mask, however many
 * receives or messages wait.
 */
#ifndef UCP_TAG_MATCH_H
#define UCP_TAG_MATCH_H

#include <ucp/proto/message.h>

/* Unexpected messages are indexed for this many masks at once. Further masks scan. */
#define UCP_MATCH_MAX_INDEXES 32

/* Among a posted receive's flags: it is in the table of them. */
#define UCP_POSTED_INDEXED UCP_REQUEST_OWN_FLAG

/* A receive that no message has matched. Once one has, the request may become a ucp_recv_t. */
typedef struct {
    ucp_request_t request;
    uint64_t tag;
    uint64_t mask;
    uint64_t order; /* among those that are indexed */
    ucs_list_t same_key;
} ucp_posted_t;

/* How many indexed receives have a mask. */
typedef struct {
    uint64_t mask;
    size_t count;
} ucp_posted_mask_t;

typedef struct ucp_recv_desc ucp_unexpected_t;

/* An unexpected message's entry in the index for one mask. */
typedef struct ucp_match_node {
    ucs_list_t same_key;
    struct ucp_match_node *next; /* of the same message */
    ucp_unexpected_t *unexpected;
    uint64_t mask;
} ucp_match_node_t;

/* A message that no receive has matched. A probe gives the application a pointer to it. */
struct ucp_recv_desc {
    ucp_message_t message;
    ucp_match_node_t first_node; /* here, since most messages need no more than one */
    ucp_match_node_t *nodes;
    ucp_request_t *receive; /* that has matched it while it is being fetched; or NULL */
    uint32_t since;         /* by ucp_coarse_seconds */
    bool was_removed;       /* by a probe */
};

/*
 * Searches with one mask pass over each message once. It is hashed only when another tag is sought,
 * so asking for one tag again and again hashes nothing. Both places may be the head of the list.
 */
typedef struct {
    uint64_t mask;
    uint64_t tag;       /* masked; no message up to `passed` has it */
    ucs_list_t *hashed; /* the newest message that is in the table for this mask */
    ucs_list_t *passed; /* the newest that a search has passed over; never older than `hashed` */
} ucp_match_index_t;

typedef struct {
    ucs_list_t fresh; /* posted receives that are not hashed, all newer than those that are */
    size_t mask_count;
    ucs_list_t unexpected;
    size_t index_count;

    ucs_list_t removed; /* messages that a probe has taken out of matching */
    ucs_list_t indexed; /* posted receives that are hashed, oldest first */
    ucs_map_t posted_by_key;
    ucp_posted_mask_t *masks;
    uint64_t next_order;

    ucs_map_t unexpected_by_key;
    ucs_pool_t nodes;
    ucp_match_index_t indexes[UCP_MATCH_MAX_INDEXES];
} ucp_match_t;

static inline ucp_match_t *ucp_match_of(const ucp_worker_t *worker)
{
    return worker->parts[UCP_PART_TAG];
}

void ucp_match_init(ucp_worker_t *worker);

/* Both queues are empty by then. */
void ucp_match_cleanup(ucp_match_t *match);

/* The oldest receive that a tag matches, or NULL. It stays in the queue. */
ucp_posted_t *ucp_match_find_posted(ucp_match_t *match, uint64_t tag);
void ucp_match_remove_posted(ucp_match_t *match, ucp_posted_t *posted);

/* The oldest message that a receive matches, or NULL. It stays in the queue. */
ucp_unexpected_t *ucp_match_find_unexpected(ucp_match_t *match, uint64_t tag, uint64_t mask);
void ucp_match_remove_unexpected(ucp_match_t *match, ucp_unexpected_t *unexpected);

static inline bool ucp_tags_match(uint64_t a, uint64_t b, uint64_t mask)
{
    return ((a ^ b) & mask) == 0;
}

#endif

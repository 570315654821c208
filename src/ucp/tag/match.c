#include <ucp/tag/match.h>

#include <ucp/proto/message.h>

#include <stdlib.h>

/* Up to here, comparing costs less than hashing. */
#define SCAN_LIMIT 8

/* Entries with one key form a ring, oldest first, and the table points to the oldest. */
static bool add_to_ring(ucs_map_t *table, uint64_t mask, uint64_t tag, ucs_list_t *entry)
{
    ucs_list_t *oldest = ucs_map_get(table, mask, tag & mask);

    if (oldest != NULL) {
        ucs_list_append(oldest, entry);
        return true;
    }
    ucs_list_init(entry);
    return ucs_map_put(table, mask, tag & mask, entry);
}

static void remove_from_ring(ucs_map_t *table, uint64_t mask, uint64_t tag, ucs_list_t *entry)
{
    if (ucs_list_is_empty(entry))
        ucs_map_remove(table, mask, tag & mask);
    else if (ucs_map_get(table, mask, tag & mask) == entry)
        ucs_map_put(table, mask, tag & mask, entry->next);
    ucs_list_remove(entry);
}

void ucp_match_init(ucp_match_t *match)
{
    ucs_list_init(&match->fresh);
    ucs_list_init(&match->indexed);
    ucs_list_init(&match->unexpected);
    ucs_pool_init(&match->nodes, sizeof(ucp_match_node_t), NULL, NULL);
}

void ucp_match_cleanup(ucp_match_t *match)
{
    ucs_map_clear(&match->posted_by_key);
    free(match->masks);
}

/* Adds the mask, with no receives, if it is new. NULL for want of memory. */
static ucp_posted_mask_t *posted_mask(ucp_match_t *match, uint64_t mask)
{
    for (size_t i = 0; i < match->mask_count; i++) {
        if (match->masks[i].mask == mask)
            return &match->masks[i];
    }
    if (match->mask_count == match->mask_capacity) {
        size_t capacity = match->mask_capacity * 2 + 4;
        ucp_posted_mask_t *masks = realloc(match->masks, capacity * sizeof(*masks));
        if (masks == NULL)
            return NULL;
        match->masks = masks;
        match->mask_capacity = capacity;
    }
    match->masks[match->mask_count] = (ucp_posted_mask_t){.mask = mask};
    return &match->masks[match->mask_count++];
}

/* For the oldest fresh receive. */
static bool index_posted(ucp_match_t *match, ucp_request_t *request)
{
    ucp_posted_mask_t *mask = posted_mask(match, request->wanted.mask);

    if (mask == NULL || !add_to_ring(&match->posted_by_key, request->wanted.mask,
                                     request->wanted.tag, &request->posted.same_key))
        return false;
    mask->count++;
    request->flags |= UCP_REQUEST_INDEXED;
    request->posted.order = match->next_order++;
    ucs_list_remove(&request->link);
    ucs_list_append(&match->indexed, &request->link);
    return true;
}

ucp_request_t *ucp_match_find_posted(ucp_match_t *match, uint64_t tag)
{
    ucp_request_t *oldest = NULL;
    size_t scanned = 0;

    for (size_t i = 0; i < match->mask_count; i++) {
        uint64_t mask = match->masks[i].mask;
        ucs_list_t *entry = ucs_map_get(&match->posted_by_key, mask, tag & mask);
        ucp_request_t *request =
            entry == NULL ? NULL : ucs_container_of(entry, ucp_request_t, posted.same_key);

        if (request != NULL && (oldest == NULL || request->posted.order < oldest->posted.order))
            oldest = request;
    }
    if (oldest != NULL)
        return oldest;

    ucs_list_for_each (request, &match->fresh, ucp_request_t, link) {
        if (ucp_tags_match(tag, request->wanted.tag, request->wanted.mask)) {
            oldest = request;
            break;
        }
        scanned++;
    }
    /* Those that were passed over are never scanned again. */
    for (bool is_long = scanned > SCAN_LIMIT; is_long && scanned > 0; scanned--)
        is_long = index_posted(match, ucs_list_first(&match->fresh, ucp_request_t, link));
    return oldest;
}

void ucp_match_remove_posted(ucp_match_t *match, ucp_request_t *request)
{
    ucs_list_remove(&request->link);
    if (request->flags & UCP_REQUEST_INDEXED) {
        ucp_posted_mask_t *mask = posted_mask(match, request->wanted.mask);

        remove_from_ring(&match->posted_by_key, request->wanted.mask, request->wanted.tag,
                         &request->posted.same_key);
        if (--mask->count == 0)
            *mask = match->masks[--match->mask_count];
    }
    request->flags &= ~(uint32_t)(UCP_REQUEST_INDEXED | UCP_REQUEST_UNMATCHED);
}

static ucp_match_index_t *index_for(ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    for (size_t i = 0; i < match->index_count; i++) {
        if (match->indexes[i].mask == mask)
            return &match->indexes[i];
    }
    if (match->index_count == UCP_MATCH_MAX_INDEXES)
        return NULL;
    match->indexes[match->index_count] =
        (ucp_match_index_t){mask, tag & mask, &match->unexpected, &match->unexpected};
    return &match->indexes[match->index_count++];
}

static void free_node(ucp_match_t *match, const ucp_message_t *message, ucp_match_node_t *node)
{
    if (node != &message->first_node)
        ucs_pool_put(&match->nodes, node);
}

static bool index_message(ucp_match_t *match, ucp_match_index_t *index, ucp_message_t *message)
{
    ucp_match_node_t *node =
        message->nodes == NULL ? &message->first_node : ucs_pool_get(&match->nodes);

    if (node == NULL)
        return false;
    if (!add_to_ring(&match->unexpected_by_key, index->mask, message->word, &node->same_key)) {
        free_node(match, message, node);
        return false;
    }
    node->next = message->nodes;
    node->message = message;
    node->mask = index->mask;
    message->nodes = node;
    index->hashed = &message->link;
    return true;
}

static ucp_message_t *look_up(const ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    const ucp_match_node_t *node = ucs_map_get(&match->unexpected_by_key, mask, tag & mask);

    return node != NULL ? node->message : NULL;
}

/* Moves *passed over the messages behind it that do not match. */
static ucp_message_t *scan(ucp_match_t *match, ucs_list_t **passed, uint64_t tag, uint64_t mask)
{
    for (; (*passed)->next != &match->unexpected; *passed = (*passed)->next) {
        ucp_message_t *message = ucs_container_of((*passed)->next, ucp_message_t, link);

        if (ucp_tags_match(tag, message->word, mask))
            return message;
    }
    return NULL;
}

/* False for want of memory. */
static bool hash_passed(ucp_match_t *match, ucp_match_index_t *index)
{
    while (index->hashed != index->passed) {
        if (!index_message(match, index,
                           ucs_container_of(index->hashed->next, ucp_message_t, link)))
            return false;
    }
    return true;
}

static ucp_message_t *search_unexpected(ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    ucp_match_index_t *index = index_for(match, tag, mask);
    ucp_message_t *message;

    if (index != NULL && index->tag == (tag & mask))
        return scan(match, &index->passed, tag, mask);
    if ((message = look_up(match, tag, mask)) != NULL)
        return message;
    if (index == NULL || !hash_passed(match, index))
        return scan(match, &(ucs_list_t *){&match->unexpected}, tag, mask);
    if ((message = look_up(match, tag, mask)) != NULL)
        return message;
    index->tag = tag & mask;
    return scan(match, &index->passed, tag, mask);
}

ucp_message_t *ucp_match_find_unexpected(ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    size_t left = match->index_count > 0 ? 1 : SCAN_LIMIT;

    ucs_list_for_each (message, &match->unexpected, ucp_message_t, link) {
        if (ucp_tags_match(tag, message->word, mask))
            return message;
        if (--left == 0)
            return search_unexpected(match, tag, mask);
    }
    return NULL;
}

void ucp_match_remove_unexpected(ucp_match_t *match, ucp_message_t *message)
{
    ucs_list_remove(&message->link);
    if (match->index_count == 0)
        return;

    for (size_t i = 0; i < match->index_count; i++) {
        ucp_match_index_t *index = &match->indexes[i];

        if (index->hashed == &message->link)
            index->hashed = message->link.previous;
        if (index->passed == &message->link)
            index->passed = message->link.previous;
    }
    while (message->nodes != NULL) {
        ucp_match_node_t *node = message->nodes;
        message->nodes = node->next;
        remove_from_ring(&match->unexpected_by_key, node->mask, message->word, &node->same_key);
        free_node(match, message, node);
    }
    if (ucs_list_is_empty(&match->unexpected)) {
        match->index_count = 0;
        ucs_map_clear(&match->unexpected_by_key);
        ucs_pool_destroy(&match->nodes);
    }
}

#include <ucp/tag/match.h>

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

void ucp_match_init(ucp_worker_t *worker)
{
    ucp_match_t *match = ucp_match_of(worker);

    ucs_list_init_all(&match->fresh, &match->indexed, &match->removed, &match->unexpected);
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

    ucp_posted_mask_t *masks = realloc(match->masks, (match->mask_count + 1) * sizeof(*masks));
    if (masks == NULL)
        return NULL;
    match->masks = masks;
    masks[match->mask_count] = (ucp_posted_mask_t){.mask = mask};
    return &masks[match->mask_count++];
}

/* For the oldest fresh receive. */
static bool index_posted(ucp_match_t *match, ucp_posted_t *posted)
{
    ucp_posted_mask_t *mask = posted_mask(match, posted->mask);

    if (mask == NULL ||
        !add_to_ring(&match->posted_by_key, posted->mask, posted->tag, &posted->same_key))
        return false;
    mask->count++;
    posted->request.flags |= UCP_POSTED_INDEXED;
    posted->order = match->next_order++;
    ucs_list_move(&match->indexed, &posted->request.link);
    return true;
}

ucp_posted_t *ucp_match_find_posted(ucp_match_t *match, uint64_t tag)
{
    ucp_posted_t *oldest = NULL;
    size_t scanned = 0;

    for (size_t i = 0; i < match->mask_count; i++) {
        uint64_t mask = match->masks[i].mask;
        ucs_list_t *entry = ucs_map_get(&match->posted_by_key, mask, tag & mask);
        ucp_posted_t *posted =
            entry == NULL ? NULL : ucs_container_of(entry, ucp_posted_t, same_key);

        if (posted != NULL && (oldest == NULL || posted->order < oldest->order))
            oldest = posted;
    }
    if (oldest != NULL)
        return oldest;

    ucs_list_for_each (posted, &match->fresh, ucp_posted_t, request.link) {
        if (ucp_tags_match(tag, posted->tag, posted->mask)) {
            oldest = posted;
            break;
        }
        scanned++;
    }
    /* Those that were passed over are never scanned again. */
    for (bool is_long = scanned > SCAN_LIMIT; is_long && scanned > 0; scanned--)
        is_long = index_posted(match, ucs_list_first(&match->fresh, ucp_posted_t, request.link));
    return oldest;
}

void ucp_match_remove_posted(ucp_match_t *match, ucp_posted_t *posted)
{
    ucs_list_remove(&posted->request.link);
    if (posted->request.flags & UCP_POSTED_INDEXED) {
        ucp_posted_mask_t *mask = posted_mask(match, posted->mask);

        remove_from_ring(&match->posted_by_key, posted->mask, posted->tag, &posted->same_key);
        if (--mask->count == 0)
            *mask = match->masks[--match->mask_count];
    }
    posted->request.flags &= ~(uint32_t)(UCP_POSTED_INDEXED | UCP_REQUEST_UNMATCHED);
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

static void free_node(ucp_match_t *match, const ucp_unexpected_t *unexpected,
                      ucp_match_node_t *node)
{
    if (node != &unexpected->first_node)
        ucs_pool_put(&match->nodes, node);
}

static bool index_message(ucp_match_t *match, ucp_match_index_t *index,
                          ucp_unexpected_t *unexpected)
{
    ucp_match_node_t *node =
        unexpected->nodes == NULL ? &unexpected->first_node : ucs_pool_get(&match->nodes);

    if (node == NULL)
        return false;
    if (!add_to_ring(&match->unexpected_by_key, index->mask, unexpected->message.word,
                     &node->same_key)) {
        free_node(match, unexpected, node);
        return false;
    }
    node->next = unexpected->nodes;
    node->unexpected = unexpected;
    node->mask = index->mask;
    unexpected->nodes = node;
    index->hashed = &unexpected->message.link;
    return true;
}

static ucp_unexpected_t *look_up(const ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    const ucp_match_node_t *node = ucs_map_get(&match->unexpected_by_key, mask, tag & mask);

    return node != NULL ? node->unexpected : NULL;
}

/* Moves *passed over the messages behind it that do not match. */
static ucp_unexpected_t *scan(ucp_match_t *match, ucs_list_t **passed, uint64_t tag, uint64_t mask)
{
    for (; (*passed)->next != &match->unexpected; *passed = (*passed)->next) {
        ucp_unexpected_t *unexpected =
            ucs_container_of((*passed)->next, ucp_unexpected_t, message.link);

        if (ucp_tags_match(tag, unexpected->message.word, mask))
            return unexpected;
    }
    return NULL;
}

/* False for want of memory. */
static bool hash_passed(ucp_match_t *match, ucp_match_index_t *index)
{
    while (index->hashed != index->passed) {
        if (!index_message(match, index,
                           ucs_container_of(index->hashed->next, ucp_unexpected_t, message.link)))
            return false;
    }
    return true;
}

static ucp_unexpected_t *search_unexpected(ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    ucp_match_index_t *index = index_for(match, tag, mask);
    ucp_unexpected_t *unexpected;

    if (index != NULL && index->tag == (tag & mask))
        return scan(match, &index->passed, tag, mask);
    if ((unexpected = look_up(match, tag, mask)) != NULL)
        return unexpected;
    if (index == NULL || !hash_passed(match, index))
        return scan(match, &(ucs_list_t *){&match->unexpected}, tag, mask);
    if ((unexpected = look_up(match, tag, mask)) != NULL)
        return unexpected;
    index->tag = tag & mask;
    return scan(match, &index->passed, tag, mask);
}

ucp_unexpected_t *ucp_match_find_unexpected(ucp_match_t *match, uint64_t tag, uint64_t mask)
{
    size_t left = match->index_count > 0 ? 1 : SCAN_LIMIT;

    ucs_list_for_each (unexpected, &match->unexpected, ucp_unexpected_t, message.link) {
        if (ucp_tags_match(tag, unexpected->message.word, mask))
            return unexpected;
        if (--left == 0)
            return search_unexpected(match, tag, mask);
    }
    return NULL;
}

void ucp_match_remove_unexpected(ucp_match_t *match, ucp_unexpected_t *unexpected)
{
    ucs_list_remove(&unexpected->message.link);
    if (match->index_count == 0)
        return;

    for (size_t i = 0; i < match->index_count; i++) {
        ucp_match_index_t *index = &match->indexes[i];

        if (index->hashed == &unexpected->message.link)
            index->hashed = unexpected->message.link.previous;
        if (index->passed == &unexpected->message.link)
            index->passed = unexpected->message.link.previous;
    }
    while (unexpected->nodes != NULL) {
        ucp_match_node_t *node = unexpected->nodes;
        unexpected->nodes = node->next;
        remove_from_ring(&match->unexpected_by_key, node->mask, unexpected->message.word,
                         &node->same_key);
        free_node(match, unexpected, node);
    }
    if (ucs_list_is_empty(&match->unexpected)) {
        match->index_count = 0;
        ucs_map_clear(&match->unexpected_by_key);
        ucs_pool_destroy(&match->nodes);
    }
}

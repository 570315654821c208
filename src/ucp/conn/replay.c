#include <ucp/conn/replay.h>

#include <ucs/sys/file.h>

#include <stdlib.h>

/* Enough for all that a stream copies between two acknowledgements. */
#define MAX_SPARE_BYTES (8 * UCS_MIB)

/* Blocks of records double up to this, so that a peer that gets little costs little. */
#define FULL_BLOCK (64 * UCS_KIB)

static size_t capacity_of(const ucp_block_t *block)
{
    return (size_t)1 << block->order;
}

ucp_block_t *ucp_block_get(ucp_spares_t *spares, size_t size)
{
    unsigned order = ucs_log2(ucs_size_max(size, (size_t)1 << UCP_MIN_BLOCK_ORDER) - 1) + 1;

    if (order > UCP_MAX_BLOCK_ORDER)
        return NULL;

    ucp_block_t *block = spares->free[order];
    if (block != NULL) {
        spares->free[order] = (ucp_block_t *)block->link.next;
        spares->bytes -= capacity_of(block);
    } else if ((block = malloc(sizeof(*block) + ((size_t)1 << order))) == NULL) {
        return NULL;
    }
    block->order = (uint8_t)order;
    block->length = 0;
    return block;
}

void ucp_block_put(ucp_spares_t *spares, ucp_block_t *block)
{
    if (block == NULL || spares->bytes >= MAX_SPARE_BYTES) {
        free(block);
        return;
    }
    block->link.next = (ucs_list_t *)spares->free[block->order];
    spares->free[block->order] = block;
    spares->bytes += capacity_of(block);
}

void ucp_spares_free(ucp_spares_t *spares)
{
    for (unsigned order = 0; order <= UCP_MAX_BLOCK_ORDER; order++) {
        for (ucp_block_t *block; (block = spares->free[order]) != NULL; free(block))
            spares->free[order] = (ucp_block_t *)block->link.next;
    }
    spares->bytes = 0;
}

void ucp_replay_init(ucp_replay_t *replay)
{
    *replay = (ucp_replay_t){0};
    ucs_list_init_all(&replay->blocks, &replay->borrowed, &replay->awaited);
}

bool ucp_replay_make_room(ucp_replay_t *replay, ucp_spares_t *spares, size_t length)
{
    if (ucp_replay_has_room(replay, length))
        return true;

    const ucp_block_t *last = ucs_list_last(&replay->blocks, ucp_block_t, link);
    size_t size = last == NULL ? 0 : ucs_size_min(2 * capacity_of(last), FULL_BLOCK);
    ucp_block_t *block = ucp_block_get(spares, ucs_size_max(size, ucp_record_size(length)));

    if (block == NULL)
        return false;
    block->position = replay->sent;
    ucs_list_append(&replay->blocks, &block->link);
    replay->next = block->bytes;
    replay->end = block->bytes + capacity_of(block);
    return true;
}

/* Borrowed bodies */

ucp_borrowed_t *ucp_replay_borrow(ucp_replay_t *replay, unsigned type, uint64_t word,
                                  const ucp_body_t *body)
{
    ucp_record_t *record = (ucp_record_t *)replay->next;
    ucp_borrowed_t *borrowed = (ucp_borrowed_t *)(record + 1);
    size_t size = ucp_borrowed_size(body->count);

    *record = (ucp_record_t){word, (uint32_t)body->length, (uint16_t)type, (uint16_t)size};
    *borrowed = (ucp_borrowed_t){.body = *body, .position = replay->sent};
    if (body->parts != NULL)
        borrowed->body.parts = memcpy(borrowed->parts, body->parts, size - sizeof(*borrowed));
    ucs_list_append(&replay->borrowed, &borrowed->in_borrowed);
    ucs_list_init(&borrowed->in_awaited);
    if (body->is_awaited) {
        ucs_list_append(&replay->awaited, &borrowed->in_awaited);
        replay->awaited_bytes += body->length;
    }
    replay->next += ucp_record_size(size);
    replay->sent += ucp_span_of(type, body->length);
    return borrowed;
}

static bool read_body(const ucp_body_t *body, size_t offset, char *to, size_t length)
{
    if (body->parts == NULL)
        return ucs_file_read(body->fd, body->offset + offset, to, length);
    for (const struct iovec *part = body->parts; length > 0; part++) {
        size_t skipped = ucs_size_min(offset, part->iov_len);
        size_t taken = ucs_size_min(length, part->iov_len - skipped);

        memcpy(to, (const char *)part->iov_base + skipped, taken);
        offset -= skipped;
        length -= taken;
        to += taken;
    }
    return true;
}

static void give_back(ucp_replay_t *replay, ucp_borrowed_t *borrowed)
{
    if (!ucs_list_is_empty(&borrowed->in_awaited))
        replay->awaited_bytes -= borrowed->body.length;
    ucs_list_detach(&borrowed->in_awaited);
    borrowed->body.owner = NULL;
}

ucs_status_t ucp_replay_copy(ucp_replay_t *replay, ucp_spares_t *spares, ucp_borrowed_t *borrowed,
                             size_t most)
{
    if (borrowed->copy == NULL &&
        (borrowed->copy = ucp_block_get(spares, borrowed->body.length)) == NULL)
        return UCS_ERR_NO_MEMORY;

    ucp_block_t *copy = borrowed->copy;
    size_t length = ucs_size_min(most, borrowed->body.length - copy->length);
    if (!read_body(&borrowed->body, copy->length, copy->bytes + copy->length, length))
        return UCS_ERR_IO_ERROR;
    copy->length += (uint32_t)length;
    if (copy->length == borrowed->body.length)
        give_back(replay, borrowed);
    return UCS_OK;
}

ucs_status_t ucp_replay_release(ucp_replay_t *replay, ucp_spares_t *spares, const void *owner,
                                bool are_void)
{
    ucs_status_t result = UCS_OK;

    ucs_list_for_each (borrowed, &replay->borrowed, ucp_borrowed_t, in_borrowed) {
        if (borrowed->body.owner != owner)
            continue;
        if (!are_void && result == UCS_OK)
            result = ucp_replay_copy(replay, spares, borrowed, SIZE_MAX);
        borrowed->is_void = are_void || result != UCS_OK;
        give_back(replay, borrowed);
    }
    return result;
}

/* Acknowledgements */

static uint64_t end_of(const ucp_borrowed_t *borrowed)
{
    const ucp_record_t *record = (const ucp_record_t *)borrowed - 1;

    return borrowed->position + ucp_span_of(record->type, record->length);
}

/* The position behind a block's last record. */
static uint64_t end_of_block(const ucp_replay_t *replay, const ucp_block_t *block)
{
    return block->link.next == &replay->blocks
               ? replay->sent
               : ucs_container_of(block->link.next, ucp_block_t, link)->position;
}

void ucp_replay_acknowledge(ucp_replay_t *replay, ucp_spares_t *spares, uint64_t position)
{
    ucp_borrowed_t *borrowed;
    ucp_block_t *block;

    replay->acked = ucs_size_max(replay->acked, position);
    while ((borrowed = ucs_list_first(&replay->borrowed, ucp_borrowed_t, in_borrowed)) != NULL &&
           end_of(borrowed) <= position) {
        give_back(replay, borrowed);
        ucp_block_put(spares, borrowed->copy);
        ucs_list_pop(&replay->borrowed);
    }
    while ((block = ucs_list_first(&replay->blocks, ucp_block_t, link)) != NULL &&
           end_of_block(replay, block) <= position) {
        if (ucp_replay_start_over(replay, position))
            break;
        ucs_list_pop(&replay->blocks);
        ucp_block_put(spares, block);
    }
    if (block == NULL)
        replay->next = replay->end = NULL;
}

void ucp_replay_cleanup(ucp_replay_t *replay, ucp_spares_t *spares)
{
    ucp_replay_acknowledge(replay, spares, replay->sent);
    free(ucs_list_first(&replay->blocks, ucp_block_t, link));
}

/* Reading */

void ucp_replay_seek(const ucp_replay_t *replay, ucp_cursor_t *cursor, uint64_t position)
{
    const ucs_list_t *at = cursor->block != NULL ? &cursor->block->link : replay->blocks.next;

    while (end_of_block(replay, ucs_container_of(at, ucp_block_t, link)) <= position)
        at = at->next;

    const ucp_block_t *block = ucs_container_of(at, ucp_block_t, link);
    if (block != cursor->block)
        *cursor = (ucp_cursor_t){block, (const ucp_record_t *)block->bytes, block->position};
    for (;;) {
        const ucp_record_t *record = cursor->record;
        uint64_t end = cursor->position + ucp_span_of(record->type, record->length);
        size_t size = record->borrowed_size != 0 ? record->borrowed_size : record->length;

        if (position < end)
            return;
        cursor->record = (const ucp_record_t *)((const char *)record + ucp_record_size(size));
        cursor->position = end;
    }
}

bool ucp_record_read(const ucp_record_t *record, size_t offset, void *to, size_t length)
{
    const ucp_borrowed_t *borrowed = ucp_record_borrowed(record);

    if (borrowed == NULL)
        memcpy(to, (const char *)(record + 1) + offset, length);
    else if (borrowed->copy != NULL && borrowed->copy->length == record->length)
        memcpy(to, borrowed->copy->bytes + offset, length);
    else
        return read_body(&borrowed->body, offset, to, length);
    return true;
}

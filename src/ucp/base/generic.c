#include <ucp/base/generic.h>

#include <ucs/sys/fd.h>

#include <stdlib.h>

typedef struct ucp_generic_type {
    ucp_generic_dt_ops_t ops;
    void *context;
} generic_type_t;

/* Data that the progress thread has kept. The buffer's `base` points to the last of a circle. */
typedef struct piece {
    struct piece *next;
    size_t offset;
    size_t length;
    max_align_t bytes[];
} piece_t;

static generic_type_t *generic_type_of(ucp_datatype_t datatype)
{
    return (generic_type_t *)(uintptr_t)(datatype & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p)
{
    if (ops == NULL || datatype_p == NULL)
        return ucp_invalid("ucp_dt_create_generic: ops and the result must not be NULL");

    generic_type_t *type = malloc(sizeof(*type));
    if (type == NULL)
        return ucs_report_errno("create a datatype");
    *type = (generic_type_t){*ops, context};
    *datatype_p = (uintptr_t)type | UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        free(generic_type_of(datatype));
}

ucs_status_t ucp_generic_init(ucp_buffer_t *buffer, ucp_datatype_t datatype, const void *address,
                              size_t count, bool for_sending)
{
    const generic_type_t *type = generic_type_of(datatype);

    if (type == NULL || type->ops.packed_size == NULL ||
        (for_sending ? type->ops.start_pack == NULL || type->ops.pack == NULL
                     : type->ops.start_unpack == NULL || type->ops.unpack == NULL))
        return ucp_invalid("the generic datatype lacks an operation that this call needs");
    buffer->base = NULL;
    buffer->kind = UCP_BUFFER_GENERIC;
    buffer->generic.type = type;
    buffer->generic.state = for_sending
                                ? type->ops.start_pack(type->context, address, count)
                                : type->ops.start_unpack(type->context, (void *)address, count);
    buffer->length = type->ops.packed_size(buffer->generic.state);
    return UCS_OK;
}

ucs_status_t ucp_generic_pack(ucp_buffer_t *buffer, void *to, size_t *length)
{
    if (*length == 0)
        return UCS_OK;

    size_t packed =
        buffer->generic.type->ops.pack(buffer->generic.state, buffer->offset, to, *length);
    if (packed > *length)
        return ucp_invalid("a generic datatype packed more than it was offered");
    buffer->offset += packed;
    *length = packed;
    return UCS_OK;
}

static ucs_status_t keep(ucp_buffer_t *buffer, size_t offset, const void *from, size_t length)
{
    piece_t *last = (piece_t *)buffer->base;
    piece_t *piece = malloc(sizeof(*piece) + length);

    if (piece == NULL)
        return ucs_report_errno("keep data for a generic datatype");
    *piece = (piece_t){last != NULL ? last->next : piece, offset, length};
    memcpy(piece->bytes, from, length);
    if (last != NULL)
        last->next = piece;
    buffer->base = (char *)piece;
    return UCS_OK;
}

/* Frees what was kept, and unpacks it for as long as `status` is UCS_OK. Returns that status. */
static ucs_status_t unpack_kept(ucp_buffer_t *buffer, ucs_status_t status)
{
    for (piece_t *last; (last = (piece_t *)buffer->base) != NULL;) {
        piece_t *first = last->next;

        last->next = first->next;
        if (first == last)
            buffer->base = NULL;
        if (status == UCS_OK)
            status = buffer->generic.type->ops.unpack(buffer->generic.state, first->offset,
                                                      first->bytes, first->length);
        free(first);
    }
    return status;
}

ucs_status_t ucp_generic_unpack(ucp_buffer_t *buffer, const void *from, size_t length)
{
    size_t offset = buffer->offset;

    if (length == 0)
        return UCS_OK;
    buffer->offset += length;
    if (ucs_container_of(buffer, ucp_request_t, buffer)->worker->on_progress_thread)
        return keep(buffer, offset, from, length);

    ucs_status_t status = unpack_kept(buffer, UCS_OK);
    return status != UCS_OK
               ? status
               : buffer->generic.type->ops.unpack(buffer->generic.state, offset, from, length);
}

void ucp_generic_finish(ucp_buffer_t *buffer)
{
    unpack_kept(buffer, UCS_ERR_CANCELED);
    if (buffer->generic.type->ops.finish != NULL)
        buffer->generic.type->ops.finish(buffer->generic.state);
}

/* What follows from its end keeps its place, ahead of all that happened later. */
static void end_in_turn(ucp_event_t *event)
{
    ucp_request_t *request = ucs_container_of(event, ucp_request_t, event);
    ucp_worker_t *worker = request->worker;
    ucs_list_t later;

    ucs_list_take_all(&later, &worker->events);
    ucp_request_end_part(request, UCS_OK);
    ucs_list_move_all(&worker->events, &later);
}

bool ucp_generic_may_end(ucp_request_t *request)
{
    if (!request->worker->on_progress_thread) {
        ucp_request_note(request, unpack_kept(&request->buffer, UCS_OK));
        return true;
    }
    request->parts++;
    ucs_list_init(&request->link);
    ucp_event_queue(request->worker, &request->event, end_in_turn);
    return false;
}

void ucp_generic_end_all(ucp_worker_t *worker)
{
    ucs_list_t waiting;

    ucs_list_init(&waiting);
    ucs_list_for_each_safe (event, &worker->events, ucp_event_t, link) {
        if (event->run == end_in_turn)
            ucs_list_move(&waiting, &event->link);
    }
    ucs_list_drain (request, &waiting, ucp_request_t, link)
        ucp_request_end_part(request, UCS_OK);
}

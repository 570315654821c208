/* The calls on a request that have to know which protocol it belongs to. */
#include <ucp/proto/receive.h>
#include <ucp/proto/send.h>
#include <ucp/tag/tag.h>

void ucp_request_cancel(ucp_worker_h worker, void *handle)
{
    if (!UCS_PTR_IS_PTR(handle))
        return;

    ucp_request_t *request = ucp_request_of(handle);
    ucp_worker_enter(worker);
    /* A stream receive that has taken data cannot give it back. */
    if ((request->flags & UCP_REQUEST_UNMATCHED) && request->buffer.offset == 0) {
        if (request->kind == UCP_REQUEST_TAG_RECEIVE)
            ucp_tag_cancel(request);
        else
            ucs_list_remove(&request->link);
        request->flags &= ~(uint32_t)UCP_REQUEST_UNMATCHED;
        request->result = UCS_ERR_CANCELED;
        request->info = (ucp_tag_recv_info_t){0};
        ucp_buffer_finish(&request->buffer);
        /* MPICH looks at the outcome as soon as this call returns. */
        ucp_request_call_back(&request->event);
        ucp_worker_note_work(worker);
    }
    ucp_worker_leave(worker);
}

static bool is_rendezvous(const ucp_op_t *op)
{
    if (op->class->role == UCP_ROLE_SEND)
        return ((const ucp_send_t *)op)->protocol == UCP_PROTOCOL_RENDEZVOUS;
    return op->class->role == UCP_ROLE_RECEIVE && ((const ucp_recv_t *)op)->is_rendezvous;
}

ucs_status_t ucp_request_query(void *handle, ucp_request_attr_t *attr)
{
    static const char *const kinds[] = {"send", "tag receive", "receive"};
    const uint64_t text_fields =
        UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;

    if (!UCS_PTR_IS_PTR(handle) || ((attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) &&
                                    (attr->field_mask & text_fields) != text_fields))
        return ucp_invalid("ucp_request_query: give a request, and a size with the string");

    ucp_request_t *request = ucp_request_of(handle);
    ucp_worker_enter(request->worker);
    ucs_status_t status = ucp_request_check_status(handle);
    const ucp_op_t *op = ucp_request_is_op(request) ? ucp_op_of(request) : NULL;
    const ucp_lane_t *lane = op != NULL ? op->conn->lane : NULL;

    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_STATUS)
        attr->status = status;
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = (ucs_memory_type_t)request->buffer.memory_type;
    /* Clients search the text for "length N" and for the memory type. */
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING)
        snprintf(attr->debug_string, attr->debug_string_size, "%s, length %zu, %s memory%s%s%s: %s",
                 kinds[request->kind], request->buffer.length,
                 ucs_memory_type_names[request->buffer.memory_type],
                 op != NULL && is_rendezvous(op) ? " by rendezvous" : "",
                 lane != NULL ? " over " : "", lane != NULL ? lane->ops->name : "",
                 ucs_status_string(status));
    ucp_worker_leave(request->worker);
    return UCS_OK;
}

/*
 * Moving a message's data, for tags, active messages, puts and gets alike.
 *
 *   whole        TAG(data) ->
 *   eager        TAG_BEGIN(envelope, first bytes) ->, DATA ->, DATA -> ...
 *                                     <- ATS, if the send is synchronous
 *   rendezvous   TAG_BEGIN(envelope, key) ->
 *                and once a receive has matched, either
 *                    it reads the sender's buffer, <- ATS
 *                or  <- RTR, DATA ->, DATA -> ...
 *
 * A read may be refused at any point, and the data is then asked for. A receiver that has asked may
 * still read, from the end backward, while the sender is not making progress.
 */
#ifndef UCP_PROTO_TRANSFER_H
#define UCP_PROTO_TRANSFER_H

#include <ucp/proto/message.h>

/* send.c */

/* Sets what precedes the data. It is copied. */
ucs_status_t ucp_send_set_header(ucp_request_t *request, const ucp_dt_iov_t *parts, size_t count);

/* The step that sends a tied request as a message of request->type, with request->word. */
bool ucp_send_step(ucp_request_t *request);

/* What the call that has posted a user's send returns. */
ucs_status_ptr_t ucp_send_return(ucp_request_t *request, const ucp_request_param_t *param);

static inline ucs_status_ptr_t ucp_send_post(ucp_request_t *request, ucp_step_t step,
                                             const ucp_request_param_t *param)
{
    ucp_conn_post(request, step);
    return ucp_send_return(request, param);
}

/* Sends the next piece of the buffer. UCS_ERR_NO_RESOURCE if the link takes nothing now. */
ucs_status_t ucp_send_fragment(ucp_request_t *request, ucp_wire_type_t type, uint64_t word);

/* The step that sends the rest of the buffer to request->remote_id. */
bool ucp_push_step(ucp_request_t *request);

/* Ends a tied request early, and tells the peer if that waits for more of it. */
void ucp_transfer_abort(ucp_request_t *request, ucs_status_t status);

ucs_status_t ucp_rtr_handler(void *conn, uint64_t send_id, const void *body, size_t length);
ucs_status_t ucp_ats_handler(void *conn, uint64_t id, const void *body, size_t length);

/* receive.c */

/* Gives a receive, which is in no queue, the message that it has matched. */
void ucp_receive_arrival(ucp_request_t *request, ucp_conn_t *conn, const ucp_arrival_t *arrival);

/* The same for one that was held, which the caller then frees. */
void ucp_receive_message(ucp_request_t *request, ucp_message_t *message);

/* Gives a tied receive the next of the bytes that it expects. */
void ucp_receive_data(ucp_request_t *request, const void *data, size_t length);

/* For a tied receive: asks for the `expected` bytes of a rendezvous; and ends it, with them all. */
void ucp_receive_by_message(ucp_request_t *request);
void ucp_receive_finish(ucp_request_t *request);

/* Ends the message that was begun last, if it is not whole. */
void ucp_abort_filling(ucp_conn_t *conn, ucs_status_t status);

/* Counts a refusal by a bulk lane, and logs the first. */
void ucp_note_refusal(ucp_conn_t *conn, ucs_status_t status);

ucs_status_t ucp_data_handler(void *conn, uint64_t id, const void *body, size_t length);
ucs_status_t ucp_abort_handler(void *conn, uint64_t id, const void *body, size_t length);
void *ucp_place_data(void *conn, uint64_t id, size_t length);

/* Reads a status that a peer sent. */
static inline bool ucp_wire_read_status(ucs_status_t *status, const void *body, size_t length)
{
    int8_t value;

    if (!ucp_wire_read(&value, sizeof(value), body, length) || value > 0 || value <= UCS_ERR_LAST)
        return false;
    *status = (ucs_status_t)value;
    return true;
}

#endif

/* Tagged messages (UCP_FEATURE_TAG). A message matches a receive when their tags agree in every bit
 * of the receive's mask. The messages of one endpoint match in the order sent, whatever their
 * sizes, and each takes the earliest posted receive that fits. */
#ifndef UCP_API_UCP_TAG_H
#define UCP_API_UCP_TAG_H

#include <ucp/api/ucp_request.h>

BEGIN_C_DECLS

/* Ends when the buffer may be reused, which says nothing about delivery. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* The same, but it does not end before a receive has matched the message. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);

/* Receives one message from any peer. One that does not fit is consumed, and the receive ends with
 * UCS_ERR_MESSAGE_TRUNCATED. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param);

/* Describes the first matching message that has arrived, or returns NULL. Makes no progress. With
 * `remove` no other receive can match the message, and the result must be given to
 * ucp_tag_msg_recv_nbx. Without it, only compare the result with NULL. */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info);

/* Receives a message that a probe removed, and consumes its handle. */
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

/* ucp_request_check_status for a tag receive, which also fills `info` once it has ended. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

END_C_DECLS

#endif

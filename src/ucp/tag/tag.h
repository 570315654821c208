#ifndef UCP_TAG_TAG_H
#define UCP_TAG_TAG_H

#include <ucp/base/worker.h>

ucs_status_t ucp_tag_handler(void *conn, uint64_t tag, const void *body, size_t length);
ucs_status_t ucp_tag_first_handler(void *conn, uint64_t tag, const void *body, size_t length);
void ucp_tag_cleanup(ucp_worker_t *worker);

/* backlog.c: what progress does when the budget's timer has expired. Returns a count of events. */
unsigned ucp_backlog_look(ucp_worker_t *worker);

/* For a receive that has matched a message which is being fetched. It takes over the message. */
void ucp_backlog_await_fetch(ucp_request_t *request, ucp_message_t *message);

#endif

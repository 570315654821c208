#ifndef UCP_AM_AM_H
#define UCP_AM_AM_H

#include <ucp/base/worker.h>

ucs_status_t ucp_am_handler(void *conn, uint64_t word, const void *body, size_t length);
ucs_status_t ucp_am_first_handler(void *conn, uint64_t word, const void *body, size_t length);

/* Takes over a message that has become whole. */
void ucp_am_deliver(ucp_conn_t *conn, ucp_message_t *message);

void ucp_am_cleanup(ucp_worker_t *worker);

#endif

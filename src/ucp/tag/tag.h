#ifndef UCP_TAG_TAG_H
#define UCP_TAG_TAG_H

#include <ucp/core/worker.h>

ucs_status_t ucp_hear_tag(void *conn, uint64_t tag, const void *body, size_t length);
ucs_status_t ucp_hear_tag_begin(void *conn, uint64_t tag, const void *body, size_t length);
void ucp_tag_cleanup(ucp_worker_t *worker);

#endif

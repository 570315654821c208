/* Tagged messages. */
#ifndef UCP_TAG_TAG_H
#define UCP_TAG_TAG_H

#include <ucp/base/part.h>

extern const ucp_part_t ucp_tag_part;

/* Takes a receive that no message has matched out of the queue of posted ones. */
void ucp_tag_cancel(ucp_request_t *request);

#endif

#ifndef UCP_STREAM_STREAM_H
#define UCP_STREAM_STREAM_H

#include <ucp/base/worker.h>

ucs_status_t ucp_stream_handler(void *conn, uint64_t pair_id, const void *body, size_t length);
ucs_status_t ucp_pause_handler(void *conn, uint64_t pair_id, const void *body, size_t length);

/* Moves a queued request behind its endpoint's paused sends, if there are any. True if so. */
bool ucp_stream_park(ucp_request_t *request);

/* Lets the other end of every paused stream go on. */
void ucp_streams_resume(ucp_worker_t *worker);

/* Lets ucp_stream_worker_poll find an endpoint that holds data. */
void ucp_stream_announce(ucp_ep_t *ep);

/* No more data will come: fails the receives that wait, and later ones that find no data. */
void ucp_stream_end(ucp_ep_t *ep, ucs_status_t status);

/* Drops the data that was not received. */
void ucp_stream_cleanup(ucp_ep_t *ep);

#endif

/* Streams, and what creating and closing an endpoint need of them. */
#ifndef UCP_STREAM_STREAM_H
#define UCP_STREAM_STREAM_H

#include <ucp/conn/op.h>

extern const ucp_part_t ucp_stream_part;

/* Lets ucp_stream_worker_poll find an endpoint, if it holds data and the application knows it. */
void ucp_stream_announce(ucp_ep_t *ep);

/* Whether an endpoint holds data that has not been received. */
bool ucp_stream_has_data(const ucp_ep_t *ep);

/* Frees that data, and lets the other end go on if it was paused. */
void ucp_stream_drop_data(ucp_ep_t *ep);

/* No more data will come: fails the receives that wait, and later ones that find no data. */
void ucp_stream_end(ucp_ep_t *ep, ucs_status_t status);

/* For a step: moves its operation behind its endpoint's paused sends. False if it is not paused. */
bool ucp_stream_park(ucp_op_t *op);

/* Puts an endpoint's paused sends back into its connection's queue. */
void ucp_stream_unpark(ucp_ep_t *ep);

#endif

/*
 * Connections by socket address. The socket only introduces the two workers, and is then closed;
 * their data takes whichever lane their addresses call for, shared memory included.
 *
 *   client                                      server
 *   (client id, channel, worker address) ->     the listener's callback, from progress
 *                                            <- (status, worker address), on accept or reject
 *
 * The async thread does the waiting and reading at both ends.
 */
#ifndef UCP_CORE_MEETING_H
#define UCP_CORE_MEETING_H

#include <ucp/core/worker.h>

/* The two other ways for ucp_ep_create to make an endpoint. */
ucs_status_t ucp_meeting_dial(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep);
ucs_status_t ucp_meeting_accept(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep);

/* For a client that may still be awaiting its answer. */
void ucp_meeting_abandon(ucp_ep_t *ep);

/* Calls listeners back, and connects clients that have their answer. Returns how many. */
unsigned ucp_meetings_progress(ucp_worker_t *worker);
void ucp_meetings_cleanup(ucp_worker_t *worker);

#endif

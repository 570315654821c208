/*
 * The sockaddr connection manager: endpoints made through a listener. The socket only introduces
 * the two workers, and is then closed. Their data takes whichever lane their addresses call for,
 * shared memory included.
 *
 *   client                                         server
 *   hello(client id, pair id, worker address) ->
 *                                               <- hello(in progress), from the async thread
 *                                                  the listener's callback, from progress
 *                                               <- hello(status, worker address)
 *
 * The first answer ends the client's UCX_TCP_CONNECT_TIMEOUT, so the server's application may take
 * its time over the second. The async thread does the waiting and reading at both ends.
 *
 * With UCX_ENCRYPT all of this is inside TLS, under the key that listeners and clients share.
 */
#ifndef UCP_WIREUP_CM_H
#define UCP_WIREUP_CM_H

#include <ucp/base/worker.h>

extern const ucp_part_t ucp_cm_part;

/* ucp_ep_create at the client, given a socket address. */
ucs_status_t ucp_cm_connect(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep);

/* ucp_ep_create at the server, given a connection request. */
ucs_status_t ucp_cm_accept(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep);

/* Destroys the listeners and connection requests of a worker that is being destroyed. */
void ucp_cm_cleanup(ucp_worker_t *worker);

#endif

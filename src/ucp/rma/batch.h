/*
 * Batches. Puts or gets with UCP_OP_ATTR_FLAG_MULTI_SEND that follow each other on an endpoint,
 * with one key, become one operation, in which neighbours are one run. It gathers until it is full,
 * something else is posted behind it, or progress runs. Each call's request is a piece of it.
 */
#ifndef UCP_RMA_BATCH_H
#define UCP_RMA_BATCH_H

#include <ucp/rma/rkey.h>
#include <ucp/rma/rma.h>

/* Makes a bare request a piece, in a batch's list of them. */
void ucp_piece_add(ucs_list_t *pieces, ucp_request_t *piece, const ucp_ep_t *ep);

/* Ends them all, with the status of their batch. */
void ucp_pieces_end(ucs_list_t *pieces, ucs_status_t status);

/* Whether a checked call with that flag, on host memory at both ends, is better off in a batch. */
bool ucp_batch_suits(const ucp_ep_t *ep, size_t length, const struct ucp_rkey *rkey,
                     const ucp_request_param_t *param, bool writes);

/* For such a call. Returns what that does. */
ucs_status_ptr_t ucp_batch_add(ucp_ep_t *ep, void *buffer, size_t length, uint64_t address,
                               const struct ucp_rkey *rkey, const ucp_request_param_t *param,
                               bool writes);

#endif

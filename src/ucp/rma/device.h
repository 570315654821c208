/* Puts and gets on a peer's device memory, gathered into batches. */
#ifndef UCP_RMA_DEVICE_H
#define UCP_RMA_DEVICE_H

#include <ucp/rma/rkey.h>
#include <ucp/rma/rma.h>

/* Whether a call is for ucp_device_batch_add, and if so its length. It asks no driver. */
static UCS_F_ALWAYS_INLINE bool ucp_device_batch_takes(const void *buffer, size_t count,
                                                       uint64_t address,
                                                       const struct ucp_rkey *rkey,
                                                       const ucp_request_param_t *param,
                                                       unsigned access, size_t *length)
{
    return rkey != NULL && ucs_unlikely(rkey->memory_type != UCS_MEMORY_TYPE_HOST) &&
           (rkey->watched != NULL || ucp_param_has(param, UCP_OP_ATTR_FLAG_MULTI_SEND)) &&
           !ucp_param_has(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
           (ucp_param_memh(param) == NULL || ucp_param_memh(param)->imported == NULL) &&
           ucp_buffer_is_contiguous(buffer, count, param, length) && *length > 0 &&
           ucp_rkey_allows(rkey, address, *length, access);
}

/* Returns what the call does. */
ucs_status_ptr_t ucp_device_batch_add(ucp_ep_t *ep, void *buffer, size_t length, uint64_t address,
                                      const struct ucp_rkey *rkey, const ucp_request_param_t *param,
                                      bool writes);

/* put_get.c: starts an internal request, which has its buffer, as a put or get by any other way. */
void ucp_rma_start_part(ucp_request_t *part, ucp_ep_t *ep, bool writes, uint64_t address,
                        const struct ucp_rkey *rkey);

#endif

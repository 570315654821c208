/* Puts, gets and atomics on a peer's mapped memory. remote_addr is an address in the peer's
 * process. ucp_worker_fence orders them, and a flush waits until they have taken effect. Where the
 * memory cannot be reached directly they go by message, and wait for the peer's progress. */
#ifndef UCP_API_UCP_RMA_H
#define UCP_API_UCP_RMA_H

#include <ucp/api/ucp_request.h>

BEGIN_C_DECLS

/* Writes to the peer (UCP_FEATURE_RMA). Ends when the buffer may be reused, which can be before the
 * peer sees the bytes. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Reads from the peer (UCP_FEATURE_RMA). Ends when the bytes are in the buffer. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP, /* if the word equals the operand, store what reply_buffer held */
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/* Updates one naturally aligned word with the operand at `buffer`. `count` is 1, and the datatype
 * is ucp_dt_make_contig(4) or (8), with UCP_FEATURE_AMO32 or AMO64. With a reply_buffer, which SWAP
 * and CSWAP require, it ends when the word's old value is there. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

END_C_DECLS

#endif

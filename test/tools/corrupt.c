/* Preloaded to spoil the middle byte of what is sent, so that a payload check can be seen to fail.
 */
#include <dlfcn.h>
#include <ucp/api/ucp.h>

#define NEXT(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static const void *spoiled(const void *buffer, size_t count)
{
    if (count != 0) {
        ((char *)buffer)[count / 2] = 0;
    }
    return buffer;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    return NEXT(ucp_tag_send_nbx)(ep, spoiled(buffer, count), count, tag, param);
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    return NEXT(ucp_stream_send_nbx)(ep, spoiled(buffer, count), count, param);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    return NEXT(ucp_am_send_nbx)(ep, id, header, header_length, spoiled(buffer, count), count,
                                 param);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return NEXT(ucp_put_nbx)(ep, spoiled(buffer, count), count, remote_addr, rkey, param);
}

/* A get that stops half way. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return NEXT(ucp_get_nbx)(ep, buffer, count / 2, remote_addr, rkey, param);
}

/* An atomic that never changes its target. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    static const uint64_t zero = 0;

    return NEXT(ucp_atomic_op_nbx)(ep, UCP_ATOMIC_OP_ADD, &zero, count, remote_addr, rkey, param);
}

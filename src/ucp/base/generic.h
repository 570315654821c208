/*
 * Generic datatypes, whose functions are the application's. The progress thread must not call
 * those. It sends nothing of such a buffer, and keeps what arrives for one until the application
 * is back.
 */
#ifndef UCP_BASE_GENERIC_H
#define UCP_BASE_GENERIC_H

#include <ucp/base/request.h>

/* What ucp_buffer_init, _pack, _unpack and _finish do for UCP_BUFFER_GENERIC. */
ucs_status_t ucp_generic_init(ucp_buffer_t *buffer, ucp_datatype_t datatype, const void *address,
                              size_t count, bool for_sending);
ucs_status_t ucp_generic_pack(ucp_buffer_t *buffer, void *to, size_t *length);
ucs_status_t ucp_generic_unpack(ucp_buffer_t *buffer, const void *from, size_t length);
void ucp_generic_finish(ucp_buffer_t *buffer);

/*
 * For a request with such a buffer, whose last part has ended. False if it has gained another,
 * which the application's next progress ends.
 */
bool ucp_generic_may_end(ucp_request_t *request);

/* Ends those requests now, for a worker that is being destroyed. */
void ucp_generic_end_all(ucp_worker_t *worker);

#endif

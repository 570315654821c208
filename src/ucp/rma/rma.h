/*
 * Remote memory access. An operation takes the first of these that applies:
 *
 *   direct   loads, stores and CPU atomics, on memory that is mapped here
 *   bulk     the transport's read or write, for long puts and gets
 *   message  carried out by the target's progress (target.c)
 *
 * Messages keep their order. So an operation that must follow one that went by message, after a
 * fence or because both are atomics, goes by message too until the target has acknowledged.
 */
#ifndef UCP_RMA_RMA_H
#define UCP_RMA_RMA_H

#include <ucp/base/memory.h>
#include <ucp/conn/ep.h>

/* order.c */

static inline bool ucp_rma_may_overtake(const ucp_ep_t *ep)
{
    return ep->rma.acknowledged >= ep->rma.fenced && ep->rma.barriers == 0;
}

/* Numbers an operation that the target carries out when its message arrives. */
static inline uint64_t ucp_rma_issue_in_order(ucp_ep_t *ep, bool is_answered)
{
    if (ucs_list_is_empty(&ep->rma.in_dirty))
        ucs_list_append(&ep->worker->dirty_eps, &ep->rma.in_dirty);
    ep->rma.in_order = ++ep->rma.issued;
    if (!is_answered) {
        ep->rma.has_unconfirmed = true;
        ep->rma.last_unanswered = ep->rma.in_order;
        ep->conn->accesses_sent++;
    }
    return ep->rma.in_order;
}

/* Names the flush that covers an operation posted now: its endpoint's id, and its own number. */
static inline uint64_t ucp_rma_source(const ucp_ep_t *ep)
{
    return (uint64_t)ep->rma.id << 32 | ep->rma.flushes_begun;
}

/* Has the first flush that covers a source report an error. Source 0 is a flush of the worker. */
void ucp_rma_blame(ucp_worker_t *worker, uint64_t source, ucs_status_t status);

/* For an endpoint that fails. True if puts or atomics may be lost, which a flush then reports. */
bool ucp_rma_lose_unconfirmed(ucp_ep_t *ep, ucs_status_t status);

/* Marks a user's request, so that a flush reports its error if the user does not look. */
static inline void ucp_rma_cover(const ucp_ep_t *ep, ucp_request_t *request)
{
    request->flags |= UCP_REQUEST_ACCESS;
    request->rma.source = ucp_rma_source(ep);
}

/* Makes flushes wait for a tied request. If it is UCP_REQUEST_UNORDERED, fences wait too. */
void ucp_rma_track(ucp_request_t *request, uint64_t number);
void ucp_rma_untrack(ucp_ep_t *ep, ucp_request_t *request);

/* Ends the flushes that have nothing before them any more. */
void ucp_rma_release_flushes(ucp_ep_t *ep);

ucs_status_t ucp_refused_handler(void *conn, uint64_t source, const void *body, size_t length);
ucs_status_t ucp_served_handler(void *conn, uint64_t count, const void *body, size_t length);

/* The target has answered a request, and so has carried out all that was sent before it. */
static inline void ucp_rma_acknowledge(const ucp_request_t *request)
{
    if (request->ep != NULL && request->rma.number > request->ep->rma.acknowledged)
        request->ep->rma.acknowledged = request->rma.number;
}

/* After an operation was diverted to a message: lets later ones go directly again, in time. */
void ucp_rma_ask_acknowledgement(ucp_ep_t *ep);

/* target.c */
ucs_status_t ucp_put_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_put_first_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_get_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_atomic_handler(void *conn, uint64_t region, const void *body, size_t length);
ucs_status_t ucp_flush_handler(void *conn, uint64_t id, const void *body, size_t length);
void ucp_send_fetched(ucp_conn_t *conn);

/* Counts a put or atomic that has no answer of its own, and tells its source if it failed. */
void ucp_rma_note_served(ucp_conn_t *conn, uint64_t source, ucs_status_t status);

/* Tells the peer that count if it has changed, since we may not be here to answer a flush. */
void ucp_send_served(ucp_conn_t *conn);

/* atomic.c */
ucs_status_t ucp_fetched_handler(void *conn, uint64_t word, const void *body, size_t length);

/* Stores the former value, of the operation's size, at `former` unless that is NULL. */
void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *target, void *former);

#endif

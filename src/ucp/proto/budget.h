/*
 * The budget for messages that came before their receives. Past it, senders are held: tagged sends
 * become a rendezvous, and streams pause. A program may be waiting for a later message, or be
 * blocked in a send of its own, so holding them for ever could deadlock it.
 *
 * So while any is held, the worker looks at its backlog now and then. If nothing has moved, it
 * fetches the held messages that there is room for, which ends their sends. If still nothing moves,
 * a budget that the user has not set grows.
 */
#ifndef UCP_PROTO_BUDGET_H
#define UCP_PROTO_BUDGET_H

#include <ucp/proto/message.h>

/* The budget before it has grown. A longer message is held from the start. */
static inline size_t ucp_budget_at_rest(const ucp_worker_t *worker)
{
    size_t wanted = worker->context->settings.max_unexpected;

    return wanted == UCS_SIZE_AUTO ? 128 * UCS_MIB : wanted;
}

/* Counts a message as unexpected until it is freed. True if its sender should now be held. */
bool ucp_budget_charge(ucp_worker_t *worker, ucp_message_t *message);

/*
 * For a sender that its protocol has paused: `resume` runs if the budget grows, and unlinks
 * itself.
 */
void ucp_budget_note_pause(ucp_worker_t *worker, ucp_event_t *resume);

#endif

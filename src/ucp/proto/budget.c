/*
 * Sends that are held because this worker buffers too much. A program may be waiting for a later
 * message, or be blocked in a send of its own, so holding them for ever could deadlock it.
 *
 * While there are any, the worker looks at its backlog now and then. If nothing has moved, it
 * fetches the held messages that the budget has room for, which ends their sends. If that goes on,
 * a budget that the user has not set grows.
 */
#include <ucp/tag/tag.h>

#include <ucp/proto/transfer.h>

#include <stdlib.h>

/* A second without movement, at four looks a second. */
#define LOOKS_BEFORE_GROWING 4

/* The most that the budget grows to is this part of what the process may use. */
#define MEMORY_SHARE 4

/* Where a held message is fetched to. */
typedef struct ucp_fetch {
    ucp_message_t *message;
    ucp_request_t *receive; /* that has matched it meanwhile, or NULL */
    char data[];
} ucp_fetch_t;

static void hand_over(ucp_request_t *request, ucp_message_t *message)
{
    ucp_worker_t *worker = request->worker;

    ucp_receive_message(request, message);
    ucp_message_free(worker, message);
}

static ucp_fetch_t *fetch_of(const ucp_message_t *message)
{
    return (ucp_fetch_t *)(message->content - offsetof(ucp_fetch_t, data));
}

static void fetched(void *request, ucs_status_t status, void *arg)
{
    ucp_fetch_t *fetch = arg;

    fetch->message->status = status;
    fetch->message->filled = fetch->message->length;
    if (fetch->receive != NULL)
        hand_over(fetch->receive, fetch->message);
}

void ucp_backlog_await_fetch(ucp_request_t *request, ucp_message_t *message)
{
    fetch_of(message)->receive = request;
}

/* Turns a held message into a buffered one, where it stands. False for want of memory. */
static bool fetch(ucp_worker_t *worker, ucp_message_t *message)
{
    ucp_fetch_t *fetch =
        ucs_slabs_alloc(&worker->backlog_slabs, sizeof(*fetch) + message->envelope.length);
    ucp_request_t *request = fetch == NULL ? NULL : ucp_request_new_internal(worker, NULL);

    if (request == NULL) {
        if (fetch != NULL)
            ucs_slabs_free(&worker->backlog_slabs, fetch);
        return false;
    }

    const ucp_arrival_t announcement = ucp_arrival_of(message);
    ucp_conn_t *conn = message->conn;
    *fetch = (ucp_fetch_t){.message = message};
    message->envelope = (ucp_envelope_t){.length = message->envelope.length};
    message->conn = NULL;
    message->content = fetch->data;
    message->length = message->envelope.length;
    message->fetch_block = fetch;
    message->status = UCS_INPROGRESS;
    ucp_message_charge(worker, message);

    ucp_buffer_init_host(&request->buffer, fetch->data, message->length);
    request->callback.send = fetched;
    request->user_data = fetch;
    ucp_receive_arrival(request, conn, &announcement);
    ucp_conn_release(conn);
    return true;
}

/* Oldest first. Returns how many were fetched, and sets *stuck to one that has no room. */
static unsigned fetch_what_fits(ucp_worker_t *worker, ucs_list_t *messages, ucp_message_t **stuck)
{
    unsigned count = 0;

    ucs_list_for_each (message, messages, ucp_message_t, link) {
        if (!message->envelope.is_held || message->conn->status != UCS_OK)
            continue;
        if (*stuck != NULL || worker->buffered_bytes >= worker->budget.limit ||
            message->envelope.length > worker->budget.limit - worker->buffered_bytes ||
            !fetch(worker, message)) {
            *stuck = *stuck != NULL ? *stuck : message;
            break;
        }
        count++;
    }
    return count;
}

static void grow(ucp_worker_t *worker)
{
    size_t most = ucs_memory_limit() / MEMORY_SHARE;
    ucp_budget_t *budget = &worker->budget;

    if (worker->context->settings.max_unexpected != UCS_SIZE_AUTO)
        return;
    if (budget->limit >= most) {
        ucs_log_once(UCS_LOG_LEVEL_WARN,
                     "messages without a receive fill %zu MiB, a quarter of the memory that this "
                     "process may use, and their senders stay held; post receives earlier, or set "
                     "UCX_MAX_UNEXPECTED",
                     worker->buffered_bytes / UCS_MIB);
        return;
    }
    budget->limit = ucs_size_min(budget->limit * 2, most);
    ucs_log(budget->limit > budget->greatest ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
            "senders are held and no message is being received, so this worker now buffers up to "
            "%zu MiB; post receives earlier, or set UCX_MAX_UNEXPECTED for a firm limit",
            budget->limit / UCS_MIB);
    budget->greatest = ucs_size_max(budget->greatest, budget->limit);
    if (worker->buffered_bytes < budget->limit)
        ucp_unthrottle(worker);
}

static ucp_message_t *oldest_held(ucs_list_t *messages)
{
    ucs_list_for_each (message, messages, ucp_message_t, link) {
        if (message->envelope.is_held && message->conn->status == UCS_OK)
            return message;
    }
    return NULL;
}

/* The backlog moves if it shrinks, or if the send that has been held longest is received. */
static bool has_moved(ucp_worker_t *worker, bool *is_anyone_held)
{
    *is_anyone_held = true;
    if (worker->budget.has_shrunk)
        return true;

    ucp_message_t *oldest = oldest_held(&worker->probed);
    if (oldest == NULL && (oldest = oldest_held(&worker->match.unexpected)) == NULL) {
        *is_anyone_held = worker->paused_streams > 0;
        return !*is_anyone_held;
    }

    bool is_new = !oldest->is_watched;
    oldest->is_watched = true;
    return is_new;
}

unsigned ucp_backlog_look(ucp_worker_t *worker)
{
    ucp_budget_t *budget = &worker->budget;
    ucp_message_t *stuck = NULL;
    unsigned count = 0;
    bool is_anyone_held;

    budget->is_due = budget->is_timing = false;
    budget->still_looks = has_moved(worker, &is_anyone_held) ? 0 : budget->still_looks + 1;
    budget->has_shrunk = false;
    if (budget->still_looks >= LOOKS_BEFORE_GROWING) {
        size_t before = budget->limit;

        grow(worker);
        count += budget->limit > before;
        budget->still_looks = 0;
    }
    if (budget->still_looks > 0 || count > 0) {
        count += fetch_what_fits(worker, &worker->probed, &stuck);
        count += fetch_what_fits(worker, &worker->match.unexpected, &stuck);
    }
    if (is_anyone_held)
        ucp_budget_watch(worker);
    return count;
}

/*
 * Describes workers while their own threads go on changing them, with no lock between.
 *
 * So every object is copied through a pipe, which turns a stale pointer into an error and not a
 * fault, and every walk is bounded. What a busy worker shows may be torn; a stuck one is exact.
 */
#include <ucp/proto/message.h>

#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_COPIES 8192 /* in one snapshot, which bounds the hold on the async lock */
#define MAX_WALK 1000
#define MAX_SHOWN 32
#define MAX_SHOWN_PEERS 256
#define LAST_LINES_SIZE 128

typedef struct {
    char *text;
    size_t length;
    size_t size;
    int pipe[2];
    unsigned copies;
    uint32_t now;
    bool is_cut;
} snapshot_t;

/* Gets the address of an object that may be gone. */
typedef void (*describe_t)(snapshot_t *snapshot, const void *object);

/* Raw system calls, because sanitizers would take these reads for the program's own. */
static bool copy(snapshot_t *snapshot, void *to, const void *from, size_t size)
{
    snapshot->is_cut |= snapshot->copies++ >= MAX_COPIES;
    memset(to, 0, size);
    if (snapshot->is_cut)
        return false;

    long written = syscall(SYS_write, snapshot->pipe[1], from, size);
    return written > 0 && read(snapshot->pipe[0], to, (size_t)written) == (ssize_t)size;
}

/* Adds a whole line or nothing. */
UCS_F_PRINTF(2, 3) static void say(snapshot_t *snapshot, const char *format, ...)
{
    size_t room = snapshot->size - snapshot->length;
    va_list arguments;

    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(snapshot->text + snapshot->length, room, format, arguments);
    va_end(arguments);
    if (length < room)
        snapshot->length += length;
    else
        snapshot->is_cut = true;
}

static const char *as_field(char *text, size_t size)
{
    text[size - 1] = '\0';
    for (char *at = text; *at != '\0'; at++)
        *at = (unsigned char)*at < ' ' ? '?' : *at;
    return text;
}

static uint32_t age(const snapshot_t *snapshot, uint32_t since)
{
    return since <= snapshot->now ? snapshot->now - since : 0;
}

static void walk(snapshot_t *snapshot, const char *what, const ucs_list_t *head, size_t link_offset,
                 unsigned max_shown, describe_t describe)
{
    unsigned count = 0;
    ucs_list_t link;

    for (const ucs_list_t *at = head;
         count <= MAX_WALK && copy(snapshot, &link, at, sizeof(link)) && link.next != head;
         at = link.next) {
        if (count++ < max_shown)
            describe(snapshot, (const void *)((uintptr_t)link.next - link_offset));
    }
    if (count > max_shown)
        say(snapshot, "omitted\twhat=%s\tat_least#%u\n", what, count - max_shown);
}

static uint64_t peer_id(snapshot_t *snapshot, const ucp_conn_t *address)
{
    ucp_conn_t conn;
    ucp_peer_t peer;

    return copy(snapshot, &conn, address, sizeof(conn)) &&
                   copy(snapshot, &peer, conn.peer, sizeof(peer))
               ? peer.id
               : 0;
}

static const char *operation_name(const ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_RMA)
        return request->flags & UCP_REQUEST_FLUSH ? "flush" : "rma";
    if (request->flags & UCP_REQUEST_INTERNAL)
        return "internal";
    if (request->kind != UCP_REQUEST_SEND)
        return request->kind == UCP_REQUEST_TAG_RECEIVE ? "tag" : "am";
    return request->type == UCP_WIRE_TAG      ? "tag"
           : request->type == UCP_WIRE_AM     ? "am"
           : request->type == UCP_WIRE_STREAM ? "stream"
                                              : "internal";
}

static const char *send_state(const ucp_request_t *request)
{
    if (!(request->flags & UCP_REQUEST_RMA) && (request->flags & UCP_REQUEST_BEGUN) &&
        (request->flags & (UCP_REQUEST_RENDEZVOUS | UCP_REQUEST_SYNC)) && request->remote_id == 0)
        return "the peer's receive";
    return "progress";
}

static void describe_tied(snapshot_t *snapshot, const void *address)
{
    ucp_request_t request;
    char tag[32] = "";

    if (!copy(snapshot, &request, address, sizeof(request)) || !(request.flags & UCP_REQUEST_TIED))
        return;

    bool is_send = request.kind == UCP_REQUEST_SEND;
    const char *operation = operation_name(&request);
    if (strcmp(operation, "tag") == 0)
        snprintf(tag, sizeof(tag), "\ttag=0x%" PRIx64,
                 is_send ? request.word : request.info.sender_tag);
    say(snapshot,
        "%s\toperation=%s%s\tbytes#%zu\tpeer=%016" PRIx64 "\tage_s#%" PRIu32 "\twaits_for=%s\n",
        is_send ? "send" : "receive", operation, tag, request.buffer.length,
        peer_id(snapshot, request.conn), age(snapshot, request.since),
        is_send ? send_state(&request) : "the data");
}

static void describe_posted(snapshot_t *snapshot, const void *address)
{
    ucp_request_t request;

    if (copy(snapshot, &request, address, sizeof(request)))
        say(snapshot,
            "receive\toperation=tag\ttag=0x%" PRIx64 "\tmask=0x%" PRIx64 "\tbytes#%zu"
            "\tage_s#%" PRIu32 "\twaits_for=a message\n",
            request.wanted.tag, request.wanted.mask, request.buffer.length,
            age(snapshot, request.since));
}

static void describe_unexpected(snapshot_t *snapshot, const void *address)
{
    ucp_message_t message;

    if (copy(snapshot, &message, address, sizeof(message)))
        say(snapshot, "unexpected\ttag=0x%" PRIx64 "\tbytes#%" PRIu64 "\tage_s#%" PRIu32 "\n",
            message.word, message.envelope.length, age(snapshot, message.since));
}

static void describe_conn(snapshot_t *snapshot, const void *address)
{
    const ucp_conn_t *original = address;
    uct_transport_ops_t ops;
    char name[16] = "none";
    ucp_conn_t conn;
    ucp_lane_t lane;

    if (!copy(snapshot, &conn, original, sizeof(conn)))
        return;
    if (copy(snapshot, &lane, conn.lane, sizeof(lane)) &&
        copy(snapshot, &ops, lane.ops, sizeof(ops)))
        copy(snapshot, name, ops.name, sizeof(name));
    say(snapshot, "peer\tid=%016" PRIx64 "\tlane=%s\tendpoints#%zu\tstate=%s\tfallback=%s\n",
        peer_id(snapshot, original), as_field(name, sizeof(name)), conn.user_eps,
        conn.status != UCS_OK ? "failed"
        : conn.link == NULL   ? "connecting"
        : conn.is_throttled   ? "throttled by the peer"
                              : "open",
        conn.first_lane != NULL && conn.first_lane != conn.lane ? "the first lane failed"
        : conn.refuses_bulk                                     ? "the bulk lane refused"
                                                                : "none");
    walk(snapshot, "operations with one peer", &original->requests,
         offsetof(ucp_request_t, in_conn), MAX_SHOWN, describe_tied);
}

static void describe_worker(snapshot_t *snapshot, ucp_worker_t *worker)
{
    const ucp_match_t *match = &worker->match;
    char name[sizeof(worker->name)];

    ucp_inspect_look(worker);
    memcpy(name, worker->name, sizeof(name));
    say(snapshot, "worker\tid=%016" PRIx64 "\tname=%s\tsince_progress_s#%" PRIu32 "\n",
        worker->identity.id, as_field(name, sizeof(name)),
        age(snapshot, worker->inspected.progress_seconds));
    walk(snapshot, "receives", &match->indexed, offsetof(ucp_request_t, link), MAX_SHOWN,
         describe_posted);
    walk(snapshot, "receives", &match->fresh, offsetof(ucp_request_t, link), MAX_SHOWN,
         describe_posted);
    walk(snapshot, "unexpected messages", &match->unexpected, offsetof(ucp_message_t, link),
         MAX_SHOWN, describe_unexpected);
    walk(snapshot, "peers", &worker->conns, offsetof(ucp_conn_t, in_worker), MAX_SHOWN_PEERS,
         describe_conn);
}

size_t ucp_snapshot_take(ucs_list_t *workers, char *text, size_t size)
{
    snapshot_t snapshot = {
        .text = text, .size = size - LAST_LINES_SIZE, .now = ucp_coarse_seconds()};

    if (pipe2(snapshot.pipe, O_NONBLOCK | O_CLOEXEC) != 0)
        return 0;
    say(&snapshot, "process\tpid#%d\n", (int)getpid());
    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        say(&snapshot, "counter\tname=%s\tvalue#%" PRIu64 "\n", ucs_counter_names[i],
            ucs_counter_read(ucs_counter_names[i]));
    for (ucs_list_t *at = workers->next; at != workers && !snapshot.is_cut; at = at->next)
        describe_worker(&snapshot, ucs_container_of(at, ucp_worker_t, inspected.link));
    close(snapshot.pipe[0]);
    close(snapshot.pipe[1]);

    snapshot.size = size;
    if (snapshot.is_cut)
        say(&snapshot, "omitted\twhat=all that follows\tat_least#1\n");
    say(&snapshot, "end\n");
    return snapshot.length;
}

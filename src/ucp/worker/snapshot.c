/*
 * Describes workers while their own threads go on changing them, with no lock between.
 *
 * So every object is copied through a pipe, which turns a stale pointer into an error and not a
 * fault, and every walk is bounded. What a busy worker shows may be torn; a stuck one is exact.
 */
#include <ucp/conn/multilink.h>
#include <ucp/proto/proto.h>
#include <ucp/tag/match.h>
#include <ucp/worker/inspect.h>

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

static void describe_op(snapshot_t *snapshot, const void *address)
{
    ucp_op_class_t class;
    ucp_send_t send; /* only its `op`, unless that is what it is */
    const ucp_request_t *request = &send.op.request;
    char name[16];
    char tag[32] = "";

    if (!copy(snapshot, &send, address, sizeof(send)) || !ucp_request_is_op(request) ||
        !copy(snapshot, &class, send.op.class, sizeof(class)))
        return;
    copy(snapshot, name, class.name, sizeof(name));

    bool is_send = request->kind == UCP_REQUEST_SEND;
    bool awaits_receive = class.role == UCP_ROLE_SEND && send.may_be_buffered &&
                          send.state >= UCP_SEND_AWAITING_RTR && send.receive_id == 0;
    if (strcmp(as_field(name, sizeof(name)), "tag") == 0)
        snprintf(tag, sizeof(tag), "\ttag=0x%" PRIx64,
                 is_send ? send.word : request->info.sender_tag);
    say(snapshot,
        "%s\toperation=%s%s\tbytes#%zu\tpeer=%016" PRIx64 "\tage_s#%" PRIu32 "\twaits_for=%s\n",
        is_send ? "send" : "receive", name, tag, request->buffer.length,
        peer_id(snapshot, send.op.conn), age(snapshot, request->since),
        !is_send         ? "the data"
        : awaits_receive ? "the peer's receive"
                         : "progress");
}

static void describe_posted(snapshot_t *snapshot, const void *address)
{
    ucp_posted_t posted;

    if (copy(snapshot, &posted, address, sizeof(posted)))
        say(snapshot,
            "receive\toperation=tag\ttag=0x%" PRIx64 "\tmask=0x%" PRIx64 "\tbytes#%zu"
            "\tage_s#%" PRIu32 "\twaits_for=a message\n",
            posted.tag, posted.mask, posted.request.buffer.length,
            age(snapshot, posted.request.since));
}

static void describe_unexpected(snapshot_t *snapshot, const void *address)
{
    ucp_unexpected_t unexpected;

    if (copy(snapshot, &unexpected, address, sizeof(unexpected)))
        say(snapshot, "unexpected\ttag=0x%" PRIx64 "\tbytes#%" PRIu64 "\tage_s#%" PRIu32 "\n",
            unexpected.message.word, unexpected.message.first.length,
            age(snapshot, unexpected.since));
}

static void name_lane(snapshot_t *snapshot, const ucp_lane_t *address, char *name, size_t size)
{
    uct_transport_ops_t ops;
    ucp_lane_t lane;

    if (copy(snapshot, &lane, address, sizeof(lane)) && copy(snapshot, &ops, lane.ops, sizeof(ops)))
        copy(snapshot, name, ops.name, size);
}

/* ucx_info works out the rates from two snapshots, in which `serial` names the link. */
static void describe_flow(snapshot_t *snapshot, const void *address)
{
    char lane[16] = "none";
    char netdev[sizeof(((uct_netdev_t *)NULL)->name)];
    ucp_multilink_t multi;
    ucp_flow_t flow;
    uct_link_t link;

    if (!copy(snapshot, &flow, address, sizeof(flow)) ||
        !copy(snapshot, &multi, flow.multi, sizeof(multi)) ||
        !copy(snapshot, &link, flow.link, sizeof(link)))
        return;
    name_lane(snapshot, flow.lane, lane, sizeof(lane));
    copy(snapshot, netdev, flow.rail_netdev != NULL ? flow.rail_netdev : link.netdev,
         sizeof(netdev));
    say(snapshot,
        "link\tserial=%" PRIx64 "\tpeer=%016" PRIx64 "\tlane=%s\tdevice=%s\trole=%s\tstate=%s"
        "\tsent_bytes#%" PRIu64 "\treceived_bytes#%" PRIu64 "\n",
        flow.began_ns, flow.peer_id, as_field(lane, sizeof(lane)), as_field(netdev, sizeof(netdev)),
        multi.primary == address ? "primary"
        : flow.is_stripe         ? "stripe"
                                 : "spare",
        flow.status != UCS_OK ? "failed"
        : !link.is_connected  ? "connecting"
        : link.is_stalled     ? "silent"
                              : "up",
        flow.next_out - flow.skipped_out, flow.next_in - flow.skipped_in);
}

static void describe_conn(snapshot_t *snapshot, const void *address)
{
    const ucp_conn_t *original = address;
    char name[16] = "none";
    ucp_conn_t conn;
    ucp_proto_conn_t proto;

    if (!copy(snapshot, &conn, original, sizeof(conn)))
        return;
    copy(snapshot, &proto, ucp_proto_conn(&conn), sizeof(proto));
    name_lane(snapshot, conn.lane, name, sizeof(name));
    say(snapshot, "peer\tid=%016" PRIx64 "\tlane=%s\tendpoints#%zu\tstate=%s\tfallback=%s\n",
        peer_id(snapshot, original), as_field(name, sizeof(name)), conn.user_eps,
        conn.status != UCS_OK ? "failed"
        : conn.link == NULL   ? "connecting"
        : conn.is_throttled   ? "throttled by the peer"
                              : "open",
        conn.first_lane != NULL && conn.first_lane != conn.lane ? "the first lane failed"
        : proto.refuses_bulk                                    ? "the bulk lane refused"
                                                                : "none");
    if (conn.multilink != NULL)
        walk(snapshot, "links to one peer", &conn.multilink->flows, offsetof(ucp_flow_t, in_owner),
             MAX_SHOWN, describe_flow);
    walk(snapshot, "operations with one peer", &original->ops, offsetof(ucp_op_t, in_conn),
         MAX_SHOWN, describe_op);
}

static void describe_worker(snapshot_t *snapshot, ucp_worker_t *worker)
{
    const ucp_match_t *match = worker->parts[UCP_PART_TAG];
    char name[sizeof(worker->name)];

    ucp_inspect_look(worker);
    memcpy(name, worker->name, sizeof(name));
    say(snapshot, "worker\tid=%016" PRIx64 "\tname=%s\tsince_progress_s#%" PRIu32 "\n",
        ucp_conns(worker)->lanes.identity.id, as_field(name, sizeof(name)),
        age(snapshot, ucp_worker_top(worker)->inspected.progress_seconds));
    walk(snapshot, "receives", &match->indexed, offsetof(ucp_request_t, link), MAX_SHOWN,
         describe_posted);
    walk(snapshot, "receives", &match->fresh, offsetof(ucp_request_t, link), MAX_SHOWN,
         describe_posted);
    walk(snapshot, "unexpected messages", &match->unexpected, offsetof(ucp_message_t, link),
         MAX_SHOWN, describe_unexpected);
    walk(snapshot, "peers", &ucp_conns(worker)->all, offsetof(ucp_conn_t, in_worker),
         MAX_SHOWN_PEERS, describe_conn);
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
        describe_worker(&snapshot, &ucs_container_of(at, ucp_worker_top_t, inspected.link)->base);
    close(snapshot.pipe[0]);
    close(snapshot.pipe[1]);

    snapshot.size = size;
    if (snapshot.is_cut)
        say(&snapshot, "omitted\twhat=all that follows\tat_least#1\n");
    say(&snapshot, "end\n");
    return snapshot.length;
}

#include <ucp/proto/proto.h>

#include <inttypes.h>
#include <stdlib.h>

/* A send counts for two receives, so equal traffic each way keeps `outgoing` above 0. */
#define SEND_WEIGHT 2
#define MAX_OUTGOING 160

static ucp_schemes_t *schemes_of(const ucp_conn_t *conn)
{
    return &ucp_proto_conn(conn)->schemes;
}

/* Workers that dialled each other at once send on a connection each, and both count as one here. */
static ucp_size_class_t *classes_of(const ucp_conn_t *conn)
{
    ucp_schemes_t *schemes = schemes_of(
        conn->peer != NULL ? ucs_list_first(&conn->peer->conns, ucp_conn_t, in_peer) : conn);

    if (ucs_unlikely(schemes->classes == NULL) &&
        (schemes->classes = calloc(UCP_SIZE_CLASSES, sizeof(*schemes->classes))) == NULL)
        return ucp_proto_worker(conn->worker)->spare_classes;
    return schemes->classes;
}

static unsigned class_number(size_t length)
{
    unsigned doublings = ucs_log2(length / UCP_MIN_CHOSEN | 1);

    return (unsigned)ucs_size_min(doublings, UCP_SIZE_CLASSES - 1);
}

static ucp_size_class_t *class_of(const ucp_conn_t *conn, size_t length)
{
    return &classes_of(conn)[class_number(length)];
}

static ucs_scheme_t forced_scheme(const ucp_conn_t *conn)
{
    return schemes_of(conn)->cannot_read || conn->lane->thresholds.chosen == SIZE_MAX
               ? UCS_SCHEME_PIPELINE
               : conn->worker->context->settings.shm_scheme;
}

static bool follows_peer(const ucp_conn_t *conn, const ucp_size_class_t *class)
{
    return class->outgoing > 0 && conn->peer != NULL &&
           conn->peer->id < ucp_conns(conn->worker)->lanes.identity.id;
}

static bool is_choosing(const ucp_conn_t *conn, const ucp_size_class_t *class)
{
    return forced_scheme(conn) == UCS_SCHEME_AUTO && !follows_peer(conn, class);
}

static ucs_scheme_t wanted_scheme(const ucp_conn_t *conn, const ucp_size_class_t *class)
{
    if (forced_scheme(conn) != UCS_SCHEME_AUTO)
        return forced_scheme(conn);
    return follows_peer(conn, class) ? class->advised : class->chooser.scheme;
}

static void tell_peer(ucp_conn_t *conn, unsigned number)
{
    ucp_size_class_t *class = &classes_of(conn)[number];
    ucs_scheme_t scheme = wanted_scheme(conn, class);

    if (scheme != class->told)
        ucp_conn_send_control(conn, UCP_WIRE_ADVICE, number | (uint64_t)scheme << 8, NULL, 0);
    class->told = (uint8_t)scheme;
}

ucs_status_t ucp_advice_handler(void *conn, uint64_t word, const void *body, size_t length)
{
    unsigned number = word & 0xff;

    if (number >= UCP_SIZE_CLASSES || word >> 8 >= UCS_SCHEME_COUNT)
        return UCS_ERR_INVALID_PARAM;
    classes_of(conn)[number].advised = (uint8_t)(word >> 8);
    tell_peer(conn, number);
    return UCS_OK;
}

bool ucp_scheme_is_chosen(const ucp_conn_t *conn, size_t length)
{
    return length >= conn->lane->thresholds.chosen &&
           ucp_conn_has_feature(conn, UCS_WIRE_SCHEMES) &&
           ucp_conn_has_feature(conn, UCS_WIRE_BULK);
}

bool ucp_scheme_wants_loan(const ucp_conn_t *conn, size_t length)
{
    return ucp_scheme_reads(class_of(conn, length)->advised);
}

void ucp_scheme_note_send(ucp_conn_t *conn, size_t length)
{
    ucp_size_class_t *class = class_of(conn, length);

    class->outgoing = (uint8_t)ucs_size_min(class->outgoing + SEND_WEIGHT, MAX_OUTGOING);
}

ucs_scheme_t ucp_scheme_for_receive(ucp_conn_t *conn, size_t length, uint64_t *began_ns)
{
    const ucp_size_class_t *class = class_of(conn, length);

    *began_ns = ucp_chooser_is_timing(&class->chooser, length) && is_choosing(conn, class)
                    ? ucs_now_ns()
                    : 0;
    return wanted_scheme(conn, class);
}

static void report_change(const ucp_conn_t *conn, unsigned number)
{
    const ucp_chooser_t *chooser = &classes_of(conn)[number].chooser;
    const float *costs = chooser->costs;

    ucs_count(&conn->worker->counters, UCS_COUNTER_SCHEME_CHANGES, 1);
    ucs_log(conn->worker->context->settings.proto_info ? UCS_LOG_LEVEL_PRINT : UCS_LOG_LEVEL_DEBUG,
            "%-8s | from %zu bytes, from worker %016" PRIx64 " | now by %s; ns for a KiB: "
            "pipeline %.0f, read %.0f, split %.0f, streaming %.0f (0: not tried)",
            conn->lane->ops->name, (size_t)UCP_MIN_CHOSEN << number,
            conn->peer != NULL ? conn->peer->id : 0, ucs_scheme_names[chooser->best],
            costs[UCS_SCHEME_PIPELINE] * UCS_KIB, costs[UCS_SCHEME_READ] * UCS_KIB,
            costs[UCS_SCHEME_SPLIT] * UCS_KIB, costs[UCS_SCHEME_STREAMING] * UCS_KIB);
}

void ucp_scheme_observe(ucp_conn_t *conn, size_t length, ucs_scheme_t scheme, uint64_t began_ns)
{
    ucp_size_class_t *class = class_of(conn, length);
    ucp_chooser_t *chooser = &class->chooser;
    unsigned best = chooser->best;

    ucs_count(&conn->worker->counters, UCS_COUNTER_SCHEME_PIPELINE + scheme, 1);
    if (is_choosing(conn, class))
        ucp_chooser_observe(
            chooser, &(ucp_sample_t){length, scheme, began_ns,
                                     ucp_chooser_is_timing(chooser, length) ? ucs_now_ns() : 0});
    if (chooser->best != best)
        report_change(conn, class_number(length));
    tell_peer(conn, class_number(length));
    class->outgoing -= class->outgoing > 0;
}

void ucp_scheme_begin_eager(ucp_conn_t *conn, size_t length)
{
    ucp_schemes_t *schemes = schemes_of(conn);

    if (!ucp_scheme_is_chosen(conn, length))
        return;
    schemes->eager_length = schemes->eager_left = length;
    ucp_scheme_for_receive(conn, length, &schemes->eager_began_ns);
}

void ucp_scheme_note_fragment(ucp_conn_t *conn, size_t length)
{
    ucp_schemes_t *schemes = schemes_of(conn);

    schemes->eager_left -= ucs_size_min(length, schemes->eager_left);
    if (schemes->eager_left == 0)
        ucp_scheme_observe(conn, schemes->eager_length, UCS_SCHEME_PIPELINE,
                           schemes->eager_began_ns);
}

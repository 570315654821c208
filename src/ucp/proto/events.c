/* Who hears each message. */
#include <ucp/am/am.h>
#include <ucp/core/ep.h>
#include <ucp/device/device.h>
#include <ucp/proto/transfer.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>

static ucs_status_t hear_unknown(void *conn, uint64_t word, const void *body, size_t length)
{
    return UCS_ERR_INVALID_PARAM;
}

const uct_events_t ucp_events = {
    .receive =
        {
            [UCP_WIRE_DATA] = ucp_hear_data,
            [UCP_WIRE_TAG] = ucp_hear_tag,
            [UCP_WIRE_TAG_BEGIN] = ucp_hear_tag_begin,
            [UCP_WIRE_AM] = ucp_hear_am,
            [UCP_WIRE_AM_BEGIN] = ucp_hear_am_begin,
            [UCP_WIRE_PUT] = ucp_hear_put,
            [UCP_WIRE_PUT_BEGIN] = ucp_hear_put_begin,
            [UCP_WIRE_READY] = ucp_hear_ready,
            [UCP_WIRE_DONE] = ucp_hear_done,
            [UCP_WIRE_ABORT] = ucp_hear_abort,
            [UCP_WIRE_GET] = ucp_hear_get,
            [UCP_WIRE_ATOMIC] = ucp_hear_atomic,
            [UCP_WIRE_FETCHED] = ucp_hear_fetched,
            [UCP_WIRE_FLUSH] = ucp_hear_flush,
            [UCP_WIRE_REFUSED] = ucp_hear_refused,
            [UCP_WIRE_SERVED] = ucp_hear_served,
            [UCP_WIRE_PING] = ucp_hear_ping,
            [UCP_WIRE_PONG] = ucp_hear_pong,
            [UCP_WIRE_STREAM] = ucp_hear_stream,
            [UCP_WIRE_PAUSE] = ucp_hear_pause,
            [UCP_WIRE_ATTACH] = ucp_hear_attach,
            [UCP_WIRE_BYE] = ucp_hear_bye,
            [UCP_WIRE_THROTTLE] = ucp_hear_throttle,
            [UCP_WIRE_CLOSED] = ucp_hear_closed,
            [UCP_WIRE_RETIRE] = ucp_hear_retire,
            [UCP_WIRE_DEVICE_ASK] = ucp_hear_device_ask,
            [UCP_WIRE_DEVICE_OFFER] = ucp_hear_device_offer,
            [UCP_WIRE_RELAY_FILL] = ucp_hear_relay_fill,
            [UCP_WIRE_RELAY_FILLED] = ucp_hear_relay_filled,
            [(UCP_WIRE_TYPES)... UCT_MESSAGE_TYPES - 1] = hear_unknown,
        },
    .place = ucp_place_data,
    .accepted = ucp_conn_accept,
    .departed = ucp_conn_settle_departures,
    .failed = ucp_conn_fail,
    .wake = ucp_worker_wake,
};

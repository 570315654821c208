/* Who hears each message. */
#include <ucp/am/am.h>
#include <ucp/conn/ep.h>
#include <ucp/gpu/gpu.h>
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
            [UCP_WIRE_DATA] = ucp_data_handler,
            [UCP_WIRE_TAG] = ucp_tag_handler,
            [UCP_WIRE_TAG_FIRST] = ucp_tag_first_handler,
            [UCP_WIRE_AM] = ucp_am_handler,
            [UCP_WIRE_AM_FIRST] = ucp_am_first_handler,
            [UCP_WIRE_PUT] = ucp_put_handler,
            [UCP_WIRE_PUT_FIRST] = ucp_put_first_handler,
            [UCP_WIRE_RTR] = ucp_rtr_handler,
            [UCP_WIRE_ATS] = ucp_ats_handler,
            [UCP_WIRE_ABORT] = ucp_abort_handler,
            [UCP_WIRE_GET] = ucp_get_handler,
            [UCP_WIRE_ATOMIC] = ucp_atomic_handler,
            [UCP_WIRE_FETCHED] = ucp_fetched_handler,
            [UCP_WIRE_FLUSH] = ucp_flush_handler,
            [UCP_WIRE_REFUSED] = ucp_refused_handler,
            [UCP_WIRE_SERVED] = ucp_served_handler,
            [UCP_WIRE_PING] = ucp_ping_handler,
            [UCP_WIRE_PONG] = ucp_pong_handler,
            [UCP_WIRE_STREAM] = ucp_stream_handler,
            [UCP_WIRE_PAUSE] = ucp_pause_handler,
            [UCP_WIRE_ATTACH] = ucp_attach_handler,
            [UCP_WIRE_BYE] = ucp_bye_handler,
            [UCP_WIRE_THROTTLE] = ucp_throttle_handler,
            [UCP_WIRE_CLOSED] = ucp_closed_handler,
            [UCP_WIRE_RETIRE] = ucp_retire_handler,
            [UCP_WIRE_DEVICE_ASK] = ucp_device_ask_handler,
            [UCP_WIRE_DEVICE_OFFER] = ucp_device_offer_handler,
            [UCP_WIRE_RELAY_FILL] = ucp_relay_fill_handler,
            [UCP_WIRE_RELAY_FILLED] = ucp_relay_filled_handler,
            [(UCP_WIRE_TYPES)... UCT_MESSAGE_TYPES - 1] = hear_unknown,
        },
    .place = ucp_place_data,
    .accepted = ucp_conn_accept,
    .departed = ucp_conn_settle_departures,
    .failed = ucp_conn_fail,
    .wake = ucp_worker_wake,
};

/*
 * Endpoints. Each is a light handle on a connection, and one end of a channel: the pairing that
 * streams and replies need. A worker's nth endpoint to a peer pairs with the peer's nth to it;
 * those made by socket address pair with each other.
 *
 * If stream data or a message that wants a reply comes first, the library makes the endpoint, and
 * ucp_ep_create later takes it over.
 */
#ifndef UCP_CONN_EP_H
#define UCP_CONN_EP_H

#include <ucp/conn/conn.h>
#include <ucs/sys/socket.h>

/* In these two kinds of channel, the ends differ in their lowest bit. */
#define UCP_PAIR_LOOP UCS_BIT(62)   /* between two endpoints of a worker to itself */
#define UCP_PAIR_SOCKET UCS_BIT(63) /* random, so known before the peer is */

/* See rma/order.c. Operations that go by message or take time are numbered. */
typedef struct {
    uint64_t issued;
    uint64_t in_order;     /* the last that the target carries out on arrival */
    uint64_t acknowledged; /* the last that it is known to have */
    uint64_t fenced;       /* in_order at the last fence */
    uint64_t last_atomic;
    uint64_t last_unanswered;
    uint32_t id;            /* of the endpoint, in its worker */
    uint32_t flushes_begun; /* so the number of the flush that covers an operation posted now */
    unsigned unordered;
    unsigned barriers;
    bool has_unconfirmed; /* puts or atomics that nothing will answer */
    bool is_releasing;
    ucs_status_t error;    /* for the next flush */
    ucs_status_t loss;     /* of the operation that ended last, for the flushes that awaited it */
    ucp_request_t *asking; /* a flush of our own, for the acknowledgement */
    ucs_list_t operations;
    ucs_list_t flushes; /* those among them that report errors */
    ucs_list_t in_dirty;
} ucp_rma_state_t;

typedef struct {
    ucs_list_t data;     /* messages that no receive has taken */
    ucs_list_t receives; /* that wait for data */
    ucs_list_t parked;   /* sends, while the other end has paused us */
    ucs_list_t in_ready;
    ucp_conn_t *pausing; /* on which we have paused the other end */
    bool is_paused;
    ucs_status_t end; /* why no more data will come */
} ucp_stream_state_t;

struct ucp_ep {
    ucp_conn_t *conn; /* ucp_no_conn before first use and after a failure */
    ucp_worker_t *worker;
    ucs_status_t status;
    bool is_users;
    bool was_lent;  /* to the user, as a reply endpoint */
    bool uses_pair; /* so the other end wants to hear of its closing */
    bool asked_for_reply;
    ucp_rma_state_t rma;
    ucp_stream_state_t stream;
    ucp_peer_t *peer; /* NULL while a client awaits its server */
    uint64_t pair_id;
    ucs_list_t requests; /* that are tied to it */
    size_t pending;      /* their number */
    void *address;

    /* Its end */
    ucp_event_t event;
    ucp_request_t *close_request;
    bool has_flushed;
    bool peer_said_bye;       /* in good order */
    bool lost_nothing;        /* it was idle when its peer left in good order, and has been since */
    bool was_reported;        /* to its handler */
    ucp_conn_t *parting_conn; /* that brought BYE, until `last_receive` is known */
    uint64_t last_receive;    /* of that connection, which its failure comes after */
    uint64_t quiet_since_ns;
    uint64_t seen_activity;

    ucp_err_handling_mode_t error_mode;
    ucp_err_handler_t on_error;
    void *user_data;
    struct ucp_conn_request *cm_request; /* until the server has answered */
    ucs_inet_t local_socket;
    ucs_inet_t remote_socket;
    ucs_list_t in_worker;
    ucs_list_t in_conn;
    ucs_list_t in_ending; /* among those that are closing, patient or parting */
    ucs_list_t in_spare;
    char name[UCP_ENTITY_NAME_MAX];
};

static inline ucp_worker_t *ucp_ep_worker(const ucp_ep_t *ep)
{
    return ep == NULL ? NULL : ep->worker;
}

static inline uint64_t ucp_pair_mate(uint64_t pair_id)
{
    return pair_id >= UCP_PAIR_LOOP ? pair_id ^ 1 : pair_id;
}

/* Gives the endpoint its connection if it has none yet. Returns why it cannot be used, if so. */
ucs_status_t ucp_ep_connect(ucp_ep_t *ep);

/*
 * Starts a user's send: its request, tied to the endpoint, with its buffer. On failure it returns
 * NULL, and in *result what the call should return. The caller has just asked ucp_buffer_is_plain.
 */
ucp_request_t *ucp_ep_start_request(ucp_ep_t *ep, const void *address, size_t count,
                                    const ucp_request_param_t *param, bool for_sending,
                                    ucs_status_ptr_t *result);

/* The endpoint at our end of a channel, or NULL. */
ucp_ep_t *ucp_ep_find(const ucp_conn_t *conn, uint64_t pair_id);

/* Makes one for a channel that the peer has used first; NULL for want of memory. */
ucp_ep_t *ucp_ep_create_for_peer(ucp_conn_t *conn, uint64_t pair_id);

/* Whether the user could still create the endpoint of a channel. */
bool ucp_pair_is_ahead(const ucp_peer_t *peer, uint64_t pair_id);

/* The lane that it uses or would use; NULL if that is not known. */
const ucp_lane_t *ucp_ep_lane(const ucp_ep_t *ep);

/* Checks an address, of which at most `limit` bytes may be read, and that some lane reaches it. */
ucs_status_t ucp_address_check(ucp_worker_t *worker, const void *address, size_t limit);

/* The steps of making and freeing one. A client has no peer until ucp_ep_open counts it as open. */
void ucp_ep_open(ucp_ep_t *ep, ucp_peer_t *peer);
void ucp_ep_leave_pair(ucp_ep_t *ep);
ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, ucp_peer_t *peer, uint64_t pair_id);
void ucp_ep_take_params(ucp_ep_t *ep, const ucp_ep_params_t *params);
ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const void *address);
void ucp_ep_bind(ucp_ep_t *ep, ucp_conn_t *conn);
void ucp_ep_unbind(ucp_ep_t *ep);
void ucp_ep_free(ucp_ep_t *ep);

/* ep_close.c */
void ucp_ep_disown(ucp_request_t *request);
void ucp_ep_set_handler(ucp_ep_t *ep, ucp_err_handler_t handler);

/* The two steps of a failure, between which the endpoint's requests may be ended. */
void ucp_ep_count_losses(ucp_ep_t *ep, ucs_status_t status, bool in_good_order);
void ucp_ep_fail(ucp_ep_t *ep, ucs_status_t status);

/* Fails an endpoint whose other end has closed; and those of a connection whose time has come. */
void ucp_ep_part(ucp_ep_t *ep);
void ucp_eps_part(ucp_conn_t *conn);

/* For a peer that has closed its endpoints: ours that are closing stop waiting for it, in time. */
void ucp_eps_start_patience(ucp_peer_t *peer);
unsigned ucp_eps_progress(ucp_worker_t *worker);
void ucp_eps_cleanup(ucp_worker_t *worker);
ucs_status_t ucp_attach_handler(void *conn, uint64_t pair_id, const void *body, size_t length);
ucs_status_t ucp_bye_handler(void *conn, uint64_t pair_id, const void *body, size_t length);

#endif

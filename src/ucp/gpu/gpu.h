/*
 * Device memory in the protocols. A buffer of the kind UCP_BUFFER_DEVICE is packed and unpacked
 * like any other, through pinned memory (buffer.c), except that packing may have nothing ready yet,
 * and that its request ends only when the device has let go of it. Between local workers, a
 * rendezvous is instead one copy from device to device (ipc.c), or failing that two through host
 * memory that both have pinned (relay.c).
 */
#ifndef UCP_GPU_GPU_H
#define UCP_GPU_GPU_H

#include <ucp/gpu/staging.h>
#include <ucp/proto/message.h>

/* Where a piece of the sender's buffer lies. The key of a rendezvous, if it is on a device. */
typedef struct {
    uint64_t process;
    uint64_t abandoned; /* the link's count when this was made */
    uint64_t offset;    /* in the message */
    uint64_t length;    /* 0 if there is nothing to offer */
    uint64_t address;
    uint64_t memory_type;
    uct_md_extent_t extent; /* empty if no other process can import it */
} ucp_offer_t;

typedef struct ucp_device_buffer {
    ucp_request_t *request; /* NULL until the staging first starts */
    ucp_staging_t staging;
    bool is_moving;
    void (*when_idle)(ucp_request_t *request);

    /* A receive that copies from the sender's device */
    ucp_offer_t offer;
    uct_md_handle_t handle;
    ucs_status_t answer; /* UCS_INPROGRESS while the sender is being asked */
    bool has_handle;
    bool awaits_descriptor;
    bool wants_reason;
    bool has_tried_relay;
    unsigned unanswered_fills;
    size_t refused_from; /* the first offset that the relay did not bring, or SIZE_MAX */

    size_t span_count;
    ucp_span_t spans[];
} ucp_device_buffer_t;

static inline bool ucp_is_on_device(const ucp_request_t *request)
{
    return ucs_unlikely(request->buffer.kind == UCP_BUFFER_DEVICE);
}

/* Whether a transport's read, write or expose can be asked. Only adapters reach into devices. */
static inline bool ucp_suits_bulk_lane(const ucp_request_t *request)
{
    return ucp_conn_has_feature(request->conn, UCS_WIRE_BULK) &&
           request->conn->lane->ops->bulk != NULL &&
           (request->buffer.kind == UCP_BUFFER_CONTIGUOUS ||
            (ucp_is_on_device(request) && request->buffer.base != NULL &&
             (request->conn->lane->ops->caps & UCT_CAP_DEVICE_MEMORY)));
}

/* context.c */
ucs_status_t ucp_devices_open(ucp_context_t *context);
void ucp_devices_close(ucp_context_t *context);
void ucp_devices_print(const ucp_context_t *context, unsigned first_number, FILE *stream);
void ucp_devices_explain(const ucp_lane_t *lane, void (*print)(const char *line, void *arg),
                         void *arg);

/* A chore, which asks for itself again while copies run. */
unsigned ucp_devices_progress(ucp_worker_t *worker);

/* Waits for the devices, when a worker is being destroyed. */
void ucp_devices_drain(ucp_worker_t *worker);

/* buffer.c */

/* Asks the drivers, unless `param` says. Errors are logged. */
ucs_status_t ucp_device_classify(const void *address, const ucp_request_param_t *param,
                                 uct_memory_t *memory);

/* These turn a host buffer that has been set up into a device buffer, if it is one. */
ucs_status_t ucp_device_adopt(ucp_buffer_t *buffer, const uct_memory_t *memory);
ucs_status_t ucp_device_adopt_contiguous(ucp_buffer_t *buffer, const ucp_request_param_t *param);
ucs_status_t ucp_device_adopt_iov(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count,
                                  const ucp_request_param_t *param);
ucs_status_t ucp_device_adopt_region(ucp_buffer_t *buffer, ucs_memory_type_t type);

ucp_staging_t *ucp_gpu_staging(ucp_request_t *request);
ucs_status_t ucp_device_pack(ucp_buffer_t *buffer, void *to, size_t *length);
ucs_status_t ucp_device_unpack(ucp_buffer_t *buffer, const void *from, size_t length);

/* Waits for copies in flight, which only a cancelled receive has. */
void ucp_device_finish(ucp_buffer_t *buffer);

/* For the head of the ordered queue: UCS_INPROGRESS until its first bytes have left the device. */
ucs_status_t ucp_device_fetch(ucp_request_t *request);

/*
 * False if no copy is in flight. Otherwise the request gains a part until there is none, and then
 * `resume`, if given, is called unless the request was withdrawn. A failed copy is noted.
 */
bool ucp_device_wait(ucp_request_t *request, void (*resume)(ucp_request_t *request));

/* ipc.c */

/* Whether a message of this length could go from device to device. */
static inline bool ucp_device_may_offer(const ucp_conn_t *conn, size_t length)
{
    return ucp_conn_has_feature(conn, UCS_WIRE_DEVICE_OFFER) &&
           (conn->lane->ops->caps & UCT_CAP_LOCAL) &&
           length >= conn->lane->thresholds.device_rendezvous;
}

/* Writes a rendezvous's key and returns its length, which is 0 if there is nothing to offer. */
size_t ucp_device_offer(ucp_request_t *request, void *to);

/* Answers a get with an offer. False if the data has to be pushed. */
bool ucp_device_offer_get(ucp_request_t *request, uint64_t get_id);

/* Starts a rendezvous whose key is an offer. */
void ucp_device_accept(ucp_request_t *request, const void *key, size_t length);

/* Whether a peer may ask for this range of a send. */
bool ucp_device_is_on_offer(const ucp_request_t *request, uint64_t offset, uint64_t length);

/* For a receive among the pulls: once its copies have ended, it ends or gets the rest another way.
 */
void ucp_device_stop_pulling(ucp_request_t *request);

ucs_status_t ucp_device_ask_handler(void *arg, uint64_t send_id, const void *body, size_t length);
ucs_status_t ucp_device_offer_handler(void *arg, uint64_t id, const void *body, size_t length);

/* relay.c */

/* For a receive that IPC has left unfinished. False if the rest has to come by message. */
bool ucp_relay_start(ucp_request_t *request);

/* Progress frees them when their copies have ended. */
void ucp_relays_close(ucp_conn_t *conn);
unsigned ucp_relays_progress(ucp_worker_t *worker);

ucs_status_t ucp_relay_fill_handler(void *arg, uint64_t send_id, const void *body, size_t length);
ucs_status_t ucp_relay_filled_handler(void *arg, uint64_t index, const void *body, size_t length);

/* atomic.c: these wait for the device */
ucs_status_t ucp_device_load_operands(ucp_worker_t *worker, ucp_wire_atomic_t *atomic,
                                      const void *operand, const void *reply,
                                      const ucp_request_param_t *param, uct_memory_t *reply_memory);
ucs_status_t ucp_device_atomic(ucp_worker_t *worker, const ucp_wire_atomic_t *atomic,
                               ucs_memory_type_t type, void *former);

#endif

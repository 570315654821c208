/*
 * The interface between the protocols and a transport.
 *
 *   uct_transport_t   one for each context: its devices and registrations
 *   uct_iface_t       one for each worker: its address, and the polling of its links
 *   uct_link_t        a reliable, ordered, two-way message lane between two workers
 *
 * A transport embeds these in structs of its own. Calls on an iface and its links come from one
 * thread at a time, and none waits for the peer's application. Events run only inside poll().
 * A module NAME exports a uct_transport_ops_t called uct_transport_module.
 */
#ifndef UCT_API_TRANSPORT_H
#define UCT_API_TRANSPORT_H

#include <ucs/config/settings.h>
#include <ucs/net/hello.h>
#include <ucs/stats/counters.h>
#include <uct/api/region.h>

BEGIN_C_DECLS

#define UCT_TRANSPORT_VERSION 2

/* A message is a type below this, a 64-bit word, and a body. */
#define UCT_MESSAGE_TYPES 32

/* The one type whose body may be cut anywhere, and be received in place. */
#define UCT_MESSAGE_DATA 0

/* A body of this size always gets through in one piece, sooner or later. */
#define UCT_MIN_BODY 256

#define UCT_MAX_ADDRESS 640
#define UCT_MAX_KEY 128
#define UCT_MAX_DEVICES 128
#define UCT_MAX_WHY 256
#define UCT_MAX_SEGMENTS 32

typedef struct uct_transport uct_transport_t;
typedef struct uct_iface uct_iface_t;
typedef struct uct_link uct_link_t;

/*
 * The body is valid only during the call. UCS_ERR_NO_MEMORY asks for the message again in a later
 * poll, and so does UCS_ERR_NO_RESOURCE if the link says `may_defer`. Any other error fails the
 * link.
 */
typedef ucs_status_t (*uct_receive_t)(void *owner, uint64_t word, const void *body, size_t length);

/* What the protocols do for a transport. They may send from inside these, but close no link. */
typedef struct {
    uct_receive_t receive[UCT_MESSAGE_TYPES];

    /* Where the next bytes of UCT_MESSAGE_DATA belong, or NULL. Valid until the poll returns. */
    void *(*place)(void *owner, uint64_t word, size_t length);

    /* A peer opened a link. Returns its owner, or NULL to be asked again in a later poll. */
    void *(*accepted)(void *worker, uct_link_t *link, uint64_t peer_id);

    /*
     * The link's `departed` has grown. Comes before any message that could be an answer to what has
     * left. Returns how many operations that has ended.
     */
    unsigned (*departed)(void *owner);

    /* The last event of a link, after all that the peer is known to have sent. */
    void (*failed)(void *owner, ucs_status_t status, const char *why);

    /* Ends the worker's sleep. The only event that any thread may raise, at any time. */
    void (*wake)(void *worker);
} uct_events_t;

/* The worker that an iface serves. */
typedef struct {
    void *worker;
    const uct_events_t *events;
    ucs_counters_t *counters;
    uint64_t id;
    uint64_t secret; /* that a connecting peer must present */
    bool may_sleep;
    int numa_node;
} uct_worker_t;

/* The worker to connect to, with the part of its address that this transport packed. */
typedef struct {
    uint64_t id;
    uint64_t secret;
    bool may_sleep;
    bool same_host;
    bool same_network; /* the same host, and the same network namespace */
    const void *address;
    size_t address_length;
    ucs_wire_t wire; /* what the two workers share, by their addresses */
} uct_peer_t;

/* The sizes at which a transport does best. */
typedef struct {
    size_t whole_message; /* longer ones go as fragments */
    size_t min_fragment;
    size_t max_fragment; /* the longest body that send() takes */
    size_t rendezvous;   /* from here, messages wait for their receive */
    size_t bulk_rma;     /* from here, read() and write() beat messages */
    double latency_s;    /* rough, for ucp_ep_evaluate_perf alone */
    double bytes_per_s;
} uct_sizes_t;

/* Names a range of memory to a peer. What comes from a peer may hold anything. */
typedef struct {
    size_t length;
    uint8_t bytes[UCT_MAX_KEY];
} uct_key_t;

/* A range of a regular file or, with a negative `fd`, of host memory. Local peers read these. */
typedef struct {
    uint64_t start; /* an offset in the file, or an address */
    uint64_t length;
    uint64_t device; /* the file's st_dev and st_ino */
    uint64_t inode;
    int32_t fd;
} uct_segment_t;

/* Ends a read or write that returned UCS_INPROGRESS: exactly once, and before failed(). */
typedef struct uct_completion {
    void (*done)(struct uct_completion *completion, ucs_status_t status);
} uct_completion_t;

/* How reading a peer's memory compares with having the peer send it. */
typedef enum {
    UCT_READ_IMPOSSIBLE,
    UCT_READ_SLOWER,
    UCT_READ_FASTER
} uct_read_rank_t;

/* Those marked optional may be NULL; the default then does nothing, or refuses. */
typedef struct uct_transport_ops {
    unsigned version;
    const char *name;
    uint8_t wire_id; /* marks its part of addresses and keys */
    bool is_network;

    /* The settings outlive the transport. UCS_ERR_NO_DEVICE, with `why`, leaves it out quietly. */
    ucs_status_t (*open)(const ucs_settings_t *settings, uct_transport_t **transport,
                         char why[UCT_MAX_WHY]);
    void (*close)(uct_transport_t *transport);

    /* Optional, on any thread. Opens a region to read(), write() and view(). */
    ucs_status_t (*register_region)(uct_transport_t *transport, const uct_region_t *region,
                                    uct_key_t *key, void **handle);
    void (*deregister_region)(uct_transport_t *transport, void *handle);

    /* Optional, on any thread. Like the above and view(), for processes that have no link. */
    ucs_status_t (*export_region)(uct_transport_t *transport, const uct_region_t *region,
                                  uct_key_t *key);
    ucs_status_t (*import_region)(uct_transport_t *transport, const uct_key_t *key,
                                  uct_view_t **view);

    /* All links that have an owner are closed before their iface is destroyed. */
    ucs_status_t (*create_iface)(uct_transport_t *transport, const uct_worker_t *worker,
                                 uct_iface_t **iface);
    void (*destroy_iface)(uct_iface_t *iface);

    /* Returns the number of events. Called only while the iface is active. */
    unsigned (*poll)(uct_iface_t *iface);

    /*
     * UCS_ERR_BUSY if a poll is due. After UCS_OK, an event, or room on a link that refused a
     * message, makes event_fd readable or raises wake().
     */
    ucs_status_t (*arm)(uct_iface_t *iface);

    /* Judges from the address alone. Both of these explain a refusal in `why`. */
    bool (*reaches)(uct_iface_t *iface, const uct_peer_t *peer, char why[UCT_MAX_WHY]);
    ucs_status_t (*connect)(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **link,
                            char why[UCT_MAX_WHY]);

    /*
     * Optional. Whether a link that this worker opened to us, and on which it may have completed
     * sends, has yet to reach accepted(). While it is true, the link is accepted or abandoned
     * without a further call, and either raises wake(). Not to be called from inside an event.
     */
    bool (*is_accepting)(uct_iface_t *iface, uint64_t peer_id);

    /* What was sent still arrives, and then the peer's end fails. Ends completions first. */
    void (*close_link)(uct_link_t *link);

    /*
     * Takes a copy of a whole message, or returns false: not now. A message that was taken leaves
     * even if poll() is never called again.
     */
    bool (*send)(uct_link_t *link, unsigned type, uint64_t word, const void *body, size_t length);

    /*
     * The same in two steps, with no call between but expose(). reserve() may lower *length, but
     * not below UCT_MIN_BODY; commit() may send less than was reserved.
     */
    void *(*reserve)(uct_link_t *link, size_t *length);
    void (*commit)(uct_link_t *link, unsigned type, uint64_t word, size_t length);

    /* Optional. Sends what was gathered, and says whether all would now outlive this process. */
    bool (*is_flushed)(uct_link_t *link);

    /*
     * Optional, and left NULL unless messages wait in this process to be gathered, which the link's
     * `taken` and `departed` then count. Whether a body of this length would leave at once.
     */
    bool (*departs_at_once)(uct_link_t *link, size_t length);

    /*
     * Optional. Lets the peer read a buffer until conceal(). If the peer may still be reading,
     * `abandoned` is set, and its read must fail rather than return other bytes.
     */
    ucs_status_t (*expose)(uct_link_t *link, const void *address, size_t length,
                           ucs_memory_type_t type, uct_key_t *key, void **handle);
    void (*conceal)(uct_link_t *link, void *handle, bool abandoned);

    /*
     * Optional. Move data from or to `offset` in the range of a key; a write is complete when it is
     * visible there. They may refuse at any time with any error, and the data then goes by message.
     * UCS_ERR_NO_RESOURCE asks to be tried again after a poll.
     */
    uct_read_rank_t (*rank_read)(uct_link_t *link, const uct_key_t *key);
    ucs_status_t (*read)(uct_link_t *link, const uct_key_t *key, size_t offset, void *to,
                         size_t length, ucs_memory_type_t type, uct_completion_t *completion);
    ucs_status_t (*write)(uct_link_t *link, const uct_key_t *key, size_t offset, const void *from,
                          size_t length, ucs_memory_type_t type, uct_completion_t *completion);

    /* Optional. Maps a registered region for loads and stores. The view may outlive the link. */
    ucs_status_t (*view)(uct_link_t *link, const uct_key_t *key, uct_view_t **view);

    /*
     * Optional, and left NULL by a lane that leaves the machine. How many buffers this end, or the
     * peer's, has abandoned. With it, device memory is offered for a direct copy, and concealed
     * with a NULL handle.
     */
    uint64_t (*abandoned)(uct_link_t *link, bool by_peer);

    /*
     * Optional, likewise. Gives a kept descriptor to the peer's process, where the last one waits
     * under its token. It may arrive after later messages; until then take_descriptor returns -1.
     */
    void (*send_descriptor)(uct_link_t *link, uint64_t token, int fd);
    int (*take_descriptor)(uct_link_t *link, uint64_t token);

    /*
     * Optional, and left NULL. Like send() of UCT_MESSAGE_DATA, with a range of a file as the body.
     * It may lower *length. If the file cannot be read, the link fails.
     */
    bool (*send_file)(uct_link_t *link, uint64_t word, int fd, uint64_t offset, size_t *length);

    /*
     * Optional, likewise. Like expose(), with a NULL handle, for the bytes of some segments.
     * `region` holds the array and the memory that it names, or is 0.
     */
    ucs_status_t (*expose_segments)(uct_link_t *link, const uct_segment_t *segments, size_t count,
                                    uint64_t region, uct_key_t *key);
} uct_transport_ops_t;

typedef struct {
    char name[32];
    char detail[96];
} uct_device_t;

/* open() fills in all but the operations. */
struct uct_transport {
    uct_transport_ops_t ops;
    const ucs_settings_t *settings;
    const char *bulk_name; /* of the lane behind read() and write(), or NULL */
    uct_sizes_t sizes;
    unsigned device_count;
    uct_device_t devices[UCT_MAX_DEVICES];
};

struct uct_iface {
    unsigned (*poll)(uct_iface_t *iface);
    bool active; /* see uct_iface_activate */
    uct_worker_t worker;
    uct_transport_t *transport;
    int event_fd; /* or -1 */
    size_t address_length;
    uint8_t address[UCT_MAX_ADDRESS];
};

struct uct_link {
    uct_iface_t *iface;
    void *owner;
    const char *device; /* the name of one of the transport's devices */
    ucs_wire_t wire;    /* what both ends speak; set before connect() returns or accepted() runs */
    bool may_defer;     /* this message can wait where it is, and is not the first of its poll */
    uint64_t taken;     /* the bytes sent so far, where the transport gathers; else 0 */
    uint64_t departed;  /* those of them that have left this process */
};

static inline bool uct_link_has_feature(const uct_link_t *link, uint32_t feature)
{
    return link->wire.features & feature;
}

/* Opens a transport, filling in defaults for the operations that it leaves out. */
ucs_status_t uct_transport_open(const uct_transport_ops_t *ops, const ucs_settings_t *settings,
                                uct_transport_t **transport, char why[UCT_MAX_WHY]);

/*
 * The known transports, best first, by index; NULL past the last. *ops is NULL, with `why`, for
 * one that the settings leave out or whose module does not load.
 */
const char *uct_transport_find(unsigned index, const ucs_settings_t *settings,
                               const uct_transport_ops_t **ops, char why[UCT_MAX_WHY]);

void uct_iface_init(uct_iface_t *iface, uct_transport_t *transport, const uct_worker_t *worker);

/* An iface that has never had a link costs its worker nothing. Any thread may call this. */
static inline void uct_iface_activate(uct_iface_t *iface)
{
    __atomic_store_n(&iface->active, true, __ATOMIC_RELEASE);
}

static inline bool uct_iface_is_active(const uct_iface_t *iface)
{
    return __atomic_load_n(&iface->active, __ATOMIC_ACQUIRE);
}

/* Whether a hello names this iface's worker, and has its secret. Any other gets no answer. */
static inline bool uct_iface_is_wanted_by(const uct_iface_t *iface, const ucs_hello_t *hello)
{
    return hello->to == iface->worker.id && hello->secret == iface->worker.secret;
}

/* Ends the worker's sleep, if it is one that sleeps. Any thread may call this. */
static inline void uct_iface_wake(const uct_iface_t *iface)
{
    if (iface->worker.may_sleep)
        iface->worker.events->wake(iface->worker.worker);
}

END_C_DECLS

#endif

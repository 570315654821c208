/* What the files of the verbs transport call in each other. state.h explains hubs, links and paths.
 */
#ifndef UCT_VERBS_VERBS_H
#define UCT_VERBS_VERBS_H

#include <uct/verbs/state.h>

static inline const ucs_settings_t *verbs_settings(const verbs_iface_t *iface)
{
    return iface->transport->base.settings;
}

/* Takes the lowest bit out of a set of hubs, and returns its hub. */
static inline verbs_hub_t *verbs_next_hub(const verbs_iface_t *iface, unsigned *hubs)
{
    verbs_hub_t *hub = iface->hubs[__builtin_ctz(*hubs)];

    *hubs &= *hubs - 1;
    return hub;
}

/* The iface's lock, or the worker for a counter that only it changes. */
static inline void verbs_count(const verbs_iface_t *iface, ucs_counter_t counter, uint64_t amount)
{
    ucs_count(iface->base.worker.counters, counter, amount);
}

/* ---- iface.c ---- */

ucs_status_t verbs_iface_create(uct_transport_t *base, const uct_worker_t *worker,
                                uct_iface_t **result);
void verbs_iface_destroy(uct_iface_t *base);
unsigned verbs_iface_poll(uct_iface_t *base);
ucs_status_t verbs_iface_arm(uct_iface_t *base);

/* Async lock. Gives each link in turn, unfolded. *slot starts as 0. None may be destroyed. */
verbs_link_t *verbs_next_link(verbs_iface_t *iface, size_t *slot);

/* ---- hub.c: async lock. A failure leaves the cause in errno ---- */

/* The locked memory that a worker needs for its first link. */
size_t verbs_hub_pinned_size(const verbs_port_t *port);

/* How many bounce buffers a worker's receive queue has. */
unsigned verbs_receive_count(const ucs_settings_t *settings);

/* A port's hub, with the half for one mode made if need be; or NULL. */
verbs_hub_t *verbs_hub_prepare(verbs_iface_t *iface, verbs_port_t *port, unsigned mode);
void verbs_hub_destroy(verbs_hub_t *hub);

/* Makes the queue for one adapter's transfers, unless it exists. */
bool verbs_rail_prepare(verbs_iface_t *iface, const verbs_adapter_t *adapter);

/* Appends the chunk's buffers to a list, unless that is NULL. These two need no lock. */
bool verbs_chunk_create(verbs_chunk_t *chunk, const verbs_adapter_t *adapter, unsigned count,
                        ucs_list_t *bounces);
void verbs_chunk_destroy(verbs_chunk_t *chunk);

/* ---- events.c: async lock ---- */

ucs_status_t verbs_events_watch(verbs_adapter_t *adapter);

/* ---- tick.c ---- */

void verbs_tick(ucs_timer_t *timer);
uint64_t verbs_probe_interval_ns(const verbs_iface_t *iface);

/* Long enough for an adapter to send something again twice. */
uint64_t verbs_linger_ns(const verbs_iface_t *iface);

static inline void verbs_lock(verbs_iface_t *iface)
{
    pthread_mutex_lock(&iface->lock);
}

/* Unlock, and start the tick if needs_tick is set. The second: for holders of the async lock. */
void verbs_unlock(verbs_iface_t *iface);
void verbs_unlock_async(verbs_iface_t *iface);

/* The second again, which also wakes a worker that has something to do now. */
void verbs_unlock_and_wake(verbs_iface_t *iface);

/* ---- control.c: async lock ---- */

/* A message to the other end of a link. */
verbs_control_t verbs_control_for(const verbs_link_t *link, verbs_control_kind_t kind);

/* Sends by the link's own route, if it has one. The second is for a message with no more to say. */
void verbs_control_send(const verbs_link_t *link, const verbs_control_t *message);
void verbs_control_say(const verbs_link_t *link, verbs_control_kind_t kind, uint16_t serial);

/* Only a refusal has a `why`. Through RDMA CM, any such answer rejects the request. */
void verbs_control_answer(verbs_caller_t *caller, const verbs_control_t *message,
                          verbs_control_kind_t kind, const char *why);

/* Sends a message at its MTU and, past the first rounds, at each smaller one that is usual. */
void verbs_control_try_mtus(verbs_port_t *port, const verbs_site_t *to, verbs_control_t message,
                            unsigned round);

/* Starts the timer for round 0, and for each next one. False once the deadline has passed. */
void verbs_retry_start(verbs_retry_t *retry, const verbs_iface_t *iface,
                       void (*expired)(ucs_timer_t *timer));
bool verbs_retry_again(verbs_retry_t *retry, const verbs_link_t *link);

/* The rounds that take three quarters of a second. */
#define VERBS_QUICK_ROUNDS 4

/* ---- dial.c ---- */

bool verbs_reaches(uct_iface_t *base, const uct_peer_t *peer, char why[UCT_MAX_WHY]);
ucs_status_t verbs_connect(uct_iface_t *base, const uct_peer_t *peer, uct_link_t **result,
                           char why[UCT_MAX_WHY]);

/* Async lock. Each is for a link that has a `dial`. */
void verbs_dial_take_pong(verbs_link_t *link, const verbs_port_t *port,
                          const verbs_control_t *pong);
void verbs_dial_take_verdict(verbs_link_t *link, bool is_alive);
void verbs_dial_try_next(verbs_link_t *link, const char *why);
void verbs_dial_end(verbs_link_t *link);

/* ---- setup.c: async lock ---- */

/* Sends the link's OPEN on datagrams. */
void verbs_setup_open(verbs_link_t *link);

/* Asks the peer for a path until it answers, or tells it that this end is done with one. */
void verbs_setup_request(verbs_path_t *path);
void verbs_setup_release(verbs_path_t *path);

void verbs_setup_accept_link(verbs_iface_t *iface, verbs_caller_t *caller,
                             const verbs_control_t *open);

/* Handles the kinds from VERBS_OPEN to VERBS_RELEASED, for a link that exists. */
void verbs_setup_receive(verbs_link_t *link, verbs_caller_t *caller,
                         const verbs_control_t *message);

/* ---- witness.c: async lock ---- */

#define VERBS_WITNESS_PAUSE_NS (400 * UCS_NS_PER_MS)

bool verbs_has_witness(const verbs_link_t *link, const verbs_port_t *port);

/* Asks the peer's kernel whether its process exists, unless that was asked a moment ago. */
void verbs_witness_ask(verbs_link_t *link, const verbs_port_t *port, const verbs_place_t *to);
void verbs_witness_dismiss(verbs_link_t *link);

/* ---- entry.c ---- */

/* Async lock. An entry that is unlisted is found no more, and is freed with its link. */
verbs_link_t *verbs_link_create(verbs_iface_t *iface, uint64_t token, bool is_opener);
verbs_entry_t *verbs_entry_find(const verbs_iface_t *iface, uint64_t token, bool is_opener);
void verbs_link_take_token(verbs_link_t *link, uint64_t token);
void verbs_entry_unlist(verbs_entry_t *entry);
void verbs_entry_destroy(verbs_entry_t *entry);

verbs_link_t *verbs_entry_unfold(verbs_entry_t *entry);

/* The iface's lock. An entry's link, unfolded if need be. NULL for want of memory. */
static inline verbs_link_t *verbs_entry_link(verbs_entry_t *entry)
{
    return ucs_likely(entry->link != NULL) ? entry->link : verbs_entry_unfold(entry);
}

/* The same for a holder of the async lock alone. */
verbs_link_t *verbs_entry_link_async(verbs_entry_t *entry);

/* The iface's lock. Has the tick fold a link, if its owner allows that. */
void verbs_link_fold_later(verbs_link_t *link);

/* Both locks. Folds the links that are at rest, and returns when to come again. */
uint64_t verbs_links_fold(verbs_iface_t *iface, uint64_t now);

void *verbs_fold(uct_link_t *base);
uct_link_t *verbs_unfold(void *folded);

/* ---- link.c ---- */

/* Async lock. Settling chooses the ports and the mode, and leaves a failure's cause in errno. */
bool verbs_link_settle(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                       unsigned mtu);
void verbs_link_start(verbs_link_t *link, const verbs_control_t *from_peer);
void verbs_link_destroy(verbs_link_t *link);

/* The iface's lock. Fails a link, which then drains. Only the first cause is reported. */
void verbs_link_break(verbs_link_t *link, ucs_status_t status, const char *format, ...)
    UCS_F_PRINTF(3, 4);

/* The same for a holder of the async lock alone. */
void verbs_link_fail(verbs_link_t *link, ucs_status_t status, const char *why);

/* The iface's lock. Has the worker's next poll attend to a link. */
void verbs_link_call_worker(verbs_link_t *link);

/* Both locks. Closes a link behind what it has sent. */
void verbs_link_say_goodbye(verbs_link_t *link);

/* The iface's lock. Ends a closed link if it has no more to do. */
void verbs_link_review_close(verbs_link_t *link);

/* Delivers what had to wait, and ends the links that have drained. */
unsigned verbs_links_attend(verbs_iface_t *iface);

bool verbs_is_accepting(uct_iface_t *base, uint64_t peer_id);
void verbs_close_link(uct_link_t *base);

static inline bool verbs_link_has_datagrams(const verbs_link_t *link)
{
    return link->terms.modes & VERBS_MODE_DATAGRAMS;
}

/* ---- neighbour.c ---- */

/* Names the host and PID namespace: equal among processes that see the same pids; 0 if unknown. */
uint32_t verbs_pid_space(void);

/* Async lock. If the peer is a process of this machine, its end breaks the link. */
void verbs_neighbour_watch(verbs_link_t *link, const verbs_place_t *place);
void verbs_neighbour_forget(verbs_entry_t *entry);

/* ---- window.c: the iface's lock ---- */

/* For a link that is new, or has just sent: sets `granted` to its share. */
void verbs_window_renew(verbs_link_t *link);
void verbs_window_release(verbs_link_t *link);

/* Releases the window, and has the peer told if it thinks that it has more. */
void verbs_window_recall(verbs_link_t *link);

static inline bool verbs_window_is_open(const verbs_link_t *link)
{
    return link->unhandled < link->window;
}

static inline bool verbs_credits_are_due(const verbs_link_t *link)
{
    return link->owed_credits >= link->told / 2u && !link->is_closed;
}

/* Puts the credits and the window in a send that is about to leave. */
static inline void verbs_window_tell(verbs_link_t *link, verbs_bounce_t *bounce)
{
    verbs_record_t *first = (verbs_record_t *)bounce->data;

    first->credits = (uint8_t)(link->owed_credits < UINT8_MAX ? link->owed_credits : UINT8_MAX);
    first->window = link->granted;
    link->owed_credits -= first->credits;
    link->told = link->granted;
    if (bounce == link->gathering)
        link->gathering = NULL;
}

/* ---- send.c ---- */

bool verbs_send(uct_link_t *base, unsigned type, uint64_t word, const void *body, size_t length);
void *verbs_reserve(uct_link_t *base, size_t *length);
void verbs_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length);
bool verbs_is_flushed(uct_link_t *base);

/* The iface's lock. */
void verbs_link_post(verbs_link_t *link);
void verbs_link_post_later(verbs_link_t *link);
void verbs_links_post(verbs_iface_t *iface);
void verbs_link_await_room(verbs_link_t *link);

/* The iface's lock. Queues a record of no credit behind all else. False for want of a buffer. */
bool verbs_link_queue_control(verbs_link_t *link, unsigned type);

/* The iface's lock. Whether the peer's adapter or async thread has all that the link has taken. */
bool verbs_link_is_delivered(const verbs_link_t *link);

/* The iface's lock. Whether a link that the worker waits for can go on. */
bool verbs_wait_is_over(verbs_iface_t *iface);

/* ---- connected.c: the iface's lock ---- */

verbs_bounce_t *verbs_hub_take_bounce(verbs_hub_t *hub);
void verbs_path_post(verbs_path_t *path);
void verbs_path_probe(verbs_path_t *path);
void verbs_path_release_sends(verbs_path_t *path);
unsigned verbs_hub_reap(verbs_hub_t *hub);
unsigned verbs_sends_reap(verbs_iface_t *iface);

static inline bool verbs_path_is_delivered(const verbs_path_t *path)
{
    return path == NULL || (path->completed == path->posted && ucs_list_is_empty(&path->to_post));
}

/* ---- packet.c: the iface's lock ---- */

verbs_bounce_t *verbs_bounce_allocate(size_t capacity);

bool verbs_stream_open(verbs_link_t *link);
void verbs_stream_close(verbs_link_t *link);
void verbs_stream_post(verbs_link_t *link);

/* Sends the link's receipt on its own, and perhaps asks for the peer's. */
void verbs_stream_send_receipt(verbs_link_t *link, bool wants_receipt);
verbs_receipt_t verbs_stream_receipt(const verbs_link_t *link);

/* Frees the sends that a receipt covers, and repeats those before `until` that it lacks. */
void verbs_stream_take_receipt(verbs_link_t *link, const verbs_receipt_t *receipt, uint32_t until);

/* Takes all of a hub's datagrams, for their links to deliver. */
void verbs_packets_drain(verbs_hub_t *hub);

/* The same for one batch, by the worker and without the lock. Returns how many. */
unsigned verbs_packets_poll(verbs_hub_t *hub);

/* ---- resend.c ---- */

/* The iface's lock. Has the tick look after a link until its peer has given a receipt. */
void verbs_resend_watch(verbs_link_t *link);
void verbs_resend_hurry(verbs_link_t *link);

/* Both locks. Probes the links that are due, and returns when to come again. */
uint64_t verbs_resend_tick(verbs_iface_t *iface, uint64_t now);

/* Async lock. Handles a PROBE or a RECEIPT, and what the witness has said. */
void verbs_resend_receive(verbs_link_t *link, const verbs_control_t *message);
void verbs_resend_take_verdict(verbs_link_t *link, bool is_alive);

/* ---- promote.c ---- */

/* The iface's lock. Whether the link may have paths. */
bool verbs_seat_take(verbs_link_t *link);
void verbs_seat_leave(verbs_link_t *link);

/* The iface's lock. Counts datagrams, which may earn the link a path. */
void verbs_link_note_traffic(verbs_link_t *link, unsigned packets);

/* Both locks, of which it lets go of the iface's at times. Returns when to come again. */
uint64_t verbs_seats_review(verbs_iface_t *iface, uint64_t now);

/* The worker. Follows a SWITCH that was delivered; and starts a change that is wanted. */
void verbs_link_follow_switch(verbs_link_t *link);
void verbs_link_change_over(verbs_link_t *link);

/* ---- receive.c ---- */

/* Handles one batch of a hub's receive completions, and returns how many. */
unsigned verbs_receive(verbs_hub_t *hub);

/* Returns how many sends it delivered, and says whether one has to wait for a later poll. */
unsigned verbs_deliver_backlog(verbs_link_t *link, bool *is_stuck);
void verbs_discard_backlog(verbs_link_t *link);

/* The iface's lock. Checks the head of a send that has arrived, and takes its credits. */
bool verbs_admit(verbs_link_t *link, verbs_bounce_t *bounce);

void verbs_repost(verbs_hub_t *hub);
bool verbs_path_post_receive(const verbs_path_t *path, const verbs_bounce_t *bounce);

/* ---- path.c ---- */

/* The link's path for one flow between two ports, asked for if need be. NULL if to be avoided. */
verbs_path_t *verbs_path_find(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                              unsigned flow);

/* Async lock. With a serial of 0, this end is the one to ask. */
verbs_path_t *verbs_path_create(verbs_link_t *link, verbs_port_t *port, const verbs_site_t *peer,
                                unsigned purpose, uint16_t serial);
bool verbs_path_create_qp(verbs_path_t *path);
void verbs_path_stop(verbs_path_t *path);
void verbs_path_destroy(verbs_path_t *path);

/* Async lock. Ends a path, or has the worker end it. False if messages still need it. */
bool verbs_path_retire(verbs_path_t *path);

/* Async lock. The same for one that has failed: then its link fails too. */
void verbs_path_fail(verbs_path_t *path, const char *why);

/* The iface's lock. For a path that has failed while its link's messages need it. */
void verbs_path_break_link(const verbs_path_t *path, const char *why);

/* Makes transfers avoid a path: for long if it is unreachable, and else for a moment. */
void verbs_path_avoid(verbs_path_t *path, bool is_unreachable, const char *why);

/* Async lock. Refuses the peer's reads with borrowed keys, those under way too. */
void verbs_paths_revoke(verbs_link_t *link);

static inline bool verbs_path_is_ours(const verbs_path_t *path)
{
    return path->serial % 2 == path->link->entry->is_opener;
}

/* ---- bulk.c ---- */

ucs_status_t verbs_register_buffer(uct_link_t *base, const void *address, size_t length,
                                   ucs_memory_type_t type, uct_key_t *key, void **handle);
void verbs_invalidate_buffer(uct_link_t *base, void *handle, bool abandoned);
uct_read_rank_t verbs_rank_read(uct_link_t *base, const uct_key_t *key);
ucs_status_t verbs_read(uct_link_t *base, const uct_key_t *key, size_t offset, void *to,
                        size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t verbs_write(uct_link_t *base, const uct_key_t *key, size_t offset, const void *from,
                         size_t length, ucs_memory_type_t type, uct_completion_t *completion);
ucs_status_t verbs_transfer_batch(uct_link_t *base, const uct_batch_t *batch,
                                  uct_completion_t *completion);

/* Takes the completions of reads and writes, and posts more. Fills ended_transfers. */
void verbs_bulk_advance(verbs_iface_t *iface);
bool verbs_bulk_is_due(const verbs_iface_t *iface);

/* Runs the completions of the transfers that ended: one link's, or with NULL all. */
unsigned verbs_bulk_complete(verbs_iface_t *iface, const verbs_link_t *link);

/* Ends the stripes of the link's paths that have failed. */
void verbs_bulk_review(verbs_link_t *link);

/* Ends the link's transfers, completions included, and destroys the paths that it asked for. */
void verbs_bulk_cancel(verbs_link_t *link, ucs_status_t status);

#endif

/* What the two sides of a meeting share. See meeting.h. */
#ifndef UCP_CORE_MEETING_STATE_H
#define UCP_CORE_MEETING_STATE_H

#include <ucp/core/ep.h>
#include <ucp/core/meeting.h>
#include <ucs/async/greeter.h>

#define MEETING_MAGIC 0x43574e4cu /* "LNWC" */
#define MEETING_VERSION 1

/* The body of either greeting, which a worker address follows unless the status is an error. */
typedef struct {
    uint64_t client_id;
    uint64_t channel; /* the client's end */
    int8_t status;
    uint8_t unused[7];
} introduction_t;

_Static_assert(sizeof(introduction_t) == 24, "the layout is part of the wire format");

struct ucp_listener {
    ucs_greeter_t greeter;
    ucp_worker_t *worker;
    ucs_inet_t address;
    ucp_listener_conn_handler_t on_request;
    ucp_listener_accept_handler_t on_accept;
    unsigned waiting;
    ucs_list_t link;
};

/* One side of an introduction. At the server, it is the user's connection request. */
typedef struct ucp_conn_request {
    ucs_watch_t watch;
    ucs_timer_t deadline;
    ucp_worker_t *worker;
    struct ucp_listener *listener; /* at the server, until its callback has run */
    ucp_ep_t *ep;                  /* at the client */
    introduction_t ours;
    bool has_greeted;
    ucs_status_t status;
    const char *failure;
    ucs_inet_t local;
    ucs_inet_t remote;
    ucs_list_t in_worker;
    ucs_list_t in_news;
    ucs_greeting_reader_t theirs;
} meeting_t;

static inline const introduction_t *their_introduction(const meeting_t *meeting)
{
    return (const introduction_t *)meeting->theirs.body;
}

static inline const void *their_address(const meeting_t *meeting)
{
    return their_introduction(meeting) + 1;
}

/* meeting.c */
ucs_status_t ucp_meeting_introduce(const ucp_worker_t *worker, int fd, introduction_t introduction);
ucp_ep_t *ucp_meeting_new_ep(ucp_worker_t *worker, const meeting_t *meeting, uint64_t channel,
                             const ucp_ep_params_t *params);
ucs_status_t ucp_meeting_learn_peer(ucp_ep_t *ep, const void *address);
void ucp_meeting_end(meeting_t *meeting);

/* These three need the async lock. */
meeting_t *ucp_meeting_create(ucp_worker_t *worker, int fd);
void ucp_meeting_destroy(meeting_t *meeting);
void ucp_meeting_tell_worker(meeting_t *meeting);

/* What progress does with a meeting that has news: in listener.c, and in dial.c. */
void ucp_listener_offer(meeting_t *meeting, const struct ucp_listener *listener);
void ucp_meeting_finish_dial(meeting_t *meeting);

#endif

/* The names of the protocol layer's objects, so that a lower folder can point to a higher one's. */
#ifndef UCP_BASE_TYPES_H
#define UCP_BASE_TYPES_H

#include <ucp/api/ucp.h>
#include <ucs/container/list.h>
#include <ucs/container/map.h>
#include <ucs/container/pool.h>
#include <ucs/log/log.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>
#include <uct/api/transport.h>

#include <stdatomic.h>

#define UCP_MAX_LANES UCT_MAX_TRANSPORTS

typedef struct ucp_context ucp_context_t; /* base/context.h */
typedef struct ucp_worker ucp_worker_t;   /* base/worker.h */
typedef struct ucp_request ucp_request_t; /* base/request.h */
typedef struct ucp_lane ucp_lane_t;       /* conn/lanes.h */
typedef struct ucp_peer ucp_peer_t;       /* conn/conn.h */
typedef struct ucp_conn ucp_conn_t;       /* conn/conn.h */
typedef struct ucp_ep ucp_ep_t;           /* conn/ep.h */

/* A call that waits in a queue, such as a worker's queue of what the application is to see. */
typedef struct ucp_event {
    ucs_list_t link;
    void (*run)(struct ucp_event *event);
} ucp_event_t;

/* Takes a description, a line at a time. */
typedef struct {
    void (*print)(const char *line, void *arg);
    void *arg;
} ucp_printer_t;

/* Logs what is wrong with a call, and returns UCS_ERR_INVALID_PARAM. */
ucs_status_t ucp_invalid(const char *format, ...) UCS_F_PRINTF(1, 2) __attribute__((cold));

#endif

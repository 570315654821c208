/* A job of two processes. UCP leaves it to the application to carry addresses and keys between
 * peers: MPI uses its launcher, and this uses a socket between a parent and its child. */
#ifndef EXAMPLES_PAIR_H
#define EXAMPLES_PAIR_H

#include "common.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    NOTE_MAX = 4096
};

typedef struct {
    int is_parent;
    int socket;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep; /* to the other process */
} pair_t;

static inline void send_note(const pair_t *pair, const void *note, size_t length)
{
    if (length > NOTE_MAX || send(pair->socket, note, length, MSG_NOSIGNAL) < 0)
        check(UCS_ERR_IO_ERROR, "sending a note");
}

/* Progresses while it waits, since the peer may need this worker in order to get that far. */
static inline void receive_note(const pair_t *pair, void *note, size_t room)
{
    struct pollfd readable = {.fd = pair->socket, .events = POLLIN};

    while (poll(&readable, 1, 0) == 0)
        progress(pair->worker);
    if (recv(pair->socket, note, room, 0) <= 0)
        check(UCS_ERR_CONNECTION_RESET, "receiving a note");
}

static inline void barrier(const pair_t *pair)
{
    char token = 0;

    send_note(pair, &token, 1);
    receive_note(pair, &token, 1);
}

/* Returns in both processes, each with an endpoint to the other. Each first calls `prepare`. */
static inline pair_t start_prepared_pair(uint64_t features, void (*prepare)(void))
{
    ucp_worker_attr_t self = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    char peer[NOTE_MAX];
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)peer};
    int sockets[2];
    pid_t child = -1;
    pair_t pair;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) < 0 || (child = fork()) < 0)
        check(UCS_ERR_IO_ERROR, "starting the second process");
    pair.is_parent = child != 0;
    pair.socket = sockets[pair.is_parent];
    close(sockets[!pair.is_parent]);
    if (prepare != NULL)
        prepare();
    pair.worker = make_worker(features, &pair.context);

    check(ucp_worker_query(pair.worker, &self), "ucp_worker_query");
    send_note(&pair, self.address, self.address_length);
    ucp_worker_release_address(pair.worker, self.address);
    receive_note(&pair, peer, sizeof(peer));
    check(ucp_ep_create(pair.worker, &params, &pair.ep), "ucp_ep_create");
    return pair;
}

static inline pair_t start_pair(uint64_t features)
{
    return start_prepared_pair(features, NULL);
}

/* Returns the status for main. */
static inline int finish_pair(const pair_t *pair)
{
    ucp_request_param_t param = {0};
    int child_status = 0;

    check(wait_for(pair->worker, ucp_ep_close_nbx(pair->ep, &param)), "closing");
    barrier(pair);
    ucp_worker_destroy(pair->worker);
    ucp_cleanup(pair->context);
    if (pair->is_parent)
        wait(&child_status);
    return child_status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

#endif

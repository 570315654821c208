/* The connection between the two sides, for set-up and for errors. Loopback has none. */
#ifndef PERFTEST_LINK_H
#define PERFTEST_LINK_H

#include "options.h"

typedef enum {
    PERF_FRAME_PARAMS = 1,
    PERF_FRAME_DATA,
    PERF_FRAME_ERROR,
    PERF_FRAME_DONE
} perf_frame_t;

int perf_link_accept(const perf_options_t *options);
int perf_link_connect(const perf_options_t *options);
void perf_link_open(int fd);
void perf_link_close(void);
/* Does nothing unless the link is open. */
void perf_link_send(perf_frame_t type, const void *data, size_t length);
bool perf_link_ready(void);
/* Returns a frame to free, or NULL once the peer is done. */
void *perf_link_receive(perf_frame_t type, size_t *length);

#endif

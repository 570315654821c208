/*
 * A datatype for sending parts of files among pieces of host memory, which UCP lacks and the
 * shuffle needs. It is not installed. The buffer is an array of at most UCT_MAX_SEGMENTS
 * uct_segment_t, which must live, with its descriptors, until the send ends. A memory handle, if
 * given, covers the array and all the memory that it names.
 *
 * The kernel may read the files later still, so their contents must never change. They are read
 * inside progress, which waits for the disk unless they are cached. A file that cannot be read
 * fails the message at both ends, and over TCP perhaps the connection.
 */
#ifndef UCP_BASE_SEGMENTS_H
#define UCP_BASE_SEGMENTS_H

#include <ucp/api/ucp.h>
#include <uct/api/transport.h>

#define UCP_DATATYPE_SEGMENTS ((ucp_datatype_t)0x4c57 << UCP_DATATYPE_SHIFT | 6)

#endif

/* Active messages. */
#ifndef UCP_AM_AM_H
#define UCP_AM_AM_H

#include <ucp/base/part.h>

#define UCP_MAX_AM_HEADER 8192

extern const ucp_part_t ucp_am_part;

#endif

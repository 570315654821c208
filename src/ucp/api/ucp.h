/* The UCP interface of UCX 1.22, as Laneway offers it. Programs include this file alone.
 *
 * A program makes a context (ucp_context.h), one or more workers in it (ucp_worker.h), and an
 * endpoint to each peer (ucp_ep.h, ucp_listener.h). It then starts operations, and calls
 * ucp_worker_progress until their requests end (ucp_request.h).
 *
 * Structs of parameters and attributes start with a mask. The library reads, or fills, only the
 * members whose bits the caller set there, so the others need no value. Callbacks run only on the
 * application's threads, inside its calls to the library.
 */
#ifndef UCP_API_UCP_H
#define UCP_API_UCP_H

#include <ucp/api/ucp_am.h>
#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_context.h>
#include <ucp/api/ucp_datatype.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_ep.h>
#include <ucp/api/ucp_listener.h>
#include <ucp/api/ucp_mem.h>
#include <ucp/api/ucp_request.h>
#include <ucp/api/ucp_rma.h>
#include <ucp/api/ucp_stream.h>
#include <ucp/api/ucp_tag.h>
#include <ucp/api/ucp_version.h>
#include <ucp/api/ucp_worker.h>

#endif

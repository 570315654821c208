/* What the examples share: making a worker, and waiting for an operation. */
#ifndef EXAMPLES_COMMON_H
#define EXAMPLES_COMMON_H

#include <ucp/api/ucp.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

static inline ucp_worker_h make_worker(uint64_t features, ucp_context_h *context_p)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker_params = {0};
    ucp_worker_h worker;

    check(ucp_init(&params, NULL, context_p), "ucp_init");
    check(ucp_worker_create(*context_p, &worker_params, &worker), "ucp_worker_create");
    return worker;
}

/* Yields when idle, since the peer may share this core. */
static inline void progress(ucp_worker_h worker)
{
    if (ucp_worker_progress(worker) == 0)
        sched_yield();
}

/* Takes whatever an _nbx call returned, and says how the operation ended. */
static inline ucs_status_t wait_for(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress(worker);
    ucp_request_free(request);
    return status;
}

#endif

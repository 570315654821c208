#ifndef UCP_BASE_CONTEXT_H
#define UCP_BASE_CONTEXT_H

#include <ucp/base/part.h>

#include <pthread.h>

struct ucp_config {
    ucs_settings_t settings;
};

/* A transport that the context may have, or why it has not. */
typedef struct {
    const char *name;
    uct_transport_t *transport;
    char absence[UCT_MAX_WHY];
} ucp_resource_t;

/* Nothing here changes after ucp_init but the list of mappings, so workers share no lock. */
struct ucp_context {
    uint64_t features;
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    bool is_shared;
    bool has_domains; /* it has opened the memory domains */
    unsigned fork_generation;
    char name[UCP_ENTITY_NAME_MAX];
    const ucp_part_t *const *parts;         /* by id */
    const struct ucp_rndv_way *const *ways; /* see proto/rndv.h; the last is NULL */
    void (*expect_rma)(void);               /* called whenever a key is packed or unpacked */
    void (*pack_address)(const ucp_worker_t *worker, bool network_only, void *packed);
    unsigned resource_count;
    ucp_resource_t resources[UCP_MAX_LANES]; /* best first */
    uint32_t caps;                           /* each UCT_CAP_* that some open transport has */
    bool has_rdma;        /* one of them reads and writes memory across a network */
    pthread_mutex_t lock; /* for `mappings` */
    ucs_list_t mappings;  /* what ucp_mem_map has mapped */
    bool has_listener_key;
    ucs_key_t listener_key; /* for encrypted listeners, and for connecting to them */
    ucs_settings_t settings;
};

/* In a forked child, the objects of the parent's context must be left alone. */
bool ucp_context_is_inherited(const ucp_context_t *context);

/* Whether worker/progress_thread.h serves the context's workers. */
static inline bool ucp_context_has_progress_thread(const ucp_context_t *context)
{
    return context->settings.progress_thread &&
           (context->features & (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64));
}

/* Copies a name given by the user or, if there is none, makes one from the object's address. */
void ucp_set_name(char name[UCP_ENTITY_NAME_MAX], const char *given, const void *object);

#endif

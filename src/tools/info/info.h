#ifndef INFO_H
#define INFO_H

#include <uct/api/transport.h>

enum {
    INFO_MAX_LANES = 24,
    INFO_TEXT_SIZE = 400
};

typedef enum {
    INFO_LOCAL,
    INFO_NETWORK,
    INFO_GPU
} info_kind_t;

/* A transport or a memory domain. It holds no pointer, so a child process can fill it in. */
typedef struct {
    char name[32];
    char bulk_name[32]; /* the lane for large data, or empty */
    info_kind_t kind;
    bool is_active;
    char why_inactive[INFO_TEXT_SIZE];
    ucs_memory_type_t memory_type; /* of a domain's device memory */
    unsigned device_count;
    uct_netdev_t devices[UCT_MAX_NETDEVS];
} info_lane_t;

typedef struct {
    unsigned count;
    info_lane_t lanes[INFO_MAX_LANES];
} info_inventory_t;

typedef enum {
    INFO_OK,
    INFO_ABSENT,
    INFO_WARNING,
    INFO_FAILED
} info_state_t;

typedef struct {
    info_state_t state;
    char detail[INFO_TEXT_SIZE];
    const char *remedy;
} info_finding_t;

/* What two processes do to try a lane. */
typedef struct {
    const char *transports; /* for UCX_TLS */
    const char *device;     /* for UCX_NET_DEVICES, or NULL */
    const char *counter;    /* must grow, to prove that the lane carried the bytes; or NULL */
    ucs_memory_type_t memory_type;
    bool is_loopback;
} info_trial_t;

typedef enum {
    INFO_PEER_SELF,
    INFO_PEER_INTRA,
    INFO_PEER_INTER
} info_peer_t;

/* Which objects of UCP to make and describe. */
typedef struct {
    bool context, worker, endpoint;
    const char *memory;     /* SIZE[,TYPE] to allocate, or NULL */
    const char *features;   /* letters from INFO_FEATURE_LETTERS */
    const char *transports; /* in place of UCX_TLS, or NULL */
    info_peer_t peer;
} info_objects_t;

#define INFO_FEATURE_LETTERS "adermstwx"

/* objects.c. `prefix` is a client's prefix for settings, or NULL. Returns whether all were made. */
bool info_print_objects(const info_objects_t *wanted, const char *prefix);

/* build.c */
void info_print_build(void);
void info_print_build_options(void);
void info_print_system(void);
void info_print_topology(void);
bool info_print_copy_bandwidth(void);

/* devices.c. Listing a domain's devices starts its driver. */
void info_take_inventory(const ucs_settings_t *settings, info_inventory_t *inventory);
void info_print_devices(const info_inventory_t *inventory, const char *only, bool json);

/* doctor.c. Returns whether nothing failed. */
bool info_run_doctor(const ucs_settings_t *settings, bool json);

/* live.c. Asking exits with a message if the process does not answer. */
char *info_ask_process(pid_t pid);
void info_print_process(char *answer, bool json);

/* child.c. Maps zeroed memory that children share, for munmap to free; or exits. */
void *info_share(size_t size);

/* Runs work(0, arg) to work(count - 1, arg), each in a process. False, with why, if one fails. */
bool info_run_children(unsigned count, void (*work)(unsigned rank, void *arg), void *arg,
                       char why[INFO_TEXT_SIZE]);

/* trial.c. The finding has no remedy. A warning means that another lane stood in. */
info_finding_t info_try_lane(const info_trial_t *trial);

#endif

/* The memory domains of this process, and the question of whose a pointer is. */
#ifndef UCT_DEVICE_DOMAIN_H
#define UCT_DEVICE_DOMAIN_H

#include <ucs/config/settings.h>
#include <uct/api/memory_domain.h>

BEGIN_C_DECLS

#define UCT_MAX_DOMAINS 8
#define UCT_DOMAIN_NAME_SIZE 16
#define UCT_FAILURE_SIZE 320

typedef struct {
    uct_memory_domain_t ops; /* with the defaults of module.c filled in */
    char name[UCT_DOMAIN_NAME_SIZE];
    bool is_active;
    char why_inactive[UCT_FAILURE_SIZE];
} uct_domain_t;

typedef struct {
    const uct_domain_t *domain; /* NULL for memory that the CPU can use as it is */
    uct_md_memory_t md;         /* `type` is always set */
    uct_md_extent_t extent;     /* of a memory handle, if it has one; else its length is 0 */
} uct_memory_t;

typedef struct {
    const uct_domain_t *domain;
    void *address;
    void *cookie;
} uct_allocation_t;

/* Each context opens the domains. The first chooses them, by its settings, and starts no driver. */
ucs_status_t uct_domains_open(const ucs_settings_t *settings);
void uct_domains_close(void);

/* Every installed domain, active or not. NULL past the last. */
const uct_domain_t *uct_domain_at(unsigned index);

/* A bit for host memory and for each type of an active domain. */
uint64_t uct_memory_types(void);

/* Whether `transports`, from UCX_TLS, allows the domain's IPC lane, and it has one. */
bool uct_domain_has_ipc(const uct_domain_t *domain, unsigned transports);

/*
 * Finds out what memory an address is in: by asking each active domain or, if the type is known,
 * only its domain. Device memory comes back ready for copies. A failure is logged.
 */
ucs_status_t uct_memory_detect(const void *address, ucs_memory_type_t type, uct_memory_t *memory);

/* Allocates device memory of any type that an active domain has. A failure is logged. */
ucs_status_t uct_memory_allocate(ucs_memory_type_t type, size_t length,
                                 uct_allocation_t *allocation);
void uct_memory_release(const uct_allocation_t *allocation);

/* What uct_md_fail last recorded on this thread. */
const char *uct_md_failure(void);

/* Names this process among those that share device memory. Random, and new after a fork. */
uint64_t uct_process_id(void);

END_C_DECLS

#endif

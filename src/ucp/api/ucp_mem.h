/* Mapped memory and its keys. The owner maps a range and packs a key; the application carries the
 * key and the address to a peer, which unpacks the key for the calls in ucp_rma.h. */
#ifndef UCP_API_UCP_MEM_H
#define UCP_API_UCP_MEM_H

#include <ucp/api/ucp_def.h>

#include <stdio.h>

BEGIN_C_DECLS

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = UCS_BIT(2),
    UCP_MEM_MAP_PARAM_FIELD_PROT = UCS_BIT(3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = UCS_BIT(4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = UCS_BIT(5)
};

enum {
    UCP_MEM_MAP_NONBLOCK = UCS_BIT(0),       /* hint: leave the pages untouched for now */
    UCP_MEM_MAP_ALLOCATE = UCS_BIT(1),       /* the library allocates; `address` is only a hint */
    UCP_MEM_MAP_FIXED = UCS_BIT(2),          /* allocate at exactly this page-aligned address */
    UCP_MEM_MAP_SYMMETRIC_RKEY = UCS_BIT(3), /* hint: every process maps a like range */
    UCP_MEM_MAP_LOCK = UCS_BIT(4)            /* populate and pin the pages; excludes NONBLOCK */
};

enum {
    UCP_MEM_MAP_PROT_LOCAL_READ = UCS_BIT(0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE = UCS_BIT(1),
    UCP_MEM_MAP_PROT_REMOTE_READ = UCS_BIT(8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = UCS_BIT(9)
};

typedef struct ucp_mem_map_params {
    uint64_t field_mask;              /* ucp_mem_map_params_field */
    void *address;                    /* any alignment; required unless allocating or importing */
    size_t length;                    /* may be 0; required unless importing */
    unsigned flags;                   /* UCP_MEM_MAP_NONBLOCK and its kin */
    unsigned prot;                    /* UCP_MEM_MAP_PROT_ bits; default all */
    ucs_memory_type_t memory_type;    /* default: detected, or host when allocating */
    const void *exported_memh_buffer; /* import this; see UCP_MEMH_PACK_FLAG_EXPORT */
} ucp_mem_map_params_t;

/* Maps, allocates or imports a range, for all workers of the context. Ranges may overlap. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

/* Frees the memory too if the library allocated it. Peers must have finished with it. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ATTR_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = UCS_BIT(2)
};

typedef struct ucp_mem_attr {
    uint64_t field_mask; /* ucp_mem_attr_field */
    void *address;
    size_t length; /* at least what was asked for */
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Makes a trial allocation and describes it. mem_spec is a size, or a size and a memory type, as in
 * "4m,cuda". */
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED /* it will be accessed soon */
} ucp_mem_advice_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = UCS_BIT(2)
};

typedef struct ucp_mem_advise_params {
    uint64_t field_mask; /* ucp_mem_advise_params_field; all are required */
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

/* A hint about a part of a mapping. It never changes the contents. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = UCS_BIT(0)
};

enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = UCS_BIT(0) /* pack for a peer's ucp_mem_map, not as a key */
};

typedef struct ucp_memh_pack_params {
    uint64_t field_mask; /* ucp_memh_pack_params_field */
    uint64_t flags;      /* ucp_memh_pack_flags */
} ucp_memh_pack_params_t;

/* Packs a key into a new buffer, for ucp_memh_buffer_release to free. UCX 1.22 does this
 * only with the EXPORT flag, so a portable program packs its keys with ucp_rkey_pack. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p);

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask; /* 0 */
} ucp_memh_buffer_release_params_t;

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/* Makes a key for use on this endpoint. The packed bytes are needed only during the call. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

/* Call it after the operations that use the key have ended, and before its worker is destroyed. */
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* Gives a local pointer to the peer's address, valid while the key lives. An error means that loads
 * and stores cannot reach this memory. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask; /* 0 */
} ucp_rkey_compare_params_t;

/* Orders two keys of one worker as memcmp would. With a result of 0, either can stand in for the
 * other. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result);

END_C_DECLS

#endif

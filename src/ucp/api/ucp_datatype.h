/* Datatypes: how a buffer and a count turn into bytes. Sender and receiver may use different ones.
 */
#ifndef UCP_API_UCP_DATATYPE_H
#define UCP_API_UCP_DATATYPE_H

#include <ucp/api/ucp_def.h>

BEGIN_C_DECLS

/* The low bits of a ucp_datatype_t give its class. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1, /* reserved: no call makes one */
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = UCS_MASK(UCP_DATATYPE_SHIFT)
};

/* The buffer holds `count` elements of this size, one after another. */
#define ucp_dt_make_contig(element_size) \
    (UCP_DATATYPE_CONTIG | (ucp_datatype_t)(element_size) << UCP_DATATYPE_SHIFT)

/* The buffer is an array of `count` ucp_dt_iov_t, which must live until the operation ends. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)

typedef struct ucp_dt_iov {
    void *buffer;
    size_t length; /* bytes; with 0, buffer is not looked at */
} ucp_dt_iov_t;

/* Many puts in one call. The buffer is a ucp_dt_local_sgl_t, and ucp_request_param_t.remote a
 * ucp_dt_remote_sgl_t, with `count` entries in each array. The two structs are needed only during
 * the call, their arrays until the operation ends. */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = UCS_BIT(0),
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = UCS_BIT(2),
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = UCS_BIT(3),
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = UCS_BIT(4)
};

typedef struct {
    uint64_t field_mask; /* ucp_dt_local_sgl_field */
    void *const *buffers;
    const size_t *lengths; /* bytes */
    ucp_mem_h const *memhs;
    const size_t *counts;  /* how often each entry repeats */
    const size_t *strides; /* bytes from one repeat to the next */
} ucp_dt_local_sgl_t;

enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = UCS_BIT(0),
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = UCS_BIT(2)
};

typedef struct {
    uint64_t field_mask; /* ucp_dt_remote_sgl_field */
    const uint64_t *remote_addrs;
    const size_t *lengths; /* bytes */
    ucp_rkey_h const *rkeys;
} ucp_dt_remote_sgl_t;

/* A datatype that the application packs itself. Each operation calls one start function when it is
 * posted, passes the state that it returned to the others, and calls finish exactly once. Offsets
 * and lengths count packed bytes. */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    /* Returns how many bytes it wrote, which may be fewer than max_length. */
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    /* An error becomes the status of the receive. */
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

/* Copies the table. `context` goes to the start functions. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p);

/* Frees a generic datatype, and does nothing for other classes. */
void ucp_dt_destroy(ucp_datatype_t datatype);

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = UCS_BIT(0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER = UCS_BIT(1),
    UCP_DATATYPE_ATTR_FIELD_COUNT = UCS_BIT(2)
};

typedef struct ucp_datatype_attr {
    uint64_t field_mask; /* ucp_datatype_attr_field */
    size_t packed_size;  /* the bytes that a send of buffer and count would carry */
    const void *buffer;  /* in: needed unless the type is contiguous */
    size_t count;        /* in: default 1 */
} ucp_datatype_attr_t;

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

END_C_DECLS

#endif

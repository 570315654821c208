/* A user's buffer of any datatype, read or written as a sequence of bytes, in order. */
#ifndef UCP_BASE_BUFFER_H
#define UCP_BASE_BUFFER_H

#include <ucp/base/segments.h>
#include <ucp/base/types.h>
#include <ucs/sys/copy.h>

typedef enum {
    UCP_BUFFER_CONTIGUOUS,
    UCP_BUFFER_IOV,
    UCP_BUFFER_SEGMENTS, /* see ucp/base/segments.h */
    UCP_BUFFER_GENERIC,
    UCP_BUFFER_DEVICE,  /* memory that the CPU cannot use; see ucp_device_ops_t */
    UCP_BUFFER_IMPORTED /* another process's memory, which could not be mapped */
} ucp_buffer_kind_t;

typedef struct {
    char *base;
    size_t length;
    size_t offset; /* the bytes packed or unpacked so far */
    uint8_t kind;
    uint8_t memory_type;
    union {
        struct {
            const ucp_dt_iov_t *entry;
            size_t entry_offset;
        } iov;
        struct {
            size_t count; /* of the array at `base` */
            uint64_t region;
        } segments;
        struct {
            const struct ucp_generic_type *type;
            void *state;
        } generic;
        uct_mapping_t *mapping;
        struct ucp_device_buffer *device;
    };
} ucp_buffer_t;

/* What a device buffer does in place of copying. The buffer is always that of a request. */
typedef struct {
    /* Asks the drivers. adopt(), in the same call, takes this answer instead of asking again. */
    bool (*is_host)(const void *address, const ucp_request_param_t *param);

    /* Makes a host buffer a device buffer, if it is one. `entries` is NULL if it is contiguous. */
    ucs_status_t (*adopt)(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count,
                          const ucp_request_param_t *param);

    /* As ucp_buffer_pack, _unpack and _finish, except that packing may have nothing ready yet. */
    ucs_status_t (*pack)(ucp_buffer_t *buffer, void *to, size_t *length);
    ucs_status_t (*unpack)(ucp_buffer_t *buffer, const void *from, size_t length);
    void (*finish)(ucp_buffer_t *buffer);

    /*
     * For the send at the head of its queue: whether its first bytes have yet to leave the device.
     */
    bool (*is_fetching)(ucp_request_t *send);

    /*
     * False if no copy is in flight. Otherwise the request gains a part until there is none, and
     * then `resume` is called, if it is given and the operation has not been stopped.
     */
    bool (*wait)(ucp_request_t *request, void (*resume)(ucp_request_t *request));
} ucp_device_ops_t;

/* gpu/ sets this at the first ucp_init. */
extern const ucp_device_ops_t *ucp_device_ops __attribute__((visibility("hidden")));

/* Not 0 while the process has a GPU driver, which then has to be asked about buffers. */
extern uint32_t ucp_detects_devices __attribute__((visibility("hidden")));

static inline bool ucp_buffer_is_on_device(const ucp_buffer_t *buffer)
{
    return ucs_unlikely(buffer->kind == UCP_BUFFER_DEVICE);
}

/* Whether contiguous memory is this process's host memory. It may ask a driver. */
bool ucp_buffer_is_host(const void *address, size_t length, const ucp_request_param_t *param);

/* Whether the arguments of a call describe one range of bytes, and if so its length. */

static UCS_F_ALWAYS_INLINE bool ucp_buffer_is_contiguous(const void *address, size_t count,
                                                         const ucp_request_param_t *param,
                                                         size_t *length)
{
    *length = count;
    if ((param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE) &&
        ((param->datatype & UCP_DATATYPE_CLASS_MASK) != UCP_DATATYPE_CONTIG ||
         __builtin_mul_overflow(count, param->datatype >> UCP_DATATYPE_SHIFT, length)))
        return false;
    return ucs_likely(address != NULL) || *length == 0;
}

static UCS_F_ALWAYS_INLINE bool ucp_memory_is_in_doubt(const ucp_request_param_t *param)
{
    return ucs_unlikely(
        (param->op_attr_mask & (UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH)) |
        ucp_detects_devices);
}

/* Whether the arguments of a call describe contiguous host memory, and if so its length. */
static UCS_F_ALWAYS_INLINE bool ucp_buffer_is_plain(const void *address, size_t count,
                                                    const ucp_request_param_t *param,
                                                    size_t *length)
{
    return ucp_buffer_is_contiguous(address, count, param, length) &&
           (!ucp_memory_is_in_doubt(param) || ucp_buffer_is_host(address, *length, param));
}

static inline void ucp_buffer_init_host(ucp_buffer_t *buffer, const void *address, size_t length)
{
    buffer->base = (char *)address;
    buffer->length = length;
    buffer->offset = 0;
    buffer->kind = UCP_BUFFER_CONTIGUOUS;
    buffer->memory_type = UCS_MEMORY_TYPE_HOST;
}

/* For entries of host memory, which last as long as the buffer. */
ucs_status_t ucp_buffer_init_iov(ucp_buffer_t *buffer, const ucp_dt_iov_t *entries, size_t count);

/* The part of ucp_buffer_init for all that is not known to be contiguous host memory. */
ucs_status_t ucp_buffer_init_any(ucp_buffer_t *buffer, const void *address, size_t count,
                                 const ucp_request_param_t *param, bool for_sending);

/* Sets a buffer up from the arguments of a call. After an error it is empty. */
static UCS_F_ALWAYS_INLINE ucs_status_t ucp_buffer_init(ucp_buffer_t *buffer, const void *address,
                                                        size_t count,
                                                        const ucp_request_param_t *param,
                                                        bool for_sending)
{
    size_t length;

    if (ucs_unlikely(!ucp_buffer_is_plain(address, count, param, &length)))
        return ucp_buffer_init_any(buffer, address, count, param, for_sending);
    ucp_buffer_init_host(buffer, address, length);
    return UCS_OK;
}

/* Ends a generic datatype's state or a device's copies. It may be called again. */
void ucp_buffer_finish(ucp_buffer_t *buffer);

static inline size_t ucp_buffer_left(const ucp_buffer_t *buffer)
{
    return buffer->length - buffer->offset;
}

/* The next bytes, where the CPU can reach them in one piece; *length may come back lower. */
void *ucp_buffer_span(ucp_buffer_t *buffer, size_t *length);

/*
 * The next spans, up to `room` of them and *length bytes. Returns how many, and sets *length. That
 * is none if they are so short that copying them together would be quicker.
 */
size_t ucp_buffer_spans(ucp_buffer_t *buffer, struct iovec *spans, size_t room, size_t *length);

/* Passes over bytes of the last spans, or of the next segment. */
void ucp_buffer_skip(ucp_buffer_t *buffer, size_t length);

/* Copies out the next *length bytes, at most what is left. It may lower *length. */
ucs_status_t ucp_buffer_pack(ucp_buffer_t *buffer, void *to, size_t *length);

/* Copies in the next bytes, at most what is left. `from` may be the span itself, already filled. */
ucs_status_t ucp_buffer_unpack(ucp_buffer_t *buffer, const void *from, size_t length);

/* The size of the elements that a stream receive must not split. */
size_t ucp_element_size(const ucp_request_param_t *param);

/* segments.c: what ucp_buffer_init and ucp_buffer_pack do for UCP_DATATYPE_SEGMENTS */
ucs_status_t ucp_segments_init(ucp_buffer_t *buffer, const uct_segment_t *segments, size_t count,
                               const struct ucp_mem *memh);
ucs_status_t ucp_segments_pack(ucp_buffer_t *buffer, void *to, size_t *length);

/* The next bytes that lie in one segment, and at most `limit`. Some must be left. */
uct_segment_t ucp_segments_next(const ucp_buffer_t *buffer, size_t limit);

#endif

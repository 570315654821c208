/*
 * A memory domain: one vendor's device memory, behind a table of operations.
 *
 * A domain is a shared object named liblaneway_md_NAME.so that exports `uct_memory_domain`.
 * Staging, the import cache and the protocols are written once, above this table. docs/modules.md
 * is the guide.
 *
 * Any thread may call any operation, but a queue is used by one thread at a time. An operation that
 * fails returns uct_md_fail(), so that the cause reaches the user. It logs nothing itself.
 */
#ifndef UCT_MEMORY_DOMAIN_H_
#define UCT_MEMORY_DOMAIN_H_

#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only if an existing field does. New operations are appended, and `size` tells. */
#define UCT_MD_VERSION 1

#define UCT_MD_HANDLE_SIZE 96

/* Where a buffer lives. It starts zeroed; `detect` and `bind` fill it. */
typedef struct uct_md_memory {
    ucs_memory_type_t type;
    int device;       /* The device's index in this process */
    uint64_t context; /* Buffers with equal contexts share queues and imports. Never reused */
    uint64_t own[5];  /* The domain's notes */
} uct_md_memory_t;

/* The piece of memory that one handle exports. All fields together identify it in its process. */
typedef struct uct_md_extent {
    uint64_t base;
    uint64_t length;
    uint64_t id;     /* Differs for different memory that is later allocated at the same place */
    uint32_t device; /* The exporter's index of the device */
    uint32_t route;  /* The domain's number for the way in which such memory is shared */
} uct_md_extent_t;

/* What `route_flags` says of the extents of a route. */
enum {
    /* An import may be the destination of a copy, so the initiator of a put can make that. */
    UCT_MD_ROUTE_WRITABLE = 1 << 0,

    /*
     * They are chunks of virtual memory, and a buffer may span many. `find_extent` is asked about
     * each. `import_extent` finds `import->address` set, to a place within `reserve_addresses`,
     * and maps the chunk there.
     */
    UCT_MD_ROUTE_CHUNKS = 1 << 1,

    /* An import must be closed before its exporter frees the memory. */
    UCT_MD_ROUTE_CLOSES_FIRST = 1 << 2
};

/* Travels to another process of the same machine, perhaps along with a descriptor. */
typedef struct uct_md_handle {
    uint8_t bytes[UCT_MD_HANDLE_SIZE];
} uct_md_handle_t;

typedef struct uct_md_import {
    void *address; /* Of the extent's first byte */
    uint64_t own[2];
} uct_md_import_t;

typedef struct uct_md_staging {
    void *host;   /* For the CPU */
    void *device; /* The same bytes, for `copy` */
    size_t length;
} uct_md_staging_t;

typedef struct uct_md_device_info {
    char name[128];
    char pci_address[16]; /* Such as 0000:3b:00.0, or empty */
} uct_md_device_info_t;

typedef enum uct_md_direction {
    UCT_MD_TO_HOST,      /* From the device to staging memory */
    UCT_MD_TO_DEVICE,    /* From staging memory to the device */
    UCT_MD_INSIDE_DEVICE /* Between the device and an import, or memory that it can reach */
} uct_md_direction_t;

typedef struct uct_md_copy {
    void *to;
    const void *from;
    size_t length;
} uct_md_copy_t;

/* Device memory as the CPU sees it. */
typedef struct uct_md_cpu_mapping {
    void *address; /* Of the first byte that was asked for */
    uint64_t own[3];
} uct_md_cpu_mapping_t;

/* The user's choices among ways that a domain may have. */
enum {
    UCT_MD_PREFER_EVENTS = 1 << 0,     /* UCX_GPU_EVENTS */
    UCT_MD_PREFER_COPY_ENGINE = 1 << 1 /* UCX_GPU_COPY_ENGINE */
};

/* `name`, `memory_types`, `detect` and `copy` are required. The rest have the stated defaults. */
typedef struct uct_memory_domain {
    uint32_t version;          /* UCT_MD_VERSION */
    uint32_t size;             /* sizeof(uct_memory_domain_t) */
    const char *name;          /* At most 15 characters. The lanes are NAME_copy and NAME_ipc */
    uint64_t memory_types;     /* A bit for each ucs_memory_type_t that is this domain's */
    uint64_t cpu_memory_types; /* Those of them that the CPU and system calls can use as they are */

    /* Whether the machine shows a sign of such a device. Must be quick. Default: true. */
    bool (*is_installed)(void);

    /*
     * Loads the vendor's library, but starts no driver. Called when the first context is made, and
     * again, with no `close` between, in a forked child. Default: nothing.
     */
    ucs_status_t (*open)(void);

    /* Called when the last context goes, after every queue and import. Default: nothing. */
    void (*close)(void);

    /* May start the driver. UCS_ERR_NO_ELEM past the last device. Default: no devices listed. */
    ucs_status_t (*query_device)(int device, uct_md_device_info_t *info);

    /*
     * Whether an address is this domain's. It is asked about host buffers too, so it makes one
     * query, and starts nothing: a driver that is not running owns no memory.
     */
    bool (*detect)(const void *address, uct_md_memory_t *memory);

    /*
     * Readies detected memory for copies: sets `context`, and orders later access after the
     * application's synchronous copies. Default: `context` is `device`.
     */
    ucs_status_t (*bind)(const void *address, uct_md_memory_t *memory);

    /* False once the application has reset or destroyed it. Default: true. */
    bool (*context_is_alive)(uint64_t context);

    /* On the calling thread's device. May start the driver. Default: unsupported. */
    ucs_status_t (*allocate)(ucs_memory_type_t type, size_t length, void **address, void **cookie);
    void (*release)(void *address, void *cookie);

    /* A queue may outlive its context. Default: a NULL queue. */
    ucs_status_t (*queue_create)(const uct_md_memory_t *memory, void **queue);
    void (*queue_destroy)(void *queue);

    /* Pinned host memory of `staging->length` bytes. Default: ordinary memory. */
    ucs_status_t (*staging_allocate)(void *queue, uct_md_staging_t *staging);
    void (*staging_release)(void *queue, const uct_md_staging_t *staging);

    /* Starts a copy of at least one byte. Copies may finish in any order. */
    ucs_status_t (*copy)(void *queue, uct_md_direction_t direction, void *to, const void *from,
                         size_t length, void **ticket);

    /*
     * UCS_INPROGRESS, or the copy's result, after which the ticket is spent and the device has let
     * go of both buffers. Default: UCS_OK, for a `copy` that is synchronous.
     */
    ucs_status_t (*copy_test)(void *queue, void *ticket);

    /* Whether queues of `memory` can read `other`, in this process. Default: equal contexts. */
    bool (*can_reach)(const uct_md_memory_t *memory, const uct_md_memory_t *other,
                      const void *other_address);

    /* Names the extent around an address, for every large message. Default: no IPC lane. */
    ucs_status_t (*find_extent)(const uct_md_memory_t *memory, const void *address,
                                uct_md_extent_t *extent);

    /*
     * Called only when a peer lacks the extent. The handle starts zeroed and `*descriptor` as -1.
     * The caller closes a descriptor that is returned.
     */
    ucs_status_t (*export_extent)(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  uct_md_handle_t *handle, int *descriptor);

    /*
     * Maps another process's extent for the queues of `memory`. The descriptor stays the caller's.
     * UCS_ERR_ALREADY_EXISTS means that an older import is in the way, and UCS_ERR_NO_MEMORY that
     * room is short: the caller closes imports and tries again. UCS_ERR_UNREACHABLE means that no
     * extent of that device and route can be imported, and any other error that this one cannot.
     */
    ucs_status_t (*import_extent)(const uct_md_memory_t *memory, const uct_md_extent_t *extent,
                                  const uct_md_handle_t *handle, int descriptor,
                                  uct_md_import_t *import);

    /* An import may outlive its context. */
    void (*close_import)(uint64_t context, const uct_md_import_t *import, size_t length);

    /*
     * For a network adapter: a dma-buf, which the caller closes, that holds `address` at `*offset`.
     * Default: unsupported.
     */
    ucs_status_t (*export_dmabuf)(const uct_md_memory_t *memory, const void *address, size_t length,
                                  int *descriptor, uint64_t *offset);

    /*
     * Pins `staging->length` bytes of shared memory at `staging->host`, which start on a page, and
     * sets `staging->device`. Default: none, and the CPU copies what is staged between processes.
     */
    ucs_status_t (*pin)(void *queue, uct_md_staging_t *staging);
    void (*unpin)(void *queue, const uct_md_staging_t *staging);

    /* UCT_MD_ROUTE_* for a route, which comes from a peer and may be any number. Default: none. */
    unsigned (*route_flags)(uint32_t route);

    /* Addresses with no memory behind them, for UCT_MD_ROUTE_CHUNKS. They outlive contexts. */
    ucs_status_t (*reserve_addresses)(const uct_md_memory_t *memory, size_t length, void **address);
    void (*free_addresses)(void *address, size_t length);

    /*
     * Starts several UCT_MD_INSIDE_DEVICE copies, with one ticket. After an error none is running,
     * and after UCS_ERR_UNSUPPORTED each goes to `copy`. Default: that.
     */
    ucs_status_t (*copy_batch)(void *queue, const uct_md_copy_t *copies, size_t count,
                               void **ticket);

    /* Gives UCT_MD_PREFER_*, before `open`. Default: nothing. */
    void (*configure)(unsigned preferences);

    /*
     * Whether `map_for_cpu` is worth trying; asked for each small buffer, so it must be quick.
     * Unless the memory `is_registered`, it may be freed while mapped, and a mapping must not keep
     * it allocated. Default: false. The other three are called by one thread at a time.
     */
    bool (*may_map_for_cpu)(const uct_md_memory_t *memory, bool is_registered);

    /* Maps a range that lies within one extent, and within one aligned 2 MiB. */
    ucs_status_t (*map_for_cpu)(const uct_md_memory_t *memory, void *address, size_t length,
                                bool is_registered, uct_md_cpu_mapping_t *mapping);
    void (*unmap_for_cpu)(const uct_md_cpu_mapping_t *mapping);

    /* Copies to or from a mapping, or returns false for memcpy to do it. Default: false. */
    bool (*copy_by_cpu)(const uct_md_cpu_mapping_t *mapping, uct_md_direction_t direction, void *to,
                        const void *from, size_t length);
} uct_memory_domain_t;

/* Each module defines this. */
extern __attribute__((visibility("default"))) const uct_memory_domain_t uct_memory_domain;

/* Records, for this thread, what failed and what the user can do about it. Returns `status`. */
ucs_status_t uct_md_fail(ucs_status_t status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

typedef struct uct_md_symbol {
    const char *name;
    void *slot; /* The address of a function pointer */
    bool optional;
} uct_md_symbol_t;

/* Loads a vendor's library for good, and fills the slots. A missing optional symbol gives NULL. */
ucs_status_t uct_md_load_library(const char *soname, const uct_md_symbol_t *symbols, size_t count);

/* An entry for the member of `table` that is named as the function, after any renaming macro. */
#define UCT_MD_STRING(text) #text
#define UCT_MD_SYMBOL(table, function, is_optional)               \
    {                                                             \
        UCT_MD_STRING(function), &(table).function, (is_optional) \
    }

/* Declares that member. */
#define UCT_MD_FUNCTION(function) __typeof__(function) *(function)

#ifdef __cplusplus
}
#endif

#endif

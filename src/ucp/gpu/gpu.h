/*
 * GPU memory, for the folders above. Tags, active messages and streams need none of this: a device
 * buffer is packed and unpacked like any other, through pinned memory (buffer.c, staging.c), and a
 * rendezvous finds the quicker ways (ipc.c, relay.c) in its table.
 */
#ifndef UCP_GPU_GPU_H
#define UCP_GPU_GPU_H

#include <ucp/gpu/staging.h>
#include <ucp/proto/rndv.h>

extern const ucp_part_t ucp_gpu_part;
extern const ucp_rndv_way_t ucp_gpu_ipc_way;
extern const ucp_rndv_way_t ucp_gpu_relay_way;

/* Opens the memory domains for a context; and closes them, also after an error. */
ucs_status_t ucp_gpu_open(ucp_context_t *context);
void ucp_gpu_close(ucp_context_t *context);

/* Prints the domains' lines of ucp_context_print_info. */
void ucp_gpu_print(const ucp_context_t *context, unsigned first_number, FILE *stream);

/* Waits for the copies of a worker that is being destroyed, which ends their requests. */
void ucp_gpu_drain(ucp_worker_t *worker);

/*
 * Finds what memory an address is in. It asks the drivers, unless `param` says. Errors are logged.
 */
ucs_status_t ucp_gpu_classify(const void *address, const ucp_request_param_t *param,
                              uct_memory_t *memory);

/* Makes a contiguous host buffer a device buffer, if `memory` is a device's. */
ucs_status_t ucp_gpu_adopt(ucp_buffer_t *buffer, const uct_memory_t *memory);

/*
 * Sets up a buffer for a peer's access to a region of memory of some type. After an error, which
 * UCS_MEMORY_TYPE_UNKNOWN also gives, the buffer is empty.
 */
ucs_status_t ucp_gpu_init_in_region(ucp_buffer_t *buffer, uint64_t address, size_t length,
                                    ucs_memory_type_t type);

ucp_copy_engine_t *ucp_gpu_engine(const ucp_worker_t *worker);

/* For one who has started a copy or an import: no event announces its end, so progress looks. */
void ucp_gpu_keep_polling(ucp_worker_t *worker);

/*
 * For a worker with deferred work that wants to sleep. True if that work is waiting for a device,
 * and an alarm will wake it: soon, so any other deferred work does not wait long either.
 */
bool ucp_gpu_set_alarm(ucp_worker_t *worker);

/*
 * Makes a local peer's device memory usable in copies with `key->local`. As uct_import_acquire,
 * except that *import stays NULL if the memory is this process's, where `address` serves as it is.
 */
ucs_status_t ucp_gpu_reach(ucp_conn_t *conn, const uct_import_key_t *key, uint64_t address,
                           uct_import_t **import);

/* Reads a few bytes from any memory, waiting for the device. */
ucs_status_t ucp_gpu_read(ucp_worker_t *worker, const void *address, size_t length,
                          const uct_memory_t *memory, void *to);

/*
 * Reads a word of 4 or 8 bytes on a device into `former`, lets `change` alter a copy, and writes
 * that back, waiting for the device. It is atomic against other such calls, but not against
 * kernels.
 */
ucs_status_t ucp_gpu_update_word(ucp_worker_t *worker, uint64_t address, size_t size,
                                 ucs_memory_type_t type,
                                 void (*change)(const void *arg, void *word), const void *arg,
                                 void *former);

#endif

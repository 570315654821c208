/*
 * What an application does with a GPU, through the vendor's own library, real or double. It shares
 * no code with Laneway's modules. A call that must work and does not ends the process.
 */
#ifndef GPU_APP_H
#define GPU_APP_H

#include <ucs/memory/memory_type.h>

#include <stdbool.h>
#include <stddef.h>

BEGIN_C_DECLS

typedef enum {
    GPU_DEVICE,
    GPU_MANAGED,
    GPU_PINNED,
    GPU_VMM, /* CUDA and ROCm: virtual memory, in chunks of GPU_CHUNK_SIZE */
    /* CUDA only. */
    GPU_VMM_UNSHAREABLE,
    GPU_VMM_FABRIC,
    GPU_POOL, /* the default one */
    GPU_POOL_SHAREABLE,
    GPU_POOL_FABRIC
} gpu_kind_t;

#define GPU_CHUNK_SIZE ((size_t)2 << 20)

static inline size_t gpu_whole_chunks(size_t size)
{
    return (size + GPU_CHUNK_SIZE - 1) / GPU_CHUNK_SIZE * GPU_CHUNK_SIZE;
}

typedef struct {
    const char *name;
    const char *library;
    ucs_memory_type_t device_type;
    ucs_memory_type_t managed_type;

    /* Loads and starts the runtime. Returns the number of GPUs; with 0, nothing else may follow. */
    int (*start)(void);
    void (*stop)(void);
    void (*select)(int device); /* for the calling thread */
    void *(*allocate)(gpu_kind_t kind, size_t size);
    void (*release)(gpu_kind_t kind, void *address, size_t size);

    /* The vendor's "synchronous" copy, and a wait for all work on the selected device. */
    void (*copy)(void *to, const void *from, size_t size);
    void (*synchronize)(void);

    /* Gives a chunk of GPU_VMM memory other memory at the same address. */
    void (*replace_chunk)(void *address);

    /* CUDA only. The device must then be selected again. */
    void (*reset)(void);
} gpu_app_t;

extern const gpu_app_t gpu_app_cuda;
extern const gpu_app_t gpu_app_rocm;
extern const gpu_app_t gpu_app_ze;

/* The vendors that were built, ending with NULL. */
extern const gpu_app_t *const gpu_apps[];

/* NULL for one that was not built. */
const gpu_app_t *gpu_app_find(const char *name);

bool gpu_app_load(const char *library);
void *gpu_app_symbol(const char *library, const char *name);
void gpu_app_check(int result, const char *call);

/* A vendor's function, after any renaming macro, without linking its library. */
#define GPU_STRING(text) #text
#define GPU_FUNCTION(library, function) \
    ((__typeof__(&(function)))gpu_app_symbol(library, GPU_STRING(function)))
#define GPU_MUST(call) gpu_app_check((int)(call), #call)

#define CUDA(function) GPU_FUNCTION("libcuda.so.1", function)
#define HSA(function) GPU_FUNCTION("libhsa-runtime64.so.1", function)
#define ZE(function) GPU_FUNCTION("libze_loader.so.1", function)

END_C_DECLS

#endif

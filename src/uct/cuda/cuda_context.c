/* Finding the application's context for a buffer, and noticing when it has been reset. */
#include "cuda_md.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* Time enough for a copy within the largest GPU. */
#define LEGACY_PATIENCE_US 250000
#define LEGACY_POLL_US 50

pthread_mutex_t uct_cuda_closing = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Newest first. Readers take no lock: records stay until the domain closes. */
static _Atomic(uct_cuda_context_t *) contexts;

bool uct_cuda_context_is_alive(uint64_t opaque)
{
    uct_cuda_context_t *context = uct_cuda_context(opaque);

    if (!context->is_dead &&
        uct_cuda_buffer_id((CUdeviceptr)context->witness) != context->witness_id)
        context->is_dead = true;
    return !context->is_dead;
}

bool uct_cuda_enter_if_alive(uct_cuda_context_t *context)
{
    return uct_cuda_context_is_alive((uintptr_t)context) &&
           uct_cuda_enter(context->handle) == UCS_OK;
}

bool uct_cuda_primary_is_active(CUdevice device)
{
    unsigned flags;
    int is_active = 0;

    return uct_cuda.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == CUDA_SUCCESS &&
           is_active;
}

static uct_cuda_context_t *find_context(CUcontext handle, unsigned long long id)
{
    for (uct_cuda_context_t *context = contexts; context != NULL; context = context->next) {
        /* A primary context keeps its handle over a reset. */
        if (context->handle == handle && context->id == id && !context->is_dead &&
            (id != 0 || uct_cuda_context_is_alive((uintptr_t)context)))
            return context;
    }
    return NULL;
}

static ucs_status_t add_context(CUcontext handle, unsigned long long id,
                                uct_cuda_context_t **context_p)
{
    uct_cuda_context_t *context = calloc(1, sizeof(*context));
    if (context == NULL)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "out of host memory");

    ucs_status_t status = uct_cuda_enter(handle);
    if (status == UCS_OK) {
        status = UCT_CUDA_CALL(cuCtxGetDevice, &context->device);
        if (status == UCS_OK)
            status = UCT_CUDA_CALL(cuMemHostAlloc, &context->witness, 1, 0);
        uct_cuda_leave();
    }
    if (status != UCS_OK) {
        free(context);
        return status;
    }

    context->handle = handle;
    context->id = id;
    context->maps_dmabufs = uct_cuda_maps_dmabufs(context->device);
    context->witness_id = uct_cuda_buffer_id((CUdeviceptr)context->witness);
    context->next = contexts;
    contexts = context;
    *context_p = context;
    return UCS_OK;
}

/* VMM and pool memory belong to no context. Any on its device will do, but none is created. */
static ucs_status_t choose_context(int ordinal, CUcontext *handle)
{
    CUdevice device;
    ucs_status_t status = UCT_CUDA_CALL(cuDeviceGet, &device, ordinal);
    if (status != UCS_OK)
        return status;

    CUdevice current_device;
    if (uct_cuda.cuCtxGetCurrent(handle) == CUDA_SUCCESS && *handle != NULL &&
        uct_cuda.cuCtxGetDevice(&current_device) == CUDA_SUCCESS && current_device == device)
        return UCS_OK;

    if (uct_cuda_primary_is_active(device) &&
        uct_cuda.cuDevicePrimaryCtxRetain(handle, device) == CUDA_SUCCESS) {
        /* The application's reference keeps it. */
        uct_cuda.cuDevicePrimaryCtxRelease(device);
        return UCS_OK;
    }

    for (uct_cuda_context_t *context = contexts; context != NULL; context = context->next) {
        if (context->device == device && uct_cuda_context_is_alive((uintptr_t)context)) {
            *handle = context->handle;
            return UCS_OK;
        }
    }
    return uct_md_fail(UCS_ERR_NO_DEVICE,
                       "GPU %d has no context; call cudaSetDevice(%d) before using its memory",
                       ordinal, ordinal);
}

/* For memory in the host's RAM: a GPU that has a context and may use it, preferably the current. */
static ucs_status_t choose_device(const void *address, int *ordinal, CUcontext *handle)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUdevice first = 0;
    int count = 0;

    uct_cuda.cuCtxGetDevice(&first);
    uct_cuda.cuDeviceGetCount(&count);
    for (int i = 0; i < count; i++) {
        unsigned long long access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

        /* The call refuses a pool's memory, for which any GPU has to do. */
        *ordinal = location.id = (first + i) % count;
        if (uct_cuda.cuMemGetAccess != NULL)
            uct_cuda.cuMemGetAccess(&access, &location, (CUdeviceptr)address);
        if (access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
            choose_context(*ordinal, handle) == UCS_OK)
            return UCS_OK;
    }
    return uct_md_fail(UCS_ERR_NO_DEVICE,
                       "it lies in the host's RAM, and no GPU that is in use may "
                       "read and write it; call cuMemSetAccess for one");
}

/*
 * Copies end soon. What takes longer is a kernel, which may be waiting for this very message, and
 * behind which the application cannot have counted on a copy.
 */
static ucs_status_t await_legacy_stream(void)
{
    CUresult result;

    for (int waited = 0;
         (result = uct_cuda.cuStreamQuery(CU_STREAM_LEGACY)) == CUDA_ERROR_NOT_READY;
         waited += 2 * LEGACY_POLL_US) {
        if (waited >= LEGACY_PATIENCE_US)
            return UCS_OK;
        usleep(LEGACY_POLL_US); /* which the kernel's timer slack doubles */
    }
    return uct_cuda_check(result, "cuStreamQuery");
}

/* A "synchronous" cudaMemcpy may still be running when the application hands its buffer over. */
static ucs_status_t sync_memops(uct_cuda_context_t *context, const void *address, bool has_owner)
{
    if (!has_owner && context->syncs_memops)
        return UCS_OK;

    ucs_status_t status = uct_cuda_enter(context->handle);
    if (status != UCS_OK)
        return status;

    unsigned value = 1;
    if (uct_cuda.cuPointerSetAttribute(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                       (CUdeviceptr)address) != CUDA_SUCCESS) {
        /* VMM memory takes a flag on the context, which covers only the copies that follow. */
        unsigned flags;
        bool is_set = uct_cuda.cuCtxSetFlags != NULL &&
                      uct_cuda.cuCtxGetFlags(&flags) == CUDA_SUCCESS &&
                      uct_cuda.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS) == CUDA_SUCCESS;
        status = await_legacy_stream();
        context->syncs_memops = is_set && status == UCS_OK;
    }
    uct_cuda_leave();
    return status;
}

ucs_status_t uct_cuda_bind(const void *address, uct_md_memory_t *memory)
{
    CUcontext handle = (CUcontext)(uintptr_t)memory->own[UCT_CUDA_CONTEXT];
    bool has_owner = handle != NULL;
    ucs_status_t status = has_owner ? UCS_OK
                          : memory->device == UCT_CUDA_ON_HOST
                              ? choose_device(address, &memory->device, &handle)
                              : choose_context(memory->device, &handle);
    if (status != UCS_OK)
        return status;

    unsigned long long id = 0;
    if (uct_cuda.cuCtxGetId != NULL && uct_cuda.cuCtxGetId(handle, &id) != CUDA_SUCCESS)
        id = 0;

    uct_cuda_context_t *context = find_context(handle, id);
    if (context == NULL) {
        pthread_mutex_lock(&lock);
        context = find_context(handle, id);
        status = context == NULL ? add_context(handle, id, &context) : UCS_OK;
        pthread_mutex_unlock(&lock);
        if (context == NULL)
            return status;
    }

    memory->context = (uintptr_t)context;
    return memory->own[UCT_CUDA_SYNC_MEMOPS] ? UCS_OK : sync_memops(context, address, has_owner);
}

void uct_cuda_forget_contexts(void)
{
    pthread_mutex_init(&uct_cuda_closing, NULL);
    pthread_mutex_init(&lock, NULL);
    contexts = NULL;
}

void uct_cuda_release_contexts(void)
{
    uct_cuda_context_t *context = atomic_exchange(&contexts, NULL);

    while (context != NULL) {
        if (uct_cuda_enter_if_alive(context)) {
            uct_cuda.cuMemFreeHost(context->witness);
            uct_cuda_leave();
        }
        uct_cuda_context_t *next = context->next;
        free(context);
        context = next;
    }
}

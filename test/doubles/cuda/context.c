/* Starting the driver, devices, and the stack of contexts that each thread has. */
#include "cuda_double.h"

#include <stdio.h>

#define STACK_DEPTH 16

/* From CUDA 13.3 on. */
#define ATTRIBUTE_DMA_BUF_MMAP ((CUdevice_attribute)152)

const char double_vendor[] = "cuda";

static bool is_started;
static bool is_forked;
static unsigned long long last_context_id;
static struct CUctx_st primaries[DOUBLE_MAX_DEVICES];
static int primary_references[DOUBLE_MAX_DEVICES];

static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void double_after_fork(void)
{
    is_forked = is_started;
}

CUresult cuda_begin(bool must_fail)
{
    if (double_mode("stub"))
        return CUDA_ERROR_STUB_LIBRARY;
    if (!is_started || is_forked)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (double_mode("exiting"))
        return CUDA_ERROR_DEINITIALIZED;
    return must_fail ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUcontext cuda_current(void)
{
    return depth == 0 ? NULL : stack[depth - 1];
}

int cuda_current_device(void)
{
    return double_physical_device(cuda_current()->ordinal);
}

CUresult cuda_begin_in_context(bool must_fail)
{
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;
    return cuda_current() == NULL       ? CUDA_ERROR_INVALID_CONTEXT
           : !cuda_current()->is_active ? CUDA_ERROR_CONTEXT_IS_DESTROYED
                                        : CUDA_SUCCESS;
}

static CUresult begin_on_device(bool must_fail, CUdevice device)
{
    CUresult result = cuda_begin(must_fail);

    return result == CUDA_SUCCESS && (device < 0 || device >= double_device_count())
               ? CUDA_ERROR_INVALID_DEVICE
               : result;
}

void cuda_unsafe_call(const char *name)
{
    double_require(!double_mode("capturing") || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
                   "%s spoils another thread's graph capture", name);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode previous = capture_mode;

    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    switch (error) {
    case CUDA_ERROR_INVALID_VALUE:
        *name = "CUDA_ERROR_INVALID_VALUE";
        return CUDA_SUCCESS;
    case CUDA_ERROR_ALREADY_MAPPED:
        *name = "CUDA_ERROR_ALREADY_MAPPED";
        return CUDA_SUCCESS;
    case CUDA_ERROR_UNKNOWN:
        *name = "CUDA_ERROR_UNKNOWN";
        return CUDA_SUCCESS;
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuInit(unsigned flags)
{
    DOUBLE_CALL;
    double_add("inits", 1);
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (double_mode("no_device"))
        return CUDA_ERROR_NO_DEVICE;
    is_started |= !must_fail;
    return must_fail ? CUDA_ERROR_UNKNOWN : cuda_begin(false);
}

CUresult cuDeviceGetCount(int *count)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS)
        *count = double_device_count();
    return result;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, ordinal);
    if (result == CUDA_SUCCESS)
        *device = ordinal;
    return result;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result != CUDA_SUCCESS || attribute != ATTRIBUTE_DMA_BUF_MMAP ||
        !double_mode("dmabuf_mmap"))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *value = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result == CUDA_SUCCESS)
        snprintf(name, (size_t)length, "CUDA double %d", double_physical_device(device));
    return result;
}

CUresult cuDeviceGetPCIBusId(char *address, int length, CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result == CUDA_SUCCESS)
        snprintf(address, (size_t)length, "0000:%02X:00.0", 0xA0 + double_physical_device(device));
    return result;
}

static void activate(CUcontext context, int ordinal)
{
    *context = (struct CUctx_st){.is_active = true, .ordinal = ordinal, .id = ++last_context_id};
    double_add("contexts", 1);
}

static void deactivate(CUcontext context)
{
    cuda_finish_synchronous(NULL);
    for (double_region_t *region = double_regions(); region != NULL;) {
        double_region_t *next = region->next;
        if (region->owner == context)
            double_free(region);
        region = next;
    }
    cuda_destroy_streams(context);
    context->is_active = false;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result != CUDA_SUCCESS)
        return result;
    if (!primaries[device].is_active)
        activate(&primaries[device], device);
    primary_references[device]++;
    double_add("live.context_references", 1);
    *context = &primaries[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result != CUDA_SUCCESS)
        return result;
    double_require(primary_references[device] > 0, "a primary context was released too often");
    double_add("live.context_references", -1);
    if (--primary_references[device] == 0)
        deactivate(&primaries[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result == CUDA_SUCCESS)
        deactivate(&primaries[device]);
    return result;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result == CUDA_SUCCESS) {
        *flags = primaries[device].flags;
        *is_active = primaries[device].is_active;
    }
    return result;
}

static void push(CUcontext context)
{
    double_require(depth < STACK_DEPTH, "contexts are pushed and not popped");
    double_require(context->is_active, "a destroyed context was made current");
    stack[depth++] = context;
}

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                     CUdevice device)
#else
CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device)
#endif
{
    DOUBLE_CALL;
    CUresult result = begin_on_device(must_fail, device);
    if (result == CUDA_SUCCESS) {
        *context = double_object_create("live.contexts", sizeof(**context));
        activate(*context, device);
        push(*context);
    }
    return result;
}

CUresult cuCtxDestroy(CUcontext context)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        deactivate(context);
        double_object_destroy(context);
        depth -= cuda_current() == context;
    }
    return result;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS || context == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    push(context);
    double_add("live.pushed_contexts", 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result != CUDA_SUCCESS)
        return result;
    double_require(depth > 0, "a context was popped but not pushed");
    depth--;
    if (context != NULL)
        *context = stack[depth];
    double_add("live.pushed_contexts", -1);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        depth -= depth > 0;
        if (context != NULL)
            push(context);
    }
    return result;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS)
        *context = cuda_current();
    return result;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS)
        *device = cuda_current()->ordinal;
    return result;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin(must_fail);
    if (result == CUDA_SUCCESS) {
        double_require(context != NULL && context->is_active, "a destroyed context was queried");
        *id = context->id;
    }
    return result;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS)
        *flags = cuda_current()->flags;
    return result;
}

CUresult cuCtxSetFlags(unsigned flags)
{
    DOUBLE_CALL;
    CUresult result = cuda_begin_in_context(must_fail);
    if (result == CUDA_SUCCESS)
        cuda_current()->flags = flags;
    return result;
}

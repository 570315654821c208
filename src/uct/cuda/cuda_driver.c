/* Loading the CUDA driver, and calling it from any thread. */
#include "cuda_md.h"

uct_cuda_driver_t uct_cuda;

/* The application's, between uct_cuda_enter and uct_cuda_leave. */
static _Thread_local CUstreamCaptureMode saved_mode;

#define SYMBOL(function, is_optional) UCT_MD_SYMBOL(uct_cuda, function, is_optional),

ucs_status_t uct_cuda_load(void)
{
    static const uct_md_symbol_t symbols[] = {
        {"cuMemcpyBatchAsync", &uct_cuda.copy_batch_12, true},
        {"cuMemcpyBatchAsync_v2", &uct_cuda.copy_batch_13, true},
        UCT_CUDA_FUNCTIONS(SYMBOL)};

    return uct_md_load_library("libcuda.so.1", symbols, sizeof(symbols) / sizeof(symbols[0]));
}

bool uct_cuda_is_fault(CUresult result)
{
    return result == CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_LAUNCH_TIMEOUT ||
           result == CUDA_ERROR_ASSERT || result == CUDA_ERROR_ECC_UNCORRECTABLE ||
           result == CUDA_ERROR_NVLINK_UNCORRECTABLE ||
           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

ucs_status_t uct_cuda_check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return UCS_OK;

    const char *name = NULL;
    if (uct_cuda.cuGetErrorName(result, &name) != CUDA_SUCCESS || name == NULL)
        name = "an error";

    ucs_status_t status = UCS_ERR_IO_ERROR;
    const char *advice = "";
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        status = UCS_ERR_NO_MEMORY;
        break;
    case CUDA_ERROR_ALREADY_MAPPED:
        status = UCS_ERR_ALREADY_EXISTS;
        break;
    case CUDA_ERROR_NO_DEVICE:
        status = UCS_ERR_NO_DEVICE;
        advice = "; no GPU is visible, check nvidia-smi and CUDA_VISIBLE_DEVICES";
        break;
    case CUDA_ERROR_STUB_LIBRARY:
        status = UCS_ERR_NO_DEVICE;
        advice = "; libcuda.so.1 is the toolkit's stub, take its folder off the library path";
        break;
    case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
    case CUDA_ERROR_INVALID_DEVICE:
        status = UCS_ERR_UNREACHABLE;
        advice = "; the two GPUs have no peer access, check nvidia-smi topo -p2p r and "
                 "CUDA_VISIBLE_DEVICES";
        break;
    default:
        if (uct_cuda_is_fault(result))
            advice = "; the GPU has faulted, perhaps in a kernel, and no later transfer on this "
                     "context can succeed. Restart the process, and look with compute-sanitizer";
        break;
    }
    return uct_md_fail(status, "%s gave %s (%d)%s", call, name, (int)result, advice);
}

ucs_status_t uct_cuda_enter(CUcontext handle)
{
    saved_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ucs_status_t status = UCT_CUDA_CALL(cuCtxPushCurrent, handle);
    if (status == UCS_OK)
        uct_cuda.cuThreadExchangeStreamCaptureMode(&saved_mode);
    return status;
}

void uct_cuda_leave(void)
{
    CUcontext popped;

    uct_cuda.cuThreadExchangeStreamCaptureMode(&saved_mode);
    uct_cuda.cuCtxPopCurrent(&popped);
}

unsigned long long uct_cuda_buffer_id(CUdeviceptr address)
{
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void *output = &id;

    return uct_cuda.cuPointerGetAttributes(1, &attribute, &output, address) == CUDA_SUCCESS ? id
                                                                                            : 0;
}

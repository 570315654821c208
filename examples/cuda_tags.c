/* GPU buffers: memory from cudaMalloc goes into the same calls as any other. */
#include "pair.h"

#include <cuda_runtime_api.h>

enum {
    COUNT = 1 << 20,
    TAG = 1,
    NO_GPU = 77
};

static void check_cuda(cudaError_t error, const char *what)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    static int numbers[COUNT];
    ucp_request_param_t param = {0};
    void *on_gpu;
    int gpus = 0;

    /* CUDA may start after UCP, and has to start after the fork. */
    pair_t pair = start_pair(UCP_FEATURE_TAG);
    cudaError_t error = cudaGetDeviceCount(&gpus);
    if (error != cudaSuccess || gpus == 0) {
        if (pair.is_parent)
            printf("no GPU: %s\n", cudaGetErrorString(error));
        finish_pair(&pair);
        return NO_GPU;
    }
    check_cuda(cudaSetDevice(pair.is_parent % gpus), "cudaSetDevice");
    check_cuda(cudaMalloc(&on_gpu, sizeof(numbers)), "cudaMalloc");

    if (pair.is_parent) {
        long sum = 0;
        void *request = ucp_tag_recv_nbx(pair.worker, on_gpu, sizeof(numbers), TAG, -1, &param);
        check(wait_for(pair.worker, request), "receiving");
        check_cuda(cudaMemcpy(numbers, on_gpu, sizeof(numbers), cudaMemcpyDefault), "cudaMemcpy");
        for (int i = 0; i < COUNT; i++)
            sum += numbers[i];
        printf("the sum is %ld\n", sum);
    } else {
        for (int i = 0; i < COUNT; i++)
            numbers[i] = i;
        /* A kernel or an asynchronous copy that fills the buffer would have to end first. */
        check_cuda(cudaMemcpy(on_gpu, numbers, sizeof(numbers), cudaMemcpyDefault), "cudaMemcpy");
        void *request = ucp_tag_send_nbx(pair.ep, on_gpu, sizeof(numbers), TAG, &param);
        check(wait_for(pair.worker, request), "sending");
    }

    check_cuda(cudaFree(on_gpu), "cudaFree");
    return finish_pair(&pair);
}

/* The doubles are only worth something while they stay strict. */
#include "config.h"
#include "fixture.h"

#ifdef HAVE_CUDA
#include <cuda.h>
#endif
#ifdef HAVE_ROCM
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#endif
#ifdef HAVE_ZE
#include <level_zero/ze_api.h>
#endif

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

namespace gpu_test
{
namespace
{

void on_double(const std::string &vendor, const std::function<void(Rank &, Gpu &)> &body)
{
    run_alone({}, [&](Rank &rank) {
        Gpu gpu(vendor);
        gpu.reset_count("calls");
        gpu.start();
        body(rank, gpu);
        EXPECT_GT(gpu.count("live"), 0) << "the bodies release nothing";
        gpu.set_mode("quiet_leaks");
    });
}

/* Starts the double in a process of its own, since a fork would stop it. */
void expect_abort(const std::string &vendor, const char *message,
                  const std::function<void(Gpu &)> &mistake)
{
    run_alone({}, [&](Rank &rank) {
        Gpu gpu(vendor);
        gpu.reset_count("calls");
        pid_t child = fork();
        if (child == 0) {
            rlimit no_core = {};
            setrlimit(RLIMIT_CORE, &no_core);
            gpu.start();
            mistake(gpu);
            _exit(0);
        }
        int status = 0;
        waitpid(child, &status, 0);
        EXPECT_NE(status, 0);
        EXPECT_TRUE(contains(rank.take_output(), message));
    });
}

TEST(Doubles, DeviceMemoryFaultsAndCopiesAreBoundsChecked)
{
    for (const std::string &vendor : vendors()) {
        expect_abort(vendor, "", [](Gpu &gpu) {
            *static_cast<volatile char *>(gpu.app.allocate(GPU_DEVICE, 8)) = 1;
        });
        expect_abort(vendor, "overruns", [](Gpu &gpu) {
            char bytes[101];
            gpu.app.copy(bytes, gpu.app.allocate(GPU_DEVICE, 100), sizeof(bytes));
        });
        expect_abort(vendor, "not allocated", [](Gpu &gpu) {
            char byte;
            void *freed = gpu.app.allocate(GPU_DEVICE, 100);
            gpu.app.release(GPU_DEVICE, freed, 100);
            gpu.app.copy(&byte, freed, 1);
        });
    }
}

#ifdef HAVE_CUDA
CUdeviceptr cuda_memory(Gpu &gpu, gpu_kind_t kind = GPU_DEVICE)
{
    return reinterpret_cast<CUdeviceptr>(gpu.app.allocate(kind, 4 * MiB));
}

TEST(Doubles, CudaCopiesLandLateAndSynchronousOnesLater)
{
    on_double("cuda", [](Rank &, Gpu &gpu) {
        CUdeviceptr device = cuda_memory(gpu);
        char one = 1, seen = 9;
        CUstream stream;
        CUevent event;
        GPU_MUST(CUDA(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING));
        GPU_MUST(CUDA(cuEventCreate)(&event, 0));
        GPU_MUST(CUDA(cuMemcpyHtoD)(device, &one, 1));
        for (char expected : {0, 1}) {
            GPU_MUST(CUDA(cuMemcpyAsync)(reinterpret_cast<CUdeviceptr>(&seen), device, 1, stream));
            GPU_MUST(CUDA(cuEventRecord)(event, stream));
            EXPECT_EQ(CUDA(cuEventQuery)(event), CUDA_ERROR_NOT_READY);
            EXPECT_NE(seen, expected);
            GPU_MUST(CUDA(cuStreamSynchronize)(stream));
            EXPECT_EQ(seen, expected);
            unsigned on = 1;
            GPU_MUST(CUDA(cuPointerSetAttribute)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device));
        }

        CUevent foreign;
        gpu.app.select(1);
        GPU_MUST(CUDA(cuEventCreate)(&foreign, 0));
        EXPECT_EQ(CUDA(cuEventRecord)(foreign, stream), CUDA_ERROR_INVALID_HANDLE);
        GPU_MUST(CUDA(cuCtxSetCurrent)(nullptr));
        EXPECT_EQ(CUDA(cuEventCreate)(&foreign, 0), CUDA_ERROR_INVALID_CONTEXT);
    });
}

TEST(Doubles, CudaRefusesWhatTheDriverRefuses)
{
    on_double("cuda", [](Rank &, Gpu &gpu) {
        CUipcMemHandle handle;
        CUdeviceptr device = cuda_memory(gpu), mapped;
        for (gpu_kind_t kind : {GPU_MANAGED, GPU_PINNED, GPU_VMM, GPU_POOL}) {
            EXPECT_EQ(CUDA(cuIpcGetMemHandle)(&handle, cuda_memory(gpu, kind)),
                      CUDA_ERROR_INVALID_VALUE);
        }
        GPU_MUST(CUDA(cuIpcGetMemHandle)(&handle, device));
        EXPECT_EQ(CUDA(cuIpcOpenMemHandle)(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                  CUDA_ERROR_INVALID_CONTEXT);

        char host[100];
        int fd;
        unsigned type;
        EXPECT_EQ(CUDA(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                              reinterpret_cast<CUdeviceptr>(host)),
                  CUDA_ERROR_INVALID_VALUE);
        GPU_MUST(CUDA(cuMemHostRegister)(host, 60, 0));
        EXPECT_EQ(CUDA(cuMemHostRegister)(host + 50, 50, 0),
                  CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        EXPECT_EQ(CUDA(cuMemGetHandleForAddressRange)(&fd, device + 1, 4096,
                                                      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                  CUDA_ERROR_INVALID_VALUE);
    });
}

TEST(Doubles, AStaleCudaImportShowsOldDataAndBlocksTheNewOne)
{
    Job job;
    job.start = Start::worker;
    job.settings["UCX_MEMORY_DOMAINS"] = "none";
    run(job, [](Rank &rank) {
        Gpu gpu("cuda");
        gpu.reset_count("calls");
        gpu.start();
        CUdeviceptr first = 0, again = 0;
        for (char generation : {1, 2}) {
            CUdeviceptr device = cuda_memory(gpu);
            CUipcMemHandle handle;
            GPU_MUST(CUDA(cuMemcpyHtoD)(device, &generation, 1));
            GPU_MUST(CUDA(cuIpcGetMemHandle)(&handle, device));
            gpu.app.synchronize();
            std::string theirs = rank.gather({handle.reserved, sizeof(handle)})[rank.next];
            memcpy(&handle, theirs.data(), sizeof(handle));
            for (CUdeviceptr *mapped : {&first, &again}) {
                EXPECT_EQ(
                    CUDA(cuIpcOpenMemHandle)(mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                    generation == 1 ? CUDA_SUCCESS : CUDA_ERROR_ALREADY_MAPPED);
            }
            char seen = 0;
            GPU_MUST(CUDA(cuMemcpyDtoH)(&seen, first, 1));
            EXPECT_EQ(seen, 1);
            EXPECT_EQ(first, again);
            EXPECT_NE(first, device);
            rank.barrier();
            GPU_MUST(CUDA(cuMemFree)(device));
        }
        GPU_MUST(CUDA(cuIpcCloseMemHandle)(first));
        GPU_MUST(CUDA(cuIpcCloseMemHandle)(again));
        gpu.stop();
        EXPECT_EQ(gpu.count("live"), 0);
    });
}

TEST(Doubles, CudaAbortsOnUndefinedBehaviour)
{
    expect_abort("cuda", "obsolete", [](Gpu &gpu) {
        reinterpret_cast<void (*)()>(gpu_app_symbol(gpu.app.library, "cuMemAlloc"))();
    });
    expect_abort("cuda", "while a copy uses it", [](Gpu &gpu) {
        CUdeviceptr device = cuda_memory(gpu);
        CUstream stream;
        CUDA(cuStreamCreate)(&stream, 0);
        CUDA(cuMemcpyAsync)(device, device + 8, 8, stream);
        CUDA(cuMemFree)(device);
    });
    expect_abort("cuda", "destroyed stream", [](Gpu &gpu) {
        CUstream stream;
        CUDA(cuStreamCreate)(&stream, 0);
        gpu.app.reset();
        CUDA(cuStreamDestroy)(stream);
    });
}
#endif

#ifdef HAVE_ROCM
hsa_agent_t owner_of(void *address)
{
    hsa_amd_pointer_info_t info = {};
    info.size = sizeof(info);
    GPU_MUST(HSA(hsa_amd_pointer_info)(address, &info, nullptr, nullptr, nullptr));
    return info.agentOwner;
}

TEST(Doubles, RocmIsAsExactAsTheRuntime)
{
    on_double("rocm", [](Rank &, Gpu &gpu) {
        char *device = static_cast<char *>(gpu.app.allocate(GPU_DEVICE, 10000));
        hsa_agent_t agent = owner_of(device);
        hsa_amd_ipc_memory_t handle;
        EXPECT_EQ(HSA(hsa_amd_ipc_memory_create)(device, 9999, &handle),
                  HSA_STATUS_ERROR_INVALID_ARGUMENT);
        EXPECT_EQ(HSA(hsa_amd_ipc_memory_create)(device + 1, 10000, &handle),
                  HSA_STATUS_ERROR_INVALID_ARGUMENT);

        char host[8];
        void *locked = nullptr;
        hsa_signal_t signal;
        GPU_MUST(HSA(hsa_amd_memory_lock)(host, sizeof(host), nullptr, 0, &locked));
        EXPECT_NE(locked, host);
        GPU_MUST(HSA(hsa_signal_create)(1, 0, nullptr, &signal));
        gpu.fail("copy");
        for (size_t size : {0, 8}) {
            GPU_MUST(HSA(hsa_amd_memory_async_copy)(device, agent, locked, agent, size, 0, nullptr,
                                                    signal));
            for (int poll = 0; poll < 20; poll++) {
                HSA(hsa_signal_load_scacquire)(signal);
            }
            EXPECT_EQ(HSA(hsa_signal_load_scacquire)(signal), size == 0 ? 1 : -1);
        }
    });
}

TEST(Doubles, RocmAbortsOnAGpuFault)
{
    auto copy_from = [](Gpu &gpu, void *source) {
        void *device = gpu.app.allocate(GPU_DEVICE, 8);
        hsa_agent_t agent = owner_of(device);
        hsa_signal_t signal;
        HSA(hsa_signal_create)(1, 0, nullptr, &signal);
        HSA(hsa_amd_memory_async_copy)(device, agent, source, agent, 8, 0, nullptr, signal);
    };
    expect_abort("rocm", "pageable", [&](Gpu &gpu) {
        char host[8];
        copy_from(gpu, host);
    });
    expect_abort("rocm", "has no access", [&](Gpu &gpu) {
        void *pinned = gpu.app.allocate(GPU_PINNED, 8);
        hsa_agent_t first = owner_of(gpu.app.allocate(GPU_DEVICE, 8));
        HSA(hsa_amd_agents_allow_access)(1, &first, nullptr, pinned);
        gpu.app.select(1);
        copy_from(gpu, pinned);
    });
}
#endif

#ifdef HAVE_ZE
struct LevelZeroObjects {
    LevelZeroObjects()
    {
        uint32_t one = 1;
        ze_context_desc_t description = {ZE_STRUCTURE_TYPE_CONTEXT_DESC, nullptr, 0};
        GPU_MUST(ZE(zeDriverGet)(&one, &driver));
        GPU_MUST(ZE(zeDeviceGet)(driver, &one, &device));
        GPU_MUST(ZE(zeContextCreate)(driver, &description, &context));
    }

    void *open(Gpu &gpu, bool with_own_descriptor, ze_result_t expected) const
    {
        ze_ipc_mem_handle_t handle = {};
        void *mapped = nullptr;
        GPU_MUST(ZE(zeMemGetIpcHandle)(context, gpu.app.allocate(GPU_DEVICE, 4 * MiB), &handle));
        if (with_own_descriptor) {
            int fd;
            memcpy(&fd, handle.data, sizeof(fd));
            fd = dup(fd);
            memcpy(handle.data, &fd, sizeof(fd));
        }
        EXPECT_EQ(ZE(zeMemOpenIpcHandle)(context, device, handle, 0, &mapped), expected);
        return mapped;
    }

    ze_driver_handle_t driver = nullptr;
    ze_device_handle_t device = nullptr;
    ze_context_handle_t context = nullptr;
};

TEST(Doubles, LevelZeroNeedsARealDescriptor)
{
    on_double("ze", [](Rank &, Gpu &gpu) {
        LevelZeroObjects objects;
        objects.open(gpu, false, ZE_RESULT_ERROR_INVALID_ARGUMENT);
        objects.open(gpu, true, ZE_RESULT_SUCCESS);
    });
}

TEST(Doubles, LevelZeroAbortsOnUndefinedBehaviour)
{
    expect_abort("ze", "stype", [](Gpu &) {
        ze_context_desc_t untyped = {};
        ze_context_handle_t context;
        ZE(zeContextCreate)(LevelZeroObjects().driver, &untyped, &context);
    });
    expect_abort("ze", "freed instead of closed", [](Gpu &gpu) {
        LevelZeroObjects objects;
        ZE(zeMemFree)(objects.context, objects.open(gpu, true, ZE_RESULT_SUCCESS));
    });
    expect_abort("ze", "unclosed list", [](Gpu &) {
        LevelZeroObjects objects;
        ze_command_list_desc_t of_list = {ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC, nullptr, 0, 0};
        ze_command_queue_desc_t of_queue = {};
        of_queue.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC;
        ze_command_list_handle_t list;
        ze_command_queue_handle_t queue;
        ZE(zeCommandListCreate)(objects.context, objects.device, &of_list, &list);
        ZE(zeCommandQueueCreate)(objects.context, objects.device, &of_queue, &queue);
        ZE(zeCommandQueueExecuteCommandLists)(queue, 1, &list, nullptr);
    });
}
#endif

} // namespace
} // namespace gpu_test

"""frameworks.py LIBRARY KIND: sends a framework's GPU arrays between processes, and checks them.

LIBRARY is libgpu_pair.so. KIND is torch, cupy, cupy-async, or driver: the CUDA driver's own memory,
which lets a double rehearse this. Each array is freed, so that the next may get its address.
"""

import ctypes
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

SKIPPED = 77
REPEATS = 4


@dataclass
class Array:
    address: int
    holds: Callable[[int], bool]  # whether every byte has a value; this keeps the array alive


def from_torch(size: int, value: int) -> Array:
    torch = importlib.import_module("torch")
    torch.cuda.empty_cache()
    tensor = torch.full((size,), value, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return Array(tensor.data_ptr(), lambda wanted: bool((tensor == wanted).all()))


def from_cupy(size: int, value: int) -> Array:
    cupy = importlib.import_module("cupy")
    cupy.get_default_memory_pool().free_all_blocks()
    array = cupy.full(size, value, dtype=cupy.uint8)
    cupy.cuda.runtime.deviceSynchronize()
    return Array(array.data.ptr, lambda wanted: bool((array == wanted).all()))


def from_cupy_async(size: int, value: int) -> Array:
    cupy = importlib.import_module("cupy")
    cupy.cuda.set_allocator(cupy.cuda.malloc_async)
    return from_cupy(size, value)


def from_driver(size: int, value: int) -> Array:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, pointer, length = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(size)
    statuses = [
        cuda.cuInit(0),
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        cuda.cuCtxSetCurrent(context),
        cuda.cuMemAlloc_v2(ctypes.byref(pointer), length),
        cuda.cuMemcpyHtoD_v2(pointer, bytes([value]) * size, length),
    ]
    if any(statuses):
        raise RuntimeError(f"the driver's calls returned {statuses}")

    def holds(wanted: int) -> bool:
        copy = ctypes.create_string_buffer(size)
        return cuda.cuMemcpyDtoH_v2(copy, pointer, length) == 0 and set(copy.raw) == {wanted}

    return Array(pointer.value, holds)


MAKERS = {
    "torch": from_torch,
    "cupy": from_cupy,
    "cupy-async": from_cupy_async,
    "driver": from_driver,
}


def ipc_bytes() -> int:
    read = ctypes.CDLL("libucs.so.0").ucs_counter_read
    read.restype = ctypes.c_uint64
    return int(read(b"gpu.ipc_bytes"))


def main(library: str, kind: str) -> int:
    package = kind.partition("-")[0]
    if kind != "driver" and importlib.util.find_spec(package) is None:
        print(f"{package} is not installed")
        return SKIPPED

    pair = ctypes.CDLL(library)
    receives = pair.gpu_pair_start()  # before the framework starts the GPU, since it forks
    unit = 1 << (14 if kind == "driver" else 20)
    for value, size in enumerate([64 * unit, 64 * unit, 256 * unit, 3 * unit], start=1):
        array = MAKERS[kind](size, 0 if receives else value)
        before, times = ipc_bytes(), []
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            pair.gpu_pair_move(ctypes.c_void_p(array.address), ctypes.c_size_t(size))
            times.append(1e6 * (time.perf_counter() - start))
        if not array.holds(value):
            raise RuntimeError(f"array {value} has wrong bytes")
        if receives:
            lane = "by IPC" if ipc_bytes() - before == len(times) * size else "staged"
            speed = "-" if kind == "driver" else f"{sorted(times[1:])[REPEATS // 2]:.2f}"
            print(f"array {value} went {lane}\nfigure\tmessage {size}\t{speed}", flush=True)
        del array
    return int(pair.gpu_pair_finish())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

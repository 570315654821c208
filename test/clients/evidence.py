"""What a Python process can show of the library that carried its bytes."""

import ctypes
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import prove

GPU = ("gpu.to_host_bytes", "gpu.to_device_bytes", "gpu.relay_bytes", "gpu.ipc_bytes")


@dataclass
class Evidence:
    maps: str
    counters: Counter[str]


def collect() -> Evidence:
    read = ctypes.CDLL("libucs.so.0").ucs_counter_read
    read.restype = ctypes.c_uint64
    counters = Counter({name: read(name.encode()) for name in (*prove.CARRIERS, *GPU)})
    return Evidence(Path("/proc/self/maps").read_text(), counters)


def require_laneway(processes: list[Evidence], least_bytes: int) -> None:
    """No process has another UCX, and the transport in UCX_TLS carried that many bytes or more."""
    network = "tcp" if os.environ["UCX_TLS"].startswith("tcp") else "shm"
    for process in processes:
        prove.check_libraries(process.maps, Path(os.environ["PREFIX"]).resolve())
    prove.check_transports(network, [process.counters for process in processes])
    total = sum((process.counters for process in processes), Counter[str]())
    carried = sum(total[name] for name in prove.CARRIERS if not name.endswith("rx_bytes"))
    if carried + total["gpu.ipc_bytes"] + total["gpu.relay_bytes"] < least_bytes:
        raise AssertionError(f"Laneway counted less than {least_bytes} bytes: {total}")

"""NIXL agents with registered memory, in this process or in one of their own."""

import ctypes
import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import evidence
import numpy as np
from nixl import nixl_agent, nixl_agent_config, nixl_thread_sync_t

PATIENCE_S = 60
# An address, a length and a device number.
Block = tuple[int, int, int]


def pattern(size: int, seed: int) -> bytes:
    return bytes(np.random.default_rng(seed).bytes(size))


def cuda(function: str, *arguments: Any) -> None:
    if (status := ctypes.CDLL("libcuda.so.1")[function](*arguments)) != 0:
        raise RuntimeError(f"{function} returned {status}")


def start_cuda() -> None:
    context = ctypes.c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)


class Agent:
    """`memory` is DRAM or VRAM. `backend` has the options of NIXL's UCX plug-in."""

    def __init__(self, name: str, thread: bool, memory: str = "DRAM", **backend: str) -> None:
        if memory == "VRAM":
            start_cuda()
        locks = nixl_thread_sync_t.NIXL_THREAD_SYNC_RW
        self.nixl = nixl_agent(name, nixl_agent_config(thread, backends=[], sync_mode=locks))
        self.nixl.create_backend("UCX", backend)
        self.memory = memory
        self.arrays: list[Any] = []
        self.registered: dict[int, Any] = {}
        self.notes: list[bytes] = []
        self.is_asleep = False

    def allocate(self, size: int, seed: int) -> int:
        if self.memory == "VRAM":
            pointer, length = ctypes.c_uint64(), ctypes.c_size_t(size)
            cuda("cuMemAlloc_v2", ctypes.byref(pointer), length)
            cuda("cuMemcpyHtoD_v2", pointer, pattern(size, seed), length)
            cuda("cuCtxSynchronize")
            address = pointer.value
        else:
            self.arrays.append(np.frombuffer(pattern(size, seed), np.uint8).copy())
            address = self.arrays[-1].ctypes.data
        self.registered[address] = self.nixl.register_memory([(address, size, 0, "")], self.memory)
        return address

    def withdraw(self, address: int) -> None:
        self.nixl.deregister_memory(self.registered.pop(address))

    def contents(self, address: int, size: int) -> bytes:
        if self.memory != "VRAM":
            return ctypes.string_at(address, size)
        copy = ctypes.create_string_buffer(size)
        cuda("cuMemcpyDtoH_v2", copy, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return copy.raw

    def metadata(self) -> bytes:
        return bytes(self.nixl.get_agent_metadata())

    def progress(self) -> None:
        for notes in self.nixl.get_new_notifs().values():
            self.notes += notes

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing happened in {PATIENCE_S} s")
            self.progress()
            os.sched_yield()

    def take_notes(self, count: int) -> list[bytes]:
        self.wait_until(lambda: len(self.notes) >= count)
        notes, self.notes = self.notes, []
        return notes

    def prepare(self, operation: str, peer: str, here: list[Block], there: list[Block]) -> Any:
        local, remote = (self.nixl.get_xfer_descs(blocks, self.memory) for blocks in (here, there))
        return self.nixl.initialize_xfer(operation, local, remote, peer)

    def finish(self, batch: Any) -> None:
        """Raises one of NIXL's exceptions if the batch fails."""
        self.wait_until(lambda: self.nixl.check_xfer_state(batch) == "DONE")

    def move(self, operation: str, peer: str, here: list[Block], there: list[Block]) -> None:
        batch = self.prepare(operation, peer, here, there)
        self.nixl.transfer(batch, operation.encode())
        self.finish(batch)
        batch.release()

    def sleep_until_called(self) -> None:
        self.is_asleep = True

    def evidence(self) -> evidence.Evidence:
        return evidence.collect()


def serve(pipe: Connection, name: str, thread: bool, options: dict[str, str]) -> None:
    agent = Agent(name, thread, **options)
    while True:
        # With a progress thread, the application makes no call while its memory is accessed.
        while not thread and not agent.is_asleep and not pipe.poll():
            agent.progress()
            os.sched_yield()
        if (call := pipe.recv()) is None:
            return
        agent.is_asleep = False
        pipe.send(getattr(agent, call[0])(*call[1:]))


class Peer:
    """An agent in a process of its own."""

    def __init__(self, name: str, thread: bool, **options: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.pipe, far_end = context.Pipe()
        arguments = (far_end, name, thread, options)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        self.process.start()
        far_end.close()

    def call(self, method: str, *arguments: Any, meanwhile: Agent) -> Any:
        self.pipe.send((method, *arguments))
        meanwhile.wait_until(self.pipe.poll)
        return self.pipe.recv()

    def stop(self) -> int:
        """Returns the exit status."""
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join(PATIENCE_S)
        self.pipe.close()
        return -1 if self.process.exitcode is None else self.process.exitcode

"""Times NIXL's batches between two processes, each on a core and polling.

A test is OPERATION:BLOCKSxSIZE, as in read:256x4k. Every other block of a buffer moves, so NIXL
cannot merge them. Each batch has a stamp in every block, which its receiver checks.
"""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from figures import parse_arguments, parse_size, print_figure, require_library
from nixl import nixl_agent, nixl_agent_config

STOP = b"stop"


class Side:
    def __init__(self, name: str, cpu: int, library: Path | None, pipe: Connection) -> None:
        os.sched_setaffinity(0, {cpu})
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.pipe = pipe
        self.buffers: list[Any] = []
        require_library(library)

    def make_blocks(self, test: str) -> Any:
        count, size = map(parse_size, test.split(":")[1].split("x"))
        buffer = np.ones((count, 2, size // 8), np.uint64)
        self.agent.register_memory([(buffer.ctypes.data, buffer.nbytes, 0, "")], "DRAM")
        self.buffers.append(buffer)
        return buffer[:, 0]

    def next_note(self) -> bytes:
        while not (notes := self.agent.get_new_notifs()):
            pass
        ((note,),) = notes.values()
        return bytes(note)


def describe(blocks: Any) -> list[tuple[int, int, int]]:
    return [(block.ctypes.data, block.nbytes, 0) for block in blocks]


def stamp(blocks: Any, number: int) -> None:
    blocks[:, [0, -1]] = number


def check(blocks: Any, number: int) -> None:
    if (blocks[:, [0, -1]] != number).any():
        raise SystemExit(f"batch {number} delivered wrong data")


def serve(tests: list[str], cpu: int, library: Path | None, pipe: Connection) -> None:
    """Answers each batch's notification, once it has checked that batch or stamped the next."""
    side = Side("target", cpu, library, pipe)
    all_blocks = [side.make_blocks(test) for test in tests]
    pipe.send((side.agent.get_agent_metadata(), [describe(blocks) for blocks in all_blocks]))
    side.agent.add_remote_agent(pipe.recv())
    for test, blocks in zip(tests, all_blocks):
        number = 1
        while side.next_note() != STOP:
            if test.startswith("write"):
                check(blocks, number)
            number += 1
            if test.startswith("read"):
                stamp(blocks, number)
            side.agent.send_notif("initiator", b"next")
        side.agent.send_notif("initiator", STOP)
    while not pipe.poll():
        side.agent.get_new_notifs()


def measure(side: Side, test: str, blocks: Any, there: Any, duration: float) -> None:
    """Only the time from posting a batch to its completion counts."""
    agent, operation = side.agent, test.split(":")[0].upper()
    local, remote = (agent.get_xfer_descs(each, "DRAM") for each in (describe(blocks), there))
    batch = agent.initialize_xfer(operation, local, remote, "target", b"moved")
    warm_up, times = 3, list[float]()
    while len(times) < 2 * warm_up or sum(times[warm_up:]) < duration:
        number = len(times) + 1
        stamp(blocks, number if operation == "WRITE" else 0)
        start = time.perf_counter()
        state = agent.transfer(batch)
        while state == "PROC":
            state = agent.check_xfer_state(batch)
        times.append(time.perf_counter() - start)
        check(blocks, number)
        side.next_note()
    batch.release()
    agent.send_notif("target", STOP)
    side.next_note()
    print_figure(test, sum(times[warm_up:]), len(times) - warm_up)


def main() -> None:
    options = parse_arguments()
    first, second = sorted(os.sched_getaffinity(0))[:2]
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    arguments = (options.tests, second, options.library, far_end)
    target = context.Process(target=serve, args=arguments, daemon=True)
    target.start()
    far_end.close()

    side = Side("initiator", first, options.library, pipe)
    all_blocks = [side.make_blocks(test) for test in options.tests]
    metadata, remote_blocks = pipe.recv()
    side.agent.add_remote_agent(metadata)
    pipe.send(side.agent.get_agent_metadata())
    for test, blocks, there in zip(options.tests, all_blocks, remote_blocks):
        measure(side, test, blocks, there, options.time / 1000)
    pipe.send(None)
    while target.is_alive():
        side.agent.get_new_notifs()
    # On its own UCX, the wheel often crashes at exit, in the destructor of its libnl.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()

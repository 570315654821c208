"""One process reads scattered blocks of another with NIXL. README.md says how to run it."""

import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np
from nixl import nixl_agent

BLOCKS, BLOCK_SIZE = 64, 64 * 1024


def hold_blocks(pipe: Connection) -> None:
    agent = nixl_agent("holder")
    blocks = np.repeat(np.arange(BLOCKS, dtype=np.uint8), BLOCK_SIZE)
    agent.register_memory([(blocks.ctypes.data, blocks.nbytes, 0, "")], "DRAM")
    # NIXL leaves it to the application to carry the metadata, which has the address and the keys.
    pipe.send((agent.get_agent_metadata(), blocks.ctypes.data))
    while not agent.check_remote_xfer_done("reader", b"done"):
        time.sleep(0.001)
    pipe.recv()


def read_blocks(pipe: Connection, wanted: list[int]) -> None:
    agent = nixl_agent("reader")
    copies = np.zeros((len(wanted), BLOCK_SIZE), np.uint8)
    agent.register_memory([(copies.ctypes.data, copies.nbytes, 0, "")], "DRAM")
    metadata, address = pipe.recv()
    agent.add_remote_agent(metadata)

    here = agent.get_xfer_descs([(copy.ctypes.data, BLOCK_SIZE, 0) for copy in copies], "DRAM")
    starts = [address + number * BLOCK_SIZE for number in wanted]
    there = agent.get_xfer_descs([(start, BLOCK_SIZE, 0) for start in starts], "DRAM")
    batch = agent.initialize_xfer("READ", here, there, "holder", b"done")
    agent.transfer(batch)
    while agent.check_xfer_state(batch) == "PROC":
        time.sleep(0.001)
    batch.release()
    print("read the blocks", [int(copy.mean()) for copy in copies])


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    near, far = multiprocessing.Pipe()
    holder = multiprocessing.Process(target=hold_blocks, args=(far,), daemon=True)
    holder.start()
    far.close()
    read_blocks(near, [41, 3, 17, 8])
    near.send("goodbye")
    holder.join()

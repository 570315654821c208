"""NIXL's own wheel on Laneway. contrib/suites/nixl runs this under laneway-run."""

import gc
import os
import random
import signal
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import evidence
import nixl
from nixl_agents import Agent, Block, Peer, pattern

KIB, MIB = 1 << 10, 1 << 20
SIZE = 8 * MIB
LOST_PEER = (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError)


def scatter(seed: int, room: int) -> list[tuple[int, int, int]]:
    """Offsets here and there, and lengths, of blocks that touch no other on either side."""
    generator = random.Random(seed)
    lengths = [1, room // 4] + [int(2 ** generator.uniform(0, 13)) for _ in range(200)]
    places: list[dict[int, int]] = [{}, {}]
    for place in places:
        offset = 0
        for block in generator.sample(range(len(lengths)), len(lengths)):
            place[block] = offset
            offset += lengths[block] + generator.randint(1, 99)
        assert offset <= room
    return [(places[0][i], places[1][i], length) for i, length in enumerate(lengths)]


class Job(unittest.TestCase):
    def start(self, thread: bool = False, **options: str) -> None:
        self.peer = self.new_peer("target", thread, **options)
        self.agent = Agent("initiator", thread, **options)
        self.here = self.agent.allocate(SIZE, 1)
        self.there = self.introduce(self.peer)
        self.before = evidence.collect().counters

    def new_peer(self, name: str, thread: bool, **options: str) -> Peer:
        peer = Peer(name, thread, **options)
        self.addCleanup(lambda: self.assertIn(peer.stop(), (0, -signal.SIGKILL)))
        return peer

    def introduce(self, peer: Peer) -> int:
        address: int = peer.call("allocate", SIZE, 2, meanwhile=self.agent)
        self.agent.nixl.add_remote_agent(peer.call("metadata", meanwhile=self.agent))
        return address

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.peer.call(method, *arguments, meanwhile=self.agent)

    def tearDown(self) -> None:
        del self.agent
        gc.collect()

    def prove(self, least_bytes: int) -> None:
        own = evidence.collect()
        own.counters -= self.before
        evidence.require_laneway([own, self.ask("evidence")], least_bytes)

    def check_batch(self, operation: str, seed: int) -> int:
        """Every block arrives, and no byte between them changes. Returns the bytes moved."""
        blocks = scatter(seed, SIZE)
        local = bytearray(self.agent.contents(self.here, SIZE))
        remote = bytearray(self.ask("contents", self.there, SIZE))
        here = [(self.here + offset, length, 0) for offset, _, length in blocks]
        there = [(self.there + offset, length, 0) for _, offset, length in blocks]
        self.agent.move(operation, self.peer.name, here, there)
        for near, far, length in blocks:
            if operation == "READ":
                local[near : near + length] = remote[far : far + length]
            else:
                remote[far : far + length] = local[near : near + length]
        self.assertEqual(self.ask("take_notes", 1), [operation.encode()])
        self.assertTrue(self.agent.contents(self.here, SIZE) == local, operation)
        self.assertTrue(self.ask("contents", self.there, SIZE) == remote, operation)
        return sum(length for _, _, length in blocks)

    def check_batches(self) -> None:
        operations = ["READ", "WRITE"] * 2
        self.prove(sum(self.check_batch(name, seed) for seed, name in enumerate(operations)))

    def check_withdrawals(self) -> None:
        """NIXL frees every request but the last, so only the flush can bring the error."""
        for operation in "READ", "WRITE":
            for size in 64, MIB:
                withdrawn = self.ask("allocate", size, 4)
                self.agent.nixl.remove_remote_agent("target")
                self.agent.nixl.add_remote_agent(self.ask("metadata"))
                here: list[Block] = [(self.here, size, 0), (self.here + 2 * MIB, size, 0)]
                there = [(withdrawn, size, 0), (self.there, size, 0)]
                batch = self.agent.prepare(operation, "target", here, there)
                self.ask("withdraw", withdrawn)
                with self.subTest(operation=operation, size=size):
                    with self.assertRaises((nixl.nixlBackendError, nixl.nixlInvalidParamError)):
                        self.agent.nixl.transfer(batch)
                        self.agent.finish(batch)
                    self.assertTrue(self.ask("contents", withdrawn, size) == pattern(size, 4))
                del batch
        self.check_batches()


class Host(Job):
    def test_scattered_batches(self) -> None:
        self.start()
        self.check_batches()

    def test_progress_thread(self) -> None:
        self.start(thread=True)
        self.check_batches()

    def test_thread_pool(self) -> None:
        self.start(thread=True, num_threads="2", split_batch_size="16")
        self.check_batches()

    def test_notifications_arrive_in_order(self) -> None:
        self.start()
        notes = [pattern(size, 3) for size in (1, 5000, 3 * MIB)] + [b"%d" % i for i in range(2000)]
        for note in notes:
            self.agent.nixl.send_notif("target", note)
        self.assertTrue(self.ask("take_notes", len(notes)) == notes)
        self.prove(3 * MIB)

    def test_several_threads(self) -> None:
        self.start(thread=True, num_workers="2")
        share, block = SIZE // 4, 64 * KIB

        def write_share(thread: int) -> None:
            for start in range(thread * share, (thread + 1) * share, 4 * block):
                offsets = [start + i * block for i in (2, 0, 3, 1)]
                here = [(self.here + offset, block, 0) for offset in offsets]
                there = [(self.there + offset, block, 0) for offset in offsets]
                self.agent.move("WRITE", "target", here, there)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write_share, range(4)))
        self.assertEqual(len(self.ask("take_notes", SIZE // (4 * block))), SIZE // (4 * block))
        self.assertTrue(self.ask("contents", self.there, SIZE) == pattern(SIZE, 1))
        self.prove(SIZE)

    def test_peer_removed_and_added_again(self) -> None:
        self.start()
        metadata, descriptors = self.ask("metadata"), []
        for turn in range(20):
            blocks = [(self.here, KIB, 0)], [(self.there + turn * KIB, KIB, 0)]
            self.agent.move("READ", "target", *blocks)
            self.assertEqual(self.ask("take_notes", 1), [b"READ"])
            expected = self.ask("contents", self.there + turn * KIB, KIB)
            self.assertEqual(self.agent.contents(self.here, KIB), expected)
            descriptors.append(len(os.listdir("/proc/self/fd")))
            self.agent.nixl.remove_remote_agent("target")
            with self.assertRaises(nixl.nixlNotFoundError):
                self.agent.move("READ", "target", *blocks)
            self.agent.nixl.add_remote_agent(metadata)
        self.assertLessEqual(min(descriptors[-5:]), max(descriptors[:5]))
        self.prove(20 * KIB)

    def test_killed_peer_fails_its_batch_and_no_other(self) -> None:
        victim = self.new_peer("victim", False)
        self.start()
        here, there = [(self.here, SIZE, 0)], [(self.introduce(victim), SIZE, 0)]
        self.agent.move("WRITE", "victim", here, there)
        # It is stopped first, so that a batch that goes by message is pending when it dies.
        os.kill(victim.process.pid or 0, signal.SIGSTOP)
        batch = self.agent.prepare("READ", "victim", here, there)
        self.agent.nixl.transfer(batch, b"never read")
        victim.process.kill()
        victim.process.join()
        with self.assertRaises(LOST_PEER):
            self.agent.finish(batch)
            self.agent.move("READ", "victim", here, there)
        del batch
        self.check_batches()

    def test_memory_withdrawn_under_a_batch(self) -> None:
        self.start()
        self.check_withdrawals()


class Device(Job):
    """Under contrib/with-gpu-double, or on a real GPU."""

    def check_device_batches(self, thread: bool) -> None:
        self.start(thread, memory="VRAM")
        self.check_batches()
        counters = evidence.collect().counters + self.ask("evidence").counters - self.before
        self.assertGreater(sum(counters[name] for name in evidence.GPU), SIZE)

    def test_scattered_batches(self) -> None:
        self.check_device_batches(thread=False)

    def test_progress_thread(self) -> None:
        self.check_device_batches(thread=True)

    def test_cache_of_a_sleeping_target(self) -> None:
        """Blocks in runs of 8, as an inference server moves them. The target makes no call."""
        self.start(memory="VRAM")
        block, count = SIZE // 2048, 2048
        offsets = [(i // 8 * 37 % (count // 8) * 8 + i % 8) * block for i in range(count)]
        here = [(self.here + offset, block, 0) for offset in offsets]
        for operation, there_at in ("READ", self.there), ("WRITE", self.ask("allocate", SIZE, 3)):
            self.agent.nixl.remove_remote_agent("target")
            self.agent.nixl.add_remote_agent(self.ask("metadata"))
            self.ask("sleep_until_called")
            there = [(there_at + offset, block, 0) for offset in offsets]
            self.agent.move(operation, "target", here, there)
            self.assertTrue(self.agent.contents(self.here, SIZE) == pattern(SIZE, 2), operation)
            self.assertTrue(self.ask("contents", there_at, SIZE) == pattern(SIZE, 2), operation)
        counters = evidence.collect().counters - self.before
        is_local = "shm" in os.environ.get("UCX_TLS", "shm")
        self.assertEqual(counters["gpu.ipc_bytes"], 2 * SIZE if is_local else 0)

    def test_memory_withdrawn_under_a_batch(self) -> None:
        self.start(memory="VRAM")
        self.check_withdrawals()

    def test_calls_from_kernels_are_refused(self) -> None:
        self.start(memory="VRAM")
        blocks = self.agent.nixl.get_xfer_descs([(self.here, KIB, 0)], "VRAM")
        with self.assertRaises(nixl.nixlBackendError):
            self.agent.nixl.prep_mem_view(blocks)
        self.check_batches()


if __name__ == "__main__":
    unittest.main()

"""UCXX's own wheels, and Dask, on Laneway. contrib/suites/ucxx runs this under laneway-run."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import unittest
from multiprocessing.connection import Connection
from typing import Any

import evidence
import numpy as np
import ucxx

MIB = 1 << 20
SIZES = [1, 100, 8191, 8192, 100_000, 16 * MIB]
PATIENCE_S = 90


def pattern(size: int) -> Any:
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8).copy()


async def echo(endpoint: Any) -> None:
    for size in SIZES:
        data = np.empty(size, np.uint8)
        await endpoint.recv(data)
        await endpoint.send(data)
        await endpoint.am_send(await endpoint.am_recv())
    await endpoint.send_multi(await endpoint.recv_multi())


def serve(pipe: Connection) -> None:
    """Echoes for one client, reports, and then waits to be killed."""

    async def on_client(endpoint: Any) -> None:
        await echo(endpoint)
        pipe.send(evidence.collect())
        await asyncio.sleep(PATIENCE_S)

    async def listen() -> None:
        listener = ucxx.create_listener(on_client)
        pipe.send(listener.port)
        await asyncio.sleep(PATIENCE_S)

    asyncio.run(listen())


class Messages(unittest.IsolatedAsyncioTestCase):
    """In the progress mode that UCXPY_PROGRESS_MODE names."""

    async def exchange(self, endpoint: Any) -> None:
        for size in SIZES:
            answer = np.zeros(size, np.uint8)
            await asyncio.gather(endpoint.send(pattern(size)), endpoint.recv(answer))
            np.testing.assert_array_equal(answer, pattern(size))
            await endpoint.am_send(pattern(size))
            np.testing.assert_array_equal(await endpoint.am_recv(), pattern(size))
        await endpoint.send_multi([pattern(size) for size in SIZES])
        for size, frame in zip(SIZES, await endpoint.recv_multi()):
            np.testing.assert_array_equal(frame, pattern(size))

    async def test_echo_and_then_the_peer_dies(self) -> None:
        context = multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        server = context.Process(target=serve, args=(far_end,), daemon=True)
        server.start()
        far_end.close()
        endpoint = await ucxx.create_endpoint("127.0.0.1", pipe.recv(), connect_timeout=PATIENCE_S)
        self.assertEqual(ucxx.core._get_ctx().progress_mode, os.environ["UCXPY_PROGRESS_MODE"])
        await asyncio.wait_for(self.exchange(endpoint), PATIENCE_S)
        theirs = await asyncio.to_thread(pipe.recv)
        evidence.require_laneway([evidence.collect(), theirs], 6 * sum(SIZES))

        pending = asyncio.create_task(endpoint.recv(np.empty(8, np.uint8)))
        await asyncio.sleep(0)
        server.kill()
        with self.assertRaises(ucxx.exceptions.UCXError):
            await asyncio.wait_for(pending, PATIENCE_S)
        self.assertFalse(endpoint.alive)


class Settings(unittest.TestCase):
    def python(self, code: str, **variables: str) -> str:
        command = [sys.executable, "-c", f"import ucxx\n{code}"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return result.stdout + result.stderr

    def test_settings_read_back(self) -> None:
        code = """
print(ucxx.get_config()["SEG_SIZE"], ucxx.get_config()["RNDV_THRESH"])
ucxx.init({"SEG_SIZE": "3M"})
print(ucxx.get_config()["SEG_SIZE"], sorted(ucxx.get_active_transports()))
ucxx.reset()
try:
    ucxx.init({"SEG_SIZE": "not a size"})
except ucxx.exceptions.UCXInvalidParamError:
    print("refused")
"""
        output = self.python(code, UCX_SEG_SIZE="2M", UCX_TLS="tcp,self")
        self.assertRegex(output, r"\A2M 8192\n3M \['self', 'tcp'\]\nrefused\n.*SEG_SIZE")

    def test_its_log_has_its_own_level_and_name(self) -> None:
        self.assertEqual(self.python("ucxx.init()"), "")
        log = self.python("ucxx.init()", UCXX_LOG_LEVEL="info")
        self.assertRegex(log, r"\] UCXX info: .*\bTLS\b")
        self.assertNotIn("Laneway info", log)


def rows_of(part: int) -> Any:
    import pandas as pd

    ids = np.arange(part * 100_000, (part + 1) * 100_000)
    return pd.DataFrame({"key": ids * 7919 % 1000, "value": ids})


def die_once(frame: Any, marker: str) -> Any:
    """Kills the first worker that comes here, which by then holds parts of the shuffle."""
    try:
        os.mkdir(marker)
    except FileExistsError:
        return frame
    os.kill(os.getpid(), signal.SIGKILL)


class Dask(unittest.TestCase):
    def test_a_shuffle_survives_the_loss_of_a_worker(self) -> None:
        import dask.dataframe as dd
        import pandas as pd
        from distributed import Client, LocalCluster

        expected = pd.concat(map(rows_of, range(8))).groupby("key").value.sum()
        options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
        with (
            LocalCluster(protocol="ucx", host="127.0.0.1", **options) as cluster,
            Client(cluster) as client,
        ):

            def check_sums(frame: Any) -> None:
                # Each part is summed by itself, so a key in two parts would show.
                sums = frame.map_partitions(lambda part: part.groupby("key").value.sum()).compute()
                pd.testing.assert_series_equal(sums.sort_index(), expected)

            self.assertTrue(cluster.scheduler_address.startswith("ucx://"))
            shuffled = dd.from_map(rows_of, range(8)).shuffle("key")
            check_sums(shuffled)
            workers = list(client.run(evidence.collect).values())
            evidence.require_laneway([evidence.collect(), *workers], 3 * MIB)

            before = set(client.run(os.getpid).values())
            marker = os.path.join(os.environ["TMPDIR"], "killed")
            check_sums(shuffled.map_partitions(die_once, marker, meta=shuffled._meta))
            client.wait_for_workers(2, timeout=PATIENCE_S)
            self.assertEqual(len(set(client.run(os.getpid).values()) - before), 1)
            check_sums(shuffled)


if __name__ == "__main__":
    unittest.main()

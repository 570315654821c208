"""Tests of ucx_info --pid. contrib/suites/tools runs them."""

import json
import os
import re
import signal
import socket
import struct
import subprocess
import time
import unittest
from pathlib import Path
from typing import Any

UCX_INFO = Path(os.environ["PREFIX"]) / "bin/ucx_info"


class Case(unittest.TestCase):
    def start(self, mode: str, *wrapper: str, **settings: str) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [*wrapper, os.environ["STUCK"], mode],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        assert process.stdout is not None
        self.assertEqual(process.stdout.readline(), "ready\n")
        return process

    def assert_ends_well(self, process: "subprocess.Popen[str]") -> None:
        process.communicate(timeout=20)
        self.assertEqual(process.returncode, 0)

    def look(self, pid: int) -> Any:
        text = subprocess.check_output([UCX_INFO, "--json", "--pid", str(pid)], timeout=20)
        return json.loads(text)["process"]

    def assert_refused(self, pid: int, message: str) -> None:
        result = subprocess.run(
            [UCX_INFO, "--json", f"--pid={pid}"], capture_output=True, text=True, check=False
        )
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn(message, result.stderr)


class Live(Case):
    def test_shows_why_a_job_is_stuck(self) -> None:
        processes = {lane: self.start("idle", UCX_TLS=lane) for lane in ("shm", "tcp")}
        time.sleep(3.5)
        for lane, process in processes.items():
            report = self.look(process.pid)
            sender, receiver = report["workers"]
            self.assertEqual((report["pid"], receiver["name"]), (process.pid, 'the?"receiver"'))
            self.assertEqual(sender["since_progress_s"], 0)
            self.assertGreaterEqual(receiver["since_progress_s"], 1)
            self.assertEqual(
                [(p["id"], p["lane"]) for p in sender["peers"]], [(receiver["id"], lane)]
            )

            links = [(k["peer"], k["role"], k["state"], k["sent_per_s"]) for k in sender["links"]]
            self.assertEqual(links, [(receiver["id"], "primary", "up", 0)] * (lane == "tcp"))

            (send,) = sender["sends"]
            self.assertGreaterEqual(send.pop("age_s"), 2)
            expected = {"operation": "tag", "tag": "0xa2", "bytes": 2**20, "peer": receiver["id"]}
            self.assertEqual(send, expected | {"waits_for": "the peer's receive"})

            oldest = receiver["receives"][0]
            self.assertEqual((oldest["tag"], oldest["mask"]), ("0xbeef00", "0xffffff"))
            self.assertIn(oldest["age_s"], range(2, 60))
            omitted = sum(entry["at_least"] for entry in receiver["omitted"])
            self.assertEqual(len(receiver["receives"]) + omitted, 100)
            waiting = [(message["tag"], message["bytes"]) for message in receiver["unexpected"]]
            self.assertEqual(waiting, [("0xa1", 8), ("0xa2", 2**20)])
            self.assertIn({"name": "rendezvous.sends", "value": 1}, report["counters"])

            text = subprocess.check_output([UCX_INFO, "--pid", str(process.pid)], text=True)
            self.assertRegex(text, r"\n  send +operation=tag tag=0xa2 bytes=1048576 ")
            self.assert_ends_well(process)

    def test_shows_the_rate_of_a_link(self) -> None:
        perftest = str(UCX_INFO.with_name("ucx_perftest"))
        stream = [perftest, "-l", "-t", "tag_bw", "-n", "1000000000"]
        process = subprocess.Popen(
            stream, env=os.environ | {"UCX_TLS": "tcp"}, stdout=subprocess.DEVNULL
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        deadline = time.monotonic() + 60
        text = ""
        while not re.search(r"\n  link .* device=lo .* sent_per_s=[1-9]", text):
            self.assertLess(time.monotonic(), deadline, text)
            command = [str(UCX_INFO), "--pid", str(process.pid)]
            text = subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def test_shows_a_fallback(self) -> None:
        process = self.start("stalled", os.environ["DENY_ATTACH"], UCX_TLS="shm")
        workers = self.look(process.pid)["workers"]
        fallbacks = [worker["peers"][0]["fallback"] for worker in workers]
        self.assertEqual(fallbacks, ["none", "the bulk lane refused"])
        self.assert_ends_well(process)

    def test_counters_are_written_at_exit_as_json(self) -> None:
        process = self.start("idle", UCX_STATS_DEST="stdout:json")
        report = json.loads(process.communicate(timeout=20)[0])
        self.assertEqual((report["pid"], report["counters"]["rendezvous.sends"]), (process.pid, 1))

    def test_cannot_harm_a_busy_process(self) -> None:
        process = self.start("busy")
        for _ in range(100):
            self.assertLessEqual(len(self.look(process.pid)["workers"]), 2)
        self.assert_ends_well(process)

    def test_a_stopped_process_is_not_waited_for(self) -> None:
        process = self.start("idle")
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        self.assert_refused(process.pid, "it may be stopped")
        process.send_signal(signal.SIGCONT)
        self.assertEqual(len(self.look(process.pid)["workers"]), 2)

    def test_processes_that_cannot_answer(self) -> None:
        self.assert_refused(os.getpid(), "has no Laneway worker")
        self.assert_refused(2**31 - 1, "does not exist")
        self.assert_refused(self.start("idle", UCX_INSPECT="n").pid, "UCX_INSPECT=n")


class OtherUser(Case):
    def test_is_refused_by_the_process_itself(self) -> None:
        pid = self.start("idle").pid
        name = re.findall(rf"@(laneway\.inspect\.{pid}\.\w+)", Path("/proc/net/unix").read_text())[
            0
        ]
        with socket.socket(socket.AF_UNIX) as asker:
            os.seteuid(12345)
            try:
                asker.connect("\0" + name)
            finally:
                os.seteuid(0)
            # A hello of wire version 3, with no body (ucs/net/hello.h).
            asker.sendall(struct.pack("IHHH30x", 0x4C57494E, 3, 32, 3))
            self.assertEqual(asker.recv(100), b"refused\n")


if __name__ == "__main__":
    unittest.main()

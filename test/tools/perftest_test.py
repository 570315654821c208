"""Tests of ucx_perftest, as a user runs it. contrib/suites/perftest sets the environment."""

import csv
import io
import json
import os
import re
import socket
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

PERFTEST = os.environ["PERFTEST"]
PORT = 13337
MESSAGES = ["tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw", "stream_lat", "stream_bw"]
MESSAGES += ["ucp_am_lat", "ucp_am_bw"]
TRANSFERS = [*MESSAGES, "ucp_put_lat", "ucp_put_bw", "ucp_get"]
ATOMICS = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
CSV_COLUMNS = (
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
)


class Case(unittest.TestCase):
    def file(self, content: str | bytes) -> str:
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "batch"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def start(self, arguments: str, **settings: str) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [PERFTEST, *arguments.split()],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def read_until(self, process: "subprocess.Popen[str]", start: str) -> str:
        assert process.stdout is not None
        return next(line for line in process.stdout if line.startswith(start))

    def server(self, arguments: str = "", **settings: str) -> "subprocess.Popen[str]":
        process = self.start(arguments, **settings)
        self.read_until(process, "Waiting for connection")
        return process

    def output(self, arguments: str, **settings: str) -> str:
        process = self.start(arguments, **settings)
        output, errors = process.communicate(timeout=60)
        self.assertEqual((process.returncode, errors), (0, ""), output)
        return output

    def results(self, arguments: str, **settings: str) -> Any:
        return json.loads(self.output(f"--json {arguments}", **settings))["results"]

    def assert_fails(self, process: "subprocess.Popen[str] | str", message: str) -> str:
        process = self.start(process) if isinstance(process, str) else process
        output, errors = process.communicate(timeout=20)
        self.assertEqual(process.returncode, 1, errors)
        self.assertRegex(errors, message)
        return output


class Lines(Case):
    def run_lines(self, lines: list[str], arguments: str = "--spawn --verify") -> None:
        batch = self.file("".join(f"'{line}' {line}\n" for line in lines))
        results = self.results(f"{arguments} -n 20 -b {batch}")
        self.assertEqual([result["names"][0] for result in results], lines)
        for result in results:
            self.assertEqual(result["test"], result["names"][0].split()[1])
            self.assertEqual(result["verified"], "--verify" in arguments)
            self.assertGreater(result["messages_per_second"], 0)
            if "--spawn" in arguments:
                over_tcp = "tcp" in os.environ["UCX_TLS"]
                self.assertEqual("tcp/lo" in result["transports"], over_tcp, result)


class Traffic(Lines):
    """Run once for each transport, which UCX_TLS names."""

    def every_test(self) -> list[str]:
        lines = [f"-t {test} -s {size}" for test in TRANSFERS for size in (13, 300001)]
        return lines + [f"-t {test} -s {size}" for test in ATOMICS for size in (4, 8)]

    def test_verified(self) -> None:
        self.run_lines(self.every_test())

    def test_unverified(self) -> None:
        self.run_lines(self.every_test(), "--spawn")

    def test_loopback(self) -> None:
        self.run_lines(self.every_test(), "-l --verify")

    def test_flags(self) -> None:
        lines = [f"-t {test} -O 7" for test in ("tag_bw", "stream_bw", "ucp_get", *ATOMICS)]
        for test in "tag_bw", "stream_bw", "ucp_am_bw":
            lines += [
                f"-t {test} -D iov -s 16,48,1k:3,0,14 -i 2k",
                f"-t {test} -D contig,iov -s 100000,7,200000",
            ]
        lines += [f"-t {test} -T 2 -M multi" for test in ("tag_lat", "ucp_put_bw", "ucp_am_bw")]
        lines += [f"-t {test} -E sleep -s 100k" for test in ("tag_lat", "ucp_am_bw", "ucp_get")]
        lines += ["-t tag_bw -C", "-t tag_bw -U -s 200k", "-t tag_lat -U -C -s 0", "-t tag_lat -e"]
        lines += ["-t stream_bw -r recv_data -s 70001 -O 4", "-t stream_lat -r recv_data"]
        lines += ["-t ucp_am_lat -H 100 -y", "-t ucp_am_bw -H 9 -s 1m", "-t tag_bw -T 3"]
        lines += ["-t tag_bw -z -B -I -s 1m -M serialized -m host,host", "-t ucp_put_bw -z -w 0"]
        self.run_lines(lines)

    def test_one_sided(self) -> None:
        self.run_lines([f"-t {test} -o" for test in ("ucp_get", *ATOMICS)])
        self.run_lines(["-t ucp_put_lat -o", "-t ucp_put_bw -o"], "--spawn")
        if "tcp" in os.environ["UCX_TLS"]:
            process = self.start("--spawn -t ucp_get -o", UCX_PROGRESS_THREAD="n")
            self.assert_fails(process, "unless the responder progresses: drop -o")


class DeviceMemory(Lines):
    """Run on the double of a GPU vendor, whose type of memory DEVICE_MEMORY names."""

    def test_verified(self) -> None:
        device = os.environ["DEVICE_MEMORY"]
        lines = [f"-t {test} -m {device} -s {size}" for test in TRANSFERS for size in (13, 300001)]
        lines += [f"-t {test} -m {device}" for test in ATOMICS]
        for pair in f"{device},host", f"host,{device}":
            lines += [f"-t {test} -m {pair} -s 1m -O 2" for test in ("tag_bw", "ucp_get")]
        lines += [f"-t tag_bw -m {device} -D iov -s 16,100k,3", f"-t tag_bw -m {device} -z"]
        self.run_lines(lines)

    def test_unverified(self) -> None:
        device = os.environ["DEVICE_MEMORY"]
        self.run_lines([f"-t {test} -m {device} -y" for test in TRANSFERS], "--spawn")


class Verify(Case):
    def test_finds_wrong_data(self) -> None:
        for test in [*(test for test in TRANSFERS if "sync" not in test), *ATOMICS]:
            with self.subTest(test):
                arguments = f"--spawn -t {test} -n 5 -s {8 if test in ATOMICS else 1000} --verify"
                process = self.start(arguments, LD_PRELOAD=os.environ["CORRUPT"])
                self.assert_fails(process, "wrong data" + ("" if test in ATOMICS else ".*byte 500"))


class Output(Case):
    def test_client_and_server(self) -> None:
        for host, flag in ("127.0.0.1", ""), ("::1", "-6"):
            server = self.server(f"-p 2000 {flag}")
            lines = self.output(f"{host} -p 2000 {flag} -t tag_lat -s 64 -n 50 -R 99").splitlines()
            self.assertIn("|    Stage     | # iterations | 99.0%ile | average |", lines[3])
            self.assertRegex(lines[-1], r"^Final: +50( +\d+\.\d{3}){3}( +\d+\.\d\d){2}( +\d+){2}$")
            self.assertRegex(server.communicate(timeout=20)[0], r"\| Message size: 64 +\|")
            self.assertEqual(server.returncode, 0)

    def test_figures_agree_with_the_clock(self) -> None:
        for test, messages in ("tag_lat", 2), ("tag_bw", 1):
            start = time.monotonic()
            (result,) = self.results(f"--spawn -t {test} -s 1m -n 200")
            times, rate = result["latency_us"], result["messages_per_second"]
            self.assertLess(times["mean"] * 200 * messages, (time.monotonic() - start) * 1e6)
            self.assertGreater(times["mean"], 2, "no machine moves 1 MiB this fast")
            self.assertAlmostEqual(times["mean"] * rate / 1e6, 1, places=3)
            self.assertAlmostEqual(result["bytes_per_second"] / rate / 2**20, 1, places=3)
            ranked = [times[name] for name in ("p50", "p90", "p99", "p99.9", "max")]
            self.assertEqual(ranked, sorted(ranked))
            self.assertLessEqual(times["p50"], 2.02 * times["mean"])
            self.assertLessEqual(times["max"], 1.01 * 200 * times["mean"])

    def test_csv(self) -> None:
        heading, row = self.output("-l -t tag_bw -n 50 -v").splitlines()
        self.assertEqual(heading, CSV_COLUMNS)
        self.assertRegex(row, r"^50(,[\d.]+){7}$")
        heading, row = self.output("-l -t tag_bw -n 50 -v --percentiles -X").splitlines()
        extra = ",p50_lat,p90_lat,p99_lat,p99.9_lat,max_lat,transports"
        self.assertEqual(heading, CSV_COLUMNS + extra)
        self.assertRegex(row, r"^50(,[\d.]+){12},\w+/\w+")

    def test_sweep(self) -> None:
        rows = csv.DictReader(io.StringIO(self.output("--spawn -t tag_bw -n 9 -v --sweep 0:1k:8")))
        self.assertEqual([row["size"] for row in rows], ["0", "1", "8", "64", "512"])
        table = self.output("-l -t tag_lat --sweep 8m:16MB --percentiles")
        self.assertRegex(table, r"\n8388608 +63 .*\n +usec: p50 .*\n16777216 +31 ")

    def test_progress(self) -> None:
        line = self.read_until(self.start("-l -t tag_bw -n 100000000000"), "[thread 0]")
        self.assertGreater(int(line.split()[2]), 0)

    def test_names_stay_text(self) -> None:
        batch = self.file(b"=1+1 -s 8\n'a,\"b\"\\' -s 8\ncaf\xe9 -s 8\n\xe2\x82\xac%s -s 8\n")
        arguments = f"-l -t tag_lat -n 1 -b {batch}"
        names = [result["names"][0] for result in self.results(arguments)]
        self.assertEqual(names, ["=1+1", 'a,"b"\\', "café", "€%s"])
        rows = list(csv.reader(io.StringIO(self.output(f"-v {arguments}"))))
        self.assertEqual([row[0] for row in rows[:3]], ["batch", "'=1+1", 'a,"b"\\'])

    def test_help_and_manual_name_the_same_options(self) -> None:
        manual = (Path(__file__).parents[2] / "src/tools/perftest/ucx_perftest.1").read_text()
        in_help = set(re.findall(r"^  (--?\w+)", self.output("--help"), re.MULTILINE))
        in_manual = re.findall(
            r"^\.TP\n\.B[IR]? (--?\w+)", manual.replace("\\-", "-"), re.MULTILINE
        )
        self.assertGreater(len(in_help), 30)
        self.assertEqual(in_help, set(in_manual))


class Batch(Case):
    CLEAN = "small -t tag_lat -s 8192\nlarge -t ucp_get -s 1048576 -O 2\n"

    def summary(self, *contents: str | bytes) -> list[tuple[str, str, int, int]]:
        files = " ".join(f"-b {self.file(content)}" for content in contents)
        return [
            ("/".join(result["names"]), result["test"], result["size"], result["window"])
            for result in self.results(f"-l -n 1 {files}")
        ]

    def test_spellings(self) -> None:
        forms: list[str | bytes] = [
            self.CLEAN,
            "\ufeff" + self.CLEAN.replace("\n", "\r\n"),
            self.CLEAN.replace("\n", "\r").rstrip(),
            self.CLEAN.encode("utf-16"),
            self.CLEAN.replace(" ", "\u00a0\t "),
            "# sizes\n[short]\n  small -t TAG_LAT -s 8K # why\n\n; x\nlarge -tucp_get -s1mb -O 2",
            "\"small\" -t 'tag_lat' -s “8KiB”\nlarge -t ucp_get -s ' 512k, 0x80000 ' -O 02\n",
        ]
        expected = [("small", "tag_lat", 8192, 1), ("large", "ucp_get", 1048576, 2)]
        for form in forms:
            with self.subTest(form):
                self.assertEqual(self.summary(form), expected)

    def test_files_combine(self) -> None:
        self.assertEqual(
            self.summary("a -t tag_bw -s 1\nb -t ucp_get\n", "x -s 2\ny -O 3\n"),
            [
                ("a/x", "tag_bw", 2, 32),
                ("a/y", "tag_bw", 1, 3),
                ("b/x", "ucp_get", 2, 1),
                ("b/y", "ucp_get", 8, 3),
            ],
        )

    def test_errors_name_the_line_before_anything_runs(self) -> None:
        for line, message in {
            "x -t tag_latency": "-t is 'tag_latency': give one of tag_lat",
            "x -t tag_lat -s 1.5k": "-s is '1.5k'",
            "x -t tag_lat -n 1,000": "-n is '1,000'",
            "x -t 'tag_lat": "a quote is not closed",
            "-t tag_lat": "the line starts with an option",
            "two words -t tag_lat": "'words' is not an option",
            "x -t tag_lat -p 1": "-p applies to the whole run",
            "x -t ucp_add -s 3": "ucp_add cannot use 3 bytes",
            "x -s 8": "no test is chosen",
            "x -t": "-t needs a value",
        }.items():
            batch = self.file(f"{self.CLEAN}# note\r\n{line}\n")
            self.assertEqual(self.assert_fails(f"-l -b {batch}", f"{batch}:4: {message}"), "")
        self.assert_fails(f"-l -b {self.file('# only this')}", "has no tests")
        self.assert_fails(f"-l -b {self.file(bytes(10))}", ":1: this is not a text file")
        self.assert_fails(f"-l -b {self.file('#' * 2**21)}", "over the limit of 1 MiB")
        self.assert_fails("-l -b /no/such/file", "cannot read the batch file /no/such/file")


class Errors(Case):
    def test_bad_options(self) -> None:
        for arguments, message in {
            "-t put_lat": "UCT layer, which is not offered",
            "-t tag_lat -n 0": "-n is '0'",
            "-t tag_lat -s -1": "-s is '-1'",
            "-t tag_lat -s 99999999999999999999": "give a whole number from 0 to",
            "-t tag_lat -s 1:1024,1": "more than 1024 entries",
            "-t tag_lat -s 9 -i 8 -D iov": "would overlap",
            "-t tag_lat -m gpu": "give one of host, cuda",
            "-t tag_lat -m gaudi": "cannot allocate .* of gaudi memory",
            "-t tag_lat -R nan": "from 0 to 100",
            "-t tag_lat -c 1000": "cannot run on CPU 1000",
            "-t tag_lat --sweep 8:4": "the end of --sweep is '4'",
            "-t tag_lat --sweep 8:16 -s 8": "both -s and --sweep",
            "-t tag_lat -Z": "there is no option -Z",
            "-t tag_lat --spawn": "give only one of",
            "-t tag_lat -a cuda": "GPU kernels",
            "-t ucp_am_lat -H 64k": "the library allows at most",
        }.items():
            self.assert_fails(f"-l {arguments}", message)
        self.assert_fails("-l -q -t nothing", "^$")

    def test_busy_port(self) -> None:
        self.server()
        self.assert_fails("", f"cannot listen on port {PORT}: Address already in use.* -p")

    def test_no_server(self) -> None:
        self.assert_fails("127.0.0.1 -t tag_lat", "cannot connect .* start ucx_perftest there")

    def test_mismatched_options(self) -> None:
        for arguments, message in ("-t tag_bw", "-t tag_bw and"), ("-s 16", "-s 16 and"):
            server = self.server(arguments)
            self.assert_fails("127.0.0.1 -t tag_lat", f"do not match: the server has {message}")
            self.assert_fails(server, "do not match")

    def test_no_transport_in_common(self) -> None:
        server = self.server(UCX_TLS="tcp")
        self.assert_fails(self.start("127.0.0.1 -t tag_lat", UCX_TLS="sm"), "in common in UCX_TLS")
        self.assert_fails(server, "in common in UCX_TLS")

    def test_foreign_clients(self) -> None:
        greeting, words = b"laneway-perftest 001\n", 12 + 1024
        for data, message in {
            bytes(200): "not Laneway's ucx_perftest",
            b"laneway-perftest 999\n": "another release",
            greeting + struct.pack("!II", 1, 2**31): "malformed frame",
            greeting + struct.pack("!II", 1, 1) + b"x": "parameters are malformed",
            greeting + struct.pack("!II", 1, 8 * words) + b"\xff" * 8 * words: "out of range",
        }.items():
            server = self.server()
            with socket.create_connection(("127.0.0.1", PORT)) as connection:
                connection.sendall(data)
                self.assert_fails(server, message)

    def test_vanished_peer(self) -> None:
        for victim in 0, 1:
            batch = self.file("done -n 1\nendless -n 100000000000\n")
            sides = [self.server(), self.start(f"127.0.0.1 -t tag_bw -b {batch}")]
            self.read_until(sides[1], "+endless")
            time.sleep(0.2)
            sides[victim].kill()
            self.assert_fails(sides[1 - victim], "the peer went away")

    def test_json_keeps_finished_results(self) -> None:
        batch = self.file("good\nbad -m gaudi\n")
        output = self.assert_fails(f"--spawn -t tag_lat -n 1 --json -b {batch}", "gaudi")
        self.assertEqual([result["names"] for result in json.loads(output)["results"]], [["good"]])


class Firewall(Case):
    """Changes the routing rules, so it must run in a network namespace of its own."""

    def test_every_test_ends_with_the_reason_at_both_sides(self) -> None:
        # Rule 0 delivers to local addresses before any other rule is read.
        for rule in (
            "add pref 1 ipproto tcp dport 20000-20099 prohibit",
            "add pref 2 lookup local",
            "del pref 0",
        ):
            subprocess.run(["ip", "rule", *rule.split()], check=True)
        settings = {"UCX_TLS": "tcp", "UCX_TCP_PORT_RANGE": "20000-20099"}
        variants = ["tag_lat -e", "tag_lat -T 2", "tag_bw -U", "ucp_am_lat -E sleep"]
        variants += ["stream_lat -r recv_data", "ucp_put_lat -o", "ucp_get -o"]
        for test in TRANSFERS + ATOMICS + variants:
            with self.subTest(test):
                server = self.server(**settings)
                for side in self.start(f"127.0.0.1 -t {test}", **settings), server:
                    self.assert_fails(side, "no transport reaches the peer: .* no firewall")


if __name__ == "__main__":
    unittest.main()

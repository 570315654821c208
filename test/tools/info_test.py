"""Tests of ucx_info. contrib/suites/tools runs them with loopback as the whole network."""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path
from typing import Any

PREFIX = Path(os.environ["PREFIX"])


class Info(unittest.TestCase):
    def info(self, arguments: str, status: int = 0, before: str = "", **variables: str) -> str:
        result = subprocess.run(
            ["sh", "-c", f'{before} "$0" {arguments}', PREFIX / "bin/ucx_info"],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout if status != 2 else result.stderr

    def doctor(self, status: int = 0, before: str = "", **variables: str) -> dict[str, Any]:
        findings = json.loads(self.info("--doctor --json", status, before, **variables))["doctor"]
        for finding in findings:
            self.assertTrue(finding["detail"], finding)
            self.assertEqual(bool(finding["remedy"]), finding["state"] in ("warning", "failed"))
        return {finding["check"]: finding for finding in findings}

    def test_version(self) -> None:
        self.assertRegex(self.info("-v"), r"^# Library version: 1\.22\.0\n(.*\n)*# .*Laneway \d")
        version = json.loads(self.info("-v --json", UCX_TLS="bad"))["version"]
        self.assertTrue(Path(version["library"]).samefile(PREFIX / "lib/libucp.so.0"))

    def test_devices(self) -> None:
        text = self.info("-d")
        self.assertRegex(text, r"Transport: tcp\n# +Device: lo\n")
        self.assertLessEqual({"self", "shm"}, set(re.findall(r"Transport: (\w+)", text)))
        self.assertEqual(re.findall(r"Transport: (\w+)", self.info("-d -t shm")), ["shm"])
        text = self.info("-d", UCX_TLS="^tcp")
        self.assertNotIn("Transport: tcp", text)
        self.assertIn("Inactive: tcp: left out by UCX_TLS=^tcp", text)

    def test_a_search_of_the_devices_finds_only_what_works(self) -> None:
        text = self.info("-d")
        self.assertLessEqual({"posix", "sysv", "cma"}, set(re.findall(r"Transport: (\w+)", text)))
        self.assertEqual(re.findall(r"Transport: (\w+)", self.info("-d -t posix")), ["posix"])
        for name in "shm", "posix", "sysv", "cma":
            lanes = json.loads(self.info(f"-d -t {name} --json"))["transports"]
            self.assertEqual([lane["name"] for lane in lanes], ["shm"], name)
        self.assertNotRegex(self.info("-d", UCX_TLS="tcp"), "cuda|rocm|ze_|verbs")
        self.assertIn("Inactive: verbs: left out", self.info("-d 2>&1", UCX_TLS="tcp"))

    def test_build_names_the_installed_modules(self) -> None:
        build, version = self.info("-b"), self.info("-v")
        self.assertRegex(build, r"(?m)^#define ENABLE_MT +1$")
        self.assertRegex(build, r'(?m)^#define PACKAGE_VERSION +"1.22"$')
        self.assertRegex(version, r"# Configured with: --enable-mt")
        for part, macro in ("cuda", "CUDA"), ("rocm", "ROCM"), ("ze", "ZE"), ("verbs", "IB"):
            is_built = any((PREFIX / "lib/laneway").glob(f"*_{part}.so"))
            self.assertEqual(f"#define HAVE_{macro} " in build, is_built, part)
            self.assertEqual(f"--with-{part}" in version, is_built, part)

    def test_machine(self) -> None:
        text = self.info("-sTM")
        self.assertIn(f"# Page size: {os.sysconf('SC_PAGE_SIZE')}\n", text)
        self.assertRegex(text, r"# Distances from NUMA node 0: 10\b")
        self.assertRegex(text, r" 1048576 bytes: [1-9][\d.]+ MB/s")

    def test_objects(self) -> None:
        self.assertRegex(self.info("-p -u t"), r"resource .* tcp/lo\n")
        self.assertNotIn("tcp/", self.info("-p -u t -D shm"))
        self.assertRegex(self.info("-w -u tew -D net"), r"transports: tcp\n")
        self.assertIn("allocated 1048576 bytes of host memory", self.info("-m 1m -u ra"))
        for peer, lane in ("self", "self"), ("intra", "shm"), ("inter", "tcp"):
            text = self.info(f"-e -u t -n 64 -N 2 -P {peer}")
            self.assertEqual(set(re.findall(r"\b(self|shm|tcp)\b", text)), {lane}, text)
        self.info("-e -u t -P inter -D shm", 1)

    def test_settings(self) -> None:
        self.assertRegex(self.info("-c"), r"\A(UCX_\w+=.*\n)+\Z")
        self.assertEqual(self.info("-c -F rndv_thr", UCX_RNDV_THRESH="1k"), "UCX_RNDV_THRESH=1k\n")
        self.assertRegex(
            self.info("-fC -F UCX_YIELD"), r"\A\n(# .*\n)+# Allowed: y or n\n# UCX_YIELD"
        )
        self.assertEqual(self.info("-c", 1, UCX_TLS="pigeon"), "")

    def test_every_report_in_one_object(self) -> None:
        report = json.loads(
            self.info("-vdc --doctor --json", UCX_SHM_DIR='/a"b\\\tç', UCX_TLS="self")
        )
        self.assertEqual(report.keys(), {"version", "settings", "doctor", "transports"})
        self.assertEqual(report["settings"]["UCX_SHM_DIR"], '/a"b\\\tç')
        active = [lane["name"] for lane in report["transports"] if lane["active"]]
        self.assertEqual(active, ["self"])

    def test_doctor_tries_each_lane(self) -> None:
        findings = self.doctor()
        for check in "settings", "NUMA", "lane self", "lane shm", "lane tcp/lo":
            self.assertEqual(findings[check]["state"], "ok", findings[check])
        if findings["cross-memory attach"]["state"] == "ok":
            self.assertEqual(findings["lane cma"]["state"], "ok")
        self.assertEqual(findings["network"]["state"], "warning")
        self.assertRegex(
            self.info("--doctor"), r"(?s)\nok +lane shm .*Remedy|Remedy.*, 0 failed\n$"
        )

    def test_doctor_finds_denied_attach_and_low_limits(self) -> None:
        findings = self.doctor(before='ulimit -n 200; "$DENY_ATTACH"')
        self.assertEqual(findings["cross-memory attach"]["state"], "warning")
        self.assertRegex(findings["cross-memory attach"]["remedy"], "seccomp|ptrace_scope")
        self.assertIn("ulimit -n", findings["open files"]["remedy"])
        self.assertEqual(findings["lane shm"]["state"], "ok")
        self.assertNotIn("lane cma", findings)

    def test_doctor_finds_a_lane_that_spoils_data(self) -> None:
        findings = self.doctor(1, LD_PRELOAD=os.environ["CORRUPT"])
        for check in "lane self", "lane shm", "lane tcp/lo":
            self.assertEqual(findings[check]["state"], "failed")
            self.assertIn("the data arrived changed", findings[check]["detail"])

    def test_doctor_finds_bad_settings(self) -> None:
        self.assertEqual(self.doctor(1, UCX_TLS="pigeon")["settings"]["state"], "failed")
        findings = self.doctor(1, UCX_TLS="tcp", UCX_NET_DEVICES="nosuch0")
        self.assertEqual(findings["transports"]["state"], "failed")
        self.assertEqual(findings["lane shm"]["state"], "absent")

    def test_bad_options(self) -> None:
        for arguments in "", "--json", "-y", "-v extra", "-c -F", "-b --json", "-pu q", "-eP x":
            self.assertIn("see --help", self.info(arguments, 2))
        self.info("-v >/dev/full", 1)

    def test_help_and_manual_name_the_same_options(self) -> None:
        manual = (PREFIX / "share/man/man1/ucx_info.1").read_text().replace("\\-", "-")
        in_help = set(re.findall(r"^  (--?\w+)", self.info("--help"), re.MULTILINE))
        self.assertGreater(len(in_help), 8)
        self.assertEqual(in_help, set(re.findall(r"\.TP\n\.B[IR]? (--?\w+)", manual)))


if __name__ == "__main__":
    unittest.main()
